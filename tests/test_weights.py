"""Weights to and from real PyTorch, through tests/programs/weights.cpp."""

import argparse
import collections
import json
import os
import pickle
import subprocess
import sys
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
    as_in_pytorch_0,
    cast,
    from_python_2,
    prefixed,
    rezipped,
    safe,
    saved,
    sharded,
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


def assert_refused(results, initial):
    for cause, result in results.items():
        assert result.report.startswith(f"lockstep: cannot import weights from {result.path}: "), cause
        assert cause in result.report
        assert_same(result.state, initial)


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
            flags = options.get("strict", True), options.get("skip_mismatched", False), options.get("ema", False)
            lines.append(" ".join([*words, *(f"{flag:d}" for flag in flags)]) + "\n")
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
        "Python 2": from_python_2({"state_dict": STATE, "seen": 2**40}),
        "Python 2, PyTorch 0": from_python_2(
            collections.OrderedDict((k, as_in_pytorch_0(t)) for k, t in STATE.items())
        ),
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
        "32 levels of nesting": with_header(lambda _: b'{"__metadata__":' + b"[" * 400_000),
        "it has view twice": with_header(lambda header: header.replace(b'"head.weight"', b'"vie\\u0077"')),
        "limit of 33554432 bytes in a header": with_header(lambda header: header + b" " * 2**25),
        "not a JSON object": with_header(lambda header: header[:-1]),
        "not a natural number": with_header(lambda header: header.replace(b"[3,2]", b"[-3,-2]")),
        "shape of view does not fill": with_header(lambda header: header.replace(b"[3,2]", b"[2,2]")),
        "overlap or leave a gap": with_header(lambda header: header.replace(b"[0,8]", b"[8,16]")),
        "goes on after its last tensor": safe(STATE) + b"\0",
        "it is not a checkpoint, so it has no Ema": (good, {"ema": True}),
        "it is a tar archive": bytes(257) + b"ustar" + bytes(250),
    }
    assert_refused(imports(cases), initial)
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


def test_shards_load_as_one_file(imports, tmp_path):
    halves = without("view", "embed.weight"), {name: STATE[name] for name in ("view", "embed.weight")}
    index, *_ = sharded(tmp_path / "safe", *halves)
    edited = index.with_name("edited")
    edited.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n").replace(b"view", b"vie\\u0077"))
    index.write_text(index.read_text().replace('"total_size": 0', '"total_size": 0, "loss": NaN'))
    sharded(tmp_path / "pickled", *(prefixed("model.", half) for half in halves), suffix="bin")
    sharded(tmp_path / "two", prefixed("decoder.", OTHER), *(prefixed("encoder.", half) for half in halves))
    (tmp_path / "whole").mkdir()
    (tmp_path / "whole/model.safetensors").write_bytes(safe(STATE))
    (tmp_path / "whole/pytorch_model.bin").write_bytes(saved(OTHER))
    cases = {name: tmp_path / name for name in ("safe", "pickled", "whole")}
    cases |= {"index": index, "edited": edited, "chosen": (tmp_path / "two", {"key": "encoder"})}
    for name, result in imports(cases).items():
        assert result.report == "missing\nextra\n", name
        assert_same(result.state, STATE)


def test_a_shard_is_never_matched_by_a_guess(imports, initial, tmp_path):
    encoder, decoder = prefixed("encoder."), prefixed("decoder.", {"view": OTHER["view"]})
    lenient = {"strict": False}
    index, _, last = sharded(tmp_path / "t5", encoder, decoder)
    _, _, unnumbered = sharded(tmp_path / "named", encoder, decoder, names=["a.safetensors", "b.safetensors"])
    sharded(tmp_path / "short", encoder, decoder)[2].unlink()
    sharded(tmp_path / "bare", encoder, decoder)[0].unlink()
    sharded(tmp_path / "stale", encoder, decoder)[2].write_bytes(safe({"other": STATE["view"]}))
    sharded(tmp_path / "pointer", encoder, decoder)[2].write_text("version https://git-lfs.github.com/spec/v1")
    cases = {
        'one shard of several, and fits the model only under "decoder"': (last, lenient),
        "one shard of several, and fits": (unnumbered, lenient),
        "one shard of several": (tmp_path / "bare" / last.name, lenient),
        'what is under "encoder"; choose': (index, lenient),
        f"shards that are missing: {last.name}": tmp_path / "short",
        "but no index.json": tmp_path / "bare",
        f"puts decoder.view in {last.name}, which lacks it": tmp_path / "stale",
        f"in the shard {last.name}: it is a Git LFS pointer": tmp_path / "pointer",
        "which is not a file in its folder": b'{"weight_map": {"view": "../t5/x"}}',
        "has no weight_map": b'{"model_type": "t5"}',
        "expected ',' or '}' in line 2": b'{"weight_map": {"a": "x"\n "b": "x"}}',
    }
    assert_refused(imports(cases), initial)
    assert_same(imports({0: (last, lenient | {"key": "decoder"})})[0].state, initial | {"view": OTHER["view"]})


