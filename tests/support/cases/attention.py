"""The cases that attention passes, in the interpreter and on a GPU alike."""

import functools
from pathlib import Path

from support.cases import scaled

from warptune.kernels.core.registry import Registry

SOURCES = [str(Path(__file__).parents[1] / "kernels/attention.py")]
_SMALL_TILE = {
    "implementation": "portable",
    "block_m": 32,
    "block_n": 32,
    "num_warps": 4,
    "num_stages": 2,
    "swap": False,
    "hold_q": True,
    "loads": "pointer",
    "programs_per_sm": 0,
    "merge": "kernel",
}


@functools.cache
def registry():
    return Registry(SOURCES)


class Case(scaled.Case):
    """`portable` says how the portable config that suits the case differs from the small tile."""

    @property
    def kernel(self):
        return "twisted_attention" if "twist" in self.fields else "attention"

    def registry(self):
        return registry()

    def portable_config(self, device):
        space = self.space(device)
        [offered] = [part for part in space.parts if part["implementation"] == ["portable"]]
        wanted = _SMALL_TILE | self.portable
        return space.complete({name: value for name, value in wanted.items() if value in offered[name]})


def case(portable=None, **fields):
    """Both lengths end inside a block."""
    return Case({"batch": 1, "heads": 1, "q_len": 40, "kv_len": 72, "head_dim": 64} | fields, portable or {})


def decode(portable=None, **fields):
    sizes = {"heads": 4, "kv_heads": 1, "q_len": 1, "kv_len": 136}
    return case({"block_m": 16, "programs_per_sm": 32} | (portable or {}), **sizes | fields)


