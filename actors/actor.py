"""The base class of users' actors."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, TypeVarTuple, cast

from unknot.actors.call import DONE, Call, current_turn
from unknot.actors.handlers import require_async
from unknot.actors.ref import make_ref, target_of
from unknot.transport.checks import require_positive

if TYPE_CHECKING:
    from unknot.actors.api.domain import Domain
    from unknot.actors.cell import Cell

T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")

under_construction: ContextVar["Cell | None"] = ContextVar("unknot.constructing", default=None)


class Actor:
    """Subclass this. Each public `async def` method is a handler, and runs as a turn."""

    __slots__ = ("_unknot_cell",)
    _unknot_cell: "Cell"

    async def on_start(self) -> None:
        """Runs before any call. If it raises, so does `spawn`."""

    async def on_stop(self) -> None:
        """Runs after the last call, and before a restart replaces this instance."""

    @property
    def address(self) -> str:
        """`"domain/name"`."""
        return _cell(self).address

    @property
    def domain(self) -> "Domain":
        return _cell(self).domain.public

    def ref(self, cls: Callable[..., T], address: str) -> T:
        """A ref to the actor at `address`, typed as `cls`: an actor class or a `Protocol`."""
        return cast(T, make_ref(cls, address, _cell(self).domain))

    def start_soon(self, fn: Callable[[*Ts], Awaitable[object]], *args: *Ts) -> None:
        """Run `fn(*args)` in no slot and on a new chain, until it or the actor ends."""
        require_async("start_soon", fn)
        _cell(self).life().chores.start_soon(fn, args)

    def every(self, seconds: float, fn: Callable[[], Awaitable[object]]) -> None:
        """Run `fn()` as a turn every `seconds`. A tick is skipped while the last is unfinished."""
        require_positive("seconds", seconds)
        require_async("every", fn)
        _cell(self).life().chores.every(seconds, fn)

    def compensate(
        self, method: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """If this turn fails or is cancelled, make this call once its slot is free."""
        ref, handler = target_of(method, "compensate")
        handler.check_arguments(ref.address, args, kwargs)
        turn = current_turn.get()
        if not isinstance(turn, Call) or turn.state == DONE:
            raise RuntimeError("compensate undoes a turn: call it from a running handler or hook")
        if turn.compensations is None:
            turn.compensations = []
        turn.compensations.append(partial(getattr(ref, handler.name), *args, **kwargs))


def _cell(actor: Actor) -> "Cell":
    cell = getattr(actor, "_unknot_cell", None) or under_construction.get()
    if cell is None:
        raise RuntimeError(
            f"this {type(actor).__name__} was not spawned: "
            "use `await domain.spawn(factory, name)` and call it through the ref"
        )
    return cell
