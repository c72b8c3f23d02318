"""pydantic-ai agents inside runs, through crashes, cancels and signals. Time is virtual."""

import asyncio
import dataclasses
import datetime
import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import pydantic
import pydantic_ai
import pytest
from mcp.server import MCPServer
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    Tool,
    UsageLimits,
    exceptions,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ModelFallback
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, FunctionToolset

from unknot import (
    Actor,
    DurableActor,
    Retracted,
    RunCancelled,
    RunPaused,
    current_call,
    emit,
    resumable,
    sleep,
    start,
    step,
)
from unknot.bridges import tools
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
        await lab.host(Chat, "chat", idle=60)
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


def scripted(*rounds, name="model", seconds=10):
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


@pytest.mark.parametrize("crashes", [(), (5,), (15,), (25,), (35,), (45,), (15, 35, 65)])
def test_nothing_that_had_ended_is_done_again(crashes):
    first = [call("fetch", page="slow", seconds=20), call("fetch", page="quick", seconds=1)]
    agent = durable(scripted(first, [call("fetch", page="last")]))
    assert play(answering(agent), crashes=crashes) == "got SLOW QUICK LAST"
    assert Counter(["model 0", "model 1", "model 2", "slow", "quick", "last"]) == RAN


def test_streamed_text_goes_to_the_feed_and_a_cut_reply_is_taken_back():
    agent = durable(scripted([call("fetch", page="a")]), durability=Durability(emit_text=True))
    items, void = play(answering(agent), lambda run, _: feed_of(run), crashes=[5])
    assert (items, void) == (["got ", "A "], 1)
    assert Counter(["model 0", "model 1", "a"]) == RAN


@pytest.mark.parametrize("crashes", [(), (20,)])
def test_each_approval_is_a_signal(crashes):
    model = scripted([call("fetch", "1", page="a"), call("fetch", "2", page="b")])
    agent = durable(model, Tool(fetch, requires_approval=True))

    async def outside(run, _):
        await asyncio.sleep(150)  # it is passivated by then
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


@pytest.mark.parametrize("crashes", [(), (55,)])
def test_a_cancel_in_mid_tool_leaves_a_history_for_the_next_message(crashes):
    pages = {"slow": 900, "quick": 1, "slower": 950}
    agent = durable(scripted([call("fetch", page=p, seconds=s) for p, s in pages.items()]))

    async def handler(self, text):
        try:
            result = await agent.run(text, message_history=self.state.history)
        except RunCancelled as error:
            self.state.history = pydantic_ai.RunCancelled.from_cancellation(error).all_messages()
            await sleep(10)
            return "stopped"
        return result.output

    async def outside(run, chat):
        await asyncio.sleep(50)
        await run.cancel()
        return await run.result(), await chat.say("go on")

    stopped, answer = play(handler, outside, crashes=crashes)
    assert stopped == "stopped"
    assert "QUICK" in answer
    assert answer.count("interrupted") == 2
    assert Counter(["model 0", "model 1", "quick"]) == RAN


def then_waiting(handler, seconds=59):
    """The handler, with a wait after it. A crash in that wait makes all of it a replay."""

    async def whole(self, text):
        result = await handler(self, text)
        await sleep(seconds)
        return result

    return whole


def test_a_hook_that_hands_errors_to_the_model_does_not_undo_a_cancel():
    async def to_the_model(ctx, *, error, **_):
        raise ModelRetry(str(error))

    model = scripted([call("fetch", page="a", seconds=900)])
    agent = durable(model, capabilities=[Hooks(tool_execute_error=to_the_model)])

    async def outside(run, _):
        await asyncio.sleep(50)
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()

    play(answering(agent), outside)
    assert Counter(["model 0"]) == RAN


def test_an_approval_that_nobody_gives_is_denied():
    model, gated = scripted([call("fetch", page="a")]), Tool(fetch, requires_approval=True)
    agent = durable(model, gated, durability=Durability(approval_timeout=90))
    assert play(answering(agent), crashes=[80]) == "got Nobody approved this call in time."


