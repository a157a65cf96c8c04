// The C++ side of test_exported.py and test_exported_models.py.
//
//   exported load FILE [DEVICE]     Loads the file, and prints why if it cannot.
//   exported train FOLDER           Trains FOLDER/model.lockstep on FOLDER/batches.pt, and prints each step's loss.
//   exported call FOLDER            Saves the first output and the gradients for each call in FOLDER/calls.pt.
//   exported check FOLDER [FLAGS]   Runs the test cases below on the model of exported_model.py.
#include <ATen/CPUGeneratorImpl.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <lockstep/exported/checks.hpp>
#include <lockstep/lockstep.hpp>
#include <string>
#include <vector>

// LibTorch has macros of the same names.
#undef CHECK
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LT
#undef CHECK_LE
#undef CHECK_GT
#undef CHECK_GE
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

namespace ls = lockstep;
namespace nn = torch::nn;
using doctest::Contains;
using torch::Tensor;

namespace {

using Tensors = std::vector<Tensor>;

ls::World* world = nullptr;
std::string folder;

ls::Exported load() { return ls::Exported(folder + "/model.lockstep"); }

/// A file of torch.save that holds a list of lists of tensors.
std::vector<Tensors> read_lists(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const c10::IValue saved = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  std::vector<Tensors> lists;
  for (const c10::IValue& list : saved.toListRef()) {
    lists.emplace_back();
    for (const c10::IValue& tensor : list.toListRef()) lists.back().push_back(tensor.toTensor());
  }
  return lists;
}

/// The ranks take the batches in turn. The last tensor of each holds the classes.
void train() {
  ls::Exported net = load();
  torch::optim::AdamW optimizer(net->parameters(), 1e-4);
  ls::Trainer<ls::Exported, ls::Sharded> trainer(*world, net, optimizer);
  const auto loss = [](ls::Exported& model, const Tensors& batch) {
    const Tensor logits = model(Tensors(batch.begin(), batch.end() - 1)).flatten(0, -2);
    return ls::LossSum{torch::cross_entropy_loss(logits, batch.back().flatten(), {}, at::Reduction::Sum),
                       logits.size(0)};
  };
  const std::vector<Tensors> batches = read_lists(folder + "/batches.pt");
  torch::manual_seed(world->rank());
  for (std::size_t i = world->rank(); i < batches.size(); i += world->size()) {
    const auto value = trainer.step(batches[i], loss).loss.item<double>();
    if (world->rank() == 0) std::cout << "loss " << std::setprecision(9) << value << '\n';
  }
  if (world->rank() == 0) ls::export_weights(net, folder + "/trained.pt");
}

void call() {
  ls::Exported net = load();
  Tensors results;
  for (const Tensors& inputs : read_lists(folder + "/calls.pt")) {
    results.push_back(net(inputs));
    for (const Tensor& gradient : torch::autograd::grad({results.back().square().sum()}, net->parameters()))
      results.push_back(gradient);
  }
  for (Tensor& result : results) result = result.detach();
  const std::vector<char> bytes = torch::pickle_save(c10::ivalue::Tuple::create({results.begin(), results.end()}));
  std::ofstream(folder + "/results.pt", std::ios::binary)
      .write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
}

/// The forward of exported_model.py in plain LibTorch, over the tensors of a loaded model.
Tensors eager(nn::Module& net, const Tensor& tokens, const Tensor& features) {
  auto p = net.named_parameters();
  auto b = net.named_buffers();
  const bool training = net.is_training();
  Tensor x = torch::embedding(p["embedding.weight"], tokens) + p["positions"].slice(0, 0, tokens.size(1)) +
             torch::linear(features, p["frozen.weight"], p["frozen.bias"]).unsqueeze(1) + torch::arange(6) / 6.0;
  const Tensor mixed = torch::linear(x.flatten(0, 1) * b["gain"].clone(), p["body.0.weight"]);
  const Tensor normal = torch::batch_norm(mixed, p["body.1.weight"], p["body.1.bias"], b["body.1.running_mean"],
                                          b["body.1.running_var"], training, 0.1, 1e-5, false);
  x = torch::dropout(normal, 0.25, training).view_as(x);
  if (training) {
    b["gain"].mul_(0.99);
    b["body.1.num_batches_tracked"].add_(1);
  }
  const Tensor logits = torch::linear(x, p["head.weight"]) * 0.5;
  return {logits, torch::tanh((2 * x.detach() - x) * p["side"]), logits.argmax(-1)};
}

struct Batch {
  Tensor tokens, features;
};

/// Different for every rank and index.
Batch batch_of(std::int64_t index, std::int64_t rows = 4, std::int64_t length = 5) {
  at::Generator generator = at::detail::createCPUGenerator(1 + 100 * index + world->rank());
  return {torch::randint(11, {rows, length}, generator, torch::kLong), torch::randn({rows, 3}, generator)};
}

/// Runs a model either as compiled or eagerly.
struct Forward {
  bool compiled;
  Tensors operator()(ls::Exported& net, const Batch& batch) const {
    return compiled ? net->outputs(batch.tokens, batch.features) : eager(*net, batch.tokens, batch.features);
  }
  Tensor loss(ls::Exported& net, const Batch& batch) const {
    const Tensors outputs = (*this)(net, batch);
    return outputs[0].square().mean() + outputs[1].mean();
  }
};

Tensors state_of(const ls::Exported& net) {
  Tensors state = net->parameters();
  for (const Tensor& buffer : net->buffers()) state.push_back(buffer);
  return state;
}

Tensors gradients_of(const ls::Exported& net) {
  Tensors gradients;
  for (const Tensor& parameter : net->parameters()) gradients.push_back(parameter.grad());
  return gradients;
}

/// Checks that `job(net, forward)` returns the same, and leaves the same state and gradients, compiled as eager.
void check_against_eager(const std::function<Tensors(ls::Exported&, Forward)>& job) {
  Tensors results[2];
  for (const bool compiled : {false, true}) {
    ls::Exported net = load();
    torch::manual_seed(world->rank());
    Tensors& all = results[compiled ? 1 : 0];
    all = job(net, {compiled});
    for (const Tensors& more : {state_of(net), gradients_of(net), Tensors{torch::rand(1)}})
      all.insert(all.end(), more.begin(), more.end());
  }
  REQUIRE(results[0].size() == results[1].size());
  for (std::size_t i = 0; i < results[0].size(); ++i) {
    CAPTURE(i);
    REQUIRE(results[0][i].defined() == results[1][i].defined());
    if (!results[0][i].defined()) continue;
    REQUIRE(results[0][i].sizes() == results[1][i].sizes());
    CHECK(torch::allclose(results[0][i], results[1][i], 1e-4, 1e-5));
  }
}

template <class... Policies>
void check_policies(const auto&... settings) {
  check_against_eager([&](ls::Exported& net, Forward forward) {
    torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1));
    ls::Trainer<ls::Exported, Policies...> trainer(*world, net, optimizer, settings...);
    const auto loss = [&](ls::Exported& model, const Batch& batch) { return forward.loss(model, batch); };
    const std::vector<Batch> batches{batch_of(0), batch_of(1, 6, 2), batch_of(2), batch_of(3), batch_of(4, 1)};
    const Tensor trained = trainer.fit(batches, loss).loss;
    trainer.synchronize();
    trainer.verify();
    return Tensors{trained, trainer.evaluate(batches, loss).loss};
  });
}

