"""Exports the model for those cases of programs/exported_checks.cpp that suit generated kernels."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "include/lockstep")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()

    import exported_model
    import lockstep_export

    model = exported_model.model().to(args.device)
    tokens, features = (tensor.to(args.device) for tensor in exported_model.batch(4, 5, seed=0))
    lockstep_export.export(model, (tokens,), args.path, {"features": features, "scale": 0.5}, fuse=True)


if __name__ == "__main__":
    main()
