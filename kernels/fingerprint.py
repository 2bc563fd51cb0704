"""A digest of the code that runs a config. Comments, formatting and the Python version do not change it."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from warptune.kernels.faults import kernel_code
from warptune.kernels.kernel import Kernel
from warptune.records import Config

# Fields that differ between Python versions, or that say nothing about what runs.
_IGNORED_FIELDS = {"type_params", "type_comment", "kind", "ctx", "returns"}
_MISSING = object()


def fingerprint(kernel: Kernel, problem: BaseModel, config: Config) -> str:
    with kernel_code(kernel, "code"):
        return _digest(kernel, tuple(kernel.code(problem, config)))


def reached_modules(kernel: Kernel, problem: BaseModel, config: Config) -> set[str]:
    """The modules that hold the code under this config's fingerprint."""
    return _Reach(kernel, tuple(kernel.code(problem, config))).modules


@lru_cache(maxsize=1024)
def _digest(kernel: Kernel, roots: tuple[object, ...]) -> str:
    return hashlib.sha256("\n".join(sorted(_Reach(kernel, roots).texts)).encode()).hexdigest()[:16]


class _Reach:
    """The functions, classes and constants that some functions name, followed through the project's own modules."""

    def __init__(self, kernel: Kernel, roots: tuple[object, ...]) -> None:
        self.texts: set[str] = set()
        self.modules: set[str] = set()
        self._kernel = kernel
        self._seen: set[int] = set()
        self._packages = {_package(type(kernel)), *(_package(_unwrapped(root)) for root in roots)}
        for root in roots:
            self._visit("", root)

    def _visit(self, name: str, named: object) -> None:
        value = _unwrapped(named)
        if isinstance(value, FunctionType | type):
            # A Triton kernel counts wherever it lives: an adapter's results go stale with the engine's kernel.
            if id(value) not in self._seen and (_is_jitted(named) or self._is_ours(value)):
                self._seen.add(id(value))
                self._read(value)
        elif isinstance(value, dict):
            for key, item in value.items():
                self._visit_item(f"{name}[{key!r}]", item)
        elif isinstance(value, list | tuple):
            for place, item in enumerate(value):
                self._visit(f"{name}[{place}]", item)
        elif value is None or isinstance(value, bool | int | float | str) or type(value).__name__ == "dtype":
            self.texts.add(f"{name}={value!a}")

    def _visit_item(self, name: str, item: object) -> None:
        """A dict may be a cache that fills as the kernel runs, so only the code in it counts."""
        if callable(item):
            self._visit(name, item)

    def _is_ours(self, code: FunctionType | type) -> bool:
        if code.__module__ == Kernel.__module__ or _package(code) in sys.stdlib_module_names:
            return False
        if _package(code) == "warptune":
            return code.__module__.startswith("warptune.kernels.") and code.__module__ not in _DESCRIPTIVE_MODULES
        file = getattr(sys.modules.get(code.__module__), "__file__", None)
        installed = file is None or any(part.endswith("-packages") for part in Path(file).parts)
        return _package(code) in self._packages or not installed

    def _read(self, code: FunctionType | type) -> None:
        self.modules.add(code.__module__)
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        except (OSError, TypeError, SyntaxError):
            self.texts.add(code.__qualname__)
            return
        self.texts.add(_canonical(tree))
        if isinstance(code, FunctionType):
            scope, local = code.__globals__ | inspect.getclosurevars(code).nonlocals, set(code.__code__.co_varnames)
        else:
            scope, local = vars(sys.modules[code.__module__]), set()
        for node in _walk(tree):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and (value := self._value(node, scope, local)) is not _MISSING
            ):
                self._visit(ast.unparse(node), value)

    def _value(self, node: ast.expr, scope: dict[str, Any], local: set[str]) -> object:
        if isinstance(node, ast.Name):
            if node.id == "self":
                return self._kernel
            return _MISSING if node.id in local or node.id.startswith("__") else scope.get(node.id, _MISSING)
        if isinstance(node, ast.Attribute):
            owner = self._value(node.value, scope, local)
            if owner is self._kernel:
                return getattr(type(owner), node.attr, _MISSING)
            if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] not in ("torch", "triton"):
                return vars(owner).get(node.attr, _MISSING)
        return _MISSING


# They describe devices and problems. Adding a target or a dtype alias must not make every result stale.
_DESCRIPTIVE_MODULES = {"warptune.kernels.targets", "warptune.kernels.launching", "warptune.kernels.dtypes"}


def _package(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_jitted(value: object) -> bool:
    return _package(type(value)) == "triton" and hasattr(value, "fn") and _package(_unwrapped(value)) != "triton"


def _unwrapped(value: Any) -> object:
    """The plain function or constant inside Triton's and Python's wrappers."""
    while True:
        if isinstance(value, MethodType | staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        elif _package(type(value)) == "triton" and type(value).__name__ == "constexpr":
            value = value.value
        elif _package(type(value)) == "triton" and hasattr(value, "fn"):
            value = value.fn
        elif callable(value) and not isinstance(value, type) and "__wrapped__" in getattr(value, "__dict__", ()):
            value = value.__wrapped__
        else:
            return value


def _fields(node: ast.AST) -> Iterator[tuple[str, Any]]:
    for name, value in ast.iter_fields(node):
        # Of the annotations, only `constexpr` changes what Triton builds.
        idle_annotation = name == "annotation" and value is not None and "constexpr" not in ast.unparse(value)
        if name not in _IGNORED_FIELDS and not idle_annotation and value is not None and value != []:
            yield name, [item for item in value if not _is_docstring(item)] if isinstance(value, list) else value


def _walk(node: object) -> Iterator[ast.AST]:
    if isinstance(node, ast.AST):
        yield node
        for _, value in _fields(node):
            for item in value if isinstance(value, list) else [value]:
                yield from _walk(item)


def _canonical(node: object) -> str:
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({','.join(f'{name}={_canonical(value)}' for name, value in _fields(node))})"
    return f"[{','.join(map(_canonical, node))}]" if isinstance(node, list) else ascii(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
