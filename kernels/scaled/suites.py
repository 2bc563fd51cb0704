"""Named lists of scaled and grouped problems."""

from warptune.kernels.models.public import EXPERTS, PROJECTIONS, drawn
from warptune.kernels.scaled.formats import SCALED_FORMATS
from warptune.records import Problem

# DeepSeek-V3's projections, as (n, k).
_PROJECTIONS = (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)
_LLAMA_8B = (6144, 4096), (28672, 4096), (4096, 14336)
# As (experts, n, k).
_EXPERTS = (8, 14336, 4096), (128, 1536, 2048), (32, 4096, 7168)
_MOE: list[Problem] = [{"experts": e, "m": m, "n": n, "k": k} for m in (256, 16384) for e, n, k in _EXPERTS]
_GPT_OSS = [(m, n) for m in (4, 256, 8192) for n in (5760, 2880)]
_SMALL_SCALED: list[Problem] = [{"experts": 2, "m": 72, "n": 72, "k": 160, "format": name} for name in SCALED_FORMATS]

# In `selftest` the edges are ragged. Its first problem is the smallest, as every value of every parameter runs on it.
SCALED_SUITES: dict[str, list[Problem]] = {
    "llm": [{"m": m, "n": n, "k": k} for m in (64, 128, 4096) for n, k in _PROJECTIONS],
    "drawn": drawn(PROJECTIONS),
    "formats": [{"m": m, "n": 4096, "k": 7168, "format": name} for name in SCALED_FORMATS for m in (16, 4096)],
    "int4": [{"m": m, "n": n, "k": k, "format": "int4"} for m in (1, 16, 64, 256, 2048) for n, k in _LLAMA_8B],
    "selftest": [
        {"m": 40, "n": 56, "k": 144},
        {"m": 72, "n": 136, "k": 272, "out_dtype": "float16"},
        {"m": 72, "n": 144, "k": 144, "format": "fp8_row", "bias": True, "layout": "nn"},
        {"m": 136, "n": 72, "k": 144, "format": "mxfp8"},
        {"m": 136, "n": 72, "k": 160, "format": "mxfp4", "swizzled": False},
        {"m": 136, "n": 72, "k": 160, "format": "nvfp4", "out_dtype": "float32"},
        {"m": 40, "n": 72, "k": 168, "format": "int4", "group_size": 64, "zero_points": True, "a_dtype": "float16"},
    ],
}
GROUPED_SUITES: dict[str, list[Problem]] = {
    "drawn": drawn(EXPERTS),
    "moe": _MOE,
    "moe_fp8": [problem | {"format": "fp8_block"} for problem in _MOE],
    "moe_mxfp4": [{"experts": 32, "m": m, "n": n, "k": 2880, "format": "mxfp4_weights"} for m, n in _GPT_OSS],
    "selftest": [
        {"experts": 2, "m": 40, "n": 56, "k": 56},
        {"experts": 3, "m": 72, "n": 72, "k": 128, "format": "float16", "layout": "nn"},
        *_SMALL_SCALED,
        {"experts": 2, "m": 72, "n": 72, "k": 160, "format": "mxfp4_weights"},
    ],
}
