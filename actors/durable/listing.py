"""A scheduled call as an app or an operator is shown it. It has no I/O."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

from msgspec import Struct

from unknot.actors.durable.calendars import zone_named
from unknot.storage.rows import ScheduledCall

MAX_LISTED: Final = 10_000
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


def info_of(call: ScheduledCall, lead: float) -> ScheduledCallInfo:
    """`lead` is `DomainClock.calendar_lead`."""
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
