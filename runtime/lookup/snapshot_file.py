"""A snapshot's file: JSON with a version, and an `Answer` for each problem."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from warptune.errors import InvalidInput
from warptune.kernels.core.space import config_key
from warptune.records import Answer
from warptune.runtime.lookup.sources import replace_file

_VERSION = 1


def write_snapshot(file: Path, answers: list[Answer]) -> None:
    """Sorted, and with an answer on each line, so that two snapshots can be compared."""
    in_order = sorted(answers, key=lambda answer: (answer.kernel, answer.device, config_key(answer.problem)))
    lines = ",\n".join(answer.model_dump_json(exclude_defaults=True) for answer in in_order)
    try:
        replace_file(file, f'{{"warptune_snapshot": {_VERSION}, "answers": [\n{lines}\n]}}\n'.encode())
    except OSError as error:
        raise InvalidInput(f"cannot write the snapshot {file}: {error.strerror or error}", "snapshot") from None


def read_snapshot(file: Path) -> list[Answer]:
    try:
        document = json.loads(file.read_bytes())
        if (version := document["warptune_snapshot"]) == _VERSION:
            return TypeAdapter(list[Answer]).validate_python(document["answers"])
        reason = f"it has version {version}, and this warptune reads version {_VERSION}"
    except OSError as error:
        reason = error.strerror or str(error)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = f"{'.'.join(map(str, ('answers', *fault['loc'])))}: {fault['msg']}"
    except (ValueError, KeyError, TypeError, RecursionError):
        reason = "it is not a file that `save_snapshot` wrote"
    raise InvalidInput(f"cannot read the snapshot {file}: {reason}", "snapshot")
