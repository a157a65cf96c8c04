"""lockstep_export, as the tests call it."""

import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "include/lockstep"))
import lockstep_export

# Precompiling Inductor's headers and probing the compiler cost more than they save on a few tiny graphs.
QUICK = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True}


def export(model, args, path, *more, **options):
    """Any warning of ours fails the test."""
    # Once pytest has put a handler on this logger, PyTorch prints every graph for it.
    with warnings.catch_warnings(), mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        warnings.filterwarnings("error", "lockstep")
        lockstep_export.export(model, args, path, *more, inductor_configs=QUICK, **options)
