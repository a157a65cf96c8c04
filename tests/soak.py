"""Compares many drawn lives with the plain loop, and many drawn programs with themselves without folder, evaluations or
mishaps. Then kills a random rank at random moments, and checks that each resumed run ends bit-identical to an unbroken
one: in a loop that saves all the time, and in a call of fit() that rescues its step."""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

POLICIES = ["sync", "sharded", "each", "local", "post-local", "diloco", "power", "pieces"]
MODES = ["blocking", "background", "joined", "background", "blocking"]  # Five, so that each meets every policy.
JOBS = [(1, "shm"), (2, "shm"), (2, "gloo"), (3, "shm"), (3, "gloo"), (4, "shm"), (4, "gloo"), (5, "shm")]
KILLS_A_RUN = 5
INTERRUPTS_A_PROGRAM = 3
# Of programs/rescue.cpp. An odd number, so that each meets both transports.
RESCUED = ["plain", "plain callback", "sam stream", "plain series", "plain background", "hybrid", "plain target"]
KILLS_A_RESCUED_RUN = 24
ENDLESS = 10**9


def launch(command, ranks, backend, restarts=0, stderr=subprocess.PIPE):
    settings = {"RANKS": ranks, "BACKEND": backend, "TIMEOUT": 60, "RESTARTS": restarts}
    env = os.environ | {f"LOCKSTEP_{name}": str(value) for name, value in settings.items()}
    return subprocess.Popen([str(word) for word in command], env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)


def start(program, policy, folder, steps, ranks, backend, mode="blocking"):
    return launch([program, policy, folder, steps, mode], ranks, backend)


def finish(*job):
    with start(*job) as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return re.search(r"^state .*", stdout, re.MULTILINE)[0]


def kill_once(rng, program, policy, folder, ranks, backend, mode):
    """Returns whether the kill cut a save short."""
    with start(program, policy, folder, ENDLESS, ranks, backend, mode) as launcher:
        try:
            lines = [launcher.stdout.readline() for _ in range(ranks)]
            assert all(lines), launcher.stderr.read()
            time.sleep(rng.uniform(0, 0.15))
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(rng.choice(lines).split()[1]), signal.SIGKILL)
            _, stderr = launcher.communicate(timeout=60)
        finally:
            launcher.kill()
    assert launcher.returncode != 0, stderr
    assert "was killed by signal 9" in stderr, stderr
    return any(folder.glob("*.draft"))


def saved_steps(folder):
    manifest = folder / "checkpoint.lockstep"
    return int(re.search(r"^steps (\d+)", manifest.read_text(), re.MULTILINE)[1]) if manifest.exists() else 0


def soak(program, kills, seed, kills_a_run=KILLS_A_RUN):
    """Returns how many runs there were, how many of them differed, and how many kills fell into a save."""
    rng = random.Random(seed)
    runs = differed = in_saves = 0
    while kills > 0:
        policy, ranks, backend = POLICIES[runs % len(POLICIES)], rng.choice([2, 3]), rng.choice(["shm", "gloo"])
        mode = MODES[runs % len(MODES)]
        with tempfile.TemporaryDirectory() as temporary:
            broken, unbroken = Path(temporary, "broken"), Path(temporary, "unbroken")
            for _ in range(min(kills, kills_a_run)):
                in_saves += kill_once(rng, program, policy, broken, ranks, backend, mode)
            steps = saved_steps(broken) + 11
            states = {finish(program, policy, folder, steps, ranks, backend, mode) for folder in (broken, unbroken)}
            left = sorted(path.name for path in broken.iterdir())
            assert len(left) == ranks + 1, f"the killed saves have left files behind: {left}"
        verdict = "identical" if len(states) == 1 else "DIFFERENT"
        print(f"{policy}, {mode}, on {ranks} ranks over {backend}, {steps} steps: {verdict}", flush=True)
        runs, differed, kills = runs + 1, differed + (len(states) > 1), kills - kills_a_run
    return runs, differed, in_saves


