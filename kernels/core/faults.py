"""Turns an exception in a kernel's own code into a message that says where it was raised."""

import traceback
from pathlib import Path
from types import TracebackType

from warptune.errors import InvalidInput, WarptuneError
from warptune.kernels.core.kernel import Kernel


def summary(error: BaseException) -> str:
    """The exception in a line, with the last place outside installed libraries that it passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error}"  # It names its own place.
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if "-packages" not in frame.filename and not frame.filename.startswith("<")]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


class kernel_code:
    """A context around a call of one of the kernel's methods. A class, as the search enters it for every config."""

    def __init__(self, kernel: Kernel, method: str) -> None:
        self._kernel, self._method = kernel, method

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, WarptuneError):
            raise InvalidInput(f"{self._kernel.name}.{self._method} failed: {summary(error)}", "kernel") from error
