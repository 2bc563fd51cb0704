"""Named lists of matmul problems."""

from warptune.kernels.models.public import PROJECTIONS, drawn
from warptune.records import Problem

# Llama-3-8B's QKV, output, gate-and-up and down projections, as (n, k).
_PROJECTIONS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_FUSED: list[Problem] = [{"n": 6144, "bias": True, "epilogue": "gelu"}, {"n": 28672, "epilogue": "swiglu"}]
_LLM_SIZES = [(m, n, k) for m in (1, 16, 128, 1024, 8192) for n, k in _PROJECTIONS] + [(4096,) * 3, (8192,) * 3]

SUITES: dict[str, list[Problem]] = {
    "llm": [{"m": m, "n": n, "k": k} for m, n, k in _LLM_SIZES],
    "drawn": drawn(PROJECTIONS),
    "fused": [{"m": m, "k": 4096, **fused} for m in (16, 1024, 8192) for fused in _FUSED],
    # Odd sizes, other layouts and other models' shapes.
    "irregular": [
        {"m": 777, "n": 4096, "k": 4096},
        {"m": 777, "n": 50257, "k": 768},
        {"m": 1, "n": 50257, "k": 768},
        {"m": 4096, "n": 4096, "k": 511},
        {"m": 777, "n": 1001, "k": 511},
        {"m": 4096, "n": 4096, "k": 4096, "layout": "nn"},
        {"m": 4096, "n": 4096, "k": 8192, "layout": "tn"},
        {"m": 2048, "n": 2048, "k": 2048, "layout": "tt"},
        {"m": 48, "n": 5120, "k": 13824, "layout": "nn"},
        {"m": 3000, "n": 3000, "k": 3000, "dtype": "float16"},
        {"m": 333, "n": 7168, "k": 2048},
        {"m": 256, "n": 256, "k": 65536},
        {"m": 32768, "n": 1024, "k": 256},
        {"m": 2048, "n": 2048, "k": 2048, "dtype": "tf32"},
    ],
    # Small, with a ragged edge on every axis. `selftest` tries every value of every parameter on the first.
    "selftest": [
        {"m": 264, "n": 296, "k": 328},
        {"m": 136, "n": 72, "k": 200, "dtype": "float16", "layout": "nn"},
        {"m": 136, "n": 72, "k": 200, "dtype": "tf32", "layout": "tn"},
        {"m": 136, "n": 72, "k": 200, "dtype": "float32", "layout": "tt"},
        {"m": 77, "n": 53, "k": 131, "aligned": False},
        {"m": 136, "n": 144, "k": 200, "epilogue": "swiglu", "bias": True},
        {"m": 2, "n": 75, "k": 601},
        {"m": 9, "n": 75, "k": 200, "epilogue": "gelu", "scale": True, "residual": True, "out_dtype": "float32"},
    ],
}
