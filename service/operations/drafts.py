"""A lookup's answer as JSON, worked out in memory. Only the result's record is left to fetch."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from pydantic_core import to_json

from warptune.records import Device, Scalar, device_key
from warptune.service.operations.devices import device_for_lookup
from warptune.service.operations.lookup import unwrapped
from warptune.service.operations.shelves import Place

if TYPE_CHECKING:
    from warptune.service.operations import Operations

# One request renews what a device's name means, while the others go on with the old meaning.
_RENEW_DEVICE_S, _TRUST_DEVICE_S = 0.5, 1.0
_key_of = lru_cache(maxsize=64)(device_key)


class NotReady(Exception):
    """The answer needs the database or a long search, and the caller cannot wait."""


class Lookup(NamedTuple):
    problem: Mapping[str, Scalar]
    device: str | None
    caller: tuple[str | None, list[str] | None]  # Its Triton version and fingerprints.


class Draft(NamedTuple):
    """It holds while the place has no more changes, and the device's name means the same."""

    head: bytes
    result_id: int
    place: Place
    changes: int
    device: Device

    def with_record(self, record: str) -> bytes:
        return b'%b,"result":%b,"devices_with_results":[]}' % (self.head[:-1], record.encode())


class Drafts:
    def __init__(self, operations: "Operations") -> None:
        operations.catalog.load()
        from warptune.kernels.lookup.index import TooSlow
        from warptune.kernels.lookup.query import Question
        from warptune.kernels.lookup.rank import Caller

        self._caller, self._question, self._too_slow = Caller, Question, TooSlow
        self._operations = operations
        self._devices: dict[str | None, tuple[Device, float, bool]] = {}

    def draft(self, name: str, lookup: Lookup, *, wait: bool) -> Draft | None:
        """None where no stored result answers. Without `wait` it never blocks, and may raise `NotReady`."""
        catalog = self._operations.catalog
        fields = unwrapped(lookup.problem) if "_problem" in lookup.problem else lookup.problem
        question = self._question(
            catalog.get(name), fields, lambda: self.device(lookup.device, wait=wait), self._caller(*lookup.caller)
        )
        place = catalog.shelves.place_of(question)
        changes = place.changes
        if (shelf := place.current(self._operations.database, question) if wait else place.ready()) is None:
            raise NotReady
        try:
            if (pick := shelf.pick(question, hurry=not wait)) is None:
                return None
        except self._too_slow:
            raise NotReady from None
        head = {"kernel": name, "problem": question.fields, "device": question.device.name, "config": pick.config}
        return Draft(to_json({**head, "match": pick.rank.match}), pick.result_id, place, changes, question.device)

    def device(self, name: str | None, *, wait: bool) -> Device:
        """The same object for as long as the name means the same."""
        key, now = _key_of(name) if name else None, time.monotonic()
        device, found_at, is_renewing = self._devices.get(key, (None, 0, False))
        if device and now - found_at < (_TRUST_DEVICE_S if is_renewing and not wait else _RENEW_DEVICE_S):
            return device
        if not wait:
            if device:
                self._devices[key] = device, found_at, True
            raise NotReady
        found = device_for_lookup(self._operations.database, self._operations.scheduler, name)
        device = device if device and device == found else found
        self._devices[key] = device, now, False
        return device
