"""`quantise` and `dequantise`: between real matrices and the operands of `scaled_matmul` and `grouped_matmul`."""

import math
from typing import Any, NamedTuple

import torch

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.core.tensors import has_tangent
from warptune.kernels.scaled.formats import FORMATS, Format
from warptune.kernels.scaled.formats.decoding import bits_of, decoded
from warptune.kernels.scaled.formats.encoding import encoded
from warptune.kernels.scaled.formats.layouts import TILE_ROWS, Layout


class Quantised(NamedTuple):
    """One operand as the kernels and PyTorch take it, and how to read it. What its format does not have is None."""

    data: torch.Tensor
    scale: torch.Tensor | None
    tensor_scale: torch.Tensor | None
    format: str
    weights: bool = False
    offsets: torch.Tensor | None = None
    swizzled: bool = True


def quantise(
    values: torch.Tensor,
    format: str,
    *,
    weights: bool = False,
    offsets: torch.Tensor | None = None,
    swizzled: bool = True,
) -> Quantised:
    """Activations [m, k], or with `weights` [k, n] or [experts, k, n]. The result is contiguous along k.

    The activations of a grouped product need its `offsets`. No values are read on the host.
    """
    spec = _format(format)
    if not isinstance(values, torch.Tensor):
        raise InvalidInput(f"the values must be a tensor, not {type(values).__name__}", "values")
    if not values.is_floating_point() or values.itemsize < 2:
        raise InvalidInput(f"the values must be floats of 16 bits or more, not {values.dtype}", "values")
    layout = _layout(spec, values, 1, weights, offsets, swizzled)
    if layout.k % spec.packing:
        raise InvalidInput(f"k must be even for {spec.name}, which packs two values along k into each byte", "values")
    rows, scale, tensor_scale = (values.mT if weights else values).detach(), None, None
    if spec.scale is None:
        data = rows.to(spec.data).contiguous()
    elif rows.numel() == 0:
        data = rows.new_empty(*rows.shape[:-1], layout.k // spec.packing, dtype=spec.data)
        scale = rows.new_empty(0, dtype=spec.scale)
        tensor_scale = rows.new_ones(layout.stack or 1, dtype=torch.float32) if spec.has_tensor_scale else None
    else:
        # One expert at a time: all of them in float32 might not fit.
        codes, plain, own = zip(*(encoded(layout, one) for one in (rows if layout.stack else [rows])), strict=True)
        data = torch.stack(codes).reshape(*rows.shape[:-1], -1).view(spec.data)
        scale = layout.stored(torch.stack(plain).reshape(layout.plain_shape), offsets)
        tensor_scale = torch.cat(own) if spec.has_tensor_scale else None
    data = _refusing_gradient(data.mT if weights else data, values)
    return Quantised(data, scale, tensor_scale, spec.name, weights, offsets, swizzled)


def dequantise(operand: Quantised, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that the kernels multiply, in the shape that `quantise` was given."""
    if not isinstance(operand, Quantised):
        raise InvalidInput(f"dequantise takes a Quantised, which has the scales too, not {type(operand).__name__}")
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}", "dtype")
    spec, data, scale, tensor_scale = _format(operand.format), operand.data, operand.scale, operand.tensor_scale
    _check_dtype(spec, "data", data, spec.data)
    _check_dtype(spec, "scale", scale, spec.scale)
    _check_dtype(spec, "tensor_scale", tensor_scale, torch.float32 if spec.has_tensor_scale else None)
    layout = _layout(spec, data, spec.packing, operand.weights, operand.offsets, operand.swizzled)
    if scale is None:
        return data.to(dtype)
    rows = bits_of(data).mT if operand.weights else bits_of(data)
    if rows.numel() == 0:
        values = rows.new_empty(*rows.shape[:-1], layout.k, dtype=dtype)
    else:
        _check_scale_shape(layout, scale)
        values = decoded(layout, rows, layout.plain(bits_of(scale), operand.offsets))
        if tensor_scale is not None:
            values *= _for_each_row(layout, tensor_scale.reshape(-1), operand.offsets)
    return _refusing_gradient((values.mT if operand.weights else values).to(dtype), data)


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


def _format(name: str) -> Format:
    if (known := str(canonical_dtype(name))) not in FORMATS:
        raise InvalidInput(unknown_name("format", str(name), FORMATS), "format")
    return FORMATS[known]


def _layout(
    spec: Format, matrix: torch.Tensor, packing: int, weights: bool, offsets: torch.Tensor | None, swizzled: bool
) -> Layout:
    if matrix.dim() not in ((2, 3) if weights else (2,)):
        shapes = "activations are [m, k], and with weights=True [k, n] or [experts, k, n]"
        raise InvalidInput(f"the shape {list(matrix.shape)} does not fit: {shapes}", "values")
    if not swizzled and not spec.is_microscaled:
        raise InvalidInput(f"swizzled applies only to MX and NVFP4 scales, not to {spec.name}", "swizzled")
    if weights:
        if offsets is not None:
            raise InvalidInput("offsets share out the activations' rows; weights have an axis of experts", "offsets")
        experts = len(matrix) if matrix.dim() == 3 else 0
        return Layout(spec, matrix.shape[-1], matrix.shape[-2] * packing, True, experts, swizzled)
    if offsets is not None:
        is_vector = isinstance(offsets, torch.Tensor) and offsets.dim() == 1
        if not is_vector or offsets.dtype != torch.int32 or len(offsets) == 0:
            raise InvalidInput("offsets must be an int32 vector of where each expert's rows end", "offsets")
        if offsets.device != matrix.device:
            raise InvalidInput(f"offsets are on {offsets.device}, and the values on {matrix.device}", "offsets")
    return Layout(spec, len(matrix), matrix.shape[1] * packing, False, 0 if offsets is None else len(offsets), swizzled)


def _check_dtype(spec: Format, field: str, tensor: torch.Tensor | None, wanted: torch.dtype | None) -> None:
    if not isinstance(tensor, torch.Tensor | None):
        raise InvalidInput(f"{spec.name}'s {field} must be a tensor, not {type(tensor).__name__}", field)
    if (found := None if tensor is None else tensor.dtype) != wanted:
        raise InvalidInput(f"{spec.name}'s {field} must be {wanted}, not {found}", field)


def _check_scale_shape(layout: Layout, scale: torch.Tensor) -> None:
    """Like PyTorch, it takes tiled scales in any shape. How many tiles routed ones need is known only on the device."""
    if layout.routed:
        fits = scale.numel() % (TILE_ROWS * layout.padded_shape[1]) == 0 and scale.numel() > 0
    elif layout.tiled:
        fits = scale.numel() == math.prod(layout.shape)
    else:
        fits = scale.shape in (layout.shape, layout.cublas_shape)
    if not fits:
        wanted, found = list(layout.shape), list(scale.shape)
        raise InvalidInput(f"{layout.spec.name}'s scale for this data has the shape {wanted}, not {found}", "scale")


def _for_each_row(layout: Layout, tensor_scale: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
    if len(tensor_scale) == 1:
        return tensor_scale
    if len(tensor_scale) != layout.experts:
        raise InvalidInput("tensor_scale must have one element, or one for each expert", "tensor_scale")
    if offsets is None:
        return tensor_scale[:, None, None]
    rows = torch.arange(layout.rows, dtype=offsets.dtype, device=offsets.device)
    return tensor_scale[torch.searchsorted(offsets[:-1], rows, right=True), None]
