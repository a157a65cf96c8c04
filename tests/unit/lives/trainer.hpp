// Trainers of all types behind one interface, so that each type costs the compiler as little as it can.
#pragma once

#include "../recording_double.hpp"
#include "../reference/model.hpp"
#include "policies.hpp"

namespace lives {

using reference::Sample;

/// The reference's model as a module. Its matrix is registered twice, as a tied weight.
struct NetImpl : nn::Module {
  explicit NetImpl(reference::Model tensors) : model(std::move(tensors)) {
    for (std::size_t i = 0; i < model.weights.size(); ++i)
      register_parameter(reference::weight_names[i], model.weights[i]);
    if (!model.tiny()) register_parameter("tied", model.weights[2]);
    for (std::size_t i = 0; i < model.buffers.size(); ++i)
      register_buffer(reference::buffer_names[i], model.buffers[i]);
  }

  reference::Model model;
  bool recomputes = false;
};
TORCH_MODULE(Net);

/// With `together`, the first layer is normalised and gathered over its ranks, in training.
inline Tensor total(const Net& net, Sample sample, ls::World* together, bool draws) {
  if (draws && net->is_training()) sample.noise = reference::draw_noise();
  const reference::Model& model = net->model;
  if (!together || model.tiny() || !net->is_training()) return model.total(sample, net->is_training());
  ls::SyncBatchNorm norm(*together, nn::BatchNormOptions(6).affine(false).eps(reference::norm_epsilon));
  norm->running_mean = model.buffers[0];
  norm->running_var = model.buffers[1];
  const Tensor own = model.first_layer(sample), normalised = norm(own);
  return model.total(sample, /*training=*/true, normalised + model.context(together->all_gather(own).rows));
}

inline ls::LossSum loss(Net& net, const Sample& sample, ls::World* together, bool draws) {
  ls::LossSum sum{
      net->recomputes ? ls::recompute(total, net, sample, together, draws) : total(net, sample, together, draws),
      sample.rows()};
  if (sample.takes_branch) sum.metrics.emplace_back("branch rows", sample.rows(), 1);
  return sum;
}

struct Loss {
  ls::LossSum operator()(Net& net, const Sample& sample) const { return loss(net, sample, together, /*draws=*/true); }
  ls::World* together = nullptr;
};

/// A sample for Capture, which takes only tensors. A flag is a vector's length, and so a part of the shape.
struct TensorSample {
  Tensor x, tokens;
  std::vector<Tensor> takes_branch, spoils_gradient;
};

inline ls::Window<TensorSample> as_tensors(const reference::Window& samples) {
  ls::Window<TensorSample> window;
  for (const Sample& s : samples)
    window.push_back({s.x, s.tokens, std::vector<Tensor>(s.takes_branch), std::vector<Tensor>(s.spoils_gradient)});
  return window;
}

/// A graph cannot hold a draw on the CPU.
inline ls::LossSum loss_of_tensors(Net& net, const TensorSample& s) {
  return loss(net, {s.x, s.tokens, !s.takes_branch.empty(), !s.spoils_gradient.empty()}, nullptr, /*draws=*/false);
}

using OptimizerList = std::vector<std::unique_ptr<torch::optim::Optimizer>>;

struct AnyTrainer {
  virtual ~AnyTrainer() = default;
  virtual ls::StepResult step(const reference::Window& batches) = 0;
  virtual ls::StepResult evaluate(const reference::Window& batches) = 0;
  virtual Tensor predict(ls::Sampler& sampler, const Sample& rows) = 0;
  virtual void synchronize() = 0;
  virtual void verify() = 0;
  virtual void unshard() = 0;
  /// `work` may read the weights.
  virtual void reading(c10::function_ref<void()> work) = 0;
  virtual void edit_rows(const Tensor& parameter, const Tensor& keep, const Tensor& appended) = 0;
  virtual void save(const std::filesystem::path& folder) = 0;
  virtual void load(const std::filesystem::path& folder) = 0;
  virtual std::int64_t steps() const = 0;
  virtual bool in_sync() const = 0;
  virtual std::string describe() const = 0;

  /// Changes the policies' fields one by one, or assigns a new object to each policy.
  virtual void change(const Settings& settings, bool assign) = 0;

