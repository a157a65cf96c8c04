"""This package has every use of PyTorch's private interfaces: here those for tracing.

The compiler's modules are imported where they are used, so that `load_checkpoint` does not depend on them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
import torch.utils.checkpoint
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

pytree = _pytree
TO_COPY = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


# ---- Modules and tensors


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def state_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# ---- Operators


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def declared_arguments(op: Any) -> list[torch.Argument]:
    return op._schema.arguments


def given_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[torch.Argument, Any]]:
    """Each argument of an operator's call, after its declaration."""
    for i, declared in enumerate(declared_arguments(op)):
        if i < len(args) or declared.name in kwargs:
            yield declared, args[i] if i < len(args) else kwargs[declared.name]


class Intercepted(TorchDispatchMode):
    """A context in which `handler(op, args, kwargs)` runs in place of each operator."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handler(op, args, kwargs or {}) if is_operator(op) else op(*args, **kwargs or {})


# ---- Symbolic sizes


class SymbolicSizes:
    """Makes symbols for sizes, and collects what tracing and compiling assume of them."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(duck_shape=False)

    def new(self, name: str, example: int) -> torch.SymInt:
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = LocalSource(name)
        symbol = self.env.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self.env.create_symintnode(symbol, hint=example, source=source)

    def fake_mode(self) -> Any:
        """A context in which new tensors have no data, and may have these sizes."""
        from torch._subclasses import FakeTensorMode

        return FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)

    def guards(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self.env.guards]

    def bounds(self, symbol: sympy.Symbol) -> tuple[sympy.Expr, sympy.Expr]:
        return self.env.var_to_range[symbol].lower, self.env.var_to_range[symbol].upper


def expression(size: int | torch.SymInt) -> sympy.Expr:
    """The size in terms of the symbols that are still free."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def hint(size: int | torch.SymInt) -> int:
    """The size as it is in the example."""
    return size if isinstance(size, int) else size.node.hint or 1


def example_of(fake: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    sizes, strides = [*map(hint, fake.shape)], [*map(hint, fake.stride())]
    return torch.empty_strided(sizes, strides, dtype=fake.dtype, device=device)


def evaluate(formula: sympy.Expr, values: Mapping[sympy.Symbol, Any]) -> Any:
    """Computes with Python's operators, so that proxies for the values record the steps in their graph."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, values, formula)


# ---- Tracing


@contextlib.contextmanager
def as_under_compile() -> Iterator[None]:
    """As under torch.compile, transformers and torch.distributions then leave out their branches on values."""
    with (
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
    ):
        yield


@contextlib.contextmanager
def checkpoints_replaced(context: Callable[[], Any]) -> Iterator[None]:
    """Makes both kinds of torch.utils.checkpoint a plain call inside `context()`, under whatever name it is known."""

    def reentrant(function: Callable[..., Any], _: bool, *args: Any) -> Any:
        with context():
            return function(*args)

    def around_call(*_: Any, **__: Any) -> Iterator[None]:
        with context():
            yield

    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    with (
        mock.patch.object(module.CheckpointFunction, "apply", reentrant),
        mock.patch.object(module, f"{name}_impl" if hasattr(module, f"{name}_impl") else name, around_call),
    ):
        yield


def graph_being_traced() -> Graph | None:
    """None in the run that AOTAutograd makes only to learn the function's results."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


def mark_for_recomputation(node: Node, region: int) -> None:
    """The partitioner keeps what a region passes to one with a greater number."""
    node.meta.update(recompute=torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=region)


def recomputed_region(node: Node) -> int | None:
    return node.meta.get("ac_graph_id")


@contextlib.contextmanager
def tracing_for_any_size() -> Iterator[None]:
    from torch._functorch._aot_autograd import graph_compile

    enabled = torch.backends.mkldnn.enabled
    try:
        # ATen chooses between these libraries by a convolution's batch size, and a trace that saw it choose would hold
        # on one side of that size only. The compiled code still calls ATen, which chooses then.
        torch._C._set_mkldnn_enabled(False)
        with (
            torch.backends.nnpack.flags(enabled=False),
            # This pass expects each size to be an argument of its own, and fails on BatchNorm's n / (n - 1).
            mock.patch.object(graph_compile, "tensorify_python_scalars", lambda *_: None),
        ):
            yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def _rnn_with_dropout() -> Any:
    """PyTorch's decomposition of an RNN loses the dropout between the layers, so it gets them one at a time."""
    from torch._decomp import decompositions

    run_layers = decompositions._rnn_helper

    def layer_by_layer(x: torch.Tensor, hidden: Any, weights: Any, *settings: Any) -> tuple[torch.Tensor, list[Any]]:
        has_biases, layers, dropout, train, bidirectional, batch_first, run_layer = settings
        one_layer, directions = (has_biases, 1, 0.0, train, bidirectional, False, run_layer), 1 + bidirectional
        x, last_states = x.transpose(0, 1) if batch_first else x, []
        for layer in range(layers):
            own = slice(layer * directions, (layer + 1) * directions)
            x, states = run_layers(
                torch.dropout(x, dropout, train) if layer else x, hidden[own], weights[own], *one_layer
            )
            last_states += states
        return x.transpose(0, 1) if batch_first else x, last_states

    return mock.patch.object(decompositions, "_rnn_helper", layer_by_layer)


def inductor_decompositions() -> Mapping[Any, Callable[..., Any]]:
    import torch._inductor.lowering  # noqa: F401  Max pooling's decomposition uses it, and does not import it.
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def forward_and_backward(
    function: Callable[..., Any],
    primals: Sequence[torch.Tensor],
    decompositions: Mapping[Any, Callable[..., Any]],
    edit: Callable[[GraphModule], None],
    min_cut: bool,
) -> tuple[GraphModule, GraphModule | None]:
    """Traces both into one graph, which `edit` may change, and splits it. With `min_cut`, what is cheap is recomputed.

    There is no backward if no output has a gradient.
    """
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition

    class Traced(Exception):
        """Ends AOTAutograd's work once it has shown its graphs."""

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
        edit(joint)
        partition = min_cut_rematerialization_partition if min_cut else default_partition
        raise Traced(*partition(joint, *args, **kwargs))

    def forward_only(graph: GraphModule, _: Any) -> NoReturn:
        raise Traced(graph, None)

    try:
        with tracing_for_any_size(), _rnn_with_dropout():
            aot_function(function, forward_only, partition_fn=split, decompositions=decompositions)(*primals)
    except Traced as traced:
        return traced.args[0], traced.args[1]
    raise AssertionError("AOTAutograd showed no graph")
