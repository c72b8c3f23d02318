"""A process of the last release and one of this code, on one NATS server."""

import asyncio
import subprocess
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.released.release import RELEASE, run_released, start_released
from tests.transport.app import Host, eventually
from unknot import SLA, Federation, Recovery, RemoteError, delegate
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop


@asynccontextmanager
async def old_and_new(server, old_mode="ticketed", new_mode="ticketed"):
    with ExitStack() as children:
        recovery = {"mode": old_mode, "coordinator": "new"}
        await start_released(children, server.url, "old", dead_after=30, recovery=recovery)
        transport = NatsTransport(server.url, dead_after=30)
        recovery = Recovery(new_mode, coordinator="new")
        async with Federation(transport=transport, recovery=recovery) as federation:
            yield await Host.start(federation, "new")


def test_the_old_process_really_runs_the_last_release():
    code = "import unknot.actors.notes as notes; print(notes.__file__)"
    with run_released("-c", code, stdout=subprocess.PIPE) as process:
        assert process.stdout.read().startswith(str(RELEASE))


async def test_calls_streams_errors_refs_and_delegations_go_both_ways(nats_server):
    async with old_and_new(nats_server) as new:
        old = new.worker("old")
        assert await old.echo(b"\xff") == b"\xff"
        assert [number async for number in old.count(40)] == list(range(40))
        with pytest.raises(KeyError, match="lost"):
            await old.fail(True)
        with pytest.raises(RemoteError, match="mine"):
            await old.fail(False)
        assert await delegate(new.worker("old", "executor").run, SLA(deadline=30))(7) == 7
        assert await (await old.introduce("new/worker")).run(8) == 8
        new.journal.gate.set()
        assert await old.hold_at(new.worker("new")) == 0
        await old.occupy("new")


@pytest.mark.parametrize("mode", ["ticketed", "coordinated"])
@pytest.mark.parametrize("ring", [("old", "new"), ("new", "old")], ids="-".join)
async def test_one_call_gives_way_in_a_knot_that_they_share(nats_server, mode, ring):
    async with old_and_new(nats_server, mode, mode) as new:
        outcomes = await asyncio.gather(*await new.tie_knot(*ring))
        assert sorted(outcomes) == ["answered", "gave way"]
        await eventually(new.is_at_rest)
