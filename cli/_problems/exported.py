"""The problems in files that warptune wrote: a snapshot, and the CSV export, also after a spreadsheet has saved it."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warptune.cli._json_lines import file_line, json_records
from warptune.cli._problems.cells import DELIMITERS, ROWS_ABOVE_HEADER, csv_rows, ungrouped
from warptune.errors import InvalidInput
from warptune.records import Problem, Scalar

_SNAPSHOT_VERSIONS = (1, 2)
_PREFIX = "problem."
# As spreadsheets write them in the commonest languages.
_TRUE = "true wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz doğru истина"
_FALSE = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş yanlış ложь"  # noqa: RUF001
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
# R's and pandas' words for an empty cell.
_MISSING = ("", "NA", "NaN", "nan", "<NA>")


def with_snapshots_opened(text: str) -> Iterator[tuple[int, Any]]:
    """As `json_records`, with a snapshot's answers and routing choices in its place. Its wrong configs are left out."""
    lists, counted_to, lines_above = re.finditer(r'"(?:answers|choices)"\s*:\s*(?=\[)', text), 0, 0
    for line, record in json_records(text):
        if not (isinstance(record, dict) and "warptune_snapshot" in record):
            yield line, record
        elif (version := record["warptune_snapshot"]) not in _SNAPSHOT_VERSIONS:
            newest = _SNAPSHOT_VERSIONS[-1]
            yield (
                line,
                ValueError(f"the snapshot has version {version}, and this warptune reads up to version {newest}"),
            )
        elif not isinstance(record.get("answers"), list):
            yield line, ValueError("the snapshot has no list of answers")
        else:  # They are read again from the text, which tells each one's line.
            for found in itertools.islice(lists, 1 + isinstance(record.get("choices"), list)):
                start, end = found.end(), json.JSONDecoder().raw_decode(text, found.end())[1]
                lines_above, counted_to = lines_above + text.count("\n", counted_to, start), start
                yield from ((lines_above + own, entry) for own, entry in json_records(text[start:end]))


class CsvExport(NamedTuple):
    """Only the columns `kernel` and `problem.*` count, so any others may have been added, moved or deleted."""

    path: Path
    text: str
    delimiter: str

    @classmethod
    def of(cls, path: Path, text: str) -> "CsvExport | None":
        for delimiter in DELIMITERS:
            if any(
                _is_header(cells) for _, cells in itertools.islice(csv_rows(path, text, delimiter), ROWS_ABOVE_HEADER)
            ):
                return cls(path, text, delimiter)
        return None

    def rows(self) -> Iterator[tuple[int, str | None, Problem]]:
        """Each line's kernel and its fields, as text. Joined exports have a header each."""
        header: list[str] = []
        for line, cells in csv_rows(self.path, self.text, self.delimiter, checked=True):
            place = file_line(self.path, line)
            if _is_header(cells):
                header = [name.casefold() if name.casefold() == "kernel" else name for name in cells]
                if twice := [name for name in header if _counts(name) and header.count(name) > 1]:
                    raise InvalidInput(f"{place}: the column {twice[0]!r} is there twice")
            elif header:
                if any(cells[len(header) :]):
                    raise InvalidInput(f"{place}: it has more cells than the header has names")
                row = {name: _unescaped(cell) for name, cell in zip(header, cells, strict=False) if _counts(name)}
                kernel = row.pop("kernel", None) or None
                problem: Problem = {name[len(_PREFIX) :]: cell for name, cell in row.items() if cell not in _MISSING}
                if kernel or problem:
                    yield line, kernel, problem

    def typed(self, name: str, cell: str, schema: dict[str, Any]) -> Scalar:
        """What does not read as its field's type stays text, for the kernel to refuse."""
        kinds = {each.get("type") for each in (schema, *schema.get("anyOf", ()))}
        if "boolean" in kinds and "string" not in kinds:
            return _BOOLEANS.get(cell.casefold(), cell)
        if "number" in kinds and re.fullmatch(r"-?\d{1,30}([.,]\d+)?([eE][-+]?\d\d?)?", cell):
            return float(cell.replace(",", "."))
        if "integer" in kinds:
            # A column with empty cells comes back from pandas as floats.
            digits = re.sub(r"[.,]0{1,2}$|(?<=\d{4})[.,]0+$", "", cell)
            digits = ungrouped(name, digits, self.delimiter)
            return int(digits) if re.fullmatch(r"-?[0-9]{1,30}", digits) else cell
        return cell


def _counts(name: str) -> bool:
    return name == "kernel" or name.casefold().startswith(_PREFIX)


def _is_header(cells: list[str]) -> bool:
    """One such name alone may be a title, as `problem.csv` is."""
    return sum(bool(re.fullmatch(r"kernel|problem\.\w+", cell, re.IGNORECASE)) for cell in cells) > 1


def _unescaped(cell: str) -> str:
    """The export puts a quote before what a spreadsheet would run as a formula."""
    return re.sub(r"(^|[;\t\n])'(?=[\s\"]*[-=+@])", r"\1", cell)
