"""When a faulty instance is replaced, and after how long. `RestartHistory` owns the count."""

from collections import deque

from msgspec import Struct

from unknot.core.backoff import backoff
from unknot.core.checks import require_count, require_positive
from unknot.core.errors import UnknotError

MAX_BACKOFF_SECONDS = 5.0


class Restart(Struct, frozen=True):
    """Replace an actor's instance from its factory when a handler raises. The mailbox is kept.

    An `UnknotError` from a handler causes no restart. Any exception from the new `on_start` does.

    Args:
        limit: The most restarts within the window. At the next fault the actor stops.
        within: The window, in seconds. Time spent backing off does not count towards it.
        backoff: The first restart in the window is immediate. The second waits this many seconds,
            and each later one twice as long as the last, up to 5 s (or `backoff`, if that is more).

    Raises:
        TypeError, ValueError: A setting is not a number, or is out of range.
    """

    limit: int = 3
    within: float = 60.0
    backoff: float = 0.1

    def __post_init__(self) -> None:
        require_count("limit", self.limit, least=0)
        require_positive("within", self.within)
        require_positive("backoff", self.backoff, or_zero=True)


class RestartHistory:
    def __init__(self, restart: Restart) -> None:
        self._restart = restart
        self._times: deque[float] = deque()
        self._backed_off = 0.0

    def next_delay(self, now: float) -> float | None:
        """Count a restart, and return how long it must wait. None if it is over the limit."""
        restart, times = self._restart, self._times
        now -= self._backed_off  # or long waits would keep a hopeless actor under its limit
        while times and times[0] <= now - restart.within:
            times.popleft()
        if len(times) >= restart.limit:
            return None
        longest = max(MAX_BACKOFF_SECONDS, restart.backoff)
        delay = backoff(restart.backoff, longest, doublings=len(times) - 1) if times else 0.0
        times.append(now)
        self._backed_off += delay
        return delay


def is_fault(error: BaseException) -> bool:
    """Whether the actor's own code went wrong. A task group wraps our errors too."""
    if isinstance(error, ExceptionGroup):
        return error.split(UnknotError)[1] is not None
    return isinstance(error, Exception) and not isinstance(error, UnknotError)
