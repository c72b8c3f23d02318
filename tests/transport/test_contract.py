"""What every transport must do. Each domain has a federation of its own, as in a process."""

import asyncio
import random
import uuid
from contextlib import AsyncExitStack

import pytest

from tests.nats_server import NatsServer
from tests.transport.app import App, Worker, eventually
from unknot import (
    SLA,
    ActorNotFound,
    ActorStopped,
    ArrivalBound,
    CallDenied,
    DeadlineExceeded,
    DomainUnreachable,
    Evictable,
    Federation,
    HopLimitExceeded,
    InvalidCall,
    Recovery,
    RemoteError,
    SLALoadAssumptionUncertifiable,
    call_options,
    contract,
    delegate,
    published_envelope,
    residual_capacity,
    stop,
    tell,
)
from unknot.transport.inprocess import InProcessTransport
from unknot.transport.nats import NatsTransport


@pytest.fixture(scope="module")
def shared_server():
    with NatsServer() as server:
        yield server


@pytest.fixture(params=["in-process", "nats"])
def transport(request):
    if request.param == "in-process":
        return InProcessTransport()
    url = request.getfixturevalue("shared_server").url
    return NatsTransport(url, prefix=f"test.{uuid.uuid4().hex}")


class Apps(AsyncExitStack):
    """On leaving, it checks that nothing was refused and that no wait, pin or task is left."""

    def __init__(self, transport, **settings):
        super().__init__()
        self._settings = {"transport": transport, **settings}
        self._apps = []
        self._tasks_before = asyncio.all_tasks()

    async def start(self, name, allow=None):
        federation = await self.enter_async_context(Federation(**self._settings))
        self._apps.append(await App.start(federation, name, allow))
        return self._apps[-1]

    async def pair(self):
        return await self.start("alpha"), await self.start("beta")

    async def __aexit__(self, kind, error, traceback):
        try:
            for app in self._apps if error is None else ():
                await eventually(app.is_at_rest)
                assert app.federation.snapshot().counters.messages_refused == 0
        finally:
            await super().__aexit__(kind, error, traceback)
        assert error or asyncio.all_tasks() <= self._tasks_before


