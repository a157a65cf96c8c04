"""Fixtures that find the built programs and run them on several ranks."""

import contextlib
import os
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


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
