import pytest
from hypothesis import given
from hypothesis import strategies as st

from warptune._format import format_fields, format_number, format_time


@pytest.mark.parametrize(
    ("us", "text"),
    [(3.6, "3.60 µs"), (99.96, "100 µs"), (999.6, "1.00 ms"), (12_345, "12.3 ms"), (7.2e9, "7,200 s"), (None, "–")],
)
def test_a_time_takes_the_unit_that_suits_it(us, text):
    assert format_time(us) == text


@given(st.floats(1e-6, 1e15))
def test_a_number_keeps_three_digits(value):
    assert float(format_number(value).replace(",", "")) == pytest.approx(value, rel=0.005)


def test_fields_read_as_on_the_command_line():
    assert format_fields({"m": 1, "dtype": "float16", "bias": False}) == "m=1 dtype=float16 bias=false"
