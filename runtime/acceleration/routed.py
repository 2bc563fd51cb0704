"""Routed calls that give a result or the reason that PyTorch is to run, and when a call with a gradient may be ours."""

from collections.abc import Callable, Iterable, Sequence
from operator import sub
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd import forward_ad

from warptune.runtime.acceleration.listing import list_with_gradient
from warptune.runtime.ops.launch_recorder import Tensors
from warptune.runtime.ops.op import Op, Planner, needs_dispatcher, shortcuts, signature_of
from warptune.runtime.routing.route import (
    BUILDING,
    LISTED,
    TRACED,
    Declined,
    Route,
    is_traced,
    listeners,
    remembered,
    verdicts,
)

EAGER, FUSED = Route("eager"), Route("fused")
# In `remembered`, for a key that has been ours with a gradient.
READY = ""
# A fused problem that is declined for these stands for its parts, which are not asked for on their own.
IN_HAND = BUILDING, LISTED


def attempt(key: tuple[object, ...], route: Any, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`key` is a cheap summary of the call. What is left to PyTorch for good then costs one look at a dictionary."""
    if reason := remembered.get(key):
        return reason
    try:
        return op(*arguments, config=route, **options)
    except Declined as declined:
        if declined.is_final and reason is None:
            remembered.put(key, declined.reason)
        return declined.reason


def repeated(call: Callable[..., Any], tensors: Tensors, options: tuple[Any, ...], beside: Sequence[Any] = ()) -> Any:
    """`call(FUSED, *tensors, *options, *beside)`, whose checks and views are skipped once their signature has passed.

    It must go by its arguments alone, read no values, and give a reason or the outputs of one op, whose operands start
    where `tensors` do. Those from the second on may run on into `beside`, in turn, as joined weights and biases do.
    """
    is_special = listeners or forward_ad._current_level >= 0 or torch._C._is_any_autocast_enabled()
    if is_special or needs_dispatcher((*tensors, *beside)):
        return call(FUSED, *tensors, *options, *beside)
    try:
        parts, addresses = signature_of(tensors, call, options)
        if beside:
            more, later = signature_of(beside, beside[-2].storage_offset())  # Neighbours need not share a storage.
            parts += *more, *map(sub, later, addresses[1:] + later)
    except RuntimeError:  # A nested or sparse tensor has no signature.
        return call(FUSED, *tensors, *options, *beside)
    known = shortcuts.get(signature := tuple(parts))
    if isinstance(known, str):
        return known
    if known and (outputs := known(addresses)):
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    outcome = call(FUSED if known else _Noting(signature, addresses), *tensors, *options, *beside)
    if type(outcome) is str and outcome in verdicts:
        shortcuts.put(signature, outcome)
    return outcome


class _Noting(Planner):
    """As `FUSED`, and it makes the call's replay a shortcut."""

    def __init__(self, signature: tuple[object, ...], addresses: list[int]) -> None:
        self._signature, self._addresses = signature, addresses

    def __call__(self, op: Op, tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]:
        outputs = FUSED(op, tensors, options)
        known, addresses = op.state_of(tensors, (*options, FUSED))
        if known.replay and addresses == self._addresses:
            shortcuts.put(self._signature, known.replay)
        return outputs


def obstacle_to_training(
    key: tuple[object, ...],
    tensors: Iterable[torch.Tensor | None],
    probes: Callable[[], Iterable[Callable[[], object]]],
    enough: Callable[[Iterable[bool]], bool],
) -> str | None:
    """None if our autograd function is to run: `enough` (`any` or `all`) of its calls' probes were not declined.

    Activation checkpointing must find the same tensors saved when it computes a region again. So a key that has become
    ours stays so, and it does not become so while a region that ran it in PyTorch awaits its backward pass.
    """
    if reason := remembered.get(key):
        return str(reason)
    if is_traced(tensors):
        return TRACED
    if listeners:
        return list_with_gradient(probes())
    if reason == READY:
        return None
    if (regions := remembered.get(("regions", key))) is None:
        remembered.put(("regions", key), regions := WeakSet())
    reason = BUILDING
    if not regions:
        refusals = [_refusal(probe) for probe in probes()]
        if enough(refusal is None for refusal in refusals):
            remembered.put(key, READY)
            return None
        if not enough(refusal is None or not refusal.is_final for refusal in refusals):
            remembered.put(key, reason := next(each.reason for each in refusals if each and each.is_final))
    if hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
        regions.add(hooks[1])
    return str(reason)


def _refusal(probe: Callable[[], object]) -> Declined | None:
    try:
        probe()
    except Declined as declined:
        return declined.with_traceback(None)
    return None


def without_data(tensor: Any) -> Any:
    """For a probe."""
    return (
        None
        if tensor is None
        else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    )
