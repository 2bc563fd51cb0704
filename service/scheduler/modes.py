"""The two ways to run a scheduler beside `Operations`. Local workers start before torch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from warptune.errors import InvalidInput
from warptune.service.fleet.cluster import joined
from warptune.service.local_pool import LocalPool
from warptune.service.operations import Operations
from warptune.service.pool import PoolFactory
from warptune.service.scheduler import Scheduler


@contextmanager
def serving(
    db: str | None = None, kernels: Sequence[str] = (), *, workers: bool = True, ray: str | None = None
) -> Iterator[Operations]:
    """For `warptune serve`: runs every job of the database, as soon as this process gets the scheduler's lock.

    The kernels are loaded before it yields, so a faulty `kernels` source stops the start. With `ray`, an address,
    the workers are that cluster's and not this machine's.
    """
    if ray is not None and not workers:
        raise InvalidInput("give --ray or --no-workers, not both: a replica with no workers needs no cluster", "ray")
    with ExitStack() as stack:
        pool: PoolFactory = partial(LocalPool, kernels)
        if ray is not None:
            stack.enter_context(joined(ray))
            from warptune.service.fleet.ray_pool import ray_pool

            pool = ray_pool(kernels)
        operations = stack.enter_context(scheduling(db, kernels, pool) if workers else Operations(db, kernels))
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
