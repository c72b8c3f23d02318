"""Standby, setup and handover through the public API, over the real links in virtual time."""

import asyncio
import random
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from unittest import mock

import pytest

from tests.deploys.bus import Bus
from unknot import (
    Actor,
    ActorStopped,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    DurableActor,
    Federation,
    Recovery,
    call_options,
    once,
    tell,
)
from unknot.actors.api.support import app_mode, domains_of
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable

pytestmark = pytest.mark.virtual


class Clerk(Actor):
    def __init__(self, process, log):
        self._process, self._log = process, log

    async def work(self, job: str, seconds: float = 0, then: str = "") -> str:
        self._log.append((job, self._process))
        await asyncio.sleep(seconds)
        if then:
            await self.domain.ref(Clerk, then).work(f"{job}, second part")
        return self._process

    async def count(self, upto: int):
        for number in range(upto):
            yield number

    async def on_stop(self):
        self._log.append(("stop", self._process))


@dataclass
class Takings:
    total: int = 0


class Till(DurableActor[Takings]):
    async def add(self, seconds: float) -> int:
        await asyncio.sleep(seconds)
        self.state.total += 1
        return self.state.total


class StallingStore(SimulatedStore):
    """While `flows` is clear it answers nothing and reports nothing, as a frozen server does."""

    def __init__(self):
        super().__init__()
        self.flows = asyncio.Event()
        self.flows.set()

    async def acquire(self, *arguments):
        await self.flows.wait()
        return await super().acquire(*arguments)

    async def leases(self, *arguments):
        await self.flows.wait()
        return await super().leases(*arguments)

    async def renew(self, *arguments):
        if not self.flows.is_set():
            await self.flows.wait()
            await asyncio.sleep(0.5)  # the standby is answered first
        await super().renew(*arguments)


class FreezingStore(SimulatedStore):
    """The holders in `frozen` never get to renew."""

    def __init__(self):
        super().__init__()
        self.holders, self.frozen = set(), set()

    async def renew(self, lease, seconds):
        self.holders.add(lease.holder)
        if seconds and lease.holder in self.frozen:
            await asyncio.Event().wait()
        await super().renew(lease, seconds)


class Site:
    def __init__(self):
        self.bus = Bus(random.Random(0), 0.001, 0)
        self.log, self.tasks, self.serving, self.federations = [], {}, [], {}
        self.domains, self.store = {}, FreezingStore()

    async def start(self, process, names="shop", before_spawning=None, **settings):
        settings = {"store": self.store, "shutdown": 60} | settings

        async def setup(domain):
            if before_spawning is not None:
                await before_spawning(domain)
            for actor in ("clerk", "other"):
                await domain.spawn(lambda: Clerk(process, self.log), actor)
            if settings["store"]:
                await domain.spawn(Till, "till")

        async def run():
            transport = self.bus.transport(process, 4.0)
            async with Federation(transport=transport, **settings) as federation:
                self.federations[process] = federation
                for name in names.split():
                    self.domains[process] = await federation.domain(
                        name, standby=bool(settings["store"]), setup=setup
                    )
                self.serving.append(process)
                await asyncio.Event().wait()

        self.tasks[process] = asyncio.ensure_future(run())
        await asyncio.sleep(1.5)

    async def stop(self, process):
        self.tasks[process].cancel()
        await asyncio.wait([self.tasks[process]])

    def freeze(self, process):
        """It must be the only process that holds leases."""
        self.bus.freeze(process)
        self.store.frozen |= self.store.holders

    def call(self, *arguments, address="shop/clerk"):
        return asyncio.ensure_future(self.client.ref(Clerk, address).work(*arguments))

    def jobs(self):
        return [entry for entry in self.log if entry[0] != "stop"]


@asynccontextmanager
async def open_site(**settings):
    site = Site()
    with site.bus.in_place_of_nats():
        async with Federation(
            transport=site.bus.transport("client", 4.0), **settings
        ) as federation:
            site.client = await federation.domain("client")
            try:
                yield site
            finally:
                for process in site.tasks:
                    await site.stop(process)


