"""Stores the trials of all runs together, so that no worker waits for a commit."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from warptune.db.core.database import Database
from warptune.db.scheduling.outcomes import record_trials
from warptune.db.scheduling.queue import Claim
from warptune.errors import Unavailable
from warptune.records import Trial

log = logging.getLogger(__name__)

_GATHER_S = 0.2
_RETRY_S = 0.5
# With more than this unstored, a run takes no more from its worker.
_MOST_PENDING = 64


@dataclass(eq=False)
class Outbox:
    """One run's side of the writer."""

    claim: Claim
    on_lapsed: Callable[[], None]  # Called when its task has been cancelled, or given to another worker.
    abandoned: threading.Event
    pending: int = 0
    dropped: bool = False  # Whether a trial was given up, as the run was abandoned while the database failed.
    error: Exception | None = None  # Why a trial can never be stored.


class TrialWriter:
    """Its thread lives while trials wait. A fault of the database is waited out, so nothing measured is dropped."""

    def __init__(self, database: Database) -> None:
        self.stalled: str | None = None
        self._database = database
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._waiting: list[tuple[Outbox, Trial]] = []
        self._is_running = False

    def add(self, outbox: Outbox, trial: Trial) -> None:
        with self._changed:
            outbox.pending += 1
            self._waiting.append((outbox, trial))
            if not self._is_running:
                threading.Thread(target=self._main, name="trials", daemon=True).start()
                self._is_running = True
        if outbox.pending >= _MOST_PENDING or outbox.error:
            self.flush(outbox)

    def flush(self, outbox: Outbox) -> None:
        """Returns once the run's trials are stored. Those of an abandoned run get one try."""
        with self._changed:
            if outbox.pending:
                self._hurry.set()
            self._changed.wait_for(lambda: not outbox.pending)
        if error := outbox.error:
            outbox.error = None
            raise error

    def _main(self) -> None:
        while True:
            self._hurry.wait(_RETRY_S if self.stalled else _GATHER_S)
            with self._changed:
                self._hurry.clear()
                batch, self._waiting = self._waiting, []
                if not batch:
                    self._is_running, self.stalled = False, None
                    return
            again = self._store(batch)
            with self._changed:
                self._waiting[:0] = again
                for outbox, _ in batch:
                    outbox.pending -= 1
                for outbox, _ in again:
                    outbox.pending += 1
                self._changed.notify_all()

    def _store(self, batch: list[tuple[Outbox, Trial]]) -> list[tuple[Outbox, Trial]]:
        """Returns what must be tried again."""
        try:
            held = record_trials(self._database, [(outbox.claim, trial) for outbox, trial in batch])
            self.stalled = None
            for outbox in {outbox for outbox, _ in batch if outbox.claim.start not in held}:
                outbox.on_lapsed()
        except Unavailable as error:
            if not self.stalled:
                log.error("a trial waits for the database: %s", error)
            self.stalled = str(error)
            for outbox, _ in batch:
                outbox.dropped = outbox.abandoned.is_set()
            return [(outbox, trial) for outbox, trial in batch if not outbox.dropped]
        except Exception as error:
            if len(batch) > 1:  # One bad trial must not fail its neighbours.
                return [entry for each in batch for entry in self._store([each])]
            batch[0][0].error = error
        return []
