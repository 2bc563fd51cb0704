"""A scaled or grouped matmul's tensors, and what every implementation works out from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from warptune.kernels.common.addressing import Describe, kernel_arguments
from warptune.kernels.common.epilogue import EpilogueArgs, EpiloguePlan
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.common.split_k import split_workspace
from warptune.kernels.common.tile_scheduler import Routing
from warptune.kernels.scaled.problem import BaseProblem


class Tensors(NamedTuple):
    """As `torch._scaled_mm` and `torch._grouped_mm` take them. What the problem does not have is None.

    `a` is [m, k] and `b` is [k, n], each with k halved for 4-bit values. In a grouped problem `b` and `scale_b` have
    the experts as a first axis, and the experts' matrices follow each other in memory as rows do. There
    a tensor scale has one element, or one for each expert. Each operand's format has the scales' shapes.
    """

    out: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    tensor_scale_a: torch.Tensor | None = None
    tensor_scale_b: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None


def most_tile_rows(problem: BaseProblem, block_m: int) -> int:
    """Whatever the routing. Each expert that has rows may end in a tile that holds just one."""
    busy = min(problem.groups, problem.m)
    return busy + (problem.m - busy) // block_m


def most_tiles(problem: BaseProblem, config: dict[str, Any]) -> int:
    return most_tile_rows(problem, config["block_m"]) * ceil_div(problem.n, config["block_n"])


def routing_of(problem: BaseProblem, tensors: Tensors) -> tuple[Routing | None, int]:
    """The tile scheduler's argument, and how many lanes it needs."""
    if tensors.offsets is None:
        return None, 0
    return Routing(tensors.offsets, problem.groups), max(32, next_power_of_two(problem.groups))


def tensor_scales_of(tensors: Tensors) -> tuple[torch.Tensor, int, torch.Tensor, int] | None:
    """Each with its stride from one expert to the next."""
    a, b = tensors.tensor_scale_a, tensors.tensor_scale_b
    if a is None or b is None:
        return None
    return a, a.stride(0) if a.numel() > 1 else 0, b, b.stride(0) if b.numel() > 1 else 0


def stacked_weights(problem: BaseProblem, b: torch.Tensor) -> torch.Tensor:
    """B with a row for each output column. The experts follow each other along the axis that is not contiguous."""
    stored = b.mT if problem.b_transposed else b
    stack = stored.view(-1, stored.shape[-1]) if problem.grouped else stored
    return stack if problem.b_transposed else stack.T


def output_arguments(
    problem: BaseProblem,
    config: dict[str, Any],
    tensors: Tensors,
    chunk: Sequence[int] = (),
    describe: Describe | None = None,
    *,
    writers: int = 1,
) -> tuple[object, EpilogueArgs, EpiloguePlan]:
    """`chunk` is the shape of one TMA store. `writers` shares of a tile are each written on their own."""
    (out,), out_access = kernel_arguments([tensors.out], False, chunk, describe)
    bias, bias_access = (None, None) if tensors.bias is None else kernel_arguments([tensors.bias[None, :]], False)
    splits, tile = config.get("split_k", 1), config["block_m"] * config["block_n"]
    workspace = split_workspace(most_tiles(problem, config), splits, tile, writers, tensors.a.device)
    epilogue = EpiloguePlan(
        out_access, bias_access, None, splits, config.get("store_chunks", 1), config.get("swap", False)
    )
    return out, EpilogueArgs(None, bias, None, None, None, *workspace), epilogue
