"""What the Hopper and Blackwell configs share: the tile scheduler's parameters and limits."""

from typing import Any

from warptune.kernels.attention.problem import AttentionProblem

ORDERS = ["paired", "longest_first"]
BANDS = [1, 8, 32, 128]
_MOST_DECODED_QUERIES = 16
_OPTIONS = {
    "page_size": "read a paged cache",
    "fp8": "read an FP8 cache",
    "packed": "take packed sequences",
    "left_padding": "take left padding",
    "softcap": "cap the scores",
    "sinks": "take sinks",
}


def lacking(problem: AttentionProblem, *options: str) -> str | None:
    """The reason to refuse a problem that has one of these options."""
    return next((f"it does not {_OPTIONS[name]}" for name in options if getattr(problem, name)), None)


def too_many_tiles(tiles: int) -> str | None:
    return "the tiles are too many to count in 32 bits" if tiles >= 2**30 else None


def wastes_schedule(problem: AttentionProblem, config: dict[str, Any]) -> bool:
    return bool(
        problem.q_len <= _MOST_DECODED_QUERIES  # decode needs a group's heads in one tile, and the keys split
        or (config["order"] == "paired" and (config["band"] > 1 or not problem.causal))
    )
