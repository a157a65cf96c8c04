"""FullySharded beside Sharded and PyTorch's fully_shard: a step's time, and how far a rank's memory grows."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from report import Report, figure, table
from team import ON_THE_CPU, BenchmarkError

SIZES = {"small": (8, 512), "large": (20, 1024)}  # Layers and width.
STEPS = 6
Figures = dict[str, float]


def first_output(commands: list[list[object]], settings: dict[str, str]) -> Figures:
    jobs = [
        subprocess.Popen([str(word) for word in each], env=ON_THE_CPU | settings, stdout=subprocess.PIPE)
        for each in commands
    ]
    outputs = [job.communicate()[0] for job in jobs]
    if any(job.returncode for job in jobs):
        raise BenchmarkError(f"{commands[0]} failed")
    return json.loads(outputs[0])


def measure(program: Path, name: str, ranks: int, size: str, *flags: str) -> Figures:
    layers, width = SIZES[size]
    policy, _, backend = name.partition(", ")
    if policy != "fully_shard":
        command = [program, f"--policy={policy}", f"--layers={layers}", f"--width={width}", f"--steps={STEPS}", *flags]
        return first_output([command], {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_BACKEND": backend})
    with tempfile.TemporaryDirectory() as folder:
        peer = [sys.executable, Path(__file__).with_name("fsdp_peer.py")]
        return first_output(
            [[*peer, r, ranks, f"file://{folder}/store", layers, width, STEPS] for r in range(ranks)], {}
        )


def run(program: Path, sizes: list[str], all_ranks: list[int], rounds: int) -> Report:
    names = ["FullySharded, shm", "Sharded, shm", "FullySharded, gloo", "fully_shard, gloo"]
    rows: list[dict[str, object]] = []
    found = {}
    for size, ranks in ((size, ranks) for size in sizes for ranks in all_ranks):
        turns = [{name: measure(program, name, ranks, size) for name in names} for _ in range(rounds)]
        live = measure(program, names[2], ranks, size, "--count-tensors")["live"]
        found[f"{size} on {ranks}"] = turns
        for name in names:
            seconds, resident = (
                statistics.median(turn[name][key] for turn in turns) for key in ("seconds", "resident")
            )
            rows.append(
                {"GPT": size, "ranks": ranks, "contender": name, "step, ms": figure(1e3 * seconds)}
                | {
                    "resident, MiB": round(resident / 2**20),
                    "live, MiB": round(live / 2**20) if name == names[2] else "",
                }
            )
    return Report(f"### Sharded weights\n\nMedians of {rounds} rounds of fresh jobs.\n\n{table(rows)}", found)
