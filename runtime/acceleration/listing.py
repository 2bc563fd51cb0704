"""While problems are listed, PyTorch's ops and autograd run. A backward problem counts when its gradient arrives."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from warptune.runtime.routing.route import LISTED, Declined

# The backward probes of the innermost patched call.
_postponed: ContextVar[list[Callable[[], object]]] = ContextVar("postponed")
_turned: Any = WeakIdKeyDictionary()


def note_turned(outcome: str, heads: Any) -> Any:
    """For what PyTorch's rotation gave in place of ours."""
    if outcome is LISTED:
        for each in heads:
            _turned[each] = None
    return heads


def as_ours_lie(heads: torch.Tensor) -> torch.Tensor:
    """Our rotation writes token by token, and the layout is part of attention's problem."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2) if heads in _turned else heads


def list_with_gradient(probes: Iterable[Callable[[], object]]) -> str:
    """The first is of the forward pass. It gives the reason for which PyTorch runs."""
    forward, *backward = probes
    try:
        forward()
    except Declined as declined:
        if declined.reason is not LISTED:
            return declined.reason
    _postponed.get().extend(backward)
    return LISTED


def run_listing(run: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    probes: list[Callable[[], object]] = []
    passes: set[int] = set()

    def arrived(gradients: object) -> None:
        if (task := torch._C._current_graph_task_id()) not in passes:
            passes.add(task)
            for probe in probes:
                with suppress(Declined):
                    probe()

    token = _postponed.set(probes)
    try:
        result = run(*arguments, **options)
    finally:
        _postponed.reset(token)
    for output in tree_leaves(result) if probes else ():
        # A view's own node is dropped if the view is changed in place.
        if isinstance(output, torch.Tensor) and (node := (output if output._base is None else output._base).grad_fn):
            node.register_prehook(arrived)
    return result
