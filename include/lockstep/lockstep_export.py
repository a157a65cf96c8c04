"""Compiles a PyTorch model for training from C++, as lockstep's `ls::Exported`.

    import lockstep_export
    lockstep_export.export(model, (x,), "net.lockstep")

`load_checkpoint` reads the weights of a lockstep checkpoint.

The file needs PyTorch alone, and may be copied into a project. docs/exported.md is the manual.
"""

# An export goes through these steps, and each has a section below:
#
#   1. `_Call` makes the model a pure function of flat tensors.
#   2. `_trace` has AOTAutograd split that into a forward graph and a backward graph.
#   3. `_Program` reshapes the graphs to take and return nothing but tensors.
#   4. `_conditions` lists what they assume of the inputs' sizes, for C++ to check.
#   5. `_Compiler` turns each graph into an AOTInductor package.
#   6. `_difference` runs the packages beside the eager model.
#   7. `_Builder` repeats 2 to 6 for train and eval mode, and for each shape that no program takes yet.
#   8. `_write` puts the weights, the packages and a manifest into one file.
#
# As in AOTAutograd, a "primal" is an argument of the forward, and a "tangent" is the gradient of one of its outputs.
# The compiler's private modules are imported where they are used, so that `load_checkpoint` does not depend on them.

import contextlib
import copy
import ctypes
import dataclasses
import inspect
import itertools
import logging
import math
import operator
import os
import platform
import re
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

__all__ = ["ExportError", "export", "load_checkpoint"]


class ExportError(RuntimeError):
    """A model cannot be exported. The message has PyTorch's reason and a line of advice."""


