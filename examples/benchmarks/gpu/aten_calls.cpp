// Prints how many ATen calls a step makes beyond the model's own, by policy and by number of tensors.
#include "aten_calls.hpp"

#include <iostream>

int main(int argc, char** argv) {
  return lockstep::launch(argc, argv, [](lockstep::World& world) {
    if (world.rank() == 0) std::cout << "| policy | 8 tensors | 64 tensors | 512 tensors |\n|---|--:|--:|--:|\n";
    bench::for_each_mix(world, [&](const char* name, const auto& count) {
      const double few = count(4), more = count(32), many = count(256);
      if (world.rank() == 0) std::cout << "| " << name << " | " << few << " | " << more << " | " << many << " |\n";
    });
    return 0;
  });
}
