// What the examples print about a run.
#pragma once

#include <lockstep/lockstep.hpp>

#include <chrono>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <string>
#include <string_view>

#include "flags.hpp"

namespace examples {

/// Prints one line, on rank 0 alone.
template <class... Pieces>
void say(const lockstep::World& world, const Pieces&... pieces) {
  if (world.rank() == 0) std::cout << text(pieces..., '\n') << std::flush;
}

inline std::string fixed(double value, int decimals) { return text(std::fixed, std::setprecision(decimals), value); }

inline std::string describe(const lockstep::World& world) {
  return text(world.size(), world.size() == 1 ? " rank on " : " ranks on ", world.device().type(), " over ",
              world.backend());
}

/// Measures time and traffic from its construction.
class Meter {
 public:
  explicit Meter(const lockstep::World& world) : world_(&world), before_(world.traffic()) {}

  /// `count` is how many of `unit` all ranks have trained on meanwhile.
  void report(std::int64_t count, std::string_view unit) const {
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    const auto now = world_->traffic();
    say(*world_, "speed: ", fixed(static_cast<double>(count) / seconds, 0), " ", unit, " a second, for ",
        fixed(seconds, 1), " s");
    say(*world_, "traffic: ", fixed(static_cast<double>(now.bytes - before_.bytes) / 1e6, 2), " MB from each rank, in ",
        now.collectives - before_.collectives, " collectives");
  }

 private:
  using Clock = std::chrono::steady_clock;

  const lockstep::World* world_;
  lockstep::Traffic before_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace examples
