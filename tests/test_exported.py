"""lockstep_export.py and ls::Exported. Compiling is slow, so one small model is exported once for most tests."""

import logging
import re
import struct
import sys
import warnings
import zlib
from pathlib import Path
from unittest import mock

import exported_model
import pytest
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "include/lockstep"))
import lockstep_export

PROGRAM = "tests/exported"
CHECKS = "tests/exported_checks"
MAGIC = b"lockstep exported 1\n"
# Precompiling Inductor's headers and probing the compiler cost more than they save on a few tiny graphs.
QUICK = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True}


def export(model, args, path, *more, **options):
    """Any warning of ours, such as that the compiled model differs from the eager one, fails the test."""
    # Once pytest has put a handler on this logger, PyTorch prints every graph for it.
    with warnings.catch_warnings(), mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        warnings.filterwarnings("error", "lockstep")
        lockstep_export.export(model, args, path, *more, inductor_configs=QUICK, **options)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.lockstep"
    tokens, features = exported_model.batch(4, 5, seed=0)
    export(exported_model.model(), (tokens,), path, {"features": features, "scale": 0.5})
    return path


@pytest.fixture
def folder(exported, tmp_path):
    (tmp_path / "model.lockstep").symlink_to(exported)
    return tmp_path


def check_on_two_ranks(run, path, *flags):
    result = run(CHECKS, path, *flags, ranks=2, timeout=300)
    assert len(re.findall(r"test cases: +([1-9]\d*) \| +\1 passed", result.stdout)) == 2
    return result


def test_exported_model_behaves_as_an_eager_one_in_cpp(run, exported):
    result = check_on_two_ranks(run, exported, "--test-suite-exclude=bf16 layer")
    assert result.stderr.count("export it with autocast=torch.bfloat16") == 2


def test_exported_model_trains_as_in_pytorch_and_its_weights_load_there(run, folder):
    shapes = [(4, 5), (3, 8)] * 19 + [(1, 2), (2, 7)]
    batches = [[*exported_model.batch(*shape, seed=i)] for i, shape in enumerate(shapes)]
    batches = [[tokens, features, tokens.roll(1, 1)] for tokens, features in batches]
    torch.save(batches, folder / "batches.pt")
    ours = re.findall(r"^loss (\S+)$", run(PROGRAM, "train", folder, 1e-4, 2e-4, ranks=2).stdout, re.MULTILINE)

    model = exported_model.model()
    theirs = exported_model.train_as_two_ranks(
        model, batches, lambda t, f: model(t, features=f, scale=0.5)["logits"], 1e-4, 2e-4
    )
    assert [float(loss) for loss in ours] == pytest.approx(theirs, abs=1e-5)
    trained = exported_model.model()
    trained.load_state_dict(torch.load(folder / "trained.pt", weights_only=True))
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def with_manifest(data, pattern, replacement):
    """The file as another machine would have written it."""
    (size,) = struct.unpack_from("<Q", data, len(MAGIC))
    start = len(MAGIC) + 12
    manifest, count = re.subn(pattern, replacement, data[start : start + size], count=1)
    assert count == 1
    return MAGIC + struct.pack("<QI", len(manifest), zlib.crc32(manifest)) + manifest + data[start + size :]