def now():
    return asyncio.get_running_loop().time()


async def test_started_work_finishes_and_the_rest_goes_to_the_successor_in_order():
    async with open_site() as site:
        await site.start("old")
        await site.start("new", before_spawning=lambda _: asyncio.sleep(9))
        calls = [site.call("long", 10), site.call("queued")]
        stream = asyncio.ensure_future(anext(site.client.ref(Clerk, "shop/clerk").count(1)))
        await asyncio.sleep(1)
        leaving = asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(1)
        calls.append(site.call("late"))
        assert await asyncio.gather(*calls, stream, leaving) == ["old", "new", "new", 0, None]
        assert site.jobs() == [("long", "old"), ("queued", "new"), ("late", "new")]


async def test_a_call_that_is_handed_back_keeps_its_deadline_and_can_be_cancelled():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        long, cancelled = site.call("long", 3), site.call("cancelled")
        with call_options(timeout=5):
            timed, began = site.call("timed", 60), now()
        await asyncio.sleep(1)
        leaving = asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(1)
        cancelled.cancel()
        with pytest.raises(DeadlineExceeded):
            await timed
        assert now() - began == pytest.approx(5, abs=0.05)
        await asyncio.gather(long, leaving)
        assert site.jobs() == [("long", "old"), ("timed", "new")]


async def test_a_tell_that_was_taken_runs_at_the_owner_after_what_was_ahead_of_it():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        calls = [site.call("long", 3), site.call("ahead")]
        await asyncio.sleep(0.1)
        await tell(site.client.ref(Clerk, "shop/clerk").work, "told")
        calls.append(site.call("behind"))
        await asyncio.sleep(0.1)
        await asyncio.gather(site.stop("old"), *calls)
        assert site.jobs()[1:] == [("ahead", "old"), ("told", "old"), ("behind", "new")]


@pytest.mark.parametrize("mode", ["ticketed", "off"])
async def test_a_held_call_runs_if_the_leaving_owner_waits_for_it_through_another_chain(mode):
    async with open_site() as site:
        for process, name in (("old", "shop"), ("new", "shop"), ("bank", "bank")):
            await site.start(process, name, recovery=Recovery(mode))
        ours = site.call("ours", 2, "bank/clerk")
        theirs = site.call("theirs", 1, "shop/other", address="bank/clerk")
        await asyncio.sleep(0.5)
        began = now()
        assert await asyncio.gather(ours, theirs, site.stop("old")) == ["old", "bank", None]
        assert now() - began < 2
        assert ("theirs, second part", "old") in site.log


async def test_with_no_standby_callers_hear_at_once_and_accepted_work_finishes():
    async with open_site() as site:
        await site.start("old")
        accepted = [site.call("long", 3), site.call("queued")]
        await asyncio.sleep(0.1)
        leaving = asyncio.ensure_future(site.stop("old"))
        for error, seconds in ((ActorStopped, 0.1), (DomainUnreachable, 5)):
            await asyncio.sleep(seconds)
            began = now()
            with pytest.raises(error) as refused:
                await site.call("refused")
            assert (refused.value.started, now() - began < 0.05) == (False, True)
        assert await asyncio.gather(*accepted, leaving) == ["old", "old", None]
        await site.start("next")
        assert await site.call("again") == "next"


async def test_a_standby_that_has_gone_is_not_handed_anything():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        await site.stop("new")
        accepted = [site.call("long", 3), site.call("queued")]
        await asyncio.sleep(0.1)
        assert await asyncio.gather(*accepted, site.stop("old")) == ["old", "old", None]


async def test_one_of_several_standbys_wins_each_time():
    store = SimulatedStore()
    async with open_site() as site:
        await asyncio.gather(*(site.start(f"p{number}", store=store) for number in range(4)))
        await asyncio.sleep(5)
        assert len(site.serving) == 1
        await site.stop(site.serving[0])
        await asyncio.sleep(10)
        assert len(site.serving) == 2
        site.bus.cut(site.serving[1])
        began = now()
        assert await site.call("waits for the standby") == site.serving[2]
        assert now() - began < 4 + 2
        site.bus.heal(site.serving[1])
        with pytest.raises(ValueError, match="another process"):
            await site.tasks[site.serving[1]]
        await asyncio.sleep(10)
        assert len(site.serving) == 3


