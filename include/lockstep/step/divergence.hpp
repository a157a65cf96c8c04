// What has happened since the replicas were last equal.
#pragma once

#include <vector>

#include "lockstep/step/replicas.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Divergence {
 public:
  explicit Divergence(std::size_t parameters = 0) : updated_(parameters) {}

  /// The same on all ranks.
  bool apart() const { return apart_; }
  /// By this rank, or by one that it has met.
  bool updated(std::size_t parameter) const { return updated_[parameter]; }

  void note_local_step(bool ran_a_batch) {
    apart_ = true;
    ran_ = ran_ || ran_a_batch;
  }
  void note_update(std::size_t parameter) { updated_[parameter] = true; }
  void note_rejoined() { *this = Divergence(updated_.size()); }

  /// A collective. The members pool what they know, and take the buffers of the lowest one that has run a batch.
  /// `describe_more` adds to the same message.
  void meet(Communicator& group, const NamedTensors& buffers, const Label& label,
            c10::function_ref<void(Trailer&)> describe_more) {
    EqualityCheck shapes;
    shapes.offer(hash_of_shapes(buffers));
    int root = -1;
    Trailer message;
    const auto describe = [&] {
      for (auto&& updated : updated_) {
        bool flag = updated;
        message.flag(flag);
        updated = flag;
      }
      root = -1;
      for (int rank = 0; rank < group.size(); ++rank) {
        bool has_run = ran_ && rank == group.rank();
        message.flag(has_run);
        if (has_run && root < 0) root = rank;
      }
      shapes.describe(message);
      describe_more(message);
    };
    describe();
    group.all_reduce(message.cells(), label);
    message.start_reading();
    describe();

    if (shapes.found_different()) broadcast_shapes(group, buffers, std::max(root, 0), label);
    broadcast_tensors(group, buffers, std::max(root, 0), label);
  }

  [[gnu::cold]] void save(Values& values, const NamedTensors& parameters) const {
    Strings names;
    for (std::size_t i = 0; i < updated_.size(); ++i) {
      if (updated_[i]) names.push_back(parameters[i].name);
    }
    values["round/open"] = apart_;
    values["round/ran"] = ran_;
    values["round/updated"] = pack_strings(names);
  }

  [[gnu::cold]] void load(const Values& values, const NamedTensors& parameters) {
    apart_ = values.at("round/open").toBool();
    ran_ = values.at("round/ran").toBool();
    Strings names = unpack_strings(values.at("round/updated").toStringRef());
    std::sort(names.begin(), names.end());
    for (std::size_t i = 0; i < parameters.size(); ++i)
      updated_[i] = std::binary_search(names.begin(), names.end(), parameters[i].name);
  }

 private:
  bool apart_ = false;
  bool ran_ = false;           // This rank itself. Buffers that it got at a meeting go stale while it idles.
  std::vector<bool> updated_;  // By parameter.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
