"""Two builds of the worker in alternation, to see whether a change has made a step slower."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from catalogue import GLOO, LOCKSTEP, SHARDED, Contender
from measure import Pace, Result, measure
from report import Report, megabytes, milliseconds, ratio_with_quartiles, table
from team import BenchmarkError, Job

LEGEND = """Times are a step's: the median, then the fastest and the slowest round. The ratio is the median of the
rounds' own ratios, then their quartiles; above 1, this build is the slower. Memory is all ranks' together."""


def row(result: Result, baseline: Result) -> dict[str, object]:
    return {
        "work": result.work,
        "N": result.accumulate,
        "contender": result.contender,
        "ms": milliseconds(result.rounds),
        "baseline's ms": milliseconds(baseline.rounds),
        "time / baseline's": ratio_with_quartiles(result.rounds, baseline.rounds),
        "peak MB": megabytes(result.peak_bytes),
        "baseline's MB": megabytes(baseline.peak_bytes),
    }


def run(other_worker: Path, chosen: Sequence[Contender], jobs: Sequence[Job], pace: Pace) -> Report:
    if not other_worker.is_file():
        raise BenchmarkError(f"--baseline takes another build's bench_worker, and {other_worker} is not a file")
    paired = []
    for one in chosen or (LOCKSTEP, SHARDED, GLOO):
        if one.python:
            raise BenchmarkError(f"--baseline compares builds of the worker, and {one.name} does not run in it")
        paired += [one, dataclasses.replace(one, name=f"baseline-{one.name}", worker=other_worker.resolve())]
    results = [result for job in jobs for result in measure(paired, job, pace)]
    return Report(f"{LEGEND}\n\n{table(map(row, results[::2], results[1::2]))}", results)
