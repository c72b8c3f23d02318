"""Serve an actor as MCP tools on loopback, and call it with the official client.

For a host that starts its servers itself, `await server(ref).run_stdio_async()` instead.
"""

import asyncio
import socket
from dataclasses import dataclass

import uvicorn
from mcp import Client

import unknot
from unknot import Actor, Federation
from unknot.bridges.mcp import server


@dataclass
class Quote:
    city: str
    euros: int


class Hotels(Actor):
    """Prices hotel stays."""

    async def quote(self, city: str, nights: int = 1) -> Quote:
        """The price of a stay."""
        return Quote(city, 90 * nights)


async def call(url: str) -> None:
    async with Client(url) as client:
        for tool in (await client.list_tools()).tools:
            print(f"{tool.name}({', '.join(tool.input_schema['properties'])}): {tool.description}")
        result = await client.call_tool("quote", {"city": "Lisbon", "nights": 3})
        print(result.structured_content)
        result = await client.call_tool("quote", {"city": "Lisbon", "nights": "three"})
        print(result.content[0].text)


async def main() -> None:
    async with Federation() as federation:
        travel = await federation.domain("travel", allow=["mcp"])  # clients call as domain "mcp"
        hotels = await travel.spawn(Hotels, "hotels")

        http = uvicorn.Server(
            uvicorn.Config(server(hotels).streamable_http_app(), log_level="error")
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(http.serve([listener]))
            try:
                await call(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
            finally:
                http.should_exit = True
                await serving


unknot.run(main)
