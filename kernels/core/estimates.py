"""A kernel's cost model, as the lookup and the search read it."""

import math
from collections.abc import Mapping
from functools import lru_cache

from pydantic import BaseModel

from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import code_digest
from warptune.kernels.core.implementations import ImplementedKernel
from warptune.kernels.core.kernel import Kernel
from warptune.records import Config, Device

# A factor for each part's time, by `estimated_parts`' names. A part that is not listed has 1.
Weights = Mapping[str, float]


def has_estimate(kernel: Kernel) -> bool:
    return bool(_models(kernel))


@lru_cache(maxsize=256)
def model_digest(kernel: Kernel) -> str:
    """Of the estimate's code. Weights that were fitted to other code mean nothing."""
    return code_digest(kernel, _models(kernel))


def estimated_parts(kernel: Kernel, problem: BaseModel, config: Config, device: Device) -> dict[str, float] | None:
    """Seconds by part. Each implementation's parts have names of their own, as `hopper.mma`."""
    with kernel_code(kernel, "estimate"):
        if (estimate := kernel.estimate(problem, config, device)) is None:
            return None
        prefix = f"{config['implementation']}." if "implementation" in config else ""
        named = estimate if isinstance(estimate, Mapping) else {"total": estimate}
        parts = {prefix + name: float(seconds) for name, seconds in named.items()}
        if not 0 < sum(parts.values()) < math.inf or min(parts.values()) < 0:
            raise ValueError(f"it must give a positive time, of parts that are not negative, and gave {estimate!r}")
    return parts


def estimated_seconds(
    kernel: Kernel, problem: BaseModel, config: Config, device: Device, weights: Weights
) -> float | None:
    parts = estimated_parts(kernel, problem, config, device)
    return None if parts is None else sum(seconds * weights.get(name, 1.0) for name, seconds in parts.items())


@lru_cache(maxsize=256)
def _models(kernel: Kernel) -> tuple[object, ...]:
    method = getattr(kernel.estimate, "__func__", None)
    own = () if method in (Kernel.estimate, ImplementedKernel.estimate) else (kernel.estimate,)
    table = kernel.implementations.values() if isinstance(kernel, ImplementedKernel) else ()
    return *own, *(each.estimate for each in table if each.estimate)
