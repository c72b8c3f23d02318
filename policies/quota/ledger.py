"""What has been granted in the last window, and when more can be.

Amounts are lists, with one number for each limit. Grants that are close in time share a slot, which
is let go a window after the last of them, so a ledger has about a hundred slots at any rate.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Final

from msgspec import Struct

Amounts = Sequence[float]

TINY: Final = 1e-9
"""A share of a limit, or of a window, that is only an error of rounding."""
_SLOTS: Final = 100
_MAX_MARGIN: Final = 0.5


class Slot(Struct, eq=False):
    """Grants that were close in time, and which tenant has how much of them."""

    opened: float
    until: float
    amounts: list[float]
    takers: dict[Any, list[float]] = {}


class Ledger:
    """The grants of the last window, in slots, and the use that is still owed."""

    def __init__(self, per: float, limits: Amounts) -> None:
        self.limits = limits
        self.margin = min(per / _SLOTS, _MAX_MARGIN)
        """A provider counts a request when it arrives, and some take longer to arrive."""
        self.window = per + self.margin
        self.slots: deque[Slot] = deque()
        self.used = [0.0] * len(limits)
        self.owed = [0.0] * len(limits)
        """Use beyond the estimates that has found no room yet. It takes all that comes free."""
        self.is_unsent = False
        """Whether the last slot has grants that their holders have not heard of. It cannot age."""
        self._width = per / _SLOTS

    def advance(self, now: float) -> list[Slot]:
        """Let the slots go whose window has passed, and return them."""
        slots, gone = self.slots, []
        if self.is_unsent:
            slots[-1].until = now + self.window
        while slots and slots[0].until <= now + TINY * self.window:
            gone.append(slot := slots.popleft())
            add(self.used, slot.amounts, -1)
            if not slots:
                self.used = [0.0] * len(self.limits)
            self._pay(min(slot.until, now))
        return gone

    def fits(self, amounts: Amounts) -> bool:
        each = zip(amounts, self.used, self.owed, self.limits, strict=True)
        return all(amount + used + owed <= limit * (1 + TINY) for amount, used, owed, limit in each)

    def charge(self, amounts: Amounts, now: float) -> Slot:
        slots = self.slots
        if not slots or (now - slots[-1].opened >= self._width and not self.is_unsent):
            slots.append(Slot(now, now, [0.0] * len(amounts)))
        slot = slots[-1]
        slot.until = max(slot.until, now + self.window)
        add(slot.amounts, amounts)
        add(self.used, amounts)
        return slot

    def refund(self, slot: Slot, amounts: Amounts, now: float) -> None:
        amounts = list(map(min, amounts, slot.amounts))
        add(slot.amounts, amounts, -1)
        add(self.used, amounts, -1)
        self._pay(now)

    def owe(self, amounts: Amounts, now: float) -> None:
        add(self.owed, amounts)
        self._pay(now)

    def find(self, opened: float) -> Slot | None:
        return next((slot for slot in reversed(self.slots) if slot.opened == opened), None)

    def when(self, now: float, start: float, work: Amounts, size: Amounts, spare: float) -> float:
        """When the last of some requests of `size`, which come to `work`, could be granted.

        None is granted before `start`. They leave the share `spare` of each limit to come free
        evenly over the next window, so that a latecomer never waits for the whole of one.
        """
        latest = start
        for at, limit in enumerate(self.limits):
            rounds, owed = divmod(self.owed[at], limit)
            each_round = size[at] * math.floor(limit / size[at] + TINY) if size[at] else limit
            more = max(0, math.ceil((work[at] + owed) / each_round - TINY) - 1)
            rest = work[at] + owed - more * each_round
            time = max(start, self._when_free(at, now, rest, size[at], spare * limit))
            latest = max(latest, time + (rounds + more) * self.window)
        return latest

    def _when_free(self, at: int, now: float, amount: float, last: float, spare: float) -> float:
        """For one limit. The `last` of the amount may dip into what is spare."""
        limit, window, time = self.limits[at], self.window, now
        if amount + spare <= limit - self.used[at]:
            return now
        least, before_last = amount - TINY * limit, max(0.0, amount - last)
        ends = [(slot.until, slot.amounts[at]) for slot in self.slots] + [(now + window, 0.0)]
        for later in range(1 + (amount + spare > limit)):
            room = limit * (1 + later) - self.used[at]
            for end, freed in ends:
                # Until `end` there is only `room`, and what is spare must last as long.
                end += later * window
                if room >= least:
                    end -= (room - before_last) * window / spare if spare else math.inf
                if end > time:
                    time = end
                room += freed
        return time

    def _pay(self, now: float) -> None:
        each = zip(self.owed, self.limits, self.used, strict=True)
        paid = [max(0.0, min(owed, limit - used)) for owed, limit, used in each]
        if any(paid):
            add(self.owed, paid, -1)
            self.charge(paid, now)


def add(totals: list[float], amounts: Amounts, times: float = 1) -> None:
    for at, amount in enumerate(amounts):
        totals[at] = max(0.0, totals[at] + times * amount)
