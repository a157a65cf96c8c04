// What a run is made of, as plain data. The reference and the trainer under test are both built from it.
#pragma once

#include <torch/torch.h>

#include <array>
#include <vector>

namespace reference {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

enum class Sync { every_step, local, post_local, diloco, hierarchical, streaming };
enum class Sweeps { one, sam, global_sam };
enum class Sharding { none, world, hybrid };

/// Which policies a trainer has. A type of `Undefined` means that the policy is absent.
struct Policies {
  Sync sync = Sync::every_step;
  Sweeps sweeps = Sweeps::one;
  Sharding sharding = Sharding::none;
  torch::Dtype autocast = torch::Dtype::Undefined;
  torch::Dtype compress = torch::Dtype::Undefined;
  bool power_sgd = false;
  bool clip_norm = false;
  bool skip_non_finite = false;
  bool schedule = false;
  bool plateau = false;
  bool ema = false;
  bool veto = false;
  bool master_weights = false;
  bool local_buffers = false;
  bool cross_rank = false;
  bool capture = false;
  bool shards_weights = false;

  bool scales_loss() const { return autocast == torch::kFloat16; }
};

struct Level {
  std::int64_t period = 1;
  std::int64_t group_size = 1;
};

/// The settings of all policies. Each policy reads its own.
struct Settings {
  // These stay as they are for a whole run, at one number of ranks.
  std::int64_t warmup = 0;
  std::int64_t group_size = 1;
  std::int64_t shard_group_size = 1;
  std::vector<Level> levels;
  std::int64_t streaming_period = 1;
  std::int64_t fragments = 1;
  std::int64_t delay = 0;
  std::int64_t power_rank = 1;
  std::int64_t min_ratio = 1;
  std::int64_t growth_interval = 4;
  std::int64_t patience = 0;
  std::int64_t cooldown = 0;
  bool compress_rounds = false;
  bool average_buffers = false;

  // These may change between steps.
  std::int64_t batches = 1;
  std::int64_t period = 1;
  double outer_lr = 0.7;
  double outer_momentum = 0.9;
  double mix = 0.5;
  double rho = 0.1;
  bool adaptive = false;
  double max_norm = 1;
  double decay = 0.9;
  double schedule_slope = 0.1;
};

inline constexpr double initial_loss_scale = 8;
inline constexpr double plateau_factor = 0.5;

inline double schedule_factor(double slope, std::int64_t steps) { return 1 / (1 + slope * static_cast<double>(steps)); }

/// Whether the last rank objects to the step that follows `steps` others.
inline bool vetoes(std::int64_t steps) { return steps % 4 == 2; }

enum class Formula { sgd, nesterov, adam, adamw, rmsprop, muon };

/// A subclass halves the gradient before it steps. A delegating optimizer leaves everything to an inner one.
enum class Form { stock, subclassed, delegating };

struct OptimizerKind {
  Formula formula = Formula::sgd;
  Form form = Form::stock;
};

/// Weight i is in parameter group i % 2. The groups are in one optimizer, and then of one kind, or in one each.
struct Optimizers {
  std::array<OptimizerKind, 2> kinds;
  bool separate = false;
  bool muon = false;  // Whether Muon takes `muon_weight` out of its group, at that group's rate.

  bool hide_state() const { return kinds[0].form == Form::delegating || kinds[1].form == Form::delegating; }
};

inline constexpr std::size_t muon_weight = 2;

using Rates = std::array<double, 2>;
inline constexpr Rates initial_rates{0.03, 0.019};

}  // namespace reference
