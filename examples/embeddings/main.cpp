// Tunes sentence embeddings, in a folder that prepare.py has filled: each anchor must pick out its positive among
// those of all ranks (Henderson et al., 2017). SentenceTransformer loads the result from the subfolder `tuned`.
#include <lockstep/lockstep.hpp>

#include <filesystem>
#include <stdexcept>

#include "../common/report.hpp"

namespace ls = lockstep;
using torch::Tensor;

int main(int argc, char** argv) {
  const auto body = [&](ls::World& world) {
    if (argc < 2) throw std::runtime_error("usage: embeddings FOLDER [EPOCHS]");
    const std::filesystem::path folder = argv[1];
    const ls::DatasetOptions padded{.pad = {{"anchor", 0}, {"positive", 0}}};
    const ls::Dataset train(folder / "train.safetensors", padded), test(folder / "test.safetensors", padded);
    // A score compares only among as many candidates, so all batches are full.
    ls::Sampler order(world, train, {.batch_size = 16, .drop_last = true});
    ls::Sampler in_order(world, test, {.batch_size = 16, .shuffle = false, .drop_last = true});

    ls::seed(world, 0);
    ls::Exported model(folder / "model.lockstep", world.device());
    torch::optim::AdamW adamw(model->parameters(), 5e-5);
    ls::Trainer<ls::Exported, ls::CrossRankLoss> trainer(world, model, adamw);

    const auto loss = [&](ls::Exported& net, const ls::Rows& batch) {
      const auto embed = [&](const char* side) {
        return net(batch[side].to(world.device()), batch.mask(side).to(world.device()));
      };
      const Tensor anchors = embed("anchor");
      const auto [candidates, offset] = world.all_gather(embed("positive"));
      const Tensor scores = 20 * anchors.mm(candidates.t());
      const std::int64_t pairs = anchors.size(0);
      const Tensor own = torch::arange(offset, offset + pairs, world.device());
      return ls::LossSum{torch::cross_entropy_loss(scores, own, {}, at::Reduction::Sum),
                         pairs,
                         {{"accuracy", scores.argmax(1).eq(own).sum(), pairs}}};
    };
    const auto evaluate = [&] { return trainer.evaluate(in_order.batches(test), loss); };
    const auto report = [&](const char* when, const ls::StepResult& scores) {
      examples::say(world, when, ": loss ", scores.loss.item(), ", accuracy ", scores.metrics.at("accuracy").item());
    };
    report("before", evaluate());
    const ls::StepResult result =
        trainer.fit(order, train, loss,
                    {.epochs = argc > 2 ? std::stoll(argv[2]) : 1, .checkpoint = folder / "run", .evaluate = evaluate});
    report("after", result);
    if (world.rank() == 0) ls::export_weights(model, folder / "tuned/model.safetensors");
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
