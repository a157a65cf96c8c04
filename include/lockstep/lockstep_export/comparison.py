"""Compares a program's graphs with the eager model, and its packages with its graphs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import compat, graphs
from .call import Call, Returned
from .compat import pytree
from .compiler import Compiler
from .layout import in_order
from .operators import aten, draws_random_numbers, is_random, is_tensor
from .program import Backward, Program

Results = list[tuple[str, torch.Tensor]]  # Outputs, buffers and gradients, by name and on the CPU.
Pass = Callable[[list[torch.Tensor]], Results]  # From the primals.


def graphs_differ(call: Call, program: Program, inputs: list[torch.Tensor]) -> str:
    """Says how the program's graphs differ from the model, if they do."""
    eager = functools.partial(_eager_pass, call, program.trace.differentiable_primals)
    with fixed_randomness(call):
        return passes_differ(call, eager, functools.partial(_program_pass, call, program, _interpreted), inputs)


def packages_differ(call: Call, compiler: Compiler, program: Program, inputs: list[torch.Tensor]) -> str:
    """Says how the program's packages, called as C++ will call them, differ from its graphs, if they do."""
    generator = _generator(call.device)
    start = generator.get_state()

    def compiled(part: Program | Backward, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        return compiler.run(part.package, arguments)

    def interpreted(part: Program | Backward, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        graph = _module_of(part).graph
        draws = [node for node in graph.nodes if node.users and is_tensor(node) and draws_random_numbers(node)]
        if not draws or (not compiler.fuse and call.device.type == "cpu"):
            return _interpreted(part, arguments)
        # Generated kernels draw other numbers than ATen's. Most draws are returned for backward, and can be replayed.
        theirs = compiled(part, arguments)
        drawn = {node: each for node, each in zip(graphs.results_of(graph), theirs, strict=True) if node in draws}
        with torch.random.fork_rng([call.device] if call.device.type == "cuda" else []):
            return _interpreted(part, arguments, drawn) if len(drawn) == len(draws) else theirs

    def from_start(run: Callable[..., list[torch.Tensor]]) -> Pass:
        def one_pass(primals: list[torch.Tensor]) -> Results:
            generator.set_state(start)
            return _program_pass(call, program, run, primals)

        return one_pass

    return passes_differ(call, from_start(interpreted), from_start(compiled), inputs)


def passes_differ(call: Call, reference: Pass, candidate: Pass, inputs: Sequence[torch.Tensor]) -> str:
    primals = call.primals(inputs)
    wanted, got = reference(primals), candidate(primals)
    if not difference(call, wanted, got):
        return ""
    # Rounding may tip a ReLU or a top-k, and BatchNorm may magnify it. These runs show by how much.
    nearby = [reference(_nudged(call, primals, sign * _rounding(call))) for sign in (1, -1)]
    return difference(call, wanted, got, nearby)


def difference(call: Call, reference: Results, got: Results, nearby: Sequence[Results] = ()) -> str:
    """Names the first result that is further off than rounding and the `nearby` results explain, or returns nothing."""
    wanted, others = dict(reference), [dict(each) for each in nearby]
    if unmatched := wanted.keys() ^ dict(got).keys():
        return f"{min(unmatched)} is missing on one side"
    # A gradient that ought to be zero is all rounding, which is in proportion to the other gradients.
    gradients = {name: _size(each) for name, each in reference if name.startswith("the gradient")}
    floors = dict.fromkeys(gradients, max(gradients.values(), default=0) / 100)
    tolerance = 1e-4 + 4 * _rounding(call)
    for name, tensor in got:
        if (tensor.shape, tensor.dtype) != (wanted[name].shape, wanted[name].dtype):
            return f"{name} has another shape or type"
        error, size = _distance(tensor, wanted[name]), _size(wanted[name])
        spread = max((_distance(each[name], wanted[name]) for each in others), default=0)
        if error > tolerance * (size + floors.get(name, 0)) + 5 * spread:
            return f"{name} is off by {error:.3g}, where its norm is {size:.3g}"
    return ""


# ---- Passes


def named(call: Call, returned: Returned) -> Results:
    outputs, buffers = returned
    results = [(f"output {i}", output) for i, output in enumerate(outputs)]
    results += [(f"the buffer {call.names[i]}", buffer) for i, buffer in buffers.items()]
    return [(name, tensor.detach().cpu()) for name, tensor in results]


def _named_gradients(call: Call, primals: list[torch.Tensor], places: list[int], found: dict[int, Any]) -> Results:
    gradients = ((i, torch.zeros_like(primals[i]) if found.get(i) is None else found[i]) for i in places)
    return [(f"the gradient of {call.names[i]}", gradient.detach().to_dense().cpu()) for i, gradient in gradients]


def _noise_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """The same for any layout and device."""
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(tensor)


def _eager_pass(call: Call, differentiable: list[int], primals: list[torch.Tensor]) -> Results:
    primals = [primal.detach().requires_grad_(i in differentiable) for i, primal in enumerate(primals)]
    outputs, buffers = call(primals)
    live = {i: output for i, output in enumerate(outputs) if output.requires_grad}
    found = {}
    if live and differentiable:
        tangents = [_noise_like(output, seed=i) for i, output in live.items()]
        leaves = [primals[i] for i in differentiable]
        gradients = torch.autograd.grad(list(live.values()), leaves, tangents, allow_unused=True)
        found = dict(zip(differentiable, gradients, strict=True))
    return named(call, (outputs, buffers)) + _named_gradients(call, primals, differentiable, found)


def _program_pass(
    call: Call, program: Program, run: Callable[..., list[torch.Tensor]], primals: list[torch.Tensor]
) -> Results:
    """The forward and then each of the backwards."""
    trace = program.trace
    values = [*primals, *run(program, primals)]
    outputs = values[len(primals) :][: trace.output_count]
    updates = dict(zip(program.updated, values[len(primals) + len(outputs) :], strict=False))
    results = named(call, (outputs, {i: updates.get(i, primals[i]) for i in trace.buffers}))

    sizes = [size for primal in primals[len(call.state) :] for size in primal.shape]
    for backward in program.backwards:
        orders = zip(trace.differentiable_outputs, program.tangent_orders, strict=True)
        tangents = [in_order(_noise_like(outputs[i], seed=i), order) for i, order in orders]
        arguments = [graphs.size_carrier(primals[0], sizes), *(values[i] for i in backward.arguments), *tangents]
        found = dict(zip(backward.receivers, run(backward, arguments), strict=True))
        results += _named_gradients(call, primals, backward.serves, found)
    return results if program.backwards else results + _named_gradients(call, primals, trace.differentiable_primals, {})


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A kernel's result may have other strides than tracing foresaw.
        is_view = target in (aten.view.default, compat.UNSAFE_VIEW)
        return super().call_function(aten.reshape.default if is_view else target, args, kwargs)


def _module_of(part: Program | Backward) -> torch.fx.GraphModule:
    return part.forward if isinstance(part, Program) else part.graph


def _interpreted(part: Program | Backward, arguments: list[torch.Tensor], known: Any = None) -> list[torch.Tensor]:
    """Runs the graph, apart from the nodes whose values are `known`."""
    with torch.no_grad():
        return list(_Interpreter(_module_of(part)).run(*arguments, initial_env=known))


# ---- Randomness


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def fixed_randomness(call: Call) -> Iterator[None]:
    """Inside, what an operator draws depends neither on the earlier draws nor on its arguments' layout."""
    generators = [torch.default_generator, _generator(call.device)]

    def draw(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        states = [generator.get_state() for generator in generators]
        try:
            return op(*args, **kwargs)
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def handler(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not is_random(op):
            return op(*args, **kwargs)
        # Attention numbers its draws by position. Other operators fill memory in order.
        if "attention" in op.name() or all(each.is_contiguous() for each in tensors_in(args)):
            return draw(op, args, kwargs)
        in_rows = draw(op, pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, args), kwargs)
        results = draw(op, args, kwargs)
        for result, values in zip(tensors_in(results), tensors_in(in_rows), strict=True):
            result.copy_(values)
        return results

    # cuDNN keeps the state of an RNN's dropout outside the generator.
    has_rnn = any(isinstance(module, torch.nn.RNNBase) for module in call.model.modules())
    with (
        torch.backends.cudnn.flags(enabled=False) if has_rnn else contextlib.nullcontext(),
        compat.Intercepted(handler),
    ):
        yield


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


# ---- Sizes of errors


def _rounding(call: Call) -> float:
    """The relative error of an operator, roughly. A GPU may compute float32 with ten bits."""
    tensors = [*(state.tensor for state in call.state), *call.example]
    types = [call.autocast or torch.float32, *(each.dtype for each in tensors if each.is_floating_point())]
    return max(1e-3 if call.device.type == "cuda" else 2e-6, *(torch.finfo(each).eps for each in types))


def _nudged(call: Call, primals: list[torch.Tensor], amount: float) -> list[torch.Tensor]:
    """With that relative error in each parameter."""
    return [
        in_order(primal * (1 + amount * _noise_like(primal, seed=i)), call.orders[i])
        if i in call.parameters and primal.is_floating_point()
        else primal
        for i, primal in enumerate(primals)
    ]


def _size(tensor: torch.Tensor) -> float:
    return _distance(tensor.nan_to_num(0, 0, 0), tensor.new_zeros(()).expand_as(tensor))


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Equal infinities, as in masks, and two NaNs count as 0. Other shapes or one NaN are far apart."""
    if a.shape != b.shape:
        return math.inf
    errors = a.to(torch.promote_types(a.dtype, torch.float32)) - b.to(torch.promote_types(b.dtype, torch.float32))
    if math.isfinite(distance := float(torch.linalg.vector_norm(errors))):
        return distance
    same = (a == b) | (a.isnan() & b.isnan())
    return float(torch.linalg.vector_norm(errors.abs().double().masked_fill(same, 0).nan_to_num(1e100, 1e100)))
