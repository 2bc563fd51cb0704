"""Moves the weights of layers that share an input side by side, so that one product reads them with no second copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from triton import knobs


def join(layers: Sequence[nn.Module]) -> None:
    """Each parameter stays the object that it was, and becomes a view. Those that share memory with others stay put."""
    groups = [[getattr(layer, name) for layer in layers] for name in ("weight", "bias")]
    if all(bias is None for bias in groups[1]):
        del groups[1]
    if not all(map(_may_move, groups)):
        return
    for parameters in groups:
        with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
            try:
                joint = torch.cat(parameters)
            except torch.OutOfMemoryError:
                return
            for parameter, rows in zip(parameters, torch.split(joint, list(map(len, parameters))), strict=True):
                parameter.data = rows
    for layer in layers:
        if _own_storages not in layer._state_dict_hooks.values():
            layer._register_state_dict_hook(_own_storages)  # type: ignore[no-untyped-call]


def separate(layer: nn.Module) -> None:
    for key in [key for key, hook in layer._state_dict_hooks.items() if hook is _own_storages]:
        del layer._state_dict_hooks[key]
        for parameter in layer.parameters(recurse=False):
            if type(parameter) is nn.Parameter and not _owns_storage(parameter):
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = parameter.data.clone()


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One view of them all, transposed, or None if they no longer lie side by side."""
    first, rows = tensors[0], 0
    address, width, dtype = first.data_ptr(), first.shape[1:], first.dtype
    for tensor in tensors:
        if tensor.data_ptr() != address or tensor.dtype is not dtype or tensor.shape[1:] != width:
            return None
        if not tensor.is_contiguous():
            return None
        address, rows = address + tensor.nbytes, rows + tensor.shape[0]
    storage = first.untyped_storage()
    if address > storage.data_ptr() + storage.nbytes():  # The allocator may have made them neighbours.
        return None
    return first.as_strided((width[0], rows), (1, width[0])) if width else first.as_strided((rows,), (1,))


def _may_move(parameters: list[Any]) -> bool:
    if not all(type(each) is nn.Parameter and each.is_contiguous() and _owns_storage(each) for each in parameters):
        return False
    first = parameters[0]
    is_served = (first.is_cuda and first.dtype in (torch.bfloat16, torch.float16)) or knobs.runtime.interpret
    kinds = {(each.device, each.dtype, each.shape[1:]) for each in parameters}
    return bool(
        is_served and not first.is_meta and len(kinds) == 1 and len(set(map(id, parameters))) == len(parameters)
    )


def _owns_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _own_storages(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """The same memory as separate storages. Savers take tensors of one storage for tied, and refuse or drop them."""
    for key in (prefix + "weight", prefix + "bias"):
        tensor = state.get(key)
        if type(tensor) is torch.Tensor and not tensor.is_meta and tensor.is_contiguous() and not _owns_storage(tensor):
            start, storage = int(tensor.storage_offset()) * tensor.itemsize, tensor.untyped_storage()
            own: Any = storage[start : start + tensor.nbytes]
            state[key] = tensor.new_empty(0).set_(own, 0, tensor.shape, tensor.stride())
