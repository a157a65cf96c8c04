// Flags, counts and small buffers that travel behind the last bucket, so that they cost no collective of their own.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "lockstep/comm/communicator.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Cells that survive being summed among gradients in 32-bit floats. Each owner adds its variables, in the same order
/// on all ranks, and leaves them where they are until `deliver` has replaced their values with the sums.
class Trailer {
 public:
  void clear() {
    cells_.clear();
    variables_.clear();
  }

  /// Becomes true if it is on any rank.
  void flag(bool& value) {
    cells_.push_back(value ? 1 : 0);
    variables_.push_back({&value, [](void* to, Sums sums) { *static_cast<bool*>(to) = *sums++ > 0; }});
  }

  void flags(std::vector<bool>& values) {
    for (const bool value : values) cells_.push_back(value ? 1 : 0);
    const auto read = [](void* to, Sums sums) {
      for (auto&& value : *static_cast<std::vector<bool>*>(to)) value = *sums++ > 0;
    };
    variables_.push_back({&values, read});
  }

  /// Travels as a fraction and one-byte digits, whose sums over 65,536 ranks a float holds exactly. So whole numbers
  /// below 2^48 add up without error, and others with a float's.
  void number(double& value) {
    double rest = std::isfinite(value) ? std::trunc(value) : 0;
    cells_.push_back(value - rest);
    for (int digit = 0; digit < digits; ++digit) {
      const double higher = digit + 1 < digits ? std::trunc(rest / 256) : 0;
      cells_.push_back(rest - higher * 256);
      rest = higher;
    }
    const auto read = [](void* to, Sums sums) {
      const double fraction = *sums++;
      double whole = 0;
      for (int digit = 0; digit < digits; ++digit) whole += std::ldexp(*sums++, 8 * digit);
      *static_cast<double*>(to) = whole + fraction;
    };
    variables_.push_back({&value, read});
  }

  /// An even number of them, two to a cell. If all ranks but one give zeros, the sum is a broadcast.
  void bytes(std::string& value) {
    for (std::size_t i = 0; i < value.size(); i += 2)
      cells_.push_back(static_cast<unsigned char>(value[i]) + 256 * static_cast<unsigned char>(value[i + 1]));
    const auto read = [](void* to, Sums sums) {
      std::string& bytes = *static_cast<std::string*>(to);
      for (std::size_t i = 0; i < bytes.size(); i += 2) {
        const auto pair = static_cast<unsigned>(*sums++);
        bytes[i] = static_cast<char>(pair % 256);
        bytes[i + 1] = static_cast<char>(pair / 256);
      }
    };
    variables_.push_back({&value, read});
  }

  std::int64_t size() const { return std::ssize(cells_); }
  /// To be summed in place.
  at::Tensor cells() { return at::from_blob(cells_.data(), {size()}, at::kDouble); }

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

  /// Once the cells have been summed.
  void deliver() const {
    const double* sums = cells_.data();
    for (const Variable& variable : variables_) variable.read(variable.address, sums);
  }

  /// Sums and delivers it by a collective of its own.
  void exchange(Communicator& group, const Label& label) {
    if (size() > 0) group.all_reduce(cells(), label);
    deliver();
  }

 private:
  static constexpr int digits = 6;

  /// Whoever reads one moves past it.
  using Sums = const double*&;
  struct Variable {
    void* address;
    void (*read)(void*, Sums);
  };

  std::vector<double> cells_;
  std::vector<Variable> variables_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
