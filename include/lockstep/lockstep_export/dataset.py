"""Writes rows into a safetensors file, which `ls::Dataset` reads.

A column of one shape is the tensor `name`, of [rows, ...]. One whose first dimension varies has its rows end to end in
`name`, and row i goes from `name.offsets[i]` to `name.offsets[i + 1]`.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from .draft import draft_of

_OFFSETS = ".offsets"
_Tensor = tuple[Any, list[int], IO[bytes]]  # Its type, its shape, and the file that has its bytes.


def _as_array(value: Any) -> Any:
    """Arrays and tensors keep their type, in a list too. Python's floats become float32, as in torch.tensor."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)  # NumPy lacks that type.
    leaf = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if leaf is not value and isinstance(leaf, torch.Tensor):
        value = [_as_array(each) for each in value]
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 and not hasattr(leaf, "dtype") else array


def _common_type(a: Any, b: Any) -> Any:
    """As in PyTorch, integers neither widen a float nor become one, as NumPy's uint64 and int64 would together."""
    floats = [each for each in (a, b) if each.kind == "f"]
    common = np.result_type(*(floats or (a, b)))
    return np.dtype("<u8") if common.kind == "f" and not floats else common.newbyteorder("<")


def _bytes_as(dtype: Any, values: Any) -> Any:
    cast = values.astype(dtype, copy=False)
    if cast is not values and not np.array_equal(cast, values, equal_nan=True):
        raise ValueError(f"{dtype} cannot hold the {values.dtype} values in this column; give every row one type")
    return cast.tobytes()


class _Column:
    """Collects a column's values and offsets on the disk."""

    def __init__(self, scratch: Callable[[], IO[bytes]]) -> None:
        self.scratch, self.values, self.offsets = scratch, scratch(), scratch()
        self.first: Any = None  # The first row that is not empty. It decides the shape.
        self.dtype: Any = np.dtype(np.int64)
        self.are_lists: set[bool] = set()
        self.total = self.longest = 0
        self.offsets.write(bytes(8))

    def append(self, value: Any) -> None:
        row = _as_array(value)
        if row.dtype.kind not in "biuf":
            raise ValueError(f"{value!r:.40} is not a number or an array of numbers")
        length = len(row) if row.ndim else 1
        self.are_lists.add(row.ndim > 0)
        if len(self.are_lists) > 1:
            raise ValueError("some rows are lists and some are numbers; only the first dimension may vary")
        if length > 0:
            self.write(row)
        self.total, self.longest = self.total + length, max(self.longest, length)
        self.offsets.write(self.total.to_bytes(8, "little"))

    def write(self, row: Any) -> None:
        if self.first is None:
            self.first, self.dtype = row, row.dtype.newbyteorder("<")
        if row.ndim != self.first.ndim or row.shape[1:] != self.first.shape[1:]:
            raise ValueError(f"its shape is {row.shape}, after {self.first.shape}; only the first dimension may vary")
        if row.dtype != self.dtype and (common := _common_type(self.dtype, row.dtype)) != self.dtype:
            self.convert(common)
        self.values.write(_bytes_as(self.dtype, row))

    def convert(self, dtype: Any) -> None:
        with self.values as old:
            self.values = self.scratch()
            old.seek(0)
            while block := old.read(1 << 18):
                self.values.write(_bytes_as(dtype, np.frombuffer(block, self.dtype)))
        self.dtype = dtype

    def tensors(self, name: str, rows: int) -> dict[str, _Tensor]:
        shape = (0,) if self.first is None else self.first.shape
        if self.total == rows * self.longest:
            return {name: (self.dtype, [rows, *shape], self.values)}
        return {
            name: (self.dtype, [self.total, *shape[1:]], self.values),
            name + _OFFSETS: (np.dtype(np.int64), [rows + 1], self.offsets),
        }


def write_dataset(rows: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> int:
    """Writes dicts of numbers, lists, arrays or tensors, and returns how many. The file appears atomically."""
    with draft_of(path, "lockstep-data-") as draft, contextlib.ExitStack() as stack:

        def scratch() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile(dir=draft.parent))

        columns: dict[str, _Column] = {}
        count = 0
        for row in rows:
            if not isinstance(row, Mapping):
                raise TypeError(f"lockstep: row {count} is a {type(row).__name__}, not a dict")
            columns = columns if count else {name: _Column(scratch) for name in row}
            _append(columns, row, count)
            count += 1
        if not columns or any(name.endswith(_OFFSETS) for name in columns):
            raise ValueError(f"lockstep: {path} needs a row and a column, and no column's name may end in {_OFFSETS}")
        tensors = {key: each for name, column in columns.items() for key, each in column.tensors(name, count).items()}
        _write_safetensors(tensors, draft)
    return count


def _append(columns: Mapping[str, _Column], row: Mapping[str, Any], number: int) -> None:
    if row.keys() != columns.keys():
        raise ValueError(f"lockstep: row {number} has the columns {list(row)}, but row 0 has {list(columns)}")
    for name, column in columns.items():
        try:
            column.append(row[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f"lockstep: cannot write the column {name} of row {number}: {error}") from None


def _write_safetensors(tensors: Mapping[str, _Tensor], path: Path) -> None:
    """The safetensors package cannot do this, since it writes only what is in memory."""
    header, end = {}, 0
    # With wider elements first, every tensor is aligned.
    for name, (dtype, shape, source) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + source.tell()]}
        end += source.tell()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, _, source in map(tensors.__getitem__, header):
            source.seek(0)
            shutil.copyfileobj(source, file)
