"""Foreign parties, written with the SDKs alone. Each runs on a thread and a loop of its own.

Run as a script, it serves the workshop over stdio.
"""

import asyncio
import os
import socket
import threading
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from opentelemetry import propagate
from pydantic import BaseModel, Field


class Party:
    """`tokens` says what it does with baggage: "pass" it on, "drop" it, or "replay" the first."""

    def __init__(self, tokens="pass"):
        self.tokens = tokens
        self.log = []
        self.heard = []
        """The headers of each call."""
        self.url = None
        self._server = None

    def onward(self, headers):
        """The headers of a call that it makes, as OpenTelemetry's instrumentation writes them."""
        self.heard.append(dict(headers))
        carrier = {}
        if self.tokens != "drop":
            source = self.heard[0 if self.tokens == "replay" else -1]
            propagate.inject(carrier, propagate.extract(source))
        return carrier

    async def hang(self):
        self.log.append("hanging")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise

    async def die(self):
        await asyncio.sleep(0.05)  # so that what it has said gets out
        for listener in self._server.servers:
            listener.close()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.Event().wait()

    @asynccontextmanager
    async def running(self, make_app, port=0):
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        ended = threading.Event()

        async def serve():
            config = uvicorn.Config(
                make_app(), log_config=None, ws="none", timeout_graceful_shutdown=0.2
            )
            self._server = server = uvicorn.Server(config)
            config.load()
            server.lifespan = config.lifespan_class(config)
            await server.startup([listener])
            await asyncio.to_thread(ended.wait)
            await server.shutdown([listener])

        thread = threading.Thread(target=lambda: asyncio.run(serve()))
        thread.start()
        try:
            yield self
        finally:
            ended.set()
            await asyncio.to_thread(thread.join)


def plain_http(**settings):
    return httpx.AsyncClient(verify=False, trust_env=False, timeout=60, **settings)


class Part(BaseModel):
    name: str
    count: int = 1


def workshop(party):
    server = MCPServer("workshop", log_level=None)

    @server.tool()
    async def add(a: int, b: int = 10) -> int:
        """Adds two numbers."""
        return a + b

    @server.tool(name="order-parts")
    async def order(
        parts: list[Part], source: Annotated[str, Field(alias="from")], config: str | None = None
    ) -> Part:
        return Part(name=f"{source} {config}", count=sum(part.count for part in parts))

    @server.tool()
    async def count(to: int, context: Context, hang: bool = False) -> str:
        for number in range(1, to + 1):
            await context.report_progress(number, to, f"item {number}")
        return await party.hang() if hang else "counted"

    @server.tool()
    async def fail() -> str:
        raise ToolError("out of glue")

    @server.tool()
    async def draw() -> Image:
        return Image(data=b"\x89PNG", format="png")

    @server.tool()
    async def flood(size: int) -> str:
        return "x" * size

    @server.tool()
    async def history() -> list[str]:
        return party.log

    @server.tool()
    async def baggage(context: Context) -> list[str | None]:
        request = context.request_context
        return [request.meta.get("baggage"), request.request and request.request.headers["baggage"]]

    @server.tool()
    async def pid() -> int:
        return os.getpid()

    @server.tool()
    async def die() -> str:
        return await party.die() if party.url else os._exit(1)

    @server.tool()
    async def relay(url: str, tool: str, arguments: dict, context: Context) -> str:
        """Calls a tool of another server, with the baggage in `_meta` alone."""
        from mcp import Client

        meta = party.onward(context.request_context.meta)
        async with Client(url) as other:
            return (await other.call_tool(tool, arguments, meta=meta)).content[0].text

    return server


@asynccontextmanager
async def open_workshop(tokens="pass", wrap=lambda app: app, port=0, **settings):
    party = Party(tokens)
    async with party.running(lambda: wrap(workshop(party).streamable_http_app(**settings)), port):
        party.url += "/mcp"
        yield party


if __name__ == "__main__":
    workshop(Party()).run()
