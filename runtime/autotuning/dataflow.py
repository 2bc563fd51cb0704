"""Taint analysis of a kernel's source: which arguments are only computed with, and which steer its memory accesses.

Trials may make up the values of the first kind. A made-up index, length or flag could crash the caller's process. The
analysis ignores the order of statements and takes every branch, so it errs toward steering.
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from warptune.runtime.autotuning.standalone import definition_of

# The arguments that a value was computed from: a scalar, or what a tensor holds, by name, and a pointer as `&name`.
Sources = frozenset[str]

_NONE: Sources = frozenset()
_READS = {"load", "load_tensor_descriptor", "gather"}
_WRITES = {"store", "store_tensor_descriptor", "scatter"}
_CHECKS = {"assume", "device_assert", "static_assert", "multiple_of", "max_contiguous", "max_constancy"}
_TO_INTEGER = re.compile(r"(float|double)2u?(int|ll)\w*|ll?(rint|round)")  # of libdevice
_FLOAT_TYPE = re.compile(r"float|\.dtype|\.element_ty")
_MOST_NESTED = 16


@dataclass
class Uses:
    """Names of arguments. A tensor's name stands for what it holds."""

    addresses: set[str] = field(default_factory=set)  # They reach a pointer or a loop's bounds.
    conditions: set[str] = field(default_factory=set)  # They reach a mask, a branch or an assertion.
    values: set[str] = field(default_factory=set)  # They reach what is stored.
    written: set[str] = field(default_factory=set)
    converted: set[str] = field(default_factory=set)  # They reach what may be a conversion to an integer.

    @property
    def coordinates(self) -> set[str]:
        """Even floats among these may be indices, as a histogram's values are."""
        return self.addresses & self.converted

    def steers(self, name: str) -> bool:
        return name in self.addresses or name in self.conditions

    def is_only_computed_with(self, name: str) -> bool:
        return name in self.values and not self.steers(name)


def uses_of(kernel: Any, tensors: Collection[str]) -> Uses:
    """`kernel` is a jitted function, or a wrapper of one. `tensors` are the arguments that are or hold pointers."""
    while not isinstance(kernel.fn, FunctionType):
        kernel = kernel.fn
    analysis = _Analysis()
    arguments = {name: frozenset([f"&{name}" if name in tensors else name]) for name in kernel.arg_names}
    analysis.call(kernel, arguments, 0)
    return analysis.result(kernel.arg_names)


class _Analysis:
    def __init__(self) -> None:
        self.uses = Uses()
        self.stored: defaultdict[str, set[str]] = defaultdict(set)  # what reaches each tensor
        self.has_raw_pointers = False
        self._returned: dict[object, Sources] = {}

    def call(self, jitted: Any, arguments: dict[str, Sources], depth: int) -> Sources:
        if (key := (jitted.fn, *arguments.items())) not in self._returned:
            self._returned[key] = _union(arguments.values())  # for a recursive call
            self._returned[key] = _Function(self, jitted, arguments, depth).returned()
        return self._returned[key]

    def result(self, names: list[str]) -> Uses:
        uses = self.uses
        if self.has_raw_pointers:  # A trial's writes through them cannot be undone.
            uses.addresses.update(names)
        # A value may be stored, and then loaded as an index.
        for steering in uses.addresses, uses.conditions, uses.converted:
            while more := _union(self.stored[name] for name in steering) - steering:
                steering |= more
        return uses


