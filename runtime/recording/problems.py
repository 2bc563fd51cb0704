"""In a program under `warptune record`: counts the problems that its modules would ask of the ops under `accelerate`.

A model has `accelerate`'s patches only while it is being called, so that what the program saves or copies has none.
They list their problems, and PyTorch's ops run.
"""

import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.jit import ScriptModule
from torch.utils.weak import WeakIdKeyDictionary

from warptune._recordings import CountedProblem, Manifest, Skipped, part_file, write_whole
from warptune.kernels.core.problems import parse_problem
from warptune.records import Problem, Scalar
from warptune.runtime.acceleration.model import kind_of
from warptune.runtime.acceleration.patch import Patch, owner_of
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.lookup.sources import log
from warptune.runtime.routing.route import LISTED, is_traced, listing

# Roughly a recent GPU's. The estimates are only compared with each other.
_FLOPS_PER_US, _BYTES_PER_US, _LAUNCH_US = 6e8, 2.5e6, 3.0
# A process that is killed loses the counts of this long, and no problem of a call that had ended.
_SAVE_EVERY_S = 1.0
# Where a fusion is left, its parts are still asked for.
_UNFUSED_PARTS = "linear", "attention", "experts", "norm", "rotary"
_COMPILED = "it runs under torch.compile. To record it, set TORCH_COMPILE_DISABLE=1"

_Key = tuple[str, tuple[tuple[str, Scalar], ...]]


class Recorder:
    """`call` stands in for `nn.Module._call_impl`."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._patches: Any = WeakIdKeyDictionary()
        # The calls that are under way in all threads, and the modules that they have reached.
        self._depth = 0
        self._reached: dict[int, tuple[nn.Module, Patch | None]] = {}
        self._seen: set[object] = set()
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)
        self.listening = ExitStack()
        self.listening.enter_context(listing(self._count))

    def _start_process(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[_Key] = Counter()
        self._skipped: list[Skipped] = []
        self._due = 0.0
        self._at_exit: object = None

    def call(self, stock: Callable[..., Any], module: nn.Module, arguments: Any, options: Any) -> Any:
        if is_traced(()) or is_fx_symbolic_tracing():  # type: ignore[no-untyped-call]
            return stock(module, *arguments, **options)
        try:
            with self._lock:
                self._depth += 1
                self._reach(module)
            return stock(module, *arguments, **options)
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self._leave()
                self._save_if_due()

    def _reach(self, module: nn.Module) -> None:
        if id(module) in self._reached:
            return
        is_left = isinstance(module, ScriptModule) or owner_of(module) or "forward" in vars(module)
        patch = None if is_left else self._patch_for(module)
        self._reached[id(module)] = module, patch
        if patch:
            patch.install()
        for child in module.children():
            # A compiled graph would have to guard on the patches.
            if child._compiled_call_impl or child is module._modules.get("_orig_mod"):
                self._skip(type(child).__name__, _COMPILED)
            elif not isinstance(child, ScriptModule):
                self._reach(child)

    def _patch_for(self, module: nn.Module) -> Patch | None:
        known: tuple[object, Patch | None] | None = self._patches.get(module)
        if known is None or known[0] is not type(module).forward:
            kind = kind_of(module)
            known = self._patches[module] = type(module).forward, kind(module) if kind else None
        return known[1]

    def _leave(self) -> None:
        for _, patch in self._reached.values():
            if patch:
                patch.uninstall()
                for part, reason in patch.calls:
                    if part in _UNFUSED_PARTS and reason not in (None, LISTED):
                        self._skip(part, str(reason))
        self._reached.clear()

    def _skip(self, part: str, reason: str) -> None:
        if self._is_new((part, reason)):
            self._skipped.append(Skipped(kernel=part, reason=reason))

    def _count(self, kernel: str, problem: Problem) -> None:
        with self._lock:
            self._counts[key := (kernel, tuple(problem.items()))] += 1
            self._is_new(key)
            # Unlike `atexit`, it also runs in a child of `multiprocessing`.
            self._at_exit = self._at_exit or Finalize(None, self.save, exitpriority=0)
            self._save_if_due()

    def _is_new(self, key: object) -> bool:
        if is_new := key not in self._seen:
            self._seen.add(key)
            self._due = min(self._due, time.monotonic())
        return is_new

    def _save_if_due(self) -> None:
        # With several threads, some call may always be under way.
        if time.monotonic() >= self._due + (_SAVE_EVERY_S if self._depth else 0):
            self.save()

    def save(self) -> None:
        """What has come since the last time, as one more part."""
        with self._lock:
            part = Manifest(skipped=self._skipped)
            for key, count in self._counts.items():
                counted = CountedProblem(problem=dict(key[1]), count=count, estimated_us=_estimated_us(key))
                part.problems.setdefault(key[0], []).append(counted)
            self._counts, self._skipped, self._due = Counter(), [], time.monotonic() + _SAVE_EVERY_S
            try:
                if part.problems or part.skipped:
                    write_whole(part_file(self._folder, uuid.uuid4().hex), part.model_dump_json().encode())
            except OSError as error:
                if self._is_new(str(error.strerror)):
                    log.warning("the recording lacks problems, as %s cannot be written: %s", self._folder, error)


@lru_cache(maxsize=4096)
def _estimated_us(key: _Key) -> float:
    kernel = registry().get(key[0])
    flops, moved = kernel.cost(parse_problem(kernel, dict(key[1]))) or (0, 0)
    return round(_LAUNCH_US + max(flops / _FLOPS_PER_US, moved / _BYTES_PER_US), 1)
