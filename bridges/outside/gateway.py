"""The way in for an outside caller: as a named domain, and through the border."""

import asyncio
import contextvars
import hashlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from starlette.requests import Request

from unknot import Client, Federation, Run, call_options, group, start
from unknot.actors.api.refs import addresses_behind, federation_of, handlers_behind, require_ref
from unknot.actors.api.support import domains_of, is_closing
from unknot.bridges.outside.chains import called_back
from unknot.bridges.outside.skills import Arguments, Skill, skills_of
from unknot.bridges.signatures import not_offered
from unknot.core.address import check_domain_name, check_key, check_kind, parse
from unknot.core.checks import require_count, require_plain, require_type
from unknot.core.errors import (
    ActorStopped,
    CallDenied,
    DomainUnreachable,
    InvalidCall,
)
from unknot.core.log import log
from unknot.transport.link import MAX_MESSAGE_BYTES

T = TypeVar("T")
Caller = str | Callable[[Request], str | None]
Method = Callable[..., Any]
Headers = Sequence[tuple[str, object]]

MAX_DOMAINS = 256
MAX_STREAM_ITEMS = 100_000
_BATCH_SECONDS = 0.05
_END_SECONDS = 0.005

_starting: WeakKeyDictionary[Federation, asyncio.Lock] = WeakKeyDictionary()
"""One lock for all of a federation's bridges, since two may want the same client."""


class OutsideCall(NamedTuple):
    """A call that an outside client asks for, as the domain named `caller`."""

    caller: str
    headers: Headers
    """The entries of its metadata, and its HTTP headers. A token may be in either."""
    skill: Skill
    arguments: Arguments
    delegated: Callable[[Method], Method] | None = None
    """Turns the method into a delegation, if the call is one."""
    conversation: str = ""
    """With the caller, it chooses the actor of a hosted kind."""
    baggage: Mapping[str, str] | None = None


class Gateway:
    """Makes outside callers' calls to one actor. `user` names the public function, for errors."""

    def __init__(
        self, ref: object, user: str, caller: Caller, max_domains: int, *, hosted: bool = False
    ) -> None:
        self._ref = require_ref(ref, user)
        self._caller = caller
        self._max_domains = max_domains
        self._names: set[str] = set()
        self.address = self._ref.address
        self._actors = addresses_behind(self._ref)
        require_type("hosted", hosted, bool)
        self._is_hosted = hosted
        if hosted:
            if self._actors != [self.address] or parse(self.address).key is not None:
                raise ValueError(
                    f"hosted=True takes a ref to a kind, with no key, as in "
                    f"domain.ref(Chat, 'shop/chat'), not to {self.address}"
                )
            check_kind(parse(self.address).kind)
        self.description = inspect.cleandoc(handlers_behind(self._ref).cls.__doc__ or "") or None
        require_count("max_domains", max_domains)
        if isinstance(caller, str):
            self._check_name(caller)
        else:
            require_plain("caller, unless it is a domain's name,", caller)
        self.skills = skills_of(self._ref)

    def identify(self, request: Request | None) -> str:
        """The name of the domain that a request calls as. Raises `CallDenied`."""
        if isinstance(self._caller, str):
            return self._caller
        if request is None:
            raise CallDenied("this server tells callers apart by their HTTP request: use HTTP")
        try:
            name = self._caller(request)
            if name is not None:
                self._check_name(name)
        except Exception:
            log.exception("the `caller` function for %s gave no domain", self.address)
            name = None
        if name is None:
            raise CallDenied(f"{self.address} does not know this caller: check the credentials")
        if name not in self._names and len(self._names) >= self._max_domains:
            raise CallDenied(
                f"{self.address} already serves {self._max_domains} domains, which is the limit: "
                "its owner must raise `max_domains`"
            )
        self._names.add(name)
        return name

    def skill(self, name: str) -> Skill:
        if name not in self.skills:
            raise InvalidCall(not_offered(self.address, self.skills, name))
        return self.skills[name]

    async def call(self, call: OutsideCall) -> bytes:
        """The reply, as JSON."""

        async def ask() -> bytes:
            reply = await self._begin(call)
            return call.skill.write(await reply)

        return await _start(ask, call)

    async def start(self, call: OutsideCall, run_id: str) -> Run[Any]:
        """Store the call as a run of the caller's."""

        async def store() -> Run[Any]:
            method = await self.method(call.caller, call.skill, call.conversation)
            return await start(method, id=run_id)(*call.arguments[0], **call.arguments[1])

        return await _start(store, call)

    async def method(self, caller: str, skill: Skill, conversation: str) -> Method:
        """The skill on a ref that calls as `caller`."""
        client = await _client(federation_of(self._ref), caller)
        actors = self._actors
        if self._is_hosted:
            actors = [f"{self.address}/{_key_of(caller, conversation)}"]
        refs = [client.ref(handlers_behind(self._ref).cls, each) for each in actors]
        method: Method = getattr(refs[0] if len(refs) == 1 else group(refs), skill.name)
        return method

    async def stream(self, call: OutsideCall) -> AsyncGenerator[tuple[list[bytes], bool]]:
        """Batches of items as JSON, each with whether it is known to complete the stream.

        Quick items share a batch, since A2A copies a whole task for each.
        """
        items: list[bytes] = []
        news = asyncio.Event()

        async def read() -> None:
            count = size = 0
            async with aclosing(await self._begin(call)) as source:
                async for value in source:
                    item = call.skill.write(value)
                    count, size = count + 1, size + len(item)
                    if count > MAX_STREAM_ITEMS or size > MAX_MESSAGE_BYTES:
                        raise _overflow(call.skill)
                    items.append(item)
                    news.set()

        reading = _start(read, call)
        reading.add_done_callback(lambda _: news.set())
        try:
            while items or not reading.done():
                await news.wait()
                await asyncio.wait([reading], timeout=_END_SECONDS)  # the end may be just behind
                news.clear()
                batch, items = items, []
                if batch:
                    yield batch, _has_succeeded(reading)
                    await asyncio.wait([reading], timeout=_BATCH_SECONDS)
            reading.result()
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()  # the caller has gone, and has no use for it

    async def _begin(self, call: OutsideCall) -> Any:
        """What the ref's method gives: a reply to await, or a stream."""
        method = await self.method(call.caller, call.skill, call.conversation)
        method = method if call.delegated is None else call.delegated(method)
        return method(*call.arguments[0], **call.arguments[1])

    def _check_name(self, name: str) -> None:
        check_domain_name(name)
        if any(parse(each).domain == name for each in self._actors):
            raise ValueError(
                f"outside callers cannot enter as {name!r}, since the actor's own domain skips "
                "the border's checks: give `caller` another name"
            )


