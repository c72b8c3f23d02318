"""Judges runs, logs and readers by what was seen from outside. It imports no unknot."""

from collections import Counter

from tests.durable_campaign.model import require
from tests.durable_campaign.plans import PACE
from tests.durable_campaign.runs.plans import LONG

SLACK = 4 * PACE
"""For the few commits and reads around a wait."""


def check_safety(plan, world):
    """What holds at every moment, also in a trial that never ends."""
    for address, commits in world.stored.items():
        last = []
        for _, log in commits:
            require(log[: len(last)] == last, "a commit is never taken back", address, last, log)
            last = log
        require(len(set(last)) == len(last), "nothing is committed twice", address, last)
    require(not world.unwound, "nothing is done while unwinding", world.unwound)
    for job in plan.jobs:
        for op in job.all_ops():
            for repetition in range(op.times):
                _check_op(plan, world, job, op, repetition)
    for visit in plan.visits:
        kept = visit.mark in world.log_of(visit.address)
        require(not (kept and visit.fails), "a failed turn leaves nothing", visit)
    for visit, began, (log, dropped, entries) in world.peeks:
        commits = [(0, []), *world.stored[visit.address]]
        story = visit, log, entries, commits
        require(log in [each for _, each in commits], "a reader sees only commits", *story)
        require(entries == log[dropped:], "a log is committed with its state", *story)
        known = max(len(each) for time, each in commits if time < began - SLACK or not each)
        require(len(log) >= known or not plan.has_prompt_store(), "no stale answer", *story)


def check(plan, world, events):
    check_safety(plan, world)
    for job in plan.jobs:
        _check_end(plan, world, job, events)
        _check_feed(world, job)
        _check_rest(plan, world, job)
    for visit in (each for each in plan.visits if each.kind == "watch"):
        seen, log = world.watched[visit.mark], world.log_of(visit.address)
        require(seen == list(enumerate(log, 1)), "a follower misses and repeats nothing", seen, log)
    require(plan.may_pause() or not events["run.paused"], "only a replay that differs pauses")
    require(not events["turn.stalled"], "a waiting run is not stuck")


def _check_op(plan, world, job, op, repetition):
    outcomes, effects = world.outcomes(op, repetition), world.effects[op.mark, repetition]
    story = op, outcomes, effects
    require(len({each.key for each in effects}) <= 1, "a step keeps its key", *story)
    if not (plan.has("crash", "freeze") or plan.store["failure"]):
        require(len(effects) <= 1 or plan.may_pause(), "a deploy waits for a step's end", *story)
    if not outcomes:
        return
    first = min(outcomes, key=lambda each: each.order)
    value = first.outcome
    for each in outcomes:
        if isinstance(each.outcome, list):
            is_own = each.outcome[:2] == [op.mark, repetition]
            require(is_own, "a step gets its own result", *story)
        require(not each.argument, "a replay that differs is not guessed at", *story)
    is_last = all(each.order < first.order for each in effects)
    require(is_last, "a recorded step never runs again", *story)
    require(all(each.outcome == value for each in outcomes), "a replay sees the same", *story)
    if value == "RunCancelled":
        is_asked = job.cancel_at is not None or job.may_be_dropped
        require(is_asked or _may_be_left(job), "only a cancel cancels", *story)
    elif isinstance(value, str):
        calls = op.kind == "child" or op.address in plan.addresses
        expected = {
            "KeyError": op.raises or (op.child and op.child.fails),
            "DeadlockError": calls,
        }
        require(expected.get(value), "a step rides out what befalls its callee", *story)
    elif op.kind in ("note", "child"):
        callee = op.child or op
        is_kept = value == callee.mark and value in world.log_of(callee.address)
        require(is_kept, "a callee commits a step's call", *story)
    elif op.kind in ("sleep", "receive"):
        _check_wait(plan, world, op, first)


def _is_rough(plan):
    return bool(plan.upsets or plan.passivations or plan.store["failure"] or plan.network["loss"])


def _may_be_left(job):
    """A child's caller leaves if it gives way in a knot."""
    return not job.domain and job.how == "call"


