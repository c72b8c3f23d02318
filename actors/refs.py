"""Refs: an address, and one stub for each handler of the class that types it.

A ref holds no actor, so it stays valid through a restart or a respawn. Every public name on a ref
belongs to a handler, which is why its own fields have dunder names.
"""

import inspect
from asyncio import Future
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import lru_cache, partial
from types import MethodType
from typing import Any, ClassVar, TypeVar, cast

from msgspec import Struct

from unknot.actors.kernel.chain import current_options
from unknot.actors.kernel.handlers import Handler, Handlers, handlers_of
from unknot.actors.kernel.instance import Instance
from unknot.actors.kernel.persisting import call_with_key
from unknot.actors.kernel.wait import Sender, current_activity
from unknot.actors.waits.streams import open_stream
from unknot.core.address import MAX_ACTOR_NAME, check_address
from unknot.core.errors import InvalidCall
from unknot.core.keys import CallKey
from unknot.core.terms import Counter, Terms
from unknot.transport.workload import CallKind

R = TypeVar("R", bound="Ref")


class _NoSuchHandler(InvalidCall, AttributeError):
    """A ref lacks the name. It is an `AttributeError` too, so that `hasattr` works on a ref."""


class Ref:
    """The way to call one actor. Each actor class gets a subclass, with a stub for each handler."""

    __slots__ = ("__unknot_router__", "address")
    __unknot_handlers__: ClassVar[Handlers]
    __unknot_tell__: Any = None
    """A group's own way to send a tell."""

    def __init__(self, address: str, router: Sender) -> None:
        self.address = address
        self.__unknot_router__ = router
        """The router of the domain that it calls as, when it is used outside any turn."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A ref is typed as its actor's class, and msgspec checks that with `isinstance`."""
        return self.__unknot_handlers__.cls

    def __getattr__(self, name: str) -> Any:
        raise _NoSuchHandler(self.__unknot_handlers__.explain_missing(self.address, name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and other.address == self.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __copy__(self) -> "Ref":
        return self

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __repr__(self) -> str:
        return f"<ref to {self.__unknot_handlers__.cls.__name__} at {self.address}>"


class _Unknown:
    async def call(self, *args: Any, **kwargs: Any) -> Any: ...


class UntypedRef(Ref):
    """A ref that crossed a border with no annotation to say its class. It tries any name."""

    __slots__ = ("__unknot_streams__",)
    __unknot_handlers__ = handlers_of(_Unknown)

    def __init__(self, address: str, router: Sender, streams: list[str]) -> None:
        super().__init__(address, router)
        self.__unknot_streams__ = streams

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not name.isidentifier() or len(name) > MAX_ACTOR_NAME:
            raise _NoSuchHandler(f"{self.address} has no handler {name[:80]!r}: check the name")
        return MethodType(_untyped_stub(name, name in self.__unknot_streams__), self)


class GroupRef(Ref):
    """Stands for several actors, so its `address` is only a label. `group` makes one."""

    __slots__ = ("__unknot_members__",)

    def __init__(self, members: dict[str, Ref]) -> None:
        named = ", ".join([*members][:3]) + (", ..." if len(members) > 3 else "")
        super().__init__(f"group({named})", next(iter(members.values())).__unknot_router__)
        self.__unknot_members__ = members

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupRef) and other.__unknot_members__ == self.__unknot_members__

    def __hash__(self) -> int:
        return hash(frozenset(self.__unknot_members__))


def one_actor(ref: Ref, user: str) -> Ref:
    if isinstance(ref, GroupRef):
        raise TypeError(f"{user} is for one actor, not {ref.address}: use one of its members")
    return ref


def untyped_handler(name: str, *, streams: bool = False) -> Handler:
    return Handler(_Unknown, name, _Unknown.call, bound=True, streams=streams)


@lru_cache(maxsize=1024)
def _untyped_stub(name: str, streams: bool) -> Callable[..., Any]:
    handler = untyped_handler(name, streams=streams)
    return _named(_stub(handler), handler)


def _stub(handler: Handler) -> Callable[..., Any]:
    is_resumable = handler.keep is not None

    async def call(self: Ref, /, *args: Any, **kwargs: Any) -> Any:
        options = current_options.get()
        needs_key = is_resumable or (options and options.scope)
        if needs_key and not (options and options.is_persistent):
            send = partial(call, self, *args, **kwargs)
            return await call_with_key(self.__unknot_router__, self.address, handler, send)
        reply: Future[Any] = Future()  # a third cheaper than `create_future`
        wait = self.__unknot_router__.send(self.address, handler, "ask", args, kwargs, reply)
        try:
            return await reply
        finally:
            wait.leave()

    def stream(self: Ref, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return open_stream(self.__unknot_router__, self.address, handler, args, kwargs)

    return stream if handler.streams else call


def _named(stub: Any, handler: Handler) -> Callable[..., Any]:
    stub.__name__ = handler.name
    stub.__qualname__ = f"{handler.cls.__name__}.{handler.name}"
    stub.__doc__ = handler.function.__doc__
    stub.handler = handler
    return stub  # type: ignore[no-any-return]


def class_with_stubs(
    cls: type, base: type[R], suffix: str, stub_for: Callable[[Handler], Any]
) -> type[R]:
    """A subclass of `base` with a stub for each handler of `cls`."""
    handlers = handlers_of(cls)
    stubs = {name: _named(stub_for(handler), handler) for name, handler in handlers.all().items()}
    own = {"__slots__": (), "__unknot_handlers__": handlers}
    return type(cls.__name__ + suffix, (base,), own | stubs)


ref_class: Callable[[type], type[Ref]] = lru_cache(maxsize=4096)(
    partial(class_with_stubs, base=Ref, suffix="Ref", stub_for=_stub)
)


def make_ref(cls: object, address: str, router: Sender) -> Ref:
    cls = getattr(cls, "__origin__", cls)  # a generic class, given with its parameters
    if not isinstance(cls, type):
        raise TypeError(f"ref(cls, address) takes an actor class or a Protocol first, not {cls!r}")
    check_address(address)
    return ref_class(cls)(address, router)


async def send_and_wait(
    router: Sender,
    address: str,
    handler: Handler,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    kind: CallKind = "ask",
) -> Any:
    """One call of the runtime's own. A stub does the same in place, which saves a coroutine."""
    reply = router.home.loop.create_future()
    wait = router.send(address, handler, kind, args, kwargs or {}, reply)
    try:
        return await reply
    finally:
        wait.leave()


def stream_names(ref: Ref) -> list[str]:
    if isinstance(ref, UntypedRef):
        return ref.__unknot_streams__
    return list(ref.__unknot_handlers__.streams)


def as_ref(target: object) -> Ref | None:
    """A ref as it is; for an actor itself, a ref to it."""
    if isinstance(target, Ref):
        return target
    if isinstance(target, Instance) and (mailbox := getattr(target, "__unknot__", None)):
        return ref_class(type(target))(mailbox.address, mailbox.site.router)
    return None


def as_caller(ref: Ref) -> Ref:
    """A ref that calls as the running turn's domain, also from outside the turn."""
    activity = current_activity.get()
    site = activity.site if activity is not None else None
    return UntypedRef(ref.address, site.router if site else ref.__unknot_router__, [])


def require_ref(target: object, user: str) -> Ref:
    if (ref := as_ref(target)) is None:
        raise TypeError(f"{user} takes a ref from spawn() or ref(), not {target!r}")
    return ref


class Method(Struct, frozen=True):
    """A ref's method, with what `once`, `retrying` and `delegate` have added to its calls."""

    ref: Ref
    handler: Handler
    key: CallKey | None = None
    terms: Terms | None = None
    accept: Callable[[Counter], bool] | None = None
    retry: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]] | None = None
    """Runs one call's attempts, given a function that makes one."""

    @property
    def label(self) -> str:
        return f"{self.ref.address}.{self.handler.name}"


