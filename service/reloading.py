"""`serve --reload`: a catalog that follows edits to the files that `--kernels` names."""

import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from warptune.errors import InvalidInput
from warptune.records import JobRequest
from warptune.service.kernel_files import editable_files
from warptune.service.operations.catalog import Catalog

log = logging.getLogger(__name__)

_POLL_S = 0.5
# A file's inode, size and time of change. None for one that is missing, or that may have changed since it was read.
_Stamp = tuple[int, int, int] | None


class ReloadingCatalog(Catalog):
    """While the files have an error, the code that was last loaded stays, and new jobs for it are refused."""

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__(sources)
        # Workers start after this, and read the files for themselves.
        self._made_at = time.time_ns()
        self._refreshing = threading.Lock()
        self._stamps: dict[Path, _Stamp] | None = None
        self._fault: str | None = None

    def refresh(self, *, retry: bool = False) -> None:
        """With `retry`, files that failed are tried again even if unchanged: a module they lacked may have come."""
        with self._refreshing:
            self.load()
            if self._stamps is None:
                self._stamps = self._with_new_files({}, self._made_at)
            began, stamps = time.time_ns(), {path: _stamp(path) for path in self._stamps}
            if stamps != self._stamps or (retry and self._fault):
                self._reload(stamps)
                self._stamps = self._with_new_files(stamps, began)

    def refresh_for(self, request: JobRequest) -> None:
        self.refresh(retry=True)
        if self._fault and not self.load().is_built_in(request.kernel, request.problems):
            raise InvalidInput(f"{self._fault}. Save a fix, and ask again.", "kernel")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Jobs check for themselves. This is so that lookups follow too, and workers restart before they are needed."""
        stopping = threading.Event()

        def watch() -> None:
            while not stopping.wait(_POLL_S):
                try:
                    self.refresh()
                except Exception:
                    log.exception("the kernels' files could not be checked")

        self.refresh()
        log.info("watching %s for edits", ", ".join(sorted(path.name for path in self._stamps or ())))
        threading.Thread(target=watch, name="reloader", daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def _reload(self, files: Iterable[Path]) -> None:
        from warptune.kernels.core.registry import Registry

        with self._loading:
            # With none in place, other threads wait rather than see modules that are half loaded.
            registry, self._registry = self._registry, None
            try:
                with _unloaded(set(files)):
                    registry = Registry(self._sources)
            except InvalidInput as error:
                if str(error) != self._fault:
                    log.error("%s; the code that was loaded before stays", error)
                self._fault = str(error)
                return
            finally:
                self._registry = registry
            self._fault, self._descriptions = None, {}
            self.generation += 1
        log.info("reloaded the kernels")

    def _with_new_files(self, known: dict[Path, _Stamp], read_after: int) -> dict[Path, _Stamp]:
        found = {path: _stamp(path) for path in editable_files(self._sources) if path not in known}
        return known | {path: stamp if stamp and stamp[2] < read_after else None for path, stamp in found.items()}


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


@contextmanager
def _unloaded(files: set[Path]) -> Iterator[None]:
    """Python forgets these files' modules and their epilogues. If the block fails, it gets them back."""
    from warptune.kernels.core.epilogue import REGISTERED, forget_unloaded

    for file in files:
        # Bytecode passes for current after an edit that keeps the file's size within the same second.
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(str(file)))
    importlib.invalidate_caches()
    epilogues, modules = dict(REGISTERED), {name: sys.modules.pop(name) for name in _modules_of(files)}
    forget_unloaded()
    try:
        yield
    except BaseException:
        for name in _modules_of(files):
            del sys.modules[name]
        forget_unloaded()
        sys.modules.update(modules)
        REGISTERED.update(epilogues)
        raise


def _modules_of(files: set[Path]) -> set[str]:
    """With the packages above them that have no file of their own, since those hold their modules as attributes."""
    loaded = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    names = {name for name, file in loaded.items() if isinstance(file, str) and Path(os.path.normpath(file)) in files}
    names -= {"__main__", "__mp_main__"}
    above = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    return names | {name for name in above if loaded.get(name, "") is None}
