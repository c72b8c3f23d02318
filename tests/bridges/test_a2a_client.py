import asyncio
import gzip
import json
import socket
from contextlib import aclosing, asynccontextmanager
from functools import partial

import httpx2
import pytest
from a2a.types import TaskState
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from tests.bridges.agent_libraries import calling, on_langgraph, on_pydantic_ai
from tests.bridges.foreign import plain_http
from tests.bridges.foreign_a2a import open_supplier
from tests.bridges.outside import ORDER, open_shop, serving, until
from tests.bridges.test_a2a import Worker
from unknot import (
    SLA,
    ActorNotFound,
    ActorStopped,
    Admission,
    CallDenied,
    DeadlineExceeded,
    DomainUnreachable,
    Evictable,
    Federation,
    InvalidCall,
    RemoteError,
    SLALoadAssumptionUncertifiable,
    call_options,
    group,
    stop,
)
from unknot.bridges import a2a
from unknot.bridges.a2a import AuthRequired, File, InputRequired, tasks
from unknot.bridges.outside import retries

pytestmark = pytest.mark.one_loop

streaming_or_polling = pytest.mark.parametrize("streaming", [True, False])


@pytest.fixture(autouse=True)
def patient_cancels(monkeypatch):
    monkeypatch.setattr(tasks, "CANCEL_SECONDS", 30)  # the machine may be busy


async def all_cancelled(supplier, count):
    async with asyncio.timeout(30):
        states = []
        while states != [TaskState.TASK_STATE_CANCELED] * count:
            states = [task.status.state for task in await supplier.list_tasks()]


async def run_out_of_time(call):
    """Tries with more time, until the other side has begun when it runs out."""
    for timeout in (0.3, 2, 15):
        with call_options(timeout=timeout):
            if (await failure(call(), DeadlineExceeded, "deadline")).started:
                return
    raise AssertionError("it never started")


@asynccontextmanager
async def connect(url, **settings):
    async with plain_http() as http, a2a.client(url, http_client=http, **settings) as agent:
        yield agent


async def failure(call, cls, match=None):
    with pytest.raises(cls, match=match) as caught:
        await call
    return caught.value


@pytest.mark.parametrize(
    "kind", [{}, {"streaming": False}, {"version": "0.3"}, {"binding": "HTTP+JSON"}], ids=str
)
async def test_calls_streams_and_pauses(kind):
    async with open_supplier(**kind) as party, connect(party.url) as supplier:
        assert supplier.card.name == "Supplier"
        file = File(data=b"\x00\xff", media_type="image/png", name="a.png")
        reply = await supplier.call("echo", {"count": 2, "id": 2**60}, file)
        assert reply.parts == ("echo", {"count": 2, "id": str(2**60)}, file)
        assert (reply.text, type(reply.data["count"])) == ("echo", int)
        assert (
            await supplier.call("a", context_id=reply.context_id)
        ).context_id == reply.context_id
        assert (await supplier.call("hello")).text == "hello to you"
        assert (await supplier.call("say done")).text == "done"
        assert (await supplier.call("spell lamp")).text == "lamp"
        assert [each async for each in supplier.stream("spell lamp")] == list("lamp")

        paused = await failure(supplier.call("ask which colour?"), InputRequired, "which colour")
        assert (paused.question.text, paused.started) == ("which colour?", True)
        again = await failure(supplier.call("login", task_id=paused.task_id), AuthRequired, "cred")
        assert again.task_id == paused.task_id
        await failure(supplier.call(task_id=paused.task_id), AuthRequired, "credentials")
        assert [each async for each in supplier.stream("blue", task_id=paused.task_id)] == ["blue"]
        assert (await supplier.call(task_id=paused.task_id)).text == "blue"

        paused = await failure(supplier.call("ask"), InputRequired, "asks")
        assert await supplier.cancel(paused.task_id)
        assert not await supplier.cancel(paused.task_id)


