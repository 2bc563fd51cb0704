"""The buckets in which token counts share a config."""

from hypothesis import given
from hypothesis import strategies as st

from warptune._buckets import bucket_end


@given(st.integers(1, 2**24))
def test_a_bucket_ends_at_or_just_above_its_counts(count):
    fitted = bucket_end("matmul", "m", count)
    assert count <= fitted < count + max(8, count / 16)
    assert bucket_end("matmul", "m", fitted) == fitted
    assert bucket_end("attention", "kv_len", count) == 2 ** (count - 1).bit_length()
    assert bucket_end("attention", "batch", count) == count
