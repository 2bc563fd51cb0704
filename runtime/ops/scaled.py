"""The ops `scaled_matmul` and `grouped_matmul`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.scaled.formats import Format, format_named
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.quantising import Quantised, check_dtypes, check_scale_shape
from warptune.records import Scalar
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import check, copied, dense, dtype_name, has_rows, is_aligned

Operand = torch.Tensor | Quantised

_PLAIN_FORMATS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def scaled_matmul(
    a: Operand,
    b: Operand,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    *,
    format: str | None = None,
    tensor_scale_a: torch.Tensor | None = None,
    tensor_scale_b: torch.Tensor | None = None,
    swizzled: bool = True,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, Scalar] | None = None,
) -> torch.Tensor:
    """`dequantise(a) @ dequantise(b) + bias` for `a` [m, k] and `b` [k, n], with the best known config.

    Give what `quantise` made of both, or tensors with their scales and `format`, which is `fp8_block` by default.
    """
    tensors, format, swizzled = _unpacked(a, b, (scale_a, scale_b, tensor_scale_a, tensor_scale_b), format, swizzled)
    return _SCALED((*tensors, bias), (format or "fp8_block", swizzled, out_dtype), config)[0]


def grouped_matmul(
    a: Operand,
    b: Operand,
    offsets: torch.Tensor,
    scale_a: torch.Tensor | None = None,
    scale_b: torch.Tensor | None = None,
    *,
    format: str | None = None,
    tensor_scale_a: torch.Tensor | None = None,
    tensor_scale_b: torch.Tensor | None = None,
    swizzled: bool = True,
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, Scalar] | None = None,
) -> torch.Tensor:
    """Each expert's rows of `a` [m, k] times its own matrix of `b` [experts, k, n], with the best known config.

    `offsets` says where each expert's rows end. Scaled operands are given as for `scaled_matmul`.
    """
    tensors, format, swizzled = _unpacked(a, b, (scale_a, scale_b, tensor_scale_a, tensor_scale_b), format, swizzled)
    if not isinstance(tensors[0], torch.Tensor) or not isinstance(offsets, torch.Tensor):
        _GROUPED.check_types((*tensors, offsets))
    is_one_matrix = isinstance(a, Quantised) and a.offsets is None and swizzled
    if is_one_matrix and format and format_named(format).activations.is_microscaled and offsets.numel() > 1:
        raise InvalidInput("each expert's scales must start a new tile, so give `quantise` the offsets too", "a")
    format = format or _PLAIN_FORMATS.get(tensors[0].dtype, "fp8_block")
    return _GROUPED((*tensors, offsets), (format, swizzled, out_dtype), config)[0]


def _unpacked(
    a: Operand, b: Operand, scales: tuple[Any, ...], format: str | None, swizzled: bool
) -> tuple[tuple[Any, ...], str | None, bool]:
    if not isinstance(a, Quantised) and not isinstance(b, Quantised):
        return (a, b, *scales), format, swizzled
    if not isinstance(a, Quantised) or not isinstance(b, Quantised) or a.weights or not b.weights:
        raise InvalidInput("give two tensors, or what `quantise` made of activations and of weights, in that order")
    if any(scale is not None for scale in scales):
        raise InvalidInput("what `quantise` made has its scales with it, so give no others")
    if a.format != b.format or a.swizzled != b.swizzled or format not in (None, a.format):
        raise InvalidInput("a and b must be quantised with the same format and swizzling", "format")
    return (a.data, b.data, a.scale, b.scale, a.tensor_scale, b.tensor_scale), a.format, a.swizzled


def _scaled_outputs(tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any) -> list[torch.Tensor]:
    a, b, *_, bias = tensors
    if a.dim() != 2 or b.dim() != 2:
        raise InvalidInput(f"scaled_matmul takes a [m, k] and b [k, n], not {list(a.shape)} and {list(b.shape)}")
    out = _empty_product(tensors, format, out_dtype)
    check("bias", bias, b.shape[1:], out.dtype)
    return [out]


def _grouped_outputs(tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any) -> list[torch.Tensor]:
    a, b, *_, offsets = tensors
    if a.dim() != 2 or b.dim() != 3:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise InvalidInput(f"grouped_matmul takes a [m, k] and b [experts, k, n], not {shapes}")
    check("offsets", offsets, b.shape[:1], torch.int32)
    return [_empty_product(tensors, format, out_dtype)]


def _empty_product(tensors: Sequence[Any], format: str, out_dtype: torch.dtype | None) -> torch.Tensor:
    pair, (a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, _) = format_named(format), tensors
    check_dtypes(pair, False, a=a, scale_a=scale_a, tensor_scale_a=tensor_scale_a)
    check_dtypes(pair, True, b=b, scale_b=scale_b, tensor_scale_b=tensor_scale_b)
    if a.shape[1] * pair.activations.element.packing != b.shape[-2] * pair.weights.element.packing:
        raise InvalidInput(f"a [m, k] and b [k, n] must have the same k, not {list(a.shape)} and {list(b.shape)}")
    dtype = out_dtype or (torch.float16 if a.dtype == torch.float16 else torch.bfloat16)
    out: torch.Tensor = a.new_empty(a.shape[0], b.shape[-1], dtype=dtype)
    return out


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any
) -> LaunchArguments | None:
    (out,), (a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, last) = outputs, tensors
    bias, offsets = (None, last) if b.dim() == 3 else (last, None)
    if a.numel() == 0 or b.numel() == 0:
        out.zero_() if bias is None else out.copy_(bias)
        return None
    pair, (m, n), experts = format_named(format), out.shape, 0 if offsets is None else len(offsets)
    k = a.shape[1] * pair.activations.element.packing
    a_format, b_format = pair.activations(m, k, False, experts, swizzled), pair.weights(n, k, True, experts, swizzled)
    b_transposed = b_format.element.packing > 1 or has_rows(b.mT) or not has_rows(b)
    fields: dict[str, Scalar] = {
        **({"experts": experts} if experts else {"bias": bias is not None}),
        **{"m": m, "n": n, "k": k, "format": pair.name, "layout": "nt" if b_transposed else "nn"},
        **{"swizzled": swizzled, "out_dtype": dtype_name(out.dtype)},
    }
    inputs = (
        *(_stacked_rows(a), _stacked_rows(b.mT).mT if b_transposed else _stacked_rows(b)),
        *(_scales(pair, a_format, scale_a), _scales(pair, b_format, scale_b)),
        *(_tensor_scale(experts, scale) for scale in (tensor_scale_a, tensor_scale_b)),
        *(None if vector is None else dense(vector) for vector in (bias, offsets)),
    )
    return LaunchArguments(fields, out, inputs)


def _stacked_rows(matrices: torch.Tensor) -> torch.Tensor:
    """These kernels have no unaligned problems, and take the experts' rows as one matrix."""
    is_stacked = matrices.dim() == 2 or matrices.stride(0) == matrices.shape[1] * matrices.stride(1)
    return matrices if is_stacked and has_rows(matrices) and is_aligned(matrices.flatten(0, -2)) else copied(matrices)


def _scales(pair: Format, operand: OperandFormat, scales: torch.Tensor | None) -> torch.Tensor | None:
    if scales is None:
        return None
    check_scale_shape(pair, operand, scales)
    return dense(scales).view(*operand.stack, -1) if operand.tiled else scales


def _tensor_scale(experts: int, scale: torch.Tensor | None) -> torch.Tensor | None:
    if scale is not None and scale.numel() not in (1, experts or 1):
        raise InvalidInput("a tensor scale must have one element, or one for each expert", "tensor_scale")
    return None if scale is None else scale.reshape(-1)


_OPERANDS = "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? tensor_scale_a, Tensor? tensor_scale_b"
_OPTIONS = "str format, bool swizzled, ScalarType? out_dtype"
_SCALED = Op("scaled_matmul", f"{_OPERANDS}, Tensor? bias, {_OPTIONS}", _scaled_outputs, _arrange)
_GROUPED = Op("grouped_matmul", f"{_OPERANDS}, Tensor offsets, {_OPTIONS}", _grouped_outputs, _arrange)
_SCALED.refuse_gradient()
_GROUPED.refuse_gradient()
