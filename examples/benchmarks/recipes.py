"""What sharding saves Muon, and what recomputation saves and costs."""

import json
import statistics
from pathlib import Path

from report import Report, figure, megabytes, table
from team import run_on_the_cpu

BLOCKS, CONTEXT, BATCH = 12, 128, 16

Turn = dict[str, list[float]]  # Each figure without the recipe, and with it.


def turns(program: Path, ranks: int, **flags: object) -> list[Turn]:
    done = run_on_the_cpu(program, flags, {"LOCKSTEP_RANKS": str(ranks)})
    return [json.loads(line) for line in done.stdout.splitlines()]


def row(name: str, found: list[Turn], field: str) -> dict[str, object]:
    """Medians, of the figures and of the turns' own ratios."""
    without, with_it = (statistics.median(turn[field][side] for turn in found) for side in (0, 1))
    ratio = statistics.median(turn[field][1] / turn[field][0] for turn in found)
    shown = [megabytes(value) if field == "bytes" else figure(1e3 * value) for value in (without, with_it)]
    return {"figure": name, "without": shown[0], "with": shown[1], "ratio": f"{ratio:.2f}"}


def run(program: Path, width: int, rounds: int) -> Report:
    muon = turns(program, 2, measure="muon", layers=4, width=2 * width, rounds=rounds)
    recompute = turns(
        program, 1, measure="recompute", layers=BLOCKS, width=width, context=CONTEXT, batch=BATCH, rounds=rounds
    )
    publish = turns(program, 1, measure="publish", layers=8, width=4 * width, rounds=rounds)
    rows = [
        row("`Sharded`: Muon's update, ms", muon, "seconds"),
        row("`recompute`: the step, ms", recompute, "seconds"),
        row("`recompute`: peak memory, MB", recompute, "bytes"),
        row("`Publish`: a plain copy of the weights, and a step's overhead, ms", publish, "seconds"),
    ]
    return Report(
        "### Recipes\n\n"
        f"Muon updates the matrices of 4 GPT blocks of width {2 * width}, on two ranks. `recompute` wraps each of\n"
        f"{BLOCKS} blocks of width {width}, for {BATCH} sequences of {CONTEXT} tokens on one rank. Its peak is all\n"
        f"that the step allocates, gradients included.\n\n{table(rows)}",
        {"muon": muon, "recompute": recompute, "publish": publish},
    )
