"""Users' kernels, packed by the service and unpacked on each node."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from warptune.errors import InvalidInput
from warptune.service.kernel_files import find_sources

LARGEST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Bundle:
    """Its paths are the service's. A node keeps them whole under one folder, so relative ones still hold."""

    sources: list[str]  # Absolute paths, and names of modules.
    module_folders: list[str]
    files: dict[str, bytes]

    @classmethod
    def pack(cls, sources: Sequence[str]) -> "Bundle":
        """The kernels must be loaded already."""
        found = find_sources(sources)
        files, size = {}, 0
        for path in found.files:
            if (size := size + path.stat().st_size) > LARGEST_BYTES:
                raise InvalidInput(
                    f"the kernels' files pass the {LARGEST_BYTES // 2**20} MiB that a node is sent, at {path}. "
                    "Move data out of their packages, or install them on each node and name them by an entry point.",
                    "kernels",
                )
            files[str(path)] = path.read_bytes()
        return cls(found.sources, [str(folder) for folder in found.module_folders], files)

    def unpack(self) -> Path:
        """Into a folder named after the contents, which the workers of a node share."""
        digest = hashlib.sha256()
        for name, content in sorted(self.files.items()):
            digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
        folder = platformdirs.user_cache_path("warptune", appauthor=False) / "kernels" / digest.hexdigest()[:16]
        if self.files and not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            temporary = tempfile.mkdtemp(dir=folder.parent)
            try:
                for name, content in self.files.items():
                    Path(temporary + name).parent.mkdir(parents=True, exist_ok=True)
                    Path(temporary + name).write_bytes(content)
                os.rename(temporary, folder)
            except OSError:
                shutil.rmtree(temporary, ignore_errors=True)
                if not folder.is_dir():  # Else another worker was quicker.
                    raise
        # The registry resolves links, and its paths must still begin with this one.
        return folder.resolve()

    def sources_in(self, folder: Path) -> list[str]:
        return [f"{folder}{source}" if source.startswith("/") else source for source in self.sources]

    def module_folders_in(self, folder: Path) -> list[str]:
        return [f"{folder}{name}" for name in self.module_folders]
