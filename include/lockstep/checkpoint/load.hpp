// Reading a checkpoint. Every rank reads and checks all that it needs before any changes anything.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/checkpoint/save.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Loader {
 public:
  Loader(Engine& engine, std::vector<Persistent> policies)
      : engine_(engine), world_(engine.job.world()), policies_(std::move(policies)), stock_(engine) {}

  /// Nothing if there is no checkpoint.
  [[gnu::cold]] std::optional<Values> load(const std::string& path) {
    engine_.enter("trainer.load()");
    const PlainMath plain;
    const Label label{"trainer.load()"};
    std::optional<Manifest> found;
    run_on_all_ranks(world_, label, [&] {
      folder_.emplace(path);
      engine_.refresh();
      found = folder_->manifest();
    });
    agree(world_, {found ? "checkpoint " + found->generation : "no checkpoint"}, label,
          text({"the ranks see different things in ", path}).c_str());
    if (!found) return std::nullopt;
    manifest_ = *found;

    run_on_all_ranks(world_, label, [&] {
      for (std::size_t part = world_.rank(); part < manifest_.parts.size(); part += world_.size())
        folder_->verify(manifest_, part);
    });
    run_on_all_ranks(world_, label, [&] { read(); });
    // Only these run code that is not ours, and so may still refuse.
    try {
      run_on_all_ranks(world_, label, [&] { folder_->reading(Manifest::file, [&] { install_what_may_refuse(); }); });
    } catch (const Error&) {
      for (auto undo = undo_.rbegin(); undo != undo_.rend(); ++undo) (*undo)();
      throw;
    }
    install();
    return std::move(extra_);
  }

 private:
  [[gnu::cold]] void read() {
    const bool same_size = std::ssize(manifest_.parts) == world_.size();
    const bool own = same_size && manifest_.group_size % sharing_size(engine_, manifest_.steps + 1) == 0;
    folder_->reading(Manifest::file, [&] {
      if (manifest_.optimizer != engine_.updater->name())
        fail({"it is for the optimizer ", manifest_.optimizer, ", not ", engine_.updater->name()});
      if (!own) check_replicas_equal();
    });

    const auto& owners = manifest_.parts[own ? world_.rank() : 0].owners;
    folder_->read(manifest_, owners[model_section], [&](PartReader& part) { read_model(part); });
    folder_->read(manifest_, owners[policies_section], [&](PartReader& part) { read_policies(part); });
    read_optimizer(owners[optimizer_section]);
    folder_->read(manifest_, own ? world_.rank() : 0, [&](PartReader& part) { read_round(part); });
    folder_->read(manifest_, same_size ? world_.rank() : 0, [&](PartReader& part) { extra_ = part.section("extra/"); });
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (world_.rank() >= std::ssize(manifest_.parts)) return;
    folder_->read(manifest_, world_.rank(), [&](PartReader& part) {
      generators_.cpu = part.read("random/cpu").toTensor();
      if (part.has("random/gpu")) generators_.gpu = part.read("random/gpu").toTensor();
    });
  }

  /// Ranks that are regrouped all continue from rank 0.
  [[gnu::cold]] void check_replicas_equal() const {
    bool states_differ = false;
    for (const Manifest::Part& part : manifest_.parts) {
      if (part.owners[model_section] != 0) {
        fail({"its ", manifest_.parts.size(),
              " replicas differ, so it loads only on that many ranks, grouped as they were; "
              "call synchronize() before save() to lift that"});
      }
      states_differ = states_differ || part.owners[policies_section] != 0 ||
                      (!manifest_.sharded && part.owners[optimizer_section] != 0);
    }
    if (states_differ && world_.rank() == 0)
      warn({"the saved ranks had equal weights but their own optimizer or policy state; all continue with rank 0's"});
  }

  [[gnu::cold]] void read_model(PartReader& part) {
    model_ = part.section(shared_sections[model_section]);
    const Values wanted = save_model(engine_.registry);
    for (const auto& [name, tensor] : wanted) {
      if (!model_.contains(name)) fail({"it is for another model: it lacks ", name});
      const std::string saved = shape_of(model_[name].toTensor());
      if (saved != shape_of(tensor.toTensor()))
        fail({"it is for another model: it has ", name, " as ", saved, ", not ", shape_of(tensor.toTensor())});
    }
    for (const auto& [name, tensor] : model_) {
      if (!wanted.contains(name)) fail({"it is for another model: this one has no ", name});
    }
  }

  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] void read_policies(PartReader& part) {
    Values rest = part.section(shared_sections[policies_section]);
    const Strings titles = unpack_strings(rest.at("titles").toStringRef());
    for (const Persistent& policy : policies_) {
      auto& values = policy_values_.emplace_back();
      if (std::find(titles.begin(), titles.end(), policy.title) == titles.end()) continue;
      values.emplace();
      const std::string prefix = policy_prefix(policy);
      for (auto at = rest.lower_bound(prefix); at != rest.end() && at->first.starts_with(prefix); at = rest.erase(at)) {
        (*values)[at->first.substr(prefix.size())] = at->second;
      }
    }
    for (const auto& [name, value] : rest) {
      if (value.isTensor())
        fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void read_optimizer(std::size_t owner) {
    const bool stock = engine_.updater->stock() != Stock::none;
    const std::size_t count = manifest_.parts.size();
    // Shards are cut by name, so at the same size a rank's own part is all that it needs.
    for (std::size_t i = 0; i < (manifest_.sharded ? count : 1) && !stock_.complete(); ++i) {
      const std::size_t source = manifest_.sharded ? (world_.rank() + i) % count : owner;
      if (stock) folder_->read(manifest_, source, [&](PartReader& part) { stock_.take_from(part); });
      if (!stock) foreign_sources_.push_back(source);
    }
    if (stock && !stock_.complete()) folder_->reading(Manifest::file, [] { fail({"its optimizer state has gaps"}); });
  }

  [[gnu::cold]] void read_round(PartReader& part) {
    const NamedTensors& parameters = engine_.registry.parameters();
    metric_names_ = unpack_strings(part.read("round/metrics").toStringRef());
    drift_.updated.resize(parameters.size());
    if (!engine_.settings.cadence.local(manifest_.steps + 1)) return;
    drift_.any = part.read("round/open").toBool();
    drift_.ran = part.read("round/ran").toBool();
    const Strings names = unpack_strings(part.read("round/updated").toStringRef());
    const std::set<std::string> updated(names.begin(), names.end());
    for (std::size_t i = 0; i < parameters.size(); ++i) drift_.updated[i] = updated.contains(parameters[i].name);
  }

  [[gnu::cold]] void install_what_may_refuse() {
    const at::Device device = engine_.results.device();
    undo_.emplace_back([device, before = Generators::read(device)] { before.write(device); });
    generators_.write(device);

    for (std::size_t i = 0; i < policies_.size(); ++i) {
      const std::optional<Values>& values = policy_values_[i];
      if (!values) continue;
      Values before = policies_[i].save();
      for (auto& [name, value] : before) value = value.deepcopy();
      undo_.emplace_back([this, i, before] { policies_[i].load(before); });
      policies_[i].load(*values);
    }

    if (foreign_sources_.empty()) return;
    undo_.emplace_back([this, before = save_foreign_optimizer(engine_)] {
      engine_.updater->optimizer().state().clear();
      load_foreign_optimizer(engine_, before);
    });
    engine_.updater->optimizer().state().clear();
    for (const std::size_t source : foreign_sources_) {
      folder_->read(manifest_, source, [&](PartReader& part) {
        load_foreign_optimizer(engine_, part.section(shared_sections[optimizer_section]));
      });
      engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    }
  }

  [[gnu::cold]] void install() {
    for (const auto& [name, tensor] : save_model(engine_.registry))
      overwrite(tensor.toTensor(), model_[name].toTensor());
    if (foreign_sources_.empty()) stock_.install();
    engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    engine_.steps = manifest_.steps;
    engine_.drift = drift_;
    engine_.metric_names = metric_names_;
    at::autocast::clear_cache();
  }

  Engine& engine_;
  Communicator& world_;
  std::vector<Persistent> policies_;
  std::optional<Folder> folder_;
  Manifest manifest_;

  Values model_;
  StockAssembly stock_;
  std::vector<std::size_t> foreign_sources_;
  std::vector<std::optional<Values>> policy_values_;
  Generators generators_;
  Drift drift_;
  Strings metric_names_;
  Values extra_;
  std::vector<std::function<void()>> undo_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
