"""Recognises an activation after a product, in whatever pointwise ops Inductor or the model has spelt it."""

from typing import Any

import numpy as np
import torch
from scipy import special
from torch import fx

from warptune.runtime.inductor.graphs import aten, is_call, prims, same, value

# All are analytic, so a formula that agrees with an activation at these points has no kink or clamp elsewhere.
_POINTS = np.concatenate([np.linspace(-8, 8, 64), [-100.0, -20.0, 20.0, 100.0, 6e4]])
_FUNCTIONS: dict[Any, Any] = {
    **{aten.add.Tensor: np.add, aten.sub.Tensor: np.subtract, aten.mul.Tensor: np.multiply},
    **{aten.div.Tensor: np.divide, aten.pow.Tensor_Scalar: np.power, aten.neg.default: np.negative},
    **{aten.exp.default: np.exp, aten.tanh.default: np.tanh},
    **{aten.erf.default: special.erf, aten.sigmoid.default: special.expit},
}
_EXPECTED = {
    "silu": _POINTS * special.expit(_POINTS),
    "gelu": _POINTS * special.ndtr(_POINTS),
    "gelu_tanh": _POINTS * special.expit(np.sqrt(8 / np.pi) * (_POINTS + 0.044715 * _POINTS**3)),
}


def activation_after(start: fx.Node) -> tuple[str, fx.Node] | None:
    """Its name and its last node, if nothing else uses `start` or a value on the way."""
    if len(start.users) == 1 and is_call(user := next(iter(start.users)), aten.relu.default):
        return "relu", user
    dtype, known, waiting = value(start).dtype, {start: _POINTS}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))  # The first in the graph.
        if (found := _evaluated(node, known, dtype)) is None:
            return None
        if not waiting and value(node).dtype == dtype:
            for name, expected in _EXPECTED.items():
                if np.allclose(found, expected, rtol=1e-6, atol=1e-7):
                    return name, node
        known[node] = found
        waiting.update(node.users)
    return None


def _evaluated(node: Any, known: dict[fx.Node, Any], dtype: torch.dtype) -> Any:
    if node.op != "call_function" or node.kwargs:
        return None
    if is_call(node, prims.convert_element_type.default):
        return known[node.args[0]] if node.args[1] in (dtype, torch.float32) else None
    if node.target not in _FUNCTIONS:
        return None
    for each in node.args:
        if not (isinstance(each, int | float) or (each in known and same(value(each).shape, value(node).shape))):
            return None
    with np.errstate(all="ignore"):
        return _FUNCTIONS[node.target](*(known.get(each, each) for each in node.args))
