"""A client of a foreign MCP server, whose calls keep their chain."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import PurePath
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types

from unknot.bridges.json_values import as_json
from unknot.bridges.mcp.failures import ToolCall, tool_error
from unknot.bridges.mcp.sessions import Sessions, keep
from unknot.bridges.outside.exchanges import (
    HTTP_TIMEOUTS,
    MAX_BYTES,
    Exchange,
    Party,
    host_of,
    streamed,
)
from unknot.bridges.outside.failures import remote_error
from unknot.bridges.outside.foreign_tools import ForeignTool, as_tools, for_model
from unknot.bridges.outside.replies import File, Progress, Reply
from unknot.bridges.tool_calls import Tool
from unknot.core.checks import require_type
from unknot.core.errors import InvalidCall

_PROGRESS_BYTES = 100
"""About the size of a progress report with no message."""


class Toolbox:
    """A foreign MCP server. `client` makes one. Any number of calls may be open at once.

    If the server restarts or its process dies, the next call starts a new session.

    Attributes:
        name: What errors, events and the dashboard call the server.
    """

    def __init__(self, party: Party, sessions: Sessions) -> None:
        self.name = party.name
        self._party = party
        self._sessions = sessions

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Reply:
        """Call a tool, as a wait on an outside party. If this is cancelled, so is the tool.

        Args:
            tool: The tool's name.
            arguments: JSON data, or records such as dataclasses and pydantic models.

        Raises:
            InvalidCall: The server refused the name or the arguments, or sent over `max_bytes`.
            RemoteError: The tool failed, or its answer was not valid. `started` is None if the
                failure may instead be a refusal in words that are not known.
            CallDenied: The server refused the credentials.
            DomainUnreachable: The server cannot be reached, or the connection was lost.
            DeadlineExceeded: The chain's time ran out.
            HopLimitExceeded: The chain has no hop left.
            UnknotError: Any other, from a server that unknot runs.

        Example:
            total = (await toolbox.call("add", {"a": 1, "b": 2})).data
        """
        return await self._call(tool, arguments, lambda _: None)

    def stream(
        self, tool: str, arguments: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Progress | Reply]:
        """Like `call`, but gives each `Progress` that the tool reports, and then its `Reply`.

        Closing the stream early cancels the tool, so read it inside `contextlib.aclosing`.
        """

        async def work(emit: Callable[[Progress | Reply], None]) -> None:
            emit(await self._call(tool, arguments, emit))

        return streamed(work)

    async def list_tools(self) -> list[types.Tool]:
        """Read every page of the server's tools anew. Raises what `call` does."""
        async with self._party.exchange(only_reads=True) as exchange:
            await self._sessions.run(
                exchange, partial(self._sessions.list_tools, exchange=exchange)
            )
        return list(self._sessions.listed.values())

    def tools(self, *, only: Iterable[str] | None = None, prefix: str = "") -> list[Tool]:
        """The tools as they were last listed, as functions for pydantic-ai and LangGraph.

        An error that a model can work around, and a tool's own failure, come back as text. A name
        that Python or the libraries cannot take is changed, such as `get-price` to `get_price`.

        Args:
            only: The names, as the server gives them, of the tools to offer. All by default.
            prefix: Goes before each function's name.

        Raises:
            ValueError: `only` names a tool that is not listed, or `prefix` begins no Python name.
        """

        async def call(name: str, arguments: dict[str, Any]) -> Any:
            return for_model(await self.call(name, arguments))

        offered = (
            ForeignTool(name, tool.description or "", tool.input_schema, partial(call, name))
            for name, tool in self._sessions.listed.items()
        )
        return as_tools(self.name, offered, only, prefix)

    async def _call(
        self, tool: str, arguments: Mapping[str, Any] | None, emit: Callable[[Progress], None]
    ) -> Reply:
        require_type("tool", tool, str)
        data = as_json(dict(arguments or {}), f"{self.name}.{tool}")
        call = ToolCall(tool, data, self._sessions.listed.get(tool))
        async with self._party.exchange(tool) as exchange:
            result = await self._sessions.run(
                exchange, partial(self._send, call, exchange, emit), call
            )
            keep(result, exchange)
        return _reply_from(result, call, exchange)

    async def _send(
        self, call: ToolCall, exchange: Exchange, emit: Callable[[Progress], None], sdk: Client
    ) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            exchange.note_started()
            try:
                exchange.keep(_PROGRESS_BYTES + len(message or ""))
            except InvalidCall:  # the SDK would only log it
                sending.cancel()
            else:
                emit(Progress(progress, total, message))

        if not self._sessions.over_http:
            exchange.note_sent()
        meta = cast(Any, exchange.headers)
        with anyio.CancelScope() as sending:
            return await sdk.call_tool(call.tool, call.arguments, None, report, meta=meta)
        raise exchange.too_large()


