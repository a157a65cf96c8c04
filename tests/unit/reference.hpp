// Every policy in one plain loop: all replicas in one process, with stock optimizers and nothing of lockstep's.
#pragma once

#include <torch/torch.h>

#include <cmath>
#include <memory>
#include <optional>
#include <vector>

namespace reference {

using torch::Tensor;

struct Sample {
  Tensor x, tokens;
  bool branch = false;
};

/// Either one weight, which is fewer than the ranks, or one of everything awkward.
struct Net : torch::nn::Module {
  Net(bool tiny, bool sparse) : tiny(tiny) {
    torch::manual_seed(3);
    gain = register_parameter("gain", torch::ones({1}, torch::kFloat64));
    if (tiny) return;
    strided = register_parameter("strided", torch::randn({5, 3}, torch::kFloat64).t());
    register_parameter("tied", strided);
    empty = register_parameter("empty", torch::zeros({0}, torch::kFloat64));
    rare = register_parameter("rare", torch::randn({5}, torch::kFloat64));
    register_parameter("unused", torch::ones({2}, torch::kFloat64));
    table = register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 5).sparse(sparse)));
    norm = register_module("norm", torch::nn::BatchNorm1d(5));
    table->to(torch::kFloat64);
    norm->to(torch::kFloat64);
  }

  /// Summed over the rows.
  Tensor total(const Sample& sample) {
    if (sample.x.size(0) == 0) return torch::zeros({}, torch::kFloat64);
    if (tiny) return (gain * sample.x - 0.5).square().sum();
    Tensor hidden = norm(sample.x.mm(strided) + table(sample.tokens)).tanh();
    if (sample.branch) hidden = hidden * rare;
    return (gain * hidden.mm(strided.t()) - sample.x).square().sum() + empty.sum();
  }

  std::vector<Tensor> weights() const {
    std::vector<Tensor> all;
    for (const auto& named : named_parameters()) {
      if (named.key() != "tied") all.push_back(named.value());
    }
    return all;
  }

  bool tiny;
  Tensor gain, strided, empty, rare;
  torch::nn::Embedding table{nullptr};
  torch::nn::BatchNorm1d norm{nullptr};
};

inline std::unique_ptr<torch::optim::Optimizer> make_optimizer(int kind, const std::vector<Tensor>& weights) {
  namespace optim = torch::optim;
  if (kind == 0)
    return std::make_unique<optim::SGD>(weights,
                                        optim::SGDOptions(0.02).momentum(0.8).dampening(0.1).weight_decay(0.1));
  if (kind == 1) return std::make_unique<optim::SGD>(weights, optim::SGDOptions(0.02).momentum(0.8).nesterov(true));
  if (kind == 2) return std::make_unique<optim::Adam>(weights, optim::AdamOptions(0.02).eps(1e-3).weight_decay(0.1));
  if (kind == 3) return std::make_unique<optim::AdamW>(weights, optim::AdamWOptions(0.02).eps(1e-3).amsgrad(true));
  return std::make_unique<optim::RMSprop>(weights, optim::RMSpropOptions(0.02).eps(1e-3).momentum(0.5));
}

struct Recipe {
  bool tiny = false;
  int optimizer = 0;
  std::int64_t batches = 1;
  std::int64_t period = 0;  // 0 for global steps only.
  std::int64_t warmup = 0;
  std::int64_t group_size = 1;
  bool post_local = false;
  bool diloco = false;
  std::optional<double> rho = std::nullopt;
  bool global_sam = false;
  bool adaptive = false;
  bool extras = false;  // Clipping, skipping, a schedule and an average.
  double max_norm = 1;
  std::vector<std::vector<Sample>> data = {};  // By rank.
};

inline double rate_factor(std::int64_t steps) { return 1 / (1 + 0.3 * static_cast<double>(steps)); }

inline std::vector<Tensor> copies(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> all;
  all.reserve(tensors.size());
  for (const Tensor& tensor : tensors) all.push_back(tensor.detach().clone());
  return all;
}

inline void assign(const std::vector<Tensor>& to, const std::vector<Tensor>& from) {
  for (std::size_t i = 0; i < to.size(); ++i) to[i].detach().copy_(from[i].detach());
}

class Loop {
 public:
  struct Replica {
    std::shared_ptr<Net> net;
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    std::vector<Tensor> ema = {};
    double loss = 0;
    bool skipped = false;
    bool ran = false;
  };
  std::vector<Replica> replicas;

  explicit Loop(const Recipe& recipe) : recipe_(recipe), ranks_(std::ssize(recipe.data)) {
    for (std::int64_t rank = 0; rank < ranks_; ++rank) {
      auto net = std::make_shared<Net>(recipe.tiny, /*sparse=*/false);
      replicas.push_back({net, make_optimizer(recipe.optimizer, net->weights())});
    }
    anchors_ = copies(replicas[0].net->weights());
    for (const Tensor& anchor : anchors_) velocities_.push_back(torch::zeros_like(anchor));
    updated_.resize(anchors_.size());
  }

  void step() {
    const bool local = recipe_.period > 0 && steps_ >= recipe_.warmup;
    const std::int64_t size = local ? recipe_.group_size : ranks_;
    for (std::int64_t first = 0; first < ranks_; first += size) step_group(first, first + size, local);
    ++steps_;
    if (local && (recipe_.post_local ? steps_ - recipe_.warmup - 1 : steps_) % recipe_.period == 0) average();
    for (Replica& replica : replicas) {
      for (std::size_t i = 0; !replica.skipped && i < replica.ema.size(); ++i) {
        replica.ema[i] = 0.9 * replica.ema[i] + 0.1 * replica.net->weights()[i].detach();
      }
    }
  }

