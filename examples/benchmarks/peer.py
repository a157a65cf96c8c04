"""One rank of a PyTorch contender. It takes the flags and obeys the commands that worker.cpp does."""

import argparse
import contextlib
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from models import Batch, Data, Model, make_model
from torch.nn.parallel import DistributedDataParallel

RATE = 1e-3
PERIOD = 16
GROUP_PERIOD = 4
POWER_WARMUP = 4  # DDP lays out its buckets anew in its first steps, which the hook must not compress

Step = Callable[[], None]


def join(rank: int, size: int, backend: str) -> None:
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    store = dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def accelerate_step(model: Model, batches: Iterator[Batch], accumulate: int, device: torch.device) -> Step:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=accumulate)
    wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))

    def step() -> None:
        for batch in itertools.islice(batches, accumulate):
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(*batch))
                optimizer.step()
                optimizer.zero_grad()

    return step


def local_averager(method: str) -> Any:
    from torch.distributed.algorithms.model_averaging import averagers, hierarchical_model_averager

    if method == "local":
        return averagers.PeriodicModelAverager(PERIOD)
    levels = {GROUP_PERIOD: int(os.environ["LOCAL_WORLD_SIZE"]), PERIOD: dist.get_world_size()}
    return hierarchical_model_averager.HierarchicalModelAverager(levels)


def wrap(method: str, model: Model, power_rank: int) -> tuple[DistributedDataParallel, torch.optim.Optimizer]:
    """Every method but "ddp" is tuned. Imports are local, so that no contender's memory holds another's modules."""
    if method == "ddp":
        return DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), RATE)

    # With a stated size, DDP makes no small first bucket. One bucket takes the fewest collectives, and those of two,
    # which the PowerSGD hook starts from Gloo's threads, could start in a different order on each rank.
    bucket_mb = 25 if method == "power-sgd" else None
    wrapped = DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False, bucket_cap_mb=bucket_mb
    )
    if method == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        # A bucket view makes a channels-last weight contiguous but not its gradient, which the fused kernel misreads.
        views = all(weight.is_contiguous() for weight in model.parameters())
        return wrapped, ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=views, lr=RATE, fused=True
        )

    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    if method == "compress":
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        wrapped.register_comm_hook(None, fp16_compress_hook)
    elif method == "power-sgd":
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

        wrapped.register_comm_hook(PowerSGDState(None, power_rank, start_powerSGD_iter=POWER_WARMUP), powerSGD_hook)
    elif method in ("local", "hierarchical"):
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
        from torch.distributed.optim import PostLocalSGDOptimizer

        state = hooks.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
        wrapped.register_comm_hook(state, hooks.post_localSGD_hook)
        return wrapped, PostLocalSGDOptimizer(optimizer, local_averager(method))
    return wrapped, optimizer


def ddp_step(flags: argparse.Namespace, model: Model, batches: Iterator[Batch], device: torch.device) -> Step:
    method, accumulate = flags.method, flags.accumulate
    wrapped, optimizer = wrap(method, model, flags.power_rank)
    precision: Any = torch.autocast(device.type, torch.bfloat16) if method == "bf16" else contextlib.nullcontext()

    def backward(batch: Batch) -> None:
        with precision:
            loss = wrapped(*batch)
        (loss if accumulate == 1 else loss / accumulate).backward()

    # static_graph fails if its first backward is under no_sync, so it gets one beforehand.
    if wrapped.static_graph and accumulate > 1:
        x, y = model.random_batch(2)
        backward((x.to(device), y.to(device)))
        optimizer.zero_grad()

    def step() -> None:
        for _ in range(accumulate - 1):
            with wrapped.no_sync():
                backward(next(batches))
        backward(next(batches))
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(step: Step, model: Model, device: torch.device) -> None:
    def reply(**fields: object) -> None:
        print(json.dumps(fields), flush=True)

    reply(backend=dist.get_backend(), parameters=sum(weight.numel() for weight in model.parameters()))
    for line in sys.stdin:
        command, argument = line.rstrip("\n").split(" ", 1)
        if command == "run":
            start = time.perf_counter()
            for _ in range(int(argument)):
                step()
            if device.type == "cuda":
                torch.cuda.synchronize()
            reply(seconds=time.perf_counter() - start)
        else:
            with open(argument, "wb") as file:
                for weight in model.parameters():
                    weight.detach().cpu().contiguous().numpy().tofile(file)
            reply()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    methods = ["ddp", "tuned", "bf16", "zero", "compress", "power-sgd", "local", "hierarchical", "accelerate"]
    parser.add_argument("--method", choices=methods)
    parser.add_argument("--model", choices=["mlp", "chain", "gpt", "cnn"])
    parser.add_argument("--device", choices=["cpu", "cuda"])
    for name in ("layers", "width", "batch", "accumulate", "power-rank"):
        parser.add_argument(f"--{name}", type=int)
    flags = parser.parse_args()

    torch.set_num_threads(1)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if flags.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        backend = "nccl" if size <= torch.cuda.device_count() else "gloo"
    join(rank, size, backend)

    model = make_model(flags.model, flags.layers, flags.width).to(device)
    batches = map(Data(model, flags.batch, flags.accumulate, rank, device).__getitem__, itertools.count())
    if flags.method == "accelerate":
        step = accelerate_step(model, batches, flags.accumulate, device)
    else:
        step = ddp_step(flags, model, batches, device)
    serve(step, model, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
