"""Checks that the forward depends on its tensors alone, and changes nothing but buffers. A trace keeps nothing else."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from . import compat
from .call import Call
from .comparison import Results, difference, fixed_randomness, named, passes_differ, tensors_in
from .errors import ExportError
from .python_state import Watch, snapshot

_STATE_ADVICE = "No Python runs in C++. Keep what changes in a buffer, and draw random numbers with torch."


def set_mode(call: Call, training: bool) -> None:
    """Calls the model's train(). C++ only picks another program, so an override must leave the state alone."""
    names = {_storage_of(state.tensor): state.names[0] for state in call.state}

    def refuse(name: str) -> NoReturn:
        raise ExportError(
            f"lockstep: train({training}) reads or changes {name}, which C++ would not do.\n"
            "Compute that in the forward instead. With loralib, give merge_weights=False."
        )

    def handler(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if name := names.get(_storage_of(tensor)):
                refuse(name)
        return op(*args, **kwargs)

    with compat.Intercepted(handler):
        call.model.train(training)
    for i, state in enumerate(call.state):
        if any(table.get(key) is not state.tensor for table, key in state.slots):
            refuse(call.names[i])
        if training and state.tensor.requires_grad != (i in call.needs_gradient):
            raise ExportError(
                f"lockstep: train() freezes or thaws {call.names[i]}, which C++ would not do.\n"
                "Call train() before you export the model."
            )


def check_modes(call: Call) -> None:
    """A program has the modes that train() or eval() sets, so a mode that was set by hand would be lost."""
    model = call.model
    others = [name for name, module in model.named_modules() if module.training != model.training]
    if not others:
        return
    with fixed_randomness(call), call.attributes_restored():
        as_it_is = _forward(call, call.example)
        set_mode(call, model.training)
        if difference(call, as_it_is, _forward(call, call.example)):
            ours, theirs = ("train", "eval") if model.training else ("eval", "train")
            raise ExportError(
                f"lockstep: the model is in {ours} mode, but {others[0]} is in {theirs} mode, which {ours}() undoes.\n"
                f"To keep it so, override the model's train(). Otherwise call {ours}() before you export the model."
            )


def check_purity(call: Call, inputs: list[torch.Tensor]) -> None:
    """In the model's present mode."""
    smaller = [_halved(each) for each in inputs]
    with fixed_randomness(call), call.attributes_restored():
        first = _forward(call, inputs)
        # Whatever a call on other data leaves behind must not matter. A cache does not, and it fills now.
        _run_before(call, smaller)
        (second, before), (third, after) = _watched(call, inputs), _watched(call, inputs)

    if changed := [path for path in before | after if before.get(path) != after.get(path)]:
        raise ExportError(f"lockstep: each call of the forward changes {changed[0]}.\n{_STATE_ADVICE}")
    if differs := difference(call, first, second + third) or _differs_after_larger_data(call, smaller, inputs):
        raise ExportError(f"lockstep: the forward depends on earlier calls: {differs}.\n{_STATE_ADVICE}")


def check_without_gradients(call: Call, inputs: list[torch.Tensor]) -> None:
    """The model is traced with gradients on, and evaluated with them off."""
    forward, differs = functools.partial(_guarded_pass, call), ""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # It differs only at the padding, where it returns zeros.
    try:
        with contextlib.suppress(Exception), fixed_randomness(call):  # The forward itself may need gradients.
            differs = passes_differ(call, forward, torch.no_grad()(forward), inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    if differs:
        raise ExportError(
            f"lockstep: in eval mode, the forward differs under torch.no_grad(): {differs}.\n"
            "Let it branch on self.training, and not on torch.is_grad_enabled() or requires_grad."
        )


def _halved(tensor: torch.Tensor) -> torch.Tensor:
    """Integers below 2 stay, so that masks and labels such as -100 remain valid. On a GPU, all integers do."""
    if tensor.is_cpu and tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        return tensor - tensor.clamp(min=0) // 2
    return tensor * 0.5 if tensor.is_floating_point() else tensor


def _run_before(call: Call, inputs: list[torch.Tensor]) -> None:
    """Leaves behind what a call leaves, and in eval mode also what training leaves. The model may refuse the inputs."""
    for training in [True] if call.model.training else [True, False]:
        call.model.train(training)
        with contextlib.suppress(Exception):
            call.run(_primals(call, inputs))


def _differs_after_larger_data(call: Call, smaller: list[torch.Tensor], inputs: list[torch.Tensor]) -> str:
    """A running maximum shows only in this order."""
    with contextlib.suppress(Exception), fixed_randomness(call), call.attributes_restored():
        alone = _forward(call, smaller)
        _run_before(call, inputs)
        if call.device.type == "cpu":  # On a GPU, a value out of range would leave the process unable to go on.
            _run_before(call, [each * 4 if each.is_floating_point() else each for each in inputs])
        return difference(call, alone, _forward(call, smaller))
    return ""


def _watched(call: Call, inputs: list[torch.Tensor]) -> tuple[Results, dict[str, Any]]:
    """The results of a call, and the Python state after it."""
    primals = _primals(call, inputs)
    with Watch() as watch:
        returned = call.run(primals)
    if watch.asked:
        raise ExportError(f"lockstep: the forward asks {watch.asked[0]}.\n{_STATE_ADVICE}")
    caches = {}
    for name, tensor, persistent in call.added_tensors():
        if persistent:
            raise ExportError(
                f"lockstep: {name} is None or missing until the forward sets it, so C++ would not have it.\n"
                "Give it a value before you export the model. If it is only a cache, register it with persistent=False."
            )
        caches[f"model.{name}"] = tensor
    return named(call, returned), snapshot(call.model, caches, watch.ran)


def _primals(call: Call, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _as_leaves(call, call.primals(inputs))


def _as_leaves(call: Call, primals: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_with_own_storage(primal).requires_grad_(i in call.needs_gradient) for i, primal in enumerate(primals)]


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under another storage object, so that `_guarded` can tell it from the model's own tensor."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _forward(call: Call, inputs: list[torch.Tensor]) -> Results:
    return _guarded_pass(call, call.primals(inputs))


def _guarded_pass(call: Call, primals: list[torch.Tensor]) -> Results:
    primals = _as_leaves(call, primals)
    with _guarded(call, primals):
        return named(call, call(primals))


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """One object for a tensor, its views, its detach() and its .data."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@contextlib.contextmanager
def _guarded(call: Call, primals: list[torch.Tensor]) -> Iterator[None]:
    """Raises before an operator writes to a parameter, an input, or a tensor in a plain attribute, or reads a
    parameter that the trace would take for a constant. A buffer that is read so is noted."""
    protected = {
        _memory_of(value): f"{prefix}.{name}".lstrip(".") + ".\nRegister it as a buffer."
        for prefix, module in call.model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    for name, primal in zip(call.input_names, primals[len(call.state) :], strict=True):
        protected[_memory_of(primal)] = f"its input {name}.\nLet it change a clone(), and return that if C++ needs it."
    parameters = {i: _memory_of(primals[i]) for i in call.parameters}
    protected |= {memory: f"{call.names[i]}.\nIt may change buffers only." for i, memory in parameters.items()}
    protected.pop(0, None)  # That of every empty tensor.

    def refuse(memory: int) -> NoReturn:
        raise ExportError(f"lockstep: the forward changes {protected[memory]}")

    originals = {_storage_of(state.tensor): state for state in call.state}

    def handler(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for declared, given in compat.given_arguments(op, args, kwargs):
            writes = declared.alias_info and declared.alias_info.is_write
            for tensor in tensors_in(given):
                if writes and _memory_of(tensor) in protected:
                    refuse(_memory_of(tensor))
                if state := originals.get(_storage_of(tensor)):
                    if state.is_parameter or writes:
                        raise ExportError(
                            f"lockstep: the forward keeps its own reference to {state.names[0]}, which C++ would "
                            "never update.\nLet it read the module's attribute in each call."
                        )
                    state.has_alias = True
        return op(*args, **kwargs)

    with compat.Intercepted(handler):
        yield
    for i, memory in parameters.items():
        if memory != 0 and _memory_of(primals[i]) != memory:  # An assignment to .data calls no operator.
            refuse(memory)
