"""The processes of one contender. They start once, and sleep on their standard input between commands."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from catalogue import Contender, Work

PATIENCE_SECONDS = 300
LONGEST_REPLY = 256

# With these, glibc keeps what is freed, and a steady step takes no page faults.
TUNED_MALLOC = f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={1 << 30}"
# The environment of a job whose ranks each have one thread of this CPU.
ON_THE_CPU = os.environ | {"LOCKSTEP_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


class BenchmarkError(Exception):
    """A measurement could not be made, or is not to be trusted."""


@dataclass(frozen=True)
class Host:
    """Where a rank runs."""

    address: str = "127.0.0.1"
    interface: str = "lo"
    enter: tuple[str, ...] = ()  # the command that runs another there


@dataclass(frozen=True)
class Job:
    worker: Path
    work: Work
    accumulate: int = 1
    hosts: Sequence[Host] = (Host(), Host())
    device: str = "cpu"
    tuned_malloc: bool = False


@dataclass(frozen=True)
class Round:
    """The cost of one step: the slowest rank's time, and the ranks' mean for the rest."""

    seconds: float
    cpu_seconds: float
    socket_bytes: float
    payload_bytes: float | None  # only lockstep counts these three
    collectives: float | None
    waiting_seconds: float | None  # of the rank that arrives last, and so waits for the transport alone


class Team:
    def __init__(self, contender: Contender, job: Job, stack: contextlib.ExitStack) -> None:
        self.contender = contender
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._ranks: list[subprocess.Popen[str]] = []
        stack.callback(self._stop)
        port = free_port()
        for rank in range(len(job.hosts)):
            self._ranks.append(self._start(job, rank, port))
        greeting = self._replies()[0]
        self.backend: str = greeting["backend"]
        self.parameters: int = greeting["parameters"]

    def run(self, steps: int) -> Round:
        cpu, written = self._cpu_seconds(), self._written()
        replies = self._ask([f"run {steps}"] * len(self._ranks))
        # The kernel counts what Gloo writes to its sockets together with the replies, which alone are no traffic.
        sent = self._written() - written
        if sent < LONGEST_REPLY * len(replies):
            sent = 0
        shares = steps * len(replies)
        counted = "bytes" in replies[0]
        return Round(
            seconds=max(reply["seconds"] for reply in replies) / steps,
            cpu_seconds=(self._cpu_seconds() - cpu) / shares,
            socket_bytes=sent / shares,
            payload_bytes=sum(reply["bytes"] for reply in replies) / shares if counted else None,
            collectives=sum(reply["collectives"] for reply in replies) / shares if counted else None,
            waiting_seconds=min(reply["waiting"] for reply in replies) / steps if counted else None,
        )

    def dump(self, folder: Path) -> list[Path]:
        """Writes each rank's weights as one run of float32."""
        paths = [folder / f"rank{rank}.f32" for rank in range(len(self._ranks))]
        self._ask([f"dump {path}" for path in paths])
        return paths

    def memory(self) -> int:
        """Bytes held by all ranks. A shared page counts once; mapped files, which are mostly code, do not count."""
        return sum(1024 * (pss["Pss_Anon"] + pss["Pss_Shmem"]) for pss in self._proc("smaps_rollup"))

    def peak_memory(self) -> int:
        """As memory(), plus how far each rank has fallen from its high-water mark, which sampling would miss."""
        return self.memory() + sum(1024 * (status["VmHWM"] - status["VmRSS"]) for status in self._proc("status"))

    def _start(self, job: Job, rank: int, port: int) -> subprocess.Popen[str]:
        host, work = job.hosts[rank], job.work
        worker = self.contender.worker or job.worker
        program = [sys.executable, Path(__file__).with_name("peer.py")] if self.contender.python else [worker]
        flags = {"method": self.contender.method, "accumulate": job.accumulate, "device": job.device, **vars(work)}
        settings = {
            "RANK": rank,
            "WORLD_SIZE": len(job.hosts),
            "LOCAL_RANK": job.hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": job.hosts.count(host),
            "MASTER_ADDR": job.hosts[0].address,
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": host.interface,
            "NCCL_SOCKET_IFNAME": host.interface,
            "OMP_NUM_THREADS": 1,
            "MKL_NUM_THREADS": 1,
            "LOCKSTEP_DEVICE": job.device,
            "LOCKSTEP_BACKEND": self.contender.backend,
            "GLIBC_TUNABLES": TUNED_MALLOC if job.tuned_malloc else os.environ.get("GLIBC_TUNABLES"),
        }
        inherited = {name: value for name, value in os.environ.items() if name not in {*settings, "LOCKSTEP_RANKS"}}
        return subprocess.Popen(
            [
                *host.enter,
                *map(str, program),
                *(f"--{name}={value}" for name, value in flags.items()),
                *self.contender.flags,
            ],
            env=inherited | {name: str(value) for name, value in settings.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def _stop(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            with contextlib.suppress(BrokenPipeError):
                rank.communicate()

    def _ask(self, commands: list[str]) -> list[dict[str, Any]]:
        for rank, command in zip(self._ranks, commands, strict=True):
            with contextlib.suppress(BrokenPipeError):  # _replies reports it
                print(command, file=rank.stdin, flush=True)
        return self._replies()

    def _replies(self) -> list[dict[str, Any]]:
        waiting = [rank.stdout for rank in self._ranks if rank.stdout]
        replies = []
        while waiting:
            ready, _, _ = select.select(waiting, [], [], PATIENCE_SECONDS)
            if not ready:
                raise self._failure(f"was silent for {PATIENCE_SECONDS} s")
            line = ready[0].readline()
            if not line:
                raise self._failure("ended early")
            if line.startswith("{"):  # anything else is a library's chatter
                waiting.remove(ready[0])
                replies.append(json.loads(line))
        return replies

    def _failure(self, what: str) -> BenchmarkError:
        self._errors.seek(0)
        return BenchmarkError(f"{self.contender.name} {what}\n{self._errors.read()}")

    def _proc(self, name: str) -> Iterator[dict[str, int]]:
        for rank in self._ranks:
            lines = map(str.split, Path(f"/proc/{rank.pid}/{name}").read_text().splitlines())
            yield {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}

    def _written(self) -> int:
        return sum(io["wchar"] for io in self._proc("io"))

    def _cpu_seconds(self) -> float:
        stats = (Path(f"/proc/{rank.pid}/stat").read_text().rpartition(")")[2].split() for rank in self._ranks)
        return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def started(contenders: Sequence[Contender], job: Job) -> Iterator[list[Team]]:
    with contextlib.ExitStack() as stack:
        yield [Team(contender, job, stack) for contender in contenders]


def run_on_the_cpu(
    program: Path, flags: Mapping[str, object], settings: dict[str, str]
) -> subprocess.CompletedProcess[str]:
    """Runs a program that launches its own ranks, to a successful end."""
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    try:
        done = subprocess.run(
            command, env=ON_THE_CPU | settings, capture_output=True, text=True, check=False, timeout=PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"`{' '.join(command)}` ran past {PATIENCE_SECONDS} s") from None
    if done.returncode != 0:
        raise BenchmarkError(f"`{' '.join(command)}` failed\n{done.stderr}")
    return done


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
