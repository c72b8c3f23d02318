"""What the parts of one domain's detector share.

The environment owns the current time, the timers, the effects that are not yet applied, and the
estimate of the round trip. Only the detector sets the time, once for each input.
"""

import itertools
from collections.abc import Callable
from typing import Any

from unknot.policies.events import Event, RecoverySlow
from unknot.policies.recovery.effects import Effect, Send, WaitView
from unknot.policies.recovery.settings import (
    MAX_TIMEOUT_STRETCH,
    ROUND_TRIPS_PER_TIMEOUT,
    Recovery,
)
from unknot.policies.timers import TimerEntry, TimerQueue
from unknot.transport.clock import LamportClock
from unknot.transport.recovery import Control

_LEAST_RESEND_GAP = 0.02


class Environment:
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
        self._round_trip = 0.0

    @property
    def timeout(self) -> float:
        """The configured timeout, lengthened while round trips are slow."""
        least = self.settings.timeout
        wanted = ROUND_TRIPS_PER_TIMEOUT * self._round_trip
        return min(max(least, wanted), MAX_TIMEOUT_STRETCH * least)

    @property
    def resend_gap(self) -> float:
        return min(max(_LEAST_RESEND_GAP, 2 * self._round_trip), self.timeout / 4)

    def measure(self, peer: str, round_trip: float) -> None:
        if not 0 <= round_trip < float("inf"):
            return
        was_slow = self.timeout > self.settings.timeout
        # The peer echoes our stamp and could falsify it. The cap limits how long that has effect.
        counted = min(round_trip, MAX_TIMEOUT_STRETCH * self.settings.timeout)
        self._round_trip = max(counted, 0.75 * self._round_trip + 0.25 * counted)
        if self.timeout > self.settings.timeout and not was_slow:
            self.emit(RecoverySlow, peer=peer, round_trip=round_trip, timeout=self.timeout)

    def send(self, peer: str, message: Control) -> None:
        self.effects.append(Send(peer, message))

    def emit(self, event: type[Event], **fields: Any) -> None:
        self.effects.append(event(time=self.now, domain=self.domain, **fields))

    def after(self, delay: float, action: Callable[[], object]) -> TimerEntry:
        return self.timers.at(self.now + delay, action)
