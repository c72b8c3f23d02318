"""`connect()` opens one more connection to the test's store, as another process would."""

import pytest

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


@pytest.fixture(params=["simulated", "sqlite"])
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
