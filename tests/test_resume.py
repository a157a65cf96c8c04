"""Runs survive kills, and checkpoints of every released format still open."""

import contextlib
import fcntl
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import soak
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "include/lockstep"))
import lockstep_export

KEPT = Path(__file__).resolve().parent / "checkpoints"


def test_a_short_soak(build):
    runs, differed, _ = soak.soak(build / "tests/soak", kills=16, seed=1, kills_a_run=2)
    assert (runs, differed) == (len(soak.POLICIES), 0)


@pytest.mark.parametrize(("ranks", "backend", "count"), [(1, "shm", 5), (2, "shm", 15), (3, "gloo", 5)])
def test_drawn_programs_end_as_without_folder_evaluations_and_mishaps(run, tmp_path, ranks, backend, count):
    done = run("tests/whole_program", "many", tmp_path, 1000 * ranks, count, ranks=ranks, backend=backend, timeout=300)
    differed, mishaps = re.search(rf"(\d+) of {count} programs differ, after (\d+) mishaps", done.stdout).groups()
    assert int(differed) == 0 and int(mishaps) >= count


def test_drawn_programs_survive_kills_and_signals(build):
    differed, cut_short = soak.interrupt_programs(build / "tests/whole_program", count=3, seed=1)
    assert differed == 0 and cut_short > 0


# checkpoints/make.sh makes the folders of a new format. They are never made again: a later lockstep has to open them
# as they are. Each was saved at step 12, and the sums are what the release that wrote it reaches at step 16.
@pytest.mark.parametrize(
    ("version", "policy", "ranks", "mode", "expected"),
    [
        (1, "sharded", 2, "blocking", 5.458166),
        (1, "each", 2, "blocking", 6.607727),
        (1, "post-local", 2, "blocking", 5.542836),
        (1, "diloco", 2, "blocking", 5.443768),
        (2, "sharded", 2, "joined", 4.210388),
        (2, "each", 2, "blocking", 4.071815),
        (2, "post-local", 2, "blocking", 4.313842),
        (2, "diloco", 2, "background", 4.199197),
        (2, "power", 2, "blocking", 4.233396),
        (2, "hybrid", 4, "blocking", 4.069992),
    ],
)
def test_a_kept_checkpoint_goes_on_as_its_run_did(run, tmp_path, version, policy, ranks, mode, expected):
    folder = shutil.copytree(KEPT / f"v{version}" / policy, tmp_path / policy)
    done = run("tests/soak", policy, folder, 16, mode, ranks=ranks)
    assert done.stdout.count("starts at step 12") == ranks
    tolerance = 5e-3 if policy == "post-local" else 1e-4  # It computes in fp16, which CPUs round differently.
    assert float(re.search(r"portable sum (\S+)", done.stdout)[1]) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("kept", "ranks"), [("v1/sharded", 1), ("v1/sharded", 3), ("v2/hybrid", 3)])
def test_a_kept_sharded_checkpoint_opens_on_other_numbers_of_ranks(run, tmp_path, kept, ranks):
    folder = shutil.copytree(KEPT / kept, tmp_path / "run")
    assert run("tests/soak", "sharded", folder, 16, ranks=ranks).stdout.count("starts at step 12") == ranks


def test_local_buffers_are_saved_by_rank_and_do_not_stop_a_change_of_size(run, tmp_path):
    folder = shutil.copytree(KEPT / "v2/power", tmp_path / "run")
    assert "1.running_mean" in lockstep_export.load_checkpoint(folder)
    assert run("tests/soak", "power", folder, 14, ranks=3).stdout.count("starts at step 12") == 3


@contextlib.contextmanager
def saving_job(build, folder):
    """A job of one rank that saves to the folder all the time."""
    with soak.start(build / "tests/soak", "sync", folder, soak.ENDLESS, 1, "shm") as job:
        try:
            deadline = time.monotonic() + 100
            while soak.saved_steps(folder) == 0:
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            yield
            assert job.poll() is None, job.stderr.read()
        finally:
            job.kill()


def test_another_job_may_load_a_folder_that_is_in_use_but_not_save_there(build, run, tmp_path):
    with saving_job(build, tmp_path):
        second = run("tests/soak", "sync", tmp_path, soak.ENDLESS, check=False)
        loads = run("tests/soak", "sync", tmp_path, 50, "load", ranks=2).stdout.splitlines()
    assert second.returncode == 1 and "another job or trainer is saving there" in second.stderr
    assert len(loads) == 100 and len(set(loads)) > 1
    steps = soak.saved_steps(tmp_path)
    assert f"starts at step {steps}" in run("tests/soak", "sync", tmp_path, steps + 2).stdout


def test_a_save_on_another_machine_keeps_this_one_out(run, tmp_path):
    with (tmp_path / "checkpoint.lock").open("w") as lock:  # NFS shares this lock, and not that of the folder.
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "it is locked" in run("tests/soak", "sync", tmp_path, 2, check=False).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.lock"]


