"""Sync policies over a slow link between two network namespaces, beside their counterparts in PyTorch."""

import contextlib
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from catalogue import FLOOR, Contender, Work
from measure import alternate, median
from report import Report, figure, megabytes, milliseconds, table
from team import BenchmarkError, Host, Job, Round, Team

WORK = Work("mlp", 8, 256, batch=16)
BATCHES = 16  # in a round: a whole period of the local policies, and whole windows

# The limit counts Ethernet frames, and a full one of 1514 bytes carries 1448 of TCP's.
FRAMING = 1514 / 1448

# Each with its batches a step.
ENTRANTS = (
    (FLOOR, 1),
    (Contender("floor, 8 batches a step", "floor"), 8),
    (Contender("SyncEvery", "plain", backend="gloo"), 1),
    (Contender("DDP", "tuned", python=True), 1),
    (Contender("Accumulate<8>", "plain", backend="gloo"), 8),
    (Contender("DDP, no_sync for 7 of 8", "tuned", python=True), 8),
    (Contender("Compress<kFloat16>", "compress", backend="gloo"), 1),
    (Contender("DDP, fp16_compress_hook", "compress", python=True), 1),
    (Contender("LocalSGD<16>", "local", backend="gloo"), 1),
    (Contender("DiLoCo<16>", "diloco", backend="gloo"), 1),
    (Contender("DDP, post-local SGD, 16", "local", python=True), 1),
)


def call(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchmarkError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")


@contextlib.contextmanager
def linked_hosts() -> Iterator[list[Host]]:
    """Two new namespaces, joined to each other and to nothing else."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise BenchmarkError("the network benchmark makes namespaces, so it needs root, and iproute2's ip and tc")
    names = [f"lockstep-bench-{os.getpid()}-{index}" for index in range(2)]
    hosts = [Host(f"10.77.0.{index + 1}", "wire", ("ip", "netns", "exec", name)) for index, name in enumerate(names)]
    with contextlib.ExitStack() as stack:
        for name in names:
            call("ip", "netns", "add", name)
            stack.callback(call, "ip", "netns", "delete", name)
        call(*hosts[0].enter, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host in hosts:
            call(*host.enter, "ip", "address", "add", f"{host.address}/24", "dev", "wire")
            call(*host.enter, "ip", "link", "set", "wire", "up")
            call(*host.enter, "ip", "link", "set", "lo", "up")
        yield hosts


def limit(hosts: Sequence[Host], mbit: int) -> None:
    # A small burst keeps short messages from passing free, and a long queue keeps packets from being dropped.
    bucket = ("tbf", "rate", f"{mbit}mbit", "burst", "32kb", "limit", "16mb")
    for host in hosts:
        call(*host.enter, "tc", "qdisc", "add", "dev", host.interface, "root", *bucket)


def row(name: str, accumulate: int, rounds: Sequence[Round], floor: Sequence[Round], mbit: int) -> dict[str, object]:
    # Between two ranks, an all-reduce sends its payload once each way. PyTorch does not count its payload.
    sent = median(rounds, "socket_bytes" if rounds[0].payload_bytes is None else "payload_bytes")
    predicted = 8 * sent * FRAMING / (mbit * 1e6)
    beyond = statistics.median(a.seconds - b.seconds for a, b in zip(rounds, floor, strict=True))
    waiting = median(rounds, "waiting_seconds") if rounds[0].payload_bytes else None

    def against_prediction(seconds: float | None) -> str | None:
        return f"{figure(1e3 * seconds)} ({seconds / predicted:.2f})" if sent and seconds else None

    return {
        "contender": f"`{name}`",
        "ms a batch": figure(1e3 * median(rounds, "seconds") / accumulate),
        "ms a step": milliseconds(rounds),
        "MB a step": megabytes(sent),
        "wire ms, predicted": figure(1e3 * predicted) if sent else None,
        "ms communicating": against_prediction(waiting),
        "ms beyond the floor": against_prediction(beyond),
    }


def run(worker: Path, mbit: int, rounds: int) -> Report:
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        # Page faults that only the floor pays would be taken off the time on the wire.
        teams = [Team(one, Job(worker, WORK, batches, hosts, tuned_malloc=True), stack) for one, batches in ENTRANTS]
        steps = [BATCHES // accumulate for _, accumulate in ENTRANTS]
        alternate(teams, steps, rounds=2)  # to warm up
        limit(hosts, mbit)
        timed = {team.contender.name: each for team, each in zip(teams, alternate(teams, steps, rounds), strict=True)}

    floors = {accumulate: timed[one.name] for one, accumulate in ENTRANTS if one.method == FLOOR.method}
    rows = table(row(one.name, accumulate, timed[one.name], floors[accumulate], mbit) for one, accumulate in ENTRANTS)
    return Report(
        f"{WORK.name}, {teams[0].parameters:,} parameters, 2 ranks, {mbit} Mbit/s each way. The prediction follows\n"
        f"from the bytes, and in brackets are the measured times over it.\n\n{rows}",
        timed,
    )
