// What the readers of weight files share: their limits, their result, and bounds-checked access to bytes.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

static_assert(std::endian::native == std::endian::little, "lockstep: weight files need a little-endian machine");

// Far above real use. They bound the time and memory that a small file can demand.
inline constexpr std::size_t max_tensors = 100'000;
inline constexpr std::size_t max_dimensions = 64;
inline constexpr std::size_t max_name_bytes = 1024;
inline constexpr std::size_t max_nesting = 32;
inline constexpr std::size_t max_pickle_steps = 4'000'000;
inline constexpr std::size_t max_json_bytes = 32 << 20;

inline void check_limit(std::size_t amount, std::size_t limit, const char* what) {
  if (amount > limit) fail({"it exceeds the limit of ", limit, " ", what});
}

inline void check_intact(bool holds, const char* otherwise) {
  if (!holds) fail({"it is damaged: ", otherwise});
}

/// One element type, as each format spells it. Types newer than PyTorch's typed storages have no storage class.
struct ElementType {
  c10::ScalarType type;
  std::string_view python, storage, safetensors;
};

inline constexpr ElementType element_types[] = {
    {c10::kFloat, "float32", "FloatStorage", "F32"},
    {c10::kDouble, "float64", "DoubleStorage", "F64"},
    {c10::kHalf, "float16", "HalfStorage", "F16"},
    {c10::kBFloat16, "bfloat16", "BFloat16Storage", "BF16"},
    {c10::kFloat8_e4m3fn, "float8_e4m3fn", "", "F8_E4M3"},
    {c10::kFloat8_e5m2, "float8_e5m2", "", "F8_E5M2"},
    {c10::kComplexFloat, "complex64", "ComplexFloatStorage", "C64"},
    {c10::kComplexDouble, "complex128", "ComplexDoubleStorage", ""},
    {c10::kBool, "bool", "BoolStorage", "BOOL"},
    {c10::kChar, "int8", "CharStorage", "I8"},
    {c10::kShort, "int16", "ShortStorage", "I16"},
    {c10::kInt, "int32", "IntStorage", "I32"},
    {c10::kLong, "int64", "LongStorage", "I64"},
    {c10::kByte, "uint8", "ByteStorage", "U8"},
    {c10::kUInt16, "uint16", "", "U16"},
    {c10::kUInt32, "uint32", "", "U32"},
    {c10::kUInt64, "uint64", "", "U64"},
};

inline const ElementType* find_type(std::string_view ElementType::* spelling, std::string_view name) {
  for (const ElementType& element : element_types) {
    if (!name.empty() && element.*spelling == name) return &element;
  }
  return nullptr;
}

inline const ElementType* find_type(c10::ScalarType type) {
  for (const ElementType& element : element_types) {
    if (element.type == type) return &element;
  }
  return nullptr;
}

/// A tensor in a file that is in memory. `bytes` runs from its first element to its last.
struct StoredTensor {
  std::string name = {};                 // With the keys that it is nested under, joined by dots.
  std::size_t dict = 0;                  // Equal for the tensors of one dictionary.
  const ElementType* element = nullptr;  // Null if we cannot read it: sparse or quantized, say.
  std::vector<std::int64_t> sizes = {}, strides = {};
  std::string_view bytes = {};
  std::string fingerprint = {};  // In place of the data, for a frozen parameter that a checkpoint leaves out.
  bool is_alias = false;         // A further name of a tied tensor that is stored once. No model has to use it.

  /// Sets `bytes`, having checked that every element lies within `storage`.
  void locate(std::string_view storage, std::int64_t offset) {
    const std::size_t width = c10::elementSize(element->type);
    bool valid = offset >= 0 && sizes.size() == strides.size();
    bool empty = false;
    std::int64_t last = offset;
    for (std::size_t i = 0; valid && i < sizes.size(); ++i) {
      std::int64_t reach = 0;
      empty = empty || sizes[i] == 0;
      valid = sizes[i] >= 0 && strides[i] >= 0 &&
              !__builtin_mul_overflow(std::max<std::int64_t>(sizes[i] - 1, 0), strides[i], &reach) &&
              !__builtin_add_overflow(last, reach, &last);
    }
    if (valid && empty) return;
    if (!valid || static_cast<std::size_t>(last) >= storage.size() / width) {
      fail({"it is damaged: the sizes and strides of ", name, " reach outside its data"});
    }
    bytes = storage.substr(offset * width, (last - offset + 1) * width);
  }
};

/// Reads bytes and little-endian numbers in order.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes, std::uint64_t start = 0) : rest_(bytes) { take(start); }

  std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t count) {
    check_intact(count <= rest_.size(), "it ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  /// An unsigned number of 1 to 8 bytes.
  std::uint64_t number(std::size_t width) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }

  std::string_view line() {
    const std::string_view found = take(rest_.find('\n'));
    take(1);
    return found;
  }

 private:
  std::string_view rest_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
