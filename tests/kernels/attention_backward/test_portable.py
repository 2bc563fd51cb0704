"""The portable backward pass's results, in the interpreter. A worker verifies each, with its guards."""

import pytest
from support.cases.attention_backward import CASES

from warptune.kernels.core.targets import INTERPRETER_DEVICE


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(interpreter, case):
    case.check(interpreter, [case.portable_config(INTERPRETER_DEVICE)])
