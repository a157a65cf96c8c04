#!/usr/bin/env python3
"""Measures lockstep beside PyTorch. Each benchmark prints Markdown, and saves it with its raw figures as JSON."""

import argparse
import importlib.util
import os
import signal
import sys
from pathlib import Path

import compile_time
import growth
import memory
import network
import speed
from catalogue import CONTENDERS, WORKS
from measure import Pace, measure
from report import Report
from team import BenchmarkError, Host, Job


def count(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1 up, not {word!r}")
    return int(word)


def duration(word: str) -> float:
    if not 0 < float(word) <= 60:
        raise argparse.ArgumentTypeError(f"takes more than 0 and at most 60 seconds, not {word!r}")
    return float(word)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="`bench.py BENCHMARK --help` lists its flags.")
    commands = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK")
    build = os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--build", type=Path, default=build, help="the CMake build folder [%(default)s]")
        command.add_argument("--out", type=Path, help="the folder for results [BUILD/results]")
        return command

    main = add("speed", "the default: a step's time, memory and traffic, for each work and contender")
    main.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    main.add_argument("--contender", nargs="+", choices=CONTENDERS, help="[all, but bf16 on short steps only]")
    main.add_argument("--accumulate", nargs="+", type=count, default=[1, 4], metavar="N", help="batches a step [1 4]")
    main.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main.add_argument("--tuned-malloc", action="store_true", help="have glibc keep freed memory, in every contender")

    held = add("memory", "Sharded beside ZeroRedundancyOptimizer, and memory over a long run")
    held.add_argument("--work", choices=WORKS, default="mlp-4x2048")
    held.add_argument("--steps", type=count, default=10_000, help="of the long run [%(default)s]")

    grown = add("growth", "ten times the parameters, ten times the tensors, and more ranks than cores")

    compiled = add("compile", "the compile time of one trainer, beside the same loop in plain LibTorch")
    compiled.add_argument("--level", nargs="+", choices=["0", "1", "2", "3"], default=["2", "0"], help="-O [2 0]")
    compiled.add_argument("--jobs", type=count, default=1, help="compiles at once [%(default)s]")

    linked = add("network", "sync policies over a slow link between two network namespaces; needs root")
    linked.add_argument("--mbit", type=count, default=200, help="the link's rate [%(default)s]")

    for command, ranks in ((main, 2), (held, 4), (grown, 8)):
        command.add_argument("--ranks", type=count, default=ranks, help="[%(default)s]")
    for command in (main, grown, linked):
        command.add_argument("--rounds", type=count, default=5, help="[%(default)s]")
    for command in (main, grown):
        command.add_argument("--seconds", type=duration, default=0.25, help="of one contender's round [%(default)s]")

    named = arguments and arguments[0] in {*commands.choices, "-h", "--help"}
    return parser.parse_args(arguments if named else ["speed", *arguments])


def run_speed(options: argparse.Namespace, worker: Path, picture: Path) -> Report:
    results = []
    chosen = [CONTENDERS[name] for name in dict.fromkeys(options.contender or [])]
    for work in dict.fromkeys(options.work):
        for accumulate in dict.fromkeys(options.accumulate):
            job = Job(worker, WORKS[work], accumulate, [Host()] * options.ranks, options.device, options.tuned_malloc)
            results += measure(chosen or speed.default_contenders(job), job, Pace(options.rounds, options.seconds))
    if importlib.util.find_spec("matplotlib"):
        speed.plot(results, picture)
    else:
        print("no plot was drawn, because matplotlib is not installed", file=sys.stderr)
    return Report(speed.markdown(results), results)


def run(options: argparse.Namespace) -> None:
    def built(name: str) -> Path:
        path: Path = options.build.resolve() / "examples" / name
        if not path.is_file():
            raise BenchmarkError(f"{path} is missing; build the target `benchmarks`, or name another --build folder")
        return path

    program = built("bench_compiler.txt" if options.benchmark == "compile" else "bench_worker")
    out = options.out or options.build / "results"
    out.mkdir(parents=True, exist_ok=True)
    match options.benchmark:
        case "speed":
            report = run_speed(options, program, out / "speed.png")
        case "memory":
            report = memory.run(program, WORKS[options.work], options.ranks, options.steps)
        case "growth":
            report = growth.run(program, options.ranks, Pace(options.rounds, options.seconds))
        case "compile":
            report = compile_time.run(program.read_text().splitlines(), options.level, options.jobs)
        case _:
            report = network.run(program, options.mbit, options.rounds)
    report.publish(out / options.benchmark)
    print(f"saved as {out / options.benchmark}.*", file=sys.stderr)


if __name__ == "__main__":
    # Unwinding is what ends the contenders and removes the namespaces.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(parse(sys.argv[1:]))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"bench.py: {error}")
    except KeyboardInterrupt:
        sys.exit("bench.py: interrupted")
