"""Which status an exception from a candidate means, and what to tell the user."""

import traceback
from pathlib import PurePath

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from warptune.kernels.faults import summary
from warptune.tuner.children import Failure


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OutOfResources | torch.OutOfMemoryError):
        return Failure("out_of_resources", str(error))
    files = [PurePath(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, CompilationError) or any(file.match("triton/compiler/*.py") for file in files):
        return compile_failure(error)
    # One illegal access spoils a CUDA context for good, and any exception may be the first sign of one.
    return Failure("crashed", summary(_first_cause(error)), spoils_process=True)


def compile_failure(error: Exception) -> Failure:
    """Triton wraps an error once for each calling function. The innermost source excerpt and the cause matter."""
    chain: list[BaseException] = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    excerpt = next((link for link in reversed(chain) if isinstance(link, CompilationError)), None)
    shown = dict.fromkeys(link for link in (chain[-1], excerpt) if link is not None)
    return Failure("compile_error", "\n".join(f"{type(link).__name__}: {link}" for link in shown))


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)
