"""The nanoGPT example as a long run: its event files, as TensorBoard reads them, and a scheduler's SIGTERM."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import kill_group
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

SOURCE = Path(__file__).resolve().parent.parent / "examples/nanogpt.cpp"


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"{number} bottles of beer on the wall.\n" for number in range(99)))
    return path


def logged(folder, phase):
    rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return [row for row in rows if row["phase"] == phase]


def child_of(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"PPid:\t{parent}\n" in status.read_text():
                return int(status.parent.name)
    raise AssertionError(f"process {parent} has no child")


def test_it_is_short():
    assert len(SOURCE.read_text().splitlines()) < 100


def test_tensorboard_shows_each_step_once_across_a_resume(run, text, tmp_path):
    folder, early = tmp_path / "run", tmp_path / "early"
    run("examples/nanogpt", text, folder, 2, ranks=2)
    shutil.copytree(folder, early, ignore=shutil.ignore_patterns("log.jsonl", "train", "evaluate"))
    run("examples/nanogpt", text, folder, 4, ranks=2)
    # As if the run had died in step 4, with a checkpoint of step 2.
    shutil.copytree(early, folder, dirs_exist_ok=True)
    done = run("examples/nanogpt", text, folder, 6, ranks=2)
    assert "evaluation at step 6: loss " in done.stdout

    for phase, steps in (("train", [1, 2, 3, 4, 5, 6]), ("evaluate", [2, 6])):
        rows = logged(folder, phase)
        assert [row["step"] for row in rows] == steps
        assert rows[-1]["loss"] < rows[0]["loss"]
        scalars = event_accumulator.EventAccumulator(str(folder / phase)).Reload().Scalars("loss")
        assert [(event.step, event.value) for event in scalars] == [(row["step"], row["loss"]) for row in rows]
        assert all(abs(event.wall_time - time.time()) < 3600 for event in scalars)
        server = plugin_event_accumulator.EventAccumulator(str(folder / phase)).Reload()
        assert [event.step for event in server.Tensors("loss")] == steps

    events = event_accumulator.EventAccumulator(str(folder / "train")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["grad_norm", "loss", "lr"]
    assert [event.value for event in events.Scalars("lr")] == pytest.approx([1e-5 * n for n in range(1, 7)])


def test_sigterm_to_every_process_saves_and_the_next_start_goes_on(build, run, text, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "run/log.jsonl"
    command = [build / "examples/nanogpt", text, folder]
    with subprocess.Popen(command, env=os.environ | {"LOCKSTEP_RANKS": "2"}, start_new_session=True) as job:
        try:
            deadline = time.monotonic() + 120
            while not (log.exists() and log.stat().st_size):
                assert job.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.02)
            os.killpg(job.pid, signal.SIGTERM)
            assert job.wait(120) == 143
        finally:
            kill_group(job)

    steps = logged(folder, "train")[-1]["step"] + 2
    assert steps < 500
    run("examples/nanogpt", text, folder, steps, ranks=2)
    run("examples/nanogpt", text, tmp_path / "unbroken", steps, ranks=2)
    assert not (folder / "log.jsonl.discarded").exists()
    assert log.read_text() == (tmp_path / "unbroken/log.jsonl").read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_launcher_brings_a_killed_run_to_the_end_of_an_unbroken_one(build, run, text, tmp_path, ranks):
    folder, log, steps = tmp_path / "run", tmp_path / "run/log.jsonl", 12
    run("examples/nanogpt", text, folder, 2, ranks=ranks)
    saved = log.stat().st_size
    env = os.environ | {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_RESTARTS": "1"}
    command = [build / "examples/nanogpt", text, folder, str(steps)]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        try:
            while log.stat().st_size <= saved:
                assert job.poll() is None
                time.sleep(0.005)
            os.kill(child_of(job.pid), signal.SIGKILL)
            assert "starts again (restart 1 of 1)" in job.communicate(timeout=120)[1]
            assert job.returncode == 0
        finally:
            kill_group(job)
    run("examples/nanogpt", text, tmp_path / "unbroken", steps, ranks=ranks)
    assert logged(folder, "train") == logged(tmp_path / "unbroken", "train")


@pytest.mark.parametrize(("content", "words"), [("", "is missing or empty"), ("too short", "too few for a context")])
def test_a_bad_text_is_named(run, text, tmp_path, content, words):
    text.write_text(content)
    done = run("examples/nanogpt", text, tmp_path / "run", check=False)
    assert done.returncode == 1
    assert words in done.stderr
