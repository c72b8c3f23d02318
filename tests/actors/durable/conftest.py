"""`shop` is a domain on a store that the test can watch, delay and fail. Time is virtual."""

import asyncio

import pytest

from unknot import Federation
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable


class WatchedStore(SimulatedStore):
    def __init__(self):
        super().__init__(shared=False)
        self.commits = []
        self.seconds = 0
        self.fail_before = []
        self.fail_after = []
        self.failed_reads = None
        """A count while reads fail."""

    async def state(self, address):
        if self.failed_reads is not None:
            self.failed_reads += 1
            assert self.failed_reads < 1000, "it spins"
            raise StoreUnavailable("down")
        return await super().state(address)

    async def commit(self, lease, changes):
        await asyncio.sleep(self.seconds)
        if self.fail_before:
            raise self.fail_before.pop()
        await super().commit(lease, changes)
        self.commits += changes
        if self.fail_after:
            raise self.fail_after.pop()

    async def rows(self, *tables):
        return [row async for page in self.scan(tables) for row in page]


@pytest.fixture
def store():
    return WatchedStore()


@pytest.fixture
async def federation(store):
    async with Federation(store=store) as federation:
        yield federation


@pytest.fixture
async def shop(federation):
    return await federation.domain("shop")


@pytest.fixture(params=["shop", "bank"])
async def callee_domain(request, federation, shop):
    """The caller's own domain, and then another."""
    return shop if request.param == "shop" else await federation.domain("bank")


@pytest.fixture
def events(federation):
    events = []
    federation.subscribe(events.append)
    return events
