"""How long a background save stops training, beside a blocking one."""

import statistics
import tempfile
from pathlib import Path

from recipes import Turn, turns
from report import Report, figure, megabytes, table

STEPS_BETWEEN_SAVES = 10


def row(ranks: int, name: str, found: list[Turn]) -> dict[str, object]:
    """Medians, of the times and of the turns' own ratios."""
    blocking, background = (statistics.median(turn["seconds"][side] for turn in found) for side in (0, 1))
    ratio = statistics.median(turn["seconds"][1] / turn["seconds"][0] for turn in found)
    stepping = statistics.median(turn["steps"][0] for turn in found)
    return {
        "ranks": ranks,
        "save": name,
        "blocking, ms": figure(1e3 * blocking),
        "background, ms": figure(1e3 * background),
        "ratio": f"{ratio:.2f}",
        f"{STEPS_BETWEEN_SAVES} steps before it, ms": figure(1e3 * stepping),
    }


def fresh_job(program: Path, folder: Path, ranks: int, layers: int, prepare: bool) -> list[Turn]:
    """Two turns. Only a new process has a first save whose memory it has never touched."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return turns(
            program, ranks, folder=scratch, layers=layers, rounds=1, steps=STEPS_BETWEEN_SAVES, prepare=int(prepare)
        )


def run(program: Path, folder: Path, all_ranks: list[int], layers: int, rounds: int) -> Report:
    found: dict[int, dict[str, list[Turn]]] = {}
    for ranks in all_ranks:
        jobs = [
            [fresh_job(program, folder, ranks, layers, prepare) for prepare in (True, False)] for _ in range(rounds)
        ]
        found[ranks] = {
            "first": [prepared[0] for prepared, _ in jobs],
            "later": [prepared[1] for prepared, _ in jobs],
            "first, unprepared": [unprepared[0] for _, unprepared in jobs],
        }
    rows = [row(ranks, name, timed) for ranks, kinds in found.items() for name, timed in kinds.items()]
    size = megabytes(found[all_ranks[0]]["first"][0]["bytes"][0])
    return Report(
        "### Saving in the background\n\n"
        f"The time that the slowest rank spends in `save()` and `prepare_save()`, for a checkpoint of {size} MB.\n"
        f"The two kinds take turns, and each figure is the median of {rounds} fresh jobs.\n\n{table(rows)}",
        found,
    )
