"""Makes programs for every mode and shape."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence

import sympy
import torch

from . import compat
from .call import Call
from .comparison import graphs_differ, packages_differ
from .compiler import Compiler
from .errors import CompileError, ExportError, explained
from .operators import indices_checked_on_the_cpu
from .program import Program
from .purity import check_modes, check_purity, check_without_gradients, set_mode
from .tracing import Trace, trace_call

_RUNNING_ADVICE = "Check that the model runs on the example."
_TRACING_ADVICE = (
    "Check that the forward never branches on a tensor's values: replace such an `if` or .item() by torch.where, or "
    "move it into the C++ loss."
)
_DIFFERING_ADVICE = (
    "Check that the forward computes the same when torch.compiler.is_compiling(), and that it sets no seed and reads "
    "no tensor through NumPy."
)
_COMPILING_ADVICE = "Check that a C++ compiler is installed; then try dynamic=False, or the other value of fuse."


class Builder:
    """Makes the programs that cover the examples and their shorter batches."""

    def __init__(self, call: Call, compiler: Compiler, thaw: bool) -> None:
        self.call, self.compiler = call, compiler
        self.programs: list[Program] = []
        primals = call.primals(call.example)
        candidates = [*(call.parameters if thaw else ()), *range(len(call.state), len(primals))]
        self.differentiable = sorted({*call.needs_gradient, *(i for i in candidates if primals[i].is_floating_point())})

    def build(self, examples: list[list[torch.Tensor]], dynamic: list[set[int]]) -> list[Program]:
        with self.model_left_as_found(), torch.enable_grad(), torch.autocast(self.call.device.type, enabled=False):
            with explained("run the model", _RUNNING_ADVICE, ExportError):
                check_modes(self.call)
            for training in (True, False):
                set_mode(self.call, training)
                self.check_batch_norms()
                self.cover_mode(training, examples, dynamic)
                self.check_aliases()
        return self.programs

    def check_batch_norms(self) -> None:
        for name, module in self.call.model.named_modules():
            if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
                raise ExportError(
                    f"lockstep: {name or 'the model'} is a SyncBatchNorm, but would see only its own rank's batch.\n"
                    "Use BatchNorm if that is enough, or else a norm that needs no batch, such as GroupNorm."
                )

    def check_aliases(self) -> None:
        """A second tensor in a buffer's memory is harmless as long as the buffer stays the same."""
        updated = [self.call.state[i] for program in self.programs for i in program.updated]
        if name := next((state.names[0] for state in updated if state.has_alias), None):
            raise ExportError(
                f"lockstep: the forward changes {name}, and in C++ another tensor in its memory would not follow.\n"
                "Read the buffer through its module's attribute in each call, or make the other a clone()."
            )

    @contextlib.contextmanager
    def model_left_as_found(self) -> Iterator[None]:
        """Makes its device the current one, and afterwards restores the generators, the modes and what is frozen."""
        device = self.call.device
        with (
            self.call.attributes_restored(),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            try:
                yield
            finally:
                for i in self.call.parameters:
                    self.call.state[i].tensor.requires_grad = i in self.call.needs_gradient

    @property
    def mode(self) -> str:
        return "train mode" if self.call.model.training else "eval mode"

    def cover_mode(self, training: bool, examples: list[list[torch.Tensor]], dynamic: list[set[int]]) -> None:
        for inputs in examples:
            with explained(f"run the model in {self.mode}", _RUNNING_ADVICE, ExportError):
                check_purity(self.call, inputs)
            if not training:
                check_without_gradients(self.call, inputs)
        if 0 in dynamic[0] and len(examples[0][0]) == 1:  # A size of 1 would be traced as a constant.
            pairs = zip(examples[0], dynamic, strict=True)
            doubled = [torch.cat([each, each]) if 0 in dims and len(each) == 1 else each for each, dims in pairs]
            examples = [doubled, *examples] if self.model_takes(doubled) else examples
        for inputs in examples:
            if program := self.covering(training, inputs):
                self.check_graphs(program, inputs)
            else:
                self.add(training, inputs, dynamic)
        if 0 in dynamic[0]:
            self.cover_short_batches(training, examples, dynamic)

    def cover_short_batches(
        self, training: bool, examples: Sequence[list[torch.Tensor]], dynamic: list[set[int]]
    ) -> None:
        first = examples[0]
        batched = [0 in dims and len(each) == len(first[0]) for each, dims in zip(first, dynamic, strict=True)]
        missing: list[int] = []
        for size in range(len(first[0]) - 1, 0, -1):
            inputs = [each[:size] if cut else each for each, cut in zip(first, batched, strict=True)]
            if self.covering(training, inputs):
                continue
            # PyTorch picks some kernels by the batch size. A model that fixes the size would need a program for each.
            ours = [each for each in self.programs if training in each.modes]
            if size > 1 and (len(ours) >= len(examples) + 3 or ours[-1].fixed_sizes()[0] >= 0):
                missing.insert(0, size)
            elif self.model_takes(inputs):
                self.add(training, inputs, dynamic)
        if missing:
            sizes = str(missing) if len(missing) < 6 else f"[{missing[0]}, {missing[1]}, ..., {missing[-1]}]"
            warnings.warn(
                f"lockstep: the model fixes its batch size, so batches of {sizes} are refused; see more_examples",
                stacklevel=5,
            )

    def covering(self, training: bool, inputs: list[torch.Tensor]) -> Program | None:
        shapes = [each.shape for each in inputs]
        return next((each for each in self.programs if training in each.modes and each.accepts(shapes)), None)

    def add(self, training: bool, inputs: list[torch.Tensor], dynamic: list[set[int]]) -> None:
        """Traces the model on these inputs, and compiles the trace unless a program has the same one already."""
        with explained(f"trace the model in {self.mode}", _TRACING_ADVICE, ExportError):
            trace = self.trace(inputs, dynamic)
            fingerprint = trace.fingerprint()
            same = (each for each in self.programs if each.fingerprint == fingerprint)
            program = next(same, None) or Program(self.call, trace, training)
        self.check_graphs(program, inputs)
        if program not in self.programs:
            with explained(f"compile the model in {self.mode}", _COMPILING_ADVICE, CompileError):
                program.compile(self.compiler)
                if differs := packages_differ(self.call, self.compiler, program, inputs):
                    raise CompileError(
                        f"lockstep: in {self.mode}, the compiled code is wrong: {differs}.\n{_COMPILING_ADVICE}"
                    )
            self.programs.append(program)
        program.modes.add(training)
        self.check_size_one(program, inputs)

    def trace(self, inputs: list[torch.Tensor], dynamic: list[set[int]]) -> Trace:
        try:
            return trace_call(self.call, inputs, dynamic, self.differentiable, self.compiler.fuse)
        except Exception:
            if self.differentiable == self.call.needs_gradient:
                raise
        # An operator may lack a derivative for a tensor that was never meant to have a gradient. C++ then refuses to
        # thaw it.
        self.differentiable = self.call.needs_gradient
        return trace_call(self.call, inputs, dynamic, self.differentiable, self.compiler.fuse)

    def check_graphs(self, program: Program, inputs: list[torch.Tensor]) -> None:
        with explained(f"run the trace of the model in {self.mode}", _DIFFERING_ADVICE, CompileError):
            if differs := graphs_differ(self.call, program, inputs):
                raise ExportError(
                    f"lockstep: in {self.mode}, the traced model differs from the eager one: {differs}.\n"
                    + _DIFFERING_ADVICE
                )

    def check_size_one(self, program: Program, inputs: list[torch.Tensor]) -> None:
        """Tracing assumes, without saying so, that no size is 1. Most programs are right there too, so try it."""
        symbols = program.trace.symbols
        sizes = [compat.expression(size) for size in program.sizes]
        given = dict(zip(symbols, (size for each in inputs for size in each.shape), strict=True))
        free = [symbol for symbol, size in zip(symbols, sizes, strict=True) if size.is_Symbol and size == symbol]
        for ones in (*itertools.combinations(free, 1), *itertools.combinations(free, 2)):
            values = {symbol: 1 if symbol in ones else given[symbol] for symbol in free}
            wanted = iter([int(size.subs(values)) for size in sizes])
            shapes = [[next(wanted) for _ in each.shape] for each in inputs]
            if not program.accepts(shapes):
                continue
            cut = [each[tuple(map(slice, shape))] for each, shape in zip(inputs, shapes, strict=True)]
            if [list(each.shape) for each in cut] != shapes or not self.is_right(program, cut):
                program.conditions.append(sympy.Or(*(sympy.Ne(symbol, 1) for symbol in ones)))

    def is_right(self, program: Program, inputs: list[torch.Tensor]) -> bool:
        """The model itself may refuse these inputs, so the packages run only if the model and the graphs have."""
        try:
            with indices_checked_on_the_cpu():
                differs = graphs_differ(self.call, program, inputs)
            return not (differs or packages_differ(self.call, self.compiler, program, inputs))
        except Exception:
            return False

    def model_takes(self, inputs: list[torch.Tensor]) -> bool:
        """A model may refuse a short batch, as BatchNorm does a single row."""
        try:
            with torch.no_grad(), indices_checked_on_the_cpu():
                self.call(self.call.primals(inputs))
        except Exception:
            return False
        return True
