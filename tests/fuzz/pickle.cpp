// Any bytes, as a torch.save file and as the pickle inside one, give tensors that lie within their data, or an Error.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/weights/torch_reader.hpp"
#include "stored_tensors.hpp"

namespace weights = lockstep::detail::weights;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  const std::string storage(64, '\0');
  try {
    if (weights::is_torch_file(file)) {
      check_within(weights::read_torch_file(file), file);
    } else {
      weights::Cursor in(file);
      check_within(weights::TorchPickle(in).tensors({{"0", storage}, {"1", storage}, {"2", storage}}), storage);
    }
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
