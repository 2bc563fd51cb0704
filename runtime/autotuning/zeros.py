"""Offsets, counts, flags and indices that were zero when a winner was checked.

They cannot be made up, and they may have hidden a fault. Many are zero in every call, so the winner is kept all the
same, but it answers only while they stay zero.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import triton.language as tl

from warptune.runtime.autotuning.compare import widened
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import flattened, tensor_of

Zeros = tuple[str, ...]

_NONE: Mapping[Any, Any] = {}


def unproven_zeros(call: KernelCall) -> Zeros:
    """A tensor that the kernel writes is a lock or a counter, which must start at zero."""

    def is_unproven(name: str, value: Any) -> bool:
        argument, tensor = name.partition("[")[0], tensor_of(value)
        if tensor is None:
            if argument in call.tuner.keys or not _is_zero(value):
                return False
            return name not in call.free_scalars and (call.uses.steers(argument) or argument in call.uses.values)
        may_be_index = not tensor.is_floating_point() or argument in call.uses.coordinates
        if not may_be_index or tensor.is_complex() or not tensor.numel() or _is_capturing(tensor):
            return False
        return _is_zero(value) and call.uses.steers(argument) and argument not in call.uses.written

    return tuple(sorted(name for name, value in call.leaves() if is_unproven(name, value)))


def remember(tuner: Any, key: tuple[Any, ...], config: Any, zeros: Zeros) -> None:
    provisional = vars(tuner).setdefault("warptune_provisional", {})
    if zeros:
        provisional[key] = {zeros: config} | (provisional.get(key, {}) if key in tuner.cache else {})
    tuner.cache[key] = config
    if not zeros:
        provisional.pop(key, None)


def recall(tuner: Any, key: tuple[Any, ...], arguments: Mapping[str, Any]) -> Any:
    """The key's config, or None if it has none that answers for these arguments."""
    winners = getattr(tuner, "warptune_provisional", _NONE).get(key)
    if winners is None or key not in tuner.cache:
        return tuner.cache.get(key)
    return next((each for zeros, each in winners.items() if all(map(_is_zero, _named(zeros, arguments)))), None)


def _named(names: Zeros, arguments: Mapping[str, Any]) -> Iterable[Any]:
    for name in names:
        yield arguments[name] if name in arguments else dict(flattened(arguments.items())).get(name)


def _is_zero(value: Any) -> bool:
    """A bool picks between two programs, of which neither hides more than the other."""
    if isinstance(value, tl.constexpr):
        value = value.value
    if isinstance(value, int | float):
        return value == 0 and not isinstance(value, bool)
    if (tensor := tensor_of(value)) is None:
        return False
    return tensor.is_meta or _is_capturing(tensor) or not widened(tensor).any()


def _is_capturing(tensor: torch.Tensor) -> bool:
    """Its values cannot be read then."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
