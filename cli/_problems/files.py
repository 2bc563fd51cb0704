"""`--problems FILE`: JSON, CSV, TunableOp files, exports and snapshots, also as people and spreadsheets save them."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from warptune._arguments import flat_object, unique_names
from warptune._text import file_name, read_text
from warptune.cli._json_lines import file_line, is_json, without_json_title
from warptune.cli._problems import totals
from warptune.cli._problems.cells import DELIMITERS, ROWS_ABOVE_HEADER, csv_rows, ungrouped
from warptune.cli._problems.exported import CsvExport, with_snapshots_opened
from warptune.cli._problems.tunableop import Untunable, is_tunableop, tunableop_rows
from warptune.errors import InvalidInput, unknown_name
from warptune.records import KernelInfo, Problem

_MOST_MIB = 16
_DECORATED = "only its own program can tune a kernel of the autotune decorator"
_Row = tuple[str | None, Problem] | Untunable | ValueError
# Columns for the reader. Any other unknown column is refused: it may be a field under a wrong name.
_COMMENTARY = re.compile(r"(name|label|layer|(?P<prose>note|comment|remark|description))s?", re.IGNORECASE)


class ProblemFile:
    """The rows of TunableOp, exports and snapshots name their kernel. With `kernel`, those of others are skipped."""

    def __init__(self, path: Path, kernel: str | None) -> None:
        self._path, self._text = path, without_json_title(read_text(path, _MOST_MIB))
        self.skipped: dict[int, str] = {}
        self._rows: list[tuple[int, str | None, Problem]] = []
        self._export, self._is_csv = None, False
        rows: Iterable[tuple[int, _Row]] = ()
        if is_json(self._text):
            rows = _from_json(self._text)
        elif is_tunableop(self._text):
            rows = tunableop_rows(self._text)
        elif export := CsvExport.of(path, self._text):
            self._export, rows = export, _from_export(export)
        else:
            self._is_csv = True
        for line, row in rows:
            if isinstance(row, ValueError):
                raise InvalidInput(f"{file_line(path, line)}: {row}")
            if isinstance(row, Untunable):
                self.skipped[line] = str(row)
            elif kernel and row[0] not in (None, kernel):
                self.skipped[line] = f"the kernel is {row[0]}, not {kernel}"
            else:
                self._rows.append((line, *row))

    def kernels(self) -> list[str]:
        named = [kernel for _, kernel, _ in self._rows]
        if self._is_csv or None in named:
            message = f"{file_name(self._path)} does not say which kernel its problems are for; name a KERNEL"
            raise InvalidInput(message, "kernel")
        if not named:
            raise self._empty()
        return list(dict.fromkeys(filter(None, named)))

    def problems(self, kernel: KernelInfo) -> list[tuple[str, Problem]]:
        """Each with its place in the file. Rows of totals are added to `skipped`."""
        if self._is_csv:
            rows = list(_from_csv(self._path, self._text, kernel))
        else:
            own = [(line, problem) for line, name, problem in self._rows if name in (None, kernel.name)]
            rows = [(line, self._respelled(line, problem, kernel)) for line, problem in own]
        self.skipped |= {line: totals.REASON for line, problem in rows if problem is None}
        found = [(line, problem) for line, problem in rows if problem is not None]
        # Where a row was labelled as the total, the last of the others is none.
        if self._is_csv and len(found) == len(rows) > 0:
            *above, last = (problem for _, problem in found)
            if totals.sums_up(last, above, _integers(kernel)):
                self.skipped[found.pop()[0]] = totals.REASON
        if not found:
            raise self._empty()
        return [(file_line(self._path, line), problem) for line, problem in found]

    def _respelled(self, line: int, problem: Problem, kernel: KernelInfo) -> Problem | None:
        schemas = kernel.problem_schema.get("properties", {})
        if totals.is_labelled(value for name, value in problem.items() if _is_label(name, schemas)):
            return None
        named = list(zip(_field_names(problem, schemas), problem.values(), strict=True))
        try:
            if self._export:
                return {name: self._export.typed(name, str(cell), schemas.get(name, {})) for name, cell in named}
            return unique_names([(name, value) for name, value in named if not _is_commentary(name, schemas)])
        except ValueError as error:
            raise InvalidInput(f"{file_line(self._path, line)}: {error}") from None

    def _empty(self) -> InvalidInput:
        return InvalidInput(f"{file_name(self._path)} holds no problems{' but those skipped' if self.skipped else ''}")


def _from_export(export: CsvExport) -> Iterator[tuple[int, _Row]]:
    for line, kernel, problem in export.rows():
        if kernel and kernel.startswith("triton:"):
            yield line, Untunable(_DECORATED)
        else:
            yield line, Untunable(totals.REASON) if totals.is_labelled([kernel]) else (kernel, problem)


def _from_json(text: str) -> Iterator[tuple[int, _Row]]:
    for line, record in with_snapshots_opened(text):
        try:
            match record:
                case ValueError():
                    yield line, record
                case {"warptune_export": _, "wrong_config": dict()}:
                    pass  # An export's problems are those of its results.
                case {"kernel": str(kernel), "problem": dict()} if kernel.startswith("triton:"):
                    yield line, Untunable(_DECORATED)
                case {"kernel": str(kernel), "problem": dict(problem)}:
                    yield line, (kernel, flat_object(problem))
                case _:
                    yield line, (None, flat_object(record))
        except ValueError as error:
            yield line, ValueError(f"{error}. Write one object for each problem")


def _header(path: Path, text: str, kernel: KernelInfo) -> tuple[int, str, list[str]]:
    """The line, delimiter and names of the first row that names the most fields, with whichever delimiter."""
    fields = kernel.problem_schema.get("properties", {})
    # Spaces are the last resort, as they would find fields among the words of a title.
    for delimiters in (DELIMITERS, " "):
        rows = [
            (line, delimiter, _header_names(cells, fields))
            for delimiter in delimiters
            for line, cells in itertools.islice(
                csv_rows(path, text, delimiter, _numbers_its_rows if delimiter != " " else None), ROWS_ABOVE_HEADER
            )
        ]
        if named := [row for row in rows if fields.keys() & row[2]]:
            return max(named, key=lambda row: (len(fields.keys() & row[2]), -len(_unknown(row[2], fields)), -row[0]))
    if not rows:
        raise InvalidInput(f"{file_name(path)} holds no problems")
    raise InvalidInput(f"{file_name(path)} has no header row that names fields of {kernel.name}: {', '.join(fields)}")


def _numbers_its_rows(cells: list[str]) -> bool:
    return cells[0] == "#"


def _header_names(cells: list[str], fields: Collection[str]) -> list[str]:
    return _field_names(["", *cells[1:]] if _numbers_its_rows(cells) else cells, fields)


def _unknown(names: list[str], fields: Collection[str]) -> list[str]:
    return [name for name in names if name and name not in fields and not _is_commentary(name, fields)]


def _from_csv(path: Path, text: str, kernel: KernelInfo) -> Iterator[tuple[int, Problem | None]]:
    """None stands for a row that is labelled as a total."""
    schemas = kernel.problem_schema.get("properties", {})
    header_line, delimiter, header = _header(path, text, kernel)
    ignored = {name for name in header if _is_commentary(name, schemas)}
    if unknown := _unknown(header, schemas):
        raise InvalidInput(f"{file_line(path, header_line)}: {unknown_name('column', unknown[0], schemas)}")
    if twice := [name for name in header if name in schemas and header.count(name) > 1]:
        raise InvalidInput(f"{file_line(path, header_line)}: the column {twice[0]!r} is there twice")

    integers, prose = _integers(kernel), {name for name in ignored if not _is_label(name, schemas)}
    labelling = [not name or name in integers or _is_label(name, schemas) for name in header]

    def is_numbered_name(cells: list[str]) -> bool:
        return header[0] in ignored and bool(re.match(r"#\d", cells[0]))

    for line, cells in csv_rows(path, text, delimiter, is_numbered_name, checked=True):
        if line < header_line and sum(cell.isdigit() for cell in cells) > max(1, len(cells) // 2):
            fault = f"these numbers stand above the header on line {header_line}; make it one table"
            raise InvalidInput(f"{file_line(path, line)}: {fault}")
        if line <= header_line or _field_names(cells, schemas) == header:
            continue
        if totals.is_labelled(itertools.compress(cells, labelling)):
            yield line, None
        else:
            try:
                problem = _problem(header, cells, integers, delimiter)
                if delimiter == ",":
                    _refuse_shifted(problem, integers, prose)
            except ValueError as error:
                raise InvalidInput(f"{file_line(path, line)}: {error}") from None
            yield line, {name: value for name, value in problem.items() if name not in ignored}


def _problem(header: list[str], cells: list[str], integers: set[str], delimiter: str) -> Problem:
    """An empty cell leaves its field at the default."""
    problem: Problem = {}
    for column, (name, cell) in enumerate(itertools.zip_longest(header, cells)):
        if cell and name:
            problem[name] = ungrouped(name, cell, delimiter) if name in integers else cell
        elif cell and column > 0:  # pandas and R number the rows in a first column with no name.
            raise ValueError(f"{cell[:80]!r} stands in a column with no name")
    return problem


def _refuse_shifted(problem: Problem, integers: set[str], prose: set[str]) -> None:
    """A comma inside a number pushes the last size into the notes."""
    sizes = ",".join(str(cell) for name, cell in problem.items() if name in integers or name in prose)
    for name in prose:
        if str(problem.get(name, "")).isdigit() and (cut := re.search(r"\b\d{1,3},\d{3}\b", sizes)):
            raise ValueError(f"{name} is {problem[name]}, as if {cut[0]} were one number that its comma has cut")


def _field_names(names: Iterable[str], fields: Collection[str]) -> list[str]:
    """A name that is no field in any spelling stays as it is."""
    spelled = {_spelling(field): field for field in fields}
    return [name if name in fields else spelled.get(_spelling(name), name) for name in names]


def _is_commentary(name: str, fields: Collection[str]) -> bool:
    return name not in fields and bool(_COMMENTARY.fullmatch(name))


def _is_label(name: str, fields: Collection[str]) -> bool:
    """Commentary that names its row, unlike a note."""
    match = _COMMENTARY.fullmatch(name)
    return name not in fields and match is not None and not match["prose"]


def _integers(kernel: KernelInfo) -> set[str]:
    schemas = kernel.problem_schema.get("properties", {})
    return {name for name, schema in schemas.items() if schema.get("type") == "integer"}


@lru_cache(maxsize=256)
def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name).casefold()
