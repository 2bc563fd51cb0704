"""The range that each element of an output must lie in."""

import math
from contextlib import suppress

import numpy as np
import torch

from warptune.kernels.kernel import Tolerance
from warptune.tuner.task import TaskFailed

_FINEST_DEFAULT = {torch.float32: 1e-4, torch.float64: 1e-10}


class Expectation:
    def __init__(self, name: str, out: torch.Tensor, reference: object, tolerance: Tolerance | float | None) -> None:
        if not isinstance(reference, torch.Tensor) or reference.shape != out.shape:
            found = tuple(reference.shape) if isinstance(reference, torch.Tensor) else type(reference).__name__
            raise TaskFailed(f"the reference for {name} is {found}, but the output's shape is {tuple(out.shape)}")
        if out.is_complex():
            raise TaskFailed(f"{name} is complex; give its real and imaginary parts, as torch.view_as_real does")
        self._name = name
        allowed = _as_tolerance(tolerance, out.dtype)
        if out.dtype == torch.bool or not (out.is_floating_point() or any(allowed)):
            self._low = self._high = reference.to(out.device, out.dtype, copy=True)
            return
        narrow = out.is_floating_point() and out.element_size() <= 4
        expected = reference.detach().to(out.device, torch.float32 if narrow else torch.float64)
        if bool(expected.isnan().any()):
            raise TaskFailed(f"the reference for {name} holds NaN, so no config could pass")
        # An infinity must be matched exactly, and says nothing of the data's scale.
        error = expected.nan_to_num(posinf=0.0, neginf=0.0).abs_()
        floor = allowed.absolute + (allowed.of_rms * _rms(error) if allowed.of_rms else 0.0)
        error.mul_(allowed.relative).add_(floor)
        self._low, self._high = expected - error, error.add_(expected)

    def poison(self, out: torch.Tensor) -> None:
        """Fills the output with values that cannot pass."""
        if out.is_floating_point():
            out.fill_(math.nan)
        elif out.dtype == torch.bool:
            out.copy_(self._low.logical_not())
        else:
            out.copy_(self._low.to(out.dtype) ^ (torch.iinfo(out.dtype).max // 2 + 1))

    def mismatch(self, out: torch.Tensor) -> str | None:
        """The worst element that is out of its range, or None. NaN is in no range."""
        if out.is_floating_point() and out.element_size() == 1:
            out = out.float()
        passes = (out >= self._low).logical_and_(out <= self._high)
        if bool(passes.all()):
            return None
        wide = self._low.dtype if self._low.is_floating_point() else torch.float64
        got, low, high = out.to(wide), self._low.to(wide), self._high.to(wide)
        excess = torch.maximum(low - got, got - high).nan_to_num_(nan=math.inf).masked_fill_(passes, -1)
        at = tuple(int(axis) for axis in np.unravel_index(int(excess.argmax()), out.shape))
        bottom, top, value = float(low[at]), float(high[at]), float(got[at])
        expected = f"{bottom:.6g}" if bottom == top else f"{(bottom + top) / 2:.6g} ± {(top - bottom) / 2:.2g}"
        hint = " (NaN also marks an element that was never written)" if math.isnan(value) else ""
        return (
            f"{out.numel() - int(passes.sum()):,} of {out.numel():,} elements of {self._name} are wrong. "
            f"The worst, at {list(at)}, is {value:.6g}; expected {expected}{hint}"
        )


def _rms(magnitudes: torch.Tensor) -> float:
    peak = float(magnitudes.max()) if magnitudes.numel() else 0.0
    return peak * float((magnitudes / peak).square_().mean().sqrt()) if peak else 0.0


def _as_tolerance(given: Tolerance | float | None, dtype: torch.dtype) -> Tolerance:
    if given is None:
        # Two units in the last place. The wide types get more, as a long sum's order shows in them.
        given = _FINEST_DEFAULT.get(dtype, 2 * torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0
    if fault := tolerance_fault(given):
        raise TaskFailed(fault)
    return given if isinstance(given, Tolerance) else Tolerance(relative=given, of_rms=given)


def tolerance_fault(given: Tolerance | float) -> str | None:
    with suppress(TypeError):
        if all(0 <= term < math.inf for term in (given if isinstance(given, Tolerance) else [given])):
            return None
    return f"a tolerance must be finite and not negative, as a number or a Tolerance, not {given!r}"
