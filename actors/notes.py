"""Notes: simple calls that wait in a busy mailbox bare, and run one after another in one `Call`.

A `Call` and a context for each are a third of the cost of an ask and more of a tell, and most
handlers never look at them. So they are made anew only after a turn that did.
"""

import weakref
from asyncio import Future
from collections.abc import Iterator
from contextvars import Context
from gc import get_referents
from sys import getrefcount
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from unknot.actors.call import DONE, QUEUED, Call
from unknot.actors.chain import Chain

if TYPE_CHECKING:
    from unknot.actors.cell import Cell

Told = tuple[str, tuple[Any, ...], Chain, int]
"""A tell's method, arguments, chain and hop count."""


class Asked(Struct, eq=False):
    """An ask from outside any turn, which can therefore be on no cycle."""

    cell: "Cell"
    method: str
    args: tuple[Any, ...]
    chain: Chain
    reply: Future[Any]
    state: int = QUEUED
    call: weakref.ref[Call] | None = None
    """What has taken its place. Weak, since `read_notes` counts the references to a call."""

    owner: ClassVar[None] = None

    def cancel(self) -> None:
        call = as_call(self.cell, self) if self.call is None else self.call()
        self.state = DONE
        if call is not None and call.reply is self.reply:
            call.cancel()


Note = Told | Asked


def as_call(cell: "Cell", note: Note) -> Call:
    if isinstance(note, tuple):
        method, args, chain, hops = note
        return Call(None, None, None, cell.domain, chain, hops, cell, "note", method, args, {})
    call = Call(
        note.reply, None, None, cell.domain, note.chain, 1, cell, "note", note.method, note.args, {}
    )
    call.state, note.call = note.state, weakref.ref(call)
    return call


async def read_notes(call: Call, context: Context, turns_left: Iterator[int]) -> Any:
    """Run `call`, and then the notes right behind it, for as long as no turn leaves a trace.

    Returns the result of the last, whose reply is then `call.reply`.
    """
    cell, task, ready = call.cell, call.runner, call.domain.runner.ready
    assert task is not None
    actor, method, args, reply = cell.actor, call.method, call.args, call.reply
    weak_call = weakref.ref(call)
    # A turn that starts a task or a timer shares the context's table with it. One that sets a
    # variable makes a new table, which refers to the call once more while we keep the old.
    table = get_referents(context)[-1]
    to_call, to_task, to_table = getrefcount(call), getrefcount(task), getrefcount(table)
    asked: Asked | None = None
    for _ in turns_left:
        body = getattr(actor, method)  # each time, since a turn may replace a handler
        result = await (body(args[0]) if len(args) == 1 else body(*args))
        queue, queued = cell.queue, cell.queued
        if (
            queue is None
            or queued == 1  # the last takes the slow path, which tidies the mailbox
            or cell.door
            or ready  # it may hold an earlier call for another slot of this actor
            or not cell.ordinary
            or call.key
            or call.cancelled
            or call.gave_way
            or call.compensations
            or task.cancelling()
            or getrefcount(call) != to_call
            or getrefcount(task) != to_task
            or getrefcount(table) != to_table
        ):
            return result
        if reply is not None and not reply.done():
            reply.set_result(result)
            if asked is not None:
                asked.state = DONE  # which saves its caller a `cancel`
        note = queue[0]
        if type(note) is tuple:
            method, args, chain, hops = note
            if chain is not call.chain or hops != call.hops or reply is not None:
                call.chain, call.hops, call.reply, reply = chain, hops, None, None
        elif type(note) is Asked and not note.reply.done():
            method, args, reply = note.method, note.args, note.reply
            call.chain, call.reply, asked, note.call = note.chain, reply, note, weak_call
            if call.hops != 1:
                call.hops = 1
        else:
            return result
        queue.popleft()
        cell.queued = queued - 1
        cell.completed += 1
        if method is not call.method:
            call.method = method
    return await getattr(actor, method)(*args)
