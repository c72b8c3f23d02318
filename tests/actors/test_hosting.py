"""Actors on demand: activation, passivation, and the bound on how many are active."""

import asyncio
import contextvars
import random

import pytest

from tests.world import passes
from unknot import (
    Actor,
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlockError,
    Restart,
    call_options,
    stop,
    tell,
)

pytestmark = pytest.mark.virtual


class Room(Actor):
    """Hooks take a second. `log` has what happened, as `(key, what)`."""

    def __init__(self, log, scripts):
        self.log, self.scripts = log, scripts
        self.key = self.address.split("/", 2)[2]

    async def on_start(self):
        await self.run("start", 1)

    async def on_stop(self):
        await self.run("stop", 1)

    async def run(self, what: str, seconds: float = 0) -> str:
        self.log.append((self.key, what))
        await asyncio.sleep(seconds)
        if what in self.scripts:
            await self.scripts[what](self)
        return self.key

    async def count(self):
        for number in range(100):
            yield number


class Hotel:
    def __init__(self, world):
        self.world, self.log, self.scripts = world, [], {}

    async def open(self, **settings):
        domain = await self.world.domain_of("room")
        await domain.host(lambda: Room(self.log, self.scripts), "room", **settings)
        return self

    def __getitem__(self, key):
        return self.world.client.ref(Room, f"{self.world.address('room')}/{key}")

    def story(self, key="a"):
        return [what for who, what in self.log if who == key]

    def active(self):
        return self.world.federation.snapshot().counters.actors


