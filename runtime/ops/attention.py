"""The op `attention`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, overload

import torch

from warptune.errors import InvalidInput
from warptune.kernels.attention.tensors import aligned_strides
from warptune.records import Scalar
from warptune.runtime.ops.growing_cache import GrowingCacheOp
from warptune.runtime.ops.op import LaunchArguments
from warptune.runtime.ops.operands import autocast, check, copied, dense, dtype_name, has_rows

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WIDEST_PLAIN_HEAD = 256
_LARGEST_SCALE = 1e30  # over any soft cap, float32 still holds it and its inverse
_NUMBERS = "causal", "window", "scale", "softcap", "max_length"
# A replay would keep a tensor's first value, and it would get no gradient. FlashAttention's window is a pair.
_NOT_NUMBERS = torch.Tensor, tuple, list, str


class Operands(NamedTuple):
    """The op's tensors, in order, as the caller gives them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_lengths: torch.Tensor | None
    kv_lengths: torch.Tensor | None
    pages: torch.Tensor | None
    kv_starts: torch.Tensor | None
    q_offsets: torch.Tensor | None
    kv_offsets: torch.Tensor | None
    sinks: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None


class Options(NamedTuple):
    """Its other arguments, in order."""

    causal: bool
    window: int
    scale: float | None
    lse: bool
    softcap: float
    max_length: int | None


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
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    q_lengths: torch.Tensor | None = None,
    kv_lengths: torch.Tensor | None = None,
    kv_starts: torch.Tensor | None = None,
    q_offsets: torch.Tensor | None = None,
    kv_offsets: torch.Tensor | None = None,
    max_length: int | None = None,
    pages: torch.Tensor | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    lse: bool = False,
    config: Mapping[str, Scalar] | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`softmax(scale * q @ k.mT) @ v` for tensors of [batch, heads, length, dim], with the best known config.

    The last query lines up with the last key. With `lse` it also returns each row's log-sum-exp. With offsets, the
    tensors are packed: [tokens, heads, dim].
    """
    for name, number in zip(_NUMBERS, (causal, window, scale, softcap, max_length), strict=True):
        if number is not None and isinstance(number, _NOT_NUMBERS):
            wanted = "True or False" if name == "causal" else "a number on the host"
            raise InvalidInput(f"{name} must be {wanted}, not a {type(number).__name__.lower()}", name)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if isinstance(sinks, torch.Tensor) and sinks.is_floating_point():
        sinks = sinks.float()
    if k_scale is not None or v_scale is not None:
        k_scale, v_scale = _as_scale(k_scale, q), _as_scale(v_scale, q)
    tensors: Any = q, k, v, q_lengths, kv_lengths, pages, kv_starts, q_offsets, kv_offsets, sinks, k_scale, v_scale
    # The gradient, which attention_backward.py registers, needs the log-sum-exp.
    trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (q, k, v, sinks))
    outputs = ATTENTION(tensors, (causal, window or 0, scale, lse or trains, softcap or 0.0, max_length), config)
    return (outputs[0], outputs[1]) if lse else outputs[0]


def _as_scale(scale: Any, q: object) -> Any:
    if isinstance(scale, Real) and isinstance(q, torch.Tensor):
        return q.new_full((), float(scale), dtype=torch.float32)
    return scale


def as_batch(tensor: torch.Tensor) -> torch.Tensor:
    """Packed [tokens, heads, dim] as the kernels take it: a view of [1, heads, tokens, dim]."""
    return tensor.transpose(0, 1)[None] if tensor.dim() == 3 else tensor


def _batch(given: Operands) -> int:
    return given.q.shape[0] if given.q_offsets is None else given.q_offsets.shape[0] - 1


def _check_packing(given: Operands, options: Options) -> None:
    q, k, v = given[:3]
    shapes = f"{list(q.shape)}, {list(k.shape)}, {list(v.shape)}"
    if given.q_offsets is None:
        if given.kv_offsets is not None or options.max_length is not None:
            raise InvalidInput("kv_offsets and max_length are for packed sequences, which need q_offsets", "q_offsets")
        if not q.dim() == k.dim() == v.dim() == 4:
            raise InvalidInput(f"q, k and v must be [batch, heads, length, dim], not {shapes}")
        return
    if (given.kv_offsets is None) == (given.pages is None):
        raise InvalidInput("packed queries need either kv_offsets or pages", "kv_offsets")
    if q.dim() != 3 or not k.dim() == v.dim() == (3 if given.pages is None else 4):
        raise InvalidInput(f"packed tensors must be [tokens, heads, dim], and a paged cache has 4 axes, not {shapes}")
    if given.q_offsets.dim() != 1 or given.q_offsets.shape[0] == 0:
        raise InvalidInput(f"q_offsets must have the shape [batch + 1], not {list(given.q_offsets.shape)}", "q_offsets")
    for name in "q_lengths", "kv_starts", *(["kv_lengths"] if given.pages is None else []):
        if getattr(given, name) is not None:
            raise InvalidInput(f"{name} cannot go with offsets, which say where each sequence lies", name)


def _check_scales(given: Operands) -> None:
    wanted = _batch(given), given.k.shape[1]
    for name, scale in ("k_scale", given.k_scale), ("v_scale", given.v_scale):
        if scale is not None:
            if given.k.dtype not in _FP8:
                raise InvalidInput(f"k_scale and v_scale go with an FP8 cache, and k is {given.k.dtype}", name)
            check(name, scale, scale.shape, torch.float32)
            pairs = zip(reversed(scale.shape), reversed(wanted), strict=False)
            if scale.dim() > 2 or any(size != 1 and size != full for size, full in pairs):
                raise InvalidInput(f"{name} must broadcast to {list(wanted)}, unlike {list(scale.shape)}", name)


def _outputs(tensors: Sequence[Any], *rest: Any) -> list[torch.Tensor]:
    given, options = Operands(*tensors), Options(*rest)
    _check_packing(given, options)
    q, k, v, batch = given.q, given.k, given.v, _batch(given)
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise InvalidInput(f"q must be bfloat16 or float16, not {q.dtype}", "q")
    if options.scale is not None and not options.scale > 0:
        raise InvalidInput(f"scale must be positive, not {options.scale}", "scale")
    if options.scale is not None and not 1 / _LARGEST_SCALE <= options.scale <= _LARGEST_SCALE:
        raise InvalidInput(
            f"scale must be from {1 / _LARGEST_SCALE:g} to {_LARGEST_SCALE:g}, not {options.scale}", "scale"
        )
    heads, width, is_batch = q.shape[1], v.shape[-1], given.pages is None and given.q_offsets is None
    k_shape = batch if is_batch else k.shape[0], *k.shape[1:-1], q.shape[-1]
    if k.dtype not in (q.dtype, *_FP8):
        raise InvalidInput(f"k must be {q.dtype} as q is, or float8_e4m3fn or float8_e5m2, not {k.dtype}", "k")
    check("k", k, k_shape, k.dtype)
    check("v", v, (*k.shape[:-1], width), k.dtype)
    for name in "q_lengths", "kv_lengths", "kv_starts":
        check(name, getattr(given, name), (batch,), torch.int32)
    for name in "q_offsets", "kv_offsets":
        check(name, getattr(given, name), (batch + 1,), torch.int32)
    if given.pages is not None:
        check("pages", given.pages, (batch, given.pages.shape[-1] if given.pages.dim() else 1), torch.int32)
    check("sinks", given.sinks, (heads,), torch.float32)
    _check_scales(given)
    shape = *q.shape[:-1], width
    rows: tuple[int, ...]
    if given.q_offsets is not None:
        out, rows = q.new_empty(shape), (heads, q.shape[0])
    else:  # As in PyTorch, the output has q's layout, so joining its heads is a view.
        by_token, rows = (heads * q.shape[2] * width, width, heads * width, 1), shape[:3]
        out = q.new_empty_strided(shape, by_token) if q.stride(1) < q.stride(2) else q.new_empty(shape)
    return [out, q.new_empty(rows, dtype=torch.float32)] if options.lse else [out]


def _arrange(outputs: list[torch.Tensor], tensors: Sequence[Any], *rest: Any) -> LaunchArguments | None:
    given, options = Operands(*tensors), Options(*rest)
    if (options.max_length or 0) < 0:  # Not in `_outputs`, where it may be a traced `item()` with no value yet.
        raise InvalidInput(f"max_length must not be negative, as {options.max_length} is", "max_length")
    if outputs[-1].numel() == 0 or has_no_keys(given):
        outputs[0].zero_()
        if options.lse:
            _fill_with_sinks(outputs[1], given)
        return None
    fields, inputs = kernel_inputs(given, options)
    out = as_batch(outputs[0])
    if not options.lse:
        return LaunchArguments(fields, out, inputs)
    return LaunchArguments(fields, (out, outputs[1].view(out.shape[:3])), inputs)


def has_no_keys(given: Operands) -> bool:
    """By the shapes alone."""
    places, _, keys, _ = as_batch(given.k).shape
    return 0 in (_batch(given), places, keys) or (given.pages is not None and given.pages.shape[1] == 0)


def _fill_with_sinks(lse: torch.Tensor, given: Operands) -> None:
    """The log-sum-exp where there are no keys."""
    lse.fill_(-math.inf)
    if given.sinks is not None:
        row, first, end = torch.arange(lse.shape[-1], device=lse.device), 0, lse.shape[-1]
        if given.q_offsets is not None:
            first, end = given.q_offsets[0], given.q_offsets[-1]  # type: ignore[assignment]
        elif given.q_lengths is not None:
            end = given.q_lengths[:, None, None]  # type: ignore[assignment]
        lse.copy_(given.sinks[:, None].where((row >= first) & (row < end), -math.inf))


def kernel_inputs(given: Operands, options: Options) -> tuple[dict[str, Scalar], tuple[Any, ...]]:
    """The problem's fields, and the kernel's inputs in the order of its `Tensors`."""
    q, k, v = (loadable(as_batch(tensor)) for tensor in given[:3])
    batch, (_, heads, q_len, head_dim), kv_len = _batch(given), q.shape, k.shape[2]
    if options.max_length:
        q_len, kv_len = min(q_len, options.max_length), min(kv_len, options.max_length)
    if given.pages is not None:
        kv_len = k.shape[2] * given.pages.shape[1]
    # An axis of one element has no place in memory, so the first tensor that has both axes decides.
    telling = next((tensor for tensor in (k, q) if min(tensor.shape[1:3]) > 1), k)
    is_packed = given.q_offsets is not None
    is_by_token = telling.stride(1) < telling.stride(2) or (is_packed and min(telling.shape[1:3]) == 1)
    # A plain head that is passed as both k and v keeps the results that were tuned for separate ones.
    may_be_latent = v.shape[3] < head_dim or head_dim > _WIDEST_PLAIN_HEAD
    fields: dict[str, Scalar] = {
        **{"batch": batch, "heads": heads, "q_len": q_len, "head_dim": head_dim, "dtype": dtype_name(q.dtype)},
        **{"kv_heads": k.shape[1], "kv_len": kv_len, "v_head_dim": v.shape[3], "kv_dtype": dtype_name(k.dtype)},
        **{"causal": options.causal, "window": options.window, "lse": options.lse, "softcap": options.softcap},
        **{"packed": is_packed, "left_padding": given.kv_starts is not None, "sinks": given.sinks is not None},
        "page_size": 0 if given.pages is None else k.shape[2],
        "layout": "bshd" if is_by_token else "bhsd",
        "lengths": given.q_lengths is not None or given.kv_lengths is not None,
        "latent": may_be_latent and v.data_ptr() == k.data_ptr() and _steps(v) == _steps(k),
    }
    tables = [None if table is None else dense(table) for table in given[3:-2]]
    scales = [None if scale is None else scale.expand(batch, k.shape[1]) for scale in given[-2:]]
    scale = max(1, head_dim) ** -0.5 if options.scale is None else float(options.scale)
    return fields, (q, k, v, scale, *tables, *scales)


def _steps(cache: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(cache.shape[:3], cache.stride(), strict=False) if size > 1]


def loadable(tensor: torch.Tensor) -> torch.Tensor:
    try:
        aligned_strides(tensor)
    except ValueError:
        return copied(tensor)
    return tensor if has_rows(tensor) else copied(tensor)


PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_lengths, Tensor? kv_lengths, Tensor? pages, Tensor? kv_starts, "
    "Tensor? q_offsets, Tensor? kv_offsets, Tensor? sinks, Tensor? k_scale, Tensor? v_scale, "
    "bool causal, int window, float? scale, bool lse, float softcap, SymInt? max_length"
)
ATTENTION = GrowingCacheOp(
    "attention",
    PARAMETERS,
    _outputs,
    _arrange,
    is_contiguous=lambda tensors: (given := Operands(*tensors)).pages is None and given.q_offsets is None,
)
