"""The library's shape: which way includes point, and who may know of which algorithm."""

import re
from pathlib import Path

import pytest

LIBRARY = Path(__file__).resolve().parent.parent / "include/lockstep"
HEADERS = sorted(LIBRARY.rglob("*.hpp"))
# A header includes only from its own layer and from earlier ones.
LAYERS = [
    *("config", "support", "compat", "plan", "parameters", "extend", "comm", "launch", "data", "checkpoint", "weights"),
    *("exported", "gradients", "optim", "step", "recipes", "policies", "loop", "trainer", "definitions", "lockstep"),
]
# What a user's policy can include too.
PUBLIC = ("extend/", "policies/")
ALGORITHMS = (
    r"LocalSGD|DiLoCo|PowerSGD|Hierarchical|\bSAM\b|GlobalSAM|\bEma\b|ClipNorm|Compress\b|SkipNonFinite|Schedule"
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
    core = [header for folder in ("plan", "step", "gradients", "optim") for header in LIBRARY.glob(f"{folder}/*.hpp")]
    assert not [
        name_of(header) for header in [*core, LIBRARY / "trainer.hpp"] if re.search(ALGORITHMS, code_of(header))
    ]


def test_every_definition_is_listed():
    assert includes_of(LIBRARY / "definitions.hpp") == sorted(name_of(header) for header in LIBRARY.rglob("*-inl.hpp"))


@pytest.mark.parametrize("name", ["top_k", "gossip"])
def test_an_example_of_a_policy_is_under_80_lines(name):
    examples = LIBRARY.parent.parent / "examples"
    assert sum(len(path.read_text().splitlines()) for path in examples.rglob(f"{name}.?pp")) in range(40, 80)
