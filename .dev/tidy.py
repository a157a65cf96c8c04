"""Runs clang-tidy on C++ files. LibTorch costs it ten seconds a file, so a folder's files are checked as one."""

import argparse
import itertools
import json
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The fuzzers include little of LibTorch and all define the same C function, so they need no PCH and cannot be joined.
FUZZERS = ROOT / "tests/fuzz"
# conda's clang would look for a standard library of its own instead of the system's.
LANGUAGE = ["-std=c++20", "-pthread", f"--target={platform.machine()}-linux-gnu"]
DIRECTIVE = re.compile(r"^ *#(?:.*\\\n)*.*", re.MULTILINE)
NAMESPACE = re.compile(r"^namespace ([\w:]+) {", re.MULTILINE)
FINDING = re.compile(r"^(?=\S+: (?:warning|error): )", re.MULTILINE)

Result = subprocess.CompletedProcess[str]


def preprocessor_flags(command: str) -> list[str]:
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I"))]
    return flags + [f"-isystem{words[index + 1]}" for index, word in enumerate(words) if word == "-isystem"]


def unity(files: list[Path]) -> str:
    """Each file in a namespace of its own. Its directives run first, so that what it includes stays outside.

    A file that reopens a header's namespace would then start a new one, so that is made to see the header's.
    """
    lines = ["// NOLINTBEGIN"]
    for index, file in enumerate(files):
        text = file.read_text()
        lines += DIRECTIVE.findall(text)
        for name in NAMESPACE.findall(text):
            lines += [f"namespace {name} {{}}", f"namespace file_{index}::{name} {{ using namespace ::{name}; }}"]
        lines += [f"namespace file_{index} {{", f'#include "{file}"', "}"]
    return "\n".join([*lines, "// NOLINTEND\n"])


class Tidy:
    def __init__(self, build: Path) -> None:
        entries = json.loads((build / "compile_commands.json").read_text())
        self.commands = {Path(entry["file"]): entry["command"] for entry in entries}
        self.default = next(entry["command"] for entry in entries if "lockstep_probe" in entry["command"])
        self.build = build
        self.pch = build / "tidy.pch"
        header = ["-fpch-instantiate-templates", "-x", "c++-header", str(ROOT / ".cmake/third_party.hpp")]
        subprocess.run(
            ["clang++-22", *LANGUAGE, *preprocessor_flags(self.default), *header, "-o", self.pch], check=True
        )

    def check(self, source: Path, like: Path) -> Result:
        """Checks `source` with the flags that the build gives to `like`."""
        flags = [*LANGUAGE, *preprocessor_flags(self.commands.get(like, self.default)), f"-iquote{like.parent}"]
        if like.parent != FUZZERS:
            flags += ["-include-pch", str(self.pch)]
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy"]
        if like.is_relative_to(ROOT / "tests"):
            command.append("--checks=-performance-*")  # A copy in a test costs nothing.
        return subprocess.run([*command, source, "--", "-x", "c++", *flags], capture_output=True, text=True)

    def check_folder(self, files: list[Path]) -> list[Result]:
        if len(files) > 1 and files[0].parent != FUZZERS:
            source = self.build / f"{files[0].parent.name}.{files[0].stem}.unity.cpp"
            source.write_text(unity(files))
            result = self.check(source, like=files[0])
            clash = re.search(r".*\[clang-diagnostic-error]", result.stdout)
            if not clash:
                return [result]
            print(f"Checking the files of {files[0].parent} one by one, since together: {clash[0]}", flush=True)
        return [self.check(file, like=file) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    # Headers are checked through the programs that include them, unless no program is named.
    files = sorted((file.resolve() for file in args.files), key=lambda file: (file.parent, file.name))
    sources = [file for file in files if file.suffix == ".cpp"] or files
    folders = [list(group) for _, group in itertools.groupby(sources, key=lambda file: file.parent)]
    tidy = Tidy(args.build)
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(itertools.chain(*pool.map(tidy.check_folder, sorted(folders, key=len, reverse=True))))

    # A finding in a header comes back from every file that includes it.
    findings = {text.partition("\n")[0]: text for result in results for text in FINDING.split(result.stdout)}
    print(*findings.values(), sep="", end="")
    print(*(result.stderr for result in results if result.returncode and not result.stdout), sep="", end="")
    sys.exit(any(result.returncode for result in results))


if __name__ == "__main__":
    main()
