"""Knots that wait for an attempt, because so many are being broken already.

If thousands of attempts ran at once, each would time out behind the messages of the others, and no
knot would be broken. The backlog owns the count of running attempts and the cases that wait, both
by the knot's set of domains. So a domain that is slow, or lies, holds up only knots that need it.
"""

from collections import Counter, deque

from unknot.policies.recovery.cases import Case, Phase
from unknot.policies.recovery.graph import Knot
from unknot.policies.recovery.obstruction import knots_without
from unknot.transport.recovery import Verdict

MAX_ATTEMPTS = 128
"""For knots in the same domains."""

Domains = frozenset[str]


class Backlog:
    def __init__(self) -> None:
        self._running: Counter[Domains] = Counter()
        self._waiting: dict[Domains, deque[tuple[Case, Verdict]]] = {}

    def began(self, domains: Domains) -> None:
        self._running[domains] += 1

    def ended(self, domains: Domains) -> None:
        self._running[domains] -= 1
        if not self._running[domains]:
            del self._running[domains]

    def defer(self, case: Case, verdict: Verdict) -> bool:
        """Queue the case if it must wait. False if its attempt may begin now."""
        domains = frozenset(case.knot.domains())
        if len(domains) == 1:  # its attempt waits for no message, so it cannot time out
            return False
        if self._running[domains] < MAX_ATTEMPTS or _has_bystander(case.knot):
            return False
        case.phase = Phase.DEFERRED
        self._waiting.setdefault(domains, deque()).append((case, verdict))
        return True

    def take(self, domains: Domains) -> tuple[Case, Verdict] | None:
        """The case that has waited longest, if there is room for its attempt."""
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


def _has_bystander(knot: Knot) -> bool:
    """Whether it stands without one of its domains, which may have invented its part in it."""
    return any(knots_without(knot.nodes, [domain]) for domain in knot.domains())
