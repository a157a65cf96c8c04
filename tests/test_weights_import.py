"""Files as real PyTorch and safetensors save them load into a C++ model."""

import argparse
import collections
import itertools
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from exporting import lockstep_export
from torch import nn
from weight_files import (
    NET,
    OTHER,
    PROGRAM,
    STATE,
    Net,
    Trap,
    as_in_pytorch_0,
    assert_same,
    cast,
    from_python_2,
    prefixed,
    rezipped,
    safe,
    saved,
    scripted,
    trained,
    with_header,
    without,
)

pytest_plugins = ["weight_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def test_files_as_people_save_them(imports, exported_net, initial, tmp_path, monkeypatch):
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
    renamed = {name.replace("body", "trunk"): t for name, t in STATE.items()} | {"mask": torch.ones(2)}
    counter = "body.1.num_batches_tracked"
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
        "renamed": (saved({"sd": renamed, "other": STATE}), {"key": "sd", "rename": True}),
        "a vector for a scalar": saved(STATE | {counter: STATE[counter].view(1)}),
        "averaged": saved({name: (t + t) / 2 for name, t in STATE.items()}),
        "a halved counter": safe(STATE | {counter: STATE[counter].half()}),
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
        "our own": exported_net,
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


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_and_spectral_norm_load_under_either_spelling(imports, tmp_path):
    def normed(utils):
        return nn.Sequential(
            utils.weight_norm(nn.Linear(3, 4)),
            utils.spectral_norm(nn.Linear(4, 5)),
            utils.weight_norm(nn.Linear(5, 2), "bias"),
        ).eval()

    cases, models = {}, {}
    for index, (source, target) in enumerate(itertools.permutations([nn.utils, nn.utils.parametrizations])):
        models[index] = normed(source), normed(target)
        scripted(models[index][1].state_dict()).save(path := tmp_path / f"{index}.pt")
        cases[index] = saved({"generator": prefixed("module.", models[index][0].state_dict())}), {"model": path}
    for index, result in imports(cases).items():
        assert result.report == "missing\nextra\n"
        source, target = models[index]
        target.load_state_dict(result.state)
        torch.testing.assert_close(target(torch.ones(3)), source(torch.ones(3)))


def test_a_tied_tensor_in_safetensors_loads_under_each_of_its_names(imports, tmp_path):
    safetensors.torch.save_model(NET, tied := tmp_path / "tied.safetensors")
    scripted({"weight": torch.zeros(5, 4)}).save(layer := tmp_path / "layer.pt")
    cases = {key: (tied, {"model": layer, "key": key}) for key in ("embed", "head")}
    backbone = safe({"model.weight": STATE["head.weight"]}, metadata={"lm_head.weight": "model.weight"})
    cases |= {"one prefix on all that is stored": (backbone, {"model": layer})}
    for name, result in imports(cases).items():
        assert result.report == "missing\nextra\n", name
        assert_same(result.state, {"weight": STATE["head.weight"]})


def test_a_tied_tensor_in_a_checkpoint_loads_under_each_of_its_names(run, imports, tmp_path):
    run(PROGRAM, "save", folder := tmp_path / "run", ranks=2)
    scripted({"weight": torch.zeros(5, 4)}).save(layer := tmp_path / "layer.pt")
    values = {("embed", False): -2, ("head", False): -2, ("head", True): -1, ("twin.head", False): 7}
    results = imports({(key, ema): (folder, {"model": layer, "key": key, "ema": ema}) for key, ema in values})
    for (key, ema), value in values.items():
        assert results[key, ema].report == "missing\nextra\n"
        for state in (results[key, ema].state, lockstep_export.load_checkpoint(folder, key=key, ema=ema)):
            assert_same(state, {"weight": torch.full((5, 4), value)})
    Net().load_state_dict(lockstep_export.load_checkpoint(folder))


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
