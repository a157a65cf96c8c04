"""The Python packages of the real models that the download tests export."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def has(python, packages):
    code = "import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    return Path(python).exists() and subprocess.run([python, "-c", code, *packages]).returncode == 0


def python_with(*packages):
    """This Python if it has the packages. Otherwise a venv over it, with the same PyTorch, kept in the build folder."""
    if has(sys.executable, packages):
        return Path(sys.executable)
    build = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).parent.parent / "build")).resolve()
    python = build / f"venv-{packages[0]}/bin/python"
    if not has(python, packages):
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", python.parent.parent], check=True)
        same_torch = f"torch=={metadata.version('torch')}"
        subprocess.run([python, "-m", "pip", "install", "--no-compile", same_torch, *packages], check=True)
    return python
