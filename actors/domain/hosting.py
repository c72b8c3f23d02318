"""Actors that exist on demand: one for each key of a hosted kind.

A `HostedKind` owns its `max_active` places, and the order in which its actors became idle. An actor
keeps one mailbox for as long as any call waits in it, even across a passivation, so no call is
failed or reordered by one. A newcomer that needs another's place starts only when that one has
left. A call that comes to that one meanwhile is taken only if another place can be found for it.
"""

import asyncio
import contextvars
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from unknot.actors.domain.closing import Closing
from unknot.actors.domain.directory import Directory
from unknot.actors.domain.lifecycle import Factory, Lifecycle, construct, not_started
from unknot.actors.domain.spawner import Spawner, SpawnOptions
from unknot.actors.kernel.background import Work
from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.deadlines import Timer
from unknot.actors.kernel.instance import has_hook
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.outcome import with_started
from unknot.actors.kernel.patience import PATIENCE_SECONDS, fail_all_but_tells, next_pause
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Home, Task
from unknot.core.address import check_key, parse
from unknot.core.errors import ActorNotFound, ActorStopped, CallDenied, UnknotError


class Hosting:
    """A domain's hosted kinds."""

    def __init__(
        self,
        home: Home,
        directory: Directory,
        spawner: Spawner,
        scheduler: Scheduler,
        closing: Closing,
    ) -> None:
        self._home = home
        self._directory = directory
        self._spawner = spawner
        self._scheduler = scheduler
        self._closing = closing
        self.kinds: dict[str, HostedKind] = {}

    def host(
        self, name: str, factory: Factory, options: SpawnOptions, idle: float, max_active: int
    ) -> None:
        prefix = f"{self._home.name}/{name}"
        if self._home.halted or self._closing.stops_actors:
            raise ActorStopped(f"{prefix} cannot be hosted: its federation has shut down")
        if name in self.kinds:
            raise ValueError(f"{prefix} is already hosted: choose another kind")
        self.kinds[name] = HostedKind(self._home, prefix, factory, options, idle, max_active)

    def clear(self) -> None:
        for kind in self.kinds.values():
            kind.close()
        self.kinds.clear()

    def kind_at(self, address: str) -> "HostedKind | None":
        domain, kind, key = parse(address)
        return self.kinds.get(kind) if key is not None and domain == self._home.name else None

    def activate(self, address: str, kind: "HostedKind") -> Mailbox:
        """Make the actor, and begin its `on_start`. Raises why it cannot be."""
        try:
            check_key(parse(address).key or "")  # another domain may send any text
        except ValueError as error:
            raise ActorNotFound(str(error)) from None
        predecessor = kind.make_room(address)
        supervise = partial(OnDemand, directory=self._directory, closing=self._closing, kind=kind)
        try:
            # The factory must see nothing of the caller who happens to come first.
            mailbox = self._scheduler.new_context().run(
                self._spawner.create, address, kind.factory, kind.options, supervise
            )
        except Exception as error:
            raise not_started(address, "activated", error) from error
        assert isinstance(mailbox.supervisor, OnDemand)
        mailbox.supervisor.activate(predecessor, has_instance=True)
        return mailbox


