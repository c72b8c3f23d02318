import asyncio
import sys
from contextlib import aclosing, asynccontextmanager

import httpx2
import pytest
from langchain_core.tools import tool as langchain_tool
from mcp import MCPError, StdioServerParameters, types
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Context
from opentelemetry import baggage, context
from pydantic import BaseModel
from pydantic_ai import BinaryContent, Tool

from tests.bridges import foreign
from tests.bridges.agent_libraries import calling, on_langgraph, on_pydantic_ai
from tests.bridges.foreign import Part, open_workshop
from tests.bridges.outside import open_shop, serving, until
from tests.bridges.test_a2a_client import failure, guarded, run_out_of_time
from tests.bridges.test_tools_results import seen_by_the_model
from unknot import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DomainUnreachable,
    InvalidCall,
    RemoteError,
    call_options,
)
from unknot.bridges import mcp
from unknot.bridges.mcp import File, Progress
from unknot.bridges.outside import retries

pytestmark = pytest.mark.one_loop

both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connect(url, headers=None, **settings):
    async with (
        httpx2.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=60) as http,
        mcp.client(url, http_client=http, **settings) as toolbox,
    ):
        yield toolbox


async def check_calls(toolbox):
    reply = await toolbox.call("add", {"a": 1})
    assert (reply.data, reply.text) == (11, "11")
    order = {"parts": [Part(name="leg", count=4)], "from": "stock"}
    assert (await toolbox.call("order-parts", order)).data == {"name": "stock None", "count": 4}
    assert (await toolbox.call("draw")).parts == (File(data=b"\x89PNG", media_type="image/png"),)
    *progress, last = [each async for each in toolbox.stream("count", {"to": 20})]
    assert progress == [Progress(n, 20, f"item {n}") for n in range(1, 21)]
    assert last.data == "counted"
    for name, arguments, cls, match, started in [
        ("fail", {}, RemoteError, "out of glue", True),
        ("add", {"a": "one"}, InvalidCall, "valid integer", False),
        ("nothing", {}, InvalidCall, "Unknown tool", False),
    ]:
        assert (await failure(toolbox.call(name, arguments), cls, match)).started is started
    flood = await failure(toolbox.call("flood", {"size": 60_000}), InvalidCall, "50,000 bytes")
    assert flood.started is not False


async def check_cancellation(toolbox):
    async def reach(*entries):
        async with asyncio.timeout(30):
            while (await toolbox.call("history")).data[-len(entries) :] != list(entries):
                pass

    hang = {"to": 1, "hang": True}
    call = asyncio.create_task(toolbox.call("count", hang))
    await reach("hanging")
    call.cancel()
    await reach("hanging", "cancelled")
    async with aclosing(toolbox.stream("count", hang)) as items:
        await anext(items)
        await reach("hanging")
    await reach(*["hanging", "cancelled"] * 2)
    await run_out_of_time(lambda: toolbox.call("count", hang))
    await reach(*["hanging", "cancelled"] * 3)


@both_eras
async def test_over_http(mode, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.15)
    async with open_workshop() as party, connect(party.url, mode=mode, max_bytes=50_000) as toolbox:
        await check_calls(toolbox)
        await check_cancellation(toolbox)
        assert (await failure(toolbox.call("die"), DomainUnreachable)).started is None
        assert (await failure(toolbox.call("add", {"a": 1}), DomainUnreachable)).started is False
    assert (await failure(toolbox.call("add"), ActorStopped, "is closed")).started is False


async def test_over_stdio():
    command = StdioServerParameters(command=sys.executable, args=["-P", foreign.__file__])
    async with mcp.client(command, max_bytes=50_000) as toolbox:
        await check_calls(toolbox)
        await check_cancellation(toolbox)


async def test_a_server_that_cannot_be_opened_is_a_named_error():
    async def use(opening):
        async with opening as toolbox:
            return (await toolbox.call("add", {"a": 1})).data

    async with open_workshop(wrap=guarded) as party:
        assert await use(connect(party.url, {"authorization": "key"})) == 11
        errors = [
            await failure(use(mcp.client(party.url)), CallDenied, "401"),
            await failure(use(connect(f"{party.url}s", {"authorization": "key"})), ActorNotFound),
        ]
    errors.append(await failure(use(connect(party.url)), DomainUnreachable, "ConnectError"))
    for command in (["no-such-command"], [sys.executable, "-c", ""]):
        stdio = StdioServerParameters(command=command[0], args=command[1:])
        errors.append(await failure(use(mcp.client(stdio)), DomainUnreachable, "cannot be reached"))
    assert {error.started for error in errors} == {False}


async def test_the_block_keeps_its_own_errors_and_ends_open_calls():
    async with open_workshop() as party:
        with pytest.raises(KeyError):  # noqa: PT012
            async with connect(party.url) as toolbox:
                call = asyncio.create_task(toolbox.call("count", {"to": 0, "hang": True}))
                await until(lambda: party.log)
                raise KeyError
        await failure(call, ActorStopped, "is closed")
        await until(lambda: party.log == ["hanging", "cancelled"])


async def test_only_our_baggage_leaves_in_the_header_and_in_meta():
    async with open_workshop() as party, connect(party.url) as toolbox:
        outer = context.attach(baggage.set_baggage("customer", "ann"))
        try:
            with call_options(max_hops=5):
                assert (await toolbox.call("baggage")).data == ["unknot.hops=5"] * 2
            assert baggage.get_all() == {"customer": "ann"}
        finally:
            context.detach(outer)


