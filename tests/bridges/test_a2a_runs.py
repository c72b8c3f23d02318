"""Runs and conversations over A2A and MCP, with the SDKs' own clients."""

import asyncio
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field

import pytest
from a2a.client import A2ACardResolver
from a2a.helpers import new_data_part
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest
from a2a.utils.errors import (
    InvalidParamsError,
    TaskNotCancelableError,
    TaskNotFoundError,
    UnsupportedOperationError,
)
from google.protobuf.json_format import MessageToDict
from mcp import Client

from tests.bridges.outside import serving, until
from tests.bridges.test_a2a import (
    connect,
    error_of,
    http_client,
    request_of,
    result_of,
    skill,
    state_of,
    values_of,
)
from unknot import (
    Actor,
    DeadlockError,
    DurableActor,
    Federation,
    InvalidCall,
    current_call,
    emit,
    receive,
    resumable,
    start,
    step,
)
from unknot.actors.api.refs import federation_of
from unknot.actors.api.support import kill, revive
from unknot.bridges import a2a, mcp
from unknot.bridges.a2a.runs import FEED, new_task_id

RAN = Counter()
WORK = {}
both_versions = pytest.mark.parametrize("version", ["1.0", "0.3"])


@pytest.fixture(autouse=True)
def _fresh():
    RAN.clear()
    WORK.clear()


@dataclass
class Notes:
    said: list[str] = field(default_factory=list)


@dataclass
class Address:
    street: str
    number: int


async def draft(topic: str) -> str:
    RAN["draft"] += 1
    await emit({"drafting": topic})
    return topic.upper()


async def shaky() -> None:
    RAN["shaky"] += 1
    await emit(f"try {RAN['shaky']}")
    if RAN["shaky"] == 1:
        await asyncio.Event().wait()


class Writer(DurableActor[Notes]):
    @resumable
    async def write(self, topic: str) -> str:
        text = await step("draft", draft, topic)
        await emit("Publish it?")
        approved = await receive("approve", bool)
        await emit("decided")
        return text if approved else "dropped"

    @resumable
    async def deliver(self) -> list[str]:
        name, to = await asyncio.gather(receive("name", str), receive("to", Address))
        return [name, to.street]

    @resumable
    async def interview(self) -> list[str]:
        return [await receive("answer", str) for _ in range(2)]

    @resumable
    async def retry(self) -> None:
        await step("shaky", shaky)
        await receive("end", str)

    @resumable
    async def fail(self) -> None:
        raise KeyError("no such shelf")

    @resumable
    async def context(self) -> dict[str, str]:
        return dict(current_call().baggage)

    @resumable
    async def work(self) -> str:
        return await WORK["work"]()

    async def say(self, text: str) -> list[str]:
        self.state.said.append(text)
        return [current_call().baggage["a2a.context_id"], *self.state.said]


@asynccontextmanager
async def press(folder, **settings):
    async with Federation(shutdown=0, store=folder / "press.db") as federation:
        domain = await federation.domain("press", **settings)
        await domain.host(Writer, "writer")
        yield domain


@asynccontextmanager
async def served(folder, **settings):
    async with press(folder, **settings) as domain:
        ref = domain.ref(Writer, "press/writer")
        agent = a2a.app(
            ref, hosted=True, text="write", caller=lambda request: request.headers.get("who", "ann")
        )
        async with serving(agent) as url:
            yield url


@asynccontextmanager
async def speaking(url, version="1.0", **settings):
    async with http_client() as http:
        card = await A2ACardResolver(http, url).get_agent_card()
    (chosen,) = [each for each in card.supported_interfaces if each.protocol_version == version][:1]
    del card.supported_interfaces[:]
    card.supported_interfaces.append(chosen)
    async with connect(card, **settings) as client:
        yield client


def message(*parts, task="", context="", **settings):
    request = request_of(*parts, **settings)
    request.message.task_id, request.message.context_id = task, context
    return request


async def send(client, *parts, **settings):
    (response,) = [each async for each in client.send_message(message(*parts, **settings))]
    return response.task


