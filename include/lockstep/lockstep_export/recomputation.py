"""Tells the partitioner what backward should compute again, as torch.utils.checkpoint asks."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from . import compat
from .operators import aten, draws_random_numbers, has_tag, producer


def _is_repeatable(node: Node) -> bool:
    """A second run must have the same random numbers and the same sizes."""
    tags = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
    return not draws_random_numbers(node) and not any(has_tag(producer(node).target, tag) for tag in tags)


@contextlib.contextmanager
def region() -> Iterator[None]:
    """Backward computes again what is traced inside, apart from what cannot be repeated."""
    graph = compat.graph_being_traced()
    first = len(graph.nodes) if graph else 0
    yield
    for node in list(graph.nodes)[first:] if graph else []:
        if isinstance(node.meta.get("val"), torch.Tensor | tuple | list) and _is_repeatable(node):
            compat.mark_for_recomputation(node, region=first)


def split_dropout(joint: GraphModule, everywhere: bool) -> None:
    """Makes dropout's output a product with its mask, so that backward need keep only the mask.

    That is done beside what is recomputed, or `everywhere`, where the product will be fused and so costs nothing.
    """
    graph = joint.graph
    for dropout in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        source, rate, training = dropout.args
        results = {user.args[1]: user for user in dropout.users}
        regions = [compat.recomputed_region(node) for node in (source, *results.get(0, dropout).users)]
        number = next((each for each in regions if each is not None), None)
        if len(results) < 2 or training is False or (number is None and not everywhere):
            continue
        output, mask = results[0], results[1]
        with graph.inserting_after(max(output, mask)):
            kept = graph.call_function(aten.mul.Tensor, (source, mask))
        with graph.inserting_after(kept):
            scaled = graph.call_function(aten.mul.Tensor, (kept, 1 / (1 - rate) if rate < 1 else 0.0))
        output.replace_all_uses_with(scaled)
        for node in (kept, scaled):
            node.meta.update(output.meta)
            if number is not None:
                compat.mark_for_recomputation(node, number)
        graph.erase_node(output)
    joint.recompile()
