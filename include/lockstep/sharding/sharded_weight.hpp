// One parameter, of which this rank holds a piece, and at times the whole.
#pragma once

#include <ATen/record_function.h>

#include <string>
#include <vector>

#include "lockstep/comm/communicator.hpp"
#include "lockstep/compat/operator_fallback.hpp"
#include "lockstep/sharding/shared_weights.hpp"
#include "lockstep/support/on_demand.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Gives a tensor memory of its own, unless it has that, so that no other tensor loses it.
inline void own_its_memory(const at::Tensor& tensor) {
  const c10::StorageImpl& storage = storage_of(tensor);
  if (tensor.is_non_overlapping_and_dense() && storage.nbytes() == tensor.nbytes() && storage.resizable()) return;
  tensor.set_data(tensor.detach().clone());
}

class ShardedWeight final : public ManagedMemory {
 public:
  /// Decides when the weights of a unit come and go.
  struct Units {
    virtual void pin(std::size_t unit, const ShardedWeight& wanted) = 0;
    virtual void unpin(std::size_t unit) = 0;
    /// Returns false while weights may be gathered.
    virtual bool is_at_rest() const = 0;
    /// Whether a step is running, and is not in a pass.
    virtual bool is_updating() const = 0;

   protected:
    ~Units() = default;
  };

  /// `shared` is undefined, or from `share_room_for`.
  ShardedWeight(Units& units, std::size_t unit, NamedTensor parameter, std::size_t index, const ShardMap& shards,
                at::Tensor shared)
      : units_(units),
        unit_(unit),
        parameter_(std::move(parameter)),
        index_(index),
        shards_(shards),
        shared_(std::move(shared)) {}

  const at::Tensor& parameter() const { return parameter_.tensor; }
  const at::Tensor& piece() const { return piece_; }

  std::string absence() const {
    return text({"parameter ", parameter_.name,
                 " is sharded, and is gathered only for operators in the loss and inside ",
                 "trainer.with_offered_weights(). For any other use, as by torch::save or once the trainer has ended, ",
                 "call trainer.unshard() on all ranks first; a policy has step.local_parameters()"});
  }

  /// While it was whole, it may have moved to another type or device.
  bool fits_shared_memory() const {
    const at::Tensor& weight = parameter_.tensor;
    return shared_.defined() && weight.is_cpu() && weight.dtype() == shared_.dtype() &&
           weight.numel() == shared_.numel();
  }
  void leave_shared_memory() { shared_.reset(); }

  /// The parameter is whole. From now on this, which `self` owns, manages its memory, and frees it.
  void take_over(std::shared_ptr<ManagedMemory> self) {
    const at::Tensor& weight = parameter_.tensor;
    if (const auto paged = of(weight)) paged->settle();
    own_its_memory(weight);
    at::Tensor own = own_part_of(weight.detach());
    own = shared_.defined() ? alias(shared_, span().begin, own.sizes()).copy_(own) : own.clone();
    if (piece_.defined()) {
      piece_.set_data(own);
    } else {
      piece_ = std::move(own);
    }
    storage_ = weight.storage();
    drop_pages(storage_of(weight));
    set_managed_key(weight, true);
    set(storage_.unsafeGetStorageImpl(), std::move(self));
    release();
  }

  /// Leaves the parameter to itself, with its memory or without.
  void let_go() {
    while (!casts_.empty()) casts_.back()->let_go();
    if (storage_) set(std::exchange(storage_, {}).unsafeGetStorageImpl(), nullptr);
    if (is_present_) set_managed_key(parameter_.tensor, false);
  }

  /// Makes an ordinary tensor of each cast that is still in use, which may take a gather.
  void settle_casts() {
    while (!casts_.empty()) {
      const std::shared_ptr<Cast> cast = casts_.back();
      cast->make_ordinary();
    }
  }

  /// Starts a collective that fills `flat` with all elements.
  Work start_gather(Communicator& ranks, const Label& label, const at::Tensor& flat) const {
    std::vector<std::int64_t> bounds = shards_.bounds(index_, flat.numel());
    flat.narrow(0, bounds[shards_.rank()], piece_.numel()).copy_(piece_);
    for (std::int64_t& bound : bounds) bound *= flat.element_size();
    return ranks.submit({Collective::Kind::all_gather, as_bytes(flat), label, bounds});
  }

  void install(const at::Tensor& flat) {
    const at::Tensor& weight = parameter_.tensor;
    const auto in_its_order = [&] {
      return at::empty_strided(weight.sizes(), weight.strides(), flat.options()).copy_(flat.view(weight.sizes()));
    };
    give_memory(*storage_.unsafeGetStorageImpl(), weight.is_contiguous() ? flat : in_its_order());
    is_present_ = true;
  }

