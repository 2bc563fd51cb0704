"""Sorts configs by their outputs on one set of data: against the caller's reference, or against each other."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.faults import summary
from warptune.runtime.autotuning.compare import Expected, tolerance_for, widened
from warptune.runtime.autotuning.partial_sums import classify_by_totals
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.runtime.autotuning.spills import reads_back
from warptune.runtime.autotuning.standalone import CONFIG_ERRORS
from warptune.runtime.autotuning.synthetic import jittered
from warptune.runtime.autotuning.trials import Outputs, Trials
from warptune.tuner.measure.repeat import intermittent_fault

_JITTERED_LAUNCHES = 16
_JITTER_FACTOR = 6
_SCANNED = 1 << 22  # elements at once


@dataclass
class Group:
    """Configs that agree with the first of them."""

    configs: list[Any]
    is_silent: bool = False
    # How each config of a later group differs from this one, and in which buffer.
    differences: dict[Any, tuple[Buffer, str]] = field(default_factory=dict)


class Check(ABC):
    """It also notes what the outputs were like, which tells whether the data put the configs to a test."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self.unfit: dict[Any, str] = {}
        self.wrong: dict[Any, str] = {}
        self.hidden: list[Any] = []
        self.silent: set[Any] = set()
        self.written: set[Buffer] = set()
        self._wrote: dict[Any, set[Buffer]] = {}
        self.varied: set[Buffer] = set()  # those that were given several finite values

    @abstractmethod
    def sort(self, configs: Sequence[Any]) -> list[Group]:
        """The configs that might be right."""

    @abstractmethod
    def _judge(self, config: Any) -> "Judge":
        """Of further launches of a config that passed."""

    def intermittent_fault(self, config: Any) -> str | None:
        judge = self._judge(config)
        latest: list[Outputs] = []
        device = self._trials.sandbox.buffers[0].live.device

        def is_wrong() -> torch.Tensor:
            return torch.tensor(any(judge.mismatches(latest.pop())), device=device)

        return intermittent_fault(lambda: latest.append(self._trials.outputs(config)), lambda: None, is_wrong)

    def _each_output(self, configs: Sequence[Any]) -> Iterator[tuple[Any, Outputs]]:
        for config in configs:
            try:
                outputs = self._trials.outputs(config)
            except CONFIG_ERRORS as error:
                self.unfit[config] = summary(error)
                if len(self.unfit) == len(configs):
                    raise
                continue
            if outputs.is_hidden:
                self.hidden.append(config)
                continue
            if outputs.is_silent:
                self.silent.add(config)
            self._wrote[config] = set(outputs.written)
            self.written.update(outputs.written)
            for buffer in self._trials.compared:
                if buffer in outputs.written and buffer not in self.varied and _varies(buffer, outputs.written[buffer]):
                    self.varied.add(buffer)
            yield config, outputs


def _varies(buffer: Buffer, bits: torch.Tensor) -> bool:
    """Whether it was given two different finite values, or a single float that is not zero."""
    count, seen = 0, set()
    written, saved = bits.flatten(), buffer.saved.flatten()
    for start in range(0, len(written), _SCANNED):
        new, old = written[start : start + _SCANNED], saved[start : start + _SCANNED]
        values = widened(new[new != old].view(buffer.dtype)).double()
        if len(values := values[values.isfinite()]):
            count += len(values)
            seen |= {float(values.min()), float(values.max())}
        if len(seen) > 1:
            return True
    return count == 1 and buffer.dtype.is_floating_point and seen != {0}


class Judge:
    """Holds what some buffers should contain."""

    def __init__(self, expected: Mapping[Buffer, Expected]) -> None:
        self._expected = expected

    def mismatches(self, outputs: Outputs) -> Iterator[tuple[Buffer, str]]:
        for buffer, expected in self._expected.items():
            if found := expected.mismatch(outputs.bits(buffer).view(buffer.dtype)):
                yield buffer, found