@streaming_or_polling
async def test_failures_say_whether_the_task_started(streaming, monkeypatch):
    for bound in ("RETRY_SECONDS", "POLL_RETRY_SECONDS"):
        monkeypatch.setattr(retries, bound, 0.15)
    async with open_supplier(streaming=streaming) as party, connect(party.url, name="s") as agent:
        for message, cls, match, started in [
            ("reject too busy", CallDenied, "s rejected the task: too busy", False),
            ("nonsense", InvalidCall, "makes no sense", False),
            ("fail no stock", RemoteError, "s failed: no stock", True),
        ]:
            assert (await failure(agent.call(message), cls, match)).started is started
        assert (await failure(agent.call("quit"), RemoteError, "cancelled")).started is not False
        assert (await failure(agent.call("a", task_id="none"), InvalidCall)).started is False
        assert (await failure(agent.call(object()), InvalidCall, "must be JSON")).started is False
        died = await failure(agent.call("die"), DomainUnreachable, "s cannot be reached")
        assert died.started is not False
        assert (await failure(agent.call("a"), DomainUnreachable, "Connect")).started is False
    assert (await failure(agent.call("a"), ActorStopped, "is closed")).started is False


@streaming_or_polling
async def test_each_way_of_giving_up_cancels_the_task(streaming):
    async with open_supplier(streaming=streaming) as party:

        async def cancelled(times):
            await until(lambda: party.log.count("cancelled") == times)

        async with connect(party.url) as supplier:
            call = asyncio.create_task(supplier.call("hang"))
            await until(lambda: party.log)
            call.cancel()
            await cancelled(1)

            async with aclosing(supplier.stream("hang")) as items:
                assert await anext(items) == "first"
            await cancelled(2)

            call = asyncio.create_task(supplier.call("dawdle"))
            await until(lambda: "dawdling" in party.log)
            call.cancel()
            await all_cancelled(supplier, 3)

            party.log.clear()
            await run_out_of_time(partial(supplier.call, "hang"))
            await until(lambda: party.log[-1:] == ["cancelled"])

            party.log.clear()
            left_open = asyncio.create_task(supplier.call("hang"))
            await until(lambda: "hanging" in party.log)
        await until(lambda: party.log[-1] == "cancelled")
        await failure(left_open, ActorStopped, "is closed")


@streaming_or_polling
async def test_too_much_is_refused_and_its_task_cancelled(streaming):
    async with (
        open_supplier(streaming=streaming) as party,
        connect(party.url, max_bytes=50_000) as supplier,
    ):
        error = await failure(supplier.call("flood 10"), InvalidCall, "more than 50,000 bytes")
        assert error.started is not False
        await all_cancelled(supplier, 1)
        assert (await supplier.call("hello")).text == "hello to you"


async def test_a_list_is_read_to_its_end():
    async with open_supplier() as party, connect(party.url) as supplier:
        replies = await asyncio.gather(*(supplier.call("a") for _ in range(51)))
        listed = await supplier.list_tasks()  # a page holds 50
        assert sorted(task.id for task in listed) == sorted(each.task_id for each in replies)
        assert len(await supplier.list_tasks(replies[0].context_id)) == 1


def guarded(app):
    async def guard(scope, receive, send):
        is_known = scope.get("method") != "POST" or (b"authorization", b"key") in scope["headers"]
        await (app if is_known else PlainTextResponse("who?", 401))(scope, receive, send)

    return guard


async def test_the_users_client_logs_in_and_is_left_as_it_was():
    async with open_supplier(wrap=guarded) as party:
        async with a2a.client(party.url) as stranger:
            assert (await failure(stranger.call("a"), CallDenied, "401")).started is False
        settings = {"headers": {"authorization": "key"}, "verify": False, "trust_env": False}
        async with httpx2.AsyncClient(**settings) as http:
            before = dict(http.headers)
            async with a2a.client(party.url, http_client=http) as known:
                assert (await known.call("a")).text == "a"
            assert (dict(http.headers), http.is_closed) == (before, False)


def card(url, binding="JSONRPC", version="1.0"):
    interface = {"url": url, "protocolBinding": binding, "protocolVersion": version}
    return JSONResponse({"name": "odd", "supportedInterfaces": [interface]})


