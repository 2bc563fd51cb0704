"""The op `attention_backward`, and its registration as the gradient of `attention`."""

from collections.abc import Sequence
from typing import Any

import torch

from warptune.kernels.attention.problem import FP8_DTYPES
from warptune.kernels.attention_backward.problem import WIDEST_HEAD
from warptune.runtime.ops.attention import (
    ATTENTION,
    PARAMETERS,
    Operands,
    Options,
    as_batch,
    has_no_keys,
    kernel_inputs,
    loadable,
)
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import dense, dtype_name


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    count = len(Operands._fields)
    ctx.options = Options(*inputs[count:-1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], output[1] if ctx.options.lse else None, *inputs[:count])


def _backward(context: Any, gradients: list[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    out, lse, *tensors = context.saved_tensors
    given, options = Operands(*tensors), context.options
    if reason := _why_not(given):
        raise NotImplementedError(
            f"warptune's attention has no gradient {reason}. Call it under torch.no_grad(), or detach its inputs."
        )
    if lse is None:  # as in a graph that was traced with no gradient in view
        _, lse = ATTENTION(given, options._replace(lse=True), None)
    d_out, d_lse = (*gradients, None)[:2]
    operands = torch.zeros_like(out) if d_out is None else d_out, d_lse, out, lse, *given
    found = _OP(operands, (*options, torch.are_deterministic_algorithms_enabled()), None)
    named = dict(zip(("q", "k", "v", "sinks"), found, strict=False))
    return *(named.get(name) for name in (*Operands._fields, *Options._fields)), None


def _why_not(given: Operands) -> str | None:
    if given.pages is not None:
        return "for a paged cache"
    if dtype_name(given.k.dtype) in FP8_DTYPES:
        return "for an FP8 cache"
    return f"for heads wider than {WIDEST_HEAD}" if given.q.shape[-1] > WIDEST_HEAD else None


def _outputs(tensors: Sequence[Any], *_: Any) -> list[torch.Tensor]:
    given = Operands(*tensors[4:])
    return [
        *map(_gradient_for, given[:3]),
        *([] if given.sinks is None else [given.q.new_empty(given.sinks.shape, dtype=torch.float32)]),
    ]


def _gradient_for(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and in the tensor's own layout, or undoing a split into heads would copy it."""
    if tensor.dim() == 3 or tensor.stride(1) >= tensor.stride(2):
        return tensor.new_empty(tensor.shape)
    _, heads, length, dim = tensor.shape
    return tensor.new_empty_strided(tensor.shape, (length * heads * dim, dim, heads * dim, 1))


def _arrange(outputs: list[torch.Tensor], tensors: Sequence[Any], *rest: Any) -> LaunchArguments | None:
    (d_out, d_lse, out, lse), given = tensors[:4], Operands(*tensors[4:])
    if out.numel() == 0 or has_no_keys(given):
        for output in outputs:
            output.zero_()
        if given.sinks is not None and d_lse is not None:  # each real query's log-sum-exp is its sink
            outputs[3].copy_(d_lse.where(lse.isfinite(), 0).movedim(-2, 0).flatten(1).sum(1))
        return None
    fields, inputs = kernel_inputs(given, Options(*rest[:-1]))
    fields |= {"lse": d_lse is not None, "latent": False, "deterministic": rest[-1]}
    d_out, out = (loadable(as_batch(tensor)) for tensor in (d_out, out))
    d_lse, lse = (None if tensor is None else dense(tensor).view(out.shape[:3]) for tensor in (d_lse, lse))
    return LaunchArguments(fields, tuple(map(as_batch, outputs)), (d_out, d_lse, out, lse, *inputs))


_OP = Op(
    "attention_backward",
    f"Tensor d_out, Tensor? d_lse, Tensor out, Tensor out_lse, {PARAMETERS}, bool deterministic",
    _outputs,
    _arrange,
)
_OP.refuse_gradient()
torch.library.register_autograd(ATTENTION.full_name, _backward, setup_context=_setup_context)
