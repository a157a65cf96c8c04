// Who goes into a checkpoint, and what is kept from one save to the next.
#pragma once

#include "lockstep/checkpoint/background.hpp"
#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/checkpoint/load.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Checkpointer::Impl {
  /// A module, or else another trainer.
  struct Companion {
    std::string name;
    std::shared_ptr<SavedModule> module;
    std::weak_ptr<Impl> trainer;
  };

  Impl(Job& its_job, Checkpointable& its_trainer) : job(its_job), trainer(its_trainer) {}

  Job& job;
  Checkpointable& trainer;
  std::vector<Companion> companions;
  std::vector<std::shared_ptr<File>> reservations;
  Staging staging;
  std::shared_ptr<BackgroundSave> background;

  void add(Companion companion) {
    if (companion.name.empty()) fail({"checkpoint_with() needs a name, and this one is empty"});
    for (const Companion& each : companions) {
      if (each.name == companion.name) fail({"checkpoint_with() was given the name '", each.name, "' twice"});
    }
    companions.push_back(std::move(companion));
  }

  void wait() {
    if (const auto running = std::exchange(background, nullptr)) running->finish(job.world());
  }

  /// The start of a save or a load. The ranks must agree on `facts`, and on who takes part.
  [[gnu::cold]] CheckpointMembers enter(const char* what, Strings facts) {
    trainer.enter(what);
    wait();
    CheckpointMembers members{{"", &trainer}};
    run_on_all_ranks(job.world(), {what}, [&] {
      for (const Companion& companion : companions) {
        const std::shared_ptr<Impl> other = companion.trainer.lock();
        if (!companion.module && !other) fail({"the trainer '", companion.name, "' of checkpoint_with() is destroyed"});
        if (other && !other->companions.empty()) {
          fail({"the trainer '", companion.name,
                "' has called checkpoint_with() too; give everything to the one trainer that saves"});
        }
        members.push_back({companion.name, other ? &other->trainer : companion.module.get()});
        members.back().state->enter(what);
        facts.push_back(text({"checkpoint_with '", companion.name, "'"}));
      }
    });
    agree(job.world(), facts, {what}, "the ranks' checkpoints differ");
    return members;
  }

  CheckpointMembers enter_save(const char* what, const SaveOptions& options) {
    return enter(what, {text({"background ", options.background}), text({"omit_frozen ", options.omit_frozen})});
  }

  /// A run that makes a folder for each save must not run out of descriptors, so only the last few stay reserved.
  void keep(const std::shared_ptr<File>& reservation) {
    std::erase(reservations, reservation);
    reservations.push_back(reservation);
    if (reservations.size() > 3) reservations.erase(reservations.begin());
  }
};

LOCKSTEP_INLINE Checkpointer::Checkpointer(World& world, Checkpointable& trainer)
    : impl_(std::make_shared<Impl>(job_of(world), trainer)) {}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, const Model& module) {
  if (module.empty()) fail({"checkpoint_with() was given an empty handle as '", name, "'; construct the module first"});
  impl_->add({name, std::make_shared<SavedModule>(module), {}});
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, Checkpointer& trainer) {
  if (&trainer == this) fail({"checkpoint_with() was given its own trainer as '", name, "'"});
  if (&trainer.impl_->job != &impl_->job)
    fail({"checkpoint_with() was given a trainer of another World as '", name, "'"});
  impl_->add({name, nullptr, trainer.impl_});
}

LOCKSTEP_INLINE void Checkpointer::save(const Strings& folders, const Values& extra, const SaveOptions& options) {
  constexpr const char* what = "trainer.save()";
  const CheckpointMembers members = impl_->enter_save(what, options);
  const at::NoGradGuard no_grad;
  Communicator& world = impl_->job.world();
  if (!options.background) impl_->staging.keep_only({});
  const PartContents contents =
      Selection(world, members, options.omit_frozen, what).take(extra, options.background ? &impl_->staging : nullptr);
  const auto running = std::make_shared<BackgroundSave>();
  for (const std::string& folder : folders) {
    Save& save = running->saves.emplace_back();
    save.begin(world, members, folder, contents);
    impl_->keep(save.reservation());
    if (options.background) continue;
    save.write();
    save.finish(world);
  }
  if (!options.background) return;
  run_on_all_ranks(world, {what}, [&] { running->start(impl_->job.preferences().timeout); });
  impl_->background = running;
}

LOCKSTEP_INLINE void Checkpointer::prepare_save(const SaveOptions& options) {
  constexpr const char* what = "trainer.prepare_save()";
  const CheckpointMembers members = impl_->enter_save(what, options);
  const at::NoGradGuard no_grad;
  if (options.background) Selection(impl_->job.world(), members, options.omit_frozen, what).reserve(impl_->staging);
}

LOCKSTEP_INLINE std::optional<Values> Checkpointer::resume(const std::string& folder) {
  const CheckpointMembers members = impl_->enter("trainer.load()", {});
  const at::NoGradGuard no_grad;
  for (int attempt = 1;; ++attempt) {
    Load load(impl_->job.world(), members);
    try {
      std::optional<Values> extra = load.run(folder);
      for (const CheckpointMember& member : members) member.state->note_start();
      return extra;
    } catch (const Error&) {
      if (attempt == CheckpointReader::most_attempts || !load.overtaken()) throw;
    }
  }
}

LOCKSTEP_INLINE Values Checkpointer::load(const std::string& folder) {
  if (auto extra = resume(folder)) return std::move(*extra);
  fail({"there is no checkpoint in ", folder});
}

LOCKSTEP_INLINE void Checkpointer::wait_for_save() {
  impl_->trainer.enter("trainer.wait_for_save()");
  impl_->wait();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
