// The loss and the metrics as totals and counts, which add up over batches and ranks, and are divided last.
#pragma once

#include <map>
#include <set>
#include <string>

#include "lockstep/comm/agree.hpp"
#include "lockstep/engine/tally.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What lives on a GPU is added up there, so that the host need not wait for it.
class Sum {
 public:
  void add(const Amount& amount, std::string_view what) {
    host_ += amount.number;
    if (!amount.tensor.defined()) return;
    if (amount.tensor.numel() != 1) fail({what, " must be one number, but is ", shape_of(amount.tensor), "; sum it"});
    if (amount.tensor.is_cpu()) {
      host_ += amount.tensor.item<double>();
    } else {
      add_on_device(amount.tensor.detach().reshape({}).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
    }
  }

  void add(const Sum& other) {
    host_ += other.host_;
    if (other.device_.defined()) add_on_device(other.device_);
  }

  bool on_host() const { return !device_.defined(); }
  double read() const { return on_host() ? host_ : host_ + device_.item<double>(); }

  at::Tensor tensor(at::Device device) const {
    return on_host() ? at::full({}, host_, at::dtype(at::kDouble).device(device)) : device_.to(device) + host_;
  }

  void set(const Amount& amount) {
    *this = {};
    add(amount, "a sum");
  }

 private:
  void add_on_device(const at::Tensor& value) { device_ = on_host() ? value : device_ + value.to(device_.device()); }

  double host_ = 0;
  at::Tensor device_;
};

struct Ratio {
  Sum total;
  Sum count;

  at::Tensor quotient(const at::TensorOptions& options) const {
    // ATen refuses a number that overflows the type; a cast makes it infinite.
    const auto narrowed = [&](double number) {
      return options.dtype() == at::kFloat ? static_cast<float>(number) : number;
    };
    if (total.on_host() && count.on_host()) return at::scalar_tensor(narrowed(total.read() / count.read()), options);
    return (total.tensor(options.device()) / count.tensor(options.device())).to(options);
  }
};

class Scores {
 public:
  const Ratio& loss() const { return loss_; }
  const std::map<std::string, Ratio>& metrics() const { return metrics_; }

  /// `count` is the loss's own, which the caller has had to read anyway.
  void add(const LossSum& batch, double count) {
    loss_.total.add(batch.total, "the loss");
    loss_.count.add(count, "the count");
    for (const Metric& metric : batch.metrics) {
      metrics_[metric.name].total.add(metric.total, "a metric's total");
      metrics_[metric.name].count.add(metric.count, "a metric's count");
    }
  }

  void add(const Scores& other) {
    const auto merge = [](Ratio& to, const Ratio& from) {
      to.total.add(from.total);
      to.count.add(from.count);
    };
    merge(loss_, other.loss_);
    for (const auto& [name, ratio] : other.metrics_) merge(metrics_[name], ratio);
  }

  void report(StepResult& result, const at::TensorOptions& options) const {
    result.loss = loss_.quotient(options);
    for (const auto& [name, ratio] : metrics_) result.metrics[name] = ratio.quotient(options);
  }

  /// Makes the metrics the same on all ranks. An idle rank has none of its own.
  [[gnu::cold]] void share_names(Communicator& group, const Label& label) {
    Strings own;
    for (const auto& [name, ratio] : metrics_) own.push_back(name);
    for (const std::string& theirs : gather_text(group, pack_strings(own), label)) {
      for (const std::string& name : unpack_strings(theirs)) metrics_[name];
    }
  }

  /// Sums over the ranks, on `device`. They have the same metrics.
  void all_reduce(Communicator& group, at::Device device, const Label& label) {
    std::vector<Sum*> sums{&loss_.total, &loss_.count};
    for (auto& [name, ratio] : metrics_) sums.insert(sums.end(), {&ratio.total, &ratio.count});
    std::vector<at::Tensor> parts;
    parts.reserve(sums.size());
    for (const Sum* sum : sums) parts.push_back(sum->tensor(device));
    const at::Tensor flat = at::stack(parts);
    group.all_reduce(flat, label);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i]->set(flat[static_cast<std::int64_t>(i)]);
  }

  /// Says which of the `known` metrics this rank has and whether it has others, with the sums if they may be read.
  void put(Tally& tally, const Strings& known, bool sums) const {
    const auto put_ratio = [&](const Ratio& ratio) {
      if (sums) tally.put_number(ratio.total.read());
      if (sums) tally.put_number(ratio.count.read());
    };
    put_ratio(loss_);
    std::size_t found = 0;
    for (const std::string& name : known) {
      const auto metric = metrics_.find(name);
      found += metric != metrics_.end() ? 1 : 0;
      tally.put_flag(metric != metrics_.end());
      put_ratio(metric != metrics_.end() ? metric->second : Ratio{});
    }
    tally.put_flag(found < metrics_.size());
  }

  /// Completes what `put` began, with further collectives only for a new name or for sums on a GPU.
  void take(Tally& tally, Strings& known, bool sums, Communicator& group, at::Device device, const Label& label) {
    const auto take_ratio = [&] {
      Ratio ratio;
      if (sums) ratio.total.set(tally.take_number());
      if (sums) ratio.count.set(tally.take_number());
      return ratio;
    };
    Scores summed;
    summed.loss_ = take_ratio();
    for (const std::string& name : known) {
      const bool present = tally.take_flag();
      const Ratio ratio = take_ratio();
      if (present) summed.metrics_[name] = ratio;
      if (present) metrics_[name];
    }
    const bool new_names = tally.take_flag();
    if (sums && !new_names) {
      *this = std::move(summed);
      return;
    }
    if (new_names) share_names(group, label);
    for (const auto& [name, ratio] : metrics_) {
      if (std::find(known.begin(), known.end(), name) == known.end()) known.push_back(name);
    }
    all_reduce(group, device, label);
  }

 private:
  Ratio loss_;
  std::map<std::string, Ratio> metrics_;
};

/// Checks what a loss returned, and reads its count.
inline double count_of(const LossSum& batch) {
  if (!batch.total.defined()) fail({"the loss returned an undefined tensor"});
  if (batch.total.numel() != 1 || !batch.total.is_floating_point()) {
    fail({"the loss must be one real number, but is ", shape_of(batch.total),
          "; take its mean, or return a LossSum of its sum"});
  }
  Sum sum;
  sum.add(batch.count, "the count of a LossSum");
  const double count = sum.read();
  if (!(count >= 0 && std::isfinite(count)))
    fail({"the count of a LossSum is ", count, ", but must be finite and not negative"});
  return count;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
