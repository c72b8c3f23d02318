"""A limit on the retries in flight, which adapts as TCP's congestion window does.

It owns the count of retries in flight and the queue of those that wait, oldest job first. The
window halves on each victim and grows with each success, and is never below one.

A retry that waits here may hold a slot that those in flight need, and the wait graph cannot see
that. So whenever none has ended for unusually long, one more is let through.
"""

import asyncio
import heapq
import itertools

_FIRST_SIZE = 8.0
_MAX_SIZE = 1024.0
_LEAST_PATIENCE = 2.0


class RetryWindow:
    def __init__(self) -> None:
        self._size = _FIRST_SIZE
        self._in_flight = 0
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._patience = _LEAST_PATIENCE
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, born: float) -> None:
        """Wait for a place. Unless this raises, the caller must `leave`."""
        entry = (born, next(self._numbers), asyncio.get_running_loop().create_future())
        heapq.heappush(self._waiting, entry)
        self._admit()
        try:
            await entry[2]
        except asyncio.CancelledError:
            if entry[2].cancelled():
                self._forget_cancelled()
            else:
                self.leave()
            raise

    def leave(self) -> None:
        self._in_flight -= 1
        self._stop_timer()
        self._admit()

    def shrink(self) -> None:
        self._size = max(1.0, self._size / 2)

    def grow(self, took: float) -> None:
        self._size = min(_MAX_SIZE, self._size + 1 / self._size)
        self._patience = max(_LEAST_PATIENCE, 2 * took)
        self._admit()

    def _admit(self, extra: int = 0) -> None:
        while self._waiting and (extra or self._in_flight + 1 <= self._size):
            if not (place := heapq.heappop(self._waiting)[2]).done():
                place.set_result(None)
                self._in_flight += 1
                extra = 0
        if not self._waiting:
            self._stop_timer()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._patience, self._lose_patience)

    def _lose_patience(self) -> None:
        self._timer = None
        self._admit(extra=1)

    def _forget_cancelled(self) -> None:
        while self._waiting and self._waiting[0][2].done():
            heapq.heappop(self._waiting)
        if not self._waiting:
            self._stop_timer()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
