// What can happen in a life. Each event acts on the programs and on the reference, and returns what it did in words,
// or nothing if it cannot happen now.
#pragma once

#include "life.hpp"

namespace lives {

inline Tensor scores_of(const ls::StepResult& result) {
  const auto metric = result.metrics.find("branch rows");
  return numbers_of(
      {result.count, result.loss.item<double>(), metric == result.metrics.end() ? NAN : metric->second.item<double>()});
}

inline Tensor scores_of(const reference::Sums& sums) {
  return numbers_of({sums.count, sums.total / sums.count, sums.branch_rows / sums.branch_batches});
}

inline std::string in_words(const std::vector<reference::Window>& windows) {
  std::string words;
  for (const reference::Window& window : windows) {
    words += " [";
    for (const Sample& sample : window) {
      words += " " + std::to_string(sample.rows()) + (sample.takes_branch ? "+branch" : "") +
               (sample.spoils_gradient ? "+spoilt" : "") + (sample.x.isnan().any().item<bool>() ? "+NaN" : "");
    }
    words += " ]";
  }
  return words;
}

/// Gives each batch the noise that its rank is about to draw: once, however often the step runs it. Returns each rank's
/// next draw after that.
inline std::vector<double> foresee_noise(Life& life, std::vector<reference::Window>& windows) {
  const std::vector<Tensor> states = life.current_world().gather(life.programs[0]->random_state);
  std::vector<double> next;
  for (std::size_t r = 0; r < windows.size(); ++r) {
    at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
    generator.set_state(states[r].cpu().clone());
    for (Sample& sample : windows[r]) sample.noise = life.policies.capture ? 1 : reference::draw_noise(generator);
    next.push_back(reference::draw_noise(generator));
  }
  return next;
}

inline std::string step(Life& life) {
  if (!life.first_setup) life.first_setup = life.setup;
  auto windows = life.dice.windows(life.ranks(), life.setup.settings.batches, life.policies);
  const std::vector<double> next_draws = foresee_noise(life, windows);
  const bool has_norm = life.policies.clip_norm || life.policies.skip_non_finite || life.policies.scales_loss();
  life.ask([&](Program& program) {
    const ls::StepResult result = program.trainer->step(windows[life.current_world().rank()]);
    const double norm = has_norm && !result.skipped ? result.grad_norm.item<double>() : 0;
    return torch::cat({numbers_of({result.skipped ? 1.0 : 0.0, 1.0 * result.ranks, norm, reference::draw_noise()}),
                       scores_of(result)});
  });
  if (life.loop) {
    // In bf16, a sparse and a dense gradient are rounded differently.
    for (reference::Replica& replica : life.loop->replicas) replica.model.sparse = life.programs[0]->net->model.sparse;
    life.loop->step(windows);
    for (int r = 0; r < life.ranks(); ++r) {
      const reference::Outcome& outcome = life.loop->replicas[r].outcome;
      const Tensor numbers = numbers_of({outcome.skipped ? 1.0 : 0.0, static_cast<double>(outcome.ranks),
                                         has_norm ? outcome.grad_norm : 0, next_draws[r]});
      life.expect(torch::cat({numbers, scores_of(outcome.sums)}), life.judge.loose_tolerance());
    }
  }
  return "step on rows" + in_words(windows);
}

inline std::string evaluate(Life& life) {
  const auto batches = life.dice.windows(life.ranks(), 3, Policies{});
  life.ask(
      [&](Program& program) { return scores_of(program.trainer->evaluate(batches[life.current_world().rank()])); });
  if (life.loop) life.expect(scores_of(life.loop->evaluate(batches)), life.judge.loose_tolerance());
  return "evaluate on rows" + in_words(batches);
}

inline std::string predict(Life& life) {
  const Sample rows = life.dice.sample(life.dice.between(1, 9));
  life.ask([&](Program& program) {
    ls::Sampler sampler(life.current_world(), rows.rows(), {.batch_size = 2, .shuffle = false});
    return program.trainer->predict(sampler, rows);
  });
  // A 16-bit kernel may round otherwise for another number of rows.
  const double least = life.setup.type == torch::kBFloat16 ? 0x1p-6 : 0;
  if (life.loop) life.expect(life.loop->predict(rows), std::max(least, life.judge.loose_tolerance()));
  return "predict " + std::to_string(rows.rows()) + " rows";
}

inline std::string synchronize(Life& life) {
  for (const auto& program : life.programs) program->trainer->synchronize();
  if (life.loop) life.loop->synchronize();
  return "synchronize";
}

inline void unshard(Life& life) {
  for (const auto& program : life.programs) program->trainer->unshard();
}

inline void apply_setup(Life& life) {
  unshard(life);
  for (const auto& program : life.programs) life.setup.apply_to(program->net->model);
  if (!life.loop) return;
  for (reference::Replica& replica : life.loop->replicas) life.setup.apply_to(replica.model);
}

inline std::string freeze_or_thaw(Life& life) {
  const std::int64_t weight = life.dice.between(0, life.tiny ? 1 : 5);
  const unsigned frozen = life.setup.frozen ^ 1U << weight;
  if (life.tiny && frozen == 3) return "";
  life.setup.frozen = frozen;
  apply_setup(life);
  return std::string(frozen >> weight & 1U ? "freeze " : "thaw ") + reference::weight_names[weight];
}

inline std::string move(Life& life) {
  const bool masters = life.policies.master_weights;
  const torch::Dtype other = masters ? torch::kBFloat16 : torch::kFloat64;
  life.setup.type = life.setup.type == torch::kFloat32 ? other : torch::kFloat32;
  apply_setup(life);
  if (masters) {
    // The master copies' low bits are gone as soon as a trainer has seen the move.
    for (const auto& program : life.programs) program->trainer->evaluate({});
    for (int r = 0; life.loop && r < life.ranks(); ++r) life.loop->replicas[r].forget_low_bits();
  }
  return std::string("move to ") + c10::toString(life.setup.type);
}

inline std::string edit_weight(Life& life) {
  if (!life.trainer().in_sync()) return "";
  const std::int64_t i = life.dice.between(0, life.tiny ? 1 : 5);
  unshard(life);
  for (const auto& program : life.programs) program->net->model.weights[i].detach().mul_(0.5);
  if (life.loop) {
    for (reference::Replica& replica : life.loop->replicas)
      replica.set_weight(i, reference::in_double(replica.model.weights[i]) / 2);
  }
  return std::string("halve ") + reference::weight_names[i];
}

/// The table keeps a row for each token, at least.
inline std::string edit_rows(Life& life) {
  if (life.tiny || life.optimizers.hide_state() || life.policies.shards_weights) return "";
  constexpr std::size_t table = reference::table_weight;
  const std::int64_t added = life.dice.between(0, 2);
  std::vector<std::int64_t> kept(life.dice.between(reference::vocabulary - added, 4));
  for (std::int64_t& row : kept) row = life.dice.between(0, life.programs[0]->net->model.weights[table].size(0) - 1);
  const Tensor keep = torch::tensor(kept).to(world().device());
  // These have few bits, so that every type holds them.
  const Tensor appended = (torch::arange(6 * added, torch::kFloat64) % 5 / 4 - 0.5).view({added, 6}).to(keep.device());
  for (const auto& program : life.programs)
    program->trainer->edit_rows(program->net->model.weights[table], keep, appended);
  if (life.loop) life.loop->edit_rows(table, keep, appended);
  life.has_edited = true;
  return "keep " + std::to_string(kept.size()) + " rows of the table, and add " + std::to_string(added);
}

/// The resumed run's must be the unbroken one's.
inline std::string read_published(Life& life) {
  if (!life.trainer().publish) return "";
  life.ask([&](Program& program) {
    const Net actor(reference::Model::draw(life.tiny, 0));
    program.trainer->publish->subscribe().update(actor);
    return flat(actor->model.weights);
  });
  return "read the published weights";
}

inline std::string change_rate(Life& life) {
  const std::int64_t group = life.dice.between(0, 1);
  const bool grows = life.programs[0]->options(group).get_lr() < 0.015;
  for (const auto& program : life.programs)
    program->set_rate(group, program->options(group).get_lr() * (grows ? 1.5 : 0.7));
  if (life.loop) life.loop->rates[group] *= grows ? 1.5 : 0.7;
  return (grows ? "raise the rate of group " : "lower the rate of group ") + std::to_string(group);
}

inline std::string change_settings(Life& life) {
  life.dice.change(life.setup.settings);
  const bool assign = life.dice.one_in(2);
  for (const auto& program : life.programs) program->trainer->change(life.setup.settings, assign);
  return (assign ? "assign new policies: " : "change the settings: ") + headline(life.trainer());
}

inline std::string observe(Life& life) {
  if (!life.policies.plateau) return "";
  std::string words = "observe";
  for (std::int64_t left = life.dice.between(1, 3); left > 0; --left) {
    const double value = life.dice.one_of({1, 2, 3});
    for (const auto& program : life.programs) program->trainer->plateau->observe(value);
    if (life.loop) life.loop->observe(value);
    words += " " + std::to_string(value);
  }
  return words;
}

inline std::string swap_in_averages(Life& life) {
  if (!life.policies.ema || life.trainer().steps() == 0) return "";
  const Settings& settings = life.setup.settings;
  life.ask([&](Program& program) {
    const auto guard = program.trainer->ema->swap_in();
    Tensor averages;
    program.trainer->reading([&] { averages = averaged_part(program.net->model, settings); });
    return averages;
  });
  if (life.loop) {
    for (const reference::Replica& replica : life.loop->replicas)
      life.expect(averaged_part(replica.averages, settings), life.averages_tolerance(), life.setup.type);
  }
  return "swap in the averages";
}

}  // namespace lives
