"""MX and NVFP4 on Hopper, for many rows: each operand is converted once, and then multiplied in bfloat16."""

from typing import Any

import torch

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.tile_scheduler import Routing, Tiling
from warptune.kernels.scaled.common.strips import Operand, loading_of, operands_of
from warptune.kernels.scaled.hopper import launch as hopper
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.tensors import Tensors, most_tile_rows, routing_of
from warptune.kernels.scaled.widened.device import LINE, Plan, widen

_ROWS, _COLUMNS = 32, 256


def in_bfloat16(problem: Product) -> Product:
    """The problem that is left once the operands are converted."""
    k = ceil_div(problem.k, LINE.value) * LINE.value
    return problem.model_copy(update={"format": "bfloat16", "layout": "nt", "k": k})


def launch(problem: Product, config: dict[str, Any], tensors: Tensors) -> None:
    hopper.launch(in_bfloat16(problem), config, converted(problem, tensors))


def converted(problem: Product, tensors: Tensors) -> Tensors:
    """The tensor scales stay. Rows past the last offset are not written."""
    k, stack = in_bfloat16(problem).k, problem.layouts[1].stack
    wide_a = torch.empty(problem.m, k, dtype=torch.bfloat16, device=tensors.a.device)
    wide_b = wide_a.new_empty(*stack, problem.n, k)
    a, b = operands_of(problem, tensors)
    loading, tiling, ragged = loading_of(problem, tensors), Tiling(_ROWS, _COLUMNS, 1, 1), problem.k % _COLUMNS != 0

    def convert(operand: Operand, routing: Routing | None, wide: torch.Tensor, tile_rows: int, matrices: int) -> None:
        plan = Plan(**loading, load_k=_COLUMNS, ragged_k=ragged, tiling=tiling, access=operand.access)
        widen[tile_rows * ceil_div(k, _COLUMNS), matrices](
            operand.matrix, operand.expert_stride, operand.scales, routing, wide, wide.shape[-2], problem.k, plan
        )

    convert(a, routing_of(problem, tensors)[0], wide_a, most_tile_rows(problem, _ROWS), 1)
    convert(b, None, wide_b, ceil_div(problem.n, _ROWS), problem.groups)
    return tensors._replace(a=wide_a, b=wide_b.mT, scale_a=None, scale_b=None)
