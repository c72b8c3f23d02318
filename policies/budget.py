"""The accounts behind `call_options(budget=...)`.

Each budget has one account, in the process that opened it, and every spend is decided there. So
no share is handed out that a lost host could strand, or that two hosts could both use.

Invariants:
- For each account, `spent + held <= limit`.
- A spend is accepted only once every budget around it has accepted it.
- A spend is refused only if it does not fit beside those that were accepted. If it might fit once
  an undecided one is refused, it waits for that.
"""

from collections import deque
from collections.abc import Callable
from fractions import Fraction
from typing import Final, NamedTuple, Protocol

MAX_WAITING: Final = 65_536
"""How many spends may wait on one account."""

MAX_AMOUNT: Final = 10**18

Amount = int | Fraction


class Refusal(NamedTuple):
    """Why an amount could not be drawn."""

    reason: str
    limit: float | None = None
    remaining: float | None = None


Answer = Callable[[Refusal | None], None]
"""Is given None if the spend was accepted."""


class Budget(Protocol):
    """Something to draw from, whether it is kept here or in another domain."""

    def draw(self, amount: float, answer: Answer) -> None:
        """Call `answer` exactly once, now or later."""


class BudgetAccount:
    """A budget that is kept here. `outer` is the budget that it is part of."""

    __slots__ = ("__weakref__", "_waiting", "held", "limit", "name", "on_spend", "outer", "spent")

    def __init__(
        self, limit: float, outer: Budget | None = None, on_spend: Callable[[], None] | None = None
    ) -> None:
        self.on_spend = on_spend
        self.name = ""
        """What other domains know it by, once they have been told of it."""
        self.limit = _exact(limit)
        self.outer = outer
        self.spent: Amount = 0
        self.held: Amount = 0
        """Spends that fit here, and about which a budget in another process has yet to answer."""
        self._waiting: deque[tuple[BudgetAccount, float, Answer]] | None = None

    def draw(self, amount: float, answer: Answer) -> None:
        exact = _exact(amount)
        accounts = [self]
        while isinstance(outer := accounts[-1].outer, BudgetAccount):
            accounts.append(outer)
        for account in accounts:
            if account.spent + exact > account.limit:
                answer(account.refuse(amount))
                return
        for account in accounts:
            if account.spent + account.held + exact > account.limit:
                account.defer(self, amount, answer)
                return
        for account in accounts:
            account.held += exact

        def settle(refusal: Refusal | None) -> None:
            for account in accounts:
                account.held -= exact
                account.spent += exact if refusal is None else 0
                if account.on_spend is not None:
                    account.on_spend()
            answer(refusal)
            for account in accounts:
                account.resume()

        if outer is None:
            settle(None)
        else:
            outer.draw(amount, settle)

    def refuse(self, amount: float) -> Refusal:
        limit, left = _plain(self.limit), _plain(self.limit - self.spent)
        reason = f"a spend of {amount:,} does not fit: {left:,} is left of a budget of {limit:,}"
        return Refusal(reason, limit, left)

    def defer(self, source: "BudgetAccount", amount: float, answer: Answer) -> None:
        if self._waiting is None:
            self._waiting = deque()
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append((source, amount, answer))
        else:
            answer(Refusal(f"{MAX_WAITING:,} spends already wait for an answer about this budget"))

    def resume(self) -> None:
        """Decide waiting spends in order, up to the first that must wait on."""
        # Taken out meanwhile, so that a spend which is settled at once does not recurse into here.
        waiting, self._waiting = self._waiting, None
        while waiting:
            room = self.limit - self.spent
            if room - self.held < _exact(waiting[0][1]) <= room:
                waiting.extend(self._waiting or ())
                self._waiting = waiting
                return
            source, amount, answer = waiting.popleft()
            source.draw(amount, answer)


def _exact(amount: float) -> Amount:
    """By its decimal spelling, so that three spends of 0.1 fit a budget of 0.3."""
    return amount if isinstance(amount, int) else Fraction(repr(float(amount)))


def _plain(amount: Amount) -> float:
    return int(amount) if amount.denominator == 1 else float(amount)
