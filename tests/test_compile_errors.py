"""Each misuse is one compiler error, which starts with "lockstep:" and says what to write instead."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

PRELUDE = """
#include <lockstep/lockstep.hpp>
namespace ls = lockstep;
struct NetImpl : torch::nn::Module {};
TORCH_MODULE(Net);
inline auto loss = [](Net&, int) { return torch::zeros({}); };
struct Misspelt { static constexpr ls::Hooks hooks{.after_step = true}; void after_stp(const ls::Step&); };
struct Unnamed { static constexpr ls::Hooks hooks{}; void after_step(const ls::Step&); };
struct Crooked { static constexpr ls::Hooks hooks{.after_step = true}; void after_step(int); };
struct Unlisted { static constexpr ls::Declaration declaration{}; double setting; };
struct Idle { static constexpr ls::Declaration declaration{.ops = {{.stage = ls::Stage::clip}}}; };
struct Mute { static constexpr ls::Declaration declaration{.slot = ls::Slot::wire}; void reduce(int); };
struct Aloof { static constexpr ls::Declaration declaration{.slot = ls::Slot::sync}; };
struct Slotless {
  static constexpr ls::Declaration declaration{};
  void reduce(const ls::Step&, const ls::NamedTensors&);
  void conclude(bool);
};
template <ls::Stage S, ls::Fact Needs, ls::Fact Takes = ls::Fact::none, bool Skips = false>
struct WithOp {
  static constexpr ls::Declaration declaration{.ops = {{.stage = S, .scope = ls::Scope::world,
    .when = ls::When::unless_skipped, .needs = Needs, .takes = Takes, .may_skip = Skips}}};
  void run(ls::At<S>, const ls::Step&);
};
using ls::Fact, ls::Stage;
"""


def used(policies, models="net", settings=""):
    """A trainer that is built and then used, since neither may add a second error."""
    return (
        f"ls::Trainer<{policies}> t(world, {models}, optimizer{settings}); "
        "for (auto&& w : t.windows(std::vector{1})) t.step(w, loss); t.fit(std::vector{1}, loss); t.synchronize();"
    )


MISUSES = {
    "FullySharded cannot be combined": used("Net, ls::FullySharded, ls::Capture"),
    "reads all parameters and cannot be sharded": "torch::optim::LBFGS lbfgs(optimizer.param_groups()[0].params()); "
    "ls::Trainer<Net, ls::Sharded> t(world, net, lbfgs);",
    "two policies take the same slot": used("Net, ls::SyncEvery, ls::LocalSGD<2>"),
    "neither a model nor a policy": used("Net, int"),
    "(Net, not NetImpl)": used("NetImpl"),
    "Write one Wrapped<M1, M2>": used("Net, Net", "{net, net}"),
    "Write Accumulate<1> or more": used("Net, ls::Accumulate<0>"),
    "lockstep: Sharded cannot be combined": used(
        "Net, ls::Sharded, ls::DiLoCo<2>", settings=", ls::DiLoCo<2>{.lr = 1}"
    ),
    "Write a period K of 1 or more": used("Net, ls::LocalSGD<0>"),
    "Write a W of 0 or more": used("Net, ls::PostLocalSGD<1, -1>"),
    "take a 16-bit type": used("Net, ls::Autocast<torch::kFloat32>"),
    "Write Wrapped<Trained, Frozen<M>>": used("ls::Frozen<Net>"),
    "Wrapped lists models only": used("ls::Wrapped<Net, ls::SAM>"),
    "Add one that is not Frozen": used("ls::Wrapped<ls::Frozen<Net>>"),
    "a trainer needs a model": used("ls::SAM"),
    "a policy is listed twice": used("Net, ls::Ema, ls::Ema"),
    "Check the spelling": used("Net, Misspelt"),
    "does not name. Add it": used("Net, Unnamed"),
    "a hook has the wrong signature": used("Net, Crooked"),
    "must list its settings": used("Net, Unlisted"),
    "an op that it cannot run": used("Net, Idle"),
    "must be a codec": used("Net, Mute"),
    "must be an Averager": used("Net, Aloof"),
    "called only from its slot": used("Net, Slotless"),
    "one of the trainer's own stages": used("Net, WithOp<Stage::update, Fact::none>"),
    "needs a fact that does not hold": used("Net, WithOp<Stage::prepare, Fact::gradient>"),
    "which the other ranks cannot know": used("Net, ls::LocalSGD<2>, WithOp<Stage::clip, Fact::none>"),
    "only between its sweep and its update": used("Net, WithOp<Stage::prepare, Fact::none, Fact::none, true>"),
    "some step never gets back": used("Net, WithOp<Stage::after_step, Fact::none, Fact::true_weights>"),
    "a policy that the trainer does not have": used("Net", settings=", ls::ClipNorm{1}"),
    "settings are passed twice": used("Net, ls::SAM", settings=", ls::SAM{}, ls::SAM{}"),
    "a setting with no default": used("Net, ls::Accumulate<ls::dynamic>"),
    "the loss has the wrong signature": used("Net") + "t.step(1, [](Net&, int) { return 1.0; });",
    "step takes a window, not a batch": used("Net, ls::Accumulate<2>") + "t.step(1, loss);",
    "Write policy<P>() with P as": used("Net") + "t.policy<ls::SAM>().rho = 1;",
}


@pytest.fixture(scope="module")
def errors(check_syntax):
    """Each misuse has its own message, so all fit one file, where a second error for any would show in the count."""

    def errors_of(bodies):
        functions = (
            f"void f{i}(ls::World& world, Net net, torch::optim::SGD& optimizer) {{ {body} }}"
            for i, body in enumerate(bodies)
        )
        done = check_syntax(PRELUDE + "\n".join(functions), "-fmax-errors=0", "-Wno-unused-command-line-argument")
        return re.findall(r"error: (.*)", done.stderr)

    bodies = list(MISUSES.values())
    with ThreadPoolExecutor() as pool:
        return [error for half in pool.map(errors_of, [bodies[::2], bodies[1::2]]) for error in half]


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_named(errors, words):
    assert sum("lockstep: " in error and words in error for error in errors) == 1, errors


def test_there_is_no_other_error(errors):
    assert len(errors) == len(MISUSES), "\n".join(errors)
