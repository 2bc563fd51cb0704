"""Runs as each Python under `warptune run` starts, and waits for Triton's autotuner to be imported.

That Python may be an old one, or lack warptune. So this imports little, and nothing of ours until a kernel is called.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Watcher:
    """A finder that lets the others find the autotuner, and changes it once it has loaded."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "triton.runtime.autotuner" or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _take_over(module.Autotuner)


def _take_over(autotuner: Any) -> None:
    """The class itself is changed, which reaches its subclasses and every name that it was imported under."""
    tritons_run = autotuner.run
    chosen: Any = None

    # It stays in place, because libraries wrap it in turn.
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        if chosen is None:
            chosen = _our_run() or tritons_run
        return chosen(self, *args, **kwargs)

    autotuner.run = run


def _our_run() -> Any:
    try:
        from warptune.runtime.autotuning.decorator import run
    except ImportError as error:
        sys.stderr.write(f"warptune run: Triton tunes by itself in {sys.executable}: {error}\n")
        return None
    return run


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first of that name."""
    from importlib.machinery import PathFinder

    # By name, as a `warptune run` of another installation may have started this one.
    ours = os.path.join("cli", "_startup")
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if not path.endswith(ours)])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_hidden_sitecustomize()
