// An Averager of one's own: each rank steps on its own gradient, and then averages with one peer.
#pragma once

#include <lockstep/lockstep.hpp>

struct Gossip {
  static constexpr lockstep::Declaration declaration{.name = "Gossip", .slot = lockstep::Slot::sync};

  static std::int64_t sharing(std::int64_t) { return 1; }
  static std::int64_t next_meeting(std::int64_t step) { return step; }

  /// A round-robin tournament. Among an odd number of ranks, one sits each step out.
  static int peer_of(int rank, int ranks, std::int64_t step) {
    const int circle = ranks % 2 == 1 ? ranks : ranks - 1;
    const int turn = static_cast<int>(step % circle);
    if (rank == circle) return turn;
    if (rank == turn) return circle < ranks ? circle : rank;
    return (2 * turn - rank + circle) % circle;
  }

  static bool average(const lockstep::Step& step) {
    const lockstep::Group all = step.all_ranks();
    const int peer = peer_of(all.rank(), all.size(), step.number());
    for (std::size_t i = 0; i < step.weights().size(); ++i) {
      if (!step.parameters()[i].tensor.requires_grad()) continue;
      const torch::Tensor& weight = step.weights()[i].tensor;
      const torch::Tensor theirs = torch::empty(weight.sizes(), weight.options());
      all.exchange(weight.contiguous(), theirs, peer, "gossip").wait();
      weight.add_(theirs).div_(2);
    }
    return false;  // The ranks are closer, but not equal.
  }

  static void synchronize(const lockstep::Step& step) {
    lockstep::mean_in_place(step.all_ranks(), lockstep::tensors_of(step.meet(step.all_ranks())), "the end of gossip");
  }
};
