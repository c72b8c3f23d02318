"""The two ends of a stream. The writer runs at most `STREAM_WINDOW` items ahead of the reader."""

import asyncio
import weakref
from collections import deque
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Protocol, cast

from unknot.actors.call import Call, Task, Turn, Wait, current_turn
from unknot.transport.errors import InvalidCall
from unknot.transport.workload import STREAM_WINDOW

if TYPE_CHECKING:
    from unknot.actors.border.outbound import RemoteCall


class Sink(Protocol):
    def push(self, item: Any) -> None: ...


class ItemWait(Wait):
    """A reader waits for the next item."""

    inlet: "Inlet"


class RoomWait(Wait):
    """A writer waits for the reader to catch up."""

    stream: Call


async def _wait(wait: Wait, future: asyncio.Future[None]) -> None:
    wait.enlist()
    try:
        await future
    finally:
        wait.delist()


class Inlet:
    """The reader's end. It is also the call's `Reply`: items before an error are still read."""

    source: "Call | RemoteCall"
    iterator: weakref.ref[Any]
    """Dead once the reader has left its loop, some passes before asyncio closes the stream."""

    def __init__(self) -> None:
        self.received = 0
        self.acknowledged = 0
        self.reader: tuple[Turn | None, Task | None] = (None, None)
        self._items: deque[Any] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._arrival: asyncio.Future[None] | None = None

    async def has_more(self) -> bool:
        turn = current_turn.get()
        self.reader = (turn, asyncio.current_task())
        if not self._items and not self._ended:
            self._arrival = asyncio.get_running_loop().create_future()
            wait = ItemWait(self._arrival, turn, None, self, joined=self.source.joined)
            await _wait(wait, self._arrival)
        if not self._items and self._error is not None:
            raise self._error
        return bool(self._items)

    def take(self) -> Any:
        item = self._items.popleft()
        taken = self.received - len(self._items)
        if taken - self.acknowledged >= STREAM_WINDOW // 2 and not self._ended:
            self.acknowledged = taken
            source = self.source
            if not isinstance(source, Call):
                source.credit(taken)
            elif source.outlet is not None:
                source.outlet.credit(taken)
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

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


class Outlet:
    """The writer's end."""

    def __init__(self) -> None:
        self.sent = 0
        self.acknowledged = 0
        self._room: asyncio.Future[None] | None = None

    def credit(self, taken: int) -> None:
        if self.acknowledged < taken <= self.sent:
            self.acknowledged = taken
            if self._room is not None and not self._room.done():
                self._room.set_result(None)

    async def pump(self, /, *args: Any, **kwargs: Any) -> None:
        call = cast(Call, current_turn.get())
        sink = cast(Sink, call.reply)
        async with aclosing(getattr(call.cell.actor, call.method)(*args, **kwargs)) as items:
            async for item in items:
                if not call.is_open():  # the generator swallowed its cancellation
                    raise asyncio.CancelledError
                sink.push(item)
                self.sent += 1
                if self.sent - self.acknowledged >= STREAM_WINDOW:
                    self._room = call.domain.create_future()
                    await _wait(RoomWait(self._room, call, None, call), self._room)


def open_outlet(call: Call) -> None:
    call.outlet = Outlet()
    call.body = call.outlet.pump
