"""An actor's mailbox: the calls that wait for it, and the slots in which they run.

Only the mailbox changes its queues and slots. Each open call is in exactly one of its tables, and
no slot is free while a call that may start is queued. An idle mailbox has no task, timer or queue.

Three things plug in. An `Order` chooses the next call, a `Supervisor` starts and stops the actor,
and `Transactions` commit its turns.

In a reentrant actor, a call that follows from a turn's open call is a *guest*. It runs at once, in
the slot of that turn, which *lends* it. A call to a *reader* takes no slot, and queues only while
the mailbox is paused.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Final, Protocol

from unknot.actors.kernel.call import BLOCKED, PARKED, QUEUED, READY, Call, Parking, Transactions
from unknot.actors.kernel.handlers import Handlers
from unknot.actors.kernel.reentry import Reentry, record_pass, with_passes
from unknot.actors.kernel.scheduler import KeptTask, Scheduler
from unknot.actors.kernel.wait import Graph, Site
from unknot.core.errors import ActorStopped, CallDenied
from unknot.core.recovery import Node

# What the watcher already knows of a mailbox. It is told only of an arrival that says more, since
# reading the clock and setting a timer for each call would cost 10 to 30%.
_UNWATCHED: Final = 0
_HAS_QUEUE: Final = 1
_HAS_QUEUED_TURN: Final = 2

MAX_READERS: Final = 10_000
"""How many calls to its readers one actor runs at once."""


class Order(Protocol):
    """Chooses which queued call starts next. Without one, the first to come is served first."""

    def add(self, call: Call) -> None:
        """The call has joined the queue."""

    def discard(self, call: Call) -> None:
        """The call has left the queue without a slot."""

    def take(self) -> Call | None:
        """The queued call that gets the free slot, or None if none may start yet."""

    def ended(self, call: Call, error: BaseException | None) -> None:
        """A turn has ended. It may be a hook or a guest, which `take` never gave."""

    def preempt(self) -> None:
        """Calls wait while every slot is taken. The order may fail a turn to free one."""


class Supervisor(Protocol):
    def turn_ended(self, call: Call, error: BaseException | None) -> None:
        """Called before the slot is given to another call."""

    def on_idle(self) -> None:
        """No turn runs, and none can start."""

    def on_rest(self) -> None:
        """A run has begun to do nothing but wait, or a call to a quota has ended."""


Post = Callable[["Mailbox", Call, bool], None]


class Desk(Protocol):
    """Keeps the runs of an actor that has resumable handlers."""

    def takes(self, call: Call, from_turn: bool, post: Post) -> bool:
        """Whether it deals with a call that has arrived. `post` delivers a turn in its place."""

    async def before_turn(self, call: Call) -> None:
        """Load the runs if this turn starts the actor. Raises if it must not run."""

    def resume(self) -> bool:
        """The actor has started. False if no other turn may run here."""

    def stop(self) -> None:
        """Leave the runs to the store, each at the end of its steps."""

    def is_resting(self) -> bool:
        """Whether its runs only wait, and nobody waits for them."""

    def after_forget(self, turn: Call) -> None: ...


class Mailbox:
    __slots__ = (
        "__weakref__",
        "_blocked",
        "_closed",
        "_looked_at",
        "_open_slots",
        "_parked",
        "_queue",
        "_reentry",
        "_room",
        "_watch",
        "actor",
        "address",
        "allow",
        "completed",
        "concurrency",
        "desk",
        "doorman",
        "guest_turns",
        "guests",
        "handlers",
        "home",
        "key",
        "order",
        "queued",
        "readers",
        "reentrant",
        "running",
        "scheduler",
        "serial",
        "site",
        "supervisor",
        "transactions",
    )

    actor: Any
    handlers: Handlers

    def __init__(
        self,
        site: Site,
        scheduler: Scheduler,
        address: str,
        serial: int,
        *,
        concurrency: int,
        capacity: int,
        reentrant: bool,
        allow: frozenset[str] | None,
    ) -> None:
        self.site = site
        self.home = site.router.home
        self.address = address
        self.serial = serial
        """Its place in the order in which the federation's actors were spawned."""
        self.concurrency = concurrency
        self.reentrant = reentrant
        self.key = ""
        self.allow = allow
        """The other domains that may call it, if not all that its domain allows."""
        self.order: Order | None = None
        self.supervisor: Supervisor | None = None
        self.doorman: Callable[[], None] | None = None
        """Asked before a new call has to wait. It raises if the call is not to be taken."""
        self.transactions: Transactions | None = None
        self.desk: Desk | None = None
        self.running: dict[Call, None] = {}
        """The calls that hold a slot."""
        self.guests: dict[Call, None] | None = None
        """Reentrant calls. Each runs in the slot of the turn that waits for it."""
        self.readers: dict[Call, None] | None = None
        self.completed = 0
        """Turns that have given a slot back."""
        self.guest_turns = 0
        self.scheduler = scheduler
        self._open_slots = concurrency
        """0 while the mailbox is paused."""
        self._queue: deque[Call] | None = None
        """A call that leaves out of turn stays here for a while, which saves a search."""
        self.queued = 0
        self._room = capacity
        """How many more plain calls may queue. Delegations and runs have bounds of their own."""
        self._blocked: OrderedDict[Call, None] | None = None
        self._parked: dict[Call, None] | None = None
        self._reentry: Reentry | None = None
        """Only while a reentrant actor has turns."""
        self._closed = ""
        self._watch = _UNWATCHED
        self._looked_at = False

    # What it holds.

    def has_waiting(self) -> bool:
        return self._queue is not None

    def is_idle(self) -> bool:
        return not (self.running or self.guests or self.readers or self._queue or self._parked)

    def waiting(self) -> Iterator[Call]:
        """The calls that wait for a slot or for room, in the order in which they came."""
        return chain(filter(_is_queued, self._queue or ()), self._blocked or ())

    def parked(self) -> list[Call]:
        return list(self._parked or ())

    def turns(self) -> list[Call]:
        return [*self.running, *(self.guests or ()), *(self.readers or ())]

    # Calls come in.

    def post(self, call: Call, from_turn: bool) -> None:
        """Take in a call that wants a turn, or raise why not.

        `from_turn` says that it may be on a cycle. A delegation must have been accepted.
        """
        if self._closed:
            raise self.stopped_error()
        if call.method in self.handlers.readers and self._open_slots and _reads(call):
            self.start_reader(call)
        elif self._queue is None and self.order is None and len(self.running) < self._open_slots:
            self._give_slot(call)
        elif self._reentry is not None and (lender := self._reentry.lender_for(call)) is not None:
            self.guests = self.guests or {}
            self.guests[call] = None
            self._reentry.enter(call, lender)
            call.take_slot()
            self.scheduler.start(call)
        else:
            if self.doorman is not None:
                self.doorman()
            if self._room or call.terms is not None or call.is_run:
                self._enqueue(call)
                if self.order is not None:
                    self.dispatch()
            else:
                self._blocked = self._blocked or OrderedDict()
                self._blocked[call] = None
                call.block()
            if self._watch <= from_turn:
                self.report_arrival(from_turn)

    def is_call_back(self, call: Call) -> bool:
        """Whether `post` would start it at once, in the slot of a turn that waits for it."""
        return self._reentry is not None and self._reentry.lender_for(call) is not None

    def put_first(self, run: Call, *, has_begun: bool) -> None:
        """Queue a stored run ahead of all that has come since. One that has begun starts now."""
        run.sent_at = self.home.time()
        if has_begun and not self.running:
            self._give_slot(run)
            return
        self._enqueue(run)
        assert self._queue is not None
        self._queue.rotate()

    def start_reader(self, call: Call) -> None:
        if not self._may_read():
            raise CallDenied(
                f"{call.label} was not run: {MAX_READERS:,} calls to the actor's readers are open, "
                "which is the limit. Let some end first"
            )
        self.readers = self.readers or {}
        self.readers[call] = None
        call.take_slot()
        self.scheduler.start(call)

    def park(self, call: Call, parking: Parking) -> None:
        if self._parked is None:
            self._parked = {}
        self._parked[call] = None
        call.park(parking)

    def run_hook(self, hook: Call, task: KeptTask | None = None) -> None:
        """Give a slot to a hook, ahead of the queue and even while paused or closed."""
        if (spawner := hook.owner) is not None and spawner.chain is hook.chain:
            hook.chain = with_passes(spawner, hook.chain)  # `on_start` may call its spawner back
            record_pass(spawner, hook.chain, hook)
        self.running[hook] = None
        if self.reentrant:
            self._index(hook)
        hook.take_slot()
        self.scheduler.start_hook(hook, task)

    # Calls leave.

    def release(self, call: Call, error: BaseException | None) -> None:
        call.finish()
        if self.readers and call in self.readers:
            del self.readers[call]
            self.guest_turns += 1
        elif self.reentrant:
            self._release_shared(call)
        else:
            del self.running[call]
            self.completed += 1
        if self.supervisor is not None:
            self.supervisor.turn_ended(call, error)
        if self.order is not None:
            self.order.ended(call, error)
        self.dispatch()

    def withdraw(self, call: Call) -> None:
        state = call.state
        if state is READY:
            self.release(call, asyncio.CancelledError())
        else:
            call.finish()
        if self.home.recorder.is_on:
            self.home.recorder.ended(call, call.chain.born)
        if state is BLOCKED and self._blocked is not None:
            del self._blocked[call]
        elif state is PARKED and self._parked is not None and call.parking is not None:
            del self._parked[call]
            call.parking.leave(call)
        elif state is QUEUED and self._queue is not None:
            self._leave_out_of_turn(call)
            self.dispatch()

    def dispatch(self) -> None:
        """Give each free slot to the call that is next."""
        running = self.running
        while (queue := self._queue) is not None and len(running) < self._open_slots:
            if self.order is None:
                if (call := queue.popleft()).state is not QUEUED:
                    continue
            elif (chosen := self.order.take()) is not None:
                call = chosen
                self._sweep()
            else:
                break
            self._give_slot(call)
            self._after_leaving_queue(call)
        if running:
            if self.order is not None and self._queue is not None and self._open_slots:
                self.order.preempt()
        elif not self.guests:
            running.clear()  # frees the table's memory, which is 160 bytes of an idle actor
            if self.supervisor is not None:
                self.supervisor.on_idle()

    # What its supervisor and its watcher ask for.

    def serve(self, actor: object, handlers: Handlers) -> None:
        self.actor, self.handlers = actor, handlers

    def use_order(self, order: Order | None) -> None:
        """The order must already know the calls that are queued."""
        self.order = order

    def pause(self) -> None:
        """Calls queue, but none starts."""
        self._open_slots = 0

    def resume(self) -> None:
        if self.desk is not None and not self.desk.resume():
            return
        self._open_slots = self.concurrency
        for call in list(self.waiting()) if self.handlers.readers else ():
            is_reader = call.method in self.handlers.readers and _reads(call)
            if is_reader and call.state is QUEUED and self._may_read():
                self.start_reader(call)
                self._leave_out_of_turn(call)
        self.dispatch()

    def end_reading(self) -> None:
        """End the readers' streams, which would otherwise keep this instance for ever."""
        for call in list(self.readers or ()):
            if call.kind == "stream" and not call.cancelled:
                why = f"{call.label} was ended, since its actor is stopping or moving: read again"
                call.fail(ActorStopped(why, started=call.started))

    def close(self, why: str) -> None:
        """Refuse new calls, and those that wait for room."""
        self._closed = why
        for call in list(self._blocked or ()):
            call.fail(self.stopped_error())

    def is_closed(self) -> bool:
        return bool(self._closed)

    def wind_down(self) -> None:
        """Its partition is leaving. End what would otherwise stay open for ever."""
        if self.desk is not None:
            self.desk.stop()
        self.end_reading()

    def check_open(self) -> None:
        if self._closed:
            raise self.stopped_error()

    def stopped_error(self) -> ActorStopped:
        return ActorStopped(f"{self.address} {self._closed}. Spawn it again, or call another actor")

    def report_arrival(self, from_turn: bool) -> None:
        if self._watch <= from_turn and self._queue is not None:
            self._watch = _HAS_QUEUED_TURN if from_turn else _HAS_QUEUE
            self.site.watcher.notice(self, from_turn)

    def mark_looked_at(self, *, still_watched: bool) -> None:
        """Report the next arrival again and, if it is still watched, when the queue empties."""
        self._watch = _HAS_QUEUE if still_watched else _UNWATCHED
        self._looked_at = still_watched

    # Its place in the wait graph.

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        # A paused mailbox with no turn waits for its readers to end.
        holders = self.running or (not self._open_slots and self.readers) or {}
        return None if side else graph.any_of(key, self.address, holders)

    def progress(self) -> int | None:
        return None if self._queue is None else self.completed

    def _give_slot(self, call: Call) -> None:
        self.running[call] = None
        if self.reentrant:
            self._index(call)
        call.take_slot()
        self.scheduler.start(call)

    def _enqueue(self, call: Call) -> None:
        if self._queue is None:
            self._queue = deque()
        self._queue.append(call)
        self.queued += 1
        call.queue()
        if call.terms is None and not call.is_run:
            self._room -= 1
        if self.order is not None:
            self.order.add(call)

    def _may_read(self) -> bool:
        return len(self.readers or ()) < MAX_READERS

    def _leave_out_of_turn(self, call: Call) -> None:
        self._after_leaving_queue(call)
        self._sweep()
        if self.order is not None:
            self.order.discard(call)

    def _after_leaving_queue(self, call: Call) -> None:
        self.queued -= 1
        if call.terms is None and not call.is_run:
            self._room += 1
            if self._blocked:
                self._unblock_next(self._blocked)
        if not self.queued:
            self._queue = self._blocked = None
            if self._looked_at:
                self.site.watcher.forget(self)

    def _sweep(self) -> None:
        """Drop the calls that have left the queue, before they outnumber those in it."""
        if (queue := self._queue) is not None:
            while queue[0].state is not QUEUED:
                queue.popleft()
            if len(queue) > 2 * self.queued + 32:
                self._queue = deque(filter(_is_queued, queue))

    def _unblock_next(self, blocked: OrderedDict[Call, None]) -> None:
        while blocked:
            call = blocked.popitem(False)[0]
            if call.kind == "tell":
                if not call.is_open():  # its sender was cancelled in this very pass of the loop
                    call.finish()
                    continue
                call.acknowledge()
            self._enqueue(call)
            return

    def _index(self, turn: Call) -> None:
        self._reentry = self._reentry or Reentry()
        self._reentry.enter(turn, None)

    def _release_shared(self, call: Call) -> None:
        assert self._reentry is not None
        heir = self._reentry.leave(call)
        if not self._reentry.slots:
            self._reentry = None
        guests = self.guests or {}
        if call in guests:
            del guests[call]
            self.guest_turns += 1
            return
        del self.running[call]
        self.completed += 1
        if heir is not None:  # a guest that outlives its lender takes over the slot
            del guests[heir]
            self.running[heir] = None


def _reads(call: Call) -> bool:
    """For a call with a reader's name. A delegation was promised a slot, and so takes one."""
    return call.kind != "hook" and call.terms is None


def _is_queued(call: Call) -> bool:
    return call.state is QUEUED
