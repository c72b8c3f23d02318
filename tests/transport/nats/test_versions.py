"""Processes of different wire versions refuse each other by name."""

import asyncio
import subprocess
import sys

import pytest

from tests.releases import RELEASES, environment_of
from unknot import Actor, DomainUnreachable, Federation
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop

RELEASED_APP = """
import asyncio, sys
from unknot import Actor, DomainUnreachable, Federation
from unknot.transport.nats import NatsTransport

class Echo(Actor):
    async def echo(self, text: str) -> str:
        return text

async def main():
    async with Federation(transport=NatsTransport(sys.argv[1], dead_after=0.5)) as federation:
        reasons = []
        federation.subscribe(lambda e: e.kind == "message.refused" and reasons.append(e.reason))
        old = await federation.domain("old")
        await old.spawn(Echo, "echo")
        try:
            await old.ref(Echo, "new/echo").echo("hello")
        except DomainUnreachable as error:
            print(error.started, reasons[0], flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


class Echo(Actor):
    async def echo(self, text: str) -> str:
        return text


@pytest.mark.parametrize("commit", RELEASES)
async def test_calls_to_and_from_a_released_process_are_refused_by_name(nats_server, commit):
    # Silence would outlast the test, so only a refusal can end this side's call.
    async with Federation(transport=NatsTransport(nats_server.url, dead_after=600)) as federation:
        reasons = []
        federation.subscribe(lambda e: e.kind == "message.refused" and reasons.append(e.reason))
        new = await federation.domain("new")
        await new.spawn(Echo, "echo")
        command = [sys.executable, "-P", "-c", RELEASED_APP, nats_server.url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        old = await asyncio.create_subprocess_exec(*command, env=environment_of(commit), **pipes)
        try:
            async with asyncio.timeout(30):
                said = await old.stdout.readline()
                assert said.startswith(b"False wire version 2 is not the known version 1")
                assert "wire version 1, and this process speaks version 2" in reasons[0]
                for _ in range(2):
                    with pytest.raises(DomainUnreachable, match=r"version 1.*version 2") as refusal:
                        await new.ref(Echo, "old/echo").echo("hello")
                    assert refusal.value.started is False
        finally:
            old.kill()
            await old.wait()
