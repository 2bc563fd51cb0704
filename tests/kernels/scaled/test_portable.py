"""The portable scaled and grouped matmul's results, in the interpreter.

A worker verifies each, with its guards against stray accesses. `selftest` tries every value of every parameter.
"""

from contextlib import closing

import pytest
from support.cases.scaled import CASES, SOURCES

from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.tuner.process.worker import Worker


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(SOURCES)) as running:
        yield running


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(worker, case):
    case.check(worker, [case.portable_config(INTERPRETER_DEVICE)])
