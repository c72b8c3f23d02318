"""The two ends of a stream, and their waits.

The `Inlet` owns the items that have arrived, and the `Outlet` the count of those sent. The writer
is never more than `STREAM_WINDOW` items ahead of the reader. An open stream is no wait by itself.
Its ends wait for these sides of its call:

    call#n    the next item, after the reader has received n
    call@n    the reader, after it has acknowledged n
"""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Protocol, cast

from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.chain import Options, changed_options, current_options
from unknot.actors.kernel.handlers import Handler
from unknot.actors.kernel.scheduler import SLICE_SECONDS, stopwatch_for
from unknot.actors.kernel.wait import (
    Graph,
    Home,
    Sender,
    Task,
    Wait,
    current_activity,
    ensure_activity,
)
from unknot.actors.waits.joins import waiters_of
from unknot.actors.waits.parts import TaskPart
from unknot.actors.waits.shields import is_shielded
from unknot.core.errors import InvalidCall
from unknot.core.recovery import Node, NodeId
from unknot.transport.workload import STREAM_WINDOW


class Sink(Protocol):
    """Where a writer's items go: to the reader's `Inlet`, or to another domain."""

    def push(self, item: Any) -> None: ...


class Source(Protocol):
    """A stream's call, in this domain or another."""

    joined: bool
    shielded: bool

    @property
    def home(self) -> Home: ...

    def mark_shielded(self) -> None: ...

    def credit(self, taken: int) -> None: ...

    def locate(self, graph: Graph) -> NodeId | None: ...


class WriterObserver(Protocol):
    """What an executor is told of a stream that it runs."""

    def wrote_first_item(self) -> None: ...

    def waits_for_reader(self, waits: bool) -> None: ...


class Inlet:
    """The reader's end. It is also the call's `Reply`: items before an error are still read."""

    source: Source
    iterator: weakref.ref[Any]
    """Dead once the reader has left its loop, some passes before asyncio closes the stream."""

    def __init__(self) -> None:
        self.received = 0
        self.acknowledged = 0
        self._reader = TaskPart(None, None)
        self._items: deque[Any] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._arrival: asyncio.Future[None] | None = None

    def read_from(self, wait: Wait) -> None:
        self.source = source = cast(Source, wait)
        source.home.vertices.publish(wait)  # the iterator may be handed to a turn of another domain

    async def has_more(self) -> bool:
        reader, task = current_activity.get(), asyncio.current_task()
        if reader is not self._reader.owner or task is not self._reader.task:
            heirs: tuple[Task, ...] = ()
            if not isinstance(reader, Call) or task is not reader.runner:
                heirs = _tasks_above(task)
                if not self.source.shielded and is_shielded(task):
                    self.source.mark_shielded()
            # A reader that waits for this very stream has its items on the way.
            self._reader = TaskPart(reader, task, ignoring=self, heirs=heirs)
            if (home := self._reader.home) is not None and home is not self.source.home:
                home.vertices.publish(self._reader)
        if not self._items and not self._ended:
            self._arrival = asyncio.get_running_loop().create_future()
            wait = ItemWait(self._arrival, reader, None, self, joined=self.source.joined)
            await _wait(wait, self._arrival)
        if not self._items and self._error is not None:
            raise self._error
        return bool(self._items)

    def take(self) -> Any:
        item = self._items.popleft()
        taken = self.received - len(self._items)
        if taken - self.acknowledged >= STREAM_WINDOW // 2 and not self._ended:
            self.acknowledged = taken
            self.source.credit(taken)
        return item

    def push(self, item: Any) -> None:
        self.received += 1
        self._items.append(item)
        self._wake()

    def done(self) -> bool:
        return self._ended

    def set_result(self, result: object) -> None:
        self._ended = True
        self._wake()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def cancel(self) -> None:
        if not self._ended:
            closed = "this stream was closed when the turn that opened it failed: open a new one"
            self.set_exception(InvalidCall(closed, started=None))

    def describe_reader(self, key: str, side: str, graph: Graph) -> Node | None:
        if self._ended or side != f"@{self.acknowledged}" or self.iterator() is None:
            return None
        if self._reader.home in (None, graph.home):
            return self._reader.describe(key, "", graph)
        return Node(key, "group", graph.edges_to([self._reader]))

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


