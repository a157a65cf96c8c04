"""Weights that are split over several files load as one, and never by a guess."""

import torch
from weight_files import (
    OTHER,
    STATE,
    assert_refused,
    assert_same,
    prefixed,
    safe,
    saved,
    sharded,
    without,
)

pytest_plugins = ["weight_fixtures"]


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
    (tmp_path / "fold-2-of-5.pt").write_bytes(saved({"model": STATE}))
    cases = {name: tmp_path / name for name in ("safe", "pickled", "whole", "fold-2-of-5.pt")}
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
