"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from typing import Any

from warptune.kernels.common.cost_model import memory_bandwidth
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.matmul.gemv.device import RUN
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.records import Config, Device

_MOST_PRODUCTS = 256  # for each thread and step; more spill
_MOST_THREADS = 1024
_LAUNCH_SECONDS = 4.6e-6


def space(device: Device) -> Choices:
    return {
        "implementation": ["gemv"],
        "block_m": [1, 2],  # with more rows the matrix units win
        "block_n": [1, 2, 4, 8],
        "block_k": [512, 1024, 2048, 4096],
        "num_warps": [1, 2, 4, 8, 16],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    threads = config["num_warps"] * target_of(device).warp_size
    if problem.m > config["block_m"]:
        return f"each program takes all rows of A, and block_m is less than {problem.m}"
    if threads > _MOST_THREADS or threads * RUN.value > config["block_k"]:
        return f"{threads} threads are too many: each takes {RUN.value} elements of block_k"
    if problem.parts * config["block_m"] * config["block_n"] * config["block_k"] > _MOST_PRODUCTS * threads:
        return f"the tile does not fit in the registers of {config['num_warps']} warps"
    return None


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    return (
        target_of(device).backend == "cpu"  # the interpreter is slow at many small programs
        or not problem.b_transposed  # B's neighbours along K are then far apart
        or problem.k < 256  # most lanes would idle
        or config["block_m"] > problem.m
        or config["block_k"] > max(512, next_power_of_two(problem.k))
    )


def estimate(problem: MatmulProblem, config: dict[str, Any], device: Device) -> dict[str, float] | None:
    """On Hopper, where its rival has one. It starts sooner, but idle lanes and a second row slow its reading."""
    if "wgmma" not in target_of(device).features or problem.element_bytes != 2:
        return None
    padding = ceil_div(problem.k, config["block_k"]) * config["block_k"] / problem.k
    slowing = padding**0.5 * (1 + 0.1 * (config["block_m"] - 1)) * (1 if problem.b_transposed else 8)
    read = problem.n * problem.k * problem.element_bytes
    return {"launch": _LAUNCH_SECONDS, "memory": slowing * read / memory_bandwidth(device)}


def starts(problem: MatmulProblem, device: Device) -> list[Config]:
    """The smallest shares first. With two rows of A, more rows of B share each load of them."""
    if problem.m > 2:
        return []
    depth, lanes = max(512, next_power_of_two(problem.k)), RUN.value * target_of(device).warp_size
    shapes = [(1, 4096, 8)] * (problem.k <= 4096) + [(1, 2048, 4), (2, 2048, 8), (2, 4096, 4)]
    roomy = not problem.gated and not problem.tma_obstacle()  # narrow loads and a second accumulator take registers
    pairs = [(4, 1024, 2)] * (roomy and problem.width >= 4096) + [(2, 1024, 4)]
    if problem.k > 4096 and problem.width < 4 * device.sm_count:  # too few programs; the others can split K
        return []
    configs: list[Config] = [
        {
            "implementation": "gemv",
            "block_m": problem.m,
            "block_n": min(8, block_n * max(1, block_k // depth)),
            "block_k": min(block_k, depth),
            "num_warps": min(warps, min(block_k, depth) // lanes),
        }
        for block_n, block_k, warps in (shapes if problem.m == 1 else pairs)
    ]
    return [config for config in configs if not rejects(problem, config, device) and not skips(problem, config, device)]
