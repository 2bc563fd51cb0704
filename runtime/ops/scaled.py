"""The ops `scaled_matmul` and `grouped_matmul`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.scaled.formats import WEIGHT_ONLY_FORMATS, Format, format_named
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import Packed, PackedWeights, checked_layout
from warptune.kernels.scaled.quantising import Quantised, check_dtypes, check_scale_shape, k_of_packed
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
    With a weight-only format `a` is a tensor of 16 bits, and `b` what `quantise` or a converter made.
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
        return (a, b, *scales, None), format, swizzled
    if any(scale is not None for scale in scales):
        raise InvalidInput("what `quantise` made has its scales with it, so give no others")
    if isinstance(b, Quantised) and b.format in WEIGHT_ONLY_FORMATS:
        if not isinstance(a, torch.Tensor) or format not in (None, b.format):
            raise InvalidInput(f"b is {b.format}, which takes a as a tensor of 16 bits, and no other format", "a")
        if a.dim() != 2:
            raise InvalidInput(f"a must be [m, k], not {list(a.shape)}: give it one axis of tokens", "a")
        if a.shape[1] != k_of_packed(b):
            raise InvalidInput(f"a [m, k] and b [k, n] must have the same k, not {a.shape[1]} and {b.k}")
        return (a, b.data, None, b.scale, None, None, b.zero_points), b.format, True
    if not isinstance(a, Quantised) or not isinstance(b, Quantised) or a.weights or not b.weights:
        raise InvalidInput("give two tensors, or what `quantise` made of activations and of weights, in that order")
    if a.format != b.format or a.swizzled != b.swizzled or format not in (None, a.format):
        raise InvalidInput("a and b must be quantised with the same format and swizzling", "format")
    return (a.data, b.data, a.scale, b.scale, a.tensor_scale, b.tensor_scale, None), a.format, a.swizzled


def _scaled_outputs(tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any) -> list[torch.Tensor]:
    a, shape, bias = tensors[0], _shape_of_b(tensors, format), tensors[-1]
    if a.dim() != 2 or len(shape) != 2:
        raise InvalidInput(f"scaled_matmul takes a [m, k] and b [k, n], not {list(a.shape)} and {shape}")
    out = _empty_product(tensors, shape[-1], format, out_dtype)
    check("bias", bias, shape[1:], out.dtype)
    return [out]


def _grouped_outputs(tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any) -> list[torch.Tensor]:
    a, shape, offsets = tensors[0], _shape_of_b(tensors, format), tensors[-1]
    if a.dim() != 2 or len(shape) != 3:
        raise InvalidInput(f"grouped_matmul takes a [m, k] and b [experts, k, n], not {list(a.shape)} and {shape}")
    check("offsets", offsets, shape[:1], torch.int32)
    return [_empty_product(tensors, shape[-1], format, out_dtype)]


def _shape_of_b(tensors: Sequence[Any], format: str) -> list[int]:
    if not (pair := format_named(format)).is_weight_only or tensors[0].dim() != 2:
        return list(tensors[1].shape)
    layout = _packed_layout(pair, tensors)
    return [*tensors[1].shape[:-3], layout.k, layout.rows]


def _packed_layout(pair: Format, tensors: Sequence[Any]) -> PackedWeights:
    a, b, _, scale_b, _, _, zero_points, _ = tensors
    return checked_layout(pair.name, pair.weights, Packed(b, scale_b, zero_points), a.shape[1])


def _empty_product(tensors: Sequence[Any], n: int, format: str, out_dtype: torch.dtype | None) -> torch.Tensor:
    pair, (a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, *_) = format_named(format), tensors
    if not pair.is_weight_only:
        check_dtypes(pair, False, a=a, scale_a=scale_a, tensor_scale_a=tensor_scale_a)
        check_dtypes(pair, True, b=b, scale_b=scale_b, tensor_scale_b=tensor_scale_b)
        if a.shape[1] * pair.activations.element.packing != b.shape[-2] * pair.weights.element.packing:
            raise InvalidInput(f"a [m, k] and b [k, n] must have the same k, not {list(a.shape)} and {list(b.shape)}")
    elif a.dtype not in _PLAIN_FORMATS:
        raise InvalidInput(f"with {pair.name} weights, a must be torch.bfloat16 or torch.float16, not {a.dtype}", "a")
    elif any(scale is not None for scale in (scale_a, tensor_scale_a, tensor_scale_b)):
        raise InvalidInput(f"{pair.name} has scale_b, and no other scales", "format")
    dtype = out_dtype or (torch.float16 if a.dtype == torch.float16 else torch.bfloat16)
    out: torch.Tensor = a.new_empty(a.shape[0], n, dtype=dtype)
    return out


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], format: str, swizzled: bool, out_dtype: Any
) -> LaunchArguments | None:
    (out,), (a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, zero_points, last) = outputs, tensors
    bias, offsets = (None, last) if len(_shape_of_b(tensors, format)) == 3 else (last, None)
    if a.numel() == 0 or b.numel() == 0:
        out.zero_() if bias is None else out.copy_(bias)
        return None
    pair, (m, n), experts = format_named(format), out.shape, 0 if offsets is None else len(offsets)
    k = a.shape[1] * pair.activations.element.packing
    b_transposed = pair.weights.element.packing > 1 or has_rows(b.mT) or not has_rows(b)
    fields: dict[str, Scalar] = {
        **({"experts": experts} if experts else {"bias": bias is not None}),
        **{"m": m, "n": n, "k": k, "format": pair.name, "layout": "nt" if b_transposed else "nn"},
        **{"swizzled": swizzled, "out_dtype": dtype_name(out.dtype)},
    }
    vectors = [None if vector is None else dense(vector) for vector in (bias, offsets)]
    if pair.is_weight_only:
        fields["a_dtype"] = dtype_name(a.dtype)
        if pair.name == "int4":
            fields |= {"group_size": _packed_layout(pair, tensors).group_size, "zero_points": zero_points is not None}
        packed = (
            dense(b),
            None,
            dense(scale_b),
            None,
            None,
            *vectors,
            None if zero_points is None else dense(zero_points),
        )
        return LaunchArguments(fields, out, (_stacked_rows(a), *packed))
    a_format, b_format = pair.activations(m, k, False, experts, swizzled), pair.weights(n, k, True, experts, swizzled)
    inputs = (
        *(_stacked_rows(a), _stacked_rows(b.mT).mT if b_transposed else _stacked_rows(b)),
        *(_scales(pair, a_format, scale_a), _scales(pair, b_format, scale_b)),
        *(_tensor_scale(experts, scale) for scale in (tensor_scale_a, tensor_scale_b)),
        *vectors,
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
_OPERANDS += ", Tensor? zero_points"
_OPTIONS = "str format, bool swizzled, ScalarType? out_dtype"
_SCALED = Op("scaled_matmul", f"{_OPERANDS}, Tensor? bias, {_OPTIONS}", _scaled_outputs, _arrange)
_GROUPED = Op("grouped_matmul", f"{_OPERANDS}, Tensor offsets, {_OPTIONS}", _grouped_outputs, _arrange)
_SCALED.refuse_gradient()
_GROUPED.refuse_gradient()
