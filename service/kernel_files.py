"""Which files make up the kernels that `--kernels` names: each source, and what it imports from beside it."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class Sources:
    sources: list[str]  # With each file's path made absolute.
    module_folders: list[Path]  # Where the named modules are found.
    files: Iterator[Path]


def find_sources(sources: Sequence[str]) -> Sources:
    """The kernels must be loaded already, so that names resolve as they did for them."""
    from warptune.kernels.core.registry import file_of

    files = [path for source in sources if (path := file_of(source))]
    modules = [place for source in sources if not file_of(source) for place in places_of(source)]
    folders = {place.parent for place in (*files, *modules) if not _is_installed(place)}
    return Sources(
        [str(file_of(source) or source) for source in sources],
        list(dict.fromkeys(place.parent for place in modules)),
        _with_imports([*files, *modules, *_loaded_from(folders)], folders),
    )


def editable_files(sources: Sequence[str]) -> Iterator[Path]:
    """The Python files among them that belong to no installed library."""
    return (file for file in find_sources(sources).files if file.suffix == ".py" and not _is_installed(file))


def places_of(module: str) -> list[Path]:
    """The file or the folders of a module's top-level package. Each node has a warptune of its own."""
    name = module.partition(".")[0]
    with suppress(ImportError, ValueError):
        if name not in ("warptune", "__main__") and (spec := find_spec(name)):
            places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
            return [Path(place).parent.resolve() / Path(place).name for place in places]
    return []


def files_at(place: Path) -> Iterator[Path]:
    """A file, or all of a package: its data too."""
    if place.is_file():
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = sorted(name for name in inner if name != "__pycache__" and not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _with_imports(places: list[Path], folders: set[Path]) -> Iterator[Path]:
    """It reads the import statements, since one inside a function has not run yet."""
    seen: set[Path] = set()
    visited: set[Path] = set()
    while places:
        if (place := places.pop()) in visited:
            continue
        visited.add(place)
        for file in files_at(place):
            if file not in seen:
                seen.add(file)
                yield file
                places += [other for name in _imports(file) for other in places_of(name) if other.parent in folders]


def _imports(file: Path) -> Iterator[str]:
    if file.suffix == ".py":
        with suppress(SyntaxError, ValueError, OSError):  # A package may hold a file that nothing imports.
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module


def _loaded_from(folders: set[Path]) -> Iterator[Path]:
    """This finds what no statement names: what `importlib` loaded, or what lies in a folder added to `sys.path`."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and name.partition(".")[0] != "warptune":
            path = Path(os.path.normpath(file))
            if not _is_installed(path) and not folders.isdisjoint(path.parents):
                yield path


def _is_installed(path: Path) -> bool:
    """Its neighbours are then libraries, which each node has for itself."""
    return any(part.endswith("-packages") for part in path.parts) or path.is_relative_to(Path(os.__file__).parent)
