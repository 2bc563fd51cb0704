"""`warptune import`"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import ValidationError
from typer import Argument

from warptune._format import count
from warptune._text import read_text
from warptune.cli import _options as options
from warptune.cli._backend import Backend, connect
from warptune.cli._export_formats import FORMAT_KEY, FORMAT_VERSION
from warptune.cli._json_lines import file_line, is_json, json_records
from warptune.cli._output import Output, tell
from warptune.errors import InvalidInput
from warptune.records import Published, Refused, Result

_MOST_MIB = 256
_BATCH = 250
_REFUSALS_SHOWN = 20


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
    stored = known = serving = ahead_of_measured = 0
    refused = []
    with connect(server, db, kernels) as backend:
        for line, outcome in _outcomes(backend, json_records(text)):
            if isinstance(outcome, Refused):
                refused.append({"line": line, "error": outcome.detail})
                if len(refused) <= _REFUSALS_SHOWN:
                    tell(f"{file_line(file, line)}: {outcome.detail}")
            else:
                stored += outcome.stored
                known += not outcome.stored
                serving += outcome.serving
                ahead_of_measured += outcome.stored and outcome.serving and outcome.note is not None
    out.document({"imported": stored, "already_stored": known, "serving": serving, "refused": refused})
    out.line(f"Imported {count(stored, 'result')}; {known:,} stored already. Lookups give {serving:,} of these.")
    if ahead_of_measured:
        tell(f"{ahead_of_measured:,} now answer ahead of results measured here, which are stale or no longer legal.")
    if refused:
        raise InvalidInput(f"{count(len(refused), 'record')} left out. Mend {file} and import it again")


def _outcomes(backend: Backend, records: Iterator[tuple[int, object]]) -> Iterator[tuple[int, Published | Refused]]:
    """By line, in order."""
    while batch := [(line, _result(record)) for line, record in islice(records, _BATCH)]:
        replies = iter(_published(backend, [result for _, result in batch if isinstance(result, Result)]))
        yield from ((line, next(replies) if isinstance(result, Result) else result) for line, result in batch)


def _published(backend: Backend, results: list[Result]) -> list[Published | Refused]:
    try:
        return backend.publish_all(results, imported=True) if results else []
    except InvalidInput as error:  # A service refuses a whole body that is too large, or that holds a NUL.
        if len(results) == 1:
            return [Refused(detail=str(error), field=error.field)]
        half = len(results) // 2
        return _published(backend, results[:half]) + _published(backend, results[half:])


def _result(record: object) -> Result | Refused:
    if isinstance(record, ValueError):
        return Refused(detail=str(record))
    if isinstance(record, dict) and (version := record.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        return Refused(detail=f"its format is {version!r:.20}, and this warptune reads {FORMAT_VERSION}; upgrade it")
    try:
        return Result.model_validate(record)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'record'}: {fault['msg']}" for fault in error.errors()]
        return Refused(detail="; ".join(faults[:3]))