_TMA, _LAST, _SWAP = {"loads": "tma"}, {"merge": "last"}, {"swap": True}
_STREAM = {"merge": "stream_k", "programs_per_sm": 2}
_RAGGED = {"batch": 4, "lengths": True, "lse": True}
_PACKED = {"batch": 5, "packed": True, "lse": True}
_LATENT = {"heads": 16, "head_dim": 576, "v_head_dim": 512, "latent": True}
_WILD = {"twist": "with_tables_out_of_range"}
_E4M3 = {"kv_dtype": "float8_e4m3fn"}
CASES = {
    "full, in whole blocks": case(q_len=32, kv_len=64, dtype="float16"),
    "causal, more keys than queries": case(_SWAP, causal=True, lse=True),
    "causal, more queries than keys": case(_TMA, causal=True, q_len=72, kv_len=20, lse=True),
    "a causal window": case(causal=True, window=20, kv_len=136),
    "a window on both sides": case(_TMA | _SWAP, window=9, q_len=90, lse=True),
    "a window of one": case(window=1, q_len=20),
    "the widest window": case(window=2**31 - 2**16, q_len=40, kv_len=20),
    "groups of three, sequence before heads": case(batch=2, heads=6, kv_heads=2, q_len=9, kv_len=40, layout="bshd"),
    "one of everything": case(q_len=1, kv_len=1, head_dim=32),
    "head_dim 40": case(head_dim=40, q_len=20),
    "head_dim 80 in strips": case({"block_d": 32} | _TMA, head_dim=80, q_len=20, kv_len=40),
    "head_dim 96": case({"block_d": 128, "hold_q": False} | _SWAP, head_dim=96, q_len=20),
    "head_dim 192 with 128": case({"block_d": 64}, head_dim=192, v_head_dim=128, q_len=20, kv_len=40),
    "head_dim 256": case(head_dim=256, q_len=20, kv_len=40, causal=True),
    "head_dim 512, staged in strips": case({"block_d": 128, "hold_q": False}, head_dim=512, q_len=20, kv_len=40),
    "ragged": case(causal=True, kv_len=50, **_RAGGED),
    "ragged, by TMA": case(_TMA, q_len=20, kv_len=50, layout="bshd", **_RAGGED),
    "ragged keys only": case(twist="without_q_lengths", q_len=20, kv_len=40, causal=True, **_RAGGED),
    "ragged queries only": case(twist="without_kv_lengths", q_len=20, kv_len=30, window=5, **_RAGGED),
    "slices of larger tensors": case(_TMA, twist="with_gaps", batch=2, heads=2, q_len=20, kv_len=40),
    "a broadcast cache": case(_TMA, twist="with_one_cache_for_all", batch=2, q_len=20, kv_len=40),
    "large logits": case({"programs_per_sm": 4}, twist="with_large_logits", q_len=20, kv_len=136, lse=True),
    "huge logits": case(twist="with_huge_logits", q_len=34, kv_len=136, causal=True, lse=True),
    "huge logits in float16, split": case(
        {"programs_per_sm": 4} | _SWAP, twist="with_huge_logits", q_len=34, kv_len=136, dtype="float16", lse=True
    ),
    "split prefill": case({"programs_per_sm": 4} | _LAST, kv_len=136, causal=True, head_dim=128, lse=True),
    "decode": decode({"hold_q": False}, heads=8, kv_heads=2, causal=True, lse=True),
    "decode, ragged": decode(_LAST | _SWAP, **_RAGGED),
    "decode of several tokens in a window": decode({"block_n": 16}, q_len=3, causal=True, window=70),
    "more splits than are merged at once": decode(_LAST | {"block_n": 16, "num_warps": 1}, kv_len=170, head_dim=128),
    "pages smaller than a block": decode(page_size=16, **_RAGGED),
    "pages of one key": decode(_LAST, page_size=1, layout="bshd"),
    "pages that straddle blocks": case(page_size=24, q_len=20, causal=True, heads=2),
    "pages of two blocks, by TMA": decode(_TMA, page_size=64, **_RAGGED),
    "pages of one block, in a window": decode({"block_n": 16}, page_size=16, window=40, lengths=True),
    "stream-K": decode(_STREAM | {"block_n": 16}, batch=3, sinks=True, lse=True),
    "stream-K, ragged and paged": decode(_STREAM, heads=4, kv_heads=2, page_size=16, left_padding=True, **_RAGGED),
    "stream-K, two tiles in a window": decode(_STREAM | _TMA, q_len=7, causal=True, window=50, **_RAGGED),
    "stream-K, more lanes than blocks": decode(_STREAM | {"programs_per_sm": 8}, kv_len=70, **_E4M3, **_RAGGED),
    "stream-K, out of range": decode(_STREAM, kv_len=70, left_padding=True, **_WILD, **_RAGGED),
    "left padding": case(batch=3, left_padding=True, causal=True, q_len=40, kv_len=40, lse=True),
    "left padding, ragged, in a window": case(_SWAP, left_padding=True, q_len=20, window=30, **_RAGGED),
    "left padding in pages": decode(_LAST, left_padding=True, page_size=16, **_RAGGED),
    "left padding in pages of two blocks": decode(left_padding=True, page_size=64, **_RAGGED),
    "packed": case(heads=3, kv_heads=1, q_len=24, kv_len=24, causal=True, **_PACKED),
    "packed, with keys of their own": case(_SWAP, heads=2, q_len=20, kv_len=50, window=9, **_PACKED),
    "packed and split": decode({"block_n": 16}, q_len=5, causal=True, sinks=True, **_PACKED),
    "packed queries of a paged cache": decode(_LAST | _TMA, q_len=6, causal=True, page_size=32, **_RAGGED | _PACKED),
    "packed, longer than the problem says": case(twist="with_longer_sequences", q_len=1, causal=True, **_PACKED),
    "offsets out of range": case(q_len=20, kv_len=24, causal=True, **_WILD, **_PACKED),
    "starts and lengths out of range": case(q_len=20, kv_len=40, left_padding=True, **_WILD, **_RAGGED),
    "pages out of range": decode(kv_len=70, page_size=16, left_padding=True, **_WILD, **_RAGGED),
    "a soft cap": case(softcap=2.0, causal=True, q_len=20, kv_len=50, **_RAGGED),
    "a wide soft cap": decode(softcap=1e6, lse=True),
    "huge logits under a soft cap": case(twist="with_huge_logits", softcap=30.0, q_len=34, causal=True, lse=True),
    "sinks": case(sinks=True, heads=2, q_len=20, kv_len=40, causal=True, **_RAGGED),
    "sinks, split": decode(_LAST, sinks=True, softcap=5.0, **_RAGGED),
    "sinks and huge logits": case(twist="with_huge_logits", sinks=True, q_len=34, lse=True),
    "latent": decode({"block_d": 64}, kv_len=70, **_LATENT, **_RAGGED),
    "latent in pages, by TMA": decode({"block_d": 128} | _TMA | _SWAP, page_size=64, q_len=2, causal=True, **_LATENT),
    "latent, staged in strips": decode({"block_d": 128, "hold_q": False}, kv_len=40, **_LATENT),
    "latent with a narrow value": case({"hold_q": False}, latent=True, v_head_dim=40, q_len=20),
    "latent in FP8": decode({"block_d": 64}, kv_len=40, **_LATENT, **_E4M3),
    "FP8": decode(heads=4, kv_heads=2, **_E4M3, **_RAGGED),
    "FP8 in pages": decode(_LAST | _SWAP, page_size=16, head_dim=80, dtype="float16", **_E4M3, **_RAGGED),
    "FP8 by TMA, capped": decode(_TMA | {"hold_q": False}, page_size=64, softcap=4.0, q_len=3, causal=True, **_E4M3),
    "FP8 E5M2, packed": case({"block_d": 16, "hold_q": False}, q_len=9, kv_len=30, kv_dtype="float8_e5m2", **_PACKED),
    "FP8 of every value": decode(twist="with_every_fp8_value", kv_len=8, **_E4M3),
    "FP8 with queries past float16's range": decode(twist="with_far_queries", **_E4M3, **_RAGGED),
}