  // Each is null if the trainer does not have that policy.
  ls::Ema* ema = nullptr;
  ls::Publish* publish = nullptr;
  ls::ReduceOnPlateau* plateau = nullptr;
  AutocastFp16* fp16 = nullptr;
};

inline std::string headline(const AnyTrainer& trainer) {
  const std::string text = trainer.describe();
  return text.substr(0, text.find('\n'));
}

template <class... Ps>
class TrainerOf final : public AnyTrainer {
 public:
  static Policies policies() {
    Policies all;
    (declare(all, Ps{}), ...);
    return all;
  }

  static std::unique_ptr<AnyTrainer> make(ls::World& on, const Net& net, const OptimizerList& optimizers,
                                          const Settings& settings) {
    std::vector<torch::optim::Optimizer*> all;
    for (const auto& optimizer : optimizers) all.push_back(optimizer.get());
    AnyTrainer* const made = all.size() == 1 ? new TrainerOf(on, net, *all[0], settings)
                                             : new TrainerOf(on, net, ls::Optimizers(all), settings);
    return std::unique_ptr<AnyTrainer>(made);
  }

  ls::StepResult step(const reference::Window& batches) override {
    if constexpr (captures) {
      const recording::OnTheCpu recorder(/*warm_up_runs=*/0);  // A life is too short to meet a shape four times.
      return trainer_.step(as_tensors(batches), loss_of_tensors);
    } else {
      return trainer_.step(ls::Window<Sample>(batches), loss_);
    }
  }
  ls::StepResult evaluate(const reference::Window& batches) override { return trainer_.evaluate(batches, loss_); }
  Tensor predict(ls::Sampler& sampler, const Sample& rows) override {
    return trainer_.predict(sampler, std::array{rows.x, rows.tokens}, outputs);
  }
  void synchronize() override { trainer_.synchronize(); }
  void verify() override { trainer_.verify(); }
  void unshard() override { trainer_.unshard(); }
  void reading(c10::function_ref<void()> work) override {
    shards_weights ? trainer_.with_offered_weights(work) : work();
  }
  void edit_rows(const Tensor& parameter, const Tensor& keep, const Tensor& appended) override {
    if constexpr (!shards_weights) trainer_.edit_rows(parameter, keep, appended);
  }
  void save(const std::filesystem::path& folder) override { trainer_.save(folder); }
  void load(const std::filesystem::path& folder) override { trainer_.load(folder); }
  std::int64_t steps() const override { return trainer_.steps(); }
  bool in_sync() const override { return trainer_.in_sync(); }
  std::string describe() const override { return trainer_.describe(); }

  void change(const Settings& settings, bool assign) override {
    change_one<Accumulate>(settings, assign);
    (change_one<Ps>(settings, assign), ...);
  }

 private:
  static constexpr bool shards_weights = (std::is_same_v<ls::FullySharded, Ps> || ...);
  static constexpr bool captures = (std::is_same_v<ls::Capture, Ps> || ...);

  template <class Optimizer>
  TrainerOf(ls::World& on, Net net, Optimizer&& optimizer, const Settings& settings)
      : trainer_(on, net, std::forward<Optimizer>(optimizer), fresh<Accumulate>(settings), fresh<Ps>(settings)...) {
    // A graph cannot hold a sparse gradient. A GPU adds one up in no fixed order, so no two runs are bit-identical.
    net->model.sparse = !captures && on.device().is_cpu();
    if (policies().cross_rank) loss_.together = &on;
    find(ema);
    find(publish);
    find(plateau);
    find(fp16);
  }

  static Tensor outputs(Net& net, const std::array<Tensor, 2>& batch) {
    return net->model.outputs({batch[0], batch[1]}, net->is_training());
  }

  template <class P>
  static P fresh(const Settings& settings) {
    P policy{};
    configure(policy, settings, policies().sync);
    return policy;
  }

  template <class P>
  void change_one(const Settings& settings, bool assign) {
    if (assign) {
      trainer_.template policy<P>() = fresh<P>(settings);
    } else {
      configure(trainer_.template policy<P>(), settings, policies().sync);
    }
  }

  template <class P>
  void find(P*& policy) {
    if constexpr ((std::is_same_v<P, Ps> || ...)) policy = &trainer_.template policy<P>();
  }

  ls::Trainer<Net, Accumulate, Ps...> trainer_;
  Loss loss_;
};

}  // namespace lives
