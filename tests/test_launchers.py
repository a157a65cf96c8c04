"""One program under torchrun, mpirun and srun's variables, and across two network namespaces."""

import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

FAULTS = "tests/faults"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def reports(*outputs):
    """Each rank's last line, without the weights, which must be equal."""
    found = sorted(re.findall(r"(rank \d+ of .*), ends at (\S+)", "".join(done.stdout for done in outputs)))
    assert len({weights for _, weights in found}) == 1
    return [line for line, _ in found]


def on_one_machine(backend):
    return [f"rank {rank} of 2, local {rank} of 2, over {backend}" for rank in range(2)]


def at_once(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


@pytest.fixture
def torchrun(run, build, prefix):
    def start(*flags, fault="none", port=None, **settings):
        place = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}", "--nproc-per-node=2"]
        return run(prefix / "bin/torchrun", "--no-python", *place, *flags, build / FAULTS, fault, **settings)

    return start


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_torchrun_restarts_a_job_that_lost_a_rank(torchrun, backend):
    assert reports(torchrun("--max-restarts=1", fault="restart", backend=backend)) == on_one_machine(backend)


@pytest.mark.parametrize(
    ("nodes", "refused"), [(["--nnodes", "1:2"], False), pytest.param(["--nnodes=1:1"], True, marks=pytest.mark.ci)]
)
def test_only_an_elastic_torchrun_may_run_on_one_of_slurms_two_nodes(torchrun, nodes, refused):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    patience = "--rdzv-conf=is_host=1,last_call_timeout=1"
    done = torchrun(*nodes, *meeting, patience, env={"SLURM_STEP_NUM_NODES": 2}, check=not refused)
    assert ("SLURM_STEP_NUM_NODES shows 2 hosts" in done.stderr) == refused


def test_torchrun_on_two_nodes(torchrun):
    port = free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = at_once(lambda node: torchrun("--nnodes=2", f"--node-rank={node}", port=port, backend="", env=env), 2)
    assert reports(*nodes) == [f"rank {rank} of 4, local {rank % 2} of 2, over gloo" for rank in range(4)]


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_mpirun(run, build, backend):
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-np", "2"]
    assert reports(run(shutil.which("mpirun"), *flags, build / FAULTS, backend=backend)) == on_one_machine(backend)


def test_the_variables_of_srun(run):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1}
    ranks = at_once(lambda rank: run(FAULTS, env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}), 2)
    assert reports(*ranks) == on_one_machine("shm")


def by_hand(run, fault, size=2, env=lambda rank: {}, **settings):
    job = {"WORLD_SIZE": size, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    return at_once(lambda rank: run(FAULTS, fault, env=job | {"RANK": rank} | env(rank), **settings), size)


def test_a_program_that_a_rank_starts_is_no_rank(run):
    assert reports(*by_hand(run, "program", env=lambda rank: {"PET_NNODES": 2})) == [
        "rank 0 of 1, local 0 of 1, over shm"
    ]


def test_a_program_with_its_own_main(run):
    assert reports(*by_hand(run, "own-main", backend="gloo")) == on_one_machine("gloo")


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_ranks_end_in_silence(run, backend):
    assert [done.stderr for done in by_hand(run, "none", size=3, backend=backend)] == [""] * 3


@pytest.mark.ci
def test_a_rank_that_outlives_the_store_ends_in_silence(run):
    ranks = by_hand(run, "late-end", env=lambda rank: {"LOCKSTEP_TIMEOUT": [2, 60][rank]})
    assert [done.stderr for done in ranks] == [""] * 2


@pytest.mark.parametrize("fault", ["none", "own-main"])
@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()},
            "LOCKSTEP_RANKS is 2, but RANK",
        ),
        ({"SM_HOSTS": '["algo-1","algo-2"]'}, "SM_HOSTS shows 2 hosts"),
    ],
    ids=["pods", "sagemaker"],
)
def test_a_start_that_would_give_another_job_than_was_asked_for(run, fault, env, words):
    done = run(FAULTS, fault, ranks=2, env=env, check=False)
    assert done.returncode != 0
    assert done.stderr.count(words) == 1


