"""Runs survive kills, and checkpoints of every released format still open."""

import re
import shutil
from pathlib import Path

import pytest
import soak

KEPT = Path(__file__).resolve().parent / "checkpoints"


def test_a_short_soak(build):
    runs, differed, _ = soak.soak(build / "tests/soak", kills=12, seed=1, kills_a_run=2)
    assert (runs, differed) == (len(soak.POLICIES), 0)


# These folders are never regenerated: a later lockstep has to open them as they are. Each was saved at step 12, on
# two ranks; the sums are those of the weights at step 16 of an unbroken run.
@pytest.mark.parametrize(
    ("version", "policy", "expected"),
    [(1, "sharded", 4.808607), (1, "each", 5.886939), (1, "post-local", 4.720747), (1, "diloco", 4.689867)],
)
def test_a_kept_checkpoint_goes_on_as_its_run_did(run, tmp_path, version, policy, expected):
    folder = shutil.copytree(KEPT / f"v{version}" / policy, tmp_path / policy)
    done = run("tests/soak", policy, folder, 16, ranks=2)
    assert done.stdout.count("starts at step 12") == 2
    tolerance = 5e-3 if policy == "post-local" else 1e-4  # It computes in fp16, which CPUs round differently.
    assert float(re.search(r"^sum (\S+)", done.stdout, re.MULTILINE)[1]) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_kept_sharded_checkpoint_opens_on_other_numbers_of_ranks(run, tmp_path, ranks):
    folder = shutil.copytree(KEPT / "v1/sharded", tmp_path / "sharded")
    assert run("tests/soak", "sharded", folder, 16, ranks=ranks).stdout.count("starts at step 12") == ranks
