"""What a killed rank costs beside torchft and DDP, and what being ready for that costs each step."""

import contextlib
import importlib.util
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from catalogue import WORKS, Work
from report import Report, figure, table
from team import ON_THE_CPU, PATIENCE_SECONDS, BenchmarkError

SAVE_EVERY, KILL_AT, STEPS_AFTER = 100, 150, 5
# torchrun and torchft listen on every interface, so each job gets a network that has only loopback.
ISOLATED = ["unshare", "--net", "--uts", "sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "-"]


def contenders(program: Path, folder: str) -> dict[str, list[object]]:
    ours: list[object] = [program, f"--folder={folder}", f"--save-every={SAVE_EVERY}"]
    launch = ["env", "LOCKSTEP_RANKS=2", "LOCKSTEP_RESTARTS=1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    peer = Path(__file__).with_name("recovery_peer.py")
    found: dict[str, list[object]] = {
        "lockstep on shm": [*launch, "LOCKSTEP_BACKEND=shm", *ours],
        "lockstep on Gloo": [*launch, "LOCKSTEP_BACKEND=gloo", *ours],
        "lockstep on Gloo, under torchrun": ["env", "LOCKSTEP_BACKEND=gloo", *torchrun, "--no-python", *ours],
        "DDP under torchrun": [*torchrun, peer, "ddp", folder, SAVE_EVERY],
    }
    if importlib.util.find_spec("torchft"):
        found["torchft"] = [sys.executable, peer, "torchft"]
    return found


def kill_a_rank(command: list[object]) -> dict[str, float]:
    """Kills rank 1 at a random point of a step, and goes by what rank 0 reports afterwards."""
    words = [*ISOLATED, "timeout", str(PATIENCE_SECONDS), *map(str, command)]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(words, env=ON_THE_CPU, stdout=subprocess.PIPE, stderr=errors, text=True) as job,
    ):
        assert job.stdout
        processes: set[int] = set()
        moments: list[float] = []
        steps: list[int] = []
        dropped = 0
        try:
            for rank, process, step in map(str.split, job.stdout):
                processes.add(int(process))
                if rank == "1" and not moments and step.isdigit() and int(step) >= KILL_AT:
                    time.sleep(random.uniform(0, 0.03))
                    os.kill(int(process), signal.SIGKILL)
                    moments.append(time.monotonic())
                elif rank == "0" and not step.isdigit():
                    dropped += bool(moments)
                elif rank == "0":
                    steps.append(int(step))
                    moments += [time.monotonic()] if moments else []
                if len(moments) > STEPS_AFTER and steps[-1] == max(steps) > KILL_AT + STEPS_AFTER:
                    # A survivor may still finish the step in which the rank was killed.
                    resumed = max(range(1, STEPS_AFTER), key=lambda i: moments[i] - moments[i - 1])
                    repeated = len(steps) - len(set(steps))
                    return {"seconds": moments[resumed] - moments[0], "repeated": repeated, "dropped": dropped}
        finally:
            job.terminate()
            for process_id in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process_id, signal.SIGKILL)
        errors.seek(0)
        raise BenchmarkError(f"{words} did not recover\n{errors.read()}")


def upkeep(program: Path, work: Work, backend: str, rounds: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--{name}={value}" for name, value in (vars(work) | {"folder": folder, "rounds": rounds}).items()]
        settings = ON_THE_CPU | {"LOCKSTEP_RANKS": "2", "LOCKSTEP_BACKEND": backend}
        done = subprocess.run([program, *flags], env=settings, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(f"{program} failed")
    return [json.loads(line) for line in done.stdout.splitlines()]


def run_upkeep(program: Path, rounds: int) -> Report:
    rows: list[dict[str, object]] = []
    found = {}
    for work, backend in ((work, backend) for work in ("mlp-8x512", "mlp-8x64") for backend in ("shm", "gloo")):
        turns = found[f"{work} on {backend}"] = upkeep(program, WORKS[work], backend, rounds)
        rows.append({"work": work, "backend": backend, "ms": figure(1e3 * statistics.median(t["off"] for t in turns))})
        for callback, heading in enumerate(["with the rescue / without", "the same, with on_step"]):
            ratios = [turn["on"] / turn["off"] for turn in turns if turn["callback"] == callback]
            low, middle, high = statistics.quantiles(ratios * (1 + (rounds == 1)), method="inclusive")
            rows[-1][heading] = f"{middle:.3f} ({low:.2f}-{high:.2f})"
    return Report(f"### Being ready to rescue\n\nMedians and quartiles of {rounds} rounds.\n\n{table(rows)}", found)


def run_kills(program: Path, rounds: int) -> Report:
    found: dict[str, list[dict[str, float]]] = {name: [] for name in contenders(program, "")}
    for name in [*found] * rounds:
        with tempfile.TemporaryDirectory() as folder:
            found[name].append(kill_a_rank(contenders(program, folder)[name]))
    rows: list[dict[str, object]] = [
        {
            "contender": name,
            "seconds to the next step": figure(statistics.median(kill["seconds"] for kill in kills)),
            "at most": figure(max(kill["seconds"] for kill in kills)),
            "steps done twice": max(kill["repeated"] for kill in kills),
            "steps dropped": max(kill["dropped"] for kill in kills),
        }
        for name, kills in found.items()
    ]
    missing = "" if "torchft" in found else " torchft is not installed."
    return Report(f"### A killed rank\n\nOver {rounds} kills.{missing}\n\n{table(rows)}", found)
