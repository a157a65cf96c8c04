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


def test_steady_steps_take_no_fresh_pages(build):
    def faults(steps):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        command = [build / "examples/bench_worker", "--model=cnn", "--batch=64", "--accumulate=4"]
        subprocess.run(command, input=f"run {steps}\n", text=True, capture_output=True, check=True, timeout=120)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    # With glibc left as it starts, each of these steps takes about 2,500.
    assert (faults(50) - faults(20)) / 30 < 250
