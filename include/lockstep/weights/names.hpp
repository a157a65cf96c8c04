// Finds a model's state dict among a file's tensors, whatever it is nested under or prefixed with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/parameters/model.hpp"
#include "lockstep/weights/spellings.hpp"
#include "lockstep/weights/stored.hpp"
#include "lockstep/weights/weights.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

struct Matches {
  std::vector<const StoredTensor*> sources;  // For each of the model's tensors; null if the file lacks it.
  Strings extra;                             // The other tensors of the dictionaries that those came from.
};

/// Nesting and prefixes are one thing here: {"state_dict": {"model.fc.bias": t}} has fc.bias under "state_dict.model.".
class NameMatcher {
 public:
  NameMatcher(const NamedTensors& model, const std::vector<StoredTensor>& file, const ImportOptions& options)
      : model_(model) {
    for (std::size_t i = 0; i < model.size(); ++i) {
      wanted_[model[i].name] = i;
      // DistributedDataParallel and torch.compile add these, at any depth. A model may also have such a name itself.
      std::erase_if(wrappers_, [&](std::string_view part) { return has_part(model[i].name, part); });
    }
    for (const NamedTensor& named : model) add_other_spellings(wanted_, named.name);
    const std::string& key = options.key;
    key_ = key.empty() ? "" : unwrapped(key + '.');
    Strings all;
    for (const StoredTensor& tensor : file) {
      const std::string renamed = options.rename ? options.rename(tensor.name) : tensor.name;
      if (renamed.empty()) continue;
      all.push_back(renamed);
      std::string name = unwrapped(renamed);
      if (name.starts_with(key_)) entries_.push_back({std::move(name), &tensor});
    }
    if (file.empty()) fail({"it holds no state dict. In place of torch.save(model), save model.state_dict()"});
    if (all.empty()) fail({"rename has left none of its tensors"});
    if (entries_.empty()) fail({"it has no tensor under the key \"", key, "\", only ", listed(all)});
  }

  /// What all names of one shard start with says nothing about the other shards, so it is no prefix to drop.
  Matches match(bool lone_shard) const {
    const std::string_view prefix = best_prefix();
    if (lone_shard && prefix != key_) {
      fail({"it is one shard of several, and fits the model only under \"", prefix.substr(0, prefix.size() - 1),
            "\". Import its folder or index.json, or choose with ImportOptions{.key = ...}"});
    }
    Matches matches{std::vector<const StoredTensor*>(model_.size()), {}};
    std::map<std::size_t, std::size_t> matched_in;
    for (const Entry& entry : entries_) {
      const std::size_t index = index_of(entry, prefix);
      if (index == none) continue;
      const StoredTensor*& source = matches.sources[index];
      if (source != nullptr && entry.tensor->is_alias) continue;
      if (source != nullptr && !source->is_alias)
        fail({"both ", source->name, " and ", entry.tensor->name, " fit ", model_[index].name});
      source = entry.tensor;
      ++matched_in[source->dict];
    }
    for (const Entry& entry : entries_) {
      if (index_of(entry, prefix) == none && !entry.tensor->is_alias && matched_in.contains(entry.tensor->dict)) {
        matches.extra.push_back(entry.name.substr(entry.name.starts_with(prefix) ? prefix.size() : 0));
      }
    }
    return matches;
  }

 private:
  static constexpr std::size_t none = std::string::npos;

  struct Entry {
    std::string name;
    const StoredTensor* tensor;
  };

  static bool has_part(const std::string& name, std::string_view part) {
    return name.starts_with(part) || name.find(text({".", part})) != none;
  }

  std::string unwrapped(std::string_view name) const {
    std::string out;
    while (!name.empty()) {
      const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
      if (std::find(wrappers_.begin(), wrappers_.end(), part) == wrappers_.end()) out += part;
      name.remove_prefix(part.size());
    }
    return out;
  }

  std::size_t index_of(const Entry& entry, std::string_view prefix) const {
    if (!entry.name.starts_with(prefix)) return none;
    const auto found = wanted_.find(std::string_view(entry.name).substr(prefix.size()));
    return found == wanted_.end() ? none : found->second;
  }

  /// For each dictionary, what the names of all its stored tensors start with.
  std::map<std::size_t, std::string_view> common_starts() const {
    std::map<std::size_t, std::string_view> starts;
    for (const Entry& entry : entries_) {
      if (entry.tensor->is_alias) continue;
      std::string_view& start = starts.try_emplace(entry.tensor->dict, entry.name).first->second;
      while (!entry.name.starts_with(start)) start.remove_suffix(1);
    }
    return starts;
  }

  /// The prefix under which most shapes fit, then most names. One that covers only part of a dictionary picks a
  /// submodule of another model, which is for the user to ask for.
  std::string_view best_prefix() const {
    std::map<std::size_t, std::string_view> starts = common_starts();
    std::map<std::string_view, std::size_t> scores;
    std::set<std::string_view> whole;
    for (const Entry& entry : entries_) {
      for (std::size_t cut = key_.size(), depth = 0; cut < entry.name.size() && depth <= max_nesting; ++cut) {
        if (cut > 0 && entry.name[cut - 1] != '.') continue;
        ++depth;
        const std::string_view prefix = std::string_view(entry.name).substr(0, cut);
        const std::size_t index = index_of(entry, prefix);
        if (index == none) continue;
        const bool fits = model_[index].tensor.sizes().equals(entry.tensor->sizes);
        const std::size_t tie_break = entry.tensor->is_alias ? 1 : 0;  // In favour of the name that is stored.
        scores[prefix] += (fits ? max_tensors : 2) - tie_break;
        if (starts[entry.tensor->dict].starts_with(prefix)) whole.insert(prefix);
      }
    }
    if (scores.empty()) refuse_unrelated();

    std::vector<std::string_view> best;
    std::size_t best_score = 0;
    for (const auto& [prefix, score] : scores) {
      if (score > best_score) best.clear();
      if (score >= best_score) best.push_back(prefix);
      best_score = std::max(best_score, score);
    }
    if (best[0] == key_ || (best.size() == 1 && whole.contains(best[0]))) return best[0];

    Strings keys;
    keys.reserve(best.size());
    for (const std::string_view prefix : best) keys.push_back(text({"\"", prefix.substr(0, prefix.size() - 1), "\""}));
    fail({"the model fits what is under ", listed(keys), "; choose with ImportOptions{.key = ...}"});
  }

  [[noreturn]] void refuse_unrelated() const {
    Strings missing, extra;
    missing.reserve(model_.size());
    extra.reserve(entries_.size());
    for (const NamedTensor& named : model_) missing.push_back(named.name);
    for (const Entry& entry : entries_) extra.push_back(entry.name);
    fail({"it has none of the model's names\n  missing: ", listed(missing), "\n  extra: ", listed(extra)});
  }

  const NamedTensors& model_;
  NameIndex wanted_;
  std::vector<std::string_view> wrappers_ = {"module.", "_orig_mod."};
  std::string key_;
  std::vector<Entry> entries_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
