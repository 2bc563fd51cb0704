"""The CDNA matmul's launcher, and the layouts that a config stands for."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout

from warptune.kernels.common.addressing import VECTOR_BYTES, Access
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.matmul.cdna.configs import (
    BUFFER_BYTES,
    ELEMENT_BYTES,
    GENERATIONS,
    LANES,
    Generation,
    programs_per_cu,
    wave_grid,
    waves,
)
from warptune.kernels.matmul.cdna.device import Plan, Side, cdna_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Halves, Tensors, a_argument, b_arguments, output_arguments, tile_count

_VECTOR = VECTOR_BYTES // ELEMENT_BYTES
_TRANSPOSED_DEPTH = 4  # a lane that transposes holds this much of K, to write 8 bytes at a time


def launch(problem: MatmulProblem, config: dict[str, Any], tensors: Tensors) -> None:
    device = device_of(tensors.a)
    generation, size = GENERATIONS[device.target], config["matrix_instr_nonkdim"]
    _check_reach("A", tensors.a, config["block_m"], config["block_k"])
    _check_reach(
        "B", tensors.b.gate if isinstance(tensors.b, Halves) else tensors.b, config["block_k"], config["block_n"]
    )
    a, a_access = a_argument(problem, tensors)
    b, partner, b_access = b_arguments(problem, tensors)
    out, epi_args, epilogue = output_arguments(problem, config, tensors)
    # Transposed, a lane holds neighbours in a row of the output, and stores them together.
    instruction = [size, size, generation.mfma_elements * LANES // size]
    sums = AMDMFMALayout(generation.version, instruction, transposed=True, warps_per_cta=wave_grid(config))
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], config["block_k"], config["split_k"]),
        epilogue=epilogue,
        a=_side(config["block_m"], a_access, gl.DotOperandLayout(0, sums, _VECTOR), config, generation),
        b=_side(config["block_n"], b_access, gl.DotOperandLayout(1, sums, _VECTOR), config, generation),
        sums=sums,
        stages=config["num_stages"],
        direct=config["loads"] == "direct",
        persistent=config["persistent"],
    )
    programs = tile_count(problem, config) * config["split_k"]
    if config["persistent"]:
        programs = min(programs, device.sm_count * programs_per_cu(problem, config, target_of(device).shared_bytes))
    sizes = problem.m, problem.width, problem.k
    cdna_matmul[(programs,)](
        a, b, partner, out, epi_args, *sizes, config["group_m"], plan, num_warps=waves(config), **FP_FUSION
    )


def _check_reach(name: str, matrix: torch.Tensor, *block: int) -> None:
    """`rejects` knows only the sizes, and a view's strides can be longer."""
    last = sum((min(most, matrix.shape[axis]) - 1) * matrix.stride(axis) for axis, most in enumerate(block))
    if (last + 1) * ELEMENT_BYTES > BUFFER_BYTES:
        raise ValueError(f"with strides {matrix.stride()} a tile of {name} spans over 2 GiB, which buffer loads cannot")


def _side(rows: int, access: Access, fragments: object, config: dict[str, Any], generation: Generation) -> Side:
    shape, transposed = [rows, config["block_k"]], bool(access.transposed)
    width = max(1, min(int(access.vector), config["load_bytes"] // ELEMENT_BYTES))
    if config["loads"] == "direct" and width < _VECTOR:
        raise ValueError("the operands are not aligned as the problem says, so they cannot be loaded directly to LDS")
    # MFMA wants neighbours along K. Where LDS reads cannot transpose, each lane does so before it writes.
    turned = transposed and not generation.transposing_reads
    loaded = _loading_layout(shape, transposed, width, waves(config), turned)
    shared = _shared_layout(shape, transposed and not turned, config["swizzle"], generation)
    return Side(rows, config["block_k"], access, loaded, shared, fragments)


def _loading_layout(shape: list[int], transposed: bool, width: int, wave_count: int, turned: bool) -> object:
    """Lanes, then waves, follow the order of memory."""
    order = slice(None, None, -1 if transposed else 1)
    lines, length = shape[order]
    depth = max(1, min(_TRANSPOSED_DEPTH, lines * length // (width * LANES * wave_count))) if turned else 1
    lanes_along = min(LANES, length // width)
    if turned:  # lanes that are a vector of rows apart write to the same banks, so few of them stand side by side
        lanes_along = min(lanes_along, max(_VECTOR // width * 4, LANES * depth // lines))
    waves_along = min(wave_count, length // (width * lanes_along))
    return gl.BlockedLayout(
        [depth, width][order],
        [LANES // lanes_along, lanes_along][order],
        [wave_count // waves_along, waves_along][order],
        [1, 0][order],
    )


def _shared_layout(shape: list[int], transposed: bool, swizzle: int, generation: Generation) -> object:
    """Within each `swizzle` bytes of a line, pieces trade places by the line's number, to spread over the banks."""
    line_bytes = shape[0 if transposed else 1] * ELEMENT_BYTES
    piece_bytes = 2 * VECTOR_BYTES if transposed else VECTOR_BYTES  # a transposing read takes 32 bytes of a line
    phases = max(1, min(swizzle, line_bytes) // piece_bytes)
    lines_per_phase = max(1, generation.bank_bytes // line_bytes)
    order = [0, 1] if transposed else [1, 0]
    return gl.SwizzledSharedLayout(piece_bytes // ELEMENT_BYTES, lines_per_phase, phases, order)
