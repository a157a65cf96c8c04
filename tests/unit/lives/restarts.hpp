// The events that end a trainer or a program, and go on with another.
#pragma once

#include "events.hpp"

namespace lives {

/// The same model and optimizers get a new trainer, perhaps of other policies, and perhaps in the middle of a round.
inline std::string new_trainer(Life& life) {
  // A new trainer cuts by the new sizes.
  if (life.has_edited && life.policies.sharding != Sharding::none) return "";
  const Mix* next = &mixes()[life.dice.between(0, std::ssize(mixes()) - 1)];
  // Only whole state that the trainer can see may be cut anew, and a 16-bit model keeps needing master weights.
  const bool may_cut = life.policies.sharding == Sharding::none && !life.optimizers.hide_state();
  const bool state_fits = may_cut || life.policies.sharding == next->policies.sharding;
  if (!state_fits || next->policies.master_weights != life.policies.master_weights) next = life.mix;
  std::string words = life.dice.one_in(2) ? synchronize(life) + ", then " : "";

  unshard(life);
  life.first_setup.reset();
  life.first_rows = life.programs[0]->net->model.table_rows();
  life.mix = next;
  life.policies = next->policies;
  // The new trainer's schedule starts from the rates that the optimizers show.
  const reference::Rates shown{life.programs[0]->options(0).get_lr(), life.programs[0]->options(1).get_lr()};
  life.starting_rates = shown;
  for (const auto& program : life.programs) {
    program->trainer.reset();
    warnings::stderr_of([&] {
      program->trainer = next->make(life.current_world(), program->net, program->optimizers, life.setup.settings);
    });
  }
  if (life.loop) {
    life.loop->rates = shown;
    life.loop->begin_trainer();
  }
  return words + "a new " + headline(life.trainer());
}

/// Saves the newest program. Returns the folder, which for ranks that are alone is rank 0's.
inline std::filesystem::path save(Life& life) {
  const std::filesystem::path folder = life.folder / std::to_string(++life.checkpoints);
  const auto of_rank = [&](int r) { return std::filesystem::path(folder.string() + "-" + std::to_string(r)); };
  Program& newest = *life.programs.back();
  newest.run([&] { newest.trainer->save(of_rank(life.alone ? rank() : 0)); });
  world().barrier();
  return of_rank(0);
}

/// Takes the group sizes of the current world.
inline void fit_to_world(Life& life, Settings& settings) {
  settings.group_size = life.alone ? 1 : life.job_settings.group_size;
  settings.shard_group_size = life.alone ? 1 : life.job_settings.shard_group_size;
  settings.levels = life.job_settings.levels;
  if (life.alone) settings.levels = {{settings.levels.back().period, 1}};
}

/// A program that has loaded `folder`. It is built as the saved run began, or as that stood when it saved.
inline std::unique_ptr<Program> restart(Life& life, const std::filesystem::path& folder, std::string& words) {
  const bool as_at_first = life.first_setup && life.dice.one_in(2);
  Setup setup = as_at_first ? *life.first_setup : life.setup;
  // A function cannot be saved, and another type is refused.
  setup.settings.schedule_slope = life.setup.settings.schedule_slope;
  setup.type = life.setup.type;
  fit_to_world(life, setup.settings);
  life.first_setup = setup;
  words += as_at_first ? ", built as at the first step" : ", built as it is now";

  std::unique_ptr<Program> program = life.build(setup, life.dice.between(0, 1'000'000));
  for (int group = 0; life.starting_rates && group < 2; ++group)
    program->set_rate(group, (*life.starting_rates)[group]);
  const std::string warnings = warnings::stderr_of([&] { program->run([&] { program->trainer->load(folder); }); });
  if (!warnings.empty()) words += ", with the warning " + warnings;
  return program;
}

inline std::string resume(Life& life) {
  std::string words = "save and resume";
  // A save catches up with a move, which may round the optimizer's state, so the unbroken run has to as well.
  life.trainer().evaluate({});
  std::unique_ptr<Program> resumed = restart(life, save(life), words);
  life.programs.resize(1);
  life.programs.push_back(std::move(resumed));
  return words;
}

/// The job's checkpoint is loaded by each rank on its own, or the other way round.
inline std::string resize(Life& life) {
  if (world().size() == 1 || (life.optimizers.hide_state() && life.policies.sharding != Sharding::none)) return "";

  std::string words = synchronize(life) + (life.alone ? ", save, and resume in the job" : ", save, and resume alone");
  const std::filesystem::path folder = save(life);
  life.alone = !life.alone;
  fit_to_world(life, life.setup.settings);
  std::unique_ptr<Program> resumed = restart(life, folder, words);
  life.programs.clear();
  life.programs.push_back(std::move(resumed));
  if (life.loop) life.loop->resize(life.ranks());
  return words;
}

}  // namespace lives
