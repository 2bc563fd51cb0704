"""What the matmuls share in choosing configs: tile order, split-K, and a rough cost of a tiling on Hopper."""

from typing import Any

from warptune.kernels.common.sizes import ceil_div
from warptune.records import Device, Scalar

GROUPS: list[Scalar] = [1, 4, 8, 16, 32]
SPLITS: list[Scalar] = [1, 2, 3, 4, 8, 16]


def usual_group(rows: int, block_m: int) -> int:
    """Even in a single wave, programs that share a strip of B are fastest as neighbours."""
    return 16 if rows > 7 * block_m else 4 if rows > block_m else 1


def is_wasteful(config: dict[str, Any], device: Device, tiles: int, steps: int, rows: int) -> bool:
    """Whether the config splits, loops or reorders where that cannot gain anything."""
    splits, group = config["split_k"], config["group_m"]
    return bool(
        (splits > 1 and (tiles * splits > 8 * device.sm_count or steps < 2 * splits))
        or (config["persistent"] and tiles * splits <= device.sm_count)
        or (group > 1 and group >= 4 * ceil_div(rows, config["block_m"]))
    )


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