async def test_an_outage_of_the_server_itself_causes_no_takeover():
    store = SimulatedStore()
    async with open_site() as site:
        await site.start("old", store=store)
        await site.start("new", store=store)
        for seconds in (3.5, 30):
            site.bus.cut("old")
            site.bus.cut("new")
            await asyncio.sleep(seconds)
            site.bus.heal("new")
            await asyncio.sleep(0.5)
            site.bus.heal("old")
            await asyncio.sleep(10)
        assert (site.serving, await site.call("job")) == (["old"], "old")


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("dead_after", [0.5, 4, 60])
async def test_an_app_of_many_domains_is_taken_over_in_time_from_a_frozen_host(dead_after, served):
    async def start(federation):
        with app_mode(federation, "standby") if served else nullcontext():
            for number in range(8):
                await federation.domain(f"part-{number}", standby=not served)

    bus, store = Bus(random.Random(0), 0.001, 0), FreezingStore()
    with bus.in_place_of_nats():
        async with (
            Federation(transport=bus.transport("old", dead_after), store=store) as old,
            Federation(transport=bus.transport("new", dead_after), store=store) as new,
        ):
            await start(old)
            taking = asyncio.ensure_future(start(new))
            await asyncio.sleep(1.23 * dead_after)
            bus.freeze("old")
            store.frozen |= store.holders
            began = now()
            await taking
            assert min(dead_after, 2) <= now() - began < dead_after + 2


async def test_calls_to_an_apps_later_domain_wait_through_a_slow_setup_of_its_first():
    store = SimulatedStore()
    async with open_site() as site:
        await site.start("old", "shop bank", store=store)
        for process in ("new", "spare"):
            await site.start(process, "shop bank", lambda _: asyncio.sleep(7), store=store)
        calls = [site.call(job, 1, address="bank/clerk") for job in ("started", "queued")]
        await asyncio.sleep(0.5)
        await site.stop("old")
        began = now()
        assert await asyncio.gather(*calls) == ["old", site.serving[1]]
        assert now() - began == pytest.approx(7 + 7 + 1, abs=0.3)


async def test_a_call_with_a_key_outlives_the_loss_of_an_apps_later_domain():
    store = SimulatedStore()
    async with open_site() as site:
        await site.start("old", "shop bank", store=store)
        await site.start("new", "shop bank", lambda _: asyncio.sleep(7), store=store)
        adding = asyncio.ensure_future(once(site.client.ref(Till, "bank/till").add, key="a")(9))
        await asyncio.sleep(0.1)
        site.bus.cut("old")
        assert await adding == 1


async def test_callers_stop_waiting_for_a_domain_that_the_successor_does_not_start():
    async with open_site() as site:
        await site.start("old", "shop bank")
        await site.start("new", "shop")
        await site.stop("old")
        await asyncio.sleep(21)
        began = now()
        with pytest.raises(DomainUnreachable):
            await site.call("job", address="bank/clerk")
        assert now() - began < 5
        await site.stop("new")
        assert {wire.domain for wire in site.bus.wires} == {"client"}


async def test_a_call_with_a_key_is_resent_though_its_caller_never_heard_the_standby():
    """An owner that has lost only its store answers to the last, so nobody greets the standby."""
    store = SimulatedStore()
    async with open_site() as site:
        await site.start("old", store=store)
        await site.start("new", store=store)

        async def keep_busy():
            while True:
                with suppress(DomainUnreachable):
                    await site.call("busy", 0.1)

        busy = asyncio.ensure_future(keep_busy())
        await asyncio.sleep(5)
        adding = asyncio.ensure_future(once(site.client.ref(Till, "shop/till").add, key="a")(9))
        with mock.patch.object(store, "renew", side_effect=StoreUnavailable("it is cut off")):
            await asyncio.wait([site.tasks["old"]])
        busy.cancel()
        assert (await adding, site.serving) == (1, ["old", "new"])


