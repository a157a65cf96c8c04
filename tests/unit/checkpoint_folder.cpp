// How a save guards its folder: what it may replace, and what it refuses.
#include <fstream>

#include "checkpoint_fixtures.hpp"
#include "lockstep/support/xxh64.hpp"

namespace checkpoint_fixtures {

bool has_all(const fs::path& folder, const std::set<std::string>& names) {
  return std::all_of(names.begin(), names.end(), [&](const std::string& name) { return fs::exists(folder / name); });
}

}  // namespace checkpoint_fixtures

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
  using namespace checkpoint_fixtures;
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
  CHECK_ERROR(probe.trainer.resume(folder.path), "its manifest checkpoint.lockstep is missing");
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
  using namespace checkpoint_fixtures;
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
