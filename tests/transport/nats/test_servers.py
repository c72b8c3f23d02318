"""Connecting, and the servers that tests start."""

from tests.nats_server import NatsCluster
from unknot import Actor, Federation
from unknot.transport.nats import NatsTransport


class Echo(Actor):
    async def echo(self, value: bytes) -> bytes:
        return value


async def call_across(here, there):
    async with Federation(transport=here) as one, Federation(transport=there) as other:
        await (await other.domain("beta")).spawn(Echo, "echo")
        return await (await one.domain("alpha")).ref(Echo, "beta/echo").echo(b"hello")


async def test_a_call_crosses_a_server(nats_server):
    transport = NatsTransport(nats_server.url)
    assert await call_across(transport, transport) == b"hello"


async def test_a_call_crosses_a_cluster():
    with NatsCluster() as cluster:
        assert await call_across(*map(NatsTransport, cluster.urls[1:])) == b"hello"
