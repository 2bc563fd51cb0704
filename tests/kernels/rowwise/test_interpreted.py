"""`quantise` and `rms_norm` on CPU tensors, in the interpreter. `selftest` tries every value of every parameter."""

import pytest
import torch
from support.cases import rowwise
from torch.nn import functional

from warptune import InvalidInput
from warptune.runtime import quantise


@pytest.mark.parametrize("case", rowwise.CASES)
def test_in_the_interpreter(interpreted, case):
    interpreted(case, "cpu")


def test_outside_the_interpreter_pytorch_normalises_too():
    x, residual = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0)).half()
    norm = {"fused": "rms_norm", "eps": 0.1, "weight_offset": 1}
    found, summed = quantise(x, "mxfp8", norm_weight=x[0], residual=residual, **norm)
    assert torch.equal(summed, x + residual)
    expected = functional.rms_norm(summed.float(), (40,), x[0].float() + 1, 0.1).half()
    rowwise.same_bits(found, quantise(expected, "mxfp8"))
    for weight, reason in (x[0, :1], r"weight must be \[40\]"), ([1.0], "norm_weight must be a tensor"):
        with pytest.raises(InvalidInput, match=reason):
            quantise(x, "mxfp8", norm_weight=weight, **norm)
