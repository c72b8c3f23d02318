"""What follows when a turn fails or is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from unknot.actors.border.failures import text_of
from unknot.actors.call import Call, Turn
from unknot.transport.errors import RemoteError, UnknotError

if TYPE_CHECKING:
    from unknot.actors.core import Core


def turn_failed(call: Call, error: BaseException) -> None:
    cell, domain = call.cell, call.domain
    if isinstance(error, GeneratorExit):  # the loop is gone, and nobody is left to tell
        return
    cancel_waits(call)
    expected = call.cancelled and isinstance(error, asyncio.CancelledError | UnknotError)
    if not expected and not call.deliver(_as_reply(call, error)):
        domain.report_lost(call.address, call.method, error)
    if cell.plan.restart is not None and (
        _is_fault(error) or (not call.cancelled and cell.life().is_restart(call))
    ):
        cell.life().faulted(call, error)
    cell.release(call)
    if call.compensations:
        domain.start_compensation(call, call.compensations)


def cancel_waits(turn: Turn) -> None:
    for wait in list(turn.waits or ()):
        wait.cancel()


async def compensate(
    domain: "Core", address: str, calls: list[Callable[[], Awaitable[Any]]]
) -> None:
    for call in reversed(calls):
        try:
            await call()
        except Exception as error:
            domain.report_lost(address, "compensate", error)


def _is_fault(error: BaseException) -> bool:
    """Whether the actor's own code went wrong. A task group wraps our errors too."""
    if isinstance(error, ExceptionGroup):
        return error.split(UnknotError)[1] is not None
    return isinstance(error, Exception) and not isinstance(error, UnknotError)


def _as_reply(call: Call, error: BaseException) -> BaseException:
    if isinstance(error, UnknotError) and error.started is not True:
        # A copy, since the handler may have kept the original, which speaks of its own call.
        escaped = type(error).__new__(type(error))
        escaped.args = error.args
        vars(escaped).update(vars(error), started=True)
        escaped.__cause__ = error.__cause__
        return escaped.with_traceback(error.__traceback__)
    if isinstance(error, ExceptionGroup) and error.subgroup(UnknotError) is not None:
        group = error.derive([_as_reply(call, each) for each in error.exceptions])
        group.__cause__ = error.__cause__
        return group.with_traceback(error.__traceback__)
    if isinstance(error, Exception):
        return error
    name = type(error).__name__
    wrapped = RemoteError(
        f"{call.label} raised {name}: {text_of(error)}".rstrip(": "), type_name=name
    )
    wrapped.__cause__ = error
    return wrapped
