// Codecs: policies in the wire slot, which decide how gradients travel.
#pragma once

#include <concepts>

#include "lockstep/extend/parameter_state.hpp"
#include "lockstep/extend/step.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Turns the ranks' weighted gradients into their sum, once a step, after backward.
///
/// `reduce` gets this rank's term of the step's gradient for each parameter that any sharing rank used: whole,
/// contiguous, of at least 32 bits, and zeros on an idle rank. It replaces each with the sum over
/// `step.sharing_ranks()`, or with an estimate that is the same on all of them. `conclude` follows every `reduce`, and
/// says whether the update was applied.
template <class P>
concept Codec = requires(P& policy, const Step& step, const NamedTensors& gradients) {
  { policy.reduce(step, gradients) } -> std::same_as<void>;
  { policy.conclude(true) } -> std::same_as<void>;
};

/// A codec without state whose code adds up element by element. The trainer does the adding, so buckets still leave
/// during backward, and shards receive only their own part.
///
/// `encode` gets a flat tensor, which it may change, and returns one of the same length. `decode` writes a part of the
/// summed code into `values`. With `Trait::needs_count`, the summed values over `count` are the step's gradient;
/// otherwise `count` is 1.
template <class P>
concept BucketCodec = requires(const P& policy, const at::Tensor& values, const at::Tensor& code, double count) {
  { policy.encode(values, count) } -> std::same_as<at::Tensor>;
  { policy.decode(code, values, count) } -> std::same_as<void>;
};

/// What a lossy Codec has not yet delivered, to be sent with later gradients (Seide et al., 2014).
class ErrorFeedback {
 public:
  /// This rank's gradients plus its residuals, as new tensors. Subtract from them in place what you deliver: what is
  /// left becomes the residual if the step is applied.
  Tensors corrected(const Step& step, const NamedTensors& gradients) {
    ranks_ = step.sharing_ranks().size();
    names_ = gradients;
    pending_ = wide_copies(gradients);
    if (!pending_.empty()) at::_foreach_add_(pending_, residuals_.of(gradients), 1.0 / ranks_);
    return pending_;
  }

  void conclude(bool applied) {
    if (applied && !pending_.empty()) {
      const Tensors residuals = residuals_.of(names_);
      at::_foreach_mul_(pending_, ranks_);
      at::_foreach_copy_(residuals, pending_);
    }
    names_.clear();
    pending_.clear();
  }

  /// Names that start with "mean/" are averaged over the saved ranks when a checkpoint is loaded on other ranks.
  Values save() const {
    Values values;
    residuals_.save(values, "mean/residual/");
    return values;
  }
  void load(const Values& values) { residuals_.load(values, "mean/residual/"); }

 private:
  ParameterState residuals_;  // Scaled so that their mean over the ranks is what is missing, at any number of ranks.
  NamedTensors names_;
  Tensors pending_;
  int ranks_ = 1;
};

}}  // namespace lockstep::LOCKSTEP_ABI
