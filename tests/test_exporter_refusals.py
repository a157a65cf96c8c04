"""Models that lockstep_export refuses, since they do what a graph would not. Nothing is compiled here."""

import copy
import datetime
import itertools
import logging
import os
import random
import time

import numpy
import pytest
import torch
from exporting import Wrapping, export, lockstep_export
from torch import nn

dropout = nn.functional.dropout


def grows_its_buffer(self, x):
    self.seen = torch.cat([self.seen, self.seen])
    return self.linear(x)


def changes_its_parameter(self, x):
    with torch.no_grad():
        self.linear.weight.clamp_(-1, 1)
    return self.linear(x)


def replaces_its_parameters_data(self, x):
    self.linear.weight.data = self.linear.weight.data.clamp(-1, 1)
    return self.linear(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.linear(x) if x.sum() > 0 else x, r"(?s)train mode: GuardOnDataDependent.*torch\.where"),
        (lambda self, x: self.linear(x[:, :2]), r"(?s)cannot run.*shapes cannot be multiplied.*runs on the example"),
        (lambda self, x: None, "returns no tensor"),
        (grows_its_buffer, "changes the shape or type of the buffer seen"),
        (changes_its_parameter, "the forward changes linear.weight"),
        (lambda self, x: x @ self.linear.weight.data.mul_(2), "the forward changes linear.weight"),
        (replaces_its_parameters_data, "the forward changes linear.weight"),
        (lambda self, x: self.linear(x.relu_()), "the forward changes its input x"),
        (lambda self, x: self.linear(x) + x[0].zero_(), "the forward changes its input x"),
        (lambda self, x: self.linear(x) * self.plain.add_(1), "changes plain.\nRegister it as a buffer"),
    ],
)
def test_model_that_cannot_be_exported_gets_the_reason_and_loses_nothing(function, message, tmp_path):
    model = Wrapping(function).eval()
    before = dict(model.state_dict(keep_vars=True))
    values, x = copy.deepcopy(model.state_dict()), torch.ones(2, 3)
    (tmp_path / "old").write_text("old")
    with pytest.raises(lockstep_export.ExportError, match=message):
        export(model, (x,), tmp_path / "old")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old"}
    assert not model.linear.training
    assert all(tensor is before[name] for name, tensor in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close((model.state_dict(), x, model.plain), (values, torch.ones(2, 3), torch.ones(1)))


def count_in_attribute(self):
    self.calls += 1
    return self.calls / 1e6


def count_in_class(self):
    type(self).all_calls = getattr(type(self), "all_calls", 0) + 1
    return self.all_calls / 1e6


def count_in_global(self):
    global global_calls
    global_calls += 1
    return global_calls / 1e6


def count_in_dict(self):
    self.cache["calls"] = self.cache.get("calls", 0) + 1
    return self.cache["calls"] / 1e6


def closed_over(make, draw):
    state = make()
    return lambda self: draw(state)


global_calls = 0
# Each is a number that is almost never above 0.999999, so no comparison of results would show that it steers.
PYTHON_STATE = {
    "random": (lambda self: random.random(), "asks Python's random"),
    "own random": (closed_over(random.Random, lambda own: own.randrange(2) / 2), "asks Python's random"),
    "numpy": (lambda self: numpy.random.rand(), "changes numpy.random"),
    "own numpy": (closed_over(numpy.random.default_rng, lambda own: own.random()), "changes state in"),
    "new numpy": (lambda self: numpy.random.default_rng().random(), "asks posix.urandom"),
    "urandom": (lambda self: os.urandom(1)[0] / 256, "asks posix.urandom"),
    "clock": (lambda self: time.monotonic() / 1e12, "asks time.monotonic"),
    "date": (lambda self: datetime.datetime.now().year / 1e4, "asks datetime.now"),
    "attribute": (count_in_attribute, "changes model.calls"),
    "dict": (count_in_dict, r"changes model.cache\['calls'\]"),
    "class": (count_in_class, "changes Wrapping.all_calls"),
    "global": (count_in_global, "changes global_calls"),
    "iterator": (closed_over(itertools.count, lambda count: next(count) / 1e6), "changes state in"),
    "cycle": (closed_over(lambda: itertools.cycle([0, 1]), next), "depends on earlier calls"),
}


@pytest.mark.parametrize("kind", PYTHON_STATE)
def test_forward_that_python_state_steers_is_refused(kind, programs, tmp_path):
    number, message = PYTHON_STATE[kind]
    model = Wrapping(lambda self, x: x if number(self) > 0.999999 else self.linear(x))
    with pytest.raises(lockstep_export.ExportError, match=message):
        export(model, (torch.randn(4, 3),), tmp_path / "net")
    assert (model.calls, model.cache) == (0, {})


def test_forward_that_remembers_its_first_input_is_refused(programs, tmp_path):
    model = Wrapping(lambda self, x: self.linear(x) / self.cache.setdefault("scale", x.detach().std()))
    with pytest.raises(lockstep_export.ExportError, match="depends on earlier calls"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")


@pytest.mark.parametrize("x", [torch.arange(12.0).view(4, 3), torch.arange(12).view(4, 3)])
@pytest.mark.parametrize("read_in_training", [True, False])
def test_running_maximum_in_a_plain_attribute_is_refused(x, read_in_training, programs, tmp_path):
    def function(self, x):
        if self.training:
            self.plain = torch.maximum(self.plain, x.detach().max())
        return self.linear(x / (self.plain if self.training == read_in_training else 1))

    with pytest.raises(lockstep_export.ExportError, match="depends on earlier calls"):
        export(Wrapping(function), (x,), tmp_path / "net", dynamic=False)


def test_forward_may_cache_keep_its_last_result_and_log(programs, tmp_path):
    def function(self, x):
        logging.getLogger("model").warning("A log record reads the clock.")
        self.last = dropout(self.linear(x), 0.5) * self.cache.setdefault("ramp", torch.arange(3))
        return self.last

    model = Wrapping(function)
    export(model, (torch.randn(4, 3),), tmp_path / "net")
    assert len(programs) == 1
    assert not model.cache
    assert not hasattr(model, "last")


@pytest.mark.parametrize("reference", [lambda weight: weight, torch.t, torch.detach, lambda weight: weight.data])
def test_parameter_that_is_read_through_a_plain_reference_is_refused(reference, tmp_path):
    model = Wrapping(lambda self, x: self.linear(x) @ self.tied[0])
    model.tied = [reference(model.linear.weight)]
    with pytest.raises(lockstep_export.ExportError, match=r"its own reference to linear\.weight"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")


def test_parameter_with_a_gradient_hook_is_refused(tmp_path):
    model = nn.Linear(3, 3)
    model.bias.register_hook(torch.zeros_like)
    with pytest.raises(lockstep_export.ExportError, match="bias has a hook on its gradient"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@pytest.mark.parametrize(("training", "layer"), [(True, nn.BatchNorm1d(3)), (False, nn.Dropout())])
def test_submodule_in_a_mode_that_would_be_lost_is_refused(training, layer, programs, tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), layer).train(training)
    layer.train(not training)
    with pytest.raises(lockstep_export.ExportError, match=r"but 1 is in \w+ mode"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")
    assert layer.training != training


def test_submodule_may_have_a_mode_that_is_kept_or_changes_nothing(programs, tmp_path):
    model = FrozenNorm(nn.Linear(3, 3), nn.BatchNorm1d(3)).train()
    model[0].eval()
    export(model, (torch.randn(4, 3),), tmp_path / "net")
    assert [(program.modes, program.updated) for program in programs] == [({True, False}, [])]


class Switching(nn.Linear):
    """Its train() calls `switch(self, mode)`."""

    def __init__(self, switch):
        super().__init__(3, 3)
        self.switch, self.spare = switch, torch.ones(3)

    def train(self, mode=True):
        self.switch(self, mode)
        return super().train(mode)


def swaps_its_bias(self, mode):
    self.bias.data, self.spare = self.spare, self.bias.data


@pytest.mark.parametrize(
    ("switch", "message"),
    [
        (lambda self, mode: mode or self.weight.data.add_(1), r"train\(False\) reads or changes weight"),
        (lambda self, mode: setattr(self, "cached", self.bias * 2), "reads or changes bias"),
        (lambda self, mode: setattr(self, "bias", nn.Parameter(self.spare)), "reads or changes bias"),
        (swaps_its_bias, "reads or changes bias"),
        (lambda self, mode: self.bias.requires_grad_(False), "freezes or thaws bias"),
    ],
)
def test_train_that_touches_the_state_is_refused_and_changes_nothing(switch, message, programs, tmp_path):
    model = Switching(switch)
    values = copy.deepcopy(model.state_dict())
    with pytest.raises(lockstep_export.ExportError, match=message):
        export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)
    torch.testing.assert_close(model.state_dict(), values)
    assert model.bias.requires_grad


def test_parameter_that_eval_freezes_is_thawed_again(programs, tmp_path):
    model = Switching(lambda self, mode: self.bias.requires_grad_(mode))
    export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)
    assert model.bias.requires_grad


def averages(self, x):
    self.mean = x.detach().mean() if self.mean is None else 0.9 * self.mean + 0.1 * x.detach().mean()
    return self.linear(x)


@pytest.mark.parametrize(("persistent", "message"), [(True, "mean is None or missing"), (False, "changes model.mean")])
def test_buffer_that_starts_as_none_is_refused(persistent, message, programs, tmp_path):
    model = Wrapping(averages)
    model.register_buffer("mean", None, persistent)
    with pytest.raises(lockstep_export.ExportError, match=message):
        export(model, (torch.rand(4, 3),), tmp_path / "net")
    assert model.mean is None


def test_buffer_that_starts_as_none_may_be_a_cache(programs, tmp_path):
    def function(self, x):
        self.ramp = torch.arange(3) if self.ramp is None else self.ramp
        return self.linear(x) * self.ramp

    model = Wrapping(function)
    model.register_buffer("ramp", None, persistent=False)
    export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)
    assert model.ramp is None


def test_buffer_in_the_memory_of_a_parameter_is_refused(tmp_path):
    model = nn.Linear(3, 3)
    model.register_buffer("row", model.weight.detach()[1])
    with pytest.raises(lockstep_export.ExportError, match="weight and row are two tensors in the same memory"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")


@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_buffer_may_have_an_alias_only_if_it_stays_the_same(keep, programs, tmp_path):
    model = Wrapping(lambda self, x: self.linear(x) + self.alias)
    keep(model, "alias", model.seen.detach())
    export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)
    model.function = lambda self, x: self.linear(x) + (self.seen.add_(1) if self.training else self.alias)
    with pytest.raises(lockstep_export.ExportError, match=r"changes seen, and in C\+\+ another tensor"):
        export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)


