"""The export, which goes through these steps:

1. `call` makes the model a pure function of flat tensors, and `purity` checks that it is one.
2. `tracing` has AOTAutograd split that into a forward graph and a backward graph.
3. `program` reshapes the graphs to take and return nothing but tensors.
4. `compiler` turns each graph into an AOTInductor package.
5. `comparison` checks the graphs against the eager model, and the packages against the graphs.
6. `conditions` lists what they assume of the inputs' sizes, for C++ to check.
7. `builder` repeats all this for train and eval mode, and for each shape that no program takes yet.
8. `file` puts the weights, the packages and a manifest into one file.

As in AOTAutograd, a "primal" is an argument of the forward, and a "tangent" is the gradient of one of its outputs.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from . import compat
from .builder import Builder
from .call import Call
from .compiler import Compiler
from .draft import draft_of
from .errors import CompileError
from .file import write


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
        inductor_configs: Inductor's options, as torch.compile takes them, which override those chosen here.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"lockstep: export takes an eager torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"lockstep: args is a tuple of arguments, as in (x,), not a {type(args).__name__}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"lockstep: autocast is torch.bfloat16, torch.float16 or None, not {autocast}")

    call = Call(compat.uncompiled(model), args, kwargs or {}, autocast)
    examples = [call.example, *(call.like_example(more) for more in more_examples)]
    dimensions = _dynamic_dimensions(call, dynamic)
    # On the CPU, ATen's kernels are the faster; but a package cannot call every operator, and then Inductor must.
    choices = [fuse] if fuse is not None else [False, True] if call.device.type == "cpu" else [True]

    with draft_of(path, "lockstep-export-") as draft:
        for choice in choices:
            compiler = Compiler(draft.parent, choice, inductor_configs or {})
            try:
                programs = Builder(call, compiler, thaw).build(examples, dimensions)
                break
            except CompileError:
                if choice == choices[-1]:
                    raise
        write(draft, call, programs, compiler.packages)


def _dynamic_dimensions(call: Call, dynamic: bool | Sequence[Sequence[int]]) -> list[set[int]]:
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
