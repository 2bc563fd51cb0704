"""The portable matmul's launcher."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune.kernels.launching import device_of
from warptune.kernels.matmul.portable_jit import Access, Plan, portable_matmul
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.parts.counters import zeroed_counters
from warptune.kernels.parts.matrices import needs_wide_offsets, storage_of, tma_view
from warptune.kernels.parts.sizes import ceil_div
from warptune.kernels.targets import target_of

_COMPILER_OPTIONS = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


def launch(problem: MatmulProblem, config: dict[str, Any], out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    device = device_of(out)
    target = target_of(device)
    block_m, block_n, block_k, splits = config["block_m"], config["block_n"], config["block_k"], config["split_k"]
    tma, chunks = config["loads"] == "tma", config["store_chunks"]
    a_argument, a_access = _matrix(a, problem.a_transposed, [block_m, block_k], tma)
    b_argument, b_access = _matrix(b.T, not problem.b_transposed, [block_n, block_k], tma)
    out_argument, out_access = _matrix(out, False, [block_m, block_n // chunks], tma and splits == 1)

    tiles = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n)
    partials = arrivals = None
    if splits > 1:
        partials = torch.empty(tiles * splits * block_m * block_n, dtype=torch.float32, device=out.device)
        arrivals = zeroed_counters(tiles, out.device)
    plan = Plan(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        splits=splits,
        persistent=config["persistent"],
        store_chunks=chunks,
        a=a_access,
        b=b_access,
        out=out_access,
        ragged_k=not (a_access.tma and b_access.tma) and problem.k % (block_k * splits) != 0,
        wide=needs_wide_offsets(a, b, out),
        precision="tf32" if problem.dtype == "tf32" and "tf32" in target.features else "ieee",
        upcast=target.backend == "cpu",
    )
    programs = min(tiles * splits, device.sm_count) if plan.persistent else tiles * splits
    options = {name: config[name] for name in _COMPILER_OPTIONS if name in config}
    sizes = problem.m, problem.n, problem.k
    portable_matmul[(programs,)](
        a_argument, b_argument, out_argument, partials, arrivals, *sizes, config["group_m"], plan, **options
    )


def _matrix(matrix: torch.Tensor, transposed: bool, block: list[int], tma: bool) -> tuple[object, Access]:
    """A descriptor where TMA is wanted and can address the matrix, else its pointer and strides."""
    storage = storage_of(matrix, transposed)
    if tma and (view := tma_view(matrix, storage)) is not None:
        descriptor = TensorDescriptor(matrix, *view, block[::-1] if storage.transposed else block)
        return descriptor, Access(True, *storage)
    return (matrix, *matrix.stride()), Access(False, *storage)
