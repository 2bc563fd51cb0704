"""Compares a config's output with an expected one, within the call's tolerance."""

from collections.abc import Iterator

import torch

from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.tuner.measure.magnitude import Again
from warptune.tuner.measure.verify import Expectation

# `tl.dot` rounds float32 to tf32, and not for every tile size.
_FLOAT32_ERROR = 4e-3
_FLOAT64_ERROR = 1e-9
# It bounds the temporary memory of a comparison.
_SLAB_ELEMENTS = 1 << 25


def tolerance_for(call: KernelCall, dtype: torch.dtype) -> Tolerance | float | None:
    if call.tolerance is not None or not dtype.is_floating_point:
        return call.tolerance
    # A float32 output is no finer than the 16-bit values that the kernel may have rounded on the way.
    floats = {tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point() and tensor.itemsize > 1}
    return max(map(_usual_error, {dtype, *floats}))


def _usual_error(dtype: torch.dtype) -> float:
    if dtype.itemsize >= 4:
        return _FLOAT64_ERROR if dtype == torch.float64 else _FLOAT32_ERROR
    # Both sides were rounded, so twice what the tuner allows against an exact reference. FP8 gets one step.
    return (4 if dtype.itemsize == 2 else 1) * torch.finfo(dtype).eps


def relative_part(tolerance: Tolerance | float | None) -> float:
    return max(tolerance.relative, tolerance.of_rms) if isinstance(tolerance, Tolerance) else tolerance or 0.0


def widened(values: torch.Tensor) -> torch.Tensor:
    """In a type that torch can order and subtract."""
    if values.is_floating_point():
        return values if values.dtype == torch.float64 else values.float()
    return values.long() if values.dtype in (torch.uint16, torch.uint32, torch.uint64) else values


class Expected:
    """What one tensor should hold. NaN agrees with NaN alone: it may have been in the caller's data.

    `unwritten` marks elements that may be uninitialised, and must not set the scale for others. `slack` is an error
    that each element is allowed whatever the tolerance. `again` is as for `local_rms`.
    """

    def __init__(
        self,
        name: str,
        values: torch.Tensor,
        tolerance: Tolerance | float | None,
        unwritten: torch.Tensor | None = None,
        slack: torch.Tensor | None = None,
        again: Again | None = None,
    ) -> None:
        self._name, self.values, self._tolerance = name, values, tolerance
        self._unwritten, self._slack, self._again = unwritten, slack, again
        self._whole: Expectation | None = None

    def mismatch(self, out: torch.Tensor) -> str | None:
        """What differs, or None."""
        for slab in _slabs(out.shape):
            name = f"{self._name}[{', '.join(f'{cut.start}:{cut.stop}' for cut in slab)}]" if slab else self._name
            if found := self._slab_mismatch(name, widened(out[slab]), slab):
                return found
        return None

    def _slab_mismatch(self, name: str, out: torch.Tensor, slab: tuple[slice, ...]) -> str | None:
        expected = widened(self.values[slab]).to(out.device)
        if out.is_floating_point():
            expected = expected.to(out.dtype)
            undefined = expected.isnan()
            if count := int((undefined & ~out.isnan()).sum()):
                return f"{count:,} elements of {name} should be NaN, and are not"
            settled, blank, error = undefined | (out == expected), undefined, (out - expected).abs_()
            if self._slack is not None:
                settled |= error <= self._slack[slab]
            if self._unwritten is not None:
                unwritten = self._unwritten[slab]
                settled |= unwritten & expected.isfinite() & (error <= relative_part(self._tolerance) * expected.abs())
                out, blank = torch.where(unwritten, out - expected, out), blank | unwritten
            if bool(settled.all()):
                return None
            expected = expected.masked_fill(blank, 0)
            out = torch.where(settled, expected, out)
        again = (lambda seed: whole(seed)[slab]) if (whole := self._again) else None
        expectation = self._whole or Expectation(name, out, expected, self._tolerance, again)
        self._whole = None if slab else expectation
        return found.message if (found := expectation.mismatch(out)) else None


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    if (count := torch.Size(shape).numel()) <= _SLAB_ELEMENTS:
        yield ()
        return
    step = max(1, _SLAB_ELEMENTS * shape[0] // count)
    for start in range(0, shape[0], step):
        for rest in _slabs(shape[1:]):
            yield slice(start, start + step), *rest
