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


def fresh_job(program: Path, folder: Path, ranks: int, layers: int) -> list[Turn]:
    """Two turns. Only a new process has a first save whose memory it has never touched."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return turns(program, ranks, folder=scratch, layers=layers, rounds=1)


def run(program: Path, folder: Path, all_ranks: list[int], layers: int, rounds: int) -> Report:
    found = {ranks: [fresh_job(program, folder, ranks, layers) for _ in range(rounds)] for ranks in all_ranks}
    rows = [
        row(ranks, name, [job[turn] for job in jobs])
        for ranks, jobs in found.items()
        for turn, name in enumerate(["first", "later"])
    ]
    size = megabytes(found[all_ranks[0]][0][0]["bytes"][0])
    return Report(
        "### Saving in the background\n\n"
        f"The time that the slowest rank spends in `save()`, for a checkpoint of {size} MB. The two kinds take turns,\n"
        f"and each figure is the median of {rounds} fresh jobs.\n\n{table(rows)}",
        found,
    )