def kill_repeatedly(rng, command, ranks, backend, kills):
    """Kills a random rank of each start, once that has taken a step and a random time more. Returns the last step that
    was taken, and for each restart how many it took again."""
    repeats, processes, steps, timers = [], [], [], []
    with tempfile.TemporaryFile("w+") as errors, launch(command, ranks, backend, kills, errors) as launcher:
        try:
            for kind, number, *_ in map(str.split, launcher.stdout):
                if kind == "process":
                    processes.append(int(number))
                    continue
                if len(processes) > len(timers) * ranks:
                    repeats += [max(steps) + 1 - int(number)] if steps else []
                    steps = []
                    ending = (launcher.pid, signal.SIGTERM)
                    victim = (rng.choice(processes[-ranks:]), signal.SIGKILL) if len(timers) < kills else ending
                    timers.append(threading.Timer(rng.uniform(0, 0.15), os.kill, victim))
                    timers[-1].start()
                steps.append(int(number))
        finally:
            for timer in timers:
                timer.cancel()
            launcher.kill()
        errors.seek(0)
        assert len(repeats) == kills, errors.read()
    return max(steps), repeats


def soak_rescues(program, kills, seed, kills_a_run=KILLS_A_RESCUED_RUN):
    """Returns how many runs there were, how many of them differed, and how many steps each kill had taken again."""
    rng = random.Random(seed)
    runs, differed, repeats = 0, 0, []
    while len(repeats) < kills:
        (policy, *words), backend = RESCUED[runs % len(RESCUED)].split(), ["shm", "gloo"][runs % 2]
        job = 4 if policy == "hybrid" else rng.choice([2, 2, 3]), backend
        with tempfile.TemporaryDirectory() as temporary:
            broken, unbroken = Path(temporary, "broken"), Path(temporary, "unbroken")
            count = min(kills - len(repeats), kills_a_run)
            steps, again = kill_repeatedly(rng, [program, policy, broken, ENDLESS, *words], *job, count)
            endings = set()
            for folder in (broken, unbroken):
                with launch([program, policy, folder, steps + 11, *words], *job) as process:
                    stdout, stderr = process.communicate()
                assert process.returncode == 0, stderr
                endings.add(re.search(r"^state .*", stdout, re.MULTILINE)[0] + folder.with_suffix(".jsonl").read_text())
        verdict = "identical" if len(endings) == 1 else "DIFFERENT"
        what = " ".join([policy, *words])
        print(f"{what} on {job[0]} ranks over {backend}, steps taken again {again}: {verdict}", flush=True)
        runs, differed, repeats = runs + 1, differed + (len(endings) > 1), repeats + again
    return runs, differed, repeats


def run_program(command, ranks, backend, interrupt=None):
    """Returns the state that a start of a drawn program ends with, or None if `interrupt(process ids)` has cut it
    short, and the seconds for which its ranks ran."""
    with launch(command, ranks, backend) as launcher:
        try:
            processes = [int(launcher.stdout.readline().split()[1]) for _ in range(ranks)]
            began = time.monotonic()
            if interrupt:
                with contextlib.suppress(ProcessLookupError):
                    interrupt(processes)
            stdout, stderr = launcher.stdout.read(), launcher.stderr.read()
            launcher.wait()
        finally:
            launcher.kill()
    state = re.search(r"^state .*", stdout, re.MULTILINE)
    assert state or (interrupt and launcher.returncode != 0 and re.search(r"signal", stderr)), stderr
    return state and state[0], time.monotonic() - began


