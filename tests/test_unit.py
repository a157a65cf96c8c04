"""Runs the doctest cases on real processes, for each transport and several numbers of ranks."""

import re

import pytest

JOBS = [(1, "shm"), (2, "shm"), (2, "gloo"), (3, "shm")]
JOBS += [pytest.param(*job, marks=pytest.mark.ci) for job in [(4, "gloo"), (5, "shm")]]


def passed_cases(run, suites, ranks, backend):
    done = run("tests/lockstep_tests", suites, ranks=ranks, backend=backend, timeout=400, env={"LOCKSTEP_TIMEOUT": 60})
    cases, passed = re.search(r"test cases: +(\d+) \| +(\d+) passed", done.stdout).groups()
    assert cases == passed
    return int(cases)


@pytest.mark.parametrize(("ranks", "backend"), JOBS)
def test_cases(run, ranks, backend):
    assert passed_cases(run, "--test-suite-exclude=*slow*", ranks, backend) > 40


@pytest.mark.ci
@pytest.mark.parametrize(("backend", "suites"), [("shm", "*slow*"), ("gloo", "*slow over Gloo")])
def test_slow_cases(run, backend, suites):
    assert passed_cases(run, f"--test-suite={suites}", 2, backend) > 0


def test_shm_protocol(run):
    assert run("tests/shm_threads").stdout == "0 wrong values\n"


def test_optimised_kernels(run):
    assert re.fullmatch(r"0 of [1-9]\d{3,} cases are wrong\n", run("tests/kernels").stdout)
