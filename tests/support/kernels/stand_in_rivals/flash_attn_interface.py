"""FlashAttention-3's documented interface in plain PyTorch."""

import torch


def flash_attn_with_kvcache(
    q, k, v, *, cache_seqlens=None, page_table=None, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    """All are [batch or page, length, heads, dim]."""
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    for sequence, queries in enumerate(q):
        length = None if cache_seqlens is None else cache_seqlens[sequence]
        own = (each[sequence] if page_table is None else each[page_table[sequence]].flatten(0, 1) for each in (k, v))
        keys, values = (each[:length].float().repeat_interleave(q.shape[2] // k.shape[2], 1) for each in own)
        ahead = torch.arange(len(keys)) - torch.arange(len(queries))[:, None] - len(keys) + len(queries)
        left, right = window_size[0], 0 if causal else window_size[1]
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys).mul(softmax_scale).masked_fill(hidden, -torch.inf)
        out[sequence] = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), values)
    return out
