"""Fixtures that find the build, run its programs on several ranks, and compile as it does."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build():
    """The CMake build folder."""
    return Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def prefix():
    """The environment that holds LibTorch's Python side: bin/python and bin/torchrun."""
    return Path(os.environ.get("LOCKSTEP_PREFIX", ROOT / ".deps/env")).resolve()


@pytest.fixture(scope="session")
def run(build):
    """Runs a program, named by an absolute path or one inside the build folder, and returns its CompletedProcess."""

    def run_program(program, *args, ranks=1, backend="shm", env=None, timeout=120, check=True, cwd=None):
        command = [str(part) for part in (build / program, *args)]
        settings = {"LOCKSTEP_RANKS": ranks, "LOCKSTEP_BACKEND": backend, **(env or {})}
        with subprocess.Popen(
            command,
            env=os.environ | {name: str(value) for name, value in settings.items()},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                kill_group(process)
                stdout, stderr = process.communicate()
                pytest.fail(f"{' '.join(command)} ran past {timeout} s\n{stdout}\n{stderr}", pytrace=False)
            except BaseException:
                kill_group(process)  # Ctrl-C does not reach another session.
                raise
        if check and process.returncode != 0:
            pytest.fail(f"{' '.join(command)} ended with {process.returncode}\n{stdout}\n{stderr}", pytrace=False)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    return run_program


@pytest.fixture(scope="session")
def toolchain(build):
    """The paths of what the build uses: cmake, compiler, torch (a prefix) and ranges (an include folder)."""
    return {name: Path(path) for name, path in json.loads((build / "tests/toolchain.json").read_text()).items()}


@pytest.fixture(scope="session")
def compile_command(build):
    """The compiler and flags of a test program, precompiled header included, without input or output."""
    entries = json.loads((build / "compile_commands.json").read_text())
    words = shlex.split(next(entry["command"] for entry in entries if "lockstep_probe" in entry["command"]))
    return words[: words.index("-o")]


@pytest.fixture(scope="session")
def check_syntax(compile_command):
    """Compiles source text without generating code, and returns the compiler's CompletedProcess."""

    def check(source, *flags):
        command = [*compile_command, "-fsyntax-only", *flags, "-x", "c++", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})

    return check


@pytest.fixture
def programs(monkeypatch):
    """The programs of an export whose graphs are run by Python and not compiled, which is far quicker."""
    from exporting import lockstep_export

    compiler, exporter = lockstep_export.compiler, lockstep_export.exporter
    graphs, made = [], []
    monkeypatch.setattr(compiler.Compiler, "compile", lambda _, graph: graphs.append(graph) or len(graphs) - 1)
    monkeypatch.setattr(compiler.Compiler, "run", lambda _, i, arguments: list(graphs[i](*arguments)))
    write = exporter.write
    monkeypatch.setattr(exporter, "write", lambda *args: made.extend(args[2]) or write(*args))
    return made


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
