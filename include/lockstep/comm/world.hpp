// The ranks of a job, as users see them.
#pragma once

#include <ATen/ATen.h>

#include <concepts>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "lockstep/comm/traffic.hpp"
#include "lockstep/extend/group.hpp"
#include "lockstep/support/values.hpp"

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
  [[gnu::cold]] Tensors gather(const at::Tensor& tensor);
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
