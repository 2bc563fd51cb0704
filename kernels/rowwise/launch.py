"""The launcher of `rms_norm` and `quantise`."""

import math
from typing import Any

import torch
from triton import knobs

from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.rowwise.device import Plan, Pointers, clear_tiles, transform_rows
from warptune.kernels.rowwise.problem import RowProblem
from warptune.kernels.rowwise.tensors import Inputs, Outputs
from warptune.kernels.scaled.formats.fp8 import Fp8Block1x128
from warptune.kernels.scaled.formats.microscaled import TILE_COLUMNS, TILE_ROWS, Microscaled
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.records import Device

_WIDEST_VECTOR = 16  # elements
_CLEARED_TILES = 16  # by each program


def conversions(device: Device) -> dict[str, bool]:
    """What the functions of `common/conversions.py` need of a plan."""
    target, interpreted = target_of(device), knobs.runtime.interpret
    has_ptx = not interpreted and target.backend == "cuda" and "tma" in target.features
    return {"interpreted": interpreted, "has_ptx": has_ptx}


def _row_stride(rows: torch.Tensor | None) -> int:
    """A single row may have any."""
    return 0 if rows is None or len(rows) == 1 else rows.stride(0)


def launch(problem: RowProblem, config: dict[str, Any], tensors: tuple[Outputs, Inputs]) -> None:
    (outputs, inputs), operand, m, k = tensors, problem.operand, problem.m, problem.k
    strides, device = (_row_stride(inputs.x), _row_stride(inputs.residual)), device_of(inputs.x)
    spans = ceil_div(k, span := config["chunks"] * config["block_k"])
    plan: dict[str, Any] = {name: config[name] for name in ("block_m", "block_k", "chunks")} | {
        "streams": problem.needs_whole_rows and spans > 1,
        "whole_chunks": (k - (spans - 1) * span) // config["block_k"],
        "alignment": math.gcd(_WIDEST_VECTOR, k, *strides),
        "fused": problem.fused,
        **conversions(device),
        **(_encoding(operand) if operand else {}),
    }
    scale_height = m
    if isinstance(operand, Microscaled) and operand.tiled and outputs.scale is not None:
        scale_height = operand.padded_shape[0]
        if operand.routed:
            _clear(outputs.scale)
    largest = None if outputs.tensor_scale is None else torch.zeros(1, dtype=torch.int32, device=inputs.x.device)
    pointers = Pointers(*inputs[:4], *outputs, largest)
    across, experts = 1 if problem.needs_whole_rows else spans, operand.experts if operand else 0
    for measures in (False,) if largest is None else (True, False):
        transform_rows[(ceil_div(m, config["block_m"]) * across,)](
            pointers, m, k, *strides, across, scale_height, experts, inputs.eps, inputs.weight_offset,
            Plan(**plan, measures=measures), num_warps=config["num_warps"], **overlapping(device),
        )  # fmt: skip


def _encoding(operand: OperandFormat) -> dict[str, Any]:
    return {
        "element": operand.element.name,
        "largest": operand.element.largest,
        "scale": operand.scale and operand.scale.name,
        "scale_block": operand.block_k,
        "scale_layout": "tiles" if operand.tiled else "columns" if isinstance(operand, Fp8Block1x128) else "rows",
        "lanes": max(32, next_power_of_two(operand.experts)),
    }


def _clear(scales: torch.Tensor) -> None:
    tiles = scales.numel() // (TILE_ROWS * TILE_COLUMNS)
    options = overlapping(device_of(scales))
    clear_tiles[(ceil_div(tiles, _CLEARED_TILES),)](scales.view(torch.int32), tiles, _CLEARED_TILES, **options)
