"""One rank of sharding.cpp's job under PyTorch's fully_shard: fsdp_peer.py RANK RANKS STORE LAYERS WIDTH STEPS."""

import json
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from models import Gpt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def bytes_of(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    rank, ranks, layers, width, steps = (int(sys.argv[i]) for i in (1, 2, 4, 5, 6))
    dist.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def train(layers: int, width: int, steps: int) -> list[float]:
        with torch.device("meta"):
            model = Gpt(layers, width)
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        model.to_empty(device="cpu")
        for weight in model.parameters():
            torch.nn.init.normal_(weight.to_local(), std=0.02)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        seconds = []
        for _ in range(steps):
            start = time.perf_counter()
            model(*model.random_batch(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        return seconds

    train(1, 32, 2)  # So that the modules which Python imports on the way do not count as growth.
    before = bytes_of("VmRSS")
    seconds = statistics.median_high(train(layers, width, steps)[2:])
    most = torch.tensor([seconds, bytes_of("VmHWM") - before], dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps(dict(zip(("seconds", "resident"), most.tolist(), strict=True))))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
