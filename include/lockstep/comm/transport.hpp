// The narrow interface behind which ranks exchange data.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>

#include "lockstep/support/hash.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a collective is for. Ranks whose labels differ get an error instead of a result.
struct Label {
  const char* what = "";
  std::int64_t step = -1;                           // Counted from 1; negative outside a step.
  std::uint64_t facts = 0;                          // A hash of all else that the ranks must agree on...
  const std::function<Strings()>* spell = nullptr;  // ...and the same in words, asked for only after a mismatch.
};

/// An operation in place on one flat, contiguous tensor.
struct Collective {
  enum class Kind : std::uint8_t {
    all_reduce,      // Every rank gets the same sum, bit for bit.
    reduce_scatter,  // Every rank gets the sum of its own part; the other parts become unspecified.
    all_gather,      // Every rank gets the others' parts. If one part is everything, that is a broadcast.
  };

  Kind kind = Kind::all_reduce;
  at::Tensor flat;
  Label label;
  at::IntArrayRef bounds = {};  // Rank r's part is [bounds[r], bounds[r + 1]). Read during `submit` only.

  std::uint64_t signature() const {
    Hash hash;
    hash.bytes(label.what).word(label.step).word(label.facts).word(static_cast<std::uint64_t>(kind));
    hash.word(static_cast<std::uint64_t>(flat.scalar_type())).word(flat.numel());
    for (const std::int64_t bound : bounds) hash.word(bound);
    return hash.value();
  }

  [[gnu::cold]] std::string purpose() const {
    return label.step < 0 ? label.what : text({label.what, " at step ", label.step});
  }
};

class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts a collective. Its tensor is the transport's until `finish` returns.
  virtual void submit(const Collective& collective) = 0;

  /// Joins all that was submitted. On a GPU that orders the current stream, and may leave the host running ahead.
  virtual void finish() = 0;

  /// Whether work goes on between `submit` and `finish`.
  virtual bool overlaps() const = 0;

  /// Whether it notices by itself that ranks submit different collectives.
  virtual bool compares_labels() const { return true; }

  /// Whether it works in place on tensors from `shared_zeros`.
  virtual bool shares_memory() const { return false; }

  /// The job has failed: gives up whatever is in flight, so that the destructor does not wait for it.
  virtual void abandon() noexcept {}
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
