// A checkpoint's manifest and index. What is accepted must print, and read back the same.
#include <cstdint>
#include <cstdlib>

#include "lockstep/checkpoint/index.hpp"
#include "lockstep/checkpoint/manifest.hpp"

namespace {

template <class Parse, class Print>
void round_trip(const std::string& input, Parse parse, Print print) {
  std::string printed;
  try {
    printed = print(parse(input));
  } catch (const lockstep::Error&) {
    return;
  }
  if (print(parse(printed)) != printed) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace lockstep::detail;
  const std::string input(reinterpret_cast<const char*>(data), size);
  round_trip(input, parse_index, print_index);
  // With a right checksum too, or mutations would never get past it.
  for (const std::string& manifest : {input, input + Manifest::seal(input, 1), input + Manifest::seal(input, 2)}) {
    round_trip(manifest, Manifest::parse, [](const Manifest& parsed) { return parsed.print(); });
  }
  return 0;
}
