// Writing a checkpoint: every rank its own part, and then rank 0 the manifest.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "lockstep/checkpoint/folder.hpp"
#include "lockstep/checkpoint/optimizer.hpp"
#include "lockstep/engine/generators.hpp"
#include "lockstep/policies/composition.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many consecutive ranks share the gradient of `step`.
inline std::int64_t sharing_size(const Engine& engine, std::int64_t step) {
  return engine.settings.cadence.local(step) ? engine.settings.cadence.group_size : engine.job.size();
}

/// Titles may hold any character, so their length goes first.
inline std::string policy_prefix(const Persistent& policy) {
  return text({policy.title.size(), ":", policy.title, "/"});
}

[[gnu::cold]] inline Values save_model(Registry& registry) {
  Values values;
  for (const NamedTensor& parameter : registry.parameters()) values[parameter.name] = parameter.tensor;
  for (const NamedTensor& buffer : registry.buffers()) values[buffer.name] = buffer.tensor;
  return values;
}

[[gnu::cold]] inline Values save_policies(const std::vector<Persistent>& policies) {
  Values values;
  Strings titles;
  for (const Persistent& policy : policies) {
    if (std::find(titles.begin(), titles.end(), policy.title) != titles.end())
      fail({"two policies have the name ", policy.title});
    titles.push_back(policy.title);
    add_section(values, policy_prefix(policy), policy.save());
  }
  values["titles"] = pack_strings(titles);
  return values;
}

/// What is a rank's alone, even where the replicas are equal.
[[gnu::cold]] inline Values save_rank(Engine& engine, const Values& extra) {
  const Generators generators = Generators::read(engine.results.device());
  Strings updated;
  for (std::size_t i = 0; i < engine.drift.updated.size(); ++i) {
    if (engine.drift.updated[i]) updated.push_back(engine.registry.parameters()[i].name);
  }
  Values values{{"random/cpu", generators.cpu},
                {"round/open", engine.drift.any},
                {"round/ran", engine.drift.ran},
                {"round/updated", pack_strings(updated)},
                // They set the tally's length, and with it the order in which Gloo adds up.
                {"round/metrics", pack_strings(engine.metric_names)}};
  if (generators.gpu.defined()) values["random/gpu"] = generators.gpu;
  add_section(values, "extra/", extra);
  return values;
}

[[gnu::cold]] inline void save_checkpoint(Engine& engine, const std::vector<Persistent>& policies,
                                          const std::string& path, const Values& extra) {
  engine.enter("trainer.save()");
  const PlainMath plain;
  Communicator& world = engine.job.world();
  const Label label{"trainer.save()", engine.steps};
  std::optional<Folder> folder;
  std::array<Values, shared_sections.size()> sections;
  std::array<std::uint64_t, shared_sections.size()> identities{};
  Values own;

  run_on_all_ranks(world, label, [&] {
    folder.emplace(path);
    engine.refresh();
    engine.registry.refuse_newcomers();
    const bool stock = engine.updater->stock() != Stock::none;
    if (stock) engine.updater->align_state(engine.registry.parameters(), engine.shares);
    sections[model_section] = save_model(engine.registry);
    sections[optimizer_section] = stock ? save_stock_optimizer(engine) : save_foreign_optimizer(engine);
    sections[policies_section] = save_policies(policies);
    for (std::size_t i = 0; i < sections.size(); ++i) identities[i] = checksum(sections[i]);
    // An optimizer's own archive holds addresses, so equal ones have different checksums.
    if (!stock) identities[optimizer_section] = world.rank() / sharing_size(engine, engine.steps);
    if (engine.shares.sharded()) identities[optimizer_section] = world.rank();
    own = save_rank(engine, extra);
    if (world.rank() == 0) folder->prepare();
  });

  Manifest manifest{.generation = hex(gather_numbers(world, static_cast<std::int64_t>(nonce()), label)[0]),
                    .steps = engine.steps,
                    .group_size = sharing_size(engine, engine.steps),
                    .sharded = engine.shares.sharded(),
                    .optimizer = engine.updater->name(),
                    .parts = std::vector<Manifest::Part>(world.size())};
  for (std::size_t i = 0; i < sections.size(); ++i) {
    std::map<std::int64_t, int> first_with;
    int rank = 0;
    for (const std::int64_t identity : gather_numbers(world, static_cast<std::int64_t>(identities[i]), label)) {
      manifest.parts[rank].owners[i] = first_with.emplace(identity, rank).first->second;
      ++rank;
    }
    if (manifest.parts[world.rank()].owners[i] == world.rank()) add_section(own, shared_sections[i], sections[i]);
  }

  const std::string file = folder->file(manifest.part_file(world.rank()));
  Manifest::Part written;
  try {
    run_on_all_ranks(world, label, [&] {
      write_part(file, own);
      written = measure_file(file);
    });
  } catch (const Error&) {
    ::unlink(file.c_str());
    throw;
  }
  const Strings measures = gather_text(world, text({written.bytes, " ", written.checksum}), label);
  for (int rank = 0; rank < world.size(); ++rank) {
    std::string_view rest = measures[rank];
    manifest.parts[rank].bytes = take_number(rest);
    manifest.parts[rank].checksum = rest;
  }
  run_on_all_ranks(world, label, [&] {
    if (world.rank() == 0) folder->commit(manifest);
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
