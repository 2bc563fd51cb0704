"""The portable attention's results, in the interpreter.

A worker verifies each, with its guards against stray accesses. `selftest` tries every value of every parameter.
"""

import pytest
from support.cases.attention import CASES

from warptune.kernels.core.targets import INTERPRETER_DEVICE


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(interpreter, case):
    case.check(interpreter, [case.portable_config(INTERPRETER_DEVICE)])
