"""Finds the Python state that a forward reads or changes. No Python runs in C++, so none may steer the forward."""

import collections
import contextlib
import functools
import itertools
import numbers
import pickle
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import compat

_CLOCKS_AND_ENTROPY = re.compile(
    r"time\.(?!sleep).*|posix\.(urandom|getrandom|times)|.*\.date(time)?\.(utc)?(now|today)"
)
_BOOKKEEPERS = {"logging", "warnings", "importlib"}  # What these read does not come back to the forward.


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


class Watch:
    """While entered, notes which Python functions run, and which clocks and generators they ask."""

    def __init__(self) -> None:
        self.ran: set[types.CodeType] = set()
        self.asked: list[str] = []

    def __enter__(self) -> "Watch":
        self.outer = sys.getprofile()
        self.start = sys._getframe(1)
        sys.setprofile(self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        sys.setprofile(self.outer if callable(self.outer) else None)

    def _note(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call":
            self.ran.add(frame.f_code)
        elif event == "c_call":
            name = f"{called.__module__ or ''}.{called.__qualname__}"
            is_random = isinstance(getattr(called, "__self__", None), random.Random)
            if (is_random or _CLOCKS_AND_ENTROPY.fullmatch(name)) and self._asked_by_model(frame):
                self.asked.append("Python's random" if is_random else name.strip("."))

    def _asked_by_model(self, frame: types.FrameType | None) -> bool:
        packages = []
        while frame is not None and frame is not self.start:
            packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
            frame = frame.f_back
        asker = next((each for each in packages if each not in sys.stdlib_module_names), "torch")
        return asker != "torch" and _BOOKKEEPERS.isdisjoint(packages)


def snapshot(model: torch.nn.Module, caches: dict[str, torch.Tensor], ran: set[types.CodeType]) -> dict[str, Any]:
    """Each plain value that the model can reach, by its path: in attributes, in containers, and in the closures and
    globals of the functions that `ran`. Parameters and buffers are left out, apart from the `caches`."""
    seen = {id(table) for module in model.modules() for table in compat.state_tables(module)}
    pending = collections.deque([("model", model), *caches.items()])
    found: dict[str, Any] = {}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy.random"] = pickle.dumps(numpy_random.get_state())
    while pending:
        path, value = pending.popleft()
        if (summary := _summary(value)) is not None:
            found[path] = summary
        elif id(value) not in seen:
            seen.add(id(value))
            pending.extend(_parts(path, value, ran))
    return found


def _summary(value: Any) -> Any:
    """Something to compare, or None for a value that has parts."""
    kind = type(value)
    if value is None or issubclass(kind, numbers.Number | str | bytes | bytearray | itertools.count):
        return repr(value)
    if issubclass(kind, torch.Tensor):
        if value.is_meta or value.is_quantized:
            return ""
        # A GPU's results vary in their last bits.
        return f"{float(value.detach().abs().sum()):.5g}" if value.is_floating_point() else str(value.sum().item())
    if str(kind.__module__).startswith("numpy") and not callable(value):  # An array or a generator.
        with contextlib.suppress(Exception):
            return hash(pickle.dumps(value))
    return None


def _parts(path: str, value: Any, ran: set[types.CodeType]) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(f"{path}[{key!r}]", each) for key, each in dict.items(value)]
    if issubclass(kind, list | tuple | set | collections.deque):
        return [(f"{path}[{i}]", each) for i, each in enumerate(value)]
    if kind is types.FunctionType:
        return _variables_of(value) if value.__code__ in ran else []
    if kind in (types.MethodType, staticmethod, classmethod):
        return [(path, value.__func__), (path, getattr(value, "__self__", kind))]
    if kind is functools.partial:
        return [(path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)]
    if kind is types.GeneratorType:
        return [(f"{path}.{name}", each) for name, each in value.gi_frame.f_locals.items()] if value.gi_frame else []
    if issubclass(kind, type):
        classes = [each for each in value.__mro__ if not _is_library(each.__module__)]
        return [(f"{each.__name__}.{name}", member) for each in classes for name, member in vars(each).items()]
    if issubclass(kind, torch.nn.Module) or kind.__name__.endswith("Namespace") or not _is_library(kind.__module__):
        return [(path, kind), *((f"{path}.{name}", each) for name, each in _attributes_of(value))]
    return []


def _attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        yield from value.named_children()
    with contextlib.suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").items()
    for name in getattr(type(value), "__slots__", ()):
        with contextlib.suppress(AttributeError):
            yield name, object.__getattribute__(value, name)


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code, owner = function.__code__, function.__qualname__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield f"{name} in {owner}", cell.cell_contents
    if _is_library(function.__globals__.get("__name__")):
        return
    yield from ((f"{owner}.{name}", each) for name, each in vars(function).items())
    yield f"the defaults of {owner}", function.__defaults__
    for name in function.__globals__.keys() & code.co_names:
        value = function.__globals__[name]
        yield f"{name} in {owner}", value
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            yield from ((f"{name}.{each}", vars(value)[each]) for each in vars(value).keys() & code.co_names)
