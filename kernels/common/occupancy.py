"""How a warp-specialised Hopper matmul divides its tile among consumers, and the registers and memory that it takes."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

import torch

from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.common.tile_scheduler import Tiling, shared_axis
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS, Mma
from warptune.kernels.core.targets import shared_memory_shortage
from warptune.records import Device, Scalar

WIDTHS = range(8, 257, 8)
BLOCKS: list[Scalar] = [*WIDTHS]
STAGES: list[Scalar] = [*range(2, 17)]
MULTICASTS: list[Scalar] = ["none", "a", "b"]
_SM_REGISTERS = 65536
_WARPGROUP = 128
_WORKING_REGISTERS = 32  # beside the accumulators
_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # by the driver, for each program
_BOOKKEEPING_BYTES = 2048  # tile info, and the arguments on their way to each role
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}


@dataclass
class Tile:
    """A config's tile in `wgmma`'s orientation: a height of the left operand, in slabs, by a width of the right.

    One build serves every tile that pads to the same slabs and power of two, and any number of stages.
    """

    config: dict[str, Any]
    swizzle: int
    k_tiles: int
    out_bytes: int
    parts: int = 1  # of B
    a_transposed: bool = False
    b_transposed: bool = False  # n is contiguous
    ragged: bool = False  # the rows are experts', so the host does not know a tile's
    grains: tuple[int, int] = (1, 8)  # the least of m and n, as `shared_axis` takes them
    fixed_width: bool = False  # a build for this width alone
    other_registers: int = 0  # of each consumer thread
    other_bytes: int = 0

    def __post_init__(self) -> None:
        config, swap = self.config, self.config["swap"]
        self.width: int = config["block_m" if swap else "block_n"]
        self.multicast: str = config.get("multicast", "none")
        self.slabs: int = 1 if config.get("take_turns") else config["consumers"]
        self.rows = covering_block(max(64, ceil_div(config["block_n" if swap else "block_m"], self.slabs)))  # of a slab
        self.height = self.rows * self.slabs
        self.padded = covering_block(self.width)
        self.left_parts, self.right_parts = (self.parts, 1) if swap else (1, self.parts)
        self.left_transposed = self.b_transposed if swap else self.a_transposed
        self.right_transposed = self.a_transposed if swap else self.b_transposed
        self.chunk = (self.rows, self.padded // config["store_chunks"])[:: -1 if swap else 1]  # as the output lies
        # With many chunks, one is filled while the one before is being sent.
        self.store_buffers = 0 if config["store"] == "direct" else 1 if config["store_chunks"] <= 2 else 2
        self._staging_bytes: int = config["consumers"] * self.store_buffers * prod(self.chunk) * self.out_bytes
        # A transposed operand comes in square boxes. Of ragged tiles, each loads only the boxes that it needs.
        self.box = (
            self.swizzle // 2 if self.right_transposed else 32 if self.ragged and swap and self.padded > 64 else 0
        )
        grain = self.box or (16 if self.multicast == ("a" if swap else "b") else 8)  # each half is whole atoms
        self.room = ceil_div(self.width, grain) * grain

    @cached_property
    def widest(self) -> int:
        """That this build has registers for. ptxas wants one `wgmma` to fit in the count at launch too."""
        spare = self.config["consumer_registers"] - _WORKING_REGISTERS - self.other_registers
        at_launch = _SM_REGISTERS // _WARPGROUP // (self.config["consumers"] + 1) - _WORKING_REGISTERS
        return int(
            min(
                self.width if self.fixed_width else self.padded,
                spare * _WARPGROUP // (self.parts * self.rows),
                2 * at_launch,
            )
            // 8
            * 8
        )

    @property
    def registers_at_launch(self) -> int:
        """Every thread starts with this many. The producers' warpgroup then gives up what the consumers take."""
        consumers = self.config["consumers"]
        total = consumers * self.config["consumer_registers"] + PRODUCER_REGISTERS.value
        return 8 * max(ceil_div(total, 8 * (consumers + 1)), ceil_div(self.widest // 2 + _WORKING_REGISTERS, 8))

    @property
    def stage_bytes(self) -> int:
        return (self.left_parts * self.height + self.right_parts * self.room) * self.swizzle * self.k_tiles

    @property
    def _fixed_bytes(self) -> int:
        return self._staging_bytes + self.other_bytes + _BOOKKEEPING_BYTES

    @property
    def shared_bytes(self) -> int:
        """The least that it needs."""
        return int(self.config["num_stages"] * self.stage_bytes + 8 * self.swizzle + self._fixed_bytes)

    @property
    def programs_per_sm(self) -> int:
        by_registers = _SM_REGISTERS // (self.registers_at_launch * _WARPGROUP * (self.config["consumers"] + 1))
        return int(min(by_registers, _SM_SHARED_BYTES // (self.shared_bytes + _RESERVED_BYTES)))

    def buffer_bytes(self, programs_per_sm: int) -> int:
        """What is left for the stages and their barriers, where so many programs share an SM."""
        return _SM_SHARED_BYTES // programs_per_sm - _RESERVED_BYTES - self._fixed_bytes

    def most_stages(self) -> int:
        return min(len(STAGES) + 1, (self.buffer_bytes(1) - 8 * self.swizzle) // self.stage_bytes)

    def exceeded_limit(self, device: Device) -> str | None:
        """Why the config does not fit in an SM, or None."""
        config = self.config
        if self.height > WIDTHS[-1]:
            return f"{self.slabs} consumers of {self.rows} rows make a tile of more than {WIDTHS[-1]}"
        if self.width > self.widest:
            return f"accumulators of {self.rows}×{self.width} for each consumer need more registers"
        if self.registers_at_launch * _WARPGROUP * (config["consumers"] + 1) > _SM_REGISTERS:
            return f"{config['consumers']} consumers of {config['consumer_registers']} registers do not fit in an SM"
        if self.padded < 16 * config["store_chunks"]:
            return "a store chunk needs 16 columns"
        if reason := shared_memory_shortage(self.shared_bytes, device):
            return reason
        outgrows_stages = self._staging_bytes > config["num_stages"] * self.stage_bytes
        if outgrows_stages and self._staging_bytes >= self.buffer_bytes(self.programs_per_sm):
            return "the output's staging would take more shared memory than the stages: use more store chunks"
        return None

    def mma(self, dtype: torch.dtype, widest: int) -> Mma:
        """For a tile or a piece of it that is at most so wide."""
        narrowest = 8 if (self.ragged and self.config["swap"]) or self.padded == 16 else self.padded // 2
        return Mma(
            element=_ELEMENTS[dtype],
            swizzle=self.swizzle,
            rows=self.rows,
            narrowest=widest if self.fixed_width else narrowest,
            widest=widest,
            left_parts=self.left_parts,
            right_parts=self.right_parts,
            left_transposed=self.left_transposed,
            right_transposed=self.right_transposed,
            left_atoms=self.height // 8,
            one_width=self.fixed_width and (widest == self.widest or self.widest == self.padded),
        )

    def _atoms(self, spare_bytes: int) -> int:
        """All the room but `spare_bytes`, unless this config needs them. The largest buffer starts shared memory."""
        atom, needed = 8 * self.swizzle, max(self.config["num_stages"] * self.stage_bytes, self._staging_bytes)
        return int(max(needed + atom, self.buffer_bytes(self.programs_per_sm) - spare_bytes) // atom)

    def plan(self, dtype: torch.dtype, spare_bytes: int = 0) -> dict[str, Any]:
        """The fields of a `MainloopPlan` but `mma` and `epilogue`."""
        config = self.config
        return {
            "tiling": Tiling(0, 0, self.swizzle // dtype.itemsize * self.k_tiles, config["split_k"], self.multicast),
            "atoms": self._atoms(spare_bytes),
            "slabs": self.slabs,
            "k_tiles": self.k_tiles,
            "many_boxes": self.box > 0,
            "overlap": int(config["overlap"]),
            "registers": config["consumer_registers"],
            "store_buffers": self.store_buffers,
        }

    def loads(self, m: int, n: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What a kernel learns at run time (its axes, then `make_stages`' sizes), and the boxes of A and B's parts."""
        config, swap = self.config, self.config["swap"]
        # Off its boxes' edges, a transposed operand's rows would straddle cache lines.
        grain_m = 0 if self.a_transposed else self.grains[0]
        # Tiles that share a 32-byte sector of the output make the L2 read it first.
        grain_n = 0 if self.b_transposed else self.grains[1] and max(self.grains[1], gcd(config["block_n"], 16))
        down = shared_axis(m, config["block_m"], 0 if self.ragged else grain_m)
        across = shared_axis(n, config["block_n"], grain_n)
        a = min(m, down.step + down.grain * (down.first_larger < down.tiles))
        b = min(n, across.step + across.grain * (across.first_larger < across.tiles))
        loaders_a, loaders_b = (2 if self.multicast == name else 1 for name in "ab")
        a, b = (size if each == 1 else ceil_div(size, 16) * 16 for size, each in ((a, loaders_a), (b, loaders_b)))
        left, right = (b, a) if swap else (a, b)
        left, right = self.swizzle // 2 if self.left_transposed else left, self.box or right
        a, b = (right, left) if swap else (left, right)
        boxes = a // loaders_a, *[b // loaders_b] * self.parts
        return (*down, *across, config["num_stages"], left, right, self.room // 8), boxes

    def unpaired(self, m: int, n: int) -> str | None:
        """Why the tiles do not fall into pairs that share the multicast operand, or None."""
        config = self.config
        if self.multicast == "a" and ceil_div(n, config["block_n"]) % 2:
            return "multicast of a needs an even number of tiles along n"
        if self.multicast == "b" and (self.ragged or ceil_div(m, config["block_m"]) % 2 or config["group_m"] % 2):
            return "multicast of b needs an even number of tiles along m, with no experts, and an even group_m"
        return None

    def programs(self, works: int, device: Device) -> int:
        """With multicast, pairs of them."""
        programs = min(works, device.sm_count * self.programs_per_sm) if self.config["persistent"] else works
        return programs if self.multicast == "none" else programs // 2
