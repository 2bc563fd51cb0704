"""Tells a function that `torch.compile` would trace it, so that it can call itself again with that disabled."""

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback


def is_under_dynamo() -> bool:
    """After a graph break Dynamo traces whatever runs. Where it gives up on the caller, it tries the next function.

    As a decorator, `torch.compiler.disable` would have every program import the compiler, which takes seconds.
    """
    return torch.compiler.is_dynamo_compiling() or bool(get_eval_frame_callback())
