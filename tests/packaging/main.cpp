// Two files, so that a definition in the library that is not inline fails to link.
#include <lockstep/lockstep.hpp>

void train(lockstep::World& world);

int main(int argc, char** argv) {
  return lockstep::launch(argc, argv, [](lockstep::World& world) { train(world); });
}
