// Saving, loading, and refusing to load.
#include <fstream>

#include "lockstep/checkpoint/part.hpp"
#include "support.hpp"

namespace checkpoint {

namespace fs = std::filesystem;

/// A run that draws random numbers, and has buffers and a metric.
template <class Optimizer, class... Policies>
struct Run {
  explicit Run(ls::World& on, auto... settings) : trainer(on, net, optimizer, settings...), own_rank(on.rank()) {}

  Tensor train_to(std::int64_t steps) {
    while (trainer.steps() < steps) {
      trainer.step(batch_of(own_rank, trainer.steps()), [](nn::Sequential& n, const Batch& b) {
        return ls::LossSum{mlp_loss(n, {b.x + torch::randn_like(b.x), b.y}), 1, {{"ones", 1, 1}}};
      });
    }
    return torch::cat({weights_of(net), flat(net->buffers())});
  }

  nn::Sequential net = mlp(torch::kFloat64, /*batch_norm=*/true);
  Optimizer optimizer{net->parameters(), 0.01};
  ls::Trainer<nn::Sequential, Policies...> trainer;
  int own_rank;
};

template <class Optimizer, class... Policies>
void check_resume(auto... settings) {
  const SharedFolder folder;
  Run<Optimizer, Policies...> unbroken(world(), settings...);
  CHECK_FALSE(unbroken.trainer.resume(folder.path));
  torch::manual_seed(rank());
  unbroken.train_to(4);
  if (auto* options = dynamic_cast<torch::optim::AdamWOptions*>(&unbroken.optimizer.param_groups()[0].options())) {
    options->weight_decay(0.5).betas({0.5, 0.6});
  }
  unbroken.trainer.save(folder.path, {{"rank", rank()}});
  const Tensor expected = unbroken.train_to(8);

  Run<Optimizer, Policies...> resumed(world(), settings...);
  resumed.train_to(1);
  CHECK(resumed.trainer.load(folder.path).at("rank").toInt() == rank());
  CHECK(resumed.trainer.steps() == 4);
  CHECK(resumed.train_to(8).equal(expected));
}

/// All ranks see the same batch, so any number of them takes the same step.
template <class Optimizer>
void check_resharding() {
  const SharedFolder folder;
  const fs::path own = folder.path / std::to_string(rank());
  ls::World alone = ls::World::single();
  Run<Optimizer, ls::Sharded> many(world()), again(world());
  Run<Optimizer> one(alone), whole(world());
  const auto step = [](auto& run) {
    run.trainer.step(batch_of(0, run.trainer.steps()), mlp_loss);
    return weights_of(run.net);
  };
  step(many);
  many.trainer.save(folder.path);
  one.trainer.load(folder.path);
  whole.trainer.load(folder.path);
  const Tensor second = step(many);
  CHECK(distance(step(one), second) < 1e-7);
  CHECK(distance(step(whole), second) < 1e-7);
  one.trainer.save(own);
  world().barrier();
  again.trainer.load(folder.path / "0");
  CHECK(distance(step(again), step(many)) < 1e-7);
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files(fs::directory_iterator(folder), {});
  std::sort(files.begin(), files.end());
  return files;
}

std::string contents(const fs::path& file) {
  std::ifstream in(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

struct Reversed : nn::Module {
  Tensor v = register_parameter("v", torch::zeros({}, torch::kFloat64));
  Tensor w = register_parameter("w", torch::zeros({}, torch::kFloat64));
};

struct Forgetful : torch::optim::Optimizer {
  explicit Forgetful(const std::vector<Tensor>& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)) {}
  Tensor step(LossClosure) override { return {}; }
};

/// Refuses to load a count of 2 on the last rank.
struct Picky {
  static constexpr ls::Hooks hooks{.after_step = true, .save = true, .load = true};
  std::int64_t count = 0;
  void after_step(const ls::Step&) { ++count; }
  ls::Values save(const ls::Step&) const { return {{"count", count}}; }
  void load(const ls::Step& step, const ls::Values& values) {
    count = values.at("count").toInt();
    if (count == 2 && rank() == step.world().size() - 1) throw std::runtime_error("not two");
  }
};

}  // namespace checkpoint

TEST_CASE("a resumed run is bit-identical") {
  using namespace checkpoint;
  using torch::optim::AdamW, torch::optim::RMSprop;
  check_resume<AdamW, ls::Sharded, ls::SAM, ls::Schedule>(ls::Schedule{ls::cosine(9)});
  check_resume<AdamW, ls::DiLoCo<3>, ls::Ema, ls::SkipNonFinite>(ls::Ema{0.9});
  check_resume<RMSprop, ls::PostLocalSGD<3, 2>>();
  check_resume<RMSprop, ls::Sharded>();
}

TEST_CASE("a sharded run resumes on another number of ranks, or unsharded") {
  checkpoint::check_resharding<torch::optim::Adam>();
  checkpoint::check_resharding<torch::optim::RMSprop>();
}

TEST_CASE("state follows names, not the order of registration") {
  const auto check = []<class Optimizer>(std::type_identity<Optimizer>) {
    const SharedFolder folder;
    const auto loss = [](auto& m, double x) { return (m->w - 5 * m->v - x).square(); };
    Pair pair;
    auto reversed = std::make_shared<checkpoint::Reversed>();
    Optimizer optimizer(pair->parameters(), 0.1), other(reversed->parameters(), 0.1);
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    ls::Trainer<decltype(reversed), ls::Sharded> loader(world(), reversed, other);
    trainer.step(1.0, loss);
    trainer.save(folder.path);
    loader.load(folder.path);
    trainer.step(2.0, loss);
    loader.step(2.0, loss);
    CHECK(distance(weights_of(reversed).flip(0), weights_of(pair)) < 1e-12);
  };
  check(std::type_identity<torch::optim::Adam>{});
  check(std::type_identity<torch::optim::Adagrad>{});
}

TEST_CASE("policy state and every kind of extra come back") {
  const SharedFolder folder;
  using Half = ls::Autocast<torch::kFloat16>;
  Probe<ls::Ema, Half> saved(world(), ls::Ema{0.5}, Half{.growth_interval = 1}), loaded(world(), ls::Ema{0.5});
  saved.trainer.step(4.0, linear_loss);
  const Tensor slice = torch::arange(1000).view({10, 100}).slice(1, 0, 2);
  saved.trainer.save(folder.path,
                     {{"a\n/b", std::string("x\0y", 3)}, {"real", 0.1}, {"flag", true}, {"slice", slice}, {"", ""}});
  const ls::Values extra = loaded.trainer.load(folder.path);
  CHECK(extra.at("a\n/b").toStringRef() == std::string("x\0y", 3));
  CHECK(extra.at("real").toDouble() == 0.1);
  CHECK(extra.at("flag").toBool());
  CHECK(extra.at("slice").toTensor().equal(slice));
  CHECK(extra.at("").toStringRef().empty());
  CHECK(loaded.trainer.policy<Half>().scale() == 2 * 65536);
  CHECK_ERROR(Probe<>().trainer.load(folder.path), "it holds Ema/v, and this trainer lacks that policy");
  CHECK_ERROR(saved.trainer.save(folder.path, {{"list", std::vector<double>{1}}}), "cannot save extra/list");
  const auto guard = loaded.trainer.policy<ls::Ema>().swap_in();
  CHECK(loaded.applied() == near(2));
}

TEST_CASE("equal replicas are stored once, and a save clears out only our old files") {
  const SharedFolder folder;
  nn::Linear linear(100, 100);
  torch::optim::Adam optimizer(linear->parameters());
  ls::Trainer<nn::Linear> trainer(world(), linear, optimizer);
  trainer.step(torch::ones(100) * rank(), [](nn::Linear& l, const Tensor& x) { return l(x).sum(); });
  on_rank_0([&] { std::ofstream(folder.path / "part-of-mine.zip") << "mine"; });
  trainer.save(folder.path);
  trainer.save(folder.path);
  std::uintmax_t bytes = 0;
  for (const auto& file : checkpoint::files_in(folder.path)) bytes += std::filesystem::file_size(file);
  CHECK(std::ssize(checkpoint::files_in(folder.path)) == world().size() + 2);
  CHECK(bytes < 3 * 4 * 10100 + 12000U * world().size());  // Weights and two moments, and each rank's generator.
}

TEST_CASE("a damaged checkpoint is refused on all ranks, with the file, and changes nothing") {
  const SharedFolder folder;
  checkpoint::Run<torch::optim::AdamW, ls::Sharded> run(world());
  run.train_to(1);
  run.trainer.save(folder.path);
  const Tensor before = run.train_to(2);
  const auto files = checkpoint::files_in(folder.path);
  const auto refused = [&](const std::filesystem::path& file, const std::function<void(std::string&)>& damage,
                           const char* words) {
    const std::string original = checkpoint::contents(file);
    std::string damaged = original;
    damage(damaged);
    on_rank_0([&] { std::ofstream(file, std::ios::binary) << damaged; });
    CHECK_ERROR(run.trainer.resume(folder.path), "cannot load " + file.string() + ": " + words);
    on_rank_0([&] { std::ofstream(file, std::ios::binary) << original; });
  };
  refused(files.back(), [](std::string& s) { s.pop_back(); }, "it has ");
  refused(files.back(), [](std::string& s) { s[s.size() / 2] ^= 1; }, "its checksum is wrong");
  const auto flip_two_bits = [](std::string& s) {  // Bit 63 of a word and bit 28 of the next cancelled in format 1.
    s[807] ^= '\x80';
    s[811] ^= '\x10';
  };
  refused(files.back(), flip_two_bits, "its checksum is wrong");
  refused(files[0], [](std::string& s) { s.resize(s.size() / 2); }, "its checksum is wrong");
  refused(files[0], [](std::string& s) { s[s.find("steps 1") + 6] = '7'; }, "its checksum is wrong");
  refused(files[0], [](std::string& s) { s[s.find('2')] = '3'; }, "it has format version 3");
  refused(files[0], [](std::string& s) { s.insert(s.find('\n'), "\r"); }, "its format version is not a number");
  refused(files[0], [](std::string& s) { s = "PK"; }, "it is not a lockstep checkpoint");
  on_rank_0([&] { std::filesystem::remove(files.back()); });
  CHECK_ERROR(run.trainer.load(folder.path), files.back().string());
  CHECK_ERROR(run.trainer.load(folder.path / "nowhere"), "there is no checkpoint in");
  CHECK(run.trainer.steps() == 2);
  CHECK(run.train_to(2).equal(before));
}

TEST_CASE("a size that does not match its data is refused before anything is allocated") {
  const SharedFolder folder;
  const std::string path = folder.path / std::to_string(rank());
  const std::string index = ls::detail::print_index({{"huge", "Float", {1'000'000, 1'000'000}}});
  {
    caffe2::serialize::PyTorchStreamWriter writer(path);
    writer.writeRecord("data/0", "four", 4);
    writer.writeRecord("index", index.data(), index.size());
  }
  const ls::detail::File file(path, O_RDONLY);
  CHECK_ERROR(ls::detail::PartReader(file, 2).read("huge"), "the size of huge does not match its data");
  CHECK_ERROR(ls::detail::parse_index("Float 2 4294967296 4294967296 1:x\n"), "size of a tensor");
}

TEST_CASE("a checkpoint for another model or optimizer is refused") {
  const SharedFolder folder;
  Probe<>().trainer.save(folder.path);
  Pair floats(0, torch::kFloat32), pair;
  torch::optim::SGD sgd(floats->parameters(), 1.0);
  torch::optim::Adam adam(pair->parameters());
  checkpoint::Forgetful forgetful(pair->parameters());
  CHECK_ERROR(ls::Trainer<Pair>(world(), floats, sgd).load(folder.path), "it has v as Double[], not Float[]");
  CHECK_ERROR(checkpoint::Run<torch::optim::SGD>(world()).trainer.load(folder.path), "another model: it lacks 0.bias");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, adam).load(folder.path), "it is for the optimizer SGD, not Adam");
  CHECK_ERROR(ls::Trainer<Pair>(world(), pair, forgetful).save(folder.path), "cannot save its state");
}

