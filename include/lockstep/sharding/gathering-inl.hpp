// Gathering sharded weights when an operator needs them, unit by unit.
//
// Ranks may need different units, or none, and collectives must match. So they take turns: a small collective tells
// each rank's wishes, and all serve every wish. A rank that has another collective to start, such as a bucket's, goes
// on taking turns until none has a wish left. The order of those others thus never depends on what was gathered when.
//
// In shared memory a rank serves itself. One turn with a wish shows that all have finished writing their pieces, and
// that holds until a turn without any, after which they may write again.
#pragma once

#include <ATen/autocast_mode.h>

#include <map>
#include <set>
#include <vector>

#include "lockstep/sharding/sharded_weight.hpp"
#include "lockstep/sharding/unit_memory.hpp"
#include "lockstep/step/parts.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class GatheredWeights final : ShardedWeight::Units, Immovable {
 public:
  [[gnu::cold]] GatheredWeights(const Weights& weights, const Topology& topology, const Labels& labels,
                                const StepClock& clock, std::int64_t unit_bytes)
      : topology_(topology), labels_(labels), clock_(clock), by_parameter_(weights.parameters().size()) {
    Tensors sharded;
    for (std::size_t i = 0; i < by_parameter_.size(); ++i) {
      if (weights.shards().keeps_only_a_piece(i)) sharded.push_back(weights.parameters()[i].tensor);
    }
    Tensors shared = share_room_for(sharded, topology.shards(), labels.of("sharding the weights"));
    shared.resize(sharded.size());
    std::int64_t bytes = 0;
    for (std::size_t i = 0, next = 0; i < by_parameter_.size(); ++i) {
      if (!weights.shards().keeps_only_a_piece(i)) continue;
      const NamedTensor& parameter = weights.parameters()[i];
      bytes += static_cast<std::int64_t>(parameter.tensor.nbytes());
      if (units_.empty() || bytes > unit_bytes) {
        units_.emplace_back();
        bytes = static_cast<std::int64_t>(parameter.tensor.nbytes());
      }
      by_parameter_[i] = new_shared<ShardedWeight>(static_cast<Units&>(*this), units_.size() - 1, parameter, i,
                                                   weights.shards(), shared[next++]);
      units_.back().weights.push_back(by_parameter_[i].get());
    }
    reshard(/*swapped=*/false);
    for (const auto& weight : by_parameter_) pieces.own.push_back(weight ? weight->piece() : at::Tensor());
  }

  ~GatheredWeights() { for_each_weight(&ShardedWeight::let_go); }

  WeightPieces pieces{.reshard = [this](bool swapped) { reshard(swapped); },
                      .unshard = [this] { unshard(); },
                      .with_access = [this](c10::function_ref<void()> work) { with_access(work); },
                      .finish_gathering = [this] { finish_gathering(); }};

 private:
  void reshard(bool swapped) {
    if (swapped && pieces.has_access)
      fail({"swap other weights in before the loss or with_offered_weights(), not inside"});
    const Unseen unseen;
    swapped_ = swapped;
    if (std::exchange(pieces.are_whole, false)) {
      are_shared_ = std::ranges::all_of(by_parameter_, [](auto& each) { return !each || each->fits_shared_memory(); });
      if (!are_shared_) for_each_weight(&ShardedWeight::leave_shared_memory);
      for (const auto& weight : by_parameter_) {
        if (weight) weight->take_over(weight);
      }
    }
    release_all();
  }

  void unshard() {
    if (pieces.are_whole) return;
    for (std::size_t unit = 0; unit < units_.size(); ++unit)
      fetch(static_cast<std::int64_t>(unit), none, /*keeps=*/true);
    finish_gathering();
    for_each_weight(&ShardedWeight::let_go);
    held_.clear();
    for (Unit& unit : units_) unit.is_present = false;
    pieces.are_whole = true;
  }

  void with_access(c10::function_ref<void()> work) {
    const bool is_outermost = !pieces.has_access;
    const auto release = c10::make_scope_exit([&] {
      if (is_outermost) release_all();
    });
    const FlagGuard access(pieces.has_access);
    last_two_ = {none, none};
    work();
    if (is_outermost) settle_casts();
  }

  /// A cast that outlives the access is the user's, and must keep its values when the weight changes.
  void settle_casts() {
    if (!topology_.job().monitor().failure().empty()) return;
    at::autocast::clear_cache();
    for_each_weight(&ShardedWeight::settle_casts);
  }

  void finish_gathering() {
    // Outside a loss, this may be the access's last chance to gather. After a pass, the reduction brings another.
    if (pieces.has_access && !topology_.job().in_loss) settle_casts();
    while (!pieces.are_whole && take_turn(none, none)) continue;
  }

  static constexpr std::int64_t none = -1;
  /// The unit in use, and one that travels or that it alternates with.
  static constexpr std::size_t most_held = 2;

  struct Transfer {
    at::Tensor flat;
    Work work;
  };

  struct Unit {
    std::vector<ShardedWeight*> weights;
    std::vector<Transfer> incoming;  // By weight, while they travel.
    bool is_present = false;
    int pins = 0;
  };

  /// Neither autograd, autocast nor the profiler takes our operators for the model's.
  struct Unseen {
    PlainMath plain;
    at::DisableRecordFunctionGuard unrecorded;
  };

  void for_each_weight(void (ShardedWeight::*action)()) {
    for (const Unit& unit : units_) {
      for (ShardedWeight* weight : unit.weights) (weight->*action)();
    }
  }

  bool is_at_rest() const override { return !pieces.has_access; }
  bool is_updating() const override { return clock_.running() && is_at_rest(); }

  void pin(std::size_t unit, const ShardedWeight& wanted) override {
    if (!pieces.has_access) fail({wanted.absence()});
    const auto number = static_cast<std::int64_t>(unit);
    if (!units_[unit].is_present) {
      const bool alternates = number == last_two_.first;
      // Two units tell a backward from a forward.
      successors_[last_two_] = number;
      last_two_ = {last_two_.second, number};
      const auto next = successors_.find(last_two_);
      const bool overlaps = topology_.shards().overlaps(wanted.piece().device());
      const std::int64_t ahead = overlaps && next != successors_.end() && !is_held(next->second) ? next->second : none;
      std::erase(held_, number);
      release_down_to(alternates && ahead == none ? 1 : 0);
      fetch(number, ahead);
    }
    ++units_[unit].pins;
    std::erase(held_, number);
    held_.push_back(number);
  }

  void unpin(std::size_t unit) override {
    if (--units_[unit].pins == 0) release_down_to(most_held);
  }

  bool is_held(std::int64_t unit) const { return units_[unit].is_present || !units_[unit].incoming.empty(); }

  void fetch(std::int64_t number, std::int64_t ahead, bool keeps = false) {
    const Unseen unseen;
    Unit& unit = units_[number];
    if (are_shared_) {
      if (!may_read_shared_) take_turn(number, none);
      for (ShardedWeight* weight : unit.weights) weight->install_shared(/*copy=*/keeps);
    } else if (!is_held(number) || ahead != none) {
      take_turn(is_held(number) ? none : number, ahead);
    }
    if (ahead != none) held_.push_back(ahead);
    for (std::size_t i = 0; i < unit.incoming.size(); ++i) {
      unit.incoming[i].work.wait();
      unit.weights[i]->install(unit.incoming[i].flat);
    }
    unit.incoming.clear();
    unit.is_present = true;
  }

  /// Returns whether any rank had a wish.
  bool take_turn(std::int64_t now, std::int64_t ahead) {
    const Unseen unseen;
    Communicator& ranks = topology_.shards();
    const Label label = labels_.of("a turn at gathering sharded weights");
    for (Transfer& transfer : std::exchange(for_others_, {})) transfer.work.wait();
    const std::size_t size = ranks.size();
    std::vector<double> wishes(2 * size + 1);  // All ranks' first, then their second, and how many have swapped.
    wishes[ranks.rank()] = static_cast<double>(now + 1);
    wishes[size + ranks.rank()] = static_cast<double>(ahead + 1);
    wishes.back() = swapped_ ? 1 : 0;
    ranks.all_reduce(wishes, label);

    std::set<std::int64_t> served;
    for (std::size_t i = 0; i < 2 * size; ++i) {
      const auto number = static_cast<std::int64_t>(wishes[i]) - 1;
      if (number == none || !served.insert(number).second) continue;
      if (wishes.back() != (swapped_ ? static_cast<double>(size) : 0))
        fail({"only some ranks have swapped other weights in, such as Ema's; sharded weights need all to"});
      if (are_shared_) continue;
      std::vector<Transfer>& transfers = number == now || number == ahead ? units_[number].incoming : for_others_;
      const std::vector<ShardedWeight*>& weights = units_[number].weights;
      Tensors parameters;
      for (const ShardedWeight* weight : weights) parameters.push_back(weight->parameter());
      const Tensors flats = memory_.room_for(parameters);
      for (std::size_t k = 0; k < flats.size(); ++k)
        transfers.push_back({flats[k], weights[k]->start_gather(ranks, label, flats[k])});
      if (!ranks.overlaps(for_others_.empty() ? at::kCPU : for_others_[0].flat.device())) for_others_.clear();
    }
    return may_read_shared_ = !served.empty();
  }

  /// Frees the units that have gone unused the longest.
  void release_down_to(std::size_t count) {
    for (auto number = held_.begin(); number != held_.end() && held_.size() > count;) {
      Unit& unit = units_[*number];
      if (unit.pins > 0) {
        ++number;
        continue;
      }
      for (Transfer& transfer : std::exchange(unit.incoming, {})) for_others_.push_back(std::move(transfer));
      for (ShardedWeight* weight : unit.weights) weight->release();
      unit.is_present = false;
      number = held_.erase(number);
    }
  }

  void release_all() { release_down_to(0); }

  const Topology& topology_;
  const Labels& labels_;
  const StepClock& clock_;
  std::vector<std::shared_ptr<ShardedWeight>> by_parameter_;  // Null for those that stay whole.
  std::vector<Unit> units_;
  UnitMemory memory_;
  std::vector<std::int64_t> held_;    // Those that are present or travel, with the last used last.
  std::vector<Transfer> for_others_;  // What this rank has no use for. It is waited for at the next turn.
  std::pair<std::int64_t, std::int64_t> last_two_{none, none};
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> successors_;
  bool are_shared_ = false;
  bool may_read_shared_ = false;
  bool swapped_ = false;
};

LOCKSTEP_INLINE void shard_weights(TrainerParts& parts, const StepInput&) {
  const std::int64_t unit_bytes = parts.policies.settings().unit_bytes;
  const auto gathered =
      new_shared<GatheredWeights>(parts.weights, parts.topology, parts.labels, parts.clock, unit_bytes);
  parts.weights.keep_pieces({gathered, &gathered->pieces});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
