"""Compares many drawn lives with the plain loop. Then kills a random rank at random moments, and checks that each
resumed run ends bit-identical to an unbroken one."""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

POLICIES = ["sync", "sharded", "each", "local", "post-local", "diloco", "power"]
MODES = ["blocking", "background", "joined", "background", "blocking"]  # Five, so that each meets every policy.
JOBS = [(1, "shm"), (2, "shm"), (2, "gloo"), (3, "shm"), (3, "gloo"), (4, "shm"), (4, "gloo"), (5, "shm")]
KILLS_A_RUN = 5
ENDLESS = 10**9


def start(program, policy, folder, steps, ranks, backend, mode="blocking"):
    env = os.environ | {"LOCKSTEP_RANKS": str(ranks), "LOCKSTEP_BACKEND": backend, "LOCKSTEP_TIMEOUT": "60"}
    command = [program, policy, folder, str(steps), mode]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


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
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    build = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parent.parent / "build"))
    failed = failed_jobs_of_lives(build / "tests/lockstep_tests", args.lives, args.seed)
    runs, differed, in_saves = soak(build / "tests/soak", args.kills, args.seed)
    print(f"{args.kills} kills, {in_saves} of which left a save unfinished; {differed} of {runs} runs differed")
    return int(failed > 0 or differed > 0 or (runs == 0 and args.lives <= 0))


if __name__ == "__main__":
    sys.exit(main())
