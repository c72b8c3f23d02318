"""An executor's order of dispatch: accepted delegations first, earliest deadline first.

It belongs to the admission actor, and keeps the executor's ledger in step with the mailbox: each
call that is queued or runs has a job in it. Plain calls come next, unless their share is due, and
evictable tasks last.
"""

from collections import OrderedDict
from collections.abc import Callable

from unknot.actors.admission.streams import StreamWatch
from unknot.actors.kernel.call import COMMITTING, Call
from unknot.actors.kernel.shared import SharedCall
from unknot.actors.waits.streams import StreamCall
from unknot.core.errors import DeadlineExceeded, Evicted, SLALoadAssumptionUncertifiable
from unknot.core.events import DelegationEvicted, DelegationMissed
from unknot.core.terms import TaskEnding
from unknot.policies.admission.executor import Accepted, Executor
from unknot.policies.admission.jobs import Job
from unknot.policies.admission.proposers import Proposer

_TIMER_ERROR = 0.002
_MAX_CAUSES = 64


class DeadlineOrder:
    def __init__(self, executor: Executor, on_task_ended: Callable[[Proposer], None]) -> None:
        self._executor = executor
        self._on_task_ended = on_task_ended
        self._jobs: dict[Call, Job] = {}
        self._streams: dict[Call, StreamWatch] = {}
        self._plain: OrderedDict[Call, None] = OrderedDict()
        self.evictable: OrderedDict[Call, None] = OrderedDict()
        """Evictable tasks that wait for an idle slot."""
        self._revocable: dict[Call, None] = {}
        """Evictable tasks in a slot."""
        self._evicting: set[Call] = set()
        self.deferred: dict[Proposer, OrderedDict[Call, None]] = {}
        """Tasks whose proposer took `ReducedConcurrency`. They hold no reservation yet."""
        self.deferred_by: dict[Call, Proposer] = {}

    # What the admission actor has decided.

    def accept(self, call: Call, decision: Accepted) -> None:
        decision.job.ticket = call
        self._jobs[call] = decision.job
        if decision.basis == "evictable":
            self.evictable[call] = None
        self.watch_stream(call)

    def watch_stream(self, call: Call) -> None:
        if isinstance(call, StreamCall):
            self._streams[call] = StreamWatch(call, self._executor, self._jobs.get(call))

    def defer(self, call: Call, proposer: Proposer) -> None:
        self.deferred.setdefault(proposer, OrderedDict())[call] = None
        self.deferred_by[call] = proposer

    def undefer(self, call: Call) -> None:
        if (proposer := self.deferred_by.pop(call, None)) is not None:
            del self.deferred[proposer][call]
            if not self.deferred[proposer]:
                del self.deferred[proposer]

    # What the mailbox asks.

    def add(self, call: Call) -> None:
        if call.terms is None:
            self._plain[call] = None
            self._note_plain(call.home.time())

    def discard(self, call: Call) -> None:
        if call in self._plain:
            del self._plain[call]
            self._note_plain(call.home.time())
        self.evictable.pop(call, None)
        self.undefer(call)
        self._end(call, None)

    def take(self) -> Call | None:
        executor = self._executor
        call: Call
        accepted, plain = executor.ledger.queue, next(iter(self._plain), None)
        if plain is not None and (not accepted or executor.plain_goes_first(plain.home.time())):
            del self._plain[call := plain]
            self._note_plain(call.home.time())
            self._jobs[call] = executor.plain_job(call.method)
            self.watch_stream(call)
        elif accepted:
            call = accepted[0].ticket
        elif self.evictable:
            call = self.evictable.popitem(last=False)[0]
            self._revocable[call] = None
        else:
            return None
        executor.started(self._jobs[call], call.home.time())
        return call

    def ended(self, call: Call, error: BaseException | None) -> None:
        self._revocable.pop(call, None)
        was_evicted = call in self._evicting and call.cancelled
        self._evicting.discard(call)
        self._end(call, error, was_evicted=was_evicted)

    def preempt(self) -> None:
        while self._revocable and len(self._executor.ledger.queue) > len(self._evicting):
            call = self._revocable.popitem()[0]  # the newest has least to lose
            self._evicting.add(call)
            if call.state is not COMMITTING:  # a commit cannot be undone, and soon frees the slot
                self._evict(call)

    def _note_plain(self, now: float) -> None:
        first = next(iter(self._plain), None)
        self._executor.note_plain_waiting(None if first is None else first.method, now)

    def _evict(self, call: Call) -> None:
        promise = self._jobs[call].promise
        assert promise is not None
        self._executor.count_eviction(promise)
        call.home.events.emit(
            DelegationEvicted,
            call.chain,
            address=call.address,
            method=call.method,
            proposer=promise.proposer.name,
        )
        problem = f"{call.label} was evicted: certified work needed its slot. Propose it again"
        if isinstance(call.reply, SharedCall):
            problem += " under a new key: this one keeps the eviction as its outcome"
        call.fail(Evicted(problem, started=call.started))

    def _end(self, call: Call, error: BaseException | None, *, was_evicted: bool = False) -> None:
        if (stream := self._streams.pop(call, None)) is not None:
            stream.end()
        if (job := self._jobs.pop(call, None)) is None:
            return
        now, promise = call.home.time(), job.promise
        certified = promise is not None and promise.basis != "evictable"
        finished = job.started_at is not None and not call.cancelled
        began_late = stream is not None and stream.first_item_was_late
        missed = certified and (
            began_late or (_is_late(call, now) and not job.reader_is_to_blame(now))
        )
        inner = _inner_failure(error) if certified and finished and not missed else None
        if inner is not None:
            missed, retry_after = True, getattr(inner, "retry_after", 0.0)
            penalty = self._executor.failed_inside(job, now, retry_after)
        else:
            penalty = self._executor.ended(job, now, finished=finished, missed=missed)
        if promise is None:
            return
        if missed:
            call.home.events.emit(
                DelegationMissed,
                call.chain,
                address=call.address,
                method=call.method,
                proposer=promise.proposer.name,
                started=job.started_at is not None,
                penalty=penalty,
            )
        elif not was_evicted:
            is_late = began_late or _is_late(call, now)
            ending = _ending(finished=finished, is_late=is_late, error=error)
            self._executor.count_ending(promise, ending)
            call.home.events.count(f"task.{ending}")
        if promise.proposer in self.deferred:
            self._on_task_ended(promise.proposer)


def _ending(*, finished: bool, is_late: bool, error: BaseException | None) -> TaskEnding:
    if not finished and not is_late:
        return "cancelled"
    return "failed" if is_late or error is not None else "on_time"


def _inner_failure(error: BaseException | None) -> BaseException | None:
    """The refusal, eviction or timeout that a turn failed on, even if its handler wrapped it."""
    errors = [] if error is None else [error]
    for place, each in enumerate(errors):
        if isinstance(each, SLALoadAssumptionUncertifiable | Evicted | DeadlineExceeded):
            return each
        if place < _MAX_CAUSES:  # causes can run in a circle
            errors += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            errors += filter(None, [each.__cause__ or each.__context__])
    return None


def _is_late(call: Call, now: float) -> bool:
    """A handler that blocks the loop can end late without having been cancelled. And a call that
    is cancelled just before its deadline was cancelled by its caller's timer, which beat ours."""
    assert call.chain.deadline is not None
    return call.expired or now > call.chain.deadline - (_TIMER_ERROR if call.cancelled else 0.0)
