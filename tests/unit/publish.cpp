// Weights for other threads. `./dev sanitize` runs this under TSan.
#include <atomic>
#include <thread>

#include "support.hpp"

TEST_CASE("readers get whole copies of published weights, while the trainer steps") {
  Probe<ls::Publish> probe(world(), ls::Publish{.every = 2});
  std::atomic<bool> over = false;
  std::atomic<int> torn = 0, fresh = 0;
  const auto read = [&](ls::Publish::Subscription subscription) {
    const Pair own;
    while (!over) {
      if (!subscription.update(own)) {
        std::this_thread::yield();
        continue;
      }
      const auto steps = static_cast<double>(subscription.steps());
      const bool whole = own->w.item<double>() == near(-steps) && own->v.item<double>() == near(-2 * steps);
      torn += whole && subscription.steps() % 2 == 0 ? 0 : 1;
      ++fresh;
    }
  };
  const ls::Publish& publish = probe.trainer.policy<ls::Publish>();
  std::array readers{std::thread(read, publish.subscribe()), std::thread(read, publish.subscribe())};
  while (probe.trainer.steps() < 200 || world().any(fresh < 20))
    probe.trainer.step(0, [](Pair& pair, int) { return pair->w + 2 * pair->v; });
  over = true;
  for (std::thread& reader : readers) reader.join();
  CHECK(torn == 0);
}

TEST_CASE("published weights cost no collective, survive a resume, and follow an edit") {
  const SharedFolder folder;
  const auto loss = [](nn::Linear& net, int) { return net->weight.sum(); };
  const auto make = [] { return nn::Linear(nn::LinearOptions(1, 2).bias(false)); };
  nn::Linear net = make();
  const nn::Linear actor = make();
  torch::optim::SGD sgd(net->parameters(), 1);
  ls::Trainer<nn::Linear, ls::Publish> trainer(world(), net, sgd, ls::Publish{.every = 3});
  ls::Publish::Subscription subscription = trainer.policy<ls::Publish>().subscribe();
  const auto step = [&] { trainer.step(0, loss); };
  step();
  step();
  CHECK(traffic_of(step).collectives == (world().size() > 1 ? 1 : 0));
  const Tensor third = weights_of(net).clone();
  step();
  trainer.save(folder.path);
  step();
  step();
  trainer.load(folder.path);
  CHECK(subscription.update(actor));
  CHECK_FALSE(subscription.update(actor));
  CHECK(weights_of(actor).equal(third));

  trainer.edit_rows(net->weight, torch::tensor({1}), torch::full({2, 1}, 7));
  CHECK(subscription.update(actor));
  CHECK(weights_of(actor).equal(flat({third[1], torch::tensor({7, 7})})));
  CHECK_ERROR(ls::Publish{}.subscribe(), "the trainer's own policy");
}
