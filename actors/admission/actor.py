"""A domain's admission actor. It owns every executor's and quota's ledger, and makes each decision.

Proposals and questions are messages in its inbox, and it handles one at a time, to its end. It
never awaits, so its inbox is drained at once, and it can be in no knot.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from unknot.actors.admission.decisions import Decider
from unknot.actors.admission.keeper import Keeper, Ledgers
from unknot.actors.admission.questions import FOR_A_QUOTA
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Home
from unknot.core.errors import InvalidCall, UnknotError
from unknot.core.quotas import QuotaInfo
from unknot.policies.admission.executor import Executor
from unknot.policies.admission.proposers import Proposer
from unknot.policies.admission.settings import Admission


class AdmissionActor:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._deciders: dict[str, Decider] = {}
        self._keepers: dict[str, Keeper] = {}
        self._inbox: deque[Callable[[], None]] = deque()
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

    def quotas(self) -> list[QuotaInfo]:
        now, keepers = self._home.time(), self._keepers.items()
        return [
            keeper.policy.report(address, now) for address, keeper in keepers if keeper.is_loaded
        ]

    def register_quota(self, mailbox: Mailbox, ledgers: Ledgers) -> None:
        self._keepers[mailbox.address] = Keeper(mailbox, ledgers, self._post)

    def remove(self, address: str) -> None:
        self._deciders.pop(address, None)
        if (keeper := self._keepers.pop(address, None)) is not None:
            keeper.close()

    def receive(self, mailbox: Mailbox, call: Call, from_turn: bool) -> None:
        """Take a delegation or a question. A refusal comes as the call's outcome."""
        if call.kind == "admission" and call.method in FOR_A_QUOTA:
            if (keeper := self._keepers.get(mailbox.address)) is None:
                raise InvalidCall(
                    f"{mailbox.address} is no Quota, so nothing can be reserved there"
                )
            mailbox.check_open()
            self._post(partial(keeper.take, call))
            return
        if (decider := self._deciders.get(mailbox.address)) is None:
            raise InvalidCall(
                f"{mailbox.address} makes no promises: spawn it with admission=Admission()"
            )
        self._post(partial(_handle, decider, call, from_turn))

    def has_contract_with(self, proposer: str) -> bool:
        return any(executor.contracts.of(proposer) for executor in self.executors().values())

    def peer_lost(self, proposer: str) -> None:
        for executor in self.executors().values():
            executor.contracts.release_all(proposer)

    def _task_ended(self, address: str, proposer: Proposer) -> None:
        """So the proposer's deferred tasks may be tested."""
        self._post(partial(self._retry_deferred, address, proposer))

    def _retry_deferred(self, address: str, proposer: Proposer) -> None:
        if (decider := self._deciders.get(address)) is not None:
            decider.retry_deferred(proposer)

    def _post(self, message: Callable[[], None]) -> None:
        inbox = self._inbox
        inbox.append(message)
        if len(inbox) == 1:
            while inbox:
                try:
                    inbox[0]()
                finally:
                    inbox.popleft()


def _handle(decider: Decider, call: Call, from_turn: bool) -> None:
    try:
        if call.kind == "admission":
            call.answer(decider.answer(call))
            call.finish()
        else:
            decider.decide(call, from_turn)
    except UnknotError as refusal:
        call.fail(refusal)
