from contextlib import asynccontextmanager

import pytest

from tests.transport.app import Host
from tests.transport.nats.child import Children
from unknot import Federation, Recovery
from unknot.transport.nats import NatsTransport


@pytest.fixture
def children():
    with Children() as children:
        yield children


@pytest.fixture
def hosting():
    """`async with hosting(url, name, **transport_settings) as host`, in this process."""

    @asynccontextmanager
    async def hosting(url, name, recovery=None, **settings):
        transport, recovery = NatsTransport(url, **settings), recovery or Recovery()
        async with Federation(transport=transport, recovery=recovery, shutdown=0) as federation:
            yield await Host.start(federation, name)

    return hosting
