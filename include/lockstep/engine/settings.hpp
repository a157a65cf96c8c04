// What the policies tell the engine. They do so before every step, so a changed setting takes effect, and is checked.
#pragma once

#include <c10/core/ScalarType.h>

#include <cmath>
#include <optional>
#include <vector>

#include "lockstep/plan/plan.hpp"
#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// When ranks step on their own, and when they average. Steps count from 1.
struct Cadence {
  std::int64_t period = 0;  // 0 if every step is global.
  std::int64_t warmup = 0;
  std::int64_t first_average = 0;
  std::int64_t group_size = 1;

  bool local(std::int64_t step) const { return period > 0 && step > warmup; }

  /// How many steps from `step` on, itself included, until the ranks have next met.
  std::int64_t steps_to_meeting(std::int64_t step) const {
    if (!local(step)) return 1;
    return step <= first_average ? first_average - step + 1 : period - (step - first_average - 1) % period;
  }

  Regime regime(std::int64_t step, bool skipped) const {
    return {.warmup = step <= warmup, .skipped = skipped, .round_end = local(step) && steps_to_meeting(step) == 1};
  }
};

struct Settings {
  std::int64_t batches = 1;
  Cadence cadence;
  bool sharded = false;
  bool reduce_each = false;
  std::optional<c10::ScalarType> autocast;
  std::optional<c10::ScalarType> wire;
  double loss_scale = 1;
  bool skips_overflow = false;
  bool weights_swapped = false;  // The models hold other weights than the trained ones just now.

  /// What ranks compare, and `describe()` prints. A policy's name has no value.
  struct Line {
    const char* name;
    std::optional<double> value;
  };
  std::vector<Line> lines;

  void policy(const char* name) {
    lines.push_back({name, std::nullopt});
    policy_ = name;
  }

  void field(const char* name, double value, bool valid = true, const char* wanted = "") {
    if (!valid || std::isnan(value)) fail({policy_, "'s ", name, " is ", value, ", but must be ", wanted});
    lines.push_back({name, value});
  }

  void count(const char* name, std::int64_t value, std::int64_t least) {
    field(name, static_cast<double>(value), value >= least, least == 0 ? "0 or more" : "1 or more");
  }

  /// As in "Sharded, ClipNorm{.max_norm = 1}".
  [[gnu::cold]] std::string spell() const {
    std::string out;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      const auto [name, value] = lines[i];
      const bool last = i + 1 == lines.size() || !lines[i + 1].value;
      out += value ? text({lines[i - 1].value ? ", ." : "{.", name, " = ", *value, last ? "}" : ""})
                   : text({i > 0 ? ", " : "", name});
    }
    return out;
  }

 private:
  const char* policy_ = "";
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
