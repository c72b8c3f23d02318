"""The scheduled calls that are on their way, and how many more may start. It has no I/O.

Destinations share `MAX_SENDING` places, and each also has a few that no other can take. So however
many are slow, the rest are served.
"""

from collections import Counter
from typing import Final

from unknot.actors.durable.scheduled import MAX_CRASHES
from unknot.storage.rows import Room, ScheduledCall

MAX_SENDING: Final = 1000
_OWN_SHARE: Final = 32
"""A destination's own places are this fraction of the shared ones."""
_MAX_IN_ALL: Final = 10_000
_SUSPECT_AFTER: Final = MAX_CRASHES - 2


class SendWindow:
    def __init__(self) -> None:
        self._sending: Counter[str] = Counter()
        """By destination."""
        self._queues: set[tuple[str, str]] = set()
        self._suspect: str | None = None
        """The id of the one call on its way that may be what keeps ending a process. Such calls go
        one at a time, so that those which only ran beside the culprit are not given up with it."""

    def room(self) -> Room:
        rooms = {destination: self._room(count) for destination, count in self._sending.items()}
        return Room(_MAX_IN_ALL - len(self._queues), self._room(0), rooms, frozenset(self._queues))

    def start(self, call: ScheduledCall) -> bool:
        """Take a place for the call, if there is one."""
        is_suspect = call.crashes >= _SUSPECT_AFTER
        if not self._room(self._sending[call.destination]) or (is_suspect and self._suspect):
            return False
        self._sending[call.destination] += 1
        self._queues.add((call.sender, call.target))
        if is_suspect:
            self._suspect = call.id
        return True

    def end(self, call: ScheduledCall) -> None:
        self._queues.remove((call.sender, call.target))
        self._sending[call.destination] -= 1
        if not self._sending[call.destination]:
            del self._sending[call.destination]
        if self._suspect == call.id:
            self._suspect = None

    def _room(self, sending: int) -> int:
        own = max(1, MAX_SENDING // _OWN_SHARE)
        return max(0, own - sending, MAX_SENDING - len(self._queues))
