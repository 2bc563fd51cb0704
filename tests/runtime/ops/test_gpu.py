"""The tuned ops on a GPU, where warm calls are replayed."""

import pytest
from support.cases import attention_op, ops, ops_gpu, weight_only
from support.services.child import child_python

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def on_gpu():
    with child_python() as run:
        yield run


@pytest.mark.parametrize("case", ops_gpu.CASES + ops.CASES + attention_op.CASES)
def test_on_the_gpu(on_gpu, case):
    on_gpu(case, "cuda")


@pytest.mark.parametrize("case", weight_only.CASES)
def test_with_4_bit_weights(on_gpu, case):
    on_gpu(case, "cuda")