def interrupt_programs(program, count, seed):
    """Sends SIGKILL or SIGTERM to a rank of drawn programs at random moments, and starts them again. Returns how many
    programs ended otherwise than without a folder, and how many starts were cut short."""
    rng = random.Random(seed)
    differed = cut_short = 0
    for number in range(10**6 * seed, 10**6 * seed + count):
        job = rng.choice([2, 3]), rng.choice(["shm", "gloo"])
        plain, seconds = run_program([program, "one", "", number], *job)

        def interrupt(processes, seconds=seconds):
            time.sleep(rng.uniform(0, seconds))
            os.kill(rng.choice(processes), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))

        with tempfile.TemporaryDirectory() as folder:
            for start_number in range(INTERRUPTS_A_PROGRAM + 1):
                last = start_number == INTERRUPTS_A_PROGRAM
                state, _ = run_program([program, "one", folder, number], *job, None if last else interrupt)
                if state:
                    break
                cut_short += 1
        differed += state != plain
        if state != plain:
            print(f"program {number} on {job[0]} ranks over {job[1]}: DIFFERENT", flush=True)
    return differed, cut_short


def failed_jobs_of_programs(program, count, seed):
    """Plays that many drawn programs in each job."""
    failed = 0
    for index, (ranks, backend) in enumerate(JOBS if count > 0 else []):
        first = 10**6 * (1 + seed * len(JOBS) + index)
        with (
            tempfile.TemporaryDirectory() as folder,
            launch([program, "many", folder, first, count], ranks, backend) as job,
        ):
            stdout, stderr = job.communicate()
        print(f"on {ranks} ranks over {backend}: {stdout}{stderr if job.returncode else ''}", end="", flush=True)
        failed += job.returncode != 0
    return failed


def failed_jobs_of_lives(program, lives, seed):
    """Runs that many lives of unit/property.cpp in each job."""
    failed = 0
    for index, (ranks, backend) in enumerate(JOBS if lives > 0 else []):
        first = 10**6 * (1 + seed * len(JOBS) + index)
        settings = {"RANKS": ranks, "BACKEND": backend, "TEST_LIVES": lives, "TEST_FIRST_LIFE": first}
        env = os.environ | {f"LOCKSTEP_{name}": str(value) for name, value in settings.items()}
        done = subprocess.run([program, "--test-case=drawn lives*"], env=env, capture_output=True, text=True)
        passed = done.returncode == 0 and re.search(r"test cases: +([1-9]\d*) \| +\1 passed", done.stdout)
        verdict = "as the plain loop" if passed else f"FAILED\n{done.stdout}{done.stderr}"
        print(f"{lives} lives from number {first} on {ranks} ranks over {backend}: {verdict}", flush=True)
        failed += not passed
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lives", type=int, default=500, help="for each number of ranks and each transport")
    parser.add_argument(
        "--programs", type=int, default=100, help="for each of those, and as many again under real kills"
    )
    parser.add_argument("--kills", type=int, default=200, help="of the loop that saves all the time")
    parser.add_argument("--rescues", type=int, default=1000, help="kills in fit()")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    build = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parent.parent / "build"))
    failed = failed_jobs_of_lives(build / "tests/lockstep_tests", args.lives, args.seed)
    failed += failed_jobs_of_programs(build / "tests/whole_program", args.programs, args.seed)
    programs_differed, cut_short = interrupt_programs(build / "tests/whole_program", args.programs, args.seed)
    print(f"{programs_differed} of {args.programs} programs differed, after {cut_short} kills and signals")
    runs, differed, in_saves = soak(build / "tests/soak", args.kills, args.seed)
    print(f"{args.kills} kills, {in_saves} of which left a save unfinished; {differed} of {runs} runs differed")
    rescued, rescued_differed, repeats = soak_rescues(build / "tests/rescue", args.rescues, args.seed)
    costs = f"{repeats.count(1)} cost one step, and {sum(count > 1 for count in repeats)} more than one"
    print(f"{args.rescues} kills in fit(), of which {costs}; {rescued_differed} of {rescued} runs differed")
    failed += programs_differed + differed + rescued_differed
    return int(failed > 0 or max(runs, rescued, args.lives, args.programs) <= 0)


if __name__ == "__main__":
    sys.exit(main())
