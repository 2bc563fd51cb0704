"""The cases that the backward pass passes: in the interpreter, on the emulator and on a GPU alike."""

from support.cases import attention


class Case(attention.Case):
    """`portable` says how the portable config that suits the case differs from the default."""

    @property
    def kernel(self):
        return "twisted_attention_backward" if "twist" in self.fields else "attention_backward"

    def portable_config(self, device):
        blocks = dict.fromkeys(("block_m", "block_n", "dq_block_m", "dq_block_n"), 32)
        return self.space(device).complete({"implementation": "portable", "splits": 1} | blocks | self.portable)


def case(portable=None, **fields):
    """Both lengths end inside a block."""
    return Case({"batch": 1, "heads": 1, "q_len": 40, "kv_len": 72, "head_dim": 32} | fields, portable or {})


CASES = {
    "full, in whole blocks": case(q_len=32, kv_len=64, dtype="float16"),
    "causal, in split groups": case(
        {"splits": 4}, heads=6, kv_heads=2, q_len=20, kv_len=40, causal=True, layout="bshd"
    ),
    "more queries than keys": case(causal=True, q_len=72, kv_len=20, sinks=True, lse=True),
    "a causal window": case({"block_m": 16}, causal=True, window=20, kv_len=100),
    "a window on both sides": case({"dq_block_n": 16}, window=9, q_len=90),
    "the widest window": case(window=2**31 - 2**16, q_len=40, kv_len=20),
    "one of everything": case(q_len=1, kv_len=1),
    "head_dim 192 with 120": case(head_dim=192, v_head_dim=120, q_len=20, kv_len=40, softcap=2.0),
    "ragged": case(batch=4, lengths=True, kv_len=50, lse=True),
    "ragged, with a cap and sinks": case(batch=4, lengths=True, left_padding=True, q_len=20, softcap=2.0, sinks=True),
    "left padding": case(batch=4, left_padding=True, lengths=True, causal=True, q_len=20, kv_len=50),
    "packed": case({"splits": 2}, batch=4, heads=2, kv_heads=1, packed=True, causal=True, kv_len=40, sinks=True),
    "packed, with other keys": case(batch=4, packed=True, q_len=20, kv_len=50, window=30, lse=True),
    "slices of larger tensors": case(twist="with_gaps", batch=2, heads=2, q_len=20, kv_len=30),
    "scores far below zero": case(twist="with_negative_logits", q_len=20, kv_len=40),
}
