"""Compiling a graph with AOTInductor, and loading the package."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx import GraphModule, Node

from . import tracing_for_any_size
from .host_calls import calls_to_the_host


def has_c_function(op: Any) -> bool:
    """Whether a package calls the operator directly, and not through the dispatcher."""
    from torchgen.aoti.fallback_ops import inductor_fallback_ops

    return str(op) in inductor_fallback_ops


def mark_for_inductor(node: Node) -> None:
    node.meta["custom"] = {"compile_with_inductor": {}}


@contextlib.contextmanager
def lite_mode(can_call_aten: Callable[[Node], bool]) -> Iterator[None]:
    """Makes Inductor's lite mode, which generates no kernels, work in a package."""
    from torch._inductor import graph as lowering
    from torchgen.aoti.fallback_ops import inductor_fallback_ops

    by_default = lowering.should_fallback_by_default
    with (
        mock.patch.object(lowering, "should_fallback_by_default", lambda n: by_default(n) and can_call_aten(n)),
        mock.patch.object(logging.getLogger("torch._inductor.ir"), "disabled", True),  # It warns of each such call.
        mock.patch.dict(inductor_fallback_ops),
    ):
        # Without their C functions these two keep an integer an integer, as BatchNorm's counter needs.
        inductor_fallback_ops.pop("aten.add.Scalar", None)
        inductor_fallback_ops.pop("aten.mul.Scalar", None)
        yield


def inductor_options(fuse: bool, dynamic: bool) -> dict[str, Any]:
    from torch._inductor import list_mode_options, list_options

    chosen: dict[str, Any] = {
        "aot_inductor.package": True,
        "aot_inductor.enable_line_tables": False,
        "aot_inductor.embed_kernel_binary": True,  # Otherwise a GPU's kernels are read from files at their first use.
        "cpp.dynamic_threads": True,  # A rank has its share of the cores, and not all that this process has.
        # Inductor takes a backward for inference, and would put off the weights' gradients, with all that they read.
        "reorder_for_locality": False,
    }
    if dynamic:
        chosen["reorder_for_peak_memory"] = False  # It would do the same, if the example is smaller than a real batch.
        chosen["triton.mix_order_reduction"] = False  # Its thresholds would become limits on the batch size.
    if not fuse:
        chosen |= list_mode_options("lite")
        chosen |= {"fallback_random": True, "layout_optimization": False, "comprehensive_padding": False}
        chosen |= {"pattern_matcher": False, "size_asserts": False}
        # The code only calls ATen, so optimising it would gain nothing.
        chosen["aot_inductor.compile_wrapper_opt_level"] = "O0"
    known = set(list_options())
    return {name: value for name, value in chosen.items() if name in known}


@contextlib.contextmanager
def _kernels_for_any_size() -> Iterator[None]:
    """Inductor makes two choices for the CPU by the example's sizes, and would then accept only sizes on that side.
    But a sum in chunks and a half-width vector are right for all."""
    from torch._inductor.codegen.cpp import CppKernel, TilingSelect
    from torch._inductor.sizevars import SizeVarAllocator

    needs_chunks, select_tiling = CppKernel.need_use_acc_helper, TilingSelect.select_tiling

    def chunks_unless_fixed(kernel: Any, reduction: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> bool:
        varies = sympy.Mul(*kernel.call_ranges[kernel.reduction_depth :]).free_symbols
        if varies and reduction == "sum" and dtype == torch.float32:
            return True
        return needs_chunks(kernel, reduction, dtype, *args, **kwargs)

    def select_without_limit(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(SizeVarAllocator, "check_lt", lambda *_: None):
            return select_tiling(*args, **kwargs)

    with (
        mock.patch.object(CppKernel, "need_use_acc_helper", chunks_unless_fixed),
        mock.patch.object(TilingSelect, "select_tiling", select_without_limit),
    ):
        yield


def _kernels_that_may_throw() -> Any:
    """An exception cannot leave an OpenMP region, so a CPU kernel that checks its data runs on one thread."""
    from torch._inductor.codegen.cpp import KernelGroup

    generate = KernelGroup.codegen_group

    def serial_if_checked(*args: Any, **kwargs: Any) -> str:
        code = generate(*args, **kwargs)
        return re.sub(r"#pragma omp .*", "", code) if re.search(r"TORCH_CHECK\(|throw std::", code) else code

    return mock.patch.object(KernelGroup, "codegen_group", serial_if_checked)


def _calls_on_the_current_device() -> Any:
    """An operator that takes a device gets the index -1, the current one, and not that of the GPU that exported."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    generate = CppWrapperCpu.codegen_device

    def without_index(wrapper: Any, device: torch.device) -> str:
        return f"{generate(wrapper, device).split(',')[0]}, -1"

    return mock.patch.object(CppWrapperCpu, "codegen_device", without_index)


def without_device_indices(calls: str) -> str:
    """The same for the calls that a package makes through the dispatcher, which it lists in JSON."""
    return re.sub(r'("as_device": *\{[^}]*"index": *)\d+', r"\1null", calls)


def compile_package(graph: GraphModule, examples: tuple[Any, ...], options: dict[str, Any], path: Path) -> None:
    from torch._inductor import aot_compile
    from torch._inductor.package import package_aoti

    with (
        tracing_for_any_size(),
        _kernels_for_any_size(),
        _kernels_that_may_throw(),
        _calls_on_the_current_device(),
        calls_to_the_host(),
    ):
        files = aot_compile(graph, examples, options=options)
    for calls in (Path(file) for file in files if file.endswith(".wrapper.json")):
        calls.write_text(without_device_indices(calls.read_text()))
    # With the sources, since older loaders find a package's metadata by their names.
    package_aoti(str(path), files)


def load_package(path: Path) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """As compat/aoti.hpp loads it: single-threaded, with one runner, on the current device."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1).boxed_run
