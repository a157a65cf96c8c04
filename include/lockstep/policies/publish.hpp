// Copies of the model for other threads, such as the actors of reinforcement learning.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "lockstep/extend/policy.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// One thread posts, and any number read. A copy is never written while it is the latest or has a reader, so the lock
/// is held only to pick one.
class PostedWeights {
 public:
  struct Copy {
    NamedTensors tensors;
    std::int64_t steps = 0;   // The trainer's.
    std::int64_t number = 0;  // Counts the posts.
    int readers = 0;
  };

  void post(const NamedTensors& tensors, std::int64_t steps) {
    Copy& copy = spare();
    copy.tensors.resize(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor &kept = copy.tensors[i].tensor, &now = tensors[i].tensor;
      const bool fits = kept.defined() && kept.sizes() == now.sizes() && kept.options().type_equal(now.options());
      if (!fits || copy.tensors[i].name != tensors[i].name) copy.tensors[i] = {tensors[i].name, at::empty_like(now)};
    }
    copy_into(copy.tensors, tensors_of(tensors));
    copy.steps = steps;
    copy.number = ++posts_;
    const std::scoped_lock lock(mutex_);
    latest_ = &copy;
  }

  /// It stays as it is for as long as the pointer lives.
  std::shared_ptr<const Copy> latest() {
    std::unique_lock lock(mutex_);
    Copy* const copy = latest_;
    ++copy->readers;
    lock.unlock();
    return {copy, [this](Copy* read) {
              const std::scoped_lock again(mutex_);
              --read->readers;
            }};
  }

 private:
  Copy& spare() {
    const std::scoped_lock lock(mutex_);
    const auto idle = std::ranges::find_if(copies_, [&](Copy& each) { return &each != latest_ && each.readers == 0; });
    return idle == copies_.end() ? copies_.emplace_back() : *idle;
  }

  std::mutex mutex_;
  std::list<Copy> copies_;
  Copy* latest_ = nullptr;
  std::int64_t posts_ = 0;
};

}  // namespace algorithms

/// Copies the parameters and buffers at the start, and then after every so many steps.
struct Publish {
  std::int64_t every = 1;

  struct State {
    std::shared_ptr<algorithms::PostedWeights> posted = nullptr;
  };
  RunState<State> state = {};

  /// For one thread, and one module. It may outlive the trainer.
  class Subscription {
   public:
    explicit Subscription(std::shared_ptr<algorithms::PostedWeights> posted) : posted_(std::move(posted)) {}

    /// Copies the latest weights into a module with the same names, and returns whether they are new. With `Wrapped`,
    /// `position` says which of the models it mirrors.
    template <class Module>
    bool update(const Module& module, int position = -1) {
      const auto copy = posted_->latest();
      if (copy->number == number_) return false;
      copy_by_name(named_tensors(module), copy->tensors, position < 0 ? "" : std::to_string(position) + ".",
                   /*takes_rows=*/true);
      number_ = copy->number;
      steps_ = copy->steps;
      return true;
    }

    /// The trainer's steps at the weights of the last `update`.
    std::int64_t steps() const { return steps_; }

   private:
    std::shared_ptr<algorithms::PostedWeights> posted_;
    std::int64_t number_ = 0;
    std::int64_t steps_ = 0;
  };

  Subscription subscribe() const {
    if (!state.posted) throw Error("subscribe() is for the trainer's own policy, trainer.policy<Publish>()");
    return Subscription(state.posted);
  }

  static constexpr Declaration declaration{
      .name = "Publish",
      .traits = Trait::reads_whole_weights,
      .hooks = {.after_step = true, .save = true, .load = true},
      .ops = {{.op = "first_post", .stage = Stage::attach, .meaning = "publish the weights"},
              {.op = "catch_up", .stage = Stage::prepare, .meaning = "publish weights that have been loaded"}}};

  void fields(Fields& field) { field("every", every).at_least(1); }

  void run(At<Stage::attach>, const Step& step) {
    state = State{std::make_shared<algorithms::PostedWeights>()};
    post(step);
  }

  void run(At<Stage::prepare>, const Step& step) const {
    if (step.steps() == 0 || is_due(step)) post(step);
  }

  void after_step(const Step& step) const {
    if (is_due(step)) post(step);
  }

  /// Readers then see after a resume what they would have seen.
  Values save(const Step&) const {
    const auto copy = state.posted->latest();
    Values values{{"steps", copy->steps}, {copies_key("weights/"), true}};
    for (const auto& [name, tensor] : copy->tensors) values["weights/" + name] = tensor;
    return values;
  }

  void load(const Step& step, const Values& values) const {
    NamedTensors saved = tensors_in(step);
    for (auto& [name, tensor] : saved) tensor = values.at("weights/" + name).toTensor();
    state.posted->post(saved, values.at("steps").toInt());
  }

 private:
  static NamedTensors tensors_in(const Step& step) {
    NamedTensors all = step.parameters();
    all.insert(all.end(), step.all_buffers().begin(), step.all_buffers().end());
    return all;
  }

  bool is_due(const Step& step) const {
    const std::int64_t age = step.steps() - state.posted->latest()->steps;
    return age >= every || age < 0;
  }

  void post(const Step& step) const { state.posted->post(tensors_in(step), step.steps()); }
};

}}  // namespace lockstep::LOCKSTEP_ABI
