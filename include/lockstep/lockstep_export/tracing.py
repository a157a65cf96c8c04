"""Records a call as a forward graph and a backward graph."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from . import compat, recomputation
from .call import Call
from .operators import is_random, refuses_negative_indices


@dataclasses.dataclass
class Trace:
    """A forward and its backward, as AOTAutograd has split them."""

    sizes: compat.SymbolicSizes
    primals: list[torch.Tensor]  # Fake tensors, in whose sizes the graphs are written.
    symbols: list[sympy.Symbol | int]  # For each dimension of each input, its own symbol, or its size if that is fixed.
    differentiable_primals: list[int]
    differentiable_outputs: list[int] = dataclasses.field(default_factory=list)
    output_count: int = 0
    buffers: list[int] = dataclasses.field(default_factory=list)  # Their places among the primals.
    forward: GraphModule = None  # primals -> outputs, buffers, saved values
    backward: GraphModule = None  # saved values, tangents -> a gradient or None for each primal

    def fingerprint(self) -> list[Any]:
        """Equal for two traces that one program can serve, as train and eval mode often are."""
        graphs = [graph for graph in (self.forward, self.backward) if graph is not None]
        constants = [
            operator.attrgetter(node.target)(graph)
            for graph in graphs
            for node in graph.graph.find_nodes(op="get_attr")
        ]
        return [
            [graph.code for graph in graphs],
            [(each.dtype, each.tolist()) if isinstance(each, torch.Tensor) else each.code for each in constants],
            [str(guard) for guard in self.sizes.guards()],
            [str(primal.shape) for primal in self.primals],
        ]


def _empty_trace(
    call: Call, inputs: Sequence[torch.Tensor], dynamic: Sequence[set[int]], differentiable: list[int]
) -> Trace:
    """Has fake primals, with a symbol for each dynamic size, and no graphs yet."""
    sizes = compat.SymbolicSizes()

    def size_of(number: int, dim: int) -> int | torch.SymInt:
        size = inputs[number].size(dim)
        varies = dim in dynamic[number] and size > 1  # PyTorch never treats sizes 0 and 1 as symbols.
        return sizes.new(f"size_{number}_{dim}", size) if varies else size

    shapes = [[size_of(number, dim) for dim in range(each.dim())] for number, each in enumerate(inputs)]
    symbols = [size if isinstance(size, int) else compat.expression(size) for shape in shapes for size in shape]
    shapes = [*(state.tensor.shape for state in call.state), *shapes]
    types = [each.dtype for each in (*(state.tensor for state in call.state), *inputs)]
    with sizes.fake_mode():
        primals = [
            torch.empty_permuted(shape, order, dtype=dtype, device=call.device).requires_grad_(i in differentiable)
            for i, (shape, order, dtype) in enumerate(zip(shapes, call.orders, types, strict=True))
        ]
    return Trace(sizes, primals, symbols, differentiable)


def trace_call(
    call: Call, inputs: Sequence[torch.Tensor], dynamic: Sequence[set[int]], differentiable: list[int], fuse: bool
) -> Trace:
    trace = _empty_trace(call, inputs, dynamic, differentiable)

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with compat.as_under_compile():
            outputs, buffers = call(tensors, recomputation.region)
        trace.output_count, trace.buffers = len(outputs), list(buffers)
        trace.differentiable_outputs = [i for i, output in enumerate(outputs) if output.requires_grad]
        # AOTAutograd has special conventions for results that share memory, and copies keep clear of them.
        return [result.clone() for result in (*outputs, *buffers.values())]

    # Random operators stay whole, so that the graphs draw what the model draws, and can be compared with it. So do
    # those whose parts would take a negative index for a valid one. Inductor takes both kinds apart later.
    decompositions = {
        op: decomposition
        for op, decomposition in (compat.inductor_decompositions() if fuse else {}).items()
        if not is_random(op) and not refuses_negative_indices(op)
    }
    trace.forward, trace.backward = compat.forward_and_backward(
        function, trace.primals, decompositions, lambda joint: recomputation.split_dropout(joint, fuse), min_cut=fuse
    )
    return trace
