"""The contents of a recorded call's tensors: the real values of indices, and the distribution of all else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from warptune._recordings import LARGEST_CALL_BYTES
from warptune.errors import InvalidInput

_QUANTILES, _SAMPLES = 128, 1 << 16
# Larger tensors of 8-bit integers are taken for quantised data.
_LARGEST_BYTE_INDEX = 1 << 20
# A kernel may read past its view, as with `offsets[:-1]`, so a small storage of indices is kept whole.
_WHOLE_STORAGE_BYTES = 1 << 20
_SLAB = 1 << 24


def layout_of(tensor: torch.Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "offset": tensor.storage_offset(), "shape": [*tensor.shape], "strides": [*tensor.stride()]}


def view_of(storage: torch.UntypedStorage, layout: Mapping[str, Any]) -> torch.Tensor:
    view = torch.empty(0, dtype=getattr(torch, layout["dtype"]), device=storage.device)
    return view.set_(storage, layout["offset"], layout["shape"], layout["strides"])


def describe_contents(
    views: Sequence[torch.Tensor], all_values: bool, save: Callable[[bytes], str]
) -> list[dict[str, Any]]:
    """How to fill the storage that these views share, in order. `save` stores bytes, and gives their name."""
    storage, fills = views[0].untyped_storage(), []
    views = [*{str(layout_of(view)): view for view in map(_plain, views) if view.numel()}.values()]
    is_compact = storage.nbytes() <= max(_WHOLE_STORAGE_BYTES, 2 * sum(view.nbytes for view in views))
    if views and is_compact and all(all_values or _may_be_index(view) for view in views):
        whole = _whole(storage, torch.uint8)
        return [layout_of(whole) | {"values": save(_bytes_of(whole))}]
    for view in views:
        if all_values or _may_be_index(view) or view.numel() <= _QUANTILES:
            fills.append(layout_of(view) | {"values": save(_bytes_of(view))})
            continue
        drawn = {"quantiles": save(_bytes_of(_quantiles(view)))}
        if view.nbytes < storage.nbytes() and not any("quantiles" in fill for fill in fills):
            fills.insert(0, layout_of(_whole(storage, view.dtype)) | drawn)
        fills.append(layout_of(view) | drawn)
    return fills


def make_storage(
    size: int, fills: Sequence[Mapping[str, Any]], members: Mapping[str, bytes], memory: Mapping[str, Any], seed: int
) -> torch.UntypedStorage:
    """`memory` has the options of `torch.zeros` that say where it lies."""
    storage: torch.UntypedStorage = torch.zeros(size, dtype=torch.uint8, **memory).untyped_storage()
    if storage.device.type == "meta":
        return storage
    generator = torch.Generator(storage.device).manual_seed(seed)
    for fill in fills:
        view = view_of(storage, fill)
        saved = torch.frombuffer(bytearray(members[fill.get("values") or fill["quantiles"]]), dtype=torch.uint8)
        values = saved.view(view.dtype).to(view.device)
        view.copy_((values if "values" in fill else _drawn(values, view.numel(), generator)).view(view.shape))
    return storage


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Real, with an expanded axis held once."""
    view = view_of(tensor.untyped_storage(), layout_of(tensor))
    view = torch.view_as_real(view) if view.is_complex() else view
    return view[tuple(slice(None if stride else 1) for stride in view.stride())]


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def _may_be_index(view: torch.Tensor) -> bool:
    if view.dtype in (torch.int8, torch.uint8):
        return view.numel() <= _LARGEST_BYTE_INDEX
    return not view.is_floating_point()


def _bytes_of(view: torch.Tensor) -> bytes:
    if view.nbytes > LARGEST_CALL_BYTES:
        limit = f"the limit for a call is {LARGEST_CALL_BYTES >> 20} MiB"
        raise InvalidInput(f"the values of one of its tensors take {view.nbytes:,} bytes, and {limit}")
    flat = torch.empty(view.numel(), dtype=view.dtype, device="cpu")
    flat.view(view.shape).copy_(view)
    return flat.view(torch.uint8).numpy().tobytes()


def _quantiles(view: torch.Tensor) -> torch.Tensor:
    """Types of one byte are ordered by their bits, which also suits packed ones."""
    elements = view.view(torch.uint8) if view.itemsize == 1 else view
    if view.numel() > _SAMPLES:
        generator = torch.Generator(view.device).manual_seed(0)
        elements = elements[
            tuple(torch.randint(size, (_SAMPLES,), generator=generator, device=view.device) for size in view.shape)
        ]
    ordered = elements.flatten().cpu().sort().values
    return ordered[[(2 * place + 1) * len(ordered) // (2 * _QUANTILES) for place in range(_QUANTILES)]].view(view.dtype)


def _drawn(quantiles: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """Wide floats fall between the quantiles, since ties would let configs of a sort or a top-k differ."""
    table = quantiles.view(torch.uint8) if quantiles.itemsize == 1 else quantiles
    values = table.new_empty(count)
    for slab in torch.split(values, _SLAB):
        places = torch.randint(len(table), slab.shape, generator=generator, device=table.device)
        slab.copy_(low := table[places])
        if table.is_floating_point():
            weights = torch.rand(slab.shape, generator=generator, device=table.device, dtype=table.dtype)
            between = low.lerp(table[(places + 1).clamp_(max=len(table) - 1)], weights)
            slab.copy_(between.where(between.isfinite(), low))
    return values.view(quantiles.dtype)
