// Looking at a run gives the true figure, and does not change the run.
#include "support.hpp"

namespace inspection {

/// It counts its calls in eval mode too.
struct Tally : nn::Module {
  Tensor forward(const Tensor& x) {
    calls.add_(x.detach().abs().mean());
    return x + 0.01 * (calls.clone() + torch::rand_like(x));
  }
  Tensor calls = register_buffer("calls", torch::zeros({}));
};

template <class... Policies>
struct Run {
  explicit Run(torch::Dtype type, auto... settings)
      : type(type), trainer(world(), net, optimizer, ls::Ema{.decay = 0.5}, settings...) {
    ls::seed(world(), 3);
  }

  nn::Sequential make_net() const {
    nn::Sequential made = mlp(type, /*batch_norm=*/true);
    made->push_back(std::make_shared<Tally>());
    made->to(type);
    return made;
  }

  void step() { trainer.step(batch_of(rank(), trainer.steps(), type), mlp_loss); }

  Tensor evaluate() { return trainer.evaluate(std::vector{batch_of(rank(), 99, type)}, mlp_loss).loss; }

  /// The loss of the weights, and that of their averages.
  Tensor figures() {
    const Tensor plain = evaluate();
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    return flat({plain, evaluate()});
  }

  Tensor state() {
    const Tensor trained = flat({weights_of(net), flat(net->buffers())});
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    return flat({trained, weights_of(net)});
  }

  torch::Dtype type;
  nn::Sequential net = make_net();
  torch::optim::AdamW optimizer{net->parameters(), 0.01};
  ls::Trainer<nn::Sequential, ls::Ema, Policies...> trainer;
};

template <class... Policies>
void check_evaluation(torch::Dtype type, auto... settings) {
  Run<Policies...> unseen(type, settings...);
  for (int step = 0; step < 9; ++step) unseen.step();

  Run<Policies...> synchronized(type, settings...);
  for (int step = 0; step < 6; ++step) synchronized.step();
  synchronized.trainer.synchronize();
  const Tensor wanted = synchronized.figures();

  Run<Policies...> seen(type, settings...);
  for (int step = 1; step <= 9; ++step) {
    seen.step();
    const Tensor figures = seen.figures();
    if (step == 6) CHECK(figures.equal(wanted));
  }
  CHECK(seen.trainer.in_sync() == unseen.trainer.in_sync());
  CHECK(seen.state().equal(unseen.state()));
}

}  // namespace inspection

TEST_CASE("evaluate gives the figure of a synchronized run, and leaves no trace") {
  using inspection::check_evaluation;
  check_evaluation<>(torch::kFloat64);
  check_evaluation<ls::DiLoCo<4>, ls::MasterWeights>(torch::kBFloat16);
  check_evaluation<ls::StreamingDiLoCo<4>>(torch::kFloat64);
}

TEST_CASE("evaluate puts a Frozen model in eval mode, and back") {
  Pair student, teacher;
  torch::optim::SGD optimizer(student->parameters(), 1.0);
  ls::Trainer<ls::Wrapped<Pair, ls::Frozen<Pair>>> trainer(world(), {student, teacher}, optimizer);
  const auto in_training = [](Pair&, Pair& frozen, int) { return torch::full({}, frozen->is_training() ? 1.0 : 0.0); };
  CHECK(trainer.evaluate(std::vector{0}, in_training).loss.item<double>() == 0);
  CHECK(teacher->is_training());
}
