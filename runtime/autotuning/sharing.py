"""A call's place among the stored results."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import torch
import triton

from warptune._version import VERSION
from warptune.records import Device, Finalist, Provenance, Result
from warptune.runtime._sources import source
from warptune.runtime.autotuning.call import Call
from warptune.runtime.autotuning.contest import Outcome
from warptune.runtime.autotuning.naming import fingerprint_of, kernel_name, problem_of, record_of

_MOST_RUNNERS_UP = 3
_MOST_NOTES = 20


class Place:
    def __init__(self, call: Call, configs: Sequence[Any], device: Device) -> None:
        self._call, self._device = call, device
        self._kernel, self._problem = kernel_name(call), problem_of(call)
        self._candidates = [(record_of(config), config) for config in configs]
        self._fingerprint = fingerprint_of(call, [record for record, _ in self._candidates])

    def winner(self) -> Any:
        """One of the call's own configs, or None."""
        for result in source().results(self._kernel, self._device.name, self._problem) or ():
            if (result.provenance.triton, result.provenance.fingerprint) == (triton.__version__, self._fingerprint):
                return next((config for record, config in self._candidates if record == result.config), None)
        return None

    def publish(self, outcome: Outcome) -> None:
        """The first result for a place keeps it, so `winner` may then give another process's."""
        # The caller's do_bench may give any figure, and a record holds only a time.
        best, *others = outcome.ranked
        if not 0 < best.time_us < math.inf:
            return
        origin = Provenance(
            device=self._device,
            triton=triton.__version__,
            fingerprint=self._fingerprint,
            measured_at=datetime.now(UTC),
            torch=str(torch.__version__),
            warptune=VERSION,
            timing=outcome.method,
            verified="reference" if self._call.reference else "consensus",
        )
        runners_up = [
            Finalist(config=record_of(other.config), time_us=other.time_us)
            for other in others[:_MOST_RUNNERS_UP]
            if other.time_us < math.inf
        ]
        dropped = [*outcome.verdict.wrong, *outcome.unfit][:_MOST_NOTES]
        result = Result(
            kernel=self._kernel,
            problem=self._problem,
            device=self._device.name,
            config=record_of(best.config),
            time_us=best.time_us,
            provenance=origin,
            runners_up=runners_up,
            notes=[f"{config} was dropped: {why[:500]}" for config, why in dropped],
        )
        source().publish(result)
