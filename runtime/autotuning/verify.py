"""Decides which configs are right: on the call's own data, and on synthetic data where that proves too little."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from warptune.errors import WarptuneError
from warptune.kernels.core.faults import summary
from warptune.runtime.autotuning.checks import Check, ConsensusCheck, Group, ReferenceCheck
from warptune.runtime.autotuning.influence import computed_with, not_finite, revealing_data
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.runtime.autotuning.synthetic import can_replace, noise, repeated_value, with_variety, without_repeats
from warptune.runtime.autotuning.trials import Data, Trials
from warptune.runtime.autotuning.votes import Sample, leading


class NoWinner(WarptuneError):
    """No config is known to be right. `failed` has those that are known not to be, and why."""

    def __init__(self, message: str, failed: dict[Any, str] | None = None) -> None:
        super().__init__(message)
        self.failed = failed or {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Configs may hold functions, which cannot be sent to another process."""
        return WarptuneError, self.args


class Verification:
    """Raises if no config is right, or if nothing tells which is.

    With a `sample` of a space, only its configs vote.
    """

    def __init__(self, trials: Trials, configs: Sequence[Any], sample: Sample | None = None) -> None:
        self._sample = sample
        self.is_disputed = False
        self._trials, self._name = trials, trials.call.tuner.base_fn.__name__
        self._data: Data = {}
        self._check: Check
        own = self._own = self._check = (
            ReferenceCheck(trials, configs[0]) if trials.call.reference else ConsensusCheck(trials, trials.compared)
        )
        groups = own.sort(configs)
        self.wrong, self.unfit = dict(own.wrong), dict(own.unfit)
        self.passed = [config for config in configs if any(config in group.configs for group in groups)]
        self.wrote = bool(own.hidden) or not own.silent.issuperset(self.passed)
        self.doubt: str | None = None  # why `passed` cannot be called verified
        self.is_final = True  # whether other data would tell no more
        if not groups and not own.hidden:
            config, mismatch = next(iter(own.wrong.items()))
            message = f"no config of {self._name} agrees with its reference. With {config}: {mismatch}"
            raise NoWinner(message, self.unfit | self.wrong)
        if not groups:
            self.passed, self.doubt = own.hidden, "its hooks send its outputs where they cannot be checked"
            return
        self.unfit |= dict.fromkeys(own.hidden, "its hook sends its outputs where they cannot be checked")
        # An output may have held the right values already, so a config that changed nothing is judged on other data.
        if not own.silent:
            self._vote(groups, own)
        self._try_synthetic_data(own, must_agree=len(groups) > 1 and bool(own.silent))
        if own.silent:
            self._vote(groups, own)

    def intermittent_fault(self, config: Any) -> str | None:
        with self._trials.holding(self._data):
            return self._check.intermittent_fault(config)

    def remedies(self, buffer: Buffer | None = None) -> str:
        name = buffer.names[0].partition("[")[0] if buffer else "ARGUMENT"
        return (
            f"Give autotune a reference= that says what is right. If {name} is scratch memory whose contents may depend"
            f' on the config, give it scratch=["{name}"], or use `warptune run --scratch {self._name}:{name}`'
        )

    def _try_synthetic_data(self, own: Check, must_agree: bool) -> None:
        trials = self._trials
        arguments = [buffer for buffer in trials.sandbox.buffers if not buffer.is_margin]
        degenerate = [buffer for buffer in arguments if buffer not in own.varied and repeated_value(buffer) is not None]
        # The caller's own memory is never given made-up values, unless trials write there anyway.
        usable = [each for each in arguments if each.is_private or each in own.written]
        usable = [] if trials.has_pointers else [each for each in usable if can_replace(each, trials.call.uses)]
        nearest = usable if own.silent else [buffer for buffer in usable if buffer in degenerate]
        # The less is changed, the likelier it is that the kernel accepts it. A logarithm needs positive data.
        attempts = [partial(with_variety, nearest)] if nearest else []
        attempts += [partial(noise, usable, signed) for signed in (True, False) if usable]
        for attempt in attempts if nearest or not own.varied else ():
            self._data = attempt()
            with trials.holding(self._data):
                self._check, groups = self._sort_again(self._reference_for({}))
                if self._check.varied or len(groups) > 1 or self._check.wrong or attempt is attempts[-1]:
                    self._judge_synthetic(groups, must_agree)
                    break
        for stage in self._try_without_repeats, self._try_muted_inputs:
            if not self.doubt and not trials.has_pointers:
                with trials.holding(self._data):
                    stage(usable, must_agree)
        if self.doubt:
            return
        if self._check.silent.issuperset(self.passed):
            self.doubt = "no config changed its tensors, so none could be checked"
            self.is_final = trials.has_pointers or any(buffer not in trials.compared for buffer in own.written)
        elif not self._check.varied and (blank := set(degenerate) - set(usable) - own.written):
            names = ", ".join(sorted(buffer.label for buffer in blank))
            self.doubt, self.is_final = f"its data cannot tell configs apart, with one value throughout {names}", False

    def _try_without_repeats(self, usable: list[Buffer], must_agree: bool) -> None:
        trials, config = self._trials, self.passed[0]
        inputs = [each for each in computed_with(trials, usable) if each in trials.compared]
        sizes = {value for _, value in trials.call.leaves() if type(value) is int}
        if changes := without_repeats(inputs, sizes):
            usually_lost = not_finite(trials, config)
            with trials.holding(changes):
                overflows = not_finite(trials, config) > usually_lost
            if not overflows:
                self._try_changed(changes, must_agree)

    def _try_muted_inputs(self, usable: list[Buffer], must_agree: bool) -> None:
        # A wrong config may leave out the very term that is muted, so two are asked.
        asked = dict.fromkeys([self.passed[0], self.passed[-1]])
        if changes := next(filter(None, (revealing_data(self._trials, config, usable) for config in asked)), None):
            self._try_changed(changes, must_agree)

    def _try_changed(self, changes: Data, must_agree: bool) -> None:
        self._data, reference = {**self._data, **changes}, self._reference_for(changes)
        with self._trials.holding(changes):
            self._check, groups = self._sort_again(reference)
            self._judge_synthetic(groups, must_agree)

    def _reference_for(self, changes: Data) -> ReferenceCheck | None:
        """On the data now held, with these changes. None if it ignores any, as it would with a constant of its own."""

        def made(data: Data) -> ReferenceCheck:
            with self._trials.holding(data):
                return ReferenceCheck(self._trials, self.passed[0])

        if not isinstance(own := self._own, ReferenceCheck):
            return None
        try:
            reference = made(changes)
            fewer = (made({name: changes[name] for name in changes if name != left_out}) for left_out in changes)
            return None if any(map(reference.expects_the_same_as, chain([own], fewer))) else reference
        except Exception as error:
            self._defer(f"its reference raises {summary(error)}")
            return None

    def _sort_again(self, reference: ReferenceCheck | None) -> tuple[Check, list[Group]]:
        # What a reference does not name may depend on the config.
        compared = self._own.named if isinstance(self._own, ReferenceCheck) else self._trials.compared
        check = reference or ConsensusCheck(self._trials, compared)
        return check, check.sort(self.passed)

    def _judge_synthetic(self, groups: list[Group], must_agree: bool) -> None:
        """Made-up data may break what the kernel assumes, so a tie on it alone is no error."""
        if not groups and self._check.wrong:
            return self._defer(f"no config agrees with its reference: {next(iter(self._check.wrong.values()))}")
        self.wrong |= self._check.wrong
        self.unfit |= self._check.unfit
        self.passed = [config for config in self.passed if config not in self.wrong and config not in self.unfit]
        try:
            self._vote(groups, self._check)
        except WarptuneError as tie:
            if must_agree:
                raise
            self._defer(str(tie))

    def _defer(self, why: str) -> None:
        self.doubt, self.is_final = f"its own data cannot tell configs apart. On random data, {why}", False

    def _vote(self, groups: list[Group], check: Check) -> None:
        """Keeps the group with the most votes."""

        def leaders() -> list[Group]:
            standing, passed = still_standing(), set(self.passed)
            configs = [[config for config in group.configs if config in passed] for group in standing]
            return [standing[place] for place in leading(configs, self._trials.call.tuner.arg_names, self._sample)]

        def still_standing() -> list[Group]:
            return [group for group in groups if not set(self.passed).isdisjoint(group.configs)]

        if len(standing := still_standing()) < 2:
            return
        self.is_disputed = True
        if len(tied := leaders()) == 2:  # A race may have split them.
            for config in (group.configs[0] for group in tied):
                if fault := check.intermittent_fault(config):
                    self.drop(config, fault)
        if not self.passed:
            self.passed = [config for group in tied for config in group.configs]
        winner, *rivals = leaders()
        # Any number of configs agree by doing nothing.
        if rivals or winner.is_silent:
            rival = next(group for group in rivals or standing if group is not winner)
            buffer, mismatch = _difference(winner, rival)
            raise NoWinner(
                f"the configs of {self._name} disagree on {buffer.label}, and nothing tells which is right: "
                f"({winner.configs[0]}) against ({rival.configs[0]}). {mismatch}. {self.remedies(buffer)}",
                self.unfit | self.wrong,
            )
        for group in standing:
            for config in group.configs if group is not winner else ():
                self.drop(config, _difference(winner, group)[1])

    def drop(self, config: Any, why: str) -> None:
        self.wrong.setdefault(config, why)
        self.passed = [other for other in self.passed if other != config]


def _difference(one: Group, other: Group) -> tuple[Buffer, str]:
    return one.differences.get(other.configs[0]) or other.differences[one.configs[0]]
