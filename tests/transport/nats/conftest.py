from contextlib import asynccontextmanager

import pytest

from tests.transport.app import App
from tests.transport.nats.child import Children
from unknot import Federation, Recovery
from unknot.transport.nats import NatsTransport


@pytest.fixture
def children():
    with Children() as children:
        yield children


@pytest.fixture
def running():
    """`async with running(url, name, **transport_settings) as app`, in this process."""

    @asynccontextmanager
    async def running(url, name, recovery=None, **settings):
        transport, recovery = NatsTransport(url, **settings), recovery or Recovery()
        async with Federation(transport=transport, recovery=recovery, shutdown=0) as federation:
            yield await App.start(federation, name)

    return running
