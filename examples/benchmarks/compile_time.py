"""Compile time: a file with one trainer beside the same loop in plain LibTorch, with no precompiled header."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import Report, figure, table
from team import BenchmarkError

LOOPS = Path(__file__).with_name("loops")


def cpu_seconds(compiler: Sequence[str], name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = LOOPS / f"{name}.cpp"
        with subprocess.Popen([*compiler, "-c", source, "-o", Path(folder, "loop.o")]) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise BenchmarkError(f"{source} did not compile")
    return usage.ru_utime + usage.ru_stime


def run(compiler: Sequence[str], levels: Sequence[str], jobs: int) -> Report:
    with ThreadPoolExecutor(jobs) as pool:
        running = {
            f"-O{level}": {
                name: pool.submit(cpu_seconds, [*compiler, f"-O{level}"], name) for name in ("trainer", "plain")
            }
            for level in levels
        }
    seconds = {level: {name: job.result() for name, job in pair.items()} for level, pair in running.items()}
    rows = table(
        {
            "level": level,
            "plain LibTorch, s": figure(pair["plain"]),
            "one trainer, s": figure(pair["trainer"]),
            "ratio": f"{pair['trainer'] / pair['plain']:.2f}",
        }
        for level, pair in seconds.items()
    )
    version = subprocess.check_output([compiler[0], "--version"], text=True).splitlines()[0]
    return Report(f"CPU time of {version}, one compile each.\n\n{rows}", seconds)
