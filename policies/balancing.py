"""Owns what one domain knows of the actors in its groups, and chooses among them.

It knows only what the domain's own calls have shown: how many are open at each actor, which actors
are away or unreachable, and where the name of each `CallKey` went. Both tables are bounded.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct

from unknot.core.backoff import backoff
from unknot.core.keys import KEPT_SECONDS
from unknot.core.tables import remember

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 8.0
"""How long an actor that is stopping or unreachable is passed over. It doubles with each try."""
MAX_MEMBERS = 4096
MAX_KEYS = 65_536


class Member:
    """What this domain's calls have shown of one actor in a group."""

    def __init__(self) -> None:
        self.open_calls = 0
        self.chosen_as = 0
        """Its place in the order of choices, so that equals take turns."""
        self.pause = 0.0
        self.away_until = -math.inf
        self.is_unreachable = False
        """It is away until its domain answers, since a try could use up a call's time."""
        self.is_being_checked = False

    def is_away(self, now: float) -> bool:
        return self.is_unreachable or now < self.away_until

    def note_away(self, now: float, *, unreachable: bool) -> None:
        self.pause = self.pause or FIRST_PAUSE
        self.away_until, self.is_unreachable = now + self.pause, unreachable

    def note_tried(self, now: float) -> None:
        """One try finds out whether it is back, and other calls stay away meanwhile."""
        if self.pause and now >= self.away_until:
            self.pause = backoff(self.pause, LONGEST_PAUSE)
            self.away_until = now + self.pause

    def note_present(self) -> None:
        self.pause, self.away_until, self.is_unreachable = 0.0, -math.inf, False


class _PlacedKey(Struct):
    """A key whose attempts must all go to one member."""

    open_attempts: int = 0
    until: float = -math.inf
    """It is kept for this long after an attempt that may have run."""


class Balancer:
    """Chooses the member of a group for each call."""

    def __init__(self) -> None:
        self._members: dict[str, Member] = {}
        self._choices = itertools.count(1)
        self._keys: OrderedDict[tuple[str, str], _PlacedKey] = OrderedDict()

    def member(self, address: str) -> Member:
        if (member := self._members.get(address)) is None:
            if len(self._members) >= MAX_MEMBERS:
                self._members = {at: each for at, each in self._members.items() if each.open_calls}
            member = self._members[address] = Member()
        return member

    def choose(self, addresses: Iterable[str], key: str | None) -> str:
        """The least loaded. A key has an order of its own, which is the same after a restart."""

        def rank(address: str) -> tuple[bool, bytes] | tuple[bool, int, int]:
            member = self.member(address)
            if key is not None:
                return member.is_unreachable, blake2b(repr((address, key)).encode()).digest()
            load = member.open_calls + member.is_being_checked
            return member.is_unreachable, load, member.chosen_as

        return min(addresses, key=rank)

    def open(self, address: str, now: float) -> Member:
        member = self.member(address)
        member.open_calls += 1
        member.chosen_as = next(self._choices)
        member.note_tried(now)
        return member

    def holder_of(self, key: str, addresses: Iterable[str], now: float) -> str | None:
        """The one of these actors at which a task with this key may run, or may have run."""
        for address in addresses:
            placed = self._keys.get((address, key))
            if placed is not None and (placed.open_attempts or now < placed.until):
                return address
        return None

    def open_key(self, key: str, address: str) -> None:
        placed = self._keys.get((address, key)) or _PlacedKey()
        placed.open_attempts += 1
        remember(self._keys, (address, key), placed, MAX_KEYS)

    def close_key(self, key: str, address: str, now: float, *, may_have_run: bool) -> None:
        if (placed := self._keys.get((address, key))) is None:
            return
        placed.open_attempts = max(0, placed.open_attempts - 1)
        if may_have_run:
            placed.until = now + KEPT_SECONDS["task"]
        elif not placed.open_attempts and now >= placed.until:
            del self._keys[address, key]
