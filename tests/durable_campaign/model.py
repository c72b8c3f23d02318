"""Judges a run by what was seen from outside: by clients, by the world and on the store's disk.

Every actor's state is a log of its handlers' runs, so the stored logs give the history of its
commits. The model works out what must therefore have run, been undone or been refused, and holds
the replies and the outside effects against that. It imports no unknot.
"""

import math
from collections import Counter

TRIES = 6
"""Of a scheduled call whose handler fails."""
PROMPTLY = 30
"""Seconds. A step of the clock, and the retries of a handler that fails, take far longer."""


class Violation(AssertionError):
    def __init__(self, promise, details):
        super().__init__(f"{promise}: {details}")
        self.promise = promise


def require(holds, promise, *details):
    if not holds:
        raise Violation(promise, "; ".join(map(str, details)))


class History:
    """All the entries that one actor has committed, including those that it has forgotten."""

    def __init__(self, address, world):
        self.address, self.world = address, world
        self.entries, self.times, last = [], [], []
        for time, log in world.stored[address]:
            fresh = log[: len(last)] != last
            story = f"{address} stored {last} and then {log}"
            require(log or not fresh, "what follows forget() is kept", story)
            require(not fresh or self.forgets(log[0]), "a commit is never taken back", story)
            require(not any(map(self.forgets, log[1:])), "forget() leaves nothing", story)
            self.entries += log if fresh else log[len(last) :]
            self.times += [time] * (len(self.entries) - len(self.times))
            last = log

    def __str__(self):
        marks = [f"{self.world.step_of(each).mark}{'e' * (each < 0)}" for each in self.entries]
        return f"{self.address} has runs {self.entries}, of steps [{', '.join(marks)}]"

    def forgets(self, entry):
        return entry > 0 and self.world.step_of(entry).forgets

    def places(self, step, early=False):
        return [
            place
            for place, entry in enumerate(self.entries)
            if (entry < 0) == early and self.world.step_of(entry) is step
        ]

    def forgotten_at(self, place):
        """When the entry at this place was forgotten."""
        later = range(place + 1, len(self.entries))
        return next((self.times[n] for n in later if self.forgets(self.entries[n])), math.inf)


def check_safety(plan, world):
    """What holds at every moment, also in a run that never ends."""
    histories = {address: History(address, world) for address in plan.addresses}
    call_backs = {step.call_back.mark for step in plan.steps if step.call_back}
    for step in plan.steps:
        history = histories[step.address]
        if not step.every and step.mark not in call_backs:
            most = max(len(history.places(step)), len(history.places(step, early=True)))
            require(most <= 1, "nothing is applied twice", f"step {step.mark}", history)
        runs = world.runs_of(step)
        require(len(runs) <= 4 * TRIES, "a failing handler is given up", len(runs), step)
    for run in world.runs.values():
        _check_run(run, histories[world.steps[run.mark].address])
    for outcome in world.outcomes:
        if outcome.fate == "replied":
            _check_reply(world, outcome, histories[outcome.request.address])
    return histories


def check(plan, world):
    histories = check_safety(plan, world)
    for request in plan.all_requests():
        if request.step is not None:
            _check_request(plan, world, request, histories[request.address])
    for history in histories.values():
        _check_new_field(world, history)
        _check_scheduled_calls(plan, world, history, histories)
    if plan.is_steady():
        _check_steady(world, histories)
    if plan.is_calm():
        _check_calm(plan, world, histories)


def _check_run(run, history):
    kept = run.id in history.entries
    if run.lender is None:
        require(not (kept and run.raised), "a failed turn leaves nothing", run, history)
    else:
        together = kept == (run.lender.id in history.entries)
        require(together, "a call-back shares its lender's fate", run, run.lender, history)
    require(not run.saved or -run.id in history.entries, "an early commit is kept", run, history)
    require(not (kept and run.put_back), "a kept turn is not compensated", run, history)
    require(run.put_back <= 1, "a compensation runs once", run)


def _check_reply(world, reply, history):
    request, log, entries = reply.request, reply.log, history.entries
    require(set(log) <= set(entries), "nothing confirmed is lost", reply, history)
    end = entries.index(log[-1]) + 1 if log else 0
    start = max((n for n in range(end) if history.forgets(entries[n])), default=0)
    require(log == entries[start:end], "a reply is never taken back", reply, history)
    require(reply.verdict == "Failed", "a migration keeps each value's class", reply)
    if request.step is not None:
        own = [n for n in history.places(request.step) if start <= n < end]
        require(own, "a repeat gets the first reply", reply, history)
        forgotten = history.forgotten_at(own[0]) < reply.began
        require(not forgotten, "forget() deletes the replies", reply, history)
    if request.how != "once":
        known = sum(time < reply.began for time in history.times)
        require(end >= known, "no stale answer", reply, history)


