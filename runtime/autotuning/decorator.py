"""`autotune`, and the `run` that takes the place of Triton's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from triton.runtime.autotuner import Autotuner

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.first_call import choose
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.lookup.sources import log
from warptune.tuner.measure.verify import tolerance_fault

Reference = Callable[[dict[str, Any]], Mapping[str, torch.Tensor]]


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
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
    reference: Reference | None = None,
    tolerance: Tolerance | float | None = None,
) -> Callable[[Any], Any]:
    """`triton.autotune`, with its winners kept by the service or the local database.

    `reference` takes the kernel's arguments as a dict, and returns what its outputs should hold, by argument name.
    Without one, the candidates are checked against each other. `tolerance` is the error allowed in either check.
    """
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
        for option, given in {"reset_to_zero": reset_to_zero, "restore_value": restore_value}.items():
            if unknown := [name for name in given or () if name not in names]:
                raise InvalidInput(f"{option}: {unknown_name('argument', unknown[0], names)}", option)
        hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
        timing = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph, "do_bench": do_bench}
        tuner = SharingAutotuner(
            function, names, configs, key, reset_to_zero, restore_value, cache_results=cache_results, **hooks, **timing
        )
        tuner.warptune_checks = {"reference": reference, "tolerance": tolerance}
        return tuner

    return decorate


def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launches with the best config. `tuner` is any `Autotuner`: `warptune run` gives this method to them all."""
    # After a graph break `torch.compile` traces whatever runs. Where it gives up on this function, it tries the next.
    if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback():
        return torch.compiler.disable(run)(tuner, *args, **kwargs)  # type: ignore[no-untyped-call]
    if len(tuner.configs) > 1:
        # The key is Triton's own, because subclasses read and fill `cache`.
        named = dict(zip(tuner.arg_names, args, strict=False))
        named.update({name: value for name, value in kwargs.items() if name in tuner.arg_names})
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        key = (*[named[name] for name in tuner.keys if name in named], *dtypes)
        config = tuner.cache.get(key)
        if config is None:
            config = choose(KernelCall(tuner, args, kwargs, **getattr(tuner, "warptune_checks", {})), key)
    else:
        config = tuner.configs[0]
    tuner.best_config = config
    options = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **options})
    return tuner.fn.run(*args, **kwargs, **options)


class SharingAutotuner(Autotuner):  # type: ignore[misc]
    """It stays an `Autotuner`, which is what `torch.compile` and other tools look for."""

    run = run
