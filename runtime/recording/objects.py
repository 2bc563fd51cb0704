"""Python objects as JSON, source files and tensor data, and back.

A JSON scalar stands for itself, and `[N]` for the Nth of a list of nodes, so sharing and cycles are kept. Libraries go
by name. Of a module or an object that has no stored form, only the attributes that the code names are kept.
"""

import dataclasses
import enum
import importlib
import math
import numbers
import pkgutil
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction, JITFunction, TensorWrapper

from warptune.errors import InvalidInput
from warptune.runtime.recording.functions import Source, Uses, is_library, make_function
from warptune.runtime.recording.tensors import describe_contents, layout_of, make_storage, view_of

OBJECTS = "objects.json"
Node = dict[str, Any]
_CONFIG_FIELDS = ("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook")
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "Size": torch.Size, "set": set, "frozenset": frozenset, "list": list}


class Encoder:
    """Raises `InvalidInput` for what has no stored form."""

    def __init__(self, all_values: bool) -> None:
        self.nodes: list[Node] = []
        self.members: dict[str, bytes] = {}
        self._all_values = all_values
        self._places: dict[object, tuple[int, object]] = {}  # Holding an object keeps its id unique.
        self._views: dict[int, list[torch.Tensor]] = {}
        self._narrowed: set[tuple[int, tuple[str, ...]]] = set()

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if (describe := self._describer(value)) is None:
            kind = "class " + value.__name__ if isinstance(value, type) else type(value).__name__
            raise InvalidInput(f"a {kind} has no stored form")
        return self._node(id(value), value, describe)

    def named(self, values: Mapping[str, Any]) -> Node:
        encoded = {}
        for name, value in values.items():
            with _naming(name):
                encoded[name] = self.encode(value)
        return encoded

    def finish(self) -> None:
        """Reads the tensors, now that all views of each storage are known."""
        for place, views in self._views.items():
            self.nodes[place]["fills"] = describe_contents(views, self._all_values, partial(self._save, "data/{}"))

    def _node(self, key: object, value: object, describe: Callable[[], Node]) -> list[int]:
        if key not in self._places:
            self._places[key] = len(self.nodes), value
            self.nodes.append(node := {})
            node.update(describe())
        return [self._places[key][0]]

    def _save(self, pattern: str, content: bytes) -> str:
        self.members[name := pattern.format(len(self.members))] = content
        return name

    def _describer(self, value: Any) -> Callable[[], Node] | None:
        encode, kind = self.encode, type(value)
        if name := _library_name(value):
            return lambda: {"kind": "library", "name": name}
        if isinstance(value, enum.Enum):
            return lambda: {"kind": "member", "of": encode(kind), "name": value.name}
        if isinstance(value, numbers.Real) and kind.__module__ == "builtins":
            return lambda: {"kind": "float", "text": str(value)}
        if kind in _COLLECTIONS.values():
            return lambda: {"kind": kind.__name__, "items": [*map(encode, value)]}
        if isinstance(value, dict) and not hasattr(value, "default_factory"):
            return lambda: {"kind": "dict", "items": [[encode(key), encode(each)] for key, each in value.items()]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return lambda: {"kind": "named", "type": encode(kind), "items": [*map(encode, value)]}
        if isinstance(value, type) and issubclass(value, tuple) and (fields := getattr(value, "_fields", None)):
            defaults = [*getattr(value, "_field_defaults", {}).values()]
            return lambda: {
                "kind": "namedtuple",
                "name": value.__name__,
                "fields": fields,
                "defaults": encode(defaults),
            }
        if isinstance(value, enum.EnumType):
            members = {name: member.value for name, member in value.__members__.items()}  # type: ignore[var-annotated]
            base = next((each.__name__ for each in (int, str) if issubclass(value, each)), None)
            return lambda: {"kind": "enum", "name": value.__name__, "base": base, "members": self.named(members)}
        if isinstance(value, tl.constexpr):
            return lambda: {"kind": "constexpr", "value": encode(value.value)}
        if isinstance(value, torch.device):
            return lambda: {"kind": "device"}
        if isinstance(value, torch.Tensor):
            return partial(self._tensor, value)
        if isinstance(value, TensorWrapper):
            return lambda: {"kind": "reinterpret", "base": encode(value.base), "dtype": encode(value.dtype)}
        if kind is tl.pointer_type or (dataclasses.is_dataclass(value) and _library_name(kind)):  # such as a descriptor
            return lambda: {"kind": "instance", "type": encode(kind), "fields": self.named(vars(value))}
        return self._code_describer(value)

    def _code_describer(self, value: Any) -> Callable[[], Node] | None:
        if isinstance(value, JITFunction | InterpretedFunction | ConstexprFunction):
            return partial(self._jitted, value)
        if type(value) is Heuristics:
            return lambda: {"kind": "heuristics", "kernel": self.encode(value.fn), "values": self.named(value.values)}
        if isinstance(value, triton.Config) and not value.ir_override:
            return lambda: {"kind": "config", "fields": self.named({n: getattr(value, n) for n in _CONFIG_FIELDS})}
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__", "")):
            return partial(self._function, value)
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return lambda: {
                "kind": "method",
                "function": self.encode(value.__func__),
                "self": self._as_used(value.__self__, Source(value.__func__).uses_of_self()),  # type: ignore[arg-type]
            }
        if isinstance(value, partial):
            return lambda: {"kind": "partial", "parts": [*map(self.encode, (value.func, value.args, value.keywords))]}
        if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):  # `functools.cache`
            return self._describer(value.__wrapped__)
        return None

    def _tensor(self, tensor: torch.Tensor) -> Node:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
            raise InvalidInput(f"a {type(tensor).__name__} with no plain storage has no stored form")
        storage = tensor.untyped_storage()
        on_host = tensor.is_cpu and not triton.knobs.runtime.interpret
        fields = {"kind": "storage", "size": storage.nbytes(), "on_host": on_host}
        [place] = self._node((storage.device, storage.data_ptr(), storage.nbytes()), storage, lambda: fields)
        self._views.setdefault(place, []).append(tensor)
        return {"kind": "tensor", "storage": [place], **layout_of(tensor)}

    def _jitted(self, jitted: Any) -> Node:
        if getattr(jitted, "pre_run_hooks", None):
            raise InvalidInput(f"{jitted.fn.__name__} has a hook from add_pre_run_hook")
        given = jitted.kwargs if isinstance(jitted, InterpretedFunction) else vars(jitted)
        options = {name: given[name] for name in _JIT_OPTIONS if given.get(name) is not None}
        is_gluon = isinstance(jitted, JITFunction) and jitted.is_gluon()
        return self._function(jitted.fn, jitted) | {
            "decorator": "constexpr" if isinstance(jitted, ConstexprFunction) else "gluon" if is_gluon else "jit",
            "options": self.named(options),
            "annotations": self.named(jitted.fn.__annotations__),
        }

    def _function(self, function: FunctionType, jitted: Any = None) -> Node:
        source, variables = Source(function, jitted), {}
        file = self._save(f"code/{{}}_{function.__code__.co_name.strip('<>')}.py", source.text.encode())
        for name, value, uses in source.variables():
            with _naming(f"{function.__name__} uses {name}"):
                variables[name] = self._as_used(value, uses)
        with _naming(f"a default of {function.__name__}"):
            defaults = self.encode(function.__defaults__), self.encode(function.__kwdefaults__)
        module = function.__module__
        return {"kind": "function", "module": module, "file": file, "variables": variables, "defaults": defaults}

    def _as_used(self, value: Any, uses: Uses) -> Any:
        if isinstance(value, None | int | float | str | np.generic) or not all(uses) or self._describer(value):
            return self.encode(value)
        name = value.__name__ if isinstance(value, ModuleType) else None
        [place] = self._node(("part", id(value)), value, lambda: {"kind": "part", "module": name, "attributes": {}})
        for first, *rest in uses:
            # It may be missing because the code sets it, or never reaches it.
            if (place, (first, *rest)) not in self._narrowed and hasattr(value, first):
                self._narrowed.add((place, (first, *rest)))
                self.nodes[place]["attributes"][first] = self._as_used(getattr(value, first), [rest])
        return [place]


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None


