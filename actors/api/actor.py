"""The base class of users' actors."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, cast

from unknot.actors.api.domain import Domain, domain_at
from unknot.actors.domain.lifecycle import Lifecycle
from unknot.actors.durable.transaction import refuse_in_step
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import READER, mark_handler
from unknot.actors.kernel.instance import Instance, mailbox_of
from unknot.actors.kernel.wait import current_activity
from unknot.actors.refs import make_ref, target_of
from unknot.core.checks import require_async, require_positive

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")


def reader(handler: F, /) -> F:
    """Mark a handler or a stream as one that takes no slot, so that it answers while a turn runs.

        @reader
        async def latest(self, count: int) -> list[str]:
            return await self.state.notes.read(-count)

    In a durable actor it sees the last commit, and cannot write. In any other it sees the
    attributes as they are. It does not wait for calls that were sent before it. A reader's stream
    ends in `ActorStopped` when its actor stops or moves, and can then be read again.

    Raises:
        TypeError: `handler` is not an `async def` function.
    """
    mark_handler(handler, "reader", READER, True)
    return handler


class Actor(Instance):
    """Subclass this, and start it with `Domain.spawn`.

    Each public `async def` method is a *handler*, and one run of it is a *turn*. By default an
    actor runs one turn at a time, so its state needs no lock. A handler that yields is a stream.
    Override `on_start` and `on_stop` to set up and tear down.

        class Counter(Actor):
            total = 0

            async def add(self, amount: int) -> int:
                self.total += amount
                return self.total

    Its members raise `RuntimeError` on an instance that was not spawned.
    """

    __slots__ = ()

    @property
    def address(self) -> str:
        """Where this actor lives: `"domain/name"`."""
        return mailbox_of(self).address

    @property
    def domain(self) -> Domain:
        """The domain that this actor lives in. Use it to spawn others."""
        return domain_at(mailbox_of(self).site)

    def ref(self, cls: Callable[..., T], address: str) -> T:
        """A ref to the actor at `address`. Making one sends nothing.

        Args:
            cls: The actor's class, or a `Protocol` with the handlers that will be called.
            address: `"domain/name"`.

        Raises:
            TypeError, ValueError: `cls` is not a class, or `address` is malformed.
        """
        return cast(T, make_ref(cls, address, mailbox_of(self).site.router))

    def start_soon(self, fn: Callable[[*Ts], Awaitable[object]], *args: *Ts) -> None:
        """Run `fn(*args)` in the background, until it or this instance ends.

        It holds no slot and begins a new chain. An exception from it is logged, and becomes a
        `call.lost` event.

        Raises:
            TypeError: `fn` is not an `async def` function.
            ActorStopped: The actor has stopped.
        """
        require_async("start_soon", fn)
        _lifecycle(self).start_soon(fn, args)

    def every(self, seconds: float, fn: Callable[[], Awaitable[object]]) -> None:
        """Run `fn()` as a turn every `seconds`, until this instance ends.

        A tick is skipped while the last one is unfinished, so ticks never pile up.

        Raises:
            TypeError, ValueError: `fn` is not an `async def` function, or `seconds` is not above 0.
        """
        require_positive("seconds", seconds)
        require_async("every", fn)
        _lifecycle(self).every(seconds, fn)

    def compensate(
        self, method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """If this turn fails or is cancelled, call `method(*args, **kwargs)` once its slot is free.

            await stock.take(item)
            self.compensate(stock.put_back, item)

        A turn's compensations run newest first. One that cannot start, for a reason that may pass,
        is tried again for 5 minutes.

        Raises:
            InvalidCall: The arguments do not fit `method`, which must be a ref's.
            RuntimeError: No turn is running.
        """
        ref, handler = target_of(method, "compensate")
        handler.check_arguments(ref.address, args, kwargs)
        turn = current_activity.get()
        if not isinstance(turn, Call) or turn.is_done():
            raise RuntimeError("compensate undoes a turn: call it from a running handler or hook")
        refuse_in_step("self.compensate()")
        turn.add_compensation(partial(getattr(ref, handler.name), *args, **kwargs))


def _lifecycle(actor: Actor) -> Lifecycle:
    mailbox = mailbox_of(actor)
    return domain_at(mailbox.site).__unknot__.spawner.lifecycle_of(mailbox)
