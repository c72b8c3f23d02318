"""Runs, as users write and hold them."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, aclosing
from functools import lru_cache, partial
from typing import Any, Final, Generic, ParamSpec, TypeVar, overload

from msgspec import Struct

from unknot.actors.api.context import require_amount
from unknot.actors.border import values
from unknot.actors.border.receipts import fingerprint_of
from unknot.actors.border.refs import DomainRefs
from unknot.actors.durable.runs.player import Scope
from unknot.actors.durable.runs.questions import QUESTIONS
from unknot.actors.durable.runs.questions import RunStatus as RunStatus
from unknot.actors.durable.runs.records import digest_arguments
from unknot.actors.durable.runs.run import DEFAULT_KEEP
from unknot.actors.kernel.chain import changed_options, current_options
from unknot.actors.kernel.handlers import KEEP, READER, mark_handler
from unknot.actors.kernel.persisting import Persistence, new_id
from unknot.actors.refs import (
    find_method,
    method_of,
    one_actor,
    send_and_wait,
    target_of,
    untyped_handler,
)
from unknot.actors.waits.streams import open_stream
from unknot.core.checks import is_async, require_count, require_positive
from unknot.core.errors import InvalidCall, UnknotError
from unknot.core.keys import CallKey, check_key_text
from unknot.values import Codec, Unfit, hint_in_method

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
P = ParamSpec("P")
T = TypeVar("T")

_ANY: Final = Codec(Any)
_REFS: Final = DomainRefs()


@overload
def resumable(handler: F, /) -> F: ...
@overload
def resumable(*, keep: float = DEFAULT_KEEP) -> Callable[[F], F]: ...
def resumable(handler: Any = None, /, *, keep: float = DEFAULT_KEEP) -> Any:
    """Mark a durable actor's handler as one whose turns are runs.

        @resumable
        async def research(self, topic: str) -> str:
            queries = await step("plan", plan, topic)
            ...

    A run's call is stored before it starts. After a crash, a deploy or a passivation it starts
    again from the top, on the same state, and each `step` that had ended gives its outcome.

    Args:
        keep: For how many seconds an ended run's outcome, steps and feed are kept.

    Raises:
        TypeError: `handler` is not an `async def` function that replies once.
    """
    require_positive("keep", keep)
    if handler is None:
        return partial(resumable, keep=keep)
    mark_handler(handler, "resumable", KEEP, keep)
    streams = inspect.isasyncgenfunction(inspect.unwrap(handler, stop=is_async))
    if streams or hasattr(handler, READER):
        raise TypeError(
            f"{handler.__name__} is a stream or a reader, and cannot be @resumable: write "
            "`await emit(item)` in a handler that returns, and read with `Run(...).follow()`"
        )
    return handler


# Inside a run.


async def step(name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Await `fn(*args, **kwargs)`, and store its result or exception before returning it.

        page = await step(f"search {query}", search, query)

    A replay gives that outcome, and does not call `fn`. The result is rebuilt by `fn`'s return
    annotation, the first time too. A step that is in flight at a crash runs again, with the same
    `current_call().key`. A durable actor that it calls commits that call exactly once.

    Args:
        name: Steps are matched by it, and by how many of that name came before in the same step or
            handler. Two that are open at once need different names.
        fn: An `async def` function, or a ref's method. It may read the state, but not change it.

    Raises:
        RunCancelled: The run has been cancelled.
        InvalidCall: The name is open already, or the result cannot be stored.
        TypeError: `fn` is not an `async def` function, or its annotation cannot be checked.
        RuntimeError: No run is going on here.
    """
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError("step takes the function and its arguments: write step(name, fn, *args)")
    scope = _scope("step")
    _check_name(name)
    codec = _result_codec(fn)
    given, named = (fn.args, fn.keywords) if isinstance(fn, partial) else ((), {})
    digest = digest_arguments((*given, *args), named | kwargs, _REFS)
    result: T = await scope.player.step(scope, name, digest, partial(fn, *args, **kwargs), codec)
    return result


async def emit(item: object) -> None:
    """Add an item to the run's feed, which `Run.follow` reads. It also works inside a step.

    Items are written in batches. Outside a step, a replay does not emit an equal item again. If a
    step runs again, what it had emitted is taken back.

    Raises:
        InvalidCall: The item cannot cross a border, or the feed is full.
        RuntimeError: No run is going on here.
    """
    scope = _scope("emit")
    await scope.player.emit(scope, item)


