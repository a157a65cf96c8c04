// Loops over raw memory. They use 16-byte vectors, which every 64-bit CPU has, so they need no -march flag and give
// the same bits on every machine and with any number of threads.
#pragma once

#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(16), aligned(alignof(T)), may_alias));  // NOLINT(modernize-use-using)
  static constexpr std::size_t width = 16 / sizeof(T);
};

/// Adds the elements [begin, end) of all `inputs`, in their order, and writes the sums to each of `outputs`.
template <class T>
void sum_into(std::span<char* const> inputs, std::span<char* const> outputs, std::size_t begin, std::size_t end) {
  std::size_t i = begin;
  if constexpr (std::is_arithmetic_v<T>) {
    using Vector = typename Lanes<T>::Vector;
    for (; i + 4 * Lanes<T>::width <= end; i += 4 * Lanes<T>::width) {
      const auto* first = reinterpret_cast<const Vector*>(inputs[0] + i * sizeof(T));
      Vector a = first[0], b = first[1], c = first[2], d = first[3];
      for (char* input : inputs.subspan(1)) {
        const auto* next = reinterpret_cast<const Vector*>(input + i * sizeof(T));
        a += next[0], b += next[1], c += next[2], d += next[3];
      }
      for (char* output : outputs) {
        auto* sums = reinterpret_cast<Vector*>(output + i * sizeof(T));
        sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
      }
    }
  }
  // 16-bit floats add up in 32 bits and are rounded once.
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  for (; i < end; ++i) {
    auto sum = static_cast<Wide>(reinterpret_cast<const T*>(inputs[0])[i]);
    for (char* input : inputs.subspan(1)) sum += static_cast<Wide>(reinterpret_cast<const T*>(input)[i]);
    for (char* output : outputs) reinterpret_cast<T*>(output)[i] = static_cast<T>(sum);
  }
}

/// An element has a byte for each of the `lists`. In those from `begin` to `end`, list a's byte b changes places with
/// list b's byte a.
inline void transpose_bytes(std::span<char* const> lists, std::span<char* const>, std::size_t begin, std::size_t end) {
  const std::size_t count = lists.size();
  for (std::size_t a = 0; a < count; ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      for (std::size_t i = begin; i < end; ++i) std::swap(lists[a][i * count + b], lists[b][i * count + a]);
    }
  }
}

/// `to = factor * from`, or `to += factor * from`.
template <class T>
void scale_into(T* to, const T* from, std::size_t count, T factor, bool add) {
  using Vector = typename Lanes<T>::Vector;
  std::size_t i = 0;
  for (; i + Lanes<T>::width <= count; i += Lanes<T>::width) {
    const Vector scaled = *reinterpret_cast<const Vector*>(from + i) * factor;
    auto* target = reinterpret_cast<Vector*>(to + i);
    *target = add ? *target + scaled : scaled;
  }
  for (; i < count; ++i) to[i] = add ? to[i] + from[i] * factor : from[i] * factor;
}

/// In double, where the square of a finite float cannot overflow.
template <class T>
double sum_of_squares(const T* values, std::size_t count) {
  using Pair = Lanes<double>::Vector;
  Pair a{}, b{}, c{}, d{};
  std::size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const T* v = values + i;
    const Pair p{v[0], v[1]}, q{v[2], v[3]}, r{v[4], v[5]}, s{v[6], v[7]};
    a += p * p, b += q * q, c += r * r, d += s * s;
  }
  const Pair both = (a + b) + (c + d);
  double sum = both[0] + both[1];
  for (; i < count; ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
