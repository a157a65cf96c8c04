"""What lockstep_export traces, and how it compares that with the model. Nothing is compiled here."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
from exporting import Wrapping, export, lockstep_export
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

compat, compiler = lockstep_export.compat, lockstep_export.compiler
dropout = nn.functional.dropout


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (torch.ones(2, 3), {}, r"as in \(x,\)"),
        ((1,), {}, "has no tensor"),
        ((torch.ones(2, 3, device="meta"),), {}, "input is on meta, but weight is on cpu"),
        ((torch.ones(2, 3),), {"autocast": torch.float32}, "autocast is"),
        ((torch.ones(2, 3),), {"dynamic": [[2]]}, "a list of dimensions for each of input"),
        ((torch.ones(2, 3),), {"more_examples": [(torch.ones(3),)]}, "each of more_examples"),
    ],
)
def test_nothing_is_exported_for_bad_arguments(args, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        export(nn.Linear(3, 3), args, tmp_path / "net", **options)


def programs_for(programs, *shape):
    return [i for i, program in enumerate(programs) if program.accepts([shape])]


@pytest.mark.parametrize(
    "function",
    [lambda self, x: self.linear(x).squeeze(), lambda self, x: self.linear(x) * (2 if x.size(0) == 1 else 1)],
)
def test_batch_of_one_is_exported_apart_if_the_model_treats_it_apart(function, programs, tmp_path):
    export(Wrapping(function), (torch.randn(4, 3),), tmp_path / "net")
    assert [programs_for(programs, rows, 3) for rows in (1, 2, 100)] == [[1], [0], [0]]
    assert [program.modes for program in programs] == [{True, False}] * 2


def test_short_batches_are_exported_on_both_sides_of_a_branch(programs, tmp_path):
    export(
        Wrapping(lambda self, x: self.linear(x) * (2 if x.size(0) > 3 else 1)), (torch.randn(6, 3),), tmp_path / "net"
    )
    assert [programs_for(programs, rows, 3) for rows in (1, 3, 4, 100)] == [[1], [1], [0], [0]]


def test_several_fixed_shapes_are_exported_into_one_file(programs, tmp_path):
    model = Wrapping(lambda self, x: torch.stack([self.linear(row) for row in x]))
    with pytest.warns(UserWarning, match=r"batches of \[3\] are refused"):
        lockstep_export.export(model, (torch.randn(4, 3),), tmp_path / "net", more_examples=[(torch.randn(2, 3),)])
    assert [programs_for(programs, rows, 3) for rows in (1, 2, 3, 4, 5)] == [[2], [1], [], [0], []]


def test_convolution_is_exported_once_for_every_batch_size_and_keeps_its_layout(programs, tmp_path):
    model = nn.Conv2d(1, 2, 3).to(memory_format=torch.channels_last)
    export(model, (torch.randn(20, 1, 4, 4),), tmp_path / "net")
    assert [programs_for(programs, rows, 1, 4, 4) for rows in (1, 15, 16, 100)] == [[0]] * 4
    assert programs[0].trace.primals[0].stride() == model.weight.stride() == (9, 1, 3, 1)


def test_exported_model_may_sample_from_a_distribution_and_have_a_sparse_embedding(programs, tmp_path):
    model = Wrapping(lambda self, x: torch.distributions.Normal(self.linear(self.table(x)), 1.0).rsample())
    model.table = nn.Embedding(5, 3, sparse=True)
    export(model, (torch.arange(4),), tmp_path / "net")
    assert len(programs[0].backwards[0].receivers) == 3
    assert model.table.sparse


def test_package_never_runs_on_sizes_that_the_model_refuses(programs, monkeypatch, tmp_path):
    """It would print an error. As in transformers, nothing but an index ties the mask's size to the input's."""

    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask[torch.arange(x.size(0))]

    run, rows = compiler.Compiler.run, set()

    def noting(self, package, arguments):
        rows.update([tuple(map(len, arguments[2:]))] if package == 0 else [])
        return run(self, package, arguments)

    monkeypatch.setattr(compiler.Compiler, "run", noting)
    export(Masked(3, 3), (torch.randn(4, 3), torch.ones(4, 1)), tmp_path / "net")
    assert rows == {(4, 4), (1, 4)}
    assert not programs[0].accepts([(4, 3), (1, 1)])


def masked(self, x):
    """Backward needs the number of selected rows, and no tensor that it reads has that size."""
    return self.linear(x)[x[:, 0] > 0].sum()


def test_exported_model_may_index_by_a_mask(programs, tmp_path):
    export(Wrapping(masked), (torch.eye(4, 3),), tmp_path / "net")
    assert [programs_for(programs, rows, 3) for rows in (1, 100)] == [[0], [0]]


def test_exported_backward_draws_no_random_numbers(programs, tmp_path):
    # Backward keeps the input of this dropout, so all that a second draw would need is there.
    model = Wrapping(lambda self, x: (y := self.linear(x)).square() + nn.functional.dropout(y, 0.5, self.training))
    export(model, (torch.randn(4, 3),), tmp_path / "net")
    assert "native_dropout.default" in programs[0].forward.code
    assert not any("native_dropout.default" in backward.graph.code for backward in programs[0].backwards)


def test_example_of_one_row_is_exported_for_any_batch(programs, tmp_path):
    export(nn.Linear(3, 2), (torch.randn(1, 3),), tmp_path / "net")
    assert [programs_for(programs, rows, 3) for rows in (1, 2, 100)] == [[0]] * 3


def test_batch_norm_is_traced_for_generated_kernels_and_any_batch(programs, tmp_path):
    export(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), (torch.randn(4, 3),), tmp_path / "net", fuse=True)
    assert [programs_for(programs, rows, 3) for rows in (1, 2, 5000)] == [[1], [0, 1], [0, 1]]


@pytest.mark.ci
def test_convolution_is_traced_for_generated_kernels_in_a_new_process(run, tmp_path):
    """The other tests have imported parts of Inductor that tracing needs."""
    code = """if True:
        import torch, lockstep_export
        lockstep_export.compiler.Compiler.compile = lambda *_: exit(print("traced"))
        model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.MaxPool2d(2))
        lockstep_export.export(model, (torch.randn(2, 1, 4, 4),), "net", fuse=True)
    """
    path = {"PYTHONPATH": Path(lockstep_export.__file__).parents[1]}
    assert run(sys.executable, "-c", code, env=path, cwd=tmp_path).stdout == "traced\n"


def unless_compiling(plain, compiled):
    return compiled if torch.compiler.is_compiling() else plain


def counts_unless_compiling(self, x):
    self.seen += unless_compiling(1, 0)
    return self.linear(x)


def sets_a_seed(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(123)
        return self.linear(x) + torch.randn_like(x)


TRACED_DIFFERENTLY = {
    "output": (lambda self, x: dropout(self.linear(x), 0.5, self.training) * unless_compiling(1, 3), "train.*output 0"),
    "slightly": (lambda self, x: self.linear(x) * unless_compiling(1, 1.002), "output 0"),
    "rate": (lambda self, x: dropout(self.linear(x), unless_compiling(0.5, 0.1)), "output 0"),
    "in eval only": (lambda self, x: self.linear(x) * unless_compiling(1 if self.training else 3, 1), "eval.*output 0"),
    "in another example": (lambda self, x: self.linear(x) * unless_compiling(len(x) // 4, 1), "output 0"),
    "buffer": (counts_unless_compiling, "the buffer seen"),
    "gradient": (
        lambda self, x: x @ self.linear.weight + unless_compiling(self.linear.bias, self.linear.bias.detach()),
        "the gradient of linear.bias",
    ),
    "seed": (sets_a_seed, "output 0"),
}


@pytest.mark.parametrize("kind", TRACED_DIFFERENTLY)
def test_trace_that_differs_from_the_model_is_refused(kind, programs, tmp_path):
    function, message = TRACED_DIFFERENTLY[kind]
    with pytest.raises(lockstep_export.ExportError, match=f"{message} is off by"):
        export(
            Wrapping(function), (torch.randn(4, 3),), tmp_path / "net", more_examples=[(torch.randn(8, 3),)], fuse=True
        )


def test_package_that_differs_from_its_graph_is_refused(programs, monkeypatch, tmp_path):
    run = compiler.Compiler.run
    monkeypatch.setattr(compiler.Compiler, "run", lambda *args: [each * 2 ** args[1] for each in run(*args)])
    with pytest.raises(lockstep_export.ExportError, match="the compiled code is wrong: the gradient of weight"):
        export(nn.Linear(3, 3), (torch.randn(4, 3),), tmp_path / "net", fuse=False)


@pytest.mark.parametrize("factor", [1, 3])
def test_package_that_draws_its_own_masks_is_compared_under_those(factor, programs, monkeypatch, tmp_path):
    run = compiler.Compiler.run

    def with_other_masks(self, package, arguments):
        torch.rand(3)
        first, *rest = run(self, package, arguments)
        return [first * factor if package == 0 else first, *rest]

    monkeypatch.setattr(compiler.Compiler, "run", with_other_masks)
    model = nn.Sequential(nn.Linear(3, 9), nn.Dropout())
    with pytest.raises(lockstep_export.ExportError, match="output 0") if factor != 1 else contextlib.nullcontext():
        export(model, (torch.randn(4, 3),), tmp_path / "net", fuse=True)


def test_random_model_equals_its_trace_in_any_layout_and_after_an_unused_draw(programs, tmp_path):
    def function(self, x):
        torch.rand(5)
        y = self.linear(x).t()
        return (
            dropout(y, 0.5) + torch.randn_like(y) + torch.empty_like(y).bernoulli_(0.3) + torch.empty_like(y).uniform_()
        )

    export(Wrapping(function), (torch.randn(4, 3),), tmp_path / "net", fuse=True)
    assert len(programs) == 1


def test_rnn_keeps_the_dropout_between_its_layers(programs, tmp_path):
    model = nn.GRU(3, 2, num_layers=2, dropout=0.5, batch_first=True, bidirectional=True)
    export(model, (torch.randn(4, 2, 3),), tmp_path / "net", dynamic=False)
    assert ["native_dropout" in program.forward.code for program in programs] == [True, False]


def test_model_that_magnifies_rounding_is_not_refused(programs, tmp_path):
    def function(self, x):
        return (self.linear(x) * unless_compiling(1, 1 + 2e-7) * 1e5).sin()

    export(Wrapping(function), (torch.randn(4, 3),), tmp_path / "net", dynamic=False)
    assert len(programs) == 1


CHECKPOINTS = {
    "plain": lambda blocks, x: checkpoint(
        blocks[1], checkpoint(blocks[0], x, use_reentrant=False), use_reentrant=False
    ),
    "reentrant": lambda blocks, x: checkpoint_sequential(nn.Sequential(*blocks, nn.Identity()), 3, x, True),
}


@pytest.mark.parametrize(("kind", "fuse"), [("plain", False), ("plain", True), ("reentrant", False)])
def test_checkpointed_blocks_keep_only_their_inputs_and_masks(kind, fuse, programs, tmp_path):
    model = Wrapping(lambda self, x: CHECKPOINTS[kind](self.blocks, x))
    model.blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(3, 50), nn.GELU(), nn.Dropout(), nn.Linear(50, 3)) for _ in range(2)
    )
    export(model, (torch.randn(7, 3),), tmp_path / "net", dynamic=False, fuse=fuse)
    primals = [*(compat.example_of(each, "cpu") for each in programs[0].trace.primals)]
    kept = [(*each.shape, each.dtype) for each in programs[0].forward(*primals)[1:] if len(each) == 7]
    assert sorted(kept) == [(7, 3, torch.float32), (7, 50, torch.bool), (7, 50, torch.bool)]


def test_calls_through_the_dispatcher_name_no_gpu():
    calls = '[{"as_device": {"type": "cuda", "index": 10}}, {"as_int": 1, "index": 0}]'
    assert compat.inductor.without_device_indices(calls) == calls.replace("10", "null")


def test_only_compat_uses_pytorchs_private_interfaces():
    files = list(Path(lockstep_export.__file__).parent.glob("*.py"))
    private = re.compile(r"(?<!self)(?<!sys)\._[a-zA-Z]|import _|\.node\.")
    assert len(files) > 10
    assert [path.name for path in files if private.search(path.read_text())] == []