def paged(next_cursor, schema=None):
    async def list_tools(context, params):
        page = int((params and params.cursor) or 0)
        tool = types.Tool(name=f"tool.{page}", input_schema=schema or {"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=next_cursor(page))

    return Server("paged", on_list_tools=list_tools).streamable_http_app()


async def test_every_page_is_read_unless_there_is_no_end():
    async def names(app):
        async with serving(app) as url, connect(f"{url}/mcp", max_bytes=5000) as toolbox:
            return [tool.__name__ for tool in toolbox.tools()]

    three = paged(lambda page: str(page + 1) if page < 2 else None)
    assert await names(three) == ["tool_0", "tool_1", "tool_2"]
    await failure(names(paged(lambda page: "1")), InvalidCall, "has no end")
    await failure(names(paged(lambda page: str(page + 1))), InvalidCall, "more than 5,000 bytes")


async def test_a_schema_that_would_grow_without_bound_still_makes_a_tool():
    def pair(level):
        return {"properties": dict.fromkeys("ab", {"$ref": f"#/definitions/{level + 1}"})}  # noqa: RUF024

    schema = pair(-1) | {"type": "object", "definitions": {str(n): pair(n) for n in range(60)}}
    async with serving(paged(lambda _: None, schema)) as url, connect(f"{url}/mcp") as toolbox:
        (tool,) = toolbox.tools()
    assert list(Tool(tool).function_schema.json_schema["properties"]) == ["a", "b"]


@both_eras
async def test_started_is_claimed_only_on_good_evidence(mode):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}

    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="pay", input_schema=schema)])

    async def call_tool(context, params):
        if (text := params.arguments["say"]) == "protocol error":
            raise MCPError(types.INVALID_PARAMS, "no")
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)

    typescript = "MCP error -32602: "
    app = Server("other", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()
    async with serving(app) as url, connect(f"{url}/mcp", mode=mode) as toolbox:
        for tool, n, say, cls, started in [
            ("pay", 1, "no funds", RemoteError, True),
            ("pay", "x", "in words that are not known", RemoteError, None),
            ("buy", 1, "in words that are not known", RemoteError, None),
            ("buy", 1, f"{typescript}Tool buy not found", InvalidCall, False),
            (
                "pay",
                1,
                f"{typescript}Input validation error: Invalid arguments for tool pay: too small",
                InvalidCall,
                False,
            ),
            ("pay", 1, "Unknown tool: one_that_it_called", RemoteError, True),
            ("pay", "x", "protocol error", InvalidCall, False),
            ("buy", 1, "protocol error", InvalidCall, False),
            ("pay", 1, "protocol error", InvalidCall, None),
        ]:
            error = await failure(toolbox.call(tool, {"n": n, "say": say}), cls)
            assert error.started is started, (tool, n, say)


async def test_endless_progress_ends_the_call_and_cancels_the_tool():
    server, ended = MCPServer("chatty", log_level=None), asyncio.Event()

    @server.tool()
    async def chat(context: Context) -> None:
        try:
            while True:
                await context.report_progress(1, message="x" * 1000)
                await asyncio.sleep(0)
        finally:
            ended.set()

    async with asyncio.timeout(30), mcp.client(server, max_bytes=5000) as toolbox:
        assert (await failure(toolbox.call("chat"), InvalidCall, "5,000 bytes")).started is True
        await ended.wait()


async def test_a_record_whose_one_field_is_result_is_not_unwrapped():
    server = MCPServer("sums", log_level=None)

    class Sum(BaseModel):
        result: int

    @server.tool()
    async def total() -> Sum:
        return Sum(result=1)

    async with mcp.client(server) as toolbox:
        assert (await toolbox.call("total")).data == {"result": 1}


async def test_tools_for_both_libraries():
    async with open_workshop() as party, connect(party.url, name="workshop") as toolbox:
        offered = toolbox.tools(only=["add", "order-parts", "fail"])
        for schema in (
            Tool(offered[1]).function_schema.json_schema,
            langchain_tool(offered[1]).tool_call_schema.model_json_schema(),
        ):
            assert schema["required"] == ["parts", "from_"]
            assert schema["properties"]["parts"]["items"]["required"] == ["name"]
        order = {"parts": [{"name": "leg"}], "from_": "stock", "config_": "tall"}
        calls = calling(("add", {"a": 1}), ("order_parts", order), ("fail", {}))
        for library in (on_pydantic_ai, on_langgraph):
            added, ordered, failed = (await library(offered, calls)).split(" | ")
            assert (added, "stock tall" in ordered) == ("11", True)
            assert failed.startswith("RemoteError: workshop.fail failed: ")

        (draw,) = toolbox.tools(only=["draw"])
        assert await seen_by_the_model([draw]) == [
            [BinaryContent(b"\x89PNG", media_type="image/png")]
        ]
        assert await draw() == [{"type": "image", "base64": "iVBORw==", "mime_type": "image/png"}]
        with pytest.raises(ValueError, match="does not offer 'ad'; it offers: add, "):
            toolbox.tools(only=["ad"])


async def test_a_server_of_ours_gives_our_errors():
    async with (
        open_shop(allow=["mcp"]) as (_, ref, _),
        serving(mcp.server(ref).streamable_http_app()) as url,
        serving(mcp.server(ref, caller="other").streamable_http_app()) as other,
        connect(f"{url}/mcp") as shop,
        connect(f"{other}/mcp") as stranger,
    ):
        assert (await shop.call("count", {"to": 2})).data == [0, 1]
        assert (await failure(shop.call("add"), InvalidCall, "missing")).started is False
        assert (await failure(shop.call("fail"), RemoteError, "shelf")).started is True
        assert (await failure(stranger.call("history"), CallDenied, "other")).started is False
