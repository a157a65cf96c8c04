"""Writes the file that exported/file.hpp describes and reads."""

import ctypes
import platform
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch

from .call import Call, State
from .conditions import formula, in_words
from .program import Program

_MAGIC = b"lockstep exported 1\n"
_INSTRUCTION_SETS = re.compile(r"sse|ssse|avx|amx|fma|bmi|f16c|popcnt|abm|movbe|gfni|asimd|sve|fphp|bf16|i8mm|atomics")


def _instruction_sets() -> list[str]:
    """Those of this processor that a compiler may use, since Inductor compiles for the machine that it runs on."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [flag for flag in (listed[1].split() if listed else []) if _INSTRUCTION_SETS.match(flag)]


def _encode(value: Any) -> bytes:
    """A list is its length and then its items. A tuple is its items alone."""
    if isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    if isinstance(value, str):
        return b"%d:%b " % (len(value.encode()), value.encode())
    if isinstance(value, tuple):
        return b"".join(map(_encode, value))
    if isinstance(value, list):
        return _encode((len(value), *value))
    return b"%d " % value


def _manifest(call: Call, programs: Sequence[Program], package_count: int) -> bytes:
    updated = {i for program in programs for i in program.updated}
    size_names = [
        sympy.Symbol(f"{name}.size({dim})")
        for name, each in zip(call.input_names, call.example, strict=True)
        for dim in range(each.dim())
    ]

    def describe_state(i: int, state: State) -> tuple[Any, ...]:
        # A buffer that is in no state dict and never changes is a constant, which C++ need not list or save.
        kind = "parameter" if state.is_parameter else "buffer" if state.persistent or i in updated else "constant"
        tensor = state.tensor
        return state.names, kind, tensor.requires_grad, tensor.dtype, list(tensor.shape), call.orders[i]

    def describe_program(program: Program) -> tuple[Any, ...]:
        symbols = program.trace.symbols
        names = {symbol: name for symbol, name in zip(symbols, size_names, strict=True) if not isinstance(symbol, int)}
        return (
            (True in program.modes, False in program.modes, program.fixed_sizes()),
            [formula(condition, symbols) for condition in program.conditions],
            [in_words(condition, lambda each: str(each.xreplace(names))) for condition in program.conditions],
            (program.package, program.trace.output_count, program.updated, program.read),
            (program.trace.differentiable_primals, program.trace.differentiable_outputs, program.tangent_orders),
            [(each.package, each.serves, each.arguments, each.receivers, each.sources) for each in program.backwards],
        )

    major, minor = torch.cuda.get_device_capability(call.device) if call.device.type == "cuda" else (0, 0)
    inputs = zip(call.input_names, call.example, call.orders[len(call.state) :], strict=True)
    return _encode(
        (
            (re.findall(r"\d+\.\d+\.\d+", torch.__version__)[0], platform.machine(), _instruction_sets()),
            (call.device.type, 10 * major + minor, call.autocast or ""),
            [name for name, _ in call.model.named_modules(remove_duplicate=False) if name],
            [describe_state(i, state) for i, state in enumerate(call.state)],
            [(name, each.dtype, order) for name, each, order in inputs],
            package_count,
            [describe_program(program) for program in programs],
            [program.casts for program in programs],
        )
    )


def write(path: Path, call: Call, programs: Sequence[Program], packages: Sequence[Path]) -> None:
    with path.open("wb") as file:

        def record(contents: Any) -> None:
            file.write(struct.pack("<QI", len(contents), zlib.crc32(contents)))
            file.write(contents)

        file.write(_MAGIC)
        record(_manifest(call, programs, len(packages)))
        for state, order in zip(call.state, call.orders, strict=False):
            dense = state.tensor.detach().permute(order).cpu().resolve_conj().resolve_neg().contiguous()
            record((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else b"")
        for package in packages:
            record(package.read_bytes())
