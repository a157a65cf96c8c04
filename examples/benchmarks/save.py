"""How long a background save stops training, beside a blocking one."""

import statistics
import tempfile
from pathlib import Path

from recipes import Turn, turns
from report import Report, figure, megabytes, table


def row(ranks: int, name: str, found: list[Turn]) -> dict[str, object]:
    """Medians, of the times and of the turns' own ratios."""
    blocking, background = (statistics.median(turn["seconds"][side] for turn in found) for side in (0, 1))
    ratio = statistics.median(turn["seconds"][1] / turn["seconds"][0] for turn in found)
    return {
        "ranks": ranks,
        "save": name,
        "blocking, ms": figure(1e3 * blocking),
        "background, ms": figure(1e3 * background),
        "ratio": f"{ratio:.2f}",
    }


def run(program: Path, folder: Path, all_ranks: list[int], layers: int, rounds: int) -> Report:
    found = {}
    for ranks in all_ranks:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            found[ranks] = turns(program, ranks, folder=scratch, layers=layers, rounds=rounds)
    rows = []
    for ranks, (first, *later) in found.items():
        rows += [row(ranks, "first", [first]), row(ranks, "later", later)]
    size = megabytes(found[all_ranks[0]][0]["bytes"][0])
    return Report(
        "### Saving in the background\n\n"
        f"The time that the slowest rank spends in `save()`, for a checkpoint of {size} MB. The two kinds take turns,\n"
        f"and a later save is the median of {rounds}.\n\n{table(rows)}",
        found,
    )
