"""An executor: a cell whose slots go to accepted delegations first, earliest deadline first."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from unknot.actors.admission.keys import KeyTable, SharedRun
from unknot.actors.admission.refusals import refusal_error
from unknot.actors.call import DONE, FOLLOWING, READY, Call
from unknot.actors.cell import NOTICED, WATCHED, Cell, Plan
from unknot.policies.admission.executor import Accepted, Executor, Refused
from unknot.policies.admission.ledger import Job
from unknot.policies.admission.proposers import MAX_PROPOSERS, Proposer
from unknot.policies.admission.settings import Admission
from unknot.policies.events import (
    DelegationAccepted,
    DelegationEvicted,
    DelegationMissed,
    DelegationRefused,
)
from unknot.transport.admission import Evictable, ReducedConcurrency, Terms
from unknot.transport.errors import Evicted

if TYPE_CHECKING:
    from unknot.actors.core import Core


class Gate(Cell):
    admits = True

    def __init__(self, domain: "Core", address: str, plan: Plan, settings: Admission) -> None:
        super().__init__(domain, address, plan)
        self.executor = Executor(
            settings, plan.concurrency, plan.mailbox, domain.time(), domain.ids
        )
        self.ordinary, self.free = False, 0
        self._jobs: dict[Call, Job] = {}
        self._standby: dict[Call, None] = {}
        """Evictable tasks that wait for an idle slot."""
        self._revocable: dict[Call, None] = {}
        """Evictable tasks in a slot."""
        self._evicting: dict[Call, None] = {}
        self._deferred: dict[Proposer, dict[Call, None]] = {}
        """Tasks whose proposer took `ReducedConcurrency`. They hold no reservation yet."""
        self._deferred_by: dict[Call, Proposer] = {}
        self._keys: dict[str, KeyTable] = {}
        self._following: dict[Call, SharedRun] = {}

    def has_waiting(self) -> bool:
        return bool(self.queued or self.executor.ledger.queue or self._standby or self._deferred_by)

    def waiting(self) -> Iterator[Call]:
        yield from (job.ticket for job in self.executor.ledger.queue)
        yield from self._standby
        yield from self._deferred_by
        yield from super().waiting()

    def followers(self) -> list[Call]:
        return list(self._following)

    def post(self, call: Call, from_turn: bool) -> None:
        if (terms := call.terms) is None:
            super().post(call, from_turn)
            return
        now = self.domain.time()
        proposer = self.executor.offered(call.caller_domain(), now)
        if terms.key is None:
            if self._admit_specially(call):  # it runs at once, in its own chain's slot
                self._set_deadline(call, now + terms.sla.deadline)
            else:
                self._propose(call, terms, proposer)
        else:
            self._propose_once(call, terms, proposer, (call.method, terms.key))
        self.settle()
        if self.watch <= from_turn and self.has_waiting():
            self.watch = NOTICED if from_turn else WATCHED
            self.domain.watcher.notice(self, from_turn)

    def withdraw(self, call: Call) -> None:
        if call.terms is None or call.state == READY:
            super().withdraw(call)
            return
        state, call.state = call.state, DONE
        self.domain.deadlines.forget(call)
        if state == FOLLOWING:
            call.leader = None
            self._following.pop(call).leave(call)
            return
        if call in self._deferred_by:
            self._undefer(call)
        else:
            self._standby.pop(call, None)
            self._end(call)
        self.settle()

    def settle(self) -> None:
        super().settle()
        self.ordinary, self.free = False, 0
        if self.looked_at and not self.has_waiting():
            self.domain.watcher.forget(self)

    def _fill_slots(self) -> None:
        executor, queue = self.executor, self.executor.ledger.queue
        while len(self.running) < self.plan.concurrency:
            if queue:
                call = queue[0].ticket
                self.occupy(call)
            elif self.queued:
                call = self._start_next()
                self._jobs[call] = executor.plain_job(call.method)
            elif self._standby:
                del self._standby[call := next(iter(self._standby))]
                self._revocable[call] = None
                self.occupy(call)
            else:
                return
            executor.started(self._jobs[call], self.domain.time())
        if self._revocable and len(queue) > len(self._evicting):
            self._evict(next(reversed(self._revocable)))  # the newest has least to lose
            self._fill_slots()

    def _release_specially(self, call: Call) -> None:
        self._revocable.pop(call, None)
        self._evicting.pop(call, None)
        if call in self._jobs:
            self._end(call)
        super()._release_specially(call)

    def _propose(self, call: Call, terms: Terms, proposer: Proposer) -> None:
        """Accept the call or defer it, or raise the refusal."""
        taken, mailbox = terms.taken, self.plan.mailbox
        if isinstance(taken, Evictable) and len(self._standby) >= mailbox:
            raise self._refusal(call, proposer, _FULL)
        if isinstance(taken, ReducedConcurrency) and proposer.open_tasks:
            if len(self._deferred_by) >= mailbox:
                raise self._refusal(call, proposer, _FULL)
            self._deferred.setdefault(proposer, {})[call] = None
            self._deferred_by[call] = proposer
            self._retry_deferred(proposer)
        elif (refusal := self._test(call, terms, proposer)) is not None:
            raise self._refusal(call, proposer, refusal)

    def _propose_once(
        self, call: Call, terms: Terms, proposer: Proposer, key: tuple[str, str]
    ) -> None:
        """A repeated key is looked up before the test, so that it needs no capacity."""
        if proposer.name not in self._keys and len(self._keys) >= MAX_PROPOSERS:
            self._keys = {name: table for name, table in self._keys.items() if table.open}
        table = self._keys.setdefault(proposer.name, KeyTable())
        if (shared := table.find(key, self.domain.time())) is None:
            if self.has_life():
                self.life().check_open()
            shared = SharedRun(table, key)
            shared.run = replace(call, reply=shared, owner=None, key="")
            table.open[key] = shared
            try:
                self._propose(shared.run, terms, proposer)
            except BaseException:
                del table.open[key]
                raise
        self._following[call] = shared
        shared.follow(call)

    def _test(self, call: Call, terms: Terms, proposer: Proposer) -> Refused | None:
        domain, chain = self.domain, call.chain
        now = domain.time()
        decision = self.executor.decide(proposer, call.method, terms, now, chain.deadline)
        if not isinstance(decision, Accepted):
            return decision
        decision.job.ticket = call
        self._jobs[call] = decision.job
        if decision.basis == "evictable":
            self._standby[call] = None
        deadline = self._set_deadline(call, now + terms.sla.deadline)
        domain.emit(
            DelegationAccepted,
            call,
            address=self.address,
            method=call.method,
            proposer=proposer.name,
            deadline=deadline - now,
            required=decision.required,
            certified=decision.certified,
            basis=decision.basis,
            counter=None if terms.taken is None else type(terms.taken).__name__,
        )
        return None

    def _set_deadline(self, call: Call, deadline: float) -> float:
        if call.chain.deadline is None or deadline < call.chain.deadline:
            call.chain = replace(call.chain, deadline=deadline)
        else:
            deadline = call.chain.deadline
        self.domain.deadlines.watch(call, deadline)
        return deadline

    def _refusal(self, call: Call, proposer: Proposer, refusal: Refused) -> Exception:
        self.executor.count_refusal(proposer, refusal)
        self.domain.emit(
            DelegationRefused,
            call,
            address=self.address,
            method=call.method,
            proposer=proposer.name,
            required=refusal.required,
            certified=refusal.certified,
            reason=refusal.reason,
            counters=tuple(type(counter).__name__ for counter in refusal.counters),
        )
        return refusal_error(f"{call.label} refused the task", refusal)

    def _retry_deferred(self, proposer: Proposer) -> None:
        """Test the proposer's deferred tasks in order, as far as the limit that it took allows."""
        while deferred := self._deferred.get(proposer):
            call = next(iter(deferred))
            terms = call.terms
            assert terms is not None
            assert isinstance(terms.taken, ReducedConcurrency)
            if proposer.open_tasks >= max(1, terms.taken.limit):
                return
            refusal = self._test(call, terms, proposer)
            if refusal is not None and proposer.open_tasks:
                return  # it is tested again when the next of them ends
            self._undefer(call)
            if refusal is not None:
                call.state = DONE
                self.domain.deadlines.forget(call)
                call.deliver(self._refusal(call, proposer, refusal))

    def _undefer(self, call: Call) -> None:
        proposer = self._deferred_by.pop(call)
        del self._deferred[proposer][call]
        if not self._deferred[proposer]:
            del self._deferred[proposer]

    def _evict(self, call: Call) -> None:
        del self._revocable[call]
        self._evicting[call] = None
        promise = self._jobs[call].promise
        assert promise is not None
        self.executor.count_eviction(promise)
        name = promise.proposer.name
        self.domain.emit(
            DelegationEvicted, call, address=self.address, method=call.method, proposer=name
        )
        problem = f"{call.label} was evicted: certified work needed its slot. Propose it again"
        if call.terms is not None and call.terms.key is not None:
            problem += " under a new key: this one keeps the eviction as its outcome"
        call.fail(Evicted(problem, started=call.started))

    def _end(self, call: Call) -> None:
        job, now = self._jobs.pop(call), self.domain.time()
        promise = job.promise
        certified = promise is not None and promise.basis != "evictable"
        missed = certified and _is_late(call, now)
        finished = job.started_at is not None and not call.cancelled
        penalty = self.executor.ended(job, now, finished=finished, missed=missed)
        if promise is None:
            return
        if missed:
            self.domain.emit(
                DelegationMissed,
                call,
                address=self.address,
                method=call.method,
                proposer=promise.proposer.name,
                started=job.started_at is not None,
                penalty=penalty,
            )
        self._retry_deferred(promise.proposer)


def _is_late(call: Call, now: float) -> bool:
    """A handler that blocks the loop can end late uncancelled; a caller's timer can beat ours."""
    assert call.chain.deadline is not None
    return call.expired or now > call.chain.deadline - (_TIMER_ERROR if call.cancelled else 0.0)


_TIMER_ERROR = 0.002
_FULL = Refused("as many tasks wait here as its mailbox allows", 0.0, 0.0, 1.0, ())
