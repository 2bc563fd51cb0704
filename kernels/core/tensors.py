"""Small questions about a kernel's inputs and outputs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from warptune.kernels.core.kernel import Kernel


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def has_tangent(value: object) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None  # type: ignore[no-untyped-call]


def without_data(kernel: Kernel, problem: BaseModel) -> tuple[tuple[Any, ...], Any]:
    """The inputs and the output with their shapes and strides, but no memory."""
    with torch.device("meta") as meta, _NoGpu():
        return as_tuple(kernel.inputs(problem, meta)), kernel.output(problem, meta)


class _NoGpu(TorchFunctionMode):
    """Turns `device="cuda"` into `meta`: the service must make no CUDA context, and a worker with one cannot fork."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        options = {name: _off_gpu(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        return func(*(map(_off_gpu, args) if func is torch.Tensor.to else args), **options)


def _off_gpu(value: object) -> object:
    on_gpu = type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))
    return "meta" if on_gpu else value
