"""How `./dev gpu` runs its stages, with shell commands standing in for them."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / ".dev"))
stages = importlib.import_module("stages")
gpu = importlib.import_module("gpu")


@pytest.fixture
def stage(tmp_path):
    def make(name, script="true", sources="1", limit=60, **more):
        return stages.Stage(name, ["sh", "-c", f"cd {tmp_path}; echo {name} >>ran; {script}"], sources, limit, **more)

    return make


@pytest.fixture
def execute(tmp_path):
    """Returns whether the run passed, and which stages it started."""

    def run_stages(listed, *names):
        (tmp_path / "ran").write_text("")
        passed = stages.Run(listed, tmp_path / "state", "a title", copy_to=tmp_path / "out").execute(names)
        return passed, set((tmp_path / "ran").read_text().split())

    return run_stages


def test_a_failure_stops_only_what_needs_its_files(stage, execute, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    bad.write_text("from other sources")
    build = "echo 'a.cpp:1:2: warning: odd'; echo 'b.cpp:3:4: error: wrong'; seq 200; touch good; exit 3"
    listed = [
        stage("build", build, makes=[good, bad]),
        stage("uses-good", needs=[good]),
        stage("uses-bad", needs=[bad]),
        stage("hangs", "sleep 600", limit=1),
        stage("bench", "echo 17 ms", after=["build"], alone=True),
    ]
    assert execute(listed) == (False, {"build", "uses-good", "hangs", "bench"})
    report = (tmp_path / "out/report.md").read_text()
    assert report == (tmp_path / "state/report.md").read_text()
    for words in ("2 of 5 stages", "| uses-bad | BLOCKED", "It needs bad", "error: wrong", "status 3", "status 124"):
        assert words in report
    assert "17 ms" in report and "warning: odd" in report


def test_stages_run_at_once_but_a_measurement_runs_alone(stage, execute, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = "test -e heard && mkdir busy && sleep 0.1 && rmdir busy"
    listed = [stage(name, script, alone=True) for name in ("first", "second")]
    listed += [stage("talks", "echo >pipe"), stage("listens", "cat pipe; sleep 0.1; touch heard")]
    assert execute(listed)[0]


def test_a_pass_is_kept_until_its_sources_change_or_its_files_are_gone(stage, execute, tmp_path):
    model = tmp_path / "model"

    def listed(sources):
        return [stage("export", "touch model", makes=[model]), stage("test", "test -e mended", sources, needs=[model])]

    assert execute(listed("1"), "test") == (False, {"export", "test"})
    (tmp_path / "mended").touch()
    assert execute(listed("1")) == (True, {"test"})
    assert execute(listed("1")) == (True, set())
    assert execute(listed("1"), "test") == (True, {"test"})
    assert execute(listed("2")) == (True, {"test"})
    model.unlink()
    assert execute(listed("2")) == (True, {"export"})


def test_the_digest_follows_contents_and_the_machine(tmp_path):
    file = tmp_path / "source"
    file.write_text("a")
    first = stages.digest([file], "H100")
    os.utime(file, (0, 0))
    assert stages.digest([file], "H100") == first != stages.digest([file], "H200")
    file.write_text("b")
    assert stages.digest([file], "H100") != first


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_a_report_and_no_process_and_goes_on(stage, execute, tmp_path, ending):
    os.mkfifo(tmp_path / "pipe")
    slow = "test -e quick || { sleep 600 >pipe & wait; }"
    listed = [stage("passes"), stage("fails", "false"), stage("slow", slow, after=["passes", "fails"])]
    program = "import signal; from pathlib import Path; from stages import Run, Stage\n"
    program += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += f"Run({listed!r}, Path('{tmp_path}/state'), '').execute()"
    driver = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / ".dev", stderr=subprocess.DEVNULL)
    with (tmp_path / "pipe").open() as pipe:
        driver.send_signal(ending)
        driver.wait()
        assert pipe.read() == ""  # It returns once the stage's child has gone.
    assert "| slow | unfinished" in (tmp_path / "state/report.md").read_text()

    (tmp_path / "quick").touch()
    assert execute(listed) == (False, {"slow"})
    assert execute(listed) == (False, {"fails"})


def test_each_real_stage_needs_only_sources_and_what_earlier_stages_make(tmp_path):
    names, made = set(), set()
    for each in gpu.all_stages(tmp_path, "a GPU", jobs=2):
        assert each.name not in names and set(each.after) <= names
        made.update(each.makes)
        assert all(word in made or word.exists() for word in each.command if isinstance(word, Path))
        names.add(each.name)
    assert {"bench-llama", "bench-resnet-18", "exported-nccl-1"} <= names