#define CHECK_REFUSED(expression, words) CHECK_THROWS_WITH_AS(expression, Contains(words), ls::Error)

TEST_CASE("exported: names, ties and frozen flags are Python's") {
  const ls::Exported net = load();
  const auto parameters = net->named_parameters();
  CHECK(parameters.keys() == std::vector<std::string>{"positions", "side", "unused", "embedding.weight",
                                                      "body.0.weight", "body.1.weight", "body.1.bias", "frozen.weight",
                                                      "frozen.bias", "head.weight"});
  CHECK(net->named_buffers().keys() ==
        std::vector<std::string>{"gain", "body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"});
  CHECK(parameters["head.weight"].is_same(parameters["embedding.weight"]));
  CHECK(net->parameters().size() == 9);
  for (const auto& item : parameters) CHECK(item.value().requires_grad() != item.key().starts_with("frozen"));
}

TEST_CASE("exported: every size matches eager in both modes, with and without gradients") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    Tensors seen;
    for (const bool training : {true, false}) {
      net->train(training);
      for (const Batch& batch : {batch_of(0), batch_of(1, 1, 8), batch_of(2, 37, 1), batch_of(3, 2, 3)}) {
        forward.loss(net, batch).backward();
        const torch::NoGradGuard no_grad;
        for (const Tensor& output : forward(net, batch)) seen.push_back(output);
        CHECK_FALSE(seen[seen.size() - 3].requires_grad());
      }
    }
    const c10::InferenceMode inference;
    seen.push_back(forward(net, batch_of(4, 1, 1))[0]);
    return seen;
  });
}

