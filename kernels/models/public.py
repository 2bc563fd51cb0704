"""The matrix shapes of public models, and problems drawn from them at any token count."""

import random
from collections.abc import Sequence

from warptune.records import Problem

DRAWN_PROBLEMS = 48
_MOST_DOUBLINGS = 13

# The hidden size, the MLP's width, the query heads, the key and value heads, and a head's width.
_DENSE = {
    "llama-3-8b": (4096, 14336, 32, 8, 128),
    "llama-3-70b": (8192, 28672, 64, 8, 128),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128),
    "qwen2.5-7b": (3584, 18944, 28, 4, 128),
    "qwen3-32b": (5120, 25600, 64, 8, 128),
    "gemma-2-9b": (3584, 14336, 16, 8, 256),
    "phi-4": (5120, 17920, 40, 10, 128),
}
# The experts on one GPU, the hidden size and an expert's width.
_MOE = {
    "mixtral-8x7b": (8, 4096, 14336),
    "qwen3-30b-a3b": (128, 2048, 768),
    "olmoe-1b-7b": (64, 2048, 1024),
    "deepseek-v2-lite": (64, 2048, 1408),
    "deepseek-v3": (32, 7168, 2048),  # An eighth of its 256.
    "phi-3.5-moe": (16, 4096, 6400),
}

# QKV, output, gate-and-up and down.
PROJECTIONS: dict[str, list[Problem]] = {
    name: [
        {"n": (heads + 2 * kv_heads) * head_dim, "k": hidden},
        {"n": hidden, "k": heads * head_dim},
        {"n": 2 * width, "k": hidden},
        {"n": hidden, "k": width},
    ]
    for name, (hidden, width, heads, kv_heads, head_dim) in _DENSE.items()
}
# Gate-and-up and down.
EXPERTS: dict[str, list[Problem]] = {
    name: [{"experts": experts, "n": 2 * width, "k": hidden}, {"experts": experts, "n": hidden, "k": width}]
    for name, (experts, hidden, width) in _MOE.items()
}


def drawn(models: dict[str, list[Problem]], seed: int = 0) -> list[Problem]:
    """Distinct problems with m = round(2^u), for u uniform from 0 to 13. The models take turns."""
    chance, problems = random.Random(seed), list[Problem]()
    shapes: Sequence[list[Problem]] = list(models.values())
    while len(problems) < DRAWN_PROBLEMS:
        # Only `random` itself is promised to give the same in every Python.
        own, m = shapes[len(problems) % len(shapes)], round(2 ** (_MOST_DOUBLINGS * chance.random()))
        if (problem := {"m": m, **own[int(len(own) * chance.random())]}) not in problems:
            problems.append(problem)
    return problems
