// The loss and the metrics as totals and counts, which add up over batches and ranks, and are divided last.
#pragma once

#include <map>
#include <string>

#include "lockstep/comm/agree.hpp"
#include "lockstep/extend/loss.hpp"
#include "lockstep/gradients/trailer.hpp"
#include "lockstep/support/scalar_sum.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline ScalarSum sum_of(const Amount& amount, const char* what) {
  ScalarSum sum;
  sum.add(amount.number);
  if (!amount.tensor.defined()) return sum;
  if (amount.tensor.numel() != 1) fail({what, " must be one number, but is ", shape_of(amount.tensor), "; sum it"});
  sum.add(amount.tensor);
  return sum;
}

/// Counts travel among 32-bit gradients, and divide those.
inline bool count_is_in_range(double count) { return count == 0 || (count >= 1e-30 && count <= 1e30); }

/// Checks what a loss returned, and reads its count.
inline double count_of(const LossSum& batch) {
  if (!batch.total.defined()) fail({"the loss returned an undefined tensor"});
  if (batch.total.numel() != 1 || !batch.total.is_floating_point()) {
    fail({"the loss must be one real number, but is ", shape_of(batch.total),
          "; take its mean, or return a LossSum of its sum"});
  }
  const double count = sum_of(batch.count, "the count of a LossSum").read();
  if (!(count >= 0 && std::isfinite(count)))
    fail({"the count of a LossSum is ", count, ", but must be finite and not negative"});
  if (!count_is_in_range(count))
    fail({"the count of a LossSum is ", count, ", but must be 0, or from 1e-30 to 1e30; rescale it with its total"});
  return count;
}

/// Turns each bare mean into a sum over `rows`.
inline LossSum weigh_means(LossSum batch, std::int64_t rows) {
  const auto times_rows = [&](const at::Tensor& mean) {
    const at::Tensor wide = mean.to(at::kDouble);
    return rows > 0 ? wide * rows : at::zeros_like(wide);  // The mean of no rows is NaN.
  };
  if (!batch.count.stated) {
    batch.total = times_rows(batch.total);
    batch.count = rows;
  }
  for (Metric& metric : batch.metrics) {
    if (metric.count.stated) continue;
    const Amount& mean = metric.total;
    metric.total = times_rows(mean.tensor.defined() ? mean.tensor : at::scalar_tensor(mean.number, at::kDouble));
    metric.count = rows;
  }
  return batch;
}

struct Ratio {
  ScalarSum total;
  ScalarSum count;

  void add(const Ratio& other) {
    total.add(other.total);
    count.add(other.count);
  }

  at::Tensor quotient(const at::TensorOptions& options) const {
    // ATen refuses a number that overflows the type; a cast makes it infinite.
    const auto narrowed = [&](double number) {
      return options.dtype() == at::kFloat ? static_cast<float>(number) : number;
    };
    if (total.on_host() && count.on_host()) return at::scalar_tensor(narrowed(total.read() / count.read()), options);
    return (total.tensor(options.device()) / count.tensor(options.device())).to(options);
  }
};

class LossTotals {
 public:
  using Metrics = std::map<std::string, Ratio>;

  Ratio loss;
  Metrics metrics;

  /// `count` is the loss's own, which the caller has had to read anyway.
  void add(const LossSum& batch, double count) {
    loss.total.add(batch.total);
    loss.count.add(count);
    for (const Metric& metric : batch.metrics) {
      const Ratio ratio{sum_of(metric.total, "a metric's total"), sum_of(metric.count, "a metric's count")};
      const double size = ratio.count.on_host() ? std::abs(ratio.count.read()) : 0;
      if (std::isfinite(size) && !count_is_in_range(size))
        fail({"the count of the metric ", metric.name, " is ", size, ", but must be 0, or from 1e-30 to 1e30"});
      metrics[metric.name].add(ratio);
    }
  }

  void add(const LossTotals& other) {
    loss.add(other.loss);
    for (const auto& [name, ratio] : other.metrics) metrics[name].add(ratio);
  }

