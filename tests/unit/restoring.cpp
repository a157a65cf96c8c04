// Whatever may change between steps is restored or compared on resume.
#include "optimizers.hpp"
#include "warnings.hpp"

namespace restoring {

/// The first forward gives its buffer a size.
struct LazyImpl : PairImpl {
  Tensor loss(double x) {
    if (seen.numel() == 0) seen.resize_({3}).zero_();
    return w * seen.add_(x).sum();
  }
  Tensor seen = register_buffer("seen", torch::zeros({0}, torch::kFloat64));
};
TORCH_MODULE(Lazy);

/// Gradient descent at the rate 1 / t. Its whole state is one integer.
struct Harmonic : torch::optim::Optimizer {
  explicit Harmonic(const std::vector<Tensor>& weights)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(1)) {}

  Tensor step(LossClosure) override {
    ++t;
    for (const Tensor& weight : param_groups()[0].params()) {
      if (weight.grad().defined()) weight.detach().sub_(weight.grad() / t);
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("t", c10::IValue(t)); }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue saved;
    archive.read("t", saved);
    t = saved.toInt();
  }

  std::int64_t t = 0;
};

using Clipped = Probe<ls::ClipNorm>;

/// Saves a run that began with a `max_norm` of 1, and has been changed since.
void save_after(const std::filesystem::path& folder, const std::function<void(Clipped&)>& change) {
  Clipped run(world(), ls::ClipNorm{1});
  run.trainer.step(0.5, linear_loss);
  change(run);
  run.trainer.save(folder);
}

}  // namespace restoring

TEST_CASE("a sharded optimizer that delegates resumes bit-identically, twice, and each rank keeps only its state") {
  struct Run {
    nn::Sequential net = mlp();
    custom::Delegating<torch::optim::Adam> optimizer{net->parameters(), torch::optim::AdamOptions(0.01)};
    ls::Trainer<nn::Sequential, ls::Sharded> trainer{world(), net, optimizer};
    void train(int steps) {
      while (steps-- > 0) trainer.step(batch_of(rank(), trainer.steps()), mlp_loss);
    }
  };
  const SharedFolder folder;
  Run unbroken;
  for (int life = 0; life < 3; ++life) {
    Run run;
    run.optimizer.forgets_before_loading = false;
    CHECK(run.trainer.resume(folder.path).has_value() == (life > 0));
    run.train(2);
    run.trainer.save(folder.path);
    unbroken.train(2);
    CHECK(weights_of(run.net).equal(weights_of(unbroken.net)));
    CHECK(world().sum(run.optimizer.inner.state().size()) == 4);
  }
}

TEST_CASE("an optimizer that saves nothing but an integer resumes") {
  const SharedFolder folder;
  for (int life = 1; life <= 2; ++life) {
    Pair pair;
    restoring::Harmonic optimizer(pair->parameters());
    ls::Trainer<Pair> trainer(world(), pair, optimizer);
    trainer.resume(folder.path);
    trainer.step(1.0, linear_loss);
    trainer.save(folder.path);
    CHECK(optimizer.t == life);
  }
}

TEST_CASE("a buffer that the first forward sizes takes its saved shape") {
  struct Run {
    restoring::Lazy lazy;
    torch::optim::SGD optimizer{lazy->parameters(), 1.0};
    ls::Trainer<restoring::Lazy> trainer{world(), lazy, optimizer};
    void step() {
      trainer.step(1.0, [](restoring::Lazy& model, double x) { return model->loss(x); });
    }
  };
  const SharedFolder folder;
  for (int life = 1; life <= 3; ++life) {
    Run run;
    run.trainer.resume(folder.path);
    run.step();
    run.trainer.save(folder.path);
    CHECK(run.lazy->seen.equal(torch::full({3}, life, torch::kFloat64)));
    CHECK(run.lazy->w.item<double>() == near(-3 * life * (life + 1) / 2.0));
  }
}

TEST_CASE("a flag or setting that the saved run changed is restored, through several resumes") {
  const SharedFolder folder;
  restoring::save_after(folder.path, [](restoring::Clipped& run) {
    run.pair->v.requires_grad_(false);
    run.trainer.policy<ls::ClipNorm>().max_norm = 2;
  });
  for (int life = 1; life <= 2; ++life) {
    restoring::Clipped run(world(), ls::ClipNorm{1});
    warnings::check_silent([&] { run.trainer.load(folder.path); });
    CHECK_FALSE(run.pair->v.requires_grad());
    CHECK(run.trainer.policy<ls::ClipNorm>().max_norm == 2);
    run.trainer.step(5.0, linear_loss);
    CHECK(run.applied() == near(0.5 + 2 * life, 1e-5));
    run.trainer.save(folder.path);
  }
}

