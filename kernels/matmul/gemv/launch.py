"""The gemv matmul's launcher."""

from typing import Any

from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.matmul.gemv.device import Plan, gemv_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Tensors, a_argument, b_arguments, output_arguments, tile_count


def launch(problem: MatmulProblem, config: dict[str, Any], tensors: Tensors) -> None:
    a, a_access = a_argument(problem, tensors)
    b, partner, b_access = b_arguments(problem, tensors)
    out, epi_args, epilogue = output_arguments(problem, config | {"split_k": 1, "store_chunks": 1}, tensors)
    plan = Plan(Tiling(config["block_m"], config["block_n"], config["block_k"], 1), epilogue, a_access, b_access)
    sizes, programs = (problem.m, problem.width, problem.k), tile_count(problem, config)
    options = overlapping(device_of(tensors.a))
    gemv_matmul[(programs,)](a, b, partner, out, epi_args, *sizes, plan, num_warps=config["num_warps"], **options)
