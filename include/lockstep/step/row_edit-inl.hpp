// Editing a parameter's rows, with all that is kept for them.
#pragma once

#include "lockstep/compat/autograd_history.hpp"
#include "lockstep/compose/policy_state.hpp"
#include "lockstep/step/runner-inl.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The same on all ranks.
struct RowEdit {
  at::Tensor keep;
  at::Tensor appended;

  /// `before` has the parameter's old shape. Its new rows are zeros, unless it is a copy of the weights.
  at::Tensor applied_to(const at::Tensor& before, bool is_copy) const {
    const at::Tensor added = is_copy ? appended.to(before.options()) : at::zeros(appended.sizes(), before.options());
    return at::cat({before.index_select(0, keep.to(before.device())), added})
        .contiguous(before.suggest_memory_format());
  }
};

[[gnu::cold]] inline RowEdit checked_edit(const NamedTensor& parameter, at::Tensor keep, at::Tensor appended) {
  const auto refuse = [&](std::initializer_list<Piece> cause) {
    fail({"edit_rows() of ", parameter.name, ", which is ", shape_of(parameter.tensor), ": ", text(cause)});
  };
  if (parameter.tensor.dim() == 0) refuse({"it has no rows"});
  const std::int64_t rows = parameter.tensor.size(0);
  if (!keep.defined() || keep.dim() != 1 || (keep.numel() > 0 && !c10::isIntegralType(keep.scalar_type(), true)))
    refuse({"keep must be a list of row numbers, or a boolean mask"});
  if (keep.scalar_type() == at::kByte) refuse({"keep is uint8; convert a mask to kBool, or row numbers to kLong"});
  if (keep.scalar_type() == at::kBool && keep.numel() != rows) refuse({"the mask has ", keep.numel(), " elements"});
  keep = keep.scalar_type() == at::kBool ? keep.nonzero().flatten().cpu() : keep.to(at::kCPU, at::kLong);
  const at::Tensor outside = keep.masked_select((keep < 0) | (keep >= rows));
  if (outside.numel() > 0) refuse({"it has no row ", outside[0].item<std::int64_t>()});

  if (!appended.defined() || (appended.dim() == 1 && appended.numel() == 0))
    appended = parameter.tensor.narrow(0, 0, 0);
  if (appended.dim() == 0 || appended.sizes().slice(1) != parameter.tensor.sizes().slice(1))
    refuse({"the rows to append are ", shape_of(appended)});
  return {keep, on_host(appended)};
}

/// A collective among the shards' ranks. An optimizer without a rule is edited at once, since it may refuse.
class EditedState {
 public:
  [[gnu::cold]] EditedState(Job& job, Weights& weights, OptimizerSet& optimizers, std::size_t index,
                            const RowEdit& edit, const Label& label)
      : weights_(weights), index_(index), parameter_(weights.parameters()[index]) {
    for (ManagedOptimizer& optimizer : optimizers.all()) {
      if (std::ranges::count(optimizer.held, index, &HeldParameter::index) > 0) holder_ = &optimizer;
    }
    run_on_all_ranks(job.world(), label, [&] {
      if (holder_ && !holder_->rule()) edit_opaque_state(edit);
    });
    const auto edited = [&](const at::Tensor& own, bool is_copy) {
      const bool in_pieces = weights_.shards().in_pieces(index);
      return edit.applied_to(in_pieces ? weights_.whole_of(index, own, label) : own, is_copy);
    };
    if (const at::Tensor& master = weights_.masters()[index]; master.defined())
      master_ = edited(master.to(parameter_.tensor.device()), /*is_copy=*/true).contiguous();
    if (holder_ && holder_->rule()) state_ = holder_->rule()->state_of(parameter_.tensor);
    for (auto& [name, value] : state_) {
      if (value.isTensor()) value = edited(value.toTensor(), holder_->rule()->is_copy_of_weights(name));
    }
  }

  /// Once the parameter has its new shape. The next `refresh` cuts the optimizer's state.
  void install() const {
    if (master_.defined()) weights_.masters()[index_] = weights_.shards().part_of(master_, index_).clone();
    if (!state_.empty()) holder_->rule()->set_state(parameter_.tensor, state_);
  }