async def receive(name: str, cls: type[T], timeout: float | None = None) -> T | None:
    """Wait for the next `Run.signal` of this name. One that came early has been kept.

    Args:
        cls: The annotation of the signal's value.
        timeout: After this many seconds, which a restart does not lengthen, it returns None.

    Raises:
        RunCancelled: The run has been cancelled.
        InvalidCall: A signal that came early does not fit `cls`.
        RuntimeError: No run is going on here.
    """
    scope = _scope("receive")
    _check_name(name)
    if timeout is not None:
        require_positive("timeout", timeout, or_zero=True)
    value: T | None = await scope.player.wait(scope, name, timeout, _codec_for(cls))
    return value


async def sleep(seconds: float) -> None:
    """Pause the run for a time that a restart does not lengthen.

    Raises:
        RunCancelled: The run has been cancelled.
        RuntimeError: No run is going on here.
    """
    scope = _scope("sleep")
    require_positive("seconds", seconds, or_zero=True)
    await scope.player.wait(scope, None, float(seconds), _ANY)


def in_run() -> bool:
    """For a bridge that makes steps inside a run, and changes nothing outside one."""
    return _current_scope() is not None


def branch(name: str) -> AbstractContextManager[None]:
    """For a bridge: a block whose steps are counted apart from all others."""
    return _scope("branch").child(name, "branch").entered()


# Outside a run.


class Retracted(Struct, frozen=True):
    """In a feed, says that the items at these offsets are void, since their step runs again."""

    offsets: tuple[int, ...]


class Run(Generic[T]):
    """A handle on a run, from any process. Making one does no I/O.

        run = Run(researcher.research, "job-17")

    Ids belong to the calling domain, so no other can see or touch the run. Each method raises
    `RunNotFound` if there is no such run, and goes on through a deploy or a failover.

    Args:
        method: The `@resumable` handler of a ref, not yet called.
        id: What was given to `start`, or the `id` of the `Run` that it returned.
    """

    def __init__(self, method: Callable[..., Awaitable[T]], id: str, /) -> None:
        found = method_of(method, "Run")
        check_key_text("id", id)
        self.id = id
        self._ref, self._handler = one_actor(found.ref, "Run"), found.handler
        self._router = self._ref.__unknot_router__
        self._which = (self._handler.name, id)

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of {self._ref.address}.{self._handler.name}>"

    async def result(self) -> T:
        """Wait until the run has ended, and return its result or raise its exception.

        A caller that stops waiting does not cancel it.

        Raises:
            RunCancelled: It was cancelled.
            RunPaused: It is paused, or waits behind a run that is.
        """
        scope = _current_scope()
        data = await (self._result() if scope is None else scope.stand_by(self._result()))
        try:
            result: T = _codec_for(values.annotation_of(self._handler, "return")).decode(
                data, DomainRefs(self._router), _ignore
            )
        except Unfit as error:
            raise InvalidCall(
                f"the result of {self!r} was refused: {error}", started=True
            ) from None
        return result

    async def status(self) -> RunStatus:
        """Its `state`, and its steps' names and times."""
        status: RunStatus = await self._ask("status")
        return status

    async def follow(self, after: int = 0) -> AsyncIterator[tuple[int, Any]]:
        """Each stored item of its feed past the offset `after`, with its offset, until it ends.

        An item is read as under `Any`, so a record comes as a dict. It is a `Retracted` if a step
        runs again whose items this follower may have seen.
        """
        require_count("after", after, least=0)
        tries, refs = Persistence(self._router, waits=True), DomainRefs(self._router)
        while True:
            try:
                async with self._open("follow", tries, after) as items:
                    async for after, data, taken_back in items:
                        tries.succeeded()
                        if data is None:
                            yield after, Retracted(tuple(taken_back))
                        else:
                            yield after, _ANY.decode(data, refs, _ignore)
                return
            except UnknotError as error:
                await tries.wait_or_raise(error)

    async def signal(self, name: str, value: object = None, *, key: str | None = None) -> None:
        """Store a value for the run's `receive` of this name.

        Args:
            key: 1 to 256 printable characters. A later signal with the same key is dropped.

        Raises:
            InvalidCall: The run has ended, or the value does not fit what it is waiting for.
        """
        _check_name(name)
        if key is not None:
            check_key_text("key", key)
        try:
            data = values.encode(value)
        except ValueError as error:
            raise InvalidCall(f"the signal {name!r} was not sent: {error}") from None
        own = self._request_id()  # it also refuses a run's signal outside any step
        await self._ask("signal", own if key is None else f"key {key}", name, data)

    async def cancel(self) -> None:
        """Have the run's open steps, or its next wait, raise `RunCancelled`.

        This returns once the request is stored. It does nothing to a run that has ended.
        """
        await self._ask("cancel", self._request_id())

    def _request_id(self) -> str:
        """A step that runs again makes the same request again."""
        if (scope := _current_scope()) is None:
            return new_id(self._router)
        return scope.key_for(self._ref.address, "signal").text

    async def _ask(self, question: str, *args: object) -> Any:
        handler = QUESTIONS[f"__run_{question}__"]
        send = partial(send_and_wait, self._router, self._ref.address, handler, self._which + args)
        return await Persistence(self._router, waits=True).call(send, None)

    async def _result(self) -> bytes:
        tries = Persistence(self._router, waits=True)
        while True:
            try:
                async with self._open("result", tries) as items:
                    return [each async for each in items][0]  # type: ignore[no-any-return]  # noqa: RUF015
            except UnknotError as error:
                await tries.wait_or_raise(error)

    def _open(self, question: str, tries: Persistence, *args: object) -> Any:
        handler, address = QUESTIONS[f"__run_{question}__"], self._ref.address
        with changed_options(**tries.options()):
            return aclosing(open_stream(self._router, address, handler, (*self._which, *args), {}))


