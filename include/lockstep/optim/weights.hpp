// The owner of the weights: which rank updates which of them, their 32-bit master copies, and the all-gather.
#pragma once

#include <vector>

#include "lockstep/gradients/gradients.hpp"
#include "lockstep/gradients/topology.hpp"
#include "lockstep/optim/weight_pieces.hpp"
#include "lockstep/parameters/overlap.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Between steps every rank holds all parameters, unless it keeps only `pieces`. It updates only its own shard of them,
/// and a 16-bit one through a master copy of that shard, in which small changes add up. A master copy rounds to its
/// parameter. Where it does not, the user has changed the weight, and the weight wins.
class Weights : Immovable {
 public:
  Weights(const Registry& registry, const Topology& topology) : registry_(registry), topology_(topology) {}

  /// Once, when the registry has been filled.
  [[gnu::cold]] void start(bool uses_masters) {
    uses_masters_ = uses_masters;
    masters_.resize(parameters().size());
    trained_.resize(parameters().size());
    edited_.resize(parameters().size());
  }

  /// Until this is called, this rank's shard is everything.
  [[gnu::cold]] void shard(ShardMap shards) {
    refuse_overlaps(parameters());
    shards_ = std::move(shards);
  }

  [[gnu::cold]] void keep_pieces(std::shared_ptr<WeightPieces> pieces) { pieces_ = std::move(pieces); }
  /// Whether the weights themselves are sharded, though `unshard` may have made them whole for now.
  bool keeps_pieces() const { return pieces_ != nullptr; }
  bool is_unsharded() const { return pieces_ && pieces_->are_whole; }
  /// This rank's elements of a parameter of which it keeps only a piece, flat.
  const at::Tensor& piece(std::size_t parameter) const { return pieces_->own[parameter]; }
  /// Whether the parameter lacks its memory just now.
  bool is_in_pieces(std::size_t parameter) const {
    return pieces_ && !pieces_->are_whole && shards_.keeps_only_a_piece(parameter);
  }

  /// A collective among the shards' ranks, after which each holds all weights.
  void unshard() const {
    if (pieces_) pieces_->unshard();
  }
  /// Each rank goes on with its own piece of what the weights are now.
  void reshard() const {
    if (is_unsharded()) pieces_->reshard(/*swapped=*/false);
  }
  /// As `Step::swap_notice`.
  std::function<void(bool)> swap_notice() const { return pieces_ ? pieces_->reshard : nullptr; }

  /// `pass` may read the weights. The function that `gathering_end()` gives must run before the next collective.
  void gather_during(c10::function_ref<void()> pass) const { pieces_ ? pieces_->with_access(pass) : pass(); }
  /// A function that returns once no rank is gathering any more. Null without pieces.
  c10::function_ref<void()> gathering_end() const {
    return pieces_ ? c10::function_ref<void()>(pieces_->finish_gathering) : nullptr;
  }
  /// Before a collective that the user starts, perhaps from inside `with_access`.
  void pause_access() const {
    if (pieces_ && pieces_->has_access) pieces_->finish_gathering();
  }

  /// A collective among the shards' ranks, in which `work` may read the weights, on all of them or on some.
  void with_access(c10::function_ref<void()> work) const {
    if (!pieces_) return work();
    std::exception_ptr error;
    pieces_->with_access([&] {
      try {
        work();
      } catch (...) {
        error = std::current_exception();
      }
      if (!error || topology_.job().monitor().failure().empty()) pieces_->finish_gathering();
    });
    if (error) std::rethrow_exception(error);
  }

  /// Catches up with the user.
  void refresh(bool layout_changed) {
    if (layout_changed) survey();
    if (shards_.sharded() || (uses_masters_ && trains_in_16_bits_)) refuse_new_overlaps(layout_changed);
  }

  const NamedTensors& parameters() const { return registry_.parameters(); }
  const ShardMap& shards() const { return shards_; }
  /// The device and type of a step's results.
  const at::TensorOptions& result_options() const { return result_options_; }
  at::Device device() const { return result_options_.device(); }
  std::int64_t gradient_bytes() const { return gradient_bytes_; }
  bool trains_in_16_bits() const { return trains_in_16_bits_; }

