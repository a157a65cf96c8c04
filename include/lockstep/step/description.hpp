// A trainer in words: its settings, its plan, and inside each sweep the guards and the collectives.
#pragma once

#include <array>
#include <string>

#include "lockstep/comm/world.hpp"
#include "lockstep/compose/policy_set.hpp"
#include "lockstep/optim/optimizer_set.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One line for an entry: op, scope, when, meaning.
[[gnu::cold]] inline std::string describe_op(const Op& op) {
  constexpr std::array scopes{"rank", "shards", "sharing", "peers", "world"};
  constexpr std::array whens{"always", "unless skipped", "local step", "round end", "once equal"};
  std::string out = "  ";
  const auto column = [&](std::string_view words, std::size_t width) {
    out.append(words).append(words.size() < width ? width - words.size() : 1, ' ');
  };
  column(op.op, 17);
  column(scopes[static_cast<std::size_t>(op.scope)], 9);
  column(op.stage == Stage::attach ? "at the start" : whens[static_cast<std::size_t>(op.when)], 16);
  return out.append(op.meaning).append("\n");
}

[[gnu::cold]] inline std::string describe_sweep(const PolicySet& policies, const Registry& registry,
                                                const Topology& topology, const Entry& op) {
  const auto line = [](const char* title, const std::string& words) { return text({"      ", title, words, "\n"}); };
  const bool probe = op.stage == Stage::probe;

  std::string guards = "gradient mode on, collectives refused";
  if (policies.has(Trait::cross_rank_loss)) guards += " but for the loss's exchanges, which the buckets wait for";
  if (!registry.frozen().empty()) guards += ", frozen models' weights held";
  if (const auto type = policies.settings().autocast)
    guards += text({", autocast to ", c10::toString(*type), " in forward"});
  if (op.scope == Scope::rank) return line("guards:      ", guards) + line("reduces:     ", "never");

  const bool own_codec = policies.codec() && !probe;
  const bool each = policies.has(Trait::reduces_each_batch) && !probe;
  const int shards = topology.shards().size();
  std::string collectives = "an all-reduce for each bucket, and for the counts if they cannot ride in the last";
  if (shards > 1 && !probe) {
    collectives = text({"a reduce-scatter for each bucket among ", shards, " ranks",
                        shards < topology.job().size() ? ", an all-reduce of each shard among its replicas" : "",
                        ", an all-reduce of the counts"});
  }
  if (policies.bucket_codec() && policies.has(Trait::needs_count))
    collectives = "an all-reduce of the count, " + collectives;
  if (own_codec) collectives = text({"an all-reduce of the counts, then those of ", policies.codec()->name});
  return line("guards:      ", guards) +
         line("reduces:     ", own_codec ? "after the last pass" : (each ? "with every pass" : "with the last pass")) +
         line("collectives: ", collectives);
}

[[gnu::cold]] inline std::string describe(const PolicySet& policies, const Registry& registry, OptimizerSet& optimizers,
                                          const Topology& topology, const World& world) {
  std::int64_t elements = 0;
  for (const NamedTensor& parameter : registry.parameters()) elements += parameter.tensor.numel();
  const int ranks = world.size();
  std::string out = text({"Trainer<", policies.spelling(), "> of ", elements, " weights with ", optimizers.name(),
                          ", on ", ranks, ranks == 1 ? " rank" : " ranks", " over ", world.backend(), "\n"});
  for (const Entry& op : policies.plan()) {
    out += describe_op(op);
    if (op.stage == Stage::probe || op.stage == Stage::sweep) out += describe_sweep(policies, registry, topology, op);
  }
  return out;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
