"""The op `quantise`: activations and their scales in one pass, optionally after an RMS norm or SwiGLU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from triton import knobs

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.rowwise.problem import MOST_EXPERTS
from warptune.kernels.rowwise.reference import outputs_of, swiglu
from warptune.kernels.rowwise.tensors import Inputs
from warptune.kernels.scaled import quantising
from warptune.kernels.scaled.formats import format_named
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.quantising import Quantised
from warptune.records import Scalar
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.rms_norm import DTYPES, check_norm, check_numbers, norm_fields, rms_norm, with_contiguous_rows

_FUSED = "none", "rms_norm", "swiglu"


def quantise(
    values: torch.Tensor,
    format: str,
    *,
    weights: bool = False,
    offsets: torch.Tensor | None = None,
    swizzled: bool = True,
    group_size: int | None = None,
    zero_points: bool = False,
    fused: str = "none",
    norm_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: torch.Tensor | None = None,
    config: Mapping[str, Scalar] | None = None,
) -> Any:
    """`warptune.kernels.quantise`, with the best known config and with what comes before it in a layer.

    `fused="rms_norm"` first applies `rms_norm(values, norm_weight, eps, …)`. With a `residual` the result is a pair:
    the `Quantised`, and `values + residual`. `fused="swiglu"` takes [m, 2k]: each row's gate, then its partner.
    """
    check_numbers(eps, weight_offset)
    has_norm_options = norm_weight is not None or residual is not None or weight_offset != 0
    if fused != "none" or has_norm_options:
        _check_fusion(values, weights, fused, has_norm_options)
    pair = format_named(format)
    layout: dict[str, Any] = {"swizzled": swizzled, "group_size": group_size, "zero_points": zero_points}
    is_plain = not weights and group_size is None and not zero_points
    is_for_kernel = is_plain and pair.activations.scale and _has_kernel(values, offsets)
    if fused != "none" and not (is_for_kernel and values.itemsize == 2):
        values, summed = _unfused(values, fused, norm_weight, eps, weight_offset, residual)
        result = quantise(values, format, offsets=offsets, config=config, **layout)
        return result if residual is None else (result, summed)
    if not is_for_kernel:
        return quantising.quantise_in_pytorch(values, format, weights=weights, offsets=offsets, **layout)
    data, scale, *others = _OP(
        (values if values.dtype in DTYPES else values.float(), residual, norm_weight, offsets),
        (pair.name, swizzled, fused, eps, weight_offset),
        config,
    )
    tensor_scale = others[0] if pair.activations.has_tensor_scale else None
    if data.requires_grad:  # The data alone stays in the graph, to refuse a backward pass.
        scale, tensor_scale = scale.detach(), None if tensor_scale is None else tensor_scale.detach()
    result = Quantised(data, scale, tensor_scale, pair.name, False, offsets, swizzled)
    return result if residual is None else (result, others[-1])


def _check_fusion(values: Any, weights: bool, fused: str, has_norm_options: bool) -> None:
    if fused not in _FUSED:
        raise InvalidInput(unknown_name("fused step", str(fused), _FUSED), "fused")
    if has_norm_options and fused != "rms_norm":
        raise InvalidInput('norm_weight, weight_offset and residual apply only with fused="rms_norm"', "fused")
    is_floats = isinstance(values, torch.Tensor) and values.is_floating_point() and values.itemsize > 1
    if weights or not is_floats or values.dim() != 2:
        raise InvalidInput(f"{fused} is fused only with activations: a matrix of floats of 16 bits or more", "values")
    if fused == "swiglu" and values.shape[1] % 2:
        raise InvalidInput("swiglu needs an even number of columns: the gate's, then its partner's", "values")


def _has_kernel(values: object, offsets: object) -> bool:
    """What has none is left to PyTorch, whose checks also explain what is no input at all."""
    return (
        isinstance(values, torch.Tensor)
        and (values.is_cuda or (_INTERPRETS and values.is_cpu))
        and (values.dtype in DTYPES or values.dtype == torch.float64)
        and values.numel() > 0
        and (offsets is None or (isinstance(offsets, torch.Tensor) and offsets.numel() <= MOST_EXPERTS))
    )


def _unfused(
    values: torch.Tensor, fused: str, weight: Any, eps: float, weight_offset: float, residual: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if fused == "swiglu":
        return swiglu(values).to(values.dtype), None
    if values.is_cpu and not _INTERPRETS:
        _OP.check_types((values, residual, weight, None))
        check_norm(values, residual, weight, eps, weight_offset)
        outputs = outputs_of(fused, None, Inputs(values, residual, weight, None, eps, weight_offset))
        return outputs.values, outputs.summed
    result: Any = rms_norm(values, weight, eps, residual=residual, weight_offset=weight_offset)
    return (result, None) if residual is None else result


def _outputs(
    tensors: Sequence[Any], format: str, swizzled: bool, fused: str, eps: float, weight_offset: float
) -> list[torch.Tensor]:
    values, residual, weight, offsets = tensors
    if fused == "rms_norm":
        check_norm(values, residual, weight, eps, weight_offset)
    rows = values[:, : values.shape[1] // 2] if fused == "swiglu" else values
    operand = quantising.format_of_values(format_named(format), rows, False, offsets, swizzled)
    return [
        values.new_empty(operand.rows, operand.k // operand.element.packing, dtype=operand.element.dtype),
        operand.empty_scales(values.device),
        *([values.new_empty(1, dtype=torch.float32)] if operand.has_tensor_scale else []),
        *([] if residual is None else [values.new_empty(values.shape)]),
    ]


def _arrange(
    outputs: list[torch.Tensor],
    tensors: Sequence[Any],
    format: str,
    swizzled: bool,
    fused: str,
    eps: float,
    weight_offset: float,
) -> LaunchArguments:
    activations = format_named(format).activations
    # No other scales depend on the routing.
    offsets = tensors[3] if (swizzled and activations.is_microscaled) or activations.has_tensor_scale else None
    x, residual, weight, offsets = map(with_contiguous_rows, (*tensors[:3], offsets))
    fields: dict[str, Scalar] = {
        **{"m": len(x), "k": outputs[0].shape[1] * activations.element.packing, "format": format, "fused": fused},
        **norm_fields(x, residual, weight),
        **{"swizzled": swizzled, "experts": 0 if offsets is None else len(offsets)},
    }
    inputs = Inputs(x, residual, weight, offsets, float(eps), float(weight_offset))
    return LaunchArguments(fields, [bits_of(each) for each in outputs], inputs)


_INTERPRETS = knobs.runtime.interpret  # Read once, as Triton's kernels do: torch.compile cannot trace the knob.
_TENSORS = "Tensor values, Tensor? residual, Tensor? norm_weight, Tensor? offsets"
_OP = Op(
    "quantise", f"{_TENSORS}, str format, bool swizzled, str fused, float eps, float weight_offset", _outputs, _arrange
)
_OP.refuse_gradient()
