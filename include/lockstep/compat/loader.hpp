// The jobs that a torch::data loader has handed to its workers.
#pragma once

#include <torch/data/dataloader/stateless.h>

#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// Waits for the batches that the workers have been asked for, and drops them. Until then a loader refuses a new pass.
template <class Dataset, class Sampler>
void drop_pending_batches(torch::data::StatelessDataLoader<Dataset, Sampler>& loader) {
  // A derived class may name a protected member, and the pointer to it is good for any such loader.
  struct Derived : torch::data::StatelessDataLoader<Dataset, Sampler> {
    static auto member() { return &Derived::shuttle_; }
  };
  while ((loader.*Derived::member()).pop_result(loader.options().timeout)) continue;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
