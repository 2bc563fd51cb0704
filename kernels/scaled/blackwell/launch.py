"""The Blackwell kernel's launcher. Compiled, not run on hardware."""

from functools import partial
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.common import clusters
from warptune.kernels.common.addressing import VECTOR_BYTES, kernel_arguments
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.scaled.blackwell import configs
from warptune.kernels.scaled.blackwell.device import EpilogueScales, Plan, blackwell_matmul
from warptune.kernels.scaled.formats.elements import E8M0
from warptune.kernels.scaled.formats.microscaled import TILE_COLUMNS, TILE_ROWS
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_args, routing_of, tensor_scales, tma_operand

CgaLayout = list[list[int]]  # how a cluster's CTAs divide a tile


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    format, ctas = problem.weights, configs.ctas(config)
    by_rows, halves = clusters.divided(ctas, 2, 0), clusters.halved(ctas, 2, 0 if problem.b_transposed else 1)
    depth, describe = config["block_k"] // format.element.packing, partial(_descriptor, config["swizzle"])
    a = tma_operand(problem.activations, tensors.a, True, (config["block_m"], depth), partial(describe, by_rows))
    b = tma_operand(format, tensors.b, problem.b_transposed, (config["block_n"], depth), partial(describe, halves))
    scale_a, scale_b = scale_descriptors(problem, config, tensors) if format.is_microscaled else (None, None)
    describe_out = partial(_descriptor, 128, by_rows) if config["store"] == "tma" else None
    subtile = config["block_m"], config["store_columns"]
    out, epi_args, epilogue = output_args(problem, config, tensors, subtile, describe_out)
    # For tiles that overhang their expert's rows, where TMA would not stop.
    (edge,), by_pointers = (
        kernel_arguments([tensors.out], False) if describe_out and problem.grouped else ((None,), None)
    )
    routing, lanes = routing_of(problem, tensors)
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], config["block_k"] * config["k_tiles"], 1),
        epilogue=epilogue,
        edge_epilogue=epilogue.through(by_pointers) if by_pointers else None,
        stages=config["num_stages"],
        k_tiles=config["k_tiles"],
        accumulator_stages=config["accumulator_stages"],
        subtiles=config["block_n"] // config["store_columns"],
        stage_bytes=configs.stage_bytes(problem, config),
        b_transposed=problem.b_transposed,
        element=format.element.name if format.is_microscaled else None,
        promotes=configs.promotes(problem),
        per_channel=format.scale is not None and not format.block_k,
        lanes=max(32, lanes),
    )
    programs = min(most_tiles(problem, config), device_of(tensors.a).sm_count // ctas)
    sizes = problem.m, problem.n, problem.k, config["group_m"]
    blackwell_matmul[(programs,)](
        a, b, scale_a, scale_b, _epilogue_scales(problem, tensors), out, edge, epi_args, routing, *sizes, plan,
        num_warps=configs.epilogue_warps(config), num_ctas=ctas, **FP_FUSION,
    )  # fmt: skip


def _descriptor(
    swizzle: int, cga: CgaLayout, matrix: torch.Tensor, shape: list[int], strides: list[int], block: list[int]
) -> object:
    size, columns = matrix.element_size(), block[1] // 2 if [0, 1] in cga else block[1]
    layout = gl.NVMMASharedLayout(min(swizzle, columns * size), 8 * size, 2, cga_layout=cga)
    return TensorDescriptor(matrix, shape, strides, block, layout)


def scale_descriptors(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> tuple[Any, Any]:
    """As [matrix, tile down, tile across, 2, 256]. A box may not be wider than 256, so a tile's 512 bytes are two rows.

    Each axis has its true length, so TMA gives zeros for tiles past an end, and never what lies there in memory.
    """

    def describe(operand: OperandFormat, scales: Any, rows: int, cga: CgaLayout) -> Any:
        if not scales.is_contiguous() or scales.data_ptr() % VECTOR_BYTES:
            raise ValueError("the swizzled scales must be contiguous and start on 16 bytes, or TMA cannot load them")
        # Triton tells the two kinds of scale apart by their types, and has none for E8M0.
        typed = scales.view(torch.uint8 if operand.scale is E8M0 else torch.float8_e4m3fn)
        tiles = typed.view(*operand.stack or [1], -1, ceil_div(operand.plain_shape[-1], TILE_COLUMNS), 2, 256)
        block = [1, rows // TILE_ROWS, configs.scale_tiles_across(problem, config), 2, 256]
        layout = gl.NVMMASharedLayout(0, 8, 5, cga_layout=cga)
        return TensorDescriptor(tiles, list(tiles.shape), list(tiles.stride()), block, layout)

    ctas = configs.ctas(config)
    a = describe(problem.activations, tensors.scale_a, config["block_m"], clusters.divided(ctas, 5, 1))
    return a, describe(problem.weights, tensors.scale_b, config["block_n"], clusters.copied(ctas, 5))


def _epilogue_scales(problem: BaseProblem, tensors: Tensors) -> tuple[EpilogueScales, EpilogueScales] | None:
    if scales := tensor_scales(tensors):
        return EpilogueScales(*scales[:2], 0, 0), EpilogueScales(*scales[2:], 0, 0)
    a, b = tensors.scale_a, tensors.scale_b
    if a is None or b is None or problem.weights.is_microscaled:
        return None
    a_strides, b_strides = problem.activations.to_plain(a).stride(), problem.weights.to_plain(b).stride()[-2:]
    return EpilogueScales(a, 0, *a_strides), EpilogueScales(b, b.stride(0) if problem.grouped else 0, *b_strides)
