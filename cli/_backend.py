"""Connects a verb to a service (`--server`) or to a database (`--db`). Both have the same methods."""

import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from warptune.cli._output import tell
from warptune.client import Client
from warptune.errors import InvalidInput
from warptune.records import Job

if TYPE_CHECKING:
    from warptune.service.operations import Operations

Backend: TypeAlias = "Client | Operations"


class _ClientWithCode(Client):
    """Sends digests of the `--kernels` sources with each job, so that a service with other code refuses it."""

    def __init__(self, server: str, kernels: list[str]) -> None:
        from warptune.service.operations.catalog import Catalog

        self._registry = Catalog(kernels).load()
        super().__init__(server)

    def _submit(self, request: dict[str, Any]) -> Job:
        name = request["kernel"]
        if name not in (kernel.name for kernel in self._registry):
            raise InvalidInput(f"--kernels has no kernel {name!r}. Leave it out to run the service's own.", "kernels")
        code = self._registry.code_of(name, request["problems"], built_in=False)
        if not code:
            tell(f"--kernels has nothing that this job needs: the service runs its own {name}.")
        return super()._submit(request | {"code": code})


def connect(
    server: str | None, db: str | None, kernels: list[str] | None, workers: bool = False
) -> AbstractContextManager[Backend]:
    """With `workers` and no server, this machine's devices are attached, and run the jobs that this process submits."""
    if server and db:
        raise InvalidInput("give --server or --db, not both")
    if server := server_of(server, db):
        if kernels and workers:
            return _ClientWithCode(server, kernels)
        if kernels:
            tell("--kernels is ignored: the service has the kernels that `warptune serve --kernels` loaded.")
        return Client(server)
    if workers:
        return attach_workers(db, kernels)
    from warptune.service.operations import Operations

    return Operations(db, kernels or ())


def server_of(server: str | None, db: str | None) -> str | None:
    """A flag wins over the environment."""
    return server or (None if db else os.environ.get("WARPTUNE_SERVER"))


def attach_workers(db: str | None, kernels: list[str] | None) -> "AbstractContextManager[Operations]":
    from warptune.tuner.process.platform import require_triton

    require_triton()
    from warptune.service.scheduler.modes import standalone

    return standalone(db, kernels or ())
