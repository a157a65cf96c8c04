// Which samples a rank sees, and in which order.
#pragma once

#include <ATen/ATen.h>
#include <torch/data/samplers/base.h>

#include <array>
#include <atomic>
#include <memory>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <vector>

#include "lockstep/data/dataset.hpp"
#include "lockstep/data/reader.hpp"
#include "lockstep/data/token_file.hpp"
#include "lockstep/data/window.hpp"
#include "lockstep/support/guards.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

struct SamplerOptions {
  std::int64_t batch_size = 1;  // On each rank.
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;  // Ends a pass once the rest cannot give every rank a full batch.
  /// If given, the ranks divide batches of this size among them, and `batch_size` becomes this rank's share.
  std::int64_t global_batch_size = 0;
};

/// How a sampler of a `Dataset` uses the rows' lengths.
struct LengthOptions {
  bool group = false;       // A batch has rows of similar length.
  std::int64_t tokens = 0;  // If given, a batch has as many sequences as fit in so many elements, padding included.
  std::int64_t pack = 0;    // If given, rows lie end to end in sequences of at most this length.
};

/// How far all ranks together have come. It means the same at any world size.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t sample = 0;

  bool operator==(const Position&) const = default;
};

namespace detail {

/// Rounds up, and cannot overflow.
constexpr std::int64_t divide_up(std::int64_t items, std::int64_t each) {
  return items > 0 ? (items - 1) / each + 1 : 0;
}

/// How far `fit` has come in a pass over its data, beyond the sampler's position.
struct PassProgress {
  std::int64_t start = 0;  // The sample at which the pass began.
  PassCount count = {};
  std::int64_t seed = 0;        // Of the data's random numbers, or 0 if there is none yet.
  bool over = false;            // Its last step has been taken.
  bool replays = false;         // To go on, it has to be read again from its start.
  bool follows_sampler = true;  // Each of its batches so far was made of the sampler's batch of that number.
};

/// The samples of one batch.
struct BatchSamples {
  std::vector<std::int64_t> samples;
  std::vector<std::int64_t> packs = {};  // As `Dataset::batch` takes them.
};

/// Each epoch as a list of batches, which the ranks take in turn. Any thread may ask.
class Grouping {
 public:
  virtual ~Grouping() = default;
  virtual std::int64_t batches(std::int64_t epoch) = 0;
  /// The number of the batch that holds the position.
  virtual std::int64_t batch_at(Position position) = 0;
  /// How many samples come before a batch, and the batch.
  virtual std::pair<std::int64_t, BatchSamples> batch(std::int64_t epoch, std::int64_t number) = 0;

  std::string facts;  // All that decides the batches, but for the order of the samples.
};

/// What the copies of a sampler share.
struct SamplerState {
  struct Cursor {
    Position next;           // Where the next pass starts.
    Position pass;           // Where the latest one started.
    Position sought;         // Where `seek` or `fit` has left it. Passes that others make do not count for `fit`.
    PassProgress fit_pass;   // What goes with `sought`, if `fit` has left it there.
    std::int64_t taken = 0;  // How many of its batches a loader has asked for.
    std::int64_t passes_since_seek = 0;
    /// How many batches of the latest pass have been made, or -1 once one was made out of turn.
    std::shared_ptr<std::atomic<std::int64_t>> made = detail::new_shared<std::atomic<std::int64_t>>(0);
  };

  /// The samples in a full batch of all ranks together.
  std::int64_t global_batch() const;
  /// How many batches `shard` has in a pass from `start`.
  std::int64_t batches(int shard, Position start) const;
  BatchSamples batch(int shard, Position start, std::int64_t number) const;
  /// All of a shard's samples in an epoch.
  std::vector<std::int64_t> indices(int shard, std::int64_t epoch) const;
  /// Where a pass from `start` stands once every rank has trained on `given` batches of it.
  Position position_after(Position start, std::int64_t given) const;
  void check_rows(std::int64_t rows) const;
  /// Whether the latest pass has made just its first `given` batches, and those that `source` reads ahead, in turn.
  bool has_given(std::int64_t given, SourceTraits source) const;
  /// Whether a pass since the last `seek` has made a batch.
  bool has_made_batches() const { return cursor.passes_since_seek > 0 && (*cursor.made != 0 || cursor.taken > 0); }

