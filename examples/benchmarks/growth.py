"""Growth: overhead at ten times the parameters and ten times the tensors, and more ranks than cores."""

import statistics
from pathlib import Path

from catalogue import FLOOR, GLOO, LOCKSTEP, SHARDED, WORKS, Work
from measure import Pace, Result, measure
from report import Report, figure, milliseconds, ratio, table
from team import Host, Job

TENFOLD = {
    "parameters": (Work("mlp", 8, 162, batch=64), WORKS["mlp-8x512"]),
    "tensors": (Work("chain", 250, 16, batch=8), Work("chain", 2500, 16, batch=8)),
}


def overhead_row(what: str, result: Result, floor: Result, work: Work) -> dict[str, object]:
    overhead = statistics.median(a.seconds - b.seconds for a, b in zip(result.rounds, floor.rounds, strict=True))
    return {
        "growing": what,
        "parameters": f"{result.parameters:,}",
        "tensors": f"{2 * work.layers:,}",
        "contender": result.contender,
        "ms": milliseconds(result.rounds),
        "floor's ms": milliseconds(floor.rounds),
        "overhead ms": figure(1e3 * overhead),
        "time / floor's": ratio(result.rounds, floor.rounds),
    }


def crowd_row(result: Result) -> dict[str, object]:
    return {
        "work": result.work,
        "contender": result.contender,
        "over": result.backend,
        "ms": milliseconds(result.rounds),
        "CPU ms of a rank": figure(1e3 * statistics.mean(one.cpu_seconds for one in result.rounds)),
    }


def run(worker: Path, ranks: int, pace: Pace) -> Report:
    results, overheads = [], []
    for what, works in TENFOLD.items():
        for work in works:
            floor, *trainers = measure([FLOOR, LOCKSTEP, SHARDED], Job(worker, work, tuned_malloc=True), pace)
            results += [floor, *trainers]
            overheads += [overhead_row(what, trainer, floor, work) for trainer in trainers]

    crowded = []
    for name in ("mlp-8x64", "mlp-8x512"):
        crowded += measure([FLOOR, LOCKSTEP, GLOO], Job(worker, WORKS[name], hosts=[Host()] * ranks), pace)

    return Report(
        f"### Ten times the model, 2 ranks, malloc tuned\n\n{table(overheads)}\n\n"
        f"### {ranks} ranks\n\nA rank that spins while it waits takes more CPU time than the floor's.\n\n"
        f"{table(map(crowd_row, crowded))}",
        results + crowded,
    )
