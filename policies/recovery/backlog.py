"""Knots that wait for an attempt, because so many are being broken already.

If thousands of attempts ran at once, each would time out behind the messages of the others, and no
knot would be broken. The backlog owns the count of running attempts and the queue of cases that
wait. It keeps both for each set of domains, so a slow domain holds up only the knots that it is in.
"""

from collections import Counter, deque

from unknot.core.recovery import Verdict
from unknot.policies.recovery.cases import Case, Phase
from unknot.policies.recovery.graph import Knot
from unknot.policies.recovery.obstruction import knots_without

MAX_ATTEMPTS = 128
"""How many attempts run at once on knots in the same domains. Further knots wait."""

Domains = frozenset[str]


class Backlog:
    """The running attempts, and the knots that wait behind them, for each set of domains."""

    def __init__(self) -> None:
        self._running: Counter[Domains] = Counter()
        self._waiting: dict[Domains, deque[tuple[Case, Verdict]]] = {}

    def began(self, case: Case) -> None:
        self._running[_domains_of(case)] += 1

    def ended(self, case: Case) -> None:
        domains = _domains_of(case)
        self._running[domains] -= 1
        if not self._running[domains]:
            del self._running[domains]

    def defer(self, case: Case, verdict: Verdict) -> bool:
        """Queue the case if it must wait. False if its attempt may begin now."""
        domains = _domains_of(case)
        if len(domains) == 1:  # its attempt waits for no message, so it cannot time out
            return False
        if self._running[domains] < MAX_ATTEMPTS or _can_spare_a_domain(case.knot):
            return False
        case.phase = Phase.DEFERRED
        self._waiting.setdefault(domains, deque()).append((case, verdict))
        return True

    def next_after(self, ended: Case) -> tuple[Case, Verdict] | None:
        """Take the longest-waiting case in the same domains as `ended`, if there is room for it."""
        domains = _domains_of(ended)
        if domains not in self._waiting or self._running[domains] >= MAX_ATTEMPTS:
            return None
        case, verdict = self._waiting[domains].popleft()
        if not self._waiting[domains]:
            del self._waiting[domains]
        case.phase = Phase.IDLE
        return case, verdict

    def clear(self) -> None:
        for waiting in self._waiting.values():
            for case, _ in waiting:
                case.phase = Phase.IDLE
        self._waiting.clear()


def _domains_of(case: Case) -> Domains:
    return frozenset(case.knot.domains())


def _can_spare_a_domain(knot: Knot) -> bool:
    """Whether a knot is left when one domain's waits are removed.

    That domain may have invented its waits, to put a real knot behind attempts that it holds up.
    """
    return any(knots_without(knot.nodes, [domain]) for domain in knot.domains())
