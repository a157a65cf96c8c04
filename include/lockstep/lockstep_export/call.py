"""The model as a function of flat tensors."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import compat
from .compat import pytree
from .errors import ExportError
from .layout import dimension_order, in_order

Returned = tuple[list[torch.Tensor], dict[int, torch.Tensor]]  # The outputs, and each buffer by its place as a primal.


@dataclasses.dataclass
class State:
    """A parameter or buffer, with all the names and the (dictionary, key) slots under which the model holds it."""

    tensor: torch.Tensor
    is_parameter: bool
    names: list[str] = dataclasses.field(default_factory=list)
    slots: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    persistent: bool = False
    has_alias: bool = False  # Another tensor in the model has this buffer's memory, and C++ would keep the two apart.


def _find_state(model: torch.nn.Module) -> list[State]:
    found: dict[int, State] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        parameters, buffers = compat.state_tables(module)
        for table in (parameters, buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    state = found.setdefault(id(tensor), State(tensor, table is parameters))
                    state.names.append(f"{prefix}.{key}" if prefix else key)
                    state.slots.append((table, key))
                    state.persistent |= compat.is_persistent(module, key)

    for state in found.values():
        tensor, name = state.tensor, state.names[0]
        if torch.nn.parameter.is_lazy(tensor):
            raise ExportError(f"lockstep: {name} has no shape yet.\nRun the model once before you export it.")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise ExportError(f"lockstep: {name} is not a plain dense tensor.\nExport the model with ordinary weights.")
        if compat.has_gradient_hooks(tensor):
            raise ExportError(
                f"lockstep: {name} has a hook on its gradient, which C++ would never call.\n"
                "Remove it, and register one on the parameter in C++."
            )
    _find_shared_memory(found.values())
    return list(found.values())


def _find_shared_memory(states: Iterable[State]) -> None:
    by_address = sorted((each for each in states if each.tensor.numel() > 0), key=lambda each: each.tensor.data_ptr())
    for first, second in itertools.pairwise(by_address):
        filled = first.tensor.nbytes if first.tensor.is_contiguous() else 1  # Another may lie in the gaps of a view.
        if second.tensor.data_ptr() >= first.tensor.data_ptr() + filled:
            continue
        if first.is_parameter or second.is_parameter:
            raise ExportError(
                f"lockstep: {first.names[0]} and {second.names[0]} are two tensors in the same memory.\n"
                "Tie them by using the parameter itself, and not its .data or detach(). Otherwise make one a clone()."
            )
        first.has_alias = second.has_alias = True


def _tensors_in(result: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return tensors


class Call:
    """The example call as a pure function. Its arguments, the primals, are the model's state and then the inputs."""

    def __init__(
        self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], autocast: torch.dtype | None
    ) -> None:
        self.model, self.autocast = model, autocast
        self.state = _find_state(model)
        leaves, self.structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        self.leaves = [leaf for _, leaf in leaves]
        inputs = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not inputs:
            raise ValueError("lockstep: the example call has no tensor")
        self.input_names = [self._input_name(path) for path, _ in inputs]
        self.example = [leaf for _, leaf in inputs]

        given = [*(state.tensor for state in self.state), *self.example]
        self.names = [*(state.names[0] for state in self.state), *self.input_names]
        self.orders = [dimension_order(tensor) for tensor in given]
        self.needs_gradient = [i for i, tensor in enumerate(given) if tensor.requires_grad]
        self.parameters = [i for i, state in enumerate(self.state) if state.is_parameter]
        self.device = given[0].device
        for name, tensor in zip(self.names, given, strict=True):
            if tensor.device != self.device:
                raise ValueError(f"lockstep: {name} is on {tensor.device}, but {self.names[0]} is on {self.device}")
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"lockstep: a model is exported on the CPU or on CUDA, not on {self.device}")

    def _input_name(self, path: Sequence[Any]) -> str:
        """The name that the forward has for the tensor at this path into (args, kwargs)."""
        if hasattr(path[1], "key"):
            return f"{path[1].key}{pytree.keystr(path[2:])}"
        declared = inspect.signature(self.model.forward).parameters.values()
        named = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        position = path[1].idx
        return f"{named[position] if position < len(named) else f'args[{position}]'}{pytree.keystr(path[2:])}"

    def like_example(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        def kinds(tensors: Iterable[Any]) -> list[Any]:
            return [isinstance(each, torch.Tensor) and (each.dtype, each.dim(), each.device) for each in tensors]

        if not isinstance(inputs, tuple | list) or kinds(inputs) != kinds(self.example):
            raise ValueError(
                f"lockstep: each of more_examples is a tuple of the tensors {', '.join(self.input_names)}, with the "
                "example's types, device and numbers of dimensions"
            )
        return list(inputs)

    def primals(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = [*(state.tensor for state in self.state), *inputs]
        return [in_order(tensor, order) for tensor, order in zip(given, self.orders, strict=True)]

    def __call__(
        self, primals: Sequence[torch.Tensor], around_checkpoints: Callable[[], Any] = contextlib.nullcontext
    ) -> Returned:
        """Runs the forward, and leaves no trace of that in the model."""
        with self.attributes_restored():
            return self.run(primals, around_checkpoints)

    @contextlib.contextmanager
    def attributes_restored(self) -> Iterator[None]:
        """A forward may cache a tensor in an attribute, or in a list or dict there, and ours must not stay."""
        tables = [vars(module) for module in self.model.modules()]
        held = [value for table in tables for value in table.values() if type(value) in (dict, OrderedDict, list)]
        before = [(container, copy.copy(container)) for container in (*tables, *held)]
        try:
            yield
        finally:
            for container, contents in before:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)

    def added_tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Each parameter or buffer that was None or missing at first, with its name and whether it is persistent."""
        known = {name for state in self.state for name in state.names}
        for prefix, module in self.model.named_modules():
            for table in compat.state_tables(module):
                for key, tensor in table.items():
                    name = f"{prefix}.{key}" if prefix else key
                    if tensor is not None and name not in known:
                        yield name, tensor, compat.is_persistent(module, key)

    def run(
        self, primals: Sequence[torch.Tensor], around_checkpoints: Callable[[], Any] = contextlib.nullcontext
    ) -> Returned:
        """Runs the forward on the primals, and on copies of the buffers. For use inside `attributes_restored`.

        A function under torch.utils.checkpoint is simply called, inside the context `around_checkpoints()`.
        """
        inputs = iter(primals[len(self.state) :])
        leaves = [next(inputs) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        for state, primal in zip(self.state, primals, strict=False):
            tensor = primal if state.is_parameter else primal.clone()
            for table, key in state.slots:
                table[key] = tensor
        for module in self.model.modules():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                module.sparse = False  # A package returns only dense gradients, and a trainer makes them so anyway.

        with (
            torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False),
            compat.checkpoints_replaced(around_checkpoints),
        ):
            outputs = _tensors_in(self.model(*args, **kwargs))
        slots = {i: state.slots[0] for i, state in enumerate(self.state) if not state.is_parameter}
        buffers = {i: table[key].detach() for i, (table, key) in slots.items()}

        if not outputs:
            raise ExportError("lockstep: the model returns no tensor.\nReturn tensors, or tuples or dicts of them.")
        for i, buffer in buffers.items():
            if len({id(table[key]) for table, key in self.state[i].slots}) > 1:
                raise ExportError(
                    f"lockstep: {' and '.join(self.state[i].names)} are one tensor, until the forward assigns to one.\n"
                    "Register a clone() for each."
                )
            if buffer.shape != primals[i].shape or buffer.dtype != primals[i].dtype:
                raise ExportError(
                    f"lockstep: the forward changes the shape or type of the buffer {self.names[i]}.\n"
                    "Give the buffer its final shape and type before you export the model."
                )
        return outputs, buffers
