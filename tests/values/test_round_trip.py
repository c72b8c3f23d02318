"""A value comes back equal and of the same type, for generated types and the agent libraries'."""

import json
import random

import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    ToolMessage,
)
from langgraph.graph import MessagesState
from pydantic_ai import Agent, ModelRetry
from pydantic_ai import messages as ai
from pydantic_ai.models.test import TestModel

from tests.values.damage import count_refusals
from tests.values.generated import Generator, portrait
from unknot.values import Codec, encode, to_json


def check_seed(seed):
    kind = Generator(random.Random(seed)).kind(seed % 4)
    codec = Codec(kind.annotation)
    codec.verify()
    for _ in range(4):
        value, trims = kind.draw(), []
        data = encode(value)
        assert portrait(codec.decode(data, trimmed=trims.append)) == portrait(value), seed
        assert trims == [], seed
        json.dumps(to_json(data), allow_nan=False)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_generated_values_come_back_the_same(first):
    for seed in range(first, first + 100):
        check_seed(seed)


def test_damaged_bytes_are_read_or_refused_and_raise_nothing_else():
    refused = 0
    for seed in range(60):
        chance = random.Random(seed)
        kind = Generator(chance).kind(2)
        codec, data = Codec(kind.annotation), encode(kind.draw())
        refused += count_refusals(codec, data, chance, 40)
    assert refused > 1000


async def test_the_history_of_a_pydantic_ai_run():
    agent, tries = Agent(TestModel(), instructions="Be brief."), []

    @agent.tool_plain
    def look(city: str) -> dict:
        if not tries:
            tries.append(city)
            raise ModelRetry("again")
        return {"at": (1.5, 2), "raw": b"text"}

    @agent.tool_plain
    def draw() -> ai.BinaryContent:
        return ai.BinaryContent(b"\x89PNG", media_type="image/png")

    picture = ai.BinaryContent(b"\x89PNG", media_type="image/png", identifier="one")
    run = await agent.run(["hi", picture, ai.ImageUrl("https://example.org/a.png")])
    history = [
        *run.all_messages(),
        ai.ModelRequest([ai.SystemPromptPart("Be kind."), ai.UserPromptPart([picture])]),
        ai.ModelResponse([ai.ThinkingPart("hm"), ai.FilePart(picture)]),
    ]
    arrived = Codec(list[ai.ModelMessage]).decode(encode(history))
    Codec(list[ai.ModelMessage]).verify()
    assert arrived == history
    assert portrait(arrived) == portrait(history)


@pytest.mark.parametrize("annotation", [MessagesState, dict[str, list[BaseMessage]]])
def test_langchain_messages(annotation):
    call = {"name": "look", "args": {"city": "Oslo"}, "id": "1"}
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    state = {
        "messages": [
            HumanMessage([{"type": "text", "text": "hi"}], mood="glad"),
            AIMessage("", tool_calls=[call], usage_metadata=usage),
            ToolMessage("cold", tool_call_id="1", artifact=(b"\xff", 2)),
            AIMessageChunk("so"),
        ]
    }
    Codec(annotation).verify()
    assert portrait(Codec(annotation).decode(encode(state))) == portrait(state)


@pytest.mark.parametrize("number", [2**64, -(2**63) - 1, -(2**71), 7**9000], ids=range(4))
def test_an_integer_may_be_of_any_size(number):
    for annotation, value in [
        (int, number),
        (list[tuple[int, str]], [(number, "")]),
        (dict[int, set[int]], {number: {1, number}}),
    ]:
        assert Codec(annotation).decode(encode(value)) == value
        json.dumps(to_json(encode(value)))


def test_verbatim_bytes_name_the_classes_inside_a_message():
    message = ToolMessage("", tool_call_id="1", artifact=ai.CachePoint())
    assert (
        to_json(encode(message, verbatim=True), classes=True)["artifact"]["$class"] == "CachePoint"
    )
    assert "$class" not in to_json(encode(message), classes=True)["artifact"]
