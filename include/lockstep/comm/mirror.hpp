// Every rank's copy of a short text of each rank's, which changes a little at a time.
#pragma once

#include <algorithm>
#include <string>

#include "lockstep/comm/agree.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Only the blocks that have changed travel. That takes one all-reduce, in which each rank fills a slot of its own with
/// a length and its changes, unless some rank has more of them than ever before.
class Mirror {
 public:
  explicit Mirror(Communicator& group) : group_(group), texts_(group.size()) {}

  /// By rank.
  const Strings& texts() const { return texts_; }

  /// Starts the collective.
  void send(const std::string& own, const Label& label) {
    own_changes_ = changes_to(own);
    label_ = label;
    slots_ = at::empty({static_cast<std::int64_t>(slot_words_ * texts_.size())}, at::kLong);
    auto* const slots = slots_.mutable_data_ptr<std::int64_t>();
    std::fill_n(slots, slots_.numel(), 0);
    std::int64_t* const slot = slots + slot_words_ * group_.rank();
    slot[0] = std::ssize(own_changes_);
    own_changes_.copy(reinterpret_cast<char*>(slot + 1), room());
    work_ = group_.submit({Collective::Kind::all_reduce, slots_, label});
  }

  /// Ends it. Only now do the texts change, and not if this throws.
  void receive() {
    const bool is_first = texts_[group_.rank()].empty();
    const Strings changes = all_changes();
    for (std::size_t rank = 0; rank < texts_.size(); ++rank) {
      apply(changes[rank], texts_[rank]);
      if (!is_first) slot_words_ = std::max(slot_words_, 2 + changes[rank].size() / word_bytes);
    }
  }

 private:
  static constexpr std::size_t block_bytes = 64;
  static constexpr std::size_t word_bytes = sizeof(std::int64_t);

  /// The text's new size, and then the offset and the bytes of each block.
  std::string changes_to(const std::string& now) const {
    const std::string& before = texts_[group_.rank()];
    std::string changes = text({now.size(), " "});
    for (std::size_t at = 0; at < now.size(); at += block_bytes) {
      const std::string_view block = std::string_view(now).substr(at, block_bytes);
      if (at >= before.size() || before.compare(at, block_bytes, block) != 0) changes += text({at, " ", block});
    }
    return changes;
  }

  static void apply(std::string_view changes, std::string& to) {
    to.resize(take_number(changes));
    while (!changes.empty()) {
      const auto at = static_cast<std::size_t>(take_number(changes));
      changes.remove_prefix(changes.copy(&to[at], std::min(block_bytes, to.size() - at)));
    }
  }

  std::size_t room() const { return (slot_words_ - 1) * word_bytes; }

  Strings all_changes() {
    work_.wait();
    Strings all;
    for (std::size_t rank = 0; rank < texts_.size(); ++rank) {
      const std::int64_t* const slot = slots_.const_data_ptr<std::int64_t>() + slot_words_ * rank;
      if (std::cmp_greater(slot[0], room())) return gather_text(group_, own_changes_, label_);
      all.emplace_back(reinterpret_cast<const char*>(slot + 1), slot[0]);
    }
    return all;
  }

  Communicator& group_;
  Strings texts_;
  std::size_t slot_words_ = 64;

  // Between `send` and `receive`.
  std::string own_changes_;
  Label label_;
  at::Tensor slots_;
  Work work_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
