"""`quantise` and `rms_norm` on a GPU."""

import pytest
from support.cases import rowwise, rowwise_gpu
from support.services.child import child_python

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def on_gpu():
    with child_python() as run:
        yield run


@pytest.mark.parametrize("case", rowwise_gpu.CASES + rowwise.CASES)
def test_on_the_gpu(on_gpu, case):
    on_gpu(case, "cuda")
