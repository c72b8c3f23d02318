"""Real agent runs are stored, and cross a border, as their libraries would persist them."""

import datetime as dt
import enum
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.documents import Document
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    ToolMessage,
    messages_from_dict,
    messages_to_dict,
)
from langchain_core.tools import tool
from pydantic_ai import Agent, ModelRetry, RequestUsage, ToolReturn
from pydantic_ai import messages as ai
from pydantic_ai.models.function import FunctionModel
from typing_extensions import TypedDict

from unknot import DurableActor, Federation, InvalidCall, StoreError, once

ADAPTER = ai.ModelMessagesTypeAdapter
PICTURE = ai.BinaryImage(b"\x89PNG", media_type="image/png")


class Status(enum.Enum):
    PAID = "paid"


class Receipt(pydantic.BaseModel):
    id: str = pydantic.Field("r1", serialization_alias="receiptId")
    total: Decimal = Decimal("2.50")
    at: dt.datetime = dt.datetime(2026, 1, 2, tzinfo=dt.UTC)
    card: str = pydantic.Field("", exclude=True)

    @pydantic.computed_field
    @property
    def cents(self) -> int:
        return int(self.total * 100)


@dataclass(frozen=True)
class Parcel:
    content: Any


class Row(TypedDict):
    receipt: Receipt


class Point(NamedTuple):
    x: int


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0, lt=100)
    status: Status

    @pydantic.field_validator("count")
    @classmethod
    def _even(cls, count):
        if count % 2:
            raise ValueError("it must be even")
        return count


WHOLE = {
    "set": {1, 2},
    "bytes": b"\xff",
    "decimal": Decimal("1.50"),
    "large": {"n": [10**30, -(10**30)]},
    "file": PICTURE,
    "files": [PICTURE, ai.DocumentUrl("https://example.org/a.pdf")],
}
TYPED = {
    "model": Receipt(card="4242"),
    "dataclass": Parcel([Receipt(), Status.PAID, 10**30, b"\xff"]),
    "typed dict": Row(receipt=Receipt()),
    "named tuple": Point(1),
    "records in a set": {Parcel(1)},
    "enum": Status.PAID,
    "enum as a key": {Status.PAID: 1},
    "fraction": Fraction(1, 3),
    "url": pydantic.HttpUrl("https://example.org/"),
    "secret": pydantic.SecretStr("hush"),
    "root model": pydantic.RootModel[list[int]]([1]),
    "default dict": defaultdict(lambda: 1, a=2),
    "file beside a model": [PICTURE, Receipt()],
    "file in a record": Parcel(PICTURE),
    "tool return": ToolReturn(Receipt(), content=["see", PICTURE], metadata={"of": Parcel(1)}),
}


@dataclass
class Chat:
    pydantic_ai: list[ai.ModelMessage] = field(default_factory=list)
    langchain: list[AnyMessage] = field(default_factory=list)
    other: Any = None


class Conversation(DurableActor[Chat]):
    async def run(self, step) -> None:
        await step(self.state)

    async def read(self) -> Chat:
        return self.state

    async def write(self, chat: Chat) -> None:
        self.state = chat


@pytest.fixture
def reloaded(tmp_path, caplog):
    """Runs a turn, and gives the state after a restart. It must also cross a border unchanged."""

    async def run(step):
        async with Federation(store=tmp_path / "chat.db") as federation:
            desk, web = await federation.domain("desk"), await federation.domain("web")
            states = []

            async def watched(state):
                await step(state)
                states.append(Chat(**vars(state)))

            await (await desk.spawn(Conversation, "ann")).run(watched)
            await desk.spawn(Conversation, "copy")
            await web.ref(Conversation, "desk/copy").write(states[0])
        async with Federation(store=tmp_path / "chat.db") as federation:
            desk, web = await federation.domain("desk"), await federation.domain("web")
            await desk.spawn(Conversation, "copy")
            loaded = await (await desk.spawn(Conversation, "ann")).read()
            assert await web.ref(Conversation, "desk/copy").read() == loaded
        assert not caplog.records
        return states[0], loaded

    return run


def scripted(*parts):
    replies = iter(parts)
    return FunctionModel(lambda *_: ai.ModelResponse([next(replies)]))


@pytest.mark.parametrize("name", WHOLE | TYPED)
async def test_a_pydantic_ai_tools_result(reloaded, name):
    agent = Agent(scripted(ai.ToolCallPart("pay", {}), ai.TextPart("paid"), ai.TextPart("bye")))

    @agent.tool_plain
    async def pay():
        return (WHOLE | TYPED)[name]

    async def step(state):
        state.pydantic_ai = (await agent.run(["pay this", PICTURE])).all_messages()

    made, loaded = await reloaded(step)
    its_own = ADAPTER.validate_json(ADAPTER.dump_json(made.pydantic_ai))
    assert loaded.pydantic_ai == (made.pydantic_ai if name in WHOLE else its_own)
    assert (await agent.run("thanks", message_history=loaded.pydantic_ai)).output == "bye"


