"""An asyncio loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PASSES_BETWEEN_POLLS = 256


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.threads = 0
        self.on_idle: Callable[[], object] | None = None
        self._passes = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._passes += 1
        if timeout == 0:
            return [] if self._passes % _PASSES_BETWEEN_POLLS else super().select(0)
        if self.threads:  # work in a thread takes no virtual time
            return super().select(None)
        if timeout is not None:
            self.now += timeout
        elif self.on_idle is not None:
            self.on_idle()
        else:
            return super().select(None)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumper = _JumpingSelector()
        super().__init__(self._jumper)
        self._clock_resolution = 1e-9

    def time(self) -> float:
        return self._jumper.now

    def when_idle(self, callback: Callable[[], object] | None) -> None:
        """Call this when nothing can ever run again. It must make something runnable."""
        self._jumper.on_idle = callback

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self._jumper.threads += 1
        future.add_done_callback(self._thread_finished)
        return future

    def _thread_finished(self, _: object) -> None:
        self._jumper.threads -= 1
