"""The scheduled calls that are on their way, and whether one more may start. It has no I/O.

The window is bounded, so one slow destination could fill it and make every other reminder late. A
destination, which is another domain or one kind of this domain's actors, therefore gets at most
nine tenths of the room that the others leave. If it is slow, its other calls are put off.
"""

from typing import Final

from msgspec import Struct

from unknot.storage.rows import ScheduledCall, kind_of

MAX_SENDING: Final = 1000
SLOW_SECONDS: Final = 1.0

_TIMES_THE_ROOM: Final = 9
_MAX_PUT_OFF: Final = 60.0


class _Destination(Struct):
    started: dict[str, float] = {}
    """By the call's id, oldest first."""
    put_off_until: float = 0.0


class SendWindow:
    def __init__(self, domain: str) -> None:
        self._domain = domain
        self._destinations: dict[str, _Destination] = {}
        self.queues: set[tuple[str, str]] = set()
        """Each (sender, target) whose first call is being sent or put off."""

    def room(self) -> int:
        return MAX_SENDING - len(self.queues)

    def start(self, call: ScheduledCall, now: float) -> bool:
        """Take a place for the call, unless its destination has its share."""
        destination = self._destinations.setdefault(self._name(call), _Destination())
        if destination.started and len(destination.started) >= _TIMES_THE_ROOM * self.room():
            return False
        destination.started[call.id] = now
        self.queues.add((call.sender, call.target))
        return True

    def put_off(self, call: ScheduledCall, now: float) -> float | None:
        """When to try a call that could not start. None if there should be room at any moment."""
        destination = self._destinations[self._name(call)]
        waited = now - next(iter(destination.started.values()))
        if waited < SLOW_SECONDS:
            return None
        # Spread the calls out at about the pace at which the destination takes them.
        after = max(destination.put_off_until, now + SLOW_SECONDS)
        pace = waited / len(destination.started)
        destination.put_off_until = min(after + pace, now + _MAX_PUT_OFF)
        self.queues.add((call.sender, call.target))
        return destination.put_off_until

    def end(self, call: ScheduledCall) -> None:
        self.queues.discard((call.sender, call.target))
        if (destination := self._destinations.get(name := self._name(call))) is not None:
            destination.started.pop(call.id, None)
            if not destination.started:
                del self._destinations[name]

    def _name(self, call: ScheduledCall) -> str:
        domain = call.target.partition("/")[0]
        return f"{domain}/{kind_of(call.target)}" if domain == self._domain else domain
