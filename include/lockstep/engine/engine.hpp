// A trainer's state, apart from its policies. Nothing here is a template.
#pragma once

#include <c10/core/InferenceMode.h>

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/engine/collector.hpp"
#include "lockstep/engine/replicas.hpp"
#include "lockstep/engine/scores.hpp"
#include "lockstep/engine/settings.hpp"
#include "lockstep/engine/timing.hpp"
#include "lockstep/engine/updater.hpp"
#include "lockstep/support/heap.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A window, with its types erased.
struct Passes {
  std::size_t count = 0;
  c10::function_ref<LossSum(std::size_t)> forward;
};

/// What the ops of one step pass on to each other.
struct StepState {
  Passes passes;
  StepResult result;
  Scores scores;
  Communicator* sharing = nullptr;  // The ranks of the last sweep.
  bool probed = false;              // SAM's first sweep has run.
  bool probing = false;             // The buckets hold its gradient.
  double count = 0;                 // The last sweep's, over its ranks.
  bool tainted = false;             // A gradient that is no longer there was not finite.
  bool scaler_skip = false;
  bool vetoed = false;
  unsigned requests = 0;  // This rank's, and after a sweep those of all its ranks.
};

/// What has happened on this rank since the replicas were last equal.
struct Drift {
  bool any = false;  // The same on all ranks.
  bool ran = false;
  std::vector<bool> updated;  // By parameter.
};

/// The most bytes of buffers that travel with the gradients.
inline constexpr std::int64_t riding_buffer_bytes = 32768;

class Engine : Immovable {
 public:
  World& world;
  Job& job;
  Registry registry;
  std::optional<Updater> updater;
  Settings settings;
  Shares shares;
  std::unique_ptr<Buckets> buckets;
  std::unique_ptr<Collector> collector;
  at::TensorOptions results;

  std::int64_t steps = 0;
  StepState step;
  Drift drift;
  std::vector<bool> averaged;  // The parameters that the last averaging covered.
  Strings metric_names;        // Those that the sharing ranks have met, and keep room for.
  Timing timing;
  unsigned raised_requests = 0;  // For the next step.

  // Kept between steps only for their memory.
  Tally tally;
  Snapshot sweep_buffers;

  /// A collective. `configure` fills in the settings. Any rank's error is thrown on all.
  [[gnu::cold]] Engine(World& world, const std::vector<Role>& roles, torch::optim::Optimizer& optimizer,
                       std::function<void(Settings&)> configure)
      : world(world), job(job_of(world)), registry({}), configure_(std::move(configure)) {
    job.forbid_in_loss("a trainer's constructor");
    const Label label{"building a trainer"};
    std::vector<bool> optimized;
    run_on_all_ranks(job.world(), label, [&] {
      registry = Registry(roles);
      updater.emplace(optimizer);
      read_settings();
      optimized = updater->check(registry);
    });
    agree(job.world(), facts(/*options=*/!settings.cadence.local(1) || settings.cadence.group_size == job.size()),
          label, "the ranks' trainers differ");
    ordinal_ = job.next_trainer();
    fixed_ = settings.cadence;
    job.group(static_cast<int>(fixed_->group_size));

    broadcast_tensors(job.world(), registry.parameters(), 0, label);
    broadcast_tensors(job.world(), registry.buffers(), 0, label);
    at::autocast::clear_cache();
    if (settings.sharded && job.size() > 1) {
      const auto cut = updater->stock() == Stock::none ? Shares::Cut::whole : Shares::Cut::even;
      shares = Shares(cut, job.rank(), job.size(), registry.parameters(), optimized);
    }
    drift.updated.resize(registry.parameters().size());
    refresh();
  }

  void read_settings() {
    settings.lines.clear();
    configure_(settings);
    const Cadence& now = settings.cadence;
    if (job.size() % now.group_size != 0)
      fail({"group_size is ", now.group_size, ", which does not divide the ", job.size(), " ranks"});
    if (fixed_ && (now.group_size != fixed_->group_size || now.warmup != fixed_->warmup)) {
      fail({"group_size and warmup cannot change once the trainer is built"});
    }
  }

  /// Catches up with whatever the user has changed. It never communicates: ranks that now differ have different labels.
  void refresh() {
    read_settings();
    Hash layout;
    registry.add_layout(layout);
    updater->add_layout(layout);
    if (layout.value() == layout_) return;

    collector.reset();
    buckets.reset();
    registry.refuse_newcomers();
    updater->check(registry);
    if (settings.sharded) refuse_shared_memory(registry.parameters());
    updater->align_state(registry.parameters(), shares);
    results = registry.result_options();
    Hash models;
    for (const std::string& line : model_facts()) models.bytes(line);
    models_ = models.value();
    layout_ = layout.value();
  }

  StepResult run_step(Passes passes, c10::function_ref<void()> ops, c10::function_ref<void()> unwind) {
    const Phase phase("lockstep::step", timing.total);
    change_weights("trainer.step()", [&] {
      const FlagGuard stepping(stepping_);
      try {
        begin_step(passes);
        ops();
      } catch (...) {
        unwind();
        throw;
      }
    });
    ++timing.steps;
    return std::move(step.result);
  }

