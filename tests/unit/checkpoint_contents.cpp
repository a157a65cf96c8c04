// What goes into one checkpoint: buffers, frozen weights, other trainers and modules.
#include "checkpoint_fixtures.hpp"
#include "warnings.hpp"

TEST_CASE("a buffer takes its saved shape") {
  const SharedFolder folder;
  checkpoint_fixtures::Adapted saved(1), loaded(1);
  saved.cache.set_data(torch::arange(3.0));
  saved.trainer.save(folder.path);
  loaded.trainer.load(folder.path);
  CHECK(loaded.pair->buffers()[0].equal(torch::arange(3.0)));
  loaded.trainer.step(1.0, linear_loss);
  loaded.trainer.verify();
}

TEST_CASE("frozen weights can be left out, and are checked on loading") {
  using namespace checkpoint_fixtures;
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
  first.trainer.save(folder.path, {}, {.omit_frozen = true});
  second.trainer.load(folder.path);
  second.trainer.save(folder.path, {}, {.omit_frozen = true});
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
  CHECK(checkpoint_fixtures::bytes_in(folder.path) < 12'000U * world().size());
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
