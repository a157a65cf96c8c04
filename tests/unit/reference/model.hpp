// The model, as functions of its weights and buffers. It has one of everything awkward, or else just two numbers.
#pragma once

#include "recipe.hpp"

namespace reference {

struct Sample {
  Tensor x, tokens;
  bool takes_branch = false;     // Only such a batch uses the weight `rare`, and has a metric.
  bool spoils_gradient = false;  // Its loss is finite, and its gradient is not.
  double noise = 1;              // A factor of its loss.

  std::int64_t rows() const { return x.size(0); }
};

using Window = std::vector<Sample>;

/// What a forward draws for `Sample::noise`, by default from the CPU's generator.
inline double draw_noise(const std::optional<at::Generator>& generator = std::nullopt) {
  return 0.5 + 0.5 * torch::rand({}, generator, torch::kFloat64).item<double>();
}

inline constexpr std::int64_t features = 5;
inline constexpr std::int64_t vocabulary = 3;
inline constexpr double norm_epsilon = 0.5;
inline constexpr std::array weight_names{"gain", "offset", "strided", "table", "rare", "unused", "empty"};
inline constexpr std::array buffer_names{"mean", "variance", "shift", "batches_seen", "cache"};
inline constexpr std::size_t table_weight = 3;
inline constexpr std::size_t cache_buffer = 4;  // The one that LocalBuffers names.

struct Model {
  Tensors weights, buffers;
  bool sparse = false;  // Whether the table's gradient is.

  /// The tiny model has fewer elements than most jobs have ranks.
  static Model draw(bool tiny, std::uint64_t seed, std::int64_t table_rows = vocabulary) {
    const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(seed);
    const auto normal = [&](at::IntArrayRef sizes) { return 0.5 * torch::randn(sizes, generator, torch::kFloat64); };
    Model model;
    model.weights = {1 + 0.2 * normal({1}), normal({})};
    if (!tiny) {
      model.weights.insert(model.weights.end(), {normal({6, features}).t(), normal({table_rows, 6}), normal({3, 2, 3}),
                                                 normal({2}), normal({0})});
    }
    model.buffers = {normal({6}), 1 + normal({6}).square(), 0.2 * normal({6}), torch::zeros({}, torch::kInt64),
                     torch::zeros({features}, torch::kFloat64)};
    return model;
  }

  /// Changes the tensors in place, as `Module::to` does, but leaves integers as they are.
  void move(at::Device device, torch::Dtype type) {
    for (const Tensors& tensors : {weights, buffers}) {
      for (const Tensor& tensor : tensors)
        tensor.set_data(tensor.detach().to(device, tensor.is_floating_point() ? type : tensor.scalar_type()));
    }
  }

  Model clone() const {
    Model copy{{}, {}, sparse};
    for (const Tensor& weight : weights)
      copy.weights.push_back(weight.detach().clone().requires_grad_(weight.requires_grad()));
    for (const Tensor& buffer : buffers) copy.buffers.push_back(buffer.clone());
    return copy;
  }

  bool tiny() const { return weights.size() == 2; }
  std::int64_t table_rows() const { return tiny() ? 0 : weights[table_weight].size(0); }
  torch::Dtype type() const { return weights[0].scalar_type(); }

  /// What is normalised. The tiny model has no such layer.
  Tensor first_layer(const Sample& sample) const {
    if (sample.rows() == 0) return torch::zeros({0, 6}, sample.x.options().dtype(type()));
    return sample.x.to(type()).mm(weights[2]) + embedded(sample);
  }

  Tensor embedded(const Sample& sample) const { return torch::embedding(weights[3], sample.tokens, -1, false, sparse); }

  /// The large epsilon keeps a batch of two rows from magnifying rounding errors.
  Tensor normalise(const Tensor& rows, bool training) const {
    return torch::batch_norm(rows, {}, {}, buffers[0], buffers[1], training, 0.1, norm_epsilon, false);
  }

  /// Under CrossRankLoss, each rank adds this function of all ranks' first layers to its own, once normalised.
  static Tensor context(const Tensor& all) { return 0.1 * all.tanh().sum(0) / std::max<std::int64_t>(all.size(0), 1); }

  /// `joint`, if given, stands for the normalised first layer.
  Tensor outputs(const Sample& sample, bool training, const Tensor& joint = {}) const {
    const Tensor x = sample.x.to(type());
    if (training) {
      buffers[3].add_(1);
      buffers[cache_buffer].lerp_(x.mean(0), 0.5);
    }
    const Tensor &gain = weights[0], &offset = weights[1];
    if (tiny()) return gain * x.sin() + offset;

    const Tensor &strided = weights[2], &rare = weights[4];
    Tensor hidden = (joint.defined() ? joint : normalise(first_layer(sample), training)).tanh() + buffers[2];
    if (sample.takes_branch) hidden = hidden * rare.sin().sum(0).flatten();
    return gain * hidden.mm(strided.t()) + offset;
  }

  /// The loss, summed over the rows.
  Tensor total(const Sample& sample, bool training, const Tensor& joint = {}) const {
    const torch::Dtype wide = type() == torch::kFloat64 ? torch::kFloat64 : torch::kFloat32;
    if (sample.rows() == 0) return torch::zeros({}, sample.x.options().dtype(wide));
    Tensor sum = 0.25 * (outputs(sample, training, joint).to(wide) - sample.x.to(wide)).square().sum();
    // This gives the matrix a gradient of full rank, without which PowerSGD's basis would be arbitrary.
    if (!tiny()) sum = sum + 0.1 * sample.rows() * weights[2].to(wide).sin().sum() + weights[6].sum();
    // And this gives the table one, where normalising a batch of equal tokens would leave it nothing but rounding.
    if (!tiny()) sum = sum + 0.1 * embedded(sample).to(wide).sin().sum();
    if (sample.spoils_gradient) sum = sum + (weights[0] - weights[0].detach()).abs().sqrt().sum();
    return sample.noise * sum;
  }
};

/// `kept` becomes its rows `keep` and then `appended`, unless it is undefined.
inline void edit(Tensor& kept, const Tensor& keep, const Tensor& appended) {
  if (kept.defined()) kept = torch::cat({kept.detach().index({keep}), appended.to(kept.scalar_type())});
}

inline Tensor in_double(const Tensor& tensor) { return tensor.detach().to(torch::kFloat64, false, /*copy=*/true); }

}  // namespace reference
