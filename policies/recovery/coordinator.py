"""The coordinator: it shows that recoveries cannot wait in a circle before any abort is sent.

`RecoveryCoordinator` owns the recovery edges in flight, which never form a cycle. `TokenServer`
owns the tokens, each of which lapses at the end of its lease. Two cover the same domain only if one
has kept the other waiting for a whole `timeout`, on account of a domain outside the other's knot.
"""

from collections.abc import Iterable
from functools import partial
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct

from unknot.core.checks import require_type
from unknot.core.errors import RecoveryInterlockError
from unknot.core.recovery import TokenAnswer, TokenRequest
from unknot.core.tables import remember
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.settings import LEASE_IN_TIMEOUTS, MAX_TIMEOUT_STRETCH

_MAX_REFUSED = 4096

RecoveryEdge = tuple[str, str]
"""The first domain's actor will wait for the second's to acknowledge an abort."""


class RecoveryCoordinator:
    """Keeps the recoveries that are in flight from waiting on each other in a circle.

    A recovery is a list of edges `(waiter, awaited)`: the first domain will wait for the second to
    acknowledge an abort. The coordinator grants or refuses at once, and never waits. The
    `"coordinated"` mode runs one for you, so make your own only to check a protocol of your own.

        coordinator = RecoveryCoordinator("alpha", serialized=True)
        coordinator.propose_recovery([("alpha", "beta")])
        coordinator.propose_recovery([("beta", "alpha")])  # raises RecoveryInterlockError

    Args:
        domain_id: The name of the domain that coordinates. Errors mention it.
        serialized: Whether every recovery is proposed here before it starts. If False, no
            guarantee can be given, and so every proposal is refused.

    Raises:
        TypeError: `domain_id` is not a string, or `serialized` is not a bool.
    """

    def __init__(self, domain_id: str, serialized: bool) -> None:
        require_type("domain_id", domain_id, str)
        require_type("serialized", serialized, bool)
        self.domain_id = domain_id
        self.serialized = serialized
        self._in_flight: dict[RecoveryEdge, None] = {}

    @property
    def in_flight(self) -> frozenset[RecoveryEdge]:
        """The edges that have been proposed and not yet released."""
        return frozenset(self._in_flight)

    def propose_recovery(self, edges: Iterable[RecoveryEdge]) -> None:
        """Take all of `edges` into flight, or none of them.

        Raises:
            RecoveryInterlockError: An edge is already in flight, the edges would close a cycle,
                or the coordinator is not `serialized`.
            TypeError: An edge is not a pair of domain names.
        """
        proposed = _checked(edges)
        if not self.serialized:
            raise RecoveryInterlockError(
                f"{self.domain_id} would recover without serialising, so its aborts could wait on "
                "other domains' for ever: pass serialized=True"
            )
        for waiter, awaited in proposed:
            if (waiter, awaited) in self._in_flight:
                raise RecoveryInterlockError(
                    f"a recovery {waiter} -> {awaited} is already in flight: wait for its release"
                )
        order: TopologicalSorter[str] = TopologicalSorter()
        for waiter, awaited in self._in_flight | proposed:
            order.add(awaited, waiter)
        try:
            order.prepare()
        except CycleError as error:
            raise RecoveryInterlockError(
                f"recoveries would wait on each other ({' -> '.join(map(str, error.args[1]))}): "
                "wait for one in flight to be released"
            ) from None
        self._in_flight |= proposed

    def release(self, edges: Iterable[RecoveryEdge]) -> None:
        """Take `edges` out of flight. One that is not in flight is ignored.

        Raises:
            TypeError: An edge is not a pair of domain names.
        """
        for edge in _checked(edges):
            self._in_flight.pop(edge, None)


def _checked(edges: Iterable[RecoveryEdge]) -> dict[RecoveryEdge, None]:
    if not isinstance(edges, Iterable):
        raise TypeError(f"edges is a list of pairs, like [('alpha', 'beta')], not {edges!r}")
    checked: dict[RecoveryEdge, None] = {}
    for edge in edges:
        is_pair = isinstance(edge, tuple | list) and len(edge) == 2
        if not is_pair or not all(isinstance(name, str) for name in edge):
            raise TypeError(f"an edge is a pair of domains, like ('alpha', 'beta'), not {edge!r}")
        checked[edge[0], edge[1]] = None
    return checked


class _Token(Struct):
    """A token that has been given out, and the end of its lease."""

    request: TokenRequest
    edges: list[RecoveryEdge]
    expiry: TimerEntry


class TokenServer:
    """Gives out one token at a time for each connected set of domains, on a lease."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._coordinator = RecoveryCoordinator(env.domain, serialized=True)
        self.tokens: dict[str, _Token] = {}
        self._owners: dict[str, set[str]] = {}
        """For each domain, the owners of the tokens that cover it."""
        self._refused: dict[str, tuple[float, float]] = {}
        """For each domain, when it was first and last refused since it had a token."""

    def request(self, sender: str, request: TokenRequest) -> None:
        held = self.tokens.get(sender)
        if held is not None and held.request.id < request.id:
            self._revoke(sender)  # a domain asks for one at a time, so its release was lost
            held = None
        granted = held.request.id == request.id if held else self._grant(sender, request)
        self._env.send(sender, TokenAnswer(request.id, granted))

    def release(self, sender: str, request_id: int) -> None:
        if (held := self.tokens.get(sender)) is not None and held.request.id == request_id:
            self._revoke(sender)

    def clear(self) -> None:
        for owner in list(self.tokens):
            self._revoke(owner)

    def _grant(self, owner: str, request: TokenRequest) -> bool:
        env = self._env
        edges = [] if request.callee == owner else [(owner, request.callee)]
        if self._must_wait(owner, request):
            return False
        try:
            self._coordinator.propose_recovery(edges)
        except RecoveryInterlockError:
            return False
        timeout = min(request.timeout, MAX_TIMEOUT_STRETCH * env.settings.timeout)
        expiry = env.after(LEASE_IN_TIMEOUTS * timeout, partial(self._revoke, owner))
        self.tokens[owner] = _Token(request, edges, expiry)
        self._refused.pop(owner, None)
        for domain in request.domains:
            self._owners.setdefault(domain, set()).add(owner)
        return True

    def _must_wait(self, asker: str, request: TokenRequest) -> bool:
        """A domain outside the asker's knot holds it up for no longer than `timeout`."""
        owners = {owner for domain in request.domains for owner in self._owners.get(domain, ())}
        if not owners:
            return False
        now, timeout = self._env.now, self._env.settings.timeout
        first, last = self._refused.get(asker, (now, now))
        if now - last > timeout:
            first = now
        remember(self._refused, asker, (first, now), _MAX_REFUSED)
        knot = set(request.domains)
        return now - first < timeout or any(
            owner in knot and knot.issuperset(self.tokens[owner].request.domains)
            for owner in owners
        )

    def _revoke(self, owner: str) -> None:
        token = self.tokens.pop(owner)
        self._env.timers.cancel(token.expiry)
        self._coordinator.release(token.edges)
        for domain in set(token.request.domains):
            self._owners[domain].remove(owner)
            if not self._owners[domain]:
                del self._owners[domain]
