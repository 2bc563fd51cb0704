"""The pass over a joint graph that routes `scaled_dot_product_attention` together with its gradient."""

import operator
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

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
    prims,
    same,
    sole_user,
    value,
)
from warptune.runtime.inductor.masks import Mask, read_mask
from warptune.runtime.inductor.ops import ATTEND, ATTEND_BACKWARD

_NAMES = "cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu"
_BACKWARD_OF = {
    getattr(aten, f"_scaled_dot_product_{name}").default: getattr(aten, f"_scaled_dot_product_{name}_backward").default
    for name in _NAMES
}
_LAYOUTS = (0, 1, 2, 3), (0, 2, 1, 3)


def unbroadcast_masks(module: fx.GraphModule) -> None:
    """In Dynamo's graph. On a GPU PyTorch spells attention out unless a mask's last stride is 1, which BERT's is not.

    A boolean mask is written out as a bias in any case, and Inductor fuses this copy into that.
    """
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
            given: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            mask = given.meta.get("example_value") if given else None
            if not isinstance(mask, FakeTensor) or mask.dtype != torch.bool or not mask.dim():
                continue
            if not (same(mask.stride(-1), 1) or same(mask.shape[-1], 1)):
                with part.graph.inserting_before(node):
                    dense = part.graph.call_method("contiguous", (given,))
                dense.meta = node.meta | {"example_value": mask.contiguous()}
                node.replace_input_with(given, dense)
                part.recompile()


def route_attention(graph: fx.Graph, choices: Choices) -> None:
    tables: dict[object, tuple[Any, Any]] = {}
    for node in list(graph.nodes):
        if is_call(node, *_BACKWARD_OF) and not depends_on_data(*node.args[:3]):
            _route(node, choices, tables)


def _route(node: Any, choices: Choices, tables: dict[object, tuple[Any, Any]]) -> None:
    given, (outputs, others) = arguments_of(node), _outputs(node, 1)
    backward = {user for each in others for user in each.users}
    if given["dropout_p"] or not outputs[0] or len(backward) > 1:
        return
    if (gradient := next(iter(backward), None)) and not is_call(gradient, _BACKWARD_OF[node.target]):
        return
    q, k, v, bias = given["query"], given["key"], given["value"], given.get("attn_bias", given.get("attn_mask"))
    sums = _sums_over_groups(gradient) if gradient else []
    if (shared := _before_repeats(k, v)) and sums is not None and all(_is_sum_of(each, shared[0]) for each in sums):
        k, v = shared
    else:
        sums = []
    queries, keys = value(q).shape[2], value(k).shape[2]
    if not is_static(*(size for each in (q, k, v) for size in value(each).shape[1::2])):
        return
    if given["is_causal"] and (bias is not None or not same(queries, keys)):  # Its diagonal starts at the first key.
        return
    mask = Mask(None, bool(given["is_causal"]), is_known=True) if bias is None else read_mask(bias, queries, keys)
    if mask is None or not (mask.is_known or (same(queries, 1) and not gradient)):
        return
    if not (mask.is_known or mask.is_prefix or (is_ordered(value(k)) and is_ordered(value(v)))):
        return
    replaced = [*outputs[0], *(each for part in (_outputs(gradient, 3)[0] if gradient else []) for each in part)]
    if (gradient and _outputs(gradient, 3)[1]) or any(_layout(each) is None for each in replaced):
        return

    masking = mask.causal, mask.window, given["scale"]
    setting = "fused" if bias is not None else "compiled" if config.triton.cudagraphs else "eager"
    lengths, pages = (None, None) if mask.is_known else _tables(node, bias, mask, k, tables)
    arguments = q, k, v, lengths, pages, *masking, bool(gradient)
    samples = [Samples(choices, ATTEND, arguments, setting)]
    if gradient:
        out, rows = outputs[0][0], value(q).new_empty(value(q).shape[:3], dtype=torch.float32)
        samples.append(Samples(choices, ATTEND_BACKWARD, (out, out, rows, q, k, v, *masking), setting))
    has_fallback = mask.is_known and not gradient
    if not (any if has_fallback and bias is None else all)(is_ours for each in samples for is_ours in each.are_ours):
        for table in filter(None, (pages, lengths)):
            erase_unused(table)
        return

    for each in samples:
        each.start_builds()
    waits = config.triton.cudagraphs or samples[0].is_static or not has_fallback
    found = add_routed(node, ATTEND, *arguments, setting, waits, False)
    if gradient:
        grads = add_routed(gradient, ATTEND_BACKWARD, gradient.args[0], *found, q, k, v, *masking, setting, True, False)
        olds = _outputs(gradient, 3)[0]
        for place, grad in enumerate(grads):
            for old in olds[place]:
                if place and sums:
                    total = sole_user(sole_user(old))
                    total.replace_all_uses_with(
                        add_call(total, aten.unsqueeze.default, _as(grad, _LAYOUTS[0], total), 2)
                    )
                    erase_unused(total)
                else:
                    _replace(old, grad)
    for old in outputs[0]:
        _replace(old, found[0])
    for old in others:
        erase_unused(old)


