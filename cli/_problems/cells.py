"""A CSV file's rows and numbers, as people and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from warptune.cli._json_lines import file_line
from warptune.errors import InvalidInput

DELIMITERS = ",;\t|"
ROWS_ABOVE_HEADER = 100
# A spreadsheet's #N/A or #DIV/0! is a bad value, and no comment.
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$|#*$)|#$")
# Under the header of a Markdown or a printed table.
_RULE = re.compile(r"(?=.*---)[-:+]+")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*")  # noqa: RUF001


def csv_rows(
    path: Path,
    text: str,
    delimiter: str,
    is_no_comment: Callable[[list[str]], bool] | None = None,
    checked: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither empty nor comments. `checked` is for when the delimiter is known to be right."""
    # Only an open quote reads on into the two empty lines.
    reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=delimiter, skipinitialspace=True)
    first_line, last_line = 1, text.count("\n") + 2
    try:
        for row in reader:
            if checked and row and reader.line_num == last_line:
                raise InvalidInput(f'{file_line(path, first_line)}: a " is never closed, and would hide the later rows')
            cells, first_line = [cell.strip().strip("\ufeff\u200b") for cell in row], reader.line_num + 1
            if not any(cells) or _RULE.fullmatch("".join(cells)):
                continue
            if not _COMMENT.match(cells[0]) or (is_no_comment and is_no_comment(cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InvalidInput(f"{file_line(path, reader.line_num)}: {error}") from None


def ungrouped(name: str, cell: str, delimiter: str) -> str:
    """`4,096` and `4.096` can only be 4096 in a column of integers. `4.000` could also be 4."""
    if delimiter == "," and re.fullmatch(r"0\d\d", cell):
        raise ValueError(f"{name} is {cell}, like the end of a number that its comma has cut; write 4,096 as 4096")
    if not (grouped := _GROUPED_DIGITS.fullmatch(cell)):
        return cell
    mark = grouped[1]
    digits = cell.replace(mark, "")
    if mark in ",." and mark != delimiter and cell.count(mark) == 1 and cell.endswith("000"):
        raise ValueError(f"{name} is {cell}, which could be {digits[:-3]} or {digits}; write it without the {mark!r}")
    return digits
