"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warptune.kernels.attention_backward.common.configs import SPLITS, key_tiles, wastes_splits
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.common.num_stages import stages_held
from warptune.kernels.common.sizes import ceil_div, covering_block, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.space import config_key
from warptune.kernels.core.targets import TENSOR_MEMORY_COLUMNS, Target, shared_memory_shortage, target_of
from warptune.records import Config, Device

_BLOCKS = [16, 32, 64, 128]
_MOST_ACCUMULATORS = 384  # for each thread; so many spill already
_USEFUL_ACCUMULATORS = 200
_BOOKKEEPING_BYTES = 2048
_MOST_INTERPRETED_STEPS = 256


class Tiling(NamedTuple):
    """Of either kernel."""

    held: int
    streamed: int
    warps: int
    stages: int


_OF_KEYS = "block_n", "block_m", "num_warps", "num_stages"
_OF_QUERIES = "dq_block_m", "dq_block_n", "dq_num_warps", "dq_num_stages"


def tilings(config: dict[str, Any]) -> tuple[Tiling, Tiling]:
    """Of the kernel that holds keys, and of the one that holds queries."""
    return Tiling(*(config[name] for name in _OF_KEYS)), Tiling(*(config[name] for name in _OF_QUERIES))


def space(device: Device) -> Choices:
    values = _BLOCKS, _BLOCKS, [4, 8], [1, 2] if target_of(device).backend == "hip" else [1, 2, 3]
    return {
        "implementation": ["portable"],
        **dict(zip(_OF_KEYS, values, strict=True)),
        "splits": SPLITS,
        **dict(zip(_OF_QUERIES, values, strict=True)),
    }


def _widths(problem: BackwardProblem) -> tuple[int, int]:
    return next_power_of_two(problem.head_dim), next_power_of_two(problem.v_head_dim)


def _accumulators(problem: BackwardProblem, tiling: Tiling, of_keys: bool, target: Target) -> int:
    width, v_width = _widths(problem)
    return tiling.held * (width + of_keys * v_width + 2 * tiling.streamed) // (tiling.warps * target.warp_size)


def _tensor_memory_shortage(problem: BackwardProblem, tiling: Tiling, of_keys: bool, target: Target) -> str | None:
    """Each product's result may have two buffers there, and P and dS one each. Tiles of 64 rows share columns."""
    width, v_width = _widths(problem)
    columns = (width + of_keys * v_width) * tiling.held // 128 + 5 * tiling.streamed
    if "tcgen05" in target.features and tiling.held >= 64 and columns > TENSOR_MEMORY_COLUMNS:
        return f"it needs up to {columns} columns of tensor memory, and there are {TENSOR_MEMORY_COLUMNS}"
    return None


def shared_bytes(problem: BackwardProblem, tiling: Tiling, target: Target) -> int:
    """An upper bound on what Triton allocates, so that a config is never served to a device that cannot launch it."""
    width, v_width = _widths(problem)
    # A streamed block is read both as it lies and transposed. AMD keeps it twice for that, and the tile in registers.
    stages = stages_held(target, tiling.stages) + ("tcgen05" in target.features)
    streamed = stages * tiling.streamed * 2 * (width + v_width)
    exchanged = 4 * tiling.held * tiling.streamed
    loop = 2 * streamed if target.backend == "hip" else streamed + 2 * tiling.held * (width + v_width)
    return int(max(loop + exchanged, 4 * tiling.held * width)) + _BOOKKEEPING_BYTES


def _shortage(problem: BackwardProblem, tiling: Tiling, of_keys: bool, device: Device) -> str | None:
    target = target_of(device)
    if _accumulators(problem, tiling, of_keys, target) > _MOST_ACCUMULATORS:
        return f"the scores and the gradients do not fit in the registers of {tiling.warps} warps"
    needed = shared_bytes(problem, tiling, target)
    return _tensor_memory_shortage(problem, tiling, of_keys, target) or shared_memory_shortage(needed, device)


def rejects(problem: BackwardProblem, config: dict[str, Any], device: Device) -> str | None:
    keys, queries = tilings(config)
    return _shortage(problem, keys, True, device) or _shortage(problem, queries, False, device)


def skips(problem: BackwardProblem, config: dict[str, Any], device: Device) -> bool:
    target, (keys, queries) = target_of(device), tilings(config)
    if max(keys.held, queries.streamed) > covering_block(problem.kv_len) or wastes_splits(problem, config, device):
        return True
    if max(queries.held, keys.streamed) > covering_block(problem.q_len):
        return True
    if target.backend == "cpu":
        steps = ceil_div(problem.q_len, keys.streamed) * ceil_div(problem.kv_len, keys.held)
        steps += ceil_div(problem.q_len, queries.held) * ceil_div(problem.kv_len, queries.streamed)
        return problem.batch * problem.heads * steps > _MOST_INTERPRETED_STEPS
    most = max(_accumulators(problem, keys, True, target), _accumulators(problem, queries, False, target))
    return most > _USEFUL_ACCUMULATORS


# The accumulators of a thread that do not spill, by the matrix unit. Some need registers for their operands too.
_ROOM = {"wgmma": 200, "tcgen05": 160, "mfma": 160, "wmma": 160}
_NVIDIA = [Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2), Tiling(128, 32, 8, 3)]
_CDNA = [Tiling(128, 32, 4, 1), Tiling(64, 32, 4, 2), Tiling(64, 64, 4, 1)]
_RDNA = [Tiling(128, 16, 8, 1), Tiling(64, 16, 4, 1)]


def starts(problem: BackwardProblem, device: Device) -> list[Config]:
    target = target_of(device)
    found: list[Config] = []
    for usual in _CDNA if "mfma" in target.features else _RDNA if "wmma" in target.features else _NVIDIA:
        keys, queries = _fitted(problem, usual, True, device), _fitted(problem, usual, False, device)
        config: Config = {
            "implementation": "portable",
            **dict(zip(_OF_KEYS + _OF_QUERIES, keys + queries, strict=True)),
        }
        useful = [count for count in SPLITS if not wastes_splits(problem, config | {"splits": count}, device)]
        filling = (count for count in useful if count * key_tiles(problem, keys.held) >= 2 * device.sm_count)
        found.append(config | {"splits": next(filling, useful[-1])})
    return list({config_key(config): config for config in found}.values())


def _fitted(problem: BackwardProblem, usual: Tiling, of_keys: bool, device: Device) -> Tiling:
    """The largest that neither spills nor lacks shared memory, or else the smallest."""
    target = target_of(device)
    held, streamed = map(covering_block, (problem.kv_len, problem.q_len)[:: 1 if of_keys else -1])
    room = next((count for unit, count in _ROOM.items() if unit in target.features), 128)
    for tiling in _ever_smaller(usual._replace(held=min(usual.held, held), streamed=min(usual.streamed, streamed))):
        if not _shortage(problem, tiling, of_keys, device) and _accumulators(problem, tiling, of_keys, target) <= room:
            break
    return tiling


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    yield tiling
    steps = ("streamed", 32), ("stages", 2), ("held", 64), ("held", 32), ("streamed", 16), ("held", 16), ("stages", 1)
    for name, most in steps:
        yield (tiling := tiling._replace(**{name: min(getattr(tiling, name), most)}))
