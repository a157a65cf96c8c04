"""Compiled models under ls::Exported. Compiling is slow, so one small model is exported once for most tests."""

import re
import signal
import struct
import zipfile
import zlib
from contextlib import nullcontext
from io import BytesIO
from unittest import mock

import exported_model
import pytest
import torch
from exporting import export
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAM = "tests/exported"
CHECKS = "tests/exported_checks"
MAGIC = b"lockstep exported 1\n"


def export_the_small_model(path):
    tokens, features = exported_model.batch(4, 5, seed=0)
    export(exported_model.model(), (tokens,), path, {"features": features, "scale": 0.5})


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.lockstep"
    export_the_small_model(path)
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
    ours = exported_model.losses_and_memory(run(PROGRAM, "train", folder, 1e-4, 2e-4, ranks=2).stdout)[0]

    model = exported_model.model()
    theirs = exported_model.train_as_two_ranks(
        model, batches, lambda t, f: model(t, features=f, scale=0.5)["logits"], 1e-4, 2e-4
    )
    assert ours == pytest.approx(theirs, abs=1e-5)
    trained = exported_model.model()
    trained.load_state_dict(torch.load(folder / "trained.pt", weights_only=True))
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def test_killed_process_leaves_nothing_of_an_exported_model(run, exported, tmp_path):
    result = run(PROGRAM, "die", exported, env={"TMPDIR": tmp_path}, check=False)
    assert result.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_exported_code_is_loaded_once_however_often_its_file_is(run, exported):
    # The file holds several libraries, and thirty copies of the least would be more than all of it.
    assert int(run(PROGRAM, "reload", exported).stdout) * 1024 < 2 * exported.stat().st_size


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


@pytest.mark.ci
def test_exported_by_the_first_release_still_trains(run, tmp_path):
    """Its packages never call the host, and its manifest ends before the lists of casts."""
    path = tmp_path / "model.lockstep"
    with mock.patch("lockstep_export.compat.inductor.calls_to_the_host", nullcontext):
        export_the_small_model(path)
    path.write_bytes(with_manifest(path.read_bytes(), rb"[1-9] (0 )+$", b""))
    check_on_two_ranks(run, path, "--test-suite-exclude=bf16 layer")


@pytest.mark.ci
def test_exported_in_bf16_trains_through_master_weights(run, tmp_path):
    model = nn.Linear(3, 2, dtype=torch.bfloat16)
    for weight in model.parameters():
        nn.init.ones_(weight)
    export(model, (torch.ones(1, 3, dtype=torch.bfloat16),), tmp_path / "net", dynamic=False)
    check_on_two_ranks(run, tmp_path / "net", "--test-suite=bf16 layer")


def check_calls(run, folder, model, calls, tolerance, autocast=None):
    """Compares the outputs and gradients in C++, on two threads, with the model's."""
    torch.save(calls, folder / "calls.pt")
    run(PROGRAM, "call", folder, env={"OMP_NUM_THREADS": 2})
    expected = []
    for inputs in calls:
        with torch.autocast("cpu", autocast, autocast is not None):
            output = model(*inputs).float()
        expected += [output, *torch.autograd.grad(output.square().sum(), model.parameters())]
    for ours, theirs in zip(torch.load(folder / "results.pt"), expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.ci
def test_generated_kernels_under_autocast_take_any_size_and_refuse_a_bad_token(run, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 9))
    calls = [[torch.randint(9, shape)] for shape in [(4, 5), (1, 3), (7, 1), (900, 40)]]
    export(model, calls[0], tmp_path / "model.lockstep", autocast=torch.bfloat16, fuse=True)
    check_calls(run, tmp_path, model, calls, 0.03, torch.bfloat16)

    for token in (9, -1):
        torch.save([[calls[0][0].index_fill(1, torch.tensor(4), token)]], tmp_path / "calls.pt")
        result = run(PROGRAM, "call", tmp_path, env={"OMP_NUM_THREADS": 2}, check=False)
        assert result.returncode == 1
        assert re.search(r"lockstep: \S+model.lockstep: .*index out of bounds", result.stderr)


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten())
        self.rows = nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x):
        shuffled = self.images(x)[:, torch.randperm(8, device=x.device).sort().values]
        return checkpoint(self.rows, shuffled, use_reentrant=False)


