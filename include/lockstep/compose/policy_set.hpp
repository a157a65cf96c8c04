// The owner of a trainer's policies at run time: their plan, their settings, and the calls to them.
#pragma once

#include <string>
#include <vector>

#include "lockstep/compose/policy_handle.hpp"
#include "lockstep/extend/averager.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/hash.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// `settings()` and `hash()` are as of the last `read_settings`.
class PolicySet {
 public:
  /// `policies` are by `Entry::owner`.
  PolicySet(const Plan& plan, std::vector<PolicyHandle> policies, int ranks)
      : plan_(plan), policies_(std::move(policies)), ranks_(ranks) {
    for (const PolicyHandle& policy : policies_) {
      traits_ = traits_ | policy.traits;
      if (policy.sharing) averager_ = &policy;
      if (policy.reduce) codec_ = &policy;
      if (policy.bucket_codec) bucket_codec_ = policy.bucket_codec;
    }
  }

  const Plan& plan() const { return plan_; }
  bool has(Trait trait) const { return includes(traits_, trait); }
  const std::vector<PolicyHandle>& all() const { return policies_; }
  /// Null if there is none.
  const PolicyHandle* averager() const { return averager_; }
  const PolicyHandle* codec() const { return codec_; }
  const BucketCodecHandle& bucket_codec() const { return bucket_codec_; }

  const StepSettings& settings() const { return settings_; }
  std::uint64_t hash() const { return hash_; }

  /// Asks every policy, so a changed setting takes effect, and is checked. If one refuses, the fields stay as they
  /// were.
  void read_settings() {
    new_fields_.clear();
    new_ends_.clear();
    settings_ = {};
    for (const PolicyHandle& policy : all()) {
      Fields fields(policy.name, ranks_, new_fields_);
      if (policy.fields) policy.fields(policy.policy, fields);
      if (policy.configure) add_settings_of(policy);
      new_ends_.push_back(new_fields_.size());
    }
    fields_.swap(new_fields_);
    ends_.swap(new_ends_);
    Hash hash, fixed;
    for (const Setting& field : fields_) {
      hash.real(field.value).bytes(field.words);
      if (field.fixed) fixed.real(field.value).bytes(field.words);
    }
    hash_ = hash.value();
    if (first_spelling_.empty()) {
      first_spelling_ = "<" + spelling() + ">";
      fixed_ = fixed.value();
    }
    if (fixed.value() != fixed_) {
      fail({"settings such as group_size and warmup cannot change once the trainer is built: it began with ",
            first_spelling_, ", and now has <", spelling(), ">"});
    }
  }

  void refuse_swapped_weights() const {
    if (settings_.weights_swapped)
      fail({"other weights, such as Ema's averages, are swapped in; let the guard end before you step, save or load"});
  }

  /// How many consecutive ranks share one optimizer state.
  int shard_size() const {
    if (!has(Trait::shards)) return 1;
    const std::int64_t asked = settings_.shard_ranks;
    if (asked < 0 || (asked > 0 && ranks_ % asked != 0))
      fail({"shards of ", asked, " ranks do not divide the ", ranks_, " ranks"});
    return asked == 0 ? ranks_ : static_cast<int>(asked);
  }

  void run_codec(const Step& step, const NamedTensors& terms) {
    codec_awaits_outcome_ = true;
    codec_->reduce(codec_->policy, step, terms);
  }

  /// Tells the Codec, if it has run, whether the update was applied.
  void conclude(bool applied) {
    const PlainMath plain;
    if (std::exchange(codec_awaits_outcome_, false)) codec_->conclude(codec_->policy, applied);
  }

  /// The step has thrown, and the policies undo what they had begun.
  void unwind() {
    conclude(/*applied=*/false);
    for (const PolicyHandle& policy : policies_) {
      if (policy.unwind) policy.unwind(policy.policy);
    }
  }

  bool is_local(std::int64_t step) const {
    return averager_ && averager_->sharing(averager_->policy, step) != global_step;
  }

