"""The benchmarks run, and count what they claim to. No time is judged here."""

import json
import resource
import subprocess
from pathlib import Path

import pytest

BENCH = Path(__file__).parent.parent / "examples/benchmarks/bench.py"


@pytest.fixture
def bench(run, build, prefix, tmp_path):
    def results(name, *flags):
        run(prefix / "bin/python", BENCH, name, "--build", build, "--out", tmp_path, *flags, timeout=600)
        return json.loads((tmp_path / f"{name}.json").read_text())["results"]

    return results


def test_contenders_reach_the_same_weights_with_the_same_bytes(bench, tmp_path):
    names = ["floor", "lockstep", "lockstep-gloo", "ddp-tuned"]
    results = bench("speed", "--work=gpt", "--accumulate=2", "--rounds=1", "--seconds=0.01", "--contender", *names)
    floor, shm, gloo, ddp = results
    for result in (floor, shm, gloo):
        assert result["weight_difference"] < 0.02

    gradient = pytest.approx(4 * ddp["parameters"], rel=0.01)
    assert [result["rounds"][0]["socket_bytes"] for result in results] == [0, 0, gradient, gradient]
    assert shm["rounds"][0]["payload_bytes"] == gradient
    assert "| lockstep | shm |" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_baseline_is_run_in_place_of_the_worker(run, build, prefix, tmp_path):
    other, calls = tmp_path / "other_worker", tmp_path / "calls"
    other.write_text(f'#!/bin/sh\necho "$1" >>"{calls}"\nexec "{build}/examples/bench_worker" "$@"\n')
    other.chmod(0o755)
    flags = ("--work=mlp-8x64", "--accumulate=1", "--rounds=2", "--seconds=0.01", "--contender=lockstep-sharded")
    run(prefix / "bin/python", BENCH, "--build", build, "--out", tmp_path, "--baseline", other, *flags, timeout=600)
    assert calls.read_text().split() == ["--method=sharded"] * 2
    results = json.loads((tmp_path / "baseline.json").read_text())["results"]
    assert [result["contender"] for result in results] == ["lockstep-sharded", "baseline-lockstep-sharded"]
    assert results[1]["weight_difference"] == 0


@pytest.mark.ci
def test_sharded_gradients_keep_to_their_bound(bench):
    results = bench("memory", "--group=gradients", "--ranks=2")
    plain, sharded, every_batch = (peak["live"] for peak in results["gradient_peak_bytes"].values())
    whole, bound = results["gradient_bytes"], results["bound_bytes"]
    assert bound < whole <= plain
    assert whole / 2 < sharded <= bound
    assert whole / 2 < every_batch <= bound


def test_steady_steps_take_no_fresh_pages(build):
    def faults(steps):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        command = [build / "examples/bench_worker", "--model=cnn", "--batch=64", "--accumulate=4"]
        subprocess.run(command, input=f"run {steps}\n", text=True, capture_output=True, check=True, timeout=120)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    # With glibc left as it starts, each of these steps takes about 2,500.
    assert (faults(50) - faults(20)) / 30 < 250


def test_recomputing_keeps_a_third_of_the_memory_at_most(bench):
    results = bench("recipes", "--width=32", "--rounds=1")
    plain, recomputed = results["recompute"][0]["bytes"]
    assert 0 < recomputed <= plain / 3
    assert len(results["muon"]) == 1


def test_the_compile_benchmark_finds_the_headers(run, build, tmp_path):
    command = (build / "examples/bench_compiler.txt").read_text().splitlines()
    source = tmp_path / "program.cpp"
    source.write_text("#include <lockstep/lockstep.hpp>\n")
    run(*command, "-E", source, "-o", tmp_path / "program.ii")
    assert "namespace lockstep" in (tmp_path / "program.ii").read_text()
