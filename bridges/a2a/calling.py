"""A client of a foreign A2A agent, whose calls keep their chain."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, ClientFactory
from a2a.compat.v0_3.versions import is_legacy_version
from a2a.extensions.common import HTTP_EXTENSION_HEADER
from a2a.helpers import new_message
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    ListTasksRequest,
    Part,
    Role,
    SendMessageRequest,
    Task,
)
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, TransportProtocol
from a2a.utils.errors import TaskNotCancelableError

from unknot.actors.api.admission import Accept
from unknot.bridges.a2a.card import SKILLS_EXTENSION, extensions_of
from unknot.bridges.a2a.card_tools import offered_tools
from unknot.bridges.a2a.parts import MAX_DEPTH, part_from
from unknot.bridges.a2a.sla import SLA_EXTENSION, Negotiation
from unknot.bridges.a2a.tasks import TaskFollower, protocol_error, repeat
from unknot.bridges.json_schemas import Json
from unknot.bridges.json_values import as_json, measure
from unknot.bridges.outside.exchanges import (
    HTTP_TIMEOUTS,
    MAX_BYTES,
    OPEN_SECONDS,
    Exchange,
    ObservedHttp,
    Party,
    host_of,
    read_pages,
    streamed,
)
from unknot.bridges.outside.foreign_tools import as_tools
from unknot.bridges.outside.replies import File, Reply
from unknot.bridges.outside.retries import Retries
from unknot.bridges.tool_calls import Tool
from unknot.core.errors import CallDenied, DeadlineExceeded, InvalidCall, UnknotError
from unknot.core.terms import SLA

T = TypeVar("T")

_BINDINGS = [TransportProtocol.JSONRPC.value, TransportProtocol.HTTP_JSON.value]


class ForeignAgent:
    """A foreign A2A agent. `client` makes one. Any number of calls may be open at once.

    Attributes:
        name: What errors, events and the dashboard call the agent.
        card: Its `AgentCard`.
    """

    def __init__(self, party: Party, card: AgentCard, tasks: "_OpenTasks", http: Any) -> None:
        self.name = party.name
        self.card = card
        self._party = party
        self._tasks = tasks
        self._extensions = set(extensions_of(card))
        config = partial(ClientConfig, httpx_client=http, supported_protocol_bindings=_BINDINGS)
        self._streaming = ClientFactory(config(streaming=True)).create(card)
        self._plain = ClientFactory(config(streaming=False)).create(card)
        self._is_legacy = _speaks_legacy(card)

    async def call(
        self,
        *parts: Any,
        skill: str | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        sla: SLA | None = None,
        size: float | None = None,
        key: str | None = None,
        accept: Accept | None = None,
    ) -> Reply:
        """Send a message, and wait for its task as a wait on an outside party.

        If this is cancelled, or the chain's time runs out, the task is cancelled too.

        Args:
            *parts: The message. A `str` is text, a `File` is a file, and the rest is sent as JSON.
            skill: The handler to call, if unknot serves the agent. `parts` is then at most one
                dict, of its arguments.
            task_id: A paused task to go on with. With no parts, it is only waited for.
            context_id: The conversation of an earlier `Reply`, to go on with.
            sla: Makes the task a delegation, which the agent takes only if it can certify this.
            size: A hint of the task's cost, as in `delegate`.
            key: A repeat of it joins the first run, as in `delegate`.
            accept: Is shown each counter of a refusal in turn, and takes one by returning True.

        Raises:
            InputRequired, AuthRequired: The task is paused, and can be gone on with.
            SLALoadAssumptionUncertifiable: The agent cannot certify `sla`.
            InvalidCall: The agent refused the message, or sent over `max_bytes`; or its card lacks
                the extension that `sla` or `skill` needs, in which case nothing was sent.
            CallDenied: The agent rejected the task, or refused the credentials.
            RemoteError: The task failed or was cancelled there, or the answer was not valid.
            DomainUnreachable: The agent cannot be reached, or the connection was lost.
            DeadlineExceeded: The chain's time ran out, or the SLA's.
            HopLimitExceeded: The chain has no hop left.
            UnknotError: Any other, from an agent that unknot serves.

        Example:
            try:
                reply = await supplier.call("Quote 40 lamps")
            except InputRequired as paused:
                reply = await supplier.call("The blue ones", task_id=paused.task_id)
        """
        negotiation = self._negotiation(sla, size, key, accept)
        return await self._call(self._request(parts, skill, task_id, context_id), negotiation, None)

    def stream(
        self,
        *parts: Any,
        skill: str | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        sla: SLA | None = None,
        size: float | None = None,
        key: str | None = None,
        accept: Accept | None = None,
    ) -> AsyncGenerator[Any]:
        """Like `call`, but gives each part of the answer as it comes: a `str`, a `File` or JSON.

        Closing the stream early cancels the task, so read it inside `contextlib.aclosing`.
        """
        negotiation = self._negotiation(sla, size, key, accept)
        request = self._request(parts, skill, task_id, context_id)
        return streamed(partial(self._call, request, negotiation))

    async def cancel(self, task_id: str) -> bool:
        """Cancel a task, such as a paused one. False if it had ended. Raises what `call` does."""

        async def send(_: Exchange) -> bool:
            try:
                await self._plain.cancel_task(CancelTaskRequest(id=task_id))
            except TaskNotCancelableError:
                return False
            return True

        return await _ask(self._party, send, only_reads=False)

    async def list_tasks(self, context_id: str | None = None) -> list[Task]:
        """Every page of this caller's tasks, or of one conversation's. Raises what `call` does."""

        async def fetch(exchange: Exchange, cursor: str | None) -> tuple[list[Task], str | None]:
            request = ListTasksRequest(context_id=context_id, page_token=cursor, history_length=0)
            send = partial(self._plain.list_tasks, request)
            page = await repeat(send, exchange, Retries(), self._party.closed)
            return list(page.tasks), page.next_page_token or None

        return await _ask(self._party, lambda each: read_pages(each, partial(fetch, each)))

    def tools(
        self,
        *,
        only: Iterable[str] | None = None,
        prefix: str = "",
        sla: SLA | None = None,
        accept: Accept | None = None,
    ) -> list[Tool]:
        """The agent as functions for pydantic-ai and LangGraph.

        An agent that unknot serves gives one for each handler. Any other gives one, named `ask`,
        which sends text and is described by the card. An error that a model can work around, a
        failed task and the agent's questions come back as text.

        Args:
            only: The names of the tools to offer. All by default.
            prefix: Goes before each function's name. Use it to offer several agents.
            sla: Makes each call a delegation.
            accept: Takes counters to `sla`, as in `call`.

        Raises:
            ValueError: `only` names no tool, or `prefix` begins no Python name.
            InvalidCall: `sla` is given, and the card lacks the extension.
        """
        self._negotiation(sla, None, None, accept)  # refuses bad terms now, not in an agent's run
        call = partial(self.call, accept=accept)
        return as_tools(self.name, offered_tools(self.card, call, sla), only, prefix)

    def _negotiation(
        self, sla: SLA | None, size: float | None, key: str | None, accept: Accept | None
    ) -> Negotiation | None:
        if sla is None:
            if (size, key, accept) != (None, None, None):
                raise TypeError("size, key and accept belong to an SLA: give sla= too")
            return None
        negotiation = Negotiation(sla, size, key, accept)
        self._require(SLA_EXTENSION, "it would promise nothing. Call it without sla=")
        return negotiation

    def _require(self, uri: str, remedy: str) -> None:
        if uri not in self._extensions:
            raise InvalidCall(
                f"nothing was sent: the card of {self.name} lacks the extension {uri}, so {remedy}"
            )

    def _request(
        self, values: tuple[Any, ...], skill: str | None, task_id: str | None, context: str | None
    ) -> SendMessageRequest:
        if skill is not None:
            if len(values) > 1 or not all(isinstance(each, Mapping) for each in values):
                raise TypeError("with skill=, give its arguments as one dict")
            self._require(SKILLS_EXTENSION, "no skill can be named. Say what you want in text")
            values = ({"skill": skill, "arguments": dict(*values)},)
        if not values and not task_id:
            raise TypeError("give a message, a skill= or a task_id=")
        message = new_message(list(map(self._part, values)), context, task_id, Role.ROLE_USER)
        return SendMessageRequest(message=message)

    def _part(self, value: Any) -> Part:
        if isinstance(value, File):
            return part_from(value)
        data = as_json(value, self.name)
        if measure(data)[0] > MAX_DEPTH:
            raise InvalidCall(f"A2A carries data nested up to {MAX_DEPTH} levels deep: flatten it")
        return part_from(data)

    async def _call(
        self,
        request: SendMessageRequest,
        negotiation: Negotiation | None,
        emit: Callable[[Any], None] | None,
    ) -> Reply:
        send = partial(self._send, request, emit)
        return await (send(None, None) if negotiation is None else negotiation.run(send))

    async def _send(
        self,
        template: SendMessageRequest,
        emit: Callable[[Any], None] | None,
        terms: Json,
        patience: float | None,
    ) -> Reply:
        async with self._party.exchange() as exchange:
            request = SendMessageRequest(metadata=exchange.headers)
            request.MergeFrom(template)
            request.message.message_id = new_message([]).message_id  # each try is a new message
            context = ClientCallContext()
            if terms is not None:
                request.message.metadata[SLA_EXTENSION] = terms
                request.message.extensions.append(SLA_EXTENSION)
                context.service_parameters = {HTTP_EXTENSION_HEADER: SLA_EXTENSION}
            # A cancel needs the task's id. A new task's comes first in a stream, and otherwise only
            # in an answer that does not wait. But a 0.3 agent that cannot stream tells of its
            # failure only in an answer that does wait.
            is_new = not request.message.task_id
            streams = self.card.capabilities.streaming and (is_new or emit is not None)
            request.configuration.return_immediately = is_new and not (streams or self._is_legacy)
            exchange.awaits_work = is_new and not streams and self._is_legacy
            request.configuration.history_length = 0
            sdk = self._streaming if streams else self._plain
            follower = TaskFollower(
                sdk,
                exchange,
                emit or (lambda _: None),
                fails_silently=self._is_legacy and streams and bool(request.message.parts),
            )
            running = self._tasks.start(follower, request, context)
            try:
                await asyncio.wait([running], timeout=patience)
            finally:
                self._tasks.stop(running)
            if self._party.closed.is_set():
                raise self._party.closed_error(exchange.started)
            if not running.done():
                raise DeadlineExceeded(
                    f"{self.name} gave no answer in {patience:.3g} s, though an executor answers "
                    "by the SLA's deadline",
                    started=exchange.started,
                )
            return running.result()


class _OpenTasks:
    """Owns the tasks that follow calls. They outlive a caller that leaves, to send its cancel."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Reply], TaskFollower] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    def start(
        self, follower: TaskFollower, request: SendMessageRequest, context: ClientCallContext
    ) -> asyncio.Task[Reply]:
        running = asyncio.create_task(follower.run(request, context))
        self._running[running] = follower
        return running

    def stop(self, running: asyncio.Task[Reply]) -> None:
        if (follower := self._running.pop(running, None)) is not None:
            stopping = asyncio.create_task(follower.stop(running), context=contextvars.Context())
            self._stopping.add(stopping)
            stopping.add_done_callback(self._stopping.discard)

    async def close(self) -> None:
        for running in list(self._running):
            self.stop(running)
        if self._stopping:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._stopping)


