// Learns features of Fashion-MNIST without its labels, as SimCLR does (Chen et al., 2020): one view of an image must
// pick out another view of it among those of all ranks. A linear probe scores the features before and after.
#include <lockstep/lockstep.hpp>

#include <array>
#include <string>

#include "../common/report.hpp"
#include "../fashion_mnist/idx.hpp"

namespace {

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;
using Images = std::array<Tensor, 1>;
using Models = ls::Wrapped<nn::Sequential, nn::Sequential>;

constexpr std::int64_t features = 64;
constexpr double temperature = 0.2;

struct Options {
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::int64_t epochs = 4;
  std::int64_t batch = 128;
};

/// Mirrors half of the images, blanks a square in each, and changes its brightness.
Tensor random_view(const Tensor& images) {
  const auto draw = [&] { return torch::rand({images.size(0), 1, 1, 1}, images.options()); };
  const Tensor places = torch::linspace(0, 1, images.size(3), images.options());
  const auto near_random_line = [&] { return (places - draw()).abs() < 0.25; };
  const Tensor square = near_random_line() & near_random_line().transpose(2, 3);
  return torch::where(draw() < 0.5, images.flip(3), images).masked_fill_(square, 0).mul_(0.6 + 0.8 * draw());
}

/// The test accuracy of a least-squares fit from the features to the classes.
double probe(const Tensor& training, const Tensor& training_labels, const Tensor& test, const Tensor& test_labels) {
  const auto with_bias = [](const Tensor& rows) { return torch::constant_pad_nd(rows, {0, 1}, 1).to(torch::kFloat64); };
  const Tensor x = with_bias(training), classes = torch::one_hot(training_labels, 10).to(x);
  const Tensor weights = torch::linalg_solve(x.t().mm(x) + 1e-3 * torch::eye(x.size(1)), x.t().mm(classes));
  return with_bias(test).mm(weights).argmax(1).eq(test_labels).to(torch::kFloat64).mean().item<double>();
}

void run(ls::World& world, const Options& options, const fashion::Split& training, const fashion::Split& test) {
  ls::seed(world, 0);
  nn::Sequential encoder(nn::Flatten(), nn::Linear(28 * 28, 256), ls::SyncBatchNorm(world, 256), nn::ReLU(),
                         nn::Linear(256, features), ls::SyncBatchNorm(world, features));
  nn::Sequential projector(nn::ReLU(), nn::Linear(features, 32));
  encoder->to(world.device());
  projector->to(world.device());
  torch::optim::AdamW optimizer(ls::parameters(encoder, projector), 3e-3);
  ls::Sampler sampler(world, training.images.size(0), {.batch_size = options.batch, .drop_last = true});
  ls::Trainer<Models, ls::CrossRankLoss, ls::Schedule> trainer(
      world, {encoder, projector}, optimizer, ls::Schedule{ls::cosine(options.epochs * sampler.batches_left())});

  const auto pixels = [&](const Images& batch) { return batch[0].to(world.device()) / 255.0; };
  const auto loss = [&](nn::Sequential& encode, nn::Sequential& project, const Images& batch) {
    const std::int64_t count = batch[0].size(0);
    const Tensor both = project->forward(encode->forward(random_view(pixels(batch).repeat({2, 1, 1, 1}))));
    const std::vector<Tensor> views = nn::functional::normalize(both).chunk(2);
    const auto [keys, offset] = world.all_gather(views[1]);
    const Tensor own = torch::arange(offset, offset + count, keys.options().dtype(torch::kLong));
    const Tensor logits = views[0].mm(keys.t()) / temperature;
    return ls::LossSum{torch::cross_entropy_loss(logits, own, {}, at::Reduction::Sum), count};
  };

  const auto features_of = [&](const Tensor& images) {
    ls::Sampler in_order(world, images.size(0), {.batch_size = 1024, .shuffle = false});
    return trainer.predict(in_order, Images{images}, [&](nn::Sequential& encode, nn::Sequential&, const Images& batch) {
      return encode->forward(pixels(batch));
    });
  };
  const auto report = [&](const char* when) {
    const Tensor seen = features_of(training.images), unseen = features_of(test.images);
    examples::say(world, "probe ", when, ": ", examples::fixed(probe(seen, training.labels, unseen, test.labels), 4));
  };
  report("before");
  for (std::int64_t epoch = 1; epoch <= options.epochs; ++epoch) {
    const ls::StepResult result = trainer.fit(sampler.batches(training.images), loss);
    examples::say(world, "epoch ", epoch, ", loss ", examples::fixed(result.loss.item<double>(), 4));
  }
  report("after");
}

}  // namespace

int main(int argc, char** argv) {
  return examples::report_errors("contrastive", [&] {
    Options options;
    examples::Flags flags(
        "usage: contrastive [FLAG]...\n\n"
        "Learns features of Zalando Research's Fashion-MNIST without labels, and scores them by a linear probe.");
    flags.string("--data", "DIR", options.data, "the four IDX files, gzipped or not");
    flags.number("--epochs", options.epochs, 1, "passes over the training images");
    flags.number("--batch", options.batch, 1, "images in one rank's batch");
    if (!flags.parse(argc, argv)) return 0;
    const fashion::Split training = fashion::read_split(options.data, "train");
    const fashion::Split test = fashion::read_split(options.data, "t10k");
    return ls::launch(argc, argv, [&](ls::World& world) { run(world, options, training, test); }, /*default_ranks=*/2);
  });
}
