"""The operands and their scales, as the kernels that load strips take them."""

from typing import Any, NamedTuple

import torch

from warptune.kernels.launching import device_of
from warptune.kernels.parts.addressing import Access
from warptune.kernels.parts.matrices import kernel_arguments
from warptune.kernels.scaled.decoding import bits_of
from warptune.kernels.scaled.layouts import Layout
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.strips_jit import Scales
from warptune.kernels.scaled.tensors import Tensors, routing_of
from warptune.kernels.targets import target_of


class Operand(NamedTuple):
    """`matrix` has k along its rows. Of stacked weights it is the first expert's."""

    matrix: object
    access: Access
    expert_stride: int
    scales: Scales | None


def operands_of(problem: Product, tensors: Tensors) -> tuple[Operand, Operand]:
    as_bytes = problem.spec.packing == 2 or "fp8" not in target_of(device_of(tensors.a)).features
    rows, weights = (bits_of(operand) if as_bytes else operand for operand in (tensors.a, tensors.b))
    (a,), a_access = kernel_arguments([rows], False)
    (b,), b_access = kernel_arguments([(weights[0] if problem.grouped else weights).T], not problem.b_transposed)
    a_layout, b_layout = problem.layouts
    return (
        Operand(a, a_access, 0, _scales(a_layout, tensors.scale_a)),
        Operand(b, b_access, weights.stride(0) if problem.grouped else 0, _scales(b_layout, tensors.scale_b)),
    )


def loading_of(problem: Product, tensors: Tensors) -> dict[str, Any]:
    """The fields of `Loading` that no tile changes."""
    return {
        "lanes": routing_of(problem, tensors)[1] or 1,
        "packing": problem.spec.packing,
        "scale_k": problem.spec.block_k,
        "e8m0": problem.spec.scale == torch.float8_e8m0fnu,
        "swizzled": problem.layouts[0].tiled,
        "interpreted": target_of(device_of(tensors.a)).backend == "cpu",
    }


def _scales(layout: Layout, scales: torch.Tensor | None) -> Scales | None:
    if scales is None:
        return None
    expert_stride = scales.stride(0) if layout.stack else 0
    if layout.tiled:
        rows, columns = layout.padded_shape
        return Scales(bits_of(scales), expert_stride, columns, 1, scales.numel() // columns if layout.routed else rows)
    row_stride, column_stride = layout.strided(scales).stride()[-2:]
    return Scales(bits_of(scales), expert_stride, row_stride, column_stride, 0)
