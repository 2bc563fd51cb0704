"""The pool of a Ray cluster's GPUs."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import ray

from warptune.service.operations.catalog import Catalog
from warptune.service.pools.base import PoolFactory, PoolStatus
from warptune.service.pools.ray.bundle import Bundle
from warptune.service.pools.ray.installed_code import installed_code
from warptune.service.pools.ray.worker import Machine, RayWorker, Software
from warptune.service.pools.supervisor import SupervisedPool

log = logging.getLogger(__name__)

# Ray announces no new node, so its list is read this often.
_LISTING_S = 0.5
_STOP_PATIENCE_S = 5.0


def ray_pool(kernels: Sequence[str], generation: Callable[[], int] = lambda: 0) -> PoolFactory:
    """Reads the kernels' files once for each generation, so that a node which joins later runs the service's code."""
    Catalog(kernels).load()
    import triton

    code = installed_code()

    @lru_cache(maxsize=1)
    def software_of(generation: int) -> Software:
        return Software(Bundle.pack(kernels), triton.__version__, code)

    software_of(generation())
    return partial(RayPool, software_of, generation=generation)


class RayPool(SupervisedPool):
    """One actor for each GPU of each node that Ray holds to be alive. This process must have joined the cluster."""

    def __init__(
        self, software_of: Callable[[int], Software], on_change: Callable[[], None], generation: Callable[[], int]
    ) -> None:
        super().__init__(on_change, generation)
        self._software_of = software_of
        self._machines: set[Machine] | None = None
        self._cluster_fault: str | None = None
        self._has_started = False
        self._follower = threading.Thread(target=self._follow_nodes, name="ray-nodes", daemon=True)
        self._follower.start()

    def status(self) -> PoolStatus:
        with self._changed:
            status = super().status()
            starting = status.starting or (self._machines is None and not self._cluster_fault)
            # Requests wait while a pool is starting, and in a fleet some node always is.
            self._has_started = bool(status.slots) and (self._has_started or not starting)
            return replace(
                status, starting=starting and not self._has_started, fault=self._cluster_fault or status.fault
            )

    def close(self) -> None:
        super().close()
        # It must not be inside Ray as this process leaves the cluster, but a dead head would hold it for long.
        self._follower.join(_STOP_PATIENCE_S)

    def _follow_nodes(self) -> None:
        while not self._closed:
            try:
                self._keep_only(_machines_with_gpus())
                fault = None if self._machines else "no node of the Ray cluster has a GPU"
            except Exception as error:
                fault = f"the Ray cluster does not answer: {error}"
            with self._changed:
                if fault != self._cluster_fault and not self._closed:
                    self._cluster_fault = fault
                    if fault:
                        log.warning("%s", fault)
                    self._on_change()
                self._changed.wait_for(lambda: self._closed, _LISTING_S)

    def _keep_only(self, machines: set[Machine]) -> None:
        known = self._machines or set()
        for machine in known - machines:
            log.warning("the node %s has left the Ray cluster", machine.name)
            for index in range(machine.gpus):
                self._remove_gpu((machine.id, index))
            self._on_change()
        for machine in sorted(machines - known, key=lambda machine: machine.name):
            log.info("starting %d workers on the node %s", machine.gpus, machine.name)
            for index in range(machine.gpus):
                self._add_gpu((machine.id, index), f"a GPU of {machine.name}", partial(self._worker_on, machine))
        self._machines = machines

    def _worker_on(self, machine: Machine) -> RayWorker:
        return RayWorker(machine, self._software_of(self._generation()))


def _machines_with_gpus() -> set[Machine]:
    machines = set()
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["Alive"] and (gpus := int(node["Resources"].get("GPU", 0))):
            # A node that was given no name is named after its address.
            named = node["NodeName"] != node["NodeManagerAddress"]
            machines.add(Machine(node["NodeID"], node["NodeName" if named else "NodeManagerHostname"], gpus))
    return machines