 private:
  struct Gradient {
    std::vector<Tensor> parts;  // Undefined where unused.
    double total = 0;
    double count = 0;
  };

  std::vector<Sample> window(std::int64_t rank) const {
    const auto& all = recipe_.data[rank];
    const std::int64_t begin = std::min(steps_ * recipe_.batches, std::ssize(all));
    return {all.begin() + begin, all.begin() + std::min(begin + recipe_.batches, std::ssize(all))};
  }

  Gradient gradient(std::int64_t first, std::int64_t last) {
    Gradient sum{std::vector<Tensor>(anchors_.size())};
    for (std::int64_t rank = first; rank < last; ++rank) {
      Net& net = *replicas[rank].net;
      net.zero_grad();
      for (const Sample& sample : window(rank)) {
        const Tensor total = net.total(sample);
        if (total.requires_grad()) total.backward();
        sum.total += total.item<double>();
        sum.count += static_cast<double>(sample.x.size(0));
      }
      for (std::size_t i = 0; i < sum.parts.size(); ++i) {
        const Tensor part = net.weights()[i].grad();
        if (part.defined()) sum.parts[i] = sum.parts[i].defined() ? sum.parts[i] + part : part.clone();
      }
    }
    for (Tensor& part : sum.parts) part = part.defined() ? part / sum.count : part;
    return sum;
  }

  void perturb(Net& net, const Gradient& along) const {
    const auto weights = net.weights();
    double squares = 0;
    const auto size = [&](std::size_t i) {
      return recipe_.adaptive ? weights[i].detach().abs() : torch::ones_like(weights[i]);
    };
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (along.parts[i].defined()) squares += (size(i) * along.parts[i]).square().sum().item<double>();
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (along.parts[i].defined())
        weights[i].detach().add_(size(i).square() * along.parts[i] * *recipe_.rho / (std::sqrt(squares) + 1e-12));
    }
  }

  /// The gradient at the perturbed weights, with the first sweep's loss and buffers.
  Gradient sharp_gradient(std::int64_t first, std::int64_t last) {
    const auto weights = copies(replicas[first].net->weights());
    const Gradient shared = recipe_.global_sam ? gradient(first, last) : Gradient{};
    double total = shared.total;
    std::vector<std::vector<Tensor>> buffers;
    for (std::int64_t rank = first; rank < last; ++rank) {
      const Gradient along = recipe_.global_sam ? shared : gradient(rank, rank + 1);
      if (!recipe_.global_sam) total += along.total;
      perturb(*replicas[rank].net, along);
      buffers.push_back(copies(replicas[rank].net->buffers()));
    }
    Gradient sharp = gradient(first, last);
    sharp.total = total;
    for (std::int64_t rank = first; rank < last; ++rank) {
      assign(replicas[rank].net->weights(), weights);
      assign(replicas[rank].net->buffers(), buffers[rank - first]);
    }
    return sharp;
  }

  void step_group(std::int64_t first, std::int64_t last, bool local) {
    auto buffers = copies(replicas[first].net->buffers());
    const Gradient sum = recipe_.rho ? sharp_gradient(first, last) : gradient(first, last);
    std::int64_t source = first;
    while (source < last && window(source).empty()) ++source;
    if (source < last && std::isfinite(sum.total)) buffers = copies(replicas[source].net->buffers());

    for (std::int64_t rank = first; rank < last; ++rank) {
      Replica& replica = replicas[rank];
      assign(replica.net->buffers(), buffers);
      replica.loss = sum.total / sum.count;
      replica.skipped = sum.count == 0 || !std::isfinite(sum.total);
      replica.ran = replica.ran || (local && !window(rank).empty());
      if (replica.skipped) continue;

      std::vector<Tensor> weights = replica.net->weights();
      for (std::size_t i = 0; i < weights.size(); ++i) {
        weights[i].mutable_grad() = sum.parts[i].defined() ? sum.parts[i].clone() : Tensor();
        updated_[i] = updated_[i] || (local && sum.parts[i].defined());
      }
      if (recipe_.extras) {
        torch::nn::utils::clip_grad_norm_(weights, recipe_.max_norm);
        replica.optimizer->param_groups()[0].options().set_lr(0.02 * rate_factor(steps_));
        if (replica.ema.empty()) replica.ema = copies(weights);
      }
      replica.optimizer->step();
    }
  }

  void average() {
    for (std::size_t i = 0; i < anchors_.size(); ++i) {
      if (!updated_[i]) continue;
      Tensor mean = torch::zeros_like(anchors_[i]);
      for (const Replica& replica : replicas) mean += replica.net->weights()[i].detach() / ranks_;
      if (recipe_.diloco) {
        const Tensor change = anchors_[i] - mean;
        velocities_[i] = 0.9 * velocities_[i] + change;
        mean = anchors_[i] = anchors_[i] - 0.7 * (change + 0.9 * velocities_[i]);
      }
      for (const Replica& replica : replicas) replica.net->weights()[i].detach().copy_(mean);
    }
    const auto ran = std::find_if(replicas.begin(), replicas.end(), [](const Replica& replica) { return replica.ran; });
    const auto buffers = copies((ran == replicas.end() ? replicas[0] : *ran).net->buffers());
    for (Replica& replica : replicas) {
      assign(replica.net->buffers(), buffers);
      replica.ran = false;
    }
    updated_.assign(updated_.size(), false);
  }

  const Recipe& recipe_;
  std::int64_t ranks_;
  std::int64_t steps_ = 0;
  std::vector<Tensor> anchors_, velocities_;
  std::vector<bool> updated_;
};

}  // namespace reference
