"""Values to time, each with its annotation."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal
from uuid import UUID

from langchain_core import messages as lc
from pydantic import BaseModel
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage
from typing_extensions import TypedDict

NOON = datetime(2026, 1, 2, 12, 0, 0, 250, UTC)
TEXT = "The parcel left the depot this morning, and should be with you by Friday. " * 2


@dataclass
class Line:
    count: int
    item: str
    price: float


class Event(BaseModel):
    id: int
    name: str
    at: datetime
    note: str | None = None


@dataclass
class Case:
    turns: int
    notes: list[str]
    last: Event


class Stage(Enum):
    OPEN = "open"
    PAID = "paid"


class Order(BaseModel):
    id: UUID
    stage: Stage
    total: Decimal
    events: list[Event]


@dataclass
class Say:
    text: str
    kind: Literal["say"] = "say"


@dataclass
class Wait:
    seconds: float
    kind: Literal["wait"] = "wait"


@dataclass
class Tree:
    name: str
    children: "list[Tree]" = field(default_factory=list)


class Hit(TypedDict):
    url: str
    score: float
    tags: list[str]


def tree(depth: int) -> Tree:
    return Tree("node", [tree(depth - 1) for _ in range(2 if depth else 0)])


def events(count: int) -> list[Event]:
    return [Event(id=n, name="opened", at=NOON + timedelta(seconds=n)) for n in range(count)]


def exchange(n: int) -> list[ai.ModelMessage]:
    about = {"model_name": "a-model", "usage": RequestUsage(input_tokens=900, output_tokens=40)}
    return [
        ai.ModelRequest([ai.UserPromptPart("Where is my parcel?")], instructions="Be brief."),
        ai.ModelResponse([ai.ToolCallPart("track", {"order": n}, f"call-{n}")], **about),
        ai.ModelRequest([ai.ToolReturnPart("track", {"stage": "sent"}, f"call-{n}")]),
        ai.ModelResponse([ai.TextPart(TEXT)], **about),
    ]


def messages(start: int, count: int) -> list[ai.ModelMessage]:
    """That stretch of an endless conversation."""
    exchanges = map(exchange, range(start // 4, (start + count + 3) // 4))
    return [message for each in exchanges for message in each][start % 4 :][:count]


def langchain_exchange(n: int) -> list[lc.AnyMessage]:
    return [
        lc.HumanMessage("Where is my parcel?"),
        lc.AIMessage("", tool_calls=[{"name": "track", "args": {"order": n}, "id": f"call-{n}"}]),
        lc.ToolMessage("sent", tool_call_id=f"call-{n}"),
        lc.AIMessage(TEXT),
    ]


LISTS: dict[str, tuple[Any, Any]] = {
    "100 dataclasses": (list[Line], [Line(n, "tea", 2.5) for n in range(100)]),
    "100 pydantic models with times": (list[Event], events(100)),
    "100 pydantic-ai messages": (
        list[ai.ModelMessage],
        [message for n in range(25) for message in exchange(n)],
    ),
}
VALUES = LISTS | {
    "100 LangChain messages": (
        list[lc.AnyMessage],
        [message for n in range(25) for message in langchain_exchange(n)],
    ),
    "100 models, of which half set another field": (
        list[Event],
        [each for one in events(50) for each in (one, one.model_copy(update={"note": "late"}))],
    ),
    "100 members of a union": (list[Say | Wait], [Say("hello"), Wait(1.5)] * 50),
    "25 models with an id, an enum, a decimal and 3 models": (
        list[Order],
        [
            Order(id=UUID(int=n), stage=Stage.PAID, total=Decimal("9.50"), events=events(3))
            for n in range(25)
        ],
    ),
    "a tree of 127 dataclasses": (Tree, tree(6)),
    "100 typed dicts": (list[Hit], [Hit(url="a/b", score=0.5, tags=["x"]) for _ in range(100)]),
    "1,000 ints": (list[int], list(range(1000))),
    "a small state with a list and a model": (Case, Case(3, ["a", "b", "c"], events(1)[0])),
    "a dataclass": (Line, Line(1, "tea", 2.5)),
    "an int": (int, 1),
}
