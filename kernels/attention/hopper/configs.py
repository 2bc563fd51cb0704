"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from itertools import product, takewhile
from typing import Any

from warptune.kernels.attention.common.configs import ORDERS, lacking, too_many_tiles
from warptune.kernels.attention.hopper import tiling
from warptune.kernels.attention.hopper.estimate import L2_BYTES, band_bytes, estimate
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import shared_memory_shortage, target_of
from warptune.records import Config, Device

_BLOCKS = [32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256]
_BANDS = [1, 2, 4, 8, 16, 32, 64, 128]
_SPLITS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 20, 24, 32]
_WIDEST_OUTPUT = 256
_WORKING_REGISTERS = 32
_MOST_DECODED_ROWS = 32  # up to which the portable implementation's smaller tiles waste less
_LEADERS = 3
_MOST_PARTIAL_BYTES = 2**30


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "consumers": [1, 2, 3],
        "block_n": _BLOCKS,
        "num_stages": [2, 3, 4],
        "q_stages": [1, 2],
        "swizzle": [64, 128],
        "overlap": [False, True],
        "hold_q": [False, True],
        "take_turns": [False, True],
        "pack_heads": [False, True],
        "sum_by_mma": [False, True],
        "splits": _SPLITS,
        "persistent": [False, True],
        "order": ORDERS,
        "band": _BANDS,
    }


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    if reason := lacking(problem, "page_size", "fp8"):
        return reason
    held = tiling.matrix_registers(problem, config)
    if problem.v_head_dim > _WIDEST_OUTPUT or held + _WORKING_REGISTERS > tiling.consumer_registers(config):
        return f"a consumer's matrices take {held} registers of each thread, which leaves too few"
    if config["sum_by_mma"] and (2 * problem.v_head_dim % config["swizzle"] or problem.v_head_dim == _WIDEST_OUTPUT):
        return "`sum_by_mma` needs values in whole strips, with room for 8 more columns"
    partials = 4 * problem.batch * problem.heads * problem.q_len * problem.v_head_dim * config["splits"]
    if config["splits"] > 1 and partials > _MOST_PARTIAL_BYTES:
        return f"the splits' partial sums would take {partials:,} bytes"
    shortage = shared_memory_shortage(tiling.shared_bytes(problem, config), device)
    return shortage or too_many_tiles(tiling.tile_count(problem, config))


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    rows, tiles = problem.q_len * tiling.pack_of(problem, config), tiling.tile_count(problem, config)
    heads, splits = problem.batch * problem.heads // tiling.pack_of(problem, config), config["splits"]
    return bool(
        rows <= _MOST_DECODED_ROWS
        or tiling.tile_rows(config) >= rows + tiling.CONSUMER_ROWS
        or config["block_n"] >= 2 * max(problem.kv_len, 128)
        or (config["order"] == "paired" and not problem.causal)
        or (not config["persistent"] and (tiles <= device.sm_count or config["q_stages"] > 1))
        or (config["pack_heads"] and tiling.pack_of(problem, config) == 1)
        or (config["take_turns"] and config["consumers"] == 1)
        or config["band"] >= 2 * heads
        or (splits > 1 and (tiles > 6 * device.sm_count or splits * config["block_n"] > problem.kv_len))
    )


def starts(problem: AttentionProblem, device: Device) -> Iterator[Config]:
    """The cost model's best, and then the very best with one idea changed. Builds are slow, so there are few."""
    if problem.q_len * problem.group <= _MOST_DECODED_ROWS:
        return
    ranked = sorted(candidates(problem, device), key=lambda config: sum(estimate(problem, config, device).values()))
    yield from ranked[:_LEADERS]
    for best in ranked[:1]:
        changes: list[dict[str, Any]] = [{name: not best[name]} for name in ("sum_by_mma", "overlap", "hold_q")]
        changes += [{"block_n": block} for block in _BLOCKS if abs(block - best["block_n"]) == 16]
        yield from (best | change for change in changes if _is_worth_a_trial(problem, best | change, device))


def _is_worth_a_trial(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    return not rejects(problem, config, device) and not skips(problem, config, device)


def candidates(problem: AttentionProblem, device: Device) -> Iterator[dict[str, Any]]:
    """A head has a build for each number of consumers. All that differs between sizes is passed at run time."""
    few_rows = problem.q_len * problem.group <= tiling.CONSUMER_ROWS
    builds = [build for consumers in ((1,) if few_rows else (1, 2, 3)) if (build := _build(problem, device, consumers))]
    for build, packs in product(builds, {problem.group > 1, False}):
        config = build | {"pack_heads": packs}
        heads = problem.batch * problem.heads // tiling.pack_of(problem, config)
        fitting = (band for band in _BANDS if band_bytes(problem, config | {"band": band}) <= L2_BYTES)
        config["band"] = max((band for band in fitting if band < 2 * heads), default=1)
        split = (config | {"splits": splits} for splits in _SPLITS)
        yield from takewhile(lambda each: _is_worth_a_trial(problem, each, device), split)


def _build(problem: AttentionProblem, device: Device, consumers: int) -> dict[str, Any] | None:
    """The first that fits. Three consumers have few registers, and gain more from a light softmax than a wide block."""
    config: dict[str, Any] = {
        "implementation": "hopper",
        "consumers": consumers,
        "swizzle": 64 if 0 < problem.head_dim % 64 <= 32 else 128,  # so a head of 96 or 160 has no padding
        "overlap": True,
        "take_turns": consumers > 1,
        "pack_heads": False,
        "splits": 1,
        "persistent": True,
        "order": "longest_first",
        "band": 1,
    }
    blocks = [(block, by_mma) for block in (128, 96, 64, 32) for by_mma in (True, False)]
    if consumers == 3:
        blocks = [(block, by_mma) for by_mma in (True, False) for block in (128, 112, 96, 80)]
    for (block_n, by_mma), (hold_q, q_stages), stages in product(blocks, ((True, 1), (False, 2), (False, 1)), (3, 2)):
        if consumers == 1 and block_n in (64, 96) and stages < 3:  # its steps are too short to hide a load
            continue
        config |= {"block_n": block_n, "num_stages": stages, "q_stages": q_stages}
        config |= {"hold_q": hold_q, "sum_by_mma": by_mma}
        if not rejects(problem, config, device):
            return config
    return None
