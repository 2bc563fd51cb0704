"""Proves what an attention mask is from the nodes that make it, so that neither the host nor the kernel has to read it.

An element of a node becomes a SymPy expression of its indices. What is not understood becomes an unknown function of
them, which can only make a proof fail.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from warptune.runtime.inductor.graphs import RESHAPES, arguments_of, aten, is_call, prims, same, value

_BATCH, _HEAD, _QUERY, _KEY = _INDICES = sympy.symbols("batch head query key", integer=True, nonnegative=True)
_SAME_VALUES = aten.expand.default, aten.clone.default, aten.alias.default
_RELATIONS = {"le": sympy.Le, "lt": sympy.Lt, "ge": sympy.Ge, "gt": sympy.Gt, "eq": sympy.Eq, "ne": sympy.Ne}
# What `scaled_dot_product_attention` makes of False. For cuDNN it may be float16's least number, perhaps rounded.
_HIDDEN = -torch.inf, -65504.0, -65536.0
_CONJUNCTIONS = "bitwise_and", "logical_and"


class Mask(NamedTuple):
    """Of a mask that only hides keys, and is the same for all heads. `visible` identifies it."""

    visible: Any
    causal: bool = False
    window: int = 0
    is_known: bool = False  # `causal` and `window` say all.
    is_prefix: bool = False  # A query sees the keys up to some place.


def read_mask(bias: fx.Node, queries: Any, keys: Any) -> Mask | None:
    """`bias` is what is added to the scores."""
    if (visible := _visible(bias, _broadcast(bias, _INDICES))) is None or visible.has(_HEAD):
        return None
    query = 0 if same(queries, 1) else _QUERY
    visible = visible.subs(_QUERY, query)
    if visible is sympy.true:
        return Mask(visible, is_known=True)
    # Each condition as an expression that is not negative.
    slacks = [_slack(each) for each in sympy.And.make_args(visible)]
    behind = sympy.expand(query + _symbolic(keys) - _symbolic(queries) - _KEY)
    if None in slacks or len(slacks) > 2:
        return Mask(visible)
    if behind in slacks:
        slacks.remove(behind)
        window = sympy.expand(slacks[0] + behind + 1) if slacks else sympy.S.Zero
        is_known = not slacks or bool(window.is_Integer and window > 0)
        return Mask(visible, True, int(window), True) if is_known else Mask(visible)
    return Mask(visible, is_prefix=len(slacks) == 1 and not sympy.expand(slacks[0] + _KEY).has(_KEY))


def _slack(condition: Any) -> Any:
    if not isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
        return None
    return sympy.expand(condition.gts - condition.lts - int(isinstance(condition, sympy.Lt | sympy.Gt)))


def _symbolic(number: Any) -> Any:
    number = value(number)
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.sympify(number)


def _broadcast(node: Any, indices: Sequence[Any]) -> list[Any]:
    shape = value(node).shape
    own = indices[len(indices) - len(shape) :]
    return [sympy.S.Zero if same(size, 1) else index for size, index in zip(shape, own, strict=True)]


def _source(node: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The same element, before the views and copies that lead to it."""
    while node.op == "call_function" and node.args and isinstance(source := node.args[0], fx.Node):
        if is_call(node, *_SAME_VALUES):
            indices = _broadcast(source, indices)
        elif is_call(node, aten.permute.default):
            order = [axis % len(indices) for axis in node.args[1]]
            indices = [indices[order.index(axis)] for axis in range(len(indices))]
        elif is_call(node, *RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims):
            own, theirs = ([size for size in value(each).shape if not same(size, 1)] for each in (node, source))
            if not same(own, theirs):
                break
            kept = iter(index for size, index in zip(value(node).shape, indices, strict=True) if not same(size, 1))
            indices = [sympy.S.Zero if same(size, 1) else next(kept) for size in value(source).shape]
        elif is_call(node, aten.slice.Tensor):
            given = arguments_of(node)
            if not isinstance(start := given["start"] or 0, int) or start < 0 or given["step"] != 1:
                break
            # The memory-efficient kernel wants rows that are padded and cut again.
            is_padded = is_call(source, aten.constant_pad_nd.default) and list(arguments_of(source)["pad"][:-1]) == [0]
            if is_padded and start == 0 and same(value(source.args[0]).shape, value(node).shape):
                source = source.args[0]
            indices = [index + start * (axis == given["dim"] % len(indices)) for axis, index in enumerate(indices)]
        else:
            break
        node = source
    return node, indices


