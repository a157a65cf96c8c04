"""Edits that leave a graph taking and returning nothing but tensors, as a package must."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from . import compat
from .operators import aten, is_tensor, producer


def placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results_of(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


def memory_of(node: Node) -> Node:
    """The node that makes the memory of which `node` is a view."""
    while node.op == "call_function":
        view = producer(node)
        if not getattr(view.target, "is_view", False) and view.target is not compat.UNSAFE_VIEW:
            break
        node = view.args[0]
    return node


def cast_of_argument(node: Node) -> tuple[Node, list[int], list[int], int] | None:
    """For a narrower copy of a view of an argument: the argument, and that view's sizes, strides and offset."""
    cast = memory_of(node)
    if cast.target not in (compat.TO_COPY, torch.ops.prims.convert_element_type.default):
        return None
    source, copy, view = cast.args[0].meta["val"], cast.meta["val"], node.meta["val"]
    numbers = [*view.shape, *view.stride(), view.storage_offset(), source.storage_offset(), *source.shape]
    if memory_of(cast.args[0]).op != "placeholder" or not all(isinstance(each, int) for each in numbers):
        return None
    narrows = copy.is_floating_point() and view.dtype == copy.dtype and copy.itemsize < source.itemsize
    if not narrows or (copy.device, copy.stride()) != (source.device, source.stride()):
        return None
    return memory_of(cast.args[0]), [*view.shape], [*view.stride()], source.storage_offset() + view.storage_offset()


def drop_copies(graph: Graph, results: Iterable[Node]) -> None:
    """Removes the copies of primals and results that tracing needed. A graph changes no tensor, so none is missed."""
    results = set(results)
    for node in list(graph.nodes):
        copies = node.target is aten.clone.default and not node.kwargs
        if node.target in (aten.detach.default, aten.alias.default) or (
            copies and (node in results or node.args[0].name.startswith(("primals", "arg")))
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def in_own_memory(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes, with a copy for each that shares memory with an argument, a constant or an earlier one."""
    separate, taken = [], set()
    for node in nodes:
        memory = memory_of(node)
        with graph.inserting_before(graph.output_node()):
            shared = memory.op != "call_function" or memory in taken
            separate.append(graph.call_function(aten.clone.default, (node,)) if shared else node)
        taken.add(memory)
    return separate


def finish(root: GraphModule, graph: Graph, results: Sequence[Node]) -> GraphModule:
    """A module that returns `results`, with the constants of `root`."""
    graph.output_node().args = (tuple(results),)
    graph.set_codegen(torch.fx.graph.CodeGen())
    # eliminate_dead_code keeps random operators, so the generator advances as in the eager model.
    graph.eliminate_dead_code()
    return GraphModule(root, graph)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


def tangents_behind(graph: Graph, results: Iterable[Node]) -> list[int]:
    """For each result, a bit for each tangent that it depends on. The 63rd tangent and all later ones share one."""
    bits = {node: 1 << min(i, 62) for i, node in enumerate(filter(is_tangent, graph.nodes))}
    for node in graph.nodes:
        for used in node.all_input_nodes:
            bits[node] = bits.get(node, 0) | bits.get(used, 0)
    return [bits.get(result, 0) for result in results]


def size_carrier(like: torch.Tensor, sizes: Sequence[int | torch.SymInt]) -> torch.Tensor:
    """A package takes no numbers, so sizes travel as the shape [0, sizes...] of a tensor without elements."""
    with getattr(like, "fake_mode", contextlib.nullcontext()):
        return like.new_empty_strided([0, *sizes], [0] * (len(sizes) + 1), dtype=torch.uint8)


def as_tensor(graph: Graph, saved: Node, device: torch.device) -> Node:
    """A saved tensor, or a carrier of a saved size."""
    if is_tensor(saved):
        return saved
    with graph.inserting_before(graph.output_node()):
        options = {"dtype": torch.uint8, "device": device}
        return graph.call_function(aten.empty_strided.default, ([0, saved], [0, 0]), options)


def take_only_tensors(graph: Graph, input_sizes: torch.Tensor) -> None:
    """Makes a backward compute its sizes from the shapes of its arguments. The carrier of the inputs' sizes becomes
    the first of those, and unused ones are dropped."""

    for node in placeholders(graph):
        if not node.users and not is_tangent(node):
            graph.erase_node(node)
    with graph.inserting_before(next(iter(graph.nodes))):
        graph.placeholder("input_sizes").meta["val"] = input_sizes

    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        known: dict[sympy.Symbol, torch.fx.Proxy] = {}
        for node in filter(is_tensor, placeholders(graph)):
            for dim, size in enumerate(map(compat.expression, node.meta["val"].shape)):
                if size.is_Symbol and size not in known:
                    known[size] = torch.fx.Proxy(graph.call_function(aten.sym_size.int, (node, dim)), tracer)

        for node in itertools.filterfalse(is_tensor, placeholders(graph)):
            users, expression = list(node.users), compat.expression(node.meta["val"])
            if expression.free_symbols <= known.keys():
                number = compat.evaluate(expression, known)
                _replace_argument(users, node, getattr(number, "node", number))
                graph.erase_node(node)
            else:  # It depends on data, as the length of x[mask] does, so it comes in a carrier of its own.
                node.meta["val"] = size_carrier(input_sizes, [node.meta["val"]])
                _replace_argument(users, node, graph.call_function(aten.sym_size.int, (node, 1)))


def _replace_argument(users: Iterable[Node], old: Node, new: Node | float) -> None:
    """Unlike Node.replace_input_with, it also takes a plain number."""
    for user in users:
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda each: new if each is old else each)
