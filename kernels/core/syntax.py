"""Source text as a digest and an outline. Comments, docstrings, formatting and the Python version do not count."""

import ast
import hashlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Fields that differ between Python versions, or that say nothing about what runs.
_IGNORED_FIELDS = {"type_comment", "type_ignores", "kind", "ctx"}
_IMPORTERS = {"import_module", "__import__"}
_LOADERS = _IMPORTERS | {"spec_from_file_location", "SourceFileLoader", "run_path", "run_module"}
_READERS = {
    "environ", "getenv", "open", "read", "read_text", "read_bytes",
    "load", "load_file", "loadtxt", "genfromtxt", "fromfile", "read_csv",
}  # fmt: skip
# What these make differs in each process, also where a setting gives its size.
_UNREPEATABLE = {"empty", "empty_like", "rand", "rand_like", "randn", "randn_like", "randint", "randperm", "random"}

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Import(NamedTuple):
    module: str  # With its leading dots.
    names: tuple[str, ...] = ()


class Outline:
    """Of some code, without the nodes that are `left_out`. One pass, since a program's first call waits for it."""

    def __init__(self, node: ast.AST, left_out: frozenset[ast.AST] = frozenset()) -> None:
        self.imports: list[Import] = []
        self.loads: list[ast.Call] = []  # Those that import a module whose name or path is computed.
        self.words: set[str] = set()  # Its names, attributes and strings.
        self.rebound: set[str] = set()  # Declared `global` or `nonlocal`.
        self._left_out = left_out
        self._tokens: list[str] = []
        self._add(node)
        self.digest = hashlib.sha256(" ".join(self._tokens).encode()).hexdigest()
        self._tokens.clear()

    def _add(self, node: Any) -> None:
        kind, write = type(node), self._tokens.append
        if kind is ast.Name:
            self.words.add(node.id)
            write(node.id)
        elif kind is ast.Constant:
            if type(node.value) is str:
                self.words.add(node.value)
            write(f"={node.value!a}")
        elif isinstance(node, ast.AST):
            self._note(node)
            write(f"({kind.__name__}")
            for name in _compared(kind._fields):
                value = getattr(node, name, None)
                if type(value) is list:
                    items = [item for item in value if item not in self._left_out and not _is_idle(item, kind)]
                else:
                    items = [] if value is None else [value]
                if items:
                    write(f":{name}")
                    for item in items:
                        self._add(item)
            write(")")
        else:
            write(ascii(node))

    def _note(self, node: Any) -> None:
        kind = type(node)
        if kind is ast.Attribute:
            self.words.add(node.attr)
        elif kind is ast.Call:
            if (called := getattr(node.func, "attr", getattr(node.func, "id", None))) in _LOADERS:
                name = getattr(node.args[0], "value", None) if node.args else None
                if called in _IMPORTERS and isinstance(name, str):
                    self.imports.append(Import(name))
                else:
                    self.loads.append(node)
        elif kind is ast.Import:
            self.imports += [Import(alias.name) for alias in node.names]
        elif kind is ast.ImportFrom:
            self.imports.append(Import("." * node.level + (node.module or ""), tuple(a.name for a in node.names)))
        elif kind is ast.Global or kind is ast.Nonlocal:
            self.rebound.update(node.names)


