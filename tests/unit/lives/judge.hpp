// Compares what the ranks hold with the reference, and with each other.
#pragma once

#include <sstream>

#include "../reference/loop.hpp"
#include "program.hpp"

namespace lives {

/// All that can be seen of one rank's program after an event. Each part is flat, in double and on the CPU.
struct Report {
  Tensor weights, buffers, averages, numbers;
  Tensor answer;  // What the event returned, if anything.

  std::vector<Tensor*> parts() { return {&weights, &buffers, &averages, &numbers, &answer}; }

  /// The sizes of the parts come first.
  Tensor pack() {
    std::vector<double> sizes;
    for (const Tensor* part : parts()) sizes.push_back(static_cast<double>(part->numel()));
    return flat({torch::tensor(sizes, torch::kFloat64), weights, buffers, averages, numbers, answer});
  }

  static Report unpack(const Tensor& packed) {
    Report report;
    std::int64_t index = 0, begin = std::ssize(report.parts());
    for (Tensor* part : report.parts()) {
      *part = packed.narrow(0, begin, packed[index++].item<std::int64_t>());
      begin += part->numel();
    }
    return report;
  }
};

inline Tensor numbers_of(std::initializer_list<double> values) {
  return torch::tensor(std::vector(values), torch::kFloat64);
}

/// Ema promises nothing about integers or local buffers, which come last.
inline Tensor averaged_part(std::vector<Tensor> weights_and_buffers, const Settings& settings) {
  weights_and_buffers.resize(weights_and_buffers.size() - (settings.average_buffers ? 2 : 5));
  return flat(weights_and_buffers);
}

inline Tensor averaged_part(const reference::Model& model, const Settings& settings) {
  std::vector<Tensor> all = model.weights;
  all.insert(all.end(), model.buffers.begin(), model.buffers.end());
  return averaged_part(all, settings);
}

/// Collects differences, in words.
///
/// After each comparison the reference takes over the real weights and buffers. Rounding errors therefore do not add
/// up over a life, and one step's tolerance serves for all: about a hundredth of a step with bf16, and less otherwise.
class Judge {
 public:
  /// A tolerance never narrows again, since state remembers how it was rounded.
  void allow_for(const Policies& policies, torch::Dtype type) {
    if (type != torch::kFloat64) tolerance_ = std::max(tolerance_, 2e-5);
    for (const torch::Dtype narrow : {policies.autocast, policies.compress}) {
      if (narrow == torch::kFloat16) tolerance_ = std::max(tolerance_, 2e-4);
      if (narrow == torch::kBFloat16) allow_for_bf16();
    }
  }

  void allow_for_bf16() { tolerance_ = std::max(tolerance_, 1.5e-3); }

  /// For weights. Whatever is not multiplied by a rate has errors that are so many times larger.
  double tolerance() const { return tolerance_; }
  double loose_tolerance() const { return 20 * tolerance_; }

  /// `actual` must be a number within the tolerance of `expected`, rounded to `type`.
  void compare(const std::string& what, const Tensor& actual, const Tensor& expected, double tolerance,
               torch::Dtype type = torch::kFloat64) {
    if (actual.numel() != expected.numel()) return complain(what + " has the wrong size");
    const Tensor room = tolerance * expected.abs().clamp_min(1);
    const Tensor right = (actual >= (expected - room).to(type)) & (actual <= (expected + room).to(type));
    const Tensor wrong = (~(right | (actual.isnan() & expected.isnan()))).nonzero();
    if (wrong.numel() == 0) return;
    const auto first = wrong[0].item<std::int64_t>();
    std::ostringstream line;
    line.precision(12);
    line << what << ": " << wrong.numel() << " of " << actual.numel() << " are wrong; element " << first << " is "
         << actual[first].item<double>() << ", not " << expected[first].item<double>() << " within " << tolerance;
    complain(line.str());
  }

  void complain(const std::string& line) { complaints += line + "\n"; }

  std::string complaints;

 private:
  double tolerance_ = 1e-9;
};

/// Overwrites tensors with the consecutive parts of a flat one.
inline void unflatten(const Tensor& from, const std::vector<Tensor>& to) {
  std::int64_t begin = 0;
  for (const Tensor& tensor : to) {
    tensor.detach().copy_(from.narrow(0, begin, tensor.numel()).view(tensor.sizes()));
    begin += tensor.numel();
  }
}

}  // namespace lives
