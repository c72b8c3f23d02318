"""`calling_out` and `called_back`, in virtual time. The outside party is a task with no context."""

import asyncio
import contextvars
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from tests.world import passes
from unknot import (
    Actor,
    ActorStopped,
    BudgetExceeded,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    DurableActor,
    Federation,
    HopLimitExceeded,
    Recovery,
    call_options,
    current_call,
    spend,
    tell,
)
from unknot.bridges import called_back, calling_out, tools
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults, Partition
from unknot.testing.network import SimulatedNetwork

pytestmark = pytest.mark.virtual


class Buyer(Actor):
    """`work` runs what a test has set."""

    def __init__(self):
        self.job = None
        self.log = []

    async def work(self):
        return await self.job()

    async def describe(self) -> dict:
        call = current_call()
        return {name: getattr(call, name) for name in ("caller", "chain_id", "hops", "remaining")}

    async def baggage(self) -> dict[str, str]:
        return dict(current_call().baggage)

    async def headers(self) -> dict[str, str]:
        async with calling_out("next") as headers:
            return headers

    async def note_hops(self) -> None:
        self.log.append(current_call().hops)

    async def pay(self, amount: int) -> None:
        await spend(amount)

    async def count(self) -> AsyncIterator[int]:
        yield current_call().hops

    async def hold(self, seconds: float = 100) -> None:
        self.log.append("held")
        try:
            await asyncio.sleep(seconds)
            self.log.append("done")
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise


def outside(headers, call):
    """A request that reaches an endpoint of ours, which makes the call."""

    async def endpoint():
        with called_back(headers):
            return await call()

    return asyncio.create_task(endpoint(), context=contextvars.Context())


