"""A job in which a rank fails, leaves, stalls or disagrees ends, with a message that names the rank and the cause."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

FAULTS = "tests/faults"
both = pytest.mark.parametrize("backend", ["shm", "gloo"])


def message_of(rank, done):
    found = re.search(rf"^lockstep: \[rank {rank}\] (.*)", done.stderr, re.MULTILINE)
    assert found, done.stderr
    return found[1]


def endings(done):
    return re.findall(r"ends at (\S+)", done.stdout)


@both
@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("throw", "rank 1 failed: the loss broke"),
        ("exit", "rank 1 exited with status 3"),
        ("exit-0", "(rank 1 exited or was killed|lost contact with rank 1) while rank . waited in .* at step 3"),
        ("kill", "rank 1 was killed by signal 9"),
        ("leave", "rank 1 left the job while rank . waited in the gradient reduction at step 3"),
        ("barrier", r"ranks disagree: .*rank 1 is in world.barrier\(\)"),
        ("freeze", r"at step 3: .*rank 1 has parameter bias Float\[512\] on CPU without requires_grad"),
        ("rate", "at step 3: .*rank 1 has lr 0.5 in optimizer group 0"),
    ],
)
def test_the_others_name_the_first_cause(run, backend, fault, pattern):
    # The default timeout is half an hour, so none of these ends by it. The launcher would end a rank that took
    # more than 5 s to notice a failure, and that rank's message would be missing.
    done = run(FAULTS, fault, ranks=3, backend=backend, check=False)
    assert done.returncode != 0
    for rank in (0, 2):
        assert re.search(pattern, message_of(rank, done)), done.stderr


@both
def test_a_stalled_rank_is_named_at_the_timeout(run, backend):
    done = run(FAULTS, "stall", ranks=2, backend=backend, check=False, env={"LOCKSTEP_TIMEOUT": 4})
    assert done.returncode != 0
    assert "after 4 s (LOCKSTEP_TIMEOUT) in the gradient reduction at step 3, waiting for rank 1" in message_of(0, done)


@both
def test_a_slow_rank_is_no_fault(run, backend):
    assert len(endings(run(FAULTS, "slow", ranks=2, backend=backend))) == 2


@both
def test_ranks_that_wait_for_each_other_in_different_groups(run, backend):
    done = run(FAULTS, "crossed", ranks=4, backend=backend, check=False)
    assert re.search(r"ranks disagree: .*rank 1 is in world.barrier\(\)", message_of(0, done))


@pytest.mark.parametrize(
    ("fault", "ranks", "backend", "pattern"),
    [
        ("peers", 3, "shm", r"rank 0 is in gossip \(among ranks 0-1\)"),
        ("purposes", 2, "gloo", "rank 1 is in news"),
        ("order", 2, "gloo", "rank 1 is in pears"),
        pytest.param("peers", 3, "gloo", r"rank 2 is in gossip \(among ranks 0, 2\)", marks=pytest.mark.ci),
        pytest.param("purposes", 2, "shm", "rank 1 is in news", marks=pytest.mark.ci),
        pytest.param("sizes", 2, "gloo", "in gossip", marks=pytest.mark.ci),
        pytest.param("members", 3, "shm", r"rank 1 is in world.group\(\) \(among ranks 1-2\)", marks=pytest.mark.ci),
    ],
)
def test_members_of_a_group_that_disagree(run, fault, ranks, backend, pattern):
    done = run(FAULTS, f"group-{fault}", ranks=ranks, backend=backend, check=False)
    for rank in range(ranks):
        assert re.search(f"^ranks disagree.*{pattern}", message_of(rank, done)), done.stderr


@both
def test_a_member_that_ends_before_its_group_forms(run, backend):
    done = run(FAULTS, "group-exit", ranks=3, backend=backend, check=False)
    assert re.search(r"rank 1 exited or was killed while rank . waited in world.group\(\)", message_of(0, done))


def test_the_jobs_status_is_that_of_the_first_rank_to_fail_even_if_it_exits_last(run):
    done = run(FAULTS, "status", ranks=2, check=False)
    assert message_of(0, done) == "rank 1 returned status 3"
    assert done.returncode == 3


@pytest.mark.parametrize(
    ("ranks", "backend", "env"),
    [
        (1, "shm", {}),
        (1, "shm", {"LOCKSTEP_RESTARTS": 1}),
        (2, "gloo", {}),
        pytest.param(2, "shm", {"SLOW_END": 1}, marks=pytest.mark.ci),
    ],
)
def test_an_interrupted_job_ends_in_silence_and_never_returns_to_main(run, ranks, backend, env):
    done = run(FAULTS, "interrupt", ranks=ranks, backend=backend, env=env, check=False)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, "")
    expected = ["rank 0 had time to end", *(f"rank {rank} left this in a buffer" for rank in range(ranks))]
    assert sorted(done.stdout.splitlines()) == expected


@pytest.mark.ci
def test_time_in_flight_does_not_count_against_the_timeout(run):
    done = run(FAULTS, "group-late", ranks=2, backend="gloo", env={"LOCKSTEP_TIMEOUT": 4})
    assert done.stdout.count("sums to 2") == 2


@pytest.mark.ci
def test_a_rank_stays_for_a_late_peer_that_needs_the_work_which_it_has_dropped(run):
    assert run(FAULTS, "group-dropped", ranks=2, backend="gloo").stdout == "rank 1 receives 1\n"


def test_a_rank_that_ends_before_it_joins(run):
    done = run(FAULTS, "early-exit", ranks=2, check=False)
    assert done.returncode == 1
    assert "rank 1 ended while rank 0 was joining the job" in done.stderr


def test_a_limit_on_file_size_that_leaves_no_room_for_the_store(run, build):
    done = run(shutil.which("sh"), "-c", 'ulimit -f 1; exec "$0"', build / FAULTS, ranks=3, check=False)
    assert done.returncode == 1
    assert done.stderr.count("the job's store is full: the limit on file size (ulimit -f) is") == 3, done.stderr


@pytest.mark.parametrize("closed", ["<&- >&-", pytest.param(">&- 2>&-", marks=pytest.mark.ci)])
def test_a_job_runs_with_closed_standard_streams(run, build, closed):
    run(shutil.which("sh"), "-c", f'exec "$0" chatter {closed}', build / FAULTS, ranks=2)


def test_a_change_of_folder_before_launch_counts_once(run, tmp_path):
    done = run(FAULTS, "chdir", ranks=2, cwd=tmp_path)
    assert re.findall("is in (.*)", done.stdout) == [str(tmp_path / "out")] * 2


def test_launch_tunes_malloc_unless_told_not_to(run):
    assert "keeps large blocks" in run(FAULTS, "malloc", env={"GLIBC_TUNABLES": ""}).stdout
    assert "maps large blocks" in run(FAULTS, "malloc", env={"GLIBC_TUNABLES": "", "LOCKSTEP_TUNE_MALLOC": 0}).stdout


def test_the_environment_can_verify_every_step(run):
    done = run(FAULTS, "drift", ranks=2, check=False, env={"LOCKSTEP_VERIFY": 1})
    assert re.search("the replicas differ after step 3: rank 0 has parameter bias", message_of(0, done))


def test_a_shortage_of_shared_memory_changes_no_result(run):
    expected = endings(run(FAULTS, "none", ranks=2))
    chunked = run(FAULTS, "little-memory", ranks=2)
    assert "working in chunks" in chunked.stderr
    assert endings(chunked) == expected
    fallen_back = run(FAULTS, "no-memory", ranks=2)
    assert "using Gloo instead" in fallen_back.stderr
    assert endings(fallen_back) == expected


def test_a_save_that_finds_no_room_keeps_the_last_checkpoint(run, tmp_path):
    done = run(FAULTS, "full-disk", tmp_path, ranks=2)
    for rank in (0, 1):
        assert re.search(rf"rank {rank} caught lockstep: cannot write .*-1.zip: .* \(on rank 1\)", done.stdout)
        assert f"rank {rank} is back at step 4" in done.stdout
    assert len(list(tmp_path.iterdir())) == 3


@contextlib.contextmanager
def running_job(build, backend, **variables):
    """Yields the launcher of a job that trains for ever, and its ranks' process ids."""
    env = os.environ | {"LOCKSTEP_RANKS": "2", "LOCKSTEP_BACKEND": backend} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", build / FAULTS, "forever"]
    with subprocess.Popen(command, env=env, **pipes) as launcher:
        try:
            by_rank = sorted(launcher.stdout.readline() for _ in range(2))
            yield launcher, [int(line.split()[-1]) for line in by_rank]
        finally:
            launcher.kill()


