"""The launcher of the scaled and grouped matmul for Hopper."""

from functools import partial
from typing import Any

from warptune.kernels.common.constants import plain
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.tma import atom_descriptor, clipping_descriptor
from warptune.kernels.core.launching import device_of
from warptune.kernels.scaled.hopper.configs import TILE_BYTES, piece_of, straddle, tile_of
from warptune.kernels.scaled.hopper.device import Plan, hopper_scaled_matmul
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_args, routing_of, tensor_scales, tma_operand

_describe = partial(atom_descriptor, TILE_BYTES)


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    tile = tile_of(problem, config)
    a = tma_operand(problem.activations, tensors.a, True, (), _describe)
    b = tma_operand(problem.weights, tensors.b, problem.b_transposed, (), _describe)
    describe_out = clipping_descriptor if config["store"] == "tma" else None
    out, epi_args, epilogue = output_args(problem, config, tensors, tile.chunk, describe_out, tile)
    if plain(epilogue.out).transposed:  # its vectors would lie along m, and a tile may end at any row
        raise ValueError("the output must be row-major")
    routing, lanes = routing_of(problem, tensors)
    scaling, scales, *strides = _scales(problem, tensors)
    promotes = scaling in ("row", "block")
    piece = piece_of(problem, config) if promotes else tile.widest
    plan = Plan(
        **tile.plan(tensors.a.dtype),
        mma=tile.mma(tensors.a.dtype, min(piece, tile.widest)),
        second_mma=tile.mma(tensors.a.dtype, (tile.widest - 1) % piece + 1),
        epilogue=epilogue,
        kernel="hopper_scaled_matmul",
        scaling=scaling,
        reassembled=promotes,
        lanes=lanes,
        scale_stages=config["num_stages"] if scaling == "block" else 0,
        pieces=ceil_div(tile.widest, piece),
        straddle=straddle(problem, config),
    )
    device = device_of(tensors.a)
    programs = tile.programs(most_tiles(problem, config) * config["split_k"], device)
    loads, boxes = tile.loads(problem.m, problem.n)
    hopper_scaled_matmul[(programs,)](
        a, b, out, scales, routing, epi_args, problem.m, problem.n, problem.k, config["group_m"], *strides, *loads,
        plan, boxes, num_warps=4, maxnreg=tile.registers_at_launch, **overlapping(device),
    )  # fmt: skip


def _scales(problem: BaseProblem, tensors: Tensors) -> tuple[str, object, int, int, int]:
    """The kind, and `Scales` with the strides that follow the sizes apart: Triton specialises on a tuple's integers."""
    if (a := tensors.scale_a) is None or (b := tensors.scale_b) is None:
        return "none" if tensors.tensor_scale_a is None else "tensor", tensor_scales(tensors), 0, 0, 0
    of_expert = b.stride(0) if problem.grouped else 0
    if problem.weights.block_k:
        return "block", (a, b, a.stride(0), b.stride(-2)), a.stride(1), b.stride(-1), of_expert
    return "row", (a, b, a.stride(0), b.stride(-1)), 0, 0, of_expert
