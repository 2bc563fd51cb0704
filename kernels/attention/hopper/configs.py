"""Which configs exist, which are legal, which are worth a trial, and which come first."""

import math
from typing import Any

from warptune.kernels.attention.common.configs import BANDS, ORDERS, lacking, too_many_tiles, wastes_schedule
from warptune.kernels.attention.cost import keys_seen
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.space import config_key
from warptune.kernels.core.targets import shared_memory_shortage, target_of
from warptune.records import Config, Device

CONSUMER_ROWS = 64
_WIDEST_STRIP = 256
_WORKING_REGISTERS = 24
_BOOKKEEPING_BYTES = 1024
_EVEN_ROUNDS = 24
_LONG_KEYS = 2048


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
        "hold_q": [False, True],
        "persistent": [False, True],
        "order": ORDERS,
        "band": BANDS,
    }


def strip_columns(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """Q and K are padded to whole swizzled rows, and cut into as few strips as their powers of two allow."""
    row = min(int(config["swizzle"]) // 2, next_power_of_two(problem.head_dim))
    return math.gcd(ceil_div(problem.head_dim, row) * row, _WIDEST_STRIP)


def _depth(problem: AttentionProblem, config: dict[str, Any]) -> int:
    strip = strip_columns(problem, config)
    return ceil_div(problem.head_dim, strip) * strip


def consumer_registers(config: dict[str, Any]) -> int:
    return 160 if config["consumers"] == 3 else 232


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return problem.batch * problem.heads * ceil_div(problem.q_len, CONSUMER_ROWS * config["consumers"])


def shared_bytes(problem: AttentionProblem, config: dict[str, Any]) -> int:
    rows, depth = CONSUMER_ROWS * config["consumers"], _depth(problem, config)
    width = next_power_of_two(problem.v_head_dim)
    elements = rows * (config["q_stages"] * depth + width) + config["num_stages"] * config["block_n"] * (depth + width)
    return int(2 * elements + _BOOKKEEPING_BYTES)


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    if reason := lacking(problem, "page_size", "fp8", "packed", "left_padding", "softcap", "sinks"):
        return reason
    # The output, the scores, and the probabilities of the block before in 16 bits.
    held = next_power_of_two(problem.v_head_dim) // 2 + config["block_n"] * 3 // 4
    held += _depth(problem, config) // 4 if config["hold_q"] else 0
    if held + _WORKING_REGISTERS > consumer_registers(config):
        return f"a consumer's matrices take {held} registers of each thread, which leaves too few"
    return shared_memory_shortage(shared_bytes(problem, config), device) or too_many_tiles(tile_count(problem, config))


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    return bool(
        CONSUMER_ROWS * config["consumers"] >= problem.q_len + CONSUMER_ROWS
        or wastes_schedule(problem, config)
        or _suits_portable(problem, config, device)
        or config["block_n"] > max(32, next_power_of_two(problem.kv_len))
        or (config["persistent"] and tile_count(problem, config) <= device.sm_count)
        or (config["q_stages"] > 1 and not config["persistent"])
    )


def _suits_portable(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    """That one fills a tile with a group's heads, and splits long keys over SMs that would be idle."""
    half_empty = problem.group > 1 and 2 * problem.q_len <= CONSUMER_ROWS
    long_keys = keys_seen(problem, problem.q_len, problem.kv_len) >= _LONG_KEYS
    return half_empty or (long_keys and 2 * tile_count(problem, config) <= device.sm_count)


def starts(problem: AttentionProblem, device: Device) -> list[Config]:
    """Builds are slow, so a short search tries little else. Each after the first changes one idea."""
    paired = problem.causal and not problem.window
    # With a narrow head the softmax takes longer than the products, and a third consumer fills the gaps.
    usual = {"consumers": 3 if problem.v_head_dim <= 64 else 2, "overlap": False, "hold_q": False}
    order = {"order": "paired" if paired else "longest_first", "band": 1}
    changes: list[dict[str, Any]] = [{}, {"hold_q": True}, {"overlap": True}]
    if paired and (band := _even_band(problem, device)):
        changes.append({"order": "longest_first", "band": band})
    changes += [{"consumers": 2}, {"consumers": 3}, {"consumers": 1, "overlap": True}]
    found = (_filled(problem, device, usual | order | change) for change in changes)
    return list({config_key(config): config for config in found if config}.values())


def _even_band(problem: AttentionProblem, device: Device) -> int | None:
    """Programs take their tiles back and forth. That evens out a band's lengths only over many rounds."""
    rows = ceil_div(problem.q_len, 2 * CONSUMER_ROWS)
    return next((band for band in BANDS if band * rows >= _EVEN_ROUNDS * device.sm_count), None)


def _filled(problem: AttentionProblem, device: Device, chosen: dict[str, Any]) -> Config | None:
    """With the widest block that fits."""
    persistent = tile_count(problem, chosen) > device.sm_count
    if not persistent:
        chosen = chosen | {"order": "longest_first", "band": 1}
    # Strips of 32 columns waste no products on a head of 80 or 96.
    swizzle = 64 if problem.head_dim > 64 and 0 < problem.head_dim % 64 <= 32 else 128
    for block_n in (128, 64, 32):
        for stages, q_stages in ((3, 2), (2, 2), (2, 1)):
            sizes = {"block_n": block_n, "num_stages": stages, "q_stages": q_stages, "swizzle": swizzle}
            config = {"implementation": "hopper", **chosen, **sizes, "persistent": persistent}
            if not rejects(problem, config, device) and not skips(problem, config, device):
                return config
    return None
