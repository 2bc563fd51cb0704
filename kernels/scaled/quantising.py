"""`quantise` and `dequantise`: between real matrices and the operands of `scaled_matmul` and `grouped_matmul`."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, cast

import torch

from warptune.errors import InvalidInput
from warptune.kernels.core.tensors import has_tangent
from warptune.kernels.scaled.formats import Format, format_named
from warptune.kernels.scaled.formats.elements import E8M0, bits_of
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import Packed, PackedWeights, Plain, checked_layout, layout_for


class Quantised(NamedTuple):
    """One operand as the kernels and PyTorch take it, and how to read it. What its format does not have is None.

    A weight-only format's tensors are packed, so they do not show its `k`.
    """

    data: torch.Tensor
    scale: torch.Tensor | None
    tensor_scale: torch.Tensor | None
    format: str
    weights: bool = False
    offsets: torch.Tensor | None = None
    swizzled: bool = True
    zero_points: torch.Tensor | None = None
    k: int | None = None


def quantise(
    values: torch.Tensor,
    format: str,
    *,
    weights: bool = False,
    offsets: torch.Tensor | None = None,
    swizzled: bool = True,
    group_size: int | None = None,
    zero_points: bool = False,
) -> Quantised:
    """Activations [m, k], or with `weights` [k, n] or [experts, k, n]. The result is contiguous along k.

    The activations of a grouped product need its `offsets`. No values are read on the host.
    `group_size`, which is 128 unless given, and `zero_points` are for `int4` weights.
    """
    options: dict[str, Any] = {"group_size": group_size, "zero_points": zero_points}
    if not weights and isinstance(values, torch.Tensor) and values.is_cuda and group_size is None and not zero_points:
        from warptune.runtime import quantise as tuned  # The one import from a layer above: it has the tuned configs.

        return tuned(values, format, offsets=offsets, swizzled=swizzled)  # type: ignore[no-any-return]
    return quantise_in_pytorch(values, format, weights=weights, offsets=offsets, swizzled=swizzled, **options)


def quantise_in_pytorch(
    values: torch.Tensor,
    format: str,
    *,
    weights: bool = False,
    offsets: torch.Tensor | None = None,
    swizzled: bool = True,
    group_size: int | None = None,
    zero_points: bool = False,
) -> Quantised:
    pair = format_named(format)
    operand = format_of_values(pair, values, weights, offsets, swizzled)
    if (group_size is not None or zero_points) and (pair.name != "int4" or not weights):
        raise InvalidInput(f"group_size and zero_points are for int4 weights alone, not for this {pair.name}", "format")
    if isinstance(operand, PackedWeights):
        return _packed(pair, layout_for(operand, group_size, zero_points), values)
    if pair.is_weight_only:
        raise InvalidInput(
            f"{pair.name} is for weights alone: give weights=True, and the activations as they are", "format"
        )
    element = operand.element
    rows, scale, tensor_scale = (values.mT if weights else values).detach(), None, None
    if operand.scale is None:
        data = element.encode(rows).contiguous()
    elif rows.numel() == 0:
        data = rows.new_empty(*rows.shape[:-1], operand.k // element.packing, dtype=element.dtype)
        scale = rows.new_empty(0, dtype=operand.scale.dtype)
        tensor_scale = rows.new_ones(operand.stack or 1, dtype=torch.float32) if operand.has_tensor_scale else None
    else:
        # One expert at a time: all of them in float32 might not fit.
        matrices = rows if operand.stack else [rows]
        encoded = (operand.encode(matrix.float(), offsets) for matrix in matrices)
        codes, plain, tensor_scales = zip(*encoded, strict=True)
        data = torch.stack(codes).reshape(*rows.shape[:-1], -1).view(element.dtype)
        scale = operand.from_plain(torch.stack(plain).reshape(operand.plain_shape), offsets)
        tensor_scale = torch.cat(tensor_scales) if operand.has_tensor_scale else None
    data = _refusing_gradient(data.mT if weights else data, values)
    return Quantised(data, scale, tensor_scale, pair.name, weights, offsets, swizzled)


def _packed(pair: Format, layout: PackedWeights, values: torch.Tensor) -> Quantised:
    rows = values.detach().mT
    if values.dim() == 2 or layout.experts:
        packed = packed_from(pair.name, layout, lambda expert: layout.quantised(rows[expert]))
    else:  # one matrix shows the shapes and types of a stack of none
        one = packed_from(pair.name, layout, lambda _: layout.quantised(rows.sum(0)))
        packed = Quantised._make(part[None][:0] if isinstance(part, torch.Tensor) else part for part in one)
    return packed._replace(scale=_refusing_gradient(cast(torch.Tensor, packed.scale), values))


def packed_from(format: str, layout: PackedWeights, plain_of: Callable[[Any], Plain]) -> Quantised:
    """`plain_of` takes an expert's index, or `...` for a single matrix. All of them unpacked might not fit."""
    matrices = [layout.pack(plain_of(index)) for index in range(layout.experts) or [...]]
    data, scale, zero_points = (
        torch.stack(parts) if layout.experts and parts[0] is not None else parts[0]
        for parts in zip(*matrices, strict=True)
    )
    scale = scale.view(E8M0.dtype) if layout.scale is E8M0 else scale
    return Quantised(data, scale, None, format, True, zero_points=zero_points, k=layout.k)


