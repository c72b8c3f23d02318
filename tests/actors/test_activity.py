"""What a snapshot says of actors and of long turns, and what an operator can end."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import msgspec
import pytest

from unknot import Actor, DeadlockError, DurableActor, Federation, Recovery, RWLock, tell
from unknot.events import OperatorAborted, OperatorDrained, TurnStalled
from unknot.testing import simulate
from unknot.transport.inprocess import InProcessTransport

pytestmark = pytest.mark.virtual


async def fetch(secret):
    await asyncio.Event().wait()


@asynccontextmanager
async def connection(secret):
    await fetch(secret)
    yield


AWAITS_AT = f"{__file__}:{inspect.getsourcelines(fetch)[1] + 1} in fetch"


class Worker(Actor):
    async def work(self, seconds: float = 0) -> None:
        await asyncio.sleep(seconds)

    async def ask(self, peer: str, seconds: float = 0) -> None:
        await asyncio.sleep(0.01)
        await self.ref(Worker, peer).work(seconds)

    async def hang(self, secret: str) -> None:
        await fetch(secret)

    async def hang_in_a_task(self, secret: str) -> None:
        await asyncio.create_task(fetch(secret))

    async def hang_in_a_block(self, secret: str) -> None:
        async with asyncio.timeout(1e6), connection(secret):
            pass

    async def hang_in_a_stream(self, secret: str):
        await asyncio.gather(fetch(secret))
        yield 1

    async def hang_in_a_gather(self, secret: str) -> None:
        await asyncio.gather(self.work(), asyncio.gather(self.work(1e6), self.hang(secret)))

    async def hang_in_wait_for(self, secret: str) -> None:
        await asyncio.wait_for(asyncio.wait([asyncio.create_task(fetch(secret))]), 1e6)

    async def hang_in_a_group(self, secret: str) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(fetch(secret))

    async def hang_in_anyios_group(self, secret: str) -> None:
        async def run() -> None:
            async with anyio.create_task_group() as group:
                group.start_soon(fetch, secret)

        await asyncio.create_task(run())

    async def hang_beside_a_heartbeat(self, secret: str) -> None:
        async with anyio.create_task_group() as one, asyncio.TaskGroup() as other:
            one.start_soon(self.work, 1e6)
            other.create_task(self.work(1e6))
            await fetch(secret)

    async def hold(self, lock: object) -> None:
        async with lock.write():
            await fetch("")


@asynccontextmanager
async def app(**settings):
    async with Federation(shutdown=0, **settings) as federation:
        events = []
        federation.subscribe(events.append)
        yield federation, await federation.domain("a"), events


async def test_each_actor_has_its_rate_slots_queue_and_oldest_turn():
    async with app() as (federation, domain, _):
        pool = await domain.spawn(Worker, "pool", concurrency=3, mailbox=500)
        steady = await domain.spawn(Worker, "steady")
        for number in range(1000):
            await domain.spawn(Worker, f"idle{number}")
        await asyncio.sleep(100)
        began = asyncio.get_running_loop().time()
        for _ in range(503):
            await tell(pool.work, 3600)
        for _ in range(60):
            await steady.work(0.1)
            actors = federation.snapshot().actors
        backed_up, busy, *idle = actors
        assert msgspec.structs.astuple(backed_up) == ("a/pool", 0, 3, 3, 500, began)
        assert msgspec.structs.astuple(busy) == ("a/steady", 10, 0, 1, 0, None)
        assert len(idle) == 50


async def test_a_hosted_kind_has_totals_that_outlast_its_actors():
    async with app() as (federation, domain, _):
        await domain.host(Worker, "chat", idle=0.01)
        for key in range(40):
            await domain.ref(Worker, f"a/chat/{key}").work(0.1)
        for key in ("ann", "bob", "bob", "bob"):
            await tell(domain.ref(Worker, f"a/chat/{key}").work, 60)
        await asyncio.sleep(1)
        snapshot = federation.snapshot()
        (kind,) = snapshot.kinds
        assert (kind.address, kind.active, kind.running, kind.queued) == ("a/chat", 2, 2, 2)
        assert kind.turns_per_second == pytest.approx(40 / 5)
        assert [actor.address for actor in snapshot.actors] == ["a/chat/bob"]


@dataclass
class Nothing:
    pass


class Reminder(DurableActor[Nothing]):
    async def begin(self) -> None:
        self.schedule(self.fail, after=1e6)()
        self.schedule(self.fail)()

    async def fail(self) -> None:
        raise ValueError


def test_a_hosted_kind_has_its_pending_and_dead_scheduled_calls():
    async def scenario(federation):
        domain = await federation.domain("a")
        await domain.host(Reminder, "chat")
        for key in "xyz":
            await domain.ref(Reminder, f"a/chat/{key}").begin()
        await asyncio.sleep(3600)
        return federation.snapshot()

    snapshot = simulate(scenario)
    assert [(each.pending, each.dead) for each in snapshot.kinds + snapshot.stores] == [(3, 3)] * 2


@pytest.mark.parametrize("method", [name for name in vars(Worker) if name.startswith("hang")])
async def test_a_stalled_turn_has_the_line_at_which_it_awaits_and_no_value(method):
    async with app() as (federation, domain, events):
        worker, other = await domain.spawn(Worker, "worker"), await domain.spawn(Worker, "other")
        call = getattr(worker, method)("s3cret")
        hanging = asyncio.ensure_future(anext(call) if "stream" in method else call)
        await asyncio.sleep(0.001)
        await tell(worker.work)
        await tell(other.ask, "a/worker")
        await asyncio.sleep(600)
        snapshot = federation.snapshot()
        turn, bystander = snapshot.stuck
        (event,) = (each for each in events if isinstance(each, TurnStalled))
        for told in (turn, event):
            assert (told.address, told.method, told.queued) == ("a/worker", method, 2)
            assert (told.call_id, told.awaits_at) == (turn.call_id, AWAITS_AT)
            assert told.stack[0].endswith(f"in Worker.{method}")
        assert turn.behind == ("work from a", "work from a/other")
        assert bystander.waits_for == ("a/worker.work",)
        assert b"s3cret" not in msgspec.json.encode([snapshot, events])
        assert await federation.abort(turn.call_id)
        with pytest.raises(DeadlockError):
            await hanging
        await asyncio.sleep(1)
        assert federation.snapshot().stuck == []


@pytest.mark.parametrize("mode", ["ticketed", "off"])
async def test_a_tell_with_nothing_behind_it_is_slow_then_stuck_and_can_be_aborted(mode):
    async with app(recovery=Recovery(mode)) as (federation, domain, events):
        worker = await domain.spawn(Worker, "worker")
        await tell(worker.hang, "")
        await asyncio.sleep(60)
        assert (federation.snapshot().stuck, len(federation.snapshot().slow)) == ([], 1)
        await asyncio.sleep(61)
        (turn,) = federation.snapshot().stuck
        assert [await federation.abort(turn.call_id) for _ in range(2)] == [True, False]
        await worker.work()
        (event,) = (each for each in events if isinstance(each, OperatorAborted))
        assert (event.call_id, event.call) == (turn.call_id, "a/worker.hang")


async def test_the_turns_of_a_knot_are_not_also_stuck_and_a_drain_is_an_event():
    async with app(recovery=Recovery("detect")) as (federation, domain, events):
        x, y = await domain.spawn(Worker, "x"), await domain.spawn(Worker, "y")
        await tell(x.ask, "a/y")
        await tell(y.ask, "a/x")
        await asyncio.sleep(600)
        assert (federation.snapshot().stuck, len(federation.snapshot().recoveries)) == ([], 1)
        await federation.drain()
        assert [each.calls for each in events if isinstance(each, OperatorDrained)] == [4]


async def test_of_many_stuck_turns_those_that_hold_up_calls_are_kept():
    async with app() as (federation, domain, _):
        for number in range(30):
            await tell((worker := await domain.spawn(Worker, f"w{number}")).hang, "")
        await tell(worker.work)
        await asyncio.sleep(600)
        snapshot = federation.snapshot()
        assert (snapshot.stuck[0].address, len(snapshot.stuck)) == ("a/w29", 20)
        assert snapshot.stuck_omitted == 10


async def test_the_cause_comes_before_the_turns_that_wait_behind_it():
    async with app() as (federation, domain, _):
        lock, cause = RWLock(), await domain.spawn(Worker, "cause")
        await tell(cause.hold, lock)
        pool = await domain.spawn(Worker, "pool", concurrency=30)
        for _ in range(100):
            await tell(pool.hold, lock)
        await asyncio.sleep(130)
        first, *others = federation.snapshot().stuck
        assert (first.address, first.waits_for) == ("a/cause", ())
        assert {(turn.address, turn.waits_for) for turn in others} == {("a/pool", ("a lock",))}


async def test_a_method_that_always_takes_minutes_is_stuck_only_when_it_takes_far_longer():
    async with app() as (federation, domain, _):
        worker = await domain.spawn(Worker, "worker")
        await worker.work(200)
        await tell(worker.work, 1e6)
        await asyncio.sleep(590)
        assert (federation.snapshot().stuck, len(federation.snapshot().slow)) == ([], 1)
        await asyncio.sleep(20)
        assert len(federation.snapshot().stuck) == 1


async def test_a_stall_in_another_federation_shows_as_the_turn_that_called_it():
    transport = InProcessTransport()
    async with (
        app(transport=transport) as (federation, domain, events),
        Federation(transport=transport, shutdown=0) as other,
    ):
        await (await other.domain("b")).spawn(Worker, "far")
        near = await domain.spawn(Worker, "near")
        await tell(near.ask, "b/far", 1e6)
        await tell(near.work)
        await asyncio.sleep(60)
        assert [each.address for each in events if isinstance(each, TurnStalled)] == ["b/far"]
        (turn,) = federation.snapshot().stuck
        assert (turn.address, turn.waits_for) == ("a/near", ("b/far.work",))
