// The ranks of a job, as users see them.
#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/support/tensors.hpp"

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
