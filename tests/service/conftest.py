import pytest
from support.cases.samples import foreign_result
from support.cases.stored import CARD
from support.services.team import WRITE, replica

from warptune import Client


@pytest.fixture(scope="session")
def replicas(postgres, tmp_path_factory):
    """Two of them. Their `.http` and `.client` have no token."""
    folder, db = tmp_path_factory.mktemp("replicas"), postgres.new_database()
    first, second = replica(folder, db), replica(folder, db)
    try:
        with first, second, Client(first.url, token=WRITE) as client:
            client.publish(foreign_result(CARD.name))
            yield first, second
    finally:
        second.process.kill()
    assert "Traceback" not in first.log + second.log, first.log + second.log


@pytest.fixture
def guarded(replicas):
    return replicas[0]
