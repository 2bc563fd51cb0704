"""Checks a request in full before it becomes a job."""

from typing import TYPE_CHECKING

from pydantic import BaseModel

from warptune.db.columns import digest
from warptune.db.database import Database
from warptune.db.jobs import Retry, add_job, earlier_job
from warptune.db.problems import KeyedProblem
from warptune.errors import InvalidInput
from warptune.records import JobRequest
from warptune.service.operations.catalog import Catalog, keyed
from warptune.service.operations.checks import check_name, check_storable, within
from warptune.service.operations.devices import device_for_job

if TYPE_CHECKING:
    from warptune.service.scheduler import Scheduler

_LARGEST_PART_BYTES = 2**23


def submit(
    database: Database,
    catalog: Catalog,
    scheduler: "Scheduler | None",
    request: JobRequest,
    idempotency_key: str | None,
) -> int:
    for part in ("problems", "only", "configs"):
        check_storable(getattr(request, part), part, _LARGEST_PART_BYTES)
    retry = None
    if idempotency_key is not None:
        check_name(idempotency_key, "Idempotency-Key", 255)
        retry = Retry(idempotency_key, digest(request.model_dump(exclude_defaults=True)))
        if (job_id := earlier_job(database, retry)) is not None:
            return job_id
    if request.mode == "bench" and request.only:
        raise InvalidInput("only: a bench searches nothing. Give `configs` to choose what it times.", "only")

    kernel = catalog.get(request.kernel)
    from warptune.kernels.admission import admit
    from warptune.kernels.problems import parse_problem
    from warptune.kernels.space import Space

    distinct: dict[str, tuple[str, BaseModel, KeyedProblem]] = {}
    for index, fields in enumerate(request.problems):
        with within(f"problems[{index}]"):
            problem = parse_problem(kernel, fields)
        keys = keyed(kernel, problem)
        distinct.setdefault(keys.key, (f"problems[{index}]", problem, keys))

    device = device_for_job(database, scheduler, request.device)
    for place, problem, _ in distinct.values():
        with within(place):
            admit(kernel, problem, device)
        try:
            space = Space(kernel, problem, device, request.only)
            space.default()
            for index, config in enumerate(request.configs):
                with within(f"configs[{index}]", has_fields=False):
                    space.complete(config)
        except InvalidInput as error:
            raise InvalidInput(f"{error} (for {place})", error.field or place) from None

    checked = request.model_copy(update={"only": space.only})
    return add_job(database, checked, device.name, [keys for _, _, keys in distinct.values()], retry)
