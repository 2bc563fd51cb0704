"""Which config a problem gets in this process."""

import os
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.space import Space, config_key
from warptune.kernels.lookup.query import Question
from warptune.records import Answer, Config, Device, Result, device_key
from warptune.runtime import _misses
from warptune.runtime._bounded import Bounded
from warptune.runtime._snapshot_file import read_snapshot
from warptune.runtime._sources import log
from warptune.runtime._stock import Stock, usual_stocks

if TYPE_CHECKING:
    from warptune.kernels.core.registry import Registry
    from warptune.kernels.lookup.index import Pick

# In doublings of the sizes. The defaults follow the sizes, so they beat a winner from further away.
FARTHEST = 1.0
_MOST_ANSWERS = 16_384

_Key = tuple[str, str, str]


class Configs:
    """With a `snapshot` nothing else is consulted, so all processes that have it agree on every problem."""

    def __init__(self, snapshot: list[Answer] | None = None) -> None:
        self.snapshot = snapshot
        self._pinned: dict[_Key, Answer] = {}
        self._given: Bounded[_Key, Answer] = Bounded(_MOST_ANSWERS)
        self._stocks: dict[tuple[str, str], list[Stock]] = {}
        self._lock = threading.Lock()

    def answer(self, kernel: Kernel, fields: Mapping[str, object], device: Device) -> tuple[Question, Answer]:
        with self._lock:
            question = Question(kernel, fields, lambda: device)  # type: ignore[arg-type]
            if (answer := self._given.get(key := _key(question))) is None:
                stocks = self._stocks_for(kernel, device)
                answer = _checked(self._pinned[key], question) if key in self._pinned else self._found(stocks, question)
                self._given.put(key, answer)
                log.info("%s %s: %s, %s", kernel.name, answer.problem, answer.match, answer.config)
            return question, answer

    def answers(self) -> list[Answer]:
        """Those of the snapshot, and those given since."""
        with self._lock:
            pinned = self.snapshot or []
            return pinned + [answer for key, answer in self._given.items() if key not in self._pinned]

    def _stocks_for(self, kernel: Kernel, device: Device) -> list[Stock]:
        if (key := (kernel.name, device.name)) not in self._stocks:
            self._stocks[key] = usual_stocks(kernel, device) if self.snapshot is None else [self._pin(kernel, device)]
        return self._stocks[key]

    def _pin(self, kernel: Kernel, device: Device) -> Stock:
        answers = [each for each in self.snapshot or () if device_key(each.device) == device_key(device.name)]
        if self.snapshot and not answers:
            log.warning("the snapshot has nothing for %s, so %s runs its defaults", device.name, kernel.name)
        for answer in answers:
            if answer.kernel == kernel.name:
                self._pinned[_key(_question_of(answer, kernel, device))] = answer
        return Stock(kernel, device, lambda: [answer.result for answer in answers if answer.result])

    def _found(self, stocks: list[Stock], question: Question) -> Answer:
        kernel, device, best = question.kernel, question.device, _best(stocks, question)
        if self.snapshot is None and _misses.wants_jobs() and not _is_exact(best):
            _ask_for_job(stocks, question)
        return Answer(
            kernel=kernel.name,
            problem=question.fields,
            device=device.name,
            config=_config_of(best, question),
            match=best[0].rank.match if best else "default",
            result=best[1] if best else None,
        )


def _best(stocks: list[Stock], question: Question) -> "tuple[Pick, Result] | None":
    """A later stock answers only with a better match, or with as good a one against a shipped result."""
    near = []
    for stock in stocks:
        if (found := stock.best(question)) and found[0].rank.distance <= FARTHEST:
            near.append(found)
            if found[0].rank.match == "exact" and found[1].source != "shipped":
                break
    return min(near, key=_preference, default=None)


def _preference(found: "tuple[Pick, Result]") -> tuple[int, float, bool]:
    pick, result = found
    return pick.rank.place, pick.rank.distance, result.source == "shipped"


def _is_exact(best: "tuple[Pick, Result] | None") -> bool:
    return best is not None and best[0].rank.match == "exact"


def _config_of(best: "tuple[Pick, Result] | None", question: Question) -> Config:
    return best[0].config if best else _space(question).default()


def _space(question: Question) -> Space:
    return Space(question.kernel, question.problem, question.device)


def _ask_for_job(stocks: list[Stock], question: Question) -> None:
    """The usual rounding can give a problem whose configs are illegal for ours, as k=128 is for k=127."""
    for rounded in (_misses.representative, _misses.strict_representative):
        wanted = Question(question.kernel, rounded(question), lambda: question.device)
        best = _best(stocks, wanted)
        if not _space(question).rejects(_config_of(best, wanted)):
            break
    if not _is_exact(best):
        _misses.ask_for_job(wanted.kernel.name, wanted.fields, wanted.device.name)


def _key(question: Question) -> _Key:
    return question.kernel.name, question.device.name, config_key(question.fields)


def _question_of(pinned: Answer, kernel: Kernel, device: Device) -> Question:
    try:
        return Question(kernel, pinned.problem, lambda: device)
    except InvalidInput as error:
        what = f"the snapshot's problem {pinned.kernel} {config_key(pinned.problem)}"
        remedy = "Import your own epilogues before the first call, or make a new snapshot."
        raise InvalidInput(f"{what} is not valid here: {str(error).rstrip('.')}. {remedy}", "snapshot") from None


def _checked(pinned: Answer, question: Question) -> Answer:
    space = _space(question)
    if reason := space.rejects(pinned.config):
        what = f"the snapshot's config for {pinned.kernel} {config_key(pinned.problem)}"
        raise InvalidInput(f"{what} is not legal here: {reason}. Make a new snapshot.", "snapshot")
    return pinned.model_copy(update={"config": space.upgraded(pinned.config)})


_in_use: list[Configs] = []


def configs() -> Configs:
    if not _in_use:
        file = os.environ.get("WARPTUNE_SNAPSHOT")
        _in_use.append(Configs(read_snapshot(Path(file)) if file else None))
    return _in_use[0]


def use(new: Configs) -> None:
    _in_use[:] = [new]


@cache
def registry() -> "Registry":
    from warptune.kernels.core.registry import Registry  # It loads every kernel, and the entry points.

    return Registry()
