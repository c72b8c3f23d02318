"""Values, errors and context between a process of the last release and one of this code."""

import asyncio
import subprocess
from contextvars import ContextVar

import pytest

from tests.released import border_app
from tests.released.border_app import ORDER, Line, OutOfStock, Shop
from tests.released.release import run_released
from unknot import Federation, InvalidCall, RemoteError, call_options
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop

REQUEST_ID = ContextVar("request_id")


@pytest.fixture
async def old(nats_server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with run_released(border_app.__file__, nats_server.url, **pipes) as process:
        try:
            assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
            transport = NatsTransport(nats_server.url, dead_after=30)
            async with Federation(
                transport=transport, errors=[OutOfStock], carry=[REQUEST_ID]
            ) as federation:
                new = await federation.domain("new")
                yield new.ref(Shop, "old/shop"), await new.spawn(Shop, "shop")
        finally:
            process.kill()


async def test_what_crossed_before_still_crosses_both_ways(old):
    shop, ours = old
    REQUEST_ID.set("r1")
    with call_options(baggage={"tenant": "acme"}):
        for _ in range(2):  # before and after its release is known
            assert await shop.echo(ORDER, times=2) == [ORDER] * 2
            assert await shop.echo(order=ORDER) == [ORDER]
            assert [item async for item in shop.repeat(ORDER)] == [ORDER]
            assert await shop.untyped((Line(price=1),)) == [{"price": "1", "blob": ""}]
        assert await shop.size(Line(price=1, blob=b"x" * 9_000_000)) == 9_000_000
        assert await shop.visit(ours) == [True] * 5
    with pytest.raises(RemoteError, match="no tea"):
        await shop.fail()


async def test_what_it_cannot_honour_is_refused_by_name(old):
    shop, _ = old
    with call_options(budget=10), pytest.raises(InvalidCall, match="cannot honour a budget") as one:
        await shop.echo(ORDER)
    with pytest.raises(InvalidCall, match="cannot honour values of these types") as two:
        await shop.size(Line(price=1, blob=b"\xff"))
    assert (one.value.started, two.value.started, await shop.count()) == (False, False, 0)