class _SameAs(Judge):
    """Expects the outputs of one trial."""

    def __init__(
        self, trials: Trials, config: Any, anchor: Outputs, slack: Mapping[Buffer, torch.Tensor], compared: list[Buffer]
    ) -> None:
        self._trials, self._config, self._anchor, self._slack = trials, config, anchor, slack
        self._compared = compared
        self._made: dict[Buffer, Expected] = {}

    def mismatches(self, outputs: Outputs, but: Collection[Buffer] = ()) -> Iterator[tuple[Buffer, str]]:
        for buffer in self._compared:
            ours, theirs = self._anchor.bits(buffer), outputs.bits(buffer)
            if buffer in but or ours is theirs or torch.equal(ours, theirs):
                continue
            if buffer not in self._made:
                unwritten = None if ours is buffer.saved else ours == buffer.saved
                tolerance, slack = tolerance_for(self._trials.call, buffer.dtype), self._slack.get(buffer)
                again = None if self._trials.has_pointers else partial(_on_jittered, self._trials, self._config, buffer)
                self._made[buffer] = Expected(buffer.label, ours.view(buffer.dtype), tolerance, unwritten, slack, again)
            if found := self._made[buffer].mismatch(theirs.view(buffer.dtype)):
                yield buffer, found


def _on_jittered(trials: Trials, config: Any, buffer: Buffer, seed: int) -> torch.Tensor:
    with trials.holding(jittered(trials.sandbox.buffers, trials.call.uses, seed)):
        return trials.outputs(config).bits(buffer).view(buffer.dtype)


class ReferenceCheck(Check):
    def __init__(self, trials: Trials, any_config: Any) -> None:
        super().__init__(trials)
        self._any_config = any_config
        self._expected = {
            buffer: Expected(name, values, tolerance_for(trials.call, buffer.dtype), again=partial(self._again, buffer))
            for buffer, name, values in self._references()
        }
        self._reference = Judge(self._expected)

    @property
    def named(self) -> list[Buffer]:
        return list(self._expected)

    def expects_the_same_as(self, other: "ReferenceCheck") -> bool:
        pairs = ((each.values, other._expected.get(buffer)) for buffer, each in self._expected.items())
        return all(theirs and widened(ours).allclose(widened(theirs.values), 0, 0, True) for ours, theirs in pairs)

    def sort(self, configs: Sequence[Any]) -> list[Group]:
        passed = []
        for config, outputs in self._each_output(configs):
            if found := next(self._reference.mismatches(outputs), None):
                self.wrong[config] = found[1]
            else:
                passed.append(config)
        return [Group(passed)] if passed else []

    def _judge(self, config: Any) -> Judge:
        return self._reference

    def _again(self, buffer: Buffer, seed: int) -> torch.Tensor:
        with self._trials.holding(jittered(self._trials.sandbox.buffers, self._trials.call.uses, seed)):
            return next(values for each, _, values in self._references() if each is buffer)

    def _references(self) -> Iterator[tuple[Buffer, str, torch.Tensor]]:
        call, sandbox = self._trials.call, self._trials.sandbox
        self._trials.restore()
        with sandbox.redirected():
            call.tuner.pre_hook(call.for_hooks(self._any_config), reset_only=True)  # as before the real launch
            outputs: object = call.reference and call.reference(sandbox.translate(call.arguments))
        if not isinstance(outputs, Mapping) or not outputs:
            found = "an empty one" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
            raise InvalidInput(f"reference must return a dict of tensors by argument name, not {found}", "reference")
        for name, given in outputs.items():
            if name not in call.tensors:
                raise InvalidInput(f"reference: {unknown_name('tensor argument', name, call.tensors)}", "reference")
            tensor = call.tensors[name]
            if not isinstance(given, torch.Tensor) or given.shape != tensor.shape:
                raise InvalidInput(
                    f"reference must give {name} as a tensor of shape {tuple(tensor.shape)}", "reference"
                )
            if (buffer := self._trials.buffer_of(name)) is None:
                continue
            values = self._trials.sandbox.translate(given).clone()  # It may be an argument, or a view of one.
            if tensor.is_complex():
                values = torch.view_as_real(values.to(tensor.dtype))
            elif values.dtype == getattr(getattr(dict(call.leaves())[name], "base", None), "dtype", None):
                values = values.view(tensor.dtype)  # the bits of a reinterpreted tensor
            values = values[tuple(map(slice, buffer.live.shape))]  # An expanded axis is held once.
            yield buffer, name, values


