"""The portable scaled and grouped matmul's launcher."""

from typing import Any

from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.common.strips import loading_of, operands_of
from warptune.kernels.scaled.portable.configs import uses_scaled_dot
from warptune.kernels.scaled.portable.device import Plan, portable_scaled_matmul
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_arguments, routing_of, tensor_scales_of

_COMPILER_OPTIONS = ("num_warps", "num_stages")


def launch(problem: Product, config: dict[str, Any], tensors: Tensors) -> None:
    spec, block_k, splits = problem.spec, config["block_k"], config["split_k"]
    a, b = operands_of(problem, tensors)
    routing, _ = routing_of(problem, tensors)
    out, epi_args, epilogue = output_arguments(problem, config, tensors)
    plan = Plan(
        **loading_of(problem, tensors),
        # A step is several products where it is wider than a float scale's block.
        load_k=block_k if spec.is_microscaled else min(block_k, spec.block_k or block_k),
        ragged_k=problem.k % (block_k * splits) != 0,
        tiling=Tiling(config["block_m"], config["block_n"], block_k, splits),
        epilogue=epilogue,
        a=a.access,
        b=b.access,
        scale_n=spec.block_n,
        microscaled=spec.is_microscaled,
        scaled_dot=uses_scaled_dot(problem, config, target_of(device_of(tensors.a))),
    )
    operands = a.matrix, b.matrix, b.expert_stride, a.scales, b.scales, tensor_scales_of(tensors)
    sizes = problem.m, problem.n, problem.k
    options = {name: config[name] for name in _COMPILER_OPTIONS}
    portable_scaled_matmul[(most_tiles(problem, config) * splits,)](
        *operands, routing, out, epi_args, *sizes, config["group_m"], plan, **options
    )
