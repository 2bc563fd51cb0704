"""A digest of the code that runs a config. It errs toward stale.

No walk by names can follow all that Python allows, so host code counts by whole modules, with all that they import
from the project. Values count only where no source tells them: in a closure, or read from the environment or a file.
"""

import ast
import hashlib
import sys
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.modules import Module, module_of, source_in
from warptune.kernels.core.syntax import Function, Outline
from warptune.kernels.core.values import (
    LIBRARIES,
    bytecode_text,
    constant_text,
    defaults_of,
    has_state,
    innermost,
    is_data,
    is_tritons,
    named_globals,
    package_of,
    setting_text,
    unwrapped,
)
from warptune.records import Config

# A kernel's methods that choose and describe configs. They count only if other code names one.
_ADVISORY_METHODS = frozenset({
    "space", "rejects", "skips", "default", "starts", "estimate",
    "baselines", "cost", "suites", "describe_parameters", "run_on_hardware",
})  # fmt: skip
_ADVISORY_MODULES = {"baselines", "cost", "suites"}
_REFLECTION = {"globals", "eval", "exec", "vars", "getattr", "modules"}
# For a kernel that was loaded from another module than its class's, such as one that calls a factory.
_LOADED_FROM: WeakKeyDictionary[Kernel, ModuleType] = WeakKeyDictionary()
_DEFINITIONS: WeakKeyDictionary[FunctionType, Function | None] = WeakKeyDictionary()


def fingerprint(kernel: Kernel, problem: BaseModel, config: Config) -> str:
    with kernel_code(kernel, "code"):
        return _of_kernel(kernel, tuple(kernel.code(problem, config))).digest


def reached_modules(kernel: Kernel, problem: BaseModel, config: Config) -> set[str]:
    """The loaded modules that hold the code under this config's fingerprint."""
    with kernel_code(kernel, "code"):
        modules = _of_kernel(kernel, tuple(kernel.code(problem, config))).modules
    return {module.name for module in modules.values() if module.name in sys.modules}


def code_digest(kernel: Kernel | None, roots: tuple[object, ...], made_in: ModuleType | None = None) -> str:
    """Of some functions and what they reach. With no `kernel`, one that stands alone counts without its module.

    `made_in` counts if they hold state that is no constant, such as a list in a closure, as its source tells that.
    """
    return _Code(kernel, roots, made_in=made_in).digest


@lru_cache(maxsize=1024)
def source_digest(kernel: Kernel, part: type | None = None) -> str:
    """Of all of a kernel's source, its space and every implementation included, or of a part such as an epilogue."""
    roots = (part,) if part else (type(kernel), kernel.Problem, _LOADED_FROM.get(kernel))
    return _Code(kernel, roots, whole=True).digest


def read_sources(kernel: Kernel, loaded_from: ModuleType | None) -> None:
    """Called as a kernel is loaded. Read later, its files might hold other code than the code that runs."""
    if loaded_from:
        _LOADED_FROM[kernel] = loaded_from
    source_digest(kernel)
    _of_kernel(kernel, (kernel.prepare, kernel.launch))


@lru_cache(maxsize=1024)
def _of_kernel(kernel: Kernel, roots: tuple[object, ...]) -> "_Code":
    return _Code(kernel, (type(kernel), kernel.Problem, *roots), also=_LOADED_FROM.get(kernel))


