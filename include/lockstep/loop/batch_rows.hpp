// How many rows a batch has, as far as its tensors tell.
#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/support/nested_tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The first dimension that a batch's tensors have in common. Scalars, and whatever is no tensor, have no say.
class BatchRows {
 public:
  template <class Batch>
  static std::optional<std::int64_t> of(const Batch& batch) {
    BatchRows rows;
    rows.visit(batch);
    return rows.agreed_ ? rows.rows_ : std::nullopt;
  }

 private:
  void note(std::int64_t rows) {
    agreed_ = agreed_ && rows_.value_or(rows) == rows;
    rows_ = rows;
  }

  /// What a loader gives without a collation.
  template <class Data, class Target>
  void visit(const std::vector<torch::data::Example<Data, Target>>& examples) {
    note(std::ssize(examples));
  }

  /// What a batch's `tensors()` usually gives.
  template <class... Parts>
  void visit(const std::tuple<Parts&...>& parts) {
    std::apply([&](const auto&... part) { (this->visit(part), ...); }, parts);
  }

  template <class T>
  void visit(const T& part) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      if (part.defined() && part.dim() > 0) note(part.size(0));
    } else if constexpr (Optional<T>) {
      if (part) visit(*part);
    } else if constexpr (Sequence<T> || requires { typename T::mapped_type; }) {
      for (const auto& element : part) visit(element);
    } else if constexpr (HasParts<T>) {
      std::apply([&](const auto&... field) { (this->visit(field), ...); }, detail::parts_of(const_cast<T&>(part)));
    } else if constexpr (requires(T& batch) { batch.tensors(); }) {
      visit(const_cast<T&>(part).tensors());
    }
  }

  std::optional<std::int64_t> rows_;
  bool agreed_ = true;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
