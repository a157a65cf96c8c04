// One start of a drawn program.
#pragma once

#include <csignal>
#include <lockstep/lockstep.hpp>
#include <range/v3/view/any_view.hpp>
#include <range/v3/view/cache1.hpp>
#include <range/v3/view/filter.hpp>
#include <range/v3/view/join.hpp>

#include "script.hpp"

namespace whole_program {

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;
using Rows = std::array<Tensor, 1>;

/// What ends a start, at a moment that is counted over its steps and the gaps between its calls.
struct Mishap {
  enum class Kind : std::uint8_t { death, signal, nan };
  Kind kind = Kind::death;
  std::int64_t moment = -1;
};

struct Died {};

/// The data set of a loader, with noise from the default generator.
struct Noisy : torch::data::datasets::BatchDataset<Noisy, Rows> {
  explicit Noisy(Tensor rows) : rows(std::move(rows)) {}

  Rows get_batch(c10::ArrayRef<std::size_t> indices) override {
    const Tensor chosen = rows.index({torch::tensor(std::vector<std::int64_t>(indices.begin(), indices.end()))});
    return {chosen + 0.1 * torch::randn_like(chosen)};
  }
  std::optional<std::size_t> size() const override { return rows.size(0); }

  Tensor rows;
};

/// Without a folder it neither saves, evaluates nor logs.
template <class Optimizer, class... Policies>
class Start {
 public:
  Start(ls::World& world, const Script& script, std::string folder, Mishap mishap)
      : world_(world), script_(script), folder_(std::move(folder)), mishap_(mishap) {}

  /// Returns the weights, the buffers, the averages and the steps that the program ends with.
  Tensor run() {
    ls::seed(world_, 1);
    net_ = make_net();
    teacher_ = make_net();
    teacher_->eval();
    next_file();
    new_trainer();
    for (std::size_t number = 0; number < script_.calls.size(); ++number) {
      const std::string folder = script_.folder_for_each_call ? "/" + std::to_string(number) : "/run";
      for (const Change change : script_.calls[number].changes_before) apply(change);
      if (++moments_ == mishap_.moment) throw Died{};
      checkpoint_ = folder_.empty() ? "" : folder_ + folder;
      fit(script_.calls[number]);
    }
    std::vector<Tensor> all{torch::tensor({trainer_->steps()})};
    const auto& averages = trainer_->template policy<ls::Ema>().state.averages;
    for (const auto& tensors : {net_->parameters(), net_->buffers(), averages}) {
      for (const Tensor& tensor : tensors) all.push_back(tensor.detach().flatten().to(torch::kFloat64));
    }
    return torch::cat(all);
  }

  /// The number of each step that a call of fit() has taken, had the program never been stopped.
  const std::vector<std::int64_t>& steps_in_calls() const { return steps_in_calls_; }

 private:
  using Trainer = ls::Trainer<nn::Sequential, ls::ClipNorm, ls::Schedule, ls::Ema, Policies...>;

  static nn::Sequential make_net() {
    // The batches may have one row, so each row has two positions.
    return nn::Sequential(nn::Conv1d(3, 5, 1), nn::BatchNorm1d(5), nn::Dropout(0.2), nn::Tanh(), nn::Conv1d(5, 1, 1));
  }

  ls::LossSum loss(nn::Sequential& net, const Rows& batch) {
    const Tensor target = batch[0].sum(1, true) + teacher_->forward(batch[0]).detach();
    const bool spoilt = mishap_.kind == Mishap::Kind::nan && moments_ + 1 == mishap_.moment && in_call_;
    const Tensor total = (net->forward(batch[0]) - target).square().sum();
    return {spoilt && net->is_training() && world_.rank() == 0 ? total * NAN : total, batch[0].size(0)};
  }

  auto loss() {
    return [this](nn::Sequential& net, const Rows& batch) { return loss(net, batch); };
  }

  void next_file() {
    ++files_;
    rows_ = (torch::arange(script_.samples * 6.0).view({-1, 3, 2}) * files_).sin();
    order_.emplace(world_, script_.samples, ls::SamplerOptions{.batch_size = 3});
    epochs_ = 0;
  }

  void new_trainer() {
    trainer_.reset();
    if constexpr (std::is_same_v<Optimizer, torch::optim::LBFGS>) {
      optimizer_.emplace(net_->parameters(), torch::optim::LBFGSOptions(0.02).max_iter(2).history_size(3));
    } else {
      optimizer_.emplace(net_->parameters(), 0.02);
    }
    scheduler_.emplace(*optimizer_, 3, 0.7);
    const ls::Schedule schedule{ls::warmup(3, ls::cosine(60, 0.2))};
    trainer_.emplace(world_, net_, *optimizer_, ls::ClipNorm{1}, schedule, ls::Ema{0.8});
    if (script_.steps_scheduler) trainer_->checkpoint_with("scheduler", *scheduler_);
  }

  torch::optim::OptimizerOptions& options() { return optimizer_->param_groups()[0].options(); }

  /// It uses the training sampler, and random numbers.
  ls::StepResult evaluate() {
    const auto noisy = [this](nn::Sequential& net, const Rows& batch) {
      return loss(net, {batch[0] + torch::randn_like(batch[0])});
    };
    return trainer_->evaluate(order_->batches(rows_), noisy);
  }

