"""The Hopper matmul's configs: which exist, which are legal, which are worth a trial, and the default."""

from typing import Any

from warptune.kernels.kernel import Choices
from warptune.kernels.matmul.hopper_budget import (
    SM_REGISTERS,
    WARPGROUP,
    WORKING_REGISTERS,
    Shape,
    program_registers,
    shared_bytes,
)
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.schedule import GROUPS, SPLITS, wastes_schedule
from warptune.kernels.matmul.tensors import tile_count
from warptune.kernels.parts.repacking import LINE_BYTES
from warptune.kernels.parts.sizes import ceil_div, covering_block
from warptune.kernels.targets import target_of
from warptune.records import Config, Device


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "block_m": [16, 32, 64, 128, 192, 256],
        "block_n": [16, 32, 64, 128, 192, 256],
        "block_k": [32, 64, 128],
        "k_tiles": [1, 2, 4],
        "num_stages": [2, 3, 4, 5, 6, 8, 12],
        "swizzle": [32, 64, 128],
        "repack": [False, True],
        "swap": [False, True],
        "producers": [1, 2],
        "consumers": [1, 2, 3],
        "take_turns": [False, True],
        "consumer_registers": [104, 160, 232],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    shape = Shape.of(config)
    if problem.element_bytes != 2:
        return "this implementation multiplies bfloat16 and float16"
    if shape.rows not in (64, 128, 256) or shape.columns == 192:
        return "each consumer takes 64, 128 or 256 rows of wgmma's left operand, and a power of two of its right"
    if config["take_turns"] and (config["consumers"] == 1 or not config["persistent"]):
        return "taking turns needs several consumers, and a persistent program with several tiles"
    accumulators = problem.parts * shape.rows * shape.columns // WARPGROUP
    if accumulators + WORKING_REGISTERS > config["consumer_registers"]:
        return f"{accumulators} accumulators for each thread need more registers"
    if program_registers(config) > SM_REGISTERS:
        return f"{config['consumers']} consumers of {config['consumer_registers']} registers do not fit in an SM"
    if shape.columns < 16 * config["store_chunks"]:
        return "a store chunk needs 16 columns"
    if (needed := shared_bytes(problem, config)) > (limit := target_of(device).shared_bytes):
        return f"it needs {needed:,} bytes of shared memory, and {device.target} has {limit:,}"
    if not config["repack"] and (obstacle := problem.tma_obstacle()):
        return obstacle
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    shape, works = Shape.of(config), tile_count(problem, config) * config["split_k"]
    least_m, least_n = (16, 64) if config["swap"] else (64, 16)
    return (
        config["block_m"] > max(least_m, covering_block(problem.m))
        or config["block_n"] > max(least_n, covering_block(problem.width))
        or wastes_schedule(problem, config, device, config["block_k"] * config["k_tiles"])
        # A narrower swizzle than the tile allows only adds bank conflicts.
        or config["swizzle"] < min(128, config["block_k"] * problem.element_bytes)
        or (config["repack"] and _on_cache_lines(problem))
        or (config["take_turns"] and works <= device.sm_count)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or shape.rows * shape.columns < 64 * 128))
    )


def _on_cache_lines(problem: MatmulProblem) -> bool:
    return problem.aligned and not any(length * problem.element_bytes % LINE_BYTES for length in problem.row_lengths)


def starts(problem: MatmulProblem, device: Device) -> list[Config]:
    """A sound config for each shape of tile, the most promising first."""
    shapes = [
        (block_m, block_n // problem.parts, consumers, swap, take_turns, splits)
        for block_m, block_n, consumers, swap, take_turns in _tiles(problem)
        for splits in (1, 2, 3, 4, 8, 16)
    ]
    configs = [config for shape in shapes if (config := _filled(problem, device, *shape)) is not None]
    return sorted(configs, key=lambda config: _rough_cycles(problem, config, device))


def _tiles(problem: MatmulProblem) -> list[tuple[int, int, int, bool, bool]]:
    """block_m, the rows of B in a tile, consumers, swap and take_turns."""
    if problem.m <= 32:
        return [
            (covering_block(problem.m), rows, consumers, True, False)
            for rows, consumers in ((64, 1), (128, 1), (128, 2), (256, 2))
        ]
    return [
        (128, 256, 2, False, False),
        (256, 128, 2, True, False),
        (192, 128, 3, False, False),
        (128, 192, 3, True, False),
        (128, 128, 2, False, True),
        (128, 128, 2, False, False),
        (64, 256, 1, False, False),
        (64, 128, 1, False, False),
        (128, 64, 2, False, False),
        (128, 64, 1, True, False),
        (128, 32, 1, False, False),
        (64, 64, 1, False, False),
    ]


def _filled(
    problem: MatmulProblem,
    device: Device,
    block_m: int,
    block_n: int,
    consumers: int,
    swap: bool,
    turns: bool,
    splits: int,
) -> Config | None:
    """With the deepest ring that fits, or None if this shape is illegal or wasteful."""
    config: dict[str, Any] = {
        "implementation": "hopper",
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 64,
        "k_tiles": 2 if block_m + block_n * problem.parts <= 128 and problem.k >= 1024 else 1,
        "num_stages": 0,
        "swizzle": 128,
        # A copy pays where each of its rows is then read for many tiles.
        "repack": bool(problem.tma_obstacle())
        or (not _on_cache_lines(problem) and min(problem.m, problem.width) >= 2048),
        "swap": swap,
        "producers": 1,
        "consumers": consumers,
        "take_turns": turns,
        "consumer_registers": 160 if consumers == 3 else 232,
        "group_m": 1,
        "persistent": False,
        "split_k": splits,
        "store": "direct" if splits > 1 or problem.m <= 32 or problem.tma_store_obstacle() else "tma",
        "store_chunks": 1,
    }
    if block_n < 16 or block_n not in (16, 32, 64, 128, 192, 256):
        return None
    if tile_count(problem, config) * splits > device.sm_count:
        config |= {"persistent": True, "group_m": 16 if problem.m > 7 * block_m else 4 if problem.m > block_m else 1}
    rings = [(stages, chunks) for stages in (8, 6, 5, 4, 3) for chunks in (1, 4, 8)]
    if config["persistent"] and not turns:  # the matrix units idle during the store, so it goes out in one piece
        rings.sort(key=lambda ring: ring[1])
    for stages, chunks in rings:
        filled = config | {"num_stages": stages, "store_chunks": chunks}
        if not rejects(problem, filled, device) and not skips(problem, filled, device):
            return filled
    return None


def _rough_cycles(problem: MatmulProblem, config: dict[str, Any], device: Device) -> float:
    """Waves of tiles, each bound by the matrix units or by what one SM can load."""
    block_m, block_n, splits = config["block_m"], config["block_n"] * problem.parts, config["split_k"]
    waves = ceil_div(tile_count(problem, config) * splits, device.sm_count)
    loading = (block_m + block_n) * problem.element_bytes / 64
    per_k = max(block_m * block_n / 2048, loading) + loading / 4
    summing = 2500 + block_m * block_n * splits / 5 if splits > 1 else 0
    return float(waves * (per_k * problem.k / splits + summing + (0 if config["take_turns"] else 1000)))
