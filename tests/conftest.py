"""Async tests run on asyncio and on uvloop. Those marked `virtual` run in virtual time instead."""

import asyncio
import gc
import signal
import sys

import pytest

from tests.nats_server import nats_server  # noqa: F401 - a fixture
from tests.postgres_server import postgres_server  # noqa: F401 - a fixture
from tests.world import World
from unknot.testing.loop import VirtualLoop


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the processes that tests stop with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "virtual: runs on the virtual-time loop")
    config.addinivalue_line("markers", "one_loop: runs on asyncio only, since it is slow")


def pytest_collection_finish():
    # A full collection of all that the tests import holds up the loop, and its relays and leases.
    gc.collect()
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("virtual"):
        return {"virtual": VirtualLoop}
    if sys.platform == "win32" or item.get_closest_marker("one_loop"):
        return {"asyncio": asyncio.new_event_loop}
    import uvloop

    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["one-domain", "across-domains"])
def open_world(request):
    """`async with open_world(**federation_settings) as world`, in one domain and across several."""
    return lambda **settings: World(across=request.param == "across-domains", **settings)