@pytest.mark.ci
def test_generated_kernels_for_batch_norm_take_any_batch_and_name_no_device(run, tmp_path):
    torch.manual_seed(0)
    model, calls = Normalized(), [[torch.randn(rows, 1, 4, 4)] for rows in (6, 3, 5000)]
    export(model, calls[0], tmp_path / "model.lockstep", fuse=True)
    check_calls(run, tmp_path, model, calls, 1e-3)

    # On a GPU, the index that randperm gets would be that of the GPU that exported.
    devices = re.findall(r"_randperm\(8L, \S+ \S+ \S+ (-?\d+),", sources_in(tmp_path / "model.lockstep"))
    assert set(devices) == {"-1"}


class Checkpointed(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x

    def train(self, mode=True):
        return self  # So there is one program to compile.


@pytest.mark.ci
def test_generated_kernels_hold_one_checkpointed_block_at_a_time(run, tmp_path):
    model = Checkpointed(nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)) for _ in range(8))
    export(model, (torch.randn(4, 32, requires_grad=True),), tmp_path / "model.lockstep", fuse=True)

    def peak_kilobytes(rows):
        torch.save([[torch.randn(rows, 32)]], tmp_path / "calls.pt")
        status = run(PROGRAM, "call", tmp_path, env={"MALLOC_MMAP_THRESHOLD_": 65536}).stdout
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    # Each block has two activations of 2 kB a row, so all of them would be 32 kB.
    assert 4 * 8192 < peak_kilobytes(8192) - peak_kilobytes(4) < 12 * 8192


class Tower(nn.Sequential):
    def __init__(self, layers, width):
        super().__init__(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)))

    def train(self, mode=True):
        return self  # So there is one program to compile.


@pytest.mark.ci
@pytest.mark.parametrize(("fuse", "autocast"), [(False, None), (None, torch.bfloat16), (True, torch.bfloat16)])
def test_weights_and_gradients_come_and_go_inside_the_compiled_graphs(run, tmp_path, fuse, autocast):
    torch.manual_seed(0)
    layers, width = 8, 2048
    weight_bytes = 4 * layers * width**2
    batches = [[torch.randn(2, width), torch.randint(width, (2,))] for _ in range(12)]
    export(
        Tower(layers, width), batches[0][:1], tmp_path / "model.lockstep", dynamic=False, fuse=fuse, autocast=autocast
    )
    torch.save(batches, tmp_path / "batches.pt")

    def train(policy, backend):
        env = {"MALLOC_MMAP_THRESHOLD_": 65536}
        done = run(PROGRAM, "train", tmp_path, 1e-4, 2e-4, policy, ranks=4, backend=backend, env=env, timeout=300)
        losses, start, peak = exported_model.losses_and_memory(done.stdout)
        return losses, (peak - start - 150e6) / weight_bytes

    plain, _ = train("SyncEvery", "shm")
    sharded, sharded_growth = train("Sharded", "gloo")
    pieces, growth = train("FullySharded", "shm")
    assert len(plain) == 3
    assert sharded == pytest.approx(plain, rel=1e-3) and pieces == pytest.approx(plain, rel=1e-3)
    # Less code and what is in transit, a rank's shards of the gradient and the state are 3/4 of the weights. With its
    # piece of those they are 1. A whole gradient or whole weights would add 1, and autocast's copies of all 1/2.
    assert sharded_growth < 1.75 + bool(autocast) / 2
    assert growth < 1


def sources_in(path):
    """The C++ of the file's packages."""
    data, sources = BytesIO(path.read_bytes()[len(MAGIC) :]), ""
    while header := data.read(12):
        record = BytesIO(data.read(struct.unpack("<QI", header)[0]))
        if zipfile.is_zipfile(record):
            package = zipfile.ZipFile(record)
            sources += "".join(package.read(name).decode() for name in package.namelist() if name.endswith(".cpp"))
    return sources


@pytest.mark.ci
def test_exported_in_float16_does_not_train_without_loss_scaling(run, tmp_path):
    model, x = nn.Linear(3, 2), torch.ones(2, 3)
    export(model, (x,), tmp_path / "model.lockstep", autocast=torch.float16, dynamic=False)
    torch.save([[x]], tmp_path / "calls.pt")
    assert "train it under Autocast<torch::kFloat16>" in run(PROGRAM, "call", tmp_path, check=False).stderr
