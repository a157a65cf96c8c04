// Flags, counts and small buffers that travel behind the last bucket, so that they cost no collective of their own.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Cells that survive being summed among gradients in 32-bit floats. One function describes a message in both
/// directions: while the trailer is written each call below appends its argument, and once it has been summed over the
/// ranks the same calls replace their arguments with the sums.
class Trailer {
 public:
  void start_writing() {
    cells_.clear();
    reading_ = false;
  }

  void start_reading() {
    next_ = 0;
    reading_ = true;
  }

  bool reading() const { return reading_; }
  std::vector<double>& cells() { return cells_; }

  /// Becomes true if it was on any rank.
  void flag(bool& value) { value = cell(value ? 1 : 0) > 0; }

  /// Travels as a fraction and one-byte digits, whose sums over 65,536 ranks a float holds exactly. So whole numbers
  /// below 2^48 add up without error, and others with a float's.
  void number(double& value) {
    double rest = std::isfinite(value) ? std::trunc(value) : 0;
    const double fraction = cell(value - rest);
    double whole = 0;
    double weight = 1;
    for (int digit = 0; digit < digits; ++digit, weight *= 256) {
      const double higher = digit + 1 < digits ? std::trunc(rest / 256) : 0;
      whole += weight * cell(rest - higher * 256);
      rest = higher;
    }
    if (reading_) value = whole + fraction;
  }

  /// One rank writes bytes and the others blanks, which makes the sum a broadcast. `wanted` says whether this rank is
  /// the one that writes, or whether it takes what it reads.
  void bytes(char* memory, std::size_t count, bool wanted) {
    for (std::size_t i = 0; i < count; i += 2) {
      const std::size_t width = std::min<std::size_t>(2, count - i);
      std::uint16_t pair = 0;
      if (wanted && !reading_) std::memcpy(&pair, memory + i, width);
      pair = static_cast<std::uint16_t>(cell(pair));
      if (wanted && reading_) std::memcpy(memory + i, &pair, width);
    }
  }

  /// `flat` is on the CPU, of float or double, and has room from `offset` on.
  void copy_to(const at::Tensor& flat, std::int64_t offset) const {
    if (flat.scalar_type() == at::kFloat) {
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<float>() + offset);
    } else {
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<double>() + offset);
    }
  }

  void copy_from(const at::Tensor& flat, std::int64_t offset) {
    if (flat.scalar_type() == at::kFloat) {
      std::copy_n(flat.const_data_ptr<float>() + offset, cells_.size(), cells_.begin());
    } else {
      std::copy_n(flat.const_data_ptr<double>() + offset, cells_.size(), cells_.begin());
    }
  }

 private:
  static constexpr int digits = 6;

  double cell(double own) { return reading_ ? cells_[next_++] : cells_.emplace_back(own); }

  std::vector<double> cells_;
  std::size_t next_ = 0;
  bool reading_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
