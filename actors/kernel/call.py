"""A call, from its arrival in a domain to the end of the one turn that serves it.

Only the call changes its state, its reply and its cancellation, and only along `TRANSITIONS`.
Others ask it to, through the methods below.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final, Literal, Protocol, Self

from msgspec.structs import replace

from unknot.actors.kernel.baggage import set_carried
from unknot.actors.kernel.chain import Chain
from unknot.actors.kernel.handlers import Handlers
from unknot.actors.kernel.wait import Activity, Graph, Home, Reply, Site, Task, Vertex
from unknot.core.address import domain_of
from unknot.core.errors import DeadlineExceeded, StoreError, UnknotError
from unknot.core.keys import CallKey
from unknot.core.quotas import is_reserving
from unknot.core.recovery import Node
from unknot.core.spans import Ending, Kind, Mark, Span, type_of
from unknot.core.terms import Terms
from unknot.transport.workload import CallKind

Body = Callable[..., Awaitable[Any]]
State = Literal["new", "blocked", "queued", "parked", "ready", "running", "committing", "done"]

NEW: Final = "new"
BLOCKED: Final = "blocked"  # its sender waits, since the mailbox is full
QUEUED: Final = "queued"  # it waits for a slot
PARKED: Final = "parked"  # it waits for something other than a slot, and gets no turn
READY: Final = "ready"  # it holds a slot, and waits for the scheduler
RUNNING: Final = "running"
COMMITTING: Final = "committing"  # its handler has returned, and nothing interrupts it now
DONE: Final = "done"

TRANSITIONS: Final[dict[State, frozenset[State]]] = {
    NEW: frozenset({BLOCKED, QUEUED, PARKED, READY, DONE}),
    BLOCKED: frozenset({QUEUED, DONE}),
    QUEUED: frozenset({READY, DONE}),
    PARKED: frozenset({DONE}),
    READY: frozenset({RUNNING, DONE}),
    RUNNING: frozenset({COMMITTING, DONE}),
    COMMITTING: frozenset({DONE}),
    DONE: frozenset(),
}


def kind_of(kind: str, method: str) -> Kind:
    """What a timeline calls a call of this kind."""
    kinds: dict[str, Kind] = {"tell": "tell", "stream": "stream", "hook": "hook"}
    return "quota" if is_reserving(kind, method) else kinds.get(kind, "call")


class Transactions(Protocol):
    """Makes each turn of an actor a transaction. Hooks and ticks are turns too."""

    async def begin(self, call: "Call", body: Body) -> Body:
        """Returns what to run: `body`, or something that answers in its place."""

    async def commit(self, call: "Call", result: object) -> None:
        """The turn still holds its slot, and the reply has not left. Raising fails the call."""

    def rollback(self, call: "Call", error: BaseException) -> None:
        """`begin`, the body or `commit` has raised."""


class Callee(Vertex, Protocol):
    """A mailbox, as its calls and the scheduler see it."""

    address: str
    actor: Any
    site: Site
    queued: int
    handlers: Handlers
    desk: Any
    running: dict["Call", None]
    transactions: Transactions | None

    def waiting(self) -> Iterator["Call"]: ...

    def withdraw(self, call: "Call") -> None:
        """Take back a call that has not run."""

    def release(self, call: "Call", error: BaseException | None) -> None:
        """The call's turn has ended, so its slot is free."""


class Parking(Protocol):
    """What a parked call waits for, such as its actor's stop."""

    @property
    def started(self) -> bool: ...

    @property
    def status(self) -> str:
        """The call's state in a snapshot."""

    def leave(self, call: "Call") -> None: ...

    def describe(self, call: "Call", key: str, graph: Graph) -> Node | None: ...


