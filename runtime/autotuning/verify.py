"""Whether two outputs agree.

Which candidates are right: by the caller's reference, or else by agreeing with each other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.call import Call
from warptune.runtime.autotuning.tensors import Piece, Snapshot
from warptune.tuner.measure.verify import Expectation

# `tl.dot` rounds float32 to tf32, and not for every tile size.
_FLOAT32_ERROR = 4e-3
_FLOAT64_ERROR = 1e-9


class Agreement:
    def __init__(self, call: Call) -> None:
        self._given = call.tolerance
        # A float32 output is no finer than the 16-bit values that the kernel may have rounded on the way.
        floats = {tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point()}
        self._least = max((_usual_error(dtype) for dtype in floats if dtype.itemsize > 1), default=0.0)

    def mismatch(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> str | None:
        """The worst element, or None. NaN agrees with NaN alone: it may have been in the caller's data."""
        tolerance: Tolerance | float | None = self._given
        if out.is_floating_point():
            tolerance = max(self._least, _usual_error(out.dtype)) if tolerance is None else tolerance
            wide = torch.float64 if out.dtype == torch.float64 else torch.float32
            out, expected = out.to(wide), expected.to(out.device, wide)
            undefined = expected.isnan()
            if count := int((undefined & ~out.isnan()).sum()):
                return f"{count:,} elements of {name} should be NaN, and are not"
            out, expected = out.masked_fill(undefined, 0), expected.masked_fill(undefined, 0)
        elif out.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot order these
            out, expected = out.long(), expected.long()
        return Expectation(name, out, expected, tolerance).mismatch(out)


def _usual_error(dtype: torch.dtype) -> float:
    if dtype.itemsize >= 4:
        return _FLOAT64_ERROR if dtype == torch.float64 else _FLOAT32_ERROR
    # Both sides were rounded, so twice what the tuner allows against an exact reference. FP8 gets one step.
    return (4 if dtype.itemsize == 2 else 1) * torch.finfo(dtype).eps


_MOST_KEPT_OUTPUTS = 4


class Verdict(NamedTuple):
    passed: list[Any]
    wrong: list[tuple[Any, str]]
    doubt: str | None = None  # Why `passed` cannot be called verified.


class ByReference:
    def __init__(self, call: Call, any_config: Any, snapshot: Snapshot) -> None:
        self._call, self._agreement = call, Agreement(call)
        self._verdict = Verdict([], [])
        call.tuner.pre_hook(call.for_hooks(any_config), reset_only=True)  # as before the real launch
        self._expected = _checked(call, call.reference and call.reference(dict(call.arguments)))
        snapshot.restore()

    def inspect(self, config: Any, changed: list[Piece]) -> None:
        for name, expected in self._expected.items():
            if mismatch := self._agreement.mismatch(name, self._call.tensors[name], expected):
                self._verdict.wrong.append((config, mismatch))
                return
        self._verdict.passed.append(config)

    def verdict(self) -> Verdict:
        return self._verdict


def _checked(call: Call, outputs: object) -> dict[str, torch.Tensor]:
    if not isinstance(outputs, Mapping) or not outputs:
        found = "an empty one" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise InvalidInput(f"reference must return a dict of tensors by argument name, not {found}", "reference")
    for name, expected in outputs.items():
        if name not in call.tensors:
            raise InvalidInput(f"reference: {unknown_name('tensor argument', name, call.tensors)}", "reference")
        if not isinstance(expected, torch.Tensor) or expected.shape != call.tensors[name].shape:
            shape = tuple(call.tensors[name].shape)
            raise InvalidInput(f"reference must give {name} as a tensor of shape {shape}", "reference")
    # It may have returned an argument, or a view of one.
    return {name: expected.clone() for name, expected in outputs.items()}


@dataclass
class _Camp:
    """Configs that agree with the first of them."""

    configs: list[Any]
    written: dict[Piece, torch.Tensor] | None
    differences: dict[int, str] = field(default_factory=dict)  # from each earlier camp, by its place


class ByConsensus:
    def __init__(self, call: Call) -> None:
        self._agreement = Agreement(call)
        self._camps: list[_Camp] = []

    def inspect(self, config: Any, changed: list[Piece]) -> None:
        differences = {}
        for place, camp in enumerate(self._camps):
            if camp.written is not None:
                if (mismatch := self._mismatch(camp.written, changed)) is None:
                    camp.configs.append(config)
                    return
                differences[place] = mismatch
        kept = [camp for camp in self._camps if camp.written is not None]
        if len(kept) == _MOST_KEPT_OUTPUTS:
            min(kept, key=lambda camp: len(camp.configs)).written = None
        self._camps.append(_Camp([config], {piece: piece.live.clone() for piece in changed}, differences))

    def verdict(self) -> Verdict:
        most = max((len(camp.configs) for camp in self._camps), default=0)
        largest = [place for place, camp in enumerate(self._camps) if len(camp.configs) == most]
        passed = [config for place in largest for config in self._camps[place].configs]
        wrong = [
            (config, self._difference(place, largest[0]))
            for place, camp in enumerate(self._camps)
            if place not in largest
            for config in camp.configs
        ]
        if len(largest) > 1:
            return Verdict(passed, wrong, f"its configs disagree with no majority ({self._difference(*largest[:2])})")
        return Verdict(passed, wrong)

    def _difference(self, one: int, other: int) -> str:
        return self._camps[max(one, other)].differences.get(min(one, other), "the outputs differ")

    def _mismatch(self, written: dict[Piece, torch.Tensor], changed: list[Piece]) -> str | None:
        for piece in dict.fromkeys([*written, *changed]):
            theirs = written.get(piece, piece.saved)
            if torch.equal(piece.live, theirs):
                continue
            # What neither wrote may be uninitialised, and must not set the scale.
            touched = (piece.live != piece.saved).logical_or_(theirs != piece.saved)
            out, expected = piece.live[touched].view(piece.dtype), theirs[touched].view(piece.dtype)
            if mismatch := self._agreement.mismatch(piece.name, out, expected):
                # The element's place among those written would mislead.
                return mismatch.partition(". The worst")[0].replace("are wrong", "differ")
        return None
