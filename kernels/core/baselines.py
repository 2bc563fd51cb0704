"""Which of PyTorch's calls take a problem, and other libraries' kernels as baselines."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

Baseline = Callable[[], object]

# By the output's norm. It tells a broken build or a changed interface from rounding, and no more.
_LARGEST_ERROR = 0.05


def accepted(calls: Mapping[str, Baseline]) -> dict[str, Baseline]:
    """PyTorch's rules for sizes and cards change with each release, so it is asked."""
    return {name: call for name, call in calls.items() if _runs(call)}


def _runs(call: Baseline) -> bool:
    try:
        call()
    except (RuntimeError, ValueError):
        return False
    return True


def rivals(
    modules: Mapping[str, str],
    prepare: Callable[[Any], Callable[[], torch.Tensor]],
    expected: Callable[[], torch.Tensor],
) -> dict[str, Baseline]:
    """A baseline for each name whose module is installed. `prepare` takes the module, and gives the call to time.

    The import, `prepare` and a check of the output wait for the first call. So a library that is broken or refuses the
    problem fails in the race, which notes why and goes on without it. NaN in `expected` marks what is undefined.
    """
    return {name: _rival(module, prepare, expected) for module, name in modules.items() if _is_installed(module)}


def _rival(
    module: str, prepare: Callable[[Any], Callable[[], torch.Tensor]], expected: Callable[[], torch.Tensor]
) -> Baseline:
    @cache
    def checked() -> Baseline:
        call = prepare(importlib.import_module(module))
        got, wanted = call().float(), expected()
        if (
            not (error := (got - wanted).masked_fill_(wanted.isnan(), 0).norm())
            <= _LARGEST_ERROR * wanted.nan_to_num().norm()
        ):
            raise ValueError(f"{module} gave a wrong output: the error's norm is {error:.3g}")
        return call

    return lambda: checked()()


def _is_installed(module: str) -> bool:
    """A bare folder of that name does not count: FlashAttention-4 leaves one for `flash_attn`."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.has_location
