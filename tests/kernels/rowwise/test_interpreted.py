"""`quantise` and `rms_norm` on CPU tensors, in the interpreter. `selftest` tries every value of every parameter."""

import pytest
from support.cases import rowwise


@pytest.mark.parametrize("case", rowwise.CASES)
def test_in_the_interpreter(interpreted, case):
    interpreted(case, "cpu")
