"""A mask is read as a pattern only if the pattern gives that very mask."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from warptune.runtime.acceleration.masks import ARBITRARY, pattern_of


def mask_of(pattern, batch, queries, keys):
    key, position = torch.arange(keys), torch.arange(queries)[:, None] + pattern.keys - queries
    visible = (key < pattern.keys).expand(batch, 1, queries, keys).clone()
    if pattern.starts is not None:
        visible &= key >= pattern.starts.view(-1, 1, 1, 1)
    if pattern.ends is not None:
        visible &= key < pattern.ends.view(-1, 1, 1, 1)
    if pattern.causal:
        visible &= key <= position
    return visible & (position - key < pattern.window) if pattern.window else visible


@st.composite
def usual_masks(draw):
    queries, past, spare = draw(st.integers(1, 6)), draw(st.integers(0, 4)), draw(st.integers(0, 2))
    used, kind = queries + past, draw(st.sampled_from(["bidirectional", "left", "window", "right"]))
    key, position = torch.arange(used + spare), torch.arange(queries)[:, None] + past
    padding = torch.tensor([0, *draw(st.lists(st.integers(0, used - 1), max_size=2))]).view(-1, 1, 1, 1)
    real = key < used - padding if kind in ("bidirectional", "right") else key >= padding
    seen = (key <= position) | (kind == "bidirectional")
    return real & seen & (position - key < (draw(st.integers(1, 5)) if kind == "window" else 99))


@given(usual_masks(), st.booleans())
def test_padding_causality_and_windows_are_recognised(mask, is_added):
    given = torch.where(mask, 0.0, torch.finfo(torch.float32).min) if is_added else mask
    pattern = pattern_of(given, len(mask), None)
    assert torch.equal(mask_of(pattern, len(mask), *mask.shape[2:]), mask)
    assert pattern.has_empty_rows == (not mask.any(-1).all())


@given(usual_masks(), st.lists(st.integers(0, 10_000), min_size=1, max_size=3))
@example(torch.ones(1, 1, 3, 3, dtype=torch.bool), [4])
def test_no_other_mask_is_mistaken_for_one(mask, places):
    for place in places:
        mask.view(-1)[place % mask.numel()] ^= True
    pattern = pattern_of(mask, len(mask), None)
    assert pattern == ARBITRARY or torch.equal(mask_of(pattern, len(mask), *mask.shape[2:]), mask)


def test_a_bias_is_no_mask():
    assert pattern_of(torch.tensor([[[[0.0, 0.0, -5.0]]]]), 1, None) == ARBITRARY


def test_a_mask_is_read_once_in_a_pass_and_again_in_the_next():
    first, second = object(), object()
    with torch.inference_mode():
        mask = torch.ones(1, 1, 1, 4, dtype=torch.bool)
        assert pattern_of(mask, 1, first) is pattern_of(mask, 1, second)
        mask[..., 3] = False
        assert pattern_of(mask, 1, first).keys == pattern_of(mask, 1, second).keys == 3
