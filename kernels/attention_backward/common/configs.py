"""What the implementations' configs share: the splits of a group's heads."""

from typing import Any

from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.common.sizes import ceil_div
from warptune.records import Device

SPLITS = [1, 2, 4, 8, 16]
DESCRIPTIONS = {
    "splits": "At most so many programs share the query heads of one tile of keys. Their dK and dV are added in a "
    "fixed order. It fills the GPU where there are few keys",
}
_ENOUGH_WAVES = 8


def split_count(problem: BackwardProblem, config: dict[str, Any]) -> int:
    """The largest divisor of the group that the config allows."""
    return max(count for count in range(1, int(config["splits"]) + 1) if problem.group % count == 0)


def wastes_splits(problem: BackwardProblem, config: dict[str, Any], device: Device) -> bool:
    """Whether a smaller value means the same, or there are programs enough without."""
    count = split_count(problem, config)
    plenty = key_tiles(problem, 128) * count > 2 * _ENOUGH_WAVES * device.sm_count
    return bool(2 * count <= config["splits"] or (count > 1 and plenty))


def key_tiles(problem: BackwardProblem, block_n: int) -> int:
    """With no splits. Ragged sequences are taken to be half full."""
    keys = ceil_div(problem.kv_len, 2) if problem.ragged and problem.batch > 1 else problem.kv_len
    return problem.batch * problem.kv_heads * ceil_div(keys, block_n)
