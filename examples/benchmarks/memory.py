"""Memory: what sharding saves on four ranks, and whether a long run stays flat."""

from pathlib import Path

from catalogue import FLOOR, GLOO, LOCKSTEP, SHARDED, WORKS, ZERO, Contender, Work
from report import Report, megabytes, table
from team import Host, Job, started

SMALL = WORKS["mlp-8x64"]
READINGS = 5


def peak(contender: Contender, job: Job) -> int:
    with started([contender], job) as (team,):
        team.run(4)
        return team.peak_memory()


def over_time(contender: Contender, job: Job, steps: int) -> dict[int, int]:
    """Memory after each of a few equal stretches."""
    stretch = max(1, steps // READINGS)
    readings = {}
    with started([contender], job) as (team,):
        for reading in range(1, READINGS + 1):
            team.run(stretch)
            readings[reading * stretch] = team.memory()
    return readings


def sharding(worker: Path, work: Work, ranks: int) -> Report:
    hosts = [Host()] * ranks
    contenders = (FLOOR, LOCKSTEP, SHARDED, ZERO)
    peaks = {one.name: peak(one, Job(worker, work, hosts=hosts)) for one in contenders}
    # Python and its modules are a fixed cost, which says nothing about sharding.
    fixed = {one.name: peak(one, Job(worker, SMALL, hosts=hosts)) for one in contenders}
    rows = table(
        {
            "contender": name,
            "peak MB": megabytes(held),
            f"less its own on {SMALL.name}": megabytes(held - fixed[name]),
            "less the floor's": megabytes(held - peaks[FLOOR.name]),
        }
        for name, held in peaks.items()
    )
    return Report(
        f"### {work.name}, {ranks} ranks together\n\n{rows}", {"peak_bytes": peaks, "small_work_peak_bytes": fixed}
    )


def long_run(worker: Path, steps: int) -> Report:
    series = {one.name: over_time(one, Job(worker, SMALL), steps) for one in (LOCKSTEP, SHARDED, GLOO)}
    rows = table(
        {"contender": name, **{f"step {step:,}": f"{held / 1e6:.2f}" for step, held in readings.items()}}
        for name, readings in series.items()
    )
    return Report(f"### {SMALL.name}, MB of 2 ranks\n\n{rows}", {"bytes_by_step": series})
