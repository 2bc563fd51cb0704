"""The first call for a key: takes the stored winner, or tunes and publishes one, or falls back to an untuned config."""

import threading
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from triton import knobs

from warptune.kernels.core.launching import gpu_device
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.runtime.autotuning.cache import CacheEntry, Nameless, kernel_name
from warptune.runtime.autotuning.compile import fits
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.tune import tune
from warptune.runtime.lookup.sources import log

# Threads that tuned together would spoil each other's times, and share `tuner.nargs`.
_one_at_a_time = threading.RLock()


def choose(call: KernelCall, key: tuple[Any, ...]) -> Any:
    tuner = call.tuner
    with _one_at_a_time:
        if key in tuner.cache:
            return tuner.cache[key]
        tuner.nargs = call.positional
        try:
            return _choose(call, key)
        finally:
            tuner.nargs = None


def _choose(call: KernelCall, key: tuple[Any, ...]) -> Any:
    configs = list(call.tuner.prune_configs(call.kwargs)) or call.tuner.configs[:1]
    if conflicts := call.kwargs.keys() & {name for config in configs for name in config.kwargs}:
        raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}. The configs set them already.")
    if call.kwargs.get("warmup") or any(t.untyped_storage().device.type == "meta" for t in call.tensors.values()):
        return configs[0]  # Nothing will run.
    on_gpu = not knobs.runtime.interpret
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    if len(configs) == 1 and not call.reference:
        config = configs[0]
    else:
        entry = _cache_entry(call, configs, on_gpu)
        if (config := _stored(call, entry)) is not None:
            _report(call, key, f"found {config}")
        elif capturing:
            return _untuned(call, configs, "nothing can be timed while a CUDA graph is captured. Call it once before")
        elif (config := _tune(call, key, configs, entry, on_gpu)) is None:
            return _first_that_fits(call, configs)
    call.tuner.cache[key] = config
    # Triton does this after tuning. A first call must do the same whoever tuned, but a graph must not replay it.
    if not capturing:
        call.tuner.pre_hook(call.for_hooks(config), reset_only=True)
    return config


def _cache_entry(call: KernelCall, configs: Sequence[Any], on_gpu: bool) -> CacheEntry | None:
    try:
        return CacheEntry(call, configs, gpu_device(torch.cuda.current_device()) if on_gpu else INTERPRETER_DEVICE)
    except Nameless as reason:
        _warn_once(f"{kernel_name(call)} is tuned in each process: {reason}")
        return None


def _stored(call: KernelCall, entry: CacheEntry | None) -> Any:
    config = entry and entry.winner()
    # Arguments outside the key can change what a config needs.
    return config if config is not None and fits(call, config) else None


def _tune(
    call: KernelCall, key: tuple[Any, ...], configs: Sequence[Any], entry: CacheEntry | None, on_gpu: bool
) -> Any:
    started, name = time.monotonic(), kernel_name(call)
    try:
        outcome = tune(call, configs, on_gpu)
    except torch.OutOfMemoryError:
        if call.reference:
            raise
        return _untuned(call, configs, "the GPU has no room for copies of its arguments")
    if outcome is None:
        return None
    passed, wrong, doubt = outcome.verdict
    config = outcome.ranked[0].config
    if wrong:
        log.warning(
            "%s: dropped %d of %d configs for their outputs. With %s: %s", name, len(wrong), len(configs), *wrong[0]
        )
    if doubt:
        log.warning("%s: %s. The fastest is used, and not stored", name, doubt)
    elif entry:
        entry.publish(outcome)
        if (shared := entry.winner()) is not None and shared in passed:
            config = shared
    call.tuner.bench_time = seconds = time.monotonic() - started
    call.tuner.configs_timings = {timed.config: [timed.time_us / 1e3] * 3 for timed in outcome.ranked}
    _report(call, key, f"timed {len(passed)} of {len(configs)} configs in {seconds:.2f} s, and chose {config}")
    return config


def _untuned(call: KernelCall, configs: Sequence[Any], why: str) -> Any:
    _warn_once(f"{kernel_name(call)} runs untuned, with its first config that fits: {why}")
    return _first_that_fits(call, configs)


def _first_that_fits(call: KernelCall, configs: Sequence[Any]) -> Any:
    return next((config for config in configs if fits(call, config)), configs[0])


def _report(call: KernelCall, key: tuple[Any, ...], what: str) -> None:
    line = f"{kernel_name(call)} {key}: {what}"
    log.info("%s", line)
    if knobs.autotuning.print:
        print(f"warptune: {line}", flush=True)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
