"""lockstep_export, installed outside the checkout."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from test_packaging import call

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
USE = """
import sys
sys.path.insert(0, sys.argv[1])
import lockstep_export
assert lockstep_export.__file__.startswith(sys.argv[1]) and callable(lockstep_export.export)
assert "0.weight" in lockstep_export.load_checkpoint(sys.argv[2])
"""


def assert_works_from(folder):
    call(sys.executable, "-I", "-c", USE, folder, ROOT / "tests/checkpoints/v2/sharded")


@pytest.mark.ci
def test_pip_builds_a_wheel_from_a_git_url_and_installs_it(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "include", repository / "include")
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message=Everything")

    call(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{repository.as_uri()}")
    version = re.findall(r"#define LOCKSTEP_VERSION_\w+ (\d+)", (ROOT / "include/lockstep/config.hpp").read_text())
    (wheel,) = tmp_path.glob(f"lockstep_export-{'.'.join(version)}-*.whl")
    call(*PIP, "install", "--no-deps", "--target", tmp_path / "site", wheel)
    assert_works_from(tmp_path / "site")


@pytest.mark.ci
def test_cmake_installs_the_package_beside_the_headers(toolchain, build, tmp_path):
    call(toolchain["cmake"], "--install", build, "--prefix", tmp_path)
    assert not list(tmp_path.rglob("__pycache__"))
    assert_works_from(tmp_path / "include/lockstep")
