// Chooses a trainer's policies from the command line.
//
// Policies are types, so a program that picks them at run time compiles one trainer for each mix that it offers. The
// library composes far more mixes than are listed here; a real program names the one that it wants.
#pragma once

#include <lockstep/lockstep.hpp>

#include <cstdint>
#include <string>

#include "flags.hpp"

namespace examples {

namespace ls = lockstep;

struct Recipe {
  double lr = 3e-3;
  double clip = 1.0;
  int accumulate = 1;

  std::string sync = "every";
  int period = 8;
  int local_after = 100;
  int group_size = 1;
  double outer_lr = 0.7;
  double outer_momentum = 0.9;
  int group_period = 2;
  int fragments = 2;
  int delay = 1;
  double local_share = 0.5;

  std::string sam = "off";
  double rho = 0.05;
  bool adaptive = false;

  bool sharded = false;
  std::string precision = "fp32";
  bool compress = false;
  bool power_sgd = false;
  int power_rank = 4;
  int power_warmup = 10;
  bool skip_non_finite = false;
  bool ema = false;
  double decay = 0.99;

  /// Calls `offer(flags, policies...)` for each mix on offer, its flags spelt as `mix()` spells them.
  void for_each_mix(const auto& offer, int ranks = 1) const {
    using Bf16 = ls::Autocast<torch::kBFloat16>;
    const ls::LocalSGD<ls::dynamic> local{.period = period, .group_size = group_size};

    offer("");
    offer(" --sync local", local);
    offer(" --sync post-local", ls::PostLocalSGD<ls::dynamic, ls::dynamic>{
                                    .period = period, .warmup = local_after, .group_size = group_size});
    offer(" --sync diloco", ls::DiLoCo<ls::dynamic>{.period = period, .lr = outer_lr, .momentum = outer_momentum});
    offer(" --sync streaming-diloco", ls::StreamingDiLoCo<ls::dynamic>{.period = period,
                                                                       .fragments = fragments,
                                                                       .delay = delay,
                                                                       .mix = local_share,
                                                                       .lr = outer_lr,
                                                                       .momentum = outer_momentum});
    offer(" --sync hierarchical", ls::HierarchicalSGD{.levels = {{.period = group_period, .group_size = group_size},
                                                                 {.period = period, .group_size = ranks}}});
    offer(" --sam local", ls::SAM{.rho = rho, .adaptive = adaptive});
    offer(" --sam global", ls::GlobalSAM{.rho = rho, .adaptive = adaptive});
    offer(" --sharded", ls::Sharded{});
    offer(" --sync every-batch --sharded", ls::SyncEveryBatch{}, ls::Sharded{});
    offer(" --precision bf16", Bf16{});
    offer(" --precision fp16", ls::Autocast<torch::kFloat16>{});
    offer(" --sharded --precision bf16", ls::Sharded{}, Bf16{});
    offer(" --compress", ls::Compress<torch::kBFloat16>{});
    offer(" --power-sgd", ls::PowerSGD{.rank = power_rank, .warmup = power_warmup});
    offer(" --skip-non-finite", ls::SkipNonFinite{});
    offer(" --ema", ls::Ema{.decay = decay});
  }

  /// The flags that chose a policy.
  std::string mix() const {
    return text(sync == "every" ? "" : " --sync " + sync, sam == "off" ? "" : " --sam " + sam,
                sharded ? " --sharded" : "", precision == "fp32" ? "" : " --precision " + precision,
                compress ? " --compress" : "", power_sgd ? " --power-sgd" : "",
                skip_non_finite ? " --skip-non-finite" : "", ema ? " --ema" : "");
  }

  std::string mixes_on_offer() const {
    std::string list;
    for_each_mix([&](const std::string& flags, const auto&...) { list += flags.empty() ? "" : " " + flags + "\n"; });
    return list;
  }

  void check() const {
    bool found = false;
    for_each_mix([&](const std::string& flags, const auto&...) { found = found || flags == mix(); });
    if (!found) {
      fail("this program has no trainer for", mix(), ". Add it to examples/common/recipe.hpp, or choose one of:\n",
           mixes_on_offer());
    }
  }

