"""`launch`: a user's own `Kernel`, with its best known config."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.tensors import as_tuple, tensors_in
from warptune.records import Config, Scalar
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.dynamo import is_under_dynamo
from warptune.runtime.lookup.resolver import Configs, configs, registry
from warptune.runtime.ops.op import common_device

_MOST_PLANS = 4096
_plans: BoundedCache[tuple[object, ...], tuple[Kernel, Any, Config]] = BoundedCache(_MOST_PLANS)
_planning = threading.Lock()


def launch(
    kernel: type[Kernel],
    problem: Mapping[str, Scalar],
    out: Any,
    *inputs: Any,
    config: Mapping[str, Scalar] | None = None,
) -> Any:
    """Calls the kernel's `prepare` and `launch` with the config that a tuned op would look up, and returns `out`.

    `config` takes the lookup's place. Parameters that it leaves out follow the default.
    """
    if is_under_dynamo():
        return torch.compiler.disable(launch)(kernel, problem, out, *inputs, config=config)  # type: ignore[no-untyped-call]
    if not (isinstance(kernel, type) and issubclass(kernel, Kernel) and hasattr(kernel, "name")):
        raise InvalidInput(
            f"kernel must be a subclass of warptune.kernels.Kernel with a `name`, not {kernel!r}", "kernel"
        )
    if not isinstance(problem, Mapping):
        raise InvalidInput(f"problem must be a dict of its fields, not a {type(problem).__name__}", "problem")
    if not (tensors := tensors_in((*as_tuple(out), *inputs))):
        raise InvalidInput("out must be a tensor, or a tuple of tensors", "out")
    device, known = common_device(tensors), configs()
    # As text, since 1, 1.0 and True are equal as keys.
    if (plan := _plans.get(key := (kernel, known, device, repr(problem), repr(config)))) is None:
        _plans.put(key, plan := _plan(known, kernel, problem, tensors[0], config))
    instance, parsed, chosen = plan
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        instance.launch(parsed, chosen, out, *instance.prepare(parsed, chosen, *inputs))
    return out


def _plan(
    known: Configs,
    kernel_class: type[Kernel],
    fields: Mapping[str, Scalar],
    tensor: torch.Tensor,
    given: Mapping[str, Scalar] | None,
) -> tuple[Kernel, Any, Config]:
    with _planning:
        kernel, device = registry().adopt(kernel_class), device_of(tensor)
        if given is None:
            query, answer = known.answer(kernel, fields, device)
            return kernel, query.problem, answer.config
    problem = parse_problem(kernel, fields)
    return kernel, problem, Space(kernel, problem, device).complete(dict(given))
