"""What the runtime keeps for one actor: its slots and its mailbox."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, Final

from msgspec import Struct

from unknot.actors.call import AT_DOOR, AWAITING_STOP, DONE, QUEUED, READY, Call
from unknot.actors.handlers import Handlers
from unknot.actors.lifecycle import Life, Restart
from unknot.actors.notes import Asked, Note, as_call
from unknot.actors.streams import open_outlet
from unknot.actors.verdicts import self_call_error
from unknot.actors.waits.joins import joiners
from unknot.transport.errors import InvalidCall

if TYPE_CHECKING:
    from unknot.actors.actor import Actor
    from unknot.actors.core import Core

# What the detector already knows of a mailbox. It hears only of an arrival that says more.
UNWATCHED: Final = 0
WATCHED: Final = 1
NOTICED: Final = 2  # and a turn has joined the queue since the detector last looked


class Plan(Struct, frozen=True):
    factory: Callable[[], "Actor"]
    concurrency: int
    mailbox: int
    reentrant: bool
    restart: Restart | None


class Cell:
    """An idle cell has no task, timer or queue."""

    __slots__ = (
        "__weakref__",
        "_life",
        "actor",
        "address",
        "completed",
        "domain",
        "door",
        "free",
        "guests",
        "handlers",
        "key",
        "looked_at",
        "ordinary",
        "plan",
        "queue",
        "queued",
        "running",
        "serial",
        "watch",
    )

    actor: "Actor"
    handlers: Handlers
    admits: ClassVar[bool] = False

    def __init__(self, domain: "Core", address: str, plan: Plan) -> None:
        self.domain = domain
        self.address = address
        self.plan = plan
        self.serial = next(domain.hub.spawn_order)
        self.ordinary = True
        """Not starting, restarting or stopping, and with no guest: the fast paths apply."""
        self.free = plan.concurrency
        """Slots that a new call may take at once. Always 0 while not `ordinary`."""
        self.running: dict[Call, None] = {}
        self.guests: dict[Call, None] | None = None
        """Reentrant calls. They run in the slot of the turn that waits for them."""
        self.queue: deque[Call | Note] | None = None
        """Withdrawn calls stay in it, marked done, so that withdrawing takes constant time."""
        self.queued = 0
        self.door: OrderedDict[Call, None] | None = None
        """Calls whose senders wait for room in the mailbox."""
        self.completed = 0
        self.watch = UNWATCHED
        self.looked_at = False
        self.key = ""
        self._life: Life | None = None

    def life(self) -> Life:
        if self._life is None:
            self._life = Life(self)
        return self._life

    def has_life(self) -> bool:
        return self._life is not None

    def has_waiting(self) -> bool:
        return self.queued > 0

    def followers(self) -> list[Call]:
        return []

    def waiting(self) -> Iterator[Call]:
        if self.queue:
            calls = [self._as_call(entry) for entry in self.queue]
            self.queue = deque(calls)
            yield from (call for call in calls if call.state == QUEUED)
        yield from self.door or ()

    def turns(self) -> list[Call]:
        return [*self.running, *(self.guests or ())]

    def accept(self, call: Call, from_turn: bool) -> None:
        """Check a call against the handlers and take it in, or raise why not."""
        if call.kind == "ask" or call.kind == "tell":
            handler = self.handlers.calls.get(call.method)
            if call.terms is not None and not self.admits:
                raise not_an_executor(self.address)
        elif call.kind == "stream":
            handler = self.handlers.streams.get(call.method)
            open_outlet(call)
        elif call.kind == "admission":
            self.domain.admission.answer(call)
            return
        else:
            self.life().await_stop(call, from_turn)
            return
        if handler is None:
            raise InvalidCall(self.handlers.explain_missing(self.address, call.method))
        if call.kwargs or len(call.args) not in handler.arities:
            handler.check_arguments(self.address, call.args, call.kwargs)
        self.post(call, from_turn)

    def post(self, call: Call, from_turn: bool) -> None:
        if self.free:
            self.free -= 1
            self.running[call] = None
            call.state = READY
            self.domain.runner.start(call)
            return
        if (from_turn or not self.ordinary) and self._admit_specially(call):
            return
        if self.queued < self.plan.mailbox:
            if self.queue is None:
                self.queue = deque()
            self.queue.append(call)
            self.queued += 1
        else:
            if self.door is None:
                self.door = OrderedDict()
            self.door[call] = None
            call.state = AT_DOOR
        if not self.ordinary:
            self.settle()
        # A flag, where reading the clock and setting a timer for each call would cost 10 to 30%.
        if self.watch <= from_turn and self.queued:
            self.watch = NOTICED if from_turn else WATCHED
            self.domain.watcher.notice(self, from_turn)

    def release(self, call: Call) -> None:
        """Pass the call's slot on. The caller must see to it that the runner is staffed."""
        call.state = DONE
        if call.expiry is not None:
            self.domain.deadlines.forget(call)
        if not self.ordinary:
            self._release_specially(call)
            return
        del self.running[call]
        self.completed += 1
        queue = self.queue
        if (
            queue is not None
            and self.queued > 1
            and type(heir := queue[0]) is Call
            and heir.state == QUEUED
            and not self.door
        ):
            queue.popleft()  # `_start_next`, inlined for the middle of a busy mailbox
            self.queued -= 1
            self.running[heir] = None
            heir.state = READY
            self.domain.runner.ready.append(heir)
        elif self.queued:
            self._start_next()
        else:
            self.free += 1
            if not self.running:
                self.running.clear()  # gives back its table: 160 bytes of an idle actor

    def withdraw(self, call: Call) -> None:
        """Take back a call that has not run."""
        state = call.state
        if state == READY:
            self.release(call)
            self.domain.runner.staff()
            return
        call.state = DONE
        call.args, call.kwargs = (), {}
        self.domain.deadlines.forget(call)
        if state == AWAITING_STOP:
            self.life().forget_stop(call)
        elif state == AT_DOOR and self.door is not None:
            del self.door[call]
        elif self.queue is not None:
            self._made_room()
            if self.queue is not None and len(self.queue) > 2 * self.queued + 32:
                self.queue = deque(
                    each for each in self.queue if isinstance(each, tuple) or each.state == QUEUED
                )
            if not self.ordinary:
                self.settle()

    def occupy(self, call: Call) -> None:
        self.running[call] = None
        call.state = READY
        self.domain.runner.ready.append(call)

    def settle(self) -> None:
        """Start whatever may start, and work out again whether the fast paths apply."""
        life = self._life
        if life is None or not life.paused:
            self._fill_slots()
        if life is not None:
            life.advance()
        self.ordinary = not self.guests and (life is None or life.is_ordinary())
        self.free = self.plan.concurrency - len(self.running) if self.ordinary else 0
        self.domain.runner.staff()

    def _fill_slots(self) -> None:
        while self.queued and len(self.running) < self.plan.concurrency:
            self._start_next()

    def _start_next(self) -> Call:
        queue = self.queue
        assert queue is not None
        call = self._as_call(queue.popleft())
        while call.state != QUEUED:
            call = self._as_call(queue.popleft())
        self.occupy(call)
        self._made_room()
        return call

    def _as_call(self, entry: Call | Note) -> Call:
        return as_call(self, entry) if isinstance(entry, (tuple, Asked)) else entry

    def _made_room(self) -> None:
        self.queued -= 1
        while self.door and self.queue is not None:
            call, _ = self.door.popitem(last=False)
            if call.kind == "tell" and not _mark_taken(call):
                self.domain.deadlines.forget(call)
                call.state = DONE
                continue
            call.state = QUEUED
            self.queue.append(call)
            self.queued += 1
            return
        if not self.queued:
            self.queue = self.door = None
            if self.looked_at and not self.has_waiting():
                self.domain.watcher.forget(self)

    def _admit_specially(self, call: Call) -> bool:
        """Refuse the call, or let it in as a guest. False if it should queue like any other."""
        if self._life is not None:
            self._life.check_open()
        if call.kind == "tell" or call.kind == "hook":
            return False
        if self.plan.reentrant and self._hosts(call):
            if self.guests is None:
                self.guests = {}
            self.guests[call] = None
            self.ordinary, self.free = False, 0
            call.state = READY
            self.domain.runner.start(call)
            return True
        owner = call.owner
        if isinstance(owner, Call) and owner in self.running and self.plan.concurrency == 1:
            join = joiners(asyncio.current_task()).get(owner.runner)
            if join is not None and join.certain:
                raise self_call_error(owner, call)
        return False

    def _hosts(self, call: Call) -> bool:
        return any(
            turn.chain.is_same(call.chain)
            and (turn is call.owner or any(wait.is_open() for wait in turn.waits or ()))
            for turn in chain(self.running, self.guests or ())  # a slot's turn is the usual host
        )

    def _release_specially(self, call: Call) -> None:
        guests = self.guests
        if guests and call in guests:
            del guests[call]
            self.domain.completed += 1
        else:
            del self.running[call]
            self.completed += 1
            heir = next((guest for guest in guests or () if guest.chain.is_same(call.chain)), None)
            if guests and heir is not None:
                del guests[heir]
                self.running[heir] = None
        if self._life is not None:
            self._life.turn_ended(call)
        self.settle()


def not_an_executor(address: str) -> InvalidCall:
    return InvalidCall(f"{address} makes no promises: spawn it with admission=Admission()")


def _mark_taken(tell: Call) -> bool:
    """Let the sender go on. False if it has been cancelled meanwhile."""
    if tell.reply is None or tell.reply.done():
        return False
    tell.reply.set_result(None)
    tell.reply = None
    return True
