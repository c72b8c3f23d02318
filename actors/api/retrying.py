"""Trying a job again after it has given way in a deadlock.

It owns one retry window for each federation and depth of call. A nested `retrying` thus never waits
for the place that its own job holds.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from unknot.actors.admission.wrappers import function_of
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import Options, changed_options, current_options
from unknot.actors.kernel.wait import Home, current_activity
from unknot.actors.refs import method_of
from unknot.actors.waits.retry_window import RetryWindow
from unknot.core.checks import require_count
from unknot.core.errors import DeadlineExceeded, DeadlockError, is_retryable_deadlock

P = ParamSpec("P")
R = TypeVar("R")

_windows: WeakKeyDictionary[object, defaultdict[int, RetryWindow]] = WeakKeyDictionary()


def retrying(
    method: Callable[P, Awaitable[R]], /, *, attempts: int = 20
) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make a function that calls `method`, and calls it again each time that it loses a deadlock.

        trip = await retrying(planner.plan)("Lisbon")

    A retry keeps its job's age, so it is soon the oldest in any knot and gets through. While knots
    are frequent, only a few of the federation's retries run at once. The handler may have run in
    part before one of its own calls gave way, so it must be safe to run again.

    Only a `DeadlockError` that is `retryable` is retried, or a task group's `ExceptionGroup` of
    nothing else. A `timeout` from `call_options` covers all the attempts together.

    Args:
        method: A ref's method, not yet called. It may come from `once` or `delegate`.
        attempts: The most calls to make, the first one included.

    Raises:
        TypeError, ValueError: `method` is not a ref's method, or `attempts` is not 1 or more.
        InvalidCall: `method` is a stream.
        DeadlockError: From the function, when the attempts are used up, or at once if the calling
            turn is itself in the knot, since a retry would only tie the same knot again.
        DeadlineExceeded: From the function, when the deadline passes, between attempts too.
    """
    inner = method_of(method, "retrying")
    require_count("attempts", attempts)

    def retry(send: Callable[[], Awaitable[R]]) -> Awaitable[R]:
        return _Job(inner.ref.__unknot_router__.home, inner.label).run(send, attempts)

    return function_of(replace(inner, retry=retry))


class _Job:
    def __init__(self, home: Home, label: str) -> None:
        activity, options = current_activity.get(), current_options.get() or Options()
        self._label = label
        self._time = home.time
        self._address = activity.address if isinstance(activity, Call) else None
        self._born = self._age = home.time()
        deadlines = [None if options.timeout is None else self._born + options.timeout]
        if activity is not None and activity.chain is not None and not options.new_chain:
            deadlines.append(activity.chain.deadline)
            self._age = activity.chain.born
        self._deadline = min((each for each in deadlines if each is not None), default=None)
        windows = _windows.setdefault(home.federation, defaultdict(RetryWindow))
        self._window = windows[activity.hops if activity is not None else 0]

    async def run(self, send: Callable[[], Awaitable[R]], attempts: int) -> R:
        lost: Exception | None = None
        while True:
            attempts -= 1
            if is_retry := lost is not None:
                await self._wait_for_place(lost)
            try:
                return await self._attempt(send)
            except (DeadlockError, ExceptionGroup) as error:
                if not is_retryable_deadlock(error, self._address):
                    raise
                self._window.shrink()
                if not attempts:
                    raise
                lost = error
            finally:
                if is_retry:
                    self._window.leave()

    async def _attempt(self, send: Callable[[], Awaitable[R]]) -> R:
        began = self._time()
        left = {} if self._deadline is None else {"timeout": max(0.0, self._deadline - began)}
        with changed_options(born=self._born, **left):
            result = await send()
        self._window.grow(self._time() - began)
        return result

    async def _wait_for_place(self, lost: Exception | None) -> None:
        try:
            async with asyncio.timeout_at(self._deadline):
                await self._window.enter(self._age)
        except TimeoutError:
            raise DeadlineExceeded(
                f"{self._label} gave way in a deadlock, and its deadline passed while it waited to "
                "be tried again. Allow more time, or run fewer jobs at once",
                started=getattr(lost, "started", True),
            ) from lost
