"""One executor's admission: it checks and reserves in one step, and says what runs next."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from unknot.policies.admission.caution import Cautions, planned_budget, planned_time
from unknot.policies.admission.contracts import LEAST_TERM, Contracts
from unknot.policies.admission.counters import largest_bound, relaxed_deadline
from unknot.policies.admission.crowding import Squeeze, crowds_out_a_contract
from unknot.policies.admission.envelope import Envelope
from unknot.policies.admission.ledger import (
    USABLE_SHARE,
    Certifier,
    Contract,
    Job,
    Ledger,
    Outlook,
    Promise,
    reserved,
)
from unknot.policies.admission.proposers import Proposer, Proposers
from unknot.policies.admission.service import COLD_BELOW, ServiceModel, estimate
from unknot.policies.admission.settings import Admission
from unknot.transport.admission import (
    SLA,
    Account,
    ArrivalBound,
    Basis,
    Counter,
    Evictable,
    Lease,
    ReducedConcurrency,
    ResidualCapacity,
    Terms,
)

_RETRY_OUTAGE_AFTER_MEANS = 30
_LONGEST_PROBE_PAUSE_IN_MEANS = 1000


class Accepted(Struct, frozen=True):
    job: Job
    basis: Basis
    required: float
    certified: float


class Refused(Struct, frozen=True):
    reason: str
    required: float
    certified: float
    retry_after: float
    counters: tuple[Counter, ...]


class Executor:
    def __init__(
        self, settings: Admission, slots: int, max_queued: int, now: float, ids: Iterator[int]
    ) -> None:
        self.evictable = frozenset(settings.evictable)
        self._max_queued = max_queued
        self._cautions = Cautions()
        self._squeeze = Squeeze()
        self.model = ServiceModel()
        self.ledger = Ledger(slots)
        self.contracts = Contracts(self._cautions, ids)
        self.proposers = Proposers()
        self.envelope = Envelope(slots, now)
        self.total = Account()

    def offered(self, name: str, now: float) -> Proposer:
        proposer = self.proposers.get(name, now)
        proposer.arrivals.note(now)
        return proposer

    def decide(
        self, proposer: Proposer, method: str, terms: Terms, now: float, latest: float | None = None
    ) -> Accepted | Refused:
        """Test a task, and reserve for it if it passes. `latest` is its chain's own deadline."""
        ledger, sla = self.ledger, terms.sla
        job = Job(method, self.model.pool(method), self.model.kind(method, terms.size))
        known, caution = estimate(job.pool, job.kind), self._cautions.of(sla)
        outlook = self._outlook(now)
        due = now + planned_time(sla) if latest is None else min(latest, now + planned_time(sla))
        work = known.mean if known.count else self.model.mean
        latest_start = due - outlook.drift * known.quantile(caution.quantile)
        promise = job.promise = Promise(sla, proposer, caution, due, work, latest_start)
        certifier = ledger.certifier(promise, outlook)
        certified = max(0.0, certifier(USABLE_SHARE, 0.0))

        barred = self._bar(work, outlook)
        basis = self._basis(job, promise, terms, None if barred else certified, now)
        if basis is None:
            return self._refuse(job, promise, outlook, certified, certifier, barred)
        promise.basis = basis
        proposer.account.accepted += 1
        self.total.accepted += 1
        if basis != "evictable":
            proposer.open_tasks += 1
            caution.open_tasks += 1
            ledger.enqueue(job, promise)
        return Accepted(
            job, basis, work, max(certified, work) if basis == "certified" else certified
        )

    def count_refusal(self, proposer: Proposer, refusal: Refused) -> None:
        for account in (proposer.account, self.total):
            account.refused += 1
            account.countered += bool(refusal.counters)

    def plain_job(self, method: str) -> Job:
        pool = self.model.pool(method)
        return Job(method, pool, pool)

    def started(self, job: Job, now: float) -> None:
        promise = job.promise
        job.started_at = now
        job.kind.running += 1
        if promise is None or promise.basis != "evictable":
            self.ledger.running[job] = None
            if promise is not None:
                self.ledger.dequeue(job, promise)

    def ended(self, job: Job, now: float, *, finished: bool, missed: bool) -> float:
        """Free the job's reservation, however it ended. Returns the penalty that is charged."""
        promise = job.promise
        if job.started_at is not None:
            job.kind.running -= 1
            self.ledger.running.pop(job, None)
            self._learn(job, now - job.started_at, now, finished=finished, missed=missed)
        if promise is None or promise.basis == "evictable":
            return 0.0
        if job.started_at is None:
            self.ledger.dequeue(job, promise)
        proposer, sla = promise.proposer, promise.sla
        proposer.open_tasks -= 1
        promise.caution.open_tasks -= 1
        if not (finished or missed):
            return 0.0
        promise.caution.note(planned_budget(sla), missed=missed or now > promise.due)
        penalty = proposer.settle(sla.error_budget, sla.penalty, missed=missed)
        if missed:
            if promise.basis == "probe":
                job.pool.probe_missed_at = now
            for account in (proposer.account, self.total):
                account.missed += 1
                account.penalty += penalty
        return penalty

    def count_eviction(self, promise: Promise) -> None:
        promise.proposer.account.evicted += 1
        self.total.evicted += 1

    def sign(
        self, name: str, holder: int, method: str, sla: SLA, bound: ArrivalBound, now: float
    ) -> Lease | Refused:
        self.contracts.release(name, holder)  # the answer to its last request may have been lost
        pool, outlook, ledger = self.model.pool(method), self._outlook(now), self.ledger
        contract = Contract(name, holder, method, pool, sla, bound, now)
        term = self._term(name, now)
        if not pool.count:
            reason = f"it has never run {method}, so it knows no worst case: delegate some first"
            return Refused(reason, 0.0, 0.0, 0.0, ())
        if not self.contracts.has_room_for(name):
            return Refused("it holds as many contracts as it may: end one", 0.0, 0.0, term, ())

        def headroom(candidate: ArrivalBound) -> tuple[float, float]:
            return self.contracts.headroom(contract, candidate, ledger, outlook)

        spare_rate, slack = headroom(bound)
        if spare_rate >= 0 and slack >= 0:
            contract.lapses_at = now + term
            return Lease(self.contracts.add(contract), term)
        if spare_rate < 0:
            reason = "the rate does not fit beside its other contracts"
            required = term * outlook.drift * bound.rate * pool.mean
            certified = required + term * spare_rate
        else:
            reason = "a full burst would not be done in time beside what it has promised"
            required = bound.burst * pool.mean
            certified = required + slack
        smaller = largest_bound(bound, lambda candidate: min(headroom(candidate)) >= 0)
        counters = (ReducedConcurrency(smaller.burst, smaller),) if smaller else ()
        return Refused(reason, required, max(0.0, certified), term, counters)

    def renew(self, name: str, contract_id: int, now: float) -> Lease | None:
        if (contract := self.contracts.find(contract_id, name, now)) is None:
            return None
        contract.lapses_at = now + self._term(name, now)
        return Lease(contract_id, contract.lapses_at - now)

    def capacity(self, name: str | None, now: float) -> ResidualCapacity:
        """As the proposer `name` sees it, or with None the operator."""
        ledger, outlook = self.ledger, self._outlook(now)
        proposer = self.proposers.get(name, now) if name is not None else None
        burst_length = proposer.arrivals.burst_length() if proposer else 0.0
        horizon = max(ledger.last_due() - now, burst_length or LEAST_TERM)
        committed = outlook.slots.work + ledger.queued_work()
        spare = USABLE_SHARE * outlook.pace * ledger.slots * horizon - committed
        return ResidualCapacity(
            slot_seconds=max(0.0, spare - reserved(outlook.reserves, horizon)),
            horizon=horizon,
            committed=committed,
            contracted=sum(reserve.rate for reserve in outlook.reserves),
            free_slots=ledger.free_slots(),
            running=len(ledger.running),
            queued=len(ledger.queue),
            burst_length=burst_length,
            account=replace(proposer.account if proposer else self.total),
        )

    def _term(self, name: str, now: float) -> float:
        return max(LEAST_TERM, self.proposers.get(name, now).arrivals.burst_length())

    def _outlook(self, now: float) -> Outlook:
        drift = self.model.drift(now)
        pace = 1 / (drift * self._cautions.margin_of_accepted())
        reserves = self.contracts.reserves(now, drift)
        return Outlook(now, drift, self.ledger.in_slots(now), pace, reserves)

    def _bar(self, work: float, outlook: Outlook) -> str | None:
        """Why a task of this much work cannot be had now, whatever its deadline."""
        if (queued := len(self.ledger.queue)) >= self._max_queued:
            return f"its mailbox is full, with {queued} tasks"
        if outlook.reserves and crowds_out_a_contract(work, self.ledger, outlook):
            return "so long a task would take a slot that its contracts need"
        if self._squeeze.bars(work, self.ledger, outlook):
            return "long tasks hold half its slots or more, and short ones are being turned away"
        return None

    def _basis(
        self, job: Job, promise: Promise, terms: Terms, certified: float | None, now: float
    ) -> Basis | None:
        """`certified` is None for a task that is barred."""
        ledger = self.ledger
        if isinstance(terms.taken, Evictable):
            return "evictable" if job.method in self.evictable else None
        if terms.contract is not None:
            contract = self.contracts.find(terms.contract, promise.proposer.name, now)
            covered = contract and (contract.method, contract.sla) == (job.method, terms.sla)
            if contract and covered and contract.spend(now):
                return "contract"
        if certified is None:
            return None
        free = ledger.free_slots() > 0
        if job.pool.count < COLD_BELOW:
            return "cold start" if free or len(ledger.queue) < ledger.slots else None
        if promise.latest_start >= now and (free or promise.work <= certified):
            return "certified"
        return "probe" if free and self._is_worth_a_try(job, promise, now) else None

    def _is_worth_a_try(self, job: Job, promise: Promise, now: float) -> bool:
        """A pessimistic estimate that refused everything would never learn better."""
        if job.kind.running:
            return False
        # Runs that all hung until their deadline say nothing of how long one takes now.
        cut_short_at = estimate(job.pool, job.kind).cut_short_at
        stale = cut_short_at is not None and (
            now - cut_short_at > _RETRY_OUTAGE_AFTER_MEANS * promise.work
        )
        if stale:
            return True
        # Caution cannot hold back a probe, so probes would miss beyond any budget. While it is
        # overspent, they may miss once in the time that one slot takes to earn a miss.
        if promise.caution.margin > 1:
            pause = min(1 / planned_budget(promise.sla), _LONGEST_PROBE_PAUSE_IN_MEANS)
            if now - job.pool.probe_missed_at < pause * job.pool.mean:
                return False
        return now + promise.work <= promise.due

    def _refuse(
        self,
        job: Job,
        promise: Promise,
        outlook: Outlook,
        certified: float,
        certifier: Certifier,
        barred: str | None,
    ) -> Refused:
        ledger, proposer, now = self.ledger, promise.proposer, outlook.now
        counters: list[Counter] = []
        burst_length = proposer.arrivals.burst_length()
        backlog = (outlook.slots.work + ledger.queued_work()) / (outlook.pace * ledger.slots)
        retry_after = min(backlog, burst_length)
        cold = job.pool.count < COLD_BELOW
        too_long = promise.latest_start < now and not cold
        if barred:
            reason, certified = barred, 0.0
        elif cold:
            reason, certified = "it is still learning how long this takes, and is busy", 0.0
        elif too_long:
            own_time = promise.due - promise.latest_start
            reason = f"such a task can take {own_time:.3g} s, and has {promise.due - now:.3g} s"
            certified, retry_after = 0.0, burst_length
        else:
            reason = f"it has promised {backlog:.3g} s of work already"
            self._squeeze.note_refusal(promise, outlook)
        if not (barred or cold) and (relaxed := relaxed_deadline(ledger, promise, certifier, now)):
            counters.append(relaxed)
        if proposer.open_tasks and not too_long:
            counters.append(ReducedConcurrency(proposer.open_tasks))
        if job.method in self.evictable:
            counters.append(Evictable())
        return Refused(reason, promise.work, certified, retry_after, tuple(counters))

    def _learn(self, job: Job, seconds: float, now: float, *, finished: bool, missed: bool) -> None:
        if finished:
            self.envelope.note(job.method, seconds, now)
        # With no history, a run that its caller cancelled early would pass for a short one.
        if finished or missed or job.pool.count:
            self.model.learn(job.pool, job.kind, seconds, now, cut_short=not finished)