def client(
    url: str | AgentCard,
    *,
    http_client: Any = None,
    name: str | None = None,
    grace: float = 1.0,
    max_bytes: int = MAX_BYTES,
) -> AbstractAsyncContextManager[ForeignAgent]:
    """Connect to a foreign A2A agent. Each call is a `calling_out` block.

    It speaks A2A 1.0 and 0.3, over JSON-RPC or HTTP+JSON. Leaving the block cancels open calls.

    Args:
        url: The agent's URL, under which its card is, or the `AgentCard` itself.
        http_client: Your own `httpx.AsyncClient` or `httpx2.AsyncClient`, for logins, proxies and
            timeouts. It is neither changed nor closed.
        name: What errors, events and the dashboard call the agent. Its host by default.
        grace: How long a knot through a call to it stands before it is broken.
        max_bytes: The most that one call, list or card may bring back.

    Raises:
        TypeError, ValueError: An argument is wrong.
        CallDenied: On entry, if the fetched card would send `http_client`'s login to another host.
        UnknotError: On entry, what `ForeignAgent.call` raises. `started` is False.

    Example:
        async with unknot.bridges.a2a.client("https://example.com/agent") as supplier:
            print((await supplier.call("Quote 40 lamps")).text)
    """
    if not isinstance(url, str | AgentCard):
        raise TypeError(f"client takes a URL or an AgentCard, not {type(url).__name__}")
    if http_client is not None and not hasattr(http_client, "aclose"):
        raise TypeError("http_client must be an AsyncClient of httpx or httpx2")
    usual = host_of(url) if isinstance(url, str) else url.name or "a2a"
    return _connected(Party(usual if name is None else name, grace, max_bytes), url, http_client)