  void change_weights(const char* what, c10::function_ref<void()> work) {
    collective(what, [&] {
      // InferenceMode(false) also resets other thread state, so it is used only where needed.
      std::optional<c10::InferenceMode> tracked;
      if (c10::InferenceMode::is_enabled()) tracked.emplace(false);
      const at::NoGradGuard no_grad;
      work();
      at::autocast::clear_cache();
      if (job.preferences().verify && !drift.any) verify_replicas(job.world(), registry, steps);
    });
  }

  /// A throw from `work` fails the world, since the other ranks would wait for this one.
  void collective(const char* what, c10::function_ref<void()> work) {
    enter(what);
    try {
      work();
    } catch (...) {
      job.fail_here();
      throw;
    }
  }

  /// The start of every collective method of a trainer.
  void enter(const char* what) const {
    job.forbid_in_loss(what);
    if (stepping_) fail({what, " was called inside this trainer's own step"});
    job.throw_if_failed();
  }

  Regime regime() const { return settings.cadence.regime(number_, step.result.skipped); }

  Communicator& group(Scope scope) {
    if (scope == Scope::sharing) return *step.sharing;
    if (scope == Scope::world) return job.world();
    return scope == Scope::group ? job.group(static_cast<int>(settings.cadence.group_size)) : job.alone();
  }

  /// With `options`, for ranks that share a gradient, it covers the optimizer's too.
  Label label(const char* what, bool options = false) const {
    Hash hash;
    hash.word(ordinal_).word(models_);
    for (const Settings::Line& line : settings.lines) hash.real(line.value.value_or(0));
    if (options) updater->visit_options([&](std::size_t, const char*, double value) { hash.real(value); });
    return {what, stepping_ ? number_ : steps, hash.value(), options ? explain_with_options_ : explain_};
  }

  [[gnu::cold]] std::string headline() const {
    std::int64_t elements = 0;
    for (const NamedTensor& parameter : registry.parameters()) elements += parameter.tensor.numel();
    return text({"Trainer<", settings.spell(), "> of ", elements, " weights with ", updater->name(), ", on ",
                 job.size(), job.size() == 1 ? " rank" : " ranks", " over ", job.choice().backend, "\n"});
  }

 private:
  void begin_step(Passes passes) {
    number_ = steps + 1;
    step = {};
    step.passes = passes;
    step.requests = std::exchange(raised_requests, 0);
    refresh();
    if (std::cmp_greater(passes.count, settings.batches)) {
      fail({"the window has ", passes.count, " batches, but Accumulate allows ", settings.batches});
    }
    for (const NamedTensor& parameter : registry.parameters()) {
      if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
    }
    if (!buckets) build_buckets();
    if (settings.cadence.local(number_)) {
      drift.any = true;
      drift.ran = drift.ran || passes.count > 0;
    }
  }

  [[gnu::cold]] void build_buckets() {
    registry.refuse_newcomers();
    if (results.device().is_cpu()) keep_freed_memory();
    Communicator& local = group(settings.cadence.period > 0 ? Scope::group : Scope::world);
    Communicator& widest = settings.cadence.warmup > 0 ? job.world() : local;
    const bool released = shares.sharded() && settings.reduce_each;
    const auto flags = std::ssize(registry.parameters()) + job.size();
    const BucketOptions options{
        .overlap = widest.overlaps(results.device()),
        .shared = (local.shares_memory() || widest.shares_memory()) && !released,
        .accumulate = settings.reduce_each,
        .spare = widest.communicates() && !shares.sharded() ? flags + 1024 + riding_buffer_bytes / 2 : 0};
    auto fresh = std::make_unique<Buckets>(registry.parameters(), shares, options);
    collector = std::make_unique<Collector>(*fresh);
    buckets = std::move(fresh);
  }

  [[gnu::cold]] Strings model_facts() {
    Strings lines = registry.facts();
    lines.push_back("the optimizer " + updater->name());
    for (std::size_t i = 0; i < registry.parameters().size(); ++i) {
      const NamedTensor& parameter = registry.parameters()[i];
      if (parameter.tensor.requires_grad())
        lines.push_back(text({parameter.name, " in optimizer group ", updater->group_of(i)}));
    }
    return lines;
  }

  [[gnu::cold]] Strings facts(bool options) {
    Strings lines{text({"trainer number ", ordinal_}), text({"the policies <", settings.spell(), ">"})};
    for (std::string& line : model_facts()) lines.push_back(std::move(line));
    if (!options) return lines;
    updater->visit_options([&](std::size_t group, const char* name, double value) {
      lines.push_back(text({name, " ", value, " in optimizer group ", group}));
    });
    return lines;
  }

  std::function<void(Settings&)> configure_;
  using Explain = const std::function<Strings()>;
  std::shared_ptr<Explain> explain_ = std::make_shared<Explain>([this] { return facts(false); });
  std::shared_ptr<Explain> explain_with_options_ = std::make_shared<Explain>([this] { return facts(true); });
  std::optional<Cadence> fixed_;
  std::int64_t ordinal_ = 0;
  std::int64_t number_ = 0;  // Of the step that is running, counted from 1.
  std::uint64_t layout_ = 0;
  std::uint64_t models_ = 0;
  bool stepping_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
