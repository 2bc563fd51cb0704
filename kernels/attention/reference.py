"""Attention by its definition, a piece at a time: the scores of a long sequence would not fit in memory."""

import math

import torch

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors

_ELEMENTS_AT_ONCE = 2**26


def attention(
    problem: AttentionProblem, tensors: Tensors, dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp."""
    if tensors.q_offsets is not None:
        out, lse = attention(*unpacked(problem, tensors), dtype)
        return repacked(out, tensors.q_offsets, tensors.q), repacked(lse, tensors.q_offsets, tensors.q, -math.inf)
    q = torch.unflatten(tensors.q, 1, (problem.kv_heads, problem.group))
    out, lse = q.new_empty((*q.shape[:-1], problem.v_head_dim), dtype=dtype), q.new_empty(q.shape[:-1], dtype=dtype)
    of_row = problem.heads * max(problem.kv_len, problem.head_dim)
    of_sequence = max(of_row * problem.q_len, problem.kv_heads * problem.kv_len * problem.head_dim)
    for sequences in pieces(problem.batch, of_sequence):
        k, v = keys_and_values(problem, tensors, dtype, sequences)
        for rows in pieces(problem.q_len, of_row):
            own = q[sequences, :, :, rows].to(dtype)
            scores = torch.unflatten(own.flatten(2, 3) @ k.mT, 2, own.shape[2:4]).mul_(tensors.scale)
            if problem.softcap:
                scores.div_(problem.softcap).tanh_().mul_(problem.softcap)
            hidden = ~visible(problem, tensors, sequences, rows)[:, None, None]
            sinks = _sinks(problem, tensors, sequences, rows).to(dtype)
            peak = scores.masked_fill_(hidden, -math.inf).amax(-1, keepdim=True).maximum(sinks).nan_to_num_(neginf=0.0)
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True) + (sinks - peak).exp()
            summed = torch.unflatten(weights.flatten(2, 3) @ v, 2, own.shape[2:4])
            out[sequences, :, :, rows] = summed / total.clamp(min=1)  # it is below 1 only where there is no key
            lse[sequences, :, :, rows] = (peak + total.log()).squeeze(-1)
    return out.flatten(1, 2), lse.flatten(1, 2)


def _sinks(problem: AttentionProblem, tensors: Tensors, sequences: slice, rows: slice) -> torch.Tensor:
    """For [sequences, kv_heads, group, rows, 1], with -inf where there is no sink or no query."""
    if tensors.sinks is None:
        return torch.tensor(-math.inf, device=tensors.q.device)
    queries = problem.q_len if tensors.q_lengths is None else tensors.q_lengths[sequences, None, None, None, None]
    asked = torch.arange(problem.q_len, device=tensors.q.device)[rows, None] < queries
    return tensors.sinks.view(problem.kv_heads, problem.group, 1, 1).where(asked, -math.inf)


def visible(
    problem: AttentionProblem, tensors: Tensors, sequences: slice = slice(None), rows: slice = slice(None)
) -> torch.Tensor:
    """Which keys each query sees: [sequences, rows, kv_len]. The first axis is 1 if the sequences are alike."""
    device = tensors.q.device
    queries = (
        problem.q_len if tensors.q_lengths is None else tensors.q_lengths[sequences, None, None].clamp(0, problem.q_len)
    )
    keys = (
        problem.kv_len
        if tensors.kv_lengths is None
        else tensors.kv_lengths[sequences, None, None].clamp(0, problem.kv_len)
    )
    row, key = torch.arange(problem.q_len, device=device)[None, rows, None], torch.arange(problem.kv_len, device=device)
    position, seen = row + keys - queries, (row < queries) & (key < keys)
    if tensors.kv_starts is not None:
        seen = seen & (key >= tensors.kv_starts[sequences, None, None])
    if problem.causal:
        seen &= key <= position
    if problem.window:
        seen &= (key > position - problem.window) & (key < position + problem.window)
    return seen


def keys_and_values(
    problem: AttentionProblem, tensors: Tensors, dtype: torch.dtype, sequences: slice = slice(None)
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `contiguous` gives them, with an FP8 cache's scales applied."""

    def scaled(cache: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        own = contiguous(problem, tensors, _bits(cache), sequences).view(cache.dtype).to(dtype)
        return own if scale is None else (own * scale[sequences, :, None, None]).to(dtype)

    return scaled(tensors.k, tensors.k_scale), scaled(tensors.v, tensors.v_scale)


def _bits(cache: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot index or fill FP8 on every device."""
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def contiguous(
    problem: AttentionProblem, tensors: Tensors, cache: torch.Tensor, sequences: slice = slice(None)
) -> torch.Tensor:
    """Keys or values as [sequences, kv_heads, kv_len, dim], with zeros outside each sequence."""
    if tensors.pages is None:
        own = cache[sequences]
    else:
        pages = tensors.pages[sequences].clamp(0, len(cache) - 1)
        own = cache[pages].transpose(1, 2).flatten(2, 3)[:, :, : problem.kv_len]
    key = torch.arange(problem.kv_len, device=cache.device)[:, None]
    if tensors.kv_lengths is not None:
        own = own.masked_fill(key >= tensors.kv_lengths[sequences, None, None, None], 0)
    if tensors.kv_starts is not None:
        own = own.masked_fill(key < tensors.kv_starts[sequences, None, None, None], 0)
    return own


def unpacked(problem: AttentionProblem, tensors: Tensors) -> tuple[AttentionProblem, Tensors]:
    """Packed sequences as a batch with lengths. It reads the offsets on the host."""
    assert tensors.q_offsets is not None
    q, q_lengths = padded(tensors.q, tensors.q_offsets)
    tensors = tensors._replace(q=q, q_lengths=q_lengths, q_offsets=None)
    fields = {"packed": False, "lengths": True, "q_len": q.shape[2]}
    if tensors.kv_offsets is not None:
        (k, kv_lengths), (v, _) = (padded(cache, tensors.kv_offsets) for cache in (tensors.k, tensors.v))
        tensors, fields["kv_len"] = tensors._replace(k=k, v=v, kv_lengths=kv_lengths, kv_offsets=None), k.shape[2]
    return problem.model_copy(update=fields), tensors


def padded(tensor: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[1, heads, tokens, ...] as [batch, heads, longest, ...], and the lengths. The padding is other tokens."""
    offsets = offsets.clamp(0, tensor.shape[2])
    lengths = offsets.diff().clamp(min=0)
    tokens = offsets[:-1, None] + torch.arange(max(1, int(lengths.max())), device=offsets.device)
    return _bits(tensor)[0][:, tokens.clamp(max=tensor.shape[2] - 1)].transpose(0, 1).view(tensor.dtype), lengths


def repacked(tensor: torch.Tensor, offsets: torch.Tensor, like: torch.Tensor, outside: float = 0.0) -> torch.Tensor:
    """Undoes `padded`, to as many tokens as `like` has."""
    tokens = torch.arange(like.shape[2], device=offsets.device)
    offsets = offsets.clamp(0, len(tokens)).long()
    sequences = (torch.searchsorted(offsets, tokens, right=True) - 1).clamp(0, len(tensor) - 1)
    found = tensor[sequences, :, (tokens - offsets[sequences]).clamp(0, tensor.shape[2] - 1)]
    spare = (tokens < offsets[0]) | (tokens >= offsets[-1])
    return found.masked_fill(spare.view(-1, *[1] * (found.dim() - 1)), outside).transpose(0, 1)[None]


def pieces(count: int, elements_of_each: int) -> list[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // elements_of_each)
    return [slice(start, start + step) for start in range(0, count, step)]
