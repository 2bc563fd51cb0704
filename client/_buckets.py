"""Which of a problem's sizes count tokens, and the buckets in which such counts share a choice and a config."""

from collections.abc import Mapping

# The matmuls fit their tiles to the rows, so their buckets are at most 1/16 wide. Others' end at powers of two.
_FITTED, _FITTED_BITS = ("matmul", "grouped_matmul"), 5


def token_fields(kernel: str, problem: Mapping[str, object]) -> list[str]:
    """They change from call to call, where the other sizes are a model's. A weight's gradient sums over the tokens."""
    names = ["k"] if kernel == "matmul" and problem.get("layout") == "tn" else ["m", "batch", "q_len", "kv_len"]
    return [name for name in names if type(problem.get(name)) is int]


def bucket_end(kernel: str, field: str, count: int) -> int:
    """The largest count of its bucket, for which the bucket is looked up."""
    if field == "batch":
        return count
    spare = (count - 1).bit_length() - (_FITTED_BITS if kernel in _FITTED else 0)
    step = 1 << max(spare, 3 if count > 8 else 0)
    return -(-count // step) * step
