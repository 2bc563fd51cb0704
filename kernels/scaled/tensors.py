"""A scaled or grouped matmul's tensors, and what every implementation works out from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from warptune.kernels.common.addressing import VECTOR_BYTES, Describe, kernel_arguments
from warptune.kernels.common.epilogue import EpilogueArgs, EpiloguePlan
from warptune.kernels.common.occupancy import Tile
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.common.split_k import split_workspace
from warptune.kernels.common.tile_scheduler import Routing
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import Packed
from warptune.kernels.scaled.problem import BaseProblem

_MOST_LANES = 128  # that a producer warp has registers for


class Tensors(NamedTuple):
    """As `torch._scaled_mm` and `torch._grouped_mm` take them. What the problem does not have is None.

    `a` is [m, k] and `b` is [k, n], each with k halved for 4-bit values. In a grouped problem `b` and `scale_b` have
    the experts as a first axis, and the experts' matrices follow each other in memory as rows do. There
    a tensor scale has one element, or one for each expert. Each operand's format has the scales' shapes.
    A weight-only format's `b` and `scale_b` are packed, as are its `zero_points`.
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
    zero_points: torch.Tensor | None = None


def packed_weights(tensors: Tensors) -> Packed:
    parts = tensors.b, tensors.scale_b, tensors.zero_points
    is_dense = all(each is None or (each.is_contiguous() and each.data_ptr() % VECTOR_BYTES == 0) for each in parts)
    if tensors.scale_b is None or not is_dense:
        raise ValueError("packed weights have scales, and their tensors are contiguous and aligned to 16 bytes")
    return Packed(tensors.b, tensors.scale_b, tensors.zero_points)


def most_tile_rows(problem: BaseProblem, block_m: int) -> int:
    """Whatever the routing. Each expert that has rows may end in a tile that holds just one."""
    busy = min(problem.groups, problem.m)
    return busy + (problem.m - busy) // block_m


def most_tiles(problem: BaseProblem, config: dict[str, Any]) -> int:
    return most_tile_rows(problem, config["block_m"]) * ceil_div(problem.n, config["block_n"])


def routing_of(problem: BaseProblem, tensors: Tensors) -> tuple[Routing | None, int]:
    """The tile scheduler's argument, and how many lanes it needs."""
    if tensors.offsets is None:
        return None, 1
    return Routing(tensors.offsets, problem.groups), min(_MOST_LANES, max(32, next_power_of_two(problem.groups)))


def tensor_scales(tensors: Tensors) -> tuple[torch.Tensor, int, torch.Tensor, int] | None:
    """Each with its stride from one expert to the next."""
    a, b = tensors.tensor_scale_a, tensors.tensor_scale_b
    if a is None or b is None:
        return None
    return a, a.stride(0) if a.numel() > 1 else 0, b, b.stride(0) if b.numel() > 1 else 0


def tma_operand(
    operand: OperandFormat, data: torch.Tensor, k_major: bool, block: Sequence[int], describe: Describe
) -> object:
    """With the weights as a row for each output column. Experts follow each other along the axis that is strided."""
    stored = data.mT if operand.is_weights and k_major else data
    stored = bits_of(stored) if operand.element.packing > 1 else stored
    stack = stored.view(-1, stored.shape[-1]) if operand.stack else stored
    (descriptor,), access = kernel_arguments([stack if k_major else stack.T], not k_major, block, describe)
    if not access.tma or access.transposed == k_major:
        raise ValueError("the operands are not aligned and laid out as the problem says, so TMA cannot load them")
    return descriptor


def output_args(
    problem: BaseProblem,
    config: dict[str, Any],
    tensors: Tensors,
    chunk: Sequence[int] = (),
    describe: Describe | None = None,
    tile: Tile | None = None,
) -> tuple[object, EpilogueArgs, EpiloguePlan]:
    """`chunk` is the shape of one TMA store. `tile` is for the kernels whose tiles are padded, and shared out."""
    (out,), access = kernel_arguments([tensors.out], False, chunk, describe)
    if describe and not access.tma:
        raise ValueError("the output is not aligned as the problem says, so TMA cannot store it")
    bias, bias_access = (None, None) if tensors.bias is None else kernel_arguments([tensors.bias[None, :]], False)
    splits, chunks, swap = config.get("split_k", 1), config.get("store_chunks", 1), config.get("swap", False)
    area, writers = (tile.height * tile.padded, tile.slabs) if tile else (config["block_m"] * config["block_n"], 1)
    workspace = split_workspace(most_tiles(problem, config), splits, area, writers, tensors.a.device)
    plan = EpiloguePlan(access, bias_access, None, splits, chunks, swap, tile.widest if tile else 0)
    return out, EpilogueArgs(None, bias, None, None, None, *workspace), plan
