"""What the A2A and MCP clients share: one exchange with an outside party, and its HTTP requests.

An `Exchange` owns what is known of one call: whether it may have started, and how much has come
back. The SDKs hide those facts, so `ObservedHttp` notes them as the requests pass.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

from unknot.actors.api.turns import refuse_outside_step
from unknot.bridges.outside.chains import calling_out, check_party
from unknot.bridges.outside.retries import retry_after
from unknot.core.checks import require_count
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    DomainUnreachable,
    InvalidCall,
    UnknotError,
)

T = TypeVar("T")

MAX_BYTES: Final = 16 * 1024**2
MAX_PAGES: Final = 10_000
OPEN_SECONDS: Final = 30.0
CANCEL_SECONDS: Final = 2.0
"""How long a client goes on trying to tell the other side of a cancellation."""
HTTP_TIMEOUTS: Final = {"timeout": 30.0, "read": 300.0}

_REFUSALS: Final[dict[int, tuple[type[UnknotError], str]]] = {
    400: (InvalidCall, "it cannot read the request"),
    401: (CallDenied, "give the client an http_client that logs in"),
    403: (CallDenied, "check the credentials of the http_client"),
    404: (ActorNotFound, "check the URL"),
    405: (ActorNotFound, "check the URL"),
    413: (InvalidCall, "send less"),
    415: (InvalidCall, "it does not take JSON"),
    429: (DomainUnreachable, "try again later"),
}
"""The statuses which say that a request was not acted on. A gateway's 502 or 503 does not."""
_NEVER_SENT: Final = ("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol")
"""By name, since httpx and httpx2 each have their own classes."""
_LASTING: Final = ("DecodingError", "LocalProtocolError", "UnsupportedProtocol")
"""The network errors that another try would only repeat."""
_UNBOUNDED_CODING: Final = re.compile(r",|br|zstd", re.IGNORECASE)
"""A chunk is counted after it has been unpacked. One layer of gzip grows at most 1,032 times."""

_current: ContextVar["Exchange | None"] = ContextVar("unknot.exchange", default=None)


class Exchange:
    """What is known of one call to an outside party.

    Attributes:
        status: The HTTP status of its last request, if that was answered.
        not_before: When that answer's `Retry-After` ends, by the loop's clock.
        awaits_work: Its answer comes only when the work is done, so no silence is too long.
    """

    def __init__(self, label: str, max_bytes: int, *, only_reads: bool) -> None:
        self.label = label
        self.headers: dict[str, str] = {}
        self._max_bytes = max_bytes
        self._only_reads = only_reads
        self._started: bool | None = False
        self._received = self._kept = 0
        self.status: int | None = None
        self.not_before: float | None = None
        self.awaits_work = False
        self._network_error: Exception | None = None

    @property
    def started(self) -> bool | None:
        return False if self._only_reads else self._started

    def note_sent(self) -> None:
        self._started = self._started or None

    def note_started(self) -> None:
        self._started = True

    @contextmanager
    def current(self) -> Iterator[None]:
        """The requests made in the block, and in the tasks that it starts, belong to this."""
        outer = _current.set(self)
        try:
            yield
        finally:
            _current.reset(outer)

    def follow_up(self) -> "Exchange":
        """The exchange that cancels this one. It sends no token, and has the same bound."""
        return Exchange(self.label, self._max_bytes, only_reads=True)

    def count(self, size: int) -> bool:
        """Count bytes as they are read. False once there are more than the limit."""
        self._received += size
        return self._received <= self._max_bytes

    def count_anew(self) -> None:
        """Start counting again, since the next answer takes the place of those before it."""
        self._received = 0

    def forget_answers(self) -> None:
        """Like `count_anew`, when nothing of the earlier answers is held either."""
        self._received = self._kept = 0

    def keep(self, size: int) -> None:
        """Count what is held for the caller, however it came. Raises once that is too much."""
        self._kept += size
        if self._kept > self._max_bytes:
            raise self.too_large()

    def too_large(self) -> InvalidCall:
        return InvalidCall(
            f"{self.label} sent more than {self._max_bytes:,} bytes: ask for less, or raise the "
            "client's max_bytes",
            started=self.started,
        )

    async def request(self, send: Callable[[], Awaitable[Any]]) -> Any:
        before, self.status, self._network_error = self._started, None, None
        self.not_before = None
        self.note_sent()
        try:
            response = await send()
        except Exception as error:
            self.note_network_error(error)
            if type(error).__name__ in _NEVER_SENT:
                self._started = before
            raise
        self.status = response.status_code
        if response.is_error and (seconds := retry_after(response.headers)) is not None:
            self.not_before = asyncio.get_running_loop().time() + seconds
        if self.status in _REFUSALS or response.is_redirect:
            self._started = before
        return response

    def note_network_error(self, error: Exception) -> None:
        self._network_error = error

    def may_pass(self) -> bool:
        """Whether the last request failed in a way that another try might not."""
        if self._network_error is not None:
            return type(self._network_error).__name__ not in _LASTING
        return self.status in (408, 429) or ((self.status or 0) >= 500 and self.status != 501)

    def found_nobody(self) -> bool:
        """Whether the last request got no connection."""
        return type(self._network_error).__name__ in _NEVER_SENT

    def failure(self) -> UnknotError | None:
        """The error for what went wrong beneath the protocol, if anything did."""
        label, started = self.label, self.started
        if self._received > self._max_bytes:
            return self.too_large()
        if self._network_error is not None:
            # Only its name, since its text may hold a URL with a secret.
            cause = type(self._network_error).__name__
            if cause in ("ReadTimeout", "WriteTimeout"):
                return DeadlineExceeded(
                    f"{label} was silent for longer than its HTTP client allows ({cause})",
                    started=started,
                )
            return DomainUnreachable(f"{label} cannot be reached ({cause})", started=started)
        if self.status is None or self.status < 300:
            return None
        usual: tuple[type[UnknotError], str] = (ActorNotFound, "give the URL that it redirects to")
        if self.status >= 400:
            usual = (DomainUnreachable, "try again later")
        cls, remedy = _REFUSALS.get(self.status, usual)
        if cls is DomainUnreachable and self.not_before is not None:
            seconds = max(0.0, self.not_before - asyncio.get_running_loop().time())
            remedy = f"try again in {seconds:,.0f} s"
        return cls(f"{label} answered with HTTP status {self.status}: {remedy}", started=started)


