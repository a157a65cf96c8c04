"""Markdown tables, and the files that a benchmark leaves."""

import dataclasses
import importlib.metadata
import json
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from team import Round


@dataclass(frozen=True)
class Report:
    markdown: str
    data: object

    def publish(self, stem: Path) -> None:
        machine = describe_machine()
        text = f"{machine}\n\n{self.markdown}\n"
        stem.with_suffix(".md").write_text(text)
        record = {"machine": machine, "results": self.data}
        stem.with_suffix(".json").write_text(json.dumps(record, indent=1, default=dataclasses.asdict) + "\n")
        print(text)


def joined(reports: Sequence[Report]) -> Report:
    """One report of several, whose figures are dictionaries with different keys."""
    figures: dict[str, object] = {}
    for report in reports:
        assert isinstance(report.data, dict)
        figures |= report.data
    return Report("\n\n".join(report.markdown for report in reports), figures)


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    return f"{names[0]}, {len(os.sched_getaffinity(0))} cores, PyTorch {importlib.metadata.version('torch')}"


def table(rows: Iterable[dict[str, object]]) -> str:
    """The first row's keys are the headings. None is a figure that does not apply."""
    rows = list(rows)
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    lines += [["-" if cell is None else str(cell) for cell in row.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(value: float) -> str:
    """Three significant digits, or a whole number from 100 up."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def milliseconds(rounds: Sequence[Round]) -> str:
    """The median, then the fastest and the slowest round."""
    times = [1e3 * one.seconds for one in rounds]
    return f"{figure(statistics.median(times))} ({figure(min(times))}-{figure(max(times))})"


def megabytes(count: float) -> str:
    return figure(count / 1e6)


def ratio(top: Sequence[Round], bottom: Sequence[Round]) -> str:
    """The median of the rounds' own ratios, which a slow spell of the machine touches least."""
    return f"{statistics.median(a.seconds / b.seconds for a, b in zip(top, bottom, strict=True)):.2f}"


def ratio_with_quartiles(top: Sequence[Round], bottom: Sequence[Round]) -> str:
    ratios = [a.seconds / b.seconds for a, b in zip(top, bottom, strict=True)]
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"
