// An exported model as a module: its names, its autograd, and what it refuses.
#pragma once

#include <lockstep/exported/checks.hpp>

#include "twin.hpp"

namespace exported_tests {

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

// It needs no twin, so it also holds for generated kernels, which draw other masks than ATen's.
TEST_CASE("exported: dropout follows the seed, and backward has its forward's mask" *
          doctest::test_suite("any kernels")) {
  ls::Exported net = load();
  const Batch batch = batch_of(0);
  // Given the mask, this is linear in the bias.
  const auto sum = [&] { return net(batch.tokens, batch.features).sum(); };
  const Tensor bias = net->named_parameters()["body.1.bias"];
  torch::manual_seed(0);
  const Tensor first = sum();
  CHECK(std::abs((sum() - first).item<double>()) > 0.1);
  first.backward();
  torch::manual_seed(0);
  bias.detach().add_(1);
  CHECK((sum() - first).item<double>() == near(bias.grad().sum().item<double>(), 1e-3));
}

TEST_CASE("exported: bad input is refused by name, and nothing runs") {
  ls::Exported net = load();
  const Tensor tokens = batch_of(0).tokens, features = batch_of(0).features;
  const auto call = [&](const Batch& batch) { return net(batch.tokens, batch.features); };
  CHECK_ERROR(net(tokens), "takes the inputs (tokens, features), but was given 1 tensor");
  CHECK_ERROR(call({tokens, Tensor()}), "features is an undefined tensor");
  CHECK_ERROR(call({tokens.to(torch::kInt), features}), "tokens has the type Int, but was exported as Long");
  CHECK_ERROR(call({tokens, features.to(torch::kMeta)}), "features is on the device meta");
  CHECK_ERROR(call({tokens, features.to_sparse()}), "features is not a dense tensor");
  CHECK_ERROR(call({tokens.slice(1, 1), features}), "tokens has the strides [5, 1], but was exported for [4, 1]");
  CHECK_ERROR(call({tokens[0], features}), "tokens has the shape [5], but was exported with 2 dimensions");
  CHECK_ERROR(call({tokens, torch::zeros({4, 4})}), "needs features.size(1) == 3");
  CHECK_ERROR(call({tokens, torch::zeros({3, 3})}), "tokens [4, 5], features [3, 3]");
  CHECK_ERROR(call(batch_of(0, 4, 9)), "needs tokens.size(1) <= 8");
  CHECK_ERROR(call(batch_of(0, 0)), "needs tokens.size(0) > 0");
  CHECK_ERROR(call(batch_of(0, 1, 1)), "in train mode it needs tokens.size(0) != 1 or tokens.size(1) != 1");

  net->named_children()["body"]->eval();
  CHECK_ERROR(call({tokens, features}), "a submodule cannot have a mode of its own");
  net->train();
  net->named_parameters()["side"].set_data(torch::zeros(7));
  CHECK_ERROR(call({tokens, features}), "side has the shape [7], but was exported as [6]");
  net->to(torch::kDouble);
  CHECK_ERROR(call({tokens, features}), "positions has the type Double");
  CHECK(net->named_buffers()["body.1.num_batches_tracked"].item<double>() == 0);
}

TEST_CASE("exported: a backward that would be wrong is refused") {
  ls::Exported net = load();
  const Forward forward{true};
  const Tensor spent = forward.loss(net, batch_of(0)), stale = forward.loss(net, batch_of(0));
  CHECK_ERROR(spent.backward({}, true, /*create_graph=*/true), "no second derivative");
  net->named_parameters()["body.0.weight"].detach().add_(1);
  CHECK_ERROR(stale.backward(), "body.0.weight was changed in place");
  CHECK_ERROR(forward(net, batch_of(0))[1].mul_(2).sum().backward(), "output 1 was changed in place");
  const Tensor logits = forward(net, batch_of(0))[0];
  logits.mul_(2).sum().backward();  // Backward does not read this output.
  const Tensor again = forward(net, batch_of(0))[0];
  again.sum().backward();
  CHECK_ERROR(again.sum().backward(), "pass it retain_graph");
}

TEST_CASE("exported: conditions on sizes are evaluated as Python would") {
  const auto holds = [](std::string_view formula) { return ls::detail::exported::evaluate(formula, {7, 16}) != 0; };
  CHECK(holds("and == % $1 8.0 0.0 <= * $0 $1 2147483647.0"));
  CHECK(holds("== // * -1.0 $0 2.0 -4.0"));
  CHECK(holds("== % * -1.0 $0 4.0 1.0"));
  CHECK(holds("== + ceil / $0 2.0 + floor 0.5 trunc -1.5 3.0"));
  CHECK(holds("not or > min $0 $1 7.0 < max $0 pow 2.0 3.0 8.0"));
  CHECK_FALSE(holds("or != $0 7.0 >= $0 $1"));
  CHECK_ERROR(holds("+ $0"), "ends too early");
}

}  // namespace exported_tests
