"""Finds kernels: the built-in ones, entry points, and the files and modules that the operator names."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from pydantic import BaseModel

from warptune.errors import InvalidInput, NotFound, WarptuneError, unknown_name
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.attention_backward.kernel import AttentionBackward
from warptune.kernels.common.activations import BUILT_IN as BUILT_IN_EPILOGUES
from warptune.kernels.core.epilogue import REGISTERED, Epilogue, forget_unloaded
from warptune.kernels.core.faults import summary
from warptune.kernels.core.fingerprint import code_digest, read_sources, source_digest
from warptune.kernels.core.kernel import NAME_PATTERN, NAME_RULE, Kernel
from warptune.kernels.core.modules import hold_texts, is_installed
from warptune.kernels.core.problems import is_scalar_field
from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.moe import FusedMoe
from warptune.kernels.matmul import Matmul
from warptune.kernels.rotary.kernel import Rotary
from warptune.kernels.rowwise.backward.kernel import RmsNormBackward
from warptune.kernels.rowwise.kernel import Quantise, RmsNorm
from warptune.kernels.scaled.kernel import GroupedMatmul, ScaledMatmul

ENTRY_POINT_GROUP = "warptune.kernels"
_BUILT_IN: tuple[type[Kernel], ...] = (
    Matmul,
    ScaledMatmul,
    GroupedMatmul,
    Attention,
    AttentionBackward,
    Quantise,
    RmsNorm,
    RmsNormBackward,
    Rotary,
    FusedMoe,
    BlockFp8Matmul,
)
hold_texts("warptune.kernels")


class Registry:
    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._kernels: dict[str, Kernel] = {}
        self._sources: dict[str, str] = {}
        self._epilogue_sources: dict[str, str] = {}
        self._loaded_from: dict[str, ModuleType] = {}
        for built_in in _BUILT_IN:
            self._add(built_in)
        for origin in (*importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), *sources):
            name = origin if isinstance(origin, str) else f"the entry point {origin.name}"
            try:
                self._load(origin)
            except (Exception, SystemExit) as error:
                forget_unloaded()
                reason = str(error) if isinstance(error, WarptuneError) else summary(error)
                raise InvalidInput(f"cannot load kernels from {name}: {reason}", "kernels") from error
        for kernel in self:
            if type(kernel) not in _BUILT_IN:
                read_sources(kernel, self._loaded_from.get(kernel.name))
        for name, epilogue in REGISTERED.items():
            if name not in BUILT_IN_EPILOGUES:
                source_digest(self._kernels[Matmul.name], type(epilogue))
                code_digest(self._kernels[Matmul.name], (epilogue.function,))

    def get(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise NotFound(unknown_name("kernel", name, self._kernels), "kernel")
        return self._kernels[name]

    def adopt(self, kernel_class: type[Kernel]) -> Kernel:
        """For a class that a program defines. One that is defined again, as in a notebook, replaces the old."""
        taken = type(self._kernels.get(kernel_class.name))
        if taken is not kernel_class:
            if (taken.__module__, taken.__qualname__) == (kernel_class.__module__, kernel_class.__qualname__):
                del self._kernels[kernel_class.name]
            self._add(kernel_class)
            read_sources(self._kernels[kernel_class.name], sys.modules.get(kernel_class.__module__))
        return self._kernels[kernel_class.name]

    def source_of(self, name: str) -> str | None:
        """What to give `--kernels`, in any folder, to load this kernel. None for one that is always found."""
        return self._sources.get(name)

    def sources_for(self, name: str, problem: BaseModel) -> list[str]:
        """All that `--kernels` needs for this problem: the kernel's source, and that of the epilogue that it names."""
        needed = self.source_of(name), self._epilogue_sources.get(getattr(problem, "epilogue", ""))
        return [source for source in dict.fromkeys(needed) if source]

    def is_built_in(self, name: str, problems: Iterable[Mapping[str, object]]) -> bool:
        """Whether these problems of this kernel need nothing from `--kernels`."""
        epilogues = {str(problem.get("epilogue", "none")).lower() for problem in problems}
        return name in self._kernels and name not in self._sources and epilogues <= BUILT_IN_EPILOGUES

    def code_of(self, name: str, problems: Iterable[Mapping[str, object]], *, built_in: bool = True) -> dict[str, str]:
        """A digest of each piece of source that these problems run: the kernel's, and their epilogues'."""
        kernel = self.get(name)
        named = {str(problem.get("epilogue")).lower() for problem in problems} - BUILT_IN_EPILOGUES
        code = {f"the kernel {name}": source_digest(kernel)} if built_in or type(kernel) not in _BUILT_IN else {}
        for title, epilogue in REGISTERED.items():
            if title.lower() in named:
                code[f"the epilogue {title}"] = source_digest(kernel, type(epilogue))
        return code

    def check_code(self, name: str, problems: Iterable[Mapping[str, object]], meant: Mapping[str, str]) -> None:
        """Raises unless this process has the source that a job's sender had. `meant` is the sender's `code_of`."""
        if not meant:
            return
        ours = self.code_of(name, problems, built_in=f"the kernel {name}" in meant)
        if other := [part for part, digest in ours.items() if meant.get(part, digest) != digest]:
            raise InvalidInput(
                f"the service that runs this job has other code for {' and '.join(other)} than the job's sender. "
                "Restart it with the same code, or start it with --reload.",
                "code",
            )

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self._kernels.values())

    def _load(self, origin: str | importlib.metadata.EntryPoint) -> None:
        source = str(file_of(origin) or origin) if isinstance(origin, str) else None
        loaded = _imported(origin) if isinstance(origin, str) else origin.load()
        module = loaded if isinstance(origin, str) else sys.modules[origin.module]
        for found in _classes_in(loaded):
            if issubclass(found, Kernel):
                self._add(found, source)
                if found.name not in self._loaded_from or found.__module__ == module.__name__:
                    self._loaded_from[found.name] = module
            elif source is not None:  # an epilogue has registered itself
                self._epilogue_sources.setdefault(found.name, source)

    def _add(self, kernel_class: type[Kernel], source: str | None = None) -> None:
        _check(kernel_class)
        taken = self._kernels.get(kernel_class.name)
        if taken is None:
            self._kernels[kernel_class.name] = kernel = kernel_class()
            if source is not None:
                self._sources[kernel.name] = source
        elif type(taken) is not kernel_class:
            raise InvalidInput(f"the name {kernel_class.name!r} is taken by {type(taken).__qualname__}")


