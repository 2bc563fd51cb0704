"""Named lists of problems for `rms_norm` and `quantise`."""

from warptune.kernels.rowwise.problem import ACTIVATION_FORMATS
from warptune.records import Problem

_TOKENS = 1, 64, 1024, 16384
_FUSIONS: list[Problem] = [{}, {"fused": "rms_norm", "residual": True}, {"fused": "swiglu"}]
_NORM_ALONE: Problem = {"fused": "rms_norm"}
_HIDDEN: list[Problem] = [
    {"m": m, "n": n, "residual": added} for n in (4096, 7168) for added in (False, True) for m in _TOKENS
]
_HEADS: list[Problem] = [{"m": 32 * m, "n": 128} for m in _TOKENS]

# In `selftest` the edges are ragged. Its first problem is the smallest, as every value of every parameter runs on it.
NORM_SUITES: dict[str, list[Problem]] = {
    "llm": _HIDDEN + _HEADS,
    "selftest": [
        {"m": 3, "n": 136},
        {"m": 5, "n": 1100, "dtype": "float16", "weight": "float32", "residual": True},
        {"m": 9, "n": 67, "dtype": "float32", "weight": "none"},
    ],
}
BACKWARD_SUITES: dict[str, list[Problem]] = {
    "llm": [{"m": m * heads, "n": n} for heads, n in ((1, 4096), (1, 7168), (32, 128)) for m in (1024, 16384)],
    "selftest": [*NORM_SUITES["selftest"], {"m": 40, "n": 300, "frozen_weight": True}],
}
QUANTISE_SUITES: dict[str, list[Problem]] = {
    "llm": [{"m": m, "k": 7168, **fused} for fused in _FUSIONS for m in _TOKENS],
    "formats": [{"m": m, "k": 7168, "format": name} for name in ACTIVATION_FORMATS for m in (16, 16384)],
    "large": [
        {"m": 16384, "k": 7168, "format": name, **fused}
        for name in ACTIVATION_FORMATS
        for fused in (*_FUSIONS, _NORM_ALONE)
    ],
    "selftest": [
        {"m": 3, "k": 144},
        {"m": 5, "k": 200, "format": "fp8_row", "fused": "rms_norm", "residual": True, "dtype": "float16"},
        {"m": 9, "k": 72, "format": "mxfp8", "fused": "swiglu", "experts": 3},
        {"m": 5, "k": 166, "format": "mxfp4", "swizzled": False, "dtype": "float32"},
        {"m": 130, "k": 88, "format": "nvfp4", "fused": "rms_norm"},
    ],
}
