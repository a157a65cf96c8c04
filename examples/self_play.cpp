// Learns tic-tac-toe by self-play: `self_play [FOLDER [STEPS]]`. On each rank, actor threads play with published
// weights and fill a replay buffer, from which the trainer learns what each move is worth.
#include <lockstep/lockstep.hpp>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "common/report.hpp"

namespace ls = lockstep;
namespace nn = torch::nn;
using torch::Tensor;

nn::Sequential make_net() {
  return nn::Sequential(nn::Linear(9, 128), nn::ReLU(), nn::Linear(128, 128), nn::ReLU(), nn::Linear(128, 9));
}

/// Plays many games at once. Each of the two players moves at random with its own probability. Returns a row for each
/// move: the board as the mover saw it, the move, and 1, 0 or -1 for how the game ended for the mover.
Tensor play(nn::Sequential& net, std::int64_t games, std::array<double, 2> randomness, const at::Generator& random) {
  static const Tensor lines = torch::tensor({0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 3, 6, 1, 4, 7, 2, 5, 8, 0, 4, 8, 2, 4, 6});
  const torch::NoGradGuard no_grad;
  Tensor board = torch::zeros({games, 9}), outcome = torch::zeros({games, 1});
  std::vector<Tensor> moves, played;
  for (int turn = 0; turn < 9; ++turn) {
    const Tensor explores = torch::rand({games, 1}, random) < randomness[turn % 2];
    const Tensor worth = torch::where(explores, torch::rand({games, 9}, random), net->forward(board));
    const Tensor move = worth.masked_fill(board != 0, -INFINITY).argmax(1, true);
    moves.push_back(torch::cat({board, move}, 1));
    played.push_back(outcome.flatten() == 0);
    board = board.scatter(1, move, 1);
    const Tensor wins = (board.index_select(1, lines).view({games, 8, 3}).sum(2) == 3).any(1, true);
    outcome.masked_fill_(wins & (outcome == 0), turn % 2 == 0 ? 1 : -1);
    board = -board;
  }
  for (int turn = 0; turn < 9; ++turn)
    moves[turn] = torch::cat({moves[turn], turn % 2 == 0 ? outcome : -outcome}, 1).index({played[turn]});
  return torch::cat(moves);
}

class ReplayBuffer {
 public:
  void add(const Tensor& more) {
    const std::scoped_lock lock(mutex_);
    moves_ = torch::cat({moves_, more}).slice(0, -20000);
    filled_.notify_all();
  }

  Tensor sample(std::int64_t count) {
    const Tensor moves = all();
    return moves.index({torch::randint(moves.size(0), {count})});
  }

  // For checkpoints. `merge` takes another rank's moves, should the job come back smaller.
  ls::Values save() {
    const std::scoped_lock lock(mutex_);
    return {{"moves", moves_}};
  }
  void load(const ls::Values& saved) {
    const std::scoped_lock lock(mutex_);
    moves_ = saved.at("moves").toTensor();
    std::cout << examples::text("restored ", moves_.size(0), " moves\n") << std::flush;
  }
  void merge(const ls::Values& saved) { add(saved.at("moves").toTensor()); }

 private:
  Tensor all() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return moves_.size(0) > 0; });
    return moves_;
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  Tensor moves_ = torch::empty({0, 11});  // It is replaced, and never changed.
};

void act(const std::stop_token& stop, nn::Sequential net, ls::Publish::Subscription weights, ReplayBuffer& buffer) {
  const at::Generator random = at::make_generator<at::CPUGeneratorImpl>(std::random_device()());
  while (!stop.stop_requested()) {
    if (weights.update(net)) buffer.add(play(net, 128, {0.3, 0.3}, random));
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

int main(int argc, char** argv) {
  const auto body = [&](ls::World& world) {
    ls::seed(world, 0);
    nn::Sequential net = make_net();
    torch::optim::Adam adam(net->parameters(), 2e-3);
    ls::Trainer<nn::Sequential, ls::Publish> trainer(world, net, adam, ls::Publish{.every = 10});
    ReplayBuffer buffer;
    trainer.checkpoint_with("replay", buffer);
    std::array<std::jthread, 2> actors;
    for (std::jthread& actor : actors)
      actor = std::jthread(act, make_net(), trainer.policy<ls::Publish>().subscribe(), std::ref(buffer));

    const auto loss = [](nn::Sequential& model, const Tensor& moves) {
      const Tensor worth = model->forward(moves.slice(1, 0, 9)).gather(1, moves.slice(1, 9, 10).to(torch::kLong));
      return torch::mse_loss(worth, moves.slice(1, 10));
    };
    const auto against_a_random_player = [&] {
      const Tensor outcomes = play(net, 1000, {0, 1}, at::make_generator<at::CPUGeneratorImpl>(0)).select(1, 10);
      ls::StepResult result;
      result.metrics = {{"won", outcomes.slice(0, 0, 1000).eq(1).sum() / 1000.0}};
      return result;
    };
    const ls::StepResult result = trainer.fit([&] { return buffer.sample(256); }, loss,
                                              {.checkpoint = argc > 1 ? argv[1] : "self-play-run",
                                               .save_every = 250,
                                               .evaluate = against_a_random_player,
                                               .steps = argc > 2 ? std::stoll(argv[2]) : 2000,
                                               .evaluate_every = 500,
                                               .keep_best = true,
                                               .monitor = "won",
                                               .maximize = true});
    examples::say(world, "share of games won against a random player: ", result.metrics.at("won").item());
  };
  return ls::launch(argc, argv, body, /*default_ranks=*/2);
}