class _FromSource(SourceFileLoader):
    """Python's bytecode cache passes for current after an edit that keeps a file's size within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def file_of(source: str) -> Path | None:
    """None for a module's name."""
    return Path(source).expanduser().resolve() if source.endswith(".py") or "/" in source else None


def _imported(source: str) -> ModuleType:
    if (path := file_of(source)) is None:
        if "" not in sys.path:
            sys.path.append("")
        return importlib.import_module(source)
    if not path.is_file():
        raise InvalidInput("there is no such file")
    # The file may import its neighbours, as it could if run as a script. They come last, so they shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    if not is_installed(path):
        loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_FromSource, [".py"])
        sys.path_importer_cache[str(path.parent)] = FileFinder(str(path.parent), *loaders)
    name = _module_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, loader=_FromSource(name, str(path)))
        if spec is None or spec.loader is None or path.suffix != ".py":
            raise InvalidInput("it is no Python file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """The file's own name if that imports this very file, so that a neighbour's import of it loads no second copy."""
    if path.stem.isidentifier():
        spec = importlib.util.find_spec(path.stem)
        if spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path:
            return path.stem
    return f"kernels_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _classes_in(loaded: object) -> list[type[Kernel] | type[Epilogue]]:
    """The named kernels and epilogues in a module. A class with no name is a base for others."""
    members = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
    classes = [member for member in members if isinstance(member, type) and issubclass(member, Kernel | Epilogue)]
    named = [found for found in classes if "name" in vars(found)]
    if not named:
        raise InvalidInput("it has no subclass of warptune.kernels.Kernel or Epilogue with a `name`")
    return named


def _check(kernel_class: type[Kernel]) -> None:
    title = kernel_class.__qualname__
    if not isinstance(kernel_class.name, str) or not re.fullmatch(NAME_PATTERN, kernel_class.name):
        raise InvalidInput(f"{title}.name must be {NAME_RULE}")
    if inspect.isabstract(kernel_class):
        raise InvalidInput(f"{title} lacks {', '.join(sorted(kernel_class.__abstractmethods__))}")
    if not issubclass(kernel_class, Hashable):
        raise InvalidInput(f"{title} must be hashable: for a dataclass, pass eq=False")
    schema = getattr(kernel_class, "Problem", None)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise InvalidInput(f"{title}.Problem must be a Pydantic model")
    # Pydantic keeps annotated names that start with "_" out of the fields.
    for name in (*schema.model_fields, *inspect.get_annotations(schema)):
        if name == "device" or name.startswith("_"):
            raise InvalidInput(f"{title}.Problem cannot have the field {name!r}: lookups keep that name for themselves")
    for name, field in schema.model_fields.items():
        if not is_scalar_field(field):
            raise InvalidInput(f"{title}.Problem.{name} must be a scalar: a number, a string or a boolean")