class Party:
    """An outside party, as one client knows it."""

    def __init__(self, name: str, grace: float, max_bytes: int) -> None:
        check_party(name, grace)
        require_count("max_bytes", max_bytes)
        self.name = name
        self.max_bytes = max_bytes
        self.closed = asyncio.Event()
        self._grace = grace

    @asynccontextmanager
    async def exchange(
        self, what: str = "", *, only_reads: bool = False
    ) -> AsyncIterator[Exchange]:
        """A wait on the party, to which the requests made in the block belong."""
        if self.closed.is_set():
            raise self.closed_error(started=False)
        label = f"{self.name}.{what[:200]}" if what else self.name
        if not only_reads:
            refuse_outside_step(label)
        exchange = Exchange(label, self.max_bytes, only_reads=only_reads)
        try:
            async with calling_out(self.name, grace=self._grace) as exchange.headers:
                with exchange.current():
                    yield exchange
        except UnknotError as error:
            if error.started is None and exchange.started is not None:
                error.started = exchange.started  # `calling_out` cannot know, but the exchange may
            raise

    def closed_error(self, started: bool | None) -> UnknotError:
        return ActorStopped(
            f"the client of {self.name} is closed: use it inside its `async with` block",
            started=started,
        )


class ObservedHttp:
    """Stands in for an httpx or httpx2 client before an SDK. The user's client is not changed."""

    def __init__(self, http: Any, overflow: type[Exception]) -> None:
        """`overflow` is raised in place of an answer's excess. The SDK must survive it."""
        self._http = http
        self._overflow = overflow
        self.headers: dict[str, str] = {}
        """The SDK's own defaults."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._http, name)

    async def get(self, url: str) -> Any:
        return await self.send(self._http.build_request("GET", url))

    async def send(self, request: Any, *, stream: bool = False, **settings: Any) -> Any:
        for name, value in self.headers.items():
            request.headers.setdefault(name, value)
        # An MCP server may keep a stream of notices open for as long as the client lives.
        is_lasting = stream and request.method == "GET"
        if (exchange := _current.get()) is None or is_lasting:
            return await self._http.send(request, stream=stream, **settings)
        request.headers.update({**exchange.headers, "accept-encoding": "gzip"})
        if exchange.awaits_work:
            request.extensions["timeout"] = {**request.extensions.get("timeout", {}), "read": None}
        response = await exchange.request(lambda: self._http.send(request, stream=True, **settings))
        # Every way to read a response leads here, after decompression.
        response.aiter_bytes = self._counting(response, exchange)
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    def _counting(self, response: Any, exchange: Exchange) -> Callable[..., Any]:
        read, coding = response.aiter_bytes, response.headers.get("content-encoding", "")

        async def counted(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            async with aclosing(read(*args, **kwargs)) as chunks:
                try:
                    if _UNBOUNDED_CODING.search(coding):
                        raise self._overflow("the answer is in a coding that was not asked for")
                    async for chunk in chunks:
                        if not exchange.count(len(chunk)):
                            raise self._overflow("the answer is too large")
                        yield chunk
                except Exception as error:
                    exchange.note_network_error(error)
                    raise

        return counted


async def streamed(
    work: Callable[[Callable[[T], None]], Coroutine[Any, Any, object]],
) -> AsyncGenerator[T]:
    """What `work` emits. It runs in a task, so that no block of its own stays open at a `yield`.

    The queue needs no bound of its own, since an exchange is bounded in bytes.
    """
    items: asyncio.Queue[tuple[T] | None] = asyncio.Queue()
    task = asyncio.create_task(work(lambda item: items.put_nowait((item,))))
    task.add_done_callback(lambda _: items.put_nowait(None))
    try:
        while (entry := await items.get()) is not None:
            yield entry[0]
        task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # a reader that has left has no use for it


async def read_pages(
    exchange: Exchange, fetch: Callable[[str | None], Awaitable[tuple[list[T], str | None]]]
) -> list[T]:
    """The whole of a list. `fetch(cursor)` gives a page, and the next one's cursor or None."""
    found: list[T] = []
    seen: set[str] = set()
    cursor = None
    while True:
        page, cursor = await fetch(cursor)
        found += page
        if cursor is None:
            return found
        if cursor in seen or len(seen) + 1 == MAX_PAGES:
            raise InvalidCall(
                f"the list of {exchange.label} has no end: it repeats a page, or has more than "
                f"{MAX_PAGES:,}"
            )
        seen.add(cursor)


def host_of(url: str) -> str:
    """The host and port, with no credentials. Raises `ValueError` if the URL is not whole."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the URL must be whole, such as 'https://example.com/agent'")
    return parts.netloc.rpartition("@")[2].lower()
