"""Weights to and from real PyTorch, through tests/programs/weights.cpp."""

import argparse
import collections
import json
import pickle
import subprocess
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from weight_files import (
    NET,
    OTHER,
    STATE,
    Autoencoder,
    Net,
    Trap,
    cast,
    prefixed,
    rezipped,
    safe,
    saved,
    trained,
    with_header,
    with_record,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
PROGRAM = "tests/weights"


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert torch.equal(tensor, expected[name].to(tensor.dtype)), name


@pytest.fixture(scope="module")
def imports(run, tmp_path_factory):
    """Imports many files in one process. A case is a file's bytes or path, or that and a dict of options."""

    def import_each(cases):
        folder = tmp_path_factory.mktemp("imports")
        paths, lines = [], []
        for i, case in enumerate(cases.values()):
            path, options = case if isinstance(case, tuple) else (case, {})
            if isinstance(path, bytes):
                (folder / f"file {i}").write_bytes(path)
                path = folder / f"file {i}"
            words = [json.dumps(str(word)) for word in (options.get("model", "net"), path, options.get("key", ""))]
            lines.append(f"{' '.join(words)} {options.get('strict', True):d}\n")
            paths.append(path)
        (folder / "list").write_text("".join(lines))
        reports = run(PROGRAM, "import", folder / "list").stdout.split("=====\n")[:-1]
        return {
            name: SimpleNamespace(path=path, report=report, state=torch.load(folder / f"list.{i}", weights_only=True))
            for i, (name, path, report) in enumerate(zip(cases, paths, reports, strict=True))
        }

    return import_each


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.pt"
    run(PROGRAM, "export", "net", path)
    return path


@pytest.fixture(scope="module")
def initial(exported):
    """Net's weights before an import."""
    return torch.load(exported, weights_only=True)


def test_pytorch_loads_an_export(exported, initial):
    Net().load_state_dict(initial)
    assert initial["view"].tolist() == [[1002, 2002], [1003, 2003], [1004, 2004]]
    assert initial["head.weight"].data_ptr() == initial["embed.weight"].data_ptr()
    assert exported.stat().st_size < 10_000  # The view's storage is 4 MB.
    assert zipfile.ZipFile(exported).testzip() is None
    assert_same(torch.load(exported, weights_only=True, mmap=True), initial)


def test_a_failed_export_keeps_the_old_file(run, tmp_path):
    path = tmp_path / "net.pt"
    path.write_text("old")
    result = run(PROGRAM, "export", "net", path, 1000, check=False)
    assert result.returncode == 1
    assert f"cannot export weights to {path}" in result.stderr and "File too large" in result.stderr
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_empty_holder_is_refused(run, tmp_path):
    assert "empty handle" in run(PROGRAM, "export", "empty", tmp_path / "net.pt", check=False).stderr


def test_files_as_people_save_them(imports, exported, initial, tmp_path, monkeypatch):
    optimizer = torch.optim.AdamW(trained(3).parameters())
    optimizer.step()
    loop = {"model": STATE}
    loop["itself"] = loop
    clutter = {
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": argparse.Namespace(lr=1e-3, layers={1, 2}, path=tmp_path, seed=2**70, trap=b"\xff"),
        "best": np.float64(0.5),
        "history": collections.deque([np.arange(3), -1, None]),
        "counts": collections.defaultdict(int, {(1, 2): 3}),
        "rng": torch.get_rng_state(),
        "mask": torch.eye(3).to_sparse(),
        "callback": Trap(tmp_path / "ran"),
    }
    annotated = STATE["view"].clone()
    annotated.note = "has attributes"
    strided = {name: torch.stack([t, t + 1, t], -1)[..., 2] for name, t in STATE.items()}
    strided["view"] = STATE["view"].t().contiguous().t()
    safetensors.torch.save_model(NET, tmp_path / "tied.safetensors")
    assert len(safetensors.torch.load_file(tmp_path / "tied.safetensors")) == len(STATE) - 1
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        no_checksums = saved(STATE)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        from_gpu = saved(STATE)
        assert b"cuda:7" in from_gpu
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        zip64 = rezipped(saved(STATE))

    cases = {
        "plain": saved(STATE),
        "shared_ptr": (saved(STATE), {"model": "pointer"}),
        "parameters": saved(NET.state_dict(keep_vars=True)),
        "attributes": saved(STATE | {"view": annotated}),
        "parallel": saved(nn.DataParallel(NET).state_dict()),
        "compiled and parallel": saved(prefixed("_orig_mod.module.")),
        "wrapped submodule": saved({name.replace("body.", "body._orig_mod."): t for name, t in STATE.items()}),
        "beside an epoch": saved(STATE | {"epoch": 3}),
        "nested": saved({"epoch": 3, "model": prefixed("module."), "optimizer": optimizer.state_dict()}),
        "in a tuple": saved((STATE, optimizer.state_dict(), 7)),
        "in a cycle": saved(loop),
        "by submodule": saved({"view": STATE["view"]} | {name: m.state_dict() for name, m in NET.named_children()}),
        "told apart by shape": saved({"g": STATE, "d": {name: torch.zeros(9) for name in STATE}}),
        "chosen": (saved({"model": OTHER, "ema": STATE}), {"key": "ema"}),
        "submodule": (saved({"sd": prefixed("module.b.") | prefixed("module.a.", OTHER)}), {"key": "sd.module.b"}),
        "strided": saved(strided),
        "from a GPU": from_gpu,
        "legacy": saved({"model": STATE, "epoch": 1}, _use_new_zipfile_serialization=False),
        "no checksums": no_checksums,
        "zip64": zip64,
        "safetensors": safe(STATE, metadata={"format": "pt"}),
        "safetensors, prefixed": safe(prefixed("module.")),
        "safetensors, tied": tmp_path / "tied.safetensors",
        "safetensors, misaligned": with_header(lambda header: header + b" " * (9 - len(header) % 8)),
        "no batch counter": saved(without("body.1.num_batches_tracked")),
        "our own": exported,
    }
    expected = {"our own": initial, "no batch counter": STATE | {"body.1.num_batches_tracked": torch.tensor(0)}}
    for protocol in range(2, 6):
        cases[f"lightning {protocol}"] = saved({"state_dict": prefixed("model."), **clutter}, pickle_protocol=protocol)
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        cases |= {f"{dtype}": saved(cast(dtype)), f"safetensors {dtype}": safe(cast(dtype))}
        expected |= dict.fromkeys([f"{dtype}", f"safetensors {dtype}"], cast(dtype))

    results = imports(cases)
    assert {name: r.report for name, r in results.items()} == dict.fromkeys(cases, "missing\nextra\n")
    for name, result in results.items():
        assert_same(result.state, expected.get(name, STATE))
    assert not (tmp_path / "ran").exists()


def test_lenient_import_returns_the_unmatched_names(imports, initial):
    partial = prefixed("module.", without("view", "body.0.bias") | {"new": torch.ones(1)})
    result = imports({0: (saved({"model": partial, "rng": torch.get_rng_state()}), {"strict": False})})[0]
    assert result.report == "missing body.0.bias view\nextra new\n"
    assert_same(result.state, STATE | {name: initial[name] for name in ("view", "body.0.bias")})


def test_every_type_and_shape_makes_the_round_trip(imports, tmp_path):
    names = "float32 float64 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 complex128 bool"
    names += " int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    state = {name + "_": torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in names.split()}
    state |= {"scalar": torch.tensor(2.5), "nothing": torch.ones(0, 3), "größe": torch.ones(1)}
    model = nn.Sequential(collections.OrderedDict(module=nn.Identity()))  # A true submodule of that name.
    for name, tensor in state.items():
        model.module.register_buffer(name, torch.zeros_like(tensor))
    state = prefixed("module.", state)
    torch.jit.script(model).save(tmp_path / "model.pt")
    result = imports({0: (saved(state), {"model": tmp_path / "model.pt"})})[0]
    assert result.report == "missing\nextra\n"
    assert {name: t.dtype for name, t in result.state.items()} == {name: t.dtype for name, t in state.items()}
    assert_same(result.state, state)


def test_a_refused_file_is_named_and_changes_nothing(imports, initial, tmp_path):
    good = saved(STATE)
    misfit = without("view") | {"new": torch.ones(1), "body.0.bias": torch.ones(7)}
    bomb, deep = [0], {"view": STATE["view"]}
    for _ in range(25):
        bomb, deep = [bomb] * 10, {"a": {"b": deep}}
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    view_strides = b"K\x03K\x02\x86q"
    cases = {
        "missing: view\n  extra: new\n  mismatched: body.0.bias ([7] in the file, [3] in the model)": saved(misfit),
        "model\n  mismatched: body.0.bias": (saved(misfit), {"strict": False}),
        "body.0.bias (Char in the file, Float in": saved(STATE | {"body.0.bias": torch.ones(3, dtype=torch.int8)}),
        "view (not a dense tensor": saved(STATE | {"view": STATE["view"].to_sparse()}),
        "body.0.bias (not a dense tensor": saved(STATE | {"body.0.bias": torch.ones(3)._neg_view()}),
        "head.weight (tied to embed.weight": saved(STATE | {"head.weight": OTHER["head.weight"]}),
        "both view and module.view fit view": saved(STATE | {"module.view": OTHER["view"]}),
        'under "ema", "model"; choose with ImportOptions{.key': saved({"model": STATE, "ema": OTHER}),
        'under "encoder"; choose': saved(prefixed("encoder.") | {"decoder.bias": torch.ones(1)}),
        'no tensor under the key "ema", only model.view': (saved({"model": STATE}), {"key": "ema"}),
        "none of the model's names\n  missing: embed.weight": (saved({"w": torch.ones(1)}), {"strict": False}),
        "save model.state_dict()": saved(NET),
        "holds no state dict": saved(Trap(tmp_path / "ran")),
        "torch::jit::load": tmp_path / "script.pt",
        "No such file": tmp_path / "absent",
        "not a regular file": tmp_path,
        "it is empty": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "neither a file written by torch.save nor": pickle.dumps(Trap(tmp_path / "ran")),
        "compressed": rezipped(good, compression=zipfile.ZIP_DEFLATED),
        "not one written by torch.save": with_record("data.pkl", lambda _: None),
        "big-endian": with_record("byteorder", lambda _: b"big"),
        "the checksum of archive/data/0 is wrong": good.replace(STATE["view"].numpy().tobytes(), bytes(24)),
        "the data of view is missing": with_record("data/0", lambda _: None),
        "strides of embed.weight reach outside": with_record("data/1", lambda data: data[:-1]),
        "strides of view reach outside": with_record("data.pkl", lambda d: d.replace(view_strides, b"K\x04K\x02\x86q")),
        "protocol other than 2 to 5": with_record("data.pkl", lambda _: pickle.dumps([1], protocol=0)),
        "memo has a gap": with_record("data.pkl", lambda _: b"\x80\x02Nr\xff\xff\xff\x7f."),
        "limit of 4000000 pickle instructions": with_record("data.pkl", lambda _: b"(" * 4_000_001),
        "limit of 4000000 nested values": saved(bomb),
        "limit of 32 levels of nesting": saved(deep),
        "limit of 1024 bytes in a name": saved({"x" * 1025: torch.ones(1)}),
        "limit of 64 dimensions": saved({"x": torch.ones([1] * 65)}),
        "limit of 100000 tensors": saved([torch.ones(1)] * 100_001),
        "limit of 400000 JSON objects": with_header(lambda _: b'{"a":' + b"[" * 400_000),
        "limit of 33554432 bytes in a header": with_header(lambda header: header + b" " * 2**25),
        "not a JSON object": with_header(lambda header: header[:-1]),
        "not a natural number": with_header(lambda header: header.replace(b"[3,2]", b"[-3,-2]")),
        "shape of view does not fill": with_header(lambda header: header.replace(b"[3,2]", b"[2,2]")),
        "overlap or leave a gap": with_header(lambda header: header.replace(b"[0,8]", b"[8,16]")),
        "goes on after its last tensor": safe(STATE) + b"\0",
        "#include <nlohmann/json.hpp>": (safe(STATE), {"model": "without-json"}),
    }
    for cause, result in imports(cases).items():
        assert result.report.startswith(f"lockstep: cannot import weights from {result.path}: "), cause
        assert cause in result.report
        assert_same(result.state, initial)
    assert not (tmp_path / "ran").exists()


def test_damage_anywhere_is_refused_or_harmless(imports, initial):
    good = saved(STATE)
    files = (good, safe(STATE), saved(STATE, _use_new_zipfile_serialization=False))
    cuts = {(i, n): data[:n] for i, data in enumerate(files) for n in range(len(data) - 3, 32, -97)}
    flips = {n: good[:n] + bytes([good[n] ^ 16]) + good[n + 1 :] for n in range(0, len(good), 17)}
    for case, result in imports(cuts | flips).items():
        refused = result.report.startswith("lockstep: cannot import")
        assert refused or case in flips, case  # A flip may hit padding or a date.
        assert_same(result.state, initial if refused else STATE)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_torchscript_trains_on_two_ranks_as_in_pytorch(run, tmp_path, backend):
    torch.manual_seed(0)
    model, data = Autoencoder(), torch.randn(5, 2, 2, 3, 4)
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.save(data, tmp_path / "data.pt")
    run(PROGRAM, "train", tmp_path, ranks=2, backend=backend)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in data:
        optimizer.zero_grad()
        model.loss(step).backward()
        optimizer.step()
    weights = torch.load(tmp_path / "weights.0", weights_only=True)
    torch.testing.assert_close(weights, model.state_dict() | {"calls": torch.tensor(10)})
    assert_same(torch.load(tmp_path / "weights.1", weights_only=True), weights)
    assert_same(torch.jit.load(tmp_path / "trained.1").state_dict(), weights)


def test_the_header_leaves_the_json_library_out(compile_command):
    flags = [word for word in compile_command if "pch" not in word and word not in ("-include", "-Xclang")]
    source = "#include <lockstep/weights/weights.hpp>"
    headers = subprocess.run([*flags, "-M", "-x", "c++", "-"], input=source, capture_output=True, text=True, check=True)
    assert "nlohmann/json_fwd.hpp" in headers.stdout and "nlohmann/json.hpp" not in headers.stdout