  void report(StepResult& result, const at::TensorOptions& options) const {
    result.loss = loss.quotient(options);
    for (const auto& [name, ratio] : metrics) result.metrics[name] = ratio.quotient(options);
  }

  /// Makes the metrics the same on all ranks. An idle rank has none of its own.
  [[gnu::cold]] void share_names(Communicator& group, const Label& label) {
    Strings own;
    for (const auto& [name, ratio] : metrics) own.push_back(name);
    for (const std::string& theirs : gather_text(group, pack_strings(own), label)) {
      for (const std::string& name : unpack_strings(theirs)) metrics[name];
    }
  }

  /// Sums over the ranks, on `device`. They have the same metrics.
  void all_reduce(Communicator& group, at::Device device, const Label& label) {
    Tensors parts{loss.total.tensor(device), loss.count.tensor(device)};
    for (const auto& [name, ratio] : metrics)
      parts.insert(parts.end(), {ratio.total.tensor(device), ratio.count.tensor(device)});
    const at::Tensor flat = at::stack(parts);
    group.all_reduce(flat, label);
    std::int64_t next = 0;
    const auto take = [&](Ratio& ratio) {
      ratio = {};
      ratio.total.add(flat[next++]);
      ratio.count.add(flat[next++]);
    };
    take(loss);
    for (auto& [name, ratio] : metrics) take(ratio);
  }
};

/// The owner of the metric names that the sharing ranks have seen, and keep room for in the trailer. Those metrics cost
/// no collective of their own, unless their sums are on a GPU.
class MetricExchange {
 public:
  /// Past so many names, those that the step at hand lacks are forgotten.
  static constexpr std::size_t most_names = 256;

  /// `own` are on `device`.
  void join(Trailer& trailer, const LossTotals& own, at::Device device) {
    const auto add = [&](Sum& sum, const Ratio& ratio) {
      if (!device.is_cpu()) return;
      trailer.number(sum.total = ratio.total.read());
      trailer.number(sum.count = ratio.count.read());
    };
    add(loss_, own.loss);
    metrics_.assign(known_.size(), {});
    std::size_t found = 0;
    for (std::size_t i = 0; i < known_.size(); ++i) {
      const bool present = metrics_[i].present = own.metrics.contains(known_[i]);
      found += present ? 1 : 0;
      add(metrics_[i], present ? own.metrics.at(known_[i]) : Ratio{});
      trailer.flag(metrics_[i].present);
    }
    has_new_names_ = found < own.metrics.size();
    trailer.flag(has_new_names_);
  }

  /// After the trailer has been delivered: turns this rank's totals into the group's.
  void finish(LossTotals& totals, at::Device device, Communicator& group, const Label& label) {
    const bool has_sums = device.is_cpu() && !has_new_names_;
    if (has_sums) totals.loss = loss_.ratio();
    for (std::size_t i = 0; i < known_.size(); ++i) {
      if (!metrics_[i].present) continue;
      Ratio& ratio = totals.metrics[known_[i]];
      if (has_sums) ratio = metrics_[i].ratio();
    }
    if (has_new_names_) {
      totals.share_names(group, label);
      learn_names(totals.metrics);
    }
    if (!has_sums) totals.all_reduce(group, device, label);
  }

  void forget() { known_.clear(); }

  /// The names set the trailer's length, and with it the order in which Gloo adds up.
  void save(Values& values) const { values["round/metrics"] = pack_strings(known_); }
  void load(const Values& values) { known_ = unpack_strings(values.at("round/metrics").toStringRef()); }

 private:
  struct Sum {
    double total = 0;
    double count = 0;
    bool present = false;

    Ratio ratio() const {
      Ratio made;
      made.total.add(total);
      made.count.add(count);
      return made;
    }
  };

  [[gnu::cold]] void learn_names(const LossTotals::Metrics& present) {
    Strings names;
    for (const std::string& name : known_) {
      if (!present.contains(name)) names.push_back(name);
    }
    if (names.size() + present.size() > most_names) names.clear();
    for (const auto& [name, ratio] : present) names.push_back(name);
    known_ = std::move(names);
  }

  Strings known_;
  Sum loss_;
  std::vector<Sum> metrics_;  // By known name.
  bool has_new_names_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
