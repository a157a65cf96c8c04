// Every policy in one plain loop: all replicas in one process, in double, with nothing of lockstep's.
#pragma once

#include "averaging.hpp"
#include "power_sgd.hpp"

namespace reference {

class Loop {
 public:
  std::vector<Replica> replicas;
  Rates rates = initial_rates;  // Before the schedule's factor.

  /// It borrows the policies and the settings.
  Loop(const Model& model, int ranks, const Optimizers& optimizers, const Policies& policies, const Settings& settings)
      : optimizers_(optimizers), policies_(policies), settings_(settings), averaging_(policies, settings) {
    for (int rank = 0; rank < ranks; ++rank) replicas.push_back({model.clone()});
    begin_trainer();
  }

  std::int64_t steps() const { return steps_; }
  bool in_sync() const { return averaging_.in_sync(); }

  /// A new trainer keeps rank 0's model, and the optimizer state of the first of the ranks that will share a gradient.
  void begin_trainer() {
    averaging_ = Averaging(policies_, settings_);
    const Model first = replicas[0].model.clone();
    const std::size_t sharing = averaging_.sharing_ranks(0, std::ssize(replicas));
    for (std::size_t rank = 0; rank < replicas.size(); ++rank) {
      Replica& replica = replicas[rank];
      replica.take_buffers(first, policies_);
      replica = {.model = {first.clone().weights, replica.model.buffers},
                 .moments = replicas[rank - rank % sharing].moments};
      replica.moments.resize(first.weights.size());
      replica.forget_low_bits();
      start_power_sgd(replica, settings_);
    }
    plateau_ = {};
    steps_ = 0;
  }

  /// A checkpoint of equal replicas is loaded by another number of ranks.
  void resize(int ranks) {
    share(&Replica::residuals);
    const Replica first = replicas[0].clone();
    replicas.clear();
    for (int rank = 0; rank < ranks; ++rank) replicas.push_back(first.clone());
    // Local buffers are never copied, so a new rank keeps those that it was built with.
    for (int rank = 1; policies_.local_buffers && rank < ranks; ++rank)
      replicas[rank].model.buffers[cache_buffer].zero_();
  }

  /// `windows` are by rank.
  void step(std::span<const Window> windows) {
    for (Replica& replica : replicas) {
      if (steps_ == 0) replica.averages = replica.weights_and_buffers();
    }
    const bool local = averaging_.is_local(steps_);
    if (local && steps_ > 0 && !averaging_.is_local(steps_ - 1)) share(&Replica::residuals);
    if (local) averaging_.before_local_step(replicas[0]);
    const std::size_t size = averaging_.sharing_ranks(steps_, std::ssize(replicas));
    for (std::size_t first = 0; first < replicas.size(); first += size)
      step_group(Group(replicas).subspan(first, size), windows.subspan(first, size), local);
    ++steps_;
    if (local) averaging_.after_local_step(replicas, steps_);

    for (Replica& replica : replicas) {
      const Tensors now = replica.weights_and_buffers();
      for (std::size_t i = 0; !replica.outcome.skipped && i < now.size(); ++i)
        replica.averages[i] = settings_.decay * replica.averages[i] + (1 - settings_.decay) * now[i];
    }
    if (local && in_sync()) share(&Replica::averages);
  }

  void synchronize() {
    if (in_sync()) return;
    averaging_.synchronize(replicas);
    share(&Replica::averages);
  }

  void edit_rows(std::size_t i, const Tensor& keep, const Tensor& appended) {
    averaging_.edit_rows(i, keep, appended);
    for (Replica& replica : replicas) {
      const bool trains = replica.model.weights[i].requires_grad();
      edit(replica.model.weights[i], keep, appended);
      replica.model.weights[i].requires_grad_(trains);
      edit(replica.exact[i], keep, appended);
      if (!replica.averages.empty()) edit(replica.averages[i], keep, appended);
      Moments& moments = replica.moments[i];
      for (Tensor* kept : {&moments.first, &moments.second, &moments.largest_second, &replica.residuals[i]})
        edit(*kept, keep, 0 * appended);
    }
  }

  void observe(double value) {
    if (!plateau_.reduces(value, settings_)) return;
    for (double& rate : rates) rate *= plateau_factor;
  }

