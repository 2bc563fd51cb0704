"""Converters from checkpoints' packed 4-bit weights to the weight-only formats. They move bits, and round nothing.

The parameters have the names of the checkpoint's tensors. Experts' tensors may be stacked along a first axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.formats.packed import GROUP_SIZES, MIDDLE, Int4, Mxfp4Weights, Plain, nibbles_of
from warptune.kernels.scaled.quantising import Quantised, packed_from

_IN_A_WORD = 8
_HALVES = torch.float16, torch.bfloat16
_E8M0 = torch.uint8, torch.float8_e8m0fnu
_MX_BLOCK = 32


def from_awq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    *,
    group_size: int | None = None,
    version: str = "gemm",
) -> Quantised:
    """AWQ's `qweight` [k, n / 8], `qzeros` [groups, n / 8] and `scales` [groups, n], as `int4` with zero points."""
    if str(version).lower() != "gemm":
        raise InvalidInput(f"AWQ's version {version!r} is not supported, only 'gemm'", "version")
    *stack, k, _ = _shape_of("qweight", qweight, (torch.int32,))
    groups, n = _shape_of("scales", scales, _HALVES)[-2:]
    why = "AWQ is supported in 4 bits and in its version 'gemm'"
    _check("scales", scales, _HALVES, [*stack, groups, n], why)
    _check("qweight", qweight, (torch.int32,), [*stack, k, n / _IN_A_WORD], why)
    _check("qzeros", qzeros, (torch.int32,), [*stack, groups, n / _IN_A_WORD], why)

    def columns(words: torch.Tensor) -> torch.Tensor:
        """A word has its even columns first."""
        return _nibbles(words).view(*words.shape, 2, 4).mT.flatten(-3).mT

    size = _group_size(k, groups, group_size)
    return _int4(lambda expert: columns(qweight[expert]), scales.mT, columns(qzeros), k, size)


def from_gptq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None = None,
    *,
    group_size: int | None = None,
    checkpoint_format: str = "gptq",
) -> Quantised:
    """GPTQ's `qweight` [k / 8, n], `qzeros` [groups, n / 8] and `scales` [groups, n], as `int4`.

    The format `gptq` stores each zero point less one, and `gptq_v2` as it is. If all are 8, none are kept.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        message = f"GPTQ's checkpoint_format {checkpoint_format!r} is not supported, only 'gptq' and 'gptq_v2'"
        raise InvalidInput(message, "checkpoint_format")
    *stack, words, n = _shape_of("qweight", qweight, (torch.int32,))
    groups, k = _shape_of("scales", scales, _HALVES)[-2], words * _IN_A_WORD
    why = "GPTQ is supported in 4 bits, and not as repacked for Marlin"
    _check("scales", scales, _HALVES, [*stack, groups, n], why)
    _check("qzeros", qzeros, (torch.int32,), [*stack, groups, ceil_div(n, _IN_A_WORD)], why)
    size = _group_size(k, groups, group_size)
    _check_order("g_idx", g_idx, k, size)
    zero_points = (_nibbles(qzeros)[..., :n] + (checkpoint_format == "gptq") & 15).mT
    is_symmetric = bool((zero_points == MIDDLE).all())
    return _int4(lambda expert: _nibbles(qweight[expert].T), scales.mT, None if is_symmetric else zero_points, k, size)


def from_compressed_tensors(
    weight_packed: torch.Tensor,
    weight_scale: torch.Tensor,
    weight_shape: torch.Tensor | Sequence[int] | None = None,
    weight_zero_point: torch.Tensor | None = None,
    weight_g_idx: torch.Tensor | None = None,
    *,
    group_size: int | None = None,
) -> Quantised:
    """Its `pack-quantized` in 4 bits as `int4`, or its `mxfp4-pack-quantized` as `mxfp4_weights`."""
    *stack, n, width = _shape_of("weight_packed", weight_packed, (torch.int32, torch.uint8))
    if weight_packed.dtype == torch.uint8:
        why = "of compressed-tensors' 4-bit floats MXFP4 is supported, and not NVFP4"
        _check("weight_scale", weight_scale, _E8M0, [*stack, n, ceil_div(2 * width, _MX_BLOCK)], why)
        if weight_zero_point is not None:
            raise InvalidInput("MXFP4 with a weight_zero_point is not supported", "weight_zero_point")
        _check_order("weight_g_idx", weight_g_idx, 2 * width, _MX_BLOCK)
        return _mxfp4(weight_packed, weight_scale)
    if weight_shape is None:
        raise InvalidInput("give weight_shape too: nothing else tells k, or that a weight has 4 bits", "weight_shape")
    k, groups = int(torch.as_tensor(weight_shape).flatten()[-1]), _shape_of("weight_scale", weight_scale, _HALVES)[-1]
    why = "compressed-tensors' integers are supported in 4 bits, with scales for groups or for channels"
    _check("weight_packed", weight_packed, (torch.int32,), [*stack, n, ceil_div(k, _IN_A_WORD)], why)
    _check("weight_scale", weight_scale, _HALVES, [*stack, n, groups], why)
    size, zero_points = _group_size(k, groups, group_size), None
    _check_order("weight_g_idx", weight_g_idx, k, size)
    if weight_zero_point is not None:  # signed like the weights, and stored with the same offset of 8
        _check("weight_zero_point", weight_zero_point, (torch.int32,), [*stack, ceil_div(n, _IN_A_WORD), groups], why)
        zero_points = _nibbles(weight_zero_point.mT)[..., :n].mT
    return _int4(lambda expert: _nibbles(weight_packed[expert])[:, :k], weight_scale, zero_points, k, size)


def from_gpt_oss(blocks: torch.Tensor, scales: torch.Tensor) -> Quantised:
    """MXFP4 `blocks` [experts, n, k / 32, 16] and their `scales` [experts, n, k / 32], as `mxfp4_weights`."""
    shape, why = _shape_of("scales", scales, _E8M0), "a block is 32 values in 16 bytes"
    _check("blocks", blocks, (torch.uint8,), [*shape, _MX_BLOCK // 2], why)
    return _mxfp4(blocks.flatten(-2), scales)


def _shape_of(name: str, tensor: object, dtypes: Sequence[torch.dtype], why: str = "") -> list[int]:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in dtypes:
        found, wanted = getattr(tensor, "dtype", type(tensor).__name__), " or ".join(map(str, dtypes))
        raise InvalidInput(f"{name} must be a tensor of {wanted}, not {found}{why and f': {why}'}", name)
    if tensor.dim() < 2 or tensor.numel() == 0 or tensor.dim() > 3 + (name == "blocks"):
        raise InvalidInput(f"{name} must be one matrix or a stack of experts', not {list(tensor.shape)}", name)
    return list(tensor.shape)


def _check(name: str, tensor: object, dtypes: Sequence[torch.dtype], shape: Sequence[float], why: str) -> None:
    if (found := _shape_of(name, tensor, dtypes, why)) != list(shape):
        wanted = ", ".join(f"{size:.10g}" for size in shape)
        raise InvalidInput(f"{name} would have the shape [{wanted}] here, not {found}: {why}", name)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Along the last axis, from each word's lowest bits on."""
    return nibbles_of(words.contiguous()[..., None].view(torch.uint8)).flatten(-2)


