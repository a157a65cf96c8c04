// PPO (Schulman et al., 2017) balances a pole on a cart. Each rank plays its own games. The actor and the critic have
// an optimizer each, and the critic learns from the values of a target network, which is its moving average.
#include <array>
#include <cmath>
#include <cstdio>
#include <lockstep/lockstep.hpp>
#include <vector>

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t games = 32, moves = 64, longest_game = 200;
constexpr int rounds = 20, epochs = 3, batch_size = 512;
constexpr double discount = 0.99, trace = 0.95, clip = 0.2;

/// The cart and pole of Barto, Sutton and Anderson (1983), many at once. A game's return is its number of moves.
struct Carts {
  /// Pushes each cart left or right. Returns 1 for the games that go on, and starts the others anew.
  Tensor push(const Tensor& right) {
    const std::vector<Tensor> now = state.unbind(1);
    const Tensor &speed = now[1], sin = now[2].sin(), cos = now[2].cos(), &spin = now[3];
    const Tensor force = (20 * right - 10 + 0.05 * spin.square() * sin) / 1.1;
    const Tensor torque = (9.8 * sin - cos * force) / (0.5 * (4.0 / 3 - cos.square() / 11));
    state = state + 0.02 * torch::stack({speed, force - torque * cos / 22, spin, torque}, 1);
    const Tensor alive = (state.select(1, 0).abs() < 2.4) & (state.select(1, 2).abs() < 0.21);
    const Tensor over = ~alive | (age.add_(1) == longest_game);
    finished += torch::stack({(age * over).sum(), over.sum()});
    age.masked_fill_(over, 0);
    state = torch::where(over.unsqueeze(1), start(), state);
    return alive.to(torch::kFloat32);
  }

  static Tensor start() { return 0.1 * torch::rand({games, 4}) - 0.05; }

  Tensor state = start();
  Tensor age = torch::zeros({games}, torch::kLong);
  Tensor finished = torch::zeros({2}, torch::kLong);  // The moves of the games that have ended, and their number.
};

/// States, actions, their log-probabilities, advantages and the critic's targets.
using Experience = std::array<Tensor, 5>;

Tensor log_probability(nn::Sequential& actor, const Tensor& states, const Tensor& right) {
  return torch::log_sigmoid(actor->forward(states).squeeze(-1) * (2 * right - 1));
}

Experience play(Carts& carts, nn::Sequential& actor, nn::Sequential& target) {
  const torch::NoGradGuard no_grad;
  std::vector<Tensor> seen{carts.state}, taken, alive;
  for (std::int64_t move = 0; move < moves; ++move) {
    taken.push_back(actor->forward(carts.state).squeeze(1).sigmoid().bernoulli());
    alive.push_back(carts.push(taken.back()));
    seen.push_back(carts.state);
  }
  // A reward of 1 - discount for each move keeps the values between 0 and 1.
  const Tensor values = target->forward(torch::stack(seen)).squeeze(2), advantages = torch::zeros({moves + 1, games});
  for (std::int64_t move = moves - 1; move >= 0; --move) {
    const Tensor future = alive[move] * (values[move + 1] + trace * advantages[move + 1]);
    advantages[move] = 1 - discount + discount * future - values[move];
  }
  const auto rows = [](const Tensor& by_move) { return by_move.slice(0, 0, moves).flatten(0, 1); };
  const Tensor states = rows(torch::stack(seen)), actions = rows(torch::stack(taken));
  return {states, actions, log_probability(actor, states, actions), rows(advantages), rows(advantages + values)};
}

nn::Sequential network() {
  return nn::Sequential(nn::Linear(4, 32), nn::Tanh(), nn::Linear(32, 32), nn::Tanh(), nn::Linear(32, 1));
}

void train(ls::World& world) {
  ls::seed(world, 0);
  nn::Sequential actor = network(), critic = network(), target = network();
  torch::optim::Adam actor_optimizer(actor->parameters(), 3e-3), critic_optimizer(critic->parameters(), 8e-3);
  ls::Trainer<ls::Wrapped<nn::Sequential, nn::Sequential>, ls::CrossRankLoss, ls::Ema, ls::Schedule> trainer(
      world, {actor, critic}, ls::optimizers(actor_optimizer, critic_optimizer), ls::Ema{.decay = 0.8},
      ls::Schedule{ls::linear(games * moves / batch_size * epochs * rounds)});

  const auto loss = [&](nn::Sequential& act, nn::Sequential& judge, const Experience& batch) {
    const auto& [states, actions, old_log_probabilities, raw, returns] = batch;
    // The advantages are normalised over the batches of all ranks.
    const Tensor all = world.all_gather(raw).rows, advantages = (raw - all.mean()) / (all.std() + 1e-8);
    const Tensor ratio = (log_probability(act, states, actions) - old_log_probabilities).exp();
    const Tensor gain = torch::minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages);
    return torch::mse_loss(judge->forward(states).squeeze(1), returns) - gain.mean();
  };

  Carts carts;
  ls::Sampler own_moves(/*rank=*/0, /*ranks=*/1, games * moves, {.batch_size = batch_size});
  for (int round = 1; round <= rounds; ++round) {
    trainer.policy<ls::Ema>().copy_to(target, /*position=*/1);
    const Experience experience = play(carts, actor, target);
    for (int epoch = 0; epoch < epochs; ++epoch) trainer.fit(own_moves.batches(experience), loss);
    if (round > 1 && round % 5 != 0) continue;
    const Tensor finished = world.sum(carts.finished);
    carts.finished.zero_();
    if (world.rank() == 0)
      std::printf("round %d: mean return %.1f\n", round, (finished[0] / finished[1]).item<double>());
  }
  trainer.verify();
}

}  // namespace

int main(int argc, char** argv) { return ls::launch(argc, argv, train, /*default_ranks=*/2); }
