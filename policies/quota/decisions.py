"""One quota's decisions: who is granted next, and whether a deadline can be met.

A flood that took a whole window at once would make everyone else wait for the next. So a tenant
that is not light is *paced*: it leaves a part of each limit to come free evenly through the window.
It still gets that part if nobody else asks for it.
"""

import heapq
import math
from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct

from unknot.core.quotas import QuotaInfo, TenantInfo
from unknot.policies.quota.lanes import LIGHT, CallingDomain, FairQueue, Request, Tenant
from unknot.policies.quota.ledger import TINY, Amounts, Ledger, Slot, add

MAX_WAITERS: Final = 10_000
MAX_TENANTS: Final = 10_000
"""How many tenants of one domain are told apart in a window. Further ones share the lane of the
tenant with no name."""
_MAX_REPORTED: Final = 20
_SPARE: Final = 0.1
"""The share of each limit that a paced tenant leaves to come free evenly."""
_SPARE_IF_CONTENDED: Final = 0.8
"""That share once the quota has been full in this window, and some tenant of it has no waiter."""
_SURGE: Final = 2.0
"""A forecast allows for the other lanes to ask this many times as fast as they have of late."""
_FORECAST_ROUNDS: Final = 4
_MEMORY: Final = 0.95
"""How much of an average is kept at each settlement."""


class Refusal(Struct, frozen=True):
    """A request that will not be granted, and why."""

    owner: Any
    reason: str
    wait: float
    """How long the request would have had to wait."""
    needs: float = 0.0
    """The time that a deadline must allow, if the deadline is the reason."""


class Saved(Struct, frozen=True, array_like=True):
    """A ledger as it is stored, so fields may only be appended. Times count from the saving."""

    names: list[str]
    slots: list[tuple[float, list[float]]]
    """The age of each slot's last grant, and its amounts."""
    owed: list[float]
    paused_for: float


