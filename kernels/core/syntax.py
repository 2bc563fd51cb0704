"""Source code as syntax trees, without what has no bearing on how it runs."""

import ast
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

# Fields that differ between Python versions, or that say nothing about what runs.
_IGNORED_FIELDS = {"type_params", "type_comment", "kind", "ctx", "returns"}

Namespace = ModuleType | type


@cache
def statements_of(code: FunctionType | Namespace) -> list[ast.stmt]:
    """Read once, so that editing the file does not change what is said of the code that was loaded from it."""
    try:
        source = inspect.getsource(code)
        # Removing the indentation would fail on a comment or a string that has less of it.
        if indented := source[:1] in (" ", "\t"):
            source = f"if True:\n{source}"
        body = ast.parse(source).body
    except (OSError, TypeError, SyntaxError):
        return []
    return body[0].body if indented and isinstance(body[0], ast.If) else body


def hold_texts(package: str) -> None:
    """Keeps the text of a package's loaded modules as it is now, which is far quicker than parsing it now."""
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and (file := getattr(module, "__file__", None)):
            # With no time of change, `inspect` never reads the file again.
            linecache.cache[file] = 0, None, linecache.getlines(file), file


def local_names(tree: list[ast.stmt]) -> set[str]:
    nodes = list(walk(tree))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - _declared_global(tree)


def definition(owner: Namespace, name: str) -> tuple[Namespace, list[ast.expr], bool]:
    """Where a variable is defined, following imports; the values assigned there; and whether a function rebinds it."""
    tree = statements_of(owner)
    if isinstance(owner, type):
        tree = tree[0].body if tree and isinstance(tree[0], ast.ClassDef) else []
    values = []
    for node in _outside_functions(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(part, ast.Name) and part.id == name for part in walk(targets)):
                values.append(node.value)
        elif isinstance(node, ast.ImportFrom) and isinstance(owner, ModuleType):
            for alias in node.names:
                if (alias.asname or alias.name) == name and (origin := _origin(node, owner)) not in (None, owner):
                    return definition(origin, alias.name)
    return owner, values, name in _rebound(owner)


def walk(node: object) -> Iterator[ast.AST]:
    if isinstance(node, list):
        for item in node:
            yield from walk(item)
    elif isinstance(node, ast.AST):
        yield node
        for _, value in _fields(node):
            yield from walk(value)


def canonical(node: object) -> str:
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({','.join(f'{name}={canonical(value)}' for name, value in _fields(node))})"
    return f"[{','.join(map(canonical, node))}]" if isinstance(node, list) else ascii(node)


def _origin(node: ast.ImportFrom, importer: ModuleType) -> Any:
    if node.level and not importer.__package__:
        return None
    return sys.modules.get(importlib.util.resolve_name("." * node.level + (node.module or ""), importer.__package__))


@cache
def _rebound(owner: Namespace) -> set[str]:
    """A module's variables that are declared `global`, or a class's that are assigned as attributes."""
    tree = statements_of(owner)
    if isinstance(owner, ModuleType):
        return _declared_global(tree)
    return {node.attr for node in walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}


def _declared_global(tree: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in tree for node in ast.walk(statement))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def _outside_functions(nodes: list[Any]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield node
            yield from _outside_functions(list(ast.iter_child_nodes(node)))


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    for name, value in ast.iter_fields(node):
        # Of the annotations, only `constexpr` changes what Triton builds.
        idle_annotation = name == "annotation" and value is not None and "constexpr" not in ast.unparse(value)
        if name not in _IGNORED_FIELDS and not idle_annotation and value is not None and value != []:
            yield name, [item for item in value if not _is_idle(item, node)] if isinstance(value, list) else value


def _is_idle(node: object, parent: ast.AST) -> bool:
    """A docstring, or the empty text that some Python versions put into an f-string."""
    if isinstance(parent, ast.JoinedStr):
        return isinstance(node, ast.Constant) and node.value == ""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
