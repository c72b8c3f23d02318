"""The federation's scheduler. It owns every task in which a turn or background work runs.

Calls that hold a slot start in the order in which they got it. Each turn begins with a copy of the
context in which the federation was entered. After about a millisecond of turns, none starts until
the event loop has gone round, so that timers and I/O are never kept waiting by a queue.
"""

import asyncio
import contextvars
import itertools
import math
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from functools import partial
from typing import Any, cast

import anyio

from unknot.actors.kernel.background import Background, Work, compensate
from unknot.actors.kernel.call import Body, Call, Transactions
from unknot.actors.kernel.history import History
from unknot.actors.kernel.outcome import fail_turn
from unknot.actors.kernel.patience import PATIENCE_SECONDS, fail_all_but_tells, next_pause
from unknot.actors.kernel.recorder import Recorder
from unknot.actors.kernel.tasks import OwnedTask, TaskRecord
from unknot.actors.kernel.tracer import Tracing
from unknot.actors.kernel.wait import Activity, Home, Site, Task, current_activity
from unknot.core.errors import StoreError
from unknot.core.spans import YOUNG

REUSE_TASKS = True
"""Tests turn this off, to show that it changes nothing but speed."""

SLICE_SECONDS = 0.001
_MAX_TURNS_IN_A_ROW = 128
"""A slice also ends after this many turns, since no time passes in a simulation."""
_MAX_SPARE_WORKERS = 128
_PASSES_TO_LINGER = 4
"""The passes of the loop for which an idle worker waits for a call, which saves making a task."""


def stopwatch_for(loop: asyncio.AbstractEventLoop) -> Callable[[], float]:
    """uvloop's clock counts whole milliseconds. Any other loop's may be a virtual one."""
    return loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.perf_counter


