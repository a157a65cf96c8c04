// Which rank updates which elements.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "lockstep/engine/registry.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A range of a parameter's elements, in logical order.
struct Span {
  std::int64_t begin = 0;
  std::int64_t length = 0;
};

/// Shares depend on names and sizes alone, so they survive freezing, thawing and moving, and a restart.
class Shares {
 public:
  enum class Cut : std::uint8_t {
    none,   // Every rank updates everything.
    even,   // Every parameter is cut into a piece for each rank, so any set of them is balanced.
    whole,  // Every parameter has one owner.
  };

  Shares() = default;

  [[gnu::cold]] Shares(Cut cut, int rank, int ranks, const NamedTensors& parameters, const std::vector<bool>& optimized)
      : cut_(cut), rank_(rank), ranks_(ranks), first_(parameters.size()) {
    std::map<std::string, std::size_t> order;  // The optimizer's first; among them, the largest first.
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      order[text({optimized[i] ? "a" : "b", hex(~static_cast<std::uint64_t>(parameters[i].tensor.numel())),
                  parameters[i].name})] = i;
    }
    std::vector<std::int64_t> load(ranks);
    std::int64_t next = 0;
    for (const auto& [key, i] : order) {
      const std::int64_t count = parameters[i].tensor.numel();
      first_[i] = static_cast<int>(cut == Cut::even ? next : std::min_element(load.begin(), load.end()) - load.begin());
      next = (next + count) % ranks;
      load[first_[i]] += count;
    }
  }

  Cut cut() const { return cut_; }
  bool sharded() const { return cut_ != Cut::none; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  std::int64_t length(std::size_t parameter, std::int64_t count, int rank) const {
    if (cut_ == Cut::none) return count;
    if (cut_ == Cut::whole) return rank == first_[parameter] ? count : 0;
    return count / ranks_ + ((rank - first_[parameter] + ranks_) % ranks_ < count % ranks_ ? 1 : 0);
  }

  Span own(std::size_t parameter, std::int64_t count) const {
    Span span{.length = length(parameter, count, rank_)};
    for (int rank = 0; rank < rank_; ++rank) span.begin += length(parameter, count, rank);
    return span;
  }

  bool owns(std::size_t parameter) const { return cut_ != Cut::whole || first_[parameter] == rank_; }

 private:
  Cut cut_ = Cut::none;
  int rank_ = 0;
  int ranks_ = 1;
  std::vector<int> first_;  // The owner, or the first of the ranks that take one element of the remainder each.
};

/// Ranks would each apply one of the two updates to the same elements, and drift apart.
[[gnu::cold]] inline void refuse_shared_memory(const NamedTensors& parameters) {
  ska::flat_hash_map<const void*, std::size_t> starts;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].tensor.numel() == 0 || !parameters[i].tensor.requires_grad()) continue;
    const auto [first, fresh] = starts.emplace(parameters[i].tensor.const_data_ptr(), i);
    if (fresh) continue;
    fail({"parameters ", parameters[first->second].name, " and ", parameters[i].name,
          " are two tensors over one memory, which Sharded cannot divide; to tie them, register one tensor twice"});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
