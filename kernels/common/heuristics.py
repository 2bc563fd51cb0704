"""What the matmuls share in choosing configs: the tile order and split-K."""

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
