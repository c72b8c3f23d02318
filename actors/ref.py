"""Refs, and the ways to use one: call, tell, stream and stop."""

import inspect
import weakref
from asyncio import Future
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import lru_cache
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec

from unknot.actors.call import DONE, Call, current_turn, turn_or_errand
from unknot.actors.chain import TRAIL_LENGTH, UNBORN, current_options
from unknot.actors.handlers import Handler, Handlers, handlers_of
from unknot.actors.sending import send
from unknot.actors.streams import Inlet
from unknot.transport.address import MAX_ACTOR_NAME, domain_of
from unknot.transport.errors import ActorStopped, InvalidCall

if TYPE_CHECKING:
    from unknot.actors.core import Core

P = ParamSpec("P")


class _NoSuchHandler(InvalidCall, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on a ref."""


class Ref:
    """An address, and the domain that calls it from outside a turn.

    Each actor class gets a subclass with one stub per handler.
    """

    __slots__ = ("_home", "address")
    _handlers: ClassVar[Handlers]

    def __init__(self, address: str, home: "Core") -> None:
        self.address = address
        self._home = home

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A ref is typed as its actor's class, and msgspec checks that with `isinstance`."""
        return self._handlers.cls

    def __getattr__(self, name: str) -> Any:
        raise _NoSuchHandler(self._handlers.explain_missing(self.address, name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and other.address == self.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __copy__(self) -> "Ref":
        return self

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __repr__(self) -> str:
        return f"<ref to {self._handlers.cls.__name__} at {self.address}>"

    def _stream_names(self) -> list[str]:
        return list(self._handlers.streams)


class _Unknown:
    async def call(self, *args: Any, **kwargs: Any) -> Any: ...


class UntypedRef(Ref):
    """A ref that crossed a border with no annotation to say its class. It tries any name."""

    __slots__ = ("_streams",)
    _handlers = handlers_of(_Unknown)

    def __init__(self, address: str, home: "Core", streams: list[str]) -> None:
        super().__init__(address, home)
        self._streams = streams

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.isidentifier() or len(name) > MAX_ACTOR_NAME:
            raise _NoSuchHandler(f"{self.address} has no handler {name[:80]!r}: check the name")
        return MethodType(_untyped_stub(name, name in self._streams), self)

    def _stream_names(self) -> list[str]:
        return self._streams


@lru_cache(maxsize=1024)
def _untyped_stub(name: str, streams: bool) -> Callable[..., Any]:
    return _stub(Handler(_Unknown, name, _Unknown.call, bound=True, streams=streams))


def _stub(handler: Handler) -> Callable[..., Any]:
    async def call(self: Ref, /, *args: Any, **kwargs: Any) -> Any:
        reply: Future[Any] = Future()  # a third cheaper than `create_future`
        wait = send(self, handler, "ask", args, kwargs, reply)
        try:
            return await reply
        finally:
            if wait.state != DONE:
                wait.cancel()
            if wait.owner is not None:
                wait.delist()

    def stream(self: Ref, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        inlet = Inlet()
        items = read(self, inlet, args, kwargs)
        inlet.iterator = weakref.ref(items)
        return items

    async def read(
        self: Ref, inlet: Inlet, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AsyncIterator[Any]:
        turn_or_errand()
        wait = inlet.source = send(self, handler, "stream", args, kwargs, inlet)
        try:
            while await inlet.has_more():
                yield inlet.take()
        finally:
            wait.cancel()
            wait.delist()

    stub: Any = stream if handler.streams else call
    stub.__name__ = handler.name
    stub.__qualname__ = f"{handler.cls.__name__}.{handler.name}"
    stub.__doc__ = handler.function.__doc__
    stub.handler = handler
    return stub  # type: ignore[no-any-return]


def _build_ref_class(cls: type) -> type[Ref]:
    handlers = handlers_of(cls)
    members = {name: _stub(handler) for name, handler in handlers.all().items()}
    return type(f"{cls.__name__}Ref", (Ref,), {"__slots__": (), "_handlers": handlers, **members})


ref_class: Callable[[type], type[Ref]] = lru_cache(maxsize=4096)(_build_ref_class)


def make_ref(cls: object, address: str, home: "Core") -> Ref:
    cls = getattr(cls, "__origin__", cls)  # a generic class, given with its parameters
    if not isinstance(cls, type):
        raise TypeError(f"ref(cls, address) takes an actor class or a Protocol first, not {cls!r}")
    domain_of(address)
    return ref_class(cls)(address, home)


def as_ref(target: object) -> Ref | None:
    """A ref as it is; for an actor itself, a ref to it."""
    if isinstance(target, Ref):
        return target
    if not isinstance(target, type) and (cell := getattr(target, "_unknot_cell", None)) is not None:
        return ref_class(type(target))(cell.address, cell.domain)
    return None


def require_ref(target: object, user: str) -> Ref:
    if (ref := as_ref(target)) is None:
        raise TypeError(f"{user} takes a ref from spawn() or ref(), not {target!r}")
    return ref


def target_of(method: Any, user: str) -> tuple[Ref, Handler]:
    """Take `ref.method` apart. It must be a handler that replies once."""
    ref = as_ref(getattr(method, "__self__", None))
    if ref is None:
        if inspect.iscoroutine(method):
            method.close()
        raise TypeError(
            f"{user} takes a ref's method, not yet called, as in {user}(ref.method, ...); "
            f"it was given {method!r}"
        )
    handler: Handler = getattr(ref, method.__name__).handler
    if handler.streams:
        raise InvalidCall(f"{ref.address}.{handler.name} is a stream: read it with `async for`")
    return ref, handler


async def tell(method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Send a one-way message. Returns once the mailbox has taken it."""
    try:  # `target_of` takes a quarter of a tell's time, and is needed only to explain a mistake
        ref, handler = method.__self__, method.handler  # type: ignore[attr-defined]
    except AttributeError:
        ref, handler = target_of(method, "tell")
    domain = ref._home
    cell = domain.cells.get(ref.address)
    # In the middle of a busy mailbox, a tell that needs no check is left as a note.
    if (
        cell is not None
        and cell.queue
        and cell.ordinary
        and cell.queued < cell.plan.mailbox
        and handler.table is cell.handlers.calls
        and not kwargs
        and len(args) in handler.arities
        and current_options.get() is None
        and domain.hub.plain
    ):
        turn = current_turn.get()
        if turn is None:
            cell.queue.append((handler.name, args, UNBORN, 1))
            cell.queued += 1
            return
        if (
            turn.domain is domain
            and (chain := turn.chain) is not None
            and chain.deadline is None
            and turn.hops + TRAIL_LENGTH < chain.max_hops
        ):
            cell.queue.append((handler.name, args, chain, turn.hops + 1))
            cell.queued += 1
            return
    wait = send(ref, handler, "tell", args, kwargs, None)
    if (room := wait.reply) is None:
        return
    try:
        await room  # type: ignore[misc]
    finally:
        if wait.reply is not None:
            wait.cancel()
        wait.delist()


_STOP = Handler(_Unknown, "stop", _Unknown.call, bound=True, streams=False)


async def stop(ref: object) -> None:
    """Refuse new calls, finish those taken, and run `on_stop`. On oneself it does not wait."""
    target = require_ref(ref, "stop")
    turn = current_turn.get()
    if turn is not None and turn.address == target.address and turn.domain is not None:
        cell = turn.cell if isinstance(turn, Call) else turn.domain.cells.get(turn.address)
        if cell is not None:
            cell.life().stop()
        return
    stopped = target._home.create_future()
    try:
        wait = send(target, _STOP, "stop", (), {}, stopped)
    except ActorStopped:
        return
    try:
        await stopped
    except ActorStopped:
        return
    finally:
        wait.cancel()
        wait.delist()
