"""One executor's admission. It tests and reserves in one step, and says what runs next.

It owns the ledger and everything that is learned. It has no clock: each method is told the time.
Every job that is accepted or started must be ended exactly once.
"""

import math
from collections import Counter as Tally
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from unknot.core.terms import (
    SLA,
    Account,
    ArrivalBound,
    Basis,
    ContractLease,
    Counter,
    Evictable,
    ReducedConcurrency,
    ResidualCapacity,
    TaskEnding,
    Terms,
)
from unknot.policies.admission.caution import Cautions, planned_budget, planned_time
from unknot.policies.admission.contracts import LEAST_TERM, Contracts
from unknot.policies.admission.counters import relaxed_deadline
from unknot.policies.admission.crowding import (
    LongTaskLimit,
    crowds_out_a_contract,
    next_try_beside_contracts,
)
from unknot.policies.admission.decisions import Accepted, Refused
from unknot.policies.admission.envelope import Envelope
from unknot.policies.admission.forecast import Forecast, Milestone
from unknot.policies.admission.jobs import Job, Promise
from unknot.policies.admission.ledger import (
    USABLE_SHARE,
    Certifier,
    Contract,
    Ledger,
    Outlook,
    reserved,
)
from unknot.policies.admission.nesting import NestedLimit
from unknot.policies.admission.proposers import Proposer, Proposers
from unknot.policies.admission.service import COLD_BELOW, HISTORY, size_class
from unknot.policies.admission.settings import Admission
from unknot.policies.admission.share import PlainShare

__all__ = ["Accepted", "Executor", "Refused"]

_TIMER_ERROR = 0.002
"""Added to a pause, so that a caller who sleeps for `retry_after` does not wake just before it."""


class _Bar(Struct, frozen=True):
    """Why a task cannot be had now, whatever its deadline."""

    reason: str
    until: float = -math.inf
    """When it lifts, if time alone will do that."""


class _Proposal(Struct, frozen=True):
    """A task under test, with what has been worked out about it."""

    job: Job
    promise: Promise
    forecast: Forecast
    """Of the first item or of the end, whichever leaves less time to wait."""
    outlook: Outlook
    certifier: Certifier
    certified: float
    barred: _Bar | None

    @property
    def is_cold(self) -> bool:
        return self.forecast.runs < COLD_BELOW


