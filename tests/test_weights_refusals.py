"""A file that is foreign, damaged or for another model is named, and changes nothing."""

import pickle
import zipfile

import pytest
import torch
from torch import nn
from weight_files import (
    NET,
    OTHER,
    STATE,
    Trap,
    assert_refused,
    assert_same,
    prefixed,
    rezipped,
    safe,
    saved,
    with_header,
    with_record,
    without,
)

pytest_plugins = ["weight_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def test_a_refused_file_is_named_and_changes_nothing(imports, initial, tmp_path):
    good = saved(STATE)
    misfit = without("view") | {"new": torch.ones(1), "body.0.bias": torch.ones(7)}
    in_a_larger_model = prefixed("model.") | {"loss.weight": torch.ones(2)}
    bomb, deep = [0], {"view": STATE["view"]}
    for _ in range(25):
        bomb, deep = [bomb] * 10, {"a": {"b": deep}}
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    (tmp_path / "training_args.bin").write_bytes(saved({}))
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
        'under "ema", "sd.model"; choose': saved({"sd": in_a_larger_model, "ema": OTHER}),
        'under "sd.model"; choose': (saved({"sd": in_a_larger_model, "ema": without("view")}), {"strict": False}),
        'no tensor under the key "ema", only model.view': (saved({"model": STATE}), {"key": "ema"}),
        "none of the model's names\n  missing: embed.weight": (saved({"w": torch.ones(1)}), {"strict": False}),
        "save model.state_dict()": saved(NET),
        "holds no state dict": saved(Trap(tmp_path / "ran")),
        "torch::jit::load": tmp_path / "script.pt",
        "No such file": tmp_path / "absent",
        "or a .safetensors or .bin file; give a file's path": tmp_path,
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
        "limit of 4000000 pickle instructions; save": with_record("data.pkl", lambda _: b"(" * 4_000_001),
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
