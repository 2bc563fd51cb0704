"""Reads a `forward` as normalised text, and compiles a copy in which known statements call our steps.

A fusion so applies to any model that has those statements, and all the rest of its code stays its own.
"""

import ast
import inspect
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """`pattern` is matched in `body_of`'s text. `replacement` finds the module's patch as `_patch`."""

    parts: tuple[str, ...]
    pattern: str
    replacement: str
    # Groups of the pattern that name linear layers whose weights are to lie side by side.
    joined: tuple[str, ...] = ()


class Rewritten(NamedTuple):
    # It takes the patch before the original's arguments.
    function: Any
    parts: tuple[str, ...]
    joined: tuple[tuple[str, ...], ...]


def body_of(function: object) -> str:
    """With no comments or docstring, and a statement on each line. Check `is_as_imported` before acting on it."""
    definition = _definition(function)
    return "" if definition is None else "\n".join(map(ast.unparse, definition.body)) + "\n"


def is_as_imported(function: Any) -> bool:
    """Whether its file still compiles to the code that runs."""
    try:
        return function.__code__ in _codes_of_file("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return False


@lru_cache(maxsize=1024)
def rewritten(function: Any, rules: Sequence[Rule]) -> Rewritten | None:
    text, joined = body_of(function), []
    parts: list[str] = []
    for rule in rules:
        if found := list(re.finditer(rule.pattern, text, re.MULTILINE)):
            text = re.sub(rule.pattern, rule.replacement, text, flags=re.MULTILINE)
            parts += rule.parts
            joined += [tuple(match[name] for name in rule.joined) for match in found if rule.joined]
    if not parts or not is_as_imported(function) or (definition := _definition(function)) is None:
        return None
    copy: Any = ast.parse(f"def {function.__name__}({ast.unparse(definition.args)}): pass")
    copy.body[0].args.posonlyargs.insert(0, ast.arg("_patch"))
    copy.body[0].body = ast.parse(text).body
    compiled = compile(ast.fix_missing_locations(copy), f"<accelerated {function.__qualname__}>", "exec")
    code = next(each for each in _codes(compiled) if each.co_name == function.__name__)
    made = FunctionType(code, function.__globals__, None, function.__defaults__)
    made.__kwdefaults__ = function.__kwdefaults__
    return Rewritten(made, tuple(dict.fromkeys(parts)), tuple(joined))


@lru_cache(maxsize=1024)
def _definition(function: Any) -> ast.FunctionDef | None:
    """None for a wrapper or closure, and where the source is missing."""
    if type(function) is not FunctionType or function.__closure__ or hasattr(function, "__wrapped__"):
        return None
    try:
        lines, start = inspect.findsource(function)
        block = "".join(inspect.getblock(lines[start:]))
        tree: Any = ast.parse(f"if True:\n{block}" if block[0].isspace() else block)
    except (OSError, SyntaxError):
        return None
    definition = tree.body[0].body[0] if block[0].isspace() else tree.body[0]
    # Outside its class, a private name would not be mangled.
    if not isinstance(definition, ast.FunctionDef) or re.search(r"\b(__\w*[^\W_]|_patch)\b", block):
        return None
    if ast.get_docstring(definition) is not None:
        definition.body = definition.body[1:] or [ast.Pass()]
    return definition


@lru_cache(maxsize=8)
def _codes_of_file(text: str) -> set[CodeType]:
    return set(_codes(compile(text, "", "exec", dont_inherit=True)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)
