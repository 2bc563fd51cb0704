"""Seeded mixtures of attention's options and of the portable kernel's parameters, in the interpreter."""

import random

import pytest
from support.cases.attention import case

from warptune.kernels.core.targets import INTERPRETER_DEVICE


def drawn(seed):
    chance = random.Random(seed)
    pick, page_size, packed = chance.choice, chance.choice([0, 0, 5, 32]), chance.random() < 0.3
    kv_heads, head_dim = pick([1, 2]), pick([32, 48, 96])
    fields = {
        **{"batch": pick([1, 3, 5]), "kv_heads": kv_heads, "heads": kv_heads * pick([1, 3]), "head_dim": head_dim},
        **{"q_len": pick([1, 2, 9]), "kv_len": chance.randint(1, 100), "v_head_dim": pick([32, head_dim])},
        **{"page_size": page_size, "packed": packed, "window": pick([0, 0, 7, 40]), "softcap": pick([0, 3.0])},
        **{name: pick([False, True]) for name in ("causal", "sinks", "latent", "lse")},
        **pick([{}, {"kv_dtype": "float8_e4m3fn"}, {"kv_dtype": "float8_e5m2"}]),
        "dtype": pick(["bfloat16", "float16"]),
        "lengths": (page_size > 0 or not packed) and pick([False, True]),
        "left_padding": not packed and pick([False, True]),
    }
    config = {
        **{"block_m": pick([16, 32]), "block_n": pick([16, 32]), "block_d": pick([32, 64])},
        **{"swap": pick([False, True]), "hold_q": pick([False, True]), "programs_per_sm": pick([1, 4, 8])},
        "merge": pick(["kernel", "last"] + ["stream_k"] * (not packed)),
    }
    if page_size != 5 and not fields["left_padding"] and (page_size or not packed):
        config["loads"] = pick(["pointer", "tma"])
    return case(config, **fields)


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture(interpreter, seed):
    each = drawn(seed)
    each.check(interpreter, [each.portable_config(INTERPRETER_DEVICE)])
