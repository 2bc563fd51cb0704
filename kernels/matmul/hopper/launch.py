"""The Hopper matmul's launcher."""

from functools import partial
from typing import Any

from warptune.kernels.common.epilogue import swizzled_descriptor
from warptune.kernels.common.occupancy import Shape, programs_per_sm, registers_at_launch
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.common.wgmma import OperandPlan
from warptune.kernels.core.launching import device_of
from warptune.kernels.matmul.hopper.configs import shared_bytes
from warptune.kernels.matmul.hopper.device import Plan, hopper_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Tensors, a_argument, b_arguments, output_arguments, tile_count


def launch(problem: MatmulProblem, config: dict[str, Any], tensors: Tensors) -> None:
    shape, swap, block_k = Shape.of(config), config["swap"], config["block_k"]
    describe = partial(swizzled_descriptor, config["swizzle"])
    a_rows, b_rows = (shape.columns, shape.rows) if swap else (shape.rows, shape.columns)
    a, a_access = a_argument(problem, tensors, (a_rows, block_k), describe, config["repack"])
    b, partner, b_access = b_arguments(problem, tensors, (b_rows, block_k), describe, config["repack"])
    left_access, right_access = (b_access, a_access) if swap else (a_access, b_access)
    if not (a_access.tma and b_access.tma):
        raise ValueError("the operands are not aligned as the problem says, so TMA cannot load them")

    chunk = shape.rows, shape.columns // config["store_chunks"]
    describe_out = partial(swizzled_descriptor, 128) if config["store"] == "tma" else None
    out, epi_args, epilogue = output_arguments(
        problem, config, tensors, chunk[::-1] if swap else chunk, describe_out, writers=shape.slabs
    )
    if describe_out and isinstance(out, tuple):
        raise ValueError("the output is not aligned as the problem says, so TMA cannot store it")
    plan = Plan(
        tiling=Tiling(config["block_m"], config["block_n"], block_k * config["k_tiles"], config["split_k"]),
        epilogue=epilogue,
        left=OperandPlan(shape.rows, shape.slabs, left_access.transposed),
        right=OperandPlan(shape.columns, 1, right_access.transposed),
        stages=config["num_stages"],
        k_tiles=config["k_tiles"],
        producers=config["producers"],
        consumers=config["consumers"],
        ping_pong=config["take_turns"],
        overlap=int(config["overlap"]),
        registers=config["consumer_registers"],
        store_buffers=shape.store_buffers,
    )
    programs = tile_count(problem, config) * config["split_k"]
    if config["persistent"]:
        programs = min(programs, device_of(tensors.a).sm_count * programs_per_sm(config, shared_bytes(problem, config)))
    sizes = problem.m, problem.width, problem.k
    hopper_matmul[(programs,)](
        a, b, partner, out, epi_args, *sizes, config["group_m"], plan, num_warps=4, maxnreg=registers_at_launch(config)
    )