def alive(process):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


def open_files(process):
    return {path: os.readlink(path) for path in Path(f"/proc/{process}/fd").iterdir() if path.exists()}


@pytest.mark.parametrize(
    ("fault", "starts", "status"),
    [
        ("kill", 3, 137),
        pytest.param("stop", 2, 1, marks=pytest.mark.ci),
        ("signal-then-kill", 3, 137),
        ("throw", 1, 1),
        ("exit", 1, 3),
        ("none", 1, 0),
    ],
)
def test_the_launcher_restarts_only_a_job_that_has_lost_a_rank(run, fault, starts, status):
    env = {"LOCKSTEP_RESTARTS": 1, "LOCKSTEP_TIMEOUT": 3} if fault == "stop" else {"LOCKSTEP_RESTARTS": 2}
    done = run(FAULTS, fault, ranks=2, env=env, check=False)
    assert (done.stderr.count("starts again") + 1, done.returncode) == (starts, status)


def test_a_single_rank_is_restarted_although_its_container_has_a_launchers_variables(run):
    done = run(FAULTS, "kill", env={"RANK": 0, "WORLD_SIZE": 1, "FAULTY_RANK": 0, "LOCKSTEP_RESTARTS": 1}, check=False)
    assert (done.stderr.count("starts again"), done.returncode) == (1, 137)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR2, 140), (signal.SIGINT, -2)])
