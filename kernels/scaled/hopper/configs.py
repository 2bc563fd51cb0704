"""The Hopper kernel's search space, register and shared-memory budgets, pruning rules and starting configs."""

from collections.abc import Iterator
from functools import partial
from math import gcd
from typing import Any

from warptune.kernels.common import fitting
from warptune.kernels.common.cost_model import CostModel, Product
from warptune.kernels.common.heuristics import GROUPS, SPLITS, is_wasteful, usual_group
from warptune.kernels.common.occupancy import BLOCKS, MULTICASTS, STAGES, Tile
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import most_tiles
from warptune.records import Config, Device

TILE_BYTES = 128  # of each row of a K tile: the widest swizzle, and one block of FP8
PIECE = 128  # columns: one block of B's scales; a piece's partial sum also needs registers beside the accumulator
_WIDEST_PIECE = 192
_LEADERS, _FOLLOWERS = 6, 10
_TEAMS = (64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False)
_SHAPES = [(True, *team, widest) for team, widest in zip(_TEAMS, (256, 256, 192, 200), strict=True)]
_SHAPES.append((False, 128, 2, False, 256))
_FP8_SHAPES = [(True, *team, 128) for team in _TEAMS[:3]]
_FP8_SHAPES += [(False, *team, widest) for team, widest in zip(_TEAMS, (192, 256, 128), strict=False)]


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
        "multicast": MULTICASTS,
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def straddle(problem: BaseProblem, config: dict[str, Any]) -> int:
    """Where a piece may lie in two of B's blocks of scales, the columns that always lie in one. Otherwise 0."""
    straddles = problem.weights.block_k and not config["swap"] and config["block_n"].bit_count() > 1
    return gcd(config["block_n"], PIECE) if straddles else 0


def piece_of(problem: BaseProblem, config: dict[str, Any]) -> int:
    """The most columns of one partial sum. With block scales they must lie within two blocks."""
    if config["swap"] or config["consumer_registers"] < 232:
        return PIECE
    whole = PIECE + straddle(problem, config) if problem.weights.block_k else _WIDEST_PIECE
    return config["block_n"] if PIECE < config["block_n"] <= whole else PIECE


def tile_of(problem: BaseProblem, config: dict[str, Any]) -> Tile:
    out_bytes, ragged = problem.output_dtype.itemsize, problem.grouped
    # With block scales the kernel must know where a tile may start within a block.
    grains = 1, straddle(problem, config) if problem.weights.block_k else 8
    tile = Tile(config, TILE_BYTES, config["k_tiles"], out_bytes, 1, False, not problem.b_transposed, ragged, grains)
    if problem.weights.scale is not None:  # partial sums await promotion
        # A choice of width would stand between each promotion and the next `wgmma`. It pays only for experts' rows.
        tile.fixed_width = not (problem.grouped and config["swap"])
        in_flight = min(1 + config["overlap"], _mmas(problem, tile))
        columns = tile.width if tile.fixed_width else tile.padded
        tile.other_registers = in_flight * tile.rows * min(columns, piece_of(problem, config)) // 128
    if problem.weights.block_k:
        scales = (tile.padded if config["swap"] else tile.height) + 4
        tile.other_bytes = 4 * scales * config["k_tiles"] * config["num_stages"]
    return tile


def _mmas(problem: BaseProblem, tile: Tile) -> int:
    """The partial sums of an FP8 stage."""
    return ceil_div(tile.width, piece_of(problem, tile.config)) * tile.k_tiles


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
    if reason := tile.exceeded_limit(device) or tile.unpaired(problem.m, problem.n):
        return reason
    whole_steps = problem.weights.row_bytes(problem.k) % (TILE_BYTES * config["k_tiles"] * config["split_k"]) == 0
    if not problem.b_transposed and not whole_steps:
        return "with layout nn, a step past the end of k would read the next expert's weights"
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    tile, rows = tile_of(problem, config), min(problem.m, ceil_div(4 * problem.m, problem.groups))
    one_mma = problem.weights.scale is not None and _mmas(problem, tile) == 1
    return bool(
        fitting.is_loose(config, tile, _product(problem))
        or is_wasteful(config, device, most_tiles(problem, config), steps_of(problem, config), rows)
        or (config["overlap"] and one_mma)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or tile.rows * tile.padded < 64 * 64))
    )


def _product(problem: BaseProblem) -> Product:
    row_bytes = problem.weights.row_bytes(problem.k)
    return Product(
        problem.m,
        problem.n,
        steps=ceil_div(row_bytes, TILE_BYTES),
        out_bytes=problem.output_dtype.itemsize,
        experts=problem.groups if problem.grouped else 0,
        b_transposed=not problem.b_transposed,
        promotes=problem.weights.scale is not None,
        off_lines=row_bytes % TILE_BYTES != 0,
    )


def estimate(problem: BaseProblem, config: dict[str, Any], device: Device) -> dict[str, float]:
    return fitting.estimate(_product(problem), tile_of(problem, config), device)


def starts(problem: BaseProblem, device: Device) -> Iterator[Config]:
    """By the cost model. Variants of the best follow the leaders."""
    if obstacle(problem):
        return
    sound = partial(_is_sound, problem, device)
    yield from fitting.with_variants(
        _ranked(problem, device), lambda config: filter(sound, _variants(problem, config)), _LEADERS, _FOLLOWERS
    )


def _is_sound(problem: BaseProblem, device: Device, config: dict[str, Any]) -> bool:
    return not rejects(problem, config, device) and not skips(problem, config, device)


def _ranked(problem: BaseProblem, device: Device) -> Iterator[dict[str, Any]]:
    product, by_tma = _product(problem), not problem.tma_store_obstacle()
    rows = min(problem.m, ceil_div(4 * problem.m, problem.groups))
    for candidate in CostModel(product, device).ranked(_FP8_SHAPES if product.promotes else _SHAPES):
        config = fitting.config_of(candidate, product, device.sm_count, by_tma)
        if problem.grouped:
            config["group_m"] = min(config["group_m"], usual_group(rows, config["block_m"]))
        config["persistent"] = most_tiles(problem, config) * config["split_k"] > device.sm_count
        if not problem.b_transposed:  # a step past the end of k would read the next expert's weights
            config["k_tiles"] = gcd(config["k_tiles"], product.steps)
        # With block scales each number of stages is a build.
        config = fitting.with_most_stages(config, partial(tile_of, problem), 6 if problem.weights.block_k else 16)
        # Staged whole, a tile leaves without a wait for its first chunk. In FP8 each width is a build anyway.
        if product.promotes and _is_sound(problem, device, whole := config | {"store_chunks": 1}):
            yield whole
        elif _is_sound(problem, device, config):
            yield config


def _variants(problem: BaseProblem, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The choices that only a measurement can settle."""
    if config["num_stages"] > 3:
        yield config | {"num_stages": config["num_stages"] - 1}
    # Where k is short, staging the tile whole is worth a stage.
    for other in ({"store_chunks": 1}, {"k_tiles": 2 if config["k_tiles"] != 2 else 4, "overlap": True}):
        yield fitting.with_most_stages(config | other, partial(tile_of, problem), config["num_stages"])
