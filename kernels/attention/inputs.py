"""Random inputs, with NaN wherever a kernel has no business."""

import math

import torch

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.common.addressing import fill_normal
from warptune.kernels.common.sizes import ceil_div

# A few keys then decide each row, as in a trained model. An even mean of many values would hide a wrong mask.
_LOGIT_DEVIATION = 3.0
_NO_PAGE = 2**31 - 1


def empty_heads(problem: AttentionProblem, shape: tuple[int, int, int, int], device: torch.device) -> torch.Tensor:
    """[batch, heads, length, dim], in the problem's layout."""
    batch, heads, length, dim = shape
    dtype = getattr(torch, problem.dtype)
    if problem.layout == "bshd":
        return torch.empty(batch, length, heads, dim, dtype=dtype, device=device).transpose(1, 2)
    return torch.empty(shape, dtype=dtype, device=device)


def empty_outputs(problem: AttentionProblem, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
    rows = problem.batch, problem.heads, problem.q_len
    lse = torch.empty(rows, dtype=torch.float32, device=device) if problem.lse else None
    return empty_heads(problem, (*rows, problem.v_head_dim), device), lse


def uneven_lengths(problem: AttentionProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the queries and the keys. The second sequence is full, the third has no keys and the fourth no queries."""
    # Not the job's seed: the lengths decide the time, and results of different jobs are compared.
    chance = torch.Generator().manual_seed(0)
    queries, keys = (
        torch.randint(1, most + 1, [problem.batch], generator=chance, dtype=torch.int32, device="cpu")
        for most in (problem.q_len, problem.kv_len)
    )
    queries[1:2], keys[1:2] = problem.q_len, problem.kv_len
    keys[2:3] = queries[3:4] = 0
    return queries, keys


def random_tensors(problem: AttentionProblem, device: torch.device) -> Tensors:
    """The outputs are on the `meta` device."""
    batch, page_size = problem.batch, problem.page_size or problem.kv_len
    pages = ceil_div(problem.kv_len, page_size)
    q = empty_heads(problem, (batch, problem.heads, problem.q_len, problem.head_dim), device)
    k, v = (
        fill_normal(empty_heads(problem, (batch * pages, problem.kv_heads, page_size, dim), device))
        for dim in (problem.head_dim, problem.v_head_dim)
    )
    outputs = empty_outputs(problem, torch.device("meta"))
    tensors = Tensors(*outputs, fill_normal(q, _LOGIT_DEVIATION), k, v, problem.head_dim**-0.5)
    if problem.lengths:
        q_lengths, kv_lengths = (lengths.to(device) for lengths in uneven_lengths(problem))
        tensors = tensors._replace(q_lengths=q_lengths, kv_lengths=kv_lengths)
    if problem.page_size:
        tensors = tensors._replace(pages=torch.empty(batch, pages, dtype=torch.int32, device=device))
    if not q.is_meta:
        _poison_unused(problem, tensors)
    return tensors


def _poison_unused(problem: AttentionProblem, tensors: Tensors) -> None:
    """Also deals out the pages."""
    device, page_size, pages = tensors.q.device, tensors.k.shape[2], tensors.pages
    if tensors.q_lengths is not None:
        past = torch.arange(problem.q_len, device=device) >= tensors.q_lengths[:, None]
        tensors.q.masked_fill_(past[:, None, :, None], math.nan)
    keys = problem.kv_len if tensors.kv_lengths is None else tensors.kv_lengths[:, None]
    slots = torch.arange(ceil_div(problem.kv_len, page_size) * page_size, device=device)
    past = (slots.expand(problem.batch, -1) >= keys).reshape(-1, page_size)
    if pages is not None:
        order = torch.randperm(pages.numel(), device=device)
        pages.copy_(order.masked_fill(past[:, 0], _NO_PAGE).view_as(pages))
        past = past[order.argsort()]
    for cache in tensors.k, tensors.v:
        cache.masked_fill_(past[:, None, :, None], math.nan)
