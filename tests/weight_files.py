"""The models of test_weights_*.py, files of their weights in many forms, and checks on what was imported."""

import collections
import io
import json
import os
import pickle
import struct
import zipfile

import safetensors.torch
import torch
from torch import nn

PROGRAM = "tests/weights"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("view", torch.randn(3, 2))


class Autoencoder(nn.Module):
    """For TorchScript: a tied weight, an unused one, a buffer that forward replaces, and a method beside forward."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.second(self.first(x).tanh())

    @torch.jit.export
    def loss(self, x):
        return (self.forward(x) - x).square().mean()


class Trap:
    """Makes a folder when unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def trained(seed):
    torch.manual_seed(seed)
    net = Net()
    net.body(torch.randn(8, 4)).sum().backward()
    return net


NET = trained(1)
STATE = NET.state_dict()
OTHER = trained(2).state_dict()


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def safe(state, **options):
    return safetensors.torch.save({name: tensor.clone() for name, tensor in state.items()}, **options)


def scripted(state):
    """A TorchScript module that has just these tensors, which stands for any model in the C++ program."""
    root = nn.Module()
    for name, tensor in state.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_buffer(last, tensor)
    return torch.jit.script(root)


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def without(*names):
    return {name: tensor for name, tensor in STATE.items() if name not in names}


def cast(dtype):
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in STATE.items()}


def rezipped(data, change=lambda name, contents: contents, **options):
    """The archive with its records changed, and checksums that are right."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w", **options) as new:
        for name in old.namelist():
            if (contents := change(name, old.read(name))) is not None:
                new.writestr(name, contents)
    return buffer.getvalue()


def with_record(suffix, change):
    return rezipped(saved(STATE), lambda name, contents: change(contents) if name.endswith(suffix) else contents)


def with_header(change):
    data = safe(STATE)
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = change(data[8:end].rstrip())
    return struct.pack("<Q", len(header)) + header + data[end:]


def sharded(folder, *shards, suffix="safetensors", names=None):
    """Writes the state dicts and their index as transformers does, and returns the index and the shards' paths."""
    stem, dump = ("model", safe) if suffix == "safetensors" else ("pytorch_model", saved)
    names = names or [f"{stem}-{i + 1:05}-of-{len(shards):05}.{suffix}" for i in range(len(shards))]
    folder.mkdir()
    for name, shard in zip(names, shards, strict=True):
        (folder / name).write_bytes(dump(shard))
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2))
    return index, *(folder / name for name in names)


class Call:
    """Pickles as a call of the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Python2Pickler(pickle._Pickler):
    """Writes byte strings, large ints as text, and an OrderedDict as a call on a list of pairs, as Python 2 did."""

    dispatch = pickle._Pickler.dispatch | {
        str: lambda self, text: self.write(b"U" + bytes([len(text)]) + text.encode()),
        int: lambda self, n: self.write(b"I%d\n" % n) if 2**31 <= n < 2**63 else self.save_long(n),
    }

    def reducer_override(self, value):
        if type(value) is collections.OrderedDict:
            return type(value), ([list(item) for item in value.items()],), vars(value) or None
        return NotImplemented


def from_python_2(value):
    module = type(pickle)("pickle2")
    module.Pickler = Python2Pickler
    module.dump = lambda obj, file, protocol: Python2Pickler(file, protocol).dump(obj)
    return saved(value, pickle_module=module, _use_new_zipfile_serialization=False)


def as_in_pytorch_0(tensor):
    """Pickles with the first rebuild function, and floats inside a call of Parameter."""
    data = Call(torch._utils._rebuild_tensor, tensor._typed_storage(), 0, tensor.size(), tensor.stride())
    return Call(nn.Parameter, data, True) if tensor.is_floating_point() else data


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert torch.equal(tensor, expected[name].to(tensor.dtype)), name


def assert_refused(results, initial):
    for cause, result in results.items():
        assert result.report.startswith(f"lockstep: cannot import weights from {result.path}: "), cause
        assert cause in result.report, result.report
        assert_same(result.state, initial)
