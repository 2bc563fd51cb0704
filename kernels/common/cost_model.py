"""What a tiling costs in Hopper's matmuls, and the tilings worth considering for a size.

An SM's main loop, the L2 and device memory work at the same time, so the slowest sets the pace. Each such maximum is a
p-norm, as two limits that are nearly reached hinder each other. `benchmarks/cost_model.py` fits the rates.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, gcd
from typing import NamedTuple

from warptune.kernels.common.sizes import ceil_div
from warptune.records import Device

_HERTZ = 1.755e9
_FP8_WIDTHS = 32, 48, 64, 80, 96, 112, 128, 160, 192, 256  # each is a build
_STAGES_BYTES = 192 * 1024  # about what the output's staging leaves
# Bytes a second that can be read, by a word of the card's name. Other Hopper cards are taken for an H100 SXM.
_BANDWIDTHS = {"H200": 4.3e12, "H20": 3.7e12, "NVL": 3.6e12, "PCIe": 1.9e12}


@dataclass(frozen=True, slots=True)  # quicker to read than a named tuple
class Rates:
    """In cycles. A step is one K tile, 128 bytes deep, and a row is one of either operand in a step."""

    launch: float = 11000
    mma: float = 1.12  # times the matrix units' own time
    operand_row: float = 1.16  # that `wgmma` reads from shared memory
    loaded_row: float = 1.46  # that an SM takes in
    latency: float = 1950  # of a load, which the stages in flight hide
    stage: float = 271  # the least that a pass through the loop takes
    promotion: float = 138  # in FP8, from a slab's last `wgmma` of a step to its next
    swapped_column: float = 2.33  # more, as the scales then differ from column to column
    straddling_run: float = 13.0  # more for each run of columns that may lie in either of two blocks of scales
    overlapped: float = 0.211  # of all that is left where a stage has several K tiles
    promotion_power: float = 0.554  # of it holds up the other slabs' `wgmma`s
    off_lines: float = 1.69  # more loads, where rows start between cache lines
    multicast: float = 0.46  # of those are left, where two programs share them
    l2_row: float = 0.00753  # for the whole GPU
    unshared: float = 0.0667  # the part of B's loads that SMs side by side never merge
    unpaired: float = 0.78  # more of them, where a column has an odd number of tiles
    a_share: float = 1.05  # the same for A
    memory: float = 0.924  # times the bytes over the bandwidth
    short_reads: float = 0.0326  # more of that, where a stage has only 128 bytes of each row
    tail: float = 0.315  # of a last wave's idle share slows the reading too
    written: float = 1.16  # of the output's bytes count, as the L2 holds on to the rest
    idle_sms: float = 0.155  # of the last wave's idle share is won back
    power_mma: float = 0.00139  # the clock falls with all the work done
    power_row: float = 0.0429
    epilogue: float = 299
    epilogue_element: float = 0.0477
    shared_sector: float = 91.5  # more, where two tiles write to one 32-byte sector
    ping_pong: float = 0.0309  # of an epilogue is not hidden
    split: float = 1500
    split_element: float = 0.178  # of each split
    uneven_rows: float = 0.436  # tiles that an expert's ragged end adds


RATES = Rates()


class Product(NamedTuple):
    """A matmul as the model sees it. `n` counts the output's columns."""

    m: int
    n: int
    steps: int
    out_bytes: int = 2
    parts: int = 1
    experts: int = 0  # none in a dense product
    a_transposed: bool = False
    b_transposed: bool = False
    promotes: bool = False
    off_lines: bool = False  # rows start between cache lines, so each load takes two


class Candidate(NamedTuple):
    block_m: int
    block_n: int
    swap: bool
    height: int  # of the left operand, in whole slabs
    consumers: int
    ping_pong: bool
    splits: int
    k_tiles: int
    stages: int
    group: int = 16
    multicast: str = "none"


# swap, height, consumers, ping-pong, and the widest that there are registers for.
Shapes = list[tuple[bool, int, int, bool, int]]


def memory_bandwidth(device: Device) -> float:
    for word, rate in _BANDWIDTHS.items():
        if word in device.name:
            return rate
    return 3.1e12