class Executor:
    """One actor's admission: it decides proposals, orders jobs and learns from their ends."""

    def __init__(
        self, settings: Admission, slots: int, max_queued: int, now: float, ids: Iterator[int]
    ) -> None:
        self.evictable = frozenset(settings.evictable)
        self._max_queued = max_queued
        self._cautions = Cautions()
        self._long_tasks = LongTaskLimit()
        self._share = PlainShare(slots)
        self._nested: dict[str, NestedLimit] = {}
        self._open_tasks: Tally[str] = Tally()
        self._ends, self._first_items = Milestone(""), Milestone(" to its first item")
        self.model = self._ends.model
        self.ledger = Ledger(slots)
        self.contracts = Contracts(self._cautions, ids)
        self.proposers = Proposers()
        self.envelope = Envelope(slots, now)
        self.total = Account(on_time=0)

    # Proposals

    def offered(self, name: str, now: float, *, takes_counter: bool = False) -> Proposer:
        proposer = self.proposers.get(name, now)
        proposer.arrivals.note(now)
        if takes_counter and proposer.account.taken < proposer.account.countered:
            proposer.account.taken += 1
            self.total.taken += 1
        return proposer

    def decide(
        self, proposer: Proposer, method: str, terms: Terms, now: float, latest: float | None = None
    ) -> Accepted | Refused:
        """Test a task, and reserve for it if it passes. `latest` is its chain's own deadline."""
        proposal = self._propose(proposer, method, terms, now, latest)
        job, promise, certified = proposal.job, proposal.promise, proposal.certified
        if (basis := self._basis(proposal, terms)) is None:
            return self._refuse(proposal)
        promise.basis = basis
        proposer.account.accepted += 1
        self.total.accepted += 1
        if basis != "evictable":
            proposer.open_tasks += 1
            promise.caution.open_tasks += 1
            self._open_tasks[method] += 1
            self.ledger.enqueue(job, promise)
        if basis == "certified":
            certified = max(certified, promise.work)
        return Accepted(job, basis, promise.work, certified)

    def count_refusal(self, proposer: Proposer, refusal: Refused) -> None:
        for account in (proposer.account, self.total):
            account.refused += 1
            account.countered += bool(refusal.counters)

    def count_eviction(self, promise: Promise) -> None:
        promise.proposer.account.evicted += 1
        self.total.evicted += 1

    def count_ending(self, promise: Promise, ending: TaskEnding) -> None:
        for account in (promise.proposer.account, self.total):
            account.on_time = (account.on_time or 0) + (ending == "on_time")
            account.failed += ending == "failed"
            account.cancelled += ending == "cancelled"

    # Plain calls

    def plain_job(self, method: str) -> Job:
        pool = self.model.pool(method)
        return Job(method, None, pool, pool)

    def note_plain_waiting(self, method: str | None, now: float) -> None:
        """Say which plain call is first in line, or that none waits."""
        self._share.note_waiting(method, self.model.mean, now)

    def plain_goes_first(self, now: float) -> bool:
        """Whether a free slot should go to the waiting plain call, though accepted tasks wait."""
        if (method := self._share.method) is None or not self._share.is_owed(now):
            return False
        work, ledger = self._plain_work(method), self.ledger
        outlook = self._outlook(now)
        outlook = replace(
            outlook, slots=ledger.in_slots(now, work), pace=USABLE_SHARE * outlook.pace
        )
        # A task that was tested with this call counted can bear it. Any other must have the slack.
        return all(
            slack >= 0 or (job.promise is not None and job.promise.room_for_plain >= work)
            for job, slack in zip(ledger.queue, ledger.slacks(outlook), strict=True)
        )

    # Runs

    def started(self, job: Job, now: float) -> None:
        promise, ledger = job.promise, self.ledger
        job.started_at = now
        if promise is None and ledger.queue:
            job.charged = self._plain_work(job.method)
            self._share.charge(job.charged, self.model.mean, now)
            for queued in ledger.queue:
                assert queued.promise is not None
                queued.promise.room_for_plain -= job.charged
        if promise is None or promise.basis != "evictable":
            ledger.running[job] = None
            if promise is not None:
                ledger.dequeue(job, promise)

    def wrote_first_item(self, job: Job, now: float) -> None:
        job.has_first_item = True
        self._learn(self._first_items, job, now, cut_short=False, missed=False)

    def waits_for_reader(self, job: Job, now: float, *, waits: bool) -> None:
        job.reader_seconds = job.waited_for_reader(now)
        job.reader_waited_since = now if waits else math.inf

    def ended(self, job: Job, now: float, *, finished: bool, missed: bool) -> float:
        """Free the job's reservation, however it ended. Returns the penalty that is charged."""
        promise, waited = job.promise, job.waited_for_reader(now)
        late = missed or (finished and promise is not None and now - waited > promise.ends_by)
        self._release(job, now)
        if job.started_at is not None:
            if finished:
                self.envelope.note(job.method, job.worked(now), now)
            if missed and promise and promise.sla.first_item and not job.has_first_item:
                self._learn(self._first_items, job, now, cut_short=True, missed=True)
            # A run that its caller or reader ended says little, and with no history, nothing.
            elif finished or missed or (job.pool.count and not waited):
                self._learn(self._ends, job, now, cut_short=not finished, missed=late)
        if promise is None or promise.basis == "evictable" or not (finished or missed):
            return 0.0
        if not late and (limit := self._nested.get(job.method)) is not None:
            limit.note_success(planned_budget(promise.sla), now)
        return self._settle(promise, late=late, missed=missed)

    def failed_inside(self, job: Job, now: float, retry_after: float) -> float:
        """End a task that failed because a delegation which it made did. Returns the penalty.

        It is a miss. Its running time is not learned, since it says nothing of a whole run's.
        """
        assert job.promise is not None
        running = sum(each.method == job.method for each in self.ledger.running)
        self._release(job, now)
        penalty = self._settle(job.promise, late=True, missed=True)
        if job.promise.caution.margin > 1:
            limit = self._nested.setdefault(job.method, NestedLimit(self.ledger.slots))
            limit.note_failure(running, retry_after, now)
        return penalty

    # Contracts and figures

    def sign(
        self, name: str, holder: int, method: str, sla: SLA, bound: ArrivalBound, now: float
    ) -> ContractLease | Refused:
        self.contracts.release(name, holder)  # the answer to its last request may have been lost
        self._age(self._ends, method, None, now)
        contract = Contract(name, holder, method, self.model.pool(method), sla, bound, now)
        return self.contracts.sign(contract, self._term(name, now), self.ledger, self._outlook(now))

    def renew(self, name: str, contract_id: int, now: float) -> ContractLease | None:
        if (contract := self.contracts.find(contract_id, name, now)) is None:
            return None
        contract.lapses_at = now + self._term(name, now)
        return ContractLease(contract_id, contract.lapses_at - now)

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
        drift, owed = self.model.drift(now), self._owed_to_plain(now)
        pace = 1 / (drift * self._cautions.margin_of_accepted())
        reserves = self.contracts.reserves(now, drift)
        return Outlook(now, drift, self.ledger.in_slots(now, owed), pace, reserves)

    def _plain_work(self, method: str) -> float:
        pool = self.model.pool(method)
        return pool.mean if pool.count else self.model.mean

    def _owed_to_plain(self, now: float) -> float:
        """At least one task's work, so that many quick calls need room only once."""
        if (method := self._share.method) is None or not self._share.is_owed(now):
            return 0.0
        return max(self._plain_work(method), self.model.mean)

    # The test

    def _propose(
        self, proposer: Proposer, method: str, terms: Terms, now: float, latest: float | None
    ) -> _Proposal:
        sla, size = terms.sla, size_class(terms.size)
        self._age(self._ends, method, size, now)
        if sla.first_item is not None:
            self._age(self._first_items, method, size, now)
        job = Job(method, size, self.model.pool(method), self.model.kind(method, size))
        caution, outlook = self._cautions.of(sla), self._outlook(now)
        allowed = planned_time(sla) if latest is None else min(latest - now, planned_time(sla))
        due = ends_by = now + allowed
        forecast = self._ends.forecast(method, size, allowed, caution.quantile, now)
        work, risk = forecast.history.mean if job.pool.count else self.model.mean, forecast.risk
        if sla.first_item is not None and sla.first_item < allowed:
            first = self._first_items.forecast(method, size, sla.first_item, caution.quantile, now)
            due, risk = now + sla.first_item, max(risk, first.risk)
            tighter = first if first.laxity < forecast.laxity else forecast
            forecast = replace(tighter, risk=risk, runs=max(first.runs, forecast.runs))
        caution.note_offer(risk)
        promise = job.promise = Promise(
            sla, proposer, caution, due, ends_by, work, now + forecast.laxity
        )
        promise.room_for_plain = self._owed_to_plain(now)
        certifier = self.ledger.certifier(promise, outlook)
        certified = max(0.0, certifier(USABLE_SHARE, 0.0))
        barred = self._bar(job, promise, outlook)
        return _Proposal(job, promise, forecast, outlook, certifier, certified, barred)

    def _bar(self, job: Job, promise: Promise, outlook: Outlook) -> _Bar | None:
        ledger, open_tasks = self.ledger, self._open_tasks[job.method]
        if (queued := len(ledger.queue)) >= self._max_queued:
            return _Bar(f"its mailbox is full, with {queued} tasks")
        limit = self._nested.get(job.method)
        if limit is not None and not limit.allows(open_tasks, outlook.now):
            reason = "such tasks have been failing because an executor that they call is full"
            return _Bar(reason, limit.paused_until)
        if outlook.reserves and crowds_out_a_contract(promise.work, ledger, outlook):
            reason = "so long a task would take a slot that its contracts need"
            if open_tasks or not ledger.free_slots():
                return _Bar(reason)
            budget = self.contracts.strictest_budget()
            next_try = next_try_beside_contracts(job, promise, budget, ledger, outlook)
            if outlook.now < next_try:
                return _Bar(reason, next_try)
        if self._long_tasks.bars(promise.work, ledger, outlook):
            reason = "long tasks hold half its slots or more, and short ones are being turned away"
            return _Bar(reason)
        return None

    def _basis(self, proposal: _Proposal, terms: Terms) -> Basis | None:
        ledger, job, promise = self.ledger, proposal.job, proposal.promise
        forecast, now = proposal.forecast, proposal.outlook.now
        if isinstance(terms.taken, Evictable):
            return "evictable" if job.method in self.evictable else None
        if terms.contract is not None:
            contract = self.contracts.find(terms.contract, promise.proposer.name, now)
            covered = contract and (contract.method, contract.sla) == (job.method, terms.sla)
            if contract and covered and contract.spend(now):
                return "contract"
        if proposal.barred:
            return None
        free = ledger.free_slots() > 0
        if proposal.is_cold:
            return "cold start" if free or len(ledger.queue) < ledger.slots else None
        if forecast.laxity >= 0 and (free or promise.work <= proposal.certified):
            return "certified"
        if not free:
            return None
        if forecast.risk <= planned_budget(terms.sla):
            return "certified"
        return "probe" if self._wait_to_probe(proposal) <= 0 else None

    def _wait_to_probe(self, proposal: _Proposal) -> float:
        forecast, now = proposal.forecast, proposal.outlook.now
        next_at = forecast.probes.next_at(
            proposal.job, forecast.allowed, forecast.history, self.ledger.running, now
        )
        return next_at - now + _TIMER_ERROR if next_at >= now else 0.0

    def _refuse(self, proposal: _Proposal) -> Refused:
        job, promise, forecast = proposal.job, proposal.promise, proposal.forecast
        ledger, proposer, outlook = self.ledger, promise.proposer, proposal.outlook
        backlog = (outlook.slots.work + ledger.queued_work()) / (outlook.pace * ledger.slots)
        retry_after = max(min(backlog, proposer.arrivals.burst_length()), outlook.slots.first_free)
        cold = proposal.is_cold
        too_long = forecast.laxity < 0 and not cold
        certified = 0.0
        if proposal.barred:
            reason = proposal.barred.reason
            retry_after = max(retry_after, proposal.barred.until - outlook.now + _TIMER_ERROR)
        elif cold:
            reason = "it is still learning how long this takes, and is busy"
        elif too_long:
            reason = (
                f"such a task can take {forecast.slow_run:.3g} s{forecast.milestone}, "
                f"and has {forecast.allowed:.3g} s"
            )
            retry_after = max(retry_after, self._wait_to_probe(proposal))
            forecast.probes.note_refusal(planned_budget(promise.sla))
        else:
            reason = f"it has promised {backlog:.3g} s of work already"
            certified = proposal.certified
            self._long_tasks.note_refusal(promise, outlook)
        counters: list[Counter] = []
        if not (proposal.barred or cold) and (
            relaxed := relaxed_deadline(ledger, promise, proposal.certifier, outlook.now)
        ):
            counters.append(relaxed)
        if proposer.open_tasks and not too_long:
            counters.append(ReducedConcurrency(proposer.open_tasks))
        if job.method in self.evictable:
            counters.append(Evictable())
        return Refused(reason, promise.work, certified, retry_after, tuple(counters))

    # The end of a job

    def _release(self, job: Job, now: float) -> None:
        promise = job.promise
        self.ledger.end_run(job, now)
        if job.charged is not None and job.started_at is not None:
            self._share.charge(now - job.started_at - job.charged, self.model.mean, now)
        if promise is None or promise.basis == "evictable":
            return
        if job.started_at is None:
            self.ledger.dequeue(job, promise)
        promise.proposer.open_tasks -= 1
        promise.caution.open_tasks -= 1
        self._open_tasks[job.method] -= 1

    def _settle(self, promise: Promise, *, late: bool, missed: bool) -> float:
        """A task that passed only its p99 bound is `late`, and has not `missed`."""
        proposer, sla = promise.proposer, promise.sla
        promise.caution.note(planned_budget(sla), missed=late)
        penalty = proposer.settle(sla.error_budget, sla.penalty, missed=missed)
        if missed:
            for account in (proposer.account, self.total):
                account.missed += 1
                account.penalty += penalty
        return penalty

    def _age(self, milestone: Milestone, method: str, size: int | None, now: float) -> None:
        if runs := milestone.model.age(method, size, now):
            self._cautions.forgive(runs)

    def _learn(
        self, milestone: Milestone, job: Job, now: float, *, cut_short: bool, missed: bool
    ) -> None:
        seconds, promise = job.worked(now), job.promise
        probe_had = None
        if promise is not None and promise.basis == "probe":
            sla = promise.sla
            probe_had = planned_time(sla) if milestone is self._ends else sla.first_item
        probes, model = milestone.probes(job.method), milestone.model
        probes.note_run(job.size, seconds, now, probe_had=probe_had, missed=missed)
        if runs := model.learn(job.method, job.size, seconds, now, cut_short=cut_short):
            self._cautions.forgive(runs)
        if (
            probe_had
            and not missed
            and model.trust_quiet_time(job.method, job.size, probe_had, now)
        ):
            self._cautions.forgive(HISTORY)
