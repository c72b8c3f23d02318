"""Starting, restarting and stopping an actor."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from unknot.actors.actor import Actor, under_construction
from unknot.actors.call import AWAITING_STOP, DONE, Call, Reply, chain_of, current_turn
from unknot.actors.chores import Chores
from unknot.actors.handlers import handlers_of, require_async
from unknot.actors.ref import Ref
from unknot.policies.events import ActorFailed, ActorRestarted
from unknot.transport.checks import require_count, require_positive
from unknot.transport.errors import ActorStopped

if TYPE_CHECKING:
    from unknot.actors.cell import Cell

_RESTART_PRIORITY = 2**63 - 1
"""In a knot, a caller that waits for a restart gives way, and the restart does not."""


class Restart(Struct, frozen=True):
    """Replace the instance when a handler raises, at most `limit` times in `within` seconds."""

    limit: int = 3
    within: float = 60.0

    def __post_init__(self) -> None:
        require_count("limit", self.limit, least=0)
        require_positive("within", self.within)


def construct(cell: "Cell") -> None:
    token = under_construction.set(cell)
    try:
        actor: object = cell.plan.factory()
    finally:
        under_construction.reset(token)
    if isinstance(actor, Ref) or not isinstance(actor, Actor):
        if inspect.iscoroutine(actor):
            actor.close()
        raise TypeError(
            f"the factory of {cell.address} returned {actor!r}, which is not an Actor: "
            "subclass unknot.Actor, and put async set-up in on_start"
        )
    if getattr(actor, "_unknot_cell", cell) is not cell:
        raise ValueError(
            f"the factory of {cell.address} returned the actor that was spawned as "
            f"{actor.address}: make a new instance for each"
        )
    for hook in ("on_start", "on_stop"):
        if has_hook(actor, hook):
            require_async(f"the hook {hook}", getattr(actor, hook))
    object.__setattr__(actor, "_unknot_cell", cell)
    cell.actor = actor
    cell.handlers = handlers_of(type(actor))


def has_hook(actor: Actor, hook: str) -> bool:
    return getattr(type(actor), hook) is not getattr(Actor, hook)


class Life:
    """Made only for an actor that has hooks, chores or a restart, or is being stopped.

    Hooks run one at a time, with no other turn beside them.
    """

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self.chores = Chores(cell)
        self.paused = False
        """The instance is not ready for calls, so they stay in the mailbox."""
        self.stopping = False
        self.ended = False
        self.stop_waits: dict[Call, None] = {}
        self._hook: Call | None = None
        self._owes_on_stop = True
        self._restart_due = False
        self._restarts: deque[float] | None = None

    def is_ordinary(self) -> bool:
        return not (self.paused or self.stopping)

    def check_open(self) -> None:
        if self.stopping:
            raise self._stopped("is stopping")

    def start(self, reply: Reply) -> Call:
        """Run `on_start` as a wait of the spawning turn, if there is one."""
        self.paused, self._owes_on_stop = True, False
        call = self._run_hook("on_start", self._start)
        call.reply, call.owner = reply, current_turn.get()
        if (turn := call.owner) is not None and (chain := chain_of(turn)) is not None:
            call.chain, call.hops = chain, turn.hops
        call.enlist()
        self._cell.settle()
        return call

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.chores.stop_timers()
            for call in list(self._cell.door or ()):
                call.fail(self._stopped("is stopping"))
            self._cell.settle()

    def await_stop(self, call: Call, from_turn: bool) -> None:
        call.state = AWAITING_STOP
        self.stop_waits[call] = None
        self.stop()
        if call.state != DONE:
            self._cell.domain.watcher.notice(call, from_turn)

    def forget_stop(self, call: Call) -> None:
        del self.stop_waits[call]
        self._cell.domain.watcher.forget(call)

    def is_restart(self, call: Call) -> bool:
        return call is self._hook and call.method == "restart"

    def faulted(self, call: Call, error: BaseException) -> None:
        """Decide on a restart. The failed turn still holds its slot."""
        cell, restart = self._cell, self._cell.plan.restart
        assert restart is not None
        if self._restart_due or (call is self._hook and call.method != "restart") or self.ended:
            return
        now = cell.domain.time()
        restarts = self._restarts = self._restarts or deque()
        while restarts and restarts[0] <= now - restart.within:
            restarts.popleft()
        self.paused = True
        if len(restarts) < restart.limit:
            restarts.append(now)
            self._restart_due = True
            cell.domain.emit(ActorRestarted, address=cell.address, error_type=type(error).__name__)
        else:
            cell.domain.emit(ActorFailed, address=cell.address, error_type=type(error).__name__)
            self.abandon("stopped after failing more often than its Restart allows")
        cell.settle()

    def abandon(self, why: str) -> None:
        """Stop without serving the calls that wait."""
        self.paused = self.stopping = True
        self._restart_due = False
        self.chores.stop_timers()
        for call in reversed(list(self._cell.waiting())):
            call.fail(self._stopped(why))

    def turn_ended(self, call: Call) -> None:
        if call is self._hook:
            self._hook = None
            if self.paused and not self._restart_due:
                self.abandon("failed to start")

    def advance(self) -> None:
        cell = self._cell
        if cell.running or cell.guests or self.ended:
            return
        if self._restart_due:
            self._restart_due = False
            hook = self._run_hook("restart", self._restart)
            hook.chain = replace(hook.chain, priority=_RESTART_PRIORITY)
        elif self.stopping and not cell.has_waiting():
            busy = self.chores.tasks or has_hook(cell.actor, "on_stop")
            if self._owes_on_stop and busy:
                self._owes_on_stop = False
                self._run_hook("on_stop", self._retire_instance)
            else:
                self.end()

    def end(self) -> None:
        self.ended = self.stopping = True
        self.chores.cancel()
        self._cell.domain.remove(self._cell)
        for call in list(self.stop_waits):
            if call.is_open() and call.reply is not None:
                call.reply.set_result(None)
            call.cancel()

    def _run_hook(self, name: str, body: Callable[[], Awaitable[None]]) -> Call:
        self._hook = self._cell.domain.internal_call(self._cell, name, body)
        self._cell.occupy(self._hook)
        return self._hook

    async def _start(self) -> None:
        await self._cell.actor.on_start()
        self.paused, self._owes_on_stop = False, True

    async def _retire_instance(self) -> None:
        await self.chores.finish()
        await self._cell.actor.on_stop()

    async def _restart(self) -> None:
        cell = self._cell
        if self._owes_on_stop:
            self._owes_on_stop = False
            try:
                await self._retire_instance()
            except Exception as error:
                cell.domain.report_lost(cell.address, "on_stop", error)
        await self.chores.finish()
        construct(cell)
        await self._start()

    def _stopped(self, why: str) -> ActorStopped:
        return ActorStopped(f"{self._cell.address} {why}. Spawn it again, or call another actor")