TEST_CASE("exported: two calls in one loss, and a second backward through a retained graph") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    const Tensor first = forward.loss(net, batch_of(0));
    const Tensor loss = first * forward.loss(net, batch_of(1, 3));
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    return Tensors{loss};
  });
}

TEST_CASE("exported: a parameter that feeds only an unused output gets no gradient") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    forward(net, batch_of(0))[0].transpose(0, 2).sum(1).square().sum().backward();
    CHECK_FALSE(net->named_parameters()["side"].grad().defined());
    return Tensors{};
  });
}

TEST_CASE("exported: parameters may be frozen, thawed, changed and laid out anew, and inputs may need gradients") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    auto parameters = net->named_parameters();
    parameters["embedding.weight"].requires_grad_(false);
    forward.loss(net, batch_of(0)).backward();
    parameters["frozen.weight"].requires_grad_(true).detach().mul_(2);
    parameters["body.0.weight"].set_data(parameters["body.0.weight"].detach().t().contiguous().t());
    const Batch batch = batch_of(1);
    batch.features.requires_grad_(true);
    forward.loss(net, batch).backward();
    for (const Tensor& parameter : net->parameters()) parameter.requires_grad_(false);
    CHECK_FALSE(forward.loss(net, batch_of(2)).requires_grad());
    return Tensors{batch.features.grad()};
  });
}

TEST_CASE("exported: backward works after the model is gone") {
  const Batch batch = batch_of(0);
  batch.features.requires_grad_(true);
  const Tensor logits = load()(batch.tokens, batch.features);
  logits.square().sum().backward();
  CHECK(batch.features.grad().norm().item<double>() > 0);
}

TEST_CASE("exported: each kind of policy trains it as it trains the eager model") {
  check_policies<ls::Sharded, ls::Accumulate<2>, ls::ClipNorm, ls::Ema>(ls::ClipNorm{0.5}, ls::Ema{0.9});
  check_policies<ls::SAM, ls::SkipNonFinite>();
  check_policies<ls::DiLoCo<2>>();
}

TEST_CASE("exported: gradients flow through a frozen model into a C++ one") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    nn::Linear before(3, 3);
    net->eval();
    torch::optim::SGD optimizer(before->parameters(), 0.1);
    ls::Trainer<ls::Wrapped<nn::Linear, ls::Frozen<ls::Exported>>> trainer(*world, {before, net}, optimizer);
    trainer.step(batch_of(0), [&](nn::Linear& first, ls::Exported& second, const Batch& batch) {
      return forward.loss(second, {batch.tokens, first(batch.features)});
    });
    return before->parameters();
  });
}

TEST_CASE("exported: under autocast it keeps its precision, and takes 16-bit inputs") {
  check_against_eager([](ls::Exported& net, Forward forward) {
    torch::optim::SGD optimizer(net->parameters(), 0.1);
    ls::Trainer<ls::Exported, ls::Autocast<torch::kBFloat16>> trainer(*world, net, optimizer);
    const auto loss = [&](ls::Exported& model, const Batch& batch) {
      const Tensor narrow = batch.features.to(torch::kBFloat16);
      if (forward.compiled) return forward.loss(model, {batch.tokens, narrow});
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return forward.loss(model, {batch.tokens, narrow.to(torch::kFloat)});
    };
    return Tensors{trainer.step(batch_of(0), loss).loss};
  });
}

TEST_CASE("exported: a resumed run is bit-identical, dropout included") {
  const auto run = [](std::int64_t steps, const std::string& checkpoint) {
    ls::Exported net = load();
    torch::optim::AdamW optimizer(net->parameters(), 1e-2);
    ls::Trainer<ls::Exported, ls::Sharded> trainer(*world, net, optimizer);
    torch::manual_seed(world->rank());
    trainer.resume(checkpoint);
    const auto loss = [](ls::Exported& model, const Batch& batch) { return Forward{true}.loss(model, batch); };
    while (trainer.steps() < steps) trainer.step(batch_of(trainer.steps()), loss);
    trainer.save(checkpoint);
    return state_of(net);
  };
  const Tensors unbroken = run(4, folder + "/unbroken");
  run(2, folder + "/broken");
  const Tensors resumed = run(4, folder + "/broken");
  for (std::size_t i = 0; i < unbroken.size(); ++i) CHECK(torch::equal(unbroken[i], resumed[i]));
}

