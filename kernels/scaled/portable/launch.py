"""The portable scaled and grouped matmul's launcher."""

from typing import Any

from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.common.loads import operand_of, operands_of
from warptune.kernels.scaled.common.packed import packed_operand
from warptune.kernels.scaled.formats.packed import K_TILE
from warptune.kernels.scaled.portable.configs import uses_scaled_dot
from warptune.kernels.scaled.portable.device import Plan, portable_scaled_matmul
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_args, routing_of, tensor_scales


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    weights, block_k, splits = problem.weights, config["block_k"], config["split_k"]
    target, ragged_k = target_of(device_of(tensors.a)), problem.k % (block_k * splits) != 0
    if problem.is_weight_only:
        a = operand_of(problem.activations, tensors.a, False, None, K_TILE, ragged_k)
        b = packed_operand(tensors, target.backend == "cpu")
    else:  # A step is several dots where it is wider than a float scale's block.
        load_k = block_k if weights.is_microscaled else min(block_k, weights.block_k or block_k)
        a, b = operands_of(problem, tensors, load_k, ragged_k)
    routing, lanes = routing_of(problem, tensors)
    out, epi_args, epilogue = output_args(problem, config, tensors)
    scaled_dot = uses_scaled_dot(problem, config, target)
    tiling = Tiling(config["block_m"], config["block_n"], block_k, splits)
    plan = Plan(tiling, epilogue, a.plan, b.plan, lanes, scaled_dot, problem.is_weight_only)
    operands = a.matrix, b.matrix, b.expert_stride, a.scales, b.scales, tensor_scales(tensors)
    sizes = problem.m, problem.n, problem.k
    options = {name: config[name] for name in ("num_warps", "num_stages")}
    portable_scaled_matmul[(most_tiles(problem, config) * splits,)](
        *operands, routing, out, epi_args, *sizes, config["group_m"], plan, **options, **FP_FUSION
    )
