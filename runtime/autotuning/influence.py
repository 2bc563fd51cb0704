"""Finds inputs that have no effect on an output, as under `alpha=0` or beside a far larger term, and gives them one.

A fault in such a term cannot show on the call's own data.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from warptune.runtime.autotuning.compare import Expected, tolerance_for, widened
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.runtime.autotuning.synthetic import nudged, typical_size
from warptune.runtime.autotuning.trials import Data, Trials

Input = Buffer | str  # a tensor, or a scalar by name

_ORDINARY = 4  # Sizes within this factor of 1 hide nothing.
# Triton specialises an integer on whether 16 divides it, so this one runs the binary that 0 does.
_MADE_UP_INTEGER = 16


def computed_with(trials: Trials, buffers: Iterable[Buffer]) -> list[Buffer]:
    """Those whose values reach what is stored, and no address."""
    uses = trials.call.uses
    return [each for each in buffers if each.arguments & uses.values and not each.arguments & uses.addresses]


def revealing_data(trials: Trials, config: Any, usable: Iterable[Buffer]) -> Data:
    """The fewest changes under which some input affects an output that it did not. Empty if there are none."""
    uses, buffers = trials.call.uses, computed_with(trials, usable)
    data = _of_ordinary_size(trials, buffers)
    if not data:
        return {}
    inputs: list[Input] = [*buffers, *(each for each in data if isinstance(each, str))]
    outputs = [each for each in trials.compared if each.arguments & uses.written and not each.is_margin]
    before = _influences(trials, config, inputs, outputs)
    muted = [each for each in inputs if len(before[each]) < len(outputs)]

    if not muted:
        return {}
    usually_lost = not_finite(trials, config)

    def gaining(changes: Data, among: list[Input]) -> list[Input] | None:
        """None if the outputs overflow, as a recurrence's may on larger inputs."""
        with trials.holding(changes):
            if not_finite(trials, config) > usually_lost:
                return None
            after = _influences(trials, config, among, outputs)
        return [each for each in among if after[each] - before[each]]

    if (gained := gaining(data, muted)) is None:
        whole, data = data, {}
        for each, value in whole.items():
            if gaining({**data, each: value}, []) is not None:
                data = {**data, each: value}
        gained = gaining(data, muted)
    if not gained:
        return {}
    for each in list(data):  # The less is changed, the likelier it is that the kernel accepts it.
        fewer = {other: value for other, value in data.items() if other != each}
        if fewer and gaining(fewer, gained) == gained:
            data = fewer
    return data


def _of_ordinary_size(trials: Trials, buffers: list[Buffer]) -> Data:
    """Tensors are scaled by a power of two. A scalar of 1 is changed too, as it mutes a term with `1 - beta`."""
    data: dict[Input, Any] = {}
    for buffer in buffers:
        if (size := typical_size(buffer)) and not 1 / _ORDINARY <= size <= _ORDINARY:
            values = widened(buffer.saved.view(buffer.dtype))
            half = 2.0 ** (-round(math.log2(size)) / 2)  # The whole factor may overflow.
            largest = torch.finfo(buffer.dtype).max
            scaled = values.mul(half).mul_(half).clamp_(-largest, largest)
            data[buffer] = torch.where(values.isfinite(), scaled, values, out=scaled).to(buffer.dtype)
    for place, (name, value) in enumerate(trials.call.free_scalars.items()):
        if isinstance(value, int):
            data |= {name: _MADE_UP_INTEGER} if value == 0 else {}
        elif abs(value) == 1 or not 1 / _ORDINARY <= abs(value) <= _ORDINARY:
            data[name] = math.copysign(0.75 - place % 4 / 16, value)
    return data


def not_finite(trials: Trials, config: Any) -> int:
    """How many of the values that it writes."""
    written = trials.outputs(config).written.items()
    floats = ((bits != each.saved, bits.view(each.dtype)) for each, bits in written if each.dtype.is_floating_point)
    return sum(int((is_new & ~widened(values).isfinite()).sum()) for is_new, values in floats)


def _influences(trials: Trials, config: Any, inputs: list[Input], outputs: list[Buffer]) -> dict[Input, set[Buffer]]:
    """The outputs that move by more than the tolerance when each input changes by up to a half."""
    if not inputs:
        return {}
    usual, saved = trials.outputs(config), {buffer: buffer.saved for buffer in outputs}
    expected = {
        buffer: Expected(
            buffer.label,
            usual.bits(buffer).view(buffer.dtype),
            tolerance_for(trials.call, buffer.dtype),
            unwritten=usual.bits(buffer) == buffer.saved,
        )
        for buffer in outputs
    }
    influences = {}
    for each in inputs:
        if isinstance(each, str):
            value = trials.call.arguments[each]
            change: Data = {each: 2 * value if isinstance(value, int) else value / 2}
        else:
            change = {each: nudged(each)}
        influences[each] = moved = set[Buffer]()
        with trials.holding(change):
            for buffer, bits in trials.outputs(config).written.items():
                if buffer in expected:
                    ours = expected[buffer].values.view(bits.dtype)
                    untouched = (bits == buffer.saved) & (ours == saved[buffer])
                    if expected[buffer].mismatch(torch.where(untouched, ours, bits).view(buffer.dtype)):
                        moved.add(buffer)
    return influences
