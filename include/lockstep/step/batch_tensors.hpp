// Finds the tensors in a batch, and puts others in their places.
#pragma once

#include <torch/data/example.h>

#include <array>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "lockstep/step/passes.hpp"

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

/// Each pair of braces initialises one field, even if that is an array or a struct.
template <PlainStruct T>
constexpr int field_count() {
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 0;  // Too many.
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 16;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 15;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 14;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 13;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 12;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 11;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 10;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 9;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}}; }) return 8;
  if (requires { T{{}, {}, {}, {}, {}, {}, {}}; }) return 7;
  if (requires { T{{}, {}, {}, {}, {}, {}}; }) return 6;
  if (requires { T{{}, {}, {}, {}, {}}; }) return 5;
  if (requires { T{{}, {}, {}, {}}; }) return 4;
  if (requires { T{{}, {}, {}}; }) return 3;
  if (requires { T{{}, {}}; }) return 2;
  if (requires { T{{}}; }) return 1;
  return 0;
}

/// A tuple of references to the parts of a struct, an example, a pair or a tuple.
template <PlainStruct T>
  requires(field_count<T>() > 0)
auto parts_of(T& batch) {
#define LOCKSTEP_TIE_FIELDS(count, ...)        \
  if constexpr (field_count<T>() == (count)) { \
    auto& [__VA_ARGS__] = batch;               \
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
auto parts_of(torch::data::Example<Data, Target>& batch) {
  if constexpr (requires { batch.target; }) {
    return std::tie(batch.data, batch.target);
  } else {
    return std::tie(batch.data);
  }
}

template <class First, class Second>
auto parts_of(std::pair<First, Second>& batch) {
  return std::tie(batch.first, batch.second);
}

template <class... Parts>
  requires(!std::is_reference_v<Parts> && ...)
auto parts_of(std::tuple<Parts...>& batch) {
  return std::apply([](auto&... part) { return std::tie(part...); }, batch);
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
constexpr bool holds_only_tensors() {
  if constexpr (std::is_const_v<T>) {
    return false;
  } else if constexpr (Sequence<T>) {
    return holds_only_tensors<typename SequenceOf<T>::Element>();
  } else if constexpr (requires(T& batch) { detail::parts_of(batch); }) {
    return []<class... Parts>(std::tuple<Parts&...>*) {
      return (holds_only_tensors<Parts>() && ...);
    }(static_cast<decltype(detail::parts_of(std::declval<T&>()))*>(nullptr));
  } else {
    return std::is_same_v<T, at::Tensor>;
  }
}

/// A replay sees only a batch's tensors, so nothing else may be in it.
template <class T>
concept BatchOfTensors = std::is_copy_constructible_v<T> && holds_only_tensors<T>();

/// Calls `visit` on each tensor, and appends the length of each sequence to `lengths`.
template <class T>
void visit_tensors(T& batch, c10::function_ref<void(at::Tensor&)> visit, std::vector<std::int64_t>& lengths) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    visit(batch);
  } else if constexpr (Sequence<T>) {
    lengths.push_back(std::ssize(batch));
    for (auto& element : batch) detail::visit_tensors(element, visit, lengths);
  } else {
    std::apply([&](auto&... part) { (detail::visit_tensors(part, visit, lengths), ...); }, detail::parts_of(batch));
  }
}

template <class Batch>
BatchContents contents_of(Batch batch) {
  BatchContents contents;
  detail::visit_tensors(batch, [&](at::Tensor& tensor) { contents.tensors.push_back(tensor); }, contents.lengths);
  return contents;
}

template <class Batch>
Batch with_tensors(Batch batch, const Tensors& tensors) {
  std::vector<std::int64_t> lengths;
  std::size_t next = 0;
  detail::visit_tensors(batch, [&](at::Tensor& tensor) { tensor = tensors[next++]; }, lengths);
  return batch;
}

/// Its address stands for the types.
template <class...>
inline char type_tag = 0;

/// A function's address, or an object's bytes, which hold what a lambda has captured.
template <class Batch, class Loss>
LossIdentity identity_of(Loss& loss) {
  LossIdentity identity{.types = &type_tag<Batch, std::remove_const_t<Loss>>};
  if constexpr (std::is_function_v<Loss>) {
    identity.function = reinterpret_cast<std::uintptr_t>(&loss);
  } else if constexpr (!std::is_empty_v<Loss>) {
    identity.bytes = {reinterpret_cast<const char*>(std::addressof(loss)), sizeof loss};
  }
  return identity;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
