"""Random inputs, with NaN wherever a kernel has no business."""

import math
from typing import NamedTuple

import torch

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.common.addressing import fill_normal
from warptune.kernels.common.sizes import ceil_div

# A few keys then decide each row, as in a trained model. An even mean of many values would hide a wrong mask.
_LOGIT_DEVIATION = 3.0
_NO_PAGE = 2**31 - 1
_SPARE_TOKENS = 3  # before the first packed sequence, and after the last
_FP8_DEVIATION = 16.0  # of the stored numbers. The scales bring it to between 0.5 and 1


class Sequences(NamedTuple):
    """Int32 [batch] on the CPU. `keys` counts the left padding too."""

    queries: torch.Tensor
    keys: torch.Tensor
    starts: torch.Tensor


def drawn_sequences(problem: AttentionProblem) -> Sequences:
    """With lengths, the second sequence is full, the third has no keys and the fourth no queries."""
    # Not the job's seed: the lengths decide the time, and results of different jobs are compared.
    chance = torch.Generator().manual_seed(0)
    queries, keys = (
        torch.randint(1, most + 1, [problem.batch], generator=chance, dtype=torch.int32, device="cpu")
        for most in (problem.q_len, problem.kv_len)
    )
    queries[1:2], keys[1:2] = problem.q_len, problem.kv_len
    keys[2:3] = queries[3:4] = 0
    if problem.packed and not problem.page_size:
        keys = queries if problem.q_len == problem.kv_len else keys  # each attends to itself, as in training
    elif not problem.lengths:
        keys.fill_(problem.kv_len)
        if not problem.packed:
            queries.fill_(problem.q_len)
    starts = torch.zeros_like(keys)
    if problem.left_padding:
        starts = (torch.rand(problem.batch, generator=chance, dtype=torch.float64, device="cpu") * keys).int()
        starts[1:2], starts[2:3] = 0, keys[2:3]
    return Sequences(queries, keys, starts)


def empty_heads(problem: AttentionProblem, shape: tuple[int, int, int, int], device: torch.device) -> torch.Tensor:
    """[batch, heads, length, dim], in the problem's layout."""
    batch, heads, length, dim = shape
    dtype = getattr(torch, problem.dtype)
    if problem.layout == "bshd":
        return torch.empty(batch, length, heads, dim, dtype=dtype, device=device).transpose(1, 2)
    return torch.empty(shape, dtype=dtype, device=device)


def empty_outputs(problem: AttentionProblem, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
    rows = _query_rows(problem)
    lse = torch.empty(rows, dtype=torch.float32, device=device) if problem.lse else None
    return empty_heads(problem, (*rows, problem.v_head_dim), device), lse


def _query_rows(problem: AttentionProblem) -> tuple[int, int, int]:
    if problem.packed:
        return 1, problem.heads, _tokens(drawn_sequences(problem).queries)
    return problem.batch, problem.heads, problem.q_len


def _key_rows(problem: AttentionProblem) -> tuple[int, int, int]:
    if problem.page_size:
        return problem.batch * ceil_div(problem.kv_len, problem.page_size), problem.kv_heads, problem.page_size
    if problem.packed:
        return 1, problem.kv_heads, _tokens(drawn_sequences(problem).keys)
    return problem.batch, problem.kv_heads, problem.kv_len


def _tokens(lengths: torch.Tensor) -> int:
    return int(lengths.sum()) + 2 * _SPARE_TOKENS


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_full([1], _SPARE_TOKENS), lengths]).cumsum(0, dtype=torch.int32)


def random_tensors(problem: AttentionProblem, device: torch.device) -> Tensors:
    """The outputs are on the `meta` device."""
    q = empty_heads(problem, (*_query_rows(problem), problem.head_dim), device)
    widths = [problem.head_dim] if problem.latent else [problem.head_dim, problem.v_head_dim]
    deviation = _FP8_DEVIATION if problem.fp8 else 1.0
    caches = [fill_normal(empty_heads(problem, (*_key_rows(problem), dim), device), deviation) for dim in widths]
    outputs = empty_outputs(problem, torch.device("meta"))
    q, scale = fill_normal(q, _LOGIT_DEVIATION), problem.head_dim**-0.5
    tensors = Tensors(*outputs, q, caches[0], caches[-1], scale, **_tables(problem, device))
    if not q.is_meta:
        _poison_unused(problem, tensors)
    caches = [cache.to(getattr(torch, problem.kv_dtype)) for cache in caches]
    return tensors._replace(k=caches[0], v=caches[0][..., : problem.v_head_dim] if problem.latent else caches[1])


def _tables(problem: AttentionProblem, device: torch.device) -> dict[str, torch.Tensor]:
    """All but Q, K and V. The pages are yet to be dealt out."""
    found = {}
    if problem.ragged:
        queries, keys, starts = drawn_sequences(problem)
        wanted = {
            "q_lengths": queries if problem.lengths and not problem.packed else None,
            "kv_lengths": keys if problem.lengths else None,
            "kv_starts": starts if problem.left_padding else None,
            "q_offsets": _offsets(queries) if problem.packed else None,
            "kv_offsets": _offsets(keys) if problem.packed and not problem.page_size else None,
        }
        found = {name: table.to(device) for name, table in wanted.items() if table is not None}
    if problem.page_size:
        pages = ceil_div(problem.kv_len, problem.page_size)
        found["pages"] = torch.empty(problem.batch, pages, dtype=torch.int32, device=device)
    if problem.sinks:  # some as large as a row's top scores, so that they show
        sinks = torch.empty(problem.heads, dtype=torch.float32, device=device)
        found["sinks"] = sinks if sinks.is_meta else sinks.normal_(2 * _LOGIT_DEVIATION, _LOGIT_DEVIATION)
    for name in ("k_scale", "v_scale") if problem.fp8 else ():
        scale = torch.empty(problem.batch, problem.kv_heads, dtype=torch.float32, device=device)
        found[name] = scale if scale.is_meta else scale.uniform_(0.5 / _FP8_DEVIATION, 1 / _FP8_DEVIATION)
    return found


def _poison_unused(problem: AttentionProblem, tensors: Tensors) -> None:
    """Also deals out the pages."""
    device, page_size, pages = tensors.q.device, tensors.k.shape[2], tensors.pages
    if tensors.q_lengths is not None:
        past = torch.arange(problem.q_len, device=device) >= tensors.q_lengths[:, None]
        tensors.q.masked_fill_(past[:, None, :, None], math.nan)
    if problem.packed:
        for packed in (tensors.q,) if problem.page_size else (tensors.q, tensors.k, tensors.v):
            packed[:, :, :_SPARE_TOKENS] = packed[:, :, -_SPARE_TOKENS:] = math.nan
        if not problem.page_size:
            return
    keys = problem.kv_len if tensors.kv_lengths is None else tensors.kv_lengths[:, None]
    starts = 0 if tensors.kv_starts is None else tensors.kv_starts[:, None]
    slots = torch.arange(ceil_div(problem.kv_len, page_size) * page_size, device=device).expand(problem.batch, -1)
    unused = ((slots >= keys) | (slots < starts)).reshape(-1, page_size)
    if pages is not None:
        order = torch.randperm(pages.numel(), device=device)
        pages.copy_(order.masked_fill(unused.all(1), _NO_PAGE).view_as(pages))
        unused = unused[order.argsort()]
    for cache in tensors.k, tensors.v:
        cache.masked_fill_(unused[:, None, :, None], math.nan)
