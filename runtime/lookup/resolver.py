"""Resolves each problem to a config, once for the life of the process."""

import os
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import distance, parse_problem
from warptune.kernels.core.space import config_key
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import MAX_DISTANCE, best
from warptune.kernels.lookup.store import MemoryStore
from warptune.kernels.lookup.withheld import NothingLeft
from warptune.records import Answer, Config, Device, Result, WrongConfig, device_key
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.lookup import misses
from warptune.runtime.lookup.snapshot_file import Choice, Setting, Snapshot, read_snapshot
from warptune.runtime.lookup.sources import log, stores_for

if TYPE_CHECKING:
    from warptune.kernels.core.registry import Registry

_MOST_ANSWERS = 16_384

_Key = tuple[str, str, str]


class Configs:
    """With a `snapshot` nothing else is consulted, so all processes that have it agree on every problem."""

    def __init__(self, snapshot: Snapshot | None = None) -> None:
        self.snapshot = snapshot.answers if snapshot else None
        self._pinned_wrong = snapshot.wrong_configs if snapshot else []
        self.pinned_choices = {_choice_key(each): each for each in (snapshot.choices if snapshot else ())}
        self._choices: BoundedCache[tuple[str, ...], tuple[Choice, Device]] = BoundedCache(_MOST_ANSWERS)
        self._pinned: dict[_Key, Answer] = {}
        self._given: BoundedCache[_Key, Answer] = BoundedCache(_MOST_ANSWERS)
        self._stores: dict[tuple[str, str], list[MemoryStore]] = {}
        self._of_rounded: BoundedCache[_Key, Answer] = BoundedCache(_MOST_ANSWERS)
        self._stored_sizes: dict[tuple[str, str], set[tuple[object, ...]]] = {}
        self._kernels: dict[str, type[Kernel]] = {}
        self._misses = misses.Misses()
        self._lock = threading.Lock()

    def answer(self, kernel: Kernel, fields: Mapping[str, object], device: Device) -> tuple[Query, Answer]:
        with self._lock:
            query = Query(kernel, parse_problem(kernel, fields), device)
            if self._kernels.setdefault(kernel.name, type(kernel)) is not type(kernel):
                self._forget(kernel)
            if (answer := self._given.get(key := _key(query))) is None:
                stores = self._stores_for(query)
                answer = self._resolved(query, stores)
                if self.snapshot is None and answer.match != "exact" and misses.wants_jobs():
                    self._misses.report(query, stores)
                self._given.put(key, answer)
                log.info("%s %s: %s, %s", kernel.name, answer.problem, answer.match, answer.config)
            return query, answer

    def tuned_nearby(self, query: Query, differing: Collection[str]) -> Answer | None:
        """The exact answer of the nearest problem within reach that differs only in these sizes."""

        def away(sizes: Mapping[str, int]) -> float:
            return distance(query.sizes, sizes)

        fixed = [(name, size) for name, size in query.sizes.items() if name not in differing]
        with self._lock:
            stores = self._stores_for(query)
            stored = (sizes for store in stores for sizes in store.sizes_in_family(query))
            for sizes in sorted((each for each in stored if all(item in each.items() for item in fixed)), key=away):
                if away(sizes) > MAX_DISTANCE:
                    break
                with suppress(InvalidInput, NothingLeft):
                    near = Query(query.kernel, parse_problem(query.kernel, query.fields | sizes), query.device)
                    if (answer := best(near, stores)).match == "exact":
                        return answer
        return None

    def is_stored(self, kernel: Kernel, sizes: Mapping[str, int], device: Device) -> bool:
        """Whether some result, wrong config or pinned answer has these sizes, which are in the fields' order.

        None has before the kernel's first lookup on this device, which is what reads the sources.
        """
        if (key := (kernel.name, device.name)) not in self._stores:
            return False
        if key not in self._stored_sizes:
            pinned = [answer.problem for own, answer in self._pinned.items() if own[:2] == key]
            problems = chain(pinned, *(store.problems() for store in self._stores[key]))
            self._stored_sizes[key] = {tuple(map(problem.get, sizes)) for problem in problems}
        return tuple(sizes.values()) in self._stored_sizes[key]

    def preview(
        self, kernel: Kernel, like: Mapping[str, object], device: Device
    ) -> Callable[[Mapping[str, object]], Answer]:
        """Gives what `answer` will for other sizes, and records nothing. It takes no lock and reads no source."""
        with self._lock:
            query = Query(kernel, parse_problem(kernel, like), device)
            for store in (stores := self._stores_for(query)):
                store.family(query)
                store.wrong_configs(query, query.sizes)

        def look_up(fields: Mapping[str, object]) -> Answer:
            return self._resolved(Query(kernel, parse_problem(kernel, fields), device), stores)

        look_up(like)  # What a first lookup caches is then worked out once, and not by each child.
        return look_up

    def has_results(self, kernel: Kernel, like: Mapping[str, object], device: Device) -> bool:
        """Whether anything is stored or pinned for the kernel on this device. `like` is any of its problems."""
        with self._lock:
            stores = self._stores_for(Query(kernel, parse_problem(kernel, like), device))
            return any(each.ours for each in self.pinned_choices.values()) or any(store.problems() for store in stores)

    def records(self, kernel: Kernel, like: Mapping[str, object], device: Device) -> list[Result | WrongConfig]:
        """All that the sources have for this kernel and device. `like` is any of its problems."""
        with self._lock:
            stores = self._stores_for(Query(kernel, parse_problem(kernel, like), device))
            return [record for store in stores for record in store.records()]

    def pinned_choice(self, answer: Answer, setting: Setting) -> Choice | None:
        return self.pinned_choices.get((answer.kernel, device_key(answer.device), config_key(answer.problem), setting))

    def note(self, choice: Choice, answer: Answer, device: Device) -> None:
        """For the next snapshot. The lookup may have been another process's."""
        with self._lock:
            self._choices.put(_choice_key(choice), (choice, device))
            given = self._given.get(key := (answer.kernel, device.name, config_key(answer.problem)))
            if choice.ours and (given is None or (answer.result and not given.result)):
                self._given.put(key, answer)

    def choices(self) -> list[Choice]:
        with self._lock:
            return list(({key: choice for key, (choice, _) in self._choices.items()} | self.pinned_choices).values())

    def answers(self) -> list[Answer]:
        """Those of the snapshot, and those given since."""
        with self._lock:
            pinned = self.snapshot or []
            return pinned + [answer for key, answer in self._given.items() if key not in self._pinned]

    def wrong_configs(self) -> list[WrongConfig]:
        """Those of the snapshot, or else of the kernels and devices that have been asked about."""
        with self._lock:
            for choice, device in self._choices.values():
                if (choice.kernel, device.name) not in self._stores:
                    kernel = registry().get(choice.kernel)
                    self._stores_for(Query(kernel, parse_problem(kernel, choice.problem), device))
            stores = [store for listed in self._stores.values() for store in listed]
            return self._pinned_wrong or [found for store in stores for found in store.all_wrong_configs]

    def _forget(self, redefined: Kernel) -> None:
        """Its space and its code may have changed."""
        self._kernels[redefined.name] = type(redefined)
        self._stores = {key: stores for key, stores in self._stores.items() if key[0] != redefined.name}
        self._of_rounded.clear()
        self._stored_sizes.clear()
        for key in [key for key in self._given if key[0] == redefined.name]:
            del self._given[key]

    def _resolved(self, query: Query, stores: list[MemoryStore]) -> Answer:
        if self._pinned and (pinned := self._pinned.get(_key(query))):
            return _checked(pinned, query)
        kernel, device = query.kernel, query.device
        if (rounded := kernel.rounded(query.problem)) == query.problem or self.is_stored(kernel, query.sizes, device):
            return best(query, stores)
        if (answer := self._of_rounded.get(key := _key(like := Query(kernel, rounded, device)))) is None:
            self._of_rounded.put(key, answer := best(like, stores))
        if kernel.rejects(query.problem, answer.config, device):
            return best(query, stores)
        match = "nearest" if answer.match == "exact" else answer.match
        return answer.model_copy(update={"problem": query.fields, "match": match})

    def _stores_for(self, query: Query) -> list[MemoryStore]:
        if (key := (query.kernel_name, query.device.name)) not in self._stores:
            self._stores[key] = stores_for(query) if self.snapshot is None else [self._pin(query)]
        return self._stores[key]

    def _pin(self, query: Query) -> MemoryStore:
        kernel, device = query.kernel, query.device
        answers = [each for each in self.snapshot or () if device_key(each.device) == device_key(device.name)]
        if self.snapshot and not answers:
            log.warning("the snapshot has nothing for %s, so %s runs its defaults", device.name, kernel.name)
        for answer in answers:
            if answer.kernel == kernel.name:
                self._pinned[_key(_query_of(answer, kernel, device))] = answer
        results = [answer.result for answer in answers if answer.result]
        return MemoryStore(query, lambda: results, lambda: self._pinned_wrong)


