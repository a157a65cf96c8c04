"""A program pays in g++'s optimizer only for the features that it names."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
UNNAMED = (
    r"Checkpointer|SavedTrainer|BackgroundSave|FitLoop|CapturedPasses|GatheredWeights|ShardedWeight|Replay\b"
    r"|CompiledBackward|TensorExchange|GroupingByLength|lockstep::\w+::Sampler"
)


@pytest.mark.ci
def test_a_plain_trainer_compiles_no_other_feature(toolchain, tmp_path):
    torch = toolchain["torch"] / "include"
    folders = [ROOT / "include", torch, torch / "torch/csrc/api/include", toolchain["ranges"]]
    source = ROOT / "examples/benchmarks/loops/trainer.cpp"
    flags = ["-std=c++20", "-O2", *(f"-I{folder}" for folder in folders), f"-fdump-tree-cfg={tmp_path}/analysed"]
    subprocess.run(["g++", *flags, "-c", source, "-o", tmp_path / "trainer.o"], check=True)

    analysed = re.findall(r"^;; Function (lockstep::.*?) \(", (tmp_path / "analysed").read_text(), re.M)
    assert any("run_sweep" in name for name in analysed)
    assert not [name for name in analysed if re.search(UNNAMED, name)]
    generated = subprocess.check_output(["nm", "--demangle", tmp_path / "trainer.o"], text=True)
    assert "run_sweep" in generated
    assert not re.findall(f"{UNNAMED}|Muon|PagedTensor", generated)
