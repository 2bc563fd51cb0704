"""Classifies a candidate's exception as a trial status, with a message and a command that reproduces it."""

import json
import shlex
import traceback
from pathlib import PurePath

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from warptune.kernels.core.faults import summary
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import essential_fields, problem_fields
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.scalars import spelled
from warptune.kernels.core.space import Space
from warptune.records import Config, Trial
from warptune.tuner.process.child import Failure

LONGEST_DETAIL = 4000


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OutOfResources | torch.OutOfMemoryError):
        return Failure("out_of_resources", str(error))
    files = [PurePath(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, CompilationError) or any(file.match("triton/compiler/*.py") for file in files):
        return compile_failure(error)
    # One illegal access spoils a CUDA context for good, and any exception may be the first sign of one.
    return Failure("crashed", summary(_causes(error)[-1]), needs_restart=True)


def compile_failure(error: Exception) -> Failure:
    """Triton wraps an error once for each calling function. The innermost source excerpt and the cause matter."""
    chain = _causes(error)
    excerpt = next((link for link in reversed(chain) if isinstance(link, CompilationError)), None)
    shown = dict.fromkeys(link for link in (chain[-1], excerpt) if link is not None)
    return Failure("compile_error", "\n".join(map(_said, shown)))


def _said(error: BaseException) -> str:
    """An error with no message, such as a bare assertion's, is known by where it was raised."""
    return f"{type(error).__name__}: {str(error) or ''.join(traceback.format_tb(error.__traceback__, -1)).strip()}"


def failed_trial(registry: Registry, space: Space, config: Config, failure: Failure, seed: int) -> Trial:
    """With the command that repeats it."""
    kernel = space.kernel.name
    fields = [f"{name}={spelled(value)}" for name, value in essential_fields(space.problem).items()]
    command = ["warptune", "launch", kernel, *fields, "--config", json.dumps(config, separators=(",", ":"))]
    if seed:
        command += ["--seed", str(seed)]
    for source in registry.sources_for(kernel, space.problem):
        command += ["--kernels", source]
    return Trial(
        problem=problem_fields(space.problem),
        config=config,
        status=failure.status,
        detail=failure.detail[:LONGEST_DETAIL],
        command=shlex.join(command),
        fingerprint=fingerprint(space.kernel, space.problem, config),
        triton=triton.__version__,
    )


def _causes(error: BaseException) -> list[BaseException]:
    return [error] if error.__cause__ is None else [error, *_causes(error.__cause__)]
