#!/usr/bin/env python3
"""Measures lockstep beside PyTorch. Each benchmark prints Markdown, and saves it with its raw figures as JSON."""

import argparse
import importlib.util
import os
import signal
import sys
from pathlib import Path

import baseline
import compile_time
import gradient_memory
import growth
import memory
import network
import recipes
import recovery
import save
import sharding
import speed
import streaming
from catalogue import CONTENDERS, WORKS, Work
from measure import Pace, measure
from report import Report, joined
from team import BenchmarkError, Host, Job

# What `--group` picks among. For recovery and the network, each has its rounds: the shorter a round, the more it needs.
MEMORY_GROUPS = ("gradients", "sharding", "long-run")
RECOVERY_GROUPS = {"upkeep": (recovery.run_upkeep, 61), "kills": (recovery.run_kills, 3)}
NETWORK_GROUPS = {"cost-model": 5, "power-sgd": 21, "hierarchical": 21, "streaming": 21}


def count(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1 up, not {word!r}")
    return int(word)


def period(word: str) -> int:
    if count(word) < streaming.FRAGMENTS:
        raise argparse.ArgumentTypeError(f"takes at least a step for each of {streaming.FRAGMENTS} fragments")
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
    main.add_argument(
        "--baseline", type=Path, metavar="WORKER", help="time beside another build's bench_worker instead"
    )

    held = add("memory", "the peak of gradient memory, Sharded beside ZeroRedundancyOptimizer, and a long run")
    held.add_argument("--group", nargs="+", choices=MEMORY_GROUPS, default=MEMORY_GROUPS, help="[all]")
    held.add_argument("--layers", type=count, default=48, help="of 4 MB each, for gradients [%(default)s]")
    held.add_argument("--work", choices=WORKS, default="mlp-4x2048", help="for sharding [%(default)s]")
    held.add_argument("--steps", type=count, default=5_000, help="of the long run [%(default)s]")

    grown = add("growth", "ten times the parameters, ten times the tensors, and more ranks than cores")

    compiled = add("compile", "the compile time of one trainer, header-only and compiled, beside plain LibTorch")
    compiled.add_argument("--compiler", help="[the build's]")
    compiled.add_argument("--level", nargs="+", choices=["0", "1", "2", "3"], default=["2", "0"], help="-O [2 0]")
    compiled.add_argument("--rounds", type=count, default=3, help="[%(default)s]")
    compiled.add_argument("--jobs", type=count, default=1, help="compiles at once [%(default)s]")

    recipe = add("recipes", "Muon's update with and without sharding, and a GPT's step with and without recompute")
    recipe.add_argument("--width", type=count, default=128, help="the GPT's, a multiple of 32 [%(default)s]")
    recipe.add_argument("--rounds", type=count, default=9, help="[%(default)s]")

    sharded = add("sharding", "FullySharded beside Sharded and PyTorch's fully_shard, on GPTs of 97 and 961 MiB")
    sharded.add_argument("--size", nargs="+", choices=sharding.SIZES, default=list(sharding.SIZES), help="[all]")
    sharded.add_argument("--ranks", nargs="+", type=count, default=[2, 4], help="[2 4]")
    sharded.add_argument("--rounds", type=count, default=3, help="[%(default)s]")

    saved = add("save", "how long a background save stops training, beside a blocking one; writes to the --out folder")
    saved.add_argument("--ranks", nargs="+", type=count, default=[1, 2], help="[1 2]")
    saved.add_argument("--layers", type=count, default=24, help="of 12.6 MB each [%(default)s]")
    saved.add_argument("--rounds", type=count, default=7, help="fresh jobs [%(default)s]")

    lost = add("recovery", "a killed rank beside torchft and DDP, which needs root, and the upkeep of the rescue")
    lost.add_argument("--group", nargs="+", choices=RECOVERY_GROUPS, default=list(RECOVERY_GROUPS), help="[all]")
    lost.add_argument("--rounds", type=count, help="[61 for upkeep, and 3 for kills]")

    linked = add("network", "sync and wire policies over a slow link between two network namespaces; needs root")
    linked.add_argument("--mbit", type=count, default=200, help="the link's rate [%(default)s]")
    linked.add_argument("--group", nargs="+", choices=NETWORK_GROUPS, default=list(NETWORK_GROUPS), help="[all]")
    linked.add_argument("--rounds", type=count, help="[5 for cost-model, and 21 for the others]")
    linked.add_argument(
        "--power-rank", nargs="+", type=int, choices=range(1, 33), default=[1, 4], metavar="N", help="[1 4]"
    )
    linked.add_argument("--period", type=period, metavar="K", help="for streaming [two transfers' time]")

    for command, ranks in ((main, 2), (held, 4), (grown, 8)):
        command.add_argument("--ranks", type=count, default=ranks, help="[%(default)s]")
    for command in (main, grown):
        command.add_argument("--rounds", type=count, default=5, help="[%(default)s]")
        command.add_argument("--seconds", type=duration, default=0.25, help="of one contender's round [%(default)s]")

    named = arguments and arguments[0] in {*commands.choices, "-h", "--help"}
    return parser.parse_args(arguments if named else ["speed", *arguments])


def built(options: argparse.Namespace, name: str = "bench_worker") -> Path:
    path: Path = options.build.resolve() / "examples" / name
    if not path.is_file():
        raise BenchmarkError(f"{path} is missing; build the target `benchmarks`, or name another --build folder")
    return path


def run_speed(options: argparse.Namespace, picture: Path) -> Report:
    chosen = [CONTENDERS[name] for name in dict.fromkeys(options.contender or [])]
    pace = Pace(options.rounds, options.seconds)
    jobs = [
        Job(built(options), WORKS[work], accumulate, [Host()] * options.ranks, options.device, options.tuned_malloc)
        for work in dict.fromkeys(options.work)
        for accumulate in dict.fromkeys(options.accumulate)
    ]
    if options.baseline:
        return baseline.run(options.baseline, chosen, jobs, pace)

    results = [result for job in jobs for result in measure(chosen or speed.default_contenders(job), job, pace)]
    if importlib.util.find_spec("matplotlib"):
        speed.plot(results, picture)
    else:
        print("no plot was drawn, because matplotlib is not installed", file=sys.stderr)
    return Report(speed.markdown(results), results)


def run_memory(options: argparse.Namespace, group: str) -> Report:
    print(group, file=sys.stderr)
    match group:
        case "gradients":
            work = Work("chain", options.layers, 1024, batch=4)
            return gradient_memory.run(built(options, "bench_gradient_memory"), work, options.ranks)
        case "sharding":
            return memory.sharding(built(options), WORKS[options.work], options.ranks)
        case _:
            return memory.long_run(built(options), options.steps)


def run_network(options: argparse.Namespace, group: str) -> Report:
    print(group, file=sys.stderr)
    setup = network.Setup(built(options), options.mbit, options.rounds or NETWORK_GROUPS[group])
    match group:
        case "cost-model":
            report = network.cost_model(setup)
        case "power-sgd":
            report = network.power_sgd(setup, options.power_rank)
        case "hierarchical":
            report = network.hierarchical(setup)
        case _:
            report = streaming.run(setup, options.period)
    return Report(report.markdown, {group: report.data})


def run(options: argparse.Namespace) -> None:
    out = options.out or options.build / "results"
    out.mkdir(parents=True, exist_ok=True)
    match options.benchmark:
        case "speed":
            report = run_speed(options, out / "speed.png")
        case "memory":
            report = joined([run_memory(options, group) for group in dict.fromkeys(options.group)])
        case "growth":
            report = growth.run(built(options), options.ranks, Pace(options.rounds, options.seconds))
        case "recipes":
            report = recipes.run(built(options, "bench_recipes"), options.width, options.rounds)
        case "sharding":
            report = sharding.run(built(options, "bench_sharding"), options.size, options.ranks, options.rounds)
        case "recovery":
            program, groups = built(options, "bench_recovery"), map(RECOVERY_GROUPS.__getitem__, options.group)
            report = joined([run_group(program, options.rounds or rounds) for run_group, rounds in groups])
        case "save":
            report = save.run(built(options, "bench_save"), out, options.ranks, options.layers, options.rounds)
        case "compile":
            compiler, *flags = built(options, "bench_compiler.txt").read_text().splitlines()
            command = [options.compiler or compiler, *flags]
            report = compile_time.run(command, options.level, options.rounds, options.jobs)
        case _:
            report = joined([run_network(options, group) for group in dict.fromkeys(options.group)])
    stem = out / ("baseline" if getattr(options, "baseline", None) else options.benchmark)
    report.publish(stem)
    print(f"saved as {stem}.*", file=sys.stderr)


if __name__ == "__main__":
    # Unwinding is what ends the contenders and removes the namespaces.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(parse(sys.argv[1:]))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"bench.py: {error}")
    except KeyboardInterrupt:
        sys.exit("bench.py: interrupted")