def test_a_job_that_a_signal_ends_is_not_restarted_and_never_returns_to_main(build, number, status):
    # A shell leaves its loop on Ctrl-C only if the program has died of SIGINT.
    with running_job(build, "shm", LOCKSTEP_RESTARTS="2") as (launcher, _):
        launcher.send_signal(number)
        assert launcher.wait(60) == status
        assert "starts again" not in launcher.stderr.read()
        assert "main goes on" not in launcher.stdout.read()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_rank_outlives_its_launcher(build, number):
    with running_job(build, "shm") as (launcher, ranks):
        launcher.send_signal(number)
        assert launcher.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
        deadline = time.monotonic() + 30
        while any(map(alive, ranks)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(alive, ranks))


def test_a_rank_that_dies_inside_a_write_to_the_store(build):
    with running_job(build, "shm") as (launcher, ranks):
        (path,) = (path for path, target in open_files(launcher.pid).items() if target.startswith("/memfd:lockstep"))
        with path.open("a+b", buffering=0) as store:
            # What a writer could leave behind: a lock that it still holds, and half a record.
            fcntl.flock(store, fcntl.LOCK_EX)
            store.seek(0)
            store.write(store.read(20))
            os.kill(ranks[1], signal.SIGKILL)
            assert "[rank 0] rank 1 was killed by signal 9" in launcher.communicate(timeout=60)[1]


@pytest.mark.parametrize("backend", [pytest.param("shm", marks=pytest.mark.ci), "gloo"])
def test_a_job_goes_on_after_a_suspension_longer_than_its_timeout(build, backend):
    with running_job(build, backend, LOCKSTEP_TIMEOUT="4") as (launcher, ranks):
        # Rank 0 is stopped last and continued first, so that all of the suspension falls in one of its waits.
        for process, number, seconds in [
            (ranks[1], signal.SIGSTOP, 0.5),
            (ranks[0], signal.SIGSTOP, 5),
            (ranks[0], signal.SIGCONT, 0.5),
            (ranks[1], signal.SIGCONT, 0.5),
        ]:
            os.kill(process, number)
            time.sleep(seconds)
        launcher.terminate()
        assert "timed out" not in launcher.communicate(timeout=60)[1]
        assert launcher.returncode == 128 + signal.SIGTERM


@pytest.mark.ci
def test_stopped_ranks_end_with_their_launcher(build):
    with running_job(build, "shm") as (launcher, ranks):
        for rank in ranks:
            os.kill(rank, signal.SIGSTOP)
        time.sleep(0.5)
        launcher.terminate()
        assert launcher.wait(60) == 128 + signal.SIGTERM


def test_memory_is_nameless_and_private_and_two_jobs_never_meet(build, run):
    with running_job(build, "shm") as (launcher, ranks):
        assert "/dev/shm" not in Path(f"/proc/{ranks[0]}/maps").read_text().replace("/dev/shm/__KMP", "")
        files = open_files(ranks[0])
        segments = [path for path, target in files.items() if target.startswith("/memfd:lockstep")]
        assert len(segments) >= 3
        assert all(path.stat().st_mode & 0o077 == 0 for path in segments)
        assert not any(target.startswith("socket:") for path, target in files.items() if int(path.name) > 2)
        assert len(set(endings(run(FAULTS, "none", ranks=3)))) == 1
        assert launcher.poll() is None


@pytest.mark.ci
def test_another_user_cannot_open_a_jobs_memory(build):
    with running_job(build, "shm") as (_, ranks):
        segment = next(path for path, target in open_files(ranks[0]).items() if target.startswith("/memfd:lockstep"))
        read = ["head", "-c1", segment]
        assert subprocess.run(read, capture_output=True).returncode == 0
        assert b"denied" in subprocess.run(read, capture_output=True, user=65534, env={"LC_ALL": "C"}).stderr


def test_a_self_started_job_listens_on_loopback_only(build):
    with running_job(build, "gloo") as (_, ranks):
        sockets = set(open_files(ranks[0]).values())
        tables = [Path(f"/proc/{ranks[0]}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        addresses = {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}
        assert addresses == {"0100007F"}


def test_nccl_without_a_gpu_is_a_clear_error(run):
    done = run(FAULTS, backend="nccl", check=False, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert re.search("LOCKSTEP_BACKEND is nccl, but (this build has no NCCL|rank 0 sees no GPU)", done.stderr)


@pytest.mark.ci
def test_the_driver_of_the_gpu_runs_works_over_gloo(run, build):
    driver = Path(__file__).parent / "gpu/shared_card.py"
    done = run(sys.executable, driver, "faults", build / FAULTS, "throw", "--backend=gloo", "--ranks=2")
    assert "throw on 2 ranks: passed" in done.stdout
