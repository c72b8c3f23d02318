"""A standby of this release beside an owner or a caller of the last one."""

import asyncio
import signal
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.released.release import start_released
from tests.transport.app import Host, eventually
from unknot import ActorStopped, Federation
from unknot.actors.api.support import standby_app
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop


@asynccontextmanager
async def standing_by(url, name, dead_after=4.0):
    """Gives a task that returns the host once it has the name."""

    async def take_over():
        with standby_app(federation):
            return await Host.start(federation, name)

    async with Federation(transport=NatsTransport(url, dead_after=dead_after)) as federation:
        kinds = []
        federation.subscribe(lambda event: kinds.append(event.kind))
        taking = asyncio.ensure_future(take_over())
        await eventually(lambda: "domain.standby" in kinds or taking.done())
        yield taking


async def test_a_standby_waits_for_an_old_owner_and_outranks_it_after_a_freeze(nats_server, capfd):
    url = nats_server.url
    with ExitStack() as children:
        old = await start_released(children, url, "beta")
        async with standing_by(url, "alpha") as alpha, standing_by(url, "beta", 2) as beta:
            worker = (await alpha).worker("beta")
            assert (await worker.run(1), beta.done()) == (1, False)
            old.send_signal(signal.SIGSTOP)
            await beta
            old.send_signal(signal.SIGCONT)
            said = []
            await eventually(lambda: said.append(capfd.readouterr().err) or "stopped" in str(said))
            old.stdin.close()
            assert await asyncio.to_thread(old.wait) != 0
            assert await worker.run(2) == 2
            assert beta.result().journal.runs == [2]


async def test_an_old_caller_is_told_that_a_call_which_is_handed_back_never_started(nats_server):
    url = nats_server.url
    with ExitStack() as children:
        await start_released(children, url, "gamma")
        owner = Federation(transport=NatsTransport(url), shutdown=60)
        first = await Host.start(await owner.__aenter__(), "beta")
        async with standing_by(url, "alpha") as alpha, standing_by(url, "beta") as second:
            alpha = await alpha
            started = asyncio.ensure_future(alpha.member("beta").cross("beta/worker"))
            await alpha.until("beta", crossing=1)
            queued = asyncio.ensure_future(alpha.member("gamma").cross("beta/member", False))
            await alpha.until("beta", queued=1)
            leaving = asyncio.ensure_future(owner.__aexit__(None, None, None))
            await asyncio.sleep(0.05)
            started.cancel()
            await leaving
            with pytest.raises(ActorStopped, match="never ran"):
                await queued
            await second
            assert await alpha.member("gamma").cross("beta/member", False) == "answered"
            assert first.journal.crossing == 1