def _library_name(value: Any) -> str | None:
    """Under which every worker can import it."""
    if isinstance(value, ModuleType):
        return value.__name__ if is_library(value.__name__) else None
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    if type(value) is tl.dtype:
        return next(f"triton.language:{name}" for name, each in vars(tl).items() if _is_same_dtype(each, value))
    named = value.fn if isinstance(value, InterpretedFunction) else value
    if not callable(value) or not is_library(module := str(getattr(named, "__module__", ""))):
        return None
    for name in (getattr(named, "__name__", None), getattr(named, "__qualname__", None)):
        with suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(f"{module}:{name}")
            # The interpreter puts functions of its own in place of the language's.
            if found is value or getattr(value, "__triton_builtin__", False):
                return f"{module}:{name}"
    return None


def _is_same_dtype(one: object, other: Any) -> bool:
    return type(one) is tl.dtype and one == other


class Decoder:
    """What it makes is the recording's code. So only a process that may run that code may use it."""

    def __init__(self, nodes: list[Node], members: Mapping[str, bytes], device: torch.device, seed: int) -> None:
        self._nodes, self._members, self._device, self._seed = nodes, members, device, seed
        self._made: dict[int, Any] = {}

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if (place := value[0]) not in self._made:
            self._made[place] = self._make(self._nodes[place], place)
        return self._made[place]

    def named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in values.items()}

    def _make(self, node: Node, place: int) -> Any:
        """What can be part of a cycle is entered in `_made` before it is filled."""
        decode = self.decode
        match node["kind"]:
            case "library":
                return pkgutil.resolve_name(node["name"])
            case "float":
                return float(node["text"])
            case "list":
                self._made.setdefault(place, []).extend(map(decode, node["items"]))
            case "dict":
                self._made.setdefault(place, {}).update((decode(key), decode(each)) for key, each in node["items"])
            case "named":
                return decode(node["type"])(*map(decode, node["items"]))
            case "namedtuple":
                return namedtuple(node["name"], node["fields"], defaults=decode(node["defaults"]))
            case "enum":
                base: Any = {"int": enum.IntEnum, "str": enum.StrEnum, None: enum.Enum}[node["base"]]
                return base(node["name"], self.named(node["members"]))
            case "member":
                return decode(node["of"])[node["name"]]
            case "constexpr":
                return tl.constexpr(decode(node["value"]))
            case "device":
                return self._device
            case "storage":
                is_pinned = node["on_host"] and self._device.type == "cuda"
                memory = {"device": "cpu", "pin_memory": True} if is_pinned else {"device": self._device}
                return make_storage(node["size"], node["fills"], self._members, memory, self._seed << 16 | place)
            case "tensor":
                return view_of(decode(node["storage"]), node)
            case "reinterpret":
                return TensorWrapper(decode(node["base"]), decode(node["dtype"]))
            case "instance":
                self._made[place] = object.__new__(decode(node["type"]))
                vars(self._made[place]).update(self.named(node["fields"]))
            case "part":
                self._made[place] = ModuleType(node["module"]) if node["module"] else SimpleNamespace()
                vars(self._made[place]).update(self.named(node["attributes"]))
            case "heuristics":
                return triton.heuristics(self.named(node["values"]))(decode(node["kernel"]))
            case "config":
                return triton.Config(**self.named(node["fields"]))
            case "method":
                return MethodType(decode(node["function"]), decode(node["self"]))
            case "partial":
                function, args, keywords = map(decode, node["parts"])
                return partial(function, *args, **keywords)
            case "function":
                self._function(node, place)
            case kind:
                return _COLLECTIONS[kind](map(decode, node["items"]))
        return self._made[place]

    def _function(self, node: Node, place: int) -> None:
        scope = {"__name__": node["module"], "__language__": tl}  # The interpreter looks for that module.
        file = f"<recording>/{node['file']}"
        function = self._made[place] = make_function(self._members[node["file"]].decode(), file, scope)
        function.__defaults__, function.__kwdefaults__ = map(self.decode, node["defaults"])
        if decorator := node.get("decorator"):
            function.__annotations__ = self.named(node["annotations"])
            language = importlib.import_module("triton.experimental.gluon") if decorator == "gluon" else triton
            wrap = triton.constexpr_function if decorator == "constexpr" else language.jit
            self._made[place] = wrap(function, **self.named(node["options"]))
        scope.update(self.named(node["variables"]))
