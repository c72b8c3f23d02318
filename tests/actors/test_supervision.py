"""What spans an instance's hooks: their task, back-off, children and the order of stops."""

import asyncio
import contextvars
from contextlib import AsyncExitStack

import anyio
import pytest

from tests.world import World, passes
from unknot import Actor, ActorStopped, Federation, Restart, call_options, stop, tell

pytestmark = pytest.mark.virtual

variable = contextvars.ContextVar("variable", default="unset")


def now():
    return asyncio.get_running_loop().time()


class Opener(Actor):
    """It opens a task group when it starts, and closes it when it stops."""

    def __init__(self, log, library, child=None):
        self.log, self.library, self.child = log, library, child

    async def on_start(self):
        self.log.append(("start", variable.get()))
        self.task, self.token = id(asyncio.current_task()), variable.set("open")
        self.stack = AsyncExitStack()
        if self.library == "anyio":
            group = await self.stack.enter_async_context(anyio.create_task_group())
            group.start_soon(self.child or asyncio.sleep, 1)
        else:
            group = await self.stack.enter_async_context(asyncio.TaskGroup())
            group.create_task((self.child or asyncio.sleep)(1))

    async def run(self, fail: bool = False, seconds: float = 0) -> str:
        await asyncio.sleep(seconds)
        if fail:
            raise ValueError("boom")
        return variable.get()

    async def on_stop(self):
        await self.stack.aclose()
        variable.reset(self.token)
        self.log.append(("stop", self.task == id(asyncio.current_task())))


@pytest.mark.parametrize("library", ["anyio", "asyncio"])
@pytest.mark.parametrize("ending", ["stop", "shutdown"])
async def test_both_hooks_of_each_instance_share_a_task_and_context(library, ending):
    log = []
    async with World(across=False) as world:
        ref = await world.spawn(lambda: Opener(log, library), "a", restart=Restart())
        await asyncio.gather(ref.run(fail=True), return_exceptions=True)
        assert await ref.run() == "unset"
        if ending == "stop":
            await stop(ref)
    assert log == [("start", "unset"), ("stop", True)] * 2
    assert world.seen("call.lost") == []


@pytest.mark.parametrize("library", ["anyio", "asyncio"])
@pytest.mark.parametrize("restart", [None, Restart()])
async def test_a_task_group_that_fails_between_the_hooks_ends_the_instance(library, restart):
    log, failures = [], [OSError("the connection dropped")]

    async def child(seconds):
        await asyncio.sleep(seconds)
        if failures:
            raise failures.pop()

    async with World(across=False) as world:
        ref = await world.spawn(lambda: Opener(log, library, child), "a", restart=restart)
        assert await ref.run(seconds=5) == "unset"
        await passes()
        assert [event.error_type for event in world.seen("call.lost")] == ["ExceptionGroup"]
        with pytest.raises(ValueError if restart else ActorStopped):
            await ref.run(fail=True)


async def test_on_stop_runs_after_a_failed_task_group_although_background_work_must_unwind():
    async def child(seconds):
        await asyncio.sleep(seconds)
        raise OSError("the connection dropped")

    class Busy(Opener):
        async def on_start(self):
            await super().on_start()
            self.start_soon(asyncio.sleep, 100)

    async with World(across=False) as world:
        await world.spawn(lambda: Busy([], "anyio", child), "a")
        await asyncio.sleep(2)
        assert [event.error_type for event in world.seen("call.lost")] == ["ExceptionGroup"]


async def test_what_on_start_leaves_running_is_not_bound_by_the_spawners_deadline():
    replies = []

    async with World(across=False) as world:
        peer = await world.spawn(lambda: Member([]), "peer")

        async def child(seconds):
            await asyncio.sleep(seconds)
            replies.append(await peer.run())

        class Spawner(Actor):
            async def spawn(self) -> None:
                await self.domain.spawn(lambda: Opener([], "asyncio", child), "opener")

        with call_options(timeout=0.5):
            await (await world.spawn(Spawner, "spawner")).spawn()
        await asyncio.sleep(2)
        assert replies == [None]


class Repository(Actor):
    def __init__(self, starts, well_at):
        self.starts, self.well_at = starts, well_at

    async def on_start(self):
        self.starts.append(now())
        if len(self.starts) > 1:
            await self.fetch()

    async def fetch(self) -> str:
        if now() < self.well_at:
            raise ConnectionError("the database is away")
        return "row"


@pytest.mark.parametrize(
    ("restart", "well_at", "times", "outcome"),
    [
        (Restart(), 0.2, [0, 0.1, 0.3], "row"),
        (Restart(backoff=0), 0.2, [0, 0, 0], ActorStopped),
        (Restart(limit=6, backoff=1), 15, [0, 1, 3, 7, 12, 17], "row"),
        (Restart(limit=4, within=2, backoff=4), 1000, [0, 4, 9, 14], ActorStopped),
    ],
)
async def test_restarts_after_the_first_back_off(restart, well_at, times, outcome):
    starts = []
    async with World(across=False) as world:
        ref = await world.spawn(lambda: Repository(starts, well_at), "a", restart=restart)
        _, queued = await asyncio.gather(ref.fetch(), ref.fetch(), return_exceptions=True)
        assert starts[1:] == pytest.approx(times)
        assert outcome in (queued, type(queued))


