"""The headline: what is wrong at one moment, the worst first."""

from collections.abc import Iterator

from unknot import events
from unknot.actors.api.activity import THE_STORE, TurnInfo
from unknot.dashboard import bystanders, owed, wording
from unknot.dashboard.situation import Cycle, Situation
from unknot.dashboard.view import Executor
from unknot.journal.phrases import circle, clipped, counted, duration, listed
from unknot.journal.status import Verdict

DETECTION_IS_OFF = "Deadlock detection is off"
_BRIEF = 2.0
_MANY_CALLS = 50
"""The fewest calls in long queues that get a headline."""
_MANY_REFUSALS, _LARGE_SHARE = 5, 0.2
"""An executor or a quota gets a headline if it has refused both so many and such a share."""


def judge(situation: Situation, knots: list[Cycle], open_calls: int) -> list[Verdict]:
    """The moment's troubles or, if there are none, one verdict that all is calm."""
    return troubles(situation, knots) or [_of_calm(situation, open_calls)]


def troubles(situation: Situation, knots: list[Cycle]) -> list[Verdict]:
    """A verdict for each thing that is wrong, the worst first."""
    recovery, standing = _of_recovery(situation), _of_knots(situation, knots)
    if recovery and standing and _is_escalated(situation):
        # Recovery has stalled only because the knot was left to the operator, so the knot leads.
        headline = f"{standing.headline}, and recovery has stalled"
        recovery, standing = Verdict("alarm", headline, standing.sentence), None
    thrashing = _of_thrashing(situation)
    own, behind = bystanders.stuck_turns(situation)
    omitted = sum(sample.stuck_omitted for sample in situation.samples())
    stuck = _of_stuck_turns(situation, own, 0 if behind else omitted)
    store = _of_stores(situation)
    is_store_the_cause = any(THE_STORE in turn.waits_for for turn in situation.stuck())
    # Thrashing is an endless run of brief knots, each of which would take the headline from it.
    is_brief = all(each.since > situation.now - _BRIEF for each in situation.recoveries())
    found = (
        recovery,
        *((thrashing, standing) if is_brief else (standing, thrashing)),
        *((store, stuck) if is_store_the_cause else (stuck, store)),
        _of_failed_actors(situation),
        _of_queues(situation, knots),
        _of_promises(situation),
        _of_paused_quotas(situation),
        _of_refusals(situation),
        *_of_dead_letters(situation),
        _of_bystanders(len(behind), omitted),
    )
    return [Verdict(each.tone, each.headline, clipped(each.sentence)) for each in found if each]


def _of_recovery(situation: Situation) -> Verdict | None:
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
    return None


def _of_knots(situation: Situation, knots: list[Cycle]) -> Verdict | None:
    if not knots or situation.interlock():  # an interlock's knots go without saying
        return None
    which = "The actors wait in a circle" if len(knots) == 1 else "In each, actors wait in a circle"
    if situation.modes() == {"detect"}:
        outlook = "the detect mode breaks none"
    elif _is_escalated(situation):
        outlook = "recovery has been escalated to you"
    else:
        outlook = "recovery is under way"
    headline = counted(len(knots), "deadlock stands", "deadlocks stand")
    return Verdict("warning", headline, f"{which} ({circle(knots[0])}), and {outlook}.")


def _is_escalated(situation: Situation) -> bool:
    return {recovery.phase for recovery in situation.recoveries()} == {"escalated"}


def _of_thrashing(situation: Situation) -> Verdict | None:
    if (event := situation.thrashing()) is None:
        return None
    return Verdict("alarm", "Recovery is thrashing", f"{wording.thrashing(event)}.")


def _of_bystanders(count: int, omitted: int) -> Verdict | None:
    if not count:
        return None
    headline = f"{'At least ' if omitted else ''}{counted(count, 'turn waits', 'turns wait')}"
    return Verdict("calm", f"{headline} behind a knot", "Ending the knot is enough.")


def _of_stuck_turns(situation: Situation, turns: list[TurnInfo], omitted: int) -> Verdict | None:
    if not turns:
        return None
    worst, count = turns[0], len(turns) + omitted
    sentence = f"{worst.address}.{worst.method} has run for {duration(situation.now - worst.since)}"
    if worst.queued:
        sentence += f", with {counted(worst.queued, 'call')} behind it"
    if worst.cancelled:
        sentence += ". It was cancelled, but has not ended"
    if worst.waits_for:
        sentence += f". It waits for {listed(worst.waits_for)}"
    return Verdict("alarm", counted(count, "turn is stuck", "turns are stuck"), sentence + ".")


