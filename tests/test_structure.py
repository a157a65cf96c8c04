"""The library's shape: which way includes point, and who may know of which algorithm."""

import re
from pathlib import Path

import pytest

LIBRARY = Path(__file__).resolve().parent.parent / "include/lockstep"
HEADERS = sorted(LIBRARY.rglob("*.hpp"))
# A header includes only from its own layer and from earlier ones.
LAYERS = [
    *("config", "support", "compat", "plan", "parameters", "extend", "comm", "launch", "checkpoint", "weights", "data"),
    *(
        "exported",
        "gradients",
        "optim",
        "compose",
        "replicas",
        "step",
        "sharding",
        "capture",
        "saving",
        "recipes",
        "policies",
    ),
    *("loop", "trainer", "definitions", "lockstep"),
]
# What a user's policy can include too.
PUBLIC = ("extend/", "policies/")
CORE = ("plan", "gradients", "optim", "compose", "replicas", "step", "sharding", "capture", "saving")
# What marks a name of LibTorch's as not meant for us.
UNDOCUMENTED = (
    r"\b(?:at|c10|torch)::(?:\w+::)*(?:impl|detail)::\w+|\b(?:ska|caffe2)\b|(?:\b::|\.|->)(?:_[a-z]|unsafe)\w+"
)
# Those that may be used outside compat/, since they are the same in every LibTorch that we support.
PLAIN_USES = (
    *("::_foreach_", "::_fused_", ".unsafeGetTensorImpl", "ska", "caffe2", "c10::impl::ExcludeDispatchKeyGuard"),
    *(
        "c10::impl::IncludeDispatchKeyGuard",
        ".unsafeGetStorageImpl",
        "c10::impl::VirtualGuardImpl",
        "torch::detail::ModuleHolderIndicator",
        "._is_zerotensor",
        "._ivalue",
    ),
    *("._unsafe_get_target", "._reduce_scatter_base", "._allgather_base"),
)
ALGORITHMS = (
    r"LocalSGD|DiLoCo|PowerSGD|Hierarchical|\bSAM\b|GlobalSAM|\bEma\b|ClipNorm|Compress\b|SkipNonFinite|Schedule\b"
)


def name_of(header):
    return str(header.relative_to(LIBRARY))


def layer_of(name):
    return LAYERS.index(name.split("/")[0].removesuffix(".hpp"))


def includes_of(header):
    return re.findall(r'#include "lockstep/([^"]+)"', header.read_text())


def code_of(header):
    """Without comments and messages."""
    return re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', "", header.read_text())


def test_includes_point_one_way():
    backwards = [
        f"{name_of(header)} includes {included}"
        for header in HEADERS
        for included in includes_of(header)
        if layer_of(included) > layer_of(name_of(header))
    ]
    assert len(HEADERS) > 100
    assert not backwards


def test_the_plan_includes_only_itself():
    included = {name for header in LIBRARY.glob("plan/*.hpp") for name in includes_of(header)}
    assert {name.split("/")[0] for name in included} == {"plan", "config.hpp"}


@pytest.mark.parametrize("header", sorted(LIBRARY.glob("policies/*.hpp")), ids=name_of)
def test_a_policy_has_no_more_access_than_a_user(header):
    assert "detail" not in header.read_text()
    assert all(name.startswith(PUBLIC) for name in includes_of(header))


def test_only_policies_name_an_algorithm():
    core = [header for folder in CORE for header in LIBRARY.glob(f"{folder}/*.hpp")]
    assert not [
        name_of(header) for header in [*core, LIBRARY / "trainer.hpp"] if re.search(ALGORITHMS, code_of(header))
    ]


def test_undocumented_names_of_libtorch_are_in_compat_or_listed():
    outside = [header for header in HEADERS if not name_of(header).startswith("compat/")]
    used = {name for header in outside for name in re.findall(UNDOCUMENTED, code_of(header))}
    assert not [name for name in used if not name.startswith(PLAIN_USES)]
    assert not [start for start in PLAIN_USES if not any(name.startswith(start) for name in used)]


def test_the_buckets_are_private_to_gradients():
    outside = [header for header in HEADERS if not name_of(header).startswith("gradients/")]
    assert not [name_of(header) for header in outside if re.search(r"\b(Buckets?|GradientSlot)\b", code_of(header))]


def test_every_definition_is_listed():
    assert includes_of(LIBRARY / "definitions.hpp") == sorted(name_of(header) for header in LIBRARY.rglob("*-inl.hpp"))


@pytest.mark.parametrize("name", ["top_k", "gossip"])
def test_an_example_of_a_policy_is_under_80_lines(name):
    examples = LIBRARY.parent.parent / "examples"
    assert sum(len(path.read_text().splitlines()) for path in examples.rglob(f"{name}.?pp")) in range(40, 80)