def _group_size(k: int, groups: int, given: int | None) -> int:
    """The checkpoint's, where the last group may be short. One for a whole row counts as whole K tiles."""
    size = _evident_group_size(k, groups) if given is None else k if given == -1 else given
    if not isinstance(size, int) or size < 1 or ceil_div(k, size) != groups:
        raise InvalidInput(f"a group_size of {size!r} does not give the {groups} scales of k = {k}", "group_size")
    if groups == 1:
        return ceil_div(k, GROUP_SIZES[-1]) * GROUP_SIZES[-1]
    if size % GROUP_SIZES[0]:
        raise InvalidInput(f"groups of {size} are not supported, only multiples of {GROUP_SIZES[0]}", "group_size")
    return size


def _evident_group_size(k: int, groups: int) -> int:
    """A power of two that divides k, or that is the only supported size to give so many groups."""
    size, step = next_power_of_two(ceil_div(k, groups)), GROUP_SIZES[0]
    fitting = [each for each in range(step, k, step) if ceil_div(k, each) == groups]
    if groups == 1 or size * groups == k or (k % groups and fitting == [size]):
        return size
    raise InvalidInput(f"give group_size: {groups} groups of k = {k} could be of several sizes", "group_size")


def _check_order(name: str, groups: Any, k: int, size: int) -> None:
    """Without reordering a checkpoint has no such tensor, or one that is empty, is all -1 or counts up."""
    if groups is None or (groups := torch.as_tensor(groups)).numel() == 0 or bool((groups == -1).all()):
        return
    if groups.shape[-1:] != (k,):
        raise InvalidInput(f"{name} must have an entry for each of k = {k}, not the shape {list(groups.shape)}", name)
    if bool((groups != torch.arange(k, device=groups.device) // size).any()):
        message = f"activation reordering (desc_act, or actorder 'group') is not supported, and {name} is out of order"
        raise InvalidInput(message, name)


def _int4(
    codes_of: Callable[[Any], torch.Tensor], scales: torch.Tensor, zero_points: torch.Tensor | None, k: int, size: int
) -> Quantised:
    """The scales and zero points are [..., n, groups]. Those of a longer group are repeated."""
    own_size = max(each for each in GROUP_SIZES if size % each == 0)
    experts = len(scales) if scales.dim() == 3 else 0
    layout = Int4(scales.shape[-2], k, True, experts, group_size=own_size, has_zero_points=zero_points is not None)

    def regrouped(of_groups: torch.Tensor) -> torch.Tensor:
        return of_groups.detach().repeat_interleave(size // own_size, -1)[:, : layout.plain_shape[-1]]

    def plain(expert: Any) -> Plain:
        own_zero_points = None if zero_points is None else regrouped(zero_points[expert])
        return Plain(codes_of(expert), regrouped(scales[expert]), own_zero_points)

    return packed_from("int4", layout, plain)


def _mxfp4(pairs: torch.Tensor, scales: torch.Tensor) -> Quantised:
    layout = Mxfp4Weights(pairs.shape[-2], 2 * pairs.shape[-1], True, len(pairs) if pairs.dim() == 3 else 0)
    return packed_from(
        "mxfp4_weights", layout, lambda expert: Plain(nibbles_of(pairs[expert]), bits_of(scales)[expert])
    )
