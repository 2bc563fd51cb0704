"""Synthetic data for trials, where the call's own could not tell a wrong config from a right one."""

from collections.abc import Iterable

import torch

from warptune.runtime.autotuning.compare import widened
from warptune.runtime.autotuning.sandbox import Buffer

_SAMPLES = 4096
_DEGENERATE_SHARE = 1 / 4
_JITTERED_SHARE = 1 / 8


def repeated_value(buffer: Buffer) -> torch.Tensor | None:
    """The bits of a value that fills so much of a buffer that errors could hide in it, as in zeros or padding."""
    bits = buffer.saved.reshape(-1)
    if len(bits) > _SAMPLES:
        bits = bits[torch.randint(len(bits), (_SAMPLES,), device=bits.device, generator=_generator(bits.device, 0))]
    values, counts = bits.cpu().unique(return_counts=True)  # type: ignore[no-untyped-call]
    value, count = values[counts.argmax()], int(counts.max())
    if not buffer.dtype.is_floating_point:  # Indices and flags repeat by nature.
        return value if count == len(bits) and (count > 1 or value == 0) else None
    is_blank = value == 0 or not value.view(buffer.dtype).double().isfinite()
    return value if count >= _DEGENERATE_SHARE * len(bits) and (count > 1 or is_blank) else None


def can_replace(buffer: Buffer) -> bool:
    """Other integers may be indices, lengths or locks, and made-up ones could crash the process."""
    return buffer.dtype.is_floating_point or buffer.dtype == torch.int8


def noise(buffers: Iterable[Buffer], signed: bool) -> dict[Buffer, torch.Tensor]:
    """Uniform values up to 1, for the floating-point buffers."""
    floats = [buffer for buffer in buffers if buffer.dtype.is_floating_point]
    uniform = ((buffer, _uniform(buffer.saved, seed)) for seed, buffer in enumerate(floats))
    return {buffer: (2 * values - 1 if signed else values).to(buffer.dtype) for buffer, values in uniform}


def with_variety(buffers: Iterable[Buffer]) -> dict[Buffer, torch.Tensor]:
    """Varies each buffer's repeated value, or all its values if it has none. All but zeros keep their sign."""
    data = {}
    for seed, buffer in enumerate(buffers):
        values, repeated = widened(buffer.saved.view(buffer.dtype)), repeated_value(buffer)
        uniform = _uniform(values, seed)
        if not values.is_floating_point():
            data[buffer] = values if repeated is None else values ^ (uniform < 0.5).to(values.dtype)
            continue
        replaced = torch.ones_like(values, dtype=torch.bool) if repeated is None else buffer.saved == int(repeated)
        others = values.flatten()[(~replaced & values.isfinite() & (values != 0)).flatten()]
        scale = float(others.abs().median()) if len(others) else 1.0
        fresh = scale * (uniform if len(others) and bool((others > 0).all()) else 2 * uniform - 1)
        # An infinity among other values is a mask.
        is_blank = (values == 0) | values.isnan() | (values.isinf() & replaced.all())
        made_up = torch.where(is_blank, fresh, values * (1 - uniform / 2))
        data[buffer] = torch.where(replaced, made_up, values).to(buffer.dtype)
    return data


def jittered(buffers: Iterable[Buffer], seed: int) -> dict[Buffer, torch.Tensor]:
    """The saved values, with some moved by about as much as a kernel's own rounding."""
    data = {}
    for place, buffer in enumerate(buffers):
        if buffer.dtype.is_floating_point and buffer.dtype.itemsize > 1:
            values = widened(buffer.saved.view(buffer.dtype))
            uniform = _uniform(values, seed << 16 | place)
            step = torch.finfo(buffer.dtype).eps * (1 if buffer.dtype.itemsize == 2 else 128)
            signs = (uniform < _JITTERED_SHARE / 2).to(values.dtype) - (uniform > 1 - _JITTERED_SHARE / 2).float()
            data[buffer] = (values * (1 + step * signs)).to(buffer.dtype)
    return data


def _uniform(like: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.rand(like.shape, dtype=torch.float32, device=like.device, generator=_generator(like.device, seed))


def _generator(device: torch.device, seed: int) -> torch.Generator:
    """The program's own random numbers must not depend on whether it tuned."""
    return torch.Generator(device).manual_seed(0x5EED0000 + seed)
