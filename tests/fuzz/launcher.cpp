// The input is lines of NAME=VALUE. Whatever is accepted must be a possible place in a job.
#include <cstdint>
#include <cstdlib>
#include <map>

#include "lockstep/launch/one_job.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace lockstep::detail;
  std::map<std::string, std::string> variables;
  for (std::string_view rest(reinterpret_cast<const char*>(data), size); !rest.empty();) {
    std::string_view line = take_until(rest, '\n');
    const std::string name(take_until(line, '='));
    variables[name] = line;
  }
  const Environment environment(
      [&](const char* name) { return variables.contains(name) ? variables[name].c_str() : nullptr; });
  try {
    const auto placement = environment.placement(/*parent=*/1);
    const Placement place = placement.value_or(Placement{});
    if (place.rank < 0 || place.rank >= place.size || place.size > max_ranks || place.local_rank >= place.size)
      std::abort();
    const int ranks = environment.ranks_to_start(1, placement);
    if (ranks < 1 || (ranks > 1 && place.size > 1)) std::abort();
    const double timeout = environment.preferences().timeout;
    if (!(timeout > 0 && timeout <= 1e6)) std::abort();
    require_one_job(environment, placement);
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