TEST_CASE("a policy that refuses on one rank leaves all ranks as they were") {
  const SharedFolder folder;
  Probe<checkpoint::Picky> probe;
  probe.trainer.fit(std::vector(2, 1.0), linear_loss);
  probe.trainer.save(folder.path);
  probe.trainer.step(1.0, linear_loss);
  CHECK_ERROR(probe.trainer.load(folder.path), "not two");
  CHECK(probe.trainer.policy<checkpoint::Picky>().count == 3);
  CHECK(probe.applied() == near(3));
}

TEST_SUITE("two ranks") {
  TEST_CASE("replicas that differ load only as they were saved") {
    const SharedFolder folder;
    ls::World alone = ls::World::single();
    Probe<ls::LocalSGD<4>> local, single(alone);
    local.trainer.step(by_rank(1.0, 3.0), linear_loss);
    local.trainer.save(folder.path);
    CHECK(local.applied() == by_rank(1, 3));
    CHECK_ERROR(single.trainer.load(folder.path), "its 2 replicas differ");
    CHECK_ERROR(Probe<>().trainer.load(folder.path), "its 2 replicas differ");
    local.trainer.synchronize();
    local.trainer.save(folder.path);
    single.trainer.load(folder.path);
    CHECK(single.applied() == 2);
  }
}
