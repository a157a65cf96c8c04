// A policy's settings and its run state.
#pragma once

#include <cmath>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// One setting, as it stood when it was last read.
struct Setting {
  const char* name = "";
  double value = 0;
  std::string words = {};  // In place of the value, for a setting that is no number.
  bool fixed = false;
  void* address = nullptr;                  // For a resume to restore it, unless it is constant...
  void (*assign)(void*, double) = nullptr;  // ...by this.

  std::string shown() const { return words.empty() ? text({value}) : words; }
};

}  // namespace detail

/// A policy lists its settings in `void fields(Fields& field)`, as in `field("lr", lr).above(0)`. That one list is
/// checked before every step, compared across ranks, printed by `describe()` and kept in checkpoints.
class Fields {
 public:
  Fields(const char* policy, int ranks, std::vector<detail::Setting>& settings)
      : policy_(policy), ranks_(ranks), settings_(settings) {}

  /// Adds a number, a flag or an enumerator. The checks that follow apply to it.
  template <class Number>
    requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  Fields& operator()(const char* name, Number& value) {
    settings_.push_back({.name = name, .value = static_cast<double>(value)});
    if constexpr (std::is_arithmetic_v<Number> && !std::is_const_v<Number>) {
      settings_.back().address = &value;
      settings_.back().assign = [](void* to, double from) { *static_cast<Number*>(to) = static_cast<Number>(from); };
    }
    return *this;
  }

  /// Adds a word. A resume does not restore it.
  Fields& operator()(const char* name, const std::string& value) {
    settings_.push_back({.name = name, .words = "\"" + value + "\""});
    return *this;
  }

  /// Throws "POLICY's NAME is VALUE, but must be WANTED" unless the condition holds.
  Fields& must(bool holds, const char* wanted) {
    if (!holds) refuse(wanted);
    return *this;
  }

  Fields& above(double bound) {
    if (!(value() > bound)) refuse(detail::text({"above ", bound}));
    return *this;
  }

  Fields& at_least(double bound) {
    if (!(value() >= bound)) refuse(detail::text({bound, " or more"}));
    return *this;
  }

  Fields& between(double least, double most) {
    if (!(value() >= least && value() <= most)) refuse(detail::text({"from ", least, " to ", most}));
    return *this;
  }

  Fields& finite() { return must(std::isfinite(value()), "finite"); }

  /// For the size of groups of ranks.
  Fields& divides_world() {
    at_least(1);
    if (std::fmod(ranks_, value()) == 0) return *this;
    detail::fail(
        {policy_, "'s ", settings_.back().name, " is ", value(), ", which does not divide the ", ranks_, " ranks"});
  }

  /// It cannot change once the trainer is built.
  Fields& fixed() {
    settings_.back().fixed = true;
    return *this;
  }

  /// The size of the world.
  int ranks() const { return ranks_; }

 private:
  double value() const { return settings_.back().value; }

  [[noreturn, gnu::cold]] void refuse(const std::string& wanted) const {
    const detail::Setting& last = settings_.back();
    detail::fail({policy_, "'s ", last.name, " is ", last.shown(), ", but must be ", wanted});
  }

  const char* policy_;
  int ranks_;
  std::vector<detail::Setting>& settings_;
};

/// A `T` that survives when its policy is assigned new settings. `state = {}` and `state = T{...}` do replace it.
template <class T>
struct RunState : T {
  RunState() = default;
  RunState(const RunState&) = default;
  RunState(RunState&&) noexcept = default;
  constexpr RunState(T value) : T(std::move(value)) {}

  RunState& operator=(const RunState&) { return *this; }  // NOLINT(bugprone-unhandled-self-assignment)
  RunState& operator=(T value) {
    static_cast<T&>(*this) = std::move(value);
    return *this;
  }
  /// Only an empty list fits.
  RunState& operator=(std::initializer_list<std::nullptr_t>) {
    static_cast<T&>(*this) = T{};
    return *this;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI
