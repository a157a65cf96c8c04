// One run of a compiled graph, during which sharded weights come and go.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "lockstep/exported/program.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::exported {

class PackageRun final : PackageListener, Immovable {
 public:
  /// As `PackageListener::has_made`.
  using TakeResult = c10::function_ref<void(std::size_t, at::Tensor&)>;

  PackageRun(const CompiledModel& model, std::int64_t package, TakeResult take)
      : model_(model), package_(*static_cast<AotiPackage*>(model.packages.at(package).get())), take_(take) {}
  ~PackageRun() { show_absence(); }

  Tensors operator()(Tensors arguments) {
    for (std::size_t i = 0; i < arguments.size(); ++i) look_at(arguments[i], i);
    // A GPU's package starts by checking each argument's alignment, which a null pointer passes.
    std::erase_if(absent_, [](c10::Storage& each) { return !throws_on_access(*each.unsafeGetStorageImpl()); });
    for (const c10::Storage& each : absent_) throws_on_access(*each.unsafeGetStorageImpl()) = false;
    try {
      return package_.run(std::move(arguments), take_ || !managers_.empty() ? this : nullptr);
    } catch (const Error&) {
      throw;
    } catch (const std::exception&) {
      const std::string cause = current_cause();
      fail({model_.path, ": ", cause.substr(0, cause.find("\nException raised from"))});  // A backtrace follows.
    }
  }

 private:
  void look_at(const at::Tensor& argument, std::size_t index) {
    std::shared_ptr<ManagedMemory> manager = ManagedMemory::of(argument);
    if (!manager) return;
    const bool is_aligned = argument.storage_offset() * argument.element_size() % 16 == 0;
    if (!package_.calls_its_host() || !is_aligned) return for_the_whole_run_.add(std::move(manager));
    managers_.resize(index + 1);
    managers_[index] = std::move(manager);
    absent_.push_back(argument.storage());
  }

  void show_absence() {
    for (const c10::Storage& each : std::exchange(absent_, {})) throws_on_access(*each.unsafeGetStorageImpl()) = true;
  }

  void needs(std::size_t argument) override {
    if (argument < managers_.size()) for_now_.add(managers_[argument]);
  }

  void needs_nothing() override {
    show_absence();
    for_now_.clear();
  }

  void has_made(std::size_t result, at::Tensor& tensor) override {
    if (take_) take_(result, tensor);
  }

  const CompiledModel& model_;
  AotiPackage& package_;
  TakeResult take_;
  std::vector<std::shared_ptr<ManagedMemory>> managers_;  // By argument, up to the last that has one.
  std::vector<c10::Storage> absent_;                      // Until the package's first call, these seem to be there.
  Pins for_the_whole_run_;
  Pins for_now_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::exported
