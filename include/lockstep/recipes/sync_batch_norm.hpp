// Batch normalisation (Ioffe and Szegedy, 2015) with the statistics of all ranks' rows.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include <concepts>
#include <ostream>

#include "lockstep/comm/world.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

using SyncBatchNormOptions = torch::nn::BatchNormOptions;

/// `BatchNorm` on the rows of all ranks, for inputs of 2 to 5 dimensions. In train mode, a loss that calls it needs
/// `CrossRankLoss`. In eval mode it does not communicate. It borrows the world.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  /// A template, so that only programs that make one compile the base classes.
  SyncBatchNormImpl(std::same_as<World> auto& world, const SyncBatchNormOptions& settings)
      : BatchNormImplBase(settings), job_(&job_of(world)) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  at::Tensor forward(const at::Tensor& input);

  void pretty_print(std::ostream& stream) const override {
    stream << "lockstep::SyncBatchNorm(" << options.num_features() << ")";
  }

 private:
  void _check_input_dim(const at::Tensor& input) override { check_shape(input); }
  void check_shape(const at::Tensor& input) const;
  void track(const at::Tensor& mean, const at::Tensor& variance, double count);

  detail::Job* job_;
};
TORCH_MODULE(SyncBatchNorm);

}}  // namespace lockstep::LOCKSTEP_ABI
