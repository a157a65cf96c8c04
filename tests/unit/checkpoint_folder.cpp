// What a save may replace, what goes into one checkpoint, and saving in the background.
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <set>

#include "lockstep/support/xxh64.hpp"
#include "warnings.hpp"

namespace checkpoint_folder {

namespace fs = std::filesystem;

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

std::uintmax_t bytes_in(const fs::path& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

bool has_all(const fs::path& folder, const std::set<std::string>& names) {
  return std::all_of(names.begin(), names.end(), [&](const std::string& name) { return fs::exists(folder / name); });
}

/// A pair with a large frozen table, and a buffer that starts empty.
struct Adapted {
  explicit Adapted(double base)
      : table(pair->register_parameter("table", torch::full({100'000}, base), false)),
        cache(pair->register_buffer("cache", torch::zeros({0}))) {}

  Pair pair;
  Tensor table, cache;
  torch::optim::SGD optimizer{pair->parameters(), 1.0};
  ls::Trainer<Pair> trainer{world(), pair, optimizer};
};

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

}  // namespace checkpoint_folder

TEST_CASE("the checksum is XXH64, however its input is cut") {
  // The input and the values of the sanity check in xxHash's own xxhsum.
  std::string bytes;
  for (std::uint64_t generator = 2654435761U; bytes.size() < 222; generator *= 11400714785074694797U)
    bytes += static_cast<char>(generator >> 56U);
  CHECK(ls::detail::xxh64("") == 0xef46db3751d8e999U);
  CHECK(ls::detail::xxh64(bytes.substr(0, 1)) == 0xe934a84adb052768U);
  CHECK(ls::detail::xxh64(bytes.substr(0, 4)) == 0x9136a0dca57457eeU);
  CHECK(ls::detail::xxh64(bytes.substr(0, 14)) == 0x8282dcc4994e35c8U);
  for (const std::size_t piece : {1, 7, 32, 45, 222}) {
    ls::detail::Xxh64 checksum;
    for (std::size_t at = 0; at < bytes.size(); at += piece) checksum.add(bytes.substr(at, piece));
    CHECK(checksum.value() == 0xb641ae8cb691c174U);
  }
}

TEST_CASE("a trainer cannot save over another's checkpoint, unless it goes on from it") {
  const SharedFolder folder;
  Probe<> first, second, resumed;
  first.trainer.step(1.0, linear_loss);
  first.trainer.save(folder.path);
  CHECK_ERROR(second.trainer.save(folder.path), "the checkpoint of another trainer of this job");
  CHECK_ERROR(second.trainer.save(folder.path / "."), "the checkpoint of another trainer of this job");
  ls::Trainer<Pair>(world(), first.pair, first.optimizer).save(folder.path);
  resumed.trainer.load(folder.path);
  CHECK(resumed.applied() == near(1));
  resumed.trainer.save(folder.path);
  first.trainer.save(folder.path);

  Probe<>().trainer.save(folder.path / "gone");
  CHECK_ERROR(second.trainer.save(folder.path / "gone"), "another trainer of this job");
  on_rank_0([&] { std::filesystem::remove_all(folder.path / "gone"); });
  second.trainer.save(folder.path / "gone");
}

TEST_CASE("a save removes no file but those of the checkpoint that it replaces") {
  using namespace checkpoint_folder;
  const SharedFolder folder;
  const fs::path manifest = folder.path / "checkpoint.lockstep";
  Probe<> probe;
  on_rank_0([&] {
    for (const char* name : {"part-imagenet_train_a-0.zip", "part-0123456789abcdef-0.zip", "checkpoint-notes.draft"})
      std::ofstream(folder.path / name) << "mine";
  });
  probe.trainer.save(folder.path);
  std::set<std::string> kept = names_in(folder.path);
  CHECK(std::ssize(kept) == 4 + world().size());

  on_rank_0([&] { fs::remove(manifest); });
  CHECK_FALSE(probe.trainer.resume(folder.path));
  for (int i = 0; i < 2; ++i) probe.trainer.save(folder.path);
  CHECK(has_all(folder.path, kept));

  kept = names_in(folder.path);
  on_rank_0([&] { std::ofstream(manifest) << "lockstep checkpoint 99\n"; });
  for (int i = 0; i < 2; ++i) probe.trainer.save(folder.path);
  CHECK(has_all(folder.path, kept));
  CHECK(names_in(folder.path).size() == kept.size() + 1 + world().size());
  CHECK(probe.trainer.resume(folder.path));
}

TEST_CASE("a private checkpoint stays private") {
  using namespace checkpoint_folder;
  const SharedFolder folder;
  Probe<> probe;
  probe.trainer.save(folder.path);
  on_rank_0([&] { fs::permissions(folder.path / "checkpoint.lockstep", fs::perms(0600)); });
  probe.trainer.save(folder.path);
  for (const auto& entry : fs::directory_iterator(folder.path)) CHECK(entry.status().permissions() == fs::perms(0600));
}

TEST_CASE("what would not load is not saved") {
  const SharedFolder folder;
  Probe<> probe;
  const auto of_dimensions = [](std::size_t count) { return torch::ones(std::vector<std::int64_t>(count, 1)); };
  probe.trainer.save(folder.path, {{"x", of_dimensions(64)}});
  const Tensor on_last_rank = of_dimensions(rank() == world().size() - 1 ? 65 : 1);
  CHECK_ERROR(probe.trainer.save(folder.path, {{"x", on_last_rank}}), "cannot save extra/x, since it would not load");
  CHECK_ERROR(probe.trainer.save(folder.path, {{"x", torch::empty({0, 1LL << 57})}}), "since it would not load");
  CHECK_ERROR(probe.trainer.save(folder.path, {{"x", torch::empty({1}, torch::kMeta)}}), "cannot save extra/x");
  CHECK(probe.trainer.load(folder.path).at("x").toTensor().dim() == 64);
}

TEST_CASE("a buffer takes its saved shape") {
  const SharedFolder folder;
  checkpoint_folder::Adapted saved(1), loaded(1);
  saved.cache.set_data(torch::arange(3.0));
  saved.trainer.save(folder.path);
  loaded.trainer.load(folder.path);
  CHECK(loaded.pair->buffers()[0].equal(torch::arange(3.0)));
  loaded.trainer.step(1.0, linear_loss);
  loaded.trainer.verify();
}

TEST_CASE("frozen weights can be left out, and are checked on loading") {
  using namespace checkpoint_folder;
  const SharedFolder folder;
  Adapted saved(1), same(1), other(2), imported(1);
  saved.trainer.step(3.0, linear_loss);
  saved.trainer.save(folder.path, {}, {.omit_frozen = true});
  CHECK(bytes_in(folder.path) < 12'000U * world().size());
  same.trainer.load(folder.path);
  CHECK(weights_of(same.pair).equal(weights_of(saved.pair)));
  CHECK(ls::import_weights(imported.pair, folder.path).missing.empty());
  CHECK(weights_of(imported.pair).equal(weights_of(saved.pair)));
  CHECK_ERROR(other.trainer.load(folder.path), "it leaves out the frozen parameter table");
  CHECK_ERROR(ls::import_weights(other.pair, folder.path, {.strict = false}), "table (frozen and left out");
  CHECK(other.pair->w.item<double>() == 0);
}

TEST_CASE("a parameter that trained before it was frozen is not left out, after a resume either") {
  const SharedFolder folder;
  const auto both = [](Pair& pair, double x) { return (pair->w + pair->v) * x; };
  Probe<> first, second, third;
  first.trainer.step(1.0, both);
  first.pair->v.requires_grad_(false);
  first.trainer.save(folder.path, {}, {.omit_frozen = true});
  second.trainer.load(folder.path);
  second.trainer.step(1.0, both);
  second.trainer.save(folder.path, {}, {.omit_frozen = true});
  third.trainer.load(folder.path);
  CHECK(third.pair->v.item<double>() == near(-1));
  CHECK(third.applied() == near(2));
}

TEST_CASE("a frozen parameter that the program changes is not left out, after a resume either") {
  const SharedFolder folder;
  Probe<> first, second, third;
  for (Probe<>* probe : {&first, &second, &third}) probe->pair->v.requires_grad_(false);
  first.trainer.resume(folder.path);
  first.pair->v.add_(2);  // As for a teacher that follows its student.
  warnings::check_warns("v has changed", [&] { first.trainer.save(folder.path, {}, {.omit_frozen = true}); });
  second.trainer.load(folder.path);
  warnings::check_silent([&] { second.trainer.save(folder.path, {}, {.omit_frozen = true}); });
  third.trainer.load(folder.path);
  CHECK(third.pair->v.item<double>() == 2);
}

TEST_CASE("Ema's averages of frozen weights are left out too") {
  struct Averaged {
    Pair pair;
    Tensor table = pair->register_parameter("table", torch::arange(100'000.0), false);
    torch::optim::SGD optimizer{pair->parameters(), 1.0};
    ls::Trainer<Pair, ls::Ema> trainer{world(), pair, optimizer, ls::Ema{0.9}};
    Tensor averages() { return flat(trainer.policy<ls::Ema>().state.averages); }
  };
  const SharedFolder folder;
  Averaged saved, loaded, imported;
  saved.trainer.step(3.0, linear_loss);
  saved.trainer.save(folder.path, {}, {.omit_frozen = true});
  CHECK(checkpoint_folder::bytes_in(folder.path) < 12'000U * world().size());
  loaded.trainer.load(folder.path);
  CHECK(loaded.averages().equal(saved.averages()));
  ls::import_weights(imported.pair, folder.path, {.ema = true});
  CHECK(imported.pair->w.item<double>() == near(-0.3));
}

TEST_CASE("several trainers and a module share one checkpoint") {
  struct Agent {
    explicit Agent(ls::World& on = world()) : critic(on, ls::Ema{0.5}), actor(on) {
      for (Tensor& parameter : target->parameters()) parameter.set_requires_grad(false);
      actor.trainer.checkpoint_with("critic", critic.trainer);
      actor.trainer.checkpoint_with("target", target);
    }
    Probe<ls::Ema> critic;
    Probe<> actor;
    Pair target;
  };
  const SharedFolder folder;
  Agent saved, loaded;
  saved.actor.trainer.step(1.0, linear_loss);
  saved.critic.trainer.fit(std::vector(2, 4.0), linear_loss);
  saved.target->w.fill_(7 + rank());
  saved.actor.trainer.save(folder.path, {}, {.omit_frozen = true});
  loaded.actor.trainer.load(folder.path);
  CHECK(loaded.actor.applied() == near(1));
  CHECK(loaded.critic.applied() == near(8));
  CHECK(loaded.critic.trainer.steps() == 2);
  CHECK(loaded.target->w.item<double>() == 7 + rank());

  const auto imported = [&](const ls::ImportOptions& options) {
    Pair pair;
    ls::import_weights(pair, folder.path, options);
    return pair->w.item<double>();
  };
  CHECK(imported({}) == near(-1));
  CHECK(imported({.key = "target"}) == 7);
  CHECK(imported({.key = "critic"}) == near(-8));
  CHECK(imported({.key = "critic", .ema = true}) == near(-5));
  CHECK_ERROR(imported({.ema = true}), "it holds no averages");

  ls::World single = ls::World::single();
  Agent smaller(single);
  if (world().size() > 1) CHECK_ERROR(smaller.actor.trainer.load(folder.path), "replicas of target differ");
  saved.target->w.fill_(7);
  saved.actor.trainer.save(folder.path);
  smaller.actor.trainer.load(folder.path);
  CHECK(smaller.critic.applied() == near(8));
  CHECK(smaller.target->w.item<double>() == 7);

  CHECK_ERROR(saved.critic.trainer.save(folder.path), "another trainer of this job");
  Probe<> alone, plain;
  CHECK_ERROR(alone.trainer.load(folder.path), "it also holds 'critic'");
  alone.trainer.checkpoint_with("critic", plain.trainer);
  alone.trainer.checkpoint_with("target", Pair());
  CHECK_ERROR(alone.trainer.load(folder.path), "lacks that policy (in 'critic')");
  CHECK(alone.applied() == 0);
  loaded.actor.trainer.checkpoint_with("more", Pair());
  CHECK_ERROR(loaded.actor.trainer.load(folder.path), "it was saved without 'more'");
}

TEST_CASE("checkpoint_with refuses what it could not save") {
  const SharedFolder folder;
  Probe<> probe, other;
  CHECK_ERROR(probe.trainer.checkpoint_with("", Pair()), "needs a name");
  CHECK_ERROR(probe.trainer.checkpoint_with("a", Pair(nullptr)), "an empty handle");
  CHECK_ERROR(probe.trainer.checkpoint_with("a", probe.trainer), "its own trainer");
  ls::World single = ls::World::single();
  Probe<> stranger(single);
  CHECK_ERROR(probe.trainer.checkpoint_with("a", stranger.trainer), "another World");
  {
    Probe<> gone;
    probe.trainer.checkpoint_with("a", gone.trainer);
  }
  CHECK_ERROR(probe.trainer.checkpoint_with("a", Pair()), "the name 'a' twice");
  CHECK_ERROR(probe.trainer.save(folder.path), "the trainer 'a' of checkpoint_with() is destroyed");
  other.trainer.checkpoint_with("nested", probe.trainer);
  CHECK_ERROR(other.trainer.save(folder.path), "has called checkpoint_with() too");
}

TEST_CASE("a background save holds the state at its call, and needs no wait") {
  using namespace checkpoint_folder;
  const SharedFolder folder;
  Adapted loaded(0);
  {
    Adapted saved(0);
    const Tensor extra = torch::zeros({100'000});
    for (const double value : {1, 2, 3}) {
      saved.trainer.step(1.0, linear_loss);
      for (const Tensor& tensor : {saved.table, extra}) tensor.fill_(value + rank());
      saved.trainer.save(folder.path, {{"extra", extra}}, {.background = true});
      for (const Tensor& tensor : {saved.table, extra}) tensor.fill_(-1);
    }
  }
  world().barrier();
  CHECK(loaded.trainer.load(folder.path).at("extra").toTensor().eq(3 + rank()).all().item<bool>());
  CHECK(loaded.table.eq(3 + rank()).all().item<bool>());
  CHECK(loaded.trainer.steps() == 3);
  CHECK(std::ssize(names_in(folder.path)) == 1 + world().size());
}

TEST_CASE("a background save stores equal replicas once, whatever their size and layout") {
  using namespace checkpoint_folder;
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
  using namespace checkpoint_folder;
  const SharedFolder folder;
  Probe<> probe;
  for (int save = 0; save < 40; ++save) {
    probe.trainer.save(folder.path, {}, {.background = true});
    probe.trainer.wait_for_save();
    CHECK(std::ssize(names_in(folder.path)) == 1 + world().size());
  }
}

TEST_CASE("a write that fails on one rank is an error on all, and the last checkpoint stays") {
  using namespace checkpoint_folder;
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

TEST_SUITE("two ranks") {
  TEST_CASE("ranks that save differently get an error") {
    const SharedFolder folder;
    Probe<> probe;
    CHECK_ERROR(probe.trainer.save(folder.path, {}, {.background = rank() == 1}), "background");
    // Each rank makes its folder, so the error says what is really wrong.
    CHECK_ERROR(probe.trainer.save(folder.path / std::to_string(rank())), "all ranks must save to one folder");
    if (rank() == 1) probe.trainer.checkpoint_with("target", Pair());
    CHECK_ERROR(probe.trainer.save(folder.path), "checkpoint_with 'target'");
  }
}
