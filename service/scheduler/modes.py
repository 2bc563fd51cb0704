"""The two ways to run a scheduler beside `Operations`. Local workers start before torch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from warptune.errors import InvalidInput
from warptune.service.operations import Operations
from warptune.service.operations.catalog import Catalog
from warptune.service.pools.base import PoolFactory
from warptune.service.pools.local import LocalPool
from warptune.service.pools.ray.cluster import joined
from warptune.service.reloading import ReloadingCatalog
from warptune.service.scheduler import Scheduler


@contextmanager
def serving(
    db: str | None = None,
    kernels: Sequence[str] = (),
    *,
    workers: bool = True,
    ray: str | None = None,
    reload: bool = False,
    accept_code: bool = False,
) -> Iterator[Operations]:
    """For `warptune serve`: runs every job of the database, as soon as this process gets the scheduler's lock.

    The kernels are loaded before it yields, so a faulty `kernels` source stops the start. With `ray`, an address,
    the workers are that cluster's and not this machine's. With `reload`, edits to the kernels' files take effect.
    """
    if ray is not None and not workers:
        raise InvalidInput("give --ray or --no-workers, not both: a replica with no workers needs no cluster", "ray")
    if reload and not kernels:
        raise InvalidInput("--reload follows the files that --kernels names, so give at least one", "reload")
    catalog = ReloadingCatalog(kernels) if reload else Catalog(kernels)
    catalog.accepts_code = accept_code
    with ExitStack() as stack:
        pool: PoolFactory = partial(LocalPool, kernels, generation=lambda: catalog.generation)
        if ray is not None:
            stack.enter_context(joined(ray))
            from warptune.service.pools.ray.pool import ray_pool

            pool = ray_pool(kernels, lambda: catalog.generation)
        operations = stack.enter_context(scheduling(db, catalog, pool) if workers else Operations(db, catalog))
        catalog.load()
        if isinstance(catalog, ReloadingCatalog):
            stack.enter_context(catalog.watching())
        yield operations


def standalone(db: str | None = None, kernels: Sequence[str] = ()) -> AbstractContextManager[Operations]:
    """For `warptune tune` and `bench`: runs only the jobs submitted through the yielded object.

    While another process holds the lock they are left to it; if it goes away, this one takes over. A job
    fails there unless that process has the same code for its kernel.
    """
    catalog = Catalog(kernels)
    catalog.accepts_code = True  # It runs only the jobs that its user submits or adopts.
    return scheduling(db, catalog, partial(LocalPool, kernels), own_jobs_only=True)


@contextmanager
def scheduling(
    db: str | None, kernels: Sequence[str] | Catalog, pool: PoolFactory, *, own_jobs_only: bool = False
) -> Iterator[Operations]:
    """Leaving it stops the workers, and leaves unfinished jobs for the next scheduler."""
    with (
        Operations(db, kernels) as operations,
        Scheduler(operations.database, operations.catalog, pool, own_jobs_only=own_jobs_only) as scheduler,
    ):
        operations.scheduler, operations.pins_code = scheduler, own_jobs_only
        yield operations
