// Writing the log's lines.
#pragma once

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/log_file.hpp"
#include "lockstep/loop/metrics_log.hpp"
#include "lockstep/loop/scores.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE MetricsLog::MetricsLog(const World& world, const std::string& path) : path_(path) {
  if (world.rank() != 0) return;
  detail::make_folders(std::filesystem::path(path).parent_path().string());
  file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
}

LOCKSTEP_INLINE void MetricsLog::write(std::int64_t steps, const StepResult& result, std::string_view phase,
                                       const std::map<std::string, double>& more) {
  if (!file_) return;
  using detail::json_number, detail::json_string, detail::text;
  const auto escaped = [](std::string_view name) { return detail::escape_name(name, /*json=*/true); };
  // A line that a kill has torn must not spoil this one too.
  const bool after_torn_line = !std::exchange(has_written_, true) && detail::ends_in_mid_line(path_);
  std::string line =
      text({after_torn_line ? "\n" : "", R"({"step":)", steps, R"(,"phase":)", json_string(phase), R"(,"count":)",
            json_number(result.count), R"(,"skipped":)", result.skipped ? "true" : "false"});
  if (result.loss.defined()) line += R"(,"loss":)" + json_number(result.loss.item<double>());
  if (result.grad_norm.defined()) line += R"(,"grad_norm":)" + json_number(result.grad_norm.item<double>());

  std::map<std::string, double> scalars;
  for (const auto& [name, value] : result.metrics) detail::add_scalar(scalars, escaped(name), value.item<double>());
  for (const auto& [name, value] : more) detail::add_scalar(scalars, escaped(name), value);
  std::string metrics;
  for (const auto& [name, value] : scalars)
    metrics += text({metrics.empty() ? "\"" : ",\"", name, "\":", json_number(value)});
  file_->write(text({line, R"(,"metrics":{)", metrics, "}}\n"}));
}

LOCKSTEP_INLINE void MetricsLog::rewind(std::int64_t steps) {
  if (file_) detail::rewind_log(path_, {.steps = steps});
}

}}  // namespace lockstep::LOCKSTEP_ABI
