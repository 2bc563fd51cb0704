"""Synthetic data for trials, where the call's own could not tell a wrong config from a right one."""

from collections.abc import Iterable

import torch

from warptune.runtime.autotuning.compare import widened
from warptune.runtime.autotuning.dataflow import Uses
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.tuner.measure.jitter import jitter, uniform_like

_SAMPLES = 4096
_DEGENERATE_SHARE = 1 / 4


def repeated_value(buffer: Buffer) -> torch.Tensor | None:
    """The bits of a value that fills so much of a buffer that errors could hide in it, as in zeros or padding."""
    bits = _sample(buffer)
    values, counts = bits.unique(return_counts=True)  # type: ignore[no-untyped-call]
    value, count = values[counts.argmax()], int(counts.max())
    if not buffer.dtype.is_floating_point:  # Indices and flags repeat by nature.
        return value if count == len(bits) and (count > 1 or value == 0) else None
    is_blank = value == 0 or not value.view(buffer.dtype).double().isfinite()
    return value if count >= _DEGENERATE_SHARE * len(bits) and (count > 1 or is_blank) else None


def typical_size(buffer: Buffer) -> float | None:
    """The median magnitude of a float buffer's finite values other than zero."""
    if not buffer.dtype.is_floating_point:
        return None
    sizes = _sample(buffer).view(buffer.dtype).double().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if len(sizes) else None


def _sample(buffer: Buffer) -> torch.Tensor:
    if len(bits := buffer.saved.reshape(-1)) > _SAMPLES:
        places = torch.randint(len(bits), (_SAMPLES,), device="cpu", generator=torch.Generator().manual_seed(0))
        bits = bits[places.to(bits.device)]
    return bits.cpu()


def can_replace(buffer: Buffer, uses: Uses) -> bool:
    """Other integers may be indices, lengths or locks, and made-up ones could crash the process."""
    if buffer.dtype.is_floating_point:
        return True
    is_data = buffer.dtype == torch.int8 or not buffer.arguments.isdisjoint(uses.values)
    return is_data and not any(map(uses.steers, buffer.arguments))


def noise(buffers: Iterable[Buffer], signed: bool) -> dict[Buffer, torch.Tensor]:
    """Uniform values up to 1, for the floating-point buffers."""
    floats = [buffer for buffer in buffers if buffer.dtype.is_floating_point]
    uniform = ((buffer, uniform_like(buffer.saved, seed)) for seed, buffer in enumerate(floats))
    return {buffer: (2 * values - 1 if signed else values).to(buffer.dtype) for buffer, values in uniform}


def with_variety(buffers: Iterable[Buffer]) -> dict[Buffer, torch.Tensor]:
    """Varies each buffer's repeated value, or all its values if it has none. All but zeros keep their sign."""
    data = {}
    for seed, buffer in enumerate(buffers):
        values, repeated = widened(buffer.saved.view(buffer.dtype)), repeated_value(buffer)
        uniform = uniform_like(values, seed)
        if not values.is_floating_point():
            data[buffer] = buffer.saved if repeated is None else nudged(buffer, seed)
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


def nudged(buffer: Buffer, seed: int = 0) -> torch.Tensor:
    """Floats shrink by up to a half, and half of the integers have their last bit flipped."""
    uniform = uniform_like(buffer.saved, seed)
    if not buffer.dtype.is_floating_point:
        return buffer.saved ^ (uniform < 0.5).to(buffer.saved.dtype)
    factors = uniform.div_(-2).add_(1).to(torch.float64 if buffer.dtype == torch.float64 else torch.float32)
    return factors.mul_(widened(buffer.saved.view(buffer.dtype))).to(buffer.dtype)


def jittered(buffers: Iterable[Buffer], seed: int) -> dict[Buffer, torch.Tensor]:
    """The saved values of the private arguments, with some moved by about as much as a kernel's own rounding."""
    inputs = [buffer for buffer in buffers if buffer.is_private and not buffer.is_margin]
    moved = ((each, jitter(each.saved.view(each.dtype), seed << 16 | place)) for place, each in enumerate(inputs))
    return {buffer: values for buffer, values in moved if values is not None}
