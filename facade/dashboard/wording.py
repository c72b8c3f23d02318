"""The page's sentences, worked out from the data."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from unknot import events
from unknot.dashboard.situation import Cycle, Situation
from unknot.dashboard.view import Entry, Executor, Tone

_MAX_TEXT = 400
_MAX_LISTED = 5


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    sentence: str


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 90:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def clipped(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 1] + "…"


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def circle(cycle: Cycle) -> str:
    more = [f"{len(cycle) - _MAX_LISTED:,} more"] if len(cycle) > _MAX_LISTED else []
    return " → ".join([*cycle[:_MAX_LISTED], *more, *cycle[:1]])


def of_trouble(situation: Situation, knots: list[Cycle]) -> Verdict | None:
    """The worst thing that stands, if there is one."""
    recoveries, now = situation.recoveries(), situation.now
    age = now - min((recovery.since for recovery in recoveries), default=now)
    quiet = now - situation.completed_at
    cost = (
        f"nothing has completed for {duration(quiet)}"
        if quiet >= age > 0
        else f"the oldest recovery began {duration(age)} ago"
    )
    if domains := situation.interlock():
        sentence = f"Each domain’s abort waits for the next ({circle(domains)}), and {cost}."
        return Verdict("alarm", "Recovery itself is deadlocked", sentence)
    if stalled := situation.stalled():
        sentence = f"No recovery is ending in {listed(stalled)}, and {cost}."
        return Verdict("alarm", "Recovery has stalled", sentence)
    if knots:
        which = (
            "The actors wait in a circle" if len(knots) == 1 else "In each, actors wait in a circle"
        )
        handled = any(recovery.phase != "escalated" for recovery in recoveries)
        outlook = "recovery is under way" if handled else "recovery has been escalated to you"
        headline = counted(len(knots), "deadlock stands", "deadlocks stand")
        return Verdict("warning", headline, f"{which} ({circle(knots[0])}), and {outlook}.")
    if recoveries:
        still = counted(situation.recovery_count(), "recovery has", "recoveries have")
        return Verdict("calm", "No deadlock", f"No knot stands, but {still} yet to end.")
    return None


def of_break(event: events.DeadlockBroken, others: int) -> Verdict:
    took = duration(event.waiting + event.probing + event.claiming)
    rest = f"; {counted(others, 'other knot still stands', 'other knots still stand')}"
    sentence = (
        f"After {took}, {event.by} withdraws one call that never ran, to {event.victim}, "
        f"and the rest of its knot goes on{rest if others else ''}."
    )
    return Verdict("good", "A deadlock is broken", sentence)


def of_calm(situation: Situation, open_calls: int) -> Verdict:
    if not any(situation.samples()):
        return Verdict("calm", "Nothing is recorded", "No journal has a sample of this moment.")
    open_calls += sum(sample.waits_omitted for sample in situation.samples())
    calls = counted(open_calls, "call is", "calls are") if open_calls else "No call is"
    sentence = f"{calls} open, {counted(situation.completed, 'turn has', 'turns have')} completed"
    if situation.broken:
        sentence += (
            f", and {counted(situation.broken, 'deadlock has', 'deadlocks have')} been broken"
        )
    return Verdict("calm", "No deadlock", sentence + ".")


def of_admission(executors: list[Executor]) -> Verdict:
    accepted = sum(executor.account.accepted for executor in executors)
    refused = sum(executor.account.refused for executor in executors)
    missed = sum(executor.account.missed for executor in executors)
    if not accepted:
        return Verdict("calm", "No promise yet", f"So far: {counted(refused, 'refusal')}.")
    sentence = (
        f"So far {counted(accepted, 'task was', 'tasks were')} accepted, of which {missed:,} "
        f"missed the deadline, and {counted(refused, 'request was', 'requests were')} refused."
    )
    if not missed:
        return Verdict("good", "No promise missed", sentence)
    return Verdict("calm", f"{missed / accepted:.2%} of promises missed", sentence)


def caveats(situation: Situation, executors_shown: int) -> list[str]:
    samples = list(situation.samples())
    omitted = (
        (sum(sample.waits_omitted for sample in samples), "wait", ""),
        (sum(sample.recoveries_omitted for sample in samples), "recovery", "recoveries"),
    )
    notes = [f"The sample left out {counted(*each)}." for each in omitted if each[0]]
    if situation.ended:
        notes.append(f"No longer recorded: {listed(sorted(situation.ended))}.")
    if hidden := len(situation.executors()) - executors_shown:
        notes.append(f"Not shown: {counted(hidden, 'quieter executor')}.")
    return notes


def entry(event: events.Event, time: float) -> Entry:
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
    return Entry(time, event.kind, clipped(event.domain), clipped(text), tone)


def _task(
    event: events.DelegationAccepted | events.DelegationRefused | events.DelegationMissed,
) -> str:
    return f"{event.address}.{event.method} for {event.proposer}"
