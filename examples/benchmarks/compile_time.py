"""Compile time: a file with one trainer beside the same loop in plain LibTorch, with no precompiled header."""

import os
import shutil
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


def run(compiler: Sequence[str], levels: Sequence[str], jobs: int) -> Report:
    if not shutil.which(compiler[0]):
        raise BenchmarkError(f"there is no compiler {compiler[0]!r}")
    version = subprocess.check_output([compiler[0], "--version"], text=True).splitlines()[0]
    with ThreadPoolExecutor(jobs) as pool:
        running = {
            f"-O{level}": {
                name: pool.submit(cpu_seconds, [*compiler, f"-O{level}"], *file) for name, file in FILES.items()
            }
            for level in levels
        }
    seconds = {level: {name: job.result() for name, job in files.items()} for level, files in running.items()}
    rows = table(
        {
            "level": level,
            "plain LibTorch, s": figure(taken["plain"]),
            "one trainer, header-only, s": figure(taken["trainer"]),
            "header-only / plain": f"{taken['trainer'] / taken['plain']:.2f}",
            "with lockstep::compiled, s": figure(taken["compiled"]),
            "compiled / plain": f"{taken['compiled'] / taken['plain']:.2f}",
        }
        for level, taken in seconds.items()
    )
    return Report(f"CPU time of {version}, one compile each.\n\n{rows}", seconds)
