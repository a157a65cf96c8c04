// Which rank stores what. A section that is equal on several ranks goes into the part of the lowest.
#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lockstep/checkpoint/members.hpp"
#include "lockstep/checkpoint/part.hpp"
#include "lockstep/checkpoint/staging.hpp"
#include "lockstep/comm/agree.hpp"
#include "lockstep/extend/averager.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What one rank writes, to whichever folder.
struct PartContents {
  std::vector<Manifest::Member> members;
  Values values;
  std::string index;
};

/// One member's state on this rank. The tensors may be the live ones.
struct MemberState {
  [[gnu::cold]] MemberState(const CheckpointMember& member, std::size_t position, bool omit_frozen) {
    member.state->refresh();
    const ModelTensors model = member.state->tensors();
    CollectedState state = member.state->collect(omit_frozen);
    summary = state.summary;
    optimizer_comparable = state.optimizer_comparable;
    shared = {std::move(state.omitted), std::move(state.optimizer), std::move(state.policies)};
    for (const NamedTensors* list : {&model.parameters, &model.buffers, &model.frozen}) {
      for (const auto& [name, tensor] : *list) shared[model_section].emplace(name, tensor);
    }
    add_with_prefix(of_rank, section_prefix(position, rank_section), state.rank);
    for (const auto& [name, tensor] : model.local_buffers)
      of_rank[section_prefix(position, local_buffers_section) + name] = tensor;
  }

  CheckpointSummary summary;
  bool optimizer_comparable = true;
  std::array<Values, shared_sections.size()> shared;
  Values of_rank;  // Under their names in a part.
};

/// Collects the members' state and finds this rank's part of it. Call one method, once. Each is a collective.
class Selection {
 public:
  Selection(Communicator& world, const CheckpointMembers& members, bool omit_frozen, const char* what)
      : world_(world), members_(members), omit_frozen_(omit_frozen), label_{what}, shared_(members.size()) {}

  /// The tensors may be the live ones. Given `staging`, they are copies there, so that training may go on.
  [[gnu::cold]] PartContents take(const Values& extra, Staging* staging) {
    staging_ = staging;
    add_with_prefix(contents_.values, extra_section, extra);
    select([&] {
      if (!staging_) return;
      for (auto& [name, value] : contents_.values) {
        if (value.isTensor()) staging_->replace(name, value);
      }
      // A section that another rank stores this time may be this rank's the next, once they have stepped apart.
      staging_->keep_only(names_in_state());
    });
    return std::move(contents_);
  }

  /// Has `staging` get the memory that later saves will need.
  [[gnu::cold]] void reserve(Staging& staging) {
    looks_ahead_ = true;
    select([&] { staging.reserve(contents_.values); });
  }

 private:
  using Sections = decltype(MemberState::shared);
  static constexpr std::size_t identity_digits = 16;

  [[gnu::cold]] void select(c10::function_ref<void()> then) {
    std::string identities;
    run_on_all_ranks(world_, label_, [&] {
      for (std::size_t position = 0; position < members_.size(); ++position) {
        const bool optimizer_comparable = collect(position);
        identities += looks_ahead_ ? predict_identities(position) : identify(position, optimizer_comparable);
      }
    });
    agree(world_, {text({"step ", contents_.members[0].summary.steps})}, label_, "the ranks' trainers differ");
    choose_owners(gather_text(world_, identities, label_));
    run_on_all_ranks(world_, label_, [&] {
      contents_.index = index_of_part(contents_.values);
      then();
    });
  }

  static std::string prefix_of(std::size_t member, std::size_t section) {
    return section_prefix(member, shared_sections[section]);
  }

  /// Returns `CollectedState::optimizer_comparable`.
  [[gnu::cold]] bool collect(std::size_t position) {
    MemberState state(members_[position], position, omit_frozen_);
    contents_.members.push_back({members_[position].name, state.summary, std::vector<Manifest::Owners>(world_.size())});
    shared_[position] = std::move(state.shared);
    add_with_prefix(contents_.values, "", state.of_rank);
    return state.optimizer_comparable;
  }