  /// In place of a gather. A `copy` stays as it is when the pieces change.
  void install_shared(bool copy) {
    install(copy ? shared_.clone() : at::from_blob(shared_.data_ptr(), shared_.sizes(), shared_.options()));
  }

  void release() {
    if (shared_.defined()) unmap_all_but(span(), shared_);
    take_memory(*storage_.unsafeGetStorageImpl(), "lockstep: " + absence());
    is_present_ = false;
    for (const std::shared_ptr<Cast>& cast : std::vector(casts_)) cast->release();
  }

  void pin(bool writes) override {
    if (writes && !units_.is_at_rest())
      fail({"parameter ", parameter_.name, " is sharded, and cannot be changed here; call trainer.unshard() first"});
    units_.pin(unit_, *this);
  }
  void unpin() override { units_.unpin(unit_); }

  /// So `import_weights` needs no more than a piece.
  bool takes_over_copy(const at::Tensor& to, const at::Tensor& from) override {
    if (!units_.is_at_rest() || to.sizes() != parameter_.tensor.sizes() || to.strides() != parameter_.tensor.strides())
      return false;
    piece_.copy_(own_part_of(from.detach().expand(to.sizes())));
    mark_changed(to);
    return true;
  }

  /// In the update, an optimizer without a rule gets the piece in the parameter's place for a moment.
  void before_set_data(const at::Tensor& tensor) override {
    if (!tensor.is_same(parameter_.tensor) || units_.is_updating()) return;
    fail({"parameter ", parameter_.name, " is sharded, and set_data() would cut it off from its trainer; use copy_(), ",
          "or call trainer.unshard() on all ranks first"});
  }

  void note_cast(const at::Tensor& source, const at::Tensor& copy) override {
    set_managed_key(copy, true);
    set(&storage_of(copy), casts_.emplace_back(new_shared<Cast>(*this, source, copy)));
    if (!is_present_) casts_.back()->release();
  }

 private:
  /// A 16-bit copy, which autograd would keep for backward. It goes with the weight, and is made again, until the
  /// pass or access ends.
  class Cast final : public ManagedMemory {
   public:
    Cast(ShardedWeight& weight, const at::Tensor& source, const at::Tensor& copy)
        : weight_(weight),
          source_(alias(source, 0, source.sizes(), source.strides())),
          storage_(copy.storage().getWeakStorageImpl()),
          address_(&storage_of(copy)),
          strides_(copy.strides().vec()),
          options_(copy.options()) {}

    void pin(bool writes) override {
      weight_.pin(/*writes=*/false);
      if (!std::exchange(is_present_, true)) {
        const PlainMath plain;
        const at::DisableRecordFunctionGuard unseen;
        give_memory(*storage_.lock(), at::empty_strided(source_.sizes(), strides_, options_).copy_(source_));
      }
      if (writes) let_go();  // It is no copy any more.
    }
    void unpin() override { weight_.unpin(); }

    void make_ordinary() {
      const auto storage = storage_.lock();
      if (!storage) return let_go();
      pin(/*writes=*/true);
      unpin();
    }

    void release() {
      const auto storage = storage_.lock();
      if (!storage) return let_go();
      take_memory(*storage, "lockstep: " + weight_.absence());
      is_present_ = false;
    }

    void let_go() {
      const auto self = std::ranges::find(weight_.casts_, this, &std::shared_ptr<Cast>::get);
      const std::shared_ptr<Cast> alive_until_return = std::move(*self);
      weight_.casts_.erase(self);
      set(address_, nullptr);
    }

   private:
    ShardedWeight& weight_;
    at::Tensor source_;
    WeakStorage storage_;
    const c10::StorageImpl* address_;
    std::vector<std::int64_t> strides_;
    at::TensorOptions options_;
    bool is_present_ = true;
  };

  at::Tensor own_part_of(const at::Tensor& whole) const {
    return whole.reshape(-1).narrow(0, span().begin, span().length);
  }

  Span span() const { return shards_.own(index_, parameter_.tensor.numel()); }

  Units& units_;
  std::size_t unit_;
  NamedTensor parameter_;
  std::size_t index_;
  const ShardMap& shards_;
  at::Tensor shared_;
  at::Tensor piece_;
  c10::Storage storage_;  // Null while the parameter is left to itself.
  bool is_present_ = false;
  std::vector<std::shared_ptr<Cast>> casts_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
