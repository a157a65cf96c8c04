"""What an export raises."""

import contextlib
import re
from collections.abc import Iterator


class ExportError(RuntimeError):
    """A model cannot be exported. The message has the reason and a line of advice."""


class CompileError(ExportError):
    """The model was traced, so other settings may yet compile it."""


@contextlib.contextmanager
def explained(action: str, advice: str, kind: type[ExportError]) -> Iterator[None]:
    """Raises whatever goes wrong inside as a `kind`, with the first paragraph of its message and the advice."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        reason = re.split(r"\n\n|\nException raised from", str(error).strip())[0]
        raise kind(f"lockstep: cannot {action}: {type(error).__name__}: {reason}\n{advice}") from error
