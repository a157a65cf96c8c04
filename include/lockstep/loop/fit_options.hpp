// What a long run does besides stepping.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "lockstep/checkpoint/checkpointer.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/extend/loss.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

// The bits of a request.
inline constexpr unsigned save_request = 1;
inline constexpr unsigned stop_request = 2;
inline constexpr unsigned sigterm_request = 4;
inline constexpr unsigned sigusr1_request = 8;
inline constexpr unsigned failure_request = 16;  // A log cannot be written.
inline constexpr unsigned signal_requests = sigterm_request | sigusr1_request;

}  // namespace detail

/// What `FitOptions::on_step` sees, and how it steers the run. Stopping saves, if there is a checkpoint folder.
class FitStep {
 public:
  FitStep(std::int64_t steps, Position position, const StepResult& result, unsigned& at_once, unsigned& requested)
      : steps_(steps), position_(position), result_(result), at_once_(at_once), requested_(requested) {}

  /// The trainer's steps so far, this one included.
  std::int64_t steps() const { return steps_; }
  Position position() const { return position_; }
  const StepResult& result() const { return result_; }

  /// These take effect when the callback returns, so every rank must call them at the same step.
  void save() { at_once_ |= detail::save_request; }
  void stop() { at_once_ |= detail::stop_request; }

  /// One rank may call these alone. All obey after the next step at which they meet.
  void request_save() { requested_ |= detail::save_request; }
  void request_stop() { requested_ |= detail::stop_request; }

 private:
  std::int64_t steps_;
  Position position_;
  const StepResult& result_;
  unsigned& at_once_;
  unsigned& requested_;
};

struct FitOptions {
  std::int64_t epochs = 1;
  std::string checkpoint = {};  // A folder to resume from, and to save to after each epoch and at the end.
  std::int64_t save_every = 0;  // Also save after every so many steps; with `steps`, not after epochs.
  std::function<StepResult()> evaluate = {};  // Called on every rank after each epoch.
  std::string log = {};                       // A file for JSON Lines.
  bool progress = true;
  std::string tensorboard = {};  // A folder for event files.

  std::int64_t steps = 0;           // If given, train until the trainer has taken so many, and ignore `epochs`.
  std::int64_t evaluate_every = 0;  // If given, evaluate after every so many steps and at the end, not by epochs.

  SaveOptions save = {};         // For every save. `fit` waits for one in the background before it returns.
  std::int64_t keep_last = 0;    // If given, each save gets a folder of its own, and so many are kept.
  bool keep_best = false;        // Also save to `checkpoint`/best whenever `monitor` improves.
  std::int64_t patience = 0;     // If given, stop after so many evaluations in a row at which it does not.
  std::string monitor = "loss";  // The evaluation's loss, or one of its metrics.
  bool maximize = false;
  double min_delta = 0;  // An improvement beats the best value by more than this.

  std::function<void(FitStep&)> on_step = {};  // Called on every rank after each step.
  bool save_on_signal = true;  // With a folder, SIGTERM or SIGUSR1 to any rank makes all save, and ends the program...
  std::function<void()> on_signal = {};  // ...unless this is given. It is then called on every rank, and `fit` returns.
  double save_every_seconds = 1800;      // With a folder, also save whenever the last save is so old, unless it is 0.
  bool rescue = true;                    // With a folder, save the last whole step if a rank is lost or throws.
};

}}  // namespace lockstep::LOCKSTEP_ABI
