// Compiled code checks nothing, so this does: it finds the program that is right for a call, or says why none is.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/exported/program.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

/// Consumes one term in prefix notation, as in "<= * $0 $1 1024", where $N is the N-th size.
inline double evaluate(std::string_view& formula, const Numbers& sizes) {
  const std::string_view word = take_until(formula, ' ');
  if (word.empty()) fail({"a condition in an exported file ends too early"});
  if (word[0] == '$') return static_cast<double>(sizes.at(parse_number<std::int64_t>(word.substr(1)).value_or(-1)));
  if (const auto number = parse_number<double>(word)) return *number;

  const double a = evaluate(formula, sizes);
  if (word == "not") return a == 0;
  if (word == "floor") return std::floor(a);
  if (word == "ceil") return std::ceil(a);
  if (word == "trunc") return std::trunc(a);

  const double b = evaluate(formula, sizes);
  if (word == "==") return a == b;
  if (word == "!=") return a != b;
  if (word == "<") return a < b;
  if (word == "<=") return a <= b;
  if (word == ">") return a > b;
  if (word == ">=") return a >= b;
  if (word == "and") return a != 0 && b != 0;
  if (word == "or") return a != 0 || b != 0;
  if (word == "+") return a + b;
  if (word == "*") return a * b;
  if (word == "/") return a / b;
  if (word == "//") return std::floor(a / b);
  if (word == "%") return a - b * std::floor(a / b);
  if (word == "pow") return std::pow(a, b);
  if (word == "min") return std::fmin(a, b);
  if (word == "max") return std::fmax(a, b);
  fail({"a condition in an exported file has the unknown operator ", word});
}

/// Checks all but an input's sizes. A parameter or buffer in another layout is copied, and so needs no check of it.
inline void check_primal(const CompiledModel& model, std::size_t place, const at::Tensor& tensor) {
  const Primal& primal = model.primals[place];
  const bool is_input = place >= model.state_count;
  const auto refuse = [&](std::initializer_list<Piece> cause) {
    fail({model.path, ": ", is_input ? "the input " : "", primal.name, " ", text(cause)});
  };
  if (!tensor.defined()) refuse({"is an undefined tensor"});
  if (tensor.layout() != at::kStrided || tensor.is_nested()) refuse({"is not a dense tensor"});
  if (tensor.device() != model.device)
    refuse({"is on the device ", tensor.device().str(), ", but the model was loaded for ", model.device.str()});
  if (tensor.scalar_type() != primal.type)
    refuse(
        {"has the type ", c10::toString(tensor.scalar_type()), ", but was exported as ", c10::toString(primal.type)});
  if (!is_input) {
    if (tensor.sizes() != primal.sizes)
      refuse({"has the shape ", bracketed(tensor.sizes()), ", but was exported as ", bracketed(primal.sizes)});
  } else if (static_cast<std::size_t>(tensor.dim()) != primal.order.size()) {
    refuse(
        {"has the shape ", bracketed(tensor.sizes()), ", but was exported with ", primal.order.size(), " dimensions"});
  } else if (!has_order(tensor, primal.order)) {
    const at::Tensor wanted = at::empty_permuted(tensor.sizes(), primal.order, at::kMeta);
    refuse({"has the strides ", bracketed(tensor.strides()), ", but was exported for ", bracketed(wanted.strides()),
            wanted.is_contiguous() ? "; call .contiguous() on it" : "; give it the memory format of the example"});
  }
}

/// What the program needs of the sizes and does not get, or nothing.
inline std::string unmet_condition(const CompiledModel& model, const Program& program, const Numbers& sizes) {
  std::size_t next = 0;
  for (std::size_t place = model.state_count; place < model.primals.size(); ++place) {
    const Primal& input = model.primals[place];
    for (std::size_t dim = 0; dim < input.order.size(); ++dim, ++next) {
      const std::int64_t fixed = program.sizes.at(next);
      if (fixed < 0 && sizes[next] == 0) return text({input.name, ".size(", dim, ") > 0"});
      if (fixed >= 0 && sizes[next] != fixed) return text({input.name, ".size(", dim, ") == ", fixed});
    }
  }
  for (std::size_t i = 0; i < program.formulas.size(); ++i) {
    std::string_view formula = program.formulas[i];
    if (evaluate(formula, sizes) == 0) return program.conditions.at(i);
  }
  return "";
}

inline const Program& find_program(const CompiledModel& model, bool training, at::TensorList inputs,
                                   const Numbers& sizes) {
  std::string unmet;
  for (const Program& program : model.programs) {
    if (!(training ? program.trains : program.evaluates)) continue;
    const std::string condition = unmet_condition(model, program, sizes);
    if (condition.empty()) return program;
    unmet += text({unmet.empty() ? "" : ", or else ", condition});
  }
  std::string shapes;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    shapes += text({i > 0 ? ", " : "", model.primals[model.state_count + i].name, " ", bracketed(inputs[i].sizes())});
  fail({model.path, " was not exported for the shapes ", shapes, ": in ", training ? "train" : "eval",
        " mode it needs ", unmet, ". If the Python model takes these shapes, export it with them in more_examples"});
}

/// The cheapest backward that reaches every primal which requires a gradient, or null if none does.
inline const Backward* find_backward(const CompiledModel& model, const Program& program, at::TensorList primals) {
  if (!at::GradMode::is_enabled()) return nullptr;
  Numbers needed;
  for (std::size_t place = 0; place < primals.size(); ++place) {
    if (!primals[place].requires_grad()) continue;
    needed.push_back(static_cast<std::int64_t>(place));
    if (contains(program.differentiable_primals, needed.back())) continue;
    fail({model.path, ": ", model.primals[place].name,
          " requires a gradient, but the file computes none for it; export the model with requires_grad set on it"});
  }
  for (const Backward& backward : program.backwards) {
    if (!std::includes(backward.serves.begin(), backward.serves.end(), needed.begin(), needed.end())) continue;
    for (const std::int64_t receiver : backward.receivers) {
      if (contains(needed, receiver)) return &backward;
    }
  }
  return nullptr;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
