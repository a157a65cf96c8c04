// Building a trainer. Each of these errors reaches every rank, and leaves the world working.
#include "support.hpp"

TEST_CASE("rank 0's weights and buffers win") {
  nn::Sequential net = mlp(torch::kFloat32, /*batch_norm=*/true);
  const Tensor weights = weights_of(net), buffers = flat(net->buffers());
  for (const Tensor& tensor : net->parameters()) tensor.detach().add_(rank());
  for (const Tensor& tensor : net->buffers()) tensor.add_(rank());
  torch::optim::SGD optimizer(net->parameters(), 1.0);
  const ls::Trainer<nn::Sequential> trainer(world(), net, optimizer);
  CHECK(weights_of(net).equal(weights));
  CHECK(flat(net->buffers()).equal(buffers));
}

TEST_CASE("the optimizer must hold the trained parameters, and no others") {
  Pair pair, other;
  const auto build = [&](const std::vector<Tensor>& held) {
    torch::optim::SGD optimizer(held, 1.0);
    const ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(world(), {pair, other}, optimizer);
  };
  CHECK_ERROR(build({pair->w}), "parameter 0.v requires a gradient, but the optimizer does not hold it");
  CHECK_ERROR(build({pair->w, pair->v, other->w}), "holds 1.w, which belongs to a Frozen model");
  CHECK_ERROR(build({pair->w, pair->v, torch::zeros({7}, torch::requires_grad())}),
              "none of the trainer's models: Float[7]");

  torch::optim::LBFGS closure(pair->parameters());
  torch::optim::SGD beside(std::vector<Tensor>{}, 1);
  CHECK_ERROR((ls::Trainer<Pair>(world(), pair, ls::optimizers(beside, closure))), "must be the trainer's only one");
  torch::optim::SGD optimizer(pair->parameters(), 1.0);
  CHECK_ERROR((ls::Trainer<Pair>(world(), Pair(nullptr), optimizer)), "model 0 is an empty handle");
}

TEST_CASE("bad settings throw at construction") {
  using Window = ls::Accumulate<ls::dynamic>;
  using Post = ls::PostLocalSGD<2, ls::dynamic>;
  CHECK_ERROR(Probe<Window>(world(), Window{0}), "Accumulate's batches is 0, but must be 1 or more");
  CHECK_ERROR(Probe<Post>(world(), Post{.warmup = -1}), "warmup is -1");
  CHECK_ERROR(Probe<Post>(world(), Post{.warmup = 1, .group_size = 7}), "group_size is 7, which does not divide");
  CHECK_ERROR(Probe<ls::ClipNorm>(world(), ls::ClipNorm{.max_norm = NAN}), "ClipNorm's max_norm is nan");
  CHECK_ERROR(Probe<ls::SAM>(world(), ls::SAM{.rho = -1}), "SAM's rho is -1");
  CHECK_ERROR(Probe<ls::DiLoCo<2>>(world(), ls::DiLoCo<2>{.momentum = 1}), "DiLoCo's momentum is 1");
  CHECK_ERROR(Probe<ls::Ema>(world(), ls::Ema{.decay = 2}), "Ema's decay is 2");
  CHECK_ERROR(Probe<ls::Schedule>(world(), ls::Schedule{}), "Schedule has no factor");
}

TEST_CASE("describe prints the settings and the plan") {
  const std::string text = Probe<ls::SAM, ls::None, ls::LocalSGD<4>, ls::None>().trainer.describe();
  CHECK(text.starts_with(
      "Trainer<SAM{.rho = 0.05, .adaptive = 0}, LocalSGD{.period = 4, .group_size = 1}> of 2 weights"));
  CHECK(text.find("  average          world    round end ") != std::string::npos);
}

TEST_SUITE("two ranks") {
  TEST_CASE("ranks that differ are told how") {
    const auto build = [](int width, double rate, bool frozen) {
      nn::Linear linear(2, width);
      linear->bias.requires_grad_(!frozen);
      torch::optim::SGD optimizer(linear->parameters(), rate);
      const ls::Trainer<nn::Linear> trainer(world(), linear, optimizer);
    };
    CHECK_ERROR(build(3 + rank(), 1, false),
                "rank 0 has parameter weight Float[3, 2] on CPU with requires_grad, but rank 1 has parameter weight "
                "Float[4, 2]");
    CHECK_ERROR(build(3, 1 + rank(), false), "rank 0 has lr 1 in optimizer group 0, but rank 1 has lr 2");
    CHECK_ERROR(build(3, 1, rank() == 1), "rank 1 has parameter bias Float[3] on CPU without requires_grad");
    CHECK_ERROR(rank() == 0 ? void(Probe<ls::Sharded>()) : void(Probe<>()),
                "rank 0 has the policies <Sharded>, but rank 1 has the policies <>");
    CHECK_ERROR(Probe<ls::ClipNorm>(world(), ls::ClipNorm{1.0 + rank()}),
                "rank 1 has the policies <ClipNorm{.max_norm = 2}>");
    CHECK_ERROR(Probe<ls::ClipNorm>(world(), ls::ClipNorm{1.0 - rank()}), "must be above 0 (on rank 1)");
  }

  TEST_CASE("verify names the first parameter that differs") {
    Probe<> probe;
    probe.trainer.verify();
    if (rank() == 1) probe.pair->v.detach().fill_(1e-300);
    CHECK_ERROR(probe.trainer.verify(), "the replicas differ after step 0: rank 0 has parameter v with checksum");
  }
}