def test_an_agent_that_returns_its_deferred_calls_still_does():
    model, gated = scripted([call("fetch", "1", page="a")]), Tool(fetch, requires_approval=True)
    agent = durable(model, gated, output_type=[str, DeferredToolRequests])

    async def handler(_, text):
        first = await agent.run(text)
        await sleep(100)
        results = first.output.build_results(approve_all=True)
        return (
            await agent.run(message_history=first.all_messages(), deferred_tool_results=results)
        ).output

    assert play(handler, crashes=[50, 115]) == "got A"
    assert Counter(["model 0", "model 1", "a"]) == RAN


def test_the_librarys_resume_token_is_the_name_of_a_signal():
    async def ask(ctx, requests, token):
        RAN["asked"] += 1
        await emit(token)

    model, gated = scripted([call("fetch", "1", page="a")]), Tool(fetch, requires_approval=True)
    agent = durable(model, gated, capabilities=[HandleDeferredToolCalls(ask)])

    async def outside(run, _):
        async for _, token in run.follow():
            await asyncio.sleep(90)
            await run.signal(token, {"approvals": {"1": True}})
        return await run.result()

    assert play(answering(agent), outside, crashes=[20]) == "got A"
    assert RAN["asked"] == 1


@pytest.mark.parametrize("crashes", [(), (25,), (33,), (45,), (25, 90)])
def test_parallel_sub_agents_resume_within_their_tools_and_their_usage_counts_once(crashes):
    async def research(ctx: RunContext, topic: str, seconds: float) -> str:
        inner = durable(scripted([call("fetch", page=topic, seconds=seconds)], name=topic))
        return (await inner.run("look", usage=ctx.usage)).output

    model = scripted(
        [call("research", topic="a", seconds=20), call("research", topic="b", seconds=1)]
    )
    agent = durable(model, research)

    async def handler(_, text):
        result = await agent.run(text)
        return [result.output, result.usage.requests, result.usage.tool_calls]

    assert play(then_waiting(handler), crashes=crashes) == ["got got A got B", 6, 4]
    assert set(RAN.values()) == {1}


def test_parallel_runs_of_one_agent_keep_their_answers_in_another_order():
    async def echo(messages, info):
        RAN["model"] += 1
        return ModelResponse(parts=[TextPart(messages[0].parts[0].content)])

    agent, delays = durable(FunctionModel(echo)), itertools.cycle([1, 2, 2, 1])

    async def one(prompt):
        await asyncio.sleep(next(delays))
        return (await agent.run(prompt)).output

    async def handler(_, text):
        return await asyncio.gather(one("a"), one("b"))

    assert play(then_waiting(handler), crashes=[10]) == ["a", "b"]
    assert RAN["model"] == 2


def test_a_prompt_that_differs_at_a_replay_pauses_the_run():
    agent, prompts = durable(scripted([call("fetch", page="a")])), itertools.count()

    async def handler(_, text):
        return (await agent.run(f"go {next(prompts)}")).output

    with pytest.raises(RunPaused, match="agent__prompt"):
        play(handler, crashes=[15, 30])
    assert Counter(["model 0", "a"]) == RAN


class Verdict(pydantic.BaseModel):
    stars: int
    on: datetime.date


def test_retries_files_and_structured_output_are_replayed():
    async def picture(page: str) -> BinaryContent:
        RAN[page] += 1
        if page == "wrong":
            raise ModelRetry("no such page")
        return BinaryContent(b"\xff\x00", media_type="image/png")

    model = scripted(
        [call("picture", page="wrong")],
        [call("picture", page="right")],
        [call("final_result", stars="many", on="2030-01-02")],
        [call("final_result", stars=5, on="2030-01-02")],
    )
    agent, seen = durable(model, picture, output_type=Verdict), []

    async def handler(_, text):
        result = await agent.run(text)
        seen.append((result.output, results_in(result.all_messages())))

    play(then_waiting(handler), crashes=[50])
    output, results = seen[0]
    assert output == Verdict(stars=5, on=datetime.date(2030, 1, 2))
    assert ("no such page" in results[0], results[1].data) == (True, b"\xff\x00")
    assert seen[1] == seen[0]
    assert set(RAN.values()) == {1}


