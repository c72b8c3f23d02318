"""A client's sessions with one MCP server: the one in use, and a new one when that is lost."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Final, Self, TypeVar, cast

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer, Server
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from unknot.bridges.mcp.failures import ToolCall, may_mean_no_session, protocol_error
from unknot.bridges.outside.exchanges import (
    OPEN_SECONDS,
    Exchange,
    ObservedHttp,
    Party,
    read_pages,
)
from unknot.bridges.outside.retries import ASKED_SECONDS, Retries
from unknot.core.errors import DomainUnreachable, UnknotError

T = TypeVar("T")

_CLOSE_SECONDS: Final = 5.0


class Sessions:
    """Owns the sessions of one client. All calls share the newest, and only a call starts one.

    Attributes:
        listed: The server's tools by name. Each new session lists them again.
    """

    def __init__(
        self, party: Party, server: Any, http: httpx2.AsyncClient | None, settings: dict[str, Any]
    ) -> None:
        self.listed: dict[str, types.Tool] = {}
        self.over_http = http is not None
        self._party = party
        self._server = server
        self._http = http
        self._settings = settings
        self._open: set[_Session] = set()
        self._newest: _Session
        self._failed_openings = Retries()
        self._next_opening = 0.0

    async def open(self) -> None:
        """Start the first session. It gets one try, since a wrong address should fail at once."""
        async with self._party.exchange(only_reads=True) as exchange:
            self._start(exchange)
            await self._newest.ready()

    async def close(self) -> None:
        self._party.closed.set()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(session.close() for session in self._open))

    async def run(
        self,
        exchange: Exchange,
        send: Callable[[Client], Awaitable[T]],
        call: ToolCall | None = None,
    ) -> T:
        """Await `send` on a live session, and again for as long as it is known not to have run."""
        retries, is_renewed = Retries(), False
        while True:
            session = self._current()
            try:
                with session.use():
                    return await send(await session.ready())
            except Exception as error:
                if self._party.closed.is_set():
                    raise self._party.closed_error(exchange.started) from error
                failed = session.opening if error is session.failure else exchange
                failure = protocol_error(error, exchange, call)
                may_pass = isinstance(failure, DomainUnreachable)
                if isinstance(error, SessionNotFoundError) or (
                    isinstance(error, ConnectionClosedError) and not self.over_http
                ):
                    session.lose()
                elif not is_renewed and may_mean_no_session(error, exchange):
                    is_renewed = may_pass = True  # once, since the request itself may be bad
                    session.lose()
                never_ran = may_pass and exchange.started is False
                if not (never_ran and await retries.pause(failed.not_before, self._party.closed)):
                    if self._party.closed.is_set():
                        failure = self._party.closed_error(exchange.started)
                    if failure is error:
                        raise
                    raise failure from error

    async def list_tools(self, sdk: Client, exchange: Exchange) -> None:
        async def fetch(cursor: str | None) -> tuple[list[types.Tool], str | None]:
            page = await sdk.list_tools(cursor=cursor, cache_mode="refresh")
            keep(page, exchange)
            return page.tools, page.next_cursor

        exchange.forget_answers()
        self.listed = {tool.name: tool for tool in await read_pages(exchange, fetch)}

    def _current(self) -> "_Session":
        """The session to use. Calls share an opening's failure until the next one is due."""
        if self._party.closed.is_set():
            raise self._party.closed_error(started=False)
        if self._newest.is_lost and asyncio.get_running_loop().time() >= self._next_opening:
            if not isinstance(self._server, str | StdioServerParameters | MCPServer | Server):
                raise DomainUnreachable(
                    f"{self._party.name} has ended, and a transport cannot be opened twice: open "
                    "a new client, or give it a URL or StdioServerParameters"
                )
            # It serves every call that waits, so it belongs to the chain of none.
            self._start(Exchange(self._party.name, self._party.max_bytes, only_reads=True))
        return self._newest

    def _start(self, opening: Exchange) -> None:
        session = _Session(opening)
        session.start(Client(self._transport(session), **self._settings), self.list_tools)
        self._newest = session
        self._open.add(session)
        session.host.add_done_callback(lambda _: self._open.discard(session))
        session.opened.add_done_callback(lambda _: self._note_opening(session))

    def _note_opening(self, session: "_Session") -> None:
        if session.failure is None:
            self._failed_openings = Retries()
        else:
            latest = asyncio.get_running_loop().time() + ASKED_SECONDS
            due = self._failed_openings.next_try(session.opening.not_before)
            self._next_opening = min(due, latest)

    def _transport(self, session: "_Session") -> Any:
        if self._http is not None:
            return streamable_http_client(
                self._server,
                http_client=cast(Any, ObservedHttp(self._http, httpx2.DecodingError)),
                max_sse_event_size=self._party.max_bytes,
                keep_open_on_network_error=True,
            )
        if isinstance(self._server, StdioServerParameters):
            return _child(self._server, session.lose)
        return self._server


