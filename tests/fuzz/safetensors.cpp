// Any bytes, as a safetensors file, give tensors that lie within it, and as an index, files in its folder; or an Error.
#include "lockstep/weights/safetensors.hpp"

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lockstep/support/escape.hpp"
#include "lockstep/weights/shard_index.hpp"
#include "stored_tensors.hpp"

namespace weights = lockstep::detail::weights;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  const std::string read_back = weights::JsonReader(lockstep::detail::json_string(file), "").string();
  if (read_back != file && read_back.find("\ufffd") == std::string::npos) std::abort();  // That replaces bad UTF-8.
  try {
    if (weights::is_safetensors(file)) {
      check_within(weights::read_safetensors(file), file);
    } else {
      for (const auto& [name, shard] : weights::read_shard_index(file)) {
        if (shard.starts_with('/') || shard.starts_with("../")) std::abort();
      }
    }
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
