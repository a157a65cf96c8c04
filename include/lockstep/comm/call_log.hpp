// The collectives that this rank has started in a group. They are looked at only when a wait is long.
#pragma once

#include <string>
#include <vector>

#include "lockstep/comm/transport.hpp"
#include "lockstep/support/guards.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A collective, without its data.
struct Call {
  std::int64_t sequence = 0;  // How many came before it in its group.
  std::uint64_t signature = 0;
  std::string what;
  std::int64_t step = -1;
  std::weak_ptr<const std::function<Strings()>> explain;
  std::int64_t elements = 0;
  at::ScalarType type = at::kByte;

  [[gnu::cold]] std::string purpose() const { return step < 0 ? what : text({what, " at step ", step}); }
};

/// One group, as this rank sees it.
struct CallLog {
  std::vector<int> ranks;  // In the world, ascending.
  int own = 0;             // This rank's index in `ranks`.
  std::string id;          // The same on all members.
  std::int64_t started = 0;
  std::vector<const Call*> unfinished;  // Oldest first.

  int size() const { return static_cast<int>(ranks.size()); }
};

/// Numbers a call, and keeps it in the log while it lives.
class LoggedCall : public Call, Immovable {
 public:
  LoggedCall(CallLog& log, const Label& label, std::uint64_t signature, const at::Tensor& flat = {})
      : Call{log.started++, signature, label.what, label.step, label.explain}, log_(log) {
    if (flat.defined()) {
      elements = flat.numel();
      type = flat.scalar_type();
    }
    log.unfinished.push_back(this);
  }
  ~LoggedCall() { std::erase(log_.unfinished, this); }

  const CallLog& log() const { return log_; }

 private:
  CallLog& log_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
