"""A scheduled call's payload, and what becomes of the call after each attempt. It has no I/O.

The invariant: a call is never sent later than `SENDABLE_SECONDS` after it was first sent, and a
durable receiver remembers it for longer than that. So no repeat can find its receipt gone.

Times are by the domain's clock, and `lead` is how far that is ahead of the calendar.
"""

import math
import zlib
from datetime import datetime
from typing import Final, Literal

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from unknot.actors.durable import calendars
from unknot.core.backoff import backoff
from unknot.core.checks import require_positive
from unknot.core.errors import (
    ActorNotFound,
    ActorStopped,
    AlreadyRan,
    CallDenied,
    DeadlockError,
    DomainUnreachable,
    Evicted,
    InvalidCall,
    SLALoadAssumptionUncertifiable,
    StoreError,
    UnknotError,
)
from unknot.core.log import text_of
from unknot.storage.rows import ScheduledCall

DAY: Final = 86_400.0
RETRY_SECONDS: Final = 7 * DAY
SENDABLE_SECONDS: Final = 28 * DAY
"""Two days less than its receiver remembers a call, by `KEPT_SECONDS`."""
HANDLER_RETRIES: Final = 5
MAX_CRASHES: Final = 6
"""A call that has been on its way at this many losses of a process is taken for their cause."""

_FIRST_BACKOFF: Final = 0.25
_MAX_BACKOFF: Final = 300.0
_FIRST_HANDLER_BACKOFF: Final = 5.0
"""Each pause is four times the last, so the five come to 28 minutes."""
_CORRECTION: Final = 3 * 3600.0
"""A wall clock that is set back by more was simply wrong, and its ticks are not held against it."""
_MAX_ERROR_TEXT: Final = 1000
_MAY_PASS: Final = (
    ActorNotFound,
    ActorStopped,
    CallDenied,  # also what a caller gets while all of a kind's actors are busy
    DomainUnreachable,
    Evicted,
    SLALoadAssumptionUncertifiable,
    StoreError,
)


class Origin(Struct, frozen=True, gc=False):
    """Who made a stored call, and on what terms, if its actor did not schedule it itself."""

    caller: str
    hops: int
    chain: tuple[str, int]
    began: float
    """This and `deadline` are by the domain's clock."""
    deadline: float | None
    priority: int
    max_hops: int
    trace: str
    outer_budget: tuple[str, str] | None
    """The domain that keeps the chain's budget, and its name there."""
    run_key: str = ""
    fingerprint: str = ""
    budget: float | None = None
    """What a run may spend, if it has a budget of its own."""
    signals: tuple[str, ...] = ()
    """The names of those that a run waited for when it was last left to the store."""


class Payload(Struct, array_like=True, gc=False):
    """This is stored, so a change needs a new `version`. Each argument is encoded alone."""

    version: Literal[1]
    args: list[bytes]
    kwargs: dict[str, bytes]
    baggage: dict[str, str]
    origin: Origin | None = None


def run_id_in(run_key: str) -> str:
    """The id at the end of a run's key, after its prefix and its caller's domain."""
    return run_key.split(" ", 2)[2]


def payload_of(call: ScheduledCall) -> Payload:
    try:
        return msgpack.decode(call.payload, type=Payload)
    except DecodeError as error:
        raise StoreError(
            f"scheduled call {call.id} is damaged, or from a later release of unknot: {error}"
        ) from None


def origin_of(run: ScheduledCall) -> Origin:
    """Every run's call has one."""
    origin = payload_of(run).origin
    assert origin is not None
    return origin


def with_origin(call: ScheduledCall, origin: Origin) -> ScheduledCall:
    return replace(call, payload=msgpack.encode(replace(payload_of(call), origin=origin)))


def check_times(after: float | datetime, every: float | None, cron: object) -> None:
    if cron is not None and (after != 0 or every is not None):
        other = "after" if every is None else "every"
        raise ValueError(f"cron gives all of a call's times, so it cannot go with {other}")
    if not isinstance(after, datetime):
        require_positive("after", after, or_zero=True)
    elif after.utcoffset() is None:
        raise ValueError(f"after={after} has no time zone: give one, as in datetime.now(UTC)")
    if every is not None:
        require_positive("every", every)


