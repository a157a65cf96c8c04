// Metrics as JSON Lines.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "lockstep/comm/world.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// How many bytes the well-formed UTF-8 character at the start of `rest` has, or 0.
inline std::size_t utf8_length(std::string_view rest) {
  const auto byte = [&](std::size_t i) { return i < rest.size() ? static_cast<unsigned char>(rest[i]) : 0U; };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4);
  // These would be overlong, surrogates, or past the last code point.
  if ((lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xed && byte(1) > 0x9f)) return 0;
  if ((lead == 0xf0 && byte(1) < 0x90) || (lead == 0xf4 && byte(1) > 0x8f)) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

[[gnu::cold]] inline std::string json_string(std::string_view rest) {
  std::string out = "\"";
  while (!rest.empty()) {
    const std::size_t length = utf8_length(rest);
    const auto lead = static_cast<unsigned char>(rest[0]);
    if (length == 0) {
      out += "\\ufffd";
    } else if (lead < 0x20 || lead == '"' || lead == '\\') {
      out += "\\u" + hex(lead).substr(12);
    } else {
      out += rest.substr(0, length);
    }
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out + "\"";
}

/// JSON has no NaN or infinity.
inline std::string json_number(double number) { return std::isfinite(number) ? text({number}) : "null"; }

}  // namespace detail

/// Rank 0 appends one JSON object for each `write`. It never communicates, but it does read values from a GPU.
class MetricsLog {
 public:
  MetricsLog(const World& world, const std::string& path) {
    if (world.rank() == 0) file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
  }

  /// `more` joins the result's metrics.
  [[gnu::cold]] void write(std::int64_t steps, const StepResult& result, std::string_view phase = "train",
                           std::map<std::string, double> more = {}) {
    if (!file_) return;
    using detail::json_number, detail::json_string, detail::text;
    std::string line = text({R"({"step":)", steps, R"(,"phase":)", json_string(phase), R"(,"count":)",
                             json_number(result.count), R"(,"skipped":)", result.skipped ? "true" : "false"});
    if (result.loss.defined()) line += R"(,"loss":)" + json_number(result.loss.item<double>());
    if (result.grad_norm.defined()) line += R"(,"grad_norm":)" + json_number(result.grad_norm.item<double>());
    for (const auto& [name, value] : result.metrics) more.emplace(name, value.item<double>());
    std::string metrics;
    for (const auto& [name, value] : more)
      metrics += text({metrics.empty() ? "" : ",", json_string(name), ":", json_number(value)});
    file_->write(text({line, R"(,"metrics":{)", metrics, "}}\n"}));
  }

 private:
  std::optional<detail::File> file_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
