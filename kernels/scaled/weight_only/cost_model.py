"""What a tiling of 4-bit weights costs on Hopper.

The consumers' decoding, their `wgmma`s and device memory work at the same time, so the slowest sets the pace. Each such
maximum is a p-norm, as two limits that are nearly reached hinder each other. The rates were fitted to dense `int4`
on an H200.
"""

from math import exp
from typing import NamedTuple

from warptune.kernels.common.cost_model import memory_bandwidth
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats.packed import K_TILE, ROW_BYTES
from warptune.kernels.scaled.problem import BaseProblem
from warptune.records import Device

SLAB_ROWS = 64  # of the weights, for each consumer
_HERTZ = 1.755e9
_POWER = 6


class Rates(NamedTuple):
    """In cycles. A step is one K tile, and a slab one consumer's rows."""

    launch: float = 11800
    mma: float = 0.651  # times the matrix units' own time
    bubble: float = 1.0  # more, over the consumers of an SM, which fill each other's gaps
    decode: float = 272  # of a slab's step, where other warps hide its latencies
    decode_column: float = 1.84
    e2m1: float = 1.4  # times as long as int4 takes to decode
    latency: float = 385  # of one consumer's slab, where none do
    latency_column: float = 1.4
    loaded_byte: float = 0.0167  # that an SM takes in
    memory: float = 0.95  # times the bytes over the bandwidth
    segment: float = 875
    epilogue_element: float = 0.157
    split: float = 1970
    uneven_split: float = 2580  # more, where shares reach across tiles
    split_element: float = 0.0939  # of each part


RATES = Rates()


class Candidate(NamedTuple):
    block_m: int
    block_n: int
    programs_per_sm: int
    splits: int

    @property
    def consumers(self) -> int:
        return ceil_div(self.block_n, SLAB_ROWS)


class CostModel:
    def __init__(self, problem: BaseProblem, device: Device, rates: Rates = RATES) -> None:
        weights, m, experts = problem.packed, problem.m, problem.groups
        self._problem, self._sms, self._rates, self._steps = problem, device.sm_count, rates, weights.k_tiles
        self._busy = max(1.0, experts * (1 - exp(-m / experts)))
        self._row_bytes = ROW_BYTES + K_TILE // weights.group_size * weights.scale_bytes
        self._decode = 1.0 if problem.format == "int4" else rates.e2m1
        moved = self._busy * problem.n * self._steps * self._row_bytes + 2 * m * (problem.k + problem.n)
        self._memory = rates.memory * moved / memory_bandwidth(device) * _HERTZ

    def seconds(self, candidate: Candidate) -> dict[str, float]:
        """By what takes them."""
        (block_m, block_n, programs_per_sm, splits), consumers = candidate, candidate.consumers
        height = consumers * SLAB_ROWS
        rates, m, steps = self._rates, self._problem.m, self._steps
        if self._problem.grouped:  # an expert's last tile is about half full
            rows = round(self._busy * (1 + (m / self._busy / block_m + 0.45) ** 4) ** 0.25)
            width = m / rows + 4
        else:
            width = ceil_div(m, 8 * (rows := ceil_div(m, block_m))) * 8
        tiles = rows * ceil_div(self._problem.n, block_n)
        programs = min(tiles * splits, self._sms * programs_per_sm)
        streamed = tiles % programs if splits > 1 else 0
        sharers = max(1, min(programs, streamed * min(splits, steps)))
        waves, share = ceil_div(tiles - streamed, programs), ceil_div(streamed * steps, sharers)
        width, is_uneven = max(width, 8), bool(streamed and sharers % streamed)
        # The steps of the busiest SM, whose programs share its units, and of the busiest program.
        sharing, together = ceil_div(sharers, self._sms), ceil_div(programs, self._sms) * consumers
        of_sm, of_program = ceil_div(tiles - streamed, self._sms) * steps + sharing * share, waves * steps + share
        loop = _norm(
            of_sm * consumers * (rates.mma + rates.bubble / together) * 4 * width,
            of_sm * consumers * (rates.decode * self._decode + rates.decode_column * width),
            of_sm * rates.loaded_byte * (block_n * self._row_bytes + 2 * K_TILE * width),
            of_program * (rates.latency * self._decode + rates.latency_column * width),
        )
        whole = _norm(loop, self._memory)
        parts = ceil_div(sharers, streamed) + is_uneven if streamed else 0
        summed = (parts + 1 + is_uneven) * sharing * height * width
        cycles = {
            "mma": whole * (loop / whole) ** _POWER,
            "memory": whole * (self._memory / whole) ** _POWER,
            "epilogue": (waves + bool(streamed)) * (rates.segment + rates.epilogue_element * height * width),
            "split_k": parts and rates.split + rates.uneven_split * is_uneven + rates.split_element * summed,
            "launch": rates.launch,
        }
        return {name: value / _HERTZ for name, value in cycles.items()}


def _norm(*limits: float) -> float:
    return float(sum(limit**_POWER for limit in limits) ** (1 / _POWER))
