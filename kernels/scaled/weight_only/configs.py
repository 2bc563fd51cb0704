"""The search space for 4-bit weights on Hopper, its budgets, pruning rules and starting configs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

import torch

from warptune.kernels.common import stream_k
from warptune.kernels.common.constants import plain
from warptune.kernels.common.heuristics import GROUPS, usual_group
from warptune.kernels.common.occupancy import STAGES, Tile
from warptune.kernels.common.sizes import LARGEST_SIZE, ceil_div
from warptune.kernels.common.wgmma import Mma
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.formats.packed import K_TILE, ROW_BYTES, ROW_GRAIN
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import most_tiles
from warptune.kernels.scaled.weight_only.cost_model import SLAB_ROWS, Candidate, CostModel
from warptune.kernels.scaled.weight_only.device import PRODUCER_REGISTERS
from warptune.kernels.scaled.weight_only.mainloop import ATOM_BYTES, WIDTHS
from warptune.records import Config, Device

SWIZZLE = 128
_HALVES = 2  # of a K tile of activations, each as wide as the swizzle
_DECODING_REGISTERS = 40  # two batches of fragments, and the codes
_SPLITS = 1, 2, 3, 4, 6, 8, 16
_STARTS = 12


class _Team(NamedTuple):
    registers: int
    stages: int  # with more, an SM's first loads queue behind the others' later ones
    narrowest: int
    widest: int


# The starts, by their consumers and the programs on an SM. They are five builds. Wider tiles gain little, and take
# several times as long to build.
_TEAMS = {
    (1, 3): _Team(104, 5, 8, 32),
    (1, 2): _Team(152, 4, 40, 64),
    (2, 1): _Team(232, 6, 80, 128),
    (3, 1): _Team(152, 6, 80, 128),
}


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["weight_only"],
        "block_m": [*WIDTHS],
        "block_n": [*range(ROW_GRAIN, 3 * SLAB_ROWS + 1, ROW_GRAIN)],
        "num_stages": STAGES,
        "consumer_registers": [104, 152, 232],
        "group_m": GROUPS,
        "split_k": [*_SPLITS],
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


@dataclass
class WeightTile(Tile):
    """A stage's left operand is a K tile of packed weights, with their scales and zero points."""

    row_bytes: int = 0

    @property
    def _left_atoms(self) -> int:
        return ceil_div(self.height * self.row_bytes, _HALVES * ATOM_BYTES)

    @property
    def registers_at_launch(self) -> int:
        total = self.slabs * self.config["consumer_registers"] + PRODUCER_REGISTERS.value
        return max(super().registers_at_launch, 8 * ceil_div(total, 8 * (self.slabs + 1)))

    @property
    def parts_at_once(self) -> int:
        """Of a streamed tile, that there are registers for beside their sum."""
        return int(max(1, min(4, (self.config["consumer_registers"] - 40) * 128 // (self.rows * self.padded) - 1)))

    @property
    def stage_bytes(self) -> int:
        return _HALVES * (self._left_atoms * ATOM_BYTES + self.room * SWIZZLE)

    def mma(self, dtype: torch.dtype, widest: int) -> Mma:
        fields: dict[str, Any] = {name: plain(value) for name, value in vars(super().mma(dtype, widest)).items()}
        fields["left_atoms"] = self._left_atoms
        return Mma(**fields)


def tile_of(problem: BaseProblem, config: dict[str, Any]) -> WeightTile:
    """Its own config has no splits, as the epilogue sees only whole sums."""
    weights, consumers = problem.packed, ceil_div(config["block_n"], SLAB_ROWS)
    whole = config | {"consumers": consumers, "swap": True, "overlap": True, "persistent": True, "split_k": 1}
    tile = WeightTile(whole, SWIZZLE, _HALVES, problem.output_dtype.itemsize, ragged=problem.grouped)
    tile.row_bytes = ROW_BYTES + K_TILE // weights.group_size * weights.scale_bytes
    tile.other_registers = _DECODING_REGISTERS
    return tile


def obstacle(problem: BaseProblem) -> str | None:
    """Why no config can run the problem."""
    if not problem.is_weight_only:
        return f"it decodes 4-bit weights for 16-bit activations, which {problem.format} is not"
    if problem.k % 8:
        return f"TMA needs rows that are multiples of 16 bytes, and one of {problem.k} values is not"
    if problem.groups * problem.packed.k_tiles > LARGEST_SIZE:
        return "all experts' K tiles together are past 32 bits"
    return None


def rejects(problem: BaseProblem, config: dict[str, Any], device: Device) -> str | None:
    if reason := obstacle(problem):
        return reason
    tile = tile_of(problem, config)
    if reason := tile.exceeded_limit(device):
        return reason
    programs = device.sm_count * tile.programs_per_sm
    if config["split_k"] > 1 and not stream_k.fits_in_32_bits(programs, problem.packed.k_tiles):
        return "stream-K counts its steps in 32 bits, and k is too long for that"
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    tile, tiles, splits = tile_of(problem, config), most_tiles(problem, config), config["split_k"]
    programs, rows = device.sm_count * tile.programs_per_sm, _most_rows(problem)
    last_wave = tiles if problem.grouped and tiles < programs else 1 if problem.grouped else tiles % programs
    fewer_splits = max((each for each in _SPLITS if each < splits), default=0)
    return bool(
        config["block_m"] > _fitting_width(rows if problem.grouped else ceil_div(rows, ceil_div(rows, tile.width)))
        or (splits > 1 and (last_wave == 0 or splits > problem.packed.k_tiles))
        or (splits > 2 and last_wave * fewer_splits >= programs)  # every program has a share already
        or (config["group_m"] > 1 and config["group_m"] >= 4 * ceil_div(rows, config["block_m"]))
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or tile.rows * tile.padded < 64 * 64))
    )


def _most_rows(problem: BaseProblem) -> int:
    """Of a popular expert."""
    return min(problem.m, ceil_div(3 * problem.m, problem.groups) + 8)


def _fitting_width(rows: int) -> int:
    return next((width for width in WIDTHS if width >= rows), WIDTHS[-1])


def estimate(problem: BaseProblem, config: dict[str, Any], device: Device) -> dict[str, float]:
    programs_per_sm = tile_of(problem, config).programs_per_sm
    return CostModel(problem, device).seconds(
        Candidate(config["block_m"], config["block_n"], programs_per_sm, config["split_k"])
    )


def starts(problem: BaseProblem, device: Device) -> Iterator[Config]:
    """By the cost model."""
    if obstacle(problem):
        return
    model = CostModel(problem, device)
    ranked = sorted(_candidates(problem), key=lambda candidate: sum(model.seconds(candidate).values()))
    configs = (_config_of(problem, candidate) for candidate in ranked)
    sound = (each for each in configs if not rejects(problem, each, device) and not skips(problem, each, device))
    yield from islice(sound, _STARTS)


def _candidates(problem: BaseProblem) -> Iterator[Candidate]:
    rows = _most_rows(problem)
    for (consumers, programs_per_sm), team in _TEAMS.items():
        fewest = ceil_div(rows, team.widest)
        widths = {_fitting_width(ceil_div(rows, count)) for count in range(fewest, fewest + 4)}
        widths |= {team.widest} if problem.grouped and fewest > 1 else set()  # experts' tiles fit themselves
        for width, spare, splits in product(sorted(widths), range(0, SLAB_ROWS, ROW_GRAIN), _SPLITS):
            if width >= team.narrowest:
                yield Candidate(width, consumers * SLAB_ROWS - spare, programs_per_sm, splits)


def _config_of(problem: BaseProblem, candidate: Candidate) -> dict[str, Any]:
    block_m, block_n, programs_per_sm, splits = candidate
    team, by_tma = _TEAMS[candidate.consumers, programs_per_sm], block_m > 64 and not problem.tma_store_obstacle()
    config: dict[str, Any] = {
        "implementation": "weight_only",
        "block_m": block_m,
        "block_n": block_n,
        "num_stages": team.stages,
        "consumer_registers": team.registers,
        "group_m": usual_group(_most_rows(problem), block_m),
        "split_k": splits,
        "store": "tma" if by_tma else "direct",
        "store_chunks": 2 * problem.output_dtype.itemsize if by_tma else 1,
    }
    tile = tile_of(problem, config)
    stages = (tile.buffer_bytes(programs_per_sm) - ATOM_BYTES) // tile.stage_bytes
    return config | {"num_stages": max(2, min(team.stages, stages))}
