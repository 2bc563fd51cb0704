"""Split-K's partial sums and arrival counters. The last program to arrive resets its counter, so none is cleared."""

import threading
from functools import cache

import torch

from warptune.kernels.common.sizes import ceil_div

_SHARED_COUNTERS = 4096
_RESERVED_COUNTERS = 1 << 18
_LINE = 32  # counters in a cache line

# What is left of each GPU's counters for captured launches. It also keeps those that were given out alive.
_reserves: dict[torch.device, torch.Tensor] = {}
_reserving = threading.Lock()


def split_workspace(
    tiles: int, splits: int, tile_elements: int, writers: int, device: torch.device
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if splits == 1:
        return None, None
    sums = torch.empty(tiles * splits * tile_elements, dtype=torch.float32, device=device)
    return sums, zeroed_counters(tiles * writers, device)


def zeroed_counters(count: int, device: torch.device) -> torch.Tensor:
    if device.type != "cuda" or count > _SHARED_COUNTERS:
        return torch.zeros(count, dtype=torch.int32, device=device)
    if torch.cuda.is_current_stream_capturing():
        return _counters_of_graph(count, device)
    return _counters_of_stream(device, torch.cuda.current_stream(device).cuda_stream)


def _counters_of_graph(count: int, device: torch.device) -> torch.Tensor:
    """Its own, as it may be replayed on any stream. Zeroing them here would add a kernel to every replay."""
    taken = ceil_div(count, _LINE) * _LINE
    with _reserving:
        if device not in _reserves or len(_reserves[device]) < taken:
            return torch.zeros(count, dtype=torch.int32, device=device)
        counters, _reserves[device] = _reserves[device][:taken], _reserves[device][taken:]
    return counters


@cache
def _counters_of_stream(device: torch.device, stream: int) -> torch.Tensor:
    with _reserving:
        if device not in _reserves:
            _reserves[device] = torch.zeros(_RESERVED_COUNTERS, dtype=torch.int32, device=device)
    return torch.zeros(_SHARED_COUNTERS, dtype=torch.int32, device=device)
