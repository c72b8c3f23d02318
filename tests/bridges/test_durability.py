"""pydantic-ai agents inside runs, through crashes, cancels and signals. Time is virtual."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass, field

import pydantic_ai
import pytest
from pydantic_ai import Agent, Tool
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from unknot import DurableActor, Retracted, RunCancelled, resumable, sleep, start
from unknot.bridges.pydantic_ai import Durability
from unknot.testing import Crash, Faults, simulate

RAN = Counter()


@pytest.fixture(autouse=True)
def _fresh():
    RAN.clear()


@dataclass
class Talk:
    history: list[ModelMessage] = field(default_factory=list)


def play(handler, outside=None, *, crashes=(), beside=None):
    """Runs `handler(actor, text)` as a run whose domain dies at these times.

    Returns the run's result, or what `outside(run, ref)` makes of it.
    """

    class Chat(DurableActor[Talk]):
        @resumable
        async def say(self, text: str) -> object:
            return await handler(self, text)

        async def ping(self) -> str:
            return "pong"

    async def scenario(federation):
        lab, web = await federation.domain("lab"), await federation.domain("web")
        await lab.host(Chat, "chat", idle=600)
        if beside is not None:
            await beside(web)
        chat = web.ref(Chat, "lab/chat/1")
        run = await start(chat.say, id="first")("go")
        return await (run.result() if outside is None else outside(run, chat))

    faults = Faults(crashes=[Crash("lab", at=at, restart_after=1) for at in crashes])
    return simulate(scenario, faults=faults, limit=10**6)


def answering(agent, **options):
    async def handler(_, text):
        return (await agent.run(text, **options)).output

    return handler


def call(tool, id=None, **args):
    return ToolCallPart(tool, args, **({"tool_call_id": id} if id else {}))


def results_in(messages):
    parts = (part for message in messages for part in message.parts)
    return [part.content for part in parts if isinstance(part, ToolReturnPart)]


def scripted(*rounds, name="model", seconds=100):
    """A model that makes each round of calls, and then says what its tools returned.

    A request takes `seconds`, and is counted when it ends.
    """

    def parts_for(messages):
        done = sum(isinstance(each, ModelResponse) for each in messages)
        if done < len(rounds):
            return done, rounds[done]
        return done, [TextPart(" ".join(map(str, ["got", *results_in(messages)])))]

    async def respond(messages, info):
        done, parts = parts_for(messages)
        await asyncio.sleep(seconds)
        RAN[f"{name} {done}"] += 1
        return ModelResponse(parts=parts)

    async def stream(messages, info):
        done, parts = parts_for(messages)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCallPart):
                args = json.dumps(part.args)
                yield {index: DeltaToolCall(part.tool_name, args, tool_call_id=part.tool_call_id)}
            else:
                for word in part.content.split():
                    yield f"{word} "
                    await asyncio.sleep(seconds)
        RAN[f"{name} {done}"] += 1

    return FunctionModel(respond, stream_function=stream)


async def fetch(page: str, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    RAN[page] += 1
    return page.upper()


def durable(model, *tools, durability=None, capabilities=(), **options):
    capabilities = [durability or Durability(), *capabilities]
    return Agent(model, tools=tools or [fetch], capabilities=capabilities, **options)


async def feed_of(run):
    """What a follower is left with, and how many items were taken back."""
    items, void = {}, 0
    async for offset, item in run.follow():
        if isinstance(item, Retracted):
            void += sum(items.pop(each, None) is not None for each in item.offsets)
        else:
            items[offset] = item
    return list(items.values()), void


@pytest.mark.parametrize("crashes", [(), (50,), (150,), (250,), (350,), (450,), (150, 350, 650)])
def test_nothing_that_had_ended_is_done_again(crashes):
    first = [call("fetch", page="slow", seconds=200), call("fetch", page="quick", seconds=10)]
    agent = durable(scripted(first, [call("fetch", page="last")]))
    assert play(answering(agent), crashes=crashes) == "got SLOW QUICK LAST"
    assert Counter(["model 0", "model 1", "model 2", "slow", "quick", "last"]) == RAN


def test_streamed_text_goes_to_the_feed_and_a_cut_reply_is_taken_back():
    agent = durable(scripted([call("fetch", page="a")]), durability=Durability(emit_text=True))
    items, void = play(answering(agent), lambda run, _: feed_of(run), crashes=[50])
    assert (items, void) == (["got ", "A "], 1)
    assert Counter(["model 0", "model 1", "a"]) == RAN


@pytest.mark.parametrize("crashes", [(), (200,)])
def test_each_approval_is_a_signal(crashes):
    model = scripted([call("fetch", "1", page="a"), call("fetch", "2", page="b")])
    agent = durable(model, Tool(fetch, requires_approval=True))

    async def outside(run, _):
        await asyncio.sleep(500)
        assert (await run.status()).waits_for == ["approve 1", "approve 2"]
        await run.signal("approve 2", True)
        await run.signal("approve 1", False)
        return await run.result(), (await feed_of(run))[0]

    result, items = play(answering(agent), outside, crashes=crashes)
    assert result == "got The tool call was denied. B"
    assert items == [
        {"signal": "approve 1", "tool": "fetch", "args": {"page": "a"}},
        {"signal": "approve 2", "tool": "fetch", "args": {"page": "b"}},
    ]
    assert Counter(["model 0", "model 1", "b"]) == RAN


@pytest.mark.parametrize("crashes", [(), (550,)])
def test_a_cancel_in_mid_tool_leaves_a_history_for_the_next_message(crashes):
    pages = {"slow": 9000, "quick": 1, "slower": 9999}
    agent = durable(scripted([call("fetch", page=p, seconds=s) for p, s in pages.items()]))

    async def handler(self, text):
        try:
            result = await agent.run(text, message_history=self.state.history)
        except RunCancelled as error:
            self.state.history = pydantic_ai.RunCancelled.from_cancellation(error).all_messages()
            await sleep(100)
            return "stopped"
        return result.output

    async def outside(run, chat):
        await asyncio.sleep(500)
        await run.cancel()
        return await run.result(), await chat.say("go on")

    stopped, answer = play(handler, outside, crashes=crashes)
    assert stopped == "stopped"
    assert "QUICK" in answer
    assert answer.count("interrupted") == 2
    assert Counter(["model 0", "model 1", "quick"]) == RAN