def export(
    model: torch.nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    *,
    autocast: torch.dtype | None = None,
    dynamic: bool | Sequence[Sequence[int]] = True,
    more_examples: Iterable[Sequence[torch.Tensor]] = (),
    thaw: bool = True,
    fuse: bool | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> None:
    """Writes the model's weights, and its forward and backward in train and eval mode, for the device that it is on.

    Args:
        model: Left as it was found.
        args, kwargs: An example call. Its tensors, in order, are the inputs in C++. All else becomes a constant.
        path: The file, which appears atomically.
        autocast: torch.bfloat16 or torch.float16, to compile the forward as it runs under autocast.
        dynamic: Which sizes may differ from the example's. True is all that the model allows, but for the height and
            width of images. False is none. Otherwise give a list of dimensions for each input.
        more_examples: Further inputs, each a list as C++ passes it, for shapes that the first example does not cover.
        thaw: Whether parameters that are frozen now may be trained later. False saves time here, and memory there.
        fuse: Whether Inductor generates kernels, or leaves each operator to ATen. The default is True on a GPU only.
        inductor_configs: Options of torch._inductor.config, which override those chosen here.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"lockstep: export takes an eager torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"lockstep: args is a tuple of arguments, as in (x,), not a {type(args).__name__}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"lockstep: autocast is torch.bfloat16, torch.float16 or None, not {autocast}")
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"lockstep: cannot write {path}: it is a folder, or its folder does not exist")

    call = _Call(getattr(model, "_orig_mod", model), args, kwargs or {}, autocast)
    examples = [call.example, *(call.like_example(more) for more in more_examples)]
    dimensions = _dynamic_dimensions(call, dynamic)
    # On the CPU, ATen's kernels are the faster; but a package cannot call every operator, and then Inductor must.
    choices = [fuse] if fuse is not None else [False, True] if call.device.type == "cpu" else [True]

    with tempfile.TemporaryDirectory(prefix="lockstep-export-", dir=target.parent) as folder:
        for choice in choices:
            compiler = _Compiler(Path(folder), choice, inductor_configs or {})
            try:
                programs = _Builder(call, compiler, thaw).build(examples, dimensions)
                break
            except _CompileError as error:
                if choice == choices[-1]:
                    raise
                reason = str(error).splitlines()[0].removeprefix("lockstep: ")
                _warn(f"trying fuse=True, since with ATen's kernels: {reason}")
        _write(Path(folder) / "draft", call, programs, compiler.packages)
        os.replace(Path(folder) / "draft", target)


def load_checkpoint(folder: str | os.PathLike[str], *, key: str = "", ema: bool = False) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers in a checkpoint that `trainer.save()` wrote: rank 0's, on the CPU.

    A tied tensor is listed under the least of its names only, and those that `omit_frozen` left out are absent.
    Nothing is unpickled. A damaged or foreign file raises ValueError.

    Args:
        folder: The checkpoint's folder. For a series that `fit` keeps with `keep_last`, the newest is read.
        key: A name given to `checkpoint_with()`, a model's position, a submodule, or several joined by dots.
        ema: Whether to take the averages of the trainer's Ema in place of its weights.
    """
    last = Path(folder, "last")
    is_series = last.is_symlink() and os.readlink(last).startswith("step-")
    path = Path(last if is_series else folder, "checkpoint.lockstep")
    while True:
        manifest = path.read_bytes()
        try:
            return _checkpoint_weights(path.parent, manifest, key, ema)
        except FileNotFoundError:
            if path.read_bytes() == manifest:  # Otherwise a save has just replaced the checkpoint.
                raise
        except (ValueError, KeyError, IndexError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"cannot load {folder}: {error}") from error


# ---- Errors and warnings


class _CompileError(ExportError):
    """The model was traced, so other settings may yet compile it."""


def _warn(message: str) -> None:
    warnings.warn(f"lockstep: {message}", stacklevel=2)


_TRACING_ADVICE = (
    "Check that the model runs on the example, and that its forward never branches on a tensor's values: replace such "
    "an `if` or .item() by torch.where, or move it into the C++ loss."
)
_COMPILING_ADVICE = "Check that a C++ compiler is installed; then try dynamic=False, or the other value of fuse."


@contextlib.contextmanager
def _explained(action: str, advice: str, kind: type[ExportError]) -> Iterator[None]:
    """Raises whatever goes wrong inside as a `kind`, with the first paragraph of its message and the advice."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        reason = re.split(r"\n\n|\nException raised from", str(error).strip())[0]
        raise kind(f"lockstep: cannot {action}: {type(error).__name__}: {reason}\n{advice}") from error


# ---- 1. The model as a function of flat tensors


@dataclasses.dataclass
class _State:
    """A parameter or buffer, with all the names and the (dictionary, key) slots under which the model holds it."""

    tensor: torch.Tensor
    is_parameter: bool
    names: list[str] = dataclasses.field(default_factory=list)
    slots: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    persistent: bool = False


def _find_state(model: torch.nn.Module) -> list[_State]:
    found: dict[int, _State] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    state = found.setdefault(id(tensor), _State(tensor, table is module._parameters))
                    state.names.append(f"{prefix}.{key}" if prefix else key)
                    state.slots.append((table, key))
                    state.persistent |= key not in module._non_persistent_buffers_set

    owners: dict[int, str] = {}
    for state in found.values():
        tensor, name = state.tensor, state.names[0]
        if torch.nn.parameter.is_lazy(tensor):
            raise ExportError(f"lockstep: {name} has no shape yet.\nRun the model once before you export it.")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise ExportError(f"lockstep: {name} is not a plain dense tensor.\nExport the model with ordinary weights.")
        if state.is_parameter and tensor.numel() > 0 and owners.setdefault(tensor.data_ptr(), name) != name:
            raise ExportError(
                f"lockstep: {owners[tensor.data_ptr()]} and {name} are two parameters in the same memory.\n"
                "Tie them by assigning the parameter itself, and not its .data."
            )
    return list(found.values())


def _dimension_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost; for a tensor with gaps, row-major order."""
    plain = list(range(tensor.dim()))
    # With one channel, both layouts have the same bytes. Only the strides then tell ATen which kernels to use.
    channels_last = [0, *plain[2:], 1] if tensor.dim() in (4, 5) else plain
    for order in (plain, channels_last):
        if tensor.stride() == _strides(tensor.shape, order):
            return order
    for order in (plain, channels_last, sorted(plain, key=lambda dim: -tensor.stride(dim))):
        if tensor.permute(order).is_contiguous():
            return order
    return plain


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return torch.empty_permuted(shape, order, device="meta").stride()


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, detached, and dense in that order of dimensions."""
    return tensor.detach().permute(order).contiguous().as_strided(tensor.shape, _strides(tensor.shape, order)).detach()


def _tensors_in(result: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return tensors


class _Call:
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
        self.orders = [_dimension_order(tensor) for tensor in given]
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
        return [_in_order(tensor, order) for tensor, order in zip(given, self.orders, strict=True)]

    def __call__(self, primals: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        """Returns the outputs, and the value that each buffer has afterwards, by its place among the primals."""
        parameters = set(self.parameters)
        copies = [tensor if i in parameters else tensor.clone() for i, tensor in enumerate(primals)]
        inputs = iter(copies[len(self.state) :])
        leaves = [next(inputs) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)

        # Every attribute is put back, since a forward may cache a tensor in one, and ours must not outlive the call.
        tables = [table for part in self.model.modules() for table in (vars(part), part._parameters, part._buffers)]
        before = [dict(table) for table in tables]
        try:
            for state, tensor in zip(self.state, copies, strict=False):
                for table, key in state.slots:
                    table[key] = tensor
            for part in self.model.modules():
                if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag):
                    part.sparse = False  # A package returns only dense gradients, and a trainer makes them so anyway.
            with torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
                outputs = _tensors_in(self.model(*args, **kwargs))
            slots = {i: state.slots[0] for i, state in enumerate(self.state) if not state.is_parameter}
            buffers = {i: table[key].detach() for i, (table, key) in slots.items()}
        finally:
            for table, contents in zip(tables, before, strict=True):
                table.clear()
                table.update(contents)

        if not outputs:
            raise ExportError("lockstep: the model returns no tensor.\nReturn tensors, or tuples or dicts of them.")
        for i, buffer in buffers.items():
            if buffer.shape != primals[i].shape or buffer.dtype != primals[i].dtype:
                raise ExportError(
                    f"lockstep: the forward changes the shape or type of the buffer {self.names[i]}.\n"
                    "Give the buffer its final shape and type before you export the model."
                )
        return outputs, buffers


def _dynamic_dimensions(call: _Call, dynamic: bool | Sequence[Sequence[int]]) -> list[set[int]]:
    """For each input, the dimensions whose size may vary."""
    if isinstance(dynamic, bool):
        # Pooling makes the sizes of an image costly to trace, and they seldom vary.
        counts = [1 if each.is_floating_point() and each.dim() >= 4 else each.dim() for each in call.example]
        return [set(range(count if dynamic else 0)) for count in counts]
    if len(dynamic) != len(call.example) or not all(
        isinstance(dims, Sequence) and all(dim in range(-each.dim(), each.dim()) for dim in dims)
        for dims, each in zip(dynamic, call.example, strict=True)
    ):
        raise ValueError(f"lockstep: dynamic needs a list of dimensions for each of {', '.join(call.input_names)}")
    return [{dim % each.dim() for dim in dims} for dims, each in zip(dynamic, call.example, strict=True)]


# ---- 2. Tracing


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    """The size in terms of the symbols that are still free."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _hint(size: int | torch.SymInt) -> int:
    """The size as it is in the example."""
    return size if isinstance(size, int) else size.node.hint or 1


def _example_of(fake: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    sizes, strides = [*map(_hint, fake.shape)], [*map(_hint, fake.stride())]
    return torch.empty_strided(sizes, strides, dtype=fake.dtype, device=device)


@dataclasses.dataclass
class _Trace:
    """A forward and its backward, as AOTAutograd has split them."""

    shape_env: Any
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
            [str(guard.expr) for guard in self.shape_env.guards],
            [str(primal.shape) for primal in self.primals],
        ]


@contextlib.contextmanager
def _for_any_batch_size() -> Iterator[None]:
    """ATen chooses between these libraries by a convolution's batch size, and a trace that saw it choose would hold on
    one side of that size only. The compiled code still calls ATen, which chooses then."""
    enabled = torch.backends.mkldnn.enabled
    try:
        torch._C._set_mkldnn_enabled(False)
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


class _Traced(Exception):
    """Ends AOTAutograd's work once it has shown its graphs."""


def _empty_trace(
    call: _Call, inputs: Sequence[torch.Tensor], dynamic: Sequence[set[int]], differentiable: list[int]
) -> _Trace:
    """Has fake primals, with a symbol for each dynamic size, and no graphs yet."""
    from torch._dynamo.source import LocalSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shape_env = ShapeEnv(duck_shape=False)
    symbols: list[sympy.Symbol | int] = []

    def size_of(number: int, dim: int) -> int | torch.SymInt:
        size = inputs[number].size(dim)
        if dim not in dynamic[number] or size < 2:  # PyTorch never treats sizes 0 and 1 as symbols.
            symbols.append(size)
            return size
        source = LocalSource(f"size_{number}_{dim}")
        symbols.append(shape_env.create_symbol(size, source, DimDynamic.DYNAMIC))
        return shape_env.create_symintnode(symbols[-1], hint=size, source=source)

    shapes = [state.tensor.shape for state in call.state]
    shapes += [[size_of(number, dim) for dim in range(each.dim())] for number, each in enumerate(inputs)]
    types = [each.dtype for each in (*(state.tensor for state in call.state), *inputs)]
    with FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True):
        primals = [
            torch.empty_permuted(shape, order, dtype=dtype, device=call.device).requires_grad_(i in differentiable)
            for i, (shape, order, dtype) in enumerate(zip(shapes, call.orders, types, strict=True))
        ]
    return _Trace(shape_env, primals, symbols, differentiable)