  bool uses_masters() const { return uses_masters_; }
  bool needs_master(const at::Tensor& parameter) const { return uses_masters_ && is_narrow(parameter); }
  /// By parameter. Each is undefined until it is first used.
  Tensors& masters() { return masters_; }

  /// Whether it has ever required a gradient in a step, or does now. A checkpoint may leave out only the others.
  bool has_trained(std::size_t parameter) const {
    return trained_[parameter] || parameters()[parameter].tensor.requires_grad();
  }
  void note_step() {
    for (std::size_t i = 0; i < trained_.size(); ++i) trained_[i] = has_trained(i);
  }

  /// Whether its rows have ever been edited. Only then does it take a checkpoint's number of rows.
  bool was_edited(std::size_t parameter) const { return edited_[parameter]; }
  void note_edit(std::size_t parameter) { trained_[parameter] = edited_[parameter] = true; }

  void save(Values& values) const {
    values["round/trained"] = registry_.pack_flags(trained_);
    values["round/edited"] = registry_.pack_flags(edited_);
  }
  /// Format 1 does not say, so there any may have trained.
  void load(const Values& values) {
    trained_.assign(trained_.size(), true);
    if (values.contains("round/trained")) trained_ = registry_.unpack_flags(values.at("round/trained"));
    const std::vector<bool> edited =
        registry_.unpack_flags(values.contains("round/edited") ? values.at("round/edited") : "");
    for (std::size_t i = 0; i < edited.size(); ++i) edited_[i] = edited_[i] || edited[i];
  }

  /// The tensor that an optimizer is to change for a parameter that this rank owns. A dense parameter is updated in
  /// place whatever its order in memory, but pieces are cut in logical order.
  at::Tensor open_shard(std::size_t parameter, bool must_be_dense) {
    at::Tensor weight = parameters()[parameter].tensor;
    if (is_in_pieces(parameter)) {
      mark_changed(weight);
      weight = shards_.in_pieces(parameter) ? piece(parameter) : piece(parameter).view(weight.sizes());
      // An optimizer without a rule may give it other memory.
      if (!must_be_dense) weight = from_dense_copies_.add(weight, alias(weight, 0, weight.sizes()));
    } else {
      const bool fits = shards_.in_pieces(parameter) ? weight.is_contiguous() : weight.is_non_overlapping_and_dense();
      if (must_be_dense && !fits) weight = from_dense_copies_.add(weight, weight.contiguous());
      weight = shards_.part_of(weight, parameter);
    }
    return needs_master(weight) ? from_masters_.add(weight, master_of(parameter, weight)) : weight;
  }

  /// Carries the changes in the opened shards over to this rank's parameters.
  void close_shards() {
    from_masters_.flush();
    from_dense_copies_.flush();
  }

  /// A collective among the shards' ranks, after which each has the others' updates.
  void all_gather(Gradients& spent, const Label& label) const {
    if (shards_.sharded()) spent.carry_weights(topology_.shards(), label);
  }

  /// A collective among them too: the tensor of the parameter's shape, of which each has its `own` part.
  [[gnu::cold]] at::Tensor whole_of(std::size_t parameter, const at::Tensor& own, const Label& label) const {
    if (!shards_.sharded()) return own;
    const at::Tensor whole = at::empty(parameters()[parameter].tensor.sizes(), own.options());
    const std::vector<std::int64_t> bounds = shards_.bounds(parameter, whole.numel());
    if (shards_.owns(parameter)) shards_.part_of(whole, parameter).copy_(own);
    Group(topology_.shards(), label).all_gather(whole.view(-1), bounds, label.what).wait();
    return whole;
  }

  at::Tensor sum_over_shards(const at::Tensor& own, const Label& label) const {
    at::Tensor sum = own.clone(at::MemoryFormat::Contiguous);
    Group(topology_.shards(), label).all_reduce(sum, label.what).wait();
    return sum;
  }

  /// Whether `borrow` gives anything but the parameters.
  bool lends_masters() const { return any_needs_master_; }

