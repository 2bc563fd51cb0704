"""Whether two outputs agree."""

import torch

from warptune.kernels.kernel import Tolerance
from warptune.runtime.autotuning.call import Call
from warptune.tuner.expectation import Expectation

# `tl.dot` rounds float32 to tf32, and not for every tile size.
_FLOAT32_ERROR = 4e-3
_FLOAT64_ERROR = 1e-9


class Agreement:
    def __init__(self, call: Call) -> None:
        self._given = call.tolerance
        # A float32 output is no finer than the 16-bit values that the kernel may have rounded on the way.
        floats = {tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point()}
        self._least = max((_usual_error(dtype) for dtype in floats if dtype.itemsize > 1), default=0.0)

    def mismatch(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> str | None:
        """The worst element, or None. NaN agrees with NaN alone: it may have been in the caller's data."""
        tolerance: Tolerance | float | None = self._given
        if out.is_floating_point():
            tolerance = max(self._least, _usual_error(out.dtype)) if tolerance is None else tolerance
            wide = torch.float64 if out.dtype == torch.float64 else torch.float32
            out, expected = out.to(wide), expected.to(out.device, wide)
            undefined = expected.isnan()
            if count := int((undefined & ~out.isnan()).sum()):
                return f"{count:,} elements of {name} should be NaN, and are not"
            out, expected = out.masked_fill(undefined, 0), expected.masked_fill(undefined, 0)
        elif out.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot order these
            out, expected = out.long(), expected.long()
        return Expectation(name, out, expected, tolerance).mismatch(out)


def _usual_error(dtype: torch.dtype) -> float:
    if dtype.itemsize >= 4:
        return _FLOAT64_ERROR if dtype == torch.float64 else _FLOAT32_ERROR
    # Both sides were rounded, so twice what the tuner allows against an exact reference. FP8 gets one step.
    return (4 if dtype.itemsize == 2 else 1) * torch.finfo(dtype).eps
