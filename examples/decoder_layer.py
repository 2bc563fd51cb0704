"""A Llama decoder layer on the tuned ops. Tune its problems, then run it:

warptune tune --model examples/llama-3-8b.json --tokens 1,16,2048
python examples/decoder_layer.py examples/llama-3-8b.json
"""

import argparse
import json
from pathlib import Path

import torch
from torch.nn.functional import rms_norm

from warptune.runtime import attention, matmul, save_snapshot


class DecoderLayer(torch.nn.Module):
    """With random weights. q, k and v share one, as do the gate and its partner."""

    def __init__(self, config, device, context=2048):
        super().__init__()
        hidden, inner, dtype = config["hidden_size"], config["intermediate_size"], torch.bfloat16
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim, self.context = hidden // self.heads, context

        def weight(n, k):
            return torch.nn.Parameter(torch.empty(n, k, dtype=dtype, device=device).normal_(0, k**-0.5))

        self.qkv, self.out = weight(hidden + 2 * self.kv_heads * self.head_dim, hidden), weight(hidden, hidden)
        self.gate_up, self.down = weight(2 * inner, hidden), weight(hidden, inner)
        self.norms = torch.nn.Parameter(torch.ones(2, hidden, dtype=dtype, device=device))
        speeds = config.get("rope_theta", 1e4) ** -(torch.arange(0, self.head_dim, 2, device=device) / self.head_dim)
        angles = torch.arange(context, device=device)[:, None, None] * speeds
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1).to(dtype))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1).to(dtype))

    def forward(self, x, cache=None):
        """`x` is [batch, tokens, hidden]: a prompt, or with a `cache` the token that fills its last place."""
        qkv = self.linear(self.normed(x, 0), self.qkv).unflatten(-1, (-1, self.head_dim))
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 2)
        places = slice(x.shape[1]) if cache is None else slice(-1, None)
        qk = torch.addcmul(qk * self.cos[places], qk.roll(self.head_dim // 2, -1), self.sin[places])
        q, k, v = (each.transpose(1, 2) for each in (*qk.split([self.heads, self.kv_heads], 2), v))
        if cache is not None:
            cache[0][:, :, -1:], cache[1][:, :, -1:] = k, v
            k, v = cache
        mixed = self.attend(q, k, v, causal=cache is None).transpose(1, 2).flatten(2)
        x = self.linear(mixed, self.out, residual=x)
        return self.linear(self.swiglu(self.normed(x, 1), self.gate_up), self.down, residual=x)

    def normed(self, x, which):
        return rms_norm(x, x.shape[-1:], self.norms[which], 1e-5)

    def linear(self, x, weight, residual=None):
        return matmul(x, weight.T, residual=residual)

    def swiglu(self, x, weight):
        return matmul(x, weight.T, epilogue="swiglu")

    def attend(self, q, k, v, causal):
        return attention(q, k, v, causal=causal)

    def random_inputs(self, tokens):
        """As `warptune tune --model` reads `--tokens`: up to 256 are as many sequences, and more are a prompt."""
        if tokens > 256:
            return self.out.new_empty(1, tokens, len(self.out)).normal_(), None
        shape = tokens, self.kv_heads, self.context, self.head_dim
        cache = self.out.new_empty(shape).normal_(), self.out.new_empty(shape).normal_()
        return self.out.new_empty(tokens, 1, len(self.out)).normal_(), cache


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json")
    parser.add_argument("--tokens", default="1,16,2048")
    parser.add_argument("--context", type=int, default=2048, help="a cache's keys, and the longest prompt")
    parser.add_argument("--snapshot", type=Path, help="pin the configs that ran in this file")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = DecoderLayer(json.loads(options.config.read_text()), device, options.context)
    with torch.inference_mode():
        for tokens in map(int, options.tokens.split(",")):
            y = layer(*layer.random_inputs(tokens))
            print(f"{tokens} tokens: {list(y.shape)}, with a deviation of {y.float().std():.2f}")
    if options.snapshot:
        save_snapshot(options.snapshot)


if __name__ == "__main__":
    main()