class Call(Activity):
    """A call to an actor of this domain, and the turn that serves it."""

    home: Home
    chain: Chain
    mailbox: Callee
    kind: CallKind | Literal["hook"]
    """A hook is a turn that the runtime starts itself: `on_start`, `on_stop` or a tick."""
    args: tuple[Any, ...] | list[Any]
    kwargs: dict[str, Any]
    body: Body | None = None
    """What to run, if not the actor's method of that name."""
    caller: str = ""
    """The domain that the call came from, if that is another one."""
    sent_by: Task | None = None
    """For a tell that begins a chain from inside an activity, the task that sent it."""
    id: str = ""
    """The name by which users know it. Unlike `key`, it stays once its caller has gone."""
    parent: Mark = 0
    """The mark of the turn or step that made it, if spans were being recorded."""
    sent_at: float | None = None
    """When it was made. It is not read from the clock where its chain's birth says the same."""
    terms: Terms | None = None
    call_key: CallKey | None = None
    state: State = NEW
    parking: Parking | None = None
    runner: Task | None = None
    """The task that runs its turn."""
    started_at: float = 0.0
    is_withdrawn: bool = False
    """Whether it has ended without a turn."""
    is_shared: bool = False
    """Whether it is a copy that other calls follow."""
    is_run: bool = False
    """Whether it is the turn of a run."""
    cancelled: bool = False
    expired: bool = False
    store_error: UnknotError | None = None
    compensations: list[Callable[[], Awaitable[Any]]] | None = None
    woke_at: float = 0.0
    """When it last came back from a quota, a sleep, a signal or a child run. That was no work."""
    aborted_at: float | None = None
    """When an operator first tried to end its turn."""

    def age(self, now: float) -> float:
        """For how long its turn has been at work, to judge whether it is stuck."""
        return max(0.0, now - max(self.started_at, self.woke_at))

    @property
    def address(self) -> str:
        return self.mailbox.address

    @property
    def site(self) -> Site:
        return self.mailbox.site

    @property
    def label(self) -> str:
        return f"{self.mailbox.address}.{self.method}"

    @property
    def started(self) -> bool:
        return self.parking.started if self.parking else self.state in (RUNNING, COMMITTING)

    @property
    def caller_domain(self) -> str:
        return domain_of(self.caller) if self.caller else self.home.name

    def identify(self) -> str:
        if not self.id:
            self.id = self.key or self.home.vertices.publish(self)
        return self.id

    def is_done(self) -> bool:
        return self.state is DONE

    def is_expected(self) -> bool:
        return is_reserving(self.kind, self.method)

    # What the mailbox and the scheduler ask for.

    def block(self) -> None:
        assert BLOCKED in TRANSITIONS[self.state], self.state
        self.state = BLOCKED
        if self.reply is None and self.kind == "tell":
            self.reply = self.home.loop.create_future()  # its sender now has something to await

    def queue(self) -> None:
        assert QUEUED in TRANSITIONS[self.state], self.state
        self.state = QUEUED

    def park(self, parking: Parking) -> None:
        assert PARKED in TRANSITIONS[self.state], self.state
        self.state, self.parking = PARKED, parking
        self.args, self.kwargs = (), {}

    def take_slot(self) -> None:
        assert READY in TRANSITIONS[self.state], self.state
        self.state = READY

    def begin_turn(self, runner: Task) -> bool:
        """False if it must not run, since it was withdrawn or its caller has gone."""
        if RUNNING not in TRANSITIONS[self.state]:
            return False
        if self.reply is not None and self.reply.done():
            self.cancel()
            return False
        self.state, self.runner, self.started_at = RUNNING, runner, self.home.time()
        if self.chain.baggage:
            set_carried(self.chain.baggage, self.home.carry)
        return True

    def begin_commit(self) -> None:
        if self.cancelled:  # the handler swallowed its cancellation
            raise asyncio.CancelledError
        assert self.state is COMMITTING or COMMITTING in TRANSITIONS[self.state], self.state
        self.state = COMMITTING

    def finish(self) -> None:
        assert DONE in TRANSITIONS[self.state], self.state
        self.state = DONE
        self.runner = None
        if self.expiry is not None:
            self.home.deadlines.forget(self)

    # Outcomes.

    def answer(self, result: object) -> None:
        """Give the waiter the result, if there still is one."""
        if (reply := self.reply) is not None and not reply.done():
            reply.set_result(result)

    def acknowledge(self) -> None:
        """The mailbox has taken this tell, so its sender goes on and waits for nothing more."""
        self.answer(None)
        self.reply = None

    def leave(self) -> None:
        if self.state is not DONE:
            self.cancel()
        if self.owner is not None:
            self.delist()

    def cancel(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
        if self.state is DONE or self.cancelled:
            return
        if self.runner is None:
            self.cancelled = self.is_withdrawn = True
            self.mailbox.withdraw(self)
        elif self.state is RUNNING:
            self.cancelled = True
            self.runner.cancel()

    def fail(self, error: BaseException) -> None:
        if self.state is COMMITTING:
            self.deliver(self.truthful(error))
        elif self.state is not DONE and not self.deliver(error):
            is_suspended = self.is_run and self.reply is None
            if self.reply is None and not is_suspended:
                self.failure = type_of(error)
                self.home.events.report_lost(self.address, self.method, error)
        self.cancel()

    def note_abort(self) -> None:
        if self.aborted_at is None:
            self.aborted_at = self.home.time()

    def cancel_again(self) -> None:
        """Interrupt a turn that has outlived its cancellation, and so its clean-up too."""
        if self.cancelled and self.runner is not None:
            self.runner.cancel()

    def truthful(self, error: BaseException) -> BaseException:
        """What to tell a caller that is cut off with `error`. A commit is not cut off with it."""
        if self.state is not COMMITTING:
            return error
        unknown = StoreError(
            f"it is unknown whether {self.label} was committed: its commit was under way when its "
            f"caller was cut off with {type(error).__name__}. Look at its state, or make the call "
            "with `once` and repeat it",
            started=None,
        )
        unknown.__cause__ = error
        return unknown

    def expire(self) -> None:
        self.expired = True
        if self.state is not COMMITTING:
            super().expire()
        else:
            late = f"{self.label} ran, but its deadline passed while it was being committed"
            self.deliver(DeadlineExceeded(late, started=True))

    # Its terms.

    def limit_deadline(self, deadline: float) -> float:
        """Bring the deadline forward, for this call and all that it causes. Returns it."""
        if self.chain.deadline is not None and self.chain.deadline <= deadline:
            deadline = self.chain.deadline
        else:
            self.chain = replace(self.chain, deadline=deadline)
        self.home.deadlines.watch(self, deadline)
        return deadline

    def leave_chain(self) -> None:
        """The tasks that its ended turn has left running now call on a chain of their own."""
        if self.home.recorder.is_on:
            self.home.recorder.ended(self, self.chain.born)
        self.chain, self.hops = self.home.new_chain(), 0

    def own_error(self, error: UnknotError) -> UnknotError:
        """Mark an error from `Transactions` as being about this call, so its `started` stands."""
        self.store_error = error
        return error

    def add_compensation(self, undo: Callable[[], Awaitable[Any]]) -> None:
        if self.compensations is None:
            self.compensations = []
        self.compensations.append(undo)

    def take_compensations(self) -> list[Callable[[], Awaitable[Any]]]:
        taken, self.compensations = self.compensations, None
        return taken or []

    def copy_for(self, reply: Reply) -> Self:
        """A new call for the same work, which answers to `reply` and is nobody's wait."""
        copy = replace(self, reply=reply, owner=None, key="", expiry=None, is_shared=True)
        copy.mark, copy.parent = 0, self.marked()
        return copy

    # Its place in a timeline.

    def began(self) -> float:
        if self.sent_at is not None:
            return self.sent_at
        return self.started_at if self.hops > 1 and self._has_run() else self.chain.born

    def span(self, now: float) -> Span:
        kind = "run" if self.is_run else kind_of(self.kind, self.method)
        return Span(
            chain=self.chain.name,
            mark=self.marked(),
            parent=self.parent,
            kind="wait" if self.parking is not None and kind != "quota" else kind,
            name=self.label,
            node=self.home.node,
            hops=self.hops,
            sent=self.began(),
            started=self.started_at if self._has_run() else None,
            ended=now,
            ending=self._ending(),
            error=self.failure,
            id=self.id or self.key,
        )

    def _has_run(self) -> bool:
        return self.state in (RUNNING, COMMITTING, DONE) and not self.is_withdrawn

    def _ending(self) -> Ending:
        if self.state is not DONE:
            return "open"
        if self.failure:
            return "failed"
        if self.is_run and self.is_cut_off:
            return "suspended"
        if self.parking is not None:  # it is cancelled once it has been answered, too
            is_given_up = isinstance(self.reply, asyncio.Future) and self.reply.cancelled()
            return "cancelled" if is_given_up else "done"
        return "cancelled" if self.cancelled else "done"

    # Its place in the wait graph.

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if side or self.state in (NEW, DONE):
            return None
        if self.parking is not None:
            return self.parking.describe(self, key, graph)
        if self.state in (QUEUED, BLOCKED):
            return self.describe_unstarted(key, graph)
        return graph.node_for(key, "turn", graph.waits_of(self, self.runner, whole_turn=True), self)

    def describe_unstarted(self, key: str, graph: Graph) -> Node | None:
        if not self.is_open():
            return None
        return graph.node_for(key, "queued", graph.edges_to([self.mailbox]), self)
