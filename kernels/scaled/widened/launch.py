"""Dequantises both operands into bfloat16 workspaces, and launches `hopper` on those."""

from typing import Any

import torch

from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.scaled.common.loads import operands_of
from warptune.kernels.scaled.hopper import launch as hopper
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tile_rows, routing_of
from warptune.kernels.scaled.widened.device import LINE, dequantise_operand

_ROWS, _COLUMNS = 32, 256


def in_bfloat16(problem: BaseProblem) -> BaseProblem:
    """The problem that is left once the operands are dequantised."""
    k = ceil_div(problem.k, LINE.value) * LINE.value
    return problem.model_copy(update={"format": "bfloat16", "layout": "nt", "k": k})


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    hopper.launch(in_bfloat16(problem), config, dequantised(problem, tensors))


def dequantised(problem: BaseProblem, tensors: Tensors) -> Tensors:
    """The tensor scales stay. Rows past the last offset are not written."""
    k, stack = in_bfloat16(problem).k, problem.weights.stack
    wide_a = torch.empty(problem.m, k, dtype=torch.bfloat16, device=tensors.a.device)
    wide_b = wide_a.new_empty(*stack, problem.n, k)
    a, b = operands_of(problem, tensors, _COLUMNS, ragged_k=problem.k % _COLUMNS != 0)
    (routing, lanes), tiling = routing_of(problem, tensors), Tiling(_ROWS, _COLUMNS, 1, 1)
    for (*operand, plan), routed, out, tile_rows, experts in (
        (a, routing, wide_a, most_tile_rows(problem, _ROWS), 1),
        (b, None, wide_b, ceil_div(problem.n, _ROWS), problem.groups),
    ):
        grid = tile_rows * ceil_div(k, _COLUMNS), experts
        dequantise_operand[grid](*operand, routed, out, out.shape[-2], problem.k, lanes, tiling, plan, **FP_FUSION)
    return tensors._replace(a=wide_a, b=wide_b.mT, scale_a=None, scale_b=None)
