"""Notes: tells that wait in a busy mailbox as bare tuples, and run one after another in one `Call`.

A `Call`, a chain and a context for each tell are two thirds of its cost, and most handlers never
look at them. So they are made anew only after a turn that did.
"""

from collections.abc import Iterator
from contextvars import Context
from gc import get_referents
from sys import getrefcount
from typing import TYPE_CHECKING, Any

from unknot.actors.call import Call
from unknot.actors.chain import Chain

if TYPE_CHECKING:
    from unknot.actors.cell import Cell

Note = tuple[str, tuple[Any, ...], Chain, int]
"""The method, its arguments, the chain and the hop count."""


def as_call(cell: "Cell", note: Note) -> Call:
    method, args, chain, hops = note
    return Call(None, None, None, cell.domain, chain, hops, cell, "note", method, args, {})


async def read_notes(call: Call, context: Context, turns_left: Iterator[int]) -> None:
    """Run `call`, and then the notes right behind it, for as long as no turn leaves a trace."""
    cell, task, ready = call.cell, call.runner, call.domain.runner.ready
    assert task is not None
    body, args = getattr(cell.actor, call.method), call.args
    # A turn that starts a task or a timer shares the context's table with it. One that sets a
    # variable makes a new table, which refers to the call once more while we keep the old.
    table = get_referents(context)[-1]
    to_call, to_task, to_table = getrefcount(call), getrefcount(task), getrefcount(table)
    for _ in turns_left:
        await (body(args[0]) if len(args) == 1 else body(*args))
        queue = cell.queue
        if (
            queue is None
            or cell.queued == 1  # the last takes the slow path, which tidies the mailbox
            or type(note := queue[0]) is not tuple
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
            return
        queue.popleft()
        cell.queued -= 1
        cell.completed += 1
        method, args, chain, hops = note
        if method is not call.method or chain is not call.chain or hops != call.hops:
            call.method, call.chain, call.hops = method, chain, hops
            body = getattr(cell.actor, method)
    await body(*args)
