"""Times one rank on a GPU: lockstep beside the plain loop, tuned DDP and torch.compile. `./dev gpu` runs it."""

import argparse
import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclasses.dataclass(frozen=True)
class Work:
    layers: int
    width: int
    batch: int
    context: int = 0
    vocabulary: int = 0  # With 0 it is an MLP in fp32, and otherwise a GPT under bf16 autocast.
    steps: int = 1  # In a timed round.

    def tiny(self) -> "Work":
        return Work(1, 64, 2, min(self.context, 8), min(self.vocabulary, 32))


WORKS = {
    "mlp": Work(8, 512, 64, steps=200),
    "small-gpt": Work(6, 384, 16, 256, 256, steps=30),
    "gpt-2": Work(12, 768, 8, 1024, 50304, steps=10),
}


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    method: str
    capture: bool = False

    @property
    def in_python(self) -> bool:
        return self.method in ("ddp", "compile", "export")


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
        "warmup": 20,
        "rounds": rounds,
    }
    command = [*map(str, program), *(f"--{key}={value}" for key, value in settings.items())]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(flags.out / "inductor"),
    }
    try:
        done = subprocess.run(
            command + ["--capture"] * contender.capture, env=environment, stdout=subprocess.PIPE, text=True, timeout=480
        )
        if done.returncode != 0:
            return {"error": f"it ended with {done.returncode}"}
        return {} if contender is EXPORT else dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, json.JSONDecodeError) as error:
        return {"error": str(error)}


def prepare(flags: argparse.Namespace) -> list[str]:
    """Exports the models and fills torch.compile's cache, all at once, since that is minutes of work for the CPU."""
    chosen = [CONTENDERS[key] for key in flags.contender]
    jobs = []
    for name in flags.work:
        exports = any(contender.method == "exported" for contender in chosen)
        if exports and (flags.prepare or not exported_file(flags, name).exists()):
            jobs.append((name, EXPORT))
        if flags.prepare:
            jobs += [(name, contender) for contender in chosen if contender.method == "compile"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: launch(flags, job[0], job[1], rounds=0), jobs)
    outcomes = zip(jobs, results, strict=True)
    return [f"{name}, {job.title}: {result['error']}" for (name, job), result in outcomes if "error" in result]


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
    times = {key: statistics.median(result["seconds"]) for key, result in results.items() if "seconds" in result}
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


def compare(flags: argparse.Namespace) -> list[str]:
    results = {}
    for name in flags.work:
        results[name] = {key: launch(flags, name, CONTENDERS[key], rounds=5) for key in flags.contender}
        print(table(name, results[name]), flush=True)
    (flags.out / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
    (flags.out / "gpu.md").write_text("\n".join(table(*item) for item in results.items()))
    return [problem for item in results.items() for problem in problems_in(*item)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=os.environ.get("LOCKSTEP_BUILD", HERE.parents[2] / "build/gpu"))
    parser.add_argument("--out", type=Path, help="for exported models and results (default: BUILD/gpu-benchmark)")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--prepare", action="store_true", help="export and compile afresh, and time nothing")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the works, to try this script")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    flags = parser.parse_args()
    flags.out = (flags.out or flags.build / "gpu-benchmark").resolve()
    flags.out.mkdir(parents=True, exist_ok=True)

    problems = prepare(flags)
    if not flags.prepare:
        problems += compare(flags)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
