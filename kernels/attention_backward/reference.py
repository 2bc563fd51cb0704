"""The gradients by their formulas, a piece at a time. Like the kernels, it takes `out` and `lse` as they are given."""

import math

import torch

from warptune.kernels.attention.reference import keys_and_values, padded, pieces, repacked, unpacked, visible
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Gradients, Inputs


def gradients(problem: BackwardProblem, inputs: Inputs, dtype: torch.dtype = torch.float32) -> Gradients:
    d_out, d_lse, forward = inputs
    if forward.q_offsets is not None:
        return _of_packed(problem, inputs, dtype)
    assert forward.lse is not None
    ends = problem.q_len if forward.q_lengths is None else forward.q_lengths[:, None, None]
    asked = (torch.arange(problem.q_len, device=d_out.device) < ends) & (forward.lse != -math.inf)
    lse = forward.lse.to(dtype).where(asked, math.inf)
    dq, dk, dv = (torch.zeros(each.shape, dtype=dtype, device=each.device) for each in forward[2:5])
    deltas = torch.empty_like(lse)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        """[sequences, kv_heads, group * rows, ...]"""
        return torch.unflatten(tensor[sequences, :, rows].to(dtype), 1, (problem.kv_heads, -1)).flatten(2, 3)

    of_row = problem.heads * max(problem.kv_len, problem.head_dim)
    of_sequence = max(of_row * problem.q_len, problem.kv_heads * problem.kv_len * problem.head_dim)
    for sequences in pieces(problem.batch, of_sequence):
        k, v = keys_and_values(problem, forward, dtype, sequences)
        for rows in pieces(problem.q_len, of_row):
            q, out, d_rows = (own(each).where(own(asked)[..., None] > 0, 0) for each in (forward.q, forward.out, d_out))
            delta = (out * d_rows).sum(-1) - (0 if d_lse is None else own(d_lse).where(own(asked) > 0, 0))
            scores, slope = (q @ k.mT).mul_(forward.scale), forward.scale
            if problem.softcap:
                tanh = scores.div_(problem.softcap).tanh_()
                scores, slope = tanh * problem.softcap, forward.scale * (1 - tanh * tanh)  # type: ignore[assignment]
            probs = scores.sub_(own(lse)[..., None]).exp_()
            hidden = ~visible(problem, forward, sequences, rows)[:, None, None]
            torch.unflatten(probs, 2, (problem.group, -1)).masked_fill_(hidden, 0)
            d_scores = (d_rows @ v.mT).sub_(delta[..., None]).mul_(probs).mul_(slope)
            dq[sequences, :, rows] = (d_scores @ k).view(len(k), problem.heads, -1, problem.head_dim)
            dk[sequences] += d_scores.mT @ q
            dv[sequences] += probs.mT @ d_rows
            deltas[sequences, :, rows] = delta.view(len(k), problem.heads, -1)
    if forward.sinks is None:
        return Gradients(dq, dk, dv)
    return Gradients(dq, dk, dv, -((forward.sinks[:, None] - lse).exp() * deltas).sum((0, 2)))


def _of_packed(problem: BackwardProblem, inputs: Inputs, dtype: torch.dtype) -> Gradients:
    d_out, d_lse, forward = inputs
    of_q, of_k = forward.q_offsets, forward.kv_offsets
    assert of_q is not None
    assert of_k is not None
    assert forward.lse is not None
    batch_problem, batch = unpacked(problem, forward)
    batch = batch._replace(out=padded(forward.out, of_q)[0], lse=padded(forward.lse, of_q)[0])
    given = Inputs(padded(d_out, of_q)[0], None if d_lse is None else padded(d_lse, of_q)[0], batch)
    dq, dk, dv, sinks = gradients(batch_problem, given, dtype)  # type: ignore[arg-type]
    return Gradients(repacked(dq, of_q, forward.q), repacked(dk, of_k, forward.k), repacked(dv, of_k, forward.v), sinks)
