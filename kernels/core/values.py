"""What a fingerprint reads from live objects: the function in a wrapper, the values that it names, and constants."""

import hashlib
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from warptune.kernels.core.syntax import Function, dotted_names

# Never part of a project, also where they are installed from source.
LIBRARIES = {"torch", "triton", "numpy", "pydantic", "builtins", "abc", "typing"}
_DEEPEST_VALUE = 8
_PATH = re.compile(r"/([^/*\n].*)?")  # Not source text that starts with a comment.


def named_globals(
    function: FunctionType, node: Function | None, enclosed: Mapping[str, object]
) -> list[tuple[str, object]]:
    """The global names in its body and the attributes of the modules among them, each with its value."""
    code = function.__code__
    if node is None:
        return [(name, function.__globals__[name]) for name in code.co_names if name in function.__globals__]
    visible = _global_names(code)
    found = []
    for part in node.body if isinstance(node.body, list) else [node.body]:
        for first, *attributes in dotted_names(part):
            scope = enclosed if first in enclosed else function.__globals__ if first in visible else {}
            if first not in scope or first.startswith("__") or (first in enclosed and not attributes):
                continue
            value = scope[first]
            for name in attributes:
                if not isinstance(value, ModuleType) or _is_library(value) or name not in vars(value):
                    break
                value = vars(value)[name]
            else:
                found.append((first, value))
    return found


def _is_library(loaded: ModuleType) -> bool:
    package = loaded.__name__.partition(".")[0]
    return package in LIBRARIES or package in sys.stdlib_module_names


def _global_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def defaults_of(function: FunctionType) -> list[object]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def bytecode_text(code: CodeType) -> str:
    """For a function with no source. It differs between Python versions, which errs toward stale."""
    constants = [bytecode_text(each) if isinstance(each, CodeType) else constant_text(each) for each in code.co_consts]
    return ascii([code.co_code, code.co_names, constants])


def constant_text(value: Any, containers: bool = False, depth: int = 0) -> str | None:
    """A constant as text, or None. An absolute path tells where the code lies, and not what it does."""
    if is_tritons(value) and type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str) and _PATH.fullmatch(value):
        return "a path"
    if value is None or isinstance(value, bool | int | float | str | bytes) or type(value).__name__ == "dtype":
        return ascii(value)
    if depth < _DEEPEST_VALUE and isinstance(value, (tuple | list | dict) if containers else tuple):
        items = [
            constant_text(item, containers, depth + 1) for item in (value.items() if isinstance(value, dict) else value)
        ]
        return ascii(items) if containers or None not in items else None
    return _contents_text(value, depth + 1) if containers and depth < _DEEPEST_VALUE else None


def _contents_text(value: Any, depth: int) -> str | None:
    if isinstance(value, set | frozenset):
        return ascii(sorted(str(constant_text(item, True, depth)) for item in value))
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        value = value.detach().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if is_dataclass(value) and not isinstance(value, type):
        return constant_text(
            {name: getattr(value, name, None) for name in _public(value.__dataclass_fields__)}, True, depth
        )
    return None


def _public(names: Iterable[str]) -> list[str]:
    """The others may be caches."""
    return [name for name in names if not name.startswith("_")]


def setting_text(value: Any) -> str | None:
    """Of a value that was read from the environment or a file, or chosen by one that was."""
    if (text := constant_text(value, containers=True)) is not None or is_tritons(value):
        return text
    if isinstance(value, FunctionType):
        return constant_text((value.__name__, defaults_of(value)), containers=True)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    fields = getattr(value, "__dict__", {})
    public = {name: fields[name] for name in _public(fields)}
    return constant_text(public, containers=True) if public else None


def is_data(value: object) -> bool:
    return not isinstance(value, ModuleType | type) and not callable(innermost(value))


def has_state(value: object) -> bool:
    """For one that is no constant: whether it is data or an object's method, and not mere code or a wrapper of it."""
    if isinstance(value, tuple | partial) or is_tritons(value):
        return False
    return isinstance(value, MethodType) or not hasattr(value, "__name__")


def package_of(code: object) -> str:
    return str(code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", "")).partition(".")[0]


def is_tritons(value: object) -> bool:
    return not isinstance(value, type) and any(package_of(base) == "triton" for base in type(value).__mro__)


def innermost(value: Any) -> object:
    """The plain function or constant inside all of Triton's and Python's wrappers."""
    while (inner := unwrapped(value)) is not value:
        value = inner
    return value


def unwrapped(value: Any) -> object:
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, partial):
        return value.func
    if is_tritons(value):
        return value.value if type(value).__name__ == "constexpr" else getattr(value, "fn", value)
    if callable(value) and not isinstance(value, type):
        return getattr(value, "__dict__", {}).get("__wrapped__", value)
    return value
