"""Runs clang-tidy on C++ files, with a precompiled header of LibTorch so that each takes seconds."""

import argparse
import json
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# conda's clang would look for a standard library of its own instead of the system's.
LANGUAGE = ["-std=c++20", "-pthread", f"--target={platform.machine()}-linux-gnu"]
FINDING = re.compile(r"^(?=\S+: (?:warning|error): )", re.MULTILINE)


def preprocessor_flags(command: str) -> list[str]:
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I"))]
    return flags + [f"-isystem{words[index + 1]}" for index, word in enumerate(words) if word == "-isystem"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    entries = json.loads((args.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    probe = next(entry["command"] for entry in entries if "lockstep_probe" in entry["command"])

    pch = args.build / "tidy.pch"
    precompile = ["-fpch-instantiate-templates", "-x", "c++-header", str(ROOT / ".cmake/third_party.hpp")]
    subprocess.run(["clang++-22", *LANGUAGE, *preprocessor_flags(probe), *precompile, "-o", pch], check=True)

    def tidy(file: Path) -> subprocess.CompletedProcess[str]:
        flags = [*LANGUAGE, *preprocessor_flags(commands.get(file, probe)), "-x", "c++", "-include-pch", str(pch)]
        return subprocess.run(["clang-tidy", "--quiet", file, "--", *flags], capture_output=True, text=True)

    # Headers are checked through the programs that include them; with no program named, each stands for itself.
    files = [file.resolve() for file in args.files]
    sources = [file for file in files if file.suffix == ".cpp"] or files
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(tidy, sources))

    # A finding in a header comes back from every file that includes it.
    findings = {text.partition("\n")[0]: text for result in results for text in FINDING.split(result.stdout)}
    print(*findings.values(), sep="", end="")
    print(*(result.stderr for result in results if result.returncode and not result.stdout), sep="", end="")
    sys.exit(any(result.returncode for result in results))


if __name__ == "__main__":
    main()
