// The sampler's arithmetic. It is written so that no size or position can overflow.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "lockstep/comm/world.hpp"
#include "lockstep/data/order.hpp"
#include "lockstep/data/sampler.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

LOCKSTEP_INLINE std::int64_t SamplerState::global_batch() const {
  if (options.global_batch_size > 0) return options.global_batch_size;
  return options.batch_size > INT64_MAX / ranks ? INT64_MAX : options.batch_size * ranks;
}

LOCKSTEP_INLINE std::int64_t SamplerState::batches(int shard, Position start) const {
  const std::int64_t left =
      grouping ? grouping->batches(start.epoch) - grouping->batch_at(start) : samples - start.sample;
  const std::int64_t at_once = grouping ? ranks : global_batch();
  return options.drop_last ? left / at_once : divide_up(left - shard, at_once);
}

LOCKSTEP_INLINE BatchSamples SamplerState::batch(int shard, Position start, std::int64_t number) const {
  if (grouping) return grouping->batch(start.epoch, grouping->batch_at(start) + number * ranks + shard).second;
  const Order order(samples, options.seed, start.epoch, options.shuffle);
  const double* const cumulative = cumulative_weights.defined() ? cumulative_weights.const_data_ptr<double>() : nullptr;
  const std::int64_t first = start.sample + number * global_batch();
  const std::int64_t size = divide_up(std::min(samples - first, global_batch()) - shard, ranks);
  BatchSamples found;
  for (std::int64_t i = 0; i < size; ++i) {
    const std::int64_t position = first + shard + i * ranks;
    found.samples.push_back(cumulative ? order.draw(position, cumulative) : order[position]);
  }
  return found;
}

LOCKSTEP_INLINE std::vector<std::int64_t> SamplerState::indices(int shard, std::int64_t epoch) const {
  std::vector<std::int64_t> all;
  for (std::int64_t number = 0; number < batches(shard, {epoch, 0}); ++number) {
    for (const std::int64_t sample : batch(shard, {epoch, 0}, number).samples) all.push_back(sample);
  }
  return all;
}

LOCKSTEP_INLINE Position SamplerState::position_after(Position start, std::int64_t given) const {
  if (grouping) {
    const std::int64_t first = grouping->batch_at(start);
    if (given >= divide_up(grouping->batches(start.epoch) - first, ranks)) return {start.epoch, samples};
    return {start.epoch, grouping->batch(start.epoch, first + given * ranks).first};
  }
  if (given > (samples - start.sample) / global_batch()) return {start.epoch, samples};
  return {start.epoch, start.sample + given * global_batch()};
}

LOCKSTEP_INLINE void SamplerState::check_rows(std::int64_t rows) const {
  if (rows != samples) fail({"the sampler has ", samples, " samples, but the data has ", rows});
}

LOCKSTEP_INLINE bool SamplerState::has_given(std::int64_t given, SourceTraits source) const {
  return *cursor.made == std::min(given + source.reads_ahead, batches(rank, cursor.pass));
}

}  // namespace detail

LOCKSTEP_INLINE Sampler::Sampler(const World& world, std::int64_t samples, SamplerOptions options)
    : Sampler(world.rank(), world.size(), samples, options) {}

LOCKSTEP_INLINE Sampler::Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options)
    : state_(detail::new_shared<detail::SamplerState>()) {
  if (rank < 0 || rank >= ranks) detail::fail({"a sampler for rank ", rank, " of ", ranks, " is impossible"});
  if (samples < 0) detail::fail({"a sampler needs 0 samples or more, not ", samples});
  if (options.batch_size < 1)
    detail::fail({"a sampler's batch_size is ", options.batch_size, ", but must be 1 or more"});
  if (const std::int64_t global = options.global_batch_size; global != 0) {
    if (global < ranks)
      detail::fail({"a global_batch_size of ", global, " cannot give each of ", ranks, " ranks a sample"});
    const std::int64_t share = detail::divide_up(global - rank, ranks);
    if (options.batch_size != 1 && options.batch_size != share)
      detail::fail({"give a sampler its batch_size or its global_batch_size, not both"});
    options.batch_size = share;
  }
  state_->rank = rank;
  state_->ranks = ranks;
  state_->samples = samples;
  state_->options = options;
}

