// The usual job: epochs with evaluation, a log and checkpoints. Stop it, and the same command goes on: epochs FOLDER.
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;
using Batch = std::array<torch::Tensor, 2>;

int main(int argc, char** argv) {
  const std::filesystem::path folder = argc > 1 ? argv[1] : "epochs-run";
  const auto body = [&](ls::World& world) {
    torch::manual_seed(0);  // Every rank makes the same data set, and the samplers share it out.
    const torch::Tensor x = torch::randn({5000, 2}), y = x.prod(1).gt(0).to(torch::kLong);
    const Batch train{x.slice(0, 1000), y.slice(0, 1000)}, test{x.slice(0, 0, 1000), y.slice(0, 0, 1000)};
    nn::Sequential net(nn::Linear(2, 32), nn::ReLU(), nn::Linear(32, 2));
    torch::optim::AdamW optimizer(net->parameters(), 1e-2);

    const auto loss = [](nn::Sequential& model, const Batch& batch) {
      const auto& [inputs, labels] = batch;
      const torch::Tensor logits = model->forward(inputs);
      return ls::LossSum{torch::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum),
                         labels.size(0),
                         {{"accuracy", logits.argmax(1).eq(labels).sum(), labels.size(0)}}};
    };
    ls::Trainer<nn::Sequential> trainer(world, net, optimizer);
    ls::Sampler order(world, 4000, {.batch_size = 32}), test_order(world, 1000, {.batch_size = 256, .shuffle = false});
    const auto evaluate = [&] { return trainer.evaluate(test_order.batches(test), loss); };
    trainer.fit(order, train, loss,
                {.epochs = 3, .checkpoint = folder, .evaluate = evaluate, .log = folder / "log.jsonl"});

    const auto guess = [](nn::Sequential& model, const Batch& batch) { return model->forward(batch[0]).argmax(1); };
    const torch::Tensor right = trainer.predict(test_order, test, guess).eq(test[1]);
    if (world.rank() == 0)
      std::printf("%d of 1000 right\n%s\n", right.sum().item<int>(), trainer.timing().summary().c_str());
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