def on_calendar(call: ScheduledCall, now: float, lead: float) -> ScheduledCall:
    """The call at the next time that its `cron` names. Raises `ValueError`."""
    assert call.cron is not None
    assert call.zone is not None
    after = round(now - lead, 3)  # or an error of rounding could put it just before this tick
    if call.delay is not None and after < call.delay < after + _CORRECTION:
        after = call.delay  # the wall clock is behind the tick that has just run
    time = calendars.next_time(call.cron, call.zone, after)
    return replace(_untried(call, time + lead), delay=time, reminder=True)


def is_too_old(call: ScheduledCall, now: float) -> bool:
    return call.first_sent is not None and now - call.first_sent > SENDABLE_SECONDS


def is_same_beat(call: ScheduledCall, other: ScheduledCall) -> bool:
    """Whether `call` asks for just what the pending, repeating call `other` already does."""
    ours, theirs = payload_of(call), payload_of(other)
    return (
        not other.dead
        and _calendar_of(call) == _calendar_of(other)
        and (call.cron is not None or other.delay in (call.delay, None))
        and (call.target, call.method, call.every) == (other.target, other.method, other.every)
        and (ours.args, ours.kwargs) == (theirs.args, theirs.kwargs)
    )


def _calendar_of(call: ScheduledCall) -> tuple[str, str | None]:
    return calendars.plain(call.cron or ""), call.zone


def not_woken(call: ScheduledCall, now: float) -> ScheduledCall:
    """A run's call, after its actor could not be activated. It is never given up."""
    pause = backoff(_FIRST_BACKOFF, _MAX_BACKOFF, doublings=call.attempts) * _jitter(call)
    return replace(call, send_at=now + pause, attempts=call.attempts + 1)


def begun(call: ScheduledCall, now: float) -> ScheduledCall:
    """The call as it is stored before an attempt, which counts as a crash until it has ended."""
    first_sent = now if call.first_sent is None else call.first_sent
    return replace(
        call, first_sent=first_sent, attempts=call.attempts + 1, crashes=call.crashes + 1
    )


def taken_back(call: ScheduledCall, now: float) -> ScheduledCall:
    """The call as its next owner finds it. An attempt that a move has cut short does not count."""
    return replace(call, attempts=call.attempts - 1, crashes=call.crashes - 1)


def instead_of_attempt(call: ScheduledCall, now: float, lead: float) -> ScheduledCall | None:
    """What is left of a call that must not be sent again. None if it may be."""
    if call.cron is not None:
        try:
            on_calendar(call, now, lead)
        except ValueError as error:  # the process that scheduled it may have known more zones
            return replace(call, dead=True, error=f"this process cannot read its calendar: {error}")
    if is_too_old(call, now):
        why = "it was first sent over 28 days ago, so its receiver may have run it and forgotten"
        return _given_up(replace(call, error=why), now, lead)
    if call.crashes < MAX_CRASHES or not call.attempts:
        return None
    why = f"a process was lost {call.crashes} times while it ran, so it may be the cause"
    # A repeating call gets one attempt at its next tick. If that is lost too, the tick is not to
    # blame, and going on would keep the process down.
    return _given_up(replace(call, error=why), now, lead, for_good=call.crashes > MAX_CRASHES)


def after_success(call: ScheduledCall, now: float, lead: float) -> ScheduledCall | None:
    """The next tick, if the call repeats."""
    return replace(_next_tick(call, now, lead), crashes=0, error="") if call.repeats else None


