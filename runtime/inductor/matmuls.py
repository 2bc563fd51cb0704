"""The pass over a forward or backward graph that routes its products, with what can join their epilogues."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.pattern_matcher import is_mutation_op

from warptune.runtime.inductor.activations import activation_after
from warptune.runtime.inductor.choices import Choices
from warptune.runtime.inductor.graphs import (
    RESHAPES,
    Samples,
    add_call,
    add_routed,
    arguments_of,
    aten,
    depends_on_data,
    erase_unused,
    is_call,
    is_ordered,
    is_static,
    same,
    sole_user,
    value,
)
from warptune.runtime.inductor.ops import GATED_FORMS, GATED_MATMUL, GROUPED_MATMUL, MATMUL, Routed


class _Fusion(NamedTuple):
    """A call that can stand for a product and all after it, up to `last`. `shape` is that of a reshape on the way."""

    routed: Routed
    arguments: tuple[Any, ...]
    last: fx.Node
    shape: Any = None


def route_matmuls(graph: fx.Graph, choices: Choices) -> None:
    # A partner that comes before its gate must still be a plain product when the gate is met.
    for candidates in _gated, _ungated, _grouped:
        for node in list(graph.nodes):
            if not node._erased and is_call(node, aten.mm.default, aten.addmm.default, aten._grouped_mm.default):
                any(_apply(node, fusion, choices) for fusion in candidates(node))


def _apply(product: fx.Node, fusion: _Fusion, choices: Choices) -> bool:
    routed, arguments, last, shape = fusion
    a, b = map(value, arguments[:2])
    over_tokens = not is_static(a.shape[1]) or (b.dim() == 2 and same(a.stride(0), 1) and not is_ordered(a))
    if not is_static(*b.shape[:-2], b.shape[-1], a.shape[0 if over_tokens else 1]):
        return False
    if depends_on_data(*arguments[:2]) or not is_ordered(value(last)) or _is_mutated_between(product, last):
        return False
    # Outside a CUDA graph the host's time counts, as it does in eager mode. A gated call saves two launches.
    setting = "compiled" if config.triton.cudagraphs or routed is GATED_MATMUL else "eager"
    samples = Samples(choices, routed, _with_flat_residual(fusion, product), setting, over_tokens)
    found = samples.are_ours
    # Where a call is declined, a plain product loses nothing on the device, but an epilogue takes further passes.
    if not (any(found) if _is_plain(fusion) else 2 * sum(found) > len(found)):
        return False
    if samples.is_static:
        samples.start_builds()
    waits = config.triton.cudagraphs or samples.is_static  # A CUDA graph keeps what ran when it was captured.
    (out,) = add_routed(last, routed, *arguments, setting, waits, over_tokens)
    last.replace_all_uses_with(out if shape is None else add_call(last, aten.reshape.default, out, shape))
    erase_unused(last)
    return True


def _is_plain(fusion: _Fusion) -> bool:
    return fusion.routed is GROUPED_MATMUL or (fusion.routed is MATMUL and fusion.arguments[3:] == (None, "none"))


def _with_flat_residual(fusion: _Fusion, product: fx.Node) -> tuple[Any, ...]:
    """The product stands in for it, as a sample gives every symbolic size one value."""
    if fusion.routed is not MATMUL or fusion.arguments[3] is None:
        return fusion.arguments
    return *fusion.arguments[:3], product, fusion.arguments[4]


def _is_mutated_between(node: fx.Node, last: fx.Node) -> bool:
    """The call goes where `last` is, and so reads its operands later than the product did."""
    while node is not last:
        if is_mutation_op(node := node.next):
            return True
    return False


def _operands(node: Any) -> tuple[Any, Any, Any] | None:
    """`a`, `b` and the bias."""
    if is_call(node, aten.mm.default):
        return node.args[0], node.args[1], None
    if is_call(node, aten.addmm.default) and all(factor == 1 for factor in node.kwargs.values()):
        return (
            (node.args[1], node.args[2], node.args[0])
            if same(value(node.args[0]).shape, value(node).shape[1:])
            else None
        )
    return None


def _reshaped(node: fx.Node, shape: Any = None) -> tuple[fx.Node, Any]:
    while is_call(user := sole_user(node), *RESHAPES):
        node, shape = user, user.args[1]
    return node, shape


def _before_reshapes(node: Any, alone: bool = False) -> Any:
    while is_call(node, *RESHAPES) and not (alone and len(node.users) > 1):
        node = node.args[0]
    return node


def _other_operand(node: fx.Node, target: Any) -> tuple[Any, Any]:
    """Of its sole user, if that is such an op on two tensors. The user comes first."""
    user = sole_user(node)
    if is_call(user, target) and not user.kwargs and value(user).dtype == value(node).dtype:
        other = user.args[user.args[0] is node]
        is_alike = isinstance(tensor := value(other), torch.Tensor) and tensor.dtype == value(node).dtype
        if is_alike and other is not node and same(value(user).shape, value(node).shape):
            return user, other
    return None, None


def _gated(product: fx.Node) -> list[_Fusion]:
    last, shape = _reshaped(product)
    if not is_call(product, aten.mm.default) or not (found := activation_after(last)) or found[0] not in GATED_FORMS:
        return []
    last, other = _other_operand(found[1], aten.mul.Tensor)
    if last is None or not same(value(other).shape, value(last).shape):
        return []
    if not is_call(partner := _before_reshapes(other, alone=True), aten.mm.default) or len(partner.users) > 1:
        return []
    (a, gate), (partners_a, up) = product.args, partner.args
    if _before_reshapes(a) is not _before_reshapes(partners_a) or _is_mutated_between(partner, last):
        return []
    if not (same(value(gate).shape, value(up).shape) and same(value(gate).stride(), value(up).stride())):
        return []
    return [_Fusion(GATED_MATMUL, (a, gate, up, found[0]), last, shape)]


def _ungated(product: fx.Node) -> list[_Fusion]:
    """The longest first."""
    if (operands := _operands(product)) is None:
        return []
    (a, b, bias), activation = operands, "none"
    fusions = [_Fusion(MATMUL, (a, b, bias, None, activation), product)]
    last, shape = _reshaped(product)
    added, vector = _other_operand(last, aten.add.Tensor)
    if bias is None and added and all(same(value(vector).shape, value(each).shape[-1:]) for each in (product, last)):
        bias, last = vector, added
        fusions.append(_Fusion(MATMUL, (a, b, bias, None, activation), last, shape))
    if found := activation_after(last):
        activation, last = found
        fusions.append(_Fusion(MATMUL, (a, b, bias, None, activation), last, shape))
    last, shape = _reshaped(last, shape)
    added, residual = _other_operand(last, aten.add.Tensor)
    if added and same(value(residual).shape, value(last).shape) and is_ordered(value(residual)):
        fusions.append(_Fusion(MATMUL, (a, b, bias, residual, activation), added, shape))
    return fusions[::-1]


def _grouped(product: Any) -> list[_Fusion]:
    if not is_call(product, aten._grouped_mm.default):
        return []
    given = arguments_of(product)
    a, b, offsets = given["self"], given["mat2"], given["offs"]
    if (value(a).dim(), value(b).dim()) != (2, 3) or given["bias"] is not None or value(a).itemsize != 2:
        return []
    return [_Fusion(GROUPED_MATMUL, (a, b, offsets), product)] if value(product).dtype == value(a).dtype else []