BAD_FILES = {
    "empty": (lambda data: b"", "it ends too early"),
    "cut in the manifest": (lambda data: data[:100], "it ends too early"),
    "cut by a byte": (lambda data: data[:-1], "it ends too early"),
    "a bit of code flipped": (lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:], "a checksum is wrong"),
    "a huge length": (lambda data: MAGIC + b"\xff" * 8 + data[len(MAGIC) + 8 :], "it ends too early"),
    "another kind": (lambda data: b"PK\3\4" + data, "not written by lockstep_export.export"),
    "a later format": (lambda data: data.replace(MAGIC, b"lockstep exported 2\n", 1), "a newer format"),
    "another version": (lambda data: with_manifest(data, rb"^\S+", b"5:2.1.0"), "exported with PyTorch 2.1.0, but"),
    "another machine": (lambda data: with_manifest(data, rb" \S+", b" 5:s390x"), "for the processor type s390x"),
    "a newer processor": (
        lambda data: with_manifest(data, rb"^(\S+ \S+ \S+) \S+", rb"\1 7:avx9000"),
        "a processor with avx9000, which this one lacks",
    ),
    "another device": (lambda data: with_manifest(data, b" 3:cpu ", b" 4:cuda "), "for the device cuda, not for cpu"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_exported_file_is_refused_with_its_cause(kind, run, exported, tmp_path):
    spoil, cause = BAD_FILES[kind]
    (tmp_path / "bad").write_bytes(spoil(exported.read_bytes()))
    result = run(PROGRAM, "load", tmp_path / "bad", check=False)
    assert result.returncode == 1
    assert f"cannot load the exported model {tmp_path / 'bad'}: " in result.stderr
    assert cause in result.stderr


class Wrapping(nn.Module):
    """A linear layer, with `function(self, x)` as its forward."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(3, 3)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


def grows_its_buffer(self, x):
    self.seen = torch.cat([self.seen, self.seen])
    return self.linear(x)


def changes_its_parameter(self, x):
    with torch.no_grad():
        self.linear.weight.clamp_(-1, 1)
    return self.linear(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.linear(x) if x.sum() > 0 else x, r"(?s)train mode: GuardOnDataDependent.*torch\.where"),
        (lambda self, x: self.linear(x[:, :2]), r"(?s)cannot trace.*reduction dim.*runs on the example"),
        (lambda self, x: None, "returns no tensor"),
        (grows_its_buffer, "changes the shape or type of the buffer seen"),
        (changes_its_parameter, "the forward changes linear.weight"),
    ],
)
def test_model_that_cannot_be_exported_gets_the_reason_and_loses_nothing(function, message, tmp_path):
    model = Wrapping(function).eval()
    before = dict(model.state_dict(keep_vars=True))
    (tmp_path / "old").write_text("old")
    with pytest.raises(lockstep_export.ExportError, match=message):
        export(model, (torch.ones(2, 3),), tmp_path / "old")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old"}
    assert not model.linear.training
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())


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


@pytest.fixture
def programs(monkeypatch):
    """The programs of an export whose graphs are run by Python and not compiled, which is far quicker."""
    graphs, made = [], []
    monkeypatch.setattr(lockstep_export._Compiler, "compile", lambda _, graph: graphs.append(graph) or len(graphs) - 1)
    monkeypatch.setattr(lockstep_export._Compiler, "run", lambda _, i, arguments: list(graphs[i](*arguments)))
    write = lockstep_export._write
    monkeypatch.setattr(lockstep_export, "_write", lambda *args: made.extend(args[2]) or write(*args))
    return made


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


@pytest.mark.ci
def test_exported_in_bf16_trains_through_master_weights(run, tmp_path):
    model = nn.Linear(3, 2, dtype=torch.bfloat16)
    for weight in model.parameters():
        nn.init.ones_(weight)
    export(model, (torch.ones(1, 3, dtype=torch.bfloat16),), tmp_path / "net", dynamic=False)
    check_on_two_ranks(run, tmp_path / "net", "--test-suite=bf16 layer")


@pytest.mark.ci
def test_exported_with_generated_kernels_and_autocast_as_on_a_gpu(run, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 9))
    calls = [[torch.randint(9, shape)] for shape in [(4, 5), (1, 3), (7, 1)]]
    export(model, calls[0], tmp_path / "model.lockstep", autocast=torch.bfloat16, fuse=True)
    torch.save(calls, tmp_path / "calls.pt")
    run(PROGRAM, "call", tmp_path)

    expected = []
    for (tokens,) in calls:
        with torch.autocast("cpu", torch.bfloat16):
            output = model(tokens).float()
        expected += [output, *torch.autograd.grad(output.square().sum(), model.parameters())]
    for ours, theirs in zip(torch.load(tmp_path / "results.pt"), expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