def _check_wait(plan, world, op, last):
    tries = world.tries[op.mark, 0]
    if last.outcome is not None:
        require(last.outcome == op.mark, "a wait gets its own signal", op, tries)
        return
    is_early = op.seconds is None or last.ended < tries[0].began + op.seconds - 1e-6
    require(not is_early, "a wait lasts its time", op, tries)
    was_sent = world.signalled.get(op.mark, last.ended) < tries[0].began
    require(not was_sent, "an early signal is kept", op, tries)
    if plan.has_prompt_store() and tries[0].ended > tries[0].began + SLACK:
        due = max(tries[0].began + op.seconds, last.began)
        require(last.ended < due + SLACK, "a restart lengthens no wait", op, tries)


def _check_end(plan, world, job, events):
    log, passes = world.log_of(job.address), world.passes[job.mark]
    kept, undone = job.mark in log, -job.mark in world.log_of(plan.vault)
    state, result = world.states.get(job.mark), world.results.get(job.mark)
    story = job, state, result, log, passes
    outcomes = [each for op in job.all_ops() for each in world.outcomes(op)]
    was_cancelled = any(each.outcome == "RunCancelled" for each in outcomes)
    if outcomes:
        began_on = log[: log.index(job.mark)] if kept else passes[-1]
        require(all(each == began_on for each in passes), "a run keeps its slot", *story)
    require(not (kept and job.fails), "a failed run leaves nothing", *story)
    require(not (kept and undone), "a kept run is not compensated", *story)
    is_rewritten = any(len(op.releases) < 3 for op in job.ops)  # it may have no step left to raise
    if was_cancelled and not (job.catches or is_rewritten):
        require(not kept, "a cancelled run is rolled back", *story)
    may_stop = job.cancel_at is not None or job.may_be_dropped or _may_be_left(job)
    if (passes or job.mark in world.taken) and not (job.fails or may_stop):
        require(kept, "a stored run finishes", *story)
    if job.undoes and outcomes and not kept and not (may_stop and events["run.paused"]):
        require(undone, "a failed run is compensated", *story)
    if result is not None:
        ends = {job.mark: "done", "KeyError": "failed", "RunCancelled": "cancelled"}
        is_true = result in ends and kept == (result == job.mark) and state in (None, ends[result])
        require(is_true, "a result tells what happened", *story)
    if job.mark in world.cancelled and not job.catches and kept:
        tries = [each for op in job.all_ops() for each in world.tries[op.mark, 0][:1]]
        is_heeded = all(each.began <= world.cancelled[job.mark] for each in tries)
        require(is_heeded, "a cancel stops the next step", *story)


def _check_feed(world, job):
    if (feed := world.feeds.get(job.mark)) is None:
        return
    story = job, feed, world.views.get(job.mark)
    require(world.views.get(job.mark, feed) == feed, "a follower's view is the final feed", *story)
    items = list(feed.values())
    counts = Counter(tuple(each[:3]) for each in items)
    require(max(counts.values(), default=1) == 1, "no item is in the feed twice", *story)
    for op in job.all_ops():
        for repetition in range(op.times):
            for each in world.outcomes(op, repetition):
                if isinstance(each.outcome, list):
                    own = [item for item in items if item[:2] == [op.mark, repetition]]
                    due = [[op.mark, repetition, n, each.outcome[2]] for n in range(op.emits)]
                    require(own == due, "the feed has a recorded step's items", op, *story)
    if world.states[job.mark] == "done" and job.cancel_at is None:
        for op in (each for each in job.ops if each.kind == "emit" and len(each.releases) == 3):
            require([op.mark] in items, "no item is lost", op, *story)


def _check_rest(plan, world, job):
    is_alone = len(plan.jobs) == 1 and not plan.visits and job.follow_at is None
    if is_alone and job.how != "call" and plan.idle == PACE and not _is_rough(plan):
        for op in (each for each in job.ops if each.kind in ("sleep", "receive")):
            for each in world.tries[op.mark, 0]:
                require(each.ended - each.began < LONG, "a waiting run is passivated", op, each)
