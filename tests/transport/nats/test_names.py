"""Of two processes that claim one name, exactly one keeps it and the other is told."""

import asyncio
import signal
from contextlib import asynccontextmanager

import nats
import pytest

from tests.nats_server import NatsCluster
from tests.transport.app import eventually
from tests.transport.nats.relay import Relay
from unknot import Federation
from unknot.transport.nats import NatsTransport

TAKEN = "already running"


@asynccontextmanager
async def rivals(running, urls, **settings):
    """Tasks that each run "beta" for as long as they can."""

    async def serve(url):
        async with running(url, "beta", **settings):
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(serve(url)) for url in urls]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_one_of_several_that_start_at_the_same_instant_keeps_the_name(running):
    with NatsCluster() as cluster:
        async with rivals(running, cluster.urls * 2, dead_after=2) as tasks:
            await eventually(lambda: sum(task.done() for task in tasks) >= 5)
            async with running(cluster.urls, "alpha") as alpha:
                assert await alpha.worker("beta").run(1) == 1
            errors = [task.exception() for task in tasks if task.done()]
            assert [(type(each), TAKEN in str(each)) for each in errors] == [(ValueError, True)] * 5


async def test_the_later_of_two_that_meet_after_an_outage_gives_way(nats_server, running):
    url = nats_server.url
    async with (
        Relay(nats_server) as relay,
        running(relay.url, "beta", dead_after=1) as first,
        running(url, "alpha") as alpha,
    ):
        relay.cut()
        calls = []

        async def second_life():
            async with running(url, "beta"):
                calls.append(asyncio.ensure_future(alpha.worker("beta").hold()))
                await alpha.until("beta", holding=1)
                relay.is_up = True
                await asyncio.Event().wait()

        with pytest.raises(ValueError, match=f"{TAKEN} a domain named 'beta'"):
            await second_life()
        assert asyncio.current_task().cancelling() == 0
        (lost,) = await asyncio.gather(*calls, return_exceptions=True)
        assert (type(lost).__name__, lost.started) == ("DomainUnreachable", None)
        assert (await alpha.worker("beta").run(1), first.journal.runs) == (1, [1])


@pytest.mark.one_loop
async def test_a_process_holds_its_name_even_after_a_stall(nats_server, children, running):
    beta = await children.start(nats_server.url, "beta")
    with pytest.raises(ValueError, match=TAKEN):
        async with running(nats_server.url, "beta", dead_after=60):
            pass
    beta.send_signal(signal.SIGSTOP)

    async def take_over():
        async with running(nats_server.url, "beta", dead_after=0.4):
            beta.send_signal(signal.SIGCONT)
            await asyncio.Event().wait()

    with pytest.raises(ValueError, match="so this one has stopped"):
        await take_over()
    async with running(nats_server.url, "alpha") as alpha:
        assert await alpha.worker("beta").run(1) == 1


async def test_a_monitor_of_every_subject_holds_no_name_and_sees_only_ours(nats_server, running):
    async with await nats.connect(nats_server.url) as monitor:
        everything = await monitor.subscribe(">")
        await monitor.flush()
        await monitor.flush()
        settings = {"prefix": "acme.prod", "dead_after": 0.4}
        async with (
            running(nats_server.url, "alpha", **settings) as alpha,
            running(nats_server.url, "beta", **settings),
        ):
            await alpha.worker("beta").run(1)
        await monitor.flush()
        seen = {(await everything.next_msg()).subject for _ in range(everything.pending_msgs)}
    crossing = ["alpha.beta.control", "alpha.beta.work", "beta.alpha.control", "beta.alpha.work"]
    own = ["alpha.alpha.control", "beta.beta.control"]
    assert seen == {f"acme.prod.{subject}" for subject in crossing + own}


async def test_another_prefix_is_another_world(nats_server, running):
    async with (
        running(nats_server.url, "beta", prefix="staging") as staging,
        running(nats_server.url, "beta") as live,
        running(nats_server.url, "alpha") as alpha,
    ):
        await alpha.worker("beta").run(1)
        assert (staging.journal.runs, live.journal.runs) == ([], [1])


async def test_leaving_frees_every_name_even_if_it_is_cancelled(nats_server):
    tasks_before, transport = asyncio.all_tasks(), NatsTransport(nats_server.url)

    async def serve(leaving):
        async with Federation(transport=transport) as federation:
            await federation.domain("alpha")
            await federation.domain("beta")
            leaving.set()

    for passes in range(40):
        running = asyncio.create_task(serve(leaving := asyncio.Event()))
        await leaving.wait()
        for _ in range(passes):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        await eventually(lambda: asyncio.all_tasks() <= tasks_before)


async def test_a_start_that_is_cancelled_or_too_late_leaves_nothing(nats_server):
    tasks_before, transport = asyncio.all_tasks(), NatsTransport(nats_server.url)
    async with Federation(transport=transport) as federation:
        for passes in range(0, 150, 3):
            starting = asyncio.ensure_future(federation.domain(f"cancelled-{passes}"))
            for _ in range(passes):
                await asyncio.sleep(0)
            starting.cancel()
            await asyncio.wait([starting])
    async with Federation(transport=transport) as federation:
        late = asyncio.ensure_future(federation.domain("late"))
        await asyncio.sleep(0)
    with pytest.raises(RuntimeError, match="was left while domain late was starting"):
        await late
    assert asyncio.all_tasks() <= tasks_before
