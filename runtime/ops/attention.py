"""The op `attention`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import torch

from warptune.errors import InvalidInput
from warptune.kernels.attention.tensors import aligned_strides
from warptune.records import Scalar
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import autocast, check, copied, dense, dtype_name, has_rows


@overload
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, lse: Literal[False] = False, **options: Any
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, lse: Literal[True], **options: Any
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(  # type: ignore[misc]
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    window: int = 0,
    scale: float | None = None,
    q_lengths: torch.Tensor | None = None,
    kv_lengths: torch.Tensor | None = None,
    pages: torch.Tensor | None = None,
    lse: bool = False,
    config: Mapping[str, Scalar] | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`softmax(scale * q @ k.mT) @ v` for tensors of [batch, heads, length, dim], with the best known config.

    The last query lines up with the last key. With `lse` it also returns each row's log-sum-exp.
    """
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    outputs = _OP((q, k, v, q_lengths, kv_lengths, pages), (causal, window, scale, lse), config)
    return (outputs[0], outputs[1]) if lse else outputs[0]


def _outputs(tensors: Sequence[Any], causal: bool, window: int, scale: float | None, lse: bool) -> list[torch.Tensor]:
    q, k, v, q_lengths, kv_lengths, pages = tensors
    if not q.dim() == k.dim() == v.dim() == 4:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, v))
        raise InvalidInput(f"q, k and v must be [batch, heads, length, dim], not {shapes}")
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise InvalidInput(f"q must be bfloat16 or float16, not {q.dtype}", "q")
    if scale is not None and not scale > 0:
        raise InvalidInput(f"scale must be positive, not {scale}", "scale")
    (batch, heads, q_len, head_dim), width = q.shape, v.shape[3]
    check("k", k, (batch if pages is None else k.shape[0], *k.shape[1:3], head_dim), q.dtype)
    check("v", v, (*k.shape[:3], width), q.dtype)
    check("q_lengths", q_lengths, (batch,), torch.int32)
    check("kv_lengths", kv_lengths, (batch,), torch.int32)
    if pages is not None:
        check("pages", pages, (batch, pages.shape[-1] if pages.dim() else 1), torch.int32)
    # As in PyTorch, the output has q's layout, so joining its heads is a view.
    by_token = heads * q_len * width, width, heads * width, 1
    shape = batch, heads, q_len, width
    out = q.new_empty_strided(shape, by_token) if q.stride(1) < q.stride(2) else q.new_empty(shape)
    return [out, q.new_empty(shape[:3], dtype=torch.float32)] if lse else [out]


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], causal: bool, window: int, scale: float | None, lse: bool
) -> LaunchArguments | None:
    q, k, v, q_lengths, kv_lengths, pages = tensors
    kv_len = k.shape[2] * (1 if pages is None else pages.shape[1])
    if outputs[-1].numel() == 0 or kv_len == 0:
        for output, value in zip(outputs, (0.0, -math.inf), strict=False):
            output.fill_(value)
        return None
    q, k, v = map(_loadable, (q, k, v))
    # An axis of one element has no place in memory, so the first tensor that has both axes decides.
    telling = next((tensor for tensor in (k, q) if min(tensor.shape[1:3]) > 1), k)
    fields: dict[str, Scalar] = {
        **dict(zip(("batch", "heads", "q_len", "head_dim"), q.shape, strict=True)),
        **{"kv_heads": k.shape[1], "kv_len": kv_len, "v_head_dim": v.shape[3], "dtype": dtype_name(q.dtype)},
        **{"causal": causal, "window": window, "lse": lse, "page_size": 0 if pages is None else k.shape[2]},
        "layout": "bshd" if telling.stride(1) < telling.stride(2) else "bhsd",
        "lengths": q_lengths is not None or kv_lengths is not None,
    }
    tables = [None if table is None else dense(table) for table in (q_lengths, kv_lengths, pages)]
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else float(scale)
    return LaunchArguments(fields, tuple(outputs) if lse else outputs[0], (q, k, v, scale, *tables))


def _loadable(tensor: torch.Tensor) -> torch.Tensor:
    try:
        aligned_strides(tensor)
    except ValueError:
        return copied(tensor)
    return tensor if has_rows(tensor) else copied(tensor)


_OP = Op(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? q_lengths, Tensor? kv_lengths, Tensor? pages, "
    "bool causal, int window, float? scale, bool lse",
    _outputs,
    _arrange,
)
_OP.refuse_gradient()
