"""A snapshot's file: JSON with a version, an `Answer` for each problem, and the configs that were found wrong."""

import json
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from warptune.errors import InvalidInput
from warptune.kernels.core.space import config_key
from warptune.records import Answer, WrongConfig
from warptune.runtime.lookup.sources import replace_file

_VERSION = 2


class Snapshot(NamedTuple):
    answers: list[Answer]
    # A problem that is not pinned takes a neighbour's config or the default, and must not get one of these.
    wrong_configs: list[WrongConfig]


def write_snapshot(file: Path, snapshot: Snapshot) -> None:
    """Sorted, and with an answer on each line, so that two snapshots can be compared."""
    in_order = sorted(snapshot.answers, key=lambda answer: (answer.kernel, answer.device, config_key(answer.problem)))
    lines = ",\n".join(answer.model_dump_json(exclude_defaults=True) for answer in in_order)
    wrong = ",\n".join(sorted({found.model_dump_json() for found in snapshot.wrong_configs}))
    text = f'{{"warptune_snapshot": {_VERSION}, "answers": [\n{lines}\n], "wrong_configs": [\n{wrong}\n]}}\n'
    try:
        replace_file(file, text.encode())
    except OSError as error:
        raise InvalidInput(f"cannot write the snapshot {file}: {error.strerror or error}", "snapshot") from None


def read_snapshot(file: Path) -> Snapshot:
    try:
        document = json.loads(file.read_bytes())
        if (version := document["warptune_snapshot"]) in (1, _VERSION):
            parts = {"answers": document["answers"], "wrong_configs": document.get("wrong_configs", [])}
            return TypeAdapter(Snapshot).validate_python(parts)
        reason = f"it has version {version}, and this warptune reads up to version {_VERSION}"
    except OSError as error:
        reason = error.strerror or str(error)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (ValueError, KeyError, TypeError, RecursionError):
        reason = "it is not a file that `save_snapshot` wrote"
    raise InvalidInput(f"cannot read the snapshot {file}: {reason}", "snapshot")
