"""One line for each event."""

import msgspec

from unknot import events
from unknot.dashboard.view import Entry
from unknot.journal.phrases import circle, clipped, counted, duration, listed
from unknot.journal.status import Tone


def entry(event: events.Event, time: float, moment: int | None = None) -> Entry:
    """An event as a line of the page's list."""
    tone: Tone = "warning" if event.noteworthy else "calm"
    match event:
        case events.DeadlockDetected():
            tone, text = "warning", circle(event.cycle) + ("" if event.certain else " (presumed)")
        case events.DeadlockBroken():
            tone, text = "good", f"The call to {event.victim} gave way in {circle(event.cycle)}"
        case events.RecoveryEscalated():
            text = f"{circle(event.cycle)}: {event.reason}" if event.cycle else event.reason
        case events.RecoveryStalled():
            recoveries = counted(event.in_progress, "recovery", "recoveries")
            tone, text = "alarm", f"{recoveries} with no progress for {duration(event.seconds)}"
        case events.RecoveryInterlocked():
            tone, text = "alarm", f"Aborts wait in a circle: {circle(event.domains)}"
        case events.RecoveryThrashing():
            tone, text = "alarm", thrashing(event)
        case events.RecoverySlow():
            text = (
                f"A round trip to {event.peer} took {duration(event.round_trip)}, "
                f"so the timeout is now {duration(event.timeout)}"
            )
        case events.TurnStalled():
            tone, text = "alarm", _stall(event)
        case events.TurnStallEnded():
            after = duration(event.seconds)
            tone, text = "good", f"{event.address}.{event.method} moved on after {after}"
        case events.OperatorAborted():
            text = f"An operator aborted {event.call} ({event.call_id})"
        case events.OperatorDrained():
            text = f"An operator drained the app, which failed {counted(event.calls, 'call')} here"
        case events.OperatorResent():
            text = f"An operator resent {event.call} ({event.id})"
        case events.OperatorCancelled():
            text = f"An operator cancelled {event.call} ({event.id})"
        case events.ScheduleDelivered():
            late = f" at attempt {event.attempts:,}" if event.attempts > 1 else ""
            tone, text = "good", _scheduled(event, f"was delivered{late}")
        case events.ScheduleCancelled():
            text = _scheduled(event, "was cancelled")
        case events.ScheduleFailed():
            tone, text = "warning", _scheduled(event, "failed, and is still pending")
            text += f": {event.error}"
        case events.PausedRun():
            text = f"The run {event.id} of {event.address}.{event.method} is paused: {event.reason}"
        case events.StoreAway():
            tone, text = "alarm", f"The store is away: {event.reason}"
        case events.StoreBack():
            tone, text = "good", f"The store is back after {duration(event.seconds)}"
        case events.ScheduleDead():
            text = (
                f"{event.address}.{event.method}, scheduled by {event.sender}, was given up after "
                f"{counted(event.attempts, 'attempt')}: {event.error}"
            )
        case events.DomainStandby():
            text = "This process stands by to take the domain over"
        case events.ValueTrimmed():
            text = f"{event.field} of {event.address}.{event.method} was dropped: {event.reason}"
        case events.ActorRestarted():
            text = f"{event.address} was restarted after {event.error_type}"
        case events.ActorFailed():
            text = f"{event.address} passed its restart limit with {event.error_type}, and stopped"
        case events.MessageRefused():
            text = f"A message from {event.sender} was refused: {event.reason}"
        case events.DelegationEvicted():
            text = f"{_task(event)} was evicted"
        case events.CallLost():
            tone = "warning"
            text = f"{event.address}.{event.method} raised {event.error_type}: {event.error}"
        case events.DelegationAccepted():
            text = f"{_task(event)}, due in {duration(event.deadline)} ({event.basis})"
        case events.DelegationRefused():
            text = f"{_task(event)}: {event.reason}"
        case events.DelegationMissed():
            tone, text = "warning", f"{_task(event)} {'ran late' if event.started else 'never ran'}"
        case _:
            fields = msgspec.structs.asdict(event)
            del fields["time"], fields["domain"]
            text = ", ".join(
                f"{name} {duration(value) if isinstance(value, float) else value}"
                for name, value in fields.items()
            )
    return Entry(time, event.kind, clipped(event.domain), clipped(text), tone, moment)


def thrashing(event: events.RecoveryThrashing) -> str:
    """The words for jobs that keep ending in deadlocks."""
    return (
        f"{counted(event.victims, 'job')} of {event.address}.{event.method} ended in a deadlock "
        f"while {event.finished:,} finished"
    )


def _stall(event: events.TurnStalled) -> str:
    text = f"Calls have queued for {duration(event.seconds)} behind {event.address}.{event.method}"
    if event.outside:
        text += f", which waits for {listed(event.outside)}"
    return text + (f". It awaits at {event.awaits_at}" if event.awaits_at else "")


def _scheduled(
    event: events.ScheduleDelivered | events.ScheduleCancelled | events.ScheduleFailed, fate: str
) -> str:
    others = f" (after {event.omitted:,} more that are not listed)" if event.omitted else ""
    return f"{event.address}.{event.method}, scheduled by {event.sender}, {fate}{others}"


def _task(
    event: events.DelegationAccepted
    | events.DelegationRefused
    | events.DelegationMissed
    | events.DelegationEvicted,
) -> str:
    return f"{event.address}.{event.method} for {event.proposer}"
