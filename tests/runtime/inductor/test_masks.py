"""What is proved of a mask from its graph is true of its values."""

import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from warptune.runtime.inductor.masks import read_mask


def read(visible, queries, keys, *inputs, hidden=-torch.inf):
    """`visible` takes the queries' places as a column, the keys' as a row, and the inputs."""

    def bias(*inputs):
        rows, columns = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
        added = torch.where(visible(rows, columns, *inputs), torch.full((), 0.0), torch.full((), hidden))
        return torch.nn.functional.pad(added, (0, 3))[..., :keys].expand(2, 3, queries, keys)

    graph = make_fx(bias, select_decomp_table(), "fake")(*inputs).graph
    return read_mask(graph.output_node().args[0], queries, keys), bias(*inputs) == 0


conditions = st.tuples(st.sampled_from([operator.le, operator.lt, operator.ge, operator.gt]), st.integers(-3, 1))


@settings(max_examples=60)
@given(st.lists(conditions, min_size=1, max_size=2), st.integers(1, 5), st.integers(2, 4))
def test_a_proof_agrees_with_the_values(listed, queries, earlier):
    def visible(rows, columns):
        first, *others = (compare(columns, rows + offset) for compare, offset in listed)
        return first & others[0] if others else first

    mask, values = read(visible, queries, keys := queries + earlier)
    behind = torch.arange(earlier, keys)[:, None] - torch.arange(keys)
    if mask.is_known:
        expected = (behind >= 0) & (behind < (mask.window or keys)) if mask.causal else torch.ones_like(values)
        assert (values == expected).all()
    if mask.is_prefix:
        assert (values[..., 1:] <= values[..., :-1]).all()


def test_the_usual_masks_are_proved():
    assert read(lambda rows, columns: columns <= rows, 4, 6)[0][1:] == (True, 0, True, False)
    assert read(lambda rows, columns: (columns <= rows) & (columns > rows - 3), 4, 6)[0][1:] == (True, 3, True, False)
    assert read(lambda rows, columns, used: columns < used, 1, 6, torch.tensor(2))[0].is_prefix


def test_only_what_pytorch_makes_of_false_hides_a_key():
    def causal(rows, columns):
        return columns <= rows

    assert read(causal, 4, 6, hidden=-65504.0)[0].is_known  # For cuDNN.
    assert read(causal, 4, 6, hidden=-10.0)[0] is None


def test_packed_sequences_are_causal_only_where_their_positions_are_known():
    def visible(rows, columns, positions=None):
        positions = columns if positions is None else positions
        sequence = (torch.diff(positions, prepend=positions[:1] - 1) != 1).cumsum(0)
        return (columns <= rows) & (sequence[rows] == sequence[columns])

    assert read(visible, 5, 5)[0].is_known
    assert not read(visible, 5, 5, torch.arange(5))[0].is_known


def test_a_mask_for_each_head_or_with_padding_is_not_proved():
    assert read(lambda rows, columns, kept: kept, 1, 6, torch.ones(2, 3, 1, 6, dtype=torch.bool))[0] is None
    mask, _ = read(lambda rows, columns, kept: kept & (columns <= rows), 4, 6, torch.ones(2, 1, 1, 6, dtype=torch.bool))
    assert not mask.is_known
    assert not mask.is_prefix
