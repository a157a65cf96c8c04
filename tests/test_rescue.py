"""A lost rank costs no step: the survivors save the last whole one, and the next start ends as an unbroken run."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from soak import RESCUED, saved_steps, soak_rescues
from test_launchers import at_once, free_port, two_machines  # noqa: F401

RESCUE = "tests/rescue"
STEPS = 22


def state_of(done):
    return re.search(r"^state .*", done.stdout, re.MULTILINE)[0]


def sum_of(done):
    return float(re.search(r"^sum (\S+)", done.stdout, re.MULTILINE)[1])


def log_of(folder):
    return [json.loads(line) for line in folder.with_suffix(".jsonl").read_text().splitlines()]


def steps_taken(*starts):
    return Counter(int(step) for done in starts for step in re.findall(r"^step (\d+)", done.stdout, re.MULTILINE))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    """The final state and the log of a run that nothing disturbs, and that prepares no rescue."""
    known = {}

    def result(policy, words, ranks, backend):
        key = (policy, *(word for word in words if ":" not in word and word != "slow"), ranks, backend)
        if key not in known:
            folder = tmp_path_factory.mktemp("unbroken") / "run"
            done = run(RESCUE, policy, folder, STEPS, *key[1:-2], "off", ranks=ranks, backend=backend)
            known[key] = state_of(done), log_of(folder)
        return known[key]

    return result


@pytest.fixture
def break_and_resume(run, unbroken, tmp_path):
    """Returns what the first start has said, and the step from which the second goes on."""

    def play(policy, words, ranks=2, backend="shm", env=None):
        folder, words = tmp_path / "run", words.split()
        job = {"ranks": ranks, "backend": backend}
        first = run(RESCUE, policy, folder, STEPS, *words, check=False, env=env, **job)
        assert first.returncode != 0
        second = run(RESCUE, policy, folder, STEPS, *(word for word in words if word != "slow"), **job)
        assert (state_of(second), log_of(folder)) == unbroken(policy, words, ranks, backend)
        assert not list(folder.glob("rescue-*"))
        return first.stderr, min(steps_taken(second), default=STEPS + 1) - 1

    return play


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.ci)


@pytest.mark.parametrize(
    ("policy", "words", "ranks", "backend", "saved"),
    [
        ("plain", "kill:loss:1:17", 2, "shm", 16),
        ("plain", "kill:after_step:0:17", 3, "gloo", 17),
        ("plain", "callback kill:callback:0:17", 2, "shm", 17),
        ("sam", "stream kill:loss:0:7", 2, "shm", 6),
        ("hybrid", "kill:after_step:1:17", 4, "shm", 17),
        slow("plain", "kill:loss:0:17", 3, "gloo", 16),
        slow("plain", "kill:before_update:1:17", 2, "shm", 16),
        slow("plain", "kill:evaluation:0:16", 2, "gloo", 16),
        slow("plain", "kill:fsync:0:20", 2, "shm", 20),
        slow("plain", "kill:fsync:1:20", 2, "gloo", 20),
        slow("plain", "kill:after_step:0:22", 2, "shm", 22),
        slow("plain", "background kill:fsync:1:20", 2, "shm", None),
        slow("plain", "series kill:loss:0:15", 3, "shm", 14),
        slow("plain", "callback kill:loss:1:17", 2, "gloo", 16),
        slow("plain", "callback kill:evaluation:0:16", 2, "shm", 16),
        slow("plain", "target kill:loss:1:17", 2, "shm", 16),
        slow("plain", "target kill:after_step:1:17", 2, "shm", 17),
        slow("plain", "slow kill:loss:1:17", 2, "shm", 16),
        slow("sam", "kill:before_update:1:17", 3, "gloo", 16),
        slow("hybrid", "series kill:loss:0:17", 4, "gloo", 16),
        slow("local", "kill:loss:1:14", 2, "shm", 13),
    ],
)
def test_the_survivors_save_the_last_whole_step(break_and_resume, policy, words, ranks, backend, saved):
    said, resumed_from = break_and_resume(policy, words, ranks, backend)
    assert resumed_from == saved if saved else resumed_from >= 19
    assert re.search(rf"Step {resumed_from} is saved|copy of step {resumed_from}", said), said


@pytest.mark.parametrize(
    ("policy", "words", "reason"),
    [
        ("hybrid", "kill:loss:1:17", "each rank has its own shard of the optimizer"),
        ("plain", "target kill:callback:1:17", "weights or optimizer state have changed since"),
        slow("local", "kill:loss:1:17", "the ranks take local steps"),
        slow("plain", "stream hoard kill:loss:1:17", "a rank's own state is on a GPU, or has more than 65536 bytes"),
    ],
)
def test_the_last_checkpoint_stands_where_no_survivor_has_the_state(break_and_resume, policy, words, reason):
    said, resumed_from = break_and_resume(policy, words)
    assert resumed_from == 10
    assert f"The last checkpoint stands, since {reason}" in said


def test_the_folder_has_the_step_before_any_restart(run, tmp_path):
    run(RESCUE, "plain", tmp_path / "run", STEPS, "kill:loss:0:17", ranks=3, check=False)
    assert saved_steps(tmp_path / "run") == 16
    assert len(list((tmp_path / "run").glob("[!.]*"))) == 4


@pytest.mark.parametrize(("ranks", "saved"), [(2, 10), slow(3, 16)])
def test_a_rank_that_dies_in_the_rescue_spoils_nothing(break_and_resume, ranks, saved):
    assert break_and_resume("plain", "kill:loss:1:17 kill:fsync:0:17", ranks)[1] == saved


@pytest.mark.parametrize(
    ("words", "ranks", "saved"),
    [("throw:loss:1:17", 2, 16), ("callback throw:callback:0:17", 1, 17), slow("throw:evaluation:0:16", 2, 16)],
)
def test_a_throw_saves_and_is_not_restarted(break_and_resume, words, ranks, saved):
    said, resumed_from = break_and_resume("plain", words, ranks, env={"LOCKSTEP_RESTARTS": 2})
    assert resumed_from == saved
    assert " broke" in said and "starts again" not in said


@pytest.mark.parametrize("mishap", ["kill", slow("stop")])
def test_the_launcher_restarts_from_the_rescued_step(run, unbroken, tmp_path, mishap):
    env = {"LOCKSTEP_RESTARTS": 2, "LOCKSTEP_TIMEOUT": 4}
    done = run(RESCUE, "plain", tmp_path / "run", STEPS, f"{mishap}:loss:0:7", "kill:loss:1:17", ranks=2, env=env)
    assert state_of(done) == unbroken("plain", [], 2, "shm")[0]
    assert steps_taken(done) == dict.fromkeys(range(1, STEPS + 1), 2)


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_rank_that_wakes_after_the_restart_does_no_harm(run, build, unbroken, tmp_path, backend):
    folder = tmp_path / "run"
    arguments = ["plain", str(folder), str(STEPS), "stop:after_step:1:17"]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "LOCKSTEP_TIMEOUT": "4"}
    env = os.environ | job | {"RANK": "1", "LOCKSTEP_BACKEND": backend}
    with subprocess.Popen([build / RESCUE, *arguments], env=env, stdout=subprocess.DEVNULL) as sleeper:
        try:
            first = run(RESCUE, *arguments, env=job | {"RANK": 0}, backend=backend, check=False)
            assert re.search("timed out .* Step 17 is saved", first.stderr), first.stderr
            assert state_of(run(RESCUE, *arguments, ranks=2, backend=backend)) == unbroken("plain", [], 2, backend)[0]
            before = files_in(folder)
            sleeper.send_signal(signal.SIGCONT)
            assert sleeper.wait(60) == 1
        finally:
            sleeper.kill()
    assert files_in(folder) == before


@pytest.mark.ci
def test_a_short_soak(build):
    runs, differed, repeats = soak_rescues(build / RESCUE, kills=2 * len(RESCUED), seed=1, kills_a_run=2)
    assert (runs, differed) == (len(RESCUED), 0)
    assert repeats.count(0) > len(repeats) / 2


def test_a_job_that_comes_back_smaller_and_then_larger_takes_the_same_steps(run, tmp_path):
    words = ["elastic", "kill:loss:3:7", "kill:after_step:0:17"]
    starts = [run(RESCUE, "plain", tmp_path / "run", STEPS, *words, ranks=ranks, check=False) for ranks in (4, 3, 4)]
    assert [min(steps_taken(done)) for done in starts] == [1, 7, 18]
    whole = run(RESCUE, "plain", tmp_path / "whole", STEPS, "elastic", ranks=4)
    assert sum_of(starts[-1]) == pytest.approx(sum_of(whole), abs=1e-5)
    losses = [[line["loss"] for line in log_of(tmp_path / name)] for name in ("run", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_torchrun_restarts_from_the_rescued_step(run, build, prefix, unbroken, tmp_path, backend):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=2"]
    program = [build / RESCUE, "plain", tmp_path / "run", STEPS, "kill:loss:0:7", "kill:loss:1:17"]
    done = run(prefix / "bin/torchrun", "--no-python", *place, *program, backend=backend)
    assert state_of(done) == unbroken("plain", [], 2, backend)[0]
    assert steps_taken(done) == dict.fromkeys(range(1, STEPS + 1), 2)


@pytest.mark.ci
def test_an_elastic_job_loses_a_machine_and_gains_one(run, build, prefix, tmp_path, two_machines):  # noqa: F811
    folder, endless, sizes = tmp_path / "run", 10**6, []
    env = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def start(machine):
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", f"--local-addr=10.0.0.{machine + 1}"]
        patience = f"--rdzv-conf=is_host={1 - machine},last_call_timeout=1,keep_alive_interval=1"
        agent = [prefix / "bin/torchrun", "--no-python", "--nnodes=1:2", "--max-restarts=9", *meeting, patience]
        command = ["ip", "netns", "exec", two_machines[machine], *agent, build / RESCUE, "plain", folder, endless]
        with (tmp_path / f"machine-{machine}").open("a") as output:
            words = [*map(str, command), "elastic"]
            return subprocess.Popen(words, env=env, stdout=output, stderr=output, start_new_session=True)

    def await_save_by(ranks):
        deadline, since, manifest = time.monotonic() + 120, saved_steps(folder), folder / "checkpoint.lockstep"
        while not (saved_steps(folder) > since + 30 and f"\nranks {ranks}\n" in manifest.read_text()):
            assert time.monotonic() < deadline, (tmp_path / "machine-0").read_text()[-3000:]
            time.sleep(0.1)
        sizes.append(ranks)

    def worker_on(machine):
        return int(re.findall(r"^process (\d+)", (tmp_path / f"machine-{machine}").read_text(), re.MULTILINE)[-1])

    agents = [start(0), start(1)]
    try:
        await_save_by(2)
        agents[1].kill()
        os.kill(worker_on(1), signal.SIGKILL)
        await_save_by(1)
        agents.append(start(1))
        await_save_by(2)
    finally:
        at_once(lambda i: agents[i].terminate() or agents[i].wait(), len(agents))
    taken = Counter(re.findall(r"^step (\d+)", (tmp_path / "machine-0").read_text(), re.MULTILINE))
    assert max(taken.values()) == 1
    run(RESCUE, "plain", tmp_path / "whole", saved_steps(folder), "elastic", "off")
    losses, wanted = (
        [e["loss"] for e in log_of(tmp_path / name) if e["phase"] == "train"] for name in ("run", "whole")
    )
    assert losses[: len(wanted)] == pytest.approx(wanted, rel=1e-2)


@pytest.mark.ci
def test_the_script_for_ranks_that_share_a_gpu_passes_over_gloo(run, build, prefix):
    script = Path(__file__).parent / "gpu/shared_card.py"
    done = run(prefix / "bin/python", script, "rescue", build / RESCUE, "--backend=gloo", "--ranks=2")
    assert done.stdout.count(": passed") == 2
