"""Times one PyTorch contender on one work, as worker.cpp does, or exports the work's model."""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from models import MODELS, make_batches, make_model
from torch import Tensor

RATE = 3e-4


def measure(flags: argparse.Namespace, step: Callable[[Tensor, Tensor], Tensor]) -> None:
    on_gpu = flags.device == "cuda"
    batches = itertools.cycle(make_batches(flags))

    def run(steps: int) -> Tensor:
        for x, y in itertools.islice(batches, steps):
            loss = step(x, y)
        if on_gpu:
            torch.cuda.synchronize()
        return loss

    loss = run(flags.compared).item()
    run(flags.warmup)
    seconds = []
    for _ in range(flags.rounds):
        start = time.perf_counter()
        run(flags.steps)
        seconds.append((time.perf_counter() - start) / flags.steps)
    allocated, reserved = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if on_gpu else (0, 0)
    print(json.dumps({"loss": loss, "seconds": seconds, "allocated": allocated, "reserved": reserved}))


def train(flags: argparse.Namespace) -> None:
    model = make_model(flags)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    forward: Any
    if flags.method == "ddp":
        dist.init_process_group(
            "nccl" if flags.device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
        forward = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
        )
    else:
        mode = "reduce-overhead" if flags.capture and flags.backend == "inductor" else None
        forward = torch.compile(model, backend=flags.backend, mode=mode, dynamic=False)

    def step(x: Tensor, y: Tensor) -> Tensor:
        if flags.capture:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(flags.device, torch.bfloat16, enabled=flags.model != "mlp"):
            loss: Tensor = forward(x, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    measure(flags, step)
    if dist.is_initialized():
        dist.destroy_process_group()


def export(flags: argparse.Namespace) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "include/lockstep"))
    import lockstep_export

    autocast = None if flags.model == "mlp" else torch.bfloat16
    example = make_batches(flags)[0]
    # As torch.compile is here, the MLP and the GPTs are held to one shape. The others show what the defaults give.
    settings = {"dynamic": False, "thaw": False} if flags.model in ("mlp", "gpt") else {}
    lockstep_export.export(make_model(flags), example, flags.file, autocast=autocast, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=["ddp", "compile", "export"], required=True)
    parser.add_argument("--capture", action="store_true", help="compile with CUDA graphs")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--file", help="where to export to")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    for name in ("layers", "width", "batch", "length", "classes", "compared", "warmup", "rounds", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    flags = parser.parse_args()
    (export if flags.method == "export" else train)(flags)


if __name__ == "__main__":
    main()