  /// The parameters, with a whole master copy in place of each that has one. Until `take_back` it gives the same ones
  /// again. Otherwise it is a collective among the shards' ranks.
  const NamedTensors& borrow(const Label& label) {
    if (!lent_.empty()) return lent_;
    const PlainMath plain;
    lent_ = parameters();
    Tensors gathered;
    for (std::size_t i = 0; i < lent_.size(); ++i) {
      at::Tensor& weight = lent_[i].tensor;
      if (!needs_master(weight) || !has_trained(i)) continue;
      weight = shards_.sharded() ? gathered.emplace_back(master_among_zeros(i)) : master_of(i, weight);
    }
    sum_in_place(Group(topology_.shards(), label), gathered, "gathering the master weights");
    return lent_;
  }

  /// Carries the borrower's changes over to the parameters and the master copies.
  void take_back() {
    if (lent_.empty()) return;
    const PlainMath plain;
    const NamedTensors lent = std::exchange(lent_, {});
    for (std::size_t i = 0; i < lent.size(); ++i) {
      if (lent[i].tensor.is_same(parameters()[i].tensor)) continue;
      overwrite(parameters()[i].tensor, lent[i].tensor);
      if (shards_.sharded() && shards_.owns(i)) masters_[i].copy_(shards_.part_of(lent[i].tensor, i));
    }
  }

  /// What is open or lent never reaches the parameters.
  void write_off() {
    from_masters_ = from_dense_copies_ = {};
    lent_.clear();
  }

 private:
  static bool is_narrow(const at::Tensor& tensor) { return tensor.is_floating_point() && tensor.element_size() < 4; }

  [[gnu::cold]] void survey() {
    result_options_ = registry_.result_options();
    gradient_bytes_ = 0;
    any_needs_master_ = trains_in_16_bits_ = false;
    for (const auto& [name, weight] : parameters()) {
      any_needs_master_ = any_needs_master_ || needs_master(weight);
      if (!weight.requires_grad()) continue;
      gradient_bytes_ += detail::gradient_bytes(weight);
      trains_in_16_bits_ = trains_in_16_bits_ || is_narrow(weight);
    }
  }

  /// The user may tie two parameters at any time, by giving one the other's memory.
  void refuse_new_overlaps(bool layout_changed) {
    Hash addresses;
    for (const NamedTensor& each : parameters()) {
      if (!ManagedMemory::of(each.tensor))
        addresses.word(reinterpret_cast<std::uintptr_t>(each.tensor.const_data_ptr()));
    }
    if (!layout_changed && addresses.value() == addresses_) return;
    NamedTensors updated_apart = parameters();
    if (!shards_.sharded())
      std::erase_if(updated_apart, [&](const NamedTensor& each) { return !needs_master(each.tensor); });
    refuse_overlaps(updated_apart);
    addresses_ = addresses.value();
  }

  /// The copy of `shard`, which is this rank's part of the parameter, up to date.
  const at::Tensor& master_of(std::size_t parameter, const at::Tensor& shard) {
    at::Tensor& copy = masters_[parameter];
    if (!copy.defined() || copy.sizes() != shard.sizes()) {
      copy = shard.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
    } else {
      copy = copy.to(shard.device());
      at::where_out(copy, copy.to(shard.scalar_type()).eq(shard), copy, shard.to(at::kFloat));
    }
    return copy;
  }

  /// The sum of these over the shards is the whole master copy.
  at::Tensor master_among_zeros(std::size_t i) {
    const at::Tensor& weight = parameters()[i].tensor;
    at::Tensor whole = at::zeros(weight.sizes(), at::dtype(at::kFloat).device(weight.device()));
    if (shards_.owns(i)) shards_.part_of(whole, i).copy_(master_of(i, shards_.part_of(weight.contiguous(), i)));
    return whole;
  }

  const Registry& registry_;
  const Topology& topology_;
  ShardMap shards_;
  std::shared_ptr<WeightPieces> pieces_;
  bool uses_masters_ = false;
  Tensors masters_;
  std::vector<bool> trained_, edited_;  // By parameter.

  // As of the last `refresh`.
  at::TensorOptions result_options_;
  std::int64_t gradient_bytes_ = 0;
  bool any_needs_master_ = false;
  bool trains_in_16_bits_ = false;
  std::uint64_t addresses_ = 0;

  // What is yet to reach the parameters.
  CopyList from_masters_;
  CopyList from_dense_copies_;
  NamedTensors lent_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
