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
    q = torch.unflatten(tensors.q, 1, (problem.kv_heads, problem.group))
    out, lse = q.new_empty((*q.shape[:-1], problem.v_head_dim), dtype=dtype), q.new_empty(q.shape[:-1], dtype=dtype)
    of_row = problem.heads * max(problem.kv_len, problem.head_dim)
    of_sequence = max(of_row * problem.q_len, problem.kv_heads * problem.kv_len * problem.head_dim)
    for sequences in _pieces(problem.batch, of_sequence):
        k, v = (contiguous(problem, tensors, cache, sequences).to(dtype) for cache in (tensors.k, tensors.v))
        for rows in _pieces(problem.q_len, of_row):
            own = q[sequences, :, :, rows].to(dtype)
            scores = torch.unflatten(own.flatten(2, 3) @ k.mT, 2, own.shape[2:4]).mul_(tensors.scale)
            hidden = ~visible(problem, tensors, sequences, rows)[:, None, None]
            peak = scores.masked_fill_(hidden, -math.inf).amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)
            summed = torch.unflatten(weights.flatten(2, 3) @ v, 2, own.shape[2:4])
            out[sequences, :, :, rows] = summed / total.clamp(min=1)  # it is below 1 only where there is no key
            lse[sequences, :, :, rows] = (peak + total.log()).squeeze(-1)
    return out.flatten(1, 2), lse.flatten(1, 2)


def visible(
    problem: AttentionProblem, tensors: Tensors, sequences: slice = slice(None), rows: slice = slice(None)
) -> torch.Tensor:
    """Which keys each query sees: [sequences, rows, kv_len]. The first axis is 1 if the sequences are alike."""
    device = tensors.q.device
    queries = problem.q_len if tensors.q_lengths is None else tensors.q_lengths[sequences, None, None]
    keys = problem.kv_len if tensors.kv_lengths is None else tensors.kv_lengths[sequences, None, None]
    row, key = torch.arange(problem.q_len, device=device)[None, rows, None], torch.arange(problem.kv_len, device=device)
    position, seen = row + keys - queries, (row < queries) & (key < keys)
    if problem.causal:
        seen &= key <= position
    if problem.window:
        seen &= (key > position - problem.window) & (key < position + problem.window)
    return seen


def contiguous(
    problem: AttentionProblem, tensors: Tensors, cache: torch.Tensor, sequences: slice = slice(None)
) -> torch.Tensor:
    """Keys or values as [sequences, kv_heads, kv_len, dim], with zeros past each sequence's end."""
    if tensors.pages is None:
        own = cache[sequences]
    else:
        pages = tensors.pages[sequences].clamp(0, len(cache) - 1)
        own = cache[pages].transpose(1, 2).flatten(2, 3)[:, :, : problem.kv_len]
    if tensors.kv_lengths is None:
        return own
    past = torch.arange(problem.kv_len, device=cache.device) >= tensors.kv_lengths[sequences, None]
    return own.masked_fill(past[:, None, :, None], 0)


def _pieces(count: int, elements_of_each: int) -> list[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // elements_of_each)
    return [slice(start, start + step) for start in range(0, count, step)]