  int rank = 0;
  int ranks = 1;
  std::int64_t samples = 0;
  SamplerOptions options;
  at::Tensor cumulative_weights;       // Undefined unless the sampler is weighted.
  std::shared_ptr<Grouping> grouping;  // Null unless it goes by length.

  Cursor cursor;
  std::atomic<std::int64_t> generator_epoch{0};  // A loader's workers read it.
  std::atomic<std::int64_t> listed_epoch{-1};    // Of the latest `shard()`, from which the user may have made batches.
  int loans = 0;
};

/// While it lives, others may make passes with the sampler. The pass that was under way then goes on as it was.
class SamplerLoan : Immovable {
 public:
  explicit SamplerLoan(SamplerState& state) : state_(state), cursor_(state.cursor) { ++state.loans; }
  ~SamplerLoan() {
    state_.cursor = cursor_;
    --state_.loans;
  }

 private:
  SamplerState& state_;
  SamplerState::Cursor cursor_;
};

/// A loan of every sampler that makes a pass on this thread while it lives.
class LoanOfAllSamplers : Immovable {
 public:
  LoanOfAllSamplers() : outer_(std::exchange(innermost, this)) {}
  ~LoanOfAllSamplers() {
    for (; !cursors_.empty(); cursors_.pop_back()) cursors_.back().first->cursor = cursors_.back().second;
    innermost = outer_;
  }

  static void note_pass(const std::shared_ptr<SamplerState>& state) {
    if (innermost) innermost->cursors_.emplace_back(state, state->cursor);
  }

 private:
  static inline thread_local LoanOfAllSamplers* innermost = nullptr;

  LoanOfAllSamplers* outer_;
  std::vector<std::pair<std::shared_ptr<SamplerState>, SamplerState::Cursor>> cursors_;
};

/// Makes the batch of a given number in one pass.
template <class Fetch>
struct BatchMaker {
  auto operator()(std::int64_t number) const {
    // A filter looks at a batch twice.
    if (number != *made - 1) *made = number == *made ? number + 1 : -1;
    return fetch(state->batch(state->rank, start, number));
  }

  Fetch fetch;
  std::shared_ptr<const SamplerState> state;
  Position start;
  std::shared_ptr<std::atomic<std::int64_t>> made;
};

template <class Numbers, class Fetch>
inline constexpr bool is_samplers_pass<ranges::transform_view<Numbers, BatchMaker<Fetch>>> = true;

}  // namespace detail

