"""A rough cost of a tiled product on Hopper, good only for choosing which configs to try first."""

from warptune.kernels.common.sizes import ceil_div

_SM_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 64, 2000
_PRODUCT_BYTES_PER_CYCLE = 4096  # outputs times bytes of depth, which is the same for 8 and for 16 bits


def rough_cycles(
    tile: tuple[int, int],
    tiles: int,
    splits: int,
    depth_bytes: int,
    read_bytes: int,
    sm_count: int,
    pauses: bool = True,
) -> float:
    """Waves of tiles, each bound by the matrix units or by what one SM can load, and all by memory.

    `pauses` says whether the matrix units idle while a tile is written.
    """
    waves, outputs = ceil_div(tiles * splits, sm_count), tile[0] * tile[1]
    loading = sum(tile) / _SM_BYTES_PER_CYCLE
    working = (max(outputs / _PRODUCT_BYTES_PER_CYCLE, loading) + loading / 4) * depth_bytes / splits
    summing = 3000 + outputs * splits / 4 if splits > 1 else 0
    return max(waves * working, read_bytes / _MEMORY_BYTES_PER_CYCLE) + waves * (summing + 1000 * pauses)
