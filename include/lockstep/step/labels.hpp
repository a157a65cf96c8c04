// The trainer's clock, and the labels by which its ranks notice that they disagree.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/compose/policy_set.hpp"
#include "lockstep/optim/optimizer_set.hpp"
#include "lockstep/support/label.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class StepClock {
 public:
  /// Steps so far, skipped ones too.
  std::int64_t steps() const { return steps_; }
  /// Of the step that is running, counted from 1, or else of the last.
  std::int64_t number() const { return running_.value_or(steps_); }
  bool running() const { return running_.has_value(); }

  void begin_step() { running_ = steps_ + 1; }
  void tick() { ++steps_; }
  void end_step() { running_.reset(); }
  void set(std::int64_t steps) { steps_ = steps; }

 private:
  std::int64_t steps_ = 0;
  std::optional<std::int64_t> running_;  // Its number.
};

/// A label covers the trainer's number, the step, the models' layout and the policies' settings.
class Labels : Immovable {
 public:
  Labels(const StepClock& clock, Registry& registry, const PolicySet& policies, OptimizerSet& optimizers)
      : clock_(clock), registry_(registry), policies_(policies), optimizers_(optimizers) {}

  void set_trainer_number(std::int64_t number) { trainer_number_ = number; }

  [[gnu::cold]] void note_new_layout() {
    Hash hash;
    for (const std::string& line : layout_facts()) {
      if (!line.starts_with("buffer ")) hash.bytes(line);  // A forward may resize those, on some ranks only.
    }
    layout_ = hash.value();
  }

  /// It stands for the parameters' shapes, types and `requires_grad`, alike on all ranks.
  std::uint64_t layout() const { return layout_; }

  /// With `options`, for ranks that share a gradient, it covers the optimizers' too.
  Label of(const char* what, bool options = false) const {
    Hash hash;
    hash.word(trainer_number_).word(layout_).word(policies_.hash());
    if (options) optimizers_.visit_options([&](const GroupOption& option) { hash.real(option.value); });
    return {what, clock_.number(), hash.value(), options ? explain_with_options_ : explain_};
  }

  /// The same in words.
  [[gnu::cold]] Strings facts(bool options) const {
    Strings lines{text({"trainer number ", trainer_number_}), text({"the policies <", policies_.spelling(), ">"})};
    append(lines, layout_facts());
    if (!options) return lines;
    optimizers_.visit_options([&](const GroupOption& option) {
      lines.push_back(text({option.name, " ", option.value, " in optimizer group ", option.group}));
    });
    return lines;
  }

 private:
  using Explain = const std::function<Strings()>;

  [[gnu::cold]] Strings layout_facts() const {
    Strings lines = registry_.facts();
    append(lines, optimizers_.facts());
    return lines;
  }

  const StepClock& clock_;
  Registry& registry_;
  const PolicySet& policies_;
  OptimizerSet& optimizers_;
  std::int64_t trainer_number_ = 0;
  std::uint64_t layout_ = 0;
  std::shared_ptr<Explain> explain_ = new_shared<Explain>([this] { return facts(false); });
  std::shared_ptr<Explain> explain_with_options_ = new_shared<Explain>([this] { return facts(true); });
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
