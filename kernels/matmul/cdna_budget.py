"""The CDNA generations, and what a config takes of a compute unit."""

from typing import Any, NamedTuple

from warptune.kernels.matmul.problem import MatmulProblem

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