def test_two_buffers_from_one_tensor_that_part_are_refused(programs, tmp_path):
    def function(self, x):
        self.seen, self.twin = self.seen + 1, self.twin + 2
        return self.linear(x)

    model = Wrapping(function)
    model.register_buffer("twin", model.seen)
    with pytest.raises(lockstep_export.ExportError, match="seen and twin are one tensor"):
        export(model, (torch.randn(4, 3),), tmp_path / "net")


def test_sync_batch_norm_is_refused_unless_it_stays_in_eval_mode(programs, tmp_path):
    layers = nn.Linear(3, 3), nn.SyncBatchNorm(3)
    with pytest.raises(lockstep_export.ExportError, match="1 is a SyncBatchNorm"):
        export(nn.Sequential(*layers), (torch.randn(4, 3),), tmp_path / "net")
    export(FrozenNorm(*layers).train(), (torch.randn(4, 3),), tmp_path / "net", dynamic=False)


def test_forward_that_differs_without_gradients_is_refused(programs, tmp_path):
    model = Wrapping(lambda self, x: self.linear(x) if torch.is_grad_enabled() else self.linear(x).softmax(-1))
    with pytest.raises(lockstep_export.ExportError, match=r"differs under torch\.no_grad"):
        export(model, (torch.randn(4, 3),), tmp_path / "net", dynamic=False)


def test_transformer_may_have_its_fast_path(programs, tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True), 1)
    padding = {"src_key_padding_mask": torch.arange(3) >= torch.tensor([[3], [2]])}
    export(model, (torch.randn(2, 3, 4),), tmp_path / "net", padding, dynamic=False)
    assert torch.backends.mha.get_fastpath_enabled()