def find_method(function: object) -> Method | None:
    """Take apart `ref.method`, or what `once`, `retrying` or `delegate` has made of it."""
    # `functools.wraps` copies the attribute to a user's own wrapper, which must not be skipped.
    owner, method = getattr(function, "__dict__", {}).get("__unknot_method__", (None, None))
    if owner == id(function):
        return cast(Method, method)
    if (ref := as_ref(getattr(function, "__self__", None))) is None:
        return None
    return Method(ref, getattr(ref, cast(Any, function).__name__).handler)


def method_of(function: object, user: str, *, or_stream: bool = False) -> Method:
    """As `find_method`, but it raises for anything else. `user` is named in the error."""
    if (method := find_method(function)) is None:
        if inspect.iscoroutine(function):
            function.close()
        raise TypeError(
            f"{user} takes a ref's method, not yet called, as in {user}(ref.method, ...); "
            f"it was given {function!r}"
        )
    if method.handler.streams and not or_stream:
        raise InvalidCall(f"{method.label} is a stream: read it with `async for`")
    return method


def target_of(function: object, user: str) -> tuple[Ref, Handler]:
    """Take apart a plain `ref.method` that replies once, for a `user` that sends its own call."""
    method = method_of(function, user)
    if method.key or method.terms or method.retry:
        raise TypeError(
            f"{user} takes a ref's method as it is, not one from once, retrying or delegate: "
            f"give it {method.label} itself"
        )
    return method.ref, method.handler
