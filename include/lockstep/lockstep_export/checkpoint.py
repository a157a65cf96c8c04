"""Reads the weights of a checkpoint, which checkpoint/manifest.hpp describes."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

_MANIFEST = "checkpoint.lockstep"
_TYPES = {
    b"Float": torch.float32,
    b"Double": torch.float64,
    b"Half": torch.float16,
    b"BFloat16": torch.bfloat16,
    b"Float8_e4m3fn": torch.float8_e4m3fn,
    b"Float8_e5m2": torch.float8_e5m2,
    b"ComplexFloat": torch.complex64,
    b"ComplexDouble": torch.complex128,
    b"Long": torch.int64,
    b"Int": torch.int32,
    b"Short": torch.int16,
    b"Char": torch.int8,
    b"Byte": torch.uint8,
    b"Bool": torch.bool,
}


def load_checkpoint(folder: str | os.PathLike[str], *, key: str = "", ema: bool = False) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers in a checkpoint that `trainer.save()` wrote, on the CPU.

    In the middle of a round, as under LocalSGD, they are the mean of the ranks'. Local buffers are rank 0's.
    Those that `omit_frozen` left out are absent.
    Nothing is unpickled. A damaged or foreign file raises ValueError.

    Args:
        folder: The checkpoint's folder. If `fit` keeps a series there, what was saved last is read.
        key: A name given to `checkpoint_with()`, a model's position, a submodule, or several joined by dots.
        ema: Whether to take the weights that a policy offers, such as Ema's averages, in place of the model's.
    """
    while True:
        try:
            path = _newest_manifest(Path(folder))
            manifest = path.read_bytes()
            try:
                return _weights(path.parent, manifest, key, ema)
            except FileNotFoundError:
                if _newest_manifest(Path(folder)).read_bytes() == manifest:  # Otherwise a save has just replaced it.
                    raise
        except (ValueError, KeyError, IndexError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"cannot load {folder}: {error}") from error


def _newest_manifest(folder: Path) -> Path:
    """The folder's own, unless it has none or its series has gone past that. A save writes its manifest last."""
    own = folder / _MANIFEST
    if own.exists() and not any(folder.glob(f"*continues-{_members(own.read_bytes())[0]}")):
        return own
    series = {
        int(number[1]): path
        for path in folder.glob(f"step-*/{_MANIFEST}")
        if (number := re.fullmatch(r"step-(\d{8,})", path.parent.name))
    }
    return series[max(series)] if series else own


def _lines(content: bytes) -> Iterator[tuple[list[bytes], str]]:
    """The words of each line of a manifest or an index, and the string that ends it as LENGTH:BYTES, if one does."""
    line, at = re.compile(rb"([^\n:]*?)(?: (\d+):|\n)"), 0
    while at < len(content):
        if not (found := line.match(content, at)):
            raise ValueError("it is cut short or altered")
        end = found.end() + int(found[2] or 0)
        yield found[1].split(), content[found.end() : end].decode(errors="surrogateescape")
        at = end + (found[2] is not None)


def _members(manifest: bytes) -> tuple[str, dict[str, list[list[int]]]]:
    """The checkpoint's generation, and for each member's name and each rank the owners of its three shared sections."""
    if not (version := re.match(rb"lockstep checkpoint (\d+)\n", manifest)):
        raise ValueError("it is not a lockstep checkpoint")
    if int(version[1]) > 2:
        raise ValueError(f"it has format version {int(version[1])}, and this lockstep_export reads up to 2")
    lines = list(_lines(manifest))
    if lines[-1][0][:1] != [b"checksum"]:
        raise ValueError("its manifest is cut short")
    member = ""
    owners: dict[str, list[list[int]]] = {"": []}
    for words, string in lines:
        if words[0] == b"member":
            member, owners[string] = string, []
        elif words[0] == b"owners":
            owners[member].append([int(word) for word in words[1:4]])
        elif words[0] == b"part" and version[1] == b"1":
            owners[member].append([int(word) for word in words[2:5]])
    return lines[1][0][1].decode(), owners


