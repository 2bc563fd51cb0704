"""The portable attention's default, and the configs that a search tries first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warptune.kernels.attention.portable_grid import split_count
from warptune.kernels.attention.portable_space import PROGRAMS_PER_SM, rejects
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.parts.sizes import SMALLEST_BLOCK, ceil_div, covering_block
from warptune.kernels.targets import Target, target_of
from warptune.records import Config, Device


class _Start(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    swap: bool = False
    hold_q: bool = True
    loads: str = "pointer"
    programs_per_sm: int = 1
    merge: str = "kernel"


_MOST_DECODE_ROWS = 32
# Each keeps 64 to 200 KiB in flight on an SM, in another way: from one long program to many short ones.
_DECODE = [
    _Start(32, 64, 4, 3, hold_q=False, programs_per_sm=2),
    _Start(32, 128, 4, 3, hold_q=False, loads="tma"),
    _Start(32, 64, 4, 3, loads="tma", merge="last"),
    _Start(32, 64, 4, 3, hold_q=False, loads="tma", programs_per_sm=2, merge="last", swap=True),
    _Start(32, 32, 2, 3, hold_q=False, programs_per_sm=4),
    _Start(32, 64, 4, 4, hold_q=False, loads="tma", merge="last"),
    _Start(32, 64, 4, 2, hold_q=False, loads="tma", programs_per_sm=2),
    _Start(32, 128, 8, 3, hold_q=False, merge="last"),
    _Start(32, 64, 4, 2, hold_q=False, programs_per_sm=16),
    _Start(32, 32, 4, 4, loads="tma", programs_per_sm=2),
    _Start(32, 16, 1, 3, loads="tma", programs_per_sm=4),
    _Start(32, 128, 4, 2, hold_q=False, programs_per_sm=2, swap=True),
]
_PREFILL = [
    _Start(128, 64, 8, 3, loads="tma"),
    _Start(128, 128, 8, 3, loads="tma"),
    _Start(64, 64, 4, 3, loads="tma", programs_per_sm=2),
    _Start(128, 32, 4, 3, programs_per_sm=2),
]
_AMD_DECODE = [
    _Start(32, 64, 4, 1, hold_q=False, programs_per_sm=4, swap=True),
    _Start(32, 64, 4, 2, programs_per_sm=2),
    _Start(32, 32, 2, 1, programs_per_sm=8, merge="last"),
]
_CDNA_PREFILL = [_Start(128, 64, 4, 1), _Start(128, 32, 4, 2), _Start(64, 64, 4, 1, swap=True)]
# RDNA 3 holds each operand twice in a wave, so there is seldom room for Q.
_RDNA_PREFILL = [
    _Start(128, 32, 8, 1, hold_q=False),
    _Start(64, 32, 4, 1, hold_q=False, swap=True),
    _Start(64, 64, 4, 2, hold_q=False),
]


def starts(problem: AttentionProblem, device: Device) -> list[Config]:
    found: list[Config] = []
    for start in _usual(problem, target_of(device)):
        suited = _suited(problem, start, device)
        smaller = (_plainest(problem, config, device) for config in _ever_smaller(suited))
        config = next((config for config in smaller if rejects(problem, config, device) is None), None)
        if config is not None and config not in found:
            found.append(config)
    # Even where nothing is legal there is a default, so that the reason can be given.
    return found or [_suited(problem, _PREFILL[0], device)]


def _usual(problem: AttentionProblem, target: Target) -> list[_Start]:
    decoding = problem.q_len * problem.group <= _MOST_DECODE_ROWS
    if target.backend != "hip":
        return _DECODE if decoding else _PREFILL
    return _AMD_DECODE if decoding else _CDNA_PREFILL if "mfma" in target.features else _RDNA_PREFILL


def _suited(problem: AttentionProblem, start: _Start, device: Device) -> dict[str, Any]:
    """To the problem's sizes, and to what the target has."""
    target, dim = target_of(device), problem.head_dim
    widths = [width for width in (256, 128, 64, 32) if dim / 8 <= width <= covering_block(dim)]
    least_padded = min(widths, key=lambda width: -dim % width)
    config: dict[str, Any] = {"implementation": "portable", "block_d": least_padded, **start._asdict()}
    config["block_m"] = min(config["block_m"], covering_block(problem.q_len * problem.group))
    config["block_n"] = min(config["block_n"], covering_block(problem.kv_len))
    rows_of_wide = 16 if "mfma" in target.features else 32
    outputs_of_a_thread = 64 if target.backend == "hip" else 128  # more spill
    if problem.v_head_dim > 256:  # too wide for a warp's own rows, so the warps share a few
        config |= {
            "block_m": min(config["block_m"], rows_of_wide),
            "block_n": min(config["block_n"], 32),
            "num_warps": 8,
        }
    while config["block_m"] * problem.v_head_dim > outputs_of_a_thread * config["num_warps"] * target.warp_size:
        config["block_m"] //= 2
    if target.backend == "hip":
        if dim > 128 or not config["hold_q"]:
            config |= {"hold_q": False, "block_d": min(config["block_d"], 128 if config["block_m"] == 16 else 64)}
    elif ceil_div(dim, config["block_d"]) > 1:  # or only the loop over the strips would be pipelined
        config["hold_q"] = True
    if "tma" not in target.features or problem.page_size % config["block_n"]:
        config["loads"] = "pointer"
    return config


def _ever_smaller(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for name, least in ("block_n", 32), ("num_stages", 2), ("block_m", 32), ("block_n", SMALLEST_BLOCK):
        while config[name] > least:
            yield (config := config | {name: config[name] - 1 if name == "num_stages" else config[name] // 2})
    yield config | {"hold_q": False, "block_d": min(config["block_d"], 64)}


def _plainest(problem: AttentionProblem, config: dict[str, Any], device: Device) -> dict[str, Any]:
    """The first config of the space that splits the keys in the same way."""
    splits = split_count(problem, config, device)
    alike = (config | {"programs_per_sm": count} for count in PROGRAMS_PER_SM)
    first = next(other for other in alike if split_count(problem, other, device) == splits)
    return first if splits > 1 else first | {"merge": "kernel"}
