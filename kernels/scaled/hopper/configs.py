"""The Hopper kernel's search space, register and shared-memory budgets, pruning rules and starting configs."""

from collections.abc import Iterator, Sequence
from itertools import islice, product, tee
from typing import Any

from warptune.kernels.common.heuristics import GROUPS, SPLITS, is_wasteful, rough_cycles, usual_group
from warptune.kernels.common.occupancy import BLOCKS, STAGES, Tile
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import most_tiles
from warptune.records import Config, Device

TILE_BYTES = 128  # of each row of a K tile: the widest swizzle, and one block of FP8
PIECE = 128  # columns: one block of B's scales; a piece's partial sum also needs registers beside the accumulator


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "block_m": BLOCKS,
        "block_n": BLOCKS,
        "k_tiles": [1, 2, 4],
        "num_stages": STAGES,
        "swap": [False, True],
        "consumers": [1, 2, 3],
        "overlap": [False, True],
        "consumer_registers": [104, 160, 232],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def straddles(problem: BaseProblem, config: dict[str, Any]) -> bool:
    """Whether a piece's columns may lie in two of B's blocks of scales."""
    return bool(problem.weights.block_k and not config["swap"] and config["block_n"].bit_count() > 1)


def tile_of(problem: BaseProblem, config: dict[str, Any]) -> Tile:
    out_bytes, ragged = problem.output_dtype.itemsize, problem.grouped
    # A slab's rows of B lie in one block of scales, and so do a piece's unless it straddles anyway.
    grains = 1, 0 if problem.weights.block_k and not straddles(problem, config) else 8
    tile = Tile(config, TILE_BYTES, config["k_tiles"], out_bytes, 1, False, not problem.b_transposed, ragged, grains)
    if problem.weights.scale is not None:  # partial sums await promotion
        # A choice of width would stand between each promotion and the next `wgmma`. It pays only for experts' rows.
        tile.fixed_width = not (problem.grouped and config["swap"])
        in_flight = min(1 + config["overlap"], _mmas(tile))
        tile.other_registers = in_flight * tile.rows * min(tile.padded, PIECE) // 128
    if problem.weights.block_k:
        scales = (tile.padded if config["swap"] else tile.height) + 4
        tile.other_bytes = 4 * scales * config["k_tiles"] * config["num_stages"]
        if config["store_chunks"] in (2, 4) and tile.padded == 256 and tile.most_stages() < config["num_stages"]:
            return tile_of(problem, config | {"store_chunks": 8})  # less staging makes room for the last stage
    return tile


def _mmas(tile: Tile) -> int:
    """The partial sums of an FP8 stage."""
    return ceil_div(tile.padded, PIECE) * tile.k_tiles


def steps_of(problem: BaseProblem, config: dict[str, Any]) -> int:
    return ceil_div(problem.weights.row_bytes(problem.k), TILE_BYTES * config["k_tiles"])


def obstacle(problem: BaseProblem) -> str | None:
    """Why no config can run the problem."""
    if problem.weights.is_microscaled:
        return f"Hopper's matrix units have no {problem.format}; the portable and widened implementations convert it"
    if not problem.b_transposed and problem.weights.scale is not None:
        return "wgmma takes FP8 only with k contiguous"
    return problem.mixed_obstacle() or problem.tma_obstacle()


def rejects(problem: BaseProblem, config: dict[str, Any], device: Device) -> str | None:
    if reason := obstacle(problem):
        return reason
    tile = tile_of(problem, config)
    if tile.rows > 128:
        return "each consumer takes 64 or 128 rows of wgmma's left operand"
    if problem.weights.block_k and config["swap"] and config["block_n"] != tile.height:
        return "with swap, block_n must be whole slabs, so that each lies in one block of scales"
    if problem.weights.scale is not None and not tile.fixed_width and tile.widest < tile.padded:
        return f"accumulators and partial sums of {tile.rows}×{tile.padded} for each consumer need more registers"
    if reason := tile.exceeded_limit(device):
        return reason
    whole_steps = problem.weights.row_bytes(problem.k) % (TILE_BYTES * config["k_tiles"] * config["split_k"]) == 0
    if not problem.b_transposed and not whole_steps:
        return "with layout nn, a step past the end of k would read the next expert's weights"
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    tile = tile_of(problem, config)
    rows = min(problem.m, ceil_div(4 * problem.m, problem.groups))
    least_m, least_n = (16, 64) if config["swap"] else (64, 16)
    one_mma = problem.weights.scale is not None and _mmas(tile) == 1
    return bool(
        config["block_m"] > max(least_m, covering_block(rows))
        or config["block_n"] > max(least_n, covering_block(problem.n))
        or is_wasteful(config, device, most_tiles(problem, config), steps_of(problem, config), rows)
        or (config["overlap"] and one_mma)
        or tile.config != config
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or tile.rows * tile.padded < 64 * 128))
    )


