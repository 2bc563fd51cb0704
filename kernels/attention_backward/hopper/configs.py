"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from warptune.kernels.attention_backward.common.configs import SPLITS, key_tiles, split_count, wastes_splits
from warptune.kernels.attention_backward.problem import LONGEST, BackwardProblem
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import shared_memory_shortage, target_of
from warptune.records import Config, Device

_WIDEST_FUSED = 128
_PIECE_BYTES = 4 * 64 * 64
_BOOKKEEPING_BYTES = 1024
_SCHEDULES, _SAMPLES = 3, 8
# In the time of a step: writing a tile, starting a program or a kernel, and a split's sums on their way through memory.
_TILE_STEPS, _START_STEPS, _SUM_STEPS = 1.5, 2.0, 6.0
_RAGGED_SHARE = 0.6  # of the steps that a tile of the longest sequence has


class Tiling(NamedTuple):
    """Of one pass."""

    holds_queries: bool
    held: int
    streamed: int
    stages: int
    held_stages: int


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "dq": ["fused", "separate"],
        "num_stages": [2, 3],
        "kv_stages": [1, 2],
        "late_dq": [False, True],
        "persistent": [False, True],
        "paired": [False, True],
        "splits": SPLITS,
    }


def widths_of(problem: BackwardProblem) -> tuple[int, int]:
    return max(64, next_power_of_two(problem.head_dim)), max(64, next_power_of_two(problem.v_head_dim))


def of_keys(problem: BackwardProblem, config: dict[str, Any]) -> Tiling:
    """A stage's dQ is two pieces of 64 by 64."""
    held, streamed = {64: (128, 128), 128: (128, 64), 256: (64, 64)}[widths_of(problem)[0]]
    return Tiling(False, held, streamed, config["num_stages"], config["kv_stages"])


def of_queries(problem: BackwardProblem) -> Tiling:
    """What shared memory leaves room for."""
    return Tiling(True, 128, *{64: (128, 4, 2), 128: (128, 2, 1), 256: (32, 3, 1)}[widths_of(problem)[0]])


def shared_bytes(problem: BackwardProblem, config: dict[str, Any]) -> int:
    _, held, streamed, stages, held_stages = of_keys(problem, config)
    tiles = 2 * sum(widths_of(problem)) * (held * held_stages + streamed * stages) + 8 * streamed * stages
    between = 4 * held * streamed * (config["dq"] == "fused") + 2 * _PIECE_BYTES * (
        config["dq"] == "fused" or held == 64
    )
    return int(tiles + between + _BOOKKEEPING_BYTES)


def rejects(problem: BackwardProblem, config: dict[str, Any], device: Device) -> str | None:
    if config["dq"] == "fused" and problem.deterministic:
        return "a fused dQ is summed in no fixed order"
    if config["dq"] == "fused" and problem.head_dim > _WIDEST_FUSED:
        return f"shared memory has no room for a fused dQ of a head wider than {_WIDEST_FUSED}"
    return shared_memory_shortage(shared_bytes(problem, config), device)


def skips(problem: BackwardProblem, config: dict[str, Any], device: Device) -> bool:
    return bool(
        wastes_splits(problem, config, device)
        or (config["paired"] and not problem.causal)
        or (config["late_dq"] and config["dq"] == "separate")
    )


def starts(problem: BackwardProblem, device: Device) -> list[Config]:
    """Builds are slow, and a schedule needs none but for its splits. So the best few of those come first."""
    ways: list[Config] = [
        {"implementation": "hopper", "dq": dq, "late_dq": late, "num_stages": 2, "kv_stages": held}
        for (dq, late), held in product([("fused", True), ("fused", False), ("separate", False)], (2, 1))
    ]
    first, *others = (config for config in ways if not rejects(problem, config, device))
    schedules: Iterator[Config] = (
        {"persistent": persistent, "paired": paired, "splits": splits}
        for persistent, paired, splits in product((True, False), (False, True), SPLITS)
    )
    useful = (schedule for schedule in schedules if not skips(problem, first | schedule, device))
    best = sorted(useful, key=lambda schedule: _makespan(problem, first | schedule, device))[:_SCHEDULES]
    return [first | schedule for schedule in best] + [config | best[0] for config in others]


def _steps(problem: BackwardProblem, tiling: Tiling, key: int) -> int:
    """Of the tile that starts at this key, for one head."""
    position, reach = key + problem.q_len - problem.kv_len, problem.window or LONGEST
    first = max(0, position if problem.causal else position - reach + 1)
    return ceil_div(max(0, min(position + tiling.held - 1 + reach, problem.q_len) - first), tiling.streamed)


def _makespan(problem: BackwardProblem, config: dict[str, Any], device: Device) -> float:
    """Of the pass that holds keys, in steps. It only ranks schedules."""
    tiling, splits, paired = of_keys(problem, config), split_count(problem, config), config["paired"]
    tiles = ceil_div(problem.kv_len, tiling.held)
    keys = [(tiles - 1) * sample // _SAMPLES * tiling.held for sample in range(_SAMPLES + 1)]
    steps = [_steps(problem, tiling, key) * problem.group / splits + _TILE_STEPS for key in keys]
    if paired and tiles > 1:
        steps = [sum(pair) for pair in zip(steps, reversed(steps), strict=True)]
    start = 0 if config["persistent"] else _START_STEPS
    mean, longest = fmean(steps) * (_RAGGED_SHARE if problem.ragged else 1) + start, max(steps) + start
    programs = key_tiles(problem, tiling.held << paired) * splits
    waves = ceil_div(programs, device.sm_count)
    if config["persistent"]:  # a program may well get all the longest tiles
        span = waves * longest
    else:
        span = max(longest, waves * mean, programs / device.sm_count * mean + (longest - mean) * (waves > 1))
    summed = key_tiles(problem, tiling.held) * splits / device.sm_count * _SUM_STEPS + _START_STEPS
    return span + summed * (splits > 1)
