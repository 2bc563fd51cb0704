"""What a runner tells its worker in the middle of a call. It outlasts a crash, which can then be laid to a config."""

import os
import tempfile
from collections.abc import Iterator

from pydantic import BaseModel

from warptune.records import Config, Trial


class Entry(BaseModel):
    """With neither field, the runner waits for builds."""

    launching: Config | None = None
    trial: Trial | None = None


class Journal:
    """A file that forked children inherit."""

    def __init__(self) -> None:
        self._file, self._read = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115 (`close` does)

    def write(self, entry: Entry) -> None:
        self._file.write(entry.model_dump_json().encode() + b"\n")

    def news(self) -> Iterator[Entry]:
        size = os.fstat(self._file.fileno()).st_size
        *lines, unfinished = os.pread(self._file.fileno(), size - self._read, self._read).split(b"\n")
        self._read = size - len(unfinished)
        return map(Entry.model_validate_json, lines)

    def clear(self) -> None:
        """While no child writes. One that was killed may have left half a line."""
        self._read = self._file.seek(0)  # The children share this offset.
        self._file.truncate()

    def close(self) -> None:
        self._file.close()