LOCKSTEP_INLINE Sampler Sampler::weighted(const World& world, const at::Tensor& weights, SamplerOptions options) {
  using detail::fail;
  if (!weights.defined() || weights.dim() != 1 || weights.is_complex() || weights.layout() != at::kStrided) {
    fail({"a sampler's weights must be a dense, real tensor of one dimension, but are ",
          weights.defined() ? detail::shape_of(weights) : "undefined"});
  }
  if (!options.shuffle) fail({"a weighted sampler draws at random, so its shuffle cannot be false"});
  const at::Tensor cumulative = weights.detach().to(at::kCPU, at::kDouble).clone(at::MemoryFormat::Contiguous);
  auto* const values = cumulative.mutable_data_ptr<double>();
  const std::int64_t samples = weights.size(0);
  double largest = 0;
  for (std::int64_t i = 0; i < samples; ++i) {
    if (!(values[i] >= 0 && std::isfinite(values[i])))
      fail({"the weight of sample ", i, " is ", values[i], ", but must be finite and not negative"});
    largest = std::max(largest, values[i]);
  }
  if (largest == 0) fail({"a weighted sampler needs a weight above 0"});
  // One by one, so that every machine gets the same bits, and scaled, so that the sum stays in range.
  for (std::int64_t i = 0; i < samples; ++i) values[i] = values[i] / largest + (i > 0 ? values[i - 1] : 0);

  Sampler sampler(world, samples, options);
  sampler.state_->cumulative_weights = cumulative;
  return sampler;
}

LOCKSTEP_INLINE std::vector<std::int64_t> Sampler::shard(std::int64_t epoch) const {
  state_->listed_epoch = epoch;
  return state_->indices(state_->rank, epoch);
}

LOCKSTEP_INLINE void Sampler::seek(Position position) {
  const bool has_successor = position.epoch < std::numeric_limits<std::int64_t>::max();
  if (position.epoch < 0 || !has_successor || position.sample < 0 || position.sample > samples()) {
    detail::fail(
        {"a sampler of ", samples(), " samples cannot seek to sample ", position.sample, " of epoch ", position.epoch});
  }
  state_->cursor.next = state_->cursor.sought = position;
  state_->cursor.fit_pass = {};
  state_->cursor.passes_since_seek = 0;
}

LOCKSTEP_INLINE Position Sampler::position_after(std::int64_t batches) const {
  if (batches < 0) detail::fail({"position_after() needs 0 batches or more, not ", batches});
  return state_->position_after(state_->cursor.pass, batches);
}

LOCKSTEP_INLINE std::int64_t Sampler::batches_left() const { return state_->batches(state_->rank, position()); }

LOCKSTEP_INLINE at::Generator Sampler::generator(std::size_t sample) const {
  const detail::Order order(samples(), options().seed, state_->generator_epoch, options().shuffle);
  return at::make_generator<at::CPUGeneratorImpl>(order.seed_of(sample));
}

LOCKSTEP_INLINE void Sampler::reset(std::optional<std::size_t> samples) {
  if (samples) state_->check_rows(static_cast<std::int64_t>(*samples));
  detail::LoanOfAllSamplers::note_pass(state_);
  detail::SamplerState::Cursor& cursor = state_->cursor;
  cursor.pass = std::exchange(cursor.next, {cursor.next.epoch + 1, 0});
  cursor.taken = 0;
  cursor.made = detail::new_shared<std::atomic<std::int64_t>>(0);
  ++cursor.passes_since_seek;
  // During a loan, workers may still be busy with the pass that it interrupts.
  if (state_->loans == 0) state_->generator_epoch = cursor.pass.epoch;
}

LOCKSTEP_INLINE std::optional<std::vector<std::size_t>> Sampler::next(std::size_t batch_size) {
  if (std::cmp_not_equal(batch_size, options().batch_size)) {
    detail::fail({"the loader's batch_size is ", batch_size, ", but the sampler's is ", options().batch_size,
                  "; give both the same"});
  }
  detail::SamplerState::Cursor& cursor = state_->cursor;
  if (cursor.taken >= state_->batches(state_->rank, cursor.pass)) return std::nullopt;
  const auto indices = state_->batch(state_->rank, cursor.pass, cursor.taken++).samples;
  return std::vector<std::size_t>(indices.begin(), indices.end());
}

LOCKSTEP_INLINE void Sampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(position().epoch));
  archive.write("sample", c10::IValue(position().sample));
}

LOCKSTEP_INLINE void Sampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch, sample;
  archive.read("epoch", epoch);
  archive.read("sample", sample);
  seek({epoch.toInt(), sample.toInt()});
}

}}  // namespace lockstep::LOCKSTEP_ABI
