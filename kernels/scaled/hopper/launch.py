"""The launcher of the scaled and grouped matmul for Hopper."""

from functools import partial
from typing import Any

from warptune.kernels.common.epilogue import swizzled_descriptor
from warptune.kernels.common.occupancy import Shape, programs_per_sm, registers_at_launch
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.common.wgmma import OperandPlan
from warptune.kernels.core.launching import device_of
from warptune.kernels.scaled.hopper.configs import TILE_BYTES, pieces_of, shared_bytes
from warptune.kernels.scaled.hopper.device import Plan, hopper_scaled_matmul
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_args, routing_of, tensor_scales, tma_operand

_describe = partial(swizzled_descriptor, TILE_BYTES)


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    shape, pieces, swap = Shape.of(config), pieces_of(problem, config), config["swap"]
    block_k = TILE_BYTES // problem.activations.element.dtype.itemsize
    columns = shape.columns // pieces
    a_rows, b_rows = (columns, shape.rows) if swap else (shape.rows, columns)
    a = tma_operand(problem.activations, tensors.a, True, (a_rows, block_k), _describe)
    b = tma_operand(problem.weights, tensors.b, problem.b_transposed, (b_rows, block_k), _describe)
    chunk, by_tma = (shape.rows, shape.columns // config["store_chunks"]), config["store"] == "tma"
    out, edge, epi_args, epilogue, edge_epilogue = output_args(
        problem, config, tensors, chunk[::-1] if swap else chunk, _describe if by_tma else None, writers=shape.slabs
    )
    routing, lanes = routing_of(problem, tensors)
    scaling, *scales = _scales(problem, tensors)
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], block_k * config["k_tiles"], config["split_k"]),
        left=OperandPlan(shape.rows, shape.slabs, swap and not problem.b_transposed),
        right=OperandPlan(columns, pieces, not swap and not problem.b_transposed),
        stages=config["num_stages"],
        k_tiles=config["k_tiles"],
        overlap=int(config["overlap"]),
        epilogue=epilogue,
        edge_epilogue=edge_epilogue,
        scaling=scaling,
        lanes=lanes,
        registers=config["consumer_registers"],
        store_buffers=shape.store_buffers,
    )
    programs = most_tiles(problem, config) * config["split_k"]
    if config["persistent"]:
        programs = min(programs, device_of(tensors.a).sm_count * programs_per_sm(config, shared_bytes(problem, config)))
    sizes = problem.m, problem.n, problem.k, config["group_m"]
    hopper_scaled_matmul[(programs,)](
        a, b, out, edge, *scales, routing, epi_args, *sizes, plan,
        num_warps=4, maxnreg=registers_at_launch(config),
    )  # fmt: skip


def _scales(problem: BaseProblem, tensors: Tensors) -> tuple[str, object, int, int, int]:
    """The kind, and `Scales` with the strides that follow the sizes apart: Triton specialises on a tuple's integers."""
    if (a := tensors.scale_a) is None or (b := tensors.scale_b) is None:
        return "none" if tensors.tensor_scale_a is None else "tensor", tensor_scales(tensors), 0, 0, 0
    of_expert = b.stride(0) if problem.grouped else 0
    if problem.weights.block_k:
        return "block", (a, b, a.stride(0), b.stride(-2)), a.stride(1), b.stride(-1), of_expert
    return "row", (a, b, a.stride(0), b.stride(-1)), 0, 0, of_expert
