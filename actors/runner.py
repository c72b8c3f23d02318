"""The tasks that run a domain's turns.

A task costs more than the rest of a call together, so one task runs turn after turn for as long as
none of them leaves a trace on it.
"""

import asyncio
import contextvars
import types
from collections import deque
from collections.abc import Generator
from sys import getrefcount
from typing import TYPE_CHECKING

from unknot.actors.call import READY, RUNNING, Call, Task, current_turn
from unknot.actors.notes import read_notes
from unknot.actors.outcome import turn_failed

if TYPE_CHECKING:
    from unknot.actors.core import Core

_TURNS_PER_PASS = range(128)
"""After this many turns a task yields, so that timers and I/O get their share of the loop."""
_IDLE_PASSES = 4
"""The last task waits this many passes of the loop for the next call, which saves making one."""


class Runner:
    def __init__(self, domain: "Core") -> None:
        self._loop = domain.loop
        self._hub = domain.hub
        self.ready: deque[Call] = deque()
        """Calls that hold a slot. They start in this order, whichever task takes them."""
        self.tasks: dict[Task, None] = {}
        self._available: set[Task] = set()
        """Tasks that will look at `ready` on the loop's next pass: one for each call in it."""

    def start(self, call: Call) -> None:
        self.ready.append(call)
        if len(self.ready) > len(self._available):
            self.staff()

    def staff(self) -> None:
        while len(self.ready) > len(self._available):
            context = contextvars.Context()
            task = self._hub.new_task(self._work(context), loop=self._loop, context=context)
            task.add_done_callback(self._retire, context=context)
            self.tasks[task] = None
            self._available.add(task)

    def _retire(self, task: Task) -> None:
        del self.tasks[task]
        self._available.discard(task)
        self.staff()

    async def _work(self, context: contextvars.Context) -> None:
        task = asyncio.current_task()
        assert task is not None
        ready, available = self.ready, self._available
        held = (task,)  # 3.14 borrows a local at some places and not others, which skews its count
        idle_passes = 0
        while True:
            available.remove(task)
            references = getrefcount(held[0])
            tracer = self._hub.tracer
            turns_left = iter(_TURNS_PER_PASS)
            for _ in turns_left:
                if not ready:
                    break
                call = ready.popleft()
                reply = call.reply
                # Withdrawn, or its caller was cancelled this very pass.
                if call.state != READY or (reply is not None and reply.done()):
                    call.cancel()
                    continue
                idle_passes = 0
                cell = call.cell
                call.state = RUNNING
                call.runner = task
                current_turn.set(call)
                try:
                    body = call.body or getattr(cell.actor, call.method)
                    args = call.args
                    if tracer is not None:
                        body = tracer.turn(call, body)
                    if call.kind == "note":
                        result = await read_notes(call, context, turns_left)
                        reply = call.reply
                    elif call.kwargs or len(args) > 1:
                        result = await body(*args, **call.kwargs)
                    else:  # unpacking costs as much as a short handler
                        result = await (body(args[0]) if args else body())
                except BaseException as error:
                    call.runner = None
                    turn_failed(call, error)
                    if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
                        raise
                    # It may have been the task that was cancelled, so it serves no other turn.
                    self.staff()
                    return
                call.runner = None
                if reply is not None and not reply.done():
                    reply.set_result(result)
                cell.release(call)
                # A context variable, a cancellation, or a reference through which one could come.
                if len(context) != 1 or task.cancelling() or getrefcount(held[0]) > references:
                    self.staff()
                    return
            if len(ready) <= len(available):
                idle_passes += 1
                if available or idle_passes > _IDLE_PASSES:
                    return
            available.add(task)
            await _next_pass()
            while not ready and idle_passes < _IDLE_PASSES:
                idle_passes += 1
                await _next_pass()


@types.coroutine
def _next_pass() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, less one coroutine."""
    yield