  /// How many consecutive ranks share the gradient of `step`.
  int sharing_size(std::int64_t step) const {
    if (!is_local(step)) return ranks_;
    const std::int64_t size = averager_->sharing(averager_->policy, step);
    if (size < 1 || ranks_ % size != 0)
      fail({averager_->name, " shares step ", step, " among ", size, " ranks, which does not divide the ", ranks_});
    return static_cast<int>(size);
  }

  /// How many steps from `step` on, itself included, until the ranks have next met.
  std::int64_t steps_to_meeting(std::int64_t step) const {
    if (!is_local(step)) return 1;
    const std::int64_t meeting = averager_->next_meeting(averager_->policy, step);
    if (meeting < step) fail({averager_->name, "'s next_meeting(", step, ") is ", meeting, ", which is in the past"});
    return meeting - step + 1;
  }

  /// Calls `visit(policy's name, position among its fields, field)`.
  void visit_fields(c10::function_ref<void(const char*, std::size_t, const Setting&)> visit) const {
    for (std::size_t owner = 0, first = 0; owner < ends_.size(); first = ends_[owner++]) {
      for (std::size_t i = first; i < ends_[owner]; ++i) visit(all()[owner].name, i - first, fields_[i]);
    }
  }

  /// As in "Sharded, ClipNorm{.max_norm = 1}".
  [[gnu::cold]] std::string spelling() const {
    std::string out;
    for (std::size_t owner = 0, first = 0; owner < ends_.size(); first = ends_[owner++]) {
      if (*all()[owner].name == '\0') continue;
      out += text({out.empty() ? "" : ", ", all()[owner].name});
      for (std::size_t i = first; i < ends_[owner]; ++i)
        out += text({i == first ? "{." : ", .", fields_[i].name, " = ", fields_[i].shown()});
      if (ends_[owner] > first) out += "}";
    }
    return out;
  }

 private:
  /// No policy sees another's settings, so their order does not matter.
  void add_settings_of(const PolicyHandle& policy) {
    const StepSettings defaults;
    StepSettings own;
    policy.configure(policy.policy, own);
    const auto take = [&](auto StepSettings::* setting, const char* name, Trait needs = Trait::none,
                          const char* trait_name = "") {
      if (own.*setting == defaults.*setting) return;
      if (!includes(policy.traits, needs))
        fail({policy.name, " sets StepSettings::", name, ", so its declaration needs Trait::", trait_name});
      if (settings_.*setting != defaults.*setting && settings_.*setting != own.*setting)
        fail({policy.name, " and another policy give StepSettings::", name, " different values; keep one of them"});
      settings_.*setting = own.*setting;
    };
    take(&StepSettings::batches, "batches");
    take(&StepSettings::autocast, "autocast");
    take(&StepSettings::loss_scale, "loss_scale");
    take(&StepSettings::compress_rounds, "compress_rounds");
    take(&StepSettings::weights_swapped, "weights_swapped");
    take(&StepSettings::master_weights, "master_weights");
    take(&StepSettings::shard_ranks, "shard_ranks", Trait::shards, "shards");
    take(&StepSettings::captured_shapes, "captured_shapes", Trait::captures_passes, "captures_passes");
    take(&StepSettings::unit_bytes, "unit_bytes", Trait::shards_weights, "shards_weights");
    take(&StepSettings::min_sharded_bytes, "min_sharded_bytes", Trait::shards_weights, "shards_weights");
    append(settings_.local_buffers, own.local_buffers);
  }

  const Plan& plan_;
  std::vector<PolicyHandle> policies_;
  int ranks_;
  Trait traits_ = Trait::none;
  const PolicyHandle* averager_ = nullptr;
  const PolicyHandle* codec_ = nullptr;
  BucketCodecHandle bucket_codec_;
  bool codec_awaits_outcome_ = false;

  StepSettings settings_;
  std::vector<Setting> fields_, new_fields_;
  std::vector<std::size_t> ends_, new_ends_;  // Where each policy's fields end.
  std::uint64_t hash_ = 0;
  std::uint64_t fixed_ = 0;
  std::string first_spelling_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