# block_m, block_n, consumers and swap.
_TILES = [
    (128, 256, 2, False),
    (192, 128, 3, False),
    (128, 192, 3, True),
    (128, 128, 2, False),
    (64, 256, 2, True),
    (64, 192, 3, True),
    (64, 128, 2, True),
    (64, 128, 1, False),
    (128, 64, 2, False),
    (64, 64, 1, False),
    (64, 32, 1, False),
    *((rows, 64 * consumers, consumers, True) for rows in (32, 16) for consumers in (1, 2)),
]
_LEADING, _VARIED = 5, 3
_MEMORY_BOUND_ROWS = 128  # of one expert


def starts(problem: BaseProblem, device: Device) -> Iterator[Config]:
    """A sound config for each shape of tile, the most promising first. Variants of the best follow the leaders."""
    if obstacle(problem):
        return
    tiles = [_tile_config(problem, device, *tile, splits) for tile, splits in product(_TILES, (1, 2, 4, 8))]
    # Where memory is the limit many tie. The tile that just covers an expert's rows then loads the least.
    covering = covering_block(_usual_rows(problem))
    tiles.sort(key=lambda c: (_rough_cycles(problem, c, device), c["block_m"] < covering, c["block_m"]))
    configs, again = tee(filter(None, (next(_pipelines(problem, tile, device), None) for tile in tiles)))
    yield from islice(configs, _LEADING)
    for config in islice(again, _VARIED):
        yield from filter(None, _variants(problem, config, device))
    yield from configs


def _usual_rows(problem: BaseProblem) -> int:
    """The rows of a busy expert."""
    return min(problem.m, ceil_div(2 * problem.m, problem.groups))


def _tile_config(
    problem: BaseProblem, device: Device, block_m: int, block_n: int, consumers: int, swap: bool, splits: int
) -> dict[str, Any]:
    """A config without its pipeline."""
    rows = block_m + block_n
    config: dict[str, Any] = {
        "implementation": "hopper",
        "block_m": block_m,
        "block_n": block_n,
        "k_tiles": 1,
        "swap": swap,
        "consumers": consumers,
        "consumer_registers": 160 if consumers == 3 else 232,
        "group_m": usual_group(_usual_rows(problem), block_m),
        "split_k": splits,
        "store": "direct" if splits > 1 or problem.tma_store_obstacle() else "tma",
    }
    if steps_of(problem, config) >= 8:
        config["k_tiles"] = _fewest_k_tiles(problem, config) if rows > 160 else 2 if rows > 96 else 4
    config["persistent"] = most_tiles(problem, config) * splits > device.sm_count
    return config


def _fewest_k_tiles(problem: BaseProblem, config: dict[str, Any]) -> int:
    """A lone FP8 consumer has nobody to run `wgmma` while it promotes, so it needs a second K tile in the stage."""
    return 2 if config["consumers"] == 1 and problem.weights.scale is not None else 1


def _pipelines(
    problem: BaseProblem, config: dict[str, Any], device: Device, store_chunks: Sequence[int] = (1, 2)
) -> Iterator[dict[str, Any]]:
    """The config with each pipeline that fits and is worth a trial, the deepest first."""
    overlap = problem.weights.scale is None or config["k_tiles"] > 1
    for stages, chunks in product((8, 6, 5, 4, 3), store_chunks):
        filled = config | {"num_stages": stages, "store_chunks": chunks, "overlap": overlap}
        if not rejects(problem, filled, device) and not skips(problem, filled, device):
            yield filled


def _variants(problem: BaseProblem, config: dict[str, Any], device: Device) -> Iterator[dict[str, Any] | None]:
    """The choices that only a measurement can settle."""
    if _usual_rows(problem) > _MEMORY_BOUND_ROWS:
        # Staged whole, a tile leaves without a wait for its first half. That costs a stage, and pays where k is short.
        if config["store_chunks"] > 1:
            yield next(_pipelines(problem, config, device, (1,)), None)
        return
    fewer = max(_fewest_k_tiles(problem, config), config["k_tiles"] // 2)
    other = 2 * fewer if fewer == config["k_tiles"] else fewer
    yield next(_pipelines(problem, config | {"k_tiles": other}, device), None)
    # Programs that share an SM fill each other's pauses, and the GPU hands them to whichever SM is free.
    registers = 160 if config["consumers"] == 1 else 104
    pipelines = _pipelines(
        problem, config | {"persistent": False, "k_tiles": fewer, "consumer_registers": registers}, device
    )
    yield next((each for each in pipelines if tile_of(problem, each).programs_per_sm > 1), None)


def _rough_cycles(problem: BaseProblem, config: dict[str, Any], device: Device) -> float:
    block_m, block_n, busy = config["block_m"], config["block_n"], min(problem.groups, problem.m)
    # An expert's last tile is half full on average.
    tile_rows = max(busy, problem.m // block_m + busy // 2) if problem.grouped else ceil_div(problem.m, block_m)
    tiles, depth = tile_rows * ceil_div(problem.n, block_n), problem.weights.row_bytes(problem.k)
    read = (problem.m + busy * problem.n) * depth
    pauses = problem.m > 64 * busy  # with fewer rows memory is the limit, and loads go on while a tile is written
    return rough_cycles((block_m, block_n), tiles, config["split_k"], depth, read, device.sm_count, pauses)