/// Each epoch's order is a pure function of the seed and the epoch, and rank r of R takes every R-th sample of it from
/// the r-th on. Nothing is padded, and nothing is dropped unasked. Every pass moves on to the next epoch by itself.
///
/// Copies share their position, so the one that you keep steers the one that a loader took.
class Sampler : public torch::data::samplers::Sampler<> {
 public:
  Sampler(const World& world, std::int64_t samples, SamplerOptions options = {});
  Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options = {});
  /// By length, the batches are the same at any world size, and rank r of R takes every R-th of them.
  Sampler(const World& world, const Dataset& data, SamplerOptions options = {}, LengthOptions by_length = {});
  // A move copies, so a sampler that was moved into a loader still steers it.
  Sampler(const Sampler&) = default;
  Sampler& operator=(const Sampler&) = default;

  /// Draws with replacement, sample i with a probability proportional to `weights[i]`. An epoch has as many draws as
  /// there are weights.
  static Sampler weighted(const World& world, const at::Tensor& weights, SamplerOptions options = {});

  std::int64_t samples() const { return state_->samples; }
  const SamplerOptions& options() const { return state_->options; }

  /// This rank's samples in `epoch`, in order.
  std::vector<std::int64_t> shard(std::int64_t epoch) const;

  /// Where the next pass starts.
  Position position() const { return state_->cursor.next; }
  void seek(Position position);

  /// Where the latest pass stands once every rank has trained on `batches` of it, however far a loader has read ahead.
  Position position_after(std::int64_t batches) const;

  /// How many batches the next pass has on this rank.
  std::int64_t batches_left() const;

  /// A CPU generator for augmenting one sample. It depends only on the seed, the latest pass's epoch and `sample`, and
  /// so not on which worker or rank asks, or when. Any thread may call this.
  at::Generator generator(std::size_t sample) const;

  /// The next pass over tensors with a row for each sample: a sized range-v3 view of `std::array<Tensor, N>`.
  template <std::convertible_to<at::Tensor>... Tensors>
  auto batches(const Tensors&... tensors) {
    return batches(std::array<at::Tensor, sizeof...(Tensors)>{tensors...});
  }

  template <std::size_t N>
  auto batches(const std::array<at::Tensor, N>& tensors) {
    for (const at::Tensor& tensor : tensors)
      state_->check_rows(tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : 0);
    return next_pass([tensors](const detail::BatchSamples& batch) {
      const at::Tensor rows = at::tensor(batch.samples, at::kLong);
      std::array<at::Tensor, N> chosen;
      for (std::size_t i = 0; i < N; ++i) chosen[i] = tensors[i].index_select(0, rows.to(tensors[i].device()));
      return chosen;
    });
  }

  /// The next pass over a token file, as pairs of inputs and targets.
  template <std::same_as<TokenFile> Tokens>
  auto batches(const Tokens& tokens) {
    state_->check_rows(tokens.samples());
    return next_pass([tokens](const detail::BatchSamples& batch) { return tokens.batch(batch.samples); });
  }

  /// The next pass over a data set, as `Rows`.
  template <std::same_as<Dataset> Data>
  auto batches(const Data& data) {
    state_->check_rows(data.samples());
    return next_pass([data](const detail::BatchSamples& batch) { return data.batch(batch.samples, batch.packs); });
  }

  // What a torch::data loader calls. Were they not declared inline, every file would generate their code.

  LOCKSTEP_INLINE void reset(std::optional<std::size_t> samples = std::nullopt) override;
  LOCKSTEP_INLINE std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  LOCKSTEP_INLINE void save(torch::serialize::OutputArchive& archive) const override;
  LOCKSTEP_INLINE void load(torch::serialize::InputArchive& archive) override;

 private:
  /// The library's own way in.
  friend detail::SamplerState& state_of(const Sampler& sampler) { return *sampler.state_; }

  template <class Fetch>
  auto next_pass(const Fetch& fetch) {
    const std::int64_t count = batches_left();
    reset();
    const detail::BatchMaker<Fetch> batch{fetch, state_, state_->cursor.pass, state_->cursor.made};
    return ranges::views::transform(ranges::views::iota(std::int64_t{0}, count), batch);
  }

  std::shared_ptr<detail::SamplerState> state_;
};

namespace detail {

/// What a sampler makes batches of by itself.
template <class Data>
concept SampledData =
    requires { std::tuple_size<std::remove_cv_t<Data>>::value; } || std::convertible_to<Data&, at::Tensor> ||
    std::same_as<std::remove_cv_t<Data>, TokenFile> || std::same_as<std::remove_cv_t<Data>, Dataset>;

/// One pass over `data`: tensors, a token file, a data set, a function that returns batches, or a loader.
template <class Data>
decltype(auto) pass_over(Sampler& sampler, Data& data) {
  if constexpr (SampledData<Data>) {
    return sampler.batches(data);
  } else if constexpr (std::invocable<Data&>) {
    return data();
  } else {
    return (data);
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
