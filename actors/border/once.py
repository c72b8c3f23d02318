"""Marks a call that was made with `once`, or scheduled, whichever domain it came from."""

from functools import partial
from typing import Any

from unknot.actors.kernel.call import Call, Callee
from unknot.core.errors import InvalidCall, UnknotError
from unknot.transport.workload import Once


def mark_once(call: Call, once: Once) -> None:
    """Raises `InvalidCall` if the callee cannot honour it."""
    if call.kind != "ask" or (once.tick is None and call.mailbox.transactions is None):
        raise InvalidCall(
            f"{call.label} was not run: `once` needs a handler of a DurableActor, which can "
            "store the reply. Make the actor durable, or call it without `once`"
        )
    call.once = once
    if once.tick is not None:
        call.body = partial(_run_for_effect, call.mailbox, call.method)


async def _run_for_effect(mailbox: Callee, method: str, /, *args: Any, **kwargs: Any) -> None:
    """Nobody reads a scheduled call's result, so one that cannot be sent must not fail it."""
    try:
        await getattr(mailbox.actor, method)(*args, **kwargs)
    except UnknotError as error:
        if error.arose != "operator":
            error.arose = "handler"
        raise
