"""`--problems FILE`: JSON, JSON Lines and CSV, also as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from warptune._arguments import flat_object
from warptune.cli._files import is_json, json_records, place, read_text
from warptune.errors import InvalidInput, unknown_name
from warptune.records import KernelInfo, Problem

_MOST_MIB = 16
_ROWS_ABOVE_HEADER = 100
# Columns for the reader. Any other unknown column is refused: it may be a field under a wrong name.
_COMMENTARY = re.compile(r"(name|label|layer|note|comment|remark|description)s?", re.IGNORECASE)
# A spreadsheet's #N/A or #DIV/0! is a bad value, and no comment.
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$|#*$)|#$")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*")  # noqa: RUF001


def read_problems(path: Path, kernel: KernelInfo) -> list[tuple[str, Problem]]:
    """Each problem, with its place in the file."""
    text = read_text(path, _MOST_MIB)
    found = _from_json(path, text) if is_json(text) else _from_csv(path, text, kernel)
    problems = [(place(path, line), problem) for line, problem in found]
    if not problems:
        raise InvalidInput(f"{path} holds no problems")
    return problems


def _from_json(path: Path, text: str) -> Iterator[tuple[int, Problem]]:
    for line, record in json_records(text):
        if isinstance(record, ValueError):
            raise InvalidInput(f"{place(path, line)}: {record}")
        try:
            yield line, flat_object(record)
        except ValueError as error:
            raise InvalidInput(f"{place(path, line)}: {error}. Write one object for each problem") from None


def _from_csv(path: Path, text: str, kernel: KernelInfo) -> Iterator[tuple[int, Problem]]:
    schemas = kernel.problem_schema.get("properties", {})
    fields = {_spelling(name): name for name in schemas} | {name: name for name in schemas}

    def names_of(cells: list[str]) -> list[str]:
        return [fields.get(cell) or fields.get(_spelling(cell), cell) for cell in cells]

    # The header is the first row that names the most fields, with whichever delimiter.
    candidates = [
        (len(schemas.keys() & names_of(cells)), -line, delimiter, names_of(cells))
        for delimiter in ",;\t|"
        for line, cells in itertools.islice(_rows(path, text, delimiter), _ROWS_ABOVE_HEADER)
    ]
    if not candidates:
        return
    known, negated_line, delimiter, header = max(candidates, key=lambda candidate: candidate[:2])
    if not known:
        raise InvalidInput(f"{path} has no header row that names fields of {kernel.name}: {', '.join(schemas)}")
    ignored = {name for name in header if name not in schemas and _COMMENTARY.fullmatch(name)}
    for name in (name for name in header if name and name not in ignored):
        if name not in schemas:
            raise InvalidInput(f"{place(path, -negated_line)}: {unknown_name('column', name, schemas)}")
        if header.count(name) > 1:
            raise InvalidInput(f"{place(path, -negated_line)}: the column {name!r} is there twice")

    integers = {name for name, schema in schemas.items() if schema.get("type") == "integer"}
    for line, cells in _rows(path, text, delimiter):
        if line > -negated_line and names_of(cells) != header:
            try:
                problem = _problem(header, cells, integers, delimiter)
            except ValueError as error:
                raise InvalidInput(f"{place(path, line)}: {error}") from None
            yield line, {name: value for name, value in problem.items() if name not in ignored}


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            if any(cells) and not _COMMENT.match(cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InvalidInput(f"{place(path, reader.line_num)}: {error}") from None


def _problem(header: list[str], cells: list[str], integers: set[str], delimiter: str) -> Problem:
    """An empty cell leaves its field at the default."""
    problem: Problem = {}
    for name, cell in itertools.zip_longest(header, cells):
        if cell and not name:
            raise ValueError(f"{cell[:80]!r} stands in a column with no name")
        if cell:
            problem[name] = _ungrouped(name, cell, delimiter) if name in integers else cell
    return problem


def _ungrouped(name: str, cell: str, delimiter: str) -> str:
    """`4,096` and `4.096` can only be 4096 in a column of integers. `4.000` could also be 4."""
    if not (grouped := _GROUPED_DIGITS.fullmatch(cell)):
        return cell
    mark = grouped[1]
    digits = cell.replace(mark, "")
    if mark in ",." and mark != delimiter and cell.count(mark) == 1 and cell.endswith("000"):
        raise ValueError(f"{name} is {cell}, which could be {digits[:-3]} or {digits}; write it without the {mark!r}")
    return digits


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name).casefold()
