"""Each small example prints the evidence for its claim."""

import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from exported_packages import python_with

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def numbers(line):
    return [float(word) for word in re.findall(r"(?<![\w.])-?\d[\d.e+-]*", line)]


@pytest.fixture
def lines(run):
    return lambda name, *args, ranks=2: run(f"examples/{name}", *args, ranks=ranks).stdout.splitlines()


def test_submodules(lines):
    collectives, difference = lines("submodules")
    assert numbers(collectives) == [51, 50]
    assert numbers(difference) == [0]


def test_sam(lines):
    local, shared = map(numbers, lines("sam"))
    assert local[0] > 0.001
    assert local[1:] == [0, 1]
    assert shared == [0, 0, 2]


def test_diffusion(lines):
    scores, verdict = lines("diffusion")
    before, after, averaged = numbers(scores)
    assert max(averaged, after) < before / 10
    assert averaged != after
    assert verdict.endswith("untouched")


def test_post_local_sgd(lines):
    rows = lines("post_local_sgd", ranks=4)[1:]
    assert len(rows) == 11
    for step, sharing, sent, *distances in map(numbers, rows):
        averaged = step in (3, 7, 11)
        assert sharing == (4 if step <= 2 else 2)
        assert round(sent / (4 * 64 * 65)) == 1 + averaged
        assert distances[1] == 0
        assert distances[2] == distances[3]
        assert (distances[2] == 0) == (step <= 2 or averaged)


def test_sharding(lines):
    head, moved, thawed = (numbers(line.split(":")[1]) for line in lines("sharding", ranks=3)[1:])
    assert head == [2 * 4 * 204 / 3] * 3
    assert moved == [2 * 8 * 204 / 3] * 3
    assert thawed == [2 * 8 * (204 + 48000) / 3] * 3


def test_gan(lines):
    real, generated = map(numbers, lines("gan"))
    assert generated == pytest.approx(real, abs=0.1)


def test_own_policy(lines):
    plain, guarded = map(numbers, lines("own_policy"))
    assert (plain[0], guarded[0]) == (0, 1)
    assert guarded[1] < 0.01 < 1 < plain[1]


def test_epochs_log_plot_and_resume(lines, run, prefix, tmp_path):
    first = lines("epochs", tmp_path)
    assert not any("\r" in line or "\033" in line for line in first)
    assert re.fullmatch(r"step 189/189  loss \S+, accuracy \S+  lr 0.01  \d+ samples/s  0:00 left", first[-4])
    accuracy = numbers(first[-3])[-1]
    assert accuracy > 0.95
    assert first[-2] == f"{round(1000 * accuracy)} of 1000 right"
    assert first[-1].startswith("189 steps of ")

    log = tmp_path / "log.jsonl"
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert [row["step"] for row in rows if row["phase"] == "train"] == list(range(1, 190))
    assert sum(row["count"] for row in rows if row["phase"] == "train") == 3 * 4000

    again = lines("epochs", tmp_path, ranks=3)
    assert again[:2] == first[-3:-1]
    assert again[-1].startswith("0 steps of ")

    log.write_text(log.read_text() + '{"step":190,"phase":"train","loss":null,"metrics":{}}\n{"step":1')
    done = run(prefix / "bin/python", EXAMPLES / "plot_metrics.py", log, "-o", tmp_path / "plot.png")
    assert done.stdout.endswith("loss, accuracy, lr\n")
    assert "left out" in done.stderr
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_bar(build, tmp_path):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        subprocess.run([build / "examples/epochs", tmp_path], stdout=theirs, check=True, timeout=120)
        os.close(theirs)
        assert re.search(rb"\r\[\.+\] step 1/189 .*\r\[#+\] step 189/189 ", drained(terminal), re.DOTALL)


def drained(terminal):
    try:
        return terminal.read(4096) + drained(terminal)
    except OSError:  # The other end has closed.
        return b""


def test_top_k(lines):
    exact, compressed = map(numbers, lines("top_k"))
    assert compressed[0] < exact[0] / 3
    assert compressed[1] < 0.01


def test_gossip(lines):
    gossiping, synchronized = map(numbers, lines("gossip", ranks=4))
    assert 0 < gossiping[0] < 0.05
    assert synchronized[0] == 0
    assert synchronized[1] < 0.05


def test_splatting_grows_prunes_resumes_and_writes_its_picture(lines, tmp_path):
    *edits, quality = (line for line in lines("splatting", tmp_path / "whole") if "pruned" in line or "PSNR" in line)
    assert sum(numbers(line)[1] for line in edits) > 0
    assert numbers(edits[-1])[2] > 100
    assert numbers(quality)[0] > 25
    lines("splatting", tmp_path / "parts", 170)
    lines("splatting", tmp_path / "parts")
    picture = (tmp_path / "whole/learnt.ppm").read_bytes()
    assert len(picture) == len("P6 64 64 255\n") + 3 * 64 * 64
    assert picture == (tmp_path / "parts/learnt.ppm").read_bytes()


def test_self_play_beats_a_random_player_and_its_buffers_survive_a_kill(lines, build, tmp_path):
    command = [build / "examples/self_play", tmp_path, "1000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as job:
        while job.poll() is None and not (tmp_path / "checkpoint.lockstep").exists():
            time.sleep(0.02)
        os.killpg(job.pid, signal.SIGKILL)
    printed = lines("self_play", tmp_path, ranks=3)
    restored = [numbers(line)[0] for line in printed if line.startswith("restored")]
    assert len(restored) == 2  # The third rank starts a buffer of its own.
    assert min(restored) > 1000
    assert numbers(printed[-1])[0] > 0.9  # A random first player wins 58% of its games.


def test_pinn_on_several_ranks_is_as_on_one(lines):
    (adam, lbfgs), (adam_alone, _) = ([numbers(line)[0] for line in lines("pinn", ranks=ranks)] for ranks in (3, 1))
    assert adam == pytest.approx(adam_alone, rel=1e-9)
    assert lbfgs < 1e-3 * adam


AUTHORS = """
import sys, torch, prodigyopt, schedulefree
rows = torch.arange(300, dtype=torch.float64).square().sin().view(100, 3)
for name, make in {
    "schedule-free": lambda weights: schedulefree.AdamWScheduleFree(weights, 0.05, weight_decay=0.01, warmup_steps=10),
    "prodigy": lambda weights: prodigyopt.Prodigy(weights, weight_decay=0.01),
}.items():
    net = torch.nn.Sequential(torch.nn.Linear(3, 15), torch.nn.Tanh(), torch.nn.Linear(15, 1)).double()
    net.load_state_dict(torch.load(sys.argv[1] + "/start.pt"))
    optimizer = make(net.parameters())
    getattr(optimizer, "train", list)()
    for _ in range(100):
        optimizer.zero_grad()
        (net(rows) - rows.prod(1, True)).square().mean().backward()
        optimizer.step()
    getattr(optimizer, "eval", list)()
    for suffix in ("", "-sharded"):
        torch.testing.assert_close(torch.load(f"{sys.argv[1]}/{name}{suffix}.pt"), net.state_dict(), atol=1e-9, rtol=0)
        print("equal")
"""


@pytest.mark.ci
def test_own_optimizers_equal_their_authors_packages(lines, run, tmp_path):
    lines("own_optimizers", tmp_path, ranks=3)
    assert run(python_with("schedulefree", "prodigyopt"), "-c", AUTHORS, tmp_path).stdout.count("equal") == 4