def client(
    server: Any,
    *,
    http_client: httpx2.AsyncClient | None = None,
    name: str | None = None,
    grace: float = 1.0,
    max_bytes: int = MAX_BYTES,
    **settings: Any,
) -> AbstractAsyncContextManager[Toolbox]:
    """Connect to a foreign MCP server, and list its tools. Each call is a `calling_out` block.

    Args:
        server: The URL of its streamable HTTP endpoint, the `StdioServerParameters` to start it
            with, or anything else that the SDK's `Client` takes.
        http_client: Your own `httpx2.AsyncClient`, for logins, proxies and timeouts. It is neither
            changed nor closed.
        name: What errors, events and the dashboard call the server. Its host or command by default.
        grace: How long a knot through a call to it stands before it is broken.
        max_bytes: The most that one call or list may bring back.
        **settings: Passed to the SDK's `Client`, such as `elicitation_callback` and `mode`.

    Raises:
        TypeError, ValueError: An argument is wrong.
        UnknotError: On entry, what `Toolbox.call` raises. `started` is False.

    Example:
        async with unknot.bridges.mcp.client("https://example.com/mcp") as toolbox:
            agent = pydantic_ai.Agent(model, tools=toolbox.tools())
    """
    if isinstance(server, str):
        usual = host_of(server)
    elif http_client is not None:
        raise TypeError("http_client is for a server that is given by its URL")
    else:
        usual = (
            PurePath(server.command).name if isinstance(server, StdioServerParameters) else "mcp"
        )
    if not isinstance(http_client, httpx2.AsyncClient | None):
        raise TypeError("http_client must be an httpx2.AsyncClient, which is what the MCP SDK uses")
    party = Party(usual if name is None else name, grace, max_bytes)
    return _connected(party, server, http_client, settings)


@asynccontextmanager
async def _connected(
    party: Party, server: Any, http: httpx2.AsyncClient | None, settings: dict[str, Any]
) -> AsyncIterator[Toolbox]:
    async with AsyncExitStack() as stack:
        if isinstance(server, str) and http is None:
            http = httpx2.AsyncClient(timeout=httpx2.Timeout(**HTTP_TIMEOUTS))
            await stack.enter_async_context(http)
        sessions = Sessions(party, server, http, settings)
        stack.push_async_callback(sessions.close)
        await sessions.open()
        yield Toolbox(party, sessions)


def _reply_from(result: types.CallToolResult, call: ToolCall, exchange: Exchange) -> Reply:
    try:
        parts = tuple(map(_value_of, result.content))
    except ValueError:
        raise remote_error(exchange.label, "ValueError", "it sent bad base64", True) from None
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise tool_error(result, text, call, exchange)
    data = result.structured_content
    if isinstance(data, dict) and call.listed is not None and _is_wrapped(call.listed):
        data = data.get("result")
    return Reply(text=text, data=data, parts=parts)


def _is_wrapped(tool: types.Tool) -> bool:
    """Whether the tool's result comes under `result`, as the SDKs send one that is no object.

    A record with that one field has its class as a title. A wrapper has none, or "...Output".
    """
    match tool.output_schema:
        case {"properties": dict(properties), **rest} if properties.keys() == {"result"}:
            return str(rest.get("title", "Output")).endswith("Output")
    return False


def _value_of(block: types.ContentBlock) -> str | File:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return File(url=str(block.uri), media_type=block.mime_type or "", name=block.name)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            data = base64.b64decode(blob.blob)
            return File(data=data, media_type=blob.mime_type or "", name=str(blob.uri))
        case types.EmbeddedResource(resource=resource):
            return cast(types.TextResourceContents, resource).text
    return File(data=base64.b64decode(block.data), media_type=block.mime_type)
