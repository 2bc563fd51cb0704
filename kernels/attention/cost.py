"""The work that an attention needs: only what lies inside the mask counts."""

from collections import Counter

from warptune.kernels.attention.inputs import uneven_lengths
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.core.kernel import Cost

_MOST_DRAWN = 4096  # sequences whose lengths are looked at; they stand for a larger batch


def cost_of(problem: AttentionProblem) -> Cost:
    """With `lengths`, for those that the tuner's inputs have."""
    sequences = Counter({(problem.q_len, problem.kv_len): 1})
    if problem.lengths:
        drawn = uneven_lengths(problem.model_copy(update={"batch": min(problem.batch, _MOST_DRAWN)}))
        sequences = Counter(zip(*(lengths.tolist() for lengths in drawn), strict=True))
    dims, pairs, read = problem.head_dim + problem.v_head_dim, 0, 0
    for (queries, keys), count in sequences.items():
        pairs += count * _visible_pairs(problem, queries, keys)
        read += count * problem.heads * queries * problem.head_dim
        read += count * problem.kv_heads * keys_seen(problem, queries, keys) * dims
    share = problem.batch / sequences.total()
    written = problem.batch * problem.heads * problem.q_len * (2 * problem.v_head_dim + 4 * problem.lse)
    return Cost(2 * share * problem.heads * pairs * dims, 2 * share * read + written)


def keys_seen(problem: AttentionProblem, queries: int, keys: int) -> int:
    """By a sequence's last `queries` queries together."""
    return min(keys, queries + problem.window - 1 if problem.window else keys) if queries else 0


def _visible_pairs(problem: AttentionProblem, queries: int, keys: int) -> int:
    def up_to(ahead: int) -> int:
        """The pairs whose key lies at most so far after the query's position."""
        return _ramp(keys + ahead, keys) - _ramp(keys + ahead - queries, keys)

    ahead = 0 if problem.causal else problem.window - 1 if problem.window else queries
    return up_to(ahead) - (up_to(-problem.window) if problem.window else 0)


def _ramp(end: int, limit: int) -> int:
    """The sum of min(n, limit) for n from 1 to `end`."""
    rising = max(0, min(end, limit))
    return rising * (rising + 1) // 2 + max(0, end - limit) * limit
