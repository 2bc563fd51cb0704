"""The Hopper attention's cost model. `benchmarks/attention_estimate.py hopper` fits the rates.

A step of the main loop waits for the slowest of the matrix units, the softmax, one consumer's own chain of both, and
the loads. Tiles go to whichever SM is free, longest first. Device memory works at the same time. As in the matmuls'
model, each maximum is a p-norm.
"""

from typing import Any, NamedTuple

from warptune.kernels.attention.hopper import tiling
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.cost_model import memory_bandwidth
from warptune.kernels.common.sizes import ceil_div
from warptune.records import Device

_HERTZ = 1.755e9
L2_BYTES = 20 * 2**20  # of keys and values, that stay there while queries and outputs pass through
_UNMODELLED = 1.03  # for each choice that the rates were not fitted to


class Rates(NamedTuple):
    """In cycles, for one consumer."""

    launch: float = 13000
    third_consumer: float = 4020  # more, once
    mma: float = 0.951  # times the matrix units' own time
    q_column: float = 0.174  # that `wgmma` reads from shared memory in each step
    softmax_key: float = 5.74
    summed_key: float = 1.09  # more, without `sum_by_mma`
    chain_key: float = 1.2  # times those, as the softmax follows the consumer's own `wgmma`s
    chain: float = 105
    loaded_byte: float = 0.015
    tile: float = 1310
    tile_column: float = 8.63  # of each consumer's output
    late_q: float = 834  # where the next tile's Q cannot load during this one
    idle_sms: float = 0.136  # of the share of SMs with no tile is won back, by a faster clock and L2
    memory: float = 0.982  # times the bytes over the bandwidth
    merge: float = 2840
    merged_byte: float = 0.000909


RATES = Rates()


class _Tiles(NamedTuple):
    """So many, whose keys fall from `longest` to `shortest`."""

    number: int
    longest: float
    shortest: float
    mean: float


def _tiles(problem: AttentionProblem, config: dict[str, Any], sms: int) -> _Tiles:
    queries, keys = problem.q_len, problem.kv_len
    together = min(queries, tiling.tile_queries(problem, config))
    reach = together + (problem.window - 1) * (1 if problem.causal else 2) if problem.window else keys
    first = max(together, keys - queries + together) if problem.causal else keys
    longest, shortest = min(keys, reach), min(first, keys, reach)
    rising = ceil_div(longest - shortest, together)  # a head's tiles that are not yet the longest
    rows, splits = ceil_div(queries, together), config["splits"]
    mean = longest - rising * (longest - shortest - (rising - 1) * together / 2) / rows
    number, of_all = tiling.tile_count(problem, config), splits * config["block_n"]
    # Splits take whole blocks, and a lone wave waits for those that have one more.
    if number <= sms and longest % of_all >= config["block_n"]:
        longest = ceil_div(longest, of_all) * of_all
    return _Tiles(number, longest / splits, shortest / splits, mean / splits)


def _step(problem: AttentionProblem, config: dict[str, Any], rates: Rates) -> float:
    keys, consumers, dims = config["block_n"], config["consumers"], problem.head_dim + problem.v_head_dim
    mma = rates.mma * keys * (dims + 8 * config["sum_by_mma"]) / 32
    mma += rates.q_column * problem.head_dim * (not config["hold_q"])
    of_key = rates.softmax_key * (2 if problem.softcap else 1) + rates.summed_key * (not config["sum_by_mma"])
    softmax, chain = of_key * keys, mma + rates.chain_key * of_key * keys + rates.chain
    loads = rates.loaded_byte * 2 * keys * dims
    return float(((consumers * mma) ** 4 + (consumers * softmax) ** 4 + chain**4 + loads**4) ** 0.25)


def band_bytes(problem: AttentionProblem, config: dict[str, Any]) -> float:
    """The keys and values that a band of heads reads again and again."""
    pack, keys = tiling.pack_of(problem, config), min(problem.kv_len, 2 * problem.window or problem.kv_len)
    heads = min(ceil_div(config["band"] * pack, problem.group), problem.batch * problem.kv_heads)
    return 2.0 * heads * keys * (problem.head_dim + problem.v_head_dim)


def _makespan(tiles: _Tiles, in_band: int, sms: int, of_key: float, of_tile: float) -> float:
    """Two waves even each other out, as the SM with the shortest tile of one takes the longest of the next."""
    if tiles.number <= sms:
        return of_tile + of_key * tiles.longest
    fall, typical = sms * (tiles.longest - tiles.shortest) / max(1, in_band - 1), of_tile + of_key * tiles.mean
    # Tiles of one length keep the SMs in step. Otherwise the last starts when the others are half done with theirs.
    out_of_step = min(1.0, tiles.number / sms * (tiles.longest - tiles.shortest) / tiles.longest)
    bounds = [tiles.number * typical / sms + out_of_step * (of_tile + of_key * tiles.shortest) / 2]
    for waves in {1, 2, ceil_div(in_band, sms)}:
        if (waves - 1) * sms < in_band:  # of the last band, on top of an SM's share of those before
            even = (waves - 1) // 2 * 2
            keys = waves * tiles.longest - fall * (even * even / 2 + (waves - even) * (waves - 1))
            bounds.append((tiles.number - in_band) * typical / sms + waves * of_tile + of_key * keys)
    return max(bounds)


def estimate(
    problem: AttentionProblem, config: dict[str, Any], device: Device, rates: Rates = RATES
) -> dict[str, float]:
    tiles, splits, sms = _tiles(problem, config, device.sm_count), config["splits"], device.sm_count
    heads = problem.batch * problem.heads // tiling.pack_of(problem, config)
    of_tile = rates.tile + rates.tile_column * problem.v_head_dim * config["consumers"]
    of_tile += rates.late_q * (config["q_stages"] == 1 and not config["hold_q"] and tiles.number > sms)
    even = tiles.longest - tiles.shortest < tiles.longest / 8
    in_band = tiles.number if even else tiles.number // heads * min(config["band"], heads)
    sm = _makespan(tiles, in_band, sms, _step(problem, config, rates) / config["block_n"], of_tile)
    sm *= 1 - rates.idle_sms * max(0, 1 - tiles.number / sms)

    dims, rows = problem.head_dim + problem.v_head_dim, problem.batch * problem.heads * problem.q_len
    cache = 2 * problem.batch * problem.kv_heads * min(problem.kv_len, problem.q_len + tiles.longest * splits) * dims
    overflows = band_bytes(problem, config) > 2 * L2_BYTES  # so each wave of a band's tiles reads it anew
    readings = max(1.0, tiles.number / heads * min(config["band"], heads) / sms) if overflows else 1
    memory = rates.memory * (cache * readings + 2 * rows * dims) / memory_bandwidth(device) * _HERTZ

    each = (sm**4 + memory**4) ** -0.75 * _UNMODELLED ** _departures(config)
    cycles = {
        "sm": sm**4 * each,
        "memory": memory**4 * each,
        "merge": rates.merge + rates.merged_byte * 4 * rows * splits * problem.v_head_dim if splits > 1 else 0.0,
        "launch": rates.launch + rates.third_consumer * (config["consumers"] == 3),
    }
    return {name: value / _HERTZ for name, value in cycles.items()}


def _departures(config: dict[str, Any]) -> int:
    out_of_turn = config["consumers"] > 1 and not config["take_turns"]
    return int(config["order"] == "paired") + (not config["persistent"]) + out_of_turn
