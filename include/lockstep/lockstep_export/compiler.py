"""Turns graphs into AOTInductor packages, and runs those."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from . import compat, graphs
from .compat import inductor
from .operators import aten, can_call_aten, refuses_negative_indices


def _spoil_negative_indices(graph: Graph) -> None:
    """Generated kernels count a negative index from the end. Where ATen refuses one, this makes it too large."""
    for node in [node for node in graph.nodes if refuses_negative_indices(node.target)]:
        place = [each.name in ("index", "indices") for each in compat.declared_arguments(node.target)].index(True)
        with graph.inserting_before(node):
            negative = graph.call_function(aten.lt.Scalar, (node.args[place], 0))
            node.update_arg(
                place, graph.call_function(aten.masked_fill.Scalar, (node.args[place], negative, 2**31 - 1))
            )


def _leave_to_aten(graph: Graph) -> None:
    """Marks the few calls that a package cannot make, which Inductor must then compile even in its lite mode."""
    for node in graph.nodes:
        takes_number = len(node.args) == 2 and type(node.args[1]) in (int, float) and not node.kwargs
        if takes_number and node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
            node.target = node.target.overloadpacket.Scalar
        if compat.is_operator(node.target) and not can_call_aten(node):
            inductor.mark_for_inductor(node)


class Compiler:
    def __init__(self, folder: Path, fuse: bool, overrides: Mapping[str, Any]) -> None:
        self.folder, self.fuse, self.overrides = folder, fuse, overrides
        self.packages: list[Path] = []
        self.loaded: dict[int, Any] = {}  # Kept, since a GPU may still be running a package's kernels.

    def compile(self, module: GraphModule) -> int:
        """Returns the number of the new package."""
        graph = copy.deepcopy(module.graph)
        fakes = [node.meta["val"] for node in graphs.placeholders(graph)]
        examples = tuple(compat.example_of(each, each.device) for each in fakes)
        dynamic = any(isinstance(size, torch.SymInt) for each in fakes for size in each.shape)
        options = inductor.inductor_options(self.fuse, dynamic) | dict(self.overrides)
        path = self.folder / f"{len(self.packages)}.pt2"
        with torch.no_grad(), contextlib.nullcontext() if self.fuse else inductor.lite_mode(can_call_aten):
            (_spoil_negative_indices if self.fuse else _leave_to_aten)(graph)
            inductor.compile_package(GraphModule(module, graph), examples, options, path)
        self.packages.append(path)
        return len(self.packages) - 1

    def run(self, package: int, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if package not in self.loaded:
            self.loaded[package] = inductor.load_package(self.packages[package])
        return self.loaded[package](list(arguments))
