"""One agent for each customer. Its messages and its pending refunds outlive the process."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from bank import Account
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model

from unknot import DurableActor

INSTRUCTIONS = "You are a shop's support agent. Be brief. A person must approve each refund."
MAX_CENTS = 1_000_000


@dataclass
class Refund:
    order: str
    cents: int
    status: Literal["waiting", "approved", "paid", "rejected", "expired"] = "waiting"


@dataclass
class Ticket:
    """What the tool tells the model. In stored messages it is a dict, as in pydantic-ai's JSON."""

    refund: str | None
    note: str


@dataclass
class Chat:
    messages: list[ModelMessage] = field(default_factory=list)
    refunds: dict[str, Refund] = field(default_factory=dict)


class Conversation(DurableActor[Chat]):
    """It lives at `desk/chat/<customer>`."""

    def __init__(self, model: Model, approval_seconds: float) -> None:
        self._approval_seconds = approval_seconds
        self._agent = Agent(model, instructions=INSTRUCTIONS)
        self._agent.tool_plain(name="request_refund")(self._request_refund)

    async def say(self, text: str) -> AsyncIterator[str]:
        """If the customer leaves while the model writes, the turn and its refund are undone."""
        async with self._agent.run_stream(text, message_history=self.state.messages) as run:
            async for words in run.stream_text(delta=True, debounce_by=None):
                yield words
        self.state.messages = run.all_messages()

    async def refunds(self) -> dict[str, Refund]:
        return self.state.refunds

    async def decide(self, refund: str, approved: bool) -> Refund | None:
        """A person's answer. Only the first one counts. None if there is no such refund."""
        request = self.state.refunds.get(refund)
        if request is not None and request.status == "waiting":
            request.status = "approved" if approved else "rejected"
            self.unschedule(f"expire {refund}")
            if approved:
                account = self.ref(Account, f"bank/account/{self.key}")
                self.schedule(account.pay)(refund, request.cents, self.address)
        return request

    async def expire(self, refund: str) -> None:
        self.state.refunds[refund].status = "expired"

    async def mark_paid(self, refund: str) -> None:
        self.state.refunds[refund].status = "paid"

    async def _request_refund(self, order: str, cents: int) -> Ticket:
        """Ask a person to approve a refund of `cents` for an order."""
        if not 0 < cents <= MAX_CENTS:  # the model chooses the amount
            return Ticket(None, f"A refund must be above $0, and at most ${MAX_CENTS // 100:,}.")
        # Waiting for the person holds no slot and no task: it is only state and a scheduled call.
        refund = f"R{len(self.state.refunds) + 1}"
        self.state.refunds[refund] = Refund(order, cents)
        self.schedule(self.expire, after=self._approval_seconds, name=f"expire {refund}")(refund)
        return Ticket(refund, f"Refund {refund} is waiting for approval.")
