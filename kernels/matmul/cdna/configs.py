"""Which configs exist, which are legal, which are worth a trial, and which come first."""

import math
from typing import Any, NamedTuple

from warptune.kernels.common.addressing import VECTOR_BYTES
from warptune.kernels.common.heuristics import GROUPS, SPLITS
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import shared_memory_shortage
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import tile_count, wastes_schedule
from warptune.records import Config, Device

LANES = 64
ELEMENT_BYTES = 2
BUFFER_BYTES = 2**31 - 2  # what the offsets of a buffer load reach
_SIMDS = 4
_SIMD_REGISTERS = 512  # for each lane, shared by the SIMD's waves
_WORKING_REGISTERS = 40


class Generation(NamedTuple):
    version: int
    mfma_elements: int  # of each operand, for each lane
    bank_bytes: int  # of all LDS banks side by side
    direct_loads: bool  # 16 bytes a lane, from global memory to LDS
    transposing_reads: bool


GENERATIONS = {
    "gfx942": Generation(3, 4, 128, direct_loads=False, transposing_reads=False),
    "gfx950": Generation(4, 8, 256, direct_loads=True, transposing_reads=True),
}


def wave_grid(config: dict[str, Any]) -> list[int]:
    return [config["block_m"] // config["warp_m"], config["block_n"] // config["warp_n"]]


def waves(config: dict[str, Any]) -> int:
    down, across = wave_grid(config)
    return down * across


def _stage_bytes(problem: MatmulProblem, config: dict[str, Any]) -> int:
    return int((config["block_m"] + config["block_n"] * problem.parts) * config["block_k"] * ELEMENT_BYTES)


def shared_bytes(problem: MatmulProblem, config: dict[str, Any]) -> int:
    """The writer stores from the accumulators' own layout. What little LDS it needs, it takes from the idle ring."""
    return int(config["num_stages"] * _stage_bytes(problem, config))


def accumulators(problem: MatmulProblem, config: dict[str, Any]) -> int:
    return int(problem.parts * config["warp_m"] * config["warp_n"] // LANES)


def register_limit(config: dict[str, Any]) -> int:
    return _SIMD_REGISTERS * _SIMDS // max(_SIMDS, waves(config))


def registers(problem: MatmulProblem, config: dict[str, Any]) -> int:
    """An estimate for each lane: accumulators, a step's fragments, and each load's offset and data."""
    fragment_bytes = (config["warp_m"] + problem.parts * config["warp_n"]) * config["block_k"] * ELEMENT_BYTES // LANES
    loaded_bytes = _stage_bytes(problem, config) // (LANES * waves(config))
    loads = loaded_bytes // config["load_bytes"]
    data = 0 if config["loads"] == "direct" else max(loads, loaded_bytes // 4)
    multiplying = accumulators(problem, config) + fragment_bytes // 4 + loads + data
    summing = accumulators(problem, config) * min(config["split_k"], 4)  # several splits' sums are loaded at once
    return int(max(multiplying, summing) + _WORKING_REGISTERS)


def programs_per_cu(problem: MatmulProblem, config: dict[str, Any], lds_bytes: int) -> int:
    by_registers = _SIMD_REGISTERS // registers(problem, config) * _SIMDS // waves(config)
    return max(1, min(by_registers, lds_bytes // shared_bytes(problem, config)))


_MOST_WAVES = 8
# block_m, the rows of B in a tile, and the same for one wave. 256×256 is left to the search, as it often spills.
_TILES = [
    (256, 128, 64, 64),
    (128, 128, 64, 64),
    (64, 128, 32, 64),
    (64, 64, 32, 32),
    (32, 128, 32, 32),
    (16, 128, 16, 32),
    (16, 64, 16, 16),
    (16, 32, 16, 32),
    (16, 16, 16, 16),
]


def space(device: Device) -> Choices | None:
    if (generation := GENERATIONS.get(device.target)) is None:
        return None
    return {
        "implementation": ["cdna"],
        "block_m": [16, 32, 64, 128, 256],
        "block_n": [16, 32, 64, 128, 256],
        "block_k": [32, 64, 128, 256],
        "warp_m": [16, 32, 64, 128],
        "warp_n": [16, 32, 64, 128],
        "matrix_instr_nonkdim": [16, 32],
        "num_stages": [1, 2, 3, 4],
        "loads": ["registers", "direct"] if generation.direct_loads else ["registers"],
        "load_bytes": [2, 4, 8, 16],
        "swizzle": [0, 32, 64, 128, 256],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store_chunks": [1, 2, 4],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    size = config["matrix_instr_nonkdim"]
    if problem.element_bytes != ELEMENT_BYTES:
        return "this implementation multiplies bfloat16 and float16"
    if not 1 <= waves(config) <= _MOST_WAVES:
        return f"the block tile must hold 1 to {_MOST_WAVES} warp tiles"
    if size > config["warp_m"] or size * config["store_chunks"] > config["warp_n"]:
        return "the MFMA instruction is larger than a wave's share of a store chunk"
    if 2 * (count := accumulators(problem, config)) > register_limit(config):
        return f"{count} accumulators for each lane do not fit in the registers of {waves(config)} waves"
    if reason := shared_memory_shortage(shared_bytes(problem, config), device):
        return reason
    if _tile_span_bytes(problem, config) > BUFFER_BYTES:
        return "a tile's rows span over 2 GiB, which the offsets of a buffer load do not reach"
    return _direct_obstacle(problem, config) if config["loads"] == "direct" else None


def _direct_obstacle(problem: MatmulProblem, config: dict[str, Any]) -> str | None:
    if min(config["load_bytes"], *_widest_loads(problem)) < VECTOR_BYTES:
        return "direct loads take 16 bytes a lane, from aligned rows that are multiples of 16 bytes"
    if config["num_stages"] < 2:
        return "direct loads need one stage to fill while another is read"
    # Waits count a wave's own loads, so none may sit a load out.
    tile_bytes = min(config["block_m"], config["block_n"]) * config["block_k"] * ELEMENT_BYTES
    if tile_bytes < waves(config) * LANES * VECTOR_BYTES:
        return "direct loads need tiles with 16 bytes for every lane"
    return None


def _widest_loads(problem: MatmulProblem) -> list[int]:
    """In bytes, for A and for B."""
    extents = problem.m if problem.a_transposed else problem.k, problem.k if problem.b_transposed else problem.width
    return [math.gcd(VECTOR_BYTES, ELEMENT_BYTES * (extent if problem.aligned else 1)) for extent in extents]


def _tile_span_bytes(problem: MatmulProblem, config: dict[str, Any]) -> int:
    """With room for rows that are padded to the next 16 bytes."""
    m, n, k = problem.m, problem.n, problem.k
    rows, columns, depth = min(m, config["block_m"]), min(n, config["block_n"]), min(k, config["block_k"])
    lines = (depth, m) if problem.a_transposed else (rows, k), (columns, k) if problem.b_transposed else (depth, n)
    return int(max(count * (length * ELEMENT_BYTES + VECTOR_BYTES) for count, length in lines))


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    widest = _widest_loads(problem)
    return (
        config["block_m"] > covering_block(problem.m)
        or config["block_n"] > covering_block(problem.width)
        or config["block_k"] > max(32, covering_block(problem.k))
        or wastes_schedule(problem, config, device, config["block_k"])
        or not max(widest) // 2 <= config["load_bytes"] <= max(widest)
        or registers(problem, config | {"load_bytes": min(config["load_bytes"], *widest)}) > register_limit(config)
        # Through registers one step's loads are in flight, however many stages there are.
        or (config["loads"] == "registers" and config["num_stages"] > 2)
        or not 64 <= config["swizzle"] <= GENERATIONS[device.target].bank_bytes
        or (config["store_chunks"] > 1 and accumulators(problem, config) < 128)
    )


def starts(problem: MatmulProblem, device: Device) -> list[Config]:
    """A sound config for each shape of tile, the most promising first."""
    filled = (_filled(problem, device, tile, splits) for tile in _TILES for splits in (1, 4))
    return sorted(filter(None, filled), key=lambda config: _rough_cycles(problem, config, device))


def _filled(problem: MatmulProblem, device: Device, tile: tuple[int, int, int, int], splits: int) -> Config | None:
    """With the deepest ring that fits, or None if this shape is illegal or wasteful."""
    block_m, block_n, warp_m, warp_n = tile[0], tile[1] // problem.parts, tile[2], tile[3] // problem.parts
    if warp_n < 16:
        return None
    generation = GENERATIONS[device.target]
    config: dict[str, Any] = {
        "implementation": "cdna",
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 0,
        "warp_m": warp_m,
        "warp_n": warp_n,
        "matrix_instr_nonkdim": 16,
        "num_stages": 0,
        "loads": "registers",
        "load_bytes": max(_widest_loads(problem)),
        "swizzle": generation.bank_bytes,
        "group_m": 1,
        "persistent": False,
        "split_k": splits,
        "store_chunks": 1,
    }
    if tile_count(problem, config) > device.sm_count and problem.m > 4 * block_m:
        config["group_m"] = 8
    rings = [("direct", 3), ("direct", 2)] * generation.direct_loads + [("registers", 2), ("registers", 1)]
    for block_k in (128, 64, 32) if block_m <= 32 else (64, 32):
        for loads, stages in rings:
            filled = config | {"block_k": block_k, "loads": loads, "num_stages": stages}
            if not rejects(problem, filled, device) and not skips(problem, filled, device):
                return filled
    return None


def _rough_cycles(problem: MatmulProblem, config: dict[str, Any], device: Device) -> float:
    """Rounds of tiles, each bound by the matrix units or by what one compute unit can load. Not fitted to any card."""
    block_m, block_n, splits = config["block_m"], config["block_n"] * problem.parts, config["split_k"]
    rounds = ceil_div(tile_count(problem, config) * splits, device.sm_count)
    products = 2 * LANES * GENERATIONS[device.target].mfma_elements * min(4, waves(config))
    loading = (block_m + block_n) * ELEMENT_BYTES / 32
    per_k = max(block_m * block_n / products, loading) + loading / 8
    return float(rounds * (per_k * problem.k / splits + (4000 if splits > 1 else 1000)))
