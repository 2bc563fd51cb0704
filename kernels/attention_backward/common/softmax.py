"""The softmax recomputed from the log-sum-exp, in base 2."""

import math

import triton
import triton.language as tl

from warptune.kernels.attention.common.softmax import probabilities
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.attention_backward.problem import BackwardProblem

LOG2_E = tl.constexpr(math.log2(math.e))


def score_factors(problem: BackwardProblem, tensors: Tensors) -> tuple[float, float | None]:
    """A score's exponent is `score * factor`, or with a cap `tanh(score * factor) * cap`."""
    if problem.softcap:
        return tensors.scale / problem.softcap, problem.softcap * LOG2_E.value
    return tensors.log2_scale, None


@triton.jit
def capped_probabilities(capped, cap, lse):
    """P, and P times the cap's slope. `capped` is the hyperbolic tangent, or -inf for a key that is hidden."""
    probs = probabilities(capped, cap, lse)
    return probs, probs * tl.minimum(tl.maximum(tl.fma(capped, capped * -1.0, 1.0), 0.0), 1.0)  # one instruction
