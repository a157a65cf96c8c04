// Drawn programs must end with the bits that they have without a folder, evaluations or mishaps.
//
//   whole_program many FOLDER FIRST COUNT   plays each program's starts in this job, and counts those that differ
//   whole_program one FOLDER NUMBER         one start, for a test to kill; FOLDER may be "". It prints its result
#include <fstream>
#include <iostream>
#include <lockstep/support/tensors.hpp>

#include "../../examples/optimizers/schedule_free.hpp"
#include "whole_program/start.hpp"

namespace {

using namespace whole_program;

struct Outcome {
  Tensor state;
  std::vector<std::int64_t> steps_in_calls;
};

template <class Optimizer, class... Policies>
Outcome start_with(ls::World& world, const Script& script, const std::string& folder, Mishap mishap) {
  Start<Optimizer, Policies...> start(world, script, folder, mishap);
  const Tensor state = start.run();
  return {state, start.steps_in_calls()};
}

Outcome start(ls::World& world, const Script& script, const std::string& folder, Mishap mishap = {}) {
  using torch::optim::AdamW;
  const std::array<decltype(&start_with<AdamW>), Script::mixes> starts{
      start_with<AdamW>,
      start_with<AdamW, ls::Accumulate<2>, ls::Sharded>,
      start_with<AdamW, ls::LocalSGD<3>>,
      start_with<AdamW, ls::DiLoCo<4>>,
      start_with<AdamW, ls::Accumulate<2>, ls::StreamingDiLoCo<4>>,
      start_with<ScheduleFreeAdamW, ls::Sharded>,
      start_with<torch::optim::LBFGS>};
  return starts[script.mix](world, script, folder, mishap);
}

std::vector<std::int64_t> logged_steps(const std::string& folder) {
  std::vector<std::int64_t> steps;
  std::ifstream log(folder + "/log.jsonl");
  for (std::string line; std::getline(log, line);) {
    if (line.find(R"("phase":"train")") != std::string::npos)
      steps.push_back(std::stoll(line.substr(line.find(':') + 1)));
  }
  return steps;
}

/// Returns what is wrong, or nothing. It adds the starts that have ended early to `mishaps`.
std::string play(ls::World& world, const Script& script, const std::string& folder, Dice dice, int& mishaps) {
  const Outcome plain = start(world, script, "");
  for (int left = 4; left > 0; --left) {
    try {
      start(world, script, folder, {static_cast<Mishap::Kind>(dice.between(0, 2)), dice.between(1, 10)});
      continue;
    } catch (const ls::Error& error) {
      if (std::string_view(error.what()).find("has a NaN") == std::string_view::npos) return error.what();
    } catch (const Died&) {  // NOLINT(bugprone-empty-catch)
    }
    ++mishaps;
    world.barrier();
  }
  for (const char* which : {"last", "finished"}) {
    const Outcome restarted = start(world, script, folder);
    if (world.any(!restarted.state.equal(plain.state))) return std::string("the ") + which + " start ends otherwise";
    if (world.any(logged_steps(folder) != plain.steps_in_calls)) return "the log does not have each step once";
  }
  return {};
}

int play_many(ls::World& world, const std::string& root, std::uint64_t first, std::uint64_t count) {
  int wrong = 0, mishaps = 0;
  for (std::uint64_t number = first; number < first + count; ++number) {
    const Script script(number);
    const std::string folder = root + "/" + std::to_string(number);
    const std::string complaint = play(world, script, folder, Dice(~number), mishaps);
    wrong += complaint.empty() ? 0 : 1;
    if (world.rank() != 0) continue;
    if (complaint.empty()) std::filesystem::remove_all(folder);
    if (!complaint.empty()) std::cout << "program " << number << ": " << complaint << "\n" << script.in_words() << "\n";
  }
  if (world.rank() == 0) std::cout << wrong << " of " << count << " programs differ, after " << mishaps << " mishaps\n";
  return wrong > 0 ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& world) {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.at(0) == "many") return play_many(world, words.at(1), std::stoull(words.at(2)), std::stoull(words.at(3)));
    std::cout << "process " + std::to_string(::getpid()) + "\n" << std::flush;
    const Outcome outcome = start(world, Script(std::stoull(words.at(2))), words.at(1));
    const std::vector<std::uint64_t> checksums = world.gather(ls::detail::checksum(outcome.state));
    if (world.rank() == 0) std::cout << "state " << c10::Join(" ", checksums) << "\n";
    return 0;
  });
}
