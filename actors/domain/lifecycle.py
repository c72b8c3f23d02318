"""The life of one actor: starting, replacing and stopping its instances.

A `Lifecycle` is its mailbox's supervisor. It owns the hooks, the instance's background work and the
list of its children. Hooks run one at a time, with no other turn beside them. Each instance whose
`on_start` succeeded gets one `on_stop`, in the same task, and its children stop after that.

An actor with no hook, restart or background work gets a lifecycle only when it is stopped.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Final, Literal

import anyio
from msgspec import Struct
from msgspec.structs import replace

from unknot.actors.domain.background import ActorWork, new_hook
from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.restarts import Restart, RestartHistory, is_fault
from unknot.actors.kernel.background import Work
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.handlers import handlers_of
from unknot.actors.kernel.instance import Instance, has_hook, under_construction
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.outcome import with_started
from unknot.actors.kernel.patience import fail_all_but_tells
from unknot.actors.kernel.scheduler import KeptTask
from unknot.actors.kernel.wait import Graph, Reply, Task, current_activity
from unknot.actors.refs import Ref
from unknot.core.checks import require_async
from unknot.core.errors import ActorStopped, UnknotError
from unknot.core.events import ActorFailed, ActorRestarted
from unknot.core.log import log, text_of
from unknot.core.recovery import Node

Factory = Callable[[], Any]
State = Literal["serving", "starting", "backing off", "retiring", "vacant", "ended"]

SERVING: Final = "serving"  # it has an instance, which is owed an `on_stop`
STARTING: Final = "starting"  # a hook makes an instance, or runs its `on_start`
BACKING_OFF: Final = "backing off"  # that hook waits before it makes one
RETIRING: Final = "retiring"  # a hook runs `on_stop`
VACANT: Final = "vacant"  # its last instance has retired, or failed to start
ENDED: Final = "ended"

TRANSITIONS: Final[dict[State, frozenset[State]]] = {
    SERVING: frozenset({STARTING, RETIRING, ENDED}),
    STARTING: frozenset({BACKING_OFF, SERVING, VACANT, ENDED}),
    BACKING_OFF: frozenset({STARTING, ENDED}),
    RETIRING: frozenset({VACANT, ENDED}),
    VACANT: frozenset({STARTING, ENDED}),
    ENDED: frozenset(),
}

_RENEWAL_RETRY_SECONDS = 1.0
_TOP_PRIORITY = 2**63 - 1
"""The priority of a hook that makes a new instance, so that in a knot its callers give way."""


def construct(mailbox: Mailbox, factory: Factory) -> None:
    """Make an instance, and have the mailbox serve it."""
    token = under_construction.set(mailbox)
    try:
        actor: object = factory()
    finally:
        under_construction.reset(token)
    if isinstance(actor, Ref) or not isinstance(actor, Instance):
        if inspect.iscoroutine(actor):
            actor.close()
        raise TypeError(
            f"the factory of {mailbox.address} returned {actor!r}, which is not an Actor: "
            "subclass unknot.Actor, and put async set-up in on_start"
        )
    if (other := getattr(actor, "__unknot__", mailbox)) is not mailbox:
        raise ValueError(
            f"the factory of {mailbox.address} returned the actor that was spawned as "
            f"{other.address}: make a new instance for each"
        )
    for hook in ("on_start", "on_stop"):
        if has_hook(actor, hook):
            require_async(f"the hook {hook}", getattr(actor, hook))
    object.__setattr__(actor, "__unknot__", mailbox)
    mailbox.serve(actor, handlers_of(type(actor)))


def not_started(address: str, what: str, cause: BaseException) -> UnknotError:
    """The error for calls that waited for an instance which failed to start."""
    if isinstance(cause, UnknotError):
        return with_started(cause, False)
    if isinstance(cause, Exception):
        log.error("%s could not be %s", address, what, exc_info=cause)
    error = ActorStopped(
        f"{address} could not be {what}: {type(cause).__name__}: {text_of(cause)[:1000]}. "
        "A later call tries again"
    )
    error.__cause__ = cause
    return error


class Lifecycle:
    """One actor's supervisor.

    Its `state` says where the instance is, and `_goal` what is to become of the actor.
    """

    _retries_renewal = True

    def __init__(self, mailbox: Mailbox, directory: Directory, closing: Closing) -> None:
        self.mailbox = mailbox
        self._directory = directory
        self._closing = closing
        self.work = ActorWork(mailbox)
        self.state: State = SERVING
        self._goal: Literal["serve", "stop", "abandon"] = "serve"
        """It only moves on. A stop serves the calls that were taken, and an abandon does not."""
        self._hook: Call | None = None
        """The hook that starts or retires an instance, while it runs."""
        self.awaits_children = False
        """True while a hook waits for the children to stop."""
        self.stops_after: Lifecycle | None = None
        """At shutdown it outlasts this actor: its parent, or one whose `on_start` spawned it."""
        self.parent: Lifecycle | None = None
        self._children: dict[Lifecycle, None] = {}
        self._factory: Factory | None = None
        self._restarts: RestartHistory | None = None
        self._restart_delay: float | None = None
        """Set from a fault until the next instance begins to start."""
        self._renewing = False
        """Whether that is for `renew`, and not for a fault."""
        self._kept: KeptTask | None = None
        mailbox.supervisor = self

    @property
    def stopping(self) -> bool:
        return self._goal != "serve"

    @property
    def ended(self) -> bool:
        return self.state is ENDED

    def restart_with(self, factory: Factory, restart: Restart) -> None:
        self._factory, self._restarts = factory, RestartHistory(restart)

    def adopt(self, child: "Lifecycle") -> None:
        self._children[child] = None
        child.parent = child.stops_after = self

    def forget_child(self, child: "Lifecycle") -> None:
        self._children.pop(child, None)

    def ancestor_at(self, address: str) -> "Lifecycle | None":
        """This actor, its parent, or one further up."""
        lifecycle: Lifecycle | None = self
        while lifecycle is not None and lifecycle.mailbox.address != address:
            lifecycle = lifecycle.parent
        return lifecycle

    def is_starting(self, call: object) -> bool:
        return call is self._hook and self.state is STARTING

    # What the actor asks for.

    def start_soon(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Task:
        if self.ended:
            self.mailbox.check_open()
        return self.work.start_soon(fn, args)

    def every(self, seconds: float, fn: Work) -> None:
        if not self.stopping and not self._closing.stops_timers:
            self.work.every(seconds, fn)

    # Starting and stopping.

    def start(self, reply: Reply) -> Call:
        """Run `on_start` as a wait of the current activity, and on its chain."""
        hook = new_hook(self.mailbox, "on_start", self._run_on_start)
        spawner = current_activity.get()
        if spawner is not None and spawner.chain is not None:
            hook = replace(hook, chain=spawner.chain, hops=spawner.hops)
        hook = replace(hook, reply=reply, owner=spawner)
        hook.enlist()
        self._begin_starting(hook)
        if spawner is not None and spawner.home is not hook.home:
            hook.home.vertices.publish(hook)
        if hook.chain.deadline is not None:
            hook.home.deadlines.watch(hook, hook.chain.deadline)
        return hook

    def stop(self) -> None:
        """Refuse new calls, finish those taken, and then run `on_stop`."""
        if not self.stopping:
            self._goal = "stop"
            self.mailbox.close("is stopping")
            self.work.stop_timers()
            self._stop_runs()
            self._drop_needless_restart()
            self.mailbox.dispatch()

    def answer_when_stopped(self, call: Call, from_turn: bool) -> None:
        self.mailbox.park(call, _Stopping(self.mailbox))
        self.stop()
        if not call.is_done():
            call.site.watcher.notice(call, from_turn)

    async def stop_and_wait(self) -> None:
        """As a wait of the current activity, so that a knot through it is found."""
        if self.ended:
            return
        mailbox, waiter = self.mailbox, current_activity.get()
        home, reply = mailbox.home, mailbox.home.loop.create_future()
        chain = (waiter and waiter.chain) or home.new_chain()
        call = Call(reply, waiter, home, chain, 1, "stop", mailbox, "stop", (), {})
        call.enlist()
        home.vertices.publish(call)
        self.answer_when_stopped(call, waiter is not None)
        try:
            await reply
        finally:
            call.leave()

    def renew(self, factory: Factory) -> None:
        """Replace an instance whose memory cannot be trusted. This counts as no restart.

        If the new one fails to start, so do the calls that wait, and it is tried again each second.
        Tells that were taken stay in the mailbox.
        """
        if self.state is SERVING and self._may_be_replaced():
            self._factory, self._restart_delay, self._renewing = factory, 0.0, True
            self.mailbox.pause()

    def abandon(self, why: str, error: UnknotError | None = None) -> None:
        """Stop without serving the calls that wait. They get `error`, or else `ActorStopped`."""
        self._goal, self._restart_delay = "abandon", None
        self.mailbox.pause()
        if error is not None:
            self._fail_waiting(error)
        self.mailbox.close(why)
        self.work.stop_timers()
        self._fail_waiting(self.mailbox.stopped_error())

    def end(self) -> None:
        """Take the actor out of its domain, with no further hook."""
        if self.ended:
            return
        self._enter(ENDED)
        self._goal = "abandon"
        self.mailbox.close("has stopped")
        self._stop_runs()
        self.work.cancel()
        self._release_kept_task()
        self._directory.remove(self.mailbox)
        if self.parent is not None:
            self.parent.forget_child(self)
        for child in reversed(list(self._children)):
            child.stop()
        self._answer_stops()

    # What the mailbox reports.

    def turn_ended(self, call: Call, error: BaseException | None) -> None:
        if self.state is ENDED:  # a property would add 1% to every call, here and in `on_idle`
            return
        if call is self._hook:
            self._hook, was_starting = None, self.state is STARTING
            self._enter(SERVING if was_starting and error is None else VACANT)
            if was_starting:
                self._after_starting(call, error)
        elif error is not None and self._restarts is not None and is_fault(error):
            is_retry = call.call_key is not None and call.call_key.has_failed
            self._replace_instance(type(error).__name__, counts=not is_retry)

    def on_rest(self) -> None:
        """Only a hosted actor is passivated for that."""

    def on_idle(self) -> None:
        delay = self._restart_delay
        if (delay is None and self._goal == "serve") or self.ended:
            return
        if self.mailbox.has_waiting() and delay is None:
            return
        if self.mailbox.readers:
            self.mailbox.end_reading()
        elif self._must_retire():
            self._begin_retiring()
        elif delay is not None:
            self._restart_delay = None
            body = partial(self._run_restart, delay)
            self._begin_starting(self._urgent_hook("restart", body, quiet=self._renewing))
        else:
            self.end()

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state

    def _stop_runs(self) -> None:
        if self.mailbox.desk is not None:
            self.mailbox.desk.stop()

    def _may_be_replaced(self) -> bool:
        return self._restart_delay is None and self._goal != "abandon"

    def _begin_retiring(self) -> None:
        is_replaced = self._restart_delay is not None
        new = self._urgent_hook if is_replaced else partial(new_hook, self.mailbox)
        self._enter(RETIRING)
        self._hook = new("on_stop", self._run_on_stop)
        kept, self._kept = self._kept, None
        self.mailbox.run_hook(self._hook, kept)

    def _begin_starting(self, hook: Call) -> None:
        self._enter(STARTING)
        self._hook, self._kept = hook, KeptTask(self._on_interrupt)
        self.mailbox.pause()
        self.mailbox.run_hook(hook, self._kept)

    def _after_starting(self, hook: Call, error: BaseException | None) -> None:
        if error is not None or not has_hook(self.mailbox.actor, "on_stop"):
            self._release_kept_task()
        if error is None:
            hook.leave_chain()  # what it opened must outlive the spawner's deadline and budget
            self._renewing = False
            if self._goal != "abandon":
                self.mailbox.resume()
        elif hook.method != "restart" or (hook.cancelled and not is_fault(error)):
            if hook.method == "restart" and not self.stopping:
                self._directory.note_failed(self.mailbox.address, type(error).__name__)
            self._fail_to_start(error)
        elif not self._renewing:
            self._replace_instance(type(error).__name__)
        elif self.stopping or not self._retries_renewal:
            self._fail_to_start(error)
        else:
            failure = not_started(self.mailbox.address, "loaded again", error)
            fail_all_but_tells(self.mailbox.waiting(), failure)
            self._restart_delay = _RENEWAL_RETRY_SECONDS

    def _fail_to_start(self, error: BaseException) -> None:
        self.abandon("failed to start")

    def _fail_waiting(self, error: UnknotError) -> None:
        """Newest first, so that none takes the room that an older one leaves."""
        for call in reversed(list(self.mailbox.waiting())):
            call.fail(with_started(error, False))

    def _answer_stops(self) -> None:
        for call in self.mailbox.parked():
            if call.kind == "stop":
                call.answer(None)
                call.cancel()

    def _replace_instance(self, error_type: str, *, counts: bool = True) -> None:
        """One scheduled call `counts` towards the limit once, however often it is tried."""
        assert self._restarts is not None
        if not self._may_be_replaced():
            return
        home, address = self.mailbox.home, self.mailbox.address
        self.mailbox.pause()
        self._restart_delay = self._restarts.next_delay(home.time()) if counts else 0.0
        if self._restart_delay is not None:
            home.events.emit(ActorRestarted, address=address, error_type=error_type)
        else:
            self._directory.note_failed(address, error_type)
            home.events.emit(ActorFailed, address=address, error_type=error_type)
            self.abandon("stopped after failing more often than its Restart allows")

    def _drop_needless_restart(self) -> None:
        """A stop does not sit out a back-off for the sake of an instance that would get no call."""
        is_needless = self.state is BACKING_OFF and self.stopping and not self.mailbox.has_waiting()
        if is_needless and self._hook is not None:
            self._hook.cancel()

    def _on_interrupt(self) -> None:
        """Only `on_stop` can close what `on_start` opened, and so bring its error to light."""
        if self.stopping or self.state is not SERVING:
            return
        log.error("a task group or timeout that %s opened was cancelled", self.mailbox.address)
        if self._restarts is None:
            self._directory.note_failed(self.mailbox.address, "CancelledError")
            self.stop()
        else:
            self._replace_instance("CancelledError")
            self.mailbox.dispatch()

    def _must_retire(self) -> bool:
        has_teardown = self.work.tasks or self._children or has_hook(self.mailbox.actor, "on_stop")
        return self.state is SERVING and bool(has_teardown)

    def _release_kept_task(self) -> None:
        if self._kept is not None:
            self._kept.release()
            self._kept = None

    def _urgent_hook(self, name: str, body: Work, *, quiet: bool = False) -> Call:
        """With `quiet`, the calls that wait hear of its failure, so that is no lost error."""
        hook, outcome = new_hook(self.mailbox, name, body), None
        if quiet:
            outcome = hook.home.loop.create_future()
            outcome.add_done_callback(lambda done: done.cancelled() or done.exception())
        return replace(hook, reply=outcome, chain=replace(hook.chain, priority=_TOP_PRIORITY))

    # The hooks' bodies.

    async def _run_on_start(self) -> None:
        await self.mailbox.actor.on_start()

    async def _run_on_stop(self) -> None:
        # A task group from `on_start` may have failed, and only `on_stop` can leave its scope.
        with anyio.CancelScope(shield=True):
            await self.work.finish(self._closing.seconds)
        try:
            await self.mailbox.actor.on_stop()
        except Exception:
            await self._stop_children()
            raise
        await self._stop_children()

    async def _run_restart(self, delay: float) -> None:
        assert self._factory is not None
        # A failed `on_start`, or the last `on_stop`, may have left work and children behind.
        await self.work.finish(self._closing.seconds)
        await self._stop_children()
        if delay and not self.ended:
            await self._back_off(delay)
        construct(self.mailbox, self._factory)
        await self._run_on_start()

    async def _back_off(self, seconds: float) -> None:
        self._enter(BACKING_OFF)
        try:
            self._drop_needless_restart()
            await asyncio.sleep(seconds)
        finally:
            if not self.ended:
                self._enter(STARTING)

    async def _stop_children(self) -> None:
        self.awaits_children = True
        try:
            for child in list(self._children) if self._closing.hands_over else ():
                child.stop()  # side by side, since callers wait for a move
            while self._children:
                await next(reversed(self._children)).stop_and_wait()
        finally:
            self.awaits_children = False


class _Stopping(Struct):
    """What a call to `stop` is parked on: the turns that must end first, and then the hook."""

    mailbox: Mailbox

    @property
    def started(self) -> bool:
        return True

    @property
    def status(self) -> str:
        return "stopping"

    def leave(self, call: Call) -> None:
        call.site.watcher.forget(call)

    def describe(self, call: Call, key: str, graph: Graph) -> Node:
        return graph.node_for(key, "stop", graph.edges_to(self.mailbox.turns()), call)
