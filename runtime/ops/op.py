"""What all tuned ops share: `torch.library` registration, config lookup, and dispatch to a launcher or a replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from triton import knobs
from triton.runtime import driver

from warptune.errors import InvalidInput, WarptuneError
from warptune.kernels.common.repacking import LINE_BYTES
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.tensors import has_tangent
from warptune.records import INTERPRETER, Config, Device, Scalar
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.ops.launch_recorder import Tensors, record
from warptune.runtime.ops.launch_replay import LaunchReplay, counters_of, is_capturing

_MOST_SIGNATURES = 4096
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class LaunchArguments(NamedTuple):
    """A problem's fields, and the tensors as its kernel's `launch` takes them."""

    fields: dict[str, Scalar]
    out: Any
    inputs: Sequence[Any]


class SignatureState:
    """What is known of a signature. A call that finds its plan made is recorded."""

    def __init__(self) -> None:
        self.plan: tuple[Any, Config] | None = None
        self.is_recorded = False
        self.replay: LaunchReplay | None = None
        self.notes: Any = None  # A `Planner`'s own.


class Planner(ABC):
    """Given to an op as its `config`, it takes over the call. See `warptune.runtime.routing`."""

    @abstractmethod
    def __call__(self, op: "Op", tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]: ...


_signatures: BoundedCache[tuple[object, ...], SignatureState] = BoundedCache(_MOST_SIGNATURES)
# For callers: replays and refusals by the signatures of tensors from which they would first make an op's operands.
shortcuts: BoundedCache[tuple[object, ...], LaunchReplay | str] = BoundedCache(_MOST_SIGNATURES)
OPS: dict[str, "Op"] = {}


def forget_signatures() -> None:
    _signatures.clear()
    shortcuts.clear()


class Op:
    """Its arguments are some tensors, then its options, and last the caller's config as text or None.

    `outputs(tensors, *options)` checks the shapes and allocates; it also runs on fake tensors with symbolic sizes.
    `arrange(outputs, tensors, *options)` gives the `LaunchArguments`, or None if no work is left for a kernel.
    `aliases` are two of the leading, required tensors, if `arrange` asks whether they start at one address.
    `name` is the kernel's. A further op of one kernel has a `prefix` to it.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        outputs: Callable[..., list[torch.Tensor]],
        arrange: Callable[..., LaunchArguments | None],
        aliases: tuple[int, int] | None = None,
        prefix: str = "",
    ) -> None:
        self.name, self.outputs, self.arrange, self._aliases = name, outputs, arrange, aliases
        self.key = name = prefix + name
        OPS[name] = self
        self._tensors = [each.split() for each in parameters.split(",") if "Tensor" in each]
        self.full_name, count = f"warptune::{name}", len(self._tensors)
        schema = f"({parameters}, str? config) -> Tensor[]"
        torch.library.define(self.full_name, schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        torch.library.impl(self.full_name, "default", lambda *given: self._run(given[:count], given[count:]))
        torch.library.register_fake(self.full_name, lambda *given: self._fake(given[:count], given[count:-1]))
        self._registered = getattr(torch.ops.warptune, name).default

    def _fake(self, tensors: Sequence[Any], options: Sequence[Any]) -> list[torch.Tensor]:
        # With any tensor on `meta`, the dispatcher calls this alone, and would pass its empty outputs off as results.
        if not tensors[0].is_meta:
            common_device([tensor for tensor in tensors if tensor is not None])
        return self.outputs(tensors, *options)

    def refuse_gradient(self) -> None:
        def backward(context: Any, gradients: Any) -> None:
            raise NotImplementedError(
                f"warptune's {self.name} has no gradient. Call it under torch.no_grad(), or detach its inputs."
            )

        torch.library.register_autograd(self.full_name, backward)

    def __call__(
        self, tensors: Tensors, options: tuple[object, ...], config: Mapping[str, Scalar] | None
    ) -> list[torch.Tensor]:
        if isinstance(config, Planner):
            return config(self, tensors, options)
        options = (*options, None if config is None else _as_text(config))
        if forward_ad._current_level >= 0 and any(map(has_tangent, tensors)):  # PyTorch would take it for zero.
            raise NotImplementedError(f"warptune's {self.name} has no forward-mode gradient")
        if torch.compiler.is_compiling() or needs_dispatcher(tensors):
            self.check_types(tensors)
            outputs: list[torch.Tensor] = self._registered(*tensors, *options)
            return outputs
        return self._run(tensors, options)

    def check_types(self, tensors: Sequence[object]) -> None:
        for (kind, name), given in zip(self._tensors, tensors, strict=True):
            if not isinstance(given, torch.Tensor) and (given is not None or kind == "Tensor"):
                raise InvalidInput(f"{name} must be a tensor, not {type(given).__name__}", name)

    def _run(self, tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]:
        known, addresses = self.state_of(tensors, options)
        if known.replay and (outputs := known.replay(addresses)):
            return outputs
        return self.run_launcher(known, tensors, options)

    def state_of(self, tensors: Tensors, options: tuple[Any, ...]) -> tuple[SignatureState, list[int]]:
        """Of the call's signature, with the tensors' addresses."""
        parts, addresses = signature_of(tensors, self, options)
        if self._aliases and len(addresses) > self._aliases[1]:  # Otherwise `run_launcher` names what is missing.
            parts.append(addresses[self._aliases[0]] == addresses[self._aliases[1]])
        if (known := _signatures.get(signature := tuple(parts))) is None:
            _signatures.put(signature, known := self._first_state(tensors, options))
        return known, addresses

    def run_launcher(self, known: SignatureState, tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]:
        self.check_types(tensors)
        device = common_device([tensor for tensor in tensors if tensor is not None])
        launch = partial(self._launch, known, options)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if knobs.runtime.interpret or is_capturing(device):
                return launch(tensors)
            if known.plan and not known.is_recorded:
                outputs, known.replay = record(launch, tensors, device)
                known.is_recorded = True
                return outputs
            if device.type == "cuda":  # Before the launcher makes them in this thread.
                counters_of(device, driver.active.get_current_stream(device.index))
            return launch(tensors)

    def _first_state(self, tensors: Tensors, options: tuple[Any, ...]) -> SignatureState:
        return SignatureState()

    def _launch(self, known: SignatureState, options: tuple[Any, ...], tensors: Tensors) -> list[torch.Tensor]:
        outputs = self.outputs(tensors, *options[:-1])
        if call := self.arrange(outputs, tensors, *options[:-1]):
            kernel = registry().get(self.name)
            known.plan = problem, config = known.plan or self._plan(call.fields, device_of(outputs[0]), options[-1])
            kernel.launch(problem, config, call.out, *kernel.prepare(problem, config, *call.inputs))
        return outputs

    def _plan(self, fields: dict[str, Scalar], device: Device, given: str | None) -> tuple[Any, Config]:
        if device.name == INTERPRETER and not knobs.runtime.interpret:
            raise WarptuneError(
                f"{self.name} needs tensors on a GPU. For CPU tensors, set TRITON_INTERPRET=1 before Python starts."
            )
        kernel = registry().get(self.name)
        if given is None:
            query, answer = configs().answer(kernel, fields, device)
            return query.problem, answer.config
        problem = parse_problem(kernel, fields)
        return problem, Space(kernel, problem, device).complete(_from_text(given))


def signature_of(tensors: Tensors, *others: object) -> tuple[list[object], list[int]]:
    """Its parts, and the tensors' addresses."""
    parts, addresses = [*others], []
    for tensor in tensors:
        if tensor is None:
            parts.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            parts += tensor.shape, tensor.stride(), (dtype := tensor.dtype), tensor.device, address % LINE_BYTES
            if dtype is torch.float32:
                parts.append(torch.backends.cuda.matmul.fp32_precision if tensor is tensors[0] else None)
    return parts, addresses


def needs_dispatcher(tensors: Tensors) -> bool:
    wants_gradient = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or tensor.is_meta
            or tensor.is_neg()
            or (wants_gradient and tensor.requires_grad)
        ):
            return True
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
    )


def common_device(tensors: list[torch.Tensor]) -> torch.device:
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise InvalidInput(f"the tensors must be on one device, not on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def _as_text(config: Mapping[str, Scalar]) -> str:
    """In a way that `torch.compile` can trace. `Space` reads each value from its spelling."""
    return "\n".join([f"{name}={value}" for name, value in config.items()])


def _from_text(text: str) -> Config:
    return {name: value for name, _, value in (line.partition("=") for line in text.splitlines())}