def _of_stores(situation: Situation) -> Verdict | None:
    if not (away := situation.stores_away()):
        return None
    sentence = (
        f"It has not answered {listed(sorted(away))} for {duration(max(away.values()))}. "
        "No durable turn can commit until it does."
    )
    return Verdict("alarm", "The store is away", sentence)


def _of_failed_actors(situation: Situation) -> Verdict | None:
    if not (actors := situation.failed()):
        return None
    last, count = actors[-1], len(actors) + sum(it.failed_omitted for it in situation.samples())
    sentence = (
        f"{last.address} stopped {duration(max(0.0, situation.now - last.since))} ago on "
        f"{last.error_type}, and every call to it fails until it is spawned again."
    )
    if others := [actor.address for actor in reversed(actors[:-1])]:
        sentence += f" Before it: {listed(others, count - 1)}."
    return Verdict(
        "alarm", f"{counted(count, 'actor has', 'actors have')} stopped for good", sentence
    )


def _of_queues(situation: Situation, knots: list[Cycle]) -> Verdict | None:
    """The calls behind a knot or a stuck turn are part of that verdict."""
    told = {*(name for knot in knots for name in knot), *(it.address for it in situation.stuck())}
    queues = [queue for queue in situation.backed_up() if queue.address not in told]
    if (calls := sum(queue.calls for queue in queues)) < _MANY_CALLS:
        return None
    address, longest, rate = queues[0]
    outlook = (
        f"which at its present rate will take {duration(longest / rate)}"
        if rate
        else "and it has ended no turn in the last few seconds"
    )
    sentence = f"{address} has {counted(longest, 'call')} queued, {outlook}."
    if others := [queue.address for queue in queues[1:]]:
        sentence += f" The rest wait for {listed(others)}."
    return Verdict("warning", f"{calls:,} calls are backed up", sentence)


def _of_paused_quotas(situation: Situation) -> Verdict | None:
    if not (quotas := situation.paused_quotas()):
        return None
    worst = quotas[0]
    sentence = f"{worst.address} grants nothing for another {duration(worst.paused_for)}"
    if worst.waiting:
        sentence += f", and {counted(worst.waiting, 'request waits', 'requests wait')} for it"
    headline = counted(len(quotas), "quota is paused", "quotas are paused")
    return Verdict("warning", headline, f"{sentence}.")


def _of_refusals(situation: Situation) -> Verdict | None:
    refusing = {
        address: each
        for address, each in situation.decided().items()
        if each.refused >= max(_MANY_REFUSALS, _LARGE_SHARE * each.requests)
    }
    if not refusing:
        return None
    address, *others = sorted(refusing, key=lambda address: -refusing[address].refused)
    requests, refused = refusing[address]
    headline = f"{refused / max(requests, refused):.0%} of requests to {address} are refused"
    sentence = f"It refused {refused:,} of {requests:,} in the last minute."
    if others:
        sentence += f" A large share is also refused by {listed(others)}."
    return Verdict("warning", clipped(headline), sentence)


def _of_promises(situation: Situation) -> Verdict | None:
    missed, address = situation.recent_misses()
    if not missed:
        return None
    accounts = [executor.capacity.account for executor in situation.executors()]
    sentence = f"The latest was at {address}."
    in_all, accepted = sum(a.missed for a in accounts), sum(a.accepted for a in accounts)
    if in_all >= missed and accepted:  # the last sample may be from before the misses
        sentence += f" In all, {in_all:,} of {accepted:,} were missed ({in_all / accepted:.2%})."
    return Verdict("warning", f"{counted(missed, 'promise')} missed in the last minute", sentence)


