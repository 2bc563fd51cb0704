"""One call of an autotuned kernel: its arguments, and the tensors among them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from warptune.kernels.core.kernel import Tolerance

# As in Triton, these rule out one config, and any other error is the caller's to see.
CONFIG_ERRORS = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

# Triton's names that are not torch's. torch lacks fp8e4b15, which differs from fp8e4nv in its bias.
_TORCH_NAMES = {
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b15": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int1": "bool",
}


@dataclass
class KernelCall:
    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Callable[[dict[str, Any]], Any] | None = None
    tolerance: Tolerance | float | None = None
    scratch: Sequence[str] = ()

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
        return {name: tensor for name, value in self.leaves() if (tensor := tensor_of(value)) is not None}

    def leaves(self) -> Iterator[tuple[str, Any]]:
        return _flattened(self.arguments.items())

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


def _flattened(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in values:
        if isinstance(value, tuple | list):
            yield from _flattened((f"{name}[{place}]", item) for place, item in enumerate(value))
        else:
            yield name, value


def tensor_of(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if not hasattr(getattr(value, "base", None), "data_ptr") or (base := tensor_of(value.base)) is None:
        return None
    if hasattr(value, "dtype"):  # `triton.reinterpret`
        name = str(value.dtype).removeprefix("torch.")
        with suppress(RuntimeError):  # Its strides may not allow a type of another size.
            return base.detach().view(getattr(torch, _TORCH_NAMES.get(name, name)))
    return base
