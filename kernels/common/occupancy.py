"""How a warp-specialised Hopper matmul divides its tile among consumers, and the registers and memory that it takes."""

from typing import Any, NamedTuple, Self

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS
from warptune.kernels.core.targets import shared_memory_shortage
from warptune.records import Device, Scalar

BLOCKS: list[Scalar] = [16, 32, 64, 128, 192, 256]
SM_REGISTERS = 65536
WARPGROUP = 128
WORKING_REGISTERS = 32  # beside the accumulators
_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # by the driver, for each program


class Shape(NamedTuple):
    """One consumer's accumulator, in `wgmma`'s orientation, and how many of them make a tile."""

    rows: int
    columns: int
    slabs: int
    store_buffers: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        left, right = (
            (config["block_n"], config["block_m"]) if config["swap"] else (config["block_m"], config["block_n"])
        )
        slabs = 1 if config.get("take_turns") else config["consumers"]
        # With many chunks, one is filled while the one before is being sent.
        buffers = 0 if config["store"] == "direct" else 1 if config["store_chunks"] <= 2 else 2
        return cls(left // slabs, right, slabs, buffers)


def registers_at_launch(config: dict[str, Any]) -> int:
    """Every thread starts with this many. The producers' warpgroup then gives up what the consumers take."""
    total = config["consumers"] * config["consumer_registers"] + PRODUCER_REGISTERS.value
    # ptxas wants each single wgmma to fit in the count at launch too.
    return max(ceil_div(total, 8 * (config["consumers"] + 1)) * 8, Shape.of(config).columns // 2 + WORKING_REGISTERS)


def program_registers(config: dict[str, Any]) -> int:
    return registers_at_launch(config) * WARPGROUP * int(config["consumers"] + 1)


def programs_per_sm(config: dict[str, Any], shared: int) -> int:
    by_memory = _SM_SHARED_BYTES // (shared + _RESERVED_BYTES)
    return min(by_memory, SM_REGISTERS // program_registers(config))


def exceeded_limit(config: dict[str, Any], shape: Shape, accumulators: int, shared: int, device: Device) -> str | None:
    """Why the config does not fit in an SM, or None. `accumulators` are those of each thread."""
    if accumulators + WORKING_REGISTERS > config["consumer_registers"]:
        return f"{accumulators} accumulators for each thread need more registers"
    if program_registers(config) > SM_REGISTERS:
        return f"{config['consumers']} consumers of {config['consumer_registers']} registers do not fit in an SM"
    if shape.columns < 16 * config["store_chunks"]:
        return "a store chunk needs 16 columns"
    return shared_memory_shortage(shared, device)
