"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from functools import lru_cache, partial
from heapq import merge
from math import gcd
from typing import Any

from warptune.kernels.common import fitting
from warptune.kernels.common.activations import BUILT_IN
from warptune.kernels.common.cost_model import CostModel, Product, Shapes, memory_bandwidth
from warptune.kernels.common.heuristics import GROUPS, SPLITS
from warptune.kernels.common.occupancy import BLOCKS, MULTICASTS, STAGES, Tile
from warptune.kernels.common.repacking import LINE_BYTES
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import tile_count, wastes_schedule
from warptune.records import Config, Device

_ELEMENT_BYTES = 2
_LEADERS, _FOLLOWERS = 8, 16


def tile_of(problem: MatmulProblem, config: dict[str, Any]) -> Tile:
    return _tile(_product(problem, config["repack"]), config)


def _tile(product: Product, config: dict[str, Any]) -> Tile:
    """A K tile is as deep as the swizzle is wide, so a deeper `block_k` is several of them."""
    depth = config["block_k"] * _ELEMENT_BYTES
    swizzle = min(config["swizzle"], depth)
    k_tiles = config["k_tiles"] * depth // swizzle
    return Tile(config, swizzle, k_tiles, product.out_bytes, product.parts, product.a_transposed, product.b_transposed)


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
        "multicast": MULTICASTS,
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    if problem.element_bytes != _ELEMENT_BYTES:
        return "this implementation multiplies bfloat16 and float16"
    product = _product(problem, config["repack"])
    if reason := _misfit(product, _tile(product, config), device):
        return reason
    if not config["repack"] and (obstacle := problem.tma_obstacle()):
        return obstacle
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def _misfit(product: Product, tile: Tile, device: Device) -> str | None:
    config = tile.config
    if config["take_turns"] and (config["consumers"] == 1 or not config["persistent"]):
        return "taking turns needs several consumers, and a persistent program with several tiles"
    return tile.exceeded_limit(device) or tile.unpaired(product.m, product.n)


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    product = _product(problem, config["repack"])
    return _is_wasteful(problem, product, _tile(product, config), device)


def _is_wasteful(problem: MatmulProblem, product: Product, tile: Tile, device: Device) -> bool:
    config = tile.config
    return (
        fitting.is_loose(config, tile, product)
        or wastes_schedule(problem, config, device, config["block_k"] * config["k_tiles"])
        # A narrower swizzle than the tile allows only adds bank conflicts.
        or config["swizzle"] < min(128, config["block_k"] * _ELEMENT_BYTES)
        or (config["repack"] and on_cache_lines(problem))
        # Without overlap the ring is a stage deeper, but the matrix units pause. Only a small tile has time for that.
        or (not config["overlap"] and config["block_m"] * config["block_n"] * problem.parts > 64 * 128)
        or (config["take_turns"] and tile_count(problem, config) * config["split_k"] <= device.sm_count)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or tile.rows * tile.padded < 64 * 64))
    )


def on_cache_lines(problem: MatmulProblem) -> bool:
    return problem.aligned and gcd(*problem.row_lengths) * problem.element_bytes % LINE_BYTES == 0


def _product(problem: MatmulProblem, repack: bool) -> Product:
    return _cached_product(problem, problem.parts, repack)


@lru_cache(maxsize=64)
def _cached_product(problem: MatmulProblem, parts: int, repack: bool) -> Product:
    """A lookup asks for it a dozen times. `parts` is in the key, as an epilogue may be defined again."""
    return Product(
        problem.m,
        problem.width,
        steps=ceil_div(problem.k, 64),
        out_bytes=problem.output_dtype.itemsize,
        parts=parts,
        a_transposed=problem.a_transposed,
        b_transposed=not problem.b_transposed,
        off_lines=not repack and not on_cache_lines(problem),
    )


def estimate(problem: MatmulProblem, config: dict[str, Any], device: Device) -> dict[str, float] | None:
    """None for many rows that TMA cannot store. The rates leave that out, and `portable` may be far quicker there."""
    if config["store"] == "direct" and problem.m > 32 and problem.tma_store_obstacle():
        return None
    return _parts(problem, config, device)


def _parts(problem: MatmulProblem, config: dict[str, Any], device: Device) -> dict[str, float]:
    product = _product(problem, config["repack"])
    parts = fitting.estimate(product, _tile(product, config), device)
    if config["repack"]:
        copied = (problem.m + problem.n) * problem.k * problem.element_bytes
        parts["memory"] += 2 * copied / memory_bandwidth(device)
        parts["launch"] *= 2
    return parts


def starts(problem: MatmulProblem, device: Device) -> Iterator[Config]:
    """By the cost model. Lazy, as an op may wait for the default."""
    if problem.element_bytes != _ELEMENT_BYTES:
        return
    repacks = [True] if problem.tma_obstacle() else [False] if on_cache_lines(problem) else [False, True]
    streams = [_ranked(problem, device, repack) for repack in repacks]
    configs = merge(*streams, key=partial(_seconds, problem, device)) if streams[1:] else streams[0]
    sound = partial(_is_sound, problem, device)
    yield from fitting.with_variants(configs, lambda config: filter(sound, _variants(config)), _LEADERS, _FOLLOWERS)


def _seconds(problem: MatmulProblem, device: Device, config: dict[str, Any]) -> float:
    return sum(_parts(problem, config, device).values())


def _is_sound(problem: MatmulProblem, device: Device, config: dict[str, Any]) -> bool:
    return not rejects(problem, config, device) and not skips(problem, config, device)


def _shapes(problem: MatmulProblem) -> Shapes:
    """An epilogue that loads whole tiles, or may, needs registers beside the accumulators."""
    hungry, parts = problem.residual or problem.epilogue not in BUILT_IN, problem.parts
    shapes = []
    # Swapped, a function's own stores would be scattered.
    for swap in (False,) if problem.stores_itself and problem.m > 32 else (True, False):
        registers = 128 if hungry or (problem.bias and not swap) else 200
        for height, consumers, ping_pong in (
            (64, 1, False),
            (128, 2, False),
            (192, 3, False),
            (256, 2, False),
            (128, 2, True),
        ):
            rows = parts * (height if ping_pong else height // consumers)
            widest = min(192 if consumers == 3 else 256, (128 if consumers == 3 else registers) * 128 // rows // 8 * 8)
            shapes.append((swap, height, consumers, ping_pong, widest))
    return shapes


def _ranked(problem: MatmulProblem, device: Device, repack: bool) -> Iterator[dict[str, Any]]:
    product, by_tma = _product(problem, repack), not problem.tma_store_obstacle()
    for candidate in CostModel(product, device).ranked(_shapes(problem)):
        own = {"block_k": 64, "swizzle": 128, "repack": repack, "producers": 1, "take_turns": candidate.ping_pong}
        tile = _tile(product, config := fitting.config_of(candidate, product, device.sm_count, by_tma) | own)
        config["num_stages"] = max(2, tile.most_stages())  # The tile's shape does not depend on it.
        # `repack` and `by_tma` have already met the rest of `rejects`.
        if not _misfit(product, tile, device) and not _is_wasteful(problem, product, tile, device):
            yield config


def _variants(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The choices that only a measurement can settle. All but the last share the config's build."""
    # Where memory is the limit, too many loads in flight let some SMs starve others.
    for stages in range(config["num_stages"] - 1, 2, -1)[:2]:
        yield config | {"num_stages": stages}
    if config["group_m"] > 4:
        yield config | {"group_m": 24 - config["group_m"]}
    if config["store"] == "tma":
        yield config | {"store": "direct", "store_chunks": 1}
