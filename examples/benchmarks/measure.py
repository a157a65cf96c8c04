"""Checks that contenders do the same work, then times them in alternating rounds."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from catalogue import FLOOR, Contender
from numpy.typing import NDArray
from team import BenchmarkError, Job, Round, Team, started

# The steps on which all ranks see the same batches; models.py and models.hpp have the same number.
COMMON_STEPS = 2

# As a share of the distance trained. Adam turns the rounding error of a near-zero gradient into a whole step, so this
# is far above float32's precision. Ranks that do not communicate stray several times further.
TOLERANCE = 0.05


@dataclass(frozen=True)
class Pace:
    rounds: int
    seconds: float  # of one contender's round, which has at least one step


@dataclass(frozen=True)
class Result:
    work: str
    parameters: int
    accumulate: int
    ranks: int
    contender: str
    backend: str
    rounds: list[Round]
    peak_bytes: int
    weight_difference: float | None

    @property
    def seconds(self) -> float:
        return median(self.rounds, "seconds")


def median(rounds: Sequence[Round], field: str) -> float:
    return float(statistics.median(getattr(one, field) for one in rounds))


def weights_of(team: Team, *, equal_ranks: bool = True) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        first, *others = (np.fromfile(path, np.float32) for path in team.dump(Path(folder)))
    if not np.isfinite(first).all():
        raise BenchmarkError(f"{team.contender.name} has weights that are not finite")
    if equal_ranks and not all(np.array_equal(first, other) for other in others):
        raise BenchmarkError(f"the ranks of {team.contender.name} hold different weights")
    return first


def compare_weights(teams: Sequence[Team]) -> dict[str, float]:
    """Trains all for a few steps, and returns how far each strays from a reference, as a share of the distance trained.

    On the common batches the floor must agree too. On each rank's own, only those that communicate can.
    """
    ordered = sorted(teams, key=lambda team: (team.contender == FLOOR, not team.contender.python))
    reference, *others = ordered
    start = weights_of(reference)
    differences: dict[str, float] = {}
    for common in (True, False):
        for team in teams:
            team.run(COMMON_STEPS)
        expected = weights_of(reference, equal_ranks=common or reference.contender != FLOOR)
        trained = np.linalg.norm(expected - start)
        for team in others:
            if team.contender == FLOOR and not common:
                continue
            name, difference = team.contender.name, float(np.linalg.norm(weights_of(team) - expected) / trained)
            if not difference <= TOLERANCE:
                raise BenchmarkError(f"{name}'s weights differ from {reference.contender.name}'s by {difference:.2g}")
            differences[name] = difference
    return differences


def alternate(teams: Sequence[Team], steps: Sequence[int], rounds: int) -> list[list[Round]]:
    """Each team's rounds. One team runs at a time, and the order rotates, so that drift falls on all alike."""
    timed: list[list[Round]] = [[] for _ in teams]
    for first in range(rounds):
        for turn in range(len(teams)):
            index = (first + turn) % len(teams)
            timed[index].append(teams[index].run(steps[index]))
    return timed


def steps_for(team: Team, seconds: float) -> int:
    """The steps that fill a round. Finding that out warms the team up."""
    steps = 1
    while (taken := team.run(steps).seconds) * steps < seconds / 4:
        steps *= 4
    return max(1, round(seconds / taken))


def measure(contenders: Sequence[Contender], job: Job, pace: Pace) -> list[Result]:
    print(f"{job.work.name}, N = {job.accumulate}, {len(job.hosts)} ranks", file=sys.stderr)
    with started(contenders, job) as teams:
        differences: dict[str, float] = {}
        for bf16 in {contender.bf16 for contender in contenders}:
            differences |= compare_weights([team for team in teams if team.contender.bf16 == bf16])
        timed = alternate(teams, [steps_for(team, pace.seconds) for team in teams], pace.rounds)
        return [
            Result(
                work=job.work.name,
                parameters=team.parameters,
                accumulate=job.accumulate,
                ranks=len(job.hosts),
                contender=team.contender.name,
                backend=team.backend,
                rounds=rounds,
                peak_bytes=team.peak_memory(),
                weight_difference=differences.get(team.contender.name),
            )
            for team, rounds in zip(teams, timed, strict=True)
        ]
