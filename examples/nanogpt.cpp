// nanoGPT's character-level recipe for a CPU. Stop it, and the same command goes on: nanogpt TEXT [FOLDER [STEPS]].
#include <fstream>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;
constexpr std::int64_t layers = 4, heads = 4, width = 128, context = 64, batch = 12;

struct GptImpl : nn::Module {
  explicit GptImpl(std::int64_t vocabulary) {
    const auto matrix = [&](const std::string& name, std::int64_t rows, std::int64_t columns, double scale = 1) {
      return register_parameter(name, 0.02 * scale * torch::randn({rows, columns}));
    };
    const auto gain = [&](const std::string& name) { return register_parameter(name, torch::ones({width})); };
    const double residual = 1 / std::sqrt(2.0 * layers);
    tokens = matrix("tokens", vocabulary, width);
    positions = matrix("positions", context, width);
    for (int i = 0; i < layers; ++i) {
      const std::string n = std::to_string(i);
      blocks.push_back({gain("attention_norm" + n), matrix("qkv" + n, 3 * width, width),
                        matrix("out" + n, width, width, residual), gain("mlp_norm" + n),
                        matrix("up" + n, 4 * width, width), matrix("down" + n, width, 4 * width, residual)});
    }
    final_norm = gain("final_norm");
  }

  Tensor forward(const Tensor& inputs) {
    Tensor x = torch::embedding(tokens, inputs) + positions;
    for (const auto& [attention_norm, qkv, out, mlp_norm, up, down] : blocks) {
      const Tensor all = torch::linear(torch::layer_norm(x, width, attention_norm), qkv);
      const auto parts = all.view({-1, context, 3, heads, width / heads}).permute({2, 0, 3, 1, 4}).unbind();
      const Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
      x = x + torch::linear(mixed.transpose(1, 2).flatten(2), out);
      x = x + torch::linear(torch::gelu(torch::linear(torch::layer_norm(x, width, mlp_norm), up)), down);
    }
    return torch::linear(torch::layer_norm(x, width, final_norm), tokens);
  }

  Tensor tokens, positions, final_norm;
  std::vector<std::array<Tensor, 6>> blocks;
};
TORCH_MODULE(Gpt);

/// Numbers the text's bytes, writes its last tenth to val.bin and the rest to train.bin, and returns the vocabulary.
std::int64_t prepare(const std::string& path, const std::filesystem::path& folder) {
  std::string text{std::istreambuf_iterator<char>(std::ifstream(path, std::ios::binary).rdbuf()), {}};
  if (text.empty()) throw std::runtime_error(path + " is missing or empty");
  const Tensor bytes = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).to(torch::kLong);
  const Tensor numbers = torch::bincount(bytes).gt(0).cumsum(0) - 1, tokens = numbers.index({bytes}).to(torch::kUInt16);
  const auto write = [&](const char* name, const Tensor& part) {
    std::ofstream file(folder / name, std::ios::binary);
    if (!file.write(static_cast<const char*>(part.data_ptr()), 2 * part.numel()).flush())
      throw std::runtime_error("cannot write " + (folder / name).string());
  };
  std::filesystem::create_directories(folder);
  write("train.bin", tokens.slice(0, 0, tokens.numel() * 9 / 10));
  write("val.bin", tokens.slice(0, tokens.numel() * 9 / 10));
  return numbers.max().item<std::int64_t>() + 1;
}

int main(int argc, char** argv) {
  const auto body = [&](ls::World& world) {
    if (argc < 2 || batch % world.size() != 0) throw std::runtime_error("run nanogpt TEXT, on a divisor of 12 ranks");
    const std::filesystem::path folder = argc > 2 ? argv[2] : "nanogpt-run";
    torch::manual_seed(1337 + world.rank());
    Gpt gpt(world.broadcast(world.rank() == 0 ? prepare(argv[1], folder) : 0));
    const ls::TokenFile train(folder / "train.bin", {.context = context, .stride = 1, .type = torch::kUInt16});
    const ls::TokenFile held_out(folder / "val.bin", {.context = context, .type = torch::kUInt16});
    ls::Sampler order(world, train.samples(), {.batch_size = batch / world.size()});
    ls::Sampler in_order(world, held_out.samples(), {.batch_size = 32, .shuffle = false});

    std::vector<Tensor> matrices, gains;
    for (const Tensor& parameter : gpt->parameters()) (parameter.dim() == 2 ? matrices : gains).push_back(parameter);
    torch::optim::AdamW adamw({{matrices}, {gains}},
                              torch::optim::AdamWOptions(1e-3).betas({0.9, 0.99}).weight_decay(0));
    static_cast<torch::optim::AdamWOptions&>(adamw.param_groups()[0].options()).weight_decay(0.1);
    const ls::Schedule schedule{ls::warmup(100, ls::cosine(1900, 0.1))};
    ls::Trainer<Gpt, ls::ClipNorm, ls::Schedule> trainer(world, gpt, adamw, ls::ClipNorm{.max_norm = 1}, schedule);

    const auto loss = [](Gpt& model, const std::array<Tensor, 2>& b) {
      const Tensor logits = model(b[0]).flatten(0, 1), targets = b[1].flatten();
      return ls::LossSum{torch::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum), targets.numel()};
    };
    const auto evaluate = [&] { return trainer.evaluate(in_order.batches(held_out), loss); };
    trainer.fit(order, train, loss,
                {.checkpoint = folder,
                 .save_every = 250,
                 .evaluate = evaluate,
                 .log = folder / "log.jsonl",
                 .tensorboard = folder,
                 .steps = argc > 3 ? std::stoll(argv[3]) : 2000,
                 .evaluate_every = 500});
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
