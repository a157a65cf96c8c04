// lockstep: data-parallel training for LibTorch. This is the one header to include.
#pragma once

#include <torch/torch.h>

#include "lockstep/data/prefetch.hpp"
#include "lockstep/exported/exported.hpp"
#include "lockstep/launch/launch.hpp"
#include "lockstep/launch/seed.hpp"
#include "lockstep/optim/add_group.hpp"
#include "lockstep/optim/muon.hpp"
#include "lockstep/policies/accumulate.hpp"
#include "lockstep/policies/autocast.hpp"
#include "lockstep/policies/capture.hpp"
#include "lockstep/policies/clip_norm.hpp"
#include "lockstep/policies/compress.hpp"
#include "lockstep/policies/cross_rank_loss.hpp"
#include "lockstep/policies/diloco.hpp"
#include "lockstep/policies/ema.hpp"
#include "lockstep/policies/hierarchical_sgd.hpp"
#include "lockstep/policies/local_buffers.hpp"
#include "lockstep/policies/local_sgd.hpp"
#include "lockstep/policies/master_weights.hpp"
#include "lockstep/policies/post_local_sgd.hpp"
#include "lockstep/policies/power_sgd.hpp"
#include "lockstep/policies/publish.hpp"
#include "lockstep/policies/reduce_on_plateau.hpp"
#include "lockstep/policies/sam.hpp"
#include "lockstep/policies/schedule.hpp"
#include "lockstep/policies/sharded.hpp"
#include "lockstep/policies/skip_non_finite.hpp"
#include "lockstep/policies/streaming_diloco.hpp"
#include "lockstep/policies/sync_every.hpp"
#include "lockstep/recipes/recompute.hpp"
#include "lockstep/recipes/sync_batch_norm.hpp"
#include "lockstep/sharding/paging.hpp"
#include "lockstep/trainer.hpp"
#include "lockstep/weights/weights.hpp"

#if !LOCKSTEP_COMPILED
#include "lockstep/definitions.hpp"
#endif
