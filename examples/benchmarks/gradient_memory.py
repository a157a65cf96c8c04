"""The peak of a rank's gradient memory, beside the bound that sharding promises."""

import json
from pathlib import Path

from catalogue import Work
from report import Report, megabytes, table
from team import BenchmarkError, run_on_the_cpu

BUCKET_BYTES = 25 << 20

# Each with its method of gradient_memory.cpp, its batches a step, and whether the bound is promised for it.
ENTRANTS = (
    ("plain", "plain", 1, False),
    ("`Sharded`", "sharded", 1, True),
    ("`Sharded`, `Accumulate<2>`, `SyncEveryBatch`", "every-batch", 2, True),
)


def peaks(program: Path, method: str, accumulate: int, work: Work, ranks: int) -> dict[str, int]:
    """Each figure is that of the rank where it is highest."""
    flags = {
        "method": method,
        "accumulate": accumulate,
        "layers": work.layers,
        "width": work.width,
        "batch": work.batch,
    }
    done = run_on_the_cpu(program, flags, {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_BACKEND": "gloo"})
    replies = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if len(replies) != ranks:
        raise BenchmarkError(f"`{' '.join(done.args)}` failed\n{done.stderr}")
    return {field: max(reply[field] for reply in replies) for field in replies[0]}


def run(program: Path, work: Work, ranks: int) -> Report:
    gradient = 4 * work.parameters
    bound = gradient // ranks + 3 * BUCKET_BYTES
    found = {name: peaks(program, method, accumulate, work, ranks) for name, method, accumulate, _ in ENTRANTS}
    rows = table(
        {
            "policies": name,
            "live MB, up to the update": megabytes(found[name]["live"]),
            "bound": megabytes(bound) if bounded else None,
            "live MB, whole step": megabytes(found[name]["live_in_step"]),
            "resident MB, up to the update": megabytes(found[name]["resident"]),
        }
        for name, _, _, bounded in ENTRANTS
    )
    activations = max(peak["activations"] for peak in found.values())
    return Report(
        f"### Gradients of one rank: {work.name}, {ranks} ranks on Gloo\n\n"
        f"The whole gradient is {megabytes(gradient)} MB. The bound is a rank's share and three 25 MiB buckets.\n"
        "Figures are peaks beyond the weights, on the rank where they are highest. Live bytes are LibTorch's tensors;\n"
        "resident ones also hold Gloo's buffers and what malloc keeps. The optimizer has no state, and\n"
        f"{megabytes(activations)} MB of activations stay counted.\n\n{rows}",
        {"gradient_bytes": gradient, "bound_bytes": bound, "gradient_peak_bytes": found},
    )
