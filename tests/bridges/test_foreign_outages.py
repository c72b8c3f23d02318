"""The MCP and A2A clients, when the other side restarts, dies or is briefly out of order."""

import asyncio
import json
import os
import signal
import sys
from contextlib import AsyncExitStack
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
from mcp import StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

from tests.bridges import foreign
from tests.bridges.foreign import open_workshop, plain_http
from tests.bridges.foreign_a2a import open_supplier
from tests.bridges.outside import serving, until
from tests.bridges.test_a2a_client import connect as connect_a2a
from tests.bridges.test_a2a_client import failure, streaming_or_polling
from tests.bridges.test_mcp_client import both_eras
from tests.bridges.test_mcp_client import connect as connect_mcp
from unknot import ActorStopped, DeadlineExceeded, DomainUnreachable, RemoteError, call_options
from unknot.bridges import a2a, mcp
from unknot.bridges.a2a import tasks
from unknot.bridges.outside import retries

pytestmark = pytest.mark.one_loop


class Proxy:
    """Notes each request by its method, and answers those in `faults` in the server's place."""

    def __init__(self):
        self.seen = []
        self.faults = {}

    def __call__(self, app):
        async def proxy(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            body = await Request(scope, receive).body()
            self.seen.append(method := json.loads(body).get("method") if body else scope["method"])
            unread = [{"type": "http.request", "body": body}]

            async def again():
                return unread.pop() if unread else await receive()

            faults = self.faults.get(method)
            return await (faults.pop(0) if faults else app)(scope, again, send)

        return proxy


def status(code, retry_after=None):
    return PlainTextResponse("no", code, {"retry-after": retry_after} if retry_after else None)


async def cut(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


@both_eras
async def test_calls_wait_for_an_mcp_server_that_restarts_and_share_one_session(mode):
    proxy = Proxy()
    async with AsyncExitStack() as server:
        party = await server.enter_async_context(open_workshop())
        async with connect_mcp(party.url, mode=mode) as toolbox:
            await server.aclose()
            with call_options(timeout=0.05):
                late = await failure(toolbox.call("add", {"a": 1}), DeadlineExceeded)
            assert not late.started
            calls = asyncio.gather(*(toolbox.call("add", {"a": a}) for a in range(5)))
            async with open_workshop(wrap=proxy, port=urlsplit(party.url).port):
                assert [each.data for each in await calls] == [10, 11, 12, 13, 14]
    assert proxy.seen.count("initialize") == (mode == "legacy")


async def test_an_mcp_call_is_sent_again_only_if_it_never_ran():
    proxy = Proxy()
    async with open_workshop(wrap=proxy) as party, connect_mcp(party.url, mode="legacy") as toolbox:

        async def add(*faults, **others):
            proxy.seen.clear()
            proxy.faults = {"tools/call": list(faults), **others}
            return (await toolbox.call("add", {"a": 1})).data

        for fault, sessions in [(status(404), 1), (status(400), 1), (status(429, "0"), 0)]:
            assert await add(fault) == 11
            assert (proxy.seen.count("tools/call"), proxy.seen.count("initialize")) == (2, sessions)
        assert await add(status(404), initialize=[status(503)]) == 11
        for fault in (status(503), status(502)):
            assert (await failure(add(fault), DomainUnreachable)).started is None
            assert proxy.seen.count("tools/call") == 1
        error = await failure(add(status(429, "3600")), DomainUnreachable, "again in 3,600 s")
        assert error.started is False

        proxy.faults = {"tools/list": [status(503)]}
        assert "add" in [each.name for each in await toolbox.list_tools()]
        proxy.seen.clear()
        waiting = asyncio.create_task(add(status(429, "200")))
        await until(lambda: "tools/call" in proxy.seen)
    await failure(waiting, ActorStopped, "is closed")


async def test_a_child_that_dies_is_started_again():
    command = StdioServerParameters(command=sys.executable, args=["-P", foreign.__file__])

    def is_gone(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        return False

    async with mcp.client(command) as toolbox:
        first = (await toolbox.call("pid")).data
        os.kill(first, signal.SIGKILL)
        await until(lambda: is_gone(first))
        await asyncio.sleep(0.05)  # for the end of its output to be read
        replies = await asyncio.gather(*(toolbox.call("pid") for _ in range(5)))
        (second,) = {each.data for each in replies}
        assert second != first
        assert (await failure(toolbox.call("die"), DomainUnreachable)).started is None
        third = (await toolbox.call("pid")).data
    assert is_gone(third)


async def test_a_transport_of_the_users_is_not_opened_twice():
    async with (
        open_workshop() as party,
        mcp.client(streamable_http_client(party.url, keep_open_on_network_error=True)) as toolbox,
    ):
        await failure(toolbox.call("die"), DomainUnreachable)
        error = await failure(toolbox.call("pid"), DomainUnreachable, "open a new client")
    assert error.started is False


async def test_a2a_reads_are_repeated_and_messages_are_not(monkeypatch):
    proxy = Proxy()
    proxy.faults = {"GET": [status(503), cut], "ListTasks": [status(429)]}
    async with open_supplier(streaming=False, wrap=proxy) as party, connect_a2a(party.url) as agent:
        assert await agent.list_tasks() == []
        proxy.faults = {"GetTask": [status(500), cut, status(429, formatdate(0, usegmt=True))]}
        assert (await agent.call("spell lamp")).text == "lamp"
        assert (proxy.faults, "CancelTask" in proxy.seen) == ({"GetTask": []}, False)

        proxy.faults = {"GetTask": [status(503, "0.3")]}
        clock = asyncio.get_running_loop().time
        began = clock()
        await agent.call("a")
        assert clock() - began >= 0.3

        for fault in (status(503), cut):
            proxy.faults = {"SendMessage": [fault]}
            assert (await failure(agent.call("a"), DomainUnreachable)).started is None
        assert proxy.seen.count("SendMessage") == 4

        monkeypatch.setattr(retries, "POLL_RETRY_SECONDS", 0.15)
        monkeypatch.setattr(tasks, "CANCEL_SECONDS", 30)
        proxy.faults = {"GetTask": [status(503)] * 9, "CancelTask": [status(503)]}
        assert (await failure(agent.call("hang"), DomainUnreachable, "503")).started is not False
        await until(lambda: party.log == ["hanging", "cancelled"])


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("7", 7),
        ("Thu, 01 Jan 1970 00:01:40 GMT", 90),
        ("Thursday, 01-Jan-70 00:01:40 GMT", 90),
        ("Thu Jan  1 00:01:40 1970", 90),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0),
        *((bad, None) for bad in ("", "soon", "-1", "nan", "inf", "²", "1.2.3")),
    ],
)
def test_retry_after_is_seconds_or_a_date_by_the_servers_clock(value, seconds):
    headers = {"retry-after": value, "date": formatdate(10, usegmt=True)}
    assert retries.retry_after(headers) == seconds


