"""`autotune`, and the `run` that takes the place of Triton's."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.cache import kernel_name
from warptune.runtime.autotuning.first_call import choose
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import LAUNCH_OPTIONS, ConfigSpace
from warptune.runtime.autotuning.zeros import recall
from warptune.runtime.dynamo import is_under_dynamo
from warptune.runtime.lookup.sources import log
from warptune.tuner.measure.verify import tolerance_fault

Reference = Callable[[dict[str, Any]], Mapping[str, torch.Tensor]]

_MOST_VALUES = 1_000
# A back end's own options go among a config's values.
_OPTIONS = {*LAUNCH_OPTIONS, "enable_fp_fusion", "waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint"}


def autotune(
    configs: Sequence[Any] | None = None,
    key: Sequence[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    reference: Reference | None = None,
    tolerance: Tolerance | float | None = None,
    scratch: Sequence[str] = (),
) -> Callable[[Any], Any]:
    """`triton.autotune`, with its winners kept by the service or the local database.

    `space` takes the place of `configs`, with the values of each parameter and launch option. Each key's search gets
    `trials` or `seconds`, or else stops by itself.

    `reference` takes the kernel's arguments as a dict, and returns what its outputs should hold, by argument name.
    Without one, the candidates are checked against each other. `tolerance` is the error allowed in either check.
    `scratch` names the arguments whose contents may depend on the config.
    """
    _check_configs(configs)
    if key is None:
        raise InvalidInput("key must list the arguments whose values are tuned for, such as ['n']", "key")
    whole = _checked_space(configs, space, trials, seconds)
    if isinstance(scratch, str):
        raise InvalidInput(f"scratch must be a list of argument names, such as [{scratch!r}]", "scratch")
    if reference is not None and not callable(reference):
        raise InvalidInput(f"reference must be a function, not a {type(reference).__name__}", "reference")
    if tolerance is not None and (fault := tolerance_fault(tolerance)):
        raise InvalidInput(fault, "tolerance")

    def decorate(function: Any) -> Any:
        if not hasattr(function, "arg_names"):
            raise InvalidInput("@autotune goes above @triton.jit")
        names = function.arg_names
        if ignored := [name for name in key if name not in names]:  # Triton passes over these in silence.
            log.warning("%s: key: %s", function, unknown_name("argument", ignored[0], names))
        for option, given in {
            "reset_to_zero": reset_to_zero,
            "restore_value": restore_value,
            "scratch": scratch,
        }.items():
            if unknown := [name for name in given or () if name not in names]:
                raise InvalidInput(f"{option}: {unknown_name('argument', unknown[0], names)}", option)
        if unknown := [name for name in space or () if name not in {*names, *_OPTIONS}]:
            raise InvalidInput(f"space: {unknown_name('parameter', unknown[0], [*names, *LAUNCH_OPTIONS])}", "space")
        hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
        timing = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph, "do_bench": do_bench}
        listed = whole.sample(whole) if whole else configs  # for `torch.compile` and others that read `configs`
        tuner = SharingAutotuner(
            function, names, listed, key, reset_to_zero, restore_value, cache_results=cache_results, **hooks, **timing
        )
        tuner.warptune_checks = {"reference": reference, "tolerance": tolerance, "scratch": tuple(scratch or ())}
        tuner.warptune_space = whole
        return tuner

    return decorate


def _check_configs(configs: Any) -> None:
    if isinstance(configs, Mapping) or any(isinstance(config, Mapping) for config in configs or ()):
        example = "[triton.Config({'BLOCK': 64}), triton.Config({'BLOCK': 128})]"
        raise InvalidInput(
            f"configs must be a list of triton.Config, such as {example}. A dict goes in space=", "configs"
        )


def _checked_space(configs: Any, space: Any, trials: Any, seconds: Any) -> ConfigSpace | None:
    if space is None:
        if trials is not None or seconds is not None:
            raise InvalidInput("trials and seconds are for a space. Every config of a list is tried", "space")
        if configs is None:
            raise InvalidInput("autotune needs configs or a space", "configs")
        return None
    if configs is not None:
        raise InvalidInput("give configs or a space, not both", "space")
    if not isinstance(space, Mapping) or not space:
        raise InvalidInput("space must be a dict of each parameter's values, such as {'BLOCK': [64, 128]}", "space")
    if trials is not None and not (type(trials) is int and 0 < trials <= 100_000):
        raise InvalidInput(f"trials must be a whole number from 1 to 100,000, not {trials!r}", "trials")
    if seconds is not None and not (type(seconds) in (int, float) and 0 < seconds <= 7 * 86_400):
        raise InvalidInput(f"seconds must be a positive number, up to a week's, not {seconds!r}", "seconds")
    for name, values in space.items():
        if isinstance(values, list | tuple | range) and not 0 < len(values) <= _MOST_VALUES:
            raise InvalidInput(f"space: {name} must have 1 to {_MOST_VALUES:,} values, not {len(values):,}", "space")
        if isinstance(values, Iterable) and not isinstance(values, list | tuple | range | str | tl.constexpr):
            raise InvalidInput(f"space: the values of {name} must be a list, not a {type(values).__name__}", "space")
    whole = ConfigSpace(space, trials, seconds)
    if math.prod(map(len, whole.values.values())) > sys.maxsize:
        raise InvalidInput(f"space may have at most {sys.maxsize:.0e} configs", "space")
    return whole


def _adopt(tuner: Any) -> None:
    """An exported module's tuner becomes a plain one, so that a library which ships winners can be tuned again."""
    tuner.__class__ = Autotuner
    if (space := tuner.warptune_space) and not isinstance(space, ConfigSpace):
        tuner.warptune_space = ConfigSpace(space.values, space.trials, space.seconds)


