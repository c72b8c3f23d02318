"""Peers in real processes that die, restart, stall and keep their own time."""

import asyncio
import signal
from contextlib import suppress

import pytest

from tests.transport.app import Member, eventually
from tests.transport.nats.child import kill
from tests.transport.nats.relay import Relay
from unknot import (
    SLA,
    DeadlineExceeded,
    DomainUnreachable,
    Recovery,
    call_options,
    delegate,
    residual_capacity,
)
from unknot.transport.reliable.session import WINDOW_BYTES

pytestmark = pytest.mark.one_loop

QUICK, PATIENT = 1.0, 60.0


async def test_a_callee_that_dies_fails_its_calls_within_five_seconds_by_default(
    nats_server, children, running
):
    beta = await children.start(nats_server.url, "beta")
    async with running(nats_server.url, "alpha") as alpha:
        call = asyncio.ensure_future(alpha.worker("beta").hold())
        stream = aiter(alpha.worker("beta").count(1, then_hold=True))
        assert await anext(stream) == 0
        await alpha.until("beta", holding=1)
        kill(beta)
        # Timers of one loop, so a busy machine delays both alike.
        for _ in range(10):
            await asyncio.wait([call], timeout=0.5)
        with pytest.raises(DomainUnreachable, match=r"not answered for 4 s.*may have run") as lost:
            call.result()
        with pytest.raises(DomainUnreachable) as cut:
            await anext(stream)
        assert (lost.value.started, cut.value.started, alpha.is_at_rest()) == (None, True, True)


async def test_a_caller_that_dies_leaves_no_turn_task_or_contract(nats_server, children, running):
    beta = await children.start(nats_server.url, "beta")
    async with running(nats_server.url, "alpha", dead_after=QUICK) as alpha:
        call = asyncio.ensure_future(alpha.worker("beta").occupy("alpha"))
        await alpha.until("alpha", holding=2)
        executor = alpha.worker("alpha", "executor")
        held = await residual_capacity(executor)
        assert (held.running, held.contracted > 0) == (1, True)
        kill(beta)
        with pytest.raises(DomainUnreachable):
            await call
        await alpha.until("alpha", holding=0, cancelled=2)
        freed = await residual_capacity(executor)
        assert (freed.running, freed.committed, freed.contracted) == (0, 0, 0)


async def test_a_tickets_owner_that_dies_leaves_no_pin_and_no_knot(nats_server, children, running):
    url, never_first = nats_server.url, Recovery(probe_after=60, scan_interval=60, timeout=120)
    # A ticket's owner reports the knot when it has every pin, just before it sends the abort.
    gamma = await children.start(
        url, "gamma", recovery={"timeout": 0.5}, die_at="deadlock.detected"
    )
    async with (
        running(url, "alpha", never_first, dead_after=QUICK) as alpha,
        running(url, "beta", never_first, dead_after=QUICK) as beta,
    ):
        calls = await alpha.tie_knot("alpha", "beta", "gamma")
        await eventually(lambda: gamma.poll() == -signal.SIGKILL)
        assert [app.federation.snapshot().counters.pins for app in (alpha, beta)] == [1, 1]
        first, *others = await asyncio.gather(*calls, return_exceptions=True)
        assert (first, *map(type, others)) == ("answered", DomainUnreachable, DomainUnreachable)
        await eventually(lambda: alpha.is_at_rest() and beta.is_at_rest())


async def test_a_restarted_peer_gets_its_name_and_never_sees_the_old_calls(
    nats_server, children, running
):
    beta = await children.start(nats_server.url, "beta")
    async with running(nats_server.url, "alpha", dead_after=PATIENT) as alpha:
        call = asyncio.ensure_future(alpha.worker("beta").hold_at(alpha.worker("alpha")))
        await alpha.until("alpha", holding=1)
        kill(beta)
        unanswered = asyncio.ensure_future(alpha.worker("beta").run(1))
        # If it had to wait for a rival's answer, that would take a quarter of `dead_after`.
        async with asyncio.timeout(20):
            await children.start(nats_server.url, "beta", dead_after=3600)
        for lost in await asyncio.gather(call, unanswered, return_exceptions=True):
            assert (type(lost), lost.started) == (DomainUnreachable, None)
            assert "it restarted" in str(lost)
        await alpha.until("alpha", holding=0, cancelled=1)
        await alpha.worker("beta").run(2)
        assert (await alpha.steward("beta").report()).runs == [2]


