"""A forward and its backwards, in the form that C++ calls them."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from . import compat, graphs
from .call import Call
from .compiler import Compiler
from .conditions import assumed_conditions
from .layout import dimension_order
from .tracing import Trace


@dataclasses.dataclass
class Backward:
    """Takes an empty tensor of shape [0, the inputs' sizes...], then `arguments`, then the outputs' gradients."""

    graph: GraphModule
    serves: list[int]  # The primals that may need a gradient.
    arguments: list[Any]  # Places among the values: the primals, and then the forward's results.
    receivers: list[int]  # The primal that each result is the gradient of.
    sources: list[int]  # For each result, a bit for each output's gradient that it depends on.
    package: int = 0


def _backward_for(trace: Trace, serves: list[int], sizes: Sequence[int | torch.SymInt]) -> Backward:
    """The part of the trace's backward that `serves` need. Its arguments are still the names of saved values."""
    graph = copy.deepcopy(trace.backward.graph)
    graphs.drop_copies(graph, ())
    results = graphs.results_of(graph)
    receivers = [i for i in serves if results[i] is not None]
    gradients = [results[i] for i in receivers]
    sources = graphs.tangents_behind(graph, gradients)
    graph.output_node().args = (graphs.in_own_memory(graph, gradients),)
    # The partitioner leaves unused copies of the forward's random operators here, which would advance the generator.
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)

    graphs.take_only_tensors(graph, graphs.size_carrier(trace.primals[0], sizes))
    arguments = [node.name for node in graphs.placeholders(graph)[1:] if not graphs.is_tangent(node)]
    return Backward(
        graphs.finish(trace.backward, graph, graphs.results_of(graph)), serves, arguments, receivers, sources
    )


class Program:
    """A forward and its backwards, for some modes and shapes. The forward returns the outputs, the new values of the
    `updated` buffers, and then whatever else the backwards take."""

    def __init__(self, call: Call, trace: Trace, training: bool) -> None:
        self.trace, self.fingerprint = trace, trace.fingerprint()
        self.modes: set[bool] = set()  # The values of `training` that it is right for.
        self.sizes = [size for primal in trace.primals[len(call.state) :] for size in primal.shape]
        self.conditions: list[sympy.Basic] = []
        self.package = 0
        self.backwards: list[Backward] = []  # The cheapest first.
        self.tangent_orders: list[list[int]] = []
        self.updated: list[int] = []
        self.read: list[int] = []  # The primals and outputs that must not change before backward.
        self.casts: list[tuple[Any, ...]] = []  # Saved results that are autocast's copies of a primal.
        if trace.backward is not None:
            self._make_backwards(call.needs_gradient if training else [])
        self.forward = self._make_forward()

    def _make_backwards(self, usual: list[int]) -> None:
        """One has every gradient. A second has only the `usual` ones, if that spares frozen weights or inputs."""
        complete = _backward_for(self.trace, self.trace.differentiable_primals, self.sizes)
        self.backwards = [complete]
        if 0 < sum(i in usual for i in complete.receivers) < len(complete.receivers):
            self.backwards.insert(0, _backward_for(self.trace, usual, self.sizes))
        tangents = filter(graphs.is_tangent, self.trace.backward.graph.nodes)
        self.tangent_orders = [dimension_order(compat.example_of(node.meta["val"], "meta")) for node in tangents]

    def _make_forward(self) -> GraphModule:
        """Also sets `updated`, `read` and `casts`, and turns the names of the backwards' arguments into places."""
        trace, graph = self.trace, self.trace.forward.graph
        names = [node.name for node in graphs.results_of(graph)]
        first_saved = trace.output_count + len(trace.buffers)
        graphs.drop_copies(graph, graphs.results_of(graph)[:first_saved])
        primals, results = graphs.placeholders(graph), graphs.results_of(graph)
        buffers = zip(trace.buffers, results[trace.output_count : first_saved], strict=True)
        updates = {i: node for i, node in buffers if node is not primals[i]}
        self.updated = list(updates)

        returned = graphs.in_own_memory(graph, [*results[: trace.output_count], *updates.values()])
        places = {node: i for i, node in enumerate([*primals, *returned])}
        owners = {graphs.memory_of(node): i for i, node in enumerate([*primals, *returned[: trace.output_count]])}
        saved = dict(zip(names[first_saved:], results[first_saved:], strict=True))
        read = set()
        for backward in self.backwards:
            nodes = [graphs.as_tensor(graph, saved[name], trace.primals[0].device) for name in backward.arguments]
            backward.arguments = [places.setdefault(node, len(places)) for node in nodes]
            read |= {owners[memory] for memory in map(graphs.memory_of, nodes) if memory in owners}
        self.read = sorted(read)
        for node, place in list(places.items())[len(primals) + len(returned) :]:
            if cast := graphs.cast_of_argument(node):
                self.casts.append((place - len(primals), places[cast[0]], *cast[1:]))
        return graphs.finish(trace.forward, graph, list(places)[len(primals) :])

    def compile(self, compiler: Compiler) -> None:
        self.package = compiler.compile(self.forward)
        for backward in self.backwards:
            backward.package = compiler.compile(backward.graph)
        self.conditions = assumed_conditions(self.trace, self.sizes)  # Inductor adds assumptions of its own.

    def fixed_sizes(self) -> list[int]:
        """Each size of each input, or -1 if it may vary."""
        return [int(size) if size.is_number else -1 for size in map(compat.expression, self.sizes)]

    def accepts(self, shapes: Iterable[Sequence[int]]) -> bool:
        """Whether inputs of these shapes pass the checks of exported/checks.hpp."""
        sizes = [size for shape in shapes for size in shape]
        if not all(size == fixed or (fixed < 0 < size) for size, fixed in zip(sizes, self.fixed_sizes(), strict=True)):
            return False
        values = dict(zip(self.trace.symbols, sizes, strict=True))
        return all(each.subs({symbol: values[symbol] for symbol in each.free_symbols}) for each in self.conditions)