  /// An identity for each shared section. Ranks with the same identity have the same values.
  [[gnu::cold]] std::string identify(std::size_t position, bool optimizer_comparable) {
    const CheckpointSummary& summary = contents_.members[position].summary;
    const int rank = world_.rank();
    std::string identities;
    for (std::size_t section = 0; section < shared_sections.size(); ++section) {
      Hash identity;
      if (section == optimizer_section) identity.word(rank % summary.shard_size);
      if (section == optimizer_section && !optimizer_comparable) {
        identity.word(rank / summary.group_size);
      } else if (world_.size() > 1) {
        const bool surely_stored_here = rank < (section == optimizer_section ? summary.shard_size : 1);
        identity.word(hash(shared_[position][section], prefix_of(position, section), surely_stored_here));
      }
      identities += hex(identity.value());
    }
    return identities;
  }

  /// The same for later saves, without a pass over weights and optimizer state. Ranks that go on sharing a gradient
  /// keep those equal, but not their buffers.
  [[gnu::cold]] std::string predict_identities(std::size_t position) {
    std::array<Hash, shared_sections.size()> identities;
    for (Hash& identity : identities) identity.word(world_.rank() / members_[0].state->sharing_size(late_step));
    identities[optimizer_section].word(world_.rank() % contents_.members[position].summary.shard_size);
    if (world_.size() > 1) {
      Values buffers;
      for (const auto& [name, tensor] : members_[position].state->tensors().buffers) buffers[name] = tensor;
      identities[model_section].word(hash(buffers, prefix_of(position, model_section)));
      identities[policies_section].word(
          hash(shared_[position][policies_section], prefix_of(position, policies_section)));
    }
    std::string joined;
    for (const Hash& identity : identities) joined += hex(identity.value());
    return joined;
  }

  /// What this rank is sure to store is staged on the way, so that it is read only once.
  [[gnu::cold]] std::uint64_t hash(Values& section, const std::string& prefix, bool stored_here = false) {
    Hash identity;
    for (auto& [name, value] : section) {
      identity.bytes(print_index({index_entry(prefix + name, value)}));
      const bool stages = staging_ && stored_here && value.isTensor();
      identity.word(stages ? staging_->replace_and_hash(prefix + name, value) : xxh64(bytes_of(to_record(value))));
    }
    return identity.value();
  }

  [[gnu::cold]] void choose_owners(const Strings& identities) {
    std::size_t offset = 0;
    for (std::size_t member = 0; member < shared_.size(); ++member) {
      std::vector<Manifest::Owners>& owners = contents_.members[member].owners;
      for (std::size_t section = 0; section < shared_sections.size(); ++section, offset += identity_digits) {
        std::map<std::string, int> first_with;
        for (int rank = 0; rank < world_.size(); ++rank) {
          const auto first = first_with.emplace(identities[rank].substr(offset, identity_digits), rank).first;
          owners[rank][section] = first->second;
        }
        if (owners[world_.rank()][section] == world_.rank())
          add_with_prefix(contents_.values, prefix_of(member, section), shared_[member][section]);
      }
    }
  }

  /// Of all that this rank holds, whether or not it stores it.
  [[gnu::cold]] std::set<std::string> names_in_state() const {
    std::set<std::string> names;
    for (const auto& [name, value] : contents_.values) names.insert(name);
    for (std::size_t member = 0; member < shared_.size(); ++member) {
      for (std::size_t section = 0; section < shared_sections.size(); ++section) {
        for (const auto& [name, value] : shared_[member][section]) names.insert(prefix_of(member, section) + name);
      }
    }
    return names;
  }

  Communicator& world_;
  const CheckpointMembers& members_;
  bool omit_frozen_;
  Label label_;
  Staging* staging_ = nullptr;
  bool looks_ahead_ = false;
  std::vector<Sections> shared_;  // By member.
  PartContents contents_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
