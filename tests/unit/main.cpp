#define DOCTEST_CONFIG_IMPLEMENT
#include "support.hpp"

namespace {
ls::World* current_world = nullptr;
}

ls::World& world() { return *current_world; }

int main(int argc, char** argv) {
  return ls::launch(argc, argv, [&](ls::World& joined) {
    current_world = &joined;
    doctest::Context context(argc, argv);
    // Suites say in their names where they run. test_unit.py leaves the slow ones to CI.
    if (joined.size() != 2) context.addFilter("test-suite-exclude", "two ranks*");
    if (joined.backend() != "gloo") context.addFilter("test-suite-exclude", "*over Gloo");
    context.setOption("minimal", joined.rank() != 0);
    context.setOption("no-skipped-summary", true);
    return context.run();
  });
}