def old_agent(streaming, seen, changes=0):
    """Answers as a2a-sdk 0.3.26 does when its agent raises: the task stays `working` for ever.

    With `changes`, the agent is well and a proxy cut the stream: the task changes that many times.
    """

    def show(request):
        card = {"name": "old", "url": str(request.base_url), "protocolVersion": "0.3.0"}
        return JSONResponse(card | {"capabilities": {"streaming": streaming}})

    async def answer(request):
        call = await request.json()
        seen.append(call["method"])
        polls = min(seen.count("tasks/get"), changes)
        state = "completed" if changes and polls == changes else "working"
        now = {"state": state, "timestamp": f"2030-01-01T00:00:{polls:02}Z"}
        task = {"kind": "task", "id": "t", "contextId": "c", "status": now}
        body = {"jsonrpc": "2.0", "id": call["id"]}

        async def events():
            yield f"data: {json.dumps(body | {'result': task})}\n\n"
            raise ValueError("the model is down")

        if call["method"] == "message/stream":
            return StreamingResponse(events(), media_type="text/event-stream")
        if call["method"] == "message/send" and call["params"]["configuration"]["blocking"]:
            await asyncio.sleep(0.2)
            return JSONResponse(body | {"error": {"code": -32603, "message": "the model is down"}})
        return JSONResponse(body | {"result": task})

    routes = [Route("/.well-known/agent-card.json", show), Route("/", answer, methods=["POST"])]
    return Starlette(routes=routes)


@streaming_or_polling
async def test_a_call_to_an_old_agent_that_raises_ends(streaming, monkeypatch):
    monkeypatch.setattr(tasks, "SILENCE_SECONDS", 0.05)
    seen = []
    async with (
        asyncio.timeout(30),
        serving(old_agent(streaming, seen)) as url,
        plain_http() as http,
        a2a.client(url, http_client=http) as agent,
    ):
        if streaming:
            assert (await failure(agent.call("a"), DomainUnreachable, "when it raises")).started
        else:
            http.timeout = (30, 0.1, 30, 30)  # the work takes longer than a read may
            error = await failure(agent.call("a"), RemoteError, "the model is down")
            assert error.started is None
    assert sum(each.startswith("message/") for each in seen) == 1


async def test_an_old_task_that_goes_on_changing_outlives_its_stream(monkeypatch):
    monkeypatch.setattr(tasks, "SILENCE_SECONDS", 0.05)
    async with serving(old_agent(True, [], changes=5)) as url, connect_a2a(url) as agent:
        assert (await agent.call("a")).task_id == "t"
