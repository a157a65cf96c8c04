// Saving in the background, and writes that fail.
#include <sys/resource.h>

#include <csignal>

#include "checkpoint_fixtures.hpp"

namespace checkpoint_fixtures {

/// While it lives, the last rank can write no file of over 100 kB.
struct FullDisk {
  FullDisk() {
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit limit{100'000, before.rlim_max};
    if (rank() == world().size() - 1) setrlimit(RLIMIT_FSIZE, &limit);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  }

  rlimit before{};
  void (*handler)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

}  // namespace checkpoint_fixtures

TEST_CASE("a background save holds the state at its call, and needs no wait") {
  using namespace checkpoint_fixtures;
  const SharedFolder folder;
  Adapted loaded(0);
  {
    Adapted saved(0);
    const Tensor extra = torch::zeros({100'000});
    for (const double value : {1, 2, 3}) {
      saved.trainer.step(1.0, linear_loss);
      saved.table.fill_(value);
      extra.fill_(value + rank());
      saved.trainer.save(folder.path, {{"extra", extra}}, {.background = true});
      for (const Tensor& tensor : {saved.table, extra}) tensor.fill_(-1);
    }
  }
  world().barrier();
  CHECK(loaded.trainer.load(folder.path).at("extra").toTensor().eq(3 + rank()).all().item<bool>());
  CHECK(loaded.table.eq(3).all().item<bool>());
  CHECK(loaded.trainer.steps() == 3);
  CHECK(std::ssize(names_in(folder.path)) == 1 + world().size());
}

TEST_CASE("a background save stores equal replicas once, whatever their size and layout") {
  using namespace checkpoint_fixtures;
  const SharedFolder folder;
  Adapted saved(0), loaded(0);
  const Tensor values = torch::arange(30'003.0);
  for (const Tensor& cache : {values.slice(0, 1), values.view({3, -1}).t(), values.slice(0, 0, 5)}) {
    saved.cache.set_data(cache);
    saved.trainer.save(folder.path, {}, {.background = true});
    saved.trainer.wait_for_save();
    CHECK(bytes_in(folder.path) < 2 * saved.table.nbytes());
    loaded.trainer.load(folder.path);
    CHECK(loaded.cache.equal(cache));
  }
}

TEST_CASE("once a rank has waited for a background save, the folder holds the checkpoint and nothing else") {
  using namespace checkpoint_fixtures;
  const SharedFolder folder;
  Probe<> probe;
  for (int save = 0; save < 40; ++save) {
    probe.trainer.save(folder.path, {}, {.background = true});
    probe.trainer.wait_for_save();
    CHECK(std::ssize(names_in(folder.path)) == 1 + world().size());
  }
}

TEST_CASE("a write that fails on one rank is an error on all, and the last checkpoint stays") {
  using namespace checkpoint_fixtures;
  const SharedFolder folder;
  Probe<> probe;
  probe.trainer.save(folder.path);
  const std::set<std::string> before = names_in(folder.path);
  probe.trainer.step(1.0, linear_loss);
  const ls::Values large{{"large", torch::zeros({100'000})}};
  {
    const FullDisk full;
    CHECK_ERROR(probe.trainer.save(folder.path, large), "File too large");
    probe.trainer.save(folder.path, large, {.background = true});
    CHECK_ERROR(probe.trainer.wait_for_save(), "File too large");
    probe.trainer.save(folder.path, large, {.background = true});
    CHECK_ERROR(probe.trainer.save(folder.path), "File too large");
  }
  probe.trainer.load(folder.path);
  CHECK(probe.trainer.steps() == 0);
  CHECK(names_in(folder.path) == before);
}
