"""The distilgpt2 example against the same job in PyTorch. It downloads the model."""

import re
from pathlib import Path

import pytest
from exported_packages import python_with

pytestmark = pytest.mark.download
ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples/finetune"

LOSS_OF_STEP_21 = """
import sys, torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/tuned", output_loading_info=True)
assert not any(report.values()), report
assert transformers.AutoTokenizer.from_pretrained(sys.argv[1] + "/tuned")("Hello").input_ids == [15496]
steps = torch.load(sys.argv[1] + "/tokens.pt").split(8)
rows = steps[20 % len(steps)]
print("step 21 loss", model(rows, labels=rows).loss.item())
"""


def losses(result):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", result.stdout, re.MULTILINE)]


def test_finetuning_matches_pytorch_and_transformers_loads_the_result(run, tmp_path):
    python = python_with("transformers")
    job = tmp_path / "job"
    run(python, EXAMPLE / "prepare.py", ROOT / "docs/python.md", job, timeout=1800)
    ours = losses(run("examples/finetune", job, 20, 0, ranks=2, timeout=1800))
    ours += losses(run(python, "-c", LOSS_OF_STEP_21, job, timeout=1800))
    theirs = losses(run(python, EXAMPLE / "reference.py", job, 21, timeout=1800))

    assert len(theirs) == 21
    assert ours == pytest.approx(theirs, abs=1e-3)
    refusal = run("examples/finetune", job, 1, 0.3, check=False)
    assert refusal.returncode == 1
    assert "run prepare.py with --dropout 0.3" in refusal.stderr
    print("largest difference:", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