@asynccontextmanager
async def _connected(party: Party, url: str | AgentCard, own: Any) -> AsyncIterator[ForeignAgent]:
    async with AsyncExitStack() as stack:
        plain = own or await stack.enter_async_context(
            httpx.AsyncClient(timeout=httpx.Timeout(**HTTP_TIMEOUTS))
        )
        http = cast(Any, ObservedHttp(plain, httpx.DecodingError))
        card = url if isinstance(url, AgentCard) else await _fetch_card(party, url, http)
        if own is not None and isinstance(url, str):
            _keep_to_origin(card, url, party.name)
        if not any(each.protocol_binding in _BINDINGS for each in card.supported_interfaces):
            raise InvalidCall(f"the card of {party.name} offers neither of {', '.join(_BINDINGS)}")
        tasks = _OpenTasks()
        try:
            agent = ForeignAgent(party, card, tasks, http)
        except ValueError as error:  # such as a version of A2A that the SDK does not speak
            raise InvalidCall(f"the card of {party.name} cannot be used: {error}") from error
        try:
            yield agent
        finally:
            party.closed.set()
            await tasks.close()


async def _fetch_card(party: Party, url: str, http: Any) -> AgentCard:
    resolver = A2ACardResolver(http, url.removesuffix(AGENT_CARD_WELL_KNOWN_PATH))

    async def fetch() -> AgentCard:
        return await asyncio.wait_for(resolver.get_agent_card(), OPEN_SECONDS)

    return await _ask(party, lambda exchange: repeat(fetch, exchange, Retries(), is_first=True))


