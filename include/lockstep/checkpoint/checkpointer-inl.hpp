// Who goes into a checkpoint, and what is kept from one save to the next.
#pragma once

#include "lockstep/checkpoint/background.hpp"
#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/checkpoint/finite.hpp"
#include "lockstep/checkpoint/load.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Checkpointer::Impl {
  /// `module` is for all but another trainer.
  struct Companion {
    std::string name;
    std::shared_ptr<Checkpointable> module;
    std::weak_ptr<Impl> trainer;
  };

  static constexpr const char* saving = "trainer.save()";

  Impl(Job& its_job, Checkpointable& its_trainer) : job(its_job), trainer(its_trainer) {}

  Job& job;
  Checkpointable& trainer;
  std::vector<Companion> companions;
  std::vector<std::shared_ptr<File>> reservations;
  Staging staging;
  std::shared_ptr<BackgroundSave> background;
  FiniteCheck finite;
  std::optional<Loaded> loaded;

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

  CheckpointMembers list_members() {
    CheckpointMembers members{{"", &trainer}};
    for (const Companion& companion : companions) {
      const std::shared_ptr<Impl> other = companion.trainer.lock();
      if (!companion.module && !other) fail({"the trainer '", companion.name, "' of checkpoint_with() is destroyed"});
      if (other && !other->companions.empty()) {
        fail({"the trainer '", companion.name,
              "' has called checkpoint_with() too; give everything to the one trainer that saves"});
      }
      members.push_back({companion.name, other ? &other->trainer : companion.module.get()});
    }
    return members;
  }

  /// The start of a save or a load. The ranks must agree on `facts`, and on who takes part.
  [[gnu::cold]] CheckpointMembers enter(const char* what, Strings facts) {
    trainer.enter(what);
    wait();
    CheckpointMembers members;
    run_on_all_ranks(job.world(), {what}, [&] {
      members = list_members();
      for (std::size_t i = 1; i < members.size(); ++i) {
        members[i].state->enter(what);
        facts.push_back(text({"checkpoint_with '", members[i].name, "'"}));
      }
    });
    agree(job.world(), facts, {what}, "the ranks' checkpoints differ");
    return members;
  }

  CheckpointMembers enter_save(const char* what, const SaveOptions& options) {
    return enter(what, {text({"background ", options.background}), text({"omit_frozen ", options.omit_frozen})});
  }

  [[gnu::cold]] void refuse_non_finite(const CheckpointMembers& members) const {
    const std::string name = finite.first_spoilt(members);
    if (name.empty()) return;
    fail({name, " has a NaN or an infinity, so the run has diverged, and no checkpoint is replaced with it. ",
          "Go on from the last with a lower rate, or skip such steps with SkipNonFinite"});
  }

  bool fits_in(const std::string& folder) const {
    const FitHistory history = FitHistories::of_process().of(identity_of({{"", &trainer}}));
    return history.folders.contains(FitHistory::key_of(folder));
  }

  /// A save by hand to the folder of a `fit` would take that run's place, which therefore moves to a series first.
  [[gnu::cold]] static void make_room_beside_fit(const std::string& folder) {
    const Series series(folder);
    if (series.newest(series.marked_steps()).empty()) series.add_copy_of(folder);
  }

  [[gnu::cold]] void save(const CheckpointMembers& members, const Strings& folders, const Values& extra,
                          const SaveOptions& options) {
    const at::NoGradGuard no_grad;
    Communicator& world = job.world();
    if (!options.background) staging.keep_only({});
    const PartContents contents =
        Selection(world, members, options.omit_frozen, saving).take(extra, options.background ? &staging : nullptr);
    for (std::size_t i = 0; i < members.size(); ++i) {
      if (!contents.members[i].has_one_replica()) members[i].state->check_replicas();
    }
    const auto running = new_shared<BackgroundSave>();
    for (const std::string& folder : folders) {
      Save& save = running->saves.emplace_back();
      save.begin(world, members, folder, contents);
      keep(save.reservation());
      if (options.background) continue;
      save.write();
      save.finish(world);
    }
    if (!options.background) return;
    run_on_all_ranks(world, {saving}, [&] { running->start(job.preferences().timeout); });
    background = running;
  }

  /// A run that makes a folder for each save must not run out of descriptors, so only the last few stay reserved.
  void keep(const std::shared_ptr<File>& reservation) {
    std::erase(reservations, reservation);
    reservations.push_back(reservation);
    if (reservations.size() > 3) reservations.erase(reservations.begin());
  }
};

LOCKSTEP_INLINE Checkpointer::Checkpointer(World& world, Checkpointable& trainer)
    : impl_(new_shared<Impl>(job_of(world), trainer)) {}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, const Model& module) {
  if (module.empty()) fail({"checkpoint_with() was given an empty handle as '", name, "'; construct the module first"});
  impl_->add({name, new_shared<SavedModule>(module), {}});
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, Checkpointer& trainer) {
  if (&trainer == this) fail({"checkpoint_with() was given its own trainer as '", name, "'"});
  if (&trainer.impl_->job != &impl_->job)
    fail({"checkpoint_with() was given a trainer of another World as '", name, "'"});
  impl_->add({name, nullptr, trainer.impl_});
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, torch::optim::LRScheduler& scheduler) {
  impl_->add({name, new_shared<SavedScheduler>(scheduler), {}});
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, RankStateHandle state) {
  impl_->add({name, new_shared<SavedRankState>(std::move(state), impl_->job.rank(), impl_->job.size()), {}});
}

