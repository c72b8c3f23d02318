"""A scheduled call's payload, and what becomes of the call after each attempt. It has no I/O.

The invariant: a call is never sent later than `SENDABLE_SECONDS` after it was first sent, and a
durable receiver remembers it for longer than that. So no repeat can find its receipt gone.
"""

import math
import zlib
from datetime import datetime
from typing import Final, Literal

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from unknot.storage.rows import ScheduledCall
from unknot.transport.checks import require_positive
from unknot.transport.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    Evicted,
    SLALoadAssumptionUncertifiable,
    StoreError,
)

DAY: Final = 86_400.0
RETRY_SECONDS: Final = 7 * DAY
SENDABLE_SECONDS: Final = 28 * DAY
REMEMBERED_SECONDS: Final = 30 * DAY
"""Two days more than a call is sendable, for clocks that differ and calls that wait in a queue."""
HANDLER_RETRIES: Final = 5

_FIRST_BACKOFF: Final = 0.25
_MAX_BACKOFF: Final = 300.0
_MAX_ERROR_TEXT: Final = 1000
_MAY_PASS: Final = (
    ActorNotFound,
    ActorStopped,
    CallDenied,  # also what a caller gets while all of a kind's actors are busy
    DeadlineExceeded,
    DomainUnreachable,
    Evicted,
    SLALoadAssumptionUncertifiable,
    StoreError,
)


class Payload(Struct, array_like=True, gc=False):
    """This is stored, so a change needs a new `version`. Each argument is encoded alone."""

    version: Literal[1]
    args: list[bytes]
    kwargs: dict[str, bytes]
    baggage: dict[str, str]


def payload_of(call: ScheduledCall) -> Payload:
    try:
        return msgpack.decode(call.payload, type=Payload)
    except DecodeError as error:
        raise StoreError(
            f"scheduled call {call.id} is damaged, or from a later release of unknot: {error}"
        ) from None


def check_times(after: float | datetime, every: float | None) -> None:
    if not isinstance(after, datetime):
        require_positive("after", after, or_zero=True)
    elif after.utcoffset() is None:
        raise ValueError(f"after={after} has no time zone: give one, as in datetime.now(UTC)")
    if every is not None:
        require_positive("every", every)


def backoff(attempts: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(attempts, 32), _MAX_BACKOFF)


def is_too_old(call: ScheduledCall, now: float) -> bool:
    return call.first_sent is not None and now - call.first_sent > SENDABLE_SECONDS


def given_up_as_too_old(call: ScheduledCall) -> ScheduledCall:
    why = "it was first sent over 28 days ago, so its receiver may have run it and forgotten"
    return replace(call, dead=True, error=why)


def after_success(call: ScheduledCall, now: float) -> ScheduledCall | None:
    """The next tick, if the call repeats. Those that were missed meanwhile are skipped."""
    if call.every is None:
        return None
    now = max(now, call.due)
    due = now - (now - call.due) % call.every + call.every
    due = max(due, math.nextafter(now, math.inf))  # the receiver tells ticks apart by their times
    return replace(call, due=due, send_at=due, first_sent=None, attempts=0, failures=0, error="")


def after_failure(call: ScheduledCall, error: Exception, text: str, now: float) -> ScheduledCall:
    """The call with its next attempt set, or as a dead letter. `text` is the error's message."""
    may_pass = _may_pass(error)
    failures = call.failures + (not may_pass)
    pause = backoff(call.attempts) * (_jitter(call) if may_pass else 1)
    too_long = call.first_sent is not None and now - call.first_sent >= RETRY_SECONDS
    # One that was resent, or whose process was down for the week, still gets a few attempts.
    too_long = too_long and call.attempts >= HANDLER_RETRIES
    return replace(
        call,
        send_at=now + pause,
        attempts=call.attempts + 1,
        failures=failures,
        # Postgres keeps no NUL in text.
        error=f"{type(error).__name__}: {text}"[:_MAX_ERROR_TEXT].replace("\0", " "),
        dead=too_long or failures > HANDLER_RETRIES,
    )


def resent(call: ScheduledCall, now: float) -> ScheduledCall:
    """A dead letter made pending again. It keeps its id, so its receiver still knows it."""
    first_sent = None if is_too_old(call, now) else call.first_sent
    return replace(call, dead=False, send_at=now, first_sent=first_sent, attempts=0, failures=0)


def _jitter(call: ScheduledCall) -> float:
    """A factor from 0.5 to 1, so that calls which were refused together do not return together.

    It is a hash and not a random number, so that a seed still gives one simulation.
    """
    return 0.5 + zlib.crc32(f"{call.sender} {call.target} {call.attempts}".encode()) / 2**33


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_may_pass, error.exceptions))
    return error.retryable if isinstance(error, DeadlockError) else isinstance(error, _MAY_PASS)