async def test_a_bad_card_or_answer_is_a_named_error():
    async def show(request):
        here = f"{url}/{request.path_params['kind']}"
        return {
            "html": PlainTextResponse("<html>"),
            "bomb": Response(gzip.compress(b" " * 10**6), headers={"content-encoding": "gzip"}),
            "layers": Response(
                gzip.compress(gzip.compress(card(here).body)),
                headers={"content-encoding": "gzip, gzip"},
            ),
            "grpc": card(here, "GRPC"),
            "ancient": card(here, version="0.1"),
            "away": card("http://127.0.0.1:1/"),
        }.get(request.path_params["kind"]) or card(here)

    async def answer(request):
        return PlainTextResponse("<html>", 502 if request.path_params["kind"] == "proxy" else 200)

    async def use(address):
        async with connect(address, max_bytes=100_000) as agent:
            await agent.call("a")

    routes = [
        Route("/{kind}/.well-known/agent-card.json", show),
        Route("/{kind}", answer, methods=["POST"]),
    ]
    async with serving(Starlette(routes=routes)) as url:
        for path, cls, match, started in [
            ("no/such", ActorNotFound, "404", False),
            ("html", RemoteError, "Failed to parse JSON", False),
            ("bomb", InvalidCall, "more than 100,000 bytes", False),
            ("layers", DomainUnreachable, "DecodingError", False),
            ("grpc", InvalidCall, "offers neither", False),
            ("ancient", InvalidCall, "cannot be used", False),
            ("away", CallDenied, "login would go there", False),
            ("proxy", DomainUnreachable, "502", None),
            ("garbled", RemoteError, "JSON", None),
        ]:
            assert (await failure(use(f"{url}/{path}"), cls, match)).started is started, path
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"http://ann:secret@127.0.0.1:{unused.getsockname()[1]}"
        assert "secret" not in str(await failure(use(address), DomainUnreachable, "Connect"))
    with pytest.raises(ValueError, match="must be whole"):
        a2a.client("example.com")


async def test_what_goes_wrong_while_a_task_is_polled():
    def task(state, message=None, **more):
        status = {"state": f"TASK_STATE_{state}", "message": message}
        return {"id": "t", "contextId": "c", "status": status, **more}

    def big(name):
        artifact = {"artifactId": name, "parts": [{"text": "x" * 3000}]}
        return {"result": task("WORKING", artifacts=[artifact])}

    def refusal(code):
        return {"error": {"code": code, "message": "no"}}

    async def answer(request):
        call = await request.json()
        if call["method"] == "GetTask":
            body = polls.pop(0)
        elif call["method"] == "CancelTask":
            body = refusal(-32001)
        else:
            body = {"result": {"task": task("SUBMITTED")}}
        return Response(json.dumps({"jsonrpc": "2.0", "id": call["id"], **body}))

    infinite = {"messageId": "m", "parts": [{"data": float("inf")}]}
    routes = [
        Route("/.well-known/agent-card.json", lambda _: card(url)),
        Route("/", answer, methods=["POST"]),
    ]
    polls = []
    async with serving(Starlette(routes=routes)) as url, connect(url, max_bytes=5000) as agent:
        for polls[:], cls, match, started in [
            ([refusal(-32001)], DomainUnreachable, "no longer knows the task", None),
            ([refusal(-32602)], InvalidCall, "refused", None),
            ([big("a"), big("a"), big("b")], InvalidCall, "5,000 bytes", True),
            ([{"result": task("FAILED", infinite)}], RemoteError, "Infinity", None),
        ]:
            assert (await failure(agent.call("a"), cls, match)).started is started
            assert polls == []


@pytest.mark.parametrize("library", [on_pydantic_ai, on_langgraph])
async def test_a_foreign_agent_is_one_tool_whose_questions_can_be_answered(library):
    def script(results):
        if not results:
            return [("lamps_ask", {"message": "ask which colour?"})]
        if len(results) == 1:
            task_id = results[0].partition('task_id="')[2].removesuffix('".')
            return [("lamps_ask", {"message": "blue", "task_id": task_id})]
        return " | ".join(results)

    async with open_supplier() as party, connect(party.url, name="lamps") as supplier:
        offered = supplier.tools(prefix="lamps_")
        assert "- Quote: Prices an order." in offered[0].__doc__
        answer = await library(offered, script)
        assert answer.startswith("lamps asks: which colour?")
        assert answer.endswith(" | blue")
        failed = await library(offered, calling(("lamps_ask", {"message": "fail no stock"})))
        assert failed.startswith("RemoteError: lamps failed: no stock")
        assert len(await supplier.list_tasks()) == 2


