// Making the ranks' tensors equal, and checking that they are.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/gradients/buckets.hpp"
#include "lockstep/gradients/trailer.hpp"
#include "lockstep/parameters/registry.hpp"
#include "lockstep/parameters/tensor_lists.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline NamedTensors dense_only(NamedTensors tensors) {
  std::erase_if(tensors, [](const NamedTensor& each) { return each.tensor.layout() != at::kStrided; });
  return tensors;
}

/// Copies the tensors of rank `root` to all, bit for bit. They have the same shapes everywhere.
/// Autograd counts no write, so that its counts stay the same on the root and the others.
inline void broadcast_tensors(Communicator& group, const NamedTensors& named, int root, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  Tensors tensors;
  for (const NamedTensor& each : named) {
    if (each.tensor.layout() != at::kStrided)
      fail({each.name, " is sparse, and cannot be copied between ranks; make it dense"});
    if (each.tensor.numel() > 0) tensors.push_back(each.tensor.variable_data());
  }
  // Each starts at a multiple of 16 bytes, so that it can be viewed as its own type.
  const auto room = [&](std::size_t i) { return static_cast<std::int64_t>(tensors[i].nbytes() + 15) / 16 * 16; };
  at::Tensor block;  // Reused, since one for each stretch would leave holes in the CPU's heap as large as the model.
  for (std::size_t first = 0, last = 0; first < tensors.size(); first = last) {
    std::int64_t bytes = 0;
    do {
      bytes += room(last++);
    } while (last < tensors.size() && tensors[last].device() == tensors[first].device() &&
             bytes + room(last) <= bucket_bytes);

    const at::Device device = tensors[first].device();
    if (!block.defined() || block.numel() < bytes || block.device() != device) {
      block.reset();
      const bool more_follow = last < tensors.size();
      block = at::empty({more_follow ? std::max(bytes, bucket_bytes) : bytes}, at::dtype(at::kByte).device(device));
    }
    const at::Tensor flat = alias(block, 0, {bytes}).zero_();
    const Tensors stretch(tensors.begin() + first, tensors.begin() + last);
    Tensors parts;
    bytes = 0;
    for (std::size_t i = first; i < last; bytes += room(i++))
      parts.push_back(alias_as(flat, tensors[i].dtype(), bytes / tensors[i].element_size(), tensors[i].sizes()));
    if (group.rank() == root) copy_all(parts, stretch);
    group.broadcast(flat, root, label);
    if (group.rank() != root) copy_all(stretch, parts);
  }
}

inline std::uint64_t hash_of_shapes(const NamedTensors& named) {
  Hash hash;
  for (const NamedTensor& each : named) {
    hash.word(static_cast<std::uint64_t>(each.tensor.scalar_type())).word(each.tensor.dim());
    for (const std::int64_t length : each.tensor.sizes()) hash.word(length);
  }
  return hash.value();
}

/// Gives the tensors the types and shapes of rank `root`'s, as when a forward has sized a buffer that an idle rank has
/// not.
[[gnu::cold]] inline void broadcast_shapes(Communicator& group, const NamedTensors& named, int root,
                                           const Label& label) {
  if (group.size() == 1 || named.empty()) return;
  std::string own;
  for (std::size_t i = 0; group.rank() == root && i < named.size(); ++i) {
    own += text({static_cast<int>(named[i].tensor.scalar_type()), " "});
    for (const std::int64_t length : named[i].tensor.sizes()) own += text({length, " "});
    own += "\n";
  }
  const std::string roots = gather_text(group, own, label)[root];
  std::string_view rest = roots;
  for (const NamedTensor& each : named) {
    std::string_view line = take_until(rest, '\n');
    const auto type = static_cast<at::ScalarType>(take_number(line));
    std::vector<std::int64_t> sizes;
    while (!line.empty()) sizes.push_back(take_number(line));
    if (each.tensor.scalar_type() == type && each.tensor.sizes() == sizes) continue;
    each.tensor.set_data(at::empty(sizes, at::dtype(type).device(each.tensor.device())));
  }
}

/// Finds out through a trailer whether the ranks that have a value have the same.
class EqualityCheck {
 public:
  void offer(std::uint64_t value) { own_ = 1 + static_cast<double>(scramble(value) >> 34U); }
  void withdraw() { own_ = 0; }

  void describe(Trailer& trailer) {
    sum_ = own_;
    takers_ = own_ > 0 ? 1 : 0;
    trailer.number(sum_);
    trailer.number(takers_);
  }

  /// After the trailer has been read. A rank that offered nothing learns nothing.
  bool found_equal() const { return own_ > 0 && takers_ > 1 && sum_ == own_ * takers_; }
  bool found_different() const { return own_ > 0 && sum_ != own_ * takers_; }

 private:
  double own_ = 0;  // 30 bits, so that sums are exact.
  double sum_ = 0;
  double takers_ = 0;
};

[[gnu::cold]] inline void add_checksums(Strings& facts, std::string_view kind, const NamedTensors& tensors) {
  for (const NamedTensor& each : tensors)
    facts.push_back(text({kind, each.name, " with checksum ", hex(checksum(each.tensor))}));
}

/// Where some trainer's ranks step apart, a Frozen model may be that trainer's model or follow it, and is left out.
[[gnu::cold]] inline Strings weight_checksums(const Registry& registry, const Job& job) {
  Strings facts;
  add_checksums(facts, "parameter ", registry.parameters());
  if (std::ranges::none_of(job.trainers(), &TrainerRecord::has_local_policy))
    add_checksums(facts, "frozen parameter ", registry.frozen());
  return facts;
}

inline constexpr const char* causes_of_drift =
    ", as they do when code changes them on some ranks only or by each rank's own data or random numbers, or when the "
    "ranks' machines round differently";

/// Throws on every member, naming the first checksum that differs.
[[gnu::cold]] inline void require_equal_replicas(Communicator& group, const Strings& checksums, std::int64_t step,
                                                 const char* causes = causes_of_drift) {
  agree(group, checksums, {"comparing the replicas", step},
        text({"the replicas differ after step ", step, causes}).c_str());
}

[[gnu::cold]] inline void verify_replicas(Communicator& group, Registry& registry, std::int64_t step) {
  Strings facts;
  add_checksums(facts, "parameter ", registry.parameters());
  add_checksums(facts, "frozen parameter ", registry.frozen());
  add_checksums(facts, "buffer ", registry.buffers().replicated);
  require_equal_replicas(group, facts, step, /*causes=*/"");
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