def _key_of(caller: str, conversation: str) -> str:
    """No two pairs share a key, since a domain's name holds neither separator. Keys are stored."""
    try:
        check_key(key := f"{caller}/{conversation}")
    except ValueError:
        return f"{caller}#{hashlib.sha256(conversation.encode()).hexdigest()}"
    return key


def _start(work: Callable[[], Awaitable[T]], call: OutsideCall) -> asyncio.Task[T]:
    return start_apart(work, call.headers, call.baggage)


def start_apart(
    work: Callable[[], Awaitable[T]], headers: Headers, baggage: Mapping[str, str] | None = None
) -> asyncio.Task[T]:
    """A task for one call. Its context is empty, since the server's may be that of a turn."""

    async def run() -> T:
        with called_back(headers), call_options(baggage=baggage):
            return await work()

    return asyncio.create_task(run(), context=contextvars.Context())


async def _client(federation: Federation, name: str) -> Client:
    """The federation's domain or client of that name, or else a new client.

    A domain would take the name for this process alone, and a server may have many workers.
    """
    if (found := _find(federation, name)) is not None:
        return found
    async with _starting.setdefault(federation, asyncio.Lock()):
        try:
            return _find(federation, name) or await federation.client(name)
        except (ValueError, RuntimeError) as error:
            if is_closing(federation):
                raise ActorStopped("this server takes no more calls: it has shut down") from None
            # The cause may name hosts and credentials, which are not the caller's business.
            log.error("outside callers cannot enter as domain %s: %s", name, error)
            problem = f"domain {name} could not be started: try again, or tell the owner"
            raise DomainUnreachable(problem) from None


def _find(federation: Federation, name: str) -> Client | None:
    running = domains_of(federation)
    return running.get(name) or next((each for each in running.values() if each.name == name), None)


def _has_succeeded(task: asyncio.Task[None]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _overflow(skill: Skill) -> InvalidCall:
    return InvalidCall(
        f"{skill.label} was stopped, since a stream to an outside caller may hold "
        f"{MAX_STREAM_ITEMS:,} items and 16 MiB: ask for less",
        started=True,
    )
