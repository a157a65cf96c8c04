// The rules, and the checker against the plans of our policies and of a user's.
#include "support.hpp"

namespace plan {

using ls::Fact, ls::Scope, ls::Stage, ls::When;
using ls::detail::Fault;

struct Incomplete;

static_assert(ls::composable<> && ls::composable<ls::None, Pair, ls::None>);
static_assert(ls::composable<std::shared_ptr<PairImpl>> && ls::composable<torch::jit::Module>);
static_assert(!ls::composable<int> && !ls::composable<void> && !ls::composable<Incomplete> && !ls::composable<Pair&>);
static_assert(!ls::composable<PairImpl> && !ls::composable<ls::Frozen<Pair>> && !ls::composable<ls::Wrapped<>>);
// One accepted and one rejected list for each rule.
static_assert(ls::composable<ls::Wrapped<Pair, Pair>> && !ls::composable<Pair, Pair>);
static_assert(ls::composable<ls::SAM, ls::SyncEvery> && !ls::composable<ls::SAM, ls::GlobalSAM>);
static_assert(ls::composable<ls::Accumulate<ls::dynamic>> && !ls::composable<ls::Accumulate<0>>);
static_assert(ls::composable<ls::DiLoCo<1>> && !ls::composable<ls::DiLoCo<0>>);
static_assert(ls::composable<ls::PostLocalSGD<1, 0>> && !ls::composable<ls::PostLocalSGD<1, -1>>);
static_assert(ls::composable<ls::Compress<torch::kFloat16>> && !ls::composable<ls::Compress<torch::kFloat32>>);
static_assert(ls::composable<ls::Sharded, ls::SyncEveryBatch> && !ls::composable<ls::Sharded, ls::LocalSGD<2>>);
static_assert(ls::composable<ls::HybridSharded, ls::HierarchicalSGD> &&
              !ls::composable<ls::Sharded, ls::HierarchicalSGD>);
static_assert(ls::composable<ls::PowerSGD, ls::Sharded> &&
              !ls::composable<ls::PowerSGD, ls::Compress<torch::kFloat16>>);

// Settings without run state stay constants.
constexpr ls::LocalSGD<4> constant_settings{2};
static_assert(constant_settings.group_size == 2 && ls::LocalSGD<4>::period == 4);

/// The fault of a user's policy with these ops, among the policies `Others`.
template <class... Others>
constexpr Fault fault_of(std::initializer_list<ls::Op> ops) {
  ls::Declaration own{};
  own.ops = ops;  // g++ 12 cannot construct the list inside a const local.
  const std::array all{own, ls::detail::declaration_of<Others>()...};
  return ls::detail::first_fault(all);
}

constexpr ls::Op perturb{.stage = Stage::perturb, .takes = Fact::true_weights};
static_assert(fault_of({perturb, {.stage = Stage::restore, .gives = Fact::true_weights}}) == Fault::none);
static_assert(fault_of({perturb}) == Fault::left_undone);
// The update would start from perturbed weights.
static_assert(fault_of({perturb, {.stage = Stage::after_update, .gives = Fact::true_weights}}) == Fault::need_unmet);
// Only a skipped step shows this one.
static_assert(fault_of({perturb,
                        {.stage = Stage::restore, .when = When::unless_skipped, .gives = Fact::true_weights}}) ==
              Fault::left_undone);

static_assert(fault_of({{.stage = Stage::clip, .needs = Fact::norm}}) == Fault::none);
static_assert(fault_of({{.stage = Stage::prepare, .needs = Fact::norm}}) == Fault::need_unmet);
// Under sharding the gradient is gone after the update, and `synchronize()` never has one.
static_assert(fault_of({{.stage = Stage::after_update, .needs = Fact::gradient}}) == Fault::none);
static_assert(fault_of<ls::Sharded>({{.stage = Stage::after_update, .needs = Fact::gradient}}) == Fault::need_unmet);
static_assert(fault_of<ls::LocalSGD<2>>({{.stage = Stage::rejoin, .when = When::rejoined, .needs = Fact::gradient}}) ==
              Fault::need_unmet);

// One group may skip while another does not.
constexpr ls::Op world_wide{.stage = Stage::clip, .scope = Scope::world, .when = When::unless_skipped};
static_assert(fault_of({world_wide}) == Fault::none);
static_assert(fault_of<ls::LocalSGD<2>>({world_wide}) == Fault::collective_may_be_skipped);

static_assert(fault_of({{.stage = Stage::skip, .may_skip = true}}) == Fault::none);
static_assert(fault_of({{.stage = Stage::after_update, .may_skip = true}}) == Fault::skip_out_of_place);
// A veto that no vote follows.
static_assert(fault_of({{.stage = Stage::skip, .takes = Fact::agreement, .may_skip = true}}) == Fault::none);
static_assert(fault_of({{.stage = Stage::after_step, .takes = Fact::agreement}}) == Fault::left_undone);

static_assert(fault_of({{.stage = Stage::update}}) == Fault::stage_closed);
static_assert(fault_of({{.stage = Stage::clip}, {.stage = Stage::clip}}) == Fault::stage_closed);

struct Veto {
  static constexpr ls::Hooks hooks{.before_update = true};
  static bool before_update(const ls::Step&) { return true; }
};

}  // namespace plan

TEST_CASE("the checker rejects a plan without any op that gives a fact") {
  const auto& sound = ls::detail::Composition<Pair, ls::SAM, ls::HybridSharded, ls::DiLoCo<2>, ls::ClipNorm, plan::Veto,
                                              ls::Autocast<torch::kFloat16>, ls::Schedule>::plan;
  REQUIRE(first_flaw(sound, /*has_averager=*/true) == plan::Fault::none);
  std::string rejected;
  for (const auto& left_out : sound) {
    ls::detail::Plan rest;
    for (const auto& op : sound) {
      if (&op != &left_out) rest.push_back(op);
    }
    if (first_flaw(rest, /*has_averager=*/true) != plan::Fault::none) rejected += std::string(left_out.op) + " ";
  }
  CHECK(rejected == "probe sweep restore measure vote all_gather tick ");
}

TEST_CASE("the order of the policies does not change the order of the ops") {
  const auto names = [](const auto& ops) {
    std::string all;
    for (const auto& op : ops) all += std::string(op.op) + " ";
    return all;
  };
  using Half = ls::Autocast<torch::kFloat16>;
  const std::string expected = "keep_buffers sweep measure adapt_scale skip_non_finite clip update all_gather tick ";
  CHECK(names(ls::Trainer<Pair, ls::ClipNorm, ls::SkipNonFinite, Half, ls::Sharded>::plan) == expected);
  CHECK(names(ls::Trainer<ls::Sharded, Half, ls::SkipNonFinite, ls::ClipNorm, Pair>::plan) == expected);
}
