"""The op `rotary`, which `accelerate` puts in place of transformers' `apply_rotary_pos_emb`."""

from collections.abc import Sequence
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.records import Scalar
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import check, dtype_name
from warptune.runtime.ops.rms_norm import with_contiguous_rows


def rotary(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    norm: tuple[torch.Tensor, torch.Tensor, float, float] | None = None,
    inverse: bool = False,
    config: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns heads of [batch, heads, length, dim] by tables of [batch or 1, length, dim or half of it].

    `norm` is an RMS norm of each head that comes first: the queries' weight, the keys', `eps` and `weight_offset`.
    """
    q_weight, k_weight, eps, weight_offset = norm or (None, None, 0.0, 0.0)
    outputs = _OP((q, k, cos, sin, q_weight, k_weight), (inverse, eps, weight_offset), config)
    return outputs[0], outputs[1]


def _outputs(tensors: Sequence[Any], *options: object) -> list[torch.Tensor]:
    q, k, cos, sin, q_weight, k_weight = tensors
    if not q.dim() == k.dim() == cos.dim() + 1 == 4:
        raise InvalidInput("q and k must be [batch, heads, length, dim], and cos and sin [batch, length, dim]")
    batch, _, length, dim = q.shape
    check("k", k, (batch, k.shape[1], length, dim), q.dtype)
    check("cos", cos, (1 if len(cos) == 1 else batch, length, dim if cos.shape[2] == dim else dim // 2), q.dtype)
    check("sin", sin, cos.shape, q.dtype)
    for weight in (q_weight, k_weight):
        check("a norm's weight", weight, (dim,), q.dtype)
    return [x.new_empty_strided(x.shape, (length * x.shape[1] * dim, dim, x.shape[1] * dim, 1)) for x in (q, k)]


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], inverse: bool, eps: float, weight_offset: float
) -> LaunchArguments | None:
    batch, heads, length, dim = outputs[0].shape
    if 0 in (batch, length, dim):
        return None
    q, k, *weights = (with_contiguous_rows(each) for each in (*tensors[:2], *tensors[4:]))
    fields: dict[str, Scalar] = {
        **{"m": batch * length, "heads": heads, "kv_heads": outputs[1].shape[1], "head_dim": dim},
        **{"dtype": dtype_name(outputs[0].dtype), "half_tables": tensors[2].shape[2] != dim},
        **{"norm": tensors[4] is not None, "inverse": inverse},
    }
    return LaunchArguments(fields, outputs, (q, k, *tensors[2:4], *weights, float(eps), float(weight_offset)))


_OP = Op(
    "rotary",
    "Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight, "
    "bool inverse, float eps, float weight_offset",
    _outputs,
    _arrange,
)
_OP.refuse_gradient()