def test_a_usage_limit_is_not_refilled_by_a_crash():
    agent = durable(scripted(*([call("fetch", page=str(n))] for n in range(9))))

    async def handler(_, text):
        with pytest.raises(exceptions.UsageLimitExceeded):
            await agent.run(text, usage_limits=UsageLimits(request_limit=3))

    play(handler, crashes=[25])
    assert Counter(["model 0", "model 1", "model 2", "0", "1", "2"]) == RAN


def failing(error):
    async def respond(messages, info):
        RAN["failed"] += 1
        raise error

    return FunctionModel(respond)


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


HTTP_ERRORS = [cls(503, "m", {"why": ["busy"]}) for cls in subclasses(exceptions.ModelHTTPError)]
MODELS = {
    **{f"{type(each).__name__} {len(type(each).__mro__)}": failing(each) for each in HTTP_ERRORS},
    "unexpected": failing(exceptions.UnexpectedModelBehavior("odd", "{}")),
}


@pytest.mark.parametrize("name", sorted(MODELS))
def test_a_replay_raises_the_error_that_the_model_raised(name):
    agent, seen = durable(MODELS[name]), []

    async def handler(_, text):
        try:
            await agent.run(text)
        except Exception as error:
            facts = [getattr(error, each, None) for each in ("status_code", "body", "model_name")]
            seen.append((type(error), str(error), facts, RAN["failed"]))

    play(then_waiting(handler, 2), crashes=[1])
    assert seen[1] == seen[0]


def test_a_stream_that_broke_off_falls_back_no_more_at_a_replay_than_at_first():
    async def broken(messages, info):
        yield "Well"
        raise exceptions.ModelHTTPError(500, "m")

    agent = durable(
        FunctionModel(stream_function=broken),
        durability=Durability(emit_text=True, models={"spare": scripted()}),
        capabilities=[ModelFallback("spare")],
    )

    async def handler(_, text):
        with pytest.raises(exceptions.ModelHTTPError):
            await agent.run(text)

    play(then_waiting(handler), crashes=[10])
    assert not RAN


class Handmade(AbstractToolset):
    id = None
    inner = FunctionToolset([fetch])

    async def get_tools(self, ctx):
        found = await self.inner.get_tools(ctx)
        return {name: dataclasses.replace(tool, toolset=self) for name, tool in found.items()}

    async def call_tool(self, name, tool_args, ctx, tool):
        return await fetch(**tool_args)


