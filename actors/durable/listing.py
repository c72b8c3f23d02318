"""A scheduled call as an app or an operator is shown it. It has no I/O."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from msgspec import Struct

from unknot.actors.durable.calendars import zone_named
from unknot.actors.durable.scheduled import origin_of, run_id_in
from unknot.storage.rows import RUNS, ScheduledCall

MAX_LISTED: Final = 10_000
_MAX_CAUSE: Final = 300
_LAST_DATE: Final = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class ScheduledCallInfo(Struct, frozen=True):
    """One pending call or dead letter, as `scheduled_calls` found it."""

    id: str
    """What `unknot store STORE resend` takes."""
    name: str | None
    target: str
    method: str
    due: datetime
    """When it is next sent, in its `zone` or else in UTC. For a call that is on its way, and for a
    dead letter, it is when the last attempt fell due."""
    every: float | None
    cron: str | None
    zone: str | None
    attempts: int
    """How many have begun. A repeating call counts anew at each tick."""
    error: str
    """The last failure, until an attempt succeeds."""
    dead: bool


class DeadLetter(Struct, frozen=True):
    """A scheduled call that was given up, or a paused run. It holds no argument."""

    id: str
    """What `unknot resend` and `unknot cancel` take."""
    sender: str
    target: str
    method: str
    attempts: int
    cause: str
    run: str | None
    """A paused run's own id. Its `sender` and its `target` are its actor."""


def letter_of(call: ScheduledCall, run: str | None) -> DeadLetter:
    target = call.sender if call.target == RUNS else call.target
    cause = call.error if len(call.error) <= _MAX_CAUSE else call.error[: _MAX_CAUSE - 1] + "…"
    return DeadLetter(call.id, call.sender, target, call.method, call.attempts, cause, run)


def run_id_of(call: ScheduledCall) -> str:
    """The id of the run whose call this is."""
    return run_id_in(origin_of(call).run_key)


def info_of(call: ScheduledCall, lead: float) -> ScheduledCallInfo:
    """A stored call as it is shown. `lead` is `DomainClock.calendar_lead`."""
    due = datetime.fromtimestamp(min(call.send_at - lead, _LAST_DATE), UTC)
    if call.zone is not None:
        with suppress(ValueError):  # the process that scheduled it may have known more zones
            due = due.astimezone(zone_named(call.zone))
    return ScheduledCallInfo(
        *(call.id, call.name, call.target, call.method, due, call.every, call.cron, call.zone),
        attempts=call.attempts,
        error=call.error,
        dead=call.dead,
    )