async def test_a_pydantic_ai_run_with_retries_and_structured_output(reloaded):
    good = {"count": 2, "status": "paid"}
    model = scripted(
        ai.ToolCallPart("place", {"count": 10**30, "status": "lost"}),
        ai.ToolCallPart("place", '{"count": 3'),
        ai.ToolCallPart("place", good),
        ai.TextPart("not an order"),
        ai.ToolCallPart("final_result", good | {"count": 3}),
        ai.ToolCallPart("final_result", good),
    )
    agent = Agent(model, output_type=Order, retries=5)

    @agent.tool_plain
    async def place(order: Order):
        raise ModelRetry("later")

    async def step(state):
        state.pydantic_ai = (await agent.run("order")).all_messages()

    made, loaded = await reloaded(step)
    assert len(loaded.pydantic_ai) == 13
    assert loaded.pydantic_ai == made.pydantic_ai


async def test_validation_errors_with_their_input_and_context(reloaded):
    with pytest.raises(pydantic.ValidationError) as caught:
        Order(count=3, status=Parcel(1))
    part = ai.RetryFeedbackPart(caught.value.errors(), retry=ai.RetryInfo(cause="validation_error"))

    async def step(state):
        state.pydantic_ai = [ai.ModelRequest([part])]

    odd, unknown = (await reloaded(step))[1].pydantic_ai[0].parts[0].content
    assert (odd["ctx"], odd["loc"]) == ({"error": "it must be even"}, ("count",))
    assert unknown["input"] == {"content": 1}


async def test_a_providers_own_results_and_counts(reloaded):
    parts = [ai.NativeToolReturnPart("search", [Receipt()]), ai.FilePart(PICTURE)]
    usage = RequestUsage(input_tokens=5, web_searches=2)
    agent = Agent(
        FunctionModel(lambda *_: ai.ModelResponse([*parts, ai.TextPart("a")], usage=usage))
    )

    async def step(state):
        state.pydantic_ai = (await agent.run("look")).all_messages()

    made, loaded = await reloaded(step)
    assert loaded.pydantic_ai == ADAPTER.validate_json(ADAPTER.dump_json(made.pydantic_ai))
    assert loaded.pydantic_ai[1].usage.web_searches == 2


async def test_messages_as_the_arguments_of_a_call_that_is_made_once(shop, callee_domain):
    await callee_domain.spawn(Conversation, "ann")
    ann = shop.ref(Conversation, f"{callee_domain.name}/ann")

    def chat(share):
        artifact = [Receipt(), Fraction(1, share), ValueError("no"), 10**30]
        return Chat(langchain=[ToolMessage("", id="1", tool_call_id="1", artifact=artifact)])

    await once(ann.write, key="key")(chat(3))
    await once(ann.write, key="key")(chat(3))
    with pytest.raises(InvalidCall, match="other arguments"):
        await once(ann.write, key="key")(chat(4))


class FakeModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(name, arguments, **options):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}], **options)


async def test_a_langchain_run_with_artifacts_retries_and_structured_output(reloaded):
    @tool(response_format="content_and_artifact")
    async def search(count: int):
        """Look it up."""
        return "found", [
            Document("text", metadata={"n": count}),
            Parcel(b"\xff"),
            Receipt(card="1"),
        ]

    replies = [
        calling("search", {"count": "many"}),
        calling("search", {"count": 10**30}),
        calling("Order", {"count": 3, "status": "paid"}),
        calling("Order", {"count": 2, "status": "paid"}, additional_kwargs={"parsed": Receipt()}),
    ]
    model = FakeModel(messages=iter(replies))
    agent = create_agent(model, [search], response_format=ToolStrategy(Order))

    async def step(state):
        asked = HumanMessage(
            [{"type": "image", "base64": "iVBO", "mime_type": "image/png"}], sender=Parcel(1)
        )
        state.langchain = (await agent.ainvoke({"messages": [asked]}))["messages"]

    made, loaded = await reloaded(step)
    assert loaded.langchain == messages_from_dict(messages_to_dict(made.langchain))
    assert loaded.langchain[4].artifact[0]["metadata"] == {"n": 10**30}
    assert loaded.langchain[7].additional_kwargs["parsed"]["cents"] == 250


class Line(msgspec.Struct):
    status: Status


async def test_an_artifact_that_langchain_has_no_json_for(reloaded):
    async def step(state):
        artifact = {"raw": b"\xff", "line": Line(Status.PAID), "parcels": {Parcel(1)}}
        state.langchain = [ToolMessage("", tool_call_id="1", artifact=artifact)]

    expected = {"raw": b"\xff", "line": {"status": "paid"}, "parcels": [{"content": 1}]}
    assert (await reloaded(step))[1].langchain[0].artifact == expected


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        (Chat(other=Parcel(1)), r"annotate this place with Parcel.*\$\.other"),
        (
            Chat(langchain=[ToolMessage("", tool_call_id="1", artifact=object())]),
            r"langchain\[0\]\.artifact.*plain data, a dataclass or a model",
        ),
        (
            Chat([ai.ModelRequest([ai.ToolReturnPart("pay", iter([1]))])]),
            r"plain data, a dataclass.*parts\[0\]\.content",
        ),
    ],
)
async def test_a_value_that_is_refused_says_what_to_do(shop, chat, words):
    with pytest.raises(StoreError, match=words):
        await (await shop.spawn(Conversation, "ann")).write(chat)