LOCKSTEP_INLINE std::vector<const RankStateHandle*> Checkpointer::rank_states() const {
  std::vector<const RankStateHandle*> all;
  for (const Impl::Companion& each : impl_->companions) {
    if (each.module && each.module->rank_state()) all.push_back(each.module->rank_state());
  }
  return all;
}

LOCKSTEP_INLINE void Checkpointer::save(const std::string& path, const Values& extra, const SaveOptions& options) {
  const CheckpointMembers members = impl_->enter_save(Impl::saving, options);
  const std::string folder = FitHistories::of_process().as_it_was(path);
  run_on_all_ranks(impl_->job.world(), {Impl::saving}, [&] {
    if (!impl_->finite.has_start()) impl_->finite.note_start(members);
    // A diverged run may be saved to a new folder, to be examined.
    if (has_checkpoint(folder)) impl_->refuse_non_finite(members);
    if (impl_->job.rank() == 0 && has_checkpoint(folder) && (folder != path || impl_->fits_in(path))) {
      if (folder == path) Impl::make_room_beside_fit(folder);
      claim(folder);
    }
  });
  impl_->save(members, {folder}, extra, options);
}

LOCKSTEP_INLINE void Checkpointer::save_all(const Strings& folders, const Values& extra, const SaveOptions& options) {
  const CheckpointMembers members = impl_->enter_save(Impl::saving, options);
  run_on_all_ranks(impl_->job.world(), {Impl::saving}, [&] { impl_->refuse_non_finite(members); });
  impl_->save(members, folders, extra, options);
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
      impl_->finite.note_start(members);
      if (extra)
        impl_->loaded = {folder, load.manifest().generation, load.manifest().members[0].summary.steps, load.left_out()};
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

LOCKSTEP_INLINE std::optional<Checkpointer::Loaded> Checkpointer::take_loaded() {
  return std::exchange(impl_->loaded, std::nullopt);
}

LOCKSTEP_INLINE Values Checkpointer::load_for_fit(const std::string& folder, const std::optional<Loaded>& loaded,
                                                  c10::function_ref<void()> undone) {
  PendingTensors as_they_are;
  const CheckpointMembers members = impl_->enter("trainer.fit()", {});
  run_on_all_ranks(impl_->job.world(), {"trainer.fit()"}, [&] {
    const at::NoGradGuard no_grad;
    if (!loaded || Folder(folder).manifest().value_or(Manifest{}).generation != loaded->generation) return;
    for (const CheckpointMember& member : members) as_they_are.keep(member.state->tensors(), loaded->left_out);
  });
  undone();
  const at::NoGradGuard no_grad;
  Values extra = load(folder);
  as_they_are.install();
  impl_->loaded.reset();
  return extra;
}

LOCKSTEP_INLINE Tensors Checkpointer::model() const { return identity_of({{"", &impl_->trainer}}); }
LOCKSTEP_INLINE Tensors Checkpointer::trained_weights() const {
  return tensors_of(impl_->trainer.tensors().parameters);
}

LOCKSTEP_INLINE void Checkpointer::claim(const std::string& folder) {
  if (const auto manifest = Folder(folder).manifest()) Ownership::of_process().claim(manifest->writer, model());
}

LOCKSTEP_INLINE std::uint64_t Checkpointer::begin_fit() {
  constexpr const char* what = "trainer.fit()";
  const CheckpointMembers members = impl_->enter(what, {});
  Hash settings;
  run_on_all_ranks(impl_->job.world(), {what}, [&] {
    for (const CheckpointMember& member : members) settings.word(member.state->begin_fit());
    impl_->finite.note_start(members);
  });
  return settings.value();
}

LOCKSTEP_INLINE void Checkpointer::end_fit(bool has_returned) {
  impl_->trainer.end_fit(has_returned);
  for (const Impl::Companion& companion : impl_->companions) {
    if (const auto other = companion.trainer.lock()) other->trainer.end_fit(has_returned);
  }
}

LOCKSTEP_INLINE void Checkpointer::note_start() {
  for (const CheckpointMember& member : impl_->enter("trainer.fit()", {})) member.state->note_start();
}

LOCKSTEP_INLINE void Checkpointer::check_finite() {
  constexpr const char* what = "fit()'s check of the weights";
  const CheckpointMembers members = impl_->enter(what, {});
  run_on_all_ranks(impl_->job.world(), {what}, [&] { impl_->refuse_non_finite(members); });
}

LOCKSTEP_INLINE CheckpointMembers Checkpointer::members() const { return impl_->list_members(); }
LOCKSTEP_INLINE void Checkpointer::refuse_non_finite() const { impl_->refuse_non_finite(members()); }

LOCKSTEP_INLINE void Checkpointer::abandon_save() {
  if (const auto running = std::exchange(impl_->background, nullptr))
    running->abandon(!impl_->job.monitor().failure().empty());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
