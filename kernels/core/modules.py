"""A module's source as it was loaded, and the modules that it imports. Finding them imports nothing."""

import importlib.util
import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from warptune.kernels.core.syntax import Import, Source, parsed

_STANDARD_LIBRARY = Path(os.__file__).parent
_LOADED: WeakKeyDictionary[ModuleType, "Module"] = WeakKeyDictionary()


class Module:
    def __init__(self, name: str, file: str, package: str) -> None:
        self.name, self.file, self._package = name, file, package
        self.is_installed = is_installed(Path(file))
        self._imported: dict[Import, list[Module]] = {}

    @cached_property
    def source(self) -> Source:
        """Read once, so that editing the file does not change what is said of the code that was loaded from it."""
        linecache.checkcache(self.file)
        return source_in(self.file)

    def imported_by(self, statement: Import) -> list["Module"]:
        """The packages above the named module, that module, and those of the imported names that are modules."""
        if statement not in self._imported:
            self._imported[statement] = []
            with suppress(ImportError, ValueError):  # a relative import outside a package
                name = importlib.util.resolve_name(statement.module, self._package)
                self._imported[statement] = list(filter(None, map(_located, _names_in(name, statement.names))))
        return self._imported[statement]

    @cached_property
    def may_load(self) -> list["Module"]:
        """The modules in and below its folder that an import by a computed name or path may reach."""
        folder, files = Path(self.file).parent, set[Path]()
        for name in self.source.loaded_names():
            words = re.findall(r"[^./]+", re.sub(r"\*+", "*", name.removesuffix(".py")))
            if words and re.fullmatch(r"[\w*./-]{1,200}", name):
                # It may start with the names of this folder and those above it.
                while len(words) > 1 and (words[0] == "*" or words[0] in folder.parts[-self._package.count(".") - 1 :]):
                    del words[0]
                files.update(*(folder.glob("/".join(words) + end) for end in (".py", "/__init__.py")))
        return [self._below(file.relative_to(folder)) for file in sorted(files)]

    def _below(self, path: Path) -> "Module":
        package, file = [*filter(None, [self._package]), *path.parent.parts], Path(self.file).parent / path
        name = ".".join(package if path.stem == "__init__" else [*package, path.stem])
        loaded = module_of(sys.modules.get(name))
        return loaded if loaded and loaded.file == str(file) else Module(name, str(file), ".".join(package))


def module_of(loaded: ModuleType | None) -> Module | None:
    """None for one without a Python file."""
    variables = getattr(loaded, "__dict__", {})
    if not isinstance(loaded, ModuleType) or not str(file := variables.get("__file__")).endswith(".py"):
        return None
    if loaded not in _LOADED:
        _LOADED[loaded] = Module(variables["__name__"], str(file), variables.get("__package__") or "")
    return _LOADED[loaded]


def source_in(file: str) -> Source:
    return parsed("".join(linecache.getlines(file)))


def hold_texts(package: str) -> None:
    """Keeps the text of a package's loaded modules as it is now, which is far quicker than parsing it now."""
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and (file := getattr(module, "__file__", None)):
            # With no time of change, `linecache` never reads the file again.
            linecache.cache[file] = 0, None, linecache.getlines(file), file


def is_installed(path: Path) -> bool:
    """Whether it belongs to Python or to an installed library."""
    return any(part.endswith("-packages") for part in path.parts) or path.is_relative_to(_STANDARD_LIBRARY)


def _names_in(module: str, names: tuple[str, ...]) -> Iterator[str]:
    words = module.split(".")
    if words[0] != "warptune":
        yield from (".".join(words[: end + 1]) for end in range(len(words)))
        listed = getattr(sys.modules.get(module), "__dict__", {}).get("__all__", ()) if "*" in names else names
        yield from (f"{module}.{name}" for name in listed)
    elif not names:
        yield module
    else:
        # Our packages import every implementation, so only the module that defines a name counts.
        public = vars(sys.modules[module]) if module == "warptune.kernels" else {}
        for name in public["__all__"] if public and "*" in names else names:
            if name in public and not isinstance(public[name], ModuleType):
                yield str(getattr(public[name], "__module__", module))
            else:
                yield f"{module}.{name}" if _spec(f"{module}.{name}") else module


def _located(name: str) -> Module | None:
    if name in sys.modules:
        return module_of(sys.modules[name])
    spec = _spec(name)
    return (
        Module(name, spec.origin, spec.parent or "") if spec and spec.origin and spec.origin.endswith(".py") else None
    )


def _spec(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, last = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    places = (above := _spec(parent)) and above.submodule_search_locations
    # By its last word, since a namespace package's spec would look for its parent among the loaded modules.
    if not places or (found := PathFinder.find_spec(last, list(places))) is None:
        return None
    if found.submodule_search_locations is not None and found.origin is None:
        found.submodule_search_locations = [str(Path(place, last)) for place in places]
    found.name = name
    return found
