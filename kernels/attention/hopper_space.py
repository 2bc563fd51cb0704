"""The Hopper attention's configs: which exist, which are legal, which are worth a trial, and the default."""

from typing import Any

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.kernel import Choices
from warptune.kernels.parts.sizes import ceil_div, next_power_of_two
from warptune.kernels.targets import shared_memory_shortage, target_of
from warptune.records import Config, Device

CONSUMER_ROWS = 64
_WORKING_REGISTERS = 24
_BOOKKEEPING_BYTES = 1024


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "consumers": [1, 2, 3],
        "block_n": [32, 64, 128, 256],
        "num_stages": [2, 3, 4],
        "q_stages": [1, 2],
        "swizzle": [64, 128],
        "overlap": [False, True],
        "lazy_rescale": [False, True],
        "persistent": [False, True],
        "order": ["paired", "longest_first"],
        "band": [1, 8, 32, 128],
    }


def strip_columns(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """One swizzled row of Q or K."""
    return min(int(config["swizzle"]) // 2, next_power_of_two(problem.head_dim))


def consumer_registers(config: dict[str, Any]) -> int:
    return 160 if config["consumers"] == 3 else 232


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return problem.batch * problem.heads * ceil_div(problem.q_len, CONSUMER_ROWS * config["consumers"])


def shared_bytes(problem: AttentionProblem, config: dict[str, Any]) -> int:
    strip, rows = strip_columns(problem, config), CONSUMER_ROWS * config["consumers"]
    depth, width = ceil_div(problem.head_dim, strip) * strip, next_power_of_two(problem.v_head_dim)
    elements = rows * (config["q_stages"] * depth + width) + config["num_stages"] * config["block_n"] * (depth + width)
    return int(2 * elements + _BOOKKEEPING_BYTES)


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    if problem.page_size:
        return "a paged cache is read by the portable implementation"
    # The output, the scores, and the weights of the block before in 16 bits.
    held = next_power_of_two(problem.v_head_dim) // 2 + config["block_n"] * 3 // 4
    if held + _WORKING_REGISTERS > consumer_registers(config):
        return f"the output and the scores take {held} registers of each thread, which leaves too few"
    if reason := shared_memory_shortage(shared_bytes(problem, config), device):
        return reason
    if tile_count(problem, config) >= 2**30:
        return "the tiles are too many to count in 32 bits"
    return None


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    return bool(
        CONSUMER_ROWS * config["consumers"] >= problem.q_len + CONSUMER_ROWS
        or problem.q_len <= 16  # decode needs a group's heads in one tile, and the keys split
        or config["block_n"] > max(32, next_power_of_two(problem.kv_len))
        or (config["persistent"] and tile_count(problem, config) <= device.sm_count)
        or (config["order"] == "paired" and (config["band"] > 1 or not problem.causal))
        or (config["q_stages"] > 1 and not config["persistent"])
    )


def starts(problem: AttentionProblem, device: Device) -> list[Config]:
    """The widest block that fits, for each way of arranging the consumers."""
    usual = {"consumers": 2, "lazy_rescale": False, "overlap": True, "order": "longest_first", "band": 8}
    if problem.causal and not problem.window:
        usual |= {"order": "paired", "band": 1}
    changes: list[dict[str, Any]] = [
        {},
        {"lazy_rescale": True},
        {"consumers": 3},
        {"consumers": 3, "lazy_rescale": True},
        {"order": "longest_first", "band": 32, "lazy_rescale": True},
        {"overlap": False},
        {"consumers": 1},
    ]
    return [config for change in changes if (config := _filled(problem, device, usual | change))]


def _filled(problem: AttentionProblem, device: Device, chosen: dict[str, Any]) -> Config | None:
    persistent = tile_count(problem, chosen) > device.sm_count
    if not persistent:
        chosen = chosen | {"order": "longest_first"}
    # Strips of 32 columns waste no products on a head of 80 or 96.
    swizzle = 64 if problem.head_dim > 64 and 0 < problem.head_dim % 64 <= 32 else 128
    for block_n in (128, 64, 32):
        for stages, q_stages in ((3, 2), (2, 2), (2, 1)):
            sizes = {"block_n": block_n, "num_stages": stages, "q_stages": q_stages, "swizzle": swizzle}
            config = {"implementation": "hopper", **chosen, **sizes, "persistent": persistent}
            if not rejects(problem, config, device) and not skips(problem, config, device):
                return config
    return None
