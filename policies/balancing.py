"""Owns what one domain knows of the actors in its groups, and chooses among them.

It knows only what the domain's own calls have shown: how many are open at each actor, which actors
are away, and where each idempotency key went. Both of its tables are bounded.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 8.0
"""How long an actor that is stopping or unreachable is passed over. It doubles with each try."""
MAX_MEMBERS = 4096
MAX_KEYS = 65_536
KEY_SECONDS = 3600.0

Key = tuple[str, str]
"""A method, and the caller's own key."""


class Member:
    def __init__(self) -> None:
        self.open_calls = 0
        self.chosen_as = 0
        """Its place in the order of choices, so that equals take turns."""
        self.pause = 0.0
        self.away_until = -math.inf

    def note_away(self, now: float) -> None:
        self.pause = self.pause or FIRST_PAUSE
        self.away_until = now + self.pause

    def note_present(self) -> None:
        self.pause, self.away_until = 0.0, -math.inf


class _PlacedKey(Struct):
    address: str
    until: float
    attempts: int
    """Those that are open, or may have run."""


class Balancer:
    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        self._choices = itertools.count(1)
        self._keys: OrderedDict[Key, _PlacedKey] = OrderedDict()

    def is_away(self, address: str, now: float) -> bool:
        return now < self._member(address).away_until

    def choose(self, addresses: Iterable[str], key: Key | None) -> str:
        """The least loaded. A key has an order of its own, which is the same after a restart."""
        if key is not None:
            return min(addresses, key=lambda each: blake2b(repr((each, key)).encode()).digest())
        return min(addresses, key=self._load)

    def open(self, address: str, now: float) -> Member:
        member = self._member(address)
        member.open_calls += 1
        member.chosen_as = next(self._choices)
        if member.pause and now >= member.away_until:  # one call finds out, and the rest stay away
            member.pause = min(2 * member.pause, LONGEST_PAUSE)
            member.note_away(now)
        return member

    def holder_of(self, key: Key, now: float) -> str | None:
        """The actor at which a task with this key may run, or may have run."""
        placed = self._keys.get(key)
        return placed.address if placed is not None and now < placed.until else None

    def place_key(self, key: Key, address: str, now: float) -> None:
        attempts = self._keys[key].attempts if self.holder_of(key, now) == address else 0
        self._keys[key] = _PlacedKey(address, now + KEY_SECONDS, attempts + 1)
        self._keys.move_to_end(key)
        if len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)

    def take_key_back(self, key: Key) -> None:
        """An attempt with this key never started."""
        if (placed := self._keys.get(key)) is not None:
            placed.attempts -= 1
            if not placed.attempts:
                del self._keys[key]

    def _load(self, address: str) -> tuple[int, int]:
        member = self._member(address)
        return member.open_calls, member.chosen_as

    def _member(self, address: str) -> Member:
        if (member := self._members.get(address)) is None:
            if len(self._members) >= MAX_MEMBERS:
                self._members = {at: each for at, each in self._members.items() if each.open_calls}
            member = self._members[address] = Member()
        return member
