// Whole lives, drawn from a seed, against the plain loop in reference/.
//
// A life is known by its number and the number of ranks. LOCKSTEP_TEST_LIVES says how many to run, and
// LOCKSTEP_TEST_FIRST_LIFE where to begin. By default a job gives one life to each of half the mixes of policies,
// and a job of the same size on another transport takes the other half.
#include <cstdlib>

#include "lives/restarts.hpp"

namespace property {

using namespace lives;

using Event = std::string (*)(Life&);

/// Each is listed as often as it should happen.
constexpr std::array<Event, 20> events_between_steps{
    evaluate,    predict,         synchronize, freeze_or_thaw,   freeze_or_thaw, move,          edit_weight,
    change_rate, change_settings, observe,     swap_in_averages, new_trainer,    resume,        change_settings,
    resume,      resume,          resize,      edit_rows,        edit_rows,      read_published};

std::uint64_t from_environment(const char* name, std::uint64_t otherwise) {
  const char* const value = std::getenv(name);
  return value ? std::stoull(value) : otherwise;
}

std::string in_words(const reference::Optimizers& optimizers) {
  const std::array forms{"stock ", "subclassed ", "delegating "};
  const std::array formulas{"SGD", "Nesterov SGD", "Adam", "AdamW", "RMSprop"};
  const auto one = [&](reference::OptimizerKind kind) {
    return std::string(forms.at(static_cast<int>(kind.form))) + formulas.at(static_cast<int>(kind.formula));
  };
  return one(optimizers.kinds[0]) + (optimizers.separate ? " and " + one(optimizers.kinds[1]) : "") +
         (optimizers.muon ? " and Muon" : "");
}

void live(std::uint64_t number, bool with_recipes) {
  std::string story;
  INFO("life ", number, " on ", world().size(), " ranks:\n", story);
  const SharedFolder folder;
  Life life(number, folder.path, with_recipes);
  story = headline(life.trainer()) + "\n" + in_words(life.optimizers) + ", " + c10::toString(life.setup.type) +
          ", frozen bits " + std::to_string(life.setup.frozen) + (life.setup.recomputes ? ", recomputed\n" : "\n");

  std::string complaints = life.check();
  for (std::int64_t steps = life.dice.between(7, 12); steps > 0 && complaints.empty();) {
    const bool steps_now = life.dice.one_in(2);
    const Event event = steps_now ? step : events_between_steps[life.dice.between(0, events_between_steps.size() - 1)];
    const std::string words = event(life);
    if (words.empty()) continue;
    story += words + "\n";
    steps -= steps_now ? 1 : 0;
    complaints = life.check();
  }
  CHECK_MESSAGE((complaints.empty() || rank() != 0), complaints);
}

}  // namespace property

TEST_CASE("drawn lives match the plain loop") {
  const std::uint64_t mixes = property::mixes().size(), half = (mixes + 1) / 2;
  const std::uint64_t which_half = (world().size() + (world().backend() == "shm" ? 0 : 1)) % 2;
  const std::uint64_t first =
      property::from_environment("LOCKSTEP_TEST_FIRST_LIFE", 100 * mixes * world().size() + which_half * half);
  const std::uint64_t count = property::from_environment("LOCKSTEP_TEST_LIVES", half);
  for (std::uint64_t number = first; number < first + count; ++number) property::live(number, /*with_recipes=*/false);
}

TEST_CASE("drawn lives with cross-rank losses, recomputation and Muon match the plain loop") {
  const std::uint64_t mixes = property::mixes_for_recipes().size();
  const std::uint64_t job = 2 * world().size() + (world().backend() == "shm" ? 0 : 1);
  const std::uint64_t first = property::from_environment("LOCKSTEP_TEST_FIRST_LIFE", 100 * mixes * job);
  const std::uint64_t count = property::from_environment("LOCKSTEP_TEST_LIVES", mixes);
  for (std::uint64_t number = first; number < first + count; ++number) property::live(number, /*with_recipes=*/true);
}
