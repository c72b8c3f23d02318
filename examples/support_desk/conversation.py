"""One agent for each customer. Each of its replies is a run, and its history is a log."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pydantic_ai
from bank import Account, Payment
from pydantic import Field
from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    ModelMessage,
    ModelRequest,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    UserPromptPart,
    repair_messages,
)
from pydantic_ai.models import Model
from script import find_order

from unknot import DurableActor, Log, RunCancelled, emit, reader, resumable
from unknot.bridges.pydantic_ai import Durability

INSTRUCTIONS = "You are a shop's support agent. Be brief. A person must approve each refund."
Cents = Annotated[int, Field(gt=0, le=1_000_000)]  # the model chooses the amount


@dataclass
class Chat:
    messages: Log[ModelMessage] = field(default_factory=Log)
    replies: int = 0


@dataclass
class Line:
    """What the page shows of one part of a message."""

    kind: Literal["customer", "agent", "tool", "note"]
    text: str


class Conversation(DurableActor[Chat]):
    """It lives at `desk/chat/<customer>`."""

    def __init__(self, model: Model, approval_seconds: float) -> None:
        # Each model request and tool call becomes a step, and an approval becomes a signal.
        durability = Durability(
            emit_text=True, approval_timeout=approval_seconds, event_stream_handler=emit_tool_calls
        )
        tools = [Tool(find_order), Tool(self._refund, name="refund", requires_approval=True)]
        self._agent = Agent(
            model, instructions=INSTRUCTIONS, tools=tools, capabilities=[durability]
        )

    @resumable
    async def reply(self, text: str) -> None:
        """After a crash this starts again, and each step that had ended gives its stored result."""
        log = self.state.messages
        await emit({"kind": "customer", "text": text, "after": len(log)})
        try:
            result = await self._agent.run(text, message_history=await log.read())
            log.extend(result.new_messages())
        except RunCancelled as stop:
            # What was done is kept, and a tool call that was cut off gets a result that says so.
            if so_far := pydantic_ai.RunCancelled.from_cancellation(stop):
                log.extend(repair_messages(so_far.new_messages()))
            log.append(note("The customer stopped this reply."))
        self.state.replies += 1

    async def mark_paid(self, reference: str, cents: int) -> None:
        """The bank's word, which arrives even if the reply was stopped as the bank was paying."""
        self.state.messages.append(note(f"The bank has paid ${cents / 100:.2f} for {reference}."))

    # Readers take no slot, so they answer while a reply is under way.

    @reader
    async def history(self, after: int) -> AsyncIterator[tuple[int, list[Line]]]:
        async for offset, message in self.state.messages.follow(after):
            yield offset, [line for part in message.parts if (line := line_of(part))]

    @reader
    async def replies(self) -> int:
        return self.state.replies

    @reader
    async def payments(self) -> list[Payment]:
        return await self._account().payments()

    async def _refund(self, order: str, cents: Cents) -> str:
        """Pay back `cents` for an order."""
        await self._account().pay(f"order {order}", cents, self.address)
        return f"Your refund for order {order} is approved, and on its way."

    def _account(self) -> Account:
        return self.ref(Account, f"bank/account/{self.key}")


async def emit_tool_calls(context: RunContext, events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        if isinstance(event, FunctionToolCallEvent):
            await emit(line_of(event.part))


def note(text: str) -> ModelMessage:
    """A message that both the model and the customer see."""
    return ModelRequest([SystemPromptPart(text)])


def line_of(part: object) -> Line | None:
    match part:
        case UserPromptPart(content=str(text)):
            return Line("customer", text)
        case TextPart(content=text):
            return Line("agent", text)
        case ToolCallPart():
            arguments = ", ".join(f"{name} {value}" for name, value in part.args_as_dict().items())
            return Line("tool", f"{part.tool_name}: {arguments}")
        case SystemPromptPart(content=text):
            return Line("note", text)
    return None
