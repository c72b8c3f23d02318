import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from typing import Protocol

import httpx2
import jsonschema
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings

from tests.bridges import outside
from tests.bridges.outside import (
    CUSTOMER,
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
from unknot import Actor, DomainUnreachable, Federation, call_options
from unknot.bridges.mcp import server
from unknot.transport.inprocess import InProcessTransport

both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connect(url, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


@asynccontextmanager
async def client_of(ref, mode="auto", **settings):
    async with (
        serving(server(ref, **settings).streamable_http_app()) as url,
        connect(url, mode) as client,
    ):
        yield client


async def result_of(client, name, /, **arguments):
    result = await client.call_tool(name, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def error_of(client, name, /, **arguments):
    result = await client.call_tool(name, arguments)
    assert result.is_error
    assert "Traceback" not in result.content[0].text
    return result.content[0].text


@both_eras
async def test_handlers_are_tools_with_schemas_and_structured_results(mode):
    async with open_shop() as (_, ref, _), client_of(ref, mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert client.instructions == "Sells things."
        assert tools["add"].description == "Adds two numbers."
        assert tools["add"].input_schema == {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 10}},
            "required": ["a"],
            "additionalProperties": False,
        }
        orders = jsonschema.Draft202012Validator(tools["place"].input_schema)
        assert orders.is_valid({"order": ORDER})
        assert not orders.is_valid({"order": ORDER | {"lines": [{"size": "huge"}]}})
        assert not orders.is_valid({"order": ORDER | {"customer": CUSTOMER | {"street": {}}}})

        # The client checks each result against the tool's output schema.
        assert await result_of(client, "place", order=ORDER) == ORDER
        assert await result_of(client, "enrol", customers=[CUSTOMER]) == {"result": [CUSTOMER]}
        assert await result_of(client, "add", a=1) == {"result": 11}
        assert await result_of(client, "join", second=5, extra=9) == {"result": [1, 5, 9]}
        assert (await client.call_tool("greet", {"name": '"Zoë"'})).content[0].text == 'hello "Zoë"'


async def test_mistakes_and_failures_are_readable_tool_errors(caplog):
    async with open_shop() as (_, ref, _), client_of(ref) as client:
        assert "town/shop.link is not served: JSON cannot carry a Shop" in caplog.text
        for name in [*PRIVATE, "nothing"]:
            assert f"does not offer {name!r}; it offers: add, " in await error_of(client, name)
        assert "'a' of town/shop.add was refused: Input should be" in await error_of(
            client, "add", a="one"
        )
        assert "missing a required argument: 'a'" in await error_of(client, "add")
        assert "unexpected keyword argument 'c'" in await error_of(client, "add", a=1, c=2)
        assert "fullName" in await error_of(client, "enrol", customers=[{}])
        none = ORDER | {"lines": [{"size": "large", "count": 0}]}
        assert ">= 1 - at `$.lines[0].count`" in await error_of(client, "place", order=none)
        assert await error_of(client, "fail") == "KeyError: 'no such shelf'"
        assert "cannot be sent as JSON" in await error_of(client, "leak")


async def test_size_and_nesting_are_bounded():
    async with open_shop() as (_, ref, _), serving(server(ref).streamable_http_app()) as url:
        async with connect(url) as client:
            deepest = nested(100)
            assert await result_of(client, "echo", value=deepest, wraps=0) == {"result": deepest}
            assert "100 levels" in await error_of(client, "echo", value=nested(101), wraps=0)
            assert "16 MiB: ask for less" in await error_of(client, "count", to=99, width=2**20)
        async with httpx2.AsyncClient(verify=False, trust_env=False) as http:
            assert (await http.post(f"{url}/mcp", json="x" * 2**22)).status_code == 413


async def test_a_stream_is_a_list_and_its_items_are_progress():
    progress = asyncio.Queue()

    async def note(done, total, message):
        progress.put_nowait((done, message))

    async with open_shop() as (_, ref, shop), client_of(ref) as client:
        call = asyncio.create_task(client.call_tool("drip", progress_callback=note))
        assert await progress.get() == (1, "first")
        shop.opened.set()
        assert (await call).structured_content == {"result": ["first", "let go"]}
        assert await result_of(client, "count", to=500) == {"result": list(range(500))}
        assert await result_of(client, "count", to=0) == {"result": []}
        assert await error_of(client, "count", to=3, fail=True) == "ValueError: lost count"


@both_eras
async def test_a_client_that_cancels_reaches_the_turn(mode):
    async with open_shop() as (federation, ref, shop), client_of(ref, mode) as client:
        calls = [asyncio.create_task(client.call_tool(name)) for name in ("hold", "drip")]
        await until(lambda: shop.log == ["held"] * 2)
        for call in calls:
            call.cancel()
        await until(lambda: shop.log.count("cancelled") == 2)
        assert not federation.snapshot().waits
        assert await result_of(client, "add", a=1) == {"result": 11}


@both_eras
async def test_a_client_that_disconnects_reaches_the_turn(mode):
    async with open_shop() as (_, ref, shop), serving(server(ref).streamable_http_app()) as url:
        async with connect(url, mode) as client:
            call = asyncio.create_task(client.call_tool("hold"))
            await until(lambda: shop.log)
        await until(lambda: shop.log == ["held", "cancelled"])
        await asyncio.gather(call, return_exceptions=True)


@pytest.mark.asyncio(loop_factories=["asyncio"])  # the server has a loop of its own
async def test_over_stdio_in_another_process(tmp_path):
    log = tmp_path / "log"
    command = StdioServerParameters(command=sys.executable, args=[outside.__file__, str(log)])

    async def reach(*entries):
        while await result_of(client, "history") != {"result": list(entries)}:
            pass

    async with Client(command) as client:
        sums = await asyncio.gather(*(result_of(client, "add", a=a) for a in range(10)))
        assert sums == [{"result": a + 10} for a in range(10)]
        assert "16 MiB" in await error_of(client, "greet", name="x" * 2**24)
        cancelled = asyncio.create_task(client.call_tool("hold"))
        await reach("held")
        cancelled.cancel()
        await reach("held", "cancelled")
        abandoned = asyncio.create_task(client.call_tool("hold"))
        await reach("held", "cancelled", "held")
    await asyncio.gather(abandoned, return_exceptions=True)
    assert log.read_text() == "held cancelled held cancelled"


class SlowToAttach(InProcessTransport):
    async def attach(self, domain, receiver):
        link = await super().attach(domain, receiver)
        await asyncio.sleep(0.05)
        return link


async def test_parallel_first_calls_through_two_servers_start_one_domain():
    shop = outside.Shop()
    async with Federation(transport=SlowToAttach()) as federation:
        ref = await (await federation.domain("town")).spawn(lambda: shop, "shop", concurrency=16)
        async with client_of(ref) as one, client_of(ref) as other:
            calls = asyncio.gather(*(result_of(client, "hold") for client in [one, other] * 8))
            await until(lambda: len(shop.log) == 16 or calls.done())
            shop.opened.set()
            assert await calls == [{"result": "let go"}] * 16


async def test_allow_applies_to_the_ref_that_spawn_returned():
    async with open_shop(allow=["partner"]) as (federation, ref, _):
        await federation.domain("partner")
        async with client_of(ref) as stranger, client_of(ref, caller="partner") as partner:
            assert "does not take calls from mcp" in await error_of(stranger, "add", a=1)
            assert await result_of(partner, "add", a=1) == {"result": 11}


async def test_nothing_is_inherited_from_the_turn_that_serves():
    class Runner(Actor):
        async def serve(self, ref) -> list:
            SECRET.set("leaked")
            with call_options(timeout=0):
                async with client_of(ref) as client:
                    return [await result_of(client, "peek"), await result_of(client, "count", to=1)]

    async with open_shop(allow=["mcp"]) as (federation, ref, _):
        runners = await federation.domain("runners")
        runner = await runners.spawn(Runner, "runner")
        assert await runner.serve(ref) == [{"result": "unset"}, {"result": [0]}]


async def test_a_deadlock_behind_the_bridge_is_broken():
    async with open_peers() as (east, west), client_of(east) as one, client_of(west) as other:
        results = await asyncio.gather(
            one.call_tool("consult", {"other": "west/peer"}),
            other.call_tool("consult", {"other": "east/peer"}),
        )
    victim, survivor = sorted(result.content[0].text for result in results)
    assert victim.startswith("DeadlockError: a call further down deadlocked")
    assert survivor == "advice"


async def test_an_endless_hand_over_is_stopped():
    async with open_peers(reentrant=True) as (east, _), client_of(east) as client:
        error = await error_of(client, "hand_over", other="west/peer")
        assert error.startswith("HopLimitExceeded")


@both_eras
async def test_the_documented_authentication(mode):
    async with (
        open_shop(allow=["tenant-ann"]) as (_, ref, _),
        serving(documented_authentication()["mcp_app"](ref)) as url,
        connect(url, mode, authorization="Bearer ann-token") as ann,
        connect(url, mode, authorization="Bearer eve-token") as eve,
        httpx2.AsyncClient(verify=False, trust_env=False) as stranger,
    ):
        assert await result_of(ann, "add", a=1) == {"result": 11}
        assert "does not take calls from tenant-eve" in await error_of(eve, "add", a=1)
        assert (await stranger.post(f"{url}/mcp", json={})).status_code == 401


async def test_oauth_tenants_get_a_bounded_number_of_domains(caplog):
    class Verifier:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id=token, scopes=[])

    def caller(request):
        name = request.user.access_token.client_id
        return None if name == "nobody" else name

    auth = AuthSettings(issuer_url="http://127.0.0.1", resource_server_url=None)
    async with open_shop() as (_, ref, _):
        tools = server(ref, caller=caller, max_domains=2, auth=auth, token_verifier=Verifier())
        async with serving(tools.streamable_http_app()) as url:

            async def add_as(name):
                async with connect(url, authorization=f"Bearer {name}") as client:
                    return (await client.call_tool("add", {"a": 1})).content[0].text

            for name in ("nobody", "town", "not.a.name"):
                assert "does not know this caller" in await add_as(name)
            assert "'not.a.name' cannot name a domain" in caplog.text
            assert [await add_as("ann"), await add_as("bob")] == ["11", "11"]
            assert "raise `max_domains`" in await add_as("eve")
            assert await add_as("ann") == "11"


async def test_a_protocol_narrows_the_tools_and_others_can_be_added():
    class Adder(Protocol):
        async def add(self, a: int) -> int: ...

    async with open_shop() as (federation, _, _):
        tools = server((await federation.domain("front")).ref(Adder, "town/shop"))
        tools.add_tool(lambda: "pong", name="ping")
        async with serving(tools.streamable_http_app()) as url, connect(url) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["add", "ping"]
            assert (await client.call_tool("ping")).content[0].text == "pong"
            assert await result_of(client, "add", a=1) == {"result": 11}
            assert "does not offer 'greet'" in await error_of(client, "greet", name="x")


async def test_a_server_that_outlives_its_federation_says_so():
    async with open_shop() as (_, ref, _):
        pass
    async with client_of(ref) as client:
        assert (await error_of(client, "add", a=1)).startswith("ActorStopped")


async def test_bad_settings_are_refused_at_once():
    async with open_shop() as (federation, ref, _):
        with pytest.raises(TypeError, match="takes a ref"):
            server("town/shop")
        with pytest.raises(ValueError, match="own domain skips the border"):
            server(ref, caller="town")
        with pytest.raises(TypeError, match="plain function"):
            server(ref, caller=until)
        with pytest.raises(TypeError, match="nothing to serve"):
            server(await (await federation.domain("idle")).spawn(Actor, "actor"))


@pytest.mark.parametrize("extra", ["mcp", "a2a"])
def test_a_missing_extra_is_named(extra):
    code = f"import sys; sys.modules[{extra!r}] = None; import unknot.bridges.{extra}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in done.stderr


async def test_a_lost_link_does_not_tell_the_client_where_the_server_is():
    class Cut(Actor):
        async def work(self) -> None:
            raise DomainUnreachable("it cannot reach NATS at nats://10.0.0.7:4222")

    async with Federation() as federation:
        cut = await (await federation.domain("home")).spawn(Cut, "cut")
        async with client_of(cut) as client:
            text = await error_of(client, "work")
    assert "DomainUnreachable" in text
    assert "10.0.0.7" not in text


async def test_only_a_declared_exceptions_message_reaches_a_client(caplog):
    class LibraryError(Exception):
        pass

    class SoldOutError(Exception):
        pass

    class Desk(Actor):
        async def fetch(self) -> None:
            raise LibraryError("status 500 for /orders?key=hunter2")

        async def buy(self) -> None:
            raise SoldOutError("no tea")

    async with Federation(errors=[SoldOutError]) as federation:
        desk = await (await federation.domain("town")).spawn(Desk, "desk")
        async with client_of(desk) as client:
            failure = await client.call_tool("fetch")
            assert await error_of(client, "buy") == "SoldOutError: no tea"
    assert "raised LibraryError" in failure.content[0].text
    assert "hunter2" not in repr(failure)
    assert "hunter2" in caplog.text
