"""A slow link between two network namespaces."""

import contextlib
import itertools
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from team import BenchmarkError, Host

# The limit counts Ethernet frames, and a full one of 1514 bytes carries 1448 of TCP's.
FRAMING = 1514 / 1448

# A network card cuts large segments into frames itself. The limiter would do that on the ranks' cores, and wake the
# receiver for every frame, unless a segment fits its burst. Either way it counts each frame's headers.
BURST_BYTES = 32 * 1024
SEGMENT_BYTES = 30_000

_numbers = itertools.count()


def call(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchmarkError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")


@contextlib.contextmanager
def linked_hosts() -> Iterator[list[Host]]:
    """Two new namespaces, joined to each other and to nothing else."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise BenchmarkError("the network benchmark makes namespaces, so it needs root, and iproute2's ip and tc")
    names = [f"lockstep-bench-{os.getpid()}-{next(_numbers)}" for _ in range(2)]
    hosts = [Host(f"10.77.0.{index + 1}", "wire", ("ip", "netns", "exec", name)) for index, name in enumerate(names)]
    with contextlib.ExitStack() as stack:
        for name in names:
            call("ip", "netns", "add", name)
            stack.callback(call, "ip", "netns", "delete", name)
        call(*hosts[0].enter, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host in hosts:
            call(*host.enter, "ip", "address", "add", f"{host.address}/24", "dev", "wire")
            call(*host.enter, "ip", "link", "set", "wire", "gso_max_size", str(SEGMENT_BYTES), "up")
            call(*host.enter, "ip", "link", "set", "lo", "up")
        yield hosts


def limit(hosts: Sequence[Host], mbit: int) -> None:
    # A small burst keeps short messages from passing free, and a long queue keeps packets from being dropped.
    bucket = ("tbf", "rate", f"{mbit}mbit", "burst", str(BURST_BYTES), "limit", "16mb")
    for host in hosts:
        call(*host.enter, "tc", "qdisc", "add", "dev", host.interface, "root", *bucket)


def wire_seconds(count: float, mbit: int) -> float:
    """How long that many bytes take one way."""
    return 8 * count * FRAMING / (mbit * 1e6)