async def test_calls_and_tells_run_once_each_in_the_order_sent(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        worker = alpha.worker("beta")
        assert await asyncio.gather(*map(worker.run, range(500))) == list(range(500))
        for number in range(500, 520):
            assert await tell(worker.run, number) is None
        await alpha.until("beta", runs=list(range(520)))


async def test_a_slow_actor_holds_up_the_senders_of_tells(transport):
    async with Apps(transport) as apps:
        alpha, beta = await apps.pair()
        await beta.domain.spawn(lambda: Worker(beta.journal), "slow", mailbox=2)
        taken = []

        async def keep_telling():
            for number in range(10):
                await tell(alpha.worker("beta", "slow").hold, number)
                taken.append(number)

        telling = asyncio.create_task(keep_telling())
        await eventually(lambda: "no room" in [w.state for w in beta.federation.snapshot().waits])
        assert taken == [0, 1, 2]
        beta.journal.gate.set()
        await telling
        await alpha.until("beta", runs=list(range(10)))


async def test_a_stream_arrives_whole_and_its_writer_waits_for_its_reader(transport):
    async with Apps(transport) as apps:
        alpha, beta = await apps.pair()
        items = []
        async for item in alpha.worker("beta").count(100):
            items.append(item)
            await alpha.worker("beta").run(0)
            assert beta.journal.streamed <= len(items) + 17
        assert items == list(range(100))


async def test_leaving_a_stream_or_cancelling_a_call_cancels_the_turn(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        async for _ in alpha.worker("beta").count(10**9):
            break
        await alpha.until("beta", cancelled=1)
        call = asyncio.ensure_future(alpha.worker("beta").hold_at(alpha.worker("alpha")))
        await alpha.until("alpha", holding=1)
        call.cancel()
        await alpha.until("alpha", holding=0, cancelled=1)


async def test_a_deadline_and_a_hop_limit_travel_down_the_chain(transport):
    async with Apps(transport) as apps:
        alpha, beta = await apps.pair()
        with call_options(max_hops=1), pytest.raises(HopLimitExceeded):
            await alpha.worker("beta").hold_at(alpha.worker("alpha"))
        with call_options(timeout=0.05), pytest.raises(DeadlineExceeded):
            await alpha.worker("beta").hold_at(alpha.worker("alpha"))
        await eventually(beta.is_at_rest)
        await alpha.until("alpha", holding=0)
        assert alpha.journal.cancelled == len(alpha.journal.runs)


async def test_a_ref_is_a_value_that_calls_as_the_domain_that_holds_it(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        gamma = await apps.start("gamma", allow=["beta"])
        gamma.journal.gate.set()
        introduced = await alpha.worker("beta").introduce("gamma/worker")
        assert await alpha.worker("beta").hold_at(introduced) == 0
        with pytest.raises(CallDenied, match="does not take calls from alpha") as denied:
            await introduced.run(1)
        assert (denied.value.started, gamma.journal.runs) == (False, [0])


async def test_errors_keep_their_meaning(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        worker = alpha.worker("beta")
        with pytest.raises(KeyError, match="lost"):
            await worker.fail(built_in=True)
        with pytest.raises(RemoteError, match="raised Private: mine"):
            await worker.fail(built_in=False)
        with pytest.raises(InvalidCall, match="int"):
            await worker.run("one")
        with pytest.raises(ActorNotFound):
            await alpha.worker("beta", "nobody").run(1)
        await stop(worker)
        with pytest.raises(ActorStopped):
            await worker.run(1)


async def test_16_mib_goes_both_ways_and_more_is_refused(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        largest = random.Random(0).randbytes(16 * 2**20 - 5)
        arrived = await alpha.worker("beta").echo(largest) == largest
        assert arrived
        with pytest.raises(InvalidCall, match="16 MiB"):
            await alpha.worker("beta").echo(largest + b"!")


@pytest.mark.parametrize("mode", ["ticketed", "coordinated"])
async def test_one_call_gives_way_in_a_knot_across_three_domains(transport, mode):
    async with Apps(transport, recovery=Recovery(mode)) as apps:
        members = [await apps.start(name) for name in ("alpha", "beta", "gamma")]
        outcomes = await asyncio.gather(*await members[0].tie_knot("alpha", "beta", "gamma"))
        assert sorted(outcomes) == ["answered", "answered", "gave way"]
        assert sum(app.journal.events["deadlock.broken"] for app in members) == 1


async def test_a_delegation_is_accepted_joined_by_key_refused_and_countered(transport):
    async with Apps(transport) as apps:
        alpha, beta = await apps.pair()
        executor = alpha.worker("beta", "executor")
        once = delegate(executor.run, SLA(deadline=60), key="order-7")
        assert (await once(7), await once(7), beta.journal.runs) == (7, 7, [7])

        await asyncio.gather(*(executor.nap(0.01) for _ in range(20)))
        hopeless = SLA(deadline=0.001)
        with pytest.raises(SLALoadAssumptionUncertifiable) as refusal:
            await delegate(executor.nap, hopeless)(0.0)
        assert refusal.value.started is False
        assert [type(counter) for counter in refusal.value.counters] == [Evictable]
        roomy = SLA(deadline=60, latency_p99=0.001)
        await delegate(executor.nap, roomy, accept=lambda each: isinstance(each, Evictable))(0.0)
        assert beta.journal.events["delegation.accepted"] == 2
        assert (await published_envelope(executor)).slots == 2


async def test_a_contract_reserves_capacity_until_its_block_ends(transport):
    async with Apps(transport) as apps:
        alpha, _ = await apps.pair()
        executor = alpha.worker("beta", "executor")
        await asyncio.gather(*(executor.nap(0.001) for _ in range(20)))
        async with contract(executor.nap, SLA(deadline=60), ArrivalBound(1, 2)) as nap:
            await nap(0.0)
            assert (await residual_capacity(executor)).contracted > 0
        assert (await residual_capacity(executor)).contracted == 0


async def test_shutdown_finishes_accepted_work_and_frees_the_name(transport):
    async with Apps(transport) as apps:
        alpha = await apps.start("alpha")
        async with Federation(transport=transport) as federation:
            beta = await App.start(federation, "beta")
            call = asyncio.ensure_future(alpha.worker("beta").hold(7))
            await alpha.until("beta", holding=1)
            asyncio.get_running_loop().call_later(0.02, beta.journal.gate.set)
        assert await call == 7
        await apps.start("beta")
        assert await alpha.worker("beta").run(8) == 8


async def test_shutdown_cuts_short_what_does_not_finish_on_both_sides(transport):
    async with Apps(transport) as apps:
        alpha = await apps.start("alpha")
        async with Federation(transport=transport, shutdown=0) as federation:
            await App.start(federation, "beta")
            call = asyncio.ensure_future(alpha.worker("beta").hold_at(alpha.worker("alpha")))
            await alpha.until("alpha", holding=1)
        with pytest.raises(ActorStopped) as stopped:
            await call
        assert stopped.value.started is True
        await alpha.until("alpha", holding=0, cancelled=1)


async def test_a_live_name_cannot_be_taken_and_its_holder_is_undisturbed(transport):
    async with Apps(transport) as apps:
        alpha, beta = await apps.pair()
        call = asyncio.ensure_future(alpha.worker("beta").hold(7))
        await alpha.until("beta", holding=1)
        with pytest.raises(ValueError, match="a domain named 'beta' is already running"):
            await apps.start("beta")
        beta.journal.gate.set()
        assert await call == 7


async def test_a_call_to_a_domain_that_nobody_runs_is_known_not_to_have_started(transport, request):
    if isinstance(transport, NatsTransport):
        transport = NatsTransport(request.getfixturevalue("shared_server").url, dead_after=0.1)
    expected = DomainUnreachable if isinstance(transport, NatsTransport) else ActorNotFound
    async with Federation(transport=transport) as federation:
        alpha = await federation.domain("alpha")
        with pytest.raises(expected, match=r"check its name|no domain named") as error:
            await alpha.ref(Worker, "nowhere/worker").run(1)
        assert error.value.started is False
