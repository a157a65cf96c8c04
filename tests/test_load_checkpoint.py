"""Which weights lockstep_export.load_checkpoint reads. test_resume.py compares it with import_weights."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from exporting import lockstep_export

KEPT = Path(__file__).parent / "checkpoints"


def test_checkpoint_that_was_saved_last_is_read_from_a_folder_without_hidden_files(tmp_path):
    kept = KEPT / "v2"

    def check(name):
        torch.testing.assert_close(*map(lockstep_export.load_checkpoint, (tmp_path, kept / name)), rtol=0, atol=0)

    shutil.copytree(kept / "power", tmp_path / "step-00000001")
    shutil.copytree(kept / "sharded", tmp_path / "step-00000999", ignore=shutil.ignore_patterns("*.lockstep"))
    (tmp_path / "last").symlink_to("step-00000999")
    check("power")
    shutil.copytree(kept / "sharded", tmp_path, dirs_exist_ok=True)
    check("sharded")
    generation = next(tmp_path.glob("part-*")).name.split("-")[1]
    (tmp_path / f"continues-{generation}").touch()
    check("power")


def stored(part, name):
    """A float32 record, found without the reader."""
    with zipfile.ZipFile(part) as archive:
        index = next(each for each in archive.namelist() if each.endswith("/index"))
        names = [line.partition(":")[2] for line in archive.read(index).decode().splitlines()]
        data = archive.read(f"{index.removesuffix('index')}data/{names.index(name)}")
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


@pytest.mark.parametrize("checkpoint", ["v1/diloco", "v2/post-local"])
@pytest.mark.parametrize(("ema", "name"), [(False, "model/0.weight"), (True, "policies/3:Ema/0.weight")])
def test_checkpoint_in_the_middle_of_a_round_gives_the_mean_of_its_ranks(checkpoint, ema, name):
    first, second = (stored(part, name) for part in (KEPT / checkpoint).glob("part-*.zip"))
    assert not first.allclose(second)
    weight = lockstep_export.load_checkpoint(KEPT / checkpoint, ema=ema)["0.weight"]
    torch.testing.assert_close(weight.flatten(), (first + second) / 2, rtol=0, atol=1e-7)


def test_ema_takes_the_weights_of_the_policy_that_the_checkpoint_names(tmp_path):
    kept = KEPT / "v2/sharded"
    shutil.copytree(kept, tmp_path, dirs_exist_ok=True)
    first = next(kept.glob("part-*-0.zip"))
    with zipfile.ZipFile(first) as old, zipfile.ZipFile(tmp_path / first.name, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("/index"):
                position = content.count(b"\n")
                new.writestr(f"{name.removesuffix('index')}data/{position}", "3:Swa/")
                content = content.replace(b"3:Ema/", b"3:Swa/") + b"string 1 6 16:policies/offered\n"
            new.writestr(name, content)
    offered, averages = (lockstep_export.load_checkpoint(folder, ema=True) for folder in (tmp_path, kept))
    torch.testing.assert_close(offered, averages, rtol=0, atol=0)
