"""What the holder of a `Run` can ask of its actor. Each question is a reader, and takes no slot."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Final, Literal

from msgspec import Struct

from unknot.actors.durable.entries import Tail
from unknot.actors.durable.runs.desk import Desk, error_of, run_key
from unknot.actors.durable.runs.followers import Follower
from unknot.actors.durable.runs.journal import FEED, STEPS, read_records
from unknot.actors.durable.runs.records import Ending, Outcome, Retraction, Signal, read_item
from unknot.actors.durable.runs.run import OpenRun
from unknot.actors.durable.runs.states import ENDING, GONE, PAUSED, PLAYING
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import Handler, questions_of
from unknot.actors.kernel.wait import current_activity
from unknot.core.errors import InvalidCall, StoreError, UnknotError

RunState = Literal["queued", "running", "waiting", "paused", "done", "failed", "cancelled"]


class StepInfo(Struct, frozen=True):
    """One step of a run. Its times are seconds since 1970, and `ended` is None while it runs."""

    name: str
    began: float
    ended: float | None


class RunStatus(Struct, frozen=True):
    """Where a run stands, as `Run.status` found it."""

    state: RunState
    steps: list[StepInfo]
    """In the order in which they began."""
    waits_for: list[str] = []
    """The names of the signals that it can receive just now."""
    reason: str = ""
    """Why it is paused."""
    offset: int = 0
    """Of the last stored entry of its feed, so that `follow(after=offset)` gives only the news."""


class RunQuestions:
    """The part of `DurableActor` that answers them. No ref shows these methods."""

    __slots__ = ()

    async def __run_status__(self, method: str, run_id: str) -> RunStatus:
        with _asking() as (call, desk):
            run = await desk.find(call, method, run_id)
            if isinstance(run, OpenRun) and run.state is PLAYING:
                await run.load()
            store, log = desk.storage.writer.store, STEPS + run_key(call, run_id)
            records = await read_records(store, call.address, log)
        steps = {
            each.key: StepInfo(each.name, each.began, each.ended)
            for each in records
            if isinstance(each, Outcome) and each.digest
        }
        ending = run if isinstance(run, Ending) else run.ending if run.state is GONE else None
        state: RunState = "queued"
        waits_for, reason = [], ""
        if ending is not None:
            state = "cancelled" if ending.state == "withdrawn" else ending.state
        elif isinstance(run, OpenRun):
            if run.state is PAUSED:
                state, reason = "paused", run.row.error
            elif (player := run.player) is not None:
                await player.until_replayed()
                state, waits_for = (
                    "waiting" if player.is_resting() else "running",
                    player.listens_for(),
                )
                opened = (
                    each for each in player.open if each.step is each and each.key not in steps
                )
                steps |= {each.key: StepInfo(each.name, each.began, None) for each in opened}
            elif run.state in (PLAYING, ENDING, GONE):
                state = "running"
        offset = run.items if isinstance(run, Ending) else run.journal.tail.offsets.stop - 1
        in_order = sorted(steps.values(), key=lambda each: each.began)
        return RunStatus(state, in_order, waits_for, reason, offset)

    async def __run_result__(self, method: str, run_id: str) -> AsyncIterator[bytes]:
        """A stream of one item, so that it may be open for days and ends when its actor moves."""
        with _asking() as (call, desk):
            found = await desk.find(call, method, run_id)
            if isinstance(found, OpenRun):
                desk.check_not_paused(found.label)
                await _until_ended(found, call, desk)
                assert found.ending is not None
                found = found.ending
            if found.state != "done":
                raise error_of(found)
        yield found.data

    async def __run_follow__(
        self, method: str, run_id: str, after: int
    ) -> AsyncIterator[tuple[int, bytes | None, list[int]]]:
        """Each offset with its item, or else with the offsets that it takes back."""
        with _asking() as (call, desk):
            found = await desk.find(call, method, run_id)
            if isinstance(found, OpenRun):
                await found.load()
                tail, retracted = found.journal.tail, found.journal.retracted
            else:
                store, log = desk.storage.writer.store, FEED + run_key(call, run_id)
                tail, retracted = (
                    Tail(store, call.address, log, range(1, found.items + 1)),
                    set(found.retracted),
                )
                tail.close()
            unseen = set()
            async with aclosing(tail.follow(after)) as entries:
                async for entry in entries:
                    if isinstance(item := read_item(entry.data), Retraction):
                        if seen := [offset for offset in item.offsets if offset not in unseen]:
                            yield entry.offset, None, seen
                    elif entry.offset in retracted:
                        unseen.add(entry.offset)
                    else:
                        yield entry.offset, item.data, []

    async def __run_signal__(
        self, method: str, run_id: str, request_id: str, name: str, data: bytes
    ) -> None:
        with _asking() as (call, desk):
            found = await desk.find(call, method, run_id)
            if isinstance(found, OpenRun):
                await found.signal(Signal(request_id, name, found.now(), data))
                return
            # This may be a repeat of the very signal that let it end.
            store, log = desk.storage.writer.store, STEPS + run_key(call, run_id)
            records = await read_records(store, call.address, log)
            if not any(isinstance(each, Signal) and each.id == request_id for each in records):
                raise InvalidCall(f"the signal {name[:80]!r} was not sent: the run has ended")

    async def __run_cancel__(self, method: str, run_id: str, request_id: str) -> None:
        with _asking() as (call, desk):
            if isinstance(found := await desk.find(call, method, run_id), OpenRun):
                await found.ask_cancel(request_id)

    async def __run_wake__(self, call_id: str) -> None:
        with _asking() as (call, desk):
            if not call.caller:
                await desk.wake(call_id)

    async def __run_drop__(self, call_id: str) -> bool:
        """An operator cancels a paused run, whoever started it. Only its own domain may ask."""
        with _asking() as (call, desk):
            return call.caller_domain == call.home.name and await desk.cancel_paused(call_id)


QUESTIONS: Final[dict[str, Handler]] = questions_of(RunQuestions)


@contextmanager
def _asking() -> Iterator[tuple[Call, Desk]]:
    """An error of ours is about the question itself, and reaches its asker as it is."""
    call = current_activity.get()
    assert isinstance(call, Call)
    desk = call.mailbox.desk
    assert isinstance(desk, Desk)
    try:
        yield call, desk
    except UnknotError as error:
        if isinstance(error, StoreError) and error.arose == "call":
            error = StoreError(str(error), started=error.started)
        raise call.own_error(error) from None


async def _until_ended(run: OpenRun, waiter: Call, desk: Desk) -> None:
    """As a wait of the question's turn, so that a knot through it is found."""
    mailbox, ended = desk.mailbox, waiter.home.loop.create_future()
    call = Call(
        ended,
        waiter,
        waiter.home,
        waiter.chain,
        waiter.hops,
        run.row.method,
        mailbox,
        "ask",
        (),
        {},
    )
    call.enlist()
    mailbox.park(call, Follower(call, run, "watches"))
    mailbox.site.watcher.notice(call, True)
    try:
        await ended
    finally:
        call.leave()