def _check_request(plan, world, request, history):
    attempts = [each for each in world.outcomes if each.request is request]
    kept, early = history.places(request.step), history.places(request.step, early=True)
    story = request, attempts, history
    if all(each.fate == "undone" for each in attempts):
        evicted = any(each.error == "Evicted" for each in attempts)
        require(
            not kept, f"{'an evicted task' if evicted else 'a failed turn'} leaves nothing", *story
        )
    for each in attempts:
        require(each.error != "InvalidCall", "once knows a repeat", *story)
        if each.error == "AlreadyRan":
            forgotten = any(history.forgotten_at(place) < math.inf for place in kept or early)
            in_part = "ran in part" in each.text and early and not kept
            is_true = in_part or ("forgotten" in each.text and forgotten)
            require(is_true and each.started, "a refused repeat is told why", *story)
        elif each.fate == "taken" and plan.is_calm():
            require(world.runs_of(request.step), "a tell that was taken runs", *story)


def _check_new_field(world, history):
    """It keeps the value that any reply has shown, until the state is forgotten."""
    tokens = {}
    for each in world.outcomes:
        if each.token and each.request.address == history.address:
            era = each.log[0] if each.log and history.forgets(each.log[0]) else None
            same = tokens.setdefault(era, each.token) == each.token
            require(same, "a new field keeps its value", each, history)


def _check_scheduled_calls(plan, world, sender, histories):
    made, removed, reminder = [], {}, None
    for place, entry in enumerate(sender.entries):
        if entry > 0:
            step = world.step_of(entry)
            if step.forgets:
                removed = {sent.mark: place for sent, _ in made} | removed
            if step.cancels_reminder or step.reminder:
                removed = ({reminder.mark: place} if reminder else {}) | removed
                reminder = step.reminder
            made += [(sent, sender.times[place]) for sent in step.scheduled()]
    for step in plan.steps:
        if step.address == sender.address and not sender.places(step):
            stray = [run for sent in step.scheduled() for run in world.runs_of(sent)]
            require(not stray, "a failed turn leaves nothing", stray, sender)
    reminders = {step.reminder.mark for step in plan.steps if step.reminder}
    last_place, last_try = Counter(), Counter()
    for step, made_at in made:
        is_message = not step.every and step.mark not in reminders
        target, runs = histories[step.address], world.runs_of(step)
        kept, early = target.places(step), target.places(step, early=True)
        story = step, runs, sender, target
        if step.mark not in removed:
            _check_delivery(plan, world, step, kept, early, story)
            if step.every and not any(each.clock or each.upgrade for each in plan.upsets):
                on_beat = target.times[kept[1]] > made_at + step.every - 1
                require(on_beat, "a repeating call keeps its beat", *story)
            free_at = max(made_at, last_try[step.address]) if is_message else made_at
            free_at += step.every if step.cron else 0
            require(runs[0].began < free_at + PROMPTLY, "no call is held up", made_at, *story)
        elif target is sender:
            is_late = max(kept + early, default=0) > removed[step.mark]
            require(not is_late, "an unscheduled call never starts", *story)
        if is_message and runs:
            last_try[step.address] = runs[-1].began
        if is_message and kept:
            require(kept[0] >= last_place[step.address], "messages keep their order", *story)
            last_place[step.address] = kept[0]


def _check_delivery(plan, world, step, kept, early, story):
    if step.every:
        require(len(kept) == 2, "a bad tick does not end a repeating call", *story)
        return
    hopeless = step.failures == math.inf or (step.failures and step.fault == "unstorable")
    require(kept or hopeless or early, "every scheduled call runs", *story)
    runs = world.runs_of(step)
    require(runs and bool(kept) != (step.mark in world.dead), "a call is kept or dead", *story)
    if hopeless and not early and plan.is_calm():
        tries = 1 if step.fault == "unstorable" else TRIES
        require(len(runs) == tries, "a failing handler gets its tries", *story)
        patient = tries == 1 or world.clock_steps or runs[-1].began - runs[0].began > 15 * 60
        require(patient, "the tries are spread out", *story)


def _check_steady(world, histories):
    """A store that fails some commits can still say what became of each."""
    for run in world.runs.values():
        history = histories[world.steps[run.mark].address]
        if run.took_stock and run.id not in history.entries:
            require(run.put_back, "a failed turn is compensated", run, history)
    for each in world.outcomes:
        in_doubt = each.error == "StoreError" and each.started is None
        require(not in_doubt, "a lost acknowledgement is looked into", each)


def _check_calm(plan, world, histories):
    """With no fault, passivation must fail no call and reorder none."""
    expected = {"", "KeyError", "DeadlockError", "DeadlineExceeded", "AlreadyRan"}
    expected |= {"CallDenied"} if plan.max_active < len(plan.addresses) else set()
    expected |= {"Evicted", "SLALoadAssumptionUncertifiable"} if plan.admission else set()
    for each in world.outcomes:
        unstorable = each.error == "StoreError" and "cannot be stored" in each.text
        require(each.error in expected or unstorable, "passivation fails no call", each)
    last = Counter()
    for each in plan.requests:
        if each.step and each.how in ("ask", "tell") and not each.sibling:
            for place in histories[each.address].places(each.step):
                in_order = place >= last[each.domain, each.address]
                require(in_order, "passivation reorders no call", each, histories[each.address])
                last[each.domain, each.address] = place
