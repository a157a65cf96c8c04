// A program as a user might write it, drawn from a seed: several calls of fit(), and changes between them.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace whole_program {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  /// Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  bool one_in(std::int64_t cases) { return between(1, cases) == 1; }
  /// Or else 0.
  std::int64_t sometimes(std::int64_t low, std::int64_t high) { return one_in(2) ? between(low, high) : 0; }

 private:
  std::mt19937_64 random_;
};

enum class Change : std::uint8_t {
  scale_rate,
  set_weight_decay,
  freeze_or_thaw,
  set_max_norm,
  shrink_weights,
  copy_to_teacher,  // Which no checkpoint holds.
  next_file,
  step_by_hand,
  new_trainer,
  save_by_hand,
  evaluate,
  count
};

enum class Data : std::uint8_t {
  tensors,
  sorted,
  prefetched_noise,
  filtered_at_random,
  doubled,
  loader,
  own_range,
  generator,
  count
};

struct Call {
  std::vector<Change> changes_before;
  Data data = Data::tensors;
  std::int64_t more_steps = 0;  // Or else `more_epochs`.
  std::int64_t more_epochs = 0;
  std::int64_t save_every = 0;
  std::int64_t evaluate_every = 0;
  std::int64_t keep_last = 0;
  bool keep_best = false;
  bool background = false;
  // What the callback does, at so many steps into the call.
  std::int64_t halves_rate_at = 0;
  std::int64_t freezes_statistics_at = 0;

  bool has_sampler() const { return data < Data::own_range; }
};

struct Script {
  static constexpr int mixes = 7;

  int mix = 0;  // Of an optimizer and policies.
  bool folder_for_each_call = false;
  bool steps_scheduler = false;
  std::int64_t samples = 0;
  std::vector<Call> calls;

  explicit Script(std::uint64_t seed) : mix(static_cast<int>(seed % mixes)) {
    Dice dice(seed);
    folder_for_each_call = dice.one_in(4);
    steps_scheduler = dice.one_in(3);
    samples = dice.between(17, 40);
    calls.resize(dice.between(1, 4));
    for (Call& call : calls) {
      for (std::int64_t left = dice.between(0, 3); left > 0; --left)
        call.changes_before.push_back(static_cast<Change>(dice.between(0, static_cast<int>(Change::count) - 1)));
      call.data = static_cast<Data>(dice.between(0, static_cast<int>(Data::count) - 1));
      call.more_steps = call.has_sampler() ? dice.sometimes(2, 12) : dice.between(2, 12);
      call.more_epochs = dice.between(1, 2);
      call.save_every = dice.sometimes(1, 3);
      call.evaluate_every = dice.sometimes(1, 4);
      call.keep_last = dice.one_in(3) ? dice.between(1, 2) : 0;
      call.keep_best = dice.one_in(3);
      call.background = dice.one_in(3);
      call.halves_rate_at = dice.sometimes(1, 4);
      call.freezes_statistics_at = dice.one_in(4) ? dice.between(1, 4) : 0;
    }
  }

  std::string in_words() const {
    std::string words = "mix " + std::to_string(mix) + (folder_for_each_call ? ", a folder for each call" : "");
    for (const Call& call : calls) {
      words += "\n  changes";
      for (const Change change : call.changes_before) words += " " + std::to_string(static_cast<int>(change));
      words += ", data " + std::to_string(static_cast<int>(call.data)) + ", " +
               (call.more_steps > 0 ? std::to_string(call.more_steps) + " steps" : "by epochs") + ", save_every " +
               std::to_string(call.save_every) + ", keep_last " + std::to_string(call.keep_last);
    }
    return words;
  }
};

}  // namespace whole_program