def k_of_packed(operand: Quantised) -> int:
    if operand.k is None:
        raise InvalidInput(f"a Quantised of {operand.format} needs its k, which the packed tensors do not show", "k")
    return operand.k


def format_of_values(
    pair: Format, values: torch.Tensor, weights: bool, offsets: torch.Tensor | None, swizzled: bool
) -> OperandFormat:
    """Checks what is to be quantised."""
    if not isinstance(values, torch.Tensor):
        raise InvalidInput(f"the values must be a tensor, not {type(values).__name__}", "values")
    if not values.is_floating_point() or values.itemsize < 2:
        raise InvalidInput(f"the values must be floats of 16 bits or more, not {values.dtype}", "values")
    operand = _operand_format(pair, values, weights, offsets, swizzled, packed=False)
    if operand.k % operand.element.packing and not pair.is_weight_only:
        raise InvalidInput(f"k must be even for {pair.name}, which packs two values along k into each byte", "values")
    return operand


def dequantise(operand: Quantised, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that the kernels multiply, in the shape that `quantise` was given."""
    if not isinstance(operand, Quantised):
        raise InvalidInput(f"dequantise takes a Quantised, which has the scales too, not {type(operand).__name__}")
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}", "dtype")
    pair, (data, scale, tensor_scale) = format_named(operand.format), operand[:3]
    if pair.is_weight_only:
        return _unpacked(pair, operand, dtype)
    check_dtypes(pair, operand.weights, data=data, scale=scale, tensor_scale=tensor_scale)
    stored = _operand_format(pair, data, operand.weights, operand.offsets, operand.swizzled, packed=True)
    if scale is None:
        return data.to(dtype)
    rows = bits_of(data).mT if operand.weights else bits_of(data)
    if rows.numel() == 0:
        values = rows.new_empty(*rows.shape[:-1], stored.k, dtype=dtype)
    else:
        check_scale_shape(pair, stored, scale)
        values = stored.decode(rows, stored.to_plain(bits_of(scale), operand.offsets))
        if tensor_scale is not None:
            values *= _for_each_row(stored, tensor_scale.reshape(-1), operand.offsets)
    return _refusing_gradient((values.mT if operand.weights else values).to(dtype), data)


def _unpacked(pair: Format, operand: Quantised, dtype: torch.dtype) -> torch.Tensor:
    parts: Any = operand.data, operand.scale, operand.zero_points
    layout = checked_layout(pair.name, pair.weights, Packed(*parts), k_of_packed(operand))
    values = operand.data.new_empty(*operand.data.shape[:-3], layout.rows, layout.k, dtype=dtype)
    for index in product(*map(range, values.shape[:-2])):
        values[index] = layout.values(Packed._make(None if part is None else part.detach()[index] for part in parts))
    return _refusing_gradient(values.mT, parts[1])


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError(
            "warptune's quantise has no gradient. Call it under torch.no_grad(), or detach its input."
        )


def _refusing_gradient(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Keeps `result` in the graph of `source`. Cut off from it, a backward pass would take the gradient for zero."""
    if has_tangent(source):
        raise NotImplementedError("warptune's quantise has no forward-mode gradient")
    if source.requires_grad and torch.is_grad_enabled():
        result = _NoGradient.apply(result, source)  # type: ignore[no-untyped-call]
    return result


def _operand_format(
    pair: Format, matrix: torch.Tensor, weights: bool, offsets: torch.Tensor | None, swizzled: bool, *, packed: bool
) -> OperandFormat:
    packing = (pair.weights if weights else pair.activations).element.packing if packed else 1
    if matrix.dim() not in ((2, 3) if weights else (2,)):
        shapes = "activations are [m, k], and with weights=True [k, n] or [experts, k, n]"
        raise InvalidInput(f"the shape {list(matrix.shape)} does not fit: {shapes}", "values")
    if not swizzled and not pair.can_swizzle:
        raise InvalidInput(f"swizzled applies only to MX and NVFP4 scales, not to {pair.name}", "swizzled")
    if weights:
        if offsets is not None:
            raise InvalidInput("offsets share out the activations' rows; weights have an axis of experts", "offsets")
        experts = len(matrix) if matrix.dim() == 3 else 0
        return pair.weights(matrix.shape[-1], matrix.shape[-2] * packing, True, experts, swizzled)
    if offsets is not None:
        is_vector = isinstance(offsets, torch.Tensor) and offsets.dim() == 1
        if not is_vector or offsets.dtype != torch.int32 or len(offsets) == 0:
            raise InvalidInput("offsets must be an int32 vector of where each expert's rows end", "offsets")
        if offsets.device != matrix.device:
            raise InvalidInput(f"offsets are on {offsets.device}, and the values on {matrix.device}", "offsets")
    return pair.activations(
        matrix.shape[0], matrix.shape[1] * packing, False, 0 if offsets is None else len(offsets), swizzled
    )


def check_dtypes(pair: Format, weights: bool, **tensors: torch.Tensor | None) -> None:
    """Of one operand's data, scales and tensor scale, in that order and under the names that the caller knows."""
    dtypes = (pair.weights if weights else pair.activations).dtypes()
    for (field, tensor), wanted in zip(tensors.items(), dtypes, strict=True):
        if not isinstance(tensor, torch.Tensor | None):
            raise InvalidInput(f"{pair.name}'s {field} must be a tensor, not {type(tensor).__name__}", field)
        if (found := None if tensor is None else tensor.dtype) != wanted:
            raise InvalidInput(f"{pair.name}'s {field} must be {wanted}, not {found}", field)


def check_scale_shape(pair: Format, operand: OperandFormat, scale: torch.Tensor) -> None:
    if not operand.accepts_scales(scale):
        wanted, found = list(operand.scale_shape), list(scale.shape)
        raise InvalidInput(f"{pair.name}'s scale for this data has the shape {wanted}, not {found}", "scale")


def _for_each_row(operand: OperandFormat, tensor_scale: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
    if len(tensor_scale) == 1:
        return tensor_scale
    if len(tensor_scale) != operand.experts:
        raise InvalidInput("tensor_scale must have one element, or one for each expert", "tensor_scale")
    if offsets is None:
        return tensor_scale[:, None, None]
    rows = torch.arange(operand.rows, dtype=offsets.dtype, device=offsets.device)
    return tensor_scale[torch.searchsorted(offsets[:-1], rows, right=True), None]