def _speaks_legacy(card: AgentCard) -> bool:
    """Whether the SDK will use A2A 0.3. It takes the card's first binding, in 1.0 if it can."""
    usable = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
    return all(
        is_legacy_version(each.protocol_version)
        for each in usable
        if each.protocol_binding == usable[0].protocol_binding
    )


def _keep_to_origin(card: AgentCard, url: str, name: str) -> None:
    """Drop the card's interfaces on other hosts, to which the user's login would be sent."""
    offered = list(card.supported_interfaces)
    near = [each for each in offered if _origin(each.url) == _origin(url)]
    if offered and not near:
        raise CallDenied(
            f"the card of {name} sends requests to {offered[0].url[:200]!r}, and your "
            "login would go there. If you trust that, give the client the AgentCard itself"
        )
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(near)


def _origin(url: str) -> tuple[str, str | None, int | None] | None:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or {"https": 443}.get(parts.scheme, 80)
    except ValueError:
        return None


async def _ask(
    party: Party, send: Callable[[Exchange], Awaitable[T]], *, only_reads: bool = True
) -> T:
    """A request that makes no task."""
    async with party.exchange(only_reads=only_reads) as exchange:
        try:
            return await send(exchange)
        except UnknotError:
            raise
        except TimeoutError:
            raise DeadlineExceeded(f"{party.name} gave no answer in {OPEN_SECONDS:g} s") from None
        except Exception as error:
            raise protocol_error(error, exchange) from error