  void apply(Change change) {
    const Tensor head = net_->parameters().back();
    switch (change) {
      case Change::scale_rate:
        return options().set_lr(options().get_lr() * 0.6);
      case Change::set_weight_decay:
        if (auto* const adamw = dynamic_cast<torch::optim::AdamWOptions*>(&options())) adamw->weight_decay(0.3);
        return;
      case Change::freeze_or_thaw:
        head.set_requires_grad(!head.requires_grad());
        return;
      case Change::set_max_norm:
        trainer_->template policy<ls::ClipNorm>().max_norm *= 0.5;
        return;
      case Change::shrink_weights:
        for (const Tensor& weight : net_->parameters()) weight.detach().mul_(0.9);
        return;
      case Change::copy_to_teacher:
        for (const auto& weight : net_->named_parameters())
          teacher_->named_parameters()[weight.key()].detach().copy_(weight.value().detach());
        return;
      case Change::next_file:
        return next_file();
      case Change::step_by_hand:
        trainer_->step(ls::Window{Rows{rows_.slice(0, world_.rank(), world_.rank() + 4)}}, loss());
        return trainer_->synchronize();
      case Change::new_trainer:
        return new_trainer();
      case Change::save_by_hand:
        if (!checkpoint_.empty()) trainer_->save(checkpoint_);
        return;
      default:
        if (!folder_.empty()) evaluate();
    }
  }

  void on_step(const Call& call, std::int64_t steps_into_call) {
    if (script_.steps_scheduler) scheduler_->step();
    if (steps_into_call == call.halves_rate_at) options().set_lr(options().get_lr() / 2);
    if (steps_into_call == call.freezes_statistics_at) net_->ptr(1)->eval();
    if (++moments_ != mishap_.moment) return;
    if (mishap_.kind == Mishap::Kind::death) throw Died{};
    if (mishap_.kind == Mishap::Kind::signal && world_.rank() == world_.size() - 1) std::raise(SIGTERM);
  }

  void fit(const Call& call) {
    const std::int64_t first = trainer_->steps();
    // An epoch that a run by steps has begun may have no batch left.
    const std::int64_t epochs = std::max(epochs_, first_epoch_with_batches_) + call.more_epochs;
    ls::FitOptions how{.epochs = epochs, .progress = false, .steps = call.more_steps > 0 ? first + call.more_steps : 0};
    how.on_step = [&](ls::FitStep& step) { on_step(call, step.steps() - first); };
    if (!folder_.empty()) {
      how.checkpoint = checkpoint_;
      how.save_every = call.save_every;
      how.evaluate = [this] {
        net_->eval();
        return evaluate();
      };
      how.log = folder_ + "/log.jsonl";
      how.evaluate_every = call.evaluate_every;
      how.save.background = call.background;
      how.keep_last = call.keep_last;
      how.keep_best = call.keep_best;
    }
    // One process plays many starts, so the signal must not end it.
    if (mishap_.kind == Mishap::Kind::signal) how.on_signal = [] { throw Died{}; };
    in_call_ = true;
    fit(call.data, how);
    in_call_ = false;
    if (call.has_sampler()) {
      epochs_ = order_->position().epoch;
      first_epoch_with_batches_ = world_.any(order_->position().sample > 0) ? epochs_ + 1 : 0;
    }
    for (std::int64_t step = first + 1; step <= trainer_->steps(); ++step) steps_in_calls_.push_back(step);
  }

  void fit(Data data, const ls::FitOptions& how) {
    namespace views = ranges::views;
    const auto fit_on = [&](auto&& source) { trainer_->fit(*order_, source, loss(), how); };
    const auto add_noise = [](const Rows& batch) { return Rows{batch[0] + 0.1 * torch::randn_like(batch[0])}; };
    switch (data) {
      case Data::tensors:
        return fit_on(rows_);
      case Data::sorted:
        return fit_on([&] { return sorted_pass(); });
      case Data::prefetched_noise:
        return fit_on([&] { return ls::prefetch(order_->batches(rows_) | views::transform(add_noise), torch::kCPU); });
      case Data::loader:
        return fit_on(torch::data::make_data_loader(Noisy(rows_), *order_, 3));
      case Data::own_range:
        trainer_->fit(std::vector<Rows>(3 + world_.rank(), {rows_.slice(0, world_.rank(), 9)}), loss(), how);
        return;
      case Data::generator:
        trainer_->fit([&] { return add_noise({rows_.slice(0, 0, 3)}); }, loss(), how);
        return;
      default:
        return fit_on([&] { return unsized_pass(data == Data::doubled); });
    }
  }

  std::vector<Rows> sorted_pass() {
    std::vector<Rows> batches;
    for (const Rows& batch : order_->batches(rows_)) batches.push_back(batch);
    const auto by_sum = [](const Rows& a, const Rows& b) { return (a[0].sum() < b[0].sum()).item<bool>(); };
    std::sort(batches.begin(), batches.end(), by_sum);
    return batches;
  }

  /// The filter keeps the first batch, so that no pass is empty.
  ranges::any_view<Rows> unsized_pass(bool doubled) {
    const auto copies = [doubled, first = std::make_shared<bool>(true)](const Rows& batch) {
      const bool kept = std::exchange(*first, false) || torch::rand({}).item<double>() < 0.7;
      return std::vector<Rows>(doubled ? 2 : static_cast<std::size_t>(kept), batch);
    };
    return order_->batches(rows_) | ranges::views::transform(copies) | ranges::views::cache1 | ranges::views::join;
  }

  ls::World& world_;
  const Script& script_;
  std::string folder_;
  Mishap mishap_;

  nn::Sequential net_, teacher_;
  std::optional<Optimizer> optimizer_;
  std::optional<torch::optim::StepLR> scheduler_;
  std::optional<Trainer> trainer_;
  std::optional<ls::Sampler> order_;
  Tensor rows_;
  std::string checkpoint_;  // Of the latest call.
  std::int64_t files_ = 0;
  std::int64_t epochs_ = 0;
  std::int64_t first_epoch_with_batches_ = 0;
  std::int64_t moments_ = 0;
  bool in_call_ = false;
  std::vector<std::int64_t> steps_in_calls_;
};

}  // namespace whole_program