def _call_of(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    """With the scratch arguments that `warptune run --scratch` names."""
    _check_configs(tuner.configs)
    if hasattr(tuner, "warptune_shipped"):
        _adopt(tuner)
    call = KernelCall(tuner, args, kwargs, **getattr(tuner, "warptune_checks", {}))
    stored_name = kernel_name(call)
    for entry in os.environ.get("WARPTUNE_SCRATCH", "").split():
        kernel, _, name = entry.rpartition(":")
        if stored_name == kernel or stored_name.endswith((f".{kernel}", f":{kernel}")):
            if name not in tuner.arg_names:
                raise InvalidInput(f"--scratch {entry}: {unknown_name('argument', name, tuner.arg_names)}", "scratch")
            call.scratch = tuple({*call.scratch, name})
    return call


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launches with the best config. `tuner` is any `Autotuner`: `warptune run` gives this method to them all."""
    if is_under_dynamo():
        return torch.compiler.disable(run)(tuner, *args, **kwargs)  # type: ignore[no-untyped-call]
    positional = dict(zip(tuner.arg_names, args, strict=False))
    if len(tuner.configs) > 1 or isinstance(tuner.configs, dict):
        # The key is Triton's own, because subclasses read and fill `cache`.
        named = positional | {name: value for name, value in kwargs.items() if name in tuner.arg_names}
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        key = (*[named[name] for name in tuner.keys if name in named], *dtypes)
        config = recall(tuner, key, named)
        if config is None:
            config = choose(_call_of(tuner, args, kwargs), key)
    else:
        config = tuner.configs[0]
    tuner.best_config = config
    options = config.all_kwargs()
    # Hooks and grids may read `nargs`. Another thread may be tuning with its own.
    if getattr(tuner, "nargs", None) is None:
        tuner.nargs = positional
    try:
        if config.pre_hook is not None:
            config.pre_hook({**positional, **kwargs, **options})
        return tuner.fn.run(*args, **kwargs, **options)
    finally:
        if tuner.nargs is positional:
            tuner.nargs = None


class SharingAutotuner(Autotuner):  # type: ignore[misc]
    """It stays an `Autotuner`, which is what `torch.compile` and other tools look for."""

    run = run
