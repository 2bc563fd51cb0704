"""Split-K's sums and arrival counters. The last program to arrive resets its counter, so no launch clears them."""

from functools import cache

import torch

_SHARED_COUNTERS = 4096


def split_workspace(
    tiles: int, splits: int, tile_elements: int, writers: int, device: torch.device
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if splits == 1:
        return None, None
    sums = torch.empty(tiles * splits * tile_elements, dtype=torch.float32, device=device)
    return sums, zeroed_counters(tiles * writers, device)


def zeroed_counters(count: int, device: torch.device) -> torch.Tensor:
    # A captured graph may be replayed on any stream, so it gets counters of its own.
    if device.type != "cuda" or count > _SHARED_COUNTERS or torch.cuda.is_current_stream_capturing():
        return torch.zeros(count, dtype=torch.int32, device=device)
    return _counters_of_stream(device, torch.cuda.current_stream(device).cuda_stream)


@cache
def _counters_of_stream(device: torch.device, stream: int) -> torch.Tensor:
    return torch.zeros(_SHARED_COUNTERS, dtype=torch.int32, device=device)
