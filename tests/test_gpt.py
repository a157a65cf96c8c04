"""The GPT example, as a user runs it."""

import json
import os
import random
import re
import signal
import subprocess
import time

import pytest

TINY = ("--layers=1", "--width=32", "--context=16", "--batch=8", "--sample=20")


@pytest.fixture
def text(tmp_path):
    words = ["every", "rank", "takes", "the", "same", "step", "with", "its", "own", "batch"]
    path = tmp_path / "words.txt"
    path.write_text(" ".join(random.Random(0).choices(words, k=4000)))
    return path


@pytest.fixture
def gpt(run):
    return lambda *args, **options: run("examples/gpt", *TINY, *args, **{"ranks": 2, **options})


def losses(output):
    """The held-out loss and its baseline."""
    return tuple(map(float, re.search(r"held-out loss: (\S+) .* baseline: (\S+)", output).groups()))


def ending(output):
    return output[output.index("held-out loss") :]


def mixes(run):
    return [line.split() for line in run("examples/gpt", "--help").stdout.split("compiled in:\n")[1].splitlines()]


def test_learns_its_own_source_by_default(gpt):
    output = gpt("--steps=1000").stdout
    loss, baseline = losses(output)
    assert loss < 0.85 * baseline
    for part in ("2 ranks", "tokens a second", "traffic:", "sample:"):
        assert part in output


def test_every_mix_on_offer_learns(run, gpt, text):
    for_a_short_run = ("--lr=6e-3", "--period=4", "--local-after=8", "--outer-momentum=0.3", "--decay=0.8")
    offered = mixes(run)
    assert ["--sync", "diloco"] in offered
    for mix in offered:
        output = gpt(text, "--steps=80", "--accumulate=2", *for_a_short_run, *mix).stdout
        loss, baseline = losses(output)
        assert loss < 0.85 * baseline, mix


def test_recomputing_changes_no_digit(gpt, text):
    assert ending(gpt(text, "--steps=20", "--recompute").stdout) == ending(gpt(text, "--steps=20").stdout)


@pytest.mark.parametrize("flags", ["--muon", "--master-weights", "--muon --master-weights --recompute --sharded"])
def test_muon_and_master_weights_learn(gpt, text, flags):
    done = gpt(text, "--steps=60", "--lr=6e-3", "--accumulate=2", *flags.split())
    loss, baseline = losses(done.stdout)
    assert loss < 0.85 * baseline
    assert ("AdamW and Muon" in done.stdout) == ("--muon" in flags)
    assert ("MasterWeights" in done.stdout) == ("--master-weights" in flags)
    assert not done.stderr


def test_a_resume_logs_no_step_twice(gpt, text, tmp_path):
    log = tmp_path / "metrics.jsonl"
    flags = (text, "--checkpoint", tmp_path / "checkpoint", "--metrics", log)
    gpt(*flags, "--steps=3")
    # A run that died after its last save has logged a step that the checkpoint lacks.
    last = log.read_text().splitlines()[-1]
    log.write_text(log.read_text() + last.replace('"step":3', '"step":4') + "\n")
    gpt(*flags, "--steps=5")
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [1, 2, 3, 4, 5]


def test_local_steps_send_less(gpt, text):
    def megabytes(*flags):
        return float(re.search(r"traffic: (\S+) MB", gpt(text, "--steps=64", *flags).stdout)[1])

    assert megabytes("--sync=local", "--period=8") == pytest.approx(megabytes() / 8, rel=0.2)


def test_a_finished_run_starts_afresh_unless_its_checkpoint_was_named(gpt, text, tmp_path):
    first, second = (gpt(text, "--steps=20", "--save-every=5").stdout for _ in range(2))
    assert "resumed" not in second
    assert ending(second) == ending(first)

    named = (text, "--steps=20", "--checkpoint", tmp_path / "kept")
    gpt(*named)
    again = gpt(*named).stdout
    assert "nothing is left to train" in again
    assert losses(again) == losses(first)

    text.write_text(text.read_text().upper())
    assert "trained on other text" in gpt(*named, check=False).stderr


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["SIGTERM to the launcher", "Ctrl-C to the group"],
)
def test_a_stopped_run_goes_on_to_the_same_end(build, gpt, text, tmp_path, send, number):
    flags = (text, "--steps=600", "--sync=local", "--period=7", "--save-every=1000")
    log = tmp_path / "metrics.jsonl"
    stoppable = (*flags, "--checkpoint", tmp_path / "checkpoint", "--metrics", log)
    with subprocess.Popen(
        [build / "examples/gpt", *TINY, *stoppable],
        env=os.environ | {"LOCKSTEP_RANKS": "2", "LOCKSTEP_BACKEND": "shm"},
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as job:
        try:
            while job.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.005)
            send(job.pid, number)
            output, _ = job.communicate(timeout=120)
        finally:
            job.kill()
    assert job.returncode == 143
    step = re.search(r"stopped at step (\d+)", output)[1]

    resumed = gpt(*stoppable).stdout
    assert f"resumed at step {step} of 600" in resumed
    assert ending(resumed) == ending(gpt(*flags).stdout)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(range(1, 601))


def test_a_folder_gives_its_visible_text_files(gpt, tmp_path):
    for name, content in {
        "a.txt": b"ab" * 500,
        "in/b": b"c" * 1000,
        "c.bin": b"\0" * 999,
        ".git/d": b"d" * 999,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert "1800 bytes to train on, 200 held out" in gpt(tmp_path, "--steps=1").stdout


def test_the_shortest_text_trains_on_more_ranks_than_held_out_rows(gpt, tmp_path):
    (tmp_path / "short").write_text("0123456789" * 17)
    assert "held-out loss" in gpt(tmp_path / "short", "--steps=2", ranks=3).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"x" * 169, "too short: it has 169 bytes, and a context of 16 needs 170"),
        (("text " * 100).encode("utf-16"), "convert it to UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_unusable_text_is_one_clear_error(gpt, tmp_path, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    result = gpt(path, check=False)
    assert result.returncode == 1
    assert result.stderr.count(message) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 5", "unknown argument '--step'"),
        ("--steps", "--steps needs a value"),
        ("--steps 0", "--steps takes a whole number from 1 up, not '0'"),
        ("--steps 1e3", "not '1e3'"),
        ("--lr nan", "--lr takes a number"),
        ("--sharded=no", "--sharded takes no value"),
        (
            "--sync never",
            "--sync takes every, every-batch, local, post-local, hierarchical, diloco, streaming-diloco, not 'never'",
        ),
        ("--width 40", "a multiple of 32"),
        ("--sharded --sync local", "no trainer for --sync local --sharded"),
        ("--master-weights --ema", "no trainer for --master-weights --ema"),
        ("--steps 30 --lr 1e30", "training diverged"),
    ],
)
def test_bad_flags_are_refused(gpt, flags, message):
    result = gpt(*flags.split(), check=False)
    assert result.returncode != 0
    assert message in result.stderr
