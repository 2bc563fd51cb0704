"""Turns the filters of lists, as users write them, into a query's."""

import json
from collections.abc import Mapping
from contextlib import suppress

from warptune.db.core.database import Database
from warptune.db.devices import read_inventory
from warptune.db.problems import has_kernel, stored_kernels
from warptune.db.results import FieldMatch, ResultFilter, has_field
from warptune.errors import InvalidInput, NotFound, unknown_name
from warptune.records import Scalar
from warptune.service.operations.catalog import Catalog, is_opaque
from warptune.service.operations.lookup import LARGEST_PROBLEM_BYTES
from warptune.service.operations.validation import check_storable

_MOST_FIELDS = 64


def check_kernel_filter(database: Database, catalog: Catalog, kernel: str | None) -> None:
    """A misspelt name must not pass for a kernel with nothing stored. What is stored needs no loaded kernel."""
    if not kernel or is_opaque(kernel) or has_kernel(database, kernel):
        return
    if kernel not in (loaded := {each.name for each in catalog.load()}):
        stored = {name for name in stored_kernels(database) if not is_opaque(name)}
        raise NotFound(unknown_name("kernel", kernel, loaded | stored), "kernel")


def result_filter(
    database: Database,
    catalog: Catalog,
    kernel: str | None,
    device: str | None,
    fields: Mapping[str, Scalar],
    winners: bool,
) -> ResultFilter:
    check_kernel_filter(database, catalog, kernel)
    if device and not (inventory := read_inventory(database)).find(device):
        raise NotFound(unknown_name("device", device, (known.name for known in inventory.devices)), "device")
    check_storable(dict(fields), "problem", LARGEST_PROBLEM_BYTES)
    if len(fields) > _MOST_FIELDS:
        raise InvalidInput(f"at most {_MOST_FIELDS} fields of the problem can be filtered on", "problem")
    readings = {name: _readings(database, catalog, kernel, name, value) for name, value in fields.items()}
    return ResultFilter(kernel, device, readings, winners)


def _readings(database: Database, catalog: Catalog, kernel: str | None, name: str, given: Scalar) -> list[FieldMatch]:
    if kernel and is_opaque(kernel):
        return _literal(given)
    loaded = [each for each in catalog.load() if not kernel or each.name == kernel]
    if kernel and not loaded:
        return _literal(given)
    from warptune.kernels.core.problems import parse_field

    readings, refusals = [], []
    for each in loaded:
        try:
            value = parse_field(each, name, given)
        except InvalidInput as error:
            refusals.append((name not in each.Problem.model_fields, str(error)))
        else:
            readings.append(FieldMatch(value, each.name, is_default=each.Problem.model_fields[name].default == value))
    if readings:
        return readings if kernel else readings + _literal(given)
    # With no kernel named, the field may belong to one that is not loaded here.
    unknown_to_all, reason = min(refusals)
    if not kernel and unknown_to_all:
        if has_field(database, name):
            return _literal(given)
        reason = unknown_name("field", name, {field for each in loaded for field in each.Problem.model_fields})
    raise InvalidInput(f"problem.{name}: {reason}", f"problem.{name}")


def _literal(given: Scalar) -> list[FieldMatch]:
    """With no schema to ask, the text `16` may be a string or a number."""
    readings = [FieldMatch(given)]
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            readings.append(FieldMatch(json.loads(given)))
    return readings
