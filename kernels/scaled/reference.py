"""The reference: both operands dequantised from their bits, and multiplied in float32."""

from itertools import pairwise

import torch

from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors


def product(problem: BaseProblem, tensors: Tensors) -> torch.Tensor:
    """Rows past the last offset are zero."""
    a_format, b_format = problem.activations, problem.weights
    a_scales, b_scales = (
        None if scales is None else operand.to_plain(bits_of(scales), tensors.offsets)
        for operand, scales in ((a_format, tensors.scale_a), (b_format, tensors.scale_b))
    )
    a, b = a_format.decode(bits_of(tensors.a), a_scales), bits_of(tensors.b).mT
    ends = [problem.m] if tensors.offsets is None else tensors.offsets.tolist()
    out = torch.zeros(problem.m, problem.n, device=a.device)
    # One expert at a time: all of them in float32 might not fit.
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        if end > start:
            own = expert if problem.grouped else ...
            weights = b_format.decode(b[own], None if b_scales is None else b_scales[own])
            torch.mm(a[start:end], weights.T, out=out[start:end])
            for tensor_scale in tensors.tensor_scale_a, tensors.tensor_scale_b:
                if tensor_scale is not None:
                    out[start:end] *= tensor_scale.reshape(-1).expand(problem.groups)[expert]
    return out if tensors.bias is None else out.add_(tensors.bias)