def test_8_bit_floats_do_not_load_without_their_scale(imports, initial, tmp_path):
    quantized = {"body.0.weight": torch.full((3, 4), 448.0).to(torch.float8_e4m3fn)}
    options = {"strict": False, "skip_mismatched": True}
    cases = {
        f"whose scale body.0.{scale} the model lacks": (safe(quantized | {f"body.0.{scale}": torch.ones(1)}), options)
        for scale in ("weight_scale_inv", "weight_scale", "scale_weight", "scale", "weight.scale")
    }
    index, first, _ = sharded(tmp_path / "split", quantized, {"body.0.weight_scale_inv": torch.ones(1)})
    cases |= {"weight_scale_inv": (index, options), "whose scale may be in another shard": (first, options)}
    assert_refused(imports(cases), initial)


def test_mismatched_shapes_can_be_skipped(imports, initial):
    other_head = {"body.0.weight": torch.ones(9, 4), "body.0.bias": torch.ones(9)}
    packed = {"body.0.weight": torch.ones(3, 1, dtype=torch.int32)}
    options = {"skip_mismatched": True}
    results = imports({"head": (saved(STATE | other_head), options), "packed": (saved(STATE | packed), options)})
    assert results["head"].report == "missing\nextra\nmismatched body.0.weight body.0.bias\n"
    assert_same(results["head"].state, STATE | {name: initial[name] for name in other_head})
    assert "body.0.weight (Int in the file, Float in the model)" in results["packed"].report


def test_an_expanded_buffer_takes_values_that_fit_it(imports):
    equal, unequal = torch.tensor([[5.0, 6, 7]] * 2), torch.arange(6.0).view(2, 3)
    results = imports({i: (saved({"positions": t}), {"model": "expanded"}) for i, t in enumerate([equal, unequal])})
    assert_same(results[0].state, {"positions": equal})
    assert "positions (expanded in the model, but not constant" in results[1].report


def test_an_export_follows_links_and_keeps_permissions(run, initial, tmp_path):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / ("n" * 250), tmp_path / "latest.pt"
    link.symlink_to(target.relative_to(tmp_path))
    run(PROGRAM, "export", "expanded", link)
    target.chmod(0o600)
    run(PROGRAM, "export", "net", link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert_same(torch.load(target, weights_only=True), initial)

    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run(PROGRAM, "export", "net", tmp_path / "pipe", check=False).stderr
    assert (tmp_path / "pipe").is_fifo()


def test_a_quota_error_on_closing_keeps_the_old_file(run, tmp_path):
    path = tmp_path / "net.safetensors"
    path.write_text("old")
    result = run(PROGRAM, "export", "net", path, env={"FAIL_CLOSE": ".draft"}, check=False)
    assert result.returncode == 1 and "Disk quota exceeded" in result.stderr
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_the_safetensors_package_loads_an_export(run, imports, initial, tmp_path):
    path = tmp_path / "net.safetensors"
    run(PROGRAM, "export", "net", path)
    safetensors.torch.load_model(net := Net(), path)
    assert_same(net.state_dict(), initial)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt", "head.weight": "embed.weight"}
    assert imports({0: path})[0].report == "missing\nextra\n"


@pytest.fixture
def adapter(run, tmp_path):
    """A folder with base.pt and an adapter that was trained on it, and the adapted model's output for ones."""
    torch.save(nn.ModuleDict({"layer": nn.Linear(4, 3)}).state_dict(), tmp_path / "base.pt")
    return tmp_path, torch.tensor([float(line) for line in run(PROGRAM, "adapter", tmp_path).stdout.split()])


def test_an_adapter_holds_the_trainable_weights_alone(adapter):
    folder, output = adapter
    base, lora = torch.load(folder / "base.pt"), safetensors.torch.load_file(folder / "adapter_model.safetensors")
    down, up = (lora.pop(f"base_model.model.layer.lora_{half}.weight") for half in "AB")
    assert not lora
    weight = base["layer.weight"] + 2 * up @ down
    torch.testing.assert_close(weight.sum(1) + base["layer.bias"], output, atol=1e-4, rtol=1e-4)


@pytest.mark.download
def test_peft_loads_an_adapter(adapter, tmp_path_factory):
    folder, output = adapter
    environment = tmp_path_factory.mktemp("peft")
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", environment], check=True)
    subprocess.run([environment / "bin/python", "-m", "pip", "install", "-q", "peft"], check=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["layer"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    script = """if True:
        import peft, torch
        base = torch.nn.ModuleDict({"layer": torch.nn.Linear(4, 3)})
        base.load_state_dict(torch.load("base.pt"))
        torch.save(peft.PeftModel.from_pretrained(base, ".").layer(torch.ones(4)).detach(), "output.pt")
    """
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([environment / "bin/python", "-c", script], cwd=folder, env=offline, check=True)
    torch.testing.assert_close(torch.load(folder / "output.pt"), output, atol=1e-4, rtol=1e-4)