@pytest.mark.parametrize(("file", "mode"), [(".draft", "blocking"), ("-1.zip", "background"), (".draft", "exit")])
def test_a_quota_error_on_closing_fails_the_job_and_keeps_the_checkpoint(run, tmp_path, file, mode):
    folder = shutil.copytree(KEPT / "v1/sharded", tmp_path / "sharded")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = run("tests/soak", "sharded", folder, 14, mode, ranks=2, env={"FAIL_CLOSE": file}, check=False)
    assert done.returncode != 0
    assert "Disk quota exceeded" in done.stderr or "another rank did not write its part" in done.stderr
    assert {path: path.read_bytes() for path in before} == before
    if file == ".draft":  # Rank 0 knows at once that the new parts are of no use.
        assert {path for path in folder.iterdir() if path.suffix != ".receipt"} == set(before)


def test_a_program_that_exits_without_waiting_gets_its_checkpoint(run, tmp_path):
    run("tests/soak", "sync", tmp_path, 2, "exit", ranks=2)
    assert soak.saved_steps(tmp_path) == 2
    assert len(list(tmp_path.iterdir())) == 3


def test_parts_without_a_manifest_are_refused_and_kept(run, tmp_path):
    folder = shutil.copytree(KEPT / "v1/sharded", tmp_path / "sharded")
    (folder / "checkpoint.lockstep").unlink()
    parts = list(folder.iterdir())
    assert "its manifest checkpoint.lockstep is missing" in run("tests/soak", "sharded", folder, 4, check=False).stderr
    assert all(part.exists() for part in parts)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_python_and_cpp_open_a_checkpoint_alike(run, tmp_path):
    net = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh(), nn.Linear(6, 1))
    net[0].bias.data.fill_(0.25)
    torch.jit.script(net).save(tmp_path / "net.pt")
    joined = tmp_path / "joined"
    printed = run("tests/soak", "sharded", joined / "step-00000004", 4, "joined", ranks=2).stdout
    (joined / "last").symlink_to("step-00000004")  # As fit() keeps a series.
    cases = [(folder, ema) for folder in (joined, KEPT / "v1/sharded") for ema in (False, True)]
    lines = [f'"{tmp_path}/net.pt" "{folder}" "" 1 0 {ema:d} 0\n' for folder, ema in cases]
    (tmp_path / "list").write_text("".join(lines))
    assert run("tests/weights", "import", tmp_path / "list").stdout == "missing\nextra\n=====\n" * len(cases)

    states = [{"0.bias": net[0].bias} | lockstep_export.load_checkpoint(folder, ema=ema) for folder, ema in cases]
    for i, state in enumerate(states):
        torch.testing.assert_close(state, torch.load(tmp_path / f"list.{i}"), rtol=0, atol=0)
    assert not states[0]["0.weight"].equal(states[1]["0.weight"])
    net.load_state_dict(states[0])
    total = sum(parameter.sum().item() for parameter in net.parameters())
    assert total == pytest.approx(float(re.search(r"^sum (\S+)", printed, re.MULTILINE)[1]), abs=1e-4)
    assert lockstep_export.load_checkpoint(joined, key="counter") == {"count": 4}
    assert lockstep_export.load_checkpoint(joined, key="4").keys() == {"weight", "bias"}


def test_python_puts_the_pieces_of_sharded_weights_together(run, tmp_path):
    for policy in ("pieces", "hybrid"):
        run("tests/soak", policy, tmp_path / policy, 4, ranks=2)
    for ema in (False, True):
        pieces, whole = (lockstep_export.load_checkpoint(tmp_path / name, ema=ema) for name in ("pieces", "hybrid"))
        del pieces["0.bias"], whole["0.bias"]  # Before a BatchNorm its gradient is rounding, which Adam magnifies.
        del pieces["1.running_mean"], whole["1.running_mean"]
        torch.testing.assert_close(pieces, whole, rtol=0, atol=1e-5)


def test_python_says_why_it_cannot_open_a_checkpoint(tmp_path):
    folder = shutil.copytree(KEPT / "v1/sharded", tmp_path / "sharded")
    weight = lockstep_export.load_checkpoint(folder)["0.weight"].numpy().tobytes()
    with pytest.raises(ValueError, match="no tensor under the key 'critic'"):
        lockstep_export.load_checkpoint(folder, key="critic")
    part, manifest = next(folder.glob("part-*-0.zip")), folder / "checkpoint.lockstep"
    for file, content, cause in [
        (part, part.read_bytes().replace(weight, bytes(len(weight))), "Bad CRC"),
        (manifest, manifest.read_bytes()[:60], "cut short"),
        (manifest, b"lockstep checkpoint 3\n", "format version 3"),
        (manifest, b"PK", "not a lockstep checkpoint"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            lockstep_export.load_checkpoint(folder)