async def test_a_store_that_stalls_for_everyone_causes_no_takeover():
    store = StallingStore()
    async with open_site() as site:
        await site.start("old", store=store)
        await site.start("new", store=store)
        for seconds in (2.9, 10):
            store.flows.clear()
            await asyncio.sleep(seconds)
            store.flows.set()
            await asyncio.sleep(10)
        assert site.serving == ["old"]


async def test_a_setup_that_fails_at_once_passes_the_calls_on_too():
    configs = ["missing"]

    async def fail_once(domain):
        if configs:
            raise KeyError(configs.pop())

    async with open_site() as site:
        await site.start("old")
        for process in ("one", "two"):
            await site.start(process, before_spawning=fail_once)
        calls = [site.call("started", 1), site.call("queued")]
        await asyncio.sleep(0.5)
        await site.stop("old")
        assert await asyncio.gather(*calls) == site.serving
        (bad,) = {"one", "two"} - set(site.serving)
        assert isinstance(site.tasks[bad].exception(), KeyError)


async def test_a_standby_with_no_store_is_refused_with_the_remedy():
    async with Federation() as federation:
        with pytest.raises(ValueError, match=r"needs a store.*Federation\(store="):
            await federation.domain("shop", standby=True)


async def test_owners_that_leave_together_do_not_wait_for_each_others_outside_calls():
    """A web server's call holds no slot, but its process does not leave until it is answered."""
    async with open_site() as site:
        for process in ("shop", "bank", "new-shop", "new-bank"):
            await site.start(process, process.removeprefix("new-"))
        calls = [site.call("long", 1, address=f"{name}/clerk") for name in ("shop", "bank")]
        await asyncio.sleep(0.1)
        for caller, callee in (("shop", "bank"), ("bank", "shop")):
            clerk = site.domains[caller].ref(Clerk, f"{callee}/clerk")
            calls.append(asyncio.ensure_future(clerk.work("outside")))
        await asyncio.sleep(0.1)
        began = now()
        await asyncio.gather(*calls, site.stop("shop"), site.stop("bank"))
        assert now() - began < 2


async def test_a_queued_call_between_the_owners_own_domains_is_run():
    async with open_site() as site:
        await site.start("old", "shop bank")
        await site.start("new", "shop bank")
        clerk = site.domains["old"].ref(Clerk, "shop/clerk")
        calls = [asyncio.ensure_future(clerk.work(job, 1)) for job in ("started", "queued")]
        await asyncio.sleep(0.5)
        assert await asyncio.gather(*calls, site.stop("old")) == ["old", "old", None]


async def test_an_app_that_starts_its_domains_together_is_not_split_between_standbys():
    async def start(federation, delay, gap):
        async def one(number):
            await asyncio.sleep(delay + number * gap)
            await federation.domain(f"part-{number}")

        with app_mode(federation, "standby"):
            await asyncio.gather(*map(one, range(6)))

    bus, store = Bus(random.Random(0), 0.001, 0), FreezingStore()
    with bus.in_place_of_nats():
        async with (
            Federation(transport=bus.transport("one", 4.0), store=store) as one,
            Federation(transport=bus.transport("two", 4.0), store=store) as two,
        ):
            starts = [
                asyncio.ensure_future(each) for each in (start(one, 0, 2), start(two, 1, 0.1))
            ]
            await asyncio.sleep(30)
            held = sorted(len(domains_of(each)) for each in (one, two))
            for each in starts:
                each.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
    assert held == [0, 6]


@pytest.mark.parametrize("owners", [lambda: None, SimulatedStore])
async def test_a_standby_waits_for_an_owner_that_has_no_store_or_another(owners):
    async with open_site() as site:
        await site.start("old", store=owners())
        await site.start("new", store=SimulatedStore())
        await asyncio.sleep(10)
        assert await site.call("before") == "old"
        await site.stop("old")
        assert await site.call("after") == "new"


