"""Runs the doctest cases on real processes, for each transport and several numbers of ranks."""

import re

import pytest

JOBS = [(1, "shm"), (2, "shm"), (2, "gloo"), (3, "shm"), (3, "gloo"), (4, "shm"), (4, "gloo"), (5, "shm")]


@pytest.mark.parametrize(("ranks", "backend"), JOBS)
def test_cases(run, ranks, backend):
    done = run("tests/lockstep_tests", ranks=ranks, backend=backend, timeout=400, env={"LOCKSTEP_TIMEOUT": 60})
    cases, passed = re.search(r"test cases: +(\d+) \| +(\d+) passed", done.stdout).groups()
    assert cases == passed
    assert int(cases) > 40


def test_shm_protocol(run):
    assert run("tests/shm_threads").stdout == "0 wrong values\n"