def _trace(
    call: _Call, inputs: Sequence[torch.Tensor], dynamic: Sequence[set[int]], differentiable: list[int], fuse: bool
) -> _Trace:
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    trace = _empty_trace(call, inputs, dynamic, differentiable)

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        versions = [tensors[i]._version for i in call.parameters]
        # As under torch.compile, transformers and torch.distributions then leave out their branches on values.
        with (
            mock.patch.object(torch.compiler, "_is_compiling_flag", True),
            mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
        ):
            outputs, buffers = call(tensors)
        for i, version in zip(call.parameters, versions, strict=True):
            if tensors[i]._version != version:
                raise ExportError(f"lockstep: the forward changes {call.names[i]}.\nIt may change buffers only.")
        trace.output_count, trace.buffers = len(outputs), list(buffers)
        trace.differentiable_outputs = [i for i, output in enumerate(outputs) if output.requires_grad]
        # AOTAutograd has special conventions for results that share memory, and copies keep clear of them.
        return [result.clone() for result in (*outputs, *buffers.values())]

    def keep_both(*args: Any, **kwargs: Any) -> NoReturn:
        partition = min_cut_rematerialization_partition if fuse else default_partition
        trace.forward, trace.backward = partition(*args, **kwargs)
        raise _Traced

    def keep_forward(graph: GraphModule, _: Any) -> NoReturn:
        """Reached only if no output has a gradient."""
        trace.forward = graph
        raise _Traced

    decompositions = select_decomp_table() if fuse else {}
    with _for_any_batch_size(), contextlib.suppress(_Traced):
        aot_function(function, keep_forward, partition_fn=keep_both, decompositions=decompositions)(*trace.primals)
    return trace


# ---- 3. From a trace to graphs that take and return nothing but tensors


