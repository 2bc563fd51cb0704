"""Synthetic data for trials, where the call's own could not tell a wrong config from a right one."""

from collections.abc import Collection, Iterable

import torch

from warptune.runtime.autotuning.compare import widened
from warptune.runtime.autotuning.dataflow import Uses
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.tuner.measure.jitter import jitter, uniform_like

_SAMPLES = 4096
_DEGENERATE_SHARE = 1 / 4
_MASKS_BELOW = -1e3
_MASKS_GAP = 100
_LEAST_TRIANGLE = _LEAST_ORDERED = 16


def repeated_value(buffer: Buffer) -> torch.Tensor | None:
    """The bits of a value that fills so much of a buffer that errors could hide in it, as in zeros or padding."""
    bits = _sample(buffer)
    values, counts = bits.unique(return_counts=True)  # type: ignore[no-untyped-call]
    value, count = values[counts.argmax()], int(counts.max())
    if not buffer.dtype.is_floating_point:  # Indices and flags repeat by nature.
        return value if count == len(bits) and (count > 1 or value == 0) else None
    is_blank = value == 0 or not value.view(buffer.dtype).double().isfinite()
    is_degenerate = count >= _DEGENERATE_SHARE * len(bits) and (count > 1 or is_blank)
    return value if is_degenerate and not _is_triangular(buffer) else None


def _is_triangular(buffer: Buffer) -> bool:
    """Whether it is square, with zeros on just one side of the diagonal. A right kernel may skip their tiles."""
    bits = buffer.saved
    if not buffer.dtype.is_floating_point or bits.dim() < 2 or not _LEAST_TRIANGLE <= bits.shape[-1] == bits.shape[-2]:
        return False
    first = widened(bits[(0,) * (bits.dim() - 2)].view(buffer.dtype))
    empty, full = sorted((first.triu(1), first.tril(-1)), key=lambda side: int(side.count_nonzero()))
    is_dense = 5 * int(full.count_nonzero()) > 2 * full.numel()
    return not empty.any() and is_dense and len(full.unique()) > _LEAST_TRIANGLE  # type: ignore[no-untyped-call]


def typical_size(buffer: Buffer) -> float | None:
    """The median magnitude of a float buffer's finite values other than zeros and masks."""
    if not buffer.dtype.is_floating_point:
        return None
    values = _sample(buffer).view(buffer.dtype).double()
    sizes = values[_is_ordinary(values)].abs()
    return float(sizes.median()) if len(sizes) else None


def _is_ordinary(values: torch.Tensor) -> torch.Tensor:
    return values.isfinite() & (values != 0) & ~_is_mask(values)


def _is_mask(values: torch.Tensor) -> torch.Tensor:
    """Values such as -1e9 that stand for minus infinity: they lie far below all the rest."""
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    lowest = float(finite.min())
    is_low = finite <= lowest / 4
    stands_apart = lowest < _MASKS_BELOW and not is_low.all()
    return is_low & bool(stands_apart and (is_low | (finite.abs_() < -lowest / _MASKS_GAP)).all())


def _sample(buffer: Buffer) -> torch.Tensor:
    if len(bits := buffer.saved.reshape(-1)) > _SAMPLES:
        places = torch.randint(len(bits), (_SAMPLES,), device="cpu", generator=torch.Generator().manual_seed(0))
        bits = bits[places.to(bits.device)]
    return bits.cpu()


def can_replace(buffer: Buffer, uses: Uses) -> bool:
    """Others may be indices, lengths or locks, and made-up ones could crash the process."""
    if buffer.dtype.is_floating_point:
        return buffer.arguments.isdisjoint(uses.coordinates)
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
        fresh = _like_the_rest(values, replaced, uniform)
        # An infinity among other values is a mask.
        is_blank = (values == 0) | values.isnan() | (values.isinf() & replaced.all())
        made_up = torch.where(is_blank, fresh, values * (1 - uniform / 2))
        data[buffer] = _in_its_order(buffer, torch.where(replaced, made_up, values).to(buffer.dtype))
    return data


