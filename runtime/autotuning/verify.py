"""Checks each candidate's outputs against the caller's reference, or else by a majority vote of the candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.tensors import Chunk, TensorBackup
from warptune.tuner.measure.verify import Expectation

# `tl.dot` rounds float32 to tf32, and not for every tile size.
_FLOAT32_ERROR = 4e-3
_FLOAT64_ERROR = 1e-9
_MOST_KEPT_OUTPUTS = 4


class Comparator:
    """Compares outputs within the call's tolerance. `shows_worst` is for whole tensors, where an index helps."""

    def __init__(self, call: KernelCall, shows_worst: bool) -> None:
        self._given, self._shows_worst = call.tolerance, shows_worst
        # A float32 output is no finer than the 16-bit values that the kernel may have rounded on the way.
        floats = {tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point()}
        self._least = max((_usual_error(dtype) for dtype in floats if dtype.itemsize > 1), default=0.0)

    def mismatch(self, name: str, out: torch.Tensor, expected: torch.Tensor) -> str | None:
        """What differs, or None. NaN agrees with NaN alone: it may have been in the caller's data."""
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
        if (found := Expectation(name, out, expected, tolerance).mismatch(out)) is None:
            return None
        brief = f"{found.wrong_elements:,} of {out.numel():,} elements of {name} differ"
        return found.message if self._shows_worst else brief


def _usual_error(dtype: torch.dtype) -> float:
    if dtype.itemsize >= 4:
        return _FLOAT64_ERROR if dtype == torch.float64 else _FLOAT32_ERROR
    # Both sides were rounded, so twice what the tuner allows against an exact reference. FP8 gets one step.
    return (4 if dtype.itemsize == 2 else 1) * torch.finfo(dtype).eps


class Verdict(NamedTuple):
    passed: list[Any]
    wrong: list[tuple[Any, str]]
    doubt: str | None = None  # Why `passed` cannot be called verified.


class ReferenceCheck:
    def __init__(self, call: KernelCall, any_config: Any, backup: TensorBackup) -> None:
        self._call, self._comparator = call, Comparator(call, shows_worst=True)
        self._verdict = Verdict([], [])
        call.tuner.pre_hook(call.for_hooks(any_config), reset_only=True)  # as before the real launch
        self._expected = _checked(call, call.reference and call.reference(dict(call.arguments)))
        backup.restore()

    def inspect(self, config: Any, changed: list[Chunk]) -> None:
        for name, expected in self._expected.items():
            if mismatch := self._comparator.mismatch(name, self._call.tensors[name], expected):
                self._verdict.wrong.append((config, mismatch))
                return
        self._verdict.passed.append(config)

    def verdict(self) -> Verdict:
        return self._verdict


def _checked(call: KernelCall, outputs: object) -> dict[str, torch.Tensor]:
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
class _Group:
    """Configs that agree with the first of them."""

    configs: list[Any]
    written: dict[Chunk, torch.Tensor] | None
    differences: dict[int, str] = field(default_factory=dict)  # from each earlier group, by its index


class ConsensusCheck:
    def __init__(self, call: KernelCall) -> None:
        self._comparator = Comparator(call, shows_worst=False)
        self._groups: list[_Group] = []

    def inspect(self, config: Any, changed: list[Chunk]) -> None:
        differences = {}
        for index, group in enumerate(self._groups):
            if group.written is not None:
                if (mismatch := self._mismatch(group.written, changed)) is None:
                    group.configs.append(config)
                    return
                differences[index] = mismatch
        kept = [group for group in self._groups if group.written is not None]
        if len(kept) == _MOST_KEPT_OUTPUTS:
            min(kept, key=lambda group: len(group.configs)).written = None
        self._groups.append(_Group([config], {chunk: chunk.live.clone() for chunk in changed}, differences))

    def verdict(self) -> Verdict:
        most = max((len(group.configs) for group in self._groups), default=0)
        largest = [index for index, group in enumerate(self._groups) if len(group.configs) == most]
        passed = [config for index in largest for config in self._groups[index].configs]
        wrong = [
            (config, self._difference(index, largest[0]))
            for index, group in enumerate(self._groups)
            if index not in largest
            for config in group.configs
        ]
        if len(largest) > 1:
            return Verdict(passed, wrong, f"its configs disagree with no majority ({self._difference(*largest[:2])})")
        return Verdict(passed, wrong)

    def _difference(self, one: int, other: int) -> str:
        return self._groups[max(one, other)].differences.get(min(one, other), "the outputs differ")

    def _mismatch(self, written: dict[Chunk, torch.Tensor], changed: list[Chunk]) -> str | None:
        for chunk in dict.fromkeys([*written, *changed]):
            theirs = written.get(chunk, chunk.saved)
            if torch.equal(chunk.live, theirs):
                continue
            # What neither wrote may be uninitialised, and must not set the scale.
            touched = (chunk.live != chunk.saved).logical_or_(theirs != chunk.saved)
            out, expected = chunk.live[touched].view(chunk.dtype), theirs[touched].view(chunk.dtype)
            if mismatch := self._comparator.mismatch(chunk.name, out, expected):
                return mismatch
        return None
