"""Tables, lines, JSON and files for the user. Text is never printed as markup, or with its control characters."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warptune.errors import InvalidInput
from warptune.records import INTERPRETER

Cell = str | Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# In a file or a pipe a row stays on one line, for grep.
_UNLIMITED_WIDTH = 100_000
_STATE_STYLES = {"succeeded": "green", "ok": "green", "running": "cyan", "queued": "yellow", "cancelled": "yellow"}
VERDICTS = {
    "slower": "slower",
    "level": "within noise",
    "faster": "faster",
    "bare": "no shared baseline",
    "only_a": "only in A",
    "only_b": "only in B",
    "same": "same result",
}


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub(lambda found: f"\\x{ord(found[0]):02x}", text), style=style)


def state_text(state: str) -> Text:
    """A job's state or a trial's status, in its colour."""
    return plain(state, _STATE_STYLES.get(state, "red"))


def verdict_text(verdict: str) -> Text:
    return plain(VERDICTS[verdict], {"slower": "red", "faster": "green"}.get(verdict, ""))


def device_label(name: str) -> str:
    return f"{name} (proves correctness only)" if name == INTERPRETER else name


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A heading that starts with `>` is that of a column of numbers. Other cells wrap, and none is cut short."""
    built = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        numbers = heading.startswith(">")
        justify = "right" if numbers else "left"
        built.add_column(plain(heading.removeprefix(">")), justify=justify, no_wrap=numbers, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        built.add_row(*map(_as_text, row))
    return built


def tell(message: str) -> None:
    """A remark on standard error."""
    print(plain(message).plain, file=sys.stderr, flush=True)


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror or error}") from None


def _claim_standard_output() -> TextIO:
    """The real standard output, in UTF-8. What kernels, C code or children print from now on goes to standard error."""
    sys.stdout.flush()
    claimed = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace", newline="")
    os.dup2(2, 1)
    return claimed


class Output:
    """A verb's standard output: tables and lines, or with `--json` one document."""

    def __init__(self, as_json: bool, carries_data: bool = False) -> None:
        self.as_json = as_json
        self._stream = _claim_standard_output() if as_json or carries_data else sys.stdout
        self._console = Console(file=self._stream, width=None if self._stream.isatty() else _UNLIMITED_WIDTH)

    def document(self, value: object) -> None:
        """Prints with `--json` only."""
        if self.as_json:
            print(json.dumps(to_jsonable_python(value), indent=2), file=self._stream, flush=True)

    def data(self, text: str) -> None:
        """The text of a file, unchanged."""
        print(text, end="", file=self._stream, flush=True)

    def facts(self, facts: Mapping[str, Cell]) -> None:
        width = max(map(len, facts), default=0)
        for name, value in facts.items():
            self.line(plain(name.ljust(width + 2), "bold"), value)

    def line(self, *parts: Cell) -> None:
        """Prints without `--json` only. The terminal wraps it, so that a command can be copied."""
        self._show(Text.assemble(*map(_as_text, parts)), soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """Prints without `--json` only."""
        self._show(table(headings, rows), soft_wrap=False)

    def _show(self, content: Text | Table, soft_wrap: bool) -> None:
        if self.as_json:
            return
        with self._console.capture() as captured:
            self._console.print(content, soft_wrap=soft_wrap)
        lines = captured.get().removesuffix("\n").split("\n")
        print("\n".join(line.rstrip(" ") for line in lines), file=self._stream, flush=True)


def _as_text(cell: Cell) -> Text:
    return plain(cell) if isinstance(cell, str) else cell