async def test_a_setup_that_fails_stops_its_actors_and_passes_the_calls_on():
    async with open_site() as site:

        async def fail(domain):
            await domain.spawn(lambda: Clerk("bad", site.log), "early")
            await asyncio.sleep(5)
            raise KeyError("config")

        await site.start("bad", before_spawning=fail)
        call = site.call("job")
        await site.start("good")
        assert await call == "good"
        assert site.log == [("stop", "bad"), ("job", "good")]
        assert isinstance(site.tasks["bad"].exception(), KeyError)


async def test_a_setup_that_waits_for_a_call_to_its_own_domain_gets_a_deadlock_error():
    async with open_site() as site:
        await site.start("bank", "bank")

        async def register(domain):
            await domain.ref(Clerk, "bank/clerk").work("register", 0, "shop/clerk")

        await site.start("shop", before_spawning=register)
        with pytest.raises(DeadlockError, match="until its `setup` returns"):
            await site.tasks["shop"]


async def test_two_setups_that_wait_for_each_other_get_a_deadlock_error():
    errors = []

    def greet(peer):
        async def setup(domain):
            try:
                await domain.ref(Clerk, f"{peer}/clerk").work("hello")
            except DeadlockError as error:
                errors.append(error)

        return setup

    async with open_site() as site:
        await site.start("shop", "shop", greet("bank"))
        await site.start("bank", "bank", greet("shop"))
        await asyncio.sleep(3)
        assert (sorted(site.serving), len(errors)) == (["bank", "shop"], 1)


async def test_setup_holds_calls_without_a_standby_or_a_network_too():
    async with Federation() as federation:
        client, calls = await federation.domain("client"), []

        async def setup(domain):
            calls.append(asyncio.ensure_future(client.ref(Clerk, "shop/clerk").work("early")))
            await asyncio.sleep(10)
            await domain.spawn(lambda: Clerk("here", []), "clerk")

        async def fail(domain):
            raise KeyError

        with pytest.raises(KeyError):
            await federation.domain("shop", setup=fail)
        with pytest.raises(TypeError, match="setup"):
            await federation.domain("shop", setup="app:setup")
        await federation.domain("shop", setup=setup)
        assert await calls[0] == "here"


async def test_with_a_store_and_no_network_the_lease_alone_decides():
    store, kinds = SimulatedStore(), []
    async with Federation(store=store) as second:
        second.subscribe(lambda event: kinds.append(event.kind))
        async with Federation(store=store) as first:
            await first.domain("shop")
            waiting = asyncio.ensure_future(second.domain("shop", standby=True))
            await asyncio.sleep(20)
            assert (waiting.done(), kinds) == (False, ["domain.standby"])
        assert (await asyncio.wait_for(waiting, 0.2)).name == "shop"


async def test_leaving_the_federation_ends_a_wait_for_a_name():
    async with open_site() as site:
        await site.start("old")
        transport = site.bus.transport("new", 4.0)
        async with Federation(transport=transport, store=site.store) as federation:
            waiting = asyncio.ensure_future(federation.domain("shop", standby=True))
            await asyncio.sleep(1)
        with pytest.raises(RuntimeError, match="was left"):
            await waiting


@pytest.mark.parametrize("fate", ["leaves", "is lost"])
async def test_another_process_takes_over_the_default_coordinator(fate):
    coordinated = Recovery("coordinated")
    async with open_site() as site:
        for name in ("first", "shop", "bank"):
            await site.start(name, name, recovery=coordinated)
        if fate == "leaves":
            await site.stop("first")
        else:
            site.bus.cut("first")
        await asyncio.sleep(6)
        knot = [
            site.call("a", 1, "bank/clerk"),
            site.call("b", 1, "shop/clerk", address="bank/clerk"),
        ]
        outcomes = await asyncio.wait_for(asyncio.gather(*knot, return_exceptions=True), 3)
        assert sorted(type(each).__name__ for each in outcomes) == ["DeadlockError", "str"]
        site.bus.heal("first")
        await asyncio.sleep(6)
        hosts = ["coordinator" in domains_of(each) for each in site.federations.values()]
        assert sum(hosts[fate == "leaves" :]) == 1
