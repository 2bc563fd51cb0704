"""Which problems `tune` and `bench` were asked for: by words, a suite or a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warptune._arguments import combine
from warptune._format import count, format_fields
from warptune._text import file_name
from warptune.cli._backend import Backend
from warptune.cli._output import tell
from warptune.cli._problems.files import ProblemFile
from warptune.errors import InvalidInput, unknown_name
from warptune.records import Problem, Scalar

_LINES_SHOWN = 8


class Selection:
    """One kernel's problems. Each of `bases` comes with its file and line, if it has one."""

    def __init__(self, bases: list[tuple[str | None, Problem]], choices: dict[str, list[Scalar]]) -> None:
        combined = combine([problem for _, problem in bases], choices)
        self.problems = [problem for _, problem in combined]
        self._lines = [bases[index][0] for index, _ in combined]

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """If a problem that came from a file is refused in this block or decorated function, the error has its line."""
        try:
            yield
        except InvalidInput as error:
            if (index := error.problem_index) is None:
                raise
            # The user wrote no list, so its index would tell them nothing.
            message = error.reason
            if error.field and not error.field.startswith("problems"):
                message = f"{error.field}: {message} (for {format_fields(self.problems[index])})"
            line = self._lines[index]
            raise InvalidInput(f"{line}: {message}" if line else message, error.field) from None


def select_problems(
    backend: Backend, kernel: str | None, choices: dict[str, list[Scalar]], suite: str | None, path: Path | None
) -> tuple[dict[str, Selection], dict[int, str]]:
    """Each kernel's problems, and the reason for each line that is left out. Without `kernel`, the file names them."""
    file = ProblemFile(path, kernel) if path else None
    skipped = file.skipped if file else {}
    try:
        names = file.kernels() if file and kernel is None else [str(kernel)]
        return {name: Selection(_bases(backend, name, suite, file), choices) for name in names}, skipped
    finally:
        if path:
            _report(path, skipped)


def _bases(
    backend: Backend, kernel: str, suite: str | None, file: ProblemFile | None
) -> list[tuple[str | None, Problem]]:
    bases: list[tuple[str | None, Problem]] = []
    if suite is not None:
        if suite not in (suites := backend.kernel(kernel).suites):
            raise InvalidInput(f"{kernel}: {unknown_name('suite', suite, suites)}", "suite")
        bases += [(None, problem) for problem in suites[suite]]
    if file:
        bases += file.problems(backend.kernel(kernel))
    return bases or [(None, {})]


def _report(path: Path, skipped: dict[int, str]) -> None:
    lines_by_reason: dict[str, list[int]] = {}
    for line, reason in skipped.items():
        lines_by_reason.setdefault(reason, []).append(line)
    for reason, lines in lines_by_reason.items():
        listed = ", ".join(map(str, lines[:_LINES_SHOWN])) + (", …" if len(lines) > _LINES_SHOWN else "")
        rows = f"{count(len(lines), 'row')} (line{'s' * (len(lines) > 1)} {listed})"
        tell(f"{file_name(path)}: skipping {rows}: {reason}")
