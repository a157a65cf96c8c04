// Saving the last whole step after a failure, which one surviving rank can do alone.
//
// Weights and optimizer state are on every replica, and change only in the update. So it is enough that the ranks tell
// each other the little that is their own before any of them updates, and keep a `Moment` afterwards:
//
//     passes      if a rank is lost, the survivors go back to the moment after the last step
//     reduction   beside it each rank tells the others its generators and its place in the data
//     update      needs no other rank, so a survivor completes it
//     moment      the step is open: its log, evaluation and callback are due again if it is saved from here
//
// A callback that changes weights ends that moment. From then on the ranks also exchange those before and after each
// callback, and keep a second moment after it.
#pragma once

#include <c10/util/ScopeExit.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/checkpoint/lone_save.hpp"
#include "lockstep/checkpoint/moment.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/mirror.hpp"
#include "lockstep/loop/fit_folder.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All methods but `attempt` are collectives, and do nothing unless it is armed. `state` is the loop's, and so is
/// `best`, the monitored value that the folder's best checkpoint has or is being given.
class Rescue : Immovable {
 public:
  /// The most bytes that belong to one rank alone.
  static constexpr std::size_t most_own_bytes = 65536;

  Rescue(Runner& runner, Checkpointer& checkpointer, FitFolder& folder, const FitOptions& options,
         const FitState& state, const double& best)
      : runner_(runner), checkpointer_(checkpointer), folder_(folder), options_(options), state_(state), best_(best) {}
  ~Rescue() { monitor_.host_awaits_gpu = false; }

  void arm() {
    armed_ = true;
    if (!is_alone()) monitor_.post_rescue(RescueStage::ready);
    monitor_.host_awaits_gpu = !is_alone();
  }

  void disarm(std::string why) {
    if (!std::exchange(armed_, false)) return;
    lose_moment(std::move(why));
    if (!is_alone()) monitor_.post_rescue(RescueStage::none);
    monitor_.host_awaits_gpu = false;
  }

  /// The state has the position after this step already.
  StepResult take_step(c10::function_ref<StepResult(FitExtras)> step, FitExtras extras) {
    if (armed_) list_members();
    for (const auto& moment : moments_) {
      if (const char* obstacle = armed_ ? moment->obstacle() : nullptr) disarm(obstacle);
    }
    if (!armed_) return step(extras);
    const auto during_reduction = [&] {
      if (!is_alone()) tell(packed_own_values());
    };
    const auto before_update = [&] {
      if (!is_alone()) listen();
      if (armed_) lose_moment("the failure has cut an update short");
      monitor_.finishes_step = true;
    };
    extras.during_reduction = during_reduction;
    extras.before_update = before_update;
    const auto end = c10::make_scope_exit([&] { monitor_.finishes_step = false; });
    return step(extras);
  }

  void after_step(const StepResult& result) {
    if (!armed_) return;
    std::string own = packed_own_values();
    // What this rank has done to its own state since the exchange, the lost one has probably done too.
    const bool told_all = !is_alone() && own == told_;
    if (told_all) keep_moment(&result);
    wants_more_exchanges_ = wants_more_exchanges_ || !told_all;
    if (!exchanges_around_callback_) return;
    tell(std::move(own));
    listen();
    if (!told_all) keep_moment(&result);
  }

  void before_callback() {
    if (armed_) writes_before_callback_ = writes();
  }

  /// A callback that has stopped the run must do so again after a rescue, so it gets no moment.
  void after_callback(bool run_goes_on) {
    if (!armed_) return;
    list_members();
    if (has_moment_ && !can_restore()) {
      lose_moment(state_has_changed);
      wants_more_exchanges_ = true;
    }
    writes_before_callback_.reset();
    if (!exchanges_around_callback_ || !run_goes_on) return;
    tell(packed_own_values());
    listen();
    keep_moment(nullptr);
  }

  /// After a failure. Returns what has become of the run, in words, or nothing if it was not meant to be rescued.
  [[gnu::cold]] std::string attempt() {
    if (!armed_ && obstacle_.empty()) return {};
    post(RescueStage::running);
    const auto end = c10::make_scope_exit([&] { give_up(); });
    try {
      if (!kept_) fail({obstacle_.empty() ? "the run had only just begun" : obstacle_});
      return save();
    } catch (const std::exception&) {
      if (kept_ && folder_.has_step(kept_->steps)) return saved_in_words();  // Another survivor was quicker.
      return text({"The last checkpoint stands, since ", current_cause()});
    }
  }

  void give_up() { post(RescueStage::over); }

 private:
  struct Kept {
    std::int64_t number = 0;  // The same on all ranks for the same moment.
    std::int64_t steps = 0;
    FitState state;
    double best = 0;
  };

  // A rank's text in the mirror is one of these marks, its moments' digest, its own values and its own part of the
  // state.
  static constexpr char plain = '.', wants_more_exchanges = '+', has_too_much = '!';
  static constexpr std::size_t digest_digits = 16;
  static constexpr const char* state_has_changed = "weights or optimizer state have changed since the last whole step";

  bool is_alone() const { return job_.size() == 1; }

  void post(RescueStage stage) {
    if (armed_ && !is_alone()) monitor_.post_rescue(stage);
  }

  void lose_moment(std::string why) {
    kept_.reset();
    obstacle_ = std::move(why);
  }

  std::shared_ptr<Moment> make_moment(const CheckpointMember& member) const {
    const std::shared_ptr<Moment> moment = member.state->make_moment();
    return moment ? moment : new_shared<Moment>(*member.state);
  }

  void list_members() {
    members_ = checkpointer_.members();
    while (moments_.size() < members_.size()) {
      moments_.push_back(make_moment(members_[moments_.size()]));
      kept_.reset();
      has_moment_ = false;
    }
  }

