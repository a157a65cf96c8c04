"""PyTorch, safetensors and peft load what lockstep exports, and a failed export loses nothing."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn
from weight_files import (
    PROGRAM,
    Net,
    assert_same,
    scripted,
)

pytest_plugins = ["weight_fixtures"]


def test_pytorch_loads_an_export(exported_net, initial):
    Net().load_state_dict(initial)
    assert initial["view"].tolist() == [[1002, 2002], [1003, 2003], [1004, 2004]]
    assert initial["head.weight"].data_ptr() == initial["embed.weight"].data_ptr()
    assert exported_net.stat().st_size < 10_000  # The view's storage is 4 MB.
    assert zipfile.ZipFile(exported_net).testzip() is None
    assert_same(torch.load(exported_net, weights_only=True, mmap=True), initial)


def test_a_failed_export_keeps_the_old_file(run, tmp_path):
    path = tmp_path / "net.pt"
    path.write_text("old")
    # OpenMP needs 1,024 bytes for its file in /dev/shm. An empty one there crashes the next process with this id.
    result = run(PROGRAM, "export", "net", path, 2000, check=False)
    assert result.returncode == 1
    assert f"cannot export weights to {path}" in result.stderr and "File too large" in result.stderr
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_empty_holder_is_refused(run, tmp_path):
    assert "empty handle" in run(PROGRAM, "export", "empty", tmp_path / "net.pt", check=False).stderr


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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tied_tensor_is_stored_under_the_name_that_transformers_reads(run, tmp_path):
    ties = [  # The last name of each is the one.
        ["lm_head.weight", "transformer.wte.weight"],
        ["embed_out.weight", "gpt_neox.embed_in.weight"],
        ["cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"],
        ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "shared.weight"],
    ]
    tensors = torch.randn(len(ties), 2).unbind()
    state = {name: tensor for names, tensor in zip(ties, tensors, strict=True) for name in names}
    scripted(state).save(tmp_path / "model.pt")
    run(PROGRAM, "export", tmp_path / "model.pt", tmp_path / "model.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same(stored, {names[-1]: state[names[-1]] for names in ties})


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


def test_an_export_does_not_depend_on_the_locale(run, tmp_path):
    run(PROGRAM, "export", "wide", tmp_path / "wide.safetensors")  # The program writes 34 as 3,4.
    assert safetensors.torch.load_file(tmp_path / "wide.safetensors")["weight"].shape == (34, 12)