async def story(events):
    """The feed's items with their offsets, the result, and the last state."""
    told = []
    async for event in events:
        update = event.status_update
        if about := MessageToDict(update.status.message.metadata).get(FEED):
            told.append((about["offset"], *values_of(update.status.message.parts)))
        told += values_of(event.artifact_update.artifact.parts)
    return [*told, state_of(update)]


ASKING = [(1, {"drafting": "knots"}), (2, "Publish it?"), "input_required"]


@both_versions
async def test_a_task_outlives_restarts(tmp_path, version):
    async with served(tmp_path) as url, speaking(url, version, streaming=True) as client:
        events = client.send_message(message("knots"))
        task = (await anext(events)).task
        assert await story(events) == ASKING
    async with served(tmp_path) as url, speaking(url, version, streaming=True) as client:
        found = await client.get_task(GetTaskRequest(id=task.id))
        assert (state_of(found), found.context_id) == ("input_required", task.context_id)
        question = ["Publish it?\nwaiting for: approve", {"signals": ["approve"]}]
        assert values_of(found.status.message.parts) == question
        assert await story(client.subscribe(SubscribeToTaskRequest(id=task.id))) == ASKING
    async with served(tmp_path) as url, speaking(url, version, streaming=True) as client:
        answered = client.send_message(message("true", task=task.id))
        assert await story(answered) == [(3, "decided"), "KNOTS", "completed"]
    async with served(tmp_path) as url, speaking(url, version) as client:
        assert result_of(await client.get_task(GetTaskRequest(id=task.id))) == ["KNOTS"]
    assert RAN["draft"] == 1


@both_versions
async def test_only_its_caller_can_touch_a_task(tmp_path, version):
    async with served(tmp_path) as url, speaking(url, version) as ann:
        task = await send(ann, "knots")
    async with served(tmp_path) as url, speaking(url, version) as ann:
        async with speaking(url, version, streaming=True, who="bob") as bob:
            with pytest.raises(TaskNotFoundError):
                await bob.get_task(GetTaskRequest(id=task.id))
            with pytest.raises(TaskNotFoundError):
                await bob.cancel_task(CancelTaskRequest(id=task.id))
            with pytest.raises(TaskNotFoundError):
                await anext(bob.subscribe(SubscribeToTaskRequest(id=task.id)))
            with pytest.raises(TaskNotFoundError):
                await anext(bob.send_message(message("true", task=task.id)))
        assert state_of(await ann.cancel_task(CancelTaskRequest(id=task.id))) == "canceled"
        with pytest.raises(TaskNotCancelableError):
            await ann.cancel_task(CancelTaskRequest(id=task.id))
        with pytest.raises(UnsupportedOperationError, match="has ended"):
            await send(ann, "true", task=task.id)


async def test_callers_of_one_actor_are_kept_apart(tmp_path):
    async with press(tmp_path) as domain:
        agent = a2a.app(
            domain.ref(Writer, "press/writer/one"), caller=lambda r: r.headers.get("who")
        )
        async with (
            serving(agent) as url,
            connect(url, who="ann") as ann,
            connect(url, who="bob") as bob,
        ):
            task = await send(ann, skill("write", topic="knots"))
            with pytest.raises(TaskNotFoundError):
                await bob.cancel_task(CancelTaskRequest(id=task.id))
            assert not (await bob.list_tasks(ListTasksRequest())).tasks
            assert result_of(await send(ann, "false", task=task.id)) == ["dropped"]
            assert list(map(state_of, (await ann.list_tasks(ListTasksRequest())).tasks)) == [
                "completed"
            ]
        with pytest.raises(ValueError, match="with no key"):
            a2a.app(domain.ref(Writer, "press/writer/one"), hosted=True)


async def test_ids_that_name_no_run(tmp_path):
    async with served(tmp_path) as url, speaking(url) as client:
        made_up = [new_task_id(name, "0", "x") for name in ("write", "say", "nothing")]
        for task_id in [*made_up, "run.write.0.é", "run.write.0._w", "run.write.0.", "run."]:
            with pytest.raises(TaskNotFoundError):
                await client.get_task(GetTaskRequest(id=task_id))