def test_an_unfinished_work_does_not_hold_up_the_end_of_its_world(run):
    done = by_hand(run, "outlive", backend="gloo")[0]
    assert done.stdout == "lockstep: the Work of a lonely sum was waited for after its World had ended\n"


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_killed_rank_is_named_without_a_launcher(run, backend):
    ranks = by_hand(run, "kill", size=3, backend=backend, check=False)
    for done in (ranks[0], ranks[2]):
        assert done.returncode == 1
        assert re.search("rank 1 exited or was killed|lost contact with rank 1 ", done.stderr)


@pytest.mark.parametrize(
    ("backend", "killed"), [("shm", 1), ("gloo", 0), pytest.param("gloo", 1, marks=pytest.mark.ci)]
)
def test_a_killed_rank_is_noticed_although_its_children_live(run, backend, killed):
    ranks = by_hand(run, "children", env=lambda _: {"FAULTY_RANK": killed}, backend=backend, check=False, timeout=50)
    for child in re.findall(r"leaves child (\d+)", ranks[killed].stdout):
        os.kill(int(child), signal.SIGKILL)
    assert re.search(f"rank {killed} exited or was killed|lost contact with rank {killed}", ranks[1 - killed].stderr)


@pytest.mark.ci
def test_a_stopped_rank_that_holds_the_store_is_a_timeout(run, build):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "FAULTY_RANK": "0"}
    job |= {"LOCKSTEP_BACKEND": "shm", "LOCKSTEP_TIMEOUT": "6"}
    with subprocess.Popen([build / FAULTS, "stop"], env=os.environ | job | {"RANK": "0"}) as stopped:
        try:
            done = run(FAULTS, "stop", env=job | {"RANK": 1}, check=False, timeout=60)
        finally:
            stopped.kill()
    assert re.search(r"rank 1 timed out after 6 s .* waiting for rank 0", done.stderr), done.stderr


def test_a_launcher_of_one_rank_gives_way(run):
    pod = {"RANK": 0, "WORLD_SIZE": 1, "PMI_RANK": 0, "PMI_SIZE": 1}
    done = run(FAULTS, "threads", ranks=2, env=pod)
    assert sorted(re.findall(r"rank (\d)", done.stdout)) == ["0", "1"]
    assert "ignored" not in done.stderr


def test_mpich_behind_a_wrapper_script(run, build):
    def start(rank):
        place = mpich_place(rank, 2)
        return run(shutil.which("sh"), "-c", '"$0" threads; exit $?', build / FAULTS, env=place)

    ranks = at_once(start, 2)
    assert "rank 1 has" in ranks[1].stdout


def mpich_place(rank, size):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}


def test_a_member_that_is_killed_before_its_group_forms_is_named_without_our_launcher(run):
    ranks = at_once(lambda rank: run(FAULTS, "group-kill", env=mpich_place(rank, 3), check=False), 3)
    assert re.search(r"rank 1 exited or was killed while rank . waited in world.group\(\)", ranks[0].stderr)