class HostedKind:
    """One kind's active actors. It chooses which to passivate, for idleness or to make room."""

    def __init__(
        self,
        home: Home,
        prefix: str,
        factory: Factory,
        options: SpawnOptions,
        idle: float,
        max_active: int,
    ) -> None:
        self.prefix = prefix
        self.factory = factory
        self.options = options
        self.active: dict[OnDemand, None] = {}
        self.turns_of_passivated = 0
        self._time = home.time
        self._idle = idle
        self._max_active = max_active
        self._leaving: dict[OnDemand, None] = {}
        """Passivating, in a place that has not been promised to a newcomer."""
        self._last_used: OrderedDict[OnDemand, float] = OrderedDict()
        """Oldest first. One that is found busy is dropped, and comes back when its work ends."""
        self._timer = Timer(home.loop, self._passivate_idle)

    def close(self) -> None:
        self._timer.set(None)

    def make_room(self, address: str) -> "OnDemand | None":
        """Returns the actor that must leave before a newcomer starts, if there is one.

        Raises `CallDenied` if every place is taken by a busy actor.
        """
        if len(self.active) + len(self._leaving) < self._max_active:
            return None
        leaving = next((each for each in self._leaving if not each.mailbox.has_waiting()), None)
        while leaving is None and self._last_used:
            if not (oldest := self._last_used.popitem(last=False)[0]).is_busy():
                (leaving := oldest).stop()
        if leaving is None:
            raise CallDenied(
                f"{address} was not activated: all {self._max_active:,} active actors of "
                f"{self.prefix} are busy. Try again later, or host it with a higher max_active"
            )
        self._leaving.pop(leaving, None)
        return None if leaving.ended else leaving

    def has_place(self, actor: "OnDemand") -> bool:
        return actor in self.active or actor in self._leaving

    def find_place_again(self, actor: "OnDemand") -> "OnDemand | None":
        """Like `make_room`, for a passivating actor whose place has gone to a newcomer."""
        predecessor = self.make_room(actor.mailbox.address)
        self._leaving[actor] = None
        return predecessor

    def enter(self, actor: "OnDemand") -> None:
        self._leaving.pop(actor, None)
        self.active[actor] = None
        self.used(actor)

    def used(self, actor: "OnDemand", *, by_tick: bool = False) -> None:
        if actor in self.active and not (by_tick and actor in self._last_used):
            now = self._last_used[actor] = self._time()
            self._last_used.move_to_end(actor)
            if len(self._last_used) == 1:
                self._timer.set(now + self._idle)

    def begin_leaving(self, actor: "OnDemand") -> None:
        if actor in self.active:
            self.leave(actor)
            self._leaving[actor] = None

    def leave(self, actor: "OnDemand") -> None:
        self.active.pop(actor, None)
        self._leaving.pop(actor, None)
        self._last_used.pop(actor, None)
        if not self._last_used:
            self._timer.set(None)

    def _passivate_idle(self, now: float) -> None:
        while self._last_used:
            actor, used_at = next(iter(self._last_used.items()))
            if used_at + self._idle > now:
                self._timer.set(used_at + self._idle)
                return
            del self._last_used[actor]
            if not actor.is_busy():
                actor.stop()


