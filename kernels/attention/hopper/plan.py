"""What a build of the Hopper attention is specialised on, and where everything lies in its shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.attention.common.tile_scheduler import Schedule
from warptune.kernels.attention.hopper import ptx
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.wgmma import SHARED_BASE

SLOTS = gl.constexpr(4)  # the barriers of each kind in a ring. A position skips those that have no stage
# Shared memory starts with a word for Triton, three rings' barriers, and four tiles' coordinates.
FIRST_BARRIER = SHARED_BASE.value + 64
RING_BYTES = 2 * 8 * SLOTS.value
_TILES = gl.constexpr(SHARED_BASE.value + 512)


@dataclass(frozen=True)
class Ring(Constants):
    """Stages of Q, K or V, each with a "full" and an "empty" mbarrier. Addresses and sizes are in bytes."""

    descriptor: str  # the kernel's parameter
    barriers: int
    address: int
    stages: int
    strips: int  # that are loaded
    stage_bytes: int
    rows: int  # that a strip has room for
    swizzle: int  # the bytes of each


@dataclass(frozen=True)
class Plan(Constants):
    schedule: Schedule
    q: Ring
    k: Ring
    v: Ring
    shared_bytes: int
    element: str  # as PTX names it
    depth: int  # steps of 16 columns in Q and K
    width: int  # of V
    consumers: int
    registers: int
    scores_first: bool  # and then the product with V
    ping_pong: bool
    hold_q: bool
    ones: int  # two in the weights' type, if V has a strip of ones that makes `wgmma` sum the rows; else 0
    lse: bool
    packed: bool
    padded: bool  # rows past a sequence's queries are stored


class Tile(NamedTuple):
    """`place` is the batch, or a packed sequence's first token. `queries` and `keys` are the sequence's lengths, and
    `stored` the rows of the output that it has. The tile has `steps` blocks, which count down from the one that
    starts at `key`. That one has only `width` keys, which are the last of its stage."""

    place: Any
    head: Any
    top: Any
    stored: Any
    queries: Any
    keys: Any
    key: Any
    width: Any
    steps: Any
    split: Any


class Context(NamedTuple):
    """What a consumer knows. A tile's rows are `tile_queries` queries, each with its `pack` heads in turn.

    `gain` is a score's factor inside the cap's tanh, or None. `scale` includes log2(e).
    """

    warp: Any
    tile_queries: Any
    pack: Any
    over_pack: Any  # 2**16 / pack, rounded up
    window: Any
    gain: Any
    scale: Any


@gluon.jit
def query_and_head(context, row):
    """Of a row of a tile, counted from the tile's first."""
    query = row * context.over_pack >> 16
    return query, row - query * context.pack


@gluon.jit
def advanced(position, RING: gl.constexpr):
    """A position is a stage, and above it the laps."""
    if RING.stages == 3:
        return gl.where(position & 3 == 2, position + 2, position + 1)
    else:
        return position + 1


@gluon.jit
def stage_of(position, RING: gl.constexpr):
    return position & (3 if RING.stages == 3 else RING.stages - 1)


@gluon.jit
def _parity(position, RING: gl.constexpr):
    return position >> (2 if RING.stages > 2 else RING.stages - 1) & 1


@gluon.jit
def address_of(position, RING: gl.constexpr):
    return RING.address + stage_of(position, RING) * RING.stage_bytes


@gluon.jit
def full_barrier(position, RING: gl.constexpr):
    return RING.barriers + 8 * stage_of(position, RING)


@gluon.jit
def wait_full(position, RING: gl.constexpr):
    ptx.wait(full_barrier(position, RING), _parity(position, RING))


@gluon.jit
def wait_empty(position, RING: gl.constexpr):
    # A new barrier counts as having passed the odd phase, so the first lap does not wait.
    ptx.wait(full_barrier(position, RING) + 8 * SLOTS, _parity(position, RING) ^ 1)


@gluon.jit
def release(position, RING: gl.constexpr):
    ptx.arrive(full_barrier(position, RING) + 8 * SLOTS)


@gluon.jit
def init_ring(READERS: gl.constexpr, RING: gl.constexpr):
    for stage in gl.static_range(RING.stages):
        ptx.init_barrier(gl.cast(RING.barriers + 8 * stage, gl.int32), 1)
        ptx.init_barrier(gl.cast(RING.barriers + 8 * (SLOTS + stage), gl.int32), READERS)


@gluon.jit
def swizzled(row, unit, RING: gl.constexpr):
    """The offset in its strip of a row's 16 bytes with this number."""
    UNITS: gl.constexpr = RING.swizzle // 16
    return row * RING.swizzle + 16 * (unit ^ (row * UNITS >> 3 & UNITS - 1))


@gluon.jit
def write_ones(PLAN: gl.constexpr):
    """By one warp, into the first 8 columns of each stage's last strip, which no load touches."""
    V: gl.constexpr = PLAN.v
    ones, lane = gl.cast(PLAN.ones, gl.int32), ptx.thread() & 31
    for stage in gl.static_range(V.stages):
        for top in gl.static_range(0, V.rows, 32):
            row = V.strips * V.rows + gl.minimum(top + lane, V.rows - 1)
            ptx.store_words(V.address + stage * V.stage_bytes + swizzled(row, 0, V), (ones, ones, ones, ones))


@gluon.jit
def clear_spare_rows(loaded, Q: gl.constexpr):
    """By one warp. No load touches Q's rows after the last whole pack, and large leftovers there cause rescaling."""
    zero, end = loaded * 0, Q.rows * Q.swizzle
    for first in range(loaded * Q.swizzle, end, 32 * 16):
        at = Q.address + gl.minimum(first + (ptx.thread() & 31) * 16, end - 16)
        for strip in gl.static_range(Q.stages * Q.strips):
            ptx.store_words(at + strip * Q.rows * Q.swizzle, (zero, zero, zero, zero))


@gluon.jit
def write_tile(turn, tile):
    """Once Q's stage is empty. Consumers are then at most three tiles behind, so four places need no barrier."""
    at = _TILES + (turn & 3) * 64
    ptx.store_words(at, (tile.place, tile.head, tile.top, tile.stored))
    ptx.store_words(at + 16, (tile.queries, tile.keys, tile.key, tile.width))
    ptx.store_words(at + 32, (tile.steps, tile.split, tile.split, tile.split))


@gluon.jit
def read_tile(turn):
    """ptxas drops the loads that are not used."""
    at = _TILES + (turn & 3) * 64
    place, head, top, stored = ptx.load_words(at)
    queries, keys, key, width = ptx.load_words(at + 16)
    steps, split, _, _ = ptx.load_words(at + 32)
    return Tile(place, head, top, stored, queries, keys, key, width, steps, split)
