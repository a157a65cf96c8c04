// Any bytes, as a safetensors file, give tensors that lie within it, or an Error.
#include "lockstep/weights/safetensors.hpp"

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

#include "stored_tensors.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  try {
    check_within(lockstep::detail::weights::read_safetensors<nlohmann::json>(file), file);
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
