"""Checks a winner over many launches, as a data race spoils only some of them."""

import time
from collections.abc import Callable

import torch

# A config that is wrong in one launch of ten passes them all with probability 0.9 ** 48, or 0.6%.
LAUNCHES = 48
# The interpreter is slow, and runs one program at a time, so that a kernel cannot race in it.
_INTERPRETER_SECONDS = 1.5


def intermittent_fault(
    launch: Callable[[], object],
    reset: Callable[[], object],
    is_wrong: Callable[[], torch.Tensor],
    launches: int = LAUNCHES,
) -> str | None:
    """Says how many launches were wrong, or None.

    `reset` runs before each launch. `is_wrong` runs after it and gives a boolean scalar on the outputs' device, as
    `Expectation.is_wrong` does. The host waits for a GPU only once, at the end.
    """
    deadline = time.monotonic() + _INTERPRETER_SECONDS
    verdicts = []
    for _ in range(launches):
        reset()
        launch()
        verdicts.append(is_wrong())
        if verdicts[-1].is_cpu and time.monotonic() > deadline:
            break
    wrong = int(torch.stack(verdicts).sum())
    return f"it was wrong in {wrong} of {len(verdicts)} launches on the same inputs" if wrong else None
