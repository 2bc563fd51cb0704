"""The two ways to run a scheduler beside `Operations`. Both start their workers before torch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from warptune.service.operations import Operations
from warptune.service.pool import LocalPool, PoolFactory
from warptune.service.scheduler import Scheduler


@contextmanager
def serving(db: str | None = None, kernels: Sequence[str] = (), *, workers: bool = True) -> Iterator[Operations]:
    """For `warptune serve`: runs every job of the database, as soon as this process gets the scheduler's lock.

    The kernels are loaded before it yields, so a faulty `kernels` source stops the start.
    """
    opened = scheduling(db, kernels, partial(LocalPool, kernels)) if workers else Operations(db, kernels)
    with opened as operations:
        operations.catalog.load()
        yield operations


def standalone(db: str | None = None, kernels: Sequence[str] = ()) -> AbstractContextManager[Operations]:
    """For `warptune tune` and `bench`: runs only the jobs submitted through the yielded object.

    While another process holds the lock they are left to it; if it goes away, this one takes over.
    """
    return scheduling(db, kernels, partial(LocalPool, kernels), own_jobs_only=True)


@contextmanager
def scheduling(
    db: str | None, kernels: Sequence[str], pool: PoolFactory, *, own_jobs_only: bool = False
) -> Iterator[Operations]:
    """Leaving it stops the workers, and leaves unfinished jobs for the next scheduler."""
    with (
        Operations(db, kernels) as operations,
        Scheduler(operations.database, operations.catalog, pool, own_jobs_only=own_jobs_only) as scheduler,
    ):
        operations.scheduler = scheduler
        yield operations
