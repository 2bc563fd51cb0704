"""What the passes share: reading and adding FX nodes, and asking the rule about a node's symbolic sizes."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

from warptune.kernels.core.launching import device_of
from warptune.runtime.inductor.choices import Choices
from warptune.runtime.inductor.ops import ATTEND, ATTEND_BACKWARD, Routed, route_of
from warptune.runtime.routing.route import Declined, Probe

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
RESHAPES = aten.reshape.default, aten.view.default, aten._unsafe_view.default
# The rule is asked about these values of a dynamic size. The size that was seen first is not in Inductor's cache key.
TOKEN_COUNTS = 16, 128, 1024, 4096
_DYNAMIC_BATCH = 4
# They tell the partitioner in which pass a node runs, and whether it is computed again.
_INHERITED = "partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "custom", "nn_module_stack", "seq_nr"


def value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, fx.Node) else node


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def sole_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def arguments_of(node: Any) -> dict[str, Any]:
    """By the names in its schema, with the defaults."""
    parameters = node.target._schema.arguments
    given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def same(first: Any, second: Any) -> bool:
    """Whether sizes, or sequences of them, are equal for all values of their symbols. It adds no guard."""
    return statically_known_true(sym_eq(first, second))


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) or size.node.expr.is_number for size in sizes)


def depends_on_data(*nodes: Any) -> bool:
    """Whether a size does. No guard can be put on such a size, and an op's checks may need one."""
    return any(free_unbacked_symbols(value(node)) for node in nodes)


def is_ordered(tensor: torch.Tensor, axes: Sequence[int] | None = None) -> bool:
    """Whether it is dense with its axes in this order, which is row-major unless given."""
    step: Any = 1
    for axis in reversed(range(tensor.dim()) if axes is None else axes):
        if not (same(tensor.shape[axis], 1) or same(tensor.stride(axis), step)):
            return False
        step = step * tensor.shape[axis]
    return True


def add_call(before: fx.Node, target: Any, *arguments: Any, **options: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, options)
    node.meta |= {name: before.meta[name] for name in _INHERITED if name in before.meta}
    values, named = fx.node.map_arg((arguments, options), value)
    with detect_fake_mode(value(before)) or torch.no_grad(), torch.no_grad():
        node.meta["val"] = target(*values, **named)
    return node


def add_routed(before: fx.Node, routed: Routed, *arguments: Any) -> list[fx.Node]:
    node = add_call(before, routed.target, *arguments)
    return [add_call(before, operator.getitem, node, place) for place in range(len(value(node)))]


def erase_unused(node: fx.Node) -> None:
    """With what only it needed. PyTorch's attention counts as random, so removing dead code would leave it."""
    if not node.users and node.op == "call_function" and not node._erased and not node.is_impure(impure_random=False):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_unused(each)


class Samples:
    """A routed call on `meta` tensors: at its own sizes, or with each of `TOKEN_COUNTS` for the symbolic ones."""

    def __init__(
        self, choices: Choices, routed: Routed, arguments: Sequence[Any], setting: str, over_tokens: bool = False
    ) -> None:
        values = [value(each) for each in arguments]
        self.is_static = all(is_static(*each.shape) for each in values if isinstance(each, torch.Tensor))
        self._setting, self._over_tokens, self._device = setting, over_tokens, device_of(values[0])
        has_batch = routed in (ATTEND, ATTEND_BACKWARD)
        with unset_fake_temporarily():
            self._calls = [
                routed.call(*(_sample(each, _DYNAMIC_BATCH if has_batch else count, count) for each in values))
                for count in TOKEN_COUNTS[: 1 if self.is_static else None]
            ]
            # The setting `eager` compares with eager code, and Inductor's may be faster.
            settings = [setting, "compiled"] if setting == "eager" else [setting]
            routes = [route_of(each, True, over_tokens) for each in settings]
            self.are_ours = [all(choices.is_ours(each, call, self._device) for each in routes) for call in self._calls]

    def start_builds(self) -> None:
        """In the builder process, side by side and while Inductor compiles."""
        probe = Probe(route_of(self._setting, False, self._over_tokens), self._device)
        for call in self._calls:
            with unset_fake_temporarily(), suppress(Declined):
                probe(*call)


def _sample(tensor: Any, first: int, other: int) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    shape = [int(size) if is_static(size) else other if axis else first for axis, size in enumerate(tensor.shape)]
    return torch.empty_permuted(shape, _memory_order(tensor), dtype=tensor.dtype, device="meta")


def _memory_order(tensor: torch.Tensor) -> list[int]:
    def stride(axis: int) -> int:
        step: Any = tensor.stride(axis)
        if isinstance(step, int):
            return step
        return int(step.node.expr.subs(dict.fromkeys(step.node.expr.free_symbols, TOKEN_COUNTS[-1])))

    return sorted(range(tensor.dim()), key=stride, reverse=True)
