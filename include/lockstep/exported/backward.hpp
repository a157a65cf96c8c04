// The autograd node that runs a compiled backward.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/compat/custom_node.hpp"
#include "lockstep/compat/gradient_hook.hpp"
#include "lockstep/exported/package_run.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

/// The `NodeBackward` of one call of the model, with all that it needs.
class CompiledBackward {
 public:
  /// `values` are the primals, as the forward took them, and its results.
  CompiledBackward(std::shared_ptr<CompiledModel> model, const Program& program, const Backward& backward,
                   Numbers sizes, const Tensors& values)
      : model_(std::move(model)), program_(&program), backward_(&backward) {
    sizes.insert(sizes.begin(), 0);
    const at::TensorOptions bytes = at::device(model_->device).dtype(at::kByte);
    arguments_.push_back(at::empty_strided(sizes, Numbers(sizes.size(), 0), bytes));
    for (const std::int64_t place : backward.arguments) arguments_.push_back(without_history(values.at(place)));
    for (const std::int64_t place : program.read) {
      read_.push_back(without_history(values.at(place)));
      write_counts_.push_back(write_count(read_.back()));
    }
    for (const std::int64_t output : program.differentiable_outputs) {
      const at::Tensor& tensor = values.at(model_->primals.size() + output);
      output_sizes_.push_back(tensor.sizes().vec());
      output_types_.push_back(static_cast<std::int64_t>(tensor.scalar_type()));
    }
  }

  Tensors operator()(const torch::autograd::Node& node, Tensors gradients, bool keep) {
    check_usable();
    Tensors arguments = keep ? arguments_ : std::exchange(arguments_, {});
    if (!keep) read_.clear();

    std::uint64_t given = 0;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Numbers& order = program_->gradient_orders.at(i);
      if (const at::Tensor gradient = std::move(gradients[i]); gradient.defined()) {
        given |= std::uint64_t{1} << std::min<std::size_t>(i, 62);
        arguments.push_back(in_order(gradient.layout() == at::kStrided ? gradient : gradient.to_dense(), order));
      } else {
        const auto options = at::device(model_->device).dtype(static_cast<at::ScalarType>(output_types_[i]));
        arguments.push_back(at::empty_permuted(output_sizes_[i], order, options).zero_());
      }
    }

    // A parameter that only feeds unused outputs gets no gradient rather than zeros, so that optimizers skip it.
    const auto is_unused = [&](std::size_t i) {
      const auto sources = static_cast<std::uint64_t>(backward_->sources.at(i));
      return sources != 0 && (sources & given) == 0;
    };
    // A trainer takes each gradient as soon as it is made, so that it can travel and be freed while the rest runs.
    const std::vector<torch::autograd::Node*> takers = GradientHook::open_to_delivery(node);
    std::vector<bool> delivered(takers.size());
    const auto deliver = [&](std::size_t i, at::Tensor& gradient) {
      delivered.at(i) = takers.at(i) && !is_unused(i);
      if (delivered[i]) GradientHook::deliver(*takers[i], std::move(gradient));
    };
    const bool has_taker = std::ranges::count(takers, nullptr) < std::ssize(takers);
    PackageRun run(*model_, backward_->package, has_taker ? PackageRun::TakeResult(deliver) : PackageRun::TakeResult());
    Tensors results = run(std::move(arguments));
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (delivered.at(i) || is_unused(i)) results[i].reset();
    }
    return results;
  }

 private:
  void check_usable() const {
    const std::string& path = model_->path;
    if (at::GradMode::is_enabled()) fail({path, ": an exported model has no second derivative; turn create_graph off"});
    if (arguments_.empty()) fail({path, ": backward has freed this call's tensors already; pass it retain_graph"});
    for (std::size_t i = 0; i < read_.size(); ++i) {
      if (write_count(read_[i]) == write_counts_[i]) continue;
      const auto place = static_cast<std::size_t>(program_->read[i]);
      const std::size_t primals = model_->primals.size();
      fail({path, ": ", place < primals ? model_->primals[place].name : text({"output ", place - primals}),
            " was changed in place between the forward and its backward, which needs it"});
    }
  }

  std::shared_ptr<CompiledModel> model_;
  const Program* program_;
  const Backward* backward_;
  Tensors arguments_, read_;
  Numbers write_counts_, output_types_;
  std::vector<Numbers> output_sizes_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