  Sums evaluate(std::span<const Window> batches) const {
    const Model model = synchronized_model();
    std::vector<Sums> parts;
    for (std::size_t rank = 0; rank < replicas.size(); ++rank)
      parts.push_back(sweep(model, batches[rank], policies_.autocast, /*training=*/false));
    return add_up(parts);
  }

  Tensor predict(const Sample& sample) const {
    const Model model = synchronized_model();
    const auto forward = [&] { return model.outputs(sample, /*training=*/false).detach(); };
    return under_autocast(sample.x.device(), policies_.autocast, forward);
  }

 private:
  /// What `synchronize` would give.
  Model synchronized_model() const {
    Loop copy = *this;
    for (Replica& replica : copy.replicas) replica = replica.clone();
    copy.synchronize();
    return copy.replicas[0].model;
  }

  void step_group(Group group, std::span<const Window> windows, bool local) {
    std::vector<Model> moved;  // Copies, whose buffers the first sweep moves.
    for (std::size_t rank = 0; rank < group.size(); ++rank) {
      moved.push_back(group[rank].model.clone());
      group[rank].ran = group[rank].ran || (local && !windows[rank].empty());
    }
    const std::vector<Sums> first = sweep_all(moved, windows, policies_);
    Outcome outcome{.sums = add_up(first), .ranks = std::ssize(group)};
    std::vector<Model> uphill;
    for (std::size_t rank = 0; policies_.sweeps != Sweeps::one && rank < group.size(); ++rank) {
      const Sums& along = policies_.sweeps == Sweeps::global_sam ? outcome.sums : first[rank];
      uphill.push_back(perturbed(moved[rank], along, settings_));
    }
    const std::vector<Sums> last = uphill.empty() ? first : sweep_all(uphill, windows, policies_);
    Sums sum = add_up(last);

    const bool finite = std::isfinite(outcome.sums.norm() + sum.norm());
    const bool bad = policies_.skip_non_finite && !(finite && std::isfinite(outcome.sums.total));
    const bool vetoed = policies_.veto && vetoes(steps_) && &group.back() == &replicas.back();
    outcome.skipped = sum.count == 0 || bad || vetoed || (policies_.scales_loss() && !finite);
    if (!bad) keep_buffers(group, moved, windows);
    if (!outcome.skipped) {
      for (Tensor& gradient : sum.gradients) gradient = gradient.defined() ? gradient / sum.count : gradient;
      if (policies_.power_sgd && steps_ >= settings_.warmup)
        apply_power_sgd(group, last, sum.count, settings_, sum.gradients);
      outcome.grad_norm = sum.norm();
      update(group, sum.gradients, outcome.grad_norm, local);
    }
    for (Replica& replica : group) {
      if (sum.count > 0) replica.loss_scale.adapt(finite, settings_);
      replica.outcome = outcome;
    }
  }

  void keep_buffers(Group group, const std::vector<Model>& moved, std::span<const Window> windows) const {
    std::size_t source = policies_.cross_rank ? busiest(windows) : 0;
    while (source + 1 < group.size() && windows[source].empty()) ++source;
    for (std::size_t rank = 0; rank < group.size(); ++rank) {
      group[rank].take_buffers(moved[rank], Policies{});
      group[rank].take_buffers(moved[source], policies_);
    }
  }

  void update(Group group, const Tensors& gradients, double norm, bool local) {
    const double clip = policies_.clip_norm ? std::min(1.0, settings_.max_norm / (norm + 1e-6)) : 1;
    const double factor = policies_.schedule ? schedule_factor(settings_.schedule_slope, steps_) : 1;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      if (local) averaging_.note_local_update(i);
      const OptimizerKind kind =
          optimizers_.muon && i == muon_weight ? OptimizerKind{Formula::muon} : optimizers_.kinds[i % 2];
      for (Replica& replica : group) {
        replica.set_weight(i,
                           replica.moments[i].step(kind, rates[i % 2] * factor, replica.exact[i], clip * gradients[i]));
      }
    }
  }

  /// Replaces each tensor of a list with its mean over all ranks.
  void share(Tensors Replica::* list) {
    for (std::size_t i = 0; i < (replicas[0].*list).size(); ++i) {
      const Tensor mean = mean_of(replicas, list, i);
      for (Replica& replica : replicas) (replica.*list)[i] = mean;
    }
  }

  Optimizers optimizers_;
  const Policies& policies_;
  const Settings& settings_;
  Averaging averaging_;
  Plateau plateau_;
  std::int64_t steps_ = 0;
};

}  // namespace reference
