"""A partition's move: who is served meanwhile, what is left to the successor, and how it stops."""

import asyncio
from dataclasses import dataclass

import pytest

from tests.deploys.test_standby import Clerk, now, open_site
from unknot import Actor, ActorStopped, DurableActor, Recovery, reader, tell

pytestmark = pytest.mark.virtual


@dataclass
class Nothing:
    pass


class Chat(DurableActor[Nothing]):
    async def watch(self, seconds: int):
        for second in range(seconds):
            yield second
            await asyncio.sleep(1)

    @reader
    async def follow(self):
        yield "hello"
        await asyncio.Event().wait()

    async def order(self, seconds: float) -> None:
        self.schedule(self.ref(Clerk, "client/partner").work)("ship", seconds)


def host_chats(domain):
    return domain.host(Chat, "chat")


async def longest_call_until_moved(site):
    longest = 0
    while True:
        began, served_by = now(), await site.call("ping", address="shop/other")
        longest = max(longest, now() - began)
        if served_by == "new":
            return longest
        await asyncio.sleep(0.1)


async def test_an_open_stream_keeps_no_other_customer_waiting():
    async def read():
        return [item async for item in site.client.ref(Chat, "shop/chat/ann").watch(20)]

    async with open_site() as site:
        for process in ("old", "new"):
            await site.start(process, before_spawning=host_chats)
        reading = asyncio.ensure_future(read())
        await asyncio.sleep(1)
        began, leaving = now(), asyncio.ensure_future(site.stop("old"))
        assert await longest_call_until_moved(site) < 0.2
        assert now() - began == pytest.approx(19, abs=0.5)
        assert await asyncio.gather(reading, leaving) == [list(range(20)), None]


async def test_a_readers_stream_is_ended_at_once_and_never_holds_up_a_move():
    ended_at = []

    async def keep_reading():
        while True:
            try:
                async for _ in site.client.ref(Chat, "shop/chat/ann").follow():
                    pass
            except ActorStopped:
                ended_at.append(round(now() - began))

    async with open_site() as site:
        for process in ("old", "new"):
            await site.start(process, before_spawning=host_chats)
        reading, long = asyncio.ensure_future(keep_reading()), site.call("long", 6)
        await asyncio.sleep(1)
        began = now()
        await asyncio.gather(site.stop("old"), long, asyncio.sleep(6))
        assert (ended_at, site.serving, reading.done()) == ([0, 5], ["old", "new"], False)
        reading.cancel()


async def test_a_scheduled_call_is_open_until_half_of_shutdown_and_then_left_to_the_successor():
    async with open_site() as site:
        await site.client.spawn(lambda: Clerk("partner", site.log), "partner")
        for process in ("old", "new"):
            await site.start(process, before_spawning=host_chats, shutdown=20)
        await site.client.ref(Chat, "shop/chat/ann").order(300)
        await asyncio.sleep(1)
        began, leaving = now(), asyncio.ensure_future(site.stop("old"))
        assert await longest_call_until_moved(site) < 0.2
        assert now() - began == pytest.approx(10, abs=0.5)
        await asyncio.gather(leaving, asyncio.sleep(0.1))
        (call,) = [row async for page in site.store.scan(["pending"]) for row in page]
        # Both counts are of the successor's attempt, which is on its way.
        assert (call.attempts, call.crashes, call.failures, call.error) == (1, 1, 0, "")
        assert site.log.count(("ship", "partner")) == 2


async def test_scheduled_calls_go_out_while_the_partition_is_moving():
    async with open_site() as site:
        await site.client.spawn(lambda: Clerk("partner", site.log), "partner")
        for process in ("old", "new"):
            await site.start(process, before_spawning=host_chats)
        long = site.call("long", 10)
        await asyncio.sleep(1)
        leaving = asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(1)
        await site.client.ref(Chat, "shop/chat/ann").order(0)
        await asyncio.sleep(0.1)
        assert ("ship", "partner") in site.log
        await asyncio.gather(long, leaving)


