"""Sync and wire policies over a slow link between two network namespaces, beside their counterparts in PyTorch."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from catalogue import FLOOR, Contender, Work
from link import limit, linked_hosts, wire_seconds
from measure import TOLERANCE, alternate, median, weights_of
from report import Report, figure, megabytes, milliseconds, ratio_with_quartiles, table
from team import BenchmarkError, Host, Job, Round, Team

WORK = Work("mlp", 8, 256, batch=16)
PERIOD = 16  # of the local policies; worker.cpp and peer.py have the same default
GROUP_PERIOD = 4  # of the lower level of hierarchical averaging; the same again

# Each with its batches a step.
ENTRANTS = (
    (FLOOR, 1),
    (Contender("floor, 8 batches a step", "floor"), 8),
    (Contender("SyncEvery", "plain", backend="gloo"), 1),
    (Contender("DDP", "tuned", python=True), 1),
    (Contender("Accumulate<8>", "plain", backend="gloo"), 8),
    (Contender("DDP, no_sync for 7 of 8", "tuned", python=True), 8),
    (Contender("Compress<kFloat16>", "compress", backend="gloo"), 1),
    (Contender("DDP, fp16_compress_hook", "compress", python=True), 1),
    (Contender("LocalSGD<16>", "local", backend="gloo"), 1),
    (Contender("DiLoCo<16>", "diloco", backend="gloo"), 1),
    (Contender("DDP, post-local SGD, 16", "local", python=True), 1),
)


@dataclass(frozen=True)
class Setup:
    worker: Path
    mbit: int
    rounds: int

    def team(self, contender: Contender, hosts: Sequence[Host], stack: contextlib.ExitStack, batches: int = 1) -> Team:
        # Page faults that only some contenders pay would be taken off the time on the wire.
        return Team(contender, Job(self.worker, WORK, batches, hosts, tuned_malloc=True), stack)

    def time(self, teams: Sequence[Team], steps: Sequence[int], hosts: Sequence[Host]) -> dict[str, list[Round]]:
        """Warms the teams up, limits the link, and times them."""
        alternate(teams, steps, rounds=2)
        limit(hosts, self.mbit)
        timed = alternate(teams, steps, self.rounds)
        return {team.contender.name: rounds for team, rounds in zip(teams, timed, strict=True)}

    def heading(self, title: str, ranks: str = "2 ranks") -> str:
        return f"### {title}: {WORK.name}, {WORK.parameters:,} parameters, {ranks}, {self.mbit} Mbit/s each way"


def cost_row(name: str, batches: int, rounds: Sequence[Round], floor: Sequence[Round], mbit: int) -> dict[str, object]:
    # Between two ranks, an all-reduce sends its payload once each way. PyTorch does not count its payload.
    sent = median(rounds, "socket_bytes" if rounds[0].payload_bytes is None else "payload_bytes")
    predicted = wire_seconds(sent, mbit)
    beyond = statistics.median(a.seconds - b.seconds for a, b in zip(rounds, floor, strict=True))
    waiting = median(rounds, "waiting_seconds") if rounds[0].payload_bytes else None

    def against_prediction(seconds: float | None) -> str | None:
        return f"{figure(1e3 * seconds)} ({seconds / predicted:.2f})" if sent and seconds else None

    return {
        "contender": f"`{name}`",
        "ms a batch": figure(1e3 * median(rounds, "seconds") / batches),
        "ms a step": milliseconds(rounds),
        "MB a step": megabytes(sent),
        "wire ms, predicted": figure(1e3 * predicted) if sent else None,
        "ms communicating": against_prediction(waiting),
        "ms beyond the floor": against_prediction(beyond),
    }


def cost_model(setup: Setup) -> Report:
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        teams = [setup.team(one, hosts, stack, batches) for one, batches in ENTRANTS]
        # A round is a whole period of the local policies, and whole windows.
        timed = setup.time(teams, [PERIOD // batches for _, batches in ENTRANTS], hosts)

    floors = {batches: timed[one.name] for one, batches in ENTRANTS if one.method == FLOOR.method}
    rows = table(cost_row(one.name, batches, timed[one.name], floors[batches], setup.mbit) for one, batches in ENTRANTS)
    legend = "The prediction follows from the bytes, and in brackets are the measured times over it."
    return Report(f"{setup.heading('The cost model')}\n\n{legend}\n\n{rows}", timed)


def pair_row(ours: Sequence[Round], theirs: Sequence[Round]) -> dict[str, object]:
    return {
        "ms a step": milliseconds(ours),
        "PyTorch's ms": milliseconds(theirs),
        "time / PyTorch's (quartiles)": ratio_with_quartiles(ours, theirs),
        "socket bytes": f"{median(ours, 'socket_bytes'):,.0f}",
        "PyTorch's socket bytes": f"{median(theirs, 'socket_bytes'):,.0f}",
        "payload bytes": f"{median(ours, 'payload_bytes'):,.0f}",
    }


def power_sgd_bytes(rank: int) -> int:
    """An n x m matrix travels as (n + m) * rank numbers, and a bias as it is."""
    return 4 * WORK.layers * (2 * WORK.width * rank + WORK.width)


def power_sgd(setup: Setup, ranks: Sequence[int]) -> Report:
    pairs = {
        rank: (
            Contender(f"PowerSGD, rank {rank}", "power-sgd", backend="gloo", flags=(f"--power-rank={rank}",)),
            Contender(f"powerSGD_hook, rank {rank}", "power-sgd", python=True, flags=(f"--power-rank={rank}",)),
        )
        for rank in ranks
    }
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        teams = [setup.team(one, hosts, stack) for pair in pairs.values() for one in pair]
        timed = setup.time(teams, [PERIOD] * len(teams), hosts)
        # The two draw their first Q differently, so this checks only that each has finite weights, equal on its ranks.
        for team in teams:
            weights_of(team)

    rows = table(
        {"rank": rank, **pair_row(timed[ours.name], timed[theirs.name]), "by the formula": f"{power_sgd_bytes(rank):,}"}
        for rank, (ours, theirs) in pairs.items()
    )
    legend = (
        "Both have error feedback, a warm start and a least ratio of 2. Bytes are one rank's in one step.\n"
        "The payload also holds the step's loss, counts and flags, which the formula leaves out."
    )
    return Report(f"{setup.heading('PowerSGD beside powerSGD_hook')}\n\n{legend}\n\n{rows}", timed)


def check_same_averaging(ours: Team, theirs: Team) -> None:
    """Compares rank 0's weights after the first average within a group."""
    start = weights_of(theirs)
    for team in (ours, theirs):
        team.run(GROUP_PERIOD + 1)
    found, expected = (weights_of(team, equal_ranks=False) for team in (ours, theirs))
    difference = np.linalg.norm(found - expected) / np.linalg.norm(expected - start)
    if not difference <= TOLERANCE:
        raise BenchmarkError(f"{ours.contender.name}'s weights differ from PyTorch's by {difference:.2g}")


def hierarchical(setup: Setup) -> Report:
    ours = Contender("HierarchicalSGD", "hierarchical", backend="gloo")
    theirs = Contender("HierarchicalModelAverager", "hierarchical", python=True)
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        two_each = [host for host in hosts for _ in range(2)]
        teams = [setup.team(one, two_each, stack) for one in (ours, theirs, FLOOR)]
        check_same_averaging(teams[0], teams[1])
        timed = setup.time(teams, [PERIOD] * len(teams), hosts)

    rows = table([{**pair_row(timed[ours.name], timed[theirs.name]), "floor's ms": milliseconds(timed[FLOOR.name])}])
    heading = setup.heading(f"{ours.name} beside {theirs.name}", "4 ranks, 2 to a namespace")
    legend = (
        f"A namespace's two ranks average every {GROUP_PERIOD} steps, and all four every {PERIOD} steps, on Gloo.\n"
        "Within a namespace lockstep uses shared memory, as on any machine of several, and PyTorch the loopback.\n"
        "Bytes are one rank's in an average step."
    )
    return Report(f"{heading}\n\n{legend}\n\n{rows}", timed)