class QuotaPolicy:
    """One quota's ledger and queue. It has no clock or I/O: each call is told the time."""

    def __init__(self, per: float, limits: Mapping[str, float]) -> None:
        self.per = per
        self.limits = limits
        self.ledger = Ledger(per, list(limits.values()))
        self._queue = FairQueue()
        self._queued = [0.0] * len(limits)
        self._paused_until = self._was_full_at = -math.inf
        self._usual_hold = 0.0
        """The usual seconds from a grant to its settlement, which a deadline must allow."""
        self._estimated = self._settled = 0.0
        self._granted = self._refused = 0

    def arrive(
        self, owner: object, who: tuple[str, str], amounts: Amounts, now: float, deadline: float
    ) -> tuple[Request, Refusal | None]:
        """Queue a request of a domain and a tenant. The refusal may be another waiter's."""
        self._advance(now)
        tenant = self._tenant(*who)
        due = deadline - self._usual_hold - self.ledger.margin
        request = Request(owner, tenant, amounts, self._cost(amounts), now, due)
        if deadline < math.inf and (wait := self._wait(request, now)) and now + wait > due:
            return request, self._refuse(request, "its deadline cannot be met", wait, is_late=True)
        refusal = None
        if self._queue.waiting >= MAX_WAITERS:
            longest = self._queue.longest(tenant)
            loser = request if longest is tenant else next(reversed(longest.requests))
            full = f"{MAX_WAITERS:,} requests wait, which is the limit, and its tenant has the most"
            refusal = self._refuse(loser, full, self._wait(loser, now))
            if loser is request:
                return request, refusal
        self._queue.add(request)
        add(self._queued, amounts)
        if refusal is not None:
            self.leave(loser)
        return request, refusal

    def leave(self, request: Request) -> None:
        if request in request.tenant.requests:
            self._queue.remove(request)
            add(self._queued, request.amounts, -1)
        self._drop_if_idle(request.tenant)

    def grant(self, now: float) -> tuple[list[tuple[Request, float]], float | None]:
        """The requests that are granted now, each with its slot's name, and when to ask again.

        Their window begins only at `sent`, and nothing more is granted until then.
        """
        ledger = self.ledger
        granted: list[tuple[Request, float]] = []
        self._advance(now)
        while self._queue.waiting:
            request, in_turn, later = self._next(now)
            if request is None:
                self._was_full_at = now
                soonest = ledger.slots[0].until if ledger.slots else math.inf
                return granted, max(min(later, soonest), self._paused_until)
            slot = ledger.charge(request.amounts, now)
            ledger.is_unsent = True
            self._attribute(slot, request.tenant, request.amounts, 1)
            self._queue.serve(request, in_turn=in_turn)
            add(self._queued, request.amounts, -1)
            granted.append((request, slot.opened))
            self._granted += 1
        return granted, None

    def sent(self, now: float) -> None:
        """The last grants have gone to their holders, so their window begins."""
        self._advance(now)
        self.ledger.is_unsent = False

    def settle(
        self, who: tuple[str, str], opened: float, counted: Amounts, used: Amounts, now: float
    ) -> None:
        """Replace a grant's estimate with its use. No more is refunded than its tenant has had."""
        self._advance(now)
        ledger, tenant = self.ledger, self._tenant(*who)
        less = [max(0.0, before - after) for before, after in zip(counted, used, strict=True)]
        more = [max(0.0, after - before) for before, after in zip(counted, used, strict=True)]
        slot = ledger.find(opened)
        if slot is not None and tenant in slot.takers:
            less = list(map(min, less, slot.takers[tenant]))
            ledger.refund(slot, less, now)
            self._attribute(slot, tenant, less, -1)
            held = max(0.0, now - (slot.until - ledger.window))
            self._usual_hold += (1 - _MEMORY) * (held - self._usual_hold)
        else:
            less = [0.0] * len(less)
        if any(more):
            ledger.owe(more, now)
            self._attribute(ledger.charge([0.0] * len(more), now), tenant, more, 1)
        before, after = self._cost(counted), self._cost(used)
        self._queue.correct(tenant, max(after - before, -self._share(less)))
        self._estimated = _MEMORY * self._estimated + before
        self._settled = _MEMORY * self._settled + min(after, 1.0)
        self._drop_if_idle(tenant)

    def back_off(self, seconds: float, now: float) -> list[Refusal]:
        """Pause everyone, and refuse the waiters whose deadlines come before the pause ends."""
        if now + seconds <= self._paused_until:
            return []
        self._paused_until = now + seconds
        tenants = [each for domain in self._queue.in_order() for each in domain.active]
        late = [each for tenant in tenants for each in tenant.requests if each.due < now + seconds]
        for request in late:
            self.leave(request)
        reason = "its provider has asked for a pause that outlasts the deadline"
        return [self._refuse(each, reason, seconds, is_late=True) for each in late]

    def save(self, now: float) -> Saved:
        self._advance(now)
        ledger = self.ledger
        slots = [(now + ledger.window - it.until, it.amounts[:]) for it in ledger.slots]
        return Saved([*self.limits], slots, ledger.owed[:], max(0.0, self._paused_until - now))

    def restore(self, saved: Saved, saved_at: float) -> None:
        """Take up a saved ledger, whose limits may differ. Its grants cannot be refunded."""

        def ours(amounts: Amounts) -> Amounts:
            return self.amounts_of(dict(zip(saved.names, amounts, strict=True)))

        for age, amounts in saved.slots:
            self.ledger.charge(ours(amounts), saved_at - age)
        self.ledger.owe(ours(saved.owed), saved_at)
        self._paused_until = max(self._paused_until, saved_at + saved.paused_for)

    def matters_for(self, now: float) -> float:
        """For how long a restart must still know of the ledger."""
        windows = 2 + self._cost(self.ledger.owed) + self._cost(self.ledger.used)
        return max(windows * self.ledger.window, self._paused_until - now)

    def report(self, address: str, now: float) -> QuotaInfo:
        self._advance(now)
        tenants = [each for it in self._queue.domains.values() for each in it.tenants.values()]
        shown = heapq.nlargest(_MAX_REPORTED, tenants, key=lambda each: each.used + each.queued)
        return QuotaInfo(
            address,
            self.per,
            dict(self.limits),
            self._named(self.ledger.used),
            self._named(self.ledger.owed),
            max(0.0, self._paused_until - now),
            self._queue.waiting,
            [self._describe(each, now) for each in shown],
            len(tenants) - len(shown),
            self._granted,
            self._refused,
        )

    def amounts_of(self, named: Mapping[str, float]) -> list[float]:
        return [named.get(name, 0.0) for name in self.limits]

    def _next(self, now: float) -> tuple[Request | None, bool, float]:
        """The request to grant and whether it is its turn, or else when there may be one."""
        if now < self._paused_until:
            return None, False, self._paused_until
        paced_until: float | None = None
        later, in_turn = math.inf, True
        for domain in self._queue.in_order():
            for *_, tenant in domain.order:
                request = tenant.first()
                # A promise outranks the pace, which may have slowed since it was made.
                if now < request.due and not self._is_light(tenant, request.cost):
                    if paced_until is None:
                        nothing = [0.0] * len(self.limits)
                        spare = self._spare(tenant, now)
                        paced_until = self.ledger.when(now, now, nothing, nothing, spare)
                    if paced_until > now + TINY * self.per:
                        later, in_turn = min(later, paced_until, request.due), False
                        if tenant.used <= LIGHT and self._has_had_its_fill(domain):
                            break
                        continue
                # Nobody overtakes one that lacks room, or a large request might never get it.
                return (request if self.ledger.fits(request.amounts) else None), in_turn, later
        return None, False, later

    def _is_light(self, tenant: Tenant, more: float) -> bool:
        is_small = tenant.used < TINY or tenant.used + more <= LIGHT
        # One whose estimates are too low looks small, but has run ahead of the others.
        is_ahead = tenant.start - tenant.domain.clock > LIGHT
        return is_small and not is_ahead and not self._has_had_its_fill(tenant.domain)

    def _has_had_its_fill(self, domain: CallingDomain) -> bool:
        """A domain can make up tenants, so its light ones together have only its fair share."""
        return domain.used_lightly * max(2, len(self._queue.domains)) > 1

    def _spare(self, tenant: Tenant, now: float, *, at_most: bool = False) -> float:
        if len(self._queue.domains) == len(tenant.domain.tenants) == 1:
            return _SPARE if tenant.name else 0.0  # a name suggests that there are others
        is_contended = now - self._was_full_at < self.ledger.window and self._queue.has_resting()
        return _SPARE_IF_CONTENDED if is_contended or at_most else _SPARE

    def _wait(self, request: Request, now: float) -> float:
        """How long a request would wait at the back of its tenant's lane."""
        tenant, queue, start = request.tenant, self._queue, max(now, self._paused_until)
        is_light = self._is_light(tenant, tenant.queued + request.cost)
        overuse = max(1.0, self._settled / self._estimated) if self._estimated else 1.0
        queued = sum(domain.queued for domain in queue.in_order()) + request.cost
        total = [each + own for each, own in zip(self._queued, request.amounts, strict=True)]
        each = list(zip(total, request.amounts, strict=True))
        size = [max(amount / (queue.waiting + 1), own) for amount, own in each]
        wait = 0.0
        for _ in range(_FORECAST_ROUNDS):
            ahead = queue.cost_until(tenant, request.cost, _SURGE * wait / self.per) - request.cost
            ahead *= overuse if wait else 1.0
            work = [own + amount * ahead / queued for amount, own in each]
            stays_light = is_light and ahead <= LIGHT
            spare = 0.0 if stays_light else self._spare(tenant, now, at_most=wait > 0)
            before, wait = wait, self.ledger.when(now, start, work, size, spare) - now
            if wait <= before + TINY * self.per:
                return before
        return wait

    def _refuse(self, request: Request, why: str, wait: float, *, is_late: bool = False) -> Refusal:
        request.tenant.refused += 1
        self._refused += 1
        self._drop_if_idle(request.tenant)
        needs = wait + self._usual_hold + 2 * self.ledger.margin if is_late else 0.0
        return Refusal(request.owner, why, wait, needs)

    def _advance(self, now: float) -> None:
        for slot in self.ledger.advance(now):
            for tenant, amounts in slot.takers.items():
                tenant.slots -= 1
                self._use(tenant, amounts, -1)
                self._drop_if_idle(tenant)

    def _attribute(self, slot: Slot, tenant: Tenant, amounts: Amounts, sign: int) -> None:
        if tenant not in slot.takers:
            slot.takers[tenant] = [0.0] * len(amounts)
            tenant.slots += 1
        add(slot.takers[tenant], amounts, sign)
        self._use(tenant, amounts, sign)

    def _use(self, tenant: Tenant, amounts: Amounts, sign: int) -> None:
        add(tenant.amounts, amounts, sign)
        tenant.set_used(self._share(tenant.amounts))

    def _tenant(self, domain_name: str, name: str) -> Tenant:
        domains = self._queue.domains
        if (domain := domains.get(domain_name)) is None:
            domain = domains[domain_name] = CallingDomain(domain_name)
        if name not in domain.tenants and len(domain.tenants) >= MAX_TENANTS:
            name = ""
        if name not in domain.tenants:
            domain.tenants[name] = Tenant(name, domain, len(self.limits))
        return domain.tenants[name]

    def _drop_if_idle(self, tenant: Tenant) -> None:
        domain = tenant.domain
        if not (tenant.waiting or tenant.slots) and domain.tenants.get(tenant.name) is tenant:
            del domain.tenants[tenant.name]
            if not domain.tenants:
                del self._queue.domains[domain.name]

    def _describe(self, tenant: Tenant, now: float) -> TenantInfo:
        waited = now - tenant.first().since if tenant.waiting else 0.0
        load = self._named(tenant.amounts), tenant.waiting, waited, tenant.refused
        return TenantInfo(tenant.domain.name, tenant.name, *load)

    def _share(self, amounts: Amounts) -> float:
        return max(each / limit for each, limit in zip(amounts, self.ledger.limits, strict=True))

    def _cost(self, amounts: Amounts) -> float:
        return max(self._share(amounts), 1000 * TINY)

    def _named(self, amounts: Amounts) -> dict[str, float]:
        return dict(zip(self.limits, amounts, strict=True))
