"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from warptune.kernels.common.heuristics import GROUPS, SPLITS, rough_cycles, usual_group
from warptune.kernels.common.occupancy import BLOCKS, STAGES, Tile
from warptune.kernels.common.repacking import LINE_BYTES
from warptune.kernels.common.sizes import covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import tile_count, wastes_schedule
from warptune.records import Config, Device, Scalar


def tile_of(problem: MatmulProblem, config: dict[str, Any]) -> Tile:
    """A K tile is as deep as the swizzle is wide, so a deeper `block_k` is several of them."""
    depth = config["block_k"] * problem.element_bytes
    swizzle = min(config["swizzle"], depth)
    k_tiles = config["k_tiles"] * depth // swizzle
    out_bytes = problem.output_dtype.itemsize
    return Tile(config, swizzle, k_tiles, out_bytes, problem.parts, problem.a_transposed, not problem.b_transposed)


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "block_m": BLOCKS,
        "block_n": BLOCKS,
        "block_k": [32, 64, 128],
        "k_tiles": [1, 2, 4],
        "num_stages": STAGES,
        "swizzle": [32, 64, 128],
        "repack": [False, True],
        "swap": [False, True],
        "producers": [1, 2],
        "consumers": [1, 2, 3],
        "take_turns": [False, True],
        "overlap": [False, True],
        "consumer_registers": [104, 160, 232],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    if problem.element_bytes != 2:
        return "this implementation multiplies bfloat16 and float16"
    if config["take_turns"] and (config["consumers"] == 1 or not config["persistent"]):
        return "taking turns needs several consumers, and a persistent program with several tiles"
    if reason := tile_of(problem, config).exceeded_limit(device):
        return reason
    if not config["repack"] and (obstacle := problem.tma_obstacle()):
        return obstacle
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    shape, works = tile_of(problem, config), tile_count(problem, config) * config["split_k"]
    least_m, least_n = (16, 64) if config["swap"] else (64, 16)
    return (
        config["block_m"] > max(least_m, covering_block(problem.m))
        or config["block_n"] > max(least_n, covering_block(problem.width))
        or wastes_schedule(problem, config, device, config["block_k"] * config["k_tiles"])
        # A narrower swizzle than the tile allows only adds bank conflicts.
        or config["swizzle"] < min(128, config["block_k"] * problem.element_bytes)
        or (config["repack"] and on_cache_lines(problem))
        # Without overlap the ring is a stage deeper, but the matrix units pause. Only a small tile has time for that.
        or (not config["overlap"] and config["block_m"] * config["block_n"] * problem.parts > 64 * 128)
        or (config["take_turns"] and works <= device.sm_count)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or shape.rows * shape.width < 64 * 128))
    )


def on_cache_lines(problem: MatmulProblem) -> bool:
    return problem.aligned and not any(length * problem.element_bytes % LINE_BYTES for length in problem.row_lengths)


def starts(problem: MatmulProblem, device: Device) -> Iterator[Config]:
    """A sound config for each shape of tile, the most promising first. Lazy, as an op may wait for the default."""
    if problem.element_bytes != 2:
        return
    outlines = [
        _outline(problem, device, block_m, block_n // problem.parts, consumers, swap, take_turns, splits)
        for block_m, block_n, consumers, swap, take_turns in _tiles(problem)
        if block_n // problem.parts in BLOCKS
        for splits in SPLITS
    ]
    outlines.sort(key=lambda config: _rough_cycles(problem, config, device))
    configs = filter(None, (_with_deepest_ring(problem, outline, device) for outline in outlines))
    if (first := next(configs, None)) is None:
        return
    yield first
    if problem.m <= 32:
        following = list(islice(configs, 2))
        for config in (first, *following):
            yield from _shallower(problem, config, device)
        yield from following
    yield from configs


def _shallower(problem: MatmulProblem, config: dict[str, Any], device: Device) -> list[Config]:
    """Where memory is the limit, too many loads in flight let some SMs starve others, and the slowest sets the time."""
    if config["split_k"] > 1:
        return []
    variant = config | {"num_stages": 3, "persistent": False, "consumer_registers": 104, "store_chunks": 1}
    variant["k_tiles"] = 4 if config["block_n"] * problem.parts <= 64 else 2
    if rejects(problem, variant, device):
        return []
    return [variant | {"overlap": tile_of(problem, variant).programs_per_sm > 1}]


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
        (64, 192, 3, True, False),
        (64, 128, 1, False, False),
        (128, 64, 2, False, False),
        (128, 64, 1, True, False),
        (128, 32, 1, False, False),
        (64, 64, 1, False, False),
    ]


def _outline(
    problem: MatmulProblem,
    device: Device,
    block_m: int,
    block_n: int,
    consumers: int,
    swap: bool,
    turns: bool,
    splits: Scalar,
) -> dict[str, Any]:
    """A config without its ring."""
    rows = block_m + block_n * problem.parts
    config: dict[str, Any] = {
        "implementation": "hopper",
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 64,
        "k_tiles": 1 if rows > 128 or problem.k < 1024 else 2 if rows > 96 else 4,
        "num_stages": 0,
        "swizzle": 128,
        # A copy pays where each of its rows is then read for many tiles.
        "repack": bool(problem.tma_obstacle())
        or (not on_cache_lines(problem) and min(problem.m, problem.width) >= 2048),
        "swap": swap,
        "producers": 1,
        "consumers": consumers,
        "take_turns": turns,
        "overlap": True,
        "consumer_registers": 160 if consumers == 3 else 232,
        "group_m": usual_group(problem.m, block_m),
        "persistent": False,
        "split_k": splits,
        "store": "direct" if splits != 1 or problem.tma_store_obstacle() else "tma",
        "store_chunks": 1,
    }
    return config | {"persistent": tile_count(problem, config) * config["split_k"] > device.sm_count}


def _with_deepest_ring(problem: MatmulProblem, config: dict[str, Any], device: Device) -> Config | None:
    """None if this shape is illegal or wasteful."""
    rings = [(stages, chunks) for stages in (8, 6, 5, 4, 3) for chunks in (1, 2, 4, 8)]
    # The matrix units idle during the store, so it goes out in few pieces.
    if config["persistent"] and not config["take_turns"]:
        rings.sort(key=lambda ring: (ring[0] < 4, ring[1]))
    for stages, chunks in rings:
        filled = config | {"num_stages": stages, "store_chunks": chunks}
        if not rejects(problem, filled, device) and not skips(problem, filled, device):
            return filled
    return None


def _rough_cycles(problem: MatmulProblem, config: dict[str, Any], device: Device) -> float:
    tile, depth = (config["block_m"], config["block_n"] * problem.parts), problem.k * problem.element_bytes
    pauses, read = not config["take_turns"] or problem.m <= tile[0], (problem.m + problem.n) * depth
    return rough_cycles(tile, tile_count(problem, config), config["split_k"], depth, read, device.sm_count, pauses)