class _Code:
    """The parts go into the digest in the order in which they are met, so no path or file name has to."""

    def __init__(
        self,
        kernel: Kernel | None,
        roots: tuple[object, ...],
        whole: bool = False,
        also: ModuleType | None = None,
        made_in: ModuleType | None = None,
    ) -> None:
        self.modules: dict[str, Module] = {}
        self._imports: dict[str, list[Module]] = {}
        self._kernel, self._whole = kernel, whole
        self._bases = type(kernel).__mro__ if kernel else ()
        self._own_packages = {package_of(base) for base in self._bases} | {package_of(root) for root in roots if whole}
        self._root_packages = {package_of(innermost(root)) for root in roots}
        self._parts: list[str] = []
        self._seen: dict[int, tuple[int, object]] = {}  # With its first part's place. Holding it keeps its id unique.
        self._advisory: list[ast.FunctionDef] = []
        self._module_words: set[str] = set()
        self._function_words: set[str] = set()
        self._has_state = False
        for root in roots:
            self._visit(root, by_value=True)
        self._add_module(module_of(made_in if made_in and self._has_state else also))
        if self._module_words & {method.name for method in self._advisory}:
            self._parts += [Outline(method).digest for method in self._advisory]
        derived: dict[str, frozenset[str]] = {}
        for module in self.modules.values():
            if not module.name.startswith("warptune."):
                settings = _settings(module, kernel, self._imported_settings(module, derived))
                self._parts += [text for name, text in settings if name in self._function_words]
        self.digest = hashlib.sha256("\n".join(self._parts).encode()).hexdigest()[:16]
        self._parts, self._seen = [], {}

    def _visit(self, value: Any, by_value: bool) -> None:
        if (text := constant_text(value)) is not None:
            self._parts += [text] * (by_value and value is not None)
        elif id(value) not in self._seen:
            self._seen[id(value)] = len(self._parts), value
            self._has_state |= by_value and has_state(value)
            self._visit_object(value, by_value)
        elif by_value and callable(value):  # Which of the known functions it is matters too.
            self._parts.append(f"part {self._seen[id(value)][0]}")

    def _visit_object(self, value: Any, by_value: bool) -> None:
        if isinstance(value, ModuleType):
            self._add_module(module_of(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value, is_jitted=False)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, by_value)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, tuple(sorted(value.keywords.items()))), by_value)
        elif isinstance(value, dict | list):
            # It may be a cache that fills as the kernel runs, so only the code that was registered in it counts.
            for item in list(value.values() if isinstance(value, dict) else value):
                if callable(item) and "<locals>" not in getattr(innermost(item), "__qualname__", "<locals>"):
                    self._visit(item, by_value=False)
        elif is_tritons(value) and hasattr(value, "fn"):
            if type(value).__name__ == "Heuristics":
                self._visit(tuple(value.values.items()), by_value=True)
            if isinstance(value.fn, FunctionType):
                self._visit_function(value.fn, is_jitted=True)
            else:
                self._visit(value.fn, by_value)
        elif (inner := unwrapped(value)) is not value:
            self._visit(inner, by_value)
            if isinstance(value, MethodType) and value.__self__ is not self._kernel:
                self._visit(value.__self__, by_value=False)
        elif self._is_ours(type(value)):
            self._visit(type(value), by_value=False)
        elif by_value and callable(value):
            self._parts.append(str(getattr(value, "__name__", type(value).__name__)))

    def _visit_class(self, named: type) -> None:
        self._parts.append(named.__qualname__)
        for base in filter(self._is_ours, named.__mro__):
            module = module_of(sys.modules.get(base.__module__))
            if package_of(base) == "warptune":
                self._add_module(module, is_for_user=package_of(named) != "warptune")
                continue
            self._add_module(module)
            for name, member in list(vars(base).items()):
                is_advisory = base in self._bases and name in _ADVISORY_METHODS
                # Other attributes may change as the kernel runs.
                if is_advisory or not isinstance(inner := innermost(member), FunctionType):
                    continue
                # What Python or a library generated has no definition, and differs between their versions.
                if self._is_ours(inner) and (module is None or _definition(inner, module)):
                    self._visit(member, by_value=False)

    def _visit_function(self, function: FunctionType, is_jitted: bool) -> None:
        # A Triton kernel counts wherever it lives: an adapter's results go stale with the engine's kernel.
        is_ours = self._is_ours(function)
        if not is_ours and not (is_jitted and package_of(function) not in LIBRARIES):
            self._parts.append(function.__name__)
            if (wrapped := vars(function).get("__wrapped__")) is not None:
                self._visit(wrapped, by_value=False)
            return
        loaded = sys.modules.get(function.__globals__.get("__name__", ""))
        module = module_of(loaded) if is_ours and getattr(loaded, "__dict__", None) is function.__globals__ else None
        if module and self._kernel:
            self._add_module(module)
            if package_of(function) == "warptune":  # Its module imports all that it reaches.
                self._parts.append(function.__qualname__)
                return
        node = _definition(function, module)
        outline = _outline(node) if node else None
        self._parts.append(outline.digest if outline else bytecode_text(function.__code__))
        self._function_words |= outline.words if outline else set()
        is_indirect = outline is None or bool(outline.imports or outline.loads)
        if outline and not is_jitted:
            is_indirect |= bool(outline.words & _REFLECTION or vars(function))
        if not self._visit_variables(function, node, module, is_jitted) or is_indirect:
            self._add_module(module)

    def _visit_variables(
        self, function: FunctionType, node: Function | None, module: Module | None, is_jitted: bool
    ) -> bool:
        """Returns whether their values tell all. A counter or a cache counts by the source that defines it."""
        enclosed: dict[str, object] = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                enclosed[name] = cell.cell_contents
        # Triton builds the values of a kernel's variables into it, whoever set them.
        rebound = module.source.outline().rebound if module and not is_jitted else set()
        # A `Kernel` is looked up in other processes than it was tuned in, so its modules' source stands for them.
        globals_count = self._kernel is None or module is None
        variables = [(name, value, not self._whole) for name, value in enclosed.items()]
        variables += [("", value, globals_count) for value in defaults_of(function)]
        variables += [(name, value, globals_count) for name, value in named_globals(function, node, enclosed)]
        tell_all = True
        for name, value, by_value in variables:
            if not (is_jitted and isinstance(value, ModuleType)):
                self._visit(value, by_value and name not in rebound)
            tell_all &= not is_data(value) or (constant_text(value) is not None and name not in rebound)
        return tell_all

    def _add_module(self, module: Module | None, is_for_user: bool = False) -> None:
        if module is None or module.file in self.modules or not self._counts(module):
            return
        if is_for_user and module.name.startswith("warptune.kernels.core."):
            return  # An upgrade of warptune leaves a user's results fresh.
        self.modules[module.file] = module
        classes = frozenset(base.__name__ for base in self._bases if base.__module__ == module.name)
        advisory = [] if self._whole else module.source.methods(classes, _ADVISORY_METHODS)
        outline = module.source.outline(frozenset(advisory)) if advisory else module.source.outline()
        self._advisory += advisory
        self._module_words |= outline.words
        self._parts.append(outline.digest)
        is_users = not module.name.startswith("warptune.")
        followed = self._imports.setdefault(module.file, [])
        for statement in outline.imports:
            if statement.module.partition(".")[0] not in LIBRARIES:
                followed += filter(self._follows, module.imported_by(statement))
        followed += filter(self._follows, module.may_load if is_users else ())
        for imported in followed:
            self._add_module(imported, is_for_user=is_users)

    def _imported_settings(self, module: Module, derived: dict[str, frozenset[str]]) -> frozenset[str]:
        """The names that come from the environment or a file in what it imports. `derived` has them by file."""
        files = [each.file for each in self._imports[module.file] if not each.name.startswith("warptune.")]
        for file in filter(self.modules.__contains__, files):
            if file not in derived:
                derived[file], other = frozenset(), self.modules[file]  # Imports may be circular.
                derived[file] = frozenset(other.source.settings(self._imported_settings(other, derived)).derived)
        return frozenset[str]().union(*(derived.get(file, ()) for file in files))

    def _follows(self, imported: Module) -> bool:
        package, last = imported.name.partition(".")[0], imported.name.rpartition(".")[2]
        if package != "warptune":
            return not imported.is_installed or package in self._own_packages
        # An implementation's package only enters it in its kernel's table; `Kernel.code` names the launcher.
        return self._whole or not (
            last in _ADVISORY_MODULES or hasattr(sys.modules.get(imported.name), "IMPLEMENTATION")
        )

    def _counts(self, module: Module) -> bool:
        package = module.name.partition(".")[0]
        if package == "warptune":
            return module.name.startswith("warptune.kernels.") and module.name != Kernel.__module__
        return package not in LIBRARIES and (
            not module.is_installed
            or (package in self._own_packages | self._root_packages and package not in sys.stdlib_module_names)
        )

    def _is_ours(self, code: FunctionType | type) -> bool:
        name = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
        if (module := module_of(sys.modules.get(str(name)))) is not None:
            return self._counts(module)
        package = str(name).partition(".")[0]  # Typed in, run by `exec`, or compiled.
        return package not in LIBRARIES and package not in sys.stdlib_module_names


