"""The parts of `unknot ps` on scheduled calls, runs and quotas."""

import shlex
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from unknot.actors.api.activity import StoreInfo
from unknot.actors.api.lookup import MAX_LISTED, DeadLetter, Lookup, RunInfo, ScheduledCallInfo
from unknot.cli.output import line
from unknot.core.quotas import QuotaInfo
from unknot.journal.phrases import counted, duration


def known(count: int | None) -> str:
    """A count that may not have been read."""
    return "unknown" if count is None else f"{count:,}"


def scheduled_lines(stores: Sequence[StoreInfo], url: str) -> Iterator[RenderableType]:
    """Each domain's counts, and its dead letters with the commands that end them."""
    for each in stores:
        owed = f"{known(each.pending)} pending, {known(each.dead)} dead"
        yield from ("", line(f"Scheduled calls and runs of {each.domain}: {owed}", "bold"))
        done = f"{each.delivered:,} delivered, {each.cancelled:,} cancelled"
        yield line(f"in this process: {done}, {counted(each.failed, 'failed attempt')}", indent=2)
        for letter in each.letters:
            yield from _letter(letter, url)
        if (each.dead or 0) > len(each.letters):
            shown = f"{len(each.letters):,} of {each.dead:,} are listed"
            yield line(f"{shown}. `unknot store STORE dead` has the rest.", "yellow", indent=2)


def stored_lines(found: Lookup, url: str) -> Iterator[RenderableType]:
    """What the store holds for one address."""
    lists = (
        ("runs", "Runs", [[line(_run(each), indent=2)] for each in found.runs or ()]),
        ("pending", "Pending calls", [[*_pending(each)] for each in found.pending or ()]),
        ("dead", "Dead letters", [[*_letter(each, url)] for each in found.dead or ()]),
    )
    for name, title, items in lists:
        if items:
            yield from ("", line(title + cut_note(found, name), "bold"))
            yield from (part for item in items for part in item)
    is_read = found.presence in ("active", "stored") and found.runs is not None
    if is_read and not (found.runs or found.pending or found.dead):
        yield from ("", "It has no open run, pending call or dead letter.")


def cut_note(found: Lookup, name: str) -> str:
    """What follows the title of a list, if it is cut."""
    return f" (the first {MAX_LISTED}; there are more)" if name in found.cut else ""


def quota_lines(quotas: Sequence[QuotaInfo], omitted: int) -> Iterator[RenderableType]:
    """Each quota's last window, and each tenant's part in it."""
    for quota in quotas:
        use = (
            f"{_amount(quota.used.get(n, 0))} of {_amount(v)} {n}" for n, v in quota.limits.items()
        )
        head = f"Quota {quota.address}: {', '.join(use)} in {duration(quota.per)}"
        yield from ("", line(f"{head}, {quota.waiting:,} waiting", "bold"))
        if quota.paused_for > 0:
            yield line(f"paused for {duration(quota.paused_for)} after a 429", "yellow", indent=2)
        if any(quota.owed.values()):
            yield line(f"owed: {_amounts(quota.owed)}", indent=2)
        for each in quota.tenants:
            waits = f"{each.waiting:,} waiting"
            waits += f", the oldest for {duration(each.waited)}" if each.waiting else ""
            facts = f"{_amounts(each.used) or 'nothing used'}; {waits}; {each.refused:,} refused"
            yield line(f"{each.tenant or '(no tenant)'} from {each.domain}: {facts}", indent=2)
        if quota.omitted:
            yield line(f"and {counted(quota.omitted, 'more tenant')}", indent=2)
    if omitted:
        yield line(f"and {counted(omitted, 'more quota')}")


def _amounts(amounts: dict[str, float]) -> str:
    return ", ".join(f"{_amount(amount)} {name}" for name, amount in amounts.items() if amount)


def _amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def _letter(letter: DeadLetter, url: str) -> Iterator[RenderableType]:
    call = f"{letter.target}.{letter.method}"
    if letter.run is None:
        tries = counted(letter.attempts, "attempt")
        yield line(f"Dead: {call}, from {letter.sender}, after {tries}", "yellow", indent=2)
    else:
        yield line(f"Paused: the run {letter.run} of {call}", "yellow", indent=2)
    yield line(letter.cause, indent=4)
    for verb in ("resend", "cancel"):
        yield line(shlex.join(["unknot", verb, url, letter.id]), indent=4)


def _pending(call: ScheduledCallInfo) -> Iterator[RenderableType]:
    facts = [
        f"{call.target}.{call.method}",
        call.name and f"named {call.name}",
        f"due {call.due:%Y-%m-%d %H:%M:%S %Z}",
        call.every and f"every {duration(call.every)}",
        call.cron and f"by {call.cron}",
        call.attempts and counted(call.attempts, "attempt"),
    ]
    yield line(", ".join(fact for fact in facts if isinstance(fact, str)), indent=2)
    if call.error:
        yield line(f"failing: {call.error}", "yellow", indent=4)


def _run(run: RunInfo) -> str:
    steps = ("at least " if run.more_steps else "") + counted(run.steps, "step")
    waits = [f"the signal {name}" for name in run.signals]
    if run.wakes_in is not None:
        waits.append(f"{duration(max(0.0, run.wakes_in))} more")
    state = f"waiting for {' or '.join(waits)}" if waits else run.state
    return f"{run.id} ({run.method}): {state}, {steps} done"
