"""A digest of the code that runs a config. Comments, formatting and the Python version do not change it."""

import ast
import hashlib
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from warptune.kernels.core import syntax
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.kernel import Kernel
from warptune.records import Config

# They describe devices and problems. Adding a target or a dtype alias must not make every result stale.
_DESCRIPTIVE_MODULES = {f"warptune.kernels.core.{name}" for name in ("kernel", "targets", "launching", "dtypes")}


def fingerprint(kernel: Kernel, problem: BaseModel, config: Config) -> str:
    with kernel_code(kernel, "code"):
        return _digest(kernel, tuple(kernel.code(problem, config)))


def reached_modules(kernel: Kernel, problem: BaseModel, config: Config) -> frozenset[str]:
    """The modules that hold the code under this config's fingerprint."""
    with kernel_code(kernel, "code"):
        return _modules(kernel, tuple(kernel.code(problem, config)))


@lru_cache(maxsize=1024)
def _modules(kernel: Kernel, roots: tuple[object, ...]) -> frozenset[str]:
    return frozenset(_Reach(kernel, roots).modules)


def read_sources(kernel: Kernel) -> None:
    """Called as a kernel is loaded. Read later, its files might hold other code than the code that runs."""
    _digest(kernel, (kernel.prepare, kernel.launch))


def read_function_sources(kernel: Kernel, function: object) -> None:
    """The same for a function that only some of the kernel's problems run."""
    _Reach(kernel, (function,))


def code_digest(kernel: Kernel | None, roots: tuple[object, ...]) -> str:
    """Of some functions and what they reach. `kernel` is None for those that belong to none."""
    return hashlib.sha256("\n".join(sorted(_Reach(kernel, roots).texts)).encode()).hexdigest()[:16]


_digest = lru_cache(maxsize=1024)(code_digest)


class _Reach:
    """The functions, classes and constants that some functions name, followed through the project's own modules."""

    def __init__(self, kernel: Kernel | None, roots: tuple[object, ...]) -> None:
        self.texts: set[str] = set()
        self.modules: set[str] = set()
        self._kernel = kernel
        self._seen: set[object] = set()
        self._packages = {_package(type(kernel)), *(_package(_unwrapped(root)) for root in roots)}
        for root in roots:
            self._visit("", root)

    def _visit(self, name: str, named: object) -> None:
        value = _unwrapped(named)
        if isinstance(value, FunctionType | type):
            # A Triton kernel counts wherever it lives: an adapter's results go stale with the engine's kernel.
            if value not in self._seen and (_is_jitted(named) or self._is_ours(value)):
                self._seen.add(value)
                self._read(value)
        elif isinstance(value, tuple):
            for place, item in enumerate(value):
                self._visit(f"{name}[{place}]", item)
        elif isinstance(value, dict | list):
            # It may be a cache that fills as the kernel runs, so only the code that was registered in it counts.
            for item in value.values() if isinstance(value, dict) else value:
                if callable(item) and "<locals>" not in getattr(_unwrapped(item), "__qualname__", "<locals>"):
                    self._visit(name, item)
        elif _is_plain(value):
            self.texts.add(f"{name}={value!a}")

    def _visit_variable(self, label: str, owner: syntax.Namespace, name: str, named: object) -> None:
        """What can change as the kernel runs counts by the code that defines it, and all else by its value."""
        value = _unwrapped(named)
        if isinstance(value, ModuleType) or (label, owner) in self._seen:
            return
        self._seen.add((label, owner))
        if isinstance(value, FunctionType | type) or not self._is_ours(owner):
            self._visit(label, named)
            return
        home, assigned, rebound = syntax.definition(owner, name)
        if (rebound or not _is_plain(value)) and self._is_ours(home):
            self.texts.add(f"{label}={syntax.canonical(assigned)}")
            self._follow(assigned, _module_of(home), {}, set())
        if not rebound:
            self._visit(label, named)

    def _is_ours(self, code: FunctionType | syntax.Namespace) -> bool:
        module = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names:
            return False
        if package == "warptune":
            return module.startswith("warptune.kernels.") and module not in _DESCRIPTIVE_MODULES
        file = getattr(sys.modules.get(module), "__file__", None)
        installed = file is None or any(part.endswith("-packages") for part in Path(file).parts)
        return package in self._packages or not installed

    def _read(self, code: FunctionType | type) -> None:
        self.modules.add(code.__module__)
        tree = syntax.statements_of(code)
        self.texts.add(syntax.canonical(tree) if tree else code.__qualname__)
        enclosed: dict[str, object] = {}
        if isinstance(code, FunctionType):
            for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    enclosed[name] = cell.cell_contents
        self._follow(tree, _module_of(code), enclosed, syntax.local_names(tree))

    def _follow(self, tree: object, module: ModuleType, enclosed: dict[str, object], local: set[str]) -> None:
        for node in syntax.walk(tree):
            if isinstance(node, ast.Name) and node.id in enclosed:
                if node.id not in local and not node.id.startswith("__"):
                    self._visit(node.id, enclosed[node.id])
            elif isinstance(node, ast.Name | ast.Attribute):
                for owner, name in self._variables(node, module, local):
                    self._visit_variable(ast.unparse(node), owner, name, vars(owner)[name])

    def _variables(self, node: ast.expr, module: ModuleType, local: set[str]) -> list[tuple[syntax.Namespace, str]]:
        """The variables of modules and of the kernel's classes that an expression may mean."""
        if isinstance(node, ast.Name):
            known = node.id in vars(module) and node.id not in local and not node.id.startswith("__")
            return [(module, node.id)] if known else []
        if not isinstance(node, ast.Attribute):
            return []
        if (holder := ast.unparse(node.value)) in ("self", "cls", "super()"):
            classes = type(self._kernel).__mro__
            found: list[tuple[syntax.Namespace, str]] = [(c, node.attr) for c in classes if node.attr in vars(c)]
            if holder == "super()":
                return found
            return found[:1] or [(c, "__init__") for c in classes if "__init__" in vars(c)]
        holders = [vars(owner)[name] for owner, name in self._variables(node.value, module, local)]
        modules = [held for held in holders if isinstance(held, ModuleType) and node.attr in vars(held)]
        return [(held, node.attr) for held in modules if held.__name__.partition(".")[0] not in ("torch", "triton")]


def _module_of(code: FunctionType | syntax.Namespace) -> ModuleType:
    if isinstance(code, ModuleType):
        return code
    module = sys.modules.get(code.__module__) or ModuleType(str(code.__module__))
    if isinstance(code, FunctionType) and vars(module) is not code.__globals__:  # run by `exec`, or loaded again
        module = ModuleType(str(code.__module__))
        vars(module).update(code.__globals__)
    return module


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str) or type(value).__name__ == "dtype"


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
