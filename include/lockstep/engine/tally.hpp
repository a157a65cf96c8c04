// Flags, counts and small buffers, written so that they survive being summed among gradients in 32-bit floats.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Every rank puts the same sequence of items; the cells are summed over the ranks; every rank takes that sequence.
class Tally {
 public:
  void clear() {
    cells_.clear();
    next_ = 0;
  }

  std::vector<double>& cells() { return cells_; }

  void put_flag(bool flag) { cells_.push_back(flag ? 1 : 0); }
  /// Whether any rank set it.
  bool take_flag() { return cells_[next_++] > 0; }

  /// As a fraction and one-byte digits, whose sums over 65,536 ranks a float holds exactly. So whole numbers below
  /// 2^48 add up without error, and others with a float's.
  void put_number(double number) {
    double whole = std::isfinite(number) ? std::trunc(number) : 0;
    cells_.push_back(number - whole);
    for (int digit = 1; digit < digits; ++digit) {
      const double rest = std::trunc(whole / 256);
      cells_.push_back(whole - rest * 256);
      whole = rest;
    }
    cells_.push_back(whole);
  }

  double take_number() {
    double whole = 0;
    for (int digit = digits; digit > 0; --digit) whole = whole * 256 + cells_[next_ + digit];
    const double fraction = cells_[next_];
    next_ += 1 + digits;
    return whole + fraction;
  }

  /// One rank gives bytes and the others blanks, which makes the sum a broadcast.
  void put_bytes(std::span<const char> bytes, bool blank) {
    if (blank) return cells_.resize(cells_.size() + (bytes.size() + 1) / 2);
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      std::uint16_t pair = 0;
      std::memcpy(&pair, &bytes[i], std::min<std::size_t>(2, bytes.size() - i));
      cells_.push_back(pair);
    }
  }

  void take_bytes(std::span<char> bytes) {
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      const auto pair = static_cast<std::uint16_t>(cells_[next_++]);
      std::memcpy(&bytes[i], &pair, std::min<std::size_t>(2, bytes.size() - i));
    }
  }

  void skip_bytes(std::size_t bytes) { next_ += (bytes + 1) / 2; }

  /// `flat` is on the CPU, of float or double, and has room from `offset` on.
  void copy_to(const at::Tensor& flat, std::int64_t offset) const {
    if (flat.scalar_type() == at::kFloat)
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<float>() + offset);
    if (flat.scalar_type() == at::kDouble)
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<double>() + offset);
  }

  void copy_from(const at::Tensor& flat, std::int64_t offset) {
    if (flat.scalar_type() == at::kFloat)
      std::copy_n(flat.const_data_ptr<float>() + offset, cells_.size(), cells_.begin());
    if (flat.scalar_type() == at::kDouble)
      std::copy_n(flat.const_data_ptr<double>() + offset, cells_.size(), cells_.begin());
  }

 private:
  static constexpr int digits = 6;
  std::vector<double> cells_;
  std::size_t next_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
