"""recovery.cpp's endless job in PyTorch: `ddp FOLDER SAVE_EVERY` under torchrun, or `torchft` for its two replicas."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from models import Model, make_model

BATCH = 8


def prepare() -> tuple[Model, torch.optim.Optimizer]:
    model = make_model("gpt", 3, 96)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def report(rank: int, steps: object) -> None:
    os.write(1, f"{rank} {os.getpid()} {steps}\n".encode())


def ddp(folder: Path, save_every: int) -> None:
    # A restart finds the last attempt's keys in torchrun's store.
    store, rank, ranks = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=ranks)
    model, optimizer = prepare()
    file, done = folder / "checkpoint.pt", 0
    if file.exists():
        done, weights, state = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in itertools.count(done + 1):
        optimizer.zero_grad()
        wrapped(*model.random_batch(BATCH)).backward()
        optimizer.step()
        report(rank, step)
        if rank == 0 and step % save_every == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "draft")
            (folder / "draft").replace(file)


def replica(rank: int, lighthouse: str) -> None:
    import torchft

    model, optimizer = prepare()

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        **{"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port},
        **{"lighthouse_addr": lighthouse, "replica_id": f"replica{rank}"},
    )
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        model(*model.random_batch(BATCH)).backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        manager.allreduce(flat).wait()
        if not manager.should_commit():
            report(rank, "dropped")
            continue
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
        optimizer.step()
        report(rank, manager.current_step())


def fault_tolerant() -> None:
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, join_timeout_ms=1000)
    context = multiprocessing.get_context("spawn")
    replicas = [context.Process(target=replica, args=(rank, lighthouse.address())) for rank in range(2)]
    for each in replicas:
        each.start()
    for each in replicas:
        each.join()


if __name__ == "__main__":
    if sys.argv[1] == "ddp":
        ddp(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        fault_tolerant()
