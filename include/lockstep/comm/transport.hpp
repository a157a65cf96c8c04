// The narrow interface behind which ranks exchange data.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "lockstep/support/hash.hpp"
#include "lockstep/support/label.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// An operation in place on one flat, contiguous tensor.
struct Collective {
  enum class Kind : std::uint8_t {
    all_reduce,      // Every rank gets the same sum, bit for bit.
    reduce_scatter,  // Every rank gets the sum of its own part; the other parts become unspecified.
    all_gather,      // Every rank gets the others' parts. If one part is everything, that is a broadcast.
    all_to_all,      // Rank r's part m changes places with rank m's part r. The parts are equal, and of bytes.
  };

  Kind kind = Kind::all_reduce;
  at::Tensor flat;
  Label label;
  at::IntArrayRef bounds = {};  // Rank r's part is [bounds[r], bounds[r + 1]). Read during `submit` only.
  std::uint64_t shape = 0;      // A hash of what flattening has hidden, if the ranks must agree on that too.

  std::uint64_t signature() const {
    Hash hash;
    hash.bytes(label.what).word(label.step).word(label.facts).word(static_cast<std::uint64_t>(kind));
    hash.word(static_cast<std::uint64_t>(flat.scalar_type())).word(flat.numel()).word(shape);
    for (const std::int64_t bound : bounds) hash.word(bound);
    return hash.value();
  }
};

/// A collective that a transport has started. Its destructor neither communicates nor blocks.
class Pending {
 public:
  virtual ~Pending() = default;

  /// Waits, and puts the result in place. On a GPU that orders the current stream, and may leave the host running
  /// ahead.
  virtual void join() = 0;

  /// Whether the transport has stopped using its memory. It does not wait.
  virtual bool completed() = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts a collective, whose tensor is the transport's until it is joined. Returns null if it is already complete.
  virtual std::unique_ptr<Pending> submit(const Collective& collective) = 0;

  /// Whether work goes on between `submit` and `join`.
  virtual bool overlaps() const = 0;

  /// Whether it notices by itself that ranks submit different collectives.
  virtual bool compares_labels() const { return true; }

  /// Whether it works in place on tensors from `shared_zeros`.
  virtual bool shares_memory() const { return false; }

  /// Whether it can see, outside a collective, that the group's `member` has ended.
  virtual bool has_lost(int /*member*/) const { return false; }

  /// The job has failed: gives up whatever is in flight, so that the destructor does not wait for it.
  virtual void abandon() noexcept {}
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