async def test_an_agent_of_ours_has_skills_and_gives_our_errors():
    async with open_shop() as (_, ref, _), serving(a2a.app(ref)) as url, connect(url) as shop:
        assert (await shop.call({"order": ORDER}, skill="place")).data == ORDER
        assert [each async for each in shop.stream({"to": 3}, skill="count")] == [0, 1, 2]
        wrong = await failure(shop.call(skill="add"), InvalidCall, "missing a required")
        failed = await failure(shop.call(skill="fail"), RemoteError, "no such shelf")
        assert (wrong.started, failed.started) == (False, True)
        offered = shop.tools(only=["add", "count"])
        for library in (on_pydantic_ai, on_langgraph):
            answer = await library(offered, calling(("add", {"a": 1}), ("count", {"to": 1})))
            assert answer == "11 | [0]"


async def test_an_sla_is_negotiated_as_by_delegate():
    async with Federation(shutdown=0) as federation:
        events, worker = [], Worker()
        federation.subscribe(events.append)
        works = await federation.domain("works")
        ref = await works.spawn(lambda: worker, "worker", admission=Admission(evictable=["run"]))
        async with serving(a2a.app(ref)) as url, connect(url) as agent:
            call = partial(agent.call, sla=SLA(60))
            held = [asyncio.create_task(call("slow")) for _ in range(2)]
            await until(lambda: len(events) == 2)
            refusal = await failure(call("third"), SLALoadAssumptionUncertifiable)
            assert refusal.started is False
            assert Evictable in map(type, refusal.counters)

            shown = []
            await failure(call("third", accept=shown.append), SLALoadAssumptionUncertifiable)
            assert list(map(type, shown)) == list(map(type, refusal.counters))

            def take(counter):
                if isinstance(counter, Evictable):
                    shown.clear()
                return not shown

            third = asyncio.create_task(call("third", accept=take))
            await until(lambda: getattr(events[-1], "counter", None) == "Evictable" or third.done())
            worker.opened.set()
            replies = await asyncio.gather(*held, third)
            assert [each.text for each in replies] == ["SLOW", "SLOW", "THIRD"]
            assert [(await call(text, key="once")).text for text in "ab"] == ["A", "A"]


async def test_a_group_is_served_and_its_streams_take_an_sla():
    async with Federation(shutdown=0) as federation:
        events = []
        federation.subscribe(events.append)
        works = await federation.domain("works")
        refs = [await works.spawn(Worker, name, admission=Admission()) for name in "ab"]
        await stop(refs[0])
        async with serving(a2a.app(group(refs))) as url, connect(url) as agent:
            sla = SLA(60, first_item=30)
            assert [each async for each in agent.stream(skill="lines", sla=sla)] == ["line"]
            assert await agent.tools(only=["lines", "run"], sla=sla)[0]() == ["line"]
            assert await agent.tools(only=["run"], sla=sla)[0]("a") == "A"
            assert [each.kind for each in events].count("delegation.accepted") == 3
            late = agent.stream({"wait": True}, skill="lines", sla=SLA(60, first_item=0.2))
            await failure(anext(late), (DeadlineExceeded, SLALoadAssumptionUncertifiable))


async def test_nothing_is_sent_to_an_agent_without_the_extension():
    async with open_supplier() as party, connect(party.url) as supplier:
        error = await failure(supplier.call("a", sla=SLA(5)), InvalidCall, "lacks the extension")
        await failure(supplier.call(skill="quote"), InvalidCall, "lacks the extension")
        await failure(supplier.call("a", accept=bool), TypeError, "give sla= too")
        with pytest.raises(InvalidCall, match="nothing was sent"):
            supplier.tools(sla=SLA(5))
        assert (error.started, party.heard) == (False, [])
