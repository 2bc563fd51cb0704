"""Checks a request before it becomes a job."""

import logging
import math
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel

from warptune.db.core.columns import digest
from warptune.db.core.database import Database
from warptune.db.jobs import Retry, add_job, earlier_job_or_room
from warptune.db.problems import KeyedProblem
from warptune.errors import InvalidInput
from warptune.records import Device, JobRequest, Scalar
from warptune.service.operations.catalog import Catalog, keyed
from warptune.service.operations.devices import device_for_job
from warptune.service.operations.validation import check_name, check_storable, within

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel
    from warptune.service.scheduler import Scheduler

_LARGEST_PART_BYTES = 2**23
# Finding a legal config runs the kernel's own code, for milliseconds. So a large job is judged by a sample, and a
# problem outside it that cannot run fails in its turn, with the same message.
_MOST_PROBLEMS_TRIED = 128
_MOST_CONFIGS_TRIED = 4_000
_log = logging.getLogger(__name__)


class _Parsed(NamedTuple):
    position: int
    problem: BaseModel
    keys: KeyedProblem


def submit(
    database: Database,
    catalog: Catalog,
    scheduler: "Scheduler | None",
    request: JobRequest,
    idempotency_key: str | None,
) -> int:
    for part in ("problems", "only", "configs", "code"):
        check_storable(getattr(request, part), part, _LARGEST_PART_BYTES)
    retry = retry_of(request, idempotency_key)
    if (job_id := earlier_job_or_room(database, retry, len(request.problems))) is not None:
        return job_id
    if request.mode == "bench" and request.only:
        raise InvalidInput("a bench searches nothing. Give `configs` to choose what it times.", "only")

    catalog.refresh_for(request)
    kernel = catalog.get(request.kernel)
    catalog.load().check_code(request.kernel, request.problems, request.code)
    parsed = _distinct_problems(kernel, request)
    device = device_for_job(database, scheduler, request.device)
    for each in _sample(parsed, min(_MOST_PROBLEMS_TRIED, _MOST_CONFIGS_TRIED // (1 + len(request.configs)))):
        request = request.model_copy(update={"only": _check_runnable(kernel, each, device, request)})

    job_id = add_job(database, request, device.name, [each.keys for each in parsed], retry)
    about = {"kernel": kernel.name, "mode": request.mode, "device": device.name, "problems": len(parsed)}
    _log.info("job queued", extra={"job": job_id, **about})
    return job_id


def retry_of(request: BaseModel, idempotency_key: str | None) -> Retry | None:
    if idempotency_key is None:
        return None
    check_name(idempotency_key, "Idempotency-Key", 255)
    return Retry(idempotency_key, digest(request.model_dump(exclude_defaults=True)))


def _distinct_problems(kernel: "Kernel", request: JobRequest) -> list[_Parsed]:
    from warptune.kernels.core.problems import parse_problem

    distinct: dict[str, _Parsed] = {}
    for index, fields in enumerate(request.problems):
        with within(f"problems[{index}]", problem_index=index):
            problem = parse_problem(kernel, fields)
        keys = keyed(kernel, problem)
        distinct.setdefault(keys.key, _Parsed(index, problem, keys))
    return list(distinct.values())


def _sample(parsed: list[_Parsed], size: int) -> list[_Parsed]:
    """Half are spread over the job, and half are the largest, which are the first not to fit the device."""
    if len(parsed) <= size:
        return parsed
    spread = parsed[:: math.ceil(2 * len(parsed) / size)]
    largest = sorted(parsed, key=lambda each: math.prod(each.keys.sizes.values()))[len(spread) - size :]
    return spread + largest


def _check_runnable(kernel: "Kernel", parsed: _Parsed, device: Device, request: JobRequest) -> dict[str, list[Scalar]]:
    """Gives the request's `only` with its values as the kernel spells them."""
    from warptune.kernels.core.admission import admit
    from warptune.kernels.core.space import Space

    with within(place := f"problems[{parsed.position}]", problem_index=parsed.position):
        admit(kernel, parsed.problem, device)
    try:
        space = Space(kernel, parsed.problem, device, request.only)
        space.default()
        for index, config in enumerate(request.configs):
            with within(f"configs[{index}]", has_fields=False):
                space.complete(config)
    except InvalidInput as error:
        message, field = f"{error} (for {place})", error.field or place
        raise InvalidInput(message, field, reason=error.reason, problem_index=parsed.position) from None
    return space.only