TEST_CASE("exported: bad input is refused by name, and nothing runs") {
  ls::Exported net = load();
  const auto [tokens, features] = batch_of(0);
  const auto call = [&](const Batch& batch) { return net(batch.tokens, batch.features); };
  CHECK_REFUSED(net(batch_of(0).tokens), "takes the inputs (tokens, features), but was given 1 tensor");
  CHECK_REFUSED(call({tokens, Tensor()}), "features is an undefined tensor");
  CHECK_REFUSED(call({tokens.to(torch::kInt), features}), "tokens has the type Int, but was exported as Long");
  CHECK_REFUSED(call({tokens, features.to(torch::kMeta)}), "features is on the device meta");
  CHECK_REFUSED(call({tokens, features.to_sparse()}), "features is not a dense tensor");
  CHECK_REFUSED(call({tokens.slice(1, 1), features}), "tokens has the strides [5, 1], but was exported for [4, 1]");
  CHECK_REFUSED(call({tokens[0], features}), "tokens has the shape [5], but was exported with 2 dimensions");
  CHECK_REFUSED(call({tokens, torch::zeros({4, 4})}), "needs features.size(1) == 3");
  CHECK_REFUSED(call({tokens, torch::zeros({3, 3})}), "tokens [4, 5], features [3, 3]");
  CHECK_REFUSED(call(batch_of(0, 4, 9)), "needs tokens.size(1) <= 8");
  CHECK_REFUSED(call(batch_of(0, 0)), "needs tokens.size(0) > 0");
  CHECK_REFUSED(call(batch_of(0, 1, 1)), "in train mode it needs tokens.size(0) != 1 or tokens.size(1) != 1");

  net->named_children()["body"]->eval();
  CHECK_REFUSED(call({tokens, features}), "a submodule cannot have a mode of its own");
  net->train();
  net->named_parameters()["side"].set_data(torch::zeros(7));
  CHECK_REFUSED(call({tokens, features}), "side has the shape [7], but was exported as [6]");
  net->to(torch::kDouble);
  CHECK_REFUSED(call({tokens, features}), "positions has the type Double");
  CHECK(net->named_buffers()["body.1.num_batches_tracked"].item<double>() == 0);
}

TEST_CASE("exported: a backward that would be wrong is refused") {
  ls::Exported net = load();
  const Forward forward{true};
  const Tensor spent = forward.loss(net, batch_of(0)), stale = forward.loss(net, batch_of(0));
  CHECK_REFUSED(spent.backward({}, true, /*create_graph=*/true), "no second derivative");
  net->named_parameters()["body.0.weight"].detach().add_(1);
  CHECK_REFUSED(stale.backward(), "body.0.weight was changed in place");
  CHECK_REFUSED(forward(net, batch_of(0))[1].mul_(2).sum().backward(), "output 1 was changed in place");
  const Tensor logits = forward(net, batch_of(0))[0];
  logits.mul_(2).sum().backward();  // Backward does not read this output.
  const Tensor again = forward(net, batch_of(0))[0];
  again.sum().backward();
  CHECK_REFUSED(again.sum().backward(), "pass it retain_graph");
}

TEST_CASE("exported: conditions on sizes are evaluated as Python would") {
  const auto holds = [](std::string_view formula) { return ls::detail::exported::evaluate(formula, {7, 16}) != 0; };
  CHECK(holds("and == % $1 8.0 0.0 <= * $0 $1 2147483647.0"));
  CHECK(holds("== // * -1.0 $0 2.0 -4.0"));
  CHECK(holds("== % * -1.0 $0 4.0 1.0"));
  CHECK(holds("== + ceil / $0 2.0 + floor 0.5 trunc -1.5 3.0"));
  CHECK(holds("not or > min $0 $1 7.0 < max $0 pow 2.0 3.0 8.0"));
  CHECK_FALSE(holds("or != $0 7.0 >= $0 $1"));
  CHECK_REFUSED(holds("+ $0"), "ends too early");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  return ls::launch(argc, argv, [&](ls::World& joined) {
    const std::string command = argv[1];
    world = &joined;
    folder = argv[2];
    if (command == "load") ls::Exported(argv[2], at::Device(argc > 3 ? argv[3] : "cpu"));
    if (command == "train") train();
    if (command == "call") call();
    return command == "check" ? doctest::Context(argc, argv).run() : 0;
  });
}