class Source:
    """A file's text, parsed."""

    def __init__(self, text: str) -> None:
        try:
            self.tree = ast.parse(text)
        except (SyntaxError, ValueError):  # It is imported only inside a function, or by another Python version.
            self.tree = ast.Module([ast.Expr(ast.Constant(text.encode()))], [])
        self.outline = lru_cache(maxsize=None)(lambda left_out=frozenset(): Outline(self.tree, left_out))

    def methods(self, classes: frozenset[str], names: frozenset[str]) -> list[ast.FunctionDef]:
        """Those of these names in these top-level classes."""
        bodies = (node.body for node in self.tree.body if isinstance(node, ast.ClassDef) and node.name in classes)
        return [node for body in bodies for node in body if isinstance(node, ast.FunctionDef) and node.name in names]

    def function(self, code: CodeType) -> Function | None:
        """The definition that was compiled to this code."""
        found = self._functions.get((code.co_firstlineno, code.co_name), [])
        if len(found) > 1:  # Lambdas on one line. Nested ones come later, and the innermost is meant.
            places = [
                (line, start) for line, _, start, end in code.co_positions() if line and start is not None and end
            ]
            found = [node for node in found if places and all(_holds(node, place) for place in places)]
        return found[-1] if found else None

    @cached_property
    def _functions(self) -> dict[tuple[int, str], list[Function]]:
        found: dict[tuple[int, str], list[Function]] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, Function):
                line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
        return found

    def loaded_names(self) -> list[str]:
        """What a computed import may name: any of its strings, or a pattern with `*` for the unknown parts."""
        if not (loads := self.outline().loads):
            return []
        texts = (node for node in ast.walk(self.tree) if isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp))
        patterns = {_pattern(node) for node in texts}
        # One that may be any name at all counts only where it is given to the import.
        given = {_pattern(argument) for call in loads for argument in call.args if isinstance(argument, ast.JoinedStr)}
        return sorted({each for each in patterns if each.strip("*./")} | given)

    @cached_property
    def _words(self) -> Callable[[ast.AST], set[str]]:
        return cache(lambda node: Outline(node).words)

    def settings(self, imported: frozenset[str] = frozenset()) -> "Settings":
        """`imported` are the names that are derived from a setting in the modules that it imports."""
        derived, variables = {*_READERS, *imported}, set[str]()
        attributes, functions = set[str](), set[str]()

        def is_derived(*nodes: ast.AST | None) -> bool:
            words = set[str]().union(*(self._words(node) for node in nodes if node))
            if words & _UNREPEATABLE and any(map(_assigns_noise, nodes)):
                return False
            # Workers with no GPU turn the interpreter on, and the service does not.
            return bool(words & derived) and "TRITON_INTERPRET" not in words

        for statement in self.tree.body:
            if isinstance(statement, Function | ast.ClassDef):
                assigned = {statement.name}
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                renamed = {each.asname for each in statement.names if each.asname and each.name in derived}
                derived, variables = derived | renamed, variables | renamed
                continue
            else:
                assigned = _assigned(statement)
                variables |= assigned
                assigned |= variables.intersection(_changed_in_place(statement))
            if is_derived(statement):
                derived |= assigned
            if isinstance(statement, ast.FunctionDef):
                if is_derived(*statement.args.defaults, *statement.args.kw_defaults):
                    functions.add(statement.name)
            elif isinstance(statement, ast.ClassDef):
                for member in statement.body:
                    if not isinstance(member, Function | ast.ClassDef):
                        attributes |= _assigned(member) if is_derived(member) else set()
                    elif member.name == "__init__":
                        nodes = (node for line in member.body if is_derived(line) for node in ast.walk(line))
                        attributes |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and _is_stored(n)}
        return Settings((derived & variables) | functions, attributes, derived - _READERS)


class Settings(NamedTuple):
    """The names that get their values from the environment or from a file, as a module is loaded."""

    variables: set[str]  # Also the functions with such a default.
    attributes: set[str]  # Set in a class's body, or in its `__init__`.
    derived: set[str]  # Also the functions and classes that read one.


parsed = lru_cache(maxsize=1024)(Source)


def dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """`a.b.c` as its three words, for each name and attribute in the code."""
    for each in ast.walk(node):
        words: list[str] = []
        while isinstance(each, ast.Attribute):
            words, each = [each.attr, *words], each.value
        if isinstance(each, ast.Name):
            yield [each.id, *words]


def _assigned(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return imported | {node.id for node in nodes if isinstance(node, ast.Name) and _is_stored(node)}


def _assigns_noise(node: ast.AST | None) -> bool:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    return any(isinstance(each, ast.Attribute) and each.attr in _UNREPEATABLE for each in ast.walk(node))


def _pattern(node: ast.AST) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_pattern, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
        return ("/" if isinstance(node.op, ast.Div) else "").join(map(_pattern, (node.left, node.right)))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "*"


def _is_stored(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store)


def _changed_in_place(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield from (words[0] for words in dotted_names(node.value.func))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from (words[0] for words in dotted_names(node.value))


def _holds(node: Any, place: tuple[int, int]) -> bool:
    return bool((node.lineno, node.col_offset) <= place < (node.end_lineno, node.end_col_offset))


@cache
def _compared(fields: tuple[str, ...]) -> list[str]:
    return sorted(set(fields) - _IGNORED_FIELDS)


def _is_idle(node: object, parent: type[ast.AST]) -> bool:
    """A docstring, or the empty text that some Python versions put into an f-string."""
    if parent is ast.JoinedStr:
        return type(node) is ast.Constant and node.value == ""
    return type(node) is ast.Expr and type(node.value) is ast.Constant and type(node.value.value) is str
