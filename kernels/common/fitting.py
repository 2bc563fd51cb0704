"""Between the cost model's candidates and the configs of Hopper's matmuls."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from warptune.kernels.common.cost_model import Candidate, CostModel, Product
from warptune.kernels.common.occupancy import Tile
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.records import Config, Device

_CHUNK_ELEMENTS = 64 * 64
_UNMODELLED = 1.04  # for each choice that the model's rates were not fitted to


def config_of(candidate: Candidate, product: Product, sm_count: int, by_tma: bool) -> dict[str, Any]:
    """The parameters that all of Hopper's matmuls have."""
    block_m, block_n, swap, height, consumers, ping_pong, splits, k_tiles, stages, group, multicast = candidate
    rows = height if ping_pong else height // consumers
    elements = rows * covering_block(block_m if swap else block_n) * (2 if consumers == 3 else 1)
    tile_rows = ceil_div(product.m, block_m)
    return {
        "implementation": "hopper",
        "block_m": block_m,
        "block_n": block_n,
        "k_tiles": k_tiles,
        "num_stages": stages,
        "swap": swap,
        "consumers": consumers,
        "overlap": k_tiles > 1 or not product.promotes,
        "consumer_registers": 160 if consumers == 3 else 232,
        "multicast": multicast,
        "group_m": 1 if tile_rows == 1 else 4 if tile_rows <= 4 else group,
        "persistent": product.experts > 0 or tile_rows * ceil_div(product.n, block_n) * splits > sm_count,
        "split_k": splits,
        "store": "tma" if by_tma else "direct",
        "store_chunks": max(1, min(8, elements * product.out_bytes // 2 // _CHUNK_ELEMENTS)) if by_tma else 1,
    }


def with_most_stages(
    config: dict[str, Any], tile_of: Callable[[dict[str, Any]], Tile], most: int = 16
) -> dict[str, Any]:
    return config | {"num_stages": max(2, min(most, tile_of(config | {"num_stages": most}).most_stages()))}


def with_variants(
    ranked: Iterator[Config], variants: Callable[[Config], Iterable[Config]], leaders: int, followers: int
) -> Iterator[Config]:
    """The leaders, the variants of the best two, and then the followers."""
    led = []
    for config in islice(ranked, leaders):
        led.append(config)
        yield config
    for config in led[:2]:
        yield from variants(config)
    yield from islice(ranked, followers)


def estimate(product: Product, tile: Tile, device: Device) -> dict[str, float]:
    config = tile.config
    k_tiles = max(1, tile.k_tiles * tile.swizzle // 128)
    candidate = Candidate(
        config["block_m"], config["block_n"], config["swap"], tile.height, config["consumers"],
        config.get("take_turns", False), config["split_k"], k_tiles, config["num_stages"], config["group_m"],
        tile.multicast,
    )  # fmt: skip
    departures = (
        (config["overlap"] != (k_tiles > 1 or not product.promotes))
        + (config["store"] == "direct" and tile.width > 32)
        + (tile.swizzle < 128)
        + (tile.multicast != "none" and not product.off_lines)
        + (config["consumer_registers"] == 104)
    )
    parts = CostModel(product, device).seconds(candidate)
    return {name: seconds * _UNMODELLED**departures for name, seconds in parts.items()} if departures else parts


def is_loose(config: dict[str, Any], tile: Tile, product: Product) -> bool:
    """Whether a smaller block would make the same tiles, or a consumer would have no rows."""
    if config["block_n" if config["swap"] else "block_m"] <= tile.height - tile.rows:
        return True
    rows = min(product.m, ceil_div(16 * product.m, product.experts) + 16) if product.experts else product.m
    for size, block, even in ((rows, config["block_m"], not product.experts), (product.n, config["block_n"], True)):
        needed = ceil_div(size, ceil_div(size, block)) if even else size
        if block >= needed + (64 if block % 64 == 0 else 16 if block % 16 == 0 else 8) and block > 16:
            return True
    return False