@pytest.mark.parametrize("pause", [0, 1])
@pytest.mark.parametrize("queued", [False, True])
async def test_a_stop_sits_out_a_back_off_only_for_calls_that_wait(pause, queued):
    log = []
    async with World(across=False) as world:
        ref = await world.spawn(lambda: Member(log), "a", restart=Restart(backoff=20))
        for _ in range(2):
            with pytest.raises(ValueError, match="boom"):
                await ref.run(fail=True)
        if queued:
            await tell(ref.run)
        if pause:
            await asyncio.sleep(pause)
        await stop(ref)
        assert (now(), len(log)) == ((20, 3) if queued else (pause, 2))
        assert world.seen("call.lost") == []


async def test_the_back_off_starts_again_after_a_quiet_window():
    starts = []
    async with World(across=False) as world:
        ref = await world.spawn(lambda: Opener(starts, "asyncio"), "a", restart=Restart(within=10))
        for _ in range(6):
            await asyncio.sleep(11)
            began = now()
            await asyncio.gather(ref.run(fail=True), ref.run(), return_exceptions=True)
            assert now() == began


class Member(Actor):
    """`on_start` spawns the members that `plan` names, and `on_stop` says goodbye to each."""

    def __init__(self, log, plan=(), *, as_parent=False):
        self.log, self.plan, self.as_parent, self.members = log, dict(plan), as_parent, []
        self.name = self.address.partition("/")[2]

    async def on_start(self):
        for name in self.plan:
            await self.add(name)

    async def add(self, name: str) -> None:
        def make():
            return Member(self.log, self.plan.get(name, ()), as_parent=self.as_parent)

        parent = self if self.as_parent else None
        self.members.append(await self.domain.spawn(make, name, parent=parent))

    async def run(self, fail: bool = False) -> None:
        if fail:
            raise ValueError("boom")

    async def on_stop(self):
        for member in self.members:
            await member.run()
        self.log.append(self.name)


FAMILY = {"first": {"grandchild": {}}, "second": {}}


@pytest.mark.parametrize("as_parent", [False, True])
async def test_at_shutdown_an_actor_stops_before_those_that_its_on_start_spawned(as_parent):
    log = []
    async with Federation() as federation:
        home = await federation.domain("home")
        await home.spawn(lambda: Member(log), "older")
        await home.spawn(lambda: Member(log, FAMILY, as_parent=as_parent), "root")
        await home.spawn(lambda: Member(log), "newer")
    assert log == ["newer", "root", "second", "first", "grandchild", "older"]


@pytest.mark.parametrize("ending", ["stop", "restart", "shutdown"])
async def test_children_stop_after_their_parents_on_stop(ending):
    log = []
    async with World(across=False) as world:
        root = await world.spawn(
            lambda: Member(log, FAMILY, as_parent=True), "root", restart=Restart()
        )
        await root.add("late")
        if ending == "stop":
            await stop(root)
            assert world.federation.snapshot().counters.actors == 0
        elif ending == "restart":
            await asyncio.gather(root.run(fail=True), root.run(), return_exceptions=True)
            assert world.federation.snapshot().counters.actors == 4
    assert log[:5] == ["root", "late", "second", "first", "grandchild"]
    assert world.seen("call.lost") == []


async def test_at_shutdown_a_parent_is_not_blamed_for_the_time_that_its_children_take(caplog):
    log = []

    class Slow(Actor):
        async def on_stop(self):
            await asyncio.sleep(3)
            log.append(self.address[5:])

    async with Federation(shutdown=5) as federation:
        home = await federation.domain("home")
        await home.spawn(Slow, "older")
        parent = await home.spawn(Slow, "parent")
        for name in "abc":
            await home.spawn(Slow, name, parent=parent)
    assert (log, now(), caplog.messages) == (["parent", "c", "b", "a", "older"], 15, [])


async def test_a_descendant_that_stops_its_ancestor_does_not_wait_for_it():
    log = []

    class Quitter(Actor):
        async def quit(self, ancestor: Member) -> None:
            await stop(ancestor)

    async with World(across=False) as world, asyncio.timeout(1):
        root = await world.spawn(lambda: Member(log), "root")
        child = await world.spawn(lambda: Member(log), "child", parent=root)
        await (await world.spawn(Quitter, "grandchild", parent=child)).quit(root)
        await passes()
        assert (log, world.federation.snapshot().counters.actors) == (["root", "child"], 0)


async def test_the_children_of_a_failed_start_stop_and_a_parent_must_be_at_home():
    log = []

    class Doomed(Member):
        async def on_start(self):
            await super().on_start()
            raise ValueError("boom")

    async with Federation() as federation:
        home, away = await federation.domain("home"), await federation.domain("away")
        with pytest.raises(ValueError, match="boom"):
            await home.spawn(lambda: Doomed(log, {"child": {}}, as_parent=True), "root")
        await passes()
        assert (log, federation.snapshot().counters.actors) == (["child"], 0)
        stranger = await away.spawn(lambda: Member(log), "stranger")
        with pytest.raises(ValueError, match="runs in domain home"):
            await home.spawn(lambda: Member(log), "child", parent=stranger)
        with pytest.raises(TypeError, match="parent=self"):
            await home.spawn(lambda: Member(log), "child", parent="root")
