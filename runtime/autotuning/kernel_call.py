"""One call of an autotuned kernel, which can be repeated with any config."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from warptune.kernels.core.kernel import Tolerance

# As in Triton, these rule out one config, and any other error is the caller's to see.
CONFIG_ERRORS = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@dataclass
class KernelCall:
    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Callable[[dict[str, Any]], Any] | None = None
    tolerance: Tolerance | float | None = None

    @cached_property
    def positional(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The kernel's own, without launch options."""
        return self.positional | {name: value for name, value in self.kwargs.items() if name in self.tuner.arg_names}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(_tensors_among(self.arguments.items()))

    def for_hooks(self, config: Any) -> dict[str, Any]:
        return {**self.positional, **self.kwargs, **config.all_kwargs()}

    def launch(self, config: Any, inspect: Callable[[], object] | None = None) -> None:
        """A trial run between its hooks. `inspect` sees the outputs before the `post_hook` can undo them."""
        named = self.for_hooks(config)
        if config.pre_hook:
            config.pre_hook(named)
        self.tuner.pre_hook(named)
        try:
            self.tuner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())
            if inspect:
                inspect()
        except Exception as error:
            self.tuner.post_hook(named, exception=error)
            raise
        self.tuner.post_hook(named, exception=None)

    def build(self, config: Any) -> Any:
        """The binary, or None in the interpreter. The config's hook runs, as it may set a descriptor's block shape."""
        if config.pre_hook:
            config.pre_hook(self.for_hooks(config))
        return self.tuner.fn.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs())


def _tensors_among(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in values:
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, tuple | list):
            yield from _tensors_among((f"{name}[{place}]", item) for place, item in enumerate(value))
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # a descriptor, or `triton.reinterpret`
            yield name, base
