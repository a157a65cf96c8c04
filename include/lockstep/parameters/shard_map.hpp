// Which rank updates which elements.
#pragma once

#include <algorithm>
#include <numeric>
#include <string_view>
#include <tuple>
#include <vector>

#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A range of a parameter's elements, in logical order.
struct Span {
  std::int64_t begin = 0;
  std::int64_t length = 0;
};

/// Shards depend on names and sizes alone, so they survive freezing, thawing and moving, and a restart.
class ShardMap {
 public:
  /// How one parameter is dealt out. Each optimizer's parameters are balanced among themselves.
  struct Request {
    int optimizer = -1;         // -1 if none holds it yet.
    bool even = true;           // Into a piece for each rank, or else whole to one owner.
    bool only_a_piece = false;  // Of the weights too.
  };

  /// One rank updates everything.
  ShardMap() = default;

  [[gnu::cold]] ShardMap(int rank, int ranks, const NamedTensors& parameters, std::vector<Request> requests)
      : rank_(rank), ranks_(ranks), requests_(std::move(requests)), first_(parameters.size()) {
    // By optimizer, those without one last; then the largest first; then by name.
    const auto key = [&](std::size_t i) {
      const int optimizer = requests_[i].optimizer;
      return std::tuple(optimizer < 0, optimizer, -parameters[i].tensor.numel(), std::string_view(parameters[i].name));
    };
    std::vector<std::size_t> order(parameters.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return key(a) < key(b); });

    std::vector<std::int64_t> load(ranks);
    std::int64_t next = 0;
    for (const std::size_t i : order) {
      const std::int64_t count = parameters[i].tensor.numel();
      if (requests_[i].even) {
        first_[i] = static_cast<int>(next);
        next = (next + count) % ranks;
      } else {
        first_[i] = static_cast<int>(std::min_element(load.begin(), load.end()) - load.begin());
        load[first_[i]] += count;
      }
    }
  }

  bool sharded() const { return ranks_ > 1; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// Whether ranks hold flat pieces of this parameter.
  bool in_pieces(std::size_t parameter) const { return sharded() && requests_[parameter].even; }

  /// Whether a rank holds only its own elements of the weights, between their uses.
  bool keeps_only_a_piece(std::size_t parameter) const {
    return !requests_.empty() && requests_[parameter].only_a_piece;
  }

  /// Whether this rank keeps optimizer state for it.
  bool owns(std::size_t parameter) const { return !sharded() || in_pieces(parameter) || first_[parameter] == rank_; }

  std::int64_t length(std::size_t parameter, std::int64_t count, int rank) const {
    if (!sharded()) return count;
    if (!in_pieces(parameter)) return rank == first_[parameter] ? count : 0;
    return count / ranks_ + ((rank - first_[parameter] + ranks_) % ranks_ < count % ranks_ ? 1 : 0);
  }

  /// Rank r's elements are those from `bounds[r]` up to `bounds[r + 1]`.
  std::vector<std::int64_t> bounds(std::size_t parameter, std::int64_t count) const {
    std::vector<std::int64_t> all{0};
    for (int rank = 0; rank < ranks_; ++rank) all.push_back(all.back() + length(parameter, count, rank));
    return all;
  }

  /// This rank's elements, of a parameter that has `count`.
  Span own(std::size_t parameter, std::int64_t count) const {
    Span span{.length = length(parameter, count, rank_)};
    for (int lower = 0; lower < rank_; ++lower) span.begin += length(parameter, count, lower);
    return span;
  }

  /// This rank's part of a tensor with the shape of a parameter that it owns. To be cut, that must be contiguous.
  at::Tensor part_of(const at::Tensor& whole, std::size_t parameter) const {
    if (!in_pieces(parameter)) return whole;
    const Span span = own(parameter, whole.numel());
    return alias(whole, span.begin, {span.length});
  }

 private:
  int rank_ = 0;
  int ranks_ = 1;
  std::vector<Request> requests_;
  std::vector<int> first_;  // The owner, or the first of the ranks that take one element of the remainder each.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