def _constant(node: Any) -> Any:
    node, _ = _source(node, _anywhere(node))
    if is_call(node, aten.full.default, aten.scalar_tensor.default):
        number = node.args[1 if node.target is aten.full.default else 0]
        return number if isinstance(number, int | float) else None
    return None


def _anywhere(node: Any) -> list[Any]:
    return [sympy.Dummy(integer=True, nonnegative=True) for _ in value(node).shape]


def _visible(bias: Any, indices: list[Any]) -> Any:
    """None unless each element is 0 or hides its key."""
    bias, indices = _source(bias, indices)
    if _constant(bias) == 0:
        return sympy.true
    if not is_call(bias, aten.where.self) or _constant(bias.args[1]) != 0 or _constant(bias.args[2]) not in _HIDDEN:
        return None
    return _element(bias.args[0], _broadcast(bias.args[0], indices))


def _element(node: Any, indices: list[Any]) -> Any:
    node, indices = _source(node, indices)
    dtype = value(node).dtype
    is_exact = dtype in (torch.bool, torch.int64) and isinstance(node.target, torch._ops.OpOverload)
    if is_exact and (found := _understood(node, indices)) is not None:
        return found
    unknown = sympy.Function(node.name, integer=True)(*indices)
    return sympy.Ne(unknown, 0) if dtype == torch.bool else unknown


def _understood(node: Any, indices: list[Any]) -> Any:
    name, is_bool = node.target.overloadpacket.__name__, value(node).dtype == torch.bool
    if (number := _constant(node)) is not None:
        return sympy.sympify(bool(number) if is_bool else int(number))
    if is_call(node, prims.iota.default):
        return _symbolic(node.kwargs["start"]) + _symbolic(node.kwargs["step"]) * indices[0]
    if node.target.namespace != "aten":
        return None
    if name in (*_RELATIONS, *_CONJUNCTIONS, "add", "sub") and len(node.args) == 2 and not node.kwargs:
        kind = torch.bool if name in _CONJUNCTIONS else torch.int64
        left, right = (_operand(each, indices, kind) for each in node.args)
        if left is None or right is None:
            return None
        if name in _RELATIONS:
            return _RELATIONS[name](left, right)
        return sympy.And(left, right) if name in _CONJUNCTIONS else left + right if name == "add" else left - right
    if name == "cat" and all(value(part).dtype == value(node).dtype for part in node.args[0]):
        return _of_parts(node.args[0], arguments_of(node)["dim"], indices)
    if is_call(node, aten.cumsum.default):
        # transformers finds packed sequences by such a sum, whose first term is a case of its own.
        source, axis, places = node.args[0], node.args[1], [_anywhere(node), _anywhere(node)]
        places[0][axis], places[1][axis] = sympy.S.Zero, places[1][axis] + 1
        return sympy.S.Zero if all(_element(source, each) is sympy.false for each in places) else None
    if is_call(node, aten.index.Tensor):
        found = _element(node.args[0], _anywhere(node.args[0]))
        return found if found.is_Integer or found in (sympy.true, sympy.false) else None
    return None


def _operand(given: Any, indices: list[Any], dtype: torch.dtype) -> Any:
    if isinstance(found := value(given), torch.Tensor):
        return _element(given, _broadcast(given, indices)) if found.dtype == dtype else None
    return _symbolic(found) if dtype == torch.int64 and type(found) in (int, torch.SymInt) else None


def _of_parts(parts: Sequence[Any], axis: int, indices: list[Any]) -> Any:
    indices = list(indices)
    for number, part in enumerate(parts, 1):
        if value(part).dim() != len(indices):
            return None
        size = _symbolic(value(part).shape[axis])
        if number == len(parts) or (indices[axis] < size) is sympy.true:
            return _element(part, indices)
        if (indices[axis] >= size) is not sympy.true:
            return None
        indices[axis] -= size
    return None
