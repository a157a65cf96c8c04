// The optimizers' section of a checkpoint. docs/checkpoints.md lists its names.
#pragma once

#include <string>
#include <vector>

#include "lockstep/optim/optimizer_set.hpp"
#include "lockstep/optim/pieces.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What the names of one optimizer start with.
inline std::string optimizer_prefix(OptimizerSet& optimizers, std::size_t position) {
  return optimizers.all().size() == 1 ? "" : text({position, ":"});
}

inline constexpr const char* master_prefix = "master:";

/// Calls `visit(key, value)` for each option of the optimizers, and keeps what it leaves there.
[[gnu::cold]] inline void visit_saved_options(OptimizerSet& optimizers,
                                              c10::function_ref<void(const std::string&, double&)> visit) {
  const std::vector<OptimizerGroup>& groups = optimizers.groups();
  std::size_t number = 0;
  for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
    ManagedOptimizer& optimizer = optimizers.all()[position];
    for (std::size_t group = 0; group < optimizer.optimizer().param_groups().size(); ++group, ++number) {
      optimizer.visit_options(group, [&](const char* name, double& value) {
        visit(text({optimizer_prefix(optimizers, position), name, "/", groups[number].name}), value);
      });
    }
  }
}

/// The names of the parameters whose state this rank keeps.
[[gnu::cold]] inline std::string owned_names(const ManagedOptimizer& optimizer, const Registry& registry,
                                             const ShardMap& shards) {
  Strings names;
  for (const HeldParameter& each : optimizer.held) {
    if (shards.owns(each.index)) names.push_back(registry.parameters()[each.index].name);
  }
  std::sort(names.begin(), names.end());
  return pack_strings(names);
}

[[gnu::cold]] inline Values save_optimizers(OptimizerSet& optimizers, const Registry& registry) {
  optimizers.align_state();
  Values values;
  visit_saved_options(optimizers, [&](const std::string& key, double& value) { values[key] = value; });
  for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
    ManagedOptimizer& optimizer = optimizers.all()[position];
    const std::string prefix = optimizer_prefix(optimizers, position);
    if (!optimizer.rule()) {
      add_with_prefix(values, prefix, optimizer.opaque(registry).save());
      values[prefix + "owned"] = owned_names(optimizer, registry, optimizers.shards());
    }
    for (const HeldParameter& each : optimizer.held) {
      const auto& [name, weight] = registry.parameters()[each.index];
      const Span own = optimizers.shards().own(each.index, weight.numel());
      if (optimizer.rule()) save_pieces(values, prefix, name, optimizer.rule()->state_of(weight), own);
      const at::Tensor& master = optimizers.masters().kept(each.index);
      if (master.defined()) save_pieces(values, master_prefix, name, {{"weights", master}}, own);
    }
  }
  return values;
}