class _Session:
    """One SDK client, held by a task of its own.

    Inside the user's task, the SDK's task groups would cancel the user's block and wrap its errors.
    """

    def __init__(self, opening: Exchange) -> None:
        self.opening = opening
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.failure: UnknotError | None = None
        self.is_lost = False
        self._calls = 0
        self._closing = asyncio.Event()

    def start(self, sdk: Client, list_tools: Callable[[Client, Exchange], Awaitable[None]]) -> None:
        self._sdk = sdk
        self.host = asyncio.create_task(self._host(list_tools), context=contextvars.Context())
        self.host.add_done_callback(self._note_end)

    async def ready(self) -> Client:
        if not self.opened.done():
            await asyncio.wait([self.opened])  # a caller that leaves does not cancel it
        if self.failure is not None:
            raise self.failure.with_traceback(None)
        if self.is_lost:
            raise DomainUnreachable(f"{self.opening.label} ended a session as soon as it began")
        return self._sdk

    @contextmanager
    def use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.is_lost:
                self.lose()

    def lose(self) -> None:
        """Take no more calls. Those on their way stay, so that each learns whether it ran."""
        self.is_lost = True
        if not self._calls:
            self._closing.set()

    async def close(self) -> None:
        self._closing.set()
        try:
            if self.opened.done():
                await asyncio.wait([self.host], timeout=_CLOSE_SECONDS)
        finally:
            self.host.cancel()
            await asyncio.gather(self.host, return_exceptions=True)

    async def _host(self, list_tools: Callable[[Client, Exchange], Awaitable[None]]) -> None:
        async with AsyncExitStack() as stack:
            with self.opening.current():
                async with asyncio.timeout(OPEN_SECONDS):
                    await stack.enter_async_context(self._sdk)
                    if self._sdk.server_capabilities.tools is not None:
                        await list_tools(self._sdk, self.opening)
            self.opened.set_result(None)
            await self._closing.wait()

    def _note_end(self, host: asyncio.Task[None]) -> None:
        self.is_lost = True
        error = None if host.cancelled() else host.exception()
        if not self.opened.done():
            self.failure = protocol_error(error or ConnectionAbortedError(), self.opening)
            if self.failure is not error:
                self.failure.__cause__ = error
            self.opened.set_result(None)


@asynccontextmanager
async def _child(server: StdioServerParameters, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    async with stdio_client(server) as (output, requests):
        yield _Output(output, on_end), requests


class _Output:
    """A child's messages, as the SDK reads them, which tells of their end.

    The SDK has one error for a call that found the child dead and for one that it died under.
    """

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._on_end()
        await self._stream.aclose()


def keep(result: types.Result, exchange: Exchange) -> None:
    """Count a result's size, which over stdio or a resumed stream was not counted on reading."""
    exchange.keep(len(result.model_dump_json(exclude_unset=True)))