class ConsensusCheck(Check):
    def __init__(self, trials: Trials, compared: list[Buffer]) -> None:
        super().__init__(trials)
        self._compared = compared
        self._disputed: set[Buffer] = set()
        self._totals: dict[Buffer, dict[Any, int]] = {}  # for partial sums, the class of each config's totals
        self._spills: set[Buffer] = set()
        self._slack: dict[Buffer, torch.Tensor] = {}

    def sort(self, configs: Sequence[Any]) -> list[Group]:
        """Some configs may park values in a spent input, which the others keep in registers and never store.

        That looks the same as an output that the others forget. So if all else agrees, only those that store go on.
        """
        groups = self._partition(configs)
        configs = [config for config in configs if any(config in group.configs for group in groups)]
        spills = {buffer for buffer in self._disputed if self._may_be_spill(buffer, configs)}
        storing = [config for config in configs if spills <= self._wrote[config]]
        if not spills or not storing:
            return self._reconcile(configs, groups)
        self._spills = spills
        all_else_agrees = len(self._reconcile(configs, self._partition(configs))) == 1
        self._spills, self._totals, self._slack = set(), {}, {}
        if all_else_agrees:
            names = ", ".join(sorted(buffer.label for buffer in spills))
            why = f"other configs write {names}, and it does not. If nothing reads that later, name it in scratch="
            self.unfit |= {config: why for config in configs if config not in storing}
            configs = storing
        return self._reconcile(configs, self._partition(configs))

    def _reconcile(self, configs: Sequence[Any], groups: list[Group]) -> list[Group]:
        """Where they differ, it looks for an innocent cause: partial sums, and then rounding."""
        for buffer in self._disputed:
            if (classes := classify_by_totals(self._trials, buffer, configs)) is not None:
                self._totals[buffer] = dict(zip(configs, classes, strict=True))
        if self._totals:
            groups = self._partition(configs)
        if len(groups) > 1 and self._trials.call.tolerance is None and not self._trials.has_pointers:
            # The lesser of two, as a wrong config's outputs may be erratic.
            largest = sorted(groups, key=lambda group: -len(group.configs))[:2]
            one, other = (self._sensitivity(group.configs[0]) for group in largest)
            self._slack = {buffer: _JITTER_FACTOR * one[buffer].minimum(other[buffer]) for buffer in one}
            groups = self._partition(configs)
        return groups

    def _judge(self, config: Any) -> Judge:
        return _SameAs(self._trials, config, self._trials.outputs(config), self._slack, self._compared)

    def _may_be_spill(self, buffer: Buffer, configs: Sequence[Any]) -> bool:
        tuner = self._trials.call.tuner
        declared = [name for name in buffer.names if name in tuner.restore_value and not buffer.is_margin]
        is_spared = any(buffer not in self._wrote[config] for config in configs)
        return is_spared and any(reads_back(tuner.base_fn, name) for name in declared)

    def _partition(self, configs: Sequence[Any]) -> list[Group]:
        """One group at a time, so that only one config's outputs are kept."""
        groups: list[Group] = []
        self._disputed = set()
        while first := next(each := self._each_output(configs), None):
            anchor, judge = first[0], _SameAs(self._trials, *first, self._slack, self._compared)
            groups.append(group := Group([anchor], first[1].is_silent))
            for config, outputs in each:
                found = list(judge.mismatches(outputs, but={*self._totals, *self._spills}))
                self._disputed.update(buffer for buffer, _ in found)
                for buffer, classes in self._totals.items():
                    if classes[config] != classes[anchor]:
                        found.append((buffer, f"the partial sums in {buffer.label} have other totals"))
                if found:
                    group.differences[config] = found[0]
                else:
                    group.configs.append(config)
            configs = list(group.differences)
        return groups

    def _sensitivity(self, config: Any) -> dict[Buffer, torch.Tensor]:
        """How far each disputed element moves when the inputs are rounded another way.

        An element that is a small difference of large terms is mostly rounding error, in every config.
        """
        trials = self._trials
        floats = [buffer for buffer in self._disputed if buffer.dtype.is_floating_point]

        def values() -> dict[Buffer, torch.Tensor]:
            outputs = trials.outputs(config)
            return {buffer: widened(outputs.bits(buffer).view(buffer.dtype)) for buffer in floats}

        usual = values()
        spread = {buffer: torch.zeros_like(each) for buffer, each in usual.items()}
        for seed in range(_JITTERED_LAUNCHES if floats else 0):
            with trials.holding(jittered(trials.sandbox.buffers, trials.call.uses, seed)):
                for buffer, each in values().items():
                    spread[buffer] = spread[buffer].maximum((each - usual[buffer]).abs_().nan_to_num_(posinf=0.0))
        return spread
