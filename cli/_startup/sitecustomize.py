"""Runs as each Python under `warptune run` starts, and waits for Triton's autotuner to be imported.

Under `warptune record` it also waits for PyTorch's modules.

That Python may be an old one, or lack warptune. So this imports little, and nothing of ours until a kernel is called.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Watcher:
    """A finder that lets the others find a module, and changes it once it has loaded."""

    def __init__(self, name: str, change: Any) -> None:
        self._name, self._change, self._searching = name, change, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._change)
        return spec


class _Loader:
    def __init__(self, loader: Any, change: Any) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change(module)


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


def _record_calls(module: Any, folder: str) -> None:
    """Of every `nn.Module`. For `torch.compile` it must be neither part of a graph nor a frame of its own."""
    import functools

    torch, stock = sys.modules["torch"], module._call_impl
    loading, loaded = _thread.RLock(), []  # type: ignore[var-annotated]

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
            return stock(*args, **kwargs)
        if not loaded:
            with loading:
                loaded[:] = loaded or [_recorder(folder)]
        return loaded[0].call(stock, args[0], args[1:], kwargs) if loaded[0] else stock(*args, **kwargs)

    module._call_impl = functools.update_wrapper(call, stock)
    sys.meta_path.insert(0, _Watcher("torch._dynamo.eval_frame", lambda frames: frames.skip_code(call.__code__)))


def _recorder(folder: str) -> Any:
    try:
        from warptune.runtime.recording.problems import Recorder
    except ImportError as error:
        sys.stderr.write(f"warptune record: no layer is recorded in {sys.executable}: {error}\n")
        return None
    return Recorder(folder)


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
    sys.meta_path.insert(0, _Watcher("triton.runtime.autotuner", lambda module: _take_over(module.Autotuner)))
    if _folder := os.environ.get("WARPTUNE_RECORD"):
        sys.meta_path.insert(0, _Watcher("torch.nn.modules.module", lambda found: _record_calls(found.Module, _folder)))
    _run_hidden_sitecustomize()
