"""Named lists of attention problems."""

import random

from warptune.records import Problem, Scalar

DRAWN_PROBLEMS = 24
_LONGEST = 2**14
# The query heads, the key and value heads, and a head's width. Seven, so that each meets every kind of problem.
_MODELS = {
    "llama-3-8b": (32, 8, 128),
    "llama-3.2-1b": (32, 8, 64),
    "gemma-2-9b": (16, 8, 256),
    "qwen2.5-7b": (28, 4, 128),
    "phi-3-mini": (32, 32, 96),
    "qwen3-32b": (64, 8, 128),
    "gemma-3-4b": (8, 4, 256),
}


def _sized(batch: int, heads: int, kv_heads: int, q_len: int, kv_len: int, head_dim: int, **more: Scalar) -> Problem:
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len}
    return {**sizes, "head_dim": head_dim, **more}


def drawn(seed: int = 0) -> list[Problem]:
    """Causal prefill, chunked prefill and decode in turn, as do the models. Sizes are uniform in their logarithms."""
    chance, models, problems = random.Random(seed), list(_MODELS.values()), list[Problem]()

    def between(least: int, most: int) -> int:
        # Only `random` itself is promised to give the same in every Python.
        return round(float(least * (most / least) ** chance.random()))

    for turn in range(DRAWN_PROBLEMS):
        heads, kv_heads, head_dim = models[turn % len(models)]
        if turn % 3 == 0:
            queries = keys = between(64, _LONGEST)
            batch = between(1, min(32, _LONGEST // keys))
        elif turn % 3 == 1:
            keys = between(512, _LONGEST)
            queries, batch = between(16, min(2048, keys // 2)), between(1, 8)
        else:
            queries, keys = 1, between(128, _LONGEST)
            batch = between(1, min(128, 8 * _LONGEST // keys))
        layout = "bshd" if chance.random() < 0.5 else "bhsd"
        problems.append(_sized(batch, heads, kv_heads, queries, keys, head_dim, causal=queries > 1, layout=layout))
    return problems


_DECODE = [_sized(batch, 32, 8, 1, keys, 128) for batch, keys in [(1, 32768), (8, 8192), (32, 4096), (128, 1024)]]
_LARGE = [(64, 8192), (128, 4096), (256, 2048)]

# In `selftest` the edges are ragged. Its first problem is the smallest, as every value of every parameter runs on it.
SUITES: dict[str, list[Problem]] = {
    "prefill": [
        *(_sized(16384 // length, 32, 8, length, length, 128, causal=True) for length in (1024, 4096, 16384)),
        _sized(4, 16, 16, 4096, 4096, 128),
        _sized(4, 32, 32, 4096, 4096, 64),
    ],
    "drawn": drawn(),
    "decode": _DECODE,
    "paged": [problem | {"page_size": size} for size in (16, 64) for problem in _DECODE],
    "fp8": [
        _sized(batch, 32, 8, 1, keys, 128, kv_dtype="float8_e4m3fn", page_size=size)
        for batch, keys in _LARGE
        for size in (0, 16)
    ],
    "latent": [
        _sized(batch, 16, 1, 1, keys, 576, v_head_dim=512, latent=True, page_size=size)
        for batch, keys in _LARGE
        for size in (0, 64)
    ],
    "selftest": [
        _sized(1, 1, 1, 13, 200, 64, causal=True),
        _sized(1, 2, 1, 136, 200, 128, causal=True, window=72, layout="bshd", lse=True),
        _sized(4, 1, 1, 40, 72, 192, v_head_dim=128, lengths=True, dtype="float16"),
        _sized(2, 4, 1, 1, 136, 80, lengths=True, page_size=16),
        _sized(4, 2, 1, 24, 24, 64, causal=True, packed=True, softcap=5.0, sinks=True),
        _sized(2, 4, 1, 1, 72, 96, v_head_dim=64, latent=True, left_padding=True, kv_dtype="float8_e4m3fn"),
    ],
}