def _definition(function: FunctionType, module: Module | None) -> Function | None:
    if function not in _DEFINITIONS:
        code = function.__code__
        source = module.source if module and module.file == code.co_filename else source_in(code.co_filename)
        _DEFINITIONS[function] = source.function(code)
    return _DEFINITIONS[function]


@cache
def _outline(node: Function) -> Outline:
    """Of its decorators only `jit` counts. What the others do is seen in the objects that they made."""
    others = (each for each in getattr(node, "decorator_list", ()) if "jit" not in Outline(each).words)
    return Outline(node, frozenset(others))


@cache
def _settings(module: Module, kernel: Kernel | None, imported: frozenset[str]) -> list[tuple[str, str]]:
    """Each name with a text of its value, as it was when first asked for."""
    variables = getattr(sys.modules.get(module.name), "__dict__", {})
    (names, attributes, _), outline = module.source.settings(imported), module.source.outline()
    if "exec" in outline.words:  # Any variable may come from the text that it ran.
        names = names | {name for name in variables if not name.startswith("__")}
    found = [(name, variables.get(name)) for name in sorted(names - outline.rebound)]
    classes = [each for each in variables.values() if isinstance(each, type) and each.__module__ == module.name]
    for owner in (*classes, *filter(None, [kernel])):
        found += [(name, vars(owner)[name]) for name in sorted(attributes & vars(owner).keys())]
    return [(name, f"{name}={setting_text(value)}") for name, value in found]
