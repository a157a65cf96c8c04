"""The main benchmark: a step's time, memory and traffic, for each work and contender."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from catalogue import CONTENDERS, FLOOR, TUNED, Contender
from measure import Result, median
from report import figure, megabytes, milliseconds, ratio, table
from team import Job

LEGEND = """Times are a step's: the median, then the fastest and the slowest round. Memory is all ranks' together.
Traffic is one rank's in one step: the payload that lockstep hands to collectives, and what is written to sockets.
The last column is the distance from PyTorch's weights in that precision, as a share of the distance trained."""

ON_CUDA = ("floor", "lockstep", "ddp", "ddp-tuned", "lockstep-bf16", "ddp-tuned-bf16")


def default_contenders(job: Job) -> list[Contender]:
    if job.device == "cuda":
        return [CONTENDERS[name] for name in ON_CUDA]
    # A CPU without bf16 instructions is ten times slower in it, so the longest steps go without those rows.
    short = job.accumulate == 1 and job.work.width <= 512
    return [contender for contender in CONTENDERS.values() if short or not contender.bf16]


def by_job(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = itertools.groupby(results, lambda result: f"{result.work}, N = {result.accumulate}")
    return {title: list(group) for title, group in groups}


def row(result: Result, rivals: Sequence[Result]) -> dict[str, object]:
    rounds = {rival.contender: rival.rounds for rival in rivals}
    counted = result.rounds[0].payload_bytes is not None
    return {
        "contender": result.contender,
        "over": result.backend,
        "ms": milliseconds(result.rounds),
        "time / floor's": ratio(result.rounds, rounds[FLOOR.name]) if FLOOR.name in rounds else None,
        "speed / tuned DDP's": ratio(rounds[TUNED.name], result.rounds) if TUNED.name in rounds else None,
        "peak MB": megabytes(result.peak_bytes),
        "payload MB": megabytes(median(result.rounds, "payload_bytes")) if counted else None,
        "socket MB": megabytes(median(result.rounds, "socket_bytes")),
        "collectives": f"{median(result.rounds, 'collectives'):.3g}" if counted else None,
        "weights": None if result.weight_difference is None else f"{result.weight_difference:.1g}",
    }


def markdown(results: Sequence[Result]) -> str:
    sections = [
        f"### {title}, {group[0].ranks} ranks, {group[0].parameters:,} parameters\n\n"
        + table(row(result, group) for result in group)
        for title, group in by_job(results).items()
    ]
    return "\n\n".join([LEGEND, *sections])


def plot(results: Sequence[Result], path: Path) -> None:
    """A row for each work and N: time, memory and traffic. The bf16 contenders, on another scale, are left out."""
    from matplotlib.figure import Figure

    fp32 = [result for result in results if not CONTENDERS[result.contender].bf16]
    groups = by_job(fp32 or results)
    canvas = Figure(figsize=(12, 2.2 * len(groups)), layout="constrained")
    rows = canvas.subplots(len(groups), 3, sharey="row", squeeze=False)
    for axes, (title, group) in zip(rows, groups.items(), strict=True):
        contenders = [CONTENDERS[result.contender] for result in group]
        colours = ["#999999" if one == FLOOR else "#e69f00" if one.python else "#0072b2" for one in contenders]
        times = [[1e3 * one.seconds for one in result.rounds] for result in group]
        medians = [1e3 * result.seconds for result in group]
        spread = [
            [middle - min(each) for middle, each in zip(medians, times, strict=True)],
            [max(each) - middle for middle, each in zip(medians, times, strict=True)],
        ]
        panels = (
            (f"{title}: ms a step", medians, spread),
            ("peak MB, all ranks", [result.peak_bytes / 1e6 for result in group], None),
            ("MB to sockets, a rank and step", [median(result.rounds, "socket_bytes") / 1e6 for result in group], None),
        )
        for axis, (heading, values, errors) in zip(axes, panels, strict=True):
            bars = axis.barh([one.name for one in contenders], values, xerr=errors, color=colours)
            axis.bar_label(bars, [figure(value) for value in values], padding=3, fontsize=8)
            axis.set_title(heading, loc="left", fontsize=10)
            axis.margins(x=0.12)
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].invert_yaxis()
    canvas.savefig(path, dpi=100)