@both_versions
async def test_answers_are_checked_and_can_name_their_signal(tmp_path, version):
    async with served(tmp_path) as url, speaking(url, version) as client:
        task = await send(client, skill("deliver"))
        with pytest.raises(InvalidParamsError, match="waits for name, to"):
            await send(client, "Ann", task=task.id)
        named = new_data_part({"signal": "name", "value": "42"})
        assert state_of(await send(client, named, task=task.id)) == "input_required"
        with pytest.raises(InvalidParamsError, match="does not fit"):
            await send(client, "the usual", task=task.id)
        with pytest.raises(InvalidParamsError, match="contextId"):
            await send(client, "the usual", task=task.id, context="another")
        address = new_data_part({"street": "High", "number": 7})
        assert result_of(await send(client, address, task=task.id)) == [["42", "High"]]


async def test_a_step_that_runs_again_shows_only_its_new_items(tmp_path):
    async with (
        served(tmp_path) as url,
        speaking(url, streaming=True) as client,
        aclosing(client.send_message(message(skill("retry")))) as events,
    ):
        task = (await anext(events)).task
        while not (await anext(events)).status_update.status.message.parts:
            pass
    async with served(tmp_path) as url, speaking(url, streaming=True) as client:
        await until(lambda: RAN["shaky"] == 2)
        told = await story(client.subscribe(SubscribeToTaskRequest(id=task.id)))
        assert told == [(3, "try 2"), "input_required"]


async def test_an_open_stream_hears_of_items_that_are_taken_back(tmp_path):
    async with press(tmp_path) as domain:
        ref = domain.ref(Writer, "press/writer/one")
        async with serving(a2a.app(ref)) as url, speaking(url, streaming=True) as client:
            events = client.send_message(message(skill("retry")))
            while not (await anext(events)).status_update.status.message.parts:
                pass
            await kill(federation_of(ref), domain)
            await revive(federation_of(ref), domain)
            await domain.host(Writer, "writer")
            assert await story(events) == [(2, {"retracted": [1]}), (3, "try 2"), "input_required"]


async def test_a_knot_through_a_task_is_broken(tmp_path):
    class Buyer(Actor):
        async def buy(self) -> str:
            return (await agent.call(skill="work")).text

        async def budget(self) -> str:
            return "10"

    async with press(tmp_path) as domain:
        buyer = await domain.spawn(Buyer, "buyer")
        WORK["work"] = lambda: step("budget", buyer.budget)
        served_app = a2a.app(domain.ref(Writer, "press/writer/one"))
        async with serving(served_app) as url, a2a.client(url, grace=0.05) as agent:
            with pytest.raises(DeadlockError):
                await buyer.buy()


async def test_failures_and_refusals(tmp_path):
    async with served(tmp_path, allow=["ann"]) as url:
        async with speaking(url) as ann:
            assert "no such shelf" in error_of(await send(ann, skill("fail")), "failed")
            assert "topic" in error_of(await send(ann, skill("write")))
            with pytest.raises(InvalidParamsError, match="1,024 bytes"):
                await send(ann, "knots", context="x" * 1025)
        async with speaking(url, who="bob") as bob:
            task = await send(bob, "knots")
            assert "CallDenied" in error_of(await bob.get_task(GetTaskRequest(id=task.id)))


async def test_each_caller_and_context_has_its_own_memory(tmp_path):
    contexts = ["a", "../bob/a", "bob/a", "a\n", "é" * 500, "é" * 499, " "]
    for expected in (["hi"], ["hi", "hi"]):
        async with served(tmp_path) as url:
            for who in ("ann", "bob"):
                async with speaking(url, who=who) as client:
                    for context in contexts:
                        task = await send(client, skill("say", text="hi"), context=context)
                        assert result_of(task) == [[context, *expected]]


