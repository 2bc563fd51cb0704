"""attention's gradient, in the interpreter and on a GPU."""

import pytest
from support.cases.ops_backward import CASES
from support.services.child import child_python


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    with child_python(**{"TRITON_INTERPRET": "1"} if request.param == "cpu" else {}) as child:
        yield lambda case: child(case, request.param)


@pytest.mark.parametrize("case", CASES)
def test_a_case(run, case):
    run(case)
