import pytest
import sqlalchemy as sa

from echomq.sqlalchemy import Outbox


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """The URL of an empty database, with no driver named."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("database_url")


@pytest.fixture
def engine(database):
    engine = sa.create_engine(database.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@pytest.fixture
def outbox(app, engine):
    outbox = Outbox(app, engine)
    outbox.create_table()
    yield outbox
    outbox.flush()
