"""The kernel code that is installed on a machine, and so may differ between the service and a node."""

import hashlib
import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from warptune.service.kernel_files import files_at, places_of

_PACKAGE = "warptune.kernels"  # Also the entry points' group. Importing it would import torch.


def installed_code() -> dict[str, str]:
    """A digest for the built-in kernels, and one for each entry point's package."""
    spec = find_spec(_PACKAGE)
    built_in = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    others = {f"the entry point {each.name}": places_of(each.module) for each in entry_points(group=_PACKAGE)}
    return {name: _digest(places) for name, places in {"the built-in kernels": built_in, **others}.items()}


def differences(theirs: dict[str, str], ours: dict[str, str]) -> list[str]:
    return [
        f"other code for {name}" if name in theirs else f"lacks {name}"
        for name, digest in ours.items()
        if theirs.get(name) != digest
    ]


def _digest(places: list[Path]) -> str:
    digest = hashlib.sha256()
    for place in places:
        for file in files_at(place):
            if file.suffix == ".py":
                digest.update(os.fsencode(file.relative_to(place)) + b"\0" + file.read_bytes())
    return digest.hexdigest()
