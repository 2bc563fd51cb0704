"""The portable scaled and grouped matmul's launcher."""

from typing import Any

import torch

from warptune.kernels.launching import device_of
from warptune.kernels.parts.matrices import kernel_arguments
from warptune.kernels.parts.tiles import Tiling
from warptune.kernels.scaled.decoding import bits_of
from warptune.kernels.scaled.layouts import Layout
from warptune.kernels.scaled.portable_jit import Plan, Scales, portable_scaled_matmul
from warptune.kernels.scaled.portable_space import uses_scaled_dot
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_arguments, routing_of
from warptune.kernels.targets import target_of

_COMPILER_OPTIONS = ("num_warps", "num_stages")


def launch(problem: Product, config: dict[str, Any], tensors: Tensors) -> None:
    spec, target = problem.spec, target_of(device_of(tensors.a))
    block_k, splits = config["block_k"], config["split_k"]
    as_bytes = spec.packing == 2 or "fp8" not in target.features
    rows, weights = (bits_of(operand) if as_bytes else operand for operand in (tensors.a, tensors.b))
    (a,), a_access = kernel_arguments([rows], False)
    (b,), b_access = kernel_arguments([(weights[0] if problem.grouped else weights).T], not problem.b_transposed)
    routing, lanes = routing_of(problem, tensors)
    out, finishing, writing = output_arguments(problem, config, tensors)
    a_layout, b_layout = problem.layouts
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], block_k, splits),
        writing=writing,
        a=a_access,
        b=b_access,
        lanes=lanes or 1,
        packing=spec.packing,
        scale_k=spec.block_k,
        scale_n=spec.block_n,
        dot_k=block_k if spec.is_microscaled else min(block_k, spec.block_k or block_k),
        microscaled=spec.is_microscaled,
        e8m0=spec.scale == torch.float8_e8m0fnu,
        swizzled=a_layout.tiled,
        scaled_dot=uses_scaled_dot(problem, config, target),
        ragged_k=problem.k % (block_k * splits) != 0,
        interpreted=target.backend == "cpu",
    )
    operands = a, b, weights.stride(0) if problem.grouped else 0
    scales = _scales(a_layout, tensors.scale_a), _scales(b_layout, tensors.scale_b), _tensor_scales(tensors)
    sizes = problem.m, problem.n, problem.k
    options = {name: config[name] for name in _COMPILER_OPTIONS}
    portable_scaled_matmul[(most_tiles(problem, config) * splits,)](
        *operands, *scales, routing, out, finishing, *sizes, config["group_m"], plan, **options
    )


def _scales(layout: Layout, scales: torch.Tensor | None) -> Scales | None:
    if scales is None:
        return None
    expert_stride = scales.stride(0) if layout.stack else 0
    if layout.tiled:
        rows, columns = layout.padded_shape
        return Scales(bits_of(scales), expert_stride, columns, 1, scales.numel() // columns if layout.routed else rows)
    row_stride, column_stride = layout.strided(scales).stride()[-2:]
    return Scales(bits_of(scales), expert_stride, row_stride, column_stride, 0)


def _tensor_scales(tensors: Tensors) -> tuple[object, ...] | None:
    """Each with its stride from one expert to the next."""
    a, b = tensors.tensor_scale_a, tensors.tensor_scale_b
    if a is None or b is None:
        return None
    return a, a.stride(0) if a.numel() > 1 else 0, b, b.stride(0) if b.numel() > 1 else 0
