// Metrics as JSON Lines.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "lockstep/extend/loss.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Rank 0 appends one JSON object for each `write`. It never communicates, but it does read values from a GPU.
class MetricsLog {
 public:
  /// Makes the file's folder if it is missing.
  MetricsLog(const World& world, const std::string& path);

  /// `more` joins the result's metrics. A name of it that a metric has taken gains an underscore.
  void write(std::int64_t steps, const StepResult& result, std::string_view phase = "train",
             const std::map<std::string, double>& more = {});

  /// For a run that has resumed at `steps`: moves the later steps at the log's end to PATH.discarded.
  void rewind(std::int64_t steps);

 private:
  std::string path_;
  std::optional<detail::File> file_;
  bool has_written_ = false;
};

}}  // namespace lockstep::LOCKSTEP_ABI