TEST_CASE("neither an added group nor a refused fit makes a load take other settings for the program's choices") {
  for (const bool adds_group : {true, false}) {
    const SharedFolder folder;
    restoring::Clipped run(world(), ls::ClipNorm{1});
    double& max_norm = run.trainer.policy<ls::ClipNorm>().max_norm;
    run.trainer.step(1.0, linear_loss);
    restoring::save_after(folder.path, [&](restoring::Clipped& saved) {
      if (adds_group) ls::add_group(saved.optimizer, {}, torch::optim::SGDOptions(0.5));
      saved.trainer.policy<ls::ClipNorm>().max_norm = 2;
    });
    max_norm = 3;
    run.trainer.step(1.0, linear_loss);
    if (adds_group) {
      ls::add_group(run.optimizer, {}, torch::optim::SGDOptions(0.5));
    } else {
      max_norm = -1;
      CHECK_ERROR(run.trainer.fit(std::vector(1, 1.0), linear_loss), "max_norm");
      max_norm = 3;
    }
    warnings::check_silent([&] { run.trainer.load(folder.path); });
    CHECK(max_norm == 2);
  }
}

TEST_CASE("a flag or setting that this program gives otherwise stays, with a warning") {
  for (const double saved : {1.0, 2.0}) {
    const SharedFolder folder;
    restoring::save_after(folder.path,
                          [&](restoring::Clipped& run) { run.trainer.policy<ls::ClipNorm>().max_norm = saved; });
    restoring::Clipped run(world(), ls::ClipNorm{3});
    warnings::check_warns("max_norm", [&] { run.trainer.load(folder.path); });
    CHECK(run.trainer.policy<ls::ClipNorm>().max_norm == 3);

    restoring::Clipped frozen(world(), ls::ClipNorm{1});
    frozen.pair->v.requires_grad_(false);
    warnings::check_warns("requires_grad", [&] { frozen.trainer.load(folder.path); });
    CHECK_FALSE(frozen.pair->v.requires_grad());
    CHECK(frozen.trainer.policy<ls::ClipNorm>().max_norm == saved);
  }
}

TEST_CASE("a parameter of another type or shape is refused, and nothing is restored") {
  const SharedFolder folder;
  restoring::save_after(folder.path, [](restoring::Clipped& run) {
    run.pair->w.requires_grad_(false);
    run.pair->v.set_data(torch::ones({2, 3}, torch::kFloat64));
    run.trainer.policy<ls::ClipNorm>().max_norm = 2;
  });
  for (const Tensor& other :
       {torch::ones({}, torch::kFloat64), torch::ones({3, 2}, torch::kFloat64), torch::ones({2, 3}, torch::kFloat32)}) {
    restoring::Clipped run(world(), ls::ClipNorm{1});
    run.pair->v.set_data(other);
    CHECK_ERROR(run.trainer.load(folder.path), "Double[2, 3]");
    CHECK(run.pair->w.requires_grad());
    CHECK(run.trainer.policy<ls::ClipNorm>().max_norm == 1);
  }
}

// Gloo's order of additions depends on a bucket's length, and so on which buffers travel with it.
TEST_CASE("a run with a Frozen model whose buffers never change resumes bit-identically") {
  struct Run {
    nn::Linear layer{64, 64};
    nn::BatchNorm1d norm{64};
    torch::optim::SGD optimizer{layer->parameters(), 0.1};
    ls::Trainer<ls::Wrapped<nn::Linear, ls::Frozen<nn::BatchNorm1d>>> trainer{world(), {layer, norm}, optimizer};
    void train_to(std::int64_t steps) {
      norm->eval();
      while (trainer.steps() < steps) {
        const Tensor x = torch::arange(256.0F).mul(1 + rank() + 7 * trainer.steps()).sin().view({4, 64});
        trainer.step(x,
                     [](nn::Linear& l, nn::BatchNorm1d& n, const Tensor& rows) { return n(l(rows)).square().mean(); });
      }
    }
  };
  const SharedFolder folder;
  Run unbroken, resumed;
  unbroken.train_to(5);
  unbroken.trainer.save(folder.path);
  unbroken.train_to(9);
  resumed.trainer.load(folder.path);
  resumed.train_to(9);
  CHECK(weights_of(resumed.layer).equal(weights_of(unbroken.layer)));
}

TEST_CASE("a Frozen model that follows its student resumes, and one that stays as it is takes no room") {
  struct Run {
    Pair student, teacher{1.0};
    torch::optim::SGD optimizer{student->parameters(), 1.0};
    ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer{world(), {student, teacher}, optimizer};
    void step() {
      trainer.step(1.0, [](Pair& s, Pair& t, double) { return s->w * t->w; });
      teacher->w.data().lerp_(student->w.data(), 0.25);
    }
  };
  const SharedFolder folder;
  Run unbroken;
  for (int life = 0; life < 3; ++life) {
    Run run;
    run.teacher->v.data().fill_(life);
    run.trainer.resume(folder.path);
    if (life != 1) run.step();
    if (life != 1) unbroken.step();
    run.trainer.save(folder.path);
    CHECK(run.teacher->w.equal(unbroken.teacher->w));
    CHECK(run.teacher->v.item<double>() == life);
  }
}
