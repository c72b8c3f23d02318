"""`connect()` opens one more connection to the test's store, as another process would."""

from functools import cache

import pytest

from unknot.storage.opening import store_at
from unknot.storage.simulated import SimulatedStore
from unknot.storage.sqlite import SqliteStore


@pytest.fixture
def simulated_stores():
    """Each kind has such a fixture: a function from a label to a store that is not yet open."""
    stores = {}
    return lambda label: stores.setdefault(label, SimulatedStore())


@pytest.fixture
def sqlite_stores(tmp_path):
    return lambda label: SqliteStore(tmp_path / f"{label}.db")


@pytest.fixture
def postgres_stores(postgres_server):
    database = cache(postgres_server.empty_database)
    return lambda label: store_at(postgres_server.url(database(label)))


@pytest.fixture(params=["simulated", "sqlite", "postgres"])
def stores(request):
    return request.getfixturevalue(f"{request.param}_stores")


@pytest.fixture
async def connect(stores):
    opened = []

    async def connect(label="main"):
        opened.append(stores(label))
        await opened[-1].open()
        return opened[-1]

    yield connect
    for store in opened:
        await store.close()


@pytest.fixture
async def store(connect):
    return await connect()
