"""`warptune import`"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

from pydantic import ValidationError
from typer import Argument

from warptune._format import count
from warptune._text import file_name, read_text
from warptune.cli import _options as options
from warptune.cli._backend import Backend, connect
from warptune.cli._export_formats import FORMAT_KEY, FORMAT_VERSION, WRONG_CONFIG_VERSION
from warptune.cli._json_lines import file_line, is_json, json_records
from warptune.cli._output import Output, tell
from warptune.errors import InvalidInput
from warptune.records import Published, Refused, Result, WrongConfig

_MOST_MIB = 256
_BATCH = 250
_REFUSALS_SHOWN = 20
_Outcome: TypeAlias = Published | WrongConfig | Refused
_Given = TypeVar("_Given", Result, WrongConfig)


def import_results(
    file: Annotated[Path, Argument(metavar="FILE", help="What `warptune export` wrote; - is standard input.")],
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Store exported results. A bad record is named and left out; importing twice changes nothing."""
    out, text = Output(as_json), read_text(file, _MOST_MIB)
    if text.strip() and not is_json(text):
        raise InvalidInput(
            f"{file_line(file, 1)}: this is not JSON Lines, as `warptune export --format jsonl` writes them"
        )
    stored = known = serving = ahead_of_measured = wrong = 0
    refused = []
    with connect(server, db, kernels) as backend:
        for line, outcome in _outcomes(backend, json_records(text)):
            if isinstance(outcome, Refused):
                refused.append({"line": line, "error": outcome.detail})
                if len(refused) <= _REFUSALS_SHOWN:
                    tell(f"{file_line(file, line)}: {outcome.detail}")
            elif isinstance(outcome, WrongConfig):
                wrong += 1
            else:
                stored += outcome.stored
                known += not outcome.stored
                serving += outcome.serving
                ahead_of_measured += outcome.stored and outcome.serving and outcome.note is not None
    out.document({"imported": stored, "already_stored": known, "serving": serving, "refused": refused})
    out.line(f"Imported {count(stored, 'result')}; {known:,} stored already. Lookups give {serving:,} of these.")
    if wrong:
        out.line(f"Lookups withhold {count(wrong, 'config')} that the file says were found wrong.")
    if ahead_of_measured:
        tell(f"{ahead_of_measured:,} now answer ahead of results measured here, which are stale or no longer legal.")
    if refused:
        raise InvalidInput(f"{count(len(refused), 'record')} left out. Mend {file_name(file)} and import it again")


def _outcomes(backend: Backend, records: Iterator[tuple[int, object]]) -> Iterator[tuple[int, _Outcome]]:
    """By line, in order."""
    while batch := [(line, _parsed(record)) for line, record in islice(records, _BATCH)]:
        wrong = iter(_sent(backend.add_wrong_configs, [each for _, each in batch if isinstance(each, WrongConfig)]))
        publish = partial(backend.publish_all, imported=True)
        published = iter(_sent(publish, [each for _, each in batch if isinstance(each, Result)]))
        for line, each in batch:
            yield line, each if isinstance(each, Refused) else next(published if isinstance(each, Result) else wrong)


def _sent(send: Callable[[list[_Given]], Sequence[_Outcome]], given: list[_Given]) -> list[_Outcome]:
    try:
        return list(send(given)) if given else []
    except InvalidInput as error:  # A service refuses a whole body that is too large, or that holds a NUL.
        if len(given) == 1:
            return [Refused(detail=str(error), field=error.field)]
        half = len(given) // 2
        return _sent(send, given[:half]) + _sent(send, given[half:])


def _parsed(record: object) -> Result | WrongConfig | Refused:
    if isinstance(record, ValueError):
        return Refused(detail=str(record))
    fields = record if isinstance(record, dict) else {}
    if (version := fields.get(FORMAT_KEY, FORMAT_VERSION)) not in (FORMAT_VERSION, WRONG_CONFIG_VERSION):
        known = f"{FORMAT_VERSION} and {WRONG_CONFIG_VERSION}"
        return Refused(detail=f"its format is {version!r:.20}, and this warptune reads {known}; upgrade it")
    try:
        if version == WRONG_CONFIG_VERSION:
            return WrongConfig.model_validate(fields.get("wrong_config"))
        return Result.model_validate(record)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'record'}: {fault['msg']}" for fault in error.errors()]
        return Refused(detail="; ".join(faults[:3]))