  void add_to(Flags& flags) {
    flags.number("--lr", lr, 0, "AdamW's peak rate, reached after a twentieth of the steps");
    flags.number("--clip", clip, 1e-9, "the largest gradient norm");
    flags.number("--accumulate", accumulate, 1, "batches a step");
    flags.choice("--sync", sync,
                 {"every", "every-batch", "local", "post-local", "hierarchical", "diloco", "streaming-diloco"},
                 "the sync policy");
    flags.number("--period", period, 1, "steps between averages over all ranks, for the policies with local steps");
    flags.number("--local-after", local_after, 0, "global steps at the start, for post-local");
    flags.number("--group-size", group_size, 1,
                 "ranks that share gradients under local and post-local, or average under hierarchical");
    flags.number("--group-period", group_period, 1, "steps between averages within a group, for hierarchical");
    flags.number("--outer-lr", outer_lr, 0, "the outer step's rate, for diloco and streaming-diloco");
    flags.number("--outer-momentum", outer_momentum, 0, "the outer step's momentum, for diloco and streaming-diloco");
    flags.number("--fragments", fragments, 1, "parts of the model that travel in turn, for streaming-diloco");
    flags.number("--delay", delay, 0, "steps that a fragment travels for");
    flags.number("--local-share", local_share, 0, "how much of a rank's own weights stays when a fragment arrives");
    flags.choice("--sam", sam, {"off", "local", "global"}, "sharpness-aware minimisation");
    flags.number("--rho", rho, 0, "SAM's radius");
    flags.toggle("--adaptive", adaptive, "scale SAM's perturbation by the weights");
    flags.toggle("--sharded", sharded, "divide the optimizer's state among the ranks");
    flags.choice("--precision", precision, {"fp32", "bf16", "fp16"}, "the type that forward computes in");
    flags.toggle("--compress", compress, "send gradients as bf16");
    flags.toggle("--power-sgd", power_sgd, "send each gradient matrix as two thin ones");
    flags.number("--power-rank", power_rank, 1, "their rank");
    flags.number("--power-warmup", power_warmup, 0, "exact steps at the start, for --power-sgd");
    flags.toggle("--skip-non-finite", skip_non_finite, "skip a step whose gradient holds a NaN or inf");
    flags.toggle("--ema", ema, "evaluate a moving average of the weights");
    flags.number("--decay", decay, 0, "that average's decay");
    flags.note("Beside the default, these mixes of policies are compiled in:\n" + mixes_on_offer());
  }

  /// Builds the optimizer and the chosen trainer for a run of `steps`, and calls `body(trainer, optimizer)`.
  template <class Model>
  void with_trainer(ls::World& world, const Model& model, std::int64_t steps, const auto& body) const {
    torch::optim::AdamW optimizer(ls::parameters(model), adamw_options());
    with_trainer(world, model, ls::optimizers(optimizer), steps, body);
  }

  /// The same with the caller's optimizers, of which `body` gets the first.
  template <class Model>
  void with_trainer(ls::World& world, const Model& model, const ls::Optimizers& optimizers, std::int64_t steps,
                    const auto& body) const {
    const auto build = [&](const std::string& flags, const auto&... policies) {
      if (flags == mix()) with_policies(world, model, optimizers, steps, body, policies...);
    };
    for_each_mix(build, world.size());
  }

  /// The same with the caller's policies, in place of the chosen mix.
  template <class Model, class... Policies>
  void with_policies(ls::World& world, const Model& model, const ls::Optimizers& optimizers, std::int64_t steps,
                     const auto& body, const Policies&... policies) const {
    const std::int64_t warmup = steps / 20;
    ls::Trainer<Model, ls::Accumulate<ls::dynamic>, ls::ClipNorm, ls::Schedule, Policies...> trainer(
        world, model, optimizers, ls::Accumulate<ls::dynamic>{accumulate}, ls::ClipNorm{.max_norm = clip},
        ls::Schedule{ls::warmup(warmup, ls::cosine(steps - warmup))}, policies...);
    body(trainer, *optimizers.all().front());
  }

  torch::optim::AdamWOptions adamw_options() const { return torch::optim::AdamWOptions(lr).weight_decay(0.1); }
};

/// Calls `use` while the models hold the weights to evaluate: the moving average, if the trainer keeps one.
template <class... Policies>
void with_final_weights(ls::Trainer<Policies...>& trainer, const auto& use) {
  trainer.synchronize();
  if constexpr ((std::is_same_v<Policies, ls::Ema> || ...)) {
    const auto guard = trainer.template policy<ls::Ema>().swap_in();
    use();
  } else {
    use();
  }
}

inline double current_rate(torch::optim::Optimizer& optimizer) {
  return optimizer.param_groups().front().options().get_lr();
}

}  // namespace examples
