// 32-bit copies of 16-bit parameters, through which small updates add up.
#pragma once

#include <vector>

#include "lockstep/extend/reductions.hpp"
#include "lockstep/parameters/shard_map.hpp"
#include "lockstep/parameters/tensor_lists.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Each covers this rank's shard of its parameter, and rounds to it. Where it does not, the user has changed the
/// weight, and the weight wins.
class MasterCopies {
 public:
  MasterCopies() = default;
  MasterCopies(bool enabled, std::size_t parameters) : enabled_(enabled), copies_(parameters) {}

  bool enabled() const { return enabled_; }
  bool covers(const at::Tensor& parameter) const {
    return enabled_ && parameter.is_floating_point() && parameter.element_size() < 4;
  }

  /// The copy for `shard`, which is this rank's part of the parameter, up to date.
  const at::Tensor& of(std::size_t parameter, const at::Tensor& shard) {
    at::Tensor& copy = copies_[parameter];
    if (!copy.defined() || copy.sizes() != shard.sizes()) {
      copy = shard.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
    } else {
      copy = copy.to(shard.device());
      at::where_out(copy, copy.to(shard.scalar_type()).eq(shard), copy, shard.to(at::kFloat));
    }
    return copy;
  }

  MasterCopies clone() const {
    MasterCopies other = *this;
    for (at::Tensor& copy : other.copies_) {
      if (copy.defined()) copy = copy.clone();
    }
    return other;
  }

  /// Undefined until it is first used.
  at::Tensor& kept(std::size_t parameter) { return copies_[parameter]; }

  /// Puts whole copies in place of those `weights` that `have_one`. Sharded ones are gathered over `group`.
  void lend(c10::function_ref<bool(const NamedTensor&)> have_one, const ShardMap& shards, const Group& group,
            NamedTensors& weights) {
    Tensors gathered;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (!have_one(weights[i])) continue;
      at::Tensor& weight = weights[i].tensor;
      if (!shards.sharded()) {
        weight = of(i, weight);
        continue;
      }
      const at::Tensor whole = at::zeros(weight.sizes(), at::dtype(at::kFloat).device(weight.device()));
      if (shards.owns(i)) shard_of(whole, i, shards).copy_(of(i, shard_of(weight.contiguous(), i, shards)));
      weight = gathered.emplace_back(whole);
    }
    sum_in_place(group, gathered, "gathering the master weights");
  }

  /// Takes back what `lend` gave out, with its changes.
  void take_back(const NamedTensors& weights, const NamedTensors& parameters, const ShardMap& shards) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i].tensor.is_same(parameters[i].tensor)) continue;
      overwrite(parameters[i].tensor, weights[i].tensor);
      if (shards.sharded() && shards.owns(i)) copies_[i].copy_(shard_of(weights[i].tensor, i, shards));
    }
  }

  /// This rank's part of a contiguous tensor with the shape of a parameter that it owns.
  static at::Tensor shard_of(const at::Tensor& dense, std::size_t parameter, const ShardMap& shards) {
    if (!shards.in_pieces(parameter)) return dense;
    const Span own = shards.own(parameter, dense.numel());
    return alias(dense, own.begin, {own.length});
  }

 private:
  bool enabled_ = false;
  Tensors copies_;  // By parameter.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
