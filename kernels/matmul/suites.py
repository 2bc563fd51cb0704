"""Named lists of matmul problems."""

from warptune.records import Problem

# Llama-3-8B's QKV, output, gate-and-up and down projections, as (n, k).
_PROJECTIONS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))

SUITES: dict[str, list[Problem]] = {
    "llm": [
        *({"m": m, "n": n, "k": k} for m in (1, 16, 128, 1024, 8192) for n, k in _PROJECTIONS),
        *({"m": size, "n": size, "k": size} for size in (4096, 8192)),
    ],
    # Small, with a ragged edge on every axis. `selftest` tries every value of every parameter on the first.
    "selftest": [
        {"m": 264, "n": 296, "k": 328},
        {"m": 136, "n": 72, "k": 200, "dtype": "float16", "layout": "nn"},
        {"m": 136, "n": 72, "k": 200, "dtype": "tf32", "layout": "tn"},
        {"m": 136, "n": 72, "k": 200, "dtype": "float32", "layout": "tt"},
        {"m": 77, "n": 53, "k": 131, "aligned": False},
    ],
}
