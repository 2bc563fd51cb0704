"""A kernel's inputs and outputs as plain tuples."""

from collections.abc import Iterable
from typing import Any

import torch
from pydantic import BaseModel

from warptune.kernels.kernel import Kernel


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def without_data(kernel: Kernel, problem: BaseModel) -> tuple[tuple[Any, ...], Any]:
    """The inputs and the output with their shapes and strides, but no memory."""
    with torch.device("meta") as meta:
        return as_tuple(kernel.inputs(problem, meta)), kernel.output(problem, meta)