def _like_the_rest(values: torch.Tensor, replaced: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    others = values.flatten()[(~replaced & _is_ordinary(values)).flatten()]
    scale = float(others.abs().median()) if len(others) else 1.0
    return scale * (uniform if len(others) and bool((others > 0).all()) else 2 * uniform - 1)


def without_repeats(buffers: Iterable[Buffer], sizes: Collection[int]) -> dict[Buffer, torch.Tensor]:
    """Fills padding, which hides a missed last tile, and varies equal rows, which hide a wrong index.

    Other patterns, such as symmetry or order, are left: a right kernel may rely on them. So it may on padding that
    starts at one of the call's `sizes`.
    """
    data = {}
    for seed, buffer in enumerate(buffers):
        bits, is_float = buffer.saved, buffer.dtype.is_floating_point
        axes = [axis for axis, size in enumerate(bits.shape) if size > 1]
        if not axes or not bits.any() or _is_triangular(buffer):  # Zeros alone may be an accumulator's start.
            continue
        padding = [place for axis in axes if (place := _padding(buffer, axis, sizes))]
        has_equal_rows = any(_has_equal_rows(bits, axis) for axis in axes)
        if not (padding or has_equal_rows):
            continue
        values = nudged(buffer, seed) if has_equal_rows or not is_float else bits.view(buffer.dtype)
        if padding and is_float:
            replaced = torch.zeros_like(bits, dtype=torch.bool)
            for place in padding:
                replaced[place] = True
            values = widened(values)
            fresh = _like_the_rest(values, replaced, uniform_like(bits, seed))
            values = torch.where(replaced, fresh, values).to(buffer.dtype)
        data[buffer] = _in_its_order(buffer, values)
    return data


def _in_its_order(buffer: Buffer, made_up: torch.Tensor) -> torch.Tensor:
    """Sorted, if the buffer's rows are. A search through them may stop early."""
    if not buffer.dtype.is_floating_point or not made_up.dim():
        return made_up
    own = widened(buffer.saved.view(buffer.dtype))
    rises, falls = own[..., 1:] > own[..., :-1], own[..., 1:] < own[..., :-1]
    steps_in_first_row = int((rises | falls)[(0,) * (own.dim() - 1)].sum())
    if steps_in_first_row < _LEAST_ORDERED or (rises.any() and falls.any()):
        return made_up
    return widened(made_up).sort(descending=bool(falls.any())).values.to(buffer.dtype)


def _has_equal_rows(bits: torch.Tensor, axis: int) -> bool:
    first = bits.narrow(axis, 0, 1)
    return first.equal(bits.narrow(axis, -1, 1)) and bool(bits.eq(first).all())


def _padding(buffer: Buffer, axis: int, sizes: Collection[int]) -> tuple[slice, ...] | None:
    """The end of an axis, if it holds just one value, or just masks, and the start does not."""
    bits = buffer.saved
    last = bits[(-1,) * bits.dim()]
    value = float(widened(last.view(buffer.dtype)))

    def is_padding(part: torch.Tensor) -> torch.Tensor:
        # A mask that was added to the data is not quite one value.
        return widened(part.view(buffer.dtype)) <= value / 4 if value < _MASKS_BELOW else part == last

    if not is_padding(bits.select(axis, -1)).all():
        return None
    filled = (~is_padding(bits)).movedim(axis, 0).reshape(bits.shape[axis], -1).any(1).nonzero()
    if not len(filled) or (start := int(filled[-1]) + 1) in sizes:
        return None
    place = (*[slice(None)] * axis, slice(start, None))
    return place if bits[place].numel() > 1 else None


def nudged(buffer: Buffer, seed: int = 0) -> torch.Tensor:
    """Floats shrink by up to a half, and half of the integers have their last bit flipped."""
    uniform = uniform_like(buffer.saved, seed)
    if not buffer.dtype.is_floating_point:
        return buffer.saved ^ (uniform < 0.5).to(buffer.saved.dtype)
    factors = uniform.div_(-2).add_(1).to(torch.float64 if buffer.dtype == torch.float64 else torch.float32)
    return factors.mul_(widened(buffer.saved.view(buffer.dtype))).to(buffer.dtype)


def jittered(buffers: Iterable[Buffer], uses: Uses, seed: int) -> dict[Buffer, torch.Tensor]:
    """The saved values of the private arguments, with some moved by about as much as a kernel's own rounding."""
    inputs = [buffer for buffer in buffers if buffer.is_private and not buffer.is_margin and can_replace(buffer, uses)]
    moved = ((each, jitter(each.saved.view(each.dtype), seed << 16 | place)) for place, each in enumerate(inputs))
    return {buffer: values for buffer, values in moved if values is not None}