def _placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _results(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


def _memory_of(node: Node) -> Node:
    """The node that makes the memory of which `node` is a view."""
    while node.op == "call_function":
        view = node.args[0] if node.target is operator.getitem else node
        if not getattr(view.target, "is_view", False) and view.target is not torch.ops.aten._unsafe_view.default:
            break
        node = view.args[0]
    return node


def _drop_copies(graph: Graph, results: Iterable[Node]) -> None:
    """Removes the copies of primals and results that tracing needed. A graph changes no tensor, so none is missed."""
    aten, results = torch.ops.aten, set(results)
    for node in list(graph.nodes):
        copies = node.target is aten.clone.default and not node.kwargs
        if node.target in (aten.detach.default, aten.alias.default) or (
            copies and (node in results or node.args[0].name.startswith(("primals", "arg")))
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _in_own_memory(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes, with a copy for each that shares memory with an argument, a constant or an earlier one."""
    separate, taken = [], set()
    for node in nodes:
        memory = _memory_of(node)
        with graph.inserting_before(graph.output_node()):
            shared = memory.op != "call_function" or memory in taken
            separate.append(graph.call_function(torch.ops.aten.clone.default, (node,)) if shared else node)
        taken.add(memory)
    return separate


def _finish(root: GraphModule, graph: Graph, results: Sequence[Node]) -> GraphModule:
    """A module that returns `results`, with the constants of `root`."""
    graph.output_node().args = (tuple(results),)
    graph.set_codegen(torch.fx.graph.CodeGen())
    # eliminate_dead_code keeps random operators, so the generator advances as in the eager model.
    graph.eliminate_dead_code()
    return GraphModule(root, graph)


def _is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


@dataclasses.dataclass
class _Backward:
    """Takes an empty tensor of shape [0, the inputs' sizes...], then `arguments`, then the outputs' gradients."""

    graph: GraphModule
    serves: list[int]  # The primals that may need a gradient.
    arguments: list[Any]  # Places among the values: the primals, and then the forward's results.
    receivers: list[int]  # The primal that each result is the gradient of.
    sources: list[int]  # For each result, a bit for each output's gradient that it depends on.
    package: int = 0


def _tangents_behind(graph: Graph, results: Iterable[Node]) -> list[int]:
    """For each result, a bit for each tangent that it depends on. The 63rd tangent and all later ones share one."""
    bits = {node: 1 << min(i, 62) for i, node in enumerate(filter(_is_tangent, graph.nodes))}
    for node in graph.nodes:
        for used in node.all_input_nodes:
            bits[node] = bits.get(node, 0) | bits.get(used, 0)
    return [bits.get(result, 0) for result in results]


def _size_carrier(like: torch.Tensor, sizes: Sequence[int | torch.SymInt]) -> torch.Tensor:
    """A package takes no numbers, so sizes travel as the shape [0, sizes...] of a tensor without elements."""
    with getattr(like, "fake_mode", contextlib.nullcontext()):
        return like.new_empty_strided([0, *sizes], [0] * (len(sizes) + 1), dtype=torch.uint8)


def _as_tensor(graph: Graph, saved: Node, device: torch.device) -> Node:
    """A saved tensor, or a carrier of a saved size."""
    if _is_tensor(saved):
        return saved
    with graph.inserting_before(graph.output_node()):
        options = {"dtype": torch.uint8, "device": device}
        return graph.call_function(torch.ops.aten.empty_strided.default, ([0, saved], [0, 0]), options)


def _take_only_tensors(graph: Graph, input_sizes: torch.Tensor) -> None:
    """Makes a backward compute its sizes from the shapes of its arguments. The carrier of the inputs' sizes becomes
    the first of those, and unused ones are dropped."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    for node in _placeholders(graph):
        if not node.users and not _is_tangent(node):
            graph.erase_node(node)
    with graph.inserting_before(next(iter(graph.nodes))):
        graph.placeholder("input_sizes").meta["val"] = input_sizes

    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        known: dict[sympy.Symbol, torch.fx.Proxy] = {}
        for node in filter(_is_tensor, _placeholders(graph)):
            for dim, size in enumerate(map(_expression, node.meta["val"].shape)):
                if size.is_Symbol and size not in known:
                    known[size] = torch.fx.Proxy(graph.call_function(torch.ops.aten.sym_size.int, (node, dim)), tracer)

        for node in itertools.filterfalse(_is_tensor, _placeholders(graph)):
            users, expression = list(node.users), node.meta["val"].node.expr
            if expression.free_symbols <= known.keys():
                number = sympy_interp(PythonReferenceAnalysis, known, expression)
                _replace_argument(users, node, getattr(number, "node", number))
                graph.erase_node(node)
            else:  # It depends on data, as the length of x[mask] does, so it comes in a carrier of its own.
                node.meta["val"] = _size_carrier(input_sizes, [node.meta["val"]])
                _replace_argument(users, node, graph.call_function(torch.ops.aten.sym_size.int, (node, 1)))


def _replace_argument(users: Iterable[Node], old: Node, new: Node | float) -> None:
    """Unlike Node.replace_input_with, it also takes a plain number."""
    for user in users:
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda each: new if each is old else each)


def _backward_for(trace: _Trace, serves: list[int], sizes: Sequence[int | torch.SymInt]) -> _Backward:
    """The part of the trace's backward that `serves` need. Its arguments are still the names of saved values."""
    graph = copy.deepcopy(trace.backward.graph)
    _drop_copies(graph, ())
    results = _results(graph)
    receivers = [i for i in serves if results[i] is not None]
    gradients = [results[i] for i in receivers]
    sources = _tangents_behind(graph, gradients)
    graph.output_node().args = (_in_own_memory(graph, gradients),)
    # The partitioner leaves unused copies of the forward's random operators here, which would advance the generator.
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)

    _take_only_tensors(graph, _size_carrier(trace.primals[0], sizes))
    arguments = [node.name for node in _placeholders(graph)[1:] if not _is_tangent(node)]
    return _Backward(_finish(trace.backward, graph, _results(graph)), serves, arguments, receivers, sources)


class _Program:
    """A forward and its backwards, for some modes and shapes. The forward returns the outputs, the new values of the
    `updated` buffers, and then whatever else the backwards take."""

    def __init__(self, call: _Call, trace: _Trace, training: bool) -> None:
        self.trace, self.fingerprint = trace, trace.fingerprint()
        self.modes: set[bool] = set()  # The values of `training` that it is right for.
        self.sizes = [size for primal in trace.primals[len(call.state) :] for size in primal.shape]
        self.conditions: list[sympy.Basic] = []
        self.package = 0
        self.backwards: list[_Backward] = []  # The cheapest first.
        self.tangent_orders: list[list[int]] = []
        self.updated: list[int] = []
        self.read: list[int] = []  # The primals and outputs that must not change before backward.
        if trace.backward is not None:
            self._make_backwards(call.needs_gradient if training else [])
        self.forward = self._make_forward()

    def _make_backwards(self, usual: list[int]) -> None:
        """One has every gradient. A second has only the `usual` ones, if that spares frozen weights or inputs."""
        complete = _backward_for(self.trace, self.trace.differentiable_primals, self.sizes)
        self.backwards = [complete]
        if 0 < sum(i in usual for i in complete.receivers) < len(complete.receivers):
            self.backwards.insert(0, _backward_for(self.trace, usual, self.sizes))
        tangents = filter(_is_tangent, self.trace.backward.graph.nodes)
        self.tangent_orders = [_dimension_order(_example_of(node.meta["val"], "meta")) for node in tangents]

    def _make_forward(self) -> GraphModule:
        """Also sets `updated` and `read`, and turns the names of the backwards' arguments into places."""
        trace, graph = self.trace, self.trace.forward.graph
        names = [node.name for node in _results(graph)]
        first_saved = trace.output_count + len(trace.buffers)
        _drop_copies(graph, _results(graph)[:first_saved])
        primals, results = _placeholders(graph), _results(graph)
        buffers = zip(trace.buffers, results[trace.output_count : first_saved], strict=True)
        updates = {i: node for i, node in buffers if node is not primals[i]}
        self.updated = list(updates)

        returned = _in_own_memory(graph, [*results[: trace.output_count], *updates.values()])
        places = {node: i for i, node in enumerate([*primals, *returned])}
        owners = {_memory_of(node): i for i, node in enumerate([*primals, *returned[: trace.output_count]])}
        saved = dict(zip(names[first_saved:], results[first_saved:], strict=True))
        read = set()
        for backward in self.backwards:
            nodes = [_as_tensor(graph, saved[name], trace.primals[0].device) for name in backward.arguments]
            backward.arguments = [places.setdefault(node, len(places)) for node in nodes]
            read |= {owners[memory] for memory in map(_memory_of, nodes) if memory in owners}
        self.read = sorted(read)
        return _finish(trace.forward, graph, list(places)[len(primals) :])

    def compile(self, compiler: "_Compiler") -> None:
        self.package = compiler.compile(self.forward)
        for backward in self.backwards:
            backward.package = compiler.compile(backward.graph)
        self.conditions = _conditions(self.trace, self.sizes)  # Inductor adds assumptions of its own.

    def fixed_sizes(self) -> list[int]:
        """Each size of each input, or -1 if it may vary."""
        return [int(size) if size.is_number else -1 for size in map(_expression, self.sizes)]

    def accepts(self, shapes: Iterable[Sequence[int]]) -> bool:
        """Whether inputs of these shapes pass the checks of exported/checks.hpp."""
        sizes = [size for shape in shapes for size in shape]
        if not all(size == fixed or (fixed < 0 < size) for size, fixed in zip(sizes, self.fixed_sizes(), strict=True)):
            return False
        values = dict(zip(self.trace.symbols, sizes, strict=True))
        return all(each.subs({symbol: values[symbol] for symbol in each.free_symbols}) for each in self.conditions)


# ---- 4. The sizes that a program is right for

# SymPy's names, and those of exported/checks.hpp.
_OPERATORS = {
    **{"Add": "+", "Mul": "*", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow", "Max": "max", "Min": "min"},
    **{"FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Mod": "%", "PythonMod": "%"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=", "And": "and", "Or": "or"},
    **{"StrictGreaterThan": ">", "GreaterThan": ">=", "Not": "not", "ToFloat": "", "Identity": ""},
    **{"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc"},
}


def _formula(expression: sympy.Basic, symbols: list[sympy.Symbol | int]) -> str:
    """In prefix notation, with $N for the N-th size. Raises KeyError for an operator that C++ does not know."""
    if expression.is_Symbol:
        return f"${symbols.index(expression)}"
    if not expression.args:
        return repr(float(expression if expression.is_number else bool(expression)))
    operators = [_OPERATORS[type(expression).__name__]] * max(1, len(expression.args) - 1)
    return " ".join(filter(None, [*operators, *(_formula(each, symbols) for each in expression.args)]))


def _conditions(trace: _Trace, sizes: Sequence[int | torch.SymInt]) -> list[sympy.Basic]:
    """What tracing and compiling have assumed of the inputs' sizes, apart from that none is 0 or 1."""
    env = trace.shape_env
    current = {
        symbol: _expression(size)
        for symbol, size in zip(trace.symbols, sizes, strict=True)
        if not isinstance(symbol, int)
    }
    assumed = [sympy.Eq(symbol, value) for symbol, value in current.items() if not value.is_number]
    assumed += [guard.expr.xreplace(current) for guard in env.guards]
    for symbol in (symbol for symbol, value in current.items() if value == symbol):
        lower, upper = env.var_to_range[symbol].lower, env.var_to_range[symbol].upper
        assumed += [symbol >= lower] if lower > 2 else []
        assumed += [symbol <= upper] if upper.is_Integer else []

    conditions = []
    for condition in assumed:
        # Sizes that depend on data are checked by the compiled code.
        if condition.free_symbols and condition.free_symbols <= current.keys():
            try:
                _formula(condition, trace.symbols)
                conditions.append(condition)
            except KeyError:  # C++ cannot check it, so its sizes are fixed at the example's.
                hints = dict(zip(trace.symbols, map(_hint, sizes), strict=True))
                conditions += [sympy.Eq(symbol, hints[symbol]) for symbol in condition.free_symbols]
    return list(dict.fromkeys(conditions))


# ---- 5. Compiling


def _given_arguments(node: Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of an operator's call, with its declaration."""
    for i, declared in enumerate(node.target._schema.arguments):
        if i < len(node.args) or declared.name in node.kwargs:
            yield declared, node.args[i] if i < len(node.args) else node.kwargs[declared.name]


def _can_pass(declared: torch.Argument, given: Any) -> bool:
    """Whether a package can give this argument to ATen."""
    kind = str(declared.type)
    if isinstance(given, list | tuple) and not given:
        return False
    for each in pytree.tree_leaves(given):
        computed = isinstance(each, Node)
        if "Tensor" in kind and not (each is None or (computed and _is_tensor(each))):
            return False
        if computed and not _is_tensor(each) and "SymInt" not in str(declared.real_type) and "int" not in kind:
            return False
        if isinstance(each, complex) or (isinstance(each, float) and not math.isfinite(each)):
            return False
        if isinstance(each, bool) and "number" in kind:
            return False
    return True


def _can_call_aten(node: Node) -> bool:
    """Whether a package can hand this call to ATen as it stands. It cannot pass every kind of argument or result."""
    from torchgen.aoti.fallback_ops import inductor_fallback_ops

    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace == "prims":
        return False
    results = pytree.tree_leaves(node.meta.get("val"))
    # as_strided counts from the start of the storage, where Inductor counts from that of the traced tensor.
    if "as_strided" in node.target.name() or not any(isinstance(each, torch.Tensor) for each in results):
        return False
    declarations = node.target._schema.arguments
    if str(node.target) in inductor_fallback_ops:
        # These have a C function of their own, which takes every number as a double.
        tensors = [each.meta["val"] for each in node.all_input_nodes if _is_tensor(each)]
        if any("number" in str(each.type) for each in declarations) and not all(map(torch.is_floating_point, tensors)):
            return False
    else:
        # The others would be passed an integer default without being told to expect it, and cannot return None.
        omitted = [each for each in declarations if each.kwarg_only and each.name not in node.kwargs]
        if any(type(each.default_value) is int for each in omitted) or any(each is None for each in results):
            return False
    return all(_can_pass(declared, given) for declared, given in _given_arguments(node))


@contextlib.contextmanager
def _left_to_aten(graph: GraphModule) -> Iterator[None]:
    """Makes Inductor's lite mode, which generates no kernels, work in a package: it compiles the few calls that a
    package cannot make."""
    from torch._inductor import graph as lowering
    from torchgen.aoti.fallback_ops import inductor_fallback_ops

    aten, by_default = torch.ops.aten, lowering.should_fallback_by_default
    with (
        mock.patch.object(lowering, "should_fallback_by_default", lambda n: by_default(n) and _can_call_aten(n)),
        mock.patch.object(logging.getLogger("torch._inductor.ir"), "disabled", True),  # It warns of each such call.
        mock.patch.dict(inductor_fallback_ops),
    ):
        # Without their C functions these two keep an integer an integer, as BatchNorm's counter needs.
        inductor_fallback_ops.pop("aten.add.Scalar", None)
        inductor_fallback_ops.pop("aten.mul.Scalar", None)
        for node in graph.graph.nodes:
            takes_number = len(node.args) == 2 and type(node.args[1]) in (int, float) and not node.kwargs
            if takes_number and node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
                node.target = node.target.overloadpacket.Scalar
            if isinstance(node.target, torch._ops.OpOverload) and not _can_call_aten(node):
                node.meta["custom"] = {"compile_with_inductor": {}}
        graph.recompile()
        yield


class _Compiler:
    """Turns graphs into AOTInductor packages."""

    def __init__(self, folder: Path, fuse: bool, overrides: Mapping[str, Any]) -> None:
        self.folder, self.fuse, self.overrides = folder, fuse, overrides
        self.packages: list[Path] = []
        self.loaders: dict[int, Any] = {}  # Kept, since a GPU may still be running a package's kernels.

    def options(self) -> dict[str, Any]:
        from torch._inductor import list_mode_options, list_options

        chosen: dict[str, Any] = {
            "aot_inductor.package": True,
            "aot_inductor.enable_line_tables": False,
            "cpp.dynamic_threads": True,  # A rank has its share of the cores, and not all that this process has.
        }
        if not self.fuse:
            chosen |= list_mode_options("lite")
            chosen |= {"fallback_random": True, "layout_optimization": False, "comprehensive_padding": False}
            chosen |= {"pattern_matcher": False, "size_asserts": False}
            # The code only calls ATen, so optimising it would gain nothing.
            chosen["aot_inductor.compile_wrapper_opt_level"] = "O0"
        known = set(list_options())
        return {name: value for name, value in chosen.items() if name in known} | dict(self.overrides)

    def compile(self, graph: GraphModule) -> int:
        """Returns the number of the new package."""
        from torch._inductor import aot_compile
        from torch._inductor.package import package_aoti

        fakes = [node.meta["val"] for node in _placeholders(graph.graph)]
        with torch.no_grad(), _for_any_batch_size(), contextlib.nullcontext() if self.fuse else _left_to_aten(graph):
            files = aot_compile(graph, tuple(_example_of(each, each.device) for each in fakes), options=self.options())
        self.packages.append(self.folder / f"{len(self.packages)}.pt2")
        # With the sources, since older loaders find a package's metadata by their names.
        package_aoti(str(self.packages[-1]), files)
        return len(self.packages) - 1

    def run(self, package: int, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if package not in self.loaders:
            # As compat/aoti.hpp loads it: single-threaded, with one runner, on the current device.
            self.loaders[package] = torch._C._aoti.AOTIModelPackageLoader(
                str(self.packages[package]), "model", True, 1, -1
            )
        return self.loaders[package].boxed_run(list(arguments))


# ---- 6. Comparing a program with the eager model

_Comparison = tuple[list[torch.Tensor], list[torch.Tensor]]  # The eager tensors, and the compiled ones.


def _difference(call: _Call, compiler: _Compiler, program: _Program, inputs: list[torch.Tensor]) -> str:
    """Runs the model, and the program as C++ will. Says how they differ, if they do."""
    device = call.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    receivers = program.backwards[0].receivers if program.backwards else []
    primals = [primal.requires_grad_(i in receivers) for i, primal in enumerate(call.primals(inputs))]

    start = generator.get_state()
    outputs, buffers = call(primals)
    end = generator.get_state()
    generator.set_state(start)
    results = compiler.run(program.package, [primal.detach() for primal in primals])

    pairs = list(zip([*outputs, *(buffers[i] for i in program.updated)], results, strict=False))
    comparisons = {f"result {i}": ([wanted], [got]) for i, (wanted, got) in enumerate(pairs)}
    if receivers and all(wanted.shape == got.shape for wanted, got in pairs):
        comparisons["the gradient"] = _both_gradients(compiler, program, primals, outputs, results)

    # Generated kernels draw other random numbers than ATen's, so then only shapes can be compared.
    comparable = torch.equal(start, end) or (device.type == "cpu" and not compiler.fuse)
    in_16_bits = call.autocast is not None or any(each.element_size() < 4 for each in primals if each.requires_grad)
    for name, (wanted, got) in comparisons.items():
        if [(each.shape, each.dtype) for each in wanted] != [(each.shape, each.dtype) for each in got]:
            return f"{name} has another shape or type"
        error = _norm(map(_subtract, got, wanted))
        scale = _norm(_widened(each).nan_to_num(0, 0, 0) for each in wanted)
        if comparable and error > (0.1 if in_16_bits else 0.01) * scale + 1e-6:
            return f"{name} is off by {error:.3g}, where its norm is {scale:.3g}"
    return "it draws other random numbers" if comparable and not torch.equal(end, generator.get_state()) else ""


def _both_gradients(
    compiler: _Compiler,
    program: _Program,
    primals: list[torch.Tensor],
    eager_outputs: list[torch.Tensor],
    compiled_results: list[torch.Tensor],
) -> _Comparison:
    """Autograd's and those of the program's first backward, for the same random tangents."""
    backward, device = program.backwards[0], primals[0].device
    outputs = [eager_outputs[i] for i in program.trace.differentiable_outputs]
    noise = torch.Generator(device).manual_seed(0)
    tangents = [
        _in_order(torch.empty_like(output).normal_(generator=noise), order)
        for output, order in zip(outputs, program.tangent_orders, strict=True)
    ]
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    receivers = [primals[i] for i in backward.receivers]
    eager = torch.autograd.grad([outputs[i] for i in live], receivers, [tangents[i] for i in live])

    sizes = [size for primal in primals for size in primal.shape]
    input_sizes = _size_carrier(primals[0], sizes[len(sizes) - len(program.sizes) :])
    values = [*(primal.detach() for primal in primals), *compiled_results]
    compiled = compiler.run(backward.package, [input_sizes, *(values[i] for i in backward.arguments), *tangents])
    return list(eager), compiled


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _subtract(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Equal infinities, as in masks, count as 0, and a NaN as a large number."""
    return torch.where(a == b, 0, _widened(a) - _widened(b)).nan_to_num(1e9)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float(torch.linalg.vector_norm(each)) ** 2 for each in tensors) ** 0.5


# ---- 7. Programs for every mode and shape


@contextlib.contextmanager
def _as_found(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Makes the device the current one, and afterwards restores the generators and the mode of each module."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


class _Builder:
    """Makes the programs that cover the examples and their shorter batches."""

    def __init__(self, call: _Call, compiler: _Compiler, thaw: bool) -> None:
        self.call, self.compiler = call, compiler
        self.programs: list[_Program] = []
        primals = call.primals(call.example)
        candidates = [*(call.parameters if thaw else ()), *range(len(call.state), len(primals))]
        self.differentiable = sorted({*call.needs_gradient, *(i for i in candidates if primals[i].is_floating_point())})

    def build(self, examples: Sequence[list[torch.Tensor]], dynamic: list[set[int]]) -> list[_Program]:
        model, device = self.call.model, self.call.device
        with _as_found(model, device), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            for training in (True, False):
                model.train(training)
                for inputs in examples:
                    if not self.covers(training, [each.shape for each in inputs]):
                        self.add(training, inputs, dynamic)
                if 0 in dynamic[0]:
                    self.cover_short_batches(training, examples, dynamic)
        return self.programs

    def cover_short_batches(
        self, training: bool, examples: Sequence[list[torch.Tensor]], dynamic: list[set[int]]
    ) -> None:
        first = examples[0]
        batched = [0 in dims and len(each) == len(first[0]) for each, dims in zip(first, dynamic, strict=True)]
        missing: list[int] = []
        for size in range(len(first[0]) - 1, 0, -1):
            inputs = [each[:size] if cut else each for each, cut in zip(first, batched, strict=True)]
            if self.covers(training, [each.shape for each in inputs]):
                continue
            # PyTorch picks some kernels by the batch size. A model that fixes the size would need a program for each.
            ours = [each for each in self.programs if training in each.modes]
            if size > 1 and (len(ours) >= len(examples) + 3 or ours[-1].fixed_sizes()[0] >= 0):
                missing.insert(0, size)
            elif self.model_takes(inputs):
                self.add(training, inputs, dynamic)
        if missing:
            sizes = str(missing) if len(missing) < 6 else f"[{missing[0]}, {missing[1]}, ..., {missing[-1]}]"
            _warn(f"the model fixes its batch size, so batches of {sizes} are refused; list any in more_examples")

    def covers(self, training: bool, shapes: Sequence[Sequence[int]]) -> bool:
        return any(training in program.modes and program.accepts(shapes) for program in self.programs)

    def add(self, training: bool, inputs: list[torch.Tensor], dynamic: list[set[int]]) -> None:
        """Traces the model on these inputs, and compiles the trace unless a program has the same one already."""
        mode = "train" if training else "eval"
        with _explained(f"trace the model in {mode} mode", _TRACING_ADVICE, ExportError):
            trace = self.trace(inputs, dynamic)
            fingerprint = trace.fingerprint()
            program = next((each for each in self.programs if each.fingerprint == fingerprint), None)
        if program is None:
            with _explained(f"compile the model in {mode} mode", _COMPILING_ADVICE, _CompileError):
                program = _Program(self.call, trace, training)
                program.compile(self.compiler)
                if difference := _difference(self.call, self.compiler, program, inputs):
                    _warn(f"in {mode} mode, the compiled model differs from the eager one on the example: {difference}")
            self.programs.append(program)
        program.modes.add(training)
        self.check_size_one(program, inputs)

    def trace(self, inputs: list[torch.Tensor], dynamic: list[set[int]]) -> _Trace:
        try:
            return _trace(self.call, inputs, dynamic, self.differentiable, self.compiler.fuse)
        except Exception:
            if self.differentiable == self.call.needs_gradient:
                raise
        # An operator may lack a derivative for a tensor that was never meant to have a gradient.
        trace = _trace(self.call, inputs, dynamic, self.call.needs_gradient, self.compiler.fuse)
        self.differentiable = self.call.needs_gradient
        _warn("only the parameters and inputs that require a gradient now can have one")
        return trace

    def check_size_one(self, program: _Program, inputs: list[torch.Tensor]) -> None:
        """Tracing assumes, without saying so, that no size is 1. Most programs are right there too, so try it."""
        symbols = program.trace.symbols
        sizes = [_expression(size) for size in program.sizes]
        given = dict(zip(symbols, (size for each in inputs for size in each.shape), strict=True))
        free = [symbol for symbol, size in zip(symbols, sizes, strict=True) if size.is_Symbol and size == symbol]
        for ones in (*itertools.combinations(free, 1), *itertools.combinations(free, 2)):
            values = {symbol: 1 if symbol in ones else given[symbol] for symbol in free}
            wanted = iter([int(size.subs(values)) for size in sizes])
            shapes = [[next(wanted) for _ in each.shape] for each in inputs]
            if not program.accepts(shapes):
                continue
            cut = [each[tuple(map(slice, shape))] for each, shape in zip(inputs, shapes, strict=True)]
            try:
                fits = [list(each.shape) for each in cut] == shapes
                right = fits and not _difference(self.call, self.compiler, program, cut)
            except Exception:
                right = False
            if not right:
                program.conditions.append(sympy.Or(*(sympy.Ne(symbol, 1) for symbol in ones)))

    def model_takes(self, inputs: list[torch.Tensor]) -> bool:
        """A model may refuse a short batch, as BatchNorm does a single row."""
        try:
            with torch.no_grad():
                self.call(self.call.primals(inputs))
        except Exception:
            return False
        return True


# ---- 8. The file, which exported/file.hpp describes and reads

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


def _manifest(call: _Call, programs: Sequence[_Program], package_count: int) -> bytes:
    updated = {i for program in programs for i in program.updated}
    size_names = [
        sympy.Symbol(f"{name}.size({dim})")
        for name, each in zip(call.input_names, call.example, strict=True)
        for dim in range(each.dim())
    ]

    def describe_state(i: int, state: _State) -> tuple[Any, ...]:
        # A buffer that is in no state dict and never changes is a constant, which C++ need not list or save.
        kind = "parameter" if state.is_parameter else "buffer" if state.persistent or i in updated else "constant"
        tensor = state.tensor
        return state.names, kind, tensor.requires_grad, tensor.dtype, list(tensor.shape), call.orders[i]

    def describe_program(program: _Program) -> tuple[Any, ...]:
        symbols = program.trace.symbols
        names = {symbol: name for symbol, name in zip(symbols, size_names, strict=True) if not isinstance(symbol, int)}
        return (
            (True in program.modes, False in program.modes, program.fixed_sizes()),
            [_formula(condition, symbols) for condition in program.conditions],
            [_in_words(condition, lambda each: str(each.xreplace(names))) for condition in program.conditions],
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
        )
    )


def _in_words(condition: sympy.Basic, show: Callable[[sympy.Basic], str]) -> str:
    if condition.is_Relational:
        return f"{show(condition.lhs)} {condition.rel_op} {show(condition.rhs)}"
    if type(condition).__name__ == "Or":
        return " or ".join(_in_words(each, show) for each in condition.args)
    return show(condition)


def _write(path: Path, call: _Call, programs: Sequence[_Program], packages: Sequence[Path]) -> None:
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
        file.flush()
        os.fsync(file.fileno())


# ---- Reading a checkpoint, which checkpoint/manifest.hpp describes

_CHECKPOINT_TYPES = {
    b"Float": torch.float32,
    b"Double": torch.float64,
    b"Half": torch.float16,
    b"BFloat16": torch.bfloat16,
    b"Float8_e4m3fn": torch.float8_e4m3fn,
    b"Float8_e5m2": torch.float8_e5m2,
    b"ComplexFloat": torch.complex64,
    b"ComplexDouble": torch.complex128,
    b"Long": torch.int64,
    b"Int": torch.int32,
    b"Short": torch.int16,
    b"Char": torch.int8,
    b"Byte": torch.uint8,
    b"Bool": torch.bool,
}


def _checkpoint_lines(content: bytes) -> Iterator[tuple[list[bytes], str]]:
    """The words of each line of a manifest or an index, and the string that ends it as LENGTH:BYTES, if one does."""
    line, at = re.compile(rb"([^\n:]*?)(?: (\d+):|\n)"), 0
    while at < len(content):
        if not (found := line.match(content, at)):
            raise ValueError("it is cut short or altered")
        end = found.end() + int(found[2] or 0)
        yield found[1].split(), content[found.end() : end].decode(errors="surrogateescape")
        at = end + (found[2] is not None)


def _checkpoint_members(manifest: bytes) -> tuple[str, dict[str, bool]]:
    """The name of rank 0's part, and for each member's name whether its replicas differ."""
    if not (version := re.match(rb"lockstep checkpoint (\d+)\n", manifest)):
        raise ValueError("it is not a lockstep checkpoint")
    if int(version[1]) > 2:
        raise ValueError(f"it has format version {int(version[1])}, and this file reads up to 2")
    lines = list(_checkpoint_lines(manifest))
    if lines[-1][0][:1] != [b"checksum"]:
        raise ValueError("its manifest is cut short")
    member, differ = "", {"": False}
    for words, string in lines:
        if words[0] == b"member":
            member, differ[string] = string, False
        elif words[0] == b"owners":
            differ[member] |= words[1] != b"0"
        elif words[0] == b"part" and version[1] == b"1":
            differ[member] |= words[2] != b"0"
    return f"part-{lines[1][0][1].decode()}-0.zip", differ


def _checkpoint_weights(folder: Path, manifest: bytes, key: str, ema: bool) -> dict[str, torch.Tensor]:
    part, differ = _checkpoint_members(manifest)
    member = max((name for name in differ if f"{key}.".startswith(f"{name}.")), key=len, default="")
    start = f"{list(differ).index(member)}/" if member else ""
    prefix = f"{key}.".removeprefix(f"{member}.")
    if differ[member]:
        warnings.warn(f"the ranks that saved {folder} had different weights; these are rank 0's", stacklevel=3)

    with zipfile.ZipFile(folder / part) as archive:  # It checks each record's CRC.
        root = archive.namelist()[0].partition("/")[0]
        index = list(_checkpoint_lines(archive.read(f"{root}/index")))

        def positions(section: str) -> dict[str, int]:
            wanted = start + section + prefix
            found = ((name, i) for i, (words, name) in enumerate(index) if words[0] in _CHECKPOINT_TYPES)
            return {name.removeprefix(wanted): i for name, i in found if name.startswith(wanted)}

        def tensor(position: int) -> torch.Tensor:
            kind, _, *sizes = index[position][0]
            data, dtype = bytearray(archive.read(f"{root}/data/{position}")), _CHECKPOINT_TYPES[kind]
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            return flat.view([int(size) for size in sizes])

        weights = positions("model/") | positions("buffers/")
        averages = positions("policies/3:Ema/") if ema else {}
        if key and not weights:
            raise ValueError(f"it has no tensor under the key {key!r}")
        if ema and not averages:
            raise ValueError("it holds no averages; the trainer had no Ema, or had not yet taken a step")
        return {name: tensor(position) for name, position in (weights | averages).items()}
