from contextlib import closing
from pathlib import Path

import pytest

from warptune.tuner.process.worker import Worker

TESTS = Path(__file__).parents[1]
SOURCES = [
    *(TESTS / f"support/kernels/{name}.py" for name in ("hostile", "paced", "tiny")),
    TESTS / "support/kernels/samples.py",
    TESTS.parent / "examples/add_rmsnorm.py",
]


@pytest.fixture(scope="session")
def sources():
    return list(map(str, SOURCES))


@pytest.fixture(scope="session")
def interpreter(sources):
    """One worker for all tests, which also shows that no task spoils the next."""
    with closing(Worker(sources)) as worker:
        yield worker
