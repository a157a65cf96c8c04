"""Each header includes what it needs, and the single header says the same as they do."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = ROOT / "include"
HEADERS = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.glob("lockstep/**/*.hpp"))
PLAN = [header for header in HEADERS if header.startswith("lockstep/plan/")]


def reached_from(header, seen):
    """Adds the headers that a file sees when it links lockstep::compiled."""
    if header not in seen and header != "lockstep/definitions.hpp":
        seen.add(header)
        for included in re.findall(r'#include "(lockstep/[^"]+)"', (INCLUDE / header).read_text()):
            reached_from(included, seen)
    return seen


# The rest are behind the *-inl.hpp files, and take ten minutes more.
CHECKED = (
    HEADERS if os.environ.get("LOCKSTEP_TEST_ALL_HEADERS") else sorted(reached_from("lockstep/lockstep.hpp", set()))
)


@pytest.mark.parametrize("header", PLAN)
def test_plan_header_compiles_without_torch(header, toolchain):
    command = [toolchain["compiler"], "-std=c++20", "-fsyntax-only", f"-I{INCLUDE}", "-x", "c++", "-"]
    done = subprocess.run(command, input=f'#include "{header}"\n', capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.ci
@pytest.mark.parametrize("header", [header for header in CHECKED if header not in PLAN])
def test_header_compiles_alone(header, check_syntax):
    """LibTorch comes precompiled, so this finds a missing include of ours, not one of LibTorch's."""
    # Stopping at a planted error saves the seconds that instantiating LibTorch's templates takes at the end of a file.
    done = check_syntax(f'#include "{header}"\n#include "{header}"\n#error reached the end\n', "-Wfatal-errors")
    first_error = next(line for line in done.stderr.splitlines() if "error: " in line)
    assert "reached the end" in first_error, done.stderr


def generate(root, *options):
    command = [sys.executable, ROOT / ".dev/single_header.py", "--root", root, *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def library(tmp_path):
    """A library whose shared header is first met under #if, in both branches, and only then for certain."""
    headers = {
        "lockstep": '#if A\n#include "lockstep/a.hpp"\n#elif B\n#include "lockstep/b.hpp"\n#endif\n'
        '#include "lockstep/b.hpp"\n#include "lockstep/shared.hpp"\nend',
        "a": '#include "lockstep/shared.hpp"\na',
        "b": '#if B\n#include "lockstep/shared.hpp"\n#endif\nb',
        "shared": "shared",
    }
    (tmp_path / "include/lockstep").mkdir(parents=True)
    for name, text in headers.items():
        (tmp_path / f"include/lockstep/{name}.hpp").write_text(f"#pragma once\n{text}\n")
    assert generate(tmp_path).returncode == 0
    return tmp_path


@pytest.mark.parametrize("switches", [[], ["-DA"], ["-DB"], ["-DA", "-DB"]], ids=str)
def test_generator_keeps_the_meaning_of_conditional_includes(switches, library, toolchain):
    def preprocess(folder):
        command = [toolchain["compiler"], "-E", "-P", *switches, f"-I{library / folder}", "-x", "c++", "-"]
        return subprocess.check_output(command, input="#include <lockstep/lockstep.hpp>\n", text=True).split()

    assert preprocess("single_include") == preprocess("include")


def test_generator_notices_a_stale_single_header(library):
    assert generate(library, "--check").returncode == 0
    (library / "include/lockstep/a.hpp").write_text("changed\n")
    assert "run ./dev single-header" in generate(library, "--check").stderr
