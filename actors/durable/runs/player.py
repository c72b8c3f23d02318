"""One pass through a run's handler. It owns the steps and waits that are open.

A step or wait is known by its scope, its name, and how many of that name the scope has had. If the
journal has its outcome, that is given at once. If not, it is carried out and then recorded.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Final, NoReturn, Protocol, TypeVar

from msgspec.structs import replace

from unknot.actors.durable.committed import check_size
from unknot.actors.durable.runs.errors import read_error, write_error
from unknot.actors.durable.runs.graphs import GraphNode, graph_node
from unknot.actors.durable.runs.journal import Journal
from unknot.actors.durable.runs.records import Outcome, Signal, Timer, digest_of
from unknot.actors.durable.runs.replay_order import ReplayOrder
from unknot.actors.durable.runs.timeline import Timeline
from unknot.actors.kernel.call import Call
from unknot.actors.kernel.chain import Options, current_options
from unknot.actors.kernel.wait import Task, Wait
from unknot.core.errors import InvalidCall, RunCancelled, StoreError
from unknot.core.keys import CallKey
from unknot.values import Codec, Refs, Unfit, encode

T = TypeVar("T")

_FAILURE: Final = "failure"
"""The key of the outcome of a whole run that is being compensated."""
_LONG_WAIT: Final = 10.0
"""After a wait this long, a turn's age counts anew. It is longer than a pause between tries, so a
run that only tries again is seen to be stuck."""
_BLAMELESS_AFTER: Final = 0.05
"""A run that has only waited for this long is not counted as a crash. By then its other branches
have begun their steps."""
_LEFT_SLACK: Final = 1.0
_REPLAY_SECONDS: Final = 1.0
"""How long a question waits for a handler that is outside any step, as in an agent library."""
NOTHING: Final = Codec(None)


class Stage(Protocol):
    """What a player needs of its run."""

    journal: Journal
    refs: Refs

    @property
    def id(self) -> str: ...

    def now(self) -> float: ...

    def pause(self, why: str) -> None: ...

    def suspend(self, *, lost_store: bool = False) -> None: ...

    def rest_until(self, when: float | None) -> None:
        """The run only waits, at the latest until then. None says that it works again."""

    def progressed(self) -> None: ...

    def state_bytes(self) -> bytes: ...


class Scope:
    """A place in a run: its top, one of its steps or waits, or a branch within either."""

    def __init__(
        self, player: "Player", key: str, name: str, outer: "Scope | None", *, is_step: bool
    ) -> None:
        self.player = player
        self.key = key
        self.name = name
        self.around: Scope | None = outer.step if outer else None
        """The step that it is in."""
        self.step: Scope | None = self if is_step else self.around
        self.node = graph_node()
        """The LangGraph node in which it was opened."""
        self.counts: Counter[str] = Counter()
        self.open_names: set[str] = set()
        self.waiting = 0
        """How many steps or waits are open in it. A step with none is at work itself."""
        self.digest = b""
        self.began = 0.0
        self.task: Task | None = None
        self.is_cancelled = False
        self.fault: Exception | None = None

    def child(self, name: str, kind: str = "step") -> "Scope":
        slot = f"{kind} {name}"
        if (node := self._node_within()) is not None and self.resumes(node):
            slot = f"{node.task} {slot}"
        self.counts[slot] += 1
        key = digest_of(f"{self.key} {self.counts[slot]} {slot}".encode(errors="replace")).hex()
        return Scope(self.player, key, name, self, is_step=kind == "step")

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_options.set(replace(current_options.get() or Options(), scope=self))
        try:
            yield
        finally:
            current_options.reset(token)

    def _node_within(self) -> GraphNode | None:
        """The present node, if its graph runs inside this step, whose repeat may skip it."""
        node = graph_node()
        return None if self.step is None or node == self.step.node else node

    def resumes(self, node: GraphNode) -> bool:
        """Whether the node is sure to have the same task when this step runs again."""
        is_own = self.step is not None and node.thread == self.step.key
        return (is_own and node.is_sync) or (self.around is not None and self.around.resumes(node))

    def check_emit(self) -> None:
        if self._node_within() is not None:
            raise InvalidCall(
                "the item was not emitted: a resumed graph skips the nodes that had ended, so it "
                'would be lost. In a node, write `await step("say", emit, item)`'
            )

    # What the kernel asks.

    def is_in_step(self) -> bool:
        return self.step is not None

    def key_for(self, address: str, method: str) -> CallKey:
        if self.step is None:
            raise InvalidCall(
                f"{address}.{method} was not called: a run would call it again at each replay. "
                f'Write `await step("{method}", ref.{method}, ...)`'
            )
        if (node := self._node_within()) is not None and not self.resumes(node):
            raise InvalidCall(
                f"{address}.{method} was not called: once its graph had resumed, it could get an "
                "earlier node's reply. Run the graph with `current_call().key` as its thread_id "
                'and with durability="sync", or make the call in a step with a name of its own'
            )
        return CallKey("step", self.child(f"{address}.{method}", "call").key)

    def call_id(self) -> str | None:
        return None if self.step is None else self.step.key

    async def spend(self, draw: Callable[[], Awaitable[None]]) -> None:
        if self.step is None:  # it is a step of its own, which any number of branches may take
            await self.player.step(self.child("spend", "branch"), "spend", b"", draw, NOTHING)
        else:
            await draw()
            await self.player.flush()

    async def stand_by(self, work: Awaitable[T]) -> T:
        return await self.player.stand_by(self.step, work)


class Rest(Wait):
    """A run's wait for a signal or a time. It is in snapshots, and leads nowhere in the graph."""

    what: str

    @property
    def label(self) -> str:
        return self.what

    def is_expected(self) -> bool:
        return True

    def locate(self, graph: object) -> None:
        return None


