"""The first call for a key: takes the stored winner, or tunes and publishes one, or falls back to an untuned config."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.runtime.autotuner import Autotuner

from warptune.errors import InvalidInput, WarptuneError
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import Device, Problem, Trial
from warptune.runtime.autotuning.cache import CacheEntry, kernel_name, problem_of
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.compile import fits
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import Nameless, tensor_of
from warptune.runtime.autotuning.timing import Timed
from warptune.runtime.autotuning.tune import IfNoWinner, Outcome, tune
from warptune.runtime.autotuning.zeros import Zeros, recall, remember, unproven_zeros
from warptune.runtime.lookup.sources import log
from warptune.runtime.recording.capture import record

# Threads that tuned together would spoil each other's times, and share `tuner.nargs`.
_one_at_a_time = threading.RLock()


def choose(call: KernelCall, key: tuple[Any, ...]) -> Any:
    tuner = call.tuner
    with _one_at_a_time:
        if (config := recall(tuner, key, call.arguments)) is not None:
            return config
        allow_none_in_hooks(tuner)
        tuner.nargs = call.positional
        try:
            return _choose(call, key)
        finally:
            tuner.nargs = None


def allow_none_in_hooks(tuner: Any) -> None:
    """The hooks that Triton makes of `reset_to_zero` and `restore_value` take plain tensors only."""
    if names := [*tuner.reset_to_zero, *tuner.restore_value]:
        for attribute in ("pre_hook", "post_hook"):
            if getattr(hook := getattr(tuner, attribute), "__module__", None) == Autotuner.__module__:
                setattr(tuner, attribute, partial(_with_plain_tensors, hook, names))


def _with_plain_tensors(hook: Callable[..., object], names: list[str], named: dict[str, Any], **options: Any) -> None:
    tensors = {name: tensor_of(named.get(name)) for name in names}
    hook(named | {name: torch.empty(0) if each is None else each for name, each in tensors.items()}, **options)


def _choose(call: KernelCall, key: tuple[Any, ...]) -> Any:
    candidates = Candidates.of(call.tuner, call.kwargs)
    configs = candidates.configs
    if conflicts := call.kwargs.keys() & candidates.parameters:
        raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}. The configs set them already.")
    if call.kwargs.get("warmup") or any(t.untyped_storage().device.type == "meta" for t in call.tensors.values()):
        return configs[0]  # Nothing will run.
    on_gpu = not knobs.runtime.interpret
    if on_gpu and not torch.cuda.is_available():
        raise WarptuneError("torch finds no GPU. To tune on the CPU, set TRITON_INTERPRET=1 before Python starts.")
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    folder = os.environ.get("WARPTUNE_RECORD")
    is_final = record(Path(folder), call, candidates, capturing) if folder else True
    zeros: Zeros = ()
    if len(configs) == 1 and not call.reference:
        config = configs[0]
    else:
        entry = _cache_entry(call, candidates, on_gpu)
        if (stored := _stored(call, entry)) is not None:
            (config, _), zeros = stored
            _report(call, key, f"found {config}")
            _tell_listener(call, key, config, _as_timings(stored[:1]), None)
        elif _never_tunes():
            config = _without_timing(call, key, configs, entry)
        elif capturing:
            return _untuned(call, configs, "nothing can be timed while a CUDA graph is captured. Call it once before")
        else:
            config, is_final = _tune(call, key, candidates, entry, on_gpu)
            zeros = unproven_zeros(call)
    if is_final:  # A recording also wants a later call in which those are no longer zero.
        remember(call.tuner, key, config, unproven_zeros(call) if folder else zeros)
    # Triton does this after tuning. A first call must do the same whoever tuned, but a graph must not replay it.
    if not capturing:
        call.tuner.pre_hook(call.for_hooks(config), reset_only=True)
    return config


def _device(on_gpu: bool) -> Device:
    return gpu_device(torch.cuda.current_device()) if on_gpu else INTERPRETER_DEVICE


def _cache_entry(call: KernelCall, candidates: Candidates, on_gpu: bool) -> CacheEntry | None:
    try:
        return CacheEntry(call, candidates, _device(on_gpu))
    except Nameless as reason:
        _warn_once(f"{kernel_name(call)} is tuned in each process: {reason}")
        return None


def _stored(call: KernelCall, entry: CacheEntry | None) -> tuple[Timed, Zeros] | None:
    winner = entry.winner() if entry else None
    # Arguments outside the key can change what a config needs.
    return winner if winner and fits(call, winner[0].config) else None


def _never_tunes() -> bool:
    if (mode := os.environ.get("WARPTUNE_AUTOTUNE", "")).strip().lower() not in ("", "never"):
        raise InvalidInput(f"WARPTUNE_AUTOTUNE must be `never` or unset, not {mode!r}", "WARPTUNE_AUTOTUNE")
    return bool(mode.strip())


def _without_timing(call: KernelCall, key: tuple[Any, ...], configs: Sequence[Any], entry: CacheEntry | None) -> Any:
    config = next((config for config in (entry.nearest() if entry else ()) if fits(call, config)), None)
    if config is None and (shipped := getattr(call.tuner, "warptune_shipped", None)):
        config = shipped(call.tuner, configs, call.kwargs)
    if config is None and os.environ.get("WARPTUNE_RECORD"):
        return _first_that_fits(call, configs)
    if config is None:
        return _untuned(call, configs, "WARPTUNE_AUTOTUNE is never, and no winner is stored for a key like this one")
    _report(call, key, f"took the nearest key's {config}")
    return config


def _search(
    call: KernelCall, candidates: Candidates, on_gpu: bool, earlier: Outcome | None, if_no_winner: IfNoWinner
) -> Outcome | None:
    # These load most of the tuner, which a list does not need.
    from warptune.runtime.autotuning.history import add_to_history, history_for
    from warptune.runtime.autotuning.search import SpaceSearch

    if earlier:  # No new search until the data can tell its configs apart.
        with suppress(WarptuneError):
            outcome = tune(call, earlier.passed, on_gpu, earlier)
            if outcome is None or not (outcome.is_final or outcome.wrong):  # They are no fair sample for a vote.
                return outcome
    problem: Problem = {}
    with suppress(Nameless):
        problem = problem_of(call)
    device = _device(on_gpu)
    history = history_for(call.tuner, kernel_name(call), problem, device)
    search = partial(SpaceSearch, candidates=candidates, device=device, history=history)
    outcome = tune(call, (), on_gpu, search=search, if_no_winner=if_no_winner)
    if outcome and not outcome.doubt:
        add_to_history(call.tuner, problem, device, outcome.tried.values())
    return outcome


def _tune(
    call: KernelCall, key: tuple[Any, ...], candidates: Candidates, entry: CacheEntry | None, on_gpu: bool
) -> tuple[Any, bool]:
    """The config for this call, and whether it is the one for later calls too."""
    started, name, configs = time.monotonic(), kernel_name(call), candidates.configs
    in_doubt: dict[tuple[Any, ...], Outcome] = vars(call.tuner).setdefault("warptune_in_doubt", {})

    def store_trials(reason: str, tried: dict[Any, Trial]) -> None:
        if entry:
            entry.publish_failure(reason, tried, time.monotonic() - started)

    try:
        if candidates.space:
            outcome = _search(call, candidates, on_gpu, in_doubt.get(key), store_trials)
        else:
            outcome = tune(call, configs, on_gpu, in_doubt.get(key), if_no_winner=store_trials)
    except torch.OutOfMemoryError:
        if call.reference:
            raise
        return _untuned(call, configs, "the GPU has no room for copies of its arguments"), True
    if outcome is None:
        return _first_that_fits(call, configs), False
    config = outcome.ranked[0].config
    if not outcome.is_final and key in in_doubt:
        return config, False
    in_doubt.pop(key, None)
    if outcome.wrong:
        message = "%s: dropped %d of %d configs for their outputs. With %s: %s"
        log.warning(message, name, len(outcome.wrong), len(outcome.tried), *next(iter(outcome.wrong.items())))
    if outcome.doubt:
        store_trials(f"no config could be verified: {outcome.doubt}", outcome.tried)
    if not outcome.is_final:
        in_doubt[key] = outcome
        log.warning("%s: %s. Nothing is stored, and each call is checked until one can tell", name, outcome.doubt)
    elif outcome.doubt:
        log.warning("%s: %s. The fastest is used, and not stored", name, outcome.doubt)
    elif entry:
        entry.publish(outcome, time.monotonic() - started)
        # Another process's search may have won with a config that this one never tried.
        if (shared := _stored(call, entry)) and (
            shared[0].config in outcome.passed or shared[0].config not in outcome.tried
        ):
            config = shared[0].config
    call.tuner.bench_time = seconds = time.monotonic() - started
    call.tuner.configs_timings = _as_timings(outcome.ranked)
    _report(call, key, f"timed {len(outcome.passed)} of {len(configs)} configs in {seconds:.2f} s, and chose {config}")
    _tell_listener(call, key, config, call.tuner.configs_timings, seconds)
    return config, outcome.is_final


def _as_timings(ranked: Sequence[Timed]) -> dict[Any, list[float]]:
    """Triton's form: three quantiles, in milliseconds."""
    return {timed.config: [timed.time_us / 1e3] * 3 for timed in ranked}


def _tell_listener(
    call: KernelCall, key: tuple[Any, ...], config: Any, timings: dict[Any, list[float]], seconds: float | None
) -> None:
    if (listener := getattr(knobs.autotuning, "listener", None)) is not None:  # since Triton 3.8
        kernel = call.tuner.fn
        while kernel.fn is not call.tuner.base_fn:
            kernel = kernel.fn
        is_hit = seconds is None
        listener(fn=kernel, key=key, best_config=config, configs_timings=timings, duration=seconds, cache_hit=is_hit)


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