def test_two_mpich_jobs_in_one_step_of_slurm_never_meet(run, build):
    def start(rank):
        # The shell stands for mpiexec. Each starts one rank only, so a job that forms has joined the other's.
        variables = " ".join(f"{name}={value}" for name, value in mpich_place(rank, 2).items())
        slurm = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "LOCKSTEP_TIMEOUT": 2}
        return run(
            shutil.which("sh"), "-c", f'{variables} "$0" threads; exit $?', build / FAULTS, env=slurm, check=False
        )

    for rank, done in enumerate(at_once(start, 2)):
        assert done.returncode == 1
        assert f"waiting for rank {1 - rank}" in done.stderr


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (
            {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 1, "SLURM_PTY_PORT": 1},
            "rank 0 of 4 is still waiting for rank 1; a shell from srun --pty runs the program in one task only",
        ),
        ({"RANK": 0}, "is still waiting for rank 1; the job's size is from WORLD_SIZE; .* listens on loopback only"),
        ({"RANK": 1}, "rank 1 is still waiting for the job's store at MASTER_ADDR=localhost .* set MASTER_ADDR to"),
    ],
    ids=["pty", "server", "client"],
)
def test_a_rank_says_what_it_waits_for_before_the_timeout(run, place, words):
    if "RANK" in place:
        place = place | {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    done = run(FAULTS, env=place | {"SLURM_JOB_ID": os.getpid(), "LOCKSTEP_TIMEOUT": 2}, check=False)
    assert done.returncode == 1
    assert re.search(words, done.stderr), done.stderr
    assert not any(Path(name).exists() for name in re.findall(r"ranks meet in ([^,]+)", done.stderr))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            lambda rank: {"LOCKSTEP_BACKEND": ["shm", "gloo"][rank]},
            "but rank 1 expects a world of 2 with LOCKSTEP_BACKEND='gloo'",
        ),
        (lambda rank: {"GLOO_SOCKET_IFNAME": ["lo", "nonesuch"][rank]}, "rank 1 has no network interface for Gloo"),
    ],
)
def test_a_bad_variable_on_one_rank_is_named_on_all(run, env, words):
    for done in by_hand(run, "none", env=env, backend="gloo", check=False):
        assert done.returncode == 1
        assert words in done.stderr


@pytest.fixture
def two_machines():
    """Two network namespaces, joined by a link that is called `wire` in both."""
    names = [f"lockstep-test-{os.getpid()}-{index}" for index in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 10.0.0.{index + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.ci
def test_two_machines_use_gloo_between_them_and_memory_within(run, build, two_machines):
    job = {"WORLD_SIZE": 4, "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "wire"}

    def start(rank):
        inside = ["netns", "exec", two_machines[rank // 2], build / FAULTS, "groups"]
        return run(shutil.which("ip"), *inside, backend="", env=job | {"RANK": rank})

    ranks = at_once(start, 4)
    assert reports(*ranks) == [f"rank {rank} of 4, local {rank % 2} of 2, over gloo" for rank in range(4)]
    assert all("shares memory in its group" in done.stdout for done in ranks)
    across, within = (float(done.stdout.split()[-1]) for done in (ranks[0], run(FAULTS, "groups", ranks=4)))
    assert across == pytest.approx(within, rel=1e-5)


@pytest.mark.ci
def test_two_machines_whose_names_resolve_to_loopback_and_a_master_called_localhost(run, build, two_machines):
    def start(rank):
        job = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": ""}
        job["MASTER_ADDR"] = ["localhost", "10.0.0.1"][rank]
        renamed = ["unshare", "--uts", "sh", "-c", 'hostname 127.0.1.1 && exec "$0"', build / FAULTS]
        return run(shutil.which("ip"), "netns", "exec", two_machines[rank], *renamed, backend="", env=job)

    assert reports(*at_once(start, 2)) == [f"rank {rank} of 2, local 0 of 1, over gloo" for rank in range(2)]


@pytest.mark.ci
@pytest.mark.parametrize(
    "place",
    [{"MASTER_ADDR": "10.0.0.1"}, {"MASTER_ADDR": "10.0.0.1", "LOCAL_WORLD_SIZE": "2"}, {"MASTER_ADDR": "::1"}],
    ids=["found out", "told", "ipv6"],
)
def test_a_job_on_one_machine_listens_on_loopback_only(build, two_machines, place):
    inside = ["ip", "netns", "exec", two_machines[0]]
    job = os.environ | place | {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "LOCKSTEP_BACKEND": "gloo"}
    command = [*inside, build / FAULTS, "forever"]
    ranks = [subprocess.Popen(command, env=job | {"RANK": rank}, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for rank in ranks:
            assert any("runs as process" in line for line in rank.stdout)
        listening = subprocess.check_output([*inside, "ss", "--no-header", "--listening", "--tcp", "--numeric"])
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert {line.split()[3].rsplit(b":", 1)[0] for line in listening.splitlines()} == {b"127.0.0.1"}
