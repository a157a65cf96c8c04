// Drawing the bar.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "lockstep/comm/world.hpp"
#include "lockstep/loop/progress.hpp"
#include "lockstep/loop/scores.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE Progress::Progress(const World& world, std::int64_t total, const std::string& unit)
    : prints_(world.rank() == 0),
      ranks_(world.size()),
      total_(total),
      unit_(detail::printable(unit)),
      terminal_(::isatty(STDOUT_FILENO) == 1) {}

LOCKSTEP_INLINE void Progress::update(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
  if (!prints_) return;
  const Clock::time_point now = Clock::now();
  // The first step pays for the set-up, so speeds are measured from its end.
  const bool first = first_step_ < 0;
  if (first) {
    first_step_ = steps;
    start_ = now;
  } else {
    count_ += result.count * ranks_ / result.ranks;  // An estimate, for a local step.
  }
  if (!first && steps != total_ && now - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 5000)) return;
  shown_ = now;
  show(steps, result, rate);
  if (steps == total_) finish();
}

LOCKSTEP_INLINE void Progress::print(const std::string& line) {
  if (prints_) write(detail::text({std::exchange(line_open_, false) ? "\r\033[K" : "", line, "\n"}).c_str());
}

LOCKSTEP_INLINE void Progress::finish() {
  if (std::exchange(line_open_, false)) write("\n");
}

LOCKSTEP_INLINE void Progress::show(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
  using detail::rounded, detail::text;
  std::string line =
      text({"step ", steps, total_ > 0 ? text({"/", total_}) : "", "  ", detail::scores_in_words(result)});
  if (rate) line += "  lr " + rounded(*rate, 3);
  if (steps > first_step_) {
    const double seconds = std::chrono::duration<double>(shown_ - start_).count();
    const double speed = count_ / seconds;
    line +=
        text({"  ", speed >= 1000 && speed < 1e15 ? text({std::llround(speed)}) : rounded(speed, 3), " ", unit_, "/s"});
    const double to_go = seconds * static_cast<double>(total_ - steps) / static_cast<double>(steps - first_step_);
    if (total_ >= steps && to_go < 1e15) {
      const std::int64_t left = std::llround(to_go);
      line += text({"  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left"});
    }
  }
  if (!terminal_) return write((line + "\n").c_str());

  winsize size{};
  const std::size_t columns = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
  if (total_ > 0 && columns > line.size() + 8) {
    const std::size_t width = std::min<std::size_t>(24, columns - line.size() - 4);
    const double fraction = std::clamp(static_cast<double>(steps) / static_cast<double>(total_), 0.0, 1.0);
    const auto done = static_cast<std::size_t>(fraction * static_cast<double>(width));
    line = text({"[", std::string(done, '#'), std::string(width - done, '.'), "] ", line});
  }
  // The cut falls between two characters.
  std::size_t length = std::min(line.size(), columns - 1);
  while (length > 0 && (static_cast<unsigned char>(line[length]) & 0xc0U) == 0x80) --length;
  write(text({"\r", line.substr(0, length), "\033[K"}).c_str());
  line_open_ = true;
}

LOCKSTEP_INLINE void Progress::write(const char* words) {
  std::fputs(words, stdout);
  std::fflush(stdout);
}

}}  // namespace lockstep::LOCKSTEP_ABI
