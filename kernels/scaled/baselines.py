"""The baselines: PyTorch's fastest scaled or grouped matmul, and DeepGEMM's and Humming's where they are installed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from warptune.kernels.core.baselines import Baseline, accepted
from warptune.kernels.scaled.deep_gemm import deep_gemm
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.formats.fp8 import Fp8Block128x128
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.humming import humming
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.reference import weights_of
from warptune.kernels.scaled.tensors import Tensors


def baselines(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    """The vendor's own call if it takes this problem on this card, else a 16-bit product of dequantised operands."""
    if problem.is_weight_only:
        return accepted(_unquantised(problem, tensors)) | (humming(problem, tensors) if tensors.a.is_cuda else {})
    vendors = accepted(_vendor_calls(problem, tensors))
    if not vendors and problem.weights.scale is not None:
        vendors = {"dequantise+matmul": _dequantising(problem, tensors)}
    return vendors | (deep_gemm(problem, tensors) if tensors.a.is_cuda else {})


def _unquantised(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    """What 4-bit weights must beat to be more than a saving of memory: the same weights, kept in 16 bits."""
    a, dtype = tensors.a, problem.output_dtype
    weights = a.new_empty(problem.groups, problem.n, problem.k)
    for expert, matrix in enumerate(weights):
        matrix.copy_(weights_of(problem, tensors, expert))
    if problem.grouped:
        return {"torch._grouped_mm in 16 bits": lambda: torch._grouped_mm(a, weights.mT, tensors.offsets).to(dtype)}
    bias, matrix = None if tensors.bias is None else tensors.bias.to(a.dtype), weights[0]
    return {"F.linear in 16 bits": lambda: functional.linear(a, matrix, bias).to(dtype)}


def _vendor_calls(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    a, scale_a, scale_b, dtype = tensors.a, tensors.scale_a, tensors.scale_b, problem.output_dtype
    if scale_a is None or scale_b is None:
        return {"torch._grouped_mm": partial(torch._grouped_mm, a, tensors.b, tensors.offsets, out_dtype=dtype)}
    b = bits_of(tensors.b).mT.contiguous().mT.view(tensors.b.dtype)  # its only layout for narrow types
    if problem.weights.is_microscaled:
        return _microscaled_call(problem, tensors._replace(b=b))
    if problem.grouped:
        call = partial(torch._scaled_grouped_mm, a, b, scale_a, scale_b, tensors.offsets, out_dtype=dtype)
        return {"torch._scaled_grouped_mm": call}
    if isinstance(weights := problem.weights, Fp8Block128x128) and (padding := weights.cublas_shape[0] - len(scale_b)):
        # `torch._scaled_mm` itself takes only scales without the padding, and cuBLAS then reads past their end.
        padded, kinds = functional.pad(scale_b.T, (0, padding)).contiguous().T, functional.ScalingType
        scales = scale_a, kinds.BlockWise1x128, padded, kinds.BlockWise128x128
        return {"torch._scaled_mm": partial(functional.scaled_mm, a, b, *scales, bias=tensors.bias, output_dtype=dtype)}
    return {"torch._scaled_mm": partial(torch._scaled_mm, a, b, scale_a, scale_b, tensors.bias, out_dtype=dtype)}


def _microscaled_call(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    if not tensors.a.is_cuda:
        return {}
    kinds, swizzles = functional.ScalingType, functional.SwizzleType
    recipe, swizzle = [kinds.BlockWise1x32], [swizzles.SWIZZLE_32_4_4 if problem.swizzled else swizzles.NO_SWIZZLE]
    scale_a, scale_b = [tensors.scale_a], [tensors.scale_b]
    if tensors.tensor_scale_a is not None:
        recipe, swizzle = [kinds.BlockWise1x16, kinds.TensorWise], [*swizzle, swizzles.NO_SWIZZLE]
        scale_a.append(tensors.tensor_scale_a.repeat(problem.groups))
        scale_b.append(tensors.tensor_scale_b)
    arguments = tensors.a, tensors.b, scale_a, recipe, scale_b, recipe, swizzle, swizzle, tensors.bias
    if problem.grouped:
        grouped = functional.scaled_grouped_mm  # type: ignore[attr-defined]  # torch's stubs lack it
        return {"torch._scaled_grouped_mm": partial(grouped, *arguments, tensors.offsets, problem.output_dtype)}
    dense: Callable[..., object] = functional.scaled_mm
    return {"torch._scaled_mm": partial(dense, *arguments, problem.output_dtype)}


def _dequantising(problem: BaseProblem, tensors: Tensors) -> Baseline:
    """Both operands at every call: weights that were kept in 16 bits would be no quantised model."""
    torch.compiler.reset()
    upcast = torch.compile(_to_bfloat16, dynamic=False, options={"compile_threads": 1})
    a_format, b_format, offsets, dtype = problem.activations, problem.weights, tensors.offsets, problem.output_dtype
    scale_a, scale_b = (None if scales is None else bits_of(scales) for scales in (tensors.scale_a, tensors.scale_b))
    a_bits, b_bits = bits_of(tensors.a), bits_of(tensors.b).mT.contiguous()
    b_scales = None if scale_b is None else b_format.to_plain(scale_b).contiguous()

    def run() -> torch.Tensor:
        a = upcast(a_format, a_bits, scale_a, tensors.tensor_scale_a, offsets)
        b = upcast(b_format, b_bits, b_scales, tensors.tensor_scale_b, None)
        if problem.grouped:
            return torch._grouped_mm(a, b.mT, offsets).to(dtype)
        return functional.linear(a, b, None if tensors.bias is None else tensors.bias.to(a.dtype)).to(dtype)

    return run


def _to_bfloat16(operand: OperandFormat, rows: torch.Tensor, scales: Any, tensor_scale: Any, offsets: Any) -> Any:
    """The weights' scales are already plain, as a model would keep them."""
    values = operand.decode(rows, scales if operand.is_weights or scales is None else operand.to_plain(scales, offsets))
    if tensor_scale is not None:
        values = values * tensor_scale.reshape(*operand.stack, 1, 1)
    # Zeros up to whole 16 bytes, which the fast products need.
    return functional.pad(values.bfloat16(), (0, -operand.k % 8))
