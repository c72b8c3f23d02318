"""The way in for an outside caller: as a named domain, on a fresh chain, through the border."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from starlette.requests import Request

from unknot.actors.api.domain import Domain
from unknot.actors.api.federation import Federation
from unknot.actors.api.support import (
    domains_of,
    federation_of,
    handlers_behind,
    is_closing,
    log,
    require_plain,
    require_ref,
    text_of,
)
from unknot.bridges.advice import advice
from unknot.bridges.outside.skills import Arguments, Skill, skills_of
from unknot.transport.address import check_domain_name, domain_of
from unknot.transport.checks import require_count
from unknot.transport.errors import (
    ActorStopped,
    CallDenied,
    DomainUnreachable,
    InvalidCall,
    UnknotError,
)
from unknot.transport.link import MAX_MESSAGE_BYTES

T = TypeVar("T")
Caller = str | Callable[[Request], str | None]
Method = Callable[..., Awaitable[Any]]

MAX_DOMAINS = 256
MAX_STREAM_ITEMS = 100_000
_BATCH_SECONDS = 0.05
_END_SECONDS = 0.005

_starting: WeakKeyDictionary[Federation, asyncio.Lock] = WeakKeyDictionary()
"""One lock for all of a federation's bridges, since two may want the same domain."""


class Gateway:
    """Makes outside callers' calls to one actor. `user` names the public function, for errors."""

    def __init__(self, ref: object, user: str, caller: Caller, max_domains: int) -> None:
        self._ref = require_ref(ref, user)
        self._caller = caller
        self._max_domains = max_domains
        self._names: set[str] = set()
        self.address = self._ref.address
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
            known = ", ".join(self.skills)
            raise InvalidCall(f"{self.address} does not offer {name[:80]!r}; it offers: {known}")
        return self.skills[name]

    async def call(
        self,
        caller: str,
        skill: Skill,
        arguments: Arguments,
        delegated: Callable[[Method], Method] | None = None,
    ) -> bytes:
        """The reply, as JSON."""

        async def ask() -> bytes:
            method = await self._method(caller, skill)
            method = method if delegated is None else delegated(method)
            return skill.write(await method(*arguments[0], **arguments[1]))

        return await _afresh(ask())

    async def stream(
        self, caller: str, skill: Skill, arguments: Arguments
    ) -> AsyncGenerator[tuple[list[bytes], bool]]:
        """Batches of items as JSON, each with whether it is known to complete the stream.

        Quick items share a batch, since A2A copies a whole task for each.
        """
        items: list[bytes] = []
        news = asyncio.Event()

        async def read() -> None:
            method = await self._method(caller, skill)
            count = size = 0
            async with aclosing(method(*arguments[0], **arguments[1])) as source:
                async for value in source:
                    item = skill.write(value)
                    count, size = count + 1, size + len(item)
                    if count > MAX_STREAM_ITEMS or size > MAX_MESSAGE_BYTES:
                        raise _overflow(skill)
                    items.append(item)
                    news.set()

        reading = _afresh(read())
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

    async def _method(self, caller: str, skill: Skill) -> Any:
        domain = await _domain(federation_of(self._ref), caller)
        return getattr(domain.ref(handlers_behind(self._ref).cls, self.address), skill.name)

    def _check_name(self, name: str) -> None:
        check_domain_name(name)
        if name == domain_of(self.address):
            raise ValueError(
                f"outside callers cannot enter as {name!r}, since the actor's own domain skips "
                "the border's checks: give `caller` another name"
            )


def _afresh(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A server's tasks inherit from whoever started it, which may be a turn or have options."""
    return asyncio.create_task(work, context=contextvars.Context())


async def _domain(federation: Federation, name: str) -> Domain:
    if name not in domains_of(federation):
        async with _starting.setdefault(federation, asyncio.Lock()):
            try:
                if name not in domains_of(federation):
                    await federation.domain(name, allow=())
            except (ValueError, RuntimeError) as error:
                if is_closing(federation):
                    raise ActorStopped(
                        "this server takes no more calls: it has shut down"
                    ) from None
                # The cause may name hosts and credentials, which are not the caller's business.
                log.error("outside callers cannot enter as domain %s: %s", name, error)
                problem = f"domain {name} could not be started: try again, or tell the owner"
                raise DomainUnreachable(problem) from None
    return domains_of(federation)[name]


def _has_succeeded(task: asyncio.Task[None]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _overflow(skill: Skill) -> InvalidCall:
    return InvalidCall(
        f"{skill.label} was stopped, since a stream to an outside caller may hold "
        f"{MAX_STREAM_ITEMS:,} items and 16 MiB: ask for less",
        started=True,
    )


def explain(error: BaseException) -> str:
    """What the caller is told: as at a border, a name and a message, and never a traceback."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(explain, error.exceptions))
    if isinstance(error, DomainUnreachable):  # its cause can name a server's address
        error = DomainUnreachable("a domain cannot be reached: try later", started=error.started)
    if isinstance(error, UnknotError):
        return advice(error)
    return f"{type(error).__name__}: {text_of(error)}"
