import asyncio
import inspect

import pytest

from tests.actors.cast import Cast, outcomes
from unknot import (
    Actor,
    DeadlineExceeded,
    DeadlockError,
    InvalidCall,
    call_options,
    retrying,
)

pytestmark = pytest.mark.virtual


class Flaky(Actor):
    def __init__(self, errors, starts):
        self.errors, self.starts = iter(errors), starts

    async def work(self, value: int, *, seconds: float = 1.0) -> int:
        """Doubles it."""
        self.starts.append(asyncio.get_running_loop().time())
        await asyncio.sleep(seconds)
        if (error := next(self.errors, None)) is not None:
            raise error
        return 2 * value

    async def items(self):
        yield 1


async def flaky(world, errors, **settings):
    starts = []
    await world.spawn(lambda: Flaky(errors, starts), "flaky", **settings)
    return world.ref(Flaky, "flaky"), starts


LOST = DeadlockError("lost")


@pytest.mark.parametrize("error", [LOST, ExceptionGroup("tasks", [LOST, LOST])], ids=repr)
async def test_it_calls_again_until_there_is_an_answer(open_world, error):
    async with open_world() as world:
        ref, starts = await flaky(world, [error] * 3)
        work = retrying(ref.work)
        assert (await work(21, seconds=0.5), len(starts)) == (42, 4)
        assert (work.__name__, work.__doc__) == ("work", "Doubles it.")
        assert inspect.iscoroutinefunction(work)


@pytest.mark.parametrize(
    "error",
    [DeadlockError(retryable=False), ValueError(), ExceptionGroup("tasks", [LOST, ValueError()])],
    ids=repr,
)
async def test_other_errors_are_raised_at_once(open_world, error):
    async with open_world() as world:
        ref, starts = await flaky(world, [error])
        with pytest.raises(type(error)):
            await retrying(ref.work)(1)
        assert len(starts) == 1


@pytest.mark.parametrize(("settings", "calls"), [({}, 20), ({"attempts": 1}, 1)])
async def test_the_last_error_is_raised_when_the_attempts_are_used_up(open_world, settings, calls):
    async with open_world() as world:
        ref, starts = await flaky(world, [LOST] * 30)
        with pytest.raises(DeadlockError):
            await retrying(ref.work, **settings)(1)
        assert len(starts) == calls


async def test_a_timeout_covers_all_the_attempts_and_the_waits_between_them(open_world):
    async with open_world() as world:
        ref, starts = await flaky(world, [LOST] * 100, concurrency=10)
        with call_options(timeout=3.5):
            errors = await outcomes(*(retrying(ref.work)(1) for _ in range(10)))
        assert [type(error) for error in errors] == [DeadlineExceeded] * 10
        assert asyncio.get_running_loop().time() - starts[0] == pytest.approx(3.5)
        assert 10 < len(starts) < 20  # few of the retries were let in at once


async def test_cancelled_retries_give_their_places_back(open_world):
    async with open_world() as world:
        ref, starts = await flaky(world, [LOST] * 11, concurrency=10)
        jobs = outcomes(*(retrying(ref.work)(1) for _ in range(10)))
        await asyncio.sleep(1.5)
        jobs.cancel()
        await asyncio.wait([jobs])
        assert await retrying(ref.work)(2) == 4
        assert starts[-1] - starts[-2] == pytest.approx(1.0)
        assert isinstance(jobs.exception(), asyncio.CancelledError)


async def test_a_turn_that_is_in_the_knot_gets_the_error_at_once(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b, lambda other: retrying(other.run)("ping"))
        results = await outcomes(a.run("to_b"), b.run("to_a"))
        assert (results[0], type(results[1])) == ("ping", DeadlockError)
        assert len(world.seen("deadlock.broken")) == 1


async def test_a_turn_outside_the_knot_retries(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b, front = await cast.spawn("a", "b", "front")

        async def then_call(other):
            await asyncio.sleep(1)
            return await other.run("ping")

        cast.scripts.update(to_b=lambda me: then_call(b), to_a=lambda me: then_call(a))
        cast.scripts["job"] = lambda me: retrying(b.run)("to_a")
        assert await outcomes(a.run("to_b"), front.run("job")) == ["ping", "ping"]
        assert cast.ran.count(("b", "to_a")) == 2


async def test_a_retry_keeps_its_age(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b)

        @cast.script
        async def old(me):
            if cast.ran.count(("a", "old")) == 1:
                await asyncio.sleep(2)
                raise LOST
            return await cast.scripts["to_b"](me)

        job = asyncio.ensure_future(retrying(a.run)("old"))
        await asyncio.sleep(1)
        results = await outcomes(job, b.run("to_a"))
        assert (results[0], type(results[1])) == ("ping", DeadlockError)


async def test_a_retry_that_waits_for_a_place_cannot_block_those_in_flight_for_good(open_world):
    async with open_world() as world:
        cast = Cast(world)
        one, two = await cast.spawn("one", "two")
        (pool,) = await cast.spawn("pool", concurrency=9)

        async def work(name):
            if cast.ran.count(("pool", name)) <= 4:
                await asyncio.sleep(1)
                raise LOST
            return await two.run("ping") if name == "for one" else "done"

        cast.scripts.update({"for one": lambda me: work("for one")})
        cast.scripts.update({"for two": lambda me: work("for two")})
        cast.scripts["job"] = lambda me: retrying(pool.run)(f"for {me.address.split('/')[1]}")
        assert await outcomes(one.run("job"), two.run("job")) == ["ping", "done"]


async def test_what_cannot_be_retried_is_refused_by_name(open_world):
    async with open_world() as world:
        ref, _ = await flaky(world, [])
        with pytest.raises(TypeError, match="retrying takes a ref's method"):
            retrying(print)
        with pytest.raises(InvalidCall, match="is a stream"):
            retrying(ref.items)
        with pytest.raises(ValueError, match="attempts"):
            retrying(ref.work, attempts=0)
