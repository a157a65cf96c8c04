// Which ranks a trainer communicates with.
#pragma once

#include <vector>

#include "lockstep/comm/job.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// With 8 ranks, groups of 4 that share a gradient, and shards of 2, rank 1 has these:
///
///     rank       0  1  2  3  4  5  6  7
///     sharing    x  x  x  x
///     shards     x  x
///     replicas      x     x
class Topology {
 public:
  explicit Topology(Job& job) : job_(job) {}

  static void refuse_split_shards(int shard_ranks, int sharing_ranks) {
    if (sharing_ranks % shard_ranks == 0) return;
    fail({"the optimizer is sharded over ", shard_ranks, " ranks, but groups of ", sharing_ranks,
          " share a gradient; the group_size of the sharding must divide that of the sync policy"});
  }

  /// A collective among the ranks concerned, the first time that they are used.
  void arrange(int sharing_ranks, int shard_ranks) {
    refuse_split_shards(shard_ranks, sharing_ranks);
    sharing_ = &job_.group(sharing_ranks);
    shards_ = shard_ranks > 1 ? &job_.group(shard_ranks) : &job_.alone();
    replicas_ = &same_shard(sharing_ranks, shard_ranks);
  }

  /// Those in this rank's block of `sharing_ranks` that hold the same shard. It too is a collective the first time.
  Communicator& same_shard(int sharing_ranks, int shard_ranks) const {
    std::vector<int> members;
    const int first = job_.rank() / sharing_ranks * sharing_ranks;
    for (int rank = first + job_.rank() % shard_ranks; rank < first + sharing_ranks; rank += shard_ranks)
      members.push_back(rank);
    return members.size() > 1 ? job_.group(members) : job_.alone();
  }

  /// So many consecutive ranks have equal optimizer state, shard by shard.
  int ranks_with_equal_state() const { return ranks_with_equal_state_; }
  void note_equal_state(int ranks) { ranks_with_equal_state_ = ranks; }

  Job& job() const { return job_; }
  Communicator& sharing() const { return *sharing_; }
  Communicator& shards() const { return *shards_; }
  /// The sharing ranks that hold this rank's shard. Without sharding, that is all of them.
  Communicator& replicas() const { return *replicas_; }

 private:
  Job& job_;
  int ranks_with_equal_state_ = 1;
  Communicator* sharing_ = nullptr;
  Communicator* shards_ = nullptr;
  Communicator* replicas_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