class CostModel:
    def __init__(self, product: Product, device: Device, rates: Rates = RATES) -> None:
        self._product, self._sms, self._rates = product, device.sm_count, rates
        m, n, steps, out_bytes, parts, experts = product[:6]
        self._busy = max(1.0, experts * (1 - exp(-m / experts))) if experts else 1
        moved = (m + self._busy * n * parts) * steps * 128 + m * n * out_bytes * rates.written
        self._memory = rates.memory * moved / memory_bandwidth(device) * _HERTZ

    def seconds(self, candidate: Candidate) -> dict[str, float]:
        """By what takes them. A p-norm is shared among its terms by their powers."""
        mma_share, sm, l2, memory, rest, epilogue, split = self._cycles(candidate)
        sm, l2, memory = sm**4, l2**4, memory**4
        each = (sm + l2 + memory) ** -0.75
        return {
            "mma": (sm * each * mma_share + rest) / _HERTZ,
            "load": sm * each * (1 - mma_share) / _HERTZ,
            "l2": l2 * each / _HERTZ,
            "memory": memory * each / _HERTZ,
            "epilogue": epilogue / _HERTZ,
            "split_k": split / _HERTZ,
            "launch": self._rates.launch / _HERTZ,
        }

    def total(self, candidate: Candidate) -> float:
        """In cycles, and quicker than `seconds`."""
        _, sm, l2, memory, rest, epilogue, split = self._cycles(candidate)
        return float((sm**4 + l2**4 + memory**4) ** 0.25) + rest + epilogue + split + self._rates.launch

    def _cycles(self, candidate: Candidate) -> tuple[float, ...]:
        """A lookup runs this some 45 times, so the usual path calls nothing, not even `min`."""
        m, n, steps, _, parts, experts, a_transposed, b_transposed, promotes, off_lines = self._product
        block_m, block_n, swap, height, consumers, ping_pong, splits, k_tiles, stages, group, multicast = candidate
        rates, sms, columns = self._rates, self._sms, -(-n // block_n)
        if experts:
            together = (1 + (m / self._busy / block_m + rates.uneven_rows) ** 4) ** 0.25
            rows, odd = together * self._busy, 0.0
            full = rows * columns * splits / sms
            waves = max(1.0, full + 0.5)
        else:
            rows = -(-m // block_m)
            together = rows if rows < group else group
            odd = together % 2 / together if together > 1 else 0.0
            works = rows * columns * splits
            full, waves = works / sms, -(-works // sms)
        a, b = m / rows, n / columns
        if (width := a if swap else b) < 8.0:
            width = 8.0
        if waves == 1 and not experts:  # the widest tile sets the time
            width = -(-width // 8) * 8
        if a_transposed:
            a = -(-block_m // 64) * 64 * (1 + rates.off_lines * (block_m % 64 > 0 and rows > 1 and not off_lines))
        if b_transposed:
            b = -(-block_n // 64) * 64 * (1 + rates.off_lines * (block_n % 64 > 0 and columns > 1))
        if off_lines:
            a, b = a * (1 + rates.off_lines), b * (1 if a_transposed else 1 + rates.off_lines)
            a, b = a * (rates.multicast if multicast == "a" else 1), b * (rates.multicast if multicast == "b" else 1)
        b *= parts
        loaded, area = a + b, height * width * parts
        mma = rates.mma * area / 32
        if promotes:
            runs = block_n // gcd(block_n, 128) if block_n.bit_count() > 1 else 0
            promotion = rates.promotion + (rates.swapped_column * width if swap else rates.straddling_run * runs)
            pause = promotion * (rates.overlapped if k_tiles > 1 else 1)
            mma = (mma**4 + (2 * width + pause) ** 4) ** 0.25 + promotion * consumers * rates.promotion_power
        steps = -(-steps // (k_tiles * splits)) * k_tiles
        powers = (
            mma**8
            + (rates.operand_row * height * parts * (1 + width / 64)) ** 8
            + (rates.loaded_row * loaded) ** 8
            + (rates.latency / ((stages - 1) * k_tiles)) ** 8
            + (rates.stage / k_tiles) ** 8
        )
        sm = (waves - (waves - full) * rates.idle_sms) * steps * powers**0.125
        unshared = rates.unshared + (1 / together if together < 4 else 0.25) + rates.unpaired * odd
        l2 = rates.l2_row * full * sms * steps * (a * rates.a_share + b * unshared)
        rest = full * steps * (rates.power_mma * mma + rates.power_row * loaded) + loaded * k_tiles
        elements = area / (1 if ping_pong else consumers)
        epilogue = (rates.epilogue + rates.epilogue_element * (area + elements) / 2) * (
            1 + (waves - 1) * rates.ping_pong if ping_pong else waves
        )
        epilogue += rates.shared_sector * (block_n % 16 > 0)
        split = waves * (rates.split + rates.split_element * area * splits) if splits > 1 else 0.0
        memory = self._memory * (1 + rates.short_reads / k_tiles + rates.tail * (waves - full) / waves * (waves > 1))
        return mma**8 / powers, sm, l2, memory, rest, epilogue, split

    def ranked(self, shapes: Shapes) -> list[Candidate]:
        """The fastest first. Ties keep the order of `shapes`: a set's would differ from process to process."""
        return sorted(dict.fromkeys(self._candidates(shapes)), key=self.total)

    def _candidates(self, shapes: Shapes) -> Iterator[Candidate]:
        _, _, steps, _, parts, experts, _, _, promotes, off_lines = self._product
        for swap, height, consumers, ping_pong, widest in shapes:
            may_split = consumers < 3 and not ping_pong
            blocks = (self._expert_blocks if experts else self._blocks)(swap, height, widest, may_split)
            for left, width, splits in blocks:
                if ping_pong and width <= 64:
                    continue
                rows = height * parts + width if swap else height + width * parts
                k_tiles = 1 if rows > 168 else 2 if rows > 96 or steps < 16 * splits else 4
                if promotes and width <= 128 and consumers < 3:  # it promotes one K tile under the next
                    k_tiles = 2
                stages = min(16, _STAGES_BYTES // (rows * 128 * k_tiles))
                if stages > 2 and (splits == 1 or steps >= 2 * splits * k_tiles):
                    block_m, block_n = (width, left) if swap else (left, width)
                    # In tall bands of narrow tiles, SMs stop merging their loads.
                    group = 16 if block_m <= 160 and block_n * parts > 192 else 8
                    alone = Candidate(
                        block_m, block_n, swap, height, consumers, ping_pong, splits, k_tiles, stages, group
                    )
                    yield alone
                    # Only for loads that straddle cache lines. Others of neighbouring SMs merge by themselves.
                    if off_lines and not ping_pong:
                        yield from self._with_multicast(alone)

    def _with_multicast(self, candidate: Candidate) -> Iterator[Candidate]:
        product = self._product
        if ceil_div(product.n, candidate.block_n) % 2 == 0:
            yield candidate._replace(multicast="a")
        if ceil_div(product.m, candidate.block_m) % 2 == 0 and not product.experts:
            yield candidate._replace(multicast="b")

    def _blocks(self, swap: bool, height: int, widest: int, may_split: bool) -> Iterator[tuple[int, int, int]]:
        """Of the left and right operands, and the splits: the smallest tiles that fit in each of a few wave counts."""
        product, sms = self._product, self._sms
        across, down = (product.m, product.n) if swap else (product.n, product.m)
        if down <= height - 64 or (not swap and down <= 32 and not product.promotes):
            return
        # Transposed rows come in boxes of 64, and block scales in whole slabs.
        whole_slabs = (product.b_transposed or product.promotes) if swap else product.a_transposed
        boxed = product.a_transposed if swap else product.b_transposed
        fewest_left, fewest = ceil_div(down, height), ceil_div(across, widest)
        tallest, atoms = height if whole_slabs else _block(down, fewest_left, 8), ceil_div(across, 8)
        shortest, grain = max(24, height - 64), 64 if boxed else 8 if swap else 16
        for splits in (1, 2, 3, 4, 8) if may_split else (1,):
            first = ceil_div(fewest * fewest_left * splits, sms)
            # Splits and the smallest tiles are for problems that barely fill the GPU.
            if (splits > 1 and first > 1) or (height == 64 and fewest > 1 and first > 2 and widest >= 128):
                return
            for waves in range(first, first + (1 if splits > 1 else 2 if first == 1 else 4)):
                room = waves * sms // splits
                most = min(room // fewest_left, atoms)
                widths = {_block(across, most, 8), _block(across, most, grain)}
                if waves == 1:
                    counts = most // 2 * 2, most - 1, fewest
                    widths |= {_block(across, count, 8) for count in counts if count >= fewest}
                if product.promotes and not swap:
                    widths = {each for width in widths for each in _FP8_WIDTHS[bisect_left(_FP8_WIDTHS, width) :][:3]}
                for width in widths:
                    if width > widest or (splits > 2 and height * width > 128 * 128):
                        continue
                    yield tallest, width, splits
                    if not whole_slabs:
                        left = _block(down, room // ceil_div(across, width), 16 if swap else 8)
                        if shortest < left < height and left != tallest:
                            yield left, width, splits

    def _expert_blocks(self, swap: bool, height: int, widest: int, may_split: bool) -> Iterator[tuple[int, int, int]]:
        """Swapped, each tile is only as wide as its rows, so a block is just the most that one may have."""
        product = self._product
        usual = product.m / self._busy
        if not swap:
            if usual > height / 4:
                yield height, widest, 1
            return
        for width in (16, 32, 64, 128, 160 if product.m > 144 else 144, 200, 256):  # none may be far beyond m
            if min(3 * usual, product.m, 160, widest) <= width <= widest and width < 16 + 16 * usual:
                yield height, width, 1
                if may_split and width == 16 and 4 * self._busy * ceil_div(product.n, height) <= 2 * self._sms:
                    yield height, width, 2


def _block(size: int, tiles: int, grain: int) -> int:
    return -(-size // (grain * tiles)) * grain
