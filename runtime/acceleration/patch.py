"""What stands in for a module's `forward`. The module keeps its class, its parameters and its hooks."""

import inspect
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules import module as all_modules


class Patch:
    """It is the instance attribute `forward`. It holds the module weakly, so that `del model` frees the weights."""

    # What it may take over, for the report.
    parts: tuple[str, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        # Calls by part, and by the reason for which PyTorch ran them. That is None for ours.
        self.calls: defaultdict[tuple[str, str | None], int] = defaultdict(int)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module: Any = self._module()
        if is_compiling():
            return type(module).forward(module, *arguments, **options)
        return self.run(module, *arguments, **options)

    def run(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    def took(self, part: str, outcome: object) -> bool:
        """Counts a call. Its outcome is a result, or the reason that there is none."""
        if type(outcome) is str:
            self.calls[part, outcome] += 1
            return False
        self.calls[part, None] += 1
        return True

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and ours would call the original."""
        module: Any = self._module()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        for name in OVERRIDDEN:
            vars(replica).pop(name, None)
        return replica

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self._module()
        return inspect.signature(type(module).forward.__get__(module))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)


OVERRIDDEN = "forward", "_replicate_for_data_parallel", "_apply"


def patch_of(module: object) -> Any:
    found = getattr(module, "__dict__", {}).get("forward")
    return found if isinstance(found, Patch) else None


def may_bypass(module: Any, kind: type[Patch]) -> bool:
    """Whether calling the module would run a patch of this kind and no hook, so that a fused op may do its work."""
    return isinstance(patch_of(module), kind) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def wants_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