def start(
    method: Callable[P, Awaitable[T]], /, id: str | None = None, budget: float | None = None
) -> Callable[P, Coroutine[Any, Any, Run[T]]]:
    """A function like `method`, which stores the call as a run and returns its `Run` at once.

        run = await start(researcher.research, id="job-17")("knots")

    The run is a new chain, with the caller's baggage and hops, and it will finish.

    Args:
        method: A `@resumable` handler of a ref, not yet called.
        id: 1 to 256 printable characters. A repeat of it gives the same run. By default each call
            is a new run.
        budget: What the run may `spend` in all. A restart does not refill it.

    Raises:
        TypeError, ValueError: An argument is malformed.
        InvalidCall: From the function, if the handler is not resumable, or the id has been used
            with other arguments.
    """
    ref, handler = target_of(method, "start")
    one_actor(ref, "start")
    if id is not None:
        check_key_text("id", id)
    if budget is not None:
        require_amount("budget", budget)
    # Untyped, since the reply to a start is None whatever the handler returns.
    router, starter = ref.__unknot_router__, untyped_handler(handler.name)

    async def call(*args: P.args, **kwargs: P.kwargs) -> Run[T]:
        scope = _current_scope()
        own = new_id(router) if scope is None else scope.key_for(ref.address, handler.name).text
        fingerprint = b"" if id is None else fingerprint_of(ref.address, handler, args, kwargs)
        key = CallKey("run", id or own, fingerprint, budget=budget)
        send = partial(send_and_wait, router, ref.address, starter, args, kwargs)
        await Persistence(router).call(send, key)
        return Run(method, key.text)

    return call


def _current_scope() -> Scope | None:
    options = current_options.get()
    return options.scope if options is not None and isinstance(options.scope, Scope) else None


def _scope(user: str) -> Scope:
    if (scope := _current_scope()) is None:
        raise RuntimeError(
            f"{user} works only inside a run: mark the handler of a DurableActor with @resumable, "
            "and call it through a ref or with `start`"
        )
    return scope


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(
            f'a step or signal needs a name first, as in step("plan", plan), not {name!r:.80}'
        )


def _result_codec(fn: Any) -> Codec:
    while isinstance(fn, partial):
        fn = fn.func
    try:
        if (method := find_method(fn)) is not None:
            return _codec_for(values.annotation_of(method.handler, "return"))
    except InvalidCall:  # a private method of the actor itself
        pass
    function = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__, stop=is_async)
    if not inspect.iscoroutinefunction(function):
        raise TypeError(
            f"step takes an `async def` function, not {fn!r}: make it async, or write "
            "step(name, asyncio.to_thread, fn, *args)"
        )
    try:
        if not isinstance(written := function.__annotations__.get("return", Any), str):
            try:
                return _codec_for(written)
            except Exception:  # a part of it may be quoted, as in list["Page"]
                pass
        owner: Any = type(getattr(fn, "__self__", None))
        return _codec_for(_resolved(owner, getattr(function, "__func__", function)))
    except Exception as error:
        raise TypeError(
            f"the return annotation of {function.__qualname__} cannot be checked, so its result "
            f"could not be stored: {error}"
        ) from None


@lru_cache(maxsize=1024)
def _resolved(owner: type, function: Any) -> Any:
    written = function.__annotations__["return"]
    return hint_in_method(owner, function.__name__, written, function.__globals__)


def _codec_for(annotation: Any) -> Codec:
    try:
        return _kept_codec(annotation)
    except TypeError:  # it cannot be hashed
        return Codec(annotation)


@lru_cache(maxsize=1024, typed=True)
def _kept_codec(annotation: Any) -> Codec:
    (codec := Codec(annotation)).verify(_REFS)
    return codec


def _ignore(trimmed: object) -> None:
    """A handle belongs to no domain's log."""
