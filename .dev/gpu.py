"""The stages of `./dev gpu`, which has configured the build folder."""

import argparse
import fnmatch
import os
import signal
import sys
from pathlib import Path

from stages import Run, Stage, digest

ROOT = Path(__file__).resolve().parent.parent
BENCHMARK = ROOT / "examples/benchmarks/gpu"
WORKS = ("mlp", "small-gpt", "gpt-2", "llama", "resnet-18")
# The slowest to compile comes first.
PROGRAMS = (
    *("examples/bench_gpu", "tests/lockstep_tests", "tests/lockstep_gpu_tests", "tests/exported_checks"),
    *("tests/faults", "tests/rescue", "examples/bench_aten_calls"),
)
# Many stages share the cores. Inductor would start a compiler for each core in each of them.
BESIDE_OTHERS = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def source_files() -> list[Path]:
    """Found without git, which a copy of the checkout may lack."""
    found = [
        file for folder in (".cmake", ".dev", "examples", "include", "tests") for file in (ROOT / folder).rglob("*")
    ]
    return [ROOT / "CMakeLists.txt", *(file for file in found if file.is_file() and file.suffix != ".pyc")]


def on_ranks(ranks: int, backend: str) -> dict[str, str]:
    return BESIDE_OTHERS | {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_BACKEND": backend, "LOCKSTEP_DEVICE": "cuda"}


def all_stages(build: Path, machine: str, jobs: int) -> list[Stage]:
    """A stage comes after those that it waits for."""
    files = source_files()
    sources, python_sources = digest(files, machine), digest((f for f in files if f.suffix == ".py"), machine)
    programs = {Path(path).name: build / path for path in PROGRAMS}
    test_model = build / "test-model.lockstep"
    models = {work: build / f"gpu-benchmark/{work}-cuda.lockstep" for work in WORKS}

    keep_going = ["-k", "0"] if (build / "build.ninja").exists() else ["-k"]
    compile_all = ["cmake", "--build", str(build), "--parallel", str(jobs), "--target", *programs, "--", *keep_going]
    stages = [Stage("build", compile_all, sources, limit=3600, makes=list(programs.values()))]

    def compare(work: str, *flags: str) -> list[str | Path]:
        return [sys.executable, BENCHMARK / "compare.py", "--build", build, "--work", work, *flags]

    def prepare(name: str, command: list[str | Path], *makes: Path) -> None:
        stages.append(Stage(name, command, python_sources, limit=900, environment=BESIDE_OTHERS, makes=makes))

    prepare("export-test-model", [sys.executable, ROOT / "tests/gpu/export_model.py", test_model], test_model)
    for work in WORKS:
        prepare(f"export-{work}", compare(work, "--only=export"), models[work])
        prepare(f"compile-{work}", compare(work, "--only=compile"))

    def test(name: str, command: list[str | Path], environment: dict[str, str] = BESIDE_OTHERS) -> None:
        needs = [word for word in command if isinstance(word, Path)]
        stages.append(Stage(name, command, sources, limit=420, environment=environment, needs=needs))

    shared_card: list[str | Path] = [sys.executable, ROOT / "tests/gpu/shared_card.py"]
    for ranks, backend in [(1, "nccl"), (2, "gloo")]:
        test(f"training-{backend}-{ranks}", [programs["lockstep_gpu_tests"]], on_ranks(ranks, backend))
        exported: list[str | Path] = [programs["exported_checks"], test_model, "--test-suite=any kernels"]
        test(f"exported-{backend}-{ranks}", exported, on_ranks(ranks, backend))
    for ranks in (2, 3):
        test(f"training-nccl-{ranks}", [*shared_card, "tests", programs["lockstep_gpu_tests"], f"--ranks={ranks}"])
        test(f"faults-nccl-{ranks}", [*shared_card, "faults", programs["faults"], f"--ranks={ranks}"])
        test(f"rescue-nccl-{ranks}", [*shared_card, "rescue", programs["rescue"], f"--ranks={ranks}"])

    # A contender that lacks its program or its model fails by itself, and the others are still timed.
    for work in WORKS:
        after = ["build", f"export-{work}", f"compile-{work}"]
        stages.append(Stage(f"bench-{work}", compare(work, "--only=time"), sources, 420, after=after, alone=True))
    counter = programs["bench_aten_calls"]
    stages.append(Stage("aten-calls", [counter], sources, 120, {"LOCKSTEP_RANKS": "1"}, needs=[counter], alone=True))

    # NCCL's kernels spin while they wait, so other users of the card would slow these many collectives badly.
    for ranks in (2, 3):
        unit = [*shared_card, "tests", programs["lockstep_tests"], f"--ranks={ranks}"]
        stages.append(Stage(f"unit-nccl-{ranks}", unit, sources, 420, needs=[programs["lockstep_tests"]], alone=True))
    return stages


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu", description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--machine", required=True, help="the GPU and the version of PyTorch")
    parser.add_argument("--jobs", type=int, required=True, help="compiles at a time")
    parser.add_argument("stage", nargs="*", help="the start of a name, to run those stages even if they have passed")
    flags = parser.parse_args()

    stages = all_stages(flags.build, flags.machine, flags.jobs)
    names = [stage.name for stage in stages]
    named = []
    for start in flags.stage:
        named += fnmatch.filter(names, f"{start}*") or parser.error(
            f"no stage is {start}; there are {', '.join(names)}"
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out = Path(os.environ["OUT"]) if os.environ.get("OUT") else None
    run = Run(stages, flags.build / "stages", f"lockstep on {flags.machine}", copy_to=out)
    try:
        sys.exit(0 if run.execute(named) else 1)
    except KeyboardInterrupt:
        sys.exit("stopped; the same command goes on from here")
    finally:
        print(f"The report is {run.reports[-1]}, and the logs are in {run.folder}.")


if __name__ == "__main__":
    main()
