"""What is known of ATen's operators."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from . import compat
from .compat import inductor, pytree

aten = torch.ops.aten


def has_tag(op: Any, tag: torch.Tag) -> bool:
    return compat.is_operator(op) and tag in op.tags


def is_random(op: Any) -> bool:
    """Whether some call of the operator draws random numbers, as attention's does only with dropout."""
    return has_tag(op, torch.Tag.nondeterministic_seeded)


def producer(node: Node) -> Node:
    """The node, or the call of whose results it is one."""
    return node.args[0] if node.target is operator.getitem else node


def draws_random_numbers(node: Node) -> bool:
    call = producer(node)
    if not is_random(call.target):
        return False
    given = {each.name: value for each, value in compat.given_arguments(call.target, call.args, call.kwargs)}
    return "attention" not in call.target.name() or bool(given.get("dropout_p"))


def refuses_negative_indices(op: Any) -> bool:
    """Unlike x[index], these do not count from the end. Each calls its argument `index` or `indices`."""
    readers = (aten.embedding, aten.gather, aten.index_select)
    writers = (aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_copy)
    return getattr(op, "overloadpacket", None) in (*readers, *writers)


def indices_checked_on_the_cpu() -> compat.Intercepted:
    """A context in which a bad index raises an exception. On a GPU it would leave the process unable to go on."""

    def handler(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        takes_indices = refuses_negative_indices(op) or op.overloadpacket in (
            aten.index,
            aten.index_put,
            aten.index_put_,
        )
        if takes_indices and not args[0].is_cpu:
            op(*pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
        return op(*args, **kwargs)

    return compat.Intercepted(handler)


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _can_pass(declared: torch.Argument, given: Any) -> bool:
    """Whether a package can give this argument to ATen."""
    kind = str(declared.type)
    if isinstance(given, list | tuple) and not given:
        return False
    for each in pytree.tree_leaves(given):
        computed = isinstance(each, Node)
        if "Tensor" in kind and not (each is None or (computed and is_tensor(each))):
            return False
        if computed and not is_tensor(each) and "SymInt" not in str(declared.real_type) and "int" not in kind:
            return False
        if isinstance(each, complex) or (isinstance(each, float) and not math.isfinite(each)):
            return False
        if isinstance(each, bool) and "number" in kind:
            return False
    return True


def can_call_aten(node: Node) -> bool:
    """Whether a package can hand this call to ATen as it stands. It cannot pass every kind of argument or result."""
    if not compat.is_operator(node.target) or node.target.namespace == "prims":
        return False
    results = pytree.tree_leaves(node.meta.get("val"))
    # as_strided counts from the start of the storage, where Inductor counts from that of the traced tensor.
    if "as_strided" in node.target.name() or not any(isinstance(each, torch.Tensor) for each in results):
        return False
    declarations = compat.declared_arguments(node.target)
    if inductor.has_c_function(node.target):
        # These have a C function of their own, which takes every number as a double.
        tensors = [each.meta["val"] for each in node.all_input_nodes if is_tensor(each)]
        if any("number" in str(each.type) for each in declarations) and not all(map(torch.is_floating_point, tensors)):
            return False
    else:
        # The others would be passed an integer default without being told to expect it, and cannot return None.
        omitted = [each for each in declarations if each.kwarg_only and each.name not in node.kwargs]
        if any(type(each.default_value) is int for each in omitted) or any(each is None for each in results):
            return False
    return all(_can_pass(*argument) for argument in compat.given_arguments(node.target, node.args, node.kwargs))
