"""From dQ's float32 sums, which lie in the order of the registers that made them, to the gradient."""

import triton
import triton.language as tl

from warptune.kernels.attention_backward.common.preprocess import ROWS, own_rows
from warptune.kernels.attention_backward.common.splits import store_rows
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier


@triton.jit(do_not_specialize=["batch", "q_rows", "workspace_rows"])
def attention_round_dq(
    dq, dq_sums, q_tables, scale, batch, q_rows, workspace_rows, DIM: tl.constexpr, WIDTH: tl.constexpr
):
    let_later_start()
    wait_for_earlier()
    head, queries, rows = own_rows(q_tables, batch, q_rows, workspace_rows)
    sums = tl.load(dq_sums + tl.program_id(0).to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH))
    pieces = (sums * scale).to(dq.rows.base.dtype.element_ty).reshape(WIDTH // ROWS, 8, 4, 8, 4, 2, 2)
    values = pieces.permute(2, 5, 3, 0, 1, 4, 6).reshape(ROWS, WIDTH)
    store_rows(dq, values, rows[:, None], tl.arange(0, WIDTH)[None, :], queries, head, 0, DIM)
