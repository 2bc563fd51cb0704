from contextlib import closing

import pytest
from support.services.child import child_python
from support.services.server import SUPPORT

from warptune.tuner.process.worker import Worker


@pytest.fixture(scope="session")
def sources():
    twisted = (SUPPORT / f"kernels/{name}.py" for name in ("matmul", "scaled", "attention"))
    return list(map(str, (SUPPORT.parents[1] / "examples/epilogues.py", *twisted)))


@pytest.fixture(scope="session")
def interpreter(sources):
    """A worker with no GPU."""
    with closing(Worker(sources)) as worker:
        yield worker


@pytest.fixture(scope="session")
def interpreted():
    """Runs a function of `support` in a Python whose Triton interprets."""
    with child_python(TRITON_INTERPRET="1") as run:
        yield run
