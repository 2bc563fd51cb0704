"""The results that ship with the package: each `*.jsonl.gz` here is a gzipped output of `warptune export`."""

import gzip
import zlib
from pathlib import Path

from pydantic import ValidationError

from warptune.errors import InvalidInput
from warptune.records import Result

FOLDER = Path(__file__).parent


def shipped_results() -> list[Result]:
    """They are labelled `shipped`, and so lose ties."""
    files = sorted(FOLDER.glob("*.jsonl.gz"))
    return [result.model_copy(update={"source": "shipped"}) for file in files for result in read_results(file)]


def read_results(file: Path) -> list[Result]:
    try:
        lines = gzip.decompress(file.read_bytes()).splitlines()
        return [Result.model_validate_json(line) for line in lines if line.strip()]
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"cannot read results from {file}: {error}") from None
    except ValidationError:
        raise InvalidInput(f"{file} has a line that is no result of `warptune export`") from None