async def test_calls_that_arrive_together_activate_once_and_run_in_order(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open()
        await asyncio.gather(*(hotel["a"].run(str(number)) for number in range(5)))
        assert hotel.story() == ["start", *"01234"]
    assert hotel.story()[-1] == "stop"


@pytest.mark.parametrize(
    "key",
    [
        "ann smith",
        "a/b/c",
        "/",
        'O\'Neil "x"',
        "мир 世界",
        "علی\u200cرضا",
        "山田\u3000花子",
        "k" * 200,
    ],
)
async def test_a_key_is_any_printable_text(open_world, key):
    async with open_world() as world:
        assert await (await Hotel(world).open())[key].run("x") == key


async def test_bad_keys_kinds_and_settings_are_named(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open()
        domain = await world.domain_of("room")
        for key in ("", "line\nbreak", "k" * 201):
            with pytest.raises(ValueError, match="cannot be a key"):
                hotel[key]
        for cause, kind, settings in [
            ("already hosted", "room", {}),
            ("cannot name a kind", "a/b", {}),
            ("idle", "x", {"idle": 0}),
            ("max_active", "x", {"max_active": 0}),
            ("concurrency", "x", {"concurrency": 0}),
            ("colour", "x", {"colour": "red"}),
        ]:
            with pytest.raises((TypeError, ValueError), match=cause):
                await domain.host(Room, kind, **settings)
        with pytest.raises(ActorNotFound, match="host"):
            await world.client.ref(Room, f"{domain.name}/suite/a").run("x")


async def test_an_idle_actor_is_passivated_though_it_ticks(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open(idle=10)

        async def start(actor):
            actor.every(4, lambda: actor.run("tick"))

        hotel.scripts["start"] = start
        await hotel["a"].run("x")
        await asyncio.sleep(9.5)
        assert hotel.active() == 1
        await asyncio.sleep(100)
        assert (hotel.story(), hotel.active()) == (["start", "x", "tick", "tick", "stop"], 0)


@pytest.mark.parametrize("work", ["turn", "stream", "background"])
async def test_work_keeps_it_awake_and_idleness_counts_from_its_end(open_world, work):
    async with open_world() as world:
        hotel = await Hotel(world).open(idle=10)

        async def begin(actor):
            actor.start_soon(asyncio.sleep, 50)

        hotel.scripts["begin"] = begin
        if work == "turn":
            await hotel["a"].run("x", 50)
        elif work == "stream":
            async for number in hotel["a"].count():
                await asyncio.sleep(50 if number == 0 else 0)
        else:
            await hotel["a"].run("begin")
            await asyncio.sleep(50)
        await asyncio.sleep(9)
        assert "stop" not in hotel.story()
        await asyncio.sleep(3)
        assert hotel.active() == 0


async def test_stop_finishes_what_came_before_and_later_calls_activate_anew(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open()
        await stop(hotel["a"])
        assert hotel.log == []
        await hotel["a"].run("first")
        await tell(hotel["a"].run, "running", 1)
        await tell(hotel["a"].run, "queued")
        stopping = asyncio.create_task(stop(hotel["a"]))
        await passes()
        await asyncio.gather(hotel["a"].run("later"), hotel["a"].run("last"), stopping)
        before = ["start", "first", "running", "queued", "stop"]
        assert hotel.story() == [*before, "start", "later", "last"]


async def test_the_longest_idle_makes_room_and_leaves_before_the_newcomer_starts(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open(max_active=2)
        for key in "abac":
            await hotel[key].run("x")
        assert hotel.log[-3:] == [("b", "stop"), ("c", "start"), ("c", "x")]
        assert asyncio.get_running_loop().time() == 4
        busy = asyncio.gather(hotel["a"].run("x", 5), hotel["c"].run("x", 5))
        await passes()
        with pytest.raises(CallDenied, match="max_active") as refusal:
            await hotel["d"].run("x")
        assert refusal.value.started is False
        await busy
        assert await hotel["d"].run("x") == "d"


@pytest.mark.parametrize("where", ["factory", "on_start"])
async def test_a_failed_activation_fails_its_calls_and_is_tried_again(open_world, where):
    async with open_world() as world:
        broken = True

        class Fragile(Actor):
            def __init__(self):
                if broken and where == "factory":
                    raise OSError("no disk")

            async def on_start(self):
                await asyncio.sleep(1)
                if broken:
                    raise OSError("no disk")

            async def ping(self) -> str:
                return "pong"

        await (await world.domain_of("room")).host(Fragile, "room", mailbox=1)
        ref = world.client.ref(Fragile, f"{world.address('room')}/a")
        for error in await asyncio.gather(*(ref.ping() for _ in range(3)), return_exceptions=True):
            assert (type(error), error.started) == (ActorStopped, False)
            assert "OSError: no disk" in str(error)
        broken = False
        assert await ref.ping() == "pong"
        assert world.seen("call.lost") == []


@pytest.mark.parametrize("hook", ["start", "stop"])
async def test_a_knot_through_activation_or_passivation_is_broken(open_world, hook):
    async with open_world() as world:
        hotel = await Hotel(world).open()
        await hotel["b"].run("x")

        async def call_b(actor):
            if actor.key == "a":
                del hotel.scripts[hook]
                await hotel["b"].run("x")

        hotel.scripts |= {hook: call_b, "call a": lambda _: hotel["a"].run("x")}
        if hook == "stop":
            await hotel["a"].run("x")
            stopping = asyncio.create_task(stop(hotel["a"]))
            await passes()
        with pytest.raises(DeadlockError):
            await hotel["b"].run("call a")
        if hook == "stop":
            await stopping
        assert await hotel["a"].run("x") == "a"


async def test_activation_takes_nothing_from_its_first_caller(open_world):
    variable, seen = contextvars.ContextVar("variable", default="clean"), []

    class Curious(Actor):
        def __init__(self):
            seen.append(variable.get())

        async def on_start(self):
            await asyncio.sleep(5)

        async def ping(self) -> None: ...

    async with open_world() as world:
        await (await world.domain_of("room")).host(Curious, "room")
        ref = world.client.ref(Curious, f"{world.address('room')}/a")
        variable.set("the caller's")
        with call_options(timeout=1):
            hasty = asyncio.create_task(ref.ping())
        await passes()
        await ref.ping()
        assert (isinstance(hasty.exception(), TimeoutError), seen) == (True, ["clean"])


async def test_a_hosted_actor_restarts(open_world):
    async with open_world() as world:
        hotel = await Hotel(world).open(restart=Restart(), idle=10)
        hotel.scripts["fail"] = lambda _: 1 / 0
        await asyncio.gather(hotel["a"].run("fail"), hotel["a"].run("x"), return_exceptions=True)
        await asyncio.sleep(12)
        assert hotel.story() == ["start", "fail", "stop", "start", "x", "stop"]


async def test_at_shutdown_a_hook_can_still_reach_a_hosted_actor(open_world):
    async with (world := open_world()):
        hotel = await Hotel(world).open()

        async def flush(actor):
            if actor.key == "a":
                await hotel["b"].run("saved")

        hotel.scripts["stop"] = flush
        await hotel["a"].run("x")
        await hotel["b"].run("x")
    assert hotel.story("b") == ["start", "x", "stop", "start", "saved", "stop"]


@pytest.mark.parametrize("seed", range(10))
async def test_no_call_fails_or_is_reordered_by_passivation(open_world, seed):
    rng = random.Random(seed)
    async with open_world() as world:
        hotel = await Hotel(world).open(idle=1.5, max_active=3, mailbox=2)
        sent = {key: [] for key in "abcdef"}

        async def client(keys):
            for number in range(25):
                await asyncio.sleep(rng.choice([0, 0.5, 2]) * rng.random())
                key = rng.choice(keys)
                names = [f"{number}.{each}" for each in range(rng.randint(1, 4))]
                sent[key] += names
                calls = [hotel[key].run(name, rng.random() / 4) for name in names]
                if rng.random() < 0.2:
                    calls.insert(rng.randrange(len(calls)), stop(hotel[key]))
                await asyncio.gather(*calls)

        await asyncio.gather(*map(client, ["ab", "cd", "ef"]))
    for key, names in sent.items():
        assert [what for what in hotel.story(key) if what not in ("start", "stop")] == names
    live = set()
    for key, what in hotel.log:
        assert (key in live) == (what != "start")
        live = live - {key} if what == "stop" else live | {key}
        assert len(live) <= 3
    assert live == set()
