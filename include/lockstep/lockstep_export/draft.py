"""Makes a file appear whole or not at all, even if the machine goes down."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(path: str | os.PathLike[str], prefix: str) -> Iterator[Path]:
    """A file to write, in a temporary folder whose name starts with `prefix`. At the end it replaces `path`."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"lockstep: cannot write {path}: it is a folder, or its folder does not exist")
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
        draft = Path(folder) / "draft"
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
