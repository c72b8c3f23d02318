"""A domain's admission actor. It owns every executor's ledger, and decides every proposal.

Proposals and questions are messages in its inbox, and it handles one at a time, to its end. It
never awaits, so its inbox is drained at once, and it can be in no knot.
"""

from collections import deque
from functools import partial

from msgspec import Struct

from unknot.actors.admission.decisions import Decider
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Home
from unknot.core.errors import InvalidCall, UnknotError
from unknot.policies.admission.executor import Executor
from unknot.policies.admission.proposers import Proposer
from unknot.policies.admission.settings import Admission


class _Request(Struct):
    """A proposal or a question."""

    decider: Decider
    call: Call
    from_turn: bool


class _TaskEnded(Struct):
    """So the proposer's deferred tasks may be tested."""

    address: str
    proposer: Proposer


class AdmissionActor:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._deciders: dict[str, Decider] = {}
        self._inbox: deque[_Request | _TaskEnded] = deque()
        """Its first message is the one that is being handled."""

    def executors(self) -> dict[str, Executor]:
        return {address: decider.executor for address, decider in self._deciders.items()}

    def register(self, mailbox: Mailbox, settings: Admission, capacity: int) -> None:
        """Make the actor an executor."""
        for name in sorted(settings.evictable):
            if name not in mailbox.handlers.all():
                missing = mailbox.handlers.explain_missing(mailbox.address, name)
                raise ValueError(f"evictable: {missing}")
        home = self._home
        executor = Executor(settings, mailbox.concurrency, capacity, home.time(), home.ids)
        on_task_ended = partial(self._task_ended, mailbox.address)
        self._deciders[mailbox.address] = Decider(mailbox, executor, capacity, on_task_ended)

    def remove(self, address: str) -> None:
        self._deciders.pop(address, None)

    def receive(self, mailbox: Mailbox, call: Call, from_turn: bool) -> None:
        """Take a delegation or a question. A refusal comes as the call's outcome."""
        if (decider := self._deciders.get(mailbox.address)) is None:
            raise InvalidCall(
                f"{mailbox.address} makes no promises: spawn it with admission=Admission()"
            )
        self._post(_Request(decider, call, from_turn))

    def has_contract_with(self, proposer: str) -> bool:
        return any(executor.contracts.of(proposer) for executor in self.executors().values())

    def peer_lost(self, proposer: str) -> None:
        for executor in self.executors().values():
            executor.contracts.release_all(proposer)

    def _task_ended(self, address: str, proposer: Proposer) -> None:
        self._post(_TaskEnded(address, proposer))

    def _post(self, message: _Request | _TaskEnded) -> None:
        inbox = self._inbox
        inbox.append(message)
        if len(inbox) == 1:
            while inbox:
                try:
                    self._handle(inbox[0])
                finally:
                    inbox.popleft()

    def _handle(self, message: _Request | _TaskEnded) -> None:
        if isinstance(message, _TaskEnded):
            if (decider := self._deciders.get(message.address)) is not None:
                decider.retry_deferred(message.proposer)
            return
        call = message.call
        try:
            if call.kind == "admission":
                call.answer(message.decider.answer(call))
                call.finish()
            else:
                message.decider.decide(call, message.from_turn)
        except UnknotError as refusal:
            call.fail(refusal)
