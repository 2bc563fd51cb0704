import pytest

from warptune.db.core.database import Database


@pytest.fixture
def database(database_url):
    opened = Database(database_url)
    yield opened
    opened.close()
