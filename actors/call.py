"""Waits, turns and calls. A call and the turn that runs it are one object, to save allocations."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, Literal, Protocol

from msgspec import Struct

from unknot.actors.chain import UNBORN, Chain
from unknot.policies.timers import TimerEntry
from unknot.transport.admission import Terms
from unknot.transport.errors import DeadlineExceeded, DeadlockError, UnknotError
from unknot.transport.workload import CallKind

if TYPE_CHECKING:
    from unknot.actors.cell import Cell
    from unknot.actors.core import Core
    from unknot.actors.streams import Outlet


Task = asyncio.Task[Any]

QUEUED: Final = 0
AT_DOOR: Final = 1  # the mailbox is full
AWAITING_STOP: Final = 2
FOLLOWING: Final = 3  # it shares the run of `leader`, which has the same key
READY: Final = 4  # holds a slot, and is about to run
RUNNING: Final = 5
DONE: Final = 6


class Reply(Protocol):
    """Where an outcome goes: a future, a stream's reader, or another domain."""

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...

    def cancel(self) -> object: ...


class _Notes(Struct, eq=False, weakref=True, kw_only=True):
    """What few waits need. The defaults cost nothing to set."""

    key: str = ""
    """The id in the wait graph. A local wait gets one only when something asks."""
    epochs: "dict[Task | None, tuple[tuple[object, ...], int]] | None" = None
    joined: bool = False
    in_counted_round: bool = False
    """It was already open when its turn last gave way, so it is no new try."""
    expiry: TimerEntry | None = None


class Wait(_Notes):
    """Something that `task`, a part of the turn `owner`, is waiting for."""

    reply: Reply | None
    owner: "Turn | None"
    task: Task | None

    def is_open(self) -> bool:
        return self.reply is not None and not self.reply.done()

    def enlist(self) -> None:
        """Become one of the owner's waits."""
        if (owner := self.owner) is not None:
            self.task = asyncio.current_task()
            if owner.waits is None:
                owner.waits = {}
            owner.waits[self] = None

    def delist(self) -> None:
        if (owner := self.owner) is not None and owner.waits:
            owner.waits.pop(self, None)
        self.owner = self.task = self.epochs = None

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()

    def fail(self, error: BaseException) -> None:
        self.deliver(error)
        self.cancel()

    def deliver(self, error: BaseException) -> bool:
        """Hand the error to the waiter. False if nobody waits."""
        if self.reply is None or self.reply.done():
            return False
        if (
            self.owner is not None
            and isinstance(error, DeadlockError)
            and not self.in_counted_round
        ):
            self.owner.gave_way += 1
            for sibling in self.owner.waits or ():
                sibling.in_counted_round = True
        self.reply.set_exception(error)
        return True


class _TurnNotes(Wait, kw_only=True):
    waits: dict[Wait, None] | None = None
    trail: tuple[str, ...] = ()
    gave_way: int = 0


class Errand(_TurnNotes):
    """Stands in for a turn where code runs in no slot: in background work, or outside any actor.

    Outside, it has no domain and no chain, so each call begins a chain in the domain of its ref.
    """

    domain: "Core | None" = None
    chain: Chain | None = None
    hops: int = 0
    address: str = ""
    method: str = "task"


class Call(_TurnNotes):
    domain: "Core"
    chain: Chain
    hops: int
    cell: "Cell"
    kind: CallKind | Literal["hook", "note"]
    method: str
    args: tuple[Any, ...] | list[Any]
    kwargs: dict[str, Any]
    body: Callable[..., Awaitable[Any]] | None = None
    """What to run, if not the actor's method of that name."""
    state: int = QUEUED
    runner: Task | None = None
    cancelled: bool = False
    compensations: list[Callable[[], Awaitable[Any]]] | None = None
    outlet: "Outlet | None" = None
    terms: Terms | None = None
    leader: "Call | None" = None
    expired: bool = False

    @property
    def address(self) -> str:
        return self.cell.address

    @property
    def label(self) -> str:
        return f"{self.cell.address}.{self.method}"

    @property
    def started(self) -> bool:
        return self.leader.started if self.leader else self.state in (RUNNING, AWAITING_STOP)

    def caller_domain(self) -> str:
        """Valid as the call arrives, when only one from another domain has a key."""
        return self.key.partition(":")[0] or self.domain.name

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
        if self.state == RUNNING:
            if not self.cancelled and self.runner is not None:
                self.cancelled = True
                self.runner.cancel()
        elif self.state != DONE:
            self.cancelled = True
            self.cell.withdraw(self)

    def fail(self, error: BaseException) -> None:
        if self.state != DONE and not self.deliver(error) and self.reply is None:
            self.domain.report_lost(self.address, self.method, error)
        self.cancel()

    def expire(self) -> None:
        self.expired = True
        self.fail(deadline_error(self.label, self.started))


Turn = Call | Errand

current_turn: ContextVar[Turn | None] = ContextVar("unknot.turn", default=None)


def turn_or_errand() -> Turn:
    """The current turn. Outside one, from here on this task's calls are recorded as its waits."""
    turn = current_turn.get()
    if turn is None:
        turn = Errand(None, None, None)
        current_turn.set(turn)
    return turn


def chain_of(turn: Turn) -> Chain | None:
    if turn.chain is UNBORN and turn.domain is not None:
        turn.chain = turn.domain.new_chain()
    return turn.chain


def deadline_error(label: str, started: bool | None) -> UnknotError:
    fate = {True: "it was cancelled as it ran", False: "it never started", None: "it was cancelled"}
    return DeadlineExceeded(
        f"{label} did not finish before its deadline, and {fate[started]}. "
        "Allow more time, or ask for less",
        started=started,
    )
