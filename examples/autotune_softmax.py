"""`autotune` in place of `triton.autotune`. The first run tunes; later ones, on any machine, find its winner.

TRITON_PRINT_AUTOTUNING=1 python examples/autotune_softmax.py     # with no GPU, add TRITON_INTERPRET=1
"""

import torch
import triton
import triton.language as tl

from warptune.runtime import autotune


@autotune(
    configs=[triton.Config({"ROWS": rows}, num_warps=warps) for rows in (2, 4, 8) for warps in (2, 4)],
    key=["width"],
    reference=lambda args: {"x": args["x"].double().softmax(-1)},
)
@triton.jit
def softmax_in_place(x, rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = x + row * width + column, (row < rows) & (column < width)
    values = tl.where(column < width, tl.load(at, inside, 0.0).to(tl.float32), -float("inf"))
    weights = tl.exp(values - tl.max(values, axis=1, keep_dims=True))
    tl.store(at, weights / tl.sum(weights, axis=1, keep_dims=True), inside)


def softmax_(x: torch.Tensor) -> torch.Tensor:
    """Of a contiguous matrix's rows. It needs no `restore_value`: tuning leaves `x` as it was."""
    rows, width = x.shape
    softmax_in_place[lambda meta: (triton.cdiv(rows, meta["ROWS"]),)](
        x, rows, width, WIDTH=triton.next_power_of_2(width)
    )
    return x


if __name__ == "__main__":
    x = torch.randn(30, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(softmax_(x.clone()), x.softmax(-1))
    print(softmax_in_place.best_config)