class _Part:
    """One rank's file. zipfile checks each record's CRC."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.root = archive, archive.namelist()[0].partition("/")[0]
        lines = _lines(archive.read(f"{self.root}/index"))
        self.index = {name: (position, words) for position, (words, name) in enumerate(lines)}

    def record(self, name: str) -> bytearray:
        return bytearray(self.archive.read(f"{self.root}/data/{self.index[name][0]}"))

    def entries(self, section: str, prefixes: list[str]) -> list[tuple[str, list[bytes]]]:
        """The names within a section that start with any of the prefixes, each with its type and shape."""
        starts = tuple(section + prefix for prefix in prefixes)
        return [(name[len(section) :], words) for name, (_, words) in self.index.items() if name.startswith(starts)]

    def strings(self, section: str, prefixes: list[str]) -> dict[str, str]:
        found = (name for name, words in self.entries(section, prefixes) if words[0] == b"string")
        return {name: self.record(section + name).decode(errors="surrogateescape") for name in found}

    def sharded(self, section: str, prefixes: list[str]) -> dict[str, list[int]]:
        """The sizes of the tensors that lie in pieces in the ranks' own sections."""
        marks = {name: string.partition("in pieces:") for name, string in self.strings(section, prefixes).items()}
        return {name: [int(size) for size in sizes.split()] for name, (_, mark, sizes) in marks.items() if mark}

    def tensors(self, section: str, prefixes: list[str]) -> dict[str, torch.Tensor]:
        found = {}
        for name, (kind, _, *sizes) in self.entries(section, prefixes):
            if kind in _TYPES:
                data, dtype = self.record(section + name), _TYPES[kind]
                flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
                found[name] = flat.view([int(size) for size in sizes])
        return found


def _mean(replicas: Iterator[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Sums the differences from the first, so that what is equal stays exact. Integers are the first's."""
    first, count = next(replicas), 1
    sums: dict[str, torch.Tensor] = {}
    for replica in replicas:
        count += 1
        for name, ours in first.items():
            if ours.is_floating_point() and replica[name].shape == ours.shape and not replica[name].equal(ours):
                sums[name] = sums.get(name, 0) + (replica[name].double() - ours)
    return first | {name: (first[name] + total / count).to(first[name].dtype) for name, total in sums.items()}


def _weights(folder: Path, manifest: bytes, key: str, ema: bool) -> dict[str, torch.Tensor]:
    generation, owners = _members(manifest)
    member = max((name for name in owners if f"{key}.".startswith(f"{name}.")), key=len, default="")
    start = f"{list(owners).index(member)}/" if member else ""
    prefix = f"{key}.".removeprefix(f"{member}.")

    def open_part(rank: int) -> zipfile.ZipFile:
        return zipfile.ZipFile(folder / f"part-{generation}-{rank}.zip")

    with open_part(0) as archive:
        part = _Part(archive)
        aliases = part.strings(f"{start}aliases/", [prefix])
        wanted = [prefix, *aliases.values()]  # A tied tensor may be stored under a name outside the key.
        buffers = part.tensors(f"{start}buffers/", wanted)
        flags = part.index.keys() & {f"{start}rank/round/open", f"{start}round/open"}  # The second is format 1's.
        in_a_round = any(any(part.record(flag)) for flag in flags)
        # Which policy offers weights. Checkpoints that do not say had only Ema's.
        offer = f"{start}policies/offered"
        offered = part.record(offer).decode(errors="surrogateescape") if offer in part.index else "3:Ema/"

    def replicas(section: int, path: str) -> Iterator[dict[str, torch.Tensor]]:
        for rank in [each[section] for each in owners[member]] if in_a_round else [0]:
            with open_part(rank) as archive:
                part = _Part(archive)
                yield part.tensors(start + path, wanted) | joined(path, part.sharded(start + path, wanted))

    def joined(path: str, sharded: dict[str, list[int]]) -> dict[str, torch.Tensor]:
        pieces = []
        for rank in range(len(owners[member]) if sharded else 0):
            with open_part(rank) as archive:
                pieces.append(_Part(archive).tensors(f"{start}rank/pieces/{path}", wanted))
        return {
            name: torch.cat([each.pop(name) for each in pieces if name in each]).view(sizes)
            for name, sizes in sharded.items()
        }

    def under_key(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        named = stored | {alias: stored[name] for alias, name in aliases.items() if name in stored}
        return {name.removeprefix(prefix): tensor for name, tensor in named.items() if name.startswith(prefix)}

    weights = under_key(_mean(replicas(0, "model/")) | buffers)
    averages = under_key(_mean(replicas(2, f"policies/{offered}"))) if ema else {}
    if key and not weights:
        raise ValueError(f"it has no tensor under the key {key!r}")
    if ema and not averages:
        raise ValueError("it holds no averages; no policy such as Ema offered any, or no step was taken")
    return weights | averages
