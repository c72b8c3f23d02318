"""Lets a helper thread run beside an event loop that is never idle.

A busy loop lets go of the GIL at each pass, and takes it back before another thread has woken.
CPython counts that as a fair chance, so the other thread can wait for many seconds.
"""

import asyncio
import contextvars
import time

_PAUSE_SECONDS = 0.001


class GilSharing:
    """Leaves the GIL to helper threads.

    From `start` until `stop`, a loop that is busy pauses for a millisecond in each `period`.
    """

    def __init__(self, period: float) -> None:
        self._period = period
        self._context = contextvars.Context()
        self._timer: asyncio.Handle | None = None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._timer is None:
            self._look_later()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            self._period, self._pause_if_busy, time.thread_time(), context=self._context
        )

    def _pause_if_busy(self, processor_time_before: float) -> None:
        if time.thread_time() - processor_time_before > self._period / 2:
            time.sleep(_PAUSE_SECONDS)
        self._look_later()