 private:
  [[gnu::cold]] void edit_opaque_state(const RowEdit& edit) const {
    // A closure optimizer's history is of all parameters as one vector, which now means something else.
    if (holder_->needs_closure()) return holder_->optimizer().state().clear();
    const auto edited = [&](const at::Tensor& state) {
      if (state.sizes() == parameter_.tensor.sizes()) return edit.applied_to(state, /*is_copy=*/false);
      if (state.numel() > 1) refuse(text({"has ", shape_of(state), " for it"}));
      return state;
    };
    if (holder_->opaque().hides_state_of(index_)) refuse("keeps that outside its state()");
    if (!holder_->opaque().rewrite_state(parameter_.tensor, edited)) refuse("has no serialize() for that");
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    fail({"edit_rows() cannot carry the state for ", parameter_.name, " over, since the optimizer ", holder_->name(),
          " ", cause, "; derive it from lockstep::UpdateRule"});
  }

  Weights& weights_;
  std::size_t index_;
  NamedTensor parameter_;
  ManagedOptimizer* holder_ = nullptr;
  at::Tensor master_;
  Values state_;
};

/// Edits each tensor of the parameter's shape that a policy has saved under a prefix and the parameter's name. Returns
/// whether there was any.
[[gnu::cold]] inline bool edit_policy_state(Values& state, const NamedTensor& parameter, const RowEdit& edit,
                                            Trait traits) {
  bool found = false;
  for (auto& [key, value] : state) {
    if (!key.ends_with(parameter.name) || !value.isTensor()) continue;
    const std::string prefix = key.substr(0, key.size() - parameter.name.size());
    if (!(prefix.empty() || prefix.ends_with('/')) || value.toTensor().sizes() != parameter.tensor.sizes()) continue;
    const bool is_offered = prefix.empty() && includes(traits, Trait::offers_weights);
    value = edit.applied_to(value.toTensor(), is_offered || state.contains(copies_key(prefix)));
    found = true;
  }
  return found;
}

LOCKSTEP_INLINE void Runner::edit_rows(const at::Tensor& tensor, const at::Tensor& keep, const at::Tensor& appended) {
  constexpr const char* what = "trainer.edit_rows()";
  TrainerParts& parts = *parts_;
  enter(what);
  confirm_replays();
  change_weights([&] {
    const PlainMath plain;
    std::size_t index = 0;
    RowEdit edit{at::empty({0}), at::empty({0})};
    run_on_all_ranks(what, [&] {
      refuse_inside_evaluation(what);
      refresh(parts);
      parts.policies.refuse_swapped_weights();
      const auto found = parts.registry.index_of(tensor);
      if (!found) fail({"edit_rows() needs a parameter of a model that the trainer trains"});
      index = *found;
      if (parts.job.rank() == 0) edit = checked_edit(parts.registry.parameters()[index], keep, appended);
    });
    const NamedTensor& parameter = parts.registry.parameters()[index];
    agree({"parameter " + parameter.name}, what, "the ranks' calls of edit_rows() differ");
    edit = {parts.world.gather(edit.keep)[0], parts.world.gather(edit.appended)[0]};

    const EditedState optimizer_state(parts.job, parts.weights, parts.optimizers, index, edit, parts.labels.of(what));
    run_collectively(what, [&] {
      PolicySnapshot policy_states;
      for (const PolicyHandle& policy : parts.policies.all()) {
        Values state = policy.save ? policy.save(policy.policy, Step(parts)) : Values{};
        if (edit_policy_state(state, parameter, edit, policy.traits)) policy_states.add(policy, std::move(state));
      }
      parts.gradients.discard();
      replace_data(tensor, edit.applied_to(tensor, /*is_copy=*/true));
      parts.weights.note_edit(index);
      parts.optimizers.accept_shapes();
      optimizer_state.install();
      policy_states.restore(Step(parts));
      parts.layout = 0;
      refresh(parts);
    });
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
