"""Times a CPU training step of an exported model beside the same step in eager PyTorch, on one thread.

    python tests/exported_speed.py [gpt mlp cnn] [--fuse]

It needs the build's tests/exported. Both use fused AdamW; they take turns, and the measure is CPU time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "include/lockstep"), str(ROOT / "examples/benchmarks")]
import lockstep_export  # noqa: E402
from models import make_model  # noqa: E402

WORKS = {"gpt": (3, 96, 16), "mlp": (8, 512, 64), "cnn": (0, 0, 64)}  # Layers, width and batch size.


def time_eager(model, batches, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(-len(batches), steps):
        if step == 0:
            start = time.process_time()
        optimizer.zero_grad()
        model(*batches[step % len(batches)]).backward()
        optimizer.step()
    return (time.process_time() - start) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(WORKS))
    parser.add_argument("--fuse", action="store_true", help="let Inductor generate kernels, as on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    program = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")) / "tests/exported"
    alone = os.environ | {"LOCKSTEP_RANKS": "1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)

    for work in args.works:
        layers, width, size = WORKS[work]
        model = make_model(work, layers, width)
        batches = [list(model.random_batch(size)) for _ in range(4)]
        with tempfile.TemporaryDirectory() as folder:
            lockstep_export.export(model, batches[0], f"{folder}/model.lockstep", fuse=args.fuse)
            torch.save(batches, f"{folder}/batches.pt")
            ours, eager = [], []
            for _ in range(args.rounds):
                ours.append(float(subprocess.check_output([program, "time", folder, str(args.steps)], env=alone)))
                eager.append(time_eager(make_model(work, layers, width), batches, args.steps))
        print(f"{work}: exported {1e3 * statistics.median(ours):.1f} ms, eager {1e3 * statistics.median(eager):.1f} ms")


if __name__ == "__main__":
    main()