def after_failure(error: Exception, call: ScheduledCall, now: float, lead: float) -> ScheduledCall:
    """The call with its next attempt set, or given up."""
    text = f"{type(error).__name__}: {text_of(error)}"
    if isinstance(error, AlreadyRan) and call.error:
        text = f"{text}. Before that: {call.error}"
    was_lost = (
        isinstance(error, DomainUnreachable)
        and error.arose == "call"
        and error.started is not False
    )
    call = replace(
        call,
        error=text[:_MAX_ERROR_TEXT].replace("\0", " "),  # Postgres keeps no NUL in text
        crashes=call.crashes - (not was_lost),
        aside=call.aside or not _befalls_others(error),
    )
    if _is_final(error):
        return _given_up(call, now, lead)
    if _may_pass(error):
        pause = backoff(_FIRST_BACKOFF, _MAX_BACKOFF, doublings=call.attempts - 1) * _jitter(call)
        too_long = call.first_sent is not None and now - call.first_sent >= RETRY_SECONDS
        # One that was resent, or whose process was down for the week, still gets a few attempts.
        is_over = too_long and call.attempts > HANDLER_RETRIES
    else:
        pause = backoff(_FIRST_HANDLER_BACKOFF, math.inf, doublings=2 * call.failures)
        call = replace(call, failures=call.failures + 1)
        is_overtaken = call.repeats and now + pause >= _next_tick(call, now, lead).due
        is_over = call.failures > HANDLER_RETRIES or is_overtaken
    return _given_up(call, now, lead) if is_over else replace(call, send_at=now + pause)


def is_unavailable(error: Exception | None) -> bool:
    """Whether the call itself found some party away or busy, and no handler raised this."""
    return isinstance(error, _MAY_PASS) and error.arose == "call"


def resent(call: ScheduledCall, now: float) -> ScheduledCall:
    """A dead letter made pending again. It keeps its id, so its receiver still knows it."""
    first_sent = None if is_too_old(call, now) else call.first_sent
    return replace(_untried(call, call.due), dead=False, first_sent=first_sent, crashes=0)


def _given_up(
    call: ScheduledCall, now: float, lead: float, *, for_good: bool = False
) -> ScheduledCall:
    """A dead letter or, if the call repeats, its next tick."""
    return (
        _next_tick(call, now, lead) if call.repeats and not for_good else replace(call, dead=True)
    )


def _next_tick(call: ScheduledCall, now: float, lead: float) -> ScheduledCall:
    """Ticks that were missed meanwhile are skipped."""
    now = max(now, call.due)
    if call.every is None:
        return on_calendar(call, now, lead)
    due = now - (now - call.due) % call.every + call.every
    # The receiver tells ticks apart by their times.
    return _untried(call, max(due, math.nextafter(now, math.inf)))


def _untried(call: ScheduledCall, due: float) -> ScheduledCall:
    return replace(call, due=due, send_at=due, first_sent=None, attempts=0, failures=0, aside=False)


def _jitter(call: ScheduledCall) -> float:
    """A factor from 0.5 to 1, so that calls which were refused together do not return together.

    It is a hash and not a random number, so that a seed still gives one simulation.
    """
    return 0.5 + zlib.crc32(f"{call.sender} {call.target} {call.attempts}".encode()) / 2**33


def _is_final(error: BaseException) -> bool:
    """Whether another attempt could only repeat the handler's effects, or is not wanted."""
    if isinstance(error, ExceptionGroup):
        return any(
            isinstance(each, UnknotError) and each.arose == "operator" for each in error.exceptions
        )
    if not isinstance(error, UnknotError):
        return False
    return error.arose in ("state", "operator") or (
        isinstance(error, AlreadyRan) and error.arose == "call"
    )


def _may_pass(error: BaseException) -> bool:
    """Whether the call never started, or failed because some party is away or busy."""
    if isinstance(error, ExceptionGroup):
        return all(map(_may_pass, error.exceptions))
    if isinstance(error, UnknotError) and error.started is False:
        return True
    return error.retryable if isinstance(error, DeadlockError) else isinstance(error, _MAY_PASS)


def _befalls_others(error: Exception) -> bool:
    """Whether the trouble lies with the target, so that the calls behind this one would meet it."""
    is_on_the_way = isinstance(error, UnknotError) and error.arose == "call"
    return is_on_the_way and _may_pass(error) and not isinstance(error, InvalidCall)