def _of_dead_letters(situation: Situation) -> Iterator[Verdict]:
    """A store counts paused runs as dead too, and lists them first."""
    stores = [store for store in owed.stores(situation) if store.dead]
    runs = [letter for store in stores for letter in store.letters if letter.run is not None]
    # Where a list holds nothing but runs, those that it leaves out may be either.
    unknown = sum(
        max(0, (store.dead or 0) - len(store.letters))
        for store in stores
        if store.letters and store.letters[-1].run is not None
    )
    if runs:
        headline = counted(len(runs), "run is paused", "runs are paused")
        sentence = (
            f"{runs[0].sender} serves no other turn until a process can replay its run "
            f"{runs[0].run}, or that is cancelled."
        )
        yield Verdict("warning", f"At least {headline}" if unknown else headline, sentence)
    if (dead := sum(store.dead or 0 for store in stores) - len(runs) - unknown) > 0:
        headline = counted(dead, "scheduled call is dead", "scheduled calls are dead")
        sentence = "A dead letter stays in the store until it is resent or cancelled."
        yield Verdict("warning", headline, sentence)


def _of_calm(situation: Situation, open_calls: int) -> Verdict:
    samples = list(situation.samples())
    if not samples:
        return Verdict("calm", "Nothing is recorded", "No journal has a sample of this moment.")
    open_calls += sum(sample.waits_omitted for sample in samples)
    queued = sum(sample.counters.queued for sample in samples)
    facts = [
        f"{counted(queued, 'call is', 'calls are') if queued else 'No call is'} queued",
        f"{counted(open_calls, 'caller waits', 'callers wait')} for a reply" if open_calls else "",
        f"{counted(situation.completed, 'turn has', 'turns have')} completed",
    ]
    if situation.broken:
        facts.append(f"{counted(situation.broken, 'deadlock has', 'deadlocks have')} been broken")
    if ending := situation.recovery_count():
        facts.append(f"{counted(ending, 'recovery has', 'recoveries have')} yet to end")
    sentence = f"{', '.join(filter(None, facts[:-1]))}, and {facts[-1]}."
    if not situation.domains() and not situation.completed:
        sentence = "No domain runs here. The process may be starting, or standing by."
    if "off" in situation.modes():
        return Verdict("calm", DETECTION_IS_OFF, f"A deadlock would not be found. {sentence}")
    return Verdict("calm", "No deadlock", sentence)


def of_break(event: events.DeadlockBroken, others: int) -> Verdict:
    """The verdict on a knot just broken, while `others` still stand."""
    took = duration(event.waiting + event.probing + event.claiming)
    rest = f"; {counted(others, 'other knot still stands', 'other knots still stand')}"
    sentence = (
        f"After {took}, {event.by} withdraws one call that never ran, to {event.victim}, "
        f"and the rest of its knot goes on{rest if others else ''}."
    )
    return Verdict("good", "A deadlock is broken", sentence)


def of_admission(executor: Executor) -> Verdict:
    """The verdict on how an executor has kept its promises so far."""
    requests = executor.requests
    if not requests.accepted:
        return Verdict("calm", "No promise yet", f"So far: {counted(requests.refused, 'refusal')}.")
    sentence = (
        f"So far {counted(requests.accepted, 'task was', 'tasks were')} accepted, of which "
        f"{requests.missed:,} missed the deadline, and "
        f"{counted(requests.refused, 'was', 'were')} refused."
    )
    if not requests.missed:
        return Verdict("good", "No promise missed", sentence)
    return Verdict(
        "calm", f"{requests.missed / requests.accepted:.2%} of promises missed", sentence
    )


def caveats(situation: Situation, headline: str, executors_shown: int) -> list[str]:
    """Notes on what the moment's picture leaves out."""
    samples = list(situation.samples())
    omitted = (
        (sum(sample.waits_omitted for sample in samples), "wait", ""),
        (sum(sample.recoveries_omitted for sample in samples), "recovery", "recoveries"),
        (sum(sample.stuck_omitted for sample in samples), "stuck turn", ""),
    )
    notes = [f"The sample left out {counted(*each)}." for each in omitted if each[0]]
    nodes = situation.nodes()
    if unseen := [each.node for each in nodes if not each.here]:
        seen = [each.node for sample in samples for each in sample.nodes if each.here]
        notes.append(
            f"This is the view of {listed(sorted(seen))}. It leaves out the actors and waits of "
            f"{counted(len(unseen), 'other node')}."
        )
    if "off" in situation.modes() and headline != DETECTION_IS_OFF:
        notes.append(f"{DETECTION_IS_OFF}.")
    if situation.ended:
        notes.append(f"No longer recorded: {listed(sorted(situation.ended))}.")
    if hidden := len(situation.executors()) - executors_shown:
        notes.append(f"Not shown: {counted(hidden, 'quieter executor')}.")
    return notes
