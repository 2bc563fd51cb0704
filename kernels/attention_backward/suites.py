"""Named lists of the backward pass's problems."""

from warptune.kernels.attention import suites as forward
from warptune.records import Problem

_SMALL: Problem = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": 24, "kv_len": 40, "head_dim": 32}

# In `selftest` the edges are ragged. Its first problem is the smallest, as every value of every parameter runs on it.
SUITES: dict[str, list[Problem]] = {
    "prefill": forward.SUITES["prefill"],
    "selftest": [
        _SMALL | {"causal": True},
        _SMALL | {"batch": 3, "head_dim": 128, "packed": True, "sinks": True, "softcap": 5.0, "dtype": "float16"},
    ],
}
