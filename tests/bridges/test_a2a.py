import asyncio
from contextlib import aclosing, asynccontextmanager

import httpx
import jsonschema
import pytest
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, create_client
from a2a.helpers import get_data_parts, get_text_parts, new_data_part, new_message, new_text_part
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentExtension,
    AgentSkill,
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Part,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import (
    ContentTypeNotSupportedError,
    InvalidParamsError,
    TaskNotFoundError,
    UnsupportedOperationError,
)
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.bridges.outside import (
    ORDER,
    PRIVATE,
    SECRET,
    documented_authentication,
    nested,
    open_peers,
    open_shop,
    serving,
    until,
)
from unknot import Actor, Admission, Federation, call_options
from unknot.bridges.a2a import SLA_EXTENSION, app, executor, store


def http_client(**headers):
    return httpx.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=60)


@asynccontextmanager
async def connect(agent, *, streaming=False, **headers):
    async with http_client(**headers) as http:
        yield await create_client(agent, ClientConfig(streaming=streaming, httpx_client=http))


@asynccontextmanager
async def client_of(ref, *, streaming=False, **settings):
    async with serving(app(ref, **settings)) as url, connect(url, streaming=streaming) as client:
        yield client


def request_of(*parts, sla=None, wait=True):
    parts = [new_text_part(part) if isinstance(part, str) else part for part in parts]
    request = SendMessageRequest(message=new_message(parts, role=Role.ROLE_USER))
    request.configuration.return_immediately = not wait
    if sla is not None:
        request.message.metadata[SLA_EXTENSION] = sla
    return request


def skill(name, /, **arguments):
    return new_data_part({"skill": name, "arguments": arguments})


async def send(client, *parts, **settings):
    (response,) = [each async for each in client.send_message(request_of(*parts, **settings))]
    return response.task


