"""`warptune import`"""

from pathlib import Path
from typing import Annotated

from pydantic import ValidationError
from typer import Argument

from warptune._format import count
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._files import is_json, json_records, place, read_text
from warptune.cli._output import Output, tell
from warptune.errors import InvalidInput
from warptune.records import Result

_MOST_MIB = 256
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
        raise InvalidInput(f"{place(file, 1)}: this is not JSON Lines, as `warptune export --format jsonl` writes them")
    stored = known = serving = 0
    refused = []
    with connect(server, db, kernels) as backend:
        for line, record in json_records(text):
            try:
                published = backend.publish(_result(record), imported=True)
            except InvalidInput as error:
                refused.append({"line": line, "error": str(error)})
                if len(refused) <= _REFUSALS_SHOWN:
                    tell(f"{place(file, line)}: {error}")
                continue
            stored += published.stored
            known += not published.stored
            serving += published.serving
    out.document({"imported": stored, "already_stored": known, "serving": serving, "refused": refused})
    out.line(f"Imported {count(stored, 'result')}; {known:,} stored already. Lookups give {serving:,} of these.")
    if refused:
        raise InvalidInput(f"{count(len(refused), 'record')} left out. Mend {file} and import it again")


def _result(record: object) -> Result:
    if isinstance(record, ValueError):
        raise InvalidInput(str(record))
    try:
        return Result.model_validate(record)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'record'}: {fault['msg']}" for fault in error.errors()]
        raise InvalidInput("; ".join(faults[:3])) from None
