"""The files of the recorded jobs that ship with the package. The database and the tuned ops both read them here.

A job is two files: NAME.jsonl.gz has its results as `warptune export` writes them, and NAME.job.gz all else.
"""

import gzip
import importlib.util
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from warptune.errors import InvalidInput
from warptune.records import Result

_JOB, _RESULTS = ".job.gz", ".jsonl.gz"


class JobFiles(NamedTuple):
    job: Path
    results: Path

    @classmethod
    def named(cls, folder: Path, name: str) -> "JobFiles":
        return cls(folder / f"{name}{_JOB}", folder / f"{name}{_RESULTS}")

    def read_results(self) -> list[Result]:
        """They are labelled `shipped`, and so lose ties."""
        return [result.model_copy(update={"source": "shipped"}) for result in read_results(self.results)]


def shipped_jobs() -> list[JobFiles]:
    """The package's, unless `WARPTUNE_SHIPPED` names another folder or is `none`."""
    chosen = os.environ.get("WARPTUNE_SHIPPED", "")
    if chosen.lower() == "none":
        return []
    if chosen and not os.path.isdir(chosen):
        raise InvalidInput(f"WARPTUNE_SHIPPED must be a folder or 'none', not {chosen!r}", "WARPTUNE_SHIPPED")
    folder = Path(chosen) if chosen else _packages_folder()
    # Not the hidden ones: macOS leaves a ._NAME beside each file that it copies.
    names = {file.name.removesuffix(ending) for ending in (_JOB, _RESULTS) for file in folder.glob(f"[!.]*{ending}")}
    jobs = [JobFiles.named(folder, name) for name in sorted(names)]
    if missing := [file for files in jobs for file in files if not file.exists()]:
        remedy = "A recorded job is two files; results alone go to `warptune import`"
        raise InvalidInput(f"{missing[0]} is missing. {remedy}", "WARPTUNE_SHIPPED")
    return jobs


def _packages_folder() -> Path:
    kernels = importlib.util.find_spec("warptune.kernels")  # Importing it would import torch.
    return Path(str(kernels and kernels.origin)).with_name("shipped")


def packed_results(results: Iterable[Result], level: int = 9) -> bytes:
    return gzip.compress("".join(f"{result.model_dump_json()}\n" for result in results).encode(), level, mtime=0)


def read_results(file: Path) -> list[Result]:
    try:
        lines = gzip.decompress(file.read_bytes()).splitlines()
        return [Result.model_validate_json(line) for line in lines if line.strip()]
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"cannot read results from {file}: {error}") from None
    except ValidationError:
        raise InvalidInput(f"{file} has a line that is no result of `warptune export`") from None
