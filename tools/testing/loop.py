"""Event loops whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import contextvars
import heapq
import itertools
import math
import random
import selectors
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PASSES_BETWEEN_POLLS = 256
_PASSES_BETWEEN_SPIN_CHECKS = 128 * _PASSES_BETWEEN_POLLS
_LATE_WAKE_UP_SHARE = 0.2


class _JumpingSelector(selectors.SelectSelector):
    """A selector that moves the clock on instead of sleeping."""

    def __init__(self, on_jump: Callable[[], None]) -> None:
        super().__init__()
        self._on_jump = on_jump
        self.now = 0.0
        self.threads = 0
        self.on_spin: Callable[[int], object] = lambda passes: None
        self._passes = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:
            self._passes += 1
            if self._passes % _PASSES_BETWEEN_POLLS:
                return []
            if self._passes % _PASSES_BETWEEN_SPIN_CHECKS == 0:
                self.on_spin(self._passes)
            return super().select(0)
        if self.threads or timeout is None:  # work in a thread takes no virtual time
            return super().select(None)
        self._passes = 0
        self.now += timeout
        self._on_jump()
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop in virtual time."""

    _scheduled: list[Any]

    def __init__(self) -> None:
        self._jumper = _JumpingSelector(self._fit_resolution)
        super().__init__(self._jumper)
        self._fit_resolution()

    def _fit_resolution(self) -> None:
        """asyncio runs the timers before `time() + resolution`, so that sum must exceed the time.

        After 194 days a float no longer holds nanoseconds.
        """
        self._clock_resolution = max(1e-9, math.ulp(self._jumper.now))

    def time(self) -> float:
        return self._jumper.now

    def when_spinning(self, callback: Callable[[int], object]) -> None:
        """Call this now and then, with the count of passes, while the loop lets no time pass."""
        self._jumper.on_spin = callback

    def timer_callbacks(self) -> Iterator[object]:
        return (timer._callback for timer in self._scheduled if not timer.cancelled())

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self._jumper.threads += 1
        future.add_done_callback(self._thread_finished)
        return future

    def _thread_finished(self, _: object) -> None:
        self._jumper.threads -= 1

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        await super().shutdown_default_executor()  # a timeout would pass in no time


class _RankedTimer(asyncio.TimerHandle):
    """A timer whose rank breaks ties with others for the same instant."""

    __slots__ = ("rank",)
    rank: tuple[float, float]

    def __lt__(self, other: Any) -> bool:
        return bool(self.rank < other.rank)


class SeededLoop(VirtualLoop):
    """A virtual loop whose schedule comes from a seed.

    The seed decides what asyncio leaves open: which of two timers for one instant rings first, how
    soon a woken task runs, and the order of a set of tasks.
    """

    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        self._random = rng.random
        self._serials = itertools.count(rng.getrandbits(16))
        self.set_task_factory(
            lambda loop, coro, **options: self.new_task(coro, loop=loop, **options)
        )

    def new_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task = _NumberedTask.__new__(_NumberedTask)
        task.serial = next(self._serials)
        asyncio.Task.__init__(task, coro, **options)
        return task

    def call_at(
        self,
        when: float,
        callback: Callable[[*Ts], object],
        *args: *Ts,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        timer: Any = _RankedTimer(when, callback, args, self, context)
        timer.rank = (when, self._random())
        timer._scheduled = True
        heapq.heappush(self._scheduled, timer)
        return timer  # type: ignore[no-any-return]

    def call_soon(
        self,
        callback: Callable[[*Ts], object],
        *args: *Ts,
        context: contextvars.Context | None = None,
    ) -> asyncio.Handle:
        wakes_task = args and isinstance(getattr(callback, "__self__", None), asyncio.Task)
        if wakes_task and self._random() < _LATE_WAKE_UP_SHARE:
            return super().call_soon(lambda: self.call_soon(callback, *args, context=context))
        return super().call_soon(callback, *args, context=context)


class _NumberedTask(asyncio.Task[Any]):
    """A task that hashes by its number, so that a set of tasks is not ordered by address."""

    serial: int

    def __hash__(self) -> int:
        return self.serial
