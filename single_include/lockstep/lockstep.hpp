// lockstep in one file, generated from include/lockstep by `./dev single-header`. Do not edit.
// It needs LibTorch and range-v3 on the include path.
#pragma once

// ---- lockstep/lockstep.hpp
// lockstep: data-parallel training for LibTorch. This is the one header to include.

#include <torch/torch.h>

// ---- lockstep/data/prefetch.hpp
// Copying the next batch to the device while this one trains.

#include <ATen/core/Tensor.h>

#include <iterator>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>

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

/// The number of batches, if the source knows it.
template <class Source>
std::optional<std::int64_t> size_of(Source& source) {
  if constexpr (ranges::sized_range<Iterable<Source>&>) {
    return static_cast<std::int64_t>(ranges::size(iterable(source)));
  } else {
    return std::nullopt;
  }
}

/// What a torch::data loader does to the batches that its sampler names.
struct LoaderTraits {
  bool is_loader = false;
  bool drop_last = false;
  bool ordered = true;
};

template <class Source>
LoaderTraits loader_traits_of(Source& source) {
  [[maybe_unused]] auto& range = iterable(source);
  if constexpr (requires { range.options().enforce_ordering; }) {
    const auto& options = range.options();
    return {true, options.drop_last, options.enforce_ordering || options.workers < 2};
  } else if constexpr (requires { range.loader_traits(); }) {
    return range.loader_traits();
  } else {
    return {};
  }
}

/// Whether a view is, or is built on, one that keeps its latest value until `++`, which only drops it. Left there, a
/// later pass would get it again.
template <class Range>
inline constexpr bool generates = false;
template <template <class...> class View, class... Parts>
inline constexpr bool generates<View<Parts...>> = (generates<std::remove_cvref_t<Parts>> || ...);
template <template <class, bool> class View, class Base, bool Flag>
inline constexpr bool generates<View<Base, Flag>> = generates<Base>;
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
  static constexpr bool adapts = !requires(Range& range) { range.cached(); };
  // An adaptor's batch that is a view or a pointer may lead into the value that `++` drops.
  static constexpr bool drops_at_once =
      generates<std::remove_cv_t<Range>> && !(adapts && (ranges::view_<Value> || std::is_pointer_v<Value>));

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
    spent_ = !drops_at_once;
    if (!spent_) ++next_;
    return batch;
  }

 private:
  Iterator next_;
  decltype(end_of(std::declval<Range&>())) end_;
  bool spent_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Copies tensors to a device. For a GPU they go from pinned memory, on a stream of their own.
class Uploader {
 public:
  explicit Uploader(at::Device device);

  /// Replaces `tensor` with a copy on the device, which may still be under way.
  void start(at::Tensor& tensor);
  /// Makes this thread's stream wait for the copies started so far. The host does not wait.
  void join();

 private:
  at::Device device_;
  std::optional<c10::Stream> stream_;
  std::vector<at::Tensor> under_way_;
};

template <class Part>
void upload_tensors(Part& part, Uploader& uploader) {
  using Plain = std::remove_const_t<Part>;
  if constexpr (std::same_as<Part, at::Tensor>) {
    uploader.start(part);
  } else if constexpr (std::is_arithmetic_v<Plain> || std::is_enum_v<Plain> ||
                       std::convertible_to<Plain, std::string_view>) {
    return;
  } else if constexpr (requires { part.tensors(); }) {
    auto tensors = part.tensors();
    upload_tensors(tensors, uploader);
  } else if constexpr (ranges::range<Part&>) {
    for (auto& element : part) upload_tensors(element, uploader);
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    std::apply([&](auto&... elements) { (upload_tensors(elements, uploader), ...); }, part);
  } else if constexpr (requires { typename Plain::DataType; }) {  // A torch::data::Example.
    upload_tensors(part.data, uploader);
    if constexpr (requires { part.target; }) upload_tensors(part.target, uploader);
  } else {
    static_assert(sizeof(Part) == 0,
                  "lockstep: prefetch cannot find this batch's tensors. Give it a member such as "
                  "`auto tensors() { return std::tie(x, y); }`.");
  }
}

/// A range-v3 input view. `Source` is a reference if it is borrowed. Copies share their position.
template <class Source>
class Prefetched : public ranges::view_base {
  using Range = Iterable<Source>;
  using Batch = typename Reader<Range>::Batch;

  struct State {
    State(Source&& batches, at::Device device) : source(std::forward<Source>(batches)), uploader(device) {}

    void read_ahead() {
      ahead.reset();
      if (auto batch = reader->read()) upload_tensors(ahead.emplace(std::move(*batch)), uploader);
    }

    /// Null at the end.
    Batch* current() {
      if (std::exchange(stale, false)) {
        // The wait comes first, so that it does not cover the copy of the batch after this one.
        uploader.join();
        ready.reset();
        if (ahead) ready.emplace(std::move(*ahead));
        if (ready) read_ahead();
      }
      return ready ? &*ready : nullptr;
    }

    Source source;
    Uploader uploader;
    std::optional<Reader<Range>> reader;
    std::optional<Batch> ready;
    std::optional<Batch> ahead;
    bool stale = true;  // `ready` has been passed, and the next batch is not yet wanted.
  };

 public:
  struct Iterator {
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;
    using iterator_concept = std::input_iterator_tag;
    using iterator_category = std::input_iterator_tag;

    Batch& operator*() const { return *state->current(); }
    Iterator& operator++() {
      state->stale = state->current() != nullptr;
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return state->current() == nullptr; }

    State* state = nullptr;
  };

  Prefetched() = default;
  Prefetched(Source&& source, at::Device device)
      : state_(std::make_shared<State>(std::forward<Source>(source), device)) {}

  Iterator begin() const {
    state_->reader.emplace(iterable(state_->source));
    state_->read_ahead();
    state_->stale = true;
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return static_cast<std::size_t>(ranges::size(iterable(state_->source)));
  }

  LoaderTraits loader_traits() const { return loader_traits_of(state_->source); }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace detail

/// A view of `batches`, a range or a loader, with their tensors on `device`. It reads one batch ahead. It owns an
/// rvalue, and borrows an lvalue.
template <class Batches>
detail::Prefetched<Batches> prefetch(Batches&& batches, at::Device device) {
  return {std::forward<Batches>(batches), device};
}

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/exported/exported.hpp
// A model that lockstep_export.py has compiled from Python.

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

namespace exported {
struct CompiledModel;
}

/// Has the Python model's submodules, which do nothing but hold its parameters and buffers under their names.
class ExportedModule : public torch::nn::Module {
 public:
  explicit ExportedModule(const std::string& path, at::Device device = at::kCPU);

  /// Every tensor that the Python model returns, in order.
  std::vector<at::Tensor> outputs(at::TensorList inputs);
  std::vector<at::Tensor> outputs(const std::convertible_to<at::Tensor> auto&... inputs) {
    return outputs(at::TensorList{inputs...});
  }

  /// The first of them.
  at::Tensor forward(const auto&... inputs) { return outputs(inputs...).front(); }

  /// As in Python, and unlike Module's, this lists a tied parameter once.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  std::vector<at::Tensor> parameters(bool recurse = true) const;

 private:
  std::shared_ptr<exported::CompiledModel> compiled_;
  std::vector<at::Tensor> state_;  // Each parameter, buffer and constant once, in the order that the graphs take them.
  std::vector<std::shared_ptr<torch::nn::Module>> submodules_;
};

}  // namespace detail

/// `Exported net("net.lockstep", device)` is a module holder whose forward and backward are compiled code from the
/// file. `net(tensors...)` returns the first output, and `net->outputs(tensors...)` all. It starts in train mode.
class Exported : public torch::nn::ModuleHolder<detail::ExportedModule> {
 public:
  using ModuleHolder::ModuleHolder;

  // ModuleHolder's cannot see a forward that is a template.
  at::Tensor operator()(const auto&... inputs) { return get()->forward(inputs...); }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/launch/launch.hpp
// From `main` to a World on every rank.

#include <concepts>
#include <type_traits>

// ---- lockstep/comm/world.hpp
// The ranks of a job, as users see them.

#include <ATen/ATen.h>

#include <concepts>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// ---- lockstep/comm/traffic.hpp
// How much a rank has communicated.

#include <cstdint>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What this rank has handed to collectives so far. `bytes` is their payload; how much of it crosses a wire depends on
/// the transport and the number of ranks.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/extend/group.hpp
// Collectives among some of the ranks, each with a handle to wait for.

#include <ATen/core/Tensor.h>

#include <memory>

// ---- lockstep/support/label.hpp
// What a collective is for.

#include <cstdint>
#include <functional>
#include <memory>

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

/// Ranks whose labels differ get an error instead of a result.
struct Label {
  const char* what = "";    // Read during the submission only.
  std::int64_t step = -1;   // Counted from 1; negative outside a step.
  std::uint64_t facts = 0;  // A hash of all else that the ranks must agree on.
  /// The facts in words, asked for only after a mismatch. Whoever the function refers to owns it, in a shared_ptr made
  /// once. A Work may outlive that owner, and the error is then only less precise.
  std::weak_ptr<const std::function<Strings()>> explain = {};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

class Communicator;
struct WorkState;

}  // namespace detail

/// A handle to one collective. Its tensors may be neither read nor written until `wait` has returned.
///
/// Copies share the collective. It keeps its tensors alive, may outlive a step, and may be waited for in any order and
/// more than once. Dropping it neither communicates nor blocks, and leaves the result unspecified.
class Work {
 public:
  /// One that is already complete.
  Work() = default;

  /// On a GPU this orders the current stream, and may leave the host running ahead.
  void wait();

 private:
  friend class detail::Communicator;
  std::shared_ptr<detail::WorkState> state_;
};

/// Some ranks of a World, numbered from 0 in the World's order. A cheap handle, valid for as long as the World is.
///
/// All members start the same collectives in the same order, from one thread; those that do not get an error that
/// names each one's `purpose`. Collectives work in place, on contiguous tensors, and record no gradient.
class Group {
 public:
  /// `context` gives the step, facts and explanation of every label.
  Group(detail::Communicator& communicator, const detail::Label& context);

  int rank() const;
  int size() const;
  int world_rank(int member) const;

  /// Every member gets the sum, bit for bit the same.
  [[nodiscard]] Work all_reduce(const at::Tensor& dense, const char* purpose) const;

  /// Member m gets the sum of the elements [bounds[m], bounds[m + 1]). Its other elements become unspecified.
  [[nodiscard]] Work reduce_scatter(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const;
  /// The same, with equal parts.
  [[nodiscard]] Work reduce_scatter(const at::Tensor& flat, const char* purpose) const;

  /// Every member gets the elements [bounds[m], bounds[m + 1]) from member m.
  [[nodiscard]] Work all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const;
  /// The same, with equal parts.
  [[nodiscard]] Work all_gather(const at::Tensor& flat, const char* purpose) const;

  /// Every member gets the tensor of member `root`.
  [[nodiscard]] Work broadcast(const at::Tensor& dense, int root, const char* purpose) const;

  /// Sends `send` to member `peer`, and fills `receive` with what that member sends. No other member takes part, and
  /// `peer` may be this one. The call itself may wait for the peer's, so members must pair up.
  [[nodiscard]] Work exchange(const at::Tensor& send, const at::Tensor& receive, int peer, const char* purpose) const;

 private:
  detail::Label label_for(const char* method, const char* purpose) const;

  detail::Communicator* communicator_;
  detail::Label context_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace c10d {
class Backend;
}

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

class Job;

}  // namespace detail

/// Every method from `barrier` to `broadcast` is a collective: all ranks call it, in the same order, from one thread.
class World {
 public:
  // The three ways to make one read the environment, and so are defined in launch/.

  /// Joins the job that torchrun, mpirun or srun started. Without one, this is a world of one rank.
  [[gnu::cold]] static World from_env();

  [[gnu::cold]] static World single(at::Device device = at::kCPU);

  /// Works over a backend that the program has made, and does not shut it down. If the world fails, it is aborted.
  [[gnu::cold]] explicit World(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device = at::kCPU);

  World(World&& other) noexcept;
  World& operator=(World&& other) noexcept;
  ~World();

  int rank() const;
  int size() const;
  int local_rank() const;
  int local_size() const;
  at::Device device() const;
  const std::string& backend() const;
  Traffic traffic() const;

  /// All ranks.
  Group group();

  /// Any ranks that include this one, in any order. The first call for a set is a collective among its members only.
  Group group(const std::vector<int>& ranks);

  void barrier();

  bool any(bool flag);

  /// A new tensor, without a gradient. Integers and booleans add up as int64.
  at::Tensor sum(const at::Tensor& tensor);

  template <class Number>
    requires std::is_arithmetic_v<Number>
  auto sum(Number number) {
    using Wide = std::conditional_t<std::integral<Number>, std::int64_t, double>;
    return sum(at::scalar_tensor(static_cast<Wide>(number), at::dtype<Wide>())).template item<Wide>();
  }

  /// Every rank weighs the same. For a mean over samples, return a LossSum from the loss.
  at::Tensor mean(const at::Tensor& tensor);
  double mean(double number);

  /// Every rank's tensor, by rank, on the device of this rank's. Shapes and types may differ.
  [[gnu::cold]] std::vector<at::Tensor> gather(const at::Tensor& tensor);
  std::vector<std::string> gather(std::string_view text);

  template <class Number>
    requires std::is_arithmetic_v<Number>
  std::vector<Number> gather(Number number) {
    static_assert(sizeof number <= sizeof(std::int64_t),
                  "lockstep: gather takes numbers of up to 64 bits. Cast to double.");
    std::int64_t bits = 0;
    std::memcpy(&bits, &number, sizeof number);
    std::vector<Number> all;
    for (const std::int64_t theirs : gather_bits(bits, sizeof number, std::integral<Number>)) {
      std::memcpy(&number, &theirs, sizeof number);
      all.push_back(number);
    }
    return all;
  }

  struct Gathered {
    at::Tensor rows;
    std::int64_t offset = 0;  // Where this rank's begin.
  };

  // These two are differentiable. A loss may call them under `CrossRankLoss`, and they then span the ranks of its pass.

  /// The ranks' rows, which may differ in number, joined along dimension 0.
  Gathered all_gather(const at::Tensor& tensor);
  /// The sum, as a new tensor. Integers and booleans add up as int64.
  at::Tensor all_reduce(const at::Tensor& tensor);

  /// Overwrites `tensor` with that of rank `root`, and returns it.
  at::Tensor broadcast(const at::Tensor& tensor, int root = 0);

  template <class Number>
    requires std::is_arithmetic_v<Number>
  [[nodiscard]] Number broadcast(Number number, int root = 0) {
    broadcast(at::from_blob(&number, {sizeof number}, at::kByte), root);
    return number;
  }

  [[nodiscard]] std::string broadcast(std::string_view text, int root = 0);

 private:
  /// The library's own way in.
  friend detail::Job& job_of(World& world) { return *world.job_; }

  explicit World(std::unique_ptr<detail::Job> job);

  detail::Communicator& communicator(const char* method);
  std::vector<std::int64_t> gather_bits(std::int64_t bits, std::size_t bytes, bool integral);
  at::Tensor add_up(const at::Tensor& tensor, const char* method);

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

// ---- lockstep/launch/seed.hpp
// Seeding the ranks' generators.

#include <ATen/Context.h>

#include <cstdint>

// ---- lockstep/support/hash.hpp
// A 64-bit hash by which ranks compare what they hold. It also keys the order of samples, so `word` may never change.

#include <bit>
#include <cstdint>
#include <string_view>

// ---- lockstep/support/xxh64.hpp
// XXH64 with seed 0, the checksum that `xxhsum -H64` prints. It guards against accidents, not against forgery.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The value does not depend on how the bytes are divided among calls of `add`.
class Xxh64 {
 public:
  Xxh64& add(std::string_view bytes) {
    const std::size_t held = total_ % stripe;
    total_ += bytes.size();
    if (held > 0) {
      const std::size_t taken = bytes.copy(tail_ + held, stripe - held);
      if (held + taken < stripe) return *this;
      bytes.remove_prefix(taken);
      consume(tail_, stripe);
    }
    const std::size_t whole = bytes.size() / stripe * stripe;
    consume(bytes.data(), whole);  // NOLINT(bugprone-suspicious-stringview-data-usage)
    bytes.copy(tail_, stripe, whole);
    return *this;
  }

  std::uint64_t value() const {
    std::uint64_t hash = prime5;
    if (total_ >= stripe) {
      hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) + std::rotl(lanes_[3], 18);
      for (const std::uint64_t lane : lanes_) hash = (hash ^ mix(0, lane)) * prime1 + prime4;
    }
    hash += total_;
    const char* next = tail_;
    const char* const end = tail_ + total_ % stripe;
    for (; end - next >= 8; next += 8) hash = std::rotl(hash ^ mix(0, load(next, 8)), 27) * prime1 + prime4;
    for (; end - next >= 4; next += 4) hash = std::rotl(hash ^ (load(next, 4) * prime1), 23) * prime2 + prime3;
    for (; next < end; ++next) hash = std::rotl(hash ^ (load(next, 1) * prime5), 11) * prime1;
    hash = (hash ^ (hash >> 33U)) * prime2;
    hash = (hash ^ (hash >> 29U)) * prime3;
    return hash ^ (hash >> 32U);
  }

 private:
  static_assert(std::endian::native == std::endian::little, "lockstep: files are little-endian, and this CPU is not.");
  static constexpr std::size_t stripe = 32;
  static constexpr std::uint64_t prime1 = 0x9e3779b185ebca87U;
  static constexpr std::uint64_t prime2 = 0xc2b2ae3d27d4eb4fU;
  static constexpr std::uint64_t prime3 = 0x165667b19e3779f9U;
  static constexpr std::uint64_t prime4 = 0x85ebca77c2b2ae63U;
  static constexpr std::uint64_t prime5 = 0x27d4eb2f165667c5U;

  [[gnu::always_inline]] static std::uint64_t load(const char* from, std::size_t bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, from, bytes);
    return word;
  }

  [[gnu::always_inline]] static std::uint64_t mix(std::uint64_t lane, std::uint64_t word) {
    lane += word * prime2;
    return ((lane << 31U) | (lane >> 33U)) * prime1;
  }

  /// The lanes are copied to locals, since stores to members could alias the input and would stay in memory.
  [[gnu::hot, gnu::noinline]] void consume(const char* from, std::size_t bytes) {
    std::uint64_t a = lanes_[0], b = lanes_[1], c = lanes_[2], d = lanes_[3];
    for (std::size_t at = 0; at < bytes; at += stripe) {
      a = mix(a, load(from + at, 8));
      b = mix(b, load(from + at + 8, 8));
      c = mix(c, load(from + at + 16, 8));
      d = mix(d, load(from + at + 24, 8));
    }
    lanes_[0] = a;
    lanes_[1] = b;
    lanes_[2] = c;
    lanes_[3] = d;
  }

  std::uint64_t lanes_[4] = {prime1 + prime2, prime2, 0, 0 - prime1};
  std::uint64_t total_ = 0;
  char tail_[stripe] = {};
};

inline std::uint64_t xxh64(std::string_view bytes) { return Xxh64().add(bytes).value(); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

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

  Hash& bytes(std::string_view bytes) { return word(xxh64(bytes)); }

  std::uint64_t value() const { return scramble(state_); }

 private:
  std::uint64_t state_ = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Seeds Torch's default generators, differently on each rank and the same in every run with this `number`.
inline void seed(const World& world, std::uint64_t number) {
  // The CPU's generator reads only the low 32 bits, which an odd multiple of the rank keeps distinct.
  at::manual_seed(detail::scramble(number) + 0x9e3779b97f4a7c15U * static_cast<std::uint64_t>(world.rank()));
}

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/optim/muon.hpp
// Muon (Jordan et al., 2024), as torch.optim.Muon has it. For each matrix W of shape A x B, with gradient G:
//
//     M = momentum * M + (1 - momentum) * G
//     O = NewtonSchulz(nesterov ? momentum * M + (1 - momentum) * G : M)
//     W = (1 - lr * weight_decay) * W - lr * adjustment(A, B) * O

#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

// ---- lockstep/extend/update_rule.hpp
// How an optimizer's step is taken, and how its state may be divided among ranks.

#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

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

// ---- lockstep/support/values.hpp
// Named values, for checkpoints.

#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each is a dense tensor, an integer, a double, a bool or a string. Tensors come back from a checkpoint on the CPU.
using Values = std::map<std::string, c10::IValue>;

using Tensors = std::vector<at::Tensor>;

namespace detail {

inline void add_with_prefix(Values& all, const std::string& prefix, const Values& more) {
  for (const auto& [name, value] : more) all[prefix + name] = value;
}

/// The values whose names start with `prefix`, without it.
inline Values under_prefix(const Values& all, const std::string& prefix) {
  Values found;
  for (auto at = all.lower_bound(prefix); at != all.end() && at->first.starts_with(prefix); ++at) {
    found[at->first.substr(prefix.size())] = at->second;
  }
  return found;
}

}  // namespace detail

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A tensor and its `name`.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

using NamedTensors = std::vector<NamedTensor>;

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

/// A model, and whether it is `Frozen`.
struct Role {
  Model model;
  bool frozen = false;
};

}  // namespace detail

/// The models' parameters, a tied one once, for an optimizer's constructor.
std::vector<at::Tensor> parameters(const detail::ModelHandle auto&... models) {
  std::vector<at::Tensor> all;
  ska::flat_hash_set<const void*> seen;
  for (const detail::Model& model : {detail::Model(models)...}) {
    for (NamedTensor& named : model.parameters()) {
      if (seen.insert(named.tensor.unsafeGetTensorImpl()).second) all.push_back(std::move(named.tensor));
    }
  }
  return all;
}

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One parameter's part in an update. `weight` and `gradient` are dense, and alike in shape, type and order in memory.
struct Update {
  at::Tensor parameter;  // The model's own, by which state is kept.
  std::size_t group = 0;
  at::Tensor weight;  // To be changed in place: the parameter, its 32-bit copy, or this rank's flat piece of either.
  at::Tensor gradient;
};

/// Stock SGD, Adam and AdamW have a rule, and so has an optimizer that also derives from this class. The trainer then
/// calls the rule in place of `step()`, and moves, shards, compares and saves the state through it. Any other optimizer
/// is stepped by its own `step()`, and sharded by whole parameters.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  /// Whether each element's update is independent of the others', so that a parameter may be cut into flat pieces.
  virtual bool is_elementwise() const = 0;

  /// `updates` are sorted by group.
  virtual void apply(const std::vector<Update>& updates) = 0;

  /// Calls `visit(name, value)` for each option of a group, the rate as "lr", and keeps what `visit` leaves there.
  virtual void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) = 0;

  /// A parameter's state: numbers, and tensors like its `Update::weight`. Names have no slash. None at first.
  virtual Values state_of(const at::Tensor& parameter) const = 0;
  /// Replaces that state. With no values, it forgets it.
  virtual void set_state(const at::Tensor& parameter, const Values& state) = 0;
};

/// One optimizer or several, which together hold each trained parameter once. It borrows them.
class Optimizers {
 public:
  explicit Optimizers(torch::optim::Optimizer& only) : all_{&only} {}
  explicit Optimizers(std::vector<torch::optim::Optimizer*> all) : all_(std::move(all)) {}

  const std::vector<torch::optim::Optimizer*>& all() const { return all_; }

 private:
  std::vector<torch::optim::Optimizer*> all_;
};

/// In place of a trainer's optimizer. They have one gradient, norm, skip and clock.
template <std::derived_from<torch::optim::Optimizer>... More>
Optimizers optimizers(torch::optim::Optimizer& first, More&... more) {
  return Optimizers(std::vector<torch::optim::Optimizer*>{&first, &more...});
}

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct MuonOptions : torch::optim::OptimizerOptions {
  using Coefficients = std::tuple<double, double, double>;

  MuonOptions(double lr = 1e-3) : lr_(lr) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  TORCH_ARG(Coefficients, ns_coefficients) = Coefficients(3.4445, -4.7750, 2.0315);
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  /// "original" is sqrt(max(1, A / B)), "match_rms_adamw" 0.2 sqrt(max(A, B)), and "spectral_unclamped" sqrt(A / B).
  TORCH_ARG(std::string, adjust_lr_fn) = "original";

 public:
  std::unique_ptr<OptimizerOptions> clone() const override;
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

/// For the matrices of hidden layers. It refuses other shapes: give those to AdamW, through `ls::optimizers`.
class Muon : public torch::optim::Optimizer, public UpdateRule {
 public:
  explicit Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups, const MuonOptions& defaults = {});
  explicit Muon(std::vector<at::Tensor> parameters, const MuonOptions& defaults = {});

  /// LibTorch's would give a group the optimizer's options in place of its own, since it does not know their type.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  bool is_elementwise() const override { return false; }
  void apply(const std::vector<Update>& updates) override;
  void visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) override;
  Values state_of(const at::Tensor& parameter) const override;
  void set_state(const at::Tensor& parameter, const Values& values) override;

  MuonOptions& options_of(std::size_t group);
  void check_groups();
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/accumulate.hpp
// Gradient accumulation.

// ---- lockstep/extend/policy.hpp
// All that a policy is written against.

// ---- lockstep/extend/averager.hpp
// Averagers: policies in the sync slot, under which ranks step apart and meet again.

#include <concepts>
#include <cstdint>

// ---- lockstep/extend/parameter_state.hpp
// Copies of parameters, and other tensors that a policy keeps for each.

#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Copies in at least 32 bits, without gradients.
Tensors wide_copies(const NamedTensors& tensors);

/// Copies each tensor of `from` into its counterpart, in one launch. Nothing is recorded for autograd.
void copy_into(const NamedTensors& to, const Tensors& from);

/// Copies into each of `to` the tensor of `from` that has `prefix` and its name. A tied one needs only one of its names
/// there. If one is missing or has another shape, it throws, and copies nothing.
void copy_by_name(const NamedTensors& to, const NamedTensors& from, const std::string& prefix = "");

/// A model's parameters and buffers, a tied one under each of its names.
NamedTensors named_tensors(const detail::ModelHandle auto& model) {
  const detail::Model view(model);
  NamedTensors all = view.parameters();
  for (NamedTensor& buffer : view.buffers()) all.push_back(std::move(buffer));
  return all;
}

/// The 2-norm of all the tensors together, as a double on the first one's device.
at::Tensor total_norm(const Tensors& tensors);
/// Multiplies each tensor by a tensor of one element, on any device.
void scale_in_place(const Tensors& tensors, const at::Tensor& factor);

/// Brings what a policy keeps for a parameter to that parameter's device, and to its type or at least 32 bits. If the
/// parameter has another shape by now, it throws, and names both.
const at::Tensor& follow(at::Tensor& state, const NamedTensor& parameter);

/// A tensor for each of some parameters, of the parameter's shape. It follows them as `follow` does.
class ParameterState {
 public:
  ParameterState() = default;
  /// A copy has tensors of its own, so two trainers never change each other's.
  ParameterState(const ParameterState& other) : tensors_(other.tensors_) {
    for (auto& [name, value] : tensors_) value = value.toTensor().clone();
  }
  ParameterState(ParameterState&&) noexcept = default;
  ParameterState& operator=(ParameterState other) noexcept {
    tensors_.swap(other.tensors_);
    return *this;
  }

  bool empty() const { return tensors_.empty(); }
  bool contains(const NamedTensor& parameter) const { return tensors_.contains(parameter.name); }
  void clear() { tensors_.clear(); }

  /// The tensors of these parameters, to be changed in place. One that is new starts as zeros.
  Tensors of(const NamedTensors& parameters);
  void set(const NamedTensors& parameters, const Tensors& tensors);

  /// Each tensor goes by `prefix` and its parameter's name.
  void save(Values& values, const std::string& prefix) const;
  void load(const Values& values, const std::string& prefix);

 private:
  Values tensors_;
};

/// Tensors as they were, to be put back: their values, and their memory, shape, type and device if those have changed.
/// Its own memory is reused from one `take` to the next.
class Snapshot {
 public:
  void take(const NamedTensors& tensors);
  /// `tensors` are those taken, or what has replaced them.
  void restore(const NamedTensors& tensors) const;

 private:
  Tensors originals_;  // Over the memory that each had.
  Tensors copies_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/extend/step.hpp
// What a policy sees of a step, and may do in it.

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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

// ---- lockstep/extend/reductions.hpp
// Collectives on lists of tensors, which travel together in flat blocks.

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A BucketCodec with its type erased, or none.
struct BucketCodecHandle {
  const void* policy = nullptr;
  at::Tensor (*encode)(const void*, const at::Tensor&, double) = nullptr;
  void (*decode)(const void*, const at::Tensor&, const at::Tensor&, double) = nullptr;

  explicit operator bool() const { return policy != nullptr; }
};

}  // namespace detail

/// The tensors of a list, without their names.
Tensors tensors_of(const NamedTensors& named);

/// Replaces each tensor with its sum, or its mean, over the group. They add up in at least 32 bits.
void sum_in_place(const Group& group, const Tensors& tensors, const char* purpose);
void mean_in_place(const Group& group, const Tensors& tensors, const char* purpose);

/// What `Step::mean_change` has started. It may outlive the step, but not the trainer.
class PendingChange {
 public:
  PendingChange() = default;
  /// One that has arrived, as from a checkpoint.
  explicit PendingChange(Tensors changes) : changes_(std::move(changes)) {}
  PendingChange(const Group& group, const Tensors& anchors, const Tensors& weights, detail::BucketCodecHandle codec);

  /// Returns a change for each anchor. It may be called again.
  const Tensors& wait();

 private:
  Tensors changes_;  // They lie in the blocks.
  Tensors anchors_;  // Unless the changes themselves travel.
  Tensors blocks_;
  Tensors wires_;  // What travels for each block.
  std::vector<Work> works_;
  detail::BucketCodecHandle codec_;
  int ranks_ = 1;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;
namespace detail {
struct TrainerParts;
}

/// What a policy's `configure` hook tells the trainer. It is asked before every step.
struct StepSettings {
  std::int64_t batches = 1;      // The most that a window holds.
  std::int64_t shard_ranks = 0;  // With `Trait::shards`, how many share an optimizer; 0 for all.
  std::optional<at::ScalarType> autocast = std::nullopt;  // Around each forward.
  double loss_scale = 1;                                  // Backward is seeded with it, and the gradient divided again.
  bool compress_rounds = false;                           // The BucketCodec applies to `Step::mean_change` too.
  bool weights_swapped = false;                 // The models hold other weights than the trained ones just now.
  std::vector<std::string> local_buffers = {};  // Read once, when the trainer is built.
  std::int64_t captured_shapes = 0;             // With `Trait::captures_passes`, how many shapes of batch are recorded.
};

/// One of an optimizer's parameter groups. Its `name` is the least of its parameters', so it is the same after a
/// restart.
struct OptimizerGroup {
  std::string name;
  torch::optim::OptimizerOptions* options = nullptr;
};

/// It is valid during the call that it is passed to.
class Step {
 public:
  explicit Step(detail::TrainerParts& parts) : parts_(parts) {}

  World& world() const;
  /// The first, if there are several.
  torch::optim::Optimizer& optimizer() const;
  /// The groups of all optimizers.
  const std::vector<OptimizerGroup>& optimizer_groups() const;

  /// The trainer's clock. In `after_step` it includes this step.
  std::int64_t steps() const;
  /// Which step this is, counted from 1. Outside a step, the last one.
  std::int64_t number() const;
  const StepResult& result() const;
  /// Whether the ranks' weights are equal. A local step's sweep ends that.
  bool in_sync() const;

  /// Those of the trained models, a tied one once.
  const NamedTensors& parameters() const;
  /// The same, with the 32-bit copy in place of each parameter that has master weights. An Averager works on these, and
  /// its changes reach the models when it returns. With sharded master weights this is a collective.
  const NamedTensors& weights() const;
  /// The trained models' buffers that all ranks have in common.
  const NamedTensors& buffers() const;
  /// With those of frozen models, and the local ones.
  const NamedTensors& all_buffers() const;

  /// The gradients of the parameters that will be updated, which may be changed in place, alike on all sharing ranks.
  /// Under sharding they are the part of each that is this rank's, and are gone after the update. Between a probe and
  /// the sweep they are the probe's, and whole.
  NamedTensors gradients() const;
  /// The parameter of each of `gradients()`.
  NamedTensors used_parameters() const;
  /// Multiplies the gradient by a tensor of one element, on any device.
  void scale_gradient(const at::Tensor& factor) const;

  /// These read a value from the GPU. The first needs `Fact::norm`. Both are the same on all sharing ranks.
  bool gradient_is_finite() const;
  bool loss_is_finite() const;
  /// Before the sweep: whether a policy skips steps that are not finite, and a way to make this one count as such on
  /// all sharing ranks.
  bool skips_non_finite() const;
  void mark_non_finite() const;

  /// Skips the update. All sharing ranks must do so alike, unless the op takes `Fact::agreement`: then one is enough.
  /// `routine` marks a skip that is no sign of trouble, such as a loss scaler's, for `skip_is_routine()`.
  void skip(bool routine = false) const;
  bool skip_is_routine() const;

  /// Prints a line on the standard error of rank 0.
  void warn(const std::string& message) const;

  /// Groups whose collectives carry this step's label, so that ranks which disagree get an error.
  Group all_ranks() const;
  Group sharing_ranks() const;
  /// This rank's block of `size` consecutive ranks.
  Group consecutive_ranks(std::int64_t size) const;
  Group ranks(const std::vector<int>& members) const;

  /// A collective that opens an averaging. It copies the buffers of the lowest member that ran a batch, and returns
  /// those of `weights()` that any member has updated since all ranks were last equal.
  NamedTensors meet(const Group& group) const;
  /// Starts a collective for `anchor - the mean of the members' weights`, tensor by tensor, in at least 32 bits. The
  /// members have equal anchors, and leave them alone until it has arrived. With `compresses_rounds()` it travels
  /// through the trainer's BucketCodec.
  PendingChange mean_change(const Group& group, const Tensors& anchors, const NamedTensors& weights) const;
  bool compresses_rounds() const;

 private:
  detail::TrainerParts& parts_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What an Averager's `sharing` returns for a step whose gradient all ranks share.
inline constexpr std::int64_t global_step = 0;

/// Steps count from 1, and both functions of a step depend only on it and on the policy's fields.
///
///     sharing(step)       how many consecutive ranks share that step's gradient, or `global_step`
///     next_meeting(step)  the first step from this local one on after which the ranks meet
///     average(step)       works on `step.weights()` after such a step; returns whether all ranks are now equal
///     synchronize(step)   makes all ranks equal now; called only if they are apart
template <class P>
concept Averager = requires(P& policy, const P& settings, std::int64_t number, const Step& step) {
  { settings.sharing(number) } -> std::convertible_to<std::int64_t>;
  { settings.next_meeting(number) } -> std::convertible_to<std::int64_t>;
  { policy.average(step) } -> std::same_as<bool>;
  { policy.synchronize(step) } -> std::same_as<void>;
};

/// The first of the steps `first`, `first + period`, ... that is not before `step`.
constexpr std::int64_t next_in_series(std::int64_t step, std::int64_t first, std::int64_t period) {
  return step <= first ? first : step + (period - 1 - (step - first - 1) % period);
}

/// The plain mean of the weights at the end of a round. If the trainer compresses rounds, their change travels instead,
/// and so this keeps the weights that the round began with.
class Round {
 public:
  /// Call it while the group's weights are equal.
  void begin(const Step& step) {
    anchors_.clear();
    if (step.compresses_rounds()) anchors_.set(step.weights(), wide_copies(step.weights()));
  }

  /// A collective over `group`.
  void average(const Step& step, const Group& group) {
    const NamedTensors weights = step.meet(group);
    if (anchors_.empty()) {
      mean_in_place(group, tensors_of(weights), "the averaging of weights");
    } else if (!weights.empty()) {
      const Tensors anchors = anchors_.of(weights);
      at::_foreach_sub_(anchors, step.mean_change(group, anchors, weights).wait());
      copy_into(weights, anchors);
    }
    clear();
  }

  void clear() { anchors_.clear(); }
  void save(Values& values, const std::string& prefix) const { anchors_.save(values, prefix); }
  void load(const Values& values, const std::string& prefix) { anchors_.load(values, prefix); }

 private:
  ParameterState anchors_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/extend/codec.hpp
// Codecs: policies in the wire slot, which decide how gradients travel.

#include <concepts>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Turns the ranks' weighted gradients into their sum, once a step, after backward.
///
/// `reduce` gets this rank's term of the step's gradient for each parameter that any sharing rank used: whole,
/// contiguous, of at least 32 bits, and zeros on an idle rank. It replaces each with the sum over
/// `step.sharing_ranks()`, or with an estimate that is the same on all of them. `conclude` follows every `reduce`, and
/// says whether the update was applied.
template <class P>
concept Codec = requires(P& policy, const Step& step, const NamedTensors& gradients) {
  { policy.reduce(step, gradients) } -> std::same_as<void>;
  { policy.conclude(true) } -> std::same_as<void>;
};

/// A codec without state whose code adds up element by element. The trainer does the adding, so buckets still leave
/// during backward, and shards receive only their own part.
///
/// `encode` gets a flat tensor, which it may change, and returns one of the same length. `decode` writes a part of the
/// summed code into `values`. With `Trait::needs_count`, the summed values over `count` are the step's gradient;
/// otherwise `count` is 1.
template <class P>
concept BucketCodec = requires(const P& policy, const at::Tensor& values, const at::Tensor& code, double count) {
  { policy.encode(values, count) } -> std::same_as<at::Tensor>;
  { policy.decode(code, values, count) } -> std::same_as<void>;
};

/// What a lossy Codec has not yet delivered, to be sent with later gradients (Seide et al., 2014).
class ErrorFeedback {
 public:
  /// This rank's gradients plus its residuals, as new tensors. Subtract from them in place what you deliver: what is
  /// left becomes the residual if the step is applied.
  Tensors corrected(const Step& step, const NamedTensors& gradients) {
    ranks_ = step.sharing_ranks().size();
    names_ = gradients;
    pending_ = wide_copies(gradients);
    if (!pending_.empty()) at::_foreach_add_(pending_, residuals_.of(gradients), 1.0 / ranks_);
    return pending_;
  }

  void conclude(bool applied) {
    if (applied && !pending_.empty()) {
      const Tensors residuals = residuals_.of(names_);
      at::_foreach_mul_(pending_, ranks_);
      at::_foreach_copy_(residuals, pending_);
    }
    names_.clear();
    pending_.clear();
  }

  /// Names that start with "mean/" are averaged over the saved ranks when a checkpoint is loaded on other ranks.
  Values save() const {
    Values values;
    residuals_.save(values, "mean/residual/");
    return values;
  }
  void load(const Values& values) { residuals_.load(values, "mean/residual/"); }

 private:
  ParameterState residuals_;  // Scaled so that their mean over the ranks is what is missing, at any number of ranks.
  NamedTensors names_;
  Tensors pending_;
  int ranks_ = 1;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/extend/fields.hpp
// A policy's settings and its run state.

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// One setting, as it stood when it was last read.
struct Setting {
  const char* name = "";
  double value = 0;
  std::string words = {};  // In place of the value, for a setting that is no number.
  bool fixed = false;
  void* address = nullptr;                  // For a resume to restore it, unless it is constant...
  void (*assign)(void*, double) = nullptr;  // ...by this.
};

}  // namespace detail

/// A policy lists its settings in `void fields(Fields& field)`, as in `field("lr", lr).above(0)`. That one list is
/// checked before every step, compared across ranks, printed by `describe()` and kept in checkpoints.
class Fields {
 public:
  Fields(const char* policy, int ranks, std::vector<detail::Setting>& settings)
      : policy_(policy), ranks_(ranks), settings_(settings) {}

  /// Adds a number, a flag or an enumerator. The checks that follow apply to it.
  template <class Number>
    requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  Fields& operator()(const char* name, Number& value) {
    settings_.push_back({.name = name, .value = static_cast<double>(value)});
    if constexpr (std::is_arithmetic_v<Number> && !std::is_const_v<Number>) {
      settings_.back().address = &value;
      settings_.back().assign = [](void* to, double from) { *static_cast<Number*>(to) = static_cast<Number>(from); };
    }
    return *this;
  }

  /// Adds a word. A resume does not restore it.
  Fields& operator()(const char* name, const std::string& value) {
    settings_.push_back({.name = name, .words = "\"" + value + "\""});
    return *this;
  }

  /// Throws "POLICY's NAME is VALUE, but must be WANTED" unless the condition holds.
  Fields& must(bool holds, const char* wanted) {
    if (!holds) refuse(wanted);
    return *this;
  }

  Fields& above(double bound) {
    if (!(value() > bound)) refuse(detail::text({"above ", bound}));
    return *this;
  }

  Fields& at_least(double bound) {
    if (!(value() >= bound)) refuse(detail::text({bound, " or more"}));
    return *this;
  }

  Fields& between(double least, double most) {
    if (!(value() >= least && value() <= most)) refuse(detail::text({"from ", least, " to ", most}));
    return *this;
  }

  Fields& finite() { return must(std::isfinite(value()), "finite"); }

  /// For the size of groups of ranks.
  Fields& divides_world() {
    at_least(1);
    if (std::fmod(ranks_, value()) == 0) return *this;
    detail::fail(
        {policy_, "'s ", settings_.back().name, " is ", value(), ", which does not divide the ", ranks_, " ranks"});
  }

  /// It cannot change once the trainer is built.
  Fields& fixed() {
    settings_.back().fixed = true;
    return *this;
  }

  /// The size of the world.
  int ranks() const { return ranks_; }

 private:
  double value() const { return settings_.back().value; }

  [[noreturn, gnu::cold]] void refuse(const std::string& wanted) const {
    const detail::Setting& last = settings_.back();
    detail::fail({policy_, "'s ", last.name, " is ", last.words.empty() ? detail::text({last.value}) : last.words,
                  ", but must be ", wanted});
  }

  const char* policy_;
  int ranks_;
  std::vector<detail::Setting>& settings_;
};

/// A `T` that survives when its policy is assigned new settings. `state = {}` and `state = T{...}` do replace it.
template <class T>
struct RunState : T {
  RunState() = default;
  RunState(const RunState&) = default;
  RunState(RunState&&) noexcept = default;
  constexpr RunState(T value) : T(std::move(value)) {}

  RunState& operator=(const RunState&) { return *this; }  // NOLINT(bugprone-unhandled-self-assignment)
  RunState& operator=(T value) {
    static_cast<T&>(*this) = std::move(value);
    return *this;
  }
  /// Only an empty list fits.
  RunState& operator=(std::initializer_list<std::nullptr_t>) {
    static_cast<T&>(*this) = T{};
    return *this;
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/plan/declaration.hpp
// What a policy says about itself at compile time.

#include <cstdint>
#include <limits>

// ---- lockstep/plan/op.hpp
// An op: one thing that a step does, as data.

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step runs its ops in this order. Within a stage, they run in the order in which their policies are listed. The
/// stages marked "the trainer's" take no code from a policy.
enum class Stage : std::uint8_t {
  attach,         // Once, at the end of the trainer's constructor, and in no step.
  prepare,        // Before anything has changed.
  rate,           // The learning rates are set.
  probe,          // The trainer's: an extra sweep over the window, if a policy lists it.
  perturb,        // Between the two sweeps.
  sweep,          // The trainer's: the passes, and the reduction of their gradients.
  restore,        // After the sweep.
  measure,        // The trainer's: the gradient's norm, if an op needs it.
  scale,          // The loss scale is judged.
  skip,           // The step is skipped or not, by values that the sharing ranks have in common.
  clip,           // The gradient is changed.
  before_update,  // The hook of that name.
  vote,           // The trainer's: one rank's veto reaches the others.
  update,         // The trainer's: the optimizers step.
  all_gather,     // The trainer's: updated shards reach the other ranks.
  after_update,   // This rank's weights are complete.
  average,        // The trainer's: it calls the Averager.
  tick,           // The trainer's: the clock advances.
  next_rate,      // The learning rates of the next step are set.
  after_step,     // The hook of that name.
  rejoin,         // The ranks' weights have become equal again, in a step or in `synchronize()`.
};

/// Selects a policy's `run` for the op at one stage.
template <Stage S>
struct At {};

/// The ranks that an op communicates with.
enum class Scope : std::uint8_t {
  rank,     // None.
  shards,   // Those among which the optimizer's state is divided.
  sharing,  // Those that share this step's gradient.
  peers,    // Any that the policy chooses.
  world,
};

enum class When : std::uint8_t {
  always,
  unless_skipped,
  local_step,  // Not all ranks share the gradient.
  round_end,   // The Averager's ranks meet after this step, or in `synchronize()`.
  rejoined,    // They have met, and their weights are equal.
};

/// What holds at some point of a step. Facts combine with `|`.
enum class Fact : std::uint8_t {
  none = 0,
  true_weights = 1,    // The weights are not perturbed. It holds at the start, and must at the end.
  whole_weights = 2,   // This rank has every shard's update. Likewise.
  agreement = 4,       // The sharing ranks agree on whether to skip. Likewise.
  first_gradient = 8,  // `Step::gradients()` is that of the probe.
  gradient = 16,       // `Step::gradients()` is the step's.
  norm = 32,           // `StepResult::grad_norm` is set.
  new_clock = 64,      // `Step::steps()` includes this step.
};

constexpr Fact operator|(Fact a, Fact b) {
  return static_cast<Fact>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

struct Op {
  const char* op = "";  // Its name.
  Stage stage = Stage::prepare;
  Scope scope = Scope::rank;
  When when = When::always;
  Fact needs = Fact::none;
  Fact gives = Fact::none;
  Fact takes = Fact::none;  // These hold no longer.
  bool may_skip = false;    // Only such an op may call `Step::skip()`.
  const char* meaning = "";
};

namespace detail {

template <class Flags>
constexpr bool includes(Flags all, Flags some) {
  return (static_cast<unsigned>(all) & static_cast<unsigned>(some)) == static_cast<unsigned>(some);
}

/// A list that can be a constant.
template <class T, std::size_t Capacity>
class FixedList {
 public:
  constexpr FixedList() = default;
  constexpr FixedList(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }

  constexpr void push_back(const T& item) { items_.at(size_++) = item; }
  constexpr std::size_t size() const { return size_; }
  constexpr const T& operator[](std::size_t index) const { return items_[index]; }
  constexpr const T* begin() const { return items_.data(); }
  constexpr const T* end() const { return items_.data() + size_; }

 private:
  std::array<T, Capacity> items_{};
  std::size_t size_ = 0;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// In place of a policy's number: the number is a setting, given at run time.
inline constexpr std::int64_t dynamic = std::numeric_limits<std::int64_t>::min();

/// A trainer has at most one policy in each slot, and any number in `any`.
enum class Slot : std::uint8_t {
  any,
  models,
  window,
  sync,  // An Averager, unless it is `Trait::always_global`.
  sweeps,
  state,
  clip,
  precision,
  wire,  // A Codec or a BucketCodec.
  finite,
  rate,
};

/// What a policy asks of the trainer's own ops. Traits combine with `|`.
enum class Trait : std::uint16_t {
  none = 0,
  takes_windows = 1,       // `step` refuses a bare batch.
  always_global = 2,       // A policy in the sync slot under which all ranks share every gradient.
  reduces_each_batch = 4,  // Each pass reduces, and not only the window's last.
  shards = 8,              // The optimizer's state is divided among `StepSettings::shard_ranks` ranks...
  shards_world = 16,       // ...which are all the ranks.
  skips_non_finite = 32,  // An op skips steps that are not finite, so no Codec or perturbation should see their values.
  needs_count = 64,       // A BucketCodec is told the sum of the counts, at the price of a small collective.
  master_weights = 128,   // 16-bit parameters are updated through 32-bit copies.
  cross_rank_loss = 256,  // The sharing ranks run their i-th passes together, so the loss may exchange tensors.
  captures_passes = 512,  // Passes are recorded as graphs and replayed, for `StepSettings::captured_shapes` shapes.
};

constexpr Trait operator|(Trait a, Trait b) {
  return static_cast<Trait>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

/// The hooks that a policy defines. Naming them as well is what makes a misspelt one a compiler error.
struct Hooks {
  bool before_update = false;
  bool after_step = false;
  bool save = false;
  bool load = false;
  bool configure = false;
  bool unwind = false;
};

/// A type is a policy if it has `static constexpr Declaration declaration{...}`, or for short only `hooks`.
///
/// A policy may instead hold only settings, and name a class `Algorithm` that has the declaration and all functions.
/// The trainer makes that from a reference to the settings, and keeps it.
struct Declaration {
  const char* name = nullptr;  // In messages and checkpoints. By default the type's.
  Slot slot = Slot::any;
  bool needs_settings = false;  // It has a field with no default.
  bool valid = true;            // If false, the policy's `static void refuse()` holds the static_assert that says why.
  Trait traits = Trait::none;
  Hooks hooks = {};
  detail::FixedList<Op, 12> ops = {};  // At most one for each stage, each with a `run(At<stage>, const Step&)`.
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Fills no slot, and may be repeated: the other arm of a `std::conditional_t`.
struct None {};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A step takes a window of up to N batches.
template <std::int64_t N>
struct Accumulate {
  static constexpr std::int64_t batches = N;

  static constexpr Declaration declaration{.name = "Accumulate",
                                           .slot = Slot::window,
                                           .valid = N >= 1,
                                           .traits = N > 1 ? Trait::takes_windows : Trait::none,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(N >= 1, "lockstep: a window holds at least one batch. Write Accumulate<1> or more.");
  }

  static void fields(Fields& field) { field("batches", batches); }
  static void configure(StepSettings& settings) { settings.batches = batches; }
};

template <>
struct Accumulate<dynamic> {
  std::int64_t batches = 0;

  static constexpr Declaration declaration{.name = "Accumulate",
                                           .slot = Slot::window,
                                           .needs_settings = true,
                                           .traits = Trait::takes_windows,
                                           .hooks = {.configure = true}};

  void fields(Fields& field) { field("batches", batches).at_least(1); }
  void configure(StepSettings& settings) const { settings.batches = batches; }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/autocast.hpp
// Mixed precision (Micikevicius et al., 2018).

#include <algorithm>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Runs each forward under autocast to `torch::kBFloat16` or `torch::kFloat16`.
template <at::ScalarType Type>
struct Autocast {
  static constexpr Declaration declaration{.name = "Autocast<kBFloat16>",
                                           .slot = Slot::precision,
                                           .valid = Type == at::kBFloat16,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(Type == at::kBFloat16,
                  "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  }

  static void configure(StepSettings& settings) { settings.autocast = Type; }
};

/// fp16 needs its loss scaled. The scale halves at an overflow, which skips the step, and doubles after
/// `growth_interval` steps without one.
template <>
struct Autocast<at::kHalf> {
  double initial_scale = 65536;
  std::int64_t growth_interval = 2000;

  struct State {
    double scale = 0;  // 0 until it first adapts.
    std::int64_t good_steps = 0;
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{.name = "Autocast<kFloat16>",
                                           .slot = Slot::precision,
                                           .traits = Trait::skips_non_finite,
                                           .hooks = {.save = true, .load = true, .configure = true},
                                           .ops = {{.op = "adapt_scale",
                                                    .stage = Stage::scale,
                                                    .when = When::unless_skipped,
                                                    .needs = Fact::norm,
                                                    .may_skip = true,
                                                    .meaning = "skip on overflow, and adapt the loss scale"}}};

  double scale() const { return state.scale > 0 ? state.scale : initial_scale; }

  void fields(Fields& field) {
    field("initial_scale", initial_scale).must(initial_scale > 0 && initial_scale <= most, "above 0, up to 2^64");
    field("growth_interval", growth_interval).at_least(1);
  }

  void configure(StepSettings& settings) const {
    settings.autocast = at::kHalf;
    settings.loss_scale = scale();
  }

  void run(At<Stage::scale>, const Step& step) {
    if (!step.gradient_is_finite()) {
      // Neither a bad loss nor an overflow with no scale left is the scaler's doing.
      step.skip(/*routine=*/scale() > 1 && step.loss_is_finite());
      state = State{.scale = std::max(scale() / 2, least)};
    } else if (++state.good_steps >= growth_interval) {
      state = State{.scale = std::min(scale() * 2, most)};
    }
  }

  Values save(const Step&) const { return {{"scale", scale()}, {"good_steps", state.good_steps}}; }
  void load(const Step&, const Values& values) {
    state = State{.scale = values.at("scale").toDouble(), .good_steps = values.at("good_steps").toInt()};
  }

 private:
  // A run of bad batches must not take the scale to where every gradient is zero.
  static constexpr double least = 0x1p-10;
  static constexpr double most = 0x1p64;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/capture.hpp
// Passes as CUDA graphs, so that the host launches two graphs in place of each kernel.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Records the forward and backward for a shape of batch, and replays them for later batches of that shape. Reduction
/// and update stay outside the graphs. On the CPU it does nothing.
struct Capture {
  std::int64_t shapes = 4;  // How many are recorded. Batches of other shapes run as usual.

  static constexpr Declaration declaration{
      .name = "Capture", .traits = Trait::captures_passes, .hooks = {.configure = true}};

  void fields(Fields& field) { field("shapes", shapes).at_least(1); }
  void configure(StepSettings& settings) const { settings.captured_shapes = shapes; }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/clip_norm.hpp
// Gradient clipping.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Multiplies the whole reduced gradient by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.
struct ClipNorm {
  double max_norm = 0;

  static constexpr Declaration declaration{.name = "ClipNorm",
                                           .slot = Slot::clip,
                                           .needs_settings = true,
                                           .ops = {{.op = "clip",
                                                    .stage = Stage::clip,
                                                    .when = When::unless_skipped,
                                                    .needs = Fact::gradient | Fact::norm,
                                                    .meaning = "clip the gradient"}}};

  void fields(Fields& field) { field("max_norm", max_norm).above(0); }

  void run(At<Stage::clip>, const Step& step) const {
    const at::Tensor& norm = step.result().grad_norm;
    // On a GPU, a needless multiplication by 1 costs less than finding out.
    if (norm.is_cpu() && norm.item<double>() + 1e-6 <= max_norm) return;
    step.scale_gradient((max_norm / (norm + 1e-6)).clamp_max(1.0));
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/compress.hpp
// Gradients in half the bytes.

#include <cmath>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Gradients travel as `torch::kBFloat16` or `torch::kFloat16`. Counts and flags keep their precision. So do weights,
/// unless `rounds` is set: then a local policy sends their change since the last averaging, in 16 bits too.
template <at::ScalarType Type>
struct Compress {
  bool rounds = false;

  static constexpr Declaration declaration{.name = Type == at::kHalf ? "Compress<kFloat16>" : "Compress<kBFloat16>",
                                           .slot = Slot::wire,
                                           .valid = Type == at::kHalf || Type == at::kBFloat16,
                                           .traits = Type == at::kHalf ? Trait::needs_count : Trait::none,
                                           .hooks = {.configure = true}};
  static void refuse() {
    static_assert(declaration.valid,
                  "lockstep: Autocast and Compress take a 16-bit type. Write torch::kBFloat16 or torch::kFloat16.");
  }

  void fields(Fields& field) { field("rounds", rounds); }
  void configure(StepSettings& settings) const { settings.compress_rounds = rounds; }

  at::Tensor encode(const at::Tensor& values, double count) const {
    if (scale(count) != 1) values.mul_(scale(count));
    return values.to(Type);
  }

  void decode(const at::Tensor& code, const at::Tensor& values, double count) const {
    values.copy_(code);
    if (scale(count) != 1) values.mul_(1 / scale(count));
  }

 private:
  /// fp16 has too little range for a sum that is not yet divided by its count. A power of two changes no digit.
  static double scale(double count) { return count > 0 ? std::exp2(std::floor(-std::log2(count))) : 1; }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/cross_rank_loss.hpp
// Losses that need the other ranks' rows: contrastive ones, and those of models with SyncBatchNorm.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The sharing ranks run their i-th passes together, so the loss may call `world.all_gather`, `world.all_reduce` and
/// `SyncBatchNorm`. A rank with no i-th batch takes no part.
struct CrossRankLoss {
  static constexpr Declaration declaration{.name = "CrossRankLoss", .traits = Trait::cross_rank_loss};
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/diloco.hpp
// DiLoCo (Douillard et al., 2023): the rounds of local SGD, whose averaged change is the gradient of an outer SGD with
// Nesterov momentum.
//
//     d = anchor - the mean of the weights;   v = momentum * v + d;   weights = anchor - lr * (d + momentum * v)

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// Its tensors have at least 32 bits, and are the same on all ranks.
struct OuterOptimizer {
  ParameterState anchors = {};
  ParameterState velocities = {};

  static void fields(Fields& field, double& lr, double& momentum) {
    field("lr", lr).above(0).finite();
    field("momentum", momentum).must(momentum >= 0 && momentum < 1, "at least 0 and below 1");
  }

  /// Moves the anchors of `weights` along `changes`, which it uses up, and returns them.
  Tensors step(const NamedTensors& weights, const Tensors& changes, double lr, double momentum) {
    Tensors moved = anchors.of(weights);
    if (weights.empty()) return moved;
    const Tensors velocity = velocities.of(weights);
    at::_foreach_mul_(velocity, momentum);
    at::_foreach_add_(velocity, changes);
    at::_foreach_add_(changes, velocity, momentum);
    at::_foreach_sub_(moved, changes, lr);
    return moved;
  }

  /// A collective that ends a round: all ranks get the moved anchors as these weights.
  void end_round(const Step& in, const NamedTensors& weights, double lr, double momentum) {
    copy_into(weights,
              step(weights, in.mean_change(in.all_ranks(), anchors.of(weights), weights).wait(), lr, momentum));
    anchors.clear();
  }

  Values save() const {
    Values values;
    anchors.save(values, "anchor/");
    velocities.save(values, "velocity/");
    return values;
  }

  void load(const Values& values) {
    anchors.load(values, "anchor/");
    velocities.load(values, "velocity/");
  }
};

template <class Settings, std::int64_t K>
class DiLoCo {
 public:
  explicit DiLoCo(Settings& settings) : settings_(settings), outer_(settings.state) {}

  static constexpr Declaration declaration{
      .name = "DiLoCo",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = K == dynamic || K >= 1,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "anchor", .stage = Stage::prepare, .meaning = "remember the weights that the round starts from"}}};
  static void refuse() {
    static_assert(declaration.valid, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  }

  void fields(Fields& field) {
    field("period", settings_.period).at_least(1);
    field("group_size", settings_.group_size).divides_world().fixed();
    OuterOptimizer::fields(field, settings_.lr, settings_.momentum);
  }

  std::int64_t sharing(std::int64_t) const { return settings_.group_size; }
  std::int64_t next_meeting(std::int64_t step) const {
    return next_in_series(step, settings_.period, settings_.period);
  }

  /// Anchors are taken anew for each round, so weights that the user sets between rounds are honoured.
  void run(At<Stage::prepare>, const Step& step) {
    if (step.in_sync()) return outer_.anchors.set(step.weights(), wide_copies(step.weights()));
    if (!outer_.anchors.empty()) return;
    throw Error("DiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()");
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) {
    if (outer_.anchors.empty()) return Round().average(step, step.all_ranks());  // The round was another policy's.
    outer_.end_round(step, step.meet(step.all_ranks()), settings_.lr, settings_.momentum);
  }

  Values save(const Step&) const { return outer_.save(); }
  void load(const Step&, const Values& values) { outer_.load(values); }

 private:
  Settings& settings_;
  OuterOptimizer& outer_;
};

}  // namespace algorithms

template <std::int64_t K>
struct DiLoCo {
  static constexpr std::int64_t period = K;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = algorithms::OuterOptimizer;
  RunState<State> state = {};
  using Algorithm = algorithms::DiLoCo<DiLoCo, K>;
};

template <>
struct DiLoCo<dynamic> {
  std::int64_t period = 0;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using State = algorithms::OuterOptimizer;
  RunState<State> state = {};
  using Algorithm = algorithms::DiLoCo<DiLoCo, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/ema.hpp
// An exponential moving average of the weights: after each step that was not skipped,
//
//     average = decay * average + (1 - decay) * weights

#include <ATen/autocast_mode.h>

#include <memory>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The averages have at least 32 bits, and start at the weights before the first step. Whenever ranks that stepped
/// apart become equal again, so do their averages, by a mean.
struct Ema {
  double decay = -1;
  bool buffers = false;  // Whether floating-point buffers are averaged too.

  struct State {
    NamedTensors weights = {};  // The floating-point parameters, and then such buffers if they are averaged.
    Tensors averages = {};      // Empty until the first step.
    bool swapped = false;
    NamedTensors others = {};                                               // The other parameters and buffers.
    std::shared_ptr<const bool> lifetime = std::make_shared<const bool>();  // Tells a guard whether this still exists.
  };
  RunState<State> state = {};

  static constexpr const char* name = "Ema";
  static constexpr bool needs_settings = true;
  static constexpr Hooks hooks{
      .before_update = true, .after_step = true, .save = true, .load = true, .configure = true};
  static constexpr Declaration declaration{
      .ops = {{.op = "list_weights", .stage = Stage::attach, .meaning = "list what Ema averages"},
              {.op = "start_averages",
               .stage = Stage::prepare,
               .meaning = "start Ema's averages, or have them follow a move"},
              {.op = "merge_averages",
               .stage = Stage::rejoin,
               .scope = Scope::world,
               .when = When::rejoined,
               .meaning = "an all-reduce for the mean of the ranks' Ema"}}};

  /// While it lives, the models hold the averages. However it ends, their parameters and buffers are then as it found
  /// them.
  class [[nodiscard]] Guard {
   public:
    explicit Guard(State& state) : state_(state), lifetime_(state.lifetime), tensors_(state.weights) {
      if (state.swapped) throw Error("Ema's averages are already swapped in");
      follow_weights(state);
      tensors_.insert(tensors_.end(), state.others.begin(), state.others.end());
      trained_.take(tensors_);
      if (!state.averages.empty()) copy_into(state.weights, state.averages);
      state.swapped = true;
      at::autocast::clear_cache();
    }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

    ~Guard() {
      trained_.restore(tensors_);
      if (!lifetime_.expired()) state_.swapped = false;
      at::autocast::clear_cache();
    }

   private:
    State& state_;
    std::weak_ptr<const bool> lifetime_;
    NamedTensors tensors_;
    Snapshot trained_;
  };

  Guard swap_in() { return Guard(state); }

  /// Copies the averages, and whatever is not averaged as it is now, into a module with the same names and shapes. With
  /// `Wrapped`, `position` says which of the models it mirrors.
  template <class Module>
  void copy_to(const Module& module, int position = -1) const {
    NamedTensors sources = state.weights;
    for (std::size_t i = 0; i < state.averages.size(); ++i) sources[i].tensor = state.averages[i];
    sources.insert(sources.end(), state.others.begin(), state.others.end());
    copy_by_name(named_tensors(module), sources, position < 0 ? "" : std::to_string(position) + ".");
  }

  void fields(Fields& field) {
    field("decay", decay).between(0, 1);
    field("buffers", buffers).fixed();
  }

  void configure(StepSettings& settings) const { settings.weights_swapped = settings.weights_swapped || state.swapped; }

  /// An Ema copied from another trainer goes on from its averages if they are of the same model.
  void run(At<Stage::attach>, const Step& step) {
    const State copied = state;
    state = {};
    list_weights(step);
    if (copied.averages.empty() || copied.weights.size() != state.weights.size()) return;
    if (!copied.weights[0].tensor.is_same(state.weights[0].tensor)) return;
    for (const at::Tensor& average : copied.averages) state.averages.push_back(average.clone());
  }

  void run(At<Stage::prepare>, const Step& step) { start(step); }

  void run(At<Stage::rejoin>, const Step& step) {
    start(step);
    mean_in_place(step.all_ranks(), state.averages, "the mean of Ema's averages");
  }

  /// For a policy that holds an Ema, and passes only the hooks on.
  void before_update(const Step& step) {
    if (state.averages.empty()) start(step);
  }

  void after_step(const Step& step) {
    if (step.result().skipped) return;
    start(step);
    Tensors weights = tensors_of(state.weights);
    bool narrow = false;
    for (const at::Tensor& weight : weights) narrow = narrow || weight.element_size() < 4;
    if (narrow) weights = wide_copies(state.weights);
    if (!weights.empty()) at::_foreach_lerp_(state.averages, weights, 1 - decay);
  }

  Values save(const Step&) const {
    Values values;
    for (std::size_t i = 0; i < state.averages.size(); ++i) values[state.weights[i].name] = state.averages[i];
    return values;
  }

  void load(const Step& step, const Values& values) {
    list_weights(step);
    state.averages.clear();
    for (std::size_t i = 0; !values.empty() && i < state.weights.size(); ++i) {
      const auto found = values.find(state.weights[i].name);
      if (found == values.end() || !found->second.isTensor())
        throw Error("Ema has no saved average for " + state.weights[i].name);
      state.averages.push_back(found->second.toTensor());
    }
  }

 private:
  /// A scripted model may have replaced its buffers.
  void list_weights(const Step& step) {
    state.weights.clear();
    state.others.clear();
    for (const NamedTensor& each : step.parameters())
      (each.tensor.is_floating_point() ? state.weights : state.others).push_back(each);
    const NamedTensors& all = step.all_buffers();
    const NamedTensors& common = step.buffers();  // They stand among all buffers in the same order.
    std::size_t next = 0;
    for (const NamedTensor& each : all) {
      const bool is_common = next < common.size() && common[next].name == each.name;
      next += is_common ? 1 : 0;
      (buffers && is_common && each.tensor.is_floating_point() ? state.weights : state.others).push_back(each);
    }
  }

  void start(const Step& step) {
    if (state.averages.empty() || !step.all_buffers().empty()) list_weights(step);
    if (state.averages.size() != state.weights.size()) state.averages = wide_copies(state.weights);
    follow_weights(state);
  }

  static void follow_weights(State& state) {
    for (std::size_t i = 0; i < state.averages.size(); ++i) {
      // A buffer that a forward has only now sized starts from there.
      if (state.averages[i].numel() == 0 && state.weights[i].tensor.numel() > 0)
        state.averages[i] = wide_copies({state.weights[i]})[0];
      follow(state.averages[i], state.weights[i]);
    }
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/hierarchical_sgd.hpp
// Hierarchical SGD, as PyTorch's HierarchicalModelAverager: small groups average often, and large ones seldom.
//
// After the step with index s >= warmup, counted from 0, the level with the largest period that divides s averages
// within its groups of consecutive ranks.

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The first `warmup` steps are global, and later ones share no gradient. Periods rise from level to level, and the
/// last level spans the world.
struct HierarchicalSGD {
  struct Level {
    std::int64_t period = 0;
    std::int64_t group_size = 0;
  };
  std::vector<Level> levels = {};
  std::int64_t warmup = 0;

  struct State {
    std::vector<Round> rounds = {};  // By level.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "HierarchicalSGD",
      .slot = Slot::sync,
      .needs_settings = true,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "begin_round",
               .stage = Stage::prepare,
               .when = When::local_step,
               .meaning = "if rounds are compressed, remember the weights that one starts from"},
              {.op = "average_group",
               .stage = Stage::after_update,
               .scope = Scope::peers,
               .when = When::local_step,
               .needs = Fact::true_weights | Fact::whole_weights,
               .meaning = "average within the groups of a lower level, if one is due"}}};

  void fields(Fields& field) {
    if (levels.empty()) throw Error("HierarchicalSGD has no levels; give it one whose group_size is the world's size");
    for (std::size_t i = 0; i < levels.size(); ++i) {
      Level& level = levels[i];
      field("period", level.period)
          .at_least(1)
          .must(i == 0 || level.period > levels[i - 1].period, "above that of the level before");
      field("group_size", level.group_size).divides_world().fixed();
    }
    field.must(levels.back().group_size == field.ranks(), "the world's size in the last level");
    field("warmup", warmup).at_least(0).fixed();
  }

  std::int64_t sharing(std::int64_t step) const { return step <= warmup ? global_step : 1; }
  std::int64_t next_meeting(std::int64_t step) const { return next_in_series(step, 1, levels.back().period); }

  void run(At<Stage::prepare>, const Step& step) {
    for (std::size_t i = 0; step.in_sync() && i < levels.size(); ++i) round(i).begin(step);
  }

  void run(At<Stage::after_update>, const Step& step) {
    std::size_t above = levels.size();
    while (above > 0 && (step.number() - 1) % levels[above - 1].period != 0) --above;
    if (above == 0 || above == levels.size()) return;
    const std::int64_t group_size = levels[above - 1].group_size;
    round(above - 1).average(step, step.consecutive_ranks(group_size));
    for (std::size_t i = 0; i < levels.size(); ++i) {
      if (group_size % levels[i].group_size == 0) round(i).begin(step);
    }
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) {
    round(levels.size() - 1).average(step, step.all_ranks());
    state.rounds.clear();
  }

  Values save(const Step&) {
    Values values;
    for (std::size_t i = 0; i < levels.size(); ++i) round(i).save(values, prefix(i));
    return values;
  }

  void load(const Step&, const Values& values) {
    for (std::size_t i = 0; i < levels.size(); ++i) round(i).load(values, prefix(i));
  }

 private:
  Round& round(std::size_t level) {
    state.rounds.resize(levels.size());
    return state.rounds[level];
  }

  /// An anchor is valid only for groups of the size that it was taken for.
  std::string prefix(std::size_t level) const {
    return "anchor/" + std::to_string(level) + "/" + std::to_string(levels[level].group_size) + "/";
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/local_buffers.hpp
// Buffers that belong to their rank, such as caches.

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// These buffers, or those under these modules, are never copied, compared or averaged, and are saved by rank.
struct LocalBuffers {
  std::vector<std::string> names = {};

  static constexpr Declaration declaration{
      .name = "LocalBuffers", .needs_settings = true, .hooks = {.configure = true}};

  void fields(Fields& field) const {
    for (const std::string& name : names) field("name", name).fixed();
  }
  void configure(StepSettings& settings) const {
    settings.local_buffers.insert(settings.local_buffers.end(), names.begin(), names.end());
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/local_sgd.hpp
// Local SGD (Stich, 2019): ranks step apart, and after steps K, 2K, ... each weight becomes its mean over all ranks.

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

template <class Settings, std::int64_t K>
class LocalSGD {
 public:
  explicit LocalSGD(Settings& settings) : settings_(settings) {}

  static constexpr Declaration declaration{
      .name = "LocalSGD",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = K == dynamic || K >= 1,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "begin_round",
               .stage = Stage::prepare,
               .when = When::local_step,
               .meaning = "if rounds are compressed, remember the weights that one starts from"}}};
  static void refuse() {
    static_assert(declaration.valid, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  }

  void fields(Fields& field) {
    field("period", settings_.period).at_least(1);
    field("group_size", settings_.group_size).divides_world().fixed();
  }

  std::int64_t sharing(std::int64_t) const { return settings_.group_size; }
  std::int64_t next_meeting(std::int64_t step) const {
    return next_in_series(step, settings_.period, settings_.period);
  }

  void run(At<Stage::prepare>, const Step& step) {
    if (step.in_sync()) round_.begin(step);
  }

  bool average(const Step& step) {
    synchronize(step);
    return true;
  }

  void synchronize(const Step& step) { round_.average(step, step.all_ranks()); }

  Values save(const Step&) const {
    Values values;
    round_.save(values, "anchor/");
    return values;
  }
  void load(const Step&, const Values& values) { round_.load(values, "anchor/"); }

 protected:
  Settings& settings_;

 private:
  Round round_;
};

}  // namespace algorithms

/// Gradients are shared only within groups of `group_size` consecutive ranks.
template <std::int64_t K>
struct LocalSGD {
  static constexpr std::int64_t period = K;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::LocalSGD<LocalSGD, K>;
};

template <>
struct LocalSGD<dynamic> {
  std::int64_t period = 0;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::LocalSGD<LocalSGD, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/master_weights.hpp
// Training 16-bit parameters (Micikevicius et al., 2018).

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// 16-bit parameters are updated through 32-bit copies, with 32-bit optimizer state. The copies are sharded and saved.
struct MasterWeights {
  static constexpr Declaration declaration{.name = "MasterWeights", .traits = Trait::master_weights};
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/post_local_sgd.hpp
// Post-local SGD (Lin et al., 2020): W global steps, and then local SGD. Weights are averaged after steps W + 1,
// W + 1 + K, ..., as PyTorch does.

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

template <class Settings, std::int64_t K, std::int64_t W>
class PostLocalSGD : public LocalSGD<Settings, K> {
  using Local = LocalSGD<Settings, K>;
  using Local::settings_;
  static constexpr bool valid_warmup = W == dynamic || W >= 0;

 public:
  using Local::Local;

  static constexpr Declaration declaration{.name = "PostLocalSGD",
                                           .slot = Slot::sync,
                                           .needs_settings = K == dynamic || W == dynamic,
                                           .valid = Local::declaration.valid && valid_warmup,
                                           .hooks = Local::declaration.hooks,
                                           .ops = Local::declaration.ops};
  static void refuse() {
    if constexpr (valid_warmup) Local::refuse();
    static_assert(valid_warmup, "lockstep: a warm-up cannot be negative. Write a W of 0 or more.");
  }

  void fields(Fields& field) {
    Local::fields(field);
    field("warmup", settings_.warmup).at_least(0).fixed();
  }

  std::int64_t sharing(std::int64_t step) const {
    return step <= settings_.warmup ? global_step : settings_.group_size;
  }
  std::int64_t next_meeting(std::int64_t step) const {
    return next_in_series(step, settings_.warmup + 1, settings_.period);
  }
};

}  // namespace algorithms

template <std::int64_t K, std::int64_t W>
struct PostLocalSGD {
  static constexpr std::int64_t period = K;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, K, W>;
};

template <std::int64_t W>
struct PostLocalSGD<dynamic, W> {
  std::int64_t period = 0;
  static constexpr std::int64_t warmup = W;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, dynamic, W>;
};

template <std::int64_t K>
struct PostLocalSGD<K, dynamic> {
  static constexpr std::int64_t period = K;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, K, dynamic>;
};

template <>
struct PostLocalSGD<dynamic, dynamic> {
  std::int64_t period = 0;
  std::int64_t warmup = -1;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::PostLocalSGD<PostLocalSGD, dynamic, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/power_sgd.hpp
// PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix travels as two thin ones.
//
// With g the step's gradient of a parameter, seen as n x m, and e the residual:
//
//     M = g + e;   P = orthonormal(M Q);   Q = M' P;   the gradient is P Q';   e = M - P Q'
//
// M Q and M' P are linear in M, so each rank computes them from its own term, and only they are summed.

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// The first `warmup` steps are exact. Then a parameter of two or more dimensions is compressed if
/// `(n + m) * rank * min_ratio < n * m`.
struct PowerSGD {
  std::int64_t rank = 1;
  std::int64_t warmup = 0;
  double min_ratio = 2;

  struct State {
    ErrorFeedback feedback = {};
    Values q = {};       // By parameter.
    Values next_q = {};  // It replaces `q` if the step is applied.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "PowerSGD", .slot = Slot::wire, .hooks = {.save = true, .load = true}};

  void fields(Fields& field) {
    field("rank", rank).at_least(1);
    field("warmup", warmup).at_least(0);
    field("min_ratio", min_ratio).at_least(0);
  }

  void reduce(const Step& step, const NamedTensors& gradients) {
    const Group group = step.sharing_ranks();
    NamedTensors compressed;
    Tensors first_message;
    for (const NamedTensor& gradient : gradients) {
      if (step.number() > warmup && compresses(gradient.tensor)) {
        compressed.push_back(gradient);
      } else {
        first_message.push_back(gradient.tensor);
      }
    }

    Tensors m = state.feedback.corrected(step, compressed);
    Tensors p, q;
    for (std::size_t i = 0; i < m.size(); ++i) {
      m[i] = m[i].view({m[i].size(0), -1});
      p.push_back(m[i].mm(q_for(step, compressed[i].name, m[i])));
    }
    first_message.insert(first_message.end(), p.begin(), p.end());
    sum_in_place(group, first_message, "PowerSGD's P");

    for (std::size_t i = 0; i < m.size(); ++i) {
      p[i] = std::get<0>(at::linalg_qr(p[i]));
      q.push_back(m[i].t().mm(p[i]));
    }
    sum_in_place(group, q, "PowerSGD's Q");

    for (std::size_t i = 0; i < m.size(); ++i) {
      at::Tensor estimate = compressed[i].tensor.view_as(m[i]);
      at::mm_out(estimate, p[i], q[i].t());
      m[i].sub_(estimate, 1.0 / group.size());
      state.next_q[compressed[i].name] = q[i];
    }
  }

  void conclude(bool applied) {
    state.feedback.conclude(applied);
    for (const auto& [name, q] : std::exchange(state.next_q, {})) {
      if (applied) state.q[name] = q;
    }
  }

  Values save(const Step&) const {
    Values values = state.feedback.save();
    for (const auto& [name, q] : state.q) values["q/" + name] = q;
    return values;
  }

  void load(const Step&, const Values& values) {
    state = {};
    state.feedback.load(values);
    for (const auto& [name, value] : values) {
      if (name.starts_with("q/")) state.q[name.substr(2)] = value;
    }
  }

 private:
  bool compresses(const at::Tensor& gradient) const {
    if (gradient.dim() < 2 || gradient.numel() == 0) return false;
    const std::int64_t n = gradient.size(0);
    const std::int64_t m = gradient.numel() / n;
    return static_cast<double>(n + m) * static_cast<double>(rank) * min_ratio < static_cast<double>(n * m);
  }

  /// Q is drawn when it is first needed, and again after `rank` has changed.
  at::Tensor q_for(const Step& step, const std::string& name, const at::Tensor& m) {
    if (!state.q.contains(name) || !fits(state.q[name].toTensor(), m.size(0), m.size(1))) draw_q(step);
    at::Tensor& q = state.q[name].toTensor();
    return q = q.to(m.options());
  }

  bool fits(const at::Tensor& q, std::int64_t n, std::int64_t m) const {
    return q.size(0) == m && q.size(1) == std::min({rank, n, m});
  }

  /// From a generator of its own, so that all ranks draw alike and the user's is left alone.
  void draw_q(const Step& step) {
    const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(0);
    for (const auto& [name, parameter] : step.parameters()) {
      if (parameter.dim() < 2) continue;
      const std::int64_t n = parameter.size(0);
      const std::int64_t m = c10::multiply_integers(parameter.sizes().slice(1));
      const at::Tensor drawn = at::randn({m, rank}, generator, at::kDouble);
      if (state.q.contains(name) && fits(state.q[name].toTensor(), n, m)) continue;
      state.q[name] = drawn.narrow(1, 0, std::min({rank, n, m})).contiguous();
    }
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/reduce_on_plateau.hpp
// Lowering the learning rates when a metric has stopped improving, by the rule of PyTorch's ReduceLROnPlateau.

#include <algorithm>
#include <cmath>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// After more than `patience` values in a row that do not beat the best by the fraction `threshold`, each rate is
/// multiplied by `factor`, down to `min_lr`. The next `cooldown` values do not count against it.
struct ReduceOnPlateau {
  double factor = 0.1;
  std::int64_t patience = 10;
  double threshold = 1e-4;
  std::int64_t cooldown = 0;
  double min_lr = 0;
  bool maximize = false;

  struct State {
    double best = NAN;  // NaN until there is one.
    std::int64_t bad_values = 0;
    std::int64_t cooldown_left = 0;
    std::int64_t reductions_due = 0;
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "ReduceOnPlateau",
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "reduce_rate", .stage = Stage::prepare, .meaning = "lower the learning rates after a plateau"}}};

  /// Give it the same value on all ranks. A reduction takes effect at the next step.
  void observe(double value) {
    if (improves(value)) {
      state.best = value;
      state.bad_values = 0;
    } else {
      ++state.bad_values;
    }
    if (state.cooldown_left > 0) {
      --state.cooldown_left;
      state.bad_values = 0;
    }
    if (state.bad_values <= patience) return;
    ++state.reductions_due;
    state.cooldown_left = cooldown;
    state.bad_values = 0;
  }

  void fields(Fields& field) {
    field("factor", factor).must(factor > 0 && factor < 1, "above 0 and below 1");
    field("patience", patience).at_least(0);
    field("threshold", threshold).at_least(0);
    field("cooldown", cooldown).at_least(0);
    field("min_lr", min_lr).at_least(0);
    field("maximize", maximize);
  }

  void run(At<Stage::prepare>, const Step& step) {
    for (; state.reductions_due > 0; --state.reductions_due) {
      for (const OptimizerGroup& group : step.optimizer_groups()) {
        const double rate = group.options->get_lr();
        group.options->set_lr(std::min(rate, std::max(rate * factor, min_lr)));
      }
    }
  }

  Values save(const Step&) const {
    return {{"best", state.best},
            {"bad_values", state.bad_values},
            {"cooldown_left", state.cooldown_left},
            {"reductions_due", state.reductions_due}};
  }

  void load(const Step&, const Values& values) {
    state = State{values.at("best").toDouble(), values.at("bad_values").toInt(), values.at("cooldown_left").toInt(),
                  values.at("reductions_due").toInt()};
  }

 private:
  bool improves(double value) const {
    if (std::isnan(state.best)) return maximize ? value > -HUGE_VAL : value < HUGE_VAL;
    return maximize ? value > state.best * (1 + threshold) : value < state.best * (1 - threshold);
  }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sam.hpp
// Sharpness-aware minimisation (Foret et al., 2021), and its adaptive form (Kwon et al., 2021).
//
// With g the gradient of a first sweep, the step's gradient is taken at w + rho * g / |g|, or if adaptive at
// w + rho * w^2 g / |w g|.

#include <cmath>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

struct Perturbation {
  NamedTensors moved = {};
  Snapshot originals = {};
};

/// `Probe` is the ranks that share the first sweep.
template <class Settings, Scope Probe>
class SAM {
 public:
  explicit SAM(Settings& settings) : settings_(settings), state_(settings.state) {}

  static constexpr Declaration declaration{
      .name = Probe == Scope::rank ? "SAM" : "GlobalSAM",
      .slot = Slot::sweeps,
      .hooks = {.unwind = true},
      .ops = {
          {.op = "probe",
           .stage = Stage::probe,
           .scope = Probe,
           .needs = Fact::true_weights,
           .gives = Fact::first_gradient,
           .meaning = "a first sweep, from the same random state"},
          {.op = "perturb",
           .stage = Stage::perturb,
           .needs = Fact::first_gradient,
           .takes = Fact::true_weights,
           .meaning = "move the weights uphill"},
          {.op = "restore", .stage = Stage::restore, .gives = Fact::true_weights, .meaning = "put the weights back"}}};

  void fields(Fields& field) {
    field("rho", settings_.rho).at_least(0).finite();
    field("adaptive", settings_.adaptive);
  }

  void run(At<Stage::perturb>, const Step& step) {
    NamedTensors used = step.used_parameters();
    if (used.empty()) return;
    const Tensors weights = tensors_of(used);
    const Tensors directions = tensors_of(step.gradients());
    if (settings_.adaptive) at::_foreach_mul_(directions, weights);
    const at::Tensor norm = total_norm(directions);
    // The second sweep's reduction tells the other ranks.
    if (step.skips_non_finite() && !std::isfinite(norm.item<double>())) return step.mark_non_finite();

    state_.originals.take(used);
    state_.moved = std::move(used);
    if (settings_.adaptive) at::_foreach_mul_(directions, weights);
    scale_in_place(directions, settings_.rho / (norm + 1e-12));
    at::_foreach_add_(weights, directions);
  }

  void run(At<Stage::restore>, const Step&) { unwind(); }

  /// From a copy, since subtracting the perturbation again would round differently on each rank.
  void unwind() {
    if (!state_.moved.empty()) state_.originals.restore(std::exchange(state_.moved, {}));
  }

 private:
  Settings& settings_;
  Perturbation& state_;
};

}  // namespace algorithms

/// Two sweeps a step: the gradient is taken at weights moved uphill. Each rank moves along its own gradient.
struct SAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = algorithms::Perturbation;
  RunState<State> state = {};
  using Algorithm = algorithms::SAM<SAM, Scope::rank>;
};

/// As `SAM`, but the first sweep is reduced too, so the sharing ranks move alike.
struct GlobalSAM {
  double rho = 0.05;
  bool adaptive = false;

  using State = algorithms::Perturbation;
  RunState<State> state = {};
  using Algorithm = algorithms::SAM<GlobalSAM, Scope::sharing>;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/schedule.hpp
// Learning rates as a function of the clock.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each group's rate is its starting rate times `factor(trainer.steps())`. Whatever else changes a rate between steps
/// rescales that group's schedule.
struct Schedule {
  using Factor = std::function<double(std::int64_t)>;
  Factor factor = {};

  /// By optimizer group.
  struct State {
    std::vector<double> starting_rates = {};  // Read when each first steps.
    std::vector<double> last_rates = {};      // As this policy left them.
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "Schedule",
      .slot = Slot::rate,
      .needs_settings = true,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "set_rate", .stage = Stage::rate, .meaning = "set this step's learning rates"},
              {.op = "next_rate",
               .stage = Stage::next_rate,
               .needs = Fact::new_clock,
               .meaning = "set the next step's learning rates"}}};

  void fields(Fields&) const {
    if (!factor) throw Error("Schedule has no factor; give it a function of the step, such as lockstep::cosine(1000)");
  }

  void run(At<Stage::rate>, const Step& step) {
    const double now = factor(step.steps());
    if (!is_valid(now)) {
      throw Error("Schedule's factor(" + std::to_string(step.steps()) + ") is " + std::to_string(now) +
                  ", but must be finite and not negative");
    }
    follow_outside_changes(step);
    set_rates(step, now);
  }

  /// So that between steps the optimizer shows the rate of the next, as it does under PyTorch's schedulers. That step
  /// may never come, so a factor that fails is no error yet.
  void run(At<Stage::next_rate>, const Step& step) {
    const double next = factor_or_nan(step.steps());
    if (is_valid(next)) return set_rates(step, next);
    const std::vector<OptimizerGroup>& groups = step.optimizer_groups();
    for (std::size_t i = 0; i < groups.size(); ++i) state.last_rates[i] = groups[i].options->get_lr();
  }

  Values save(const Step& step) const {
    Values values{{factor_key, factor_or_nan(step.steps())}, {steps_key, step.steps()}};
    const std::vector<OptimizerGroup>& groups = step.optimizer_groups();
    for (std::size_t i = 0; i < state.starting_rates.size(); ++i) {
      values[groups.at(i).name] = state.starting_rates[i];
      if (i < state.last_rates.size()) values[last_prefix + groups[i].name] = state.last_rates[i];
    }
    return values;
  }

  void load(const Step& step, const Values& values) {
    state = {};
    for (const OptimizerGroup& group : step.optimizer_groups()) {
      if (!values.contains(group.name)) break;
      state.starting_rates.push_back(values.at(group.name).toDouble());
      if (values.contains(last_prefix + group.name))
        state.last_rates.push_back(values.at(last_prefix + group.name).toDouble());
    }
    if (!values.contains(factor_key)) return;
    const double saved = values.at(factor_key).toDouble();
    const double given = factor_or_nan(values.at(steps_key).toInt());
    if (std::abs(saved - given) > 1e-9 * saved) {
      step.warn("the checkpoint was saved under another Schedule, whose factor was " + std::to_string(saved) +
                "; this run keeps its own, which gives " + std::to_string(given));
    }
  }

 private:
  // No parameter's name starts with a dot.
  static constexpr const char* last_prefix = ".last/";
  static constexpr const char* factor_key = ".factor";
  static constexpr const char* steps_key = ".steps";

  static bool is_valid(double value) { return value >= 0 && std::isfinite(value); }

  double factor_or_nan(std::int64_t steps) const {
    try {
      return factor(steps);
    } catch (const std::exception&) {
      return NAN;
    }
  }

  void follow_outside_changes(const Step& step) {
    const std::vector<OptimizerGroup>& groups = step.optimizer_groups();
    bool starts_at_zero = false;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const double rate = groups[i].options->get_lr();
      if (i == state.starting_rates.size()) {
        state.starting_rates.push_back(rate);
        starts_at_zero = starts_at_zero || rate == 0;
      } else if (i < state.last_rates.size() && rate != state.last_rates[i]) {
        // A rate of 0 has no scale to keep.
        state.starting_rates[i] =
            state.last_rates[i] > 0 ? state.starting_rates[i] * (rate / state.last_rates[i]) : rate;
      }
    }
    if (!starts_at_zero) return;
    step.warn(
        "Schedule starts from a learning rate of 0, which no factor can raise; if an earlier schedule ran down to it, "
        "set the optimizer's rate first");
  }

  void set_rates(const Step& step, double by) {
    const std::vector<OptimizerGroup>& groups = step.optimizer_groups();
    state.last_rates.resize(groups.size());
    for (std::size_t i = 0; i < groups.size(); ++i) {
      groups[i].options->set_lr(state.starting_rates[i] * by);
      state.last_rates[i] = groups[i].options->get_lr();
    }
  }
};

namespace algorithms {

inline void require_steps(const char* helper, std::int64_t steps, std::int64_t least) {
  if (steps >= least) return;
  throw Error(std::string(helper) + (least == 1 ? " needs 1 step" : " needs 0 steps") + " or more, not " +
              std::to_string(steps));
}

/// How far through `steps` steps a step is, from 0 to 1.
inline double progress(std::int64_t step, std::int64_t steps) {
  return static_cast<double>(std::min(step, steps)) / static_cast<double>(steps);
}

}  // namespace algorithms

/// Falls in a straight line from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor linear(std::int64_t steps, double last = 0) {
  algorithms::require_steps("linear", steps, 1);
  return [=](std::int64_t step) { return 1 + (last - 1) * algorithms::progress(step, steps); };
}

/// Falls along half a cosine from 1 to `last` over `steps` steps, and stays there.
inline Schedule::Factor cosine(std::int64_t steps, double last = 0) {
  algorithms::require_steps("cosine", steps, 1);
  return [=](std::int64_t step) {
    return last + (1 - last) * (1 + std::cos(std::numbers::pi * algorithms::progress(step, steps))) / 2;
  };
}

/// Starts at 1, and is multiplied by `gamma` after every `period` steps, as PyTorch's StepLR.
inline Schedule::Factor step_decay(std::int64_t period, double gamma = 0.1) {
  algorithms::require_steps("step_decay", period, 1);
  return [=](std::int64_t step) { return std::pow(gamma, step / period); };
}

/// Rises from 1 / `steps` to 1, so that no step is wasted at a rate of 0. Then `after` starts from its own step 0.
inline Schedule::Factor warmup(std::int64_t steps, Schedule::Factor after = {}) {
  algorithms::require_steps("warmup", steps, 0);
  return [steps, after = std::move(after)](std::int64_t step) {
    if (step < steps) return static_cast<double>(step + 1) / static_cast<double>(steps);
    return after ? after(step - steps) : 1.0;
  };
}

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sharded.hpp
// Sharded optimizer state and gradients, as in ZeRO (Rajbhandari et al., 2020).

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// Each rank receives the gradient of its shard, keeps the optimizer state for it, updates it and hands it out.
struct Sharded {
  static constexpr Declaration declaration{
      .name = "Sharded", .slot = Slot::state, .traits = Trait::shards | Trait::shards_world};
};

/// `Sharded` within groups of consecutive ranks, and replicated across them. With a local policy, `group_size` must
/// divide that policy's.
struct HybridSharded {
  std::int64_t group_size = 0;

  static constexpr Declaration declaration{.name = "HybridSharded",
                                           .slot = Slot::state,
                                           .needs_settings = true,
                                           .traits = Trait::shards,
                                           .hooks = {.configure = true}};

  void fields(Fields& field) { field("group_size", group_size).divides_world().fixed(); }
  void configure(StepSettings& settings) const { settings.shard_ranks = group_size; }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/skip_non_finite.hpp
// Surviving a bad batch.

#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// A NaN or inf in the loss or the gradient skips the update on all sharing ranks, and restores the buffers. More than
/// `max_in_a_row` such steps in a row throw.
struct SkipNonFinite {
  std::int64_t max_in_a_row = 10;

  struct State {
    std::int64_t in_a_row = 0;
    Snapshot buffers = {};
  };
  RunState<State> state = {};

  static constexpr Declaration declaration{
      .name = "SkipNonFinite",
      .slot = Slot::finite,
      .traits = Trait::skips_non_finite,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "keep_buffers", .stage = Stage::prepare, .meaning = "copy the buffers, in case of a skip"},
              {.op = "skip_non_finite",
               .stage = Stage::skip,
               .needs = Fact::norm,
               .may_skip = true,
               .meaning = "skip on NaN or inf"}}};

  void fields(Fields& field) { field("max_in_a_row", max_in_a_row).at_least(0); }

  void run(At<Stage::prepare>, const Step& step) { state.buffers.take(step.all_buffers()); }

  void run(At<Stage::skip>, const Step& step) {
    if (step.gradient_is_finite() && step.loss_is_finite()) {
      if (!step.result().skipped) state.in_a_row = 0;
      return;
    }
    step.skip();
    state.buffers.restore(step.all_buffers());
    if (step.skip_is_routine() || ++state.in_a_row <= max_in_a_row) return;
    throw Error(std::to_string(state.in_a_row) + " steps in a row had a NaN or inf, up to step " +
                std::to_string(step.number()) + "; SkipNonFinite's max_in_a_row is " + std::to_string(max_in_a_row));
  }

  Values save(const Step&) const { return {{"in_a_row", state.in_a_row}}; }
  void load(const Step&, const Values& values) { state.in_a_row = values.at("in_a_row").toInt(); }
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/streaming_diloco.hpp
// Streaming DiLoCo (Douillard et al., 2025): the parameters are averaged in fragments, each of which travels while
// training goes on.
//
// Fragment f of F leaves after the steps t = floor((f + 1) K / F) mod K, as d = anchor - the mean of the weights. After
// step t + delay:
//
//     v = momentum * v + d;   anchor -= lr * (d + momentum * v);   weights = mix * weights + (1 - mix) * anchor

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace algorithms {

/// At most one fragment is in flight, since `delay` is less than the steps between two departures.
template <class Settings, std::int64_t K>
class StreamingDiLoCo {
 public:
  explicit StreamingDiLoCo(Settings& settings) : settings_(settings) {}

  static constexpr Declaration declaration{
      .name = "StreamingDiLoCo",
      .slot = Slot::sync,
      .needs_settings = K == dynamic,
      .valid = K == dynamic || K >= 1,
      .hooks = {.save = true, .load = true},
      .ops = {{.op = "anchor", .stage = Stage::prepare, .meaning = "anchor each parameter that starts to train"},
              {.op = "send_fragment",
               .stage = Stage::after_update,
               .scope = Scope::world,
               .needs = Fact::true_weights | Fact::whole_weights,
               .meaning = "start the all-reduce of the fragment that is due, if any"}}};
  static void refuse() {
    static_assert(declaration.valid, "lockstep: a round holds at least one step. Write a period K of 1 or more.");
  }

  void fields(Fields& field) {
    field("period", settings_.period).at_least(1);
    field("fragments", settings_.fragments).between(1, static_cast<double>(settings_.period));
    field("delay", settings_.delay)
        .at_least(0)
        .must(settings_.delay < settings_.period / settings_.fragments, "below period / fragments");
    field("mix", settings_.mix).between(0, 1);
    OuterOptimizer::fields(field, settings_.lr, settings_.momentum);
    field("group_size", settings_.group_size).divides_world().fixed();
  }

  std::int64_t sharing(std::int64_t) const { return settings_.group_size; }

  /// Ranks wait for each other when a fragment is merged, and not when it leaves.
  std::int64_t next_meeting(std::int64_t step) const {
    std::int64_t next = INT64_MAX;
    for (std::int64_t fragment = 0; fragment < settings_.fragments; ++fragment)
      next = std::min(next, next_in_series(step, first_departure(fragment) + settings_.delay, settings_.period));
    return next;
  }

  /// Only parameters with an anchor travel, so a frozen part of the model costs nothing.
  void run(At<Stage::prepare>, const Step& step) {
    if (!step.in_sync() && !anchored_) {
      throw Error(
          "StreamingDiLoCo cannot take over in the middle of another policy's round; call synchronize() before save()");
    }
    anchored_ = true;
    NamedTensors starting;
    for (std::size_t i = 0; i < step.parameters().size(); ++i) {
      const NamedTensor& parameter = step.parameters()[i];
      if (parameter.tensor.requires_grad() && !outer_.anchors.contains(parameter))
        starting.push_back(step.weights()[i]);
    }
    outer_.anchors.set(starting, wide_copies(starting));
  }

  void run(At<Stage::after_update>, const Step& step) {
    for (std::int64_t fragment = 0; fragment < settings_.fragments; ++fragment) {
      if (next_in_series(step.number(), first_departure(fragment), settings_.period) != step.number()) continue;
      merge(step);  // There is something to merge only if the settings have changed.
      travelling_ = members_of(fragment, step.parameters());
      const NamedTensors weights = among(step.weights(), travelling_);
      change_ = step.mean_change(step.all_ranks(), outer_.anchors.of(weights), weights);
    }
  }

  bool average(const Step& step) {
    merge(step);
    return false;
  }

  void synchronize(const Step& step) {
    if (!std::exchange(anchored_, false))
      return Round().average(step, step.all_ranks());  // The round was another policy's.
    merge(step);
    NamedTensors weights;
    for (const NamedTensor& weight : step.weights()) {
      if (outer_.anchors.contains(weight)) weights.push_back(weight);
    }
    outer_.end_round(step, weights, settings_.lr, settings_.momentum);
  }

  /// What is in flight arrives first, and is kept for its step.
  Values save(const Step& step) {
    Values values = outer_.save();
    const Tensors& changes = change_.wait();
    for (std::size_t i = 0; i < travelling_.size(); ++i)
      values["in_flight/" + step.parameters()[travelling_[i]].name] = changes[i];
    values["anchored"] = anchored_;
    return values;
  }

  void load(const Step& step, const Values& values) {
    outer_.load(values);
    anchored_ = values.at("anchored").toBool();
    travelling_.clear();
    Tensors changes;
    for (std::size_t i = 0; i < step.parameters().size(); ++i) {
      const auto found = values.find("in_flight/" + step.parameters()[i].name);
      if (found == values.end()) continue;
      travelling_.push_back(i);
      changes.push_back(found->second.toTensor());
    }
    change_ = PendingChange(std::move(changes));
  }

 private:
  using Indices = std::vector<std::size_t>;

  std::int64_t first_departure(std::int64_t fragment) const {
    return (fragment + 1) * settings_.period / settings_.fragments;
  }

  static NamedTensors among(const NamedTensors& all, const Indices& indices) {
    NamedTensors some;
    for (const std::size_t index : indices) some.push_back(all[index]);
    return some;
  }

  /// Parameters, largest first and ties in their order, each join the fragment that is smallest so far.
  Indices members_of(std::int64_t fragment, const NamedTensors& parameters) const {
    Indices order, members;
    for (std::size_t i = 0; i < parameters.size(); ++i) order.push_back(i);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
      return parameters[a].tensor.numel() > parameters[b].tensor.numel();
    });
    std::vector<std::int64_t> sizes(settings_.fragments);
    for (const std::size_t i : order) {
      const auto smallest = std::min_element(sizes.begin(), sizes.end());
      *smallest += parameters[i].tensor.numel();
      if (smallest - sizes.begin() == fragment && outer_.anchors.contains(parameters[i])) members.push_back(i);
    }
    return members;
  }

  void merge(const Step& step) {
    if (travelling_.empty()) return;
    const NamedTensors weights = among(step.weights(), std::exchange(travelling_, {}));
    Tensors changes = std::exchange(change_, {}).wait();
    for (std::size_t i = 0; i < weights.size(); ++i) follow(changes[i], weights[i]);
    const Tensors mixed = wide_copies(weights);
    at::_foreach_lerp_(mixed, outer_.step(weights, changes, settings_.lr, settings_.momentum), 1 - settings_.mix);
    copy_into(weights, mixed);
  }

  Settings& settings_;
  OuterOptimizer outer_;
  bool anchored_ = false;  // Whether the anchors cover all that has trained since the ranks were last equal.
  Indices travelling_;     // The parameters that `change_` is for.
  PendingChange change_;
};

}  // namespace algorithms

template <std::int64_t K>
struct StreamingDiLoCo {
  static constexpr std::int64_t period = K;
  std::int64_t fragments = 2;
  std::int64_t delay = 1;
  double mix = 0.5;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::StreamingDiLoCo<StreamingDiLoCo, K>;
};

template <>
struct StreamingDiLoCo<dynamic> {
  std::int64_t period = 0;
  std::int64_t fragments = 2;
  std::int64_t delay = 1;
  double mix = 0.5;
  double lr = 0.7;
  double momentum = 0.9;
  std::int64_t group_size = 1;

  using Algorithm = algorithms::StreamingDiLoCo<StreamingDiLoCo, dynamic>;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/policies/sync_every.hpp
// Gradients shared by all ranks, at every step.

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// One reduction a step, during the window's last backward. It is the default, and so has no name in `describe()`.
struct SyncEvery {
  static constexpr Declaration declaration{.name = "", .slot = Slot::sync, .traits = Trait::always_global};
};

/// One reduction for each batch that a window could hold. With `Sharded`, no whole gradient is ever kept.
struct SyncEveryBatch {
  static constexpr Declaration declaration{
      .name = "SyncEveryBatch", .slot = Slot::sync, .traits = Trait::always_global | Trait::reduces_each_batch};
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/recipes/recompute.hpp
// Activation checkpointing (Chen et al., 2016): a second forward in place of the memory for the first one's results.

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/FunctionRef.h>

#include <concepts>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Returns the outputs of `first`, with a history that holds only `again`.
Tensors run_without_activations(const Tensors& inputs, c10::function_ref<Tensors()> first,
                                std::function<Tensors()> again);

/// By value, so that every run starts from the same arguments.
template <class Function, class... Inputs>
auto call_forward(Function function, Inputs... inputs) {
  if constexpr (requires { function->forward(inputs...); }) {
    return function->forward(inputs...);
  } else {
    static_assert(std::invocable<Function&, Inputs&...>,
                  "lockstep: recompute cannot call this with these inputs. Pass a module holder, a pointer to a "
                  "module or a function, and then its arguments.");
    return std::invoke(function, inputs...);
  }
}

/// Visits the tensors in `value`, in order. In a `Result`, none may hide in a type of another kind.
template <bool Result, class Value>
void visit_tensors(Value& value, c10::function_ref<void(at::Tensor&)> visit) {
  if constexpr (std::same_as<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... parts) { (visit_tensors<Result>(parts, visit), ...); }, value);
  } else if constexpr (requires { value.emplace_back(); }) {
    for (auto&& part : value) visit_tensors<Result>(part, visit);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) visit_tensors<Result>(*value, visit);
  } else {
    static_assert(!Result || std::is_arithmetic_v<Value>,
                  "lockstep: recompute cannot find the tensors in this result. Return a tensor, or a tuple, pair, "
                  "array or vector of them.");
  }
}

template <class Result>
Tensors take_tensors(Result& result) {
  Tensors tensors;
  visit_tensors<true>(result, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, at::Tensor())); });
  return tensors;
}

}  // namespace detail

/// Calls a module or a function, and keeps none of its activations: backward runs it again, from the same generator
/// state, buffers and autocast. It keeps copies of `function` and `inputs` until then.
template <class Function, class... Inputs>
auto recompute(Function function, Inputs... inputs) {
  if (!at::GradMode::is_enabled()) return detail::call_forward(function, inputs...);
  using Result = decltype(detail::call_forward(function, inputs...));
  Tensors input_tensors;
  (detail::visit_tensors<false>(inputs, [&](at::Tensor& tensor) { input_tensors.push_back(tensor); }), ...);

  std::optional<Result> result;
  const Tensors outputs = detail::run_without_activations(
      input_tensors, [&] { return detail::take_tensors(result.emplace(detail::call_forward(function, inputs...))); },
      [function, inputs...] {
        Result again = detail::call_forward(function, inputs...);
        return detail::take_tensors(again);
      });
  std::size_t next = 0;
  detail::visit_tensors<true>(result.value(), [&](at::Tensor& tensor) { tensor = outputs[next++]; });
  return Result(std::move(result).value());
}

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/recipes/sync_batch_norm.hpp
// Batch normalisation (Ioffe and Szegedy, 2015) with the statistics of all ranks' rows.

#include <torch/nn/modules/batchnorm.h>

#include <concepts>
#include <ostream>

namespace lockstep { inline namespace LOCKSTEP_ABI {

using SyncBatchNormOptions = torch::nn::BatchNormOptions;

/// `BatchNorm` on the rows of all ranks, for inputs of 2 to 5 dimensions. In a loss it needs `CrossRankLoss`. In eval
/// mode it does not communicate. It borrows the world.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  /// A template, so that only programs that make one compile the base classes.
  SyncBatchNormImpl(std::same_as<World> auto& world, const SyncBatchNormOptions& settings)
      : BatchNormImplBase(settings), job_(&job_of(world)) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  at::Tensor forward(const at::Tensor& input);

  void pretty_print(std::ostream& stream) const override {
    stream << "lockstep::SyncBatchNorm(" << options.num_features() << ")";
  }

 private:
  void _check_input_dim(const at::Tensor& input) override { check_shape(input); }
  void check_shape(const at::Tensor& input) const;
  void track(const at::Tensor& mean, const at::Tensor& variance, double count);

  detail::Job* job_;
};
TORCH_MODULE(SyncBatchNorm);

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/trainer.hpp
// The trainer: it holds the policies, and runs their plan.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

// ---- lockstep/checkpoint/checkpointer.hpp
// A trainer's way to its checkpoints.

#include <memory>
#include <optional>
#include <string>

// ---- lockstep/checkpoint/checkpointable.hpp
// All that a checkpoint knows of a trainer or a module, and all that they know of a checkpoint.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// ---- lockstep/checkpoint/summary.hpp
// What a checkpoint's manifest says about one trainer.

#include <cstdint>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The same on all ranks.
struct CheckpointSummary {
  std::int64_t steps = 0;
  /// This many consecutive ranks shared the last gradient, and so have the same weights.
  std::int64_t group_size = 1;
  /// This many consecutive ranks hold one optimizer state between them. It divides the number of ranks.
  std::int64_t shard_size = 1;
  /// Any text, by which a trainer tells whether the optimizer section is of its kind.
  std::string optimizer = {};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The live tensors of the models, a tied one once, under names that are unique across the lists. The checkpoint
/// saves, checks and overwrites these itself.
struct ModelTensors {
  /// Saved always. They load only with the saved type and shape.
  std::vector<NamedTensor> parameters = {};
  /// Parameters too, but `SaveOptions::omit_frozen` keeps only their checksums. The same names on all ranks.
  std::vector<NamedTensor> frozen = {};
  /// They load with the saved type, and take the saved shape.
  std::vector<NamedTensor> buffers = {};
  /// Buffers that belong to their rank, and so do not make replicas differ. A new rank keeps its own.
  std::vector<NamedTensor> local_buffers = {};
};

/// The rest of the state, on one rank. Names within a section are free. Tensors may be the live ones, on any device:
/// they are written or copied before `save` returns.
struct CollectedState {
  CheckpointSummary summary = {};
  /// This rank's shard, or all of it if `summary.shard_size` is 1. Ranks with equal values store them once.
  Values optimizer = {};
  /// False if equal optimizers may give different bytes, as LibTorch's archives do. Those of one group of
  /// `summary.group_size` ranks then count as equal, shard by shard.
  bool optimizer_comparable = true;
  /// Ranks with equal values store them once. Ranks that are regrouped all get rank 0's.
  Values policies = {};
  /// What is this rank's alone, such as generators and residuals. It never stops a checkpoint from loading elsewhere.
  Values rank = {};
};

/// One section of one saved rank. A value is read from the disk when it is asked for, into new memory on the CPU.
class SavedValues {
 public:
  virtual bool has(const std::string& name) const = 0;
  /// Throws if it is missing.
  virtual c10::IValue read(const std::string& name) = 0;
  /// The names that start with `prefix`, without it, in order.
  virtual Strings names(const std::string& prefix) const = 0;

  /// The values whose names start with `prefix`, without it.
  Values read_all(const std::string& prefix = "") {
    Values values;
    for (const std::string& name : names(prefix)) values[name] = read(prefix + name);
    return values;
  }

 protected:
  ~SavedValues() = default;
};

/// A saved `CollectedState`, as one rank is to take it up. Whatever a reader throws gets the name of the file. Format 1
/// looks the same, with the names that docs/checkpoints.md lists for it.
class SavedState {
 public:
  using Reader = c10::function_ref<void(SavedValues&)>;

  virtual const CheckpointSummary& summary() const = 0;
  /// How many ranks saved it.
  virtual int ranks() const = 0;
  /// The saved rank whose replica this rank goes on with: itself, or 0 if the ranks are `regrouped`.
  virtual int replica() const = 0;
  /// True if there are more or fewer ranks now, or if ranks that stepped apart now share a gradient. The saved weights
  /// are then known to be equal on all ranks.
  virtual bool regrouped() const = 0;

  /// One of the `summary().shard_size` shards of the replica's optimizer. Shard 0 is the one at this rank's place in
  /// its group, so a reader that stops once it has what it needs reads only that if the sharding has not changed.
  virtual void read_optimizer(std::int64_t shard, Reader reader) = 0;
  virtual void read_policies(Reader reader) = 0;
  /// The own values of any saved rank below `ranks()`. What a new or regrouped rank takes is the reader's choice.
  virtual void read_rank(int rank, Reader reader) = 0;

 protected:
  ~SavedState() = default;
};

/// CollectedState that has been read and checked, and waits to be installed. No method communicates. The `SavedState`
/// that it came from stays readable while it lives.
class PendingLoad {
 public:
  virtual ~PendingLoad() = default;
  /// Installs what runs code that is not ours, and so may still throw. The models' tensors are still the old ones.
  virtual void install_what_may_refuse() = 0;
  /// Called on all ranks if that threw on any, for any trainer. Takes back as much as had been done, maybe nothing.
  virtual void undo() = 0;
  /// Installs the rest, and must not refuse. The models hold the saved tensors by now, and buffers may have new shapes.
  virtual void install() = 0;
};

/// A trainer or a module. No method communicates, and but for `enter`, a throw on one rank becomes an error on all.
///
///   save: enter, refresh, tensors, collect
///   load: enter, refresh, sharing_size, tensors, read, and then the methods of `PendingLoad`
class Checkpointable {
 public:
  virtual ~Checkpointable() = default;

  /// Throws if no collective may start now, as inside a step. `what` names the user's call.
  virtual void enter(const char* what) = 0;
  /// Catches up with what the user has changed since the last step, and throws if that cannot be saved or loaded.
  virtual void refresh() = 0;
  virtual ModelTensors tensors() = 0;
  virtual CollectedState collect() = 0;

  /// How many consecutive ranks share the gradient of the step with this number, counted from 1.
  virtual std::int64_t sharing_size(std::int64_t step) const = 0;
  /// Reads and checks all but the models' tensors, and changes nothing. Null if there is nothing to install.
  virtual std::unique_ptr<PendingLoad> read(SavedState& saved) = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// The same on all ranks.
struct SaveOptions {
  /// Copies the state to the host's memory and returns, while a thread writes it.
  bool background = false;
  /// Keeps only a checksum of each parameter that needs no gradient. Loading checks the model's own against it.
  bool omit_frozen = false;
};

namespace detail {

/// Saves and loads one trainer, with whatever has joined it. It borrows the world and the trainer's state, and its
/// destructor uses neither: that only waits for a background save.
class Checkpointer {
 public:
  Checkpointer(World& world, Checkpointable& trainer);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  void add(const std::string& name, const Model& module);
  void add(const std::string& name, Checkpointer& trainer);

  // These are collectives. Each first waits for a background save, and throws if that failed.
  void save(const std::string& folder, const Values& extra, const SaveOptions& options);
  std::optional<Values> resume(const std::string& folder);
  Values load(const std::string& folder);
  void wait_for_save();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/epochs.hpp
// The usual job: epochs or steps, with evaluation, checkpoints and logs. Only the pass over the data is a template.

#include <optional>
#include <string>

// ---- lockstep/data/sampler.hpp
// Which samples a rank sees, and in which order.

#include <ATen/ATen.h>
#include <torch/data/samplers/base.h>

#include <array>
#include <atomic>
#include <memory>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>
#include <vector>

// ---- lockstep/data/token_file.hpp
// Sequences of tokens from a file that need not fit in memory.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct TokenFileOptions {
  std::int64_t context = 0;     // Tokens in a sample. It must be given.
  std::int64_t stride = 0;      // Tokens from one sample's start to the next one's; 0 means `context`.
  std::int64_t vocabulary = 0;  // If given, a token of this value or more is an error.
  std::optional<at::ScalarType> type = std::nullopt;  // Of a file without a header; uint16 unless given.
};

/// A file of little-endian tokens: bare, as nanoGPT writes it, or after llm.c's header. Sample i is the `context`
/// tokens from i * stride on, and its targets lie one token later. Copies share the open file.
class TokenFile {
 public:
  TokenFile(const std::filesystem::path& path, TokenFileOptions options);

  std::int64_t tokens() const;
  std::int64_t samples() const;

  /// The inputs and the targets of those samples, each int64 of [samples, context]. Any thread may call this.
  std::array<at::Tensor, 2> batch(at::IntArrayRef samples) const;

 private:
  class Source;
  std::shared_ptr<const Source> source_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

struct SamplerOptions {
  std::int64_t batch_size = 1;  // On each rank.
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;  // Ends a pass once the rest cannot give every rank a full batch.
};

/// How far all ranks together have come. It means the same at any world size.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t sample = 0;

  bool operator==(const Position&) const = default;
};

namespace detail {

/// Rounds up, and cannot overflow.
constexpr std::int64_t divide_up(std::int64_t items, std::int64_t each) {
  return items > 0 ? (items - 1) / each + 1 : 0;
}

/// What the copies of a sampler share.
struct SamplerState {
  struct Cursor {
    Position next;           // Where the next pass starts.
    Position pass;           // Where the latest one started.
    std::int64_t taken = 0;  // How many of its samples a loader has asked for.
    std::int64_t passes_since_seek = 0;
  };

  /// How many samples `shard` has in a pass from `start`.
  std::int64_t shard_size(int shard, Position start) const;
  /// Up to `most` of those samples, from the one numbered `from` on.
  std::vector<std::int64_t> indices(int shard, Position start, std::int64_t from, std::int64_t most) const;
  void check_rows(std::int64_t rows) const;

  int rank = 0;
  int ranks = 1;
  std::int64_t samples = 0;
  SamplerOptions options;
  at::Tensor cumulative_weights;  // Undefined unless the sampler is weighted.

  Cursor cursor;
  std::atomic<std::int64_t> generator_epoch{0};  // A loader's workers read it.
  std::atomic<bool> shard_was_listed{false};     // The user may then have made batches in the sampler's order.
  int loans = 0;
  StepResult fit_result;  // What the last `fit` returned, for one that finds nothing left to do.
};

/// While it lives, others may make passes with the sampler. The pass that was under way then goes on as it was.
class SamplerLoan {
 public:
  explicit SamplerLoan(SamplerState& state) : state_(state), cursor_(state.cursor) { ++state.loans; }
  SamplerLoan(const SamplerLoan&) = delete;
  SamplerLoan& operator=(const SamplerLoan&) = delete;
  ~SamplerLoan() {
    state_.cursor = cursor_;
    --state_.loans;
  }

 private:
  SamplerState& state_;
  SamplerState::Cursor cursor_;
};

}  // namespace detail

/// Each epoch's order is a pure function of the seed and the epoch, and rank r of R takes every R-th sample of it from
/// the r-th on. Nothing is padded, and nothing is dropped unasked. Every pass moves on to the next epoch by itself.
///
/// Copies share their position, so the one that you keep steers the one that a loader took.
class Sampler : public torch::data::samplers::Sampler<> {
 public:
  Sampler(const World& world, std::int64_t samples, SamplerOptions options = {});
  Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options = {});
  // A move copies, so a sampler that was moved into a loader still steers it.
  Sampler(const Sampler&) = default;
  Sampler& operator=(const Sampler&) = default;

  /// Draws with replacement, sample i with a probability proportional to `weights[i]`. An epoch has as many draws as
  /// there are weights.
  static Sampler weighted(const World& world, const at::Tensor& weights, SamplerOptions options = {});

  std::int64_t samples() const { return state_->samples; }
  const SamplerOptions& options() const { return state_->options; }

  /// This rank's samples in `epoch`, in order.
  std::vector<std::int64_t> shard(std::int64_t epoch) const;

  /// Where the next pass starts.
  Position position() const { return state_->cursor.next; }
  void seek(Position position);

  /// Where the latest pass stands once every rank has trained on `batches` of it, however far a loader has read ahead.
  Position position_after(std::int64_t batches) const;

  /// How many batches the next pass has on this rank.
  std::int64_t batches_left() const;

  /// A CPU generator for augmenting one sample. It depends only on the seed, the latest pass's epoch and `sample`, and
  /// so not on which worker or rank asks, or when. Any thread may call this.
  at::Generator generator(std::size_t sample) const;

  /// The next pass over tensors with a row for each sample: a sized range-v3 view of `std::array<Tensor, N>`.
  template <std::convertible_to<at::Tensor>... Tensors>
  auto batches(const Tensors&... tensors) {
    return batches(std::array<at::Tensor, sizeof...(Tensors)>{tensors...});
  }

  template <std::size_t N>
  auto batches(const std::array<at::Tensor, N>& tensors) {
    for (const at::Tensor& tensor : tensors)
      state_->check_rows(tensor.defined() && tensor.dim() > 0 ? tensor.size(0) : 0);
    return next_pass([tensors](const std::vector<std::int64_t>& indices) {
      const at::Tensor rows = at::tensor(indices, at::kLong);
      std::array<at::Tensor, N> chosen;
      for (std::size_t i = 0; i < N; ++i) chosen[i] = tensors[i].index_select(0, rows.to(tensors[i].device()));
      return chosen;
    });
  }

  /// The next pass over a token file, as pairs of inputs and targets.
  template <std::same_as<TokenFile> Tokens>
  auto batches(const Tokens& tokens) {
    state_->check_rows(tokens.samples());
    return next_pass([tokens](const std::vector<std::int64_t>& indices) { return tokens.batch(indices); });
  }

  // What a torch::data loader calls.

  void reset(std::optional<std::size_t> samples = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  /// The library's own way in.
  friend detail::SamplerState& state_of(const Sampler& sampler) { return *sampler.state_; }

  template <class Fetch>
  auto next_pass(const Fetch& fetch) {
    const std::int64_t count = batches_left();
    reset();
    const auto batch = [fetch, state = state_, start = state_->cursor.pass](std::int64_t index) {
      const std::int64_t size = state->options.batch_size;
      return fetch(state->indices(state->rank, start, index * size, size));
    };
    return ranges::views::transform(ranges::views::iota(std::int64_t{0}, count), batch);
  }

  std::shared_ptr<detail::SamplerState> state_;
};

namespace detail {

/// One pass over `data`: an array of tensors, a token file, a function that returns batches, or a loader.
template <class Data>
decltype(auto) pass_over(Sampler& sampler, Data& data) {
  if constexpr (requires { std::tuple_size<std::remove_cv_t<Data>>::value; } ||
                std::convertible_to<Data&, at::Tensor> || std::same_as<std::remove_cv_t<Data>, TokenFile>) {
    return sampler.batches(data);
  } else if constexpr (std::invocable<Data&>) {
    return data();
  } else {
    return (data);
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/fit_options.hpp
// What a long run does besides stepping.

#include <cstdint>
#include <functional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

// The bits of a request.
inline constexpr unsigned save_request = 1;
inline constexpr unsigned stop_request = 2;
inline constexpr unsigned signal_request = 4;

}  // namespace detail

/// What `FitOptions::on_step` sees, and how it steers the run. Stopping saves, if there is a checkpoint folder.
class FitStep {
 public:
  FitStep(std::int64_t steps, Position position, const StepResult& result, unsigned& at_once, unsigned& requested)
      : steps_(steps), position_(position), result_(result), at_once_(at_once), requested_(requested) {}

  /// The trainer's steps so far, this one included.
  std::int64_t steps() const { return steps_; }
  Position position() const { return position_; }
  const StepResult& result() const { return result_; }

  /// These take effect when the callback returns, so every rank must call them at the same step.
  void save() { at_once_ |= detail::save_request; }
  void stop() { at_once_ |= detail::stop_request; }

  /// One rank may call these alone. All obey after the next step at which they meet.
  void request_save() { requested_ |= detail::save_request; }
  void request_stop() { requested_ |= detail::stop_request; }

 private:
  std::int64_t steps_;
  Position position_;
  const StepResult& result_;
  unsigned& at_once_;
  unsigned& requested_;
};

struct FitOptions {
  std::int64_t epochs = 1;
  std::string checkpoint = {};                // A folder to resume from, and to save to after each epoch.
  std::int64_t save_every = 0;                // Also save after every so many steps.
  std::function<StepResult()> evaluate = {};  // Called on every rank after each epoch.
  std::string log = {};                       // A file for JSON Lines.
  bool progress = true;
  std::string tensorboard = {};  // A folder for event files.

  std::int64_t steps = 0;           // If given, train until the trainer has taken so many, and ignore `epochs`.
  std::int64_t evaluate_every = 0;  // If given, evaluate after every so many steps and at the end, not by epochs.

  SaveOptions save = {};         // For every save. `fit` waits for one in the background before it returns.
  std::int64_t keep_last = 0;    // If given, each save gets a folder of its own, and so many are kept.
  bool keep_best = false;        // Also save to `checkpoint`/best whenever `monitor` improves.
  std::int64_t patience = 0;     // If given, stop after so many evaluations in a row at which it does not.
  std::string monitor = "loss";  // The evaluation's loss, or one of its metrics.
  bool maximize = false;
  double min_delta = 0;  // An improvement beats the best value by more than this.

  std::function<void(FitStep&)> on_step = {};  // Called on every rank after each step.
  bool save_on_signal = false;                 // SIGTERM or SIGUSR1 to any rank makes all save and stop.
  std::function<void()> on_signal = {};        // Called on every rank if one did, once the checkpoint is written.
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/metrics_log.hpp
// Metrics as JSON Lines.

#include <map>
#include <optional>
#include <string>
#include <string_view>

// ---- lockstep/support/file.hpp
// File descriptors, and writes that survive a kill or a power cut.

#include <fcntl.h>
#include <sys/stat.h>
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
  int release() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// An open file whose errors name its path.
class File {
 public:
  File(std::string path, int flags, mode_t permissions = 0666)
      : path_(std::move(path)), file_(::open(path_.c_str(), flags | O_CLOEXEC, permissions)) {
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

  /// As `read`, from `offset` on, and without moving in the file.
  std::size_t read_at(std::size_t offset, char* into, std::size_t bytes) const {
    std::size_t done = 0;
    while (done < bytes) {
      const ssize_t got = ::pread(file_.get(), into + done, bytes - done, static_cast<off_t>(offset + done));
      if (got == 0) break;
      if (got < 0 && errno != EINTR) refuse("read");
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return done;
  }

  /// The whole file, or its first `most` bytes.
  std::string contents(std::size_t most) const {
    std::string bytes(size() < most ? size() : most, '\0');
    bytes.resize(read_at(0, bytes.data(), bytes.size()));
    return bytes;
  }

  struct stat status() const {
    struct stat found{};
    if (::fstat(file_.get(), &found) != 0) refuse("examine");
    return found;
  }

  std::size_t size() const { return static_cast<std::size_t>(status().st_size); }
  int descriptor() const { return file_.get(); }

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

  /// Ends a write. NFS and quotas may report that it failed only when the file is closed.
  void sync_and_close() {
    sync();
    if (::close(file_.release()) != 0 && errno != EINTR) refuse("write");
  }

 private:
  [[noreturn]] void refuse(const char* action) const {
    fail({"cannot ", action, " ", path_, ": ", last_system_error()});
  }

  std::string path_;
  Descriptor file_;
};

/// Those of the file, for a new one that takes its place, or the usual ones if there is none.
inline mode_t permissions_of(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? status.st_mode & 0777U : 0666U;
}

/// Gives `draft`, which `sync_and_close` has ended, its final name, atomically and durably. Both lie in one folder.
/// It takes the permissions of the file that it replaces.
inline void publish(const std::string& draft, const std::string& path) {
  struct stat replaced{};
  if (::stat(path.c_str(), &replaced) == 0) ::chmod(draft.c_str(), replaced.st_mode & 0777U);
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail({"cannot write ", path, ": ", last_system_error()});
  const std::size_t slash = path.rfind('/');
  File(slash == std::string::npos ? "." : path.substr(0, slash + 1), O_RDONLY).sync();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Rank 0 appends one JSON object for each `write`. It never communicates, but it does read values from a GPU.
class MetricsLog {
 public:
  /// Makes the file's folder if it is missing.
  MetricsLog(const World& world, const std::string& path);

  /// `more` joins the result's metrics. A name of it that a metric has taken gains an underscore.
  void write(std::int64_t steps, const StepResult& result, std::string_view phase = "train",
             const std::map<std::string, double>& more = {});

  /// For a run that has resumed at `steps`: moves the later steps at the log's end to PATH.discarded.
  void rewind(std::int64_t steps);

 private:
  std::string path_;
  std::optional<detail::File> file_;
  bool has_written_ = false;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/progress.hpp
// A progress bar.

#include <chrono>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Prints on rank 0's standard output: a bar on a terminal, and otherwise a plain line every few seconds. It never
/// communicates, and reads a value from a GPU only when it prints.
class Progress {
 public:
  /// `total` is the step at which the run ends, or 0 if that is unknown. `unit` is what the loss counts.
  explicit Progress(const World& world, std::int64_t total = 0, const std::string& unit = "samples");
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { finish(); }

  void update(std::int64_t steps, const StepResult& result, std::optional<double> rate = std::nullopt);

  /// Prints a line of your own, without tearing the bar.
  void print(const std::string& line);

  /// Ends the bar's line.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  [[gnu::cold]] void show(std::int64_t steps, const StepResult& result, std::optional<double> rate);
  static void write(const char* words);

  bool prints_;
  int ranks_;
  std::int64_t total_;
  std::string unit_;
  bool terminal_;
  bool line_open_ = false;
  std::int64_t first_step_ = -1;
  double count_ = 0;
  Clock::time_point start_;
  Clock::time_point shown_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/tensorboard.hpp
// Metrics as TensorBoard's event files.

#include <map>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Rank 0 writes a new event file into `folder`, which TensorBoard shows as one run. It never communicates, but it does
/// read values from a GPU.
class TensorBoardLog {
 public:
  /// `steps` is where this run starts or resumes. TensorBoard hides what the folder's older files have beyond it.
  TensorBoardLog(const World& world, const std::string& folder, std::int64_t steps = 0);

  /// Writes the scalars `loss`, `grad_norm` and `metrics/NAME`, and `more` under their own names.
  void write(std::int64_t steps, const StepResult& result, const std::map<std::string, double>& more = {});

 private:
  std::optional<detail::File> file_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/loop/windows.hpp
// Cutting batches into windows, so that every rank takes the same number of steps.

#include <iterator>
#include <memory>
#include <optional>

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

// ---- lockstep/step/runner.hpp
// All of a trainer that does not depend on its type. Nothing here is a template.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// ---- lockstep/step/passes.hpp
// A step's batches and its loss, with their types erased.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs the halves of a pass in place of the loss and of autograd. A trainer that has none compiles none.
class PassCapture {
 public:
  /// Calls a loss under the guards of a forward.
  using ForwardGuards = c10::function_ref<LossSum(c10::function_ref<LossSum()>)>;

  virtual ~PassCapture() = default;

  /// Returns whether it takes this step's passes.
  virtual bool begin_step() = 0;
  /// The result has no history, and is valid until the next forward.
  virtual LossSum forward(std::size_t batch, ForwardGuards guards) = 0;
  /// The gradient of `seed` times the total, by parameter, and undefined for an unused one. The tensors are dense, may
  /// be changed in place, and are valid until the next forward.
  virtual Tensors backward(double seed) = 0;
};

/// A window.
struct Passes {
  std::size_t count = 0;
  c10::function_ref<LossSum(std::size_t)> forward;
  PassCapture* capture = nullptr;
};

struct BatchContents {
  Tensors tensors;
  std::vector<std::int64_t> lengths;  // Of its arrays and vectors.
};

/// What tells one loss, on one type of batch, from another.
struct LossIdentity {
  const void* types = nullptr;
  std::uintptr_t function = 0;
  std::string_view bytes = {};
};

/// What capturing needs to know of a window, beyond its `Passes`.
struct BatchAccess {
  LossIdentity loss;
  c10::function_ref<BatchContents(std::size_t)> contents;
  /// The loss of a batch that has these tensors in place of its own.
  c10::function_ref<LossSum(std::size_t, const Tensors&)> forward;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/step/policy_handle.hpp
// A policy with its type erased, so that all which runs a step is compiled once.

#include <cstdint>
#include <vector>

// ---- lockstep/plan/plan.hpp
// A plan: the ops of a trainer's step, in order.

#include <span>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Entry : Op {
  static constexpr int trainer = -1;
  int owner = trainer;  // The position of the policy whose op it is.
};

using Plan = FixedList<Entry, 96>;
using Declarations = std::span<const Declaration>;

constexpr bool has_trait(Declarations policies, Trait trait) {
  for (const Declaration& policy : policies) {
    if (includes(policy.traits, trait)) return true;
  }
  return false;
}

constexpr bool is_averager(const Declaration& policy) {
  return policy.slot == Slot::sync && !includes(policy.traits, Trait::always_global);
}

constexpr bool has_averager(Declarations policies) {
  for (const Declaration& policy : policies) {
    if (is_averager(policy)) return true;
  }
  return false;
}

constexpr bool is_trainers_stage(Stage stage) {
  return stage == Stage::probe || stage == Stage::sweep || stage == Stage::measure || stage == Stage::vote ||
         stage == Stage::update || stage == Stage::all_gather || stage == Stage::average || stage == Stage::tick;
}

/// All that decides whether an op runs.
struct Regime {
  bool synchronizing = false;  // In `synchronize()`, and not in a step.
  bool local = false;
  bool round_end = false;
  bool skipped = false;
  bool rejoined = false;

  constexpr bool runs(const Op& op) const {
    if (op.stage == Stage::attach) return false;
    if (op.when == When::round_end) return round_end;
    if (op.when == When::rejoined) return rejoined;
    if (synchronizing) return false;
    if (op.when == When::local_step) return local;
    return op.when == When::always || !skipped;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Each function takes `policy` first, and is null if the policy lacks it.
struct PolicyHandle {
  void* policy = nullptr;
  const char* name = "";  // Empty for what is the default anyway.

  void (*fields)(void*, Fields&) = nullptr;
  void (*configure)(void*, StepSettings&) = nullptr;
  void (*run)(void*, Stage, const Step&) = nullptr;
  void (*unwind)(void*) = nullptr;
  Values (*save)(void*, const Step&) = nullptr;
  void (*load)(void*, const Step&, const Values&) = nullptr;

  // A Codec's.
  void (*reduce)(void*, const Step&, const NamedTensors&) = nullptr;
  void (*conclude)(void*, bool) = nullptr;
  BucketCodecHandle bucket_codec = {};

  // An Averager's.
  std::int64_t (*sharing)(const void*, std::int64_t) = nullptr;
  std::int64_t (*next_meeting)(const void*, std::int64_t) = nullptr;
  bool (*average)(void*, const Step&) = nullptr;
  void (*synchronize)(void*, const Step&) = nullptr;
};

/// All that a Trainer's type stands for.
struct Blueprint {
  const Plan* plan = nullptr;
  Trait traits = Trait::none;
  std::vector<PolicyHandle> policies = {};  // By `Entry::owner`.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/step/timing.hpp
// Where a trainer's time goes.

#include <array>
#include <cstdint>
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

}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

namespace detail {

class Checkpointable;

class Runner {
 public:
  /// Fetches this rank's next batch for the function that goes with it, or returns false at the end.
  using ReadBatch = c10::function_ref<bool()>;

  /// A collective. Any rank's error is thrown on all. It borrows the world, the optimizers and the blueprint's
  /// policies.
  Runner(World& world, const std::vector<Role>& roles, const Optimizers& optimizers, Blueprint blueprint);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  // These are the Trainer's methods of the same names.
  StepResult step(Passes passes);
  StepResult step(Passes passes, const BatchAccess& access);  // With `Trait::captures_passes`.
  void synchronize();
  void verify();
  bool in_sync() const;
  const Timing& timing() const;
  std::string describe() const;

  /// It refers to this runner.
  std::shared_ptr<Checkpointable> checkpointable();

  World& world() const;
  /// Steps so far, skipped ones too.
  std::int64_t steps() const;
  /// The most batches that the next step takes on each rank.
  std::int64_t window_size();
  /// How many more steps, the next one included, until all ranks have next met. It is 1 before a global step.
  std::int64_t steps_to_meeting() const;
  /// That of the optimizer's first group, if it has one.
  std::optional<double> learning_rate() const;

  /// Throws, naming `what`, inside a loss or a step, or once the world has failed.
  void enter(const char* what) const;

  // Collectives over all ranks. Ranks that differ in `purpose`, trainer or step get an error.

  bool any(bool flag, const char* purpose);
  std::vector<std::int64_t> gather(std::int64_t number, const char* purpose);
  /// Throws on every rank, with `complaint` and the first difference, unless all have the same facts.
  void agree(const Strings& facts, const char* purpose, const char* complaint);
  /// If `work` throws on any rank, this throws on all, and the world still works.
  void run_on_all_ranks(const char* purpose, c10::function_ref<void()> work);

  /// Calls `forward` after each successful `read`: in eval mode, without gradients and under the trainer's autocast.
  /// Ranks may have different numbers of batches.
  void infer(const char* what, ReadBatch read, c10::function_ref<void()> forward);
  /// As `infer`, and returns the means over all ranks' batches.
  StepResult evaluate(ReadBatch read, c10::function_ref<LossSum()> loss);
  /// Calls `step`, which takes one step and fills in its result, until it returns false. Returns the last result, with
  /// the loss, the metrics and the count of all steps that were not skipped.
  StepResult mean_over_steps(c10::function_ref<bool(StepResult&)> step);

  /// Requests are flags that one rank raises and all obey. They travel with a step's counts, at no extra collective.
  static constexpr unsigned request_bits = 4;
  /// Sets this rank's requests, for the next step only.
  void raise_requests(unsigned requests);
  /// The union of the requests that all ranks raised for the last step. It is empty, on all ranks, if they did not all
  /// share that step's counts.
  std::optional<unsigned> agreed_requests() const;

 private:
  std::shared_ptr<TrainerParts> parts_;
  std::shared_ptr<PassCapture> capture_;
  unsigned raised_requests_ = 0;
  bool shared_with_all_ = false;  // The last step.
};

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// How many batches this rank has, as far as that is known.
struct PassLength {
  std::optional<std::int64_t> batches = std::nullopt;
  bool exact = false;  // Otherwise there may be fewer.
};

/// When a pass ends. The ranks ask each other as seldom as they can.
class PassEnd {
 public:
  /// With an exact length, the ranks agree now and never again.
  PassEnd(Runner& runner, PassLength length);

  /// Of a sized pass.
  std::size_t windows() const;
  bool reached() const { return longest_ && given_ >= *longest_; }
  std::int64_t batches_so_far() const { return given_; }

  /// Whether there is another step, given whether this rank has a batch for it.
  bool goes_on(bool has_batch);

 private:
  Runner* runner_;
  bool exact_;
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
    State(Runner& runner, Source&& source, PassLength expected)
        : runner_(runner), source_(std::forward<Source>(source)), expected_(expected), end_(runner, length()) {}

    const PassEnd& pass_end() const { return end_; }

    /// A second pass starts afresh, as it does over the source itself.
    void restart() {
      if (!reader_) return;
      reader_.reset();
      end_ = PassEnd(runner_, length());
      filled_ = ended_ = false;
    }

    /// Null at the end.
    Item* current() {
      if (!filled_ && !ended_) fill();
      return ended_ ? nullptr : &window_;
    }

    void advance() { filled_ = current() == nullptr; }

    void discard_rest() {
      while (reader_ && reader_->read()) continue;
    }

   private:
    PassLength length() {
      const auto size = size_of(source_);
      return size ? PassLength{size, true} : expected_;
    }

    void fill() {
      window_.clear();
      if (!reader_) reader_.emplace(iterable(source_));
      ended_ = end_.reached();
      if (ended_) return;
      for (std::int64_t room = runner_.window_size(); room > 0; --room) {
        auto batch = reader_->read();
        if (!batch) break;
        window_.push_back(std::move(*batch));
      }
      filled_ = true;
      ended_ = !end_.goes_on(!window_.empty());
    }

    Runner& runner_;
    Source source_;
    PassLength expected_;
    PassEnd end_;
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

  /// `expected` is for a source that does not know its own size.
  Windows(Runner& runner, Source&& source, PassLength expected = {})
      : state_(std::make_shared<State>(runner, std::forward<Source>(source), expected)) {}

  Iterator begin() const {
    state_->restart();
    return {state_.get()};
  }
  std::default_sentinel_t end() const { return {}; }

  /// The same on all ranks.
  std::size_t size() const
    requires ranges::sized_range<Range&>
  {
    return state_->pass_end().windows();
  }

  /// How many batches the windows so far had room for.
  std::int64_t batches_so_far() const { return state_->pass_end().batches_so_far(); }
  void discard_rest() const { state_->discard_rest(); }

 private:
  std::shared_ptr<State> state_;
};

/// Calls `step` on every window, and returns the means over the updates.
StepResult fit_pass(Runner& runner, const auto& windows, const auto& step) {
  auto next = windows.begin();
  return runner.mean_over_steps([&](StepResult& result) {
    if (next == windows.end()) return false;
    result = step(*next);
    ++next;
    return true;
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a pass tells the run that it belongs to.
class PassListener {
 public:
  /// `size` is how many batches the data says that it has. Returns how many to expect on this rank.
  virtual std::int64_t begin_pass(LoaderTraits loader, std::optional<std::int64_t> size) = 0;
  virtual void before_step() = 0;
  /// `batches` is how many a rank with enough data has had in this pass. Returns whether the pass goes on.
  virtual bool after_step(StepResult result, std::int64_t batches) = 0;

 protected:
  ~PassListener() = default;
};

/// The members of a trainer that depend on its policies or on the data.
struct FitCalls {
  c10::function_ref<void(PassListener&)> pass;
  c10::function_ref<void()> synchronize;
  c10::function_ref<void(const std::string&, const Values&)> save;
  c10::function_ref<std::optional<Values>(const std::string&)> resume;
  c10::function_ref<void()> wait_for_save;
};

[[gnu::cold]] StepResult run_fit(Runner& runner, Sampler& sampler, const FitOptions& options, const FitCalls& calls);

/// Returns the last evaluation, or else the last step's result.
StepResult fit_epochs(auto& trainer, Runner& runner, Sampler& sampler, auto& data, auto& loss,
                      const FitOptions& options) {
  const auto pass = [&](PassListener& listener) {
    auto&& batches = pass_over(sampler, data);
    const LoaderTraits loader = loader_traits_of(batches);
    const std::int64_t expected = listener.begin_pass(loader, size_of(batches));
    const Windows<decltype(batches)&> windows(runner, batches, {.batches = expected, .exact = loader.is_loader});
    for (auto&& window : windows) {
      listener.before_step();
      if (listener.after_step(trainer.step(window, loss), windows.batches_so_far())) continue;
      // A loader refuses another pass while its workers hold batches of this one.
      state_of(sampler).cursor.taken = sampler.samples();
      if (loader.is_loader) windows.discard_rest();
      break;
    }
  };
  const auto synchronize = [&] { trainer.synchronize(); };
  const auto save = [&](const std::string& folder, const Values& extra) { trainer.save(folder, extra, options.save); };
  const auto resume = [&](const std::string& folder) { return trainer.resume(folder); };
  const auto wait_for_save = [&] { trainer.wait_for_save(); };
  return run_fit(runner, sampler, options, {pass, synchronize, save, resume, wait_for_save});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/loop/predictions.hpp
// Passes that do not train.

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Holds one batch at a time for the runner, which does not know its type.
template <class Batches>
class BatchCursor {
 public:
  explicit BatchCursor(Batches& batches) : reader_(iterable(batches)) {}

  bool operator()() {
    batch_.reset();
    if (auto next = reader_.read()) batch_.emplace(std::move(*next));
    return batch_.has_value();
  }

  auto& batch() { return unwrap(*batch_); }

 private:
  Reader<Iterable<Batches>> reader_;
  std::optional<typename Reader<Iterable<Batches>>::Batch> batch_;
};

StepResult evaluate(Runner& runner, auto& batches, const auto& loss) {
  BatchCursor cursor(batches);
  return runner.evaluate(cursor, [&] { return loss(cursor.batch()); });
}

/// Throws on every rank unless the ranks' shards are disjoint and complete.
[[gnu::cold]] void check_sampler_for_predict(Runner& runner, const Sampler& sampler);

/// `outputs` are this rank's, batch by batch, for a whole pass in `epoch`.
[[gnu::cold]] at::Tensor gather_in_order(Runner& runner, const Sampler& sampler, std::int64_t epoch,
                                         LoaderTraits loader, const std::vector<at::Tensor>& outputs);

/// One whole pass, which leaves the sampler as it was, even in the middle of another.
at::Tensor predict(Runner& runner, Sampler& sampler, auto& data, const auto& forward) {
  check_sampler_for_predict(runner, sampler);
  const SamplerLoan loan(state_of(sampler));
  const std::int64_t epoch = sampler.position().epoch;
  sampler.seek({epoch, 0});
  std::vector<at::Tensor> outputs;
  auto&& batches = pass_over(sampler, data);
  BatchCursor cursor(batches);
  runner.infer("trainer.predict()", cursor, [&] { outputs.push_back(forward(cursor.batch())); });
  return gather_in_order(runner, sampler, epoch, loader_traits_of(batches), outputs);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/step/batch_tensors.hpp
// Finds the tensors in a batch, and puts others in their places.

#include <torch/data/example.h>

#include <array>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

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
  if (requires { T{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}; }) return 0;  // Too many.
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
  constexpr int count = field_count<T>();
  if constexpr (count == 1) {
    auto& [a] = batch;
    return std::tie(a);
  } else if constexpr (count == 2) {
    auto& [a, b] = batch;
    return std::tie(a, b);
  } else if constexpr (count == 3) {
    auto& [a, b, c] = batch;
    return std::tie(a, b, c);
  } else if constexpr (count == 4) {
    auto& [a, b, c, d] = batch;
    return std::tie(a, b, c, d);
  } else if constexpr (count == 5) {
    auto& [a, b, c, d, e] = batch;
    return std::tie(a, b, c, d, e);
  } else if constexpr (count == 6) {
    auto& [a, b, c, d, e, f] = batch;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (count == 7) {
    auto& [a, b, c, d, e, f, g] = batch;
    return std::tie(a, b, c, d, e, f, g);
  } else if constexpr (count == 8) {
    auto& [a, b, c, d, e, f, g, h] = batch;
    return std::tie(a, b, c, d, e, f, g, h);
  } else if constexpr (count == 9) {
    auto& [a, b, c, d, e, f, g, h, i] = batch;
    return std::tie(a, b, c, d, e, f, g, h, i);
  } else if constexpr (count == 10) {
    auto& [a, b, c, d, e, f, g, h, i, j] = batch;
    return std::tie(a, b, c, d, e, f, g, h, i, j);
  }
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

// ---- lockstep/step/composition.hpp
// A list of policies: its declarations, its first fault, its models and its objects.

#include <array>
#include <concepts>
#include <tuple>
#include <type_traits>

// ---- lockstep/plan/rules.hpp
// Which policies can be combined. Each rule has a name, and a fault with its message.

// ---- lockstep/plan/builder.hpp
// From the policies' declarations to their plan. It knows stages, facts and traits, and no algorithm.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The ops that the trainer runs itself, as far as the policies call for them.
constexpr FixedList<Op, 8> trainers_ops(Declarations policies) {
  bool needs_norm = false;
  bool may_disagree = false;
  for (const Declaration& policy : policies) {
    for (const Op& op : policy.ops) {
      needs_norm = needs_norm || includes(op.needs, Fact::norm);
      may_disagree = may_disagree || includes(op.takes, Fact::agreement);
    }
  }
  const bool shards = has_trait(policies, Trait::shards);
  const Scope sharing = has_averager(policies) ? Scope::sharing : Scope::world;

  FixedList<Op, 8> ops{{.op = "sweep",
                        .stage = Stage::sweep,
                        .scope = sharing,
                        .gives = Fact::gradient,
                        .takes = Fact::first_gradient,
                        .may_skip = true,
                        .meaning = "a pass on each batch; divide the summed gradient by the summed counts"},
                       {.op = "update",
                        .stage = Stage::update,
                        .when = When::unless_skipped,
                        .needs = Fact::gradient | Fact::true_weights | Fact::agreement,
                        .takes = shards ? Fact::gradient | Fact::whole_weights : Fact::none,
                        .meaning = "step the optimizer"},
                       {.op = "tick", .stage = Stage::tick, .gives = Fact::new_clock, .meaning = "advance the clock"}};
  if (needs_norm) {
    ops.push_back({.op = "measure",
                   .stage = Stage::measure,
                   .scope = shards ? Scope::shards : Scope::rank,
                   .needs = Fact::gradient,
                   .gives = Fact::norm,
                   .meaning = "take the gradient's norm"});
  }
  if (may_disagree) {
    ops.push_back({.op = "vote",
                   .stage = Stage::vote,
                   .scope = sharing,
                   .when = When::unless_skipped,
                   .gives = Fact::agreement,
                   .may_skip = true,
                   .meaning = "skip if any rank vetoes"});
  }
  if (shards) {
    ops.push_back({.op = "all_gather",
                   .stage = Stage::all_gather,
                   .scope = Scope::shards,
                   .when = When::unless_skipped,
                   .gives = Fact::whole_weights,
                   .meaning = "exchange the updated shards"});
  }
  if (has_averager(policies)) {
    ops.push_back({.op = "average",
                   .stage = Stage::average,
                   .scope = Scope::world,
                   .when = When::round_end,
                   .needs = Fact::true_weights | Fact::whole_weights,
                   .meaning = "bring the ranks' weights together"});
  }
  return ops;
}

constexpr Plan build_plan(Declarations policies) {
  const auto own = trainers_ops(policies);
  Plan plan;
  for (int number = 0; number <= static_cast<int>(Stage::rejoin); ++number) {
    const auto stage = static_cast<Stage>(number);
    for (const Op& op : own) {
      if (op.stage == stage) plan.push_back({op});
    }
    for (std::size_t owner = 0; owner < policies.size(); ++owner) {
      for (const Op& op : policies[owner].ops) {
        if (op.stage == stage)
          plan.push_back({op, is_trainers_stage(stage) ? Entry::trainer : static_cast<int>(owner)});
      }
    }
  }
  return plan;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/plan/checker.hpp
// Judges a plan, whoever wrote its ops, by following what they need, give and take through every course of a step.

// ---- lockstep/plan/fault.hpp
// Why a trainer does not compile, and the one error for each reason.

#include <cstdint>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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
  fields_missing,
  op_without_run,
  not_a_codec,
  not_an_averager,
  slot_undeclared,
  policy_repeated,
  // Seen in the declarations.
  two_models,
  slot_taken,
  bad_argument,  // The policy has its own message.
  sharded_local,
  captured_cross_rank,
  stage_closed,
  // Seen in the plan.
  need_unmet,
  collective_may_be_skipped,
  skip_out_of_place,
  left_undone,
  // Seen in the use of a trainer.
  no_model,
  stray_setting,
  setting_repeated,
  setting_missing,
  loss_signature,
  batch_for_window,
  batch_not_tensors,
  absent_policy,
};

/// Instantiating this with a fault gives the one error for it.
template <Fault F>
struct Report {
  static_assert(F != Fault::unknown_type,
                "lockstep: this type is neither a model nor a policy. Write a module holder, a shared_ptr to a module, "
                "a torch::jit::Module, a lockstep policy, or a type with `static constexpr lockstep::Hooks hooks` or "
                "`static constexpr lockstep::Declaration declaration`.");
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
                "before_update, after_step, save, load, configure and unwind.");
  static_assert(F != Fault::hook_undeclared,
                "lockstep: a policy defines a hook that its `hooks` does not name. Add it, as in "
                "`hooks{.after_step = true}`.");
  static_assert(F != Fault::hook_signature,
                "lockstep: a hook has the wrong signature. Write `bool before_update(const Step&)` (or void), `void "
                "after_step(const Step&)`, `void configure(StepSettings&)`, `void unwind()`, and both or neither of "
                "`Values save(const Step&)` and `void load(const Step&, const Values&)`.");
  static_assert(F != Fault::fields_missing,
                "lockstep: a policy with a declaration and data members must list its settings. Write `void "
                "fields(Fields& field)`, even if it lists none.");
  static_assert(F != Fault::op_without_run,
                "lockstep: a policy declares an op that it cannot run. Write `void run(At<Stage::NAME>, const Step&)` "
                "for the op's stage.");
  static_assert(F != Fault::not_a_codec,
                "lockstep: a policy in the wire slot must be a codec. Write `void reduce(const Step&, const "
                "NamedTensors&)` and `void conclude(bool applied)`, or a BucketCodec's encode and decode.");
  static_assert(F != Fault::not_an_averager,
                "lockstep: a policy in the sync slot must be an Averager. Write `std::int64_t sharing(std::int64_t) "
                "const`, `std::int64_t next_meeting(std::int64_t) const`, `bool average(const Step&)` and `void "
                "synchronize(const Step&)`.");
  static_assert(F != Fault::slot_undeclared,
                "lockstep: a codec or an Averager is called only from its slot. Write `.slot = Slot::wire` or `.slot = "
                "Slot::sync` in its declaration.");
  static_assert(F != Fault::policy_repeated, "lockstep: a policy is listed twice. Write it once.");
  static_assert(F != Fault::two_models, "lockstep: models train under one guard. Write one Wrapped<M1, M2>.");
  static_assert(F != Fault::slot_taken,
                "lockstep: two policies take the same slot, as SyncEvery and LocalSGD do, or SAM and GlobalSAM. Keep "
                "one of them.");
  static_assert(F != Fault::sharded_local,
                "lockstep: Sharded cannot be combined with a policy whose ranks step apart, such as LocalSGD. Write "
                "HybridSharded, which shards within that policy's groups.");
  static_assert(F != Fault::captured_cross_rank,
                "lockstep: Capture cannot be combined with CrossRankLoss, since a replay would skip the loss's "
                "exchanges. Keep one of them.");
  static_assert(
      F != Fault::stage_closed,
      "lockstep: a policy has an op at one of the trainer's own stages, or two at one stage. Write one op for "
      "each stage, and use a neighbour such as Stage::after_update.");
  static_assert(F != Fault::need_unmet,
                "lockstep: an op needs a fact that does not hold at its stage in every step. Move it to a stage where "
                "it does, or give back what an earlier op takes.");
  static_assert(F != Fault::collective_may_be_skipped,
                "lockstep: an op communicates beyond the sharing ranks unless the step is skipped, which the other "
                "ranks cannot know. Write When::always.");
  static_assert(F != Fault::skip_out_of_place,
                "lockstep: a step can be skipped only between its sweep and its update. Write Stage::skip.");
  static_assert(F != Fault::left_undone,
                "lockstep: an op takes a fact that some step never gets back, as when a skip leaves the weights "
                "perturbed. Add an op that gives it, with When::always.");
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
  static_assert(F != Fault::batch_not_tensors,
                "lockstep: with Capture, a batch holds only tensors, since a replay would not see anything else. Write "
                "a tensor, or an array, vector, pair, tuple, torch::data::Example or plain struct (up to 10 fields, no "
                "base class) of them.");
  static_assert(F != Fault::absent_policy,
                "lockstep: the trainer does not have this policy. Write policy<P>() with P as Trainer<...> lists it.");
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One course that a step can take.
struct Course {
  Regime regime;               // At its start.
  std::size_t skipped_at = 0;  // The position of the op that skips the step; past the end if none does.
  bool rejoins = false;        // Whether averaging leaves the ranks equal.
};

/// What holds between steps.
inline constexpr Fact facts_at_rest = Fact::true_weights | Fact::whole_weights | Fact::agreement;

/// Whether all ranks that the op involves know if it runs. Only the sharing ranks know of their skip.
constexpr bool participants_agree(const Op& op, const Regime& regime) {
  const bool beyond_sharing = op.scope == Scope::world || op.scope == Scope::peers;
  return !(beyond_sharing && regime.local && op.when == When::unless_skipped);
}

constexpr Fault follow(const Plan& plan, const Course& course) {
  Regime regime = course.regime;
  Fact facts = facts_at_rest;
  for (std::size_t position = 0; position < plan.size(); ++position) {
    const Entry& op = plan[position];
    if (!regime.runs(op)) continue;
    if (!includes(facts, op.needs)) return Fault::need_unmet;
    if (!participants_agree(op, regime)) return Fault::collective_may_be_skipped;
    if (op.may_skip && (op.stage < Stage::sweep || op.stage >= Stage::update)) return Fault::skip_out_of_place;

    facts = static_cast<Fact>(static_cast<unsigned>(facts) & ~static_cast<unsigned>(op.takes)) | op.gives;
    // An op that takes the agreement only casts a veto, and the skip happens at the vote.
    if (position == course.skipped_at && op.may_skip && !includes(op.takes, Fact::agreement)) regime.skipped = true;
    if (regime.skipped) facts = facts | Fact::agreement;  // A veto can change nothing any more.
    if (op.stage == Stage::average) regime.rejoined = course.rejoins;
  }
  if (!includes(facts, facts_at_rest)) return Fault::left_undone;
  return regime.synchronizing || includes(facts, Fact::new_clock) ? Fault::none : Fault::left_undone;
}

/// The first flaw in any course: global and local steps, with each possible skip, and `synchronize()`.
constexpr Fault first_flaw(const Plan& plan, bool has_averager) {
  constexpr std::array<Course, 5> courses{{{},
                                           {.regime = {.local = true}},
                                           {.regime = {.local = true, .round_end = true}},
                                           {.regime = {.local = true, .round_end = true}, .rejoins = true},
                                           {.regime = {.synchronizing = true, .round_end = true}, .rejoins = true}}};
  for (std::size_t i = 0; i < (has_averager ? courses.size() : 1); ++i) {
    Course course = courses[i];
    for (course.skipped_at = 0; course.skipped_at <= plan.size(); ++course.skipped_at) {
      if (course.skipped_at < plan.size() && !plan[course.skipped_at].may_skip) continue;
      if (const Fault flaw = follow(plan, course); flaw != Fault::none) return flaw;
    }
  }
  return Fault::none;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

constexpr int count_in(Declarations policies, Slot slot) {
  int count = 0;
  for (const Declaration& policy : policies) count += policy.slot == slot ? 1 : 0;
  return count;
}

constexpr bool one_set_of_models(Declarations policies) { return count_in(policies, Slot::models) <= 1; }

constexpr bool one_policy_to_a_slot(Declarations policies) {
  for (const Declaration& policy : policies) {
    if (policy.slot != Slot::any && count_in(policies, policy.slot) > 1) return false;
  }
  return true;
}

constexpr bool arguments_are_valid(Declarations policies) {
  for (const Declaration& policy : policies) {
    if (!policy.valid) return false;
  }
  return true;
}

/// Ranks that hold the shards of one optimizer must share every gradient.
constexpr bool shards_step_together(Declarations policies) {
  return !(has_trait(policies, Trait::shards_world) && has_averager(policies));
}

/// Which ranks take part in a loss's exchanges is decided on the host, pass by pass.
constexpr bool captured_passes_stay_on_their_rank(Declarations policies) {
  return !(has_trait(policies, Trait::captures_passes) && has_trait(policies, Trait::cross_rank_loss));
}

/// A policy may ask for a probe, but no other stage of the trainer's is open to it, and none twice.
constexpr bool ops_keep_to_open_stages(Declarations policies) {
  for (const Declaration& policy : policies) {
    for (const Op& op : policy.ops) {
      if (is_trainers_stage(op.stage) && !(op.stage == Stage::probe && policy.slot == Slot::sweeps)) return false;
      for (const Op* other = policy.ops.begin(); other != &op; ++other) {
        if (other->stage == op.stage) return false;
      }
    }
  }
  return true;
}

constexpr Fault first_fault(Declarations policies) {
  if (!one_set_of_models(policies)) return Fault::two_models;
  if (!one_policy_to_a_slot(policies)) return Fault::slot_taken;
  if (!arguments_are_valid(policies)) return Fault::bad_argument;
  if (!shards_step_together(policies)) return Fault::sharded_local;
  if (!captured_passes_stay_on_their_rank(policies)) return Fault::captured_cross_rank;
  if (!ops_keep_to_open_stages(policies)) return Fault::stage_closed;
  return first_flaw(build_plan(policies), has_averager(policies));
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

// ---- lockstep/step/model_handles.hpp
// The models in a trainer's list of policies.

#include <concepts>
#include <functional>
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
class ModelHandles {
 public:
  template <class... Given>
    requires(sizeof...(Given) == sizeof...(Ms)) && (std::convertible_to<Given, typename Listed<Ms>::Handle> && ...)
  ModelHandles(Given... handles) : handles_(static_cast<typename Listed<Ms>::Handle>(std::move(handles))...) {}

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

/// Has `Handles` and `fault` if `T` stands for the trainer's models.
template <class T>
struct ModelList {};

template <class... Ms>
struct ModelList<Wrapped<Ms...>> {
  using Handles = ModelHandles<Ms...>;

  static constexpr Fault fault() {
    if ((BareModule<typename Listed<Ms>::Handle> || ...)) return Fault::module_not_holder;
    if (!(ModelHandle<typename Listed<Ms>::Handle> && ...)) return Fault::not_a_model;
    return (Listed<Ms>::frozen && ...) ? Fault::nothing_trained : Fault::none;
  }
};

template <ModelHandle M>
struct ModelList<M> : ModelList<Wrapped<M>> {};

template <class T>
concept StandsForModels = requires { ModelList<T>::fault(); };

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/step/policy_reader.hpp
// Reads a policy's type: its declaration, what is wrong with it, and its handle.

#include <c10/util/Type.h>

#include <concepts>
#include <type_traits>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class P>
concept Declared = requires { requires std::same_as<decltype(P::declaration), const Declaration>; };

template <class P>
concept NamesHooks = requires { typename std::bool_constant<Hooks(P::hooks).save>; };

/// Where a policy's declaration and functions are: in itself, or in its `Algorithm`.
template <class P>
struct BodyOf : std::type_identity<P> {};

template <class P>
  requires(!std::is_const_v<P>) && Declared<typename P::Algorithm>
struct BodyOf<P> : std::type_identity<typename P::Algorithm> {};

template <class P>
using Body = typename BodyOf<P>::type;

/// All below speaks of bodies.
template <class P>
concept Policy = std::is_class_v<P> && !std::is_const_v<P> && !ModelHandle<P> && (Declared<P> || NamesHooks<P>);

template <class P>
concept Vetoes = requires(P& policy, const Step& step) {
  { policy.before_update(step) } -> std::same_as<bool>;
};

template <class P>
concept HasFields = requires(P& policy, Fields& fields) {
  { policy.fields(fields) } -> std::same_as<void>;
};

/// What the policy wrote itself.
template <Policy P>
constexpr Declaration written_declaration() {
  Declaration written;
  if constexpr (Declared<P>) written = P::declaration;
  if constexpr (NamesHooks<P>) written.hooks = P::hooks;
  written.needs_settings = written.needs_settings || requires { requires P::needs_settings; };
  return written;
}

/// With an op for each hook that runs in a step.
template <Policy P>
constexpr Declaration full_declaration() {
  Declaration full = written_declaration<P>();
  if (full.hooks.before_update) {
    full.ops.push_back({.op = "before_update",
                        .stage = Stage::before_update,
                        .when = When::unless_skipped,
                        .needs = Fact::gradient | Fact::true_weights,
                        .takes = Vetoes<P> ? Fact::agreement : Fact::none,
                        .may_skip = Vetoes<P>,
                        .meaning = "call the hook"});
  }
  if (full.hooks.after_step) {
    full.ops.push_back(
        {.op = "after_step", .stage = Stage::after_step, .needs = Fact::new_clock, .meaning = "call the hook"});
  }
  return full;
}

/// Whether a member of each name exists, whatever its signature. A template or an overload has no address, but is
/// callable.
template <class P>
constexpr Hooks defined_hooks() {
  return {.before_update = requires { &P::before_update; } || requires(P& p, const Step& s) { p.before_update(s); },
          .after_step = requires { &P::after_step; } || requires(P& p, const Step& s) { p.after_step(s); },
          .save = requires { &P::save; } || requires(P& p, const Step& s) { p.save(s); },
          .load = requires { &P::load; } || requires(P& p, const Step& s, const Values& v) { p.load(s, v); },
          .configure = requires { &P::configure; } || requires(P& p, StepSettings& s) { p.configure(s); },
          .unwind = requires { &P::unwind; } || requires(P& p) { p.unwind(); }};
}

template <class P>
constexpr Hooks well_formed_hooks() {
  return {.before_update =
              Vetoes<P> || requires(P& p, const Step& s) { requires std::is_void_v<decltype(p.before_update(s))>; },
          .after_step = requires(P& p, const Step& s) { requires std::is_void_v<decltype(p.after_step(s))>; },
          .save = requires(P& p, const Step& s) { requires std::same_as<decltype(p.save(s)), Values>; },
          .load = requires(P& p, const Step& s, const Values& v) { requires std::is_void_v<decltype(p.load(s, v))>; },
          .configure = requires(P& p, StepSettings& s) { p.configure(s); },
          .unwind = requires(P& p) { p.unwind(); }};
}

template <Policy P>
constexpr Fault hook_fault() {
  const Hooks declared = written_declaration<P>().hooks;
  const Hooks defined = defined_hooks<P>();
  const Hooks well_formed = well_formed_hooks<P>();
  for (const auto hook :
       {&Hooks::before_update, &Hooks::after_step, &Hooks::save, &Hooks::load, &Hooks::configure, &Hooks::unwind}) {
    // A policy without a declaration may use these two names for members of its own.
    const bool reserved = Declared<P> || (hook != &Hooks::configure && hook != &Hooks::unwind);
    if (declared.*hook && !(defined.*hook)) return Fault::hook_missing;
    if (!(declared.*hook) && defined.*hook && reserved) return Fault::hook_undeclared;
    if (declared.*hook && !(well_formed.*hook)) return Fault::hook_signature;
  }
  return declared.save == declared.load ? Fault::none : Fault::hook_signature;
}

template <class P, std::size_t I>
inline constexpr Stage stage_of_op = written_declaration<P>().ops[I].stage;

template <class P, Stage S>
concept RunsAt = requires(P& policy, const Step& step) { policy.run(At<S>{}, step); };

template <class P>
using OpIndices = std::make_index_sequence<written_declaration<P>().ops.size()>;

template <class P, std::size_t... I>
constexpr bool runs_its_ops(std::index_sequence<I...>) {
  return ((is_trainers_stage(stage_of_op<P, I>) || RunsAt<P, stage_of_op<P, I>>) && ...);
}

template <Policy P>
constexpr Fault policy_fault() {
  const Declaration declared = written_declaration<P>();
  if (hook_fault<P>() != Fault::none) return hook_fault<P>();
  if (Declared<P> && !std::is_empty_v<P> && !HasFields<P>) return Fault::fields_missing;
  if (!runs_its_ops<P>(OpIndices<P>{})) return Fault::op_without_run;
  if (declared.slot == Slot::wire && !Codec<P> && !BucketCodec<P>) return Fault::not_a_codec;
  if (is_averager(declared) && !Averager<P>) return Fault::not_an_averager;
  if (declared.slot != Slot::wire && (Codec<P> || (Declared<P> && BucketCodec<P>))) return Fault::slot_undeclared;
  return !is_averager(declared) && Averager<P> ? Fault::slot_undeclared : Fault::none;
}

/// What messages and checkpoints know it by.
template <Policy P>
const char* policy_name() {
  if constexpr (written_declaration<P>().name != nullptr) {
    return P::declaration.name;
  } else if constexpr (
      requires { static_cast<const char*>(P::name); } && requires { typename std::bool_constant<P::name[0] != 0>; }) {
    return P::name;
  } else {
    static const std::string type = c10::demangle(typeid(P).name());
    return type.c_str();
  }
}

template <Stage S, class P>
void run_if_at(P& policy, Stage stage, const Step& step) {
  if constexpr (!is_trainers_stage(S)) {
    if (stage == S) policy.run(At<S>{}, step);
  }
}

template <Policy P, std::size_t... I>
void run_op([[maybe_unused]] P& policy, [[maybe_unused]] Stage stage, [[maybe_unused]] const Step& step,
            std::index_sequence<I...>) {
  constexpr Hooks hooks = written_declaration<P>().hooks;
  (run_if_at<stage_of_op<P, I>>(policy, stage, step), ...);
  if constexpr (hooks.before_update && Vetoes<P>) {
    if (stage == Stage::before_update && !policy.before_update(step)) step.skip();
  } else if constexpr (hooks.before_update) {
    if (stage == Stage::before_update) policy.before_update(step);
  }
  if constexpr (hooks.after_step) {
    if (stage == Stage::after_step) policy.after_step(step);
  }
}

inline PolicyHandle handle_of(None&) { return {}; }

template <Policy P>
PolicyHandle handle_of(P& policy) {
  constexpr Declaration declared = written_declaration<P>();
  PolicyHandle handle{.policy = &policy, .name = policy_name<P>()};
  handle.run = [](void* p, Stage stage, const Step& step) { run_op(*static_cast<P*>(p), stage, step, OpIndices<P>{}); };
  if constexpr (HasFields<P>) handle.fields = [](void* p, Fields& fields) { static_cast<P*>(p)->fields(fields); };
  if constexpr (declared.hooks.configure)
    handle.configure = [](void* p, StepSettings& settings) { static_cast<P*>(p)->configure(settings); };
  if constexpr (declared.hooks.unwind) handle.unwind = [](void* p) { static_cast<P*>(p)->unwind(); };
  if constexpr (declared.hooks.save) {
    handle.save = [](void* p, const Step& step) { return static_cast<P*>(p)->save(step); };
    handle.load = [](void* p, const Step& step, const Values& values) { static_cast<P*>(p)->load(step, values); };
  }
  if constexpr (declared.slot == Slot::wire && Codec<P>) {
    handle.reduce = [](void* p, const Step& step, const NamedTensors& terms) {
      static_cast<P*>(p)->reduce(step, terms);
    };
    handle.conclude = [](void* p, bool applied) { static_cast<P*>(p)->conclude(applied); };
  } else if constexpr (declared.slot == Slot::wire) {
    handle.bucket_codec = {&policy,
                           [](const void* p, const at::Tensor& values, double count) {
                             return static_cast<const P*>(p)->encode(values, count);
                           },
                           [](const void* p, const at::Tensor& code, const at::Tensor& values, double count) {
                             static_cast<const P*>(p)->decode(code, values, count);
                           }};
  }
  if constexpr (is_averager(declared)) {
    handle.sharing = [](const void* p, std::int64_t step) -> std::int64_t {
      return static_cast<const P*>(p)->sharing(step);
    };
    handle.next_meeting = [](const void* p, std::int64_t step) -> std::int64_t {
      return static_cast<const P*>(p)->next_meeting(step);
    };
    handle.average = [](void* p, const Step& step) { return static_cast<P*>(p)->average(step); };
    handle.synchronize = [](void* p, const Step& step) { static_cast<P*>(p)->synchronize(step); };
  }
  return handle;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

template <class T, class... Ts>
inline constexpr int occurrences = (0 + ... + (std::is_same_v<T, Ts> ? 1 : 0));

template <class T>
constexpr Declaration declaration_of() {
  if constexpr (StandsForModels<T>) {
    return {.slot = Slot::models};
  } else if constexpr (Policy<Body<T>>) {
    return full_declaration<Body<T>>();
  } else {
    return {};
  }
}

template <class T>
constexpr Fault fault_of() {
  if constexpr (StandsForModels<T>) {
    return ModelList<T>::fault();
  } else if constexpr (Policy<Body<T>>) {
    return policy_fault<Body<T>>();
  } else if constexpr (Listed<T>::frozen) {
    return Fault::frozen_outside_wrapped;
  } else if constexpr (BareModule<T>) {
    return Fault::module_not_holder;
  } else {
    return std::is_same_v<T, None> ? Fault::none : Fault::unknown_type;
  }
}

template <class... Ps>
inline constexpr std::array<Declaration, sizeof...(Ps)> declarations{declaration_of<Ps>()...};

template <class... Ps>
constexpr Fault first_fault_among() {
  for (const Fault fault : {Fault::none, fault_of<Ps>()...}) {
    if (fault != Fault::none) return fault;
  }
  if (((Policy<Body<Ps>> && declaration_of<Ps>().slot == Slot::any && occurrences<Ps, Ps...> > 1) || ...))
    return Fault::policy_repeated;
  return first_fault(declarations<Ps...>);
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

template <StandsForModels P, class... Ps>
struct ModelsIn<P, Ps...> : std::type_identity<typename ModelList<P>::Handles> {};

/// Instantiates the static_assert of the first policy whose own arguments are wrong.
template <class P, class... Rest>
void refuse_arguments() {
  if constexpr (declaration_of<P>().valid) {
    refuse_arguments<Rest...>();
  } else {
    Body<P>::refuse();
  }
}

/// A policy's settings, and its `Algorithm` if it has one.
template <class P, bool = std::is_same_v<P, Body<P>>>
struct Installed {
  explicit Installed(P given) : settings(std::move(given)) {}
  P& body() { return settings; }

  P settings;
};

template <class P>
struct Installed<P, false> {
  explicit Installed(P given) : settings(std::move(given)), algorithm(settings) {}
  Installed(const Installed&) = delete;
  Body<P>& body() { return algorithm; }

  P settings;
  Body<P> algorithm;
};

/// The policy objects of a trainer. A model's place is held by `None`.
template <class... Ps>
class PolicyObjects {
 public:
  template <class... Given>
  static constexpr Fault fault_in_settings() {
    if (((occurrences<Given, Ps..., None> == 0) || ...)) return Fault::stray_setting;
    if (((occurrences<Given, Given...> > 1 && !std::is_same_v<Given, None>) || ...)) return Fault::setting_repeated;
    if (((needs_settings<Ps> && occurrences<Ps, Given...> == 0) || ...)) return Fault::setting_missing;
    return Fault::none;
  }

  template <class... Given>
  explicit PolicyObjects([[maybe_unused]] Given... given) : policies_(pick<Ps>(given...)...) {}

  template <class P>
  static constexpr bool has = occurrences<P, Ps...> == 1;

  template <class P>
  P& get() {
    if constexpr (has<P>) {
      return std::get<Installed<P>>(policies_).settings;
    } else {
      std::terminate();  // The trainer has reported it.
    }
  }

  Blueprint blueprint(const Plan& plan) {
    return {
        &plan, (Trait::none | ... | declaration_of<Ps>().traits),
        std::apply([](auto&... policy) { return std::vector<PolicyHandle>{handle_of(policy.body())...}; }, policies_)};
  }

 private:
  template <class P>
  static constexpr bool needs_settings = declaration_of<P>().needs_settings || !std::default_initializable<P>;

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

  std::tuple<Installed<Ps>...> policies_;
};

template <class... Ps>
struct Composition {
  static constexpr Fault listed_fault = first_fault_among<Ps...>();
  static constexpr Fault fault =
      listed_fault == Fault::none && !(StandsForModels<Ps> || ...) ? Fault::no_model : listed_fault;
  static constexpr bool valid = fault == Fault::none;

  static constexpr Plan plan = build_plan(valid ? Declarations(declarations<Ps...>) : Declarations());
  static constexpr bool takes_windows = valid && has_trait(declarations<Ps...>, Trait::takes_windows);
  static constexpr bool captures_passes = valid && has_trait(declarations<Ps...>, Trait::captures_passes);
  using Models = std::conditional_t<valid, typename ModelsIn<Ps...>::type, NoModels>;
  using Objects = PolicyObjects<std::conditional_t<valid && Policy<Body<Ps>>, Ps, None>...>;

  static void report_arguments() {
    if constexpr (fault == Fault::bad_argument) refuse_arguments<Ps...>();
  }
};

}  // namespace detail

/// Whether these policies can be combined, with or without a model among them. It never fails to compile.
template <class... Ps>
inline constexpr bool composable = detail::first_fault_among<Ps...>() == detail::Fault::none;

}}  // namespace lockstep::LOCKSTEP_ABI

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
  /// What a step does: a list of `Op`s.
  static constexpr detail::Plan plan = Composition::plan;

  /// Copies rank 0's weights and buffers to all ranks. `settings` are policy objects, in any order.
  template <class... Settings>
  Trainer(World& world, Models models, torch::optim::Optimizer& optimizer, Settings... settings)
      : Trainer(world, std::move(models), Optimizers(optimizer), std::move(settings)...) {}

  template <class... Settings>
  Trainer(World& world, Models models, const Optimizers& optimizers, Settings... settings)
      : models_(std::move(models)),
        policies_(std::move(settings)...),
        runner_(world, models_.roles(), optimizers, policies_.blueprint(plan)) {
    Composition::report_arguments();
    refuse<Policies::template fault_in_settings<Settings...>()>();
  }

  /// Takes one step on a `Window`, or without `Accumulate` on a single batch.
  template <class Input, class Loss>
  StepResult step(Input&& input, Loss&& loss) {
    constexpr bool is_window = detail::is_window<std::remove_cvref_t<Input>>;
    if constexpr (!is_window && Composition::takes_windows) {
      refuse<Fault::batch_for_window>();
      return {};
    } else if constexpr (Composition::captures_passes && is_window) {
      return step_captured(input.size(), [&](std::size_t i) -> auto& { return detail::unwrap(input[i]); }, loss);
    } else if constexpr (Composition::captures_passes) {
      return step_captured(1, [&](std::size_t) -> auto& { return input; }, loss);
    } else if constexpr (is_window) {
      return runner_.step({input.size(), [&](std::size_t i) { return call(loss, detail::unwrap(input[i])); }});
    } else {
      return runner_.step({1, [&](std::size_t) { return call(loss, input); }});
    }
  }

  /// Cuts a range or a loader into windows, as many on every rank. Step once on each.
  template <class Batches>
  detail::Windows<Batches> windows(Batches&& batches) {
    return {runner_, std::forward<Batches>(batches)};
  }

  /// One pass. It does not synchronize. The result holds the means over its updates.
  template <class Batches, class Loss>
  StepResult fit(Batches&& batches, Loss&& loss) {
    return detail::fit_pass(runner_, windows(std::forward<Batches>(batches)),
                            [&](auto& window) { return step(window, loss); });
  }

  /// Several epochs over `data`: an array of tensors, a loader built on `sampler`, or a function that returns a pass.
  template <class Data, class Loss>
  StepResult fit(Sampler& sampler, Data&& data, Loss&& loss, const FitOptions& options = {}) {
    return detail::fit_epochs(*this, runner_, sampler, data, loss, options);
  }

  /// The loss and the metrics over all ranks' batches, in eval mode and without gradients.
  template <class Batches, class Loss>
  StepResult evaluate(Batches&& batches, Loss&& loss) {
    return detail::evaluate(runner_, batches, [&](auto& batch) { return call(loss, batch); });
  }

  /// `function(models..., batch)` for every sample of `data`, once each, in the samples' order, on every rank's CPU.
  template <class Data, class Function>
  at::Tensor predict(Sampler& sampler, Data&& data, Function&& function) {
    return detail::predict(runner_, sampler, data, [&](auto& batch) { return call(function, batch).total; });
  }

  /// Averages now if ranks have stepped apart, and else copies rank 0's buffers. The cadence stays as it is.
  void synchronize() { runner_.synchronize(); }

  /// Throws on every rank, naming the first parameter or buffer whose replicas differ.
  void verify() { runner_.verify(); }

  void save(const std::filesystem::path& folder, const Values& extra = {}, const SaveOptions& options = {}) {
    checkpointer().save(folder.string(), extra, options);
  }

  /// Returns once a background save is on the disk, and throws on every rank if it failed. A collective.
  void wait_for_save() { checkpointer().wait_for_save(); }

  /// Returns the checkpoint's `extra`, or nothing if there is no checkpoint.
  std::optional<Values> resume(const std::filesystem::path& folder) { return checkpointer().resume(folder.string()); }

  Values load(const std::filesystem::path& folder) { return checkpointer().load(folder.string()); }

  /// From now on this trainer's checkpoints also hold the module, under `name`.
  void checkpoint_with(const std::string& name, const detail::ModelHandle auto& module) {
    checkpointer().add(name, detail::Model(module));
  }

  /// The same for another trainer, which is borrowed.
  template <class... Others>
  void checkpoint_with(const std::string& name, Trainer<Others...>& other) {
    checkpointer().add(name, other.checkpointer());
  }

  /// The clock: steps so far, skipped ones too.
  std::int64_t steps() const { return runner_.steps(); }
  /// False while ranks have stepped apart and not yet averaged.
  bool in_sync() const { return runner_.in_sync(); }
  const Timing& timing() const { return runner_.timing(); }
  std::string describe() const { return runner_.describe(); }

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
  template <class...>
  friend class Trainer;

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

  template <class BatchAt, class Loss>
  StepResult step_captured(std::size_t count, BatchAt batch_at, Loss& loss) {
    using Given = std::remove_reference_t<decltype(batch_at(0))>;
    using Batch = std::remove_const_t<Given>;
    if constexpr (detail::BatchOfTensors<Batch>) {
      const auto contents = [&](std::size_t i) { return detail::contents_of(batch_at(i)); };
      const auto forward = [&](std::size_t i, const Tensors& tensors) {
        Given batch = detail::with_tensors(batch_at(i), tensors);
        return call(loss, batch);
      };
      return runner_.step({count, [&](std::size_t i) { return call(loss, batch_at(i)); }},
                          {detail::identity_of<Batch>(loss), contents, forward});
    } else {
      refuse<Fault::batch_not_tensors>();
      return {};
    }
  }

  /// Made on first use, so that a program without checkpoints generates no code for them.
  detail::Checkpointer& checkpointer() {
    if (!saved_) saved_ = runner_.checkpointable();
    if (!checkpointer_) checkpointer_ = std::make_shared<detail::Checkpointer>(runner_.world(), *saved_);
    return *checkpointer_;
  }

  Models models_;
  Policies policies_;
  detail::Runner runner_;
  std::shared_ptr<detail::Checkpointable> saved_;
  std::shared_ptr<detail::Checkpointer> checkpointer_;
};

}}  // namespace lockstep::LOCKSTEP_ABI

// ---- lockstep/weights/weights.hpp
// Weights to and from Python.

#include <functional>
#include <string>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI {

struct ImportOptions {
  /// What the model's names are nested under or prefixed with, as in "ema" or "state_dict.encoder". It is needed only
  /// if several parts of the file fit, or to pick a submodule out of a larger model.
  std::string key = {};
  /// Whether a missing or extra name is an error.
  bool strict = true;
  /// Whether a tensor of another shape keeps its values and is listed as `mismatched`. Otherwise it is an error.
  bool skip_mismatched = false;
  /// Whether to take the averages of a checkpoint's `Ema` in place of its weights.
  bool ema = false;
};

struct ExportOptions {
  /// Whether to write only the parameters that need a gradient, and no buffers.
  bool trainable_only = false;
  /// Gives the name in the file for each name in the model.
  std::function<std::string(const std::string&)> rename = {};
};

namespace detail::weights {

/// The names that only the model has, those that only the file has, and those skipped for their shape. A structured
/// binding takes the first two.
struct Unmatched {
  Strings missing = {}, extra = {}, mismatched = {};

  template <std::size_t I>
  Strings& get() & {
    return I == 0 ? missing : extra;
  }
  template <std::size_t I>
  const Strings& get() const& {
    return I == 0 ? missing : extra;
  }
  template <std::size_t I>
  Strings&& get() && {
    return std::move(I == 0 ? missing : extra);
  }
};

[[gnu::cold]] void export_model(const Model& model, const std::string& path, const ExportOptions& options);
[[gnu::cold]] Unmatched import_model(const Model& model, const std::string& path, const ImportOptions& options);

}  // namespace detail::weights

/// Atomically writes the model's parameters and buffers: as safetensors if the path ends in ".safetensors", and else
/// for torch.load(weights_only=True).
void export_weights(const detail::ModelHandle auto& model, const std::string& path, const ExportOptions& options = {}) {
  detail::weights::export_model(detail::Model(model), path, options);
}

/// Copies weights into the model from a torch.save or safetensors file, an index.json of shards, a folder with one of
/// those, or a checkpoint. Returns the `missing`, `extra` and `mismatched` names. If it throws, the model is unchanged.
detail::weights::Unmatched import_weights(const detail::ModelHandle auto& model, const std::string& path,
                                          const ImportOptions& options = {}) {
  return detail::weights::import_model(detail::Model(model), path, options);
}

}}  // namespace lockstep::LOCKSTEP_ABI

template <>
struct std::tuple_size<lockstep::detail::weights::Unmatched> : std::integral_constant<std::size_t, 2> {};

template <std::size_t I>
struct std::tuple_element<I, lockstep::detail::weights::Unmatched> : std::type_identity<lockstep::detail::Strings> {};

#if !LOCKSTEP_COMPILED

// ---- lockstep/definitions.hpp
#ifndef LOCKSTEP_DEFINITIONS_HPP
#define LOCKSTEP_DEFINITIONS_HPP
// Every *-inl.hpp. lockstep.hpp includes this, unless lockstep::compiled has built it once.

// ---- lockstep/checkpoint/checkpointer-inl.hpp
#ifndef LOCKSTEP_CHECKPOINT_CHECKPOINTER_INL_HPP
#define LOCKSTEP_CHECKPOINT_CHECKPOINTER_INL_HPP
// Who goes into a checkpoint, and what is kept from one save to the next.

// ---- lockstep/checkpoint/background.hpp
#ifndef LOCKSTEP_CHECKPOINT_BACKGROUND_HPP
#define LOCKSTEP_CHECKPOINT_BACKGROUND_HPP
// A save that goes on while the program trains. Its thread uses no collective: each rank leaves a receipt beside its
// part, and rank 0 commits once it has found them all. So the checkpoint appears even if the program never waits.

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

// ---- lockstep/checkpoint/save.hpp
#ifndef LOCKSTEP_CHECKPOINT_SAVE_HPP
#define LOCKSTEP_CHECKPOINT_SAVE_HPP
// Saving a checkpoint: every rank writes its own part, and then rank 0 the manifest.

#include <array>
#include <memory>
#include <string>
#include <vector>

// ---- lockstep/checkpoint/members.hpp
#ifndef LOCKSTEP_CHECKPOINT_MEMBERS_HPP
#define LOCKSTEP_CHECKPOINT_MEMBERS_HPP
// The trainers and modules that go into one checkpoint, and their models' tensors.

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>

// ---- lockstep/checkpoint/record.hpp
#ifndef LOCKSTEP_CHECKPOINT_RECORD_HPP
#define LOCKSTEP_CHECKPOINT_RECORD_HPP
// A value as the bytes that a checkpoint stores.

#include <optional>
#include <string>

// ---- lockstep/checkpoint/index.hpp
#ifndef LOCKSTEP_CHECKPOINT_INDEX_HPP
#define LOCKSTEP_CHECKPOINT_INDEX_HPP
// The index of a part, which names and shapes its records. docs/checkpoints.md has the layout.

#include <algorithm>
#include <vector>

// ---- lockstep/checkpoint/field_parser.hpp
#ifndef LOCKSTEP_CHECKPOINT_FIELD_PARSER_HPP
#define LOCKSTEP_CHECKPOINT_FIELD_PARSER_HPP
// The fields of a checkpoint's manifest and indices.

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::size_t max_metadata_bytes = std::size_t{64} << 20U;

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
    const auto length = static_cast<std::size_t>(number(':', 0, max_metadata_bytes, "length of a name"));
    if (length >= rest_.size() || rest_[length] != '\n') fail({"it ends early"});
    std::string bytes(rest_.substr(0, length));
    rest_.remove_prefix(length + 1);
    return bytes;
  }

 private:
  std::string_view rest_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_FIELD_PARSER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::size_t max_index_entries = 1'000'000;
inline constexpr std::int64_t max_dimensions = 64;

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
  return out;
}

[[gnu::cold]] inline std::vector<IndexEntry> parse_index(std::string_view content) {
  constexpr std::int64_t most = std::int64_t{1} << 56;
  if (content.size() > max_metadata_bytes) fail({"its index is larger than ", max_metadata_bytes, " bytes"});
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
#endif  // LOCKSTEP_CHECKPOINT_INDEX_HPP

// ---- lockstep/support/tensors.hpp
#ifndef LOCKSTEP_SUPPORT_TENSORS_HPP
#define LOCKSTEP_SUPPORT_TENSORS_HPP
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
#endif  // LOCKSTEP_SUPPORT_TENSORS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The type of the elements of a record whose index says `type`.
[[gnu::cold]] inline std::optional<at::ScalarType> record_type(std::string_view type) {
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

/// Throws if no checkpoint can hold the value. The reader's own parser is the judge, so what is saved also loads.
[[gnu::cold]] inline IndexEntry index_entry(const std::string& name, const c10::IValue& value) {
  if (value.isInt()) return {name, "int", {}};
  if (value.isDouble()) return {name, "double", {}};
  if (value.isBool()) return {name, "bool", {}};
  if (value.isString()) return {name, "string", {std::ssize(value.toStringRef())}};
  const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta() ||
      !record_type(c10::toString(tensor.scalar_type()))) {
    fail({"cannot save ", name,
          "; a value must be a dense tensor of an ordinary type, an integer, a double, a bool or a string"});
  }
  try {
    return parse_index(print_index({{name, c10::toString(tensor.scalar_type()), tensor.sizes().vec()}}))[0];
  } catch (const Error&) {
    fail({"cannot save ", name, ", since it would not load: ", current_cause()});
  }
}

/// The record of a value that `index_entry` accepts: contiguous, on the CPU, and maybe the value's own memory.
[[gnu::cold]] inline at::Tensor to_record(const c10::IValue& value) {
  if (value.isInt()) return at::scalar_tensor(value.toInt(), at::kLong);
  if (value.isDouble()) return at::scalar_tensor(value.toDouble(), at::kDouble);
  if (value.isBool()) return at::scalar_tensor(value.toBool(), at::kByte);
  if (value.isString()) return from_bytes(value.toStringRef(), {std::ssize(value.toStringRef())}, at::kByte);
  return on_host(value.toTensor());
}

[[gnu::cold]] inline c10::IValue from_record(std::string_view type, const at::Tensor& record) {
  if (type == "int") return record.item<std::int64_t>();
  if (type == "double") return record.item<double>();
  if (type == "bool") return record.item<bool>();
  return type == "string" ? c10::IValue(std::string(bytes_of(record))) : c10::IValue(record);
}

/// What stands in the model section for a frozen parameter that is left out, as in "Float[8, 6] 44bc2cf5ad770999".
[[gnu::cold]] inline std::string fingerprint(const at::Tensor& tensor) {
  return text({shape_of(tensor), " ", hex(xxh64(bytes_of(on_host(tensor))))});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_RECORD_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct CheckpointMember {
  std::string name;
  Checkpointable* state = nullptr;
};
using CheckpointMembers = std::vector<CheckpointMember>;

/// The tensors by which `Ownership` knows these models.
[[gnu::cold]] inline std::vector<at::Tensor> identity_of(const CheckpointMembers& members) {
  std::vector<at::Tensor> all;
  for (const CheckpointMember& member : members) {
    const ModelTensors model = member.state->tensors();
    const bool only_buffers = model.parameters.empty() && model.frozen.empty();
    for (const NamedTensor& named : only_buffers ? model.buffers : model.parameters) all.push_back(named.tensor);
    for (const NamedTensor& named : model.frozen) all.push_back(named.tensor);
  }
  return all;
}

/// A module that no trainer updates. It is never left out as frozen, since the program may change it by hand.
class SavedModule final : public Checkpointable {
 public:
  explicit SavedModule(Model model) : model_(std::move(model)) {}

  void enter(const char*) override {}
  void refresh() override {}
  ModelTensors tensors() override {
    return {.parameters = untie(model_.parameters()), .buffers = untie(model_.buffers())};
  }
  CollectedState collect() override { return {}; }
  std::int64_t sharing_size(std::int64_t) const override { return 1; }
  std::unique_ptr<PendingLoad> read(SavedState&) override { return nullptr; }

 private:
  /// A tied tensor goes by the least of its names, as in a trainer.
  [[gnu::cold]] static std::vector<NamedTensor> untie(const std::vector<NamedTensor>& listed) {
    std::vector<NamedTensor> once;
    ska::flat_hash_map<const void*, std::size_t> seen;
    for (const NamedTensor& named : listed) {
      const auto [place, fresh] = seen.emplace(named.tensor.unsafeGetTensorImpl(), once.size());
      if (fresh) once.push_back(named);
      if (named.name < once[place->second].name) once[place->second].name = named.name;
    }
    return once;
  }

  Model model_;
};

/// Saved tensors that are known to fit their models.
class PendingTensors {
 public:
  /// Throws unless `saved` has all of the model, and no more. A local buffer may be missing.
  [[gnu::cold]] void add(const ModelTensors& model, Values saved) {
    Values parameters;  // By name, so that the error does not depend on the order of registration.
    for (const auto& [name, tensor] : model.parameters) parameters[name] = tensor;
    for (const auto& [name, tensor] : model.frozen) parameters[name] = tensor;
    for (const auto& [name, tensor] : parameters) take({name, tensor.toTensor()}, saved, /*reshapes=*/false);
    for (const NamedTensor& named : model.buffers) take(named, saved, /*reshapes=*/true);
    for (const NamedTensor& named : model.local_buffers) {
      if (saved.contains(named.name)) take(named, saved, /*reshapes=*/true);
    }
    if (!saved.empty()) fail({"it is for another model: this one has no ", saved.begin()->first});
  }

  [[gnu::cold]] void install() {
    for (std::size_t i = 0; i < live_.size(); ++i) {
      if (live_[i].sizes() != saved_[i].sizes()) {
        const c10::InferenceMode as_it_was_made(live_[i].is_inference());
        live_[i].set_data(at::empty(saved_[i].sizes(), live_[i].options()));
      }
      overwrite(live_[i], saved_[i]);
    }
    at::autocast::clear_cache();
  }

 private:
  [[gnu::cold]] void take(const NamedTensor& named, Values& saved, bool reshapes) {
    const auto& [name, tensor] = named;
    if (!saved.contains(name)) fail({"it is for another model: it lacks ", name});
    const c10::IValue value = saved[name];
    saved.erase(name);
    if (value.isString()) {
      if (value.toStringRef() == fingerprint(tensor)) return;
      fail({"it leaves out the frozen parameter ", name, ", which was ", value.toStringRef(), " and is now ",
            fingerprint(tensor), "; give the model the same frozen weights before you load"});
    }
    const at::Tensor& found = value.toTensor();
    if (found.scalar_type() != tensor.scalar_type() || (!reshapes && found.sizes() != tensor.sizes()))
      fail({"it is for another model: it has ", name, " as ", shape_of(found), ", not ", shape_of(tensor)});
    live_.push_back(tensor);
    saved_.push_back(found);
  }

  std::vector<at::Tensor> live_;
  std::vector<at::Tensor> saved_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_MEMBERS_HPP

// ---- lockstep/checkpoint/ownership.hpp
#ifndef LOCKSTEP_CHECKPOINT_OWNERSHIP_HPP
#define LOCKSTEP_CHECKPOINT_OWNERSHIP_HPP
// Who may save to a folder: locks keep other jobs out, and claims keep out the other trainers of this one.

#include <sys/file.h>

#include <memory>
#include <mutex>
#include <vector>

// ---- lockstep/checkpoint/folder.hpp
#ifndef LOCKSTEP_CHECKPOINT_FOLDER_HPP
#define LOCKSTEP_CHECKPOINT_FOLDER_HPP
// A checkpoint's folder, and the order of writes that keeps a whole checkpoint in it at every moment:
//
//   checkpoint-NEW.draft    is made empty, and marks the files of generation NEW as ours to remove
//   part-NEW-RANK.zip       are written
//   checkpoint-OLD.draft    is made empty, and marks those of the checkpoint that is being replaced
//   checkpoint-NEW.draft    gets the manifest, and is renamed to checkpoint.lockstep
//
// Then the files of every marked generation are removed, and last its mark. No other file is ever removed.

#include <filesystem>
#include <optional>
#include <string>

// ---- lockstep/checkpoint/manifest.hpp
#ifndef LOCKSTEP_CHECKPOINT_MANIFEST_HPP
#define LOCKSTEP_CHECKPOINT_MANIFEST_HPP
// The manifest, which says what files make up a checkpoint. docs/checkpoints.md has the layout.

#include <algorithm>
#include <array>
#include <vector>

// ---- lockstep/checkpoint/format1_checksum.hpp
#ifndef LOCKSTEP_CHECKPOINT_FORMAT1_CHECKSUM_HPP
#define LOCKSTEP_CHECKPOINT_FORMAT1_CHECKSUM_HPP
// The checksum of format 1, which is only read. It misses some pairs of flipped bits.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Format1Checksum {
 public:
  /// A part is added in blocks of this size, and a manifest at once.
  static constexpr std::size_t block_bytes = std::size_t{1} << 20U;

  Format1Checksum& add(std::string_view block) {
    add_word(block.size());
    std::uint64_t word = 0;
    for (; block.size() >= sizeof word; block.remove_prefix(sizeof word)) {
      std::memcpy(&word, block.data(), sizeof word);
      add_word(word);
    }
    word = 0;
    if (!block.empty()) std::memcpy(&word, block.data(), block.size());
    add_word(word);
    return *this;
  }

  std::uint64_t value() const { return scramble(state_); }

 private:
  void add_word(std::uint64_t word) { state_ = (std::rotl(state_, 29) ^ word) * 0x9e3779b97f4a7c15U; }

  std::uint64_t state_ = 1;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_FORMAT1_CHECKSUM_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline constexpr std::int64_t checkpoint_version = 2;

/// The sections that equal ranks store only once.
inline constexpr std::array<const char*, 3> shared_sections{"model/", "optimizer/", "policies/"};
enum SharedSection : std::uint8_t { model_section, optimizer_section, policies_section };
inline constexpr const char* rank_section = "rank/";
inline constexpr const char* local_buffers_section = "buffers/";
inline constexpr const char* extra_section = "extra/";

/// Where a section of the member with this position starts, in a part's names.
inline std::string section_prefix(std::size_t member, const char* section) {
  return member == 0 ? section : text({member, "/", section});
}

struct Manifest {
  /// One rank's file.
  struct Part {
    std::int64_t bytes = 0;
    std::string checksum = {};
  };

  /// For each shared section, the rank whose part holds it.
  using Owners = std::array<int, shared_sections.size()>;

  /// A trainer or a module. The first is the trainer that saved, and has no name.
  struct Member {
    std::string name = {};
    CheckpointSummary summary = {};
    std::vector<Owners> owners = {};  // By rank.
  };

  static constexpr const char* file = "checkpoint.lockstep";

  std::int64_t version = checkpoint_version;
  std::string generation;  // In the names of the parts, so that a save never touches the last one's.
  std::string writer;      // Stays the same over the saves of one job to one folder.
  std::vector<Part> parts;
  std::vector<Member> members;

  std::string part_file(std::size_t rank) const { return text({"part-", generation, "-", rank, ".zip"}); }

  /// Always in the newest format.
  [[gnu::cold]] std::string print() const {
    std::string out = text(
        {magic, checkpoint_version, "\ngeneration ", generation, "\nwriter ", writer, "\nranks ", parts.size(), "\n"});
    for (const Part& part : parts) out += text({"part ", part.bytes, " ", part.checksum, "\n"});
    for (const auto& [name, summary, owners] : members) {
      out += text({"member ", name.size(), ":", name, "\nsteps ", summary.steps, "\ngroup_size ", summary.group_size,
                   "\nshard_size ", summary.shard_size, "\noptimizer ", summary.optimizer.size(), ":",
                   summary.optimizer, "\n"});
      for (const Owners& owner : owners) out += text({"owners ", owner[0], " ", owner[1], " ", owner[2], "\n"});
    }
    return out + seal(out, checkpoint_version);
  }

  /// The last line.
  static std::string seal(std::string_view body, std::int64_t version) {
    return text({"checksum ", hex(version == 1 ? Format1Checksum().add(body).value() : xxh64(body)), "\n"});
  }

  [[gnu::cold]] static Manifest parse(std::string_view content) {
    if (!content.starts_with(magic)) fail({"it is not a lockstep checkpoint"});
    if (content.size() > max_metadata_bytes) fail({"it is larger than ", max_metadata_bytes, " bytes"});
    Manifest manifest;
    manifest.version = FieldParser(content.substr(magic.size())).number('\n', 1, most, "format version");
    if (manifest.version > checkpoint_version) {
      fail({"it has format version ", manifest.version, ", and this lockstep reads up to ", checkpoint_version,
            "; upgrade lockstep"});
    }
    const std::string_view body = content.substr(0, content.size() - std::min(content.size(), seal("", 1).size()));
    if (content.substr(body.size()) != seal(body, manifest.version))
      fail({"its checksum is wrong, so it was cut short or altered"});

    FieldParser fields(body);
    fields.word('\n');
    fields.expect("generation");
    manifest.generation = fields.hex_digits('\n');
    if (manifest.version == 1) {
      manifest.parse_format_1(fields);
    } else {
      manifest.parse_format_2(fields);
    }
    return manifest;
  }

 private:
  static constexpr std::string_view magic = "lockstep checkpoint ";
  static constexpr std::int64_t most = std::int64_t{1} << 62;
  static constexpr std::int64_t most_ranks = 65536;

  static Owners parse_owners(FieldParser& fields, std::int64_t rank, char end) {
    Owners owners{};
    for (std::size_t i = 0; i < owners.size(); ++i)
      owners[i] = static_cast<int>(fields.number(i + 1 < owners.size() ? ' ' : end, 0, rank, "owner of a section"));
    return owners;
  }

  [[gnu::cold]] void parse_format_2(FieldParser& fields) {
    fields.expect("writer");
    writer = fields.hex_digits('\n');
    const std::int64_t ranks = fields.field("ranks", 1, most_ranks);
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      fields.expect("part");
      parts.push_back({fields.number(' ', 0, most, "size of a part"), fields.hex_digits('\n')});
    }
    while (members.empty() || !fields.empty()) {
      auto& [name, summary, owners] = members.emplace_back(Member{});
      fields.expect("member");
      name = fields.counted();
      summary.steps = fields.field("steps", 0, most);
      summary.group_size = fields.field("group_size", 1, ranks);
      summary.shard_size = fields.field("shard_size", 1, ranks);
      if (ranks % summary.shard_size != 0) fail({"its shard_size does not divide its ", ranks, " ranks"});
      fields.expect("optimizer");
      summary.optimizer = fields.counted();
      for (std::int64_t rank = 0; rank < ranks; ++rank) {
        fields.expect("owners");
        owners.push_back(parse_owners(fields, rank, '\n'));
      }
    }
  }

  [[gnu::cold]] void parse_format_1(FieldParser& fields) {
    writer = generation;
    auto& [name, summary, owners] = members.emplace_back(Member{});
    summary.steps = fields.field("steps", 0, most);
    const std::int64_t ranks = fields.field("ranks", 1, most_ranks);
    summary.group_size = fields.field("group_size", 1, ranks);
    summary.shard_size = fields.field("sharded", 0, 1) == 1 ? ranks : 1;
    fields.expect("optimizer");
    summary.optimizer = fields.counted();
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      fields.expect("part");
      const std::int64_t bytes = fields.number(' ', 0, most, "size of a part");
      owners.push_back(parse_owners(fields, rank, ' '));
      parts.push_back({bytes, fields.hex_digits('\n')});
    }
    if (!fields.empty()) fail({"it goes on past its last part"});
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_MANIFEST_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Runs `work`, and names the file in whatever it throws.
[[gnu::cold]] inline void while_loading(const std::string& file, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    const std::string cause = current_cause();
    fail({cause.starts_with("cannot load ") ? "" : text({"cannot load ", file, ": "}), cause});
  }
}

class Folder {
 public:
  /// A background save leaves this beside a finished part, for rank 0 to find.
  static constexpr const char* receipt_suffix = ".receipt";

  Folder() = default;
  explicit Folder(std::string path) : path_(std::move(path)) {
    if (path_.empty()) fail({"a checkpoint needs the path of a folder, and this one is empty"});
  }

  const std::string& path() const { return path_; }
  std::string file(const std::string& name) const { return text({path_, "/", name}); }

  /// Nothing if no save has ever completed here.
  [[gnu::cold]] std::optional<Manifest> manifest() const {
    const std::string path = file(Manifest::file);
    if (::access(path.c_str(), F_OK) != 0 && errno == ENOENT) return std::nullopt;
    std::optional<Manifest> found;
    while_loading(path, [&] { found = Manifest::parse(File(path, O_RDONLY).contents(max_metadata_bytes + 1)); });
    return found;
  }

  [[gnu::cold]] Strings names() const {
    Strings found;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(path_, ignored))
      found.push_back(entry.path().filename().string());
    return found;
  }

  /// For a folder without a manifest.
  [[gnu::cold]] void warn_of_orphans() const {
    for (const std::string& name : names()) {
      const std::string generation = generation_of_part(name);
      if (generation.empty() || ::access(mark(generation).c_str(), F_OK) == 0) continue;
      warn({path_, " holds parts of a checkpoint, such as ", name, ", but its manifest ", Manifest::file,
            " is missing, so they cannot be loaded; they are kept"});
      return;
    }
  }

  /// Every rank calls this, since NFS may remember on its machine that the folder was absent.
  [[gnu::cold]] void create() const {
    std::error_code error;
    if (std::filesystem::create_directories(path_, error)) File(file(".."), O_RDONLY).sync();
    if (error) fail({"cannot create ", path_, ": ", error.message()});
  }

  [[gnu::cold]] void mark_for_removal(const std::string& generation) const {
    File(mark(generation), O_WRONLY | O_CREAT).sync_and_close();
  }

  /// Frees the room that replaced checkpoints and interrupted saves take. A mark on `kept` is withdrawn.
  [[gnu::cold]] void remove_marked_but(const std::string& kept) const {
    const Strings all = names();
    for (const std::string& name : all) {
      const std::string generation = name.substr(std::min(name.size(), mark_prefix.size()), 16);
      if (!is_generation(generation) || file(name) != mark(generation)) continue;
      bool removed = true;
      for (const std::string& part : all) {
        if (generation == kept || generation_of_part(part) != generation) continue;
        if (::unlink(file(part).c_str()) != 0) removed = false;
      }
      if (removed) ::unlink(file(name).c_str());
    }
  }

  /// The one step at which the new checkpoint replaces the old, whose generation is `replaced` if it has one.
  [[gnu::cold]] void commit(const Manifest& manifest, const std::string& replaced) const {
    for (std::size_t rank = 0; rank < manifest.parts.size(); ++rank) {
      if (::access(file(manifest.part_file(rank)).c_str(), F_OK) == 0) continue;
      fail({"rank 0 cannot see ", file(manifest.part_file(rank)),
            "; all ranks must save to one folder on a shared file system"});
    }
    const std::string content = manifest.print();
    while_loading(mark(manifest.generation), [&] { Manifest::parse(content); });
    if (!replaced.empty()) mark_for_removal(replaced);
    File draft(mark(manifest.generation), O_WRONLY | O_CREAT | O_TRUNC);
    draft.write(content);
    draft.sync_and_close();
    File(path_, O_RDONLY).sync();
    publish(mark(manifest.generation), file(Manifest::file));
    remove_marked_but(manifest.generation);
  }

 private:
  static constexpr std::string_view mark_prefix = "checkpoint-";

  std::string mark(const std::string& generation) const { return file(text({mark_prefix, generation, ".draft"})); }

  static bool is_generation(std::string_view digits) {
    return digits.size() == 16 && digits.find_first_not_of("0123456789abcdef") == std::string_view::npos;
  }

  /// Empty unless the name has the exact form of a part's or a receipt's.
  static std::string generation_of_part(std::string_view name) {
    if (take_until(name, '-') != "part") return {};
    const std::string_view generation = take_until(name, '-');
    if (!is_generation(generation) || take_number(name, '.') < 0) return {};
    return name == "zip" || name == text({"zip", receipt_suffix}) ? std::string(generation) : std::string();
  }

  std::string path_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_FOLDER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Takes an exclusive lock that ends with the file or the process. A job that was just killed gets a moment to end.
[[gnu::cold]] inline void lock_or_fail(const File& file, const Folder& folder) {
  for (int attempt = 0; attempt < 100; ++attempt) {
    // Any other error says that this file system has no locks, which is no reason not to save.
    if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && errno != EINTR)) return;
    ::usleep(20'000);
  }
  fail({"cannot save to ", folder.path(),
        ": it is locked, since another job or trainer is saving there; give each a folder of its own"});
}

inline bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/// Held for one save. It is on a file, because NFS shares only the locks of files between machines.
class SaveLock {
 public:
  SaveLock() = default;
  SaveLock(const SaveLock&) = delete;
  SaveLock& operator=(const SaveLock&) = delete;
  ~SaveLock() { release(); }

  [[gnu::cold]] void acquire(const Folder& folder) {
    path_ = folder.file("checkpoint.lock");
    // The last holder removes the file, and a lock on a removed file keeps nobody out.
    while (!file_) {
      const auto file = std::make_shared<File>(path_, O_RDWR | O_CREAT);
      lock_or_fail(*file, folder);
      struct stat named{};
      if (::stat(path_.c_str(), &named) == 0 && same_file(named, file->status())) file_ = file;
    }
  }

  void release() {
    if (!file_) return;
    ::unlink(path_.c_str());
    file_.reset();
  }

 private:
  std::string path_;
  std::shared_ptr<File> file_;
};

/// What the trainers of this process have saved and loaded. A model is known by its tensors, which are not kept alive.
class Ownership {
 public:
  static Ownership& of_process() {
    static Ownership ownership;
    return ownership;
  }

  /// Keeps other jobs on this machine from saving to the folder for as long as the result lives.
  [[gnu::cold]] std::shared_ptr<File> reserve(const Folder& folder) {
    const std::scoped_lock guard(mutex_);
    auto opened = std::make_shared<File>(folder.path(), O_RDONLY);
    std::erase_if(reserved_, [](const std::weak_ptr<File>& each) { return each.expired(); });
    for (const std::weak_ptr<File>& each : reserved_) {
      if (auto held = each.lock(); held && same_file(held->status(), opened->status())) return held;
    }
    lock_or_fail(*opened, folder);
    reserved_.push_back(opened);
    return opened;
  }

  /// Notes that `model` has saved or loaded a checkpoint of this writer.
  [[gnu::cold]] void claim(const std::string& writer, const std::vector<at::Tensor>& model) {
    const std::scoped_lock guard(mutex_);
    Claim* found = nullptr;
    for (Claim& each : claims_) {
      std::erase_if(each.tensors, [](const WeakTensor& tensor) { return tensor.expired(); });
      if (each.tensors.size() == model.size() && goes_on_in(each, model)) found = &each;
    }
    if (!found) {
      found = &claims_.emplace_back();
      for (const at::Tensor& tensor : model) found->tensors.emplace_back(tensor.getIntrusivePtr());
    }
    if (!found->names(writer)) found->writers.push_back(writer);
  }

  /// The writer under which `model` replaces `old`. Throws if that is the checkpoint of another model of this process.
  [[gnu::cold]] std::string succeed(const Manifest& old, const std::vector<at::Tensor>& model, const Folder& folder) {
    const std::scoped_lock guard(mutex_);
    bool claimed = false;
    for (const Claim& each : claims_) {
      if (!each.names(old.writer)) continue;
      if (model.empty() || goes_on_in(each, model)) return old.writer;
      claimed = true;
    }
    if (!claimed) return hex(nonce());
    fail({"cannot save to ", folder.path(),
          ": it holds the checkpoint of another trainer of this job. Give each trainer a folder of its own, or join "
          "them with checkpoint_with(); to replace that checkpoint, resume from it or remove it"});
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Claim {
    std::vector<WeakTensor> tensors;
    Strings writers;
    bool names(const std::string& writer) const {
      return std::find(writers.begin(), writers.end(), writer) != writers.end();
    }
  };

  /// Whether something is left of the claim's model, and `model` has all of that.
  static bool goes_on_in(const Claim& claim, const std::vector<at::Tensor>& model) {
    ska::flat_hash_set<const void*> held;
    for (const at::Tensor& tensor : model) held.insert(tensor.unsafeGetTensorImpl());
    bool any = false;
    for (const WeakTensor& tensor : claim.tensors) {
      if (tensor.expired()) continue;
      if (held.count(tensor._unsafe_get_target()) == 0) return false;
      any = true;
    }
    return any;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<File>> reserved_;
  std::vector<Claim> claims_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_OWNERSHIP_HPP

// ---- lockstep/checkpoint/part.hpp
#ifndef LOCKSTEP_CHECKPOINT_PART_HPP
#define LOCKSTEP_CHECKPOINT_PART_HPP
// One rank's file: named values in LibTorch's zip container. Nothing in it is pickled.

#include <caffe2/serialize/inline_container.h>

#include <exception>
#include <map>
#include <memory>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Throws if a reader would refuse it.
[[gnu::cold]] inline std::string index_of_part(const Values& values) {
  std::vector<IndexEntry> entries;
  for (const auto& [name, value] : values) entries.push_back(index_entry(name, value));
  std::string index = print_index(entries);
  if (index.size() > max_metadata_bytes || entries.size() > max_index_entries)
    fail({"a checkpoint cannot hold ", entries.size(), " values with such names"});
  return index;
}

/// Returns once the file is on the disk.
[[gnu::cold]] inline Manifest::Part write_part(File file, const std::string& index, const Values& values) {
  Xxh64 checksum;
  std::int64_t written = 0;
  // The writer finishes the archive in its destructor, where a throw would end the process. So it never hears of one.
  std::exception_ptr error;
  {
    caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
      try {
        const std::string_view bytes(static_cast<const char*>(data), size);
        if (error) return size;
        file.write(bytes);
        checksum.add(bytes);
        written += std::ssize(bytes);
      } catch (const Error&) {
        error = std::current_exception();
      }
      return size;
    });
    std::size_t position = 0;
    for (const auto& [name, value] : values) {
      const at::Tensor record = to_record(value);
      const std::string_view bytes = bytes_of(record);
      writer.writeRecord(text({"data/", position++}), bytes.data(), bytes.size());
    }
    writer.writeRecord("index", index.data(), index.size());
  }
  if (error) std::rethrow_exception(error);
  file.sync_and_close();
  return {written, hex(checksum.value())};
}

/// Reads the values under one prefix at a time, from a file that is already open and must outlive it.
class PartReader final : public SavedValues {
 public:
  [[gnu::cold]] PartReader(const File& file, std::int64_t version)
      : bytes_(static_cast<std::int64_t>(file.size())), archive_(std::make_shared<Source>(file)) {
    const std::size_t size = archive_.getRecordSize("index");
    if (size > max_metadata_bytes) fail({"its index is larger than ", max_metadata_bytes, " bytes"});
    std::string index(size, '\0');
    archive_.getRecord("index", index.data(), size);
    entries_ = parse_index(index);
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const std::string& name = entries_[i].name;
      const bool moved = version == 1 && (name.starts_with("random/") || name.starts_with("round/"));
      positions_[moved ? rank_section + name : name] = i;
    }
  }

  PartReader& section(std::string prefix) {
    section_ = std::move(prefix);
    return *this;
  }

  bool has(const std::string& name) const override { return positions_.contains(section_ + name); }

  [[gnu::cold]] c10::IValue read(const std::string& name) override {
    if (!has(name)) fail({"it lacks ", section_, name});
    const std::size_t position = positions_[section_ + name];
    const IndexEntry& entry = entries_[position];
    const std::string record = text({"data/", position});
    const auto type = record_type(entry.type);
    if (!type) fail({entry.name, " has an unknown type"});
    const std::int64_t bytes = entry.elements * static_cast<std::int64_t>(c10::elementSize(*type));
    if (bytes > bytes_ || std::cmp_not_equal(bytes, archive_.getRecordSize(record)))
      fail({"the size of ", entry.name, " does not match its data"});
    const at::Tensor tensor = at::empty(entry.sizes, *type);
    if (bytes > 0) archive_.getRecord(record, tensor.mutable_data_ptr(), bytes);
    return from_record(entry.type, tensor);
  }

  [[gnu::cold]] Strings names(const std::string& prefix) const override {
    const std::string start = section_ + prefix;
    Strings found;
    for (auto at = positions_.lower_bound(start); at != positions_.end() && at->first.starts_with(start); ++at) {
      found.push_back(at->first.substr(start.size()));
    }
    return found;
  }

 private:
  class Source final : public caffe2::serialize::ReadAdapterInterface {
   public:
    explicit Source(const File& file) : file_(file) {}
    std::size_t size() const override { return file_.size(); }

    /// The zip library is C, so an error must reach it as a short read.
    std::size_t read(std::uint64_t offset, void* into, std::size_t bytes, const char*) const override {
      try {
        return file_.read_at(offset, static_cast<char*>(into), bytes);
      } catch (const Error&) {
        return 0;
      }
    }

   private:
    const File& file_;
  };

  std::int64_t bytes_;
  caffe2::serialize::PyTorchStreamReader archive_;
  std::vector<IndexEntry> entries_;
  std::map<std::string, std::size_t> positions_;
  std::string section_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_PART_HPP

// ---- lockstep/comm/agree.hpp
#ifndef LOCKSTEP_COMM_AGREE_HPP
#define LOCKSTEP_COMM_AGREE_HPP
// Collectives on text, by which ranks compare facts and share errors. After an error from here the world still works.

#include <ATen/ATen.h>

#include <algorithm>
#include <string>

// ---- lockstep/comm/communicator.hpp
#ifndef LOCKSTEP_COMM_COMMUNICATOR_HPP
#define LOCKSTEP_COMM_COMMUNICATOR_HPP
// Ranks that communicate, and the transports between them.

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <vector>

// ---- lockstep/comm/transport.hpp
#ifndef LOCKSTEP_COMM_TRANSPORT_HPP
#define LOCKSTEP_COMM_TRANSPORT_HPP
// The narrow interface behind which ranks exchange data.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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
  std::uint64_t shape = 0;      // A hash of what flattening has hidden, if the ranks must agree on that too.

  std::uint64_t signature() const {
    Hash hash;
    hash.bytes(label.what).word(label.step).word(label.facts).word(static_cast<std::uint64_t>(kind));
    hash.word(static_cast<std::uint64_t>(flat.scalar_type())).word(flat.numel()).word(shape);
    for (const std::int64_t bound : bounds) hash.word(bound);
    return hash.value();
  }
};

/// A collective that a transport has started. Its destructor neither communicates nor blocks.
class Pending {
 public:
  virtual ~Pending() = default;

  /// Waits, and puts the result in place. On a GPU that orders the current stream, and may leave the host running
  /// ahead.
  virtual void join() = 0;

  /// Whether the transport has stopped using its memory. It does not wait.
  virtual bool completed() = 0;
};

class Transport {
 public:
  virtual ~Transport() = default;

  /// Starts a collective, whose tensor is the transport's until it is joined. Returns null if it is already complete.
  virtual std::unique_ptr<Pending> submit(const Collective& collective) = 0;

  /// Whether work goes on between `submit` and `join`.
  virtual bool overlaps() const = 0;

  /// Whether it notices by itself that ranks submit different collectives.
  virtual bool compares_labels() const { return true; }

  /// Whether it works in place on tensors from `shared_zeros`.
  virtual bool shares_memory() const { return false; }

  /// The job has failed: gives up whatever is in flight, so that the destructor does not wait for it.
  virtual void abandon() noexcept {}
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_TRANSPORT_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Job;
struct CallLog;

/// What the copies of a Work share. Until it is finished its communicator holds it too, so that dropping a Work frees
/// no memory that a transport is using.
struct WorkState {
  Communicator* owner = nullptr;  // Null once the World has ended.
  std::string what;
  std::vector<std::unique_ptr<Pending>> parts;
  bool finished = false;
};

/// After any error in a transport the ranks are out of step, so it fails the job.
class Communicator {
 public:
  /// A rank on its own needs no transport. `gpu`, if given, takes the tensors that are not on the CPU.
  Communicator(Job& job, const CallLog& log, std::unique_ptr<Transport> host, std::unique_ptr<Transport> gpu);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  Job& job() const { return job_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(world_ranks_.size()); }
  const std::vector<int>& world_ranks() const { return world_ranks_; }
  bool communicates() const { return host_ || gpu_; }
  bool overlaps(at::Device device) const { return communicates() && transport_for(device).overlaps(); }
  bool shares_memory() const { return host_ && host_->shares_memory(); }

  /// Within a step, NCCL's labels are compared once for a run of submissions with one label and no wait between them.
  /// So all members must wait at the same places in such a run.
  Work submit(const Collective& collective);

  /// A collective without data, which still compares labels and shapes.
  Work meet(const Label& label, std::uint64_t shape);

  /// In a communicator of two ranks, fills each one's `incoming` with the other's `outgoing`.
  Work swap(const at::Tensor& outgoing, const at::Tensor& incoming, const Label& label, std::uint64_t shape);

  void wait(WorkState& work);

  // These wait for their result.
  void all_reduce(const at::Tensor& flat, const Label& label);
  void all_reduce(std::vector<double>& numbers, const Label& label);
  void all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label);
  void broadcast(const at::Tensor& flat, int root, const Label& label);
  bool any(bool flag, const Label& label);

  /// The bounds with which an all-gather is a broadcast.
  std::vector<std::int64_t> broadcast_bounds(std::int64_t elements, int root) const;

  /// Whether a collective that nobody has waited for is still running.
  bool busy();

  /// The job has failed: gives up whatever is in flight.
  void abandon() noexcept;

 private:
  Transport& transport_for(at::Device device) const { return gpu_ && (!device.is_cpu() || !host_) ? *gpu_ : *host_; }
  void guarded(const char* what, c10::function_ref<void()> action);
  void count(const at::Tensor& payload);
  void start(const Collective& collective, Work& work);
  bool continues_compared_run(const Label& label);
  [[gnu::cold]] void compare_labels(const Collective& collective);
  void release_dropped();

  Job& job_;
  std::vector<int> world_ranks_;
  int rank_;
  std::unique_ptr<Transport> host_;
  std::unique_ptr<Transport> gpu_;
  std::vector<std::shared_ptr<WorkState>> unfinished_;
  std::uint64_t compared_ = 0;  // A hash of the label that was last compared, or 0 after a wait.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_COMMUNICATOR_HPP

// ---- lockstep/comm/difference.hpp
#ifndef LOCKSTEP_COMM_DIFFERENCE_HPP
#define LOCKSTEP_COMM_DIFFERENCE_HPP
// Putting a disagreement between two ranks into words.

#include <algorithm>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Names the first line in which two ranks' facts differ; empty if there is none.
[[gnu::cold]] inline std::string first_difference(int rank_a, const Strings& a, int rank_b, const Strings& b) {
  const auto [line_a, line_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  if (line_a == a.end() && line_b == b.end()) return {};
  return text({"rank ", rank_a, " has ", line_a == a.end() ? "nothing more" : line_a->c_str(), ", but rank ", rank_b,
               " has ", line_b == b.end() ? "nothing more" : line_b->c_str()});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_DIFFERENCE_HPP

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
#endif  // LOCKSTEP_COMM_AGREE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One save, in three stages: `begin`, `write` and `finish`. The first and the last are collectives. Between them,
/// another thread may have the object to itself.
class Save {
 public:
  /// Collects the state, decides which rank stores what, and takes the folder. Nothing is written if it throws.
  [[gnu::cold]] void begin(Communicator& world, const CheckpointMembers& members, const std::string& path,
                           const Values& extra, bool omit_frozen) {
    rank_ = world.rank();
    manifest_.parts.resize(world.size());
    std::vector<Sections> shared(members.size());
    std::string identities;
    run_on_all_ranks(world, label_, [&] {
      folder_ = Folder(std::filesystem::absolute(Folder(path).path()).string());
      for (std::size_t i = 0; i < members.size(); ++i) identities += collect(members[i], i, omit_frozen, shared[i]);
      add(extra_section, extra);
    });
    const CheckpointSummary& summary = manifest_.members[0].summary;
    agree(world, {text({"step ", summary.steps})}, label_, "the ranks' trainers differ");
    choose_owners(gather_text(world, identities, label_), shared);

    run_on_all_ranks(world, label_, [&] {
      index_ = index_of_part(values_);
      folder_.create();
      if (rank_ == 0) take_folder(identity_of(members));
    });
    manifest_.generation = gather_text(world, manifest_.generation, label_)[0];
  }

  /// Replaces the live tensors with copies, which reuse the memory of those in `copies` and are left there.
  [[gnu::cold]] void copy_tensors(Values& copies) {
    for (auto& [name, value] : values_) {
      if (!value.isTensor()) continue;
      const at::Tensor live = value.toTensor().detach();
      at::Tensor copy = copies[name].isTensor() ? copies[name].toTensor() : at::Tensor();
      if (!copy.defined() || copy.sizes() != live.sizes() || copy.scalar_type() != live.scalar_type()) {
        const c10::InferenceMode reusable(false);
        copy = at::empty(live.sizes(), live.scalar_type());
      }
      value = copy.copy_(live);
    }
    copies = values_;
  }

  /// Writes this rank's part. `finish` throws what went wrong.
  [[gnu::cold]] void write() {
    attempt([&] {
      File part(part_path(rank_), O_WRONLY | O_CREAT | O_EXCL, permissions_of(folder_.file(Manifest::file)));
      manifest_.parts[rank_] = write_part(std::move(part), index_, values_);
    });
    if (!error_.empty()) ::unlink(part_path(rank_).c_str());
    values_.clear();
  }

  [[gnu::cold]] void finish(Communicator& world) {
    const auto raise = [&] {
      if (!error_.empty()) fail({error_});
    };
    try {
      run_on_all_ranks(world, label_, raise);
    } catch (const Error&) {
      if (rank_ == 0 && !commit_tried_) folder_.remove_marked_but(replaced_);
      throw;
    }
    const Strings receipts = gather_text(world, receipt(), label_);
    if (rank_ == 0 && !commit_tried_) commit(receipts);
    run_on_all_ranks(world, label_, raise);
  }

  /// What rank 0 must know of this rank's part: one line, which says "failed" if there is no part.
  std::string receipt() const {
    const Manifest::Part& part = manifest_.parts[rank_];
    return error_.empty() ? text({part.bytes, " ", part.checksum, "\n"}) : "failed\n";
  }

  /// On rank 0, with every rank's receipt.
  [[gnu::cold]] void commit(const Strings& receipts) {
    commit_tried_ = true;
    attempt([&] {
      for (std::size_t rank = 0; rank < receipts.size(); ++rank) {
        FieldParser fields(receipts[rank]);
        manifest_.parts[rank] = {fields.number(' ', 0, INT64_MAX, "size of a part"), fields.hex_digits('\n')};
      }
      folder_.commit(manifest_, replaced_);
    });
    // The error may have come before the rename or after it, and the manifest says which checkpoint stands.
    if (!error_.empty())
      attempt([&] { folder_.remove_marked_but(folder_.manifest().value_or(Manifest{}).generation); });
    lock_.release();
  }

  /// Keeps the first error for `finish`.
  void attempt(c10::function_ref<void()> work) {
    try {
      work();
    } catch (...) {
      if (error_.empty()) error_ = current_cause();
    }
  }

  int rank() const { return rank_; }
  std::size_t ranks() const { return manifest_.parts.size(); }
  const Folder& folder() const { return folder_; }
  std::string part_path(std::size_t rank) const { return folder_.file(manifest_.part_file(rank)); }
  const std::string& error() const { return error_; }
  bool committed() const { return commit_tried_ && error_.empty(); }
  /// On rank 0, the lock that keeps other jobs out of the folder between saves.
  const std::shared_ptr<File>& reservation() const { return reservation_; }

 private:
  using Sections = std::array<Values, shared_sections.size()>;
  static constexpr std::size_t identity_digits = 16;

  void add(const std::string& prefix, const Values& section) {
    for (const auto& [name, value] : section) values_[prefix + name] = value;
  }

  /// Returns an identity for each shared section. Ranks with the same identity have the same values.
  [[gnu::cold]] std::string collect(const CheckpointMember& member, std::size_t position, bool omit_frozen,
                                    Sections& shared) {
    member.state->refresh();
    const ModelTensors model = member.state->tensors();
    CollectedState state = member.state->collect();
    manifest_.members.push_back({member.name, state.summary, std::vector<Manifest::Owners>(ranks())});
    for (const auto& [name, tensor] : model.parameters) shared[model_section][name] = tensor;
    for (const auto& [name, tensor] : model.buffers) shared[model_section][name] = tensor;
    for (const auto& [name, tensor] : model.frozen)
      shared[model_section][name] = omit_frozen ? c10::IValue(fingerprint(tensor)) : c10::IValue(tensor);
    shared[optimizer_section] = std::move(state.optimizer);
    shared[policies_section] = std::move(state.policies);
    add(section_prefix(position, rank_section), state.rank);
    for (const auto& [name, tensor] : model.local_buffers)
      values_[section_prefix(position, local_buffers_section) + name] = tensor;

    std::string identities;
    for (std::size_t section = 0; section < shared.size(); ++section) {
      Hash identity;
      if (section == optimizer_section) identity.word(rank_ % state.summary.shard_size);
      if (section == optimizer_section && !state.optimizer_comparable) {
        identity.word(rank_ / state.summary.group_size);
      } else if (ranks() > 1) {
        for (const auto& [name, value] : shared[section]) {
          identity.bytes(print_index({index_entry(shared_sections[section] + name, value)}));
          identity.bytes(bytes_of(to_record(value)));
        }
      }
      identities += hex(identity.value());
    }
    return identities;
  }

  /// The lowest rank that has a section stores it.
  [[gnu::cold]] void choose_owners(const Strings& identities, const std::vector<Sections>& shared) {
    std::size_t offset = 0;
    for (std::size_t member = 0; member < shared.size(); ++member) {
      std::vector<Manifest::Owners>& owners = manifest_.members[member].owners;
      for (std::size_t section = 0; section < shared_sections.size(); ++section, offset += identity_digits) {
        std::map<std::string, std::size_t> first_with;
        for (std::size_t rank = 0; rank < ranks(); ++rank) {
          const auto first = first_with.emplace(identities[rank].substr(offset, identity_digits), rank).first;
          owners[rank][section] = static_cast<int>(first->second);
        }
        if (owners[rank_][section] == rank_)
          add(section_prefix(member, shared_sections[section]), shared[member][section]);
      }
    }
  }

  [[gnu::cold]] void take_folder(const std::vector<at::Tensor>& model) {
    Ownership& ownership = Ownership::of_process();
    reservation_ = ownership.reserve(folder_);
    lock_.acquire(folder_);
    manifest_.generation = hex(nonce());
    std::optional<Manifest> old;
    try {
      old = folder_.manifest();
      if (!old) folder_.warn_of_orphans();
    } catch (const Error&) {
      keep_unreadable_manifest();
    }
    manifest_.writer = old ? ownership.succeed(*old, model, folder_) : hex(nonce());
    ownership.claim(manifest_.writer, model);
    if (old) replaced_ = old->generation;
    folder_.remove_marked_but(replaced_);
    folder_.mark_for_removal(manifest_.generation);
  }

  /// It may be of a later format, or be mended. Its parts stay too, since nothing marks them.
  [[gnu::cold]] void keep_unreadable_manifest() const {
    const std::string cause = current_cause();
    const std::string copy = folder_.file(text({"unreadable-", manifest_.generation, ".lockstep"}));
    std::error_code error;
    std::filesystem::copy_file(folder_.file(Manifest::file), copy, error);
    if (error) fail({"will not save over a checkpoint that cannot be read: ", cause});
    warn({cause, ". The save goes on, and keeps that file as ", copy, ", with its parts"});
  }

  Label label_{"trainer.save()"};
  int rank_ = 0;
  Folder folder_;
  Manifest manifest_;
  Values values_;
  std::string index_;
  std::string error_;

  // Only on rank 0.
  std::shared_ptr<File> reservation_;
  SaveLock lock_;
  std::string replaced_;
  bool commit_tried_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_SAVE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class BackgroundSave {
 public:
  Save save;

  BackgroundSave() = default;
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave() { end_unawaited(patience_at_end(std::uncaught_exceptions() > 0)); }

  /// `timeout` is how many seconds rank 0 gives the other ranks if the program ends without `finish`.
  [[gnu::cold]] void start(double timeout) {
    timeout_ = timeout;
    thread_ = std::thread([this] { run(); });
    const std::scoped_lock guard(running().mutex);
    running().saves.push_back(this);
  }

  /// A collective.
  [[gnu::cold]] void finish(Communicator& world) {
    join(0);
    save.finish(world);
    if (save.rank() != 0) ::unlink(receipt_path(save.rank()).c_str());
  }

 private:
  struct Running {
    std::mutex mutex;
    std::vector<BackgroundSave*> saves;
    std::atomic<bool> lost = false;
  };

  /// Never freed, since a static trainer may outlive it.
  static Running& running() {
    static Running* const all = [] {
      ::on_exit(at_exit, nullptr);
      return new Running;
    }();
    return *all;
  }

  /// std::exit() runs no destructor of a local trainer. And a program that has lost a save must not report success:
  /// glibc lets a handler call exit again, and goes on with the remaining handlers under the new status.
  static void at_exit(int status, void*) {
    for (BackgroundSave* each : std::vector(running().saves)) each->end_unawaited(each->patience_at_end(status != 0));
    if (status == 0 && running().lost) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
  }

  /// If this rank ends in an error, another has probably died.
  double patience_at_end(bool in_error) const { return in_error ? std::min(timeout_, 2.0) : timeout_; }

  std::string receipt_path(std::size_t rank) const { return save.part_path(rank) + Folder::receipt_suffix; }

  [[gnu::cold]] void run() {
    save.write();
    save.attempt([&] {
      if (save.rank() != 0) {
        File receipt(receipt_path(save.rank()), O_WRONLY | O_CREAT | O_EXCL);
        receipt.write(save.receipt());
        receipt.sync_and_close();
        return;
      }
      Strings receipts{save.receipt()};
      if (!save.error().empty() || !await(receipts)) return;
      save.commit(receipts);
      for (std::size_t rank = 1; rank < save.ranks(); ++rank) ::unlink(receipt_path(rank).c_str());
    });
  }

  /// Adds the other ranks' receipts. False if one has failed, or if `join` runs out of patience.
  [[gnu::cold]] bool await(Strings& receipts) const {
    constexpr double interval = 0.005;
    double waited = 0;
    while (receipts.size() < save.ranks()) {
      // Opening the folder makes NFS look again for a file that it found missing.
      const File folder(save.folder().path(), O_RDONLY);
      const std::string path = receipt_path(receipts.size());
      const std::string receipt = ::access(path.c_str(), F_OK) == 0 ? File(path, O_RDONLY).contents(100) : "";
      if (receipt.starts_with("failed")) return false;
      if (receipt.ends_with('\n')) {
        receipts.push_back(receipt);
        continue;
      }
      if (patience_ >= 0 && waited >= patience_) return false;
      if (patience_ >= 0) waited += interval;
      ::usleep(static_cast<useconds_t>(interval * 1e6));
    }
    return true;
  }

  void join(double patience) {
    if (!thread_.joinable()) return;
    patience_ = patience;
    thread_.join();
    const std::scoped_lock guard(running().mutex);
    std::erase(running().saves, this);
  }

  /// There is nobody left to throw to.
  [[gnu::cold]] void end_unawaited(double patience) {
    if (!thread_.joinable() || ::getpid() != process_) return;
    join(patience);
    if (save.rank() == 0 ? save.committed() : save.error().empty()) return;
    warn({"ERROR: the background save to ", save.folder().path(),
          " has failed: ", save.error().empty() ? "another rank did not write its part" : save.error()});
    running().lost = true;
  }

  std::thread thread_;
  std::atomic<double> patience_ = -1;  // Negative until the program waits.
  double timeout_ = 0;
  pid_t process_ = ::getpid();  // A forked child has no thread to join.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_BACKGROUND_HPP

// ---- lockstep/checkpoint/load.hpp
#ifndef LOCKSTEP_CHECKPOINT_LOAD_HPP
#define LOCKSTEP_CHECKPOINT_LOAD_HPP
// Loading a checkpoint. Every rank reads and checks all that it needs before any changes anything.

#include <memory>
#include <optional>
#include <string>
#include <vector>

// ---- lockstep/checkpoint/reader.hpp
#ifndef LOCKSTEP_CHECKPOINT_READER_HPP
#define LOCKSTEP_CHECKPOINT_READER_HPP
// One process's view of a checkpoint, which another job may replace at any moment.

#include <memory>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class CheckpointReader {
 public:
  /// How often a load starts again because the checkpoint was replaced under it.
  static constexpr int most_attempts = 1000;

  /// Reads the manifest, and returns whether there is one. An open file stays readable when a save removes it, so the
  /// parts are opened at once, unless they are so many that descriptors could run out.
  [[gnu::cold]] bool open(const std::string& path) {
    folder_ = Folder(path);
    manifest_ = {};
    files_.clear();
    auto found = folder_.manifest();
    if (!found) return false;
    manifest_ = std::move(*found);
    if (manifest_.parts.size() > 128) return true;
    for (std::size_t rank = 0; rank < manifest_.parts.size(); ++rank)
      while_loading(path_of(rank), [&] { files_.push_back(file(rank)); });
    return true;
  }

  const Folder& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  std::string manifest_path() const { return folder_.file(Manifest::file); }

  /// Whether a save has completed since `open`, so that a failed load is worth another attempt.
  [[gnu::cold]] bool replaced() const {
    try {
      const auto now = folder_.path().empty() ? std::nullopt : folder_.manifest();
      return now && now->generation != manifest_.generation;
    } catch (const Error&) {
      return false;
    }
  }

  [[gnu::cold]] void verify(std::size_t rank) const {
    while_loading(path_of(rank), [&] {
      const std::shared_ptr<File> part = file(rank);
      const Manifest::Part& wanted = manifest_.parts[rank];
      if (std::cmp_not_equal(part->size(), wanted.bytes))
        fail({"it has ", part->size(), " bytes, but was saved with ", wanted.bytes});
      const std::uint64_t found =
          manifest_.version == 1 ? checksum_of<Format1Checksum>(*part) : checksum_of<Xxh64>(*part);
      if (hex(found) != wanted.checksum) fail({"its checksum is wrong, so it was altered"});
    });
  }

  /// A section of the part of `rank` itself.
  [[gnu::cold]] void read(std::size_t rank, std::size_t member, const char* section, SavedState::Reader reader) const {
    while_loading(path_of(rank), [&] {
      const std::shared_ptr<File> part = file(rank);
      reader(PartReader(*part, manifest_.version).section(section_prefix(member, section)));
    });
  }

  /// A shared section as `rank` had it, from whichever part holds it.
  void read(std::size_t rank, std::size_t member, SharedSection section, SavedState::Reader reader) const {
    read(manifest_.members[member].owners[rank][section], member, shared_sections[section], reader);
  }

 private:
  std::string path_of(std::size_t rank) const { return folder_.file(manifest_.part_file(rank)); }

  std::shared_ptr<File> file(std::size_t rank) const {
    return rank < files_.size() ? files_[rank] : std::make_shared<File>(path_of(rank), O_RDONLY);
  }

  template <class Checksum>
  static std::uint64_t checksum_of(const File& file) {
    std::string block(Format1Checksum::block_bytes, '\0');
    Checksum checksum;
    std::size_t offset = 0;
    while (const std::size_t got = file.read_at(offset, block.data(), block.size())) {
      checksum.add(std::string_view(block).substr(0, got));
      offset += got;
    }
    return checksum.value();
  }

  Folder folder_;
  Manifest manifest_;
  std::vector<std::shared_ptr<File>> files_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_READER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One member of a checkpoint, as this rank takes it up.
class SavedMember final : public SavedState {
 public:
  SavedMember(const CheckpointReader& reader, std::size_t position, const Communicator& world, Checkpointable& into)
      : reader_(reader), position_(position), member_(reader.manifest().members[position]), rank_(world.rank()) {
    regrouped_ = ranks() != world.size() || summary().group_size % into.sharing_size(summary().steps + 1) != 0;
  }

  const CheckpointSummary& summary() const override { return member_.summary; }
  int ranks() const override { return static_cast<int>(member_.owners.size()); }
  int replica() const override { return regrouped_ ? 0 : rank_; }
  bool regrouped() const override { return regrouped_; }

  void read_optimizer(std::int64_t shard, Reader reader) override {
    const std::int64_t size = summary().shard_size;
    reader_.read(replica() / size * size + (rank_ + shard) % size, position_, optimizer_section, reader);
  }
  void read_policies(Reader reader) override { reader_.read(replica(), position_, policies_section, reader); }
  void read_rank(int rank, Reader reader) override { reader_.read(rank, position_, rank_section, reader); }

  /// A buffer may have become local since it was saved, or have ceased to be, and is then rank 0's.
  [[gnu::cold]] void read_model(const ModelTensors& model, PendingTensors& into) const {
    Values local;
    reader_.read(0, position_, local_buffers_section, [&](SavedValues& saved) { local = saved.read_all(); });
    if (rank_ >= ranks()) {
      for (const NamedTensor& buffer : model.local_buffers) local.erase(buffer.name);
    } else if (!model.local_buffers.empty()) {
      reader_.read(rank_, position_, local_buffers_section, [&](SavedValues& saved) {
        for (const NamedTensor& buffer : model.local_buffers) {
          if (saved.has(buffer.name)) local[buffer.name] = saved.read(buffer.name);
        }
      });
    }
    reader_.read(replica(), position_, model_section, [&](SavedValues& saved) {
      local.merge(saved.read_all());
      into.add(model, std::move(local));
    });
  }

  /// Ranks that are regrouped all continue from rank 0.
  [[gnu::cold]] void check_replicas_equal() const {
    bool states_differ = false;
    for (int rank = 0; rank < ranks(); ++rank) {
      const Manifest::Owners& owners = member_.owners[rank];
      if (owners[model_section] != 0) {
        fail({"its ", ranks(), " replicas", member_.name.empty() ? "" : " of ", member_.name,
              " differ, so it loads only on that many ranks, grouped as they were; ",
              "call synchronize() before save() to lift that"});
      }
      const Manifest::Owners& first_replica = member_.owners[rank % summary().shard_size];
      states_differ = states_differ || owners[policies_section] != 0 ||
                      owners[optimizer_section] != first_replica[optimizer_section];
    }
    if (states_differ && rank_ == 0)
      warn({"the saved ranks had equal weights but their own optimizer or policy state; all continue with rank 0's"});
  }

 private:
  const CheckpointReader& reader_;
  std::size_t position_;
  const Manifest::Member& member_;
  int rank_;
  bool regrouped_ = false;
};

/// One attempt to load. Its methods are collectives.
class Load {
 public:
  Load(Communicator& world, const CheckpointMembers& members) : world_(world), members_(members) {}

  /// Nothing if there is no checkpoint.
  [[gnu::cold]] std::optional<Values> run(const std::string& path) {
    bool found = false;
    run_on_all_ranks(world_, label_, [&] {
      for (const CheckpointMember& member : members_) member.state->refresh();
      found = reader_.open(path);
    });
    agree(world_, {found ? "checkpoint " + reader_.manifest().generation : "no checkpoint"}, label_,
          text({"the ranks see different things in ", path}).c_str());
    if (!found) {
      if (world_.rank() == 0) reader_.folder().warn_of_orphans();
      return std::nullopt;
    }

    run_on_all_ranks(world_, label_, [&] {
      for (std::size_t part = world_.rank(); part < reader_.manifest().parts.size(); part += world_.size())
        reader_.verify(part);
    });
    on_all_ranks([&] { read(); });
    try {
      on_all_ranks([&] {
        for (const auto& pending : pending_) pending->install_what_may_refuse();
      });
    } catch (const Error&) {
      for (std::size_t i = pending_.size(); i-- > 0;) pending_[i]->undo();
      throw;
    }
    tensors_.install();
    for (const auto& pending : pending_) pending->install();
    Ownership::of_process().claim(reader_.manifest().writer, identity_of(members_));
    return std::move(extra_);
  }

  /// After `run` threw: whether another job's save may be the cause.
  bool overtaken() { return world_.any(reader_.replaced(), label_); }

 private:
  void on_all_ranks(c10::function_ref<void()> work) {
    run_on_all_ranks(world_, label_, [&] { while_loading(reader_.manifest_path(), work); });
  }

  [[gnu::cold]] void read() {
    const Manifest& manifest = reader_.manifest();
    for (const Manifest::Member& saved : manifest.members) {
      bool wanted = false;
      for (const CheckpointMember& member : members_) wanted = wanted || member.name == saved.name;
      if (!wanted) fail({"it also holds '", saved.name, "'; give that to checkpoint_with() before you load"});
    }
    saved_.reserve(members_.size());  // The pending loads point into it.
    for (const auto& [name, state] : members_) {
      std::size_t position = 0;
      while (position < manifest.members.size() && manifest.members[position].name != name) ++position;
      if (position == manifest.members.size()) fail({"it was saved without '", name, "'"});
      SavedMember& saved = saved_.emplace_back(reader_, position, world_, *state);
      try {
        if (saved.regrouped()) saved.check_replicas_equal();
        saved.read_model(state->tensors(), tensors_);
        if (auto pending = state->read(saved)) pending_.push_back(std::move(pending));
      } catch (const Error&) {
        if (name.empty()) throw;
        fail({current_cause(), " (in '", name, "')"});
      }
    }
    const bool same_size = std::ssize(manifest.parts) == world_.size();
    reader_.read(same_size ? world_.rank() : 0, 0, extra_section,
                 [&](SavedValues& saved) { extra_ = saved.read_all(); });
  }

  Communicator& world_;
  const CheckpointMembers& members_;
  Label label_{"trainer.load()"};
  CheckpointReader reader_;
  std::vector<SavedMember> saved_;
  std::vector<std::unique_ptr<PendingLoad>> pending_;
  PendingTensors tensors_;
  Values extra_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_LOAD_HPP

// ---- lockstep/comm/job.hpp
#ifndef LOCKSTEP_COMM_JOB_HPP
#define LOCKSTEP_COMM_JOB_HPP
// All that a World owns.

#include <exception>
#include <memory>
#include <string>
#include <vector>

// ---- lockstep/comm/monitor.hpp
#ifndef LOCKSTEP_COMM_MONITOR_HPP
#define LOCKSTEP_COMM_MONITOR_HPP
// Failures, and where each rank stands. They travel through the c10d store, which works when the transports do not.

#include <c10/util/FunctionRef.h>

#include <list>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

// ---- lockstep/comm/status.hpp
#ifndef LOCKSTEP_COMM_STATUS_HPP
#define LOCKSTEP_COMM_STATUS_HPP
// What a rank tells the others, through the store, when it has waited long or has left.

#include <string>
#include <vector>

// ---- lockstep/comm/call_log.hpp
#ifndef LOCKSTEP_COMM_CALL_LOG_HPP
#define LOCKSTEP_COMM_CALL_LOG_HPP
// The collectives that this rank has started in a group. They are looked at only when a wait is long.

#include <algorithm>
#include <string>
#include <vector>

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
class LoggedCall : public Call {
 public:
  LoggedCall(CallLog& log, const Label& label, std::uint64_t signature, const at::Tensor& flat = {})
      : Call{log.started++, signature, label.what, label.step, label.explain}, log_(log) {
    if (flat.defined()) {
      elements = flat.numel();
      type = flat.scalar_type();
    }
    log.unfinished.push_back(this);
  }
  LoggedCall(const LoggedCall&) = delete;
  LoggedCall& operator=(const LoggedCall&) = delete;
  ~LoggedCall() { std::erase(log_.unfinished, this); }

  const CallLog& log() const { return log_; }

 private:
  CallLog& log_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_CALL_LOG_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// As in "0-3, 8".
[[gnu::cold]] inline std::string rank_ranges(const std::vector<int>& ranks) {
  std::string ranges;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    ranges += text({first > 0 ? ", " : "", ranks[first]});
    if (last > first) ranges += text({"-", ranks[last]});
  }
  return ranges;
}

/// A status may be old when it is read. What it says was true at one moment, and conclusions rely on no more.
///
/// It is a list of strings: the fields below in their order, and then "call signature purpose" for each unfinished
/// call.
struct Status {
  std::string group;  // The id of the group that the rank waits in. Empty if it has left.
  std::int64_t sequence = 0;
  std::string members;  // Of that group, as `rank_ranges`.
  std::string purpose;
  std::string counts;  // "id started " for each of its groups.
  Strings unfinished;

  /// Names a call in the same way on all members.
  static std::string key(const CallLog& log, const Call& call) { return text({log.id, ":", call.sequence, " "}); }

  bool known() const { return !counts.empty(); }
  bool left() const { return known() && group.empty(); }

  /// Whether the rank had yet to start the call that `waiter` waits in.
  [[gnu::cold]] bool behind(const Status& waiter) const {
    const std::size_t found = counts.find(waiter.group + " ");
    if (found == std::string::npos) return true;
    std::string_view rest = std::string_view(counts).substr(found + waiter.group.size() + 1);
    return take_number(rest) <= waiter.sequence;
  }

  [[gnu::cold]] std::vector<int> member_ranks() const {
    std::vector<int> ranks;
    for (std::string_view rest = members; !rest.empty();) {
      std::string_view range = take_until(rest, ' ');
      range = take_until(range, ',');
      const std::int64_t first = take_number(range, '-');
      const std::int64_t last = range.empty() ? first : take_number(range);
      for (std::int64_t rank = first; rank <= last; ++rank) ranks.push_back(static_cast<int>(rank));
    }
    return ranks;
  }

  [[gnu::cold]] std::string pack() const {
    return pack_strings({group, text({sequence}), members, purpose, counts}) + pack_strings(unfinished);
  }

  [[gnu::cold]] static Status unpack(std::string_view packed) {
    const Strings fields = unpack_strings(packed);
    if (fields.size() < 5) return {};
    return {fields[0], parse_number<std::int64_t>(fields[1]).value_or(0), fields[2], fields[3],
            fields[4], Strings(fields.begin() + 5, fields.end())};
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_STATUS_HPP

// ---- lockstep/support/clock.hpp
#ifndef LOCKSTEP_SUPPORT_CLOCK_HPP
#define LOCKSTEP_SUPPORT_CLOCK_HPP
// Measuring and passing time.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline std::chrono::milliseconds milliseconds(double seconds) {
  return std::chrono::milliseconds(static_cast<std::int64_t>(seconds * 1000) + 1);
}

/// How long a loop has been polling. Time in which the process was suspended does not count, so a job that a scheduler
/// stops and continues does not time out.
class Stopwatch {
 public:
  /// A gap of more than a second between two calls counts as one second.
  double seconds() {
    const auto now = Clock::now();
    seconds_ += std::min(std::chrono::duration<double>(now - last_).count(), 1.0);
    last_ = now;
    return seconds_;
  }

  /// Sleeps between two polls: briefly at first, then up to a tenth of a second.
  void pause() {
    const timespec nap{.tv_sec = 0, .tv_nsec = static_cast<long>(std::clamp(seconds() / 10, 0.001, 0.1) * 1e9)};
    ::nanosleep(&nap, nullptr);
  }

 private:
  Clock::time_point last_ = Clock::now();
  double seconds_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_SUPPORT_CLOCK_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// Knows whether the job has failed, and what this rank has started in each of its groups.
class Monitor {
 public:
  /// Without a store, failures stay on this rank.
  Monitor(StorePointer store, int rank, int size, double timeout)
      : store_(std::move(store)), rank_(rank), size_(size), timeout_(timeout) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  double timeout() const { return timeout_; }

  /// For LibTorch's own timeouts: ours comes first, and explains more.
  std::chrono::milliseconds last_resort() const { return milliseconds(timeout_ + 30); }

  /// Null if there is none, or if its host has gone.
  const StorePointer& store() const { return store_; }
  bool store_lost() const { return store_lost_; }

  /// Why the job cannot go on, if the store is full or does not answer. A store that has closed is no such failure.
  const std::string& store_failure() const { return store_failure_; }

  [[gnu::cold]] void post(const std::string& key, const std::string& value) {
    use_store([&] { store_->set(key, value); });
  }

  [[gnu::cold]] std::optional<std::string> read(const std::string& key) {
    std::optional<std::string> value;
    use_store([&] {
      if (store_->check({key})) value = store_->get_to_str(key);
    });
    return value;
  }

  /// Waits for another rank to post `key`.
  [[gnu::cold]] std::string await(const std::string& key, int from, const char* what) {
    for (Stopwatch waited;; waited.pause()) {
      if (auto value = read(key)) return *value;
      look_for_failure();
      if (store_lost_) fail_job(text({"rank 0, which holds the job's store, ended during ", what}));
      if (waited.seconds() > timeout_) fail_job(timed_out(what, text({"rank ", from})));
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
    use_store([&] { failure_ = store_->compareSet("failure", "", cause); });
  }

  [[noreturn, gnu::cold]] void fail_job(const std::string& cause) {
    report(cause);
    throw Error(failure_);
  }

  [[gnu::cold]] void look_for_failure() {
    if (const auto cause = read("failure")) fail_job(*cause);
    if (!store_failure_.empty()) fail_job(store_failure_);
  }

  void throw_if_failed() const {
    if (!failure_.empty()) fail({"the world has failed: ", failure_});
  }

  /// Begins the log of a group of ascending `ranks`, which include this one. It lives as long as the monitor.
  [[gnu::cold]] CallLog& add_group(const std::vector<int>& ranks) {
    CallLog& log = logs_.emplace_back();
    log.ranks = ranks;
    log.own = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin());
    log.id = hex(Hash().bytes(rank_ranges(ranks)).value());
    return log;
  }

  const std::list<CallLog>& groups() const { return logs_; }

  /// Tells the others that this rank waits for `call`, or with null that it has left.
  [[gnu::cold]] Status post_status(const LoggedCall* call) {
    Status status;
    if (call) {
      status.group = call->log().id;
      status.sequence = call->sequence;
      status.members = rank_ranges(call->log().ranks);
      status.purpose = call->purpose();
    }
    for (const CallLog& log : logs_) {
      if (log.size() < size_ && log.size() == 1) continue;
      status.counts += text({log.id, " ", log.started, " "});
      for (const Call* open : log.unfinished)
        status.unfinished.push_back(text({Status::key(log, *open), hex(open->signature), " ", open->purpose()}));
    }
    post(text({"status/", rank_}), status.pack());
    return status;
  }

  [[gnu::cold]] Status status_of(int rank) { return Status::unpack(read(text({"status/", rank})).value_or("")); }

 private:
  [[gnu::cold]] void use_store(c10::function_ref<void()> request) {
    if (!store_) return;
    const auto start = Clock::now();
    try {
      request();
      return;
    } catch (const Error&) {
      store_failure_ = current_cause();
    } catch (const std::exception&) {
      if (seconds_since(start) > 0.9 * timeout_)
        store_failure_ = timed_out("a request to the job's store", "rank 0 or the launcher, whichever holds it");
    }
    store_.reset();
    store_lost_ = true;
  }

  StorePointer store_;
  int rank_;
  int size_;
  double timeout_;
  bool store_lost_ = false;
  std::string store_failure_;
  std::string failure_;
  std::list<CallLog> logs_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_MONITOR_HPP

// ---- lockstep/comm/preferences.hpp
#ifndef LOCKSTEP_COMM_PREFERENCES_HPP
#define LOCKSTEP_COMM_PREFERENCES_HPP
// What the user has asked of a job, and what it then uses.

#include <c10/core/Device.h>

#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Sums of this many one-byte digits are exact in a float, which the reduction of counts relies on.
inline constexpr int max_ranks = 65536;

struct Preferences {
  std::string backend = {};  // Empty for the default.
  std::string device = {};
  double timeout = 1800;
  bool verify = false;
  bool tune_malloc = true;
};

struct Choice {
  std::string backend;
  c10::Device device = c10::kCPU;
  std::string notice = {};  // Why a GPU or NCCL was passed over, if one was.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_PREFERENCES_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class JointPass;

/// What the rendezvous has found out. Without a store the rank is on its own, or `Job::adopt` will give its transport.
struct JobSetup {
  Preferences preferences = {};
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  Strings machines = {};  // By rank. Equal where ranks can share memory and the loopback interface.
  double cores = 1;       // This rank's share of its machine's.
  StorePointer store = {};
  bool serves_store = false;      // The store ends with this process.
  bool loopback = true;           // Whether Gloo uses the loopback interface within a machine.
  std::string gloo_address = {};  // For Gloo otherwise. Empty where its own choice will do.
};

class Job {
 public:
  [[gnu::cold]] explicit Job(JobSetup setup);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Settles the backend, and makes the device the current one. To be called once, before any group is asked for.
  [[gnu::cold]] void use(Choice choice);

  /// Gives the world a transport made elsewhere, which may use `world_log`.
  [[gnu::cold]] void adopt(std::unique_ptr<Transport> transport);
  CallLog& world_log() { return *world_log_; }

  int rank() const { return setup_.rank; }
  int size() const { return setup_.size; }
  int local_rank() const { return setup_.local_rank; }
  int local_size() const { return setup_.local_size; }
  double cores() const { return setup_.cores; }
  const Choice& choice() const { return choice_; }
  const Preferences& preferences() const { return setup_.preferences; }
  Traffic& traffic() { return traffic_; }
  Monitor& monitor() { return monitor_; }

  Communicator& world() { return group(size()); }

  /// This rank's block of `consecutive_ranks`, which divides the world's size. The first call for any set of ranks is
  /// a collective among them.
  Communicator& group(int consecutive_ranks);

  /// Any ranks that include this one, in any order. `occasion` names the first call in errors.
  Communicator& group(const std::vector<int>& ranks, const Label& occasion = {"forming a group"});

  /// This rank, never communicating, even where a world of one rank runs NCCL.
  Communicator& alone() { return *alone_; }

  /// Tells trainers apart in labels. Building one is a collective, so the ranks count alike.
  std::int64_t next_trainer() { return ++trainers_; }

  /// Set while user code runs that the other ranks may not be running.
  bool in_loss = false;
  /// Set while that code is a pass that some of them do run, under CrossRankLoss.
  JointPass* joint_pass = nullptr;
  std::int64_t joint_passes = 0;
  std::int64_t exchanges_outside_losses = 0;

  void forbid_in_loss(const char* what) const;
  void throw_if_failed() const { monitor_.throw_if_failed(); }

  /// Fails the job with the exception being handled, since the others would wait for this rank in vain.
  [[gnu::cold]] void fail_here();

  /// Says that this rank is done, and stays a little, so that slower ranks still find the store and the connections.
  /// Throws if it turns out that they needed more of it.
  [[gnu::cold]] void leave();

 private:
  [[gnu::cold]] Communicator& connect(const std::vector<int>& ranks, const Label& occasion);
  [[gnu::cold]] void wait_for_members(CallLog& log, const Label& occasion);
  [[gnu::cold]] std::unique_ptr<Transport> connect_host(CallLog& log);
  [[gnu::cold]] bool on_one_machine(const std::vector<int>& ranks) const;

  JobSetup setup_;
  Choice choice_;
  Monitor monitor_;
  CallLog* world_log_;
  Traffic traffic_;
  std::int64_t trainers_ = 0;
  bool left_ = false;
  bool peer_failed_ = false;  // Found out only after this rank was done.
  int exceptions_ = std::uncaught_exceptions();
  std::unique_ptr<Communicator> alone_;
  std::vector<std::unique_ptr<Communicator>> groups_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_JOB_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Checkpointer::Impl {
  /// A module, or else another trainer.
  struct Companion {
    std::string name;
    std::shared_ptr<SavedModule> module;
    std::weak_ptr<Impl> trainer;
  };

  Job& job;
  Checkpointable& trainer;
  std::vector<Companion> companions = {};
  std::vector<std::shared_ptr<File>> reservations = {};
  Values copies = {};  // Kept for their memory, since fresh pages would stall a background save more than copying.
  std::shared_ptr<BackgroundSave> background = {};

  void add(Companion companion) {
    if (companion.name.empty()) fail({"checkpoint_with() needs a name, and this one is empty"});
    for (const Companion& each : companions) {
      if (each.name == companion.name) fail({"checkpoint_with() was given the name '", each.name, "' twice"});
    }
    companions.push_back(std::move(companion));
  }

  void wait() {
    if (const auto running = std::exchange(background, nullptr)) running->finish(job.world());
  }

  /// The start of a save or a load. The ranks must agree on `facts`, and on who takes part.
  [[gnu::cold]] CheckpointMembers enter(const char* what, Strings facts) {
    trainer.enter(what);
    wait();
    CheckpointMembers members{{"", &trainer}};
    run_on_all_ranks(job.world(), {what}, [&] {
      for (const Companion& companion : companions) {
        const std::shared_ptr<Impl> other = companion.trainer.lock();
        if (!companion.module && !other) fail({"the trainer '", companion.name, "' of checkpoint_with() is destroyed"});
        if (other && !other->companions.empty()) {
          fail({"the trainer '", companion.name,
                "' has called checkpoint_with() too; give everything to the one trainer that saves"});
        }
        members.push_back({companion.name, other ? &other->trainer : companion.module.get()});
        members.back().state->enter(what);
        facts.push_back(text({"checkpoint_with '", companion.name, "'"}));
      }
    });
    agree(job.world(), facts, {what}, "the ranks' checkpoints differ");
    return members;
  }

  /// A run that makes a folder for each save must not run out of descriptors, so only the last few stay reserved.
  void keep(const std::shared_ptr<File>& reservation) {
    std::erase(reservations, reservation);
    reservations.push_back(reservation);
    if (reservations.size() > 3) reservations.erase(reservations.begin());
  }
};

LOCKSTEP_INLINE Checkpointer::Checkpointer(World& world, Checkpointable& trainer)
    : impl_(std::make_shared<Impl>(Impl{job_of(world), trainer})) {}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, const Model& module) {
  if (module.empty()) fail({"checkpoint_with() was given an empty handle as '", name, "'; construct the module first"});
  impl_->add({name, std::make_shared<SavedModule>(module), {}});
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, Checkpointer& trainer) {
  if (&trainer == this) fail({"checkpoint_with() was given its own trainer as '", name, "'"});
  if (&trainer.impl_->job != &impl_->job)
    fail({"checkpoint_with() was given a trainer of another World as '", name, "'"});
  impl_->add({name, nullptr, trainer.impl_});
}

LOCKSTEP_INLINE void Checkpointer::save(const std::string& folder, const Values& extra, const SaveOptions& options) {
  const CheckpointMembers members = impl_->enter(
      "trainer.save()", {text({"background ", options.background}), text({"omit_frozen ", options.omit_frozen})});
  const at::NoGradGuard no_grad;
  Communicator& world = impl_->job.world();
  const auto running = std::make_shared<BackgroundSave>();
  Save& save = running->save;
  save.begin(world, members, folder, extra, options.omit_frozen);
  impl_->keep(save.reservation());
  if (!options.background) {
    impl_->copies.clear();
    save.write();
    save.finish(world);
    return;
  }
  run_on_all_ranks(world, {"trainer.save()"}, [&] { save.copy_tensors(impl_->copies); });
  run_on_all_ranks(world, {"trainer.save()"}, [&] { running->start(impl_->job.preferences().timeout); });
  impl_->background = running;
}

LOCKSTEP_INLINE std::optional<Values> Checkpointer::resume(const std::string& folder) {
  const CheckpointMembers members = impl_->enter("trainer.load()", {});
  const at::NoGradGuard no_grad;
  for (int attempt = 1;; ++attempt) {
    Load load(impl_->job.world(), members);
    try {
      return load.run(folder);
    } catch (const Error&) {
      if (attempt == CheckpointReader::most_attempts || !load.overtaken()) throw;
    }
  }
}

LOCKSTEP_INLINE Values Checkpointer::load(const std::string& folder) {
  if (auto extra = resume(folder)) return std::move(*extra);
  fail({"there is no checkpoint in ", folder});
}

LOCKSTEP_INLINE void Checkpointer::wait_for_save() {
  impl_->trainer.enter("trainer.wait_for_save()");
  impl_->wait();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_CHECKPOINT_CHECKPOINTER_INL_HPP

// ---- lockstep/comm/communicator-inl.hpp
#ifndef LOCKSTEP_COMM_COMMUNICATOR_INL_HPP
#define LOCKSTEP_COMM_COMMUNICATOR_INL_HPP
// Ranks that communicate, and the transports between them.

#include <ATen/ATen.h>

#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool completed(const WorkState& work) {
  for (const auto& part : work.parts) {
    if (!part->completed()) return false;
  }
  return true;
}

LOCKSTEP_INLINE Communicator::Communicator(Job& job, const CallLog& log, std::unique_ptr<Transport> host,
                                           std::unique_ptr<Transport> gpu)
    : job_(job), world_ranks_(log.ranks), rank_(log.own), host_(std::move(host)), gpu_(std::move(gpu)) {}

LOCKSTEP_INLINE Communicator::~Communicator() {
  if (host_ && job_.monitor().failure().empty() && busy()) host_->abandon();
  gpu_.reset();
  host_.reset();
  for (const auto& work : unfinished_) {
    work->owner = nullptr;
    work->parts.clear();
  }
}

LOCKSTEP_INLINE Work Communicator::submit(const Collective& collective) {
  Work work;
  if (!communicates()) return work;
  count(collective.flat);
  start(collective, work);
  return work;
}

LOCKSTEP_INLINE Work Communicator::meet(const Label& label, std::uint64_t shape) {
  return submit({Collective::Kind::all_reduce, at::zeros({1}, at::kLong), label, {}, shape});
}

LOCKSTEP_INLINE Work Communicator::swap(const at::Tensor& outgoing, const at::Tensor& incoming, const Label& label,
                                        std::uint64_t shape) {
  if (outgoing.numel() == 0 && incoming.numel() == 0) return meet(label, shape);
  // Two broadcasts need no scratch memory, and unlike send and receive they can be polled on every backend.
  Work work;
  count(outgoing);
  for (int root = 0; root < 2; ++root) {
    const at::Tensor& flat = root == rank_ ? outgoing : incoming;
    if (flat.numel() > 0)
      start({Collective::Kind::all_gather, flat, label, broadcast_bounds(flat.numel(), root), shape}, work);
  }
  return work;
}

LOCKSTEP_INLINE void Communicator::wait(WorkState& work) {
  guarded(work.what.c_str(), [&] {
    for (const auto& part : work.parts) part->join();
  });
  work.finished = true;
  work.parts.clear();
  compared_ = 0;
  std::erase_if(unfinished_, [](const auto& other) { return other->finished; });
}

LOCKSTEP_INLINE void Communicator::all_reduce(const at::Tensor& flat, const Label& label) {
  submit({Collective::Kind::all_reduce, flat, label}).wait();
}

LOCKSTEP_INLINE void Communicator::all_reduce(std::vector<double>& numbers, const Label& label) {
  all_reduce(at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble), label);
}

LOCKSTEP_INLINE void Communicator::all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const Label& label) {
  submit({Collective::Kind::all_gather, flat, label, bounds}).wait();
}

LOCKSTEP_INLINE void Communicator::broadcast(const at::Tensor& flat, int root, const Label& label) {
  all_gather(flat, broadcast_bounds(flat.numel(), root), label);
}

LOCKSTEP_INLINE bool Communicator::any(bool flag, const Label& label) {
  std::vector<double> flags{flag ? 1.0 : 0.0};
  all_reduce(flags, label);
  return flags[0] > 0;
}

LOCKSTEP_INLINE std::vector<std::int64_t> Communicator::broadcast_bounds(std::int64_t elements, int root) const {
  std::vector<std::int64_t> bounds(size() + 1, elements);
  std::fill_n(bounds.begin(), root + 1, 0);
  return bounds;
}

LOCKSTEP_INLINE bool Communicator::busy() {
  for (const auto& work : unfinished_) {
    if (!completed(*work)) return true;
  }
  return false;
}

LOCKSTEP_INLINE void Communicator::abandon() noexcept {
  if (gpu_) gpu_->abandon();
  if (host_) host_->abandon();
}

LOCKSTEP_INLINE void Communicator::guarded(const char* what, c10::function_ref<void()> action) {
  job_.throw_if_failed();
  try {
    action();
  } catch (...) {
    job_.monitor().fail_job(text({"rank ", job_.rank(), " failed in ", what, ": ", current_cause()}));
  }
}

LOCKSTEP_INLINE void Communicator::count(const at::Tensor& payload) {
  ++job_.traffic().collectives;
  job_.traffic().bytes += static_cast<std::int64_t>(payload.nbytes());
}

LOCKSTEP_INLINE void Communicator::start(const Collective& collective, Work& work) {
  guarded(collective.label.what, [&] {
    release_dropped();
    Transport& transport = transport_for(collective.flat.device());
    if (!transport.compares_labels() && !continues_compared_run(collective.label)) compare_labels(collective);
    std::unique_ptr<Pending> pending = transport.submit(collective);
    if (!pending) return;
    if (!work.state_) {
      work.state_ = unfinished_.emplace_back(std::make_shared<WorkState>());
      work.state_->owner = this;
      work.state_->what = collective.label.what;
    }
    work.state_->parts.push_back(std::move(pending));
  });
}

/// Within a step, the first collective of a label stands for the rest, which follow from the same facts.
LOCKSTEP_INLINE bool Communicator::continues_compared_run(const Label& label) {
  const std::uint64_t hash = Hash().bytes(label.what).word(label.step).word(label.facts).value() | 1U;
  return std::exchange(compared_, hash) == hash && label.step >= 0;
}

/// For backends that would mix different operations: a small one of fixed size goes first, by the host if it can.
LOCKSTEP_INLINE void Communicator::compare_labels(const Collective& collective) {
  const auto signature = static_cast<std::int64_t>(collective.signature() >> 24U);
  Collective check{Collective::Kind::all_reduce, at::full({1}, signature, at::kLong), collective.label};
  check.label.facts = collective.signature();
  count(check.flat);
  if (const auto pending = transport_for(at::kCPU).submit(check)) pending->join();
  if (*check.flat.const_data_ptr<std::int64_t>() == signature * size()) return;
  const Label& label = collective.label;
  job_.monitor().fail_job(text({"ranks disagree on the operation, step or layout: rank ", job_.rank(), " is in ",
                                label.what, label.step < 0 ? "" : text({" at step ", label.step})}));
}

LOCKSTEP_INLINE void Communicator::release_dropped() {
  std::erase_if(unfinished_, [](const auto& work) { return work.use_count() == 1 && completed(*work); });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_COMMUNICATOR_INL_HPP

// ---- lockstep/comm/group-inl.hpp
#ifndef LOCKSTEP_COMM_GROUP_INL_HPP
#define LOCKSTEP_COMM_GROUP_INL_HPP
// Group and Work: checks the arguments, and passes them to the communicator.

#include <ATen/MemoryOverlap.h>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

inline void require_contiguous(const at::Tensor& tensor, const char* method) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta())
    fail({method, " needs a defined, dense tensor"});
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
    fail({method, " works in place, and needs a contiguous tensor; this ", shape_of(tensor), " is not"});
}

/// The types that every transport can add.
inline bool summable(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16 || type == at::kInt ||
         type == at::kLong;
}

inline void require_summable(const at::Tensor& tensor, const char* method) {
  require_contiguous(tensor, method);
  if (summable(tensor.scalar_type())) return;
  fail({method, " adds floats of 16 to 64 bits and integers of 32 or 64, but got ", shape_of(tensor)});
}

inline void require_bounds(const at::Tensor& flat, at::IntArrayRef bounds, int members, const char* method) {
  if (std::ssize(bounds) == members + 1 && bounds.front() == 0 && bounds.back() == flat.numel() &&
      std::is_sorted(bounds.begin(), bounds.end()))
    return;
  fail({method, " needs ", members + 1, " bounds that rise from 0 to the tensor's ", flat.numel(), " elements"});
}

inline void require_member(int member, int members, const char* method) {
  if (member < 0 || member >= members) fail({method, " names member ", member, " in a group of ", members});
}

inline std::vector<std::int64_t> equal_bounds(const at::Tensor& flat, int members, const char* method) {
  require_contiguous(flat, method);
  if (flat.numel() % members != 0)
    fail({method, " cannot cut ", flat.numel(), " elements into ", members, " equal parts; pass the bounds"});
  std::vector<std::int64_t> bounds(members + 1);
  for (int member = 0; member <= members; ++member) bounds[member] = flat.numel() / members * member;
  return bounds;
}

inline std::uint64_t shape_hash(const at::Tensor& tensor) {
  Hash hash;
  hash.word(static_cast<std::uint64_t>(tensor.scalar_type()));
  for (const std::int64_t length : tensor.sizes()) hash.word(length);
  return hash.value();
}

/// A view that every transport can carry: flat, and as bytes if its type is a rare one.
inline at::Tensor flat_view(const at::Tensor& dense) {
  const at::Tensor flat = dense.detach().as_strided({dense.numel()}, {1});
  return summable(flat.scalar_type()) ? flat : flat.view(at::kByte);
}

inline Work submit_dense(Communicator& communicator, Collective::Kind kind, const at::Tensor& dense,
                         at::IntArrayRef bounds, const Label& label) {
  if (!communicator.communicates()) return {};
  if (dense.numel() == 0) return communicator.meet(label, shape_hash(dense));
  const at::Tensor flat = flat_view(dense);
  std::vector<std::int64_t> scaled = bounds.vec();
  for (std::int64_t& bound : scaled) bound *= flat.numel() / dense.numel();
  return communicator.submit({kind, flat, label, scaled, shape_hash(dense)});
}

}  // namespace detail

LOCKSTEP_INLINE void Work::wait() {
  if (!state_ || state_->finished) return;
  if (!state_->owner) detail::fail({"the Work of ", state_->what, " was waited for after its World had ended"});
  state_->owner->wait(*state_);
}

// NOLINTNEXTLINE(modernize-pass-by-value)
LOCKSTEP_INLINE Group::Group(detail::Communicator& communicator, const detail::Label& context)
    : communicator_(&communicator), context_(context) {}

LOCKSTEP_INLINE int Group::rank() const { return communicator_->rank(); }
LOCKSTEP_INLINE int Group::size() const { return communicator_->size(); }

LOCKSTEP_INLINE int Group::world_rank(int member) const {
  detail::require_member(member, size(), "group.world_rank()");
  return communicator_->world_ranks()[member];
}

LOCKSTEP_INLINE Work Group::all_reduce(const at::Tensor& dense, const char* purpose) const {
  const char* const method = "group.all_reduce()";
  const detail::Label label = label_for(method, purpose);
  detail::require_summable(dense, method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_reduce, dense, {}, label);
}

LOCKSTEP_INLINE Work Group::reduce_scatter(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const {
  const char* const method = "group.reduce_scatter()";
  const detail::Label label = label_for(method, purpose);
  detail::require_summable(flat, method);
  detail::require_bounds(flat, bounds, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::reduce_scatter, flat, bounds, label);
}

LOCKSTEP_INLINE Work Group::reduce_scatter(const at::Tensor& flat, const char* purpose) const {
  return reduce_scatter(flat, detail::equal_bounds(flat, size(), "group.reduce_scatter()"), purpose);
}

LOCKSTEP_INLINE Work Group::all_gather(const at::Tensor& flat, at::IntArrayRef bounds, const char* purpose) const {
  const char* const method = "group.all_gather()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(flat, method);
  detail::require_bounds(flat, bounds, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_gather, flat, bounds, label);
}

LOCKSTEP_INLINE Work Group::all_gather(const at::Tensor& flat, const char* purpose) const {
  return all_gather(flat, detail::equal_bounds(flat, size(), "group.all_gather()"), purpose);
}

LOCKSTEP_INLINE Work Group::broadcast(const at::Tensor& dense, int root, const char* purpose) const {
  const char* const method = "group.broadcast()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(dense, method);
  detail::require_member(root, size(), method);
  return submit_dense(*communicator_, detail::Collective::Kind::all_gather, dense,
                      communicator_->broadcast_bounds(dense.numel(), root), label);
}

LOCKSTEP_INLINE Work Group::exchange(const at::Tensor& send, const at::Tensor& receive, int peer,
                                     const char* purpose) const {
  const char* const method = "group.exchange()";
  const detail::Label label = label_for(method, purpose);
  detail::require_contiguous(send, method);
  detail::require_contiguous(receive, method);
  detail::require_member(peer, size(), method);
  at::Tensor outgoing = detail::flat_view(send);
  const at::Tensor incoming = detail::flat_view(receive);
  if (at::get_overlap_status(outgoing, incoming) != at::MemOverlapStatus::No) outgoing = outgoing.clone();

  if (peer == rank()) {
    if (detail::shape_hash(send) != detail::shape_hash(receive))
      detail::fail({method, " with oneself sends ", detail::shape_of(send), " into ", detail::shape_of(receive)});
    incoming.copy_(outgoing);
    return {};
  }
  // Both members hash the lower one's message first.
  const bool lower = rank() < peer;
  detail::Hash shapes;
  shapes.word(detail::shape_hash(lower ? send : receive)).word(detail::shape_hash(lower ? receive : send));
  const std::vector<int> pair{world_rank(lower ? rank() : peer), world_rank(lower ? peer : rank())};
  return communicator_->job().group(pair, label).swap(outgoing, incoming, label, shapes.value());
}

LOCKSTEP_INLINE detail::Label Group::label_for(const char* method, const char* purpose) const {
  communicator_->job().forbid_in_loss(method);
  detail::Label label = context_;
  label.what = purpose && *purpose ? purpose : method;
  return label;
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_COMM_GROUP_INL_HPP

// ---- lockstep/comm/job-inl.hpp
#ifndef LOCKSTEP_COMM_JOB_INL_HPP
#define LOCKSTEP_COMM_JOB_INL_HPP
// All that a World owns: connecting its groups, and ending them.

#include <c10/core/impl/VirtualGuardImpl.h>

#include <numeric>
#include <thread>

// ---- lockstep/comm/c10d/backends.hpp
#ifndef LOCKSTEP_COMM_C10D_BACKENDS_HPP
#define LOCKSTEP_COMM_C10D_BACKENDS_HPP
// Making c10d's Gloo and NCCL backends.

#include <memory>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

// ---- lockstep/comm/c10d/transport.hpp
#ifndef LOCKSTEP_COMM_C10D_TRANSPORT_HPP
#define LOCKSTEP_COMM_C10D_TRANSPORT_HPP
// The transport over any c10d backend: Gloo, NCCL or the user's own.

#include <ATen/ATen.h>

#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

// ---- lockstep/comm/wait.hpp
#ifndef LOCKSTEP_COMM_WAIT_HPP
#define LOCKSTEP_COMM_WAIT_HPP
// Why a collective does not complete: a failed, departed, disagreeing or stalled rank, or only a slow one.

#include <algorithm>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One rank's wait for one collective. It costs nothing unless the wait is long.
class Wait {
 public:
  Wait(Monitor& monitor, const LoggedCall& call) : monitor_(monitor), call_(call) {}

  /// To be called about ten times a second while waiting. Throws when waiting has become pointless.
  [[gnu::cold]] void check() {
    monitor_.look_for_failure();
    const double waited = stopwatch_.seconds();
    if (waited > std::min(1.0, monitor_.timeout() / 4)) compare_statuses();
    if (waited > monitor_.timeout()) monitor_.fail_job(monitor_.timed_out(call_.purpose(), absent()));
  }

  /// The transport has seen that the labels differ.
  [[noreturn, gnu::cold]] void mismatched() {
    listen(3.0);
    monitor_.fail_job(text({"ranks disagree in ", call_.purpose()}));
  }

  /// The transport has seen the end of the group's `member`.
  [[noreturn, gnu::cold]] void lost(int member) {
    listen(0.3);  // A launcher that knows how it ended says so within moments.
    monitor_.fail_job(text({"rank ", call_.log().ranks[member], " exited or was killed", while_waiting()}));
  }

  /// The transport has failed, and does not know whose fault that is.
  [[noreturn, gnu::cold]] void broken(const std::string& reason) {
    listen(2.0);
    monitor_.fail_job(text({"lost contact with ", absent(), while_waiting(), ": ", reason}));
  }

 private:
  std::string while_waiting() const { return text({" while rank ", monitor_.rank(), " waited in ", call_.purpose()}); }
  const Status& own() const { return statuses_[monitor_.rank()]; }

  /// Gives a better cause some time to appear.
  [[gnu::cold]] void listen(double seconds) {
    for (Stopwatch waited; monitor_.store() && waited.seconds() < seconds; waited.pause()) {
      monitor_.look_for_failure();
      compare_statuses();
    }
  }

  [[gnu::cold]] void post_once() {
    if (!statuses_.empty()) return;
    statuses_.resize(monitor_.size());
    statuses_[monitor_.rank()] = monitor_.post_status(&call_);
  }

  /// Looks at a few ranks each time, so that a large job does not flood the store.
  [[gnu::cold]] void compare_statuses() {
    post_once();
    const std::vector<int>& members = call_.log().ranks;
    for (int looks = std::min(monitor_.size(), 16); looks > 0; --looks) {
      turn_ = (turn_ + 1) % monitor_.size();
      if (turn_ == 0) {
        look_for_deadlock();
        continue;
      }
      const int peer = (monitor_.rank() + turn_) % monitor_.size();
      const Status& theirs = statuses_[peer] = monitor_.status_of(peer);
      compare_calls(peer);
      if (theirs.left() && theirs.behind(own()) && std::binary_search(members.begin(), members.end(), peer))
        monitor_.fail_job(text({"rank ", peer, " left the job", while_waiting()}));
    }
  }

  /// Any unfinished call may be the one that differs, since ranks may wait in any order.
  [[gnu::cold]] void compare_calls(int peer) {
    for (const CallLog& log : monitor_.groups()) {
      for (const Call* call : log.unfinished) {
        const std::string key = Status::key(log, *call);
        for (std::string_view theirs : statuses_[peer].unfinished) {
          if (!theirs.starts_with(key)) continue;
          theirs.remove_prefix(key.size());
          if (take_until(theirs, ' ') != hex(call->signature)) disagree(*call, peer, theirs);
        }
      }
    }
  }

  [[noreturn, gnu::cold]] void disagree(const Call& call, int peer, std::string_view theirs) {
    const int rank = monitor_.rank();
    const std::string ours = call.purpose();
    if (theirs != ours)
      monitor_.fail_job(text({"ranks disagree: rank ", rank, " is in ", ours, ", but rank ", peer, " is in ", theirs}));

    const auto explain = call.explain.lock();
    Strings facts = explain ? (*explain)() : Strings{};
    facts.push_back(text({call.elements, " elements of ", c10::toString(call.type)}));
    monitor_.post(text({"facts/", rank}), pack_strings(facts));

    std::string difference;
    for (Stopwatch waited; waited.seconds() < 2; waited.pause()) {
      monitor_.look_for_failure();
      if (const auto posted = monitor_.read(text({"facts/", peer}))) {
        difference = first_difference(rank, facts, peer, unpack_strings(*posted));
        break;
      }
    }
    if (difference.empty()) difference = text({"ranks ", rank, " and ", peer, " pass different arguments"});
    monitor_.fail_job(text({"ranks disagree in ", ours, ": ", difference}));
  }

  /// A rank waits for the members that have not started its call. If following such waits leads back to this rank,
  /// none on the way can ever go on.
  [[gnu::cold]] void look_for_deadlock() {
    const int rank = monitor_.rank();
    std::vector<int> waited_for_by(statuses_.size(), -1);
    std::vector<int> reached{rank};
    for (std::size_t next = 0; next < reached.size() && waited_for_by[rank] < 0; ++next) {
      const int waiter = reached[next];
      for (const int member : statuses_[waiter].member_ranks()) {
        const Status& status = statuses_[member];
        if (waited_for_by[member] >= 0 || !status.known() || !status.behind(statuses_[waiter])) continue;
        waited_for_by[member] = waiter;
        reached.push_back(member);
      }
    }
    if (waited_for_by[rank] < 0) return;

    std::string others;
    for (int peer = waited_for_by[rank]; peer != rank; peer = waited_for_by[peer])
      others.insert(0, text({waited_for_by[peer] == rank ? ", but " : ", and ", whereabouts(peer)}));
    monitor_.fail_job(text({"ranks disagree: ", whereabouts(rank), others}));
  }

  [[gnu::cold]] std::string whereabouts(int rank) const {
    const Status& status = statuses_[rank];
    const bool world = std::ssize(status.member_ranks()) == monitor_.size();
    return text({"rank ", rank, " is in ", status.purpose, world ? "" : text({" (among ranks ", status.members, ")"})});
  }

  /// The members that have not said that they are in this collective, or past it.
  [[gnu::cold]] std::string absent() {
    post_once();
    std::string ranks;
    int named = 0;
    for (const int peer : call_.log().ranks) {
      if (!monitor_.store() || named == 8) break;
      if (peer != monitor_.rank() && monitor_.status_of(peer).behind(own()))
        ranks += text({named++ > 0 ? ", " : "", "rank ", peer});
    }
    if (monitor_.store_lost()) return "rank 0, which holds the job's store";
    return named > 0 ? ranks : "another rank";
  }

  Monitor& monitor_;
  const LoggedCall& call_;
  Stopwatch stopwatch_;
  std::vector<Status> statuses_;  // The latest that we have read, by rank in the world.
  int turn_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_WAIT_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

/// How backends differ.
struct BackendTraits {
  /// Makes the next operation match only those with the same tag, if the backend can.
  void (*tag)(c10d::Backend&, std::uint32_t) = nullptr;
  /// Whether its reduce-scatter really sends less than an all-reduce.
  bool scatters = true;
  /// The one GPU whose tensors it takes, if it works on streams.
  std::optional<at::Device> stream_device = std::nullopt;
  /// Whether shutting it down is our job.
  bool owned = true;
};

/// Holds every tensor of a collective until it is joined, so none is freed while another stream or thread uses it.
struct C10dOperation final : Pending {
  explicit C10dOperation(Monitor& monitor) : monitor(monitor) {}

  void join() override {
    for (const auto& work : works) {
      if (call) {
        poll(*work, *call);
      } else {
        work->wait();  // Orders the streams. Given a timeout, it would block the host.
      }
    }
    if (received.defined() && own.numel() > 0) at::sum_out(own, received.view({-1, own.numel()}), 0);
    if (!flat.is_same(result)) result.copy_(flat);
  }

  bool completed() override {
    for (const auto& work : works) {
      if (!work->isCompleted()) return false;
    }
    return true;
  }

  void poll(c10d::Work& work, const LoggedCall& logged) const {
    Wait wait(monitor, logged);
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

  Monitor& monitor;
  std::optional<LoggedCall> call;  // None on a stream, for which the host never waits.
  std::uint64_t signature = 0;
  at::Tensor result;    // The caller's tensor.
  at::Tensor flat;      // What the backend works on: `result`, or a copy.
  at::Tensor own;       // This rank's part of `flat`.
  at::Tensor received;  // Every rank's contribution to `own`, where we add them ourselves.
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(BackendPointer backend, BackendTraits traits, Monitor& monitor, CallLog& log)
      : backend_(std::move(backend)), traits_(traits), monitor_(monitor), log_(log) {}

  ~C10dTransport() override {
    try {
      if (backend_ && traits_.owned) backend_->shutdown();
    } catch (...) {
      warn({"while shutting down: ", current_cause()});
    }
  }

  std::unique_ptr<Pending> submit(const Collective& collective) override {
    auto operation = std::make_unique<C10dOperation>(monitor_);
    const at::Tensor& result = operation->result = collective.flat;
    operation->signature = collective.signature();
    if (!traits_.stream_device) operation->call.emplace(log_, collective.label, operation->signature, result);
    // An operation outlives a failed wait, and so must not be left with memory that the caller only lent.
    const bool lent = result.storage().data_ptr().get_context() == nullptr;
    operation->flat = result.to(traits_.stream_device.value_or(result.device()), result.scalar_type(),
                                /*non_blocking=*/false, /*copy=*/lent);

    if (collective.kind == Collective::Kind::all_reduce) {
      std::vector<at::Tensor> tensors{operation->flat};
      operation->works.push_back(tagged(*operation).allreduce(tensors));
    } else if (collective.kind == Collective::Kind::reduce_scatter) {
      reduce_scatter(*operation, collective.bounds);
    } else {
      all_gather(*operation, collective.bounds);
    }
    return operation;
  }

  bool overlaps() const override { return true; }
  bool compares_labels() const override { return traits_.tag != nullptr; }

  void abandon() noexcept override {
    if (!traits_.owned && monitor_.failure().empty()) return;
    try {
      if (backend_ && traits_.stream_device) backend_->abort();
    } catch (...) {
      warn({"while aborting: ", current_cause()});
    }
    // Its destructor would wait for operations that can no longer complete.
    static_cast<void>(backend_.release());
  }

 private:
  c10d::Backend& tagged(const C10dOperation& operation) {
    // The low bits keep apart equal operations that are in flight together.
    if (traits_.tag) traits_.tag(*backend_, static_cast<std::uint32_t>(operation.signature << 8U) | tags_++);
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

  void reduce_scatter(C10dOperation& operation, at::IntArrayRef bounds) {
    std::vector<std::int64_t> parts = lengths(bounds);
    operation.own = operation.flat.narrow(0, bounds[log_.own], parts[log_.own]);
    if (traits_.scatters && even(parts)) {
      operation.works.push_back(tagged(operation)._reduce_scatter_base(operation.own, operation.flat));
      return;
    }
    std::vector<std::int64_t> incoming(log_.size(), parts[log_.own]);
    operation.received = scratch(log_.size() * parts[log_.own], operation.flat.options());
    operation.works.push_back(tagged(operation).alltoall_base(operation.received, operation.flat, incoming, parts));
  }

  /// One block is reused, since allocating a bucket's worth again and again leaves the heap full of holes.
  at::Tensor scratch(std::int64_t count, const at::TensorOptions& options) {
    constexpr std::int64_t most_kept = std::int64_t{17} << 20;
    const std::int64_t bytes = count * static_cast<std::int64_t>(options.dtype().itemsize());
    const bool in_use = spare_.defined() && spare_.storage().use_count() > 1;
    if (!in_use && spare_.defined() && spare_.numel() < bytes) spare_.reset();
    if (in_use || bytes == 0 || bytes > most_kept || !options.device().is_cpu()) return at::empty({count}, options);
    if (!spare_.defined()) spare_ = at::empty({bytes}, at::kByte);
    return spare_.narrow(0, 0, bytes).view(options.dtype().toScalarType());
  }

  void all_gather(C10dOperation& operation, at::IntArrayRef bounds) {
    const std::vector<std::int64_t> parts = lengths(bounds);
    if (traits_.scatters && even(parts)) {
      operation.own = operation.flat.narrow(0, bounds[log_.own], parts[log_.own]);
      operation.works.push_back(tagged(operation)._allgather_base(operation.flat, operation.own));
      return;
    }
    // Gloo's all-gather goes through a copy of everything; its broadcast works in place.
    for (int rank = 0; rank < log_.size(); ++rank) {
      if (parts[rank] == 0) continue;
      std::vector<at::Tensor> part{operation.flat.narrow(0, bounds[rank], parts[rank])};
      c10d::BroadcastOptions options;
      options.rootRank = rank;
      operation.works.push_back(tagged(operation).broadcast(part, options));
    }
  }

  at::Tensor spare_;
  BackendPointer backend_;
  BackendTraits traits_;
  Monitor& monitor_;
  CallLog& log_;
  std::uint8_t tags_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_C10D_TRANSPORT_HPP

// ---- lockstep/compat/gloo_tags.hpp
#ifndef LOCKSTEP_COMPAT_GLOO_TAGS_HPP
#define LOCKSTEP_COMPAT_GLOO_TAGS_HPP
// Choosing which operations of Gloo pair up.

#if LOCKSTEP_WITH_GLOO
#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Gloo pairs operations by a protected counter, and so would add up whatever two ranks send. With a hash of the label
/// in that counter, different operations never pair, at no cost in messages.
struct GlooTags : c10d::ProcessGroupGloo {
  /// `backend` must be a ProcessGroupGloo.
  static void set_next(c10d::Backend& backend, std::uint32_t tag) {
    static_cast<c10d::ProcessGroupGloo&>(backend).*(&GlooTags::collectiveCounter_) = tag;
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif
#endif  // LOCKSTEP_COMPAT_GLOO_TAGS_HPP

// ---- lockstep/compat/nccl.hpp
#ifndef LOCKSTEP_COMPAT_NCCL_HPP
#define LOCKSTEP_COMPAT_NCCL_HPP
// What LibTorch's NCCL backend needs from outside, and does not check itself.

#include <torch/cuda.h>

#include <cstdint>
#include <string_view>

#if LOCKSTEP_WITH_NCCL
#include <ATen/cuda/CUDAContextLight.h>
#include <torch/csrc/cuda/nccl.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// After an error the backend sets this key, without any prefix. Every backend that sees it later ends its process.
inline constexpr const char* nccl_dump_key = "exception_dump";

/// The backend's options hold a struct of NCCL's, which grows with its minor versions. We allocate them and LibTorch
/// reads them. `library` is 2^32 major + 2^16 minor + patch.
[[gnu::cold]] inline void require_nccl_header(std::uint64_t major, std::uint64_t minor, std::uint64_t library) {
  if ((major << 16U | minor) >= library >> 16U) return;
  fail({"this program was compiled with the nccl.h of NCCL ", major, ".", minor, ", but LibTorch has NCCL ",
        library >> 32U, ".", library >> 16U & 0xffffU,
        "; rebuild with LOCKSTEP_NCCL_ROOT set to that version, or set LOCKSTEP_BACKEND=gloo"});
}

#if LOCKSTEP_WITH_NCCL
static_assert(std::string_view(nccl_dump_key) == c10d::kStoreDumpKey);

inline void require_nccl_header() { require_nccl_header(NCCL_MAJOR, NCCL_MINOR, torch::cuda::nccl::version()); }
#endif

/// A name for each visible GPU, from its UUID: a scheduler may show every task another GPU under the number 0.
/// Without NCCL it does not matter whether ranks share one, and the numbers will do.
[[gnu::cold]] inline Strings visible_gpus() {
  Strings gpus;
  for (int index = 0; index < static_cast<int>(torch::cuda::device_count()); ++index) {
#if LOCKSTEP_WITH_NCCL
    const auto& uuid = at::cuda::getDeviceProperties(static_cast<c10::DeviceIndex>(index))->uuid;
    gpus.push_back(hex(Hash().bytes({uuid.bytes, sizeof uuid.bytes}).value()));
#else
    gpus.push_back(text({index}));
#endif
  }
  return gpus;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_NCCL_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A store for one backend. All members meet first, since a backend's own waits cannot be interrupted by a failure.
[[gnu::cold]] inline StorePointer meet_for(const char* backend, Monitor& monitor, const CallLog& log) {
  const std::string key = text({backend, "/", log.id, "/"});
  monitor.post(text({key, monitor.rank()}), "here");
  for (const int peer : log.ranks) monitor.await(text({key, peer}), peer, "connecting");
  return c10::make_intrusive<c10d::PrefixStore>(key, monitor.store());
}

#if LOCKSTEP_WITH_GLOO

/// Without an `address`, Gloo goes by GLOO_SOCKET_IFNAME or else by the host's name.
[[gnu::cold]] inline std::unique_ptr<Transport> connect_gloo(Monitor& monitor, CallLog& log,
                                                             const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  c10::intrusive_ptr<Gloo::Options> options;
  try {
    const auto timeout = monitor.last_resort();
    options = address.empty() ? Gloo::Options::create_default(timeout) : Gloo::Options::create(timeout);
    if (!address.empty()) options->devices.push_back(Gloo::createDeviceForHostname(address));
  } catch (const std::exception&) {
    monitor.fail_job(text(
        {"rank ", monitor.rank(), " has no network interface for Gloo; check GLOO_SOCKET_IFNAME: ", current_cause()}));
  }
  auto gloo = c10::make_intrusive<Gloo>(meet_for("gloo", monitor, log), log.own, log.size(), options);
  // Once connected, only our timeout applies. Gloo's would count the time before a wait, and that of a suspension.
  gloo->setTimeout(std::chrono::hours(24 * 365));
  return std::make_unique<C10dTransport>(std::move(gloo), BackendTraits{.tag = GlooTags::set_next, .scatters = false},
                                         monitor, log);
}

#else

inline std::unique_ptr<Transport> connect_gloo(Monitor&, CallLog&, const std::string&) {
  fail(
      {"this job needs Gloo, and this build has none; link the CMake target lockstep::lockstep, with a LibTorch that "
       "has it"});
}

#endif
#if LOCKSTEP_WITH_NCCL

[[gnu::cold]] inline std::unique_ptr<Transport> connect_nccl(Monitor& monitor, CallLog& log, at::Device device) {
  require_nccl_header();
  auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = monitor.last_resort();
  options->group_name = "lockstep-" + log.id;
  for (const int rank : log.ranks) options->global_ranks_in_group.push_back(rank);
  auto nccl = c10::make_intrusive<c10d::ProcessGroupNCCL>(meet_for("nccl", monitor, log), log.own, log.size(), options);
  return std::make_unique<C10dTransport>(std::move(nccl), BackendTraits{.stream_device = device}, monitor, log);
}

#else

inline std::unique_ptr<Transport> connect_nccl(Monitor&, CallLog&, at::Device) { fail({"this build has no NCCL"}); }

#endif

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_C10D_BACKENDS_HPP

// ---- lockstep/comm/descriptors.hpp
#ifndef LOCKSTEP_COMM_DESCRIPTORS_HPP
#define LOCKSTEP_COMM_DESCRIPTORS_HPP
// Keeping the job's file descriptors apart from the program's standard streams and from its child processes.

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Opens /dev/null for each closed standard stream. A file of ours would take its number, and then whatever is printed.
[[gnu::cold]] inline void fill_standard_streams() {
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (::fcntl(number, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

/// The network sockets that the process opens after this object is made. c10d does not tell which are its own.
class NewSockets {
 public:
  NewSockets() {
    for (const int socket : all()) known_.push_back(inode_of(socket));
  }

  [[gnu::cold]] std::vector<int> list() const {
    std::vector<int> fresh;
    for (const int socket : all()) {
      if (std::find(known_.begin(), known_.end(), inode_of(socket)) == known_.end()) fresh.push_back(socket);
    }
    return fresh;
  }

  /// Peers learn of this rank's death when its connections close, which a child that inherited them would prevent.
  [[gnu::cold]] void hide_from_children() const {
    [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, close_hidden);
    for (const int socket : list()) {
      ::fcntl(socket, F_SETFD, FD_CLOEXEC);
      auto* const entry = new Hidden{socket, inode_of(socket), hidden().load()};
      while (!hidden().compare_exchange_weak(entry->next, entry)) {
      }
    }
  }

 private:
  /// A list that only grows, so that a forked child can walk it without a lock.
  struct Hidden {
    int socket;
    std::int64_t inode;  // The descriptor may have been closed since, and its number reused.
    Hidden* next;
  };

  static std::atomic<Hidden*>& hidden() {
    static std::atomic<Hidden*> first{nullptr};
    return first;
  }

  static void close_hidden() {
    for (const Hidden* entry = hidden().load(); entry; entry = entry->next) {
      if (inode_of(entry->socket) == entry->inode) ::close(entry->socket);
    }
  }

  /// Negative for what is no socket.
  static std::int64_t inode_of(int descriptor) {
    struct stat status{};
    return ::fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? static_cast<std::int64_t>(status.st_ino)
                                                                         : -1;
  }

  [[gnu::cold]] static std::vector<int> all() {
    std::vector<int> sockets;
    DIR* const folder = ::opendir("/proc/self/fd");
    if (!folder) return sockets;
    while (const dirent* entry = ::readdir(folder)) {
      const int descriptor = parse_number<int>(entry->d_name).value_or(-1);
      int family = 0;
      socklen_t length = sizeof family;
      if (descriptor < 0 || ::getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &family, &length) != 0) continue;
      if (family == AF_INET || family == AF_INET6) sockets.push_back(descriptor);
    }
    ::closedir(folder);
    return sockets;
  }

  std::vector<std::int64_t> known_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_DESCRIPTORS_HPP

// ---- lockstep/comm/shm/transport.hpp
#ifndef LOCKSTEP_COMM_SHM_TRANSPORT_HPP
#define LOCKSTEP_COMM_SHM_TRANSPORT_HPP
// The transport for ranks on one machine.

#include <ATen/ATen.h>

#include <memory>

// ---- lockstep/comm/shm/exchange.hpp
#ifndef LOCKSTEP_COMM_SHM_EXCHANGE_HPP
#define LOCKSTEP_COMM_SHM_EXCHANGE_HPP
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
#ifndef LOCKSTEP_COMM_SHM_BARRIER_HPP
#define LOCKSTEP_COMM_SHM_BARRIER_HPP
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
#endif  // LOCKSTEP_COMM_SHM_BARRIER_HPP

// ---- lockstep/comm/shm/segment.hpp
#ifndef LOCKSTEP_COMM_SHM_SEGMENT_HPP
#define LOCKSTEP_COMM_SHM_SEGMENT_HPP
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
  fill_standard_streams();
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
  [[gnu::cold]] explicit Segment(const Address& address) : address_(address) {
    fill_standard_streams();
    file_ = Descriptor(::open(address.path().c_str(), O_RDWR | O_CLOEXEC));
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

  /// Keeps the mapping without its descriptor, which only marks and peers need.
  void close_descriptor() { file_ = Descriptor(); }

  /// Holds mark number `index` until this object or its process ends, however that happens. The lock is of the kind
  /// that a forked child does not inherit, and that ends if the process closes any descriptor of this segment.
  void mark(int index) {
    struct flock lock = lock_for(index);
    if (::fcntl(file_.get(), F_SETLK, &lock) != 0) fail({"cannot lock shared memory: ", last_system_error()});
  }

  bool marked(int index) const {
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
#endif  // LOCKSTEP_COMM_SHM_SEGMENT_HPP

// ---- lockstep/support/streaming.hpp
#ifndef LOCKSTEP_SUPPORT_STREAMING_HPP
#define LOCKSTEP_SUPPORT_STREAMING_HPP
// Copies that go past the caches. An ordinary store first fetches the line that it overwrites, which for a block that
// is too large to stay cached is a third of the traffic.

#include <cstdint>
#include <cstring>

// ---- lockstep/support/kernels.hpp
#ifndef LOCKSTEP_SUPPORT_KERNELS_HPP
#define LOCKSTEP_SUPPORT_KERNELS_HPP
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
#endif  // LOCKSTEP_SUPPORT_KERNELS_HPP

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
#endif  // LOCKSTEP_SUPPORT_STREAMING_HPP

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
        if (rank != rank_ && !control_->marked(rank) && !barrier().passed(ticket)) observer.lost(rank);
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
      mapped->close_descriptor();
    } catch (const Error&) {
      if (!control_->marked(rank)) observer.lost(rank);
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
#endif  // LOCKSTEP_COMM_SHM_EXCHANGE_HPP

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
  /// A collective over the group. If any rank cannot take part, all return null, with the reason in `problem`.
  [[gnu::cold]] static std::unique_ptr<Transport> connect(Monitor& monitor, CallLog& log, bool spin,
                                                          std::string& problem) {
    const std::string key = text({"shm/", log.id, "/"});
    const int rank = log.own;
    Address address;
    if (rank > 0) {
      const std::string posted = monitor.await(key + "address", log.ranks[0], "setting up shared memory");
      std::memcpy(&address, posted.data(), std::min(posted.size(), sizeof address));
    }

    std::shared_ptr<Segment> control;
    try {
      if (rank == 0) control = std::make_shared<Segment>(Exchange::control_bytes(log.size()));
      if (rank > 0) control = std::make_shared<Segment>(address);
      control->disown();
      control->mark(rank);
      address = control->address();
    } catch (const Error&) {
      problem = current_cause();
    }
    if (rank == 0) monitor.post(key + "address", std::string(reinterpret_cast<const char*>(&address), sizeof address));

    monitor.post(text({key, rank}), "." + std::exchange(problem, ""));
    for (int peer = 0; peer < log.size(); ++peer) {
      const std::string theirs = monitor.await(text({key, peer}), log.ranks[peer], "setting up shared memory");
      if (problem.empty()) problem = theirs.substr(1);
    }
    if (!problem.empty()) return nullptr;
    return std::make_unique<ShmTransport>(monitor, log, Exchange(std::move(control), rank, log.size(), spin));
  }

  ShmTransport(Monitor& monitor, CallLog& log, Exchange exchange)
      : monitor_(monitor), log_(log), exchange_(std::move(exchange)) {}

  std::unique_ptr<Pending> submit(const Collective& collective) override {
    const at::Tensor host = collective.flat.is_cpu() ? collective.flat : collective.flat.cpu();
    const Exchange::Request request{
        .signature = collective.signature(),
        .data = static_cast<char*>(host.mutable_data_ptr()),
        .count = static_cast<std::size_t>(host.numel()),
        .element_bytes = host.itemsize(),
        .segment = host.numel() > 0 ? host.storage().data_ptr().cast_context<Segment>(delete_segment) : nullptr,
        .sum = collective.kind == Collective::Kind::all_gather ? nullptr : sum_for(host.scalar_type()),
        .bounds = {collective.bounds.data(), collective.bounds.size()}};
    const LoggedCall call(log_, collective.label, request.signature, host);
    Observer observer(monitor_, call);
    exchange_.run(request, observer);
    if (!collective.flat.is_cpu()) collective.flat.copy_(host);
    return nullptr;
  }

  /// The ranks' own cores do the adding, so starting early would only make them wait for each other more often.
  bool overlaps() const override { return false; }
  bool shares_memory() const override { return true; }

 private:
  struct Observer final : Exchange::Observer {
    Observer(Monitor& monitor, const LoggedCall& call) : wait(monitor, call) {}
    void mismatched() override { wait.mismatched(); }
    void lost(int member) override { wait.lost(member); }
    void waiting() override { wait.check(); }

    Wait wait;
  };

  static Exchange::Sum sum_for(at::ScalarType type) {
    if (type == at::kFloat) return sum_into<float>;
    if (type == at::kDouble) return sum_into<double>;
    if (type == at::kLong) return sum_into<std::uint64_t>;  // The same bits, and it may wrap.
    if (type == at::kInt) return sum_into<std::uint32_t>;
    if (type == at::kBFloat16) return sum_into<at::BFloat16>;
    if (type == at::kHalf) return sum_into<at::Half>;
    fail({"cannot add tensors of ", c10::toString(type)});
  }

  Monitor& monitor_;
  CallLog& log_;
  Exchange exchange_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_SHM_TRANSPORT_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline std::vector<int> consecutive(int first, int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

LOCKSTEP_INLINE Job::Job(JobSetup setup)
    : setup_(std::move(setup)),
      monitor_(setup_.store, rank(), size(), preferences().timeout),
      world_log_(&monitor_.add_group(consecutive(0, size()))),
      alone_(std::make_unique<Communicator>(*this, monitor_.add_group({rank()}), nullptr, nullptr)) {
  fill_standard_streams();
}

LOCKSTEP_INLINE Job::~Job() {
  const bool failed = !monitor_.failure().empty() || std::uncaught_exceptions() != exceptions_;
  // An orderly shutdown of NCCL would wait for a peer that has failed.
  if (!failed && !left_ && choice_.backend == "nccl") peer_failed_ = monitor_.read("failure").has_value();
  if (!failed && !peer_failed_) return;
  // NCCL's communicators can deadlock if they are aborted one after another.
  std::vector<std::thread> aborts;
  aborts.reserve(groups_.size());
  for (const auto& group : groups_) aborts.emplace_back(&Communicator::abandon, group.get());
  for (std::thread& abort : aborts) abort.join();
}

LOCKSTEP_INLINE void Job::use(Choice choice) {
  choice_ = std::move(choice);
  if (choice_.device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl runtime(choice_.device.type());
  if (!choice_.device.has_index()) choice_.device = runtime.getDevice();
  runtime.setDevice(choice_.device);
}

LOCKSTEP_INLINE void Job::adopt(std::unique_ptr<Transport> transport) {
  groups_.clear();
  groups_.push_back(std::make_unique<Communicator>(*this, *world_log_, std::move(transport), nullptr));
}

LOCKSTEP_INLINE Communicator& Job::group(int consecutive_ranks) {
  const int first = rank() / consecutive_ranks * consecutive_ranks;
  for (const auto& known : groups_) {
    const std::vector<int>& ranks = known->world_ranks();
    if (known->size() == consecutive_ranks && ranks.front() == first && ranks.back() == first + consecutive_ranks - 1)
      return *known;
  }
  return group(consecutive(first, consecutive_ranks));
}

LOCKSTEP_INLINE Communicator& Job::group(const std::vector<int>& ranks, const Label& occasion) {
  std::vector<int> sorted;
  for (const int member : ranks) {
    if (member < 0 || member >= size()) fail({"a group names rank ", member, " in a world of ", size()});
    const auto place = std::lower_bound(sorted.begin(), sorted.end(), member);
    if (place != sorted.end() && *place == member) fail({"a group names rank ", member, " twice"});
    sorted.insert(place, member);
  }
  if (!std::binary_search(sorted.begin(), sorted.end(), rank()))
    fail({"rank ", rank(), " asks for the group of ranks [", rank_ranges(sorted), "], but only its members may"});
  for (const auto& known : groups_) {
    if (known->world_ranks() == sorted) return *known;
  }
  return connect(sorted, occasion);
}

LOCKSTEP_INLINE void Job::forbid_in_loss(const char* what) const {
  if (!in_loss) return;
  if (joint_pass) fail({what, " was called inside a loss; use world.all_gather() or world.all_reduce() there"});
  fail({what,
        " was called inside a loss, which ranks run different numbers of times; return a LossSum with metrics "
        "instead, or use world.all_gather() or world.all_reduce() under ls::CrossRankLoss"});
}

LOCKSTEP_INLINE void Job::fail_here() {
  if (size() > 1) monitor_.report(text({"rank ", rank(), " failed: ", current_cause()}));
}

LOCKSTEP_INLINE void Job::leave() {
  const bool failed = !monitor_.failure().empty();
  left_ = true;
  if (!failed) monitor_.post_status(nullptr);
  monitor_.post(text({"gone/", rank()}), "yes");
  double patience = std::min(preferences().timeout, 10.0);
  if (failed) patience = setup_.serves_store ? 2.0 : 0.0;
  Stopwatch waited;
  for (int peer = 0; peer < size(); ++peer) {
    while (monitor_.store() && waited.seconds() < patience && !monitor_.read(text({"gone/", peer}))) waited.pause();
  }
  if (failed) return;
  // A Work that was dropped may still be running in a thread of the backend.
  for (const auto& group : groups_) {
    while (group->busy() && waited.seconds() < patience) waited.pause();
  }
  const std::string failure = monitor_.read("failure").value_or("");
  peer_failed_ = !failure.empty();
  if (failure.starts_with(text({"rank ", rank(), " left"}))) monitor_.fail_job(failure);
}

LOCKSTEP_INLINE Communicator& Job::connect(const std::vector<int>& ranks, const Label& occasion) {
  const bool several = ranks.size() > 1;
  if (several && !setup_.store) {
    fail({"a World made from a c10d backend cannot form groups or pairs; use a group_size of 1, or World::from_env()"});
  }
  if (several) throw_if_failed();
  CallLog& log = std::ssize(ranks) == size() ? *world_log_ : monitor_.add_group(ranks);
  // NCCL carries the tensors; counts and flags go by the host, so that reading them never waits for a GPU.
  const bool nccl = choice_.backend == "nccl" && setup_.store && (several || size() == 1);
  try {
    if (several) wait_for_members(log, occasion);
    const NewSockets sockets;
    auto host = several || nccl ? connect_host(log) : nullptr;
    sockets.hide_from_children();
    auto gpu = nccl ? connect_nccl(monitor_, log, choice_.device) : nullptr;
    return *groups_.emplace_back(std::make_unique<Communicator>(*this, log, std::move(host), std::move(gpu)));
  } catch (...) {
    fail_here();
    throw;
  }
}

/// This counts as the group's first collective, so ranks that ask for different groups are found out as in any other.
LOCKSTEP_INLINE void Job::wait_for_members(CallLog& log, const Label& occasion) {
  const LoggedCall call(log, occasion, /*signature=*/0);
  Wait wait(monitor_, call);
  monitor_.post(text({"member/", log.id, "/", rank()}), "here");
  Stopwatch waited;
  for (const int peer : log.ranks) {
    while (!monitor_.read(text({"member/", log.id, "/", peer}))) {
      wait.check();
      if (monitor_.store_lost()) wait.broken("the connection closed");
      waited.pause();
    }
  }
}

LOCKSTEP_INLINE std::unique_ptr<Transport> Job::connect_host(CallLog& log) {
  const bool one_machine = on_one_machine(log.ranks);
  // A job on one machine uses Gloo only by choice, which then holds for its groups too.
  const bool gloo = choice_.backend == "gloo" && (on_one_machine(world_log_->ranks) || choice_.device.is_cuda());
  if (one_machine && !gloo) {
    std::string problem;
    if (auto shm = ShmTransport::connect(monitor_, log, /*spin=*/cores() >= 1, problem)) return shm;
    if (LOCKSTEP_WITH_GLOO == 0) fail({problem});
    if (log.own == 0) warn({problem, "; using Gloo instead"});
    if (log.size() == size() && choice_.backend == "shm") choice_.backend = "gloo";
  }
  return connect_gloo(monitor_, log, one_machine && setup_.loopback ? "127.0.0.1" : setup_.gloo_address);
}

LOCKSTEP_INLINE bool Job::on_one_machine(const std::vector<int>& ranks) const {
  for (const int member : ranks) {
    if (setup_.machines[member] != setup_.machines[rank()]) return false;
  }
  return true;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_JOB_INL_HPP

// ---- lockstep/comm/joint_pass-inl.hpp
#ifndef LOCKSTEP_COMM_JOINT_PASS_INL_HPP
#define LOCKSTEP_COMM_JOINT_PASS_INL_HPP
// The differentiable collectives: a sum, a gathering of rows, and the scattering that is its gradient.

#include <ATen/record_function.h>

// ---- lockstep/comm/joint_pass.hpp
#ifndef LOCKSTEP_COMM_JOINT_PASS_HPP
#define LOCKSTEP_COMM_JOINT_PASS_HPP
// A pass that several ranks run together, so that its loss may exchange tensors.

#include <cstdint>
#include <utility>
#include <vector>

// ---- lockstep/support/guards.hpp
#ifndef LOCKSTEP_SUPPORT_GUARDS_HPP
#define LOCKSTEP_SUPPORT_GUARDS_HPP
// Small guards that several parts use.

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// Sets a flag for as long as it lives.
class FlagGuard : Immovable {
 public:
  explicit FlagGuard(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  ~FlagGuard() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

/// The trainer's own arithmetic is neither recorded nor autocast, whatever the caller has turned on.
struct PlainMath {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_SUPPORT_GUARDS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While it lives, the job's differentiable collectives span `group`.
///
/// Every member must run every backward collective, in one order, whatever its own loss depends on. So the autograd
/// node of each exchange takes a token from the one before it and gives one to the next, and the last token is a root
/// of backward:
///
///     all_gather --token--> all_reduce --token--> backward
class JointPass : Immovable {
 public:
  JointPass(Communicator& group, Label label)
      : group_(group),
        label_(std::move(label)),
        number_(++group.job().joint_passes),
        outer_(std::exchange(on_this_thread(), this)) {
    group.job().joint_pass = this;
  }
  ~JointPass() {
    group_.job().joint_pass = nullptr;
    on_this_thread() = outer_;
  }

  /// For code that has no World at hand. Null outside such a pass.
  static JointPass*& on_this_thread() {
    static thread_local JointPass* pass = nullptr;
    return pass;
  }

  Communicator& group() const { return group_; }
  const Label& label() const { return label_; }
  /// Tells this rank's passes apart, from 1.
  std::int64_t number() const { return number_; }

  /// Replaces the numbers with their means over the members. One that is still exchanging tensors is found out here.
  void end_forward(std::vector<double>& numbers) const {
    group_.all_reduce(numbers, label_);
    for (double& number : numbers) number /= group_.size();
  }

  at::Tensor token;  // Undefined while there is no backward collective to run.
  std::int64_t exchanges = 0;

 private:
  Communicator& group_;
  Label label_;
  std::int64_t number_;
  JointPass* outer_;
};

/// The ranks of the joint pass, or outside a loss the world. In any other loss it throws.
Communicator& exchanging_ranks(Job& job, const char* what);

/// The differentiable sum of `tensor` over those ranks. `numbers` are summed too, on the CPU by the same collective.
at::Tensor sum_across_ranks(Job& job, const at::Tensor& tensor, std::vector<double>& numbers, const char* what);

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMM_JOINT_PASS_HPP

// ---- lockstep/compat/custom_node.hpp
#ifndef LOCKSTEP_COMPAT_CUSTOM_NODE_HPP
#define LOCKSTEP_COMPAT_CUSTOM_NODE_HPP
// Autograd nodes of our own. torch::autograd::Function would cost every user's file its instantiation, and it cannot
// free what it saved while its backward runs.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class CustomNode : public torch::autograd::Node {
 protected:
  /// From a gradient for each output to one for each input; any may be undefined. `keep` is retain_graph.
  virtual std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients, bool keep) = 0;

 private:
  void will_release_variables() final { keep_ = false; }
  std::vector<at::Tensor> apply(std::vector<at::Tensor>&& gradients) final {
    const std::scoped_lock lock(mutex_);
    return backward(std::move(gradients), keep_);
  }

  bool keep_ = true;
};

/// Makes a `Node` the grad_fn of `outputs`, with `inputs` as what they were computed from.
template <class Node, class Pointer = decltype(torch::autograd::Edge::function)>
Node& attach_node(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
  Pointer node;
  if constexpr (requires { node.use_count(), std::weak_ptr(node); }) {
    node = Pointer(new Node(), [](auto* dying) { deleteNode(dying); });  // LibTorch 2.10's deleter avoids recursion.
  } else {
    node = c10::make_intrusive<Node>();
  }
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
  return static_cast<Node&>(*node);
}

/// The tensor's memory and count of changes, without its history. A node that held its own output would never die.
inline at::Tensor without_history(const at::Tensor& tensor) { return tensor.tensor_data(); }

/// How often the tensor has been changed in place.
inline std::int64_t change_count(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_CUSTOM_NODE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// One call of a differentiable collective, and all that its backward needs.
class TensorExchange {
 public:
  enum class Kind : std::uint8_t { sum, gather_rows, scatter_rows };

  /// `shape` is what the ranks' tensors must have in common.
  TensorExchange(Job& job, Kind kind, const char* what, const std::string& shape)
      : job_(&job), group_(&exchanging_ranks(job, what)), kind_(kind), what_(what) {
    JointPass* const pass = job.joint_pass;
    pass_number_ = pass ? pass->number() : 0;
    step_ = pass ? pass->label().step : -1;
    const std::int64_t number = ++(pass ? pass->exchanges : job.exchanges_outside_losses);
    facts_ = {text({"exchange number ", number}), shape};
  }

  at::Tensor sum(const at::Tensor& tensor, std::vector<double>& numbers) const {
    numbers.push_back(needs_gradient(tensor) ? 1 : 0);
    const at::Tensor total = add_up(tensor, numbers);
    const bool any_needs_gradient = numbers.back() > 0;
    numbers.pop_back();
    return any_needs_gradient ? record(tensor, total) : total;
  }

  World::Gathered gather(const at::Tensor& tensor) {
    std::vector<double> numbers(group_->size() + 1);
    numbers[group_->rank()] = static_cast<double>(tensor.size(0));
    numbers.back() = needs_gradient(tensor) ? 1 : 0;
    add_up(numbers);
    row_bounds_ = {0};
    for (int member = 0; member < group_->size(); ++member)
      row_bounds_.push_back(row_bounds_.back() + static_cast<std::int64_t>(numbers[member]));
    const at::Tensor rows = gather_rows(tensor);
    return {numbers.back() > 0 ? record(tensor, rows) : rows, row_bounds_[group_->rank()]};
  }

 private:
  struct Node;

  static bool needs_gradient(const at::Tensor& tensor) { return at::GradMode::is_enabled() && tensor.requires_grad(); }

  at::Tensor record(const at::Tensor& input, const at::Tensor& output) const;

  /// The transposed exchange. Its result is undefined if no rank had a gradient, so that unused parameters stay unused.
  at::Tensor backward(const at::Tensor& gradient, bool has_gradient) const {
    if (job_->joint_pass ? job_->joint_pass->number() != pass_number_ : pass_number_ != 0 || job_->in_loss) {
      fail({"backward reached a result of ", what_,
            " that another pass made; make it inside the loss, under CrossRankLoss, or detach it"});
    }
    TensorExchange transposed = *this;
    transposed.what_ = "the backward of " + what_;
    std::vector<double> flags{has_gradient ? 1.0 : 0.0, needs_gradient(gradient) ? 1.0 : 0.0};
    at::Tensor result;
    if (kind_ == Kind::sum) {
      result = transposed.add_up(gradient, flags);
    } else {
      transposed.kind_ = kind_ == Kind::gather_rows ? Kind::scatter_rows : Kind::gather_rows;
      transposed.add_up(flags);
      if (flags[0] > 0)
        result = kind_ == Kind::gather_rows ? transposed.scatter_rows(gradient) : transposed.gather_rows(gradient);
    }
    if (flags[0] == 0) return {};
    return flags[1] > 0 ? transposed.record(gradient, result) : result;
  }

  void run(Collective::Kind kind, const at::Tensor& flat, at::IntArrayRef bounds = {}) const {
    if (flat.numel() == 0 || !group_->communicates()) return;
    const auto explain = std::make_shared<const std::function<Strings()>>([this] { return facts_; });
    const Label label{what_.c_str(), step_, Hash().bytes(facts_[0]).bytes(facts_[1]).value(), explain};
    const at::RecordFunctionGuard unwatched(false);  // `recompute` must not take a transport's memory for a buffer.
    group_->submit({kind, flat, label, bounds}).wait();
  }

  void add_up(std::vector<double>& numbers) const {
    run(Collective::Kind::all_reduce, at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kDouble));
  }

  /// Beside a tensor on a GPU the numbers go by the host, so that reading them waits for no kernel.
  at::Tensor add_up(const at::Tensor& tensor, std::vector<double>& numbers) const {
    const PlainMath plain;
    const at::ScalarType type = tensor.is_floating_point() ? widened(tensor.scalar_type()) : at::kLong;
    const std::int64_t riders = tensor.is_cpu() ? std::ssize(numbers) : 0;
    if (riders == 0) add_up(numbers);
    const at::Tensor on_host = at::from_blob(numbers.data(), {riders}, at::kDouble);
    const at::Tensor flat = at::empty({tensor.numel() + riders}, tensor.options().dtype(type));
    const at::Tensor total = flat.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor);
    if (riders > 0) flat.narrow(0, tensor.numel(), riders).copy_(on_host);
    run(Collective::Kind::all_reduce, flat);
    if (riders > 0) on_host.copy_(flat.narrow(0, tensor.numel(), riders));
    return without_history(tensor.is_floating_point() ? total.to(tensor.scalar_type()) : total);
  }

  at::Tensor gather_rows(const at::Tensor& own) const {
    const PlainMath plain;
    std::vector<std::int64_t> sizes = own.sizes().vec();
    sizes[0] = row_bounds_.back();
    at::Tensor rows = at::empty(sizes, own.options());
    own_rows(rows).copy_(own);
    if (rows.numel() > 0) run_by_rows(Collective::Kind::all_gather, as_bytes(rows));
    return rows;
  }

  at::Tensor scatter_rows(const at::Tensor& rows) const {
    const PlainMath plain;
    const at::ScalarType type = rows.scalar_type();
    const at::Tensor total = at::empty(rows.sizes(), rows.options().dtype(widened(type))).copy_(rows);
    if (total.numel() > 0) run_by_rows(Collective::Kind::reduce_scatter, total.view(-1));
    return own_rows(total).to(type, /*non_blocking=*/false, /*copy=*/true);
  }

  at::Tensor own_rows(const at::Tensor& rows) const {
    return rows.slice(0, row_bounds_[group_->rank()], row_bounds_[group_->rank() + 1]);
  }

  void run_by_rows(Collective::Kind kind, const at::Tensor& flat) const {
    std::vector<std::int64_t> bounds = row_bounds_;
    for (std::int64_t& bound : bounds) bound *= flat.numel() / row_bounds_.back();
    run(kind, flat, bounds);
  }

  Job* job_;
  Communicator* group_;
  Kind kind_;
  std::string what_;
  Strings facts_;
  std::int64_t pass_number_ = 0;  // 0 outside a loss.
  std::int64_t step_ = -1;
  std::vector<std::int64_t> row_bounds_;  // Member m has the rows [m] to [m + 1].
};

struct TensorExchange::Node final : CustomNode {
  std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients, bool keep) override {
    const TensorExchange& call = *exchange;
    const bool has_gradient = gradients[0].defined();
    // The loss has run a backward of its own, which leaves nothing of the chain to run.
    JointPass* const pass = call.job_->joint_pass;
    if (!keep && pass && pass->token.defined() && pass->token.grad_fn().get() == this) pass->token.reset();
    return {call.backward(has_gradient ? gradients[0] : at::zeros(sizes, options), has_gradient), {}};
  }

  std::shared_ptr<TensorExchange> exchange;
  std::vector<std::int64_t> sizes;  // The output's.
  at::TensorOptions options;
};

/// Some rank needs a gradient, so every rank makes the node, even one that has gradients turned off.
inline at::Tensor TensorExchange::record(const at::Tensor& input, const at::Tensor& output) const {
  JointPass* const pass = job_->joint_pass;
  const bool tracked = at::GradMode::is_enabled();
  const at::Tensor token = at::zeros({});
  Node& node = attach_node<Node>({tracked ? input : at::Tensor(), pass ? pass->token : at::Tensor()},
                                 {tracked ? output : without_history(output), token});
  node.exchange = std::make_shared<TensorExchange>(*this);
  node.sizes = output.sizes().vec();
  node.options = output.options();
  if (pass) pass->token = token;
  return output;
}

inline void require_real_and_dense(const at::Tensor& tensor, const char* what) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) fail({what, " needs a defined, dense tensor"});
  if (tensor.is_complex()) fail({what, " takes no complex tensor; pass torch::view_as_real of it"});
}

LOCKSTEP_INLINE Communicator& exchanging_ranks(Job& job, const char* what) {
  if (job.joint_pass) return job.joint_pass->group();
  if (!job.in_loss) return job.world();
  fail({what,
        " was called inside a loss, which ranks run different numbers of times; add the policy ls::CrossRankLoss"});
}

LOCKSTEP_INLINE at::Tensor sum_across_ranks(Job& job, const at::Tensor& tensor, std::vector<double>& numbers,
                                            const char* what) {
  require_real_and_dense(tensor, what);
  return TensorExchange(job, TensorExchange::Kind::sum, what, shape_of(tensor)).sum(tensor, numbers);
}

}  // namespace detail

LOCKSTEP_INLINE World::Gathered World::all_gather(const at::Tensor& tensor) {
  const char* const what = "world.all_gather()";
  detail::require_real_and_dense(tensor, what);
  if (tensor.dim() == 0) detail::fail({what, " joins rows, and a scalar has none; pass it as view({1})"});
  const std::string row = "rows of " + detail::shape_of(tensor.scalar_type(), tensor.sizes().slice(1));
  return detail::TensorExchange(*job_, detail::TensorExchange::Kind::gather_rows, what, row).gather(tensor);
}

LOCKSTEP_INLINE at::Tensor World::all_reduce(const at::Tensor& tensor) {
  std::vector<double> no_numbers;
  return detail::sum_across_ranks(*job_, tensor, no_numbers, "world.all_reduce()");
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_COMM_JOINT_PASS_INL_HPP

// ---- lockstep/comm/world-inl.hpp
#ifndef LOCKSTEP_COMM_WORLD_INL_HPP
#define LOCKSTEP_COMM_WORLD_INL_HPP
// The ranks of a job, as users see them.

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A label that covers a tensor's shape.
struct ShapeLabel {
  ShapeLabel(const at::Tensor& tensor, const char* method, int root = -1) {
    const std::string shape = text({shape_of(tensor), root < 0 ? "" : text({" from rank ", root})});
    explain = std::make_shared<const std::function<Strings()>>([shape] { return Strings{shape}; });
    label = {method, -1, Hash().bytes(shape).value(), explain};
  }

  std::shared_ptr<const std::function<Strings()>> explain;
  Label label;
};

inline void require_dense(const at::Tensor& tensor, const char* method) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) fail({method, " needs a defined, dense tensor"});
}

}  // namespace detail

LOCKSTEP_INLINE World::World(std::unique_ptr<detail::Job> job) : job_(std::move(job)) {}
LOCKSTEP_INLINE World::World(World&& other) noexcept = default;
LOCKSTEP_INLINE World& World::operator=(World&& other) noexcept = default;
LOCKSTEP_INLINE World::~World() = default;

LOCKSTEP_INLINE int World::rank() const { return job_->rank(); }
LOCKSTEP_INLINE int World::size() const { return job_->size(); }
LOCKSTEP_INLINE int World::local_rank() const { return job_->local_rank(); }
LOCKSTEP_INLINE int World::local_size() const { return job_->local_size(); }
LOCKSTEP_INLINE at::Device World::device() const { return job_->choice().device; }
LOCKSTEP_INLINE const std::string& World::backend() const { return job_->choice().backend; }
LOCKSTEP_INLINE Traffic World::traffic() const { return job_->traffic(); }

LOCKSTEP_INLINE Group World::group() { return {job_->world(), {}}; }

LOCKSTEP_INLINE Group World::group(const std::vector<int>& ranks) {
  job_->forbid_in_loss("world.group()");
  return {job_->group(ranks, {"world.group()"}), {}};
}

LOCKSTEP_INLINE void World::barrier() { communicator("world.barrier()").any(false, {"world.barrier()"}); }

LOCKSTEP_INLINE bool World::any(bool flag) { return communicator("world.any()").any(flag, {"world.any()"}); }

LOCKSTEP_INLINE at::Tensor World::sum(const at::Tensor& tensor) {
  const at::Tensor total = add_up(tensor, "world.sum()");
  return tensor.is_floating_point() ? total.to(tensor.scalar_type()) : total;
}

LOCKSTEP_INLINE at::Tensor World::mean(const at::Tensor& tensor) {
  const at::Tensor total = add_up(tensor, "world.mean()");
  return tensor.is_floating_point() ? total.div(size()).to(tensor.scalar_type()) : total.to(at::kDouble).div(size());
}

LOCKSTEP_INLINE double World::mean(double number) {
  return mean(at::scalar_tensor(number, at::kDouble)).item<double>();
}

LOCKSTEP_INLINE std::vector<at::Tensor> World::gather(const at::Tensor& tensor) {
  detail::require_dense(tensor, "world.gather()");
  const at::Tensor host = detail::on_host(tensor);
  std::string own = detail::text({static_cast<int>(host.scalar_type()), " "});
  for (const std::int64_t length : host.sizes()) own += detail::text({length, " "});
  own.append("\n").append(detail::bytes_of(host));

  std::vector<at::Tensor> all;
  for (const std::string& theirs :
       detail::gather_text(communicator("world.gather()"), own, {"world.gather() of tensors"})) {
    std::string_view bytes = theirs;
    std::string_view header = detail::take_until(bytes, '\n');
    const auto type = static_cast<at::ScalarType>(detail::take_number(header));
    std::vector<std::int64_t> sizes;
    while (!header.empty()) sizes.push_back(detail::take_number(header));
    all.push_back(detail::from_bytes(bytes, sizes, type).to(tensor.device()));
  }
  return all;
}

LOCKSTEP_INLINE std::vector<std::string> World::gather(std::string_view text) {
  return detail::gather_text(communicator("world.gather()"), text, {"world.gather() of strings"});
}

LOCKSTEP_INLINE std::vector<std::int64_t> World::gather_bits(std::int64_t bits, std::size_t bytes, bool integral) {
  const detail::Label label{"world.gather() of numbers", -1, bytes + (integral ? 0 : 100)};
  return detail::gather_numbers(communicator("world.gather()"), bits, label);
}

LOCKSTEP_INLINE at::Tensor World::broadcast(const at::Tensor& tensor, int root) {
  if (root < 0 || root >= size()) detail::fail({"world.broadcast() from rank ", root, " in a world of ", size()});
  detail::require_dense(tensor, "world.broadcast()");
  const at::Tensor dense = tensor.detach().contiguous();
  const detail::ShapeLabel shaped(tensor, "world.broadcast()", root);
  if (dense.numel() == 0) {
    communicator("world.broadcast()").any(false, shaped.label);
  } else {
    communicator("world.broadcast()").broadcast(detail::as_bytes(dense), root, shaped.label);
  }
  if (!tensor.is_contiguous()) tensor.detach().copy_(dense);
  return tensor;
}

LOCKSTEP_INLINE std::string World::broadcast(std::string_view text, int root) {
  std::string received(broadcast(text.size(), root), '\0');
  text.copy(received.data(), received.size());
  broadcast(at::from_blob(received.data(), {std::ssize(received)}, at::kByte), root);
  return received;
}

LOCKSTEP_INLINE detail::Communicator& World::communicator(const char* method) {
  job_->forbid_in_loss(method);
  return job_->world();
}

LOCKSTEP_INLINE at::Tensor World::add_up(const at::Tensor& tensor, const char* method) {
  detail::require_dense(tensor, method);
  if (tensor.is_complex()) detail::fail({method, " takes no complex tensor; pass torch::view_as_real of it"});
  const at::ScalarType type = tensor.is_floating_point() ? detail::widened(tensor.scalar_type()) : at::kLong;
  // One more element, so that even an empty tensor makes the ranks meet.
  const at::Tensor flat = at::zeros({tensor.numel() + (tensor.numel() == 0 ? 1 : 0)}, tensor.options().dtype(type));
  const at::Tensor total = flat.narrow(0, 0, tensor.numel()).view(tensor.sizes()).copy_(tensor.detach());
  communicator(method).all_reduce(flat, detail::ShapeLabel(tensor, method).label);
  return total;
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_COMM_WORLD_INL_HPP

// ---- lockstep/data/prefetch-inl.hpp
#ifndef LOCKSTEP_DATA_PREFETCH_INL_HPP
#define LOCKSTEP_DATA_PREFETCH_INL_HPP
// Copies that overlap with training.

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

// ---- lockstep/compat/device_streams.hpp
#ifndef LOCKSTEP_COMPAT_DEVICE_STREAMS_HPP
#define LOCKSTEP_COMPAT_DEVICE_STREAMS_HPP
// A device's streams, reached without the headers of CUDA.

#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The stream to which this thread sends its work.
inline c10::Stream current_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A stream from LibTorch's pool, which runs beside the default one.
inline c10::Stream pooled_stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_DEVICE_STREAMS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE Uploader::Uploader(at::Device device) : device_(device) {
  if (!device.is_cuda()) return;
  stream_ = pooled_stream_of(device);
  device_ = stream_->device();
}

LOCKSTEP_INLINE void Uploader::start(at::Tensor& tensor) {
  if (!tensor.defined()) return;
  if (!stream_ || !tensor.is_cpu() || tensor.layout() != at::kStrided) {
    tensor = tensor.to(device_);
    return;
  }
  const c10::StreamGuard on_own_stream(*stream_);
  // Always a pinned copy of our own, since the source may reuse its memory for the next batch. LibTorch keeps that copy
  // until the transfer has ended.
  const at::Tensor pinned = at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
  tensor = under_way_.emplace_back(pinned.to(device_, /*non_blocking=*/true));
}

LOCKSTEP_INLINE void Uploader::join() {
  if (!stream_ || under_way_.empty()) return;
  const c10::Stream consumer = current_stream_of(device_);
  c10::Event copied(device_.type());
  copied.record(*stream_);
  copied.block(consumer);
  // Otherwise a later copy could be given a tensor's memory while the step still reads it.
  for (const at::Tensor& tensor : under_way_) tensor.record_stream(consumer);
  under_way_.clear();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_DATA_PREFETCH_INL_HPP

// ---- lockstep/data/sampler-inl.hpp
#ifndef LOCKSTEP_DATA_SAMPLER_INL_HPP
#define LOCKSTEP_DATA_SAMPLER_INL_HPP
// The sampler's arithmetic. It is written so that no size or position can overflow.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <algorithm>
#include <cmath>
#include <limits>

// ---- lockstep/data/order.hpp
#ifndef LOCKSTEP_DATA_ORDER_HPP
#define LOCKSTEP_DATA_ORDER_HPP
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

  /// The sample drawn at `position`, given the running sums of the samples' weights.
  std::int64_t draw(std::int64_t position, const double* cumulative) const {
    // In (0, 1], so the first sum to reach it is never that of a sample without weight.
    const double uniform = static_cast<double>((Hash().word(key_).word(position).value() >> 11U) + 1) * 0x1p-53;
    return std::lower_bound(cumulative, cumulative + size_, uniform * cumulative[size_ - 1]) - cumulative;
  }

  /// For a sample's own random numbers, which are unrelated to the order and the draws.
  std::uint64_t seed_of(std::uint64_t sample) const { return Hash().word(~key_).word(sample).value(); }

 private:
  std::uint64_t size_;
  std::uint64_t key_;
  unsigned half_bits_;
  bool shuffle_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_DATA_ORDER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

LOCKSTEP_INLINE std::int64_t SamplerState::shard_size(int shard, Position start) const {
  const std::int64_t left = samples - start.sample;
  if (options.drop_last) return left / ranks / options.batch_size * options.batch_size;
  return divide_up(left - shard, ranks);
}

LOCKSTEP_INLINE std::vector<std::int64_t> SamplerState::indices(int shard, Position start, std::int64_t from,
                                                                std::int64_t most) const {
  const Order order(samples, options.seed, start.epoch, options.shuffle);
  const double* const cumulative = cumulative_weights.defined() ? cumulative_weights.const_data_ptr<double>() : nullptr;
  const std::int64_t size = shard_size(shard, start);
  std::vector<std::int64_t> found;
  for (std::int64_t i = from; i < size && i - from < most; ++i) {
    const std::int64_t position = start.sample + shard + i * ranks;
    found.push_back(cumulative ? order.draw(position, cumulative) : order[position]);
  }
  return found;
}

LOCKSTEP_INLINE void SamplerState::check_rows(std::int64_t rows) const {
  if (rows != samples) fail({"the sampler has ", samples, " samples, but the data has ", rows});
}

}  // namespace detail

LOCKSTEP_INLINE Sampler::Sampler(const World& world, std::int64_t samples, SamplerOptions options)
    : Sampler(world.rank(), world.size(), samples, options) {}

LOCKSTEP_INLINE Sampler::Sampler(int rank, int ranks, std::int64_t samples, SamplerOptions options)
    : state_(std::make_shared<detail::SamplerState>()) {
  if (rank < 0 || rank >= ranks) detail::fail({"a sampler for rank ", rank, " of ", ranks, " is impossible"});
  if (samples < 0) detail::fail({"a sampler needs 0 samples or more, not ", samples});
  if (options.batch_size < 1)
    detail::fail({"a sampler's batch_size is ", options.batch_size, ", but must be 1 or more"});
  state_->rank = rank;
  state_->ranks = ranks;
  state_->samples = samples;
  state_->options = options;
}

LOCKSTEP_INLINE Sampler Sampler::weighted(const World& world, const at::Tensor& weights, SamplerOptions options) {
  using detail::fail;
  if (!weights.defined() || weights.dim() != 1 || weights.is_complex() || weights.layout() != at::kStrided) {
    fail({"a sampler's weights must be a dense, real tensor of one dimension, but are ",
          weights.defined() ? detail::shape_of(weights) : "undefined"});
  }
  if (!options.shuffle) fail({"a weighted sampler draws at random, so its shuffle cannot be false"});
  const at::Tensor cumulative = weights.detach().to(at::kCPU, at::kDouble).clone(at::MemoryFormat::Contiguous);
  auto* const values = cumulative.mutable_data_ptr<double>();
  const std::int64_t samples = weights.size(0);
  double largest = 0;
  for (std::int64_t i = 0; i < samples; ++i) {
    if (!(values[i] >= 0 && std::isfinite(values[i])))
      fail({"the weight of sample ", i, " is ", values[i], ", but must be finite and not negative"});
    largest = std::max(largest, values[i]);
  }
  if (largest == 0) fail({"a weighted sampler needs a weight above 0"});
  // One by one, so that every machine gets the same bits, and scaled, so that the sum stays in range.
  for (std::int64_t i = 0; i < samples; ++i) values[i] = values[i] / largest + (i > 0 ? values[i - 1] : 0);

  Sampler sampler(world, samples, options);
  sampler.state_->cumulative_weights = cumulative;
  return sampler;
}

LOCKSTEP_INLINE std::vector<std::int64_t> Sampler::shard(std::int64_t epoch) const {
  state_->shard_was_listed = true;
  return state_->indices(state_->rank, {epoch, 0}, 0, samples());
}

LOCKSTEP_INLINE void Sampler::seek(Position position) {
  const bool has_successor = position.epoch < std::numeric_limits<std::int64_t>::max();
  if (position.epoch < 0 || !has_successor || position.sample < 0 || position.sample > samples()) {
    detail::fail(
        {"a sampler of ", samples(), " samples cannot seek to sample ", position.sample, " of epoch ", position.epoch});
  }
  state_->cursor.next = position;
  state_->cursor.passes_since_seek = 0;
}

LOCKSTEP_INLINE Position Sampler::position_after(std::int64_t batches) const {
  if (batches < 0) detail::fail({"position_after() needs 0 batches or more, not ", batches});
  const Position start = state_->cursor.pass;
  const std::int64_t full_batches = (samples() - start.sample) / state_->ranks / options().batch_size;
  if (batches > full_batches) return {start.epoch, samples()};
  return {start.epoch, start.sample + batches * options().batch_size * state_->ranks};
}

LOCKSTEP_INLINE std::int64_t Sampler::batches_left() const {
  return detail::divide_up(state_->shard_size(state_->rank, position()), options().batch_size);
}

LOCKSTEP_INLINE at::Generator Sampler::generator(std::size_t sample) const {
  const detail::Order order(samples(), options().seed, state_->generator_epoch, options().shuffle);
  return at::make_generator<at::CPUGeneratorImpl>(order.seed_of(sample));
}

LOCKSTEP_INLINE void Sampler::reset(std::optional<std::size_t> samples) {
  if (samples) state_->check_rows(static_cast<std::int64_t>(*samples));
  detail::SamplerState::Cursor& cursor = state_->cursor;
  cursor.pass = std::exchange(cursor.next, {cursor.next.epoch + 1, 0});
  cursor.taken = 0;
  ++cursor.passes_since_seek;
  // During a loan, workers may still be busy with the pass that it interrupts.
  if (state_->loans == 0) state_->generator_epoch = cursor.pass.epoch;
}

LOCKSTEP_INLINE std::optional<std::vector<std::size_t>> Sampler::next(std::size_t batch_size) {
  if (std::cmp_not_equal(batch_size, options().batch_size)) {
    detail::fail({"the loader's batch_size is ", batch_size, ", but the sampler's is ", options().batch_size,
                  "; give both the same"});
  }
  const auto indices = state_->indices(state_->rank, state_->cursor.pass, state_->cursor.taken, options().batch_size);
  if (indices.empty()) return std::nullopt;
  state_->cursor.taken += std::ssize(indices);
  return std::vector<std::size_t>(indices.begin(), indices.end());
}

LOCKSTEP_INLINE void Sampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(position().epoch));
  archive.write("sample", c10::IValue(position().sample));
}

LOCKSTEP_INLINE void Sampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch, sample;
  archive.read("epoch", epoch);
  archive.read("sample", sample);
  seek({epoch.toInt(), sample.toInt()});
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_DATA_SAMPLER_INL_HPP

// ---- lockstep/data/token_file-inl.hpp
#ifndef LOCKSTEP_DATA_TOKEN_FILE_INL_HPP
#define LOCKSTEP_DATA_TOKEN_FILE_INL_HPP
// Reading a token file. Each sample is one pread: a mapping would count every page that it has touched as the process's
// memory, and would end the process with SIGBUS if the file were cut.

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/stat.h>

// ---- lockstep/data/token_format.hpp
#ifndef LOCKSTEP_DATA_TOKEN_FORMAT_HPP
#define LOCKSTEP_DATA_TOKEN_FORMAT_HPP
// Telling from its first bytes how a token file is laid out, or that it is something else.

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct TokenLayout {
  std::int64_t offset = 0;  // Bytes before the first token.
  std::int64_t width = 2;   // Bytes in a token.
};

/// The unsigned little-endian number with this index, among those of `width` bytes.
inline std::uint64_t token_at(std::string_view bytes, std::int64_t index, std::int64_t width) {
  std::uint64_t token = 0;
  std::memcpy(&token, bytes.data() + index * width, width);
  return token;
}

/// llm.c's files start with 256 int32: a date as the magic number, a version, and in token files the count of tokens.
inline std::optional<TokenLayout> llm_c_layout(std::string_view head, std::int64_t bytes) {
  if (head.size() < 12) return std::nullopt;
  const std::uint64_t magic = token_at(head, 0, 4), version = token_at(head, 1, 4);
  if (magic / 10000 != 2024 || version > 99) return std::nullopt;
  const bool gpt2 = magic == 20240520 && version == 1, llama3 = magic == 20240801 && version == 7;
  if (!gpt2 && !llama3)
    fail(
        {"it has llm.c's header with magic number ", magic, " and version ", version, ", which is not that of tokens"});
  const TokenLayout layout{.offset = 1024, .width = gpt2 ? 2 : 4};
  const auto tokens = static_cast<std::int64_t>(token_at(head, 2, 4));
  const std::int64_t wanted = layout.offset + tokens * layout.width;
  if (bytes != wanted) fail({"its header promises ", tokens, " tokens, or ", wanted, " bytes, but it has ", bytes});
  return layout;
}

inline void refuse_other_formats(std::string_view head) {
  constexpr std::array<std::array<std::string_view, 2>, 8> signatures{
      {{"\x93NUMPY", "a NumPy .npy file"},
       {"PK\x03\x04", "a zip archive, as torch.save writes"},
       {"\x1f\x8b\x08", "compressed with gzip"},
       {"\x28\xb5\x2f\xfd", "compressed with zstd"},
       {"\x80\x04\x95", "a Python pickle"},
       {"PAR1", "a Parquet file"},
       {"ARROW1", "an Arrow file"},
       {"MMIDIDX", "a Megatron index"}}};
  for (const auto& [signature, what] : signatures) {
    if (head.starts_with(signature)) fail({"it is ", what, "; write the bare tokens, as NumPy's tofile() does"});
  }
}

/// Any tokenizer's output has bytes that text lacks: small tokens have zeros, and large ones every value.
inline bool looks_like_text(std::string_view head) {
  const auto is_control = [](unsigned char byte) { return byte < 0x20 && (byte < '\t' || byte > '\r'); };
  if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff")) return true;  // UTF-16.
  const bool ascii = std::all_of(head.begin(), head.end(), [](unsigned char byte) { return byte < 0x80; });
  return head.size() >= (ascii ? 16U : 256U) && std::none_of(head.begin(), head.end(), is_control);
}

/// A bare file does not say how wide its tokens are, and with the wrong width it would train on nonsense.
inline void refuse_wrong_width(std::string_view head, std::int64_t width, const TokenFileOptions& options) {
  std::array<std::uint64_t, 2> largest{};  // At even and at odd positions.
  const std::int64_t tokens = std::ssize(head) / width;
  for (std::int64_t i = 0; i < tokens; ++i) largest[i % 2] = std::max(largest[i % 2], token_at(head, i, width));
  const bool odd_ones_are_high_halves = largest[1] == 0 ? largest[0] > 1 : largest[1] < 4 && largest[0] > 255;
  if (!options.type && tokens >= 64 && odd_ones_are_high_halves) {
    fail(
        {"every second 16-bit token is zero or nearly so, as if the tokens were wider; "
         "give their type, such as .type = torch::kUInt32"});
  }
  const std::uint64_t most = std::max(largest[0], largest[1]);
  if (options.vocabulary == 0 && most >= 1U << 21U) {
    fail({"as ", 8 * width, "-bit tokens it holds ", most,
          ", as if the tokens were narrower; give their type, or the vocabulary if it is that large"});
  }
}

/// `head` is the start of a file of `bytes` bytes.
inline TokenLayout token_layout(std::string_view head, std::int64_t bytes, const TokenFileOptions& options) {
  const at::ScalarType type = options.type.value_or(at::kUInt16);
  const auto width = static_cast<std::int64_t>(c10::elementSize(type));
  if (!c10::isIntegralType(type, /*includeBool=*/false)) fail({"tokens are integers, not ", c10::toString(type)});
  if (const auto layout = llm_c_layout(head, bytes)) {
    if (options.type && layout->width != width)
      fail({"its header says that tokens have ", 8 * layout->width, " bits, not ", 8 * width});
    return *layout;
  }
  refuse_other_formats(head);
  if (width > 1 && looks_like_text(head))
    fail({"it is text; tokenize it first, or read its bytes as tokens with .type = torch::kUInt8"});
  if (bytes % width != 0) fail({"its ", bytes, " bytes are not a whole number of ", 8 * width, "-bit tokens"});
  refuse_wrong_width(head, width, options);
  return {.width = width};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_DATA_TOKEN_FORMAT_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {

class TokenFile::Source {
 public:
  Source(std::string path, TokenFileOptions options) : path_(std::move(path)), options_(options) {
    naming_the_file([&] { open(); });
  }

  std::int64_t tokens() const { return tokens_; }
  std::int64_t samples() const { return (tokens_ - options_.context - 1) / options_.stride + 1; }

  std::array<at::Tensor, 2> batch(at::IntArrayRef wanted) const {
    const std::int64_t context = options_.context;
    const at::Tensor rows = at::empty({std::ssize(wanted), context + 1}, at::kLong);
    naming_the_file([&] {
      for (std::int64_t row = 0; row < std::ssize(wanted); ++row)
        read_sample(wanted[row], rows.mutable_data_ptr<std::int64_t>() + row * (context + 1));
    });
    // Copies, so that masking the targets in place leaves the inputs alone.
    return {rows.narrow(1, 0, context).clone(at::MemoryFormat::Contiguous),
            rows.narrow(1, 1, context).clone(at::MemoryFormat::Contiguous)};
  }

 private:
  void naming_the_file(c10::function_ref<void()> work) const {
    try {
      work();
    } catch (const Error&) {
      detail::fail({"cannot read tokens from ", path_, ": ", detail::current_cause()});
    }
  }

  void open() {
    using detail::fail;
    if (options_.context < 1) fail({"context is ", options_.context, ", but must be 1 or more"});
    if (options_.stride < 0 || options_.vocabulary < 0) fail({"stride and vocabulary cannot be negative"});
    if (options_.stride == 0) options_.stride = options_.context;

    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const struct stat status = file_.emplace(path_, O_RDONLY | O_NONBLOCK).status();
    if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
    layout_ = detail::token_layout(read(0, std::min<std::int64_t>(status.st_size, 4096)), status.st_size, options_);
    tokens_ = (status.st_size - layout_.offset) / layout_.width;
    if (tokens_ <= options_.context)
      fail({"it has ", tokens_, " tokens, too few for a context of ", options_.context, " and one more target"});
  }

  void read_sample(std::int64_t sample, std::int64_t* into) const {
    if (sample < 0 || sample >= samples()) detail::fail({"it has ", samples(), " samples, and so no sample ", sample});
    const std::int64_t first = sample * options_.stride;
    const std::string bytes = read(layout_.offset + first * layout_.width, (options_.context + 1) * layout_.width);
    const bool is_signed = options_.type && c10::isSignedType(*options_.type);
    for (std::int64_t i = 0; i <= options_.context; ++i) {
      const std::uint64_t token = detail::token_at(bytes, i, layout_.width);
      if (token >> (is_signed ? 8 * layout_.width - 1 : 63) != 0) detail::fail({"token ", first + i, " is negative"});
      into[i] = static_cast<std::int64_t>(token);
      if (options_.vocabulary > 0 && into[i] >= options_.vocabulary)
        detail::fail({"token ", first + i, " is ", into[i], ", but the vocabulary has ", options_.vocabulary});
    }
  }

  std::string read(std::int64_t offset, std::int64_t count) const {
    std::string bytes(count, '\0');
    if (file_->read_at(offset, bytes.data(), bytes.size()) < bytes.size())
      detail::fail({"it has become shorter since it was opened"});
    return bytes;
  }

  std::string path_;
  TokenFileOptions options_;
  std::optional<detail::File> file_;
  detail::TokenLayout layout_;
  std::int64_t tokens_ = 0;
};

LOCKSTEP_INLINE TokenFile::TokenFile(const std::filesystem::path& path, TokenFileOptions options)
    : source_(std::make_shared<Source>(path.string(), options)) {}

LOCKSTEP_INLINE std::int64_t TokenFile::tokens() const { return source_->tokens(); }

LOCKSTEP_INLINE std::int64_t TokenFile::samples() const { return source_->samples(); }

LOCKSTEP_INLINE std::array<at::Tensor, 2> TokenFile::batch(at::IntArrayRef samples) const {
  return source_->batch(samples);
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_DATA_TOKEN_FILE_INL_HPP

// ---- lockstep/exported/exported-inl.hpp
#ifndef LOCKSTEP_EXPORTED_EXPORTED_INL_HPP
#define LOCKSTEP_EXPORTED_EXPORTED_INL_HPP
// Builds the module from its file, and runs a call of it.

#include <ATen/autocast_mode.h>

// ---- lockstep/exported/backward.hpp
#ifndef LOCKSTEP_EXPORTED_BACKWARD_HPP
#define LOCKSTEP_EXPORTED_BACKWARD_HPP
// The autograd node that runs a compiled backward.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

// ---- lockstep/exported/program.hpp
#ifndef LOCKSTEP_EXPORTED_PROGRAM_HPP
#define LOCKSTEP_EXPORTED_PROGRAM_HPP
// What an exported file says about its compiled graphs.

#include <ATen/ATen.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// ---- lockstep/compat/aoti.hpp
#ifndef LOCKSTEP_COMPAT_AOTI_HPP
#define LOCKSTEP_COMPAT_AOTI_HPP
// Loads and runs AOTInductor's packages.

#include <ATen/DynamicLibrary.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One compiled graph. It checks nothing of what it is given, and knows nothing of autograd.
class AotiPackage {
 public:
  AotiPackage(std::string_view bytes, at::Device device)
      : device_(device),
        // Without its own threads and events, a package may run while a CUDA graph is being captured.
        loader_(InMemory(bytes).path, "model", /*run_single_threaded=*/true, 1,
                device.is_cpu() ? any : device.index()) {}

  /// Frees each argument after its last use, if nothing else holds it. On a GPU it runs on the current stream.
  std::vector<at::Tensor> run(std::vector<at::Tensor> arguments) {
    // The graph has its casts already, and it calls ATen for some operators.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::DeviceGuard on_device(device_);
    const std::scoped_lock lock(mutex_);
    return loader_.boxed_run(std::move(arguments));
  }

  /// Packages depend on libtorch.so, which linkers drop from a program because it has no symbols of its own.
  static void load_dependencies() {
    Dl_info library{};
    if (::dladdr(reinterpret_cast<void*>(&torch::inductor::getAOTIModelRunnerRegistry), &library) == 0) return;
    const std::string path = library.dli_fname;
    const std::string beside = path.substr(0, path.rfind('/') + 1) + "libtorch.so";
    const at::DynamicLibrary loaded(beside.c_str(), "libtorch.so", /*leak_handle=*/true);
  }

 private:
  static constexpr c10::DeviceIndex any = -1;

  /// The loader takes nothing but a path.
  struct InMemory {
    explicit InMemory(std::string_view bytes) {
      if (!file) fail({"cannot make a file in memory: ", last_system_error()});
      File(path, O_WRONLY).write(bytes);
    }
    Descriptor file{::memfd_create("lockstep-package", MFD_CLOEXEC)};
    std::string path = text({"/proc/self/fd/", file.get()});
  };

  at::Device device_;
  torch::inductor::AOTIModelPackageLoader loader_;
  std::mutex mutex_;
};

/// As in 90 for sm_90. It asks the driver, so that no CUDA header is needed.
[[gnu::cold]] inline int compute_capability(c10::DeviceIndex gpu) {
  at::DynamicLibrary driver("libcuda.so.1");
  const auto find = reinterpret_cast<int (*)(int*, int)>(driver.sym("cuDeviceGet"));
  const auto read = reinterpret_cast<int (*)(int*, int, int)>(driver.sym("cuDeviceGetAttribute"));
  constexpr int major_attribute = 75, minor_attribute = 76;
  int device = 0, major = 0, minor = 0;
  if (find(&device, gpu) != 0 || read(&major, major_attribute, device) != 0 ||
      read(&minor, minor_attribute, device) != 0)
    fail({"the CUDA driver does not describe GPU ", gpu});
  return 10 * major + minor;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_AOTI_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

using Numbers = std::vector<std::int64_t>;

/// An argument of every forward. The primals are the model's state, and then its inputs.
struct Primal {
  std::string name = {};
  at::ScalarType type = at::kFloat;
  Numbers sizes = {};  // Those of an input are its program's to say.
  Numbers order = {};  // The dimensions, from the outermost in memory to the innermost.
};

/// Takes an empty tensor of shape [0, the inputs' sizes...], then `arguments`, then the outputs' gradients.
struct Backward {
  std::int64_t package = 0;
  Numbers serves = {};     // The primals that may need a gradient, in ascending order.
  Numbers arguments = {};  // Places among the values, which are the primals and then the forward's results.
  Numbers receivers = {};  // The primal that each result is the gradient of.
  Numbers sources = {};    // For each result, a bit for each output's gradient that it depends on; the 63rd is shared.
};

/// A forward and its backwards, for some modes and sizes. The forward returns the outputs, then the new values of the
/// `updated` buffers, and then whatever else the backwards take.
struct Program {
  bool trains = false, evaluates = false;
  Numbers sizes = {};       // Each size of each input, or -1 if it may vary.
  Strings formulas = {};    // What the sizes must satisfy,
  Strings conditions = {};  // and the same for people.
  std::int64_t package = 0, output_count = 0;
  Numbers updated = {};
  Numbers read = {};  // The primals and outputs, as places among the values, whose memory a backward reads.
  Numbers differentiable_primals = {}, differentiable_outputs = {};
  std::vector<Numbers> gradient_orders = {};  // The layout of each differentiable output's gradient.
  std::vector<Backward> backwards = {};       // The cheapest first.
};

/// Shared by the module and by the autograd nodes that it has made, which may outlive it.
struct CompiledModel {
  std::string path;
  at::Device device = at::kCPU;
  at::ScalarType autocast = at::ScalarType::Undefined;
  bool warned_of_autocast = false;
  std::vector<Primal> primals;
  std::size_t state_count = 0;
  std::vector<Program> programs;
  std::vector<std::shared_ptr<void>> packages;  // Each is an AotiPackage.

  std::vector<at::Tensor> run(std::int64_t package, std::vector<at::Tensor> arguments) const {
    return static_cast<AotiPackage*>(packages.at(package).get())->run(std::move(arguments));
  }
};

inline bool contains(const Numbers& sorted, std::int64_t number) {
  return std::binary_search(sorted.begin(), sorted.end(), number);
}

/// Whether the tensor is dense in that order of dimensions. The stride of a size 1 counts only if `exactly`.
inline bool has_order(const at::Tensor& tensor, const Numbers& order, bool exactly = false) {
  std::int64_t stride = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    if ((exactly || tensor.size(order[i]) > 1) && tensor.stride(order[i]) != stride) return tensor.numel() == 0;
    stride *= tensor.size(order[i]);
  }
  return true;
}

inline at::Tensor copy_in_order(const at::Tensor& tensor, const Numbers& order) {
  const at::NoGradGuard no_grad;
  return at::empty_permuted(tensor.sizes(), order, tensor.options()).copy_(tensor);
}

/// The tensor, or a copy, whose memory is as compiled code takes it to be. GPU kernels assume 16-byte alignment.
inline at::Tensor in_order(const at::Tensor& tensor, const Numbers& order) {
  const bool plain = !tensor.is_conj() && !tensor.is_neg() && has_order(tensor, order);
  const bool aligned = tensor.is_cpu() || reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  if (!plain || !aligned) return copy_in_order(tensor, order);
  if (has_order(tensor, order, /*exactly=*/true)) return tensor;
  // Even the stride of a size 1 may decide in which layout a convolution returns its result.
  return tensor.detach().as_strided(tensor.sizes(), at::empty_permuted(tensor.sizes(), order, at::kMeta).strides());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
#endif  // LOCKSTEP_EXPORTED_PROGRAM_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

/// Each call of the model has a node of its own, with all that its backward needs.
class BackwardNode final : public CustomNode {
 public:
  /// `values` are the primals, as the forward took them, and its results.
  void save(std::shared_ptr<CompiledModel> model, const Program& program, const Backward& backward, Numbers sizes,
            const std::vector<at::Tensor>& values) {
    model_ = std::move(model);
    program_ = &program;
    backward_ = &backward;

    sizes.insert(sizes.begin(), 0);
    const at::TensorOptions bytes = at::device(model_->device).dtype(at::kByte);
    arguments_.push_back(at::empty_strided(sizes, Numbers(sizes.size(), 0), bytes));
    for (const std::int64_t place : backward.arguments) arguments_.push_back(without_history(values.at(place)));
    for (const std::int64_t place : program.read) {
      read_.push_back(without_history(values.at(place)));
      change_counts_.push_back(change_count(read_.back()));
    }
    for (const std::int64_t output : program.differentiable_outputs) {
      const at::Tensor& tensor = values.at(model_->primals.size() + output);
      output_sizes_.push_back(tensor.sizes().vec());
      output_types_.push_back(static_cast<std::int64_t>(tensor.scalar_type()));
    }
  }

  std::string name() const override { return "ExportedBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    arguments_.clear();
    read_.clear();
  }

 private:
  std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients, bool keep) override {
    check_usable();
    std::vector<at::Tensor> arguments = keep ? arguments_ : std::exchange(arguments_, {});
    if (!keep) read_.clear();

    std::uint64_t given = 0;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Numbers& order = program_->gradient_orders.at(i);
      if (const at::Tensor gradient = std::move(gradients[i]); gradient.defined()) {
        given |= std::uint64_t{1} << std::min<std::size_t>(i, 62);
        arguments.push_back(in_order(gradient.layout() == at::kStrided ? gradient : gradient.to_dense(), order));
      } else {
        const auto options = at::device(model_->device).dtype(static_cast<at::ScalarType>(output_types_[i]));
        arguments.push_back(at::empty_permuted(output_sizes_[i], order, options).zero_());
      }
    }

    // A parameter that only feeds unused outputs gets no gradient rather than zeros, so that optimizers skip it.
    std::vector<at::Tensor> results = model_->run(backward_->package, std::move(arguments));
    for (std::size_t i = 0; i < results.size(); ++i) {
      const auto sources = static_cast<std::uint64_t>(backward_->sources.at(i));
      if (sources != 0 && (sources & given) == 0) results[i].reset();
    }
    return results;
  }

  void check_usable() const {
    const std::string& path = model_->path;
    if (at::GradMode::is_enabled()) fail({path, ": an exported model has no second derivative; turn create_graph off"});
    if (arguments_.empty()) fail({path, ": backward has freed this call's tensors already; pass it retain_graph"});
    for (std::size_t i = 0; i < read_.size(); ++i) {
      if (change_count(read_[i]) == change_counts_[i]) continue;
      const auto place = static_cast<std::size_t>(program_->read[i]);
      const std::size_t primals = model_->primals.size();
      fail({path, ": ", place < primals ? model_->primals[place].name : text({"output ", place - primals}),
            " was changed in place between the forward and its backward, which needs it"});
    }
  }

  std::shared_ptr<CompiledModel> model_;
  const Program* program_ = nullptr;
  const Backward* backward_ = nullptr;
  std::vector<at::Tensor> arguments_, read_;
  Numbers change_counts_, output_types_;
  std::vector<Numbers> output_sizes_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
#endif  // LOCKSTEP_EXPORTED_BACKWARD_HPP

// ---- lockstep/exported/checks.hpp
#ifndef LOCKSTEP_EXPORTED_CHECKS_HPP
#define LOCKSTEP_EXPORTED_CHECKS_HPP
// Compiled code checks nothing, so this does: it finds the program that is right for a call, or says why none is.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

/// Consumes one term in prefix notation, as in "<= * $0 $1 1024", where $N is the N-th size.
inline double evaluate(std::string_view& formula, const Numbers& sizes) {
  const std::string_view word = take_until(formula, ' ');
  if (word.empty()) fail({"a condition in an exported file ends too early"});
  if (word[0] == '$') return static_cast<double>(sizes.at(parse_number<std::int64_t>(word.substr(1)).value_or(-1)));
  if (const auto number = parse_number<double>(word)) return *number;

  const double a = evaluate(formula, sizes);
  if (word == "not") return a == 0;
  if (word == "floor") return std::floor(a);
  if (word == "ceil") return std::ceil(a);
  if (word == "trunc") return std::trunc(a);

  const double b = evaluate(formula, sizes);
  if (word == "==") return a == b;
  if (word == "!=") return a != b;
  if (word == "<") return a < b;
  if (word == "<=") return a <= b;
  if (word == ">") return a > b;
  if (word == ">=") return a >= b;
  if (word == "and") return a != 0 && b != 0;
  if (word == "or") return a != 0 || b != 0;
  if (word == "+") return a + b;
  if (word == "*") return a * b;
  if (word == "/") return a / b;
  if (word == "//") return std::floor(a / b);
  if (word == "%") return a - b * std::floor(a / b);
  if (word == "pow") return std::pow(a, b);
  if (word == "min") return std::fmin(a, b);
  if (word == "max") return std::fmax(a, b);
  fail({"a condition in an exported file has the unknown operator ", word});
}

[[gnu::cold]] inline std::string listed(at::IntArrayRef numbers) {
  std::string list = "[";
  for (std::size_t i = 0; i < numbers.size(); ++i) list += text({i > 0 ? ", " : "", numbers[i]});
  return list + "]";
}

/// Checks all but an input's sizes. A parameter or buffer in another layout is copied, and so needs no check of it.
inline void check_primal(const CompiledModel& model, std::size_t place, const at::Tensor& tensor) {
  const Primal& primal = model.primals[place];
  const bool is_input = place >= model.state_count;
  const auto refuse = [&](std::initializer_list<Piece> cause) {
    fail({model.path, ": ", is_input ? "the input " : "", primal.name, " ", text(cause)});
  };
  if (!tensor.defined()) refuse({"is an undefined tensor"});
  if (tensor.layout() != at::kStrided || tensor.is_nested()) refuse({"is not a dense tensor"});
  if (tensor.device() != model.device)
    refuse({"is on the device ", tensor.device().str(), ", but the model was loaded for ", model.device.str()});
  if (tensor.scalar_type() != primal.type)
    refuse(
        {"has the type ", c10::toString(tensor.scalar_type()), ", but was exported as ", c10::toString(primal.type)});
  if (!is_input) {
    if (tensor.sizes() != primal.sizes)
      refuse({"has the shape ", listed(tensor.sizes()), ", but was exported as ", listed(primal.sizes)});
  } else if (static_cast<std::size_t>(tensor.dim()) != primal.order.size()) {
    refuse({"has the shape ", listed(tensor.sizes()), ", but was exported with ", primal.order.size(), " dimensions"});
  } else if (!has_order(tensor, primal.order)) {
    const at::Tensor wanted = at::empty_permuted(tensor.sizes(), primal.order, at::kMeta);
    refuse({"has the strides ", listed(tensor.strides()), ", but was exported for ", listed(wanted.strides()),
            wanted.is_contiguous() ? "; call .contiguous() on it" : "; give it the memory format of the example"});
  }
}

/// What the program needs of the sizes and does not get, or nothing.
inline std::string unmet_condition(const CompiledModel& model, const Program& program, const Numbers& sizes) {
  std::size_t next = 0;
  for (std::size_t place = model.state_count; place < model.primals.size(); ++place) {
    const Primal& input = model.primals[place];
    for (std::size_t dim = 0; dim < input.order.size(); ++dim, ++next) {
      const std::int64_t fixed = program.sizes.at(next);
      if (fixed < 0 && sizes[next] == 0) return text({input.name, ".size(", dim, ") > 0"});
      if (fixed >= 0 && sizes[next] != fixed) return text({input.name, ".size(", dim, ") == ", fixed});
    }
  }
  for (std::size_t i = 0; i < program.formulas.size(); ++i) {
    std::string_view formula = program.formulas[i];
    if (evaluate(formula, sizes) == 0) return program.conditions.at(i);
  }
  return "";
}

inline const Program& find_program(const CompiledModel& model, bool training, at::TensorList inputs,
                                   const Numbers& sizes) {
  std::string unmet;
  for (const Program& program : model.programs) {
    if (!(training ? program.trains : program.evaluates)) continue;
    const std::string condition = unmet_condition(model, program, sizes);
    if (condition.empty()) return program;
    unmet += text({unmet.empty() ? "" : ", or else ", condition});
  }
  std::string shapes;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    shapes += text({i > 0 ? ", " : "", model.primals[model.state_count + i].name, " ", listed(inputs[i].sizes())});
  fail({model.path, " was not exported for the shapes ", shapes, ": in ", training ? "train" : "eval",
        " mode it needs ", unmet, ". If the Python model takes these shapes, export it with them in more_examples"});
}

/// The cheapest backward that reaches every primal which requires a gradient, or null if none does.
inline const Backward* find_backward(const CompiledModel& model, const Program& program, at::TensorList primals) {
  if (!at::GradMode::is_enabled()) return nullptr;
  Numbers needed;
  for (std::size_t place = 0; place < primals.size(); ++place) {
    if (!primals[place].requires_grad()) continue;
    needed.push_back(static_cast<std::int64_t>(place));
    if (contains(program.differentiable_primals, needed.back())) continue;
    fail({model.path, ": ", model.primals[place].name,
          " requires a gradient, but the file computes none for it; export the model with requires_grad set on it"});
  }
  for (const Backward& backward : program.backwards) {
    if (!std::includes(backward.serves.begin(), backward.serves.end(), needed.begin(), needed.end())) continue;
    for (const std::int64_t receiver : backward.receivers) {
      if (contains(needed, receiver)) return &backward;
    }
  }
  return nullptr;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
#endif  // LOCKSTEP_EXPORTED_CHECKS_HPP

// ---- lockstep/exported/file.hpp
#ifndef LOCKSTEP_EXPORTED_FILE_HPP
#define LOCKSTEP_EXPORTED_FILE_HPP
// Reads the file that lockstep_export.py writes:
//
//   "lockstep exported 1\n" | the manifest | each tensor of the state | each AOTInductor package
//
// After the first line, each part is a record: its length in 8 bytes, its CRC-32 in 4, and its bytes. The manifest is a
// row of values, each followed by a space: a number in decimal, a text as LENGTH:BYTES, a list as its length and then
// its items. ExportedModule's constructor and `read_program` take them in order.

#include <sys/stat.h>
#include <sys/utsname.h>
#include <torch/version.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// ---- lockstep/weights/zip.hpp
#ifndef LOCKSTEP_WEIGHTS_ZIP_HPP
#define LOCKSTEP_WEIGHTS_ZIP_HPP
// The records of an uncompressed zip archive. LibTorch's own reader neither checks nor reveals their CRCs.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>

// ---- lockstep/weights/stored.hpp
#ifndef LOCKSTEP_WEIGHTS_STORED_HPP
#define LOCKSTEP_WEIGHTS_STORED_HPP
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
#endif  // LOCKSTEP_WEIGHTS_STORED_HPP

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
#endif  // LOCKSTEP_WEIGHTS_ZIP_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

class RecordReader {
 public:
  explicit RecordReader(const std::string& path) : file_(path, O_RDONLY) {
    struct stat status = {};
    if (::stat(path.c_str(), &status) == 0) left_ = static_cast<std::uint64_t>(status.st_size);
    const std::string_view expected = "lockstep exported 1\n";
    std::string start(expected.size(), '\0');
    start.resize(file_.read(start.data(), start.size()));
    if (start.size() < expected.size() && expected.starts_with(start)) refuse_cut();
    if (!start.starts_with("lockstep exported ")) fail({"it was not written by lockstep_export.export"});
    if (start != expected) fail({"it has a newer format; export it with the lockstep_export.py of this lockstep"});
    left_ -= start.size();
  }

  std::string next() {
    std::string bytes(open_record(), '\0');
    read_record(bytes.data(), bytes.size());
    return bytes;
  }

  at::Tensor next_tensor(const Primal& primal) {
    const std::uint64_t size = open_record();
    if (size != at::empty(primal.sizes, at::device(at::kMeta).dtype(primal.type)).nbytes())
      fail({"it is damaged: the size of ", primal.name, " is wrong"});
    at::Tensor tensor = at::empty_permuted(primal.sizes, primal.order, primal.type);
    read_record(static_cast<char*>(tensor.mutable_data_ptr()), size);
    return tensor;
  }

 private:
  [[noreturn]] static void refuse_cut() { fail({"it is damaged: it ends too early"}); }

  void read(void* into, std::size_t size) {
    if (file_.read(static_cast<char*>(into), size) != size) refuse_cut();
    left_ -= size;
  }

  std::uint64_t open_record() {
    std::uint64_t size = 0;
    read(&size, sizeof size);
    read(&checksum_, sizeof checksum_);
    if (size > left_) refuse_cut();
    return size;
  }

  void read_record(char* into, std::size_t size) {
    read(into, size);
    if (crc32_({into, size}) != checksum_) fail({"it is damaged: a checksum is wrong"});
  }

  File file_;
  std::uint64_t left_ = 0;
  std::uint32_t checksum_ = 0;
  weights::Crc32 crc32_;
};

class ManifestReader {
 public:
  explicit ManifestReader(std::string_view manifest) : rest_(manifest) {}

  std::int64_t number(char separator = ' ') {
    const auto value = parse_number<std::int64_t>(take_until(rest_, separator));
    if (!value) fail({"it is damaged: its manifest is malformed"});
    return *value;
  }

  std::string word() {
    const auto length = static_cast<std::size_t>(number(':'));
    const std::string_view found = rest_.substr(0, length);
    rest_.remove_prefix(found.size());
    take_until(rest_, ' ');
    return std::string(found);
  }

  Numbers numbers() {
    Numbers list;
    for (std::int64_t left = number(); left > 0; --left) list.push_back(number());
    return list;
  }

  Strings words() {
    Strings list;
    for (std::int64_t left = number(); left > 0; --left) list.push_back(word());
    return list;
  }

  /// Undefined for an empty name.
  at::ScalarType type() {
    const std::string name = word();
    if (name.empty()) return at::ScalarType::Undefined;
    const weights::ElementType* element = weights::find_type(&weights::ElementType::python, name);
    if (element == nullptr) fail({"it has a tensor of the unsupported type ", name});
    return element->type;
  }

 private:
  std::string_view rest_;
};

[[gnu::cold]] inline Program read_program(ManifestReader& in) {
  Program program{.trains = in.number() != 0,
                  .evaluates = in.number() != 0,
                  .sizes = in.numbers(),
                  .formulas = in.words(),
                  .conditions = in.words(),
                  .package = in.number(),
                  .output_count = in.number(),
                  .updated = in.numbers(),
                  .read = in.numbers(),
                  .differentiable_primals = in.numbers(),
                  .differentiable_outputs = in.numbers()};
  for (std::int64_t left = in.number(); left > 0; --left) program.gradient_orders.push_back(in.numbers());
  for (std::int64_t left = in.number(); left > 0; --left) {
    program.backwards.push_back({.package = in.number(),
                                 .serves = in.numbers(),
                                 .arguments = in.numbers(),
                                 .receivers = in.numbers(),
                                 .sources = in.numbers()});
  }
  return program;
}

/// The first processor's entry in /proc/cpuinfo, with a space around each word.
[[gnu::cold]] inline std::string processor_description() {
  std::string description(std::size_t{1} << 14U, '\0');
  description.resize(File("/proc/cpuinfo", O_RDONLY).read(description.data(), description.size()));
  for (char& c : description) c = c == '\n' ? ' ' : c;
  return description;
}

/// Reads what the code was compiled for, and refuses it unless it can run here. Returns `device` with its index.
[[gnu::cold]] inline at::Device check_platform(ManifestReader& in, at::Device device) {
  if (const std::string version = in.word(); version != TORCH_VERSION) {
    fail({"it was exported with PyTorch ", version, ", but this program has LibTorch " TORCH_VERSION,
          "; export it again with that version"});
  }

  const char* const advice = "; export it again on this kind of machine";
  utsname system{};
  ::uname(&system);
  if (const std::string machine = in.word(); machine != system.machine)
    fail({"it was compiled for the processor type ", machine, ", but this one is ", +system.machine, advice});
  const std::string processor = processor_description();
  for (const std::string& feature : in.words()) {
    if (processor.find(text({" ", feature, " "})) == std::string::npos)
      fail({"it was compiled for a processor with ", feature, ", which this one lacks", advice});
  }

  if (const std::string type = in.word(); type != c10::DeviceTypeName(device.type(), /*lower_case=*/true)) {
    fail({"it was compiled for the device ", type, ", not for ", device.str(),
          "; move the Python model and its example there, and export it again"});
  }
  const std::int64_t capability = in.number();
  if (device.is_cpu()) return at::kCPU;
  device = at::empty({1}, device).device();  // This also starts the driver.
  if (const int ours = compute_capability(device.index()); ours != capability)
    fail({"it was compiled for a GPU of type sm_", capability, ", but this one is sm_", ours, advice});
  return device;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
#endif  // LOCKSTEP_EXPORTED_FILE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {
namespace exported {

/// The module that holds the dotted `name`, which is left with its last part.
[[gnu::cold]] inline torch::nn::Module& parent_of(torch::nn::Module& root, const Strings& names,
                                                  const std::vector<std::shared_ptr<torch::nn::Module>>& modules,
                                                  std::string& name) {
  const std::size_t dot = name.rfind('.');
  if (dot == std::string::npos) return root;
  const auto parent = std::find(names.begin(), names.end(), name.substr(0, dot));
  name.erase(0, dot + 1);
  return *modules.at(static_cast<std::size_t>(parent - names.begin()));
}

[[noreturn, gnu::cold]] inline void refuse_input_count(const CompiledModel& model, std::size_t given) {
  std::string names;
  for (std::size_t place = model.state_count; place < model.primals.size(); ++place)
    names += text({names.empty() ? "" : ", ", model.primals[place].name});
  fail({model.path, " takes the inputs (", names, "), but was given ", given, given == 1 ? " tensor" : " tensors"});
}

/// Whether the caller is under autocast, which cannot change the types inside compiled code.
inline bool under_autocast(CompiledModel& model) {
  const at::DeviceType device = model.device.type();
  if (!at::autocast::is_autocast_enabled(device)) return false;
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  if (type != model.autocast && !std::exchange(model.warned_of_autocast, true)) {
    warn({model.path, " keeps the precision that it was exported in; for autocast to reach inside it, export it with ",
          "autocast=torch.", type == at::kHalf ? "float16" : "bfloat16"});
  }
  return true;
}

inline void update_buffers(const Program& program, at::TensorList state, at::TensorList results) {
  const at::NoGradGuard no_grad;
  // A GPU copies a list in one launch only if it has one type, and BatchNorm's counters are integers.
  for (const bool floating : {true, false}) {
    std::vector<at::Tensor> buffers, values;
    for (std::size_t i = 0; i < program.updated.size(); ++i) {
      const at::Tensor& buffer = state.at(program.updated[i]);
      if (buffer.is_floating_point() != floating) continue;
      buffers.push_back(buffer);
      values.push_back(results.at(program.output_count + i));
    }
    if (!buffers.empty()) at::_foreach_copy_(buffers, values);
  }
}

}  // namespace exported

LOCKSTEP_INLINE ExportedModule::ExportedModule(const std::string& path, at::Device device)
    : Module("lockstep::Exported"), compiled_(std::make_shared<exported::CompiledModel>()) {
  exported::CompiledModel& model = *compiled_;
  model.path = path;
  try {
    exported::RecordReader records(path);
    const std::string manifest = records.next();
    exported::ManifestReader in(manifest);
    model.device = exported::check_platform(in, device);
    model.autocast = in.type();

    const Strings modules = in.words();
    for (std::string name : modules) {
      Module& parent = exported::parent_of(*this, modules, submodules_, name);
      submodules_.push_back(parent.register_module(name, std::make_shared<Module>("Module")));
    }

    for (std::int64_t left = in.number(); left > 0; --left) {
      const Strings names = in.words();
      const std::string kind = in.word();
      const bool trained = in.number() != 0;
      model.primals.push_back({.name = names.at(0), .type = in.type(), .sizes = in.numbers(), .order = in.numbers()});
      state_.push_back(records.next_tensor(model.primals.back()).to(model.device));
      for (std::string name : names) {
        Module& parent = exported::parent_of(*this, modules, submodules_, name);
        if (kind == "parameter") parent.register_parameter(name, state_.back(), trained);
        if (kind == "buffer") parent.register_buffer(name, state_.back());
      }
    }
    model.state_count = state_.size();
    for (std::int64_t left = in.number(); left > 0; --left)
      model.primals.push_back({.name = in.word(), .type = in.type(), .order = in.numbers()});

    // Loading a package runs some of its code, so that waits until the whole file has proved intact.
    Strings packages;
    for (std::int64_t left = in.number(); left > 0; --left) packages.push_back(records.next());
    for (std::int64_t left = in.number(); left > 0; --left) model.programs.push_back(exported::read_program(in));
    AotiPackage::load_dependencies();
    for (const std::string& package : packages)
      model.packages.emplace_back(std::make_shared<AotiPackage>(package, model.device));
  } catch (const std::exception&) {
    fail({"cannot load the exported model ", path, ": ", current_cause()});
  }
}

LOCKSTEP_INLINE std::vector<at::Tensor> ExportedModule::parameters(bool recurse) const {
  std::vector<at::Tensor> distinct;
  ska::flat_hash_set<const void*> seen;
  for (at::Tensor& parameter : Module::parameters(recurse)) {
    if (seen.insert(parameter.unsafeGetTensorImpl()).second) distinct.push_back(std::move(parameter));
  }
  return distinct;
}

LOCKSTEP_INLINE std::vector<at::Tensor> ExportedModule::outputs(at::TensorList inputs) {
  exported::CompiledModel& model = *compiled_;
  if (state_.size() + inputs.size() != model.primals.size()) exported::refuse_input_count(model, inputs.size());
  for (const auto& submodule : submodules_) {
    if (submodule->is_training() != is_training())
      fail({model.path, ": a submodule cannot have a mode of its own; call train() or eval() on the whole model"});
  }

  // Under autocast, a C++ layer before this model may give it either type.
  const bool autocast = exported::under_autocast(model);
  std::vector<at::Tensor> primals = state_;
  exported::Numbers sizes;
  for (const at::Tensor& input : inputs) {
    const at::ScalarType type = model.primals[primals.size()].type;
    const bool casts = autocast && input.defined() && input.is_floating_point() && at::isFloatingType(type);
    primals.push_back(casts ? input.to(type) : input);
  }
  for (std::size_t place = 0; place < primals.size(); ++place) exported::check_primal(model, place, primals[place]);
  for (const at::Tensor& input : inputs) sizes.insert(sizes.end(), input.sizes().begin(), input.sizes().end());
  const exported::Program& program = exported::find_program(model, is_training(), inputs, sizes);
  const exported::Backward* const backward = exported::find_backward(model, program, primals);

  std::vector<at::Tensor> values;
  values.reserve(primals.size());
  for (std::size_t place = 0; place < primals.size(); ++place)
    values.push_back(exported::in_order(primals[place], model.primals[place].order));
  for (const std::int64_t place : program.updated) {
    // Backward needs such a buffer as it is now.
    if (backward != nullptr && exported::contains(program.read, place))
      values.at(place) = exported::copy_in_order(values.at(place), model.primals[place].order);
  }
  const std::vector<at::Tensor> results = model.run(program.package, values);
  exported::update_buffers(program, state_, results);
  std::vector<at::Tensor> outputs = at::TensorList(results).slice(0, program.output_count).vec();

  if (backward != nullptr) {
    std::vector<at::Tensor> receivers, differentiable;
    receivers.reserve(backward->receivers.size());
    differentiable.reserve(program.differentiable_outputs.size());
    for (const std::int64_t place : backward->receivers) receivers.push_back(primals.at(place));
    for (const std::int64_t output : program.differentiable_outputs) differentiable.push_back(outputs.at(output));
    values.insert(values.end(), results.begin(), results.end());
    attach_node<exported::BackwardNode>(receivers, differentiable)
        .save(compiled_, program, *backward, std::move(sizes), values);
  }

  // Without autocast of its own, the caller's loss would be computed in 16 bits.
  for (at::Tensor& output : outputs) {
    if (!autocast && output.scalar_type() == model.autocast) output = output.to(at::kFloat);
  }
  return outputs;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_EXPORTED_EXPORTED_INL_HPP

// ---- lockstep/extend/parameter_state-inl.hpp
#ifndef LOCKSTEP_EXTEND_PARAMETER_STATE_INL_HPP
#define LOCKSTEP_EXTEND_PARAMETER_STATE_INL_HPP
// Keeps per-parameter tensors beside their parameters.

// ---- lockstep/parameters/tensor_lists.hpp
#ifndef LOCKSTEP_PARAMETERS_TENSOR_LISTS_HPP
#define LOCKSTEP_PARAMETERS_TENSOR_LISTS_HPP
// Work on many tensors in a number of ATen calls that does not grow with theirs. On a GPU each call is a launch.

#include <ATen/ATen.h>

#include <vector>

// ---- lockstep/compat/storage.hpp
#ifndef LOCKSTEP_COMPAT_STORAGE_HPP
#define LOCKSTEP_COMPAT_STORAGE_HPP
// Tensors over given memory, and memory that comes and goes under its tensors.

#include <ATen/ATen.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A tensor of `type` over the memory of `base`, `offset` such elements from its start.
inline at::Tensor alias_as(const at::Tensor& base, caffe2::TypeMeta type, std::int64_t offset, at::IntArrayRef sizes,
                           at::IntArrayRef strides = {}) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()), base.key_set(), type);
  c10::TensorImpl& impl = *made.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  return made;
}

/// A tensor over the memory of `base`, `offset` elements on. Autograd does not count it as a view, which matters since
/// `zero_grad()` refuses those. Making it passes by the dispatcher, and works while the memory is released.
inline at::Tensor alias(const at::Tensor& base, std::int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides = {}) {
  return alias_as(base, base.dtype(), base.storage_offset() + offset, sizes, strides);
}

/// Tells autograd of a write that it has not seen, as through an alias, so that a stale graph is still an error.
inline void mark_changed(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

inline bool has_memory(const at::Tensor& tensor) { return tensor.storage().nbytes() >= tensor.nbytes(); }

/// Exchanges the memory of two tensors on one device. Their aliases follow, since they hold the storage and not its
/// memory. A tensor that is left with too little may not be used until it has enough again.
inline void swap_memory(const at::Tensor& a, const at::Tensor& b) {
  std::swap(a.storage().mutable_data_ptr(), b.storage().mutable_data_ptr());
  const std::size_t bytes_of_a = a.storage().nbytes();
  a.storage().set_nbytes(b.storage().nbytes());
  b.storage().set_nbytes(bytes_of_a);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_STORAGE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Where the stretch of tensors that starts at `first` ends. Its tensors have one device and type, or with `widen` one
/// widened type. It has one tensor at least, and otherwise up to `most` elements.
inline std::size_t stretch_end(const Tensors& tensors, std::size_t first, bool widen, std::int64_t most) {
  const auto type = [&](std::size_t i) { return widen ? widened(tensors[i].scalar_type()) : tensors[i].scalar_type(); };
  std::int64_t elements = tensors[first].numel();
  std::size_t last = first + 1;
  while (last < tensors.size() && tensors[last].device() == tensors[first].device() && type(last) == type(first) &&
         (elements += tensors[last].numel()) <= most) {
    ++last;
  }
  return last;
}

/// Uninitialised tensors like the given ones, with their order in memory if they are dense, and with `widen` of at
/// least 32 bits. Neighbours of one device and type share an allocation.
inline Tensors empty_like_all(const Tensors& tensors, bool widen) {
  const auto room = [&](std::size_t i) { return (tensors[i].numel() + 15) / 16 * 16; };  // Kernels want alignment.
  Tensors made;
  made.reserve(tensors.size());
  for (std::size_t first = 0; first < tensors.size(); first = made.size()) {
    const std::size_t last = stretch_end(tensors, first, widen, INT64_MAX);
    const at::ScalarType type = tensors[first].scalar_type();
    std::int64_t offset = 0;
    for (std::size_t i = first; i < last; ++i) offset += room(i);
    const at::Tensor flat =
        at::empty({offset}, at::dtype(widen ? widened(type) : type).device(tensors[first].device()));
    offset = 0;
    for (std::size_t i = first; i < last; offset += room(i++)) {
      const at::Tensor& like = tensors[i];
      made.push_back(
          alias(flat, offset, like.sizes(), like.is_non_overlapping_and_dense() ? like.strides() : at::IntArrayRef()));
    }
  }
  return made;
}

/// `copy_` for each pair, expanded targets included.
inline void copy_all(const Tensors& to, const Tensors& from) {
  Tensors dense_to, dense_from;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].is_non_overlapping_and_dense()) {
      dense_to.push_back(to[i]);
      dense_from.push_back(from[i]);
    } else {
      overwrite(to[i], from[i]);
    }
  }
  if (!dense_to.empty()) at::_foreach_copy_(dense_to, dense_from);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_PARAMETERS_TENSOR_LISTS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE Tensors wide_copies(const NamedTensors& tensors) {
  const detail::PlainMath plain;
  const Tensors sources = tensors_of(tensors);
  Tensors copies = detail::empty_like_all(sources, /*widen=*/true);
  detail::copy_all(copies, sources);
  return copies;
}

LOCKSTEP_INLINE void copy_into(const NamedTensors& to, const Tensors& from) {
  if (to.size() != from.size()) detail::fail({"copy_into() got ", from.size(), " tensors for ", to.size()});
  const detail::PlainMath plain;
  detail::copy_all(tensors_of(to), from);
}

LOCKSTEP_INLINE void copy_by_name(const NamedTensors& to, const NamedTensors& from, const std::string& prefix) {
  Values sources;
  for (const NamedTensor& each : from) sources[each.name] = each.tensor;
  NamedTensors targets;
  Tensors values;
  for (const NamedTensor& target : to) {
    auto source = sources.find(prefix + target.name);
    for (std::size_t i = 0; source == sources.end() && i < to.size(); ++i) {
      if (to[i].tensor.is_same(target.tensor)) source = sources.find(prefix + to[i].name);
    }
    if (source == sources.end()) detail::fail({"there is nothing named ", prefix, target.name, " to copy from"});
    const at::Tensor& value = source->second.toTensor();
    if (value.sizes() != target.tensor.sizes()) {
      detail::fail({"cannot copy ", source->first, ", which is ", detail::shape_of(value), ", into ",
                    detail::shape_of(target.tensor)});
    }
    targets.push_back(target);
    values.push_back(value);
  }
  copy_into(targets, values);
}

LOCKSTEP_INLINE at::Tensor total_norm(const Tensors& tensors) {
  if (tensors.empty()) return at::zeros({}, at::kDouble);
  Tensors norms = at::_foreach_norm(tensors);
  for (at::Tensor& norm : norms) {
    if (norm.device() != norms[0].device()) norm = norm.to(norms[0].device());
  }
  return at::stack(norms).to(at::kDouble).square().sum().sqrt();
}

LOCKSTEP_INLINE void scale_in_place(const Tensors& tensors, const at::Tensor& factor) {
  for (std::size_t first = 0, last = 0; first < tensors.size(); first = last) {
    last = detail::stretch_end(tensors, first, /*widen=*/false, INT64_MAX);
    const at::TensorList stretch(tensors.data() + first, last - first);
    if (factor.is_cpu()) {
      at::_foreach_mul_(stretch, factor.item<double>());
    } else {
      at::_foreach_mul_(stretch, factor.reshape({}).to(stretch[0].device(), stretch[0].scalar_type()));
    }
  }
}

LOCKSTEP_INLINE const at::Tensor& follow(at::Tensor& state, const NamedTensor& parameter) {
  const at::Tensor& weight = parameter.tensor;
  if (state.sizes() != weight.sizes()) {
    detail::fail({parameter.name, " is ", detail::shape_of(weight), ", but a policy's state for it is ",
                  detail::shape_of(state), "; after resizing a parameter, build a new trainer"});
  }
  const at::ScalarType type = detail::widened(weight.scalar_type());
  // The order in memory decides which elements a vectorised kernel rounds how, so a loaded tensor takes it up too.
  const bool strided = weight.is_non_overlapping_and_dense() && !weight.is_contiguous();
  const bool same_order = strided ? state.strides() == weight.strides() : state.is_contiguous();
  if (state.device() != weight.device() || state.scalar_type() != type || !same_order) {
    state = detail::empty_like_all({weight}, /*widen=*/true)[0].copy_(state);
  }
  return state;
}

LOCKSTEP_INLINE Tensors ParameterState::of(const NamedTensors& parameters) {
  Tensors found;
  found.reserve(parameters.size());
  for (const NamedTensor& parameter : parameters) {
    c10::IValue& kept = tensors_[parameter.name];
    if (kept.isNone()) kept = at::zeros_like(parameter.tensor, detail::widened(parameter.tensor.scalar_type()));
    found.push_back(follow(kept.toTensor(), parameter));
  }
  return found;
}

LOCKSTEP_INLINE void ParameterState::set(const NamedTensors& parameters, const Tensors& tensors) {
  for (std::size_t i = 0; i < parameters.size(); ++i) tensors_[parameters[i].name] = tensors.at(i);
}

LOCKSTEP_INLINE void ParameterState::save(Values& values, const std::string& prefix) const {
  detail::add_with_prefix(values, prefix, tensors_);
}

LOCKSTEP_INLINE void ParameterState::load(const Values& values, const std::string& prefix) {
  tensors_ = detail::under_prefix(values, prefix);
  for (const auto& [name, value] : tensors_) {
    if (!value.isTensor()) detail::fail({"the saved ", prefix, name, " is no tensor"});
  }
}

namespace detail {

inline bool alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.scalar_type() == b.scalar_type() && a.device() == b.device();
}

/// Whether two tensors are the same elements of the same memory.
inline bool coincide(const at::Tensor& a, const at::Tensor& b) {
  return alike(a, b) && a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides();
}

}  // namespace detail

LOCKSTEP_INLINE void Snapshot::take(const NamedTensors& tensors) {
  const detail::PlainMath plain;
  bool fits = copies_.size() == tensors.size();
  originals_.clear();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i].tensor;
    if (tensor.layout() != at::kStrided)
      detail::fail({tensors[i].name, " is sparse, and cannot be kept; make it dense"});
    originals_.push_back(detail::alias(tensor, 0, tensor.sizes(), tensor.strides()));
    fits = fits && detail::alike(copies_[i], tensor);
  }
  if (!fits) copies_ = detail::empty_like_all(originals_, /*widen=*/false);
  detail::copy_all(copies_, originals_);
}

LOCKSTEP_INLINE void Snapshot::restore(const NamedTensors& tensors) const {
  const detail::PlainMath plain;
  for (std::size_t i = 0; i < originals_.size(); ++i) {
    if (!detail::coincide(tensors.at(i).tensor, originals_[i])) tensors[i].tensor.set_data(originals_[i]);
  }
  detail::copy_all(originals_, copies_);
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_EXTEND_PARAMETER_STATE_INL_HPP

// ---- lockstep/extend/reductions-inl.hpp
#ifndef LOCKSTEP_EXTEND_REDUCTIONS_INL_HPP
#define LOCKSTEP_EXTEND_REDUCTIONS_INL_HPP
// Packs lists of tensors into flat blocks, and sums those.

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Consecutive tensors of one device and widened type, copied into one flat tensor of about a bucket's size at most.
struct FlatBlock {
  FlatBlock(const Tensors& tensors, std::size_t first) : last(stretch_end(tensors, first, true, (25 << 20) / 4)) {
    std::int64_t elements = 0;
    for (std::size_t i = first; i < last; ++i) elements += tensors[i].numel();
    flat = at::empty({elements}, at::dtype(widened(tensors[first].scalar_type())).device(tensors[first].device()));
    elements = 0;
    for (std::size_t i = first; i < last; elements += tensors[i++].numel()) {
      sources.push_back(tensors[i]);
      parts.push_back(alias(flat, elements, tensors[i].sizes()));
    }
    copy_all(parts, sources);
  }

  std::size_t last;
  at::Tensor flat;
  Tensors sources;
  Tensors parts;
};

inline void reduce_in_place(const Group& group, const Tensors& tensors, const char* purpose, bool mean) {
  const PlainMath plain;
  for (std::size_t first = 0; group.size() > 1 && first < tensors.size();) {
    const FlatBlock block(tensors, first);
    first = block.last;
    if (block.flat.numel() == 0) continue;
    group.all_reduce(block.flat, purpose).wait();
    if (mean) block.flat.div_(group.size());
    copy_all(block.sources, block.parts);
  }
}

}  // namespace detail

LOCKSTEP_INLINE Tensors tensors_of(const NamedTensors& named) {
  Tensors tensors;
  tensors.reserve(named.size());
  for (const NamedTensor& each : named) tensors.push_back(each.tensor);
  return tensors;
}

LOCKSTEP_INLINE void sum_in_place(const Group& group, const Tensors& tensors, const char* purpose) {
  detail::reduce_in_place(group, tensors, purpose, /*mean=*/false);
}

LOCKSTEP_INLINE void mean_in_place(const Group& group, const Tensors& tensors, const char* purpose) {
  detail::reduce_in_place(group, tensors, purpose, /*mean=*/true);
}

LOCKSTEP_INLINE PendingChange::PendingChange(const Group& group, const Tensors& anchors, const Tensors& weights,
                                             detail::BucketCodecHandle codec)
    : codec_(group.size() > 1 ? codec : detail::BucketCodecHandle{}), ranks_(group.size()) {
  if (anchors.size() != weights.size()) {
    detail::fail({"mean_change() got ", anchors.size(), " anchors for ", weights.size(), " weights"});
  }
  if (!codec_) anchors_ = anchors;
  const detail::PlainMath plain;
  for (std::size_t first = 0; first < anchors.size(); first = changes_.size()) {
    // A codec loses less of a small change than of a weight. Without one the weights travel, and `wait` subtracts.
    const detail::FlatBlock block(codec_ ? anchors : weights, first);
    if (codec_) at::_foreach_sub_(block.parts, at::TensorList(weights.data() + first, block.parts.size()));
    changes_.insert(changes_.end(), block.parts.begin(), block.parts.end());
    if (block.flat.numel() == 0) continue;
    blocks_.push_back(block.flat);
    wires_.push_back(codec_ ? codec_.encode(codec_.policy, block.flat, 1) : block.flat);
    works_.push_back(group.all_reduce(wires_.back(), "the averaging of weights"));
  }
}

LOCKSTEP_INLINE const Tensors& PendingChange::wait() {
  const detail::PlainMath plain;
  for (Work& work : works_) work.wait();
  for (std::size_t i = 0; i < works_.size(); ++i) {
    if (codec_) codec_.decode(codec_.policy, wires_[i], blocks_[i], 1);
    blocks_[i].div_(codec_ ? ranks_ : -ranks_);
  }
  if (!anchors_.empty()) at::_foreach_add_(changes_, std::exchange(anchors_, {}));
  works_.clear();
  wires_.clear();
  return changes_;
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_EXTEND_REDUCTIONS_INL_HPP

// ---- lockstep/launch/join-inl.hpp
#ifndef LOCKSTEP_LAUNCH_JOIN_INL_HPP
#define LOCKSTEP_LAUNCH_JOIN_INL_HPP
// The ways to make a World.

#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

// ---- lockstep/launch/choice.hpp
#ifndef LOCKSTEP_LAUNCH_CHOICE_HPP
#define LOCKSTEP_LAUNCH_CHOICE_HPP
// Which backend and device a job uses. Every rank decides alone, from the same table, and so decides the same.

#include <c10/core/Device.h>

#include <map>
#include <string>
#include <vector>

// ---- lockstep/launch/rank_table.hpp
#ifndef LOCKSTEP_LAUNCH_RANK_TABLE_HPP
#define LOCKSTEP_LAUNCH_RANK_TABLE_HPP
// Who runs where, and with which GPUs and cores.

#include <algorithm>
#include <string>
#include <vector>

// ---- lockstep/launch/addresses.hpp
#ifndef LOCKSTEP_LAUNCH_ADDRESSES_HPP
#define LOCKSTEP_LAUNCH_ADDRESSES_HPP
// This machine's network addresses, as text.

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Endpoint {
  std::string address = {};  // Numeric; empty if there is none.
  int port = 0;
};

[[gnu::cold]] inline Endpoint endpoint_of(const sockaddr* socket_address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int flags = NI_NUMERICHOST | NI_NUMERICSERV;
  if (::getnameinfo(socket_address, length, host.data(), host.size(), port.data(), port.size(), flags) != 0) return {};
  std::string_view address = host.data();
  constexpr std::string_view ipv4_in_ipv6 = "::ffff:";
  if (address.starts_with(ipv4_in_ipv6)) address.remove_prefix(ipv4_in_ipv6.size());
  return {std::string(address), parse_number<int>(port.data()).value_or(0)};
}

/// One end of a connection. `ask` is getsockname or getpeername.
[[gnu::cold]] inline Endpoint endpoint_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return ask(socket, address, &length) == 0 ? endpoint_of(address, length) : Endpoint{};
}

inline bool is_loopback(std::string_view host) {
  return host == "localhost" || host.starts_with("127.") || host == "::1";
}

/// Whether another machine could connect to this address.
inline bool is_external(std::string_view address) { return !address.empty() && !is_loopback(address); }

[[gnu::cold]] inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// The first address of `host` that belongs to this machine, as Gloo would choose it. Empty if there is none.
[[gnu::cold]] inline std::string own_address_of(const std::string& host) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &wanted, &found) != 0) return {};
  std::string address;
  for (const addrinfo* entry = found; entry && address.empty(); entry = entry->ai_next) {
    const Descriptor socket(::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (socket && ::bind(socket.get(), entry->ai_addr, entry->ai_addrlen) == 0)
      address = endpoint_of(entry->ai_addr, entry->ai_addrlen).address;
  }
  ::freeaddrinfo(found);
  return address;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_ADDRESSES_HPP

// ---- lockstep/support/cores.hpp
#ifndef LOCKSTEP_SUPPORT_CORES_HPP
#define LOCKSTEP_SUPPORT_CORES_HPP
// How many cores this process may use.

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The whole of a file under /proc or /sys. Empty if it cannot be read.
[[gnu::cold]] inline std::string system_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string content;
  std::array<char, 4096> chunk{};
  while (file) {
    const ssize_t got = ::read(file.get(), chunk.data(), chunk.size());
    if (got <= 0) break;
    content.append(chunk.data(), static_cast<std::size_t>(got));
  }
  return content;
}

/// What limits a process's use of the CPU.
struct CpuLimits {
  std::string affinity = {};     // A bit for each core that it may run on.
  int quota = 0;                 // In cores, rounded up; 0 if there is none.
  std::string quota_owner = {};  // Equal for the processes of one machine that share the quota.

  int allowed_cores() const {
    int cores = 0;
    for (const char byte : affinity) cores += std::popcount(static_cast<unsigned char>(byte));
    return std::max(cores, 1);
  }

  int usable_cores() const { return quota > 0 ? std::min(quota, allowed_cores()) : allowed_cores(); }

  bool overlaps(const CpuLimits& other) const {
    for (std::size_t i = 0; i < std::min(affinity.size(), other.affinity.size()); ++i) {
      if ((affinity[i] & other.affinity[i]) != 0) return true;
    }
    return false;
  }
};

/// Lowers `limits.quota` to that of one cgroup, of version 1 or 2.
[[gnu::cold]] inline void apply_quota(const std::string& cgroup, CpuLimits& limits) {
  std::string numbers = system_file(cgroup + "/cpu.max");
  if (numbers.empty()) numbers = system_file(cgroup + "/cpu.cfs_quota_us") + system_file(cgroup + "/cpu.cfs_period_us");
  std::replace(numbers.begin(), numbers.end(), '\n', ' ');
  std::string_view rest = numbers;
  const std::int64_t quota = take_number(rest);
  const std::int64_t period = take_number(rest);
  if (quota <= 0 || period <= 0) return;
  const auto cores = static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, CPU_SETSIZE));
  if (limits.quota > 0 && limits.quota < cores) return;
  struct stat status{};
  ::stat(cgroup.c_str(), &status);
  limits.quota = cores;
  limits.quota_owner = text({status.st_ino});
}

/// This process's limits. Tests put a `root` before the paths of the cgroup files.
[[gnu::cold]] inline CpuLimits cpu_limits(const std::string& root = {}) {
  CpuLimits limits;
  cpu_set_t mask;
  // This fails only on a machine with more cores than the mask has bits.
  if (::sched_getaffinity(0, sizeof mask, &mask) == 0) {
    limits.affinity.assign(reinterpret_cast<const char*>(&mask), sizeof mask);
    limits.affinity.erase(limits.affinity.find_last_not_of('\0') + 1);
  } else {
    limits.affinity.assign(sizeof mask, '\xff');
  }

  const std::string cgroups = system_file(root + "/proc/self/cgroup");
  for (std::string_view lines = cgroups; !lines.empty();) {
    std::string_view path = take_until(lines, '\n');  // "id:controllers:path", with no controllers in version 2.
    take_until(path, ':');
    const std::string_view controllers = take_until(path, ':');
    if (!controllers.empty() && text({",", controllers, ","}).find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota applies too, and a container may see its own cgroup as the top one.
    for (;; path = path.substr(0, path.rfind('/'))) {
      apply_quota(text({root, "/sys/fs/cgroup/", controllers.empty() ? "" : "cpu", path}), limits);
      if (path.find('/') == std::string_view::npos) break;
    }
  }
  return limits;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_SUPPORT_CORES_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What a rank tells the others about itself.
struct RankInfo {
  std::string machine = {};       // Equal where ranks can share memory and the loopback interface.
  std::string expectations = {};  // What all ranks must have in common.
  std::string nccl_host = {};     // Equal where NCCL takes ranks to be on one host.
  Strings gpus = {};
  int local_rank = -1;
  CpuLimits cpu = {};
  std::string own_address = {};  // The two ends of its connection to a TCP store.
  std::string store_address = {};

  [[gnu::cold]] std::string pack() const {
    return pack_strings({machine, expectations, nccl_host, pack_strings(gpus), text({local_rank}), cpu.affinity,
                         text({cpu.quota}), cpu.quota_owner, own_address, store_address});
  }

  [[gnu::cold]] static RankInfo unpack(std::string_view packed) {
    const Strings fields = unpack_strings(packed);
    if (fields.size() != 10) fail({"the ranks run different versions of lockstep"});
    const auto number = [](const std::string& digits) { return parse_number<int>(digits).value_or(-1); };
    return {fields[0],         fields[1],
            fields[2],         unpack_strings(fields[3]),
            number(fields[4]), {fields[5], number(fields[6]), fields[7]},
            fields[8],         fields[9]};
  }
};

struct RankTable {
  std::string prefix;  // Of this job's keys in the store.
  std::vector<RankInfo> ranks;

  int size() const { return static_cast<int>(ranks.size()); }
  bool one_machine() const { return neighbours(0, size()) == size(); }

  /// How many of the ranks below `end` run on the machine of `rank`.
  int neighbours(int rank, int end) const {
    int count = 0;
    for (int other = 0; other < end; ++other) count += ranks[other].machine == ranks[rank].machine ? 1 : 0;
    return count;
  }

  int local_rank(int rank) const {
    return ranks[rank].local_rank >= 0 ? ranks[rank].local_rank : neighbours(rank, rank);
  }

  /// The cores that `rank` may run on, and its quota, each divided among the ranks that share them.
  [[gnu::cold]] double cores_of(int rank) const {
    const CpuLimits& own = ranks[rank].cpu;
    double on_its_cores = 1;
    double under_its_quota = 1;
    for (int other = 0; other < size(); ++other) {
      if (other == rank || ranks[other].machine != ranks[rank].machine) continue;
      on_its_cores += own.overlaps(ranks[other].cpu) ? 1 : 0;
      under_its_quota += own.quota_owner == ranks[other].cpu.quota_owner ? 1 : 0;
    }
    const double cores = own.allowed_cores() / on_its_cores;
    return own.quota > 0 ? std::min(cores, own.quota / under_its_quota) : cores;
  }

  /// The address from which `rank` reaches the store. On the store's own machine that may be loopback, and it is then
  /// the one at which the others reach it. Empty if all go by loopback.
  [[gnu::cold]] std::string routed_address(int rank) const {
    if (is_external(ranks[rank].own_address)) return ranks[rank].own_address;
    for (const RankInfo& other : ranks) {
      if (is_external(other.store_address)) return other.store_address;
    }
    return {};
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_RANK_TABLE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct Features {
  bool gloo = LOCKSTEP_WITH_GLOO != 0;
  bool nccl = LOCKSTEP_WITH_NCCL != 0;
};

struct GpuAssignment {
  std::vector<int> indices;  // By rank, among the GPUs that it sees.
  std::string conflict;      // Names two ranks that NCCL would find on one GPU; empty if there are none.
};

/// Gives each rank the GPU of its local rank's number, or else counts only among the ranks that see the same GPUs.
[[gnu::cold]] inline GpuAssignment assign_gpus(const RankTable& table, bool by_local_rank) {
  GpuAssignment assignment;
  std::map<std::string, std::string> users;
  for (int rank = 0; rank < table.size(); ++rank) {
    const RankInfo& info = table.ranks[rank];
    int turn = by_local_rank ? table.local_rank(rank) : 0;
    for (int other = 0; !by_local_rank && other < rank; ++other)
      turn += table.ranks[other].nccl_host == info.nccl_host && table.ranks[other].gpus == info.gpus ? 1 : 0;
    const int index = assignment.indices.emplace_back(turn % static_cast<int>(info.gpus.size()));
    std::string& user = users[text({info.nccl_host, " ", info.gpus[index]})];
    if (!user.empty() && assignment.conflict.empty())
      assignment.conflict = text({"ranks would share a GPU (", user, " and ", rank, ")"});
    user = text({rank});
  }
  return assignment;
}

/// Every rank must see a GPU.
[[gnu::cold]] inline GpuAssignment assign_gpus(const RankTable& table) {
  GpuAssignment usual = assign_gpus(table, /*by_local_rank=*/true);
  if (usual.conflict.empty()) return usual;
  GpuAssignment other = assign_gpus(table, /*by_local_rank=*/false);
  return other.conflict.empty() ? std::move(other) : std::move(usual);
}

[[gnu::cold]] inline void require_same_expectations(const RankTable& table) {
  for (int rank = 1; rank < table.size(); ++rank) {
    if (table.ranks[rank].expectations == table.ranks[0].expectations) continue;
    fail({"ranks disagree: rank 0 expects ", table.ranks[0].expectations, ", but rank ", rank, " expects ",
          table.ranks[rank].expectations});
  }
}

[[gnu::cold]] inline Choice choose(const RankTable& table, int rank, const Preferences& wanted, Features built = {}) {
  require_same_expectations(table);
  std::string no_gpu;
  bool any_gpu = false;
  for (int peer = table.size() - 1; peer >= 0; --peer) {
    if (table.ranks[peer].gpus.empty()) no_gpu = text({"rank ", peer, " sees no GPU"});
    any_gpu = any_gpu || !table.ranks[peer].gpus.empty();
  }
  const GpuAssignment gpus = no_gpu.empty() ? assign_gpus(table) : GpuAssignment{};
  const std::string no_nccl =
      built.nccl ? gpus.conflict : "this build has no NCCL; build against a CUDA LibTorch, with the CMake target";

  if (wanted.backend == "nccl") {
    const char* const asked = "LOCKSTEP_BACKEND is nccl, but ";
    if (!built.nccl) fail({asked, no_nccl});
    if (wanted.device == "cpu") fail({asked, "LOCKSTEP_DEVICE is cpu"});
    if (!no_gpu.empty()) fail({asked, no_gpu});
    if (!no_nccl.empty()) fail({asked, no_nccl, "; start fewer, or use gloo with LOCKSTEP_DEVICE=cuda"});
  }
  if (wanted.backend == "gloo" && !built.gloo) {
    fail({"LOCKSTEP_BACKEND is gloo, but this build has no Gloo; link the CMake target lockstep::lockstep"});
  }
  if (wanted.backend == "shm" && !table.one_machine())
    fail({"LOCKSTEP_BACKEND is shm, but the ranks run on several machines"});
  if (wanted.device == "cuda" && !no_gpu.empty()) fail({"LOCKSTEP_DEVICE is cuda, but ", no_gpu});

  Choice choice{.backend = wanted.backend};
  const bool cuda = wanted.device == "cuda" || wanted.backend == "nccl" ||
                    (wanted.backend.empty() && wanted.device.empty() && no_gpu.empty());
  if (cuda) {
    choice.device = {c10::kCUDA, static_cast<c10::DeviceIndex>(gpus.indices[rank])};
  } else if (any_gpu && wanted.device.empty()) {
    choice.notice = text(
        {"using the CPU, because ",
         no_gpu.empty() ? text({"LOCKSTEP_BACKEND is ", wanted.backend, " and LOCKSTEP_DEVICE is not cuda"}) : no_gpu});
  }
  if (!choice.backend.empty()) return choice;

  const bool several_on_gpus = cuda && table.size() > 1;
  if (several_on_gpus && no_nccl.empty()) {
    choice.backend = "nccl";
  } else {
    choice.backend = !table.one_machine() || (several_on_gpus && built.gloo) ? "gloo" : "shm";
    if (several_on_gpus) choice.notice = text({"using ", choice.backend, " and not NCCL, because ", no_nccl});
  }
  return choice;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_CHOICE_HPP

// ---- lockstep/launch/rendezvous.hpp
#ifndef LOCKSTEP_LAUNCH_RENDEZVOUS_HPP
#define LOCKSTEP_LAUNCH_RENDEZVOUS_HPP
// Ranks introduce themselves, and learn who runs where.

#include <sys/stat.h>

#include <string>
#include <utility>

// ---- lockstep/launch/store.hpp
#ifndef LOCKSTEP_LAUNCH_STORE_HPP
#define LOCKSTEP_LAUNCH_STORE_HPP
// Opening the c10d store through which ranks find each other.

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

// ---- lockstep/launch/environment.hpp
#ifndef LOCKSTEP_LAUNCH_ENVIRONMENT_HPP
#define LOCKSTEP_LAUNCH_ENVIRONMENT_HPP
// What the environment says about this process's place in a job.

#include <array>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Where a launcher put this process.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = -1;  // Negative where the launcher does not say.
  int local_size = -1;
  std::string node = {};
  bool several_machines = false;   // Known to be so.
  std::string rank_variable = {};  // Empty for lockstep's own launcher.
  std::string hint = {};           // What may be wrong if other ranks do not come.

  // The store is in a file that the launcher holds open, at an address, or else in a file named after the job.
  int store_descriptor = -1;
  std::string address = {};
  int port = 0;
  bool launcher_serves = false;
  std::string job = {};  // Empty if the launcher gives it no name.

  bool serves_store() const { return rank == 0 && !address.empty() && !launcher_serves; }
};

class Environment {
 public:
  using Lookup = std::function<const char*(const char*)>;
  explicit Environment(Lookup lookup = [](const char* name) { return std::getenv(name); })
      : lookup_(std::move(lookup)) {}

  /// Without the white space around it, which files of variables often leave. An empty variable counts as unset.
  [[gnu::cold]] std::string get(const char* name) const {
    const char* const found = lookup_(name);
    std::string value = found ? found : "";
    value.erase(value.find_last_not_of(white_space) + 1);
    return value.erase(0, value.find_first_not_of(white_space));
  }
  bool has(const char* name) const { return !get(name).empty(); }

  [[gnu::cold]] Preferences preferences() const {
    Preferences chosen{.backend = one_of("LOCKSTEP_BACKEND", {"shm", "gloo", "nccl"}),
                       .device = one_of("LOCKSTEP_DEVICE", {"cpu", "cuda"}),
                       .verify = flag("LOCKSTEP_VERIFY", false),
                       .tune_malloc = flag("LOCKSTEP_TUNE_MALLOC", true)};
    if (has("LOCKSTEP_TIMEOUT")) chosen.timeout = seconds("LOCKSTEP_TIMEOUT");
    return chosen;
  }

  /// How many ranks `launch` starts, given this process's `placement`; 1 if it is a rank itself.
  int ranks_to_start(int otherwise, const std::optional<Placement>& placement = std::nullopt) const {
    if (placement && placement->size > 1) return 1;
    if (has("LOCKSTEP_RANKS")) return number("LOCKSTEP_RANKS", 1, max_ranks);
    return placement ? 1 : otherwise;
  }

  /// Nothing if no launcher started this process. The innermost launcher wins, as torchrun does under srun. But one of
  /// a single rank gives way, since a container or a shell often has such variables from its own start.
  [[gnu::cold]] std::optional<Placement> placement(int parent) const {
    if (auto own = self_started(parent)) return own;
    std::optional<Placement> single;
    for (const Launcher& launcher : launchers) {
      // A batch script has SLURM_PROCID with no step, and an interactive shell is a step of one task.
      const bool slurm = &launcher == &launchers.back();
      if (slurm ? !has(launcher.size) || get(launcher.size) == "1" : !has(launcher.rank) && !has(launcher.size))
        continue;
      if (get(launcher.size) == "1" && !has(launcher.rank)) continue;
      Placement place = read(launcher);
      // torchrun itself is always the innermost, and each task of an srun may well start one of its own.
      if (place.size > 1 || (&launcher == launchers.data() && has("TORCHELASTIC_RUN_ID"))) return place;
      if (!single) single = std::move(place);
    }
    return single;
  }

 private:
  static constexpr const char* white_space = " \t\r\n";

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
                    .node = get(names.node),
                    .rank_variable = names.rank};
    if (has(names.local_rank)) place.local_rank = number(names.local_rank, 0, max_ranks - 1);
    if (has(names.local_size)) place.local_size = number(names.local_size, 1, max_ranks);
    if (place.rank >= place.size) contradict(names.rank, names.size);
    if (place.local_rank >= place.size) contradict(names.local_rank, names.size);
    if (place.local_size > place.size) contradict(names.local_size, names.size);
    if (place.local_size > 0 && place.local_rank >= place.local_size) contradict(names.local_rank, names.local_size);
    if (place.size == 1) return place;

    const int slurm_nodes = parse_number<int>(get("SLURM_STEP_NUM_NODES")).value_or(0);
    const bool slurm = &names == &launchers.back();
    place.several_machines = place.local_size > 0 ? place.local_size < place.size : slurm && slurm_nodes > 1;
    if (slurm && has("SLURM_PTY_PORT")) {
      place.hint =
          "; a shell from srun --pty runs the program in one task only: use srun, or unset SLURM_STEP_NUM_TASKS";
    } else {
      place.hint = text({"; the job's size is from ", names.size});
    }

    // mpirun and srun name no address, and on one machine none is needed.
    const bool one_machine = place.local_size == place.size || slurm_nodes == 1;
    if (one_machine && &names != launchers.data() && !has("MASTER_ADDR") && !has("MASTER_PORT")) {
      if (has(names.job[0]) || has(names.job[1])) place.job = text({get(names.job[0]), " ", get(names.job[1])});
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

  [[gnu::cold]] std::string lower_case(const char* name) const {
    std::string value = get(name);
    for (char& letter : value) {
      if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    }
    return value;
  }

  [[gnu::cold]] bool flag(const char* name, bool otherwise) const {
    const std::string value = one_of(name, {"0", "1", "false", "true", "no", "yes", "off", "on"});
    return value.empty() ? otherwise : value == "1" || value == "true" || value == "yes" || value == "on";
  }

  [[gnu::cold]] double seconds(const char* name) const {
    const std::string value = lower_case(name);
    const std::size_t digits = value.find_last_of("0123456789.") + 1;
    std::string_view unit = std::string_view(value).substr(digits);
    if (unit.starts_with(' ')) unit.remove_prefix(1);
    double scale = 0;
    if (unit == "ms") scale = 1e-3;
    if (unit.empty() || unit == "s" || unit == "sec" || unit == "second" || unit == "seconds") scale = 1;
    if (unit == "m" || unit == "min" || unit == "minute" || unit == "minutes") scale = 60;
    if (unit == "h" || unit == "hour" || unit == "hours") scale = 3600;
    if (unit == "d" || unit == "day" || unit == "days") scale = 86400;
    const double total = parse_number<double>(std::string_view(value).substr(0, digits)).value_or(0) * scale;
    if (!(total > 0 && total <= 1e6)) refuse(name, "a time above 0 and up to 1000000 seconds, such as 600, 10m or 2h");
    return total;
  }

  [[gnu::cold]] std::string one_of(const char* name, std::initializer_list<const char*> choices) const {
    std::string value = lower_case(name);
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
#endif  // LOCKSTEP_LAUNCH_ENVIRONMENT_HPP

// ---- lockstep/launch/file_store.hpp
#ifndef LOCKSTEP_LAUNCH_FILE_STORE_HPP
#define LOCKSTEP_LAUNCH_FILE_STORE_HPP
// A c10d store in a file, for the ranks of one machine.
//
// c10d's own FileStore takes a lock, and never gets past half a record. This one only appends, with one write for each
// record, so a rank that is stopped or killed at any moment holds up nobody. Every process replays the same records in
// the same order, and so finds the same values. A record is
//
//   newline, escape(pack_strings({operation, key, value, expected})), semicolon
//
// and one that was cut short lacks its semicolon.

#include <sys/resource.h>

#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class AppendOnlyStore final : public c10d::Store {
 public:
  using Bytes = std::vector<std::uint8_t>;
  using Store::compareSet;
  using Store::set;

  /// Each store needs a file that was opened for it alone.
  explicit AppendOnlyStore(Descriptor file) : file_(std::move(file)) {
    if (::fcntl(file_.get(), F_SETFL, O_APPEND) != 0) fail({"cannot open the job's store: ", last_system_error()});
  }

  int descriptor() const { return file_.get(); }

  c10::intrusive_ptr<Store> clone() override { return c10::intrusive_ptr<Store>::reclaim_copy(this); }

  void set(const std::string& key, const Bytes& value) override { change({"set", key, as_text(value), ""}); }

  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return as_bytes(change({"swap", key, as_text(desired), as_text(expected)}).value_or(as_text(expected)));
  }

  std::int64_t add(const std::string& key, std::int64_t value) override {
    return parse_number<std::int64_t>(change({"add", key, text({value}), ""}).value_or("")).value_or(0);
  }

  bool deleteKey(const std::string& key) override {
    const bool present = check({key});
    if (present) change({"delete", key, "", ""});
    return present;
  }

  Bytes get(const std::string& key) override {
    wait({key});
    const std::lock_guard lock(mutex_);
    return as_bytes(values_.at(key));
  }

  bool check(const Strings& keys) override {
    const std::lock_guard lock(mutex_);
    const off_t end = ::lseek(file_.get(), 0, SEEK_END);
    replay(end);
    for (const std::string& key : keys) {
      if (values_.contains(key)) continue;
      refuse_if_full(end);  // The key can never come.
      return false;
    }
    return true;
  }

  std::int64_t getNumKeys() override {
    const std::lock_guard lock(mutex_);
    replay(::lseek(file_.get(), 0, SEEK_END));
    return std::ssize(values_);
  }

  void wait(const Strings& keys) override { wait(keys, timeout_); }

  void wait(const Strings& keys, const std::chrono::milliseconds& timeout) override {
    for (Stopwatch waited; !check(keys); waited.pause()) {
      if (timeout != kNoTimeout && milliseconds(waited.seconds()) > timeout)
        fail({"timed out waiting for ", keys.front(), " in the job's store"});
    }
  }

 private:
  static std::string as_text(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }
  static Bytes as_bytes(const std::string& words) { return {words.begin(), words.end()}; }

  /// A newline, a semicolon or a percent sign becomes a percent sign and the character after it in ASCII.
  static std::string escape(std::string_view plain) {
    std::string escaped;
    for (const char byte : plain) {
      const bool special = byte == '\n' || byte == ';' || byte == '%';
      if (special) escaped += '%';
      escaped += special ? static_cast<char>(byte + 1) : byte;
    }
    return escaped;
  }

  static std::string unescape(std::string_view escaped) {
    std::string plain;
    for (std::size_t i = 0; i < escaped.size(); ++i) {
      const bool special = escaped[i] == '%' && i + 1 < escaped.size();
      plain += special ? static_cast<char>(escaped[++i] - 1) : escaped[i];
    }
    return plain;
  }

  static void refuse_if_full(off_t size) {
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(size) >= limit.rlim_cur)
      fail({"the job's store is full: the limit on file size (ulimit -f) is ", limit.rlim_cur, " bytes"});
  }

  /// Returns the key's value just after this change.
  std::optional<std::string> change(const Strings& fields) {
    const std::lock_guard lock(mutex_);
    append_record(text({"\n", escape(pack_strings(fields)), ";"}));
    replay(::lseek(file_.get(), 0, SEEK_CUR));
    const auto found = values_.find(fields[1]);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

  void append_record(const std::string& record) {
    // A write past the limit on file size raises a signal, which would end the process without a message.
    sigset_t too_large;
    sigset_t previous;
    ::sigemptyset(&too_large);
    ::sigaddset(&too_large, SIGXFSZ);
    ::pthread_sigmask(SIG_BLOCK, &too_large, &previous);
    const ssize_t written = ::write(file_.get(), record.data(), record.size());
    const std::string problem = written < 0 ? last_system_error() : "its file system is full";
    const timespec at_once{};
    if (written < 0) ::sigtimedwait(&too_large, nullptr, &at_once);
    ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (written == std::ssize(record)) return;
    refuse_if_full(::lseek(file_.get(), 0, SEEK_END));
    fail({"cannot write to the job's store: ", problem});
  }

  /// Applies the whole records before `end`.
  void replay(off_t end) {
    if (end <= replayed_) return;
    std::string fresh(static_cast<std::size_t>(end - replayed_), '\0');
    if (::pread(file_.get(), fresh.data(), fresh.size(), replayed_) != std::ssize(fresh))
      fail({"cannot read the job's store: ", last_system_error()});
    for (std::string_view rest = fresh; rest.find(';') != std::string_view::npos;) {
      const std::string_view records = take_until(rest, ';');  // All but the last were cut short.
      replayed_ += std::ssize(records) + 1;
      const Strings fields = unpack_strings(unescape(records.substr(records.rfind('\n') + 1)));
      if (fields.size() == 4) apply(fields[0], fields[1], fields[2], fields[3]);
    }
  }

  void apply(const std::string& operation, const std::string& key, const std::string& value,
             const std::string& expected) {
    const auto found = values_.find(key);
    const std::string current = found == values_.end() ? "" : found->second;
    const auto number = [](const std::string& digits) { return parse_number<std::int64_t>(digits).value_or(0); };
    if (operation == "set" || (operation == "swap" && current == expected)) values_[key] = value;
    if (operation == "add") values_[key] = text({number(current) + number(value)});
    if (operation == "delete") values_.erase(key);
  }

  Descriptor file_;
  std::mutex mutex_;  // NCCL's threads use the store too.
  off_t replayed_ = 0;
  std::map<std::string, std::string> values_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_FILE_STORE_HPP

// ---- lockstep/launch/reminder.hpp
#ifndef LOCKSTEP_LAUNCH_REMINDER_HPP
#define LOCKSTEP_LAUNCH_REMINDER_HPP
// Saying what a rank waits for while it joins, long before the timeout.

#include <pthread.h>
#include <semaphore.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline double seconds_before_reminder(double timeout) { return std::min(20.0, timeout / 2); }

/// Prints a warning after some time, unless it is destroyed first. For calls that block.
class Reminder {
 public:
  Reminder(double seconds, std::string warning) : warning_(std::move(warning)) {
    ::clock_gettime(CLOCK_REALTIME, &due_);
    due_.tv_sec += static_cast<std::time_t>(std::max(seconds, 1.0));
    ::sem_init(&cancelled_, 0, 0);
    started_ = ::pthread_create(&thread_, nullptr, run, this) == 0;
  }
  Reminder(const Reminder&) = delete;
  Reminder& operator=(const Reminder&) = delete;
  ~Reminder() {
    ::sem_post(&cancelled_);
    if (started_) ::pthread_join(thread_, nullptr);
    ::sem_destroy(&cancelled_);
  }

 private:
  static void* run(void* self) {
    Reminder& reminder = *static_cast<Reminder*>(self);
    while (::sem_timedwait(&reminder.cancelled_, &reminder.due_) != 0) {
      if (errno == EINTR) continue;
      warn({reminder.warning_});
      break;
    }
    return nullptr;
  }

  std::string warning_;
  timespec due_{};
  sem_t cancelled_{};
  pthread_t thread_{};
  bool started_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_REMINDER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct OpenStore {
  StorePointer store;
  std::string file_name = {};    // To be removed once all ranks have opened it.
  std::string own_address = {};  // The two ends of the connection to a TCP store.
  std::string store_address = {};
  std::string hint = {};  // What may be wrong if other ranks do not come.
};

/// The nearest ancestor without `rank_variable`, which is the launcher even if a wrapper script stands between.
[[gnu::cold]] inline std::int64_t launcher_process(const std::string& rank_variable) {
  const std::string entry = text({std::string_view("\0", 1), rank_variable, "="});
  std::int64_t process = ::getppid();
  while (process > 1 && ('\0' + system_file(text({"/proc/", process, "/environ"}))).find(entry) != std::string::npos) {
    const std::string status = system_file(text({"/proc/", process, "/stat"}));  // "id (name) state parent ..."
    std::string_view fields = std::string_view(status).substr(status.rfind(')') + 1);
    take_until(fields, ' ');
    take_until(fields, ' ');
    process = take_number(fields);
  }
  return process;
}

/// For ranks that mpirun or srun started on one machine. They agree on a name from their job's, or from their launcher.
[[gnu::cold]] inline OpenStore job_file_store(const Placement& place) {
  const std::int64_t launcher = place.job.empty() ? launcher_process(place.rank_variable) : 0;
  const std::string name = "/tmp/lockstep-" + hex(Hash().bytes(place.job).word(::getuid()).word(launcher).value());
  Descriptor file(::open(name.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) fail({"cannot create ", name, ": ", last_system_error()});
  if (status.st_uid != ::geteuid()) fail({name, " belongs to another user; set MASTER_ADDR and MASTER_PORT instead"});
  return {.store = c10::make_intrusive<AppendOnlyStore>(std::move(file)),
          .file_name = name,
          .hint = text({"; ranks meet in ", name, ", so if they do not share /tmp, set MASTER_ADDR and MASTER_PORT"})};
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

/// Notes the addresses of the store's connection, and limits its requests, which c10d lets wait for ever for a host
/// that is stopped or cut off.
[[gnu::cold]] inline void inspect_connection(const NewSockets& sockets, int port, double timeout, OpenStore& open) {
  const auto microseconds = static_cast<std::int64_t>(std::max(timeout, 1.0) * 1e6);
  const timeval limit{.tv_sec = microseconds / 1'000'000, .tv_usec = microseconds % 1'000'000};
  for (const int socket : sockets.list()) {
    const Endpoint peer = endpoint_of(socket, ::getpeername);
    if (peer.port != port) continue;
    ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    open.own_address = endpoint_of(socket, ::getsockname).address;
    open.store_address = peer.address;
  }
}

[[gnu::cold]] inline OpenStore tcp_store(const Placement& place, double timeout) {
  const std::string host = place.address == "localhost" && !place.launcher_serves ? "127.0.0.1" : place.address;
  const std::string where = text({"MASTER_ADDR=", place.address, " MASTER_PORT=", place.port});
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(place.port);
  options.isServer = place.serves_store();
  options.waitWorkers = false;
  options.timeout = milliseconds(timeout);
  const char* advice = is_loopback(host) ? "; if rank 0 runs on another machine, set MASTER_ADDR to its name"
                                         : "; with MASTER_ADDR=localhost, rank 0 would listen on loopback only";
  if (options.isServer) advice = "";

  OpenStore open;
  const NewSockets sockets;
  try {
    const Reminder reminder(seconds_before_reminder(timeout),
                            text({"rank ", place.rank, " is still waiting for the job's store at ", where, advice}));
    if (options.isServer && !place.several_machines) options.masterListenFd = loopback_socket(host, place.port);
    open.store = c10::make_intrusive<c10d::TCPStore>(host, options);
  } catch (const std::exception&) {
    fail({"cannot ", options.isServer ? "listen on " : "reach ", where, advice, ": ", current_cause()});
  }
  inspect_connection(sockets, place.port, timeout, open);
  if (options.masterListenFd) {
    open.hint = text({"; with MASTER_ADDR=", place.address,
                      " it listens on loopback only, so for ranks on other machines give it this machine's name"});
  }
  return open;
}

[[gnu::cold]] inline OpenStore open_store(const Placement& place, double timeout) {
  fill_standard_streams();
  if (!place.address.empty()) return tcp_store(place, timeout);
  if (place.size == 1) return {c10::make_intrusive<AppendOnlyStore>(anonymous_file())};
  if (place.store_descriptor < 0) return job_file_store(place);
  const std::string path = Address{.process = ::getppid(), .descriptor = place.store_descriptor}.path();
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) fail({"cannot open the launcher's store, ", path, ": ", last_system_error()});
  return {c10::make_intrusive<AppendOnlyStore>(std::move(file))};
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_STORE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline RankInfo introduce(const Placement& place, const Environment& environment,
                                        const OpenStore& store) {
  const Preferences preferences = environment.preferences();
  const std::string boot = system_file("/proc/sys/kernel/random/boot_id");
  std::string machine = text({boot.empty() ? host_name() : boot, " ", place.node});
  for (const char* space : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status{};
    if (::stat(space, &status) == 0) machine += text({" ", status.st_ino});
  }
  const std::string nccl_host = environment.has("NCCL_HOSTID") ? environment.get("NCCL_HOSTID") : host_name() + boot;
  return {.machine = hex(Hash().bytes(machine).value()),
          .expectations =
              text({"a world of ", place.size, " with LOCKSTEP_BACKEND='", preferences.backend, "' LOCKSTEP_DEVICE='",
                    preferences.device, "' LOCKSTEP_VERIFY=", preferences.verify ? 1 : 0}),
          .nccl_host = hex(Hash().bytes(nccl_host).value()),
          .gpus = preferences.device == "cpu" ? Strings{} : visible_gpus(),
          .local_rank = place.local_rank,
          .cpu = cpu_limits(),
          .own_address = store.own_address,
          .store_address = store.store_address};
}

/// The store may hold the keys of an earlier attempt, as it does when torchrun restarts a job. So rank 0 draws a fresh
/// prefix, and every other rank answers whichever prefix it sees until it finds its own fresh token in the table.
class Rendezvous {
 public:
  static constexpr const char* prefix_key = "lockstep/prefix";

  /// lockstep's own launcher posts this when a rank's process has ended.
  static std::string ended_key(std::int64_t rank) { return text({"lockstep/ended/", rank}); }

  Rendezvous(const OpenStore& store, const Placement& place, double timeout)
      : place_(place), monitor_(store.store, place.rank, place.size, timeout), hint_(place.hint + store.hint) {}

  [[gnu::cold]] RankTable run(const RankInfo& self) {
    const std::string hello = hex(nonce()) + self.pack();
    RankTable table;
    for (const std::string& theirs : place_.rank == 0 ? collect(hello) : answer(hello))
      table.ranks.push_back(RankInfo::unpack(std::string_view(theirs).substr(hex(0).size())));
    table.prefix = prefix_;
    return table;
  }

 private:
  [[gnu::cold]] Strings collect(const std::string& hello) {
    prefix_ = "lockstep/" + hex(nonce());
    monitor_.post(prefix_key, prefix_);
    if (monitor_.read(nccl_dump_key)) monitor_.store()->deleteKey(nccl_dump_key);
    Strings hellos{hello};
    while (std::ssize(hellos) < place_.size) {
      const bool ended = has_ended(std::ssize(hellos));
      if (const auto theirs = monitor_.read(text({prefix_, "/hello/", hellos.size()}))) {
        hellos.push_back(*theirs);
      } else {
        keep_waiting(std::ssize(hellos), ended, "");
      }
    }
    monitor_.post(prefix_ + "/table", pack_strings(hellos));
    require_store();
    return hellos;
  }

  [[gnu::cold]] Strings answer(const std::string& hello) {
    for (;;) {
      const bool ended = has_ended(0);
      const std::string prefix = monitor_.read(prefix_key).value_or("");
      if (std::exchange(prefix_, prefix) != prefix) monitor_.post(text({prefix, "/hello/", place_.rank}), hello);
      Strings hellos = unpack_strings(monitor_.read(prefix + "/table").value_or(""));
      if (place_.rank < std::ssize(hellos) && hellos[place_.rank] == hello) return hellos;
      keep_waiting(0, ended, " to count it in; do all ranks agree on the world's size, each with a rank of its own?");
    }
  }

  /// To be asked before the last look for what that rank should have posted.
  bool has_ended(std::int64_t rank) { return place_.store_descriptor >= 0 && monitor_.read(ended_key(rank)); }

  void require_store() const {
    if (!monitor_.store_failure().empty()) fail({monitor_.store_failure()});
    if (monitor_.store_lost()) fail({"the job's store closed while rank ", place_.rank, " was joining"});
  }

  [[gnu::cold]] void keep_waiting(std::int64_t peer, bool ended, const char* detail) {
    require_store();
    if (ended) fail({"rank ", peer, " ended while rank ", place_.rank, " was joining the job"});
    const std::string whom = text({"rank ", peer, detail, hint_});
    if (waited_.seconds() > monitor_.timeout()) fail({monitor_.timed_out("joining the job", whom)});
    if (waited_.seconds() > seconds_before_reminder(monitor_.timeout()) && !std::exchange(reminded_, true))
      warn({"rank ", place_.rank, " of ", place_.size, " is still waiting for ", whom});
    waited_.pause();
  }

  const Placement& place_;
  Monitor monitor_;
  std::string hint_;
  std::string prefix_;
  Stopwatch waited_;
  bool reminded_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_RENDEZVOUS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// Gloo goes by the host's name, which many systems resolve to a loopback address. Empty if that name will do.
[[gnu::cold]] inline std::string gloo_address(const RankTable& table, int rank, const Environment& environment) {
  if (table.one_machine() || environment.has("GLOO_SOCKET_IFNAME")) return {};
  const std::string routed = table.routed_address(rank);
  return routed.empty() || is_external(own_address_of(host_name())) ? "" : own_address_of(routed);
}

/// Says what the job does not use, although the user may expect it to.
[[gnu::cold]] inline void print_notices(const Environment& environment, const Placement& place, const Choice& choice) {
  if (!place.rank_variable.empty() && environment.has("LOCKSTEP_RANKS") &&
      environment.get("LOCKSTEP_RANKS") != text({place.size})) {
    warn({"LOCKSTEP_RANKS=", environment.get("LOCKSTEP_RANKS"), " is ignored, because ", place.rank_variable,
          " shows that a launcher has started a job of ", place.size});
  }
  if (!choice.notice.empty()) {
    warn({choice.notice});
  } else if (choice.device.is_cpu() && !environment.has("LOCKSTEP_DEVICE") && ::access("/dev/nvidiactl", F_OK) == 0) {
    warn(
        {"using the CPU, because LibTorch sees no GPU on this machine: it is a CPU build, is too new for the driver, "
         "or CUDA_VISIBLE_DEVICES hides them all"});
  }
}

/// However it ends, this leaves no file behind.
[[gnu::cold]] inline RankTable meet_ranks(const Environment& environment, const Placement& place,
                                          const OpenStore& store) {
  const auto remove_file = c10::make_scope_exit([&] {
    if (!store.file_name.empty()) ::unlink(store.file_name.c_str());
  });
  return Rendezvous(store, place, environment.preferences().timeout).run(introduce(place, environment, store));
}

/// Finds the other ranks, and connects to them.
[[gnu::cold]] inline std::unique_ptr<Job> join_job(const Environment& environment, const Placement& place) {
  const Preferences preferences = environment.preferences();
  const NewSockets sockets;
  const OpenStore store = open_store(place, preferences.timeout);
  const RankTable table = meet_ranks(environment, place, store);
  sockets.hide_from_children();

  Strings machines;
  machines.reserve(table.ranks.size());
  for (const RankInfo& info : table.ranks) machines.push_back(info.machine);
  auto job = std::make_unique<Job>(
      JobSetup{.preferences = preferences,
               .rank = place.rank,
               .size = place.size,
               .local_rank = table.local_rank(place.rank),
               .local_size = place.local_size < 0 ? table.neighbours(place.rank, table.size()) : place.local_size,
               .machines = std::move(machines),
               .cores = table.cores_of(place.rank),
               .store = c10::make_intrusive<c10d::PrefixStore>(table.prefix, store.store),
               .serves_store = place.serves_store(),
               .loopback = place.store_descriptor >= 0 || !environment.has("GLOO_SOCKET_IFNAME"),
               .gloo_address = gloo_address(table, place.rank, environment)});
  store.store->setTimeout(job->monitor().last_resort());
  try {
    job->use(choose(table, place.rank, preferences));
    if (place.rank == 0) print_notices(environment, place, job->choice());
    job->world();
  } catch (...) {
    job->fail_here();
    job->leave();
    throw;
  }
  return job;
}

}  // namespace detail

LOCKSTEP_INLINE World World::from_env() {
  const detail::Environment environment;
  const auto placement = environment.placement(::getppid());
  if (!placement && environment.ranks_to_start(1) > 1) {
    detail::fail({"LOCKSTEP_RANKS is set, but World::from_env() starts no ranks; use lockstep::launch, or torchrun"});
  }
  return World(detail::join_job(environment, placement.value_or(detail::Placement{})));
}

LOCKSTEP_INLINE World World::single(at::Device device) {
  auto job = std::make_unique<detail::Job>(detail::JobSetup{.preferences = detail::Environment().preferences()});
  job->use({"shm", device});
  return World(std::move(job));
}

LOCKSTEP_INLINE World::World(const c10::intrusive_ptr<c10d::Backend>& backend, at::Device device) {
  if (!backend) detail::fail({"the c10d backend is null"});
  job_ = std::make_unique<detail::Job>(detail::JobSetup{.preferences = detail::Environment().preferences(),
                                                        .rank = backend->getRank(),
                                                        .size = backend->getSize(),
                                                        .local_rank = backend->getRank(),
                                                        .local_size = backend->getSize()});
  job_->use({backend->getBackendName(), device});
  detail::BackendTraits traits{.owned = false};
  if (this->backend().starts_with("nccl")) {
    if (!device.is_cuda()) detail::fail({"an NCCL backend needs this rank's GPU as the World's device"});
    traits.stream_device = this->device();
  }
  job_->adopt(std::make_unique<detail::C10dTransport>(backend, traits, job_->monitor(), job_->world_log()));
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_LAUNCH_JOIN_INL_HPP

// ---- lockstep/launch/launch-inl.hpp
#ifndef LOCKSTEP_LAUNCH_LAUNCH_INL_HPP
#define LOCKSTEP_LAUNCH_LAUNCH_INL_HPP
// Starts the ranks, or runs this process as one of them.

#include <ATen/Parallel.h>

#include <thread>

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
      if (status_ != 0 && since_failure_.seconds() > 5 && !std::exchange(terminated_, true)) send(SIGTERM);
      if (status_ != 0 && since_failure_.seconds() > 7) send(SIGKILL);
      const timespec nap{.tv_sec = 0, .tv_nsec = 50'000'000};
      ::nanosleep(&nap, nullptr);
    }
    return status_;
  }

 private:
  /// Ranks are executed afresh, since a bare fork is unsafe once OpenMP, autograd or CUDA has started a thread.
  [[gnu::cold]] pid_t start(int argc, char** argv, int rank, int ranks) const {
    const pid_t launcher = ::getpid();
    const std::string job = text({"LOCKSTEP_JOB=", launcher, " ", store_->descriptor(), " ", rank, " ", ranks});
    const std::string threads = text({"OMP_NUM_THREADS=", std::max(1, cpu_limits().usable_cores() / ranks)});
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
    Monitor unprefixed(store_, 0, 1, 1);
    unprefixed.post(Rendezvous::ended_key(static_cast<std::int64_t>(rank)), "yes");
    const auto prefix = unprefixed.read(Rendezvous::prefix_key);
    Monitor monitor(c10::make_intrusive<c10d::PrefixStore>(prefix.value_or(""), store_), 0, 1, 1);
    const bool orderly = monitor.read(text({"gone/", rank})).has_value();
    monitor.post(text({"gone/", rank}), "yes");
    if (status == 0 || status_ != 0) return;

    const bool killed = WIFSIGNALED(status);
    const std::string cause = killed ? text({"rank ", rank, " was killed by signal ", WTERMSIG(status), " (",
                                             ::strsignal(WTERMSIG(status)), ")"})
                                     : text({"rank ", rank, " exited with status ", WEXITSTATUS(status)});
    monitor.report(cause);
    if (killed || !orderly) warn({cause});
    note_failure(killed ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
  }

  void note_failure(int status) {
    status_ = status;
    since_failure_ = {};
  }

  void send(int number) const {
    for (const pid_t child : children_) {
      if (child == 0) continue;
      ::kill(child, number);
      if (number == SIGTERM) ::kill(child, SIGCONT);  // A stopped rank would never act on it.
    }
  }

  Signals signals_;
  c10::intrusive_ptr<AppendOnlyStore> store_ = c10::make_intrusive<AppendOnlyStore>(anonymous_file());
  std::vector<pid_t> children_;  // By rank; 0 once it has ended.
  int status_ = 0;
  Stopwatch since_failure_;
  bool terminated_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LAUNCH_SPAWN_HPP

// ---- lockstep/support/heap.hpp
#ifndef LOCKSTEP_SUPPORT_HEAP_HPP
#define LOCKSTEP_SUPPORT_HEAP_HPP
// Keeps the C library from returning each batch's memory to the kernel.

#include <cstddef>
#include <cstdlib>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// glibc keeps free memory up to twice the largest block that it has unmapped, counting blocks under 32 MB. Past that,
/// every batch faults its activations and gradients in anew. Freeing one such block, untouched, raises the allowance
/// to 64 MB just as freeing a tensor of that size would. Unlike mallopt, it leaves a user's own settings in force.
///
/// It changes the whole process, so only `launch` calls it.
[[gnu::cold]] inline void keep_freed_memory() {
  void* volatile block = std::malloc(std::size_t{31} << 20);  // Volatile, or the pair is optimised away.
  std::free(block);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_SUPPORT_HEAP_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// mpirun and srun leave every rank to think that it has the machine to itself.
[[gnu::cold]] inline void share_cores(const Job& job) {
  if (job.size() == 1 || Environment().has("OMP_NUM_THREADS")) return;
  const int of_machine = static_cast<int>(std::thread::hardware_concurrency()) / job.local_size();
  const int share = std::min(static_cast<int>(job.cores()), of_machine);
  at::set_num_threads(std::max(1, std::min(at::get_num_threads(), share)));
}

[[gnu::cold]] inline int run_rank(World& world, c10::function_ref<int(World&)> body) {
  Job& job = job_of(world);
  try {
    share_cores(job);
    if (job.preferences().tune_malloc && world.device().is_cpu()) keep_freed_memory();
    const int status = body(world);
    if (status != 0 && world.size() > 1)
      job.monitor().report(text({"rank ", world.rank(), " returned status ", status}));
    job.leave();
    return status;
  } catch (...) {
    const std::string cause = current_cause();
    warn({world.size() > 1 ? text({"[rank ", world.rank(), "] "}) : "", cause});
    job.monitor().report(text({"rank ", world.rank(), " failed: ", cause}));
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
    const int ranks = environment.ranks_to_start(default_ranks, environment.placement(::getppid()));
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

// ---- lockstep/loop/epochs-inl.hpp
#ifndef LOCKSTEP_LOOP_EPOCHS_INL_HPP
#define LOCKSTEP_LOOP_EPOCHS_INL_HPP
// The order of events in a run. After a step come the log, an evaluation, the callback and a save, in that order, so a
// checkpoint holds all that belongs to its step. Every decision rests on the step number or on agreed values.

#include <bit>

// ---- lockstep/loop/fit_checks.hpp
#ifndef LOCKSTEP_LOOP_FIT_CHECKS_HPP
#define LOCKSTEP_LOOP_FIT_CHECKS_HPP
// What `fit` and `predict` make sure of before they rely on their options and on the ranks' samplers.

#include <algorithm>
#include <cmath>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// All that decides an epoch's order.
inline Strings order_facts(const SamplerState& sampler) {
  const at::Tensor& weights = sampler.cumulative_weights;
  return {
      text({sampler.samples, " samples"}),
      sampler.options.shuffle ? "seed " + std::to_string(sampler.options.seed) : "no shuffling",
      weights.defined() ? "weights with the checksum " + hex(Hash().bytes(bytes_of(weights)).value()) : "no weights"};
}

inline std::int64_t hash_of_facts(const Strings& facts) {
  return static_cast<std::int64_t>(Hash().bytes(pack_strings(facts)).value());
}

inline constexpr const char* samplers_differ =
    "the ranks' samplers differ, so some samples would be missed and others repeated (give all ranks the same seed)";

/// Ranks may split one data set among all, or several among a few each, or each have its own. But those whose samplers
/// are alike must cover every shard equally often. Returns whether a position means the same at another world size.
inline bool check_samplers_for_fit(Runner& runner, const Sampler& sampler) {
  const char* const purpose = "fit()'s comparison of samplers";
  const SamplerState& own = state_of(sampler);
  Strings facts = order_facts(own);
  facts.push_back(text({own.ranks, " shards"}));
  facts.push_back(text({"a start at sample ", sampler.position().sample}));
  facts.push_back(own.options.drop_last ? text({"drop_last with batches of ", own.options.batch_size})
                                        : "no drop_last");
  const auto kinds = runner.gather(hash_of_facts(facts), purpose);
  const auto shards = runner.gather(own.rank, purpose);
  const auto batch_sizes = runner.gather(own.options.batch_size, purpose);

  const int ranks = runner.world().size();
  const std::int64_t own_kind = kinds[runner.world().rank()];
  const auto alike = std::count(kinds.begin(), kinds.end(), own_kind);
  std::int64_t with_own_shard = 0;
  for (int rank = 0; rank < ranks; ++rank)
    with_own_shard += kinds[rank] == own_kind && shards[rank] == own.rank ? 1 : 0;
  if (runner.any(with_own_shard * own.ranks != alike, purpose)) {
    runner.agree(facts, purpose, samplers_differ);
    fail({"the samplers have ", own.ranks, " shards, which the ", ranks,
          " ranks do not cover once each; build them as Sampler(world, ...)"});
  }
  if (alike == ranks && with_own_shard > 1 && runner.world().rank() == 0) {
    warn({with_own_shard,
          " ranks have the same sampler with the same shard. Unless their data differs, they train on "
          "the same batches; Sampler(world, ...) splits the data among them"});
  }
  return alike == ranks && with_own_shard == 1 &&
         std::count(batch_sizes.begin(), batch_sizes.end(), batch_sizes[0]) == ranks;
}

inline void check_fit_options(Runner& runner, const FitOptions& options, const Sampler& sampler) {
  Strings facts;
  runner.run_on_all_ranks("the start of fit()", [&] {
    const auto count = [&](const char* name, std::int64_t value) {
      if (value < 0) fail({"fit()'s ", name, " cannot be negative"});
      facts.push_back(text({name, " ", value}));
    };
    const auto flag = [&](const char* name, bool given) { facts.push_back(text({given ? "" : "no ", name})); };
    const auto needs_folder = [&](const char* name, bool given) {
      if (given && options.checkpoint.empty()) fail({"fit()'s ", name, " needs a checkpoint folder"});
    };
    const auto needs_evaluate = [&](const char* name, bool given) {
      if (given && !options.evaluate) fail({"fit()'s ", name, " needs a function in .evaluate"});
    };
    count("epochs", options.epochs);
    count("steps", options.steps);
    count("save_every", options.save_every);
    count("evaluate_every", options.evaluate_every);
    count("keep_last", options.keep_last);
    count("patience", options.patience);
    count("a sampler at epoch", sampler.position().epoch);
    flag("checkpoint", !options.checkpoint.empty());
    flag("evaluate", static_cast<bool>(options.evaluate));
    flag("background saves", options.save.background);
    flag("keep_best", options.keep_best);
    flag("maximize", options.maximize);
    flag("on_step", static_cast<bool>(options.on_step));
    flag("save_on_signal", options.save_on_signal);
    facts.push_back(text({"monitor ", options.monitor, " with min_delta ", options.min_delta}));

    needs_folder("save_every", options.save_every > 0);
    needs_folder("keep_last", options.keep_last > 0);
    needs_folder("keep_best", options.keep_best);
    needs_folder("save_on_signal", options.save_on_signal);
    needs_evaluate("evaluate_every", options.evaluate_every > 0);
    needs_evaluate("keep_best", options.keep_best);
    needs_evaluate("patience", options.patience > 0);
    if (options.on_signal && !options.save_on_signal) fail({"fit()'s on_signal needs save_on_signal"});
    if (!(options.min_delta >= 0 && std::isfinite(options.min_delta)))
      fail({"fit()'s min_delta is ", options.min_delta, ", but must be finite and not negative"});
  });
  runner.agree(facts, "the start of fit()", "the ranks' calls of fit() differ");
}

/// `epochs` counts from the sampler's epoch 0, whoever made the passes.
inline void warn_of_lost_epochs(const Sampler& sampler, const FitOptions& options) {
  if (options.steps > 0 || options.epochs == 0) return;
  const std::int64_t epoch = sampler.position().epoch;
  const std::int64_t left = std::max<std::int64_t>(options.epochs - epoch, 0);
  if (state_of(sampler).cursor.passes_since_seek > 0) {
    warn({"fit() trains for ", left, " of its ", options.epochs, " epochs, since its sampler is at epoch ", epoch,
          ": every pass over a sampler, as by evaluate(), moves it on. ",
          "Give such passes a sampler of their own, or call seek({}) before fit()"});
  } else if (left == 0) {
    warn({"fit() has nothing to do, since its sampler is at epoch ", epoch, " and .epochs is ", options.epochs,
          ", which counts earlier calls too. Raise it, or call seek({}) on the sampler"});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_FIT_CHECKS_HPP

// ---- lockstep/loop/fit_folder.hpp
#ifndef LOCKSTEP_LOOP_FIT_FOLDER_HPP
#define LOCKSTEP_LOOP_FIT_FOLDER_HPP
// Where `fit` keeps its checkpoints:
//
//   FOLDER/               the checkpoint, without keep_last
//   FOLDER/step-00000500/ one of the last few, with keep_last
//   FOLDER/last           a symbolic link to the newest of those
//   FOLDER/best/          with keep_best
//
// Only rank 0 looks at the disk. A step's folder counts as ours if it has our mark, so a user's are never touched.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

// ---- lockstep/loop/log_file.hpp
#ifndef LOCKSTEP_LOOP_LOG_FILE_HPP
#define LOCKSTEP_LOOP_LOG_FILE_HPP
// Opening a log, and taking back the lines that a resumed run will write again.

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline void make_folders(const std::string& path) {
  std::error_code error;
  if (!path.empty()) std::filesystem::create_directories(path, error);
  if (error) fail({"cannot create ", path, ": ", error.message()});
}

/// None if there is no such folder.
inline Strings names_in(const std::string& folder) {
  std::error_code error;
  Strings names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.push_back(entry.path().filename().string());
  if (error && error != std::errc::no_such_file_or_directory) fail({"cannot list ", folder, ": ", error.message()});
  return names;
}

/// 0 for a missing file, a pipe or a terminal, none of which has anything to read back.
inline std::int64_t size_of_regular_file(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

/// A field of a log's line that holds a whole number or a plain word, or nothing.
inline std::string_view log_field(std::string_view line, std::string_view quoted_name) {
  const std::size_t name = line.find(quoted_name);
  if (name == std::string_view::npos) return {};
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t:\"", name + quoted_name.size())));
  return line.substr(0, line.find_first_of(" \t,.\"}"));
}

struct LogMark {
  std::int64_t steps = 0;
  bool evaluated = true;        // Whether an evaluation at that very step stays.
  std::int64_t first_byte = 0;  // Lines before this are another run's.
};

/// Moves the lines at the log's end that lie beyond `mark`, and one that a kill has torn, to PATH.discarded.
inline void rewind_log(const std::string& path, LogMark mark) {
  if (size_of_regular_file(path) <= mark.first_byte) return;
  std::ifstream log(path, std::ios::binary);
  if (!log) fail({"cannot read ", path, ": ", last_system_error()});
  log.seekg(mark.first_byte);
  std::int64_t offset = mark.first_byte;
  std::int64_t cut = -1;
  for (std::string line; std::getline(log, line); offset += std::ssize(line) + 1) {
    const auto step = parse_number<std::int64_t>(log_field(line, R"("step")"));
    const bool torn = log.eof() && line.starts_with('{') && line.find("}}") == std::string::npos;
    const bool repeated = step == mark.steps && !mark.evaluated && log_field(line, R"("phase")") == "evaluate";
    if (torn || repeated || step > mark.steps) {
      if (cut < 0) cut = offset;
    } else if (step) {
      cut = -1;
    }
  }
  if (cut < 0) return;

  log.clear();
  log.seekg(cut);
  File discarded(path + ".discarded", O_WRONLY | O_CREAT | O_APPEND);
  for (std::string line; std::getline(log, line);) discarded.write(line + "\n");
  discarded.sync_and_close();
  if (::truncate(path.c_str(), cut) != 0) fail({"cannot shorten ", path, ": ", last_system_error()});
}

inline bool ends_in_mid_line(const std::string& path) {
  if (size_of_regular_file(path) == 0) return false;
  std::ifstream log(path, std::ios::binary);
  return log.seekg(-1, std::ios::end) && log.get() != '\n';
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_LOG_FILE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitFolder {
 public:
  FitFolder(Runner& runner, const FitOptions& options)
      : runner_(runner), root_(options.checkpoint), log_(options.log), keep_(options.keep_last) {}

  /// A collective. Returns the folder to resume from.
  std::string open() {
    std::vector<std::int64_t> complete;
    on_rank_0([&] {
      for (const std::int64_t steps : marked_steps()) {
        if (has_checkpoint(folder_of(steps))) complete.push_back(steps);
      }
      // A run that has begun a series goes on with it, or a later start would resume from an older step.
      if (keep_ == 0) keep_ = std::ssize(complete);
      if (keep_ > 0) lock();
      had_checkpoint_ = !complete.empty() || has_checkpoint(root_);
    });
    had_checkpoint_ = runner_.any(had_checkpoint_, purpose);
    keep_ = runner_.gather(keep_, purpose)[0];
    const std::int64_t newest = runner_.gather(complete.empty() ? -1 : complete.back(), purpose)[0];
    return newest < 0 ? root_ : folder_of(newest);
  }

  bool had_checkpoint() const { return had_checkpoint_; }
  std::string best() const { return root_ + "/best"; }

  /// A collective. Returns the folder to save this step to.
  std::string prepare_next() {
    if (keep_ == 0) return root_;
    std::string folder = folder_of(runner_.steps());
    on_rank_0([&] {
      if (exists(folder + mark)) return;
      if (has_checkpoint(folder)) fail({folder, " holds a checkpoint that fit() did not write; move it away"});
      make_folders(folder);
      File(folder + mark, O_WRONLY | O_CREAT).sync_and_close();
      File(root_, O_RDONLY).sync();
    });
    return folder;
  }

  /// Removes what newer checkpoints have made needless. One that is still being written does not count as newer.
  void prune() const {
    if (root_.empty() || runner_.world().rank() != 0) return;
    std::int64_t newer = 0;
    const std::vector<std::int64_t> all = keep_ > 0 ? marked_steps() : std::vector<std::int64_t>{};
    for (std::size_t i = all.size(); i-- > 0;) {
      const bool complete = has_checkpoint(folder_of(all[i]));
      if (complete && newer == 0) link_last(all[i]);
      if (newer >= (complete ? keep_ : 1)) remove(folder_of(all[i]));
      newer += complete ? 1 : 0;
    }
    if (newer > 0 || has_checkpoint(root_)) ::unlink((root_ + log_note).c_str());
  }

  /// For rank 0 of a run that found no checkpoint: the byte of the log at which its lines begin. Until the first save
  /// that is noted in the folder, which tells a run that died early from another that shares the log.
  std::int64_t log_start() const {
    const std::int64_t size = size_of_regular_file(log_);
    if (root_.empty() || log_.empty()) return size;
    const std::string note = root_ + log_note;
    if (exists(note)) {
      const std::string digits = File(note, O_RDONLY).contents(20);
      if (const auto start = parse_number<std::int64_t>(digits); start && *start <= size) return *start;
    }
    make_folders(root_);
    File(note, O_WRONLY | O_CREAT | O_TRUNC).write(text({size}));
    return size;
  }

 private:
  static constexpr const char* purpose = "fit()'s care of its checkpoints";
  static constexpr const char* manifest = "/checkpoint.lockstep";
  static constexpr const char* mark = "/.written-by-fit";
  static constexpr const char* log_note = "/.log-start";

  static bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }
  static bool has_checkpoint(const std::string& folder) { return exists(folder + manifest); }

  /// Padded, so that a listing shows them in order.
  static std::string name_of(std::int64_t steps) {
    const std::string digits = text({steps});
    return text({"step-", std::string(8 - std::min<std::size_t>(8, digits.size()), '0'), digits});
  }

  std::string folder_of(std::int64_t steps) const { return text({root_, "/", name_of(steps)}); }

  void on_rank_0(c10::function_ref<void()> work) {
    runner_.run_on_all_ranks(purpose, [&] {
      if (runner_.world().rank() == 0) work();
    });
  }

  /// In rising order.
  std::vector<std::int64_t> marked_steps() const {
    std::vector<std::int64_t> found;
    for (const std::string& name : names_in(root_)) {
      const std::int64_t steps =
          name.starts_with("step-") ? parse_number<std::int64_t>(name.substr(5)).value_or(-1) : -1;
      if (steps >= 0 && name == name_of(steps) && exists(folder_of(steps) + mark))
        found.insert(std::upper_bound(found.begin(), found.end(), steps), steps);
    }
    return found;
  }

  /// Two jobs would prune each other's checkpoints. A file system without locks goes unprotected.
  void lock() {
    make_folders(root_);
    lock_ = Descriptor(::open((root_ + "/.fit.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (lock_ && ::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      fail({"another run is saving to ", root_, "; give each its own folder"});
  }

  /// Only a convenience, so a file system without links, or a user's file of that name, is no error.
  void link_last(std::int64_t steps) const {
    const std::string link = root_ + "/last", draft = root_ + "/.last.draft";
    std::error_code not_a_link;
    if (exists(link) && !std::filesystem::read_symlink(link, not_a_link).string().starts_with("step-")) return;
    ::unlink(draft.c_str());
    if (::symlink(name_of(steps).c_str(), draft.c_str()) == 0) std::rename(draft.c_str(), link.c_str());
  }

  /// The manifest goes first and the mark last, so a kill leaves no broken checkpoint, and the next call finishes the
  /// work. Files that the user has put there stay, and so then does the folder.
  static void remove(const std::string& folder) {
    if (::unlink((folder + manifest).c_str()) != 0 && errno != ENOENT)
      return warn({"cannot remove the old checkpoint in ", folder, ": ", last_system_error()});
    for (const std::string& name : names_in(folder)) {
      if (is_checkpoint_file(name)) ::unlink(text({folder, "/", name}).c_str());
    }
    ::unlink((folder + mark).c_str());
    ::rmdir(folder.c_str());
  }

  static bool is_checkpoint_file(std::string_view name) {
    if (name == "checkpoint.lock") return true;
    const std::string_view kind = take_until(name, '-');
    return (kind == "part" || kind == "checkpoint") && name.find_first_not_of("0123456789abcdef") == 16;
  }

  Runner& runner_;
  std::string root_;
  std::string log_;
  std::int64_t keep_;
  bool had_checkpoint_ = false;  // When it was opened.
  Descriptor lock_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_FIT_FOLDER_HPP

// ---- lockstep/loop/fit_state.hpp
#ifndef LOCKSTEP_LOOP_FIT_STATE_HPP
#define LOCKSTEP_LOOP_FIT_STATE_HPP
// What `fit` keeps in a checkpoint's `extra`. Only `epoch` and `sample` must be there.

#include <limits>
#include <string>

// ---- lockstep/loop/escape.hpp
#ifndef LOCKSTEP_LOOP_ESCAPE_HPP
#define LOCKSTEP_LOOP_ESCAPE_HPP
// Names and numbers, in a form that is safe in JSON or on a terminal.

#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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

/// The code point of one well-formed character.
inline unsigned code_point(std::string_view character) {
  unsigned point = static_cast<unsigned char>(character[0]);
  if (character.size() > 1) point &= 0x7fU >> character.size();
  for (const char byte : character.substr(1)) point = point << 6U | (static_cast<unsigned char>(byte) & 0x3fU);
  return point;
}

/// Writes as \uXXXX whatever steers a terminal or ends a line, and for JSON quotes and backslashes too. A byte that is
/// not UTF-8 becomes \xXX, or in JSON, which has no such form, the replacement character.
inline std::string escape_name(std::string_view rest, bool json) {
  std::string out;
  while (!rest.empty()) {
    const std::size_t length = utf8_length(rest);
    const std::string_view character = rest.substr(0, std::max<std::size_t>(length, 1));
    const unsigned point = code_point(character);
    const bool control = point < 0x20 || (point >= 0x7f && point < 0xa0) || point == 0x2028 || point == 0x2029;
    if (length == 0) {
      out += json ? "\\ufffd" : "\\x" + hex(point).substr(14);
    } else if (control || (json && (point == '"' || point == '\\'))) {
      out += "\\u" + hex(point).substr(12);
    } else {
      out += character;
    }
    rest.remove_prefix(character.size());
  }
  return out;
}

inline std::string printable(std::string_view name) { return escape_name(name, /*json=*/false); }

/// JSON has no NaN or infinity.
inline std::string json_number(double number) { return std::isfinite(number) ? text({number}) : "null"; }

inline std::string rounded(double number, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(),
          std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, std::chars_format::general, digits).ptr};
}

/// As in "loss 0.3121, accuracy 0.9".
inline std::string scores_in_words(const StepResult& result) {
  std::string words = result.loss.defined() ? "loss " + rounded(result.loss.item<double>(), 4) : "";
  for (const auto& [name, value] : result.metrics)
    words += text({words.empty() ? "" : ", ", printable(name), " ", rounded(value.item<double>(), 4)});
  return words;
}

/// Adds a value without replacing another: a name that is taken gains underscores.
inline void add_scalar(std::map<std::string, double>& scalars, std::string name, double value) {
  while (!scalars.emplace(name, value).second) name += '_';
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_ESCAPE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct FitState {
  Position position;
  StepResult result;       // Of the last step, or of an evaluation after it.
  bool evaluated = false;  // Since the last step.

  // A position in mid-epoch holds only for this order, and only for this many ranks unless that is 0.
  std::string order;
  std::int64_t bound_to_ranks = 0;

  std::string goal;  // What `best` is a value of. It is negated where more is better.
  double best = std::numeric_limits<double>::infinity();
  std::int64_t evaluations_since_best = 0;

  /// Returns whether `value` is the new best, which NaN never is.
  bool record(double value, double min_delta) {
    const bool improved = value < best - min_delta;
    if (improved) best = value;
    evaluations_since_best = improved ? 0 : evaluations_since_best + 1;
    return improved;
  }

  Values save() const {
    Values extra{{"epoch", position.epoch},
                 {"sample", position.sample},
                 {"fit/evaluated", evaluated},
                 {"fit/order", order},
                 {"fit/bound_to_ranks", bound_to_ranks},
                 {"fit/goal", goal},
                 {"fit/best", best},
                 {"fit/evaluations_since_best", evaluations_since_best},
                 {"fit/result/count", result.count},
                 {"fit/result/ranks", result.ranks},
                 {"fit/result/skipped", result.skipped},
                 {"fit/result/averaged", result.averaged},
                 {"fit/result/on_cpu", !result.loss.defined() || result.loss.is_cpu()}};
    const auto keep = [&](const std::string& key, const at::Tensor& value) {
      if (value.defined()) extra[key] = value.detach();
    };
    keep("fit/result/loss", result.loss);
    keep("fit/result/grad_norm", result.grad_norm);
    for (const auto& [name, value] : result.metrics) keep(metric_prefix + name, value);
    return extra;
  }

  /// `order` and `goal` are already those of this run.
  void load(const Values& extra, const std::string& folder, const World& world, const Sampler& sampler) {
    if (!extra.contains("epoch") || !extra.contains("sample") || !extra.at("epoch").isInt() ||
        !extra.at("sample").isInt()) {
      fail({"the checkpoint in ", folder, " was not written by fit(), and has no position in the data"});
    }
    position = {extra.at("epoch").toInt(), extra.at("sample").toInt()};
    evaluated = position.sample == 0;
    result = {};
    if (extra.contains("fit/order")) {
      if (position.sample > 0) check_position(extra, folder, world);
      evaluated = extra.at("fit/evaluated").toBool();
      load_result(extra, extra.at("fit/result/on_cpu").toBool() ? at::Device(at::kCPU) : world.device());
      if (extra.at("fit/goal").toStringRef() == goal) {
        best = extra.at("fit/best").toDouble();
        evaluations_since_best = extra.at("fit/evaluations_since_best").toInt();
      }
    }
    Sampler(sampler).seek(position);
  }

 private:
  static constexpr const char* metric_prefix = "fit/result/metrics/";

  void check_position(const Values& extra, const std::string& folder, const World& world) const {
    const Strings saved = unpack_strings(extra.at("fit/order").toStringRef());
    const Strings own = unpack_strings(order);
    for (std::size_t i = 0; i < saved.size() && i < own.size(); ++i) {
      if (saved[i] == own[i]) continue;
      fail({"the checkpoint in ", folder, " stands in the middle of an epoch of a sampler with ", saved[i],
            ", but this one has ", own[i], "; to train on other data, load() it and give fit() another folder"});
    }
    const std::int64_t ranks = extra.at("fit/bound_to_ranks").toInt();
    if (ranks != 0 && ranks != world.size()) {
      fail({"the checkpoint in ", folder, " stands in the middle of an epoch in which its ", ranks,
            " ranks had samplers or batch sizes of their own, so it resumes only on that many"});
    }
  }

  void load_result(const Values& extra, at::Device device) {
    result.count = extra.at("fit/result/count").toDouble();
    result.ranks = static_cast<int>(extra.at("fit/result/ranks").toInt());
    result.skipped = extra.at("fit/result/skipped").toBool();
    result.averaged = extra.at("fit/result/averaged").toBool();
    for (const auto& [key, value] : extra) {
      if (key == "fit/result/loss") result.loss = value.toTensor().to(device);
      if (key == "fit/result/grad_norm") result.grad_norm = value.toTensor().to(device);
      if (key.starts_with(metric_prefix))
        result.metrics[key.substr(std::string_view(metric_prefix).size())] = value.toTensor().to(device);
    }
  }
};

inline double monitored_value(const StepResult& evaluation, const std::string& name) {
  if (name == "loss" && evaluation.loss.defined()) return evaluation.loss.item<double>();
  if (evaluation.metrics.contains(name)) return evaluation.metrics.at(name).item<double>();
  std::string known = evaluation.loss.defined() ? "loss" : "";
  for (const auto& [other, value] : evaluation.metrics) known += text({known.empty() ? "" : ", ", printable(other)});
  fail({"fit() monitors ", printable(name), ", but the evaluation has ", known.empty() ? "nothing" : "only ", known});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_FIT_STATE_HPP

// ---- lockstep/loop/reporter.hpp
#ifndef LOCKSTEP_LOOP_REPORTER_HPP
#define LOCKSTEP_LOOP_REPORTER_HPP
// What a run shows and logs.

#include <optional>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Reporter {
 public:
  Reporter(Runner& runner, const FitOptions& options) : runner_(runner), options_(options) {}

  /// For rank 0. What an earlier start logged beyond this step will be logged again, and is dropped; in the JSON log,
  /// only from byte `log_start` on. `evaluated` says whether this step's evaluation is behind us.
  void open(std::int64_t log_start, bool evaluated) {
    const std::int64_t steps = runner_.steps();
    if (!options_.log.empty()) {
      rewind_log(options_.log, {.steps = steps, .evaluated = evaluated, .first_byte = log_start});
      log_.emplace(runner_.world(), options_.log);
    }
    if (options_.tensorboard.empty()) return;
    train_events_.emplace(runner_.world(), options_.tensorboard + "/train", steps);
    if (options_.evaluate)
      evaluation_events_.emplace(runner_.world(), options_.tensorboard + "/evaluate", evaluated ? steps : steps - 1);
  }

  /// Starts the bar, given this rank's batches in the pass of `epoch` and in each later one. Rank 0 has the most.
  void plan(std::int64_t batches, std::int64_t later_batches, std::int64_t epoch) {
    if (!options_.progress || progress_) return;
    const auto steps_in = [&](std::int64_t count) {
      return static_cast<double>(divide_up(count, runner_.window_size()));
    };
    const double last = static_cast<double>(runner_.steps()) + steps_in(batches) +
                        static_cast<double>(options_.epochs - epoch - 1) * steps_in(later_batches);
    const std::int64_t by_epochs = last < 1e15 ? static_cast<std::int64_t>(last) : 0;
    progress_.emplace(runner_.world(), options_.steps > 0 ? options_.steps : by_epochs);
  }

  /// A mean loss counts 1 for a whole batch, so throughput goes by the sampler.
  void step(StepResult result, std::int64_t samples) {
    const std::optional<double> rate = runner_.learning_rate();
    std::map<std::string, double> more;
    if (rate) more["lr"] = *rate;
    if (log_) log_->write(runner_.steps(), result, "train", more);
    if (train_events_) train_events_->write(runner_.steps(), result, more);
    result.count = static_cast<double>(samples);
    result.ranks = runner_.world().size();
    if (progress_) progress_->update(runner_.steps(), result, rate);
  }

  void evaluation(const StepResult& result, Position position, bool logged_already) {
    if (log_ && !logged_already) log_->write(runner_.steps(), result, "evaluate");
    if (evaluation_events_ && !logged_already) evaluation_events_->write(runner_.steps(), result);
    if (!options_.progress || runner_.world().rank() != 0) return;
    if (!progress_) progress_.emplace(runner_.world());
    const bool by_epochs = options_.steps == 0 && options_.evaluate_every == 0;
    const std::string when = by_epochs
                                 ? text({"epoch ", std::min(position.epoch, options_.epochs), "/", options_.epochs})
                                 : text({"evaluation at step ", runner_.steps()});
    progress_->print(text({when, ": ", scores_in_words(result)}));
  }

  void finish() { progress_.reset(); }

 private:
  Runner& runner_;
  const FitOptions& options_;
  std::optional<Progress> progress_;
  std::optional<MetricsLog> log_;
  std::optional<TensorBoardLog> train_events_;
  std::optional<TensorBoardLog> evaluation_events_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_REPORTER_HPP

// ---- lockstep/loop/stop_signals.hpp
#ifndef LOCKSTEP_LOOP_STOP_SIGNALS_HPP
#define LOCKSTEP_LOOP_STOP_SIGNALS_HPP
// Catching the signals with which a scheduler announces the end of a job.

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <exception>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// While it lives, SIGTERM and SIGUSR1 are only noted. One that nobody has acknowledged is delivered at its end.
class StopSignals {
 public:
  explicit StopSignals(bool enabled) : enabled_(enabled) {
    if (!enabled) return;
    struct sigaction action{};
    action.sa_flags = SA_RESTART;
    action.sa_handler = [](int number) { pending() = number; };
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &action, &previous_[i]);
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  ~StopSignals() {
    if (!enabled_) return;
    for (std::size_t i = 0; i < numbers.size(); ++i) ::sigaction(numbers[i], &previous_[i], nullptr);
    const int number = pending().exchange(0);
    // An exception ends the run too, and its message must not be lost.
    if (number != 0 && !acknowledged_ && std::uncaught_exceptions() == 0) std::raise(number);
  }

  bool received() const { return enabled_ && pending() != 0; }

  /// A signal to a whole process group comes twice, since the launcher passes its own on. This waits the second out.
  void acknowledge() {
    acknowledged_ = true;
    timespec left{.tv_sec = 0, .tv_nsec = 250'000'000};
    while (::nanosleep(&left, &left) != 0) continue;
  }

 private:
  static constexpr std::array numbers{SIGTERM, SIGUSR1};

  static std::atomic<int>& pending() {
    static std::atomic<int> number{0};
    return number;
  }

  bool enabled_;
  bool acknowledged_ = false;
  std::array<struct sigaction, numbers.size()> previous_{};
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_STOP_SIGNALS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class FitLoop final : PassListener {
 public:
  FitLoop(Runner& runner, Sampler& sampler, const FitOptions& options, const FitCalls& calls)
      : runner_(runner),
        sampler_(sampler),
        options_(options),
        calls_(calls),
        signals_(options.save_on_signal),
        folder_(runner, options),
        reporter_(runner, options) {}

  StepResult run() {
    start();
    if (finished()) {
      revisit_finished_run();
    } else {
      while (!finished() && !stopping()) run_pass();
    }
    if (options_.save.background) calls_.wait_for_save();
    folder_.prune();
    if (listens()) ask_for_requests("the end of fit()");
    move_sampler();
    state_of(sampler_).fit_result = state_.result;
    reporter_.finish();
    if ((agreed_ & signal_request) != 0) {
      signals_.acknowledge();
      if (options_.on_signal) options_.on_signal();
    }
    return state_.result;
  }

 private:
  void start() {
    runner_.enter("trainer.fit()");
    check_fit_options(runner_, options_, sampler_);
    const bool portable = check_samplers_for_fit(runner_, sampler_);
    state_.position = sampler_.position();
    state_.result = state_of(sampler_).fit_result;
    state_.order = pack_strings(order_facts(state_of(sampler_)));
    state_.bound_to_ranks = portable ? 0 : runner_.world().size();
    state_.goal = text({options_.maximize ? "max " : "min ", options_.monitor});

    std::optional<Values> extra;
    if (!options_.checkpoint.empty()) {
      const std::string newest = folder_.open();
      if (options_.keep_best && folder_.had_checkpoint()) claim_best();
      extra = calls_.resume(newest);
      if (extra) runner_.run_on_all_ranks("fit()", [&] { state_.load(*extra, newest, runner_.world(), sampler_); });
    }
    resumed_ = extra.has_value();
    if (!resumed_ && runner_.world().rank() == 0) warn_of_lost_epochs(sampler_, options_);
    runner_.run_on_all_ranks("opening the logs of fit()", [&] {
      if (runner_.world().rank() == 0)
        reporter_.open(resumed_ ? 0 : folder_.log_start(), !resumed_ || state_.evaluated);
    });
  }

  /// A trainer may not replace what another of this process has saved, unless it has loaded that.
  void claim_best() {
    try {
      calls_.resume(folder_.best());
    } catch (const Error&) {
      if (runner_.world().rank() == 0)
        warn({"the run goes on, but its best checkpoint is of no use: ", current_cause()});
    }
  }

  bool finished() const {
    if (options_.patience > 0 && state_.evaluations_since_best >= options_.patience) return true;
    return options_.steps > 0 ? runner_.steps() >= options_.steps : state_.position.epoch >= options_.epochs;
  }

  bool stopping() const { return (agreed_ & stop_request) != 0; }
  bool listens() const { return options_.save_on_signal || options_.on_step; }

  void move_sampler() {
    sampler_.seek(state_.position);
    state_of(sampler_).generator_epoch = state_.position.epoch;
  }

  void run_pass() {
    move_sampler();
    pass_start_ = state_.position;
    batches_ = 0;
    if (pass_start_.sample == 0) state_.evaluated = false;
    calls_.pass(*this);

    if (finished()) return conclude();
    if (stopping()) return;
    if (batches_ == 0 && pass_start_.sample == 0 && options_.steps > 0)
      fail({"fit()'s data has no batches, so it cannot reach ", options_.steps, " steps"});
    if (batches_ < expected_batches_) warn_of_inexact_resume("has fewer batches than its sampler");
    state_.position = {pass_start_.epoch + 1, 0};
    conclude();
    if (listens() && !finished()) ask_for_requests("the end of an epoch");
    agreed_ &= ~save_request;  // The checkpoint is of this step already.
  }

  /// Ends an epoch or the run.
  void conclude() {
    calls_.synchronize();
    if (options_.evaluate && !state_.evaluated && (options_.evaluate_every == 0 || finished())) evaluate();
    save();
  }

  void revisit_finished_run() {
    if (resumed_ && !state_.evaluated && options_.evaluate) return conclude();
    if (resumed_ && state_.position.sample > 0) calls_.synchronize();
    if (!options_.evaluate) return;
    state_.result = call_evaluate();
    reporter_.evaluation(state_.result, state_.position, /*logged_already=*/resumed_);
  }

  std::int64_t begin_pass(LoaderTraits loader, std::optional<std::int64_t> size) override {
    const SamplerState& state = state_of(sampler_);
    const auto batches_from = [&](Position start) {
      const std::int64_t samples = state.shard_size(state.rank, start);
      return loader.drop_last ? samples / state.options.batch_size : divide_up(samples, state.options.batch_size);
    };
    expected_batches_ = batches_from(pass_start_);
    if (!loader.ordered) warn_of_inexact_resume("is a loader without enforce_ordering");
    if (size && *size != expected_batches_) warn_of_inexact_resume("does not have one batch for each of its sampler's");
    reporter_.plan(size.value_or(expected_batches_), size && pass_start_.sample == 0 ? *size : batches_from({}),
                   pass_start_.epoch);
    return expected_batches_;
  }

  void before_step() override {
    if (sampler_.position() == pass_start_)
      fail({"fit()'s data does not draw from its sampler; build the loader or the batches with it"});
    if (!listens()) return;
    ranks_meet_ = runner_.steps_to_meeting() == 1;
    runner_.raise_requests(own_requests());
  }

  bool after_step(StepResult result, std::int64_t batches) override {
    if (listens()) collect_requests();
    const std::int64_t steps = runner_.steps();
    const Position before = std::exchange(state_.position, sampler_.position_after(batches));
    batches_ = batches;
    state_.evaluated = false;
    reporter_.step(result, state_.position.sample - before.sample);
    // A step on which this rank's group had no batch has no loss.
    if (result.count > 0 || !state_.result.loss.defined()) state_.result = result;

    if (options_.evaluate_every > 0 && steps % options_.evaluate_every == 0) {
      calls_.synchronize();
      evaluate();
    }
    if (options_.on_step) {
      const SamplerLoan loan(state_of(sampler_));
      FitStep step(steps, state_.position, result, agreed_, requested_);
      options_.on_step(step);
    }
    if (finished()) return false;
    if (agreed_ != 0 || best_unsaved_ || (options_.save_every > 0 && steps % options_.save_every == 0)) save();
    return !stopping();
  }

  unsigned own_requests() const { return requested_ | (signals_.received() ? stop_request | signal_request : 0); }

  /// A local step's counts reach only its own group, so after an averaging the ranks have to ask.
  void collect_requests() {
    if (const auto requests = runner_.agreed_requests()) {
      agreed_ |= *requests;
      requested_ = 0;
    } else if (ranks_meet_) {
      ask_for_requests("the check of fit() for requests to save or stop");
    }
  }

  void ask_for_requests(const char* purpose) {
    for (const std::int64_t theirs : runner_.gather(own_requests(), purpose)) agreed_ |= static_cast<unsigned>(theirs);
    requested_ = 0;
  }

  /// The evaluation may use the training sampler, and then gets a whole pass.
  StepResult call_evaluate() {
    const SamplerLoan loan(state_of(sampler_));
    sampler_.seek({state_.position.epoch + (state_.position.sample > 0 ? 1 : 0), 0});
    return options_.evaluate();
  }

  void evaluate() {
    state_.result = call_evaluate();
    state_.evaluated = true;
    reporter_.evaluation(state_.result, state_.position, /*logged_already=*/false);
    if (!options_.keep_best && options_.patience == 0) return;

    // Rank 0's value decides, since the user's function need not return the same on all ranks.
    double value = 0;
    runner_.run_on_all_ranks("fit()'s monitor", [&] {
      if (runner_.world().rank() == 0) value = monitored_value(state_.result, options_.monitor);
    });
    value = std::bit_cast<double>(runner_.gather(std::bit_cast<std::int64_t>(value), "fit()'s monitor")[0]);
    const bool improved = state_.record(options_.maximize ? -value : value, options_.min_delta);
    best_unsaved_ = improved && options_.keep_best;
  }

  /// The latest checkpoint goes along with the best, so that a resumed run knows what it has to beat.
  void save() {
    agreed_ &= ~save_request;
    if (options_.checkpoint.empty()) return;
    const Values extra = state_.save();
    if (std::exchange(best_unsaved_, false)) calls_.save(folder_.best(), extra);
    calls_.save(folder_.prepare_next(), extra);
    folder_.prune();
  }

  void warn_of_inexact_resume(const char* cause) {
    const bool may_save_in_mid_epoch = options_.save_every > 0 || options_.steps > 0 || listens();
    if (options_.checkpoint.empty() || !may_save_in_mid_epoch || runner_.world().rank() != 0) return;
    if (!std::exchange(warned_, true))
      warn({"fit()'s data ", cause, ", so a run that resumes in mid-epoch may repeat or miss samples"});
  }

  Runner& runner_;
  Sampler& sampler_;
  const FitOptions& options_;
  const FitCalls& calls_;
  StopSignals signals_;
  FitFolder folder_;
  Reporter reporter_;
  FitState state_;

  Position pass_start_;
  std::int64_t expected_batches_ = 0;
  std::int64_t batches_ = 0;
  unsigned requested_ = 0;  // By this rank, and not yet known to the others.
  unsigned agreed_ = 0;
  bool ranks_meet_ = false;  // In the step that is running.
  bool resumed_ = false;
  bool best_unsaved_ = false;
  bool warned_ = false;
};

LOCKSTEP_INLINE StepResult run_fit(Runner& runner, Sampler& sampler, const FitOptions& options, const FitCalls& calls) {
  return FitLoop(runner, sampler, options, calls).run();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_EPOCHS_INL_HPP

// ---- lockstep/loop/metrics_log-inl.hpp
#ifndef LOCKSTEP_LOOP_METRICS_LOG_INL_HPP
#define LOCKSTEP_LOOP_METRICS_LOG_INL_HPP
// Writing the log's lines.

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE MetricsLog::MetricsLog(const World& world, const std::string& path) : path_(path) {
  if (world.rank() != 0) return;
  detail::make_folders(std::filesystem::path(path).parent_path().string());
  file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
}

LOCKSTEP_INLINE void MetricsLog::write(std::int64_t steps, const StepResult& result, std::string_view phase,
                                       const std::map<std::string, double>& more) {
  if (!file_) return;
  using detail::json_number, detail::text;
  const auto escaped = [](std::string_view name) { return detail::escape_name(name, /*json=*/true); };
  // A line that a kill has torn must not spoil this one too.
  const bool after_torn_line = !std::exchange(has_written_, true) && detail::ends_in_mid_line(path_);
  std::string line =
      text({after_torn_line ? "\n" : "", R"({"step":)", steps, R"(,"phase":")", escaped(phase), R"(","count":)",
            json_number(result.count), R"(,"skipped":)", result.skipped ? "true" : "false"});
  if (result.loss.defined()) line += R"(,"loss":)" + json_number(result.loss.item<double>());
  if (result.grad_norm.defined()) line += R"(,"grad_norm":)" + json_number(result.grad_norm.item<double>());

  std::map<std::string, double> scalars;
  for (const auto& [name, value] : result.metrics) detail::add_scalar(scalars, escaped(name), value.item<double>());
  for (const auto& [name, value] : more) detail::add_scalar(scalars, escaped(name), value);
  std::string metrics;
  for (const auto& [name, value] : scalars)
    metrics += text({metrics.empty() ? "\"" : ",\"", name, "\":", json_number(value)});
  file_->write(text({line, R"(,"metrics":{)", metrics, "}}\n"}));
}

LOCKSTEP_INLINE void MetricsLog::rewind(std::int64_t steps) {
  if (file_) detail::rewind_log(path_, {.steps = steps});
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_LOOP_METRICS_LOG_INL_HPP

// ---- lockstep/loop/predictions-inl.hpp
#ifndef LOCKSTEP_LOOP_PREDICTIONS_INL_HPP
#define LOCKSTEP_LOOP_PREDICTIONS_INL_HPP
// Putting the ranks' outputs back in the order of the samples.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE void check_sampler_for_predict(Runner& runner, const Sampler& sampler) {
  const SamplerState& state = state_of(sampler);
  const World& world = runner.world();
  runner.enter("trainer.predict()");
  runner.run_on_all_ranks("predict()", [&] {
    if (state.rank != world.rank() || state.ranks != world.size()) {
      fail({"predict()'s sampler is for rank ", state.rank, " of ", state.ranks, ", not ", world.rank(), " of ",
            world.size(), "; build it as Sampler(world, ...)"});
    }
    if (state.cumulative_weights.defined() || state.options.drop_last)
      fail({"predict() needs every sample once, so its sampler can have neither weights nor drop_last"});
  });
  Strings facts = order_facts(state);
  if (state.options.shuffle) facts.push_back(text({"epoch ", sampler.position().epoch}));
  runner.agree(facts, "predict()", samplers_differ);
}

LOCKSTEP_INLINE at::Tensor gather_in_order(Runner& runner, const Sampler& sampler, std::int64_t epoch,
                                           LoaderTraits loader, const std::vector<at::Tensor>& outputs) {
  const SamplerState& state = state_of(sampler);
  World& world = runner.world();
  at::Tensor own = at::empty({0});
  runner.run_on_all_ranks("predict()", [&] {
    const bool drawn = state.cursor.passes_since_seek > 0;
    const bool natural_order = world.size() == 1 && !state.options.shuffle;
    if (!drawn && (loader.is_loader || !(state.shard_was_listed || natural_order)))
      fail({"predict()'s data does not draw from its sampler; build the loader or the batches with it"});
    if (!loader.ordered) fail({"predict() cannot tell the rows of a loader without enforce_ordering apart"});
    if (!outputs.empty()) own = at::cat(outputs).cpu();
    const std::int64_t wanted = state.shard_size(state.rank, {epoch, 0});
    if (own.size(0) != wanted) {
      fail({"predict() got ", own.size(0), " rows for ", wanted, " samples; ",
            loader.drop_last ? "give it a loader without drop_last" : "return one row for each sample"});
    }
  });
  const std::vector<at::Tensor> parts = world.gather(own);
  std::vector<std::int64_t> sizes = parts[0].sizes().vec();
  sizes[0] = state.samples;
  at::Tensor all = at::empty(sizes, parts[0].options());
  for (int rank = 0; rank < world.size() && rank < state.samples; ++rank)
    all.index_copy_(0, at::tensor(state.indices(rank, {epoch, 0}, 0, state.samples), at::kLong), parts[rank]);
  return all;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_PREDICTIONS_INL_HPP

// ---- lockstep/loop/progress-inl.hpp
#ifndef LOCKSTEP_LOOP_PROGRESS_INL_HPP
#define LOCKSTEP_LOOP_PROGRESS_INL_HPP
// Drawing the bar.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE Progress::Progress(const World& world, std::int64_t total, const std::string& unit)
    : prints_(world.rank() == 0),
      ranks_(world.size()),
      total_(total),
      unit_(detail::printable(unit)),
      terminal_(::isatty(STDOUT_FILENO) == 1) {}

LOCKSTEP_INLINE void Progress::update(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
  if (!prints_) return;
  const Clock::time_point now = Clock::now();
  // The first step pays for the set-up, so speeds are measured from its end.
  const bool first = first_step_ < 0;
  if (first) {
    first_step_ = steps;
    start_ = now;
  } else {
    count_ += result.count * ranks_ / result.ranks;  // An estimate, for a local step.
  }
  if (!first && steps != total_ && now - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 5000)) return;
  shown_ = now;
  show(steps, result, rate);
  if (steps == total_) finish();
}

LOCKSTEP_INLINE void Progress::print(const std::string& line) {
  if (prints_) write(detail::text({std::exchange(line_open_, false) ? "\r\033[K" : "", line, "\n"}).c_str());
}

LOCKSTEP_INLINE void Progress::finish() {
  if (std::exchange(line_open_, false)) write("\n");
}

LOCKSTEP_INLINE void Progress::show(std::int64_t steps, const StepResult& result, std::optional<double> rate) {
  using detail::rounded, detail::text;
  std::string line =
      text({"step ", steps, total_ > 0 ? text({"/", total_}) : "", "  ", detail::scores_in_words(result)});
  if (rate) line += "  lr " + rounded(*rate, 3);
  if (steps > first_step_) {
    const double seconds = std::chrono::duration<double>(shown_ - start_).count();
    const double speed = count_ / seconds;
    line +=
        text({"  ", speed >= 1000 && speed < 1e15 ? text({std::llround(speed)}) : rounded(speed, 3), " ", unit_, "/s"});
    const double to_go = seconds * static_cast<double>(total_ - steps) / static_cast<double>(steps - first_step_);
    if (total_ >= steps && to_go < 1e15) {
      const std::int64_t left = std::llround(to_go);
      line += text({"  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left"});
    }
  }
  if (!terminal_) return write((line + "\n").c_str());

  winsize size{};
  const std::size_t columns = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 100;
  if (total_ > 0 && columns > line.size() + 8) {
    const std::size_t width = std::min<std::size_t>(24, columns - line.size() - 4);
    const double fraction = std::clamp(static_cast<double>(steps) / static_cast<double>(total_), 0.0, 1.0);
    const auto done = static_cast<std::size_t>(fraction * static_cast<double>(width));
    line = text({"[", std::string(done, '#'), std::string(width - done, '.'), "] ", line});
  }
  // The cut falls between two characters.
  std::size_t length = std::min(line.size(), columns - 1);
  while (length > 0 && (static_cast<unsigned char>(line[length]) & 0xc0U) == 0x80) --length;
  write(text({"\r", line.substr(0, length), "\033[K"}).c_str());
  line_open_ = true;
}

LOCKSTEP_INLINE void Progress::write(const char* words) {
  std::fputs(words, stdout);
  std::fflush(stdout);
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_LOOP_PROGRESS_INL_HPP

// ---- lockstep/loop/tensorboard-inl.hpp
#ifndef LOCKSTEP_LOOP_TENSORBOARD_INL_HPP
#define LOCKSTEP_LOOP_TENSORBOARD_INL_HPP
// An event file is a list of records, each holding one protocol buffer. These are the fields that we write:
//
//   record   = length (8 bytes), masked CRC of the length (4), Event, masked CRC of the Event (4); little-endian
//   Event    = 1: wall_time (double), 2: step, and one of 3: file_version, 5: Summary, 7: SessionLog
//   Summary  = 1: Value, repeated
//   Value    = 1: tag, 2: simple_value (float)
//   SessionLog = 1: status, where 1 is START

#include <bit>
#include <chrono>

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail::tfevents {

inline std::string little_endian(std::uint64_t number, int bytes) {
  std::string out;
  for (; bytes > 0; --bytes, number >>= 8U) out += static_cast<char>(number & 0xffU);
  return out;
}

inline std::string varint(std::uint64_t number) {
  std::string out;
  for (; number >= 0x80; number >>= 7U) out += static_cast<char>(number | 0x80U);
  return out + static_cast<char>(number);
}

// A field starts with its number and, in the low three bits, its wire type.

inline std::string integer_field(unsigned field, std::int64_t value) { return varint(field << 3U) + varint(value); }

inline std::string double_field(unsigned field, double value) {
  return varint(field << 3U | 1U) + little_endian(std::bit_cast<std::uint64_t>(value), 8);
}

inline std::string bytes_field(unsigned field, const std::string& bytes) {
  return varint(field << 3U | 2U) + varint(bytes.size()) + bytes;
}

inline std::string float_field(unsigned field, float value) {
  return varint(field << 3U | 5U) + little_endian(std::bit_cast<std::uint32_t>(value), 4);
}

/// CRC-32C, rotated and offset as the format asks. Records are short, so it goes bit by bit.
inline std::string masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ ((crc & 1U) != 0 ? 0x82f63b78U : 0);
  }
  return little_endian(std::rotr(~crc, 15) + 0xa282ead8U, 4);
}

inline double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

inline std::string record(std::int64_t step, const std::string& content) {
  const std::string event = double_field(1, wall_time()) + integer_field(2, step) + content;
  const std::string length = little_endian(event.size(), 8);
  return length + masked_crc(length) + event + masked_crc(event);
}

/// TensorBoard reads a folder's files in the order of their names, so the new one comes last whatever the clock says.
inline std::string next_file(const std::string& folder) {
  constexpr std::string_view prefix = "events.out.tfevents.";
  auto seconds = static_cast<std::int64_t>(wall_time());
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(prefix)) continue;
    std::string_view rest = std::string_view(name).substr(prefix.size(), 11);
    seconds = std::max(seconds, take_number(rest, '.') + 1);
  }
  return text({folder, "/", prefix, seconds, ".lockstep.", hex(nonce())});
}

}  // namespace detail::tfevents

LOCKSTEP_INLINE TensorBoardLog::TensorBoardLog(const World& world, const std::string& folder, std::int64_t steps) {
  namespace events = detail::tfevents;
  if (folder.empty()) detail::fail({"a TensorBoardLog needs the path of a folder, and this one is empty"});
  if (world.rank() != 0) return;
  detail::make_folders(folder);
  file_.emplace(events::next_file(folder), O_WRONLY | O_CREAT | O_EXCL);
  // At a START, TensorBoard forgets what it has read for that step and later ones.
  file_->write(events::record(0, events::bytes_field(3, "brain.Event:2")) +
               events::record(steps + 1, events::bytes_field(7, events::integer_field(1, 1))));
}

LOCKSTEP_INLINE void TensorBoardLog::write(std::int64_t steps, const StepResult& result,
                                           const std::map<std::string, double>& more) {
  namespace events = detail::tfevents;
  using detail::add_scalar, detail::printable;
  if (!file_) return;
  std::map<std::string, double> scalars;
  if (result.loss.defined()) scalars["loss"] = result.loss.item<double>();
  if (result.grad_norm.defined()) scalars["grad_norm"] = result.grad_norm.item<double>();
  for (const auto& [name, value] : result.metrics)
    add_scalar(scalars, "metrics/" + printable(name), value.item<double>());
  for (const auto& [name, value] : more) add_scalar(scalars, printable(name), value);

  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += events::bytes_field(1, events::bytes_field(1, tag) + events::float_field(2, static_cast<float>(value)));
  file_->write(events::record(steps, events::bytes_field(5, summary)));
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_LOOP_TENSORBOARD_INL_HPP

// ---- lockstep/loop/windows-inl.hpp
#ifndef LOCKSTEP_LOOP_WINDOWS_INL_HPP
#define LOCKSTEP_LOOP_WINDOWS_INL_HPP
// How the ranks agree on the end of a pass.

#include <algorithm>
#include <limits>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

LOCKSTEP_INLINE PassEnd::PassEnd(Runner& runner, PassLength length) : runner_(&runner), exact_(length.exact) {
  runner.enter("trainer.windows()");
  if (!length.batches) return;
  const auto all = runner.gather(*length.batches, "the start of windows()");
  longest_ = *std::max_element(all.begin(), all.end());
}

LOCKSTEP_INLINE std::size_t PassEnd::windows() const { return divide_up(longest_.value_or(0), runner_->window_size()); }

LOCKSTEP_INLINE bool PassEnd::goes_on(bool has_batch) {
  given_ += std::min(runner_->window_size(), std::numeric_limits<std::int64_t>::max() - given_);
  if (exact_ || promised_-- > 0) return true;
  runner_->enter("trainer.windows()");
  promised_ = runner_->steps_to_meeting() - 1;
  return runner_->any(has_batch, "the check of windows() for more batches");
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_LOOP_WINDOWS_INL_HPP

// ---- lockstep/optim/muon-inl.hpp
#ifndef LOCKSTEP_OPTIM_MUON_INL_HPP
#define LOCKSTEP_OPTIM_MUON_INL_HPP
// Muon's update, options and state.

#include <torch/serialize/archive.h>

#include <algorithm>
#include <array>
#include <cmath>

// ---- lockstep/optim/options.hpp
#ifndef LOCKSTEP_OPTIM_OPTIONS_HPP
#define LOCKSTEP_OPTIM_OPTIONS_HPP
// The options of LibTorch's optimizers, as named numbers.

#include <c10/util/FunctionRef.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

using OptionVisitor = c10::function_ref<void(const char*, double&)>;

inline void visit_flag(const char* name, bool& flag, OptionVisitor visit) {
  double number = flag ? 1 : 0;
  visit(name, number);
  flag = number != 0;
}

template <class AdamOptions>
void visit_adam_options(AdamOptions& adam, OptionVisitor visit) {
  visit("lr", adam.lr());
  visit("weight_decay", adam.weight_decay());
  visit("beta1", std::get<0>(adam.betas()));
  visit("beta2", std::get<1>(adam.betas()));
  visit_flag("amsgrad", adam.amsgrad(), visit);
  visit("eps", adam.eps());
}

/// Calls `visit(name, value)` for each option, and keeps what it leaves there. Returns false, having visited nothing,
/// for options of a type that is not LibTorch's.
inline bool visit_known_options(torch::optim::OptimizerOptions& options, OptionVisitor visit) {
  if (auto* adamw = dynamic_cast<torch::optim::AdamWOptions*>(&options)) {
    visit_adam_options(*adamw, visit);
  } else if (auto* adam = dynamic_cast<torch::optim::AdamOptions*>(&options)) {
    visit_adam_options(*adam, visit);
  } else if (auto* sgd = dynamic_cast<torch::optim::SGDOptions*>(&options)) {
    visit("lr", sgd->lr());
    visit("weight_decay", sgd->weight_decay());
    visit("momentum", sgd->momentum());
    visit("dampening", sgd->dampening());
    visit_flag("nesterov", sgd->nesterov(), visit);
  } else if (auto* rmsprop = dynamic_cast<torch::optim::RMSpropOptions*>(&options)) {
    visit("lr", rmsprop->lr());
    visit("weight_decay", rmsprop->weight_decay());
    visit("alpha", rmsprop->alpha());
    visit("eps", rmsprop->eps());
    visit("momentum", rmsprop->momentum());
    visit_flag("centered", rmsprop->centered(), visit);
  } else if (auto* adagrad = dynamic_cast<torch::optim::AdagradOptions*>(&options)) {
    visit("lr", adagrad->lr());
    visit("weight_decay", adagrad->weight_decay());
    visit("lr_decay", adagrad->lr_decay());
    visit("initial_accumulator_value", adagrad->initial_accumulator_value());
    visit("eps", adagrad->eps());
  } else {
    return false;
  }
  return true;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_OPTIONS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

struct MuonState final : torch::optim::OptimizerParamState {
  std::unique_ptr<OptimizerParamState> clone() const override {
    return std::unique_ptr<OptimizerParamState>(new MuonState(*this));
  }
  at::Tensor momentum_buffer;
};

/// Checkpoints hold the position in this list.
inline constexpr std::array muon_adjustments{"original", "match_rms_adamw", "spectral_unclamped"};

inline std::size_t muon_adjustment(const MuonOptions& options) {
  for (std::size_t i = 0; i < muon_adjustments.size(); ++i) {
    if (options.adjust_lr_fn() == muon_adjustments[i]) return i;
  }
  fail({"Muon's adjust_lr_fn is '", options.adjust_lr_fn(),
        "', but must be original, match_rms_adamw or spectral_unclamped"});
}

inline void visit_muon_options(MuonOptions& options, OptionVisitor visit) {
  visit("lr", options.lr());
  visit("weight_decay", options.weight_decay());
  visit("momentum", options.momentum());
  visit_flag("nesterov", options.nesterov(), visit);
  visit("ns_a", std::get<0>(options.ns_coefficients()));
  visit("ns_b", std::get<1>(options.ns_coefficients()));
  visit("ns_c", std::get<2>(options.ns_coefficients()));
  visit("eps", options.eps());
  auto steps = static_cast<double>(options.ns_steps());
  visit("ns_steps", steps);
  auto adjustment = static_cast<double>(muon_adjustment(options));
  visit("adjust_lr_fn", adjustment);
  if (!(steps >= 0 && steps < 100)) fail({"Muon's ns_steps is ", steps, ", but must be from 0 to 99"});
  if (!(adjustment >= 0 && adjustment < muon_adjustments.size())) fail({"Muon has no adjust_lr_fn ", adjustment});
  options.ns_steps(static_cast<std::int64_t>(steps));
  options.adjust_lr_fn(muon_adjustments[static_cast<std::size_t>(adjustment)]);
}

inline void require_matrix(const at::Tensor& parameter) {
  if (parameter.dim() == 2 && !parameter.is_complex()) return;
  fail({"Muon updates real matrices, but holds ", shape_of(parameter),
        "; give that to another optimizer, and pass both as ls::optimizers(a, b)"});
}

/// A matrix with the same singular vectors, and singular values near 1. Every intermediate is rounded to bf16.
inline at::Tensor orthogonalised(const at::Tensor& matrix, const MuonOptions& options) {
  // Most CPUs multiply bf16 matrices many times slower than the same values in 32 bits.
  const at::ScalarType working_type = matrix.is_cpu() ? at::kFloat : at::kBFloat16;
  const auto rounded = [&](const at::Tensor& values) { return values.to(at::kBFloat16).to(working_type); };
  const bool tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = (tall ? matrix.t() : matrix).to(at::kBFloat16);
  x = rounded(x / x.norm().clamp_min(options.eps()));
  const auto& [a, b, c] = options.ns_coefficients();
  for (std::int64_t step = 0; step < options.ns_steps(); ++step) {
    const at::Tensor gram = rounded(x.mm(x.t()));
    x = rounded(at::addmm(x, rounded(at::addmm(gram, gram, gram, b, c)), x, a));
  }
  return tall ? x.t() : x;
}

inline double adjusted_rate(const at::Tensor& matrix, const MuonOptions& options) {
  const auto rows = static_cast<double>(matrix.size(0)), columns = static_cast<double>(matrix.size(1));
  const std::array<double, muon_adjustments.size()> factors{
      std::sqrt(std::max(1.0, rows / columns)), 0.2 * std::sqrt(std::max(rows, columns)), std::sqrt(rows / columns)};
  return options.lr() * factors[muon_adjustment(options)];
}

}  // namespace detail

LOCKSTEP_INLINE std::unique_ptr<torch::optim::OptimizerOptions> MuonOptions::clone() const {
  return std::unique_ptr<OptimizerOptions>(new MuonOptions(*this));
}

LOCKSTEP_INLINE void MuonOptions::serialize(torch::serialize::InputArchive& archive) {
  detail::visit_muon_options(*this, [&](const char* name, double& value) {
    c10::IValue saved;
    archive.read(name, saved);
    value = saved.toDouble();
  });
}

LOCKSTEP_INLINE void MuonOptions::serialize(torch::serialize::OutputArchive& archive) const {
  MuonOptions copy = *this;
  detail::visit_muon_options(copy, [&](const char* name, double& value) { archive.write(name, c10::IValue(value)); });
}

LOCKSTEP_INLINE Muon::Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups, const MuonOptions& defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), defaults.clone()) {
  for (const torch::optim::OptimizerParamGroup& group : groups) add_param_group(group);
}

LOCKSTEP_INLINE Muon::Muon(std::vector<at::Tensor> parameters, const MuonOptions& defaults)
    : Optimizer(std::move(parameters), defaults.clone()) {
  check_groups();
}

LOCKSTEP_INLINE void Muon::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  Optimizer::add_param_group(group.params());
  if (group.has_options()) param_groups_.back().set_options(group.options().clone());
  check_groups();
}

LOCKSTEP_INLINE at::Tensor Muon::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode grad_mode(true);
    loss = closure();
  }
  std::vector<Update> updates;
  ska::flat_hash_set<const void*> seen;  // `parameters()` lists a tied weight twice.
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    for (const at::Tensor& parameter : param_groups_[group].params()) {
      if (!parameter.grad().defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
      if (parameter.grad().layout() != at::kStrided) detail::fail({"Muon takes no sparse gradient"});
      updates.push_back({parameter, group, parameter, parameter.grad()});
    }
  }
  apply(updates);
  return loss;
}

LOCKSTEP_INLINE void Muon::apply(const std::vector<Update>& updates) {
  const detail::PlainMath plain;
  check_groups();
  for (const Update& update : updates) {
    if (update.weight.numel() == 0) continue;
    const MuonOptions& options = options_of(update.group);
    if (state_of(update.parameter).empty())
      set_state(update.parameter, {{"momentum_buffer", at::zeros(update.weight.sizes(), update.weight.options())}});
    const at::Tensor momentum = state_of(update.parameter).at("momentum_buffer").toTensor();
    momentum.lerp_(update.gradient, 1 - options.momentum());
    // One order in memory, because the products' rounding depends on it, and a resumed run must not.
    const at::Tensor direction =
        (options.nesterov() ? update.gradient.lerp(momentum, options.momentum()) : momentum).contiguous();
    update.weight.mul_(1 - options.lr() * options.weight_decay());
    update.weight.add_(detail::orthogonalised(direction, options), -detail::adjusted_rate(update.weight, options));
  }
}

LOCKSTEP_INLINE void Muon::visit_options(std::size_t group, c10::function_ref<void(const char*, double&)> visit) {
  detail::visit_muon_options(options_of(group), visit);
}

LOCKSTEP_INLINE Values Muon::state_of(const at::Tensor& parameter) const {
  const auto found = state_.find(parameter.unsafeGetTensorImpl());
  if (found == state_.end()) return {};
  return {{"momentum_buffer", static_cast<const detail::MuonState&>(*found->second).momentum_buffer}};
}

LOCKSTEP_INLINE void Muon::set_state(const at::Tensor& parameter, const Values& values) {
  if (values.empty()) {
    state_.erase(parameter.unsafeGetTensorImpl());
    return;
  }
  detail::MuonState state;
  state.momentum_buffer = values.at("momentum_buffer").toTensor();
  state_[parameter.unsafeGetTensorImpl()] = state.clone();
}

// As LibTorch's optimizers do, these two match state with parameters by position.

LOCKSTEP_INLINE void Muon::save(torch::serialize::OutputArchive& archive) const {
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    torch::serialize::OutputArchive part(archive.compilation_unit());
    param_groups_[group].options().serialize(part);
    const Tensors& parameters = param_groups_[group].params();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      for (const auto& [field, value] : state_of(parameters[i])) part.write(detail::text({field, "/", i}), value);
    }
    archive.write(detail::text({"group/", group}), part);
  }
}

LOCKSTEP_INLINE void Muon::load(torch::serialize::InputArchive& archive) {
  if (archive.keys().size() != param_groups_.size())
    detail::fail({"the saved Muon has ", archive.keys().size(), " parameter groups, not ", param_groups_.size()});
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    torch::serialize::InputArchive part;
    archive.read(detail::text({"group/", group}), part);
    options_of(group).serialize(part);
    const Tensors& parameters = param_groups_[group].params();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue saved;
      Values values;
      if (part.try_read(detail::text({"momentum_buffer/", i}), saved))
        values["momentum_buffer"] = saved.toTensor().to(parameters[i].device());
      set_state(parameters[i], values);
    }
  }
}

LOCKSTEP_INLINE MuonOptions& Muon::options_of(std::size_t group) {
  auto* const options = dynamic_cast<MuonOptions*>(&param_groups_[group].options());
  if (!options) detail::fail({"group ", group, " of Muon has options of another optimizer; give it ls::MuonOptions"});
  return *options;
}

LOCKSTEP_INLINE void Muon::check_groups() {
  for (std::size_t group = 0; group < param_groups_.size(); ++group) {
    detail::visit_muon_options(options_of(group), [](const char* name, double& value) {
      const bool signed_option = std::string_view(name).starts_with("ns_");
      if (std::isfinite(value) && (value >= 0 || signed_option)) return;
      detail::fail({"Muon's ", name, " is ", value, ", but must be finite", signed_option ? "" : " and not negative"});
    });
    for (const at::Tensor& parameter : param_groups_[group].params()) detail::require_matrix(parameter);
  }
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_OPTIM_MUON_INL_HPP

// ---- lockstep/recipes/recompute-inl.hpp
#ifndef LOCKSTEP_RECIPES_RECOMPUTE_INL_HPP
#define LOCKSTEP_RECIPES_RECOMPUTE_INL_HPP
// The autograd node that stands for a forward whose graph has been dropped.

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>

// ---- lockstep/compat/graph_slice.hpp
#ifndef LOCKSTEP_COMPAT_GRAPH_SLICE_HPP
#define LOCKSTEP_COMPAT_GRAPH_SLICE_HPP
// The part of autograd's graph that one stretch of code has made, and a backward through that part alone.

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <limits>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The nodes that this thread makes after the constructor. Leaves are never among them.
class GraphSlice {
 public:
  using Edge = torch::autograd::Edge;

  /// Where an edge that leaves the slice ends. It holds nothing of the slice.
  struct Target {
    Edge edge;
    Edge origin;  // The same, but past a cast of a leaf, so that it is equal in every run of the code.
  };

  /// Autocast casts a weight once for all its uses, whose gradients then add up before they are cast back. With
  /// `without_casts`, such a cast counts as outside, so that it stays shared.
  explicit GraphSlice(bool without_casts) : without_casts_(without_casts) {}

  bool made(const at::Tensor& tensor) const { return tensor.defined() && tensor.grad_fn() && has(*tensor.grad_fn()); }

  /// Finds every edge that leaves the slice on the way from `roots`, in the order in which autograd would add their
  /// gradients. The roots must outlive any call of `backward`.
  std::vector<Target> find_exits(const std::vector<at::Tensor>& roots) {
    std::vector<Node*> nodes;
    ska::flat_hash_set<const void*> seen;
    for (const at::Tensor& root : roots) {
      if (made(root) && seen.insert(root.grad_fn().get()).second) nodes.push_back(root.grad_fn().get());
    }
    for (std::size_t next = 0; next < nodes.size(); ++next) {
      for (const Edge& edge : nodes[next]->next_edges()) {
        if (edge.is_valid() && has(*edge.function) && seen.insert(edge.function.get()).second)
          nodes.push_back(edge.function.get());
      }
    }
    std::sort(nodes.begin(), nodes.end(), [](Node* a, Node* b) { return a->sequence_nr() > b->sequence_nr(); });

    std::vector<Target> targets;
    for (Node* node : nodes) {
      for (std::size_t index = 0; index < node->num_outputs(); ++index) {
        const Edge& edge = node->next_edge(index);
        if (!edge.is_valid() || has(*edge.function)) continue;
        exits_.push_back({node, index, edge});
        targets.push_back({edge, is_shared_cast(*edge.function) ? edge.function->next_edge(0) : edge});
      }
    }
    return targets;
  }

  /// The gradient that leaves by each of the exits numbered in `wanted`. Nothing outside the slice runs, not even a
  /// hook. If gradient mode is on, the results can be differentiated again.
  std::vector<at::Tensor> backward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients,
                                   const std::vector<std::size_t>& wanted) const {
    std::vector<at::Tensor> stand_ins;
    for (const std::size_t exit : wanted) {
      const Edge& target = exits_[exit].target;
      const auto& metadata = target.function->input_metadata(target.input_nr);
      const at::Tensor element = at::empty({}, metadata.options().layout(at::kStrided));
      stand_ins.push_back(without_history(element.expand_symint(metadata.shape_as_dim_vector())));
    }
    const auto reconnect = c10::make_scope_exit([&] {
      for (const Exit& exit : exits_) exit.lead_to(exit.target);
    });
    Sink* const sink = wanted.empty() ? nullptr : &attach_node<Sink>({}, stand_ins);
    for (const Exit& exit : exits_) exit.lead_to({});
    for (std::size_t i = 0; i < wanted.size(); ++i) exits_[wanted[i]].lead_to(edge_of(stand_ins[i]));

    const bool again = at::GradMode::is_enabled();
    WithoutCycleWarning handler;
    const c10::WarningUtils::WarningHandlerGuard filtered(&handler);
    if (!roots.empty()) torch::autograd::backward(roots, gradients, /*retain_graph=*/again, /*create_graph=*/again);
    std::vector<at::Tensor> results = sink ? std::move(sink->received) : std::vector<at::Tensor>();
    results.resize(wanted.size());
    return results;
  }

  static Edge edge_of(const at::Tensor& tensor) {
    return tensor.defined() ? torch::autograd::impl::gradient_edge(tensor) : Edge();
  }

 private:
  using Node = torch::autograd::Node;

  struct Exit {
    Node* node;
    std::size_t index;
    Edge target;

    void lead_to(const Edge& edge) const {
      node->next_edges()[index] = edge;
      // An operation in place on a view wraps its own node, and checks that the two agree.
      auto* const wrapper = dynamic_cast<torch::autograd::CopySlices*>(node);
      if (wrapper && wrapper->fn && index > 0) wrapper->fn->next_edges()[index] = edge;
    }
  };

  struct Sink final : CustomNode {
    std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients, bool) override {
      received = std::move(gradients);
      return {};
    }
    std::vector<at::Tensor> received;
  };

  /// With create_graph, backward warns of a cycle between a leaf and its gradient, but ours reaches no leaf.
  struct WithoutCycleWarning final : c10::WarningHandler {
    void process(const c10::Warning& warning) override {
      if (!warning.msg().starts_with("Using backward() with create_graph")) next->process(warning);
    }
    c10::WarningHandler* next = c10::WarningUtils::get_warning_handler();
  };

  static bool is_leaf(const Node& node) { return node.sequence_nr() == std::numeric_limits<std::uint64_t>::max(); }

  bool is_shared_cast(const Node& node) const {
    return without_casts_ && node.num_outputs() == 1 && node.next_edge(0).is_valid() &&
           is_leaf(*node.next_edge(0).function) && node.name() == "ToCopyBackward0";
  }

  bool has(const Node& node) const {
    return node.thread_id() == thread_ && node.sequence_nr() >= first_ && !is_leaf(node) && !is_shared_cast(node);
  }

  bool without_casts_;
  std::uint64_t first_ = at::sequence_number::peek();
  std::uint64_t thread_ = at::RecordFunction::currentThreadId();
  std::vector<Exit> exits_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_GRAPH_SLICE_HPP

// ---- lockstep/recipes/forward_start.hpp
#ifndef LOCKSTEP_RECIPES_FORWARD_START_HPP
#define LOCKSTEP_RECIPES_FORWARD_START_HPP
// The state from which a forward started, so that it can be run again from there.

#include <algorithm>
#include <vector>

// ---- lockstep/compat/operator_watch.hpp
#ifndef LOCKSTEP_COMPAT_OPERATOR_WATCH_HPP
#define LOCKSTEP_COMPAT_OPERATOR_WATCH_HPP
// Seeing what arbitrary code does to tensors, through the callbacks that LibTorch keeps for its profiler.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// `RecordFunction::inputs()`. In a program without NDEBUG, that asserts a flag which a release build of LibTorch never
/// sets. An explicit instantiation may name the private member instead.
inline c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call);
template <auto Member>
struct ArgumentAccess {
  friend c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call) { return call.*Member; }
};
template struct ArgumentAccess<&at::RecordFunction::inputs_>;

/// While it lives, it tells a listener of the operators that this thread calls. Watches may nest.
class OperatorWatch : Immovable {
 public:
  struct Listener {
    virtual ~Listener() = default;
    /// Before an operator writes to a tensor that is older than the watch, and needs no gradient.
    virtual void before_write(const at::Tensor& tensor) = 0;
    /// Before an operator works on a device other than the CPU.
    virtual void before_use(at::Device device) = 0;
  };

  explicit OperatorWatch(Listener& listener)
      : listener_(listener),
        outer_(std::exchange(innermost(), this)),
        handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {}
  ~OperatorWatch() {
    at::removeCallback(handle_);
    innermost() = outer_;
  }

 private:
  static OperatorWatch*& innermost() {
    static thread_local OperatorWatch* watch = nullptr;
    return watch;
  }

  static const void* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

  static void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage()) visit(value.toTensor());
    if (!value.isTensorList()) return;
    for (const c10::IValue& each : value.toListRef()) for_each_tensor(each, visit);
  }

  /// The schemas of the norms do not say that they write their running statistics.
  static bool is_written(const c10::Argument& argument) {
    return (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
  }

  // Operators that other operators call are passed over.
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    if (innermost() && innermost()->depth_++ == 0) innermost()->look_at_arguments(call);
    return nullptr;
  }
  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    if (innermost() && --innermost()->depth_ == 0) innermost()->look_at_results(call);
  }

  void look_at_arguments(const at::RecordFunction& call) {
    argument_storages_.clear();
    const c10::ArrayRef<const c10::IValue> values = arguments_of(call);
    std::vector<bool> written;  // Filled only if needed, since it copies the schema.
    const auto writes = [&](std::size_t position) {
      if (written.empty()) {
        if (const auto schema = call.operator_schema()) {
          for (const c10::Argument& argument : schema->arguments()) written.push_back(is_written(argument));
        }
        written.resize(values.size());
      }
      return static_cast<bool>(written[position]);
    };
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (values[i].isDevice()) note_device(values[i].toDevice());
      for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        argument_storages_.push_back(storage_of(tensor));
        note_device(tensor.device());
        // Memory that no tensor owns, as with from_blob, may be gone when the listener comes back to it.
        if (tensor.requires_grad() || !tensor.storage().data_ptr().get_context()) return;
        for (OperatorWatch* watch = this; watch; watch = watch->outer_) {
          if (watch->new_storages_.count(storage_of(tensor)) == 0 && writes(i)) watch->listener_.before_write(tensor);
        }
      });
    }
  }

  void look_at_results(const at::RecordFunction& call) {
    for (const c10::IValue& value : call.outputs()) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (std::count(argument_storages_.begin(), argument_storages_.end(), storage_of(tensor)) > 0) return;
        for (OperatorWatch* watch = this; watch; watch = watch->outer_) watch->new_storages_.insert(storage_of(tensor));
      });
    }
  }

  void note_device(at::Device device) {
    if (device.is_cpu() || device.is_meta()) return;
    for (OperatorWatch* watch = this; watch; watch = watch->outer_) watch->listener_.before_use(device);
  }

  Listener& listener_;
  OperatorWatch* outer_;
  at::RecordFunctionGuard enabled_;
  at::CallbackHandle handle_;
  int depth_ = 0;
  std::vector<const void*> argument_storages_;  // Of the operator that is running.
  ska::flat_hash_set<const void*> new_storages_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_OPERATOR_WATCH_HPP

// ---- lockstep/step/generators.hpp
#ifndef LOCKSTEP_STEP_GENERATORS_HPP
#define LOCKSTEP_STEP_GENERATORS_HPP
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

  Values save() const {
    Values values{{"cpu", cpu}};
    if (gpu.defined()) values["gpu"] = gpu;
    return values;
  }

  static Generators load(const Values& values) {
    return {values.at("cpu").toTensor(), values.contains("gpu") ? values.at("gpu").toTensor() : at::Tensor()};
  }

  void write(at::Device device) const {
    if (cpu.defined()) set_generator_state(at::kCPU, cpu);
    if (gpu.defined() && !device.is_cpu()) set_generator_state(device, gpu);
  }
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_GENERATORS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The default generators, and the old values of the buffers that the forward changes in place. A function may use any
/// module, so they are found by listening to its operators.
class ForwardStart final : public OperatorWatch::Listener {
 public:
  ForwardStart() { add_device(at::kCPU); }

  void before_write(const at::Tensor& tensor) override {
    for (const at::Tensor& known : buffers_) {
      if (known.is_same(tensor)) return;
    }
    const PlainMath plain;
    buffers_.push_back(tensor);
    values_.push_back(tensor.clone());
  }

  void before_use(at::Device device) override {
    if (std::count(devices_.begin(), devices_.end(), device) == 0) add_device(device);
  }

  std::size_t buffers_written() const { return buffers_.size(); }

  /// The same generators and buffers, as they are now.
  ForwardStart present() const {
    ForwardStart now;
    for (const at::Device device : devices_) now.before_use(device);
    for (const at::Tensor& buffer : buffers_) now.before_write(buffer);
    return now;
  }

  /// Last to first, since two of them may be one thing under two names. Autograd does not count it as a change.
  void restore() const {
    const PlainMath plain;
    for (std::size_t i = devices_.size(); i-- > 0;) set_generator_state(devices_[i], generators_[i]);
    for (std::size_t i = buffers_.size(); i-- > 0;) {
      if (buffers_[i].sizes() == values_[i].sizes()) overwrite(buffers_[i].variable_data(), values_[i]);
    }
  }

 private:
  void add_device(at::Device device) {
    devices_.push_back(device);
    generators_.push_back(generator_state(device));
  }

  std::vector<at::Device> devices_;
  Tensors generators_;  // By device.
  Tensors buffers_;
  Tensors values_;  // By buffer.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_RECIPES_FORWARD_START_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline Tensors run_watched(ForwardStart& start, c10::function_ref<Tensors()> forward) {
  const OperatorWatch watch(start);
  return forward();
}

/// All that it takes to run a forward again and to differentiate it.
struct Replay {
  /// A gradient for each of `targets`, from one for each of `tracked`.
  Tensors backward(const Tensors& gradients) const {
    refuse_changed_inputs();
    JointPass* const joint = joint_pass();
    JointPass* const threads_own = std::exchange(JointPass::on_this_thread(), joint);
    const at::Tensor token = joint ? joint->token : at::Tensor();
    const ForwardStart present = start.present();
    // Only after backward, which may read a buffer as the forward left it.
    const auto leave_no_trace = c10::make_scope_exit([&] {
      present.restore();
      JointPass::on_this_thread() = threads_own;
      if (joint && !at::GradMode::is_enabled()) joint->token = token;
    });

    GraphSlice slice(autocast);
    Tensors outputs = run_again();
    Tensors reached, roots, seeds;
    for (std::size_t i = 0; i < tracked.size(); ++i) {
      if (tracked[i] >= outputs.size() || !slice.made(outputs[tracked[i]])) refuse_difference("gave other outputs");
      reached.push_back(outputs[tracked[i]]);
      if (!gradients[i].defined()) continue;
      roots.push_back(reached.back());
      seeds.push_back(gradients[i]);
    }
    if (joint && slice.made(joint->token)) {
      reached.push_back(roots.emplace_back(joint->token));
      seeds.push_back(at::zeros({}));
    }
    return slice.backward(roots, seeds, match(slice.find_exits(reached)));
  }

  void refuse_changed_inputs() const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (change_count(inputs[i]) == input_changes[i]) continue;
      fail({"an input of ls::recompute, ", shape_of(inputs[i]),
            ", was changed in place, and backward needs it as it was; change a clone"});
    }
  }

  /// Null unless the forward exchanged tensors with other ranks in a loss.
  JointPass* joint_pass() const {
    if (!job) return nullptr;
    if (job->joint_pass && job->joint_pass->number() == pass_number) return job->joint_pass;
    fail({"backward reached a result of ls::recompute that another pass made; detach it"});
  }

  std::function<Tensors()> forward;
  at::ThreadLocalState modes;  // Autocast and gradient mode among them.
  bool autocast = at::autocast::is_autocast_enabled(at::kCPU) || at::autocast::is_autocast_enabled(at::kCUDA);
  ForwardStart start;
  Tensors inputs;
  std::vector<std::int64_t> input_changes;
  std::vector<std::size_t> tracked;  // The outputs that have a gradient.
  std::vector<GraphSlice::Target> targets;
  Job* job = nullptr;
  std::int64_t pass_number = 0;

 private:
  [[noreturn]] static void refuse_difference(const char* what) {
    fail({"the function of ls::recompute ", what,
          " when backward ran it again; it must do the same each time, so capture by value whatever changes"});
  }

  Tensors run_again() const {
    start.restore();
    const at::ThreadLocalStateGuard as_at_first(modes);
    const auto forget_casts = c10::make_scope_exit([] { at::autocast::clear_cache(); });
    ForwardStart second;
    Tensors outputs = run_watched(second, forward);
    if (second.buffers_written() != start.buffers_written()) refuse_difference("changed other buffers");
    return outputs;
  }

  /// Which of the new exits stands for each target. There are more of them if parameters have thawed meanwhile.
  std::vector<std::size_t> match(const std::vector<GraphSlice::Target>& exits) const {
    std::vector<std::size_t> found;
    for (std::size_t exit = 0; exit < exits.size() && found.size() < targets.size(); ++exit) {
      if (exits[exit].origin == targets[found.size()].origin) found.push_back(exit);
    }
    if (found.size() < targets.size()) refuse_difference("used other tensors");
    return found;
  }
};

/// It has an edge for each one that left the dropped graph, in the order in which that graph would have used them. So
/// each parameter's gradient is accumulated once, and from the same terms in the same order. The last edge and the last
/// output are for the tokens of a joint pass.
struct RecomputeNode final : CustomNode {
  Tensors backward(Tensors gradients, bool keep) override {
    if (!replay) fail({"backward ran twice through ls::recompute; pass retain_graph to the first"});
    const std::shared_ptr<Replay> held = keep ? replay : std::exchange(replay, nullptr);
    JointPass* const joint = held->joint_pass();
    // As with an exchange: a backward of the loss's own leaves nothing of the chain to run.
    if (!keep && joint && joint->token.defined() && joint->token.grad_fn().get() == this) joint->token.reset();
    // Other ranks may be waiting for this one's part in an exchange.
    bool needed = joint != nullptr;
    for (const at::Tensor& gradient : gradients) needed = needed || gradient.defined();
    Tensors results = needed ? held->backward(gradients) : Tensors();
    results.resize(num_outputs());
    return results;
  }

  std::shared_ptr<Replay> replay;
};

LOCKSTEP_INLINE Tensors run_without_activations(const Tensors& inputs, c10::function_ref<Tensors()> first,
                                                std::function<Tensors()> again) {
  const auto replay = std::make_shared<Replay>();
  replay->forward = std::move(again);
  for (const at::Tensor& input : inputs) {
    if (!input.defined()) continue;
    GraphSlice::edge_of(input);  // A view may make its node only when asked, and that must not count as new.
    replay->inputs.push_back(input);
    replay->input_changes.push_back(change_count(input));
  }
  JointPass* const joint = JointPass::on_this_thread();
  const std::int64_t exchanges_before = joint ? joint->exchanges : 0;
  const GraphSlice::Edge token_before = GraphSlice::edge_of(joint ? joint->token : at::Tensor());

  GraphSlice slice(replay->autocast);
  Tensors outputs = run_watched(replay->start, first);
  const bool exchanged = joint && joint->exchanges != exchanges_before;

  Tensors roots, fresh;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!slice.made(outputs[i])) continue;
    replay->tracked.push_back(i);
    roots.push_back(outputs[i]);
    outputs[i] = fresh.emplace_back(without_history(outputs[i]));
  }
  if (fresh.empty() && !exchanged) return outputs;
  replay->refuse_changed_inputs();
  if (exchanged) {
    replay->job = &joint->group().job();
    replay->pass_number = joint->number();
    roots.push_back(std::exchange(joint->token, fresh.emplace_back(at::zeros({}))));
  }

  torch::autograd::edge_list edges;
  for (const GraphSlice::Target& target : slice.find_exits(roots)) {
    if (target.edge == token_before) continue;
    replay->targets.push_back(target);
    edges.push_back(target.edge);
  }
  if (exchanged) edges.push_back(token_before);
  RecomputeNode& node = attach_node<RecomputeNode>({}, fresh);
  node.set_next_edges(std::move(edges));
  node.replay = replay;
  return outputs;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_RECIPES_RECOMPUTE_INL_HPP

// ---- lockstep/recipes/sync_batch_norm-inl.hpp
#ifndef LOCKSTEP_RECIPES_SYNC_BATCH_NORM_INL_HPP
#define LOCKSTEP_RECIPES_SYNC_BATCH_NORM_INL_HPP
// SyncBatchNorm, from differentiable operations around one sum across the ranks.

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  check_shape(input);
  if (!is_training()) {
    return at::batch_norm(input, weight, bias, running_mean, running_var, /*training=*/!options.track_running_stats(),
                          /*momentum=*/0, options.eps(), at::globalContext().userEnabledCuDNN());
  }
  const char* const what = "SyncBatchNorm";
  const detail::Communicator& ranks = detail::exchanging_ranks(*job_, what);
  const std::int64_t channels = input.size(1);
  std::vector<std::int64_t> other_dims{0}, per_channel(input.dim(), 1);
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) other_dims.push_back(dim);
  per_channel[1] = channels;

  const at::Tensor x = input.to(detail::widened(input.scalar_type()));
  const double own_count = static_cast<double>(x.numel()) / static_cast<double>(channels);
  const at::Tensor own_mean = x.sum(other_dims) / std::max(own_count, 1.0);
  const at::Tensor centred = x - own_mean.view(per_channel);

  // Each rank fills a row of the table. Squares about its own mean lose no digits to a large mean (Chan et al., 1979).
  const at::Tensor own_row = at::cat({own_mean.to(at::kDouble), centred.square().sum(other_dims).to(at::kDouble),
                                      at::full({1}, own_count, x.options().dtype(at::kDouble))});
  std::vector<double> total{own_count};
  const at::Tensor table = detail::sum_across_ranks(
      *job_, at::constant_pad_nd(own_row.unsqueeze(0), {0, 0, ranks.rank(), ranks.size() - 1 - ranks.rank()}), total,
      what);
  const double count = total[0];
  if (count == 1) detail::fail({what, " needs more than one value for each channel in training, but all ranks have 1"});

  const std::vector<at::Tensor> columns = table.split(channels, 1);
  const at::Tensor &means = columns[0], &squares = columns[1], &counts = columns[2];
  const at::Tensor mean = (counts * means).sum(0) / std::max(count, 1.0);
  const at::Tensor variance = (squares + counts * (means - mean).square()).sum(0) / std::max(count, 1.0);
  if (options.track_running_stats()) track(mean, variance, count);

  at::Tensor scale = (variance + options.eps()).rsqrt();
  if (weight.defined()) scale = scale * weight;
  at::Tensor shift = (own_mean - mean) * scale;
  if (bias.defined()) shift = shift + bias;
  const auto like_x = [&](const at::Tensor& values) { return values.to(x.scalar_type()).view(per_channel); };
  return (centred * like_x(scale) + like_x(shift)).to(input.scalar_type());
}

LOCKSTEP_INLINE void SyncBatchNormImpl::check_shape(const at::Tensor& input) const {
  if (input.dim() >= 2 && input.dim() <= 5 && input.size(1) == options.num_features() && input.is_floating_point())
    return;
  detail::fail({"SyncBatchNorm needs real numbers in 2 to 5 dimensions, the second of ", options.num_features(),
                " channels, but got ", detail::shape_of(input)});
}

LOCKSTEP_INLINE void SyncBatchNormImpl::track(const at::Tensor& mean, const at::Tensor& variance, double count) {
  const at::NoGradGuard no_grad;
  num_batches_tracked.add_(1);
  if (count == 0) return;
  const std::optional<double> momentum = options.momentum();
  const double share = momentum ? *momentum : 1 / num_batches_tracked.item<double>();
  running_mean.copy_(running_mean.to(at::kDouble).lerp(mean, share));
  running_var.copy_(running_var.to(at::kDouble).lerp(variance * (count / (count - 1)), share));
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_RECIPES_SYNC_BATCH_NORM_INL_HPP

// ---- lockstep/step/capture-inl.hpp
#ifndef LOCKSTEP_STEP_CAPTURE_INL_HPP
#define LOCKSTEP_STEP_CAPTURE_INL_HPP
// Decides for each pass whether it runs plainly, is recorded, or is replayed.

#include <array>
#include <memory>
#include <vector>

// ---- lockstep/compat/autograd_history.hpp
#ifndef LOCKSTEP_COMPAT_AUTOGRAD_HISTORY_HPP
#define LOCKSTEP_COMPAT_AUTOGRAD_HISTORY_HPP
// What a backward would reach.

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

struct History {
  std::vector<at::Tensor> leaves;  // Each once.
  bool recomputes = false;         // Whether a node runs a forward again, as `recompute`'s does.
};

[[gnu::cold]] inline History history_of(const at::Tensor& root) {
  History history;
  ska::flat_hash_set<const void*> seen;
  torch::autograd::edge_list waiting{torch::autograd::impl::gradient_edge(root)};
  while (!waiting.empty()) {
    const auto node = std::move(waiting.back().function);
    waiting.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()))
      history.leaves.push_back(leaf->variable);
    history.recomputes = history.recomputes || node->name().find("Recompute") != std::string::npos;
    waiting.insert(waiting.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return history;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_AUTOGRAD_HISTORY_HPP

// ---- lockstep/step/pass.hpp
#ifndef LOCKSTEP_STEP_PASS_HPP
#define LOCKSTEP_STEP_PASS_HPP
// A pass: a forward and its backward, under one set of guards. There is no other way to either.

#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <optional>

// ---- lockstep/step/parts.hpp
#ifndef LOCKSTEP_STEP_PARTS_HPP
#define LOCKSTEP_STEP_PARTS_HPP
// The owners that make up a trainer, and what the ops of one step pass on to each other.

// ---- lockstep/step/buffer_sync.hpp
#ifndef LOCKSTEP_STEP_BUFFER_SYNC_HPP
#define LOCKSTEP_STEP_BUFFER_SYNC_HPP
// Keeps the sharing ranks' buffers equal, and sends only those that have changed.

#include <string>
#include <vector>

// ---- lockstep/step/replicas.hpp
#ifndef LOCKSTEP_STEP_REPLICAS_HPP
#define LOCKSTEP_STEP_REPLICAS_HPP
// Making the ranks' tensors equal, and checking that they are.

#include <vector>

// ---- lockstep/gradients/buckets.hpp
#ifndef LOCKSTEP_GRADIENTS_BUCKETS_HPP
#define LOCKSTEP_GRADIENTS_BUCKETS_HPP
// Where gradients live: flat buffers in a fixed order, the same on all ranks.
//
// A bucket has one region for each shard, so that a reduce-scatter hands every rank its own. With parameters a and b
// cut evenly over two ranks, and unsharded:
//
//     flat    | a, first half | b, first half | a, second half | b, second half |
//             |------- rank 0's region -------|-------- rank 1's region --------|
//
//     flat    | a | b |  room for the trailer, in the last bucket
//
// A GPU's kernels want each piece aligned, and even pieces get the same room in every region. What is left is padding.

#include <algorithm>
#include <utility>
#include <vector>

// ---- lockstep/parameters/shard_map.hpp
#ifndef LOCKSTEP_PARAMETERS_SHARD_MAP_HPP
#define LOCKSTEP_PARAMETERS_SHARD_MAP_HPP
// Which rank updates which elements.

#include <algorithm>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A range of a parameter's elements, in logical order.
struct Span {
  std::int64_t begin = 0;
  std::int64_t length = 0;
};

/// Shards depend on names and sizes alone, so they survive freezing, thawing and moving, and a restart.
class ShardMap {
 public:
  /// How one parameter is dealt out. Each optimizer's parameters are balanced among themselves.
  struct Request {
    int optimizer = -1;  // -1 if none holds it yet.
    bool even = true;    // Into a piece for each rank, or else whole to one owner.
  };

  /// One rank updates everything.
  ShardMap() = default;

  [[gnu::cold]] ShardMap(int rank, int ranks, const NamedTensors& parameters, std::vector<Request> requests)
      : rank_(rank), ranks_(ranks), requests_(std::move(requests)), first_(parameters.size()) {
    // By optimizer, those without one last; then the largest first; then by name. The index follows.
    Strings order;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      order.push_back(
          text({hex(static_cast<std::uint64_t>(requests_[i].optimizer)),
                hex(~static_cast<std::uint64_t>(parameters[i].tensor.numel())), parameters[i].name, "\1", i}));
    }
    std::sort(order.begin(), order.end());

    std::vector<std::int64_t> load(ranks);
    std::int64_t next = 0;
    for (const std::string& key : order) {
      const std::size_t i = std::stoull(key.substr(key.rfind('\1') + 1));
      const std::int64_t count = parameters[i].tensor.numel();
      if (requests_[i].even) {
        first_[i] = static_cast<int>(next);
        next = (next + count) % ranks;
      } else {
        first_[i] = static_cast<int>(std::min_element(load.begin(), load.end()) - load.begin());
        load[first_[i]] += count;
      }
    }
  }

  bool sharded() const { return ranks_ > 1; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// Whether ranks hold flat pieces of this parameter.
  bool in_pieces(std::size_t parameter) const { return sharded() && requests_[parameter].even; }

  /// Whether this rank keeps optimizer state for it.
  bool owns(std::size_t parameter) const { return !sharded() || in_pieces(parameter) || first_[parameter] == rank_; }

  std::int64_t length(std::size_t parameter, std::int64_t count, int rank) const {
    if (!sharded()) return count;
    if (!in_pieces(parameter)) return rank == first_[parameter] ? count : 0;
    return count / ranks_ + ((rank - first_[parameter] + ranks_) % ranks_ < count % ranks_ ? 1 : 0);
  }

  Span span(std::size_t parameter, std::int64_t count, int rank) const {
    Span span{.length = length(parameter, count, rank)};
    for (int lower = 0; lower < rank; ++lower) span.begin += length(parameter, count, lower);
    return span;
  }

  Span own(std::size_t parameter, std::int64_t count) const { return span(parameter, count, rank_); }

 private:
  int rank_ = 0;
  int ranks_ = 1;
  std::vector<Request> requests_;
  std::vector<int> first_;  // The owner, or the first of the ranks that take one element of the remainder each.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_PARAMETERS_SHARD_MAP_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The pieces of one parameter that neighbouring ranks hold, all of one length: a row of `view` for each.
struct ShardView {
  std::int64_t begin = 0;
  at::Tensor view;
  bool own = false;

  /// The same elements of a tensor with the parameter's shape. Unless they are all of it, that is contiguous.
  at::Tensor of(const at::Tensor& whole) const {
    if (view.sizes() == whole.sizes()) return whole;
    return alias(whole, begin, view.sizes());
  }
};

/// A trainable parameter's place in the buckets.
struct GradientSlot {
  std::size_t parameter = 0;  // In the registry.
  at::Tensor weight = {};
  std::size_t bucket = 0;
  std::vector<ShardView> views = {};
  Span span = {};            // This rank's elements...
  at::Tensor gradient = {};  // ...and their reduced gradient: flat if the parameter is in pieces, else in its shape.

  bool used = false;         // By this rank during a sweep; after it, by any sharing rank.
  bool filled = false;       // Whether the bucket holds a gradient for it in this round.
  bool arrived = false;      // Whether its hook has run in this backward.
  bool ever_unused = false;  // Whether a step has gone by without it.
  at::Tensor late = {};      // What arrived after the bucket had left.
};

struct Bucket {
  at::Tensor storage;  // `flat`, and the room after it.
  at::Tensor flat;
  at::Tensor region;   // This rank's part of `flat`.
  at::Tensor shard;    // Where its reduced gradient ends up: the region, unless that is needed again before the update.
  at::Tensor padding;  // The indices in `flat` that belong to no parameter, if any.
  std::vector<std::int64_t> bounds;
  std::size_t first = 0;  // Its slots are [first, last).
  std::size_t last = 0;
  std::size_t waiting = 0;  // For how many of them this backward has brought nothing yet.
  bool started = false;     // Whether this round has put anything into it.
};

struct BucketOptions {
  /// There are no buckets: nothing is added up, so a slot takes autograd's tensor as it is.
  bool direct = false;
  /// Several buckets pay only if early ones can leave early.
  bool several = false;
  /// A bucket has memory only while it fills and travels. Its shard stays.
  bool transient = false;
  /// In memory that peers can reach.
  bool shared = false;
  /// Several reductions a sweep.
  bool accumulate = false;
  /// Elements of room after the last bucket.
  std::int64_t spare = 0;

  bool operator==(const BucketOptions&) const = default;
};

inline constexpr std::int64_t bucket_bytes = std::int64_t{25} << 20;
/// Three of these, and a gradient of `bucket_bytes` that autograd has just made, fit in three times `bucket_bytes`.
inline constexpr std::int64_t transient_bucket_bytes = std::int64_t{16} << 20;

inline std::int64_t gradient_bytes(const at::Tensor& weight) {
  return weight.numel() * static_cast<std::int64_t>(c10::elementSize(widened(weight.scalar_type())));
}

class Buckets {
 public:
  BucketOptions options;
  std::vector<GradientSlot> slots;
  std::vector<Bucket> buckets;

  Buckets() = default;

  [[gnu::cold]] Buckets(const NamedTensors& parameters, const ShardMap& shards, const BucketOptions& options)
      : options(options) {
    // Backward mostly runs against the order of registration. Doubles go last, so the trailer has their precision.
    std::vector<bool> placed(parameters.size());
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      for (std::size_t i = parameters.size(); i-- > 0;) {
        const at::Tensor& weight = parameters[i].tensor;
        if (!placed[i] && weight.requires_grad() && widened(weight.scalar_type()) == type)
          add_all_like(i, parameters, shards, placed);
      }
    }
    for (Bucket& bucket : buckets) lay_out(bucket, shards, &bucket == &buckets.back() ? options.spare : 0);
  }

  /// A parameter's whole gradient, as `flat` holds it: a copy if it lies in pieces.
  at::Tensor whole(const GradientSlot& slot) const {
    if (options.direct) return slot.gradient;
    if (slot.views.size() == 1 && slot.views[0].view.is_contiguous())
      return alias(slot.views[0].view, 0, slot.weight.sizes());
    at::Tensor dense = at::empty(slot.weight.sizes(), buckets[slot.bucket].flat.options());
    for (const ShardView& piece : slot.views) piece.of(dense).copy_(piece.view);
    return dense;
  }

  /// Gives a bucket uninitialised memory, if it has none.
  void acquire(const Bucket& bucket) {
    if (has_memory(bucket.storage)) return;
    const bool pooled = is_pooled(bucket);
    if (!pooled) idle_blocks_.clear();
    if (idle_blocks_.empty()) {
      const auto bytes =
          pooled ? transient_bucket_bytes + block_slack : static_cast<std::int64_t>(bucket.storage.nbytes());
      idle_blocks_.push_back(at::empty({bytes}, bucket.storage.options().dtype(at::kByte)));
    }
    swap_memory(bucket.storage, idle_blocks_.back());
    idle_blocks_.pop_back();
  }

  void release(const Bucket& bucket) {
    if (!options.transient || bucket.storage.storage().nbytes() == 0) return;
    const at::Tensor block = at::empty({0}, bucket.storage.options().dtype(at::kByte));
    swap_memory(bucket.storage, block);
    const bool reusable = std::cmp_equal(block.storage().nbytes(), transient_bucket_bytes + block_slack);
    if (is_pooled(bucket) && reusable && idle_blocks_.size() < 2) idle_blocks_.push_back(block);
  }

 private:
  static constexpr std::int64_t block_slack = std::int64_t{1} << 16;  // For padding.

  /// Many buckets pass a few blocks of one size around, since allocating each anew leaves the CPU's heap full of holes.
  bool is_pooled(const Bucket& bucket) const {
    return buckets.size() > 3 && bucket.storage.is_cpu() &&
           std::cmp_less_equal(bucket.storage.nbytes(), transient_bucket_bytes + block_slack);
  }

  /// Fills new buckets with parameter `last`, and the earlier ones of its device, widened type and kind of cut.
  [[gnu::cold]] void add_all_like(std::size_t last, const NamedTensors& parameters, const ShardMap& shards,
                                  std::vector<bool>& placed) {
    const at::Tensor& sample = parameters[last].tensor;
    const std::int64_t limit = options.transient ? transient_bucket_bytes : bucket_bytes;
    std::int64_t bytes = 0;
    for (std::size_t i = last + 1; i-- > 0;) {
      const at::Tensor& weight = parameters[i].tensor;
      if (!weight.requires_grad() || weight.device() != sample.device()) continue;
      if (widened(weight.scalar_type()) != widened(sample.scalar_type())) continue;
      if (shards.in_pieces(i) != shards.in_pieces(last)) continue;
      placed[i] = true;
      slots.push_back({.parameter = i, .weight = weight, .span = shards.own(i, weight.numel())});
      if (options.direct) continue;
      if (i == last || (options.several && bytes + gradient_bytes(weight) > limit)) {
        buckets.emplace_back().first = slots.size() - 1;
        bytes = 0;
      }
      bytes += gradient_bytes(weight);
      slots.back().bucket = buckets.size() - 1;
      buckets.back().last = slots.size();
    }
  }

  /// Even pieces get the same room in every region, so that many ranks' pieces are one strided view.
  static std::int64_t room(const GradientSlot& slot, const ShardMap& shards, int rank) {
    const std::int64_t count = slot.weight.numel();
    const std::int64_t needed = shards.in_pieces(slot.parameter) ? (count + shards.ranks() - 1) / shards.ranks()
                                                                 : shards.length(slot.parameter, count, rank);
    return slot.weight.is_cpu() ? needed : (needed + 3) / 4 * 4;
  }

  [[gnu::cold]] void lay_out(Bucket& bucket, const ShardMap& shards, std::int64_t spare) {
    bucket.bounds = {0};
    for (int rank = 0; rank < shards.ranks(); ++rank) {
      bucket.bounds.push_back(bucket.bounds.back());
      for (std::size_t i = bucket.first; i < bucket.last; ++i) bucket.bounds.back() += room(slots[i], shards, rank);
    }

    const at::Tensor& sample = slots[bucket.first].weight;
    const at::ScalarType type = widened(sample.scalar_type());
    const std::int64_t size = bucket.bounds.back();
    const std::int64_t own = bucket.bounds[shards.rank()];
    bucket.storage = options.shared && sample.is_cpu()
                         ? shared_zeros(size + spare, type)
                         : at::zeros({size + spare}, at::dtype(type).device(sample.device()));
    release(bucket);
    bucket.flat = alias(bucket.storage, 0, {size});
    bucket.region = alias(bucket.storage, own, {bucket.bounds[shards.rank() + 1] - own});
    const bool apart = options.accumulate || options.transient;
    bucket.shard = apart ? at::zeros(bucket.region.sizes(), bucket.region.options()) : bucket.region;

    std::vector<std::int64_t> offsets = bucket.bounds;
    std::vector<std::int64_t> padding;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      GradientSlot& slot = slots[i];
      const bool shaped = !shards.in_pieces(slot.parameter) && shards.owns(slot.parameter);
      slot.gradient = alias(bucket.shard, offsets[shards.rank()] - own,
                            shaped ? slot.weight.sizes() : at::IntArrayRef(slot.span.length));
      slot.views = views_of(slot, bucket, shards, offsets);
      for (int rank = 0; rank < shards.ranks(); ++rank) {
        const std::int64_t filled = offsets[rank] + shards.length(slot.parameter, slot.weight.numel(), rank);
        offsets[rank] += room(slot, shards, rank);
        for (std::int64_t index = filled; index < offsets[rank]; ++index) padding.push_back(index);
      }
    }
    if (!padding.empty()) bucket.padding = at::tensor(padding, at::kLong).to(sample.device());
  }

  [[gnu::cold]] static std::vector<ShardView> views_of(const GradientSlot& slot, const Bucket& bucket,
                                                       const ShardMap& shards,
                                                       const std::vector<std::int64_t>& offsets) {
    const auto length = [&](int rank) { return shards.length(slot.parameter, slot.weight.numel(), rank); };
    std::vector<ShardView> views;
    std::int64_t begin = 0;
    for (int first = 0, last = 1; first < shards.ranks(); first = last++) {
      const bool own = first == shards.rank();
      while (!own && last < shards.ranks() && last != shards.rank() && length(last) == length(first)) ++last;
      if (length(first) == 0) continue;
      const bool all = length(first) == slot.weight.numel();
      views.push_back(
          {begin,
           all ? alias(bucket.storage, offsets[first], slot.weight.sizes())
               : alias(bucket.storage, offsets[first], {last - first, length(first)}, {bucket.bounds[1], 1}),
           own});
      begin += views.back().view.numel();
    }
    return views;
  }

  Tensors idle_blocks_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_BUCKETS_HPP

// ---- lockstep/gradients/trailer.hpp
#ifndef LOCKSTEP_GRADIENTS_TRAILER_HPP
#define LOCKSTEP_GRADIENTS_TRAILER_HPP
// Flags, counts and small buffers that travel behind the last bucket, so that they cost no collective of their own.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Cells that survive being summed among gradients in 32-bit floats. One function describes a message in both
/// directions: while the trailer is written each call below appends its argument, and once it has been summed over the
/// ranks the same calls replace their arguments with the sums.
class Trailer {
 public:
  void start_writing() {
    cells_.clear();
    reading_ = false;
  }

  void start_reading() {
    next_ = 0;
    reading_ = true;
  }

  bool reading() const { return reading_; }
  std::vector<double>& cells() { return cells_; }

  /// Becomes true if it was on any rank.
  void flag(bool& value) { value = cell(value ? 1 : 0) > 0; }

  /// Travels as a fraction and one-byte digits, whose sums over 65,536 ranks a float holds exactly. So whole numbers
  /// below 2^48 add up without error, and others with a float's.
  void number(double& value) {
    double rest = std::isfinite(value) ? std::trunc(value) : 0;
    const double fraction = cell(value - rest);
    double whole = 0;
    double weight = 1;
    for (int digit = 0; digit < digits; ++digit, weight *= 256) {
      const double higher = digit + 1 < digits ? std::trunc(rest / 256) : 0;
      whole += weight * cell(rest - higher * 256);
      rest = higher;
    }
    if (reading_) value = whole + fraction;
  }

  /// One rank writes bytes and the others blanks, which makes the sum a broadcast. `wanted` says whether this rank is
  /// the one that writes, or whether it takes what it reads.
  void bytes(char* memory, std::size_t count, bool wanted) {
    for (std::size_t i = 0; i < count; i += 2) {
      const std::size_t width = std::min<std::size_t>(2, count - i);
      std::uint16_t pair = 0;
      if (wanted && !reading_) std::memcpy(&pair, memory + i, width);
      pair = static_cast<std::uint16_t>(cell(pair));
      if (wanted && reading_) std::memcpy(memory + i, &pair, width);
    }
  }

  /// `flat` is on the CPU, of float or double, and has room from `offset` on.
  void copy_to(const at::Tensor& flat, std::int64_t offset) const {
    if (flat.scalar_type() == at::kFloat) {
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<float>() + offset);
    } else {
      std::copy(cells_.begin(), cells_.end(), flat.mutable_data_ptr<double>() + offset);
    }
  }

  void copy_from(const at::Tensor& flat, std::int64_t offset) {
    if (flat.scalar_type() == at::kFloat) {
      std::copy_n(flat.const_data_ptr<float>() + offset, cells_.size(), cells_.begin());
    } else {
      std::copy_n(flat.const_data_ptr<double>() + offset, cells_.size(), cells_.begin());
    }
  }

 private:
  static constexpr int digits = 6;

  double cell(double own) { return reading_ ? cells_[next_++] : cells_.emplace_back(own); }

  std::vector<double> cells_;
  std::size_t next_ = 0;
  bool reading_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_TRAILER_HPP

// ---- lockstep/parameters/registry.hpp
#ifndef LOCKSTEP_PARAMETERS_REGISTRY_HPP
#define LOCKSTEP_PARAMETERS_REGISTRY_HPP
// The trainer's tensors, each once, by name.

#include <optional>
#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The lists are made at construction. A tensor that is registered later is refused, never silently left out.
class Registry {
 public:
  Registry() = default;

  /// `local_names` name the buffers, or the modules of those, that belong to their rank.
  [[gnu::cold]] Registry(std::vector<Role> roles, Strings local_names)
      : roles_(std::move(roles)), local_names_(std::move(local_names)) {
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].model.empty()) fail({"model ", i, " is an empty handle; construct it before the trainer"});
      replaces_buffers_ = replaces_buffers_ || roles_[i].model.replaces_buffers();
    }
    parameters_ = list(&Model::parameters, false);
    frozen_ = list(&Model::parameters, true);
    list_buffers();
    for (std::size_t i = 0; i < parameters_.size(); ++i) indices_[parameters_[i].tensor.unsafeGetTensorImpl()] = i;
    refuse_unfit_parameters();
    refuse_unmatched_local_names();
  }

  /// Of the trained models, whether or not they require gradients just now.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& frozen() const { return frozen_; }

  struct Buffers {
    NamedTensors trained;     // Of the trained models, without the local ones.
    NamedTensors replicated;  // With those of the frozen models, which a forward may move too.
    NamedTensors local;
    NamedTensors all;
  };

  const Buffers& buffers() {
    if (replaces_buffers_) list_buffers();
    return buffers_;
  }

  std::vector<Role>& roles() { return roles_; }

  std::optional<std::size_t> index_of(const at::Tensor& tensor) const {
    const auto found = indices_.find(tensor.unsafeGetTensorImpl());
    return found == indices_.end() ? std::nullopt : std::optional(found->second);
  }

  const std::string& name_of(const at::Tensor& parameter) const {
    return parameters_[index_of(parameter).value_or(0)].name;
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

  /// This walks the models, so it is not for every step.
  [[gnu::cold]] void refuse_newcomers() {
    Indices known = indices_;
    for (const NamedTensor& buffer : buffers().all) known[buffer.tensor.unsafeGetTensorImpl()] = 0;
    const auto refuse = [&](const char* kind, const NamedTensors& now) {
      for (const NamedTensor& named : now) {
        if (known.count(named.tensor.unsafeGetTensorImpl()) > 0) continue;
        fail({kind, named.name, " was registered after the trainer was built; build a new trainer"});
      }
    };
    refuse("parameter ", list(&Model::parameters, false));
    refuse("buffer ", list(&Model::buffers, false));
  }

  /// Changes whenever the buckets have to be built again. Cheap enough for every step.
  void add_layout(Hash& hash) const {
    for (const NamedTensor& parameter : parameters_) {
      const at::Tensor& tensor = parameter.tensor;
      hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(std::hash<at::Device>()(tensor.device()));
      hash.word(tensor.dim() * 2 + (tensor.requires_grad() ? 1 : 0));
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
    for (const NamedTensor& named : buffers().replicated) lines.push_back(fact("buffer ", named, ""));
    for (const NamedTensor& named : frozen_) lines.push_back(fact("frozen parameter ", named, ""));
    return lines;
  }

 private:
  using Indices = ska::flat_hash_map<const void*, std::size_t>;

  /// With several models, names start with the model's position. A tied tensor goes by the least of its names, which
  /// does not depend on the order of registration.
  [[gnu::cold]] NamedTensors list(NamedTensors (Model::*lister)() const, bool frozen) const {
    NamedTensors all;
    Indices seen;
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

  static bool is_under(const std::string& name, const std::string& module) {
    return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
  }

  void list_buffers() {
    buffers_ = {};
    for (const bool frozen : {true, false}) {
      for (const NamedTensor& buffer : list(&Model::buffers, frozen)) {
        bool local = false;
        for (const std::string& name : local_names_) local = local || is_under(buffer.name, name);
        buffers_.all.push_back(buffer);
        (local ? buffers_.local : buffers_.replicated).push_back(buffer);
        if (!local && !frozen) buffers_.trained.push_back(buffer);
      }
    }
  }

  [[gnu::cold]] void refuse_unfit_parameters() const {
    for (const NamedTensor& frozen : frozen_) {
      if (!index_of(frozen.tensor)) continue;
      fail(
          {"parameter ", name_of(frozen.tensor), " is tied to ", frozen.name, " of a Frozen model; it cannot be both"});
    }
    for (const NamedTensor& parameter : parameters_) {
      if (parameter.tensor.layout() != at::kStrided || parameter.tensor.is_complex()) {
        fail({"parameter ", parameter.name, " is sparse or complex; store it as a dense, real tensor"});
      }
    }
  }

  [[gnu::cold]] void refuse_unmatched_local_names() const {
    for (const std::string& name : local_names_) {
      bool found = false;
      for (const NamedTensor& buffer : buffers_.local) found = found || is_under(buffer.name, name);
      if (found) continue;
      fail({"\"", name, "\" is listed as local, but is neither a buffer nor a module with buffers",
            roles_.size() > 1 ? "; with several models, a name starts with the model's position, as in 0.cache" : ""});
    }
  }

  std::vector<Role> roles_;
  Strings local_names_;
  NamedTensors parameters_;
  NamedTensors frozen_;
  Buffers buffers_;
  Indices indices_;
  bool replaces_buffers_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_PARAMETERS_REGISTRY_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Copies the tensors of rank `root` to all, bit for bit. They have the same shapes everywhere.
inline void broadcast_tensors(Communicator& group, const NamedTensors& named, int root, const Label& label) {
  if (group.size() == 1) return;
  const PlainMath plain;
  Tensors tensors;
  for (const NamedTensor& each : named) {
    if (each.tensor.layout() != at::kStrided)
      fail({each.name, " is sparse, and cannot be copied between ranks; make it dense"});
    if (each.tensor.numel() > 0) tensors.push_back(each.tensor);
  }
  // Each starts at a multiple of 16 bytes, so that it can be viewed as its own type.
  const auto room = [&](std::size_t i) { return static_cast<std::int64_t>(tensors[i].nbytes() + 15) / 16 * 16; };
  for (std::size_t first = 0, last = 0; first < tensors.size(); first = last) {
    std::int64_t bytes = 0;
    do {
      bytes += room(last++);
    } while (last < tensors.size() && tensors[last].device() == tensors[first].device() &&
             bytes + room(last) <= bucket_bytes);

    const at::Tensor flat = at::zeros({bytes}, at::dtype(at::kByte).device(tensors[first].device()));
    const Tensors stretch(tensors.begin() + first, tensors.begin() + last);
    Tensors parts;
    bytes = 0;
    for (std::size_t i = first; i < last; bytes += room(i++))
      parts.push_back(alias_as(flat, tensors[i].dtype(), bytes / tensors[i].element_size(), tensors[i].sizes()));
    if (group.rank() == root) copy_all(parts, stretch);
    group.broadcast(flat, root, label);
    if (group.rank() != root) copy_all(stretch, parts);
  }
}

inline std::uint64_t hash_of_shapes(const NamedTensors& named) {
  Hash hash;
  for (const NamedTensor& each : named) {
    hash.word(static_cast<std::uint64_t>(each.tensor.scalar_type())).word(each.tensor.dim());
    for (const std::int64_t length : each.tensor.sizes()) hash.word(length);
  }
  return hash.value();
}

/// Gives the tensors the types and shapes of rank `root`'s, as when a forward has sized a buffer that an idle rank has
/// not.
[[gnu::cold]] inline void broadcast_shapes(Communicator& group, const NamedTensors& named, int root,
                                           const Label& label) {
  if (group.size() == 1 || named.empty()) return;
  std::string own;
  for (std::size_t i = 0; group.rank() == root && i < named.size(); ++i) {
    own += text({static_cast<int>(named[i].tensor.scalar_type()), " "});
    for (const std::int64_t length : named[i].tensor.sizes()) own += text({length, " "});
    own += "\n";
  }
  const std::string roots = gather_text(group, own, label)[root];
  std::string_view rest = roots;
  for (const NamedTensor& each : named) {
    std::string_view line = take_until(rest, '\n');
    const auto type = static_cast<at::ScalarType>(take_number(line));
    std::vector<std::int64_t> sizes;
    while (!line.empty()) sizes.push_back(take_number(line));
    if (each.tensor.scalar_type() == type && each.tensor.sizes() == sizes) continue;
    each.tensor.set_data(at::empty(sizes, at::dtype(type).device(each.tensor.device())));
  }
}

/// Finds out through a trailer whether the ranks that have a value have the same.
class EqualityCheck {
 public:
  void offer(std::uint64_t value) { own_ = 1 + static_cast<double>(scramble(value) >> 34U); }
  void withdraw() { own_ = 0; }

  void describe(Trailer& trailer) {
    sum_ = own_;
    takers_ = own_ > 0 ? 1 : 0;
    trailer.number(sum_);
    trailer.number(takers_);
  }

  /// After the trailer has been read. A rank that offered nothing learns nothing.
  bool found_equal() const { return own_ > 0 && takers_ > 1 && sum_ == own_ * takers_; }
  bool found_different() const { return own_ > 0 && sum_ != own_ * takers_; }

 private:
  double own_ = 0;  // 30 bits, so that sums are exact.
  double sum_ = 0;
  double takers_ = 0;
};

/// Throws on every rank, naming the first tensor whose checksums differ.
[[gnu::cold]] inline void verify_replicas(Communicator& group, Registry& registry, std::int64_t step,
                                          const char* cause = "") {
  Strings facts;
  const auto add = [&](const char* kind, const NamedTensors& tensors) {
    for (const NamedTensor& each : tensors)
      facts.push_back(text({kind, each.name, " with checksum ", hex(checksum(each.tensor.to_dense()))}));
  };
  add("parameter ", registry.parameters());
  add("frozen parameter ", registry.frozen());
  add("buffer ", registry.buffers().replicated);
  agree(group, facts, {"verify()", step}, text({"the replicas differ after step ", step, cause}).c_str());
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_REPLICAS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The most bytes of buffers that travel in the trailer.
inline constexpr std::int64_t riding_buffer_bytes = 32768;

/// After `finish`, all ranks have the buffers of the lowest one that ran a batch, and agree on which buffers ride next.
///
/// Rank 0 has nearly always run a batch, and the buffers that changed in one step mostly do in the next. So rank 0's
/// copies of those ride in the trailer, and only a surprise costs a collective.
class BufferSync {
 public:
  /// Forgets all: every buffer counts as changed.
  void reset(const Registry::Buffers& buffers) {
    records_.assign(buffers.replicated.size(), {});
    choose_riders(buffers.replicated);
  }

  std::int64_t size() const { return std::ssize(records_); }

  void describe(Trailer& trailer, const Registry::Buffers& buffers, const Communicator& group, bool ran) {
    const NamedTensors& all = buffers.replicated;
    if (all.empty()) return;
    if (records_.size() != all.size()) reset(buffers);  // A script has tied or untied two of them.
    if (!trailer.reading()) look_for_changes(buffers);

    root_ = -1;
    for (int rank = 0; rank < group.size(); ++rank) {
      bool has_run = ran && rank == group.rank();
      trailer.flag(has_run);
      if (has_run && root_ < 0) root_ = rank;
    }
    root_ = std::max(root_, 0);
    trailer.flag(irregular_);
    for (std::size_t i = 0; i < all.size(); ++i) {
      Record& record = records_[i];
      trailer.flag(record.changed);
      const bool wanted =
          trailer.reading() ? group.rank() != 0 && arrives_by_trailer(record) : group.rank() == 0 && !irregular_;
      char* const memory =
          wanted && record.riding_bytes > 0 ? static_cast<char*>(all[i].tensor.mutable_data_ptr()) : nullptr;
      trailer.bytes(memory, record.riding_bytes, wanted);
    }
  }

  /// After the trailer has been read.
  void finish(const Registry::Buffers& buffers, Communicator& group, const Label& label) {
    const NamedTensors& all = buffers.replicated;
    if (all.empty()) return;
    NamedTensors rest;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if ((records_[i].changed || i < unsaved_) && !arrives_by_trailer(records_[i])) rest.push_back(all[i]);
    }
    if (irregular_) broadcast_shapes(group, rest, root_, label);
    broadcast_tensors(group, rest, root_, label);
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (records_[i].changed || i < unsaved_) records_[i].fingerprint = fingerprint(all[i].tensor);
    }
    unsaved_ = 0;
    choose_riders(all);
  }

  /// Which buffers ride sets the trailer's length, and with it the order in which Gloo adds up.
  [[gnu::cold]] void save(Values& values, const Registry::Buffers& buffers) const {
    if (records_.size() != buffers.replicated.size()) return;
    Strings rows;
    for (std::size_t i = 0; i < records_.size(); ++i) {
      const bool changed = records_[i].fingerprint != fingerprint(buffers.replicated[i].tensor);
      rows.push_back(text({records_[i].riding_bytes, " ", changed ? 1 : 0, " ", buffers.replicated[i].name}));
    }
    values["round/buffers"] = pack_strings(rows);
  }

  /// Once the buffers have their saved values.
  [[gnu::cold]] void load(const Values& values, const Registry::Buffers& buffers) {
    reset(buffers);
    const NamedTensors& all = buffers.replicated;
    const Strings rows =
        values.contains("round/buffers") ? unpack_strings(values.at("round/buffers").toStringRef()) : Strings{};
    if (rows.size() != all.size()) return;
    unsaved_ = all.size() - buffers.trained.size();
    for (std::size_t i = 0; i < all.size(); ++i) {
      std::string_view row = rows[i];
      const std::int64_t bytes = take_number(row);
      const bool changed = take_number(row) != 0;
      if (row != all[i].name || bytes < 0 || bytes > riding_buffer_bytes) return reset(buffers);
      records_[i] = {changed ? 0 : fingerprint(all[i].tensor), static_cast<std::size_t>(bytes)};
    }
  }

 private:
  struct Record {
    std::uint64_t fingerprint = 0;  // When the ranks last agreed on it.
    std::size_t riding_bytes = 0;
    bool changed = true;  // On this rank, and once the trailer has been read, on any.
  };

  /// On the CPU, the contents. Reading a GPU's would stall the host, so there it is autograd's count of writes.
  static std::uint64_t fingerprint(const at::Tensor& buffer) {
    Hash hash;
    if (buffer.layout() != at::kStrided) return 0;
    hash.word(static_cast<std::uint64_t>(buffer.scalar_type()));
    for (const std::int64_t length : buffer.sizes()) hash.word(length);
    if (buffer.is_cpu()) return hash.bytes(bytes_of(can_ride(buffer) ? buffer : on_host(buffer))).value();
    hash.word(reinterpret_cast<std::uintptr_t>(buffer.const_data_ptr()));
    return hash.word(buffer.is_inference() ? 0 : buffer._version()).value();
  }

  static bool can_ride(const at::Tensor& buffer) {
    return buffer.is_cpu() && buffer.layout() == at::kStrided && buffer.is_contiguous() && !buffer.is_conj() &&
           !buffer.is_neg();
  }

  bool arrives_by_trailer(const Record& record) const {
    return record.changed && record.riding_bytes > 0 && root_ == 0 && !irregular_;
  }

  void look_for_changes(const Registry::Buffers& buffers) {
    const NamedTensors& all = buffers.replicated;
    const std::size_t frozen = all.size() - buffers.trained.size();
    irregular_ = hash_of_shapes(all) != shapes_;
    bool frozen_moved = false;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      Record& record = records_[i];
      record.changed = record.fingerprint != fingerprint(buffer);
      frozen_moved = frozen_moved || (record.changed && i < frozen);
      irregular_ =
          irregular_ || (record.riding_bytes > 0 && !(can_ride(buffer) && buffer.nbytes() == record.riding_bytes));
    }
    // Batch norm's kernels write their statistics without counting it. A frozen model's move with its counter of
    // batches.
    for (std::size_t i = frozen_moved ? 0 : frozen; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      const bool may_be_statistics = !buffer.is_cpu() && buffer.is_floating_point() && buffer.numel() <= 16384;
      records_[i].changed = records_[i].changed || may_be_statistics;
    }
  }

  /// It depends only on what the ranks agree on.
  void choose_riders(const NamedTensors& all) {
    std::size_t total = 0;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& buffer = all[i].tensor;
      const bool rides = records_[i].changed && can_ride(buffer) && total + buffer.nbytes() < riding_buffer_bytes;
      records_[i].riding_bytes = rides ? buffer.nbytes() : 0;
      total += rides ? buffer.nbytes() + 1 : 0;
    }
    shapes_ = hash_of_shapes(all);
  }

  std::vector<Record> records_;
  std::uint64_t shapes_ = 0;
  std::size_t unsaved_ =
      0;  // After a load, so many are frozen models'. They are sent once, without counting as changed.
  int root_ = 0;
  bool irregular_ = false;  // Some rank's buffers are not shaped or placed as the trailer expects.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_BUFFER_SYNC_HPP

// ---- lockstep/step/divergence.hpp
#ifndef LOCKSTEP_STEP_DIVERGENCE_HPP
#define LOCKSTEP_STEP_DIVERGENCE_HPP
// What has happened since the replicas were last equal.

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Divergence {
 public:
  explicit Divergence(std::size_t parameters = 0) : updated_(parameters) {}

  /// The same on all ranks.
  bool apart() const { return apart_; }
  /// By this rank, or by one that it has met.
  bool updated(std::size_t parameter) const { return updated_[parameter]; }

  void note_local_step(bool ran_a_batch) {
    apart_ = true;
    ran_ = ran_ || ran_a_batch;
  }
  void note_update(std::size_t parameter) { updated_[parameter] = true; }
  void note_rejoined() { *this = Divergence(updated_.size()); }

  /// A collective. The members pool what they know, and take the buffers of the lowest one that has run a batch.
  /// `describe_more` adds to the same message.
  void meet(Communicator& group, const NamedTensors& buffers, const Label& label,
            c10::function_ref<void(Trailer&)> describe_more) {
    EqualityCheck shapes;
    shapes.offer(hash_of_shapes(buffers));
    int root = -1;
    Trailer message;
    const auto describe = [&] {
      for (auto&& updated : updated_) {
        bool flag = updated;
        message.flag(flag);
        updated = flag;
      }
      root = -1;
      for (int rank = 0; rank < group.size(); ++rank) {
        bool has_run = ran_ && rank == group.rank();
        message.flag(has_run);
        if (has_run && root < 0) root = rank;
      }
      shapes.describe(message);
      describe_more(message);
    };
    describe();
    group.all_reduce(message.cells(), label);
    message.start_reading();
    describe();

    ran_ = root >= 0;
    if (shapes.found_different()) broadcast_shapes(group, buffers, std::max(root, 0), label);
    broadcast_tensors(group, buffers, std::max(root, 0), label);
  }

  [[gnu::cold]] void save(Values& values, const NamedTensors& parameters) const {
    Strings names;
    for (std::size_t i = 0; i < updated_.size(); ++i) {
      if (updated_[i]) names.push_back(parameters[i].name);
    }
    values["round/open"] = apart_;
    values["round/ran"] = ran_;
    values["round/updated"] = pack_strings(names);
  }

  [[gnu::cold]] void load(const Values& values, const NamedTensors& parameters) {
    apart_ = values.at("round/open").toBool();
    ran_ = values.at("round/ran").toBool();
    Strings names = unpack_strings(values.at("round/updated").toStringRef());
    std::sort(names.begin(), names.end());
    for (std::size_t i = 0; i < parameters.size(); ++i)
      updated_[i] = std::binary_search(names.begin(), names.end(), parameters[i].name);
  }

 private:
  bool apart_ = false;
  bool ran_ = false;
  std::vector<bool> updated_;  // By parameter.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_DIVERGENCE_HPP

// ---- lockstep/step/layout.hpp
#ifndef LOCKSTEP_STEP_LAYOUT_HPP
#define LOCKSTEP_STEP_LAYOUT_HPP
// Notices what the user has changed between steps, and has the other owners follow.

// ---- lockstep/gradients/gradients.hpp
#ifndef LOCKSTEP_GRADIENTS_GRADIENTS_HPP
#define LOCKSTEP_GRADIENTS_GRADIENTS_HPP
// The owner of a trainer's gradient.

#include <vector>

// ---- lockstep/gradients/collector.hpp
#ifndef LOCKSTEP_GRADIENTS_COLLECTOR_HPP
#define LOCKSTEP_GRADIENTS_COLLECTOR_HPP
// Moves each gradient from autograd into its bucket, as soon as it exists.

#include <mutex>
#include <vector>

// ---- lockstep/compat/gradient_hook.hpp
#ifndef LOCKSTEP_COMPAT_GRADIENT_HOOK_HPP
#define LOCKSTEP_COMPAT_GRADIENT_HOOK_HPP
// Hearing from autograd when a parameter's gradient is ready.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <utility>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Calls a listener after each accumulation into a leaf's `.grad`, for as long as it lives.
class GradientHook {
 public:
  struct Listener {
    virtual ~Listener() = default;
    virtual void on_gradient(std::size_t index) = 0;
  };

  GradientHook() = default;

  [[gnu::cold]] GradientHook(const at::Tensor& leaf, Listener& listener, std::size_t index)
      : node_(torch::autograd::impl::grad_accumulator(leaf)) {
    if (!node_) fail({"a parameter is computed from other tensors; register a leaf tensor instead"});
    key_ = node_->add_post_hook(std::unique_ptr<torch::autograd::FunctionPostHook>(new Call(listener, index)));
  }

  GradientHook(GradientHook&& other) noexcept : node_(std::move(other.node_)), key_(other.key_) {}
  GradientHook& operator=(GradientHook&& other) noexcept {
    std::swap(node_, other.node_);
    std::swap(key_, other.key_);
    return *this;
  }
  ~GradientHook() {
    if (node_) node_->del_post_hook(key_);
  }

  /// False once the leaf has been to another type or device, which gives it a new accumulator.
  bool listens_to(const at::Tensor& leaf) const {
    return node_ && torch::autograd::impl::try_get_grad_accumulator(leaf) == node_;
  }

 private:
  struct Call final : torch::autograd::FunctionPostHook {
    Call(Listener& listener, std::size_t index) : listener(listener), index(index) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list&) override {
      listener.on_gradient(index);
      return outputs;
    }
    Listener& listener;
    std::size_t index;
  };

  // The pointer's type differs between LibTorch versions.
  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) node_;
  std::uintptr_t key_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_GRADIENT_HOOK_HPP

// ---- lockstep/gradients/copies.hpp
#ifndef LOCKSTEP_GRADIENTS_COPIES_HPP
#define LOCKSTEP_GRADIENTS_COPIES_HPP
// Copies into and out of the buckets. A loop of our own is used where it beats ATen: on small tensors, whose dispatch
// costs more than the work, and on large ones if ATen has no second thread.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline bool is_small(const at::Tensor& tensor) { return tensor.numel() <= 32768; }
inline bool runs_on_one_thread(const at::Tensor& tensor) { return is_small(tensor) || at::get_num_threads() == 1; }

inline bool are_plain_floats(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && to.scalar_type() == at::kFloat && from.scalar_type() == at::kFloat && to.is_contiguous() &&
         from.is_contiguous() && !to.is_neg() && !from.is_neg() && !from._is_zerotensor();
}

/// `to = factor * from`, or `to += factor * from`. The bits do not depend on the number of threads.
inline void deposit(at::Tensor to, const at::Tensor& from, double factor, bool add) {
  const bool plain = are_plain_floats(to, from);
  if (plain && !add && runs_on_one_thread(to)) {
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
  if (are_plain_floats(to, from) && runs_on_one_thread(to)) {
    stream_into(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    to.copy_(from);
  }
}

/// Deposits with one factor. On a GPU each call is a launch, so all but the CPU's quick cases wait for `flush`, and are
/// then made together. A target is deposited into once between two flushes.
class DepositQueue {
 public:
  void push(const at::Tensor& to, const at::Tensor& from, double factor, bool add) {
    if (to.is_cpu() && (are_plain_floats(to, from) || !is_small(to))) return deposit(to, from, factor, add);
    factor_ = factor;
    (add ? added_ : copied_).to.push_back(to);
    (add ? added_ : copied_).from.push_back(from);
    waiting_bytes_ += from.nbytes();
  }

  /// How much memory the waiting sources hold.
  std::size_t waiting_bytes() const { return waiting_bytes_; }

  void flush() {
    if (!copied_.to.empty()) at::_foreach_copy_(copied_.to, copied_.from);
    if (!copied_.to.empty() && factor_ != 1) at::_foreach_mul_(copied_.to, factor_);
    if (!added_.to.empty()) at::_foreach_add_(added_.to, added_.from, factor_);
    *this = {};
  }

 private:
  struct Pairs {
    Tensors to, from;
  };
  Pairs copied_, added_;
  double factor_ = 1;
  std::size_t waiting_bytes_ = 0;
};

/// Copies, made at once or together as `DepositQueue`'s are.
class TransferQueue {
 public:
  void push(const at::Tensor& to, const at::Tensor& from) {
    if (are_plain_floats(to, from)) return transfer(to, from);
    to_.push_back(to);
    from_.push_back(from);
  }

  void flush() {
    copy_all(to_, from_);
    *this = {};
  }

 private:
  Tensors to_, from_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_COPIES_HPP

// ---- lockstep/gradients/reducer.hpp
#ifndef LOCKSTEP_GRADIENTS_REDUCER_HPP
#define LOCKSTEP_GRADIENTS_REDUCER_HPP
// Sends the buckets, in their order, and waits for them.

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The way that a sweep's gradient takes.
struct Route {
  Communicator* sharing = nullptr;   // All whose gradients are summed.
  Communicator* shards = nullptr;    // If given, each of these ranks receives only its own region...
  Communicator* replicas = nullptr;  // ...and then sums it with those that hold the same shard, if there are any.
  bool into_shard = true;            // Whether the sum belongs in `Bucket::shard`, or stays in `flat`.
  BucketCodecHandle codec = {};
  bool codec_needs_count = false;
};

/// The rounds of one sweep. A round sends every bucket once.
///
/// Transient buckets keep to a budget of three: one that travels, the transport's scratch copy of it, and one that
/// fills. When a bucket leaves depends on this rank's backward, but the order of the collectives never does.
class Reducer : Immovable {
 public:
  Reducer(Buckets& buckets, const Route& route, Label label)
      : buckets_(buckets),
        route_(route),
        label_(std::move(label)),
        transient_(buckets.options.transient && route.shards) {
    if (!route.sharing->communicates()) route_.codec = {};
    for (GradientSlot& slot : buckets.slots) {
      slot.used = false;
      slot.late.reset();
    }
    for (const Bucket& bucket : buckets.buckets) buckets.release(bucket);
    reset_round();
  }

  /// Called before a round's last backward, with its count in the buckets' unit. If the codec needs the sum of those,
  /// it travels while backward runs.
  void prepare_round(double count, bool is_last) {
    last_round_ = is_last;
    if (!route_.codec || !route_.codec_needs_count) return;
    announced_ = at::full({1}, count, at::kDouble);
    announcement_ = route_.sharing->submit({Collective::Kind::all_reduce, announced_, label_});
  }

  /// How many buckets have left in this round.
  std::size_t sent() const { return sent_; }

  /// Whether buckets may leave during backward.
  bool sends_early(at::Device device) const { return transient_ || route_.sharing->overlaps(device); }

  /// Gives a bucket memory for its first gradient. If `may_send`, backward is taken to have moved on from the buckets
  /// two or more before it, whose missing parameters are unused, and those leave.
  void open(std::size_t index, bool may_send) {
    if (transient_) {
      const bool in_order = index > 0 && buckets_.buckets[index - 1].started;
      while (may_send && in_order && sent_ + 1 < index) send_next();
      if (bytes_held() + 2 * static_cast<std::int64_t>(buckets_.buckets[index].flat.nbytes()) > 3 * bucket_bytes)
        receive_all();
    }
    buckets_.acquire(buckets_.buckets[index]);
    buckets_.buckets[index].started = true;
  }

  void send_next() { send(nullptr); }

  /// Sends what is left, with `trailer` if given, and waits for all.
  void finish_round(Trailer* trailer) {
    const std::size_t count = buckets_.buckets.size();
    const bool rides = trailer && has_room_for(*trailer);
    while (sent_ < count) send(rides && sent_ + 1 == count ? trailer : nullptr);
    Work trailer_work;
    if (trailer && !rides) {
      const at::Tensor cells = at::from_blob(trailer->cells().data(), {std::ssize(trailer->cells())}, at::kDouble);
      trailer_work = route_.sharing->submit({Collective::Kind::all_reduce, cells, label_});
    }
    learn_count();
    receive_all();
    trailer_work.wait();
    for (Transfer& transfer : between_replicas_) complete(transfer, buckets_.buckets[transfer.bucket].shard, 0);
    between_replicas_.clear();

    if (rides) trailer->copy_from(buckets_.buckets.back().storage, buckets_.buckets.back().flat.numel());
    ++rounds_;
    reset_round();
  }

  bool has_late() const {
    return std::any_of(buckets_.slots.begin(), buckets_.slots.end(),
                       [](const GradientSlot& slot) { return slot.late.defined(); });
  }

  /// One more reduction, of the gradients that came too late on any rank.
  [[gnu::cold]] void reduce_late() {
    const PlainMath plain;
    std::vector<double> flags;
    flags.reserve(buckets_.slots.size());
    for (const GradientSlot& slot : buckets_.slots) flags.push_back(slot.late.defined() ? 1 : 0);
    route_.sharing->all_reduce(flags, label_);

    Tensors late;
    for (std::size_t i = 0; i < flags.size(); ++i) {
      GradientSlot& slot = buckets_.slots[i];
      if (flags[i] == 0) continue;
      if (!slot.late.defined()) slot.late = at::zeros(slot.weight.sizes(), slot.gradient.options());
      late.push_back(slot.late);
    }
    sum_in_place(Group(*route_.sharing, label_), late, label_.what);
    for (GradientSlot& slot : buckets_.slots) {
      if (slot.late.defined()) add_late(slot, std::exchange(slot.late, {}));
    }
  }

 private:
  struct Transfer {
    std::size_t bucket = 0;
    Work work;
    at::Tensor code;  // What travels, if there is a codec.
    double count = 1;
  };

  void reset_round() {
    sent_ = 0;
    for (GradientSlot& slot : buckets_.slots) slot.filled = false;
    for (Bucket& bucket : buckets_.buckets) bucket.started = false;
  }

  bool has_room_for(Trailer& trailer) const {
    if (buckets_.buckets.empty() || route_.shards || route_.codec) return false;
    const Bucket& last = buckets_.buckets.back();
    return last.flat.is_cpu() && last.flat.numel() + std::ssize(trailer.cells()) <= last.storage.numel();
  }

  std::int64_t bytes_held() const {
    std::size_t bytes = 0;
    for (const Transfer& transfer : in_flight_) bytes += 2 * buckets_.buckets[transfer.bucket].flat.nbytes();
    for (std::size_t i = sent_; i < buckets_.buckets.size(); ++i) {
      if (buckets_.buckets[i].started) bytes += buckets_.buckets[i].flat.nbytes();
    }
    return static_cast<std::int64_t>(bytes);
  }

  void learn_count() {
    if (!announced_.defined()) return;
    announcement_.wait();
    count_ = std::exchange(announced_, {}).item<double>();
    count_of_all_rounds_ += count_;
  }

  void send(Trailer* trailer) {
    const PlainMath plain;
    learn_count();
    if (transient_) receive_all();
    const std::size_t index = sent_++;
    Bucket& bucket = buckets_.buckets[index];
    buckets_.acquire(bucket);
    zero_what_is_unfilled(bucket);

    Transfer& transfer = in_flight_.emplace_back(encoded(index, bucket.flat, count_));
    at::Tensor flat = route_.codec ? transfer.code : bucket.flat;
    if (trailer) {
      trailer->copy_to(bucket.storage, flat.numel());
      flat = alias(bucket.storage, 0, {flat.numel() + std::ssize(trailer->cells())});
    }
    if (flat.numel() == 0) return;
    if (route_.shards) {
      transfer.work = route_.shards->submit({Collective::Kind::reduce_scatter, flat, label_, bucket.bounds});
    } else {
      transfer.work = route_.sharing->submit({Collective::Kind::all_reduce, flat, label_});
    }
  }

  void zero_what_is_unfilled(const Bucket& bucket) const {
    Tensors unfilled;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      if (buckets_.slots[i].filled) continue;
      for (const ShardView& piece : buckets_.slots[i].views) unfilled.push_back(piece.view);
    }
    if (!unfilled.empty()) at::_foreach_zero_(unfilled);
    // Norms include the padding, and clipping by a NaN would have spoilt it for good.
    if (bucket.padding.defined()) bucket.flat.index_fill_(0, bucket.padding, 0);
  }

  Transfer encoded(std::size_t bucket, const at::Tensor& values, double count) const {
    if (!route_.codec) return {bucket, {}, {}};
    if (!route_.codec_needs_count) count = 1;
    at::Tensor code = route_.codec.encode(route_.codec.policy, values, count);
    if (code.sizes() != values.sizes() || !code.is_contiguous()) {
      fail({"a BucketCodec encoded ", shape_of(values), " as ", shape_of(code),
            "; return a dense tensor of that length"});
    }
    return {bucket, {}, std::move(code), count};
  }

  /// Waits, and decodes into `values`, which start `offset` elements into what travelled.
  void complete(Transfer& transfer, const at::Tensor& values, std::int64_t offset) const {
    transfer.work.wait();
    const PlainMath plain;
    if (!route_.codec) return;
    route_.codec.decode(route_.codec.policy, alias(transfer.code, offset, values.sizes()), values, transfer.count);
  }

  void receive_all() {
    const PlainMath plain;
    for (Transfer& transfer : in_flight_) {
      const Bucket& bucket = buckets_.buckets[transfer.bucket];
      const at::Tensor& received = route_.shards ? bucket.region : bucket.flat;
      complete(transfer, received, received.storage_offset());
      if (route_.into_shard && !bucket.shard.is_same(bucket.region)) {
        if (rounds_ == 0) {
          bucket.shard.copy_(bucket.region);
        } else {
          bucket.shard.add_(bucket.region);
        }
      }
      if (transient_) buckets_.release(bucket);
      if (route_.replicas && last_round_ && bucket.shard.numel() > 0) send_to_replicas(transfer.bucket);
    }
    in_flight_.clear();
  }

  void send_to_replicas(std::size_t index) {
    const at::Tensor& shard = buckets_.buckets[index].shard;
    Transfer& transfer = between_replicas_.emplace_back(encoded(index, shard, count_of_all_rounds_));
    transfer.work =
        route_.replicas->submit({Collective::Kind::all_reduce, route_.codec ? transfer.code : shard, label_});
  }

  void add_late(const GradientSlot& slot, const at::Tensor& late) const {
    if (route_.into_shard) {
      slot.gradient.add_(alias(late, slot.span.begin, slot.gradient.sizes()));
    } else {
      for (const ShardView& piece : slot.views) piece.view.add_(piece.of(late));
    }
  }

  Buckets& buckets_;
  Route route_;
  Label label_;
  bool transient_;
  std::size_t sent_ = 0;
  int rounds_ = 0;
  bool last_round_ = false;
  std::vector<Transfer> in_flight_;
  std::vector<Transfer> between_replicas_;
  at::Tensor announced_;
  Work announcement_;
  double count_ = 0;
  double count_of_all_rounds_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_REDUCER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Empties `.grad`, which is defined, and returns it as a strided tensor.
inline at::Tensor take_gradient(const at::Tensor& weight) {
  at::Tensor gradient = std::exchange(weight.mutable_grad(), at::Tensor());
  return gradient.layout() == at::kStrided ? std::move(gradient) : gradient.to_dense();
}

/// The gradient, or a copy, that is dense and may be changed in place. Autograd's own tensor is nobody else's. One that
/// the loss put there may be.
inline at::Tensor owned(const at::Tensor& gradient) {
  const bool ours = gradient.use_count() == 1 && gradient.storage().use_count() == 1;
  const bool dense = gradient.is_non_overlapping_and_dense() && !gradient.is_neg() && !gradient._is_zerotensor();
  return ours && dense ? gradient : gradient.clone();
}

/// Taking a gradient at once frees its memory for the next one, and lets a full bucket leave during backward. Results
/// never depend on the hooks: `gather` takes whatever they missed.
class Collector final : GradientHook::Listener, Immovable {
 public:
  explicit Collector(Buckets& buckets) : buckets_(buckets) {}

  /// Call it before the buckets are replaced.
  void detach() { hooks_.clear(); }

  void use_hooks(bool use) {
    uses_hooks_ = use;
    if (!use) detach();
  }

  /// Hooks the parameters that have no hook, or have lost it in a move.
  void attach() {
    if (buckets_.options.direct || !uses_hooks_) return;
    hooks_.resize(buckets_.slots.size());
    for (std::size_t i = 0; i < hooks_.size(); ++i) {
      const at::Tensor& weight = buckets_.slots[i].weight;
      if (!hooks_[i].listens_to(weight)) hooks_[i] = GradientHook(weight, *this, i);
    }
  }

  /// Runs `run_backward`, and adds `factor` times the gradients to the buckets. With `send_early`, each bucket but the
  /// last leaves, in order, once it has a gradient for every slot.
  void collect(Reducer& reducer, double factor, bool send_early, c10::function_ref<void()> run_backward) {
    for (GradientSlot& slot : buckets_.slots) slot.arrived = false;
    for (Bucket& bucket : buckets_.buckets) bucket.waiting = bucket.last - bucket.first;
    queue_ = {};
    reducer_ = &reducer;
    factor_ = factor;
    send_early_ = send_early && !buckets_.options.direct;
    {
      const FlagGuard listening(listening_);
      run_backward();
    }
    flush();
    gather(reducer, factor);
  }

  /// The same for `owned` gradients that exist already, by parameter. An unused one's is undefined.
  void collect_given(Reducer& reducer, double factor, bool send_early, Tensors gradients) {
    collect(reducer, factor, send_early, [&] {
      for (GradientSlot& slot : buckets_.slots) {
        if (!gradients[slot.parameter].defined()) continue;
        place(slot, std::move(gradients[slot.parameter]));
        send_full_buckets(slot);
      }
    });
  }

  /// Adds `factor` times whatever is in `.grad`.
  void gather(Reducer& reducer, double factor) {
    reducer_ = &reducer;
    factor_ = factor;
    send_early_ = false;
    for (GradientSlot& slot : buckets_.slots) take(slot);
    flush();
  }

 private:
  void on_gradient(std::size_t index) override {
    if (!listening_) return;
    const std::scoped_lock lock(mutex_);  // Each GPU has an autograd thread of its own.
    GradientSlot& slot = buckets_.slots[index];
    const bool again = std::exchange(slot.arrived, true);  // Nested backward can reach a parameter twice.
    if (again) flush();
    take(slot);
    if (!again) send_full_buckets(slot);
  }

  void send_full_buckets(const GradientSlot& arrived) {
    if (!send_early_) return;
    --buckets_.buckets[arrived.bucket].waiting;
    while (reducer_->sent() + 1 < buckets_.buckets.size() && buckets_.buckets[reducer_->sent()].waiting == 0) {
      flush();
      reducer_->send_next();
    }
  }

  void take(GradientSlot& slot) {
    if (!slot.weight.grad().defined()) return;
    const PlainMath plain;
    const bool adopts = buckets_.options.direct && !slot.filled;
    place(slot, adopts ? owned(take_gradient(slot.weight)) : take_gradient(slot.weight));
  }

  void place(GradientSlot& slot, at::Tensor gradient) {
    const PlainMath plain;
    slot.used = true;
    if (buckets_.options.direct) return adopt(slot, gradient);
    if (slot.bucket < reducer_->sent()) return keep_late(slot, gradient);

    if (!buckets_.buckets[slot.bucket].started) {
      flush();
      reducer_->open(slot.bucket, send_early_);
    }
    if (!slot.views.empty() && slot.views[0].view.sizes() != gradient.sizes()) gradient = gradient.contiguous();
    for (const ShardView& piece : slot.views) queue_.push(piece.view, piece.of(gradient), factor_, slot.filled);
    slot.filled = true;
    if (std::cmp_greater(queue_.waiting_bytes(), transient_bucket_bytes / 2)) flush();
  }

  void adopt(GradientSlot& slot, const at::Tensor& gradient) {
    if (std::exchange(slot.filled, true)) return queue_.push(slot.gradient, gradient, factor_, /*add=*/true);
    slot.gradient = alias(gradient, 0, gradient.sizes(), gradient.strides());
    if (factor_ != 1) unscaled_.push_back(slot.gradient);
  }

  void keep_late(GradientSlot& slot, const at::Tensor& gradient) const {
    const bool add = slot.late.defined();
    if (!add) slot.late = at::empty(gradient.sizes(), slot.gradient.options());
    deposit(slot.late, gradient, factor_, add);
  }

  void flush() {
    const PlainMath plain;
    queue_.flush();
    if (!unscaled_.empty()) at::_foreach_mul_(std::exchange(unscaled_, {}), factor_);
  }

  Buckets& buckets_;
  std::vector<GradientHook> hooks_;  // By slot.
  std::mutex mutex_;
  DepositQueue queue_;
  Tensors unscaled_;
  Reducer* reducer_ = nullptr;
  double factor_ = 1;
  bool uses_hooks_ = true;
  bool listening_ = false;
  bool send_early_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_COLLECTOR_HPP

// ---- lockstep/support/scalar_sum.hpp
#ifndef LOCKSTEP_SUPPORT_SCALAR_SUM_HPP
#define LOCKSTEP_SUPPORT_SCALAR_SUM_HPP
// A sum of numbers, some of which may be on a GPU.

#include <ATen/ATen.h>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What lives on a GPU is added up there, so that the host need not wait for it.
class ScalarSum {
 public:
  void add(double number) { host_ += number; }

  /// A tensor of one element.
  void add(const at::Tensor& scalar) {
    if (scalar.is_cpu()) {
      host_ += scalar.item<double>();
    } else {
      add_on_device(scalar.detach().reshape({}).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true));
    }
  }

  void add(const ScalarSum& other) {
    host_ += other.host_;
    if (!other.on_host()) add_on_device(other.device_);
  }

  bool on_host() const { return !device_.defined(); }
  double read() const { return on_host() ? host_ : host_ + device_.item<double>(); }

  at::Tensor tensor(at::Device device) const {
    return on_host() ? at::full({}, host_, at::dtype(at::kDouble).device(device)) : device_.to(device) + host_;
  }

 private:
  void add_on_device(const at::Tensor& value) { device_ = on_host() ? value : device_ + value.to(device_.device()); }

  double host_ = 0;
  at::Tensor device_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_SUPPORT_SCALAR_SUM_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Gradients : Immovable {
 public:
  Gradients() = default;

  /// A `.grad` over shared memory would keep a file descriptor open for as long as the model lives.
  ~Gradients() {
    if (!buckets_.options.shared) return;
    for (const GradientSlot& slot : buckets_.slots) {
      if (slot.weight.grad().is_same(slot.gradient)) slot.weight.mutable_grad() = slot.gradient.clone();
    }
  }

  /// The parameters have changed.
  void discard() {
    collector_.detach();
    buckets_ = {};
    built_ = false;
  }

  bool fit(const BucketOptions& options) const { return built_ && buckets_.options == options; }

  [[gnu::cold]] void build(const NamedTensors& parameters, const ShardMap& shards, const BucketOptions& options) {
    discard();
    buckets_ = Buckets(parameters, shards, options);
    slot_of_.assign(parameters.size(), nullptr);
    for (const GradientSlot& slot : buckets_.slots) slot_of_[slot.parameter] = &slot;
    built_ = true;
  }

  /// Before each sweep. A probe's gradient stays whole, where a step's ends up in shards.
  void begin_sweep(bool probe) {
    whole_ = probe;
    overwritten_ = false;
    for (GradientSlot& slot : buckets_.slots) {
      if (buckets_.options.direct) slot.gradient.reset();
    }
    collector_.attach();
  }

  Buckets& buckets() { return buckets_; }
  Collector& collector() { return collector_; }

  /// Null unless the last sweep gave this parameter a gradient.
  const GradientSlot* used_slot(std::size_t parameter) const {
    return built_ && slot_of_[parameter] && slot_of_[parameter]->used ? slot_of_[parameter] : nullptr;
  }

  at::Tensor gradient_of(const GradientSlot& slot) const {
    if (overwritten_) fail({"under sharding the gradient is gone after the update; read it in before_update"});
    return whole_ ? buckets_.whole(slot) : slot.gradient;
  }

  /// By a tensor of one element.
  void scale(const at::Tensor& factor) const { scale(factor, whole_); }
  /// This rank's shard, or the whole of what the buckets hold.
  void scale(const at::Tensor& factor, bool whole) const { scale_in_place(parts(whole), factor); }

  ScalarSum sum_of_squares(bool whole) const {
    const PlainMath plain;
    ScalarSum squares;
    Tensors elsewhere;
    // ATen's sum on the CPU depends on the number of threads, and ranks must get the same bits.
    for (const at::Tensor& values : parts(whole)) {
      if (!values.is_cpu()) {
        elsewhere.push_back(values);
      } else if (values.scalar_type() == at::kFloat) {
        squares.add(detail::sum_of_squares(values.const_data_ptr<float>(), values.numel()));
      } else {
        squares.add(detail::sum_of_squares(values.const_data_ptr<double>(), values.numel()));
      }
    }
    if (!elsewhere.empty()) squares.add(total_norm(elsewhere).square());
    return squares;
  }

  /// After a sharded update: the weights travel in the buckets, whose gradients are spent.
  void all_gather_weights(Communicator& shards, const Label& label) {
    const PlainMath plain;
    overwritten_ = true;
    std::vector<Work> works(buckets_.buckets.size());
    std::size_t received = 0;
    const auto receive_up_to = [&](std::size_t end) {
      for (; received < end; ++received) {
        works[received].wait();
        copy_weights(buckets_.buckets[received], /*outgoing=*/false);
        buckets_.release(buckets_.buckets[received]);
      }
    };
    for (std::size_t i = 0; i < works.size(); ++i) {
      const Bucket& bucket = buckets_.buckets[i];
      if (buckets_.options.transient && i > 0) receive_up_to(i - 1);
      buckets_.acquire(bucket);
      if (copy_weights(bucket, /*outgoing=*/true))
        works[i] = shards.submit({Collective::Kind::all_gather, bucket.flat, label, bucket.bounds});
    }
    receive_up_to(works.size());
  }

 private:
  /// Dense tensors that hold each element of the gradient once.
  Tensors parts(bool whole) const {
    Tensors all;
    for (const Bucket& bucket : buckets_.buckets) all.push_back(whole ? bucket.flat : bucket.shard);
    for (std::size_t i = 0; buckets_.options.direct && i < buckets_.slots.size(); ++i) {
      if (buckets_.slots[i].used) all.push_back(buckets_.slots[i].gradient);
    }
    return all;
  }

  /// This rank's pieces of the updated weights into the bucket, or the other ranks' out of it. Returns whether any rank
  /// has one.
  bool copy_weights(const Bucket& bucket, bool outgoing) const {
    TransferQueue pieces;
    Tensors strided_weights, dense_copies;
    bool any = false;
    for (std::size_t i = bucket.first; i < bucket.last; ++i) {
      const GradientSlot& slot = buckets_.slots[i];
      if (!slot.used || slot.views.empty()) continue;
      any = true;
      const at::Tensor dense = slot.weight.contiguous();
      for (const ShardView& piece : slot.views) {
        if (outgoing && piece.own) pieces.push(piece.view, piece.of(dense));
        if (!outgoing && !piece.own) pieces.push(piece.of(dense), piece.view);
      }
      if (outgoing) continue;
      mark_changed(slot.weight);
      if (dense.is_same(slot.weight)) continue;
      strided_weights.push_back(slot.weight);
      dense_copies.push_back(dense);
    }
    pieces.flush();
    copy_all(strided_weights, dense_copies);
    return any;
  }

  Buckets buckets_;
  Collector collector_{buckets_};
  std::vector<const GradientSlot*> slot_of_;  // By parameter.
  bool built_ = false;
  bool whole_ = false;
  bool overwritten_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_GRADIENTS_GRADIENTS_HPP

// ---- lockstep/step/labels.hpp
#ifndef LOCKSTEP_STEP_LABELS_HPP
#define LOCKSTEP_STEP_LABELS_HPP
// The trainer's clock, and the labels by which its ranks notice that they disagree.

#include <functional>
#include <memory>
#include <string>

// ---- lockstep/optim/optimizer_set.hpp
#ifndef LOCKSTEP_OPTIM_OPTIMIZER_SET_HPP
#define LOCKSTEP_OPTIM_OPTIMIZER_SET_HPP
// The owner of a trainer's optimizers, of the map of their shards and of the master copies.

#include <string>
#include <vector>

// ---- lockstep/optim/update.hpp
#ifndef LOCKSTEP_OPTIM_UPDATE_HPP
#define LOCKSTEP_OPTIM_UPDATE_HPP
// One optimizer's update: from the gradient's slots to what its rule, or its own `step()`, expects.

#include <c10/util/ScopeExit.h>

#include <vector>

// ---- lockstep/optim/managed_optimizer.hpp
#ifndef LOCKSTEP_OPTIM_MANAGED_OPTIMIZER_HPP
#define LOCKSTEP_OPTIM_MANAGED_OPTIMIZER_HPP
// One of the user's optimizers: its rule if it has one, its options, and keeping its state with its parameters.

#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>

#include <string>
#include <vector>

// ---- lockstep/optim/fused.hpp
#ifndef LOCKSTEP_OPTIM_FUSED_HPP
#define LOCKSTEP_OPTIM_FUSED_HPP
// The update rules of stock SGD, Adam and AdamW: ATen's fused kernels, with the state where the optimizer keeps it.

#include <array>
#include <memory>
#include <type_traits>
#include <typeinfo>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The kernels walk raw memory, so all tensors of one parameter must have the same order there.
inline bool same_memory_order(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
         (a.is_contiguous() ? b.is_contiguous() : a.strides() == b.strides());
}

class FusedRule final : public UpdateRule {
 public:
  enum class Kind : std::uint8_t { none, sgd, adam, adamw };

  /// A subclass may override `step`, so only the exact types count.
  static Kind kind_of(const torch::optim::Optimizer& optimizer) {
    if (typeid(optimizer) == typeid(torch::optim::SGD)) return Kind::sgd;
    if (typeid(optimizer) == typeid(torch::optim::Adam)) return Kind::adam;
    return typeid(optimizer) == typeid(torch::optim::AdamW) ? Kind::adamw : Kind::none;
  }

  explicit FusedRule(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer), kind_(kind_of(optimizer)) {}

  Kind kind() const { return kind_; }
  bool is_elementwise() const override { return true; }

  /// One call of a kernel serves neighbouring updates with equal options, device and type.
  void apply(const std::vector<Update>& updates) override {
    Call call;
    Options options;
    for (std::size_t i = 0; i < updates.size(); ++i) {
      const Update& update = updates[i];
      if (i == 0 || update.group != updates[i - 1].group) options = options_of(update.group);
      const std::size_t moments = moments_in_use(options);
      const State state = moments > 0 ? state_for(update.parameter) : State{};
      const bool first = kind_ == Kind::sgd && moments > 0 && !state.moments[0]->defined();
      for (std::size_t k = 0; k < moments; ++k) conform(*state.moments[k], update.weight);
      if (state.step) ++*state.step;
      if (update.weight.numel() == 0) continue;

      if (!call.takes(update.weight, options, first))
        run(std::exchange(call, Call{.options = options, .first = first}));
      call.add(update, state, moments);
    }
    run(call);
  }

  void visit_options(std::size_t group, OptionVisitor visit) override {
    visit_known_options(optimizer_->param_groups()[group].options(), visit);
  }

  [[gnu::cold]] Values state_of(const at::Tensor& parameter) const override {
    const auto found = optimizer_->state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer_->state().end() || !found->second) return {};
    const State state = fields_of(*found->second);
    Values values;
    if (state.step) values["step"] = *state.step;
    for (std::size_t k = 0; k < state.moments.size(); ++k) {
      if (state.moments[k] && state.moments[k]->defined()) values[moment_name(k)] = *state.moments[k];
    }
    return values;
  }

  [[gnu::cold]] void set_state(const at::Tensor& parameter, const Values& values) override {
    if (values.empty()) {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
      return;
    }
    const State state = state_for(parameter);
    if (state.step) *state.step = values.contains("step") ? values.at("step").toInt() : 0;
    for (std::size_t k = 0; k < state.moments.size() && state.moments[k]; ++k) {
      *state.moments[k] = values.contains(moment_name(k)) ? values.at(moment_name(k)).toTensor() : at::Tensor();
    }
  }

 private:
  struct Options {
    double lr = 0, weight_decay = 0;
    double momentum = 0, dampening = 0;
    double beta1 = 0, beta2 = 0, eps = 0;
    bool nesterov = false, amsgrad = false;

    bool operator==(const Options&) const = default;
  };

  /// Points into a parameter's state, whichever optimizer has it.
  struct State {
    std::array<at::Tensor*, 3> moments{};  // Null past the last.
    std::int64_t* step = nullptr;          // SGD has none.
  };

  /// The arguments of one call of a kernel.
  struct Call {
    Options options = {};
    bool first = false;  // Whether SGD's momentum is new.
    Tensors weights = {}, gradients = {}, steps = {};
    std::array<Tensors, 3> moments = {};
    std::int64_t last_step = -1;

    bool takes(const at::Tensor& weight, const Options& wanted, bool wanted_first) const {
      return !weights.empty() && weight.device() == weights[0].device() && weight.dtype() == weights[0].dtype() &&
             wanted == options && wanted_first == first;
    }

    void add(const Update& update, const State& state, std::size_t moments_in_use) {
      weights.push_back(update.weight);
      gradients.push_back(update.gradient);
      for (std::size_t k = 0; k < moments_in_use; ++k) moments[k].push_back(*state.moments[k]);
      if (!state.step) return;
      // Parameters mostly have the same count, and can then share its tensor.
      const bool same = std::exchange(last_step, *state.step) == *state.step;
      steps.push_back(same ? steps.back()
                           : at::full({}, last_step, at::dtype(at::kFloat).device(update.weight.device())));
    }
  };

  Options options_of(std::size_t group) const {
    const auto of_adam = [](const auto& adam) {
      return Options{.lr = adam.lr(),
                     .weight_decay = adam.weight_decay(),
                     .beta1 = std::get<0>(adam.betas()),
                     .beta2 = std::get<1>(adam.betas()),
                     .eps = adam.eps(),
                     .amsgrad = adam.amsgrad()};
    };
    const torch::optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
    if (kind_ == Kind::adam) return of_adam(static_cast<const torch::optim::AdamOptions&>(options));
    if (kind_ == Kind::adamw) return of_adam(static_cast<const torch::optim::AdamWOptions&>(options));
    const auto& sgd = static_cast<const torch::optim::SGDOptions&>(options);
    return {.lr = sgd.lr(),
            .weight_decay = sgd.weight_decay(),
            .momentum = sgd.momentum(),
            .dampening = sgd.dampening(),
            .nesterov = sgd.nesterov()};
  }

  std::size_t moments_in_use(const Options& options) const {
    if (kind_ == Kind::sgd) return options.momentum != 0 ? 1 : 0;
    return options.amsgrad ? 3 : 2;
  }

  const char* moment_name(std::size_t index) const {
    return kind_ == Kind::sgd ? "momentum_buffer" : std::array{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}.at(index);
  }

  State fields_of(torch::optim::OptimizerParamState& state) const {
    const auto of_adam = [](auto& adam) {
      return State{{&adam.exp_avg(), &adam.exp_avg_sq(), &adam.max_exp_avg_sq()}, &adam.step()};
    };
    if (kind_ == Kind::adam) return of_adam(static_cast<torch::optim::AdamParamState&>(state));
    if (kind_ == Kind::adamw) return of_adam(static_cast<torch::optim::AdamWParamState&>(state));
    return {{&static_cast<torch::optim::SGDParamState&>(state).momentum_buffer()}};
  }

  State state_for(const at::Tensor& parameter) {
    auto& kept = optimizer_->state()[parameter.unsafeGetTensorImpl()];
    if (!kept && kind_ == Kind::sgd) kept.reset(new torch::optim::SGDParamState());
    if (!kept && kind_ == Kind::adam) kept.reset(new torch::optim::AdamParamState());
    if (!kept) kept.reset(new torch::optim::AdamWParamState());
    return fields_of(*kept);
  }

  /// The user may have put another tensor there since the last step.
  static void conform(at::Tensor& moment, const at::Tensor& weight) {
    if (!moment.defined()) moment = at::zeros_like(weight);
    if (moment.sizes() != weight.sizes()) {
      fail({"the optimizer has state of ", shape_of(moment), " for weights of ", shape_of(weight)});
    }
    if (!same_memory_order(weight, moment)) moment = at::empty_like(weight).copy_(moment);
  }

  void run(const Call& call) const {
    if (call.weights.empty()) return;
    const Options& o = call.options;
    const auto& [first_moments, second_moments, largest_second_moments] = call.moments;
    if (kind_ == Kind::adamw) {
      at::_fused_adamw_(call.weights, call.gradients, first_moments, second_moments, largest_second_moments, call.steps,
                        o.lr, o.beta1, o.beta2, o.weight_decay, o.eps, o.amsgrad, /*maximize=*/false);
    } else if (kind_ == Kind::adam) {
      at::_fused_adam_(call.weights, call.gradients, first_moments, second_moments, largest_second_moments, call.steps,
                       o.lr, o.beta1, o.beta2, o.weight_decay, o.eps, o.amsgrad, /*maximize=*/false);
    } else if (call.weights[0].is_cpu() && call.weights[0].element_size() == 2) {
      plain_sgd(call);  // The CPU's fused kernel is wrong for 16-bit floats in LibTorch 2.12 and 2.13.
    } else {
      at::_fused_sgd_(call.weights, call.gradients, first_moments, o.weight_decay, o.momentum, o.lr, o.dampening,
                      o.nesterov, /*maximize=*/false, call.first);
    }
  }

  [[gnu::cold]] static void plain_sgd(const Call& call) {
    const Options& o = call.options;
    for (std::size_t i = 0; i < call.weights.size(); ++i) {
      at::Tensor change =
          o.weight_decay != 0 ? call.gradients[i].add(call.weights[i], o.weight_decay) : call.gradients[i];
      if (o.momentum != 0) {
        const at::Tensor& velocity = call.moments[0][i];
        if (call.first) {
          velocity.copy_(change);
        } else {
          velocity.mul_(o.momentum).add_(change, 1 - o.dampening);
        }
        change = o.nesterov ? change.add(velocity, o.momentum) : velocity;
      }
      call.weights[i].add_(change, -o.lr);
    }
  }

  torch::optim::Optimizer* optimizer_;
  Kind kind_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_FUSED_HPP

// ---- lockstep/optim/master_copies.hpp
#ifndef LOCKSTEP_OPTIM_MASTER_COPIES_HPP
#define LOCKSTEP_OPTIM_MASTER_COPIES_HPP
// 32-bit copies of 16-bit parameters, through which small updates add up.

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Each covers this rank's shard of its parameter, and rounds to it. Where it does not, the user has changed the
/// weight, and the weight wins.
class MasterCopies {
 public:
  MasterCopies() = default;
  MasterCopies(bool enabled, std::size_t parameters) : enabled_(enabled), copies_(parameters) {}

  bool enabled() const { return enabled_; }
  bool covers(const at::Tensor& parameter) const {
    return enabled_ && parameter.is_floating_point() && parameter.element_size() < 4;
  }

  /// The copy for `shard`, which is this rank's part of the parameter, up to date.
  const at::Tensor& of(std::size_t parameter, const at::Tensor& shard) {
    at::Tensor& copy = copies_[parameter];
    if (!copy.defined() || copy.sizes() != shard.sizes()) {
      copy = shard.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
    } else {
      copy = copy.to(shard.device());
      at::where_out(copy, copy.to(shard.scalar_type()).eq(shard), copy, shard.to(at::kFloat));
    }
    return copy;
  }

  /// Undefined until it is first used.
  at::Tensor& kept(std::size_t parameter) { return copies_[parameter]; }

  /// Whole copies of the `wanted` parameters, in place of those in `weights`. Sharded ones are gathered over `group`.
  void lend(const std::vector<bool>& wanted, const ShardMap& shards, const Group& group, NamedTensors& weights) {
    Tensors gathered;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      at::Tensor& weight = weights[i].tensor;
      if (!wanted[i] || !covers(weight)) continue;
      if (!shards.sharded()) {
        weight = of(i, weight);
        continue;
      }
      const at::Tensor whole = at::zeros(weight.sizes(), at::dtype(at::kFloat).device(weight.device()));
      if (shards.owns(i)) shard_of(whole, i, shards).copy_(of(i, shard_of(weight.contiguous(), i, shards)));
      weight = gathered.emplace_back(whole);
    }
    sum_in_place(group, gathered, "gathering the master weights");
  }

  /// Takes back what `lend` gave out, with its changes.
  void take_back(const NamedTensors& weights, const NamedTensors& parameters, const ShardMap& shards) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i].tensor.is_same(parameters[i].tensor)) continue;
      overwrite(parameters[i].tensor, weights[i].tensor);
      if (shards.sharded() && shards.owns(i)) copies_[i].copy_(shard_of(weights[i].tensor, i, shards));
    }
  }

  /// This rank's part of a contiguous tensor with the shape of a parameter that it owns.
  static at::Tensor shard_of(const at::Tensor& dense, std::size_t parameter, const ShardMap& shards) {
    if (!shards.in_pieces(parameter)) return dense;
    const Span own = shards.own(parameter, dense.numel());
    return alias(dense, own.begin, {own.length});
  }

 private:
  bool enabled_ = false;
  Tensors copies_;  // By parameter.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_MASTER_COPIES_HPP

// ---- lockstep/optim/opaque.hpp
#ifndef LOCKSTEP_OPTIM_OPAQUE_HPP
#define LOCKSTEP_OPTIM_OPAQUE_HPP
// What can be done with an optimizer that has no update rule: only what its own `save` and `load` allow.

#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

// ---- lockstep/compat/archive.hpp
#ifndef LOCKSTEP_COMPAT_ARCHIVE_HPP
#define LOCKSTEP_COMPAT_ARCHIVE_HPP
// Looking into LibTorch's archives, which are all that an optimizer of an unknown type shows of itself.

#include <torch/serialize/archive.h>

#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string archive_bytes(torch::serialize::OutputArchive& archive) {
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    if (data) {
      bytes.append(static_cast<const char*>(data), size);
    } else {
      bytes.append(size, '\0');
    }
    return size;
  });
  return bytes;
}

/// The values at the top of an archive. A nested archive is an object.
[[gnu::cold]] inline Values archive_values(const std::string& bytes) {
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  Values values;
  for (const std::string& key : archive.keys()) archive.read(key, values[key]);
  return values;
}

[[gnu::cold]] inline std::string archive_bytes(const Values& values) {
  torch::serialize::OutputArchive archive;
  for (const auto& [key, value] : values) archive.write(key, value);
  return archive_bytes(archive);
}

/// How LibTorch's optimizers name a parameter in their archives: by its address.
inline std::string archive_key(const at::Tensor& parameter) {
  return std::to_string(reinterpret_cast<std::size_t>(parameter.unsafeGetTensorImpl()));
}

/// Adds every value in `value` to `leaves`, by its path. Keys and strings that `names` has are replaced by what it
/// says.
[[gnu::cold]] inline void flatten_archive(const std::string& path, const c10::IValue& value, const Values& names,
                                          Values& leaves) {
  const auto renamed = [&](const std::string& word) {
    return names.contains(word) ? names.at(word).toStringRef() : word;
  };
  if (value.isObject()) {
    const c10::ivalue::Object& object = value.toObjectRef();
    for (std::size_t i = 0; i < object.slots().size(); ++i) {
      flatten_archive(path + "/" + renamed(object.type()->getAttributeName(i)), object.getSlot(i), names, leaves);
    }
  } else if (value.isTuple() || value.isList()) {
    const auto items = value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
    for (std::size_t i = 0; i < items.size(); ++i) flatten_archive(text({path, "/", i}), items[i], names, leaves);
  } else {
    leaves[path] = value.isString() ? c10::IValue(renamed(value.toStringRef())) : value;
  }
}

/// Equal for equal names and values. Kinds of value that no optimizer is likely to hold count by their name alone.
[[gnu::cold]] inline std::uint64_t digest_of(const Values& values) {
  Hash hash;
  for (const auto& [name, value] : values) {
    hash.bytes(name);
    if (value.isTensor() && value.toTensor().defined()) hash.word(checksum(value.toTensor().to_dense()));
    if (value.isInt()) hash.word(value.toInt());
    if (value.isDouble()) hash.real(value.toDouble());
    if (value.isBool()) hash.word(value.toBool() ? 1 : 0);
    if (value.isString()) hash.bytes(value.toStringRef());
  }
  return hash.value();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_ARCHIVE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// An optimizer's state, in a form that does not depend on addresses.
struct OpaqueContents {
  Values leaves;
  bool from_save = false;  // Whether the optimizer's own `save` gave them, so that its `load` can set them.

  /// The path of a leaf has this in it if it belongs to the parameter.
  static std::string mark(std::size_t parameter) { return text({"<parameter ", parameter, ">"}); }

  /// Calls `visit(parameter, value)` for each value that belongs to a parameter.
  void visit(c10::function_ref<void(std::size_t, const c10::IValue&)> visit) const {
    for (const auto& [path, value] : leaves) {
      const std::size_t at = path.find("<parameter ");
      if (at != std::string::npos) visit(std::stoull(path.substr(path.find(' ', at))), value);
    }
  }
};

class OpaqueOptimizer {
 public:
  OpaqueOptimizer(torch::optim::Optimizer& optimizer, const Registry& registry, std::string name)
      : optimizer_(optimizer), registry_(registry), name_(std::move(name)) {}

  /// From its `save`, or failing that from the entries of `state()`, as far as those can be serialized.
  [[gnu::cold]] OpaqueContents contents() const {
    const NamedTensors& parameters = registry_.parameters();
    Values marks;
    for (std::size_t i = 0; i < parameters.size(); ++i)
      marks[archive_key(parameters[i].tensor)] = OpaqueContents::mark(i);

    OpaqueContents contents;
    const auto add = [&](const std::string& path, c10::function_ref<void(torch::serialize::OutputArchive&)> write) {
      try {
        torch::serialize::OutputArchive archive;
        write(archive);
        for (const auto& [key, value] : archive_values(archive_bytes(archive))) {
          const std::string name = marks.contains(key) ? marks.at(key).toStringRef() : key;
          flatten_archive(path + name, value, marks, contents.leaves);
        }
      } catch (const std::exception&) {
        if (!path.empty()) contents.leaves[path] = true;  // That it exists is all that can be known.
      }
    };
    add("", [&](auto& archive) { optimizer_.save(archive); });
    contents.from_save = !contents.leaves.empty();
    for (std::size_t i = 0; !contents.from_save && i < parameters.size(); ++i) {
      const torch::optim::OptimizerParamState* const state = state_of(parameters[i].tensor);
      if (state) add(OpaqueContents::mark(i) + "/", [&](auto& archive) { state->serialize(archive); });
    }
    return contents;
  }

  /// The optimizer saves itself by position. The names of those positions go beside it.
  [[gnu::cold]] Values save() const {
    torch::serialize::OutputArchive archive, nothing;
    try {
      optimizer_.save(archive);
    } catch (const std::exception&) {
      fail({"the optimizer ", name_, " cannot save its state: ", current_cause()});
    }
    const std::string bytes = archive_bytes(archive);
    if (bytes.size() == archive_bytes(nothing).size()) {
      fail({"the optimizer ", name_, " cannot save its state; override its save() and load()"});
    }
    Strings groups;
    for (const auto& group : optimizer_.param_groups()) {
      Strings names;
      for (const at::Tensor& tensor : group.params()) names.push_back(registry_.name_of(tensor));
      groups.push_back(pack_strings(names));
    }
    return {{"archive", bytes}, {"groups", pack_strings(groups)}};
  }

  /// Adds the state in `values` to the optimizer, whose parameters stand in the saved order while it loads.
  [[gnu::cold]] void load(const Values& values) const {
    auto& groups = optimizer_.param_groups();
    const Strings saved = unpack_strings(values.at("groups").toStringRef());
    if (saved.size() != groups.size())
      fail({"it is for an optimizer with ", saved.size(), " parameter groups, not ", groups.size()});
    std::vector<Tensors> orders;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      Values held;
      for (const at::Tensor& tensor : groups[i].params()) held[registry_.name_of(tensor)] = tensor;
      Tensors& order = orders.emplace_back();
      for (const std::string& name : unpack_strings(saved[i])) {
        if (!held.contains(name)) fail({"it has ", name, " in optimizer group ", i, ", and this optimizer does not"});
        order.push_back(held[name].toTensor());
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
    archive.load_from(bytes.data(), bytes.size(), registry_.result_options().device());
    optimizer_.load(archive);
  }

  /// Takes the tensors of a parameter's state from one device and type to another, by writing it out and reading it
  /// back.
  [[gnu::cold]] void move_state(const NamedTensor& parameter, at::TensorOptions from, at::TensorOptions to) const {
    torch::optim::OptimizerParamState* const state = state_of(parameter.tensor);
    if (!state) return;
    torch::serialize::OutputArchive original;
    try {
      std::as_const(*state).serialize(original);
    } catch (const c10::Error&) {
      fail({"parameter ", parameter.name,
            " has moved, and its optimizer state cannot follow; give that state a serialize()"});
    }
    Values values = archive_values(archive_bytes(original));
    for (auto& [key, value] : values) {
      if (!value.isTensor() || value.toTensor().device() != from.device()) continue;
      const at::Tensor tensor = value.toTensor();
      value = tensor.to(to.device(), tensor.dtype() == from.dtype() ? to.dtype() : tensor.dtype());
    }
    const std::string bytes = archive_bytes(values);
    torch::serialize::InputArchive moved;
    moved.load_from(bytes.data(), bytes.size());
    state->serialize(moved);
  }

 private:
  torch::optim::OptimizerParamState* state_of(const at::Tensor& parameter) const {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : found->second.get();
  }

  torch::optim::Optimizer& optimizer_;
  const Registry& registry_;
  std::string name_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_OPAQUE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A parameter that an optimizer holds.
struct HeldParameter {
  std::size_t index = 0;  // In the registry.
  std::size_t group = 0;
};

/// What a parameter's state must be like.
struct StateLayout {
  at::Device device = at::kCPU;
  at::ScalarType type = at::ScalarType::Undefined;  // Undefined until the parameter has been seen.
  std::vector<std::int64_t> sizes = {};             // The whole parameter's.
};

class ManagedOptimizer {
 public:
  [[gnu::cold]] explicit ManagedOptimizer(torch::optim::Optimizer& optimizer)
      : optimizer_(&optimizer), fused_(optimizer), own_rule_(dynamic_cast<UpdateRule*>(&optimizer)) {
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

  torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  /// Null if it is stepped by its own `step()`.
  UpdateRule* rule() { return fused_.kind() != FusedRule::Kind::none ? &fused_ : own_rule_; }
  bool is_elementwise() { return rule() != nullptr && rule()->is_elementwise(); }
  bool has_rate() const { return has_rate_; }
  OpaqueOptimizer opaque(const Registry& registry) const { return {*optimizer_, registry, name()}; }

  [[gnu::cold]] std::string name() const {
    std::string full = c10::demangle(typeid(*optimizer_).name());
    if (full.starts_with("torch::optim::") || full.starts_with("lockstep::")) return full.substr(full.rfind(':') + 1);
    return full;
  }

  /// Sorted by group, each once.
  std::vector<HeldParameter> held;

  /// Of options of an unknown type, only the rate can be seen.
  void visit_options(std::size_t group, OptionVisitor visit) {
    if (rule()) return rule()->visit_options(group, visit);
    torch::optim::OptimizerOptions& options = optimizer_->param_groups()[group].options();
    if (visit_known_options(options, visit) || !has_rate_) return;
    double rate = options.get_lr();
    visit("lr", rate);
    if (rate != options.get_lr()) options.set_lr(rate);
  }

  /// Changes when an entry of `state()` is added, removed or replaced, as by a load.
  std::uint64_t state_identity() const {
    std::uint64_t sum = 0;
    for (const auto& entry : optimizer_->state()) sum += scramble(reinterpret_cast<std::uintptr_t>(entry.second.get()));
    return sum;
  }

  /// Brings existing state from the layouts `before` to those of `now`, and cuts it down to this rank's shard.
  [[gnu::cold]] void align_state(const Registry& registry, const ShardMap& shards,
                                 const std::vector<StateLayout>& before, const std::vector<StateLayout>& now) {
    if (!rule()) refuse_resized_opaque(registry, before);
    for (const HeldParameter& each : held) {
      const std::size_t i = each.index;
      const NamedTensor& parameter = registry.parameters()[i];
      if (!shards.owns(i)) {
        forget(parameter.tensor);
      } else if (rule()) {
        Values state = rule()->state_of(parameter.tensor);
        for (auto& [field, value] : state) {
          if (!value.isTensor()) continue;
          value = own_part(value.toTensor(), i, parameter, shards, before[i]).to(now[i].device, now[i].type);
        }
        if (!state.empty()) rule()->set_state(parameter.tensor, state);
      } else if (seen(before[i]) && (before[i].device != now[i].device || before[i].type != now[i].type)) {
        opaque(registry).move_state(parameter, at::dtype(before[i].type).device(before[i].device),
                                    at::dtype(now[i].type).device(now[i].device));
      }
    }
  }

  /// An optimizer that keeps its state out of `state()`, as one that forwards to another does, cannot be made to
  /// forget.
  [[gnu::cold]] void refuse_hidden_state(const Registry& registry, const ShardMap& shards) {
    if (rule() || !shards.sharded()) return;
    opaque(registry).contents().visit([&](std::size_t parameter, const c10::IValue&) {
      if (shards.owns(parameter)) return;
      fail({"the optimizer ", name(), " keeps state for ", registry.parameters()[parameter].name,
            " outside its state(), so that cannot be divided anew; ",
            "shard it only from a fresh start, and resume with the same sharding"});
    });
  }

  void forget(const at::Tensor& parameter) {
    if (rule()) {
      rule()->set_state(parameter, {});
    } else {
      optimizer_->state().erase(parameter.unsafeGetTensorImpl());
    }
  }

 private:
  static bool seen(const StateLayout& layout) { return layout.type != at::ScalarType::Undefined; }
  static bool resized(const StateLayout& before, const at::Tensor& parameter) {
    return seen(before) && parameter.sizes() != before.sizes;
  }

  [[noreturn, gnu::cold]] static void refuse_shape(const NamedTensor& parameter, const std::string& state_shape,
                                                   const char* advice = "after resizing a parameter, erase its state") {
    fail({"parameter ", parameter.name, " is ", shape_of(parameter.tensor), ", but the optimizer's state for it is ",
          state_shape, "; ", advice});
  }

  /// A tensor of state is whole, or already this rank's piece. Only shapes tell: equal counts of elements do not.
  [[gnu::cold]] static at::Tensor own_part(const at::Tensor& state, std::size_t index, const NamedTensor& parameter,
                                           const ShardMap& shards, const StateLayout& before) {
    const at::Tensor& weight = parameter.tensor;
    if (state.sizes() == weight.sizes()) {
      const at::Tensor part =
          shards.in_pieces(index) ? MasterCopies::shard_of(state.contiguous(), index, shards) : state;
      return part.numel() < state.numel() ? part.clone() : part;
    }
    if (resized(before, weight)) refuse_shape(parameter, shape_of(state.scalar_type(), before.sizes));
    if (state.dim() != 1) refuse_shape(parameter, shape_of(state));
    if (shards.in_pieces(index) && state.numel() == shards.own(index, weight.numel()).length) return state;
    refuse_shape(parameter, shape_of(state), "to change how it is sharded, go through trainer.save() and load()");
  }

  [[gnu::cold]] void refuse_resized_opaque(const Registry& registry, const std::vector<StateLayout>& before) const {
    const NamedTensors& parameters = registry.parameters();
    bool any = false;
    for (const HeldParameter& each : held) any = any || resized(before[each.index], parameters[each.index].tensor);
    if (!any) return;
    opaque(registry).contents().visit([&](std::size_t i, const c10::IValue& value) {
      const bool stale =
          resized(before[i], parameters[i].tensor) && value.isTensor() && value.toTensor().sizes() == before[i].sizes;
      if (stale) refuse_shape(parameters[i], shape_of(value.toTensor()));
    });
  }

  torch::optim::Optimizer* optimizer_;
  FusedRule fused_;
  UpdateRule* own_rule_;
  bool has_rate_ = true;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_MANAGED_OPTIMIZER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Updates this rank's shard of the parameters that have a gradient.
class OptimizerUpdate {
 public:
  OptimizerUpdate(ManagedOptimizer& optimizer, const ShardMap& shards, MasterCopies& masters)
      : optimizer_(optimizer), shards_(shards), masters_(masters) {}

  void run(const Gradients& gradients) {
    updates_.reserve(optimizer_.held.size());
    for (const HeldParameter& each : optimizer_.held) {
      const GradientSlot* const slot = gradients.used_slot(each.index);
      if (slot && shards_.owns(each.index))
        updates_.push_back({slot->weight, each.group, target(*slot), slot->gradient});
    }
    convert_gradients();
    if (optimizer_.rule()) {
      optimizer_.rule()->apply(updates_);
    } else {
      step_opaque();
    }
    copy_all(rounded_.to, rounded_.from);
    copy_all(scattered_.to, scattered_.from);
  }

 private:
  struct Copies {
    Tensors to, from;

    const at::Tensor& add(const at::Tensor& target, const at::Tensor& source) {
      to.push_back(target);
      return from.emplace_back(source);
    }
  };

  /// The tensor that the optimizer changes. A dense parameter is updated in place whatever its order in memory, but
  /// pieces are cut in logical order.
  at::Tensor target(const GradientSlot& slot) {
    at::Tensor weight = slot.weight;
    const bool in_pieces = shards_.in_pieces(slot.parameter);
    const bool fits = in_pieces ? weight.is_contiguous() : weight.is_non_overlapping_and_dense();
    if (!fits && optimizer_.rule()) weight = scattered_.add(weight, weight.contiguous());
    if (in_pieces) weight = alias(weight, slot.span.begin, {slot.span.length});
    return masters_.covers(weight) ? rounded_.add(weight, masters_.of(slot.parameter, weight)) : weight;
  }

  void convert_gradients() {
    std::vector<Update*> misfits;
    Tensors weights, gradients;
    for (Update& update : updates_) {
      const bool fits = optimizer_.rule() ? same_memory_order(update.weight, update.gradient)
                                          : update.weight.dtype() == update.gradient.dtype();
      if (fits) continue;
      misfits.push_back(&update);
      weights.push_back(update.weight);
      gradients.push_back(update.gradient);
    }
    const Tensors converted = empty_like_all(weights, /*widen=*/false);
    copy_all(converted, gradients);
    for (std::size_t i = 0; i < misfits.size(); ++i) misfits[i]->gradient = converted[i];
  }

  /// The optimizer knows only the parameters themselves, so each that has a master copy becomes that for the moment.
  void step_opaque() {
    Tensors lent, originals;
    const auto give_back = c10::make_scope_exit([&] {
      for (std::size_t i = 0; i < lent.size(); ++i) {
        lent[i].mutable_grad().reset();
        rounded_.from[i].set_data(lent[i].variable_data());
        lent[i].set_data(originals[i]);
      }
    });
    for (const Update& update : updates_) {
      if (!update.weight.is_same(update.parameter)) {
        lent.push_back(update.parameter);
        originals.push_back(update.parameter.variable_data());
        update.parameter.set_data(update.weight);
      }
      update.parameter.mutable_grad() = update.gradient;
    }
    optimizer_.optimizer().step();
  }

  ManagedOptimizer& optimizer_;
  const ShardMap& shards_;
  MasterCopies& masters_;
  std::vector<Update> updates_;
  Copies rounded_;    // From master copies.
  Copies scattered_;  // From dense copies of strided parameters.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_UPDATE_HPP

// ---- lockstep/parameters/overlap.hpp
#ifndef LOCKSTEP_PARAMETERS_OVERLAP_HPP
#define LOCKSTEP_PARAMETERS_OVERLAP_HPP
// Finding parameters that lie over the same memory.

#include <map>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The addresses from a tensor's first element to just past its last.
struct Extent {
  explicit Extent(const at::Tensor& tensor)
      : begin(reinterpret_cast<std::intptr_t>(tensor.const_data_ptr())), end(begin + tensor.element_size()) {
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      end += (tensor.size(dim) - 1) * tensor.stride(dim) * tensor.element_size();
    }
  }

  std::int64_t begin;
  std::int64_t end;
};

/// Tensors whose extents meet may still interleave, as the columns of one matrix do.
[[gnu::cold]] inline bool share_an_element(const at::Tensor& a, const at::Tensor& b) {
  const Extent first(a), second(b);
  if (a.device() != b.device() || first.end <= second.begin || second.end <= first.begin) return false;
  if (a.element_size() != b.element_size()) return true;
  const std::int64_t origin = std::min(first.begin, second.begin);
  const at::Tensor marks = at::zeros({(std::max(first.end, second.end) - origin) / a.element_size() + 1}, at::kBool);
  marks.as_strided(a.sizes(), a.strides(), (first.begin - origin) / a.element_size()).fill_(true);
  return marks.as_strided(b.sizes(), b.strides(), (second.begin - origin) / a.element_size()).any().item<bool>();
}

/// Under sharding, ranks would each apply one of two updates to such an element, and drift apart.
[[gnu::cold]] inline void refuse_overlaps(const NamedTensors& parameters) {
  Strings by_address;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& tensor = parameters[i].tensor;
    if (tensor.numel() > 0 && tensor.requires_grad()) by_address.push_back(text({hex(Extent(tensor).begin), i}));
  }
  std::sort(by_address.begin(), by_address.end());
  const auto nth = [&](std::size_t position) { return std::stoull(by_address[position].substr(hex(0).size())); };

  for (std::size_t first = 0; first < by_address.size(); ++first) {
    const at::Tensor& tensor = parameters[nth(first)].tensor;
    for (std::size_t second = first + 1; second < by_address.size(); ++second) {
      const at::Tensor& other = parameters[nth(second)].tensor;
      if (Extent(other).begin >= Extent(tensor).end) break;
      if (!share_an_element(tensor, other)) continue;
      fail({"parameters ", parameters[std::min(nth(first), nth(second))].name, " and ",
            parameters[std::max(nth(first), nth(second))].name,
            " are two tensors over one memory, which Sharded cannot divide; to tie them, register one tensor twice"});
    }
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_PARAMETERS_OVERLAP_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Between `refresh` and the user's next change, each trainable parameter is held by exactly one optimizer, and all
/// state is on its parameter's device, of its type and cut to this rank's shard.
class OptimizerSet {
 public:
  OptimizerSet() = default;

  /// It leaves the state alone until the first `refresh`.
  [[gnu::cold]] OptimizerSet(const Optimizers& optimizers, const Registry& registry, int shard, int shards,
                             bool masters)
      : registry_(&registry), masters_(masters, registry.parameters().size()), layouts_(registry.parameters().size()) {
    if (optimizers.all().empty()) fail({"a trainer needs an optimizer"});
    bool all_elementwise = true;
    for (torch::optim::Optimizer* optimizer : optimizers.all()) {
      all_elementwise = optimizers_.emplace_back(*optimizer).is_elementwise() && all_elementwise;
    }
    list_parameters();
    std::vector<ShardMap::Request> requests;
    requests.reserve(holders_.size());
    for (const int holder : holders_) {
      requests.push_back({holder, holder < 0 ? all_elementwise : optimizers_[holder].is_elementwise()});
    }
    shards_ = ShardMap(shard, shards, registry.parameters(), std::move(requests));
  }

  std::vector<ManagedOptimizer>& all() { return optimizers_; }
  const ShardMap& shards() const { return shards_; }
  MasterCopies& masters() { return masters_; }

  [[gnu::cold]] std::string name() const {
    std::string names;
    for (const ManagedOptimizer& optimizer : optimizers_)
      names += text({names.empty() ? "" : " and ", optimizer.name()});
    return names;
  }

  /// Whether any is stepped by code that is not ours.
  bool any_opaque() {
    for (ManagedOptimizer& optimizer : optimizers_) {
      if (!optimizer.rule()) return true;
    }
    return false;
  }

  /// Those of all optimizers, in order.
  const std::vector<OptimizerGroup>& groups() {
    std::size_t next = 0;
    for (const ManagedOptimizer& optimizer : optimizers_) {
      for (auto& group : optimizer.optimizer().param_groups()) {
        if (next < groups_.size()) groups_[next++].options = &group.options();
      }
    }
    return groups_;
  }

  /// Calls `visit(group, name, value)` for each option that ranks with one gradient must agree on.
  void visit_options(c10::function_ref<void(std::size_t, const char*, double)> visit) {
    std::size_t number = 0;
    for (ManagedOptimizer& optimizer : optimizers_) {
      for (std::size_t group = 0; group < optimizer.optimizer().param_groups().size(); ++group, ++number) {
        optimizer.visit_options(group, [&](const char* name, double& value) { visit(number, name, value); });
      }
    }
  }

  /// What the ranks must agree on, apart from the options.
  [[gnu::cold]] Strings facts() const {
    Strings lines{"the optimizer " + name()};
    for (std::size_t i = 0; i < holders_.size(); ++i) {
      const NamedTensor& parameter = registry_->parameters()[i];
      if (parameter.tensor.requires_grad())
        lines.push_back(text({parameter.name, " in optimizer group ", group_of_[i]}));
    }
    return lines;
  }

  void add_layout(Hash& hash) const {
    for (const ManagedOptimizer& optimizer : optimizers_) {
      for (const auto& group : optimizer.optimizer().param_groups()) {
        hash.word(group.params().size());
        for (const at::Tensor& tensor : group.params())
          hash.word(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()));
      }
    }
  }

  /// Catches up with the user. `layout_changed` says whether the parameters or the groups are not as they were.
  void refresh(bool layout_changed) {
    if (layout_changed) list_parameters();
    if (shards_.sharded()) refuse_new_overlaps(layout_changed);
    const bool replaced = state_identity() != identity_;
    state_replaced_ = state_replaced_ || replaced;
    if (layout_changed || replaced) align_state();
  }

  /// Whether the user has loaded or erased state since this was last asked.
  bool take_state_replaced() { return std::exchange(state_replaced_, false); }

  [[gnu::cold]] void align_state() {
    std::vector<StateLayout> now;
    for (std::size_t i = 0; i < layouts_.size(); ++i) {
      const at::Tensor& weight = registry_->parameters()[i].tensor;
      now.push_back(
          {weight.device(), masters_.covers(weight) ? at::kFloat : weight.scalar_type(), weight.sizes().vec()});
      if (!masters_.covers(weight) || weight.sizes() != layouts_[i].sizes) masters_.kept(i).reset();
    }
    for (ManagedOptimizer& optimizer : optimizers_) optimizer.align_state(*registry_, shards_, layouts_, now);
    layouts_ = std::move(now);
    identity_ = state_identity();
  }

  void update(const Gradients& gradients) {
    for (ManagedOptimizer& optimizer : optimizers_) OptimizerUpdate(optimizer, shards_, masters_).run(gradients);
    identity_ = state_identity();
  }

  /// By parameter: whether an optimizer holds it.
  std::vector<bool> held() const {
    std::vector<bool> flags;
    flags.reserve(holders_.size());
    for (const int holder : holders_) flags.push_back(holder >= 0);
    return flags;
  }

 private:
  std::uint64_t state_identity() const {
    std::uint64_t sum = 0;
    for (const ManagedOptimizer& optimizer : optimizers_) sum += optimizer.state_identity();
    return sum;
  }

  /// The user may tie two parameters at any time, by giving one the other's memory.
  void refuse_new_overlaps(bool layout_changed) {
    Hash addresses;
    for (const NamedTensor& each : registry_->parameters())
      addresses.word(reinterpret_cast<std::uintptr_t>(each.tensor.const_data_ptr()));
    if (layout_changed || addresses.value() != addresses_) refuse_overlaps(registry_->parameters());
    addresses_ = addresses.value();
  }

  /// Finds out who holds what, and throws if those are the wrong parameters.
  [[gnu::cold]] void list_parameters() {
    const NamedTensors& parameters = registry_->parameters();
    holders_.assign(parameters.size(), -1);
    group_of_.assign(parameters.size(), 0);
    groups_.clear();
    for (std::size_t holder = 0; holder < optimizers_.size(); ++holder) {
      optimizers_[holder].held.clear();
      for (std::size_t group = 0; group < optimizers_[holder].optimizer().param_groups().size(); ++group)
        list_group(static_cast<int>(holder), group);
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (holders_[i] >= 0 || !parameters[i].tensor.requires_grad()) continue;
      fail({"parameter ", parameters[i].name, " requires a gradient, but ",
            optimizers_.size() == 1 ? "the optimizer does not hold it" : "none of the optimizers holds it",
            "; add it, or turn its requires_grad off"});
    }
  }

  [[gnu::cold]] void list_group(int holder, std::size_t group) {
    ManagedOptimizer& optimizer = optimizers_[holder];
    Tensors& tensors = optimizer.optimizer().param_groups()[group].params();
    std::string least = text({"\x7f", groups_.size()});
    for (std::size_t position = 0; position < tensors.size(); ++position) {
      const auto index = registry_->index_of(tensors[position]);
      if (!index) refuse_stranger(tensors[position], group, position);
      const std::string& name = registry_->parameters()[*index].name;
      if (holders_[*index] >= 0) {
        if (holders_[*index] != holder) fail({"parameter ", name, " is in two optimizers; leave it out of one"});
        if (group_of_[*index] != groups_.size()) fail({"parameter ", name, " is in two of the optimizer's groups"});
        // `parameters()` lists a tied weight twice, and the optimizer's own `step` would update it twice.
        if (!optimizer.rule()) tensors.erase(tensors.begin() + static_cast<std::ptrdiff_t>(position--));
        continue;
      }
      if (shards_.in_pieces(*index) && !optimizer.is_elementwise()) {
        fail({"parameter ", name, " is sharded in pieces, which ", optimizer.name(),
              " cannot update; build a new trainer"});
      }
      holders_[*index] = holder;
      group_of_[*index] = groups_.size();
      optimizer.held.push_back({*index, group});
      least = std::min(least, name);
    }
    groups_.push_back({least});
  }

  [[noreturn, gnu::cold]] void refuse_stranger(const at::Tensor& tensor, std::size_t group,
                                               std::size_t position) const {
    for (const NamedTensor& frozen : registry_->frozen()) {
      if (frozen.tensor.is_same(tensor))
        fail({"the optimizer holds ", frozen.name, ", which belongs to a Frozen model; leave it out"});
    }
    fail({"the optimizer holds a tensor that belongs to none of the trainer's models: ", shape_of(tensor),
          ", parameter ", position, " of group ", group, "; add its model to Wrapped<...>, or leave it out"});
  }

  const Registry* registry_ = nullptr;
  std::vector<ManagedOptimizer> optimizers_;
  std::vector<OptimizerGroup> groups_;
  ShardMap shards_;
  MasterCopies masters_;
  // By parameter.
  std::vector<int> holders_;           // The optimizer, or -1.
  std::vector<std::size_t> group_of_;  // Counted across the optimizers.
  std::vector<StateLayout> layouts_;   // As last seen.

  std::uint64_t identity_ = 0;
  std::uint64_t addresses_ = 0;
  bool state_replaced_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_OPTIMIZER_SET_HPP

// ---- lockstep/step/policy_set.hpp
#ifndef LOCKSTEP_STEP_POLICY_SET_HPP
#define LOCKSTEP_STEP_POLICY_SET_HPP
// The owner of a trainer's policies at run time: their settings, and their part in checkpoints.

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// `settings()` and `hash()` are as of the last `read_settings`.
class PolicySet {
 public:
  PolicySet(Blueprint blueprint, int ranks) : blueprint_(std::move(blueprint)), ranks_(ranks) {
    for (const PolicyHandle& policy : blueprint_.policies) {
      if (policy.sharing) averager_ = &policy;
      if (policy.reduce) codec_ = &policy;
      if (policy.bucket_codec) bucket_codec_ = policy.bucket_codec;
    }
  }

  const Plan& plan() const { return *blueprint_.plan; }
  bool has(Trait trait) const { return includes(blueprint_.traits, trait); }
  const std::vector<PolicyHandle>& all() const { return blueprint_.policies; }
  /// Null if there is none.
  const PolicyHandle* averager() const { return averager_; }
  const PolicyHandle* codec() const { return codec_; }
  const BucketCodecHandle& bucket_codec() const { return bucket_codec_; }

  const StepSettings& settings() const { return settings_; }
  std::uint64_t hash() const { return hash_; }

  /// Asks every policy, so a changed setting takes effect, and is checked.
  void read_settings() {
    fields_.clear();
    ends_.clear();
    settings_ = {};
    for (const PolicyHandle& policy : all()) {
      Fields fields(policy.name, ranks_, fields_);
      if (policy.fields) policy.fields(policy.policy, fields);
      if (policy.configure) policy.configure(policy.policy, settings_);
      ends_.push_back(fields_.size());
    }
    Hash hash, fixed;
    for (const Setting& field : fields_) {
      hash.real(field.value).bytes(field.words);
      if (field.fixed) fixed.real(field.value).bytes(field.words);
    }
    hash_ = hash.value();
    if (first_spelling_.empty()) {
      first_spelling_ = "<" + spelling() + ">";
      fixed_ = fixed.value();
    }
    if (fixed.value() != fixed_) {
      fail({"settings such as group_size and warmup cannot change once the trainer is built: it began with ",
            first_spelling_, ", and now has <", spelling(), ">"});
    }
  }

  bool is_local(std::int64_t step) const {
    return averager_ && averager_->sharing(averager_->policy, step) != global_step;
  }

  /// How many consecutive ranks share the gradient of `step`.
  int sharing_size(std::int64_t step) const {
    if (!is_local(step)) return ranks_;
    const std::int64_t size = averager_->sharing(averager_->policy, step);
    if (size < 1 || ranks_ % size != 0)
      fail({averager_->name, " shares step ", step, " among ", size, " ranks, which does not divide the ", ranks_});
    return static_cast<int>(size);
  }

  /// How many steps from `step` on, itself included, until the ranks have next met.
  std::int64_t steps_to_meeting(std::int64_t step) const {
    if (!is_local(step)) return 1;
    const std::int64_t meeting = averager_->next_meeting(averager_->policy, step);
    if (meeting < step) fail({averager_->name, "'s next_meeting(", step, ") is ", meeting, ", which is in the past"});
    return meeting - step + 1;
  }

  /// Calls `visit(policy's name, position among its fields, field)`.
  void visit_fields(c10::function_ref<void(const char*, std::size_t, const Setting&)> visit) const {
    for (std::size_t owner = 0, first = 0; owner < ends_.size(); first = ends_[owner++]) {
      for (std::size_t i = first; i < ends_[owner]; ++i) visit(all()[owner].name, i - first, fields_[i]);
    }
  }

  /// As in "Sharded, ClipNorm{.max_norm = 1}".
  [[gnu::cold]] std::string spelling() const {
    std::string out;
    for (std::size_t owner = 0, first = 0; owner < ends_.size(); first = ends_[owner++]) {
      if (*all()[owner].name == '\0') continue;
      out += text({out.empty() ? "" : ", ", all()[owner].name});
      for (std::size_t i = first; i < ends_[owner]; ++i) {
        const Setting& field = fields_[i];
        out += text(
            {i == first ? "{." : ", .", field.name, " = ", field.words.empty() ? text({field.value}) : field.words});
      }
      if (ends_[owner] > first) out += "}";
    }
    return out;
  }

  /// Names may hold any character, so their length goes first.
  static std::string prefix(const PolicyHandle& policy) {
    return text({std::string_view(policy.name).size(), ":", policy.name, "/"});
  }

  /// What belongs to this rank alone goes to `own`, so that it never makes replicas differ.
  [[gnu::cold]] void save(const Step& step, Values& common, Values& own) const {
    Strings titles;
    for (const PolicyHandle& policy : all()) {
      if (!policy.save) continue;
      if (std::find(titles.begin(), titles.end(), policy.name) != titles.end())
        fail({"two policies have the name ", policy.name});
      titles.emplace_back(policy.name);
      for (const auto& [name, value] : policy.save(policy.policy, step)) {
        if (name.starts_with(mean_prefix) && value.isTensor()) {
          own[text({own_prefix, prefix(policy), name})] = value;
        } else {
          common[prefix(policy) + name] = value;
        }
      }
    }
    common["titles"] = pack_strings(titles);
  }

  static constexpr const char* mean_prefix = "mean/";
  static constexpr const char* own_prefix = "policies/";

 private:
  Blueprint blueprint_;
  int ranks_;
  const PolicyHandle* averager_ = nullptr;
  const PolicyHandle* codec_ = nullptr;
  BucketCodecHandle bucket_codec_;

  StepSettings settings_;
  std::vector<Setting> fields_;
  std::vector<std::size_t> ends_;  // Where each policy's fields end.
  std::uint64_t hash_ = 0;
  std::uint64_t fixed_ = 0;
  std::string first_spelling_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_POLICY_SET_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class StepClock {
 public:
  /// Steps so far, skipped ones too.
  std::int64_t steps() const { return steps_; }
  /// Of the step that is running, counted from 1, or else of the last.
  std::int64_t number() const { return running_ ? number_ : steps_; }
  bool running() const { return running_; }

  void begin_step() {
    number_ = steps_ + 1;
    running_ = true;
  }
  void tick() { ++steps_; }
  void end_step() { running_ = false; }
  void set(std::int64_t steps) { steps_ = steps; }

 private:
  std::int64_t steps_ = 0;
  std::int64_t number_ = 0;
  bool running_ = false;
};

/// A label covers the trainer's number, the step, the models' layout and the policies' settings.
class Labels : Immovable {
 public:
  Labels(const StepClock& clock, Registry& registry, const PolicySet& policies, OptimizerSet& optimizers)
      : clock_(clock), registry_(registry), policies_(policies), optimizers_(optimizers) {}

  void set_trainer_number(std::int64_t number) { trainer_number_ = number; }

  [[gnu::cold]] void note_new_layout() {
    Hash hash;
    for (const std::string& line : layout_facts()) {
      if (!line.starts_with("buffer ")) hash.bytes(line);  // A forward may resize those, on some ranks only.
    }
    layout_ = hash.value();
  }

  /// With `options`, for ranks that share a gradient, it covers the optimizers' too.
  Label of(const char* what, bool options = false) const {
    Hash hash;
    hash.word(trainer_number_).word(layout_).word(policies_.hash());
    if (options) optimizers_.visit_options([&](std::size_t, const char*, double value) { hash.real(value); });
    return {what, clock_.number(), hash.value(), options ? explain_with_options_ : explain_};
  }

  /// The same in words.
  [[gnu::cold]] Strings facts(bool options) const {
    Strings lines{text({"trainer number ", trainer_number_}), text({"the policies <", policies_.spelling(), ">"})};
    for (std::string& line : layout_facts()) lines.push_back(std::move(line));
    if (!options) return lines;
    optimizers_.visit_options([&](std::size_t group, const char* name, double value) {
      lines.push_back(text({name, " ", value, " in optimizer group ", group}));
    });
    return lines;
  }

 private:
  using Explain = const std::function<Strings()>;

  [[gnu::cold]] Strings layout_facts() const {
    Strings lines = registry_.facts();
    for (std::string& line : optimizers_.facts()) lines.push_back(std::move(line));
    return lines;
  }

  const StepClock& clock_;
  Registry& registry_;
  const PolicySet& policies_;
  OptimizerSet& optimizers_;
  std::int64_t trainer_number_ = 0;
  std::uint64_t layout_ = 0;
  std::shared_ptr<Explain> explain_ = std::make_shared<Explain>([this] { return facts(false); });
  std::shared_ptr<Explain> explain_with_options_ = std::make_shared<Explain>([this] { return facts(true); });
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_LABELS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Layout {
 public:
  /// It never communicates: ranks that now differ have different labels.
  void refresh(Registry& registry, OptimizerSet& optimizers, Gradients& gradients, Labels& labels) {
    Hash hash;
    registry.add_layout(hash);
    optimizers.add_layout(hash);
    const bool changed = hash.value() != hash_;
    if (changed) {
      hash_ = 0;  // So that a refusal below is repeated, even if the user goes back.
      gradients.discard();
      registry.refuse_newcomers();
    }
    optimizers.refresh(changed);
    if (!changed) return;
    result_options_ = registry.result_options();
    labels.note_new_layout();
    survey(registry.parameters());
    hash_ = hash.value();
  }

  /// The device and type of a step's results.
  const at::TensorOptions& result_options() const { return result_options_; }
  at::Device device() const { return result_options_.device(); }
  std::int64_t gradient_bytes() const { return gradient_bytes_; }
  /// A trainable parameter of 16 bits, or null.
  const NamedTensor* narrow_parameter() const { return narrow_parameter_; }

  [[gnu::cold]] void warn_once_of_narrow_parameters() {
    if (!narrow_parameter_ || std::exchange(warned_, true)) return;
    warn({"parameter ", narrow_parameter_->name, " is ", c10::toString(narrow_parameter_->tensor.scalar_type()),
          ", in which small updates round to nothing; add the policy MasterWeights"});
  }

 private:
  [[gnu::cold]] void survey(const NamedTensors& parameters) {
    gradient_bytes_ = 0;
    narrow_parameter_ = nullptr;
    for (const NamedTensor& parameter : parameters) {
      if (!parameter.tensor.requires_grad()) continue;
      gradient_bytes_ += detail::gradient_bytes(parameter.tensor);
      if (!narrow_parameter_ && parameter.tensor.element_size() < 4) narrow_parameter_ = &parameter;
    }
  }

  std::uint64_t hash_ = 0;
  at::TensorOptions result_options_;
  std::int64_t gradient_bytes_ = 0;
  const NamedTensor* narrow_parameter_ = nullptr;
  bool warned_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_LAYOUT_HPP

// ---- lockstep/step/loss_totals.hpp
#ifndef LOCKSTEP_STEP_LOSS_TOTALS_HPP
#define LOCKSTEP_STEP_LOSS_TOTALS_HPP
// The loss and the metrics as totals and counts, which add up over batches and ranks, and are divided last.

#include <map>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

inline ScalarSum sum_of(const Amount& amount, const char* what) {
  ScalarSum sum;
  sum.add(amount.number);
  if (!amount.tensor.defined()) return sum;
  if (amount.tensor.numel() != 1) fail({what, " must be one number, but is ", shape_of(amount.tensor), "; sum it"});
  sum.add(amount.tensor);
  return sum;
}

/// Counts travel among 32-bit gradients, and divide those.
inline bool count_is_in_range(double count) { return count == 0 || (count >= 1e-30 && count <= 1e30); }

/// Checks what a loss returned, and reads its count.
inline double count_of(const LossSum& batch) {
  if (!batch.total.defined()) fail({"the loss returned an undefined tensor"});
  if (batch.total.numel() != 1 || !batch.total.is_floating_point()) {
    fail({"the loss must be one real number, but is ", shape_of(batch.total),
          "; take its mean, or return a LossSum of its sum"});
  }
  const double count = sum_of(batch.count, "the count of a LossSum").read();
  if (!(count >= 0 && std::isfinite(count)))
    fail({"the count of a LossSum is ", count, ", but must be finite and not negative"});
  if (!count_is_in_range(count))
    fail({"the count of a LossSum is ", count, ", but must be 0, or from 1e-30 to 1e30; rescale it with its total"});
  return count;
}

struct Ratio {
  ScalarSum total;
  ScalarSum count;

  void add(const Ratio& other) {
    total.add(other.total);
    count.add(other.count);
  }

  at::Tensor quotient(const at::TensorOptions& options) const {
    // ATen refuses a number that overflows the type; a cast makes it infinite.
    const auto narrowed = [&](double number) {
      return options.dtype() == at::kFloat ? static_cast<float>(number) : number;
    };
    if (total.on_host() && count.on_host()) return at::scalar_tensor(narrowed(total.read() / count.read()), options);
    return (total.tensor(options.device()) / count.tensor(options.device())).to(options);
  }
};

class LossTotals {
 public:
  using Metrics = std::map<std::string, Ratio>;

  Ratio loss;
  Metrics metrics;

  /// `count` is the loss's own, which the caller has had to read anyway.
  void add(const LossSum& batch, double count) {
    loss.total.add(batch.total);
    loss.count.add(count);
    for (const Metric& metric : batch.metrics) {
      const Ratio ratio{sum_of(metric.total, "a metric's total"), sum_of(metric.count, "a metric's count")};
      const double size = ratio.count.on_host() ? std::abs(ratio.count.read()) : 0;
      if (std::isfinite(size) && !count_is_in_range(size))
        fail({"the count of the metric ", metric.name, " is ", size, ", but must be 0, or from 1e-30 to 1e30"});
      metrics[metric.name].add(ratio);
    }
  }

  void add(const LossTotals& other) {
    loss.add(other.loss);
    for (const auto& [name, ratio] : other.metrics) metrics[name].add(ratio);
  }

  void report(StepResult& result, const at::TensorOptions& options) const {
    result.loss = loss.quotient(options);
    for (const auto& [name, ratio] : metrics) result.metrics[name] = ratio.quotient(options);
  }

  /// Makes the metrics the same on all ranks. An idle rank has none of its own.
  [[gnu::cold]] void share_names(Communicator& group, const Label& label) {
    Strings own;
    for (const auto& [name, ratio] : metrics) own.push_back(name);
    for (const std::string& theirs : gather_text(group, pack_strings(own), label)) {
      for (const std::string& name : unpack_strings(theirs)) metrics[name];
    }
  }

  /// Sums over the ranks, on `device`. They have the same metrics.
  void all_reduce(Communicator& group, at::Device device, const Label& label) {
    Tensors parts{loss.total.tensor(device), loss.count.tensor(device)};
    for (const auto& [name, ratio] : metrics)
      parts.insert(parts.end(), {ratio.total.tensor(device), ratio.count.tensor(device)});
    const at::Tensor flat = at::stack(parts);
    group.all_reduce(flat, label);
    std::int64_t next = 0;
    const auto take = [&](Ratio& ratio) {
      ratio = {};
      ratio.total.add(flat[next++]);
      ratio.count.add(flat[next++]);
    };
    take(loss);
    for (auto& [name, ratio] : metrics) take(ratio);
  }
};

/// The owner of the metric names that the sharing ranks have met, and keep room for in the trailer. Those metrics cost
/// no collective of their own, unless their sums are on a GPU.
class MetricExchange {
 public:
  /// Past so many names, those that the step at hand lacks are forgotten.
  static constexpr std::size_t most_names = 256;

  void describe(Trailer& trailer, LossTotals& own, bool with_sums) {
    const auto sums = [&](const Ratio& ratio) {
      double total = with_sums ? ratio.total.read() : 0;
      double count = with_sums ? ratio.count.read() : 0;
      if (with_sums) trailer.number(total);
      if (with_sums) trailer.number(count);
      Ratio summed;
      summed.total.add(total);
      summed.count.add(count);
      return summed;
    };
    summed_ = {sums(own.loss), {}};
    std::size_t found = 0;
    for (const std::string& name : known_) {
      const auto metric = own.metrics.find(name);
      bool present = metric != own.metrics.end();
      found += present ? 1 : 0;
      const Ratio summed = sums(present ? metric->second : Ratio{});
      trailer.flag(present);
      if (present && trailer.reading()) summed_.metrics[name] = summed;
    }
    has_new_names_ = found < own.metrics.size();
    trailer.flag(has_new_names_);
  }

  /// After the trailer has been read: turns this rank's totals into the group's.
  void finish(LossTotals& totals, bool with_sums, Communicator& group, at::Device device, const Label& label) {
    if (with_sums && !has_new_names_) {
      totals = std::move(summed_);
      return;
    }
    for (const auto& [name, ratio] : summed_.metrics) totals.metrics[name];
    if (has_new_names_) {
      totals.share_names(group, label);
      learn_names(totals.metrics);
    }
    totals.all_reduce(group, device, label);
  }

  void forget() { known_.clear(); }

  /// The names set the trailer's length, and with it the order in which Gloo adds up.
  void save(Values& values) const { values["round/metrics"] = pack_strings(known_); }
  void load(const Values& values) { known_ = unpack_strings(values.at("round/metrics").toStringRef()); }

 private:
  [[gnu::cold]] void learn_names(const LossTotals::Metrics& present) {
    Strings names;
    for (const std::string& name : known_) {
      if (!present.contains(name)) names.push_back(name);
    }
    if (names.size() + present.size() > most_names) names.clear();
    for (const auto& [name, ratio] : present) names.push_back(name);
    known_ = std::move(names);
  }

  Strings known_;
  LossTotals summed_;
  bool has_new_names_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_LOSS_TOTALS_HPP

// ---- lockstep/step/phase.hpp
#ifndef LOCKSTEP_STEP_PHASE_HPP
#define LOCKSTEP_STEP_PHASE_HPP
// Timing a part of the step.

#include <ATen/record_function.h>

#include <memory>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PHASE_HPP

// ---- lockstep/step/spot_checks.hpp
#ifndef LOCKSTEP_STEP_SPOT_CHECKS_HPP
#define LOCKSTEP_STEP_SPOT_CHECKS_HPP
// Looks for two silent mistakes at a trainer's steps 1, 2, 4, 8, ..., at no collective of its own.

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class SpotChecks {
 public:
  void begin_step() {
    ++steps_;
    due_ = (steps_ & (steps_ - 1)) == 0;
  }

  /// Runs a step's first forward. Ranks that draw from equal generators there drop the same units.
  void watch_forward(at::Device device, c10::function_ref<void()> forward) {
    if (!due_ || warned_) return forward();
    const std::uint64_t before = generator_checksum(device);
    forward();
    if (generator_checksum(device) != before) generators_.offer(before);
  }

  /// An optimizer's own `step()` may depend on what no rank can see, so its result is compared instead.
  void watch_weights(const NamedTensors& parameters) {
    if (!due_) return;
    Hash hash;
    for (const NamedTensor& each : parameters) {
      if (each.tensor.requires_grad()) hash.word(checksum(each.tensor));
    }
    weights_.offer(hash.value());
  }

  /// Other ranks share the gradient from now on.
  void forget_weights() { weights_.withdraw(); }

  void describe_generators(Trailer& trailer) { generators_.describe(trailer); }
  void describe_weights(Trailer& trailer) { weights_.describe(trailer); }

  /// After the trailer has been read.
  void judge_generators(int world_rank) {
    warned_ = warned_ || generators_.found_equal();
    if (generators_.found_equal() && world_rank == 0) {
      warn(
          {"the ranks' random generators are in the same state, so they all draw the same dropout and noise; call "
           "ls::seed(world, n) in place of torch::manual_seed(n)"});
    }
    generators_.withdraw();
  }

  void judge_weights(Communicator& group, Registry& registry, std::int64_t step) {
    const bool different = weights_.found_different();
    weights_.withdraw();
    if (different) verify_replicas(group, registry, step, ", so the optimizer's options, state or random numbers do");
  }

 private:
  static std::uint64_t generator_checksum(at::Device device) { return checksum(generator_state(device)); }

  std::uint64_t steps_ = 0;
  bool due_ = false;
  bool warned_ = false;
  EqualityCheck generators_;
  EqualityCheck weights_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_SPOT_CHECKS_HPP

// ---- lockstep/step/starting_values.hpp
#ifndef LOCKSTEP_STEP_STARTING_VALUES_HPP
#define LOCKSTEP_STEP_STARTING_VALUES_HPP
// Restores on resume what the saved run had changed between its steps.

#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The policies' settings and the parameters' `requires_grad`, as the trainer was built and as it took its first step.
///
/// A program that resumes with one of those values is the saved one started again, and gets what that had changed it
/// to. Any other value is a choice, and stays.
class StartingValues {
 public:
  void note_construction(const PolicySet& policies, const Registry& registry) { built_ = read(policies, registry); }

  void note_step(const PolicySet& policies, const Registry& registry) {
    if (!std::exchange(started_, true)) first_ = read(policies, registry);
  }

  [[gnu::cold]] void save(Values& values, const PolicySet& policies, const Registry& registry) const {
    Strings rows;
    for (const auto& [name, now] : read(policies, registry)) {
      const auto from = [&, &name = name, &now = now](const Values& start) {
        return (start.contains(name) ? start.at(name) : now).toDouble();
      };
      rows.push_back(text({from(built_), " ", from(first_), " ", now.toDouble(), " ", name}));
    }
    values[key] = pack_strings(rows);
  }

  /// `saved` is what `save` wrote under `key`.
  [[gnu::cold]] void restore(const std::string& saved, const PolicySet& policies, const Registry& registry,
                             bool warns) {
    note_step(policies, registry);
    const Values given = read(policies, registry);
    Values restored;
    for (const std::string& line : unpack_strings(saved)) {
      std::string_view row = line;
      const auto next = [&] { return parse_number<double>(take_until(row, ' ')).value_or(NAN); };
      const double built = next(), first = next(), last = next();
      const std::string name(row);
      if (!given.contains(name) || given.at(name).toDouble() == last) continue;
      const double now = given.at(name).toDouble();
      if ((now == built || now == first) && std::abs(last) < 0x1p63) {
        restored[name] = last;
      } else if (std::exchange(warns, false)) {
        warn({"the checkpoint was saved with ", name.substr(0, name.rfind('#')), " = ", last, ", but this run has ",
              now, ", and keeps that"});
      }
    }
    policies.visit_fields([&](const char* policy, std::size_t position, const Setting& field) {
      const auto found = restored.find(name_of(policy, position, field));
      if (found != restored.end() && field.assign) field.assign(field.address, found->second.toDouble());
    });
    for (const NamedTensor& parameter : registry.parameters()) {
      const auto found = restored.find(name_of(parameter));
      if (found != restored.end()) parameter.tensor.set_requires_grad(found->second.toDouble() != 0);
    }
  }

  static constexpr const char* key = "settings";

 private:
  static std::string name_of(const char* policy, std::size_t position, const Setting& field) {
    return text({policy, "'s ", field.name, "#", position});
  }
  static std::string name_of(const NamedTensor& parameter) { return text({"requires_grad of ", parameter.name, "#"}); }

  [[gnu::cold]] static Values read(const PolicySet& policies, const Registry& registry) {
    Values values;
    policies.visit_fields([&](const char* policy, std::size_t position, const Setting& field) {
      values[name_of(policy, position, field)] = field.value;
    });
    for (const NamedTensor& parameter : registry.parameters())
      values[name_of(parameter)] = parameter.tensor.requires_grad() ? 1.0 : 0.0;
    return values;
  }

  Values built_;
  Values first_;
  bool started_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_STARTING_VALUES_HPP

// ---- lockstep/step/topology.hpp
#ifndef LOCKSTEP_STEP_TOPOLOGY_HPP
#define LOCKSTEP_STEP_TOPOLOGY_HPP
// Which ranks a trainer communicates with.

#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// With 8 ranks, groups of 4 that share a gradient, and shards of 2, rank 1 has these:
///
///     rank       0  1  2  3  4  5  6  7
///     sharing    x  x  x  x
///     shards     x  x
///     replicas      x     x
class Topology {
 public:
  explicit Topology(Job& job) : job_(job) {}

  /// How many consecutive ranks share one optimizer state under these policies.
  static int shard_ranks(const PolicySet& policies, int world_size) {
    if (!policies.has(Trait::shards)) return 1;
    const std::int64_t asked = policies.settings().shard_ranks;
    if (asked < 0 || (asked > 0 && world_size % asked != 0))
      fail({"shards of ", asked, " ranks do not divide the ", world_size, " ranks"});
    return asked == 0 ? world_size : static_cast<int>(asked);
  }

  static void refuse_split_shards(int shard_ranks, int sharing_ranks) {
    if (sharing_ranks % shard_ranks == 0) return;
    fail({"the optimizer is sharded over ", shard_ranks, " ranks, but groups of ", sharing_ranks,
          " share a gradient; the group_size of the sharding must divide that of the sync policy"});
  }

  /// A collective among the ranks concerned, the first time that they are used.
  void arrange(int sharing_ranks, int shard_ranks) {
    refuse_split_shards(shard_ranks, sharing_ranks);
    sharing_ = &job_.group(sharing_ranks);
    shards_ = shard_ranks > 1 ? &job_.group(shard_ranks) : &job_.alone();
    std::vector<int> same_shard;
    const int first = job_.rank() / sharing_ranks * sharing_ranks;
    for (int rank = first + job_.rank() % shard_ranks; rank < first + sharing_ranks; rank += shard_ranks)
      same_shard.push_back(rank);
    replicas_ = same_shard.size() > 1 ? &job_.group(same_shard) : &job_.alone();
  }

  /// So many consecutive ranks have equal optimizer state, shard by shard.
  int ranks_with_equal_state() const { return ranks_with_equal_state_; }
  void note_equal_state(int ranks) { ranks_with_equal_state_ = ranks; }

  Communicator& sharing() const { return *sharing_; }
  Communicator& shards() const { return *shards_; }
  /// The sharing ranks that hold this rank's shard. Without sharding, that is all of them.
  Communicator& replicas() const { return *replicas_; }

 private:
  Job& job_;
  int ranks_with_equal_state_ = 1;
  Communicator* sharing_ = nullptr;
  Communicator* shards_ = nullptr;
  Communicator* replicas_ = nullptr;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_TOPOLOGY_HPP

// ---- lockstep/step/trained_parameters.hpp
#ifndef LOCKSTEP_STEP_TRAINED_PARAMETERS_HPP
#define LOCKSTEP_STEP_TRAINED_PARAMETERS_HPP
// Which parameters a run has ever trained.

#include <algorithm>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A checkpoint may leave out only the others: one that has trained and is frozen now exists nowhere else.
class TrainedParameters {
 public:
  bool contains(const NamedTensor& parameter) const {
    return parameter.tensor.requires_grad() || std::binary_search(names_.begin(), names_.end(), parameter.name);
  }

  /// Adds those that require a gradient in the step that begins.
  [[gnu::cold]] void note_step(const NamedTensors& parameters) {
    Strings names;
    for (const NamedTensor& parameter : parameters) {
      if (contains(parameter)) names.push_back(parameter.name);
    }
    std::sort(names.begin(), names.end());
    names_ = std::move(names);
  }

  void save(Values& values) const { values["round/trained"] = pack_strings(names_); }

  /// Format 1 does not say, so there any may have trained.
  [[gnu::cold]] void load(const Values& values, const NamedTensors& parameters) {
    names_.clear();
    if (values.contains("round/trained")) {
      names_ = unpack_strings(values.at("round/trained").toStringRef());
    } else {
      for (const NamedTensor& parameter : parameters) names_.push_back(parameter.name);
    }
    std::sort(names_.begin(), names_.end());
  }

 private:
  Strings names_;  // Sorted.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_TRAINED_PARAMETERS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// It starts afresh with each step.
struct StepRecord {
  Passes passes;
  Regime regime;
  const Entry* op = nullptr;  // The one that is running.
  StepResult result;
  LossTotals totals;

  bool probed = false;      // An extra sweep has run, and counted the loss.
  bool non_finite = false;  // A NaN or inf was seen that the final gradient may not show, as in a probe's.
  bool routine_skip = false;
  bool vetoed = false;
  bool codec_ran = false;       // It has yet to be told of the outcome.
  bool met_all_ranks = false;   // The buffers have been copied among all.
  bool state_replaced = false;  // The user has loaded or erased optimizer state; after the sweep, on any sharing rank.
  unsigned requests = 0;        // This rank's; after the sweep, those of all sharing ranks.
  NamedTensors lent_weights;    // With master copies, while an op works on them.
};

/// Each keeps its own state private, and what it has to save, it saves itself.
struct TrainerParts : Immovable {
  TrainerParts(World& world, Blueprint blueprint)
      : world(world), job(job_of(world)), policies(std::move(blueprint), world.size()), topology(job) {}

  World& world;
  Job& job;
  PolicySet policies;
  Topology topology;
  Registry registry;
  OptimizerSet optimizers;
  Gradients gradients;
  Layout layout;
  StepClock clock;
  Labels labels{clock, registry, policies, optimizers};
  Divergence divergence;
  BufferSync buffer_sync;
  MetricExchange metrics;
  SpotChecks spot_checks;
  StartingValues starting_values;
  TrainedParameters trained;
  Timing timing;
  StepRecord step;

  // Kept between steps only for their memory.
  Trailer trailer;
  Snapshot buffers_after_probe;
};

/// The start of every collective method of a trainer.
inline void enter(const TrainerParts& parts, const char* what) {
  parts.job.forbid_in_loss(what);
  if (parts.clock.running()) fail({what, " was called inside this trainer's own step"});
  parts.job.throw_if_failed();
}

inline void refuse_swapped_weights(const TrainerParts& parts) {
  if (parts.policies.settings().weights_swapped)
    fail({"other weights, such as Ema's averages, are swapped in; let the guard end before you step, save or load"});
}

/// Catches up with whatever the user has changed.
inline void refresh(TrainerParts& parts) {
  parts.policies.read_settings();
  parts.layout.refresh(parts.registry, parts.optimizers, parts.gradients, parts.labels);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PARTS_HPP

// ---- lockstep/step/pass_guards.hpp
#ifndef LOCKSTEP_STEP_PASS_GUARDS_HPP
#define LOCKSTEP_STEP_PASS_GUARDS_HPP
// What a pass changes for a while, and must change back.

#include <ATen/autocast_mode.h>

#include <optional>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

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
  Tensors thawed_;
};

/// Eval mode for the trained models; afterwards every submodule has the mode that it had.
class EvalGuard : Immovable {
 public:
  explicit EvalGuard(Registry& registry) : roles_(registry.roles()) {
    for (const Role& role : roles_) modes_.push_back(role.model.modes());
    for (Role& role : roles_) {
      if (!role.frozen) role.model.train(false);
    }
  }
  ~EvalGuard() {
    for (std::size_t i = 0; i < roles_.size(); ++i) {
      if (!roles_[i].frozen) roles_[i].model.set_modes(modes_[i]);
    }
  }

 private:
  std::vector<Role>& roles_;
  std::vector<std::vector<bool>> modes_;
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

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PASS_GUARDS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Seeded like a mean, a large total does not overflow 16-bit paths. A power of two changes no digit.
inline double seed_for(double count, double loss_scale) {
  return loss_scale * (count > 1 ? std::exp2(-std::ceil(std::log2(count))) : 1);
}

inline void seeded_backward(const at::Tensor& total, double seed) {
  total.backward(seed == 1 ? at::Tensor() : at::ones_like(total).mul_(seed));
}

class Pass : Immovable {
 public:
  /// The buckets receive the total's gradient over `unit`. The ranks in `together`, if given, run this pass jointly.
  Pass(TrainerParts& parts, Reducer& reducer, double unit, Communicator* together)
      : parts_(parts), reducer_(reducer), unit_(unit), frozen_(parts.registry), in_loss_(parts.job.in_loss) {
    if (together) joint_.emplace(*together, parts.labels.of("the end of the loss"));
  }

  /// Returns the loss's count.
  double forward(std::size_t batch) {
    const Phase phase("lockstep::forward", parts_.timing.forward);
    const Passes& passes = parts_.step.passes;
    const auto guarded = [&](c10::function_ref<LossSum()> loss) {
      const at::AutoGradMode grad_mode(true);
      const AutocastGuard autocast(parts_.policies.settings().autocast, parts_.layout.device().type());
      return loss();
    };
    const auto run = [&] {
      loss_ = passes.capture ? passes.capture->forward(batch, guarded) : guarded([&] { return passes.forward(batch); });
    };
    if (batch == 0 && parts_.job.size() > 1) {
      parts_.spot_checks.watch_forward(parts_.layout.device(), run);
    } else {
      run();
    }
    return count_ = count_of(loss_);
  }

  const LossSum& loss() const { return loss_; }

  /// With `reduces`, full buckets may leave while it runs.
  void backward(bool reduces) {
    const Phase phase("lockstep::backward", parts_.timing.backward);
    Collector& collector = parts_.gradients.collector();
    collector.gather(reducer_, 1 / unit_);  // From any backward that the loss ran itself.
    if (joint_) return backward_jointly(*joint_);
    const double seed = seed_for(count_, parts_.policies.settings().loss_scale);
    const double factor = 1 / (seed * unit_);
    const bool send_early = reduces && reducer_.sends_early(parts_.layout.device());
    if (PassCapture* const capture = parts_.step.passes.capture) {
      collector.collect_given(reducer_, factor, send_early, capture->backward(seed));
    } else if (loss_.total.requires_grad()) {
      collector.collect(reducer_, factor, send_early, [&] { seeded_backward(loss_.total, seed); });
    }
  }

 private:
  /// The ranks' gradients mix on the way, so all take one seed. No bucket leaves, since it could cross an exchange.
  void backward_jointly(JointPass& joint) {
    std::vector<double> means{count_, parts_.policies.settings().loss_scale};
    joint.end_forward(means);
    const double seed = seed_for(means[0], means[1]);
    Tensors roots, seeds;
    for (const at::Tensor& root : {loss_.total, joint.token}) {
      if (!root.defined() || !root.requires_grad()) continue;
      roots.push_back(root);
      seeds.push_back(at::ones_like(root).mul_(seed));
    }
    if (roots.empty()) return;
    parts_.gradients.collector().collect(reducer_, 1 / (seed * unit_), /*send_early=*/false,
                                         [&] { torch::autograd::backward(roots, seeds); });
  }

  TrainerParts& parts_;
  Reducer& reducer_;
  double unit_;
  FrozenGuard frozen_;
  FlagGuard in_loss_;
  std::optional<JointPass> joint_;
  LossSum loss_;
  double count_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PASS_HPP

// ---- lockstep/step/recorded_pass.hpp
#ifndef LOCKSTEP_STEP_RECORDED_PASS_HPP
#define LOCKSTEP_STEP_RECORDED_PASS_HPP
// The pass for one shape of batch, as two graphs. Between them the host reads the count, which sets backward's seed.

#include <memory>
#include <utility>

// ---- lockstep/compat/device_graph.hpp
#ifndef LOCKSTEP_COMPAT_DEVICE_GRAPH_HPP
#define LOCKSTEP_COMPAT_DEVICE_GRAPH_HPP
// A device's work, recorded once and replayed.

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#if LOCKSTEP_WITH_NCCL
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;

  /// Runs the same kernels, on the same addresses and with the same host numbers. The device's default generator
  /// advances. No host code runs, so autograd's counts of writes stay as they are.
  virtual void replay() = 0;
};

class GraphRecorder {
 public:
  virtual ~GraphRecorder() = default;

  /// How often some work must have run before it can be recorded.
  virtual int warm_up_runs() const = 0;

  /// Runs `work` where `record` would. What it sets up on first use, and autograd's nodes, then suit a recording.
  virtual void run(c10::function_ref<void()> work) = 0;

  /// Runs only the host's part of `work`, whose tensors get their values at each replay. If a `neighbour` is given,
  /// the graph reuses the memory that it and its own neighbours have freed, so a replay of one spoils the results of
  /// those recorded after it.
  virtual std::shared_ptr<DeviceGraph> record(c10::function_ref<void()> work, DeviceGraph* neighbour) = 0;
};

// CUDA's headers are at hand only in a build with NCCL.
#if LOCKSTEP_WITH_NCCL
class CudaGraphRecorder final : public GraphRecorder {
 public:
  // The default stream cannot record. The streams of normal priority are handed out in turn, also to other threads.
  explicit CudaGraphRecorder(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {}

  /// Libraries choose their kernels and make their workspaces in the first runs, which a graph cannot hold.
  int warm_up_runs() const override { return 3; }

  void run(c10::function_ref<void()> work) override {
    const c10::cuda::CUDAStream callers = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    const c10::cuda::CUDAStreamGuard on_stream(stream_);
    order(callers, stream_);
    work();
    order(stream_, callers);
  }

  std::shared_ptr<DeviceGraph> record(c10::function_ref<void()> work, DeviceGraph* neighbour) override {
    // A graph has memory of its own, and nothing cached can be freed for it while it is recorded.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const auto made = std::make_shared<Graph>();
    made->pool = neighbour != nullptr ? static_cast<Graph*>(neighbour)->pool : at::cuda::graph_pool_handle();
    run([&] {
      // Other threads go on using CUDA meanwhile, as NCCL's watchdog does.
      made->graph.capture_begin(made->pool, cudaStreamCaptureModeThreadLocal);
      try {
        work();
      } catch (...) {
        abandon(made);
        throw;
      }
      made->graph.capture_end();
    });
    return made;
  }

 private:
  struct Graph final : DeviceGraph {
    void replay() override { graph.replay(); }

    at::cuda::CUDAGraph graph;
    c10::cuda::MempoolId_t pool;
  };

  static void order(c10::Stream earlier, c10::Stream later) {
    c10::Event event(c10::kCUDA);
    event.record(earlier);
    event.block(later);
  }

  /// Ending a spoilt recording throws too, halfway, and says less than the first error.
  void abandon(const std::shared_ptr<Graph>& spoilt) const {
    try {
      spoilt->graph.capture_end();
      return;
    } catch (const c10::Error&) {
      new std::shared_ptr<Graph>(spoilt);  // Leaked, since the allocators may still point to it.
    }
    try {
      c10::cuda::CUDACachingAllocator::endAllocateToPool(stream_.device_index(), spoilt->pool);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this version of LibTorch had got that far.
    }
  }

  c10::cuda::CUDAStream stream_;
};
#endif

/// LibTorch has no graphs for the CPU. Tests put a stand-in here.
inline std::shared_ptr<GraphRecorder> (*make_cpu_recorder)() = nullptr;

/// Null if this build cannot record on that device.
inline std::shared_ptr<GraphRecorder> make_recorder(c10::Device device) {
#if LOCKSTEP_WITH_NCCL
  if (device.is_cuda()) return std::make_shared<CudaGraphRecorder>(device);
#endif
  return device.is_cpu() && make_cpu_recorder != nullptr ? make_cpu_recorder() : nullptr;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_COMPAT_DEVICE_GRAPH_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The loss of the batch at hand, with these tensors in place of its own.
using LossOfTensors = c10::function_ref<LossSum(const Tensors&)>;

inline void copy_batch(const Tensors& to, const Tensors& from) {
  Tensors targets, sources;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (!to[i].defined()) continue;
    targets.push_back(to[i]);
    sources.push_back(from[i]);
  }
  copy_all(targets, sources);
}

inline Tensors batch_on(at::Device device, const Tensors& batch) {
  Tensors copies;
  for (const at::Tensor& tensor : batch)
    copies.push_back(tensor.defined() ? at::empty_like(tensor, tensor.options().device(device)) : tensor);
  copy_batch(copies, batch);
  return copies;
}

inline LossSum without_history(LossSum loss) {
  const auto cut = [](at::Tensor& tensor) {
    if (tensor.defined()) tensor = without_history(tensor);
  };
  cut(loss.total);
  cut(loss.count.tensor);
  for (Metric& metric : loss.metrics) {
    cut(metric.total.tensor);
    cut(metric.count.tensor);
  }
  return loss;
}

/// Empties each trainable parameter's `.grad` into a list by parameter. The tensors are dense, and nobody else's.
inline Tensors take_gradients(TrainerParts& parts) {
  const PlainMath plain;
  Tensors gradients(parts.registry.parameters().size());
  for (const GradientSlot& slot : parts.gradients.buckets().slots) {
    if (slot.weight.grad().defined()) gradients[slot.parameter] = owned(take_gradient(slot.weight));
  }
  return gradients;
}

/// Nothing of the trainer's is in the graphs: the seed is a tensor, and the gradients go to the buckets afterwards.
class RecordedPass : Immovable {
 public:
  /// `state` is all of the models' tensors. A `neighbour` is another pass of the same recorder, if there is one.
  [[gnu::cold]] RecordedPass(TrainerParts& parts, GraphRecorder& recorder, const RecordedPass* neighbour,
                             const NamedTensors& state, const Tensors& batch, LossOfTensors loss)
      : inputs_(batch_on(parts.layout.device(), batch)) {
    std::vector<std::int64_t> change_counts;
    for (const NamedTensor& each : state) change_counts.push_back(change_count(each.tensor));
    const at::Tensor host_generator = generator_state(at::kCPU);
    try {
      record(parts, recorder, neighbour != nullptr ? neighbour->forward_.get() : nullptr, loss);
    } catch (const std::exception&) {
      fail(
          {"Capture cannot record this pass. A loss must not read a GPU value on the host, as item() and indexing by "
           "a mask do, nor copy a tensor from the host. The cause: ",
           current_cause()});
    }
    if (!generator_state(at::kCPU).equal(host_generator))
      fail({"the loss draws random numbers on the CPU, which Capture's replays would repeat; draw them on the GPU"});
    for (std::size_t i = 0; i < state.size(); ++i) {
      if (change_count(state[i].tensor) != change_counts[i]) written_.push_back(state[i]);
    }
  }

  /// The models' tensors that autograd has seen the pass change.
  const NamedTensors& written() const { return written_; }
  /// Forwards so far.
  std::uint64_t replays() const { return replays_; }

  const LossSum& forward(const Tensors& batch, const NamedTensors& parameters) {
    ++replays_;
    copy_batch(inputs_, batch);
    forward_->replay();
    // On a GPU, that is how a buffer is known to have changed.
    for (const NamedTensor& each : written_) mark_changed(each.tensor);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (forward_gradients_[i].defined()) parameters[i].tensor.mutable_grad() = forward_gradients_[i];
    }
    return loss_;
  }

  const Tensors& backward(double seed) {
    if (!backward_) return gradients_;
    // Filling would refuse a number that overflows 16 bits, where a loss scaler expects infinity.
    if (std::exchange(seed_value_, seed) != seed) seed_.fill_(1).mul_(seed);
    backward_->replay();
    return gradients_;
  }

 private:
  [[gnu::cold]] void record(TrainerParts& parts, GraphRecorder& recorder, DeviceGraph* neighbour, LossOfTensors loss) {
    // The loss may reshape its batch in place, or ask for its gradient.
    Tensors given;
    for (const at::Tensor& input : inputs_)
      given.push_back(input.defined() ? alias(input, 0, input.sizes(), input.strides()) : input);

    LossSum result;
    const auto forward = [&] {
      result = loss(given);
      forward_gradients_ = take_gradients(parts);
    };
    forward_ = recorder.record(forward, neighbour);
    loss_ = without_history(result);
    gradients_.resize(forward_gradients_.size());
    if (!result.total.defined() || !result.total.requires_grad()) return;

    seed_ = at::ones_like(loss_.total);
    const auto backward = [&] {
      result.total.backward(seed_);
      gradients_ = take_gradients(parts);
    };
    backward_ = recorder.record(backward, forward_.get());
  }

  // What the graphs read.
  Tensors inputs_;
  at::Tensor seed_;
  double seed_value_ = 1;

  std::shared_ptr<DeviceGraph> forward_;
  std::shared_ptr<DeviceGraph> backward_;  // Null if the total needs no gradient.

  // What they write.
  LossSum loss_;
  Tensors forward_gradients_;  // From any backward that the loss runs itself.
  Tensors gradients_;
  NamedTensors written_;

  std::uint64_t replays_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_RECORDED_PASS_HPP

// ---- lockstep/step/replay_check.hpp
#ifndef LOCKSTEP_STEP_REPLAY_CHECK_HPP
#define LOCKSTEP_STEP_REPLAY_CHECK_HPP
// Compares a replay with a plain pass, since a graph holds the host's values as they were when it was recorded.

#include <cmath>
#include <string>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A pass in a few numbers, by name. One that the host computed is a double, and must come out the same. One that the
/// device computed is a tensor, and may differ by rounding, since some kernels add up in no fixed order.
[[gnu::cold]] inline Values figures_of_forward(const LossSum& loss, const NamedTensors& buffers) {
  const PlainMath plain;
  Values figures;
  const auto add = [&](const std::string& name, const Amount& amount) {
    const double value = sum_of(amount, name.c_str()).read();
    figures[name] = amount.tensor.defined() ? c10::IValue(at::scalar_tensor(value, at::kDouble)) : c10::IValue(value);
  };
  add("the loss", loss.total);
  add("the loss's count", loss.count);
  for (std::size_t i = 0; i < loss.metrics.size(); ++i) {
    const std::string name = text({"the metric ", loss.metrics[i].name, " (number ", i, ")"});
    add(name, loss.metrics[i].total);
    add(name + "'s count", loss.metrics[i].count);
  }
  for (const NamedTensor& buffer : buffers) {
    const at::Tensor real = buffer.tensor.is_complex() ? buffer.tensor.abs() : buffer.tensor;
    add("the sum of magnitudes in the buffer " + buffer.name, real.to(at::kDouble).abs().sum());
  }
  return figures;
}

[[gnu::cold]] inline Values figures_of_backward(const Tensors& gradients, double seed) {
  const PlainMath plain;
  Tensors used;
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined()) used.push_back(gradient);
  }
  Values figures{{"the number of parameters in use", static_cast<double>(used.size())}};
  figures["the norm of the gradient"] = total_norm(used).cpu() / seed;
  return figures;
}

/// How far, relative to their size, rounding may part two results of a pass that computes in `type`.
inline double rounding_allowance(at::ScalarType type) {
  if (type == at::kDouble) return 1e-9;
  return type == at::kFloat ? 1e-4 : 1e-2;
}

[[gnu::cold]] inline void refuse_stale_replay(const Values& replayed, const Values& plain, double allowance) {
  const char* const advice =
      ". The pass depends on a host value that has changed since it was recorded, or on a tensor that was replaced. "
      "Put that value in the batch, or in a tensor on the GPU that you change in place; or drop Capture";
  const auto number = [](const c10::IValue& figure) {
    return figure.isTensor() ? figure.toTensor().item<double>() : figure.toDouble();
  };
  for (const auto& [name, figure] : plain) {
    if (!replayed.contains(name)) fail({"Capture's replay lacks ", name, advice});
    const double got = number(replayed.at(name));
    const double wanted = number(figure);
    const bool same = got == wanted || (!std::isfinite(got) && !std::isfinite(wanted));
    const bool close = std::abs(got - wanted) <= allowance * std::min(std::abs(got), std::abs(wanted));
    if (same || (figure.isTensor() && close)) continue;
    fail({"Capture's replay gives ", got, " for ", name, ", but a plain pass gives ", wanted, advice});
  }
  for (const auto& [name, figure] : replayed) {
    if (!plain.contains(name)) fail({"Capture's replay gives ", name, ", but a plain pass does not", advice});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_REPLAY_CHECK_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A plain pass gets the same copies of its batch as a replay, and hands over its gradients in the same way. So results
/// do not depend on which passes are replays, and a resumed run, which warms up anew, equals an unbroken one.
class CapturedPasses final : public PassCapture, Immovable {
 public:
  explicit CapturedPasses(TrainerParts& parts) : parts_(parts) {}

  /// It is borrowed for the next step.
  void set_window(const BatchAccess& access) { access_ = &access; }

  bool begin_step() override {
    if (!std::exchange(started_, true) || device_ != parts_.layout.device()) move_to(parts_.layout.device());
    // A hook would keep an autograd node of the default stream alive, which spoils a recording.
    parts_.gradients.collector().use_hooks(!recorder_);
    return recorder_ != nullptr;
  }

  LossSum forward(std::size_t index, ForwardGuards guards) override {
    const auto loss = [&](const Tensors& tensors) { return guards([&] { return access_->forward(index, tensors); }); };
    const BatchContents batch = access_->contents(index);
    const bool recordable = drop_stale_graphs() && is_recordable(batch.tensors);
    shape_ = recordable ? find_shape(batch) : nullptr;
    if (warming_up() && ++shape_->sightings > recorder_->warm_up_runs()) record(batch.tensors, loss);
    if (replaying()) return replay_forward(batch.tensors, loss);

    if (++passes_without_replay_ == patience) warn_of_no_replays();
    return plain_forward(recordable ? batch_on(device_, batch.tensors) : batch.tensors, loss);
  }

  Tensors backward(double seed) override {
    if (!replaying()) return plain_backward(seed);
    const Tensors& gradients = shape_->recorded->backward(seed);
    if (!expected_backward_.empty())
      refuse_stale_replay(figures_of_backward(gradients, seed), std::exchange(expected_backward_, {}), 5 * allowance());
    return gradients;
  }

 private:
  /// How many shapes may be warming up. A new one displaces the oldest.
  static constexpr std::int64_t most_candidates = 64;
  static constexpr std::int64_t patience = 200;

  struct Shape {
    std::uint64_t key = 0;
    int sightings = 0;
    std::shared_ptr<RecordedPass> recorded = {};
  };

  bool warming_up() const { return shape_ != nullptr && !shape_->recorded; }
  bool replaying() const { return shape_ != nullptr && shape_->recorded; }

  [[gnu::cold]] void move_to(at::Device device) {
    drop_graphs();
    device_ = device;
    recorder_ = make_recorder(device);
    if (!recorder_ && !device.is_cpu() && parts_.job.rank() == 0)
      warn({"Capture does nothing on ", device.str(), ": it needs a GPU of NVIDIA's, and a build with NCCL"});
  }

  void drop_graphs() {
    shape_ = nullptr;
    shapes_.clear();
    recorded_shapes_ = 0;
    obstacle_ = nullptr;
  }

  static void add_layout(Hash& hash, const at::Tensor& tensor) {
    hash.word(static_cast<std::uint64_t>(tensor.scalar_type())).word(tensor.dim());
    for (const std::int64_t length : tensor.sizes()) hash.word(length);
    for (const std::int64_t stride : tensor.strides()) hash.word(stride);
  }

  static bool is_dense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

  /// Drops the graphs if anything that they hold has changed. Returns whether these models and this loss may have any.
  bool drop_stale_graphs() {
    const StepSettings& settings = parts_.policies.settings();
    Hash hash;
    hash.word(reinterpret_cast<std::uintptr_t>(access_->loss.types)).word(access_->loss.function);
    hash.bytes(access_->loss.bytes).word(settings.captured_shapes).word(static_cast<std::uint64_t>(autocast_type()));
    for (const Role& role : parts_.registry.roles()) {
      for (const bool training : role.model.modes()) hash.word(training ? 1 : 0);
    }
    bool recordable = true;
    for (const NamedTensors* list : state_lists()) {
      for (const NamedTensor& each : *list) {
        // A module may keep a buffer on the host, which the checks then watch.
        const bool placed = each.tensor.device() == device_ || (each.tensor.is_cpu() && !each.tensor.requires_grad());
        recordable = recordable && placed && is_dense(each.tensor);
        if (!is_dense(each.tensor)) continue;
        add_layout(hash, each.tensor);
        hash.word(reinterpret_cast<std::uintptr_t>(each.tensor.const_data_ptr())).word(each.tensor.requires_grad());
      }
    }
    if (std::exchange(circumstances_, hash.value()) != hash.value()) drop_graphs();
    return recordable;
  }

  std::array<const NamedTensors*, 3> state_lists() const {
    return {&parts_.registry.parameters(), &parts_.registry.frozen(), &parts_.registry.buffers().all};
  }

  /// The trainer's, or else the caller's. Undefined if there is none.
  at::ScalarType autocast_type() const {
    const bool callers = at::autocast::is_autocast_enabled(device_.type());
    return parts_.policies.settings().autocast.value_or(callers ? at::autocast::get_autocast_dtype(device_.type())
                                                                : at::ScalarType::Undefined);
  }

  /// A gradient would not reach a tensor through its copy.
  static bool is_recordable(const Tensors& batch) {
    for (const at::Tensor& tensor : batch) {
      if (tensor.defined() && (tensor.requires_grad() || !is_dense(tensor))) return false;
    }
    return true;
  }

  /// Null if this shape is not to be recorded.
  Shape* find_shape(const BatchContents& batch) {
    Hash hash;
    for (const std::int64_t length : batch.lengths) hash.word(length);
    for (const at::Tensor& tensor : batch.tensors) {
      hash.word(tensor.defined() ? 1 : 0);
      if (tensor.defined()) add_layout(hash, tensor);
    }
    const bool full = obstacle_ != nullptr || recorded_shapes_ >= parts_.policies.settings().captured_shapes;
    for (Shape& shape : shapes_) {
      if (shape.key == hash.value()) return shape.recorded || !full ? &shape : nullptr;
    }
    if (full) return nullptr;
    if (std::ssize(shapes_) - recorded_shapes_ == most_candidates) {
      auto oldest = shapes_.begin();
      while (oldest->recorded) ++oldest;
      shapes_.erase(oldest);
    }
    shapes_.push_back({.key = hash.value()});
    return &shapes_.back();
  }

  [[gnu::cold]] void record(const Tensors& batch, LossOfTensors loss) {
    NamedTensors state;
    for (const NamedTensors* list : state_lists()) state.insert(state.end(), list->begin(), list->end());
    const RecordedPass* neighbour = nullptr;
    for (const Shape& shape : shapes_) neighbour = shape.recorded ? shape.recorded.get() : neighbour;
    shape_->recorded = std::make_shared<RecordedPass>(parts_, *recorder_, neighbour, state, batch, loss);
    ++recorded_shapes_;
    drop_stale_graphs();
    if (shape_ == nullptr) fail({"the loss, a mode or a model's tensor was replaced while Capture recorded a pass"});
  }

  LossSum plain_forward(const Tensors& batch, LossOfTensors loss) {
    if (warming_up()) generator_ = generator_state(device_);
    LossSum result;
    recorder_->run([&] { result = loss(batch); });
    total_ = result.total;
    return without_history(std::move(result));
  }

  Tensors plain_backward(double seed) {
    const History history = warming_up() && total_.requires_grad() ? history_of(total_) : History();
    Tensors gradients;
    recorder_->run([&] {
      if (total_.requires_grad()) seeded_backward(total_, seed);
      gradients = take_gradients(parts_);
    });
    total_.reset();
    look_for_obstacles(history);
    return gradients;
  }

  /// After a warm-up's backward, when only others still hold its leaves.
  void look_for_obstacles(const History& history) {
    // A graph would add to the `.grad` that such a leaf has now, even once its owner has freed that.
    for (const at::Tensor& leaf : history.leaves) {
      if (leaf.use_count() > 1 && !parts_.registry.index_of(leaf))
        obstacle_ = "the loss gives a gradient to a tensor that is not the trainer's; detach or freeze that";
    }
    // A graph counts random numbers from its own start, so backward's cannot go back to those of forward's.
    if (history.recomputes && !generator_state(device_).equal(generator_))
      obstacle_ = "the loss both recomputes activations and draws random numbers";
  }

  LossSum replay_forward(const Tensors& batch, LossOfTensors loss) {
    passes_without_replay_ = 0;
    RecordedPass& pass = *shape_->recorded;
    const bool check = ((pass.replays() + 1) & pass.replays()) == 0;  // Replays 1, 2, 4, 8, ...
    if (!check) return pass.forward(batch, parts_.registry.parameters());

    const Values expected = run_plainly_and_undo(batch, loss);
    const LossSum& result = pass.forward(batch, parts_.registry.parameters());
    refuse_stale_replay(figures_of_forward(result, parts_.registry.buffers().all), expected, allowance());
    return result;
  }

  /// Returns the figures of the forward, and keeps those of the backward.
  [[gnu::cold]] Values run_plainly_and_undo(const Tensors& batch, LossOfTensors loss) {
    const auto changing = [&] {
      NamedTensors tensors = parts_.registry.buffers().all;  // Batch norm's kernels write without counting it.
      tensors.insert(tensors.end(), shape_->recorded->written().begin(), shape_->recorded->written().end());
      return tensors;
    };
    const Generators generators = Generators::read(device_);
    Snapshot before;
    before.take(changing());

    const LossSum result = plain_forward(batch_on(device_, batch), loss);
    const double seed = seed_for(count_of(result), parts_.policies.settings().loss_scale);
    Values figures = figures_of_forward(result, parts_.registry.buffers().all);
    take_gradients(parts_);
    expected_backward_ = figures_of_backward(plain_backward(seed), seed);

    before.restore(changing());
    generators.write(device_);
    return figures;
  }

  /// By the narrowest type that is known to be in use.
  double allowance() const {
    double most = autocast_type() == at::ScalarType::Undefined ? 0 : rounding_allowance(autocast_type());
    for (const NamedTensor& parameter : parts_.registry.parameters()) {
      if (parameter.tensor.is_floating_point())
        most = std::max(most, rounding_allowance(parameter.tensor.scalar_type()));
    }
    return most;
  }

  [[gnu::cold]] void warn_of_no_replays() {
    if (std::exchange(warned_, true) || parts_.job.rank() != 0) return;
    warn({"Capture has replayed none of the last ", patience, " passes, because ",
          obstacle_ != nullptr
              ? obstacle_
              : "the batch's shape, the loss, a mode or a buffer's address keeps changing, or the batch "
                "is sparse or needs a gradient, or the models are on several devices"});
  }

  TrainerParts& parts_;
  const BatchAccess* access_ = nullptr;
  bool started_ = false;
  at::Device device_ = at::kCPU;
  std::shared_ptr<GraphRecorder> recorder_;

  std::uint64_t circumstances_ = 0;  // A hash of what the graphs hold, other than the shape of their batch.
  std::vector<Shape> shapes_;
  std::int64_t recorded_shapes_ = 0;
  const char* obstacle_ = nullptr;  // Why no more shapes are recorded, if a warm-up has found a reason.
  std::int64_t passes_without_replay_ = 0;
  bool warned_ = false;

  // Of the pass at hand.
  Shape* shape_ = nullptr;
  at::Tensor generator_;      // The device's, before a warm-up.
  at::Tensor total_;          // With its history, if the pass is plain.
  Values expected_backward_;  // Empty unless it is being checked.
};

LOCKSTEP_INLINE StepResult Runner::step(Passes passes, const BatchAccess& access) {
  enter("trainer.step()");
  if (!capture_) capture_ = std::make_shared<CapturedPasses>(*parts_);
  static_cast<CapturedPasses&>(*capture_).set_window(access);
  passes.capture = capture_.get();
  return step(passes);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_CAPTURE_INL_HPP

// ---- lockstep/step/runner-inl.hpp
#ifndef LOCKSTEP_STEP_RUNNER_INL_HPP
#define LOCKSTEP_STEP_RUNNER_INL_HPP
// The runner's methods, over a trainer's parts.

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

// ---- lockstep/step/description.hpp
#ifndef LOCKSTEP_STEP_DESCRIPTION_HPP
#define LOCKSTEP_STEP_DESCRIPTION_HPP
// A trainer in words: its settings, its plan, and inside each sweep the guards and the collectives.

#include <string>

// ---- lockstep/plan/describe.hpp
#ifndef LOCKSTEP_PLAN_DESCRIBE_HPP
#define LOCKSTEP_PLAN_DESCRIBE_HPP
// A plan in words.

#include <array>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One line for an entry: op, scope, when, meaning.
[[gnu::cold]] inline std::string describe(const Op& op) {
  constexpr std::array scopes{"rank", "shards", "sharing", "peers", "world"};
  constexpr std::array whens{"always", "unless skipped", "local step", "round end", "once equal"};
  std::string out = "  ";
  const auto column = [&](std::string_view words, std::size_t width) {
    out.append(words).append(words.size() < width ? width - words.size() : 1, ' ');
  };
  column(op.op, 17);
  column(scopes[static_cast<std::size_t>(op.scope)], 9);
  column(op.stage == Stage::attach ? "at the start" : whens[static_cast<std::size_t>(op.when)], 16);
  return out.append(op.meaning).append("\n");
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_PLAN_DESCRIBE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline std::string describe_sweep(TrainerParts& parts, const Entry& op) {
  const PolicySet& policies = parts.policies;
  const auto line = [](const char* title, const std::string& words) { return text({"      ", title, words, "\n"}); };
  const bool probe = op.stage == Stage::probe;

  std::string guards = "gradient mode on, collectives refused";
  if (policies.has(Trait::cross_rank_loss)) guards += " but for the loss's exchanges, which the buckets wait for";
  if (!parts.registry.frozen().empty()) guards += ", frozen models' weights held";
  if (const auto type = policies.settings().autocast)
    guards += text({", autocast to ", c10::toString(*type), " in forward"});
  if (op.scope == Scope::rank) return line("guards:      ", guards) + line("reduces:     ", "never");

  const bool own_codec = policies.codec() && !probe;
  const bool each = policies.has(Trait::reduces_each_batch) && !probe;
  const int shards = parts.optimizers.shards().ranks();
  std::string collectives = "an all-reduce for each bucket, and for the counts if they cannot ride in the last";
  if (shards > 1 && !probe) {
    collectives = text({"a reduce-scatter for each bucket among ", shards, " ranks",
                        shards < parts.job.size() ? ", an all-reduce of each shard among its replicas" : "",
                        ", an all-reduce of the counts"});
  }
  if (policies.bucket_codec() && policies.has(Trait::needs_count))
    collectives = "an all-reduce of the count, " + collectives;
  if (own_codec) collectives = text({"an all-reduce of the counts, then those of ", policies.codec()->name});
  return line("guards:      ", guards) +
         line("reduces:     ", own_codec ? "after the last pass" : (each ? "with every pass" : "with the last pass")) +
         line("collectives: ", collectives);
}

[[gnu::cold]] inline std::string describe(TrainerParts& parts) {
  std::int64_t elements = 0;
  for (const NamedTensor& parameter : parts.registry.parameters()) elements += parameter.tensor.numel();
  const int ranks = parts.job.size();
  std::string out =
      text({"Trainer<", parts.policies.spelling(), "> of ", elements, " weights with ", parts.optimizers.name(),
            ", on ", ranks, ranks == 1 ? " rank" : " ranks", " over ", parts.world.backend(), "\n"});
  for (const Entry& op : parts.policies.plan()) {
    out += describe(op);
    if (op.stage == Stage::probe || op.stage == Stage::sweep) out += describe_sweep(parts, op);
  }
  return out;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_DESCRIPTION_HPP

// ---- lockstep/step/preparation.hpp
#ifndef LOCKSTEP_STEP_PREPARATION_HPP
#define LOCKSTEP_STEP_PREPARATION_HPP
// What comes before a trainer's first step, and before each.

// ---- lockstep/step/ops.hpp
#ifndef LOCKSTEP_STEP_OPS_HPP
#define LOCKSTEP_STEP_OPS_HPP
// Runs the ops of a plan: the trainer's own here, and a policy's through its handle.

// ---- lockstep/step/sweep.hpp
#ifndef LOCKSTEP_STEP_SWEEP_HPP
#define LOCKSTEP_STEP_SWEEP_HPP
// A sweep: the window's passes, and the reduction of their gradients.

#include <c10/util/ScopeExit.h>

#include <cmath>

// ---- lockstep/optim/equal_state.hpp
#ifndef LOCKSTEP_OPTIM_EQUAL_STATE_HPP
#define LOCKSTEP_OPTIM_EQUAL_STATE_HPP
// Ranks that share a gradient must have equal optimizer state, or their weights part in silence.

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// One optimizer's state on the ranks that are about to share its gradients. Its methods are collectives.
class StateComparison {
 public:
  /// `replicas` are the sharing ranks that hold this rank's shard.
  [[gnu::cold]] StateComparison(ManagedOptimizer& optimizer, const Registry& registry, const ShardMap& shards,
                                Communicator& sharing, Communicator& replicas, Label label)
      : optimizer_(optimizer), registry_(registry), shards_(shards), group_(&sharing), label_(std::move(label)) {
    read();
    if (differs() && is_sharded_already()) group_ = &replicas;
  }

  [[gnu::cold]] bool differs() const {
    const auto digests = gather_numbers(*group_, static_cast<std::int64_t>(digest_of(contents_.leaves)), label_);
    return std::count(digests.begin(), digests.end(), digests[0]) != group_->size();
  }

  /// Gives every rank the state of the first.
  [[gnu::cold]] void adopt_first() {
    const bool first = group_->rank() == 0;
    std::string bytes;
    run_on_all_ranks(*group_, label_, [&] {
      if (!contents_.from_save) refuse("it cannot be copied; override its save() and load()");
      if (first) bytes = archive_bytes(optimizer_.rule() ? rule_values() : optimizer_.opaque(registry_).save());
    });
    bytes = std::move(gather_text(*group_, bytes, label_)[0]);
    run_on_all_ranks(*group_, label_, [&] {
      if (!first) install(archive_values(bytes));
    });
    read();
    if (differs()) refuse("its load() does not make it equal; use a new optimizer");
  }

 private:
  [[noreturn]] void refuse(const char* reason) const {
    fail({"the state of the optimizer ", optimizer_.name(), " differs between ranks, and ", reason});
  }

  /// Keys are those that an archive accepts.
  [[gnu::cold]] Values rule_values() const {
    Values values;
    for (const HeldParameter& each : optimizer_.held) {
      add_with_prefix(values, text({each.index, "/"}), optimizer_.rule()->state_of(parameter(each)));
    }
    return values;
  }

  [[gnu::cold]] void read() {
    if (!optimizer_.rule()) {
      contents_ = optimizer_.opaque(registry_).contents();
      return;
    }
    contents_ = {.leaves = {}, .from_save = true};
    for (const HeldParameter& each : optimizer_.held) {
      const Values state = optimizer_.rule()->state_of(parameter(each));
      add_with_prefix(contents_.leaves, OpaqueContents::mark(each.index) + "/", state);
    }
  }

  [[gnu::cold]] void install(const Values& values) {
    for (const HeldParameter& each : optimizer_.held) {
      optimizer_.forget(parameter(each));
      if (!optimizer_.rule()) continue;
      Values state = under_prefix(values, text({each.index, "/"}));
      for (auto& [field, value] : state) {
        if (value.isTensor()) value = value.toTensor().to(parameter(each).device());
      }
      optimizer_.rule()->set_state(parameter(each), state);
    }
    if (!optimizer_.rule()) optimizer_.opaque(registry_).load(values);
  }

  /// State that a sharded trainer has left differs by design. Flat pieces show by their shape, and are judged when they
  /// are aligned. Whole parameters show by being on one rank each.
  [[gnu::cold]] bool is_sharded_already() const {
    bool in_pieces = false;
    bool of_others = false;
    std::vector<double> holders(registry_.parameters().size());
    contents_.visit([&](std::size_t i, const c10::IValue& value) {
      holders[i] = 1;
      of_others = of_others || !shards_.owns(i);
      in_pieces =
          in_pieces || (value.isTensor() && value.toTensor().sizes() != registry_.parameters()[i].tensor.sizes());
    });
    if (optimizer_.is_elementwise()) return group_->any(in_pieces, label_);
    if (shards_.sharded() && !group_->any(of_others, label_)) return true;

    holders.push_back(std::count(holders.begin(), holders.end(), 1) > 0 ? 1 : 0);
    group_->all_reduce(holders, label_);
    const double ranks_with_state = holders.back();
    holders.pop_back();
    if (ranks_with_state > 1 && *std::max_element(holders.begin(), holders.end()) == 1) {
      refuse("looks sharded; to change how it is sharded, go through trainer.save() and load()");
    }
    return false;
  }

  const at::Tensor& parameter(const HeldParameter& each) const { return registry_.parameters()[each.index].tensor; }

  ManagedOptimizer& optimizer_;
  const Registry& registry_;
  const ShardMap& shards_;
  Communicator* group_;  // The ranks whose state must be equal.
  Label label_;
  OpaqueContents contents_;
};

/// Options of a type that is not LibTorch's can be compared only through their `serialize`, and so not at every step.
[[gnu::cold]] inline Strings unknown_option_facts(OptimizerSet& optimizers) {
  Strings facts;
  for (const OptimizerGroup& group : optimizers.groups()) {
    if (visit_known_options(*group.options, [](const char*, double&) {})) continue;
    try {
      torch::serialize::OutputArchive archive;
      std::as_const(*group.options).serialize(archive);
      for (const auto& [name, value] : archive_values(archive_bytes(archive))) {
        Values leaves;
        flatten_archive(name, value, {}, leaves);
        const std::string shown =
            value.isDouble() ? text({value.toDouble()}) : "with checksum " + hex(digest_of(leaves));
        facts.push_back(text({name, " ", shown, " in the optimizer group of ", group.name}));
      }
    } catch (const std::exception&) {
      continue;  // The weights are compared after the first updates instead.
    }
  }
  return facts;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_EQUAL_STATE_HPP

// ---- lockstep/step/pass_groups.hpp
#ifndef LOCKSTEP_STEP_PASS_GROUPS_HPP
#define LOCKSTEP_STEP_PASS_GROUPS_HPP
// Which ranks run each pass together, under CrossRankLoss.

#include <algorithm>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The i-th pass is run by the ranks that have an i-th batch.
class PassGroups {
 public:
  /// Each rank runs its passes alone.
  PassGroups() = default;

  /// A collective among `ranks`.
  PassGroups(Communicator& ranks, std::size_t own_batches, const Label& label)
      : ranks_(&ranks), batches_(gather_numbers(ranks, static_cast<std::int64_t>(own_batches), label)), label_(label) {}

  bool joint() const { return ranks_ != nullptr; }
  std::int64_t most_batches() const { return *std::max_element(batches_.begin(), batches_.end()); }

  /// Whether some rank runs a pass without this one, whose buffers then miss that pass.
  bool misses_a_pass() const { return joint() && batches_[ranks_->rank()] < most_batches(); }

  /// Null unless passes are joint. This rank has that batch.
  Communicator* of(std::size_t batch) const {
    if (!joint()) return nullptr;
    std::vector<int> members;
    for (int member = 0; member < ranks_->size(); ++member) {
      if (std::cmp_greater(batches_[member], batch)) members.push_back(ranks_->world_ranks()[member]);
    }
    if (std::ssize(members) == ranks_->size()) return ranks_;
    return members.size() == 1 ? &ranks_->job().alone() : &ranks_->job().group(members, label_);
  }

 private:
  Communicator* ranks_ = nullptr;
  std::vector<std::int64_t> batches_;  // By member.
  Label label_;
};

/// Runs `forward` after each `read` that gives a batch, together with the other ranks that still have one.
inline void infer_jointly(Communicator& ranks, const Label& label, c10::function_ref<bool()> read,
                          c10::function_ref<void()> forward) {
  for (bool has_batch = true;;) {
    has_batch = has_batch && read();
    const PassGroups groups(ranks, has_batch ? 1 : 0, label);
    if (groups.most_batches() == 0) return;
    if (!has_batch) continue;
    const JointPass joint(*groups.of(0), label);
    forward();
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PASS_GROUPS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Leaves the sum of all totals' gradients over the sum of all counts in the buckets.
class Sweep : Immovable {
 public:
  /// A probe's gradient stays whole, and the loss and the buffers are its. The sweep after it gives only a gradient.
  Sweep(TrainerParts& parts, Communicator& group, bool probe)
      : parts_(parts),
        step_(parts.step),
        group_(group),
        probe_(probe),
        repeat_(step_.probed),
        codec_(probe ? nullptr : parts.policies.codec()),
        unit_(static_cast<double>(parts.policies.settings().batches) * group.size()),
        label_(parts.labels.of(probe ? "the first sweep's gradient reduction" : "the gradient reduction", !probe)),
        reducer_(parts.gradients.buckets(), route(), label_) {}

  void run() {
    parts_.gradients.begin_sweep(probe_);
    if (repeat_) parts_.buffers_after_probe.take(parts_.registry.buffers().all);
    const std::size_t batches = step_.passes.count;
    if (parts_.policies.has(Trait::cross_rank_loss)) {
      const Phase phase("lockstep::waiting", parts_.timing.waiting);
      pass_groups_ = {parts_.topology.sharing(), batches, parts_.labels.of("counting the ranks' batches")};
    }
    const bool each = !probe_ && parts_.gradients.buckets().options.accumulate;
    const std::size_t rounds = each ? parts_.policies.settings().batches : 1;
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::size_t first = each ? std::min(round, batches) : 0;
      const std::size_t last = each ? std::min(round + 1, batches) : batches;
      last_round_ = round + 1 == rounds;
      round_count_ = 0;
      for (std::size_t batch = first; batch < last; ++batch) pass(batch, batch + 1 == last);
      if (first == last) reducer_.prepare_round(0, last_round_);
      if (last_round_) break;
      const Phase phase("lockstep::waiting", parts_.timing.waiting);
      reducer_.finish_round(nullptr);
    }
    refuse_stray_gradients();
    reduce();
    if (!probe_) report();
    for (GradientSlot& slot : parts_.gradients.buckets().slots) slot.used = slot.used && !(probe_ && count_ == 0);
    step_.probed = true;
  }

 private:
  /// A Codec does the summing itself, afterwards.
  Route route() const {
    if (codec_) return {.sharing = &parts_.job.alone()};
    const bool scatters = parts_.optimizers.shards().sharded() && !probe_;
    Communicator& replicas = parts_.topology.replicas();
    return {.sharing = &group_,
            .shards = scatters ? &parts_.topology.shards() : nullptr,
            .replicas = scatters && replicas.size() > 1 ? &replicas : nullptr,
            .into_shard = !probe_,
            .codec = parts_.policies.bucket_codec(),
            .codec_needs_count = parts_.policies.has(Trait::needs_count)};
  }

  void pass(std::size_t batch, bool reduces) {
    const auto repeat_leaves_no_trace = c10::make_scope_exit([&] {
      if (repeat_) parts_.buffers_after_probe.restore(parts_.registry.buffers().all);
    });
    Pass pass(parts_, reducer_, unit_, pass_groups_.of(batch));
    const double count = pass.forward(batch);
    count_ += count;
    round_count_ += count;
    if (!repeat_) step_.totals.add(pass.loss(), count);
    // Preparing may start a collective, which must not come between those of a joint pass.
    if (reduces && !pass_groups_.joint()) reducer_.prepare_round(round_count_ / unit_, last_round_);
    pass.backward(reduces);
    if (reduces && pass_groups_.joint()) reducer_.prepare_round(round_count_ / unit_, last_round_);
  }

  /// Only trainable parameters have a slot, and those are fixed for the step.
  void refuse_stray_gradients() const {
    for (const NamedTensor& parameter : parts_.registry.parameters()) {
      if (parameter.tensor.grad().defined())
        fail({"parameter ", parameter.name, " thawed inside the loss; change requires_grad between steps"});
    }
  }

  void reduce() {
    if (codec_) {
      reducer_.finish_round(nullptr);
      // A lossy code could hide a NaN.
      if (parts_.policies.has(Trait::skips_non_finite) && !std::isfinite(parts_.gradients.sum_of_squares(true).read()))
        step_.non_finite = true;
    }
    const Phase phase("lockstep::waiting", parts_.timing.waiting);
    if (group_.communicates()) {
      exchange();
    } else if (!codec_) {
      reducer_.finish_round(nullptr);
    }
    // The buckets hold the sum over `unit_`, so a full window of mean losses is normalised already.
    const at::Tensor factor =
        count_ == unit_ ? at::Tensor() : at::scalar_tensor(count_ > 0 ? unit_ / count_ : 0.0, at::kDouble);
    if (factor.defined()) parts_.gradients.scale(factor, /*whole=*/probe_ || codec_);
    if (codec_ && count_ > 0) run_codec();
  }

  /// Sends the last buckets with the trailer, and does what the trailer calls for.
  void exchange() {
    Trailer& trailer = parts_.trailer;
    trailer.start_writing();
    describe(trailer);
    if (codec_) {
      group_.all_reduce(trailer.cells(), label_);
    } else {
      reducer_.finish_round(&trailer);
    }
    trailer.start_reading();
    describe(trailer);

    if (late_) reducer_.reduce_late();
    if (probe_) return;
    parts_.buffer_sync.finish(parts_.registry.buffers(), group_, label_);
    const at::Device device = parts_.layout.device();
    parts_.metrics.finish(step_.totals, device.is_cpu(), group_, device, label_);
    parts_.spot_checks.judge_generators(parts_.job.rank());
    parts_.spot_checks.judge_weights(group_, parts_.registry, parts_.clock.steps());
    if (step_.state_replaced) refuse_unequal_state();
  }

  /// The trailer's format, for writing and for reading.
  void describe(Trailer& trailer) {
    late_ = reducer_.has_late();
    trailer.number(count_);
    trailer.flag(late_);
    trailer.flag(step_.non_finite);
    for (GradientSlot& slot : parts_.gradients.buckets().slots) trailer.flag(slot.used);
    if (probe_) return;

    trailer.flag(step_.state_replaced);
    for (unsigned bit = 1; bit < 1U << Runner::request_bits; bit <<= 1U) {
      bool raised = (step_.requests & bit) != 0;
      trailer.flag(raised);
      step_.requests |= raised ? bit : 0;
    }
    parts_.spot_checks.describe_generators(trailer);
    parts_.spot_checks.describe_weights(trailer);
    parts_.buffer_sync.describe(trailer, parts_.registry.buffers(), group_,
                                step_.passes.count > 0 && !pass_groups_.misses_a_pass());
    parts_.metrics.describe(trailer, step_.totals, parts_.layout.device().is_cpu());
  }

  [[gnu::cold]] void refuse_unequal_state() const {
    Communicator& replicas = parts_.topology.replicas();
    for (ManagedOptimizer& optimizer : parts_.optimizers.all()) {
      if (!StateComparison(optimizer, parts_.registry, parts_.optimizers.shards(), replicas, replicas, label_)
               .differs())
        continue;
      fail({"the state of the optimizer ", optimizer.name(),
            " was loaded or erased between steps, and now differs between ranks; do that alike on all ranks"});
    }
  }

  void run_codec() {
    const PlainMath plain;
    if (step_.non_finite) return parts_.gradients.scale(at::scalar_tensor(NAN, at::kDouble), /*whole=*/true);
    const NamedTensors& parameters = parts_.registry.parameters();
    NamedTensors terms;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const GradientSlot* const slot = parts_.gradients.used_slot(i);
      if (slot) terms.push_back({parameters[i].name, parts_.gradients.buckets().whole(*slot)});
    }
    step_.codec_ran = true;
    codec_->reduce(codec_->policy, Step(parts_), terms);

    TransferQueue own_pieces;
    for (std::size_t i = 0, next = 0; i < parameters.size(); ++i) {
      const GradientSlot* const slot = parts_.gradients.used_slot(i);
      if (!slot) continue;
      const at::Tensor own = alias(terms[next++].tensor, slot->span.begin, slot->gradient.sizes());
      if (!own.is_alias_of(slot->gradient)) own_pieces.push(slot->gradient, own);
    }
    own_pieces.flush();
  }

  void report() const {
    step_.totals.report(step_.result, parts_.layout.result_options());
    step_.result.count = count_;
    step_.result.ranks = group_.size();
    step_.result.skipped = count_ == 0;
    if (count_ > 0) look_into_unused();
  }

  /// A parameter that falls out of use may have been replaced.
  void look_into_unused() const {
    bool any_used = false;
    bool newly_unused = false;
    for (GradientSlot& slot : parts_.gradients.buckets().slots) {
      any_used = any_used || slot.used;
      if (!slot.used && !std::exchange(slot.ever_unused, true)) newly_unused = true;
    }
    if (!newly_unused) return;
    parts_.registry.refuse_newcomers();
    if (!any_used) warn({"the loss depends on none of the trainer's parameters, so this step trains nothing"});
  }

  TrainerParts& parts_;
  StepRecord& step_;
  Communicator& group_;
  bool probe_;
  bool repeat_;
  const PolicyHandle* codec_;
  double unit_;
  Label label_;
  Reducer reducer_;
  PassGroups pass_groups_;
  double count_ = 0;  // This rank's, and after `exchange` the group's.
  double round_count_ = 0;
  bool last_round_ = false;
  bool late_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_SWEEP_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The ranks of this step's sweep. A rank that adopts autograd's gradients has nothing to send them through.
inline Communicator& sharing_ranks(TrainerParts& parts) {
  return parts.gradients.buckets().options.direct ? parts.job.alone() : parts.topology.sharing();
}

inline void run_probe(TrainerParts& parts, Scope scope) {
  const at::Device device = parts.layout.device();
  const Generators before = Generators::read(device);
  Sweep(parts, scope == Scope::rank ? parts.job.alone() : sharing_ranks(parts), /*probe=*/true).run();
  before.write(device);
}

inline void run_sweep(TrainerParts& parts) {
  if (parts.step.regime.local) parts.divergence.note_local_step(parts.step.passes.count > 0);
  Sweep(parts, sharing_ranks(parts), /*probe=*/false).run();
}

inline void measure_norm(TrainerParts& parts) {
  const PlainMath plain;
  const at::Tensor total = parts.gradients.sum_of_squares(/*whole=*/false).tensor(parts.layout.device());
  if (parts.optimizers.shards().sharded()) {
    const Phase phase("lockstep::waiting", parts.timing.waiting);
    parts.topology.shards().all_reduce(total.view({1}), parts.labels.of("the gradient's norm"));
  }
  parts.step.result.grad_norm = total.sqrt().to(parts.layout.result_options());
}

inline void vote(TrainerParts& parts) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  parts.step.result.skipped = sharing_ranks(parts).any(parts.step.vetoed, parts.labels.of("the vote on the update"));
}

inline void update(TrainerParts& parts) {
  const Phase phase("lockstep::update", parts.timing.update);
  const PlainMath plain;
  parts.optimizers.update(parts.gradients);
  for (const GradientSlot& slot : parts.gradients.buckets().slots) {
    if (!slot.used) continue;
    if (parts.step.regime.local) parts.divergence.note_update(slot.parameter);
    // The gradient stays visible, as after a plain step, where that costs nothing.
    const bool visible = !parts.optimizers.shards().sharded() && slot.gradient.dtype() == slot.weight.dtype();
    slot.weight.mutable_grad() = visible ? slot.gradient : at::Tensor();
  }
}

inline void all_gather_shards(TrainerParts& parts) {
  if (!parts.optimizers.shards().sharded()) return;
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  parts.gradients.all_gather_weights(parts.topology.shards(), parts.labels.of("the exchange of updated shards"));
}

inline void meet(TrainerParts& parts, Communicator& group) {
  parts.divergence.meet(group, parts.registry.buffers().replicated, parts.labels.of("the averaging of weights"),
                        [&](Trailer& message) { parts.spot_checks.describe_generators(message); });
  parts.spot_checks.judge_generators(parts.job.rank());
  parts.step.met_all_ranks = group.size() == parts.job.size();
  parts.step.result.averaged = true;
}

inline void average(TrainerParts& parts) {
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  const PlainMath plain;
  const PolicyHandle& averager = *parts.policies.averager();
  StepRecord& step = parts.step;
  step.met_all_ranks = false;
  if (step.regime.synchronizing) averager.synchronize(averager.policy, Step(parts));
  step.regime.rejoined = step.regime.synchronizing || averager.average(averager.policy, Step(parts));
  step.result.averaged = true;
  if (!step.regime.rejoined) return;
  if (!step.met_all_ranks) meet(parts, parts.job.world());
  parts.divergence.note_rejoined();
}

inline void conclude_codec(TrainerParts& parts, bool applied) {
  const PlainMath plain;
  const PolicyHandle* const codec = parts.policies.codec();
  if (std::exchange(parts.step.codec_ran, false)) codec->conclude(codec->policy, applied);
}

inline void tick(TrainerParts& parts) {
  conclude_codec(parts, !parts.step.result.skipped);
  if (parts.topology.replicas().size() > 1 && parts.optimizers.any_opaque())
    parts.spot_checks.watch_weights(parts.registry.parameters());
  parts.clock.tick();
}

inline void run_trainers_op(TrainerParts& parts, const Entry& op) {
  switch (op.stage) {
    case Stage::probe:
      return run_probe(parts, op.scope);
    case Stage::sweep:
      return run_sweep(parts);
    case Stage::measure:
      return measure_norm(parts);
    case Stage::vote:
      return vote(parts);
    case Stage::update:
      return update(parts);
    case Stage::all_gather:
      return all_gather_shards(parts);
    case Stage::average:
      return average(parts);
    default:
      return tick(parts);
  }
}

inline void run_policys_op(TrainerParts& parts, const Entry& op) {
  const PolicyHandle& policy = parts.policies.all()[op.owner];
  // The two hooks run as the caller left autocast.
  if (op.stage == Stage::before_update || op.stage == Stage::after_step)
    return policy.run(policy.policy, op.stage, Step(parts));
  const PlainMath plain;
  if (op.scope == Scope::rank) return policy.run(policy.policy, op.stage, Step(parts));
  const Phase phase("lockstep::waiting", parts.timing.waiting);
  policy.run(policy.policy, op.stage, Step(parts));
}

inline void run_op(TrainerParts& parts, const Entry& op) {
  StepRecord& step = parts.step;
  step.op = &op;
  if (op.owner == Entry::trainer) {
    run_trainers_op(parts, op);
  } else {
    run_policys_op(parts, op);
  }
  step.op = nullptr;
  step.regime.skipped = step.result.skipped;
  if (step.lent_weights.empty()) return;
  const PlainMath plain;
  parts.optimizers.masters().take_back(std::exchange(step.lent_weights, {}), parts.registry.parameters(),
                                       parts.optimizers.shards());
}

/// Runs the ops that `parts.step.regime` calls for. If one throws, the policies undo what they had begun.
inline void run_plan(TrainerParts& parts) {
  try {
    for (const Entry& op : parts.policies.plan()) {
      if (parts.step.regime.runs(op)) run_op(parts, op);
    }
  } catch (...) {
    parts.step.op = nullptr;
    parts.step.lent_weights.clear();
    conclude_codec(parts, /*applied=*/false);
    for (const PolicyHandle& policy : parts.policies.all()) {
      if (policy.unwind) policy.unwind(policy.policy);
    }
    throw;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_OPS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A collective over the sharing ranks, which all take the optimizer state of the first. Returns whether they differed.
[[gnu::cold]] inline bool equalise_optimizer_state(TrainerParts& parts, const Label& label) {
  bool differed = false;
  for (ManagedOptimizer& optimizer : parts.optimizers.all()) {
    if (parts.topology.sharing().size() == 1) break;
    StateComparison comparison(optimizer, parts.registry, parts.optimizers.shards(), parts.topology.sharing(),
                               parts.topology.replicas(), label);
    if (!comparison.differs()) continue;
    comparison.adopt_first();
    differed = true;
  }
  parts.topology.note_equal_state(parts.topology.sharing().size());
  return differed;
}

/// A collective. Any rank's error is thrown on all, and leaves the world working.
[[gnu::cold]] inline void assemble(TrainerParts& parts, const std::vector<Role>& roles, const Optimizers& optimizers) {
  Job& job = parts.job;
  job.forbid_in_loss("a trainer's constructor");
  const PlainMath plain;
  const Label label{"building a trainer"};
  int shard_ranks = 1;
  int sharing_ranks = 1;
  run_on_all_ranks(job.world(), label, [&] {
    parts.policies.read_settings();
    parts.registry = Registry(roles, parts.policies.settings().local_buffers);
    shard_ranks = Topology::shard_ranks(parts.policies, job.size());
    sharing_ranks = parts.policies.sharing_size(1);
    // The second stands for the steps after any warm-up.
    for (const int size : {sharing_ranks, parts.policies.sharing_size(INT64_MAX / 2)})
      Topology::refuse_split_shards(shard_ranks, size);
    parts.optimizers = OptimizerSet(optimizers, parts.registry, job.rank() % shard_ranks, shard_ranks,
                                    parts.policies.has(Trait::master_weights));
    if (parts.policies.has(Trait::shards)) refuse_overlaps(parts.registry.parameters());
  });

  // Groups that never share a gradient may each have their own options.
  const char* const complaint = "the ranks' trainers differ";
  agree(job.world(), parts.labels.facts(/*options=*/sharing_ranks == job.size()), label, complaint);
  parts.labels.set_trainer_number(job.next_trainer());
  parts.topology.arrange(parts.policies.sharing_size(INT64_MAX / 2), shard_ranks);
  parts.topology.arrange(sharing_ranks, shard_ranks);
  bool state_differed = false;
  run_on_all_ranks(job.world(), label, [&] {
    if (sharing_ranks > 1) agree(parts.topology.sharing(), unknown_option_facts(parts.optimizers), label, complaint);
    state_differed = equalise_optimizer_state(parts, label);
  });
  if (job.world().any(state_differed, label) && job.rank() == 0) {
    warn(
        {"the ranks' optimizer state differed, as it does after local steps; ranks that share a gradient continue with "
         "that of the first, which is rank 0's if all do"});
  }
  run_on_all_ranks(job.world(), label, [&] {
    refresh(parts);
    for (ManagedOptimizer& optimizer : parts.optimizers.all())
      optimizer.refuse_hidden_state(parts.registry, parts.optimizers.shards());
  });
  parts.optimizers.take_state_replaced();

  broadcast_tensors(job.world(), parts.registry.parameters(), 0, label);
  broadcast_tensors(job.world(), parts.registry.buffers().trained, 0, label);
  at::autocast::clear_cache();
  parts.divergence = Divergence(parts.registry.parameters().size());
  parts.buffer_sync.reset(parts.registry.buffers());
  parts.starting_values.note_construction(parts.policies, parts.registry);
  run_on_all_ranks(job.world(), label, [&] {
    for (const Entry& op : parts.policies.plan()) {
      if (op.stage == Stage::attach) run_op(parts, op);
    }
  });
}

/// Brings the ranks together if they are apart.
inline void rejoin(TrainerParts& parts) {
  if (!parts.divergence.apart()) return;
  parts.step.regime = {.synchronizing = true, .round_end = true};
  run_plan(parts);
}

/// A Codec's residuals cancel in part across the ranks that share a gradient. When those split up, each takes the mean.
[[gnu::cold]] inline void even_out_residuals(TrainerParts& parts, int former_ranks) {
  const PolicyHandle* const codec = parts.policies.codec();
  if (!codec || !codec->save) return;
  const Values values = codec->save(codec->policy, Step(parts));
  Tensors residuals;
  for (const auto& [name, value] : under_prefix(values, PolicySet::mean_prefix)) {
    if (value.isTensor()) residuals.push_back(value.toTensor());
  }
  mean_in_place(Group(parts.job.group(former_ranks), parts.labels.of("")), residuals, "the mean of the residuals");
  codec->load(codec->policy, Step(parts), values);
}

/// Other ranks are to share the gradient. If they have stepped apart, they must first be equal in all that shapes the
/// update.
[[gnu::cold]] inline void regroup(TrainerParts& parts, int sharing_ranks) {
  const int former_ranks = parts.topology.ranks_with_equal_state();
  const bool widens = former_ranks % sharing_ranks != 0;
  if (sharing_ranks % former_ranks != 0) even_out_residuals(parts, former_ranks);
  if (widens) rejoin(parts);
  parts.topology.arrange(sharing_ranks, parts.optimizers.shards().ranks());
  if (!widens) return;
  equalise_optimizer_state(parts, parts.labels.of("regrouping the ranks"));
  parts.optimizers.align_state();
  parts.buffer_sync.reset(parts.registry.buffers());
  parts.metrics.forget();
  parts.spot_checks.forget_weights();
}

/// They depend only on the step's settings and ranks, so that a resumed run adds up in the same order.
inline BucketOptions bucket_options(TrainerParts& parts) {
  const PolicySet& policies = parts.policies;
  const Communicator& sharing = parts.topology.sharing();
  const bool one_batch = policies.settings().batches == 1;
  const bool any_codec = policies.codec() || policies.bucket_codec();
  if (parts.job.size() == 1 && one_batch && !any_codec && !parts.layout.narrow_parameter()) return {.direct = true};
  if (policies.codec()) return {};

  const bool sharded = parts.optimizers.shards().sharded();
  const Communicator& carrier = sharded ? parts.topology.shards() : sharing;
  const bool overlaps = carrier.overlaps(parts.layout.device());
  const bool each = policies.has(Trait::reduces_each_batch);
  const bool transient = sharded && (each || (one_batch && overlaps && parts.layout.gradient_bytes() > bucket_bytes));
  const auto flags = std::ssize(parts.registry.parameters()) + parts.buffer_sync.size() + parts.job.size();
  return {.several = overlaps || transient,
          .transient = transient,
          .shared = carrier.shares_memory() && !transient,
          .accumulate = each,
          .spare = sharing.communicates() && !sharded ? flags + 1024 + riding_buffer_bytes / 2 : 0};
}

inline void begin_step(TrainerParts& parts, Passes passes, unsigned requests) {
  refresh(parts);
  refuse_swapped_weights(parts);
  const PolicySet& policies = parts.policies;
  if (std::cmp_greater(passes.count, policies.settings().batches)) {
    fail({"the window has ", passes.count, " batches, but Accumulate allows ", policies.settings().batches});
  }
  const std::int64_t number = parts.clock.number();
  const int sharing_ranks = policies.sharing_size(number);
  if (sharing_ranks != parts.topology.sharing().size() || sharing_ranks != parts.topology.ranks_with_equal_state())
    regroup(parts, sharing_ranks);
  parts.topology.note_equal_state(sharing_ranks);
  const bool local = policies.is_local(number);
  if (!local) rejoin(parts);

  if (passes.capture && !passes.capture->begin_step()) passes.capture = nullptr;
  parts.step = {};
  parts.step.passes = passes;
  parts.step.requests = requests;
  parts.step.regime = {.local = local, .round_end = local && policies.steps_to_meeting(number) == 1};
  parts.step.state_replaced = parts.optimizers.take_state_replaced();
  parts.starting_values.note_step(policies, parts.registry);
  parts.spot_checks.begin_step();

  for (const NamedTensor& parameter : parts.registry.parameters()) {
    if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().reset();
  }
  const BucketOptions options = bucket_options(parts);
  if (parts.gradients.fit(options)) return;
  parts.registry.refuse_newcomers();
  parts.trained.note_step(parts.registry.parameters());
  parts.gradients.build(parts.registry.parameters(), parts.optimizers.shards(), options);
  if (!policies.has(Trait::master_weights) && parts.job.rank() == 0) parts.layout.warn_once_of_narrow_parameters();
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_PREPARATION_HPP

// ---- lockstep/step/saved_trainer.hpp
#ifndef LOCKSTEP_STEP_SAVED_TRAINER_HPP
#define LOCKSTEP_STEP_SAVED_TRAINER_HPP
// A trainer as a checkpoint sees it. Each owner saves and loads its own state, and this sorts that into sections.

#include <memory>
#include <string>
#include <vector>

// ---- lockstep/optim/saved_optimizers.hpp
#ifndef LOCKSTEP_OPTIM_SAVED_OPTIMIZERS_HPP
#define LOCKSTEP_OPTIM_SAVED_OPTIMIZERS_HPP
// The optimizers' section of a checkpoint. docs/checkpoints.md lists its names.

#include <string>
#include <vector>

// ---- lockstep/optim/pieces.hpp
#ifndef LOCKSTEP_OPTIM_PIECES_HPP
#define LOCKSTEP_OPTIM_PIECES_HPP
// Per-parameter state in a checkpoint: flat pieces, which any other sharding can put together again.
//
//     PREFIX begin/NAME   where this rank's elements of the parameter start
//     PREFIX FIELD/NAME   a number, or a flat tensor of those elements

#include <string>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline void save_pieces(Values& into, const std::string& prefix, const std::string& name,
                                      const Values& state, Span own) {
  if (state.empty()) return;
  into[text({prefix, "begin/", name})] = own.begin;
  for (const auto& [field, value] : state) {
    into[text({prefix, field, "/", name})] = value.isTensor() ? value.toTensor().reshape(-1) : value;
  }
}

/// This rank's shard of such state, on the CPU, from however the checkpoint's ranks had cut it.
class PieceAssembly {
 public:
  /// `other_fields` are under the same prefix, but are no parameter's state.
  PieceAssembly(const NamedTensors& parameters, const ShardMap& shards, std::string prefix, Strings other_fields)
      : parameters_(&parameters),
        shards_(&shards),
        prefix_(std::move(prefix)),
        other_fields_(std::move(other_fields)),
        states_(parameters.size()) {
    other_fields_.emplace_back("begin");
  }

  bool has_gaps() const { return missing_ != 0; }
  const Values& state(std::size_t parameter) const { return states_[parameter]; }

  [[gnu::cold]] void take_from(SavedValues& part) {
    const Strings fields = fields_in(part);
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const std::string& name = (*parameters_)[i].name;
      if (!shards_->owns(i) || !part.has(key("begin", name))) continue;
      const std::int64_t begin = part.read(key("begin", name)).toInt();
      for (const std::string& field : fields) {
        if (part.has(key(field, name))) take(part, i, field, begin);
      }
    }
  }

 private:
  std::string key(const std::string& field, const std::string& name) const { return text({prefix_, field, "/", name}); }

  /// A field with a colon in it belongs to a longer prefix.
  [[gnu::cold]] Strings fields_in(const SavedValues& part) const {
    Strings fields;
    for (const std::string& name : part.names(prefix_)) {
      const std::string field = name.substr(0, name.find('/'));
      if ((!fields.empty() && fields.back() == field) || field.find(':') != std::string::npos) continue;
      if (std::find(other_fields_.begin(), other_fields_.end(), field) == other_fields_.end()) fields.push_back(field);
    }
    return fields;
  }

  [[gnu::cold]] void take(SavedValues& part, std::size_t parameter, const std::string& field, std::int64_t begin) {
    const auto& [name, weight] = (*parameters_)[parameter];
    const Span own = shards_->own(parameter, weight.numel());
    c10::IValue& kept = states_[parameter][field];
    if (!kept.isNone() && (!kept.isTensor() || begin >= own.begin + own.length)) return;
    const c10::IValue saved = part.read(key(field, name));
    if (!saved.isTensor()) {
      kept = saved;
      return;
    }

    const at::Tensor& piece = saved.toTensor();
    if (begin < 0 || piece.dim() != 1 || begin + piece.numel() > weight.numel())
      fail({key(field, name), " does not fit the parameter"});
    if (kept.isNone()) {
      kept = at::empty(shards_->in_pieces(parameter) ? at::IntArrayRef(own.length) : weight.sizes(), piece.options());
      missing_ += own.length;
    }
    const std::int64_t from = std::max(begin, own.begin);
    const std::int64_t length = std::min(begin + piece.numel(), own.begin + own.length) - from;
    if (length <= 0) return;
    kept.toTensor().view(-1).narrow(0, from - own.begin, length).copy_(piece.narrow(0, from - begin, length));
    missing_ -= length;
  }

  const NamedTensors* parameters_;
  const ShardMap* shards_;
  std::string prefix_;
  Strings other_fields_;
  std::vector<Values> states_;
  std::int64_t missing_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_PIECES_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// What the names of one optimizer start with.
inline std::string optimizer_prefix(OptimizerSet& optimizers, std::size_t position) {
  return optimizers.all().size() == 1 ? "" : text({position, ":"});
}

inline constexpr const char* master_prefix = "master:";

/// Calls `visit(key, value)` for each option of the optimizers, and keeps what it leaves there.
[[gnu::cold]] inline void visit_saved_options(OptimizerSet& optimizers,
                                              c10::function_ref<void(const std::string&, double&)> visit) {
  const std::vector<OptimizerGroup>& groups = optimizers.groups();
  std::size_t number = 0;
  for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
    ManagedOptimizer& optimizer = optimizers.all()[position];
    for (std::size_t group = 0; group < optimizer.optimizer().param_groups().size(); ++group, ++number) {
      optimizer.visit_options(group, [&](const char* name, double& value) {
        visit(text({optimizer_prefix(optimizers, position), name, "/", groups[number].name}), value);
      });
    }
  }
}

/// The names of the parameters whose state this rank keeps.
[[gnu::cold]] inline std::string owned_names(const ManagedOptimizer& optimizer, const Registry& registry,
                                             const ShardMap& shards) {
  Strings names;
  for (const HeldParameter& each : optimizer.held) {
    if (shards.owns(each.index)) names.push_back(registry.parameters()[each.index].name);
  }
  std::sort(names.begin(), names.end());
  return pack_strings(names);
}

[[gnu::cold]] inline Values save_optimizers(OptimizerSet& optimizers, const Registry& registry) {
  optimizers.align_state();
  Values values;
  visit_saved_options(optimizers, [&](const std::string& key, double& value) { values[key] = value; });
  for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
    ManagedOptimizer& optimizer = optimizers.all()[position];
    const std::string prefix = optimizer_prefix(optimizers, position);
    if (!optimizer.rule()) {
      add_with_prefix(values, prefix, optimizer.opaque(registry).save());
      values[prefix + "owned"] = owned_names(optimizer, registry, optimizers.shards());
    }
    for (const HeldParameter& each : optimizer.held) {
      const auto& [name, weight] = registry.parameters()[each.index];
      const Span own = optimizers.shards().own(each.index, weight.numel());
      if (optimizer.rule()) save_pieces(values, prefix, name, optimizer.rule()->state_of(weight), own);
      const at::Tensor& master = optimizers.masters().kept(each.index);
      if (master.defined()) save_pieces(values, master_prefix, name, {{"weights", master}}, own);
    }
  }
  return values;
}

/// The optimizers' state, read and checked.
class PendingOptimizers {
 public:
  [[gnu::cold]] PendingOptimizers(OptimizerSet& optimizers, const Registry& registry, SavedState& saved)
      : optimizers_(optimizers), registry_(registry), saved_(saved) {
    if (saved.summary().optimizer != optimizers.name())
      fail({"it is for the optimizer ", saved.summary().optimizer, ", not ", optimizers.name()});
    saved.read_optimizer(0, [&](SavedValues& part) { read_options(part); });

    // Each piece of an elementwise rule's state has a counterpart in every shard, so the first tells what there is.
    bool first_tells_all = true;
    for (std::size_t position = 0; position < optimizers.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers.all()[position];
      Strings other_fields;
      if (!optimizer.optimizer().param_groups().empty())
        optimizer.visit_options(0, [&](const char* name, double&) { other_fields.emplace_back(name); });
      assemblies_.emplace_back(registry.parameters(), optimizers.shards(), optimizer_prefix(optimizers, position),
                               std::move(other_fields));
      first_tells_all = first_tells_all && optimizer.is_elementwise();
    }
    assemblies_.emplace_back(registry.parameters(), optimizers.shards(), master_prefix, Strings{});
    for (std::int64_t shard = 0; shard < saved.summary().shard_size; ++shard) {
      saved.read_optimizer(shard, [&](SavedValues& part) { read_pieces(part); });
      if (first_tells_all && !has_gaps()) break;
    }
    if (has_gaps()) fail({"its optimizer state has gaps"});
  }

  /// Optimizers without a rule load themselves.
  [[gnu::cold]] void install_what_may_refuse() {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      before_.push_back(optimizer.rule() ? Values{} : optimizer.opaque(registry_).save());
      if (!optimizer.rule()) load_opaque(optimizer, optimizer_prefix(optimizers_, position));
    }
  }

  [[gnu::cold]] void undo() {
    for (std::size_t position = 0; position < before_.size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      if (optimizer.rule()) continue;
      optimizer.optimizer().state().clear();
      optimizer.opaque(registry_).load(before_[position]);
    }
  }

  [[gnu::cold]] void install() {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      for (const HeldParameter& each : optimizer.held) {
        const at::Tensor& weight = registry_.parameters()[each.index].tensor;
        if (optimizer.rule()) optimizer.rule()->set_state(weight, assemblies_[position].state(each.index));
        const Values& master = assemblies_.back().state(each.index);
        optimizers_.masters().kept(each.index) = master.empty() ? at::Tensor() : master.begin()->second.toTensor();
      }
    }
    visit_saved_options(optimizers_, [&](const std::string& key, double& value) {
      if (options_.contains(key)) value = options_.at(key).toDouble();
    });
    optimizers_.align_state();
    optimizers_.take_state_replaced();
  }

 private:
  [[gnu::cold]] void read_options(SavedValues& part) {
    for (std::size_t position = 0; position < optimizers_.all().size(); ++position) {
      ManagedOptimizer& optimizer = optimizers_.all()[position];
      const std::size_t saved = part.names(optimizer_prefix(optimizers_, position) + "lr/").size();
      const std::size_t own = optimizer.optimizer().param_groups().size();
      if (optimizer.rule() && saved != own)
        fail({"it is for an optimizer with other parameter groups: it has ", saved, ", and this one has ", own});
    }
    // Format 1 has the options of an optimizer without a rule only in its archive.
    visit_saved_options(optimizers_, [&](const std::string& key, double&) {
      if (part.has(key)) {
        options_[key] = part.read(key).toDouble();
      } else if (!optimizers_.any_opaque() || optimizers_.all().size() > 1) {
        fail({"it is for an optimizer with other parameter groups: it lacks ", key});
      }
    });
    if (!optimizers_.masters().enabled() && !part.names(master_prefix).empty())
      fail({"it holds master weights, and this trainer lacks that policy"});
  }

  [[gnu::cold]] void read_pieces(SavedValues& part) {
    for (std::size_t position = 0; position < assemblies_.size(); ++position) {
      if (position == optimizers_.all().size() || optimizers_.all()[position].rule())
        assemblies_[position].take_from(part);
    }
  }

  bool has_gaps() const {
    return std::any_of(assemblies_.begin(), assemblies_.end(),
                       [](const PieceAssembly& each) { return each.has_gaps(); });
  }

  /// A shard that was cut as this one is holds all that this rank needs. Otherwise all are loaded, and what is not this
  /// rank's is dropped after each.
  [[gnu::cold]] void load_opaque(ManagedOptimizer& optimizer, const std::string& prefix) {
    const ShardMap& shards = optimizers_.shards();
    std::int64_t saved_shards = saved_.summary().shard_size;
    optimizer.optimizer().state().clear();
    for (std::int64_t shard = 0; shard < saved_shards; ++shard) {
      saved_.read_optimizer(shard, [&](SavedValues& part) {
        optimizer.opaque(registry_).load(
            {{"archive", part.read(prefix + "archive")}, {"groups", part.read(prefix + "groups")}});
        // Format 1 does not say what a shard owned, but cut by the same rule.
        const std::string key = prefix + "owned";
        const bool same_cut = part.has(key) ? part.read(key).toStringRef() == owned_names(optimizer, registry_, shards)
                                            : saved_shards == shards.ranks();
        if (shard == 0 && same_cut) saved_shards = 1;
      });
      for (const HeldParameter& each : optimizer.held) {
        if (!shards.owns(each.index)) optimizer.forget(registry_.parameters()[each.index].tensor);
      }
    }
    optimizer.refuse_hidden_state(registry_, shards);
  }

  OptimizerSet& optimizers_;
  const Registry& registry_;
  SavedState& saved_;
  Values options_;
  std::vector<PieceAssembly> assemblies_;  // By optimizer, and last the master copies.
  std::vector<Values> before_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_OPTIM_SAVED_OPTIMIZERS_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The policies' state, read and checked.
class PendingPolicies {
 public:
  /// A policy that is new is left as it is. One that is gone may take counters with it, but no tensors.
  [[gnu::cold]] PendingPolicies(TrainerParts& parts, SavedState& saved) : parts_(parts) {
    saved.read_policies([&](SavedValues& section) { values_ = section.read_all(); });
    read_own_values(saved);
    titles_ = unpack_strings(values_.at("titles").toStringRef());
    for (const auto& [name, value] : values_) {
      bool claimed = !value.isTensor();
      for (const PolicyHandle& policy : parts.policies.all())
        claimed = claimed || (policy.load && name.starts_with(PolicySet::prefix(policy)));
      if (!claimed) fail({"it holds ", name.substr(name.find(':') + 1), ", and this trainer lacks that policy"});
    }
  }

  [[gnu::cold]] void install() {
    for (const PolicyHandle& policy : parts_.policies.all()) {
      Values& before = before_.emplace_back();
      if (!was_saved(policy)) continue;
      before = policy.save(policy.policy, Step(parts_));
      for (auto& [name, value] : before) value = value.isTensor() ? value.toTensor().clone() : value;
      installed_ = before_.size();
      policy.load(policy.policy, Step(parts_), under_prefix(values_, PolicySet::prefix(policy)));
    }
  }

  [[gnu::cold]] void undo() {
    for (std::size_t i = installed_; i-- > 0;) {
      const PolicyHandle& policy = parts_.policies.all()[i];
      if (was_saved(policy)) policy.load(policy.policy, Step(parts_), before_[i]);
    }
  }

  /// Empty in format 1.
  std::string settings() const {
    return values_.contains(StartingValues::key) ? values_.at(StartingValues::key).toStringRef() : "";
  }

 private:
  bool was_saved(const PolicyHandle& policy) const {
    return policy.load && std::find(titles_.begin(), titles_.end(), policy.name) != titles_.end();
  }

  /// This rank's own, or if the ranks are regrouped the mean over all that saved.
  [[gnu::cold]] void read_own_values(SavedState& saved) {
    const int first = saved.regrouped() ? 0 : saved.replica();
    const int count = saved.regrouped() ? saved.ranks() : 1;
    for (int rank = first; rank < first + count; ++rank) {
      saved.read_rank(rank, [&](SavedValues& section) {
        for (const auto& [name, value] : section.read_all(PolicySet::own_prefix)) {
          const at::Tensor term = count > 1 ? value.toTensor() / count : value.toTensor();
          values_[name] = values_.contains(name) ? values_[name].toTensor() + term : term;
        }
      });
    }
  }

  TrainerParts& parts_;
  Values values_;
  Strings titles_;
  std::vector<Values> before_;  // By policy.
  std::size_t installed_ = 0;
};

class PendingTrainer final : public PendingLoad {
 public:
  [[gnu::cold]] PendingTrainer(TrainerParts& parts, SavedState& saved)
      : parts_(parts),
        saved_(saved),
        optimizers_(parts.optimizers, parts.registry, saved),
        policies_(parts, saved),
        divergence_(parts.registry.parameters().size()),
        generators_before_(Generators::read(parts.layout.device())) {
    saved.read_rank(saved.replica(),
                    [&](SavedValues& section) { add_with_prefix(round_, "round/", section.read_all("round/")); });
    metrics_.load(round_);
    if (parts.policies.averager()) divergence_.load(round_, parts.registry.parameters());
    if (!parts.policies.is_local(saved.summary().steps + 1)) divergence_.note_rejoined();
    // A new rank keeps its own generators; with another's, it would draw the same dropout.
    if (parts.job.rank() >= saved.ranks()) return;
    saved.read_rank(parts.job.rank(),
                    [&](SavedValues& section) { generators_ = Generators::load(section.read_all("random/")); });
  }

  [[gnu::cold]] void install_what_may_refuse() override {
    const PlainMath plain;
    generators_.write(parts_.layout.device());
    policies_.install();
    optimizers_.install_what_may_refuse();
  }

  [[gnu::cold]] void undo() override {
    const PlainMath plain;
    optimizers_.undo();
    policies_.undo();
    generators_before_.write(parts_.layout.device());
  }

  [[gnu::cold]] void install() override {
    const PlainMath plain;
    optimizers_.install();
    parts_.clock.set(saved_.summary().steps);
    parts_.divergence = divergence_;
    parts_.metrics = metrics_;
    parts_.trained.load(round_, parts_.registry.parameters());
    parts_.gradients.discard();  // So that the next step notes what it trains.
    parts_.buffer_sync.load(saved_.regrouped() ? Values{} : round_, parts_.registry.buffers());
    parts_.spot_checks.forget_weights();
    parts_.topology.note_equal_state(saved_.regrouped() ? parts_.job.size()
                                                        : static_cast<int>(saved_.summary().group_size));
    parts_.starting_values.restore(policies_.settings(), parts_.policies, parts_.registry, parts_.job.rank() == 0);
    at::autocast::clear_cache();
  }

 private:
  TrainerParts& parts_;
  SavedState& saved_;
  PendingOptimizers optimizers_;
  PendingPolicies policies_;
  Values round_;
  Divergence divergence_;
  MetricExchange metrics_;
  Generators generators_;
  Generators generators_before_;
};

class SavedTrainer final : public Checkpointable {
 public:
  explicit SavedTrainer(TrainerParts& parts) : parts_(parts) {}

  void enter(const char* what) override { detail::enter(parts_, what); }

  [[gnu::cold]] void refresh() override {
    const PlainMath plain;
    detail::refresh(parts_);
    refuse_swapped_weights(parts_);
    parts_.registry.refuse_newcomers();
  }

  [[gnu::cold]] ModelTensors tensors() override {
    const Registry::Buffers& buffers = parts_.registry.buffers();
    ModelTensors model{.buffers = buffers.trained, .local_buffers = buffers.local};
    for (const NamedTensor& parameter : parts_.registry.parameters())
      (parts_.trained.contains(parameter) ? model.parameters : model.frozen).push_back(parameter);
    return model;
  }

  [[gnu::cold]] CollectedState collect() override {
    const PlainMath plain;
    CollectedState state{.summary = {.steps = parts_.clock.steps(),
                                     .group_size = parts_.topology.ranks_with_equal_state(),
                                     .shard_size = parts_.optimizers.shards().ranks(),
                                     .optimizer = parts_.optimizers.name()},
                         .optimizer = save_optimizers(parts_.optimizers, parts_.registry),
                         .optimizer_comparable = !parts_.optimizers.any_opaque()};
    parts_.policies.save(Step(parts_), state.policies, state.rank);
    parts_.starting_values.save(state.policies, parts_.policies, parts_.registry);
    parts_.divergence.save(state.rank, parts_.registry.parameters());
    parts_.metrics.save(state.rank);
    parts_.trained.save(state.rank);
    parts_.buffer_sync.save(state.rank, parts_.registry.buffers());
    add_with_prefix(state.rank, "random/", Generators::read(parts_.layout.device()).save());
    return state;
  }

  std::int64_t sharing_size(std::int64_t step) const override { return parts_.policies.sharing_size(step); }

  [[gnu::cold]] std::unique_ptr<PendingLoad> read(SavedState& saved) override {
    const PlainMath plain;
    return std::unique_ptr<PendingLoad>(new PendingTrainer(parts_, saved));
  }

 private:
  TrainerParts& parts_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_SAVED_TRAINER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// A throw from `work` fails the world, since the other ranks would wait for this one.
inline void run_collectively(TrainerParts& parts, const char* what, c10::function_ref<void()> work) {
  enter(parts, what);
  try {
    work();
  } catch (...) {
    parts.job.fail_here();
    throw;
  }
}

inline void change_weights(TrainerParts& parts, const char* what, c10::function_ref<void()> work) {
  run_collectively(parts, what, [&] {
    const auto without_gradients = [&] {
      const at::NoGradGuard no_grad;
      work();
    };
    // InferenceMode(false) also resets other thread state, so it is used only where needed.
    if (c10::InferenceMode::is_enabled()) {
      const c10::InferenceMode tracked(false);
      without_gradients();
    } else {
      without_gradients();
    }
    at::autocast::clear_cache();
    if (parts.job.preferences().verify && !parts.divergence.apart())
      verify_replicas(parts.job.world(), parts.registry, parts.clock.steps());
  });
}

LOCKSTEP_INLINE Runner::Runner(World& world, const std::vector<Role>& roles, const Optimizers& optimizers,
                               Blueprint blueprint)
    : parts_(std::make_shared<TrainerParts>(world, std::move(blueprint))) {
  assemble(*parts_, roles, optimizers);
}

LOCKSTEP_INLINE StepResult Runner::step(Passes passes) {
  TrainerParts& parts = *parts_;
  const Phase phase("lockstep::step", parts.timing.total);
  change_weights(parts, "trainer.step()", [&] {
    parts.clock.begin_step();
    const auto end = c10::make_scope_exit([&] { parts.clock.end_step(); });
    begin_step(parts, passes, std::exchange(raised_requests_, 0));
    run_plan(parts);
  });
  ++parts.timing.steps;
  shared_with_all_ = parts.step.result.ranks == parts.job.size();
  return std::move(parts.step.result);
}

LOCKSTEP_INLINE void Runner::synchronize() {
  TrainerParts& parts = *parts_;
  change_weights(parts, "trainer.synchronize()", [&] {
    refresh(parts);
    if (parts.divergence.apart()) {
      if (parts.policies.settings().weights_swapped)
        fail({"other weights are swapped in; synchronize before you swap"});
      return rejoin(parts);
    }
    const Label label = parts.labels.of("synchronize()");
    broadcast_shapes(parts.job.world(), parts.registry.buffers().trained, 0, label);
    broadcast_tensors(parts.job.world(), parts.registry.buffers().trained, 0, label);
  });
}

LOCKSTEP_INLINE void Runner::verify() {
  enter("trainer.verify()");
  run_on_all_ranks("verify()", [&] { parts_->registry.refuse_newcomers(); });
  verify_replicas(parts_->job.world(), parts_->registry, steps());
}

LOCKSTEP_INLINE std::shared_ptr<Checkpointable> Runner::checkpointable() {
  return std::make_shared<SavedTrainer>(*parts_);
}

LOCKSTEP_INLINE World& Runner::world() const { return parts_->world; }
LOCKSTEP_INLINE std::int64_t Runner::steps() const { return parts_->clock.steps(); }
LOCKSTEP_INLINE bool Runner::in_sync() const { return !parts_->divergence.apart(); }
LOCKSTEP_INLINE const Timing& Runner::timing() const { return parts_->timing; }
LOCKSTEP_INLINE std::string Runner::describe() const { return detail::describe(*parts_); }

LOCKSTEP_INLINE std::int64_t Runner::window_size() {
  parts_->policies.read_settings();
  return parts_->policies.settings().batches;
}

LOCKSTEP_INLINE std::int64_t Runner::steps_to_meeting() const { return parts_->policies.steps_to_meeting(steps() + 1); }

LOCKSTEP_INLINE std::optional<double> Runner::learning_rate() const {
  const ManagedOptimizer& first = parts_->optimizers.all()[0];
  const auto& groups = first.optimizer().param_groups();
  if (!first.has_rate() || groups.empty()) return std::nullopt;
  return groups[0].options().get_lr();
}

LOCKSTEP_INLINE void Runner::enter(const char* what) const { detail::enter(*parts_, what); }

LOCKSTEP_INLINE bool Runner::any(bool flag, const char* purpose) {
  return parts_->job.world().any(flag, parts_->labels.of(purpose));
}

LOCKSTEP_INLINE std::vector<std::int64_t> Runner::gather(std::int64_t number, const char* purpose) {
  return gather_numbers(parts_->job.world(), number, parts_->labels.of(purpose));
}

LOCKSTEP_INLINE void Runner::agree(const Strings& facts, const char* purpose, const char* complaint) {
  detail::agree(parts_->job.world(), facts, parts_->labels.of(purpose), complaint);
}

LOCKSTEP_INLINE void Runner::run_on_all_ranks(const char* purpose, c10::function_ref<void()> work) {
  detail::run_on_all_ranks(parts_->job.world(), parts_->labels.of(purpose), work);
}

LOCKSTEP_INLINE void Runner::infer(const char* what, ReadBatch read, c10::function_ref<void()> forward) {
  TrainerParts& parts = *parts_;
  run_collectively(parts, what, [&] {
    refresh(parts);
    const at::NoGradGuard no_grad;
    const EvalGuard eval(parts.registry);
    const FlagGuard in_loss(parts.job.in_loss);
    const auto pass = [&] {
      const AutocastGuard autocast(parts.policies.settings().autocast, parts.layout.device().type());
      forward();
    };
    if (parts.policies.has(Trait::cross_rank_loss))
      return infer_jointly(parts.job.world(), parts.labels.of(what), read, pass);
    while (read()) pass();
  });
}

LOCKSTEP_INLINE StepResult Runner::evaluate(ReadBatch read, c10::function_ref<LossSum()> loss) {
  LossTotals totals;
  infer("trainer.evaluate()", read, [&] {
    const LossSum sum = loss();
    totals.add(sum, count_of(sum));
  });
  const Label label = parts_->labels.of("evaluate()");
  totals.share_names(parts_->job.world(), label);
  totals.all_reduce(parts_->job.world(), parts_->layout.device(), label);
  StepResult result;
  totals.report(result, parts_->layout.result_options());
  result.count = totals.loss.count.read();
  result.ranks = parts_->job.size();
  return result;
}

LOCKSTEP_INLINE StepResult Runner::mean_over_steps(c10::function_ref<bool(StepResult&)> step) {
  LossTotals totals;
  StepResult last;
  while (step(last)) {
    if (!last.skipped) totals.add(parts_->step.totals);
  }
  last.count = totals.loss.count.read();
  totals.report(last, parts_->layout.result_options());
  return last;
}

LOCKSTEP_INLINE void Runner::raise_requests(unsigned requests) { raised_requests_ = requests; }

LOCKSTEP_INLINE std::optional<unsigned> Runner::agreed_requests() const {
  return shared_with_all_ ? std::optional(parts_->step.requests) : std::nullopt;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
#endif  // LOCKSTEP_STEP_RUNNER_INL_HPP

// ---- lockstep/step/step-inl.hpp
#ifndef LOCKSTEP_STEP_STEP_INL_HPP
#define LOCKSTEP_STEP_STEP_INL_HPP
// A policy's view of the trainer's parts.

namespace lockstep { inline namespace LOCKSTEP_ABI {

LOCKSTEP_INLINE World& Step::world() const { return parts_.world; }
LOCKSTEP_INLINE torch::optim::Optimizer& Step::optimizer() const { return parts_.optimizers.all()[0].optimizer(); }
LOCKSTEP_INLINE const std::vector<OptimizerGroup>& Step::optimizer_groups() const { return parts_.optimizers.groups(); }

LOCKSTEP_INLINE std::int64_t Step::steps() const { return parts_.clock.steps(); }
LOCKSTEP_INLINE std::int64_t Step::number() const { return parts_.clock.number(); }
LOCKSTEP_INLINE const StepResult& Step::result() const { return parts_.step.result; }
LOCKSTEP_INLINE bool Step::in_sync() const { return !parts_.divergence.apart(); }

LOCKSTEP_INLINE const NamedTensors& Step::parameters() const { return parts_.registry.parameters(); }
LOCKSTEP_INLINE const NamedTensors& Step::buffers() const { return parts_.registry.buffers().trained; }
LOCKSTEP_INLINE const NamedTensors& Step::all_buffers() const { return parts_.registry.buffers().all; }

LOCKSTEP_INLINE const NamedTensors& Step::weights() const {
  detail::OptimizerSet& optimizers = parts_.optimizers;
  if (!optimizers.masters().enabled()) return parameters();
  if (!parts_.step.op) detail::fail({"weights() is for a step's ops; in save and load use parameters()"});
  NamedTensors& lent = parts_.step.lent_weights;
  if (lent.empty()) {
    const detail::PlainMath plain;
    lent = parameters();
    optimizers.masters().lend(optimizers.held(), optimizers.shards(),
                              Group(parts_.topology.shards(), parts_.labels.of("")), lent);
  }
  return lent;
}

LOCKSTEP_INLINE NamedTensors Step::used_parameters() const {
  NamedTensors used;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    if (parts_.gradients.used_slot(i)) used.push_back(parameters()[i]);
  }
  return used;
}

LOCKSTEP_INLINE NamedTensors Step::gradients() const {
  NamedTensors all;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    const detail::GradientSlot* const slot = parts_.gradients.used_slot(i);
    if (slot) all.push_back({parameters()[i].name, parts_.gradients.gradient_of(*slot)});
  }
  return all;
}

LOCKSTEP_INLINE void Step::scale_gradient(const at::Tensor& factor) const { parts_.gradients.scale(factor); }

LOCKSTEP_INLINE bool Step::gradient_is_finite() const {
  if (!result().grad_norm.defined()) detail::fail({"gradient_is_finite() is for an op that needs Fact::norm"});
  return !parts_.step.non_finite && std::isfinite(result().grad_norm.item<double>());
}

LOCKSTEP_INLINE bool Step::loss_is_finite() const { return std::isfinite(parts_.step.totals.loss.total.read()); }
LOCKSTEP_INLINE bool Step::skips_non_finite() const { return parts_.policies.has(Trait::skips_non_finite); }
LOCKSTEP_INLINE void Step::mark_non_finite() const { parts_.step.non_finite = true; }
LOCKSTEP_INLINE bool Step::skip_is_routine() const { return parts_.step.routine_skip; }

LOCKSTEP_INLINE void Step::skip(bool routine) const {
  detail::StepRecord& step = parts_.step;
  if (!step.op || !step.op->may_skip || step.op->owner == detail::Entry::trainer)
    detail::fail({"skip() is for an op that declares .may_skip = true; from before_update, return false"});
  (detail::includes(step.op->takes, Fact::agreement) ? step.vetoed : step.result.skipped) = true;
  step.routine_skip = step.routine_skip || routine;
}

LOCKSTEP_INLINE void Step::warn(const std::string& message) const {
  if (parts_.job.rank() == 0) detail::warn({message});
}

LOCKSTEP_INLINE Group Step::all_ranks() const { return {parts_.job.world(), parts_.labels.of("")}; }
LOCKSTEP_INLINE Group Step::sharing_ranks() const { return {parts_.topology.sharing(), parts_.labels.of("")}; }

LOCKSTEP_INLINE Group Step::consecutive_ranks(std::int64_t size) const {
  if (size < 1 || parts_.job.size() % size != 0)
    detail::fail({"groups of ", size, " ranks do not divide the ", parts_.job.size(), " ranks"});
  return {parts_.job.group(static_cast<int>(size)), parts_.labels.of("")};
}

LOCKSTEP_INLINE Group Step::ranks(const std::vector<int>& members) const {
  return {parts_.job.group(members), parts_.labels.of("")};
}

LOCKSTEP_INLINE NamedTensors Step::meet(const Group& group) const {
  std::vector<int> members;
  members.reserve(group.size());
  for (int member = 0; member < group.size(); ++member) members.push_back(group.world_rank(member));
  detail::meet(parts_, parts_.job.group(members));
  NamedTensors updated;
  for (std::size_t i = 0; i < weights().size(); ++i) {
    if (parts_.divergence.updated(i)) updated.push_back(weights()[i]);
  }
  return updated;
}

LOCKSTEP_INLINE bool Step::compresses_rounds() const {
  return parts_.policies.settings().compress_rounds && parts_.policies.bucket_codec();
}

LOCKSTEP_INLINE PendingChange Step::mean_change(const Group& group, const Tensors& anchors,
                                                const NamedTensors& weights) const {
  return {group, anchors, tensors_of(weights),
          compresses_rounds() ? parts_.policies.bucket_codec() : detail::BucketCodecHandle{}};
}

}}  // namespace lockstep::LOCKSTEP_ABI
#endif  // LOCKSTEP_STEP_STEP_INL_HPP

// ---- lockstep/weights/weights-inl.hpp
#ifndef LOCKSTEP_WEIGHTS_WEIGHTS_INL_HPP
#define LOCKSTEP_WEIGHTS_WEIGHTS_INL_HPP
// From a model and a path to the reader or the writer.

#include <ATen/autocast_mode.h>

// ---- lockstep/weights/export.hpp
#ifndef LOCKSTEP_WEIGHTS_EXPORT_HPP
#define LOCKSTEP_WEIGHTS_EXPORT_HPP
// Writes a model's tensors to a file, which appears whole or not at all.

#include <filesystem>
#include <string>
#include <vector>

// ---- lockstep/weights/safetensors.hpp
#ifndef LOCKSTEP_WEIGHTS_SAFETENSORS_HPP
#define LOCKSTEP_WEIGHTS_SAFETENSORS_HPP
// Finds the tensors in a safetensors file: the length of a JSON header, that header, then the data.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// ---- lockstep/weights/json.hpp
#ifndef LOCKSTEP_WEIGHTS_JSON_HPP
#define LOCKSTEP_WEIGHTS_JSON_HPP
// As much JSON as safetensors headers and shard indices need. It builds no tree: the caller says what it expects next.

#include <c10/util/FunctionRef.h>

#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

class JsonReader {
 public:
  /// `complaint` starts the message for text that is not JSON.
  JsonReader(std::string_view json, const char* complaint) : all_(json), rest_(json), complaint_(complaint) {}

  /// The first character of the next value.
  char peek() {
    skip_spaces();
    if (rest_.empty()) refuse("a value");
    return rest_[0];
  }

  /// Calls `member` with each key. It must read or skip the value.
  void object(c10::function_ref<void(const std::string&)> member) {
    sequence('{', '}', [&] {
      const std::string key = string();
      expect(':');
      member(key);
    });
  }

  void array(c10::function_ref<void()> item) { sequence('[', ']', item); }

  std::string string() {
    expect('"');
    std::string out;
    while (!rest_.empty() && rest_[0] != '"' && static_cast<unsigned char>(rest_[0]) >= ' ') {
      const char next = take(1)[0];
      if (next == '\\') {
        append_escaped(out);
      } else {
        out += next;
      }
    }
    if (!rest_.starts_with('"')) refuse("the end of a string");
    take(1);
    return out;
  }

  /// Reads any value, and returns -1 unless it is a natural number.
  std::int64_t natural_number() {
    if (peek() >= '0' && peek() <= '9') return parse_number<std::int64_t>(word()).value_or(-1);
    skip();
    return -1;
  }

  void skip() {
    if (peek() == '{') return object([&](const std::string&) { skip(); });
    if (peek() == '[') return array([&] { skip(); });
    if (peek() == '"') {
      string();
    } else {
      word();
    }
  }

  void end() {
    skip_spaces();
    if (!rest_.empty()) refuse("the end of the text");
  }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  std::string_view take(std::size_t count) {
    if (count > rest_.size()) refuse("more text");
    rest_.remove_prefix(count);
    return all_.substr(all_.size() - rest_.size() - count, count);
  }

  bool accept(char wanted) {
    skip_spaces();
    return rest_.starts_with(wanted) && !take(1).empty();
  }

  void expect(char wanted) {
    if (!accept(wanted)) refuse(std::string{'\'', wanted, '\''});
  }

  void sequence(char open, char close, c10::function_ref<void()> element) {
    expect(open);
    check_limit(++depth_, max_nesting, "levels of nesting");
    for (bool first = true; !accept(close); first = false) {
      if (!first && !accept(',')) refuse(text({"',' or '", std::string{close}, "'"}));
      element();
    }
    --depth_;
  }

  /// A number, true, false or null, or what Python's json module writes for a number that is not finite.
  std::string_view word() {
    const std::string_view found = rest_.substr(0, rest_.find_first_of(",]} \t\r\n"));
    const bool number = !found.empty() && found.find_first_not_of("0123456789+-.eE") == std::string_view::npos;
    bool known = number;
    for (const char* each : {"true", "false", "null", "NaN", "Infinity", "-Infinity"}) known = known || found == each;
    if (!known) refuse("a value");
    return take(found.size());
  }

  void append_escaped(std::string& out) {
    constexpr std::string_view letters = "\"\\/bfnrt", meanings = "\"\\/\b\f\n\r\t";
    const char letter = take(1)[0];
    if (letter != 'u') {
      if (letters.find(letter) == std::string_view::npos) refuse("a known escape");
      out += meanings[letters.find(letter)];
      return;
    }
    std::uint32_t code = utf16_unit();
    if (code >> 10U == 0xd800U >> 10U && take(2) == "\\u") {
      const std::uint32_t low = utf16_unit();
      if (low >> 10U == 0xdc00U >> 10U) code = 0x10000U + ((code & 0x3ffU) << 10U) + (low & 0x3ffU);
    }
    if (code >= 0xd800U && code < 0xe000U) refuse("a whole surrogate pair");
    // UTF-8: a first byte that says how many follow, and then six bits in each.
    constexpr std::uint32_t first_bytes[] = {0x00, 0xc0, 0xe0, 0xf0};
    std::uint32_t following = 0;
    for (const std::uint32_t bound : {0x80U, 0x800U, 0x10000U}) following += code >= bound ? 1 : 0;
    out += static_cast<char>(first_bytes[following] | code >> (6 * following));
    while (following-- > 0) out += static_cast<char>(0x80U | (code >> (6 * following) & 0x3fU));
  }

  std::uint32_t utf16_unit() {
    const char* const digits = take(4).data();
    std::uint32_t unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) refuse("four hexadecimal digits");
    return unit;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    const std::string_view before = all_.substr(0, all_.size() - rest_.size());
    fail({complaint_, ": expected ", expected, " in line ", std::count(before.begin(), before.end(), '\n') + 1,
          ", at byte ", before.size()});
  }

  std::string_view all_, rest_;
  const char* complaint_;
  std::size_t depth_ = 0;
};

inline std::string json_string(std::string_view words) {
  std::string out = "\"";
  for (const char c : words) {
    const bool escaped = c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ';
    out += escaped ? "\\u" + hex(static_cast<unsigned char>(c)).substr(12) : std::string{c};
  }
  return out + '"';
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_JSON_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline constexpr std::string_view safetensors_metadata = "__metadata__";

inline bool is_safetensors(std::string_view start) { return start.size() > 8 && start[7] == '\0' && start[8] == '{'; }

inline std::vector<std::int64_t> safetensors_numbers(JsonReader& header) {
  std::vector<std::int64_t> numbers;
  header.array([&] {
    numbers.push_back(header.natural_number());
    check_intact(numbers.back() >= 0, "a tensor's size or offset is not a natural number");
    check_limit(numbers.size(), max_dimensions, "dimensions");
  });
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

/// Reads one entry of the header into `tensor`, and returns its bytes, whether or not we know its type.
inline std::string_view read_safetensors_entry(JsonReader& header, std::string_view data, StoredTensor& tensor) {
  std::string type;
  std::vector<std::int64_t> range;
  bool has_shape = false;
  header.object([&](const std::string& field) {
    if (field == "dtype") {
      type = header.string();
    } else if (field == "shape") {
      tensor.sizes = safetensors_numbers(header);
      has_shape = true;
    } else if (field == "data_offsets") {
      range = safetensors_numbers(header);
    } else {
      header.skip();
    }
  });
  check_intact(has_shape && !type.empty(), "a tensor lacks its shape or type");
  check_intact(range.size() == 2 && range[0] <= range[1], "a tensor's offsets are not a range");
  const std::string_view bytes = Cursor(data, range[0]).take(range[1] - range[0]);
  tensor.element = find_type(&ElementType::safetensors, type);
  if (tensor.element != nullptr) lay_out(tensor, bytes);
  return bytes;
}

/// The tensors come in the order of their names.
inline std::vector<StoredTensor> read_safetensors(std::string_view file) {
  Cursor in(file);
  const std::string_view json = in.take(in.number(8));
  const std::string_view data = in.rest();
  check_limit(json.size(), max_json_bytes, "bytes in a header");

  std::vector<StoredTensor> found;
  std::map<std::string, std::size_t> positions;
  std::map<std::size_t, std::size_t> lengths;  // By offset.
  JsonReader header(json, "it is damaged: its header is not a JSON object of tensors");
  header.object([&](const std::string& name) {
    if (name == safetensors_metadata) return header.skip();
    check_limit(name.size(), max_name_bytes, "bytes in a name");
    check_limit(found.size() + 1, max_tensors, "tensors");
    if (!positions.emplace(name, found.size()).second) fail({"it is damaged: it has ", name, " twice"});
    found.push_back({.name = name});
    const std::string_view bytes = read_safetensors_entry(header, data, found.back());
    check_intact(bytes.empty() || lengths.emplace(bytes.data() - data.data(), bytes.size()).second,
                 "its tensors overlap or leave a gap");
  });
  header.end();

  std::size_t covered = 0;
  for (const auto& [offset, length] : lengths) {
    check_intact(offset == covered, "its tensors overlap or leave a gap");
    covered += length;
  }
  check_intact(covered == data.size(), "it goes on after its last tensor");
  std::vector<StoredTensor> sorted;
  sorted.reserve(found.size());
  for (const auto& [name, position] : positions) sorted.push_back(std::move(found[position]));
  return sorted;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_SAFETENSORS_HPP

// ---- lockstep/weights/torch_writer.hpp
#ifndef LOCKSTEP_WEIGHTS_TORCH_WRITER_HPP
#define LOCKSTEP_WEIGHTS_TORCH_WRITER_HPP
// Writes a state dict as torch.save would. LibTorch's pickle_save tags its dictionaries, which torch.load refuses.

#include <c10/util/strides.h>
#include <caffe2/serialize/inline_container.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// ---- lockstep/weights/pickle.hpp
#ifndef LOCKSTEP_WEIGHTS_PICKLE_HPP
#define LOCKSTEP_WEIGHTS_PICKLE_HPP
// Reads a pickle as data. A class is only a name and a call is only a record of one: nothing is looked up or run.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The opcodes of protocols 2 to 5, named as in Python's pickletools, less those for out-of-band buffers.
// clang-format off
enum class Opcode : std::uint8_t {
  proto = 0x80, frame = 0x95, stop = '.', mark = '(', pop = '0', pop_mark = '1',
  none = 'N', newtrue = 0x88, newfalse = 0x89, binfloat = 'G',
  binint = 'J', binint1 = 'K', binint2 = 'M', long1 = 0x8a, long4 = 0x8b, int_text = 'I',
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
    while (true) {
      check_limit(++steps_, max_pickle_steps, "pickle instructions");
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
      case int_text: return push_decimal(in.line());  // Python 2 writes an int of over 32 bits so.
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
      case newobj: return push_pair(Kind::call);
      case reduce: push_pair(Kind::call); return adopt_pairs(values_.back());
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

  void push_decimal(std::string_view digits) {
    const auto integer = parse_number<std::int64_t>(digits);
    push({.kind = integer ? Kind::integer : Kind::other, .integer = integer.value_or(0)});
  }

  /// Python 3 makes an empty OrderedDict and fills it. Python 2 passes it a list of pairs.
  void adopt_pairs(Value& call) {
    const Value& callee = values_[call.head];
    const Value& arguments = values_[call.tail];
    if (callee.kind != Kind::global || values_[callee.tail].string != "OrderedDict" || arguments.items.empty()) return;
    for (const Id id : values_[arguments.items[0]].items) {
      check_limit(++steps_, max_pickle_steps, "pickle instructions");
      if (values_[id].kind != Kind::sequence || values_[id].items.size() != 2) continue;
      for (const Id half : values_[id].items) call.items.push_back(half);
    }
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
  std::size_t steps_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_PICKLE_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The pickle of a dictionary of contiguous tensors.
class StateDictPickler {
 public:
  StateDictPickler() {
    put(Opcode::proto, 2, 1);
    put(Opcode::empty_dict);
  }

  void add(const std::string& name, const at::Tensor& tensor, std::size_t storage_key) {
    const ElementType& element = *find_type(tensor.scalar_type());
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

/// The tensors are dense and of known types.
inline void write_torch_file(const std::vector<NamedTensor>& model, File& file) {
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

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_TORCH_WRITER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The format has no ties. As in the safetensors package, a tied tensor is stored under its first name, and the
/// metadata maps the others to that.
[[gnu::cold]] inline void write_safetensors(const std::vector<NamedTensor>& model, File& file) {
  std::string metadata = R"("format":"pt")";
  std::string entries;
  std::vector<at::Tensor> stored;
  ska::flat_hash_map<const void*, std::size_t> first_names;
  std::size_t offset = 0;
  // With wider elements first, every tensor is aligned.
  for (std::int64_t width = 16; width > 0; width /= 2) {
    for (std::size_t i = 0; i < model.size(); ++i) {
      const auto& [name, tensor] = model[i];
      if (tensor.element_size() != width) continue;
      const std::string_view type = find_type(tensor.scalar_type())->safetensors;
      if (type.empty() || name == safetensors_metadata)
        fail({"safetensors cannot hold ", name, ", ", shape_of(tensor)});
      const std::size_t first = first_names.emplace(tensor.unsafeGetTensorImpl(), i).first->second;
      if (first != i) {
        if (name != "format") metadata += text({",", json_string(name), ":", json_string(model[first].name)});
        continue;
      }
      entries += text({",", json_string(name), R"(:{"dtype":")", type, R"(","shape":)", c10::str(tensor.sizes()),
                       R"(,"data_offsets":[)", offset, ",", offset + tensor.nbytes(), "]}"});
      offset += tensor.nbytes();
      stored.push_back(tensor);
    }
  }
  std::string header = text({"{", json_string(safetensors_metadata), ":{", metadata, "}", entries, "}"});
  header.resize((header.size() + 7) / 8 * 8, ' ');
  check_limit(header.size(), max_json_bytes, "bytes in a header");
  const std::uint64_t length = header.size();
  file.write({reinterpret_cast<const char*>(&length), sizeof length});
  file.write(header);
  for (const at::Tensor& tensor : stored) file.write(bytes_of(on_host(tensor)));
}

/// Refuses whatever an import would.
[[gnu::cold]] inline void check_exportable(const std::vector<NamedTensor>& model) {
  check_limit(model.size(), max_tensors, "tensors");
  std::map<std::string, std::size_t> uses;
  for (const auto& [name, tensor] : model) {
    if (tensor.layout() != at::kStrided || find_type(tensor.scalar_type()) == nullptr)
      fail({name, " is not a dense tensor of a known type"});
    if (++uses[name] > 1) fail({"two tensors have the name ", name});
    check_limit(name.size(), max_name_bytes, "bytes in a name");
    check_limit(tensor.sizes().size(), max_dimensions, "dimensions");
  }
}

/// Where writing to `path` would write, whether or not that file exists yet.
[[gnu::cold]] inline std::filesystem::path follow_links(std::filesystem::path path) {
  std::error_code ignored;
  for (int links = 0; std::filesystem::is_symlink(path, ignored); ++links) {
    if (links == 40) fail({"it is a loop of symbolic links"});
    path = path.parent_path() / std::filesystem::read_symlink(path);
  }
  // A rename would put a file in the place of a device or a pipe.
  if (std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored))
    fail({"it is not a regular file"});
  return path;
}

[[gnu::cold]] inline void export_file(const std::vector<NamedTensor>& model, const std::string& path) {
  check_exportable(model);
  const std::filesystem::path target = follow_links(path);
  // Several ranks may export to one path, so each needs a draft of its own. Its name must not grow too long.
  const std::string draft =
      target.parent_path() / text({target.filename().string().substr(0, 200), ".draft-", hex(nonce())});
  try {
    File file(draft, O_WRONLY | O_CREAT | O_EXCL, permissions_of(target));
    if (path.ends_with(".safetensors")) {
      write_safetensors(model, file);
    } else {
      write_torch_file(model, file);
    }
    file.sync_and_close();
    publish(draft, target);
  } catch (const std::exception&) {
    ::unlink(draft.c_str());
    throw;
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_EXPORT_HPP

// ---- lockstep/weights/from_checkpoint.hpp
#ifndef LOCKSTEP_WEIGHTS_FROM_CHECKPOINT_HPP
#define LOCKSTEP_WEIGHTS_FROM_CHECKPOINT_HPP
// The weights in a checkpoint's folder, read by one process and with no trainer.

#include <string>

// ---- lockstep/weights/files.hpp
#ifndef LOCKSTEP_WEIGHTS_FILES_HPP
#define LOCKSTEP_WEIGHTS_FILES_HPP
// Reads what a path stands for: one file of weights, an index with its shards, or a folder that holds either.

#include <filesystem>
#include <string>
#include <vector>

// ---- lockstep/weights/names.hpp
#ifndef LOCKSTEP_WEIGHTS_NAMES_HPP
#define LOCKSTEP_WEIGHTS_NAMES_HPP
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

  /// What all names of one shard start with says nothing about the other shards, so it is no prefix to drop.
  Matches match(bool lone_shard) const {
    const std::string_view prefix = best_prefix();
    if (lone_shard && prefix != key_) {
      fail({"it is one shard of several, and fits the model only under \"", prefix.substr(0, prefix.size() - 1),
            "\". Import its folder or index.json, or choose with ImportOptions{.key = ...}"});
    }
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
#endif  // LOCKSTEP_WEIGHTS_NAMES_HPP

// ---- lockstep/weights/shard_index.hpp
#ifndef LOCKSTEP_WEIGHTS_SHARD_INDEX_HPP
#define LOCKSTEP_WEIGHTS_SHARD_INDEX_HPP
// The index.json of weights that Hugging Face has split over several files.

#include <map>
#include <string>
#include <string_view>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The file that holds each tensor, relative to the index's folder.
using ShardIndex = std::map<std::string, std::string>;

inline std::string_view without_byte_order_mark(std::string_view content) {
  return content.substr(content.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

inline bool is_json_object(std::string_view start) {
  start = without_byte_order_mark(start);
  return start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size())).starts_with('{');
}

inline ShardIndex read_shard_index(std::string_view content) {
  check_limit(content.size(), max_json_bytes, "bytes in an index");
  if (content.substr(0, 4).find('\0') != std::string_view::npos) fail({"it is not UTF-8 text; save it as that"});
  ShardIndex index;
  JsonReader json(without_byte_order_mark(content), "it is not a JSON index of shards");
  json.object([&](const std::string& field) {
    if (field != "weight_map") return json.skip();
    json.object([&](const std::string& name) {
      const std::string file = json.string();
      const bool outside = file.starts_with('/') || ("/" + file).find("/../") != std::string::npos;
      if (file.empty() || outside || file.find('\0') != std::string::npos)
        fail({"it puts ", name, " in \"", file, "\", which is not a file in its folder"});
      if (index.emplace(name, file).first->second != file) fail({"it puts ", name, " in two files"});
      check_limit(index.size(), max_tensors, "tensors");
    });
  });
  json.end();
  if (index.empty()) fail({"it is JSON, but has no weight_map that lists tensors"});
  return index;
}

/// As in "model-00001-of-00002.safetensors".
inline bool is_shard_name(std::string_view name) {
  const auto digit = [&](std::size_t at) { return at < name.size() && name[at] >= '0' && name[at] <= '9'; };
  const std::size_t of = name.rfind("-of-");
  if (of == std::string_view::npos || !digit(of - 1) || !digit(of + 4)) return false;
  name.remove_prefix(of + 4);
  return parse_number<std::int64_t>(name.substr(0, name.find_first_not_of("0123456789"))) != 1;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_SHARD_INDEX_HPP

// ---- lockstep/weights/torch_reader.hpp
#ifndef LOCKSTEP_WEIGHTS_TORCH_READER_HPP
#define LOCKSTEP_WEIGHTS_TORCH_READER_HPP
// Finds the tensors in a file written by torch.save.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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
    if (value.kind != Kind::call) return false;
    const std::string_view function = torch_name(pickle_[value.head]);
    // PyTorch 0.4 pickled a parameter as a call of its class.
    return function.starts_with("_rebuild_") || (function == "Parameter" && !pickle_[value.tail].items.empty());
  }

  const Value& item(const Value& tuple, std::size_t index) const {
    check_intact(tuple.kind == Kind::sequence && index < tuple.items.size(), "a tensor's description is incomplete");
    return pickle_[tuple.items[index]];
  }

  static std::int64_t integer(const Value& value) {
    check_intact(value.kind == Kind::integer, "a tensor's size, stride or offset is not an integer");
    return value.integer;
  }

  std::vector<std::int64_t> integers(const Value& given) const {
    const bool is_size = given.kind == Kind::call && torch_name(pickle_[given.head]) == "Size";
    const Value& tuple = is_size ? item(pickle_[given.tail], 0) : given;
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
    if (function.starts_with("_rebuild_parameter") || function == "Parameter") {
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
    if (!untyped && function != "_rebuild_tensor_v2" && function != "_rebuild_tensor") return;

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
    tensor.locate(viewed_part(storage, data->second, *tensor.element), integer(item(*arguments, 1)));
  }

  /// Until PyTorch 0.4, a reference could end with (key, offset, length), for a storage that is part of another.
  std::string_view viewed_part(const Value& storage, std::string_view data, const ElementType& element) const {
    const Value& reference = pickle_[storage.head];
    if (reference.items.size() < 6 || item(reference, 5).kind != Kind::sequence) return data;
    const auto offset = static_cast<std::uint64_t>(integer(item(item(reference, 5), 1)));
    check_intact(offset <= data.size() / c10::elementSize(element.type), "a view lies outside its storage");
    return data.substr(offset * c10::elementSize(element.type));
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
#endif  // LOCKSTEP_WEIGHTS_TORCH_READER_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

struct StoredWeights {
  std::vector<StoredTensor> tensors;
  std::vector<at::Tensor> memory;  // What their bytes point into.
  bool lone_shard = false;         // The rest of the model is in files that were not read.
};

[[gnu::cold]] inline File open_regular_file(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail({last_system_error()});
  if (!S_ISREG(status.st_mode)) fail({"it is not a regular file"});
  return {path, O_RDONLY};
}

[[gnu::cold]] inline std::vector<StoredTensor> read_tensor_file(const File& file, std::vector<at::Tensor>& memory) {
  const std::string start = file.contents(512);
  if (!is_torch_file(start) && !is_safetensors(start)) {
    if (start.empty()) fail({"it is empty"});
    if (start.starts_with("version https://git-lfs")) fail({"it is a Git LFS pointer; run `git lfs pull`"});
    if (start.size() > 262 && start.compare(257, 5, "ustar") == 0)
      fail({"it is a tar archive. If PyTorch 0.1 wrote it, load it in Python and save it again; else unpack it"});
    fail({"it is neither a file written by torch.save nor a safetensors file"});
  }
  // A mapping would spare this copy, but could change after it was checked.
  memory.push_back(at::empty({static_cast<std::int64_t>(file.size())}, at::kByte));
  char* const data = static_cast<char*>(memory.back().data_ptr());
  const std::string_view bytes(data, file.read_at(0, data, memory.back().nbytes()));
  return is_torch_file(start) ? read_torch_file(bytes) : read_safetensors(bytes);
}

/// Every shard is found before the first is read, since that may take minutes.
[[gnu::cold]] inline void read_shards(const ShardIndex& index, const std::filesystem::path& folder,
                                      StoredWeights& into) {
  std::map<std::string, std::size_t> shards;
  for (const auto& [name, shard] : index) ++shards[shard];
  Strings absent;
  for (const auto& [shard, count] : shards) {
    if (::access((folder / shard).c_str(), F_OK) != 0) absent.push_back(shard);
  }
  if (!absent.empty()) fail({"its index lists shards that are missing: ", listed(absent)});

  ShardIndex unseen = index;
  for (const auto& [shard, count] : shards) {
    try {
      for (StoredTensor& tensor : read_tensor_file(open_regular_file(folder / shard), into.memory)) {
        const auto place = index.find(tensor.name);
        if (place != index.end() && place->second != shard) continue;
        unseen.erase(tensor.name);
        into.tensors.push_back(std::move(tensor));
      }
    } catch (const Error&) {
      fail({"in the shard ", shard, ": ", current_cause()});
    }
    check_limit(into.tensors.size(), max_tensors, "tensors");
  }
  if (!unseen.empty())
    fail({"its index puts ", unseen.begin()->first, " in ", unseen.begin()->second, ", which lacks it"});
}

[[gnu::cold]] inline Strings names_that_end_with(const std::filesystem::path& folder, std::string_view suffix) {
  Strings names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder.empty() ? "." : folder, ignored)) {
    std::string name = entry.path().filename().string();
    if (name.ends_with(suffix) && !name.starts_with('.')) names.push_back(std::move(name));
  }
  return names;
}

/// By its name, or because an index beside it lists it among others.
[[gnu::cold]] inline bool is_shard(const std::filesystem::path& file) {
  if (is_shard_name(file.filename().string())) return true;
  for (const std::string& name : names_that_end_with(file.parent_path(), "index.json")) {
    ShardIndex index;
    try {
      index = read_shard_index(open_regular_file(file.parent_path() / name).contents(max_json_bytes + 1));
    } catch (const Error&) {
      continue;  // The user did not ask for this file, and it may be any other program's.
    }
    std::size_t held = 0;
    for (const auto& [tensor, shard] : index) held += shard == file.filename().string() ? 1 : 0;
    if (held > 0 && held < index.size()) return true;
  }
  return false;
}

/// The names that transformers and peft give, in the order in which they look for them, or else the only candidate.
[[gnu::cold]] inline std::filesystem::path weights_in_folder(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    if (::access((folder / name).c_str(), F_OK) == 0) return folder / name;
  }
  for (const char* suffix : {"index.json", ".safetensors", ".bin"}) {
    const Strings names = names_that_end_with(folder, suffix);
    for (const std::string& name : names) {
      if (is_shard_name(name)) fail({"it holds the shard ", name, ", but no index.json that lists all shards"});
    }
    if (names.size() > 1) fail({"it holds ", listed(names), "; give the path of one"});
    if (names.size() == 1) return folder / names[0];
  }
  fail({"it is not a regular file, but a folder, and holds no checkpoint, index.json or file of weights"});
}

[[gnu::cold]] inline StoredWeights read_weight_files(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    const std::filesystem::path found = weights_in_folder(path);
    try {
      open_regular_file(found);
      return read_weight_files(found);
    } catch (const Error&) {
      fail({found.filename().string(), ": ", current_cause()});
    }
  }
  StoredWeights weights;
  const File file = open_regular_file(path);
  const std::string start = file.contents(512);
  const bool is_index = is_json_object(start) || (path.extension() == ".json" && !start.empty());
  if (is_index && !is_safetensors(start) && !is_torch_file(start)) {
    read_shards(read_shard_index(file.contents(max_json_bytes + 1)), path.parent_path(), weights);
  } else {
    weights.tensors = read_tensor_file(file, weights.memory);
    weights.lone_shard = is_shard(path);
  }
  return weights;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_FILES_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The folder, if `path` is a checkpoint's folder or its manifest, and else nothing. For a series of folders that
/// `fit` keeps, it is the newest.
[[gnu::cold]] inline std::string checkpoint_folder(const std::filesystem::path& path) {
  if (path.filename() == Manifest::file) return path.has_parent_path() ? path.parent_path() : ".";
  std::error_code no_link;
  if (std::filesystem::read_symlink(path / "last", no_link).string().starts_with("step-")) return path / "last";
  return ::access((path / Manifest::file).c_str(), F_OK) == 0 ? path : "";
}

/// Rank 0's tensors of one member. Its part holds every section that it has, so no other is read.
[[gnu::cold]] inline Values read_saved_model(const CheckpointReader& reader, std::size_t member, bool ema) {
  reader.verify(0);
  Values model;
  if (ema) {
    reader.read(0, member, policies_section, [&](SavedValues& saved) { model = saved.read_all("3:Ema/"); });
    if (model.empty()) fail({"it holds no averages; the trainer had no Ema, or had not yet taken a step"});
  }
  const auto add_the_rest = [&](SavedValues& saved) {
    for (const std::string& name : saved.names("")) {
      if (!model.contains(name)) model[name] = saved.read(name);
    }
  };
  reader.read(0, member, model_section, add_the_rest);
  reader.read(0, member, local_buffers_section, add_the_rest);
  for (const Manifest::Owners& owners : reader.manifest().members[member].owners) {
    if (owners[model_section] == 0) continue;
    warn({"the ranks that saved ", reader.folder().path(), " had different weights or buffers; these are rank 0's"});
    break;
  }
  return model;
}

/// A key that starts with a name given to `checkpoint_with` picks that member, and any other the trainer that saved.
[[gnu::cold]] inline StoredWeights read_member(const CheckpointReader& reader, const std::string& key, bool ema) {
  const std::vector<Manifest::Member>& members = reader.manifest().members;
  std::size_t member = 0;
  for (std::size_t i = 1; i < members.size(); ++i) {
    const std::string& name = members[i].name;
    if ((key + '.').starts_with(name + '.') && name.size() > members[member].name.size()) member = i;
  }
  StoredWeights weights;
  for (const auto& [name, value] : read_saved_model(reader, member, ema)) {
    StoredTensor stored{.name = member == 0 ? name : text({members[member].name, ".", name})};
    if (value.isString()) stored.fingerprint = value.toStringRef();
    if (value.isTensor()) {
      const at::Tensor& tensor = weights.memory.emplace_back(value.toTensor());
      stored.element = find_type(tensor.scalar_type());
      stored.sizes = tensor.sizes().vec();
      stored.strides = tensor.strides().vec();
      stored.bytes = bytes_of(tensor);
    }
    weights.tensors.push_back(std::move(stored));
  }
  return weights;
}

[[gnu::cold]] inline StoredWeights read_checkpoint(const std::string& folder, const std::string& key, bool ema) {
  for (int attempt = 1;; ++attempt) {
    CheckpointReader reader;
    try {
      if (!reader.open(folder)) fail({"there is no checkpoint in ", folder});
      return read_member(reader, key, ema);
    } catch (const Error&) {
      if (attempt == CheckpointReader::most_attempts || !reader.replaced()) throw;
    }
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_FROM_CHECKPOINT_HPP

// ---- lockstep/weights/import.hpp
#ifndef LOCKSTEP_WEIGHTS_IMPORT_HPP
#define LOCKSTEP_WEIGHTS_IMPORT_HPP
// Copies stored tensors into a model, once all of them are known to fit.

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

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

inline bool same_values(const StoredTensor& a, const StoredTensor& b) {
  return (a.element == b.element && a.strides == b.strides && a.bytes == b.bytes) ||
         as_tensor(a).to(at::kComplexDouble).equal(as_tensor(b).to(at::kComplexDouble));
}

/// An expanded tensor has one element for a whole dimension, so it can take only values that are equal along it.
inline bool can_hold(const at::Tensor& target, const at::Tensor& values) {
  at::Tensor first = values;
  for (std::int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.size(dim) > 1 && target.stride(dim) == 0) first = first.narrow(dim, 0, 1);
  }
  return first.numel() == values.numel() || bytes_of(on_host(first.expand_as(values))) == bytes_of(on_host(values));
}

inline std::string shapes_in_words(const StoredTensor& stored, const at::Tensor& target) {
  return text({c10::str(at::IntArrayRef(stored.sizes)), " in the file, ", c10::str(target.sizes()), " in the model"});
}

/// Why `stored` cannot become `target`; empty if it can. Types convert only within their kind, since integers in
/// place of floats are quantized weights that have lost their scale.
inline std::string misfit(const StoredTensor& stored, const at::Tensor& target) {
  if (!stored.fingerprint.empty()) {
    return text({"frozen and left out of the checkpoint, where it was ", stored.fingerprint, "; it is ",
                 fingerprint(target), " in the model, so import the same frozen weights first"});
  }
  if (stored.element == nullptr) return "not a dense tensor of a known type";
  const c10::ScalarType type = stored.element->type;
  if (c10::isFloatingType(type) != target.is_floating_point() || c10::isComplexType(type) != target.is_complex()) {
    return text({c10::toString(type), " in the file, ", c10::toString(target.scalar_type()), " in the model"});
  }
  if (!target.sizes().equals(stored.sizes)) return shapes_in_words(stored, target);
  if (target.numel() == 0) return "";
  if (target.layout() != at::kStrided || target.is_meta()) return "sparse or without data in the model";
  return can_hold(target, as_tensor(stored)) ? "" : "expanded in the model, but not constant along that in the file";
}

/// Finds 8-bit floats that mean nothing without a scale that the model would not get.
class LostScales {
 public:
  LostScales(const StoredWeights& weights, const Matches& matches) : lone_shard_(weights.lone_shard) {
    std::vector<bool> used(weights.tensors.size());
    for (const StoredTensor* source : matches.sources) {
      if (source != nullptr) used[source - weights.tensors.data()] = true;
    }
    for (std::size_t i = 0; i < used.size(); ++i) {
      const std::string& name = weights.tensors[i].name;
      const std::string owner = parent(name);
      if (!used[i] && name.find("scal", owner.size()) != std::string::npos) scale_of_[owner] = name;
    }
  }

  /// Tools name it weight_scale_inv, weight_scale, scale_weight or scale beside the weight, or put it under the weight.
  std::string problem(const StoredTensor& stored, const at::Tensor& target) const {
    if (stored.element == nullptr || !c10::isFloat8Type(stored.element->type)) return "";
    for (const std::string& owner : {parent(stored.name), stored.name + '.'}) {
      const auto found = scale_of_.find(owner);
      if (found != scale_of_.end())
        return text({"8-bit floats whose scale ", found->second, " the model lacks; dequantize the file first"});
    }
    if (!lone_shard_ || target.scalar_type() == stored.element->type) return "";
    return "8-bit floats whose scale may be in another shard; import the folder or its index.json";
  }

 private:
  static std::string parent(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

  bool lone_shard_;
  std::map<std::string, std::string> scale_of_;
};

[[gnu::cold]] inline Unmatched assign(const std::vector<NamedTensor>& model, const StoredWeights& weights,
                                      const ImportOptions& options) {
  const Matches matches = NameMatcher(model, weights.tensors, options.key).match(weights.lone_shard);
  const LostScales lost_scales(weights, matches);
  Unmatched unmatched{.extra = matches.extra};
  Strings misfits;
  std::vector<at::Tensor> values(model.size());
  ska::flat_hash_map<const void*, std::size_t> filled_by;  // A tied tensor needs only one of its names.

  for (std::size_t i = 0; i < model.size(); ++i) {
    const auto& [name, target] = model[i];
    const StoredTensor* const source = matches.sources[i];
    if (source == nullptr) continue;
    const std::size_t first = filled_by.emplace(target.unsafeGetTensorImpl(), i).first->second;
    if (!source->fingerprint.empty() && source->fingerprint == fingerprint(target)) continue;
    std::string problem = lost_scales.problem(*source, target);
    if (problem.empty()) problem = misfit(*source, target);
    if (problem.empty() && values[first].defined() && !same_values(*source, *matches.sources[first])) {
      problem = text({"tied to ", model[first].name, " in the model, but not equal to it in the file"});
    }
    if (problem.empty()) {
      if (!values[first].defined()) values[i] = as_tensor(*source);
    } else if (options.skip_mismatched && problem == shapes_in_words(*source, target)) {
      unmatched.mismatched.push_back(name);
    } else {
      misfits.push_back(text({name, " (", problem, ")"}));
    }
  }
  for (const auto& [name, target] : model) {
    // Like load_state_dict, do without BatchNorm's counter, which old files lack.
    if (filled_by.count(target.unsafeGetTensorImpl()) == 0 && !name.ends_with("num_batches_tracked"))
      unmatched.missing.push_back(name);
  }

  std::string problems;
  if (options.strict && !unmatched.missing.empty()) problems += "\n  missing: " + listed(unmatched.missing);
  if (options.strict && !unmatched.extra.empty()) problems += "\n  extra: " + listed(unmatched.extra);
  if (!misfits.empty()) problems += "\n  mismatched: " + listed(misfits);
  if (!problems.empty() && weights.lone_shard) problems += "\n  It is one shard; import its folder or index.json.";
  if (!problems.empty()) fail({"it does not fit the model", problems});

  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < model.size(); ++i) {
    if (values[i].defined()) overwrite(model[i].tensor, values[i]);
  }
  return unmatched;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_IMPORT_HPP

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

inline std::vector<NamedTensor> state_dict(const Model& model, bool trainable_only) {
  if (model.empty()) fail({"the model is an empty handle, so it has no weights"});
  std::vector<NamedTensor> all;
  for (NamedTensor& parameter : model.parameters()) {
    if (!trainable_only || parameter.tensor.requires_grad()) all.push_back(std::move(parameter));
  }
  if (trainable_only) return all;
  for (NamedTensor& buffer : model.buffers()) all.push_back(std::move(buffer));
  return all;
}

LOCKSTEP_INLINE void export_model(const Model& model, const std::string& path, const ExportOptions& options) {
  try {
    std::vector<NamedTensor> tensors = state_dict(model, options.trainable_only);
    if (options.trainable_only && tensors.empty()) fail({"no parameter of the model needs a gradient"});
    for (NamedTensor& named : tensors) {
      if (options.rename) named.name = options.rename(named.name);
    }
    export_file(tensors, path);
  } catch (const std::exception&) {
    fail({"cannot export weights to ", path, ": ", current_cause()});
  }
}

LOCKSTEP_INLINE Unmatched import_model(const Model& model, const std::string& path, const ImportOptions& options) {
  try {
    const std::vector<NamedTensor> tensors = state_dict(model, /*trainable_only=*/false);
    const std::string folder = path.empty() ? "" : checkpoint_folder(path);
    const StoredWeights stored =
        folder.empty() ? read_weight_files(path) : read_checkpoint(folder, options.key, options.ema);
    if (options.ema && folder.empty())
      fail({"it is not a checkpoint, so it has no Ema; for a part of a file, give .key"});
    Unmatched unmatched = assign(tensors, stored, options);
    at::autocast::clear_cache();
    return unmatched;
  } catch (const std::exception&) {
    fail({"cannot import weights from ", path, ": ", current_cause()});
  }
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
#endif  // LOCKSTEP_WEIGHTS_WEIGHTS_INL_HPP
#endif  // LOCKSTEP_DEFINITIONS_HPP
#endif
