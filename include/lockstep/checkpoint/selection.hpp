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

/// One member's state on this rank, under its names in a part. The tensors may be the live ones.
struct MemberState {
  [[gnu::cold]] MemberState(const CheckpointMember& member, std::size_t position, bool omit_frozen) {
    member.state->refresh();
    const ModelTensors model = member.state->tensors();
    const CollectedState state = member.state->collect(omit_frozen);
    summary = state.summary;
    optimizer_comparable = state.optimizer_comparable;
    const auto prefix = [&](SharedSection section) { return section_prefix(position, shared_sections[section]); };
    add_with_prefix(shared[model_section], prefix(model_section), state.omitted);
    for (const NamedTensors* list : {&model.parameters, &model.buffers, &model.frozen}) {
      for (const auto& [name, tensor] : *list) shared[model_section].emplace(prefix(model_section) + name, tensor);
    }
    add_with_prefix(shared[optimizer_section], prefix(optimizer_section), state.optimizer);
    add_with_prefix(shared[policies_section], prefix(policies_section), state.policies);
    add_with_prefix(of_rank, section_prefix(position, rank_section), state.rank);
    add_with_prefix(of_rank, section_prefix(position, aliases_section), model.aliases);
    for (const auto& [name, tensor] : model.local_buffers)
      of_rank[section_prefix(position, local_buffers_section) + name] = tensor;
  }

  CheckpointSummary summary;
  bool optimizer_comparable = true;
  std::array<Values, shared_sections.size()> shared;
  Values of_rank;
};

/// Collects the members' state and finds this rank's part of it. Call one method, once. Each is a collective.
class Selection {
 public:
  Selection(Communicator& world, const CheckpointMembers& members, bool omit_frozen, const char* what)
      : world_(world), members_(members), omit_frozen_(omit_frozen), label_{what} {}

  /// The tensors may be the live ones. Given `staging`, they are copies there, so that training may go on.
  [[gnu::cold]] PartContents take(const Values& extra, Staging* staging) {
    add_with_prefix(contents_.values, extra_section, extra);
    choose([&](std::size_t position) { return identify(states_[position], staging); });
    run_on_all_ranks(world_, label_, [&] {
      contents_.index = index_of_part(contents_.values);
      if (!staging) return;
      for (auto& [name, value] : contents_.values) {
        if (value.isTensor()) staging->replace(name, value);
      }
      // A section that another rank stores this time may be this rank's the next, once they have stepped apart.
      staging->keep_only(names_in_state());
    });
    return std::move(contents_);
  }

  /// Has `staging` get the memory that later saves will need.
  [[gnu::cold]] void reserve(Staging& staging) {
    choose([&](std::size_t position) { return predict_identities(position); });
    run_on_all_ranks(world_, label_, [&] {
      index_of_part(contents_.values);  // It refuses what a save would.
      staging.reserve(contents_.values);
    });
  }

 private:
  /// One for each shared section of a member. Ranks with the same identity have the same values.
  using Identities = std::array<Hash, shared_sections.size()>;
  static constexpr std::size_t identity_digits = 16;

  /// Fills `contents_`, but for its index.
  [[gnu::cold]] void choose(c10::function_ref<Identities(std::size_t)> identities_of) {
    std::string identities;
    run_on_all_ranks(world_, label_, [&] {
      for (std::size_t position = 0; position < members_.size(); ++position) {
        const MemberState& state = states_.emplace_back(members_[position], position, omit_frozen_);
        contents_.members.push_back(
            {members_[position].name, state.summary, std::vector<Manifest::Owners>(world_.size())});
        add_with_prefix(contents_.values, "", state.of_rank);
        for (const Hash& identity : identities_of(position)) identities += hex(identity.value());
      }
    });
    agree(world_, {text({"step ", contents_.members[0].summary.steps})}, label_, "the ranks' trainers differ");
    choose_owners(gather_text(world_, identities, label_));
  }

  /// What this rank is sure to store is staged on the way, so that it is read only once.
  [[gnu::cold]] Identities identify(MemberState& state, Staging* staging) const {
    const int rank = world_.rank();
    Identities identities;
    identities[optimizer_section].word(rank % state.summary.shard_size);
    for (std::size_t section = 0; section < shared_sections.size(); ++section) {
      if (section == optimizer_section && !state.optimizer_comparable) {
        identities[section].word(rank / state.summary.group_size);
      } else if (world_.size() > 1) {
        const bool surely_stored_here = rank < (section == optimizer_section ? state.summary.shard_size : 1);
        identities[section].word(hash(state.shared[section], surely_stored_here ? staging : nullptr));
      }
    }
    return identities;
  }

  /// Those of later saves, without a pass over weights and optimizer state. Ranks that go on sharing a gradient keep
  /// those equal, but not their buffers.
  [[gnu::cold]] Identities predict_identities(std::size_t position) {
    Identities identities;
    for (Hash& identity : identities) identity.word(world_.rank() / members_[0].state->sharing_size(late_step));
    identities[optimizer_section].word(world_.rank() % states_[position].summary.shard_size);
    if (world_.size() > 1) {
      const std::string prefix = section_prefix(position, shared_sections[model_section]);
      Values buffers;
      for (const auto& [name, tensor] : members_[position].state->tensors().buffers) buffers[prefix + name] = tensor;
      identities[model_section].word(hash(buffers, nullptr));
      identities[policies_section].word(hash(states_[position].shared[policies_section], nullptr));
    }
    return identities;
  }

  /// Given `staging`, it replaces the tensors with their copies there.
  [[gnu::cold]] static std::uint64_t hash(Values& section, Staging* staging) {
    Hash identity;
    for (auto& [name, value] : section) {
      identity.bytes(print_index({index_entry(name, value)}));
      const bool stages = staging && value.isTensor();
      identity.word(stages ? staging->replace_and_hash(name, value) : xxh64(bytes_of(to_record(value))));
    }
    return identity.value();
  }

  [[gnu::cold]] void choose_owners(const Strings& identities) {
    std::size_t offset = 0;
    for (std::size_t member = 0; member < states_.size(); ++member) {
      std::vector<Manifest::Owners>& owners = contents_.members[member].owners;
      for (std::size_t section = 0; section < shared_sections.size(); ++section, offset += identity_digits) {
        std::map<std::string, int> first_with;
        for (int rank = 0; rank < world_.size(); ++rank) {
          const auto first = first_with.emplace(identities[rank].substr(offset, identity_digits), rank).first;
          owners[rank][section] = first->second;
        }
        if (owners[world_.rank()][section] == world_.rank())
          add_with_prefix(contents_.values, "", states_[member].shared[section]);
      }
    }
  }

  /// Of all that this rank holds, whether or not it stores it.
  [[gnu::cold]] std::set<std::string> names_in_state() const {
    std::set<std::string> names;
    for (const auto& [name, value] : contents_.values) names.insert(name);
    for (const MemberState& state : states_) {
      for (const Values& section : state.shared) {
        for (const auto& [name, value] : section) names.insert(name);
      }
    }
    return names;
  }

  Communicator& world_;
  const CheckpointMembers& members_;
  bool omit_frozen_;
  Label label_;
  std::vector<MemberState> states_;  // By member.
  PartContents contents_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
