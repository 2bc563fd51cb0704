"""Rounds inputs another way. An output that then moves by its own size is mere rounding error."""

import torch

_SHARE = 1 / 8


def jitter(tensor: torch.Tensor, seed: int) -> torch.Tensor | None:
    """A copy in which an eighth of the values move by their last place, or by 128 places from float32 up."""
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return None
    uniform = uniform_like(tensor, seed)
    step = torch.finfo(tensor.dtype).eps * (1 if tensor.itemsize == 2 else 128)
    signs = (uniform < _SHARE / 2).to(torch.promote_types(tensor.dtype, torch.float32)) - (
        uniform > 1 - _SHARE / 2
    ).int()
    return (tensor * (1 + step * signs)).to(tensor.dtype)


def uniform_like(like: torch.Tensor, seed: int) -> torch.Tensor:
    """From a generator of its own: a program's random numbers must not depend on whether it tuned."""
    generator = torch.Generator(like.device).manual_seed(0x5EED0000 + seed)
    return torch.rand(like.shape, dtype=torch.float32, device=like.device, generator=generator)
