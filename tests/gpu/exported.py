"""Exports a model for a GPU, and runs those cases of programs/exported_checks.cpp that suit generated kernels.

The export itself compares each program with the eager model. With --device=cpu the same runs without a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "include/lockstep")]


def export(path, device):
    import exported_model
    import lockstep_export

    warnings.filterwarnings("error", "lockstep")
    model = exported_model.model().to(device)
    tokens, features = (tensor.to(device) for tensor in exported_model.batch(4, 5, seed=0))
    lockstep_export.export(model, (tokens,), path, {"features": features, "scale": 0.5}, fuse=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="exported_checks")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder, "model.lockstep"), args.device)
        for ranks, backend in [(1, "nccl" if args.device == "cuda" else "shm"), (2, "gloo")]:
            settings = {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_BACKEND": backend, "LOCKSTEP_DEVICE": args.device}
            command = [args.program, Path(folder, "model.lockstep"), "--test-suite=any kernels"]
            subprocess.run(command, env=os.environ | settings, check=True, timeout=300)


if __name__ == "__main__":
    main()