def _outputs(node: fx.Node, count: int) -> tuple[list[list[fx.Node]], list[fx.Node]]:
    """The nodes that take each of its first outputs, and those that take any other. Unused ones are erased."""
    first: list[list[fx.Node]] = [[] for _ in range(count)]
    others: list[fx.Node] = []
    for user in list(node.users):
        place: Any = user.args[1] if is_call(user, operator.getitem) else count
        if user.users:
            (first[place] if place < count else others).append(user)
        else:
            erase_unused(user)
    return first, others


def _before_repeats(k: Any, v: Any) -> list[Any] | None:
    """Grouped keys and values, if `repeat_interleave` or transformers' `repeat_kv` has copied their heads."""
    found = []
    for repeated in k, v:
        if not is_call(repeated, *RESHAPES):
            return None
        node = repeated.args[0]
        node = node.args[0] if is_call(node, aten.clone.default) else node
        if not is_call(node, aten.expand.default) or not is_call(unsqueezed := node.args[0], aten.unsqueeze.default):
            return None
        if unsqueezed.args[1] != 2 or value(source := unsqueezed.args[0]).dim() != 4 or value(node).dim() != 5:
            return None
        (batch, heads, length, dim), group = value(source).shape, value(node).shape[2]
        if not same(tuple(value(node).shape), (batch, heads, group, length, dim)):
            return None
        if not same(tuple(value(repeated).shape), (batch, heads * group, length, dim)):
            return None
        found.append(source)
    return found if same(value(found[0]).shape[1], value(found[1]).shape[1]) else None


def _sums_over_groups(gradient: fx.Node) -> list[fx.Node] | None:
    """The nodes that undo such repeats in the gradients of the keys and values."""
    sums = []
    for each in (node for part in _outputs(gradient, 3)[0][1:] for node in part):
        if not is_call(split := sole_user(each), *RESHAPES) or not is_call(
            total := sole_user(split), aten.sum.dim_IntList
        ):
            return None
        if list(total.args[1:]) != [[2], True] or value(split).dim() != 5 or value(total).dtype != value(each).dtype:
            return None
        sums.append(total)
    return sums


def _is_sum_of(total: fx.Node, k: fx.Node) -> bool:
    (batch, heads, length, _), found = value(k).shape, value(total)
    return same(tuple(found.shape[:4]), (batch, heads, 1, length)) and is_ordered(found)


def _layout(node: fx.Node) -> tuple[int, ...] | None:
    return next((axes for axes in _LAYOUTS if is_ordered(value(node), axes)), None)


def _replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(_as(new, _layout(old), old))
    erase_unused(old)


def _as(node: fx.Node, axes: Any, before: fx.Node) -> fx.Node:
    """In the layout that later views count on. Inductor fuses such a copy into what reads it."""
    if is_ordered(value(node), axes):
        return node
    node = add_call(before, aten.permute.default, node, list(axes))
    node = add_call(before, aten.clone.default, node, memory_format=torch.contiguous_format)
    return add_call(before, aten.permute.default, node, list(axes))


def _tables(node: fx.Node, bias: Any, mask: Mask, k: Any, known: dict[object, Any]) -> tuple[Any, Any]:
    """For single queries: how many keys each sees, and unless those come first, which they are. Layers share them."""
    batch, heads, keys, _ = value(k).shape
    key = mask.visible, str((batch, heads, keys)), value(k).device
    if key in known and not known[key][0]._erased:
        return known[key]  # type: ignore[no-any-return]

    def call(target: Any, *arguments: Any, **options: Any) -> fx.Node:
        return add_call(node, target, *arguments, **options)

    shape = [
        int(size) if is_static(size) else call(aten.sym_size.int, k, axis) for axis, size in ((0, batch), (2, keys))
    ]
    row = bias
    while value(row).dim() < 4:
        row = call(aten.unsqueeze.default, row, 0)
    row = call(aten.expand.default, call(aten.select.int, call(aten.select.int, row, 2, 0), 1, 0), shape)
    is_visible, pages = call(aten.eq.Scalar, row, 0), None
    counts = call(aten.sum.dim_IntList, is_visible, [1])
    if not mask.is_prefix:  # Each key is a page. The visible ones move to the front, and the others behind them.

        def counting(size: Any) -> fx.Node:
            return call(
                prims.iota.default,
                size,
                start=0,
                step=1,
                dtype=torch.int64,
                device=value(k).device,
                requires_grad=False,
            )

        sequence, place = call(aten.unsqueeze.default, counting(shape[0]), 1), counting(shape[1])
        seen = call(aten.cumsum.default, is_visible, 1)
        behind = call(aten.add.Tensor, call(aten.unsqueeze.default, counts, 1), call(aten.sub.Tensor, place, seen))
        slot = call(aten.where.self, is_visible, call(aten.sub.Tensor, seen, 1), behind)
        first = call(aten.mul.Tensor, call(aten.mul.Tensor, sequence, int(heads)), shape[1])
        page = call(prims.convert_element_type.default, call(aten.add.Tensor, first, place), torch.int32)
        pages = call(aten.scatter.src, page, 1, slot, page)
    known[key] = call(prims.convert_element_type.default, counts, torch.int32), pages
    return known[key]  # type: ignore[no-any-return]
