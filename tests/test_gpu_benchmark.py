"""The GPU benchmark's driver, on the CPU with tiny works. No time is judged here."""

import json
from pathlib import Path

import pytest

COMPARE = Path(__file__).parent.parent / "examples/benchmarks/gpu/compare.py"


@pytest.fixture
def compare(run, build, prefix, tmp_path):
    def results(work, *flags, check=True):
        common = ["--device=cpu", "--tiny", "--backend=eager", "--build", build, "--out", tmp_path]
        done = run(prefix / "bin/python", COMPARE, *common, f"--work={work}", *flags, timeout=900, check=check)
        return done, json.loads((tmp_path / f"{work}.json").read_text())

    return results


@pytest.mark.ci
def test_all_contenders_train_alike(compare):
    done, results = compare("mlp")
    assert len(results) == 8
    for result in results.values():
        assert result["loss"] == pytest.approx(results["plain"]["loss"], rel=1e-4)
        assert len(result["seconds"]) == 5
    assert "| lockstep, Exported and Capture | " in done.stdout


@pytest.mark.ci
def test_the_gpt_is_the_same_in_both_languages(compare):
    results = compare("small-gpt", "--contender", "ddp", "plain", "capture")[1]
    for result in results.values():
        assert result["loss"] == pytest.approx(results["ddp"]["loss"], rel=2e-3)


@pytest.mark.ci
@pytest.mark.parametrize("work", ["llama", "resnet-18"])
def test_a_model_without_a_twin_is_timed_in_python_and_skipped_in_libtorch(compare, work):
    assert list(compare(work, "--only=time", "--contender", "ddp", "plain", "capture")[1]) == ["ddp"]


@pytest.mark.ci
def test_a_failed_contender_is_named_and_the_others_are_timed(compare, tmp_path):
    (tmp_path / "mlp-tiny-cpu.lockstep").write_text("cut")
    done, results = compare("mlp", "--only=time", "--contender", "exported", "plain", check=False)
    assert done.returncode == 1
    assert "mlp, lockstep, Exported: it ended with 1" in done.stderr
    assert "seconds" in results["plain"]


@pytest.mark.ci
def test_aten_calls_are_printed(run):
    rows = [line.strip("| ").split(" | ") for line in run("examples/bench_aten_calls").stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == ["plain", "Sharded", "ClipNorm", "Ema", "SAM", "DiLoCo<2>"]
    assert all(float(few) == float(many) > 0 for _, few, _, many in rows)
