"""A matmul's tensors, and how every implementation hands them to its kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from warptune.kernels.common.addressing import Access, Describe, kernel_arguments
from warptune.kernels.common.epilogue import EpilogueArgs, EpiloguePlan
from warptune.kernels.common.heuristics import is_wasteful
from warptune.kernels.common.occupancy import Tile
from warptune.kernels.common.repacking import on_cache_lines
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.split_k import split_workspace
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.records import Device


class Halves(NamedTuple):
    """A gated product's `b` as two matrices of [k, n / 2], with equal strides. Only a launch takes it."""

    gate: torch.Tensor
    partner: torch.Tensor


class Tensors(NamedTuple):
    """`b` is [k, n]. What the problem does not ask for is None."""

    out: Any
    a: torch.Tensor
    b: torch.Tensor
    scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    extras: tuple[Any, ...] = ()


def tile_count(problem: MatmulProblem, config: dict[str, Any]) -> int:
    return ceil_div(problem.m, config["block_m"]) * ceil_div(problem.width, config["block_n"])


def wastes_schedule(problem: MatmulProblem, config: dict[str, Any], device: Device, step_k: int) -> bool:
    return is_wasteful(config, device, tile_count(problem, config), ceil_div(problem.k, step_k), problem.m)


def a_argument(
    problem: MatmulProblem,
    tensors: Tensors,
    block: Sequence[int] = (),
    describe: Describe | None = None,
    repack: bool = False,
) -> tuple[object, Access]:
    """A as [m, k]."""
    matrices = on_cache_lines([tensors.a], problem.a_transposed) if repack else [tensors.a]
    (a,), access = kernel_arguments(matrices, problem.a_transposed, block, describe)
    return a, access


def b_arguments(
    problem: MatmulProblem,
    tensors: Tensors,
    block: Sequence[int] = (),
    describe: Describe | None = None,
    repack: bool = False,
) -> tuple[object, object | None, Access]:
    """B as [n, k], so that it is loaded like A. A gated epilogue makes it two matrices: the gate's and its partner's.

    They are separate arguments because Triton 3.6 compiles a descriptor inside a tuple, but cannot launch it.
    """
    b, transposed = tensors.b, not problem.b_transposed
    halves = [half.T for half in b] if isinstance(b, Halves) else _halves(problem, b.T)
    halves = on_cache_lines(halves, transposed) if repack else halves
    matrices, access = kernel_arguments(halves, transposed, block, describe)
    return matrices[0], matrices[1] if problem.gated else None, access


def _halves(problem: MatmulProblem, rows: torch.Tensor) -> Sequence[torch.Tensor]:
    return (rows[: problem.width], rows[problem.width :]) if problem.gated else (rows,)


def output_arguments(
    problem: MatmulProblem,
    config: dict[str, Any],
    tensors: Tensors,
    chunk: Sequence[int] = (),
    describe: Describe | None = None,
    tile: Tile | None = None,
) -> tuple[object, EpilogueArgs, EpiloguePlan]:
    """`chunk` is the shape of one TMA store. `tile` is for the kernels whose tiles are padded, and shared out."""
    out, out_access = tensors.out, None
    if not problem.stores_itself:
        (out,), out_access = kernel_arguments([out], False, chunk, describe)
    residual, residual_access = None, None
    if tensors.residual is not None:
        (residual,), residual_access = kernel_arguments([tensors.residual], False)
    bias, bias_access = None, None
    if tensors.bias is not None:
        bias, bias_access = kernel_arguments([half[None, :] for half in _halves(problem, tensors.bias)], False)
    splits = config["split_k"]
    area, writers = (tile.height * tile.padded, tile.slabs) if tile else (config["block_m"] * config["block_n"], 1)
    partials, arrivals = split_workspace(
        tile_count(problem, config), splits, problem.parts * area, writers, tensors.a.device
    )
    epi_args = EpilogueArgs(
        scale=tensors.scale,
        bias=bias,
        residual=residual,
        function=None if problem.fused is None else problem.fused.function,
        extras=tensors.extras or None,
        partials=partials,
        arrivals=arrivals,
    )
    epilogue = EpiloguePlan(
        out_access,
        bias_access,
        residual_access,
        splits,
        config["store_chunks"],
        config.get("swap", False),
        tile.widest if tile else 0,
    )
    return out, epi_args, epilogue