TOOLSETS = {
    "functions": lambda: FunctionToolset([fetch]),
    "wrapped": lambda: FunctionToolset([fetch], id="web").filtered(lambda *_: True),
    "dynamic": lambda: DynamicToolset(lambda ctx: FunctionToolset([fetch])),
    "dynamic with an id": lambda: DynamicToolset(lambda ctx: FunctionToolset([fetch]), id="web"),
    "handmade": Handmade,
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("kind", TOOLSETS)
def test_any_toolset_and_model_may_be_given_to_the_agent_or_to_its_run(kind, late):
    given = {"toolsets": [TOOLSETS[kind]()], "model": scripted([call("fetch", page="a")])}
    agent = Agent(**({"model": "test"} if late else given), capabilities=[Durability()])
    assert play(answering(agent, **(given if late else {})), crashes=[15]) == "got A"
    assert Counter(["model 0", "model 1", "a"]) == RAN


@pytest.mark.parametrize("id", [None, "web"])
def test_an_mcp_servers_tool_is_not_called_again(id):
    server = MCPServer("web")
    server.add_tool(fetch)
    model = scripted([call("fetch", page="a")])
    agent = Agent(model, toolsets=[MCPToolset(server, id=id)], capabilities=[Durability()])
    assert "A" in play(answering(agent), crashes=[15])
    assert Counter(["model 0", "model 1", "a"]) == RAN


@pytest.mark.parametrize("way", ["run_stream", "run_stream_events", "iter"])
def test_the_other_ways_to_run_an_agent(way):
    agent = durable(scripted([call("fetch", page="a")]))

    async def handler(_, text):
        await step("before", fetch, "before")
        async with getattr(agent, way)(text) as running:
            if way == "run_stream":
                output = await running.get_output()
            else:
                last = [each async for each in running][-1]
                output = (running if way == "iter" else last).result.output
        return [output.strip(), await step("after", fetch, "after")]

    assert play(then_waiting(handler), crashes=[15, 50]) == ["got A", "AFTER"]
    assert set(RAN.values()) == {1}


def test_an_event_handler_gets_each_tools_events_once():
    async def watch(ctx, events):
        async for event in events:
            if event.event_kind == "function_tool_result":
                await emit(event.part.content)

    model = scripted([call("fetch", page="slow", seconds=20), call("fetch", page="quick")])
    agent = durable(model, durability=Durability(event_stream_handler=watch))
    items, _ = play(answering(agent), lambda run, _: feed_of(run), crashes=[10, 40])
    assert items == ["QUICK", "SLOW"]


@dataclass
class Total:
    cents: int = 0


class Till(DurableActor[Total]):
    async def refund(self, cents: int) -> int:
        RAN["refund"] += 1
        await asyncio.sleep(2)
        self.state.cents += cents
        return self.state.cents


def test_a_durable_actor_commits_a_tools_call_once_though_the_tool_runs_again():
    async def handler(self, text):
        async def refund(cents: int) -> int:
            keys.append(current_call().key)
            total = await self.ref(Till, "web/till").refund(cents)
            await asyncio.sleep(10)
            return total

        return (await durable(scripted([call("refund", cents=5)]), refund).run(text)).output

    keys = []
    assert play(handler, crashes=[15], beside=lambda web: web.spawn(Till, "till")) == "got 5"
    assert (len(keys), len(set(keys)), RAN["refund"]) == (2, 1, 1)


class Pinged(Protocol):
    async def ping(self) -> str: ...


class Reviewer(Actor):
    async def review(self) -> str:
        await asyncio.sleep(10)
        return await self.ref(Pinged, "lab/chat/1").ping()


@pytest.mark.parametrize("crashes", [(), (15,), (25,)])
def test_a_knot_through_a_tool_is_broken_and_the_model_is_told(crashes):
    async def handler(self, text):
        offered = tools(self.ref(Reviewer, "web/reviewer"))
        return (await durable(scripted([call("review")]), *offered).run(text)).output

    answer = play(handler, crashes=crashes, beside=lambda web: web.spawn(Reviewer, "reviewer"))
    assert "deadlock" in answer.lower()
    assert Counter(["model 0", "model 1"]) == RAN


async def test_outside_a_run_it_changes_nothing():
    async def look(page: str) -> Verdict:
        return verdict

    def respond(messages, info):  # it cannot stream
        return ModelResponse(parts=[TextPart("ok") if messages[1:] else call("look", page="a")])

    verdict = Verdict(stars=1, on=datetime.date(2030, 1, 2))
    agent = durable(FunctionModel(respond), look, durability=Durability(emit_text=True))
    assert results_in((await agent.run("go")).all_messages())[0] is verdict
    gated = durable(FunctionModel(respond), Tool(look, requires_approval=True))
    with pytest.raises(exceptions.UserError, match="DeferredToolRequests"):
        await gated.run("go")