class Outlet:
    """The writer's end."""

    def __init__(self) -> None:
        self.sent = 0
        self.acknowledged = 0
        self.observer: WriterObserver | None = None
        self._room: asyncio.Future[None] | None = None

    def credit(self, taken: int) -> None:
        if self.acknowledged < taken <= self.sent:
            self.acknowledged = taken
            if self._room is not None and not self._room.done():
                self._room.set_result(None)

    async def pump(self, /, *args: Any, **kwargs: Any) -> None:
        """The body of the stream's turn."""
        call = cast(StreamCall, current_activity.get())
        sink, stopwatch = cast(Sink, call.reply), stopwatch_for(call.home.loop)
        slice_ends = stopwatch() + SLICE_SECONDS
        async with aclosing(getattr(call.mailbox.actor, call.method)(*args, **kwargs)) as items:
            async for item in items:
                if not call.is_open():  # the generator swallowed its cancellation
                    raise asyncio.CancelledError
                sink.push(item)
                self.sent += 1
                if self.sent == 1 and self.observer is not None:
                    self.observer.wrote_first_item()
                if self.sent - self.acknowledged >= STREAM_WINDOW:
                    await self._wait_for_room(call)
                elif stopwatch() >= slice_ends:  # a generator's `yield` does not let the loop run
                    await asyncio.sleep(0)
                    slice_ends = stopwatch() + SLICE_SECONDS

    async def _wait_for_room(self, call: "StreamCall") -> None:
        self._room = call.home.loop.create_future()
        if self.observer is not None:
            self.observer.waits_for_reader(True)
        await _wait(RoomWait(self._room, call, call.home, call), self._room)
        if self.observer is not None:
            self.observer.waits_for_reader(False)


class StreamCall(Call, dict=True):
    """A stream's call, in the domain of its writer."""

    def __post_init__(self) -> None:
        self.outlet = Outlet()
        self.body = self.outlet.pump

    def credit(self, taken: int) -> None:
        self.outlet.credit(taken)

    def target(self, graph: Graph) -> None:
        """An open stream holds nobody up."""

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if not side:
            return super().describe(key, side, graph)
        if side != f"#{self.outlet.sent}" or not self.is_open():
            reader = self.reply
            return reader.describe_reader(key, side, graph) if isinstance(reader, Inlet) else None
        if self.state in (QUEUED, BLOCKED):
            return self.describe_unstarted(key, graph)
        return TaskPart(self, self.runner).describe(key, "", graph)


class ItemWait(Wait):
    """A reader waits for the next item."""

    inlet: Inlet

    def is_for(self, thing: object) -> bool:
        return thing is self.inlet

    def target(self, graph: Graph) -> NodeId | None:
        source = self.inlet.source.locate(graph)
        return source and (source[0], f"{source[1]}#{self.inlet.received}")


class RoomWait(Wait):
    """A writer waits for the reader to catch up."""

    stream: StreamCall

    def target(self, graph: Graph) -> NodeId | None:
        stream = self.stream
        if not stream.is_open() or (own := stream.locate(graph)) is None:
            return None
        return stream.caller or stream.home.node, f"{own[1]}@{stream.outlet.acknowledged}"


def open_stream(
    router: Sender, address: str, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncIterator[Any]:
    """The call is sent at the first read, under the options that are in force now."""
    inlet = Inlet()
    items = _read(inlet, current_options.get(), router, (address, handler, "stream", args, kwargs))
    inlet.iterator = weakref.ref(items)
    return items


async def _read(
    inlet: Inlet, made_under: Options | None, router: Sender, call: tuple[Any, Any, Any, Any, Any]
) -> AsyncIterator[Any]:
    ensure_activity()
    if made_under is None or made_under is current_options.get():
        wait = router.send(*call, inlet)
    else:
        with changed_options(**made_under.changes()):
            wait = router.send(*call, inlet)
    inlet.read_from(wait)
    try:
        while await inlet.has_more():
            yield inlet.take()
    finally:
        wait.leave()


def _tasks_above(task: Task | None) -> tuple[Task, ...]:
    """A task that reads one item, as in `gather(anext(one), anext(two))`, reads it for these."""
    return tuple(each for each in waiters_of(task)[1:] if isinstance(each, asyncio.Task))


async def _wait(wait: Wait, future: asyncio.Future[None]) -> None:
    wait.enlist()
    try:
        await future
    finally:
        wait.delist()