class Player:
    def __init__(self, stage: Stage, turn: Call, run_id: str) -> None:
        self._stage = stage
        self._journal = stage.journal
        self._turn = turn
        self._timeline = Timeline(turn, run_id, stage.id)
        self.root = Scope(self, run_id, "", None, is_step=False)
        self.open: dict[Scope, None] = {}
        """The steps and waits that are being carried out."""
        self._steps = 0
        self._working = 0
        """How many steps are at work themselves."""
        self._rests: dict[Rest, float] = {}
        self._listeners: dict[Rest, tuple[str, Codec]] = {}
        self._order = ReplayOrder(turn.home.loop)
        self._is_stopping = False
        self.is_over = False
        self.is_undoing = False
        recorded = (each for _, each in self._journal.outcomes.values())
        self._owes_cancel = any(each.kind == "cancelled" for each in recorded)
        """Until the replay has raised it. New code may lack the step that did, or put it later."""
        self._watched: tuple[Scope, bytes] | None = None

    # What the handler asks for.

    async def step(
        self,
        outer: Scope,
        name: str,
        digest: bytes,
        work: Callable[[], Awaitable[Any]],
        codec: Codec,
    ) -> Any:
        if name in outer.open_names:
            raise InvalidCall(
                f"two steps named {name!r} are open at once, so a replay could swap their results: "
                'give each its own name, as in step(f"search {query}", ...)'
            )
        scope = outer.child(name)
        scope.digest = digest
        outer.open_names.add(name)
        try:
            outcome, error = await self._replayed(scope), None
            if outcome is None:
                outcome, error = await self._carry_out(scope, self._work(scope, work, codec))
            if error is not None:
                raise error
            return await self._value_of(outcome, codec)
        finally:
            outer.open_names.discard(name)

    async def wait(
        self, outer: Scope, signal: str | None, seconds: float | None, codec: Codec
    ) -> Any:
        """For the next signal of a name or, if there is none, only for the time."""
        scope = outer.child(
            f"the signal {signal}" if signal else f"a sleep of {seconds!r} s", "wait"
        )
        outcome = await self._replayed(scope)
        if outcome is None:
            outcome, _ = await self._carry_out(scope, self._rest(scope, signal, seconds, codec))
        return await self._value_of(outcome, codec)

    async def emit(self, scope: Scope, item: object) -> None:
        self._check_not_over()
        scope.check_emit()
        try:
            check_size(data := encode(item, self._stage.refs))
        except Unfit as error:
            raise InvalidCall(f"the item was not emitted: {error}") from None
        self._journal.emit(data, scope.step.key if scope.step else "")
        if self._journal.is_behind():
            await self.flush()

    async def flush(self) -> None:
        try:
            await self._journal.flush()
        except StoreError:
            self._stage.suspend(lost_store=True)
            await self._unwind()

    def note_use_of_state(self) -> None:
        """A replay skips a step, and with it any change to the state. So such a change is refused.

        The state is compared whenever it passes from a step to other code.
        """
        scope = (current_options.get() or Options()).scope
        self._hand_state_to(scope.step if isinstance(scope, Scope) else None)

    def _hand_state_to(self, step: Scope | None) -> None:
        if self._watched is not None and self._watched[0] is not step:
            (user, before), self._watched = self._watched, None
            if self._stage.state_bytes() != before:
                user.fault = RuntimeError(
                    f"the step {user.name!r} changed the state, which a replay would not do again: "
                    "return the value from the step, and change the state after it"
                )
        if step is not None and self._watched is None:
            self._watched = step, self._stage.state_bytes()

    # What the run asks for.

    def check_signal(self, name: str, data: bytes) -> None:
        """Raises `InvalidCall` if a wait is open for such a signal, and could not take this one."""
        for wanted, codec in self._listeners.values():
            if wanted == name and (error := self._misfit(name, data, codec)) is not None:
                raise error

    def on_signal(self) -> None:
        for rest in self._listeners:
            _wake(rest.reply)

    def on_cancel(self) -> None:
        """Their outcomes are recorded together, so that a replay sees all of them or none."""
        for scope in self.open if self._journal.is_cancel_due and not self.is_undoing else ():
            if scope.around is None and scope.task is not None and not scope.is_cancelled:
                self._journal.add(self._outcome(scope, "cancelled"))
                scope.is_cancelled = True
                scope.task.cancel()

    def stop(self) -> None:
        """Begin nothing more, and have the run suspended once no step is at work."""
        self._is_stopping = True
        self._stop_if_quiet()

    def end(self) -> None:
        """Nothing more is recorded. Steps that the handler has left running are cancelled."""
        self.is_over = True
        for scope in self.open:
            if scope.task is not None and scope.task is not self._turn.runner:
                scope.task.cancel()

    async def record_failure(self, error: Exception) -> None:
        """Before any compensation. From then on the run fails, whatever new code would do."""
        if _FAILURE not in self._journal.outcomes:
            now = self._stage.now()
            self._journal.add(Outcome(_FAILURE, "", b"", now, now, "error", write_error(error)))
            await self.flush()

    async def raise_recorded_failure(self) -> None:
        if (found := self._journal.outcomes.get(_FAILURE)) is not None:
            await self._value_of(found[1], NOTHING)

    def listens_for(self) -> list[str]:
        return sorted({name for name, _ in self._listeners.values()})

    async def until_replayed(self) -> None:
        """So that a run which was woken only to be asked about is not taken for a busy one."""
        until = self._turn.home.time() + _REPLAY_SECONDS
        while not (self.open or self._has_ended()) and self._turn.home.time() < until:  # noqa: ASYNC110
            await asyncio.sleep(_REPLAY_SECONDS / 500)
        await self._order.until_quiet()

    def is_resting(self) -> bool:
        return bool(self._rests) and not self._steps

    async def stand_by(self, step: Scope | None, work: Awaitable[T]) -> T:
        """The step waits for others. A run that only waits is not what takes a process down."""
        timer = self._turn.home.loop.call_later(_BLAMELESS_AFTER, self._excuse_if_idle)
        began = self._turn.home.time()
        try:
            with self.waiting_in(step):
                return await work
        finally:
            timer.cancel()
            if (now := self._turn.home.time()) - began > _LONG_WAIT:
                self._turn.woke_at = now

    def _excuse_if_idle(self) -> None:
        if not self._working and not self._has_ended():
            self._stage.progressed()

    @contextmanager
    def waiting_in(self, step: Scope | None) -> Iterator[None]:
        """In the block, the step is not at work itself."""
        self._count(step, 1)
        try:
            yield
        finally:
            self._count(step, -1)

    # Replaying.

    async def _replayed(self, scope: Scope) -> Outcome | None:
        self._check_not_over()
        if (found := self._journal.outcomes.pop(scope.key, None)) is None:
            return None
        offset, outcome = found
        if outcome.digest != scope.digest:
            await self._pause(f"the step {scope.name!r} came with other arguments than it had")
        if self._turn.home.recorder.is_on:
            self._timeline.recall(scope, outcome, self._stage.now())
        if outcome.kind == "left":
            # The handler's own timeout or race ended it, and should get the time to do so again.
            await asyncio.sleep(outcome.ended - outcome.began + _LEFT_SLACK)
            return None
        await self._order.place_for(offset)
        return outcome

    async def _value_of(self, outcome: Outcome, codec: Codec) -> Any:
        if outcome.kind == "cancelled":
            self._owes_cancel = False
            raise RunCancelled(f"the run of {self._turn.label} was cancelled")
        if outcome.kind == "timeout":
            return None
        try:
            if outcome.kind == "value":
                return codec.decode(outcome.data, self._stage.refs)
            error = read_error(outcome.data)
        except ValueError as misfit:
            await self._pause(f"the record of {outcome.name!r} no longer fits: {misfit}")
        raise error

    # Carrying out.

    async def _carry_out(
        self, scope: Scope, work: Coroutine[Any, Any, tuple[Outcome, Exception | None]]
    ) -> tuple[Outcome, Exception | None]:
        """Await the work, and store its outcome. An exception of its own comes back as it is."""
        scope.began, scope.task = self._stage.now(), asyncio.current_task()
        is_step, error = scope.step is scope, None
        self.open[scope] = None
        try:
            with self.waiting_in(scope.around), self._timeline.timing(scope) as note:
                self._check_not_over()
                self._journal.check_room()
                if self._is_stopping:
                    await self._turn.home.loop.create_future()  # until the run is suspended
                self._enter(is_step, 1)
                try:
                    outcome, error = await self._unless_cancelled(scope, work)
                    scope.task = None
                    note(outcome, error)
                    await self.flush()
                finally:
                    self._enter(is_step, -1, was_waiting=bool(scope.waiting))
        finally:
            work.close()
            del self.open[scope]
        self._stage.progressed()
        return outcome, error

    async def _unless_cancelled(
        self, scope: Scope, work: Awaitable[tuple[Outcome, Exception | None]]
    ) -> tuple[Outcome, Exception | None]:
        assert scope.task is not None
        is_due = self._journal.is_cancel_due or self._owes_cancel
        if is_due and scope.around is None and not self.is_undoing:
            outcome, error = self._outcome(scope, "cancelled"), None
        else:
            try:
                outcome, error = await work
            except asyncio.CancelledError:
                if not scope.is_cancelled:
                    if not self._has_ended():
                        self._journal.add(self._outcome(scope, "left"))
                        self._journal.flush_soon()
                    raise
            if scope.is_cancelled:  # that is recorded already, whatever the work made of it
                if scope.task.uncancel():
                    raise asyncio.CancelledError
                return self._outcome(scope, "cancelled"), None
        self._check_not_over()
        self._journal.add(outcome)
        return outcome, error

    async def _work(
        self, scope: Scope, work: Callable[[], Awaitable[Any]], codec: Codec
    ) -> tuple[Outcome, Exception | None]:
        self._journal.retract(scope.key)
        try:
            with scope.entered():
                result = await work()
            self._hand_state_to(None)
            if scope.fault is not None:
                raise scope.fault
            return self._outcome(scope, "value", self._stored(scope, result, codec)), None
        except Exception as error:
            return self._outcome(scope, "error", write_error(error)), error

    def _stored(self, scope: Scope, result: object, codec: Codec) -> bytes:
        try:
            check_size(data := codec.encode(result, self._stage.refs))
        except Unfit as error:
            raise InvalidCall(
                f"the result of the step {scope.name!r} cannot be stored: {error}. Return a value "
                "that can cross a border, and name its class in the function's return annotation",
                started=True,
            ) from None
        return data

    async def _rest(
        self, scope: Scope, name: str | None, seconds: float | None, codec: Codec
    ) -> tuple[Outcome, Exception | None]:
        journal, loop = self._journal, self._turn.home.loop
        if seconds is not None and scope.key not in journal.timers:
            journal.add(Timer(scope.key, scope.began + seconds))
        until = journal.timers.get(scope.key, math.inf)
        while True:
            signals = journal.signals.get(name or "")
            if signals and signals[0].sent <= until:
                return self._taken(scope, signals.popleft(), codec), None
            if self._stage.now() >= until:
                return self._outcome(scope, "timeout"), None
            rest = Rest(woken := loop.create_future(), self._turn, self._turn.home, scope.name)
            alarm = (
                None
                if until == math.inf
                else loop.call_later(max(until - self._stage.now(), 1e-6), _wake, woken)
            )
            if name is not None:
                self._listeners[rest] = name, codec
            try:
                await self.flush()
                rest.enlist()
                self._rests[rest] = until
                self._report_rest()
                await woken
            finally:
                if alarm is not None:
                    alarm.cancel()
                self._turn.woke_at = loop.time()
                rest.leave()
                self._listeners.pop(rest, None)
                self._rests.pop(rest, None)
                self._report_rest()

    def _taken(self, scope: Scope, signal: Signal, codec: Codec) -> Outcome:
        error = self._misfit(signal.name, signal.data, codec)
        kind, data = ("error", write_error(error)) if error else ("value", signal.data)
        outcome = self._outcome(scope, kind, data)
        outcome.signal = signal.id
        return outcome

    def _misfit(self, name: str, data: bytes, codec: Codec) -> InvalidCall | None:
        try:
            codec.decode(data, self._stage.refs)
        except Unfit as error:
            return InvalidCall(f"the signal {name!r} does not fit what the run receives: {error}")
        return None

    def _outcome(self, scope: Scope, kind: Any, data: bytes = b"") -> Outcome:
        return Outcome(
            scope.key, scope.name, scope.digest, scope.began, self._stage.now(), kind, data
        )

    # Stopping.

    def _enter(self, is_step: bool, change: int, *, was_waiting: bool = False) -> None:
        if is_step:
            self._steps += change
            self._working += 0 if was_waiting else change
            self._report_rest()
        self._stop_soon()

    def _count(self, step: Scope | None, change: int) -> None:
        if step is not None:
            was_at_work = not step.waiting
            step.waiting += change
            if step in self.open:
                self._working += (not step.waiting) - was_at_work
        self._stop_soon()

    def _report_rest(self) -> None:
        if not self._has_ended():
            self._stage.rest_until(min(self._rests.values()) if self.is_resting() else None)

    def _stop_soon(self) -> None:
        """Not at once, so that a run whose last step has ended can finish."""
        if self._is_stopping:
            self._turn.home.loop.call_soon(self._stop_if_quiet)

    def _stop_if_quiet(self) -> None:
        if not self._working and not self._has_ended():
            self._stage.suspend()

    def _has_ended(self) -> bool:
        return self.is_over or self._turn.cancelled or self._turn.home.halted

    def _check_not_over(self) -> None:
        if self._has_ended():
            raise asyncio.CancelledError

    async def _pause(self, why: str) -> NoReturn:
        self._stage.pause(why)
        await self._unwind()

    async def _unwind(self) -> NoReturn:
        """The turn has been cancelled. This may be its own task, which must take that in."""
        await asyncio.sleep(0)
        raise asyncio.CancelledError


def _wake(future: Any) -> None:
    if not future.done():
        future.set_result(None)
