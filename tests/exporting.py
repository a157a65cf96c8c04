"""lockstep_export, as the tests call it, and a model for them."""

import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "include/lockstep"))
import lockstep_export

# Precompiling Inductor's headers and probing the compiler cost more than they save on a few tiny graphs.
QUICK = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True}


class Wrapping(nn.Module):
    """A linear layer, with `function(self, x)` as its forward."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(3, 3)
        self.register_buffer("seen", torch.zeros(1))
        self.plain, self.calls, self.cache = torch.ones(1), 0, {}

    def forward(self, x):
        return self.function(self, x)


def export(model, args, path, *more, **options):
    """Any warning of ours fails the test."""
    # Once pytest has put a handler on this logger, PyTorch prints every graph for it.
    with warnings.catch_warnings(), mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        warnings.filterwarnings("error", "lockstep")
        lockstep_export.export(model, args, path, *more, inductor_configs=QUICK, **options)
