"""A function as text: its own source, and the variables that it takes from outside."""

import ast
import copy
import dis
import linecache
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from warptune.errors import InvalidInput
from warptune.kernels.core.modules import source_in
from warptune.kernels.core.syntax import Function
from warptune.runtime.autotuning.standalone import definition_of

# What every worker has. All other code is recorded as source.
_LIBRARIES = {"torch", "triton", "numpy", "warptune", *sys.stdlib_module_names}
Uses = list[list[str]]  # of a variable: for each, the attributes that follow its name


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


class Source:
    """Of a Python function, or with `jitted` of the Triton function that wraps it. It has no comments or decorators."""

    def __init__(self, function: FunctionType, jitted: Any = None) -> None:
        self._function, self._is_jitted = function, jitted is not None
        code = function.__code__
        node = definition_of(jitted) if jitted is not None else source_in(code.co_filename).function(code)
        if node is None:
            raise InvalidInput(f"the source of {function.__qualname__} cannot be found")
        self._node: Function = copy.deepcopy(node)
        if not isinstance(self._node, ast.Lambda):
            self._node.decorator_list = []
        if name := next(_outer_writes(code, code.co_freevars), None):
            raise InvalidInput(f"{function.__qualname__} assigns to {name}, which lies outside it")
        self._node = _WithoutEnclosure(code.co_freevars).visit(self._node)
        for each in ast.walk(self._node):
            if isinstance(each, ast.Import | ast.ImportFrom) and not all(map(is_library, _imported_by(each))):
                raise InvalidInput(f"{function.__qualname__} has `{ast.unparse(each)}`, which a worker may lack")
        self.text = ast.unparse(self._node) + "\n"
        self._uses: dict[str, Uses] = defaultdict(list)
        for name, *attributes in _dotted_names(self._node):
            self._uses[name].append(attributes)

    def variables(self) -> Iterator[tuple[str, object, Uses]]:
        """The global and enclosed ones."""
        function, scope = self._function, dict(self._function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                scope[name] = cell.cell_contents
        names = set(_globals_read(_compiled(self.text, "")))
        if self._is_jitted:  # Triton evaluates these again.
            typed = [each.annotation for each in ast.walk(self._node) if isinstance(each, ast.AnnAssign)]
            parts = filter(None, [self._node.args, getattr(self._node, "returns", None), *typed])
            names.update(words[0] for part in parts for words in _dotted_names(part))
        return ((name, scope[name], self._uses[name]) for name in sorted(names & scope.keys()))

    def uses_of_self(self) -> Uses:
        return self._uses[self._function.__code__.co_varnames[0]]


class _WithoutEnclosure(ast.NodeTransformer):
    """Enclosed variables become global ones, which no `nonlocal` may name."""

    def __init__(self, enclosed: Collection[str]) -> None:
        self._enclosed = enclosed

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        names = [name for name in node.names if name not in self._enclosed]
        return ast.Nonlocal(names) if names else ast.Pass()


def _outer_writes(code: CodeType, enclosed: Collection[str]) -> Iterator[str]:
    for each in dis.get_instructions(code):
        action, _, place = each.opname.partition("_")
        if action in ("STORE", "DELETE") and (place == "GLOBAL" or (place == "DEREF" and each.argval in enclosed)):
            yield each.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _outer_writes(inner, {*enclosed} & {*inner.co_freevars})


def make_function(text: str, file: str, scope: dict[str, Any]) -> FunctionType:
    """Its defaults and annotations are not evaluated, as they may name what was only there when it was defined."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # Triton reads the source there.
    return FunctionType(_compiled(text, file), scope)


def _compiled(text: str, file: str) -> CodeType:
    """The function's own code comes after that of any lambda among its defaults."""
    module = compile(text, file, "exec", dont_inherit=True)
    return [each for each in module.co_consts if isinstance(each, CodeType)][-1]


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _globals_read(each)


def _dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """Each at its full length: `a.b` gives no `a`."""
    words: list[str] = []
    while isinstance(node, ast.Attribute):
        words, node = [node.attr, *words], node.value
    if isinstance(node, ast.Name):
        yield [node.id, *words]
    for child in ast.iter_child_nodes(node):
        yield from _dotted_names(child)


def _imported_by(statement: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    return ["." * statement.level + (statement.module or "")]
