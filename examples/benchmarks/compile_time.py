"""Compile time: a file with one trainer beside the same loop in plain LibTorch, with no precompiled header."""

import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import Report, figure, table
from team import BenchmarkError

LOOPS = Path(__file__).with_name("loops")

# Each file, with its flags. What lockstep::compiled builds once for a whole project is not timed.
FILES = {"trainer": ("trainer",), "compiled": ("trainer", "-DLOCKSTEP_COMPILED=1"), "plain": ("plain",)}


def cpu_seconds(compiler: Sequence[str], name: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = LOOPS / f"{name}.cpp"
        with subprocess.Popen([*compiler, *flags, "-c", source, "-o", Path(folder, "loop.o")]) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise BenchmarkError(f"{source} did not compile")
    return usage.ru_utime + usage.ru_stime


def time_level(compiler: Sequence[str], level: str, rounds: int, jobs: int) -> dict[str, list[float]]:
    """Each file's seconds, by round. The files take turns, so that a slow spell of the machine falls on all alike."""
    with ThreadPoolExecutor(jobs) as pool:
        started = [
            {name: pool.submit(cpu_seconds, [*compiler, level], *file) for name, file in FILES.items()}
            for _ in range(rounds)
        ]
    return {name: [one[name].result() for one in started] for name in FILES}


def over_plain(seconds: dict[str, list[float]], name: str) -> str:
    ratios = [ours / plain for ours, plain in zip(seconds[name], seconds["plain"], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def run(compiler: Sequence[str], levels: Sequence[str], rounds: int, jobs: int) -> Report:
    if not shutil.which(compiler[0]):
        raise BenchmarkError(f"there is no compiler {compiler[0]!r}")
    version = subprocess.check_output([compiler[0], "--version"], text=True).splitlines()[0]
    seconds = {f"-O{level}": time_level(compiler, f"-O{level}", rounds, jobs) for level in levels}
    rows = table(
        {
            "level": level,
            "plain LibTorch, s": figure(statistics.median(taken["plain"])),
            "one trainer, header-only, s": figure(statistics.median(taken["trainer"])),
            "header-only / plain": over_plain(taken, "trainer"),
            "with lockstep::compiled, s": figure(statistics.median(taken["compiled"])),
            "compiled / plain": over_plain(taken, "compiled"),
        }
        for level, taken in seconds.items()
    )
    legend = f"CPU time of {version}: medians of {rounds} rounds, with the least and the greatest ratio in brackets."
    return Report(f"{legend}\n\n{rows}", seconds)
