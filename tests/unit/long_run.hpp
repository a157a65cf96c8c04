// What the tests of fit() share.
#pragma once

#include <set>
#include <sstream>

#include "warnings.hpp"

namespace long_run {

using Steps = std::vector<std::int64_t>;

/// Depends on the order of the samples, and on the default generator.
constexpr auto loss = [](Pair& pair, const std::array<Tensor, 1>& rows) {
  return ls::LossSum{(pair->w - rows[0] - torch::rand({})).square().sum() / 8, rows[0].size(0), {{"one", 1, 1}}};
};

/// One start of a program whose epochs have 6 steps at any world size.
template <class... Policies>
struct Start : Probe<Policies...> {
  ls::StepResult fit(ls::FitOptions options) {
    options.progress = false;
    torch::manual_seed(rank());
    return this->trainer.fit(order, x, loss, options);
  }

  /// An evaluation whose result at each step is given.
  std::function<ls::StepResult()> scoring(std::function<double(std::int64_t)> score) {
    return [this, score] {
      evaluations.push_back(this->trainer.steps());
      const Tensor value = torch::tensor(score(this->trainer.steps()));
      return ls::StepResult{.loss = value, .metrics = {{"accuracy", -value}}, .grad_norm = {}};
    };
  }

  Tensor x = torch::arange(6.0 * world().size());
  ls::Sampler order{world(), x.size(0)};
  Steps evaluations;
};

inline double falling(std::int64_t steps) { return -static_cast<double>(steps); }

inline std::function<void(ls::FitStep&)> dying_at(std::int64_t steps) {
  return [steps](ls::FitStep& step) {
    if (step.steps() == steps) throw std::runtime_error("died");
  };
}

inline Steps logged(const std::filesystem::path& log, const char* phase) {
  world().barrier();
  Steps steps;
  std::istringstream lines(text_of(log));
  for (std::string line; std::getline(lines, line);) {
    if (mentions(line, phase)) steps.push_back(std::stoll(line.substr(std::string_view(R"({"step":)").size())));
  }
  world().barrier();
  return steps;
}

using Names = std::set<std::string>;

inline Names folders_in(const std::filesystem::path& folder) {
  world().barrier();
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.is_directory()) names.insert(entry.path().filename());
  }
  world().barrier();
  return names;
}

inline std::int64_t steps_saved_in(const std::filesystem::path& folder) {
  world().barrier();
  Probe<> probe;
  probe.trainer.load(folder);
  return probe.trainer.steps();
}

}  // namespace long_run
