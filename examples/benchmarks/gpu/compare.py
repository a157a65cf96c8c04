"""Times one rank on a GPU: lockstep beside the plain loop, tuned DDP and torch.compile. `./dev gpu` runs it."""

import argparse
import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclasses.dataclass(frozen=True)
class Work:
    model: str  # The MLP is in fp32, and the others are under bf16 autocast.
    layers: int
    width: int
    batch: int
    length: int = 0  # An example's tokens, or the side of its image.
    classes: int = 0  # Different tokens or labels.
    steps: int = 1  # In a timed round.

    def tiny(self) -> "Work":
        layers, width, length = {"llama": (1, 256, 8), "resnet": (3, 4, 32)}.get(self.model, (1, 64, 8))
        return Work(self.model, layers, width, 4, length, min(self.classes, 32))


# The five rounds span a multiple of 53 steps or a little more, so they hold their share of Capture's checks.
WORKS = {
    "mlp": Work("mlp", 8, 512, 64, steps=212),
    "small-gpt": Work("gpt", 6, 384, 16, 256, 256, steps=32),
    "gpt-2": Work("gpt", 12, 768, 8, 1024, 50304, steps=11),
    "llama": Work("llama", 6, 1024, 4, 1024, 32000, steps=11),
    "resnet-18": Work("resnet", 8, 64, 64, 224, 1000, steps=22),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    method: str
    capture: bool = False

    @property
    def in_python(self) -> bool:
        return self.method in ("ddp", "compile", "export")

    def takes(self, work: Work) -> bool:
        return self.method not in ("plain", "lockstep") or work.model in ("mlp", "gpt")


CONTENDERS = {
    "ddp": Contender("PyTorch, tuned DDP", "ddp"),
    "compile": Contender("PyTorch, torch.compile", "compile"),
    "compile-graphs": Contender("PyTorch, torch.compile with CUDA graphs", "compile", capture=True),
    "plain": Contender("plain LibTorch loop", "plain"),
    "lockstep": Contender("lockstep", "lockstep"),
    "capture": Contender("lockstep, Capture", "lockstep", capture=True),
    "exported": Contender("lockstep, Exported", "exported"),
    "exported-capture": Contender("lockstep, Exported and Capture", "exported", capture=True),
}
EXPORT = Contender("the export", "export")
BASELINE = "compile-graphs"

Result = dict[str, Any]


def work_of(flags: argparse.Namespace, name: str) -> Work:
    return WORKS[name].tiny() if flags.tiny else WORKS[name]


def exported_file(flags: argparse.Namespace, name: str) -> Path:
    return Path(flags.out, f"{name}{'-tiny' if flags.tiny else ''}-{flags.device}.lockstep")


def launch(flags: argparse.Namespace, name: str, contender: Contender, rounds: int) -> Result:
    """Each has a process of its own, so that its memory is its own, and its failure costs only its own figures."""
    program = [sys.executable, HERE / "peer.py", f"--backend={flags.backend}"]
    if not contender.in_python:
        program = [flags.build / "examples/bench_gpu"]
    settings = dataclasses.asdict(work_of(flags, name)) | {
        "method": contender.method,
        "device": flags.device,
        "file": exported_file(flags, name),
        "compared": 12,
        "warmup": 28,  # Capture checks every replay until step 35.
        "rounds": rounds,
    }
    command = [*map(str, program), *(f"--{key}={value}" for key, value in settings.items())]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(flags.out / "inductor"),
    }
    limit = 120 if rounds and not flags.tiny else 840  # One that hangs must leave time for the others.
    try:
        done = subprocess.run(
            command + ["--capture"] * contender.capture,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            timeout=limit,
        )
        if done.returncode != 0:
            return {"error": f"it ended with {done.returncode}"}
        return {} if contender is EXPORT else dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, json.JSONDecodeError) as error:
        return {"error": str(error)}


def contenders(flags: argparse.Namespace, name: str) -> dict[str, Contender]:
    return {key: CONTENDERS[key] for key in flags.contender if CONTENDERS[key].takes(WORKS[name])}


def prepare(flags: argparse.Namespace, name: str) -> list[str]:
    """Exports the model and fills torch.compile's cache, which is minutes of work for the CPU."""
    chosen = contenders(flags, name).values()
    jobs = [each for each in chosen if each.method == "compile" and flags.only in (None, "compile")]
    if any(each.method == "exported" for each in chosen) and flags.only in (None, "export"):
        jobs.append(EXPORT)
    results = {job.title: launch(flags, name, job, rounds=0) for job in jobs}
    return [f"{name}, {title}: {result['error']}" for title, result in results.items() if "error" in result]


def problems_in(name: str, results: dict[str, Result]) -> list[str]:
    """A time counts only if the contender trained as the others did."""
    losses = [result["loss"] for result in results.values() if "loss" in result]
    problems = []
    for key, result in results.items():
        if "error" in result:
            problems.append(f"{name}, {CONTENDERS[key].title}: {result['error']}")
        elif not math.isclose(result["loss"], statistics.median(losses), rel_tol=0.02):
            problems.append(f"{name}, {CONTENDERS[key].title}: its loss is {result['loss']}, among {losses}")
    return problems


def table(name: str, results: dict[str, Result]) -> str:
    times = {key: statistics.fmean(result["seconds"]) for key, result in results.items() if "seconds" in result}
    lines = [
        f"| {name} | ms a step | speed over torch.compile with CUDA graphs | MB allocated | MB reserved | loss |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for key, result in results.items():
        cells = ["failed", "", "", "", ""]
        if key in times:
            speed = f"{times[BASELINE] / times[key]:.2f}" if BASELINE in times else ""
            memory = [f"{result[kind] / 1e6:,.0f}" for kind in ("allocated", "reserved")]
            cells = [f"{1e3 * times[key]:.2f}", speed, *memory, f"{result['loss']:.4f}"]
        lines.append(f"| {CONTENDERS[key].title} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def compare(flags: argparse.Namespace, name: str) -> list[str]:
    results = {key: launch(flags, name, each, rounds=5) for key, each in contenders(flags, name).items()}
    print(table(name, results), flush=True)
    (flags.out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    return problems_in(name, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=os.environ.get("LOCKSTEP_BUILD", HERE.parents[2] / "build/gpu"))
    parser.add_argument("--out", type=Path, help="for exported models and results (default: BUILD/gpu-benchmark)")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--only", choices=["export", "compile", "time"], help="one part of the work (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the works, to try this script")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    flags = parser.parse_args()
    flags.out = (flags.out or flags.build / "gpu-benchmark").resolve()
    flags.out.mkdir(parents=True, exist_ok=True)

    problems = []
    for name in flags.work:
        problems += prepare(flags, name)
        if flags.only in (None, "time"):
            problems += compare(flags, name)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
