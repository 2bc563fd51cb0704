"""The memory that trials run on: private copies of the caller's storages.

Nothing has to be undone in the caller's memory then, so other threads and streams may use it meanwhile. Whole storages
are copied, since a kernel gets a pointer and may reach outside its view. Only a view of a storage that is too large to
copy is used in place, and only its own elements are restored.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALWAYS_COPIED_BYTES = 256 << 20
# How far beside a view the configs' writes are compared.
_MARGIN_BYTES = 4 << 20


@dataclass(eq=False)
class Buffer:
    """A tensor argument, or the memory beside one. `live` and `saved` are integers, so that NaN equals NaN."""

    names: list[str]
    dtype: torch.dtype
    live: torch.Tensor
    saved: torch.Tensor
    is_private: bool
    is_margin: bool = False

    @property
    def arguments(self) -> set[str]:
        """Its names, without their places in tuples."""
        return {name.partition("[")[0] for name in self.names}

    @property
    def label(self) -> str:
        return f"the memory beside {self.names[0]}" if self.is_margin else self.names[0]


class Sandbox:
    def __init__(self, views: Iterable[tuple[str, torch.Tensor]]) -> None:
        sharing: dict[object, list[tuple[str, torch.Tensor]]] = {}
        for name, view in views:
            if view.numel():
                sharing.setdefault(_storage_key(view), []).append((name, view))
        self._storages: dict[object, torch.UntypedStorage] = {}
        self._written: set[Buffer] = set()
        self.buffers: list[Buffer] = []
        moves = []
        for key, named in sharing.items():
            theirs, private = named[0][1].untyped_storage(), _private_copy([view for _, view in named])
            self._storages[key] = theirs if private is None else private
            self.buffers += _buffers(named, self._storages[key], private is not None)
            if private is not None:
                moves.append((theirs.data_ptr(), theirs.nbytes(), private.data_ptr()))
        self._relocate(moves)

    def _relocate(self, moves: list[tuple[int, int, int]]) -> None:
        """A table of pointers into the arguments must point into their copies."""
        for buffer in self.buffers:
            if buffer.is_private and not buffer.is_margin and buffer.dtype in (torch.int64, torch.uint64):
                for start, size, target in moves:
                    inside = (buffer.saved >= start) & (buffer.saved < start + size)
                    buffer.live.copy_(torch.where(inside, buffer.saved + (target - start), buffer.live))
                buffer.saved.copy_(buffer.live)

    def holds(self, tensor: torch.Tensor) -> bool:
        key = _storage_key(tensor)
        return key in self._storages or any(key == (own.device, own.data_ptr()) for own in self._storages.values())

    def translate(self, value: Any, made: Mapping[int, torch.Tensor] | None = None) -> Any:
        """An argument, with each of the caller's tensors replaced by the same view of its copy.

        `made` has views to use again, by the `id` of the caller's tensor.
        """
        if made and id(value) in made:
            return made[id(value)]
        if isinstance(value, torch.Tensor):
            if (storage := self._storages.get(_storage_key(value))) is None:
                return value
            return _view(storage, value.dtype, int(value.storage_offset()), value.shape, value.stride())
        if isinstance(value, tuple | list):
            items = [self.translate(item, made) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if type(value) is dict:
            return {name: self.translate(item, made) for name, item in value.items()}
        if hasattr(getattr(value, "base", None), "data_ptr"):  # a descriptor, or `triton.reinterpret`
            value = copy.copy(value)
            value.base = self.translate(value.base, made)
        return value

    def redirected(self) -> TorchFunctionMode:
        """In it, this thread's torch operations on the caller's tensors act on the copies.

        Hooks run so, because they may know a tensor by its identity, or reach it through a closure.
        """
        return _Redirect(self.translate)

    def changed(self) -> list[Buffer]:
        if len({buffer.live.device for buffer in self.buffers}) > 1:
            torch.cuda.synchronize()  # The host reads pinned memory with no wait.
        flags = [buffer.live.ne(buffer.saved).any().to(self.buffers[0].live.device) for buffer in self.buffers]
        changed = list(compress(self.buffers, torch.stack(flags).tolist() if flags else ()))  # one wait for all
        self._written.update(changed)
        return changed

    def rewind(self) -> None:
        """Restores the buffers that were ever found changed, without waiting for the GPU."""
        for buffer in self._written:
            buffer.live.copy_(buffer.saved)

    def restore(self) -> None:
        """What was only read is never written."""
        try:
            self.changed()
        except torch.OutOfMemoryError:
            self._written.update(self.buffers)
        self.rewind()

    @contextmanager
    def holding(self, data: Mapping[Buffer, torch.Tensor]) -> Iterator[None]:
        """For a while, trials start from other values in these buffers."""
        self.restore()
        kept = {}
        try:
            for buffer, values in data.items():
                buffer.live.copy_(values.view(buffer.live.dtype))
            for buffer in self.changed():  # Views may overlap.
                kept[buffer], buffer.saved = buffer.saved, buffer.live.clone()
            yield
        finally:
            for buffer, saved in kept.items():
                buffer.saved = saved
            self.restore()


class _Redirect(TorchFunctionMode):
    def __init__(self, translate: Callable[[Any], Any]) -> None:
        self._translate = translate

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attributes such as `grad` are the original's. A view that one gives is translated when it is used.
        if getattr(func, "__name__", "") not in ("__get__", "__set__"):
            args, kwargs = self._translate(args), self._translate(kwargs)
        return func(*args, **(kwargs or {}))


def _storage_key(tensor: torch.Tensor) -> object:
    with suppress(RuntimeError):  # A hook may handle a sparse or distributed tensor, which has no storage.
        storage = tensor.untyped_storage()
        return storage.device, storage.data_ptr()
    return None


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    """A tensor of our own, so autograd sees no change."""
    view: torch.Tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    return view


def _private_copy(views: list[torch.Tensor]) -> torch.UntypedStorage | None:
    """None if the views are the lesser part of a storage for which there is no room."""
    storage = views[0].untyped_storage()
    size, device = storage.nbytes(), storage.device
    is_part = 2 * sum(view.nbytes for view in views) <= size
    is_large = is_part and size > _ALWAYS_COPIED_BYTES
    if is_large and (device.type != "cuda" or 4 * size > torch.cuda.mem_get_info(device)[0]):
        return None
    try:
        memory = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=views[0].is_pinned())
    except torch.OutOfMemoryError:
        if is_part:
            return None
        raise
    return memory.copy_(_view(storage, torch.uint8)).untyped_storage()


def _buffers(named: list[tuple[str, torch.Tensor]], storage: torch.UntypedStorage, is_private: bool) -> list[Buffer]:
    def buffer(names: list[str], dtype: torch.dtype, *layout: Any, is_margin: bool = False) -> Buffer:
        live = _view(storage, _BITS[dtype.itemsize], *layout)
        return Buffer(names, dtype, live, live.clone(), is_private, is_margin)

    layouts: dict[tuple[Any, ...], list[str]] = {}
    for name, tensor in named:
        view = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.stride(), strict=True))
        layouts.setdefault((view.dtype, view.storage_offset(), shape, view.stride()), []).append(name)
    buffers = [buffer(names, *layout) for layout, names in layouts.items()]
    if not is_private:
        return buffers
    ordered = sorted(buffers, key=lambda each: _span(each.live))
    covered = 0
    for each, following in zip(ordered, [*ordered[1:], None], strict=True):
        (start, end), size = _span(each.live), each.dtype.itemsize
        limit = storage.nbytes() if following is None else _span(following.live)[0]
        after = max(covered, end)
        gaps = (max(covered, start - _MARGIN_BYTES), start), (after, min(limit, after + _MARGIN_BYTES))
        covered = max(gaps[1])
        for low, high in gaps:
            if (count := high // size - (first := -(-low // size))) > 0:
                buffers.append(buffer(each.names, each.dtype, first, (count,), (1,), is_margin=True))
    return buffers


def _span(view: torch.Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    start = int(view.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return start * view.itemsize, (start + last + 1) * view.itemsize
