"""Times a CPU training step of an exported model beside the same step in eager PyTorch, on one thread.

Both use fused AdamW. They take turns, and the measure is CPU time. Build the target exported_speed first.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "include/lockstep"), str(ROOT / "examples/benchmarks")]
lockstep_export, models = map(importlib.import_module, ("lockstep_export", "models"))

WORKS = {"gpt": (3, 96, 16), "mlp": (8, 512, 64), "cnn": (0, 0, 64)}  # Layers, width and batch size.
WARMUP = 4


def time_eager(model: torch.nn.Module, batch: list[torch.Tensor], steps: int) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(-WARMUP, steps):
        if step == 0:
            start = time.process_time()
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return (time.process_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--fuse", action="store_true", help="let Inductor generate kernels, as on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    program = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")) / "examples/exported_speed"
    if not program.is_file():
        parser.error(f"there is no {program}; run cmake --build {program.parents[1]} --target exported_speed")
    alone = os.environ | {"LOCKSTEP_RANKS": "1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)

    for work in args.work:
        layers, width, size = WORKS[work]
        model = models.make_model(work, layers, width)
        batch = list(model.random_batch(size))
        with tempfile.TemporaryDirectory() as folder:
            lockstep_export.export(model, batch, f"{folder}/model.lockstep", fuse=args.fuse)
            torch.save(batch, f"{folder}/batch.pt")
            ours, eager = [], []
            for _ in range(args.rounds):
                ours.append(float(subprocess.check_output([str(program), folder, str(args.steps)], env=alone)))
                eager.append(time_eager(models.make_model(work, layers, width), batch, args.steps))
        print(f"{work}: exported {1e3 * statistics.median(ours):.1f} ms, eager {1e3 * statistics.median(eager):.1f} ms")


if __name__ == "__main__":
    main()
