"""The reference: both operands dequantised from their bits, and multiplied in float32."""

from dataclasses import replace
from itertools import pairwise

import torch

from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.formats.packed import Packed
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors


def product(problem: BaseProblem, tensors: Tensors) -> torch.Tensor:
    """Rows past the last offset are zero."""
    a_format, scale_a = problem.activations, tensors.scale_a
    a_scales = None if scale_a is None else a_format.to_plain(bits_of(scale_a), tensors.offsets)
    a = a_format.decode(bits_of(tensors.a), a_scales)
    ends = [problem.m] if tensors.offsets is None else tensors.offsets.tolist()
    out = torch.zeros(problem.m, problem.n, device=a.device)
    # One expert at a time: all of them in float32 might not fit.
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        if end > start:
            torch.mm(a[start:end], weights_of(problem, tensors, expert).float().T, out=out[start:end])
            for tensor_scale in tensors.tensor_scale_a, tensors.tensor_scale_b:
                if tensor_scale is not None:
                    out[start:end] *= tensor_scale.reshape(-1).expand(problem.groups)[expert]
    return out if tensors.bias is None else out.add_(tensors.bias)


def weights_of(problem: BaseProblem, tensors: Tensors, expert: int) -> torch.Tensor:
    """As [n, k], without a tensor scale. A weight-only format's are rounded to the activations' type."""
    own, b, scales = expert if problem.grouped else ..., bits_of(tensors.b), tensors.scale_b
    if scales is None:
        return b[own].T
    if problem.is_weight_only:
        zero_points = None if tensors.zero_points is None else tensors.zero_points[own]
        return problem.packed.values(Packed(b[own], scales[own], zero_points), tensors.a.dtype)
    one = replace(problem.weights, experts=min(1, problem.weights.experts))
    scales = bits_of(scales)[expert, None] if problem.grouped else bits_of(scales)
    return one.decode(b[own].T, one.to_plain(scales)).view(problem.n, problem.k)
