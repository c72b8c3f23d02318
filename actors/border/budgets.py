"""Budgets across a border. A spend is sent straight to the domain that keeps the account.

This owns the accounts that other domains have been told of, and the spends that await an answer.
An account's name cannot be guessed, so only domains that its chains have reached can draw on it.
Whatever goes wrong, a spend is refused and not accepted.
"""

import asyncio
import secrets
from collections import OrderedDict
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from unknot.actors.border.peers import Peers
from unknot.actors.kernel.wait import Home
from unknot.core.address import NODE_NAME, domain_of
from unknot.core.errors import InvalidCall, UnknotError
from unknot.policies.budget import MAX_WAITING, Answer, Budget, BudgetAccount, Refusal
from unknot.transport.workload import Spend, Spent

MAX_KEPT: Final = 100_000
"""A tell may spend after its sender has finished, and nothing says when the last one has. So this
many accounts are kept, the most recently used, besides those that are still in use here."""
ANSWER_SECONDS: Final = 60.0


class RemoteBudget(NamedTuple):
    """A budget that another domain keeps."""

    budgets: "Budgets"
    keeper: str
    name: str

    def draw(self, amount: float, answer: Answer) -> None:
        self.budgets.ask(self.keeper, self.name, amount, answer)


class _Question(NamedTuple):
    keeper: str
    answer: Answer
    timer: asyncio.TimerHandle


class Budgets:
    def __init__(self, home: Home, peers: Peers) -> None:
        self._home = home
        self._peers = peers
        self._recent: OrderedDict[str, BudgetAccount] = OrderedDict()
        self._older: WeakValueDictionary[str, BudgetAccount] = WeakValueDictionary()
        self._questions: dict[str, _Question] = {}

    def export(self, budget: Budget) -> tuple[str, str]:
        """The domain that keeps it, and its name there."""
        if isinstance(budget, RemoteBudget):
            return budget.keeper, budget.name
        assert isinstance(budget, BudgetAccount)
        budget.name = budget.name or secrets.token_hex(12)
        self._keep(budget)
        return self._home.node, budget.name

    def resolve(self, keeper: str, name: str) -> Budget:
        if not NODE_NAME.fullmatch(keeper):
            raise InvalidCall(
                f"the call's budget is malformed: {keeper[:80]!r} cannot name a domain"
            )
        account = self._find(name) if keeper == self._home.node else None
        return account or RemoteBudget(self, keeper, name)

    def ask(self, keeper: str, name: str, amount: float, answer: Answer) -> None:
        home = self._home
        if keeper == home.node:
            self._draw(name, amount, answer)
        elif home.halted:
            answer(Refusal(f"domain {home.name} has ended"))
        elif len(self._questions) >= MAX_WAITING:
            answer(Refusal(f"{MAX_WAITING:,} spends in {home.name} already wait for an answer"))
        else:
            key = home.new_key()
            silence = _unreachable(keeper, f"it did not answer in {ANSWER_SECONDS:g} s")
            timer = home.loop.call_later(ANSWER_SECONDS, self._settle, key, silence)
            self._questions[key] = _Question(keeper, answer, timer)
            try:
                self._peers.port.send_work(keeper, Spend(key, name, amount))
            except UnknotError as error:
                self._settle(key, _unreachable(keeper, str(error)))

    def receive(self, sender: str, message: Spend | Spent) -> None:
        if isinstance(message, Spend):

            def answer(refusal: Refusal | None) -> None:
                self._peers.send_quietly(sender, Spent(message.id, *refusal or ()))

            self._draw(message.budget, message.amount, answer)
        elif message.id in self._questions and self._questions[message.id].keeper == sender:
            reason = message.refusal
            refusal = None if reason is None else Refusal(reason, message.limit, message.remaining)
            self._settle(message.id, refusal)

    def awaits(self, peer: str) -> bool:
        return any(question.keeper == peer for question in self._questions.values())

    def peer_lost(self, peer: str, reason: str) -> None:
        for key in [key for key, each in self._questions.items() if each.keeper == peer]:
            self._settle(key, _unreachable(peer, reason))

    def close(self) -> None:
        """The incarnation has ended, and what it knew goes with it."""
        self._recent.clear()
        self._older.clear()
        for key in list(self._questions):
            self._settle(key, Refusal(f"domain {self._home.name} has ended"))

    def _draw(self, name: str, amount: float, answer: Answer) -> None:
        if (account := self._find(name)) is not None:
            account.draw(amount, answer)
        else:
            gone = f"domain {self._home.name} no longer has the budget"
            answer(Refusal(f"{gone}: it has restarted, or opened {MAX_KEPT:,} others since"))

    def _find(self, name: str) -> BudgetAccount | None:
        if (account := self._recent.get(name) or self._older.get(name)) is not None:
            self._keep(account)
        return account

    def _keep(self, account: BudgetAccount) -> None:
        self._recent[account.name] = account
        self._recent.move_to_end(account.name)
        if len(self._recent) > MAX_KEPT:
            name, oldest = self._recent.popitem(last=False)
            self._older[name] = oldest

    def _settle(self, key: str, refusal: Refusal | None) -> None:
        if (question := self._questions.pop(key, None)) is not None:
            question.timer.cancel()
            question.answer(refusal)


def _unreachable(keeper: str, reason: str) -> Refusal:
    who = "domain" if domain_of(keeper) == keeper else "process"
    return Refusal(f"{who} {keeper}, which keeps the budget, is unreachable: {reason}"[:1000])