/// The optimizers' state, read and checked.
class PendingOptimizers {
 public:
  [[gnu::cold]] PendingOptimizers(OptimizerSet& optimizers, const Registry& registry, SavedState& saved)
      : optimizers_(optimizers), registry_(registry), saved_(saved) {
    if (saved.summary().optimizer != optimizers.name())
      fail({"it is for the optimizer ", saved.summary().optimizer, ", not ", optimizers.name()});
    saved.read_optimizer(0, [&](SavedValues& part) { read_options(part); });

    // Each piece of an elementwise rule's state has a counterpart in every shard, so the first tells what there is.
    bool first_tells_all = true;
    for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers.all()[position];
      Strings other_fields;
      if (!optimizer.optimizer().param_groups().empty())
        optimizer.visit_options(0, [&](const char* name, double&) { other_fields.emplace_back(name); });
      assemblies_.emplace_back(registry.parameters(), optimizers.shards(), optimizer_prefix(optimizers, position),
                               std::move(other_fields));
      first_tells_all = first_tells_all && optimizer.is_elementwise();
    }
    assemblies_.emplace_back(registry.parameters(), optimizers.shards(), master_prefix, Strings{});
    for (std::int64_t shard = 0; shard < saved.summary().shard_size; ++shard) {
      saved.read_optimizer(shard, [&](SavedValues& part) { read_pieces(part); });
      if (first_tells_all && !has_gaps()) break;
    }
    if (has_gaps()) fail({"its optimizer state has gaps"});
  }

  /// Optimizers without a rule load themselves. All get the saved options, which the caller takes back if need be.
  [[gnu::cold]] void install_what_may_refuse() {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      before_.push_back(archived_[position] ? optimizer.opaque(registry_).save() : Values{});
      if (archived_[position]) load_opaque(optimizer, optimizer_prefix(optimizers_, position));
    }
    visit_saved_options(optimizers_, [&](const std::string& key, double& value) {
      if (options_.contains(key)) value = options_.at(key).toDouble();
    });
  }

  [[gnu::cold]] void undo() {
    for (std::size_t position = 0; position < before_.size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      if (!archived_[position]) continue;
      optimizer.optimizer().state().clear();
      optimizer.opaque(registry_).load(before_[position]);
    }
  }

  [[gnu::cold]] void install() {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      for (const HeldParameter& each : optimizer.held) {
        const at::Tensor& weight = registry_.parameters()[each.index].tensor;
        if (!archived_[position]) optimizer.rule()->set_state(weight, assemblies_[position].state(each.index));
        const Values& master = assemblies_.back().state(each.index);
        optimizers_.masters().kept(each.index) = master.empty() ? at::Tensor() : master.begin()->second.toTensor();
      }
    }
    optimizers_.align_state();
    optimizers_.take_state_replaced();
  }

 private:
  [[gnu::cold]] void read_options(SavedValues& part) {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      const std::size_t saved = part.names(optimizer_prefix(optimizers_, position) + "lr/").size();
      const std::size_t own = optimizer.optimizer().param_groups().size();
      archived_.push_back(!optimizer.rule() || part.has(optimizer_prefix(optimizers_, position) + "archive"));
      if (!archived_.back() && saved != own)
        fail({"it is for an optimizer with other parameter groups: it has ", saved, ", and this one has ", own});
    }
    // Format 1 has the options of an optimizer without a rule only in its archive.
    visit_saved_options(optimizers_, [&](const std::string& key, double&) {
      if (part.has(key)) {
        options_[key] = part.read(key).toDouble();
      } else if (!archived_[0] || optimizers_.all().size() > 1) {
        fail({"it is for an optimizer with other parameter groups: it lacks ", key});
      }
    });
    if (!optimizers_.masters().enabled() && !part.names(master_prefix).empty())
      fail({"it holds master weights, and this trainer has turned them off"});
  }

  [[gnu::cold]] void read_pieces(SavedValues& part) {
    for (std::size_t position = 0; position < assemblies_.size(); ++position) {
      if (position == optimizers_.all().size() || !archived_[position]) assemblies_[position].take_from(part);
    }
  }

  bool has_gaps() const {
    return std::any_of(assemblies_.begin(), assemblies_.end(),
                       [](const PieceAssembly& each) { return each.has_gaps(); });
  }

  /// A shard that was cut as this one is holds all that this rank needs. Otherwise all are loaded, and what is not this
  /// rank's is dropped after each.
  [[gnu::cold]] void load_opaque(ManagedOptimizer& optimizer, const std::string& prefix) {
    const ShardMap& shards = optimizers_.shards();
    std::int64_t saved_shards = saved_.summary().shard_size;
    optimizer.optimizer().state().clear();
    for (std::int64_t shard = 0; shard < saved_shards; ++shard) {
      saved_.read_optimizer(shard, [&](SavedValues& part) {
        optimizer.opaque(registry_).load(
            {{"archive", part.read(prefix + "archive")}, {"groups", part.read(prefix + "groups")}});
        // Format 1 does not say what a shard owned, but cut by the same rule.
        const std::string key = prefix + "owned";
        const bool same_cut = part.has(key) ? part.read(key).toStringRef() == owned_names(optimizer, registry_, shards)
                                            : saved_shards == shards.ranks();
        if (shard == 0 && same_cut) saved_shards = 1;
      });
      for (const HeldParameter& each : optimizer.held) {
        if (!shards.owns(each.index)) optimizer.forget(registry_.parameters()[each.index].tensor);
      }
    }
    optimizer.refuse_hidden_state(registry_, shards);
  }

  OptimizerSet& optimizers_;
  const Registry& registry_;
  SavedState& saved_;
  Values options_;
  std::vector<bool> archived_;             // By optimizer: whether its own `save` wrote its state.
  std::vector<PieceAssembly> assemblies_;  // By optimizer, and last the master copies.
  std::vector<Values> before_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
