"""Tensors moved between margins of known bytes, so that a stray write shows."""

import torch

_MARGIN_BYTES = 64 * 1024
# Around inputs: NaN in every floating-point type, so that a stray read spoils the result.
INPUT_FILL = 0xFF
# Around outputs: something else, so that copying an input's margin over an output's shows too.
OUTPUT_FILL = 0xA5


class Guarded:
    """A copy of a tensor's whole storage between two margins."""

    def __init__(self, tensor: torch.Tensor, fill: int) -> None:
        self._fill = fill
        self._size = tensor.untyped_storage().nbytes()
        padded = -(-self._size // 8) * 8  # so that it can be compared eight bytes at a time
        self.memory = torch.full((padded + 2 * _MARGIN_BYTES,), fill, dtype=torch.uint8, device=tensor.device)
        self._inside = self.memory[_MARGIN_BYTES : _MARGIN_BYTES + self._size]

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same place in this memory as `tensor` has in its own, so strides and alignment are kept."""
        offset = _MARGIN_BYTES // tensor.element_size() + tensor.storage_offset()
        return self.memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def copy_storage(self, tensor: torch.Tensor) -> None:
        self._inside.copy_(bytes_of_storage(tensor))

    def stray_write(self, tensor: torch.Tensor) -> str | None:
        """Where a byte that is no part of `tensor`, a view of this memory, has changed."""
        before, after = self.memory[:_MARGIN_BYTES], self.memory[_MARGIN_BYTES + self._size :]
        if bool(torch.cat((before, after)).ne(self._fill).any()):
            if len(past := after.ne(self._fill).nonzero()):
                return f"up to {int(past[-1]) + 1:,} bytes past the end"
            return f"up to {_MARGIN_BYTES - int(before.ne(self._fill).nonzero()[0]):,} bytes before the start"
        if tensor.nbytes < self._size:
            gaps, size = self.memory.clone(), tensor.element_size()
            strides = [*(stride * size for stride in tensor.stride()), 1]
            gaps.as_strided((*tensor.shape, size), strides, int(tensor.storage_offset()) * size).fill_(self._fill)
            if bool(gaps.ne(self._fill).any()):
                return "into the gaps between the elements"
        return None


class Snapshot:
    """Remembers a tensor's whole storage, bit for bit."""

    def __init__(self, tensor: torch.Tensor) -> None:
        memory = bytes_of_storage(tensor)
        self._live = memory.view(torch.int64) if len(memory) % 8 == 0 and len(memory) else memory
        self._kept = self._live.clone()

    def unchanged(self) -> bool:
        return torch.equal(self._live, self._kept)


def bytes_of_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
