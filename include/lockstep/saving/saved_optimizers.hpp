// The optimizers' section of a checkpoint, with the master copies. docs/checkpoint-format.md lists its names.
#pragma once

#include <string>
#include <vector>

#include "lockstep/optim/optimizer_set.hpp"
#include "lockstep/saving/pieces.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr const char* master_prefix = "master:";
inline constexpr const char* shared_prefix = "shared:";

/// Calls `visit(key, value)` for each option of the optimizers, and keeps what it leaves there.
[[gnu::cold]] inline void visit_saved_options(OptimizerSet& optimizers,
                                              c10::function_ref<void(const std::string&, double&)> visit) {
  const std::vector<OptimizerGroup>& groups = optimizers.groups();
  optimizers.visit_options([&](const GroupOption& option) {
    visit(text({option.optimizer.prefix, option.name, "/", groups[option.group].name}), option.value);
  });
}

/// The names of the parameters whose state this rank keeps.
[[gnu::cold]] inline std::string owned_names(const ManagedOptimizer& optimizer, const ShardMap& shards) {
  Strings names;
  for (const HeldParameter& each : optimizer.held) {
    if (shards.owns(each.index)) names.push_back(each.name);
  }
  std::sort(names.begin(), names.end());
  return pack_strings(names);
}

[[gnu::cold]] inline Values save_optimizers(OptimizerSet& optimizers, Weights& weights) {
  optimizers.align_state();
  Values values;
  visit_saved_options(optimizers, [&](const std::string& key, double& value) { values[key] = value; });
  for (const ManagedOptimizer& optimizer : optimizers.all()) {
    if (!optimizer.rule()) {
      add_with_prefix(values, optimizer.prefix, optimizer.opaque().save());
      values[optimizer.prefix + "owned"] = owned_names(optimizer, weights.shards());
    } else {
      add_with_prefix(values, optimizer.prefix + shared_prefix, optimizer.rule()->shared_state());
    }
    for (const HeldParameter& each : optimizer.held) {
      const Span own = weights.shards().own(each.index, each.tensor.numel());
      if (optimizer.rule())
        save_pieces(values, optimizer.prefix, each.name, optimizer.rule()->state_of(each.tensor), own);
      const at::Tensor& master = weights.masters()[each.index];
      if (master.defined()) save_pieces(values, master_prefix, each.name, {{"weights", master}}, own);
    }
  }
  return values;
}

/// The optimizers' state, read and checked.
class PendingOptimizers {
 public:
  [[gnu::cold]] PendingOptimizers(OptimizerSet& optimizers, Weights& weights, SavedState& saved)
      : optimizers_(optimizers),
        weights_(weights),
        saved_(saved),
        masters_(weights.parameters(), weights.shards(), master_prefix, {}) {
    if (saved.summary().optimizer != optimizers.name())
      fail({"it is for the optimizer ", saved.summary().optimizer, ", not ", optimizers.name()});
    for (ManagedOptimizer& optimizer : optimizers.all()) {
      Strings options;
      if (!optimizer.optimizer().param_groups().empty())
        optimizer.visit_options(0, [&](const char* name, double&) { options.emplace_back(name); });
      pending_.push_back(
          {optimizer, PieceAssembly(weights.parameters(), weights.shards(), optimizer.prefix, std::move(options))});
    }
    saved.read_optimizer(0, [&](SavedValues& part) { read_options(part); });

    // Each piece of an elementwise rule's state has a counterpart in every shard, so the first tells what there is.
    for (std::int64_t shard = 0; shard < saved.summary().shard_size; ++shard) {
      saved.read_optimizer(shard, [&](SavedValues& part) { read_pieces(part); });
      if (optimizers.all_elementwise() && !has_gaps()) break;
    }
    if (has_gaps()) fail({"its optimizer state has gaps"});
  }

  /// Optimizers without a rule load themselves. All get the saved options, which the caller takes back if need be.
  [[gnu::cold]] void install_what_may_refuse() {
    for (Pending& each : pending_) {
      if (!each.archived) continue;
      each.before = each.optimizer.opaque().save();
      load_archives(each.optimizer);
    }
    visit_saved_options(optimizers_, [&](const std::string& key, double& value) {
      if (options_.contains(key)) value = options_.at(key).toDouble();
    });
  }

