"""The fair order of a quota's waiters: between domains, and then between each one's tenants.

Both levels use self-clocked fair queueing (Golestani, 1994). A request's cost is its largest share
of any limit. A lane's first request is tagged with the cost at which it would end if all lanes were
served evenly, and the least tag goes first.
"""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, Final

from msgspec import Struct

from unknot.policies.quota.ledger import TINY, Amounts

LIGHT: Final = 0.1
"""A tenant is light while its use of the window is at most this share of every limit."""
_LEAST_PRICE: Final = 1 / 16
_MAX_COMPARED: Final = 64
"""A forecast looks at this many of the other lanes, and takes the rest to be like them."""


class Request(Struct, eq=False):
    """One reservation that waits for its grant."""

    owner: Any
    """Whoever waits. The policy only hands it back."""
    tenant: "Tenant"
    amounts: Amounts
    cost: float
    since: float
    due: float
    """The last moment at which a grant is of use."""


class Lane:
    """One party's place in the fair queue: a tenant's, or a calling domain's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.start = 0.0
        """Where its first request begins, by the clock of its level."""
        self.waiting = 0
        self.queued = 0.0
        """The cost of its waiters."""
        self.used = 0.0
        """Its share of the window."""
        self.size = 1.0
        """The cost of its first request, or of its last if none waits."""

    def price(self) -> float:
        """What a unit of cost adds to its tag. One that has had little goes ahead of the rest."""
        return 1.0 if self.used >= LIGHT else max(_LEAST_PRICE, (self.used / LIGHT) ** 2)

    def tag(self) -> float:
        return self.start + self.price() * self.size

    def serve(self, cost: float) -> float:
        """Move on past a request that is granted, and return its tag."""
        self.start += self.price() * cost
        return self.start


class Tenant(Lane):
    """One tenant of a calling domain, with its waiters in the order of their arrival."""

    def __init__(self, name: str, domain: "CallingDomain", limits: int) -> None:
        super().__init__(name)
        self.domain = domain
        self.requests: OrderedDict[Request, None] = OrderedDict()
        self.amounts = [0.0] * limits
        """Its use of each limit in the window."""
        self.slots = 0
        """How many of the ledger's slots name it."""
        self.refused = 0
        self.place: tuple[float, int, Tenant] | None = None

    def first(self) -> Request:
        return next(iter(self.requests))

    def set_used(self, share: float) -> None:
        for sign, each in ((-1, self.used), (1, share)):
            self.domain.used += sign * each
            self.domain.used_lightly += sign * each if each <= LIGHT else 0.0
        self.used = share


class CallingDomain(Lane):
    """A domain that asks for grants, with its tenants in their fair order."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tenants: dict[str, Tenant] = {}
        """Those that wait, or have had a grant in the window."""
        self.order: list[tuple[float, int, Tenant]] = []
        self.active: dict[Tenant, None] = {}
        self.clock = 0.0
        self.used_lightly = 0.0
        """The use of its light tenants together."""


class FairQueue:
    """All of a quota's waiters, by domain and then by tenant."""

    def __init__(self) -> None:
        self.domains: dict[str, CallingDomain] = {}
        self.waiting = 0
        self._active: dict[CallingDomain, None] = {}
        self._clock = 0.0
        self._serials = itertools.count()

    def in_order(self) -> list[CallingDomain]:
        return sorted(self._active, key=Lane.tag)

    def add(self, request: Request) -> None:
        tenant, domain = request.tenant, request.tenant.domain
        if not domain.waiting:
            domain.start, self._active[domain] = max(domain.start, self._clock), None
        if not tenant.waiting:
            tenant.start, domain.active[tenant] = max(tenant.start, domain.clock), None
        tenant.requests[request] = None
        self._count(request, 1)

    def remove(self, request: Request) -> None:
        del request.tenant.requests[request]
        self._count(request, -1)

    def serve(self, request: Request, *, in_turn: bool) -> None:
        """Remove a granted request. Out of turn it moves no clock, so others keep their claim."""
        tenant, domain = request.tenant, request.tenant.domain
        tags = domain.serve(request.cost), tenant.serve(request.cost)
        if in_turn:
            self._clock, domain.clock = max(self._clock, tags[0]), max(domain.clock, tags[1])
        self.remove(request)
        self._active.pop(domain, None)
        if domain.waiting:
            self._active[domain] = None  # it loses a tie with those that have waited longer

    def correct(self, tenant: Tenant, cost: float) -> None:
        """A grant has been settled for this much more than its estimate, or less."""
        tenant.start += cost
        tenant.domain.start += cost
        self._place(tenant)

    def cost_until(self, tenant: Tenant, cost: float, windows: float) -> float:
        """The cost that would be granted up to a new request, and with it.

        Each other lane is taken to ask for `windows` times its present use meanwhile.
        """
        domain = tenant.domain
        cost += tenant.queued
        cost += _others(tenant, cost, domain.clock, windows, domain.tenants, domain.active)
        return cost + _others(domain, cost, self._clock, windows, self.domains, self._active)

    def has_resting(self) -> bool:
        """Whether some tenant has had a grant in the window, and has no waiter."""
        return any(len(each.tenants) > len(each.active) for each in self.domains.values())

    def longest(self, newcomer: Tenant) -> Tenant:
        """The tenant that should lose a waiter when the queue is full."""
        own = newcomer.domain
        domain = max(self._active, key=lambda each: each.waiting)
        if domain.waiting <= own.waiting + 1:
            domain = own
            if (newcomer.waiting + 1) * len(own.active) >= own.waiting:
                return newcomer
        return max(domain.active, key=lambda each: each.waiting)

    def _count(self, request: Request, sign: int) -> None:
        tenant, domain = request.tenant, request.tenant.domain
        self.waiting += sign
        for lane in (tenant, domain):
            lane.waiting += sign
            lane.queued = lane.queued + sign * request.cost if lane.waiting else 0.0
        if sign < 0 or tenant.waiting == 1:
            self._place(tenant)
        if not tenant.waiting:
            del domain.active[tenant]
        if not domain.waiting:
            del self._active[domain]

    def _place(self, tenant: Tenant) -> None:
        order = tenant.domain.order
        if tenant.place is not None:
            del order[bisect.bisect_left(order, tenant.place[:2])]
            tenant.place = None
        if tenant.waiting:
            tenant.size = tenant.first().cost
            tenant.place = tenant.tag(), next(self._serials), tenant
            bisect.insort(order, tenant.place)
        if order:
            tenant.domain.size = order[0][2].size


def _others(
    own: Lane,
    cost: float,
    clock: float,
    windows: float,
    lanes: Mapping[str, Lane],
    active: Collection[Lane],
) -> float:
    """What the other lanes are granted while `own` is granted `cost`."""
    tag = (own.start if own.waiting else max(own.start, clock)) + own.price() * cost

    def granted(lane: Lane) -> float:
        # A request that comes later loses a tie.
        span = tag - lane.start + TINY if lane.waiting else tag - clock - TINY
        share = min(span / lane.price(), lane.queued + lane.used * windows + TINY)
        return max(0, math.floor(share / lane.size)) * lane.size

    total = 0.0
    resting = (each for each in itertools.islice(lanes.values(), _MAX_COMPARED) if not each.waiting)
    for group, count in (
        (active, len(active) - bool(own.waiting)),
        (resting, len(lanes) - len(active) - (not own.waiting)),
    ):
        if some := [each for each in itertools.islice(group, _MAX_COMPARED) if each is not own]:
            total += sum(map(granted, some)) * count / len(some)
    return total