async def test_a_long_tell_that_is_queued_keeps_no_other_customer_waiting():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        for job in ("first", "second"):
            await tell(site.client.ref(Clerk, "shop/clerk").work, job, 5)
        leaving = asyncio.ensure_future(site.stop("old"))
        assert await longest_call_until_moved(site) < 0.2
        await leaving
        assert ("second", "old") in site.log


async def test_no_new_turn_starts_from_half_of_shutdown():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        long = site.call("long", 50)
        await asyncio.sleep(1)
        leaving = asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(29)
        assert await site.call("before", address="shop/other") == "old"
        await asyncio.sleep(2)
        after = [site.call(job, address="shop/other") for job in "abc"]
        assert await asyncio.gather(long, *after, leaving) == ["old", "new", "new", "new", None]
        assert [job for job, _ in site.jobs()[2:]] == list("abc")


async def test_a_turn_that_begins_during_a_move_has_the_whole_of_shutdown_and_no_more():
    async with open_site() as site:
        await site.start("old")
        await site.start("new")
        endless = site.call("endless", 1000)
        await asyncio.sleep(1)
        began, leaving = now(), asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(25)
        assert await site.call("late", 55, address="shop/other") == "old"
        with pytest.raises(ActorStopped):
            await endless
        await leaving
        assert now() - began == pytest.approx(25 + 60, abs=0.5)


async def test_a_key_that_is_activated_during_a_move_has_its_timers():
    class Ticking(Actor):
        async def on_start(self):
            self.ticks = 0
            self.every(1, self._tick)

        async def _tick(self):
            self.ticks += 1

        async def count(self) -> int:
            return self.ticks

    async with open_site() as site:
        await site.start("old", before_spawning=lambda domain: domain.host(Ticking, "clock"))
        await site.start("new")
        long, clock = site.call("long", 10), site.client.ref(Ticking, "shop/clock/a")
        await asyncio.sleep(1)
        leaving = asyncio.ensure_future(site.stop("old"))
        await asyncio.sleep(1)
        assert await clock.count() == 0
        await asyncio.sleep(2.5)
        assert await clock.count() == 2
        await asyncio.gather(long, leaving)


@pytest.mark.parametrize("mode", ["ticketed", "coordinated"])
async def test_a_knot_through_a_held_call_is_found_and_fails_no_call(mode):
    async with open_site() as site:
        for process, name in (("old", "shop"), ("new", "shop"), ("bank", "bank")):
            await site.start(process, name, recovery=Recovery(mode))
        ours = site.call("ours", 36, "bank/clerk")
        theirs = site.call("theirs", 35, "shop/other", address="bank/clerk")
        await asyncio.sleep(1)
        began = now()
        assert await asyncio.gather(ours, theirs, site.stop("old")) == ["old", "bank", None]
        assert now() - began < 36.5
        assert ("theirs, second part", "old") in site.log


async def test_actors_stop_side_by_side_after_their_parents_and_keys_before_services():
    stops = []

    class Slow(Actor):
        async def open(self) -> None:
            pass

        async def on_stop(self):
            stops.append((self.address, round(now() - began)))
            await asyncio.sleep(1)

    class Parent(Slow):
        async def on_start(self):
            for name in ("son", "daughter"):
                await self.domain.spawn(Slow, name, parent=self)

    async def fill(domain):
        await domain.host(Slow, "key")
        await domain.spawn(Parent, "parent")
        await domain.spawn(Slow, "service")

    async with open_site() as site:
        await site.start("old", before_spawning=fill)
        await site.start("new")
        for key in range(20):
            await site.client.ref(Slow, f"shop/key/{key}").open()
        began = now()
        await site.stop("old")
        assert now() - began < 3.1
    later = {"shop/parent": 1, "shop/service": 1, "shop/son": 2, "shop/daughter": 2}
    assert dict(stops) == {f"shop/key/{key}": 0 for key in range(20)} | later
