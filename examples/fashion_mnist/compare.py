#!/usr/bin/env python3
"""Trains fashion_mnist under sync and wire policies and SAM, and prints accuracy and traffic as a Markdown table."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

RUNS = {
    "SyncEvery": "",
    "SyncEveryBatch, Sharded, Accumulate<2>": "--sync every-batch --sharded --accumulate 2",
    "LocalSGD<8>": "--sync local --period 8",
    "PostLocalSGD<8, 100>": "--sync post-local --period 8 --local-after 100",
    "DiLoCo<8>": "--sync diloco --period 8",
    "PowerSGD{.rank = 4}": "--power-sgd --power-rank 4",
    "SAM": "--sam local",
    "GlobalSAM": "--sam global",
}
FIGURES = (r"test accuracy: (\S+)", r"traffic: (\S+) MB", r"in (\d+) collectives", r"a second, for (\S+) s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every run.", allow_abbrev=False)
    build = os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build")
    parser.add_argument("--build", type=Path, default=build, help="the CMake build folder [%(default)s]")
    options, extra = parser.parse_known_args()
    program = options.build / "examples/fashion_mnist"
    if not program.is_file():
        sys.exit(f"{program} is missing; build the target fashion_mnist, or name the build folder with --build")

    print("| policy | test accuracy | MB from each rank | collectives | seconds |\n|---|--:|--:|--:|--:|")
    for policy, flags in RUNS.items():
        run = subprocess.run([program, *flags.split(), *extra], stdout=subprocess.PIPE, text=True, check=False)
        if run.returncode != 0:
            sys.exit(f"the run with {policy} failed")
        figures = (re.findall(pattern, run.stdout)[-1] for pattern in FIGURES)
        print(f"| `{policy}` | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