  [[gnu::cold]] void undo() {
    for (const Pending& each : pending_) {
      if (!each.before.empty()) each.optimizer.opaque().replace_state(each.before);
    }
  }

  [[gnu::cold]] void install() {
    optimizers_.accept_shapes();
    for (const Pending& each : pending_) {
      if (!each.archived) each.optimizer.rule()->set_shared_state(each.shared);
      for (const HeldParameter& held : each.optimizer.held) {
        if (!each.archived) each.optimizer.rule()->set_state(held.tensor, each.pieces.state(held.index));
        const Values& master = masters_.state(held.index);
        weights_.masters()[held.index] = master.empty() ? at::Tensor() : master.begin()->second.toTensor();
      }
    }
    optimizers_.align_state();
    optimizers_.take_state_replaced();
  }

 private:
  struct Pending {
    ManagedOptimizer& optimizer;
    PieceAssembly pieces;
    bool archived = false;  // Whether its own `save` wrote its state, in place of the pieces.
    Values shared = {};
    Values before = {};  // Its archive as it was, once that is being replaced.
  };

  [[gnu::cold]] void read_options(SavedValues& part) {
    for (Pending& each : pending_) {
      const std::size_t saved = part.names(each.optimizer.prefix + "lr/").size();
      const std::size_t own = each.optimizer.optimizer().param_groups().size();
      each.archived = !each.optimizer.rule() || part.has(each.optimizer.prefix + "archive");
      each.shared = part.read_all(each.optimizer.prefix + shared_prefix);
      if (!each.archived && saved != own) {
        fail({"it is for an optimizer with other parameter groups: it has ", saved, ", and this one has ", own,
              "; add the groups at the program's start, with their parameters frozen until they are to train"});
      }
    }
    // Format 1 has the options of an optimizer without a rule only in its archive.
    visit_saved_options(optimizers_, [&](const std::string& key, double&) {
      if (part.has(key)) {
        options_[key] = part.read(key).toDouble();
      } else if (!pending_[0].archived || pending_.size() > 1) {
        fail({"it is for an optimizer with other parameter groups: it lacks ", key});
      }
    });
    if (!weights_.uses_masters() && !part.names(master_prefix).empty())
      fail({"it holds master weights, and this trainer has turned them off"});
  }

  [[gnu::cold]] void read_pieces(SavedValues& part) {
    for (Pending& each : pending_) {
      if (!each.archived) each.pieces.take_from(part);
    }
    masters_.take_from(part);
  }

  bool has_gaps() const {
    return masters_.has_gaps() || std::ranges::any_of(pending_, &PieceAssembly::has_gaps, &Pending::pieces);
  }

  /// A shard that was cut as this one is holds all that this rank needs. Otherwise all are loaded, and what is not this
  /// rank's is dropped after each.
  [[gnu::cold]] void load_archives(ManagedOptimizer& optimizer) {
    const std::string& prefix = optimizer.prefix;
    std::int64_t saved_shards = saved_.summary().shard_size;
    optimizer.optimizer().state().clear();
    for (std::int64_t shard = 0; shard < saved_shards; ++shard) {
      saved_.read_optimizer(shard, [&](SavedValues& part) {
        optimizer.opaque().load({{"archive", part.read(prefix + "archive")}, {"groups", part.read(prefix + "groups")}});
        // Format 1 does not say what a shard owned, but cut by the same rule.
        const std::string key = prefix + "owned";
        const bool same_cut = part.has(key) ? part.read(key).toStringRef() == owned_names(optimizer, weights_.shards())
                                            : saved_shards == weights_.shards().ranks();
        if (shard == 0 && same_cut) saved_shards = 1;
      });
      optimizer.forget_other_shards();
    }
    optimizer.refuse_hidden_state();
  }

  OptimizerSet& optimizers_;
  Weights& weights_;
  SavedState& saved_;
  PieceAssembly masters_;
  std::vector<Pending> pending_;
  Values options_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
