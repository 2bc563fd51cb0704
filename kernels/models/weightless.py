"""Runs a model whose weights are on the `meta` device, also where its code reads a tensor's values."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Of a stand-in on the CPU.
_MOST_ELEMENTS = 2**25
_INDEXING = ("__getitem__", "__setitem__")
_QUERIES = ("__get__", "size", "dim", "stride", "numel", "data_ptr", "is_contiguous", "is_floating_point")


class Weightless(TorchFunctionMode):
    """Floats that depend on a weight stay on `meta`, and cost nothing. Integers and booleans are real, on the CPU.

    So positions, masks and experts' indices have values. Where those come from floats on `meta`, zeros stand in.
    """

    def __init__(self) -> None:
        super().__init__()
        # Most `meta` kernels are slow Python, and each layer repeats the calls of the one before.
        self._layouts: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _QUERIES:
            return func(*args, **kwargs)
        if name == "histc":  # Code that sees a `meta` device gives it integers, which only a GPU counts.
            args = args[0].float(), *args[1:]
        if name == "_grouped_mm":  # Its `meta` kernel takes only bfloat16.
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        if name == "ones":  # Masks start so.
            return _call(func, args, kwargs, _on_cpu)
        tensors = list(tensors_in((args, kwargs)))
        if not any(tensor.is_meta for tensor in tensors):
            result = func(*args, **kwargs)
        else:
            try:
                result = self._on_meta(func, name, args, kwargs, tensors)
            except (RuntimeError, TypeError):  # It needs values. Any other fault comes again.
                if _are_large(tensors):
                    raise
                return _call(func, args, kwargs, _on_cpu)
        if not any(each.is_meta and not _is_inexact(each) for each in tensors_in(result)):
            return result
        return _mapped(result, _on_cpu) if _are_large(tensors) else _call(func, args, kwargs, _on_cpu)

    def _on_meta(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if name in _INDEXING:  # A boolean index decides the shape, so it keeps its values.
            return func(_to_meta(args[0]), args[1], *map(_to_meta, args[2:]))
        if not all(tensor.is_meta for tensor in tensors):
            return _call(func, args, kwargs, _to_meta)
        key = func, repr(_mapped((args, kwargs), _layout))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = func(*args, **kwargs)
        if type(result) is torch.Tensor and result.is_meta and not any(result is tensor for tensor in tensors):
            self._layouts |= {} if result._is_view() else {key: (result.shape, result.stride(), result.dtype)}
        return result


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(each, change) for each in value)
    if type(value) is dict:
        return {name: _mapped(each, change) for name, each in value.items()}
    return change(value)


def _call(func: Any, args: Any, kwargs: Any, change: Callable[[Any], Any]) -> Any:
    return func(*_mapped(args, change), **_mapped(kwargs, change))


def _layout(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def _to_meta(value: Any) -> Any:
    """A scalar mixes with any device, and may be a size."""
    return value.to("meta") if isinstance(value, torch.Tensor) and value.dim() else value


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_meta:
        return torch.zeros(value.shape, dtype=value.dtype, device="cpu")
    is_meta = (isinstance(value, torch.device) and value.type == "meta") or (isinstance(value, str) and value == "meta")
    return torch.device("cpu") if is_meta else value


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _are_large(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.is_meta and tensor.numel() > _MOST_ELEMENTS for tensor in tensors)
