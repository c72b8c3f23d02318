"""Resending a control message until it is answered.

A `Resender` owns one timer. It ends in exactly one way: it is stopped, or it gives up.
"""

from collections.abc import Callable, Collection

from unknot.core.backoff import backoff
from unknot.policies.recovery.environment import Environment

_LEAST_GAP = 0.02
_BUSY_WHEN_LATE_BY = 0.002


class Resender:
    """Calls `resend` with back-off until it is stopped, or `give_up` once `peers` time out."""

    def __init__(
        self,
        env: Environment,
        peers: Collection[str],
        resend: Callable[[], object],
        give_up: Callable[[], object],
    ) -> None:
        self._env = env
        self._resend = resend
        self._give_up = give_up
        timeout = env.timeout(peers)
        self._deadline = env.now + timeout
        self._gap = min(max(_LEAST_GAP, 2 * env.round_trip(peers)), timeout / 4)
        self._longest_gap = max(self._gap, timeout / 8)
        self._next = env.after(self._gap, self._fire)
        self._skipped = False

    def stop(self) -> None:
        self._env.timers.cancel(self._next)

    def _fire(self) -> None:
        env = self._env
        if env.now >= self._deadline:
            self._give_up()
            return
        # A timer that fires late means that the event loop is busy, and the answer may already be
        # in its queue. So this resend is skipped, but never two in a row: the message may be lost.
        late = env.now - self._next.when
        self._skipped = late > _BUSY_WHEN_LATE_BY and not self._skipped
        self._gap = backoff(self._gap, self._longest_gap)
        self._next = env.timers.at(
            min(env.now + max(self._gap, 2 * late), self._deadline), self._fire
        )
        if not self._skipped:
            self._resend()
