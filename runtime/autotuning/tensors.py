"""Backs up and restores the caller's tensors, and finds what a kernel wrote to them.

Whole storages are kept, since a kernel gets a pointer and may write outside its view. They are handled through tensors
of our own, so autograd sees no change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

# It bounds the temporary memory of a comparison.
_CHUNK_BYTES = 64 << 20
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Chunk:
    """Part of one storage. `live` and `saved` are integers, so that NaN equals NaN."""

    name: str
    dtype: torch.dtype
    live: torch.Tensor
    saved: torch.Tensor


class TensorBackup:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        views: dict[object, dict[str, torch.Tensor]] = {}
        for name, tensor in tensors.items():
            storage = tensor.untyped_storage()
            views.setdefault((storage.device, storage.data_ptr(), storage.nbytes()), {})[name] = tensor
        self._chunks = [chunk for sharing in views.values() for chunk in _chunks(sharing)]
        self._written: set[Chunk] = set()

    def changed(self) -> list[Chunk]:
        changed = [chunk for chunk in self._chunks if not torch.equal(chunk.live, chunk.saved)]
        self._written.update(changed)
        return changed

    def rewind(self) -> None:
        """Restores the chunks that were ever found changed, without waiting for the GPU."""
        for chunk in self._written:
            chunk.live.copy_(chunk.saved)

    def restore(self) -> None:
        """What was only read is never written."""
        try:
            self.changed()
        except torch.OutOfMemoryError:
            self._written.update(self._chunks)
        self.rewind()


def _chunks(views: Mapping[str, torch.Tensor]) -> list[Chunk]:
    """Of one storage. It is cut where a view begins, and each part is read as that view's dtype."""
    storage = next(iter(views.values())).untyped_storage()
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    starts = {int(view.storage_offset()) * view.itemsize: name for name, view in views.items()}
    first, *later = sorted(starts)
    cuts = [0, *later, len(memory)]
    chunks = []
    for start, end, name in zip(cuts, cuts[1:], (starts[at] for at in (first, *later)), strict=False):
        for at in range(start, min(end, len(memory)), _CHUNK_BYTES):
            part, dtype = memory[at : min(at + _CHUNK_BYTES, end)], views[name].dtype.to_real()
            dtype = dtype if len(part) % dtype.itemsize == 0 else torch.uint8
            live = part.view(_BITS[dtype.itemsize])
            chunks.append(Chunk(name, dtype, live, live.clone()))
    return chunks
