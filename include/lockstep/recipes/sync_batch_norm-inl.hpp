// SyncBatchNorm, from differentiable operations around one sum across the ranks.
#pragma once

#include "lockstep/comm/joint_pass.hpp"
#include "lockstep/recipes/sync_batch_norm.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  check_shape(input);
  if (!is_training()) {
    return at::batch_norm(input, weight, bias, running_mean, running_var, /*training=*/!options.track_running_stats(),
                          /*momentum=*/0, options.eps(), at::globalContext().userEnabledCuDNN());
  }
  const char* const what = "SyncBatchNorm";
  const detail::Communicator& ranks = detail::exchanging_ranks(*job_, what);
  const std::int64_t channels = input.size(1);
  std::vector<std::int64_t> other_dims{0}, per_channel(input.dim(), 1);
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) other_dims.push_back(dim);
  per_channel[1] = channels;

  const at::Tensor x = input.to(detail::widened(input.scalar_type()));
  const double own_count = static_cast<double>(x.numel()) / static_cast<double>(channels);
  const at::Tensor own_mean = x.sum(other_dims) / std::max(own_count, 1.0);
  const at::Tensor centred = x - own_mean.view(per_channel);

  // Each rank fills a row of the table. Squares about its own mean lose no digits to a large mean (Chan et al., 1979).
  const at::Tensor own_row = at::cat({own_mean.to(at::kDouble), centred.square().sum(other_dims).to(at::kDouble),
                                      at::full({1}, own_count, x.options().dtype(at::kDouble))});
  std::vector<double> total{own_count};
  const at::Tensor table = detail::sum_across_ranks(
      *job_, at::constant_pad_nd(own_row.unsqueeze(0), {0, 0, ranks.rank(), ranks.size() - 1 - ranks.rank()}), total,
      what);
  const double count = total[0];
  if (count == 1) detail::fail({what, " needs more than one value for each channel in training, but all ranks have 1"});

  const Tensors columns = table.split(channels, 1);
  const at::Tensor &means = columns[0], &squares = columns[1], &counts = columns[2];
  const at::Tensor mean = (counts * means).sum(0) / std::max(count, 1.0);
  const at::Tensor variance = (squares + counts * (means - mean).square()).sum(0) / std::max(count, 1.0);
  if (options.track_running_stats()) track(mean, variance, count);

  at::Tensor scale = (variance + options.eps()).rsqrt();
  if (weight.defined()) scale = scale * weight;
  at::Tensor shift = (own_mean - mean) * scale;
  if (bias.defined()) shift = shift + bias;
  const auto like_x = [&](const at::Tensor& values) { return values.to(x.scalar_type()).view(per_channel); };
  return (centred * like_x(scale) + like_x(shift)).to(input.scalar_type());
}

LOCKSTEP_INLINE void SyncBatchNormImpl::check_shape(const at::Tensor& input) const {
  if (input.dim() >= 2 && input.dim() <= 5 && input.size(1) == options.num_features() && input.is_floating_point())
    return;
  detail::fail({"SyncBatchNorm needs real numbers in 2 to 5 dimensions, the second of ", options.num_features(),
                " channels, but got ", detail::shape_of(input)});
}

LOCKSTEP_INLINE void SyncBatchNormImpl::track(const at::Tensor& mean, const at::Tensor& variance, double count) {
  const at::NoGradGuard no_grad;
  num_batches_tracked.add_(1);
  if (count == 0) return;
  const std::optional<double> momentum = options.momentum();
  const double share = momentum ? *momentum : 1 / num_batches_tracked.item<double>();
  running_mean.copy_(running_mean.to(at::kDouble).lerp(mean, share));
  running_var.copy_(running_var.to(at::kDouble).lerp(variance * (count / (count - 1)), share));
}

}}  // namespace lockstep::LOCKSTEP_ABI
