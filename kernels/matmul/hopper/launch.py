"""The Hopper matmul's launcher."""

from dataclasses import replace
from functools import partial
from typing import Any

from warptune.kernels.common.activations import BUILT_IN
from warptune.kernels.common.constants import plain
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.tma import atom_descriptor, clipping_descriptor
from warptune.kernels.core.launching import device_of
from warptune.kernels.matmul.hopper.configs import tile_of
from warptune.kernels.matmul.hopper.device import Plan, hopper_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Tensors, a_argument, b_arguments, output_arguments, tile_count

_EPILOGUE_BYTES = 32 * 1024  # of shared memory, for a user's function that reduces across warps


def launch(problem: MatmulProblem, config: dict[str, Any], tensors: Tensors) -> None:
    tile = tile_of(problem, config)
    describe = partial(atom_descriptor, tile.swizzle)
    a, a_access = a_argument(problem, tensors, (), describe, config["repack"])
    b, partner, b_access = b_arguments(problem, tensors, (), describe, config["repack"])
    if not (a_access.tma and b_access.tma):
        raise ValueError("the operands are not aligned as the problem says, so TMA cannot load them")

    by_tma = config["store"] == "tma"
    out, epi_args, epilogue = output_arguments(
        problem, config, tensors, tile.chunk, clipping_descriptor if by_tma else None, tile
    )
    if by_tma and isinstance(out, tuple):
        raise ValueError("the output is not aligned as the problem says, so TMA cannot store it")
    # Where m is the contiguous axis of the output or the residual, vectors lie along it.
    along_m = any(access and access.transposed for access in (plain(epilogue.out), plain(epilogue.residual)))
    tile = replace(
        tile,
        a_transposed=plain(a_access.transposed),
        b_transposed=plain(b_access.transposed),
        grains=(8 if along_m else 1, 8),
    )
    device = device_of(tensors.a)
    if reason := tile.exceeded_limit(device):
        raise ValueError(f"the operands are not laid out as the problem says, and {reason}")
    plan = Plan(
        **tile.plan(tensors.a.dtype, 0 if problem.epilogue in BUILT_IN else _EPILOGUE_BYTES),
        mma=tile.mma(tensors.a.dtype, tile.widest),
        epilogue=epilogue,
        kernel="hopper_matmul",
        producers=config["producers"],
        consumers=config["consumers"],
        ping_pong=config["take_turns"],
    )
    tiles = tile_count(problem, config)
    loads, boxes = tile.loads(problem.m, problem.width)
    hopper_matmul[(tile.programs(tiles * config["split_k"], device),)](
        a, b, partner, out, epi_args, problem.m, problem.width, problem.k, config["group_m"], *loads,
        plan, boxes, num_warps=4, maxnreg=tile.registers_at_launch, **overlapping(device),
    )  # fmt: skip