def _key(query: Query) -> _Key:
    return query.kernel_name, query.device.name, config_key(query.fields)


def _choice_key(choice: Choice) -> tuple[str, ...]:
    return choice.kernel, device_key(choice.device), config_key(choice.problem), choice.setting


def _query_of(pinned: Answer, kernel: Kernel, device: Device) -> Query:
    try:
        return Query(kernel, parse_problem(kernel, pinned.problem), device)
    except InvalidInput as error:
        what = f"the snapshot's problem {pinned.kernel} {config_key(pinned.problem)}"
        remedy = "Import your own epilogues before the first call, or make a new snapshot."
        raise InvalidInput(f"{what} is not valid here: {str(error).rstrip('.')}. {remedy}", "snapshot") from None


def _checked(pinned: Answer, query: Query) -> Answer:
    config = query.space.upgraded(pinned.config)
    if reason := query.space.rejects(config):
        what = f"the snapshot's config for {pinned.kernel} {config_key(pinned.problem)}"
        change = next((each for each in _smaller_buffers(config) if not query.space.rejects(config | each)), None)
        if change is None:
            raise InvalidInput(f"{what} is not legal here: {reason}. Make a new snapshot.", "snapshot")
        log.warning("%s runs with %s, as %s", what, change, reason)
        config |= change
    return pinned.model_copy(update={"config": config})


def _smaller_buffers(config: Config) -> list[Config]:
    """Hopper's matmuls take more shared memory than 0.1.0 pinned them with. These changes keep the output's bits."""
    if config.get("implementation") != "hopper" or not isinstance(stages := config.get("num_stages"), int):
        return []
    shallower: list[Config] = [{"num_stages": fewer} for fewer in reversed(range(2, min(stages, 16)))]
    return [{"store_chunks": 8}, *shallower]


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
