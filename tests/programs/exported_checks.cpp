// exported_checks FILE [doctest's flags]: the test cases of ls::Exported, on the model of exported_model.py.
// They are in headers, since each further source file would pay for LibTorch and the trainer again.
#define DOCTEST_CONFIG_IMPLEMENT
#include "exported/capture_cases.hpp"
#include "exported/module_cases.hpp"
#include "exported/policy_cases.hpp"

namespace {
ls::World* current_world = nullptr;
}

ls::World& world() { return *current_world; }

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  exported_tests::file = argv[1];
  return ls::launch(argc, argv, [&](ls::World& joined) {
    current_world = &joined;
    return doctest::Context(argc, argv).run();
  });
}