  Values own_values() const {
    Values values;
    for (std::size_t position = 0; position < moments_.size(); ++position)
      moments_[position]->add_own_values(values, position);
    return values;
  }

  /// Nothing if they are too many to send at every step, or if reading them would stall a GPU.
  std::string packed_own_values() const {
    const Values values = own_values();
    std::size_t bytes = 0;
    for (const auto& [name, value] : values) {
      if (value.isTensor() && !value.toTensor().is_cpu()) return {};
      bytes += name.size() + (value.isString() ? value.toStringRef().size() : sizeof(double));
      if (value.isTensor() && value.toTensor().layout() == at::kStrided) bytes += value.toTensor().nbytes();
    }
    return bytes > most_own_bytes ? "" : pack_values(values);
  }

  [[gnu::cold]] void tell(std::string own) {
    const char mark = own.empty() ? has_too_much : wants_more_exchanges_ ? wants_more_exchanges : plain;
    Hash digest;
    for (const auto& moment : moments_) digest.word(moment->digest());
    mirror_.send(mark + hex(digest.value()) + pack_strings({own, pack_values(state_.save_own())}),
                 {"fit()'s preparation for a rescue", runner_.steps()});
    told_ = std::move(own);
  }

  [[gnu::cold]] void listen() {
    mirror_.receive();
    has_compared_ = has_moment_ || is_alone();
    for (const std::string& theirs : mirror_.texts()) {
      exchanges_around_callback_ = exchanges_around_callback_ || theirs[0] == wants_more_exchanges;
      if (theirs[0] == has_too_much)
        disarm(text({"a rank's own state is on a GPU, or has more than ", most_own_bytes, " bytes"}));
      if (theirs.compare(1, digest_digits, mirror_.texts()[0], 1, digest_digits) != 0)
        disarm("the ranks' policies or joined modules differ");
    }
  }

  /// The step is open if it has a `result`.
  [[gnu::cold]] void keep_moment(const StepResult* result) {
    if (!armed_) return;
    kept_.reset();
    for (const auto& moment : moments_) moment->take();
    has_moment_ = true;
    if (!has_compared_ || !state_.trained) return lose_moment("the run had only just begun");
    kept_ = {
        .number = 2 * runner_.steps() + (result ? 0 : 1), .steps = runner_.steps(), .state = state_, .best = best_};
    kept_->state.returned = false;
    if (result) kept_->state.open_step(*result, runner_.learning_rate());
  }

  std::uint64_t writes() const {
    Hash hash;
    for (const auto& moment : moments_) hash.word(moment->writes());
    return hash.value();
  }

  bool can_restore() const {
    if (writes_before_callback_ && writes() != writes_before_callback_) return false;
    return std::ranges::all_of(moments_, [](const auto& moment) { return moment->can_restore(); });
  }

  std::string saved_in_words() const { return text({"Step ", kept_->steps, " is saved in ", options_.checkpoint}); }

  [[gnu::cold]] std::string save() {
    const at::NoGradGuard no_grad;
    if (!monitor_.failure().empty()) job_.abandon_groups();
    if (checkpointer_.members().size() != moments_.size() || !can_restore()) fail({state_has_changed});
    checkpointer_.abandon_save();
    if (folder_.has_step(kept_->steps)) return saved_in_words();
    if (options_.keep_best && kept_->best < folder_.value_of_best(state_.goal))
      fail({"the best checkpoint is unfinished"});

    // The program may go on with its trainers, so they go back only for the length of the save.
    std::vector<std::shared_ptr<Moment>> now;
    for (const CheckpointMember& member : members_) now.emplace_back(make_moment(member))->take();
    std::exception_ptr error;
    try {
      for (const auto& moment : moments_) moment->restore();
      write();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    for (const auto& moment : now) moment->restore();
    if (error) std::rethrow_exception(error);
    if (folder_.has_step(kept_->steps)) return saved_in_words();
    return text({"This rank's copy of step ", kept_->steps, " is in ", options_.checkpoint,
                 ", and the next start goes on from there if no shard is missing"});
  }

  [[gnu::cold]] void write() {
    checkpointer_.refuse_non_finite();
    const LoneSave save(members_, options_.save.omit_frozen, job_.size(), folder_.rescue_generation(kept_->number),
                        own_values());
    std::vector<Values> own, extras;
    for (const std::string& theirs : mirror_.texts()) {
      const Strings fields = unpack_strings(std::string_view(theirs).substr(1 + digest_digits));
      own.push_back(unpack_values(fields[0]));
      extras.push_back(unpack_values(fields[1]));
    }
    kept_->state.complete(extras);
    folder_.rescue(kept_->number, save.manifest(), monitor_.timeout(), [&](int rank) {
      add_with_prefix(own[rank], extra_section, extras[rank]);
      return save.part_of(rank, own[rank]);
    });
  }

  Runner& runner_;
  Checkpointer& checkpointer_;
  FitFolder& folder_;
  const FitOptions& options_;
  const FitState& state_;
  const double& best_;
  Job& job_ = job_of(runner_.world());
  Monitor& monitor_ = job_.monitor();
  Mirror mirror_{job_.world()};

  bool armed_ = false;
  CheckpointMembers members_;
  std::vector<std::shared_ptr<Moment>> moments_;  // By member.
  std::optional<Kept> kept_;
  std::string obstacle_;  // Why nothing is kept.

  std::optional<std::uint64_t> writes_before_callback_;  // While that runs.
  std::string told_;                                     // This rank's own values at the last exchange.
  bool has_moment_ = false;
  bool has_compared_ = false;  // The ranks have been seen to have equal moments.
  bool wants_more_exchanges_ = false;
  bool exchanges_around_callback_ = is_alone();  // The same on all ranks.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
