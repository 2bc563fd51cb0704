"""Validates the caller's tensors, and copies those whose strides or alignment no kernel takes."""

from collections.abc import Sequence
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.common.addressing import VECTOR_BYTES


def check(name: str, tensor: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> None:
    if tensor is None:
        return
    if tensor.dtype != dtype:
        raise InvalidInput(f"{name} must be {dtype}, not {tensor.dtype}", name)
    if tuple(tensor.shape) != tuple(shape):
        raise InvalidInput(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}", name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Row-major, on a base that TMA takes."""
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return copied(tensor)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # PyTorch cannot copy every one-byte type.
    return bits.new_empty(bits.shape).copy_(bits).view(tensor.dtype)


def has_rows(tensor: torch.Tensor) -> bool:
    """Whether the last axis is contiguous, and its rows do not overlap as those of a broadcast do."""
    width = tensor.shape[-1]
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return (width == 1 or tensor.stride(-1) == 1) and all(step >= width for step in steps)


def is_aligned(rows: torch.Tensor) -> bool:
    """Whether a matrix starts on 16 bytes, and its rows are padded by whole 16 bytes if at all."""
    padding = rows.stride(0) - rows.shape[1] if len(rows) > 1 else 0
    return rows.data_ptr() % VECTOR_BYTES == 0 and padding * rows.itemsize % VECTOR_BYTES == 0


def autocast(tensor: Any) -> Any:
    """As `torch.autocast` treats an operand of PyTorch's own products."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    is_eligible = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_eligible else tensor
