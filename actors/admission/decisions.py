"""How the admission actor handles the messages for one executor.

A `Decider` holds that executor's ledger, order and idempotency keys. Only the admission actor calls
it. A method that refuses raises the refusal.
"""

from collections.abc import Callable

from unknot.actors.admission.keys import MemoryReceipts
from unknot.actors.admission.order import DeadlineOrder
from unknot.actors.admission.refusals import misfit, refusal_error
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.core.errors import InvalidCall
from unknot.core.events import DelegationAccepted, DelegationRefused
from unknot.core.terms import Evictable, ReducedConcurrency, Terms
from unknot.policies.admission.executor import Accepted, Executor, Refused
from unknot.policies.admission.proposers import MAX_PROPOSERS, Proposer

_FULL = Refused("as many tasks wait here as its mailbox allows", 0.0, 0.0, 1.0, ())


class Decider:
    def __init__(
        self,
        mailbox: Mailbox,
        executor: Executor,
        capacity: int,
        on_task_ended: Callable[[Proposer], None],
    ) -> None:
        self.executor = executor
        self._mailbox = mailbox
        self._home = mailbox.home
        self._capacity = capacity
        self._order = DeadlineOrder(executor, on_task_ended)
        mailbox.use_order(self._order)
        self._keys: dict[str, MemoryReceipts] = {}

    def decide(self, call: Call, from_turn: bool) -> None:
        """Accept a delegation or defer it."""
        terms, now = call.terms, self._home.time()
        assert terms is not None
        if problem := misfit(terms.sla, call.call_key, streams=call.kind == "stream"):
            raise InvalidCall(f"{call.label} was not run: {problem}")
        takes_counter = terms.taken is not None
        proposer = self.executor.offered(call.caller_domain, now, takes_counter=takes_counter)
        if call.call_key is not None and call.call_key.kind == "task":
            self._decide_keyed(call, terms, proposer)
            self._mailbox.report_arrival(from_turn)
            return
        self._mailbox.check_open()
        if self._mailbox.is_call_back(call):  # it runs in its own chain's slot, so needs no test
            self._mailbox.post(call, from_turn)
            call.limit_deadline(now + terms.sla.deadline)
            self._order.watch_stream(call)
        else:
            self._admit(call, terms, proposer, from_turn)

    def retry_deferred(self, proposer: Proposer) -> None:
        """Test the proposer's deferred tasks in order, as far as the limit that it took allows."""
        while deferred := self._order.deferred.get(proposer):
            call = next(iter(deferred))
            terms = call.terms
            assert terms is not None
            assert isinstance(terms.taken, ReducedConcurrency)
            if proposer.open_tasks >= max(1, terms.taken.limit):
                break
            refusal = self._test(call, terms, proposer)
            if refusal is not None and proposer.open_tasks:
                break  # it is tested again when the next of them ends
            self._order.undefer(call)
            if refusal is not None:
                call.fail(self._refusal(call, proposer, refusal))
        self._mailbox.dispatch()

    def answer(self, call: Call) -> object:
        """The answer to one of `Questions`."""
        executor, proposer, now = self.executor, call.caller_domain, self._home.time()
        address, handlers = call.address, self._mailbox.handlers
        if call.method in ("sign", "renew") and self._mailbox.supervisor is not None:
            self._mailbox.supervisor.on_rest()  # a passivation would void the contract
        match call.method, call.args:
            case "sign", [holder, method, sla, bound]:
                if method not in handlers.calls:
                    raise InvalidCall(handlers.explain_missing(address, method))
                if problem := misfit(sla, None, streams=False):
                    raise InvalidCall(f"{address}.{method} signed no contract: {problem}")
                outcome = executor.sign(proposer, holder, method, sla, bound, now)
                if isinstance(outcome, Refused):
                    raise refusal_error(f"{address}.{method} refused the contract", outcome)
                executor.contracts.signed[outcome.contract].node = call.caller or proposer
                return outcome
            case "renew", [contract]:
                return executor.renew(proposer, contract, now)
            case "release", [holder]:
                executor.contracts.release(proposer, holder)
                return None
            case "envelope", []:
                return executor.envelope.publish(now)
            case "capacity", []:
                return executor.capacity(proposer, now)
        raise InvalidCall(f"the admission actor of {address} takes no such question")

    def _admit(self, call: Call, terms: Terms, proposer: Proposer, from_turn: bool) -> None:
        order, taken = self._order, terms.taken
        if self._mailbox.doorman is not None:
            self._mailbox.doorman()
        if isinstance(taken, Evictable) and len(order.evictable) >= self._capacity:
            raise self._refusal(call, proposer, _FULL)
        if isinstance(taken, ReducedConcurrency) and proposer.open_tasks:
            if len(order.deferred_by) >= self._capacity:
                raise self._refusal(call, proposer, _FULL)
            order.defer(call, proposer)
            self._mailbox.post(call, from_turn)
            self.retry_deferred(proposer)
        elif (refusal := self._test(call, terms, proposer)) is not None:
            raise self._refusal(call, proposer, refusal)
        else:
            self._mailbox.post(call, from_turn)

    def _decide_keyed(self, call: Call, terms: Terms, proposer: Proposer) -> None:
        """A repeated key is looked up before the test, so that it needs no capacity."""
        if proposer.name not in self._keys and len(self._keys) >= MAX_PROPOSERS:
            self._keys = {name: table for name, table in self._keys.items() if table.open}
        table = self._keys.setdefault(proposer.name, MemoryReceipts())
        if (shared := table.find(call, self._mailbox.handlers.calls[call.method])) is None:
            self._mailbox.check_open()
            shared = table.begin(call)
            assert shared.call is not None
            try:
                self._admit(shared.call, terms, proposer, from_turn=False)
            except BaseException:
                shared.cancel()
                raise
        self._mailbox.park(call, shared)
        shared.follow(call)

    def _test(self, call: Call, terms: Terms, proposer: Proposer) -> Refused | None:
        now = self._home.time()
        decision = self.executor.decide(proposer, call.method, terms, now, call.chain.deadline)
        if not isinstance(decision, Accepted):
            return decision
        self._order.accept(call, decision)
        deadline = call.limit_deadline(now + terms.sla.deadline)
        self._home.events.emit(
            DelegationAccepted,
            call.chain,
            address=call.address,
            method=call.method,
            proposer=proposer.name,
            deadline=deadline - now,
            required=decision.required,
            certified=decision.certified,
            basis=decision.basis,
            counter=None if terms.taken is None else type(terms.taken).__name__,
        )
        return None

    def _refusal(self, call: Call, proposer: Proposer, refusal: Refused) -> Exception:
        self.executor.count_refusal(proposer, refusal)
        self._home.events.emit(
            DelegationRefused,
            call.chain,
            address=call.address,
            method=call.method,
            proposer=proposer.name,
            required=refusal.required,
            certified=refusal.certified,
            reason=refusal.reason,
            counters=tuple(type(counter).__name__ for counter in refusal.counters),
        )
        return refusal_error(f"{call.label} refused the task", refusal)
