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
    if (joined.size() != 2) context.addFilter("test-suite-exclude", "two ranks");
    context.setOption("minimal", joined.rank() != 0);
    context.setOption("no-skipped-summary", true);
    return context.run();
  });
}