def state_of(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def values_of(parts):
    return [MessageToDict(part.data) if part.HasField("data") else part.text for part in parts]


def result_of(task):
    assert state_of(task) == "completed", task.status
    return values_of(task.artifacts[0].parts)


def error_of(task, state="rejected"):
    assert state_of(task) == state, task.status
    (text,) = get_text_parts(task.status.message.parts)
    assert "Traceback" not in text
    return text


def details_of(task):
    return get_data_parts(task.status.message.parts)[0]


async def finished(client, task):
    async with asyncio.timeout(30):
        while state_of(task) in ("submitted", "working"):
            task = await client.get_task(GetTaskRequest(id=task.id))
    return task


async def test_the_card():
    own = AgentCard(name="Shop", version="2.1")
    async with open_shop() as (_, ref, _), http_client() as http:
        proxied = app(ref, url="https://agents.example/shop/", card=own)
        both = Starlette(routes=[Mount("/plain", app(ref)), Mount("/proxied", proxied)])
        async with serving(both) as url:
            card = await A2ACardResolver(http, f"{url}/plain").get_agent_card()
            other = await A2ACardResolver(http, f"{url}/proxied").get_agent_card()
            async with connect(card) as client:
                assert result_of(await send(client, skill("add", a=1))) == [11]

    assert (card.name, card.description) == ("town/shop", "Sells things.")
    assert {each.url for each in card.supported_interfaces} == {f"{url}/plain/"}
    assert (card.skills[0].id, card.skills[0].description) == ("add", "Adds two numbers.")
    assert {each.id for each in card.skills}.isdisjoint(PRIVATE)
    assert (card.capabilities.streaming, card.capabilities.push_notifications) == (True, False)
    schemas, sla = card.capabilities.extensions
    assert sla.uri == "urn:unknot:a2a:sla:v1"
    place = MessageToDict(schemas.params)["place"]
    jsonschema.validate({"order": ORDER}, place["input"])
    jsonschema.validate(ORDER, place["output"])
    assert not jsonschema.Draft202012Validator(place["input"]).is_valid({"order": {}})
    assert (other.name, other.version, other.skills) == ("Shop", "2.1", card.skills)
    assert {each.url for each in other.supported_interfaces} == {"https://agents.example/shop/"}


async def test_a_given_card_adds_to_what_is_listed_and_repeats_nothing():
    own = AgentCard(
        skills=[AgentSkill(id="add", name="Add", tags=["call", "sums"]), AgentSkill(id="more")],
        default_input_modes=["text/plain"],
        capabilities=AgentCapabilities(
            streaming=False, extensions=[AgentExtension(uri=SLA_EXTENSION, required=True)]
        ),
    )
    async with open_shop() as (_, ref, _), serving(app(ref, card=own)) as url, http_client() as h:
        card = await A2ACardResolver(h, url).get_agent_card()
    (add,) = [each for each in card.skills if each.id == "add"]
    assert (add.name, add.description, add.tags) == ("Add", "Adds two numbers.", ["call", "sums"])
    assert card.skills[-1].id == "more"
    assert card.default_input_modes == ["application/json", "text/plain"]
    assert [each.required for each in card.capabilities.extensions] == [False, True]
    assert not card.capabilities.streaming


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_text_and_data_make_calls(version):
    async with open_shop() as (_, ref, _), serving(app(ref)) as url, http_client() as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        del card.supported_interfaces[version == "1.0"]
        assert [each.protocol_version for each in card.supported_interfaces] == [version]
        async with connect(card) as client:
            assert result_of(await send(client, "Zoë")) == ["hello Zoë"]
            assert result_of(await send(client, "please", skill("place", order=ORDER))) == [ORDER]
            tasks = await asyncio.gather(*(send(client, skill("add", a=a)) for a in range(10)))
            assert list(map(result_of, tasks)) == [[a + 10] for a in range(10)]
            assert result_of(await send(client, skill("echo", value=None, wraps=0))) == [None]
            assert result_of(await send(client, skill("count", to=2))) == [0, 1]


async def test_text_must_have_one_skill():
    async with open_peers() as (east, _):
        async with client_of(east) as client:
            assert "no one skill for plain text: send one data" in error_of(await send(client, "x"))
        async with client_of(east, text="hand_over") as client:
            assert "'x' is not an address" in error_of(await send(client, "x"), "failed")
        with pytest.raises(ValueError, match="are: consult, hand_over"):
            app(east, text="advise")
        with pytest.raises(ValueError, match="url must be whole"):
            app(east, url="agents.example")


async def test_mistakes_are_rejected_and_failures_fail():
    async with open_shop() as (_, ref, _), client_of(ref) as client:
        for name in [*PRIVATE, "nothing"]:
            assert f"does not offer {name!r}" in error_of(await send(client, skill(name)))
        for parts, why in [
            ([skill("add", a=1.5)], "should be a valid integer"),
            ([skill("add", a=2**53 + 1)], "A2A rounds: send it as a string"),
            ([skill("add")], "missing a required argument: 'a'"),
            ([new_data_part({"skill": "add", "a": 1})], "unknown field `a`"),
            ([new_data_part([1])], "Expected `object`"),
            ([skill("add", a=1), skill("add", a=2)], "one call a message"),
        ]:
            assert why in error_of(await send(client, *parts))
        task = await send(client, skill("fail"))
        assert error_of(task, "failed") == "KeyError: 'no such shelf'"
        assert details_of(task)["started"] is True
        assert result_of(await send(client, skill("add", a=2**53 - 1, b=2))) == [str(2**53 + 1)]
        assert result_of(await send(client, skill("add", a=str(2**53 + 1)))) == [str(2**53 + 11)]


@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_file_is_a_content_type_error(version, streaming):
    async with open_shop() as (_, ref, _), serving(app(ref)) as url, http_client() as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        del card.supported_interfaces[version == "1.0"]
        async with connect(card, streaming=streaming) as client:
            for file in (Part(raw=b"file"), Part(url="http://127.0.0.1/file")):
                with pytest.raises(ContentTypeNotSupportedError, match="takes no files"):
                    await send(client, "read this", file)


async def test_size_and_nesting_are_bounded():
    async with open_shop() as (_, ref, _), serving(app(ref)) as url:
        async with connect(url) as client:
            deepest = skill("echo", value=nested(28), wraps=2)
            assert result_of(await send(client, deepest)) == [nested(30)]
            with pytest.raises(InvalidParamsError, match="nested 30 levels"):
                await send(client, skill("echo", value=nested(29), wraps=0))
            with pytest.raises(InvalidParamsError, match="50,000 values"):
                await send(client, skill("echo", value=[0] * 50_000, wraps=0))
            too_deep = await send(client, skill("echo", value=0, wraps=31))
            assert "more than 30 levels" in error_of(too_deep, "failed")
        async with http_client() as http:
            assert (await http.post(url, json="x" * 2**22)).status_code == 413
            assert (await http.post(url, content="{}")).status_code == 415
            json = {"content-type": "application/json"}
            assert "error" in (await http.post(url, content="[" * 10**5, headers=json)).json()


async def test_a_stream_arrives_in_chunks_as_it_runs():
    async with open_shop() as (_, ref, shop), client_of(ref, streaming=True) as client:

        async def read(part):
            chunks, lasts = [], []
            async for event in client.send_message(request_of(part)):
                if event.HasField("artifact_update"):
                    assert event.artifact_update.append == bool(chunks)
                    chunks.append(values_of(event.artifact_update.artifact.parts))
                    lasts.append(event.artifact_update.last_chunk)
                    shop.opened.set()
            state = state_of(event.status_update)
            assert not any(lasts[:-1] if state == "completed" else lasts)
            return chunks, state

        assert await read(skill("drip")) == ([["first"], ["let go"]], "completed")
        shop.opened.clear()
        assert await read(skill("linger")) == ([["only"]], "completed")
        assert await read(skill("count", to=0)) == ([], "completed")
        chunks, state = await read(skill("count", to=3000, fail=True))
        assert ([item for chunk in chunks for item in chunk], state) == ([*range(3000)], "failed")
        assert len(chunks) < 1024  # the SDK drops a reader that is this many events behind


async def test_every_event_and_stored_task_passes_the_sdks_validator():
    async with open_shop() as (_, ref, shop), serving(app(ref)) as url, http_client() as http:
        validate_proto_required_fields(await A2ACardResolver(http, url).get_agent_card())
        async with connect(url, streaming=True) as client:
            for part in [
                skill("linger"),
                skill("count", to=0),
                skill("count", to=3),
                skill("count", to=3, fail=True),
                *(skill("echo", value=empty, wraps=0) for empty in (None, "", [], {})),
                skill("fail"),
                skill("unknown"),
            ]:
                async for event in client.send_message(request_of(part)):
                    validate_proto_required_fields(event)
                    if event.HasField("artifact_update"):
                        shop.opened.set()
                stored = await client.get_task(GetTaskRequest(id=event.status_update.task_id))
                validate_proto_required_fields(stored)
                assert all(p.WhichOneof("content") for a in stored.artifacts for p in a.parts)


@pytest.mark.parametrize("name", ["hold", "drip"])
async def test_cancel_reaches_the_turn(name):
    async with open_shop() as (federation, ref, shop), client_of(ref) as client:
        task = await send(client, skill(name), wait=False)
        await until(lambda: shop.log)
        again = request_of("more")
        again.message.task_id = task.id
        with pytest.raises(UnsupportedOperationError, match="one message"):
            await anext(client.send_message(again))
        assert state_of(await client.cancel_task(CancelTaskRequest(id=task.id))) == "canceled"
        await until(lambda: shop.log == ["held", "cancelled"])
        assert not federation.snapshot().waits


def server_tasks():
    """The SSE library keeps one watcher for as long as the loop runs."""
    return [task for task in asyncio.all_tasks() if "sse_starlette" not in repr(task)]


async def test_a_dropped_client_leaves_its_task_running():
    async with open_shop() as (_, ref, shop), serving(app(ref)) as url:
        before = len(server_tasks())
        async with (
            connect(url, streaming=True) as client,
            aclosing(client.send_message(request_of(skill("drip")))) as events,
        ):
            task = (await anext(events)).task
            await until(lambda: shop.log)
        async with connect(url, streaming=True) as client:
            async for _ in client.subscribe(SubscribeToTaskRequest(id=task.id)):
                shop.opened.set()
            assert result_of(await finished(client, task)) == ["first", "let go"]
        await until(lambda: len(server_tasks()) <= before)


async def test_shutdown_leaves_no_task():
    async with open_shop() as (_, ref, shop):
        before = len(server_tasks())
        async with client_of(ref) as client:
            await send(client, skill("hold"), wait=False)
            await send(client, skill("drip"), wait=False)
            await until(lambda: len(shop.log) == 2)
        await until(lambda: shop.log.count("cancelled") == 2 and len(server_tasks()) <= before)


async def test_a_mounted_app_shuts_down_with_the_lifespan_that_it_is_given(caplog):
    async with open_shop() as (_, ref, shop):
        agent = app(ref)
        outer = Starlette(routes=[Mount("/shop", agent)], lifespan=agent.router.lifespan_context)
        async with serving(outer) as url, connect(f"{url}/shop") as client:
            await send(client, skill("hold"), wait=False)
            await until(lambda: shop.log)
        await until(lambda: shop.log == ["held", "cancelled"])
    assert "without its lifespan" not in caplog.text


async def test_a_mounted_app_with_no_lifespan_warns_and_ends_with_its_federation(caplog):
    before = len(server_tasks())
    async with (
        open_shop() as (_, ref, shop),
        serving(Starlette(routes=[Mount("/shop", app(ref))])) as url,
        connect(f"{url}/shop") as client,
    ):
        for _ in range(2):
            await send(client, skill("hold"), wait=False)
        await until(lambda: len(shop.log) == 2)
    await until(lambda: shop.log.count("cancelled") == 2 and len(server_tasks()) <= before)
    assert caplog.text.count("without its lifespan") == 1


async def test_allow_applies_and_nothing_is_inherited():
    async with open_shop(allow=["partner"]) as (_, ref, _):
        SECRET.set("leaked")
        with call_options(timeout=0):
            async with client_of(ref) as stranger, client_of(ref, caller="partner") as partner:
                assert "does not take calls from a2a" in error_of(await send(stranger, "x"))
                assert result_of(await send(partner, skill("peek"))) == ["unset"]


async def test_a_deadlock_behind_the_bridge_is_broken():
    async with open_peers() as (east, west), client_of(east) as one, client_of(west) as other:
        tasks = await asyncio.gather(
            send(one, skill("consult", other="west/peer")),
            send(other, skill("consult", other="east/peer")),
        )
    survivor, victim = sorted(tasks, key=state_of)
    assert result_of(survivor) == ["advice"]
    assert error_of(victim, "failed").startswith("DeadlockError")
    assert sorted(details_of(victim)["cycle"]) == ["east/peer", "west/peer"]


async def test_an_endless_hand_over_is_stopped():
    async with open_peers(reentrant=True) as (east, _), client_of(east) as client:
        task = await send(client, skill("hand_over", other="west/peer"))
        assert error_of(task, "failed").startswith("HopLimitExceeded")


async def test_tenants_of_the_documented_authentication_are_apart(monkeypatch):
    monkeypatch.setattr(store, "MAX_FINISHED_TASKS", 2)
    monkeypatch.setattr(store, "MAX_FINISHED_BYTES", 10_000)
    monkeypatch.setattr(executor, "MAX_OPEN_TASKS", 2)
    async with (
        open_shop(allow=["tenant-ann", "tenant-bob"]) as (_, ref, shop),
        serving(documented_authentication()["a2a_app"](ref)) as url,
        connect(url, authorization="Bearer ann-token") as ann,
        connect(url, authorization="Bearer bob-token") as bob,
        connect(url, authorization="Bearer eve-token") as eve,
        http_client() as stranger,
    ):

        async def kept(client):
            return {task.id for task in (await client.list_tasks(ListTasksRequest())).tasks}

        assert (await stranger.post(url, json={})).status_code == 401
        assert "does not take calls from tenant-eve" in error_of(await send(eve, "x"))
        held = [await send(ann, skill("hold"), wait=False) for _ in range(2)]
        with pytest.raises(TaskNotFoundError):
            await bob.get_task(GetTaskRequest(id=held[0].id))
        with pytest.raises(TaskNotFoundError):
            await bob.cancel_task(CancelTaskRequest(id=held[0].id))

        excess = [await send(ann, "x") for _ in range(3)]
        assert "2 tasks open, which is the limit" in error_of(excess[0])
        small = [await send(bob, "x") for _ in range(3)]
        assert await kept(bob) == {task.id for task in small[1:]}
        large = [await send(bob, "x" * 3000) for _ in range(2)]
        assert await kept(bob) == {large[1].id}
        assert await kept(ann) == {task.id for task in held + excess[1:]}
        shop.opened.set()
        assert result_of(await finished(ann, held[1])) == ["let go"]


async def test_a_caller_without_a_domain_is_forbidden():
    async with (
        open_shop() as (_, ref, _),
        serving(app(ref, caller=lambda request: None)) as url,
        http_client() as http,
    ):
        response = await http.post(url, json={})
        assert (response.status_code, "does not know this caller" in response.text) == (403, True)


class Worker(Actor):
    def __init__(self):
        self.opened = asyncio.Event()

    async def run(self, text: str) -> str:
        if text == "slow":
            await self.opened.wait()
        return text.upper()

    async def lines(self, wait: bool = False):
        if wait:
            await self.opened.wait()
        yield "line"


@asynccontextmanager
async def open_executor():
    async with Federation(shutdown=0) as federation:
        events, worker = [], Worker()
        federation.subscribe(events.append)
        works = await federation.domain("works")
        ref = await works.spawn(lambda: worker, "worker", admission=Admission(evictable=["run"]))
        async with client_of(ref) as client:
            yield client, worker, events


@pytest.mark.parametrize("kind", ["ReducedConcurrency", "Evictable"])
async def test_a_refusal_carries_counters_that_can_be_taken(kind):
    sla = {"deadline": 60}
    async with open_executor() as (client, worker, events):
        for _ in range(2):  # a cold executor takes one task to run and one to wait
            await send(client, "slow", sla=sla, wait=False)
        await until(lambda: len(events) == 2)
        refusal = await send(client, "third", sla=sla)
        assert error_of(refusal).startswith("SLALoadAssumptionUncertifiable")
        (counter,) = [each for each in details_of(refusal)["counters"] if each["type"] == kind]
        task = await send(client, "third", sla=sla | {"counter": counter}, wait=False)
        await until(lambda: len(events) >= 4)
        worker.opened.set()
        assert result_of(await finished(client, task)) == ["THIRD"]
        assert (events[-1].proposer, events[-1].counter) == ("a2a", kind)


async def test_terms_reach_admission():
    async with open_executor() as (client, _, events):
        relaxed = {"type": "RelaxedDeadline", "deadline": 90, "latency_p99": None, "expires_in": 1}
        assert result_of(await send(client, "a", sla={"deadline": 60, "counter": relaxed})) == ["A"]
        assert events[-1].deadline == pytest.approx(90)

        keyed = {"deadline": 60, "key": "once", "size": 3}
        assert result_of(await send(client, "first", sla=keyed)) == ["FIRST"]
        assert result_of(await send(client, "repeat", sla=keyed)) == ["FIRST"]

        request = request_of("slow")
        request.metadata[SLA_EXTENSION] = {"deadline": 0.05}
        asking = ClientCallContext(service_parameters={"A2A-Extensions": SLA_EXTENSION})
        (missed,) = [each.task async for each in client.send_message(request, context=asking)]
        assert details_of(missed)["error"] == "DeadlineExceeded"


async def test_bad_terms_are_rejected():
    async with open_executor() as (client, _, _):
        for sla, why in [
            ({}, "missing required field `deadline`"),
            ({"deadline": -1}, "deadline must be"),
            ({"deadline": 5, "dedline": 1}, "unknown field `dedline`"),
            ({"deadline": 5, "key": ""}, "key must be 1 to 256"),
            ({"deadline": 5, "counter": {"type": "Free"}}, "Invalid value 'Free'"),
            ("soon", "Expected `object`"),
        ]:
            assert why in error_of(await send(client, "x", sla=sla))
        assert "first_item" in error_of(
            await send(client, "x", sla={"deadline": 5, "first_item": 1})
        )
    async with open_shop() as (_, ref, _), client_of(ref) as client:
        assert "Admission()" in error_of(await send(client, "x", sla={"deadline": 5}))
