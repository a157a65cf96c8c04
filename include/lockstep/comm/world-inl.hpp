// The ranks of a job, as users see them.
#pragma once

#include "lockstep/comm/agree.hpp"
#include "lockstep/comm/job.hpp"
#include "lockstep/comm/world.hpp"
#include "lockstep/compat/storage.hpp"
#include "lockstep/support/on_demand.hpp"
#include "lockstep/support/tensors.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {
namespace detail {

/// A label that covers a tensor's shape.
struct ShapeLabel {
  ShapeLabel(const at::Tensor& tensor, const char* method, int root = -1) {
    const std::string shape = text({shape_of(tensor), root < 0 ? "" : text({" from rank ", root})});
    explain = detail::new_shared<const std::function<Strings()>>([shape] { return Strings{shape}; });
    label = {method, -1, Hash().bytes(shape).value(), explain};
  }

  std::shared_ptr<const std::function<Strings()>> explain;
  Label label;
};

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

LOCKSTEP_INLINE Tensors World::gather(const at::Tensor& tensor) {
  detail::require_dense(tensor, "world.gather()");
  const std::string own = detail::pack_shape(tensor).append(detail::bytes_of(detail::on_host(tensor)));
  Tensors all;
  for (std::string_view theirs :
       detail::gather_text(communicator("world.gather()"), own, {"world.gather() of tensors"})) {
    const auto [type, sizes] = detail::take_shape(theirs);
    all.push_back(detail::from_bytes(theirs, sizes, type).to(tensor.device()));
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
  detail::mark_changed(tensor);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor dense = tensor.detach().contiguous();
  const detail::ShapeLabel shaped(tensor, "world.broadcast()", root);
  if (dense.numel() == 0) {
    communicator("world.broadcast()").any(false, shaped.label);
  } else {
    communicator("world.broadcast()").broadcast(detail::as_bytes(dense), root, shaped.label);
  }
  if (!tensor.is_contiguous()) detail::overwrite(tensor, dense);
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
  detail::require_real_and_dense(tensor, method);
  job_->refuse_copied_buffer(tensor, method);
  const at::ScalarType type = tensor.is_floating_point() ? detail::widened(tensor.scalar_type()) : at::kLong;
  // One more element, so that even an empty tensor makes the ranks meet.
  const at::Tensor flat = at::zeros({tensor.numel() + (tensor.numel() == 0 ? 1 : 0)}, tensor.options().dtype(type));
  const at::Tensor total = detail::alias(flat, 0, tensor.sizes()).copy_(tensor.detach());
  communicator(method).all_reduce(flat, detail::ShapeLabel(tensor, method).label);
  return total;
}

}}  // namespace lockstep::LOCKSTEP_ABI