class OnDemand(Lifecycle):
    """The lifecycle of a hosted actor. Stopping it passivates it, and drops no call."""

    _retries_renewal = False  # the next call activates it anyway

    def __init__(
        self, mailbox: Mailbox, directory: Directory, closing: Closing, kind: HostedKind
    ) -> None:
        super().__init__(mailbox, directory, closing)
        self._kind = kind
        self._to_finish: deque[Call] | None = None
        """While it passivates: the calls that came before, which this instance still serves."""
        self._predecessor: OnDemand | None = None
        """While it passivates: the actor whose place it will take, if it has lost its own."""
        self._kept_since: dict[Call, float] | None = None
        """The tells that have waited through a failed activation, and since when."""
        self._retry: asyncio.TimerHandle | None = None
        """While it is set, the next activation waits."""

    def is_passivating(self) -> bool:
        return self._to_finish is not None

    def is_busy(self) -> bool:
        """Whether it has work that keeps it active. Ticks of `every` and waiting runs do not."""
        mailbox = self.mailbox
        if self.work.tasks or self._hook or mailbox.guests or mailbox.readers:
            return True
        is_resting = mailbox.desk is not None and mailbox.desk.is_resting()
        calls = (*mailbox.running, *mailbox.waiting(), *self._at_quota())
        return any(call.kind != "hook" and not (is_resting and call.is_run) for call in calls)

    def activate(self, predecessor: "OnDemand | None", *, has_instance: bool) -> None:
        self._kind.enter(self)
        mailbox = self.mailbox
        needs_hook = has_hook(mailbox.actor, "on_start") or mailbox.transactions is not None
        if needs_hook or predecessor is not None or not has_instance:
            body = partial(self._run_activation, predecessor, has_instance)
            self._begin_starting(self._urgent_hook("on_start", body, quiet=True))

    def start_soon(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Task:
        task = super().start_soon(fn, args)
        task.add_done_callback(lambda _: self._kind.used(self))
        return task

    def every(self, seconds: float, fn: Work) -> None:
        if not self.is_passivating():
            super().every(seconds, fn)

    def stop(self) -> None:
        if self._to_finish is None and not self.stopping:
            self._begin_passivating(deque(self.mailbox.waiting()))
            self.mailbox.dispatch()
        elif self._retry is not None:
            self._retry_in(0.0)

    def abandon(self, why: str, error: UnknotError | None = None) -> None:
        """Tells that were taken are kept for a later instance, since nobody can send them again."""
        mailbox, now = self.mailbox, self.mailbox.home.time()
        if self.ended or self._closing.stops_actors:
            super().abandon(why, error)
            return
        error = error or ActorStopped(f"{mailbox.address} {why}. A later call tries again")
        earlier, kept = self._kept_since or {}, {}
        for call in fail_all_but_tells(mailbox.waiting(), error):
            if now - (since := earlier.get(call, now)) < PATIENCE_SECONDS:
                kept[call] = since
            else:
                call.fail(with_started(error, False))
        if not kept:
            super().abandon(why, error)
            return
        self._kept_since, self._restart_delay = kept, None
        self._begin_passivating(deque())
        self._retry_in(next_pause(now - min(kept.values())))

    def end(self) -> None:
        if not self.ended:
            self._kind.turns_of_passivated += self.mailbox.completed + self.mailbox.guest_turns
        self._kind.leave(self)
        self._cancel_retry()
        self.mailbox.doorman = None
        super().end()

    def turn_ended(self, call: Call, error: BaseException | None) -> None:
        is_tick = call.kind == "hook" and not self.is_starting(call)
        if error is None and self.is_starting(call):
            self._kept_since = None
        super().turn_ended(call, error)
        if self._to_finish is None:
            self._kind.used(self, by_tick=is_tick)
        else:
            self._stop_runs()  # this turn may have been the start, which resumed them
            self._pause_if_finished(self._to_finish)

    def on_rest(self) -> None:
        self._kind.used(self)

    def on_idle(self) -> None:
        if self._to_finish is None or self.stopping or self._restart_delay is not None:
            super().on_idle()
        elif self.mailbox.readers:
            self.mailbox.end_reading()
        elif self._must_retire():
            self._begin_retiring()
        elif not self.mailbox.has_waiting() and (
            self._closing.stops_actors or not self._at_quota()
        ):
            self.end()
        elif self._retry is None:
            self._activate_anew()

    def _at_quota(self) -> list[Call]:
        return [call for call in self.mailbox.parked() if call.kind == "admission"]

    def _begin_passivating(self, to_finish: deque[Call]) -> None:
        self._kind.begin_leaving(self)
        self.work.stop_timers()
        self._to_finish, self.mailbox.doorman = to_finish, self._expect_call
        self._stop_runs()
        self._pause_if_finished(to_finish)

    def _expect_call(self) -> None:
        """A call has come that needs the next instance. Raises `CallDenied` if none can be had."""
        if not self._kind.has_place(self):
            self._predecessor = self._kind.find_place_again(self)
        if self._retry is not None:
            self._retry_in(0.0)

    def _retry_in(self, seconds: float) -> None:
        self._cancel_retry()
        loop = self.mailbox.home.loop
        self._retry = loop.call_later(seconds, self._retry_now, context=contextvars.Context())

    def _retry_now(self) -> None:
        self._retry = None
        self.mailbox.dispatch()

    def _cancel_retry(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None

    def _pause_if_finished(self, to_finish: deque[Call]) -> None:
        while to_finish and to_finish[0].state not in (QUEUED, BLOCKED):
            to_finish.popleft()
        if not to_finish:
            self.mailbox.pause()

    def _activate_anew(self) -> None:
        self._to_finish = None
        self._release_kept_task()
        self.work.cancel()
        predecessor, self._predecessor, self.mailbox.doorman = self._predecessor, None, None
        self.activate(predecessor, has_instance=False)
        self._answer_stops()

    def _fail_to_start(self, error: BaseException) -> None:
        self.abandon(
            "could not be activated", not_started(self.mailbox.address, "activated", error)
        )

    async def _run_activation(self, predecessor: "OnDemand | None", has_instance: bool) -> None:
        if predecessor is not None and predecessor.is_passivating():
            await predecessor.stop_and_wait()
        if not has_instance:
            await self._stop_children()  # a failed `on_start` may have left some
            construct(self.mailbox, self._kind.factory)
        await self._run_on_start()
