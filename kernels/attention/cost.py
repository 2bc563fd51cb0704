"""The work that an attention needs: only what lies inside the mask counts."""

from collections import Counter

from warptune.kernels.attention.inputs import drawn_sequences
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.core.kernel import Cost

_MOST_DRAWN = 4096  # sequences whose lengths are looked at; they stand for a larger batch


def cost_of(problem: AttentionProblem) -> Cost:
    """For the lengths that the tuner's inputs have."""
    sequences = Counter({(problem.q_len, problem.kv_len): 1})
    if problem.ragged:
        drawn = drawn_sequences(problem.model_copy(update={"batch": min(problem.batch, _MOST_DRAWN)}))
        sequences = Counter(zip(drawn.queries.tolist(), (drawn.keys - drawn.starts).tolist(), strict=True))
    dims, pairs, read, rows = problem.head_dim + problem.v_head_dim, 0, 0, 0
    for (queries, keys), count in sequences.items():
        pairs += count * _visible_pairs(problem, queries, keys)
        read += count * problem.heads * queries * 2 * problem.head_dim
        read += count * problem.kv_heads * keys_seen(problem, queries, keys) * key_bytes(problem)
        rows += count * problem.heads * (queries if problem.packed else problem.q_len)
    share = problem.batch / sequences.total()
    written = rows * (2 * problem.v_head_dim + 4 * problem.lse)
    return Cost(2 * share * problem.heads * pairs * dims, share * (read + written))


def key_bytes(problem: AttentionProblem) -> int:
    """Of one head's key and its value."""
    return (problem.head_dim + (0 if problem.latent else problem.v_head_dim)) * (1 if problem.fp8 else 2)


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
