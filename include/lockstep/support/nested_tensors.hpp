// Finds the tensors in a struct, a tuple or a container, however these are nested.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/data/example.h>

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "lockstep/config.hpp"
#include "lockstep/support/values.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class T>
struct AnyBaseOf {
  template <class Base>
    requires std::is_base_of_v<Base, T> && (!std::is_same_v<Base, T>)
  operator Base() const;
};

template <class T>
concept PlainStruct =
    std::is_class_v<T> && std::is_aggregate_v<T> && !std::is_empty_v<T> && !requires { T{AnyBaseOf<T>{}}; };

struct AnyField {
  template <class T>
  operator T() const;
};

/// Each pair of braces initialises one field, even if that is an array or a struct. It is 0 if another field follows,
/// as one without a default constructor may.
template <PlainStruct T>
constexpr int field_count() {
#define LOCKSTEP_TRY_FIELDS(count, ...) \
  if (requires { T{__VA_ARGS__}; }) return requires { T{__VA_ARGS__, AnyField{}}; } ? 0 : (count);
  LOCKSTEP_TRY_FIELDS(0, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})  // Too many.
  LOCKSTEP_TRY_FIELDS(16, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(15, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(14, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(13, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(12, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(11, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(10, {}, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(9, {}, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(8, {}, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(7, {}, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(6, {}, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(5, {}, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(4, {}, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(3, {}, {}, {})
  LOCKSTEP_TRY_FIELDS(2, {}, {})
  LOCKSTEP_TRY_FIELDS(1, {})
#undef LOCKSTEP_TRY_FIELDS
  return 0;
}

/// A tuple of references to the parts of a struct, an example, a pair or a tuple.
template <PlainStruct T>
  requires(field_count<T>() > 0)
auto parts_of(T& whole) {
#define LOCKSTEP_TIE_FIELDS(count, ...)        \
  if constexpr (field_count<T>() == (count)) { \
    auto& [__VA_ARGS__] = whole;               \
    return std::tie(__VA_ARGS__);              \
  }
  LOCKSTEP_TIE_FIELDS(1, a)
  LOCKSTEP_TIE_FIELDS(2, a, b)
  LOCKSTEP_TIE_FIELDS(3, a, b, c)
  LOCKSTEP_TIE_FIELDS(4, a, b, c, d)
  LOCKSTEP_TIE_FIELDS(5, a, b, c, d, e)
  LOCKSTEP_TIE_FIELDS(6, a, b, c, d, e, f)
  LOCKSTEP_TIE_FIELDS(7, a, b, c, d, e, f, g)
  LOCKSTEP_TIE_FIELDS(8, a, b, c, d, e, f, g, h)
  LOCKSTEP_TIE_FIELDS(9, a, b, c, d, e, f, g, h, i)
  LOCKSTEP_TIE_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  LOCKSTEP_TIE_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  LOCKSTEP_TIE_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  LOCKSTEP_TIE_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  LOCKSTEP_TIE_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  LOCKSTEP_TIE_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  LOCKSTEP_TIE_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef LOCKSTEP_TIE_FIELDS
}

template <class Data, class Target>
auto parts_of(torch::data::Example<Data, Target>& whole) {
  if constexpr (requires { whole.target; }) {
    return std::tie(whole.data, whole.target);
  } else {
    return std::tie(whole.data);
  }
}

template <class First, class Second>
auto parts_of(std::pair<First, Second>& whole) {
  return std::tie(whole.first, whole.second);
}

template <class... Parts>
  requires(!std::is_reference_v<Parts> && ...)
auto parts_of(std::tuple<Parts...>& whole) {
  return std::apply([](auto&... part) { return std::tie(part...); }, whole);
}

/// A class of ours names what varies from batch to batch.
template <class T>
  requires requires(T& whole) { varying_parts(whole); }
auto parts_of(T& whole) {
  return varying_parts(whole);
}

/// Has `Element` if `T` is an array or a vector.
template <class T>
struct SequenceOf {};
template <class T, class Allocator>
struct SequenceOf<std::vector<T, Allocator>> {
  using Element = T;
};
template <class T, std::size_t N>
struct SequenceOf<std::array<T, N>> {
  using Element = T;
};
template <class T, std::size_t N>
struct SequenceOf<T[N]> {
  using Element = T;
};

template <class T>
concept Sequence = requires { typename SequenceOf<T>::Element; };

template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;

template <class T>
concept HasParts = requires(T& whole) { detail::parts_of(whole); };

/// Whether all that `T` holds is tensors, or with `OrNumbers` tensors and numbers.
template <class T, bool OrNumbers = false>
constexpr bool holds_only_tensors() {
  if constexpr (std::is_const_v<T>) {
    return false;
  } else if constexpr (Sequence<T>) {
    return holds_only_tensors<typename SequenceOf<T>::Element, OrNumbers>();
  } else if constexpr (Optional<T>) {
    return holds_only_tensors<typename T::value_type, OrNumbers>();
  } else if constexpr (HasParts<T>) {
    return []<class... Parts>(std::tuple<Parts&...>*) {
      return (holds_only_tensors<Parts, OrNumbers>() && ...);
    }(static_cast<decltype(detail::parts_of(std::declval<T&>()))*>(nullptr));
  } else {
    return std::is_same_v<T, at::Tensor> || (OrNumbers && std::is_arithmetic_v<T>);
  }
}

/// Calls `visit` on each tensor in order, and appends the length of each sequence and optional to `lengths`, if given.
template <class T>
void visit_tensors(T& whole, c10::function_ref<void(at::Tensor&)> visit, std::vector<std::int64_t>* lengths = nullptr) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    visit(whole);
  } else if constexpr (Sequence<T>) {
    if (lengths) lengths->push_back(std::ssize(whole));
    for (auto&& element : whole) detail::visit_tensors(element, visit, lengths);
  } else if constexpr (Optional<T>) {
    if (lengths) lengths->push_back(whole.has_value() ? 1 : 0);
    if (whole.has_value()) detail::visit_tensors(*whole, visit, lengths);
  } else if constexpr (HasParts<T>) {
    std::apply([&](auto&... part) { (detail::visit_tensors(part, visit, lengths), ...); }, detail::parts_of(whole));
  }
}

template <class T>
T with_tensors(T whole, const Tensors& tensors) {
  std::size_t next = 0;
  detail::visit_tensors(whole, [&](at::Tensor& tensor) { tensor = tensors[next++]; });
  return whole;
}

template <class T>
T without_tensors(T whole) {
  detail::visit_tensors(whole, [](at::Tensor& tensor) { tensor.reset(); });
  return whole;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
