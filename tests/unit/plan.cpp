// The rules, and the checker against every plan.
#include "support.hpp"

namespace plan {

using namespace ls::detail;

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

std::vector<Spec> every_spec() {
  std::vector<Spec> specs;
  for (unsigned code = 0; code < 5 * 3 * 3 * 64; ++code) {
    unsigned rest = code;
    const auto next = [&](unsigned choices) { return std::exchange(rest, rest / choices) % choices; };
    Spec spec{.sync = static_cast<Sync>(next(5)), .sweeps = static_cast<Sweeps>(next(3))};
    const unsigned hook = next(3);
    spec.before_update = hook > 0;
    spec.veto = hook > 1;
    spec.autocast = next(2) == 1 ? Precision::float16 : Precision::full;
    for (bool* flag : {&spec.sharded, &spec.clip, &spec.skip_non_finite, &spec.schedule, &spec.after_step})
      *flag = next(2) == 1;
    if (first_fault(spec) == Fault::none) specs.push_back(spec);
  }
  return specs;
}

/// `plan` with entry `index` present `times` times.
Plan altered(const Plan& plan, std::size_t index, int times) {
  Plan result;
  for (std::size_t i = 0; i < plan.size(); ++i) {
    for (int n = i == index ? times : 1; n > 0; --n) result.add(plan[i]);
  }
  return result;
}

}  // namespace plan

TEST_SUITE("two ranks") {  // Once is enough.
  TEST_CASE("the checker accepts every plan, and rejects each with an op deleted or doubled") {
    const auto specs = plan::every_spec();
    CHECK(specs.size() == 7 * 3 * 3 * 32);
    int wrongly_rejected = 0, wrongly_accepted = 0;
    for (const auto& spec : specs) {
      const auto sound = build_plan(spec);
      wrongly_rejected += !first_flaw(spec, sound).empty();
      for (std::size_t i = 0; i < sound.size(); ++i) {
        wrongly_accepted += first_flaw(spec, plan::altered(sound, i, by_rank(0, 2))).empty();
      }
    }
    CHECK(wrongly_rejected == 0);
    CHECK(wrongly_accepted == 0);
  }
}

TEST_CASE("the checker names a flaw of order or scope") {
  using namespace ls::detail;
  const auto flaw = [](const Spec& spec, std::initializer_list<Entry> entries) {
    Plan made;
    for (const Entry& entry : entries) made.add(entry);
    return std::string(first_flaw(spec, made));
  };
  CHECK(flaw({}, {{Op::sweep, Scope::group}}) == "a sweep reduces over the wrong ranks");
  CHECK(flaw({.clip = true}, {{Op::sweep, Scope::world}, {Op::measure}}) ==
        "the norm is not that of the reduced gradient");
  CHECK(flaw({}, {{Op::sweep, Scope::world}, {Op::normalise}, {Op::update}, {Op::tick}}) == "a skipped step updates");
}