async def test_a_run_sees_its_context(tmp_path):
    async with served(tmp_path) as url, speaking(url) as client:
        task = await send(client, skill("context"), context="a.b")
        assert result_of(task) == [{"a2a.task_id": task.id, "a2a.context_id": "a.b"}]


async def test_our_own_client(tmp_path):
    async with served(tmp_path) as url, a2a.client(url) as agent:
        with pytest.raises(a2a.InputRequired, match="Publish it") as paused:
            await agent.call("knots")
    async with served(tmp_path) as url, a2a.client(url) as agent:
        reply = await agent.call(True, task_id=paused.value.task_id)
        assert (reply.text, reply.context_id) == ("KNOTS", paused.value.context_id)


async def test_a_run_asks_a_foreign_agent_in_steps(tmp_path):
    (home := tmp_path / "home").mkdir()

    async def work():
        with pytest.raises(InvalidCall, match="in a step"):
            await agent.call("knots")
        try:
            await step("ask", agent.call, "knots")
        except a2a.InputRequired as paused:
            await receive("go", str)
            reply = await step("answer", agent.call, True, task_id=paused.task_id)
            return f"{paused.question.text.splitlines()[0]} {reply.text}"

    WORK["work"] = work
    async with served(tmp_path) as url, a2a.client(url) as agent:
        async with press(home) as domain:
            run = await start(domain.ref(Writer, "press/writer/me").work, id="job")()
            while (status := await run.status()).state != "waiting":
                assert status.state in ("queued", "running"), await run.result()
        async with press(home) as domain:
            run = await start(domain.ref(Writer, "press/writer/me").work, id="job")()
            await run.signal("go", "on")
            assert await run.result() == "Publish it? KNOTS"
    assert RAN["draft"] == 1


async def test_a_reply_with_a_file_is_the_same_after_a_step(tmp_path):
    reply = a2a.Reply(parts=("a", a2a.File(data=b"\xff", name="x"), {"name": "x"}))

    async def fetch() -> a2a.Reply:
        return reply

    async def work():
        return repr(await step("fetch", fetch))

    WORK["work"] = work
    async with press(tmp_path) as domain:
        assert await domain.ref(Writer, "press/writer/me").work() == repr(reply)


async def test_runs_over_mcp(tmp_path):
    async def work():
        with pytest.raises(InvalidCall, match="in a step"):
            await tools.call("context", {})
        return (await step("ask", tools.call, "context", {})).text

    async with press(tmp_path) as domain:
        server = mcp.server(domain.ref(Writer, "press/writer/one"))
        async with serving(server.streamable_http_app()) as url:
            async with mcp.client(f"{url}/mcp") as tools:
                WORK["work"] = work
                assert await domain.ref(Writer, "press/writer/me").work() == "{}"
            async with Client(f"{url}/mcp") as client:
                waiting = asyncio.create_task(client.call_tool("write", {"topic": "knots"}))
                await until(lambda: RAN["draft"])
                waiting.cancel()  # which cancels the run, and so frees the actor
                assert "no such shelf" in (await client.call_tool("fail", {})).content[0].text


async def resend(client, request):
    (response,) = [each async for each in client.send_message(request)]
    return response.task


@both_versions
async def test_a_resent_message_starts_no_second_run_and_is_no_second_answer(tmp_path, version):
    first, answer = message(skill("interview")), message("yes")
    async with served(tmp_path) as url, speaking(url, version) as client:
        answer.message.task_id = (await resend(client, first)).id
        await resend(client, answer)
    async with served(tmp_path) as url, speaking(url, version) as client:
        assert (await resend(client, first)).id == answer.message.task_id
        assert state_of(await resend(client, answer)) == "input_required"
        await send(client, "no", task=answer.message.task_id)
        assert result_of(await resend(client, first)) == [["yes", "no"]]


async def test_clients_that_number_their_messages_share_no_conversation(tmp_path):
    request = message("knots")
    request.message.message_id = "1"
    async with served(tmp_path) as url, speaking(url) as client:
        one, other = await resend(client, request), await resend(client, request)
    assert one.context_id != other.context_id
