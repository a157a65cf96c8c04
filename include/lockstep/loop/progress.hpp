// A progress bar.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>
#include <string>

#include "lockstep/comm/world.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/support/clock.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

[[gnu::cold]] inline std::string rounded(double number, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(),
          std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, std::chars_format::general, digits).ptr};
}

/// As in "loss 0.3121, accuracy 0.9".
[[gnu::cold]] inline std::string scores_in_words(const StepResult& result) {
  std::string words = result.loss.defined() ? "loss " + rounded(result.loss.item<double>(), 4) : "";
  for (const auto& [name, value] : result.metrics) words += text({", ", name, " ", rounded(value.item<double>(), 4)});
  return words;
}

}  // namespace detail

/// Prints on rank 0's standard output: a bar on a terminal, and otherwise a plain line every few seconds. It never
/// communicates, and reads a value from a GPU only when it prints.
class Progress {
 public:
  /// `total` is the step at which the run ends, or 0 if that is unknown. `unit` is what the loss counts.
  explicit Progress(const World& world, std::int64_t total = 0, std::string unit = "samples")
      : prints_(world.rank() == 0), ranks_(world.size()), total_(total), unit_(std::move(unit)) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { finish(); }

  void update(std::int64_t steps, const StepResult& result, std::optional<double> rate = std::nullopt) {
    if (!prints_) return;
    // The first step pays for the set-up, so speeds are measured from its end.
    const bool first = first_step_ < 0;
    if (first) {
      first_step_ = steps;
      start_ = detail::Clock::now();
    } else {
      count_ += result.count * ranks_ / result.ranks;  // An estimate, for a local step.
    }
    if (!first && steps != total_ && detail::seconds_since(shown_) < (terminal_ ? 0.1 : 5.0)) return;
    shown_ = detail::Clock::now();
    show(steps, result, rate);
    if (steps == total_) finish();
  }

  /// Prints a line of your own, without tearing the bar.
  void print(const std::string& line) {
    if (prints_) write(detail::text({std::exchange(open_, false) ? "\r\033[K" : "", line, "\n"}));
  }

  /// Ends the bar's line.
  void finish() {
    if (std::exchange(open_, false)) write("\n");
  }

 private:
  [[gnu::cold]] void show(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
    using detail::text;
    std::string line =
        text({"step ", steps, total_ > 0 ? text({"/", total_}) : "", "  ", detail::scores_in_words(result)});
    if (rate) line += "  lr " + detail::rounded(*rate, 3);
    if (steps > first_step_) {
      const double seconds = detail::seconds_since(start_);
      const double speed = count_ / seconds;
      line += text({"  ", speed < 1000 ? detail::rounded(speed, 3) : text({std::llround(speed)}), " ", unit_, "/s"});
      const std::int64_t left =
          std::llround(seconds * static_cast<double>(total_ - steps) / static_cast<double>(steps - first_step_));
      if (total_ >= steps) line += text({"  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left"});
    }
    if (!terminal_) return write(line + "\n");

    winsize size{};
    const std::size_t columns = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
    if (total_ > 0 && columns > line.size() + 8) {
      const std::size_t width = std::min<std::size_t>(24, columns - line.size() - 4);
      const std::size_t done = width * std::clamp<std::int64_t>(steps, 0, total_) / total_;
      line = text({"[", std::string(done, '#'), std::string(width - done, '.'), "] ", line});
    }
    write(text({"\r", line.substr(0, columns - 1), "\033[K"}));
    open_ = true;
  }

  static void write(const std::string& words) {
    std::fputs(words.c_str(), stdout);
    std::fflush(stdout);
  }

  bool prints_;
  int ranks_;
  std::int64_t total_;
  std::string unit_;
  bool terminal_ = ::isatty(STDOUT_FILENO) == 1;
  bool open_ = false;
  std::int64_t first_step_ = -1;
  double count_ = 0;
  detail::Clock::time_point start_;
  detail::Clock::time_point shown_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