async def test_a_stopped_peer_is_not_dead_and_is_sent_one_window(nats_server, children, running):
    beta = await children.start(nats_server.url, "beta")
    async with Relay(nats_server) as relay, running(relay.url, "alpha") as alpha:
        worker, load = alpha.worker("beta"), bytes(2**19)
        call = asyncio.ensure_future(worker.hold(7))
        await alpha.until("beta", holding=1)
        beta.send_signal(signal.SIGSTOP)
        echoes = asyncio.gather(*(worker.echo(load) for _ in range(40)))
        await eventually(lambda: relay.bytes_sent >= WINDOW_BYTES)
        await asyncio.sleep(1)  # long enough for two heartbeats and five resends
        sent = relay.bytes_sent
        beta.send_signal(signal.SIGCONT)
        assert sent < WINDOW_BYTES + 1.1 * 2**20
        assert set(await echoes) == {load}
        await alpha.steward("beta").open_gate()
        assert await call == 7


async def test_a_peer_stopped_for_too_long_is_given_up_and_can_come_back(
    nats_server, children, running
):
    beta = await children.start(nats_server.url, "beta")
    async with running(nats_server.url, "alpha", dead_after=QUICK) as alpha:
        call = asyncio.ensure_future(alpha.worker("beta").hold(1))
        await alpha.until("beta", holding=1)
        beta.send_signal(signal.SIGSTOP)
        with pytest.raises(DomainUnreachable):
            await call
        beta.send_signal(signal.SIGCONT)
        with suppress(DomainUnreachable):  # a first call can cross the farewell that beta now reads
            await alpha.steward("beta").report()
        await alpha.until("beta", holding=0, cancelled=1, runs=[1])


async def test_a_knot_is_broken_while_the_work_lane_is_flooded_to_a_standstill(
    nats_server, children, running
):
    await children.start(nats_server.url, "beta", "gamma")
    async with (
        Relay(nats_server) as relay,
        running(relay.url, "alpha") as alpha,
        running(nats_server.url, "witness") as witness,
    ):
        await alpha.domain.spawn(lambda: Member(alpha.journal), "last")
        calls = [asyncio.ensure_future(alpha.member("alpha", "last").cross("alpha/member"))]
        for domain, neighbour in [("gamma", "alpha/last"), ("beta", "gamma/member")]:
            calls.append(asyncio.ensure_future(alpha.member(domain).cross(neighbour, False)))
            await alpha.until(neighbour.partition("/")[0], queued=1)
        calls.append(asyncio.ensure_future(alpha.member("alpha").cross("beta/member", False)))
        await alpha.until("beta", queued=1)

        relay.work_flows.clear()
        flood = [alpha.worker(peer).echo(bytes(2**20)) for peer in ("beta", "gamma") * 8]
        flood = [asyncio.ensure_future(call) for call in flood]
        await asyncio.sleep(0)
        alpha.journal.gate.set()  # the call that closes the knot stays inside alpha

        async def is_broken():
            reports = [await witness.steward(peer).report() for peer in ("beta", "gamma")]
            return alpha.journal.events["deadlock.broken"] + sum(each.broken for each in reports)

        await eventually(is_broken)
        assert not any(call.done() for call in flood)
        relay.work_flows.set()
        assert sorted(await asyncio.gather(*calls)) == ["answered"] * 3 + ["gave way"]
        assert {len(echo) for echo in await asyncio.gather(*flood)} == {2**20}


async def test_no_clocks_need_agree(nats_server, children, running):
    url = nats_server.url
    await asyncio.gather(
        children.start(url, "beta", clock_offset=10**6),
        children.start(url, "gamma", clock_offset=-(10**6)),
    )
    async with running(url, "alpha") as alpha:
        for here, there in [("beta", "gamma"), ("gamma", "beta")]:
            with call_options(timeout=0.1), pytest.raises(DeadlineExceeded):
                await alpha.worker(here).hold_at(alpha.worker(there))
            await alpha.until(there, holding=0)
            assert await delegate(alpha.worker(here, "executor").run, SLA(deadline=30))(7) == 7
        outcomes = await asyncio.gather(*await alpha.tie_knot("alpha", "beta", "gamma"))
        assert sorted(outcomes) == ["answered", "answered", "gave way"]
        for here, there in [("beta", "gamma"), ("gamma", "beta")]:
            with call_options(timeout=30):
                assert await alpha.worker(here).hold_at(alpha.worker(there)) == 0
