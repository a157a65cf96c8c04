// lockstep in one file, generated from include/lockstep by `./dev single-header`. Do not edit.
// It needs LibTorch and range-v3 on the include path.
#pragma once

// ---- lockstep/lockstep.hpp
// lockstep: data-parallel training for LibTorch. This is the one header to include.

#include <torch/torch.h>

// ---- lockstep/launch/launch.hpp
// From `main` to a World on every rank.

#include <concepts>
#include <type_traits>

// ---- lockstep/comm/world.hpp
// The ranks of a job, as users see them.

#include <concepts>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

// ---- lockstep/comm/agree.hpp
// Collectives on text, by which ranks compare facts and share errors. After an error from here the world still works.

#include <cstring>
#include <string>

// ---- lockstep/comm/communicator.hpp
// Ranks that communicate, and the transports between them.

#include <ATen/ATen.h>

#include <memory>
#include <vector>

// ---- lockstep/comm/transport.hpp
// The narrow interface behind which ranks exchange data.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>

// ---- lockstep/support/hash.hpp
// A 64-bit checksum. It guards against accidents, not against forgery. Checkpoints store it, so it may never change.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

// ---- lockstep/config.hpp
// The version and the feature switches.

#define LOCKSTEP_VERSION_MAJOR 0
#define LOCKSTEP_VERSION_MINOR 1
#define LOCKSTEP_VERSION_PATCH 0

// The CMake target sets these where LibTorch has the backend.
#ifndef LOCKSTEP_WITH_GLOO
#define LOCKSTEP_WITH_GLOO 0
#endif
#ifndef LOCKSTEP_WITH_NCCL
#define LOCKSTEP_WITH_NCCL 0
#endif

// The CMake target lockstep::compiled sets this. The definitions in the *-inl.hpp files are then built once, in that
// library, and not in every file that includes lockstep.
#ifndef LOCKSTEP_COMPILED
#define LOCKSTEP_COMPILED 0
#endif
#if LOCKSTEP_COMPILED
#define LOCKSTEP_INLINE
#else
#define LOCKSTEP_INLINE inline
#endif

// Everything lives in an inline namespace named after the switches, so files built with different ones fail to link
// together instead of sharing whichever inline function the linker saw first.
#if LOCKSTEP_WITH_GLOO && LOCKSTEP_WITH_NCCL
#define LOCKSTEP_ABI shm_gloo_nccl
#elif LOCKSTEP_WITH_GLOO
#define LOCKSTEP_ABI shm_gloo
#elif LOCKSTEP_WITH_NCCL
#define LOCKSTEP_ABI shm_nccl
#else
#define LOCKSTEP_ABI shm_only
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// SplitMix64's finaliser: a bijection in which every input bit reaches every output bit.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

class Hash {
 public:
  /// A bijection of the state and of the word, so a change to any one word always shows.
  Hash& word(std::uint64_t word) {
    state_ = (std::rotl(state_, 29) ^ word) * 0x9e3779b97f4a7c15U;
    return *this;
  }

  Hash& real(double number) { return word(std::bit_cast<std::uint64_t>(number)); }

  Hash& bytes(std::string_view bytes) {
    word(bytes.size());
    std::uint64_t next = 0;
    for (; bytes.size() >= sizeof next; bytes.remove_prefix(sizeof next)) {
      std::memcpy(&next, bytes.data(), sizeof next);
      word(next);
    }
    next = 0;
    if (!bytes.empty()) std::memcpy(&next, bytes.data(), bytes.size());
    return word(next);
  }

  std::uint64_t value() const { return scramble(state_); }

 private:
  std::uint64_t state_ = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/support/text.hpp
// Reading and writing the little text that ranks and files exchange.

#include <sys/random.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// ---- lockstep/support/error.hpp
// The library's exception, and the text of messages.

#include <c10/util/Exception.h>

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What lockstep throws. The message starts with "lockstep: " and names the cause.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& cause) : std::runtime_error("lockstep: " + cause) {}
};

namespace detail {

/// A piece of a message. A list of these, unlike a variadic template, is compiled once for all messages.
class Piece {
 public:
  Piece(const char* words) : words_(words) {}
  Piece(const std::string& words) : words_(words) {}
  Piece(std::string_view words) : words_(words) {}
  Piece(double number) : kind_(Kind::real), real_(number) {}
  Piece(std::integral auto number) : kind_(Kind::whole), whole_(static_cast<std::int64_t>(number)) {}

  void append_to(std::string& out) const {
    if (kind_ == Kind::words) {
      out += words_;
      return;
    }
    std::array<char, 32> digits{};
    char* const last = digits.data() + digits.size();
    out.append(digits.data(), kind_ == Kind::real ? std::to_chars(digits.data(), last, real_).ptr
                                                  : std::to_chars(digits.data(), last, whole_).ptr);
  }

 private:
  enum class Kind : std::uint8_t { words, real, whole };
  Kind kind_ = Kind::words;
  std::string_view words_;
  double real_ = 0;
  std::int64_t whole_ = 0;
};

/// Joins the pieces. Numbers take the shortest form that reads back exactly, whatever the locale.
[[gnu::noinline]] inline std::string text(std::initializer_list<Piece> pieces) {
  std::string out;
  for (const Piece& piece : pieces) piece.append_to(out);
  return out;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(std::initializer_list<Piece> pieces) {
  throw Error(text(pieces));
}

/// The message of the exception being handled, without our prefix or LibTorch's backtrace.
[[gnu::cold]] inline std::string current_cause() {
  try {
    throw;
  } catch (const Error& error) {
    return std::string(std::string_view(error.what()).substr(std::string_view("lockstep: ").size()));
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Strings = std::vector<std::string>;

/// The number that all of `digits` spells, if any.
template <class Number>
std::optional<Number> parse_number(std::string_view digits) {
  Number number{};
  const char* const first = digits.data();
  const char* const last = first + digits.size();
  const auto [end, error] = std::from_chars(first, last, number);
  return error == std::errc{} && end == last ? std::optional(number) : std::nullopt;
}

/// Removes and returns what stands before the first `separator`, or everything.
inline std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view head = rest.substr(0, rest.find(separator));
  rest.remove_prefix(head.size() == rest.size() ? head.size() : head.size() + 1);
  return head;
}

/// Removes a field of our own making, and reads it as a number.
inline std::int64_t take_number(std::string_view& rest, char separator = ' ') {
  return parse_number<std::int64_t>(take_until(rest, separator)).value_or(-1);
}

/// Joins strings of any content so that `unpack_strings` gives them back.
[[gnu::cold]] inline std::string pack_strings(const Strings& lines) {
  std::string packed;
  for (const std::string& line : lines) packed += text({line.size(), ":", line});
  return packed;
}

[[gnu::cold]] inline Strings unpack_strings(std::string_view packed) {
  Strings lines;
  while (!packed.empty()) {
    const auto length = static_cast<std::size_t>(take_number(packed, ':'));
    lines.emplace_back(packed.substr(0, length));
    packed.remove_prefix(lines.back().size());
  }
  return lines;
}

[[gnu::cold]] inline std::string hex(std::uint64_t number) {
  std::string digits(16, '0');
  for (std::size_t i = 16; i-- > 0; number >>= 4U) digits[i] = "0123456789abcdef"[number & 15U];
  return digits;
}

/// A number that no other call, in any process, returns. It leaves Torch's generators alone.
[[gnu::cold]] inline std::uint64_t nonce() {
  std::uint64_t number = 0;
  if (::getentropy(&number, sizeof number) != 0) fail({"the system gives no random numbers"});
  return number;
}

/// One write, so that the lines of several ranks do not mix.
[[gnu::cold]] inline void warn(std::initializer_list<Piece> pieces) {
  std::fputs(text({"lockstep: ", text(pieces), "\n"}).c_str(), stderr);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a collective is for. Ranks whose labels differ get an error instead of a result.
struct Label {
  const char* what = "";
  std::int64_t step = -1;                           // Counted from 1; negative outside a step.
  std::uint64_t facts = 0;                          // A hash of all else that the ranks must agree on...
  const std::function<Strings()>* spell = nullptr;  // ...and the same in words, asked for only after a mismatch.
};

/// An operation in place on one flat, contiguous tensor.
struct Collective {
  enum class Kind : std::uint8_t {
    all_reduce,      // Every rank gets the same sum, bit for bit.
    reduce_scatter,  // Every rank gets the sum of its own part; the other parts become unspecified.
    all_gather,      // Every rank gets the others' parts. If one part is everything, that is a broadcast.
  };

  Kind kind = Kind::all_reduce;
  at::Tensor flat;
  Label label;
  at::IntArrayRef bounds = {};  // Rank r's part is [bounds[r], bounds[r + 1]). Read during `submit` only.

  std::uint64_t signature() const {
    Hash hash;
    hash.bytes(label.what).word(label.step).word(label.facts).word(static_cast<std::uint64_t>(kind));
    hash.word(static_cast<std::uint64_t>(flat.scalar_type())).word(flat.numel());
    for (const std::int64_t bound : bounds) hash.word(bound);
    return hash.value();
  }

  [[gnu::cold]] std::string purpose() const {
    return label.step < 0 ? label.what : text({label.what, " at step ", label.step});
  }
};

class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts a collective. Its tensor is the transport's until `finish` returns.
  virtual void submit(const Collective& collective) = 0;

  /// Joins all that was submitted. On a GPU that orders the current stream, and may leave the host running ahead.
  virtual void finish() = 0;

  /// Whether work goes on between `submit` and `finish`.
  virtual bool overlaps() const = 0;

  /// Whether it notices by itself that ranks submit different collectives.
  virtual bool compares_labels() const { return true; }

  /// Whether it works in place on tensors from `shared_zeros`.
  virtual bool shares_memory() const { return false; }

  /// The job has failed: gives up whatever is in flight, so that the destructor does not wait for it.
  virtual void abandon() noexcept {}
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/comm/watch.hpp
// The job's notice board. It lives in the c10d store, apart from the transports, so it works when they do not.

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Clock = std::chrono::steady_clock;
using StorePointer = c10::intrusive_ptr<c10d::Store>;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline std::chrono::milliseconds milliseconds(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

/// Sleeps between looks at the store: briefly at first, then up to a tenth of a second.
inline void back_off(Clock::time_point start) {
  std::this_thread::sleep_for(milliseconds(std::min(seconds_since(start) / 10, 0.1)));
}

class Watch {
 public:
  /// Without a store, failures stay on this rank.
  Watch(StorePointer store, int rank, double timeout) : store_(std::move(store)), rank_(rank), timeout_(timeout) {}

  int rank() const { return rank_; }
  double timeout() const { return timeout_; }

  /// Null if there is none, or if its host has gone.
  const StorePointer& store() const { return store_; }
  bool store_lost() const { return store_lost_; }

  [[gnu::cold]] void post(const std::string& key, const std::string& value) {
    try {
      if (store_) store_->set(key, value);
    } catch (const std::exception&) {
      lose_store();
    }
  }

  [[gnu::cold]] std::optional<std::string> read(const std::string& key) {
    try {
      if (store_ && store_->check({key})) return store_->get_to_str(key);
    } catch (const std::exception&) {
      lose_store();
    }
    return std::nullopt;
  }

  /// Waits for another rank to post `key`.
  [[gnu::cold]] std::string await(const std::string& key, int from, const char* what) {
    for (const auto start = Clock::now();; back_off(start)) {
      if (auto value = read(key)) return *value;
      look_for_failure();
      if (store_lost_) fail_job(text({"rank 0, which holds the job's store, ended during ", what}));
      if (seconds_since(start) > timeout_) fail_job(timed_out(what, text({"rank ", from})));
    }
  }

  [[gnu::cold]] std::string timed_out(const std::string& what, const std::string& whom) const {
    return text(
        {"rank ", rank_, " timed out after ", timeout_, " s (LOCKSTEP_TIMEOUT) in ", what, ", waiting for ", whom});
  }

  /// The job's first cause of failure, as far as this rank knows; empty if none.
  const std::string& failure() const { return failure_; }

  /// Fails the job. If another rank was first, its cause stands.
  [[gnu::cold]] void report(const std::string& cause) {
    if (!failure_.empty()) return;
    failure_ = cause;
    try {
      if (store_) failure_ = store_->compareSet("failure", "", cause);
    } catch (const std::exception&) {
      lose_store();
    }
  }

  [[noreturn, gnu::cold]] void fail_job(const std::string& cause) {
    report(cause);
    throw Error(failure_);
  }

  [[gnu::cold]] void look_for_failure() {
    if (const auto cause = read("failure")) fail_job(*cause);
  }

  /// Counts a collective among the block of `size` consecutive ranks, and returns how many came before it.
  std::int64_t issue(int size) {
    if (issued_.size() <= static_cast<std::size_t>(size)) issued_.resize(size + 1);
    return issued_[size]++;
  }

  std::int64_t issued(std::int64_t size) const {
    return static_cast<std::size_t>(size) < issued_.size() ? issued_[size] : 0;
  }

  /// Tells the others where this rank stands: `state`, then its count of collectives in each block.
  [[gnu::cold]] void post_note(const std::string& state) {
    std::string counts;
    for (std::size_t size = 0; size < issued_.size(); ++size) {
      if (issued_[size] > 0) counts += text({size, " ", issued_[size], " "});
    }
    post(text({"note/", rank_}), text({counts, "\n", state}));
  }

 private:
  void lose_store() {
    store_.reset();
    store_lost_ = true;
  }

  StorePointer store_;
  int rank_;
  double timeout_;
  bool store_lost_ = false;
  std::string failure_;
  std::vector<std::int64_t> issued_;
};

/// Consecutive ranks that communicate: the world, or one of its equal parts.
struct Block {
  int first = 0;
  int size = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What this rank has handed to collectives so far. `bytes` is their payload; how much of it crosses a wire depends on
/// the transport and the number of ranks.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

namespace detail {

class Communicator {
 public:
  /// A rank on its own needs no transport. `gpu`, if given, takes the tensors that are not on the CPU.
  Communicator(Watch& watch, Traffic& traffic, Block block, std::unique_ptr<Transport> host,
               std::unique_ptr<Transport> gpu)
      : watch_(watch), traffic_(traffic), block_(block), host_(std::move(host)), gpu_(std::move(gpu)) {}

  int rank() const { return watch_.rank() - block_.first; }
  int size() const { return block_.size; }
  bool communicates() const { return host_ || gpu_; }
  bool overlaps(at::Device device) const { return communicates() && transport_for(device).overlaps(); }
  bool shares_memory() const { return host_ && host_->shares_memory(); }

  void submit(const Collective& collective) {
    if (!communicates()) return;
    guarded(collective.label, [&] {
      Transport& transport = transport_for(collective.flat.device());
      // The first label of a batch stands for the rest, which follow from the same facts.
      if (!transport.compares_labels() && !std::exchange(compared_, true)) compare_labels(collective);
      hand_over(transport, collective);
    });
  }

  void finish() {
    if (!communicates()) return;
    guarded({"joining collectives"}, [&] {
      if (host_) host_->finish();
      if (gpu_) gpu_->finish();
    });
    compared_ = false;
  }

  void all_reduce(const at::Tensor& flat, const Label& label) {
    submit({Collective::Kind::all_reduce, flat, label});
    finish();
  }

  /// Sums numbers of the host in place.
  void all_reduce(std::vector<double>& numbers, const Label& label) {
    all_reduce(at::from_blob(numbers.data(), {static_cast<std::int64_t>(numbers.size())}, at::kDouble), label);
  }

  void all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label) {
    submit({Collective::Kind::all_gather, flat, label, bounds});
    finish();
  }

  void broadcast(const at::Tensor& flat, int root, const Label& label) {
    std::vector<std::int64_t> bounds(size() + 1, flat.numel());
    std::fill_n(bounds.begin(), root + 1, 0);
    all_gather(flat, bounds, label);
  }

  bool any(bool flag, const Label& label) {
    std::vector<double> flags{flag ? 1.0 : 0.0};
    all_reduce(flags, label);
    return flags[0] > 0;
  }

  void abandon() noexcept {
    if (gpu_) gpu_->abandon();
    if (host_) host_->abandon();
  }

 private:
  Transport& transport_for(at::Device device) const { return gpu_ && (!device.is_cpu() || !host_) ? *gpu_ : *host_; }

  /// After any error in a transport the ranks are out of step, so the job is over.
  void guarded(const Label& label, c10::function_ref<void()> action) {
    if (!watch_.failure().empty()) fail({"the world has failed: ", watch_.failure()});
    try {
      action();
    } catch (...) {
      watch_.fail_job(text({"rank ", watch_.rank(), " failed in ", label.what, ": ", current_cause()}));
    }
  }

  void hand_over(Transport& transport, const Collective& collective) {
    ++traffic_.collectives;
    traffic_.bytes += static_cast<std::int64_t>(collective.flat.nbytes());
    transport.submit(collective);
  }

  /// For backends that would mix different operations: a small one of fixed size goes first, by the host if it can.
  [[gnu::cold]] void compare_labels(const Collective& collective) {
    const auto signature = static_cast<std::int64_t>(collective.signature() >> 24U);
    Collective check{Collective::Kind::all_reduce, at::full({1}, signature, at::kLong), collective.label};
    check.label.facts = collective.signature();
    Transport& transport = transport_for(at::kCPU);
    hand_over(transport, check);
    transport.finish();
    if (*check.flat.const_data_ptr<std::int64_t>() == signature * size()) return;
    watch_.fail_job(text(
        {"ranks disagree on the operation, step or layout: rank ", watch_.rank(), " is in ", collective.purpose()}));
  }

  Watch& watch_;
  Traffic& traffic_;
  Block block_;
  std::unique_ptr<Transport> host_;
  std::unique_ptr<Transport> gpu_;
  bool compared_ = false;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/comm/wait.hpp
// Why a collective does not complete: a failed, departed, disagreeing or stalled rank, or only a slow one.

#include <algorithm>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Names the first line in which two ranks' facts differ; empty if there is none.
[[gnu::cold]] inline std::string first_difference(int rank_a, const Strings& a, int rank_b, const Strings& b) {
  const auto [line_a, line_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  if (line_a == a.end() && line_b == b.end()) return {};
  return text({"rank ", rank_a, " has ", line_a == a.end() ? "nothing more" : line_a->c_str(), ", but rank ", rank_b,
               " has ", line_b == b.end() ? "nothing more" : line_b->c_str()});
}

/// One rank's wait for one collective. It costs nothing unless the wait is long.
class Wait {
 public:
  Wait(Watch& watch, Block block, std::int64_t sequence, std::uint64_t signature, const Collective& collective)
      : watch_(watch), block_(block), sequence_(sequence), signature_(signature), collective_(collective) {}

  /// To be called about ten times a second while waiting. Throws when waiting has become pointless.
  [[gnu::cold]] void check() {
    watch_.look_for_failure();
    const double waited = seconds_since(start_);
    if (waited > std::min(1.0, watch_.timeout() / 4)) compare_notes();
    if (waited > watch_.timeout()) watch_.fail_job(watch_.timed_out(collective_.purpose(), absent()));
  }

  /// The transport has seen that the labels differ.
  [[noreturn, gnu::cold]] void mismatched() { investigate(text({"ranks disagree in ", collective_.purpose()})); }

  /// The transport has seen `rank` end.
  [[noreturn, gnu::cold]] void lost(int rank) {
    // A launcher that knows how it ended says so within moments.
    investigate(text({"rank ", rank, " exited or was killed", while_waiting()}), 0.3);
  }

  /// The transport has failed, and does not know whose fault that is.
  [[noreturn, gnu::cold]] void broken(const std::string& reason) {
    listen(2.0);
    watch_.fail_job(text({"lost contact with ", absent(), while_waiting(), ": ", reason}));
  }

 private:
  struct Note {
    std::string counts;
    std::int64_t block = 0;  // The size of the block that the rank waits in, or 0 if it has left.
    std::int64_t sequence = 0;
    std::string signature;
    std::string purpose;

    std::int64_t issued(int size) const {
      for (std::string_view rest = counts; !rest.empty();) {
        const bool found = take_number(rest) == size;
        const std::int64_t count = take_number(rest);
        if (found) return count;
      }
      return 0;
    }
  };

  std::string while_waiting() const {
    return text({" while rank ", watch_.rank(), " waited in ", collective_.purpose()});
  }

  [[noreturn, gnu::cold]] void investigate(const std::string& otherwise, double seconds = 3.0) {
    listen(seconds);
    watch_.fail_job(otherwise);
  }

  /// Gives a better cause some time to appear.
  [[gnu::cold]] void listen(double seconds) {
    for (const auto start = Clock::now(); watch_.store() && seconds_since(start) < seconds; back_off(start)) {
      watch_.look_for_failure();
      compare_notes();
    }
  }

  [[gnu::cold]] std::optional<Note> note_of(int rank) {
    const auto posted = watch_.read(text({"note/", rank}));
    if (!posted) return std::nullopt;
    std::string_view rest = *posted;
    return Note{.counts = std::string(take_until(rest, '\n')),
                .block = take_number(rest),
                .sequence = take_number(rest),
                .signature = std::string(take_until(rest, ' ')),
                .purpose = std::string(rest)};
  }

  /// Looks at a few ranks each time, so that a large job does not flood the store.
  [[gnu::cold]] void compare_notes() {
    if (!std::exchange(noted_, true)) {
      watch_.post_note(text({block_.size, " ", sequence_, " ", hex(signature_), " ", collective_.purpose()}));
    }
    for (int looks = std::min(block_.size, 16); looks > 0; --looks) {
      const int peer = block_.first + (watch_.rank() + ++turn_) % block_.size;
      if (peer == watch_.rank()) continue;
      if (const auto note = note_of(peer)) compare(peer, *note);
    }
  }

  [[gnu::cold]] void compare(int peer, const Note& note) {
    const bool behind = note.issued(block_.size) <= sequence_;
    if (note.block <= 0) {
      if (behind) watch_.fail_job(text({"rank ", peer, " left the job", while_waiting()}));
      return;
    }
    const bool differs = note.block == block_.size && note.sequence == sequence_ && note.signature != hex(signature_);
    const bool waits_for_us =
        peer / note.block == watch_.rank() / note.block && watch_.issued(note.block) <= note.sequence;
    if (differs || (behind && waits_for_us)) disagree(peer, note.purpose);
  }

  [[noreturn, gnu::cold]] void disagree(int peer, const std::string& theirs) {
    const std::string ours = collective_.purpose();
    if (theirs != ours) {
      watch_.fail_job(
          text({"ranks disagree: rank ", watch_.rank(), " is in ", ours, ", but rank ", peer, " is in ", theirs}));
    }
    Strings facts = collective_.label.spell ? (*collective_.label.spell)() : Strings{};
    facts.push_back(text({collective_.flat.numel(), " elements of ", c10::toString(collective_.flat.scalar_type())}));
    watch_.post(text({"facts/", watch_.rank()}), pack_strings(facts));

    std::string difference;
    for (const auto start = Clock::now(); seconds_since(start) < 2; back_off(start)) {
      watch_.look_for_failure();
      if (const auto posted = watch_.read(text({"facts/", peer}))) {
        difference = first_difference(watch_.rank(), facts, peer, unpack_strings(*posted));
        break;
      }
    }
    if (difference.empty()) difference = text({"ranks ", watch_.rank(), " and ", peer, " pass different arguments"});
    watch_.fail_job(text({"ranks disagree in ", ours, ": ", difference}));
  }

  /// The ranks that have not said that they are in this collective, or past it.
  [[gnu::cold]] std::string absent() {
    std::string ranks;
    int named = 0;
    for (int peer = block_.first; watch_.store() && peer < block_.first + block_.size && named < 8; ++peer) {
      const auto note = note_of(peer);
      if (peer == watch_.rank() || (note && note->issued(block_.size) > sequence_)) continue;
      ranks += text({named++ > 0 ? ", " : "", "rank ", peer});
    }
    if (watch_.store_lost()) return "rank 0, which holds the job's store";
    return named > 0 ? ranks : "another rank";
  }

  Watch& watch_;
  Block block_;
  std::int64_t sequence_;
  std::uint64_t signature_;
  const Collective& collective_;
  Clock::time_point start_ = Clock::now();
  bool noted_ = false;
  int turn_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Every rank's number, by rank.
[[gnu::cold]] inline std::vector<std::int64_t> gather_numbers(Communicator& group, std::int64_t own,
                                                              const Label& label) {
  std::vector<std::int64_t> all(group.size());
  all[group.rank()] = own;
  group.all_reduce(at::from_blob(all.data(), {group.size()}, at::kLong), label);
  return all;
}

/// Every rank's bytes, by rank.
[[gnu::cold]] inline Strings gather_text(Communicator& group, std::string_view own, const Label& label) {
  std::vector<std::int64_t> bounds{0};
  for (const std::int64_t length : gather_numbers(group, static_cast<std::int64_t>(own.size()), label)) {
    bounds.push_back(bounds.back() + length);
  }
  std::string joined(bounds.back(), '\0');
  own.copy(joined.data() + bounds[group.rank()], own.size());
  if (!joined.empty()) group.all_gather(at::from_blob(joined.data(), {bounds.back()}, at::kByte), bounds, label);

  Strings all;
  for (int rank = 0; rank < group.size(); ++rank)
    all.push_back(joined.substr(bounds[rank], bounds[rank + 1] - bounds[rank]));
  return all;
}

/// Throws on every rank, naming the first difference, unless all ranks have the same facts.
[[gnu::cold]] inline void agree(Communicator& group, const Strings& facts, const Label& label, const char* complaint) {
  const std::string packed = pack_strings(facts);
  const auto hashes = gather_numbers(group, static_cast<std::int64_t>(Hash().bytes(packed).value()), label);
  int odd = 0;
  while (odd < group.size() && hashes[odd] == hashes[0]) ++odd;
  if (odd == group.size()) return;
  const Strings all = gather_text(group, group.rank() == 0 || group.rank() == odd ? packed : "", label);
  fail({complaint, ": ", first_difference(0, unpack_strings(all[0]), odd, unpack_strings(all[odd]))});
}

/// Runs local work on every rank. If it throws on any, it throws on all, with the lowest such rank's cause.
[[gnu::cold]] inline void run_on_all_ranks(Communicator& group, const Label& label, c10::function_ref<void()> work) {
  std::string cause;
  try {
    work();
  } catch (...) {
    cause = "." + current_cause();
  }
  const Strings causes = gather_text(group, cause, label);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (causes[rank].empty()) continue;
    const bool everywhere = std::count(causes.begin(), causes.end(), causes[rank]) == group.size();
    fail({std::string_view(causes[rank]).substr(1), everywhere ? "" : text({" (on rank ", rank, ")"})});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/comm/job.hpp
// All that a World owns.

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <memory>
#include <string>

// ---- lockstep/comm/backends.hpp
// Making c10d's Gloo and NCCL backends.

#include <memory>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

// ---- lockstep/comm/c10d.hpp
// The transport over any c10d backend: Gloo, NCCL or the user's own.

#include <ATen/ATen.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

class C10dTransport final : public Transport {
 public:
  /// How backends differ.
  struct Manner {
    /// Makes the next operation match only those with the same tag, if the backend can.
    void (*tag)(c10d::Backend&, std::uint32_t) = nullptr;
    /// Whether its reduce-scatter really sends less than an all-reduce.
    bool scatters = true;
    /// The one GPU whose tensors it takes, if it works on streams.
    std::optional<at::Device> stream_device = std::nullopt;
    /// Whether shutting it down is our job.
    bool owned = true;
  };

  C10dTransport(BackendPointer backend, Manner manner, Watch& watch, Block block)
      : backend_(std::move(backend)),
        manner_(manner),
        watch_(watch),
        block_(block),
        rank_(watch.rank() - block.first) {}

  ~C10dTransport() override {
    try {
      if (backend_ && manner_.owned) backend_->shutdown();
    } catch (...) {
      warn({"while shutting down: ", current_cause()});
    }
  }

  void submit(const Collective& collective) override {
    Flight& flight = flights_.emplace_back();
    flight.collective = {collective.kind, collective.flat, collective.label};
    flight.signature = collective.signature();
    flight.sequence = manner_.stream_device ? 0 : watch_.issue(block_.size);
    // An operation outlives a failed wait, and so must not be left with memory that the caller only lent.
    const bool lent = collective.flat.storage().data_ptr().get_context() == nullptr;
    flight.flat = collective.flat.to(manner_.stream_device.value_or(collective.flat.device()),
                                     collective.flat.scalar_type(), /*non_blocking=*/false, /*copy=*/lent);

    if (collective.kind == Collective::Kind::all_reduce) {
      std::vector<at::Tensor> tensors{flight.flat};
      flight.works.push_back(tagged(flight).allreduce(tensors));
    } else if (collective.kind == Collective::Kind::reduce_scatter) {
      reduce_scatter(flight, collective.bounds);
    } else {
      all_gather(flight, collective.bounds);
    }
  }

  void finish() override {
    for (Flight& flight : flights_) {
      for (const auto& work : flight.works) join(flight, *work);
      if (flight.received.defined())
        at::sum_out(flight.own, flight.received.view({block_.size, flight.own.numel()}), 0);
      if (!flight.flat.is_same(flight.collective.flat)) flight.collective.flat.copy_(flight.flat);
    }
    flights_.clear();
  }

  bool overlaps() const override { return true; }
  bool compares_labels() const override { return manner_.tag != nullptr; }

  void abandon() noexcept override {
    if (!manner_.owned && watch_.failure().empty()) return;
    try {
      if (backend_ && manner_.stream_device) backend_->abort();
    } catch (...) {
      warn({"while aborting: ", current_cause()});
    }
    // Its destructor would wait for operations that can no longer complete.
    static_cast<void>(backend_.release());
  }

 private:
  /// Holds every tensor of an operation until it is joined, so none is freed while another stream or thread uses it.
  struct Flight {
    Collective collective;
    std::uint64_t signature = 0;
    std::int64_t sequence = 0;
    at::Tensor flat;
    at::Tensor own;
    at::Tensor received;
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
  };

  c10d::Backend& tagged(const Flight& flight) {
    // The low bits keep apart equal operations that are in flight together.
    if (manner_.tag) manner_.tag(*backend_, static_cast<std::uint32_t>(flight.signature << 8U) | tags_++);
    return *backend_;
  }

  static std::vector<std::int64_t> lengths(at::IntArrayRef bounds) {
    std::vector<std::int64_t> all(bounds.size() - 1);
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = bounds[i + 1] - bounds[i];
    return all;
  }

  static bool even(const std::vector<std::int64_t>& parts) {
    return std::equal(parts.begin() + 1, parts.end(), parts.begin());
  }

  void reduce_scatter(Flight& flight, at::IntArrayRef bounds) {
    std::vector<std::int64_t> parts = lengths(bounds);
    flight.own = flight.flat.narrow(0, bounds[rank_], parts[rank_]);
    if (manner_.scatters && even(parts)) {
      flight.works.push_back(tagged(flight)._reduce_scatter_base(flight.own, flight.flat));
      return;
    }
    std::vector<std::int64_t> incoming(block_.size, parts[rank_]);
    flight.received = at::empty({block_.size * parts[rank_]}, flight.flat.options());
    flight.works.push_back(tagged(flight).alltoall_base(flight.received, flight.flat, incoming, parts));
  }

  void all_gather(Flight& flight, at::IntArrayRef bounds) {
    const std::vector<std::int64_t> parts = lengths(bounds);
    if (manner_.scatters && even(parts)) {
      flight.own = flight.flat.narrow(0, bounds[rank_], parts[rank_]);
      flight.works.push_back(tagged(flight)._allgather_base(flight.flat, flight.own));
      return;
    }
    // Gloo's all-gather goes through a copy of everything; its broadcast works in place.
    for (int rank = 0; rank < block_.size; ++rank) {
      if (parts[rank] == 0) continue;
      std::vector<at::Tensor> part{flight.flat.narrow(0, bounds[rank], parts[rank])};
      c10d::BroadcastOptions options;
      options.rootRank = rank;
      flight.works.push_back(tagged(flight).broadcast(part, options));
    }
  }

  void join(const Flight& flight, c10d::Work& work) {
    if (manner_.stream_device) {
      work.wait();  // Orders the streams. Given a timeout, it would block the host.
      return;
    }
    Wait wait(watch_, block_, flight.sequence, flight.signature, flight.collective);
    for (bool over = false;;) {
      try {
        work.wait(std::chrono::milliseconds(100));
        return;
      } catch (const std::exception&) {
        // Running out of time throws too. Only a throw from work already over is its own.
        if (over) wait.broken(current_cause());
      }
      over = work.isCompleted();
      if (!over) wait.check();
    }
  }

  BackendPointer backend_;
  Manner manner_;
  Watch& watch_;
  Block block_;
  int rank_;
  std::uint8_t tags_ = 0;
  std::vector<Flight> flights_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

#if LOCKSTEP_WITH_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#endif
#if LOCKSTEP_WITH_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store for one backend. All members meet first, since a backend's own waits cannot be interrupted by a failure.
[[gnu::cold]] inline StorePointer meet_for(const char* backend, Watch& watch, Block block) {
  const std::string key = text({backend, "/", block.first, "+", block.size, "/"});
  watch.post(text({key, watch.rank()}), "here");
  for (int peer = block.first; peer < block.first + block.size; ++peer)
    watch.await(text({key, peer}), peer, "connecting");
  return c10::make_intrusive<c10d::PrefixStore>(key, watch.store());
}

/// A backend's own timeout is only a last resort: ours comes first, and explains more.
inline std::chrono::milliseconds last_resort(const Watch& watch) { return milliseconds(watch.timeout() + 30); }

#if LOCKSTEP_WITH_GLOO

/// Gloo pairs operations by a counter, and so would add up whatever two ranks send. With a hash of the label in that
/// counter, different operations never pair, at no cost in messages.
struct GlooCounter : c10d::ProcessGroupGloo {
  static void set(c10d::Backend& backend, std::uint32_t tag) {
    static_cast<c10d::ProcessGroupGloo&>(backend).*(&GlooCounter::collectiveCounter_) = tag;
  }
};

[[gnu::cold]] inline std::unique_ptr<Transport> connect_gloo(Watch& watch, Block block, bool loopback) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  try {
    options = loopback ? Gloo::Options::create(last_resort(watch)) : Gloo::Options::create_default(last_resort(watch));
    if (loopback) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  } catch (const std::exception&) {
    watch.fail_job(text(
        {"rank ", watch.rank(), " has no network interface for Gloo; check GLOO_SOCKET_IFNAME: ", current_cause()}));
  }
  auto gloo =
      c10::make_intrusive<Gloo>(meet_for("gloo", watch, block), watch.rank() - block.first, block.size, options);
  return std::make_unique<C10dTransport>(
      std::move(gloo), C10dTransport::Manner{.tag = GlooCounter::set, .scatters = false}, watch, block);
}

#else

inline std::unique_ptr<Transport> connect_gloo(Watch&, Block, bool) {
  fail(
      {"this job needs Gloo, and this build has none; link the CMake target lockstep::lockstep, with a LibTorch that "
       "has it"});
}

#endif
#if LOCKSTEP_WITH_NCCL

[[gnu::cold]] inline std::unique_ptr<Transport> connect_nccl(Watch& watch, Block block, at::Device device) {
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = last_resort(watch);
  options->group_name = text({"lockstep-", block.first, "+", block.size});
  for (int rank = block.first; rank < block.first + block.size; ++rank) options->global_ranks_in_group.push_back(rank);
  auto nccl = c10::make_intrusive<c10d::ProcessGroupNCCL>(meet_for("nccl", watch, block), watch.rank() - block.first,
                                                          block.size, options);
  return std::make_unique<C10dTransport>(std::move(nccl), C10dTransport::Manner{.stream_device = device}, watch, block);
}

#else

inline std::unique_ptr<Transport> connect_nccl(Watch&, Block, at::Device) { fail({"this build has no NCCL"}); }

#endif

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/comm/shm/transport.hpp
// The transport for ranks on one machine.

#include <ATen/ATen.h>

#include <memory>

// ---- lockstep/comm/shm/exchange.hpp
// The shared-memory protocol, on raw bytes.
//
// Every rank posts where its data lies, and all meet. Each then works on its own slice of everyone's data, and all meet
// again. Data that is not in a segment passes through the rank's staging area, one chunk between each two meetings.

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <vector>

// ---- lockstep/comm/shm/barrier.hpp
// A barrier in shared memory, on which ranks spin briefly and then sleep.

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Zeroed memory is a valid barrier. std::barrier and atomic::wait do not work between processes, nor time out.
class alignas(64) Barrier {
 public:
  /// Returns the ticket for `passed`.
  std::uint32_t arrive(int ranks) {
    const std::uint32_t ticket = generation_.load();
    if (arrived_.fetch_add(1) + 1 == ranks) {
      arrived_.store(0);
      generation_.fetch_add(1);
      if (sleepers_.load() > 0) ::syscall(SYS_futex, &generation_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    return ticket;
  }

  bool passed(std::uint32_t ticket) const { return generation_.load() != ticket; }

  /// Waking from sleep takes longer than a small model's whole reduction, so a rank with a core to itself spins first.
  void spin(std::uint32_t ticket) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (!passed(ticket) && std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < 64 && !passed(ticket); ++i) relax();
    }
  }

  /// Sleeps for a tenth of a second at most.
  void sleep(std::uint32_t ticket) {
    const timespec limit{.tv_sec = 0, .tv_nsec = 100'000'000};
    sleepers_.fetch_add(1);
    ::syscall(SYS_futex, &generation_, FUTEX_WAIT, ticket, &limit, nullptr, 0);
    sleepers_.fetch_sub(1);
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<std::uint32_t> generation_;
  std::atomic<int> arrived_;
  std::atomic<int> sleepers_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/comm/shm/segment.hpp
// Memory that other processes of the same user can map.
//
// A segment is a memfd, which peers open through /proc. It has no name in any file system, so nothing is left behind
// however the job ends, two jobs cannot meet, and the size of /dev/shm does not limit it.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <string>

// ---- lockstep/support/file.hpp
// File descriptors, and writes that survive a kill or a power cut.

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string last_system_error() { return std::generic_category().message(errno); }

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// An open file whose errors name its path.
class File {
 public:
  File(std::string path, int flags) : path_(std::move(path)), file_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    if (!file_) refuse("open");
  }

  /// Fills `into`, and returns less than `bytes` only at the end of the file.
  std::size_t read(char* into, std::size_t bytes) {
    std::size_t done = 0;
    while (done < bytes) {
      const ssize_t got = ::read(file_.get(), into + done, bytes - done);
      if (got == 0) break;
      if (got < 0 && errno != EINTR) refuse("read");
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return done;
  }

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t put = ::write(file_.get(), bytes.data(), bytes.size());
      if (put < 0 && errno != EINTR) refuse("write");
      if (put > 0) bytes.remove_prefix(static_cast<std::size_t>(put));
    }
  }

  /// Waits until the contents are on the disk. For a folder, those are its names.
  void sync() {
    if (::fsync(file_.get()) != 0 && errno != EINVAL) refuse("flush");
  }

 private:
  [[noreturn]] void refuse(const char* action) const {
    fail({"cannot ", action, " ", path_, ": ", last_system_error()});
  }

  std::string path_;
  Descriptor file_;
};

/// Gives the finished file `draft` its final name, atomically and durably. Both lie in one folder.
inline void publish(const std::string& draft, const std::string& path) {
  File(draft, O_RDONLY).sync();
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail({"cannot write ", path, ": ", last_system_error()});
  const std::size_t slash = path.rfind('/');
  File(slash == std::string::npos ? "." : path.substr(0, slash + 1), O_RDONLY).sync();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All that a peer needs to map a segment.
struct Address {
  std::uint64_t id = 0;  // Descriptors are reused; this is not.
  std::size_t bytes = 0;
  int process = 0;
  int descriptor = -1;

  std::string path() const { return text({"/proc/", process, "/fd/", descriptor}); }
};

[[gnu::cold]] inline Descriptor anonymous_file() {
  Descriptor file(::memfd_create("lockstep", MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0)
    fail({"cannot create shared memory: ", last_system_error()});
  return file;
}

class Segment {
 public:
  /// Creates a zeroed segment. Its pages are reserved now, so a shortage is an error here and never a bus error later.
  [[gnu::cold]] explicit Segment(std::size_t bytes) : file_(anonymous_file()), owned_(true) {
    address_ = {.id = nonce() | 1U, .bytes = bytes, .process = ::getpid(), .descriptor = file_.get()};
    rlimit limit{};
    // Past this limit the kernel would send a signal.
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
      fail({"cannot reserve ", bytes, " bytes of shared memory: the limit on file size (ulimit -f) is lower"});
    }
    while (::fallocate(file_.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
      if (errno != EINTR) fail({"cannot reserve ", bytes, " bytes of shared memory: ", last_system_error()});
    }
    map();
  }

  /// Maps a peer's segment.
  [[gnu::cold]] explicit Segment(const Address& address)
      : file_(::open(address.path().c_str(), O_RDWR | O_CLOEXEC)), address_(address) {
    struct stat status{};
    if (!file_ || ::fstat(file_.get(), &status) != 0 || static_cast<std::size_t>(status.st_size) != address.bytes) {
      fail({"cannot open another rank's memory, ", address.path(), ": ", last_system_error()});
    }
    map();
  }

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  ~Segment() {
    // Peers keep their mappings, so the pages have to be given back explicitly.
    if (owned_ && address_.process == ::getpid()) ::madvise(data_, address_.bytes, MADV_REMOVE);
    ::munmap(data_, address_.bytes);
  }

  char* data() const { return data_; }
  const Address& address() const { return address_; }

  /// Lets the contents outlive this object, for as long as a peer maps them.
  void disown() { owned_ = false; }

  /// Holds mark number `index` until this object or its process ends, however that happens.
  void mark(int index) {
    struct flock lock = lock_for(index);
    if (::fcntl(file_.get(), F_OFD_SETLK, &lock) != 0) fail({"cannot lock shared memory: ", last_system_error()});
  }

  bool marked_by_another(int index) const {
    struct flock lock = lock_for(index);
    return ::fcntl(file_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  static struct flock lock_for(int index) {
    struct flock lock{};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = index;
    lock.l_len = 1;
    return lock;
  }

  void map() {
    void* const mapped = ::mmap(nullptr, address_.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (mapped == MAP_FAILED) fail({"cannot map ", address_.bytes, " bytes of shared memory: ", last_system_error()});
    data_ = static_cast<char*>(mapped);
  }

  Descriptor file_;
  Address address_;
  bool owned_ = false;
  char* data_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/support/streaming.hpp
// Copies that go past the caches. An ordinary store first fetches the line that it overwrites, which for a block that
// is too large to stay cached is a third of the traffic.

#include <cstdint>
#include <cstring>

// ---- lockstep/support/kernels.hpp
// Loops over raw memory. They use 16-byte vectors, which every 64-bit CPU has, so they need no -march flag and give
// the same bits on every machine and with any number of threads.

#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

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

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Smaller blocks are better left in the cache.
inline constexpr std::size_t streaming_bytes = std::size_t{512} * 1024;

inline void store_past_cache(Lanes<float>::Vector* to, Lanes<float>::Vector value) {
#if defined(__x86_64__) && defined(__clang__)
  using Aligned = float __attribute__((vector_size(16)));
  __builtin_nontemporal_store(static_cast<Aligned>(value), reinterpret_cast<Aligned*>(to));
#elif defined(__x86_64__)
  __builtin_ia32_movntps(reinterpret_cast<float*>(to), value);
#else
  *to = value;
#endif
}

/// Copies bytes as they are, or with `Scales` floats times `factor`.
template <bool Scales = false>
void stream_into(void* to, const void* from, std::size_t bytes, float factor = 1) {
  auto* const target = static_cast<char*>(to);
  const auto* const source = static_cast<const char*>(from);
  const auto plainly = [&](std::size_t begin, std::size_t end) {
    if constexpr (Scales) {
      scale_into(reinterpret_cast<float*>(target + begin), reinterpret_cast<const float*>(source + begin),
                 (end - begin) / sizeof(float), factor, false);
    } else if (begin < end) {
      std::memcpy(target + begin, source + begin, end - begin);
    }
  };
  if (bytes < streaming_bytes) return plainly(0, bytes);

  constexpr std::size_t line = 64;
  std::size_t i = -reinterpret_cast<std::uintptr_t>(to) % line;
  plainly(0, i);
  for (; i + line <= bytes; i += line) {
    Lanes<float>::Vector values[4];  // NOLINT(modernize-avoid-c-arrays)
    std::memcpy(values, source + i, line);
    auto* const lanes = reinterpret_cast<Lanes<float>::Vector*>(target + i);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) store_past_cache(lanes + k, Scales ? values[k] * factor : values[k]);
  }
  plainly(i, bytes);
#if defined(__x86_64__)
  __builtin_ia32_sfence();  // No other fence is sure to order these stores.
#endif
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Exchange {
 public:
  using Sum = void (*)(std::span<char* const>, std::span<char* const>, std::size_t, std::size_t);

  struct Request {
    std::uint64_t signature = 0;
    char* data = nullptr;
    std::size_t count = 0;
    std::size_t element_bytes = 1;
    const Segment* segment = nullptr;           // Where `data` lies, if it is shared.
    Sum sum = nullptr;                          // Without it, parts are gathered.
    std::span<const std::int64_t> bounds = {};  // Without them, all ranks get all sums.
  };

  /// Hears of whatever is not plain success. Any of these may throw; the first two must.
  struct Observer {
    virtual ~Observer() = default;
    virtual void mismatched() = 0;
    virtual void lost(int rank) = 0;
    virtual void waiting() = 0;
  };

  static constexpr std::size_t staging_bytes = std::size_t{256} * 1024;
  static std::size_t control_bytes(int ranks) { return sizeof(Barrier) + ranks * sizeof(Seat); }

  /// `control` is one zeroed segment that all ranks map. Each rank has marked its own number in it.
  Exchange(std::shared_ptr<Segment> control, int rank, int ranks, bool spin)
      : control_(std::move(control)), rank_(rank), ranks_(ranks), spin_(spin), chunks_(ranks) {}

  void run(const Request& request, Observer& observer) {
    Seat& own = seat(rank_);
    own.signature = request.signature;
    own.address = request.segment ? request.segment->address() : Address{};
    own.offset = request.segment ? request.data - request.segment->data() : 0;

    std::size_t chunk = staging_bytes / request.element_bytes;
    std::size_t begin = 0;
    do {
      char* const data = request.data + begin * request.element_bytes;
      const std::size_t staged = request.segment ? 0 : std::min(chunk, request.count - begin) * request.element_bytes;
      if (staged > 0) std::memcpy(own.staging, data, staged);
      meet(observer);
      if (begin == 0 && check_seats(request, observer)) chunk = request.count;

      const std::size_t end = std::min(begin + chunk, request.count);
      for (int rank = 0; rank < ranks_; ++rank) chunks_[rank] = locate(rank, begin * request.element_bytes, request);
      work(request, begin, end);
      meet(observer);
      if (staged > 0) std::memcpy(data, own.staging, staged);
      begin = end;
    } while (begin < request.count);
  }

 private:
  struct alignas(64) Seat {
    std::uint64_t signature;
    Address address;  // Its id is 0 if the data is staged.
    std::size_t offset;
    alignas(64) char staging[staging_bytes];  // NOLINT(modernize-avoid-c-arrays)
  };

  Barrier& barrier() const { return *reinterpret_cast<Barrier*>(control_->data()); }
  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(control_->data() + sizeof(Barrier))[rank]; }

  void meet(Observer& observer) {
    const std::uint32_t ticket = barrier().arrive(ranks_);
    if (spin_) barrier().spin(ticket);
    while (!barrier().passed(ticket)) {
      barrier().sleep(ticket);
      if (barrier().passed(ticket)) return;
      observer.waiting();
      for (int rank = 0; rank < ranks_; ++rank) {
        // A rank may pass and end between our two looks.
        if (rank != rank_ && !control_->marked_by_another(rank) && !barrier().passed(ticket)) observer.lost(rank);
      }
    }
  }

  /// Returns whether every rank's data is shared, so that one chunk will do.
  bool check_seats(const Request& request, Observer& observer) {
    bool shared = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (seat(rank).signature != request.signature) observer.mismatched();
      const Address& address = seat(rank).address;
      shared = shared && address.id != 0;
      if (rank != rank_ && address.id != 0) map_peer(rank, observer);
    }
    return shared;
  }

  void map_peer(int rank, Observer& observer) {
    const Address& address = seat(rank).address;
    std::unique_ptr<Segment>& mapped = peers_[key(rank)];
    if (mapped && mapped->address().id == address.id) return;
    try {
      mapped = std::make_unique<Segment>(address);
    } catch (const Error&) {
      if (!control_->marked_by_another(rank)) observer.lost(rank);
      throw;
    }
  }

  std::int64_t key(int rank) const { return std::int64_t{seat(rank).address.descriptor} * ranks_ + rank; }

  char* locate(int rank, std::size_t skip, const Request& request) {
    if (seat(rank).address.id == 0) return seat(rank).staging;
    return (rank == rank_ ? request.data : peers_[key(rank)]->data() + seat(rank).offset) + skip;
  }

  void work(const Request& request, std::size_t begin, std::size_t end) {
    const auto bound = [&](int rank) { return std::clamp<std::size_t>(request.bounds[rank], begin, end) - begin; };
    if (request.bounds.empty()) {
      // Slices are whole cache lines, so that no two ranks write to one.
      const std::size_t slice = ((end - begin) / ranks_ / 32 + 1) * 32;
      request.sum(chunks_, chunks_, std::min(slice * rank_, end - begin), std::min(slice * (rank_ + 1), end - begin));
    } else if (request.sum) {
      request.sum(chunks_, {&chunks_[rank_], 1}, bound(rank_), bound(rank_ + 1));
    } else {
      for (int rank = 0; rank < ranks_; ++rank) {
        const std::size_t from = bound(rank) * request.element_bytes;
        const std::size_t to = bound(rank + 1) * request.element_bytes;
        if (rank != rank_) stream_into(chunks_[rank_] + from, chunks_[rank] + from, to - from);
      }
    }
  }

  std::shared_ptr<Segment> control_;
  int rank_;
  int ranks_;
  bool spin_;
  std::vector<char*> chunks_;                               // Each rank's current chunk, as we see it.
  std::map<std::int64_t, std::unique_ptr<Segment>> peers_;  // A reused descriptor replaces its stale mapping.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline void delete_segment(void* segment) { delete static_cast<Segment*>(segment); }

/// A CPU tensor that peers can reach without a copy, or else an ordinary one, which will travel in chunks.
[[gnu::cold]] inline at::Tensor shared_zeros(std::int64_t count, at::ScalarType type) {
  try {
    auto* const segment = new Segment(std::max<std::size_t>(count * c10::elementSize(type), 1));
    return at::for_blob(segment->data(), {count}).context(segment, delete_segment).options(type).make_tensor();
  } catch (const Error&) {
    warn({current_cause(), "; working in chunks instead"});
    return at::zeros({count}, type);
  }
}

class ShmTransport final : public Transport {
 public:
  /// A collective over `block`. If any rank cannot take part, all return null, with the reason in `problem`.
  [[gnu::cold]] static std::unique_ptr<Transport> connect(Watch& watch, Block block, bool spin, std::string& problem) {
    const std::string key = text({"shm/", block.first, "+", block.size, "/"});
    const int rank = watch.rank() - block.first;
    Address address;
    if (rank > 0) {
      const std::string posted = watch.await(key + "address", block.first, "setting up shared memory");
      std::memcpy(&address, posted.data(), std::min(posted.size(), sizeof address));
    }

    std::shared_ptr<Segment> control;
    try {
      if (rank == 0) control = std::make_shared<Segment>(Exchange::control_bytes(block.size));
      if (rank > 0) control = std::make_shared<Segment>(address);
      control->disown();
      control->mark(rank);
      address = control->address();
    } catch (const Error&) {
      problem = current_cause();
    }
    if (rank == 0) watch.post(key + "address", std::string(reinterpret_cast<const char*>(&address), sizeof address));

    watch.post(text({key, rank}), "." + std::exchange(problem, ""));
    for (int peer = 0; peer < block.size; ++peer) {
      const std::string theirs = watch.await(text({key, peer}), block.first + peer, "setting up shared memory");
      if (problem.empty()) problem = theirs.substr(1);
    }
    if (!problem.empty()) return nullptr;
    return std::make_unique<ShmTransport>(watch, block, Exchange(std::move(control), rank, block.size, spin));
  }

  ShmTransport(Watch& watch, Block block, Exchange exchange)
      : watch_(watch), block_(block), exchange_(std::move(exchange)) {}

  void submit(const Collective& collective) override {
    const at::Tensor host = collective.flat.is_cpu() ? collective.flat : collective.flat.cpu();
    const Exchange::Request request{
        .signature = collective.signature(),
        .data = static_cast<char*>(host.mutable_data_ptr()),
        .count = static_cast<std::size_t>(host.numel()),
        .element_bytes = host.itemsize(),
        .segment = host.numel() > 0 ? host.storage().data_ptr().cast_context<Segment>(delete_segment) : nullptr,
        .sum = collective.kind == Collective::Kind::all_gather ? nullptr : sum_for(host.scalar_type()),
        .bounds = {collective.bounds.data(), collective.bounds.size()}};
    Observer observer(Wait(watch_, block_, watch_.issue(block_.size), request.signature, collective), block_.first);
    exchange_.run(request, observer);
    if (!collective.flat.is_cpu()) collective.flat.copy_(host);
  }

  void finish() override {}

  /// The ranks' own cores do the adding, so starting early would only make them wait for each other more often.
  bool overlaps() const override { return false; }
  bool shares_memory() const override { return true; }

 private:
  struct Observer final : Exchange::Observer {
    Observer(const Wait& wait, int first) : wait(wait), first(first) {}
    void mismatched() override { wait.mismatched(); }
    void lost(int rank) override { wait.lost(first + rank); }
    void waiting() override { wait.check(); }

    Wait wait;
    int first;
  };

  static Exchange::Sum sum_for(at::ScalarType type) {
    if (type == at::kFloat) return sum_into<float>;
    if (type == at::kDouble) return sum_into<double>;
    if (type == at::kLong) return sum_into<std::uint64_t>;  // The same bits, and it may wrap.
    if (type == at::kBFloat16) return sum_into<at::BFloat16>;
    if (type == at::kHalf) return sum_into<at::Half>;
    fail({"cannot add tensors of ", c10::toString(type)});
  }

  Watch& watch_;
  Block block_;
  Exchange exchange_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/launch/choice.hpp
// Which backend and device a job uses. Every rank decides alone, from the same roster, and so decides the same.

#include <c10/core/Device.h>

#include <set>
#include <string>

// ---- lockstep/launch/rendezvous.hpp
// Ranks introduce themselves, and learn who runs where.

#include <sys/stat.h>
#include <torch/cuda.h>

#include <array>
#include <string>
#include <vector>

// ---- lockstep/launch/environment.hpp
// What the environment says about this process's place in a job.

#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Sums of this many one-byte digits are exact in a float, which the tally relies on.
inline constexpr int max_ranks = 65536;

/// Where a launcher put this process.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = -1;  // Negative where the launcher does not say.
  int local_size = -1;
  std::string node = {};

  // The store is in a file that the launcher holds open, at an address, or in a file named after the job.
  int store_descriptor = -1;
  std::string address = {};
  int port = 0;
  bool launcher_serves = false;
  std::string job = {};
};

struct Preferences {
  std::string backend = {};  // Empty for the default.
  std::string device = {};
  double timeout = 1800;
  bool verify = false;
};

class Environment {
 public:
  using Lookup = std::function<const char*(const char*)>;
  explicit Environment(Lookup lookup = [](const char* name) { return std::getenv(name); })
      : lookup_(std::move(lookup)) {}

  /// An empty variable counts as unset.
  [[gnu::cold]] std::string get(const char* name) const {
    const char* const value = lookup_(name);
    return value ? value : "";
  }
  bool has(const char* name) const { return !get(name).empty(); }

  [[gnu::cold]] Preferences preferences() const {
    Preferences chosen{.backend = one_of("LOCKSTEP_BACKEND", {"shm", "gloo", "nccl"}),
                       .device = one_of("LOCKSTEP_DEVICE", {"cpu", "cuda"}),
                       .verify = one_of("LOCKSTEP_VERIFY", {"0", "1"}) == "1"};
    if (has("LOCKSTEP_TIMEOUT")) {
      chosen.timeout = parse_number<double>(get("LOCKSTEP_TIMEOUT")).value_or(0);
      if (!(chosen.timeout > 0 && chosen.timeout <= 1e6))
        refuse("LOCKSTEP_TIMEOUT", "a number of seconds above 0, up to 1000000");
    }
    return chosen;
  }

  int ranks_to_start(int otherwise) const {
    return has("LOCKSTEP_RANKS") ? number("LOCKSTEP_RANKS", 1, max_ranks) : otherwise;
  }

  /// Nothing if no launcher started this process. The innermost launcher wins, as torchrun does under srun.
  [[gnu::cold]] std::optional<Placement> placement(int parent) const {
    if (auto own = self_started(parent)) return own;
    for (const Launcher& launcher : launchers) {
      // A batch script has SLURM_PROCID with no step, and an interactive shell is a step of one task.
      const bool slurm = &launcher == &launchers.back();
      if (slurm ? has(launcher.size) && get(launcher.size) != "1" : has(launcher.rank) || has(launcher.size)) {
        return read(launcher);
      }
    }
    return std::nullopt;
  }

 private:
  struct Launcher {
    const char* rank;
    const char* size;
    const char* local_rank;
    const char* local_size;
    const char* node;
    std::array<const char*, 2> job;
  };

  static constexpr std::array<Launcher, 4> launchers{{
      {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", {"", ""}},
      {"OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       "",
       {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_NODEID", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  }};

  /// LOCKSTEP_JOB is "launcher descriptor rank size". A program that a rank starts inherits it, and is no rank.
  [[gnu::cold]] std::optional<Placement> self_started(int parent) const {
    const std::string job = get("LOCKSTEP_JOB");
    std::string_view rest = job;
    if (job.empty() || take_number(rest) != parent) return std::nullopt;
    const std::int64_t descriptor = take_number(rest);
    const std::int64_t rank = take_number(rest);
    const std::int64_t size = take_number(rest);
    if (descriptor < 0 || descriptor > 1 << 30 || rank < 0 || rank >= size || size > max_ranks) {
      refuse("LOCKSTEP_JOB", "left to lockstep::launch");
    }
    return Placement{.rank = static_cast<int>(rank),
                     .size = static_cast<int>(size),
                     .store_descriptor = static_cast<int>(descriptor)};
  }

  [[gnu::cold]] Placement read(const Launcher& names) const {
    require(names.rank, names.size);
    require(names.size, names.rank);
    Placement place{.rank = number(names.rank, 0, max_ranks - 1),
                    .size = number(names.size, 1, max_ranks),
                    .node = get(names.node)};
    if (has(names.local_rank)) place.local_rank = number(names.local_rank, 0, max_ranks - 1);
    if (has(names.local_size)) place.local_size = number(names.local_size, 1, max_ranks);
    if (place.rank >= place.size) contradict(names.rank, names.size);
    if (place.local_rank >= place.size) contradict(names.local_rank, names.size);
    if (place.local_size > place.size) contradict(names.local_size, names.size);
    if (place.local_size > 0 && place.local_rank >= place.local_size) contradict(names.local_rank, names.local_size);
    if (place.size == 1) return place;

    // mpirun and srun name no address, and on one machine none is needed.
    const bool one_machine = place.local_size == place.size || get("SLURM_STEP_NUM_NODES") == "1";
    if (one_machine && &names != launchers.data() && !has("MASTER_ADDR") && !has("MASTER_PORT")) {
      place.job = text({"job ", get(names.job[0]), " ", get(names.job[1])});
      return place;
    }
    if (!has("MASTER_ADDR") || !has("MASTER_PORT")) {
      fail({names.size, " is ", place.size, ", but ", has("MASTER_ADDR") ? "MASTER_PORT" : "MASTER_ADDR",
            " is not set; give every rank MASTER_ADDR and MASTER_PORT, the address of rank 0 and a free port there"});
    }
    place.address = get("MASTER_ADDR");
    place.port = number("MASTER_PORT", 1, 65535);
    place.launcher_serves = get("TORCHELASTIC_USE_AGENT_STORE") == "True";
    return place;
  }

  [[gnu::cold]] int number(const char* name, int least, int most) const {
    const int value = parse_number<int>(get(name)).value_or(least - 1);
    if (value < least || value > most) refuse(name, text({"a whole number from ", least, " to ", most}));
    return value;
  }

  [[gnu::cold]] std::string one_of(const char* name, std::initializer_list<const char*> choices) const {
    std::string value = get(name);
    std::string listed;
    for (const char* choice : choices) {
      if (value.empty() || value == choice) return value;
      listed += text({listed.empty() ? "one of " : ", ", choice});
    }
    refuse(name, listed);
  }

  void require(const char* name, const char* because) const {
    if (!has(name)) fail({because, " is set, but ", name, " is not; set both or neither"});
  }
  [[noreturn]] void refuse(const char* name, const std::string& wanted) const {
    fail({name, " is '", get(name).substr(0, 80), "', but must be ", wanted});
  }
  [[noreturn]] void contradict(const char* a, const char* b) const {
    fail({a, "=", get(a), " contradicts ", b, "=", get(b)});
  }

  Lookup lookup_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Member {
  std::string machine;  // Equal where ranks can share memory and the loopback interface.
  std::string wishes;   // What all ranks must have in common.
  std::string visible_gpus;
  int gpus = 0;
  int local_rank = -1;
};

struct Roster {
  std::string prefix;  // Of this job's keys in the store.
  std::vector<Member> members;

  bool one_machine(Block block) const {
    for (int rank = block.first; rank < block.first + block.size; ++rank) {
      if (members[rank].machine != members[block.first].machine) return false;
    }
    return true;
  }

  /// How many of the first `ranks` ranks run on the machine of `rank`.
  int neighbours(int rank, std::size_t ranks) const {
    int count = 0;
    for (std::size_t other = 0; other < ranks; ++other)
      count += members[other].machine == members[rank].machine ? 1 : 0;
    return count;
  }

  int local_rank(int rank) const {
    return members[rank].local_rank >= 0 ? members[rank].local_rank : neighbours(rank, rank);
  }
};

[[gnu::cold]] inline Member introduce(const Placement& place, const Preferences& preferences,
                                      const Environment& environment) {
  std::array<char, 256> boot{};
  const Descriptor file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (!file || ::read(file.get(), boot.data(), 36) <= 0) ::gethostname(boot.data(), boot.size() - 1);
  std::string machine = text({boot.data(), " ", place.node});
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    if (::stat(space, &status) == 0) machine += text({" ", status.st_ino});
  }
  return {.machine = machine,
          .wishes = text({"a world of ", place.size, " with LOCKSTEP_BACKEND='", preferences.backend,
                          "' LOCKSTEP_DEVICE='", preferences.device, "' LOCKSTEP_VERIFY=", preferences.verify ? 1 : 0}),
          .visible_gpus = environment.get("CUDA_VISIBLE_DEVICES"),
          .gpus = preferences.device == "cpu" ? 0 : static_cast<int>(torch::cuda::device_count()),
          .local_rank = place.local_rank};
}

/// The store may hold the keys of an earlier attempt, as it does when torchrun restarts a job. So rank 0 draws a fresh
/// prefix, and every other rank answers whichever prefix it sees until it finds its own fresh token in the roster.
[[gnu::cold]] inline Roster call_roll(const StorePointer& store, const Placement& place, const Member& self,
                                      double timeout) {
  Watch watch(store, place.rank, timeout);
  const std::string token = hex(nonce());
  const std::string hello =
      pack_strings({token, self.machine, self.wishes, self.visible_gpus, text({self.gpus, " ", self.local_rank})});
  const auto start = Clock::now();
  const auto keep_waiting = [&](const std::string& whom) {
    if (watch.store_lost()) fail({"the job's store closed while rank ", place.rank, " was joining"});
    if (seconds_since(start) > timeout) fail({watch.timed_out("joining the job", whom)});
    back_off(start);
  };

  Roster roster;
  Strings hellos;
  if (place.rank == 0) {
    roster.prefix = "lockstep/" + token;
    watch.post("lockstep/prefix", roster.prefix);
    for (hellos = {hello}; hellos.size() < static_cast<std::size_t>(place.size);) {
      const auto theirs = watch.read(text({roster.prefix, "/hello/", hellos.size()}));
      theirs ? hellos.push_back(*theirs) : keep_waiting(text({"rank ", hellos.size()}));
    }
    watch.post(roster.prefix + "/roster", pack_strings(hellos));
  }
  while (hellos.size() <= static_cast<std::size_t>(place.rank) || hellos[place.rank] != hello) {
    keep_waiting(text({"rank 0 to count it in; do all ranks agree on the world's size, each with a rank of its own?"}));
    const std::string prefix = watch.read("lockstep/prefix").value_or("");
    if (std::exchange(roster.prefix, prefix) != prefix) watch.post(text({prefix, "/hello/", place.rank}), hello);
    hellos = unpack_strings(watch.read(prefix + "/roster").value_or(""));
  }

  for (const std::string& packed : hellos) {
    const Strings fields = unpack_strings(packed);
    std::string_view numbers = fields.at(4);
    roster.members.push_back({fields[1], fields[2], fields[3], static_cast<int>(take_number(numbers)),
                              static_cast<int>(take_number(numbers))});
  }
  return roster;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Choice {
  std::string backend;
  c10::Device device = c10::kCPU;
};

struct Features {
  bool gloo = LOCKSTEP_WITH_GLOO != 0;
  bool nccl = LOCKSTEP_WITH_NCCL != 0;
};

[[gnu::cold]] inline Choice choose(const Roster& roster, int rank, const Preferences& wanted, Features built = {}) {
  const int size = static_cast<int>(roster.members.size());
  int without_gpu = -1;
  std::set<std::string> gpus;
  for (int peer = size - 1; peer >= 0; --peer) {
    const Member& member = roster.members[peer];
    if (member.wishes != roster.members[0].wishes) {
      fail({"ranks disagree: rank 0 expects ", roster.members[0].wishes, ", but rank ", peer, " expects ",
            member.wishes});
    }
    if (member.gpus == 0) without_gpu = peer;
    if (member.gpus > 0)
      gpus.insert(text({member.machine, " ", member.visible_gpus, " ", roster.local_rank(peer) % member.gpus}));
  }
  const bool gpu_each = static_cast<int>(gpus.size()) == size;
  const bool one_machine = roster.one_machine({0, size});

  if (wanted.backend == "nccl") {
    const char* const asked = "LOCKSTEP_BACKEND is nccl, but ";
    if (!built.nccl) fail({asked, "this build has no NCCL; build against a CUDA LibTorch, with the CMake target"});
    if (wanted.device == "cpu") fail({asked, "LOCKSTEP_DEVICE is cpu"});
    if (without_gpu >= 0) fail({asked, "rank ", without_gpu, " sees no GPU"});
    if (!gpu_each) fail({asked, "ranks would share a GPU; start fewer, or use gloo with LOCKSTEP_DEVICE=cuda"});
  }
  if (wanted.backend == "gloo" && !built.gloo) {
    fail({"LOCKSTEP_BACKEND is gloo, but this build has no Gloo; link the CMake target lockstep::lockstep"});
  }
  if (wanted.backend == "shm" && !one_machine) fail({"LOCKSTEP_BACKEND is shm, but the ranks run on several machines"});
  if (wanted.device == "cuda" && without_gpu >= 0)
    fail({"LOCKSTEP_DEVICE is cuda, but rank ", without_gpu, " sees no GPU"});

  Choice choice{.backend = wanted.backend};
  const bool cuda = wanted.device == "cuda" || wanted.backend == "nccl" || (wanted.backend.empty() && without_gpu < 0);
  if (cuda)
    choice.device = {c10::kCUDA, static_cast<c10::DeviceIndex>(roster.local_rank(rank) % roster.members[rank].gpus)};
  if (!choice.backend.empty()) return choice;
  if (cuda && gpu_each && built.nccl && size > 1) {
    choice.backend = "nccl";
  } else {
    choice.backend = !one_machine || (cuda && built.gloo && size > 1) ? "gloo" : "shm";
  }
  return choice;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/launch/store.hpp
// Opening the c10d store through which ranks find each other.

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store, with the file that it needs to stay open.
struct OpenStore {
  Descriptor file;
  std::string name;  // The file's, while it has one.
  StorePointer store;
};

/// Going through the descriptor keeps the store working once the file has no name.
[[gnu::cold]] inline OpenStore file_store(Descriptor file, std::string name = {}) {
  auto store = c10::make_intrusive<c10d::FileStore>(text({"/proc/self/fd/", file.get()}), -1);
  return {std::move(file), std::move(name), std::move(store)};
}

/// For ranks that mpirun or srun started on one machine. They have one parent, and so agree on a name.
[[gnu::cold]] inline OpenStore job_file_store(const std::string& job) {
  const std::uint64_t id = Hash().bytes(job).word(::getuid()).word(job == "job  " ? ::getppid() : 0).value();
  const std::string name = "/tmp/lockstep-" + hex(id);
  Descriptor file(::open(name.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail({"cannot create ", name, ": ", last_system_error()});
  if (status.st_uid != ::geteuid()) fail({name, " belongs to another user; set MASTER_ADDR and MASTER_PORT instead"});
  return file_store(std::move(file), name);
}

/// Left to itself, a TCPStore listens on every interface, even for a job that names the loopback address.
[[gnu::cold]] inline std::optional<int> loopback_socket(const std::string& host, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  if (!host.starts_with("127.") || ::inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) return std::nullopt;
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    fail({last_system_error()});
  return ::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0);
}

[[gnu::cold]] inline OpenStore tcp_store(const Placement& place, double timeout) {
  const std::string host = place.address == "localhost" && !place.launcher_serves ? "127.0.0.1" : place.address;
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(place.port);
  options.isServer = place.rank == 0 && !place.launcher_serves;
  options.waitWorkers = false;
  options.timeout = milliseconds(timeout);
  try {
    if (options.isServer) options.masterListenFd = loopback_socket(host, place.port);
    return {Descriptor(), "", c10::make_intrusive<c10d::TCPStore>(host, options)};
  } catch (const std::exception&) {
    fail({"cannot ", options.isServer ? "listen on" : "reach", " MASTER_ADDR=", place.address,
          " MASTER_PORT=", place.port, ": ", current_cause()});
  }
}

[[gnu::cold]] inline OpenStore open_store(const Placement& place, double timeout) {
  if (!place.address.empty()) return tcp_store(place, timeout);
  if (!place.job.empty()) return job_file_store(place.job);
  if (place.store_descriptor < 0) return file_store(anonymous_file());
  const std::string path = Address{.process = ::getppid(), .descriptor = place.store_descriptor}.path();
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) fail({"cannot open the launcher's store, ", path, ": ", last_system_error()});
  return file_store(std::move(file));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/support/cores.hpp
// How many cores this process may use.

#include <sched.h>

#include <algorithm>
#include <array>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The affinity mask, or a container's quota if that is less.
[[gnu::cold]] inline int usable_cores() {
  cpu_set_t mask;
  std::int64_t cores =
      ::sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : ::sysconf(_SC_NPROCESSORS_ONLN);

  const Descriptor limit(::open("/sys/fs/cgroup/cpu.max", O_RDONLY | O_CLOEXEC));
  std::array<char, 64> content{};
  if (limit && ::read(limit.get(), content.data(), content.size() - 1) > 0) {
    std::string_view rest = content.data();
    const std::int64_t quota = take_number(rest);
    const std::int64_t period = take_number(rest, '\n');
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Job {
 public:
  /// A rank on its own, or one of several whose transport `adopt` will give.
  [[gnu::cold]] Job(int rank, int size, Choice choice)
      : preferences_(Environment().preferences()),
        place_{.rank = rank, .size = size, .local_rank = rank, .local_size = size},
        choice_(std::move(choice)),
        watch_({}, rank, preferences_.timeout) {
    bind_device();
  }

  /// Joins the other ranks.
  [[gnu::cold]] Job(const Environment& environment, Placement placement)
      : preferences_(environment.preferences()),
        place_(std::move(placement)),
        store_(open_store(place_, preferences_.timeout)),
        roster_(call_roll(store_.store, place_, introduce(place_, preferences_, environment), preferences_.timeout)),
        watch_(c10::make_intrusive<c10d::PrefixStore>(roster_.prefix, store_.store), place_.rank, preferences_.timeout),
        loopback_(place_.store_descriptor >= 0 || !environment.has("GLOO_SOCKET_IFNAME")) {
    if (!store_.name.empty()) ::unlink(store_.name.c_str());
    store_.store->setTimeout(last_resort(watch_));
    place_.local_rank = roster_.local_rank(rank());
    if (place_.local_size < 0) place_.local_size = roster_.neighbours(rank(), size());
    try {
      choice_ = choose(roster_, rank(), preferences_);
      bind_device();
      world();
    } catch (...) {
      fail_here();
      leave();
      throw;
    }
  }

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  ~Job() {
    if (watch_.failure().empty() && std::uncaught_exceptions() == exceptions_) return;
    // NCCL's communicators can deadlock if they are aborted one after another.
    std::vector<std::thread> aborts;
    aborts.reserve(groups_.size());
    for (auto& [size, group] : groups_) aborts.emplace_back(&Communicator::abandon, group.get());
    for (std::thread& abort : aborts) abort.join();
  }

  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  const Placement& place() const { return place_; }
  const Choice& choice() const { return choice_; }
  const Preferences& preferences() const { return preferences_; }
  Traffic traffic() const { return traffic_; }
  Watch& watch() { return watch_; }

  Communicator& world() { return group(size()); }

  /// This rank's block of `ranks` consecutive ranks. The first call for a size is a collective.
  Communicator& group(int ranks) {
    std::unique_ptr<Communicator>& found = groups_[ranks];
    if (!found) {
      try {
        found = connect({rank() / ranks * ranks, ranks});
      } catch (...) {
        groups_.erase(ranks);
        throw;
      }
    }
    return *found;
  }

  /// Gives the world a transport made elsewhere.
  void adopt(std::unique_ptr<Transport> transport) {
    groups_[size()] = std::make_unique<Communicator>(watch_, traffic_, Block{0, size()}, std::move(transport), nullptr);
  }

  /// Tells trainers apart in labels. Building one is a collective, so the ranks count alike.
  std::int64_t next_trainer() { return ++trainers_; }

  /// Set while user code runs that the other ranks may not be running.
  bool in_loss = false;

  void forbid_in_loss(const char* what) const {
    if (in_loss)
      fail({what,
            " was called inside a loss, which ranks run different numbers of times; return a LossSum with metrics "
            "instead"});
  }

  /// Fails the job with the exception being handled, since the others would wait for this rank in vain.
  [[gnu::cold]] void fail_here() {
    if (size() > 1) watch_.report(text({"rank ", rank(), " failed: ", current_cause()}));
  }

  /// Says that this rank is done, and stays a little, so that slower ranks still find the store and the connections.
  /// Throws if it turns out that they needed more of it.
  [[gnu::cold]] void leave() {
    const bool failed = !watch_.failure().empty();
    if (!failed) watch_.post_note("");
    watch_.post(text({"gone/", rank()}), "yes");
    const bool serves = rank() == 0 && !place_.address.empty() && !place_.launcher_serves;
    const double patience = failed ? (serves ? 2.0 : 0.0) : std::min(preferences_.timeout, 10.0);
    const auto start = Clock::now();
    for (int peer = 0; peer < size() && watch_.store() && seconds_since(start) < patience;) {
      if (watch_.read(text({"gone/", peer}))) {
        ++peer;
      } else {
        back_off(start);
      }
    }
    if (failed) return;
    const std::string failure = watch_.read("failure").value_or("");
    if (failure.starts_with(text({"rank ", rank(), " left"}))) watch_.fail_job(failure);
  }

 private:
  void bind_device() {
    if (choice_.device.is_cpu()) return;
    const c10::impl::VirtualGuardImpl runtime(choice_.device.type());
    if (!choice_.device.has_index()) choice_.device = runtime.getDevice();
    runtime.setDevice(choice_.device);
  }

  [[gnu::cold]] std::unique_ptr<Communicator> connect(Block block) {
    if (block.size > 1 && roster_.members.empty()) {
      fail({"a World made from a c10d backend cannot form groups; use a group_size of 1, or World::from_env()"});
    }
    // NCCL carries the tensors; counts and flags go by the host, so that reading them never waits for a GPU.
    const bool nccl = choice_.backend == "nccl" && !roster_.members.empty() && (block.size > 1 || size() == 1);
    auto host = block.size > 1 || nccl ? connect_host(block) : nullptr;
    auto gpu = nccl ? connect_nccl(watch_, block, choice_.device) : nullptr;
    return std::make_unique<Communicator>(watch_, traffic_, block, std::move(host), std::move(gpu));
  }

  [[gnu::cold]] std::unique_ptr<Transport> connect_host(Block block) {
    const bool one_machine = roster_.one_machine(block);
    // A job on one machine uses Gloo only by choice, which then holds for its groups too.
    const bool gloo = choice_.backend == "gloo" && (roster_.one_machine({0, size()}) || choice_.device.is_cuda());
    if (one_machine && !gloo) {
      std::string problem;
      const bool spin = roster_.neighbours(rank(), size()) <= usable_cores();
      if (auto shm = ShmTransport::connect(watch_, block, spin, problem)) return shm;
      if (!Features().gloo) fail({problem});
      if (rank() == block.first) warn({problem, "; using Gloo instead"});
      if (block.size == size() && choice_.backend == "shm") choice_.backend = "gloo";
    }
    return connect_gloo(watch_, block, one_machine && loopback_);
  }

  Preferences preferences_;
  Placement place_;
  OpenStore store_;
  Roster roster_;
  Choice choice_;
  Watch watch_;
  bool loopback_ = true;
  Traffic traffic_;
  std::int64_t trainers_ = 0;
  int exceptions_ = std::uncaught_exceptions();
  std::map<int, std::unique_ptr<Communicator>> groups_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/support/tensors.hpp
// Tensors as bytes and as words.

#include <ATen/ATen.h>

#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// At least 32 bits, for whatever adds up many values of `type`.
inline at::ScalarType widened(at::ScalarType type) { return type == at::kDouble ? at::kDouble : at::kFloat; }

/// A dense copy, or the tensor itself, whose memory holds its elements in logical order.
inline at::Tensor on_host(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

/// The memory of a contiguous CPU tensor.
inline std::string_view bytes_of(const at::Tensor& host) {
  return host.numel() == 0 ? "" : std::string_view(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
}

/// The memory of a contiguous tensor on any device, as a flat tensor.
inline at::Tensor as_bytes(const at::Tensor& dense) { return dense.as_strided({dense.numel()}, {1}).view(at::kByte); }

[[gnu::cold]] inline at::Tensor from_bytes(std::string_view bytes, at::IntArrayRef sizes, at::ScalarType type) {
  at::Tensor tensor = at::empty(sizes, type);
  bytes.copy(static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes());
  return tensor;
}

/// `copy_`, for expanded tensors too, such as a buffer of position numbers.
inline void overwrite(at::Tensor to, at::Tensor from) {
  for (std::int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) <= 1) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

/// As in "Float[8, 6]".
[[gnu::cold]] inline std::string shape_of(at::ScalarType type, at::IntArrayRef sizes) {
  std::string shape = text({c10::toString(type), "["});
  for (std::size_t i = 0; i < sizes.size(); ++i) shape += text({i > 0 ? ", " : "", sizes[i]});
  return shape + "]";
}

inline std::string shape_of(const at::Tensor& tensor) { return shape_of(tensor.scalar_type(), tensor.sizes()); }

[[gnu::cold]] inline std::uint64_t checksum(const at::Tensor& tensor) {
  return Hash().bytes(shape_of(tensor)).bytes(bytes_of(on_host(tensor))).value();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Every method from `barrier` to `broadcast` is a collective: all ranks call it, in the same order, from one thread.
class World {
 public:
  /// Joins the job that torchrun, mpirun or srun started. Without one, this is a world of one rank.
  [[gnu::cold]] static World from_env() {
    const detail::Environment environment;
    const auto placement = environment.placement(::getppid());
    if (!placement && environment.ranks_to_start(1) > 1) {
      detail::fail({"LOCKSTEP_RANKS is set, but World::from_env() starts no ranks; use lockstep::launch, or torchrun"});
    }
    return World(std::make_unique<detail::Job>(environment, placement.value_or(detail::Placement{})));
  }

  static World single(at::Device device = at::kCPU) {
    return World(std::make_unique<detail::Job>(0, 1, detail::Choice{"shm", device}));
  }

  /// Works over a backend that the program has made, and does not shut it down. If the world fails, it is aborted.
  [[gnu::cold]] explicit World(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device = at::kCPU) {
    if (!backend) detail::fail({"the c10d backend is null"});
    job_ = std::make_unique<detail::Job>(backend->getRank(), backend->getSize(),
                                         detail::Choice{backend->getBackendName(), device});
    detail::C10dTransport::Manner manner{.owned = false};
    if (this->backend().starts_with("nccl")) {
      if (!device.is_cuda()) detail::fail({"an NCCL backend needs this rank's GPU as the World's device"});
      manner.stream_device = this->device();
    }
    job_->adopt(std::make_unique<detail::C10dTransport>(backend, manner, job_->watch(), detail::Block{0, size()}));
  }

  int rank() const { return job_->rank(); }
  int size() const { return job_->size(); }
  int local_rank() const { return job_->place().local_rank; }
  int local_size() const { return job_->place().local_size; }
  at::Device device() const { return job_->choice().device; }
  const std::string& backend() const { return job_->choice().backend; }
  Traffic traffic() const { return job_->traffic(); }

  void barrier() { group("world.barrier()").any(false, {"world.barrier()"}); }

  bool any(bool flag) { return group("world.any()").any(flag, {"world.any()"}); }

  /// A new tensor, without a gradient. Integers and booleans add up as int64.
  at::Tensor sum(const at::Tensor& tensor) {
    const at::Tensor total = add_up(tensor, "world.sum()");
    return tensor.is_floating_point() ? total.to(tensor.scalar_type()) : total;
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  auto sum(Number number) {
    using Wide = std::conditional_t<std::integral<Number>, std::int64_t, double>;
    return sum(at::scalar_tensor(static_cast<Wide>(number), at::dtype<Wide>())).template item<Wide>();
  }

  /// Every rank weighs the same. For a mean over samples, return a LossSum from the loss.
  at::Tensor mean(const at::Tensor& tensor) {
    const at::Tensor total = add_up(tensor, "world.mean()");
    return tensor.is_floating_point() ? total.div(size()).to(tensor.scalar_type()) : total.to(at::kDouble).div(size());
  }

  double mean(double number) { return mean(at::scalar_tensor(number, at::kDouble)).item<double>(); }

  /// Every rank's tensor, by rank, on the device of this rank's. Shapes and types may differ.
  [[gnu::cold]] std::vector<at::Tensor> gather(const at::Tensor& tensor) {
    check_dense(tensor, "world.gather()");
    const at::Tensor host = detail::on_host(tensor);
    std::string own = detail::text({static_cast<int>(host.scalar_type()), " "});
    for (const std::int64_t length : host.sizes()) own += detail::text({length, " "});
    own.append("\n").append(detail::bytes_of(host));

    std::vector<at::Tensor> all;
    for (const std::string& theirs : detail::gather_text(group("world.gather()"), own, {"world.gather() of tensors"})) {
      std::string_view bytes = theirs;
      std::string_view header = detail::take_until(bytes, '\n');
      const auto type = static_cast<at::ScalarType>(detail::take_number(header));
      std::vector<std::int64_t> sizes;
      while (!header.empty()) sizes.push_back(detail::take_number(header));
      all.push_back(detail::from_bytes(bytes, sizes, type).to(tensor.device()));
    }
    return all;
  }

  std::vector<std::string> gather(std::string_view text) {
    return detail::gather_text(group("world.gather()"), text, {"world.gather() of strings"});
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  std::vector<Number> gather(Number number) {
    static_assert(sizeof number <= sizeof(std::int64_t),
                  "lockstep: gather takes numbers of up to 64 bits. Cast to double.");
    std::int64_t bits = 0;
    std::memcpy(&bits, &number, sizeof number);
    std::vector<Number> all;
    const detail::Label label{"world.gather() of numbers", -1, sizeof number + (std::integral<Number> ? 0 : 100)};
    for (const std::int64_t theirs : detail::gather_numbers(group("world.gather()"), bits, label)) {
      std::memcpy(&number, &theirs, sizeof number);
      all.push_back(number);
    }
    return all;
  }

  /// Overwrites `tensor` with that of rank `root`, and returns it.
  at::Tensor broadcast(const at::Tensor& tensor, int root = 0) {
    if (root < 0 || root >= size()) detail::fail({"world.broadcast() from rank ", root, " in a world of ", size()});
    check_dense(tensor, "world.broadcast()");
    const at::Tensor dense = tensor.detach().contiguous();
    const Shaped shaped(tensor, "world.broadcast()", root);
    if (dense.numel() == 0) {
      group("world.broadcast()").any(false, shaped.label);
    } else {
      group("world.broadcast()").broadcast(detail::as_bytes(dense), root, shaped.label);
    }
    if (!tensor.is_contiguous()) tensor.detach().copy_(dense);
    return tensor;
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  [[nodiscard]] Number broadcast(Number number, int root = 0) {
    broadcast(at::from_blob(&number, {sizeof number}, at::kByte), root);
    return number;
  }

  [[nodiscard]] std::string broadcast(std::string_view text, int root = 0) {
    std::string received(broadcast(text.size(), root), '\0');
    text.copy(received.data(), received.size());
    broadcast(at::from_blob(received.data(), {std::ssize(received)}, at::kByte), root);
    return received;
  }

 private:
  /// The library's own way in.
  friend detail::Job& job_of(World& world) { return *world.job_; }

  /// A label that covers a tensor's shape.
  struct Shaped {
    Shaped(const at::Tensor& tensor, const char* what, int root = -1)
        : spell(
              [shape = detail::text({detail::shape_of(tensor), root < 0 ? "" : detail::text({" from rank ", root})})] {
                return detail::Strings{shape};
              }),
          label{what, -1, detail::Hash().bytes(spell()[0]).value(), &spell} {}

    std::function<detail::Strings()> spell;
    detail::Label label;
  };

  explicit World(std::unique_ptr<detail::Job> job) : job_(std::move(job)) {}

  detail::Communicator& group(const char* what) {
    job_->forbid_in_loss(what);
    return job_->world();
  }

  static void check_dense(const at::Tensor& tensor, const char* what) {
    if (!tensor.defined() || tensor.layout() != at::kStrided) detail::fail({what, " needs a defined, dense tensor"});
  }

  at::Tensor add_up(const at::Tensor& tensor, const char* what) {
    check_dense(tensor, what);
    if (tensor.is_complex()) detail::fail({what, " takes no complex tensor; pass torch::view_as_real of it"});
    const at::ScalarType type = tensor.is_floating_point() ? detail::widened(tensor.scalar_type()) : at::kLong;
    // One more element, so that even an empty tensor makes the ranks meet.
    const at::Tensor flat = at::zeros({tensor.numel() + (tensor.numel() == 0 ? 1 : 0)}, tensor.options().dtype(type));
    const at::Tensor total = flat.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor.detach());
    group(what).all_reduce(flat, Shaped(tensor, what).label);
    return total;
  }

  std::unique_ptr<detail::Job> job_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

[[gnu::cold]] int launch_ranks(int argc, char** argv, c10::function_ref<int(World&)> body, int default_ranks);

}  // namespace detail

/// Runs `body(world)` on every rank, and returns the status for `main` to return. `body` may return a status of its
/// own.
///
/// Under torchrun, mpirun or srun this joins their job. Otherwise it starts LOCKSTEP_RANKS copies of the program, or
/// `default_ranks`, so code before it runs in every process. Call it once.
template <std::invocable<World&> Body>
int launch(int argc, char** argv, Body&& body, int default_ranks = 1) {
  const auto with_status = [&](World& world) -> int {
    using Result = std::invoke_result_t<Body&, World&>;
    static_assert(std::is_void_v<Result> || std::same_as<Result, int>,
                  "lockstep: the body of launch returns an exit status. Return an int, or nothing.");
    if constexpr (std::same_as<Result, int>) {
      return body(world);
    } else {
      body(world);
      return 0;
    }
  };
  return detail::launch_ranks(argc, argv, with_status, default_ranks);
}

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/accumulate.hpp
// Gradient accumulation.

// ---- lockstep/policies/traits.hpp
// How a type takes part in a trainer.

// ---- lockstep/engine/ops.hpp
// The executors of the ops that belong to no one policy.

#include <cmath>

// ---- lockstep/engine/sweep.hpp
// A sweep: the window's passes, and the reduction of their gradients.

#include <c10/util/ScopeExit.h>

#include <cmath>
#include <functional>
#include <span>

// ---- lockstep/engine/engine.hpp
// A trainer's state, apart from its policies. Nothing here is a template.

#include <c10/core/InferenceMode.h>

#include <functional>
#include <memory>
#include <optional>

// ---- lockstep/engine/collector.hpp
// Moves each gradient from autograd into its bucket, as soon as it exists.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

// ---- lockstep/engine/buckets.hpp
// Where gradients live: flat buffers in a fixed order, the same on all ranks.
//
// A bucket has one region for each shard, so that a reduce-scatter hands every rank its own. Unsharded, that is one.

#include <algorithm>
#include <vector>

// ---- lockstep/engine/shares.hpp
// Which rank updates which elements.

#include <algorithm>
#include <numeric>
#include <vector>

// ---- lockstep/engine/registry.hpp
// The trainer's tensors, each once, by name.

#include <algorithm>
#include <string>
#include <vector>

// ---- lockstep/parameters/model.hpp
// One view of the three kinds of model handle.

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

// An incomplete type is no error to any of these.
template <class M>
concept BareModule = std::convertible_to<M*, torch::nn::Module*>;

template <class M>
concept ModuleHolder =
    requires { sizeof(M); } && !std::is_const_v<M> && std::is_base_of_v<torch::detail::ModuleHolderIndicator, M>;

template <class M>
concept ModulePointer =
    std::same_as<M, std::shared_ptr<typename M::element_type>> && BareModule<typename M::element_type>;

template <class M>
concept ModelHandle = ModuleHolder<M> || ModulePointer<M> || std::same_as<M, torch::jit::Module>;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

class Model {
 public:
  template <ModuleHolder M>
  explicit Model(const M& holder) : module_(holder.is_empty() ? nullptr : holder.ptr()) {}
  template <ModulePointer M>
  explicit Model(const M& pointer) : module_(pointer) {}
  explicit Model(const torch::jit::Module& script) : script_(script) {}

  bool empty() const { return !module_ && !script_; }

  /// A tied tensor is listed under each of its names.
  std::vector<NamedTensor> parameters() const { return list(&torch::nn::Module::named_parameters, true); }
  std::vector<NamedTensor> buffers() const { return list(&torch::nn::Module::named_buffers, false); }

  /// A scripted forward may replace a buffer with a new tensor, so a list of them does not keep.
  bool replaces_buffers() const { return script_.has_value(); }

  /// Every submodule's training flag, parents first.
  std::vector<bool> modes() const {
    std::vector<bool> flags;
    for (const Model& part : parts()) {
      flags.push_back(part.script_ ? part.script_->is_training() : part.module_->is_training());
    }
    return flags;
  }

  void set_modes(const std::vector<bool>& flags) {
    std::vector<Model> all = parts();
    for (std::size_t i = 0; i < all.size() && i < flags.size(); ++i) all[i].train(flags[i]);
  }

  void train(bool on) {
    if (module_) module_->train(on);
    // A frozen script has lost its flag.
    if (script_ && script_->hasattr("training")) script_->train(on);
  }

 private:
  using Lister = torch::OrderedDict<std::string, at::Tensor> (torch::nn::Module::*)(bool) const;

  [[gnu::cold]] std::vector<NamedTensor> list(Lister lister, bool parameters) const {
    std::vector<NamedTensor> found;
    if (script_) list_script(*script_->_ivalue(), "", parameters, found);
    if (module_) {
      for (const auto& item : ((*module_).*lister)(true)) {
        if (item.value().defined()) found.push_back({item.key(), item.value()});
      }
    }
    return found;
  }

  [[gnu::cold]] static void list_script(const c10::ivalue::Object& object, const std::string& prefix, bool parameters,
                                        std::vector<NamedTensor>& found) {
    const auto type = object.type();
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const c10::IValue& value = object.getSlot(i);
      if (value.isTensor() && (parameters ? type->is_parameter(i) : type->is_buffer(i)) && value.toTensor().defined()) {
        found.push_back({prefix + type->getAttributeName(i), value.toTensor()});
      }
    }
    for (std::size_t i = 0; i < type->numAttributes(); ++i) {
      const c10::IValue& value = object.getSlot(i);
      if (value.isModule())
        list_script(value.toObjectRef(), prefix + type->getAttributeName(i) + ".", parameters, found);
    }
  }

  std::vector<Model> parts() const {
    std::vector<Model> all;
    if (script_) {
      for (const torch::jit::Module& part : script_->modules()) all.emplace_back(part);
    } else {
      all.push_back(*this);
      for (const auto& part : module_->modules(false)) all.emplace_back(part);
    }
    return all;
  }

  std::shared_ptr<torch::nn::Module> module_;
  std::optional<torch::jit::Module> script_;
};

}  // namespace detail

/// The models' parameters, a tied one once, for an optimizer's constructor.
std::vector<at::Tensor> parameters(const detail::ModelHandle auto&... models) {
  std::vector<at::Tensor> all;
  ska::flat_hash_set<const void*> seen;
  for (const detail::Model& model : {detail::Model(models)...}) {
    for (detail::NamedTensor& named : model.parameters()) {
      if (seen.insert(named.tensor.unsafeGetTensorImpl()).second) all.push_back(std::move(named.tensor));
    }
  }
  return all;
}

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using NamedTensors = std::vector<NamedTensor>;

/// A model, and whether it is `Frozen`.
struct Role {
  Model model;
  bool frozen = false;
};

class Registry {
 public:
  [[gnu::cold]] explicit Registry(std::vector<Role> roles) : roles_(std::move(roles)) {
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].model.empty()) fail({"model ", i, " is an empty handle; construct it before the trainer"});
      replaces_buffers_ = replaces_buffers_ || roles_[i].model.replaces_buffers();
    }
    parameters_ = list(&Model::parameters, false);
    frozen_ = list(&Model::parameters, true);
    list_buffers();
    for (std::size_t i = 0; i < parameters_.size(); ++i) indices_[parameters_[i].tensor.unsafeGetTensorImpl()] = i;
    for (const NamedTensor& frozen : frozen_) {
      if (const auto index = index_of(frozen.tensor)) {
        fail({"parameter ", parameters_[*index].name, " is tied to ", frozen.name,
              " of a Frozen model; it cannot be both"});
      }
    }
    for (const NamedTensor& parameter : parameters_) {
      if (parameter.tensor.layout() != at::kStrided || parameter.tensor.is_complex()) {
        fail({"parameter ", parameter.name, " is sparse or complex; store it as a dense, real tensor"});
      }
    }
  }

  /// Of the trained models, whether or not they require gradients just now.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& frozen() const { return frozen_; }

  const NamedTensors& buffers() {
    if (replaces_buffers_) list_buffers();
    return buffers_;
  }

  /// With those of the frozen models, which a forward may move too.
  const NamedTensors& all_buffers() {
    if (replaces_buffers_) list_buffers();
    return all_buffers_;
  }

  std::vector<Role>& roles() { return roles_; }

  std::optional<std::size_t> index_of(const at::Tensor& tensor) const {
    const auto found = indices_.find(tensor.unsafeGetTensorImpl());
    return found == indices_.end() ? std::nullopt : std::optional(found->second);
  }

  /// For results: the first GPU that holds a parameter, if any, and double if any parameter is.
  at::TensorOptions result_options() const {
    at::TensorOptions options = at::dtype(at::kFloat).device(at::kCPU);
    for (const NamedTensor& parameter : parameters_) {
      if (options.device().is_cpu()) options = options.device(parameter.tensor.device());
      if (parameter.tensor.scalar_type() == at::kDouble) options = options.dtype(at::kDouble);
    }
    return options;
  }

  /// A parameter that was registered since would be neither trained nor saved. This walks the models, so not every
  /// step.
  [[gnu::cold]] void refuse_newcomers() const {
    for (const NamedTensor& parameter : list(&Model::parameters, false)) {
      if (!index_of(parameter.tensor))
        fail({"parameter ", parameter.name, " was registered after the trainer was built; build a new trainer"});
    }
  }

  /// Changes whenever the buckets have to be built again. Cheap enough for every step.
  void add_layout(Hash& hash) const {
    for (const NamedTensor& parameter : parameters_) {
      const at::Tensor& tensor = parameter.tensor;
      hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(std::hash<at::Device>()(tensor.device()));
      hash.word(tensor.requires_grad() ? 1 : 0);
      for (const std::int64_t length : tensor.sizes()) hash.word(length);
    }
  }

  /// What the ranks must agree on.
  [[gnu::cold]] Strings facts() {
    const auto fact = [](const char* kind, const NamedTensor& named, const char* more) {
      return text({kind, named.name, " ", shape_of(named.tensor), " on ",
                   c10::DeviceTypeName(named.tensor.device().type()), more});
    };
    Strings lines;
    for (const NamedTensor& named : parameters_) {
      lines.push_back(
          fact("parameter ", named, named.tensor.requires_grad() ? " with requires_grad" : " without requires_grad"));
    }
    for (const NamedTensor& named : all_buffers()) lines.push_back(fact("buffer ", named, ""));
    for (const NamedTensor& named : frozen_) lines.push_back(fact("frozen parameter ", named, ""));
    return lines;
  }

 private:
  /// With several models, names start with the model's position. A tied tensor goes by the least of its names, which
  /// does not depend on the order of registration.
  [[gnu::cold]] NamedTensors list(NamedTensors (Model::*lister)() const, bool frozen) const {
    NamedTensors all;
    ska::flat_hash_map<const void*, std::size_t> seen;
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].frozen != frozen) continue;
      for (NamedTensor& named : (roles_[i].model.*lister)()) {
        if (roles_.size() > 1) named.name = text({i, ".", named.name});
        const auto [place, fresh] = seen.emplace(named.tensor.unsafeGetTensorImpl(), all.size());
        if (fresh) {
          all.push_back(std::move(named));
        } else if (named.name < all[place->second].name) {
          all[place->second].name = named.name;
        }
      }
    }
    return all;
  }

  void list_buffers() {
    buffers_ = list(&Model::buffers, false);
    all_buffers_ = list(&Model::buffers, true);
    all_buffers_.insert(all_buffers_.end(), buffers_.begin(), buffers_.end());
  }

  std::vector<Role> roles_;
  NamedTensors parameters_;
  NamedTensors frozen_;
  NamedTensors buffers_;
  NamedTensors all_buffers_;
  ska::flat_hash_map<const void*, std::size_t> indices_;
  bool replaces_buffers_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A range of a parameter's elements, in logical order.
struct Span {
  std::int64_t begin = 0;
  std::int64_t length = 0;
};

/// Shares depend on names and sizes alone, so they survive freezing, thawing and moving, and a restart.
class Shares {
 public:
  enum class Cut : std::uint8_t {
    none,   // Every rank updates everything.
    even,   // Every parameter is cut into a piece for each rank, so any set of them is balanced.
    whole,  // Every parameter has one owner.
  };

  Shares() = default;

  [[gnu::cold]] Shares(Cut cut, int rank, int ranks, const NamedTensors& parameters, const std::vector<bool>& optimized)
      : cut_(cut), rank_(rank), ranks_(ranks), first_(parameters.size()) {
    std::map<std::string, std::size_t> order;  // The optimizer's first; among them, the largest first.
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      order[text({optimized[i] ? "a" : "b", hex(~static_cast<std::uint64_t>(parameters[i].tensor.numel())),
                  parameters[i].name})] = i;
    }
    std::vector<std::int64_t> load(ranks);
    std::int64_t next = 0;
    for (const auto& [key, i] : order) {
      const std::int64_t count = parameters[i].tensor.numel();
      first_[i] = static_cast<int>(cut == Cut::even ? next : std::min_element(load.begin(), load.end()) - load.begin());
      next = (next + count) % ranks;
      load[first_[i]] += count;
    }
  }

  Cut cut() const { return cut_; }
  bool sharded() const { return cut_ != Cut::none; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  std::int64_t length(std::size_t parameter, std::int64_t count, int rank) const {
    if (cut_ == Cut::none) return count;
    if (cut_ == Cut::whole) return rank == first_[parameter] ? count : 0;
    return count / ranks_ + ((rank - first_[parameter] + ranks_) % ranks_ < count % ranks_ ? 1 : 0);
  }

  Span own(std::size_t parameter, std::int64_t count) const {
    Span span{.length = length(parameter, count, rank_)};
    for (int rank = 0; rank < rank_; ++rank) span.begin += length(parameter, count, rank);
    return span;
  }

  bool owns(std::size_t parameter) const { return cut_ != Cut::whole || first_[parameter] == rank_; }

 private:
  Cut cut_ = Cut::none;
  int rank_ = 0;
  int ranks_ = 1;
  std::vector<int> first_;  // The owner, or the first of the ranks that take one element of the remainder each.
};

/// Ranks would each apply one of the two updates to the same elements, and drift apart.
[[gnu::cold]] inline void refuse_shared_memory(const NamedTensors& parameters) {
  ska::flat_hash_map<const void*, std::size_t> starts;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].tensor.numel() == 0 || !parameters[i].tensor.requires_grad()) continue;
    const auto [first, fresh] = starts.emplace(parameters[i].tensor.const_data_ptr(), i);
    if (fresh) continue;
    fail({"parameters ", parameters[first->second].name, " and ", parameters[i].name,
          " are two tensors over one memory, which Sharded cannot divide; to tie them, register one tensor twice"});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The pieces of one parameter that neighbouring ranks hold, all of one length: a row of `view` for each.
struct Run {
  std::int64_t begin = 0;
  at::Tensor view;
  bool own = false;

  /// The same elements of a contiguous tensor with the parameter's shape.
  at::Tensor of(const at::Tensor& dense) const {
    if (view.numel() == dense.numel()) return dense.view(view.sizes());
    return dense.as_strided(view.sizes(), {view.size(1), 1}, dense.storage_offset() + begin);
  }
};

/// A trainable parameter's place in the buckets.
struct Place {
  std::size_t parameter = 0;  // In the registry.
  at::Tensor weight = {};
  std::size_t bucket = 0;
  std::vector<Run> runs = {};
  Span span = {};            // This rank's elements...
  at::Tensor gradient = {};  // ...and their reduced gradient: flat if cut evenly, else in the parameter's shape.

  bool used = false;    // By this rank during a sweep; after it, by any sharing rank.
  bool filled = false;  // Whether the bucket holds a gradient for it yet.
  bool fired = false;
  bool missed = false;   // Whether it has ever gone unused.
  at::Tensor late = {};  // What arrived after the bucket had left.
};

struct Bucket {
  at::Tensor storage;  // `flat`, and in the last bucket room for the tally.
  at::Tensor flat;
  at::Tensor region;   // This rank's part of `flat`.
  at::Tensor share;    // Where its reduced gradient ends up: the region, unless several reductions add up.
  at::Tensor padding;  // The indices in `flat` that belong to no parameter, if any.
  std::vector<std::int64_t> bounds;
  std::size_t first = 0;  // Its places are [first, last).
  std::size_t last = 0;
  std::size_t waiting = 0;
};

struct BucketOptions {
  bool overlap = false;     // Several buckets pay only if early ones can leave early.
  bool shared = false;      // In memory that peers can reach.
  bool accumulate = false;  // Several reductions a sweep.
  std::int64_t spare = 0;   // Elements of room after the last bucket.
};

/// A tensor over the memory of `base` that autograd does not count as a view, since `zero_grad()` refuses those.
inline at::Tensor alias(const at::Tensor& base, std::int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides = {}) {
  return at::empty({0}, base.options()).set_(base.storage(), base.storage_offset() + offset, sizes, strides);
}

class Buckets {
 public:
  static constexpr std::int64_t bucket_bytes = std::int64_t{25} << 20;

  std::vector<Place> places;
  std::vector<Bucket> buckets;

  [[gnu::cold]] Buckets(const NamedTensors& parameters, const Shares& shares, BucketOptions options) {
    // Backward mostly runs against the order of registration. Doubles go last, so the tally has their precision.
    std::vector<std::vector<std::size_t>> kinds;
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      const std::size_t first_kind = kinds.size();
      for (std::size_t i = parameters.size(); i-- > 0;) {
        const at::Tensor& weight = parameters[i].tensor;
        if (!weight.requires_grad() || widened(weight.scalar_type()) != type) continue;
        std::size_t kind = first_kind;
        while (kind < kinds.size() && parameters[kinds[kind][0]].tensor.device() != weight.device()) ++kind;
        if (kind == kinds.size()) kinds.emplace_back();
        kinds[kind].push_back(i);
      }
    }
    for (const std::vector<std::size_t>& kind : kinds) {
      std::int64_t bytes = 0;
      for (const std::size_t i : kind) {
        const at::Tensor& weight = parameters[i].tensor;
        const auto size = static_cast<std::int64_t>(weight.numel() * c10::elementSize(widened(weight.scalar_type())));
        if (i == kind[0] || (options.overlap && bytes + size > bucket_bytes)) {
          buckets.emplace_back().first = places.size();
          bytes = 0;
        }
        bytes += size;
        places.push_back({.parameter = i, .weight = weight, .bucket = buckets.size() - 1});
        buckets.back().last = places.size();
      }
    }
    for (Bucket& bucket : buckets) lay_out(bucket, shares, options, &bucket == &buckets.back() ? options.spare : 0);
  }

  /// A parameter's whole gradient, as `flat` holds it.
  static at::Tensor whole(const Place& place) {
    if (place.runs.size() == 1) return place.runs[0].view.view(place.weight.sizes());
    const at::Tensor dense =
        at::empty(place.weight.sizes(), place.weight.options().dtype(widened(place.weight.scalar_type())));
    for (const Run& run : place.runs) run.of(dense).copy_(run.view);
    return dense;
  }

  /// Frees every `flat` until `acquire`. The views survive, since they hold the storage and not its memory.
  void release() {
    for (Bucket& bucket : buckets) {
      bucket.storage.storage().set_data_ptr_noswap(at::DataPtr(nullptr, bucket.storage.device()));
      bucket.storage.storage().set_nbytes(0);
    }
  }

  void acquire() {
    for (Bucket& bucket : buckets) {
      if (bucket.storage.storage().nbytes() == bucket.storage.nbytes()) continue;
      const at::Tensor fresh = at::zeros_like(bucket.storage);
      bucket.storage.storage().set_data_ptr_noswap(std::move(fresh.storage().mutable_data_ptr()));
      bucket.storage.storage().set_nbytes(fresh.nbytes());
    }
  }

 private:
  [[gnu::cold]] void lay_out(Bucket& bucket, const Shares& shares, const BucketOptions& options, std::int64_t spare) {
    const at::Tensor& sample = places[bucket.first].weight;
    const auto tensor_options = at::dtype(widened(sample.scalar_type())).device(sample.device());
    const int ranks = shares.ranks();
    // Even pieces get the same room in every region, so that many ranks' pieces are one strided view. A GPU's kernels
    // want them aligned.
    const auto room = [&](const Place& place, int rank) {
      const std::int64_t count = place.weight.numel();
      const std::int64_t needed =
          shares.cut() == Shares::Cut::even ? (count + ranks - 1) / ranks : shares.length(place.parameter, count, rank);
      return sample.is_cpu() ? needed : (needed + 3) / 4 * 4;
    };
    bucket.bounds = {0};
    for (int rank = 0; rank < ranks; ++rank) {
      bucket.bounds.push_back(bucket.bounds.back());
      for (std::size_t i = bucket.first; i < bucket.last; ++i) bucket.bounds.back() += room(places[i], rank);
    }

    const std::int64_t size = bucket.bounds.back();
    const std::int64_t own = bucket.bounds[shares.rank()];
    bucket.storage = options.shared && sample.is_cpu() ? shared_zeros(size + spare, widened(sample.scalar_type()))
                                                       : at::zeros({size + spare}, tensor_options);
    bucket.flat = alias(bucket.storage, 0, {size});
    bucket.region = alias(bucket.storage, own, {bucket.bounds[shares.rank() + 1] - own});
    bucket.share = options.accumulate ? at::zeros_like(bucket.region) : bucket.region;

    std::vector<std::int64_t> offsets = bucket.bounds;
    std::vector<std::int64_t> padding;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      Place& place = places[i];
      place.span = shares.own(place.parameter, place.weight.numel());
      const bool shaped = shares.cut() != Shares::Cut::even && shares.owns(place.parameter);
      place.gradient = alias(bucket.share, offsets[shares.rank()] - own,
                             shaped ? place.weight.sizes() : at::IntArrayRef(place.span.length));
      place.runs = runs_of(place, bucket, shares, offsets);
      for (int rank = 0; rank < ranks; ++rank) {
        const std::int64_t filled = offsets[rank] + shares.length(place.parameter, place.weight.numel(), rank);
        offsets[rank] += room(place, rank);
        for (std::int64_t index = filled; index < offsets[rank]; ++index) padding.push_back(index);
      }
    }
    if (!padding.empty()) bucket.padding = at::tensor(padding, at::kLong).to(sample.device());
  }

  [[gnu::cold]] static std::vector<Run> runs_of(const Place& place, const Bucket& bucket, const Shares& shares,
                                                const std::vector<std::int64_t>& offsets) {
    const auto length = [&](int rank) { return shares.length(place.parameter, place.weight.numel(), rank); };
    std::vector<Run> runs;
    std::int64_t begin = 0;
    for (int first = 0, last = 1; first < shares.ranks(); first = last++) {
      const bool own = first == shares.rank();
      while (!own && last < shares.ranks() && last != shares.rank() && length(last) == length(first)) ++last;
      if (length(first) == 0) continue;
      const bool all = length(first) == place.weight.numel();
      runs.push_back({begin,
                      all ? alias(bucket.storage, offsets[first], place.weight.sizes())
                          : alias(bucket.storage, offsets[first], {last - first, length(first)}, {bucket.bounds[1], 1}),
                      own});
      begin += runs.back().view.numel();
    }
    return runs;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/copies.hpp
// Copies into and out of the buckets. A loop of our own is used where it beats ATen: on small tensors, whose dispatch
// costs more than the work, and on large ones if ATen has no second thread.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool is_small(const at::Tensor& tensor) { return tensor.numel() <= 32768; }

inline bool are_plain_floats(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && to.scalar_type() == at::kFloat && from.scalar_type() == at::kFloat && to.is_contiguous() &&
         from.is_contiguous() && !to.is_neg() && !from.is_neg() && !from._is_zerotensor();
}

/// `to = factor * from`, or `to += factor * from`. The bits do not depend on the number of threads.
inline void deposit(at::Tensor to, const at::Tensor& from, double factor, bool add) {
  const bool plain = are_plain_floats(to, from);
  if (plain && !add && (is_small(to) || at::get_num_threads() == 1)) {
    stream_into<true>(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes(), static_cast<float>(factor));
  } else if (plain && is_small(to)) {
    scale_into(to.mutable_data_ptr<float>(), from.const_data_ptr<float>(), to.numel(), static_cast<float>(factor), add);
  } else if (add) {
    to.add_(from, factor);
  } else if (to.scalar_type() != from.scalar_type()) {
    to.copy_(from).mul_(factor);
  } else {
    at::mul_out(to, from, at::scalar_tensor(factor, at::kDouble));
  }
}

/// `to.copy_(from)`, for tensors of one shape.
inline void transfer(const at::Tensor& to, const at::Tensor& from) {
  if (are_plain_floats(to, from) && (is_small(to) || at::get_num_threads() == 1)) {
    stream_into(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
    to.unsafeGetTensorImpl()->bump_version();
  } else {
    to.copy_(from);
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/guards.hpp
// What a step changes for a while, and must change back.

#include <ATen/autocast_mode.h>

#include <optional>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

class FlagGuard : Immovable {
 public:
  explicit FlagGuard(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  ~FlagGuard() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

/// Gradients flow through frozen models, but none is computed for their weights.
class FrozenGuard : Immovable {
 public:
  explicit FrozenGuard(const Registry& registry) {
    for (const NamedTensor& frozen : registry.frozen()) {
      if (frozen.tensor.requires_grad()) thawed_.push_back(frozen.tensor.set_requires_grad(false));
    }
  }
  ~FrozenGuard() {
    for (const at::Tensor& tensor : thawed_) tensor.set_requires_grad(true);
  }

 private:
  std::vector<at::Tensor> thawed_;
};

/// Eval mode for the trained models; afterwards every submodule has the mode that it had.
class EvalGuard : Immovable {
 public:
  explicit EvalGuard(Registry& registry) {
    for (Role& role : registry.roles()) {
      if (!role.frozen) before_.emplace_back(&role.model, role.model.modes());
    }
    for (auto& [model, modes] : before_) model->train(false);
  }
  ~EvalGuard() {
    for (auto& [model, modes] : before_) model->set_modes(modes);
  }

 private:
  std::vector<std::pair<Model*, std::vector<bool>>> before_;
};

/// Autocast keeps the casts of weights, which go stale when the weights change, so none outlives a forward.
class AutocastGuard : Immovable {
 public:
  AutocastGuard(std::optional<at::ScalarType> type, at::DeviceType device)
      : device_(device), active_(type.has_value()) {
    at::autocast::clear_cache();
    if (!type) return;
    was_enabled_ = at::autocast::is_autocast_enabled(device);
    was_type_ = at::autocast::get_autocast_dtype(device);
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, *type);
  }
  ~AutocastGuard() {
    at::autocast::clear_cache();
    if (!active_) return;
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, was_type_);
  }

 private:
  at::DeviceType device_;
  bool active_;
  bool was_enabled_ = false;
  at::ScalarType was_type_ = at::kFloat;
};

/// The trainer's own arithmetic is neither recorded nor autocast, whatever the caller has turned on.
struct PlainMath {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

/// Copies of tensors, to put back later. Their memory is reused from one step to the next.
class Snapshot {
 public:
  void take(const NamedTensors& tensors) {
    const PlainMath plain;
    copies_.resize(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i].tensor;
      at::Tensor& copy = copies_[i];
      const bool fits = copy.defined() && copy.sizes() == tensor.sizes() &&
                        copy.options().type_equal(tensor.options()) && copy.device() == tensor.device();
      copy = fits ? copy.copy_(tensor) : tensor.clone();
    }
  }

  void restore(const NamedTensors& tensors) const {
    const PlainMath plain;
    for (std::size_t i = 0; i < copies_.size(); ++i) {
      const at::Tensor& tensor = tensors.at(i).tensor;
      if (tensor.sizes() != copies_[i].sizes()) tensor.resize_(copies_[i].sizes());
      overwrite(tensor, copies_[i]);
    }
  }

 private:
  std::vector<at::Tensor> copies_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Taking a gradient at once frees its memory for the next one, and lets a full bucket leave during backward. Results
/// never depend on the hooks: `gather` takes whatever they missed.
class Collector : Immovable {
 public:
  [[gnu::cold]] explicit Collector(Buckets& buckets) : buckets_(buckets) {
    for (Place& place : buckets.places) {
      auto node = torch::autograd::impl::grad_accumulator(place.weight);
      if (!node) fail({"a parameter is computed from other tensors; register a leaf tensor instead"});
      const std::uintptr_t key = node->add_post_hook(std::make_unique<Hook>(*this, place));
      hooks_.emplace_back(std::move(node), key);
    }
  }

  ~Collector() {
    for (const auto& [node, key] : hooks_) node->del_post_hook(key);
  }

  /// How many buckets have left in this round.
  std::size_t sent = 0;

  /// Runs `total`'s backward, and adds `factor` times its gradients to the buckets. If `send` is given, it is called
  /// for each bucket but the last, in order, once that has a gradient for every place.
  void backward(const at::Tensor& total, double seed, double factor, const std::function<void()>* send) {
    for (Place& place : buckets_.places) place.fired = false;
    for (Bucket& bucket : buckets_.buckets) bucket.waiting = bucket.last - bucket.first;
    factor_ = factor;
    send_ = send;
    {
      const FlagGuard armed(armed_);
      total.backward(seed == 1 ? at::Tensor() : at::ones_like(total).mul_(seed));
    }
    gather(factor);
  }

  void gather(double factor) {
    for (Place& place : buckets_.places) take(place, factor);
  }

 private:
  struct Hook final : torch::autograd::FunctionPostHook {
    Hook(Collector& owner, Place& place) : owner(owner), place(place) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      if (owner.armed_) owner.on_gradient(place);
      return outputs;
    }
    Collector& owner;
    Place& place;
  };

  void on_gradient(Place& place) {
    const std::scoped_lock lock(mutex_);  // Each GPU has an autograd thread of its own.
    take(place, factor_);
    if (!send_ || std::exchange(place.fired, true)) return;
    --buckets_.buckets[place.bucket].waiting;
    while (sent + 1 < buckets_.buckets.size() && buckets_.buckets[sent].waiting == 0) (*send_)();
  }

  void take(Place& place, double factor) {
    if (!place.weight.grad().defined()) return;
    const PlainMath plain;
    at::Tensor gradient = std::exchange(place.weight.mutable_grad(), at::Tensor());
    if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
    place.used = true;
    if (place.bucket < sent) {
      // Nested backward can reach a parameter twice.
      const bool add = place.late.defined();
      if (!add) place.late = at::empty(gradient.sizes(), place.gradient.options());
      deposit(place.late, gradient, factor, add);
      return;
    }
    if (!place.runs.empty() && place.runs[0].view.sizes() != gradient.sizes()) gradient = gradient.contiguous();
    for (const Run& run : place.runs) {
      deposit(run.view, run.view.sizes() == gradient.sizes() ? gradient : run.of(gradient), factor, place.filled);
    }
    place.filled = true;
  }

  using Node = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

  Buckets& buckets_;
  std::vector<std::pair<Node, std::uintptr_t>> hooks_;
  std::mutex mutex_;
  bool armed_ = false;
  double factor_ = 1;
  const std::function<void()>* send_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/replicas.hpp
// Making the ranks' tensors equal, and checking that they are.

#include <span>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Cuts `tensors` into stretches of one device and widened type, each about a bucket's size at most.
inline void for_each_stretch(std::span<const at::Tensor> tensors, bool any_type,
                             c10::function_ref<void(std::span<const at::Tensor>, std::int64_t)> visit) {
  while (!tensors.empty()) {
    const at::Tensor& first = tensors[0];
    std::size_t count = 0;
    std::int64_t elements = 0;
    for (; count < tensors.size() && (count == 0 || (elements + tensors[count].numel()) * 4 <= Buckets::bucket_bytes);
         ++count) {
      const at::Tensor& next = tensors[count];
      if (next.device() != first.device() || (!any_type && widened(next.scalar_type()) != widened(first.scalar_type())))
        break;
      elements += next.numel();
    }
    if (elements > 0) visit(tensors.first(count), elements);
    tensors = tensors.subspan(count);
  }
}

/// Copies the tensors of rank `root` to all, bit for bit.
inline void broadcast_tensors(Communicator& group, const NamedTensors& named, int root, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  std::vector<at::Tensor> tensors;
  for (const NamedTensor& each : named) {
    if (each.tensor.layout() != at::kStrided)
      fail({each.name, " is sparse, and cannot be copied between ranks; make it dense"});
    if (each.tensor.numel() > 0) tensors.push_back(each.tensor);
  }
  for_each_stretch(tensors, true, [&](std::span<const at::Tensor> stretch, std::int64_t) {
    // Each starts at a multiple of 16 bytes, so that it can be viewed as its own type.
    std::vector<std::int64_t> offsets{0};
    for (const at::Tensor& tensor : stretch)
      offsets.push_back(offsets.back() + static_cast<std::int64_t>(tensor.nbytes() + 15) / 16 * 16);
    const at::Tensor flat = at::zeros({offsets.back()}, stretch[0].options().dtype(at::kByte));
    const auto part = [&](std::size_t i) {
      return flat.narrow(0, offsets[i], static_cast<std::int64_t>(stretch[i].nbytes()))
          .view(stretch[i].scalar_type())
          .view(stretch[i].sizes());
    };
    for (std::size_t i = 0; group.rank() == root && i < stretch.size(); ++i) part(i).copy_(stretch[i]);
    group.broadcast(flat, root, label);
    for (std::size_t i = 0; group.rank() != root && i < stretch.size(); ++i) overwrite(stretch[i], part(i));
  });
}

/// Replaces each tensor with its mean over the ranks.
inline void average_tensors(Communicator& group, std::span<const at::Tensor> tensors, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  for_each_stretch(tensors, false, [&](std::span<const at::Tensor> stretch, std::int64_t elements) {
    const at::Tensor flat = at::empty({elements}, stretch[0].options().dtype(widened(stretch[0].scalar_type())));
    std::vector<at::Tensor> parts;
    std::int64_t offset = 0;
    for (const at::Tensor& tensor : stretch) {
      parts.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()).copy_(tensor));
      offset += tensor.numel();
    }
    group.all_reduce(flat, label);
    flat.div_(group.size());
    for (std::size_t i = 0; i < stretch.size(); ++i) stretch[i].copy_(parts[i]);
  });
}

/// Throws on every rank, naming the first tensor whose checksums differ.
[[gnu::cold]] inline void verify_replicas(Communicator& group, Registry& registry, std::int64_t step) {
  Strings facts;
  for (const NamedTensor& each : registry.parameters())
    facts.push_back(text({"parameter ", each.name, " with checksum ", hex(checksum(each.tensor))}));
  for (const NamedTensor& each : registry.buffers())
    facts.push_back(text({"buffer ", each.name, " with checksum ", hex(checksum(each.tensor))}));
  agree(group, facts, {"verify()", step}, text({"the replicas differ after step ", step}).c_str());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/scores.hpp
// The loss and the metrics as totals and counts, which add up over batches and ranks, and are divided last.

#include <map>
#include <set>
#include <string>

// ---- lockstep/engine/tally.hpp
// Flags, counts and small buffers, written so that they survive being summed among gradients in 32-bit floats.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Every rank puts the same sequence of items; the cells are summed over the ranks; every rank takes that sequence.
class Tally {
 public:
  void clear() {
    cells_.clear();
    next_ = 0;
  }

  std::vector<double>& cells() { return cells_; }

  void put_flag(bool flag) { cells_.push_back(flag ? 1 : 0); }
  /// Whether any rank set it.
  bool take_flag() { return cells_[next_++] > 0; }

  /// As a fraction and one-byte digits, whose sums over 65,536 ranks a float holds exactly. So whole numbers below
  /// 2^48 add up without error, and others with a float's.
  void put_number(double number) {
    double whole = std::isfinite(number) ? std::trunc(number) : 0;
    cells_.push_back(number - whole);
    for (int digit = 1; digit < digits; ++digit) {
      const double rest = std::trunc(whole / 256);
      cells_.push_back(whole - rest * 256);
      whole = rest;
    }
    cells_.push_back(whole);
  }

  double take_number() {
    double whole = 0;
    for (int digit = digits; digit > 0; --digit) whole = whole * 256 + cells_[next_ + digit];
    const double fraction = cells_[next_];
    next_ += 1 + digits;
    return whole + fraction;
  }

  /// One rank gives bytes and the others blanks, which makes the sum a broadcast.
  void put_bytes(std::span<const char> bytes, bool blank) {
    if (blank) return cells_.resize(cells_.size() + (bytes.size() + 1) / 2);
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      std::uint16_t pair = 0;
      std::memcpy(&pair, &bytes[i], std::min<std::size_t>(2, bytes.size() - i));
      cells_.push_back(pair);
    }
  }

  void take_bytes(std::span<char> bytes) {
    for (std::size_t i = 0; i < bytes.size(); i += 2) {
      const auto pair = static_cast<std::uint16_t>(cells_[next_++]);
      std::memcpy(&bytes[i], &pair, std::min<std::size_t>(2, bytes.size() - i));
    }
  }

  void skip_bytes(std::size_t bytes) { next_ += (bytes + 1) / 2; }

  /// `flat` is on the CPU, of float or double, and has room from `offset` on.
  void copy_to(const at::Tensor& flat, std::int64_t offset) const {
    if (flat.scalar_type() == at::kFloat)
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<float>() + offset);
    if (flat.scalar_type() == at::kDouble)
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<double>() + offset);
  }

  void copy_from(const at::Tensor& flat, std::int64_t offset) {
    if (flat.scalar_type() == at::kFloat)
      std::copy_n(flat.const_data_ptr<float>() + offset, cells_.size(), cells_.begin());
    if (flat.scalar_type() == at::kDouble)
      std::copy_n(flat.const_data_ptr<double>() + offset, cells_.size(), cells_.begin());
  }

 private:
  static constexpr int digits = 6;
  std::vector<double> cells_;
  std::size_t next_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/extend/loss.hpp
// What a loss returns, and what a step does.

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A number, or a tensor of one element.
struct Amount {
  Amount(at::Tensor value) : tensor(std::move(value)) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Amount(Number value) : number(static_cast<double>(value)) {}

  at::Tensor tensor;
  double number = 0;
};

}  // namespace detail

/// A named total and its count, as in `{"accuracy", correct, rows}`. Each is a number or a tensor of one element.
struct Metric {
  Metric(std::string name, detail::Amount total, detail::Amount count)
      : name(std::move(name)), total(std::move(total)), count(std::move(count)) {}
  Metric(std::string name, std::pair<detail::Amount, detail::Amount> sum)
      : Metric(std::move(name), std::move(sum.first), std::move(sum.second)) {}

  std::string name;
  detail::Amount total;
  detail::Amount count;
};

/// A batch's summed loss, and how many things it sums. The step divides once, by the counts of all batches and ranks.
struct LossSum {
  at::Tensor total;
  detail::Amount count = 1;
  std::vector<Metric> metrics = {};
};

/// Tensors are scalars on the models' device, and cover the sharing ranks.
struct StepResult {
  at::Tensor loss;  // NaN if the counts sum to zero.
  std::map<std::string, at::Tensor> metrics;
  at::Tensor grad_norm;  // Before clipping. Undefined unless a policy needs it.
  double count = 0;
  int ranks = 1;  // How many ranks all this covers.
  bool skipped = false;
  bool averaged = false;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What lives on a GPU is added up there, so that the host need not wait for it.
class Sum {
 public:
  void add(const Amount& amount, std::string_view what) {
    host_ += amount.number;
    if (!amount.tensor.defined()) return;
    if (amount.tensor.numel() != 1) fail({what, " must be one number, but is ", shape_of(amount.tensor), "; sum it"});
    if (amount.tensor.is_cpu()) {
      host_ += amount.tensor.item<double>();
    } else {
      add_on_device(amount.tensor.detach().reshape({}).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
    }
  }

  void add(const Sum& other) {
    host_ += other.host_;
    if (other.device_.defined()) add_on_device(other.device_);
  }

  bool on_host() const { return !device_.defined(); }
  double read() const { return on_host() ? host_ : host_ + device_.item<double>(); }

  at::Tensor tensor(at::Device device) const {
    return on_host() ? at::full({}, host_, at::dtype(at::kDouble).device(device)) : device_.to(device) + host_;
  }

  void set(const Amount& amount) {
    *this = {};
    add(amount, "a sum");
  }

 private:
  void add_on_device(const at::Tensor& value) { device_ = on_host() ? value : device_ + value.to(device_.device()); }

  double host_ = 0;
  at::Tensor device_;
};

struct Ratio {
  Sum total;
  Sum count;

  at::Tensor quotient(const at::TensorOptions& options) const {
    // ATen refuses a number that overflows the type; a cast makes it infinite.
    const auto narrowed = [&](double number) {
      return options.dtype() == at::kFloat ? static_cast<float>(number) : number;
    };
    if (total.on_host() && count.on_host()) return at::scalar_tensor(narrowed(total.read() / count.read()), options);
    return (total.tensor(options.device()) / count.tensor(options.device())).to(options);
  }
};

class Scores {
 public:
  const Ratio& loss() const { return loss_; }
  const std::map<std::string, Ratio>& metrics() const { return metrics_; }

  /// `count` is the loss's own, which the caller has had to read anyway.
  void add(const LossSum& batch, double count) {
    loss_.total.add(batch.total, "the loss");
    loss_.count.add(count, "the count");
    for (const Metric& metric : batch.metrics) {
      metrics_[metric.name].total.add(metric.total, "a metric's total");
      metrics_[metric.name].count.add(metric.count, "a metric's count");
    }
  }

  void add(const Scores& other) {
    const auto merge = [](Ratio& to, const Ratio& from) {
      to.total.add(from.total);
      to.count.add(from.count);
    };
    merge(loss_, other.loss_);
    for (const auto& [name, ratio] : other.metrics_) merge(metrics_[name], ratio);
  }

  void report(StepResult& result, const at::TensorOptions& options) const {
    result.loss = loss_.quotient(options);
    for (const auto& [name, ratio] : metrics_) result.metrics[name] = ratio.quotient(options);
  }

  /// Makes the metrics the same on all ranks. An idle rank has none of its own.
  [[gnu::cold]] void share_names(Communicator& group, const Label& label) {
    Strings own;
    for (const auto& [name, ratio] : metrics_) own.push_back(name);
    for (const std::string& theirs : gather_text(group, pack_strings(own), label)) {
      for (const std::string& name : unpack_strings(theirs)) metrics_[name];
    }
  }

  /// Sums over the ranks, on `device`. They have the same metrics.
  void all_reduce(Communicator& group, at::Device device, const Label& label) {
    std::vector<Sum*> sums{&loss_.total, &loss_.count};
    for (auto& [name, ratio] : metrics_) sums.insert(sums.end(), {&ratio.total, &ratio.count});
    std::vector<at::Tensor> parts;
    parts.reserve(sums.size());
    for (const Sum* sum : sums) parts.push_back(sum->tensor(device));
    const at::Tensor flat = at::stack(parts);
    group.all_reduce(flat, label);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i]->set(flat[static_cast<std::int64_t>(i)]);
  }

  /// Says which of the `known` metrics this rank has and whether it has others, with the sums if they may be read.
  void put(Tally& tally, const Strings& known, bool sums) const {
    const auto put_ratio = [&](const Ratio& ratio) {
      if (sums) tally.put_number(ratio.total.read());
      if (sums) tally.put_number(ratio.count.read());
    };
    put_ratio(loss_);
    std::size_t found = 0;
    for (const std::string& name : known) {
      const auto metric = metrics_.find(name);
      found += metric != metrics_.end() ? 1 : 0;
      tally.put_flag(metric != metrics_.end());
      put_ratio(metric != metrics_.end() ? metric->second : Ratio{});
    }
    tally.put_flag(found < metrics_.size());
  }

  /// Completes what `put` began, with further collectives only for a new name or for sums on a GPU.
  void take(Tally& tally, Strings& known, bool sums, Communicator& group, at::Device device, const Label& label) {
    const auto take_ratio = [&] {
      Ratio ratio;
      if (sums) ratio.total.set(tally.take_number());
      if (sums) ratio.count.set(tally.take_number());
      return ratio;
    };
    Scores summed;
    summed.loss_ = take_ratio();
    for (const std::string& name : known) {
      const bool present = tally.take_flag();
      const Ratio ratio = take_ratio();
      if (present) summed.metrics_[name] = ratio;
      if (present) metrics_[name];
    }
    const bool new_names = tally.take_flag();
    if (sums && !new_names) {
      *this = std::move(summed);
      return;
    }
    if (new_names) share_names(group, label);
    for (const auto& [name, ratio] : metrics_) {
      if (std::find(known.begin(), known.end(), name) == known.end()) known.push_back(name);
    }
    all_reduce(group, device, label);
  }

 private:
  Ratio loss_;
  std::map<std::string, Ratio> metrics_;
};

/// Checks what a loss returned, and reads its count.
inline double count_of(const LossSum& batch) {
  if (!batch.total.defined()) fail({"the loss returned an undefined tensor"});
  if (batch.total.numel() != 1 || !batch.total.is_floating_point()) {
    fail({"the loss must be one real number, but is ", shape_of(batch.total),
          "; take its mean, or return a LossSum of its sum"});
  }
  Sum sum;
  sum.add(batch.count, "the count of a LossSum");
  const double count = sum.read();
  if (!(count >= 0 && std::isfinite(count)))
    fail({"the count of a LossSum is ", count, ", but must be finite and not negative"});
  return count;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/settings.hpp
// What the policies tell the engine. They do so before every step, so a changed setting takes effect, and is checked.

#include <c10/core/ScalarType.h>

#include <cmath>
#include <optional>
#include <vector>

// ---- lockstep/plan/plan.hpp
// A plan: what a step does, in order.

#include <array>
#include <cstddef>
#include <cstdint>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

enum class Op : std::uint8_t {
  set_rate,
  keep_buffers,
  anchor,
  probe,
  perturb,
  sweep,
  sweep_each,
  restore,
  normalise,
  measure,
  adapt_scale,
  skip_non_finite,
  clip,
  before_update,
  vote,
  update,
  hand_out,
  average,
  outer_step,
  tick,
  next_rate,
  after_step,
};
inline constexpr std::size_t op_count = static_cast<std::size_t>(Op::after_step) + 1;

/// Who takes part. `sharing` is the ranks of this step's last sweep.
enum class Scope : std::uint8_t { rank, group, sharing, world };

enum class When : std::uint8_t { always, in_warmup, after_warmup, unless_skipped, round_end };

struct Entry {
  Op op = Op::tick;
  Scope scope = Scope::rank;
  When when = When::always;

  constexpr bool operator==(const Entry&) const = default;
};

/// All that decides which entries run. The ranks that an entry involves always agree on it.
struct Regime {
  bool warmup = false;
  bool skipped = false;
  bool round_end = false;

  constexpr bool runs(When when) const {
    switch (when) {
      case When::in_warmup:
        return warmup;
      case When::after_warmup:
        return !warmup;
      case When::unless_skipped:
        return !skipped;
      case When::round_end:
        return round_end;
      default:
        return true;
    }
  }
};

class Plan {
 public:
  constexpr void add(Entry entry) { entries_.at(size_++) = entry; }

  constexpr std::size_t size() const { return size_; }
  constexpr const Entry& operator[](std::size_t index) const { return entries_[index]; }
  constexpr const Entry* begin() const { return entries_.data(); }
  constexpr const Entry* end() const { return entries_.data() + size_; }

 private:
  std::array<Entry, 32> entries_{};
  std::size_t size_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// When ranks step on their own, and when they average. Steps count from 1.
struct Cadence {
  std::int64_t period = 0;  // 0 if every step is global.
  std::int64_t warmup = 0;
  std::int64_t first_average = 0;
  std::int64_t group_size = 1;

  bool local(std::int64_t step) const { return period > 0 && step > warmup; }

  /// How many steps from `step` on, itself included, until the ranks have next met.
  std::int64_t steps_to_meeting(std::int64_t step) const {
    if (!local(step)) return 1;
    return step <= first_average ? first_average - step + 1 : period - (step - first_average - 1) % period;
  }

  Regime regime(std::int64_t step, bool skipped) const {
    return {.warmup = step <= warmup, .skipped = skipped, .round_end = local(step) && steps_to_meeting(step) == 1};
  }
};

struct Settings {
  std::int64_t batches = 1;
  Cadence cadence;
  bool sharded = false;
  bool reduce_each = false;
  std::optional<c10::ScalarType> autocast;
  std::optional<c10::ScalarType> wire;
  double loss_scale = 1;
  bool skips_overflow = false;
  bool weights_swapped = false;  // The models hold other weights than the trained ones just now.

  /// What ranks compare, and `describe()` prints. A policy's name has no value.
  struct Line {
    const char* name;
    std::optional<double> value;
  };
  std::vector<Line> lines;

  void policy(const char* name) {
    lines.push_back({name, std::nullopt});
    policy_ = name;
  }

  void field(const char* name, double value, bool valid = true, const char* wanted = "") {
    if (!valid || std::isnan(value)) fail({policy_, "'s ", name, " is ", value, ", but must be ", wanted});
    lines.push_back({name, value});
  }

  void count(const char* name, std::int64_t value, std::int64_t least) {
    field(name, static_cast<double>(value), value >= least, least == 0 ? "0 or more" : "1 or more");
  }

  /// As in "Sharded, ClipNorm{.max_norm = 1}".
  [[gnu::cold]] std::string spell() const {
    std::string out;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      const auto [name, value] = lines[i];
      const bool last = i + 1 == lines.size() || !lines[i + 1].value;
      out += value ? text({lines[i - 1].value ? ", ." : "{.", name, " = ", *value, last ? "}" : ""})
                   : text({i > 0 ? ", " : "", name});
    }
    return out;
  }

 private:
  const char* policy_ = "";
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/timing.hpp
// Where a trainer's time goes.

#include <ATen/record_function.h>

#include <array>
#include <cstdio>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Seconds that this rank's host has spent in steps. A GPU works on behind the host; use the profiler to see that.
struct Timing {
  double forward = 0;
  double backward = 0;
  double waiting = 0;  // In collectives: for the data, and for slower ranks.
  double update = 0;
  double total = 0;  // With the rest of the step, such as policies and hooks.
  std::int64_t steps = 0;

  [[gnu::cold]] std::string summary() const {
    const auto share = [&](double seconds) { return total > 0 ? 100 * seconds / total : 0.0; };
    std::array<char, 256> line{};
    std::snprintf(line.data(), line.size(),
                  "%lld steps of %.3f ms: forward %.0f%%, backward %.0f%%, waiting %.0f%%, update %.0f%%, other %.0f%%",
                  static_cast<long long>(steps), steps > 0 ? 1000 * total / static_cast<double>(steps) : 0.0,
                  share(forward), share(backward), share(waiting), share(update),
                  share(total - forward - backward - waiting - update));
    return line.data();
  }
};

namespace detail {

/// Adds its lifetime to a sum, and shows by name in PyTorch's profiler.
class Phase {
 public:
  Phase(const char* name, double& seconds) : seconds_(seconds) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
      record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
      record_->before(name);
    }
  }
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase() { seconds_ += seconds_since(start_); }

 private:
  double& seconds_;
  std::unique_ptr<at::RecordFunction> record_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/engine/updater.hpp
// The user's optimizer: checking it, keeping its state with its parameters, and stepping it.

#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <string>
#include <vector>

// ---- lockstep/engine/stock.hpp
// One update of stock SGD, Adam or AdamW through ATen's fused kernels, with the state where the optimizer keeps it.

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <array>
#include <typeinfo>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

enum class Stock : std::uint8_t { none, sgd, adam, adamw };

/// A subclass may override `step`, so only the exact types count.
inline Stock stock_of(const torch::optim::Optimizer& optimizer) {
  if (typeid(optimizer) == typeid(torch::optim::SGD)) return Stock::sgd;
  if (typeid(optimizer) == typeid(torch::optim::Adam)) return Stock::adam;
  return typeid(optimizer) == typeid(torch::optim::AdamW) ? Stock::adamw : Stock::none;
}

/// A group's options, whichever stock optimizer has them.
struct StockOptions {
  Stock stock;
  double lr = 0, weight_decay = 0;
  double momentum = 0, dampening = 0;  // Or Adam's two betas.
  double eps = 0;
  double variant = 0;  // 1 for Nesterov, or for AMSGrad.

  StockOptions(Stock stock, const torch::optim::OptimizerOptions& options) : stock(stock) {
    if (stock == Stock::adam) read_adam(static_cast<const torch::optim::AdamOptions&>(options));
    if (stock == Stock::adamw) read_adam(static_cast<const torch::optim::AdamWOptions&>(options));
    if (stock != Stock::sgd) return;
    const auto& sgd = static_cast<const torch::optim::SGDOptions&>(options);
    lr = sgd.lr(), weight_decay = sgd.weight_decay(), momentum = sgd.momentum(), dampening = sgd.dampening();
    variant = sgd.nesterov() ? 1 : 0;
  }

  void write(torch::optim::OptimizerOptions& options) const {
    if (stock == Stock::adam) write_adam(static_cast<torch::optim::AdamOptions&>(options));
    if (stock == Stock::adamw) write_adam(static_cast<torch::optim::AdamWOptions&>(options));
    if (stock != Stock::sgd) return;
    auto& sgd = static_cast<torch::optim::SGDOptions&>(options);
    sgd.lr(lr).weight_decay(weight_decay).momentum(momentum).dampening(dampening).nesterov(variant != 0);
  }

  /// Calls `visit(name, field)` for each option that this optimizer has.
  void each(c10::function_ref<void(const char*, double&)> visit) {
    const bool sgd = stock == Stock::sgd;
    visit("lr", lr);
    visit("weight_decay", weight_decay);
    visit(sgd ? "momentum" : "beta1", momentum);
    visit(sgd ? "dampening" : "beta2", dampening);
    visit(sgd ? "nesterov" : "amsgrad", variant);
    if (!sgd) visit("eps", eps);
  }

  /// How many of `StockState::tensors` are in use.
  std::size_t moments() const { return stock == Stock::sgd ? (momentum != 0 ? 1 : 0) : (variant != 0 ? 3 : 2); }

 private:
  void read_adam(const auto& adam) {
    lr = adam.lr(), weight_decay = adam.weight_decay(), eps = adam.eps(), variant = adam.amsgrad() ? 1 : 0;
    std::tie(momentum, dampening) = adam.betas();
  }

  void write_adam(auto& adam) const {
    adam.lr(lr).weight_decay(weight_decay).eps(eps).amsgrad(variant != 0).betas(std::tuple(momentum, dampening));
  }
};

/// A parameter's state, whichever stock optimizer has it.
struct StockState {
  std::array<at::Tensor*, 3> tensors{};  // Null past the last.
  std::int64_t* step = nullptr;          // SGD has none.

  StockState(Stock stock, torch::optim::OptimizerParamState& state) {
    if (stock == Stock::sgd) tensors[0] = &static_cast<torch::optim::SGDParamState&>(state).momentum_buffer();
    if (stock == Stock::adam) read_adam(static_cast<torch::optim::AdamParamState&>(state));
    if (stock == Stock::adamw) read_adam(static_cast<torch::optim::AdamWParamState&>(state));
  }

  static std::unique_ptr<torch::optim::OptimizerParamState> make(Stock stock) {
    if (stock == Stock::sgd) return std::make_unique<torch::optim::SGDParamState>();
    if (stock == Stock::adam) return std::make_unique<torch::optim::AdamParamState>();
    return std::make_unique<torch::optim::AdamWParamState>();
  }

  static const char* name(Stock stock, std::size_t index) {
    return stock == Stock::sgd ? "momentum_buffer" : std::array{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}.at(index);
  }

 private:
  void read_adam(auto& adam) {
    tensors = {&adam.exp_avg(), &adam.exp_avg_sq(), &adam.max_exp_avg_sq()};
    step = &adam.step();
  }
};

/// The tensors of one call of a kernel: contiguous, of one device and type, and all new to SGD's momentum or none.
class FusedCall {
 public:
  FusedCall(const at::Tensor& sample, bool first)
      : device_(sample.device()), type_(sample.scalar_type()), first_(first) {}

  bool takes(const at::Tensor& weight, bool first) const {
    return weight.device() == device_ && weight.scalar_type() == type_ && first == first_;
  }

  void add(at::Tensor weight, at::Tensor gradient, const StockState* state, std::size_t moments) {
    weights_.push_back(std::move(weight));
    gradients_.push_back(std::move(gradient));
    for (std::size_t i = 0; i < moments; ++i) moments_[i].push_back(*state->tensors[i]);
    if (!state || !state->step) return;
    // Parameters mostly have the same count, and can then share its tensor.
    const bool same = std::exchange(last_step_, *state->step) == *state->step;
    steps_.push_back(same ? steps_.back() : at::full({}, last_step_, at::dtype(at::kFloat).device(device_)));
  }

  void run(const StockOptions& o) {
    if (o.stock == Stock::adamw) {
      at::_fused_adamw_(weights_, gradients_, moments_[0], moments_[1], moments_[2], steps_, o.lr, o.momentum,
                        o.dampening, o.weight_decay, o.eps, o.variant != 0, /*maximize=*/false);
    } else if (o.stock == Stock::adam) {
      at::_fused_adam_(weights_, gradients_, moments_[0], moments_[1], moments_[2], steps_, o.lr, o.momentum,
                       o.dampening, o.weight_decay, o.eps, o.variant != 0, /*maximize=*/false);
    } else if (device_.is_cpu() && type_ != widened(type_)) {
      plain_sgd(o);  // The CPU's fused kernel is wrong for 16-bit floats in LibTorch 2.12 and 2.13.
    } else {
      at::_fused_sgd_(weights_, gradients_, moments_[0], o.weight_decay, o.momentum, o.lr, o.dampening, o.variant != 0,
                      /*maximize=*/false, first_);
    }
  }

 private:
  [[gnu::cold]] void plain_sgd(const StockOptions& o) {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      at::Tensor change = o.weight_decay != 0 ? gradients_[i].add(weights_[i], o.weight_decay) : gradients_[i];
      if (o.momentum != 0) {
        const at::Tensor& velocity = moments_[0][i];
        first_ ? velocity.copy_(change) : velocity.mul_(o.momentum).add_(change, 1 - o.dampening);
        change = o.variant != 0 ? change.add(velocity, o.momentum) : velocity;
      }
      weights_[i].add_(change, -o.lr);
    }
  }

  at::Device device_;
  at::ScalarType type_;
  bool first_;
  std::int64_t last_step_ = -1;
  std::vector<at::Tensor> weights_, gradients_, steps_;
  std::array<std::vector<at::Tensor>, 3> moments_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string bytes_of(torch::serialize::OutputArchive& archive) {
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    data ? bytes.append(static_cast<const char*>(data), size) : bytes.append(size, '\0');
    return size;
  });
  return bytes;
}

class Updater {
 public:
  [[gnu::cold]] explicit Updater(torch::optim::Optimizer& optimizer)
      : optimizer_(optimizer), stock_(stock_of(optimizer)) {
    if (dynamic_cast<torch::optim::LBFGS*>(&optimizer)) {
      fail(
          {"LBFGS needs a closure, which it would call a different number of times on each rank; use another "
           "optimizer"});
    }
    try {
      for (auto& group : optimizer.param_groups()) group.options().get_lr();
    } catch (const c10::Error&) {
      has_rate_ = false;  // Options of the user's own need not have one.
    }
  }

  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  Stock stock() const { return stock_; }
  bool has_rate() const { return has_rate_; }

  [[gnu::cold]] std::string name() const {
    const std::string full = c10::demangle(typeid(optimizer_).name());
    return full.starts_with("torch::optim::") ? full.substr(full.rfind(':') + 1) : full;
  }

  /// Returns which of the registry's parameters the optimizer holds, and throws if those are the wrong ones.
  [[gnu::cold]] std::vector<bool> check(const Registry& registry) {
    const NamedTensors& parameters = registry.parameters();
    std::vector<bool> held(parameters.size());
    group_of_.assign(parameters.size(), 0);
    for (std::size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      std::vector<at::Tensor>& tensors = optimizer_.param_groups()[group].params();
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        const auto index = registry.index_of(tensors[i]);
        if (!index) refuse_stranger(registry, tensors[i], group, i);
        if (held[*index] && group_of_[*index] != group)
          fail({"parameter ", parameters[*index].name, " is in two of the optimizer's groups"});
        // `parameters()` lists a tied weight twice, and the optimizer's own `step` would update it twice.
        if (held[*index] && stock_ == Stock::none) tensors.erase(tensors.begin() + static_cast<std::ptrdiff_t>(i--));
        held[*index] = true;
        group_of_[*index] = group;
      }
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (held[i] || !parameters[i].tensor.requires_grad()) continue;
      fail({"parameter ", parameters[i].name,
            " requires a gradient, but the optimizer does not hold it; add it, or turn its requires_grad off"});
    }
    return held;
  }

  std::size_t group_of(std::size_t parameter) const { return group_of_[parameter]; }

  /// In checkpoints a group goes by the least of its parameters' names, so the order of neither matters.
  [[gnu::cold]] Strings group_names(const Registry& registry) const {
    Strings names;
    for (const auto& group : optimizer_.param_groups()) {
      std::string least = text({"\x7f", names.size()});
      for (const at::Tensor& tensor : group.params())
        least = std::min(least, registry.parameters()[registry.index_of(tensor).value_or(0)].name);
      names.push_back(least);
    }
    return names;
  }

  void add_layout(Hash& hash) const {
    for (const auto& group : optimizer_.param_groups()) {
      hash.word(group.params().size());
      for (const at::Tensor& tensor : group.params())
        hash.word(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()));
    }
  }

  /// Calls `visit(group, name, value)` for each option that ranks with one gradient must agree on.
  void visit_options(c10::function_ref<void(std::size_t, const char*, double)> visit) const {
    for (std::size_t group = 0; has_rate_ && group < optimizer_.param_groups().size(); ++group) {
      const auto& options = optimizer_.param_groups()[group].options();
      if (stock_ == Stock::none) {
        visit(group, "lr", options.get_lr());
      } else {
        StockOptions(stock_, options).each([&](const char* name, double& value) { visit(group, name, value); });
      }
    }
  }

  torch::optim::OptimizerParamState* state_of(const at::Tensor& parameter) const {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : found->second.get();
  }

  /// Brings existing state to its parameter's device and type, and cuts it down to this rank's share.
  [[gnu::cold]] void align_state(const NamedTensors& parameters, const Shares& shares) {
    homes_.resize(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const at::Tensor& weight = parameters[i].tensor;
      const Home before = std::exchange(homes_[i], Home{weight.device(), weight.scalar_type()});
      if (!shares.owns(i)) optimizer_.state().erase(weight.unsafeGetTensorImpl());
      torch::optim::OptimizerParamState* const state = state_of(weight);
      if (!state) continue;
      if (stock_ == Stock::none) {
        if (before.type != at::ScalarType::Undefined && before != homes_[i])
          move_foreign(*state, before, parameters[i]);
        continue;
      }
      for (at::Tensor* const tensor : StockState(stock_, *state).tensors) {
        if (tensor && tensor->defined())
          align(*tensor, parameters[i].name, weight, shares.own(i, weight.numel()), shares);
      }
    }
  }

  /// Updates this rank's share of the used parameters.
  void step(const std::vector<Place>& places, const NamedTensors& parameters, const Shares& shares) {
    if (stock_ == Stock::none) return step_foreign(places, shares);
    for (std::size_t group = 0; group < optimizer_.param_groups().size(); ++group) {
      const StockOptions options(stock_, optimizer_.param_groups()[group].options());
      std::vector<FusedCall> calls;
      std::vector<std::pair<at::Tensor, at::Tensor>> copies;
      for (const Place& place : places) {
        if (!place.used || group_of_[place.parameter] != group) continue;
        // The kernels walk raw memory, so a strided weight is updated through a copy.
        at::Tensor weight = place.weight.contiguous();
        if (!weight.is_same(place.weight)) copies.emplace_back(place.weight, weight);
        if (shares.sharded())
          weight = weight.as_strided(place.span.length, 1, weight.storage_offset() + place.span.begin);
        enlist(calls, place, std::move(weight), options, parameters[place.parameter].name, shares);
      }
      for (FusedCall& call : calls) call.run(options);
      for (const auto& [weight, copy] : copies) weight.copy_(copy);
    }
  }

 private:
  struct Home {
    at::Device device = at::kCPU;
    at::ScalarType type = at::ScalarType::Undefined;
    bool operator==(const Home&) const = default;
  };

  static at::Tensor typed_gradient(const Place& place) {
    const at::ScalarType type = place.weight.scalar_type();
    return place.gradient.scalar_type() == type ? place.gradient : place.gradient.to(type);
  }

  void enlist(std::vector<FusedCall>& calls, const Place& place, at::Tensor weight, const StockOptions& options,
              const std::string& name, const Shares& shares) {
    const std::size_t moments = options.moments();
    std::optional<StockState> state;
    bool first = false;
    if (moments > 0) {
      auto& kept = optimizer_.state()[place.weight.unsafeGetTensorImpl()];
      if (!kept) kept = StockState::make(stock_);
      state.emplace(stock_, *kept);
      first = stock_ == Stock::sgd && !state->tensors[0]->defined();
      if (state->step) ++*state->step;
      for (std::size_t i = 0; i < moments; ++i) {
        at::Tensor& moment = *state->tensors[i];
        if (!moment.defined()) moment = at::zeros(weight.sizes(), weight.options());
        // The user may have loaded other state since the last step.
        const bool fits = moment.sizes() == weight.sizes() && moment.is_contiguous() &&
                          moment.dtype() == weight.dtype() && moment.device() == weight.device();
        if (!fits) align(moment, name, place.weight, place.span, shares);
      }
    }
    if (weight.numel() == 0) return;
    auto call = std::find_if(calls.begin(), calls.end(), [&](const FusedCall& c) { return c.takes(weight, first); });
    FusedCall& chosen = call != calls.end() ? *call : calls.emplace_back(weight, first);
    chosen.add(std::move(weight), typed_gradient(place), state ? &*state : nullptr, moments);
  }

  [[gnu::cold]] static void align(at::Tensor& moment, const std::string& name, const at::Tensor& weight, Span span,
                                  const Shares& shares) {
    if (moment.numel() != span.length && moment.numel() != weight.numel()) {
      fail({"the optimizer's state for ", name, " has ", moment.numel(), " elements, not ", span.length,
            "; to change how it is sharded, go through trainer.save() and load()"});
    }
    if (moment.numel() != span.length) moment = moment.reshape(-1).narrow(0, span.begin, span.length).clone();
    moment = moment.to(weight.device(), weight.scalar_type()).contiguous();
    moment = moment.view(shares.sharded() ? at::IntArrayRef(span.length) : weight.sizes());
  }

  void step_foreign(const std::vector<Place>& places, const Shares& shares) {
    for (const Place& place : places) {
      if (place.used && shares.owns(place.parameter)) place.weight.mutable_grad() = typed_gradient(place);
    }
    optimizer_.step();
  }

  /// All that can be done with state of an unknown type is to write it out and read it back.
  [[gnu::cold]] static void move_foreign(torch::optim::OptimizerParamState& state, Home before,
                                         const NamedTensor& parameter) {
    const auto reread = [](torch::serialize::OutputArchive& written, torch::serialize::InputArchive& read) {
      const std::string bytes = bytes_of(written);
      read.load_from(bytes.data(), bytes.size());
    };
    torch::serialize::OutputArchive original, moved;
    torch::serialize::InputArchive old_values, new_values;
    try {
      std::as_const(state).serialize(original);
    } catch (const c10::Error&) {
      fail({"parameter ", parameter.name,
            " has moved, and its optimizer state cannot follow; give that state a serialize()"});
    }
    reread(original, old_values);
    for (const std::string& key : old_values.keys()) {
      c10::IValue value;
      old_values.read(key, value);
      if (value.isTensor() && value.toTensor().device() == before.device) {
        const at::ScalarType type = value.toTensor().scalar_type();
        value =
            value.toTensor().to(parameter.tensor.device(), type == before.type ? parameter.tensor.scalar_type() : type);
      }
      moved.write(key, value);
    }
    reread(moved, new_values);
    state.serialize(new_values);
  }

  [[noreturn, gnu::cold]] static void refuse_stranger(const Registry& registry, const at::Tensor& tensor,
                                                      std::size_t group, std::size_t index) {
    for (const NamedTensor& frozen : registry.frozen()) {
      if (frozen.tensor.is_same(tensor))
        fail({"the optimizer holds ", frozen.name, ", which belongs to a Frozen model; leave it out"});
    }
    fail({"the optimizer holds a tensor that belongs to none of the trainer's models: ", shape_of(tensor),
          ", parameter ", index, " of group ", group, "; add its model to Wrapped<...>, or leave it out"});
  }

  torch::optim::Optimizer& optimizer_;
  Stock stock_;
  bool has_rate_ = true;
  std::vector<std::size_t> group_of_;
  std::vector<Home> homes_;  // Where each parameter was when last seen.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/support/heap.hpp
// Keeps the C library from returning each batch's memory to the kernel.

#include <cstddef>
#include <cstdlib>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// glibc keeps free memory up to twice the largest block that it has unmapped, counting blocks under 32 MB. Past that,
/// every batch faults its activations and gradients in anew. Freeing one such block, untouched, raises the allowance
/// to 64 MB just as freeing a tensor of that size would. Unlike mallopt, it leaves a user's own settings in force.
[[gnu::cold]] inline void keep_freed_memory() {
  void* volatile block = std::malloc(std::size_t{31} << 20);  // Volatile, or the pair is optimised away.
  std::free(block);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A window, with its types erased.
struct Passes {
  std::size_t count = 0;
  c10::function_ref<LossSum(std::size_t)> forward;
};

/// What the ops of one step pass on to each other.
struct StepState {
  Passes passes;
  StepResult result;
  Scores scores;
  Communicator* sharing = nullptr;  // The ranks of the last sweep.
  bool probed = false;              // SAM's first sweep has run.
  bool probing = false;             // The buckets hold its gradient.
  double count = 0;                 // The last sweep's, over its ranks.
  bool tainted = false;             // A gradient that is no longer there was not finite.
  bool scaler_skip = false;
  bool vetoed = false;
};

/// What has happened on this rank since the replicas were last equal.
struct Drift {
  bool any = false;  // The same on all ranks.
  bool ran = false;
  std::vector<bool> updated;  // By parameter.
};

/// The most bytes of buffers that travel with the gradients.
inline constexpr std::int64_t riding_buffer_bytes = 32768;

class Engine : Immovable {
 public:
  World& world;
  Job& job;
  Registry registry;
  std::optional<Updater> updater;
  Settings settings;
  Shares shares;
  std::unique_ptr<Buckets> buckets;
  std::unique_ptr<Collector> collector;
  at::TensorOptions results;

  std::int64_t steps = 0;
  StepState step;
  Drift drift;
  std::vector<bool> averaged;  // The parameters that the last averaging covered.
  Strings metric_names;        // Those that the sharing ranks have met, and keep room for.
  Timing timing;

  // Kept between steps only for their memory.
  Tally tally;
  Snapshot sweep_buffers;

  /// A collective. `configure` fills in the settings. Any rank's error is thrown on all.
  [[gnu::cold]] Engine(World& world, const std::vector<Role>& roles, torch::optim::Optimizer& optimizer,
                       std::function<void(Settings&)> configure)
      : world(world), job(job_of(world)), registry({}), configure_(std::move(configure)) {
    job.forbid_in_loss("a trainer's constructor");
    const Label label{"building a trainer"};
    std::vector<bool> optimized;
    run_on_all_ranks(job.world(), label, [&] {
      registry = Registry(roles);
      updater.emplace(optimizer);
      read_settings();
      optimized = updater->check(registry);
    });
    agree(job.world(), facts(/*options=*/!settings.cadence.local(1) || settings.cadence.group_size == job.size()),
          label, "the ranks' trainers differ");
    ordinal_ = job.next_trainer();
    fixed_ = settings.cadence;
    job.group(static_cast<int>(fixed_->group_size));

    broadcast_tensors(job.world(), registry.parameters(), 0, label);
    broadcast_tensors(job.world(), registry.buffers(), 0, label);
    at::autocast::clear_cache();
    if (settings.sharded && job.size() > 1) {
      const auto cut = updater->stock() == Stock::none ? Shares::Cut::whole : Shares::Cut::even;
      shares = Shares(cut, job.rank(), job.size(), registry.parameters(), optimized);
    }
    drift.updated.resize(registry.parameters().size());
    refresh();
  }

  void read_settings() {
    settings.lines.clear();
    configure_(settings);
    const Cadence& now = settings.cadence;
    if (job.size() % now.group_size != 0)
      fail({"group_size is ", now.group_size, ", which does not divide the ", job.size(), " ranks"});
    if (fixed_ && (now.group_size != fixed_->group_size || now.warmup != fixed_->warmup)) {
      fail({"group_size and warmup cannot change once the trainer is built"});
    }
  }

  /// Catches up with whatever the user has changed. It never communicates: ranks that now differ have different labels.
  void refresh() {
    read_settings();
    Hash layout;
    registry.add_layout(layout);
    updater->add_layout(layout);
    if (layout.value() == layout_) return;

    collector.reset();
    buckets.reset();
    registry.refuse_newcomers();
    updater->check(registry);
    if (settings.sharded) refuse_shared_memory(registry.parameters());
    updater->align_state(registry.parameters(), shares);
    results = registry.result_options();
    Hash models;
    for (const std::string& line : model_facts()) models.bytes(line);
    models_ = models.value();
    layout_ = layout.value();
  }

  StepResult run_step(Passes passes, c10::function_ref<void()> ops, c10::function_ref<void()> unwind) {
    const Phase phase("lockstep::step", timing.total);
    change_weights("trainer.step()", [&] {
      const FlagGuard stepping(stepping_);
      try {
        begin_step(passes);
        ops();
      } catch (...) {
        unwind();
        throw;
      }
    });
    ++timing.steps;
    return std::move(step.result);
  }

  void change_weights(const char* what, c10::function_ref<void()> work) {
    collective(what, [&] {
      // InferenceMode(false) also resets other thread state, so it is used only where needed.
      std::optional<c10::InferenceMode> tracked;
      if (c10::InferenceMode::is_enabled()) tracked.emplace(false);
      const at::NoGradGuard no_grad;
      work();
      at::autocast::clear_cache();
      if (job.preferences().verify && !drift.any) verify_replicas(job.world(), registry, steps);
    });
  }

  /// A throw from `work` fails the world, since the other ranks would wait for this one.
  void collective(const char* what, c10::function_ref<void()> work) {
    enter(what);
    try {
      work();
    } catch (...) {
      job.fail_here();
      throw;
    }
  }

  /// The start of every collective method of a trainer.
  void enter(const char* what) const {
    job.forbid_in_loss(what);
    if (stepping_) fail({what, " was called inside this trainer's own step"});
    if (!job.watch().failure().empty()) fail({"the world has failed: ", job.watch().failure()});
  }

  Regime regime() const { return settings.cadence.regime(number_, step.result.skipped); }

  Communicator& group(Scope scope) {
    if (scope == Scope::sharing) return *step.sharing;
    if (scope == Scope::world) return job.world();
    return scope == Scope::group ? job.group(static_cast<int>(settings.cadence.group_size)) : alone_;
  }

  /// With `options`, for ranks that share a gradient, it covers the optimizer's too.
  Label label(const char* what, bool options = false) const {
    Hash hash;
    hash.word(ordinal_).word(models_);
    for (const Settings::Line& line : settings.lines) hash.real(line.value.value_or(0));
    if (options) updater->visit_options([&](std::size_t, const char*, double value) { hash.real(value); });
    return {what, stepping_ ? number_ : steps, hash.value(), options ? &spell_with_options_ : &spell_};
  }

  [[gnu::cold]] std::string headline() const {
    std::int64_t elements = 0;
    for (const NamedTensor& parameter : registry.parameters()) elements += parameter.tensor.numel();
    return text({"Trainer<", settings.spell(), "> of ", elements, " weights with ", updater->name(), ", on ",
                 job.size(), job.size() == 1 ? " rank" : " ranks", " over ", job.choice().backend, "\n"});
  }

 private:
  void begin_step(Passes passes) {
    number_ = steps + 1;
    step = {};
    step.passes = passes;
    refresh();
    if (std::cmp_greater(passes.count, settings.batches)) {
      fail({"the window has ", passes.count, " batches, but Accumulate allows ", settings.batches});
    }
    for (const NamedTensor& parameter : registry.parameters()) {
      if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
    }
    if (!buckets) build_buckets();
    if (settings.cadence.local(number_)) {
      drift.any = true;
      drift.ran = drift.ran || passes.count > 0;
    }
  }

  [[gnu::cold]] void build_buckets() {
    registry.refuse_newcomers();
    if (results.device().is_cpu()) keep_freed_memory();
    Communicator& local = group(settings.cadence.period > 0 ? Scope::group : Scope::world);
    Communicator& widest = settings.cadence.warmup > 0 ? job.world() : local;
    const bool released = shares.sharded() && settings.reduce_each;
    const auto flags = std::ssize(registry.parameters()) + job.size();
    const BucketOptions options{
        .overlap = widest.overlaps(results.device()),
        .shared = (local.shares_memory() || widest.shares_memory()) && !released,
        .accumulate = settings.reduce_each,
        .spare = widest.communicates() && !shares.sharded() ? flags + 1024 + riding_buffer_bytes / 2 : 0};
    auto fresh = std::make_unique<Buckets>(registry.parameters(), shares, options);
    collector = std::make_unique<Collector>(*fresh);
    buckets = std::move(fresh);
  }

  [[gnu::cold]] Strings model_facts() {
    Strings lines = registry.facts();
    lines.push_back("the optimizer " + updater->name());
    for (std::size_t i = 0; i < registry.parameters().size(); ++i) {
      const NamedTensor& parameter = registry.parameters()[i];
      if (parameter.tensor.requires_grad())
        lines.push_back(text({parameter.name, " in optimizer group ", updater->group_of(i)}));
    }
    return lines;
  }

  [[gnu::cold]] Strings facts(bool options) {
    Strings lines{text({"trainer number ", ordinal_}), text({"the policies <", settings.spell(), ">"})};
    for (std::string& line : model_facts()) lines.push_back(std::move(line));
    if (!options) return lines;
    updater->visit_options([&](std::size_t group, const char* name, double value) {
      lines.push_back(text({name, " ", value, " in optimizer group ", group}));
    });
    return lines;
  }

  std::function<void(Settings&)> configure_;
  std::function<Strings()> spell_ = [this] { return facts(false); };
  std::function<Strings()> spell_with_options_ = [this] { return facts(true); };
  Traffic no_traffic_;
  Communicator alone_{job.watch(), no_traffic_, {job.rank(), 1}, nullptr, nullptr};
  std::optional<Cadence> fixed_;
  std::int64_t ordinal_ = 0;
  std::int64_t number_ = 0;  // Of the step that is running, counted from 1.
  std::uint64_t layout_ = 0;
  std::uint64_t models_ = 0;
  bool stepping_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/engine/reducer.hpp
// Sends the buckets, in their order, and waits for them.

#include <cmath>
#include <optional>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The rounds of one sweep. A round sends every bucket once.
class Reducer : Immovable {
 public:
  struct Options {
    bool scatter = false;     // Each rank gets only its own region.
    bool into_share = false;  // The result belongs in `Bucket::share`.
    std::optional<at::ScalarType> wire = std::nullopt;
  };

  Reducer(Buckets& buckets, Collector& collector, Communicator& group, const Label& label, Options options)
      : buckets_(buckets), collector_(collector), group_(group), label_(label), options_(options) {
    if (!group.communicates()) options_.wire.reset();
    for (Place& place : buckets.places) {
      place.used = false;
      place.late.reset();
    }
    begin_round();
  }

  /// Starts a round. fp16 has too little range for gradients that are not yet divided by their count, so for it the
  /// round's `count`, in the buckets' unit, goes ahead while backward runs.
  void announce(double count) {
    if (options_.wire != at::kHalf) return;
    announced_ = at::full({1}, count, at::kDouble);
    group_.submit({Collective::Kind::all_reduce, announced_, label_});
  }

  void send_next() { send(nullptr); }

  /// Sends what is left, with `tally` if given, and waits for all.
  void finish_round(Tally* tally) {
    const std::size_t count = buckets_.buckets.size();
    const bool rides = tally && has_room_for(*tally);
    while (collector_.sent < count) send(rides && collector_.sent + 1 == count ? tally : nullptr);
    if (tally && !rides) {
      const auto cells = static_cast<std::int64_t>(tally->cells().size());
      group_.submit({Collective::Kind::all_reduce, at::from_blob(tally->cells().data(), {cells}, at::kDouble), label_});
    }
    group_.finish();

    const PlainMath plain;
    if (rides) tally->copy_from(buckets_.buckets.back().storage, buckets_.buckets.back().flat.numel());
    for (std::size_t i = 0; i < count; ++i) receive(buckets_.buckets[i], i);
    ++rounds_;
    begin_round();
  }

  bool has_late() const {
    return std::any_of(buckets_.places.begin(), buckets_.places.end(),
                       [](const Place& place) { return place.late.defined(); });
  }

  /// One more reduction, of the gradients that came too late on any rank.
  [[gnu::cold]] void reduce_late() {
    const PlainMath plain;
    std::vector<double> flags;
    flags.reserve(buckets_.places.size());
    for (const Place& place : buckets_.places) flags.push_back(place.late.defined() ? 1 : 0);
    group_.all_reduce(flags, label_);

    for (Bucket& bucket : buckets_.buckets) {
      std::vector<at::Tensor> parts;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) {
        Place& place = buckets_.places[i];
        if (flags[i] == 0) continue;
        parts.push_back(place.late.defined() ? std::move(place.late).view(-1)
                                             : at::zeros({place.weight.numel()}, bucket.flat.options()));
      }
      if (parts.empty()) continue;
      const at::Tensor flat = at::cat(parts);
      group_.all_reduce(flat, label_);
      std::int64_t offset = 0;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) {
        if (flags[i] == 0) continue;
        add_late(buckets_.places[i], flat.narrow(0, offset, buckets_.places[i].weight.numel()));
        offset += buckets_.places[i].weight.numel();
      }
    }
  }

 private:
  void begin_round() {
    collector_.sent = 0;
    wires_.clear();
    for (Place& place : buckets_.places) place.filled = false;
  }

  bool has_room_for(Tally& tally) const {
    if (buckets_.buckets.empty() || options_.scatter || options_.wire) return false;
    const Bucket& last = buckets_.buckets.back();
    return last.flat.is_cpu() && last.flat.numel() + std::ssize(tally.cells()) <= last.storage.numel();
  }

  void learn_wire_factor() {
    group_.finish();
    const auto count = std::exchange(announced_, {}).item<double>();
    wire_factor_ = count > 0 ? std::exp2(std::floor(-std::log2(count))) : 1;
  }

  void send(Tally* tally) {
    const PlainMath plain;
    if (announced_.defined()) learn_wire_factor();
    Bucket& bucket = buckets_.buckets[collector_.sent++];
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      if (buckets_.places[i].filled) continue;
      for (const Run& run : buckets_.places[i].runs) run.view.zero_();
    }

    // Norms include the padding, and clipping by a NaN would have spoilt it for good.
    if (bucket.padding.defined()) bucket.flat.index_fill_(0, bucket.padding, 0);

    at::Tensor flat = bucket.flat;
    if (options_.wire)
      flat = wires_.emplace_back((wire_factor_ == 1 ? flat : flat.mul_(wire_factor_)).to(*options_.wire));
    if (tally) {
      tally->copy_to(bucket.storage, flat.numel());
      flat = bucket.storage.narrow(0, 0, flat.numel() + std::ssize(tally->cells()));
    }
    if (flat.numel() == 0) return;
    if (options_.scatter) {
      group_.submit({Collective::Kind::reduce_scatter, flat, label_, bucket.bounds});
    } else {
      group_.submit({Collective::Kind::all_reduce, flat, label_});
    }
  }

  void receive(Bucket& bucket, std::size_t index) {
    if (options_.wire) {
      const at::Tensor& wanted = options_.scatter ? bucket.region : bucket.flat;
      wanted.copy_(wires_[index].narrow(0, wanted.storage_offset(), wanted.numel()));
      if (wire_factor_ != 1) wanted.mul_(1 / wire_factor_);
    }
    if (!options_.into_share || bucket.share.is_same(bucket.region)) return;
    rounds_ == 0 ? bucket.share.copy_(bucket.region) : bucket.share.add_(bucket.region);
  }

  void add_late(const Place& place, const at::Tensor& late) const {
    if (options_.into_share) {
      place.gradient.view(-1).add_(late.narrow(0, place.span.begin, place.span.length));
    } else {
      for (const Run& run : place.runs) run.view.add_(run.of(late));
    }
  }

  Buckets& buckets_;
  Collector& collector_;
  Communicator& group_;
  Label label_;
  Options options_;
  std::vector<at::Tensor> wires_;
  at::Tensor announced_;
  double wire_factor_ = 1;  // Keeps what goes on a 16-bit wire in range. A power of two changes no digit.
  int rounds_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The buckets hold the sum of the totals' gradients over this. A full window of mean losses is then already
/// normalised.
inline double gradient_unit(const Engine& engine, const Communicator& group) {
  return static_cast<double>(engine.settings.batches) * group.size();
}

class Sweep : Immovable {
 public:
  /// `op` is `probe`, `sweep` or `sweep_each`.
  Sweep(Engine& engine, Op op, Communicator& group)
      : engine_(engine),
        step_(engine.step),
        buckets_(*engine.buckets),
        group_(group),
        probe_(op == Op::probe),
        each_(op == Op::sweep_each),
        repeat_(step_.probed),
        releases_(each_ && engine.shares.sharded()),
        unit_(gradient_unit(engine, group)),
        label_(engine.label(probe_ ? "the first sweep's gradient reduction" : "the gradient reduction", !probe_)),
        reducer_(buckets_, *engine.collector, group, label_,
                 {.scatter = engine.shares.sharded() && !probe_, .into_share = !probe_, .wire = engine.settings.wire}) {
  }

  void run() {
    const std::size_t batches = step_.passes.count;
    const std::size_t rounds = each_ ? engine_.settings.batches : 1;
    if (repeat_) engine_.sweep_buffers.take(engine_.registry.all_buffers());
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::size_t first = each_ ? std::min(round, batches) : 0;
      const std::size_t last = each_ ? std::min(round + 1, batches) : batches;
      round_count_ = 0;
      for (std::size_t batch = first; batch < last; ++batch) pass(batch, batch + 1 == last);
      if (first == last) prepare_round();
      if (round + 1 < rounds) finish_round(nullptr);
    }
    conclude();
  }

 private:
  /// A forward and its backward, under one set of guards. There is no other way to either.
  void pass(std::size_t batch, bool reduces) {
    const FrozenGuard frozen(engine_.registry);
    const FlagGuard in_loss(engine_.job.in_loss);
    const auto second_sweep_leaves_no_trace = c10::make_scope_exit([&] {
      if (repeat_) engine_.sweep_buffers.restore(engine_.registry.all_buffers());
    });

    const LossSum loss = forward(batch);
    const double count = count_of(loss);
    count_ += count;
    round_count_ += count;
    if (!repeat_) step_.scores.add(loss, count);
    reduces ? prepare_round() : buckets_.acquire();

    const Phase phase("lockstep::backward", engine_.timing.backward);
    engine_.collector->gather(1 / unit_);  // From any backward that the loss ran itself.
    if (!loss.total.requires_grad()) return;
    // Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
    const double seed = engine_.settings.loss_scale * (count > 1 ? std::exp2(-std::ceil(std::log2(count))) : 1);
    const bool overlap = reduces && group_.overlaps(engine_.results.device());
    engine_.collector->backward(loss.total, seed, 1 / (seed * unit_), overlap ? &send_ : nullptr);
  }

  LossSum forward(std::size_t batch) {
    const Phase phase("lockstep::forward", engine_.timing.forward);
    const at::AutoGradMode grad_mode(true);
    const AutocastGuard autocast(engine_.settings.autocast, engine_.results.device().type());
    return step_.passes.forward(batch);
  }

  void prepare_round() {
    buckets_.acquire();
    reducer_.announce(round_count_ / unit_);
  }

  void finish_round(Tally* tally) {
    const Phase phase("lockstep::waiting", engine_.timing.waiting);
    reducer_.finish_round(tally);
    if (releases_) buckets_.release();
  }

  void conclude() {
    refuse_stray_gradients();
    step_.sharing = &group_;
    step_.probing = probe_;
    step_.probed = step_.probed || probe_;
    step_.count = count_;
    if (group_.communicates()) {
      put_tally();
      finish_round(&engine_.tally);
      const Phase phase("lockstep::waiting", engine_.timing.waiting);
      take_tally();
    } else {
      finish_round(nullptr);
    }
    if (probe_) return;
    step_.scores.report(step_.result, engine_.results);
    step_.result.count = step_.count;
    step_.result.ranks = group_.size();
    step_.result.skipped = step_.count == 0;
    if (step_.count > 0) look_into_unused();
  }

  /// A parameter that falls out of use may have been replaced.
  void look_into_unused() {
    bool any_used = false;
    bool newly_missed = false;
    for (Place& place : buckets_.places) {
      any_used = any_used || place.used;
      if (!place.used && !std::exchange(place.missed, true)) newly_missed = true;
    }
    if (!newly_missed) return;
    engine_.registry.refuse_newcomers();
    if (!any_used) warn({"the loss depends on none of the trainer's parameters, so this step trains nothing"});
  }

  /// Only trainable parameters have a place, and those are fixed for the step.
  void refuse_stray_gradients() const {
    for (const NamedTensor& parameter : engine_.registry.parameters()) {
      if (parameter.tensor.grad().defined())
        fail({"parameter ", parameter.name, " thawed inside the loss; change requires_grad between steps"});
    }
  }

  void put_tally() {
    Tally& tally = engine_.tally;
    tally.clear();
    tally.put_number(count_);
    tally.put_flag(step_.tainted);
    tally.put_flag(reducer_.has_late());
    for (const Place& place : buckets_.places) tally.put_flag(place.used);
    if (probe_) return;

    const NamedTensors& buffers = engine_.registry.all_buffers();
    for (int rank = 0; !buffers.empty() && rank < group_.size(); ++rank) {
      tally.put_flag(rank == group_.rank() && step_.passes.count > 0);
    }
    // Rank 0 has nearly always run a batch, so its buffers go along, which saves a collective.
    if (buffers_ride(buffers)) {
      for (const NamedTensor& buffer : buffers) tally.put_bytes(memory_of(buffer.tensor), group_.rank() != 0);
    }
    step_.scores.put(tally, engine_.metric_names, engine_.results.device().is_cpu());
  }

  void take_tally() {
    Tally& tally = engine_.tally;
    step_.count = tally.take_number();
    step_.tainted = tally.take_flag();
    if (tally.take_flag()) reducer_.reduce_late();
    for (Place& place : buckets_.places) place.used = tally.take_flag();
    if (probe_) return;

    const NamedTensors& buffers = engine_.registry.all_buffers();
    int root = -1;
    for (int rank = 0; !buffers.empty() && rank < group_.size(); ++rank) {
      if (tally.take_flag() && root < 0) root = rank;
    }
    const bool rode = buffers_ride(buffers);
    for (std::size_t i = 0; rode && i < buffers.size(); ++i) {
      root <= 0 ? tally.take_bytes(memory_of(buffers[i].tensor)) : tally.skip_bytes(buffers[i].tensor.nbytes());
    }
    if (!rode || root > 0) broadcast_tensors(group_, buffers, std::max(root, 0), label_);
    const at::Device device = engine_.results.device();
    step_.scores.take(tally, engine_.metric_names, device.is_cpu(), group_, device, label_);
  }

  static bool buffers_ride(const NamedTensors& buffers) {
    std::size_t bytes = 0;
    for (const NamedTensor& buffer : buffers) {
      if (!buffer.tensor.is_cpu() || buffer.tensor.layout() != at::kStrided || !buffer.tensor.is_contiguous())
        return false;
      bytes += buffer.tensor.nbytes() + 1;
    }
    return bytes <= riding_buffer_bytes;
  }

  static std::span<char> memory_of(const at::Tensor& tensor) {
    return {static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes()};
  }

  Engine& engine_;
  StepState& step_;
  Buckets& buckets_;
  Communicator& group_;
  bool probe_;
  bool each_;
  bool repeat_;    // SAM's second sweep, which gives only a gradient.
  bool releases_;  // No whole gradient is kept between batches.
  double unit_;
  Label label_;
  Reducer reducer_;
  std::function<void()> send_ = [this] { reducer_.send_next(); };
  double count_ = 0;
  double round_count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Selects an op's executor by overloading.
template <Op O>
struct Do {};

inline void run(Do<Op::sweep>, Engine& engine, Communicator& group) { Sweep(engine, Op::sweep, group).run(); }
inline void run(Do<Op::sweep_each>, Engine& engine, Communicator& group) { Sweep(engine, Op::sweep_each, group).run(); }

/// Multiplies this rank's part of the gradient.
inline void scale_gradient(Engine& engine, const at::Tensor& factor) {
  for (const Bucket& bucket : engine.buckets->buckets) {
    const at::Tensor& values = engine.step.probing ? bucket.flat : bucket.share;
    values.mul_(factor.is_cpu() ? factor : factor.to(values.device()));
  }
}

inline void run(Do<Op::normalise>, Engine& engine, Communicator&) {
  const double unit = gradient_unit(engine, *engine.step.sharing);
  if (engine.step.count == unit) return;
  scale_gradient(engine, at::scalar_tensor(engine.step.count > 0 ? unit / engine.step.count : 0.0, at::kDouble));
}

inline void run(Do<Op::measure>, Engine& engine, Communicator& group) {
  const PlainMath plain;
  Sum squares;
  for (const Bucket& bucket : engine.buckets->buckets) {
    const at::Tensor& values = bucket.share;
    // ATen's sum on the CPU depends on the number of threads, and ranks must get the same bits.
    if (!values.is_cpu()) {
      squares.add(at::linalg_vector_norm(values).to(at::kDouble).square(), "a norm");
    } else if (values.scalar_type() == at::kFloat) {
      squares.add(sum_of_squares(values.const_data_ptr<float>(), values.numel()), "a norm");
    } else {
      squares.add(sum_of_squares(values.const_data_ptr<double>(), values.numel()), "a norm");
    }
  }
  const at::Tensor total = squares.tensor(engine.results.device());
  if (engine.shares.sharded()) {
    const Phase phase("lockstep::waiting", engine.timing.waiting);
    group.all_reduce(total.view({1}), engine.label("the gradient's norm"));
  }
  engine.step.result.grad_norm = total.sqrt().to(engine.results);
}

/// After `measure`, the same on all sharing ranks.
inline bool gradient_is_finite(const Engine& engine) {
  return !engine.step.tainted && std::isfinite(engine.step.result.grad_norm.item<double>());
}

inline bool loss_is_finite(const Engine& engine) { return std::isfinite(engine.step.scores.loss().total.read()); }

inline void run(Do<Op::vote>, Engine& engine, Communicator& group) {
  const Phase phase("lockstep::waiting", engine.timing.waiting);
  engine.step.result.skipped = group.any(engine.step.vetoed, engine.label("the vote on the update"));
}

inline void run(Do<Op::update>, Engine& engine, Communicator&) {
  const Phase phase("lockstep::update", engine.timing.update);
  const PlainMath plain;
  engine.updater->step(engine.buckets->places, engine.registry.parameters(), engine.shares);
  for (const Place& place : engine.buckets->places) {
    if (!place.used) continue;
    if (engine.settings.cadence.local(engine.steps + 1)) engine.drift.updated[place.parameter] = true;
    // The gradient stays visible, as after a plain step, where that costs nothing.
    const bool visible = !engine.shares.sharded() && place.gradient.dtype() == place.weight.dtype();
    place.weight.mutable_grad() = visible ? place.gradient : at::Tensor();
  }
}

/// Averages what any rank has updated, and copies the buffers of the lowest rank that ran a batch.
inline void run(Do<Op::average>, Engine& engine, Communicator& group) {
  if (engine.settings.weights_swapped) fail({"other weights are swapped in; synchronize before you swap"});
  const Phase phase("lockstep::waiting", engine.timing.waiting);
  const Label label = engine.label("the averaging of weights");
  const NamedTensors& parameters = engine.registry.parameters();
  std::vector<double> flags(engine.drift.updated.begin(), engine.drift.updated.end());
  flags.resize(parameters.size() + group.size());
  flags[parameters.size() + group.rank()] = engine.drift.ran ? 1 : 0;
  group.all_reduce(flags, label);

  std::vector<at::Tensor> tensors;
  engine.averaged.assign(parameters.size(), false);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    engine.averaged[i] = flags[i] > 0;
    if (flags[i] > 0) tensors.push_back(parameters[i].tensor);
  }
  average_tensors(group, tensors, label);
  int root = 0;
  while (root < group.size() && flags[parameters.size() + root] == 0) ++root;
  broadcast_tensors(group, engine.registry.all_buffers(), root % group.size(), label);

  engine.drift = {.updated = std::vector<bool>(parameters.size())};
  engine.step.result.averaged = true;
}

inline void run(Do<Op::tick>, Engine& engine, Communicator&) { ++engine.steps; }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/plan/spec.hpp
// What a list of policies asks for, as a plain value.

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// In place of a policy's number: the number is a setting, given at run time.
inline constexpr std::int64_t dynamic = std::numeric_limits<std::int64_t>::min();

namespace detail {

/// A slot holds one policy, but for `none` and `hooks`, which hold any number.
enum class Slot : std::uint8_t {
  none,
  hooks,
  models,
  window,
  sync,
  sweeps,
  state,
  clip,
  precision,
  wire,
  finite,
  rate
};
inline constexpr std::size_t slot_count = static_cast<std::size_t>(Slot::rate) + 1;

enum class Sync : std::uint8_t { every, every_batch, local, post_local, diloco };
enum class Sweeps : std::uint8_t { one, sam, global_sam };
enum class Precision : std::uint8_t { full, bfloat16, float16, unsupported };

/// Why a list of policies is refused.
enum class Fault : std::uint8_t {
  none,
  // Seen in one type.
  unknown_type,
  module_not_holder,
  frozen_outside_wrapped,
  not_a_model,
  nothing_trained,
  hook_missing,
  hook_undeclared,
  hook_signature,
  policy_repeated,
  // Seen in the spec.
  two_models,
  slot_taken,
  empty_window,
  bad_period,
  bad_warmup,
  bad_precision,
  sharded_local,
  // Seen in the use of a trainer.
  no_model,
  stray_setting,
  setting_repeated,
  setting_missing,
  loss_signature,
  batch_for_window,
  absent_policy,
};

struct Spec {
  std::array<int, slot_count> taken{};
  Fault fault = Fault::none;  // The first that a single type showed.

  std::int64_t batches = 1;
  std::int64_t period = 1;
  std::int64_t warmup = 0;
  Sync sync = Sync::every;
  Sweeps sweeps = Sweeps::one;
  Precision autocast = Precision::full;
  Precision wire = Precision::full;
  bool sharded = false;
  bool clip = false;
  bool skip_non_finite = false;
  bool schedule = false;
  bool before_update = false;
  bool veto = false;
  bool after_step = false;

  constexpr void take(Slot slot) { ++taken[static_cast<std::size_t>(slot)]; }
  constexpr int count(Slot slot) const { return taken[static_cast<std::size_t>(slot)]; }
  constexpr void refuse(Fault found) { fault = fault == Fault::none ? found : fault; }

  constexpr bool local() const { return sync != Sync::every && sync != Sync::every_batch; }
  constexpr bool scales_loss() const { return autocast == Precision::float16; }
  constexpr bool skips_overflow() const { return skip_non_finite || scales_loss(); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/support/values.hpp
// Named values, for checkpoints.

#include <ATen/core/ivalue.h>

#include <map>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each is a dense tensor, an integer, a double, a bool or a string. Tensors come back from a checkpoint on the CPU.
using Values = std::map<std::string, c10::IValue>;

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Fills no slot, and may be repeated: the other arm of a `std::conditional_t`.
struct None {};

namespace detail {

/// A policy specialises this with `slot` and `contribute(Spec&)`, and whichever of these it needs:
///
///     static constexpr bool needs_settings      it has a field with no default
///     configure(const P&, Settings&)            checks its fields, and tells the engine
///     run(Do<op>, P&, Engine&, Communicator&)          the executor of one of its ops
///     unwind(P&, Engine&)                       the step has thrown
///     title(), save(P&, Engine&), load(P&, Engine&, const Values&)
template <class P>
struct Traits {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec& spec) {
    spec.refuse(BareModule<P> ? Fault::module_not_holder : Fault::unknown_type);
  }
};

template <>
struct Traits<None> {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec&) {}
};

constexpr Precision precision_of(at::ScalarType type) {
  if (type == at::kBFloat16) return Precision::bfloat16;
  return type == at::kHalf ? Precision::float16 : Precision::unsupported;
}

/// A policy's copy of a parameter follows it to another device or type, and never has fewer than 32 bits.
inline const at::Tensor& follow(at::Tensor& state, const at::Tensor& parameter) {
  state = state.to(parameter.device(), widened(parameter.scalar_type()));
  return state;
}

inline at::Tensor wide_copy(const at::Tensor& parameter) {
  return parameter.detach().to(widened(parameter.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
}

/// The tensor that `values` holds for a parameter, if any.
[[gnu::cold]] inline at::Tensor saved_for(const Values& values, const char* prefix, const NamedTensor& parameter) {
  const auto found = values.find(prefix + parameter.name);
  if (found == values.end()) return {};
  if (!found->second.isTensor() || found->second.toTensor().sizes() != parameter.tensor.sizes()) {
    fail({"the saved ", found->first, " does not fit the parameter"});
  }
  return found->second.toTensor();
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step takes a window of up to N batches.
template <std::int64_t N>
struct Accumulate {
  static constexpr std::int64_t batches = N;
};

template <>
struct Accumulate<dynamic> {
  std::int64_t batches = 0;
};

template <std::int64_t N>
struct detail::Traits<Accumulate<N>> {
  static constexpr Slot slot = Slot::window;
  static constexpr bool needs_settings = N == dynamic;
  static constexpr void contribute(Spec& spec) { spec.batches = N; }

  static void configure(const Accumulate<N>& policy, Settings& settings) {
    settings.policy("Accumulate");
    settings.count("batches", policy.batches, 1);
    settings.batches = policy.batches;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/autocast.hpp
// Mixed precision (Micikevicius et al., 2018).

#include <algorithm>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Runs each forward under autocast to `torch::kBFloat16` or `torch::kFloat16`.
template <at::ScalarType Type>
struct Autocast {};

/// fp16 needs its loss scaled. The scale halves at an overflow, which skips the step, and doubles after
/// `growth_interval` steps without one.
template <>
struct Autocast<at::kHalf> {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;

  struct State {
    double scale = 0;  // 0 until it first adapts.
    std::int64_t good_steps = 0;
  } state = {};

  double scale() const { return state.scale > 0 ? state.scale : initial_scale; }
};

template <at::ScalarType Type>
struct detail::Traits<Autocast<Type>> {
  static constexpr Slot slot = Slot::precision;
  static constexpr void contribute(Spec& spec) { spec.autocast = precision_of(Type); }

  static void configure(const Autocast<Type>&, Settings& settings) {
    settings.policy("Autocast<kBFloat16>");
    settings.autocast = Type;
  }
};

template <>
struct detail::Traits<Autocast<at::kHalf>> {
  using Policy = Autocast<at::kHalf>;
  static constexpr Slot slot = Slot::precision;
  static const char* title() { return "Autocast<kFloat16>"; }
  static constexpr void contribute(Spec& spec) { spec.autocast = Precision::float16; }

  static void configure(const Policy& policy, Settings& settings) {
    settings.policy(title());
    settings.field("initial_scale", policy.initial_scale, policy.initial_scale > 0 && policy.initial_scale <= most,
                   "above 0, up to 2^64");
    settings.count("growth_interval", policy.growth_interval, 1);
    settings.autocast = at::kHalf;
    settings.loss_scale = policy.scale();
    settings.skips_overflow = true;
  }

  static void run(Do<Op::adapt_scale>, Policy& policy, Engine& engine, Communicator&) {
    if (engine.step.result.skipped) return;
    if (!gradient_is_finite(engine)) {
      engine.step.result.skipped = true;
      // Neither a bad loss nor an overflow with no scale left is the scaler's doing.
      engine.step.scaler_skip = policy.scale() > 1 && loss_is_finite(engine);
      policy.state = {.scale = std::max(policy.scale() / 2, least)};
    } else if (++policy.state.good_steps >= policy.growth_interval) {
      policy.state = {.scale = std::min(policy.scale() * 2, most)};
    }
  }

  static Values save(Policy& policy, Engine&) {
    return {{"scale", policy.scale()}, {"good_steps", policy.state.good_steps}};
  }
  static void load(Policy& policy, Engine&, const Values& values) {
    policy.state = {.scale = values.at("scale").toDouble(), .good_steps = values.at("good_steps").toInt()};
  }

 private:
  // A run of bad batches must not take the scale to where every gradient is zero.
  static constexpr double least = 0x1p-10;
  static constexpr double most = 0x1p64;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/clip_norm.hpp
// Gradient clipping.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Scales the whole reduced gradient down to `max_norm`, once a step, as `clip_grad_norm_` does.
struct ClipNorm {
  double max_norm = 0;
};

template <>
struct detail::Traits<ClipNorm> {
  static constexpr Slot slot = Slot::clip;
  static constexpr bool needs_settings = true;
  static constexpr void contribute(Spec& spec) { spec.clip = true; }

  static void configure(const ClipNorm& policy, Settings& settings) {
    settings.policy("ClipNorm");
    settings.field("max_norm", policy.max_norm, policy.max_norm > 0, "above 0");
  }

  static void run(Do<Op::clip>, ClipNorm& policy, Engine& engine, Communicator&) {
    const at::Tensor& norm = engine.step.result.grad_norm;
    // On a GPU, a needless multiplication by 1 costs less than finding out.
    if (norm.is_cpu() && norm.item<double>() + 1e-6 <= policy.max_norm) return;
    scale_gradient(engine, (policy.max_norm / (norm + 1e-6)).clamp_max(1.0));
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/compress.hpp
// Gradients in half the bytes.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients travel as `torch::kBFloat16` or `torch::kFloat16`. Weights, counts and flags keep their precision.
template <at::ScalarType Type>
struct Compress {};

template <at::ScalarType Type>
struct detail::Traits<Compress<Type>> {
  static constexpr Slot slot = Slot::wire;
  static constexpr void contribute(Spec& spec) { spec.wire = precision_of(Type); }

  static void configure(const Compress<Type>&, Settings& settings) {
    settings.policy(Type == at::kHalf ? "Compress<kFloat16>" : "Compress<kBFloat16>");
    settings.wire = Type;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/diloco.hpp
// DiLoCo (Douillard et al., 2023).

#include <vector>

// ---- lockstep/policies/local_sgd.hpp
// Local SGD (Stich, 2019).

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients are shared only within groups of consecutive ranks. Weights are averaged after steps K, 2K, ...
template <std::int64_t K>
struct LocalSGD {
  static constexpr std::int64_t period = K;
  std::int64_t group_size = 1;
};

template <>
struct LocalSGD<dynamic> {
  std::int64_t period = 0;
  std::int64_t group_size = 1;
};

namespace detail {

/// What all local policies have in common.
inline void configure_rounds(Settings& settings, std::int64_t period, std::int64_t group_size) {
  settings.count("period", period, 1);
  settings.count("group_size", group_size, 1);
  settings.cadence = {.period = period, .first_average = period, .group_size = group_size};
}

template <std::int64_t K>
struct Traits<LocalSGD<K>> {
  static constexpr Slot slot = Slot::sync;
  static constexpr bool needs_settings = K == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::local;
    spec.period = K;
  }

  static void configure(const LocalSGD<K>& policy, Settings& settings) {
    settings.policy("LocalSGD");
    configure_rounds(settings, policy.period, policy.group_size);
  }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// The outer optimizer. Its tensors are by parameter, and the same on all ranks.
class Outer {
 public:
  /// Anchors are taken anew for each round, so weights that the user sets between rounds are honoured.
  void anchor(Engine& engine) {
    if (!anchors_.empty()) return;
    if (std::find(engine.drift.updated.begin(), engine.drift.updated.end(), true) != engine.drift.updated.end()) {
      fail({"DiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()"});
    }
    for (const NamedTensor& parameter : engine.registry.parameters()) anchors_.push_back(wide_copy(parameter.tensor));
  }

  void step(Engine& engine, double lr, double momentum) {
    const PlainMath plain;
    const NamedTensors& parameters = engine.registry.parameters();
    velocities_.resize(parameters.size());
    for (std::size_t i = 0; i < anchors_.size(); ++i) {
      if (!engine.averaged[i]) continue;
      const at::Tensor& weight = parameters[i].tensor;
      const at::Tensor change = follow(anchors_[i], weight) - weight;
      velocities_[i] =
          velocities_[i].defined() ? follow(velocities_[i], weight).mul_(momentum).add_(change) : change.clone();
      anchors_[i].sub_(change.add_(velocities_[i], momentum), lr);
    }
    // Only now, since parameters may share memory.
    for (std::size_t i = 0; i < anchors_.size(); ++i) {
      if (engine.averaged[i]) parameters[i].tensor.copy_(anchors_[i]);
    }
    anchors_.clear();
  }

  [[gnu::cold]] Values save(const NamedTensors& parameters) const {
    Values values;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (i < anchors_.size()) values["anchor/" + parameters[i].name] = anchors_[i];
      if (i < velocities_.size() && velocities_[i].defined()) values["velocity/" + parameters[i].name] = velocities_[i];
    }
    return values;
  }

  [[gnu::cold]] void load(const NamedTensors& parameters, const Values& values) {
    *this = {};
    for (const NamedTensor& parameter : parameters) {
      if (at::Tensor anchor = saved_for(values, "anchor/", parameter); anchor.defined())
        anchors_.push_back(std::move(anchor));
      velocities_.push_back(saved_for(values, "velocity/", parameter));
    }
    if (!anchors_.empty() && anchors_.size() != parameters.size()) fail({"DiLoCo's saved anchors are incomplete"});
  }

 private:
  std::vector<at::Tensor> anchors_;  // Empty between rounds.
  std::vector<at::Tensor> velocities_;
};

}  // namespace detail

/// As `LocalSGD<K>`, but the averaged change of the weights is the gradient of an outer SGD with Nesterov momentum.
template <std::int64_t K>
struct DiLoCo {
  static constexpr std::int64_t period = K;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = detail::Outer;
  State state = {};
};

template <>
struct DiLoCo<dynamic> {
  std::int64_t period = 0;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = detail::Outer;
  State state = {};
};

template <std::int64_t K>
struct detail::Traits<DiLoCo<K>> {
  static constexpr Slot slot = Slot::sync;
  static const char* title() { return "DiLoCo"; }
  static constexpr bool needs_settings = K == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::diloco;
    spec.period = K;
  }

  static void configure(const DiLoCo<K>& policy, Settings& settings) {
    settings.policy(title());
    configure_rounds(settings, policy.period, policy.group_size);
    settings.field("lr", policy.lr, policy.lr > 0 && std::isfinite(policy.lr), "above 0");
    settings.field("momentum", policy.momentum, policy.momentum >= 0 && policy.momentum < 1, "at least 0 and below 1");
  }

  static void run(Do<Op::anchor>, DiLoCo<K>& policy, Engine& engine, Communicator&) { policy.state.anchor(engine); }
  static void run(Do<Op::outer_step>, DiLoCo<K>& policy, Engine& engine, Communicator&) {
    policy.state.step(engine, policy.lr, policy.momentum);
  }

  static Values save(DiLoCo<K>& policy, Engine& engine) { return policy.state.save(engine.registry.parameters()); }
  static void load(DiLoCo<K>& policy, Engine& engine, const Values& values) {
    policy.state.load(engine.registry.parameters(), values);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/ema.hpp
// An exponential moving average of the weights, built on the public hooks.

#include <vector>

// ---- lockstep/policies/hooks.hpp
// Policies that users write.

#include <c10/util/Type.h>

#include <concepts>
#include <string>
#include <type_traits>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A type is a policy if it has `static constexpr Hooks hooks{...}`. Naming the hooks as well as defining them is what
/// makes a misspelt one a compiler error.
struct Hooks {
  bool before_update = false;
  bool after_step = false;
  bool save = false;
  bool load = false;
};

/// A tensor and its `name`.
using NamedTensor = detail::NamedTensor;

/// What a hook sees. It is valid during the call.
class Step {
 public:
  explicit Step(detail::Engine& engine) : engine_(engine) {}

  World& world() const { return engine_.world; }
  torch::optim::Optimizer& optimizer() const { return engine_.updater->optimizer(); }

  /// The trainer's clock. In `after_step` it includes this step.
  std::int64_t steps() const { return engine_.steps; }
  const StepResult& result() const { return engine_.step.result; }

  /// Those of the trained models, a tied one once.
  const std::vector<NamedTensor>& parameters() const { return engine_.registry.parameters(); }

  /// In `before_update`: the final gradients of the parameters that will be updated, which the hook may change in
  /// place, alike on all sharing ranks. Under `Sharded`, the part of each that is this rank's.
  std::vector<NamedTensor> gradients() const {
    std::vector<NamedTensor> all;
    if (!engine_.buckets) return all;
    for (const detail::Place& place : engine_.buckets->places) {
      if (place.used) all.push_back({parameters()[place.parameter].name, place.gradient});
    }
    std::reverse(all.begin(), all.end());
    return all;
  }

 private:
  detail::Engine& engine_;
};

namespace detail {

template <class P>
concept UserPolicy = std::is_class_v<P> && !std::is_const_v<P> && !ModelHandle<P> &&
                     requires { typename std::bool_constant<Hooks(P::hooks).save>; };

/// Whether a member of each name exists, whatever its signature. A template or an overload has no address, but is
/// callable.
template <class P>
constexpr Hooks defined_hooks() {
  return {.before_update = requires { &P::before_update; } || requires(P& p, const Step& s) { p.before_update(s); },
          .after_step = requires { &P::after_step; } || requires(P& p, const Step& s) { p.after_step(s); },
          .save = requires { &P::save; } || requires(P& p, const Step& s) { p.save(s); },
          .load = requires { &P::load; } || requires(P& p, const Step& s, const Values& v) { p.load(s, v); }};
}

template <class P>
concept Vetoes = requires(P& p, const Step& s) {
  { p.before_update(s) } -> std::same_as<bool>;
};

template <class P>
constexpr Hooks well_formed_hooks() {
  return {.before_update = Vetoes<P> ||
                           requires(P& p, const Step& s) {
                             { p.before_update(s) } -> std::same_as<void>;
                           },
          .after_step =
              requires(P& p, const Step& s) {
                { p.after_step(s) } -> std::same_as<void>;
              },
          .save =
              requires(P& p, const Step& s) {
                { p.save(s) } -> std::same_as<Values>;
              },
          .load =
              requires(P& p, const Step& s, const Values& v) {
                { p.load(s, v) } -> std::same_as<void>;
              }};
}

constexpr Fault hook_fault(Hooks declared, Hooks defined, Hooks well_formed) {
  for (const auto hook : {&Hooks::before_update, &Hooks::after_step, &Hooks::save, &Hooks::load}) {
    if (declared.*hook && !(defined.*hook)) return Fault::hook_missing;
    if (!(declared.*hook) && defined.*hook) return Fault::hook_undeclared;
    if (declared.*hook && !(well_formed.*hook)) return Fault::hook_signature;
  }
  return declared.save == declared.load ? Fault::none : Fault::hook_signature;
}

template <UserPolicy P>
struct Traits<P> {
  static constexpr Slot slot = Slot::hooks;
  static constexpr bool needs_settings = !std::default_initializable<P> || requires { requires P::needs_settings; };

  static constexpr void contribute(Spec& spec) {
    spec.refuse(hook_fault(P::hooks, defined_hooks<P>(), well_formed_hooks<P>()));
    spec.before_update = spec.before_update || P::hooks.before_update;
    spec.veto = spec.veto || Vetoes<P>;
    spec.after_step = spec.after_step || P::hooks.after_step;
  }

  /// What checkpoints know it by.
  static const char* title() {
    if constexpr (
        requires { static_cast<const char*>(P::name); } && requires { typename std::bool_constant<P::name[0] != 0>; }) {
      return P::name;
    } else {
      static const std::string type = c10::demangle(typeid(P).name());
      return type.c_str();
    }
  }

  static void configure(const P& policy, Settings& settings) {
    settings.policy(title());
    if constexpr (requires { declare_fields(policy, settings); }) declare_fields(policy, settings);
  }

  static void run(Do<Op::before_update>, P& policy, Engine& engine, Communicator&)
    requires(P::hooks.before_update)
  {
    if constexpr (Vetoes<P>) {
      if (!policy.before_update(Step(engine))) engine.step.vetoed = true;
    } else {
      policy.before_update(Step(engine));
    }
  }

  static void run(Do<Op::after_step>, P& policy, Engine& engine, Communicator&)
    requires(P::hooks.after_step)
  {
    policy.after_step(Step(engine));
  }

  static Values save(P& policy, Engine& engine)
    requires(P::hooks.save)
  {
    return policy.save(Step(engine));
  }

  static void load(P& policy, Engine& engine, const Values& values) { policy.load(Step(engine), values); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// After each step that was not skipped, `average = decay * average + (1 - decay) * weights`, in 32 bits or more. The
/// average starts at the weights before the first update. Buffers are not averaged.
struct Ema {
  double decay = -1;

  struct State {
    std::vector<NamedTensor> weights;
    std::vector<at::Tensor> averages;
    bool swapped = false;
  } state = {};

  static constexpr Hooks hooks{.before_update = true, .after_step = true, .save = true, .load = true};
  static constexpr const char* name = "Ema";
  static constexpr bool needs_settings = true;

  /// While the guard lives, the models hold the averages.
  class [[nodiscard]] Guard : detail::Immovable {
   public:
    explicit Guard(State& state) : state_(state) {
      if (state.swapped) detail::fail({"Ema's averages are already swapped in"});
      const at::NoGradGuard no_grad;
      trained_.take(state.weights);
      for (std::size_t i = 0; i < state.weights.size(); ++i) state.weights[i].tensor.copy_(state.averages[i]);
      state.swapped = true;
      at::autocast::clear_cache();
    }

    ~Guard() {
      trained_.restore(state_.weights);
      state_.swapped = false;
      at::autocast::clear_cache();
    }

   private:
    State& state_;
    detail::Snapshot trained_;
  };

  Guard swap_in() { return Guard(state); }

  void before_update(const Step& step) {
    refuse_if_swapped();
    if (!state.averages.empty()) return;
    for (const NamedTensor& weight : step.parameters()) {
      if (weight.tensor.is_floating_point()) state.weights.push_back(weight);
    }
    for (const NamedTensor& weight : state.weights) state.averages.push_back(detail::wide_copy(weight.tensor));
  }

  void after_step(const Step& step) {
    refuse_if_swapped();
    if (step.result().skipped) return;
    for (std::size_t i = 0; i < state.weights.size(); ++i) {
      const at::Tensor& weight = state.weights[i].tensor;
      const at::Tensor& average = detail::follow(state.averages[i], weight);
      average.lerp_(weight.to(average.scalar_type()), 1 - decay);
    }
  }

  Values save(const Step&) const {
    refuse_if_swapped();
    Values values;
    for (std::size_t i = 0; i < state.weights.size(); ++i) values[state.weights[i].name] = state.averages[i];
    return values;
  }

  void load(const Step& step, const Values& values) {
    refuse_if_swapped();
    state = {};
    if (values.empty()) return;
    for (const NamedTensor& weight : step.parameters()) {
      if (!weight.tensor.is_floating_point()) continue;
      at::Tensor average = detail::saved_for(values, "", weight);
      if (!average.defined()) detail::fail({"Ema has no saved average for ", weight.name});
      state.weights.push_back(weight);
      state.averages.push_back(std::move(average));
    }
  }

 private:
  void refuse_if_swapped() const {
    if (state.swapped) detail::fail({"Ema's averages are swapped in; let the guard end before you step, save or load"});
  }

  friend void declare_fields(const Ema& ema, detail::Settings& settings) {
    settings.field("decay", ema.decay, ema.decay >= 0 && ema.decay <= 1, "from 0 to 1");
    settings.weights_swapped = ema.state.swapped;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/post_local_sgd.hpp
// Post-local SGD (Lin et al., 2020).

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// W global steps, then local ones. Weights are averaged after steps W + 1, W + 1 + K, ..., as PyTorch does.
template <std::int64_t K, std::int64_t W>
struct PostLocalSGD {
  static constexpr std::int64_t period = K;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;
};

template <std::int64_t W>
struct PostLocalSGD<dynamic, W> {
  std::int64_t period = 0;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;
};

template <std::int64_t K>
struct PostLocalSGD<K, dynamic> {
  static constexpr std::int64_t period = K;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;
};

template <>
struct PostLocalSGD<dynamic, dynamic> {
  std::int64_t period = 0;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;
};

template <std::int64_t K, std::int64_t W>
struct detail::Traits<PostLocalSGD<K, W>> {
  static constexpr Slot slot = Slot::sync;
  static constexpr bool needs_settings = K == dynamic || W == dynamic;

  static constexpr void contribute(Spec& spec) {
    spec.sync = Sync::post_local;
    spec.period = K;
    spec.warmup = W;
  }

  static void configure(const PostLocalSGD<K, W>& policy, Settings& settings) {
    settings.policy("PostLocalSGD");
    configure_rounds(settings, policy.period, policy.group_size);
    settings.count("warmup", policy.warmup, 0);
    settings.cadence.warmup = policy.warmup;
    settings.cadence.first_average = std::min(policy.warmup, std::numeric_limits<std::int64_t>::max() - 1) + 1;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sam.hpp
// Sharpness-aware minimisation (Foret et al., 2021), and its adaptive form (Kwon et al., 2021).

#include <concepts>
#include <vector>

// ---- lockstep/engine/generators.hpp
// The state of Torch's default random generators.

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <mutex>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline at::Tensor generator_state(at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline void set_generator_state(at::Device device, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

/// The CPU's, and that of the models' GPU if they are on one.
struct Generators {
  at::Tensor cpu;
  at::Tensor gpu;

  static Generators read(at::Device device) {
    return {generator_state(at::kCPU), device.is_cpu() ? at::Tensor() : generator_state(device)};
  }

  void write(at::Device device) const {
    if (cpu.defined()) set_generator_state(at::kCPU, cpu);
    if (gpu.defined() && !device.is_cpu()) set_generator_state(device, gpu);
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

class Perturbation {
 public:
  /// Moves the weights by `rho` along the gradient that the first sweep left in the buckets.
  void apply(Engine& engine, double rho, bool adaptive) {
    const PlainMath plain;
    if (engine.step.count == 0) return;
    std::vector<at::Tensor> directions;
    NamedTensors weights;
    Sum squares;
    for (const Place& place : engine.buckets->places) {
      if (!place.used) continue;
      const at::Tensor gradient = Buckets::whole(place);
      directions.push_back(adaptive ? gradient * place.weight : gradient);
      weights.push_back({"", place.weight});
      squares.add(at::linalg_vector_norm(directions.back()).to(at::kDouble).square(), "a norm");
    }
    // The second sweep's reduction tells the other ranks.
    if (engine.settings.skips_overflow && !std::isfinite(squares.read())) {
      engine.step.tainted = true;
      return;
    }

    const at::Tensor scale = rho / (squares.tensor(engine.results.device()).sqrt() + 1e-12);
    originals_.take(weights);
    moved_ = std::move(weights);
    for (std::size_t i = 0; i < moved_.size(); ++i) {
      const at::Tensor& weight = moved_[i].tensor;
      if (adaptive) directions[i].mul_(weight);
      weight.add_(directions[i].mul_(scale.to(weight.device())));
    }
  }

  /// From a copy, since subtracting the perturbation again would round differently on each rank.
  void undo() {
    if (!moved_.empty()) originals_.restore(moved_);
    moved_.clear();
  }

  Generators generators;  // As the first sweep found them.

 private:
  NamedTensors moved_;
  Snapshot originals_;
};

}  // namespace detail

/// Two sweeps a step: the gradient is taken at weights moved uphill. Each rank moves along its own gradient.
struct SAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = detail::Perturbation;
  State state = {};
};

/// As `SAM`, but the first sweep is reduced too, so the sharing ranks move alike.
struct GlobalSAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = detail::Perturbation;
  State state = {};
};

namespace detail {

template <class P>
  requires std::same_as<P, SAM> || std::same_as<P, GlobalSAM>
struct Traits<P> {
  static constexpr Slot slot = Slot::sweeps;
  static constexpr bool global = std::same_as<P, GlobalSAM>;
  static constexpr void contribute(Spec& spec) { spec.sweeps = global ? Sweeps::global_sam : Sweeps::sam; }

  static void configure(const P& policy, Settings& settings) {
    settings.policy(global ? "GlobalSAM" : "SAM");
    settings.field("rho", policy.rho, policy.rho >= 0 && std::isfinite(policy.rho), "0 or more");
    settings.field("adaptive", policy.adaptive ? 1 : 0);
  }

  static void run(Do<Op::probe>, P& policy, Engine& engine, Communicator& group) {
    policy.state.generators = Generators::read(engine.results.device());
    Sweep(engine, Op::probe, group).run();
  }

  static void run(Do<Op::perturb>, P& policy, Engine& engine, Communicator&) {
    policy.state.apply(engine, policy.rho, policy.adaptive);
    policy.state.generators.write(engine.results.device());
  }

  static void run(Do<Op::restore>, P& policy, Engine&, Communicator&) { policy.state.undo(); }
  static void unwind(P& policy, Engine&) { policy.state.undo(); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/schedule.hpp
// Learning rates as a function of the clock.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each group's rate is its starting rate times `factor(trainer.steps())`.
struct Schedule {
  using Factor = std::function<double(std::int64_t)>;
  Factor factor = {};

  struct State {
    std::vector<double> starting_rates;  // By group, read when each first steps.
  } state = {};
};

namespace detail {

/// How far through `steps` steps a step is, from 0 to 1.
inline auto progress_through(const char* helper, std::int64_t steps) {
  if (steps < 1) fail({helper, " needs 1 step or more, not ", steps});
  return [steps](std::int64_t step) { return static_cast<double>(std::min(step, steps)) / static_cast<double>(steps); };
}

}  // namespace detail

/// Falls in a straight line from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor linear(std::int64_t steps, double last = 0) {
  return [last, done = detail::progress_through("linear", steps)](std::int64_t step) {
    return 1 + (last - 1) * done(step);
  };
}

/// Falls along half a cosine from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor cosine(std::int64_t steps, double last = 0) {
  return [last, done = detail::progress_through("cosine", steps)](std::int64_t step) {
    return last + (1 - last) * (1 + std::cos(std::numbers::pi * done(step))) / 2;
  };
}

/// Rises from 1 / `steps` to 1, so that no step is wasted at a rate of 0. Then `after` starts from its own step 0.
inline Schedule::Factor warmup(std::int64_t steps, Schedule::Factor after = {}) {
  if (steps < 0) detail::fail({"warmup needs 0 steps or more, not ", steps});
  return [steps, after = std::move(after)](std::int64_t step) {
    if (step < steps) return static_cast<double>(step + 1) / static_cast<double>(steps);
    return after ? after(step - steps) : 1.0;
  };
}

template <>
struct detail::Traits<Schedule> {
  static constexpr Slot slot = Slot::rate;
  static const char* title() { return "Schedule"; }
  static constexpr bool needs_settings = true;
  static constexpr void contribute(Spec& spec) { spec.schedule = true; }

  static void configure(const Schedule& policy, Settings& settings) {
    settings.policy(title());
    if (!policy.factor)
      fail({"Schedule has no factor; give it a function of the step, such as lockstep::cosine(1000)"});
  }

  static void run(Do<Op::set_rate>, Schedule& policy, Engine& engine, Communicator&) {
    const double factor = policy.factor(engine.steps);
    if (!(factor >= 0 && std::isfinite(factor)))
      fail({"Schedule's factor(", engine.steps, ") is ", factor, ", but must be finite and not negative"});
    set_rates(policy, engine, factor);
  }

  /// So that between steps the optimizer shows the rate of the next, as it does under PyTorch's schedulers. That step
  /// may never come, so its factor is not judged yet.
  static void run(Do<Op::next_rate>, Schedule& policy, Engine& engine, Communicator&) {
    try {
      set_rates(policy, engine, policy.factor(engine.steps));
    } catch (const std::exception&) {
      return;
    }
  }

  static Values save(Schedule& policy, Engine& engine) {
    Values values;
    const Strings names = engine.updater->group_names(engine.registry);
    for (std::size_t i = 0; i < policy.state.starting_rates.size(); ++i)
      values[names.at(i)] = policy.state.starting_rates[i];
    return values;
  }

  static void load(Schedule& policy, Engine& engine, const Values& values) {
    policy.state = {};
    for (const std::string& group : engine.updater->group_names(engine.registry)) {
      if (!values.contains(group)) break;
      policy.state.starting_rates.push_back(values.at(group).toDouble());
    }
  }

 private:
  static void set_rates(Schedule& policy, Engine& engine, double factor) {
    auto& groups = engine.updater->optimizer().param_groups();
    std::vector<double>& rates = policy.state.starting_rates;
    while (rates.size() < groups.size()) rates.push_back(groups[rates.size()].options().get_lr());
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].options().set_lr(rates[i] * factor);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sharded.hpp
// Sharded optimizer state and gradients, as in ZeRO (Rajbhandari et al., 2020).

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each rank receives the gradient of its share, keeps the optimizer state for it, updates it and hands it out.
struct Sharded {};

template <>
struct detail::Traits<Sharded> {
  static constexpr Slot slot = Slot::state;
  static constexpr void contribute(Spec& spec) { spec.sharded = true; }

  static void configure(const Sharded&, Settings& settings) {
    settings.policy("Sharded");
    settings.sharded = true;
  }

  /// The weights travel in the buckets, whose gradients are spent.
  static void run(Do<Op::hand_out>, Sharded&, Engine& engine, Communicator& group) {
    if (!engine.shares.sharded()) return;
    const Phase phase("lockstep::waiting", engine.timing.waiting);
    const PlainMath plain;
    Buckets& buckets = *engine.buckets;
    const Label label = engine.label("the exchange of updated shares");
    buckets.acquire();
    for (const Bucket& bucket : buckets.buckets) {
      bool used = false;
      for (std::size_t i = bucket.first; i < bucket.last; ++i) used = offer(buckets.places[i]) || used;
      if (used) group.submit({Collective::Kind::all_gather, bucket.flat, label, bucket.bounds});
    }
    group.finish();
    for (const Place& place : buckets.places) accept(place);
    if (engine.settings.reduce_each) buckets.release();
  }

 private:
  static bool offer(const Place& place) {
    if (!place.used) return false;
    for (const Run& run : place.runs) {
      if (run.own) transfer(run.view, run.of(place.weight.contiguous()));
    }
    return !place.runs.empty();
  }

  static void accept(const Place& place) {
    if (!place.used) return;
    const at::Tensor dense = place.weight.contiguous();
    for (const Run& run : place.runs) {
      if (!run.own) transfer(run.of(dense), run.view);
    }
    if (!dense.is_same(place.weight)) place.weight.copy_(dense);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/skip_non_finite.hpp
// Surviving a bad batch.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A NaN or inf in the loss or the gradient skips the update on all sharing ranks, and restores the buffers. More than
/// `max_in_a_row` such steps in a row throw.
struct SkipNonFinite {
  std::int64_t max_in_a_row = 10;

  struct State {
    std::int64_t in_a_row = 0;
    detail::Snapshot buffers;
  } state = {};
};

template <>
struct detail::Traits<SkipNonFinite> {
  static constexpr Slot slot = Slot::finite;
  static const char* title() { return "SkipNonFinite"; }
  static constexpr void contribute(Spec& spec) { spec.skip_non_finite = true; }

  static void configure(const SkipNonFinite& policy, Settings& settings) {
    settings.policy(title());
    settings.count("max_in_a_row", policy.max_in_a_row, 0);
    settings.skips_overflow = true;
  }

  static void run(Do<Op::keep_buffers>, SkipNonFinite& policy, Engine& engine, Communicator&) {
    policy.state.buffers.take(engine.registry.all_buffers());
  }

  static void run(Do<Op::skip_non_finite>, SkipNonFinite& policy, Engine& engine, Communicator&) {
    if (gradient_is_finite(engine) && loss_is_finite(engine)) {
      if (!engine.step.result.skipped) policy.state.in_a_row = 0;
      return;
    }
    engine.step.result.skipped = true;
    policy.state.buffers.restore(engine.registry.all_buffers());
    if (!engine.step.scaler_skip && ++policy.state.in_a_row > policy.max_in_a_row) {
      fail({policy.state.in_a_row, " steps in a row had a NaN or inf, up to step ", engine.steps + 1,
            "; SkipNonFinite's max_in_a_row is ", policy.max_in_a_row});
    }
  }

  static Values save(SkipNonFinite& policy, Engine&) { return {{"in_a_row", policy.state.in_a_row}}; }
  static void load(SkipNonFinite& policy, Engine&, const Values& values) {
    policy.state.in_a_row = values.at("in_a_row").toInt();
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sync_every.hpp
// Gradients shared by all ranks, at every step.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One reduction a step, during the window's last backward. The default.
struct SyncEvery {};

/// One reduction for each batch that a window could hold. With `Sharded`, no whole gradient is kept between batches.
struct SyncEveryBatch {};

template <>
struct detail::Traits<SyncEvery> {
  static constexpr Slot slot = Slot::sync;
  static constexpr void contribute(Spec& spec) { spec.sync = Sync::every; }
};

template <>
struct detail::Traits<SyncEveryBatch> {
  static constexpr Slot slot = Slot::sync;
  static constexpr void contribute(Spec& spec) { spec.sync = Sync::every_batch; }

  static void configure(const SyncEveryBatch&, Settings& settings) {
    settings.policy("SyncEveryBatch");
    settings.reduce_each = true;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/wrapped.hpp
// The models.

#include <tuple>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Models that train as one. The constructor takes them in braces, and the loss takes them in this order.
template <class... Models>
struct Wrapped {};

/// Inside `Wrapped`: gradients flow through this model, and the trainer leaves it as it is.
template <class Model>
struct Frozen {};

namespace detail {

template <class M>
struct Listed {
  using Handle = M;
  static constexpr bool frozen = false;
};

template <class M>
struct Listed<Frozen<M>> {
  using Handle = M;
  static constexpr bool frozen = true;
};

template <class T>
concept LossValue = std::convertible_to<T, at::Tensor> || std::convertible_to<T, LossSum>;

/// A trainer's copies of its model handles.
template <class... Ms>
class Handles {
 public:
  template <class... Given>
    requires(sizeof...(Given) == sizeof...(Ms)) && (std::convertible_to<Given, typename Listed<Ms>::Handle> && ...)
  Handles(Given... handles) : handles_(static_cast<typename Listed<Ms>::Handle>(std::move(handles))...) {}

  std::vector<Role> roles() const {
    return std::apply(
        [](const auto&... handle) { return std::vector<Role>{Role{Model(handle), Listed<Ms>::frozen}...}; }, handles_);
  }

  template <class Loss, class Batch>
  static constexpr bool accepts = requires(Loss& loss, typename Listed<Ms>::Handle&... models, Batch& batch) {
    { std::invoke(loss, models..., batch) } -> LossValue;
  };

  decltype(auto) call(auto& function, auto& batch) {
    return std::apply([&](auto&... handle) -> decltype(auto) { return std::invoke(function, handle..., batch); },
                      handles_);
  }

 private:
  std::tuple<typename Listed<Ms>::Handle...> handles_;
};

template <class... Ms>
struct Traits<Wrapped<Ms...>> {
  static constexpr Slot slot = Slot::models;
  using Models = Handles<Ms...>;

  static constexpr void contribute(Spec& spec) {
    if ((BareModule<typename Listed<Ms>::Handle> || ...)) spec.refuse(Fault::module_not_holder);
    if (!(ModelHandle<typename Listed<Ms>::Handle> && ...)) spec.refuse(Fault::not_a_model);
    if ((Listed<Ms>::frozen && ...)) spec.refuse(Fault::nothing_trained);
  }
};

template <ModelHandle M>
struct Traits<M> : Traits<Wrapped<M>> {};

template <class M>
struct Traits<Frozen<M>> {
  static constexpr Slot slot = Slot::none;
  static constexpr void contribute(Spec& spec) { spec.refuse(Fault::frozen_outside_wrapped); }
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/trainer.hpp
// The trainer: it holds the policies, and runs their plan.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

// ---- lockstep/checkpoint/load.hpp
// Reading a checkpoint. Every rank reads and checks all that it needs before any changes anything.

#include <optional>
#include <set>
#include <string>
#include <vector>

// ---- lockstep/checkpoint/save.hpp
// Writing a checkpoint: every rank its own part, and then rank 0 the manifest.

#include <algorithm>
#include <array>
#include <string>
#include <vector>

// ---- lockstep/checkpoint/folder.hpp
// A checkpoint's folder: finding its manifest, opening its parts, and clearing out old ones.

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

// ---- lockstep/checkpoint/part.hpp
// One rank's file: named values in LibTorch's zip container. Nothing in it is pickled.

#include <caffe2/serialize/inline_container.h>

#include <exception>
#include <map>
#include <string>

// ---- lockstep/checkpoint/format.hpp
// The two kinds of metadata in a checkpoint: its manifest, and each part's index. docs/checkpoints.md has the layout.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::int64_t checkpoint_version = 1;
inline constexpr std::size_t max_manifest_bytes = std::size_t{8} << 20U;
inline constexpr std::size_t max_index_bytes = std::size_t{64} << 20U;
inline constexpr std::size_t max_index_entries = 1'000'000;
inline constexpr std::int64_t max_dimensions = 64;

/// The sections that equal ranks store only once.
inline constexpr std::array<const char*, 3> shared_sections{"model/", "optimizer/", "policies/"};
enum Section : std::uint8_t { model_section, optimizer_section, policies_section };

/// Takes fields off the front of untrusted text.
class FieldParser {
 public:
  explicit FieldParser(std::string_view rest) : rest_(rest) {}
  bool empty() const { return rest_.empty(); }

  std::string_view word(char separator) {
    if (rest_.find(separator) == std::string_view::npos) fail({"it ends early"});
    return take_until(rest_, separator);
  }

  void expect(std::string_view key) {
    if (word(' ') != key) fail({"it lacks the field '", key, "'"});
  }

  std::int64_t number(char separator, std::int64_t least, std::int64_t most, const char* what) {
    const auto value = parse_number<std::int64_t>(word(separator));
    if (!value || *value < least || *value > most) fail({"its ", what, " is not a number from ", least, " to ", most});
    return *value;
  }

  std::int64_t field(const char* key, std::int64_t least, std::int64_t most) {
    expect(key);
    return number('\n', least, most, key);
  }

  std::string hex_digits(char separator) {
    const std::string_view digits = word(separator);
    if (digits.size() != 16 || digits.find_first_not_of("0123456789abcdef") != std::string_view::npos)
      fail({"it has a malformed checksum or name"});
    return std::string(digits);
  }

  /// Any bytes, after their length and before a newline.
  std::string counted() {
    const auto length = static_cast<std::size_t>(number(':', 0, max_index_bytes, "length of a name"));
    if (length >= rest_.size() || rest_[length] != '\n') fail({"it ends early"});
    std::string bytes(rest_.substr(0, length));
    rest_.remove_prefix(length + 1);
    return bytes;
  }

 private:
  std::string_view rest_;
};

struct Manifest {
  struct Part {
    std::int64_t bytes = 0;
    std::string checksum;
    std::array<int, shared_sections.size()> owners{};  // The parts that hold this rank's shared sections.
  };

  static constexpr const char* file = "checkpoint.lockstep";

  std::string generation;  // In the names of the parts, so that a save never touches the last one's.
  std::int64_t steps = 0;
  std::int64_t group_size = 1;  // Ranks in blocks of this size have the same weights and optimizer.
  bool sharded = false;
  std::string optimizer;
  std::vector<Part> parts;

  std::string part_file(std::size_t rank) const { return text({"part-", generation, "-", rank, ".zip"}); }

  [[gnu::cold]] std::string print() const {
    std::string out = text({"lockstep checkpoint ", checkpoint_version, "\ngeneration ", generation, "\nsteps ", steps,
                            "\nranks ", parts.size(), "\ngroup_size ", group_size, "\nsharded ", sharded ? 1 : 0,
                            "\noptimizer ", optimizer.size(), ":", optimizer, "\n"});
    for (const Part& part : parts) {
      out += text({"part ", part.bytes, " ", part.owners[0], " ", part.owners[1], " ", part.owners[2], " ",
                   part.checksum, "\n"});
    }
    return out + seal(out);
  }

  static std::string seal(std::string_view body) { return text({"checksum ", hex(Hash().bytes(body).value()), "\n"}); }

  [[gnu::cold]] static Manifest parse(std::string_view content) {
    constexpr std::string_view magic = "lockstep checkpoint ";
    constexpr std::int64_t most = std::int64_t{1} << 62;
    if (!content.starts_with(magic)) fail({"it is not a lockstep checkpoint"});
    if (content.size() > max_manifest_bytes) fail({"it is larger than ", max_manifest_bytes, " bytes"});
    const std::int64_t version = FieldParser(content.substr(magic.size())).number('\n', 1, most, "format version");
    if (version > checkpoint_version) {
      fail({"it has format version ", version, ", and this lockstep reads up to ", checkpoint_version,
            "; upgrade lockstep"});
    }
    const std::string_view body = content.substr(0, content.size() - std::min(content.size(), seal("").size()));
    if (content.substr(body.size()) != seal(body)) fail({"its checksum is wrong, so it was cut short or altered"});

    FieldParser fields(body);
    fields.word('\n');
    Manifest manifest;
    fields.expect("generation");
    manifest.generation = fields.hex_digits('\n');
    manifest.steps = fields.field("steps", 0, most);
    const std::int64_t ranks = fields.field("ranks", 1, max_ranks);
    manifest.group_size = fields.field("group_size", 1, ranks);
    manifest.sharded = fields.field("sharded", 0, 1) == 1;
    fields.expect("optimizer");
    manifest.optimizer = fields.counted();
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      Part& part = manifest.parts.emplace_back();
      fields.expect("part");
      part.bytes = fields.number(' ', 0, most, "size of a part");
      for (int& owner : part.owners) owner = static_cast<int>(fields.number(' ', 0, rank, "owner of a section"));
      part.checksum = fields.hex_digits('\n');
    }
    if (!fields.empty()) fail({"it goes on past its last part"});
    return manifest;
  }
};

/// What one record of a part holds. Tensors are stored contiguously, so there are no strides to distrust.
struct IndexEntry {
  std::string name;
  std::string type;
  std::vector<std::int64_t> sizes;
  std::int64_t elements = 1;
};

[[gnu::cold]] inline std::string print_index(const std::vector<IndexEntry>& entries) {
  std::string out;
  for (const IndexEntry& entry : entries) {
    out += text({entry.type, " ", entry.sizes.size(), " "});
    for (const std::int64_t size : entry.sizes) out += text({size, " "});
    out += text({entry.name.size(), ":", entry.name, "\n"});
  }
  if (out.size() > max_index_bytes || entries.size() > max_index_entries)
    fail({"a checkpoint cannot hold ", entries.size(), " values with such names"});
  return out;
}

[[gnu::cold]] inline std::vector<IndexEntry> parse_index(std::string_view content) {
  constexpr std::int64_t most = std::int64_t{1} << 56;
  std::vector<IndexEntry> entries;
  for (FieldParser fields(content); !fields.empty();) {
    if (entries.size() == max_index_entries) fail({"it has more than ", max_index_entries, " values"});
    IndexEntry& entry = entries.emplace_back();
    entry.type = fields.word(' ');
    std::int64_t extent = 1;  // Without the zeros, since strides must not overflow either.
    for (std::int64_t left = fields.number(' ', 0, max_dimensions, "number of dimensions"); left > 0; --left) {
      entry.sizes.push_back(fields.number(' ', 0, most / extent, "size of a tensor"));
      extent *= std::max<std::int64_t>(entry.sizes.back(), 1);
      entry.elements *= entry.sizes.back();
    }
    entry.name = fields.counted();
  }
  return entries;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A value as a record. Numbers and strings pass through tensors, and only their type's name tells them apart.
struct Record {
  std::string type;
  at::Tensor tensor;

  [[gnu::cold]] static Record of(const std::string& name, const c10::IValue& value) {
    if (value.isInt()) return {"int", at::scalar_tensor(value.toInt(), at::kLong)};
    if (value.isDouble()) return {"double", at::scalar_tensor(value.toDouble(), at::kDouble)};
    if (value.isBool()) return {"bool", at::scalar_tensor(value.toBool(), at::kByte)};
    if (value.isString())
      return {"string", from_bytes(value.toStringRef(), {std::ssize(value.toStringRef())}, at::kByte)};
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().layout() == at::kStrided) {
      const char* const type = c10::toString(value.toTensor().scalar_type());
      if (storage_type(type)) return {type, on_host(value.toTensor())};
    }
    fail({"cannot save ", name,
          "; a value must be a dense tensor of an ordinary type, an integer, a double, a bool or a string"});
  }

  static std::optional<at::ScalarType> storage_type(std::string_view type) {
    if (type == "int") return at::kLong;
    if (type == "double") return at::kDouble;
    if (type == "bool" || type == "string") return at::kByte;
    for (const at::ScalarType known :
         {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kShort, at::kChar, at::kByte,
          at::kBool, at::kComplexFloat, at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      if (type == c10::toString(known)) return known;
    }
    return std::nullopt;
  }

  [[gnu::cold]] c10::IValue value() const {
    if (type == "int") return tensor.item<std::int64_t>();
    if (type == "double") return tensor.item<double>();
    if (type == "bool") return tensor.item<bool>();
    return type == "string" ? c10::IValue(std::string(bytes_of(tensor))) : c10::IValue(tensor);
  }
};

[[gnu::cold]] inline std::uint64_t checksum(const Values& values) {
  Hash hash;
  for (const auto& [name, value] : values) {
    const Record record = Record::of(name, value);
    hash.bytes(name).bytes(record.type).word(checksum(record.tensor));
  }
  return hash.value();
}

/// A file's size and checksum, as the disk has them.
[[gnu::cold]] inline Manifest::Part measure_file(const std::string& path) {
  File file(path, O_RDONLY);
  std::string block(std::size_t{1} << 20U, '\0');
  Manifest::Part part;
  Hash hash;
  while (const std::size_t got = file.read(block.data(), block.size())) {
    hash.bytes(std::string_view(block).substr(0, got));
    part.bytes += static_cast<std::int64_t>(got);
  }
  part.checksum = hex(hash.value());
  return part;
}

[[gnu::cold]] inline void write_part(const std::string& path, const Values& values) {
  File file(path, O_WRONLY | O_CREAT | O_EXCL);
  // The writer finishes the archive in its destructor, where a throw would end the process. So it never hears of one.
  std::exception_ptr error;
  {
    caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
      try {
        if (!error) file.write({static_cast<const char*>(data), size});
      } catch (const Error&) {
        error = std::current_exception();
      }
      return size;
    });
    std::vector<IndexEntry> entries;
    for (const auto& [name, value] : values) {
      const Record record = Record::of(name, value);
      const std::string_view bytes = bytes_of(record.tensor);
      writer.writeRecord(text({"data/", entries.size()}), bytes.data(), bytes.size());
      entries.push_back({name, record.type, record.tensor.sizes().vec()});
    }
    const std::string index = print_index(entries);
    writer.writeRecord("index", index.data(), index.size());
  }
  if (error) std::rethrow_exception(error);
  file.sync();
}

class PartReader {
 public:
  [[gnu::cold]] PartReader(const std::string& path, std::int64_t bytes) : bytes_(bytes), archive_(path) {
    const std::size_t size = archive_.getRecordSize("index");
    if (size > max_index_bytes) fail({"its index is larger than ", max_index_bytes, " bytes"});
    std::string index(size, '\0');
    archive_.getRecord("index", index.data(), size);
    entries_ = parse_index(index);
    for (std::size_t i = 0; i < entries_.size(); ++i) positions_[entries_[i].name] = i;
  }

  bool has(const std::string& name) const { return positions_.contains(name); }

  [[gnu::cold]] c10::IValue read(const std::string& name) {
    if (!has(name)) fail({"it lacks ", name});
    const IndexEntry& entry = entries_[positions_[name]];
    const std::string record = text({"data/", positions_[name]});
    const auto type = Record::storage_type(entry.type);
    if (!type) fail({name, " has an unknown type"});
    const std::int64_t bytes = entry.elements * static_cast<std::int64_t>(c10::elementSize(*type));
    if (bytes > bytes_ || std::cmp_not_equal(bytes, archive_.getRecordSize(record)))
      fail({"the size of ", name, " does not match its data"});
    const at::Tensor tensor = at::empty(entry.sizes, *type);
    if (bytes > 0) archive_.getRecord(record, tensor.mutable_data_ptr(), bytes);
    return Record{entry.type, tensor}.value();
  }

  /// The names that start with `prefix`, without it.
  [[gnu::cold]] Strings names(const std::string& prefix) const {
    Strings found;
    for (auto at = positions_.lower_bound(prefix); at != positions_.end() && at->first.starts_with(prefix); ++at) {
      found.push_back(at->first.substr(prefix.size()));
    }
    return found;
  }

  [[gnu::cold]] Values section(const std::string& prefix) {
    Values values;
    for (const std::string& name : names(prefix)) values[name] = read(prefix + name);
    return values;
  }

 private:
  std::int64_t bytes_;
  caffe2::serialize::PyTorchStreamReader archive_;
  std::vector<IndexEntry> entries_;
  std::map<std::string, std::size_t> positions_;
};

inline void add_section(Values& all, const std::string& prefix, const Values& section) {
  for (const auto& [name, value] : section) all[prefix + name] = value;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Folder {
 public:
  explicit Folder(std::string path) : path_(std::move(path)) {
    if (path_.empty()) fail({"a checkpoint needs the path of a folder, and this one is empty"});
  }

  std::string file(const std::string& name) const { return text({path_, "/", name}); }

  /// Runs `work`, and names the file in whatever it throws.
  [[gnu::cold]] void reading(const std::string& name, c10::function_ref<void()> work) const {
    try {
      work();
    } catch (const std::exception&) {
      const std::string cause = current_cause();
      fail({cause.starts_with("cannot load ") ? "" : text({"cannot load ", file(name), ": "}), cause});
    }
  }

  /// Nothing if no save has ever completed here.
  [[gnu::cold]] std::optional<Manifest> manifest() const {
    if (::access(file(Manifest::file).c_str(), F_OK) != 0 && errno == ENOENT) return std::nullopt;
    std::optional<Manifest> found;
    reading(Manifest::file, [&] {
      File source(file(Manifest::file), O_RDONLY);
      std::string content(
          std::min<std::size_t>(std::filesystem::file_size(file(Manifest::file)), max_manifest_bytes) + 1, '\0');
      content.resize(source.read(content.data(), content.size()));
      found = Manifest::parse(content);
    });
    return found;
  }

  [[gnu::cold]] void verify(const Manifest& manifest, std::size_t rank) const {
    reading(manifest.part_file(rank), [&] {
      const Manifest::Part found = measure_file(file(manifest.part_file(rank)));
      const Manifest::Part& wanted = manifest.parts[rank];
      if (found.bytes != wanted.bytes) fail({"it has ", found.bytes, " bytes, but was saved with ", wanted.bytes});
      if (found.checksum != wanted.checksum) fail({"its checksum is wrong, so it was altered"});
    });
  }

  [[gnu::cold]] void read(const Manifest& manifest, std::size_t rank, c10::function_ref<void(PartReader&)> work) const {
    reading(manifest.part_file(rank), [&] {
      PartReader reader(file(manifest.part_file(rank)), manifest.parts[rank].bytes);
      work(reader);
    });
  }

  /// Makes the folder, and frees the room that interrupted saves have taken.
  [[gnu::cold]] void prepare() const {
    std::error_code error;
    if (std::filesystem::create_directories(path_, error)) File(file(".."), O_RDONLY).sync();
    if (error) fail({"cannot create ", path_, ": ", error.message()});
    try {
      remove_parts_but(manifest().value_or(Manifest{}).generation);
    } catch (const Error&) {
      return;  // Nobody can say which parts a manifest that we cannot read needs.
    }
  }

  /// The one step at which the new checkpoint replaces the old.
  [[gnu::cold]] void commit(const Manifest& manifest) const {
    for (std::size_t rank = 0; rank < manifest.parts.size(); ++rank) {
      if (::access(file(manifest.part_file(rank)).c_str(), F_OK) == 0) continue;
      fail({"rank 0 cannot see ", file(manifest.part_file(rank)),
            "; all ranks must save to one folder on a shared file system"});
    }
    File(path_, O_RDONLY).sync();
    const std::string draft = file(text({Manifest::file, ".draft"}));
    File(draft, O_WRONLY | O_CREAT | O_TRUNC).write(manifest.print());
    publish(draft, file(Manifest::file));
    remove_parts_but(manifest.generation);
  }

 private:
  /// Touches only files with the exact form of our names.
  [[gnu::cold]] void remove_parts_but(const std::string& generation) const {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(path_, ignored)) {
      const std::string name = entry.path().filename().string();
      std::string_view rest = name;
      if (take_until(rest, '-') != "part") continue;
      const std::string_view theirs = take_until(rest, '-');
      const bool ours = theirs.size() == 16 && take_number(rest, '.') >= 0 && rest == "zip";
      if (ours && theirs != generation) std::filesystem::remove(entry.path(), ignored);
    }
  }

  std::string path_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/checkpoint/optimizer.hpp
// The optimizer's section of a checkpoint, keyed by parameter name.

#include <c10/util/ScopeExit.h>

#include <set>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline Values save_stock_optimizer(Engine& engine) {
  const Updater& updater = *engine.updater;
  Values values;
  const Strings groups = updater.group_names(engine.registry);
  updater.visit_options(
      [&](std::size_t group, const char* name, double value) { values[text({name, "/", groups[group]})] = value; });

  const NamedTensors& parameters = engine.registry.parameters();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto& [name, weight] = parameters[i];
    torch::optim::OptimizerParamState* const kept = updater.state_of(weight);
    if (!kept) continue;
    const StockState state(updater.stock(), *kept);
    values["begin/" + name] = engine.shares.own(i, weight.numel()).begin;
    if (state.step) values["step/" + name] = *state.step;
    for (std::size_t k = 0; k < state.tensors.size(); ++k) {
      if (state.tensors[k] && state.tensors[k]->defined())
        values[text({StockState::name(updater.stock(), k), "/", name})] = state.tensors[k]->reshape(-1);
    }
  }
  return values;
}

/// This rank's share of a stock optimizer, put together from however the checkpoint's ranks had cut it.
class StockAssembly {
 public:
  explicit StockAssembly(Engine& engine)
      : engine_(engine), stock_(engine.updater->stock()), states_(engine.registry.parameters().size()) {}

  bool complete() const { return started_ && missing_ == 0; }

  [[gnu::cold]] void take_from(PartReader& part) {
    const bool first = !std::exchange(started_, true);
    if (first) read_options(part);
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const auto& [name, weight] = engine_.registry.parameters()[i];
      if (!part.has(key("begin", name))) continue;
      if (first) states_[i] = StockState::make(stock_);
      if (!states_[i]) fail({"its parts disagree about the state of ", name});
      const StockState state(stock_, *states_[i]);
      if (first && state.step) *state.step = part.read(key("step", name)).toInt();
      for (std::size_t k = 0; k < state.tensors.size() && state.tensors[k]; ++k) {
        const std::string moment = key(StockState::name(stock_, k), name);
        if (part.has(moment)) take_piece(part, moment, i, *state.tensors[k]);
      }
    }
  }

  [[gnu::cold]] void install() {
    torch::optim::Optimizer& optimizer = engine_.updater->optimizer();
    optimizer.state().clear();
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (states_[i])
        optimizer.state()[engine_.registry.parameters()[i].tensor.unsafeGetTensorImpl()] = std::move(states_[i]);
    }
    for (std::size_t i = 0; i < options_.size(); ++i) options_[i].write(optimizer.param_groups()[i].options());
  }

 private:
  static std::string key(const char* field, const std::string& name) {
    return text({shared_sections[optimizer_section], field, "/", name});
  }

  [[gnu::cold]] void read_options(PartReader& part) {
    const Strings groups = engine_.updater->group_names(engine_.registry);
    const Strings saved = part.names(key("lr", ""));
    if (std::set(saved.begin(), saved.end()) != std::set(groups.begin(), groups.end())) {
      fail({"it is for an optimizer with other parameter groups: it has ", saved.size(), ", and this one has ",
            groups.size()});
    }
    for (std::size_t i = 0; i < groups.size(); ++i) {
      options_.emplace_back(stock_, engine_.updater->optimizer().param_groups()[i].options());
      options_.back().each(
          [&](const char* name, double& value) { value = part.read(key(name, groups[i])).toDouble(); });
    }
  }

  [[gnu::cold]] void take_piece(PartReader& part, const std::string& moment, std::size_t parameter, at::Tensor& share) {
    const auto& [name, weight] = engine_.registry.parameters()[parameter];
    const Span own = engine_.shares.own(parameter, weight.numel());
    if (!share.defined()) {
      share = at::empty({own.length}, weight.options().requires_grad(false));
      missing_ += own.length;
    }
    const std::int64_t begin = part.read(key("begin", name)).toInt();
    if (begin >= own.begin + own.length) return;
    const at::Tensor piece = part.read(moment).toTensor();
    if (begin < 0 || piece.dim() != 1 || begin + piece.numel() > weight.numel())
      fail({moment, " does not fit the parameter"});
    const std::int64_t from = std::max(begin, own.begin);
    const std::int64_t length = std::min(begin + piece.numel(), own.begin + own.length) - from;
    if (length <= 0) return;
    share.narrow(0, from - own.begin, length).copy_(piece.narrow(0, from - begin, length));
    missing_ -= length;
  }

  Engine& engine_;
  Stock stock_;
  std::vector<std::unique_ptr<torch::optim::OptimizerParamState>> states_;
  std::vector<StockOptions> options_;
  std::int64_t missing_ = 0;
  bool started_ = false;
};

/// Any other optimizer saves itself, by position. The names of those positions go beside it.
[[gnu::cold]] inline Values save_foreign_optimizer(Engine& engine) {
  torch::optim::Optimizer& optimizer = engine.updater->optimizer();
  torch::serialize::OutputArchive archive;
  torch::serialize::OutputArchive nothing;
  try {
    optimizer.save(archive);
  } catch (const std::exception&) {
    fail({"the optimizer ", engine.updater->name(), " cannot save its state: ", current_cause()});
  }
  const std::string bytes = bytes_of(archive);
  if (bytes.size() == bytes_of(nothing).size()) {
    fail({"the optimizer ", engine.updater->name(), " cannot save its state; override its save() and load()"});
  }
  Strings groups;
  for (const auto& group : optimizer.param_groups()) {
    Strings names;
    for (const at::Tensor& tensor : group.params())
      names.push_back(engine.registry.parameters()[engine.registry.index_of(tensor).value_or(0)].name);
    groups.push_back(pack_strings(names));
  }
  return {{"archive", bytes}, {"groups", pack_strings(groups)}};
}

/// Adds the state in `values` to the optimizer, whose parameters stand in the saved order while it loads.
[[gnu::cold]] inline void load_foreign_optimizer(Engine& engine, const Values& values) {
  auto& groups = engine.updater->optimizer().param_groups();
  const Strings saved = unpack_strings(values.at("groups").toStringRef());
  if (saved.size() != groups.size())
    fail({"it is for an optimizer with ", saved.size(), " parameter groups, not ", groups.size()});
  std::vector<std::vector<at::Tensor>> orders;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    std::map<std::string, at::Tensor> held;
    for (const at::Tensor& tensor : groups[i].params())
      held[engine.registry.parameters()[engine.registry.index_of(tensor).value_or(0)].name] = tensor;
    std::vector<at::Tensor>& order = orders.emplace_back();
    for (const std::string& name : unpack_strings(saved[i])) {
      if (!held.contains(name)) fail({"it has ", name, " in optimizer group ", i, ", and this optimizer does not"});
      order.push_back(held[name]);
    }
    if (order.size() != held.size())
      fail({"it has ", order.size(), " parameters in optimizer group ", i, ", not ", held.size()});
  }

  const auto swap_orders = [&] {
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].params().swap(orders[i]);
  };
  swap_orders();
  const auto back = c10::make_scope_exit(swap_orders);
  const std::string& bytes = values.at("archive").toStringRef();
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), engine.results.device());
  engine.updater->optimizer().load(archive);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/policies/composition.hpp
// A list of policies: its spec, its models, and calling each policy in the order written.

#include <concepts>
#include <tuple>
#include <type_traits>

// ---- lockstep/plan/rules.hpp
// Which specs make sense, and the compiler error for each that does not.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr bool at_least(std::int64_t number, std::int64_t least) { return number == dynamic || number >= least; }

constexpr bool one_set_of_models(const Spec& spec) { return spec.count(Slot::models) <= 1; }

constexpr bool one_policy_to_a_slot(const Spec& spec) {
  for (auto slot = static_cast<std::size_t>(Slot::window); slot < slot_count; ++slot) {
    if (spec.taken[slot] > 1) return false;
  }
  return true;
}

constexpr bool window_holds_a_batch(const Spec& spec) { return at_least(spec.batches, 1); }
constexpr bool round_holds_a_step(const Spec& spec) { return at_least(spec.period, 1); }
constexpr bool warmup_is_not_negative(const Spec& spec) { return at_least(spec.warmup, 0); }

constexpr bool precisions_are_16_bit(const Spec& spec) {
  return spec.autocast != Precision::unsupported && spec.wire != Precision::unsupported;
}

/// A rank that steps on its own needs the whole optimizer state.
constexpr bool shards_step_together(const Spec& spec) { return !(spec.sharded && spec.local()); }

constexpr Fault first_fault(const Spec& spec) {
  if (spec.fault != Fault::none) return spec.fault;
  if (!one_set_of_models(spec)) return Fault::two_models;
  if (!one_policy_to_a_slot(spec)) return Fault::slot_taken;
  if (!window_holds_a_batch(spec)) return Fault::empty_window;
  if (!round_holds_a_step(spec)) return Fault::bad_period;
  if (!warmup_is_not_negative(spec)) return Fault::bad_warmup;
  if (!precisions_are_16_bit(spec)) return Fault::bad_precision;
  if (!shards_step_together(spec)) return Fault::sharded_local;
  return Fault::none;
}

/// Instantiating this with a fault gives the one error for it.
template <Fault F>
struct Report {
  static_assert(F != Fault::unknown_type,
                "lockstep: this type is neither a model nor a policy. Write a module holder, a shared_ptr to a module, "
                "a torch::jit::Module, a lockstep policy, or a type with `static constexpr lockstep::Hooks hooks`.");
  static_assert(F != Fault::module_not_holder,
                "lockstep: a trainer takes a handle to a module. Write the holder that TORCH_MODULE defines (Net, not "
                "NetImpl), or std::shared_ptr<NetImpl>.");
  static_assert(F != Fault::frozen_outside_wrapped,
                "lockstep: Frozen marks one model among several. Write Wrapped<Trained, Frozen<M>>.");
  static_assert(F != Fault::not_a_model,
                "lockstep: Wrapped lists models only. Write policies beside it: Trainer<Wrapped<M1, M2>, Policy>.");
  static_assert(F != Fault::nothing_trained, "lockstep: Wrapped needs a model to train. Add one that is not Frozen.");
  static_assert(F != Fault::hook_missing,
                "lockstep: a policy's `hooks` names a hook that it does not define. Check the spelling: the hooks are "
                "before_update, after_step, save and load.");
  static_assert(F != Fault::hook_undeclared,
                "lockstep: a policy defines a hook that its `hooks` does not name. Add it, as in "
                "`hooks{.after_step = true}`.");
  static_assert(F != Fault::hook_signature,
                "lockstep: a hook has the wrong signature. Write `bool before_update(const Step&)` (or void), `void "
                "after_step(const Step&)`, and both or neither of `Values save(const Step&)` and `void load(const "
                "Step&, const Values&)`.");
  static_assert(F != Fault::policy_repeated, "lockstep: a policy is listed twice. Write it once.");
  static_assert(F != Fault::two_models, "lockstep: models train under one guard. Write one Wrapped<M1, M2>.");
  static_assert(F != Fault::slot_taken,
                "lockstep: two policies take the same slot, as SyncEvery and LocalSGD do, or SAM and GlobalSAM. Keep "
                "one of them.");
  static_assert(F != Fault::empty_window, "lockstep: a window holds at least one batch. Write Accumulate<1> or more.");
  static_assert(F != Fault::bad_period, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  static_assert(F != Fault::bad_warmup, "lockstep: a warm-up cannot be negative. Write a W of 0 or more.");
  static_assert(F != Fault::bad_precision,
                "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  static_assert(F != Fault::sharded_local,
                "lockstep: Sharded cannot be combined with LocalSGD, PostLocalSGD or DiLoCo, whose ranks step apart. "
                "Write SyncEvery or SyncEveryBatch, or drop Sharded.");
  static_assert(F != Fault::no_model, "lockstep: a trainer needs a model. Write Trainer<Net, ...>.");
  static_assert(F != Fault::stray_setting,
                "lockstep: this setting is for a policy that the trainer does not have. Add the policy to "
                "Trainer<...>, or drop the setting.");
  static_assert(F != Fault::setting_repeated, "lockstep: a policy's settings are passed twice. Pass them once.");
  static_assert(F != Fault::setting_missing,
                "lockstep: a policy has a setting with no default. Pass it after the optimizer, as in "
                "ClipNorm{.max_norm = 1.0} or Accumulate<dynamic>{4}.");
  static_assert(F != Fault::loss_signature,
                "lockstep: the loss has the wrong signature. Write a function of the models, then one batch, that "
                "returns a torch::Tensor or a lockstep::LossSum.");
  static_assert(F != Fault::batch_for_window,
                "lockstep: with Accumulate, step takes a window, not a batch. Write `for (auto&& window : "
                "trainer.windows(batches))`, or lockstep::Window{a, b}.");
  static_assert(F != Fault::absent_policy,
                "lockstep: the trainer does not have this policy. Write policy<P>() with P as Trainer<...> lists it.");
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

template <class T, class... Ts>
inline constexpr int occurrences = (0 + ... + (std::is_same_v<T, Ts> ? 1 : 0));

template <class... Ps>
constexpr Spec spec_of() {
  Spec spec;
  ((spec.take(Traits<Ps>::slot), Traits<Ps>::contribute(spec)), ...);
  if (((Traits<Ps>::slot == Slot::hooks && occurrences<Ps, Ps...> > 1) || ...)) spec.refuse(Fault::policy_repeated);
  return spec;
}

/// Stands in for the models of a refused list, so that no second error follows the first.
struct NoModels {
  NoModels(const auto&...) {}
  static std::vector<Role> roles() { return {}; }
  template <class...>
  static constexpr bool accepts = false;
};

template <class... Ps>
struct ModelsIn : std::type_identity<NoModels> {};

template <class P, class... Ps>
struct ModelsIn<P, Ps...> : ModelsIn<Ps...> {};

template <class P, class... Ps>
  requires(Traits<P>::slot == Slot::models)
struct ModelsIn<P, Ps...> : std::type_identity<typename Traits<P>::Models> {};

/// A policy's part in checkpoints.
struct Persistent {
  std::string title;
  std::function<Values()> save;
  std::function<void(const Values&)> load;
};

/// The policy objects of a trainer. A model's place is held by `None`.
template <class... Ps>
class Policies {
 public:
  template <class... Given>
  static constexpr Fault fault_in_settings() {
    if (((occurrences<Given, Ps..., None> == 0) || ...)) return Fault::stray_setting;
    if (((occurrences<Given, Given...> > 1 && !std::is_same_v<Given, None>) || ...)) return Fault::setting_repeated;
    if (((needs_settings<Ps> && occurrences<Ps, Given...> == 0) || ...)) return Fault::setting_missing;
    return Fault::none;
  }

  template <class... Given>
  explicit Policies([[maybe_unused]] Given... given) : policies_(pick<Ps>(given...)...) {}

  template <class P>
  static constexpr bool has = occurrences<P, Ps...> == 1;

  template <class P>
  P& get() {
    if constexpr (has<P>) {
      return std::get<P>(policies_);
    } else {
      std::terminate();  // The trainer has reported it.
    }
  }

  void configure(Settings& settings) {
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::configure(policy, settings); }) Traits<P>::configure(policy, settings);
    });
  }

  /// The op's executor is in the policies that claim it, or else in the engine.
  template <Op O>
  void run(Engine& engine, Communicator& group) {
    if constexpr ((executes<Ps, O> || ...)) {
      each([&]<class P>(P& policy) {
        if constexpr (executes<P, O>) Traits<P>::run(Do<O>{}, policy, engine, group);
      });
    } else {
      detail::run(Do<O>{}, engine, group);
    }
  }

  void unwind(Engine& engine) {
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::unwind(policy, engine); }) Traits<P>::unwind(policy, engine);
    });
  }

  std::vector<Persistent> persistent(Engine& engine) {
    std::vector<Persistent> all;
    each([&]<class P>(P& policy) {
      if constexpr (requires { Traits<P>::save(policy, engine); }) {
        all.push_back({Traits<P>::title(), [&] { return Traits<P>::save(policy, engine); },
                       [&](const Values& values) { Traits<P>::load(policy, engine, values); }});
      }
    });
    return all;
  }

 private:
  template <class P>
  static constexpr bool needs_settings = requires { requires Traits<P>::needs_settings; };

  template <class P, Op O>
  static constexpr bool executes =
      requires(P& policy, Engine& engine, Communicator& group) { Traits<P>::run(Do<O>{}, policy, engine, group); };

  template <class P>
  static P pick() {
    if constexpr (std::default_initializable<P>) {
      return P{};
    } else {
      std::terminate();  // The constructor has reported the missing setting.
    }
  }

  template <class P, class First, class... Rest>
  static P pick(First& first, Rest&... rest) {
    if constexpr (std::is_same_v<P, First>) {
      return std::move(first);
    } else {
      return pick<P>(rest...);
    }
  }

  void each(const auto& visit) {
    std::apply([&](auto&... policy) { (visit(policy), ...); }, policies_);
  }

  std::tuple<Ps...> policies_;
};

template <class... Ps>
struct Composition {
  static constexpr Spec asked = spec_of<Ps...>();
  static constexpr Fault fault =
      first_fault(asked) == Fault::none && asked.count(Slot::models) == 0 ? Fault::no_model : first_fault(asked);
  static constexpr bool valid = fault == Fault::none;

  static constexpr Spec spec = valid ? asked : Spec{};
  using Models = std::conditional_t<valid, typename ModelsIn<Ps...>::type, NoModels>;
  using Objects = Policies<std::conditional_t<valid && Traits<Ps>::slot != Slot::models, Ps, None>...>;
};

}  // namespace detail

/// Whether these policies can be combined, with or without a model among them. It never fails to compile.
template <class... Ps>
inline constexpr bool composable = detail::first_fault(detail::spec_of<Ps...>()) == detail::Fault::none;

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many consecutive ranks share the gradient of `step`.
inline std::int64_t sharing_size(const Engine& engine, std::int64_t step) {
  return engine.settings.cadence.local(step) ? engine.settings.cadence.group_size : engine.job.size();
}

/// Titles may hold any character, so their length goes first.
inline std::string policy_prefix(const Persistent& policy) {
  return text({policy.title.size(), ":", policy.title, "/"});
}

[[gnu::cold]] inline Values save_model(Registry& registry) {
  Values values;
  for (const NamedTensor& parameter : registry.parameters()) values[parameter.name] = parameter.tensor;
  for (const NamedTensor& buffer : registry.buffers()) values[buffer.name] = buffer.tensor;
  return values;
}

[[gnu::cold]] inline Values save_policies(const std::vector<Persistent>& policies) {
  Values values;
  Strings titles;
  for (const Persistent& policy : policies) {
    if (std::find(titles.begin(), titles.end(), policy.title) != titles.end())
      fail({"two policies have the name ", policy.title});
    titles.push_back(policy.title);
    add_section(values, policy_prefix(policy), policy.save());
  }
  values["titles"] = pack_strings(titles);
  return values;
}

/// What is a rank's alone, even where the replicas are equal.
[[gnu::cold]] inline Values save_rank(Engine& engine, const Values& extra) {
  const Generators generators = Generators::read(engine.results.device());
  Strings updated;
  for (std::size_t i = 0; i < engine.drift.updated.size(); ++i) {
    if (engine.drift.updated[i]) updated.push_back(engine.registry.parameters()[i].name);
  }
  Values values{{"random/cpu", generators.cpu},
                {"round/open", engine.drift.any},
                {"round/ran", engine.drift.ran},
                {"round/updated", pack_strings(updated)},
                // They set the tally's length, and with it the order in which Gloo adds up.
                {"round/metrics", pack_strings(engine.metric_names)}};
  if (generators.gpu.defined()) values["random/gpu"] = generators.gpu;
  add_section(values, "extra/", extra);
  return values;
}

[[gnu::cold]] inline void save_checkpoint(Engine& engine, const std::vector<Persistent>& policies,
                                          const std::string& path, const Values& extra) {
  engine.enter("trainer.save()");
  const PlainMath plain;
  Communicator& world = engine.job.world();
  const Label label{"trainer.save()", engine.steps};
  std::optional<Folder> folder;
  std::array<Values, shared_sections.size()> sections;
  std::array<std::uint64_t, shared_sections.size()> identities{};
  Values own;

  run_on_all_ranks(world, label, [&] {
    folder.emplace(path);
    engine.refresh();
    engine.registry.refuse_newcomers();
    const bool stock = engine.updater->stock() != Stock::none;
    if (stock) engine.updater->align_state(engine.registry.parameters(), engine.shares);
    sections[model_section] = save_model(engine.registry);
    sections[optimizer_section] = stock ? save_stock_optimizer(engine) : save_foreign_optimizer(engine);
    sections[policies_section] = save_policies(policies);
    for (std::size_t i = 0; i < sections.size(); ++i) identities[i] = checksum(sections[i]);
    // An optimizer's own archive holds addresses, so equal ones have different checksums.
    if (!stock) identities[optimizer_section] = world.rank() / sharing_size(engine, engine.steps);
    if (engine.shares.sharded()) identities[optimizer_section] = world.rank();
    own = save_rank(engine, extra);
    if (world.rank() == 0) folder->prepare();
  });

  Manifest manifest{.generation = hex(gather_numbers(world, static_cast<std::int64_t>(nonce()), label)[0]),
                    .steps = engine.steps,
                    .group_size = sharing_size(engine, engine.steps),
                    .sharded = engine.shares.sharded(),
                    .optimizer = engine.updater->name(),
                    .parts = std::vector<Manifest::Part>(world.size())};
  for (std::size_t i = 0; i < sections.size(); ++i) {
    std::map<std::int64_t, int> first_with;
    int rank = 0;
    for (const std::int64_t identity : gather_numbers(world, static_cast<std::int64_t>(identities[i]), label)) {
      manifest.parts[rank].owners[i] = first_with.emplace(identity, rank).first->second;
      ++rank;
    }
    if (manifest.parts[world.rank()].owners[i] == world.rank()) add_section(own, shared_sections[i], sections[i]);
  }

  const std::string file = folder->file(manifest.part_file(world.rank()));
  Manifest::Part written;
  try {
    run_on_all_ranks(world, label, [&] {
      write_part(file, own);
      written = measure_file(file);
    });
  } catch (const Error&) {
    ::unlink(file.c_str());
    throw;
  }
  const Strings measures = gather_text(world, text({written.bytes, " ", written.checksum}), label);
  for (int rank = 0; rank < world.size(); ++rank) {
    std::string_view rest = measures[rank];
    manifest.parts[rank].bytes = take_number(rest);
    manifest.parts[rank].checksum = rest;
  }
  run_on_all_ranks(world, label, [&] {
    if (world.rank() == 0) folder->commit(manifest);
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Loader {
 public:
  Loader(Engine& engine, std::vector<Persistent> policies)
      : engine_(engine), world_(engine.job.world()), policies_(std::move(policies)), stock_(engine) {}

  /// Nothing if there is no checkpoint.
  [[gnu::cold]] std::optional<Values> load(const std::string& path) {
    engine_.enter("trainer.load()");
    const PlainMath plain;
    const Label label{"trainer.load()"};
    std::optional<Manifest> found;
    run_on_all_ranks(world_, label, [&] {
      folder_.emplace(path);
      engine_.refresh();
      found = folder_->manifest();
    });
    agree(world_, {found ? "checkpoint " + found->generation : "no checkpoint"}, label,
          text({"the ranks see different things in ", path}).c_str());
    if (!found) return std::nullopt;
    manifest_ = *found;

    run_on_all_ranks(world_, label, [&] {
      for (std::size_t part = world_.rank(); part < manifest_.parts.size(); part += world_.size())
        folder_->verify(manifest_, part);
    });
    run_on_all_ranks(world_, label, [&] { read(); });
    // Only these run code that is not ours, and so may still refuse.
    try {
      run_on_all_ranks(world_, label, [&] { folder_->reading(Manifest::file, [&] { install_what_may_refuse(); }); });
    } catch (const Error&) {
      for (auto undo = undo_.rbegin(); undo != undo_.rend(); ++undo) (*undo)();
      throw;
    }
    install();
    return std::move(extra_);
  }

 private:
  [[gnu::cold]] void read() {
    const bool same_size = std::ssize(manifest_.parts) == world_.size();
    const bool own = same_size && manifest_.group_size % sharing_size(engine_, manifest_.steps + 1) == 0;
    folder_->reading(Manifest::file, [&] {
      if (manifest_.optimizer != engine_.updater->name())
        fail({"it is for the optimizer ", manifest_.optimizer, ", not ", engine_.updater->name()});
      if (!own) check_replicas_equal();
    });

    const auto& owners = manifest_.parts[own ? world_.rank() : 0].owners;
    folder_->read(manifest_, owners[model_section], [&](PartReader& part) { read_model(part); });
    folder_->read(manifest_, owners[policies_section], [&](PartReader& part) { read_policies(part); });
    read_optimizer(owners[optimizer_section]);
    folder_->read(manifest_, own ? world_.rank() : 0, [&](PartReader& part) { read_round(part); });
    folder_->read(manifest_, same_size ? world_.rank() : 0, [&](PartReader& part) { extra_ = part.section("extra/"); });
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (world_.rank() >= std::ssize(manifest_.parts)) return;
    folder_->read(manifest_, world_.rank(), [&](PartReader& part) {
      generators_.cpu = part.read("random/cpu").toTensor();
      if (part.has("random/gpu")) generators_.gpu = part.read("random/gpu").toTensor();
    });
  }

  /// Ranks that are regrouped all continue from rank 0.
  [[gnu::cold]] void check_replicas_equal() const {
    bool states_differ = false;
    for (const Manifest::Part& part : manifest_.parts) {
      if (part.owners[model_section] != 0) {
        fail({"its ", manifest_.parts.size(),
              " replicas differ, so it loads only on that many ranks, grouped as they were; "
              "call synchronize() before save() to lift that"});
      }
      states_differ = states_differ || part.owners[policies_section] != 0 ||
                      (!manifest_.sharded && part.owners[optimizer_section] != 0);
    }
    if (states_differ && world_.rank() == 0)
      warn({"the saved ranks had equal weights but their own optimizer or policy state; all continue with rank 0's"});
  }

  [[gnu::cold]] void read_model(PartReader& part) {
    model_ = part.section(shared_sections[model_section]);
    const Values wanted = save_model(engine_.registry);
    for (const auto& [name, tensor] : wanted) {
      if (!model_.contains(name)) fail({"it is for another model: it lacks ", name});
      const std::string saved = shape_of(model_[name].toTensor());
      if (saved != shape_of(tensor.toTensor()))
        fail({"it is for another model: it has ", name, " as ", saved, ", not ", shape_of(tensor.toTensor())});
    }
    for (const auto& [name, tensor] : model_) {
      if (!wanted.contains(name)) fail({"it is for another model: this one has no ", name});
    }
  }

  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] void read_policies(PartReader& part) {
    Values rest = part.section(shared_sections[policies_section]);
    const Strings titles = unpack_strings(rest.at("titles").toStringRef());
    for (const Persistent& policy : policies_) {
      auto& values = policy_values_.emplace_back();
      if (std::find(titles.begin(), titles.end(), policy.title) == titles.end()) continue;
      values.emplace();
      const std::string prefix = policy_prefix(policy);
      for (auto at = rest.lower_bound(prefix); at != rest.end() && at->first.starts_with(prefix); at = rest.erase(at)) {
        (*values)[at->first.substr(prefix.size())] = at->second;
      }
    }
    for (const auto& [name, value] : rest) {
      if (value.isTensor())
        fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void read_optimizer(std::size_t owner) {
    const bool stock = engine_.updater->stock() != Stock::none;
    const std::size_t count = manifest_.parts.size();
    // Shards are cut by name, so at the same size a rank's own part is all that it needs.
    for (std::size_t i = 0; i < (manifest_.sharded ? count : 1) && !stock_.complete(); ++i) {
      const std::size_t source = manifest_.sharded ? (world_.rank() + i) % count : owner;
      if (stock) folder_->read(manifest_, source, [&](PartReader& part) { stock_.take_from(part); });
      if (!stock) foreign_sources_.push_back(source);
    }
    if (stock && !stock_.complete()) folder_->reading(Manifest::file, [] { fail({"its optimizer state has gaps"}); });
  }

  [[gnu::cold]] void read_round(PartReader& part) {
    const NamedTensors& parameters = engine_.registry.parameters();
    metric_names_ = unpack_strings(part.read("round/metrics").toStringRef());
    drift_.updated.resize(parameters.size());
    if (!engine_.settings.cadence.local(manifest_.steps + 1)) return;
    drift_.any = part.read("round/open").toBool();
    drift_.ran = part.read("round/ran").toBool();
    const Strings names = unpack_strings(part.read("round/updated").toStringRef());
    const std::set<std::string> updated(names.begin(), names.end());
    for (std::size_t i = 0; i < parameters.size(); ++i) drift_.updated[i] = updated.contains(parameters[i].name);
  }

  [[gnu::cold]] void install_what_may_refuse() {
    const at::Device device = engine_.results.device();
    undo_.emplace_back([device, before = Generators::read(device)] { before.write(device); });
    generators_.write(device);

    for (std::size_t i = 0; i < policies_.size(); ++i) {
      const std::optional<Values>& values = policy_values_[i];
      if (!values) continue;
      Values before = policies_[i].save();
      for (auto& [name, value] : before) value = value.deepcopy();
      undo_.emplace_back([this, i, before] { policies_[i].load(before); });
      policies_[i].load(*values);
    }

    if (foreign_sources_.empty()) return;
    undo_.emplace_back([this, before = save_foreign_optimizer(engine_)] {
      engine_.updater->optimizer().state().clear();
      load_foreign_optimizer(engine_, before);
    });
    engine_.updater->optimizer().state().clear();
    for (const std::size_t source : foreign_sources_) {
      folder_->read(manifest_, source, [&](PartReader& part) {
        load_foreign_optimizer(engine_, part.section(shared_sections[optimizer_section]));
      });
      engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    }
  }

  [[gnu::cold]] void install() {
    for (const auto& [name, tensor] : save_model(engine_.registry))
      overwrite(tensor.toTensor(), model_[name].toTensor());
    if (foreign_sources_.empty()) stock_.install();
    engine_.updater->align_state(engine_.registry.parameters(), engine_.shares);
    engine_.steps = manifest_.steps;
    engine_.drift = drift_;
    engine_.metric_names = metric_names_;
    at::autocast::clear_cache();
  }

  Engine& engine_;
  Communicator& world_;
  std::vector<Persistent> policies_;
  std::optional<Folder> folder_;
  Manifest manifest_;

  Values model_;
  StockAssembly stock_;
  std::vector<std::size_t> foreign_sources_;
  std::vector<std::optional<Values>> policy_values_;
  Generators generators_;
  Drift drift_;
  Strings metric_names_;
  Values extra_;
  std::vector<std::function<void()>> undo_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/loop/epochs.hpp
// The usual job: epochs, with evaluation, checkpoints and a progress bar.

#include <functional>
#include <optional>
#include <string>

// ---- lockstep/data/sampler.hpp
// Which samples a rank sees, and in which order.

#include <torch/data/samplers/base.h>
#include <torch/serialize/archive.h>

#include <array>
#include <memory>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <vector>

// ---- lockstep/data/order.hpp
// An epoch's order of samples.

#include <algorithm>
#include <bit>
#include <cstdint>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A permutation of [0, size) that is computed and not stored, so any position of any data set costs the same. Resumed
/// runs depend on it, so it may never change.
class Order {
 public:
  Order(std::int64_t size, std::uint64_t seed, std::int64_t epoch, bool shuffle)
      : size_(size),
        key_(Hash().word(seed).word(epoch).value()),
        half_bits_(std::max<unsigned>(2, (std::bit_width(size_) + 1) / 2)),
        shuffle_(shuffle) {}

  /// A Feistel network permutes a power of two; repeating it until the value is in range permutes the range.
  std::int64_t operator[](std::int64_t position) const {
    if (!shuffle_) return position;
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    auto value = static_cast<std::uint64_t>(position);
    do {
      for (std::uint64_t round = 0; round < 12; ++round) {
        const std::uint64_t low = value & mask;
        value = low << half_bits_ | (((value >> half_bits_) + scramble(key_ + (round << 40U) + low)) & mask);
      }
    } while (value >= size_);
    return static_cast<std::int64_t>(value);
  }

 private:
  std::uint64_t size_;
  std::uint64_t key_;
  unsigned half_bits_;
  bool shuffle_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct SamplerOptions {
  std::int64_t batch_size = 1;  // On each rank.
  std::uint64_t seed = 0;
  bool shuffle = true;
};

/// How far all ranks together have come. It means the same at any world size.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t sample = 0;

  bool operator==(const Position&) const = default;
};

/// Each epoch's order is a pure function of the seed and the epoch, and rank r of R takes every R-th sample of it from
/// the r-th on. Nothing is padded or dropped. Every pass moves on to the next epoch by itself.
///
/// Copies share their position, so the one that you keep steers the one that a loader took.
class Sampler : public torch::data::samplers::Sampler<> {
 public:
  Sampler(const World& world, std::int64_t samples, SamplerOptions options = {})
      : Sampler(world.rank(), world.size(), samples, options) {}

  Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options = {})
      : rank_(rank), ranks_(ranks), samples_(samples), options_(options) {
    if (rank < 0 || rank >= ranks) detail::fail({"a sampler for rank ", rank, " of ", ranks, " is impossible"});
    if (samples < 0) detail::fail({"a sampler needs 0 samples or more, not ", samples});
    if (options.batch_size < 1)
      detail::fail({"a sampler's batch_size is ", options.batch_size, ", but must be 1 or more"});
  }

  std::int64_t samples() const { return samples_; }
  const SamplerOptions& options() const { return options_; }

  /// This rank's samples in `epoch`, in order.
  std::vector<std::int64_t> shard(std::int64_t epoch) const { return slice({epoch, 0}).indices(0, samples_); }

  /// Where the next pass starts.
  Position position() const { return shared_->next; }

  void seek(Position position) {
    if (position.epoch < 0 || position.sample < 0 || position.sample > samples_) {
      detail::fail({"a sampler of ", samples_, " samples cannot seek to sample ", position.sample, " of epoch ",
                    position.epoch});
    }
    shared_->next = position;
  }

  /// Where the latest pass stands once every rank has trained on `batches` of it, however far a loader has read ahead.
  Position position_after(std::int64_t batches) const {
    return {shared_->pass.epoch, std::min(samples_, shared_->pass.sample + batches * options_.batch_size * ranks_)};
  }

  /// How many batches the next pass has on this rank.
  std::int64_t batches_left() const { return (slice(position()).size + options_.batch_size - 1) / options_.batch_size; }

  /// The next pass over tensors with a row for each sample: a sized range-v3 view of `std::array<Tensor, N>`.
  template <std::convertible_to<at::Tensor>... Tensors>
  auto batches(const Tensors&... tensors) {
    return batches(std::array<at::Tensor, sizeof...(Tensors)>{tensors...});
  }

  template <std::size_t N>
  auto batches(const std::array<at::Tensor, N>& tensors) {
    for (const at::Tensor& tensor : tensors) check_rows(tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : 0);
    const std::int64_t count = batches_left();
    reset();
    const auto batch = [tensors, slice = slice(shared_->pass), size = options_.batch_size](std::int64_t index) {
      const at::Tensor rows = at::tensor(slice.indices(index * size, size), at::kLong);
      std::array<at::Tensor, N> chosen;
      for (std::size_t i = 0; i < N; ++i) chosen[i] = tensors[i].index_select(0, rows.to(tensors[i].device()));
      return chosen;
    };
    return ranges::views::transform(ranges::views::iota(std::int64_t{0}, count), batch);
  }

  // What a torch::data loader calls.

  void reset(std::optional<std::size_t> samples = std::nullopt) override {
    if (samples) check_rows(static_cast<std::int64_t>(*samples));
    shared_->pass = std::exchange(shared_->next, {shared_->next.epoch + 1, 0});
    shared_->taken = 0;
  }

  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override {
    if (std::cmp_not_equal(batch_size, options_.batch_size)) {
      detail::fail({"the loader's batch_size is ", batch_size, ", but the sampler's is ", options_.batch_size,
                    "; give both the same"});
    }
    const auto indices = slice(shared_->pass).indices(shared_->taken, options_.batch_size);
    shared_->taken += std::ssize(indices);
    return indices.empty() ? std::nullopt : std::optional(std::vector<std::size_t>(indices.begin(), indices.end()));
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("epoch", c10::IValue(position().epoch));
    archive.write("sample", c10::IValue(position().sample));
  }

  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue epoch, sample;
    archive.read("epoch", epoch);
    archive.read("sample", sample);
    seek({epoch.toInt(), sample.toInt()});
  }

 private:
  /// This rank's part of a pass.
  struct Slice {
    detail::Order order;
    std::int64_t first;
    std::int64_t stride;
    std::int64_t size;

    std::vector<std::int64_t> indices(std::int64_t from, std::int64_t most) const {
      std::vector<std::int64_t> found;
      for (std::int64_t i = from; i < size && i - from < most; ++i) found.push_back(order[first + i * stride]);
      return found;
    }
  };

  struct Shared {
    Position next;
    Position pass;
    std::int64_t taken = 0;
  };

  Slice slice(Position start) const {
    const std::int64_t first = start.sample + rank_;
    return {{samples_, options_.seed, start.epoch, options_.shuffle},
            first,
            ranks_,
            (samples_ - first + ranks_ - 1) / ranks_};
  }

  void check_rows(std::int64_t rows) const {
    if (rows != samples_) detail::fail({"the sampler has ", samples_, " samples, but the data has ", rows});
  }

  int rank_;
  int ranks_;
  std::int64_t samples_;
  SamplerOptions options_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

namespace detail {

/// One pass over `data`: an array of tensors, a function that returns batches, or a loader.
template <class Data>
decltype(auto) pass_over(Sampler& sampler, Data& data) {
  if constexpr (requires { std::tuple_size<std::remove_cv_t<Data>>::value; } ||
                std::convertible_to<Data&, at::Tensor>) {
    return sampler.batches(data);
  } else if constexpr (std::invocable<Data&>) {
    return data();
  } else {
    return (data);
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/metrics_log.hpp
// Metrics as JSON Lines.

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// How many bytes the well-formed UTF-8 character at the start of `rest` has, or 0.
inline std::size_t utf8_length(std::string_view rest) {
  const auto byte = [&](std::size_t i) { return i < rest.size() ? static_cast<unsigned char>(rest[i]) : 0U; };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4);
  // These would be overlong, surrogates, or past the last code point.
  if ((lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xed && byte(1) > 0x9f)) return 0;
  if ((lead == 0xf0 && byte(1) < 0x90) || (lead == 0xf4 && byte(1) > 0x8f)) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

[[gnu::cold]] inline std::string json_string(std::string_view rest) {
  std::string out = "\"";
  while (!rest.empty()) {
    const std::size_t length = utf8_length(rest);
    const auto lead = static_cast<unsigned char>(rest[0]);
    if (length == 0) {
      out += "\\ufffd";
    } else if (lead < 0x20 || lead == '"' || lead == '\\') {
      out += "\\u" + hex(lead).substr(12);
    } else {
      out += rest.substr(0, length);
    }
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out + "\"";
}

/// JSON has no NaN or infinity.
inline std::string json_number(double number) { return std::isfinite(number) ? text({number}) : "null"; }

}  // namespace detail

/// Rank 0 appends one JSON object for each `write`. It never communicates, but it does read values from a GPU.
class MetricsLog {
 public:
  MetricsLog(const World& world, const std::string& path) {
    if (world.rank() == 0) file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
  }

  /// `more` joins the result's metrics.
  [[gnu::cold]] void write(std::int64_t steps, const StepResult& result, std::string_view phase = "train",
                           std::map<std::string, double> more = {}) {
    if (!file_) return;
    using detail::json_number, detail::json_string, detail::text;
    std::string line = text({R"({"step":)", steps, R"(,"phase":)", json_string(phase), R"(,"count":)",
                             json_number(result.count), R"(,"skipped":)", result.skipped ? "true" : "false"});
    if (result.loss.defined()) line += R"(,"loss":)" + json_number(result.loss.item<double>());
    if (result.grad_norm.defined()) line += R"(,"grad_norm":)" + json_number(result.grad_norm.item<double>());
    for (const auto& [name, value] : result.metrics) more.emplace(name, value.item<double>());
    std::string metrics;
    for (const auto& [name, value] : more)
      metrics += text({metrics.empty() ? "" : ",", json_string(name), ":", json_number(value)});
    file_->write(text({line, R"(,"metrics":{)", metrics, "}}\n"}));
  }

 private:
  std::optional<detail::File> file_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/progress.hpp
// A progress bar.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

[[gnu::cold]] inline std::string rounded(double number, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(),
          std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, std::chars_format::general, digits).ptr};
}

/// As in "loss 0.3121, accuracy 0.9".
[[gnu::cold]] inline std::string scores_in_words(const StepResult& result) {
  std::string words = result.loss.defined() ? "loss " + rounded(result.loss.item<double>(), 4) : "";
  for (const auto& [name, value] : result.metrics) words += text({", ", name, " ", rounded(value.item<double>(), 4)});
  return words;
}

}  // namespace detail

/// Prints on rank 0's standard output: a bar on a terminal, and otherwise a plain line every few seconds. It never
/// communicates, and reads a value from a GPU only when it prints.
class Progress {
 public:
  /// `total` is the step at which the run ends, or 0 if that is unknown. `unit` is what the loss counts.
  explicit Progress(const World& world, std::int64_t total = 0, std::string unit = "samples")
      : prints_(world.rank() == 0), ranks_(world.size()), total_(total), unit_(std::move(unit)) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { finish(); }

  void update(std::int64_t steps, const StepResult& result, std::optional<double> rate = std::nullopt) {
    if (!prints_) return;
    // The first step pays for the set-up, so speeds are measured from its end.
    const bool first = first_step_ < 0;
    if (first) {
      first_step_ = steps;
      start_ = detail::Clock::now();
    } else {
      count_ += result.count * ranks_ / result.ranks;  // An estimate, for a local step.
    }
    if (!first && steps != total_ && detail::seconds_since(shown_) < (terminal_ ? 0.1 : 5.0)) return;
    shown_ = detail::Clock::now();
    show(steps, result, rate);
    if (steps == total_) finish();
  }

  /// Prints a line of your own, without tearing the bar.
  void print(const std::string& line) {
    if (prints_) write(detail::text({std::exchange(open_, false) ? "\r\033[K" : "", line, "\n"}));
  }

  /// Ends the bar's line.
  void finish() {
    if (std::exchange(open_, false)) write("\n");
  }

 private:
  [[gnu::cold]] void show(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
    using detail::text;
    std::string line =
        text({"step ", steps, total_ > 0 ? text({"/", total_}) : "", "  ", detail::scores_in_words(result)});
    if (rate) line += "  lr " + detail::rounded(*rate, 3);
    if (steps > first_step_) {
      const double seconds = detail::seconds_since(start_);
      const double speed = count_ / seconds;
      line += text({"  ", speed < 1000 ? detail::rounded(speed, 3) : text({std::llround(speed)}), " ", unit_, "/s"});
      const std::int64_t left =
          std::llround(seconds * static_cast<double>(total_ - steps) / static_cast<double>(steps - first_step_));
      if (total_ >= steps) line += text({"  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left"});
    }
    if (!terminal_) return write(line + "\n");

    winsize size{};
    const std::size_t columns = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
    if (total_ > 0 && columns > line.size() + 8) {
      const std::size_t width = std::min<std::size_t>(24, columns - line.size() - 4);
      const std::size_t done = width * std::clamp<std::int64_t>(steps, 0, total_) / total_;
      line = text({"[", std::string(done, '#'), std::string(width - done, '.'), "] ", line});
    }
    write(text({"\r", line.substr(0, columns - 1), "\033[K"}));
    open_ = true;
  }

  static void write(const std::string& words) {
    std::fputs(words.c_str(), stdout);
    std::fflush(stdout);
  }

  bool prints_;
  int ranks_;
  std::int64_t total_;
  std::string unit_;
  bool terminal_ = ::isatty(STDOUT_FILENO) == 1;
  bool open_ = false;
  std::int64_t first_step_ = -1;
  double count_ = 0;
  detail::Clock::time_point start_;
  detail::Clock::time_point shown_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/windows.hpp
// Cutting batches into windows, so that every rank takes the same number of steps.

#include <algorithm>
#include <iterator>
#include <memory>
#include <optional>

// ---- lockstep/data/reader.hpp
// Reading batches one by one, from a range or a torch::data loader.

#include <functional>
#include <memory>
#include <optional>
#include <range/v3/range/concepts.hpp>
#include <range/v3/range/primitives.hpp>
#include <range/v3/view/generate.hpp>
#include <range/v3/view/generate_n.hpp>
#include <type_traits>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A loader is no range, though it has `begin` and `end`, and it usually comes in a `unique_ptr`.
template <class Source>
auto& iterable(Source& source) {
  if constexpr (!ranges::range<Source&> && requires { source->begin(); }) {
    if (!source) fail({"the pointer to the batches is null"});
    return *source;
  } else {
    return source;
  }
}

template <class Source>
using Iterable = std::remove_reference_t<decltype(iterable(std::declval<Source&>()))>;

/// These keep their latest value until `++`, which only drops it. Left there, a later pass would get it again.
template <class Range>
inline constexpr bool generates = false;
template <class Function>
inline constexpr bool generates<ranges::generate_view<Function>> = true;
template <class Function>
inline constexpr bool generates<ranges::generate_n_view<Function>> = true;

/// One pass. An iterator's `++` may read the next batch, so it is put off until that batch is wanted.
template <class Range>
class Reader {
  static auto begin_of(Range& range) {
    if constexpr (ranges::range<Range&>) {
      return ranges::begin(range);
    } else {
      return range.begin();
    }
  }

  static auto end_of(Range& range) {
    if constexpr (ranges::range<Range&>) {
      return ranges::end(range);
    } else {
      return range.end();
    }
  }

  using Iterator = decltype(begin_of(std::declval<Range&>()));
  using Reference = decltype(*std::declval<Iterator&>());
  using Value = std::iter_value_t<Iterator>;
  static constexpr bool copies = std::constructible_from<Value, Reference>;
  static constexpr bool refers = !copies && ranges::forward_range<Range&>;

 public:
  using Batch = std::conditional_t<refers, std::reference_wrapper<std::remove_reference_t<Reference>>, Value>;

  explicit Reader(Range& range) : next_(begin_of(range)), end_(end_of(range)) {}

  std::optional<Batch> read() {
    if (std::exchange(spent_, false)) ++next_;
    if (next_ == end_) return std::nullopt;
    std::optional<Batch> batch;
    if constexpr (copies || refers) {
      batch.emplace(*next_);
    } else {
      batch.emplace(std::move(*next_));
    }
    spent_ = !generates<Range>;
    if (!spent_) ++next_;
    return batch;
  }

 private:
  Iterator next_;
  decltype(end_of(std::declval<Range&>())) end_;
  bool spent_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/data/window.hpp
// The batches of one step.

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Owns its batches. `step` knows a window by this type, since a batch may itself be a range.
template <class Batch>
class Window {
 public:
  Window() = default;

  Window(std::initializer_list<Batch> batches)
    requires std::copy_constructible<Batch>
      : batches_(batches) {}

  template <std::same_as<Batch>... Batches>
    requires(sizeof...(Batches) > 0)
  explicit Window(Batches... batches) {
    (push_back(std::move(batches)), ...);
  }

  explicit Window(std::vector<Batch> batches) : batches_(std::move(batches)) {}

  void push_back(Batch batch) { batches_.push_back(std::move(batch)); }
  void clear() { batches_.clear(); }

  std::size_t size() const { return batches_.size(); }
  bool empty() const { return batches_.empty(); }
  Batch& operator[](std::size_t index) { return batches_[index]; }
  const Batch& operator[](std::size_t index) const { return batches_[index]; }
  auto begin() { return batches_.begin(); }
  auto end() { return batches_.end(); }
  auto begin() const { return batches_.begin(); }
  auto end() const { return batches_.end(); }

 private:
  std::vector<Batch> batches_;
};

template <class Batch, class... More>
Window(Batch, More...) -> Window<Batch>;

namespace detail {

template <class T>
inline constexpr bool is_window = false;
template <class Batch>
inline constexpr bool is_window<Window<Batch>> = true;

/// A window holds a batch that cannot be copied by reference.
template <class Batch>
auto& unwrap(Batch& batch) {
  if constexpr (std::same_as<std::unwrap_reference_t<std::remove_const_t<Batch>>, std::remove_const_t<Batch>>) {
    return batch;
  } else {
    return batch.get();
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// When a pass ends. The ranks ask each other as seldom as they can.
class Pace {
 public:
  /// With the number of this rank's batches, the ranks agree now and never again.
  Pace(Engine& engine, std::optional<std::int64_t> batches) : engine_(&engine) {
    engine.enter("trainer.windows()");
    if (!batches) return;
    const auto all = gather_numbers(engine.job.world(), *batches, engine.label("the start of windows()"));
    longest_ = *std::max_element(all.begin(), all.end());
  }

  std::int64_t window_size() const {
    engine_->read_settings();
    return engine_->settings.batches;
  }

  /// Of a sized pass.
  std::size_t windows() const { return (longest_.value_or(0) + window_size() - 1) / window_size(); }
  bool over() const { return longest_ && given_ >= *longest_; }

  /// Whether there is another step, given whether this rank has a batch for it.
  bool goes_on(bool has_batch) {
    given_ += engine_->settings.batches;
    if (longest_ || promised_-- > 0) return true;
    engine_->enter("trainer.windows()");
    promised_ = engine_->settings.cadence.steps_to_meeting(engine_->steps + 1) - 1;
    return engine_->job.world().any(has_batch, engine_->label("the check of windows() for more batches"));
  }

 private:
  Engine* engine_;
  std::optional<std::int64_t> longest_;  // The most batches that any rank has.
  std::int64_t given_ = 0;
  std::int64_t promised_ = 0;  // Steps that all ranks will take without asking.
};

/// A range-v3 input view. `Source` is a reference if it is borrowed. Copies share their position.
template <class Source>
class Windows : public ranges::view_base {
  using Range = Iterable<Source>;
  using Item = Window<typename Reader<Range>::Batch>;

  class State {
   public:
    State(Engine& engine, Source&& source, std::optional<std::int64_t> batches)
        : engine_(engine), source_(std::forward<Source>(source)), known_(batches), pace_(engine, size()) {}

    const Pace& pace() const { return pace_; }

    /// A second pass starts afresh, as it does over the source itself.
    void restart() {
      if (!reader_) return;
      reader_.reset();
      pace_ = Pace(engine_, size());
      filled_ = ended_ = false;
    }

    /// Null at the end.
    Item* current() {
      if (!filled_ && !ended_) fill();
      return ended_ ? nullptr : &window_;
    }

    void advance() { filled_ = current() == nullptr; }

   private:
    std::optional<std::int64_t> size() {
      if constexpr (ranges::sized_range<Range&>) return static_cast<std::int64_t>(ranges::size(iterable(source_)));
      return known_;
    }

    void fill() {
      window_.clear();
      if (!reader_) reader_.emplace(iterable(source_));
      ended_ = pace_.over();
      if (ended_) return;
      for (std::int64_t room = pace_.window_size(); room > 0; --room) {
        auto batch = reader_->read();
        if (!batch) break;
        window_.push_back(std::move(*batch));
      }
      filled_ = true;
      ended_ = !pace_.goes_on(!window_.empty());
    }

    Engine& engine_;
    Source source_;
    std::optional<std::int64_t> known_;
    Pace pace_;
    std::optional<Reader<Range>> reader_;
    Item window_;
    bool filled_ = false;
    bool ended_ = false;
  };

 public:
  struct Iterator {
    using value_type = Item;
    using difference_type = std::ptrdiff_t;
    using iterator_concept = std::input_iterator_tag;
    using iterator_category = std::input_iterator_tag;

    Item& operator*() const { return *state->current(); }
    Iterator& operator++() {
      state->advance();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return state->current() == nullptr; }

    State* state = nullptr;
  };

  Windows() = default;

  /// `batches` is the size of a source that does not know its own.
  Windows(Engine& engine, Source&& source, std::optional<std::int64_t> batches = std::nullopt)
      : state_(std::make_shared<State>(engine, std::forward<Source>(source), batches)) {}

  Iterator begin() const {
    state_->restart();
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  /// The same on all ranks.
  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return state_->pace().windows();
  }

 private:
  std::shared_ptr<State> state_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct FitOptions {
  std::int64_t epochs = 1;
  std::string checkpoint = {};                // A folder to resume from, and to save to after each epoch.
  std::int64_t save_every = 0;                // Also save after every so many steps.
  std::function<StepResult()> evaluate = {};  // Called on every rank after each epoch.
  std::string log = {};                       // A file for JSON Lines.
  bool progress = true;
};

namespace detail {

/// What an epochs' run shows and logs.
class Reporter {
 public:
  [[gnu::cold]] Reporter(Engine& engine, const Sampler& sampler, const FitOptions& options)
      : engine_(engine), epochs_(options.epochs) {
    if (!options.log.empty()) log_.emplace(engine.world, options.log);
    if (!options.progress) return;
    // Rank 0, which prints, has the most batches.
    const auto steps_in = [&](std::int64_t batches) {
      return (batches + engine.settings.batches - 1) / engine.settings.batches;
    };
    const std::int64_t whole = Sampler(engine.world, sampler.samples(), sampler.options()).batches_left();
    const std::int64_t later = options.epochs - sampler.position().epoch - 1;
    progress_.emplace(engine.world, engine.steps + steps_in(sampler.batches_left()) + later * steps_in(whole));
  }

  /// A mean loss counts 1 for a whole batch, so throughput goes by the sampler.
  void step(StepResult result, std::int64_t samples) {
    const auto& groups = engine_.updater->optimizer().param_groups();
    const auto rate =
        engine_.updater->has_rate() && !groups.empty() ? std::optional(groups[0].options().get_lr()) : std::nullopt;
    if (log_)
      log_->write(engine_.steps, result, "train",
                  rate ? std::map<std::string, double>{{"lr", *rate}} : std::map<std::string, double>{});
    result.count = static_cast<double>(samples);
    result.ranks = engine_.job.size();
    if (progress_) progress_->update(engine_.steps, result, rate);
  }

  [[gnu::cold]] void evaluation(std::int64_t epoch, const StepResult& result) {
    if (log_) log_->write(engine_.steps, result, "evaluate");
    if (progress_) progress_->print(text({"epoch ", epoch + 1, "/", epochs_, ": ", scores_in_words(result)}));
  }

 private:
  Engine& engine_;
  std::int64_t epochs_;
  std::optional<Progress> progress_;
  std::optional<MetricsLog> log_;
};

[[gnu::cold]] inline Position saved_position(const Values& extra, const std::string& folder) {
  if (!extra.contains("epoch") || !extra.contains("sample") || !extra.at("epoch").isInt() ||
      !extra.at("sample").isInt()) {
    fail({"the checkpoint in ", folder, " was not written by fit(), and has no position in the data"});
  }
  return {extra.at("epoch").toInt(), extra.at("sample").toInt()};
}

/// Returns the last evaluation, or else the last step's result.
StepResult fit_epochs(auto& trainer, Engine& engine, Sampler& sampler, auto& data, auto& loss,
                      const FitOptions& options) {
  if (options.epochs < 0 || options.save_every < 0) fail({"fit()'s epochs and save_every cannot be negative"});
  if (options.save_every > 0 && options.checkpoint.empty()) fail({"fit()'s save_every needs a checkpoint folder"});
  const auto save = [&](Position position) {
    if (!options.checkpoint.empty())
      trainer.save(options.checkpoint, {{"epoch", position.epoch}, {"sample", position.sample}});
  };
  if (const auto extra = options.checkpoint.empty() ? std::nullopt : trainer.resume(options.checkpoint)) {
    sampler.seek(saved_position(*extra, options.checkpoint));
  }

  Reporter reporter(engine, sampler, options);
  StepResult result;
  if (sampler.position().epoch >= options.epochs && options.evaluate) {
    result = options.evaluate();
    reporter.evaluation(options.epochs - 1, result);
  }
  for (Position start = sampler.position(); start.epoch < options.epochs; start = {start.epoch + 1, 0}) {
    sampler.seek(start);
    const std::int64_t count = sampler.batches_left();
    std::int64_t batches = 0;
    for (auto&& window : Windows<decltype(pass_over(sampler, data))>(engine, pass_over(sampler, data), count)) {
      if (sampler.position() == start)
        fail({"fit()'s data does not draw from its sampler; build the loader or the batches with it"});
      const Position before = sampler.position_after(batches);
      const Position after = sampler.position_after(batches += engine.settings.batches);
      result = trainer.step(window, loss);
      reporter.step(result, after.sample - before.sample);
      if (options.save_every > 0 && engine.steps % options.save_every == 0) save(after);
    }
    trainer.synchronize();
    if (options.evaluate) reporter.evaluation(start.epoch, result = options.evaluate());
    save({start.epoch + 1, 0});
  }
  return result;
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/predictions.hpp
// Passes that do not train, and putting the ranks' outputs back in the order of the samples.

#include <c10/util/ScopeExit.h>

#include <vector>

// ---- lockstep/engine/evaluation.hpp
// Running a loss over batches without training.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Calls `next` until it returns false: in eval mode and without gradients. Ranks may call it different numbers of
/// times, so it may not communicate.
inline void without_training(Engine& engine, const char* what, c10::function_ref<bool()> next) {
  engine.collective(what, [&] {
    engine.refresh();
    const at::NoGradGuard no_grad;
    const EvalGuard eval(engine.registry);
    const FlagGuard in_loss(engine.job.in_loss);
    while (next()) continue;
  });
}

/// The means over all ranks of what each has added up.
inline StepResult conclude_evaluation(Engine& engine, Scores& scores) {
  const Label label = engine.label("evaluate()");
  scores.share_names(engine.job.world(), label);
  scores.all_reduce(engine.job.world(), engine.results.device(), label);
  StepResult result;
  scores.report(result, engine.results);
  result.count = scores.loss().count.read();
  result.ranks = engine.job.size();
  return result;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class Batches>
void for_each_batch(Engine& engine, const char* what, Batches& batches, const auto& forward) {
  Reader<Iterable<Batches>> reader(iterable(batches));
  without_training(engine, what, [&] {
    auto batch = reader.read();
    const AutocastGuard autocast(engine.settings.autocast, engine.results.device().type());
    if (batch) forward(unwrap(*batch));
    return batch.has_value();
  });
}

/// `outputs` are this rank's, batch by batch, for a whole pass in `epoch`.
[[gnu::cold]] inline at::Tensor gather_in_order(World& world, const Sampler& sampler, std::int64_t epoch,
                                                const std::vector<at::Tensor>& outputs) {
  at::Tensor own = at::empty({0});
  run_on_all_ranks(job_of(world).world(), {"predict()"}, [&] {
    if (!outputs.empty()) own = at::cat(outputs).cpu();
    const std::int64_t wanted = std::ssize(sampler.shard(epoch));
    if (own.size(0) != wanted)
      fail({"predict() got ", own.size(0), " rows for ", wanted, " samples; return one row for each sample"});
  });
  const std::vector<at::Tensor> parts = world.gather(own);
  std::vector<std::int64_t> sizes = parts[0].sizes().vec();
  sizes[0] = sampler.samples();
  at::Tensor all = at::empty(sizes, parts[0].options());
  for (int rank = 0; rank < world.size() && rank < sampler.samples(); ++rank) {
    const Sampler theirs(rank, world.size(), sampler.samples(), sampler.options());
    all.index_copy_(0, at::tensor(theirs.shard(epoch), at::kLong), parts[rank]);
  }
  return all;
}

/// One whole pass, which leaves the sampler where it was.
at::Tensor predict(Engine& engine, Sampler& sampler, auto& data, const auto& forward) {
  const Position before = sampler.position();
  const auto back = c10::make_scope_exit([&] { sampler.seek(before); });
  sampler.seek({before.epoch, 0});
  std::vector<at::Tensor> outputs;
  auto&& batches = pass_over(sampler, data);
  for_each_batch(engine, "trainer.predict()", batches, [&](auto& batch) { outputs.push_back(forward(batch)); });
  return gather_in_order(engine.world, sampler, before.epoch, outputs);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/plan/builder.hpp
// From a spec to its plan.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr void add_shared(Plan& plan, Op sweep, const Spec& spec) {
  if (spec.sync == Sync::post_local) {
    plan.add({sweep, Scope::world, When::in_warmup});
    plan.add({sweep, Scope::group, When::after_warmup});
  } else {
    plan.add({sweep, spec.local() ? Scope::group : Scope::world});
  }
}

constexpr Plan build_plan(const Spec& spec) {
  Plan plan;
  if (spec.schedule) plan.add({Op::set_rate});
  if (spec.skip_non_finite) plan.add({Op::keep_buffers});
  if (spec.sync == Sync::diloco) plan.add({Op::anchor});

  const bool sam = spec.sweeps != Sweeps::one;
  if (spec.sweeps == Sweeps::sam) plan.add({Op::probe});
  if (spec.sweeps == Sweeps::global_sam) add_shared(plan, Op::probe, spec);
  if (sam) plan.add({Op::normalise});
  if (sam) plan.add({Op::perturb});
  add_shared(plan, spec.sync == Sync::every_batch ? Op::sweep_each : Op::sweep, spec);
  if (sam) plan.add({Op::restore});
  plan.add({Op::normalise});

  if (spec.clip || spec.skips_overflow()) plan.add({Op::measure, spec.sharded ? Scope::world : Scope::rank});
  if (spec.scales_loss()) plan.add({Op::adapt_scale});
  if (spec.skip_non_finite) plan.add({Op::skip_non_finite});
  if (spec.clip) plan.add({Op::clip, Scope::rank, When::unless_skipped});
  if (spec.before_update) plan.add({Op::before_update, Scope::rank, When::unless_skipped});
  if (spec.veto) plan.add({Op::vote, Scope::sharing, When::unless_skipped});
  plan.add({Op::update, Scope::rank, When::unless_skipped});
  if (spec.sharded) plan.add({Op::hand_out, Scope::world, When::unless_skipped});

  if (spec.local()) plan.add({Op::average, Scope::world, When::round_end});
  if (spec.sync == Sync::diloco) plan.add({Op::outer_step, Scope::rank, When::round_end});
  plan.add({Op::tick});
  if (spec.schedule) plan.add({Op::next_rate});
  if (spec.after_step) plan.add({Op::after_step});
  return plan;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/plan/checker.hpp
// Judges a plan without the builder, by following the gradient and the weights through every regime.

#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Checker {
 public:
  constexpr Checker(const Spec& spec, Regime regime)
      : spec_(spec), regime_(regime), sharing_(spec.local() && !regime.warmup ? Scope::group : Scope::world) {}

  /// The first flaw, or nothing.
  constexpr std::string_view follow(const Plan& plan) {
    for (const Entry& entry : plan) {
      if (!regime_.runs(entry.when)) continue;
      need(entry.op == Op::normalise || !done(entry.op), "an op runs twice");
      need(entry.when != When::unless_skipped || settled(), "an op depends on a skip that is not yet decided");
      apply(entry);
      done_[static_cast<std::size_t>(entry.op)] = true;
    }
    conclude();
    return flaw_;
  }

 private:
  enum class Gradient : std::uint8_t { none, raw, normalised, clipped };
  enum class Weights : std::uint8_t { clean, perturbed, stale };

  constexpr void apply(const Entry& entry) {
    switch (entry.op) {
      case Op::set_rate:
      case Op::anchor:
        return need(weights_ == Weights::clean && !done(Op::update), "an update is prepared for too late");
      case Op::keep_buffers:
        return need(!done(Op::probe) && !swept(), "buffers are kept after they have moved");
      case Op::probe:
        need(!swept(), "the first sweep comes second");
        return sweep(entry, spec_.sweeps == Sweeps::global_sam ? sharing_ : Scope::rank, Weights::clean);
      case Op::sweep:
      case Op::sweep_each:
        need((entry.op == Op::sweep_each) == (spec_.sync == Sync::every_batch), "a sweep reduces at the wrong passes");
        return sweep(entry, sharing_, spec_.sweeps == Sweeps::one ? Weights::clean : Weights::perturbed);
      case Op::normalise:
        need(gradient_ == Gradient::raw, "only a raw gradient can be normalised");
        gradient_ = Gradient::normalised;
        return;
      case Op::perturb:
        need(gradient_ == Gradient::normalised && !swept(), "perturbing needs the first sweep's normalised gradient");
        gradient_ = Gradient::none;
        weights_ = Weights::perturbed;
        return;
      case Op::restore:
        need(weights_ == Weights::perturbed && swept(), "weights are restored that no sweep saw perturbed");
        weights_ = Weights::clean;
        return;
      case Op::measure:
        need(gradient_ == Gradient::normalised && reduced(), "the norm is not that of the reduced gradient");
        return need((entry.scope == Scope::world) == spec_.sharded, "the norm must cover all shards, once");
      case Op::adapt_scale:
        return need(done(Op::measure), "overflow is judged before the norm is known");
      case Op::skip_non_finite:
        need(done(Op::measure) && done(Op::keep_buffers), "a skip needs the norm and the old buffers");
        return need(done(Op::adapt_scale) == spec_.scales_loss(), "the loss scaler's own skips would count");
      case Op::clip:
        need(gradient_ == Gradient::normalised && done(Op::measure), "clipping needs the norm");
        gradient_ = Gradient::clipped;
        return;
      case Op::before_update:
        return need(final_gradient() && weights_ == Weights::clean, "a hook sees an unfinished gradient");
      case Op::vote:
        return need(done(Op::before_update) && entry.scope == Scope::sharing, "a veto must reach all sharing ranks");
      case Op::update:
        return update();
      case Op::hand_out:
        need(weights_ == Weights::stale && entry.scope == Scope::world, "only an updated share can be handed out");
        weights_ = Weights::clean;
        return;
      case Op::average:
        return need(updated() && entry.scope == Scope::world, "averaging follows the update, over all ranks");
      case Op::outer_step:
        return need(done(Op::average) && done(Op::anchor), "the outer step needs the average and the anchor");
      case Op::tick:
        return need(updated() && averaged(), "the clock moves before the step is over");
      case Op::next_rate:
      case Op::after_step:
        return need(done(Op::tick), "an op that follows the step sees the old clock");
    }
  }

  constexpr void sweep(const Entry& entry, Scope scope, Weights weights) {
    need(gradient_ == Gradient::none, "a sweep overwrites a gradient");
    need(weights_ == weights, "a sweep runs at the wrong weights");
    need(entry.scope == scope, "a sweep reduces over the wrong ranks");
    gradient_ = Gradient::raw;
    reach_ = entry.scope;
  }

  constexpr void update() {
    need(!regime_.skipped, "a skipped step updates");
    need(final_gradient(), "the update uses an unfinished gradient");
    need(weights_ == Weights::clean, "the update starts from perturbed weights");
    need(done(Op::set_rate) == spec_.schedule, "the update uses a stale rate");
    need(done(Op::before_update) == spec_.before_update && done(Op::vote) == spec_.veto, "the update ignores a hook");
    gradient_ = Gradient::none;
    weights_ = spec_.sharded ? Weights::stale : Weights::clean;
  }

  constexpr void conclude() {
    need(weights_ == Weights::clean, "the step leaves weights perturbed or stale");
    need(settled(), "the step never decides whether to skip");
    need(done(Op::tick), "the clock stands still");
    need(done(Op::next_rate) == spec_.schedule, "the optimizer shows a stale rate");
    need(done(Op::after_step) == spec_.after_step, "a hook is not called");
    need(done(Op::anchor) == (spec_.sync == Sync::diloco), "the anchor is missing or needless");
  }

  constexpr bool done(Op op) const { return done_[static_cast<std::size_t>(op)]; }
  constexpr bool swept() const { return done(Op::sweep) || done(Op::sweep_each); }
  constexpr bool reduced() const { return swept() && reach_ == sharing_; }
  constexpr bool updated() const { return regime_.skipped ? settled() : done(Op::update); }
  constexpr bool settled() const {
    return reduced() && done(Op::adapt_scale) == spec_.scales_loss() &&
           done(Op::skip_non_finite) == spec_.skip_non_finite;
  }
  constexpr bool final_gradient() const {
    return settled() && gradient_ == (spec_.clip ? Gradient::clipped : Gradient::normalised);
  }
  constexpr bool averaged() const {
    return done(Op::average) == regime_.round_end &&
           done(Op::outer_step) == (regime_.round_end && spec_.sync == Sync::diloco);
  }

  constexpr void need(bool holds, std::string_view otherwise) {
    if (!holds && flaw_.empty()) flaw_ = otherwise;
  }

  Spec spec_;
  Regime regime_;
  Scope sharing_;
  Gradient gradient_ = Gradient::none;
  Scope reach_ = Scope::rank;
  Weights weights_ = Weights::clean;
  std::array<bool, op_count> done_{};
  std::string_view flaw_;
};

/// The first flaw of `plan` in any regime that `spec` can meet, or nothing.
constexpr std::string_view first_flaw(const Spec& spec, const Plan& plan) {
  for (unsigned bits = 0; bits < 8; ++bits) {
    const Regime regime{.warmup = (bits & 1U) != 0, .skipped = (bits & 2U) != 0, .round_end = (bits & 4U) != 0};
    if (regime.warmup && spec.sync != Sync::post_local) continue;
    if (regime.round_end && (regime.warmup || !spec.local())) continue;
    if (const std::string_view flaw = Checker(spec, regime).follow(plan); !flaw.empty()) return flaw;
  }
  return {};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/plan/describe.hpp
// A plan in words.

#include <array>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct OpText {
  std::string_view name;
  std::string_view meaning;
};

/// In the order of `Op`.
inline constexpr std::array<OpText, op_count> op_texts{{
    {"set_rate", "set this step's learning rates"},
    {"keep_buffers", "copy the buffers, in case of a skip"},
    {"anchor", "remember the weights that the round starts from"},
    {"probe", "first sweep: forward and backward on each batch"},
    {"perturb", "move the weights uphill"},
    {"sweep", "forward and backward on each batch; reduce with the last"},
    {"sweep_each", "forward and backward on each batch; reduce with each"},
    {"restore", "put the weights back"},
    {"normalise", "divide the gradient by the sum of the counts"},
    {"measure", "take the gradient's norm"},
    {"adapt_scale", "skip on overflow, and adapt the loss scale"},
    {"skip_non_finite", "skip on NaN or inf"},
    {"clip", "clip the gradient"},
    {"before_update", "call the hooks"},
    {"vote", "skip if any rank vetoes"},
    {"update", "step the optimizer"},
    {"hand_out", "exchange the updated shares"},
    {"average", "average the weights"},
    {"outer_step", "take a Nesterov step along the averaged change"},
    {"tick", "advance the clock"},
    {"next_rate", "set the next step's learning rates"},
    {"after_step", "call the hooks"},
}};

/// One line for each entry: op, scope, when, meaning.
[[gnu::cold]] inline std::string describe(const Plan& plan) {
  constexpr std::array<std::string_view, 4> scopes{"rank", "group", "sharing", "world"};
  constexpr std::array<std::string_view, 5> whens{"always", "in warm-up", "after warm-up", "unless skipped",
                                                  "round end"};
  std::string out;
  const auto column = [&](std::string_view words, std::size_t width) {
    out.append(words).append(width - words.size(), ' ');
  };
  for (const Entry& entry : plan) {
    const OpText& op = op_texts[static_cast<std::size_t>(entry.op)];
    column("", 2);
    column(op.name, 17);
    column(scopes[static_cast<std::size_t>(entry.scope)], 9);
    column(whens[static_cast<std::size_t>(entry.when)], 16);
    out.append(op.meaning).append("\n");
  }
  return out;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Trains models under the policies `Ps`, given in any order. It borrows the world and the optimizer, and does not
/// move. Every method that takes batches or a folder is a collective, as are the constructor, `synchronize` and
/// `verify`.
template <class... Ps>
class Trainer : detail::Report<detail::Composition<Ps...>::fault> {
  using Composition = detail::Composition<Ps...>;
  using Models = typename Composition::Models;
  using Policies = typename Composition::Objects;
  using Fault = detail::Fault;

 public:
  /// What a step does: a list of `{op, scope, when}`.
  static constexpr detail::Plan plan = detail::build_plan(Composition::spec);
  static_assert(detail::first_flaw(Composition::spec, plan).empty(),
                "lockstep: this plan is unsound, which is a bug in lockstep.");

  /// Copies rank 0's weights and buffers to all ranks. `settings` are policy objects, in any order.
  template <class... Settings>
  Trainer(World& world, Models models, torch::optim::Optimizer& optimizer, Settings... settings)
      : models_(std::move(models)),
        policies_(std::move(settings)...),
        engine_(world, models_.roles(), optimizer, [this](detail::Settings& into) { policies_.configure(into); }) {
    refuse<Policies::template fault_in_settings<Settings...>()>();
  }

  /// Takes one step on a `Window`, or without `Accumulate` on a single batch.
  template <class Input, class Loss>
  StepResult step(Input&& input, Loss&& loss) {
    if constexpr (detail::is_window<std::remove_cvref_t<Input>>) {
      return step_on(input.size(), [&](std::size_t i) { return call(loss, detail::unwrap(input[i])); });
    } else if constexpr (Composition::spec.batches == 1) {
      return step_on(1, [&](std::size_t) { return call(loss, input); });
    } else {
      refuse<Fault::batch_for_window>();
      return {};
    }
  }

  /// Cuts a range or a loader into windows, as many on every rank. Step once on each.
  template <class Batches>
  detail::Windows<Batches> windows(Batches&& batches) {
    return {engine_, std::forward<Batches>(batches)};
  }

  /// One pass. It does not synchronize. The result holds the means over its updates.
  template <class Batches, class Loss>
  StepResult fit(Batches&& batches, Loss&& loss) {
    detail::Scores scores;
    StepResult last;
    for (auto&& window : windows(std::forward<Batches>(batches))) {
      last = step(window, loss);
      if (!last.skipped) scores.add(engine_.step.scores);
    }
    last.count = scores.loss().count.read();
    scores.report(last, engine_.results);
    return last;
  }

  /// Several epochs over `data`: an array of tensors, a loader built on `sampler`, or a function that returns a pass.
  template <class Data, class Loss>
  StepResult fit(Sampler& sampler, Data&& data, Loss&& loss, const FitOptions& options = {}) {
    return detail::fit_epochs(*this, engine_, sampler, data, loss, options);
  }

  /// The loss and the metrics over all ranks' batches, in eval mode and without gradients.
  template <class Batches, class Loss>
  StepResult evaluate(Batches&& batches, Loss&& loss) {
    detail::Scores scores;
    detail::for_each_batch(engine_, "trainer.evaluate()", batches, [&](auto& batch) {
      const LossSum sum = call(loss, batch);
      scores.add(sum, detail::count_of(sum));
    });
    return detail::conclude_evaluation(engine_, scores);
  }

  /// `function(models..., batch)` for every sample of `data`, once each, in the samples' order, on every rank's CPU.
  template <class Data, class Function>
  at::Tensor predict(Sampler& sampler, Data&& data, Function&& function) {
    return detail::predict(engine_, sampler, data, [&](auto& batch) { return call(function, batch).total; });
  }

  /// Averages now if ranks have stepped apart, and else copies rank 0's buffers. The cadence stays as it is.
  void synchronize() {
    engine_.change_weights("trainer.synchronize()", [&] {
      engine_.refresh();
      if (engine_.drift.any) return run([](detail::When when) { return when == detail::When::round_end; });
      detail::broadcast_tensors(engine_.job.world(), engine_.registry.buffers(), 0, engine_.label("synchronize()"));
    });
  }

  /// Throws on every rank, naming the first parameter or buffer whose replicas differ.
  void verify() {
    engine_.enter("trainer.verify()");
    detail::verify_replicas(engine_.job.world(), engine_.registry, engine_.steps);
  }

  void save(const std::filesystem::path& folder, const Values& extra = {}) {
    detail::save_checkpoint(engine_, policies_.persistent(engine_), folder.string(), extra);
  }

  /// Returns the checkpoint's `extra`, or nothing if there is no checkpoint.
  std::optional<Values> resume(const std::filesystem::path& folder) {
    return detail::Loader(engine_, policies_.persistent(engine_)).load(folder.string());
  }

  Values load(const std::filesystem::path& folder) {
    if (auto extra = resume(folder)) return std::move(*extra);
    detail::fail({"there is no checkpoint in ", folder.string()});
  }

  /// The clock: steps so far, skipped ones too.
  std::int64_t steps() const { return engine_.steps; }
  /// False while ranks have stepped apart and not yet averaged.
  bool in_sync() const { return !engine_.drift.any; }
  const Timing& timing() const { return engine_.timing; }
  std::string describe() const { return engine_.headline() + detail::describe(plan); }

  /// A policy's settings and state. A changed setting counts from the next step, and must change on all ranks.
  template <class P>
  P& policy() {
    refuse<Policies::template has<P> ? Fault::none : Fault::absent_policy>();
    return policies_.template get<P>();
  }

  template <class P>
  const P& policy() const {
    return const_cast<Trainer&>(*this).template policy<P>();
  }

 private:
  /// A refused list of policies has had its one error already.
  template <Fault F>
  static void refuse() {
    static_cast<void>(detail::Report<Composition::valid ? F : Fault::none>{});
  }

  template <class Loss, class Batch>
  LossSum call(Loss& loss, Batch& batch) {
    if constexpr (Models::template accepts<Loss, Batch>) {
      return LossSum{models_.call(loss, batch)};
    } else {
      refuse<Fault::loss_signature>();
      return {};
    }
  }

  StepResult step_on(std::size_t batches, c10::function_ref<LossSum(std::size_t)> forward) {
    const auto due = [this](detail::When when) { return engine_.regime().runs(when); };
    return engine_.run_step({batches, forward}, [&] { run(due); }, [this] { policies_.unwind(engine_); });
  }

  void run(c10::function_ref<bool(detail::When)> due) {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      ((due(plan[I].when) ? policies_.template run<plan[I].op>(engine_, engine_.group(plan[I].scope)) : void()), ...);
    }(std::make_index_sequence<plan.size()>{});
  }

  Models models_;
  Policies policies_;
  detail::Engine engine_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/weights/weights.hpp
// Weights to and from Python.

#include <string>
#include <utility>
#include <vector>

// ---- lockstep/weights/export.hpp
// Writes a state dict as torch.save would. LibTorch's pickle_save tags its dictionaries, which torch.load refuses.

#include <c10/util/strides.h>
#include <caffe2/serialize/inline_container.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// ---- lockstep/weights/pickle.hpp
// Reads a pickle as data. A class is only a name and a call is only a record of one: nothing is looked up or run.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

// ---- lockstep/weights/stored.hpp
// What the readers of weight files share: their limits, their result, and bounds-checked access to bytes.

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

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

/// A tensor in a file that is in memory. `bytes` runs from its first element to its last.
struct StoredTensor {
  std::string name = {};                 // With the keys that it is nested under, joined by dots.
  std::size_t dict = 0;                  // Equal for the tensors of one dictionary.
  const ElementType* element = nullptr;  // Null if we cannot read it: sparse or quantized, say.
  std::vector<std::int64_t> sizes = {}, strides = {};
  std::string_view bytes = {};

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

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The opcodes of protocols 2 to 5, named as in Python's pickletools, less those for out-of-band buffers.
// clang-format off
enum class Opcode : std::uint8_t {
  proto = 0x80, frame = 0x95, stop = '.', mark = '(', pop = '0', pop_mark = '1',
  none = 'N', newtrue = 0x88, newfalse = 0x89, binfloat = 'G',
  binint = 'J', binint1 = 'K', binint2 = 'M', long1 = 0x8a, long4 = 0x8b,
  short_binunicode = 0x8c, binunicode = 'X', binunicode8 = 0x8d, short_binstring = 'U', binstring = 'T',
  short_binbytes = 'C', binbytes = 'B', binbytes8 = 0x8e, bytearray8 = 0x96,
  empty_tuple = ')', tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87, tuple = 't',
  empty_list = ']', append = 'a', appends = 'e', empty_set = 0x8f, additems = 0x90, frozenset = 0x91,
  empty_dict = '}', setitem = 's', setitems = 'u',
  global = 'c', stack_global = 0x93, reduce = 'R', newobj = 0x81, newobj_ex = 0x92, build = 'b', binpersid = 'Q',
  binput = 'q', long_binput = 'r', memoize = 0x94, binget = 'h', long_binget = 'j',
};
// clang-format on

/// Values refer to each other by index, so a value used many times is stored once, and nothing here recurses.
class Pickle {
 public:
  using Id = std::size_t;
  enum class Kind : std::uint8_t { other, integer, string, sequence, dict, global, call, persistent };

  struct Value {
    Kind kind = Kind::other;
    Id head = 0, tail = 0;  // A global's module and name, a call's callee and arguments, or a persistent id.
    std::int64_t integer = 0;
    std::string_view string = {};
    std::vector<Id> items = {};  // Keys and values by turns, in a dict or in a call such as OrderedDict().
  };

  /// Consumes one pickle. Its strings point into the cursor's bytes.
  explicit Pickle(Cursor& in) {
    for (std::size_t steps = 1;; ++steps) {
      check_limit(steps, max_pickle_steps, "pickle instructions");
      const auto opcode = static_cast<Opcode>(in.number(1));
      if (opcode == Opcode::stop) break;
      execute(opcode, in);
    }
    root_ = pop();
  }

  const Value& root() const { return values_[root_]; }
  const Value& operator[](Id id) const { return values_[id]; }
  const std::vector<Value>& values() const { return values_; }

 private:
  void execute(Opcode opcode, Cursor& in) {
    using enum Opcode;
    // clang-format off
    switch (opcode) {
      case proto: in.take(1); return;
      case frame: in.take(8); return;
      case mark: return marks_.push_back(stack_.size());
      case pop: case build: this->pop(); return;  // An object's state is of no use without its class.
      case pop_mark: return stack_.resize(last_mark());

      case none: return push({});
      case binfloat: in.take(8); return push({});
      case newtrue: case newfalse: return push({.kind = Kind::integer, .integer = opcode == newtrue ? 1 : 0});
      case binint1: return push({.kind = Kind::integer, .integer = static_cast<std::int64_t>(in.number(1))});
      case binint2: return push({.kind = Kind::integer, .integer = static_cast<std::int64_t>(in.number(2))});
      case binint: return push_signed(in.take(4));
      case long1: return push_signed(in.take(in.number(1)));
      case long4: return push_signed(in.take(in.number(4)));
      case short_binunicode: case short_binstring: case short_binbytes: return push_string(in.take(in.number(1)));
      case binunicode: case binstring: case binbytes: return push_string(in.take(in.number(4)));
      case binunicode8: case binbytes8: case bytearray8: return push_string(in.take(in.number(8)));

      case empty_tuple: case empty_list: case empty_set: return push_sequence(stack_.size());
      case tuple1: return push_sequence(top(1));
      case tuple2: return push_sequence(top(2));
      case tuple3: return push_sequence(top(3));
      case tuple: case frozenset: return push_sequence(last_mark());
      case empty_dict: return push({.kind = Kind::dict});
      case append: return extend(top(1), false);
      case appends: case additems: return extend(last_mark(), false);
      case setitem: return extend(top(2), true);
      case setitems: return extend(last_mark(), true);

      case global: push_string(in.line()); push_string(in.line()); return push_pair(Kind::global);
      case stack_global: return push_pair(Kind::global);
      case newobj_ex: this->pop(); return push_pair(Kind::call);
      case reduce: case newobj: return push_pair(Kind::call);
      case binpersid: return push({.kind = Kind::persistent, .head = this->pop()});

      case binput: return remember(in.number(1));
      case long_binput: return remember(in.number(4));
      case memoize: return remember(memo_.size());
      case binget: return recall(in.number(1));
      case long_binget: return recall(in.number(4));
      default: fail({"it is damaged, or pickled with a protocol other than 2 to 5: opcode ", static_cast<int>(opcode)});
    }
    // clang-format on
  }

  /// Where the topmost `count` values of the stack start.
  std::size_t top(std::size_t count) const {
    check_intact(stack_.size() >= count + (marks_.empty() ? 0 : marks_.back()), "its pickle lacks a value");
    return stack_.size() - count;
  }

  std::size_t last_mark() {
    check_intact(!marks_.empty(), "its pickle lacks a mark");
    const std::size_t start = marks_.back();
    marks_.pop_back();
    return start;
  }

  Id pop() {
    const Id id = stack_[top(1)];
    stack_.pop_back();
    return id;
  }

  void push(Value value) {
    stack_.push_back(values_.size());
    values_.push_back(std::move(value));
  }

  void push_string(std::string_view string) { push({.kind = Kind::string, .string = string}); }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > 8) return push({});  // A seed, perhaps, but no size.
    std::int64_t integer = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&integer, bytes.data(), bytes.size());
    push({.kind = Kind::integer, .integer = integer});
  }

  void push_pair(Kind kind) {
    const Id tail = pop();
    push({.kind = kind, .head = pop(), .tail = tail});
  }

  void push_sequence(std::size_t start) { push({.kind = Kind::sequence, .items = take_from(start)}); }

  std::vector<Id> take_from(std::size_t start) {
    std::vector<Id> taken(stack_.data() + start, stack_.data() + stack_.size());
    stack_.resize(start);
    return taken;
  }

  /// Moves the values from `start` on into the container below them.
  void extend(std::size_t start, bool pairs) {
    const std::vector<Id> added = take_from(start);
    Value& container = values_[stack_[top(1)]];
    if (container.kind == Kind::call && !pairs) return;  // A deque, say.
    const bool is_mapping = container.kind == Kind::dict || container.kind == Kind::call;
    check_intact(pairs ? is_mapping && added.size() % 2 == 0 : container.kind == Kind::sequence,
                 "its pickle fills a container wrongly");
    for (const Id id : added) container.items.push_back(id);
  }

  /// Picklers number their memo from 0 or 1 without gaps, so it cannot outgrow the file.
  void remember(std::size_t slot) {
    check_intact(slot <= memo_.size() + 1, "its pickle's memo has a gap");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = stack_[top(1)];
  }

  void recall(std::size_t slot) {
    check_intact(slot < memo_.size(), "its pickle refers to a value that it lacks");
    stack_.push_back(memo_[slot]);
  }

  std::vector<Value> values_ = std::vector<Value>(1);  // Id 0 is no value.
  std::vector<Id> stack_, memo_;
  std::vector<std::size_t> marks_;
  Id root_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The pickle of a dictionary of contiguous tensors.
class StateDictPickler {
 public:
  StateDictPickler() {
    put(Opcode::proto, 2, 1);
    put(Opcode::empty_dict);
  }

  void add(const std::string& name, const at::Tensor& tensor, std::size_t storage_key) {
    const ElementType& element = element_of(name, tensor);
    const bool untyped = element.storage.empty();
    string(name);
    global("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
    put(Opcode::mark);

    put(Opcode::mark);
    string("storage");
    global(untyped ? "torch.storage" : "torch", untyped ? "UntypedStorage" : element.storage);
    string(text({storage_key}));
    string("cpu");
    integer(tensor.numel() * (untyped ? tensor.element_size() : 1));
    put(Opcode::tuple);
    put(Opcode::binpersid);

    integer(0);  // The offset.
    integers(tensor.sizes());
    integers(c10::contiguous_strides(tensor.sizes()));
    put(Opcode::newfalse);                 // requires_grad
    global("collections", "OrderedDict");  // No hooks.
    put(Opcode::empty_tuple);
    put(Opcode::reduce);
    if (untyped) global("torch", element.python);

    put(Opcode::tuple);
    put(Opcode::reduce);
    put(Opcode::setitem);
  }

  std::string finish() const { return bytes_ + static_cast<char>(Opcode::stop); }

 private:
  static const ElementType& element_of(const std::string& name, const at::Tensor& tensor) {
    for (const ElementType& element : element_types) {
      if (element.type == tensor.scalar_type() && tensor.layout() == at::kStrided) return element;
    }
    fail({name, " is not a dense tensor of a known type"});
  }

  void put(Opcode opcode, std::uint64_t argument = 0, std::size_t width = 0) {
    bytes_ += static_cast<char>(opcode);
    bytes_.append(reinterpret_cast<const char*>(&argument), width);
  }

  void string(std::string_view words) {
    put(Opcode::binunicode, words.size(), 4);
    bytes_ += words;
  }

  void global(std::string_view module, std::string_view name) {
    put(Opcode::global);
    bytes_ += text({module, "\n", name, "\n"});
  }

  void integer(std::int64_t number) {
    put(Opcode::long1, sizeof number, 1);
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void integers(at::IntArrayRef numbers) {
    put(Opcode::mark);
    for (const std::int64_t number : numbers) integer(number);
    put(Opcode::tuple);
  }

  std::string bytes_;
};

inline void write_state_dict(const std::vector<NamedTensor>& model, File file) {
  // The archive calls this from C and from its destructor, so it must not throw.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, std::size_t size) {
    try {
      if (!failure) file.write({static_cast<const char*>(bytes), size});
    } catch (...) {
      failure = std::current_exception();
    }
    return size;
  });

  StateDictPickler pickler;
  std::map<std::uintptr_t, std::size_t> keys;  // A tied tensor is written once.
  std::vector<at::Tensor> storages;
  for (const auto& [name, tensor] : model) {
    const auto identity = reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl());
    const auto [key, is_new] = keys.try_emplace(identity, storages.size());
    if (is_new) storages.push_back(tensor.detach());
    pickler.add(name, tensor, key->second);
  }
  const std::string pickle = pickler.finish();
  archive.writeRecord("data.pkl", pickle.data(), pickle.size());
  for (std::size_t key = 0; key < storages.size() && !failure; ++key) {
    const at::Tensor dense = storages[key].cpu().resolve_conj().resolve_neg().contiguous();
    archive.writeRecord(text({"data/", key}), dense.const_data_ptr(), dense.nbytes());
  }
  archive.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
}

[[gnu::cold]] inline void export_file(const std::vector<NamedTensor>& model, const std::string& path) {
  // Several ranks may export to one path, so each needs a draft of its own.
  const std::string draft = text({path, ".draft-", hex(nonce())});
  try {
    write_state_dict(model, File(draft, O_WRONLY | O_CREAT | O_EXCL));
    publish(draft, path);
  } catch (const std::exception&) {
    std::remove(draft.c_str());
    fail({"cannot export weights to ", path, ": ", current_cause()});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

// ---- lockstep/weights/import.hpp
// Copies a file's tensors into a model, once all of them are known to fit.

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// ---- lockstep/weights/names.hpp
// Finds a model's state dict among a file's tensors, whatever it is nested under or prefixed with.

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The first few, for a message.
inline std::string listed(const std::vector<std::string>& names) {
  constexpr std::size_t shown = 20;
  std::string out;
  for (std::size_t i = 0; i < names.size() && i < shown; ++i) out += text({i == 0 ? "" : ", ", names[i]});
  return names.size() > shown ? text({out, " and ", names.size() - shown, " more"}) : out;
}

struct Matches {
  std::vector<const StoredTensor*> sources;  // For each of the model's tensors; null if the file lacks it.
  std::vector<std::string> extra;            // The other tensors of the dictionaries that those came from.
};

/// Nesting and prefixes are one thing here: {"state_dict": {"model.fc.bias": t}} has fc.bias under "state_dict.model.".
class NameMatcher {
 public:
  NameMatcher(const std::vector<NamedTensor>& model, const std::vector<StoredTensor>& file, const std::string& key)
      : model_(model) {
    for (std::size_t i = 0; i < model.size(); ++i) {
      wanted_[model[i].name] = i;
      // DistributedDataParallel and torch.compile add these, at any depth. A model may also have such a name itself.
      std::erase_if(wrappers_, [&](std::string_view part) { return has_part(model[i].name, part); });
    }
    key_ = key.empty() ? "" : unwrapped(key + '.');
    std::vector<std::string> all;
    for (const StoredTensor& tensor : file) {
      all.push_back(tensor.name);
      std::string name = unwrapped(tensor.name);
      if (name.starts_with(key_)) entries_.push_back({std::move(name), &tensor});
    }
    if (file.empty()) fail({"it holds no state dict. In place of torch.save(model), save model.state_dict()"});
    if (entries_.empty()) fail({"it has no tensor under the key \"", key, "\", only ", listed(all)});
  }

  Matches match() const {
    const std::string_view prefix = best_prefix();
    Matches matches{std::vector<const StoredTensor*>(model_.size()), {}};
    std::map<std::size_t, std::size_t> matched_in;
    for (const Entry& entry : entries_) {
      const std::size_t index = index_of(entry, prefix);
      if (index == none) continue;
      const StoredTensor*& source = matches.sources[index];
      if (source != nullptr) fail({"both ", source->name, " and ", entry.tensor->name, " fit ", model_[index].name});
      source = entry.tensor;
      ++matched_in[source->dict];
    }
    for (const Entry& entry : entries_) {
      if (index_of(entry, prefix) == none && matched_in.contains(entry.tensor->dict)) {
        matches.extra.push_back(entry.name.substr(entry.name.starts_with(prefix) ? prefix.size() : 0));
      }
    }
    return matches;
  }

 private:
  static constexpr std::size_t none = std::string::npos;

  struct Entry {
    std::string name;
    const StoredTensor* tensor;
  };

  static bool has_part(const std::string& name, std::string_view part) {
    return name.starts_with(part) || name.find(text({".", part})) != none;
  }

  std::string unwrapped(std::string_view name) const {
    std::string out;
    while (!name.empty()) {
      const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
      if (std::find(wrappers_.begin(), wrappers_.end(), part) == wrappers_.end()) out += part;
      name.remove_prefix(part.size());
    }
    return out;
  }

  std::size_t index_of(const Entry& entry, std::string_view prefix) const {
    if (!entry.name.starts_with(prefix)) return none;
    const auto found = wanted_.find(std::string_view(entry.name).substr(prefix.size()));
    return found == wanted_.end() ? none : found->second;
  }

  /// For each dictionary, what all its names start with.
  std::map<std::size_t, std::string_view> common_starts() const {
    std::map<std::size_t, std::string_view> starts;
    for (const Entry& entry : entries_) {
      std::string_view& start = starts.try_emplace(entry.tensor->dict, entry.name).first->second;
      while (!entry.name.starts_with(start)) start.remove_suffix(1);
    }
    return starts;
  }

  /// The prefix under which most shapes fit, then most names. One that covers only part of a dictionary picks a
  /// submodule of another model, which is for the user to ask for.
  std::string_view best_prefix() const {
    std::map<std::size_t, std::string_view> starts = common_starts();
    std::map<std::string_view, std::size_t> whole, partial;
    for (const Entry& entry : entries_) {
      for (std::size_t cut = key_.size(), depth = 0; cut < entry.name.size() && depth <= max_nesting; ++cut) {
        if (cut > 0 && entry.name[cut - 1] != '.') continue;
        ++depth;
        const std::string_view prefix = std::string_view(entry.name).substr(0, cut);
        const std::size_t index = index_of(entry, prefix);
        if (index == none) continue;
        const bool fits = model_[index].tensor.sizes().equals(entry.tensor->sizes);
        (cut <= starts[entry.tensor->dict].size() ? whole : partial)[prefix] += fits ? max_tensors : 1;
      }
    }
    if (whole.empty() && partial.empty()) refuse_unrelated();

    std::vector<std::string_view> best;
    std::size_t best_score = 0;
    for (const auto& [prefix, score] : whole.empty() ? partial : whole) {
      if (score > best_score) best.clear();
      if (score >= best_score) best.push_back(prefix);
      best_score = std::max(best_score, score);
    }
    if (best[0] == key_ || (best.size() == 1 && !whole.empty())) return best[0];

    std::vector<std::string> keys;
    keys.reserve(best.size());
    for (const std::string_view prefix : best) keys.push_back(text({"\"", prefix.substr(0, prefix.size() - 1), "\""}));
    fail({"the model fits what is under ", listed(keys), "; choose with ImportOptions{.key = ...}"});
  }

  [[noreturn]] void refuse_unrelated() const {
    std::vector<std::string> missing, extra;
    missing.reserve(model_.size());
    extra.reserve(entries_.size());
    for (const NamedTensor& named : model_) missing.push_back(named.name);
    for (const Entry& entry : entries_) extra.push_back(entry.tensor->name);
    fail({"it has none of the model's names\n  missing: ", listed(missing), "\n  extra: ", listed(extra)});
  }

  const std::vector<NamedTensor>& model_;
  std::map<std::string_view, std::size_t> wanted_;
  std::vector<std::string_view> wrappers_ = {"module.", "_orig_mod."};
  std::string key_;
  std::vector<Entry> entries_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

// ---- lockstep/weights/safetensors.hpp
// Finds the tensors in a safetensors file: the length of a JSON header, that header, then the data.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline bool is_safetensors(std::string_view start) { return start.size() > 8 && start[7] == '\0' && start[8] == '{'; }

// `Json` is nlohmann::json. As a template parameter it need not be defined in files that read no safetensors.
template <class Json>
Json safetensors_header(Cursor& in) {
  const std::string_view header = in.take(in.number(8));
  check_limit(header.size(), max_json_bytes, "bytes in a header");
  std::size_t containers = 0;
  for (const char c : header) containers += c == '{' || c == '[' ? 1 : 0;
  check_limit(containers, 4 * max_tensors, "JSON objects and arrays");
  Json parsed = Json::parse(header.begin(), header.end(), nullptr, /*allow_exceptions=*/false);
  check_intact(parsed.is_object(), "its header is not a JSON object");
  parsed.erase("__metadata__");
  check_limit(parsed.size(), max_tensors, "tensors");
  return parsed;
}

template <class Json>
std::vector<std::int64_t> safetensors_numbers(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  check_intact(list != entry.end() && list->is_array(), "a tensor lacks its shape or offsets");
  check_limit(list->size(), max_dimensions, "dimensions");
  std::vector<std::int64_t> numbers;
  for (const Json& number : *list) {
    numbers.push_back(number.is_number_unsigned() ? static_cast<std::int64_t>(std::uint64_t{number}) : -1);
    check_intact(numbers.back() >= 0, "a tensor's size or offset is not a natural number");
  }
  return numbers;
}

/// Gives `tensor` row-major strides, and `data`, which it must fill.
inline void lay_out(StoredTensor& tensor, std::string_view data) {
  std::int64_t count = 1;
  tensor.strides.resize(tensor.sizes.size());
  for (std::size_t i = tensor.sizes.size(); i-- > 0;) {
    tensor.strides[i] = count;
    check_intact(!__builtin_mul_overflow(count, tensor.sizes[i], &count), "a tensor's shape is too large");
  }
  tensor.locate(data, 0);
  if (tensor.bytes.size() != data.size())
    fail({"it is damaged: the shape of ", tensor.name, " does not fill its data"});
}

template <class Json>
std::vector<StoredTensor> read_safetensors(std::string_view file) {
  Cursor in(file);
  const Json header = safetensors_header<Json>(in);
  const std::string_view data = in.rest();

  std::vector<StoredTensor> found;
  std::multimap<std::size_t, std::size_t> lengths;  // By offset.
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    check_limit(entry.key().size(), max_name_bytes, "bytes in a name");
    const std::vector<std::int64_t> range = safetensors_numbers(*entry, "data_offsets");
    const auto type = entry->find("dtype");
    check_intact(range.size() == 2 && range[0] <= range[1], "a tensor's offsets are not a range");
    check_intact(type != entry->end() && type->is_string(), "a tensor lacks its type");
    const std::string_view bytes = Cursor(data, range[0]).take(range[1] - range[0]);
    if (!bytes.empty()) lengths.emplace(range[0], bytes.size());

    found.push_back({.name = entry.key(),
                     .element = find_type(&ElementType::safetensors, type->template get_ref<const std::string&>()),
                     .sizes = safetensors_numbers(*entry, "shape")});
    if (found.back().element != nullptr) lay_out(found.back(), bytes);
  }

  std::size_t covered = 0;
  for (const auto& [offset, length] : lengths) {
    check_intact(offset == covered, "its tensors overlap or leave a gap");
    covered += length;
  }
  check_intact(covered == data.size(), "it goes on after its last tensor");
  return found;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

// ---- lockstep/weights/torch_reader.hpp
// Finds the tensors in a file written by torch.save.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// ---- lockstep/weights/zip.hpp
// The records of an uncompressed zip archive. LibTorch's own reader neither checks nor reveals their CRCs.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// Zip's CRC-32, eight bytes at a time.
class Crc32 {
 public:
  Crc32() {
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t crc = byte;
      for (auto& table : tables_) {
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xedb88320 : 0);
        table[byte] = crc;
      }
    }
  }

  std::uint32_t operator()(std::string_view bytes) const {
    std::uint32_t crc = ~0U;
    const char* next = bytes.data();
    for (std::size_t words = bytes.size() / 8; words > 0; --words, next += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, next, 8);
      word ^= crc;
      crc = tables_[7][word & 255] ^ tables_[6][word >> 8 & 255] ^ tables_[5][word >> 16 & 255] ^
            tables_[4][word >> 24 & 255] ^ tables_[3][word >> 32 & 255] ^ tables_[2][word >> 40 & 255] ^
            tables_[1][word >> 48 & 255] ^ tables_[0][word >> 56];
    }
    for (const char byte : bytes.substr(bytes.size() / 8 * 8)) crc = (crc >> 8) ^ tables_[0][(crc ^ byte) & 255];
    return ~crc;
  }

 private:
  std::uint32_t tables_[8][256] = {};
};

using Records = std::map<std::string_view, std::string_view>;

inline constexpr std::string_view zip_magic = "PK\3\4";

struct ZipEntry {
  std::string_view name, contents;
  std::uint64_t crc = 0;
};

inline std::string_view zip_directory(std::string_view file) {
  const std::size_t end = file.rfind("PK\5\6");
  check_intact(end != std::string_view::npos && file.size() - end >= 22, "it ends too early");
  const bool zip64 = end >= 20 && file.substr(end - 20).starts_with("PK\6\7");
  Cursor in(file, zip64 ? Cursor(file, end - 12).number(8) : end);
  in.take(zip64 ? 40 : 12);
  const std::uint64_t size = in.number(zip64 ? 8 : 4);
  return Cursor(file, in.number(zip64 ? 8 : 4)).take(size);
}

/// Consumes one entry of the directory.
inline ZipEntry zip_entry(Cursor& directory, std::string_view file) {
  const std::string_view fixed = directory.take(46);
  const auto field = [&](std::size_t offset, std::size_t width) { return Cursor(fixed, offset).number(width); };
  check_intact(fixed.starts_with("PK\1\2"), "its zip directory is malformed");
  const std::string_view name = directory.take(field(28, 2));
  Cursor extras(directory.take(field(30, 2)));
  directory.take(field(32, 2));
  if (name.ends_with(".py")) fail({"it is a TorchScript archive; load it with torch::jit::load or torch::load"});
  if (field(10, 2) != 0) fail({"it is a compressed zip archive, which torch.save does not write; unpack it first"});

  // Numbers that do not fit in 32 bits are in an extra field, in this order.
  std::uint64_t size = field(24, 4), packed_size = field(20, 4), start = field(42, 4);
  while (extras.rest().size() >= 4) {
    const bool zip64 = extras.number(2) == 1;
    Cursor extra(extras.take(extras.number(2)));
    for (std::uint64_t* number : {&size, &packed_size, &start}) {
      if (zip64 && *number == 0xffffffff) *number = extra.number(8);
    }
  }

  Cursor local(file, start);
  check_intact(local.take(26).starts_with(zip_magic), "its zip directory points at no record");
  const std::uint64_t name_size = local.number(2), extras_size = local.number(2);
  check_intact(local.take(name_size) == name && size == packed_size, "its zip directory contradicts a record");
  local.take(extras_size);
  return {name, local.take(size), field(16, 4)};
}

/// Checks every record, and names it without the folder that torch.save puts them all in.
inline Records unzip(std::string_view file) {
  const Crc32 crc32;
  Records records;
  std::size_t total = 0;
  bool has_crcs = false;  // torch.serialization.set_crc32_options(False) leaves them all zero.
  std::string_view mismatch;
  for (Cursor directory(zip_directory(file)); !directory.rest().empty();) {
    const ZipEntry entry = zip_entry(directory, file);
    total += entry.contents.size();
    check_intact(total <= file.size(), "its zip records overlap");
    has_crcs = has_crcs || entry.crc != 0;
    if (crc32(entry.contents) != entry.crc) mismatch = entry.name;
    records[entry.name.substr(entry.name.find('/') + 1)] = entry.contents;
  }
  if (has_crcs && !mismatch.empty()) fail({"it is damaged: the checksum of ", mismatch, " is wrong"});
  return records;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The pickle of a torch.save file, in which a tensor is a call to a rebuild function on a reference to a storage.
class TorchPickle {
 public:
  explicit TorchPickle(Cursor& in) : pickle_(in) {}

  /// The tensors in its dictionaries and lists. `storages` holds their data, by key.
  std::vector<StoredTensor> tensors(const Records& storages) const {
    Walk walk{.storages = storages};
    visit(pickle_.root(), "", walk);
    return std::move(walk.found);
  }

  /// Before the zip format, the pickle was followed by a list of keys, then by each storage's length and data.
  Records trailing_storages(Cursor& in) const {
    std::map<std::string_view, const ElementType*> types;
    for (const Value& value : pickle_.values()) {
      if (value.kind == Kind::persistent) types[storage_key(value)] = storage_type(value);
    }
    Records storages;
    const Pickle keys(in);
    for (const Pickle::Id id : keys.root().items) {
      const std::string_view key = keys[id].string;
      if (types[key] == nullptr) fail({"it is damaged, or holds a storage of an unknown type"});
      const std::uint64_t count = std::min<std::uint64_t>(in.number(8), ~0ULL >> 8);  // Too many, without overflow.
      storages[key] = in.take(count * c10::elementSize(types[key]->type));
    }
    return storages;
  }

 private:
  using Value = Pickle::Value;
  using Kind = Pickle::Kind;

  struct Walk {
    const Records& storages;
    std::vector<StoredTensor> found = {};
    std::vector<const Value*> ancestors = {};
    std::size_t steps = 0;  // A shared container is visited once for each path to it.
  };

  void visit(const Value& container, const std::string& prefix, Walk& walk) const {
    for (const Value* ancestor : walk.ancestors) {
      if (ancestor == &container) return;
    }
    walk.ancestors.push_back(&container);
    check_limit(walk.ancestors.size(), max_nesting, "levels of nesting");
    const std::size_t dict = walk.steps;
    const bool keyed = container.kind != Kind::sequence;
    for (std::size_t i = keyed ? 1 : 0; i < container.items.size(); i += keyed ? 2 : 1) {
      check_limit(++walk.steps, max_pickle_steps, "nested values");
      const Value& value = pickle_[container.items[i]];
      if (value.items.empty() && !is_tensor(value)) continue;

      const std::string name = prefix + (keyed ? key_text(pickle_[container.items[i - 1]]) : text({i}));
      check_limit(name.size(), max_name_bytes, "bytes in a name");
      if (is_tensor(value)) {
        walk.found.push_back({.name = name, .dict = dict});
        check_limit(walk.found.size(), max_tensors, "tensors");
        decode(value, walk.storages, walk.found.back());
      } else {
        visit(value, name + '.', walk);
      }
    }
    walk.ancestors.pop_back();
  }

  static std::string key_text(const Value& key) {
    return key.kind == Kind::integer ? text({key.integer}) : std::string(key.string);
  }

  /// The name of a function or class of PyTorch's; empty for anything else.
  std::string_view torch_name(const Value& value) const {
    if (value.kind != Kind::global) return {};
    const std::string_view module = pickle_[value.head].string;
    return module == "torch" || module.starts_with("torch.") ? pickle_[value.tail].string : std::string_view();
  }

  bool is_tensor(const Value& value) const {
    return value.kind == Kind::call && torch_name(pickle_[value.head]).starts_with("_rebuild_");
  }

  const Value& item(const Value& tuple, std::size_t index) const {
    check_intact(tuple.kind == Kind::sequence && index < tuple.items.size(), "a tensor's description is incomplete");
    return pickle_[tuple.items[index]];
  }

  static std::int64_t integer(const Value& value) {
    check_intact(value.kind == Kind::integer, "a tensor's size, stride or offset is not an integer");
    return value.integer;
  }

  std::vector<std::int64_t> integers(const Value& tuple) const {
    check_intact(tuple.kind == Kind::sequence, "a tensor's sizes or strides are not a tuple");
    check_limit(tuple.items.size(), max_dimensions, "dimensions");
    std::vector<std::int64_t> all;
    all.reserve(tuple.items.size());
    for (const Pickle::Id id : tuple.items) all.push_back(integer(pickle_[id]));
    return all;
  }

  // A reference to a storage is ("storage", class, key, device, length).
  std::string_view storage_key(const Value& storage) const { return item(pickle_[storage.head], 2).string; }

  const ElementType* storage_type(const Value& storage) const {
    const std::string_view name = torch_name(item(pickle_[storage.head], 1));
    return find_type(&ElementType::storage, name == "UntypedStorage" ? "ByteStorage" : name);
  }

  /// Leaves `tensor` without an element type unless it is a plain dense one.
  void decode(const Value& call, const Records& storages, StoredTensor& tensor) const {
    std::string_view function = torch_name(pickle_[call.head]);
    const Value* arguments = &pickle_[call.tail];
    if (function.starts_with("_rebuild_parameter")) {
      const Value& data = item(*arguments, 0);
      if (!is_tensor(data)) return;
      function = torch_name(pickle_[data.head]);
      arguments = &pickle_[data.tail];
    }
    if (function == "_rebuild_from_type_v2") {  // A subclass, or a tensor with attributes.
      function = torch_name(item(*arguments, 0));
      arguments = &item(*arguments, 2);
    }
    const bool untyped = function == "_rebuild_tensor_v3";
    if (!untyped && function != "_rebuild_tensor_v2") return;

    // The arguments are storage, offset, sizes, strides, requires_grad, hooks, then v3's dtype, then flags, which are
    // given only for a lazily negated or conjugated view.
    const Value& storage = item(*arguments, 0);
    check_intact(storage.kind == Kind::persistent, "a tensor has no storage");
    if (arguments->items.size() > (untyped ? 7U : 6U)) return;
    tensor.element = untyped ? find_type(&ElementType::python, torch_name(item(*arguments, 6))) : storage_type(storage);
    if (tensor.element == nullptr) return;
    tensor.sizes = integers(item(*arguments, 2));
    tensor.strides = integers(item(*arguments, 3));
    const auto data = storages.find(storage_key(storage));
    if (data == storages.end()) fail({"it is damaged: the data of ", tensor.name, " is missing"});
    tensor.locate(data->second, integer(item(*arguments, 1)));
  }

  Pickle pickle_;
};

/// The format before PyTorch 1.6 starts with a pickle of this number.
inline bool is_legacy_torch_file(std::string_view start) {
  constexpr std::string_view number = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return start.starts_with('\x80') && start.substr(0, 32).find(number) != std::string_view::npos;
}

inline bool is_torch_file(std::string_view start) {
  return start.starts_with(zip_magic) || is_legacy_torch_file(start);
}

inline std::vector<StoredTensor> read_torch_file(std::string_view file) {
  if (is_legacy_torch_file(file)) {
    Cursor in(file);
    for (int i = 0; i < 3; ++i) const Pickle skipped(in);  // That number, a version and the machine's type sizes.
    const TorchPickle pickle(in);
    return pickle.tensors(pickle.trailing_storages(in));
  }

  Records records = unzip(file);
  if (records["byteorder"] == "big") fail({"it was saved on a big-endian machine"});
  if (records["data.pkl"].empty()) fail({"it is a zip archive, but not one written by torch.save"});
  Records storages;
  for (const auto& [name, contents] : records) {
    if (name.starts_with("data/")) storages[name.substr(5)] = contents;
  }
  Cursor in(records["data.pkl"]);
  return TorchPickle(in).tensors(storages);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The names that only the model has, and those that only the file has.
struct Unmatched {
  std::vector<std::string> missing, extra;
};

using Reader = std::vector<StoredTensor> (*)(std::string_view file);

/// `safetensors` is null where the program cannot read that format.
inline Reader reader_for(std::string_view start, Reader safetensors) {
  if (is_torch_file(start)) return read_torch_file;
  if (start.empty()) fail({"it is empty"});
  if (start.starts_with("version https://git-lfs")) fail({"it is a Git LFS pointer; run `git lfs pull`"});
  if (!is_safetensors(start)) fail({"it is neither a file written by torch.save nor a safetensors file"});
  if (safetensors != nullptr) return safetensors;
  fail(
      {"to read safetensors, #include <nlohmann/json.hpp> in the file that calls import_weights, and build with "
       "LOCKSTEP_WITH_JSON=1, which the CMake target defines where it finds that library"});
}

/// Shares the file's bytes, unless they are misaligned.
inline at::Tensor as_tensor(const StoredTensor& stored) {
  const c10::ScalarType type = stored.element->type;
  if (stored.bytes.empty()) return at::empty(stored.sizes, type);
  char* const data = const_cast<char*>(stored.bytes.data());
  if (reinterpret_cast<std::uintptr_t>(data) % c10::elementSize(type) == 0) {
    return at::from_blob(data, stored.sizes, stored.strides, type);
  }
  const at::Tensor bytes = at::from_blob(data, {static_cast<std::int64_t>(stored.bytes.size())}, at::kByte);
  return bytes.clone().view(type).as_strided(stored.sizes, stored.strides);
}

/// Why `stored` cannot become `target`; empty if it can. Types convert only within their kind, since integers in
/// place of floats are quantized weights that have lost their scale.
inline std::string misfit(const StoredTensor& stored, const at::Tensor& target) {
  if (stored.element == nullptr) return "not a dense tensor of a known type";
  if (!target.sizes().equals(stored.sizes)) {
    return text({c10::str(at::IntArrayRef(stored.sizes)), " in the file, ", c10::str(target.sizes()), " in the model"});
  }
  const c10::ScalarType type = stored.element->type;
  if (c10::isFloatingType(type) != target.is_floating_point() || c10::isComplexType(type) != target.is_complex()) {
    return text({c10::toString(type), " in the file, ", c10::toString(target.scalar_type()), " in the model"});
  }
  bool writable = target.layout() == at::kStrided && !target.is_meta();
  for (std::int64_t i = 0; writable && i < target.dim(); ++i) writable = target.size(i) < 2 || target.stride(i) != 0;
  return writable || target.numel() == 0 ? "" : "sparse, expanded or without data in the model";
}

inline bool same_values(const StoredTensor& a, const StoredTensor& b) {
  return (a.element == b.element && a.strides == b.strides && a.bytes == b.bytes) ||
         as_tensor(a).to(at::kComplexDouble).equal(as_tensor(b).to(at::kComplexDouble));
}

inline Unmatched assign(const std::vector<NamedTensor>& model, Matches matches, bool strict) {
  Unmatched unmatched{.missing = {}, .extra = std::move(matches.extra)};
  std::vector<std::string> misfits;
  std::vector<at::Tensor> values(model.size());
  std::map<std::uintptr_t, std::size_t> filled_by;  // A tied tensor needs only one of its names.
  const auto identity = [&](std::size_t i) {
    return reinterpret_cast<std::uintptr_t>(model[i].tensor.unsafeGetTensorImpl());
  };

  for (std::size_t i = 0; i < model.size(); ++i) {
    const StoredTensor* const source = matches.sources[i];
    if (source == nullptr) continue;
    const std::size_t first = filled_by.try_emplace(identity(i), i).first->second;
    std::string problem = misfit(*source, model[i].tensor);
    if (problem.empty() && values[first].defined() && !same_values(*source, *matches.sources[first])) {
      problem = text({"tied to ", model[first].name, " in the model, but not equal to it in the file"});
    }
    if (!problem.empty()) misfits.push_back(text({model[i].name, " (", problem, ")"}));
    if (problem.empty() && first == i) values[i] = as_tensor(*source);
  }
  for (std::size_t i = 0; i < model.size(); ++i) {
    // Like load_state_dict, do without BatchNorm's counter, which old files lack.
    if (!filled_by.contains(identity(i)) && !model[i].name.ends_with("num_batches_tracked")) {
      unmatched.missing.push_back(model[i].name);
    }
  }

  std::string problems;
  if (strict && !unmatched.missing.empty()) problems += "\n  missing: " + listed(unmatched.missing);
  if (strict && !unmatched.extra.empty()) problems += "\n  extra: " + listed(unmatched.extra);
  if (!misfits.empty()) problems += "\n  mismatched: " + listed(misfits);
  if (!problems.empty()) fail({"it does not fit the model", problems});

  const c10::AutoGradMode no_grad(false);
  for (std::size_t i = 0; i < model.size(); ++i) {
    if (values[i].defined()) model[i].tensor.copy_(values[i]);
  }
  return unmatched;
}

[[gnu::cold]] inline Unmatched import_file(const std::vector<NamedTensor>& model, const std::string& path,
                                           const std::string& key, bool strict, Reader safetensors) {
  try {
    struct stat status = {};
    if (::stat(path.c_str(), &status) != 0) fail({last_system_error()});
    if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
    File file(path, O_RDONLY);
    // A mapping would spare this copy, but could change after it was checked. Pages count only once they are read.
    const at::Tensor buffer = at::empty({status.st_size}, at::kByte);
    char* const bytes = static_cast<char*>(buffer.data_ptr());
    const std::size_t size = status.st_size;
    const std::size_t start = file.read(bytes, std::min<std::size_t>(size, 32));
    const Reader read = reader_for({bytes, start}, safetensors);
    const std::vector<StoredTensor> stored = read({bytes, start + file.read(bytes + start, size - start)});
    return assign(model, NameMatcher(model, stored, key).match(), strict);
  } catch (const std::exception&) {
    fail({"cannot import weights from ", path, ": ", current_cause()});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights

// All of nlohmann/json takes about a second to compile, so only the files that read safetensors include it.
#if LOCKSTEP_WITH_JSON
#include <nlohmann/json_fwd.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail::weights {

#if LOCKSTEP_WITH_JSON
using Json = nlohmann::json;
#else
using Json = void;
#endif

inline std::vector<NamedTensor> state_dict(const Model& model) {
  if (model.empty()) fail({"the model is an empty handle, so it has no weights"});
  std::vector<NamedTensor> all = model.parameters();
  for (NamedTensor& buffer : model.buffers()) all.push_back(std::move(buffer));
  return all;
}

}  // namespace detail::weights

struct ImportOptions {
  /// What the model's names are nested under or prefixed with, as in "ema" or "state_dict.encoder". It is needed only
  /// if several parts of the file fit, or to pick a submodule out of a larger model.
  std::string key = {};
  /// Whether a missing or extra name is an error. A wrong shape always is.
  bool strict = true;
};

/// Atomically writes the model's parameters and buffers, for torch.load(weights_only=True) and load_state_dict.
void export_weights(const detail::ModelHandle auto& model, const std::string& path) {
  detail::weights::export_file(detail::weights::state_dict(detail::Model(model)), path);
}

/// Copies a torch.save or safetensors file into the model, and returns the `missing` and `extra` names. If it throws,
/// the model is unchanged. For safetensors, include <nlohmann/json.hpp> above the call.
// Both that and the switch are template arguments, so files that differ in either share no definition.
template <detail::ModelHandle M, class Json = detail::weights::Json, bool HasJson = requires { Json::array(); }>
detail::weights::Unmatched import_weights(const M& model, const std::string& path, const ImportOptions& options = {}) {
  namespace weights = detail::weights;
  weights::Reader safetensors = nullptr;
  if constexpr (HasJson) safetensors = weights::read_safetensors<Json>;
  return weights::import_file(weights::state_dict(detail::Model(model)), path, options.key, options.strict,
                              safetensors);
}

}}  // namespace lockstep::LOCKSTEP_ABI

#if !LOCKSTEP_COMPILED

// ---- lockstep/definitions.hpp
#ifndef LOCKSTEP_DEFINITIONS_HPP
#define LOCKSTEP_DEFINITIONS_HPP
// Every *-inl.hpp. lockstep.hpp includes this, unless lockstep::compiled has built it once.

// ---- lockstep/launch/launch-inl.hpp
#ifndef LOCKSTEP_LAUNCH_LAUNCH_INL_HPP
#define LOCKSTEP_LAUNCH_LAUNCH_INL_HPP
// Starts the ranks, or runs this process as one of them.

#include <ATen/Parallel.h>

// ---- lockstep/launch/spawn.hpp
#ifndef LOCKSTEP_LAUNCH_SPAWN_HPP
#define LOCKSTEP_LAUNCH_SPAWN_HPP
// Starting copies of this program as ranks, and seeing them to their end.

#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While it lives, collects the signals that are meant for the ranks.
class Signals {
 public:
  Signals() {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_NOCLDSTOP;
    action.sa_sigaction = [](int number, siginfo_t* info, void*) {
      // A terminal sends its signals to the ranks as well. SIGCHLD only has to end our sleep.
      const bool from_terminal = number == SIGINT && info->si_code == SI_KERNEL;
      if (number != SIGCHLD && !from_terminal) pending().fetch_or(1U << static_cast<unsigned>(number));
    };
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      ::sigaction(numbers[i], &action, &previous_[i]);
      // What nohup ignores stays ignored.
      if (previous_[i].sa_handler == SIG_IGN && numbers[i] == SIGHUP) ::sigaction(numbers[i], &previous_[i], nullptr);
    }
  }
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  ~Signals() {
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &previous_[i], nullptr);
  }

  /// A bit for each signal since the last call.
  static unsigned take() { return pending().exchange(0); }

  static constexpr std::array numbers{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGCHLD};

 private:
  static std::atomic<unsigned>& pending() {
    static std::atomic<unsigned> bits{0};
    return bits;
  }

  std::array<struct sigaction, numbers.size()> previous_{};
};

class Spawner {
 public:
  /// Returns the job's exit status: that of the first rank to fail, or 0.
  [[gnu::cold]] int run(int argc, char** argv, int ranks) {
    std::fflush(nullptr);
    try {
      for (int rank = 0; rank < ranks; ++rank) children_.push_back(start(argc, argv, rank, ranks));
    } catch (const Error&) {
      warn({current_cause()});
      note_failure(1);
    }
    while (reap() > 0) {
      const unsigned received = Signals::take();
      for (const int number : Signals::numbers) {
        if ((received >> static_cast<unsigned>(number) & 1U) != 0) send(number);
      }
      // The others get time to fail by themselves, with a message, and then to clean up.
      if (status_ != 0 && seconds_since(failed_at_) > 5 && !std::exchange(terminated_, true)) send(SIGTERM);
      if (status_ != 0 && seconds_since(failed_at_) > 7) send(SIGKILL);
      const timespec nap{.tv_sec = 0, .tv_nsec = 50'000'000};
      ::nanosleep(&nap, nullptr);
    }
    return status_;
  }

 private:
  /// Ranks are executed afresh, since a bare fork is unsafe once OpenMP, autograd or CUDA has started a thread.
  [[gnu::cold]] pid_t start(int argc, char** argv, int rank, int ranks) const {
    const pid_t launcher = ::getpid();
    const std::string job = text({"LOCKSTEP_JOB=", launcher, " ", store_.file.get(), " ", rank, " ", ranks});
    const std::string threads = text({"OMP_NUM_THREADS=", std::max(1, usable_cores() / ranks)});
    std::vector<const char*> variables{job.c_str()};
    for (char** variable = environ; *variable; ++variable) {
      if (!std::string_view(*variable).starts_with("LOCKSTEP_JOB=")) variables.push_back(*variable);
    }
    if (!Environment().has("OMP_NUM_THREADS")) variables.insert(variables.begin(), threads.c_str());
    variables.push_back(nullptr);

    std::vector<char*> arguments(argv, argv + argc);
    arguments.push_back(nullptr);
    // Under its real path, a rank has the program's name in `top`.
    std::array<char, 4096> path{};
    const bool named =
        ::readlink("/proc/self/exe", path.data(), path.size() - 1) > 0 && ::access(path.data(), X_OK) == 0;

    const pid_t child = ::fork();
    if (child < 0) fail({"cannot start rank ", rank, ": ", last_system_error()});
    if (child > 0) return child;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() == launcher) {
      ::execve(named ? path.data() : "/proc/self/exe", arguments.data(), const_cast<char* const*>(variables.data()));
    }
    ::_exit(127);
  }

  /// Returns how many ranks still run.
  [[gnu::cold]] int reap() {
    int running = 0;
    for (std::size_t rank = 0; rank < children_.size(); ++rank) {
      int status = 0;
      if (children_[rank] == 0) continue;
      if (::waitpid(children_[rank], &status, WNOHANG) == 0) {
        ++running;
        continue;
      }
      children_[rank] = 0;
      ended(rank, status);
    }
    return running;
  }

  [[gnu::cold]] void ended(std::size_t rank, int status) {
    const auto prefix = Watch(store_.store, 0, 1).read("lockstep/prefix");
    Watch watch(c10::make_intrusive<c10d::PrefixStore>(prefix.value_or(""), store_.store), 0, 1);
    const bool orderly = watch.read(text({"gone/", rank})).has_value();
    watch.post(text({"gone/", rank}), "yes");
    if (status == 0 || status_ != 0) return;

    const bool killed = WIFSIGNALED(status);
    const std::string cause = killed ? text({"rank ", rank, " was killed by signal ", WTERMSIG(status), " (",
                                             ::strsignal(WTERMSIG(status)), ")"})
                                     : text({"rank ", rank, " exited with status ", WEXITSTATUS(status)});
    watch.report(cause);
    if (killed || !orderly) warn({cause});
    note_failure(killed ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
  }

  void note_failure(int status) {
    status_ = status;
    failed_at_ = Clock::now();
  }

  void send(int number) const {
    for (const pid_t child : children_) {
      if (child != 0) ::kill(child, number);
    }
  }

  Signals signals_;
  OpenStore store_ = file_store(anonymous_file());
  std::vector<pid_t> children_;  // By rank; 0 once it has ended.
  int status_ = 0;
  Clock::time_point failed_at_;
  bool terminated_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_SPAWN_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// mpirun and srun leave every rank to think that it has the machine to itself.
[[gnu::cold]] inline void share_cores(const World& world) {
  if (world.local_size() == 1 || Environment().has("OMP_NUM_THREADS")) return;
  const int machine = static_cast<int>(std::thread::hardware_concurrency());
  at::set_num_threads(std::max(1, std::min(at::get_num_threads(), machine / world.local_size())));
}

[[gnu::cold]] inline int run_rank(World& world, c10::function_ref<int(World&)> body) {
  Job& job = job_of(world);
  try {
    share_cores(world);
    const int status = body(world);
    if (status != 0 && world.size() > 1) job.watch().report(text({"rank ", world.rank(), " returned status ", status}));
    job.leave();
    return status;
  } catch (...) {
    const std::string cause = current_cause();
    warn({world.size() > 1 ? text({"[rank ", world.rank(), "] "}) : "", cause});
    job.watch().report(text({"rank ", world.rank(), " failed: ", cause}));
    job.leave();
    return 1;
  }
}

LOCKSTEP_INLINE int launch_ranks(int argc, char** argv, c10::function_ref<int(World&)> body, int default_ranks) {
  try {
    if (default_ranks < 1 || default_ranks > max_ranks)
      fail({"cannot launch ", default_ranks, " ranks; ask for 1 to ", max_ranks});
    const Environment environment;
    environment.preferences();  // Refuses bad values once, before there are several processes to do so.
    const auto placement = environment.placement(::getppid());
    const int ranks = placement ? 1 : environment.ranks_to_start(default_ranks);
    if (ranks > 1) return Spawner().run(argc, argv, ranks);
    World world = World::from_env();
    return run_rank(world, body);
  } catch (...) {
    warn({current_cause()});
    return 1;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_LAUNCH_INL_HPP
#endif  // LOCKSTEP_DEFINITIONS_HPP
#endif
