"""What can be measured: the works and the contenders."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Work:
    model: str
    layers: int
    width: int
    batch: int

    @property
    def name(self) -> str:
        return self.model if self.model in ("gpt", "cnn") else f"{self.model}-{self.layers}x{self.width}"

    @property
    def parameters(self) -> int:
        """Of an MLP or a chain."""
        return self.layers * (self.width + 1) * self.width


@dataclass(frozen=True)
class Contender:
    name: str
    method: str  # of worker.cpp, or of peer.py
    python: bool = False
    backend: str | None = None  # None leaves the choice to lockstep
    flags: tuple[str, ...] = ()  # the method's own settings
    worker: Path | None = None  # another build's, in place of the job's

    @property
    def bf16(self) -> bool:
        return self.method == "bf16"


WORKS = {
    work.name: work
    for work in (
        Work("mlp", 8, 64, batch=32),
        Work("mlp", 8, 512, batch=64),
        Work("mlp", 4, 2048, batch=64),
        Work("gpt", 3, 96, batch=8),
        Work("cnn", 2, 32, batch=64),
    )
}

FLOOR = Contender("floor", "floor")
LOCKSTEP = Contender("lockstep", "plain")
SHARDED = Contender("lockstep-sharded", "sharded")
GLOO = Contender("lockstep-gloo", "plain", backend="gloo")
TUNED = Contender("ddp-tuned", "tuned", python=True)
ZERO = Contender("zero", "zero", python=True)

CONTENDERS = {
    contender.name: contender
    for contender in (
        FLOOR,
        LOCKSTEP,
        SHARDED,
        GLOO,
        Contender("lockstep-gloo-sharded", "sharded", backend="gloo"),
        Contender("ddp", "ddp", python=True),
        TUNED,
        ZERO,
        Contender("accelerate", "accelerate", python=True),
        Contender("lockstep-bf16", "bf16"),
        Contender("ddp-tuned-bf16", "bf16", python=True),
    )
}
