"""Plots the JSON Lines that lockstep::MetricsLog writes: a panel for each value, a curve for each file and phase."""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

# Value name -> curve label -> step -> value. If a step was logged twice, the later line stands.
Curves = dict[str, dict[str, dict[int, float]]]


def printable(name: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def read(paths: list[Path]) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        for line_number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                label = row["phase"] if len(paths) == 1 else f"{path} {row['phase']}"
                values = {name: row[name] for name in ("loss", "grad_norm") if name in row}
                for name, value in row["metrics"].items():
                    values[f"metrics/{name}" if name in ("loss", "grad_norm") else name] = value
                for name, value in values.items():
                    step, number = int(row["step"]), math.nan if value is None else float(value)
                    curves[printable(name)][printable(label)][step] = number
            except (ValueError, KeyError, TypeError, AttributeError):
                print(f"{path}:{line_number}: not a line of metrics; left out", file=sys.stderr)
    return curves


def plot(curves: Curves) -> Figure:
    figure = Figure(figsize=(7, 2.4 * len(curves)), layout="constrained")
    for index, (name, labelled) in enumerate(curves.items(), 1):
        panel = figure.add_subplot(len(curves), 1, index)
        for label, points in labelled.items():
            steps = sorted(points)
            panel.plot(steps, [points[step] for step in steps], ".-" if len(steps) < 50 else "-", label=label)
        panel.set_xlabel("step")
        panel.set_ylabel(name, parse_math=False)
        panel.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("metrics.png"))
    args = parser.parse_args()
    try:
        curves = read(args.logs)
        if not curves:
            sys.exit("no metrics to plot")
        plot(curves).savefig(args.output)
    except OSError as error:
        sys.exit(str(error))
    print(f"{args.output}: {', '.join(curves)}")


if __name__ == "__main__":
    main()
