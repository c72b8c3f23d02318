"""What the parts of one domain's detector share.

The environment owns the current time, the timers, the effects that are not yet applied, and the
estimates of round trips. Only the detector sets the time, once for each input. Each peer has its
own estimate, so that a slow or lying one lengthens only the timeouts of dealings with itself.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from unknot.core.events import Event, RecoverySlow
from unknot.core.lamport import LamportClock
from unknot.core.recovery import Control
from unknot.core.tables import remember
from unknot.core.timers import TimerEntry, TimerQueue
from unknot.policies.recovery.effects import Effect, Send, WaitView
from unknot.policies.recovery.settings import (
    DEFAULT_GRACE,
    LEASE_IN_TIMEOUTS,
    MAX_TIMEOUT_STRETCH,
    ROUND_TRIPS_PER_TIMEOUT,
    Recovery,
)

_MAX_PEERS = 4096


class Environment:
    """What a detector's parts share: its settings, time, timers and effects."""

    def __init__(
        self, domain: str, settings: Recovery, view: WaitView, clock: LamportClock, first_id: int
    ) -> None:
        self.domain = domain
        self.settings = settings
        self.view = view
        self.clock = clock
        self.now = 0.0
        self.timers = TimerQueue()
        self.effects: list[Effect] = []
        self.ids = itertools.count(first_id)
        self.lease = LEASE_IN_TIMEOUTS * settings.timeout
        self.stall_after = settings.grace or DEFAULT_GRACE
        self._round_trips: dict[str, float] = {}

    def round_trip(self, peers: Iterable[str]) -> float:
        return max((self._round_trips.get(peer, 0.0) for peer in peers), default=0.0)

    def timeout(self, peers: Iterable[str]) -> float:
        """The configured timeout, lengthened while round trips to any of `peers` are slow."""
        least = self.settings.timeout
        wanted = ROUND_TRIPS_PER_TIMEOUT * self.round_trip(peers)
        return min(max(least, wanted), MAX_TIMEOUT_STRETCH * least)

    def measure(self, peer: str, round_trip: float) -> None:
        if not 0 <= round_trip < float("inf"):
            return
        before = self._round_trips.get(peer, 0.0)
        # The peer echoes our stamp and could falsify it. The cap limits how long that has effect.
        counted = min(round_trip, MAX_TIMEOUT_STRETCH * self.settings.timeout)
        after = max(counted, 0.75 * before + 0.25 * counted)
        remember(self._round_trips, peer, after, _MAX_PEERS)
        if before <= self.settings.timeout / ROUND_TRIPS_PER_TIMEOUT < after:
            self.emit(RecoverySlow, peer=peer, round_trip=round_trip, timeout=self.timeout([peer]))

    def send(self, peer: str, message: Control) -> None:
        self.effects.append(Send(peer, message))

    def emit(self, event: type[Event], **fields: Any) -> None:
        self.effects.append(event(time=self.now, domain=self.domain, **fields))

    def after(self, delay: float, action: Callable[[], object]) -> TimerEntry:
        return self.timers.at(self.now + delay, action)
