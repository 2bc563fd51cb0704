"""A snapshot's file: JSON with a version, an `Answer` for each problem, wrong configs, and routed calls' choices."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from warptune.errors import InvalidInput
from warptune.kernels.core.space import config_key
from warptune.records import Answer, Problem, Record, WrongConfig
from warptune.runtime.lookup.sources import replace_file

_VERSION = 2

# What an op would replace: one eager launch, several of them, or Inductor's code, where the host's time does not count.
Setting = Literal["eager", "fused", "compiled"]


class Choice(Record):
    """Whether a problem goes to our kernel or to PyTorch's op, and why."""

    kernel: str
    problem: Problem
    device: str
    setting: Setting
    ours: bool
    reason: str


class Snapshot(NamedTuple):
    answers: list[Answer]
    # A problem that is not pinned takes a neighbour's config or the default, and must not get one of these.
    wrong_configs: list[WrongConfig]
    choices: Sequence[Choice] = ()


def write_snapshot(file: Path, snapshot: Snapshot) -> None:
    """Sorted, and with an answer on each line, so that two snapshots can be compared."""
    in_order = sorted(snapshot.answers, key=lambda answer: (answer.kernel, answer.device, config_key(answer.problem)))
    lines = ",\n".join(answer.model_dump_json(exclude_defaults=True) for answer in in_order)
    wrong, choices = (",\n".join(sorted({each.model_dump_json() for each in part})) for part in snapshot[1:])
    text = f'{{"warptune_snapshot": {_VERSION}, "answers": [\n{lines}\n], "wrong_configs": [\n{wrong}\n]'
    text += f', "choices": [\n{choices}\n]}}\n' if choices else "}\n"
    try:
        replace_file(file, text.encode())
    except OSError as error:
        raise InvalidInput(f"cannot write the snapshot {file}: {error.strerror or error}", "snapshot") from None


def read_snapshot(file: Path) -> Snapshot:
    try:
        document = json.loads(file.read_bytes())
        if (version := document["warptune_snapshot"]) in (1, _VERSION):
            parts = {name: document.get(name, []) for name in Snapshot._fields} | {"answers": document["answers"]}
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
