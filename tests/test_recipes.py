"""Muon beside PyTorch's, losses that disagree, and the examples of the recipes. tests/unit has the rest."""

import copy
import math
import re

import pytest
import torch
from test_fashion_mnist import data  # noqa: F401

SHAPES = {"wide": (6, 16), "tall": (24, 5), "square": (8, 8), "row": (1, 7)}
CHANGED = {"lr": 0.02, "weight_decay": 0.5, "momentum": 0.8, "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 7}


class Matrices(torch.nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in SHAPES.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape, generator=generator)))
            self.register_buffer(f"{name}_gradients", torch.randn((5, *shape), generator=generator))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("variant", "ranks"), [("default", 1), ("match_rms_adamw", 2), ("spectral_unclamped", 1)])
def test_muon_equals_pytorchs(run, tmp_path, variant, ranks):
    start = Matrices()
    torch.jit.script(start).save(tmp_path / "matrices")
    run("tests/recipes", "muon", tmp_path / "matrices", variant, ranks=ranks)
    ours = torch.jit.load(tmp_path / "matrices.stepped")

    theirs = copy.deepcopy(start)
    options = CHANGED | {"eps": 1e-3, "nesterov": variant == "spectral_unclamped", "adjust_lr_fn": variant}
    muon = torch.optim.Muon(theirs.parameters(), **({} if variant == "default" else options))
    for step in range(5):
        for name, matrix in theirs.named_parameters():
            matrix.grad = getattr(start, f"{name}_gradients")[step].clone()
        muon.step()
    for name in SHAPES:
        moved = (getattr(theirs, name) - getattr(start, name)).norm()
        assert (getattr(ours, name) - getattr(theirs, name)).norm() < 0.02 * moved, name


@pytest.mark.parametrize(
    ("method", "fault", "ranks", "backend", "words"),
    [
        ("fit", "none", 2, "shm", "is in the end of the loss"),
        ("fit", "other", 3, "gloo", r"is in world.all_reduce\(\)"),
        ("fit", "more", 2, "gloo", "is in the end of the loss"),
        ("fit", "shape", 2, "shm", r"rows of Float\[1\]"),
        ("evaluate", "none", 3, "shm", r"is in trainer.evaluate\(\)"),
    ],
)
def test_losses_that_communicate_differently_end_the_job(run, method, fault, ranks, backend, words):
    done = run("tests/recipes", method, fault, ranks=ranks, backend=backend, check=False)
    assert done.returncode != 0
    assert re.search(f"ranks disagree.*{words}", done.stderr), done.stderr


def test_ppo_balances_the_pole(run):
    returns = [float(word) for word in re.findall(r"mean return (\S+)", run("examples/ppo", ranks=2).stdout)]
    assert returns[0] < 30
    assert returns[-1] > 120


def contrastive(run, *flags, **options):
    """The losses by epoch, and the probe's accuracy before and after."""
    output = run("examples/contrastive", *flags, **options).stdout
    return [[float(word) for word in re.findall(pattern, output)] for pattern in (r"loss (\S+)", r"probe \w+: (\S+)")]


def test_contrastive_learns_stripes(run, data):  # noqa: F811
    losses, (_, after) = contrastive(run, "--data", data, "--batch=8", ranks=3)
    guessing = math.log(3 * 8)
    assert losses[-1] < losses[0] < guessing / 2
    assert after == pytest.approx(36 / 37, abs=1e-4)


@pytest.mark.ci
def test_contrastive_features_beat_random_ones(run):
    _, (before, after) = contrastive(run, "--epochs=1", ranks=2, timeout=600)
    assert after > before + 0.015
