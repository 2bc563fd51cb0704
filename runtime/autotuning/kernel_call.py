"""One call of an autotuned kernel: its arguments, and the tensors among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from warptune.kernels.core.kernel import Tolerance
from warptune.runtime.autotuning.dataflow import Uses, uses_of
from warptune.runtime.autotuning.standalone import flattened, tensor_of, tensors_of


@dataclass
class KernelCall:
    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Callable[[dict[str, Any]], Any] | None = None
    tolerance: Tolerance | float | None = None
    scratch: Sequence[str] = ()
    on_launch: Callable[[Any], None] = lambda config: None  # before each trial

    @cached_property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The kernel's own, without launch options."""
        return self.positional | {name: value for name, value in self.kwargs.items() if name in self.tuner.arg_names}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Each in the type that the kernel takes it for."""
        return tensors_of(self.arguments)

    @cached_property
    def uses(self) -> Uses:
        known: dict[frozenset[str], Uses] = vars(self.tuner).setdefault("warptune_uses", {})
        if (tensors := frozenset(name.partition("[")[0] for name in self.tensors)) not in known:
            known[tensors] = uses_of(self.tuner.fn, tensors)
        return known[tensors]

    @cached_property
    def free_scalars(self) -> dict[str, int | float]:
        """Those that a later call may change without a new key or a new binary, and that a trial may make up."""
        annotations = self.tuner.base_fn.__annotations__
        return {
            name: value
            for name, value in self.arguments.items()
            if isinstance(value, int | float) and not isinstance(value, bool) and name not in self.tuner.keys
            if "constexpr" not in str(annotations.get(name)) and self.uses.is_only_computed_with(name)
        }

    def with_scalars(self, scalars: Mapping[str, object]) -> "KernelCall":
        args = tuple(scalars.get(name, value) for name, value in self.positional.items())
        return replace(self, args=args, kwargs={name: scalars.get(name, each) for name, each in self.kwargs.items()})

    def leaves(self) -> Iterator[tuple[str, Any]]:
        return flattened(self.arguments.items())

    def descriptors(self) -> dict[str, Any]:
        return {name: value for name, value in self.leaves() if hasattr(value, "base") and hasattr(value, "strides")}

    def described(self) -> dict[str, torch.Tensor]:
        """What each descriptor covers now. A hook may have pointed it elsewhere."""
        views = {}
        for name, descriptor in self.descriptors().items():
            if (base := tensor_of(descriptor)) is not None:
                views[name] = base
                with suppress(RuntimeError):  # It may describe more than exists, and be used in part.
                    views[name] = base.as_strided(list(descriptor.shape), list(descriptor.strides))
        return views

    def for_hooks(self, config: Any) -> dict[str, Any]:
        return {**self.positional, **self.kwargs, **config.all_kwargs()}

    def build(self, config: Any) -> Any:
        """The binary, or None in the interpreter."""
        return self.tuner.fn.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs())
