"""Judges a run by what its clients saw and by the logs that were left. It imports no unknot.

Every actor's state is a log of marks, so a log is the history of its commits. The model replays
each log, works out which scheduled calls must therefore have run, and holds the replies against it.
"""

from collections import Counter
from dataclasses import dataclass

from tests.durable_campaign.plans import Request


class Violation(AssertionError):
    def __init__(self, promise, details):
        super().__init__(f"{promise}: {details}")
        self.promise = promise


@dataclass
class Outcome:
    """One attempt at a request. `fate` is "replied", "undone" or "unknown"."""

    request: Request
    began: float
    """For a repeat with `once`, when the first attempt began."""
    ended: float
    fate: str
    log: list[int] | None = None
    error: str = ""


def require(holds, promise, details):
    if not holds:
        raise Violation(promise, details)


def check(plan, outcomes, logs):
    for address, log in logs.items():
        repeated = [mark for mark, count in Counter(log).items() if count > 1]
        require(not repeated, "nothing is applied twice", f"{address} has {log}")
    for request in plan.requests:
        if request.step is not None:
            attempts = [each for each in outcomes if each.request is request]
            _check_request(request, attempts, logs[request.address])
    _check_replies([each for each in outcomes if each.fate == "replied"], logs)
    _check_scheduled_calls(plan, logs)
    if plan.is_calm():
        _check_calm(plan, outcomes, logs)


def _check_request(request, attempts, log):
    step, fates = request.step, {each.fate for each in attempts}
    story = f"{request} ended as {[(each.fate, each.error) for each in attempts]}; the log is {log}"
    if "replied" in fates:
        require(step.mark in log, "nothing confirmed is lost", story)
    elif step.fails or fates <= {"undone"}:
        require(step.mark not in log, "a failed turn leaves nothing", story)
    if step.early is not None and (step.mark in log or attempts[0].error == "KeyError"):
        require(step.early in log, "an early commit is kept", story)


def _check_replies(replies, logs):
    for reply in replies:
        address, step = reply.request.address, reply.request.step
        story = f"{reply} against {logs[address]}"
        require(logs[address][: len(reply.log)] == reply.log, "a reply is never taken back", story)
        require(step is None or reply.log[-1] == step.mark, "a repeat gets the first reply", story)
        for earlier in replies:
            if earlier.request.address == address and earlier.ended < reply.began:
                require(
                    len(earlier.log) <= len(reply.log), "no stale answer", f"{earlier}, {story}"
                )


def _check_scheduled_calls(plan, logs):
    steps = {each.step.mark: each.step for each in plan.requests if each.step}
    reminders = {step.reminder for step in steps.values()}
    owed = {address: set() for address in logs}
    for sender, log in logs.items():
        sent, reminder = {address: [] for address in logs}, None
        for mark in log:
            if mark in steps:
                step = steps[mark]
                for target, sent_mark in step.sends:
                    sent[target].append(sent_mark)
                if step.cancels_reminder or step.reminder is not None:
                    reminder = step.reminder
            elif mark in reminders:
                require(mark == reminder, "an unscheduled call never starts", f"{mark} in {log}")
                reminder = None
        require(reminder is None, "every scheduled call runs", f"{reminder} is not in {log}")
        for target, marks in sent.items():
            arrived = [mark for mark in logs[target] if mark in marks]
            story = f"{sender} sent {marks} to {target}, which has {logs[target]}"
            require(len(arrived) == len(marks), "every scheduled call runs", story)
            require(arrived == marks, "scheduled calls keep their order", story)
            owed[target].update(marks)
    sendable = {mark for step in steps.values() for _, mark in step.sends}
    for address, log in logs.items():
        stray = sendable.intersection(log) - owed[address]
        require(not stray, "a failed turn leaves nothing", f"{stray} reached {address}")


def _check_calm(plan, outcomes, logs):
    """With no fault, passivation must fail no call and reorder none."""
    expected = ("", "KeyError", "DeadlockError", "DeadlineExceeded")
    for outcome in outcomes:
        require(outcome.error in expected, "passivation fails no call", outcome)
    for domain in plan.domains:
        for address, log in logs.items():
            marks = [
                each.step.mark
                for each in plan.requests
                if each.step and not each.once and (each.domain, each.address) == (domain, address)
            ]
            in_order = [mark for mark in log if mark in marks] == [m for m in marks if m in log]
            require(in_order, "passivation reorders no call", f"{marks} became {log}")
