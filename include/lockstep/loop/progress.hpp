// A progress bar.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "lockstep/extend/loss.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Prints on rank 0's standard output: a bar on a terminal, and otherwise a plain line every few seconds. It never
/// communicates, and reads a value from a GPU only when it prints.
class Progress {
 public:
  /// `total` is the step at which the run ends, or 0 if that is unknown. `unit` is what the loss counts.
  explicit Progress(const World& world, std::int64_t total = 0, const std::string& unit = "samples");
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { finish(); }

  void update(std::int64_t steps, const StepResult& result, std::optional<double> rate = std::nullopt);

  /// Prints a line of your own, without tearing the bar.
  void print(const std::string& line);

  /// Ends the bar's line.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  [[gnu::cold]] void show(std::int64_t steps, const StepResult& result, std::optional<double> rate);
  static void write(const char* words);

  bool prints_;
  int ranks_;
  std::int64_t total_;
  std::string unit_;
  bool terminal_;
  bool line_open_ = false;
  std::int64_t first_step_ = -1;
  double count_ = 0;
  Clock::time_point start_;
  Clock::time_point shown_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
