"""The Python side of lockstep. docs/exported.md is the manual.

    import lockstep_export
    lockstep_export.export(model, (x,), "net.lockstep")

`export` compiles a PyTorch model for training from C++, as `ls::Exported`. `load_checkpoint` reads the weights of a
lockstep checkpoint. `write_dataset` writes rows for `ls::Dataset`.
"""

from .checkpoint import load_checkpoint
from .dataset import write_dataset
from .errors import ExportError
from .exporter import export

__all__ = ["ExportError", "export", "load_checkpoint", "write_dataset"]
