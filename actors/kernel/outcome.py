"""What follows when a turn raises or is cancelled: its caller is told, and its slot is freed."""

import asyncio

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.history import History
from unknot.core.errors import RemoteError, UnknotError
from unknot.core.log import text_of
from unknot.core.spans import type_of


def fail_turn(call: Call, error: BaseException, history: History) -> None:
    expected = call.cancelled and isinstance(error, asyncio.CancelledError | UnknotError)
    if not expected:
        if not call.deliver(as_reply(call, error)):
            call.home.events.report_lost(call.address, call.method, error)
        call.failure = type_of(error)
    if call.hops == 1:
        history.job_failed(call, error)
    call.mailbox.release(call, error)


def with_started(error: UnknotError, started: bool | None) -> UnknotError:
    """A copy for another call. Whoever caught the original may have kept it."""
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error), started=started)
    copy.__cause__ = error.__cause__
    return copy.with_traceback(error.__traceback__)


def as_reply(call: Call, error: BaseException) -> BaseException:
    """The error as the caller must see it: this call did start, and it was not the caller that
    was cancelled."""
    if (
        isinstance(error, UnknotError)
        and error.started is not True
        and error is not call.store_error
    ):
        passed_on = with_started(error, True)
        passed_on.arose = "handler" if error.arose == "call" else error.arose
        return passed_on
    if isinstance(error, ExceptionGroup) and error.subgroup(UnknotError) is not None:
        group = error.derive([as_reply(call, each) for each in error.exceptions])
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