async def outcome(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error


def now():
    return asyncio.get_running_loop().time()


class App:
    """`buyer` and `clerk` are refs as an endpoint holds them. `run` makes a turn of the buyer."""

    async def run(self, job):
        self.actor.job = job
        return await self.owner.work()

    async def round_trip(self, call, **settings):
        async def job():
            async with calling_out("supplier", **settings) as headers:
                return await outcome(asyncio.shield(outside(headers, call)))

        results = []
        await self.run(lambda: keep(results, job()))
        return results[0]

    def seen(self, kind):
        return [event for event in self.events if event.kind == kind]


async def keep(results, awaitable):
    results.append(await awaitable)


@asynccontextmanager
async def open_app(layout, *, faults=None, seed=0, allow=None, clerks=2000, **spawning):
    app, settings = App(), {}
    if layout == "nodes":
        network = SimulatedNetwork(faults or Faults(delay=(0.001, 0.002)), random.Random(seed))
        settings["transport"] = network
    app.events, app.actor, app.clerk_actor = [], Buyer(), Buyer()
    async with Federation(**settings) as first, Federation(**settings) as second:
        other = second if layout == "nodes" else first
        app.federation = first
        for federation in {first, other}:
            federation.subscribe(app.events.append)
        shop = await first.domain("shop", allow=allow)
        office = shop if layout == "one domain" else await other.domain("office")
        web = shop if layout == "one domain" else await other.domain("web", allow=())
        app.owner = await shop.spawn(lambda: app.actor, "buyer", **spawning)
        clerk = await office.spawn(lambda: app.clerk_actor, "clerk", concurrency=clerks)
        app.buyer, app.clerk = web.ref(Buyer, "shop/buyer"), web.ref(Buyer, clerk.address)
        yield app
        await asyncio.sleep(60)
        assert first.snapshot().waits == other.snapshot().waits == []
        assert not app.seen("message.refused")


everywhere = pytest.mark.parametrize("layout", ["one domain", "domains", "nodes"])


@everywhere
async def test_a_call_back_joins_the_chain_as_the_endpoints_domain(layout):
    async with open_app(layout) as app:

        async def job():
            async with calling_out("supplier") as headers:
                await asyncio.sleep(1)
                tokens_alone = {"baggage": headers["baggage"].split(",")[0]}
                return current_call().chain_id, await outside(tokens_alone, app.clerk.describe)

        with call_options(timeout=10):
            chain_id, back = await app.run(job)
        assert back == {
            "caller": "shop" if layout == "one domain" else "web",
            "chain_id": chain_id,
            "hops": 3,
            "remaining": pytest.approx(9, abs=0.05),
        }


@everywhere
async def test_streams_tells_and_parallel_calls_join_too(layout):
    async with open_app(layout) as app:

        async def calls():
            first, second = await asyncio.gather(app.clerk.describe(), app.clerk.describe())
            return [first["hops"], second["hops"], *[hops async for hops in app.clerk.count()]]

        async def told():
            await tell(app.clerk.note_hops)
            await asyncio.sleep(0.1)
            return app.clerk_actor.log

        async def stream():
            return [hops async for hops in app.clerk.count()]

        async def afresh():
            with call_options(new_chain=True):
                return (await app.clerk.describe())["hops"]

        assert await app.round_trip(calls) == [3, 3, 3]
        assert await app.round_trip(told) == [3]
        assert await app.round_trip(stream) == [3]
        assert await app.round_trip(afresh) == 1


@everywhere
@pytest.mark.parametrize("grace", [0, 0.3, 20])
async def test_a_knot_is_broken_after_grace_by_failing_the_call_back(layout, grace):
    async with open_app(layout) as app:
        began = now()
        error = await app.round_trip(app.buyer.describe, grace=grace)
        assert grace <= now() - began < grace + 0.2
        assert (type(error), error.started, error.retryable) == (DeadlockError, False, False)
        assert error.cycle == ("shop/buyer", "(outside)/supplier")
        (broken,) = app.seen("deadlock.broken")
        assert "(outside)/supplier" in str(broken)


@everywhere
async def test_a_party_that_does_not_wait_for_its_call_back_is_in_no_knot(layout):
    async with open_app(layout) as app:
        later = []

        async def job():
            async with calling_out("supplier", grace=1) as headers:
                later.append(outside(headers, app.buyer.describe))
                await asyncio.sleep(0.9)
            await asyncio.sleep(30)

        await app.run(job)
        assert (await later[0])["hops"] == 3
        assert not app.seen("deadlock.broken")


@everywhere
async def test_a_knot_further_down_the_call_back_is_broken(layout):
    async with open_app(layout) as app:
        app.clerk_actor.job = lambda: app.buyer.describe()
        error = await app.round_trip(app.clerk.work)
        assert (type(error), len(error.cycle)) == (DeadlockError, 3)


@everywhere
async def test_a_knot_through_a_stream_that_calls_back_is_broken(layout):
    async with open_app(layout) as app:
        error = await app.round_trip(lambda: anext(app.buyer.count()))
        assert (type(error), error.started) == (DeadlockError, False)


@pytest.mark.parametrize("layout", ["domains", "nodes"])
async def test_a_call_back_has_the_priority_of_its_chain(layout):
    """The buyer's call-back is for the clerk, who is waiting for the buyer."""
    async with open_app(layout, clerks=1) as app:

        async def clerk_job():
            await asyncio.sleep(0.1)
            return await app.buyer.describe()

        app.clerk_actor.job = clerk_job
        for priority, victim in [(-1, "call-back"), (1, "clerk")]:
            clerk = asyncio.create_task(outcome(app.clerk.work()))
            await asyncio.sleep(0.05)
            with call_options(priority=priority):
                results = {"call-back": await app.round_trip(app.clerk.describe)}
            results["clerk"] = await clerk
            assert [name for name in results if isinstance(results[name], DeadlockError)] == [
                victim
            ]


@everywhere
async def test_a_reentrant_actor_takes_its_call_back_and_a_loop_ends(layout):
    async with open_app(layout, reentrant=True) as app:
        assert (await app.round_trip(app.buyer.describe))["hops"] == 3
        turns = []

        async def job():
            turns.append(current_call().hops)
            async with calling_out("supplier") as headers:
                await outside({"baggage": headers["baggage"].split(",")[0]}, app.buyer.work)

        for limit, expected in [(1, [1]), (2, [1]), (3, [1, 3]), (6, [1, 3, 5])]:
            turns.clear()
            with call_options(max_hops=limit), pytest.raises(HopLimitExceeded) as caught:
                await app.run(job)
            assert turns == expected
        assert "(outside)/supplier" in str(caught.value)


@everywhere
async def test_the_budget_and_baggage_apply_and_do_not_leave(layout):
    async with open_app(layout) as app:

        async def calls():
            await app.clerk.pay(60)
            return await app.clerk.baggage(), type(await outcome(app.clerk.pay(60)))

        with call_options(budget=100, baggage={"customer": "ann"}):
            assert await app.round_trip(calls) == ({"customer": "ann"}, BudgetExceeded)
            sent = (await app.owner.headers())["baggage"]
        assert [member.partition("=")[0] for member in sent.split(",")] == [
            "unknot.tokens",
            "unknot.hops",
        ]


@everywhere
@pytest.mark.parametrize("ending", ["cancel", "error", "deadline", "return"])
async def test_a_call_back_is_cancelled_unless_the_block_ends_well(layout, ending):
    async with open_app(layout) as app:
        backs = []

        async def job():
            with call_options(timeout=1 if ending == "deadline" else None):
                async with calling_out("supplier") as headers:
                    backs.append(outside(headers, lambda: app.clerk.hold(5)))
                    await asyncio.sleep(2)
                    if ending == "error":
                        raise KeyError

        turn = asyncio.create_task(outcome(app.run(job)))
        await asyncio.sleep(0.5)
        if ending == "cancel":
            turn.cancel()
        result = await outcome(backs[0])
        await asyncio.sleep(0.1)
        assert app.clerk_actor.log == ["held", "done" if ending == "return" else "cancelled"]
        expected = {"return": type(None), "deadline": DeadlineExceeded}.get(ending, CallDenied)
        assert type(result) is expected
        assert result is None or result.started is not False
        if ending == "deadline":
            assert type(await turn) is DeadlineExceeded
        await asyncio.wait([turn])


@everywhere
async def test_a_retry_after_the_chain_is_given_up_does_not_run_afresh(layout):
    async with open_app(layout) as app:
        backs = []

        async def stubborn():
            await outcome(app.clerk.hold())
            await app.clerk.hold()

        async def job():
            async with calling_out("supplier") as headers:
                backs.append(outside(headers, stubborn))
                await asyncio.sleep(1)
                raise KeyError

        await outcome(app.run(job))
        error = await outcome(backs[0])
        await asyncio.sleep(0.1)
        assert (type(error), app.clerk_actor.log) == (CallDenied, ["held", "cancelled"])


@everywhere
async def test_an_endpoint_that_is_cancelled_leaves_nothing(layout):
    async with open_app(layout) as app:

        async def job():
            async with calling_out("supplier") as headers:
                for delay in (0, 0.0005, 0.002, 0.1):
                    back = outside(headers, app.buyer.describe)
                    await passes(2)
                    await asyncio.sleep(delay)
                    back.cancel()
                await asyncio.sleep(5)

        await app.run(job)
        assert not app.seen("deadlock.broken")


@everywhere
async def test_a_dead_or_altered_token_starts_a_new_chain(layout):
    async with open_app(layout) as app:
        dead = await app.owner.headers()
        assert dead != await app.owner.headers()
        assert "shop" not in dead["baggage"]
        assert (await outside(dead, app.clerk.describe))["hops"] == 1

        async def job():
            async with calling_out("supplier") as headers:
                token = headers["baggage"].split(",")[0]
                altered = [
                    token[:at] + "AB"[token[at] == "A"] + token[at + 1 :] for at in (14, 20, 45)
                ]
                calls = [outside({"baggage": each}, app.clerk.describe) for each in altered]
                return [each["hops"] for each in await asyncio.gather(*calls)]

        assert await app.run(job) == [1, 1, 1]


@pytest.mark.parametrize("layout", ["domains", "nodes"])
async def test_a_token_gives_no_rights(layout):
    async with open_app(layout, allow=[]) as app:
        assert type(await app.round_trip(app.buyer.describe)) is CallDenied
        assert (await app.round_trip(app.clerk.describe))["hops"] == 3


@everywhere
async def test_call_backs_at_once_are_bounded(layout):
    async with open_app(layout) as app:

        async def job():
            async with calling_out("supplier") as headers:
                calls = [outside(headers, lambda: app.clerk.hold(1)) for _ in range(1026)]
                refused = [str(each) for each in await asyncio.gather(*map(outcome, calls)) if each]
                await asyncio.sleep(0.1)
                return refused, (await outside(headers, app.clerk.describe))["hops"]

        refused, hops = await app.run(job)
        assert (len(refused), "1,024" in refused[0], hops) == (2, True, 3)


async def test_hints_only_tighten():
    async with open_app("domains") as app:

        async def onward(hints):
            with call_options(timeout=10, max_hops=20), called_back({"Baggage": hints}):
                return (await app.clerk.headers())["baggage"].partition(",")[2]

        own = "unknot.timeout=10.000,unknot.hops=19"
        assert await onward("unknot.timeout=99,unknot.hops=99") == own
        for junk in ("-1", "nan", "1e9", "", "9" * 5000, "%ff", "٣"):
            assert await onward(f"unknot.timeout={junk},unknot.hops={junk},unknot.tokens=;") == own
        hints = "a=b, unknot.timeout = 2.5;p, unknot.hops=9,unknot.hops=5"
        assert await onward(hints) == "unknot.timeout=2.500,unknot.hops=4"
        assert type(await outcome(onward("unknot.hops=0"))) is HopLimitExceeded
        assert type(await outcome(onward("unknot.timeout=0"))) is DeadlineExceeded
        with called_back([(b"baggage", b"unknot.hops=1000")]):
            assert (await app.clerk.headers())["baggage"].endswith("hops=127")


@everywhere
async def test_others_tokens_are_passed_on_newest_first_within_a_limit(layout):
    async with open_app(layout) as app:
        theirs = [f"2{number:030}" for number in range(50)]
        sent = await outside({"baggage": f"unknot.tokens={'.'.join(theirs)}"}, app.clerk.headers)
        assert sent["baggage"].split(",")[0].split(".")[2:] == theirs[:7]


async def test_an_endpoint_with_no_actor_passes_everything_on():
    token = "2" * 30
    with called_back({"baggage": f"unknot.tokens={token},unknot.timeout=5,unknot.hops=3"}):
        await asyncio.sleep(1)
        async with calling_out("next") as headers:
            assert headers == {
                "baggage": f"unknot.tokens={token},unknot.timeout=4.000,unknot.hops=2"
            }
    async with calling_out("next") as headers:
        assert headers == {}


@everywhere
async def test_two_apps_each_keep_their_chain(layout):
    """They have the same names for their domains, and still know only their own tokens."""
    async with open_app(layout, reentrant=True) as one, open_app(layout, reentrant=True) as other:
        turns = []

        def calling(peer):
            async def job():
                turns.append((current_call().chain_id, current_call().hops))
                async with calling_out("peer") as headers:
                    await outside(headers, peer.buyer.work)

            return job

        other.actor.job = calling(one)
        with call_options(max_hops=6), pytest.raises(HopLimitExceeded):
            await one.run(calling(other))
        assert [hops for _, hops in turns] == [1, 1, 3, 3, 5, 5]
        assert (
            len({chain for chain, _ in turns[::2]}) == len({chain for chain, _ in turns[1::2]}) == 1
        )


@everywhere
async def test_a_party_that_drops_the_token_is_named_and_can_be_aborted(layout):
    async with open_app(layout) as app:

        async def job():
            async with calling_out("supplier"):
                await asyncio.shield(outside({}, app.buyer.describe))

        turn = asyncio.create_task(outcome(app.run(job)))
        await asyncio.sleep(35)
        assert [each.outside for each in app.seen("turn.stalled")] == [("(outside)/supplier",)]
        (wait,) = [each for each in app.federation.snapshot().waits if each.state == "outside"]
        assert wait.callee == "(outside)/supplier"
        assert await app.federation.abort(wait.call_id)
        assert type(await turn) is DeadlockError


@pytest.mark.parametrize("seed", range(12))
async def test_the_knot_is_broken_on_a_bad_network(seed):
    faults = Faults(delay=(0.001, 0.05), loss=0.1, duplicate=0.1)
    async with open_app("nodes", faults=faults, seed=seed) as app:
        assert type(await app.round_trip(app.buyer.describe)) is DeadlockError


async def test_a_token_that_cannot_be_checked_starts_a_new_chain_with_its_hints():
    faults = Faults(partitions=[Partition(["shop"], 0, 30)])
    async with open_app("nodes", faults=faults) as app:
        with call_options(timeout=20):
            back = await app.round_trip(app.clerk.describe)
        assert (back["hops"], 15 < back["remaining"] < 20) == (1, True)


async def test_a_call_back_is_cancelled_when_the_domain_that_waits_is_lost():
    faults = Faults(partitions=[Partition(["shop"], 1, 50)])
    async with open_app("nodes", faults=faults) as app:
        error = await app.round_trip(app.clerk.hold)
        await asyncio.sleep(0.1)
        assert (error.started, app.clerk_actor.log) == (None, ["held", "cancelled"])


async def test_wrong_arguments_are_refused_at_once():
    for party, grace in [("", 1), ("a\nb", 1), ("a" * 201, 1), ("a", -1)]:
        with pytest.raises(ValueError, match=r"party|grace"):
            calling_out(party, grace=grace)
    with pytest.raises(TypeError, match="takes a request's headers"):
        called_back("baggage: a=b")


async def test_another_apps_domain_is_waited_for_only_once():
    """Over NATS a domain that does not exist is silent, like this one."""
    faults = Faults(partitions=[Partition(["shop"], 0, 30)])
    async with open_app("nodes", faults=faults) as app:
        theirs, waits = await app.owner.headers(), []
        for _ in range(3):
            began = now()
            await outside(theirs, app.clerk.describe)
            waits.append(now() - began)
        assert waits == [Recovery().timeout, 0, 0]
        await asyncio.sleep(60)
        await outside(theirs, app.clerk.describe)
        await asyncio.sleep(1)
        assert (await app.round_trip(app.clerk.describe))["hops"] == 3


async def test_a_knot_is_broken_though_the_call_back_did_not_wait_for_its_chain():
    faults = Faults(partitions=[Partition(["shop"], 0, 30)])
    async with open_app("nodes", faults=faults) as app:
        await outside(await app.owner.headers(), app.clerk.describe)  # shop seems another app's
        await asyncio.sleep(60)
        with call_options(timeout=20):
            error = await app.round_trip(app.buyer.describe)
        assert (type(error), error.started) == (DeadlockError, False)


@dataclass
class Tally:
    total: int = 0


class Ledger(DurableActor[Tally]):
    async def add(self, amount: int) -> int:
        self.state.total += amount
        return self.state.total

    async def settle(self, fail: bool) -> int:
        self.state.total += 1
        async with calling_out("bank") as headers:
            await outside(headers, lambda: self.ref(Ledger, self.address).add(10))
        if fail:
            raise KeyError
        return self.state.total


async def test_a_call_back_into_a_durable_actor_is_part_of_its_transaction():
    async with Federation(store=SimulatedStore()) as federation:
        shop = await federation.domain("shop")
        await shop.host(Ledger, "open", reentrant=True)
        await shop.host(Ledger, "closed")
        reentrant, plain = (shop.ref(Ledger, f"shop/{kind}/ann") for kind in ("open", "closed"))
        assert await reentrant.settle(False) == 11
        assert type(await outcome(reentrant.settle(True))) is KeyError
        assert type(await outcome(plain.settle(False))) is DeadlockError
        assert [await reentrant.add(0), await plain.add(0)] == [11, 0]


async def test_a_shutdown_lets_a_call_back_finish_its_chain():
    async def job():
        async with calling_out("supplier") as headers:
            await asyncio.sleep(1)
            stranger = await outcome(outside({}, ref.describe))
            return type(stranger), (await outside(headers, ref.describe))["hops"]

    buyer = Buyer()
    buyer.job = job
    async with Federation() as federation:
        ref = await (await federation.domain("shop")).spawn(lambda: buyer, "buyer", reentrant=True)
        turn = asyncio.create_task(ref.work())
        await passes()
    assert await turn == (ActorStopped, 3)


async def test_a_model_is_told_that_the_budget_is_spent():
    async with open_app("domains") as app:
        (pay,) = tools(app.clerk, only=["pay"])
        with call_options(budget=10):
            assert (await pay(11)).startswith("BudgetExceeded: the budget for this task")