class KeptTask:
    """Keeps the task of one hook for a later one, so that both have the same task and context."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self.on_interrupt = on_interrupt
        """Called if the task is cancelled meanwhile, as by a task group that the hook left open."""
        self.task: OwnedTask | None = None
        self.next_hook: Call | None = None
        self.woken = asyncio.Event()

    def release(self) -> None:
        """No later hook will come."""
        self.woken.set()


class Scheduler:
    def __init__(self, tracing: Tracing, is_shielded: Callable[[Task], bool]) -> None:
        self._tracing = tracing
        self._is_shielded = is_shielded
        self.history = History()
        self.recorder = Recorder()
        self._serials = itertools.count()
        self._tasks: dict[OwnedTask, None] = {}
        self._awaited: dict[OwnedTask, None] = {}
        """The tasks that a shutdown waits for."""
        self._idle: asyncio.Event | None = None
        self._ready: deque[Call] = deque()
        self._kept_for: dict[Call, KeptTask] = {}
        self._workers: set[OwnedTask] = set()
        self._spare = 0
        """Workers that run no turn, and will look at `_ready` by the next pass of the loop."""
        self._slice_ends = -math.inf
        self._turns_left = _MAX_TURNS_IN_A_ROW
        self._owes_pass = False
        """True until the loop has gone round. No new slice begins meanwhile."""
        self._after_turn: Callable[[], None] | None = None
        self._one_per_pass = asyncio.Lock()
        """Spaces out the turns that a store has woken after the slice was spent."""

    def open(self) -> None:
        """Take the running loop and the current context, less unknot's own variables."""
        loop = self._loop = asyncio.get_running_loop()
        self._stopwatch = stopwatch_for(loop)
        self._clock_offset = self.recorder.clock_offset = loop.time() - self._stopwatch()
        outer = contextvars.copy_context().items()
        self._inherited = tuple(item for item in outer if not item[0].name.startswith("unknot."))
        self._context = contextvars.Context()
        for variable, value in self._inherited:
            self._context.run(variable.set, value)

    def new_context(self) -> contextvars.Context:
        return self._context.copy()

    def start(self, call: Call) -> None:
        """Run the turn of a call that holds a slot."""
        self._ready.append(call)
        if len(self._ready) > self._spare:
            self._add_workers()

    def start_hook(self, hook: Call, kept: KeptTask | None) -> None:
        """The first hook that is given `kept` leaves its task there, and the second runs in it."""
        if kept is None or kept.task is None:
            if kept is not None:
                self._kept_for[hook] = kept
            self.start(hook)
        else:
            kept.next_hook = hook
            self._awaited[kept.task] = None
            kept.woken.set()

    def start_background(
        self,
        home: Home,
        address: str,
        name: str,
        work: Work,
        *,
        site: Site | None = None,
        awaited: bool = False,
    ) -> Task:
        """Run `work` in no slot and on a new chain. A shutdown waits for it only if `awaited`.

        Work that runs an actor's code needs that actor's `site`.
        """
        activity = Background(None, None, home, home.new_chain(), 0, name, address, site)
        context = self.new_context()
        context.run(current_activity.set, activity)
        return self._new_task(activity.run(work), context, awaited=awaited)

    def is_idle(self) -> bool:
        return not self._awaited

    def open_work(self) -> Iterator[Activity]:
        """The turns that have begun and not ended, and the other work that a shutdown waits for."""
        activities = filter(None, (task.activity for task in self._awaited))
        return (each for each in activities if not (isinstance(each, Call) and each.is_done()))

    def ready(self) -> list[Call]:
        """The calls that hold a slot, and have not begun."""
        return [call for call in self._ready if not call.is_done()]

    def call_after_turns(self, callback: Callable[[], None] | None) -> None:
        """Call it when each turn has ended, before the next begins."""
        self._after_turn = callback

    async def until_idle(self) -> None:
        """Wait until no turn or compensation runs."""
        while self._awaited:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()

    def tasks(self, home: Home | None = None) -> list[Task]:
        """All of them, or those that are inside a turn or background work of one domain."""
        return [task for task in self._tasks if home is None or _works_in(task, home)]

    async def _work(self) -> None:
        """The turn loop. The worker counts as spare whenever it is not inside a turn."""
        task = cast(OwnedTask, asyncio.current_task())
        ready, stopwatch, tracing = self._ready, self._stopwatch, self._tracing
        recorder = self.recorder
        current_activity.set(None)
        kept: KeptTask | None = None
        began = stopwatch()
        while True:
            if kept is not None:
                if (call := await self._wait_for_next_hook(kept, task)) is None:
                    break
                began = stopwatch()
            elif task.is_unused():
                idle_passes = 0
                while not ready or (began >= self._slice_ends and not self._begin_slice(began)):
                    if idle_passes == _PASSES_TO_LINGER or self._spare > _MAX_SPARE_WORKERS:
                        self._retire(task)
                        return
                    idle_passes = 0 if ready else idle_passes + 1
                    await _next_pass()
                    began = stopwatch()
                call = ready.popleft()
                if self._kept_for:
                    kept = self._kept_for.pop(call, None)
            else:
                break
            if call.expiry is not None and call.expiry.when <= self._exact_time():
                call.expire()
            if not call.begin_turn(task):
                continue
            mailbox = call.mailbox
            transactions = mailbox.transactions
            self._spare -= 1
            if ready:
                self._add_workers()
            if kept is not None:
                kept.task = task
            current_activity.set(call)
            try:
                body = call.body or getattr(mailbox.actor, call.method)
                if transactions is not None:
                    try:
                        body = await transactions.begin(call, body)
                    except StoreError as error:
                        body = await _begin_later(call, body, transactions, error)
                    await self._after_store(call)
                if tracing.tracer is not None:
                    body = tracing.turn(call, body)
                result = await (
                    body(*call.args, **call.kwargs) if call.kwargs else body(*call.args)
                )
                if transactions is not None:
                    call.begin_commit()
                    await transactions.commit(call, result)
            except BaseException as error:
                self._end_failed_turn(call, task, error)
            else:
                self._spare += 1
                call.answer(result)
                del result  # or it would live as long as the task's next turn
                if call.hops == 1 and self.history.troubled:
                    self.history.job_finished(call)
                mailbox.release(call, None)
            if self._after_turn is not None:
                self._after_turn()
            now = stopwatch()
            if recorder.is_on and now - call.chain.born >= recorder.gate:
                recorder.ended(call, call.chain.born)
            self._turns_left -= 1
            if now - began >= SLICE_SECONDS or not self._turns_left:
                self.history.turn_took(call, now - began)  # all long turns, and a few short
                if recorder.is_on and recorder.gate == math.inf and now - began >= YOUNG:
                    recorder.ended(call, call.chain.born)
                self._end_slice_if_spent(now)
            began = now
        self._retire(task)

    async def _after_store(self, call: Call) -> None:
        """A store wakes many turns at once, so the slice and the deadline are checked again."""
        if (now := self._stopwatch()) >= self._slice_ends and not self._begin_slice(now):
            async with self._one_per_pass:
                await _next_pass()
        if call.expiry is not None and call.expiry.when <= self._exact_time():
            call.expire()
            await _next_pass()  # raises its cancellation

    def _end_failed_turn(self, call: Call, task: OwnedTask, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):  # the loop has gone, and nobody is left to tell
            raise error
        self._spare += 1
        if call.mailbox.transactions is not None:
            call.mailbox.transactions.rollback(call, error)
        task.cancel_waits()
        fail_turn(call, error, self.history)
        if call.failure and self.recorder.is_on:
            self.recorder.ended(call, call.chain.born)
        if call.compensations and not call.home.halted:
            undo = partial(compensate, call.site.router, call.address, call.compensations)
            self.start_background(
                call.home, call.address, "compensate", undo, site=call.site, awaited=True
            )
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error

    async def _wait_for_next_hook(self, kept: KeptTask, task: OwnedTask) -> Call | None:
        """None if no further hook will run in this task."""
        self._spare -= 1
        self._add_workers()
        interrupted = False
        while not kept.woken.is_set():
            self._stop_awaiting(task)
            try:
                # A cancelled anyio scope cancels again at every await, which would spin.
                with anyio.CancelScope(shield=interrupted):
                    await kept.woken.wait()
            except asyncio.CancelledError:
                interrupted = True
                kept.on_interrupt()
        self._spare += 1
        hook, kept.next_hook = kept.next_hook, None
        return hook

    def _exact_time(self) -> float:
        """The loop's time, also when something has blocked the loop earlier in this pass."""
        loop_time, elapsed = self._loop.time(), self._stopwatch()
        self._clock_offset = max(self._clock_offset, loop_time - elapsed)
        return elapsed + self._clock_offset

    def _begin_slice(self, now: float) -> bool:
        """False if the loop has yet to go round."""
        if self._owes_pass:
            return False
        self._slice_ends = now + SLICE_SECONDS
        self._owe_pass()
        return True

    def _end_slice_if_spent(self, now: float) -> None:
        if not self._turns_left:
            self._turns_left, self._slice_ends = _MAX_TURNS_IN_A_ROW, now
        if now >= self._slice_ends:
            self._owe_pass()

    def _owe_pass(self) -> None:
        if not self._owes_pass:
            self._owes_pass = True
            self._loop.call_soon(self._pass_made, context=self._context.copy())

    def _pass_made(self) -> None:
        self._owes_pass = False

    def _add_workers(self) -> None:
        """One for each ready call, since the turn of any of them may suspend its worker."""
        while self._spare < len(self._ready) and self._spare < _MAX_SPARE_WORKERS:
            self._spare += 1
            self._workers.add(self._new_task(self._work(), self.new_context(), awaited=True))

    def _new_task(
        self, work: Coroutine[Any, Any, None], context: contextvars.Context, *, awaited: bool
    ) -> OwnedTask:
        record = TaskRecord(next(self._serials), context, self._inherited, self._is_shielded)
        record.touched = not REUSE_TASKS
        task = OwnedTask(work, self._loop, record)
        asyncio.Task.add_done_callback(task, self._task_ended, context=context)
        self._tasks[task] = None
        if awaited:
            self._awaited[task] = None
        return task

    def _retire(self, worker: OwnedTask) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            self._spare -= 1
            self._add_workers()

    def _task_ended(self, task: OwnedTask) -> None:
        self._retire(task)  # a worker that was cancelled between turns
        del self._tasks[task]
        self._stop_awaiting(task)

    def _stop_awaiting(self, task: OwnedTask) -> None:
        self._awaited.pop(task, None)
        if not self._awaited and self._idle is not None:
            self._idle.set()
            self._idle = None


async def _begin_later(
    call: Call, body: Body, transactions: Transactions, error: StoreError
) -> Body:
    """A tell waits for the store in its slot, since no sender is left to send it again."""
    since = call.home.time()
    while call.kind == "tell" and (waited := call.home.time() - since) < PATIENCE_SECONDS:
        transactions.rollback(call, error)
        behind = StoreError(f"the call was not run, since a tell before it cannot start: {error}")
        fail_all_but_tells(call.mailbox.waiting(), behind)
        await asyncio.sleep(next_pause(waited, longest=1.0))
        try:
            return await transactions.begin(call, body)
        except StoreError as again:
            error = again
    raise error


def _works_in(task: OwnedTask, home: Home) -> bool:
    activity = task.activity
    has_ended = isinstance(activity, Call) and activity.is_done()
    return activity is not None and activity.home is home and not has_ended


@types.coroutine
def _next_pass() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, less one coroutine."""
    yield
