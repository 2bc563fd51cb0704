"""The portable matmul's launcher."""

from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.matmul.portable.device import Plan, portable_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Tensors, a_argument, b_arguments, output_arguments, tile_count

_COMPILER_OPTIONS = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


def launch(problem: MatmulProblem, config: dict[str, Any], tensors: Tensors) -> None:
    device = device_of(tensors.a)
    target = target_of(device)
    block_m, block_n, block_k, splits = config["block_m"], config["block_n"], config["block_k"], config["split_k"]
    describe = TensorDescriptor if config["loads"] == "tma" else None
    a, a_access = a_argument(problem, tensors, (block_m, block_k), describe)
    b, partner, b_access = b_arguments(problem, tensors, (block_n, block_k), describe)
    chunk = block_m, block_n // config["store_chunks"]
    out, epi_args, epilogue = output_arguments(problem, config, tensors, chunk, describe if splits == 1 else None)
    plan = Plan(
        tiling=Tiling(block_m, block_n, block_k, splits),
        epilogue=epilogue,
        a=a_access,
        b=b_access,
        persistent=config["persistent"],
        ragged_k=not (a_access.tma and b_access.tma) and problem.k % (block_k * splits) != 0,
        precision="tf32" if problem.dtype == "tf32" and "tf32" in target.features else "ieee",
        upcast=target.backend == "cpu",
    )
    works = tile_count(problem, config) * splits
    programs = min(works, device.sm_count) if config["persistent"] else works
    options = {name: config[name] for name in _COMPILER_OPTIONS if name in config}
    sizes = problem.m, problem.width, problem.k
    portable_matmul[(programs,)](a, b, partner, out, epi_args, *sizes, config["group_m"], plan, **options, **FP_FUSION)
