"""What comes before the products: each query's statistics, and the gradient of the sinks, which needs no more.

The statistics are float32 [2, heads, workspace rows]: the log-sum-exp in base 2, and delta = dO . O - d_lse. Padding
and rows that see no key have +inf and 0, so their probabilities are 0 with no mask.
"""

import torch
import triton
import triton.language as tl

from warptune.kernels.attention.common.strided import row_pointers, strided
from warptune.kernels.attention_backward.common.sequences import WORKSPACE_BLOCK, Sizes, locate, span_of, tables_of
from warptune.kernels.attention_backward.common.softmax import LOG2_E
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Gradients, Inputs
from warptune.kernels.common.dependent_launch import let_later_start, overlapping, wait_for_earlier
from warptune.kernels.common.sizes import next_power_of_two
from warptune.kernels.core.launching import device_of

ROWS = tl.constexpr(64)
_SUMMED_AT_ONCE = tl.constexpr(4096)


@triton.jit
def own_rows(q_tables, batch, q_rows, workspace_rows):
    """For a grid with a program for each `ROWS` of the workspace: the head, the sequence's span and the rows in it."""
    head, row = tl.program_id(0) // (workspace_rows // ROWS), tl.program_id(0) % (workspace_rows // ROWS) * ROWS
    sequence, block = locate(q_tables, row // WORKSPACE_BLOCK, batch, q_rows, WORKSPACE_BLOCK)
    rows = block * WORKSPACE_BLOCK + row % WORKSPACE_BLOCK + tl.arange(0, ROWS)
    return head, span_of(q_tables, sequence, batch, q_rows), rows


@triton.jit(do_not_specialize=["batch", "heads", "q_rows", "workspace_rows"])
def attention_statistics(
    statistics, dq_sums, out, d_out, lse, d_lse, q_tables, batch, heads, q_rows, workspace_rows,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SUMS_WIDTH: tl.constexpr,
):  # fmt: skip
    """It also zeroes `dq_sums`, if there are any."""
    let_later_start()
    wait_for_earlier()
    head, queries, rows = own_rows(q_tables, batch, q_rows, workspace_rows)
    real, columns = rows < queries.length, tl.arange(0, WIDTH)[None, :]
    inside, rows = real[:, None] & (columns < DIM), queries.base + rows
    values = tl.load(row_pointers(out, queries.batch, head, rows[:, None]) + columns, inside, 0.0)
    gradients = tl.load(row_pointers(d_out, queries.batch, head, rows[:, None]) + columns, inside, 0.0)
    at = (queries.batch * heads + head) * q_rows + rows
    logs = tl.load(lse + at, real, float("-inf"))
    if dq_sums is not None:
        own = dq_sums + tl.program_id(0).to(tl.int64) * (ROWS * SUMS_WIDTH)
        tl.store(own + tl.arange(0, ROWS * SUMS_WIDTH), 0.0)
    delta = tl.sum(values.to(tl.float32) * gradients.to(tl.float32), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + at, real, 0.0)
    blind, statistics = logs == float("-inf"), statistics + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(statistics, tl.where(blind, float("inf"), logs * LOG2_E))
    tl.store(statistics + heads * workspace_rows, tl.where(blind, 0.0, delta))


@triton.jit(do_not_specialize=["workspace_rows"])
def attention_sink_gradients(d_sinks, sinks, statistics, workspace_rows):
    """A sink is a key whose value is zero, so its dS is -P * delta. One program sums a head's in a fixed order."""
    let_later_start()
    wait_for_earlier()
    head, total = tl.program_id(0), tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    sink, statistics = tl.load(sinks + head) * LOG2_E, statistics + head * workspace_rows
    for first in range(0, workspace_rows, _SUMMED_AT_ONCE):
        rows = first + tl.arange(0, _SUMMED_AT_ONCE)
        lse = tl.load(statistics + rows, rows < workspace_rows, float("inf"))
        delta = tl.load(statistics + tl.num_programs(0) * workspace_rows + rows, rows < workspace_rows, 0.0)
        total -= tl.exp2(sink - lse) * delta
    tl.store(d_sinks + head, tl.sum(total, 0))


def preprocess(
    problem: BackwardProblem, gradients: Gradients, inputs: Inputs, sizes: Sizes, dq_sums: torch.Tensor | None = None
) -> torch.Tensor:
    """The statistics. `dq_sums` is float32 [heads * workspace rows, any power of two]."""
    forward, rows = inputs.forward, problem.heads * sizes.workspace_rows
    statistics = forward.q.new_empty(2 * rows, dtype=torch.float32)
    attention_statistics[(rows // ROWS.value,)](
        statistics, dq_sums, strided(forward.out), strided(inputs.d_out), forward.lse, inputs.d_lse,
        tables_of(forward)[0], sizes.batch, problem.heads, sizes.q_rows, sizes.workspace_rows,
        problem.v_head_dim, next_power_of_two(problem.v_head_dim), 0 if dq_sums is None else dq_sums.shape[1],
        num_warps=8, **overlapping(device_of(forward.q)),
    )  # fmt: skip
    if problem.sinks:
        attention_sink_gradients[(problem.heads,)](
            gradients.sinks,
            forward.sinks,
            statistics,
            sizes.workspace_rows,
            num_warps=8,
            **overlapping(device_of(forward.q)),
        )
    return statistics
