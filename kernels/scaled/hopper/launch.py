"""The launcher of the scaled and grouped matmul for Hopper."""

from functools import partial
from typing import Any

from warptune.kernels.common.addressing import kernel_arguments
from warptune.kernels.common.epilogue import swizzled_descriptor
from warptune.kernels.common.occupancy import Shape, programs_per_sm, registers_at_launch
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.common.wgmma import OperandPlan
from warptune.kernels.core.launching import device_of
from warptune.kernels.scaled.hopper.configs import TILE_BYTES, pieces_of, shared_bytes
from warptune.kernels.scaled.hopper.device import Plan, hopper_scaled_matmul
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import (
    Tensors,
    most_tiles,
    output_arguments,
    routing_of,
    stacked_weights,
    tensor_scales_of,
)

_describe = partial(swizzled_descriptor, TILE_BYTES)


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    shape, pieces, swap = Shape.of(config), pieces_of(problem, config), config["swap"]
    block_k = TILE_BYTES // problem.activations.element.dtype.itemsize
    columns = shape.columns // pieces
    a_rows, b_rows = (columns, shape.rows) if swap else (shape.rows, columns)
    weights = stacked_weights(problem, tensors.b)
    (a,), a_access = kernel_arguments([tensors.a], False, (a_rows, block_k), _describe)
    (b,), b_access = kernel_arguments([weights], not problem.b_transposed, (b_rows, block_k), _describe)
    if not (a_access.tma and b_access.tma) or a_access.transposed or b_access.transposed == problem.b_transposed:
        raise ValueError("the operands are not aligned and laid out as the problem says, so TMA cannot load them")

    chunk, by_tma = (shape.rows, shape.columns // config["store_chunks"]), config["store"] == "tma"
    out, epi_args, epilogue = output_arguments(
        problem, config, tensors, chunk[::-1] if swap else chunk, _describe if by_tma else None, writers=shape.slabs
    )
    if by_tma and isinstance(out, tuple):
        raise ValueError("the output is not aligned as the problem says, so TMA cannot store it")
    (edge,), edge_access = kernel_arguments([tensors.out], False) if by_tma and problem.grouped else ((None,), None)
    routing, lanes = routing_of(problem, tensors)
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], block_k * config["k_tiles"], config["split_k"]),
        left=OperandPlan(shape.rows, shape.slabs, swap and b_access.transposed),
        right=OperandPlan(columns, pieces, not swap and b_access.transposed),
        stages=config["num_stages"],
        k_tiles=config["k_tiles"],
        overlap=int(config["overlap"]),
        epilogue=epilogue,
        edge_epilogue=epilogue.through(edge_access) if edge_access else None,
        scaling=_scaling(problem, tensors),
        lanes=lanes,
        registers=config["consumer_registers"],
        store_buffers=shape.store_buffers,
    )
    programs = most_tiles(problem, config) * config["split_k"]
    if config["persistent"]:
        programs = min(programs, device_of(tensors.a).sm_count * programs_per_sm(config, shared_bytes(problem, config)))
    sizes = problem.m, problem.n, problem.k, config["group_m"]
    hopper_scaled_matmul[(programs,)](
        a, b, out, edge, *_scales(problem, tensors), routing, epi_args, *sizes, plan,
        num_warps=4, maxnreg=registers_at_launch(config),
    )  # fmt: skip


def _scaling(problem: BaseProblem, tensors: Tensors) -> str:
    if problem.weights.scale is None:
        return "none" if tensors.tensor_scale_a is None else "tensor"
    return "block" if problem.weights.block_k else "row"


def _scales(problem: BaseProblem, tensors: Tensors) -> tuple[object, int, int, int]:
    """`Scales`, with the strides that follow the sizes set apart: Triton specialises on every integer in a tuple."""
    if (a := tensors.scale_a) is None or (b := tensors.scale_b) is None:
        return tensor_scales_of(tensors), 0, 0, 0
    of_expert = b.stride(0) if problem.grouped else 0
    if problem.weights.block_k:
        return (a, b, a.stride(0), b.stride(-2)), a.stride(1), b.stride(-1), of_expert
    return (a, b, a.stride(0), b.stride(-1)), 0, 0, of_expert
