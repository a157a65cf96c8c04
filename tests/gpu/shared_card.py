"""Runs test programs over NCCL on ranks that share one GPU. It needs only Python's own library, and loopback.

NCCL refuses two ranks of one host on one GPU, so each rank gets an NCCL_HOSTID of its own. They then talk through
sockets, which shows correctness and not speed. With --backend=gloo the same runs on the CPU.
"""

import argparse
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

GONE = "rank 1 exited or was killed|lost contact with rank 1"

# What every rank but rank 1 must say, for each fault of programs/faults.cpp. None for a job that must succeed.
FAULTS = {
    "none": None,
    "slow": None,
    "throw": "rank 1 failed: the loss broke",
    "exit": GONE,
    "kill": GONE,
    "leave": "rank 1 left the job",
    "barrier": r"ranks disagree: .*rank 1 is in world.barrier\(\)",
    "freeze": "ranks disagree.* at step 3",
    "rate": "ranks disagree.* at step 3",
    "group-order": "ranks disagree: .*rank 1 is in pears",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(backend, rank, size, port):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LOCKSTEP_", "LOCAL_"))}
    variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"LOCKSTEP_BACKEND": backend, "LOCKSTEP_TIMEOUT": 120, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"NCCL_HOSTID": f"lockstep-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    variables |= {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    return {"OMP_NUM_THREADS": "1"} | inherited | {name: str(value) for name, value in variables.items()}


def run_job(command, backend, size, limit):
    """Returns each rank's status and output. The status is None for a rank that ran past the limit."""
    port, deadline, results = free_port(), time.monotonic() + limit, []
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            env = environment(backend, rank, size, port)
            process = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(process.kill)
            ranks.append((process, log))
        for process, log in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            log.seek(0)
            results.append((process.returncode, log.read()))
    return results


def tests_passed(results):
    ran = re.search(r"test cases: +(\d+)", results[0][1])
    return all(status == 0 for status, _ in results) and bool(ran) and int(ran[1]) > 0


def fault_handled(results, pattern, backend):
    if pattern is None:
        endings = [re.findall(rf"over {backend}, ends at (\S+)", output) for _, output in results]
        return (
            all(status == 0 for status, _ in results) and len(endings[0]) == 1 and endings == endings[:1] * len(results)
        )
    named = all(status == 1 and re.search(pattern, output) for status, output in results[:1] + results[2:])
    return named and results[1][0] is not None


def rescued(program, backend, size, mishap, step):
    """Returns the results of the last job, and whether it went on from `step` to the state of an unbroken one."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [("whole", "off"), ("broken", mishap), ("broken", mishap)]
        whole, first, second = (
            run_job([program, "plain", f"{folder}/{name}", "22", word], backend, size, limit=90) for name, word in runs
        )
    states = [re.findall(r"^state .*", results[0][1], re.MULTILINE) for results in (whole, second)]
    resumed = re.findall(r"^step (\d+)", second[0][1], re.MULTILINE)[:1] == [str(step + 1)]
    return second if resumed else first, resumed and states[0] == states[1] != []


def report(name, results, passed):
    print(f"{name} on {len(results)} ranks: {'passed' if passed else 'FAILED'}", flush=True)
    if not passed:
        for rank, (status, output) in enumerate(results):
            print(f"---- rank {rank}, {'timed out' if status is None else f'status {status}'}\n{output[-3000:]}")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["tests", "faults", "rescue"], help="a doctest program, or one of programs/")
    parser.add_argument("program")
    parser.add_argument("cases", nargs="*", help="doctest patterns, or names of faults (default: all)")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    args = parser.parse_args()
    if args.kind == "faults" and not set(args.cases) <= set(FAULTS):
        parser.error(f"the faults are {', '.join(FAULTS)}")

    verdicts = []
    for size in args.ranks:
        if args.kind == "tests":
            filters = [f"--test-case={','.join(args.cases)}"] if args.cases else []
            results = run_job([args.program, *filters], args.backend, size, limit=400)
            verdicts.append(report(os.path.basename(args.program), results, tests_passed(results)))
            continue
        if args.kind == "rescue":
            for mishap, step in [("kill:loss:1:17", 16), ("kill:after_step:0:17", 17)]:
                verdicts.append(report(mishap, *rescued(args.program, args.backend, size, mishap, step)))
            continue
        for fault in args.cases or FAULTS:
            results = run_job([args.program, fault], args.backend, size, limit=90)
            verdicts.append(report(fault, results, fault_handled(results, FAULTS[fault], args.backend)))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