class _Function:
    def __init__(self, analysis: _Analysis, jitted: Any, arguments: dict[str, Sources], depth: int) -> None:
        self._analysis, self._uses, self._depth = analysis, analysis.uses, depth
        self._definition, self._variables = definition_of(jitted), defaultdict(frozenset, arguments)
        self._scope = jitted.fn.__globals__ | dict(inspect.getclosurevars(jitted.fn).nonlocals)

    def returned(self) -> Sources:
        statements, before = [node for node in ast.walk(self._definition) if isinstance(node, ast.stmt)], None
        while before != (before := dict(self._variables)):
            for node in statements:
                self._run(node)
        return self._variables["return"]

    def _run(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            self._assign(node.target, node.value)
        elif isinstance(node, ast.For):
            self._uses.addresses |= self._sources(node.iter)
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.While):
            self._uses.addresses |= self._sources(node.test)
        elif isinstance(node, ast.If | ast.Assert):
            self._uses.conditions |= self._sources(node.test)
        elif isinstance(node, ast.Return):
            self._variables["return"] |= self._sources(node.value)
        elif isinstance(node, ast.Expr):
            self._sources(node.value)

    def _assign(self, target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                self._assign(*pair)
            return
        sources = self._sources(value)
        for name in ast.walk(target):
            if isinstance(name, ast.Name):
                self._variables[name.id] |= sources

    def _sources(self, node: ast.AST | None) -> Sources:
        if node is None or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
            return _NONE
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NONE)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.IfExp):
            self._uses.conditions |= self._sources(node.test)
        return _union(map(self._sources, ast.iter_child_nodes(node)))

    def _call(self, node: ast.Call) -> Sources:
        callee, name = self._look_up(node.func), getattr(node.func, "attr", getattr(node.func, "id", ""))
        receiver = self._sources(node.func)
        given = [self._sources(each) for each in node.args]
        named = {each.arg or "": self._sources(each.value) for each in node.keywords}
        everything = _union([receiver, *given, *named.values()])
        pointers = _union({each[1:]} for each in everything if each[0] == "&")
        function = getattr(callee, "fn", callee)
        module = str(getattr(function, "__module__", ""))
        if isinstance(function, FunctionType) and hasattr(callee, "arg_names") and not module.startswith("triton."):
            is_plain = "" not in named and not any(isinstance(each, ast.Starred) for each in node.args)
            if is_plain and self._depth < _MOST_NESTED:
                arguments = dict(zip(callee.arg_names, given, strict=False)) | named
                return self._analysis.call(callee, arguments, self._depth + 1)
        elif pointers and (name in _READS or name in _WRITES or name.startswith("atomic_")):
            return self._access(name, receiver, given, named)
        elif module.startswith("triton.language") or not pointers or (receiver and name in ("to", "advance")):
            self._analysis.has_raw_pointers |= name == "pointer_type"
            if _may_give_integers(name, node):
                self._uses.converted |= everything
            if name in _CHECKS:
                self._uses.conditions |= everything
            return everything
        self._uses.addresses |= everything | pointers  # Nothing is known of it.
        self._uses.written |= pointers
        return everything | pointers

    def _access(self, name: str, receiver: Sources, given: list[Sources], named: dict[str, Sources]) -> Sources:
        """A load, a store or an atomic, through pointers or a descriptor."""
        if receiver:
            given = [receiver, *given]
        # A descriptor is followed by its offsets, which are two for a gather or a scatter.
        places = 1 if not receiver and "descriptor" not in name else 3 if name == "gather" else 2
        roles = ["mask", "other"] if name in _READS else ["cmp", "val"] if name == "atomic_cas" else ["value", "mask"]
        if name == "scatter":
            places, roles = len(given), []
            named = named | {"value": _union(given[1:2])}
        named = dict(zip(roles, given[places:], strict=False)) | named
        mask, other, value = (
            _union(named.pop(each, _NONE) for each in keys) for keys in (["mask"], ["other"], ["value", "val", "cmp"])
        )
        address = _union([*given[:places], *named.values()])
        tensors = _union({each[1:]} for each in address if each[0] == "&")
        self._uses.addresses |= address
        self._uses.conditions |= mask
        if name not in _READS:
            self._uses.written |= tensors
            self._uses.values |= value if name in _WRITES else value | tensors
            for tensor in tensors:
                self._analysis.stored[tensor] |= value
        return tensors | other

    def _look_up(self, node: ast.AST) -> object:
        if isinstance(node, ast.Attribute) and isinstance(module := self._look_up(node.value), ModuleType):
            return getattr(module, node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) and not self._variables.get(node.id) else None


def _may_give_integers(name: str, call: ast.Call) -> bool:
    if name not in ("to", "cast"):
        return bool(_TO_INTEGER.fullmatch(name))
    types = [each.value for each in call.keywords if each.arg == "dtype"] or call.args[-1:]
    return not any(_FLOAT_TYPE.search(ast.unparse(each)) for each in types)


def _union(sets: Iterable[Iterable[str]]) -> Sources:
    return _NONE.union(*sets)
