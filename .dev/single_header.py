"""Joins include/lockstep into single_include/lockstep/lockstep.hpp."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BANNER = """\
// lockstep in one file, generated from include/lockstep by `./dev single-header`. Do not edit.
// It needs LibTorch and range-v3 on the include path.
#pragma once
"""
OWN_INCLUDE = re.compile(r'\s*#\s*include\s*"(lockstep/[^"]+)"')
DIRECTIVE = re.compile(r"\s*#\s*(if|el|endif|pragma\s+once)")

# The preprocessor branches around a line, outermost first, each named by the place that opens it.
Branches = tuple[str, ...]


def expand(folder: Path, name: str, outer: Branches, seen: dict[str, list[Branches]]) -> Iterator[str]:
    """Yields a header's lines with our own includes written out, unless a copy that is sure to be active precedes."""
    copies = seen.setdefault(name, [])
    if any(outer[: len(copy)] == copy for copy in copies):
        return
    # A copy under #if may be inactive, so a later include needs another, and a guard lets only one of them count.
    guard = re.sub(r"\W", "_", name).upper() if outer or copies else None
    copies.append(outer)

    yield f"\n// ---- {name}"
    if guard:
        yield f"#ifndef {guard}\n#define {guard}"
    branches = outer
    for number, line in enumerate((folder / name).read_text(encoding="utf-8").splitlines(), 1):
        if include := OWN_INCLUDE.match(line):
            yield from expand(folder, include[1], branches, seen)
            continue
        directive = match[1] if (match := DIRECTIVE.match(line)) else ""
        if directive in ("el", "endif"):
            branches = branches[:-1]
        if directive in ("if", "el"):
            branches = (*branches, f"{name}:{number}")
        if not directive.startswith("pragma"):
            yield line
    if guard:
        yield f"#endif  // {guard}"


def join(folder: Path) -> str:
    body = "\n".join(expand(folder, "lockstep/lockstep.hpp", (), {}))
    return re.sub(r"\n{3,}", "\n\n", f"{BANNER}{body}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the file is out of date")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder that holds include/ and single_include/")
    args = parser.parse_args()

    text = join(args.root / "include")
    target = args.root / "single_include/lockstep/lockstep.hpp"
    if not args.check:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    elif not target.exists() or target.read_text(encoding="utf-8") != text:
        sys.exit(f"{target} is out of date: run ./dev single-header")


if __name__ == "__main__":
    main()
