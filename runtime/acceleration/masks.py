"""Reads a dense attention mask as padding, a causal diagonal and a window, where it is exactly that."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

ARBITRARY = "its mask is more than padding, causality and a window"


class Pattern(NamedTuple):
    """In the terms of the op `attention`, once the keys are cut to `keys`."""

    keys: int
    causal: bool = False
    window: int = 0
    starts: torch.Tensor | None = None
    ends: torch.Tensor | None = None
    # With `causal` and `ends`, the queries are padded on the right from this one on. The padding sees all real keys.
    first_padded: int = 0
    has_empty_rows: bool = False


# A mask's pattern, its version, and the layers that have used it.
_read: Any = WeakIdKeyDictionary()


def pattern_of(mask: torch.Tensor, batch: int, layer: object) -> Pattern | str:
    """It waits for the device, once for all the layers of a pass. A layer that comes again starts a new pass."""
    state = batch, None if mask.is_inference() else mask._version  # Inference tensors do not count their changes.
    found = _read.get(mask)
    if found is None or found[1] != state or id(layer) in found[2]:
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a mask cannot be read while a CUDA graph is captured"
        found = _read[mask] = _pattern(mask, batch), state, set()
    found[2].add(id(layer))
    return found[0]  # type: ignore[no-any-return]


def _pattern(mask: torch.Tensor, batch: int) -> Pattern | str:
    """Of [batch or 1, 1, queries, keys]: booleans, or zeros and a number so low that it hides a key."""
    mask, keys = mask[:, 0], mask.shape[-1]
    visible = mask if mask.dtype == torch.bool else mask == 0
    is_any, first = visible.max(-1)
    end = (keys - visible.flip(-1).max(-1)[1]) * is_any
    columns = torch.arange(keys, device=mask.device)
    is_exact = (visible == ((columns >= first[..., None]) & (columns < end[..., None]))).all(-1)
    if mask.dtype != torch.bool:
        is_exact &= (visible | (mask <= torch.finfo(mask.dtype).min)).all(-1)
    rows = torch.stack([first, end, is_exact]).expand(3, batch, -1).cpu().numpy()
    return _fitted(rows[0], rows[1], keys, mask.device) if rows[2].all() else ARBITRARY


def _fitted(first: Any, end: Any, keys: int, device: torch.device) -> Pattern | str:
    """From each row's first visible key and the end of its last, as [batch, queries]. An empty row has zeros."""
    queries, is_seen = first.shape[1], end > 0
    ends = end.max(1, keepdims=True)
    starts = np.minimum(np.where(is_seen, first, keys).min(1, keepdims=True), ends)

    def fits(low: Any, high: Any) -> bool:
        return bool(np.where(low < high, (first == low) & (end == high), ~is_seen).all())

    def table(values: Any, usual: int) -> torch.Tensor | None:
        return None if (values == usual).all() else torch.tensor(values[:, 0], dtype=torch.int32, device=device)

    common: dict[str, Any] = {"has_empty_rows": not is_seen.all()}
    if not is_seen.any():
        return ARBITRARY
    if fits(starts, ends):
        return Pattern(used := int(ends.max()), starts=table(starts, 0), ends=table(ends, used), **common)
    offset = int(np.where(is_seen, end - np.arange(1, queries + 1), -queries).max())
    diagonal, used = np.arange(1, queries + 1) + offset, queries + offset
    if used > keys:
        return ARBITRARY
    if fits(starts, diagonal):
        return Pattern(used, True, starts=table(starts, 0), **common)
    window = int((end - first).max())
    if fits(np.maximum(starts, diagonal - window), diagonal):
        return Pattern(used, True, window, table(starts, 0), **common)
    if fits(starts, np.minimum(ends, diagonal)) and ends.min() > 0:
        return Pattern(used, True, 0, table(starts, 0), table(ends, used), max(0, int(ends.min()) - offset), **common)
    return ARBITRARY
