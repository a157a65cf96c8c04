// The memory that background saves copy to: who gets how much of it, and when.
#include <sys/mman.h>

#include <lockstep/checkpoint/pages.hpp>

#include "allocations.hpp"
#include "support.hpp"

namespace checkpoint_staging {

constexpr std::int64_t width = 300, weight_bytes = width * width * sizeof(float);
constexpr ls::SaveOptions background{.background = true};

/// How many tensors of the weight's size the work allocates. With AdamW's state a checkpoint holds three.
inline double copies_made_by(const std::function<void()>& work) {
  const allocations::Meter meter;
  work();
  return static_cast<double>(meter.total()) / weight_bytes;
}

inline bool about(double copies, double expected) { return copies >= expected - 0.01 && copies < expected + 0.2; }

template <class... Policies>
struct Run {
  static auto loss(nn::Linear& model, const Tensor& x) { return model->forward(x).square().mean(); }

  void step() { trainer.step(torch::full({2, width}, 1.0 + rank()), loss); }
  double prepare() {
    return copies_made_by([&] { trainer.prepare_save(background); });
  }
  double save() {
    return copies_made_by([&] {
      trainer.save(folder.path, {}, background);
      trainer.wait_for_save();
    });
  }

  SharedFolder folder;
  nn::Linear net{width, width};
  Tensor buffer = net->register_buffer("buffer", torch::zeros({1}));
  torch::optim::AdamW optimizer{net->parameters()};
  ls::Trainer<nn::Linear, Policies...> trainer{world(), net, optimizer};
};

}  // namespace checkpoint_staging

TEST_CASE("prepare_save gets the memory that the first background save would, on the ranks that will write") {
  using namespace checkpoint_staging;
  Run<> unprepared, prepared;
  unprepared.step();
  prepared.step();
  CHECK(about(unprepared.save(), by_rank(3, 0)));
  CHECK(about(prepared.prepare(), by_rank(3, 0)));
  CHECK(about(prepared.prepare(), 0));
  CHECK(std::filesystem::is_empty(prepared.folder.path));
  prepared.step();
  CHECK(about(prepared.save(), 0));

  unprepared.trainer.load(prepared.folder.path);
  prepared.step();
  unprepared.step();
  CHECK(weights_of(unprepared.net).equal(weights_of(prepared.net)));
}

TEST_CASE("prepare_save provides for shards, for buffers that differ, and for ranks that will step apart") {
  using namespace checkpoint_staging;
  Run<ls::Sharded> sharded;
  sharded.step();
  CHECK(about(sharded.prepare(), by_rank(1, 0) + 2.0 / world().size()));
  CHECK(about(sharded.save(), 0));

  Run<> differing;
  differing.step();
  differing.buffer.fill_(rank());
  CHECK(about(differing.prepare(), by_rank(3, 1)));
  CHECK(about(differing.save(), 0));

  Run<ls::PostLocalSGD<2, 2>> local;
  local.step();
  CHECK(about(local.prepare(), 3));
  for (int step = 2; step <= 6; ++step) {
    local.step();
    CHECK(about(local.save(), 0));
  }
}

TEST_CASE("blocking saves need no memory, and give back that of background saves") {
  using namespace checkpoint_staging;
  Run<> run;
  run.step();
  CHECK(about(copies_made_by([&] { run.trainer.prepare_save({}); }), 0));
  run.prepare();
  run.trainer.save(run.folder.path);
  CHECK(about(run.save(), by_rank(3, 0)));
}

TEST_CASE("prepare_save refuses on all ranks what a save would") {
  using namespace checkpoint_staging;
  Run<> run;
  if (world().size() > 1) CHECK_ERROR(run.trainer.prepare_save({.background = rank() == 0}), "background");
  const auto unsavable = std::make_shared<nn::Module>();
  const Tensor table = torch::zeros({2});
  unsavable->register_buffer("table", rank() == world().size() - 1 ? table.to_sparse() : table);
  run.trainer.checkpoint_with("other", unsavable);
  CHECK_ERROR(run.trainer.prepare_save(background), "cannot save 1/model/table");
}

TEST_CASE("fit prepares its background saves, once a step has updated on every rank") {
  using namespace checkpoint_staging;
  Run<ls::SkipNonFinite> run;
  const Tensor x = torch::ones({8L * world().size(), width});
  ls::Sampler order(world(), x.size(0));
  const auto loss = [&](nn::Linear& model, const std::array<Tensor, 1>& rows) {
    return run.loss(model, rows[0]) * (run.trainer.steps() < 2 && rank() == 0 ? NAN : 1);
  };
  // From the end of the last step on, fit does nothing but save.
  std::optional<allocations::Meter> meter;
  const auto on_step = [&](ls::FitStep& step) {
    if (step.steps() == 5) meter.emplace();
  };
  run.trainer.fit(
      order, x, loss,
      {.checkpoint = run.folder.path, .progress = false, .steps = 5, .save = background, .on_step = on_step});
  CHECK((meter && meter->total() < weight_bytes / 5));
  CHECK(!std::filesystem::is_empty(run.folder.path));
}

TEST_CASE("populated memory is resident") {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  constexpr std::size_t pages = 200;
  void* const memory = ::mmap(nullptr, pages * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto resident = [&] {
    std::vector<unsigned char> flags(pages);
    REQUIRE(::mincore(memory, pages * page, flags.data()) == 0);
    return std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
  };
  CHECK(resident() == 0);
  const Tensor bytes = torch::from_blob(memory, {static_cast<std::int64_t>(pages * page)}, torch::kByte);
  ls::detail::PagePopulator populator;
  populator.start({bytes.slice(0, 64, -64), torch::empty({0})});
  populator.wait();
  CHECK(resident() == pages);
  ::munmap(memory, pages * page);
}
